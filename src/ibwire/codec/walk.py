"""Finds the headers in a frame, by walking the parse graph.

Which header comes next depends on a few bytes. A `Step` works its successor out from the registry the
first time that it meets a value of those bytes, and looks it up from then on. The steps form a tree that
grows with the traffic, so a familiar packet costs one dictionary lookup for each header.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

from ibwire.codec.graph import ExtraEdges, get_entry_edges
from ibwire.codec.registry import clear_on_change
from ibwire.codec.spec import BitRange, Edge, Heuristic, PlacedHeader, Spec, list_byte_offsets, make_key_getter
from ibwire.codec.stack import Stack, TruncatedHeader, get_stack, measure_extents

MAX_HEADERS = 48
# With those of an upper-layer protocol, whose lists have a header for each item.
MAX_UPPER_HEADERS = 128
# Past this, the tree is dropped and cached again, so that hostile traffic cannot fill the memory.
_MAX_LEARNED = 30_000

Decide = Callable[[bytes, int], "Step"]


class Step:
    """One decision of the walk: which step comes next. It can be made if the frame has `min_length` bytes."""

    __slots__ = (
        "before",
        "decide",
        "inner_crc_size",
        "key",
        "key_offsets",
        "length_field",
        "min_length",
        "pad_count",
        "stack",
        "successors",
        "truncated_header",
    )
    learned: ClassVar[int] = 0

    def __init__(
        self,
        stack: Stack,
        decide: Decide | None = None,
        key_bits: Iterable[BitRange] | None = (),
        truncated: TruncatedHeader | None = None,
    ) -> None:
        """`decide` is None at the end of the walk. `key_bits` is None if any byte may matter to it."""
        self.stack, self.decide = stack, decide
        # What to report if the frame is too short for this step.
        self.before, self.truncated_header = stack, truncated
        self.min_length = truncated.min_length if truncated else stack.size
        # A message may go on in the next packet, so an upper-layer header that does not fit is left as payload.
        if truncated and truncated.spec.protocol:
            self.truncated_header = None
        self.key_offsets = None if key_bits is None else list_byte_offsets(key_bits)
        self.key = make_key_getter(self.key_offsets or ()) if decide else None
        self.successors: dict[Hashable, Step] = {}
        # The length field and the CRC bytes by which this step's header limits the room after it.
        self.length_field: tuple[int, int, int, int, int] | None = None
        self.inner_crc_size = 0
        # With `inner_crc_size`: the field that counts a pad before the CRC, if the room ends there.
        self.pad_count: BitRange | None = None

    def find_successor(self, data: bytes, wire_length: int) -> Step:
        """Return the successor for this frame, and cache it by the bytes that decided it."""
        assert self.decide
        assert self.key
        successor = self.decide(data, wire_length)
        if self.key_offsets is not None:
            self.successors[self.key(data)] = successor
            Step.learned += 1
            if Step.learned > _MAX_LEARNED:
                Step.learned = 0
                for cached in (get_first_step, _end_walk, _follow_edges, _enter_payload, _size_header, _place_header):
                    cached.cache_clear()
        return successor


def walk(step: Step, data: bytes, wire_length: int) -> tuple[Stack, TruncatedHeader | None]:
    """Return the headers that fit in the frame, and the next header if it does not fit."""
    end, limit = wire_length, len(data)
    while step.min_length <= limit:
        key = step.key
        if key is None:
            return step.stack, None
        if step.length_field:
            high, low, mask, unit, base = step.length_field
            end = ((data[high] << 8 | data[low]) & mask) * unit + base
            if end < limit:
                limit = end
        elif step.inner_crc_size:
            room = end - step.inner_crc_size - (step.pad_count.read(data) if step.pad_count else 0)
            if room < limit:
                limit = room
        try:
            step = step.successors[key(data)]
        except KeyError:
            step = step.find_successor(data, wire_length)
    return step.before, step.truncated_header


@clear_on_change
@cache
def get_first_step(link: str | type, extras: ExtraEdges = ()) -> Step:
    """Return the step at which the walk starts for a link, or for a header's name or class."""
    return _follow_edges(_Position(get_stack(()), extras), tuple(get_entry_edges(link)))


@dataclass(frozen=True)
class _Position:
    stack: Stack
    extras: ExtraEdges


@clear_on_change
@cache
def _end_walk(stack: Stack) -> Step:
    step = Step(stack)
    # It places nothing, so it is reached whatever a length field says.
    step.min_length = -sys.maxsize
    return step


def _refuse_header(stack: Stack, spec: Spec, reason: str) -> Step:
    return Step(stack, truncated=TruncatedHeader(spec, sys.maxsize, reason))


@clear_on_change
@cache
def _follow_edges(at: _Position, edges: tuple[Edge, ...], passed: int = 0) -> Step:
    """Return the step that takes the first matching edge. Its first `passed` heuristics and peeks already hold."""
    if not edges:
        return _end_walk(at.stack)
    edge, stack = edges[0], at.stack

    def proceed(holds: int) -> Step:
        return _follow_edges(at, edges, passed + 1) if holds else _follow_edges(at, edges[1:])

    if heuristics := edge.heuristics[passed:]:
        return _test_heuristic(stack, heuristics[0], proceed)
    if peeks := list(edge.peek.items())[passed - len(edge.heuristics) :]:
        (name, allowed), ahead = peeks[0], PlacedHeader(edge.chain[0], stack.size)
        bits = ahead.bits(ahead.spec.fields[name])
        return Step(
            stack, lambda data, _: proceed(bits.read(data) in allowed), [bits], TruncatedHeader(ahead.spec, bits.stop)
        )
    if edge.times:
        return _test_heuristic(
            stack, edge.times, lambda count: _size_header(at, edge.chain * min(count, MAX_UPPER_HEADERS))
        )
    return _size_header(at, edge.chain)


