"""Ties the two directions of a connection together, when no CM handshake does.

A response names only the QP that it goes to. It is paired with a flow of requests only if the evidence leaves no
other: the UDP source ports, and then the PSNs, the order of events, READ lengths, MSNs, and resends after NAKs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise
from typing import TypeVar

from ibwire.headers.operations import MTUS
from ibwire.transport.engine import Flow, Packet, search, unwrap
from ibwire.transport.lookahead import Lookahead
from ibwire.transport.opcodes import (
    ENDS,
    HAS_AETH,
    IS_ATOMIC,
    IS_NAK,
    IS_READ,
    IS_RELIABLE,
    IS_RESPONSE,
    NO_EXTENSION,
    OVER_UDP,
    STARTS,
)
from ibwire.transport.psn_and_opcodes import PSN_MODULUS, count_packets

T = TypeVar("T")

# Unpaired flows are indexed by their PSNs in ranges of 2**14, and stay in their last few ranges.
_BUCKET_BITS, _BUCKETS_KEPT = 14, 4
# A flow is a rival for a response whose PSN is this close to its own, since the capture may lack packets.
_SLACK = 1 << 12
# For the very request that is answered to be believed, no other flow may be this close.
_CLOSE = 1 << 7
# How many flows, responses of each, requests of each and packets of any flow are compared.
_MAX_SCANNED, _MAX_RIVALS, _MAX_RESPONSES, _MAX_REQUESTS, _NEARBY = 512, 64, 32, 2048, 256
# A request that has waited this long, and a hundred times as long as a rival's, is not the one being answered.
_STALE_NS = 500_000_000
_FIRST_PORT, _PORT_MASK = 0xC000, 0x3FFF


def compute_linux_port(qpn: int, other: int) -> int:
    """Return the UDP source port of both directions, as `rdma_calc_flow_label` in Linux makes it of two QPNs."""
    label = qpn * other
    label ^= label >> 20
    label = (label ^ label >> 40) & 0xFFFFF
    return _FIRST_PORT | (label ^ label >> 14) & _PORT_MASK


def compute_rxe_port(qpn: int) -> int:
    """Return the UDP source port of a Soft-RoCE QP, which is a hash of its own number."""
    return _FIRST_PORT | (qpn * 0x61C88647 & 0xFFFFFFFF) >> 18


def is_paired_by_ports(flow: Flow, partner: Flow) -> bool:
    """Return whether the UDP source ports of two flows are those that Linux or Soft-RoCE makes of their QPNs."""
    by_linux = (compute_linux_port(flow.qp, partner.qp),) * 2
    by_rxe = compute_rxe_port(partner.qp), compute_rxe_port(flow.qp)
    return (flow.src_port, partner.src_port) in (by_linux, by_rxe)


@dataclass(eq=False)
class _Rival:
    """A flow of requests that may be the one answered, with its packets before and after the response."""

    first: Packet
    flow: Flow
    requests: list[Packet]
    is_whole: bool

    def __post_init__(self) -> None:
        self.sightings: dict[int, Packet] = {}
        self.last_sightings: dict[int, int] = {}
        # The READs by where they end, since one that is asked again from its middle is no other message.
        read_ends: dict[tuple[int, int], int] = {}
        for request in self.requests:
            psn = unwrap(request.psn, self.first.psn)
            self.last_sightings[psn] = (request.resend or request).index
            end = request.r_key, request.va + request.number
            if not (request.flags & IS_READ and read_ends.get(end, request.va) < request.va):
                self.sightings.setdefault(psn, request)
            if request.flags & IS_READ:
                read_ends[end] = min(request.va, read_ends.get(end, request.va))
        self.psns = sorted(self.sightings)
        # The highest PSN that a response can have.
        last = self.sightings[self.psns[-1]]
        self.highest = self.psns[-1] + (count_packets(last.number, MTUS[0]) - 1 if last.flags & IS_READ else 0)
        counts = accumulate(bool(self.sightings[psn].flags & ENDS) for psn in self.psns)
        # For each PSN: how many packets and how many messages the capture has up to it.
        self.totals = dict(zip(self.psns, enumerate(counts), strict=True))

    def match(self, responses: list[Packet]) -> list[tuple[Packet, int, Packet | None]]:
        """Return each response that can be judged, with its PSN as this flow counts, and the request that has it."""
        known = (each for each in responses if self.is_whole or each.index < self.requests[-1].index)
        return [(each, psn := unwrap(each.psn, self.first.psn), self.sightings.get(psn)) for each in known]

    def is_in_order(self, responses: list[Packet]) -> bool:
        """Return whether each response comes after a request of its kind, or of which the capture may lack one."""
        for response, psn, request in self.match(responses):
            is_nak = bool(response.flags & IS_NAK)
            if psn > self.highest + is_nak or (request and not is_nak and not _is_answer(response, request)):
                return False
            if (
                psn < self.psns[0] - _CLOSE * is_nak
                and response.index > self.first.index
                and _is_opening(self, response)
            ):
                return False
        return True

    def has_msns(self, responses: list[Packet]) -> bool:
        """Return whether the MSN rises by the number of messages between each two ACKs (IBTA 9.7.7.1)."""
        acks = [
            (response.number, psn, *self.totals[psn])
            for response, psn, request in self.match(responses)
            if request and response.flags & (HAS_AETH | IS_NAK | IS_READ | NO_EXTENSION) == HAS_AETH
        ]
        return all(
            (after[0] - before[0]) % PSN_MODULUS == after[3] - before[3]
            for before, after in pairwise(acks)
            if 0 < after[1] - before[1] == after[2] - before[2]
        ) and all(msn >= messages for msn, _, _, messages in acks[:1])

    def goes_back(self, responses: list[Packet]) -> bool:
        """Return whether it sends again each PSN that a NAK names."""
        naks = [(response, psn) for response, psn, _ in self.match(responses) if response.flags & IS_NAK]
        return all(self.last_sightings.get(psn, 0) > nak.index for nak, psn in naks[:-1] or naks)

    def count_answered(self, responses: list[Packet]) -> int:
        """Return how many of its requests have their very PSN in a response."""
        return len({psn for _, psn, request in self.match(responses) if request})

    def has_any(self, responses: list[Packet]) -> bool:
        """Return whether any response is to one of its PSNs. A NAK may name one that was lost before its first."""
        return any(
            self.psns[0] - _CLOSE * (is_nak := bool(each.flags & IS_NAK)) <= psn <= self.highest + is_nak
            for each, psn, _ in self.match(responses)
        )


def _is_opening(rival: _Rival, response: Packet) -> bool:
    """Return whether the response is further behind the rival's first request than a round trip can explain."""
    return response.time - rival.first.time > _STALE_NS


