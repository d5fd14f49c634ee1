"""Conversion between ibwire's packets and scapy's. It goes through bytes, so a packet reads as a receiver sees it."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from scapy.layers.l2 import Dot3
from scapy.packet import Packet as ScapyPacket
from scapy.packet import Raw
from scapy.plist import PacketList
from scapy.utils import EDecimal

from ibwire.capture import erf
from ibwire.capture.frames import Frame
from ibwire.capture.links import UNKNOWN
from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.graph import find_protocol
from ibwire.codec.packet import Buffer, Header, Packet
from ibwire.errors import EncodeError
from ibwire.headers import BTH, UDP
from ibwire.scapy.builtin_layers import get_layer_spec
from ibwire.scapy.layers import ERF, build_layers, get_layer_link


def to_scapy(source: Packet | Header | Frame) -> ScapyPacket:
    """Convert a packet to scapy layers: scapy's own for Ethernet, IP, UDP and the like, and ibwire's for the rest."""
    if not isinstance(source, Packet | Header | Frame):
        raise EncodeError(f"to_scapy takes an ibwire packet or frame, not {type(source).__name__}")
    packet = source.packet if isinstance(source, Frame) else _encode_and_decode(source)
    layers = build_layers(packet)
    if packet.wire_length > packet.captured_length:
        layers.wirelen = packet.wire_length
    if isinstance(source, Frame):
        if source.time_ns is not None:
            layers.time = EDecimal(f"{source.time_ns}e-9")
        if source.comment is not None:
            layers.comment = source.comment.encode()
    return layers


def convert_packets(packets: Any) -> Any:
    """Return what was given to a scapy function, with layers in place of ibwire's packets and frames."""
    if isinstance(packets, Packet | Frame):
        return to_scapy(packets)
    if isinstance(packets, Iterator):
        return (convert_packets(each) for each in packets)
    if _contains_ibwire_packets(packets):
        # An item may itself hold several packets, as a crafted request does.
        items = map(convert_packets, packets)
        return [each for item in items for each in (item if isinstance(item, list) else [item])]
    return packets


def _contains_ibwire_packets(items: Any) -> bool:
    if not isinstance(items, Sequence | PacketList) or isinstance(items, str | Buffer):
        return False
    return any(isinstance(item, Packet | Frame) or _contains_ibwire_packets(item) for item in items)


def _encode_and_decode(source: Packet | Header) -> DecodedPacket:
    if isinstance(source, DecodedPacket):
        return source
    packet = source if isinstance(source, Packet) else Packet([source])
    pairs = pairwise(packet.headers)
    ports = [udp.dst_port for udp, after in pairs if isinstance(udp, UDP) and isinstance(after, BTH) and udp.dst_port]
    storage = find_protocol(header._spec for header in packet.headers)
    return decode(bytes(packet), packet.link, udp_ports=ports, storage=storage)


def from_scapy(layer: ScapyPacket) -> Packet:
    """Convert a scapy layer and its payload to an ibwire packet, by building and decoding them."""
    if not isinstance(layer, ScapyPacket):
        raise EncodeError(f"from_scapy takes a scapy packet, not {type(layer).__name__}")
    link = get_layer_link(layer) or {Dot3: "ethernet", Raw: UNKNOWN, ERF: UNKNOWN}.get(type(layer))
    if link is None:
        raise EncodeError(f"no header of ibwire stands for scapy's {type(layer).__name__}: start at a layer inside it")
    data, wire_length = bytes(layer), layer.wirelen or 0
    if isinstance(layer, ERF):
        _, data, wire_length, link, *_ = erf.unwrap(data, 0, len(data))
    storage = find_protocol(filter(None, map(get_layer_spec, layer.iterpayloads())))
    return decode(data, link, wire_length=wire_length, udp_ports=_find_roce_ports(layer), storage=storage)


def _find_roce_ports(first: ScapyPacket) -> list[int]:
    """Return the UDP destination ports that have a BTH stacked on them, so that RoCE on any port stays RoCE."""
    ports = []
    for udp, after in pairwise(first.iterpayloads()):
        if (get_layer_spec(udp), get_layer_spec(after)) == (UDP._spec, BTH._spec):
            port = udp.getfieldval(udp.fields_desc[UDP._spec.fields["dst_port"].index].name)
            ports += [port] if isinstance(port, int) else []
    return ports
