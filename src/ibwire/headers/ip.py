"""IPv4, IPv6 and UDP, which carry RoCE v2."""

from enum import IntEnum
from typing import Any

from construct import Bit, BitsInteger, Bytes, Int8ub, Int16ub, Nibble, this

from ibwire.codec.templates import template
from ibwire.declare import IPV4, IPV6, Checksum, Header, Length, NextHeader, field, header, view

ROCE_V2_PORT = 4791


class IPProtocol(IntEnum):
    HOP_BY_HOP = 0
    ICMP = 1
    IGMP = 2
    IPV4 = 4
    TCP = 6
    UDP = 17
    IPV6 = 41
    ROUTING = 43
    FRAGMENT = 44
    GRE = 47
    ESP = 50
    AH = 51
    ICMPV6 = 58
    NONE = 59
    DESTINATION_OPTIONS = 60
    OSPF = 89
    PIM = 103
    VRRP = 112
    SCTP = 132
    EXPERIMENTAL = 253


class ECN(IntEnum):
    NOT_ECT = 0
    ECT1 = 1
    ECT0 = 2
    CE = 3


def explain_ecn(ecn: int) -> str:
    return ("not ECN-capable", "ECN-capable, ECT(1)", "ECN-capable, ECT(0)", "congestion experienced")[ecn]


def explain_dscp(dscp: int) -> str:
    precedence, drop = divmod(dscp, 8)
    if drop == 0:
        return f"CS{precedence}" if dscp else "default"
    if 1 <= precedence <= 4 and drop % 2 == 0:
        return f"AF{precedence}{drop // 2}"
    return "EF" if dscp == 46 else ""


def _dscp_field(wireshark: str) -> Any:
    doc = "Differentiated services code point"
    return field(BitsInteger(6), doc, default=0, variant=True, meaning=explain_dscp, wireshark=wireshark)


def _ecn_field(wireshark: str) -> Any:
    doc = "Explicit congestion notification"
    return field(BitsInteger(2), doc, default=0, variant=True, enum=ECN, meaning=explain_ecn, wireshark=wireshark)


def _protocol_field(wireshark: str) -> Any:
    role = NextHeader(otherwise=IPProtocol.EXPERIMENTAL)
    return field(Int8ub, "What follows", default=None, role=role, enum=IPProtocol, wireshark=wireshark)


def _format_protocol(protocol: int | None) -> str:
    return (
        f"{protocol.name} (IP protocol {protocol})" if isinstance(protocol, IPProtocol) else f"IP protocol {protocol}"
    )


_CONGESTION_TAG = template("{ecn}", ecn=lambda ecn: "ECN CE" if ecn == ECN.CE else "")


@header("ipv4", "Internet Protocol version 4", size=20, safe=True, ends=("src", "dst"), wireshark="ip")
class IPv4(Header):
    version: int = field(Nibble, "Version", default=4, wireshark="ip.version")
    ihl: int | None = field(Nibble, "Header length in 4-byte words", default=None)
    dscp: int = _dscp_field("ip.dsfield.dscp")
    ecn: int = _ecn_field("ip.dsfield.ecn")
    total_length: int | None = field(
        Int16ub, "Bytes from this header on", default=None, role=Length(counts_header=True), wireshark="ip.len"
    )
    id: int = field(Int16ub, "Identification", default=0, per_run=True, hex=True, wireshark="ip.id")
    reserved: int = field(Bit, "Reserved", default=0, wireshark="ip.flags.rb")
    dont_fragment: int = field(Bit, "Don't fragment", default=1, wireshark="ip.flags.df")
    more_fragments: int = field(Bit, "More fragments follow", default=0, wireshark="ip.flags.mf")
    fragment_offset: int = field(BitsInteger(13), "In 8-byte units", default=0, wireshark="ip.frag_offset")
    ttl: int = field(Int8ub, "Time to live", default=64, variant=True, wireshark="ip.ttl")
    protocol: int | None = _protocol_field("ip.proto")
    checksum: int | None = field(
        Int16ub,
        "Header checksum",
        default=None,
        role=Checksum(covers_payload=False),
        variant=True,
        hex=True,
        wireshark="ip.checksum",
    )
    src: str = field(IPV4, "Source", default="192.0.2.1", wireshark="ip.src ip.addr")
    dst: str = field(IPV4, "Destination", default="192.0.2.2", wireshark="ip.dst ip.addr")
    options: bytes = field(Bytes(this.ihl * 4 - 20), "Options", default=b"")

    header_length = view(this.ihl * 4, 8, "Header length in bytes", wireshark="ip.hdr_len")
    traffic_class = view(this.dscp << 2 | this.ecn, 8, "DSCP and ECN together", hex=True, wireshark="ip.dsfield")

    def summary(self) -> str:
        if self.fragment_offset or self.more_fragments:
            return f"fragment of {_format_protocol(self.protocol)} id={self.id:#06x} offset={8 * self.fragment_offset}"
        return _format_protocol(self.protocol)

    _summary_tag = _CONGESTION_TAG


