"""The ends of a connection, and the headers that carry a packet from one to the other."""

from dataclasses import KW_ONLY, dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any, Literal

from ibwire.codec.packet import Header, Packet
from ibwire.errors import EncodeError
from ibwire.headers import BTH, GRH, LRH, UDP, VLAN, Ethernet, IPv4, IPv6
from ibwire.headers.operations import chain

Link = Literal["roce-v2", "roce-v1", "infiniband"]


@dataclass(frozen=True)
class End:
    """A queue pair. `address` is an IP address, a GID or a LID, and `psn` is that of its first request.

    `mac` is for RoCE, and `lid` for an InfiniBand end whose address is a GID. Both have defaults.
    """

    address: str | int
    qpn: int
    _: KW_ONLY
    psn: int = 0
    mac: str | None = None
    lid: int | None = None

    def __post_init__(self) -> None:
        BTH(dest_qp=self.qpn, psn=self.psn)  # raises unless they fit


@dataclass(frozen=True)
class Route:
    """One direction: the headers before the BTH, and the BTH's fields that never change."""

    headers: tuple[Header, ...]
    bth: BTH

    def packet(self, opcode: int, offered: list[Header], payload: bytes = b"", **bth: int) -> Packet:
        """The opcode takes the extension headers that it has from those `offered`."""
        by_class = {type(header): header for header in offered}
        extensions = [by_class[cls] for cls in chain(opcode)]
        return Packet([*self.headers, self.bth.replace(opcode=opcode, **bth), *extensions], payload)

    def back(self, dest_qp: int) -> "Route":
        return Route(tuple(map(turned, self.headers)), self.bth.replace(dest_qp=dest_qp))


def turned(header: Header) -> Header:
    """The same header for the way back."""
    ends = header._spec.ends or ()
    return header.replace(**{name: getattr(header, other) for name, other in zip(ends, ends[::-1], strict=True)})


def carriers(src: End, dst: End, link: Link | None, vlan: int | VLAN | None, traffic_class: int) -> tuple[Header, ...]:
    """The headers before the BTH."""
    local = isinstance(src.address, int) or isinstance(dst.address, int)
    if link == "infiniband" or (link is None and local):
        if vlan is not None:
            raise EncodeError("an InfiniBand link has no VLANs")
        if not local:
            return LRH(**_given(slid=src.lid, dlid=dst.lid)), _grh(src, dst, traffic_class)
        if traffic_class:
            raise EncodeError("a traffic class needs a GRH: give each end a GID as its address, and a lid")
        return (LRH().replace(slid=src.address, dlid=dst.address),)
    tags = [] if vlan is None else [vlan if isinstance(vlan, VLAN) else VLAN(id=vlan)]
    frame = (Ethernet(**_given(src=src.mac, dst=dst.mac)), *tags)
    if link == "roce-v1":
        return *frame, _grh(src, dst, traffic_class)
    if link in ("roce-v2", None):
        return *frame, _ip(src, dst, traffic_class), UDP(src_port=_entropy(src.qpn, dst.qpn), checksum=0)
    raise EncodeError(f"link must be 'roce-v2', 'roce-v1' or 'infiniband', not {link!r}")


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _address(end: End) -> IPv4Address | IPv6Address:
    try:
        return ip_address(str(end.address))
    except ValueError:
        raise EncodeError(f"{end.address!r} is not an IP address or a GID") from None


def _grh(src: End, dst: End, traffic_class: int) -> GRH:
    sgid, dgid = (f"::ffff:{ip}" if ip.version == 4 else str(ip) for ip in (_address(src), _address(dst)))
    return GRH(traffic_class=traffic_class, sgid=sgid, dgid=dgid)


def _ip(src: End, dst: End, traffic_class: int) -> Header:
    source, destination = (getattr(ip, "ipv4_mapped", None) or ip for ip in (_address(src), _address(dst)))
    if source.version != destination.version:
        raise EncodeError(f"{source} and {destination} are not of one IP version")
    marks = GRH(traffic_class=traffic_class)
    cls = IPv4 if source.version == 4 else IPv6
    return cls().replace(dscp=marks.dscp, ecn=marks.ecn, src=str(source), dst=str(destination))


def _entropy(qpn: int, other: int) -> int:
    """A source port that is the same both ways and differs between connections, so that paths are shared out."""
    product = qpn * other
    return 0xC000 | (product ^ product >> 14 ^ product >> 28) & 0x3FFF
