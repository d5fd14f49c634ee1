"""The scapy layers: one generated for each header, with its dissection and response matching, and the ERF header."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any, ClassVar

from scapy import fields
from scapy.config import conf
from scapy.fields import RawVal
from scapy.packet import NoPayload, Packet

from ibwire.capture import erf
from ibwire.capture.links import ERF_TYPES
from ibwire.capture.record import NS_PER_SECOND, Record
from ibwire.codec import registry
from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.fields import PadCount
from ibwire.codec.graph import LINKS, find_link_type
from ibwire.codec.packet import Header
from ibwire.codec.spec import PlacedHeader, Spec
from ibwire.errors import EncodeError
from ibwire.headers import BTH, AckKind, NakCode, Service
from ibwire.headers.operations import MTUS, OPERATIONS, find_service
from ibwire.scapy import building, contrib
from ibwire.scapy.builtin_layers import (
    BUILTIN_LAYERS,
    build_overload_fields,
    dissect_builtin,
    get_binding_values,
    get_layer_spec,
)
from ibwire.scapy.fields import PAD, TrailerField, get_field_name, make_fields
from ibwire.transport.psn_and_opcodes import PSN_MODULUS

_RELIABLE_SERVICES = (Service.RC, Service.RD, Service.XRC)
_ATOMICS = ("COMPARE_SWAP", "FETCH_ADD")
_ANSWERED_AS_READS = ("READ", "FLUSH", "ATOMIC_WRITE")


_ERF_TYPE_BY_LINK = {link: erf_type for erf_type, link in reversed(ERF_TYPES.items())}


# scapy lists every layer whose name has no underscore in front.
class _Layer(Packet):
    """The base class of the generated layers."""

    _spec: ClassVar[Spec]
    _overload_fields: ClassVar[dict[type[Packet], dict[str, Any]]]

    def __init__(self, *args: Any, **fields: Any) -> None:
        super().__init__(*args, **fields)
        for name in fields:
            self._omit_pad_for(name)

    def setfieldval(self, attr: str, val: Any) -> None:
        super().setfieldval(attr, val)
        self._omit_pad_for(attr)

    def _omit_pad_for(self, name: str) -> None:
        # A script that sets scapy.contrib.roce's `padcount` has put the pad into the payload itself.
        if name == "padcount" and self._spec is BTH._spec and self.pad_count is not None and self.pad is None:
            self.setfieldval(PAD, b"")

    def dissect(self, s: bytes) -> None:
        _dissect_into(self, self._spec, s)

    def post_build(self, pkt: bytes, pay: bytes) -> bytes:
        return building.finish_layer(self, self._spec, pkt, pay)

    def build_done(self, p: bytes) -> bytes:
        if self._spec.min_frame and self.underlayer and conf.padding_layer not in self:
            p = p.ljust(self._spec.min_frame, b"\0")
        return super().build_done(p)

    def add_payload(self, payload: Any) -> None:
        is_next = isinstance(self.payload, NoPayload)
        super().add_payload(payload)
        if is_next and (following := get_layer_spec(self.payload)):
            implied = {
                get_field_name(field): value for field, value in get_binding_values(self._spec, following).items()
            }
            self.overloaded_fields = implied | self.overloaded_fields

    def __getattr__(self, attr: str) -> Any:
        """Return a field, a derived value of the header (such as `nak_code`), or a CRC status (`icrc_status`)."""
        spec = self._spec
        if attr in spec.views:
            return getattr(self._to_header(), attr)
        if spec.crc and attr == f"{spec.crc.name}_status":
            return building.check_crc(self, spec, spec.crc)
        return super().__getattr__(attr)

    def getfieldval(self, attr: str) -> Any:
        value = super().getfieldval(attr)
        # scapy would write a RawVal into the header, whatever its field says.
        if isinstance(value, RawVal) and isinstance(self.fieldtype.get(attr), TrailerField):
            return bytes(value)
        return value

    def _resolve_alias(self, attr: str) -> str:
        """Return the field name for an alias, without scapy's deprecation warning."""
        return self.deprecated_fields[attr][0]

    def delfieldval(self, attr: str) -> None:
        super().delfieldval(self._resolve_alias(attr) if attr in self.deprecated_fields else attr)

    def _to_header(self) -> Header:
        layer = building.fix_values(self)
        cls: type[Header] = self._spec.cls
        return cls(*(layer.getfieldval(get_field_name(field)) for field in self._spec.fields.values()))

    def mysummary(self) -> Any:
        try:
            header, spec = self._to_header(), self._spec
        except EncodeError:  # a RawVal is in no header's range
            return ""
        text = " > ".join(str(getattr(header, end)) for end in spec.ends) if spec.ends else header.summary()
        # scapy asks only the innermost layer, and those that it names.
        below = [type(self.underlayer)] if self.underlayer else []
        return f"{self.name} {'' if text == spec.title else text}".rstrip(), below

    def hashret(self) -> bytes:
        # A response shares no field with its request, not even the PSN if it is a NAK or part of a READ.
        return b"" if self._spec is BTH._spec else super().hashret()

    def answers(self, other: Packet) -> int:
        if not isinstance(other, _Layer) or other._spec is not self._spec:
            return False
        if self._spec is BTH._spec:
            return _is_response_to(self, other)
        ends = self._spec.ends or ()
        if [self.getfieldval(end) for end in ends] != [other.getfieldval(end) for end in reversed(ends)]:
            return False
        return self.payload.answers(other.payload)


