"""What is compared of each packet of a table, as columns: headers, payload, pad, trailer and lengths."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ibwire import bulk
from ibwire.analysis.check.fcs import GOOD_RESIDUE
from ibwire.analysis.diff.byte_ranges import ByteRanges
from ibwire.analysis.diff.ignored import Ignored, mask_all_but_view, mask_compared_bits, mask_fixed_part
from ibwire.capture.batch import LINKS
from ibwire.codec.checksums import FCS_POLYNOMIAL, FCS_SIZE
from ibwire.codec.graph import get_entry_edges
from ibwire.codec.spec import PlacedHeader, Spec
from ibwire.codec.stack import Stack
from ibwire.table.columns import Array, Bools, Column, Ints
from ibwire.table.fields import HeaderPlaces
from ibwire.table.table import Table

# The name of a field, header, part or CRC, and how many headers of the same kind lie inside its own.
Place = tuple[str, int]

ABSENT = -1


@lru_cache(maxsize=4096)
def place_headers(stack: Stack) -> dict[Place, PlacedHeader]:
    """Return the headers by name and depth. Counting from the inside pairs a packet with its copy in a tunnel."""
    names = [placed.spec.name for placed in stack.placed]
    return {(name, names[at + 1 :].count(name)): stack.placed[at] for at, name in enumerate(names)}


class Layout(NamedTuple):
    """The headers of a packet."""

    stack: Stack
    # The header that would follow them, had the snap length not cut it.
    cut_header: Spec | None


class PacketColumns:
    """The packets of a table, which is not empty. Each array has an item for each row."""

    def __init__(self, table: Table, ignored: Ignored) -> None:
        self.table, self._ignored, batch = table, ignored, table.batch
        self.frames = ByteRanges(batch.data, batch.starts[table.rows], batch.sizes[table.rows])
        self.wire_length, self.link = batch.wire_lengths[table.rows], batch.links[table.rows]
        kinds, extents = table.dissections.kinds, table.dissections.extents
        # Whether the snap length took part of the packet.
        self.is_cut = self._find_cut()
        self.layouts = [Layout(stack, None) for stack, _ in kinds.distinct]
        # An index into `layouts`.
        self.layout = kinds.which
        if self.is_cut.any():
            self.layouts += [Layout(stack, truncated and truncated.spec) for stack, truncated in kinds.distinct]
            self.layout = kinds.which + len(kinds.distinct) * self.is_cut
        # As declared, or `ABSENT` if a header is truncated.
        self.payload_length = np.where(extents.is_header_cut, ABSENT, extents.payload_end - extents.start)
        payload_end, pad_end = (np.minimum(end, extents.rest) for end in (extents.payload_end, extents.pad_end))
        self.payload, self.pad = self._slice(extents.start, payload_end), self._slice(payload_end, pad_end)
        self.headers, self.trailer = self.mask_headers(ignored), self._mask_trailers()

    def _find_cut(self) -> Bools:
        table, is_short = self.table, self.frames.sizes < self.wire_length
        if not is_short.any():
            return is_short

        def is_cut(row: int) -> bool:
            stop = table.frame(int(table.rows[row])).packet.stop
            return stop is not None and stop.limit == "snaplen"

        frames = table.dissections
        return frames.map_distinct("is_cut", frames.extents.compare(), is_cut).to_array(int) > 0

    def _slice(self, start: Ints, stop: Ints) -> ByteRanges:
        return ByteRanges(self.frames.data, self.frames.starts + start, stop - start)

    def mask_headers(self, ignored: Ignored) -> ByteRanges:
        """Return the bytes of the headers, with checksums and ignored bits set to zero."""
        masks = ByteRanges.join([mask_compared_bits(layout.stack.placed, ignored.names) for layout in self.layouts])
        masked = self.frames.mask(masks.take(self.layout))
        for view in ignored.views:
            for group in self.table.groups:
                for placed in group.stack.placed:
                    if placed.spec.name == view.group:
                        column = HeaderPlaces([placed]).decode(group.frames, group.kinds.which, view)
                        mask = b"\xff" * placed.start + mask_all_but_view(view, placed)
                        _clear_bits(masked.take(np.arange(len(self.table))[group.rows][column.present]), mask)
        return masked

    def _mask_trailers(self) -> ByteRanges:
        """Return the bytes after all that was decoded, without what follows from the rest or is ignored."""
        has_cut_header = np.array([layout.cut_header is not None for layout in self.layouts])[self.layout]
        rest = self.table.dissections.extents.rest
        # The start of a CRC cannot be checked.
        trailer = self._slice(rest, np.where(self.is_cut & ~has_cut_header, rest, self.frames.sizes)).copy()
        for number, (_, spec) in enumerate(self.layouts):
            if spec:
                cut_headers = trailer.take(np.flatnonzero(self.layout == number))
                _clear_bits(cut_headers, mask_fixed_part(spec, self._ignored.names))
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
        crcs = bulk.compute_crcs(self.frames.data, starts, stops, polynomial=FCS_POLYNOMIAL, width=32, state=0)
        good: Ints = rows[crcs == GOOD_RESIDUE]
        return good


def _clear_bits(ranges: ByteRanges, mask: bytes) -> None:
    """AND a mask into the start of each range, in place."""
    for offset, byte in enumerate(mask):
        if byte != 0xFF:
            ranges.data[ranges.starts[ranges.sizes > offset] + offset] &= byte


def fill_absent(column: Column) -> Array:
    """Return a column of numbers, with `ABSENT` where it is null."""
    values = column.values.astype(np.int64)
    return values if column.valid is None else np.where(column.valid, values, ABSENT)


def read_or_absent(table: Table, name: str) -> Array:
    """Return a numeric field, with `ABSENT` where a packet lacks it."""
    return fill_absent(column) if (column := table.column(name)) else np.full(len(table), ABSENT)
