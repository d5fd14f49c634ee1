"""Ethernet's PAUSE and PFC: the paused time of each sender and priority."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from ibwire.analysis.links.events import WHOLE_LINK, PauseRequests
from ibwire.analysis.links.pause_timers import CurveBuilder, PauseCurve, PauseTimer, WorstWindow
from ibwire.analysis.links.rates import RateBounds
from ibwire.analysis.series import Series, SpanBins
from ibwire.findings.evidence import Tally
from ibwire.table.columns import Ints, Rows

# The rate at which to look for a storm that the bounds leave open, or else the bound nearest to it.
_ASSUMED_RATE = 25 * 10**9
# A window counts if it is paused for one part in so many of its length, and for so many ns in all.
_WINDOWS = {2: 10**6, 5: 3 * 10**6, 20: 10**7}
# It must hold this many frames; or the few that make so long a pause on a slow link.
_WINDOW_FRAMES, _FEW_FRAMES, _LONG_NS = 10, 3, 10**7
# An inferred rate gives the paused time if its bounds agree this well.
_AGREEMENT = 0.99


@dataclass(frozen=True)
class Pauses:
    """The pause statistics of one sender and priority. The exact times are None if the link's rate leaves them open."""

    sender: str
    port: int
    # None for PAUSE, which stops the whole link.
    priority: int | None
    # The frames that pause, and those that resume.
    frames: int
    resumes: int
    quanta: int
    paused_ns: int | None
    share: float | None
    longest_ns: int | None
    # At any rate that the link can have, the paused time lies between these.
    least_paused_ns: int
    most_paused_ns: int
    _: KW_ONLY
    # The bounds that the packets set on the link's rate. None where they set none, or the rate was given.
    least_rate: int | None = None
    most_rate: int | None = None
    # The worst window, if one is bad enough for a warning: its start, its length, and the least time paused in it.
    window_start_ns: int | None = None
    window_ns: int | None = None
    window_paused_ns: int | None = None


class PauseQueue:
    """The pause frames of one sender, capture port and priority. Its curve has at most `points` points."""

    def __init__(self, key: tuple[int, int, int], rates: RateBounds, points: int, *, is_given: bool) -> None:
        port, mac, priority = key
        self.sender, self.mac = (port, mac), mac.to_bytes(6).hex(":")
        self.priority = None if priority == WHOLE_LINK else priority
        self._rates, self._inferred = rates, RateBounds() if is_given else rates
        assumed = min(max(_ASSUMED_RATE, rates.least), rates.most)
        self._timers = {rate: PauseTimer(rate) for rate in (*rates, assumed)}
        # The fastest link is paused least, so what this timer shows is sure.
        self.sure, self.assumed = self._timers[rates.most], self._timers[assumed]
        self._windows, self._curve = {parts: WorstWindow(parts) for parts in _WINDOWS}, CurveBuilder(points)
        self._resumes = self._quanta = 0
        self.pausing = Tally()
        quanta = "pause.quanta" if self.priority is None else f"pfc.enable & {1 << priority} && pfc.quanta{priority}"
        self.filter = f"eth.src == {self.mac} && {f'frame.interface == {port} && ' * bool(port)}{quanta} > 0"
        # The last frame, its time and its quanta: how long it held is not known until the next.
        self._last: Ints = np.zeros((3, 0), np.int64)

    def feed(self, requests: PauseRequests, rows: Rows) -> None:
        frames, times, quanta = requests.frames[rows], requests.times[rows], requests.quanta[rows]
        if not self._last.size:
            self._timeline, self._last = SpanBins(int(times[0])), np.array([[0], times[:1], [0]])
        pausing = frames[quanta > 0]
        self.pausing.add(pausing)
        self._resumes += len(frames) - len(pausing)
        self._quanta += int(quanta.sum())
        self._run(np.stack([frames, times, quanta]))

    def _run(self, rows: Ints, *, is_last: bool = False) -> None:
        """Run the timers over more frames, given as a row each of frame numbers, times and quanta."""
        rows = np.hstack([self._last, rows])
        np.maximum.accumulate(rows[1], out=rows[1])
        (frames, times, quanta), gaps, self._last = rows[:, :-1], np.diff(rows[1]), rows[:, -1:].copy()
        for timer in self._timers.values():
            pauses = timer.run(frames, times, quanta, gaps, is_last=is_last)
            if timer is self.sure and len(pauses):
                self._timeline.add_spans(pauses[:, 0], pauses[:, 2])
                self._curve.add(pauses)
                for window in self._windows.values():
                    window.add(pauses)

    def finish(self, first_ns: int, last_ns: int) -> Pauses:
        """Run the timers to the end of the capture, and return the statistics."""
        self._run(np.array([[0], [last_ns], [0]]), is_last=True)
        least, most, rates = self.sure.paused_ns, self._timers[self._rates.least].paused_ns, self._inferred
        is_exact = self._rates != RateBounds() and least >= _AGREEMENT * most
        serious = [
            worst
            for parts, ns in _WINDOWS.items()
            if (worst := self._windows[parts].worst).paused_ns >= ns
            and worst.frames >= (_FEW_FRAMES if worst.paused_ns >= _LONG_NS else _WINDOW_FRAMES)
        ]
        self.window = window = max(serious, key=lambda each: each.paused_ns * each.share, default=None)
        return Pauses(
            *(self.mac, self.sender[0], self.priority, self.pausing.count, self._resumes, self._quanta),
            least if is_exact else None,
            compute_share(least, last_ns - first_ns) if is_exact else None,
            max((each.paused_ns for each in self.sure.longest), default=0) if is_exact else None,
            least,
            most,
            least_rate=None if rates.least == RateBounds().least < rates.most else rates.least,
            most_rate=None if rates.most == RateBounds().most else rates.most,
            window_start_ns=window.start - first_ns if window else None,
            window_ns=window.stop - window.start if window else None,
            window_paused_ns=window.paused_ns if window else None,
        )

    def make_series(self, first_ns: int, last_ns: int) -> tuple[Series, ...]:
        """Return the share of each interval of the capture that was spent paused, and its peaks if they are higher."""
        bins = self._timeline
        bins.extend_to(last_ns)
        lengths = np.diff(np.minimum(bins.edges, last_ns - bins.origin))
        used = np.flatnonzero(lengths > 0)
        name = f"{self.mac} {'the whole link' if self.priority is None else f'priority {self.priority}'}"
        shares = bins.make_series(name, used, np.minimum(bins.values[used] / lengths[used], 1), first_ns)
        return shares, *bins.list_peaks(shares)

    def make_curve(self, first_ns: int) -> PauseCurve:
        return PauseCurve(self.priority, self._curve.times - first_ns, self._curve.paused)


def compute_share(ns: int, duration_ns: int) -> float:
    return min(ns / max(duration_ns, 1), 1)
