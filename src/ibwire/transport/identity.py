"""Decides which flow and which connection each packet is of: its scope, restarts, and whether to trust it at all."""

from collections import Counter
from collections.abc import Callable
from itertools import chain, islice

from ibwire.transport import events
from ibwire.transport.cm import Handshake
from ibwire.transport.engine import Engine, Flow, Limits, Packet, count_read_psns, search, unwrap
from ibwire.transport.events import PairedBy, PsnError
from ibwire.transport.gather import compute_key
from ibwire.transport.lookahead import Lookahead
from ibwire.transport.opcodes import (
    BAD_ICRC,
    GOOD_ICRC,
    HAS_AETH,
    IS_ATOMIC,
    IS_CNP,
    IS_DATAGRAM,
    IS_HANDSHAKE,
    IS_NAK,
    IS_READ,
    IS_RELIABLE,
    IS_RESPONSE,
    IS_VENDOR,
    NO_EXTENSION,
    OVER_UDP,
)
from ibwire.transport.pairing import Pairing, is_paired_by_ports
from ibwire.transport.psn_and_opcodes import PSN_MODULUS
from ibwire.transport.records import is_other_tenant
from ibwire.transport.recovery import CauseFinder
from ibwire.transport.rules.checker import LosslessRuleChecker, RuleChecker
from ibwire.transport.rules.responses import is_fatal
from ibwire.transport.sameness import RECONNECT_NS, is_resend

# No retry timer is set longer in practice, and no adapter lets a QP have more READs and atomics outstanding.
_LONGEST_TIMER_NS, _MAX_OUTSTANDING_READS = 30 * 10**9, 128
# If so many messages are answered and then all come again, it is likelier a rerun than the loss of every answer.
_MIN_RERUN_MESSAGES = 3
# No loss or resend takes the PSN this far back before where its flow began; nor does a capture miss so many at first.
_MAX_BACKWARD_JUMP = 1 << 16
# How many packets are looked at for a good ICRC, or for copies; and how many damaged ones a flow remembers.
_SAMPLE = 64
# Many programs start every QP at PSN 0 or close to it, so a PSN below this one says little of whose it is.
_MIN_DISTINCT_PSN = 1 << 16


