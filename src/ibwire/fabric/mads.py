"""Parsing of SMPs, SA records and performance MADs into attributes of the nodes at given addresses."""

from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import islice
from typing import Literal, NamedTuple

from ibwire.capture.frames import Frame
from ibwire.capture.links import UNKNOWN
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.packet import Header
from ibwire.fabric.model import FrameRef
from ibwire.fabric.state import FindingLog
from ibwire.headers import (
    MAD,
    LinearForwarding,
    LinearForwardingRecord,
    LinkRecord,
    ManagementClass,
    MellanoxPortInfo,
    Method,
    NodeRecord,
    Notice,
    PKeyTable,
    PKeyTableRecord,
    PortInfo,
    PortInfoRecord,
    RMPPType,
    SMInfoRecord,
    SwitchInfoRecord,
)
from ibwire.headers.management.attributes import MAD_CLASSES
from ibwire.headers.management.codes import RESPONSE_BIT, SMP_CLASSES
from ibwire.headers.management.common import MAX_HOPS, RMPP_ACTIVE, RMPP_LAST
from ibwire.headers.management.summary import explain_status, format_attribute
from ibwire.transport.rmpp import Transfer, transfers
from ibwire.values import LID, PERMISSIVE_LID

_LOOKAHEAD = 256
# Real damage does not hit this many MADs in a row in one direction and spare the other.
_MIN_BAD_TO_BLAME_CAPTURE = 8


class IcrcCounts:
    """Counts one capture's good and bad ICRCs, to tell a damaged MAD from an ICRC that the capture did not keep.

    Each direction is counted apart, since a host may capture a packet before its ICRC is added.
    """

    def __init__(self) -> None:
        self._good, self._bad, self._zero = Counter[bool](), Counter[bool](), Counter[bool]()

    def read_ahead(self, frames: Iterator[Frame]) -> Iterator[Frame]:
        """Yield the frames, each after its whole batch has been counted."""
        while batch := list(islice(frames, _LOOKAHEAD)):
            for packet in (frame.packet for frame in batch):
                if (mad := packet.mad) and packet.lrh and (icrc := packet.icrc):
                    direction, status = _is_from_node(mad), icrc.status
                    self._good[direction] += status == "good"
                    self._bad[direction] += status == "bad"
                    self._zero[direction] += status == "bad" and icrc.value == 0
            yield from batch

    def is_capture_to_blame(self, mad: MAD) -> bool:
        """Return whether the capture changed every ICRC in this MAD's direction, so that a bad one means nothing."""
        direction = _is_from_node(mad)
        if self._good[direction]:
            return False
        bad, is_none_good = self._bad[direction], not self._good.total() and self._bad.total() > 1
        return is_none_good or bad == self._zero[direction] or bad >= _MIN_BAD_TO_BLAME_CAPTURE


def locate_frame(frame: Frame) -> FrameRef:
    return FrameRef(frame["frame.file"], frame.number)


def _is_from_node(mad: MAD) -> bool:
    return mad.method == Method.TRAP or bool((mad.method or 0) & RESPONSE_BIT)


MadKind = Literal["get", "set", "reply", "trap"]

_CLASSES = {*SMP_CLASSES, ManagementClass.ADMINISTRATION, ManagementClass.PERFORMANCE}
_KINDS: dict[int | None, MadKind] = {
    Method.GET: "get",
    Method.GET_TABLE: "get",
    Method.SET: "set",
    Method.GET_RESP: "reply",
    Method.GET_TABLE_RESP: "reply",
    Method.TRAP: "trap",
}
# The upper half of a transaction ID is the kernel's, and software may see it only in the reply.
_TID_LOW_32_BITS = 0xFFFF_FFFF


class Address(NamedTuple):
    """How a MAD names a node: a LID or a sender of directed SMPs, then a path of output ports from there.

    A sender is identified by its path to the captured link, which is empty if it is on that link.
    """

    start: int | bytes
    path: bytes = b""

    @property
    def parent(self) -> "Address":
        """The address one hop nearer to the start."""
        return Address(self.start, self.path[:-1])

    def __str__(self) -> str:
        path = f"path {','.join(map(str, (0, *self.path)))}"
        return path if isinstance(self.start, bytes) else f"LID {self.start}" + f" {path}" * bool(self.path)


class AttributeUpdate(NamedTuple):
    """One attribute, such as a PortInfo, of the node at an address."""

    address: Address
    attribute: Header
    # None for the port that has the address.
    port: int | None = None
    block: int = 0
    # The port by which the MAD entered each node of the path.
    in_ports: bytes = b""
    details: Header | None = None


