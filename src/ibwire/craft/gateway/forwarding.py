"""Forwarding of one packet between IPoIB and Ethernet, with addresses that the caller gives."""

from ipaddress import ip_address

from ibwire.capture.frames import Frame
from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.packet import Header, Packet, encode_headers
from ibwire.craft.conversion import map_multicast_mac, pack_mac
from ibwire.craft.gateway.datagrams import (
    ETHERTYPE_BY_HEADER,
    MAC_SIZE,
    AddressMapper,
    DroppedError,
    decrement_hop_limit,
    extract_datagram,
    get_ip_addresses,
    is_address_resolution,
    replace_link_addresses,
)
from ibwire.errors import EncodeError
from ibwire.headers import ARP, BTH, DETH, GRH, LRH, VLAN, Ethernet, IPoIB, Opcode
from ibwire.headers.flow_control import SHORTEST_FRAME
from ibwire.headers.host import LINK_ADDRESS_SIZE
from ibwire.headers.operations import MTUS
from ibwire.headers.transport import MULTICAST_QP
from ibwire.transport.message import Message
from ibwire.values import GID, LID, LinkAddress

DEFAULT_P_KEY = 0xFFFF
BROADCAST_MAC = "ff:ff:ff:ff:ff:ff"
IPOIB_MTU, _MAX_IPOIB_MTU = 2048 - IPoIB._spec.size, max(MTUS) - IPoIB._spec.size
_IPOIB_Q_KEY = 0xB1B


def to_ethernet(
    packet: Packet | Frame | Message,
    *,
    src: str,
    dst: str | None,
    vlan: int | None = None,
    mtu: int = 1500,
    decrement_ttl: bool = False,
) -> DecodedPacket:
    """Return an Ethernet frame from `src` to `dst` that carries the IP or ARP of a packet or reassembled message.

    `dst=None` sends it to the multicast MAC of its IP destination, or else broadcasts it. In ARP and neighbour
    discovery, the sender becomes `src` and the target `dst`. Raises `DroppedError` if a gateway would not forward it.
    """
    datagram = extract_datagram(packet)
    ethernet = Ethernet(src=src, dst=dst or choose_ethernet_group(datagram))
    sender, target = (pack_mac(mac) for mac in (ethernet.src, ethernet.dst))
    map_address = _make_mapper(sender, None if is_group_mac(target) else target)
    return wrap_in_ethernet(adapt_datagram(datagram, map_address, MAC_SIZE, mtu, decrement_ttl), ethernet, vlan)


def to_ipoib(
    packet: Packet | Frame | Message,
    *,
    src: LinkAddress,
    dst: LinkAddress | None,
    slid: int,
    dlid: int,
    p_key: int = DEFAULT_P_KEY,
    q_key: int = _IPOIB_Q_KEY,
    sl: int = 0,
    psn: int = 0,
    mtu: int = IPOIB_MTU,
    decrement_ttl: bool = False,
) -> DecodedPacket:
    """Return a native UD SEND between two IPoIB interfaces that carries the IP or ARP of a packet or message.

    `dst=None` sends it to the multicast group of its IP destination, or else to the partition's broadcast group;
    `dlid` is then that group's LID. ARP, neighbour discovery and errors are handled as in `to_ethernet`.
    """
    datagram = extract_datagram(packet)
    dst = dst or choose_ipoib_group(datagram, p_key)
    if dst.gid.is_multicast != (LID(dlid).kind == "multicast"):
        raise EncodeError(f"LID {LID(dlid)} cannot lead to {dst.gid}: either both are multicast, or neither is")
    map_address = _make_mapper(src.packed, None if dst.gid.is_multicast else dst.packed)
    datagram = adapt_datagram(datagram, map_address, LINK_ADDRESS_SIZE, check_ipoib_mtu(mtu), decrement_ttl)
    return wrap_in_ud_send(datagram, LRH(slid=slid, dlid=dlid, sl=sl), src, dst, p_key=p_key, q_key=q_key, psn=psn)


