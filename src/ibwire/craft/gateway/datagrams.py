"""The datagrams that a gateway forwards: IP and ARP packets without their link headers.

This module extracts them, says why one is dropped, and rewrites the link addresses inside ARP and neighbour discovery.
"""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from ibwire.capture.frames import Frame
from ibwire.codec.compiler import compile_unpacker
from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.packet import Header, Packet
from ibwire.codec.patcher import update_checksums
from ibwire.errors import Error
from ibwire.headers import (
    ARP,
    VLAN,
    Ethernet,
    EtherType,
    ICMPv6,
    IPoIB,
    IPoIBCapture,
    IPv4,
    IPv6,
    IPv6Extension,
    LinkAddressOption,
    LinuxSLL,
    LinuxSLL2,
    NeighborDiscovery,
    Service,
)
from ibwire.headers.host import (
    ETHERNET_HARDWARE,
    INFINIBAND_HARDWARE,
    LINK_ADDRESS_SIZE,
    NEIGHBOR_ADVERTISEMENT,
    NEIGHBOR_SOLICITATION,
)
from ibwire.headers.ipoib import HEADERS_BY_ETHERTYPE
from ibwire.transport.message import Message
from ibwire.transport.psn_and_opcodes import OPCODE_INFO
from ibwire.transport.reassembly import received

DropReason = Literal["not-ip", "bad-crc", "malformed", "cut", "incomplete", "resent", "too-big", "expired"]

# Each text follows "a packet" or "3 frames".
DROP_REASON_TEXT: dict[DropReason, str] = {
    "not-ip": "with no IP or ARP to forward",
    "bad-crc": "with a bad ICRC or VCRC",
    "malformed": "with a wrong length or version in a header",
    "cut": "cut inside the IP header, ARP or neighbour discovery",
    "incomplete": "of a message that lacks packets",
    "resent": "sent before",
    "too-big": "with more IP than the MTU allows",
    "expired": "whose TTL or hop limit ran out",
}

_LINK_HEADERS = (Ethernet, VLAN, LinuxSLL, LinuxSLL2, IPoIBCapture, IPoIB)
ETHERTYPE_BY_HEADER = {cls: ethertype for ethertype, cls in HEADERS_BY_ETHERTYPE.items()}
MAC_SIZE = 6
_ARP_HARDWARE_TYPES = {MAC_SIZE: ETHERNET_HARDWARE, LINK_ADDRESS_SIZE: INFINIBAND_HARDWARE}
# The padding before an address, which fills its option to a multiple of 8 bytes (RFC 4391, section 9.3).
_OPTION_PADDING = {MAC_SIZE: b"", LINK_ADDRESS_SIZE: bytes(2)}
_ADDRESS_SIZES = {len(padding) + size: size for size, padding in _OPTION_PADDING.items()}
_SENDER_OPTION, _TARGET_OPTION = 1, 2

_ROUTER_SOLICITATION, _ROUTER_ADVERTISEMENT, _REDIRECT = 133, 134, 137
# The bytes between the ICMPv6 header and the options (RFC 4861, section 4).
_DISCOVERY_BODY_SIZES = {
    _ROUTER_SOLICITATION: 4,
    _ROUTER_ADVERTISEMENT: 12,
    NEIGHBOR_SOLICITATION: NeighborDiscovery._spec.size,
    NEIGHBOR_ADVERTISEMENT: NeighborDiscovery._spec.size,
    _REDIRECT: 36,
}


class DroppedError(Error):
    """Raised for a packet that a gateway would not forward. `reason` is a keyword for programs to match."""

    def __init__(self, reason: DropReason) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"cannot forward a packet {DROP_REASON_TEXT[self.reason]}"


def get_link_headers(packet: DecodedPacket) -> tuple[Header, ...]:
    """Return the outermost link headers. Those inside a tunnel are forwarded as part of the outer IP packet."""
    headers = packet.headers
    return headers[: next((at for at, each in enumerate(headers) if not isinstance(each, _LINK_HEADERS)), None)]


def is_native_connected_send(packet: DecodedPacket) -> bool:
    """Return whether a packet is an RC or UC SEND on InfiniBand, as IPoIB's connected mode uses."""
    info = OPCODE_INFO.get(packet.bth.opcode) if packet.lrh and packet.bth else None
    return info is not None and info.operation == "SEND" and info.service in (Service.RC, Service.UC)