def _is_answer(response: Packet, request: Packet) -> bool:
    if request.index > response.index:
        return False
    if response.flags & IS_READ:
        if not response.flags & STARTS:
            return False
        fits = response.size == request.number if response.flags & ENDS else response.size < request.number
        return bool(request.flags & IS_READ) and (fits or bool(request.flags & NO_EXTENSION))
    return not (response.flags & IS_ATOMIC and request.flags & IS_READ)


class Pairing:
    """Keeps the unpaired flows of requests, and finds the one that a response is to."""

    def __init__(self, lookahead: Lookahead, find_flow: Callable[[Packet], Flow]) -> None:
        self._lookahead, self._find_flow = lookahead, find_flow
        # By the hash of two addresses with a range of PSNs, or with a UDP source port.
        self._index: dict[int, list[Flow]] = {}
        self._earlier_buckets: dict[Flow, list[int]] = {}
        # What was worked out along with another flow's partner, by the key of the responses: their flow of
        # requests; or the index up to which the evidence is known not to tell.
        self._found: dict[int, _Rival] = {}
        self._undecided: dict[int, int] = {}
        self._hashed_ways: dict[tuple[int, int], bool] = {}

    def add(self, flow: Flow, psn: int) -> None:
        """Index a flow under the range of a PSN that it has reached."""
        if flow.bucket >= 0:
            earlier = self._earlier_buckets.setdefault(flow, [])
            earlier.append(flow.bucket)
            if len(earlier) >= _BUCKETS_KEPT:
                self._remove(flow, earlier.pop(0))
        elif flow.first_request and flow.first_request.flags & OVER_UDP:
            self._index.setdefault(hash((flow.src, flow.dst, ~flow.first_request.src_port)), []).append(flow)
        flow.bucket = psn >> _BUCKET_BITS
        self._index.setdefault(hash((flow.src, flow.dst, flow.bucket)), []).append(flow)

    def discard(self, flow: Flow) -> None:
        if flow.bucket >= 0 and flow.first_request:
            for bucket in (flow.bucket, *self._earlier_buckets.pop(flow, ())):
                self._remove(flow, bucket)
            if flow.first_request.flags & OVER_UDP:
                self._remove(flow, ~flow.first_request.src_port)
        flow.bucket = -1

    def clear(self) -> None:
        self._index.clear()
        self._earlier_buckets.clear()

    def _remove(self, flow: Flow, bucket: int) -> None:
        if flows := self._index.get(key := hash((flow.src, flow.dst, bucket))):
            if flows[-1] is flow:
                flows.pop()
            else:
                flows.remove(flow)
            if not flows:
                del self._index[key]

    def list_candidates(self, response: Packet) -> list[Flow] | None:
        """Return the unpaired flows whose PSNs are near a response's, or None if there are too many to look at."""
        buckets = {(response.psn + step) % PSN_MODULUS >> _BUCKET_BITS for step in (-_SLACK, _SLACK)}
        lists = [self._index.get(hash((response.dst, response.src, bucket)), []) for bucket in buckets]
        if sum(map(len, lists)) > _MAX_SCANNED:
            return None
        near = dict.fromkeys(flow for flows in lists for flow in flows if _is_near(flow, response))
        return _prefer_scope(sorted(near, key=lambda flow: flow.id), response, lambda flow: flow.scope)

    def find(self, sender: Flow, response: Packet) -> tuple[Flow | None, bool]:
        """Return the flow that a response is to, if the evidence tells; and whether any flow could be."""
        if (found := self._found.pop(response.key, None)) and not found.flow.paired_by and not found.flow.is_closed:
            return found.flow, True
        if by_ports := self._find_by_ports(response):
            return by_ports, True
        candidates = self.list_candidates(response)
        if candidates is None or self._undecided.pop(response.key, 0) >= response.index:
            return None, True
        candidates = _drop_stale(candidates, response)
        close = [each for each in candidates if _is_near(each, response, _CLOSE)] if candidates[1:] else candidates
        if len(close) == 1 and _is_first_answer(close[0], response):
            return close[0], True
        if len(candidates) > _MAX_RIVALS:
            return None, True
        self._lookahead.wait(_NEARBY)
        return self._compare(response, candidates)

    def _hashes_ports(self, response: Packet) -> bool:
        """Return whether some connection between a response's hosts has the source port that Linux gives it."""
        way = response.src, response.dst
        if way not in self._hashed_ways and len(self._hashed_ways) < _MAX_SCANNED:
            self._lookahead.wait(_SLACK)
            qpns: dict[tuple[int, int, int], int] = {}
            for each in self._lookahead.list_next(_SLACK):
                if each.src in way and each.dst in way:
                    qpns[each.src, each.dst, each.src_port] = each.qp
            self._hashed_ways[way] = any(
                (dst, src, port) in qpns and compute_linux_port(qp, qpns[dst, src, port]) == port
                for (src, dst, port), qp in qpns.items()
            )
        return self._hashed_ways.get(way, False)

    def _find_by_ports(self, response: Packet) -> Flow | None:
        """Return the flow whose QPN gives, with this response's, the source ports that both have."""
        if not response.flags & OVER_UDP:
            return None

        port, src, dst, qp = response.src_port, response.dst, response.src, response.qp
        flows = []
        if same_port := self._index.get(hash((src, dst, ~port))):
            flows += [each for each in same_port[-_MAX_SCANNED:] if compute_linux_port(each.qp, qp) == port]
        if rxe_port := self._index.get(hash((src, dst, ~compute_rxe_port(qp)))):
            flows += [each for each in rxe_port[-_MAX_SCANNED:] if compute_rxe_port(each.qp) == port]
        if not flows:
            return None
        near = _prefer_scope([each for each in flows if _is_near(each, response)], response, lambda flow: flow.scope)
        return near[0] if len(near) == 1 else None

    def _compare(self, response: Packet, candidates: list[Flow]) -> tuple[Flow | None, bool]:
        """Set the responses that are waiting against the requests of every rival."""
        # The flows of all the responses that are compared must be among the rivals, so both are sought as far ahead.
        horizon = _NEARBY * max(1, len(candidates))
        rivals = list(self._list_rivals(response, candidates, horizon))
        rivals = _prefer_scope(rivals, response, lambda each: each.first.scope)
        # Where both directions have one port, a flow with another is not this one's, though it be the only one yet.
        if rivals and all(each.first.src_port != response.src_port for each in rivals) and self._hashes_ports(response):
            return None, False
        if not rivals or len(rivals) > _MAX_RIVALS:
            return None, bool(rivals)
        answers = self._list_answers(response, horizon if rivals[1:] else 0)
        fitting = {
            key: _narrow(rivals, responses, is_final=self._lookahead.is_full) for key, responses in answers.items()
        }
        _apply_equal_ports(fitting, answers)
        # A rival that is surely another's is not this one's.
        taken: dict[_Rival, int] = {}
        while sure := [(key, own[0]) for key, own in fitting.items() if len(own) == 1 and own[0] not in taken]:
            claims = [rival for _, rival in sure]
            taken |= {rival: key for key, rival in sure if claims.count(rival) == 1}
            contested = {rival for rival in claims if claims.count(rival) > 1}
            for key, own in fitting.items():
                own[:] = [each for each in own if taken.get(each, key) == key and each not in contested]
        chosen = {key: rival for rival, key in taken.items()}
        if not (winner := chosen.pop(response.key, None)):
            self._lookahead.wait()
            last = response.index + len(self._lookahead)
            self._undecided.update(dict.fromkeys(answers.keys() - chosen.keys() - {response.key}, last))
        self._found.update(chosen)
        return winner.flow if winner else None, True

    def _list_rivals(self, response: Packet, candidates: list[Flow], horizon: int) -> Iterator[_Rival]:
        """Yield the candidates, and the flows that have yet to begin, as when the capture starts in mid-transfer."""
        starts: dict[tuple[int, int], tuple[Packet, Flow]] = {}
        for flow in candidates:
            assert flow.last_request
            starts[flow.key, flow.scope] = flow.requests[0] if flow.requests else flow.last_request, flow
        for packet in self._lookahead.list_next(horizon):
            is_request = packet.flags & (IS_RELIABLE | IS_RESPONSE) == IS_RELIABLE
            is_new = (packet.src, packet.dst) == (response.dst, response.src) and (
                packet.key,
                packet.scope,
            ) not in starts
            if is_request and is_new and abs(unwrap(packet.psn, response.psn) - response.psn) < _SLACK:
                begun = self._find_flow(packet)
                if not begun.paired_by and not begun.first_request:
                    starts[packet.key, packet.scope] = packet, begun
        for (key, scope), (first, flow) in starts.items():
            later = (each for each in self._lookahead.list_later(key, response) if each.scope == scope)
            future = list(
                islice(
                    (each for each in later if each.flags & (IS_RELIABLE | IS_RESPONSE) == IS_RELIABLE), _MAX_REQUESTS
                )
            )
            past = flow.requests or [first] * (first.index < response.index)
            at = max(0, search(past, unwrap(response.psn, first.psn)) - _NEARBY)
            window = past[at : at + _MAX_REQUESTS]
            is_whole = len(past) - at <= _MAX_REQUESTS and len(future) < _MAX_REQUESTS
            yield _Rival((window or [first])[0], flow, window + future * (len(past) - at <= _MAX_REQUESTS), is_whole)

    def _list_answers(self, response: Packet, horizon: int) -> dict[int, list[Packet]]:
        """Return the first responses of this flow, and if it has a choice, those of the unpaired flows beside it."""
        firsts = {response.key: response}
        for packet in self._lookahead.list_next(horizon):
            is_beside = (packet.src, packet.dst, packet.scope) == (response.src, response.dst, response.scope)
            is_new = is_beside and packet.flags & IS_RESPONSE and packet.key not in firsts
            is_new = is_new and abs(unwrap(packet.psn, response.psn) - response.psn) < _SLACK // 2
            if is_new and len(firsts) < _MAX_RIVALS and not self._find_flow(packet).paired_by:
                firsts[packet.key] = packet
        answers = {}
        for key, first in firsts.items():
            later = islice(self._lookahead.list_later(key, response), _MAX_REQUESTS)
            own = (
                each for each in later if each.scope == first.scope and each.flags & IS_RESPONSE and each.flags & STARTS
            )
            answers[key] = [response] * (first is response) + list(islice(own, _MAX_RESPONSES))
        return answers