@clear_on_change
@cache
def _enter_payload(at: _Position, edges: tuple[Edge, ...]) -> Step:
    """Return a step that keeps the headers of these edges out of the pad and the CRC."""
    step = Step(at.stack, lambda *_: _follow_edges(at, edges))
    step.inner_crc_size, step.pad_count = at.stack.inner_crc_size, at.stack.pad_count
    return step


def _test_heuristic(stack: Stack, heuristic: Heuristic, then: Callable[[int], Step]) -> Step:
    fields = [stack.bits(name) for name in heuristic.fields]

    def decide(data: bytes, wire_length: int) -> Step:
        end = measure_extents(stack, data, wire_length).payload_end if heuristic.reads_payload_end else len(data)
        return then(heuristic.test(data, stack.size, end, *(bits.read(data) for bits in fields)))

    # With no length field, where the payload ends is not in the bytes.
    if heuristic.ahead is None or (heuristic.reads_payload_end and not stack.length_fields):
        step = Step(stack, decide, key_bits=None)
    else:
        offsets = [
            stack.size + offset for offset in heuristic.ahead
        ] + stack.length_offsets * heuristic.reads_payload_end
        step = Step(stack, decide, [*fields, *(BitRange(offset, offset + 1, 0, 0xFF) for offset in offsets)])
    step.min_length += max(heuristic.ahead or (), default=-1) + 1
    return step


def _may_follow(stack: Stack, edge: Edge) -> bool:
    """Return whether the edge applies here. A packet has each CRC once, so RoCE inside IPoIB stays payload."""
    present = {spec.name for spec in stack.innermost}
    repeats_crc = any(spec.crc and spec.crc.name in stack.crcs for spec in edge.chain)
    tested = [name for each in (*edge.heuristics, edge.times) if each for name in each.fields]
    needed = {*(member.group for member in edge.after), *(name.partition(".")[0] for name in tested)}
    return not repeats_crc and needed <= present


@clear_on_change
@cache
def _size_header(at: _Position, chain: tuple[Spec, ...]) -> Step:
    """Return the step that places the first header of the chain, after reading its size if that varies."""
    if not chain:
        return _end_walk(at.stack)
    spec = chain[0]
    if len(at.stack.placed) >= (MAX_UPPER_HEADERS if spec.protocol else MAX_HEADERS):
        return _refuse_header(at.stack, spec, "depth")
    if not spec.tail:
        return _place_header(at, chain, ())
    fixed = PlacedHeader(spec, at.stack.size)
    size_fields = [fixed.bits(spec.fields[name]) for name in spec.size_fields]

    def size(data: bytes, _: int) -> Step:
        return _place_header(at, chain, tuple(spec.tail_sizes(lambda sizer: fixed.bits(sizer).read(data))))

    return Step(at.stack, size, size_fields, TruncatedHeader(spec, fixed.stop))


@clear_on_change
@cache
def _place_header(before: _Position, chain: tuple[Spec, ...], tail: tuple[int, ...]) -> Step:
    """Return the step whose stack ends with the first header of the chain."""
    spec = chain[0]
    at = _Position(before.stack.add_header(spec, tuple(max(0, size) for size in tail)), before.extras)
    placed = at.stack.placed[-1]
    edges = [edge for parent, edge in at.extras if parent is spec] + spec.edges
    conditions = {
        edge: {spec.fields[name]: value for name, value in edge.when.items()} | dict(edge.after)
        for edge in ([] if chain[1:] else edges)
        if _may_follow(at.stack, edge)
    }
    places = {member: at.stack.bits(member.name) for wanted in conditions.values() for member in wanted}
    truncated = TruncatedHeader(spec, placed.stop)

    def choose(data: bytes, _: int) -> Step:
        values = {member: bits.read(data) for member, bits in places.items()}.items()
        matching = tuple(edge for edge, wanted in conditions.items() if wanted.items() <= values)
        is_entry = not spec.protocol and any(each.protocol for edge in matching for each in edge.chain)
        return (_enter_payload if is_entry else _follow_edges)(at, matching)

    if undersized := next((m.extent for m, size in zip(spec.tail, tail, strict=True) if size < 0), None):
        step = Step(
            at.stack, lambda *_: _refuse_header(at.stack, spec, f"{spec.name}.{undersized.sizer}"), (), truncated
        )
    elif chain[1:]:
        step = Step(at.stack, lambda *_: _size_header(at, chain[1:]), (), truncated)
    else:
        step = Step(at.stack, choose if conditions else None, places.values(), truncated)
    step.before = before.stack
    if len(at.stack.length_fields) > len(before.stack.length_fields):
        step.length_field = at.stack.length_fields[-1][:5]
    # With no length to say where the CRC is, it may have been left off, and the headers come first.
    step.inner_crc_size = at.stack.inner_crc_size - before.stack.inner_crc_size if at.stack.length_fields else 0
    return step
