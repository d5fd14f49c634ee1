"""From packets to what they say about whom, whether as an SMP, an SA record or a performance MAD."""

from collections.abc import Hashable, Iterator
from typing import Literal, NamedTuple

from ibwire.capture.frames import Frame
from ibwire.capture.links import UNKNOWN
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.packet import Header
from ibwire.fabric.evidence import Notes
from ibwire.fabric.icrcs import IcrcCounts
from ibwire.fabric.model import Place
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
from ibwire.headers.management.attributes import CLASSES
from ibwire.headers.management.codes import SMP_CLASSES
from ibwire.headers.management.common import ACTIVE, LAST, MAX_HOPS
from ibwire.headers.management.wording import attribute_name, status_meaning
from ibwire.transport.rmpp import Transfer, transfers
from ibwire.values import LID
from ibwire.values.numbers import PERMISSIVE_LID

Kind = Literal["get", "set", "reply", "trap"]

_CLASSES = {*SMP_CLASSES, ManagementClass.ADMINISTRATION, ManagementClass.PERFORMANCE}
_KINDS: dict[int | None, Kind] = {
    Method.GET: "get",
    Method.GET_TABLE: "get",
    Method.SET: "set",
    Method.GET_RESP: "reply",
    Method.GET_TABLE_RESP: "reply",
    Method.TRAP: "trap",
}
# The upper half of a transaction ID is the kernel's, and software may see it only in the reply.
_SENDERS_HALF = 0xFFFF_FFFF


class Address(NamedTuple):
    """A LID or a sender of directed SMPs, and the ports that lead on from there.

    A sender is told by the path from it to the captured link, which is empty if it is on that link.
    """

    start: int | bytes
    path: bytes = b""

    @property
    def before(self) -> "Address":
        return Address(self.start, self.path[:-1])

    def __str__(self) -> str:
        path = f"path {','.join(map(str, (0, *self.path)))}"
        return path if isinstance(self.start, bytes) else f"LID {self.start}" + f" {path}" * bool(self.path)


class Statement(NamedTuple):
    """One attribute of the node at an address."""

    address: Address
    attribute: Header
    # None for the port that has the address.
    port: int | None = None
    block: int = 0
    # The port by which the MAD entered each node of the path.
    in_ports: bytes = b""
    details: Header | None = None


class Message(NamedTuple):
    kind: Kind
    time_ns: int
    mad: MAD
    # The same for a query and its reply.
    transaction: Hashable
    # Of the node that is asked, or that answers.
    address: Address
    statements: tuple[Statement, ...]
    # Source and destination, if it is routed by LID alone.
    lids: tuple[int, int] | None = None
    # The node at the far end of the captured link, if it is directed.
    crossing: Address | None = None
    is_segment: bool = False

    @property
    def subject(self) -> str:
        return attribute_name(self.mad)

    @property
    def refusal(self) -> str:
        return status_meaning(self.mad) if self.mad.status else ""

    @property
    def is_smp(self) -> bool:
        return self.mad.management_class in SMP_CLASSES


