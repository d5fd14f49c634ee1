"""Applies the rules to a packet.

A rule may look at a packet's stack, its lengths, the verdicts on the checksums that carry its BTH, and the
fields that it says it reads. Packets that agree in all those have the same problems, so each kind of
packet is judged once.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache

from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.places import bytes_at, offsets_of
from ibwire.codec.rules import RULES, Problem
from ibwire.codec.seals import ChecksumSeal
from ibwire.codec.stack import Stack
from ibwire.registry.catalogue import on_change

_known: dict[Hashable, tuple[Problem, ...]] = {}
on_change(_known.clear)
_MAX_KNOWN = 20_000


def problems(packet: DecodedPacket) -> tuple[Problem, ...]:
    data, stack = bytes(packet), packet._stack
    key = (stack, packet._blocked, len(data), packet.wire_length, _signer(stack)(data))
    if (found := _known.get(key)) is None:
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        rules = (rule for rule in RULES if rule.applies(stack))
        # Each once, though several headers may have it: a finding counts frames.
        found = _known[key] = tuple(dict.fromkeys(problem for rule in rules for problem in rule.judge(packet)))
    return found


def judged_offsets(stack: Stack) -> list[int]:
    names = {name for rule in RULES if rule.applies(stack) for name in rule.reads}
    fields = ((placed, member) for placed in stack.placed for member in placed.spec.fields.values())
    places = offsets_of(placed.bits(member) for placed, member in fields if member.name in names)
    return sorted({*places, *stack.length_offsets})


def judged_checksums(stack: Stack) -> list[ChecksumSeal]:
    return [stack.checksums[placed.spec.name] for placed in stack.carriers if placed.spec.name in stack.checksums]


@lru_cache(maxsize=4096)
def _signer(stack: Stack) -> Callable[[bytes], Hashable]:
    key, seals = bytes_at(judged_offsets(stack)), judged_checksums(stack)
    return lambda data: (key(data), *[seal.verdict(data).status for seal in seals])
