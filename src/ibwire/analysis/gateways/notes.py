"""What a table holds about gateways: questions, answers, where GUIDs are, and IP traffic by LID."""

from collections.abc import Hashable, Iterator
from ipaddress import IPv4Address
from typing import NamedTuple

import numpy as np

from ibwire.analysis.gateways.model import Protocol
from ibwire.codec.decoder import DecodedPacket
from ibwire.headers import GUIDInfoRecord, ManagementClass, Method, PathRecord, RMPPType
from ibwire.headers.host import LINK_ADDRESS_SIZE, NEIGHBOR_SOLICITATION
from ibwire.headers.management.attributes import CLASSES
from ibwire.headers.management.codes import RESPONSE
from ibwire.headers.management.common import ACTIVE
from ibwire.table.accessors import has, mapped, numbers, stamps
from ibwire.table.columns import Bools, kinds
from ibwire.table.table import Table
from ibwire.values import LID, LinkAddress

_PATH = next(key for key, cls in CLASSES[ManagementClass.ADMINISTRATION].attributes.items() if cls is PathRecord)
_MULTICAST_LIDS, _MULTICAST_IPS = 0xC000, int(IPv4Address("224.0.0.0"))
_ARP_REQUEST, _ARP_REPLY, _IS_ROUTER = 1, 2, 4
_IN_SERVICE, _OUT_OF_SERVICE = 64, 65
# The upper half of a transaction ID is the kernel's, and software may see it only in the reply.
_SENDERS_HALF = 0xFFFF_FFFF
_TELLING = (Method.SET, Method.GET_RESP, Method.GET_TABLE_RESP)


class Stamp(NamedTuple):
    frame: int
    time: int
    interface: int


class Question(NamedTuple):
    # The same for its answer.
    key: Hashable
    protocol: Protocol
    asker: str
    target: str
    lid: int | None


class Answer(NamedTuple):
    key: Hashable
    asker: str
    # The LID that it goes to.
    lid: int | None


class Claim(NamedTuple):
    """That an IP address is at a GID: said to a host, or to all."""

    address: str
    gid: str
    lid: int | None
    host: str | None
    is_router: bool = False


class Path(NamedTuple):
    asker: str
    gid: str
    lids: frozenset[int]


class Aliases(NamedTuple):
    """A block of a port's GUIDs. The port is named as the MAD addressed it."""

    port: str
    block: int
    guids: tuple[int, ...]


class Trap(NamedTuple):
    gid: str
    is_in_service: bool


Event = Question | Answer | Claim | Path | Aliases | Trap


class Traffic(NamedTuple):
    """The unicast IP packets from or to one LID, on one interface."""

    first: Stamp
    last: Stamp
    first_psn: int
    packets: int
    bytes: int
    # The range of the IPv4 addresses at that LID's end.
    lowest: int
    highest: int

    def then(self, later: "Traffic") -> "Traffic":
        sums = self.packets + later.packets, self.bytes + later.bytes
        span = min(self.lowest, later.lowest), max(self.highest, later.highest)
        return Traffic(self.first, later.last, self.first_psn, *sums, *span)


class GatewayNotes(NamedTuple):
    events: list[tuple[Stamp, Event]]
    # By LID and interface.
    sent: dict[tuple[int, int], Traffic]
    received: dict[tuple[int, int], Traffic]
    last_time: int


def gateway_notes(table: Table) -> GatewayNotes | None:
    if "ipoib" not in table.headers and not {"lrh", "mad"} <= table.headers:
        return None
    is_ip, is_native = has(table, "ipoib"), has(table, "lrh")
    if not (is_ours := is_ip | (is_native & has(table, "mad"))).any():
        return None
    is_path = has(table, "sa") & (numbers(table, "mad.attribute_id") == _PATH)
    is_about_guids = has(table, "guid_info") | has(table, "guid_info_record") | has(table, "trap_gid")
    is_event = (is_ip & (has(table, "arp") | has(table, "neighbor"))) | (is_native & (is_path | is_about_guids))
    columns = (column.tolist() for column in (table.rows[is_event], *stamps(table, is_event)))
    events = [
        (Stamp(*stamp), event)
        for row, *stamp in zip(*columns, strict=True)
        for event in _events(table.frame(row).packet)
    ]
    is_unicast = is_ip & is_native & (numbers(table, "lrh.dlid") < _MULTICAST_LIDS)
    sent, received = (_traffic(table, is_unicast, *end) for end in (("lrh.slid", "ipv4.src"), ("lrh.dlid", "ipv4.dst")))
    return GatewayNotes(events, sent, received, int(stamps(table, is_ours)[1].max()))


