"""Divides the time of each I/O between the target, its transfers, recovery from loss, and pauses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import (
    INT64_MAX,
    NONE,
    Columns,
    argsort_groups,
    find_preceding,
    find_run_starts,
    find_sorted,
    max_by_group,
    min_by_group,
    shift_left,
    shift_right,
    sum_by_group,
    take_or,
    take_rows,
)
from ibwire.analysis.links import PauseCurve
from ibwire.analysis.senders.time import measure_pause
from ibwire.analysis.senders.traffic import Traffic, join_spans
from ibwire.analysis.storage.log import StorageLog
from ibwire.analysis.storage.pairing import Pairs
from ibwire.table.columns import Bools, Ints
from ibwire.transport.events import Cause
from ibwire.transport.rows import Status

_PAUSE = 0
CAUSES = {
    _PAUSE: "pause",
    Cause.SEQUENCE_NAK: "sequence NAK",
    Cause.RNR_NAK: "RNR NAK",
    Cause.FATAL_NAK: "fatal NAK",
    Cause.TIMEOUT: "ACK timeout",
    Cause.SILENCE: "silent peer",
    Cause.MISSING_RESPONSE: "lost READ response",
    Cause.UNKNOWN: "resend",
}
# No round of resends lasts longer.
_LONGEST_ROUND_NS = 10**9
# The queues that were paused longest are looked at. A message waited for a pause if it follows within this share of it.
_MAX_CURVES, _DRAIN_SHARE = 8, 0.125


class _Holds(NamedTuple):
    """The messages that a resend held, from when to when, and the round that took longest."""

    rows: Ints
    since: Ints
    until: Ints
    cause: Ints
    frame: Ints


class _Pauses(NamedTuple):
    """One queue's pauses, and the directions that obey them."""

    curve: PauseCurve
    starts: Ints
    stops: Ints
    is_obeyed: Bools


class TimeDivider:
    """Knows the capture's resends and pauses. `directions` are by flow."""

    def __init__(self, log: StorageLog, directions: Ints, traffic: Traffic, curves: Sequence[PauseCurve]) -> None:
        self._log, self._directions = log, directions
        longest = sorted((each for each in curves if len(each.times_ns)), key=lambda each: -each.paused_ns[-1])
        self._pauses = [_list_pauses(each, traffic) for each in longest[:_MAX_CURVES]]

    def divide(self, messages: Columns, pairs: Pairs) -> Columns:
        """Return the times of each I/O, and what held it. Each message has its `io`, or NONE."""
        io, start, stop, count = messages["io"], messages["start"], messages["end"].copy(), len(pairs.command)
        is_unanswered = messages["status"] & Status.AWAITS_ANSWER != 0
        arrival = _find_arrivals(messages, pairs, is_unanswered) if self._log.rounds.count else stop
        held = self._find_holds(messages, arrival)
        arrived = held.rows[~is_unanswered[held.rows]]
        stop[arrived] = np.maximum(stop[arrived], arrival[arrived])
        begin, end = take_or(start, pairs.command), take_or(stop, pairs.completion, INT64_MAX)

        def measure(rows: Ints, since: Ints, until: Ints, curve: PauseCurve | None = None) -> Ints:
            """Return for each I/O the time that some spans cover of it, or the paused part of that."""
            owners = io[rows]
            since, until = np.maximum(since, begin[owners]), np.minimum(until, end[owners])
            owners, since, until = (each[(until > since) & (owners != NONE)] for each in (owners, since, until))
            first, until, _ = join_spans(owners, since, until)
            edges = np.array([since[first], until])
            edges = np.interp(edges, curve.times_ns, curve.paused_ns).round() if curve else edges
            return sum_by_group(owners[first], count, edges[1] - edges[0])

        since, paused = start.copy(), np.zeros(count, np.int64)
        since[held.rows] = np.minimum(start[held.rows], held.since)
        for pauses in self._pauses:
            rows, waiting = _find_paused(messages, stop, pauses)
            since[rows] = np.minimum(since[rows], waiting)
            paused = np.maximum(paused, measure(rows, waiting, stop[rows], pauses.curve))
        rows = np.flatnonzero(stop > since)
        busy, recovery = measure(rows, since[rows], stop[rows]), measure(held.rows, held.since, held.until)
        recovery = np.minimum(recovery, np.where(end == INT64_MAX, INT64_MAX, busy))
        paused = np.clip(busy - recovery, 0, paused)

        lengths = held.until - np.maximum(held.since, begin[io[held.rows]])
        is_longest = (lengths > 0) & (lengths == max_by_group(io[held.rows], count, lengths)[io[held.rows]])
        cause, cause_frame = np.full((2, count), NONE)
        owners = io[held.rows[is_longest]]
        cause[owners], cause_frame[owners] = held.cause[is_longest], held.frame[is_longest]
        cause[recovery == 0] = cause_frame[paused >= recovery] = NONE
        cause[paused > recovery] = _PAUSE
        latency = np.where((begin != NONE) & (end != INT64_MAX) & (end >= begin), end - begin, NONE)
        times = {"target": latency - busy, "transfer": busy - recovery - paused, "recovery": recovery, "paused": paused}
        return times | {"latency": latency, "cause": cause, "cause_frame": cause_frame}

    def _find_holds(self, messages: Columns, arrival: Ints) -> _Holds:
        """A round holds each message of its sender that has not arrived yet, from the sending before the round."""
        start, direction = messages["start"], messages["direction"]
        rows = np.flatnonzero((messages["io"] != NONE) & ((messages["is_resent"] == 1) | (arrival > start)))
        earliest, latest = start[rows].min(initial=INT64_MAX), arrival[rows].max(initial=NONE)
        rounds = self._log.rounds.read(earliest - _LONGEST_ROUND_NS, min(latest, INT64_MAX - 1) + 1)
        if not len(rounds["at"]):
            return _Holds(*[rounds["at"]] * 5)
        owners = self._directions[rounds["flow"]]
        rounds, owners = take_rows(rounds, order := argsort_groups(owners + 1)), owners[order]
        at = rounds["at"]
        since = np.maximum(at - rounds["wait"], shift_right(at) * ~find_run_starts(owners))
        rows = rows[np.isin(direction[rows], owners)]
        last = find_preceding(owners, at, direction[rows], arrival[rows])
        # A tap behind the loss sees only the resend.
        is_late = (start[rows] >= at[last]) & (start[rows] - at[last] <= rounds["time"][last])
        is_held = (last != NONE) & ((at[last] > start[rows]) | (is_late & (messages["is_resent"][rows] == 1)))
        rows, last, is_late = rows[is_held], last[is_held], is_late[is_held]
        before = find_preceding(owners, at, direction[rows], start[rows])
        first = np.clip(before + 1, owners.searchsorted(direction[rows]), last)
        totals = np.cumsum(at - since)
        of_first = at[first] - np.maximum(since[first], start[rows] * ~is_late)
        longest = np.where(of_first >= (at - since)[last] * (last > first), first, last)
        frames = rounds["frame"][longest]
        naks = self._log.naks.select(frames)
        frames = take_or(naks["frame"], find_sorted(naks["resend_frame"], frames), frames)
        lost = of_first + totals[last] - totals[first]
        return _Holds(rows, at[last] - lost, at[last], rounds["cause"][longest], frames)


