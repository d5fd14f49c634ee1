"""The index of one capture in a comparison: its packets' hashes, their identifiers, and their flows.

Identifiers are the addresses, QPNs, Q_Keys and communication IDs that another run may number differently. A flow is a
series of packets whose order and PSNs do not depend on timing.
"""

import pickle
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import IO, Any, Literal, NamedTuple

from ibwire.analysis.diff.fields import (
    Ignored,
    extract_parts,
    is_cut,
    list_header_depths,
    make_field_mask,
    mask_headers,
    verify_checksums,
)
from ibwire.capture.frames import Frame
from ibwire.capture.links import UNKNOWN
from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.fields import Field, Host, Key
from ibwire.codec.forms import IpAddress
from ibwire.codec.stack import Stack
from ibwire.headers import BTH, Opcode, Service
from ibwire.headers.extensions import MANAGEMENT_Q_KEY, Q_KEYS
from ibwire.headers.operations import OPERATIONS, find_service
from ibwire.headers.transport import MULTICAST_QP
from ibwire.transport.psn_and_opcodes import PSN_MODULUS
from ibwire.values import GID

QPN, COMM_ID = "qpn", "comm_id"
_SOURCE, _DESTINATION = 0, 1
# Numbers that each host gives out by itself, by attribute: their kind, and the end of the packet that gave them out.
_HOST_NUMBERS = {
    "dest_qp": (QPN, _DESTINATION),
    "remote_qpn": (QPN, _DESTINATION),
    "src_qp": (QPN, _SOURCE),
    "local_qpn": (QPN, _SOURCE),
    "qpn": (QPN, _SOURCE),
    "local_comm_id": (COMM_ID, _SOURCE),
    "remote_comm_id": (COMM_ID, _DESTINATION),
    "srq": ("srq", _DESTINATION),
    "ee_context": ("eec", _DESTINATION),
}
_LIDS = ("slid", "dlid", "local_lid", "remote_lid")
_WELL_KNOWN: dict[str, tuple[int | bytes, ...]] = {
    QPN: (0, 1, MULTICAST_QP),
    "q_key": (MANAGEMENT_Q_KEY,),
    "lid": (0xFFFF,),
    "ethernet": (b"\xff" * 6,),
}
# Hosts in different virtual networks may have the same address.
_NETWORK_FIELDS = ("vlan.id", "vxlan.vni", "geneve.vni")


class Identifier(NamedTuple):
    """A value that names one thing among those of its kind on its host. `host` is None if it is fabric-wide."""

    kind: str
    host: Hashable
    value: Any
    # The communication ID of a QP's connection, if the CM was seen to make it: a QPN may be used again.
    connection: int | None = None

    @property
    def is_well_known(self) -> bool:
        return self.value in _WELL_KNOWN.get(self.kind, ())


class Addressing(NamedTuple):
    """The hosts that a packet goes between, and its identifiers by field name and depth."""

    source: Hashable
    destination: Hashable
    identifiers: dict[tuple[str, int], Identifier]


def read_addressing(packet: DecodedPacket) -> Addressing:
    """Return the hosts and identifiers of a packet."""
    hosts, identifiers = _read_hosts(packet), {}
    for header, (_, depth) in zip(packet.headers, list_header_depths(packet._stack), strict=True):
        for member, raw in zip(header._spec.fields.values(), header._values, strict=True):
            if raw is not None and (found := _classify_field(member)):
                kind, end = found
                value = GID.from_ip(raw).packed if kind == "ip" else raw
                identifiers[member.name, depth] = Identifier(kind, None if end is None else hosts[end], value)
    return Addressing(hosts[_SOURCE], hosts[_DESTINATION], identifiers)


def make_addressing_key(packet: DecodedPacket) -> Hashable:
    """Return a key that is equal for packets of equal `Addressing`, and much quicker to get."""
    stack = packet._stack
    return stack, int.from_bytes(bytes(packet)[: stack.size]) & _mask_addressing_bits(stack)


def _read_hosts(packet: DecodedPacket) -> tuple[Hashable, Hashable]:
    addressed = None
    for header in packet.headers:
        if header._spec.ends:
            addressed = header
        # A GRH may be sent one way only, and an IP header after the BTH is IPoIB's.
        if header._spec.name in ("lrh", "bth"):
            break
    if addressed is None:
        return "source", "destination"
    network = tuple(value for name in _NETWORK_FIELDS for value in packet.all(name) if value)
    source, destination = ((getattr(addressed, end), *network) for end in addressed._spec.ends or ())
    return source, destination


@lru_cache(maxsize=4096)
def _classify_field(member: Field) -> tuple[str, int | None] | None:
    """Return the kind of identifier that a field holds and the end that owns it, or None if it holds none."""
    # An R_Key lasts only until it is invalidated, so `per_run` follows those packet by packet.
    if not member.per_run or member.attribute == "r_key":
        return None
    if member.attribute in _HOST_NUMBERS:
        # This capture header does not say which host a packet came from.
        return None if member.group == "ipoib_capture" else _HOST_NUMBERS[member.attribute]
    if member.attribute in _LIDS:
        return "lid", None
    if isinstance(member.form, IpAddress):
        return "ip", None
    if member.group == "ethernet":
        return "ethernet", None
    if member.identifies == Q_KEYS:
        return "q_key", None
    return (member.attribute, None) if isinstance(member.identifies, Host | Key) else None


