"""Bounds a link's rate by its packets. No frame states it, yet it sets the length of a pause quantum."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import find_run_starts, mix, shift_left
from ibwire.flow_control import pause_ns
from ibwire.table.columns import Array, Ints, Records

# Ethernet's rates, in bits a second, and the ns of a quantum at each.
RATES = [int(each * 10**9) for each in (1, 2.5, 5, 10, 25, 40, 50, 100, 200, 400, 800, 1600)]
_QUANTUM_NS = np.array([pause_ns(1, rate) for rate in RATES])
# Packets that were on their way still arrive this long after a pause frame.
_IN_FLIGHT_NS = 10_000
# How many pauses must agree that they held, and that traffic restarted as they ran out.
_MIN_HELD, _MIN_RESTARTS = 8, 3
# Throughput is measured over intervals that are longer than the bursts in which software takes timestamps.
_INTERVAL_NS, _MIN_INTERVALS = 10**6, 4


class RateBounds(NamedTuple):
    """The least and the most that a link's rate can be, in bits a second."""

    least: int = RATES[0]
    most: int = RATES[-1]


class RateEvidence:
    """What the pauses of one sender, and the traffic that they stop, show of their link's rate."""

    def __init__(self) -> None:
        self.throughput, self.has_traffic, self.has_leaked = 0.0, False, False
        # For pauses that were renewed and that were resumed: how many there are, and would have run out at each rate.
        self.followed, self.outlasted = np.zeros((2, 1), np.int64), np.zeros((2, len(RATES)), np.int64)
        # At each rate: how many of those that ran out were followed by traffic at that very time.
        self.restarts = np.zeros(len(RATES), np.int64)

    def add_pauses(self, times: Ints, quanta: Ints, packets: Ints) -> None:
        """Add consecutive frames of one priority, and the sorted times of the packets that they should stop."""
        self.has_traffic |= bool(len(packets))
        at = np.flatnonzero(quanta[:-1])
        # From the first frame, since a float cannot hold the ns since 1970.
        times, packets = times - times[0], (packets - times[0]).astype(float)
        start, gap, asked = times[at, None], np.diff(times)[at, None], quanta[at, None] * _QUANTUM_NS

        def count_packets(after: Array, before: Array) -> Array:
            counts: Array = packets.searchsorted(start + np.minimum(before, gap)) - packets.searchsorted(start + after)
            return counts

        for kind, rows in enumerate((quanta[at + 1] > 0, quanta[at + 1] == 0)):
            self.followed[kind] += np.count_nonzero(rows)
            self.outlasted[kind] += (gap > np.maximum(1.01 * asked, 2 * _IN_FLIGHT_NS))[rows].sum(axis=0)
        self.has_leaked |= bool((count_packets(np.maximum(asked[:, -1:], _IN_FLIGHT_NS), gap) > 0).any())
        # Traffic ran up to the pause, stopped, and came back when it ran out, and not only for one packet.
        is_restart = (count_packets(-asked / 4, asked / 2) > 0) & (count_packets(asked / 2, 0.98 * asked) == 0)
        is_restart &= (count_packets(0.98 * asked, 1.1 * asked) > 0) & (count_packets(0.98 * asked, 1.5 * asked) > 1)
        self.restarts += is_restart.sum(axis=0)


def measure_throughput(packets: Records) -> float:
    """Return a rate that the busiest source kept up. A mirror may add up several sources, and copy packets."""
    if not len(packets):
        return 0
    sources, counts = np.unique(packets["src"], return_counts=True)
    own = np.flatnonzero(packets["src"] == sources[counts.argmax()])
    own = own[np.unique(mix(packets["key"][own], packets["psn"][own]), return_index=True)[1]]
    own = own[np.argsort(packets["time"][own], kind="stable")]
    times, bits = packets["time"][own], np.cumsum(8 * packets["size"][own])
    # Each interval takes in the silence before it, in which a late or coarse clock has hidden its packets.
    lasts = shift_left(find_run_starts(times // _INTERVAL_NS), True)
    rates = 1e9 * np.diff(bits[lasts]) / np.maximum(np.diff(times[lasts]), _INTERVAL_NS)
    return float(np.sort(rates)[(len(rates) - 1) // 2]) if len(rates) >= _MIN_INTERVALS else 0


def bound_rate(ends: Iterable[RateEvidence]) -> RateBounds:
    """Return the bounds that the evidence of a link's ends gives. Evidence that contradicts itself gives none."""
    least, most = RateBounds()
    for end in ends:
        least = max(least, next((rate for rate in RATES if rate >= 0.9 * end.throughput), RATES[0]))
        is_timed = (end.restarts >= _MIN_RESTARTS) & (2 * end.restarts > end.outlasted.sum(axis=0))
        if is_timed.any():
            rate = RATES[np.where(is_timed, end.restarts, 0).argmax()]
            least, most = max(least, rate), min(most, rate)
        elif end.has_traffic and not end.has_leaked:
            # A port renews or ends a pause while it still holds, and the silence bears that out.
            is_too_fast = (end.outlasted >= _MIN_HELD) & (2 * end.outlasted > end.followed)
            if possible := np.count_nonzero(~is_too_fast.any(axis=0)):
                most = min(most, RATES[possible - 1])
    return RateBounds(least, most) if least <= most else RateBounds()
