"""The rules for a responder. Each sends packets, and the bench checks the responses, memory and completions."""

from collections.abc import Callable
from functools import partial
from unittest import SkipTest

from ibwire.codec.packet import Packet
from ibwire.conformance.bench import Bench
from ibwire.conformance.runner import Rule
from ibwire.craft.connection import Request
from ibwire.craft.verbs import Access, MemoryRegion
from ibwire.headers import NakCode, Opcode
from ibwire.transport.psn_and_opcodes import PSN_MODULUS

RULES: list[Rule] = []

_Play = Callable[[Bench], None]
_INVALID, _DENIED = NakCode.INVALID_REQUEST, NakCode.REMOTE_ACCESS_ERROR
_IMMEDIATE = 0x1BADCAFE
_RESERVED_OPCODE = 0x1F
_MESSAGES_PER_ACK = 16


def _rule(name: str, description: str, *, psn: int = 0x12FFFE) -> Callable[[_Play], None]:
    """Register a rule. The usual first PSN soon carries out of its low 16 bits."""
    return lambda play: RULES.append(Rule(name, description, play, psn))


def _list_lengths(mtu: int) -> list[int]:
    """Return lengths with each pad count, and on each side of a packet's end. The longest is first."""
    return [3 * mtu + 2, 2 * mtu, mtu + 1, mtu, mtu - 1, 4, 3, 2, 1]


def _shift(packet: Packet, psns: int) -> Packet:
    return packet.replace({"bth.psn": (packet.bth.psn + psns) % PSN_MODULUS})


def _find_region(bench: Bench, test: Callable[[MemoryRegion], bool], what: str) -> MemoryRegion:
    for region in bench.regions[1:]:
        if test(region):
            return region
    raise SkipTest(f"the device has no further region that {what}")


def _find_unknown_key(bench: Bench, bits: range) -> int:
    """Return a key that no region has, and that differs from the first region's in one of these bits."""
    known = {region.r_key for region in bench.regions}
    return next(key for bit in bits if (key := bench.region.r_key ^ 1 << bit) not in known)


# Operations


@_rule("write.lengths", "A WRITE of any length stores its bytes, and not its pad.")
def _(bench: Bench) -> None:
    for length in _list_lengths(bench.mtu):
        bench.play(*bench.write(length))


@_rule("write.unaligned", "A WRITE may start at any address.")
def _(bench: Bench) -> None:
    bench.play(*bench.write(2 * bench.mtu + 5, 3), *bench.write(2, 3 * bench.mtu + 7))


@_rule("write.empty", "A WRITE of no bytes needs no valid key or address.")
def _(bench: Bench) -> None:
    bench.play(*bench.write(0), *bench.write(0, va=0, r_key=_find_unknown_key(bench, range(8, 32))))


@_rule("write.last_byte", "A WRITE may end at the region's last byte.")
def _(bench: Bench) -> None:
    bench.play(*bench.write(5, len(bench.region.data) - 5))


@_rule("write.immediate", "A WRITE with immediate completes one receive, with the length of the whole message.")
def _(bench: Bench) -> None:
    for length in (2 * bench.mtu + 1, 5, 0):
        bench.post_recv(0)
        bench.play(*bench.write(length, immediate=_IMMEDIATE + length))


@_rule("write.no_receive", "A WRITE without immediate leaves a posted receive alone.")
def _(bench: Bench) -> None:
    bench.post_recv()
    bench.play(*bench.write(), *bench.send())


@_rule("send.lengths", "A SEND of any length fits a receive of exactly that length.")
def _(bench: Bench) -> None:
    for length in [*_list_lengths(bench.mtu), 0]:
        bench.post_recv(length)
        bench.play(*bench.send(length))
        bench.check_completions()


@_rule("send.immediate", "A SEND's immediate data reaches the completion, and not the buffer.")
def _(bench: Bench) -> None:
    for length in (bench.mtu + 1, 5, 0):
        bench.post_recv()
        bench.play(*bench.send(length, immediate=_IMMEDIATE + length))


