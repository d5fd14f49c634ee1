"""The headers of switch mirrors and overlays: GRE, ERSPAN, NVIDIA's mirror header, VXLAN and Geneve."""

from construct import Bit, BitsInteger, Bytes, If, Int8ub, Int16ub, Int24ub, Int32ub, Nibble, this

from ibwire.codec.templates import template
from ibwire.declare import Checksum, Header, Key, NextHeader, field, header
from ibwire.headers.ethernet import ethertype_field, format_ethertype


@header("gre", "Generic Routing Encapsulation", size=4, safe=True)
class GRE(Header):
    checksum_present: int | None = field(Bit, "Has a checksum", default=None, wireshark="gre.flags.checksum")
    routing_present: int = field(Bit, "Has a route (obsolete)", default=0, wireshark="gre.flags.routing")
    key_present: int | None = field(Bit, "Has a key", default=None, wireshark="gre.flags.key")
    sequence_present: int | None = field(
        Bit, "Has a sequence number", default=None, wireshark="gre.flags.sequence_number"
    )
    reserved: int = field(BitsInteger(9), "Reserved", default=0)
    version: int = field(BitsInteger(3), "Version", default=0, wireshark="gre.flags.version")
    protocol: int | None = ethertype_field("gre.proto")
    checksum: int | None = field(
        If(this.checksum_present, Int16ub),
        "Checksum",
        default=None,
        role=Checksum(covers_payload=True),
        hex=True,
        wireshark="gre.checksum",
    )
    reserved2: int | None = field(If(this.checksum_present, Int16ub), "Reserved", default=None)
    key: int | None = field(
        If(this.key_present, Int32ub), "Key", default=None, identifies=Key(), hex=True, wireshark="gre.key"
    )
    sequence: int | None = field(
        If(this.sequence_present, Int32ub),
        "Sequence number",
        default=None,
        per_run=True,
        wireshark="gre.sequence_number",
    )

    def summary(self) -> str:
        return format_ethertype(self.protocol)

    _summary_tag = template("GRE")


@header("erspan1", "ERSPAN type I", size=0, safe=True, wireshark="erspan")
class ERSPAN1(Header):
    """ERSPAN type I has no bytes of its own: it is GRE with ERSPAN's EtherType and no sequence number."""

    _summary_tag = template("ERSPAN I")


@header("erspan2", "ERSPAN type II", size=8, safe=True, wireshark="erspan")
class ERSPAN2(Header):
    version: int = field(Nibble, "Version", default=1, wireshark="erspan.version")
    vlan: int = field(BitsInteger(12), "The mirrored frame's VLAN", default=0, wireshark="erspan.vlan")
    cos: int = field(BitsInteger(3), "The mirrored frame's priority", default=0, wireshark="erspan.cos")
    encapsulation: int = field(BitsInteger(2), "How it was tagged", default=0, wireshark="erspan.encap")
    truncated: int = field(Bit, "The mirror cut the frame", default=0, wireshark="erspan.truncated")
    session: int = field(BitsInteger(10), "Mirror session", default=0, wireshark="erspan.spanid")
    reserved: int = field(BitsInteger(12), "Reserved", default=0, wireshark="erspan.reserved")
    index: int = field(BitsInteger(20), "Port and direction", default=0, wireshark="erspan.index")

    _summary_tag = template("ERSPAN II session {session}")


@header("erspan3", "ERSPAN type III", size=12, safe=True, wireshark="erspan")
class ERSPAN3(Header):
    version: int = field(Nibble, "Version", default=2, wireshark="erspan.version")
    vlan: int = field(BitsInteger(12), "The mirrored frame's VLAN", default=0, wireshark="erspan.vlan")
    cos: int = field(BitsInteger(3), "The mirrored frame's priority", default=0, wireshark="erspan.cos")
    bso: int = field(BitsInteger(2), "1 short, 2 oversized, 3 bad FCS", default=0, wireshark="erspan.bso")
    truncated: int = field(Bit, "The mirror cut the frame", default=0, wireshark="erspan.truncated")
    session: int = field(BitsInteger(10), "Mirror session", default=0, wireshark="erspan.spanid")
    timestamp: int = field(Int32ub, "The switch's clock", default=0, per_run=True, wireshark="erspan.timestamp")
    sgt: int = field(Int16ub, "Security group tag", default=0, wireshark="erspan.sgt")
    protocol_frame: int = field(Bit, "A control frame", default=0, wireshark="erspan.p")
    frame_type: int | None = field(
        BitsInteger(5), "0 Ethernet, 2 IP", default=None, role=NextHeader(otherwise=0), wireshark="erspan.ft"
    )
    hardware: int = field(BitsInteger(6), "Mirror engine", default=0, wireshark="erspan.hw")
    egress: int = field(Bit, "Mirrored on the way out", default=0, wireshark="erspan.direction")
    granularity: int = field(BitsInteger(2), "Unit of the timestamp", default=0, wireshark="erspan.gra")
    platform_present: int | None = field(Bit, "Has a platform subheader", default=None, wireshark="erspan.o")
    platform: bytes = field(Bytes(this.platform_present * 8), "Platform subheader", default=b"")

    _summary_tag = template("ERSPAN III session {session}")


@header("nvidia_mirror", "NVIDIA Spectrum mirror header", size=22, safe=True)
class NvidiaMirror(Header):
    """The header that NVIDIA Spectrum switches put on mirrored frames. Only its size is known, from SONiC's tests."""

    data: bytes = field(Bytes(22), "Not decoded", default=bytes(22))

    _summary_tag = template("NVIDIA mirror")


@header("vxlan", "Virtual Extensible LAN", size=8, safe=True)
class VXLAN(Header):
    flags: int = field(Int8ub, "0x08: the VNI is valid", default=0x08, hex=True)
    reserved: int = field(Int24ub, "Reserved", default=0)
    vni: int = field(Int24ub, "Virtual network", default=0, wireshark="vxlan.vni")
    reserved2: int = field(Int8ub, "Reserved", default=0, wireshark="vxlan.reserved8")

    _summary_tag = template("VXLAN {vni}")


@header("geneve", "Generic Network Virtualization Encapsulation", size=8, safe=True)
class Geneve(Header):
    version: int = field(BitsInteger(2), "Version", default=0, wireshark="geneve.version")
    options_length: int | None = field(BitsInteger(6), "Size of the options in 4-byte words", default=None)
    oam: int = field(Bit, "A control packet", default=0, wireshark="geneve.flags.oam")
    critical: int = field(Bit, "Has critical options", default=0, wireshark="geneve.flags.critical")
    reserved: int = field(BitsInteger(6), "Reserved", default=0)
    protocol: int | None = ethertype_field("geneve.proto_type")
    vni: int = field(Int24ub, "Virtual network", default=0, hex=True, wireshark="geneve.vni")
    reserved2: int = field(Int8ub, "Reserved", default=0)
    options: bytes = field(Bytes(this.options_length * 4), "Options", default=b"", wireshark="geneve.options")

    def summary(self) -> str:
        return format_ethertype(self.protocol)

    _summary_tag = template("Geneve {vni}")
