"""The ERF record header, which stands before each native packet in a capture of link type 197."""

from decimal import Decimal
from typing import Any, ClassVar

from scapy import fields
from scapy.config import conf
from scapy.packet import Packet

from ibwire.capture import erf
from ibwire.capture.links import ERF_TYPES
from ibwire.capture.record import NS_PER_SECOND, Record
from ibwire.codec.graph import LINKS, link_of
from ibwire.scapy.carriers import TWINS, spec_of
from ibwire.scapy.layer import layer_for

_TYPE_OF = {link: erf_type for erf_type, link in reversed(ERF_TYPES.items())}


def link_of_layer(layer: Packet) -> str | None:
    spec = spec_of(layer)
    return link_of(spec) if spec else None


def _time_ns(layer: Packet) -> int:
    return round(Decimal(str(layer.time)) * NS_PER_SECOND)


class _Extensions(fields.StrField):
    """Extension headers, and the filler before an Ethernet frame."""

    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, bytes]:
        size, more = 0, pkt.record_type & erf.MORE_HEADERS
        while more and size < len(s):
            size, more = size + erf.EXTENSION_SIZE, s[size] & erf.MORE_HEADERS
        if ERF_TYPES.get(pkt.record_type & erf.TYPE_MASK) == "ethernet":
            size += erf.ETHERNET_FILLER_SIZE
        return s[size:], s[:size]


class ERF(Packet):
    """An ERF record header. `wrpcap` adds one to a native packet that has none."""

    fields_desc: ClassVar[list[Any]] = [
        fields.XLELongField("timestamp", 0),
        fields.ByteEnumField("record_type", _TYPE_OF["infiniband"], ERF_TYPES),
        fields.XByteField("record_flags", erf.VARYING_LENGTH),
        fields.ShortField("rlen", None),
        fields.ShortField("lctr", 0),
        fields.ShortField("wlen", None),
        _Extensions("extensions", b""),
    ]

    def add_payload(self, payload: Any) -> None:
        super().add_payload(payload)
        if (link := link_of_layer(self.payload)) in _TYPE_OF:
            filler = bytes(erf.ETHERNET_FILLER_SIZE if link == "ethernet" else 0)
            self.overloaded_fields = {"record_type": _TYPE_OF[link], "extensions": filler}

    def extract_padding(self, s: bytes) -> tuple[bytes, bytes]:
        return s[: self.wlen], s[self.wlen :]

    def guess_payload_class(self, payload: bytes) -> type[Packet]:
        if link := ERF_TYPES.get(self.record_type & erf.TYPE_MASK):
            first = LINKS[link][0].chain[0]
            return TWINS.get(first) or layer_for(first)
        return conf.raw_layer

    def post_build(self, pkt: bytes, pay: bytes) -> bytes:
        rlen = len(pkt + pay + self.build_padding()) if self.rlen is None else self.rlen
        wlen = len(pay) if self.wlen is None else self.wlen
        rest = erf.FIELDS.pack(self.record_type, self.record_flags, rlen, self.lctr, wlen)[erf.TIMESTAMP.size :]
        return pkt[: erf.TIMESTAMP.size] + rest + pkt[erf.HEADER_SIZE :] + pay


def in_erf(layer: Packet, link: str) -> Packet:
    """A native packet as the record that ibwire would write for it."""
    data = bytes(layer)
    wire_length = max(len(data), layer.wirelen or 0)
    record, uncut = erf.wrap(Record(0, _time_ns(layer), data, wire_length, link), wire_length)
    wrapped = ERF(record, stop_dissection_after=ERF)
    wrapped.time, wrapped.wirelen = layer.time, uncut
    wrapped.comments, wrapped.direction, wrapped.sniffed_on = layer.comments, layer.direction, layer.sniffed_on
    return wrapped
