"""The rules that need every packet of a flow: what an ACK, a NAK and an MSN may say, and what was never answered.

The network may still lose packets, before the tap or after it. So a request that the tap lacks never reached the
responder; but one that it has may not have either, and a response that it lacks may have been sent.
"""

from collections import deque
from collections.abc import Iterator
from math import inf

from ibwire.headers import AETH, rnr_wait_ns
from ibwire.headers.operations import MTUS
from ibwire.transport.engine import Flow, Limits, Packet, count_read_psns, get_mtu, search, unwrap
from ibwire.transport.opcodes import (
    ACK_REQ,
    ENDS,
    HAS_AETH,
    IS_ATOMIC,
    IS_NAK,
    IS_READ,
    IS_RNR_NAK,
    IS_SEQUENCE_NAK,
    NO_EXTENSION,
    STARTS,
)
from ibwire.transport.psn_and_opcodes import MSN_MODULUS, PSN_MODULUS, count_packets
from ibwire.transport.rules.faults import Fault
from ibwire.transport.rules.requests import takes_receive
from ibwire.transport.rules.responses import find_request, get_answer_kind, is_fatal, is_sound

# The coarsest timestamps that captures have.
_CLOCK_STEP_NS = 1_000
# No requester takes so many round trips to act on a NAK.
_REACTION_TRIPS = 10


