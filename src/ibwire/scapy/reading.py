"""Bytes to layers. The codec's walk says where each header lies, and that layer's own fields read it."""

from collections.abc import Callable, Sequence

from scapy.config import conf
from scapy.packet import Packet

from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.places import Placed
from ibwire.codec.roles import PadCount
from ibwire.codec.spec import Spec
from ibwire.scapy.carriers import TWINS, spec_of, twin_from
from ibwire.scapy.fields import PAD

LayerFor = Callable[[Spec], type[Packet]]


def walk_from(layer: Packet | None, payload: bytes) -> DecodedPacket | None:
    """The walk from a layer that is being dissected, if it stands for a header."""
    spec = spec_of(layer)
    if layer is None or spec is None or layer.raw_packet_cache is None:
        return None
    return decode(layer.raw_packet_cache + payload, spec.cls)


def dissect(first: Packet, spec: Spec, data: bytes, layer_for: LayerFor) -> None:
    """Fill in an empty layer, and give it all that follows."""
    # Only the length in the layer below tells a CRC from the last bytes of a cut frame.
    packet, skip = walk_from(first.underlayer, data), 1
    if packet is None or [each.spec for each in packet._stack.placed[1:2]] != [spec]:
        packet, skip = decode(data, spec.cls), 0
    placed = packet._stack.placed[skip:]
    if not placed:
        raise ValueError(str(packet.stop))
    first.do_dissect(bytes(packet)[placed[0].start : placed[0].stop])
    # Whoever starts from a generated carrier gets generated carriers all the way.
    _complete(first, packet, placed, layer_for, twins=spec not in TWINS)


def layers_of(packet: DecodedPacket, layer_for: LayerFor) -> Packet:
    if not (placed := packet._stack.placed):
        return conf.raw_layer(bytes(packet))
    first = _layer(packet, placed[0], layer_for, twins=True)
    _complete(first, packet, placed, layer_for, twins=True)
    return first


def _layer(packet: DecodedPacket, placed: Placed, layer_for: LayerFor, *, twins: bool) -> Packet:
    data = bytes(packet)
    header = data[placed.start : placed.stop]
    layer = twin_from(placed.spec, header) if twins else None
    if layer is None:
        layer = layer_for(placed.spec)()
        layer.do_dissect(header)
    layer.original = data[placed.start :]
    return layer


def _complete(
    first: Packet, packet: DecodedPacket, placed: Sequence[Placed], layer_for: LayerFor, *, twins: bool
) -> None:
    last, stop_after = first, first.stop_dissection_after
    for each in placed:
        if each is not placed[0]:
            last.add_payload(_layer(packet, each, layer_for, twins=twins))
            last = last.payload
            last.stop_dissection_after = stop_after
        _keep_pad_and_crc(last, each.spec, packet)
        if stop_after and isinstance(last, stop_after):
            break
    data = bytes(packet)
    payload = data[each.stop : placed[-1].stop] + packet.payload
    # A CRC has a field only if its layer is here; otherwise it is left with the payload.
    for inner in placed[placed.index(each) + 1 :][::-1]:
        payload += b"".join(map(packet._part, _parts_of(inner.spec)))
    if hasattr(type(last), "_spec"):
        last.do_dissect_payload(payload)  # which honours `bind_layers` on our layers
    elif payload:
        last.add_payload(payload)
    # An empty one keeps a short frame from being padded when it is built.
    is_short = any(packet._measured().payload_end - inner.start < inner.spec.fills for inner in placed)
    if packet.trailer or each.spec.min_frame or is_short or (packet.stop and packet.mad):
        last.add_payload(conf.padding_layer(packet.trailer))


def _parts_of(spec: Spec) -> list[str]:
    """What a header puts behind the payload."""
    return [PAD] * len(spec.with_role(PadCount)) + ([spec.crc.name] if spec.crc else [])


def _keep_pad_and_crc(layer: Packet, spec: Spec, packet: DecodedPacket) -> None:
    for name in _parts_of(spec):
        part = packet._part(name)
        layer.fields[name] = int.from_bytes(part) if part and name != PAD else part
        # scapy writes a cached header with nothing behind the payload.
        layer.raw_packet_cache = None
