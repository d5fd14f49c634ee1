"""Time series of bounded size, for the charts of a report."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ibwire.table.columns import Array, Ints

_BINS = 1024
# In ns: longer than one pause on a fast link, and a power of two as the intervals are.
_SPAN_WINDOW = 1 << 20
# The end of the name of a series that has the peaks of the one before it.
PEAK = ", peak"


class Series(NamedTuple):
    """One named line of a chart against time. It has some thousand points at most, however long the capture."""

    name: str
    times_ns: Sequence[int]
    values: Sequence[float]


class TimeBins:
    """A value for each of 1,024 equal intervals from `origin`, for a capture whose end is not known yet.

    When time runs past the last interval, neighbours are combined by `merge` and the width doubles. Times are in ns.
    """

    def __init__(self, origin: int, merge: np.ufunc, empty: int) -> None:
        self.origin, self.width, self._merge, self._empty = origin, 1, merge, empty
        self.values = np.full(_BINS, empty, np.int64)

    @property
    def edges(self) -> Ints:
        """The boundaries of the intervals, in ns from the origin."""
        return np.arange(_BINS + 1) * self.width

    def extend_to(self, time: int) -> None:
        """Widen the intervals until they include this time."""
        while time - self.origin >= _BINS * self.width:
            merged = self._merge(self.values[::2], self.values[1::2])
            self.values, self.width = np.concatenate([merged, np.full_like(merged, self._empty)]), 2 * self.width

    def add_values(self, times: Ints, values: Ints) -> None:
        """Merge each value into the interval of its time."""
        if len(times):
            self.extend_to(int(times.max()))
            self._merge.at(self.values, (times - self.origin) // self.width, values)

    def add_spans(self, starts: Ints, lengths: Ints) -> None:
        """Add to each interval the time that these spans take of it. They must be in order and not overlap."""
        self.extend_to(int(starts[-1] + lengths[-1]))
        starts, edges = starts - self.origin, self.edges
        last = np.maximum(np.searchsorted(starts, edges, "right") - 1, 0)
        before = np.cumsum(lengths) - lengths
        self.values += np.diff(before[last] + np.clip(edges - starts[last], 0, lengths[last]))

    def make_series(self, name: str, bins: Ints, values: Array, first_ns: int) -> Series:
        """Return a series with a point at the start of each of these intervals, timed from `first_ns`."""
        times = (edge + self.origin - first_ns for edge in self.edges[bins].tolist())
        return Series(name, tuple(times), tuple(values.tolist()))


class SpanBins(TimeBins):
    """The time that spans take of each interval, and the most that they take of about a millisecond of it."""

    def __init__(self, origin: int) -> None:
        super().__init__(origin, np.add, 0)
        self._peaks = TimeBins(0, np.maximum, 0)
        # The window in which the last span ended, and the time taken of it so far.
        self._window = self._taken = 0

    def add_spans(self, starts: Ints, lengths: Ints) -> None:
        super().add_spans(starts, lengths)
        starts = starts - self.origin
        first, last = starts // _SPAN_WINDOW, (starts + lengths) // _SPAN_WINDOW
        # A long span fills the windows between its ends. One at each end will do: other intervals are full on average.
        windows = np.unique([first, np.minimum(first + 1, last), np.maximum(last - 1, first), last])
        edges = np.stack([windows, windows + 1]) * _SPAN_WINDOW
        at = np.maximum(np.searchsorted(starts, edges, "right") - 1, 0)
        before = (np.cumsum(lengths) - lengths)[at] + np.clip(edges - starts[at], 0, lengths[at])
        taken = before[1] - before[0] + self._taken * (windows == self._window)
        self._peaks.add_values(edges[0], taken)
        self._window, self._taken = int(windows[-1]), int(taken[-1])

    def list_peaks(self, shares: Series) -> tuple[Series, ...]:
        """Return the peaks that go with the shares of the first intervals, unless they would add nothing."""
        self._peaks.extend_to(_BINS * self.width - 1)
        peaks = np.maximum(self._peaks.values[: len(shares.values)] / _SPAN_WINDOW, shares.values)
        if self.width <= _SPAN_WINDOW or (peaks == shares.values).all():
            return ()
        return (Series(shares.name + PEAK, shares.times_ns, tuple(peaks.tolist())),)