def check_ipoib_mtu(mtu: int) -> int:
    if mtu > _MAX_IPOIB_MTU:
        raise EncodeError(f"IPoIB's MTU in datagram mode is at most {_MAX_IPOIB_MTU}, not {mtu}")
    return mtu


def _make_mapper(sender: bytes, target: bytes | None) -> AddressMapper:
    return lambda embedded: {"sender": sender, "target": target}.get(embedded.role)


def is_group_mac(mac: bytes) -> bool:
    return bool(mac[0] & 1)


def _get_multicast_ip(datagram: DecodedPacket) -> str | None:
    _, destination = get_ip_addresses(datagram)
    is_ip = not isinstance(datagram.headers[0], ARP)
    return destination if is_ip and ip_address(destination).is_multicast else None


def choose_ethernet_group(datagram: DecodedPacket) -> str:
    """Return the multicast MAC for the datagram's IP destination, or else the broadcast MAC."""
    group = _get_multicast_ip(datagram)
    return (group and map_multicast_mac(group)) or BROADCAST_MAC


def choose_ipoib_group(datagram: DecodedPacket, p_key: int) -> LinkAddress:
    """Return the IPoIB multicast address for the datagram's IP destination, or else the broadcast group's."""
    group = _get_multicast_ip(datagram)
    return LinkAddress(qpn=MULTICAST_QP, gid=GID.ipoib_group(group, p_key) if group else GID.ipoib_broadcast(p_key))


def adapt_datagram(
    datagram: DecodedPacket, map_address: AddressMapper, size: int, mtu: int | None, decrement_ttl: bool
) -> DecodedPacket:
    """Prepare a datagram for the other link: map addresses to `size` bytes, lower the TTL and check the MTU."""
    # Neighbour discovery is valid only with its hop limit untouched.
    if is_address_resolution(datagram):
        datagram = replace_link_addresses(datagram, map_address, size)
    elif decrement_ttl:
        datagram = decrement_hop_limit(datagram)
    if mtu is not None and datagram.wire_length > mtu:
        raise DroppedError("too-big")
    return datagram


def wrap_in_ethernet(datagram: DecodedPacket, ethernet: Ethernet, vlan: int | None) -> DecodedPacket:
    ethertype = ETHERTYPE_BY_HEADER[type(datagram.headers[0])]
    headers: list[Header] = [ethernet.replace(ethertype=ethertype)]
    if vlan is not None:
        headers = [ethernet, VLAN(id=vlan, ethertype=ethertype)]
    return _encapsulate(headers, datagram, "ethernet", SHORTEST_FRAME)


def wrap_in_ud_send(
    datagram: DecodedPacket,
    lrh: LRH,
    src: LinkAddress,
    dst: LinkAddress,
    *,
    p_key: int,
    psn: int,
    q_key: int = _IPOIB_Q_KEY,
) -> DecodedPacket:
    headers: list[Header] = [
        lrh,
        *([GRH(sgid=str(src.gid), dgid=str(dst.gid), hop_limit=0)] if dst.gid.is_multicast else []),
        BTH(opcode=Opcode.UD_SEND_ONLY, p_key=p_key, dest_qp=dst.qpn, psn=psn),
        DETH(q_key=q_key, src_qp=src.qpn),
        IPoIB(ethertype=ETHERTYPE_BY_HEADER[type(datagram.headers[0])]),
    ]
    return _encapsulate(headers, datagram, "infiniband")


def _encapsulate(headers: list[Header], datagram: DecodedPacket, link: str, min_size: int = 0) -> DecodedPacket:
    """Return the datagram behind these headers. A truncated datagram gives a packet truncated at the same byte."""
    kept = bytes(datagram)
    whole = encode_headers(headers, kept.ljust(datagram.wire_length, b"\0"), {}).ljust(min_size, b"\0")
    size = len(whole) if len(kept) == datagram.wire_length else sum(each._spec.size for each in headers) + len(kept)
    return decode(whole[:size], link, wire_length=len(whole))
