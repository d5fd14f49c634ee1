"""Rules for acknowledgements, PSNs, gaps, duplicates and RNR NAKs."""

from unittest import SkipTest

from ibwire.conformance.bench import Bench
from ibwire.conformance.rules.common import IMMEDIATE, list_lengths, rule, shift_psn
from ibwire.headers import NakCode
from ibwire.transport.psn_and_opcodes import PSN_MODULUS

# Acknowledgements and PSNs


@rule("ack.inside_message", "AckReq on a First or Middle packet gets an ACK, whose MSN does not count the message.")
def _(bench: Bench) -> None:
    bench.play(*[packet.replace({"bth.ack_req": 1}) for packet in bench.write(3 * bench.mtu)])


@rule("ack.not_requested", "Messages without AckReq are executed, and counted in the next MSN.")
def _(bench: Bench) -> None:
    bench.play(*bench.write(ack_req=False), *bench.write(8, 8, ack_req=False), *bench.write(8, 16))


@rule("ack.back_to_back", "Requests that arrive back to back are all executed and acknowledged.")
def _(bench: Bench) -> None:
    lengths = list_lengths(bench.mtu)
    bench.burst(*[packet for offset, length in enumerate(lengths) for packet in bench.write(length, offset)])


@rule("ack.order", "Responses keep the order of their requests.")
def _(bench: Bench) -> None:
    bench.burst(*bench.write(3 * bench.mtu), *bench.read(3 * bench.mtu), *bench.write(8, 3 * bench.mtu))


def _require_wrap(bench: Bench) -> None:
    if bench.connection.psn != PSN_MODULUS - 2:
        raise SkipTest("the device's first PSN cannot be chosen")


@rule("psn.wrap", "A message, a gap and a duplicate may each cross the PSN's wrap.", psn=PSN_MODULUS - 2)
def _(bench: Bench) -> None:
    _require_wrap(bench)
    before, across = bench.write(), bench.write(3 * bench.mtu)
    bench.play(*before, across[1], *across, *before)


@rule("psn.wrap_read", "A READ's response may cross the PSN's wrap.", psn=PSN_MODULUS - 2)
def _(bench: Bench) -> None:
    _require_wrap(bench)
    read = bench.read(4 * bench.mtu)
    bench.play(*read, *bench.write(), *read)


