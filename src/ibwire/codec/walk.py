"""The walk through the parse graph.

Which header comes next depends on a few bytes. A `Step` works its successor out from the registry the
first time that it meets a value of those bytes, and looks it up from then on. The steps form a tree that
grows with the traffic, so a packet of a familiar kind costs one dictionary lookup for each header.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

from ibwire.codec.extents import Blocked, measure
from ibwire.codec.graph import entry_edges
from ibwire.codec.packet import Header
from ibwire.codec.places import Bits, Placed, bytes_at, offsets_of
from ibwire.codec.registry import derived
from ibwire.codec.spec import Clue, Edge, Spec
from ibwire.codec.stack import Stack, stack_of

MAX_HEADERS = 48
# Past this, the tree is dropped and grown again, so that hostile traffic cannot fill the memory.
_MAX_LEARNED = 30_000

# Edges that hold for one reading only, such as RoCE on another UDP port; each with the header that it leaves.
Extras = tuple[tuple[Spec, Edge], ...]
Decide = Callable[[bytes, int], "Step"]


class Step:
    """A point of the walk, reached if the frame has `reach` bytes."""

    __slots__ = ("awaited", "before", "bound", "decide", "deciding", "key", "reach", "reserve", "stack", "successors")
    learned: ClassVar[int] = 0

    def __init__(
        self,
        stack: Stack,
        decide: Decide | None = None,
        deciding: Iterable[Bits] | None = (),
        awaited: Blocked | None = None,
    ) -> None:
        """`decide` is None at the end of the walk. `deciding` is None if any byte may matter to it."""
        self.stack, self.decide = stack, decide
        # What to report if the frame is too short for this step.
        self.before, self.awaited = stack, awaited
        self.reach = awaited.reach if awaited else stack.size
        self.deciding = None if deciding is None else offsets_of(deciding)
        self.key = bytes_at(self.deciding or ()) if decide else None
        self.successors: dict[Hashable, Step] = {}
        # What the header that this step places does to the room for those after it.
        self.bound: tuple[int, int, int, int, int] | None = None
        self.reserve = 0

    def learn(self, data: bytes, wire_length: int) -> Step:
        assert self.decide
        assert self.key
        successor = self.decide(data, wire_length)
        if self.deciding is not None:
            self.successors[self.key(data)] = successor
            Step.learned += 1
            if Step.learned > _MAX_LEARNED:
                Step.learned = 0
                for grown in (first_step, _ended, _follow, _place, _placed):
                    grown.cache_clear()
        return successor


def walk(step: Step, data: bytes, wire_length: int) -> tuple[Stack, Blocked | None]:
    """The headers that fit, and the next one if it does not."""
    end, limit = wire_length, len(data)
    while step.reach <= limit:
        key = step.key
        if key is None:
            return step.stack, None
        if step.bound:
            high, low, mask, unit, base = step.bound
            end = ((data[high] << 8 | data[low]) & mask) * unit + base
            if end < limit:
                limit = end
        elif step.reserve and end - step.reserve < limit:
            limit = end - step.reserve
        try:
            step = step.successors[key(data)]
        except KeyError:
            step = step.learn(data, wire_length)
    return step.before, step.awaited


@derived
@cache
def first_step(link: str | type[Header], extras: Extras = ()) -> Step:
    return _follow(_Position(stack_of(()), extras), tuple(entry_edges(link)))


@dataclass(frozen=True)
class _Position:
    stack: Stack
    extras: Extras


@derived
@cache
def _ended(stack: Stack) -> Step:
    step = Step(stack)
    # It places nothing, so it is reached whatever a length field says.
    step.reach = -sys.maxsize
    return step


def _refused(stack: Stack, spec: Spec, reason: str) -> Step:
    return Step(stack, awaited=Blocked(spec, sys.maxsize, reason))


@derived
@cache
def _follow(at: _Position, edges: tuple[Edge, ...], settled: int = 0) -> Step:
    """Take the first of these edges that the bytes allow. Its first `settled` clues and peeks are known to hold."""
    if not edges:
        return _ended(at.stack)
    edge, stack = edges[0], at.stack

    def go_on(holds: int) -> Step:
        return _follow(at, edges, settled + 1) if holds else _follow(at, edges[1:])

    if clues := edge.clues[settled:]:
        return _asking(stack, clues[0], go_on)
    if peeks := list(edge.peek.items())[settled - len(edge.clues) :]:
        (name, allowed), ahead = peeks[0], Placed(edge.chain[0], stack.size)
        bits = ahead.bits(ahead.spec.fields[name])
        return Step(stack, lambda data, _: go_on(bits.read(data) in allowed), [bits], Blocked(ahead.spec, bits.stop))
    if edge.times:
        return _asking(stack, edge.times, lambda count: _place(at, edge.chain * min(count, MAX_HEADERS)))
    return _place(at, edge.chain)


def _asking(stack: Stack, clue: Clue, then: Callable[[int], Step]) -> Step:
    fields = [stack.bits(name) for name in clue.fields]

    def decide(data: bytes, wire_length: int) -> Step:
        end = measure(stack, data, wire_length).payload_end if clue.measures else len(data)
        return then(clue.ask(data, stack.size, end, *(bits.read(data) for bits in fields)))

    # With no length field, where the payload ends is not in the bytes.
    if clue.ahead is None or (clue.measures and not stack.bounds):
        step = Step(stack, decide, deciding=None)
    else:
        offsets = [stack.size + offset for offset in clue.ahead] + stack.length_offsets * clue.measures
        step = Step(stack, decide, [*fields, *(Bits(offset, offset + 1, 0, 0xFF) for offset in offsets)])
    step.reach += max(clue.ahead or (), default=-1) + 1
    return step


def _may_follow(stack: Stack, edge: Edge) -> bool:
    """A packet has each CRC once, so RoCE inside IPoIB stays payload."""
    present = {spec.name for spec in stack.innermost}
    brings_another = any(spec.crc and spec.crc.name in stack.crcs for spec in edge.chain)
    return not brings_another and all(member.group in present for member in edge.after)


@derived
@cache
def _place(at: _Position, chain: tuple[Spec, ...]) -> Step:
    """Place the first header of the chain, after finding its size if that varies."""
    if not chain:
        return _ended(at.stack)
    spec = chain[0]
    if len(at.stack.placed) == MAX_HEADERS:
        return _refused(at.stack, spec, "depth")
    if not spec.tail:
        return _placed(at, chain, ())
    fixed = Placed(spec, at.stack.size)
    sizers = [fixed.bits(spec.fields[name]) for name in spec.sizers]

    def size(data: bytes, _: int) -> Step:
        return _placed(at, chain, tuple(spec.tail_sizes(lambda sizer: fixed.bits(sizer).read(data))))

    return Step(at.stack, size, sizers, Blocked(spec, fixed.stop))


@derived
@cache
def _placed(before: _Position, chain: tuple[Spec, ...], tail: tuple[int, ...]) -> Step:
    """The step whose stack ends with the first header of the chain."""
    spec = chain[0]
    at = _Position(before.stack.then(spec, tuple(max(0, size) for size in tail)), before.extras)
    placed = at.stack.placed[-1]
    edges = [edge for parent, edge in at.extras if parent is spec] + spec.edges
    demands = {
        edge: {spec.fields[name]: value for name, value in edge.when.items()} | dict(edge.after)
        for edge in ([] if chain[1:] else edges)
        if _may_follow(at.stack, edge)
    }
    places = {member: at.stack.bits(member.name) for wanted in demands.values() for member in wanted}
    awaited = Blocked(spec, placed.stop)

    def choose(data: bytes, _: int) -> Step:
        values = {member: bits.read(data) for member, bits in places.items()}.items()
        return _follow(at, tuple(edge for edge, wanted in demands.items() if wanted.items() <= values))

    if liar := next((m.extent for m, size in zip(spec.tail, tail, strict=True) if size < 0), None):
        step = Step(at.stack, lambda *_: _refused(at.stack, spec, f"{spec.name}.{liar.sizer}"), (), awaited)
    elif chain[1:]:
        step = Step(at.stack, lambda *_: _place(at, chain[1:]), (), awaited)
    else:
        step = Step(at.stack, choose if demands else None, places.values(), awaited)
    step.before = before.stack
    if len(at.stack.bounds) > len(before.stack.bounds):
        step.bound = at.stack.bounds[-1][:5]
    # With no length to say where the CRC is, it may have been left off, and the headers come first.
    step.reserve = at.stack.reserve - before.stack.reserve if at.stack.bounds else 0
    return step
