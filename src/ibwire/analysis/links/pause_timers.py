"""Models the timer of a paused port, and sums up its pauses in bounded memory.

A new frame replaces the running timer, and zero quanta end it (IEEE 802.3 annex 31B, and 802.1Qbb).
"""

from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import find_run_starts, shift_left
from ibwire.flow_control import pause_ns
from ibwire.table.columns import Ints

# How many of a timer's longest unbroken pauses are kept.
_LONGEST = 32


class Stretch(NamedTuple):
    """A time in which a port was paused, throughout or in part, and the frames that paused it."""

    start: int = 0
    stop: int = 0
    paused_ns: int = 0
    frames: int = 0
    first_frame: int = 0

    @property
    def share(self) -> float:
        return self.paused_ns / max(self.stop - self.start, 1)


class PauseTimer:
    """The paused peer's timer, on a link of `rate` bits a second."""

    def __init__(self, rate: int) -> None:
        self.rate, self.paused_ns = rate, 0
        self._longest = self._open = np.zeros((0, len(Stretch._fields)), np.int64)

    @property
    def longest(self) -> list[Stretch]:
        """The longest unbroken pauses that have ended, the longest first."""
        return [Stretch(*row) for row in self._longest.tolist()]

    def run(self, frames: Ints, times: Ints, quanta: Ints, gaps: Ints, *, is_last: bool) -> Ints:
        """Return the unbroken pauses that end, as rows of `Stretch`. `gaps` are the ns from each frame to the next."""
        asked = np.rint(quanta * pause_ns(1, self.rate)).astype(np.int64)
        paused, is_renewed = np.minimum(asked, gaps), (quanta > 0) & (asked >= gaps)
        self.paused_ns += int(paused.sum())
        firsts = np.flatnonzero(np.append(True, ~is_renewed[:-1]))
        lengths, counts = np.add.reduceat(paused, firsts), np.add.reduceat(quanta > 0, firsts)
        rows = np.column_stack([times[firsts], times[firsts] + lengths, lengths, counts, frames[firsts]])
        for start, _, length, count, frame in self._open:
            rows[0] = start, rows[0, 1], rows[0, 2] + length, rows[0, 3] + count, frame
        ended = len(rows) - bool(is_renewed[-1] and not is_last)
        self._open, rows = rows[ended:].copy(), rows[:ended][rows[:ended, 2] > 0]
        both = np.vstack([self._longest, rows])
        self._longest = both[np.argsort(-both[:, 2], kind="stable")[:_LONGEST]]
        return rows


class WorstWindow:
    """Finds the stretch, of any length, whose paused time is furthest above one part in `parts` of that length.

    This is Kadane's maximum subarray: the best window that ends with a pause starts where the balance was lowest.
    """

    def __init__(self, parts: int) -> None:
        self._parts, self._excess, self.worst = parts, 0, Stretch()
        # From that lowest point to the end of the last pause.
        self._open = np.zeros((0, len(Stretch._fields)), np.int64)

    def add(self, pauses: Ints) -> None:
        starts, stops, lengths, counts, frames = np.vstack([self._open, pauses]).T
        paused, counted = np.append(0, np.cumsum(lengths)), np.append(0, np.cumsum(counts))
        before, after = self._parts * paused[:-1] - starts, self._parts * paused[1:] - stops
        excess = after - np.minimum.accumulate(before)

        def ending_with(last: int) -> Stretch:
            first = before[: last + 1].argmin()
            sums = (each[last + 1] - each[first] for each in (paused, counted))
            return Stretch(*map(int, (starts[first], stops[last], *sums, frames[first])))

        if excess[best := int(excess.argmax())] > self._excess:
            self._excess, self.worst = int(excess[best]), ending_with(best)
        self._open = np.array([ending_with(len(starts) - 1)])


class PauseCurve(NamedTuple):
    """How long one queue had been paused by each time, so that `np.interp` gives the paused time of any interval."""

    # None for PAUSE, which stops the whole link.
    priority: int | None
    times_ns: Ints
    paused_ns: Ints


class CurveBuilder:
    """Keeps both ends of each pause. Past `most` points, it keeps the first and last in each cell of a grid."""

    def __init__(self, most: int) -> None:
        self._most, self._cell_bits = most, 0
        self.times: Ints = np.zeros(0, np.int64)
        self.paused: Ints = np.zeros(0, np.int64)

    def add(self, pauses: Ints) -> None:
        after = self.paused[-1:].sum() + np.cumsum(pauses[:, 2])
        times = np.append(self.times, pauses[:, :2])
        paused = np.append(self.paused, np.column_stack([after - pauses[:, 2], after]))
        kept = find_run_starts(times)
        while True:
            times, paused = times[kept], paused[kept]
            is_first = find_run_starts(times >> self._cell_bits)
            kept = is_first | shift_left(is_first, True)
            if np.count_nonzero(kept) <= self._most:
                break
            self._cell_bits += 1
        self.times, self.paused = times[kept], paused[kept]