def _narrow(rivals: list[_Rival], responses: list[Packet], *, is_final: bool) -> list[_Rival]:
    """Return the rivals that fit. Some adapters' MSNs and some mirrors' order are wrong, so those only break ties."""
    possible = [each for each in rivals if each.has_any(responses)]
    fitting = [each for each in rivals if each.is_in_order(responses)]
    if not any(each in possible for each in fitting):
        return possible if len(rivals) == 1 else []
    # The others fit only if the capture lacks all their requests, which is no match for several that are answered.
    if any(each.count_answered(responses) > 1 for each in fitting):
        fitting = [each for each in fitting if each in possible]
    # Until no more packets can be waited for, a resend may be still to come.
    for test in (_Rival.has_msns, _Rival.goes_back)[: 1 + is_final]:
        fitting = [each for each in fitting if test(each, responses)] or fitting
    return fitting if any(each in possible for each in fitting) else []


def _apply_equal_ports(fitting: dict[int, list[_Rival]], answers: dict[int, list[Packet]]) -> None:
    """Most adapters use one source port both ways. That is believed if it gives several flows a partner each."""
    equal = {
        key: [
            each for each in rivals if each.first.flags & OVER_UDP and each.first.src_port == answers[key][0].src_port
        ]
        for key, rivals in fitting.items()
        if rivals and answers[key]
    }
    if len(equal) > 1 and all(equal.values()) and len({each[0].first.src_port for each in equal.values()}) > 1:
        fitting.update(equal)


