"""Applies the rules to the packets that the tracker places, and follows what becomes of a bad request."""

from collections.abc import Callable
from math import inf

from ibwire.headers import AETH, NakCode
from ibwire.transport.engine import Flow, Limits, Packet, get_mtu, set_opener, unwrap
from ibwire.transport.events import Event, PairedBy, PsnError
from ibwire.transport.opcodes import BAD_ICRC, HAS_AETH, IS_NAK, IS_READ, IS_RELIABLE, NO_EXTENSION, TRIMMED
from ibwire.transport.psn_and_opcodes import PSN_MODULUS
from ibwire.transport.rows import Label
from ibwire.transport.rules import responses
from ibwire.transport.rules.faults import Fault
from ibwire.transport.rules.history import History
from ibwire.transport.rules.requests import DROPPED, REFUSED, check_request, check_response_destination
from ibwire.transport.sameness import RECONNECT_NS, has_same_bytes

# How many of a flow's bad requests are followed at a time.
_MAX_PENDING = 64
# Nothing more is concluded from a packet that breaks one of these: of its message, of its answer, or of loss.
_DISCREDITS = {*DROPPED, *REFUSED, "rule.nak_psn", "rule.nak_repeated"}
# What a QP that is reset, and begins again as it did before, would seem to break.
_FAKED_BY_RESET = {
    "rule.psn_order", "rule.resend_differs", "rule.rnr_timer", "rule.opcode_sequence", "rule.response_opcode",
    "rule.read_response", "rule.msn", "rule.atomic_replay", "rule.after_fatal", "rule.ack_unsent", "rule.nak_psn",
}  # fmt: skip
# A tap does not miss so many messages of a new connection, and their answers, in a row.
_MIN_MSN_OF_DUPLICATE = 8
_PSN_FAULTS = {
    PsnError.WITHIN_READ: "within_read",
    PsnError.REUSED: "reused",
    PsnError.LEAP: "leap",
    PsnError.NOT_ANNOUNCED: "not_announced",
}


def _is_near(flow: Flow, earlier: Packet, later: Packet) -> bool:
    """Return whether nothing between two packets suggests that their QP was connected anew.

    That is a pause, or going back to one of the first requests after it was answered.
    """
    if abs(later.time - earlier.time) >= RECONNECT_NS:
        return False
    again = flow.round
    if not (
        again and again.last and again.last.index > earlier.index and (again.answer or responses.is_fatal(earlier))
    ):
        return True
    answer = again.original.ack if again.original else None
    return bool(answer and answer.number >= _MIN_MSN_OF_DUPLICATE)


def _is_next(flow: Flow, previous: Packet, request: Packet) -> bool:
    """Return whether a request follows another of its own connection. One that was answered may be of the last."""
    if not previous.ack:
        return True
    is_latest = flow.last_request is not None and flow.last_request.psn == previous.psn
    return is_latest and not (request.label | previous.label) & Label.LATE


def _check_response(flow: Flow, response: Packet) -> Fault | None:
    request, before = responses.find_request(flow, response.psn), flow.response
    if not (flow.partner and request and responses.is_sound(request) and _is_near(flow, request, response)):
        return None
    if flow.ack and response.psn < flow.acknowledged:
        # Without the duplicate, the response may be to a new connection's request that the tap lacks.
        return responses.check_replay(response, request) if request.resend else None
    fault = responses.check_answer(response, request, flow.partner.mtu)
    if fault or not before or not _is_near(flow, before, response):
        return fault
    if responses.is_fatal(before):
        # A READ that fails half-way is refused by its first PSN.
        is_later = request.psn > before.psn and response.flags & HAS_AETH
        return responses.check_after_fatal(response, before) if is_later else None
    # The ACK for a duplicate may have an old PSN with the latest MSN, and a new connection's goes back in both.
    return responses.check_msn_order(response, before) if before is flow.ack and not flow.round else None


def _check_refusal(response: Packet, request: Packet) -> Fault | None:
    is_invalid = responses.is_fatal(response) and AETH(response.syndrome).nak_code == NakCode.INVALID_REQUEST
    return Fault("rule.nak_invalid", "valid", request) if is_invalid and responses.is_sound(request) else None


