"""Sorting the packets of one capture into flows: series whose order and PSNs do not depend on timing."""

from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from ibwire.analysis.diff.identifiers import COMM_ID, QPN, Addressing, Identifier, addressing_key, read_addressing
from ibwire.codec.decoder import DecodedPacket
from ibwire.headers import BTH, Opcode, Service
from ibwire.headers.operations import OPERATIONS, service_of
from ibwire.transport.segments import PSNS

Role = Literal["request", "response", "datagram", "cnp", "management", "other"]

ABSENT = -1
KEYED_HEADERS = ("reth", "atomiceth", "ieth")
# With more QPs than this in one range of PSNs, a response's PSN does not say which it answers.
_MAX_CANDIDATES = 64
_LATER_READ_RESPONSES = frozenset(op for op in Opcode if op.name.endswith(("RESPONSE_MIDDLE", "RESPONSE_LAST")))


@dataclass(eq=False)
class Flow:
    """The requests or the responses to one QP, the datagrams from one QP, or other packets between two hosts."""

    role: Role
    # That of its first packet.
    addressing: Addressing
    # The first PSN, as the CM gave it.
    starting_psn: int | None
    positions: "array[int]" = field(default_factory=lambda: array("q"))
    # Of responses: the positions of those that repeat the PSN of a request packet.
    echoes: "array[int]" = field(default_factory=lambda: array("q"))
    # Of responses: whether the first MSN is so low that the capture may hold every message that it counts.
    has_first_message: bool | None = None


def psn_distance(start: int, psn: int) -> int:
    """Return how far `psn` is after `start`, across the wrap. It is negative if `psn` is earlier."""
    return (psn - start + PSNS // 2) % PSNS - PSNS // 2


class FlowTable:
    """The flows of a capture, and each packet's per-run values by position. A missing number is `ABSENT`."""

    def __init__(self) -> None:
        self.flow: list[Flow] = []
        self.addressing: list[Addressing] = []
        self.psn, self.msn = array("i"), array("i")
        # An index into `KEYED_HEADERS`, and that header's fields.
        self.keyed_header, self.r_key, self.va = array("b"), array("I"), array("Q")
        self._flows: dict[Hashable, Flow] = {}
        self._known: dict[Hashable, tuple[Addressing, Flow]] = {}
        # The communication ID and starting PSN that the CM last gave each QP.
        self._connections: dict[Identifier, tuple[int, int]] = {}

    @property
    def flows(self) -> list[Flow]:
        """In the order of their first packets."""
        return list(self._flows.values())

    def add(self, packet: DecodedPacket, frame_number: int) -> None:
        """Add the next packet of the capture."""
        bth = packet.bth
        role = _role_of(bth)
        if role == "management":
            self._note_handshake(packet)
        key = (role, addressing_key(packet))
        if key not in self._known:
            self._known[key] = self._find_flow(packet, role)
        addressing, flow = self._known[key]
        msn = ABSENT
        if role == "response":
            if bth.opcode not in _LATER_READ_RESPONSES:
                flow.echoes.append(len(self.flow))
            if aeth := packet.aeth:
                msn = aeth.msn
                if flow.has_first_message is None:
                    flow.has_first_message = msn <= frame_number
        flow.positions.append(len(self.flow))
        self.flow.append(flow)
        self.addressing.append(addressing)
        # QP0 and QP1 serve every program on a host, so their PSNs say nothing about this one.
        self.psn.append(ABSENT if role in ("management", "other") else bth.psn)
        self.msn.append(msn)
        header = packet.reth or packet.atomiceth or packet.ieth
        self.keyed_header.append(KEYED_HEADERS.index(header._spec.name) if header else ABSENT)
        self.r_key.append(header.r_key if header else 0)
        self.va.append(getattr(header, "va", 0))

    def _note_handshake(self, packet: DecodedPacket) -> None:
        if message := packet.cm_req or packet.cm_rep:
            qp = read_addressing(packet).identifiers[f"{message._spec.name}.local_qpn", 0]
            self._known.clear()
            self._connections[qp] = message.local_comm_id, message.starting_psn

    def _find_flow(self, packet: DecodedPacket, role: Role) -> tuple[Addressing, Flow]:
        source, destination, identifiers = addressing = read_addressing(packet)
        starting_psn = None
        for place, identifier in identifiers.items():
            if identifier.kind == QPN and identifier in self._connections:
                comm_id, psn = self._connections[identifier]
                identifiers[place] = identifier._replace(connection=comm_id)
                if role == "request" and place[0] == "bth.dest_qp":
                    starting_psn = psn
        key: Hashable
        if role == "other":
            key = source, destination, packet._stack.placed[-1].spec if packet._stack.placed else None
        elif role == "management":
            key = source, destination, next((each for each in identifiers.values() if each.kind == COMM_ID), None)
        elif role == "datagram":
            # A UD QP has one series of PSNs, whoever it sends to.
            key = source, identifiers.get(("deth.src_qp", 0))
        else:
            key = source, identifiers["bth.dest_qp", 0]
        return addressing, self._flows.setdefault((role, key), Flow(role, addressing, starting_psn))

    @cached_property
    def all_psns(self) -> frozenset[int]:
        return frozenset(self.psn)

    @cached_property
    def answered(self) -> dict[Flow, list[Flow]]:
        """For each flow of responses, the flows of requests that it may answer, going by hosts and PSNs."""
        ranges = defaultdict[Hashable, list[tuple[int, int, Flow]]](list)
        for flow in self.flows:
            if flow.role == "request":
                first = self.psn[flow.positions[0]]
                distances = [psn_distance(first, self.psn[at]) for at in flow.positions]
                low, high = min(distances), max(distances)
                # A NAK may name the PSN after the last that was sent.
                ranges[flow.addressing[:2]].append(((first + low) % PSNS, high - low + 1, flow))
        for each in ranges.values():
            each.sort(key=lambda item: item[0])
        answered = {}
        for flow in self.flows:
            if flow.echoes and (requests := ranges.get((flow.addressing.destination, flow.addressing.source))):
                # The first responses may be to requests from before the capture.
                psn = self.psn[flow.echoes[len(flow.echoes) // 2]]
                after = bisect_right(requests, psn, key=lambda item: item[0])
                nearest = (requests[after - 1 - back] for back in range(min(len(requests), _MAX_CANDIDATES + 1)))
                found = [request for start, span, request in nearest if (psn - start) % PSNS <= span]
                answered[flow] = found if len(found) <= _MAX_CANDIDATES else []
        return answered


def _role_of(bth: BTH | None) -> Role:
    if bth is None:
        return "other"
    service = service_of(bth.opcode)
    if service == Service.UD:
        return "management" if bth.dest_qp in (0, 1) else "datagram"
    if service == Service.CNP:
        return "cnp"
    return "response" if bth.opcode in OPERATIONS and OPERATIONS[bth.opcode].response else "request"
