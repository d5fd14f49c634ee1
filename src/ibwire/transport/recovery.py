"""Works out why packets were sent again, from a flow's NAKs, its rounds of resends, and what followed them."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby

from ibwire.transport import events
from ibwire.transport.engine import Engine, Flow, Limits, Packet, Round, search
from ibwire.transport.events import Cause, Event
from ibwire.transport.opcodes import (
    BAD_ICRC,
    ENDS,
    IS_ATOMIC,
    IS_NAK,
    IS_READ,
    IS_RELIABLE,
    IS_RESPONSE,
    IS_RNR_NAK,
    IS_SEQUENCE_NAK,
    NO_EXTENSION,
    STARTS,
    TRIMMED,
)
from ibwire.transport.psn_and_opcodes import PSN_MODULUS
from ibwire.transport.rows import Label

# A retry timer is at least this many round trips, and a QP retries at most this often (IBTA 9.7.6.1.3).
_TIMER_ROUND_TRIPS, _MAX_RETRIES = 3, 7
# Minimum repeats before resends count as spurious by their pattern alone.
_MIN_SPURIOUS = 3
# With no IP id to tell by, a packet this late was sent again: no path is so much longer than another.
_MAX_SKEW_NS = 1_000_000
# What has not come after this long, and after so many times its usual wait, is not on its way.
RESPONSE_TIMEOUT_NS, RESPONSE_WAITS = 10**8, 10
# A flow's NAKs and rounds stay open to hindsight until this many have followed them.
_OPEN = 32
_LOST_PSNS = 10


@dataclass(slots=True, eq=False)
class _Nak:
    packet: Packet
    # The request that it names, if that passed the tap before it.
    request: Packet | None
    was_missing: bool
    was_overtaken: bool = False
    # What the rounds that it led to cost, and the first of them.
    packets: int = 0
    bytes: int = 0
    time: int = 0
    resend: events.Resend | None = None
    is_answered: bool = False
    refusal: events.Refusal | None = None


@dataclass(slots=True, eq=False)
class Recovery:
    """A flow's recent NAKs and rounds. Only a flow with some trouble has one."""

    naks: list[_Nak] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)
    # Responses that acknowledged nothing new, while there were resends.
    repeated_answers: deque[Packet] | None = None
    repeat_count: int = 0
    lost: list[int] = field(default_factory=list)
    named_psns: deque[int] | None = None
    fatal: _Nak | None = None
    refused_psn: int = -(1 << 62)
    has_sequence_naks: bool = False
    spurious: int = 0
    # When the last round that was reported ended.
    counted_until: int = 0

    def add_lost(self, psn: int) -> None:
        if len(self.lost) < 4 * _LOST_PSNS and psn not in self.lost:
            self.lost.append(psn)


def get_recovery(flow: Flow) -> Recovery:
    if flow.recovery is None:
        flow.recovery = Recovery()
    recovery: Recovery = flow.recovery
    return recovery


