"""Takes from a table the address requests and replies, the GUIDs of ports, and IP traffic by LID, on any thread."""

from collections.abc import Hashable, Iterator
from ipaddress import IPv4Address
from typing import NamedTuple

import numpy as np

from ibwire.analysis.gateways.model import Protocol
from ibwire.codec.decoder import DecodedPacket
from ibwire.headers import GUIDInfoRecord, ManagementClass, Method, PathRecord, RMPPType
from ibwire.headers.host import LINK_ADDRESS_SIZE, NEIGHBOR_SOLICITATION
from ibwire.headers.management.attributes import MAD_CLASSES
from ibwire.headers.management.codes import RESPONSE_BIT
from ibwire.headers.management.common import RMPP_ACTIVE
from ibwire.table.columns import Bools, factorize
from ibwire.table.table import Table, get_frame_metadata, get_integers, has_field, map_to_integers
from ibwire.values import LID, MULTICAST_LIDS, LinkAddress

_PATH_RECORD_ID = next(
    key for key, cls in MAD_CLASSES[ManagementClass.ADMINISTRATION].attributes.items() if cls is PathRecord
)
_MULTICAST_LIDS, _MULTICAST_IPS = MULTICAST_LIDS.start, int(IPv4Address("224.0.0.0"))
_ARP_REQUEST, _ARP_REPLY, _IS_ROUTER = 1, 2, 4
_IN_SERVICE, _OUT_OF_SERVICE = 64, 65
# The upper half of a transaction ID is the kernel's, and software may see it only in the reply.
_TRANSACTION_ID_MASK = 0xFFFF_FFFF
# The methods whose MADs carry an attribute's value.
_METHODS_WITH_DATA = (Method.SET, Method.GET_RESP, Method.GET_TABLE_RESP)


class FrameInfo(NamedTuple):
    """A frame's number, its time in ns and its capture interface."""

    frame: int
    time: int
    interface: int


class Request(NamedTuple):
    """An ARP request, a neighbour solicitation or an SA path query."""

    # Its reply has the same key.
    key: Hashable
    protocol: Protocol
    requester: str
    target: str
    lid: int | None


class Reply(NamedTuple):
    """The reply to a request."""

    key: Hashable
    requester: str
    # The LID that it goes to.
    lid: int | None


class AddressClaim(NamedTuple):
    """An ARP or neighbour message that says that an IP address is at a GID. `host` is None if it goes to all."""

    address: str
    gid: str
    lid: int | None
    host: str | None
    is_router: bool = False


class PathReply(NamedTuple):
    """The LIDs that the SA gave a requester for one GID."""

    requester: str
    gid: str
    lids: frozenset[int]


class GuidBlock(NamedTuple):
    """One block of a port's GUIDInfo table. The port is named as the MAD addressed it: by LID or directed path."""

    port: str
    block: int
    guids: tuple[int, ...]


class Trap(NamedTuple):
    """Trap 64 (a GID is in service) or trap 65 (it is out of service)."""

    gid: str
    is_in_service: bool


Event = Request | Reply | AddressClaim | PathReply | GuidBlock | Trap


class Traffic(NamedTuple):
    """The unicast IP packets from or to one LID, on one interface."""

    first: FrameInfo
    last: FrameInfo
    first_psn: int
    packets: int
    bytes: int
    # The range of the IPv4 addresses at that LID's end.
    lowest: int
    highest: int

    def merge(self, later: "Traffic") -> "Traffic":
        sums = self.packets + later.packets, self.bytes + later.bytes
        span = min(self.lowest, later.lowest), max(self.highest, later.highest)
        return Traffic(self.first, later.last, self.first_psn, *sums, *span)


class GatewayEvents(NamedTuple):
    """All that one table holds about gateways."""

    events: list[tuple[FrameInfo, Event]]
    # By LID and interface.
    sent: dict[tuple[int, int], Traffic]
    received: dict[tuple[int, int], Traffic]
    last_time: int


def extract_gateway_events(table: Table) -> GatewayEvents | None:
    """Return the gateway events of a table, or None if it has no IPoIB packet or native MAD."""
    if "ipoib" not in table.headers and not {"lrh", "mad"} <= table.headers:
        return None
    is_ip, is_native = has_field(table, "ipoib"), has_field(table, "lrh")
    if not (is_relevant := is_ip | (is_native & has_field(table, "mad"))).any():
        return None
    is_path = has_field(table, "sa") & (get_integers(table, "mad.attribute_id") == _PATH_RECORD_ID)
    is_about_guids = has_field(table, "guid_info") | has_field(table, "guid_info_record") | has_field(table, "trap_gid")
    is_event = (is_ip & (has_field(table, "arp") | has_field(table, "neighbor"))) | (
        is_native & (is_path | is_about_guids)
    )
    columns = (column.tolist() for column in (table.rows[is_event], *get_frame_metadata(table, is_event)))
    events = [
        (FrameInfo(*seen), event)
        for row, *seen in zip(*columns, strict=True)
        for event in _parse_events(table.frame(row).packet)
    ]
    is_unicast = is_ip & is_native & (get_integers(table, "lrh.dlid") < _MULTICAST_LIDS)
    sent, received = (
        _count_traffic(table, is_unicast, *end) for end in (("lrh.slid", "ipv4.src"), ("lrh.dlid", "ipv4.dst"))
    )
    return GatewayEvents(events, sent, received, int(get_frame_metadata(table, is_relevant)[1].max()))


