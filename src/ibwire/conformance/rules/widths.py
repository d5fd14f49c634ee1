"""Rules that try every bit of a field, to find comparisons and counters that are too narrow."""

from collections.abc import Callable
from functools import partial

from ibwire.codec.packet import Packet
from ibwire.conformance.bench import Bench
from ibwire.conformance.rules.common import rule, shift_psn
from ibwire.craft.connection import Request

_MESSAGES_PER_ACK = 16


def _add_bit_rules(operation: str, build: Callable[..., Request]) -> None:
    name = operation.lower()

    @rule(f"bits.{name}_key", f"All 32 bits of the {operation} request's R_Key count.")
    def _(bench: Bench) -> None:
        for bit in bench.each_bit(32):
            bench.play(*build(bench, r_key=bench.region.r_key ^ bit))

    @rule(f"bits.{name}_address", f"All 64 bits of the {operation} request's address count.")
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


@rule("bits.write_length", "All 32 bits of a WRITE's length count in the range check.")
def _(bench: Bench) -> None:
    length = bench.mtu + 8
    for bit in bench.each_bit(32):
        bench.play(_lengthen(bench.write(length, len(bench.region.data) - length)[0], bit))


@rule("bits.read_length", "All 32 bits of a READ's length count in the range check.")
def _(bench: Bench) -> None:
    for bit in bench.each_bit(32):
        bench.play(_lengthen(bench.read(8, len(bench.region.data) - 8)[0], bit))


def _add_duplicate_read_rule(name: str, what: str, width: int, change: Callable[[Packet, int], Packet]) -> None:
    @rule(f"bits.duplicate_read_{name}", f"A duplicate READ gets no data if any bit of its {what} forbids it.")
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


@rule("bits.compare", "A compare-and-swap does not swap if any one bit differs.")
def _(bench: Bench) -> None:
    bench.store(value := 0x01020304_05060708)
    for bit in bench.each_bit(64):
        bench.play(*bench.connection.compare_swap(value ^ bit, 0, **bench.locate()))


@rule("bits.psn", "A PSN that is ahead or behind by any power of two is not the expected one.")
def _(bench: Bench) -> None:
    # Before the first request, a duplicate has nothing to acknowledge.
    bench.play(*bench.write())
    for bit in bench.each_bit(24):
        (write,) = bench.write()
        bench.play(shift_psn(write, -bit), shift_psn(write, bit), write)


@rule("bits.qp", "All 24 bits of the destination QP count.")
def _(bench: Bench) -> None:
    (write,) = bench.write()
    for bit in bench.each_bit(24):
        bench.play(_flip("bth.dest_qp", write, bit))
    bench.play(write)


@rule("bits.p_key", "The low 15 bits of the P_Key must match, and one end must be a full member.")
def _(bench: Bench) -> None:
    (write,) = bench.write()
    for bit in bench.each_bit(16):
        bench.play(_flip("bth.p_key", write, bit))
    bench.play(write)


@rule("bits.msn", "The MSN carries into each of its low `msn_bits` bits.")
def _(bench: Bench) -> None:
    for _ in range(0, 1 << bench.device.msn_bits - 1, _MESSAGES_PER_ACK):
        bench.play(*[bench.write(ack_req=False)[0] for _ in range(_MESSAGES_PER_ACK - 1)], *bench.write())