class CauseFinder:
    """The engine's `Observer`. `find_unpaired_response` gives the index of the last one that could be to a flow."""

    def __init__(self, engine: Engine, limits: Limits, find_unpaired_response: Callable[[Flow], int]) -> None:
        self._engine, self._limits, self._find_unpaired_response = engine, limits, find_unpaired_response
        self.events: list[Event] = []

    def add_nak(self, flow: Flow, packet: Packet) -> None:
        recovery, request = get_recovery(flow), _find_request(flow, packet.psn)
        was_missing = not request and flow.first_request is not None and packet.psn < flow.expected
        if not request and flow.damaged:
            request = flow.damaged.get(packet.psn % PSN_MODULUS)
        nak = _Nak(packet, request, was_missing and packet.psn >= flow.retired_psn * bool(flow.retired))
        recovery.naks.append(nak)
        if packet.flags & (IS_SEQUENCE_NAK | IS_RNR_NAK):
            if flow.wanted is None or len(flow.wanted) > self._limits.window:
                flow.wanted = set()
            flow.wanted.add(packet.psn)
        else:
            nak.refusal, recovery.fatal, recovery.refused_psn = _describe_refusal(flow, packet), nak, packet.psn
        if packet.flags & IS_SEQUENCE_NAK:
            recovery.has_sequence_naks = True
            is_late = request and request.label & (Label.LATE | Label.RESENT) == Label.LATE and not request.resend
            nak.was_overtaken = bool(is_late)
            if not is_late and not packet.label & Label.BROKEN:
                recovery.add_lost(packet.psn)
            if was_missing:
                recovery.named_psns = recovery.named_psns or deque(maxlen=1024)
                recovery.named_psns.append(packet.psn)
        if len(recovery.naks) > 2 * _OPEN:
            self._report(flow, None)

    def add_repeated_answer(self, flow: Flow, response: Packet) -> None:
        recovery = get_recovery(flow)
        recovery.repeated_answers = recovery.repeated_answers or deque(maxlen=8 * _OPEN)
        recovery.repeated_answers.append(response)
        recovery.repeat_count += 1

    def is_fill_resent(self, flow: Flow, packet: Packet, successor: Packet) -> bool:
        """Return whether a packet that fills a gap, with no NAK to ask for it, was resent by a timer."""
        if not packet.flags & IS_RELIABLE or (flow.ack and packet.psn < flow.acknowledged):
            return False
        if flow.numbers_packets and packet.ip_id != successor.ip_id:
            return (packet.ip_id - successor.ip_id) % (1 << 16) < 1 << 15
        return packet.time - successor.time >= _MAX_SKEW_NS

    def start_round(self, flow: Flow, packet: Packet, before: Packet, original: Packet | None) -> None:
        recovery = get_recovery(flow)
        if flow.wanted:
            flow.wanted.discard(packet.psn)
        nak = _find_nak(recovery, packet, before) or self._undo_fill(flow, recovery, packet, before)
        if nak:
            nak.is_answered = True
            if flow.wanted:
                flow.wanted.discard(nak.packet.psn)
        elif flow.wanted and recovery.naks:
            # A requester that goes back further than a NAK asks never got it.
            flow.wanted.discard(recovery.naks[-1].packet.psn)
        flow.round = new = Round(packet, packet, before, original, recovery.fatal or nak)
        new.highest, new.answer = flow.expected, flow.ack if packet.psn < flow.acknowledged else None
        new.is_refused = bool(flow.response and flow.response.flags & IS_NAK)
        flow.awaits_reply = True
        recovery.rounds.append(new)
        if len(recovery.rounds) > 2 * _OPEN:
            self._report(flow, None)

    def _undo_fill(self, flow: Flow, recovery: Recovery, packet: Packet, before: Packet) -> _Nak | None:
        """Return the NAK of the last round, if that was only an overtaken packet and this one is its true resend."""
        for at, last in reversed(list(enumerate(recovery.rounds))[-8:]):
            if last.first is before and not last.repeats and last.nak and last.before:
                nak: _Nak = last.nak
                if packet.time - before.time > max(self._limits.queue_ns, 0) or not nak.packet.flags & IS_SEQUENCE_NAK:
                    return None
                del recovery.rounds[at]
                flow.resent -= last.packets
                nak.was_overtaken = True
                for late in flow.requests[search(flow.requests, before.psn) :][: last.packets + _OPEN]:
                    if late.label & Label.LATE and last.last and before.index <= late.index <= last.last.index:
                        late.label &= ~Label.RESENT
                        self._engine.overtake(flow, late, last.before)
                        recovery.lost = [psn for psn in recovery.lost if psn != late.psn]
                return nak
        return None

    def add_example(self, flow: Flow, label: int, packet: Packet, other: Packet) -> None:
        if label == Label.COPY:
            self.events.append(events.Copy(flow.id, packet.frame, other.frame))
            return
        is_response = bool(packet.flags & IS_RESPONSE)
        highest = flow.responses[-1].psn if is_response and flow.responses else other.psn
        if not is_response:
            ahead = flow.requests[search(flow.requests, packet.psn) :][:1024]
            highest = max([highest, *(each.psn for each in ahead if each.index < packet.index)])
        wait, depth = max(0, packet.time - other.time), highest - packet.psn
        self.events.append(
            events.Overtaken(flow.id, is_response, packet.psn % PSN_MODULUS, packet.frame, other.frame, wait, depth)
        )

    def add_gap(self, flow: Flow, psn: int, count: int, before: Packet, after: Packet, ack: Packet | None) -> None:
        named = flow.recovery and flow.recovery.named_psns
        # A NAK names only the first PSN of a gap, whose resends may have stopped short.
        is_rest = before.label & (Label.LATE | Label.RESENT) == Label.LATE | Label.RESENT
        was_naked = bool(named) and (is_rest or any(psn <= each < psn + count for each in named))
        answer = ack.frame if ack else -1
        self.events.append(
            events.Gap(flow.id, psn % PSN_MODULUS, count, before.frame, after.frame, after.time, answer, was_naked)
        )

    def close(self, flow: Flow, end_ns: int) -> None:
        """Report all that is open, of a flow whose packets have all been retired."""
        recovery: Recovery | None = flow.recovery
        oldest, last = flow.unanswered, flow.response
        # After a NAK that stands, the rest is dropped by design.
        is_refused = last and last.flags & IS_NAK
        is_retried = oldest and (
            oldest.resend or (flow.round and flow.round.first and flow.round.first.psn >= oldest.psn)
        )
        is_overdue = oldest and end_ns - oldest.time > RESPONSE_TIMEOUT_NS + RESPONSE_WAITS * flow.slowest_ns
        if oldest and is_overdue and not is_refused and not is_retried and not self._find_unpaired_response(flow):
            wait = end_ns - oldest.time
            self.events.append(
                events.Unanswered(
                    flow.id,
                    oldest.psn % PSN_MODULUS,
                    oldest.frame,
                    flow.unanswered_count,
                    wait,
                    oldest.size,
                    flow.largest_acknowledged,
                )
            )
        if recovery:
            self._report(flow, end_ns)
            first = flow.first_request.psn if flow.first_request else -PSN_MODULUS
            named = {each for each in recovery.lost if each >= first or recovery.has_sequence_naks}
            self.events += [events.Lost(flow.id, each % PSN_MODULUS) for each in sorted(named)[:_LOST_PSNS]]

    def _report(self, flow: Flow, end_ns: int | None) -> None:
        """Report the older NAKs and rounds, or at the flow's end all of them."""
        recovery = get_recovery(flow)
        episodes = [list(rounds) for _, rounds in groupby(recovery.rounds, _get_episode)]
        kept = 0 if end_ns is not None else min(_OPEN, len(episodes) // 2)
        due = episodes[: len(episodes) - kept]
        if end_ns is None and not kept and len(recovery.rounds) <= 2 * _OPEN:
            due = []
        judge = _TimeoutJudge(flow, episodes, self._limits, self._find_unpaired_response(flow))
        for at, rounds in enumerate(due):
            is_final = end_ns is not None and not any(later[0].nak is None for later in due[at + 1 :][:_OPEN])
            cause = _get_cause(rounds[0].nak) if rounds[0].nak else judge.find_cause(rounds, is_final=is_final)
            for each in rounds:
                self._report_round(flow, recovery, each, cause, judge, is_first=each is rounds[0])
        recovery.rounds = recovery.rounds[sum(map(len, due)) :]
        in_use = {each.nak for each in recovery.rounds}
        recent = set() if end_ns is not None else {*recovery.naks[-_OPEN:], recovery.fatal}
        for nak in recovery.naks:
            if nak not in in_use and nak not in recent:
                self._report_nak(flow, nak, end_ns)
        recovery.naks = [nak for nak in recovery.naks if nak in in_use or nak in recent]

    def _report_round(
        self, flow: Flow, recovery: Recovery, round: Round, cause: Cause, judge: "_TimeoutJudge", *, is_first: bool
    ) -> None:
        first, last, before = _get_packets(round)
        time = max(0, last.time - max(before.time, recovery.counted_until))
        recovery.counted_until = last.time
        wait, is_selective = max(0, first.time - before.time), _is_selective(round)
        event = events.Resend(
            flow.id, cause, first.psn % PSN_MODULUS, first.opcode, first.frame, first.time, before.frame, wait,
            round.packets, round.bytes, time, is_selective,
        )  # fmt: skip
        if nak := round.nak:
            nak.packets, nak.bytes, nak.time = nak.packets + event.packets, nak.bytes + event.bytes, nak.time + time
            nak.resend, round.nak = nak.resend or event, None
        else:
            event = judge.describe(event, round, is_first=is_first)
            if first.flags & IS_READ and cause in (Cause.TIMEOUT, Cause.MISSING_RESPONSE):
                recovery.add_lost(first.psn)
        self.events.append(event)

    def _report_nak(self, flow: Flow, nak: _Nak, end_ns: int | None) -> None:
        packet, request = nak.packet, nak.request
        if nak.refusal:
            self.events.append(nak.refusal._replace(packets=nak.packets))
            return
        flags = request.flags if request else 0
        is_last = end_ns is not None and flow.response is packet and not nak.is_answered and flow.first_request
        # In the order of the fields, since keywords take twice as long and there is one of these for each loss.
        event = events.Nak(
            flow.id,
            packet.syndrome,
            packet.psn % PSN_MODULUS,
            packet.frame,
            packet.time,
            nak.packets,
            nak.bytes,
            nak.time,
            nak.resend.frame if nak.resend else -1,
            nak.resend.is_selective if nak.resend else False,
            request.frame if request else -1,
            flags & TRIMMED != 0,
            flags & BAD_ICRC != 0 and not flow.flags & BAD_ICRC,
            nak.was_missing and not request,
            nak.was_overtaken,
            flow.acknowledged <= packet.psn,
            end_ns - packet.time if end_ns is not None and is_last else -1,
            packet.label & Label.BROKEN != 0,
        )
        self.events.append(event)


class _TimeoutJudge:
    """Finds the cause of resends that no NAK asked for. An *episode* is the rounds that go back to one PSN in turn."""

    def __init__(self, flow: Flow, episodes: list[list[Round]], limits: Limits, unpaired_response: int) -> None:
        self._flow, self._recovery, self._limits = flow, get_recovery(flow), limits
        self._unpaired_response = unpaired_response
        self._firsts = [each.first for rounds in episodes for each in rounds if each.first]
        self._episodes = [rounds for rounds in episodes if not rounds[0].nak]

    def find_cause(self, rounds: list[Round], *, is_final: bool) -> Cause:
        flow, (first, _, before), last = self._flow, _get_packets(rounds[0]), _get_packets(rounds[-1])[0]
        if not first.flags & IS_RELIABLE:
            return Cause.UNKNOWN
        answer, reply = self._find_answer(rounds[0]), rounds[-1].reply
        # The capture may end before the answer is due.
        is_due = last.time - before.time > flow.quickest_ns
        if is_final and is_due and self._is_silent(rounds, answer):
            return Cause.SILENCE
        if self._is_spurious(rounds, answer) or (not is_due and not answer and self._recovery.spurious):
            self._recovery.spurious += 1
            return Cause.SPURIOUS
        was_read = first.flags & (IS_READ | IS_ATOMIC) and answer and answer.index < first.index
        trip = max(0, reply.time - last.time) if reply else flow.quickest_ns
        is_overdue = flow.response and first.time - before.time >= max(
            _TIMER_ROUND_TRIPS * trip, self._limits.shortest_timer_ns
        )
        # A later response or NAK shows the requester that one is missing, and it need not wait.
        was_told = was_read and any(before.index < each.packet.index < first.index for each in self._recovery.naks)
        if is_overdue and not was_told:
            return Cause.TIMEOUT
        return Cause.MISSING_RESPONSE if was_read else Cause.UNKNOWN

    def describe(self, event: events.Resend, round: Round, *, is_first: bool) -> events.Resend:
        """Return the event with what the capture has of answers to the round."""
        flow, (first, _, before), answer = self._flow, _get_packets(round), self._find_answer(round)
        was_answered = bool(answer and answer.index < first.index)
        was_naked = bool(was_answered and answer and answer.flags & IS_NAK and event.cause is Cause.TIMEOUT)
        response = flow.response if flow.response and flow.response.index < first.index else None
        return event._replace(
            was_answered=was_answered and not was_naked,
            was_naked=was_naked,
            is_open=not answer and bool(flow.response),
            round_trip=answer.time - before.time if answer and is_first and not was_answered else -1,
            may_be_restart=was_answered and round.original is flow.first_request and event.wait >= RESPONSE_TIMEOUT_NS,
            has_responses=bool(flow.response),
            has_unpaired_responses=bool(self._unpaired_response),
            response_frame=response.frame if response else -1,
            response_at=response.time if response else -1,
            is_peer_sending=bool(flow.partner and flow.partner.last_index > first.index),
            size=first.size,
            largest_acknowledged=flow.largest_acknowledged,
        )

    def _find_answer(self, round: Round) -> Packet | None:
        """Return the response that first acknowledged the round's PSN."""
        flow, first, original = self._flow, _get_packets(round)[0], round.original
        if original and original.psn == first.psn:
            return original.ack
        return round.answer or (round.reply or flow.ack if flow.ack and first.psn < flow.acknowledged else None)

    def _is_silent(self, rounds: list[Round], answer: Packet | None) -> bool:
        flow, firsts = self._flow, [_get_packets(each)[0] for each in rounds]
        heard = max(flow.response.index if flow.response else 0, self._unpaired_response)
        # Without the other direction, only new PSNs show that an answer came.
        is_stuck = flow.expected <= rounds[-1].highest
        if sum(each.index > heard for each in firsts) >= 2 and (is_stuck or flow.response):
            return True
        # No ACK of a later PSN stands for the response to a READ or an atomic, which may have come only at the end.
        if [_has_own_response(each) for each in rounds[-2:]] == [False, True]:
            return False
        # Answers that pass the tap every time may never arrive, and those to no known flow may be another's.
        may_be_answered = (answer and answer.index < firsts[0].index) or self._unpaired_response
        return bool(is_stuck and len(rounds) >= _MAX_RETRIES and may_be_answered)

    def _is_spurious(self, rounds: list[Round], answer: Packet | None) -> bool:
        """Return whether nothing was lost, and the timer is only shorter than the round trip."""
        first, _, before = _get_packets(rounds[0])
        if (
            first.label & Label.LATE
            or not answer
            or not rounds[0].repeats
            or first.time - before.time < self._limits.shortest_timer_ns
        ):
            return False
        return self._is_answered_twice(rounds[0], answer) or self._is_habit(rounds[0], answer)

    def _is_answered_twice(self, round: Round, answer: Packet) -> bool:
        """Near the requester, the second answer follows the first as the second sending did."""
        first, _, before = _get_packets(round)
        wait = first.time - before.time
        repeats = (each for each in self._recovery.repeated_answers or () if each.index > answer.index)
        second = next((each for each in repeats if abs(each.time - answer.time - wait) <= wait // 4), None)
        if answer.index < first.index or not second or second.psn >= round.highest or round.is_refused:
            return False
        # Unless a later loss made the requester ask for that answer.
        return not any(answer.index < each.index < second.index and each.psn <= second.psn for each in self._firsts)

    def _is_habit(self, round: Round, answer: Packet) -> bool:
        """Loss does not strike nearly every message, unless it is heavy, and then there are NAKs."""
        flow, (first, _, before) = self._flow, _get_packets(round)
        is_heavy = self._recovery.has_sequence_naks or flow.responses is not None
        if 5 * flow.resent < 4 * flow.distinct or is_heavy or first.flags & IS_READ:
            return False
        starts = [_get_packets(rounds[0]) for rounds in self._episodes]
        answers = [self._find_answer(rounds[0]) for rounds in self._episodes]
        if answer.index < first.index:
            early = sum(bool(own and own.index < start[0].index) for start, own in zip(starts, answers, strict=True))
            return self._recovery.repeat_count >= early >= _MIN_SPURIOUS
        # The answers then come after one round trip, whichever try was the last.
        trips = [
            own.time - start[2].time if own and own.index > start[0].index else 0
            for start, own in zip(starts, answers, strict=True)
        ]
        wait = first.time - before.time
        is_steady = len(trips) >= _MIN_SPURIOUS and 10 * min(trips) >= 9 * max(trips)
        return is_steady and answer.time - before.time > wait + wait // _TIMER_ROUND_TRIPS


def _get_packets(round: Round) -> tuple[Packet, Packet, Packet]:
    """Return a round's first packet, its last, and the sending before."""
    assert round.first
    assert round.last
    assert round.before
    return round.first, round.last, round.before


def _has_own_response(round: Round) -> bool:
    """Return whether a round starts with a READ or an atomic, and the first response after it is that one's."""
    first, reply = _get_packets(round)[0], round.reply
    return bool(reply and reply.psn == first.psn and reply.flags & first.flags & (IS_READ | IS_ATOMIC))


def _is_selective(round: Round) -> bool:
    """Return whether the requester then went on with new PSNs, though it had not repeated all that it had sent."""
    last = _get_packets(round)[1]
    return bool(round.is_followed_by_new) and last.psn + 1 < round.highest and not last.flags & IS_READ


def _get_episode(round: Round) -> object:
    return round if round.nak else _get_packets(round)[0].psn


def _get_cause(nak: _Nak) -> Cause:
    if nak.refusal:
        return Cause.FATAL_NAK
    return Cause.RNR_NAK if nak.packet.flags & IS_RNR_NAK else Cause.SEQUENCE_NAK


def _find_request(flow: Flow, psn: int) -> Packet | None:
    at = search(flow.requests, psn)
    if at < len(flow.requests) and flow.requests[at].psn == psn:
        return flow.requests[at]
    return flow.last_request if flow.last_request and flow.last_request.psn == psn else None


def _find_nak(recovery: Recovery, packet: Packet, before: Packet) -> _Nak | None:
    """Return the NAK that names a round's PSN, or else the last one, if no round has answered it."""
    # With selective repeat, several may be waiting. A missing packet's NAK may pass before the packet that shows it.
    since = 0 if packet.label & Label.LATE else before.index
    for nak in reversed(recovery.naks):
        if nak.packet.psn == packet.psn and nak.packet.index > since and not (nak.is_answered and not since):
            return nak
    last = recovery.naks[-1] if recovery.naks else None
    is_fresh = last and not last.is_answered and last.packet.index > before.index
    if recovery.rounds and last and last.packet.index < _get_packets(recovery.rounds[-1])[0].index:
        return None
    return last if last and is_fresh and last.packet.psn <= packet.psn else None


def _describe_refusal(flow: Flow, nak: Packet) -> events.Refusal:
    """Return the event of a fatal NAK, with the request that holds its PSN."""
    requests = flow.requests or ([flow.last_request] if flow.last_request else [])
    start = stop = search(requests, nak.psn + 1) - 1
    if start < 0 or not (requests[start].psn == nak.psn or requests[start].flags & IS_READ):
        return events.Refusal(
            flow.id, nak.syndrome, nak.psn % PSN_MODULUS, nak.frame, nak.time, 0, -1, 0, 0, 0, 0, False, -1, 0, False
        )
    while start and not requests[start].flags & STARTS and not requests[start - 1].flags & ENDS:
        start -= 1
    while stop + 1 < len(requests) and not requests[stop].flags & ENDS and not requests[stop + 1].flags & STARTS:
        stop += 1
    first = requests[start]
    return events.Refusal(
        flow.id,
        nak.syndrome,
        nak.psn % PSN_MODULUS,
        nak.frame,
        nak.time,
        packets=0,
        request_frame=first.frame,
        opcode=first.opcode,
        length=first.number,
        va=first.va,
        r_key=first.r_key,
        is_cut=bool(first.flags & NO_EXTENSION),
        size=sum(each.size for each in requests[start : stop + 1]),
        first_size=first.size,
        is_at_start=first.psn == nak.psn,
    )