_LAYER_CLASSES: dict[Spec, type[_Layer]] = {}


def get_layer_class(spec: Spec) -> type[Packet]:
    """Return a header's layer class. It is generated only once, so existing packets stay instances of it."""
    if spec not in _LAYER_CLASSES:
        renamed = {name: get_field_name(field) for name, field in spec.fields.items() if get_field_name(field) != name}
        aliases = renamed | contrib.FIELD_NAMES.get(spec, {})
        namespace = {
            "__module__": __package__,
            "__doc__": spec.title,
            "_spec": spec,
            "fields_desc": make_fields(spec),
            "overload_fields": build_overload_fields(spec),
            "deprecated_fields": {alias: (name, "") for alias, name in aliases.items()},
        }
        metaclass: Any = type(_Layer)
        _LAYER_CLASSES[spec] = metaclass(spec.cls.__name__, (*contrib.MIXINS.get(spec, ()), _Layer), namespace)
    return _LAYER_CLASSES[spec]


def _update_bindings() -> None:
    for spec, layer in _LAYER_CLASSES.items():
        layer._overload_fields = build_overload_fields(spec) | layer._overload_fields


registry.on_change(_update_bindings)


def decode_from_layer(layer: Packet | None, payload: bytes) -> DecodedPacket | None:
    """Decode a layer that is being dissected together with its payload. Return None if ibwire has no such header."""
    spec = get_layer_spec(layer)
    if layer is None or spec is None or layer.raw_packet_cache is None:
        return None
    return decode(layer.raw_packet_cache + payload, spec.cls)


def _dissect_into(first: Packet, spec: Spec, data: bytes) -> None:
    """Dissect `data` into an empty layer and the layers above it. The decoder finds where each header lies."""
    # Only the length in the layer below tells a CRC from the last bytes of a cut frame.
    packet, skip = decode_from_layer(first.underlayer, data), 1
    if packet is None or [each.spec for each in packet._stack.placed[1:2]] != [spec]:
        packet, skip = decode(data, spec.cls), 0
    placed = packet._stack.placed[skip:]
    if not placed:
        raise ValueError(str(packet.stop or f"{spec.name} does not fit in {len(data)} bytes"))
    first.do_dissect(bytes(packet)[placed[0].start : placed[0].stop])
    # Starting from a generated Ethernet, IP or similar layer gives generated layers throughout.
    _add_upper_layers(first, packet, placed, use_builtins=spec not in BUILTIN_LAYERS)


