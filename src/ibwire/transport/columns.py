"""The tracker's records of a whole table, and the names of the hosts in them."""

from dataclasses import dataclass, field
from ipaddress import IPv4Address, ip_address
from typing import NamedTuple

import numpy as np

from ibwire.bulk import HEAD_SIZE
from ibwire.codec.decoder import decode
from ibwire.codec.spec import PlacedHeader
from ibwire.headers import AETH, DETH, GRH, LRH, MAD, CMReject, CMReply, CMRequest, IPv6
from ibwire.headers.crcs import ICRC
from ibwire.headers.ip import ROCE_V2_PORT
from ibwire.table.checksums import GOOD, STATUSES, compute_frame_crcs, verify_crcs
from ibwire.table.columns import Ints, Records, factorize
from ibwire.table.groups import FrameGroup
from ibwire.table.kinds import Kind
from ibwire.table.table import Table, get_frame_metadata
from ibwire.transport import opcodes
from ibwire.transport.cm import RECORD_FIELDS, CmMessage, find_cm_header, read_cm_message
from ibwire.transport.gather import FIELDS, GIVEN, Key, Layout, gather
from ibwire.transport.records import UNCUT, compute_host_key, find_layout
from ibwire.values import GID

RECORD = np.dtype([(name, np.int64) for name in FIELDS])
_ICRC_FLAGS = np.array([opcodes.ICRC_FLAGS.get(status, 0) for status in STATUSES])
_OPCODE_FLAGS = np.asarray(opcodes.OPCODE_FLAGS)
# A fault may not show if one of these is cut.
_NEEDED = (AETH, DETH, MAD, CMRequest, CMReply, CMReject)
_MAX_WAYS, _MAX_ICMP_ERRORS = 1 << 18, 256
# By header: the types that quote a packet which was dropped (RFC 792, RFC 4443); the type and code of "too big".
_ICMP_ERRORS = {"icmp": ((3, 11), (3, 4)), "icmpv6": ((1, 2, 3), (2, 0))}
# Between an ICMP header and the packet that it quotes. They end in the MTU.
_ICMP_DETAIL = 4


class Host(NamedTuple):
    # An IP address or a GID; or a LID, as a number.
    address: str | int
    name: str | None

    def __str__(self) -> str:
        address = f"LID {self.address}" if isinstance(self.address, int) else self.address
        return address if self.name is None else f"{self.name} ({address})"


@dataclass
class Addresses:
    """What the host keys stand for."""

    # The GID or IPv6 address of a key; and the LID by which a key that is a GID was reached.
    gids: dict[int, str] = field(default_factory=dict)
    lids: dict[int, int] = field(default_factory=dict)
    # The two GIDs of each flow that is keyed by LIDs and has a GRH. Virtual ports share a LID.
    flow_gids: dict[int, tuple[str, str]] = field(default_factory=dict)
    # The hosts that use RoCE v2 over IPv4. They are shown so even where RoCE v1 has their mapped GID.
    ipv4_hosts: set[int] = field(default_factory=set)
    # The user's names, by key.
    names: dict[int, str] = field(default_factory=dict)

    def update(self, later: "Addresses") -> None:
        """Add what is not known yet."""
        for name in ("gids", "lids", "flow_gids"):
            own, other = getattr(self, name), getattr(later, name)
            own.update({key: other[key] for key in other.keys() - own.keys()})

    def get_address(self, key: int) -> str | int:
        """Return an IP address or a GID as text, or a LID as a number."""
        if key & Key.LID:
            return key ^ Key.LID
        if key in self.gids and key not in self.ipv4_hosts:
            return self.gids[key]
        return "{}.{}.{}.{}".format(*(key ^ Key.IPV4).to_bytes(4))

    def find_flow_gid(self, sent: int, received: int) -> str | None:
        """Return the GID of an InfiniBand end that uses a GRH, by the keys of the flows that it sends and receives."""
        if gids := self.flow_gids.get(sent):
            return gids[0]
        return gids[1] if (gids := self.flow_gids.get(received)) else None

    def get_lid(self, key: int) -> int | None:
        return key ^ Key.LID if key & Key.LID else self.lids.get(key)

    def format(self, key: int) -> str:
        return str(Host(self.get_address(key), self.find_name(key)))

    def find_name(self, key: int, gid: str | None = None) -> str | None:
        """Return the user's name for a host, which may be given for its GID or for its LID."""
        if not self.names:
            return None
        gid, lid = gid or self.gids.get(key), self.lids.get(key)
        keys = gid and compute_host_key(ip_address(gid).packed), key, lid and lid | Key.LID
        return next((self.names[each] for each in keys if each in self.names), None)

    def get_host(self, end: np.void, other: np.void) -> Host:
        """Return the host of one end of a connection. Each end has an `address`, and the `key` of its flow."""
        key, gid = int(end["address"]), self.find_flow_gid(int(end["key"]), int(other["key"]))
        return Host(gid or self.get_address(key), self.find_name(key, gid))

    def find_lid(self, lid: int) -> list[int]:
        """Return the keys of the hosts with this LID."""
        return [lid | Key.LID, *(key for key, own in self.lids.items() if own == lid)]

    def find_gid(self, gid: GID) -> list[int]:
        """Return the keys of the hosts with this GID, or with the IPv4 address that it is mapped from."""
        keys = [key for key, own in self.gids.items() if own == str(gid)]
        return [*keys, int(gid.ip) | Key.IPV4] if isinstance(gid.ip, IPv4Address) else keys