@rule("psn.window", "Half of the PSNs are duplicates, and the other half are ahead.")
def _(bench: Bench) -> None:
    bench.play(*bench.write())
    (write,) = bench.write(8, 8)
    bench.play(shift_psn(write, 1 - PSN_MODULUS // 2), shift_psn(write, PSN_MODULUS // 2 - 1))


@rule("gap.nak", "A packet past a missing PSN is not executed, and gets a NAK of the missing PSN.")
def _(bench: Bench) -> None:
    first, lost, early = bench.write(), bench.write(8, 8), bench.write(8, 16)
    bench.refuse(NakCode.PSN_SEQUENCE_ERROR, *first, *early)
    bench.play(*lost)


@rule("gap.one_nak", "A gap gets one NAK, however many packets follow it.")
def _(bench: Bench) -> None:
    first, lost, *early = (bench.write(8, 8 * number)[0] for number in range(5))
    bench.play(first, *early[:2], first, early[2], lost, *early)


@rule("gap.again", "Each new gap gets its own NAK, and the message then goes on where it stopped.")
def _(bench: Bench) -> None:
    write = bench.write(4 * bench.mtu)
    bench.play(*[write[index] for index in (0, 2, 1, 3, 2, 3)])


# Duplicates


@rule("duplicate.write", "A duplicate WRITE is acknowledged, and neither executed nor counted again.")
def _(bench: Bench) -> None:
    old, new = bench.write(), bench.write()
    bench.play(*old, *new, *old, *bench.write(8, 8))


@rule("duplicate.send", "A duplicate SEND is acknowledged, whether or not a receive is posted, and takes none.")
def _(bench: Bench) -> None:
    bench.post_recv()
    bench.play(*(send := bench.send()), *send)
    bench.post_recv()
    bench.play(*send, *bench.send(5))


@rule("duplicate.inside_message", "Duplicates do not disturb the message that is arriving.")
def _(bench: Bench) -> None:
    old, write = bench.write(8, 3 * bench.mtu), bench.write(3 * bench.mtu)
    bench.play(*old, write[0], write[1], *old, *write)


@rule("duplicate.read", "A duplicate READ is executed again, and moves neither the expected PSN nor the MSN.")
def _(bench: Bench) -> None:
    read = bench.read(bench.mtu + 1)
    bench.play(*read, *bench.write(), *read, *bench.write(8, 8))


@rule("duplicate.read_empty", "A duplicate READ of no bytes is answered again, whatever its key.")
def _(bench: Bench) -> None:
    for r_key in (0, bench.region.r_key):
        bench.play(*(read := bench.read(0, r_key=r_key)), *read)


@rule("duplicate.read_resumed", "A duplicate READ may ask for only the end of the response.")
def _(bench: Bench) -> None:
    bench.fill()
    read = bench.read(3 * bench.mtu + 1)
    bench.play(*read, *read.resend(at=1), *read.resend(at=3), *bench.write())


@rule("duplicate.read_inside_message", "A duplicate READ does not disturb the WRITE that is arriving.")
def _(bench: Bench) -> None:
    read, write = bench.read(8, 3 * bench.mtu), bench.write(3 * bench.mtu)
    bench.play(*read, write[0], *read, *write)


@rule("duplicate.atomic", "A duplicate atomic gets the saved result, and is not executed again.")
def _(bench: Bench) -> None:
    bench.store(100)
    bench.play(*(add := bench.fetch_add()), *add, *bench.write(), *add)


@rule("duplicate.atomic_depth", "The results of the last `max_rd_atomic` atomics are all saved.")
def _(bench: Bench) -> None:
    if bench.device.max_rd_atomic == 1:
        raise SkipTest("the device's max_rd_atomic is 1")
    adds = [bench.fetch_add()[0] for _ in range(bench.device.max_rd_atomic + 1)]
    bench.play(*adds, *adds[1:])


@rule("duplicate.atomic_write", "A duplicate ATOMIC WRITE is answered again, and not executed again.")
def _(bench: Bench) -> None:
    old = bench.connection.atomic_write(bench.make_data(8), **bench.locate())
    bench.play(*old, *bench.write(), *old)


@rule("duplicate.flush", "A duplicate FLUSH is answered again.")
def _(bench: Bench) -> None:
    bench.play(*(flush := bench.connection.flush(8, **bench.locate())), *flush)


# Receiver not ready


@rule("rnr.send", "A SEND without a receive gets an RNR NAK, and is accepted once one is posted.")
def _(bench: Bench) -> None:
    send = bench.send(bench.mtu + 1)
    bench.play(send[0], send[0])
    bench.post_recv()
    bench.play(*send)


@rule("rnr.write_immediate", "A WRITE with immediate gets its RNR NAK at the last packet, and goes on from there.")
def _(bench: Bench) -> None:
    bench.play(*(write := bench.write(2 * bench.mtu + 1, immediate=IMMEDIATE)))
    bench.post_recv()
    bench.play(write[-1])


@rule("rnr.later_requests", "The requests behind an RNR NAK are not executed.")
def _(bench: Bench) -> None:
    bench.burst(*(send := bench.send()), *bench.write(), *bench.write())
    bench.post_recv()
    bench.play(*send)


@rule("rnr.timer", "An RNR NAK carries the queue pair's `min_rnr_timer`.")
def _(bench: Bench) -> None:
    if (timer := bench.device.min_rnr_timer) is None:
        raise SkipTest("the device's min_rnr_timer is not given")
    code = bench.play(*bench.send())[-1].aeth.code
    bench.expect(code == timer, f"the timer code is {code}, not {timer}")
