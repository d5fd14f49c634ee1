"""InfiniBand's link-level flow control: the credit of each port on each VL, and whether it ran out or was exceeded.

A port's credit is its peer's limit (FCCL) less what it has sent (FCTBS), in 64-byte blocks modulo 4096. Only what the
capture confirms is used. The data between two of the port's link packets must add up to the second one's FCTBS, and a
packet is past the limit only if the peer's next limit does not cover it either.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ibwire.analysis.limits import Limits
from ibwire.analysis.links.events import DATA, LanePackets
from ibwire.analysis.series import Series, TimeBins
from ibwire.findings import Detection
from ibwire.findings.evidence import Tally, unite
from ibwire.flow_control import CREDIT_MODULUS, MAX_CREDIT
from ibwire.headers.flow_control import LinkOp
from ibwire.table.columns import Array, Bools, Ints, factorize

# In blocks. Further past the limit than this is more likely a count that has wrapped unseen.
_MAX_DEBT = MAX_CREDIT // 2
_MASK = CREDIT_MODULUS - 1
_UNKNOWN_OP = -2
_UNKNOWN_CREDIT = CREDIT_MODULUS
# Some waiting is how credits work, so starvation is a warning only from this share of the time, or this long a wait.
_WARNING_SHARE, _WARNING_WAIT_NS = 0.1, 10**6
# The share must be this many times as large if the sniffer misses packets.
_LOSSY_FACTOR = 3


@dataclass(frozen=True)
class Credit:
    """The credit statistics of one sending port on one VL, in 64-byte blocks.

    The figures that need both directions of the link are None without them.
    """

    port: int
    vl: int
    link_packets: int
    packets: int
    least: int | None
    typical: int | None
    starved_ns: int | None
    starved_share: float | None
    longest_starved_ns: int | None
    packets_over: int | None
    blocks_over: int | None
    # How often FCTBS showed that the capture lacks data packets, or has some twice.
    gaps: int


class _LaneState(NamedTuple):
    """One VL's credit state, which is kept between batches. Counts are in blocks."""

    sent: int = 0
    announced: int = 0
    own_op: int = _UNKNOWN_OP
    limit: int = 0
    peer_op: int = _UNKNOWN_OP
    last_cost: int = 0
    # Whether the data added up to the last FCTBS, so that the capture seems to have missed none.
    is_complete: bool = True
    # None if it is not known.
    credit: int | None = None
    # While there is too little credit for a packet: the frame and the time at which it ran out.
    starved_since: tuple[int, int] | None = None


def _compute_credit(limit: Ints, sent: Ints) -> Ints:
    """Return the blocks that each limit (FCCL) still allows after those sent; negative if the limit is exceeded."""
    credit: Ints = MAX_CREDIT - ((MAX_CREDIT - limit + sent) & _MASK)
    return credit


def _find_previous(mask: Bools) -> Ints:
    """Return for each row the index of the last true row up to and including it, or -1."""
    return np.maximum.accumulate(mask * np.arange(1, len(mask) + 1)) - 1


def _find_next(mask: Bools) -> Ints:
    """Return for each row the index of the first true row after it, or the number of rows."""
    size = len(mask)
    return np.append(np.flatnonzero(mask), size).take(np.cumsum(mask))


def _take_or(values: Array, rows: Ints, otherwise: int) -> Array:
    """Return the values at these rows, with `otherwise` for row -1 and for the row past the end."""
    return np.concatenate([values, [otherwise]], dtype=values.dtype, casting="unsafe").take(rows)


def _shift_right(values: Array, first: int) -> Array:
    """Return for each row the value of the row before it, and `first` for the first."""
    return np.concatenate([[first], values[:-1]], dtype=values.dtype, casting="unsafe")