@_rule("send.invalidate", "A SEND with invalidate revokes the key.")
def _(bench: Bench) -> None:
    region = _find_region(
        bench, lambda each: each.can_invalidate and Access.REMOTE_WRITE in each.access, "can be invalidated"
    )
    bench.post_recv()
    bench.play(*bench.write(va=region.va, r_key=region.r_key), *bench.send(bench.mtu + 1, invalidate=region.r_key))
    bench.refuse(_DENIED, *bench.write(va=region.va, r_key=region.r_key))


@_rule("read.lengths", "A READ of any length returns its bytes, and uses a PSN for each packet of its response.")
def _(bench: Bench) -> None:
    bench.fill()
    for offset, length in enumerate(_list_lengths(bench.mtu)):
        bench.play(*bench.read(length, offset))


@_rule("read.empty", "A READ of no bytes needs no valid key or address, and uses one PSN.")
def _(bench: Bench) -> None:
    bench.play(*bench.read(0), *bench.read(0, va=0, r_key=_find_unknown_key(bench, range(8, 32))))


@_rule("atomic.fetch_add", "A fetch-and-add returns the original value, and adds in 64 bits.")
def _(bench: Bench) -> None:
    bench.store(0x01020304_FFFFFFFF)
    for add in (1, 5 << 32, (1 << 64) - 2, 0):
        bench.play(*bench.fetch_add(add))


@_rule("atomic.compare_swap", "A compare-and-swap returns the original value, and swaps only if all 64 bits match.")
def _(bench: Bench) -> None:
    bench.store(value := 0x01020304_05060708)
    for number, compare in enumerate((value ^ 1, value ^ 1 << 63, value, value), 1):
        bench.play(*bench.connection.compare_swap(compare, 0x11223344_55667700 + number, **bench.locate()))


@_rule("atomic.write", "An ATOMIC WRITE stores 8 bytes, and gets an empty READ response.")
def _(bench: Bench) -> None:
    bench.play(*bench.connection.atomic_write(bench.make_data(8), **bench.locate(8)))


@_rule("flush.range", "A FLUSH gets an empty READ response, and uses one PSN.")
def _(bench: Bench) -> None:
    bench.play(*bench.write(), *bench.connection.flush(2 * bench.mtu, **bench.locate()))


# Acknowledgements and PSNs


@_rule("ack.inside_message", "AckReq on a First or Middle packet gets an ACK, whose MSN does not count the message.")
def _(bench: Bench) -> None:
    bench.play(*[packet.replace({"bth.ack_req": 1}) for packet in bench.write(3 * bench.mtu)])


@_rule("ack.not_requested", "Messages without AckReq are executed, and counted in the next MSN.")
def _(bench: Bench) -> None:
    bench.play(*bench.write(ack_req=False), *bench.write(8, 8, ack_req=False), *bench.write(8, 16))


@_rule("ack.back_to_back", "Requests that arrive back to back are all executed and acknowledged.")
def _(bench: Bench) -> None:
    lengths = _list_lengths(bench.mtu)
    bench.burst(*[packet for offset, length in enumerate(lengths) for packet in bench.write(length, offset)])


@_rule("ack.order", "Responses keep the order of their requests.")
def _(bench: Bench) -> None:
    bench.burst(*bench.write(3 * bench.mtu), *bench.read(3 * bench.mtu), *bench.write(8, 3 * bench.mtu))


def _require_wrap(bench: Bench) -> None:
    if bench.connection.psn != PSN_MODULUS - 2:
        raise SkipTest("the device's first PSN cannot be chosen")


@_rule("psn.wrap", "A message, a gap and a duplicate may each cross the PSN's wrap.", psn=PSN_MODULUS - 2)
def _(bench: Bench) -> None:
    _require_wrap(bench)
    before, across = bench.write(), bench.write(3 * bench.mtu)
    bench.play(*before, across[1], *across, *before)


@_rule("psn.wrap_read", "A READ's response may cross the PSN's wrap.", psn=PSN_MODULUS - 2)
def _(bench: Bench) -> None:
    _require_wrap(bench)
    read = bench.read(4 * bench.mtu)
    bench.play(*read, *bench.write(), *read)


