"""What is compared of each packet of a table, as columns: headers, payload, pad, trailer, lengths and verdicts."""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from ibwire import bulk
from ibwire.analysis.check.fcs import GOOD_RESIDUE, POLYNOMIAL
from ibwire.analysis.diff.byte_ranges import ByteRanges
from ibwire.analysis.diff.ignored import Ignored, mask_all_but_view, mask_compared_bits, mask_fixed_part
from ibwire.capture.batch import LINKS
from ibwire.codec.checksums import FCS_SIZE, ChecksumPlan, CrcPlan
from ibwire.codec.graph import get_entry_edges
from ibwire.codec.spec import BitRange, PlacedHeader, Spec
from ibwire.codec.stack import Stack
from ibwire.table.checksums import verify_checksums, verify_crcs
from ibwire.table.columns import Array, Bools, Ints
from ibwire.table.fields import decode_view
from ibwire.table.table import Table, get_integers, has_field

# The name of a field, header, part or CRC, and how many headers of the same kind lie inside its own.
Place = tuple[str, int]

ABSENT = -1


@lru_cache(maxsize=4096)
def place_headers(stack: Stack) -> dict[Place, PlacedHeader]:
    """Return the headers by name and depth. Counting from the inside pairs a packet with its copy in a tunnel."""
    names = [placed.spec.name for placed in stack.placed]
    return {(name, names[at + 1 :].count(name)): stack.placed[at] for at, name in enumerate(names)}


@lru_cache(maxsize=4096)
def place_checks(stack: Stack) -> dict[Place, ChecksumPlan | CrcPlan]:
    """Return the plan of each checksum, and then of each CRC, by name and depth."""
    plans: dict[Place, ChecksumPlan | CrcPlan] = {}
    for at, plan in enumerate(stack.checksum_plans, 1):
        depth = [inner.name for inner in stack.checksum_plans[at:]].count(plan.name)
        plans[tuple(stack.placed[plan.position].spec.fields.values())[plan.index].name, depth] = plan
    return plans | {(name, 0): plan for name, plan in stack.crcs.items()}


class Layout(NamedTuple):
    """The headers of a packet."""

    stack: Stack
    # The header that would follow them, had the snap length not cut it.
    cut_header: Spec | None


class Verdicts(NamedTuple):
    """One checksum or CRC of each packet: the index of its status in `STATUSES`, and its value. Each may be `ABSENT`."""

    status: Array
    value: Array


