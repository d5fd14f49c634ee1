"""Stand-ins for parts of the collector, which keep in files what would take the most memory."""

from functools import reduce

import numpy as np

from ibwire.analysis.arrays import NONE
from ibwire.analysis.browsing.rows import RowFile
from ibwire.analysis.connections.figures import Times
from ibwire.table.columns import Ints, Records

_TIME = np.dtype([("flow", np.int32), ("ns", np.int64)])
_SHARES = 8


class StoredMessages(list[Records]):
    def __init__(self) -> None:
        self.file = RowFile()

    def append(self, rows: Records) -> None:
        self.file.add(rows)


class StoredTimes(Times):
    """Keeps the times in a file, and computes the percentiles of some connections at a time to save memory."""

    def __init__(self) -> None:
        self._file = RowFile()

    def add(self, flows: Ints, times_ns: Ints) -> None:
        is_known = times_ns != NONE
        self._file.add(np.rec.fromarrays([flows[is_known], times_ns[is_known]], dtype=_TIME))

    def compute_percentiles(self, owners: Ints, count: int) -> Ints:
        def compute(share: int) -> Ints:
            times, is_own = Times(), owners % _SHARES == share
            for rows in self._file.split():
                own = rows[is_own[rows["flow"]]]
                times.add(own["flow"].astype(np.int64), own["ns"])
            return times.compute_percentiles(owners, count)

        # Each connection has NONE, which is the least, in the other shares.
        return reduce(np.maximum, map(compute, range(_SHARES)))