def _find_arrivals(messages: Columns, pairs: Pairs, is_unanswered: Bools) -> Ints:
    """Return for each message a time by which it had arrived. If its ACK was lost, the peer's next step shows that."""
    arrival, io = np.where(is_unanswered & (messages["is_resent"] == 1), INT64_MAX, messages["done"]), messages["io"]
    by_target = (messages["direction"] != messages["queue"]) & (io != NONE)
    reactions = min_by_group(io[by_target], len(pairs.command), messages["start"][by_target])
    for rows, times in ((pairs.command, reactions), (pairs.completion, messages["reused_at"][pairs.completion])):
        is_known = (rows != NONE) & (times != NONE)
        arrival[rows[is_known]] = np.minimum(arrival[rows[is_known]], times[is_known])
    return arrival


def _list_pauses(curve: PauseCurve, traffic: Traffic) -> _Pauses:
    # A curve that was thinned out rises gently over pauses that it no longer tells apart.
    is_paused = np.diff(curve.paused_ns) >= (1 - _DRAIN_SHARE) * np.diff(curve.times_ns)
    starts = curve.times_ns[:-1][is_paused & ~shift_right(is_paused, False)]
    stops = curve.times_ns[1:][is_paused & ~shift_left(is_paused, False)]
    return _Pauses(curve, starts, stops, measure_pause(traffic, curve) > 0)


def _find_paused(messages: Columns, stop: Ints, pauses: _Pauses) -> tuple[Ints, Ints]:
    """Return the messages that a queue's pauses may have held, and from when."""
    rows = np.flatnonzero(pauses.is_obeyed[messages["direction"] ^ messages["is_read"]])
    start = messages["start"][rows]
    before = pauses.stops.searchsorted(start, "right") - 1
    since, until = take_or(pauses.starts, before, 0), take_or(pauses.stops, before, 0)
    waiting = np.where((before != NONE) & (start - until <= _DRAIN_SHARE * (until - since)), since, start)
    return rows[stop[rows] > waiting], waiting[stop[rows] > waiting]