class _Lane:
    """The credit of one port on one VL, from its own packets and its peer's link packets."""

    def __init__(self, port: int, vl: int, time: int) -> None:
        self.port, self.vl, self._time, self._state = port, vl, time, _LaneState()
        self.first_frame = self.link_packets = self.packets = self.limits = self.backward_limits = self.gaps = 0
        # The ns spent with each amount of credit, from -_MAX_DEBT up.
        self.durations = np.zeros(_MAX_DEBT + MAX_CREDIT + 1)
        self.least, self.timeline = _UNKNOWN_CREDIT, TimeBins(time, np.minimum, _UNKNOWN_CREDIT)
        self.starved, self.starved_ns, self.longest_ns, self.longest_frame = Tally(), 0, 0, 0
        self.overruns, self.packets_over, self.blocks_over, self.unconfirmed = Tally(), 0, 0, Tally()
        # Whether a later limit confirms that the port sent too much.
        self.is_overrun_confirmed = False

    @property
    def typical(self) -> int:
        """The median credit over time, in blocks."""
        total = np.cumsum(self.durations)
        return int(np.searchsorted(total, total[-1] / 2)) - _MAX_DEBT if total[-1] else self.least

    @property
    def starved_share(self) -> float:
        """The share of the time with known credit in which there was too little for a packet."""
        return self.starved_ns / max(float(self.durations.sum()), 1)

    def summarize(self, *, is_known: bool) -> Credit:
        """Return the lane's statistics; unless its credit `is_known`, only the counts of packets and gaps."""
        counts = self.port, self.vl, self.link_packets, self.packets
        if not is_known:
            return Credit(*counts, *(None,) * 7, self.gaps)
        starved = self.starved_ns, self.starved_share, self.longest_ns
        return Credit(*counts, self.least, self.typical, *starved, self.packets_over, self.blocks_over, self.gaps)

    def make_series(self, first_ns: int) -> Series:
        used = np.flatnonzero(self.timeline.values != _UNKNOWN_CREDIT)
        return self.timeline.make_series(f"Port {self.port} VL {self.vl}", used, self.timeline.values[used], first_ns)

    def feed(self, packets: LanePackets, count: int) -> None:
        """Account for the first `count` packets. The rest are only a look ahead, and will be fed again."""
        state, current, size = self._state, slice(count), len(packets.frames)
        ops, counts = packets.ops, packets.blocks
        is_data, is_limit = ops == DATA, packets.ports != self.port
        is_own = ~is_data & ~is_limit
        own, peer, data = _find_previous(is_own), _find_previous(is_limit), _find_previous(is_data)
        next_own, next_peer, next_data = _find_next(is_own), _find_next(is_limit), _find_next(is_data)
        own_op, peer_op = _take_or(ops, own, state.own_op), _take_or(ops, peer, state.peer_op)

        # Sixteen bits may overflow, which is harmless modulo 4096.
        spent = np.cumsum(counts * is_data, dtype=np.int16)
        sent = (_take_or(counts - spent, own, state.sent) + spent) & _MASK
        announced, limit = _take_or(counts, own, state.announced), _take_or(packets.limits, peer, state.limit)
        was_up = _shift_right(own_op, state.own_op) != _UNKNOWN_OP
        is_miscount = is_own & was_up & (sent != _shift_right(sent, state.sent))
        is_gap = is_miscount & (ops == LinkOp.NORMAL)
        # After the last link packet, the capture is taken to be as complete as it was before it.
        was_complete = _take_or(~is_gap, own, state.is_complete)
        is_complete = np.where(next_own < size, ~_take_or(is_miscount, next_own, False), was_complete)

        credit = _compute_credit(limit, sent)
        # While a link comes up, one end may still be counting from before the link went down.
        is_known = (own_op == peer_op) & (own_op != _UNKNOWN_OP) & (credit >= -_MAX_DEBT)
        # A limit that then stands still was not replaced by one that the capture missed.
        next_limit = _take_or(packets.limits, next_peer, -1)
        is_unchanged = next_limit == limit
        is_known &= is_complete | (is_own & ((credit > 0) | is_unchanged))

        miscounts, debt = np.cumsum(is_miscount), -_compute_credit(next_limit, sent)
        is_confirmed = (_take_or(miscounts, next_peer, 0) == miscounts) & ~is_gap & (debt > 0) & (debt <= -credit)
        # With no later limit to go by, the last one is trusted only if the sniffer has missed nothing so far.
        has_next = next_peer < size
        is_sure = has_next & (is_unchanged | is_confirmed)
        has_missed = (
            self.gaps or self.unconfirmed.count or (is_gap | (has_next & ~is_sure & (credit < 0) & is_known)).any()
        )
        is_sure |= ~has_next & (not has_missed)
        cost = np.where(is_gap, (announced - _shift_right(announced, state.announced)) & _MASK, counts * is_data)
        is_past = is_known & (credit < 0) & (cost > 0)
        is_known &= (credit >= 0) | is_sure
        is_over = (is_past & is_sure)[current]
        self.overruns.add(packets.frames[current][is_over])
        self.unconfirmed.add(packets.frames[current][(is_past & ~is_sure)[current]])
        self.is_overrun_confirmed |= bool((is_over & has_next[current]).any())
        self.packets_over += int((is_over & is_data[current]).sum())
        self.blocks_over += int(np.minimum(cost, np.where(has_next, debt, -credit))[current][is_over].sum())

        last_cost = _take_or(counts, data, state.last_cost)
        wanted = np.where(next_data < size, _take_or(counts, next_data, 0), np.maximum(last_cost, 1))
        # A VL that was never used has no buffer either; and a port that sends before a new limit was not waiting.
        is_used = (last_cost > 0) | (sent > 0) | ((next_data < size) & (own_op == LinkOp.NORMAL))
        is_starved = is_known & (is_complete | is_unchanged) & is_used & (credit < wanted) & (next_peer <= next_data)

        times = np.maximum.accumulate(np.maximum(packets.times[current], self._time))
        self._record_credit(times, credit[current], is_known[current])
        since = self._record_starvation(packets.frames[current], times, is_starved[current])
        had_limit = _shift_right(peer_op, state.peer_op) == LinkOp.NORMAL
        is_backward = (
            is_limit
            & had_limit
            & (ops == LinkOp.NORMAL)
            & (_compute_credit(limit, _shift_right(limit, state.limit)) < 0)
        )
        self.first_frame = self.first_frame or int(packets.frames[is_own.argmax()]) * bool(is_own[current].any())
        self.link_packets += int(is_own[current].sum())
        self.packets += int(is_data[current].sum())
        self.limits += int(is_limit[current].sum())
        self.backward_limits += int(is_backward[current].sum())
        self.gaps += int(is_gap[current].sum())
        last = count - 1
        self._time = int(times[last])
        carried = (column[last].item() for column in (sent, announced, own_op, limit, peer_op, last_cost, was_complete))
        self._state = _LaneState(*carried)._replace(
            credit=int(credit[last]) if is_known[last] else None, starved_since=since
        )

    def _record_credit(self, times: Ints, credit: Ints, is_known: Bools) -> None:
        """Add the credit after each packet to the distribution, the minimum and the timeline."""
        if self._state.credit is not None:
            self.durations[self._state.credit + _MAX_DEBT] += int(times[0]) - self._time
        if is_known.any():
            lasted = np.diff(times, append=times[-1])[is_known]
            self.durations += np.bincount(credit[is_known] + _MAX_DEBT, lasted, len(self.durations))
            self.least = min(self.least, int(credit[is_known].min()))
            self.timeline.add_values(times[is_known], credit[is_known].astype(np.int64))

    def _record_starvation(self, frames: Ints, times: Ints, is_starved: Bools) -> tuple[int, int] | None:
        """Count the intervals without credit. Return the first frame and time of one that has not ended."""
        since = self._state.starved_since
        was_starved = _shift_right(is_starved, since is not None)
        begins = is_starved & ~was_starved
        self.starved.add(frames[begins])
        firsts, starts = frames[begins], times[begins]
        if since:
            firsts, starts = np.append(since[0], firsts), np.append(since[1], starts)
        if not len(starts):
            return None
        lengths = np.append(times[was_starved & ~is_starved], times[-1])[: len(starts)] - starts
        self.starved_ns += int(lengths.sum()) - (self._time - since[1] if since else 0)
        if lengths.max() > self.longest_ns:
            self.longest_ns, self.longest_frame = int(lengths.max()), int(firsts[lengths.argmax()])
        return (int(firsts[-1]), int(starts[-1])) if is_starved[-1] else None