class ParsedMad(NamedTuple):
    """A query, reply or trap, with the attributes that it carries."""

    kind: MadKind
    time_ns: int
    mad: MAD
    # The same for a query and its reply.
    transaction: Hashable
    # The node that is queried, or that replies.
    address: Address
    updates: tuple[AttributeUpdate, ...]
    # SLID and DLID, unless the MAD is a directed SMP.
    lids: tuple[int, int] | None = None
    # The node at the far end of the captured link, if the MAD is a directed SMP.
    far_end: Address | None = None
    is_segment: bool = False

    @property
    def error(self) -> str:
        """The meaning of the MAD's status, or "" for success."""
        return explain_status(self.mad) if self.mad.status else ""

    @property
    def is_smp(self) -> bool:
        return self.mad.management_class in SMP_CLASSES


class MadParser:
    """Parses the MADs of one capture, reassembles the SA's tables, and logs the frames that it cannot use."""

    def __init__(self, log: FindingLog, icrcs: IcrcCounts) -> None:
        self._log, self._icrcs = log, icrcs
        # True once a MAD of interest was seen, or a frame that may hide one.
        self.has_management = False
        self._segments: dict[Hashable, list[Frame]] = {}
        # The ports by which the first sender left and entered the captured link.
        self._first_hop = b""

    def parse(self, frame: Frame) -> ParsedMad | None:
        """Return the frame's MAD, or None if it is unusable or says nothing of the fabric.

        A frame without a MAD is logged as skipped, so pass only those that might have had one.
        """
        packet, ref = frame.packet, locate_frame(frame)
        mad, lrh = packet.mad, packet.lrh
        if not mad:
            self.has_management = True
            if frame.link == UNKNOWN:
                self._log.add("capture.unexamined", [ref], "mad_unknown_link")
            else:
                self._log.add("capture.cut", [ref], "mad_missing")
            return None
        if mad.management_class not in _CLASSES or not lrh or not (kind := _KINDS.get(mad.method)):
            return None
        self.has_management = True
        if (stop := packet.stop) and (packet._is_payload_truncated() or stop.limit != "snaplen"):
            if stop.limit == "snaplen":
                self._log.add("capture.cut", [ref], "mad_partial")
            else:
                self._log.add("mad.damaged", [ref], "short")
            return None
        is_from_node = kind in ("reply", "trap")
        if (icrc := packet.icrc) and icrc.status == "bad":
            if not self._icrcs.is_capture_to_blame(mad):
                self._log.add("mad.damaged", [ref], "bad_icrc")
                return None
            if is_from_node:
                self._log.add("mad.damaged", [ref], "unchecked")
        address, in_ports = Address(lrh.slid if is_from_node else lrh.dlid), b""
        lids, far_end, hops = (lrh.slid, lrh.dlid), None, b""
        if is_directed := mad.management_class == ManagementClass.SUBNET_DIRECTED and kind != "trap":
            if mad.hop_count > MAX_HOPS or not (path := packet.directed_path):
                self._log.add("mad.damaged", [ref], "bad_path")
                return None
            hops = bytes(path.initial_path[1 : mad.hop_count + 1])
            in_ports = bytes(path.return_path[1 : mad.hop_count + 1]) if is_from_node else b""
            address, far_end = self._parse_directed_route(packet, mad, address, hops, in_ports)
            in_ports = in_ports[len(hops) - len(address.path) :]
        transaction = mad.transaction_id & _TID_LOW_32_BITS, mad.management_class, mad.attribute_id, hops
        key = transaction, (None if is_directed else lids[::-1] if is_from_node else lids)
        message = ParsedMad(kind, frame.time_ns or 0, mad, key, address, (), None if is_directed else lids, far_end)
        if mad.management_class == ManagementClass.ADMINISTRATION:
            return self._parse_sa_mad(frame, message)
        if kind == "get" or mad.status:
            return message
        return message._replace(updates=tuple(_extract_attribute(packet, message, in_ports)))

    def _parse_directed_route(
        self, packet: DecodedPacket, mad: MAD, by_lid: Address, hops: bytes, in_ports: bytes
    ) -> tuple[Address, Address | None]:
        """Return the addresses of a directed SMP's target and of the far end of the captured link."""
        if (dlid := packet.directed_smp.dlid) != PERMISSIVE_LID:
            return Address(dlid), None
        if by_lid.start not in (PERMISSIVE_LID, 0) and packet.directed_smp.slid != PERMISSIVE_LID:
            # The SMP is LID-routed to where its directed path starts.
            return Address(by_lid.start, hops), None
        # On a link the hop pointer counts that link. Software sees 0.
        travelled = hops[: mad.hop_pointer]
        if len(travelled) == 1 and in_ports:
            self._first_hop = self._first_hop or travelled + in_ports[:1]
        if self._is_reverse_direction(hops, travelled, in_ports):
            return Address(b"", hops[len(travelled) :]), Address(b"", self._first_hop[:1])
        sender = travelled if len(travelled) > 1 else b""
        return Address(sender, hops), Address(sender, travelled)

    def _is_reverse_direction(self, hops: bytes, travelled: bytes, in_ports: bytes) -> bool:
        """Return whether an SMP crosses the link towards the first sender, as another subnet manager's polls do."""
        if not (travelled and self._first_hop):
            return False
        near, far = self._first_hop
        is_possible = travelled[-1] == far and (not in_ports or in_ports[len(travelled) - 1] == near)
        return is_possible and (near != far or len(hops) == len(travelled) > 1)

    def _parse_sa_mad(self, frame: Frame, message: ParsedMad) -> ParsedMad | None:
        """Return an SA MAD with its records, which the last RMPP segment brings. Return None for RMPP control."""
        rmpp, frames = frame.packet.rmpp, [frame]
        if rmpp.flags & RMPP_ACTIVE and rmpp.type not in (RMPPType.NONE, RMPPType.DATA):
            return None
        if message.kind != "reply" or message.mad.status:
            return message
        if rmpp.flags & RMPP_ACTIVE and rmpp.type == RMPPType.DATA:
            frames = self._segments.setdefault(message.transaction, [])
            frames.append(frame)
            message = message._replace(is_segment=True)
            if not rmpp.flags & RMPP_LAST:
                return message
        transfer = next(transfers(frames), None)
        if not transfer or (message.is_segment and not transfer.is_complete):
            return message
        self._segments.pop(message.transaction, None)
        return message._replace(updates=tuple(_extract_records(transfer)))

    def flush_open_tables(self) -> Iterator[tuple[AttributeUpdate, FrameRef]]:
        """Yield the records of the SA's tables that were incomplete when the capture ended."""
        for frames in self._segments.values():
            for transfer in transfers(frames):
                ref = locate_frame(transfer.frames[0])
                if not transfer.is_complete and transfer.frames[0].packet.rmpp.segment == 1:
                    self._log.add("reply.incomplete", [ref], attribute=format_attribute(transfer.mad))
                yield from ((update, ref) for update in _extract_records(transfer))