def _traffic(table: Table, pick: Bools, lid_field: str, ip_field: str) -> dict[tuple[int, int], Traffic]:
    if not pick.any():
        return {}
    lids, psns, when = numbers(table, lid_field)[pick], numbers(table, "bth.psn")[pick], stamps(table, pick)
    firsts, which = kinds(len(lids), [lids, when[2]])
    order, counts = np.argsort(which, kind="stable"), np.bincount(which)
    starts = np.cumsum(counts) - counts
    addresses = mapped(table, ip_field, lambda address: int(IPv4Address(address)))[pick][order]
    is_host = (addresses > 0) & (addresses < _MULTICAST_IPS)
    first, last = (
        map(Stamp, *(column[rows].tolist() for column in when)) for rows in (firsts, order[starts + counts - 1])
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


def _events(packet: DecodedPacket) -> Iterator[Event]:
    if packet.ipoib:
        return _of_arp(packet) if packet.arp else _of_discovery(packet)
    if packet.sa and packet.mad.attribute_id == _PATH:
        return _of_paths(packet)
    return _of_guids(packet)


def _lids(packet: DecodedPacket) -> tuple[int | None, int | None]:
    return (packet.lrh.slid, packet.lrh.dlid) if packet.lrh else (None, None)


def _gid(link_address: bytes) -> str:
    return str(LinkAddress.parse(link_address[-LINK_ADDRESS_SIZE:]).gid)


def _of_arp(packet: DecodedPacket) -> Iterator[Event]:
    arp, (slid, dlid) = packet.arp, _lids(packet)
    sender, target = arp.sender_ip, arp.target_ip
    # A probe for a duplicate address comes from nobody, and hopes for no answer.
    if arp.hardware_size != LINK_ADDRESS_SIZE or sender == "0.0.0.0":
        return
    is_reply = arp.operation == _ARP_REPLY and sender != target
    yield Claim(sender, _gid(arp.sender_hardware), slid, target if is_reply else None)
    if is_reply:
        yield Answer((target, sender), target, dlid)
    elif arp.operation == _ARP_REQUEST and sender != target:
        yield Question((sender, target), "arp", sender, target, slid)


def _of_discovery(packet: DecodedPacket) -> Iterator[Event]:
    ip, body, option, (slid, dlid) = packet.ipv6, packet.neighbor, packet.link_address_option, _lids(packet)
    if not ip or ip.src == "::":
        return
    if packet.icmpv6.type == NEIGHBOR_SOLICITATION:
        yield Question((ip.src, body.target), "neighbour", ip.src, body.target, slid)
        return
    host = None if ip.dst.startswith("ff") else ip.dst
    if option and len(option.address) >= LINK_ADDRESS_SIZE:
        yield Claim(body.target, _gid(option.address), slid, host, bool(body.flags & _IS_ROUTER))
    if host:
        yield Answer((host, body.target), host, dlid)


def _of_paths(packet: DecodedPacket) -> Iterator[Event]:
    mad, lrh, rmpp = packet.mad, packet.lrh, packet.rmpp
    if rmpp.flags & ACTIVE and rmpp.type not in (RMPPType.NONE, RMPPType.DATA):
        return
    records = [header for header in packet.headers if isinstance(header, PathRecord)]
    lid = lrh.dlid if mad.method & RESPONSE else lrh.slid
    key, asker = (lid, mad.transaction_id & _SENDERS_HALF), f"LID {lid}"
    if mad.method & RESPONSE:
        yield Answer(key, asker, lid)
        found = [] if mad.status else [each for each in records if LID(each.dlid).kind == "unicast"]
        for gid in dict.fromkeys(each.dgid for each in found if each.dgid != "::"):
            yield Path(asker, gid, frozenset(each.dlid for each in found if each.dgid == gid))
    elif records and mad.method in (Method.GET, Method.GET_TABLE):
        target = f"LID {records[0].dlid}" if records[0].dgid == "::" else records[0].dgid
        yield Question(key, "path", asker, target, lid)


def _of_guids(packet: DecodedPacket) -> Iterator[Event]:
    mad, lrh = packet.mad, packet.lrh
    if packet.trap_gid:
        if packet.notice.trap_number in (_IN_SERVICE, _OUT_OF_SERVICE) and mad.method in (Method.TRAP, Method.REPORT):
            yield Trap(packet.trap_gid.gid, packet.notice.trap_number == _IN_SERVICE)
    elif mad.status or mad.method not in _TELLING:
        return
    elif not packet.guid_info:
        records = (header for header in packet.headers if isinstance(header, GUIDInfoRecord))
        yield from (Aliases(f"LID {each.lid}", each.block, tuple(each.guids)) for each in records if each.lid)
    elif path := packet.directed_path:
        hops = ",".join(map(str, (0, *path.initial_path[1 : mad.hop_count + 1])))
        yield Aliases(f"path {hops}", mad.attribute_modifier, tuple(packet.guid_info.guids))
    elif mad.management_class != ManagementClass.SUBNET_DIRECTED:
        lid = lrh.slid if mad.method & RESPONSE else lrh.dlid
        yield Aliases(f"LID {lid}", mad.attribute_modifier, tuple(packet.guid_info.guids))
