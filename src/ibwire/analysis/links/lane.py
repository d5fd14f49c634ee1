"""The credit of one port on one VL, from its own packets and its peer's link packets.

Only what the capture can vouch for is believed. The data between two of the port's link packets must add up to the
second one's FCTBS, and a packet is past the limit only if the peer's next limit does not cover it either.
"""

from typing import NamedTuple

import numpy as np

from ibwire.analysis.links.bins import Bins
from ibwire.analysis.links.notes import DATA, LanePackets
from ibwire.findings import EVIDENCE, Tally
from ibwire.flow_control import _MODULUS, _WINDOW
from ibwire.headers.flow_control import LinkOp
from ibwire.table.columns import Array, Bools

# Further past the limit than this is more likely a count that has wrapped unseen.
_DEEPEST = _WINDOW // 2
_MASK = _MODULUS - 1
_UNKNOWN = -2
NO_CREDIT = _MODULUS


class _State(NamedTuple):
    """After the last packet that was judged."""

    sent: int = 0
    announced: int = 0
    own_op: int = _UNKNOWN
    limit: int = 0
    peer_op: int = _UNKNOWN
    last_cost: int = 0
    is_whole: bool = True
    # None if it is not known.
    credit: int | None = None
    # The frame and the time at which it ran out, if it still is.
    starved_since: tuple[int, int] | None = None


def _ahead(limit: Array, sent: Array) -> Array:
    """`credit_on_hand`, for arrays."""
    credit: Array = _WINDOW - ((_WINDOW - limit + sent) & _MASK)
    return credit


def _latest(is_one: Bools) -> Array:
    """For each row, the last such row up to it; or -1."""
    return np.maximum.accumulate(is_one * np.arange(1, len(is_one) + 1)) - 1


def _next(is_one: Bools) -> Array:
    """For each row, the first such row after it; or the number of rows."""
    size = len(is_one)
    return np.append(np.flatnonzero(is_one), size).take(np.cumsum(is_one))


def _at(values: Array, rows: Array, otherwise: int) -> Array:
    """`otherwise` is for the rows -1 and one past the end."""
    return np.concatenate([values, [otherwise]], dtype=values.dtype, casting="unsafe").take(rows)


def _note(tally: Tally, frames: Array) -> None:
    if len(frames):
        tally.add(frames[:EVIDENCE].tolist(), len(frames))