class PacketColumns:
    """The packets of a table, which is not empty. Each attribute has an item for each row."""

    def __init__(self, table: Table, ignored: Ignored) -> None:
        self.table, self._ignored, batch = table, ignored, table.batch
        self.frames = ByteRanges(batch.data, batch.starts[table.rows], batch.sizes[table.rows])
        self.wire_length, self.link = batch.wire_lengths[table.rows], batch.links[table.rows]
        self.layouts: list[Layout] = []
        # An index into `layouts`.
        self.layout = np.empty(len(table), np.int64)
        # Whether the snap length took part of the packet.
        self.is_cut = np.empty(len(table), bool)
        # The payload's length is as declared, or `ABSENT` if a header is truncated. The others are offsets.
        self.payload_length, header_end, payload_end, pad_end, self._rest = np.empty((5, len(table)), np.int64)
        for group in table.groups:
            rows, extents, size = group.rows, group.extents, group.stack.size
            nothing = slice(size, size)
            is_cut = extents.to_array(lambda each: bool(each.stop and each.stop.limit == "snaplen")) > 0
            self.is_cut[rows], header_end[rows] = is_cut, size
            self.payload_length[rows] = extents.to_array(lambda each: each.payload_end - size if each.parts else ABSENT)
            payload_end[rows] = extents.to_array(lambda each: each.parts.get("payload", nothing).stop)
            pad_end[rows] = extents.to_array(
                lambda each: each.parts.get("pad", each.parts.get("payload", nothing)).stop
            )
            self._rest[rows] = extents.to_array(lambda each: each.rest)
            self.layout[rows] = len(self.layouts) + (is_cut if group.truncated else 0)
            self.layouts.append(Layout(group.stack, None))
            if group.truncated:
                self.layouts.append(Layout(group.stack, group.truncated.spec))
        self.payload, self.pad = self._slice(header_end, payload_end), self._slice(payload_end, pad_end)

    def _slice(self, start: Ints, stop: Ints) -> ByteRanges:
        return ByteRanges(self.frames.data, self.frames.starts + start, stop - start)

    @cached_property
    def headers(self) -> ByteRanges:
        """The bytes of the headers, with checksums and ignored bits set to zero."""
        return self.mask_headers(self._ignored)

    def mask_headers(self, ignored: Ignored) -> ByteRanges:
        masks = ByteRanges.join([mask_compared_bits(layout.stack.placed, ignored.names) for layout in self.layouts])
        masked = self.frames.mask(masks.take(self.layout))
        for view in ignored.views:
            for group in self.table.groups:
                for placed in group.stack.placed:
                    if placed.spec.name == view.group and (column := decode_view(group.frames, placed, view)):
                        mask = b"\xff" * placed.start + mask_all_but_view(view, placed)
                        _clear_bits(masked.take(np.arange(len(self.table))[group.rows][column.present]), mask)
        return masked

    @cached_property
    def trailer(self) -> ByteRanges:
        """The bytes after all that was decoded, without what follows from the rest or is ignored."""
        has_cut_header = np.array([layout.cut_header is not None for layout in self.layouts])[self.layout]
        # The start of a CRC cannot be checked.
        trailer = self._slice(self._rest, np.where(self.is_cut & ~has_cut_header, self._rest, self.frames.sizes)).copy()
        for number, (_, spec) in enumerate(self.layouts):
            if spec:
                rows = np.flatnonzero(self.layout == number)
                _clear_bits(trailer.take(rows), mask_fixed_part(spec, self._ignored.names))
        if len(rows := self._find_good_fcs((trailer.sizes >= FCS_SIZE) & ~self.is_cut)):
            ends = (trailer.starts + trailer.sizes)[rows]
            _clear_bits(ByteRanges(trailer.data, ends - FCS_SIZE, FCS_SIZE), bytes(FCS_SIZE))
        return trailer

    def _find_good_fcs(self, has_room: Bools) -> Ints:
        """Return the rows that end in a good FCS."""
        rows = np.flatnonzero(has_room)
        for link in np.unique(self.link[rows]).tolist():
            if not any(edge.chain[0].has_fcs for edge in get_entry_edges(LINKS[link])):
                rows = rows[self.link[rows] != link]
        starts, stops = self.frames.starts[rows], (self.frames.starts + self.frames.sizes)[rows]
        crcs = bulk.compute_crcs(self.frames.data, starts, stops, polynomial=POLYNOMIAL, width=32, state=0)
        good: Ints = rows[crcs == GOOD_RESIDUE]
        return good

    @cached_property
    def verdicts(self) -> dict[Place, Verdicts]:
        """The verdicts on each checksum and CRC that some packet has."""
        found: dict[Place, Verdicts] = {}
        for group in self.table.groups:
            for place, plan in place_checks(group.stack).items():
                if place not in found:
                    found[place] = Verdicts(*np.full((2, len(self.table)), ABSENT))
                statuses, values = found[place]
                if isinstance(plan, ChecksumPlan):
                    statuses[group.rows] = verify_checksums(group, plan).values
                    values[group.rows] = group.frames.read(BitRange(plan.at, plan.at + 2, 0, 0xFFFF))
                elif crcs := verify_crcs(group, plan.crc):
                    statuses[group.rows] = crcs.status.values
                    values[group.rows] = np.where(crcs.value.present, crcs.value.values, np.int64(ABSENT))
        return found


def _clear_bits(ranges: ByteRanges, mask: bytes) -> None:
    """AND a mask into the start of each range, in place."""
    for offset, byte in enumerate(mask):
        if byte != 0xFF:
            ranges.data[ranges.starts[ranges.sizes > offset] + offset] &= byte


def read_or_absent(table: Table, name: str) -> Array:
    return np.where(has_field(table, name), get_integers(table, name), ABSENT)
