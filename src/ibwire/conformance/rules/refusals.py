"""Rules for the packets that a responder drops, and for the requests that get a fatal NAK."""

from collections.abc import Callable

from ibwire.codec.packet import Packet
from ibwire.conformance.bench import Bench
from ibwire.conformance.rules.common import find_region, find_unknown_key, rule, shift_psn
from ibwire.craft.verbs import Access
from ibwire.headers import NakCode, Opcode

_INVALID, _DENIED = NakCode.INVALID_REQUEST, NakCode.REMOTE_ACCESS_ERROR
_RESERVED_OPCODE = 0x1F


# Packets that are dropped


def _add_drop_rule(name: str, what: str, damage: Callable[[Packet], Packet]) -> None:
    @rule(f"drop.{name}", f"A packet {what} is dropped without a response, and changes nothing.")
    def _(bench: Bench) -> None:
        (write,) = bench.write(16)
        bench.play(damage(write), damage(shift_psn(write, 1)))
        bench.connection.psn = write.bth.psn
        bench.play(*bench.write(8))


_add_drop_rule("icrc", "with a bad ICRC", lambda packet: packet.replace(icrc=packet.icrc.value ^ 1 << 31))
_add_drop_rule("qp", "for another QP", lambda packet: packet.replace({"bth.dest_qp": packet.bth.dest_qp ^ 1 << 23}))
_add_drop_rule("p_key", "of another partition", lambda packet: packet.replace({"bth.p_key": packet.bth.p_key ^ 0x10}))
_add_drop_rule("version", "of another transport version", lambda packet: packet.replace({"bth.version": 1}))
_add_drop_rule("service", "of UC", lambda packet: packet.replace({"bth.opcode": Opcode.UC_RDMA_WRITE_ONLY}))


@rule("drop.response", "An ACK of a request that the device never sent is dropped.")
def _(bench: Bench) -> None:
    ghost = bench.connection.reverse.send().ack().replace({"bth.psn": bench.connection.psn})
    bench.play(ghost, *bench.write())


@rule("icrc.variant_fields", "The fields that a switch may change are not covered by the ICRC.")
def _(bench: Bench) -> None:
    (write,) = bench.write()
    changes = {"ipv4.ttl": 7, "ipv4.dscp": 26, "ipv4.ecn": 2, "ipv6.hop_limit": 7, "grh.hop_limit": 7, "bth.fecn": 1}
    bench.play(write.replace({name: value for name, value in changes.items() if name in write}))


# Invalid requests


@rule("invalid.no_first", "A Middle packet without a First is an invalid request.")
def _(bench: Bench) -> None:
    bench.refuse(_INVALID, *bench.write(), shift_psn(bench.write(3 * bench.mtu)[1], -1))


@rule("invalid.no_last", "A new message before the Last packet of another is an invalid request.")
def _(bench: Bench) -> None:
    bench.refuse(_INVALID, bench.write(2 * bench.mtu)[0], shift_psn(bench.write()[0], -1))


@rule("invalid.mixed_message", "A WRITE that ends with a SEND's packet is an invalid request.")
def _(bench: Bench) -> None:
    bench.post_recv()
    first, last = bench.write(2 * bench.mtu)
    bench.refuse(_INVALID, first, last.replace({"bth.opcode": Opcode.RC_SEND_LAST}))


@rule("invalid.short_first", "A First packet of less than the MTU is an invalid request.")
def _(bench: Bench) -> None:
    bench.post_recv()
    bench.refuse(_INVALID, bench.send(2 * bench.mtu)[0].replace(payload=bench.make_data(bench.mtu - 4)))


@rule("invalid.short_middle", "A Middle packet of less than the MTU is an invalid request.")
def _(bench: Bench) -> None:
    first, middle, _ = bench.write(3 * bench.mtu)
    bench.refuse(_INVALID, first, middle.replace(payload=bench.make_data(bench.mtu - 4)))


@rule("invalid.over_mtu", "A packet of more than the MTU is an invalid request.")
def _(bench: Bench) -> None:
    bench.post_recv()
    bench.refuse(_INVALID, bench.send()[0].replace(payload=bench.make_data(bench.mtu + 4)))


@rule("invalid.write_too_long", "A WRITE with more bytes than its RETH declares is an invalid request.")
def _(bench: Bench) -> None:
    first, last = bench.write(bench.mtu + 16)
    bench.refuse(_INVALID, first.replace({"reth.dma_length": bench.mtu + 8}), last)


@rule("invalid.write_too_short", "A WRITE with fewer bytes than its RETH declares is an invalid request.")
def _(bench: Bench) -> None:
    bench.refuse(_INVALID, bench.write(8)[0].replace({"reth.dma_length": 16}))


@rule("invalid.send_too_long", "A SEND that is longer than its receive is an invalid request.")
def _(bench: Bench) -> None:
    bench.post_recv(bench.mtu + 8)
    bench.refuse(_INVALID, *bench.send(bench.mtu + 9))


@rule("invalid.misaligned_atomic", "An atomic whose address is not a multiple of 8 is an invalid request.")
def _(bench: Bench) -> None:
    bench.refuse(_INVALID, *bench.fetch_add(offset=4))


@rule("invalid.opcode", "A reserved RC opcode is an invalid request.")
def _(bench: Bench) -> None:
    bench.refuse(_INVALID, bench.send()[0].replace({"bth.opcode": _RESERVED_OPCODE}))


# Access to memory


def _add_access_rules(operation: str, build: Callable[..., Packet], access: Access) -> None:
    name = operation.lower()

    @rule(f"access.{name}_key", f"An unknown R_Key in the {operation} request is a remote access error.")
    def _(bench: Bench) -> None:
        bench.refuse(_DENIED, build(bench, r_key=find_unknown_key(bench, range(8))))

    @rule(f"access.{name}_rights", f"A region without {access.name} refuses the {operation} request.")
    def _(bench: Bench) -> None:
        region = find_region(bench, lambda each: access not in each.access, f"lacks {access.name}")
        bench.refuse(_DENIED, build(bench, va=region.va, r_key=region.r_key))

    @rule(f"access.{name}_end", f"The {operation} request may not reach past the region's end.")
    def _(bench: Bench) -> None:
        size = len(bench.region.data)
        bench.refuse(_DENIED, build(bench, offset=size // 8 * 8 if operation == "atomic" else size - 7))


_add_access_rules("WRITE", lambda bench, **where: bench.write(**where)[0], Access.REMOTE_WRITE)
_add_access_rules("READ", lambda bench, **where: bench.read(**where)[0], Access.REMOTE_READ)
_add_access_rules("atomic", lambda bench, **where: bench.fetch_add(**where)[0], Access.REMOTE_ATOMIC)


@rule("access.start", "A WRITE may not start before the region.")
def _(bench: Bench) -> None:
    bench.refuse(_DENIED, *bench.write(8, -1))


@rule("access.high_address", "All 64 bits of the address count.")
def _(bench: Bench) -> None:
    bench.refuse(_DENIED, *bench.write(va=bench.region.va ^ 1 << 40))


@rule("access.address_overflow", "A range that wraps past the highest address is outside the region.")
def _(bench: Bench) -> None:
    bench.refuse(_DENIED, *bench.write(16, va=(1 << 64) - 8))


@rule("error.stops", "After a fatal NAK, the responder executes nothing and flushes its receives.")
def _(bench: Bench) -> None:
    if bench.device.post_recv:
        bench.post_recv()
    (write,) = bench.write()
    bench.refuse(_DENIED, write.replace({"reth.r_key": find_unknown_key(bench, range(8, 32))}))
    bench.play(write, *bench.write())
