"""One timeline for taps whose clocks do not agree."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from ibwire.analysis.taps.lags import BUSIEST, MAX_DRIFT, Lag, measure_lags
from ibwire.analysis.taps.matching import list_host_pairs
from ibwire.capture.file_sets import CaptureFile
from ibwire.table.columns import Array

Time = TypeVar("Time", int, Array)

_SECOND = 1e9


class Period(NamedTuple):
    start: int
    stop: int
    holes: Sequence[tuple[int, int]]


def find_holes(files: Sequence[CaptureFile]) -> list[tuple[int, int]]:
    """Return the times that one tap lacks through damage. A file that gave no frame may belong between any two."""
    timed = [
        (each, each.first_ns, each.last_ns) for each in files if each.first_ns is not None and each.last_ns is not None
    ]
    is_any_lost = any(each.error and not each.frames for each in files)
    return [
        (stop - timed[0][1], start - timed[0][1])
        for (file, _, stop), (_, start, _) in pairwise(timed)
        if file.error or is_any_lost
    ]


class Timeline(NamedTuple):
    """When each tap ran. A packet's time counts from its own tap's first frame, and its number gives its tap."""

    # The number of the first frame of each tap but the first.
    starts: Array
    # When each tap's first frame was, from the earliest of them; and how long it ran.
    shifts: Sequence[int]
    spans: Sequence[int]
    # The times that each tap lacks because a file is damaged, as pairs that count from its first frame.
    holes: Sequence[Sequence[tuple[int, int]]]
    # What each tap's clock loses against the first's, as a share of the time. Empty until they are aligned.
    drifts: Sequence[float] = ()

    def convert(self, tap: int, time: Time) -> Time:
        """Return a tap's time, or times, on the common timeline."""
        lost = np.rint(time * (self.drifts[tap] if self.drifts else 0)).astype(np.int64)
        result: Time = time + self.shifts[tap] + (int(lost) if isinstance(time, int) else lost)
        return result

    def get_period(self, tap: int) -> Period:
        holes = [(self.convert(tap, start), self.convert(tap, stop)) for start, stop in self.holes[tap]]
        return Period(self.shifts[tap], self.convert(tap, self.spans[tap]), holes)

    @property
    def duration_ns(self) -> int:
        return max(self.convert(tap, span) for tap, span in enumerate(self.spans))

    def split_by_tap(self, packets: Array) -> Iterator[tuple[int, Array]]:
        """Yield each tap that has any of these packets, with its packets in order and on the common timeline."""
        order = np.argsort(packets["frame"], kind="stable")
        for tap, rows in enumerate(np.split(order, np.searchsorted(packets["frame"][order], self.starts))):
            if len(rows):
                view = packets.take(rows)
                view["time"] = self.convert(tap, view["time"])
                yield tap, view


def list_lags(packets: Array, timeline: Timeline) -> list[Lag]:
    views = dict(timeline.split_by_tap(packets))
    hosts = {tap: list_host_pairs(view) for tap, view in views.items()}
    related = (taps for taps in combinations(views, 2) if not hosts[taps[0]].isdisjoint(hosts[taps[1]]))
    return [lag for one, other in related for lag in measure_lags(one, views[one], other, views[other])]


def align_clocks(timeline: Timeline, lags: Iterable[Lag]) -> tuple[Timeline, list[bool]]:
    """Return the timeline that fits the lags best; and which taps could be tied to the first.

    All are fitted at once, by least squares, so that errors do not add up along a ring of taps.
    """
    count, by_taps = len(timeline.spans), defaultdict[tuple[int, int], list[Lag]](list)
    clock = np.arange(count)
    for lag in sorted(lags):
        by_taps[lag.one, lag.other].append(lag)
        kept, moved = sorted(clock[[lag.one, lag.other]])
        clock[clock == moved] = kept
    # The unknowns are each tap's shift, and the ns that it loses in a second: none, unless the lags show it.
    rows, wanted = list(np.eye(2 * count)[count:] / (MAX_DRIFT * _SECOND)), [0.0] * count
    for error, one, other, readings in (lag for each in by_taps.values() for lag in each[:BUSIEST]):
        for ours, theirs in readings:
            rows.append(row := np.zeros(2 * count))
            row[[one, other, count + one, count + other]] = np.array([1, -1, ours / _SECOND, -theirs / _SECOND]) / error
            wanted.append((theirs - ours) / error)
    # The first of the taps that are tied together keeps its clock.
    is_free, solution = np.tile(clock != np.arange(count), 2), np.zeros(2 * count)
    solution[is_free] = np.linalg.lstsq(np.array(rows)[:, is_free], wanted, rcond=None)[0]
    shifts, drifts = list(map(round, solution[:count])), np.clip(solution[count:] / _SECOND, -MAX_DRIFT, MAX_DRIFT)
    aligned = timeline._replace(shifts=[each - min(shifts) for each in shifts], drifts=drifts.tolist())
    return aligned, (clock == 0).tolist()
