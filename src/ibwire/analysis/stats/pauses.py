"""The share of each interval for which a priority was paused."""

from collections.abc import Iterable

import numpy as np

from ibwire.analysis.links import Pauses
from ibwire.analysis.links.events import WHOLE_LINK, PauseRequests
from ibwire.analysis.links.rates import RateBounds
from ibwire.analysis.stats.frames import NATIVE
from ibwire.flow_control import pause_ns
from ibwire.table.columns import Floats, Ints


class _Queue:
    """The frames of one sender and priority since some time. `rate` is None if it leaves their length open."""

    def __init__(self, rate: int | None) -> None:
        self._quantum_ns = None if rate is None else pause_ns(1, rate)
        self._times = self._asked = np.zeros(0, np.int64)
        # The time paused from the start of the open interval to the first of `_times`.
        self._before = 0

    def add(self, times: Ints, quanta: Ints) -> None:
        self._times = np.maximum.accumulate(np.append(self._times, times))
        self._asked = np.append(self._asked, np.rint(quanta * (self._quantum_ns or pause_ns(1, RateBounds().least))))

    def _measure(self, until: Ints) -> Floats:
        """Return the time paused from the first of `_times` to each of some times."""
        # A frame replaces the running timer.
        totals = np.append(0, np.cumsum(np.minimum(self._asked[:-1], np.diff(self._times))))
        at = np.maximum(self._times.searchsorted(until, "right") - 1, 0)
        result: Floats = totals[at] + np.clip(until - self._times[at], 0, self._asked[at])
        return result

    def find_shares(self, starts: Ints, stops: Ints, open_ns: int) -> Floats:
        """Return the paused share of some intervals, or NaN where the rate decides. One began at `open_ns`."""
        paused = self._measure(stops) - self._measure(starts) + self._before * (starts == open_ns)
        return np.where(paused > 0, paused / np.maximum(stops - starts, 1) if self._quantum_ns else np.nan, 0)

    def forget(self, until_ns: int, open_ns: int, *, is_same_interval: bool) -> None:
        """Drop the frames that are replaced by some time, which is in the interval that began at `open_ns`."""
        first = max(int(self._times.searchsorted(until_ns, "right")) - 1, 0)
        start, stop = self._measure(np.array([open_ns, max(self._times[first], open_ns)]))
        self._before = self._before * is_same_interval + int(stop - start)
        self._times, self._asked = self._times[first:], self._asked[first:]


class PauseShares:
    """Times the pause frames at the rates that `analyze` found, or at a given `link_rate`."""

    def __init__(self, found: Iterable[Pauses], link_rate: int | None) -> None:
        self._rates = {
            (
                each.port,
                int(each.sender.replace(":", ""), 16),
                WHOLE_LINK if each.priority is None else each.priority,
            ): (None if each.paused_ns is None else each.most_rate or RateBounds().most)
            for each in found
        }
        self._link_rate, self._open_ns = link_rate, 0
        self._queues: dict[tuple[int, int, int], _Queue] = {}

    def add(self, requests: PauseRequests | None) -> None:
        for key, rows in requests.split_by_queue() if requests and len(requests.frames) else ():
            assert requests
            if key not in self._queues:
                self._queues[key] = _Queue(self._link_rate or self._rates.get(key))
            self._queues[key].add(requests.times[rows], requests.quanta[rows])

    def find_shares(self, starts: Ints, stops: Ints, priorities: Ints) -> Floats:
        """Return for each interval the share of the port that paused one of its `priorities` longest, or NaN."""
        shares = np.where(priorities & NATIVE, np.nan, 0)
        for (*_, priority), queue in self._queues.items():
            rows = np.flatnonzero((priorities >> priority & 1) | (priority == WHOLE_LINK))
            shares[rows] = np.maximum(shares[rows], queue.find_shares(starts[rows], stops[rows], self._open_ns))
        return shares

    def forget(self, until_ns: int, open_ns: int) -> None:
        """Say that all before a time is done with, but for the interval that began at `open_ns`."""
        for queue in self._queues.values():
            queue.forget(until_ns, open_ns, is_same_interval=open_ns == self._open_ns)
        self._open_ns = open_ns