class FlowTable:
    """The engine's `Identity`. It opens, pairs and closes flows."""

    def __init__(self, engine: Engine, limits: Limits, on_close: Callable[[Flow], object]) -> None:
        self._engine, self._limits, self._on_close = engine, limits, on_close
        self.lookahead = Lookahead(engine, limits.lookahead)
        self.causes = CauseFinder(engine, limits, self._find_unpaired_response)
        self.rules = (
            LosslessRuleChecker(self._emit, limits) if engine.is_lossless else RuleChecker(self._emit, self._has_rival)
        )
        self._pairing = Pairing(self.lookahead, self.find_flow)
        self.add_unpaired = self._pairing.add
        self._count = self.evicted = 0
        # For each key that is used in several scopes, those other than the first.
        self._scopes: dict[int, list[int]] = {}
        # The keys of flows that have just been closed for a new connection.
        self._reused: set[int] = set()
        # By source and destination: the latest flow of unpaired responses; and whether any ICRC was good.
        self._unpaired_responses: dict[tuple[int, int], list[Flow]] = {}
        self._has_good_icrc: dict[tuple[int, int], bool] = {}
        # A test bench's packets are judged as they come. So a request whose PSN leaps waits here for what follows it.
        self._is_live_test = engine.is_lossless and not limits.lookahead
        self._leaps: dict[Flow, Packet] = {}

    def _emit(self, event: events.Event) -> None:
        self.causes.events.append(event)

    # Finding a packet's flow

    def find_flow(self, packet: Packet) -> Flow:
        """Return the flow with this packet's key and scope, which may be new."""
        if flow := self.look_up(packet.key, packet.scope):
            return flow
        is_known = packet.key in self._engine.flows or packet.key in self._scopes
        if is_known and (flow := self._find_in_other_scope(packet)):
            self._enter(flow, packet.scope)
            return flow
        if len(self._engine.flows) + len(self._engine.scoped_flows) >= self._limits.flows:
            self._evict()
        flow = self._open(packet.key, packet.src, packet.dst, packet.qp, packet.scope)
        if packet.flags & IS_DATAGRAM:
            flow.src_qp, flow.paired_by = packet.number, PairedBy.DATAGRAM
            # ibdump has each direction on an interface of its own.
            key = compute_key(packet.dst, packet.src, packet.number, packet.qp)
            others = (
                each for each in (self.look_up(key, packet.scope), self._engine.flows.get(key)) if each is not flow
            )
            if (back := next(filter(None, others), None)) and not back.partner:
                flow.partner, back.partner = back, flow
        return flow

    def look_up(self, key: int, scope: int) -> Flow | None:
        flow: Flow | None = self._engine.flows.get(key)
        return flow if flow and flow.scope == scope else self._engine.scoped_flows.get((key, scope))

    def _find_in_other_scope(self, packet: Packet) -> Flow | None:
        """Return the flow of another scope that the packet is of all the same."""
        scoped = (self._engine.scoped_flows[packet.key, scope] for scope in self._scopes.get(packet.key, [])[-_SAMPLE:])
        flows = list(dict.fromkeys(filter(None, [self._engine.flows.get(packet.key), *scoped])))
        # One that the CM has set up has no packet yet to say its scope; and a CNP may come untagged.
        if len(flows) == 1 and (not flows[0].packets or packet.flags & IS_CNP):
            return flows[0]
        return next((each for each in flows if self._has_packet(each, packet)), None)

    def _has_packet(self, flow: Flow, packet: Packet) -> bool:
        """Return whether the flow has had this very packet, before a router or at another port of the mirror."""
        if packet.flags & IS_RESPONSE:
            asked = flow.partner
            acks = (each.ack for each in asked.requests[-_SAMPLE:]) if asked else ()
            known = [asked.response, *acks, *(asked.responses or [])[-_SAMPLE:]] if asked else []
        else:
            at = search(flow.requests, unwrap(packet.psn, flow.expected))
            known = [flow.last_request, *flow.requests[at : at + 1]]
        return any(
            (each.psn % PSN_MODULUS, each.opcode, each.icrc, each.ip_id)
            == (packet.psn, packet.opcode, packet.icrc, packet.ip_id)
            and packet.time - each.time <= self._limits.paused_queue_ns
            and (each.ttl != packet.ttl or not is_other_tenant(each.scope, packet.scope))
            for each in filter(None, known)
        )

    def _open(self, key: int, src: int, dst: int, qp: int, scope: int) -> Flow:
        flow = self._create(src, dst, qp, scope)
        flow.key, flow.is_reused = key, key in self._reused
        self._reused.discard(key)
        self._enter(flow, scope)
        return flow

    def _create(self, src: int, dst: int, qp: int, scope: int) -> Flow:
        self._count += 1
        return Flow(id=self._count - 1, qp=qp, src=src, dst=dst, scope=scope)

    def _enter(self, flow: Flow, scope: int) -> None:
        if scope != flow.scope or self._engine.flows.setdefault(flow.key, flow) is not flow:
            self._engine.scoped_flows[flow.key, scope] = flow
            self._scopes.setdefault(flow.key, []).append(scope)

    # Packets that are not followed as they come

    def admit(self, packet: Packet) -> bool:
        """Return whether to follow a packet with a bad ICRC or a vendor's opcode. A handshake is taken in here."""
        if packet.flags & IS_HANDSHAKE:
            self._connect(packet.data)
            return False
        if packet.flags & BAD_ICRC and self._is_damaged(packet):
            if not packet.flags & (IS_RESPONSE | IS_DATAGRAM | IS_CNP | IS_VENDOR):
                flow = self.find_flow(packet)
                flow.damaged = dict(list((flow.damaged or {}).items())[-_SAMPLE:])
                flow.damaged.setdefault(packet.psn, packet)
                self.rules.add_unplaced(packet)
            return False
        return self._uses_psn(packet) if packet.flags & IS_VENDOR else True

    def _is_damaged(self, packet: Packet) -> bool:
        """Any field of a packet with a bad ICRC may be wrong. But if none is good, the capture path spoilt them."""
        way, flow = (packet.src, packet.dst), self.look_up(packet.key, packet.scope)
        if self._is_live_test or self._has_good_icrc.get(way) or (flow and flow.flags & GOOD_ICRC):
            return True
        if way not in self._has_good_icrc:
            # A test may have a single request, and that a damaged one.
            ways = (way, way[::-1]) if self._engine.is_lossless and not packet.flags & IS_RESPONSE else (way,)
            later = [each for each in self.lookahead.list_next(_SAMPLE**2) if (each.src, each.dst) in ways]
            has_good = any(each.flags & GOOD_ICRC for each in later)
            if not has_good:
                recent = islice(reversed(self._engine.flows.values()), _SAMPLE**2)
                has_good = any(each.flags & GOOD_ICRC and (each.src, each.dst) == way for each in recent)
            if not has_good and len(later) < _SAMPLE:
                self.lookahead.wait(_SAMPLE**2)
            self._has_good_icrc[way] = has_good
        return self._has_good_icrc[way]

    def _uses_psn(self, packet: Packet) -> bool:
        """Return whether a packet with a vendor's opcode has the flow's next PSN, and the next request another."""
        flow = self.look_up(packet.key, packet.scope)
        if not flow or not flow.first_request or packet.psn != flow.expected % PSN_MODULUS:
            return False
        following = self._find_next(packet, packet.key, lambda each: not each.flags & (IS_RESPONSE | IS_CNP))
        if following and following.psn == packet.psn:
            return False
        packet.flags |= flow.flags & IS_RELIABLE
        return True

    def _find_next(self, packet: Packet, key: int, is_wanted: Callable[[Packet], object]) -> Packet | None:
        """Return the next wanted packet with this key, waiting for one if need be."""
        if not (found := next(filter(is_wanted, self.lookahead.list_later(key, packet)), None)):
            self.lookahead.wait()
        return found

    def is_mirrored(self, flow: Flow, packet: Packet) -> bool:
        """Return whether the capture has most of this flow's requests twice."""
        if flow.distinct >= _SAMPLE:
            flow.mirrored = 2 * flow.copies >= flow.distinct
        elif flow.mirrored < 0:
            later = (
                each for each in self.lookahead.list_later(flow.key, packet) if not each.flags & (IS_RESPONSE | IS_CNP)
            )
            sample = list(islice(later, 16 * _SAMPLE))
            if len(sample) < 16 * _SAMPLE:
                self.lookahead.wait(_SAMPLE**2)
            counts = Counter(each.psn % PSN_MODULUS for each in (*flow.requests, packet, *sample))
            counts.update(each.psn % PSN_MODULUS for each in flow.requests if each.copies)
            # A resend has its copy too, but a timer may send every packet four times.
            twice, four_times = (sum(count == each for count in counts.values()) for each in (2, 4))
            flow.mirrored = 3 * (twice + four_times) >= 2 * len(counts) and twice >= four_times
        return flow.mirrored == 1

    # Requests that do not continue their flow

    def divert(self, flow: Flow, request: Packet, psn: int, earlier: Packet | None) -> bool:
        """Look at a request that may not continue its flow, and return true if it has been dealt with here.

        `earlier` is the request that has its PSN, or the READ that does.
        """
        if not flow.first_request:
            return self._repeat_damaged(flow, request, psn)
        first = flow.first_request
        if psn == first.psn:
            earlier = earlier or first
        is_other = earlier is not None and not is_resend(request, psn, earlier, flow)
        is_leap = abs(psn - flow.expected) > self._limits.max_jump + _count_awaited(flow)
        if is_leap or psn < first.psn - _MAX_BACKWARD_JUMP:
            return self._divert_leap(flow, request, psn)
        if (is_other and psn == first.psn) or self._is_restart(flow, request, psn, is_other=is_other):
            self._restart(flow, request)
            return True
        if earlier and is_other:
            self._append_wrong(flow, request, psn, earlier)
            return True
        return self._repeat_damaged(flow, request, psn)

    def _repeat_damaged(self, flow: Flow, request: Packet, psn: int) -> bool:
        """Count a request that repeats one with a bad ICRC as its resend."""
        if not (damaged := flow.damaged):
            flow.damaged = None
            return False
        earlier = damaged.pop(request.psn, None)
        for stale in [each for each in damaged if flow.ack and unwrap(each, psn) < flow.acknowledged]:
            del damaged[stale]
        is_next = not flow.first_request or psn >= flow.expected
        if not earlier or earlier.opcode != request.opcode or not is_next:
            return False
        for name in ("flags", "number", "va", "r_key", "size", "icrc", "header_crc", "data"):
            setattr(earlier, name, getattr(request, name))
        if not flow.first_request:
            flow.first_request, flow.first_psn = earlier, psn
        self._engine.append(flow, earlier, psn)
        self._engine.resend(flow, request, psn, earlier, earlier)
        return True

    def _divert_leap(self, flow: Flow, request: Packet, psn: int) -> bool:
        """Start a new connection where the PSN leaps, unless the requests come back among the old PSNs."""
        if self._is_live_test:
            if not self._follow_leap(flow, request):
                self.rules.add_wrong_psn(flow, PsnError.LEAP, request, flow.expected, None)
                self._leaps[flow] = request
            return True
        following = self._find_after_leaps(flow, request)
        if following and _is_within(following, flow.expected, _MAX_BACKWARD_JUMP):
            self._report_wrong(flow, PsnError.LEAP, request, flow.expected, following)
            request.psn = psn
            self._engine.retire_alone(flow, request)
        else:
            self._restart(flow, request)
        return True

    def _find_after_leaps(self, flow: Flow, request: Packet) -> Packet | None:
        """Return the next request; or, of a test that tries several far PSNs, the one that goes on in sequence."""
        following = self._find_next(request, flow.key, lambda each: not each.flags & (IS_RESPONSE | IS_CNP))
        if not self._engine.is_lossless or not following or _is_within(following, flow.expected, _MAX_BACKWARD_JUMP):
            return following
        self.lookahead.wait(_SAMPLE**2)
        later = islice(self.lookahead.list_later(flow.key, request), _SAMPLE)
        in_sequence = (each for each in later if not each.flags & IS_RESPONSE and _is_within(each, flow.expected, 1))
        return next(in_sequence, following)

    def _follow_leap(self, flow: Flow, packet: Packet) -> bool:
        """Start a new connection at the flow's last leap, if a packet answers or continues that. Return true if so."""
        leap = self._leaps.get(flow)
        if not leap or flow.handshake or packet.psn != (leap.psn + (not packet.flags & IS_RESPONSE)) % PSN_MODULUS:
            return False
        self._restart(flow, leap)
        self._engine.place(packet)
        return True

    def _is_restart(self, flow: Flow, request: Packet, psn: int, *, is_other: bool) -> bool:
        """A QP that is connected anew sets its MSN back, which the answer to a resend does not (IBTA 9.7.7.1)."""
        first, pause = flow.first_request, request.time - flow.end
        assert first
        if not request.flags & IS_RELIABLE:
            # UC sends nothing twice.
            return psn <= first.psn and pause >= RECONNECT_NS
        if psn == first.psn and flow.partner and flow.response and is_fatal(flow.response) and not flow.handshake:
            # A QP in the error state answers nothing until it is reset.
            answer = self._find_next(request, flow.partner.key, lambda each: each.flags & IS_RESPONSE)
            if answer and not answer.flags & IS_NAK and answer.number <= 1 <= flow.response.number:
                return True
        is_far = psn != first.psn and abs(psn - flow.expected) > self._limits.suspect_jump
        # A connection that began as the last one did shows only from where it differs, so the next may begin before it.
        is_far |= bool(flow.is_reused and first.ack and psn < first.psn)
        is_after_pause = psn < flow.acknowledged and pause >= RECONNECT_NS
        if not (is_other or is_far or is_after_pause) or not flow.partner or flow.msn < 0:
            return False
        # A READ or an atomic that is answered again has its old MSN.
        replays = 0 if is_other or not first.psn <= psn < flow.expected else IS_READ | IS_ATOMIC
        if replays & request.flags and psn == first.psn and is_after_pause and self._is_rerun(flow, request):
            return True
        answer = self._find_next(
            request, flow.partner.key, lambda each: each.flags & (HAS_AETH | NO_EXTENSION | replays) == HAS_AETH
        )
        is_to_it = answer and 0 <= unwrap(answer.psn, psn) - psn < _MAX_BACKWARD_JUMP
        return bool(answer and is_to_it and unwrap(answer.number, flow.msn) < flow.msn)

    def _is_rerun(self, flow: Flow, request: Packet) -> bool:
        """Return whether a connection's first READ or atomic comes again because the job does, and not by a timer."""
        first, pause = flow.first_request, request.time - flow.end
        assert first
        if flow.acknowledged < flow.expected or flow.round:
            return False
        if pause > _LONGEST_TIMER_NS or flow.msn - flow.first_msn >= _MAX_OUTSTANDING_READS:
            return True
        # If the answers never reach the requester, it tries again at a steady or a doubling interval.
        again = self._find_next(
            request, flow.key, lambda each: each.psn == request.psn and not each.flags & IS_RESPONSE
        )
        is_timer = again and pause // 2 < again.time - request.time < 3 * pause
        return flow.first_msn <= 1 and flow.msn >= _MIN_RERUN_MESSAGES and not is_timer

    def _restart(self, flow: Flow, packet: Packet) -> None:
        self._close_connection(flow, packet.time, is_reused=True)
        self._engine.place(packet)

    def _append_wrong(self, flow: Flow, request: Packet, psn: int, earlier: Packet) -> None:
        """Add a new request that has another's PSN, and go on from it."""
        is_read = earlier.flags & IS_READ and earlier.psn != psn
        expected = max(flow.expected, earlier.psn + count_read_psns(flow, earlier, 0) if is_read else 0)
        self._report_wrong(flow, PsnError.WITHIN_READ if is_read else PsnError.REUSED, request, expected, earlier)
        # Unless the READ's responses are still to come, nothing before it can be explained by what follows.
        if psn < flow.expected or flow.acknowledged >= expected:
            self._engine.flush(flow)
            flow.retired_psn, flow.acknowledged = psn, min(flow.acknowledged, psn)
        self._engine.append(flow, request, psn)

    def _report_wrong(self, flow: Flow, kind: PsnError, request: Packet, expected: int, other: Packet) -> None:
        if not self.rules.add_wrong_psn(flow, kind, request, expected, other):
            psns = request.psn % PSN_MODULUS, expected % PSN_MODULUS
            self._emit(events.WrongPsn(flow.id, kind, *psns, request.frame, other.frame))

    # Pairing

    def pair(self, flow: Flow, response: Packet) -> None:
        """Give a flow that has sent a response its partner, or else a stand-in for that."""
        partner, has_rivals = self._pairing.find(flow, response)
        if partner:
            self._link(flow, partner, PairedBy.PSN, response)
            return
        flow.next_try = 2 * flow.loose + 1
        if not flow.partner:
            flow.partner = self._create(flow.dst, flow.src, -1, flow.scope)
            flow.partner.partner, flow.partner.paired_by = flow, PairedBy.STAND_IN
            unpaired = self._unpaired_responses.setdefault((flow.src, flow.dst), [])
            unpaired[:] = [*unpaired[-_SAMPLE:], flow]
        if has_rivals:
            flow.partner.paired_by = PairedBy.AMBIGUOUS

    def _link(self, one: Flow, other: Flow, paired_by: PairedBy, packet: Packet | None) -> None:
        for flow, partner in ((one, other), (other, one)):
            if (stand_in := flow.partner) and packet:
                # What it was sent were the partner's answers, which cannot be replayed.
                partner.timed_from = packet.index * (stand_in.paired_by == PairedBy.AMBIGUOUS)
                self._close(stand_in, packet.time)
                self._emit(events.Replaced(stand_in.id, partner.id, bool(partner.timed_from)))
            flow.partner, flow.paired_by = partner, paired_by
            self._pairing.discard(flow)

    def divert_response(self, flow: Flow, response: Packet) -> bool:
        """End a connection if one of its QPs now answers a newer flow. Return true if so."""
        if (old := flow.partner) and self._follow_leap(old, response):
            return True
        for other in self._pairing.list_candidates(response) or ():
            at = search(other.requests, psn := unwrap(response.psn, other.expected))
            is_awaited = at < len(other.requests) and other.requests[at].psn == psn
            if old and is_awaited and other.start - max(old.end, flow.end) >= self._limits.queue_ns:
                self._restart(flow, response)
                return True
        return False

    def _has_rival(self, flow: Flow) -> bool:
        """Return whether only PSNs pair a flow, and another between its hosts may have been at the same ones."""
        if flow.paired_by == PairedBy.CM or not flow.partner:
            return False
        port = flow.src_port if flow.flags & OVER_UDP and flow.src_port == flow.partner.src_port >= 0 else None
        # A tap on one of several paths may have only this QP's requests, and only another's responses.
        is_one_path = port is not None or not flow.flags & OVER_UDP
        is_distinct = is_one_path and flow.expected % PSN_MODULUS >= _MIN_DISTINCT_PSN
        if not (is_distinct or is_paired_by_ports(flow, flow.partner)):
            return True
        recent = islice(reversed(self._engine.flows.values()), _SAMPLE**2)
        for each in chain(recent, islice(reversed(self._engine.scoped_flows.values()), _SAMPLE**2)):
            if each is flow or each is flow.partner or (port is not None and each.src_port != port):
                continue
            # The tap may have only the other's responses.
            for other in filter(None, (each, each.partner)):
                psn = other.expected if other.first_request else other.response.psn if other.response else None
                is_beside = (other.src, other.dst) == (flow.src, flow.dst) and psn is not None
                if is_beside and abs(unwrap(psn or 0, flow.expected) - flow.expected) < self._limits.suspect_jump:
                    return True
        return False

    def _find_unpaired_response(self, flow: Flow) -> int:
        """Return the index of the last response that may be to this flow and could not be used, or 0."""
        if flow.paired_by:
            return flow.unreadable_index
        senders = self._unpaired_responses.get((flow.dst, flow.src), ())
        return max(
            (each.last_index for each in senders if not each.paired_by and not is_other_tenant(each.scope, flow.scope)),
            default=0,
        )

    def _connect(self, handshake: Handshake) -> None:
        """Open the two flows that a CM handshake sets up."""
        flows = []
        for end in (0, 1):
            src, dst, qp, scope = (
                handshake.addresses[end],
                handshake.addresses[1 - end],
                handshake.qpns[1 - end],
                handshake.scopes[end],
            )
            if old := self.look_up(key := compute_key(src, dst, qp, -1), scope):
                self._close_connection(old, handshake.time, is_reused=True)
            flows.append(self._open(key, src, dst, qp, scope))
            flows[-1].handshake = handshake
        self._link(flows[0], flows[1], PairedBy.CM, None)

    # Closing

    def _close_connection(self, flow: Flow, end_ns: int, *, is_reused: bool = False) -> None:
        both = (flow, flow.partner) if flow.partner else (flow,)
        for each in both:
            self.rules.close(each)
            self._leaps.pop(each, None)
            self._close(each, end_ns)
            if is_reused and each.packets and each.qp >= 0:
                self._reused.add(each.key)
        self._on_close(flow)
        for each in both:
            each.partner = None

    def _close(self, flow: Flow, end_ns: int) -> None:
        self._engine.flush(flow)
        if flow.recovery or flow.unanswered:
            self.causes.close(flow, end_ns)
        if flow.handshake:
            self._check_first_psn(flow)
        if flow.bucket >= 0:
            self._pairing.discard(flow)
        flow.is_closed = True
        if flow.qp >= 0:
            self._remove(flow)

    def _remove(self, flow: Flow) -> None:
        self._engine.forget(flow)
        if self._engine.flows.get(flow.key) is flow:
            del self._engine.flows[flow.key]
        if not (scopes := self._scopes.get(flow.key)):
            return
        for scope in [each for each in scopes if self._engine.scoped_flows[flow.key, each] is flow]:
            del self._engine.scoped_flows[flow.key, scope]
            scopes.remove(scope)
        if not scopes:
            self._scopes.pop(flow.key, None)

    def _check_first_psn(self, flow: Flow) -> None:
        handshake: Handshake | None = flow.handshake
        if not handshake or not (first := flow.first_request):
            return
        end = handshake.find_sender(flow.dst, flow.qp)
        announced = handshake.first_psns[end]
        ahead = unwrap(first.psn, announced) - announced
        # The announced PSN may have been lost or missed by the capture, if the responder went on from there.
        may_be_missed = 0 < ahead < _MAX_BACKWARD_JUMP and (first.ack or not flow.response)
        if (
            ahead
            and not may_be_missed
            and not self.rules.add_wrong_psn(flow, PsnError.NOT_ANNOUNCED, first, announced, None)
        ):
            frame = handshake.frames[1 - end]
            self._emit(
                events.WrongPsn(flow.id, PsnError.NOT_ANNOUNCED, first.psn % PSN_MODULUS, announced, first.frame, frame)
            )

    def close_idle(self, before_ns: int, end_ns: int) -> None:
        """Close the connections that have sent nothing since a time."""
        for flow in self._engine.list_flows():
            if not flow.is_closed and max(flow.end, flow.partner.end if flow.partner else -1) < before_ns:
                self._close_connection(flow, end_ns)

    def close_all(self, end_ns: int) -> None:
        self._pairing.clear()
        flows = self._engine.list_flows()[::-1]
        while flows:
            if not (flow := flows.pop()).is_closed:
                for each in filter(None, (flow, flow.partner)):
                    self.rules.check_idle(each)
                self._close_connection(flow, end_ns)

    def _evict(self) -> None:
        """Close the quarter of the connections that have been idle longest."""
        flows = sorted(
            self._engine.list_flows(),
            key=lambda each: max(each.last_index, each.partner.last_index if each.partner else 0),
        )
        for flow in flows[: len(flows) // 4 + 1]:
            if not flow.is_closed:
                self.evicted += 1
                # Nothing is known of what follows, so it ends with its last packet.
                self._close_connection(flow, flow.end)
        self._has_good_icrc.clear()
        self._reused.clear()


def _is_within(packet: Packet, psn: int, distance: int) -> bool:
    return abs(unwrap(packet.psn, psn) - psn) < distance


def _count_awaited(flow: Flow) -> int:
    """Return how many PSNs the flow's last request may take, if it is a READ."""
    last = flow.requests[-1] if flow.requests else None
    return count_read_psns(flow, last, PSN_MODULUS) if last and last.flags & IS_READ else 0
