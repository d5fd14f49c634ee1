"""The tracker's records of a whole table, and the names of the hosts in them."""

from dataclasses import dataclass, field
from ipaddress import IPv4Address, ip_address
from struct import iter_unpack
from typing import NamedTuple

import numpy as np

from ibwire.codec.decoder import decode
from ibwire.codec.spec import BitRange
from ibwire.headers import AETH, DETH, MAD, CMReject, CMReply, CMRequest
from ibwire.headers.crcs import ICRC
from ibwire.headers.ip import ROCE_V2_PORT
from ibwire.table.checksums import BAD, GOOD, compute_crcs, verify_crcs
from ibwire.table.columns import Array, Ints, factorize
from ibwire.table.groups import FrameGroup
from ibwire.table.table import Table
from ibwire.transport import opcodes
from ibwire.transport.cm import CmMessage, find_cm_header, read_cm_message
from ibwire.transport.engine import FIELDS
from ibwire.transport.records import IPV4_KEY, LID_KEY, Layout, compute_host_key, compute_key, find_layout, read_fields
from ibwire.values import GID

ROWS = {name: row for row, name in enumerate(FIELDS)}
_OPCODE_FLAGS, _SYNDROME_FLAGS, _EXTENSION_SIZES, _HAS_PAYLOAD = map(
    np.array, (opcodes.OPCODE_FLAGS, opcodes.SYNDROME_FLAGS, opcodes.EXTENSION_SIZES, opcodes.HAS_PAYLOAD)
)
# A fault may not show if one of these is cut.
_NEEDED = (AETH, DETH, MAD, CMRequest, CMReply, CMReject)
_MAX_WAYS, _MAX_ICMP_ERRORS = 1 << 18, 256
# By header: the types that quote a packet which was dropped (RFC 792, RFC 4443); the type and code of "too big".
_ICMP_ERRORS = {"icmp": ((3, 11), (3, 4)), "icmpv6": ((1, 2, 3), (2, 0))}
# Between an ICMP header and the packet that it quotes. They end in the MTU.
_ICMP_DETAIL = 4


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

    def update(self, later: "Addresses") -> None:
        """Add what is not known yet."""
        for name in ("gids", "lids", "flow_gids"):
            own, other = getattr(self, name), getattr(later, name)
            own.update({key: other[key] for key in other.keys() - own.keys()})

    def get_address(self, key: int) -> str | int:
        """Return an IP address or a GID as text, or a LID as a number."""
        if key & LID_KEY:
            return key ^ LID_KEY
        if key in self.gids and key not in self.ipv4_hosts:
            return self.gids[key]
        return "{}.{}.{}.{}".format(*(key ^ IPV4_KEY).to_bytes(4))

    def find_flow_gid(self, sent: int, received: int) -> str | None:
        """Return the GID of an InfiniBand end that uses a GRH, by the keys of the flows that it sends and receives."""
        if gids := self.flow_gids.get(sent):
            return gids[0]
        return gids[1] if (gids := self.flow_gids.get(received)) else None

    def get_lid(self, key: int) -> int | None:
        return key ^ LID_KEY if key & LID_KEY else self.lids.get(key)

    def format(self, key: int) -> str:
        return f"LID {key ^ LID_KEY}" if key & LID_KEY else str(self.get_address(key))

    def find_lid(self, lid: int) -> list[int]:
        """Return the keys of the hosts with this LID."""
        return [lid | LID_KEY, *(key for key, own in self.lids.items() if own == lid)]

    def find_gid(self, gid: GID) -> list[int]:
        """Return the keys of the hosts with this GID, or with the IPv4 address that it is mapped from."""
        keys = [key for key, own in self.gids.items() if own == str(gid)]
        return [*keys, int(gid.ip) | IPV4_KEY] if isinstance(gid.ip, IPv4Address) else keys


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

    # A row for each of `FIELDS`, and a column for each packet that is followed.
    records: Ints
    addresses: Addresses = field(default_factory=Addresses)
    other: OtherTraffic = field(default_factory=OtherTraffic)
    cm: list[CmMessage] = field(default_factory=list)
    # Frames that were cut in a header that the tracker needs.
    cut: list[int] = field(default_factory=list)
    # Frames with an opcode that is not followed, and those opcodes.
    unfollowed: list[tuple[Ints, Ints]] = field(default_factory=list)


def extract_records(table: Table, origin_ns: int) -> Extract:
    """Return a table's records, with times from `origin_ns` on. It runs on any thread."""
    batch = table.batch
    result = Extract(np.zeros((len(FIELDS), len(table)), np.int64))
    times = batch.times_ns if batch.has_time.all() else np.where(batch.has_time, batch.times_ns, table.previous_times)
    result.records[ROWS["frame"]] = batch.first_number + table.rows
    # A frame may be older than the first, or come before any that has a time.
    result.records[ROWS["time"]] = np.maximum(times[table.rows], origin_ns) - origin_ns
    is_followed = np.zeros(len(table), bool)
    for group in table.groups:
        if layout := find_layout(group.stack):
            is_followed[group.rows] = _extract_group(result, table, group, layout)
        else:
            _add_other_traffic(result.other, table, group)
    if not is_followed.all():
        result.records = result.records.compress(is_followed, axis=1)
    result.cm.sort()
    result.cut.sort()
    return result


