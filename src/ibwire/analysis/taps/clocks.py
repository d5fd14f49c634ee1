"""One timeline for taps whose clocks do not agree."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np

from ibwire.analysis.taps.matching import match_packets
from ibwire.capture.file_sets import CaptureFile
from ibwire.table.columns import Array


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

    def get_period(self, tap: int) -> Period:
        shift = self.shifts[tap]
        return Period(
            shift, shift + self.spans[tap], [(shift + start, shift + stop) for start, stop in self.holes[tap]]
        )

    @property
    def duration_ns(self) -> int:
        return max(shift + span for shift, span in zip(self.shifts, self.spans, strict=True))

    def split_by_tap(self, packets: Array) -> Iterator[tuple[int, Array]]:
        """Yield each tap that has any of these packets, with its packets in order and on the common timeline."""
        order = np.argsort(packets["frame"], kind="stable")
        for tap, rows in enumerate(np.split(order, np.searchsorted(packets["frame"][order], self.starts))):
            if len(rows):
                view = packets.take(rows)
                view["time"] += self.shifts[tap]
                yield tap, view


class Lag(NamedTuple):
    """How much later the other tap began than the one, and how many packets say so."""

    packets: int
    one: int
    other: int
    ns: int


def measure_lags(packets: Array, timeline: Timeline) -> list[Lag]:
    lags = []
    for (one, ours), (other, theirs) in combinations(timeline.split_by_tap(packets), 2):
        near, far = match_packets(ours, theirs, is_aligned=False)
        delays, is_back = near.measure_delays(far)[near.is_matched], near.way[near.is_matched] % 2 == 1
        # The time between the taps adds to one direction what it takes from the other.
        if medians := [np.median(each) for each in (delays[is_back], delays[~is_back]) if len(each)]:
            lags.append(Lag(len(delays), one, other, -round(np.mean(medians))))
    return lags


def align_clocks(timeline: Timeline, lags: Iterable[Lag]) -> tuple[Timeline, list[bool]]:
    """Return the timeline with the lags applied, best evidence first; and which taps could be tied to the first."""
    shifts, clock = [0] * len(timeline.spans), list(range(len(timeline.spans)))
    for _, one, other, ns in sorted(lags, reverse=True):
        if clock[one] != clock[other]:
            kept, moved = sorted((clock[one], clock[other]))
            step = (shifts[one] + ns - shifts[other]) * (1 if clock[other] == moved else -1)
            for tap in [tap for tap, each in enumerate(clock) if each == moved]:
                shifts[tap], clock[tap] = shifts[tap] + step, kept
    return timeline._replace(shifts=[each - min(shifts) for each in shifts]), [each == 0 for each in clock]
