"""Payload, ECN marks and CNPs against time. Each interval has its peak beside its mean, which would hide a burst."""

import numpy as np

from ibwire.analysis.series import PEAK, Series, TimeBins
from ibwire.table.columns import Ints, Records
from ibwire.transport.rows import Label

# Every rate is taken over at least this time. A burst that fills a switch's queue is longer.
WINDOW_NS = 20_000
# Two of the largest packets are no burst.
LONE_BYTES = 2 * 4096
# Rows are summed so many at a time. The sums of the latest so many windows stay open, and of as many of the fullest.
_ROWS, _OPEN_WINDOWS = 1 << 17, 1 << 16


class _PeakBins:
    """The sum of each interval, and that of its fullest window. Times are numbers of windows, in any order.

    A row that comes after its window was closed starts a new sum, so a peak may be too low but never too high.
    """

    def __init__(self, too_little: int = 0) -> None:
        self._too_little = too_little
        self._sums, self._peaks = TimeBins(0, np.add, 0), TimeBins(0, np.maximum, 0)
        # Each has a row of windows and a row of values.
        self._open: Ints = np.zeros((2, 0), np.int64)
        self._waiting: Ints = self._open

    def add(self, windows: Ints, values: Ints) -> None:
        self._sums.add_values(windows, values)
        self._waiting = np.hstack([self._waiting, [windows, values]])
        # A fixed number, so that which windows are closed does not depend on the batches.
        while self._waiting.shape[1] >= _ROWS:
            self._sum_waiting()

    def _sum_waiting(self) -> None:
        rows, self._waiting = np.hstack([self._open, self._waiting[:, :_ROWS]]), self._waiting[:, _ROWS:]
        windows, values = rows.take(np.argsort(rows[0], kind="stable"), axis=1)
        starts = np.flatnonzero(np.diff(windows, prepend=-1))
        windows, sums = windows[starts], np.add.reduceat(values, starts)
        self._peaks.add_values(windows, np.where(sums > self._too_little, sums, 0))
        is_open = np.ones(len(sums), bool)
        if len(sums) > 2 * _OPEN_WINDOWS:
            # A connection that falls silent keeps the end of its burst in the tracker, for any length of time.
            is_open[np.argpartition(sums[:-_OPEN_WINDOWS], -_OPEN_WINDOWS)[:-_OPEN_WINDOWS]] = False
        self._open = np.stack([windows[is_open], sums[is_open]])

    def list_series(self, name: str, scale: float, last: int, end_ns: int, has_peaks: bool) -> tuple[Series, ...]:
        """Return the mean of a window, times `scale`; and the peak, if it is ever more. Rows end at `last`."""
        if not self._sums.values.any():
            return ()
        self._sum_waiting()
        # The silence after the traffic takes no intervals, however long a hung job was watched.
        for bins in (self._sums, self._peaks):
            bins.extend_to(last)
        used = last // self._sums.width + 1
        edges = np.minimum(self._sums.edges[: used + 1], max(end_ns // WINDOW_NS, last) + 1)
        lines = {name: (means := self._sums.values[:used] / np.diff(edges))}
        if has_peaks and ((peaks := self._peaks.values[:used]) > means).any():
            lines[name + PEAK] = np.maximum(peaks, means)
        times = [edge * WINDOW_NS for edge in edges.tolist()]
        is_silent = end_ns > times[-1]
        if times[-2] < end_ns < times[-1]:
            times[-1] = end_ns
        return tuple(
            Series(
                label,
                (*times, end_ns) if is_silent else tuple(times),
                tuple(np.append(values * scale, (0, 0) if is_silent else values[-1] * scale).tolist()),
            )
            for label, values in lines.items()
        )


class RateCounter:
    """Sums the tracker's annotations over time, in bounded memory."""

    def __init__(self) -> None:
        self._new, self._resent = _PeakBins(LONE_BYTES), _PeakBins(LONE_BYTES)
        self._marks, self._cnps = _PeakBins(), _PeakBins()
        self._last = self._tick_ns = 0

    def add(self, annotations: Records) -> None:
        windows, label, size = annotations["time"] // WINDOW_NS, annotations["label"].copy(), annotations["size"]
        self._last = int(windows.max(initial=self._last))
        if not 0 < self._tick_ns <= WINDOW_NS:
            self._tick_ns = int(np.gcd.reduce(annotations["time"], initial=self._tick_ns))
        has_payload = (size > 0) & (label & (Label.COPY | Label.CNP) == 0)
        is_repeat = label & (Label.RESENT | Label.LATE) == Label.RESENT
        for bins, is_counted in ((self._new, has_payload & ~is_repeat), (self._resent, has_payload & is_repeat)):
            bins.add(windows[is_counted], size[is_counted])
        is_marked = label & (Label.MARKED | Label.COPY | Label.CNP) == Label.MARKED
        for bins, is_counted in ((self._marks, is_marked), (self._cnps, label & Label.CNP != 0)):
            bins.add(own := windows[is_counted], np.ones_like(own))

    def finish(self, duration_ns: int) -> tuple[tuple[Series, ...], ...]:
        """Return the `throughput`, `marks` and `cnps` of `Timelines`."""
        # A coarse clock puts all the packets of a tick in one window, which is no burst.
        rest, to_rate = (self._last, duration_ns, self._tick_ns <= WINDOW_NS), 8e9 / WINDOW_NS
        return (
            self._new.list_series("new", to_rate, *rest) + self._resent.list_series("resent", to_rate, *rest),
            self._marks.list_series("marked", 1, *rest),
            self._cnps.list_series("CNPs", 1, *rest),
        )
