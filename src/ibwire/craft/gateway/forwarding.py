"""One packet across the gateway, between addresses that the caller gives."""

from ipaddress import ip_address

from ibwire.capture.frames import Frame
from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.encoder import assemble
from ibwire.codec.packet import Header, Packet
from ibwire.craft import Message
from ibwire.craft.conversion import group_mac
from ibwire.craft.gateway.datagrams import ETHERTYPES, datagram_of, ends_of, one_hop_on
from ibwire.craft.gateway.dropped import DroppedError
from ibwire.craft.gateway.neighbours import MAC_SIZE, Rename, is_discovery, readdressed
from ibwire.errors import EncodeError
from ibwire.headers import ARP, BTH, DETH, GRH, LRH, VLAN, Ethernet, IPoIB, Opcode
from ibwire.headers.flow_control import SHORTEST_FRAME
from ibwire.headers.host import LINK_ADDRESS_SIZE
from ibwire.headers.operations import MTUS
from ibwire.headers.transport import MULTICAST_QP
from ibwire.values import GID, LID, LinkAddress

DEFAULT_P_KEY = 0xFFFF
BROADCAST_MAC = "ff:ff:ff:ff:ff:ff"
IPOIB_MTU, LARGEST_IPOIB_MTU = 2048 - IPoIB._spec.size, max(MTUS) - IPoIB._spec.size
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
    """The IP or ARP of a packet, or of a reassembled message, in an Ethernet frame between two MACs.

    `dst=None` sends it to the group of its IP destination, or else to everyone. In ARP and neighbour discovery,
    the sender becomes `src` and the target `dst`. Raises `DroppedError` for what a gateway would not forward.
    """
    datagram = datagram_of(packet)
    ethernet = Ethernet(src=src, dst=dst or ethernet_group(datagram))
    sender, target = (mac_bytes(mac) for mac in (ethernet.src, ethernet.dst))
    rename = _between(sender, None if is_group(target) else target)
    return framed(crossed(datagram, rename, MAC_SIZE, mtu, decrement_ttl), ethernet, vlan)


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
    """The IP or ARP of a packet in a native UD SEND between two IPoIB interfaces.

    `dst=None` sends it to the group of its IP destination, or else to the partition's broadcast group; `dlid` is
    then that group's. The rest is as in `to_ethernet`.
    """
    datagram = datagram_of(packet)
    dst = dst or ipoib_group(datagram, p_key)
    if dst.gid.is_multicast != (LID(dlid).kind == "multicast"):
        raise EncodeError(f"LID {LID(dlid)} cannot lead to {dst.gid}: either both are multicast, or neither is")
    rename = _between(src.packed, None if dst.gid.is_multicast else dst.packed)
    datagram = crossed(datagram, rename, LINK_ADDRESS_SIZE, checked_ipoib_mtu(mtu), decrement_ttl)
    return sent(datagram, LRH(slid=slid, dlid=dlid, sl=sl), src, dst, p_key=p_key, q_key=q_key, psn=psn)


def checked_ipoib_mtu(mtu: int) -> int:
    if mtu > LARGEST_IPOIB_MTU:
        raise EncodeError(f"IPoIB's MTU in datagram mode is at most {LARGEST_IPOIB_MTU}, not {mtu}")
    return mtu


def _between(sender: bytes, target: bytes | None) -> Rename:
    return lambda mention: {"sender": sender, "target": target}.get(mention.whose)


def mac_bytes(mac: str) -> bytes:
    return bytes.fromhex(mac.replace(":", ""))


def is_group(mac: bytes) -> bool:
    return bool(mac[0] & 1)


def _ip_group(datagram: DecodedPacket) -> str | None:
    _, destination = ends_of(datagram)
    is_ip = not isinstance(datagram.headers[0], ARP)
    return destination if is_ip and ip_address(destination).is_multicast else None


def ethernet_group(datagram: DecodedPacket) -> str:
    group = _ip_group(datagram)
    return (group and group_mac(group)) or BROADCAST_MAC


def ipoib_group(datagram: DecodedPacket, p_key: int) -> LinkAddress:
    group = _ip_group(datagram)
    return LinkAddress(qpn=MULTICAST_QP, gid=GID.ipoib_group(group, p_key) if group else GID.ipoib_broadcast(p_key))


def crossed(datagram: DecodedPacket, rename: Rename, size: int, mtu: int | None, decrement_ttl: bool) -> DecodedPacket:
    """The datagram as it is to be on a link whose addresses have this size."""
    # Neighbour discovery is valid only with its hop limit untouched.
    if is_discovery(datagram):
        datagram = readdressed(datagram, rename, size)
    elif decrement_ttl:
        datagram = one_hop_on(datagram)
    if mtu is not None and datagram.wire_length > mtu:
        raise DroppedError("too-big")
    return datagram


def framed(datagram: DecodedPacket, ethernet: Ethernet, vlan: int | None) -> DecodedPacket:
    ethertype = ETHERTYPES[type(datagram.headers[0])]
    headers: list[Header] = [ethernet.replace(ethertype=ethertype)]
    if vlan is not None:
        headers = [ethernet, VLAN(id=vlan, ethertype=ethertype)]
    return _carrying(headers, datagram, "ethernet", SHORTEST_FRAME)


def sent(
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
        IPoIB(ethertype=ETHERTYPES[type(datagram.headers[0])]),
    ]
    return _carrying(headers, datagram, "infiniband")


def _carrying(headers: list[Header], datagram: DecodedPacket, link: str, shortest: int = 0) -> DecodedPacket:
    """A datagram that was cut gives a packet that is cut at the same byte of it."""
    kept = bytes(datagram)
    whole = assemble(headers, kept.ljust(datagram.wire_length, b"\0"), {}).ljust(shortest, b"\0")
    size = len(whole) if len(kept) == datagram.wire_length else sum(each._spec.size for each in headers) + len(kept)
    return decode(whole[:size], link, wire_length=len(whole))
