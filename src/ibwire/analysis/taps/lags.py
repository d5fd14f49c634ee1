"""How one tap's clock runs against another's, by the packets that both saw.

Queues only ever add to a packet's time between the taps, so the clocks show in the quickest packets of each direction.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import find_run_starts, sum_by_group
from ibwire.analysis.taps.matching import match_packets
from ibwire.table.columns import Array

# The share of packets that may be quicker than the path, through a wrong match or a late timestamp.
QUICKEST = 0.02
# How many pairs of hosts are measured between two taps.
BUSIEST = 4
# No clock that works is off by more.
MAX_DRIFT = 2e-3
_BINS, _MIN_BINS, _ROUNDS = 32, 4, 3
# In ns: the error of the best lag; and what is added if there is one direction only, or hardly a packet.
_LEAST_ERROR, _BLIND_ERROR = 1000, 100_000


class Lag(NamedTuple):
    """What two taps' clocks read at the start and at the end of the traffic of two hosts, and how far to trust that."""

    error_ns: float
    one: int
    other: int
    readings: list[tuple[float, float]]


def measure_lags(one: int, ours: Array, other: int, theirs: Array) -> Iterator[Lag]:
    """Yield a lag for each of the busiest pairs of hosts, since each pair may have a path of its own."""
    near, far = match_packets(ours, theirs, is_aligned=False)
    counts, delays = sum_by_group(near.hosts[near.is_matched], 0), near.measure_delays(far)
    for hosts in np.argsort(-counts, kind="stable")[: min(BUSIEST, np.count_nonzero(counts))].tolist():
        ways = (np.flatnonzero(near.is_matched & (near.way == 2 * hosts + is_back)) for is_back in (0, 1))
        error, readings = _fit([(ours["time"][rows], delays[rows]) for rows in ways if len(rows)])
        yield Lag(error, one, other, readings)


def _fit(ways: list[tuple[Array, Array]]) -> tuple[float, list[tuple[float, float]]]:
    """Return a lag's error and readings, from the times and the delays of one direction or both."""
    # Which way is which is not known yet, so each is tried by its lowest delays and by its highest.
    slopes = [_fit_slope(times, delays, side) for times, delays in ways for side in (QUICKEST, 1 - QUICKEST)]
    _, _, drift = min(slopes)
    levels = sorted((delays - drift * times for times, delays in ways), key=np.median)
    if len(levels) == 1:
        low, offset, high = np.quantile(levels[0], [0.25, 0.5, 0.75])
    else:
        # The time between the taps adds to one direction what it takes from the other.
        low, high = np.quantile(levels[0], 1 - QUICKEST), np.quantile(levels[1], QUICKEST)
        offset = (low + high) / 2
    is_blind = len(levels) == 1 or sum(map(len, levels)) < _MIN_BINS
    ends = min(int(times.min()) for times, _ in ways), max(int(times.max()) for times, _ in ways)
    error = _LEAST_ERROR + abs(high - low) / 2 + _BLIND_ERROR * is_blind
    return float(error), [(time, time + offset + drift * time) for time in ends]


def _fit_slope(times: Array, delays: Array, side: float) -> tuple[float, float, float]:
    """Return the error, the size and the value of the slope of one edge of the delays. It is 0 if noise explains it."""
    span = int(np.ptp(times)) + 1
    bins, slope = ((times - times.min()) / span * _BINS).astype(np.int8), 0.0
    firsts = np.flatnonzero(find_run_starts(np.sort(bins)))
    if len(firsts) < _MIN_BINS:
        return np.inf, 0, 0
    picks = firsts + np.rint(side * (np.diff(firsts, append=len(bins)) - 1))
    # Only bins near each other are compared, so that few pairs have a clock's step, or a queue's start, between them.
    one, other = np.nonzero(np.triu(np.tri(len(firsts), k=len(firsts) // 4), 1))
    # The slope within a bin decides which of its packets is at the edge, so the estimate is refined.
    for _ in range(_ROUNDS):
        edge = np.lexsort((delays - slope * times, bins))[picks.astype(np.int64)]
        x, y = times[edge], delays[edge]
        # Theil and Sen's estimate, which a few queued bins do not move.
        slope = float(np.median((y[other] - y[one]) / (x[other] - x[one])))
    residuals = y - slope * x
    # The first term keeps a short run of packets from looking exact.
    error = (10 + float(np.quantile(np.abs(residuals - np.median(residuals)), 0.75))) / span
    if abs(slope) > MAX_DRIFT:
        return np.inf, 0, 0
    return (error, abs(slope), slope) if abs(slope) > 2 * error else (error, 0, 0)
