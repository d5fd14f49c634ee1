"""congestion.incast: many hosts that send to one at the same time, and so share its port."""

import numpy as np

from ibwire.analysis.arrays import find_run_starts, max_by_group, sum_by_group
from ibwire.analysis.connections.cases import Cases
from ibwire.analysis.senders.traffic import Load, Traffic, join_spans
from ibwire.table.columns import Bools, Ints, factorize

# An incast has so many senders at once, of which each sends to all its peers at most this share of the receiver's rate.
_MIN_FAN_IN, _SENDER_SHARE = 8, 0.25
# In bits a second. Below it, no RDMA port is full.
_LOWEST_CONGESTED_RATE = 5 * 10**9


def find_incasts(traffic: Traffic, is_all_to_all: Bools) -> Cases:
    """Return for each receiver its worst moment, as a case of each flow that sends then."""
    at = np.flatnonzero(traffic.is_paced & ~is_all_to_all[traffic.direction])
    flow = traffic.source[at]
    if not _has_many_senders(traffic.ends["address"], flow[find_run_starts(flow)]):
        return Cases.collect("congestion.incast", at[:0])
    src, dst, start, stop = traffic.hosts[flow], traffic.hosts[flow ^ 1], traffic.begin[at], traffic.stop[at]
    peaks, moments, episodes = (each[dst] for each in _find_peaks(src, dst, start, stop))
    rate, size = 8e9 * traffic.rows["bytes"][at] / (stop - start), int(dst.max()) + 1
    rows = np.flatnonzero((peaks >= _MIN_FAN_IN) & (start <= moments) & (moments < stop))
    total = np.bincount(dst[rows], rate[rows], size)[dst[rows]]
    is_held = Load(src, start, stop, rate).get_rate(src[rows], moments[rows]) <= _SENDER_SHARE * total
    is_incast = (2 * sum_by_group(dst[rows], size, is_held)[dst[rows]] >= peaks[rows]) & (
        total >= _LOWEST_CONGESTED_RATE
    )
    rows, total = rows[is_incast], total[is_incast]
    return Cases.collect(
        "congestion.incast",
        flow[rows],
        frame=traffic.rows["frame"][at[rows]],
        at=moments[rows],
        senders=peaks[rows],
        rate=total,
        own_rate=rate[rows],
        episodes=episodes[rows],
    )


def _has_many_senders(addresses: Ints, flows: Ints) -> bool:
    if len(flows) < _MIN_FAN_IN:
        return False
    firsts = factorize(len(flows), [addresses[flows], addresses[flows ^ 1]]).first_rows
    return bool(np.unique(addresses[flows[firsts] ^ 1], return_counts=True)[1].max() >= _MIN_FAN_IN)


def _find_peaks(src: Ints, dst: Ints, start: Ints, stop: Ints) -> tuple[Ints, Ints, Ints]:
    """Return for each receiver the most hosts that send to it at once, when that is, and how often half as many do."""
    first, stops, _ = join_spans(factorize(len(src), [src, dst]).which, start, stop)
    fan_in, size = Load(dst[first], start[first], stops, np.ones(len(first))), int(dst.max()) + 1
    levels, moments = np.rint(fan_in.levels).astype(np.int64), np.zeros(size, np.int64)
    peaks = max_by_group(fan_in.hosts, size, levels)
    at = np.flatnonzero(levels == peaks[fan_in.hosts])[::-1]
    moments[fan_in.hosts[at]] = fan_in.times[at]
    rises = (levels == np.maximum(peaks[fan_in.hosts] // 2, _MIN_FAN_IN)) & (np.diff(levels, prepend=0) > 0)
    return peaks, moments, sum_by_group(fan_in.hosts, size, rises)