def build_layers(packet: DecodedPacket) -> Packet:
    """Return a decoded packet as scapy layers, using scapy's built-in layers where they fit."""
    if not (placed := packet._stack.placed):
        return conf.raw_layer(bytes(packet))
    first = _dissect_header(packet, placed[0], use_builtins=True)
    _add_upper_layers(first, packet, placed, use_builtins=True)
    return first


def _dissect_header(packet: DecodedPacket, placed: PlacedHeader, *, use_builtins: bool) -> Packet:
    data = bytes(packet)
    header = data[placed.start : placed.stop]
    layer = dissect_builtin(placed.spec, header) if use_builtins else None
    if layer is None:
        layer = get_layer_class(placed.spec)()
        layer.do_dissect(header)
    layer.original = data[placed.start :]
    return layer


def _add_upper_layers(
    first: Packet, packet: DecodedPacket, placed: Sequence[PlacedHeader], *, use_builtins: bool
) -> None:
    last, stop_after = first, first.stop_dissection_after
    for each in placed:
        if each is not placed[0]:
            last.add_payload(_dissect_header(packet, each, use_builtins=use_builtins))
            last = last.payload
            last.stop_dissection_after = stop_after
        _copy_pad_and_crc(last, each.spec, packet)
        if stop_after and isinstance(last, stop_after):
            break
    data = bytes(packet)
    payload = data[each.stop : placed[-1].stop] + packet.payload
    # A CRC has a field only if its layer is here; otherwise it is left with the payload.
    for inner in placed[placed.index(each) + 1 :][::-1]:
        payload += b"".join(map(packet._part, _list_trailer_fields(inner.spec)))
    if hasattr(type(last), "_spec"):
        last.do_dissect_payload(payload)  # which honours `bind_layers` on our layers
    elif payload:
        last.add_payload(payload)
    # An empty Padding layer keeps a short frame from being padded when it is built.
    is_short = any(packet._measure_extents().payload_end - inner.start < inner.spec.fills for inner in placed)
    if packet.trailer or each.spec.min_frame or is_short or (packet.stop and packet.mad):
        last.add_payload(conf.padding_layer(packet.trailer))


def _list_trailer_fields(spec: Spec) -> list[str]:
    """Return the names of a header's fields that follow the payload: its pad and its CRC."""
    return [PAD] * len(spec.with_role(PadCount)) + ([spec.crc.name] if spec.crc else [])


def _copy_pad_and_crc(layer: Packet, spec: Spec, packet: DecodedPacket) -> None:
    for name in _list_trailer_fields(spec):
        part = packet._part(name)
        layer.fields[name] = int.from_bytes(part) if part and name != PAD else part
        # scapy writes a cached header with nothing behind the payload.
        layer.raw_packet_cache = None


