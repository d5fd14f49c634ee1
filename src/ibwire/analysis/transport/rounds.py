"""Resends, as rounds: each time that a requester went back, why it did, and what that cost."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ibwire.analysis.transport import opcodes
from ibwire.analysis.transport.arrays import (
    NONE,
    changes,
    following,
    greatest,
    least,
    pick,
    previous,
    rows_where,
    total,
)
from ibwire.analysis.transport.copies import SHORTEST_TIMER_NS
from ibwire.analysis.transport.messages import Messages
from ibwire.analysis.transport.requests import Requests
from ibwire.analysis.transport.traffic import Traffic
from ibwire.table.columns import Array, Bools

# A retry timer is at least this many round trips.
_TIMER = 3
_MOST_RETRIES = 7
# So many times are no accident.
_HABIT = 3


class Cause(IntEnum):
    SEQUENCE_NAK = 0
    RNR_NAK = 1
    FATAL_NAK = 2
    # The rest had no NAK.
    TIMEOUT = 3
    SILENCE = 4
    SPURIOUS = 5
    MISSING_RESPONSE = 6
    UNKNOWN = 7


class Rounds(NamedTuple):
    direction: Array
    cause: Array
    # Rows: its first packet, the last sending of that PSN before, and the NAK that asked for it or NONE.
    first: Array
    before: Array
    nak: Array
    packets: Array
    bytes: Array
    # From that earlier sending to the round's end, less what an earlier round has counted.
    time: Array

    def of(self, *causes: Cause) -> "Rounds":
        keep = np.isin(self.cause, causes)
        return Rounds(*(column[keep] for column in self))


def rounds_of(requests: Requests, messages: Messages) -> Rounds:
    traffic, is_resent = requests.traffic, requests.is_resent
    if not is_resent.any():
        return Rounds._make([requests.behind[:0]] * len(Rounds._fields))
    at, before = requests.behind[is_resent], requests.sent_before[is_resent]
    rows = requests.rows[at]
    starts = _starts(requests, at, before, requests.starts_a_run[is_resent])
    first, last, number = rows[starts], rows[following(starts, True)], np.cumsum(starts) - 1
    before = requests.rows[before[starts]]

    nak = _nak_behind(traffic, first, before)
    syndrome = traffic.syndrome[nak]
    cause = np.select([nak == NONE, opcodes.IS_RNR_NAK[syndrome]], [Cause.TIMEOUT, Cause.RNR_NAK], Cause.SEQUENCE_NAK)
    fatal = traffic.naks_of(opcodes.IS_FATAL_NAK)
    cause[traffic.last_before(first, fatal) != NONE] = Cause.FATAL_NAK
    unasked = rows_where(cause == Cause.TIMEOUT)
    cause[unasked] = _without_a_nak(requests, messages, at[starts][unasked], before[unasked])

    is_read = opcodes.IS_READ_REQUEST[traffic.opcode[rows]]
    size = np.where(is_read, traffic.column("number", rows), traffic.size[rows])
    since = np.maximum(traffic.clock[before], previous(traffic.clock[last], 0))
    count = len(first)
    return Rounds(
        traffic.direction[first],
        cause,
        first,
        before,
        nak,
        total(number, count),
        total(number, count, size),
        traffic.clock[last] - since,
    )


def _starts(requests: Requests, at: Array, before: Array, starts_a_run: Bools) -> Bools:
    """Reordering may break a round into runs. One goes on the last if it repeats nothing of it, and no NAK came."""
    traffic, runs = requests.traffic, rows_where(starts_a_run)
    here, earlier = at[runs], previous(at[runs])
    no_nak = traffic.last_before(requests.rows[here], traffic.naks) < requests.rows[earlier]
    goes_on = (earlier != NONE) & (requests.direction[earlier] == requests.direction[here]) & no_nak
    goes_on &= (before[runs] < earlier) & (previous(at)[runs] == here - 1)
    starts = starts_a_run.copy()
    starts[runs[goes_on]] = False
    return starts


def _nak_behind(traffic: Traffic, first: Array, before: Array) -> Array:
    """The NAK that names a round's PSN, or else the last NAK if no round has answered it; else NONE."""
    naks = traffic.naks
    last = traffic.last_before(first, naks)
    # A requester that goes back further than the NAK asks never got it.
    last[(last < np.maximum(before, previous(first))) | (traffic.psn[last] > traffic.psn[first])] = NONE
    # With selective repeat, several NAKs may be waiting.
    _, ranks = np.unique(np.concatenate([traffic.psn[naks], traffic.psn[first]]), return_inverse=True)
    keys = ranks * len(traffic) + np.concatenate([naks, first])
    own = np.sort(keys[: len(naks)])
    rank, named = np.divmod(pick(own, np.searchsorted(own, keys[len(naks) :]) - 1), max(1, len(traffic)))
    return np.where((rank == ranks[len(naks) :]) & (named > before), named, last)


