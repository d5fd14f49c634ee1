"""ARP, TCP, ICMP and neighbour discovery: enough of the host's own traffic for a correct summary line."""

from collections.abc import Sequence
from typing import Any

from construct import BitsInteger, Bytes, Int8ub, Int16ub, Int32ub, Nibble, this

from ibwire.codec.fields import HardwareAddress
from ibwire.codec.templates import template
from ibwire.declare import IPV4, IPV6, Checksum, Header, field, header
from ibwire.headers.ethernet import EtherType
from ibwire.headers.ip import IPProtocol
from ibwire.values import LinkAddress

ETHERNET_HARDWARE, INFINIBAND_HARDWARE = 1, 32
LINK_ADDRESS_SIZE = 20


def _checksum_field(protocol: IPProtocol | None, wireshark: str) -> Any:
    role = Checksum(covers_payload=True, protocol=protocol)
    return field(Int16ub, "Checksum", default=None, role=role, hex=True, wireshark=wireshark)


def _format_link_address(address: bytes) -> str:
    if len(address) != LINK_ADDRESS_SIZE:
        return address.hex(":")
    parsed = LinkAddress.parse(address)
    return f"QP {parsed.qpn:#x} of {parsed.gid}"


def _hardware_field(doc: str) -> Any:
    return field(
        Bytes(this.hardware_size), doc, default=bytes(6), identifies=HardwareAddress(), meaning=_format_link_address
    )


@header("arp", "Address Resolution Protocol", size=8, safe=True, closed=True)
class ARP(Header):
    """ARP for IPv4, over link addresses of any size."""

    hardware_type: int = field(Int16ub, "1 Ethernet, 32 InfiniBand", default=ETHERNET_HARDWARE, wireshark="arp.hw.type")
    protocol_type: int = field(
        Int16ub, "EtherType", default=EtherType.IPV4, hex=True, enum=EtherType, wireshark="arp.proto.type"
    )
    hardware_size: int | None = field(Int8ub, "Size of a link address", default=None, wireshark="arp.hw.size")
    protocol_size: int = field(Int8ub, "Size of an IP address", default=4, wireshark="arp.proto.size")
    operation: int = field(Int16ub, "1 request, 2 reply", default=1, wireshark="arp.opcode")
    sender_hardware: bytes = _hardware_field("The sender's link address")
    sender_ip: str = field(IPV4, "The sender's IP address", default="192.0.2.1", wireshark="arp.src.proto_ipv4")
    target_hardware: bytes = _hardware_field("The target's link address")
    target_ip: str = field(IPV4, "The target's IP address", default="192.0.2.2", wireshark="arp.dst.proto_ipv4")

    def summary(self) -> str:
        if self.operation == 1:
            return f"{self.sender_ip} asks for {self.target_ip}"
        if self.operation == 2:
            return f"{self.sender_ip} is at {_format_link_address(self.sender_hardware)}"
        return f"operation={self.operation}"


def _format_tcp_flags(flags: int) -> str:
    names = ("FIN", "SYN", "RST", "PSH", "ACK", "URG", "ECE", "CWR")
    return ",".join(name for bit, name in enumerate(names) if flags >> bit & 1)


@header("tcp", "Transmission Control Protocol", size=20, safe=True)
class TCP(Header):
    src_port: int = field(Int16ub, "Source port", default=0xC000, per_run=True, wireshark="tcp.srcport tcp.port")
    dst_port: int = field(Int16ub, "Destination port", default=0, per_run=True, wireshark="tcp.dstport tcp.port")
    sequence: int = field(Int32ub, "Sequence number", default=0, per_run=True, wireshark="tcp.seq_raw")
    acknowledgement: int = field(Int32ub, "Acknowledgement number", default=0, per_run=True, wireshark="tcp.ack_raw")
    data_offset: int | None = field(Nibble, "Header length in 4-byte words", default=None)
    flags: int = field(
        BitsInteger(12), "Flags", default=0, hex=True, meaning=_format_tcp_flags, wireshark="tcp.flags:#06x"
    )
    window: int = field(Int16ub, "Window, unscaled", default=0xFFFF, wireshark="tcp.window_size_value")
    checksum: int | None = _checksum_field(IPProtocol.TCP, "tcp.checksum")
    urgent_pointer: int = field(Int16ub, "Urgent pointer", default=0, wireshark="tcp.urgent_pointer")
    options: bytes = field(
        Bytes(this.data_offset * 4 - 20), "Options", default=b"", per_run=True, wireshark="tcp.options"
    )

    summary = template("{src_port} → {dst_port}{flags}", flags=lambda flags: f" {_format_tcp_flags(flags)}".rstrip())


