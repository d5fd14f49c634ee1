"""Why an ICRC is wrong, where that can be worked out.

A CRC is linear. The XOR of the found and the expected value, the *syndrome*, depends only on what changed
and on how far it lies from the end. Running the CRC backwards over that distance gives the change itself.
"""

import zlib
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import combinations
from typing import Any, NamedTuple

from ibwire.codec.crcs import Verdict
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.places import Bits
from ibwire.codec.stack import Stack
from ibwire.headers.crcs import ICRC

# What a NAT, a load balancer, a mirror or a kernel's socket layer may set after the ICRC was computed.
# Each has at most 16 bits, so a random syndrome points at one in fewer than 1 case in 20,000.
_REWRITABLE = ("udp.src_port", "ipv4.id", "udp.dst_port", "ipv4.dont_fragment")

_POLYNOMIAL = int(f"{ICRC.polynomial:032b}"[::-1], 2)
_ONE = 0x80000000  # the polynomial 1, since this CRC keeps its bits reflected
_ALL_ONES = 0xFFFFFFFF
_LONGEST_PACKET = 8192


class Rewrite(NamedTuple):
    """The ICRC would be good if this field had its original value."""

    field: str
    present: int
    original: int

    def __str__(self) -> str:
        return f"It would be good if {self.field} were {self.original}, not {self.present}."


class Mistake(NamedTuple):
    kind: str
    text: str

    def __str__(self) -> str:
        return self.text


def diagnose(packet: DecodedPacket) -> Rewrite | Mistake | None:
    """For a packet whose ICRC is bad."""
    return find_rewrite(packet) or find_mistake(packet)


def _parts(packet: DecodedPacket) -> tuple[bytes, int, int, int]:
    found, expected = packet.icrc
    return bytes(packet), packet._measured().parts[ICRC.name].start, found, expected


@lru_cache(maxsize=1024)
def rewritable(stack: Stack) -> dict[str, Bits]:
    places = {member.name: placed.bits(member) for placed in stack.carriers for member in placed.spec.fixed}
    return {name: places[name] for name in _REWRITABLE if name in places}


def find_rewrite(packet: DecodedPacket) -> Rewrite | None:
    data, at, found, expected = _parts(packet)
    if change := changed_field(packet._stack, at, found ^ expected):
        name, flipped = change
        present = rewritable(packet._stack)[name].read(data)
        return Rewrite(name, present, present ^ flipped)
    return None


@lru_cache(maxsize=4096)
def changed_field(stack: Stack, at: int, syndrome: int) -> tuple[str, int] | None:
    """The one field whose change gives this syndrome in an ICRC at `at`, and the bits that changed."""
    for name, bits in rewritable(stack).items():
        change, size = times(syndrome, backwards(8 * (at - bits.start))), bits.stop - bits.start
        if not change >> 8 * size:
            flipped = int.from_bytes(change.to_bytes(size, "little"))
            if not flipped & ~(bits.mask << bits.shift):
                return name, flipped >> bits.shift
    return None


def find_mistake(packet: DecodedPacket) -> Mistake | None:
    data, at, found, expected = _parts(packet)
    if found in (0, _ALL_ONES):
        return Mistake("constant", f"It is {'all ones' if found else 'zero'}: the sender computed none.")
    if packet.link == "ethernet" and found == zlib.crc32(data[:at]):
        return Mistake("fcs", "It is the frame's Ethernet FCS: the sender left the ICRC out.")
    distance = _bit_errors().get(found ^ expected)
    if distance is not None and (offset := at + ICRC.size - 1 - distance // 8) >= (
        packet._stack.crcs[ICRC.name].start or 0
    ):
        where = "the ICRC itself" if offset >= at else f"byte {offset}"
        return Mistake("bit", f"One flipped bit, in {where}, would explain it: damage on a link or in a device.")
    swapped = swap(Verdict(found, expected), ICRC.size)
    endings = {
        found: "",
        swapped: "its bytes are in the wrong order (the least significant goes first)",
        found ^ _ALL_ONES: "the final inversion was left out",
        swapped ^ _ALL_ONES: "the final inversion was left out, and its bytes are in the wrong order",
    }
    for value, how in _miscomputations(packet, data, at, expected):
        if value in endings:
            text = "; ".join(filter(None, (how, endings[value])))
            return Mistake(text, f"The sender computed it wrongly: {text}.")
    return None


