"""Parsing of SMPs, SA records and performance MADs into attributes of the nodes at given addresses."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import lru_cache
from typing import Literal, NamedTuple

from ibwire.capture.frames import Frame
from ibwire.capture.record import Record
from ibwire.codec.packet import Header
from ibwire.fabric.model import FrameRef
from ibwire.fabric.state import FindingLog
from ibwire.headers import (
    LinearForwardingRecord,
    LinkRecord,
    NodeRecord,
    Notice,
    PKeyTableRecord,
    PortInfoRecord,
    RMPPType,
    SMInfoRecord,
    SwitchInfoRecord,
)
from ibwire.headers.management.common import RMPP_ACTIVE, RMPP_LAST
from ibwire.headers.management.summary import format_attribute
from ibwire.transport.rmpp import Transfer, transfers
from ibwire.values import LID, PERMISSIVE_LID

# A repeated reply is recognised among this many replies.
MAX_REMEMBERED_REPLIES = 4096
_MAX_CACHED_TARGETS = 1024

MadKind = Literal["get", "set", "reply", "trap"]


class Skip(IntEnum):
    """Why a frame is left out."""

    NONE = 0
    # Its MAD says nothing of the fabric.
    OTHER = auto()
    RMPP_CONTROL = auto()
    UNKNOWN_LINK = auto()
    # The capture cut it before its MAD, or within it.
    MISSING = auto()
    PARTIAL = auto()
    # It was too short on the wire.
    SHORT = auto()
    BAD_ICRC = auto()
    BAD_PATH = auto()


_SKIP_FINDINGS: dict[int, tuple[str, str]] = {
    Skip.UNKNOWN_LINK: ("capture.unexamined", "mad_unknown_link"),
    Skip.MISSING: ("capture.cut", "mad_missing"),
    Skip.PARTIAL: ("capture.cut", "mad_partial"),
    Skip.SHORT: ("mad.damaged", "short"),
    Skip.BAD_ICRC: ("mad.damaged", "bad_icrc"),
    Skip.BAD_PATH: ("mad.damaged", "bad_path"),
}


@dataclass(eq=False, slots=True)
class MadType:
    """What follows from a MAD's class, method, attribute ID and status."""

    kind: MadKind
    is_smp: bool
    is_sa: bool
    attribute_name: str
    # The meaning of the status, or "" for success.
    error: str


@dataclass(eq=False, slots=True)
class Addressing:
    """The fields that route a MAD. A table's MADs share one object if these are equal."""

    # The LRH's LIDs: of the node that is queried, replies or traps, and of the other end.
    node_lid: int
    sender_lid: int
    # The rest are 0 or empty unless it is a directed SMP.
    is_directed: bool
    hop_pointer: int
    directed_slid: int
    directed_dlid: int
    hops: bytes
    # The return path, in a reply.
    in_ports: bytes


class Mad(NamedTuple):
    """A query, a trap, a reply with or without its query, or a frame that is left out."""

    frame: FrameRef
    # The tap's highest timestamp so far, by which taps are merged.
    latest_ns: int
    # A `Skip`.
    skip: int
    # It comes from a node and has a bad ICRC, for which the capture is to blame.
    is_unchecked: bool
    # The rest mean nothing if it is left out.
    starts_sweep: bool
    # False for a reply that would be forgotten before any other could repeat it.
    may_be_repeated: bool
    time_ns: int
    type: MadType
    addressing: Addressing
    # The same for a query and its reply.
    transaction: bytes
    # Its SMP or performance attribute if it carries the value, and the port and the block that this describes.
    attribute: Header | None
    port: int
    block: int
    # The whole frame, if it is a trap or a reply of the SA.
    record: Record | None
    # The query that a reply was joined with, if any.
    query_type: MadType | None
    query_file: str
    query_number: int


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


@dataclass(slots=True)
class Target:
    """The node that a MAD queries or comes from."""

    address: Address
    # False for a LID that no port can have.
    is_valid: bool
    # A sweep starts with the sender itself, or on a link with its neighbour.
    may_start_sweep: bool
    # The port by which the MAD entered each node of the path.
    in_ports: bytes
    # The node at the far end of the captured link, if the MAD is a directed SMP.
    far_end: Address | None


@dataclass(slots=True)
class AttributeUpdate:
    """One attribute, such as a PortInfo, of the node at an address."""

    address: Address
    attribute: Header
    # 0 for the port that has the address.
    port: int = 0
    block: int = 0
    in_ports: bytes = b""
    # What follows a Notice.
    details: Header | None = None


Updates = tuple[AttributeUpdate, ...]


