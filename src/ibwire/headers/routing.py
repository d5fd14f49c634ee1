"""InfiniBand's link and network headers: LRH, RWH and GRH."""

from enum import IntEnum

from construct import BitsInteger, Int8ub, Int16ub, Nibble, this

from ibwire.codec.templates import template
from ibwire.declare import IPV6, Header, Length, NextHeader, field, header, view
from ibwire.headers.crcs import VCRC
from ibwire.headers.ethernet import ethertype_field, format_ethertype
from ibwire.headers.ip import ECN, explain_dscp, explain_ecn
from ibwire.values import MULTICAST_LIDS

MANAGEMENT_VL = 15
NEXT_IS_BTH = 0x1B


class LinkNextHeader(IntEnum):
    RAW = 0
    RAW_IPV6 = 1
    LOCAL = 2
    GLOBAL = 3


def _explain_lid(lid: int) -> str:
    return {0: "reserved", 0xFFFF: "permissive"}.get(lid, "multicast" if lid in MULTICAST_LIDS else "")


def _explain_traffic_class(traffic_class: int) -> str:
    dscp, ecn = divmod(traffic_class, 4)
    return f"DSCP {dscp} {explain_dscp(dscp)}".rstrip() + f", {explain_ecn(ecn)}"


@header(
    "lrh",
    "Local Route Header",
    size=8,
    safe=True,
    ends=("slid", "dlid"),
    _crc=VCRC,
    wireshark="infiniband infiniband.lrh",
)
class LRH(Header):
    vl: int = field(
        Nibble,
        "Virtual lane",
        default=0,
        variant=True,
        meaning=lambda vl: "subnet management" if vl == MANAGEMENT_VL else "",
        wireshark="infiniband.lrh.vl:#04x",
    )
    version: int = field(Nibble, "Link version", default=0, wireshark="infiniband.lrh.lver")
    sl: int = field(Nibble, "Service level", default=0, wireshark="infiniband.lrh.sl")
    reserved: int = field(BitsInteger(2), "Reserved", default=0, wireshark="infiniband.lrh.reserved2")
    lnh: int | None = field(
        BitsInteger(2),
        "Link next header",
        default=None,
        role=NextHeader(otherwise=LinkNextHeader.RAW),
        enum=LinkNextHeader,
        wireshark="infiniband.lrh.lnh:#04x",
    )
    dlid: int = field(
        Int16ub, "Destination LID", default=2, per_run=True, meaning=_explain_lid, wireshark="infiniband.lrh.dlid"
    )
    reserved2: int = field(BitsInteger(5), "Reserved", default=0, wireshark="infiniband.lrh.reserved5")
    packet_length: int | None = field(
        BitsInteger(11),
        "4-byte words from this header up to the VCRC",
        default=None,
        role=Length(counts_header=True, unit=4),
        meaning=lambda words: f"{4 * words} bytes",
        wireshark="infiniband.lrh.pktlen",
    )
    slid: int = field(
        Int16ub, "Source LID", default=1, per_run=True, meaning=_explain_lid, wireshark="infiniband.lrh.slid"
    )

    _summary_tag = template("{vl}", vl=lambda vl: f"VL {vl}" if vl else "")


@header("rwh", "Raw Header", size=4, safe=True, wireshark="infiniband.rwh")
class RWH(Header):
    reserved: int = field(Int16ub, "Reserved", default=0)
    ethertype: int | None = ethertype_field("infiniband.rwh.etype")

    def summary(self) -> str:
        return f"raw packet, {format_ethertype(self.ethertype)}"

    _summary_tag = template("raw packet")


@header("grh", "Global Route Header", size=40, safe=True, ends=("sgid", "dgid"), wireshark="infiniband infiniband.grh")
class GRH(Header):
    version: int = field(Nibble, "IP version", default=6, wireshark="infiniband.grh.ipver")
    traffic_class: int = field(
        BitsInteger(8),
        "Traffic class",
        default=0,
        variant=True,
        meaning=_explain_traffic_class,
        wireshark="infiniband.grh.tclass",
    )
    flow_label: int = field(
        BitsInteger(20),
        "Flow label",
        default=0,
        per_run=True,
        variant=True,
        hex=True,
        wireshark="infiniband.grh.flowlabel:d",
    )
    payload_length: int | None = field(
        Int16ub,
        "Bytes after this header, through the ICRC",
        default=None,
        role=Length(counts_header=False),
        wireshark="infiniband.grh.paylen",
    )
    next_header: int | None = field(
        Int8ub,
        "What follows",
        default=None,
        role=NextHeader(otherwise=NEXT_IS_BTH),
        hex=True,
        meaning=lambda code: "BTH" if code == NEXT_IS_BTH else "",
        wireshark="infiniband.grh.nxthdr:d",
    )
    hop_limit: int = field(Int8ub, "Hop limit", default=64, variant=True, wireshark="infiniband.grh.hoplmt")
    sgid: str = field(IPV6, "Source GID", default="fe80::1", wireshark="infiniband.grh.sgid")
    dgid: str = field(IPV6, "Destination GID", default="fe80::2", wireshark="infiniband.grh.dgid")

    dscp = view(this.traffic_class >> 2, 6, "The traffic class read as IP's: its DSCP")
    ecn = view(this.traffic_class & 3, 2, "The traffic class read as IP's: its ECN", enum=ECN)

    def summary(self) -> str:
        return f"next header {self.next_header or 0:#04x}"
