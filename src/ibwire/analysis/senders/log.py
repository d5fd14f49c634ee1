"""The tracker's bursts, in bounded memory.

When there are too many, the older ones of a flow that are close together become one. So what is lost is the short
waits, which matter least. If that is not enough, the longer waits go too, in all but the last part of the capture.
"""

import numpy as np

from ibwire.analysis.arrays import NONE, Columns, Runs, accumulate_max, argsort_groups, find_run_starts, shift_right
from ibwire.table.columns import Bools, Ints, Records
from ibwire.transport.rows import BURST, Burst

# Beside the columns of a burst, `bursts` is how many the row stands for, and `immediates` how many of their messages
# have immediate data. From `start` to `done`, packets went out for `sending_ns`, and none was in flight for `idle_ns`.
_COLUMNS = (*BURST, "bursts", "immediates", "sending_ns", "idle_ns")
# How the rows that become one are combined, where they are not added. Of the rest, the first row's value stays.
_REDUCERS: dict[str, np.ufunc] = {"start": np.minimum, "end": np.maximum, "done": np.maximum, "flags": np.bitwise_or}
_OF_FIRST, _NEW_READ = ("flow", "frame"), Burst.STARTS | Burst.IS_READ
_COARSEST_NS, _ROWS_PER_FLOW = 1 << 18, 6


def make_points(flows: Ints, frames: Ints, times: Ints) -> Records:
    """Return a burst for each of some single packets."""
    rows = np.zeros(len(flows), [(name, np.int64) for name in BURST])
    rows["flow"], rows["frame"], rows["packets"] = flows, frames, 1
    rows["start"] = rows["end"] = rows["done"] = times
    return rows


class BurstLog:
    """Keeps about `limit` rows, and a few for each flow. From `since_ns` on, it has each gap of `resolution_ns`."""

    def __init__(self, limit: int) -> None:
        self._limit = self._room = limit
        self._columns = {name: np.empty(0, np.int64) for name in _COLUMNS}
        self._count = self.resolution_ns = self.since_ns = 0

    def _view(self, start: int = 0) -> Columns:
        return {name: each[start : self._count] for name, each in self._columns.items()}

    def add(self, bursts: Records) -> None:
        # Rows are merged at a fixed count, so that the result does not depend on the batches.
        while len(bursts):
            part, bursts = np.split(bursts, [self._room - self._count])
            self._reserve(self._count + len(part))
            self._count += len(part)
            rows = self._view(self._count - len(part))
            for name in BURST:
                rows[name][:] = part[name]
            rows["bursts"][:], rows["idle_ns"][:], rows["sending_ns"][:] = 1, 0, rows["end"] - rows["start"]
            rows["immediates"][:] = rows["flags"] & Burst.HAS_IMMEDIATE != 0
            # A READ's first packet is its request, after which nothing is sent for a round trip.
            reads = np.flatnonzero(rows["flags"] & _NEW_READ == _NEW_READ)
            rows["packets"][reads] -= 1
            rows["sending_ns"][reads] = np.minimum(rows["sending_ns"][reads], rows["active_ns"][reads])
            if self._count == self._room:
                self._merge()

    def _reserve(self, count: int) -> None:
        for name, column in self._columns.items():
            if len(column) < count:
                self._columns[name] = np.empty(min(8 * count, self._room), np.int64)
                self._columns[name][: self._count] = column[: self._count]

    def _merge(self) -> None:
        rows = self._view()
        order = argsort_groups(rows["flow"])
        is_first, starts = find_run_starts(rows["flow"].take(order)), rows["start"].take(order)
        gaps = starts - shift_right(accumulate_max(rows["done"].take(order), is_first))
        self._room = self._limit + _ROWS_PER_FLOW * int(np.count_nonzero(is_first))
        is_first = self._choose_gaps(is_first, gaps, starts)
        joined, runs = np.flatnonzero(~is_first), Runs(order, is_first)
        rows["idle_ns"][order[joined]] += np.maximum(gaps[joined], 0)
        rows["flags"][order[joined]] &= ~_NEW_READ
        self._count = len(runs.firsts)
        for name, column in rows.items():
            reducer = _REDUCERS.get(name, np.add)
            column[: self._count] = column.take(runs.firsts) if name in _OF_FIRST else runs.reduce(reducer, column)

    def _choose_gaps(self, is_first: Bools, gaps: Ints, times: Ints) -> Bools:
        """Return the rows that are not joined to the one before. At least a quarter of the room is then free."""
        # The latest stay as they are, since they show which rank of a job that hangs stopped first.
        is_first = is_first | (times >= _find_threshold(times, self._room // 4))
        spare = 3 * self._room // 4 - int(np.count_nonzero(is_first))
        needed = 1 << max(_find_threshold(gaps[~is_first], spare) - 1, 0).bit_length()
        self.resolution_ns = max(self.resolution_ns, min(needed, _COARSEST_NS))
        is_open = ~is_first & (gaps >= self.resolution_ns)
        if np.count_nonzero(is_open) > spare:
            self.since_ns = max(self.since_ns, _find_threshold(times[is_open], spare // 2))
            is_old = is_open & (times < self.since_ns)
            is_open &= ~is_old | (gaps >= _find_threshold(gaps[is_old], spare // 2))
        result: Bools = is_first | is_open
        return result

    def finish(self, directions: Ints) -> Columns:
        """Return the rows with a direction in place of each flow's id, in the order of those and then of PSN."""
        flows = self._view()["flow"]
        flows[:] = directions[flows]
        if (flows[1:] < flows[:-1]).any() or NONE in flows[:1]:
            order = argsort_groups(flows + 1)[np.count_nonzero(flows == NONE) :]
            self._count = len(order)
            for column in self._columns.values():
                column[: len(order)] = column.take(order)
        return self._view()


def _find_threshold(values: Ints, count: int) -> int:
    """Return the least number that at most `count` of the values reach."""
    return int(np.partition(values, -count - 1)[-count - 1]) + 1 if len(values) > count else 0