@_rule("psn.window", "Half of the PSNs are duplicates, and the other half are ahead.")
def _(bench: Bench) -> None:
    bench.play(*bench.write())
    (write,) = bench.write(8, 8)
    bench.play(_shift(write, 1 - PSN_MODULUS // 2), _shift(write, PSN_MODULUS // 2 - 1))


@_rule("gap.nak", "A packet past a missing PSN is not executed, and gets a NAK of the missing PSN.")
def _(bench: Bench) -> None:
    first, lost, early = bench.write(), bench.write(8, 8), bench.write(8, 16)
    bench.refuse(NakCode.PSN_SEQUENCE_ERROR, *first, *early)
    bench.play(*lost)


@_rule("gap.one_nak", "A gap gets one NAK, however many packets follow it.")
def _(bench: Bench) -> None:
    first, lost, *early = (bench.write(8, 8 * number)[0] for number in range(5))
    bench.play(first, *early[:2], first, early[2], lost, *early)


@_rule("gap.again", "Each new gap gets its own NAK, and the message then goes on where it stopped.")
def _(bench: Bench) -> None:
    write = bench.write(4 * bench.mtu)
    bench.play(*[write[index] for index in (0, 2, 1, 3, 2, 3)])


# Duplicates


@_rule("duplicate.write", "A duplicate WRITE is acknowledged, and neither executed nor counted again.")
def _(bench: Bench) -> None:
    old, new = bench.write(), bench.write()
    bench.play(*old, *new, *old, *bench.write(8, 8))


@_rule("duplicate.send", "A duplicate SEND is acknowledged, whether or not a receive is posted, and takes none.")
def _(bench: Bench) -> None:
    bench.post_recv()
    bench.play(*(send := bench.send()), *send)
    bench.post_recv()
    bench.play(*send, *bench.send(5))


@_rule("duplicate.inside_message", "Duplicates do not disturb the message that is arriving.")
def _(bench: Bench) -> None:
    old, write = bench.write(8, 3 * bench.mtu), bench.write(3 * bench.mtu)
    bench.play(*old, write[0], write[1], *old, *write)


@_rule("duplicate.read", "A duplicate READ is executed again, and moves neither the expected PSN nor the MSN.")
def _(bench: Bench) -> None:
    read = bench.read(bench.mtu + 1)
    bench.play(*read, *bench.write(), *read, *bench.write(8, 8))


@_rule("duplicate.read_empty", "A duplicate READ of no bytes is answered again, whatever its key.")
def _(bench: Bench) -> None:
    for r_key in (0, bench.region.r_key):
        bench.play(*(read := bench.read(0, r_key=r_key)), *read)


@_rule("duplicate.read_resumed", "A duplicate READ may ask for only the end of the response.")
def _(bench: Bench) -> None:
    bench.fill()
    read = bench.read(3 * bench.mtu + 1)
    bench.play(*read, *read.resend(at=1), *read.resend(at=3), *bench.write())


@_rule("duplicate.read_inside_message", "A duplicate READ does not disturb the WRITE that is arriving.")
def _(bench: Bench) -> None:
    read, write = bench.read(8, 3 * bench.mtu), bench.write(3 * bench.mtu)
    bench.play(*read, write[0], *read, *write)


@_rule("duplicate.atomic", "A duplicate atomic gets the saved result, and is not executed again.")
def _(bench: Bench) -> None:
    bench.store(100)
    bench.play(*(add := bench.fetch_add()), *add, *bench.write(), *add)


@_rule("duplicate.atomic_depth", "The results of the last `max_rd_atomic` atomics are all saved.")
def _(bench: Bench) -> None:
    if bench.device.max_rd_atomic == 1:
        raise SkipTest("the device's max_rd_atomic is 1")
    adds = [bench.fetch_add()[0] for _ in range(bench.device.max_rd_atomic + 1)]
    bench.play(*adds, *adds[1:])


@_rule("duplicate.atomic_write", "A duplicate ATOMIC WRITE is answered again, and not executed again.")
def _(bench: Bench) -> None:
    old = bench.connection.atomic_write(bench.make_data(8), **bench.locate())
    bench.play(*old, *bench.write(), *old)


@_rule("duplicate.flush", "A duplicate FLUSH is answered again.")
def _(bench: Bench) -> None:
    bench.play(*(flush := bench.connection.flush(8, **bench.locate())), *flush)


# Receiver not ready


@_rule("rnr.send", "A SEND without a receive gets an RNR NAK, and is accepted once one is posted.")
def _(bench: Bench) -> None:
    send = bench.send(bench.mtu + 1)
    bench.play(send[0], send[0])
    bench.post_recv()
    bench.play(*send)


@_rule("rnr.write_immediate", "A WRITE with immediate gets its RNR NAK at the last packet, and goes on from there.")
def _(bench: Bench) -> None:
    bench.play(*(write := bench.write(2 * bench.mtu + 1, immediate=_IMMEDIATE)))
    bench.post_recv()
    bench.play(write[-1])


@_rule("rnr.later_requests", "The requests behind an RNR NAK are not executed.")
def _(bench: Bench) -> None:
    bench.burst(*(send := bench.send()), *bench.write(), *bench.write())
    bench.post_recv()
    bench.play(*send)


@_rule("rnr.timer", "An RNR NAK carries the queue pair's `min_rnr_timer`.")
def _(bench: Bench) -> None:
    if (timer := bench.device.min_rnr_timer) is None:
        raise SkipTest("the device's min_rnr_timer is not given")
    code = bench.play(*bench.send())[-1].aeth.code
    bench.expect(code == timer, f"the timer code is {code}, not {timer}")


# Packets that are dropped


def _add_drop_rule(name: str, what: str, damage: Callable[[Packet], Packet]) -> None:
    @_rule(f"drop.{name}", f"A packet {what} is dropped without a response, and changes nothing.")
    def _(bench: Bench) -> None:
        (write,) = bench.write(16)
        bench.play(damage(write), damage(_shift(write, 1)))
        bench.connection.psn = write.bth.psn
        bench.play(*bench.write(8))


_add_drop_rule("icrc", "with a bad ICRC", lambda packet: packet.replace(icrc=packet.icrc.value ^ 1 << 31))
_add_drop_rule("qp", "for another QP", lambda packet: packet.replace({"bth.dest_qp": packet.bth.dest_qp ^ 1 << 23}))
_add_drop_rule("p_key", "of another partition", lambda packet: packet.replace({"bth.p_key": packet.bth.p_key ^ 0x10}))
_add_drop_rule("version", "of another transport version", lambda packet: packet.replace({"bth.version": 1}))
_add_drop_rule("service", "of UC", lambda packet: packet.replace({"bth.opcode": Opcode.UC_RDMA_WRITE_ONLY}))


@_rule("drop.response", "An ACK of a request that the device never sent is dropped.")
def _(bench: Bench) -> None:
    ghost = bench.connection.reverse.send().ack().replace({"bth.psn": bench.connection.psn})
    bench.play(ghost, *bench.write())


@_rule("icrc.variant_fields", "The fields that a switch may change are not covered by the ICRC.")
def _(bench: Bench) -> None:
    (write,) = bench.write()
    changes = {"ipv4.ttl": 7, "ipv4.dscp": 26, "ipv4.ecn": 2, "ipv6.hop_limit": 7, "grh.hop_limit": 7, "bth.fecn": 1}
    bench.play(write.replace({name: value for name, value in changes.items() if name in write}))


# Invalid requests


@_rule("invalid.no_first", "A Middle packet without a First is an invalid request.")
def _(bench: Bench) -> None:
    bench.refuse(_INVALID, *bench.write(), _shift(bench.write(3 * bench.mtu)[1], -1))


@_rule("invalid.no_last", "A new message before the Last packet of another is an invalid request.")
def _(bench: Bench) -> None:
    bench.refuse(_INVALID, bench.write(2 * bench.mtu)[0], _shift(bench.write()[0], -1))


@_rule("invalid.mixed_message", "A WRITE that ends with a SEND's packet is an invalid request.")
def _(bench: Bench) -> None:
    bench.post_recv()
    first, last = bench.write(2 * bench.mtu)
    bench.refuse(_INVALID, first, last.replace({"bth.opcode": Opcode.RC_SEND_LAST}))


@_rule("invalid.short_first", "A First packet of less than the MTU is an invalid request.")
def _(bench: Bench) -> None:
    bench.post_recv()
    bench.refuse(_INVALID, bench.send(2 * bench.mtu)[0].replace(payload=bench.make_data(bench.mtu - 4)))


@_rule("invalid.short_middle", "A Middle packet of less than the MTU is an invalid request.")
def _(bench: Bench) -> None:
    first, middle, _ = bench.write(3 * bench.mtu)
    bench.refuse(_INVALID, first, middle.replace(payload=bench.make_data(bench.mtu - 4)))


@_rule("invalid.over_mtu", "A packet of more than the MTU is an invalid request.")
def _(bench: Bench) -> None:
    bench.post_recv()
    bench.refuse(_INVALID, bench.send()[0].replace(payload=bench.make_data(bench.mtu + 4)))


@_rule("invalid.write_too_long", "A WRITE with more bytes than its RETH declares is an invalid request.")
def _(bench: Bench) -> None:
    first, last = bench.write(bench.mtu + 16)
    bench.refuse(_INVALID, first.replace({"reth.dma_length": bench.mtu + 8}), last)


@_rule("invalid.write_too_short", "A WRITE with fewer bytes than its RETH declares is an invalid request.")
def _(bench: Bench) -> None:
    bench.refuse(_INVALID, bench.write(8)[0].replace({"reth.dma_length": 16}))


@_rule("invalid.send_too_long", "A SEND that is longer than its receive is an invalid request.")
def _(bench: Bench) -> None:
    bench.post_recv(bench.mtu + 8)
    bench.refuse(_INVALID, *bench.send(bench.mtu + 9))


@_rule("invalid.misaligned_atomic", "An atomic whose address is not a multiple of 8 is an invalid request.")
def _(bench: Bench) -> None:
    bench.refuse(_INVALID, *bench.fetch_add(offset=4))


@_rule("invalid.opcode", "A reserved RC opcode is an invalid request.")
def _(bench: Bench) -> None:
    bench.refuse(_INVALID, bench.send()[0].replace({"bth.opcode": _RESERVED_OPCODE}))


# Access to memory


def _add_access_rules(operation: str, build: Callable[..., Packet], access: Access) -> None:
    name = operation.lower()

    @_rule(f"access.{name}_key", f"An unknown R_Key in the {operation} request is a remote access error.")
    def _(bench: Bench) -> None:
        bench.refuse(_DENIED, build(bench, r_key=_find_unknown_key(bench, range(8))))

    @_rule(f"access.{name}_rights", f"A region without {access.name} refuses the {operation} request.")
    def _(bench: Bench) -> None:
        region = _find_region(bench, lambda each: access not in each.access, f"lacks {access.name}")
        bench.refuse(_DENIED, build(bench, va=region.va, r_key=region.r_key))

    @_rule(f"access.{name}_end", f"The {operation} request may not reach past the region's end.")
    def _(bench: Bench) -> None:
        size = len(bench.region.data)
        bench.refuse(_DENIED, build(bench, offset=size // 8 * 8 if operation == "atomic" else size - 7))


_add_access_rules("WRITE", lambda bench, **where: bench.write(**where)[0], Access.REMOTE_WRITE)
_add_access_rules("READ", lambda bench, **where: bench.read(**where)[0], Access.REMOTE_READ)
_add_access_rules("atomic", lambda bench, **where: bench.fetch_add(**where)[0], Access.REMOTE_ATOMIC)


@_rule("access.start", "A WRITE may not start before the region.")
def _(bench: Bench) -> None:
    bench.refuse(_DENIED, *bench.write(8, -1))


@_rule("access.high_address", "All 64 bits of the address count.")
def _(bench: Bench) -> None:
    bench.refuse(_DENIED, *bench.write(va=bench.region.va ^ 1 << 40))


@_rule("access.address_overflow", "A range that wraps past the highest address is outside the region.")
def _(bench: Bench) -> None:
    bench.refuse(_DENIED, *bench.write(16, va=(1 << 64) - 8))


@_rule("error.stops", "After a fatal NAK, the responder executes nothing and flushes its receives.")
def _(bench: Bench) -> None:
    if bench.device.post_recv:
        bench.post_recv()
    (write,) = bench.write()
    bench.refuse(_DENIED, write.replace({"reth.r_key": _find_unknown_key(bench, range(8, 32))}))
    bench.play(write, *bench.write())


# Every bit of a field, for comparisons and counters that are too narrow


def _add_bit_rules(operation: str, build: Callable[..., Request]) -> None:
    name = operation.lower()

    @_rule(f"bits.{name}_key", f"All 32 bits of the {operation} request's R_Key count.")
    def _(bench: Bench) -> None:
        for bit in bench.each_bit(32):
            bench.play(*build(bench, r_key=bench.region.r_key ^ bit))

    @_rule(f"bits.{name}_address", f"All 64 bits of the {operation} request's address count.")
    def _(bench: Bench) -> None:
        for bit in bench.each_bit(64):
            if bench.region._contains(va := bench.region.va ^ bit, 8):
                bench.play(*bench.write())  # so that the address without the bit holds other bytes
            bench.play(*build(bench, va=va))


_add_bit_rules("WRITE", Bench.write)
_add_bit_rules("READ", Bench.read)
_add_bit_rules("atomic", Bench.fetch_add)


def _lengthen(packet: Packet, more: int) -> Packet:
    return packet.replace({"reth.dma_length": packet.reth.dma_length + more})


@_rule("bits.write_length", "All 32 bits of a WRITE's length count in the range check.")
def _(bench: Bench) -> None:
    length = bench.mtu + 8
    for bit in bench.each_bit(32):
        bench.play(_lengthen(bench.write(length, len(bench.region.data) - length)[0], bit))


@_rule("bits.read_length", "All 32 bits of a READ's length count in the range check.")
def _(bench: Bench) -> None:
    for bit in bench.each_bit(32):
        bench.play(_lengthen(bench.read(8, len(bench.region.data) - 8)[0], bit))


def _add_duplicate_read_rule(name: str, what: str, width: int, change: Callable[[Packet, int], Packet]) -> None:
    @_rule(f"bits.duplicate_read_{name}", f"A duplicate READ gets no data if any bit of its {what} forbids it.")
    def _(bench: Bench) -> None:
        for bit in bench.each_bit(width):
            (read,) = bench.read(8, len(bench.region.data) - 8)
            bench.play(read)
            reth = (duplicate := change(read, bit)).reth
            if not any(each.r_key == reth.r_key and each._contains(reth.va, reth.dma_length) for each in bench.regions):
                bench.refuse_or_drop(duplicate)


def _flip(name: str, packet: Packet, bit: int) -> Packet:
    return packet.replace({name: packet[name] ^ bit})


_add_duplicate_read_rule("key", "R_Key", 32, partial(_flip, "reth.r_key"))
_add_duplicate_read_rule("address", "address", 64, partial(_flip, "reth.va"))
_add_duplicate_read_rule("length", "length", 32, _lengthen)


@_rule("bits.compare", "A compare-and-swap does not swap if any one bit differs.")
def _(bench: Bench) -> None:
    bench.store(value := 0x01020304_05060708)
    for bit in bench.each_bit(64):
        bench.play(*bench.connection.compare_swap(value ^ bit, 0, **bench.locate()))


@_rule("bits.psn", "A PSN that is ahead or behind by any power of two is not the expected one.")
def _(bench: Bench) -> None:
    # Before the first request, a duplicate has nothing to acknowledge.
    bench.play(*bench.write())
    for bit in bench.each_bit(24):
        (write,) = bench.write()
        bench.play(_shift(write, -bit), _shift(write, bit), write)


@_rule("bits.qp", "All 24 bits of the destination QP count.")
def _(bench: Bench) -> None:
    (write,) = bench.write()
    for bit in bench.each_bit(24):
        bench.play(_flip("bth.dest_qp", write, bit))
    bench.play(write)


@_rule("bits.p_key", "The low 15 bits of the P_Key must match, and one end must be a full member.")
def _(bench: Bench) -> None:
    (write,) = bench.write()
    for bit in bench.each_bit(16):
        bench.play(_flip("bth.p_key", write, bit))
    bench.play(write)


@_rule("bits.msn", "The MSN carries into each of its low `msn_bits` bits.")
def _(bench: Bench) -> None:
    for _ in range(0, 1 << bench.device.msn_bits - 1, _MESSAGES_PER_ACK):
        bench.play(*[bench.write(ack_req=False)[0] for _ in range(_MESSAGES_PER_ACK - 1)], *bench.write())