class IcmpError(NamedTuple):
    """An ICMP message that says why a RoCE packet was dropped."""

    icmp_frame: int
    icmp_sender: str
    icmp_reason: str
    # Of the next hop, if the packet was too big for it.
    icmp_mtu: int | None


@dataclass
class OtherTraffic:
    """What IP packets without a BTH show, by the keys of a source and a destination."""

    # Those that have any packet, so that the capture is known to have that direction.
    ways: set[tuple[int, int]] = field(default_factory=set)
    icmp_errors: dict[tuple[int, int], IcmpError] = field(default_factory=dict)

    def update(self, later: "OtherTraffic") -> None:
        if len(self.ways) < _MAX_WAYS:
            self.ways |= later.ways
        if len(self.icmp_errors) < _MAX_WAYS:
            self.icmp_errors |= {way: each for way, each in later.icmp_errors.items() if way not in self.icmp_errors}


@dataclass
class Extract:
    """What one table has for the tracker. Frames are by their numbers."""

    # A `RECORD` for each packet that is followed.
    records: Records
    addresses: Addresses = field(default_factory=Addresses)
    other: OtherTraffic = field(default_factory=OtherTraffic)
    cm: list[CmMessage] = field(default_factory=list)
    # Frames that were cut in a header that the tracker needs.
    cut: list[int] = field(default_factory=list)
    # Frames with an opcode that is not followed, and those opcodes.
    unfollowed: list[tuple[Ints, Ints]] = field(default_factory=list)


def extract_records(table: Table, origin_ns: int) -> Extract:
    """Return a table's records, with times from `origin_ns` on. It runs on any thread."""
    result = Extract(np.empty(len(table), RECORD))
    if not len(table):
        return result
    frames, is_followed = table.dissections, np.ones(len(table), bool)
    layouts = [find_layout(kind.stack) for kind in frames.kinds.distinct]
    has_unusual = any(layouts) and _fill_records(result.records, table, layouts, origin_ns)
    for group, layout in zip(table.groups, layouts, strict=True):
        if not layout:
            is_followed[group.rows] = False
            _add_other_traffic(result.other, table, group)
        else:
            _add_details(result, group)
    if has_unusual:
        own = _OPCODE_FLAGS.take(result.records["opcode"], mode="clip")
        unknown = result.records[is_followed & ((own == 0) | (own & opcodes.IS_VENDOR != 0))]
        result.unfollowed.append((unknown["frame"], unknown["opcode"]))
        is_followed &= result.records["flags"] != 0
    if not is_followed.all():
        result.records = _view_matrix(result.records).compress(is_followed, axis=0).view(RECORD)[:, 0]
    result.cm.sort()
    result.cut.sort()
    return result


def _view_matrix(records: Records) -> Ints:
    """Return an array of `RECORD` as a matrix, with a row for each."""
    return records.view(np.int64).reshape(-1, len(FIELDS))


def _fill_records(records: Records, table: Table, layouts: list[Layout | None], origin_ns: int) -> int:
    """Fill in the record of each frame whose kind has a layout, and return what `gather` does."""
    frames, verdicts = table.dissections, verify_crcs(table.dissections, ICRC)
    assert verdicts
    extents, status = frames.extents, verdicts.status.values
    flags = _ICRC_FLAGS.take(status)
    if (may_be_short := status != GOOD).any():

        def is_short(row: int) -> bool:
            stop = table.frame(int(table.rows[row])).packet.stop
            return bool(stop and stop.limit != "snaplen")

        flags |= opcodes.TRIMMED * frames.map_distinct(ICRC, extents.compare(), is_short).to_array(int) * may_be_short
    numbers, times, interfaces = get_frame_metadata(table, slice(None))
    header_crcs = compute_frame_crcs(frames, ICRC, frames.kinds.look_up(_get_bth_end), np.ones(len(table), bool))
    data, starts = frames.frames.locate(heads_suffice=all(each.stop <= HEAD_SIZE for each in layouts if each))
    columns = {
        "start": starts,
        "readable": np.where(frames.kinds.look_up(_is_truncated), frames.frames.sizes, UNCUT),
        "payload_end": extents.payload_end,
        "flags": flags,
        "frame": numbers,
        # A frame may be older than the first, or come before any that has a time.
        "time": np.maximum(times, origin_ns) - origin_ns,
        "interface": interfaces,
        "icrc": verdicts.expected.values,
        "header_crc": header_crcs.values,
    }
    given = np.stack([columns[name] for name in GIVEN], dtype=np.int64)
    return gather(
        layouts, frames.kinds.which.data, np.frombuffer(data, np.uint8).data, given.data, _view_matrix(records).data
    )


