"""Works out why an ICRC is wrong, where that is possible.

A CRC is linear. The XOR of the found and the expected value, the *syndrome*, depends only on what changed
and on how far it lies from the end. Running the CRC backwards over that distance gives the change itself.
"""

import zlib
from functools import cache, lru_cache
from typing import Any, NamedTuple

from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.spec import BitRange
from ibwire.codec.stack import Stack
from ibwire.headers.crcs import ICRC
from ibwire.headers.icrc_mistakes import Mistake, find_mistake, locate_icrc
from ibwire.headers.rules import Problem

# What a NAT, a load balancer, a mirror or a kernel's socket layer may set after the ICRC was computed.
# Each has at most 16 bits, so a random syndrome points at one in fewer than 1 case in 20,000.
_REWRITABLE = ("udp.src_port", "ipv4.id", "udp.dst_port", "ipv4.dont_fragment")

_POLYNOMIAL = int(f"{ICRC.polynomial:032b}"[::-1], 2)
_ONE = 0x80000000  # the polynomial 1, since this CRC keeps its bits reflected
_ALL_ONES = 0xFFFFFFFF
_MAX_PACKET_SIZE = 8192


class Rewrite(NamedTuple):
    """A field that changed after the ICRC was computed: with its original value, the ICRC would be good."""

    field: str
    present: int
    original: int


class Cause(NamedTuple):
    """Why an ICRC is wrong, other than a rewritten field: a variant of the finding icrc.bad, and its facts."""

    variant: str
    # Of "flipped_bit": the byte's offset in the frame, or None if it is in the ICRC.
    offset: int | None = None
    # Of "miscomputed".
    mistake: Mistake = Mistake()

    def make_problem(self, packet: DecodedPacket) -> Problem:
        found, expected = packet.icrc
        facts = {"found": found, "expected": expected, "offset": self.offset, **self.mistake._asdict()}
        # The widths that fit vary with a packet's length, so they do not divide a finding.
        return Problem("icrc.bad", self.variant, split_by=(self.mistake.errors, self.mistake.unmasked), **facts)


def diagnose(packet: DecodedPacket) -> str | None:
    """Return a sentence that says why a packet's ICRC is bad, or None if no cause is found."""
    if rewrite := _find_rewrite(packet):
        return Problem("icrc.bad", "changed_field", **rewrite._asdict()).message
    return cause.make_problem(packet).message if (cause := find_cause(packet)) else None


@lru_cache(maxsize=1024)
def locate_rewritable_fields(stack: Stack) -> dict[str, BitRange]:
    """Return the position of each field that may be rewritten on the way, in a packet with these headers."""
    places = {member.name: placed.bits(member) for placed in stack.transport_headers for member in placed.spec.fixed}
    return {name: places[name] for name in _REWRITABLE if name in places}


def _find_rewrite(packet: DecodedPacket) -> Rewrite | None:
    found, expected = packet.icrc
    if change := _find_changed_field(packet._stack, locate_icrc(packet), found ^ expected):
        name, flipped = change
        present = locate_rewritable_fields(packet._stack)[name].read(bytes(packet))
        return Rewrite(name, present, present ^ flipped)
    return None


@lru_cache(maxsize=4096)
def _find_changed_field(stack: Stack, icrc_offset: int, syndrome: int) -> tuple[str, int] | None:
    """Return the name of the one field whose change gives this syndrome, and the bits of it that flipped."""
    for name, bits in locate_rewritable_fields(stack).items():
        change = multiply_polynomials(syndrome, compute_inverse_shift(8 * (icrc_offset - bits.start)))
        size = bits.stop - bits.start
        if not change >> 8 * size:
            flipped = int.from_bytes(change.to_bytes(size, "little"))
            if not flipped & ~(bits.mask << bits.shift):
                return name, flipped >> bits.shift
    return None


def find_cause(packet: DecodedPacket) -> Cause | None:
    """Return what explains a bad ICRC: a constant, the FCS in its place, one flipped bit or a wrong computation."""
    data, icrc_offset, (found, expected) = bytes(packet), locate_icrc(packet), packet.icrc
    if found in (0, _ALL_ONES):
        return Cause("constant")
    if packet.link == "ethernet" and found == zlib.crc32(data[:icrc_offset]):
        return Cause("fcs")
    if (distance := _list_bit_syndromes().get(found ^ expected)) is not None:
        offset = icrc_offset + ICRC.size - 1 - distance // 8
        if offset >= (packet._stack.crcs[ICRC.name].start or 0):
            return Cause("flipped_bit", offset if offset < icrc_offset else None)
    return Cause("miscomputed", None, mistake) if (mistake := find_mistake(packet)) else None


def is_local_damage(packet: DecodedPacket, syndrome: int) -> bool:
    """Return whether one bit or one small field explains an ICRC's syndrome, so that it reveals nothing of the rest."""
    return bool(_find_changed_field(packet._stack, locate_icrc(packet), syndrome)) or syndrome in _list_bit_syndromes()


# The next two have no branches, so that they work on NumPy arrays too.


def _multiply_by_x(value: Any) -> Any:
    return value >> 1 ^ _POLYNOMIAL * (value & 1)


def multiply_polynomials(a: Any, b: Any) -> Any:
    """Return the product of two 32-bit polynomials over GF(2), modulo the ICRC's polynomial."""
    product = 0
    for bit in reversed(range(32)):
        product, b = product ^ b * (a >> bit & 1), _multiply_by_x(b)
    return product


@lru_cache(maxsize=4096)
def compute_inverse_shift(bits: int) -> Any:
    """Return x to the power of -bits: the polynomial that runs the CRC backwards over that many bits."""
    if bits < 2:
        return (_POLYNOMIAL << 1 & _ALL_ONES | 1) if bits else _ONE
    half = compute_inverse_shift(bits // 2)
    return multiply_polynomials(multiply_polynomials(half, half), compute_inverse_shift(bits % 2))


@cache
def _list_bit_syndromes() -> dict[int, int]:
    """Return the syndrome of each single flipped bit, with how many bits before the end of the ICRC that bit lies."""
    syndromes, value = {}, _ONE
    for distance in range(8 * _MAX_PACKET_SIZE):
        syndromes[value], value = distance, _multiply_by_x(value)
    return syndromes
