"""The hosts that a packet goes between, and its identifiers.

Identifiers are the addresses, QPNs, Q_Keys and communication IDs that another run may number differently.
"""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ibwire.analysis.arrays import mix
from ibwire.analysis.diff.byte_ranges import ByteRanges
from ibwire.analysis.diff.ignored import make_field_mask
from ibwire.analysis.diff.packets import PacketColumns, Place, place_headers
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.fields import Field, Host, Key
from ibwire.codec.forms import IpAddress
from ibwire.codec.spec import Spec
from ibwire.codec.stack import Stack
from ibwire.headers import BTH
from ibwire.headers.extensions import MANAGEMENT_Q_KEY, Q_KEYS
from ibwire.headers.transport import MULTICAST_QP
from ibwire.table.columns import Array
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
    identifiers: dict[Place, Identifier]


def read_addressing(packet: DecodedPacket) -> Addressing:
    """Return the hosts and identifiers of a packet."""
    hosts, identifiers = _read_hosts(packet), {}
    for header, (_, depth) in zip(packet.headers, place_headers(packet._stack), strict=True):
        for member, kind, end in _list_identifier_fields(header._spec):
            if (raw := header._values[member.index]) is not None:
                value = GID.from_ip(raw).packed if kind == "ip" else raw
                identifiers[member.name, depth] = Identifier(kind, None if end is None else hosts[end], value)
    return Addressing(hosts[_SOURCE], hosts[_DESTINATION], identifiers)


def hash_addressing(packets: PacketColumns) -> Array:
    """Return hashes that are equal only for packets of equal `Addressing` and, without a BTH, innermost header."""
    seeds, masks = zip(*(_plan_addressing_hash(layout.stack) for layout in packets.layouts), strict=True)
    masked = packets.frames.mask(ByteRanges.join(list(masks)).take(packets.layout))
    return mix(np.array(seeds)[packets.layout], masked.hash())


@lru_cache(maxsize=4096)
def _plan_addressing_hash(stack: Stack) -> tuple[int, bytes]:
    """Return a hash of where a stack's addressing lies, and a mask of it. Other headers after it do not count."""
    places: list[Hashable] = [None if BTH._spec in stack.innermost else stack.placed[-1:]]
    mask = b""
    for placed in stack.placed:
        ends = placed.spec.ends or ()
        members = [
            member
            for member in placed.spec.fields.values()
            if _classify_field(member) or member.name in _NETWORK_FIELDS or member.attribute in ends
        ]
        places += [(member.name, placed.bits(member)) for member in members]
        mask += make_field_mask(placed, members)
    return hash(tuple(places)), mask.rstrip(b"\0")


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
def _list_identifier_fields(spec: Spec) -> list[tuple[Field, str, int | None]]:
    return [(member, *found) for member in spec.fields.values() if (found := _classify_field(member))]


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