def _extract_group(result: Extract, table: Table, group: FrameGroup, layout: Layout) -> Ints:
    """Fill in a group's records, and return which of them are followed."""
    frames, plan = group.frames, group.stack.crcs[ICRC.name]

    def read(bits: BitRange) -> Ints:
        return frames.read(bits).astype(np.int64)

    fields = read_fields(layout, read, table.batch.interfaces[frames.rows])
    opcode, verdicts = fields["opcode"], verify_crcs(group, ICRC)
    assert verdicts
    own, status, start = _OPCODE_FLAGS[opcode], verdicts.status.values, layout.size + _EXTENSION_SIZES[opcode]
    flags = own | fields["flags"] | _SYNDROME_FLAGS[fields["syndrome"]]
    flags |= opcodes.GOOD_ICRC * (status == GOOD) | opcodes.BAD_ICRC * (status == BAD)
    if any(each.stop for each in group.extents.values):
        is_short = group.extents.to_array(lambda extents: bool(extents.stop and extents.stop.limit != "snaplen"))
        flags |= opcodes.TRIMMED * is_short * (status != GOOD)
        flags |= opcodes.NO_EXTENSION * ((frames.sizes < start) & (group.truncated is not None))
    is_datagram = own & opcodes.IS_DATAGRAM != 0
    fields |= {
        "flags": flags,
        "key": compute_key(fields["src"], fields["dst"], fields["qp"], np.where(is_datagram, fields["number"], -1)),
        # From the opcode, since the capture may have cut the extension headers off.
        "size": np.maximum(0, group.extents.to_array(lambda extents: extents.payload_end) - start)
        * _HAS_PAYLOAD[opcode],
        "icrc": verdicts.expected.values,
        "header_crc": compute_crcs(table.batch, plan, frames.starts, frames.starts + layout.size),
    }
    for name, values in fields.items():
        if not isinstance(values, int) or values:
            result.records[ROWS[name]][group.rows] = values

    numbers = table.batch.first_number + frames.rows
    if layout.addresses and len(layout.addresses[0]) > 1:
        _add_gids(result.addresses, group, layout, fields)
    if header := find_cm_header(group.stack, group.truncated):
        times = result.records[ROWS["time"]][group.rows]
        columns = (
            np.broadcast_to(each, len(frames)).tolist()
            for each in (numbers, times, fields["src"], fields["dst"], fields["scope"])
        )
        messages = (read_cm_message(header, frames.data(at), *row) for at, row in enumerate(zip(*columns, strict=True)))
        result.cm += filter(None, messages)
    if group.truncated and group.truncated.spec.cls in _NEEDED:
        result.cut += numbers.tolist()
    if (is_unknown := (own == 0) | (own & opcodes.IS_VENDOR != 0)).any():
        result.unfollowed.append((numbers[is_unknown], opcode[is_unknown]))
    # Without its DETH a datagram has no sender.
    is_followed: Ints = (own != 0) & ~(is_datagram & (flags & opcodes.NO_EXTENSION != 0))
    return is_followed


def _add_gids(addresses: Addresses, group: FrameGroup, layout: Layout, fields: dict[str, Ints]) -> None:
    frames, network = group.frames, [each for each in group.stack.transport_headers if each.spec.ends][-1]
    members = [network.spec.fields[name] for name in network.spec.ends or ()]
    firsts = np.sort(
        factorize(len(frames), [fields["key"]] if layout.lids else [fields["src"], fields["dst"]]).first_rows
    )
    for at in firsts.tolist():
        data, keys = frames.data(at), [int(fields[end][at]) for end in ("src", "dst")]
        source, destination = (each.value(data[slice(*network.bits(each)[:2])]) for each in members)
        for key, gid in zip(keys, (source, destination), strict=True):
            addresses.gids.setdefault(key, gid)
        if keys[0] & LID_KEY:
            addresses.flow_gids.setdefault(int(fields["key"][at]), (source, destination))
        elif layout.lids:
            for key, bits in zip(keys, layout.lids, strict=True):
                addresses.lids.setdefault(key, bits.read(data))


def _add_other_traffic(other: OtherTraffic, table: Table, group: FrameGroup) -> None:
    frames, own = group.frames, {each.spec.name: each for each in group.stack.placed}
    if not (
        network := next((each for each in reversed(group.stack.placed) if each.spec.name in ("ipv4", "ipv6")), None)
    ):
        return
    places = (network.bits(network.spec.fields[name]) for name in network.spec.ends or ())
    keys = [compute_host_key([word.astype(np.int64) for word in _read_words(group, bits)]) for bits in places]
    firsts = factorize(len(frames), keys).first_rows
    other.ways.update(zip(keys[0][firsts].tolist(), keys[1][firsts].tolist(), strict=True))
    for name in own.keys() & _ICMP_ERRORS.keys():
        types, too_big = _ICMP_ERRORS[name]
        is_error = np.isin(frames.read(own[name].bits(own[name].spec.fields["type"])), types)
        for at in np.flatnonzero(is_error)[:_MAX_ICMP_ERRORS].tolist():
            frame, detail = table.frame(int(frames.rows[at])), frames.data(at)[own[name].stop :]
            quoted, header = decode(detail[_ICMP_DETAIL:], "ip"), getattr(frame.packet, name)
            if (ip := quoted.ipv4 or quoted.ipv6) and quoted["udp.dst_port"] in (ROCE_V2_PORT, *table.udp_ports):
                src, dst = (
                    compute_host_key([word for (word,) in iter_unpack(">I", ip_address(each).packed)])
                    for each in (ip.src, ip.dst)
                )
                mtu = int.from_bytes(detail[2:_ICMP_DETAIL]) if (header.type, header.code) == too_big else None
                error = IcmpError(frame.number, str(frame.packet[f"{network.spec.name}.src"]), header.summary(), mtu)
                other.icmp_errors.setdefault((src, dst), error)


def _read_words(group: FrameGroup, bits: BitRange) -> list[Array]:
    return [group.frames.read(BitRange(at, at + 4, 0, 0xFFFFFFFF)) for at in range(bits.start, bits.stop, 4)]