class MadParser:
    """Parses the MADs of one capture, reassembles the SA's tables, and logs the frames that it cannot use."""

    def __init__(self, log: FindingLog) -> None:
        self._log = log
        self._segments: dict[bytes, list[Frame]] = {}
        # The ports by which the first sender left and entered the captured link.
        self._first_hop = b""
        self.find_target = lru_cache(_MAX_CACHED_TARGETS)(self._find_target)

    def log_defects(self, mad: Mad) -> None:
        if mad.is_unchecked:
            self._log.add("mad.damaged", [mad.frame], "unchecked")
        if mad.skip in _SKIP_FINDINGS:
            code, variant = _SKIP_FINDINGS[mad.skip]
            self._log.add(code, [mad.frame], variant)

    def _find_target(self, addressing: Addressing) -> Target:
        if addressing.is_directed:
            address, far_end = self._parse_directed_route(addressing)
        else:
            address, far_end = Address(addressing.node_lid), None
        start, hop_count = address.start, len(address.path)
        in_ports = addressing.in_ports[len(addressing.hops) - hop_count :]
        if isinstance(start, int):
            return Target(address, _is_unicast(start), False, in_ports, far_end)
        return Target(address, True, hop_count < 2, in_ports, far_end)

    def _parse_directed_route(self, smp: Addressing) -> tuple[Address, Address | None]:
        """Return the addresses of a directed SMP's target and of the far end of the captured link."""
        hops, in_ports = smp.hops, smp.in_ports
        if smp.directed_dlid != PERMISSIVE_LID:
            return Address(smp.directed_dlid), None
        if smp.node_lid not in (PERMISSIVE_LID, 0) and smp.directed_slid != PERMISSIVE_LID:
            # The SMP is LID-routed to where its directed path starts.
            return Address(smp.node_lid, hops), None
        # On a link the hop pointer counts that link. Software sees 0.
        travelled = hops[: smp.hop_pointer]
        if len(travelled) == 1 and in_ports and not self._first_hop:
            self._first_hop = travelled + in_ports[:1]
            self.find_target.cache_clear()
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

    def extract_sa_records(self, reply: Mad) -> tuple[Updates, bool]:
        """Return the records of an SA reply, which the last RMPP segment brings, and whether it is a segment."""
        frames = [frame := _make_frame(reply)]
        rmpp = frame.packet.rmpp
        if is_segment := bool(rmpp.flags & RMPP_ACTIVE and rmpp.type == RMPPType.DATA):
            frames = self._segments.setdefault(reply.transaction, [])
            frames.append(frame)
            if not rmpp.flags & RMPP_LAST:
                return (), is_segment
        transfer = next(transfers(frames), None)
        if not transfer or (is_segment and not transfer.is_complete):
            return (), is_segment
        self._segments.pop(reply.transaction, None)
        return tuple(_extract_records(transfer)), is_segment

    def flush_open_tables(self) -> Iterator[tuple[AttributeUpdate, FrameRef]]:
        """Yield the records of the SA's tables that were incomplete when the capture ended."""
        for frames in self._segments.values():
            for transfer in transfers(frames):
                ref = FrameRef(transfer.frames[0]["frame.file"], transfer.frames[0].number)
                if not transfer.is_complete and transfer.frames[0].packet.rmpp.segment == 1:
                    self._log.add("reply.incomplete", [ref], attribute=format_attribute(transfer.mad))
                yield from ((update, ref) for update in _extract_records(transfer))


def extract_attribute(mad: Mad, target: Target) -> Updates:
    """Return the attribute of a Set or a reply that is not the SA's, if it has one that is known."""
    if mad.attribute is None or not target.is_valid:
        return ()
    return (AttributeUpdate(target.address, mad.attribute, mad.port, mad.block, target.in_ports),)


def extract_notice(trap: Mad) -> Updates:
    """Return a trap's Notice with its details, if it has one."""
    if not isinstance(notice := trap.attribute, Notice):
        return ()
    headers = _make_frame(trap).packet.headers
    address, details = Address(lid := notice.issuer_lid or trap.addressing.node_lid), headers[headers.index(notice) + 1]
    return (AttributeUpdate(address, notice, details=details),) if _is_unicast(lid) else ()


def _make_frame(mad: Mad) -> Frame:
    assert mad.record
    return Frame(mad.record, None, None, file=mad.frame.file)


def _is_unicast(lid: int) -> bool:
    return LID(lid).kind == "unicast"


def _extract_records(transfer: Transfer) -> Iterator[AttributeUpdate]:
    for record in transfer.records:
        port = block = 0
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
        if _is_unicast(lid):
            yield AttributeUpdate(Address(lid), record, port, block)