class CreditAnalyzer:
    """Sorts link packets and data packets into lanes, and reports each lane's credit."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._lanes: dict[tuple[int, int], _Lane] = {}
        self._pending: list[LanePackets] = []
        self._pending_count = 0
        self.is_full = False

    def feed(self, packets: LanePackets) -> None:
        if not len(packets.frames):
            return
        # Data that comes before the first link packet tells nothing.
        if not self._pending:
            if not (is_link := packets.ops != DATA).any():
                return
            packets = packets.take(slice(is_link.argmax(), None))
        self._pending.append(packets)
        self._pending_count += len(packets.frames)
        while self._pending_count >= self._limits.credit_step + self._limits.credit_lookahead:
            self._process(self._limits.credit_step)

    def _process(self, count: int) -> None:
        """Give the first `count` pending packets to their lanes, which also see some of those that follow."""
        pending = LanePackets(*map(np.concatenate, zip(*self._pending, strict=True)))
        self._pending, self._pending_count = [pending.take(slice(count, None))], self._pending_count - count
        packets, last_frame = pending.take(slice(count + self._limits.credit_lookahead)), pending.frames[count - 1]
        # Ports 0 and 1 are the two directions of one link, 2 and 3 of the next, and so on.
        for rows in factorize(len(packets.frames), [packets.ports >> 1, packets.vls]).split():
            both = packets.take(rows)
            for port in (int(both.ports[0]), int(both.ports[0]) ^ 1):
                own = both.take(np.flatnonzero((both.ports == port) | (both.ops != DATA)))
                due = int(np.searchsorted(own.frames, last_frame, "right"))
                if due and (lane := self._get_or_add_lane(port, own)):
                    lane.feed(own, due)

    def _get_or_add_lane(self, port: int, packets: LanePackets) -> _Lane | None:
        if (key := (port, int(packets.vls[0]))) not in self._lanes:
            if len(self._lanes) == self._limits.lanes:
                self.is_full = True
                return None
            self._lanes[key] = _Lane(*key, int(packets.times[0]))
        return self._lanes[key]

    def finish(self, first_ns: int, *, is_sampled: bool) -> tuple[list[Credit], list[Detection], list[Series]]:
        """Return the lanes' statistics, detections and timelines, with the worst lane first."""
        if self._pending_count:
            self._process(self._pending_count)
        lanes = [lane for _, lane in sorted(self._lanes.items()) if lane.link_packets]
        known = [lane for lane in lanes if self._is_credit_known(lane)]
        known.sort(key=lambda lane: (-lane.blocks_over, -lane.starved_ns, lane.least))
        unknown = [lane for lane in lanes if not self._is_credit_known(lane)]
        credits = [lane.summarize(is_known=True) for lane in known] + [
            lane.summarize(is_known=False) for lane in unknown
        ]
        # Each is a sign that the sniffer missed a data packet or a limit.
        misses = is_sampled + sum(lane.gaps * (lane.packets > 0) + lane.unconfirmed.count for lane in lanes)
        detections = [*_detect_overrun(known, misses), *_detect_starvation(known, misses)]
        if unknown:
            tally = Tally.of([lane.first_frame for lane in unknown])
            detections.append(tally.detect("credit.unknown", **_name_lane(unknown[0], unknown)))
        return credits, detections, [lane.make_series(first_ns) for lane in known]

    def _is_credit_known(self, lane: _Lane) -> bool:
        # A limit never goes back. Where it often seems to, one port of the capture holds both directions.
        both = [lane, self._lanes.get((lane.port ^ 1, lane.vl), lane)]
        return lane.least != _UNKNOWN_CREDIT and all(10 * each.backward_limits <= each.limits for each in both)


