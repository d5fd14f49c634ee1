"""flow.slow: a flow whose sender, while it sends, is slower than the senders of flows like it.

The rate is that of all that the host sends at the time, so a flow that shares its port with others is not slow.
"""

import numpy as np

from ibwire.analysis.arrays import shift_right, sum_by_group
from ibwire.analysis.connections.cases import Cases
from ibwire.analysis.senders.traffic import Traffic, join_spans
from ibwire.table.columns import Bools, Floats, Ints, factorize
from ibwire.transport.rows import Burst

# A flow's rate is measured on so many packets, in so many bursts. So many flows make a median.
_MIN_PACKETS, _MIN_BURSTS, _MIN_FLOWS = 16, 3, 3
# A slow flow has less than this share of the usual rate; and two in three of the others are within this factor of it.
_SLOW, _ALIKE = 0.62, 1.25
# This share of its bytes is within that factor of its own rate; and its host has so many slow packets.
_STEADY, _MIN_HOST_PACKETS = 0.8, 32


def find_slow_flows(traffic: Traffic, is_explained: Bools) -> Cases:
    """Return the cases, but for the directions that are known to be throttled."""
    at, cases = np.flatnonzero(traffic.is_paced), Cases.collect("flow.slow", traffic.direction[:0])
    own = traffic.rows["bytes"][at] / (traffic.stop - traffic.begin)[at]
    if not len(at) or own.min() >= _SLOW * own.max():
        return cases
    rates, starts = _Rates(traffic), traffic.rows["start"]
    # A link that is slow for only a part of the capture has a better average.
    half, three_quarters = np.percentile(starts[at], [50, 75])
    windows = np.ones(len(starts), bool), starts >= half, starts < half, starts >= three_quarters
    parts = (rates.compare(rates.is_clean & each, is_explained) for each in windows)
    return next((each for each in parts if len(each.direction)), cases)


