"""Checks Ethernet's frame check sequence, where a capture stores it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ibwire import bulk
from ibwire.capture.batch import LINK_CODES
from ibwire.capture.record import CRC_ERROR, FCS_LENGTH, HAS_FCS
from ibwire.codec.checksums import FCS_POLYNOMIAL, FCS_SIZE
from ibwire.findings import Detection
from ibwire.findings.evidence import Tally
from ibwire.table.columns import Ints
from ibwire.table.extents import NO_END
from ibwire.table.frame_bytes import gather_bytes
from ibwire.table.table import Table

MIN_FRAME_SIZE = 60  # without the FCS; a shorter packet is padded
GOOD_RESIDUE = 0x2144DF1C  # the CRC of any frame that ends in its own


class FcsRows(NamedTuple):
    """The rows of a batch whose FCS is good, is wrong, or was flagged as wrong by the sniffer."""

    good: Ints
    wrong: Ints
    flagged: Ints
    # Four bytes follow the packet, and are not its FCS. The file does not say that it stores one.
    suspect: Ints


def check_fcs(table: Table) -> FcsRows:
    """Verify the FCS of the Ethernet frames that the file says have one, or that have four bytes after the packet."""
    batch = table.batch
    ends: Ints = np.zeros(len(table), np.int64)  # by the outermost length field
    for inner in table.dissections.extents.ends if len(table) else ():
        ends = inner if inner.max() < NO_END else np.where(inner < NO_END, inner, ends)
    extra = table.rows[batch.sizes[table.selection] == np.maximum(ends, MIN_FRAME_SIZE) + FCS_SIZE]
    if not (len(extra) or batch.flags.any()):
        return FcsRows(*[table.rows[:0]] * len(FcsRows._fields))
    has_four_extra_bytes = np.zeros(len(batch), bool)
    has_four_extra_bytes[extra] = True
    is_declared = (batch.flags & FCS_LENGTH == HAS_FCS) & (batch.sizes > FCS_SIZE)
    is_whole = (batch.links == LINK_CODES["ethernet"]) & (batch.sizes == batch.wire_lengths)
    rows = table.rows[(is_whole & (is_declared | has_four_extra_bytes))[table.rows]]
    starts, stops = batch.starts[rows], batch.starts[rows] + batch.sizes[rows]
    is_good = bulk.compute_crcs(batch.data, starts, stops, polynomial=FCS_POLYNOMIAL, width=32, state=0) == GOOD_RESIDUE
    is_padding = ~gather_bytes(batch, stops - FCS_SIZE, FCS_SIZE).any(axis=1)
    is_flagged = batch.flags & CRC_ERROR != 0
    is_known = (is_declared | is_flagged)[rows]
    wrong = rows[~is_good & is_known & (is_declared[rows] | ~is_padding)]
    flagged = np.setdiff1d(table.rows[is_flagged[table.rows]], wrong)
    return FcsRows(rows[is_good], wrong, flagged, rows[~is_good & ~is_known & ~is_padding])


class FcsErrors:
    """Counts the frames with a bad FCS."""

    def __init__(self) -> None:
        self._wrong, self._flagged = Tally(), Tally()
        # By interface.
        self._good = Counter[int]()
        self._suspect: dict[int, Tally] = defaultdict(Tally)

    def add(self, table: Table, rows: FcsRows) -> None:
        def count(tally: Tally, rows: Ints) -> None:
            tally.add(table.batch.first_number + rows)

        if not any(map(len, rows)):
            return
        interfaces = table.batch.interfaces
        count(self._wrong, rows.wrong)
        count(self._flagged, rows.flagged)
        self._good.update(dict(zip(*(each.tolist() for each in np.unique_counts(interfaces[rows.good])), strict=True)))
        for interface in np.unique(interfaces[rows.suspect]).tolist():
            count(self._suspect[interface], rows.suspect[interfaces[rows.suspect] == interface])

    def merge(self, later: "FcsErrors") -> None:
        self._wrong.merge(later._wrong)
        self._flagged.merge(later._flagged)
        self._good.update(later._good)
        for interface, tally in later._suspect.items():
            self._suspect[interface].merge(tally)

    def detect(self) -> Iterator[Detection]:
        wrong = Tally()
        wrong.merge(self._wrong)
        # Some taps put a timestamp there, so those bytes are an FCS only if they are a good one in most frames.
        for interface, tally in self._suspect.items():
            if self._good[interface] > tally.count:
                wrong.merge(tally)
        if wrong.count:
            yield wrong.detect("fcs.bad", "wrong")
        if self._flagged.count:
            yield self._flagged.detect("fcs.bad", "flagged")