def _without_a_nak(requests: Requests, messages: Messages, at: Array, before: Array) -> Array:
    """The cause of each such round. Those that go back to one PSN time after time are judged together."""
    traffic, clock = requests.traffic, requests.traffic.clock
    rounds, is_new = requests.rows[at], changes(requests.psn[at])
    episode, is_last = np.cumsum(is_new) - 1, following(is_new, True)
    first, last, original = rounds[is_new], rounds[is_last], before[is_new]
    direction, wait = traffic.direction[first], clock[first] - clock[original]
    answer = traffic.acknowledged_by(traffic.psn[first])

    last_response = greatest(traffic.direction[traffic.responses], traffic.directions, traffic.responses)[direction]
    rumour = traffic.connections["rumour_frame"][direction // 2]
    unheard = total(episode, len(first), (rounds > last_response[episode]) & (traffic.frames(rounds) > rumour[episode]))
    # Without the other direction, only new PSNs show that an answer came.
    final = np.maximum.accumulate(requests.end)[requests.is_last][np.cumsum(requests.is_first)[at[is_last]] - 1]
    is_stuck = final <= requests.expected[at[is_last]]
    is_silent = (unheard >= 2) & (is_stuck | (last_response != NONE))
    # Answers that pass here every time may never arrive, and those of no known QP may be another's.
    may_be_answered = ((answer != NONE) & (answer < first)) | (rumour != NONE)
    is_silent |= is_stuck & (total(episode, len(first)) >= _MOST_RETRIES) & may_be_answered
    is_silent &= following(changes(direction), True)

    timed = rows_where(messages.is_timed)
    trips = clock[messages.answer[timed]] - clock[messages.last[timed]]
    quickest = least(messages.direction[timed], traffic.directions, trips)[direction]
    reply = traffic.first_after(last, traffic.responses)
    trip = np.where(reply == NONE, quickest, clock[reply] - clock[last])
    # The capture may end before the answer is due.
    is_due = clock[last] - clock[original] > quickest
    is_spurious = _is_spurious(requests, at[is_new], original, answer)
    is_spurious |= ~is_due & (answer == NONE) & (total(direction, traffic.directions, is_spurious)[direction] > 0)
    was_read = opcodes.IS_READ_REQUEST[traffic.opcode[first]] & (answer != NONE) & (answer < first)
    is_overdue = (last_response != NONE) & (wait >= np.maximum(_TIMER * trip, SHORTEST_TIMER_NS))
    causes = {
        Cause.UNKNOWN: ~traffic.is_reliable[direction],
        Cause.SILENCE: is_silent & is_due,
        Cause.SPURIOUS: is_spurious,
        Cause.TIMEOUT: is_overdue & ~(was_read & (traffic.last_before(first, traffic.naks) > original)),
        # A later response or NAK shows the requester that one is missing, and it need not wait.
        Cause.MISSING_RESPONSE: was_read,
    }
    result: Array = np.select(list(causes.values()), list(causes), Cause.UNKNOWN)[episode]
    return result


def _is_spurious(requests: Requests, at: Array, original: Array, answer: Array) -> Bools:
    """Both sendings were answered, so nothing was lost: the timer is shorter than the round trip."""
    traffic, clock = requests.traffic, requests.traffic.clock
    first, direction = requests.rows[at], requests.direction[at]
    # A READ's later packets may be behind the acknowledgements, and yet come for the first time.
    opcode = traffic.opcode[traffic.responses]
    repeated = traffic.responses[(traffic.acknowledged == previous(traffic.acknowledged)) & opcodes.STARTS[opcode]]

    # Near the requester, the second answer follows the first as the second sending did.
    wait = clock[first] - clock[original]
    due = clock[answer] + wait
    second = np.maximum(np.searchsorted(clock[repeated], due - wait // 4), np.searchsorted(repeated, answer))
    second = traffic.within(direction, repeated, second)
    is_twice = (answer > first) & (second != NONE) & (clock[second] <= due + wait // 4)
    is_twice &= (traffic.psn[second] < requests.expected[at]) & (wait >= SHORTEST_TIMER_NS)
    # Not while the responder waits for a lost packet.
    is_twice &= ~traffic.stands_refused(first)
    # Unless a later loss made the requester ask for that answer.
    runs = requests.rows[requests.behind[requests.starts_a_run]]
    for later in (traffic.first_after(answer, runs), traffic.last_before(second, runs)):
        is_twice &= (later < answer) | (later > second) | (traffic.psn[later] > traffic.psn[second])

    # Loss does not strike nearly every message: neither its answer, after that has passed here, nor its first tries.
    again = total(requests.direction[requests.behind], traffic.directions)[direction]
    is_habit = 5 * again >= 4 * total(requests.direction[requests.distinct], traffic.directions)[direction]
    is_habit &= (answer != NONE) & (wait >= SHORTEST_TIMER_NS) & ~opcodes.IS_READ_REQUEST[traffic.opcode[first]]
    # Unless it is heavy, and then there are NAKs.
    is_habit &= ~np.isin(direction, traffic.direction[traffic.naks_of(opcodes.IS_SEQUENCE_NAK)])
    is_early = is_habit & (answer < first)
    early = total(direction, traffic.directions, is_early)[direction]
    is_early &= (early >= _HABIT) & (total(traffic.direction[repeated], traffic.directions)[direction] >= early)
    # The answers then come after one round trip, whichever try was the last.
    trip = np.where(is_habit & (answer > first), clock[answer] - clock[original], 0)
    is_steady = (trip > 0) & (
        10 * least(direction, traffic.directions, trip)[direction]
        >= 9 * greatest(direction, traffic.directions, trip)[direction]
    )
    is_steady &= (total(direction, traffic.directions)[direction] >= _HABIT) & (trip > wait + wait // _TIMER)
    result: Bools = is_twice | is_early | is_steady
    return result