def require_intact(packet: DecodedPacket) -> None:
    """Raise DroppedError for a bad ICRC, VCRC or length, since the other link could not show the damage."""
    if any(verdict and verdict.status == "bad" for verdict in (packet.icrc, packet.vcrc)):
        raise DroppedError("bad-crc")
    # Once forwarded, a packet shorter than its length field would look merely truncated by the capture.
    if packet._measure_extents().payload_end > packet.wire_length:
        raise DroppedError("malformed")


def extract_datagram(item: Packet | Frame | Message) -> DecodedPacket:
    """Return the IP or ARP packet inside a packet, frame or message, or raise DroppedError."""
    if isinstance(item, Message):
        if item.data is None:
            raise DroppedError("incomplete")
        return extract_from_message(item)
    packet = received(item)
    if packet.link == "infiniband":
        return _extract_from_native(packet)
    links = get_link_headers(packet)
    ethertype = getattr(links[-1], "ethertype", None) if links else None
    if packet.link == "ip" and packet.headers:
        ethertype = ETHERTYPE_BY_HEADER[type(packet.headers[0])]
    start = packet._stack.placed[len(links) - 1].stop if links else 0
    return _decode_datagram(ethertype, bytes(packet)[start:], packet.wire_length - start)


def _extract_from_native(packet: DecodedPacket) -> DecodedPacket:
    require_intact(packet)
    if not packet.ipoib:
        raise DroppedError("not-ip")
    if not OPCODE_INFO[packet.bth.opcode].ends:
        raise DroppedError("incomplete")
    return _extract_from_ipoib(packet._transport_payload(), packet._transport_payload_length() or 0)


def extract_from_message(message: Message) -> DecodedPacket:
    """Return the datagram in an IPoIB message, up to the first byte that was not captured."""
    if message.operation != "SEND":
        raise DroppedError("not-ip")
    if message.length is None:
        raise DroppedError("cut")
    return _extract_from_ipoib(dict(message.pieces).get(0, b""), message.length)


def _extract_from_ipoib(data: bytes, length: int) -> DecodedPacket:
    size = IPoIB._spec.size
    if len(data) < size or (header := compile_unpacker(IPoIB._spec)(data, 0)).reserved:
        raise DroppedError("not-ip")
    datagram = _decode_datagram(header.ethertype, data[size:], length - size)
    # IPoIB has no padding, so this is some other SEND.
    if size + datagram.wire_length != length:
        raise DroppedError("not-ip")
    return datagram


def _decode_datagram(ethertype: int | None, data: bytes, link_length: int) -> DecodedPacket:
    """Decode IP or ARP without link padding or FCS. `data` is the captured start of `link_length` bytes."""
    if not (cls := HEADERS_BY_ETHERTYPE.get(ethertype or 0)):
        raise DroppedError("not-ip")
    decoded = decode(data, cls._spec.name, wire_length=link_length)
    if not decoded.headers:
        raise DroppedError("cut" if decoded.stop and decoded.stop.limit == "snaplen" else "malformed")
    first = decoded._stack.placed[0]
    length = first.length_field.end(data) if first.length_field else first.stop
    if not first.stop <= length <= link_length or not _is_valid_ip_header(decoded.headers[0]):
        raise DroppedError("malformed")
    return decoded if length == link_length else decode(data[:length], cls._spec.name, wire_length=length)


def _is_valid_ip_header(header: Header) -> bool:
    if isinstance(header, IPv4):
        return header.version == 4 and header.header_length >= IPv4._spec.size
    return not isinstance(header, IPv6) or header.version == 6


def get_ip_addresses(datagram: DecodedPacket) -> tuple[str, str]:
    """Return the source and destination IP addresses; for ARP, the sender's and the target's."""
    first = datagram.headers[0]
    if isinstance(first, ARP):
        return first.sender_ip, first.target_ip
    assert isinstance(first, IPv4 | IPv6)
    return first.src, first.dst


def decrement_hop_limit(datagram: DecodedPacket) -> DecodedPacket:
    """Return an IP packet with its TTL or hop limit one lower. A good checksum stays good, and a bad one bad."""
    first, data = datagram._stack.placed[0], bytearray(bytes(datagram))
    hops = first.bits(first.spec.fields["ttl" if first.spec.cls is IPv4 else "hop_limit"])
    if (left := hops.read(data) - 1) < 1:
        raise DroppedError("expired")
    hops.write(data, left)
    return datagram._with_bytes(update_checksums(datagram, data))