@lru_cache(maxsize=4096)
def _mask_addressing_bits(stack: Stack) -> int:
    mask = 0
    for placed in stack.placed:
        ends = placed.spec.ends or ()
        members = (
            member
            for member in placed.spec.fields.values()
            if _classify_field(member) or member.name in _NETWORK_FIELDS or member.attribute in ends
        )
        mask |= make_field_mask(placed, members) << 8 * (stack.size - placed.stop)
    return mask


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
    # The addressing of the flow's first packet.
    addressing: Addressing
    # The first PSN, as the CM gave it.
    starting_psn: int | None
    positions: "array[int]" = field(default_factory=lambda: array("q"))
    # For responses: the positions of those that repeat the PSN of a request packet.
    echo_positions: "array[int]" = field(default_factory=lambda: array("q"))
    # For responses: whether the first MSN is so low that the capture may hold every message that it counts.
    has_first_message: bool | None = None


def psn_distance(start: int, psn: int) -> int:
    """Return how far `psn` is after `start`, across the wrap. It is negative if `psn` is earlier."""
    return (psn - start + PSN_MODULUS // 2) % PSN_MODULUS - PSN_MODULUS // 2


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
        """The capture's flows, in the order of their first packets."""
        return list(self._flows.values())

    def add(self, packet: DecodedPacket, frame_number: int) -> None:
        """Add the next packet of the capture."""
        bth = packet.bth
        role = _classify_role(bth)
        if role == "management":
            self._record_handshake(packet)
        key = (role, make_addressing_key(packet))
        if key not in self._known:
            self._known[key] = self._find_flow(packet, role)
        addressing, flow = self._known[key]
        msn = ABSENT
        if role == "response":
            if bth.opcode not in _LATER_READ_RESPONSES:
                flow.echo_positions.append(len(self.flow))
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

    def _record_handshake(self, packet: DecodedPacket) -> None:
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
                ranges[flow.addressing[:2]].append(((first + low) % PSN_MODULUS, high - low + 1, flow))
        for each in ranges.values():
            each.sort(key=lambda item: item[0])
        answered = {}
        for flow in self.flows:
            if flow.echo_positions and (requests := ranges.get((flow.addressing.destination, flow.addressing.source))):
                # The first responses may be to requests from before the capture.
                psn = self.psn[flow.echo_positions[len(flow.echo_positions) // 2]]
                after = bisect_right(requests, psn, key=lambda item: item[0])
                nearest = (requests[after - 1 - back] for back in range(min(len(requests), _MAX_CANDIDATES + 1)))
                found = [request for start, span, request in nearest if (psn - start) % PSN_MODULUS <= span]
                answered[flow] = found if len(found) <= _MAX_CANDIDATES else []
        return answered


def _classify_role(bth: BTH | None) -> Role:
    if bth is None:
        return "other"
    service = find_service(bth.opcode)
    if service == Service.UD:
        return "management" if bth.dest_qp in (0, 1) else "datagram"
    if service == Service.CNP:
        return "cnp"
    return "response" if bth.opcode in OPERATIONS and OPERATIONS[bth.opcode].response else "request"


class NumberedPacket(NamedTuple):
    number: int
    packet: DecodedPacket


class IndexedCapture:
    """The packets of a capture by position, with hashes of each that leave out what is ignored.

    The packets wait in a temporary file, and only the hashes stay in memory.
    """

    def __init__(self, frames: Iterable[Frame], ignored: Ignored, spool: IO[bytes]) -> None:
        # Headers and payload.
        self.content = array("q")
        # The same, and each checksum and CRC that is not good.
        self.content_and_verdicts = array("q")
        # The opcode, QP and PSN, which name a packet however a switch has changed it.
        self.identity = array("q")
        # The opcode, or else the innermost header.
        self.kind = array("q")
        self.kind_and_payload = array("q")
        # Filled only if PSNs are ignored: otherwise they tell similar packets apart by themselves.
        self.flows = FlowTable()
        self.cut_frames = self.unknown_link_frames = 0
        self._ignored, self._spool, self._offsets = ignored, spool, array("q", [0])
        for frame in frames:
            packet = frame.packet
            self._add_hashes(packet)
            if "bth.psn" in ignored.names:
                self.flows.add(packet, frame.number)
            self.cut_frames += is_cut(packet)
            self.unknown_link_frames += frame.link == UNKNOWN
            self._offsets.append(self._offsets[-1] + spool.write(pickle.dumps((frame.number, packet._source))))

    def __len__(self) -> int:
        return len(self.content)

    def __getitem__(self, at: int) -> NumberedPacket:
        self._spool.seek(start := self._offsets[at])
        number, (data, link, wire_length, udp_ports, storage) = pickle.loads(
            self._spool.read(self._offsets[at + 1] - start)
        )
        return NumberedPacket(number, decode(data, link, wire_length=wire_length, udp_ports=udp_ports, storage=storage))

    def _add_hashes(self, packet: DecodedPacket) -> None:
        stack, names = packet._stack, self._ignored.names
        parts = [value for name, value in extract_parts(packet, self._ignored).items() if name not in names]
        content = hash((stack.placed, mask_headers(packet, self._ignored), *parts))
        faults = [
            (place, verdict)
            for place, verdict in verify_checksums(packet)
            if verdict.status != "good" and place[0] not in names
        ]
        self.content.append(content)
        self.content_and_verdicts.append(hash((content, *faults)))
        # Without PSNs, only this tells one kind of MAD from another.
        attribute = mad.attribute_id if "bth.psn" in names and (mad := packet.mad) else None
        if bth := packet.bth:
            opcode, qp, psn = (
                None if f"bth.{name}" in names else getattr(bth, name) for name in ("opcode", "dest_qp", "psn")
            )
            self.identity.append(hash((opcode, qp, psn, attribute)))
            self.kind.append(hash((opcode,)))
        else:
            self.identity.append(content)
            self.kind.append(hash(stack.placed[-1].spec.name if stack.placed else packet.link))
        self.kind_and_payload.append(hash((self.kind[-1], attribute, "payload.data" in names or packet.payload)))