def is_local_damage(packet: DecodedPacket, syndrome: int) -> bool:
    """Whether a bad ICRC's syndrome speaks only of one bit or one small field, and so says nothing of the rest."""
    at = packet._measured().parts[ICRC.name].start
    return bool(changed_field(packet._stack, at, syndrome)) or syndrome in _bit_errors()


def swap(verdict: Verdict, size: int) -> int:
    """The value found, with its bytes in the other order."""
    return int.from_bytes((verdict.value or 0).to_bytes(size, "little"))


def _miscomputations(packet: DecodedPacket, data: bytes, at: int, expected: int) -> Iterator[tuple[int, str]]:
    """What an implementation would get for each likely mistake in the CRC's input, the simplest first."""
    seal = packet._stack.crcs[ICRC.name]
    start, first = seal.start or 0, next(p.spec.name for p in packet._stack.placed if p.start == seal.start)
    head, rest, prefix = int.from_bytes(data[start : seal.stop]), data[seal.stop : at], ICRC.starts[first]

    def crc(head: int = head | seal.mask, prefix: bytes = prefix, rest: bytes = rest) -> int:
        return zlib.crc32(prefix + head.to_bytes(seal.stop - start) + rest)

    yield expected, ""
    yield crc(head), "no field was masked"
    yield crc(head & ~seal.mask), "the variant fields were masked with zeros, not ones"
    yield crc(rest=rest[: len(rest) - len(packet.pad)]), "the pad was left out"
    if prefix:
        starts = {
            "": prefix,
            "the eight 0xFF bytes that stand for the LRH were left out": b"",
            "the eight bytes that stand for the LRH were zeros, not ones": bytes(len(prefix)),
        }
    else:
        starts = {"": prefix}
        lrh_bits = 8 * (packet._stack.placed[0].stop - start)
        whole_lrh = (1 << lrh_bits) - 1 << 8 * (seal.stop - start) - lrh_bits
        yield (crc(head | seal.mask | whole_lrh), "the whole LRH was masked, where without a GRH only its VL is")
    # By linearity, leaving several fields unmasked has the sum of their effects.
    effects = {member.name: crc(head | seal.mask & ~mask) ^ expected for member, mask in seal.variants.items()}
    effects = {name: effect for name, effect in effects.items() if effect}
    for how, opening in starts.items():
        base = crc(prefix=opening)
        for count in range(len(effects) + 1):
            for names in combinations(effects, count):
                value = base
                for name in names:
                    value ^= effects[name]
                yield value, "; ".join(filter(None, (how, f"{', '.join(names)} not masked" if names else "")))


# These two have no branches, so that they work on arrays too.


def _forwards(value: Any) -> Any:
    """Times x."""
    return value >> 1 ^ _POLYNOMIAL * (value & 1)


def times(a: Any, b: Any) -> Any:
    product = 0
    for bit in reversed(range(32)):
        product, b = product ^ b * (a >> bit & 1), _forwards(b)
    return product


@lru_cache(maxsize=4096)
def backwards(bits: int) -> Any:
    """x to the power of -bits."""
    if bits < 2:
        return (_POLYNOMIAL << 1 & _ALL_ONES | 1) if bits else _ONE
    half = backwards(bits // 2)
    return times(times(half, half), backwards(bits % 2))


@cache
def _bit_errors() -> dict[int, int]:
    """The syndrome of each single flipped bit, and how many bits before the end of the ICRC it lies."""
    syndromes, value = {}, _ONE
    for distance in range(8 * _LONGEST_PACKET):
        syndromes[value], value = distance, _forwards(value)
    return syndromes
