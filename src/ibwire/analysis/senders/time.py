"""Divides each sender's time, from its first request to the answer to its last, by what it was doing."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import NONE, max_by_group, min_by_group
from ibwire.analysis.links import PauseCurve
from ibwire.analysis.senders.traffic import Traffic
from ibwire.table.columns import Ints


class SenderTimes(NamedTuple):
    """What `divide` needs. `recovering` and `throttled` are times by direction, which may overlap."""

    traffic: Traffic
    recovering: Ints
    throttled: Ints
    pauses: Sequence[PauseCurve]

    def divide(self, directions: Ints) -> Ints:
        """Return a row of `SenderTime` for each of some directions."""
        traffic = self.traffic.select(directions)
        rows, (starts, stops) = traffic.rows, _find_lifetimes(traffic)
        idle = np.minimum(traffic.sum(traffic.silences + rows["idle_ns"]), stops - starts)
        sending = np.minimum(traffic.sum(rows["sending_ns"] + traffic.stop - rows["end"]), stops - starts - idle)
        waiting = stops - starts - idle - sending
        recovering = _take(self.recovering[directions], waiting, sending, idle)
        paused = _take(_measure_pauses(traffic, self.pauses), sending, waiting, idle)
        throttled = _take(self.throttled[directions], sending, waiting)
        return np.column_stack([sending, waiting, recovering, paused, throttled, idle])


def _take(wanted: Ints, *sources: Ints) -> Ints:
    """Subtract a time from each of some others in turn, and return how much of it they had."""
    taken = np.zeros(len(wanted), np.int64)
    for source in sources:
        source -= (part := np.minimum(wanted - taken, source))
        taken += part
    return taken


def _find_lifetimes(traffic: Traffic) -> tuple[Ints, Ints]:
    starts = min_by_group(traffic.direction, len(traffic.ends), traffic.rows["start"])
    return starts, max_by_group(traffic.direction, len(traffic.ends), traffic.rows["done"])


def _measure_pauses(traffic: Traffic, curves: Iterable[PauseCurve]) -> Ints:
    """Return for each direction the time for which its priority was paused, by the queue that it obeyed longest."""
    return reduce(np.maximum, (measure_pause(traffic, each) for each in curves), np.zeros(len(traffic.ends), np.int64))


def measure_pause(traffic: Traffic, curve: PauseCurve) -> Ints:
    """Return for each direction the time for which one queue was paused, or 0 if it does not obey that queue."""
    ends, (priority, times, totals) = traffic.ends, curve
    if not len(times):
        return np.zeros(len(ends), np.int64)
    starts, stops = _find_lifetimes(traffic)
    own = np.rint(np.interp(stops, times, totals) - np.interp(starts, times, totals)).astype(np.int64)
    # A pause names no sender. One that it holds starts few bursts during it.
    during = traffic.sum(np.diff(np.interp(traffic.rows["start"] + [[0], [1]], times, totals), axis=0)[0] > 0.5)
    obeys = 2 * during / np.maximum(traffic.sum(np.ones_like(traffic.direction)), 1) < own / (stops - starts + 1)
    priorities = np.where(ends["priority"] != NONE, ends["priority"], ends["dscp"] >> 3)
    result: Ints = own * obeys * (priority is None or priorities == priority)
    return result
