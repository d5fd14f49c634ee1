"""Whom a packet is from and for, as far as each kind of link tells."""

from ipaddress import IPv4Address, ip_address
from typing import NamedTuple

from ibwire.codec.decoder import DecodedPacket
from ibwire.craft.gateway.addresses import Addresses, mac_of
from ibwire.craft.gateway.datagrams import ends_of, link_headers
from ibwire.craft.gateway.forwarding import BROADCAST_MAC, ethernet_group, is_group, mac_bytes
from ibwire.craft.gateway.neighbours import MAC_SIZE, Mention, mentions
from ibwire.headers import ARP, VLAN, Ethernet, IPoIBCapture, IPv4, LinuxSLL, LinuxSLL2
from ibwire.headers.ethernet import PacketType
from ibwire.headers.host import ETHERNET_HARDWARE
from ibwire.values import GID, LID, LinkAddress

_EVERYONE = IPv4Address("255.255.255.255")
_ARP_REQUEST = 1


class Ends(NamedTuple):
    """In Ethernet's terms, whatever the link was."""

    src: bytes
    dst: bytes
    vlan: int | None


def ends_on_link(packet: DecodedPacket, datagram: DecodedPacket, known: Addresses) -> Ends:
    if packet.link == "infiniband":
        lrh = packet.lrh
        dst = _group(datagram) if LID(lrh.dlid).kind == "multicast" else mac_of(lrh.dlid)
        return Ends(mac_of(lrh.slid), dst, known.vlan(packet.bth.p_key))
    links = link_headers(packet)
    vlan = next((tag.id for tag in links if isinstance(tag, VLAN)), None) or None
    first = links[0] if links else None
    if isinstance(first, Ethernet):
        return Ends(mac_bytes(first.src), mac_bytes(first.dst), vlan)

    # Linux gives one end at most. The other is known by its IP address, and by what the datagram says of it.
    src_ip, dst_ip = ends_of(datagram)
    said = {mention.whose: mention.address for mention in mentions(datagram) if any(mention.address)}
    sender, target = said.get("sender"), said.get("target")
    is_to_group = _looks_like_to_group(datagram)
    if isinstance(first, IPoIBCapture) and first.dest_qp:
        # Only a frame that was sent has its destination there, so it counts where the datagram leaves that open.
        if first.destination.gid.is_multicast:
            is_to_group |= _may_be_to_subnet(datagram) and not known.has_host(dst_ip)
        elif isinstance(arp := datagram.headers[0], ARP) and arp.operation == _ARP_REQUEST:
            target, is_to_group = first.destination.packed, False
        else:
            target = target or first.destination.packed
    elif isinstance(first, LinuxSLL | LinuxSLL2):
        if (first.device_type, first.address_length) == (ETHERNET_HARDWARE, MAC_SIZE):
            sender = first.address[:MAC_SIZE]
        if first.packet_type != PacketType.SENT_BY_US:
            is_to_group = first.packet_type in (PacketType.BROADCAST, PacketType.MULTICAST)
    return Ends(_host(sender, src_ip, known), _group(datagram) if is_to_group else _host(target, dst_ip, known), vlan)


def mac_for(mention: Mention, ends: Ends, known: Addresses) -> bytes:
    """For a link address inside ARP or neighbour discovery, in agreement with the link's header."""
    if len(mention.address) == MAC_SIZE:
        return mention.address
    gid = LinkAddress.parse(mention.address).gid
    if gid.is_multicast:
        return mac_bytes(BROADCAST_MAC)
    if mention.whose == "sender":
        return known.learn(ends.src, gid)
    return ends.dst if mention.whose == "target" and not is_group(ends.dst) else known.mac(gid, None)


def _host(address: bytes | None, ip: str, known: Addresses) -> bytes:
    if address and len(address) == MAC_SIZE:
        return known.mac(None, ip) if is_group(address) else known.learn(address, ip=ip)
    gid: GID | None = LinkAddress.parse(address).gid if address else None
    return known.mac(None if gid and gid.is_multicast else gid, ip)


def _group(datagram: DecodedPacket) -> bytes:
    return mac_bytes(ethernet_group(datagram))


def _may_be_to_subnet(datagram: DecodedPacket) -> bool:
    """A subnet's broadcast address ends in at least two ones, and how many more is not known."""
    first = datagram.headers[0]
    return isinstance(first, IPv4) and int(IPv4Address(first.dst)) & 0b11 == 0b11


def _looks_like_to_group(datagram: DecodedPacket) -> bool:
    if isinstance(arp := datagram.headers[0], ARP):
        return arp.operation == _ARP_REQUEST
    destination = ip_address(ends_of(datagram)[1])
    return destination.is_multicast or destination == _EVERYONE