_ICMP_TYPES = {0: "echo reply", 3: "destination unreachable", 5: "redirect", 8: "echo request", 11: "time exceeded"}
_ICMPV6_TYPES = {
    1: "destination unreachable",
    2: "packet too big",
    3: "time exceeded",
    128: "echo request",
    129: "echo reply",
    130: "multicast listener query",
    131: "multicast listener report",
    133: "router solicitation",
    134: "router advertisement",
    135: "neighbour solicitation",
    136: "neighbour advertisement",
    143: "multicast listener report v2",
}


@header("icmp", "Internet Control Message Protocol", size=4, safe=True)
class ICMP(Header):
    type: int = field(Int8ub, "Type", default=8, meaning=lambda code: _ICMP_TYPES.get(code, ""))
    code: int = field(Int8ub, "Code", default=0)
    checksum: int | None = _checksum_field(None, "icmp.checksum")

    def summary(self) -> str:
        return _ICMP_TYPES.get(self.type, f"type={self.type}") + (f" code={self.code}" if self.code else "")


@header("icmpv6", "Internet Control Message Protocol for IPv6", size=4, safe=True)
class ICMPv6(Header):
    type: int = field(Int8ub, "Type", default=128, meaning=lambda code: _ICMPV6_TYPES.get(code, ""))
    code: int = field(Int8ub, "Code", default=0)
    checksum: int | None = _checksum_field(IPProtocol.ICMPV6, "icmpv6.checksum")

    def summary(self) -> str:
        return _ICMPV6_TYPES.get(self.type, f"type={self.type}") + (f" code={self.code}" if self.code else "")

    def _summary_with(self, following: Sequence[Header]) -> str:
        # Overridden so that the line is about ICMPv6, not about the last header after it.
        return super()._summary_with(following)


ROUTER_SOLICITATION, NEIGHBOR_SOLICITATION, NEIGHBOR_ADVERTISEMENT = 133, 135, 136


@header("router_solicitation", "IPv6 router solicitation", size=4, safe=True)
class RouterSolicitation(Header):
    reserved: int = field(Int32ub, "Reserved", default=0)

    def summary(self) -> str:
        return ""


@header("neighbor", "IPv6 neighbour discovery", size=20, safe=True)
class NeighborDiscovery(Header):
    """The body of a solicitation or an advertisement; the ICMPv6 type says which."""

    flags: int = field(BitsInteger(3), "In an advertisement: 4 router, 2 solicited, 1 override", default=0)
    reserved: int = field(BitsInteger(29), "Reserved", default=0)
    target: str = field(IPV6, "The address in question", default="2001:db8::2")

    def summary(self) -> str:
        return f"for {self.target}"


@header("link_address_option", "Link address in neighbour discovery", size=2, safe=True)
class LinkAddressOption(Header):
    type: int = field(Int8ub, "1 the sender's, 2 the target's", default=1)
    length: int | None = field(Int8ub, "Size in 8-byte units: 1 on Ethernet, 3 on InfiniBand", default=None)
    address: bytes = field(
        Bytes(this.length * 8 - 2),
        "On InfiniBand, two zeros come first",
        default=bytes(6),
        identifies=HardwareAddress(),
    )

    def summary(self) -> str:
        return f"{'by' if self.type == 1 else 'at'} {_format_link_address(self.address[-LINK_ADDRESS_SIZE:])}"
