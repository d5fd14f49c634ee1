"""Between ibwire's packets and scapy's. Each goes by its bytes, so it is read as a receiver would read it."""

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
from ibwire.codec.packet import Buffer, Header, Packet
from ibwire.errors import EncodeError
from ibwire.headers import BTH, UDP
from ibwire.scapy.carriers import spec_of
from ibwire.scapy.erf import ERF, link_of_layer
from ibwire.scapy.layer import layer_for
from ibwire.scapy.reading import layers_of


def to_scapy(source: Packet | Header | Frame) -> ScapyPacket:
    """The same bytes as layers: scapy's own for Ethernet, IP, UDP and the like, and ibwire's for the rest."""
    if not isinstance(source, Packet | Header | Frame):
        raise EncodeError(f"to_scapy takes an ibwire packet or frame, not {type(source).__name__}")
    packet = source.packet if isinstance(source, Frame) else _decoded(source)
    layers = layers_of(packet, layer_for)
    if packet.wire_length > packet.captured_length:
        layers.wirelen = packet.wire_length
    if isinstance(source, Frame):
        if source.time_ns is not None:
            layers.time = EDecimal(f"{source.time_ns}e-9")
        if source.comment is not None:
            layers.comment = source.comment.encode()
    return layers


def converted(packets: Any) -> Any:
    """Return what was given to a scapy function, with layers in place of ibwire's packets and frames."""
    if isinstance(packets, Packet | Frame):
        return to_scapy(packets)
    if isinstance(packets, Iterator):
        return (converted(each) for each in packets)
    if _holds_ours(packets):
        # An item may itself hold several packets, as a crafted request does.
        items = map(converted, packets)
        return [each for item in items for each in (item if isinstance(item, list) else [item])]
    return packets


def _holds_ours(items: Any) -> bool:
    if not isinstance(items, Sequence | PacketList) or isinstance(items, str | Buffer):
        return False
    return any(isinstance(item, Packet | Frame) or _holds_ours(item) for item in items)


def _decoded(source: Packet | Header) -> DecodedPacket:
    if isinstance(source, DecodedPacket):
        return source
    packet = source if isinstance(source, Packet) else Packet([source])
    pairs = pairwise(packet.headers)
    ports = [udp.dst_port for udp, after in pairs if isinstance(udp, UDP) and isinstance(after, BTH) and udp.dst_port]
    return decode(bytes(packet), packet.link, udp_ports=ports)


def from_scapy(layer: ScapyPacket) -> Packet:
    """The packet that a layer and all that it carries build."""
    if not isinstance(layer, ScapyPacket):
        raise EncodeError(f"from_scapy takes a scapy packet, not {type(layer).__name__}")
    link = link_of_layer(layer) or {Dot3: "ethernet", Raw: UNKNOWN, ERF: UNKNOWN}.get(type(layer))
    if link is None:
        raise EncodeError(f"no header of ibwire stands for scapy's {type(layer).__name__}: start at a layer inside it")
    data, wire_length = bytes(layer), layer.wirelen or 0
    if isinstance(layer, ERF):
        _, data, wire_length, link, *_ = erf.unwrap(data, 0, len(data))
    return decode(data, link, wire_length=wire_length, udp_ports=_roce_ports(layer))


def _roce_ports(first: ScapyPacket) -> list[int]:
    """RoCE that was stacked on another port stays RoCE."""
    ports = []
    for udp, after in pairwise(first.iterpayloads()):
        if (spec_of(udp), spec_of(after)) == (UDP._spec, BTH._spec):
            port = udp.getfieldval(udp.fields_desc[UDP._spec.fields["dst_port"].index].name)
            ports += [port] if isinstance(port, int) else []
    return ports