def _name_lane(worst: _Lane, affected: list[_Lane]) -> dict[str, Any]:
    """Return the facts that every finding about credit has: which lane it describes, and how many others have it."""
    return {"port": worst.port, "vl": worst.vl, "others": len(affected) - 1}


def _detect_overrun(lanes: list[_Lane], misses: int) -> Iterator[Detection]:
    if affected := [lane for lane in lanes if lane.overruns.count]:
        lane = affected[0]
        facts = {"blocks": lane.blocks_over, "packets": lane.packets_over, "is_confirmed": lane.is_overrun_confirmed}
        is_doubtful = misses > 0 and not (lane.is_overrun_confirmed and lane.overruns.count > misses)
        found = lane.overruns.detect("credit.exceeded", **_name_lane(lane, affected), **facts, is_doubtful=is_doubtful)
        evidence = unite(each.overruns.frames for each in affected)
        yield replace(found, severity="info" if is_doubtful else "warning", evidence=evidence)
    elif affected := [lane for lane in lanes if lane.unconfirmed.count and not lane.gaps]:
        lane = max(affected, key=lambda each: each.unconfirmed.count)
        found = lane.unconfirmed.detect("credit.unconfirmed", **_name_lane(lane, affected))
        yield replace(found, evidence=unite(each.unconfirmed.frames for each in affected))


def _detect_starvation(lanes: list[_Lane], misses: int) -> Iterator[Detection]:
    # A limit that the sniffer missed looks like a wait for the next one.
    share = _WARNING_SHARE * (_LOSSY_FACTOR if misses else 1)

    def is_serious(lane: _Lane) -> bool:
        return lane.starved_share >= share or lane.longest_ns >= _WARNING_WAIT_NS

    if affected := [lane for lane in lanes if lane.starved_ns]:
        lane = max(affected, key=lambda each: (is_serious(each), each.starved_ns))
        facts = _name_lane(lane, affected) | {"starved_ns": lane.starved_ns, "starved_share": lane.starved_share}
        facts |= {"longest_ns": lane.longest_ns, "longest_first_frame": lane.longest_frame}
        found, evidence = (
            lane.starved.detect("credit.starved", **facts),
            unite(each.starved.frames for each in affected),
        )
        yield replace(found, severity="warning" if is_serious(lane) else "info", evidence=evidence)
