"""The in-place edits of `ibwire rewrite` for a whole table at once. `editing` does the same for one packet.

The frames that an edit does not fully understand are left to the code for one packet.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import numpy as np

from ibwire.capture.batch import LINK_CODES, Batch
from ibwire.capture.record import CRC_ERROR, FCS_LENGTH, HAS_FCS
from ibwire.codec.checksums import FCS_SIZE
from ibwire.codec.spec import BitRange
from ibwire.craft.anonymizer import Anonymizer
from ibwire.craft.editing import FLAGS_TO_PUBLISH, FieldSetter
from ibwire.craft.table_anonymizer import TableAnonymizer
from ibwire.table.columns import Bools
from ibwire.table.frame_bytes import gather_bytes
from ibwire.table.patcher import Patcher, Trailers, collect_rows, measure_trailers, read_fcs
from ibwire.table.table import Table

# Longer than the padding of any Ethernet frame.
_MAX_PADDING = 64


class TableEditor:
    """A callable that sets fields, repairs checksums and anonymises, in that order. Threads may share it."""

    def __init__(self, setter: FieldSetter | None, anonymizer: Anonymizer | None, *, repairs: bool) -> None:
        self._repairs, self._anonymizes = repairs, anonymizer is not None
        self._edits: list[Callable[[Table], Patcher]] = [lambda table: _set_fields(table, setter)] if setter else []
        self._edits += [_repair_checksums] * repairs
        self._edits += [TableAnonymizer(anonymizer)] if anonymizer else []

    def __call__(self, table: Table) -> tuple[Batch, Bools]:
        """Return the edited batch, and which of its rows are left."""
        edited, is_left, trailers = table, np.zeros(len(table.batch), bool), None
        for edit in self._edits:
            patcher = edit(edited)
            trailers = trailers or patcher.trailers
            is_left |= patcher.is_left | (patcher.trailers.sizes != trailers.sizes)
            edited = patcher.make_table()
        batch = edited.batch
        if trailers:
            is_left |= _find_doubtful_fcs(table.batch, trailers)
            if not self._anonymizes:
                is_left |= _find_lost_fcs(edited, trailers)
        if self._repairs:
            batch = replace(batch, flags=batch.flags & ~CRC_ERROR)
        if self._anonymizes:
            batch = replace(batch, comments={}, drops=np.zeros_like(batch.drops), flags=batch.flags & FLAGS_TO_PUBLISH)
        return batch, is_left


def _set_fields(table: Table, setter: FieldSetter) -> Patcher:
    patcher, groups = Patcher(table), []
    for group in table.groups:
        changes, writes = setter.get_plan(group.stack)
        if writes is None:
            patcher.is_left[group.frames.rows] = True
        elif changes:
            groups.append(group)
    for masks, rows in collect_rows(groups, lambda stack: [_make_masks(setter.get_plan(stack)[1])]).items():
        patcher.copy_masked(rows, *masks)
    patcher.update_checksums(groups)
    patcher.keep_fcs()
    return patcher


@lru_cache(maxsize=1024)
def _make_masks(writes: tuple[tuple[BitRange, int], ...]) -> tuple[int, bytes, bytes]:
    """Return an offset, and the AND mask and the OR mask from there on that do these writes."""
    start, stop = min(bits.start for bits, _ in writes), max(bits.stop for bits, _ in writes)
    ones, zeros = bytearray(b"\xff" * stop), bytearray(stop)
    for bits, value in writes:
        bits.write(ones, value)
        bits.write(zeros, value)
    return start, bytes(ones[start:]), bytes(zeros[start:])


def _repair_checksums(table: Table) -> Patcher:
    patcher = Patcher(table)
    patcher.update_checksums(table.groups, lambda _plan, _rows, errors, is_checked: errors * ~is_checked)
    patcher.keep_fcs()
    return patcher


def _find_doubtful_fcs(batch: Batch, trailers: Trailers) -> Bools:
    """Return the rows that `RecordBuilder` must see: all that may end in an FCS, except most whose FCS is good."""
    is_whole = (batch.links == LINK_CODES["ethernet"]) & (batch.sizes == batch.wire_lengths)
    is_declared = batch.flags & FCS_LENGTH == HAS_FCS
    is_doubtful: Bools = is_whole & (is_declared | (trailers.sizes >= FCS_SIZE))

    others = np.flatnonzero(is_doubtful & ~is_declared & ~trailers.has_good_fcs & (trailers.sizes <= _MAX_PADDING))
    sizes = trailers.sizes[others]
    octets = gather_bytes(batch, batch.starts[others] + batch.sizes[others] - sizes, _MAX_PADDING)
    is_doubtful[others] = octets.any(axis=1, where=np.arange(_MAX_PADDING) < sizes[:, None])

    good = np.flatnonzero(is_whole & trailers.has_good_fcs)
    good = good[read_fcs(batch, good) != 0]  # zeros may be padding
    is_doubtful[good] = False
    # The first good FCS on an interface tells it that the frames there have one.
    undeclared = good[~is_declared[good]]
    is_doubtful[undeclared[np.unique(batch.interfaces[undeclared], return_index=True)[1]]] = True
    return is_doubtful


def _find_lost_fcs(edited: Table, old: Trailers) -> Bools:
    """Return the rows whose good FCS may no longer look like one, as when an edit has changed their headers."""
    is_lost = np.zeros(len(edited.batch), bool)
    if len(rows := np.flatnonzero(old.has_good_fcs)):
        is_lost[rows] = (measure_trailers(edited)[rows] != old.sizes[rows]) | (read_fcs(edited.batch, rows) == 0)
    return is_lost
