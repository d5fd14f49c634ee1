"""The list of rules, and what the rules of several topics need."""

from collections.abc import Callable
from unittest import SkipTest

from ibwire.codec.packet import Packet
from ibwire.conformance.bench import Bench
from ibwire.conformance.runner import Rule
from ibwire.craft.verbs import MemoryRegion
from ibwire.transport.psn_and_opcodes import PSN_MODULUS

RULES: list[Rule] = []

_Play = Callable[[Bench], None]
IMMEDIATE = 0x1BADCAFE


def rule(name: str, description: str, *, psn: int = 0x12FFFE) -> Callable[[_Play], None]:
    """Register a rule. The usual first PSN soon carries out of its low 16 bits."""
    return lambda play: RULES.append(Rule(name, description, play, psn))


def list_lengths(mtu: int) -> list[int]:
    """Return lengths with each pad count, and on each side of a packet's end. The longest is first."""
    return [3 * mtu + 2, 2 * mtu, mtu + 1, mtu, mtu - 1, 4, 3, 2, 1]


def shift_psn(packet: Packet, psns: int) -> Packet:
    return packet.replace({"bth.psn": (packet.bth.psn + psns) % PSN_MODULUS})


def find_region(bench: Bench, test: Callable[[MemoryRegion], bool], what: str) -> MemoryRegion:
    for region in bench.regions[1:]:
        if test(region):
            return region
    raise SkipTest(f"the device has no further region that {what}")


def find_unknown_key(bench: Bench, bits: range) -> int:
    """Return a key that no region has, and that differs from the first region's in one of these bits."""
    known = {region.r_key for region in bench.regions}
    return next(key for bit in bits if (key := bench.region.r_key ^ 1 << bit) not in known)