def _is_response_to(response: Packet, request: Packet) -> bool:
    """Return whether one BTH layer answers another. Neither names the other's QP, so the PSN decides."""
    service = find_service(response.opcode)
    if service not in _RELIABLE_SERVICES or service != find_service(request.opcode):
        return False
    asked, answer = OPERATIONS.get(request.opcode), OPERATIONS.get(response.opcode)
    if (asked and asked.response) or not (answer and answer.response):
        return False
    operation, psn_offset = asked and asked.operation, (response.psn - request.psn) % PSN_MODULUS
    match answer.operation:
        case "ACKNOWLEDGE" if getattr(response, "nak_code", None) == NakCode.PSN_SEQUENCE_ERROR:
            # The NAK carries the expected PSN, and the request that caused it is at or after that.
            return bool(-psn_offset % PSN_MODULUS < PSN_MODULUS // 2)
        case "ACKNOWLEDGE" if getattr(response, "kind", AckKind.ACK) != AckKind.ACK:
            return not psn_offset
        case "ACKNOWLEDGE":
            return not psn_offset and operation not in (*_ATOMICS, *_ANSWERED_AS_READS)
        case "ATOMIC_ACKNOWLEDGE":
            return not psn_offset and operation in _ATOMICS
        case "READ" if answer.starts:
            return not psn_offset and operation in _ANSWERED_AS_READS
        case "READ" if operation == "READ":
            length = getattr(request, "dma_length", 0) or 0
            return _fits_read_response(psn_offset, length, is_last=answer.ends)
    return False


def _fits_read_response(psn_offset: int, length: int, *, is_last: bool) -> bool:
    """Return whether, at some MTU, a READ of `length` bytes has a Middle (or Last) response at this PSN offset."""
    lasts = [(length - 1) // mtu for mtu in MTUS]
    return psn_offset > 0 and (psn_offset in lasts if is_last else psn_offset < max(lasts))


def get_layer_link(layer: Packet) -> str | None:
    spec = get_layer_spec(layer)
    return find_link_type(spec) if spec else None


def _get_time_ns(layer: Packet) -> int:
    return round(Decimal(str(layer.time)) * NS_PER_SECOND)


class _ERFExtensionsField(fields.StrField):
    """The ERF extension headers, and the padding before an Ethernet frame."""

    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, bytes]:
        size, more = 0, pkt.record_type & erf.MORE_HEADERS
        while more and size < len(s):
            size, more = size + erf.EXTENSION_SIZE, s[size] & erf.MORE_HEADERS
        if ERF_TYPES.get(pkt.record_type & erf.TYPE_MASK) == "ethernet":
            size += erf.ETHERNET_FILLER_SIZE
        return s[size:], s[:size]


class ERF(Packet):
    """The ERF record header (pcap link type 197). `wrpcap` adds one to a native packet that has none."""

    fields_desc: ClassVar[list[Any]] = [
        fields.XLELongField("timestamp", 0),
        fields.ByteEnumField("record_type", _ERF_TYPE_BY_LINK["infiniband"], ERF_TYPES),
        fields.XByteField("record_flags", erf.VARYING_LENGTH),
        fields.ShortField("rlen", None),
        fields.ShortField("lctr", 0),
        fields.ShortField("wlen", None),
        _ERFExtensionsField("extensions", b""),
    ]

    def add_payload(self, payload: Any) -> None:
        super().add_payload(payload)
        if (link := get_layer_link(self.payload)) in _ERF_TYPE_BY_LINK:
            filler = bytes(erf.ETHERNET_FILLER_SIZE if link == "ethernet" else 0)
            self.overloaded_fields = {"record_type": _ERF_TYPE_BY_LINK[link], "extensions": filler}

    def extract_padding(self, s: bytes) -> tuple[bytes, bytes]:
        return s[: self.wlen], s[self.wlen :]

    def guess_payload_class(self, payload: bytes) -> type[Packet]:
        if link := ERF_TYPES.get(self.record_type & erf.TYPE_MASK):
            first = LINKS[link][0].chain[0]
            return BUILTIN_LAYERS.get(first) or get_layer_class(first)
        return conf.raw_layer

    def post_build(self, pkt: bytes, pay: bytes) -> bytes:
        rlen = len(pkt + pay + self.build_padding()) if self.rlen is None else self.rlen
        wlen = len(pay) if self.wlen is None else self.wlen
        rest = erf.FIELDS.pack(self.record_type, self.record_flags, rlen, self.lctr, wlen)[erf.TIMESTAMP.size :]
        return pkt[: erf.TIMESTAMP.size] + rest + pkt[erf.HEADER_SIZE :] + pay


def wrap_in_erf(layer: Packet, link: str) -> Packet:
    """Return a native packet inside the ERF record that ibwire would write for it."""
    data = bytes(layer)
    wire_length = max(len(data), layer.wirelen or 0)
    record, uncut = erf.wrap(Record(0, _get_time_ns(layer), data, wire_length, link), wire_length)
    wrapped = ERF(record, stop_dissection_after=ERF)
    wrapped.time, wrapped.wirelen = layer.time, uncut
    wrapped.comments, wrapped.direction, wrapped.sniffed_on = layer.comments, layer.direction, layer.sniffed_on
    return wrapped