def _get_bth_end(kind: Kind) -> int:
    return plan.stop if (plan := kind.stack.crcs.get(ICRC.name)) else 0


def _is_truncated(kind: Kind) -> bool:
    return bool(kind.truncated)


def _add_details(result: Extract, group: FrameGroup) -> None:
    """Add what a group has besides its records: GIDs, CM messages, and headers that were cut."""
    records = result.records
    if network := next((each for each in group.stack.transport_headers if each.spec.cls in (GRH, IPv6)), None):
        _add_gids(result.addresses, group, network, *(records[name][group.rows] for name in ("key", "src", "dst")))
    if header := find_cm_header(group.stack, group.truncated):
        columns = records[group.rows][RECORD_FIELDS].tolist()
        result.cm += filter(
            None, (read_cm_message(header, group.frames.data(at), *row) for at, row in enumerate(columns))
        )
    if group.truncated and group.truncated.spec.cls in _NEEDED:
        result.cut += records["frame"][group.rows].tolist()


def _add_gids(addresses: Addresses, group: FrameGroup, network: PlacedHeader, flow: Ints, *hosts: Ints) -> None:
    frames, link = group.frames, group.stack.transport_headers[0]
    members = [network.spec.fields[name] for name in network.spec.ends or ()]
    lids = [link.bits(link.spec.fields[name]) for name in ("slid", "dlid") if link.spec.cls is LRH]
    for at in np.sort(factorize(len(frames), [flow] if lids else hosts).first_rows).tolist():
        data, keys = frames.data(at), [int(each[at]) for each in hosts]
        source, destination = (each.value(data[slice(*network.bits(each)[:2])]) for each in members)
        for key, gid in zip(keys, (source, destination), strict=True):
            addresses.gids.setdefault(key, gid)
        if keys[0] & Key.LID:
            addresses.flow_gids.setdefault(int(flow[at]), (source, destination))
        elif lids:
            for key, bits in zip(keys, lids, strict=True):
                addresses.lids.setdefault(key, bits.read(data))


def _add_other_traffic(other: OtherTraffic, table: Table, group: FrameGroup) -> None:
    frames, own = group.frames, {each.spec.name: each for each in group.stack.placed}
    if not (
        network := next((each for each in reversed(group.stack.placed) if each.spec.name in ("ipv4", "ipv6")), None)
    ):
        return
    source, destination = (network.bits(network.spec.fields[name])[:2] for name in network.spec.ends or ())
    firsts = factorize(len(frames), [*frames.words(*source), *frames.words(*destination)]).first_rows
    keys = (map(compute_host_key, map(bytes, frames.octets(*each)[firsts])) for each in (source, destination))
    other.ways.update(zip(*keys, strict=True))
    for name in own.keys() & _ICMP_ERRORS.keys():
        types, too_big = _ICMP_ERRORS[name]
        is_error = np.isin(frames.read(own[name].bits(own[name].spec.fields["type"])), types)
        for at in np.flatnonzero(is_error)[:_MAX_ICMP_ERRORS].tolist():
            frame, detail = table.frame(int(frames.rows[at])), frames.data(at)[own[name].stop :]
            quoted, header = decode(detail[_ICMP_DETAIL:], "ip"), getattr(frame.packet, name)
            if (ip := quoted.ipv4 or quoted.ipv6) and quoted["udp.dst_port"] in (ROCE_V2_PORT, *table.udp_ports):
                src, dst = (compute_host_key(ip_address(each).packed) for each in (ip.src, ip.dst))
                mtu = int.from_bytes(detail[2:_ICMP_DETAIL]) if (header.type, header.code) == too_big else None
                error = IcmpError(frame.number, str(frame.packet[f"{network.spec.name}.src"]), header.summary(), mtu)
                other.icmp_errors.setdefault((src, dst), error)