class _Rates:
    """For each burst, the rates of its two hosts in bytes a nanosecond."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic, self._rows, self._flow, self._count = traffic, traffic.rows, traffic.source, len(traffic.ends)
        self._sent, period = self._measure(traffic.hosts[self._flow])
        # The bursts that show a rate, beside none that has uncounted packets or idle time.
        is_spoilt = np.bincount(period, traffic.has(Burst.IS_RESENT | Burst.HAS_GAP) | traffic.has_idle_time) > 0
        self.is_clean: Bools = traffic.is_paced & ~is_spoilt[period]

    def _measure(self, hosts: Ints) -> tuple[Floats, Ints]:
        """Return for each burst the rate of the period in which its host has one under way, and that period."""
        rows, begin = self._rows, self._traffic.begin
        first, stop, period = join_spans(hosts, begin, rows["end"])
        # The time before a period's first packet is not in it.
        size = np.bincount(period, rows["bytes"]) - rows["bytes"][first] / np.maximum(rows["packets"][first], 1)
        return (np.maximum(size, 1) / np.maximum(stop - begin[first], 1))[period], period

    def _sum(self, values: Ints | Floats | Bools) -> Floats:
        return np.bincount(self._flow, values, self._count).astype(float, copy=False)

    def compare(self, is_counted: Bools, is_explained: Bools) -> Cases:
        """Return the flows that are slow in these bursts."""
        ends, hosts, rows = self._traffic.ends, self._traffic.hosts, self._rows
        packets, bursts, size = (self._sum(rows[name] * is_counted) for name in ("packets", "bursts", "bytes"))
        time = self._sum(rows["bytes"] / self._sent * is_counted)
        rate, usual = size / np.maximum(time, 1), np.zeros(self._count)
        flows = np.flatnonzero((packets >= _MIN_PACKETS) & (bursts >= _MIN_BURSTS))
        is_read = 2 * self._sum(rows["bytes"] * is_counted * self._traffic.has(Burst.IS_READ)) > size
        kinds = [ends["mtu"][flows], ends["dscp"][flows], is_read[flows].astype(int)]
        for alike in factorize(len(flows), kinds).split() if len(flows) else ():
            usual[flows[alike]] = _find_usual_rate(rate[flows[alike]], hosts[flows[alike]])
        # A slow link is steadily so, unlike a host that is now and then descheduled or a window that runs out.
        is_steady = (self._sent * _ALIKE > rate[self._flow]) & (self._sent < _ALIKE * rate[self._flow])
        is_slow = (rate < _SLOW * usual) & (self._sum(rows["bytes"] * is_counted * is_steady) >= _STEADY * size)
        is_slow &= np.bincount(hosts, packets * is_slow)[hosts] >= _MIN_HOST_PACKETS
        slow = np.flatnonzero(is_slow & ~is_explained)
        if len(slow):
            slow = slow[2 * self._sum(rows["bytes"] * is_counted * self._find_held(usual))[slow] < size[slow]]
            slow = slow[~self._find_bursty(is_counted, np.maximum(_SLOW * usual, 2 * rate))[slow]]
        # The figures are of all its slow bursts, in whatever part of the capture.
        is_lagging, frames = self.is_clean & (self._sent < _SLOW * usual[self._flow]), np.zeros(self._count, np.int64)
        frames[self._flow[is_lagging][::-1]] = rows["frame"][is_lagging][::-1]
        sizes = rows["bytes"] * is_lagging
        rate = self._sum(sizes)[slow] / self._sum(sizes / self._sent)[slow]
        return Cases.collect(
            "flow.slow",
            slow,
            frame=frames[slow],
            rate=8e9 * rate,
            usual_rate=8e9 * usual[slow],
            time=self._sum((self._traffic.stop - self._traffic.begin) * is_lagging)[slow] * (1 - rate / usual[slow]),
            culprit=_blame(slow, flows, hosts),
        )

    def _find_bursty(self, is_counted: Bools, limits: Floats) -> Bools:
        """Return the flows in which a third of the bursts follow the packet before at more than the flow's limit.

        A slow link cannot do that. Such a flow waits within its messages, as when its window runs out.
        """
        traffic, size, is_single = self._traffic, self._rows["bytes"], self._rows["bursts"] == 1
        mtu, gaps = np.maximum(traffic.ends["mtu"][self._flow], 1), traffic.begin - shift_right(self._rows["end"])
        # A sniffer may take the time at either end of a packet, so the shorter of the two counts.
        shorter = np.minimum(shift_right(np.minimum((size - 1) % mtu + 1, size) * is_single), size)
        is_fast = (gaps > 0) & (shorter > gaps * limits[self._flow]) & (self._flow == shift_right(self._flow))
        result: Bools = 3 * self._sum(is_counted & is_single & is_fast) > self._sum(is_counted & is_single)
        return result

    def _find_held(self, usual: Floats) -> Bools:
        """Return the bursts that share a full port at their receiver with others that are as slow."""
        received, period = self._measure(self._traffic.hosts[self._flow ^ 1])
        size, limit = self._rows["bytes"], _SLOW * usual[self._flow]
        senders = np.bincount(period, size * self._sent) / np.maximum(np.bincount(period, size), 1)
        result: Bools = (received >= limit) & (senders[period] < limit)
        return result


def _find_usual_rate(rates: Floats, hosts: Ints) -> float:
    """Return the median, to which each host counts the same; or 0 if the flows are too few or too unlike."""
    order, weights = np.argsort(rates), 1 / np.bincount(hosts)[hosts]
    totals = np.cumsum(weights[order])
    usual = float(rates[order[totals.searchsorted(totals[-1] * 0.501)]])
    others = rates[rates >= _SLOW * usual]
    # The timestamps of a software capture make every flow's rate another.
    alike = np.count_nonzero((others > usual / _ALIKE) & (others < usual * _ALIKE))
    return usual if len(rates) >= _MIN_FLOWS and alike >= max(_MIN_FLOWS - 1, 2 * len(others) / 3) else 0


def _blame(slow: Ints, measured: Ints, hosts: Ints) -> Ints:
    """Return for each slow flow the end whose host has more of them; on a tie, the sender."""
    count, total = (sum_by_group(hosts[np.concatenate([each, each ^ 1])], len(hosts)) for each in (slow, measured))
    weight = count * count / np.maximum(total, 1)
    is_receiver = (weight[hosts[slow ^ 1]] > weight[hosts[slow]]) & (count[hosts[slow ^ 1]] > count[hosts[slow]])
    result: Ints = slow ^ is_receiver
    return result