class RuleChecker:
    """The engine's `Rules`, for a tap that may drop, copy, reorder and cut packets.

    `has_rival` says whether the responses to a flow may in truth be to another.
    """

    def __init__(self, emit: Callable[[Event], object], has_rival: Callable[[Flow], bool]) -> None:
        self._emit, self._has_rival = emit, has_rival
        self._rivalled: dict[Flow, bool] = {}

    def add_request(self, flow: Flow, request: Packet, previous: Packet | None) -> None:
        if previous and not (_is_next(flow, previous, request) and _is_near(flow, previous, request)):
            previous = request.opener = None
        self._report(flow, request, check_request(flow, request, previous, is_lossless=False))

    def add_resend(self, flow: Flow, request: Packet, original: Packet | None) -> None:
        pass

    def add_response(self, flow: Flow, response: Packet) -> None:
        if fault := _check_response(flow, response):
            if flow not in self._rivalled:
                self._rivalled[flow] = self._has_rival(flow)
            self._report(flow, response, None if self._rivalled[flow] else fault)

    def add_unplaced(self, request: Packet) -> None:
        """Note a request that is in no window yet, or never will be, for its bad ICRC."""

    def add_wrong_psn(self, flow: Flow, kind: PsnError, request: Packet, expected: int, other: Packet | None) -> bool:
        """Return whether a PSN that the tracker cannot place is certain to break a rule, and has been dealt with."""
        return False

    def check_idle(self, flow: Flow) -> None:
        """Look at a flow that is still open when the capture ends."""

    def close(self, flow: Flow) -> None:
        self._rivalled.pop(flow, None)

    def _report(self, flow: Flow, packet: Packet, fault: Fault | None) -> None:
        if fault:
            self._emit(fault.make_event(flow.id, packet))
            if fault.code in _DISCREDITS:
                packet.label, packet.opener = packet.label | Label.BROKEN, None


