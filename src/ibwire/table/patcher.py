"""Changes bytes in place in all the frames of a table, and updates their checksums, as `codec.patcher` does for one."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeVar

import numpy as np

from ibwire import bulk
from ibwire.capture.batch import LINKS, Batch
from ibwire.codec.checksums import FCS_POLYNOMIAL, FCS_SIZE, ChecksumPlan, CrcPlan
from ibwire.codec.editor import may_have_fcs
from ibwire.codec.spec import Crc, LengthField
from ibwire.codec.stack import Stack, get_stack
from ibwire.table.checksums import compute_crcs, verify_crcs
from ibwire.table.columns import Array, Bools, Ints
from ibwire.table.extents import LengthPlaces
from ibwire.table.frame_bytes import FrameBytes, gather_bytes
from ibwire.table.groups import FrameGroup
from ibwire.table.table import Table

K = TypeVar("K")

# Takes a checksum or CRC, some rows, their errors, and whether each can be verified. Returns the errors to give them.
AdjustErrors = Callable[[ChecksumPlan | CrcPlan, Ints, Ints, Bools], Ints]


class Trailers(NamedTuple):
    """For each row of a batch, how many bytes follow its packet, and whether those end in a good FCS."""

    sizes: Ints
    has_good_fcs: Bools


class Patcher:
    """One edit of a table's frames that moves no byte. A row is one of the table's batch, and an offset is in a frame.

    A frame that the edit cannot handle is marked in `is_left`, and its new bytes mean nothing.
    """

    def __init__(self, table: Table, *, starts_blank: bool = False) -> None:
        self.table, self._batch = table, table.batch
        self._old = np.frombuffer(table.batch.data, np.uint8)
        self._new = np.zeros(len(self._old), np.uint8) if starts_blank else self._old.copy()
        self.is_left = np.zeros(len(table.batch), bool)

    def read(self, rows: Ints, offsets: Ints | int, dtype: str) -> Array:
        """Return the old item of this type at an offset of each row."""
        items: Array = _view_at_every_byte(self._old, dtype)[self._batch.starts[rows] + offsets]
        return items

    def write(self, rows: Ints, offsets: Ints | int, dtype: str, values: Array) -> None:
        _view_at_every_byte(self._new, dtype)[self._batch.starts[rows] + offsets] = values

    def copy_masked(self, rows: Ints, offset: int, and_mask: bytes, or_mask: bytes = b"") -> None:
        """Write the old bytes from an offset on, ANDed with one mask and ORed with the other."""
        dtype = f"V{len(and_mask)}"
        items = self.read(rows, offset, dtype)
        octets = items.view(np.uint8)
        octets &= np.frombuffer(and_mask * len(rows), np.uint8)
        if or_mask:
            octets |= np.frombuffer(or_mask * len(rows), np.uint8)
        self.write(rows, offset, dtype, items)

    def update_checksums(self, groups: list[FrameGroup], adjust: AdjustErrors | None = None) -> None:
        """Make each checksum and CRC of these groups as right or as wrong as it was."""
        plans = collect_rows(groups, list_shared_plans)
        for (_, plan), rows in sorted(plans.items(), key=lambda item: -item[0][0]):
            if isinstance(plan, ChecksumPlan):
                self._update_checksum(plan, rows, adjust)
            elif plan.start is not None:
                self._update_crc(plan, rows, adjust)

    def _find_crcs(self, crc: Crc) -> tuple[Ints, Ints]:
        """Return for each row the offset of a CRC, or -1 if it was not captured, and its error."""
        offsets, errors = np.full(len(self._batch), -1), np.zeros(len(self._batch), np.uint32)
        if found := verify_crcs(self.table.dissections, crc):
            offsets[self.table.rows], errors[self.table.rows] = found.at, found.value.values ^ found.expected.values
        return offsets, errors

    def _update_crc(self, plan: CrcPlan, rows: Ints, adjust: AdjustErrors | None) -> None:
        offsets, errors = self._find_crcs(plan.crc)
        rows = rows[offsets[rows] >= 0]
        starts, offsets, errors = self._batch.starts[rows], offsets[rows], errors[rows]
        if adjust:
            errors = adjust(plan, rows, errors, np.ones(len(rows), bool))
        crcs = compute_crcs(self._new, plan, starts, starts + offsets)
        self.write(rows, offsets, f"<u{plan.crc.size}", crcs ^ errors)

    def _update_checksum(self, plan: ChecksumPlan, rows: Ints, adjust: AdjustErrors | None) -> None:
        if plan.role.optional:
            rows = rows[self.read(rows, plan.at, "u2") != 0]
        rows = np.sort(rows)  # as `FrameBytes` takes them
        sizes = self._batch.sizes[rows]
        if plan.length_field:
            ends = self._read_ends(rows, plan.length_field)
        else:
            ends = sizes if plan.stop is None else np.full(len(rows), plan.stop)
        for bound, crc_size in plan.outer_bounds:
            is_inside = ends <= self._read_ends(rows, bound) - crc_size
            rows, sizes, ends = rows[is_inside], sizes[is_inside], ends[is_inside]
        errors = self._compute_residues(self._old, plan, rows, ends)
        if adjust:
            errors = adjust(plan, rows, errors, (ends <= sizes) & (not plan.lacks_addresses))
        changes = errors - self._compute_residues(self._new, plan, rows, ends)
        # A checksum that is already right keeps its way of writing zero.
        changed = np.flatnonzero(changes)
        words, at = _view_at_every_byte(self._new, ">u2"), self._batch.starts[rows[changed]] + plan.at
        checksums = (words[at] + changes[changed]) % 0xFFFF
        words[at] = np.where(checksums, checksums, plan.zero)

    def _read_ends(self, rows: Ints, bound: LengthField) -> Ints:
        return LengthPlaces([bound]).read_ends(FrameBytes(self._batch, rows), np.zeros_like(rows))

    def _compute_residues(self, data: Array, plan: ChecksumPlan, rows: Ints, ends: Ints) -> Ints:
        starts, stops = self._batch.starts[rows], np.maximum(np.minimum(ends, self._batch.sizes[rows]), plan.start)
        residues = bulk.sum_words(data, starts + plan.start, starts + stops)
        if plan.addresses:
            residues += bulk.sum_words(data, starts + plan.addresses.start, starts + plan.addresses.stop)
            residues = (residues + plan.protocol + ends - plan.start) % 0xFFFF
        return residues

    @cached_property
    def trailers(self) -> Trailers:
        sizes, has_good_fcs = measure_trailers(self.table), np.zeros(len(self._batch), bool)
        rows = np.flatnonzero(sizes >= FCS_SIZE)
        rows = rows[np.array(list(map(may_have_fcs, LINKS)))[self._batch.links[rows]]]
        has_good_fcs[rows] = read_fcs(self._batch, rows) == self._compute_fcs(self._old, rows)
        return Trailers(sizes, has_good_fcs)

    def keep_fcs(self) -> None:
        """Make each FCS good that was good. A frame in a tunnel that has room for an FCS of its own is left."""
        if len(rows := np.flatnonzero(self.trailers.has_good_fcs)):
            self.write(rows, self._batch.sizes[rows] - FCS_SIZE, "<u4", self._compute_fcs(self._new, rows))
        for group in self.table.groups:
            if any(header.spec.has_fcs for header in group.stack.placed[1:]):
                self.is_left[group.frames.rows] |= self.trailers.sizes[group.frames.rows] >= FCS_SIZE

    def _compute_fcs(self, data: Array, rows: Ints) -> Ints:
        starts = self._batch.starts[rows]
        stops = starts + self._batch.sizes[rows] - FCS_SIZE
        return bulk.compute_crcs(data, starts, stops, polynomial=FCS_POLYNOMIAL, width=8 * FCS_SIZE, state=0)

    def make_table(self) -> Table:
        """Return the table of the new bytes. They are decoded afresh, if at all: an edit may change their headers."""
        old = self.table
        table = Table(replace(old.batch, data=self._new.data), udp_ports=old.udp_ports, rows=old.rows)
        table.storage = old.storage
        return table


def collect_rows(groups: Iterable[FrameGroup], list_keys: Callable[[Stack], Iterable[K]]) -> dict[K, Ints]:
    """Return the rows of the batch whose stacks have each key, so that what groups have in common is done once."""
    parts = defaultdict[K, list[Ints]](list)
    for group in groups:
        for key in list_keys(group.stack):
            parts[key].append(group.frames.rows)
    return {key: np.concatenate(rows) for key, rows in parts.items()}


@lru_cache(maxsize=4096)
def list_shared_plans(stack: Stack) -> list[tuple[int, ChecksumPlan | CrcPlan]]:
    """Return the plans of a stack's checksums and CRCs, each with its depth. Stacks that start alike share them."""
    if not stack.placed:
        return []
    outer = list_shared_plans(get_stack(stack.placed[:-1]))
    return outer + list(enumerate(reversed(stack.check_plans)))[len(outer) :]


def measure_trailers(table: Table) -> Ints:
    """Return for each row of the batch how many bytes follow its packet, or 0 if the row is not in the table."""
    sizes = np.zeros(len(table.batch), np.int64)
    sizes[table.rows] = table.dissections.frames.sizes - table.dissections.extents.rest
    return sizes


def read_fcs(batch: Batch, rows: Ints) -> Ints:
    """Return the last four bytes of some frames, as a number."""
    return gather_bytes(batch, batch.starts[rows] + batch.sizes[rows] - FCS_SIZE, FCS_SIZE).view("<u4")[:, 0]


def _view_at_every_byte(data: Array, dtype: str) -> Array:
    return np.ndarray(max(0, len(data) - np.dtype(dtype).itemsize + 1), dtype, data, strides=1)