class Messages:
    """Reads those of one capture."""

    def __init__(self, notes: Notes, name: str, icrcs: IcrcCounts) -> None:
        self._notes, self._name, self._icrcs = notes, name, icrcs
        self.has_read_any = False
        self._segments: dict[Hashable, list[Frame]] = {}
        # The ports by which the first sender left and entered the captured link.
        self._first_hop = b""

    def read(self, frame: Frame) -> Message | None:
        packet, place = frame.packet, Place(self._name, frame.number)
        mad, lrh = packet.mad, packet.lrh
        if not mad:
            self.has_read_any = True
            if frame.link == UNKNOWN:
                self._notes.add("capture.unexamined", [place], "Skipped frames of an unknown link type.")
            else:
                self._notes.add("capture.cut", [place], "Skipped frames that the snap length cut before any MAD.")
            return None
        if mad.management_class not in _CLASSES or not lrh or not (kind := _KINDS.get(mad.method)):
            return None
        self.has_read_any = True
        if (stop := packet.stop) and (packet._lacks_bytes() or stop.limit != "snaplen"):
            if stop.limit == "snaplen":
                self._notes.add("capture.cut", [place], "Skipped MADs that the snap length cut short.")
            else:
                self._notes.add("mad.damaged", [place], "MADs that are too short were left out.")
            return None
        is_from_node = kind in ("reply", "trap")
        if (icrc := packet.icrc) and icrc.status == "bad":
            if not self._icrcs.are_all_spoilt(mad):
                self._notes.add("mad.damaged", [place], "MADs with a bad ICRC were left out.")
                return None
            if is_from_node:
                wording = "No reply or trap has a good ICRC, as if the capture spoilt them. All were used unchecked."
                self._notes.add("mad.damaged", [place], wording)
        address, in_ports = Address(lrh.slid if is_from_node else lrh.dlid), b""
        lids, crossing, hops = (lrh.slid, lrh.dlid), None, b""
        if is_directed := mad.management_class == ManagementClass.SUBNET_DIRECTED and kind != "trap":
            if mad.hop_count > MAX_HOPS or not (path := packet.directed_path):
                self._notes.add("mad.damaged", [place], "Directed SMPs without a possible path were left out.")
                return None
            hops = bytes(path.initial_path[1 : mad.hop_count + 1])
            in_ports = bytes(path.return_path[1 : mad.hop_count + 1]) if is_from_node else b""
            address, crossing = self._directed(packet, mad, address, hops, in_ports)
            in_ports = in_ports[len(hops) - len(address.path) :]
        transaction = mad.transaction_id & _SENDERS_HALF, mad.management_class, mad.attribute_id, hops
        key = transaction, (None if is_directed else lids[::-1] if is_from_node else lids)
        message = Message(kind, frame.time_ns or 0, mad, key, address, (), None if is_directed else lids, crossing)
        if mad.management_class == ManagementClass.ADMINISTRATION:
            return self._of_the_sa(frame, message)
        if kind == "get" or mad.status:
            return message
        return message._replace(statements=tuple(_attribute(packet, message, in_ports)))

    def _directed(
        self, packet: DecodedPacket, mad: MAD, by_lid: Address, hops: bytes, in_ports: bytes
    ) -> tuple[Address, Address | None]:
        """Where it leads, and how much of that way is behind it."""
        if (dlid := packet.directed_smp.dlid) != PERMISSIVE_LID:
            return Address(dlid), None
        if by_lid.start not in (PERMISSIVE_LID, 0) and packet.directed_smp.slid != PERMISSIVE_LID:
            # It goes by LID to where its path starts.
            return Address(by_lid.start, hops), None
        # On a link the hop pointer counts that link. Software sees 0.
        behind = hops[: mad.hop_pointer]
        if len(behind) == 1 and in_ports:
            self._first_hop = self._first_hop or behind + in_ports[:1]
        if self._comes_the_other_way(hops, behind, in_ports):
            return Address(b"", hops[len(behind) :]), Address(b"", self._first_hop[:1])
        sender = behind if len(behind) > 1 else b""
        return Address(sender, hops), Address(sender, behind)

    def _comes_the_other_way(self, hops: bytes, behind: bytes, in_ports: bytes) -> bool:
        """Whether it crosses the link towards the first sender, as the polls of another subnet manager do."""
        if not (behind and self._first_hop):
            return False
        near, far = self._first_hop
        is_possible = behind[-1] == far and (not in_ports or in_ports[len(behind) - 1] == near)
        return is_possible and (near != far or len(hops) == len(behind) > 1)

    def _of_the_sa(self, frame: Frame, message: Message) -> Message | None:
        rmpp, frames = frame.packet.rmpp, [frame]
        if rmpp.flags & ACTIVE and rmpp.type not in (RMPPType.NONE, RMPPType.DATA):
            return None
        if message.kind != "reply" or message.mad.status:
            return message
        if rmpp.flags & ACTIVE and rmpp.type == RMPPType.DATA:
            frames = self._segments.setdefault(message.transaction, [])
            frames.append(frame)
            message = message._replace(is_segment=True)
            if not rmpp.flags & LAST:
                return message
        transfer = next(transfers(frames), None)
        if not transfer or (message.is_segment and not transfer.is_complete):
            return message
        self._segments.pop(message.transaction, None)
        return message._replace(statements=tuple(_records(transfer)))

    def leftovers(self) -> Iterator[tuple[Statement, Place]]:
        """From the SA's answers that were still open at the end."""
        for frames in self._segments.values():
            for transfer in transfers(frames):
                place = Place(self._name, transfer.frames[0].number)
                if not transfer.is_complete and transfer.frames[0].packet.rmpp.segment == 1:
                    wording = "Segments of the SA's table of {} are missing. The records before them were used."
                    self._notes.add("reply.incomplete", [place], wording, attribute_name(transfer.mad))
                yield from ((statement, place) for statement in _records(transfer))


def _attribute(packet: DecodedPacket, message: Message, in_ports: bytes) -> Iterator[Statement]:
    mad, address = message.mad, message.address
    cls = CLASSES[mad.management_class or 0].attributes.get(mad.attribute_id or 0)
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
        yield Statement(address, attribute, port, block, in_ports, details)


def _records(transfer: Transfer) -> Iterator[Statement]:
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
            yield Statement(Address(lid), record, port, block)
