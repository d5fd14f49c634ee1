"""Taking out the datagram, which is what crosses a gateway: an IP or ARP packet, decoded from its own first byte."""

from ibwire.capture.frames import Frame
from ibwire.codec.compiler import unpacker
from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.packet import Header, Packet
from ibwire.codec.patcher import resealed
from ibwire.craft import Message
from ibwire.craft.gateway.dropped import DroppedError
from ibwire.headers import ARP, VLAN, Ethernet, IPoIB, IPoIBCapture, IPv4, IPv6, LinuxSLL, LinuxSLL2, Service
from ibwire.headers.ipoib import CARRIED
from ibwire.transport.reassembly import received
from ibwire.transport.segments import PARTS

_LINK_HEADERS = (Ethernet, VLAN, LinuxSLL, LinuxSLL2, IPoIBCapture, IPoIB)
ETHERTYPES = {cls: ethertype for ethertype, cls in CARRIED.items()}


def link_headers(packet: DecodedPacket) -> tuple[Header, ...]:
    """The outermost ones: a tunnel crosses as the IP that it is."""
    headers = packet.headers
    return headers[: next((at for at, each in enumerate(headers) if not isinstance(each, _LINK_HEADERS)), None)]


def is_connected_send(packet: DecodedPacket) -> bool:
    part = PARTS.get(packet.bth.opcode) if packet.lrh and packet.bth else None
    return part is not None and part.operation == "SEND" and part.service in (Service.RC, Service.UC)


def require_intact(packet: DecodedPacket) -> None:
    """The other link has no place for these verdicts, so forwarding would pass damage off as good."""
    if any(verdict and verdict.status == "bad" for verdict in (packet.icrc, packet.vcrc)):
        raise DroppedError("bad-crc")
    # Nor is a packet that is shorter than it says to pass for one that the capture cut.
    if packet._measured().payload_end > packet.wire_length:
        raise DroppedError("malformed")


def datagram_of(item: Packet | Frame | Message) -> DecodedPacket:
    if isinstance(item, Message):
        if item.data is None:
            raise DroppedError("incomplete")
        return datagram_in(item)
    packet = received(item)
    if packet.link == "infiniband":
        return _of_native(packet)
    links = link_headers(packet)
    ethertype = getattr(links[-1], "ethertype", None) if links else None
    if packet.link == "ip" and packet.headers:
        ethertype = ETHERTYPES[type(packet.headers[0])]
    start = packet._stack.placed[len(links) - 1].stop if links else 0
    return _parsed(ethertype, bytes(packet)[start:], packet.wire_length - start)


def _of_native(packet: DecodedPacket) -> DecodedPacket:
    require_intact(packet)
    if not packet.ipoib:
        raise DroppedError("not-ip")
    if not PARTS[packet.bth.opcode].ends:
        raise DroppedError("incomplete")
    return _of_ipoib(packet._cargo(), packet._cargo_length() or 0)


def datagram_in(message: Message) -> DecodedPacket:
    """If the capture cut the message's packets, it is cut where the first of them is."""
    if message.operation != "SEND":
        raise DroppedError("not-ip")
    if message.length is None:
        raise DroppedError("cut")
    return _of_ipoib(dict(message.pieces).get(0, b""), message.length)


def _of_ipoib(data: bytes, length: int) -> DecodedPacket:
    size = IPoIB._spec.size
    if len(data) < size or (header := unpacker(IPoIB._spec)(data, 0)).reserved:
        raise DroppedError("not-ip")
    datagram = _parsed(header.ethertype, data[size:], length - size)
    # IPoIB has no padding, so this is some other SEND.
    if size + datagram.wire_length != length:
        raise DroppedError("not-ip")
    return datagram


def _parsed(ethertype: int | None, data: bytes, room: int) -> DecodedPacket:
    """`room` is what the link carried, of which `data` was captured. Its own length leaves padding and FCS behind."""
    if not (cls := CARRIED.get(ethertype or 0)):
        raise DroppedError("not-ip")
    loose = decode(data, cls._spec.name, wire_length=room)
    if not loose.headers:
        raise DroppedError("cut" if loose.stop and loose.stop.limit == "snaplen" else "malformed")
    first = loose._stack.placed[0]
    length = first.bound.end(data) if first.bound else first.stop
    if not first.stop <= length <= room or not _is_sound(loose.headers[0]):
        raise DroppedError("malformed")
    return loose if length == room else decode(data[:length], cls._spec.name, wire_length=length)


def _is_sound(header: Header) -> bool:
    if isinstance(header, IPv4):
        return header.version == 4 and header.header_length >= IPv4._spec.size
    return not isinstance(header, IPv6) or header.version == 6


def ends_of(datagram: DecodedPacket) -> tuple[str, str]:
    """The IP addresses of its sender and of whom it is for."""
    first = datagram.headers[0]
    if isinstance(first, ARP):
        return first.sender_ip, first.target_ip
    assert isinstance(first, IPv4 | IPv6)
    return first.src, first.dst


def one_hop_on(datagram: DecodedPacket) -> DecodedPacket:
    """An IP packet as a router passes it on. Its checksum stays as right or as wrong as it was."""
    first, data = datagram._stack.placed[0], bytearray(bytes(datagram))
    hops = first.bits(first.spec.fields["ttl" if first.spec.cls is IPv4 else "hop_limit"])
    if (left := hops.read(data) - 1) < 1:
        raise DroppedError("expired")
    hops.write(data, left)
    return datagram._with_bytes(resealed(datagram, data))