def _extract_attribute(packet: DecodedPacket, message: ParsedMad, in_ports: bytes) -> Iterator[AttributeUpdate]:
    mad, address = message.mad, message.address
    cls = MAD_CLASSES[mad.management_class or 0].attributes.get(mad.attribute_id or 0)
    attribute = packet._innermost(cls._spec) if cls else None
    if attribute is None or (message.kind == "trap") != isinstance(attribute, Notice):
        return
    port, block, details, modifier = None, 0, None, mad.attribute_modifier
    match attribute:
        case PortInfo() | MellanoxPortInfo():
            port = modifier & 0xFF
        case PKeyTable():
            port, block = divmod(modifier, 0x10000)
        case LinearForwarding():
            block = modifier
        case Notice():
            address = Address(attribute.issuer_lid) if attribute.issuer_lid else address
            details = packet.headers[packet.headers.index(attribute) + 1]
    if isinstance(address.start, bytes) or LID(address.start).kind == "unicast":
        yield AttributeUpdate(address, attribute, port, block, in_ports, details)


def _extract_records(transfer: Transfer) -> Iterator[AttributeUpdate]:
    for record in transfer.records:
        port, block = None, 0
        match record:
            case NodeRecord() | SwitchInfoRecord() | SMInfoRecord():
                lid = record.lid
            case PortInfoRecord():
                lid, port = record.endport_lid, record.port
            case LinearForwardingRecord():
                lid, block = record.lid, record.block
            case PKeyTableRecord():
                lid, port, block = record.lid, record.port, record.block
            case LinkRecord():
                lid, port = record.from_lid, record.from_port
            case _:
                return
        if LID(lid).kind == "unicast":
            yield AttributeUpdate(Address(lid), record, port, block)
