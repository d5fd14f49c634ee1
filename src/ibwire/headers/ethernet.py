"""Ethernet, VLAN tags, and the Linux cooked headers that replace Ethernet in a capture on `any`."""

from enum import IntEnum
from typing import Any

from construct import Bit, BitsInteger, Bytes, Int8ub, Int16ub, Int32ub

from ibwire.codec.templates import template
from ibwire.declare import MAC, Header, NextHeader, field, header


class EtherType(IntEnum):
    IPV4 = 0x0800
    ARP = 0x0806
    ERSPAN_III = 0x22EB
    BRIDGED_ETHERNET = 0x6558
    VLAN = 0x8100
    IPV6 = 0x86DD
    MAC_CONTROL = 0x8808
    SLOW_PROTOCOLS = 0x8809
    MPLS = 0x8847
    QINQ = 0x88A8
    EXPERIMENTAL = 0x88B5
    ERSPAN = 0x88BE
    LLDP = 0x88CC
    MACSEC = 0x88E5
    PTP = 0x88F7
    ROCE_V1 = 0x8915
    NVIDIA_MIRROR = 0x8949
    OLD_QINQ = 0x9100


LONGEST_802_3_FRAME = 1500


def ethertype_field(wireshark: str) -> Any:
    role = NextHeader(otherwise=EtherType.EXPERIMENTAL)
    return field(Int16ub, "What follows", default=None, role=role, hex=True, enum=EtherType, wireshark=wireshark)


def format_ethertype(ethertype: int | None) -> str:
    """Return an EtherType in words, for the summary of a header whose payload is not decoded."""
    if isinstance(ethertype, EtherType):
        return f"{ethertype.name} (EtherType {ethertype:#06x})"
    return f"EtherType {ethertype or 0:#06x}"


def _format_ethertype_or_length(ethertype: int | None) -> str:
    if ethertype is not None and ethertype <= LONGEST_802_3_FRAME:
        return f"IEEE 802.3 length={ethertype}"
    return format_ethertype(ethertype)


@header("ethernet", "Ethernet", size=14, safe=True, ends=("src", "dst"), _has_fcs=True, wireshark="eth")
class Ethernet(Header):
    dst: str = field(MAC, "Destination", default="02:00:00:00:00:02", wireshark="eth.dst eth.addr")
    src: str = field(MAC, "Source", default="02:00:00:00:00:01", wireshark="eth.src eth.addr")
    ethertype: int | None = ethertype_field("eth.type")

    def summary(self) -> str:
        return _format_ethertype_or_length(self.ethertype)


@header("vlan", "VLAN tag", size=4, safe=True)
class VLAN(Header):
    """An 802.1Q or 802.1ad tag; the EtherType before it says which."""

    pcp: int = field(BitsInteger(3), "Priority", default=0, wireshark="vlan.priority")
    dei: int = field(Bit, "Drop eligible", default=0, wireshark="vlan.dei")
    id: int = field(BitsInteger(12), "VLAN identifier", default=1, wireshark="vlan.id")
    ethertype: int | None = ethertype_field("vlan.etype")

    def summary(self) -> str:
        return f"vlan={self.id} {_format_ethertype_or_length(self.ethertype)}"

    _summary_tag = template("vlan {id}{pcp}", pcp=lambda pcp: f" pcp {pcp}" if pcp else "")


class PacketType(IntEnum):
    TO_US = 0
    BROADCAST = 1
    MULTICAST = 2
    TO_ANOTHER_HOST = 3
    SENT_BY_US = 4


@header("sll", "Linux cooked capture v1", size=16, safe=True)
class LinuxSLL(Header):
    packet_type: int = field(Int16ub, "Direction", default=0, enum=PacketType, wireshark="sll.pkttype")
    device_type: int = field(Int16ub, "ARPHRD type: 1 Ethernet, 32 IPoIB", default=1, wireshark="sll.hatype")
    address_length: int = field(Int16ub, "Size of the sender's address", default=6, wireshark="sll.halen")
    address: bytes = field(Bytes(8), "The sender's address, cut or padded", default=bytes(8), per_run=True)
    ethertype: int | None = ethertype_field("sll.etype")

    def summary(self) -> str:
        return format_ethertype(self.ethertype)


@header("sll2", "Linux cooked capture v2", size=20, safe=True, wireshark="sll")
class LinuxSLL2(Header):
    ethertype: int | None = ethertype_field("sll.etype")
    reserved: int = field(Int16ub, "Reserved", default=0)
    interface: int = field(Int32ub, "Interface index", default=1, per_run=True, wireshark="sll.ifindex")
    device_type: int = field(Int16ub, "ARPHRD type: 1 Ethernet, 32 IPoIB", default=1, wireshark="sll.hatype")
    packet_type: int = field(Int8ub, "Direction", default=0, enum=PacketType, wireshark="sll.pkttype")
    address_length: int = field(Int8ub, "Size of the sender's address", default=6, wireshark="sll.halen")
    address: bytes = field(Bytes(8), "The sender's address, cut or padded", default=bytes(8), per_run=True)

    def summary(self) -> str:
        return format_ethertype(self.ethertype)