def _count_traffic(table: Table, pick: Bools, lid_field: str, ip_field: str) -> dict[tuple[int, int], Traffic]:
    """Return the traffic in the picked frames, by the LID in `lid_field` and the capture interface."""
    if not pick.any():
        return {}
    lids, psns, when = (
        get_integers(table, lid_field)[pick],
        get_integers(table, "bth.psn")[pick],
        get_frame_metadata(table, pick),
    )
    firsts, which = factorize(len(lids), [lids, when[2]])
    order, counts = np.argsort(which, kind="stable"), np.bincount(which)
    starts = np.cumsum(counts) - counts
    addresses = map_to_integers(table, ip_field, lambda address: int(IPv4Address(address)))[pick][order]
    is_host = (addresses > 0) & (addresses < _MULTICAST_IPS)
    first, last = (
        map(FrameInfo, *(column[rows].tolist() for column in when)) for rows in (firsts, order[starts + counts - 1])
    )
    figures = (
        psns[firsts],
        counts,
        np.add.reduceat(table.batch.wire_lengths[table.rows[pick]][order], starts),
        np.minimum.reduceat(np.where(is_host, addresses, _MULTICAST_IPS), starts),
        np.maximum.reduceat(addresses * is_host, starts),
    )
    every = map(Traffic, first, last, *(column.tolist() for column in figures))
    return {(lid, each.first.interface): each for lid, each in zip(lids[firsts].tolist(), every, strict=True)}


def _parse_events(packet: DecodedPacket) -> Iterator[Event]:
    if packet.ipoib:
        return _parse_arp(packet) if packet.arp else _parse_neighbour_discovery(packet)
    if packet.sa and packet.mad.attribute_id == _PATH_RECORD_ID:
        return _parse_path_mad(packet)
    return _parse_guid_mad(packet)


def _read_lids(packet: DecodedPacket) -> tuple[int | None, int | None]:
    return (packet.lrh.slid, packet.lrh.dlid) if packet.lrh else (None, None)


def _read_gid(link_address: bytes) -> str:
    return str(LinkAddress.parse(link_address[-LINK_ADDRESS_SIZE:]).gid)


def _parse_arp(packet: DecodedPacket) -> Iterator[Event]:
    arp, (slid, dlid) = packet.arp, _read_lids(packet)
    sender, target = arp.sender_ip, arp.target_ip
    # A probe for a duplicate address has no sender address, and expects no answer.
    if arp.hardware_size != LINK_ADDRESS_SIZE or sender == "0.0.0.0":
        return
    is_reply = arp.operation == _ARP_REPLY and sender != target
    yield AddressClaim(sender, _read_gid(arp.sender_hardware), slid, target if is_reply else None)
    if is_reply:
        yield Reply((target, sender), target, dlid)
    elif arp.operation == _ARP_REQUEST and sender != target:
        yield Request((sender, target), "arp", sender, target, slid)


def _parse_neighbour_discovery(packet: DecodedPacket) -> Iterator[Event]:
    ip, body, option, (slid, dlid) = packet.ipv6, packet.neighbor, packet.link_address_option, _read_lids(packet)
    if not ip or ip.src == "::":
        return
    if packet.icmpv6.type == NEIGHBOR_SOLICITATION:
        yield Request((ip.src, body.target), "neighbour", ip.src, body.target, slid)
        return
    host = None if ip.dst.startswith("ff") else ip.dst
    if option and len(option.address) >= LINK_ADDRESS_SIZE:
        yield AddressClaim(body.target, _read_gid(option.address), slid, host, bool(body.flags & _IS_ROUTER))
    if host:
        yield Reply((host, body.target), host, dlid)


def _parse_path_mad(packet: DecodedPacket) -> Iterator[Event]:
    mad, lrh, rmpp = packet.mad, packet.lrh, packet.rmpp
    if rmpp.flags & RMPP_ACTIVE and rmpp.type not in (RMPPType.NONE, RMPPType.DATA):
        return
    records = [header for header in packet.headers if isinstance(header, PathRecord)]
    lid = lrh.dlid if mad.method & RESPONSE_BIT else lrh.slid
    key, requester = (lid, mad.transaction_id & _TRANSACTION_ID_MASK), f"LID {lid}"
    if mad.method & RESPONSE_BIT:
        yield Reply(key, requester, lid)
        found = [] if mad.status else [each for each in records if LID(each.dlid).kind == "unicast"]
        for gid in dict.fromkeys(each.dgid for each in found if each.dgid != "::"):
            yield PathReply(requester, gid, frozenset(each.dlid for each in found if each.dgid == gid))
    elif records and mad.method in (Method.GET, Method.GET_TABLE):
        target = f"LID {records[0].dlid}" if records[0].dgid == "::" else records[0].dgid
        yield Request(key, "path", requester, target, lid)


def _parse_guid_mad(packet: DecodedPacket) -> Iterator[Event]:
    mad, lrh = packet.mad, packet.lrh
    if packet.trap_gid:
        if packet.notice.trap_number in (_IN_SERVICE, _OUT_OF_SERVICE) and mad.method in (Method.TRAP, Method.REPORT):
            yield Trap(packet.trap_gid.gid, packet.notice.trap_number == _IN_SERVICE)
    elif mad.status or mad.method not in _METHODS_WITH_DATA:
        return
    elif not packet.guid_info:
        records = (header for header in packet.headers if isinstance(header, GUIDInfoRecord))
        yield from (GuidBlock(f"LID {each.lid}", each.block, tuple(each.guids)) for each in records if each.lid)
    elif path := packet.directed_path:
        hops = ",".join(map(str, (0, *path.initial_path[1 : mad.hop_count + 1])))
        yield GuidBlock(f"path {hops}", mad.attribute_modifier, tuple(packet.guid_info.guids))
    elif mad.management_class != ManagementClass.SUBNET_DIRECTED:
        lid = lrh.slid if mad.method & RESPONSE_BIT else lrh.dlid
        yield GuidBlock(f"LID {lid}", mad.attribute_modifier, tuple(packet.guid_info.guids))