class History:
    """What the responder to one flow can have received, and what it has said, from the PSN `start` on."""

    def __init__(self, flow: Flow, start: int, limits: Limits, *, is_new: bool) -> None:
        """`is_new` says that the QP has had no message before, so that its MSN is 0."""
        self._flow, self._start, self._limits = flow, start, limits
        # The last request up to which none is missing; the highest response; and the first PSN not covered.
        self._last: Packet | None = None
        self._ack: Packet | None = None
        self.acknowledged = start
        # The PSNs that end a message and are not acknowledged yet, and how many others there have been.
        self._ends: deque[int] = deque()
        self._completed = 0
        # The least and the most that the MSN can have been at `start`.
        self._first_msn: tuple[float, float] = (0, 0) if is_new else (-inf, inf)
        # The READs and atomics that lack responses and were not asked again, with how many each has had.
        self._awaited: dict[Packet, int] = {}
        # The latest NAK of each kind, while it stands.
        self._sequence_nak: Packet | None = None
        self._rnr_nak: Packet | None = None
        self.fatal_nak: Packet | None = None
        self.has_leapt = False

    # Requests

    def advance(self) -> Iterator[tuple[Packet, Packet | None]]:
        """Yield each request that is now in sequence, with the one before it."""
        requests = self._flow.requests
        at = search(requests, self._last.psn + 1 if self._last else self._start)
        while at < len(requests) and (request := requests[at]).psn <= self._find_next_psn(request.psn):
            previous, self._last, at = self._last, request, at + 1
            yield request, previous
            if request.flags & ENDS:
                self._ends.append(request.psn)
            if get_answer_kind(request) and is_sound(request):
                self._awaited[request] = 0
        if len(self._ends) > self._limits.window:
            self._forget_msn()

    def _find_next_psn(self, near: int) -> int:
        """Return the PSN that the responder expects at most. If no MTU is known, any is believed that gives `near`."""
        if not (last := self._last):
            return self._start
        return last.psn + (count_read_psns(self._flow, last, near - last.psn) if last.flags & IS_READ else 1)

    def _forget_msn(self) -> None:
        self._ends.clear()
        self._first_msn = -inf, inf

    def add_sending(self, request: Packet, *, is_resend: bool) -> Fault | None:
        """Note a request, new or not. Return the rule that it breaks by coming when it does."""
        if is_resend and (original := find_request(self._flow, request.psn)):
            self._awaited.pop(original, None)
        if self._sequence_nak and self._sequence_nak.psn == request.psn:
            self._sequence_nak = None
        if (nak := self._rnr_nak) and request.psn <= nak.psn:
            self._rnr_nak, waited, due = None, request.time - nak.time, rnr_wait_ns(AETH(nak.syndrome).code)
            # The NAK may have been lost past the tap, if the requester goes further back or its retry timer runs out.
            if request.psn == nak.psn and 0 < waited < min(due - _CLOCK_STEP_NS, self._limits.burst_gap_ns):
                return Fault("rule.rnr_timer", "early", nak, waited, due)
        if (nak := self.fatal_nak) and not is_resend:
            patience = max(self._limits.queue_ns, _REACTION_TRIPS * self._flow.quickest_ns)
            if request.time - nak.time > patience:
                return Fault("rule.sent_after_fatal", "new", nak, request.time - nak.time)
        return None

    # Responses

    def check_psn(self, response: Packet) -> Fault | None:
        """Return the rule that a response's PSN breaks, for what has reached the responder."""
        psn, expected = response.psn, self._find_next_psn(response.psn + PSN_MODULUS)
        if psn < self._start:
            return self._check_early(response)
        if psn < expected + bool(response.flags & IS_SEQUENCE_NAK):
            return self._check_nak(response) if response.flags & IS_NAK else None
        flow, values = self._flow, (psn % PSN_MODULUS, expected % PSN_MODULUS)
        if response.flags & IS_NAK:
            return Fault("rule.nak_psn", "ahead", self._last, *values)
        damaged = (flow.damaged or {}).get(expected % PSN_MODULUS)
        if (request := find_request(flow, psn)) and request.psn >= expected:
            # What follows is judged as if nothing had been missing.
            self._last = request
            self._forget_msn()
            for _ in self.advance():
                pass
        elif damaged and damaged.psn == psn % PSN_MODULUS:
            self._last, self._start = None, psn + 1
            self._forget_msn()
        else:
            return Fault("rule.ack_unsent", "ahead", self._last, *values)
        return (
            Fault("rule.icrc_accepted", "acked", damaged)
            if damaged
            else Fault("rule.ack_unsent", "gap", request, *values)
        )

    def _check_early(self, response: Packet) -> Fault | None:
        """A NAK may be for a first request that was lost, and an ACK for the PSN before the first may give credits."""
        flow, first = self._flow, self._flow.first_request
        has_gone_back = flow.round or flow.overtaken or flow.is_reused or find_request(flow, response.psn)
        if not first or has_gone_back or response.flags & IS_NAK or response.psn >= min(first.psn, self._start) - 1:
            return None
        return Fault("rule.ack_unsent", "early", first)

    def _check_nak(self, nak: Packet) -> Fault | None:
        if is_fatal(nak):
            return None
        if nak.psn < self.acknowledged:
            return Fault("rule.nak_psn", "behind", self._ack)
        if nak.flags & IS_RNR_NAK:
            request = find_request(self._flow, nak.psn)
            # A WRITE shows only in its last packet that it has immediate data, and that is where it is refused.
            is_odd = request and is_sound(request) and not takes_receive(request)
            return Fault("rule.rnr_opcode", "no_receive", request) if is_odd else None
        if self._flow.expected <= nak.psn + 1 and not self.has_leapt:
            return Fault("rule.nak_psn", "in_sequence", self._last)
        if self._sequence_nak and self._sequence_nak.psn == nak.psn:
            return Fault("rule.nak_repeated", "same_gap", self._sequence_nak)
        return None

    def check_opcode(self, response: Packet, request: Packet) -> Fault | None:
        """Return the rule that a response's opcode breaks, given that the tap has every time that it was asked for."""
        latest = self._flow.round.last if self._flow.round else None
        # A duplicate is acknowledged with the latest PSN, whatever had that; and a READ is answered as it was asked.
        if latest and latest.index > request.index:
            return None
        if not response.flags & (IS_READ | IS_ATOMIC):
            return Fault("rule.response_opcode", "mere_ack", request) if self._awaited.get(request) == 0 else None
        if not response.flags & request.flags & IS_READ:
            return None
        place, mtu = response.psn - request.psn, get_mtu(self._flow)
        is_last = place * (mtu if mtu in MTUS else response.size) + response.size >= request.number
        is_known = mtu in MTUS or not response.flags & ENDS or not place
        if bool(response.flags & STARTS) != (place == 0) or (is_known and bool(response.flags & ENDS) != is_last):
            return Fault("rule.read_response", "opcode", request, place + 1)
        return None

    def add_response(self, response: Packet, request: Packet | None, *, is_broken: bool) -> Fault | None:
        """Note a response whose PSN is possible, and return the rule that its MSN breaks."""
        if response.flags & IS_NAK:
            self._sequence_nak = response if response.flags & IS_SEQUENCE_NAK else None
            self._rnr_nak = response if response.flags & IS_RNR_NAK else self._rnr_nak
            self.fatal_nak = response if is_fatal(response) else self.fatal_nak
        elif request and request in self._awaited:
            self._awaited[request] += bool(response.flags & (IS_READ | IS_ATOMIC))
            if is_broken or (response.flags & ENDS and self._awaited[request] >= self._count_responses(request)):
                del self._awaited[request]
        stop = response.psn + (not response.flags & IS_NAK)
        if is_new := stop > self.acknowledged:
            self._ack, self.acknowledged = response, stop
        if self._rnr_nak and self._rnr_nak.psn < stop:
            self._rnr_nak = None
        while self._ends and self._ends[0] < stop:
            self._ends.popleft()
            self._completed += 1
        if response.flags & (HAS_AETH | IS_NAK | NO_EXTENSION) != HAS_AETH or response.psn < self._start:
            return None
        # A READ may count from its first response or from its last, and a repeated answer may have its old MSN.
        return self._check_msn(response, self._completed - (not response.flags & ENDS) if is_new else None)

    def _check_msn(self, response: Packet, least: int | None) -> Fault | None:
        """The MSN counts at least the messages that the response covers, and at most those that have arrived."""
        (low, high), most = self._first_msn, self._completed + len(self._ends)
        msn = response.number if low == -inf else unwrap(response.number, int(low) + most)
        if msn > high + most:
            return Fault("rule.msn", "ahead", None, response.number, int(high + most) % MSN_MODULUS)
        if least is not None and msn < low + least:
            return Fault("rule.msn", "behind", None, response.number, int(low + least) % MSN_MODULUS)
        self._first_msn = max(low, msn - most), high if least is None else min(high, msn - least)
        return None

    def _count_responses(self, request: Packet) -> int:
        mtu = get_mtu(self._flow)
        return count_packets(request.number, mtu if mtu in MTUS else MTUS[-1]) if request.flags & IS_READ else 1

    def is_same_message(self, psn: int, other: int) -> bool:
        """Return whether no message that is still unacknowledged ends between two PSNs."""
        return not any(min(psn, other) <= each < max(psn, other) for each in self._ends)

    def find_owed(self, stop: float) -> tuple[Packet, Fault] | None:
        """Return the first request before the PSN `stop` that still awaits an answer, unless a NAK has stopped all."""
        if not self._last or self.fatal_nak or self._rnr_nak or self._sequence_nak:
            return None
        for request, seen in self._awaited.items():
            if seen and request.psn + (due := self._count_responses(request)) > self.acknowledged:
                return request, Fault("rule.unanswered", "part", None, seen, due)
        requests = self._flow.requests
        for request in requests[search(requests, self.acknowledged) :]:
            if (
                request.psn <= self._last.psn
                and request.psn < stop
                and (request.flags & ACK_REQ or get_answer_kind(request))
            ):
                return request, Fault("rule.unanswered", "none")
        return None

    def take_unanswered(self, *, is_final: bool) -> Iterator[tuple[Packet, Fault]]:
        """Yield the READs and atomics that later responses have passed, once it is too late to ask for them again."""
        while len(self._awaited) > (0 if is_final else self._limits.acknowledged_window):
            request = next(iter(self._awaited))
            seen, due = self._awaited.pop(request), self._count_responses(request)
            if seen < due and request.psn + due <= self.acknowledged and not self.fatal_nak:
                yield request, Fault("rule.response_missing", "passed", self._ack, seen, due)