@header("ipv6", "Internet Protocol version 6", size=40, safe=True, ends=("src", "dst"))
class IPv6(Header):
    version: int = field(Nibble, "Version", default=6, wireshark="ipv6.version ip.version")
    dscp: int = _dscp_field("ipv6.tclass.dscp")
    ecn: int = _ecn_field("ipv6.tclass.ecn")
    flow_label: int = field(
        BitsInteger(20), "Flow label", default=0, per_run=True, variant=True, hex=True, wireshark="ipv6.flow:#08x"
    )
    payload_length: int | None = field(
        Int16ub, "Bytes after this header", default=None, role=Length(counts_header=False), wireshark="ipv6.plen"
    )
    next_header: int | None = _protocol_field("ipv6.nxt")
    hop_limit: int = field(Int8ub, "Hop limit", default=64, variant=True, wireshark="ipv6.hlim")
    src: str = field(IPV6, "Source", default="2001:db8::1", wireshark="ipv6.src ipv6.addr")
    dst: str = field(IPV6, "Destination", default="2001:db8::2", wireshark="ipv6.dst ipv6.addr")

    traffic_class = view(this.dscp << 2 | this.ecn, 8, "DSCP and ECN together", hex=True, wireshark="ipv6.tclass:#010x")

    def summary(self) -> str:
        return _format_protocol(self.next_header)

    _summary_tag = _CONGESTION_TAG


@header("ipv6_extension", "IPv6 extension header", size=2, safe=True)
class IPv6Extension(Header):
    """Hop-by-hop options, destination options or a route; the header before it says which."""

    next_header: int | None = _protocol_field("")
    length: int | None = field(Int8ub, "Size in 8-byte units, after the first", default=None)
    data: bytes = field(Bytes(this.length * 8 + 6), "Options or route", default=bytes(6))

    def summary(self) -> str:
        return _format_protocol(self.next_header)


@header("udp", "User Datagram Protocol", size=8, safe=True)
class UDP(Header):
    src_port: int = field(
        Int16ub,
        "Source port; in RoCE, entropy for path choice",
        default=0xC000,
        per_run=True,
        wireshark="udp.srcport udp.port",
    )
    dst_port: int | None = field(
        Int16ub,
        "Destination port",
        default=None,
        role=NextHeader(otherwise=ROCE_V2_PORT),
        wireshark="udp.dstport udp.port",
    )
    length: int | None = field(
        Int16ub, "Bytes from this header on", default=None, role=Length(counts_header=True), wireshark="udp.length"
    )
    checksum: int | None = field(
        Int16ub,
        "Checksum; 0 for none, as RoCE adapters send",
        default=None,
        role=Checksum(covers_payload=True, protocol=IPProtocol.UDP, optional=True),
        variant=True,
        hex=True,
        wireshark="udp.checksum",
    )

    summary = template("{src_port} → {dst_port}")