class EmbeddedAddress(NamedTuple):
    """A link address inside ARP or neighbour discovery. The role "other" is the next hop in a redirect."""

    role: Literal["sender", "target", "other"]
    address: bytes


# Returns the equivalent address on the other link, or None if there is none.
AddressMapper = Callable[[EmbeddedAddress], bytes | None]


def is_address_resolution(datagram: DecodedPacket) -> bool:
    """Return whether a datagram is ARP or IPv6 neighbour discovery."""
    return isinstance(datagram.headers[0], ARP) or _find_discovery_header(datagram) is not None


def find_embedded_addresses(datagram: DecodedPacket) -> list[EmbeddedAddress]:
    if isinstance(arp := datagram.headers[0], ARP):
        return _get_arp_addresses(arp)
    options = _parse_discovery_options(datagram) if _find_discovery_header(datagram) else ()
    return [embedded for _, embedded in options if embedded]


def replace_link_addresses(datagram: DecodedPacket, map_address: AddressMapper, size: int) -> DecodedPacket:
    """Return ARP or neighbour discovery with its link addresses mapped to ones of `size` bytes.

    An address with no equivalent becomes zeros in ARP, and is left out of neighbour discovery.
    """
    if isinstance(arp := datagram.headers[0], ARP):
        sender, target = _get_arp_addresses(arp)
        new_target = map_address(target) if any(target.address) else None
        new = arp.replace(
            hardware_type=_ARP_HARDWARE_TYPES[size],
            hardware_size=size,
            sender_hardware=map_address(sender) or bytes(size),
            target_hardware=new_target or bytes(size),
        )
        return decode(bytes(new), datagram.link)
    options = list(_parse_discovery_options(datagram))
    old = bytes(datagram)
    data = bytearray(old[: len(old) - sum(len(bytes(option)) for option, _ in options)])
    for option, embedded in options:
        if not embedded:
            data += bytes(option)
        elif address := map_address(embedded):
            data += bytes(LinkAddressOption(type=option.type, address=_OPTION_PADDING[size] + address))
    ip, checksum = datagram._stack.placed[0], datagram._stack.checksums[ICMPv6._spec.name]
    ip.bits(ip.spec.fields["payload_length"]).write(data, len(data) - ip.stop)
    checksum.write_with_residue(data, b"", checksum.residue(old))
    return decode(data, datagram.link)


def _get_arp_addresses(arp: ARP) -> list[EmbeddedAddress]:
    if (arp.protocol_type, arp.protocol_size) != (EtherType.IPV4, 4) or arp.hardware_size not in _ARP_HARDWARE_TYPES:
        raise DroppedError("malformed")
    is_announcement = arp.target_hardware == arp.sender_hardware
    return [
        EmbeddedAddress("sender", arp.sender_hardware),
        EmbeddedAddress("sender" if is_announcement else "target", arp.target_hardware),
    ]


def _find_discovery_header(datagram: DecodedPacket) -> ICMPv6 | None:
    """Return the ICMPv6 header if the datagram is neighbour discovery, and not inside a tunnel."""
    if not isinstance(datagram.headers[0], IPv6):
        return None
    carried = next((each for each in datagram.headers[1:] if not isinstance(each, IPv6Extension)), None)
    return carried if isinstance(carried, ICMPv6) and carried.type in _DISCOVERY_BODY_SIZES else None


def _parse_discovery_options(datagram: DecodedPacket) -> Iterator[tuple[LinkAddressOption, EmbeddedAddress | None]]:
    """Yield each option, with the link address in it if any. All types share the layout of `LinkAddressOption`."""
    data, icmp = bytes(datagram), _find_discovery_header(datagram)
    assert icmp
    if len(data) < datagram.wire_length:
        raise DroppedError("cut")
    at = datagram._stack.placed[datagram.headers.index(icmp)].stop + _DISCOVERY_BODY_SIZES[icmp.type]
    while at != len(data):
        option = decode(data[at:], LinkAddressOption._spec.name).link_address_option
        if not option or not option.length:
            raise DroppedError("malformed")
        size = _ADDRESS_SIZES.get(len(option.address))
        if size and option.type in (_SENDER_OPTION, _TARGET_OPTION):
            # The target of an advertisement is whoever sends it.
            is_other = icmp.type == _REDIRECT and option.type == _TARGET_OPTION
            yield option, EmbeddedAddress("other" if is_other else "sender", option.address[-size:])
        else:
            yield option, None
        at += len(bytes(option))
