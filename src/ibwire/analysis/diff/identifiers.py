"""The addresses, QPNs, Q_Keys and communication IDs in a packet, which another run may number otherwise."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

from ibwire.analysis.diff.fields import header_depths
from ibwire.analysis.diff.ignoring import field_mask
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.fields import Field
from ibwire.codec.forms import IpAddress
from ibwire.codec.privacy import Host, Key
from ibwire.codec.stack import Stack
from ibwire.headers.extensions import MANAGEMENT_Q_KEY, Q_KEYS
from ibwire.headers.transport import MULTICAST_QP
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
    for header, (_, depth) in zip(packet.headers, header_depths(packet._stack), strict=True):
        for member, raw in zip(header._spec.fields.values(), header._values, strict=True):
            if raw is not None and (found := _classify(member)):
                kind, end = found
                value = GID.from_ip(raw).packed if kind == "ip" else raw
                identifiers[member.name, depth] = Identifier(kind, None if end is None else hosts[end], value)
    return Addressing(hosts[_SOURCE], hosts[_DESTINATION], identifiers)


def addressing_key(packet: DecodedPacket) -> Hashable:
    """Return a key that is equal for packets of equal `Addressing`, and much quicker to get."""
    stack = packet._stack
    return stack, int.from_bytes(bytes(packet)[: stack.size]) & _addressing_bits(stack)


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
def _classify(member: Field) -> tuple[str, int | None] | None:
    """Return the kind of identifier that a field holds and the end that owns it, or None if it holds none."""
    # An R_Key lasts only until it is invalidated, so `mapping` follows those packet by packet.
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
def _addressing_bits(stack: Stack) -> int:
    mask = 0
    for placed in stack.placed:
        ends = placed.spec.ends or ()
        members = (
            member
            for member in placed.spec.fields.values()
            if _classify(member) or member.name in _NETWORK_FIELDS or member.attribute in ends
        )
        mask |= field_mask(placed, members) << 8 * (stack.size - placed.stop)
    return mask
