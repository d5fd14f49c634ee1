"""Comparing pairs of packets field by field, many pairs at once, without what `--ignore` names."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ibwire.analysis.diff.byte_ranges import ByteRanges
from ibwire.analysis.diff.ignored import Ignored, make_field_mask
from ibwire.analysis.diff.packets import ABSENT, Layout, PacketColumns, Place, place_headers
from ibwire.analysis.diff.verdicts import place_checks, verify_frames, verify_packet
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.fields import NextHeader
from ibwire.codec.spec import PlacedHeader
from ibwire.table.checksums import GOOD
from ibwire.table.columns import Array, Bools, Ints, factorize

# What is compared besides headers and verdicts.
_PARTS = {
    "payload.length": attrgetter("payload_length"),
    "payload.data": attrgetter("payload"),
    "pad.data": attrgetter("pad"),
    "trailer.data": attrgetter("trailer"),
    "frame.link": attrgetter("link"),
    "frame.wire_length": attrgetter("wire_length"),
    "frame.captured_length": attrgetter("captured_length"),
}


class Change(NamedTuple):
    """A field, part, CRC or whole header that differs. A value is None on the side that lacks it."""

    name: str
    # How many headers of the same kind lie inside this one: 0, except in a tunnel.
    depth: int
    a: Any
    b: Any
    # A per-run value need not be equal, but this one does not correspond as it does in the other packets.
    per_run: bool = False
    # The value in B that would correspond. None if no other packet shows it.
    expected: Any = None


class _SharedHeader(NamedTuple):
    """A header that both packets of a pair have, as it would lie at the start of each."""

    depth: int
    a: PlacedHeader
    b: PlacedHeader


class _Plan(NamedTuple):
    """What the layouts of two packets say of their comparison."""

    # The offsets of each header in the two.
    shared: dict[_SharedHeader, tuple[int, int]]
    # The headers that only one has, and the fields whose sizes differ.
    changed: list[Place]
    # The fields that only say that an ignored header follows.
    next_header_fields: list[Place]


class ChangeColumns:
    """For each field, part, CRC or header, whether it differs in each pair. Row i of `a` pairs with row i of `b`."""

    def __init__(self, a: PacketColumns, b: PacketColumns, ignored: Ignored, has_other_faults: Bools) -> None:
        """Checksums and CRCs are verified only in the pairs whose faults are known to differ."""
        self._a, self._b, self._ignored, self._size = a, b, ignored, len(a.table)
        firsts, self._which = factorize(self._size, [a.layout, b.layout])
        indexes = zip(a.layout[firsts].tolist(), b.layout[firsts].tolist(), strict=True)
        self._layouts = [(a.layouts[i], b.layouts[j]) for i, j in indexes]
        plans = [_plan_comparison(*layouts, ignored.names) for layouts in self._layouts]

        values = self._spread([plan.changed for plan in plans])
        for place, rows in self._compare_headers(plans):
            values.setdefault(place, np.zeros(self._size, bool))[rows] = True
        values |= {(name, 0): differs for name, differs in self._compare_parts().items() if differs.any()}
        verdicts = dict(self._compare_verdicts(np.flatnonzero(has_other_faults), list(values.values())))
        for place, is_implied in self._spread([plan.next_header_fields for plan in plans]).items():
            if place in values:
                values[place] &= ~is_implied
        # A checksum is in both if it is optional: its presence is a value.
        self._values, self._verdicts = (
            {place: differs for place, differs in found.items() if place[0] not in ignored.names}
            for found in (values, verdicts)
        )

    def __len__(self) -> int:
        return self._size

    def count_changes(self) -> Array:
        """Return the number of changes in each pair."""
        counts = np.zeros(self._size, np.int32)
        for differs in (*self._values.values(), *self._verdicts.values()):
            counts += differs
        return counts

    def group_by_name(self) -> dict[str, Bools]:
        """Return the pairs in which each name differs, at any depth."""
        found: dict[str, Bools] = {}
        for (name, _), differs in (*self._values.items(), *self._verdicts.items()):
            found[name] = found[name] | differs if name in found else differs
        return found

    def describe(self, row: int) -> tuple[DecodedPacket, DecodedPacket, list[Change]]:
        """Decode one pair, and return it with its changes and their values."""
        a, b = (side.table.frame(row).packet for side in (self._a, self._b))
        values, verdicts = (
            {place for place, differs in found.items() if differs[row]} for found in (self._values, self._verdicts)
        )
        changes = list(_describe_headers(a, b, values))
        changes += [Change(name, 0, read(a), read(b)) for name, read in _PARTS.items() if (name, 0) in values]
        changes += [
            Change(*place, verify_packet(a, place), verify_packet(b, place))
            for place in place_checks(a._stack)
            if place in verdicts
        ]
        return a, b, changes

    def _spread(self, places: list[list[Place]]) -> dict[Place, Bools]:
        """Return the pairs that have each place, given the places for each of `_layouts`."""
        found = defaultdict[Place, Bools](lambda: np.zeros(len(places), bool))
        for number, own in enumerate(places):
            for place in own:
                found[place][number] = True
        return {place: has[self._which] for place, has in found.items()}

    def _compare_headers(self, plans: list[_Plan]) -> Iterator[tuple[Place, Ints]]:
        """Yield the rows in which a field differs, a header at a time, wherever in its packet that lies."""
        a, b = self._a, self._b
        offsets = defaultdict[_SharedHeader, Array](lambda: np.full((2, len(plans)), ABSENT))
        for number, plan in enumerate(plans):
            for header, starts in plan.shared.items():
                offsets[header][:, number] = starts
        for header, (starts_a, starts_b) in offsets.items():
            rows = np.flatnonzero((starts_a != ABSENT)[self._which])
            at_a, at_b = starts_a[self._which[rows]], starts_b[self._which[rows]]
            found = _compare_fields(header, _skip(a.headers, rows, at_a), _skip(b.headers, rows, at_b))
            if found and self._ignored.views:
                # Another field may decide which bits a derived field stands for, so that equal values are masked apart.
                unmasked = _compare_fields(header, _skip(a.frames, rows, at_a), _skip(b.frames, rows, at_b))
                found = {name: differs & unmasked[name] for name, differs in found.items() if name in unmasked}
            yield from (((name, header.depth), rows[differs]) for name, differs in found.items())

    def _compare_parts(self) -> dict[str, Bools]:
        a, b = self._a, self._b
        is_short = (a.frames.sizes < a.wire_length) | (b.frames.sizes < b.wire_length)
        is_cut_alike = np.array([one.cut_header is other.cut_header for one, other in self._layouts])[self._which]
        is_undecoded = np.array([not (one.stack.placed or other.stack.placed) for one, other in self._layouts])

        def compare_captured(one: ByteRanges, other: ByteRanges) -> Bools:
            # What was not captured is not known to differ.
            differs: Bools = one.differs(other) | (one.sizes != other.sizes) & ~is_short
            return differs

        return {
            "payload.length": (a.payload_length != b.payload_length) & is_cut_alike,
            "payload.data": a.payload.differs(b.payload),
            "pad.data": compare_captured(a.pad, b.pad),
            "trailer.data": compare_captured(a.trailer, b.trailer) & is_cut_alike,
            # Links and sizes are reported only where the headers and bytes cannot show them.
            "frame.link": (a.link != b.link) & is_undecoded[self._which],
            "frame.wire_length": (a.wire_length != b.wire_length) & is_short,
            "frame.captured_length": (a.frames.sizes != b.frames.sizes) & is_short,
        }

    def _compare_verdicts(self, rows: Ints, other_changes: list[Bools]) -> Iterator[tuple[Place, Bools]]:
        if not len(rows):
            return
        a, b = self._a, self._b
        # A checksum follows from what it covers, ignored or not, so its value matters only if all else is equal.
        is_equal = ~(a.is_cut & bool(self._ignored.names))
        for differs in other_changes:
            is_equal &= ~differs
        if is_equal[rows].any():
            headers_a, headers_b = a.mask_headers(Ignored()), b.mask_headers(Ignored())
            is_equal &= (headers_a.sizes == headers_b.sizes) & ~headers_a.differs(headers_b)
        in_a, in_b = (verify_frames(side.table.dissections.take(rows)) for side in (a, b))
        for place in in_a.keys() & in_b.keys():
            one, other, differs = in_a[place], in_b[place], np.zeros(self._size, bool)
            by_value = is_equal[rows] & (one.status != GOOD) & (one.value != other.value)
            # Without a counterpart its header has none either, and that is the change.
            in_both = (one.status != ABSENT) & (other.status != ABSENT)
            differs[rows] = in_both & ((one.status != other.status) | by_value)
            yield place, differs


@lru_cache(maxsize=4096)
def _plan_comparison(a: Layout, b: Layout, names: frozenset[str]) -> _Plan:
    in_a, in_b, plan = place_headers(a.stack), place_headers(b.stack), _Plan({}, [], [])
    for own, others, other_layout in ((in_a, in_b, b), (in_b, in_a, a)):
        is_past_cut = False
        for place, placed in own.items():
            # The other may lack it only because of the snap length.
            is_past_cut |= placed.spec is other_layout.cut_header
            if place not in others and not is_past_cut:
                plan.changed.append(place)
        for ((_, depth), placed), (_, following) in pairwise(own.items()):
            if following.spec.name in names:
                plan.next_header_fields.extend((member.name, depth) for member, _ in placed.spec.with_role(NextHeader))
    for place, one in in_a.items():
        if other := in_b.get(place):
            plan.shared[_SharedHeader(place[1], one._replace(start=0), other._replace(start=0))] = (
                one.start,
                other.start,
            )
            sizes = zip(one.spec.tail, one.tail, other.tail, strict=True)
            plan.changed.extend((member.name, place[1]) for member, size_a, size_b in sizes if size_a != size_b)
    return plan


def _skip(ranges: ByteRanges, rows: Ints, sizes: Ints) -> ByteRanges:
    """Return some of the ranges, without their first bytes."""
    return ByteRanges(ranges.data, ranges.starts[rows] + sizes, ranges.sizes[rows] - sizes)


def _compare_fields(header: _SharedHeader, a: ByteRanges, b: ByteRanges) -> dict[str, Bools]:
    """Return in which rows each field differs, of those that have one size on both sides and differ in any row."""
    a, b = a.head(header.a.stop), b.head(header.b.stop)
    if header.a == header.b and not a.differs(b).any():
        return {}
    # With a row for each byte, a field's few bytes are contiguous.
    bytes_a, bytes_b = (side.copy().data.reshape(len(side.starts), -1).T.copy() for side in (a, b))
    found: dict[str, Any] = {}
    for name, in_a, in_b, mask in _list_comparable_fields(header):
        if (differs := ((bytes_a[in_a] ^ bytes_b[in_b]) & mask).any(axis=0)).any():
            found[name] = differs
    return found


@lru_cache(maxsize=4096)
def _list_comparable_fields(header: _SharedHeader) -> list[tuple[str, slice, slice, Array]]:
    """Return each field that has one size on both sides: its name, its bytes in each, and its mask as a column."""
    found = []
    for member in header.a.spec.fields.values():
        one, other = header.a.bits(member), header.b.bits(member)
        if one.mask == other.mask:
            in_a, in_b = slice(one.start, one.stop), slice(other.start, other.stop)
            mask = np.frombuffer(make_field_mask(header.a, [member])[in_a], np.uint8)
            found.append((member.name, in_a, in_b, mask[:, None]))
    return found


def _describe_headers(a: DecodedPacket, b: DecodedPacket, changed: set[Place]) -> Iterator[Change]:
    in_a, in_b = (dict(zip(place_headers(packet._stack), packet.headers, strict=True)) for packet in (a, b))
    for place in in_a | in_b:
        one, other = in_a.get(place), in_b.get(place)
        if place in changed:
            yield Change(*place, one, other)
        elif one is not None and other is not None:
            for member, raw_a, raw_b in zip(one._spec.fields.values(), one._values, other._values, strict=True):
                if (member.name, place[1]) in changed:
                    yield Change(member.name, place[1], member.value(raw_a), member.value(raw_b))