class Lane:
    def __init__(self, port: int, vl: int, time: int) -> None:
        self.port, self.vl, self._time, self._state = port, vl, time, _State()
        self.first_frame = self.link_packets = self.packets = self.limits = self.retreats = self.gaps = 0
        # The time spent with each amount of credit, from the deepest debt up.
        self.durations = np.zeros(_DEEPEST + _WINDOW + 1)
        self.least, self.timeline = NO_CREDIT, Bins(time, np.minimum, NO_CREDIT)
        self.starved, self.starved_ns, self.longest_ns, self.longest_frame = Tally(), 0, 0, 0
        self.over, self.packets_over, self.blocks_over, self.doubtful = Tally(), 0, 0, Tally()
        # A later limit bears out that it sent too much.
        self.is_proven = False

    @property
    def typical(self) -> int:
        """The median over time."""
        total = np.cumsum(self.durations)
        return int(np.searchsorted(total, total[-1] / 2)) - _DEEPEST if total[-1] else self.least

    def see(self, packets: LanePackets, count: int) -> None:
        """Judge the first `count` packets. The rest show what comes next, and will be given again."""
        state, now, size = self._state, slice(count), len(packets.frames)
        ops, counts = packets.ops, packets.blocks
        is_data, is_limit = ops == DATA, packets.ports != self.port
        is_own = ~is_data & ~is_limit
        own, peer, data = _latest(is_own), _latest(is_limit), _latest(is_data)
        next_own, next_peer, next_data = _next(is_own), _next(is_limit), _next(is_data)
        own_op, peer_op = _at(ops, own, state.own_op), _at(ops, peer, state.peer_op)

        # Sixteen bits may overflow, which is harmless modulo 4096.
        spent = np.cumsum(counts * is_data, dtype=np.int16)
        sent = (_at(counts - spent, own, state.sent) + spent) & _MASK
        announced, limit = _at(counts, own, state.announced), _at(packets.limits, peer, state.limit)
        was_up = _before(own_op, state.own_op) != _UNKNOWN
        is_break = is_own & was_up & (sent != _before(sent, state.sent))
        is_gap = is_break & (ops == LinkOp.NORMAL)
        # After the last link packet, the capture is taken to be as complete as it was before it.
        was_whole = _at(~is_gap, own, state.is_whole)
        is_whole = np.where(next_own < size, ~_at(is_break, next_own, False), was_whole)

        credit = _ahead(limit, sent)
        # While a link comes up, one end may still be counting from its last life.
        is_known = (own_op == peer_op) & (own_op != _UNKNOWN) & (credit >= -_DEEPEST)
        # A limit that then stands still was not replaced by one that the capture missed.
        next_limit = _at(packets.limits, next_peer, -1)
        stands = next_limit == limit
        is_known &= is_whole | (is_own & ((credit > 0) | stands))

        breaks, debt = np.cumsum(is_break), -_ahead(next_limit, sent)
        is_confirmed = (_at(breaks, next_peer, 0) == breaks) & ~is_gap & (debt > 0) & (debt <= -credit)
        # With no later limit to go by, the last one is believed only of a sniffer that has missed nothing so far.
        has_next = next_peer < size
        is_sure = has_next & (stands | is_confirmed)
        has_missed = (
            self.gaps or self.doubtful.count or (is_gap | (has_next & ~is_sure & (credit < 0) & is_known)).any()
        )
        is_sure |= ~has_next & (not has_missed)
        cost = np.where(is_gap, (announced - _before(announced, state.announced)) & _MASK, counts * is_data)
        is_past = is_known & (credit < 0) & (cost > 0)
        is_known &= (credit >= 0) | is_sure
        is_over = (is_past & is_sure)[now]
        _note(self.over, packets.frames[now][is_over])
        _note(self.doubtful, packets.frames[now][(is_past & ~is_sure)[now]])
        self.is_proven |= bool((is_over & has_next[now]).any())
        self.packets_over += int((is_over & is_data[now]).sum())
        self.blocks_over += int(np.minimum(cost, np.where(has_next, debt, -credit))[now][is_over].sum())

        last_cost = _at(counts, data, state.last_cost)
        wanted = np.where(next_data < size, _at(counts, next_data, 0), np.maximum(last_cost, 1))
        # A VL that was never used has no buffer either; and a port that sends before a new limit was not waiting.
        is_used = (last_cost > 0) | (sent > 0) | ((next_data < size) & (own_op == LinkOp.NORMAL))
        is_starved = is_known & (is_whole | stands) & is_used & (credit < wanted) & (next_peer <= next_data)

        times = np.maximum.accumulate(np.maximum(packets.times[now], self._time))
        self._measure(times, credit[now], is_known[now])
        since = self._starve(packets.frames[now], times, is_starved[now])
        had_limit = _before(peer_op, state.peer_op) == LinkOp.NORMAL
        is_retreat = is_limit & had_limit & (ops == LinkOp.NORMAL) & (_ahead(limit, _before(limit, state.limit)) < 0)
        self.first_frame = self.first_frame or int(packets.frames[is_own.argmax()]) * bool(is_own[now].any())
        self.link_packets += int(is_own[now].sum())
        self.packets += int(is_data[now].sum())
        self.limits += int(is_limit[now].sum())
        self.retreats += int(is_retreat[now].sum())
        self.gaps += int(is_gap[now].sum())
        last = count - 1
        self._time = int(times[last])
        carried = (column[last].item() for column in (sent, announced, own_op, limit, peer_op, last_cost, was_whole))
        self._state = _State(*carried)._replace(
            credit=int(credit[last]) if is_known[last] else None, starved_since=since
        )

    def _measure(self, times: Array, credit: Array, is_known: Bools) -> None:
        if self._state.credit is not None:
            self.durations[self._state.credit + _DEEPEST] += int(times[0]) - self._time
        if is_known.any():
            lasted = np.diff(times, append=times[-1])[is_known]
            self.durations += np.bincount(credit[is_known] + _DEEPEST, lasted, len(self.durations))
            self.least = min(self.least, int(credit[is_known].min()))
            self.timeline.add(times[is_known], credit[is_known].astype(np.int64))

    def _starve(self, frames: Array, times: Array, is_starved: Bools) -> tuple[int, int] | None:
        """Count the spells without credit, and return the start of one that goes on."""
        since = self._state.starved_since
        was_starved = _before(is_starved, since is not None)
        begins = is_starved & ~was_starved
        _note(self.starved, frames[begins])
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


def _before(values: Array, first: int) -> Array:
    return np.concatenate([[first], values[:-1]], dtype=values.dtype, casting="unsafe")