class LosslessRuleChecker(RuleChecker):
    """The same for a tap that has every packet once."""

    def __init__(self, emit: Callable[[Event], object], limits: Limits) -> None:
        super().__init__(emit, has_rival=lambda flow: False)
        self._limits = limits
        self._histories: dict[Flow, History] = {}
        # By flow and PSN: the bad requests that have been neither accepted nor refused.
        self._pending: dict[Flow, dict[int, tuple[Packet, Fault]]] = {}
        # By pair of hosts, up to two QPs that have been sent requests; and by its sender, the first response to none.
        self._ways: dict[tuple[int, int], set[int]] = {}
        self._unpaired: dict[Flow, tuple[Packet, Fault]] = {}
        self._unchecked: set[Flow] = set()
        self._unchecked_ways: set[tuple[int, int]] = set()
        # By hosts and PSN: the requests with a bad ICRC, which may come before their flow has any other.
        self._damaged: dict[tuple[int, int, int], Packet] = {}
        # The resend with which a flow went back to its first PSN, until it has a new request.
        self._possible_resets: dict[Flow, Packet] = {}

    def _report(self, flow: Flow, packet: Packet, fault: Fault | None) -> None:
        if fault and fault.code in _FAKED_BY_RESET and (again := self._possible_resets.get(flow)):
            self._histories.pop(flow, None)
            if flow not in self._unchecked:
                self._unchecked.add(flow)
                super()._report(flow, packet, Fault("rule.unchecked", "reset", again, fault.number))
        else:
            super()._report(flow, packet, fault)

    # Requests

    def add_request(self, flow: Flow, request: Packet, previous: Packet | None) -> None:
        if flow in self._possible_resets and request.psn < flow.acknowledged:
            # It falls among the PSNs that were answered, and is no resend.
            self._report(flow, request, Fault("rule.psn_order", "reused"))
            return
        fault = self._check_request(flow, request, previous)
        if self._possible_resets.pop(flow, None):
            self._unchecked.discard(flow)
        if not request.flags & IS_RELIABLE and flow not in self._histories:
            return
        history = self._histories.get(flow) or self._start_history(flow, request)
        self._report(flow, request, history.add_sending(request, is_resend=False))
        # Only now is it known what precedes a request that came after a gap or after a long READ.
        for each, before in history.advance():
            if before and not each.label & Label.BROKEN and not (each is request and (previous or fault)):
                set_opener(each, before)
                self._check_request(flow, each, before, is_again=True)
        for each, missing in history.take_unanswered(is_final=False):
            self._report(flow, each, missing)

    def _check_request(
        self, flow: Flow, request: Packet, previous: Packet | None, *, is_again: bool = False
    ) -> Fault | None:
        fault = check_request(flow, request, previous, is_lossless=True)
        if fault and not (is_again and fault.code not in _DISCREDITS):
            self._report(flow, request, fault)
            pending = self._pending.setdefault(flow, {})
            if request.label & Label.BROKEN and len(pending) < _MAX_PENDING:
                pending[request.psn] = request, fault
        return fault

    def _start_history(self, flow: Flow, request: Packet) -> History:
        self.add_unplaced(request)
        start, is_new = request.psn, False
        if (handshake := flow.handshake) and not flow.distinct:
            announced = unwrap(handshake.first_psns[handshake.find_sender(flow.dst, flow.qp)], request.psn)
            if is_new := 0 <= request.psn - announced <= self._limits.suspect_jump:
                start = announced
        self._damaged.pop((flow.src, flow.dst, request.psn % PSN_MODULUS), None)
        while (
            flow.damaged
            and not flow.distinct
            and self._damaged.pop((flow.src, flow.dst, (start - 1) % PSN_MODULUS), None)
        ):
            start -= 1
        history = self._histories[flow] = History(flow, start, self._limits, is_new=is_new)
        return history

    def add_unplaced(self, request: Packet) -> None:
        if len(self._ways) < self._limits.flows:
            qps = self._ways.setdefault((request.src, request.dst), set())
            qps.update([request.qp][: 2 - len(qps)])
        if request.flags & BAD_ICRC and len(self._damaged) < self._limits.window:
            self._damaged[request.src, request.dst, request.psn] = request

    def add_resend(self, flow: Flow, request: Packet, original: Packet | None) -> None:
        first, answer = flow.first_request, flow.response
        # Where a handshake or a test bench has told of the connection, it would tell of the next too.
        is_over = first and answer and (flow.acknowledged > first.psn or responses.is_fatal(answer))
        if first and is_over and request.psn <= first.psn and not flow.handshake:
            self._possible_resets[flow] = request
        if history := self._histories.get(flow):
            self._report(flow, request, history.add_sending(request, is_resend=True))
        if not original or original.psn != request.psn:
            return
        if original.label & Label.BROKEN:
            # The tracker has compared all else.
            is_mended = (request.p_key, request.syndrome) != (original.p_key, original.syndrome)
            if is_mended and (bad := self._pending.get(flow, {}).pop(request.psn, None)):
                self._report_dropped(flow, *bad)
            return
        is_whole = request.icrc and original.icrc and not (request.flags | original.flags) & TRIMMED
        if is_whole and not request.flags & IS_READ and not has_same_bytes(request, original):
            self._report(flow, request, Fault("rule.resend_differs", "bytes", original))

    def add_wrong_psn(self, flow: Flow, kind: PsnError, request: Packet, expected: int, other: Packet | None) -> bool:
        # A bad request takes no PSN.
        if not (other and other.label & Label.BROKEN):
            code, variant = "rule.psn_order", _PSN_FAULTS[kind]
            if kind == PsnError.LEAP and not other:
                code, variant = code if flow.handshake else "rule.unchecked", "far"
            self._report(flow, request, Fault(code, variant, other, expected=expected % PSN_MODULUS))
        if kind != PsnError.LEAP:
            self.close(flow)
        elif history := self._histories.get(flow):
            history.has_leapt = True
        return True

    # Responses

    def add_response(self, flow: Flow, response: Packet) -> None:
        request = responses.find_request(flow, response.psn)
        if not (request and request.label & Label.BROKEN):
            self._report(flow, response, check_response_destination(response))
        if not flow.first_request and (damaged := (flow.damaged or {}).get(response.psn)):
            self._start_history(flow, damaged)
        if not (history := self._histories.get(flow)):
            self._add_unpaired(flow, response)
            return
        if flow.partner:
            self._unpaired.pop(flow.partner, None)
        if response.flags & NO_EXTENSION and not response.flags & IS_READ:
            return
        is_nak = response.flags & IS_NAK
        if (nak := history.fatal_nak) and not is_nak and responses.is_reconnected(response, nak):
            self.close(flow)
            return
        fault = history.check_psn(response)
        if fault and (fault.variant in ("ahead", "early") or fault.code == "rule.nak_psn"):
            self._report(flow, response, fault)
            return
        if not self._settle(flow, history, response) and not nak and request and request.psn == response.psn:
            fault = fault or _check_refusal(response, request)
        if nak and not is_nak:
            fault = fault or responses.check_after_fatal(response, nak)
        if request and responses.is_sound(request) and not is_nak and request.index >= flow.timed_from:
            fault = (
                fault
                or responses.check_replay(response, request)
                or responses.check_answer(response, request, get_mtu(flow))
                or history.check_opcode(response, request)
            )
        wrong_msn = history.add_response(response, request, is_broken=bool(fault))
        self._report(flow, response, fault or wrong_msn)

    def _add_unpaired(self, flow: Flow, response: Packet) -> None:
        sender, way = flow.partner, (response.dst, response.src)
        if not sender or flow.first_request or way not in self._ways:
            return
        if not response.flags & IS_NAK and (damaged := self._damaged.pop((*way, response.psn % PSN_MODULUS), None)):
            self._report(flow, response, Fault("rule.icrc_accepted", "acked", damaged))
        elif flow.paired_by == PairedBy.AMBIGUOUS and len(self._ways[way]) > 1:
            self._unpaired.pop(sender, None)
            self._unchecked_ways.add(way)
            if sender not in self._unchecked:
                self._unchecked.add(sender)
                self._report(flow, response, Fault("rule.unchecked", "ambiguous"))
        elif not response.flags & (IS_NAK | NO_EXTENSION) and not sender.is_reused:
            self._unpaired.setdefault(sender, (response, Fault("rule.ack_unsent", "unpaired")))

    def _settle(self, flow: Flow, history: History, response: Packet) -> bool:
        """Report the bad requests that a response accepts or refuses, and return whether any were pending."""
        pending = self._pending.get(flow, {})
        has_any = bool(pending)
        for psn, (request, fault) in list(pending.items()):
            if responses.is_fatal(response) and history.is_same_message(psn, response.psn):
                verdict = Fault("rule.refused", "nak", request, fault.number)
            elif psn < response.psn + (not response.flags & IS_NAK):
                verdict = Fault("rule.accepted", "dropped" if fault.code in DROPPED else "nak", request, fault.number)
            else:
                continue
            del pending[psn]
            self._report(flow, response, verdict)
        return has_any

    def _report_dropped(self, flow: Flow, request: Packet, fault: Fault) -> None:
        if fault.code in DROPPED:
            self._report(flow, request, Fault("rule.refused", "dropped", None, fault.number))

    def check_idle(self, flow: Flow) -> None:
        history = self._histories.get(flow)
        if not history or ((flow.src, flow.dst) in self._unchecked_ways and (flow.timed_from or not flow.response)):
            return
        dropped = (psn for psn, (_, fault) in self._pending.get(flow, {}).items() if fault.code in DROPPED)
        if owed := history.find_owed(min(dropped, default=inf)):
            self._report(flow, *owed)

    def close(self, flow: Flow) -> None:
        self._possible_resets.pop(flow, None)
        if history := self._histories.pop(flow, None):
            for request, missing in history.take_unanswered(is_final=True):
                if request.index >= flow.timed_from:
                    self._report(flow, request, missing)
        for bad in self._pending.pop(flow, {}).values():
            # Without the way back, an answer would not show.
            if flow.response:
                self._report_dropped(flow, *bad)
        self._unchecked.discard(flow)
        if (unpaired := self._unpaired.pop(flow, None)) and flow.partner:
            self._report(flow.partner, *unpaired)