def _is_near(flow: Flow, response: Packet, slack: int = _SLACK) -> bool:
    assert flow.first_request
    psn = unwrap(response.psn, flow.expected)
    return flow.first_request.psn - slack <= psn <= flow.expected + slack


def _prefer_scope(things: list[T], response: Packet, get_scope: Callable[[T], int]) -> list[T]:
    """Return those in the response's own scope, if any are. A mirror at a router has each direction in another."""
    return [each for each in things if get_scope(each) == response.scope] or things


def _find_request(flow: Flow, response: Packet) -> Packet | None:
    """Return the flow's last request whose PSN is not above the response's."""
    at = search(flow.requests, unwrap(response.psn, flow.expected) + 1)
    return flow.requests[at - 1] if at else None


def _drop_stale(flows: list[Flow], response: Packet) -> list[Flow]:
    if len(flows) < 2:
        return flows
    waits = [response.time - flow.end for flow in flows]
    return [flow for flow, wait in zip(flows, waits, strict=True) if wait < max(_STALE_NS, 100 * min(waits))]


def _is_first_answer(flow: Flow, response: Packet) -> bool:
    """Return whether the response is to the flow's opening requests, so that no earlier flow can have sent them."""
    if not (request := _find_request(flow, response)) or response.flags & (HAS_AETH | NO_EXTENSION) != HAS_AETH:
        return False
    psn = unwrap(response.psn, flow.expected)
    is_held = request.psn == psn and (response.flags & IS_NAK or _is_answer(response, request))
    is_missing = response.flags & IS_NAK and psn <= flow.expected
    return bool(is_held or is_missing) and response.number <= flow.open_messages
