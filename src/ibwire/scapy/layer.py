"""The base class of the generated layers, and what generates them."""

from typing import Any, ClassVar

from scapy.config import conf
from scapy.fields import RawVal
from scapy.packet import NoPayload, Packet

from ibwire.codec import registry
from ibwire.codec.packet import Header
from ibwire.codec.spec import Spec
from ibwire.errors import EncodeError
from ibwire.headers import BTH, GRH
from ibwire.scapy import answering, building, reading
from ibwire.scapy.carriers import announcement, overloads, spec_of
from ibwire.scapy.fields import PAD, AfterPayload, fields_of, name_of

# The names of scapy.contrib.roce, so that scripts written for it keep working.
_CONTRIB_NAMES = {
    BTH._spec: {
        "migreq": "mig_req",
        "padcount": "pad_count",
        "pkey": "p_key",
        "resv6": "reserved",
        "dqpn": "dest_qp",
        "ackreq": "ack_req",
        "resv7": "reserved2",
    },
    GRH._spec: {
        "ipver": "version",
        "tclass": "traffic_class",
        "flowlabel": "flow_label",
        "paylen": "payload_length",
        "nexthdr": "next_header",
        "hoplmt": "hop_limit",
    },
}


# scapy lists every layer whose name has no underscore in front.
class _Layer(Packet):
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
        # Whoever sets the `padcount` of scapy.contrib.roce puts the pad into the payload.
        if name == "padcount" and self._spec is BTH._spec and self.pad_count is not None and self.pad is None:
            self.setfieldval(PAD, b"")

    def dissect(self, s: bytes) -> None:
        reading.dissect(self, self._spec, s, layer_for)

    def post_build(self, pkt: bytes, pay: bytes) -> bytes:
        return building.finish(self, self._spec, pkt, pay)

    def build_done(self, p: bytes) -> bytes:
        if self._spec.min_frame and self.underlayer and conf.padding_layer not in self:
            p = p.ljust(self._spec.min_frame, b"\0")
        return super().build_done(p)

    def add_payload(self, payload: Any) -> None:
        is_next = isinstance(self.payload, NoPayload)
        super().add_payload(payload)
        if is_next and (following := spec_of(self.payload)):
            implied = {name_of(member): value for member, value in announcement(self._spec, following).items()}
            self.overloaded_fields = implied | self.overloaded_fields

    def __getattr__(self, attr: str) -> Any:
        """Besides the fields: the header's views, and the verdict on its CRC."""
        spec = self._spec
        if attr in spec.views:
            return getattr(self._header(), attr)
        if spec.crc and attr == f"{spec.crc.name}_status":
            return building.crc_status(self, spec, spec.crc)
        return super().__getattr__(attr)

    def getfieldval(self, attr: str) -> Any:
        value = super().getfieldval(attr)
        # scapy would write a RawVal into the header, whatever its field says.
        if isinstance(value, RawVal) and isinstance(self.fieldtype.get(attr), AfterPayload):
            return bytes(value)
        return value

    def _resolve_alias(self, attr: str) -> str:
        """Unlike scapy's, it does not warn."""
        return self.deprecated_fields[attr][0]

    def delfieldval(self, attr: str) -> None:
        super().delfieldval(self._resolve_alias(attr) if attr in self.deprecated_fields else attr)

    def _header(self) -> Header:
        layer = building.settled(self)
        return self._spec.cls(*(layer.getfieldval(name_of(member)) for member in self._spec.fields.values()))

    def mysummary(self) -> Any:
        try:
            header, spec = self._header(), self._spec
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
            return answering.answers(self, other)
        ends = self._spec.ends or ()
        if [self.getfieldval(end) for end in ends] != [other.getfieldval(end) for end in reversed(ends)]:
            return False
        return self.payload.answers(other.payload)


_LAYERS: dict[Spec, type[_Layer]] = {}


def layer_for(spec: Spec) -> type[Packet]:
    """Made once, when first needed: packets that exist must stay instances of it when the registry grows."""
    if spec not in _LAYERS:
        renamed = {name: name_of(member) for name, member in spec.fields.items() if name_of(member) != name}
        aliases = renamed | _CONTRIB_NAMES.get(spec, {})
        namespace = {
            "__module__": __package__,
            "__doc__": spec.title,
            "_spec": spec,
            "fields_desc": fields_of(spec),
            "overload_fields": overloads(spec),
            "deprecated_fields": {alias: (name, "") for alias, name in aliases.items()},
        }
        metaclass: Any = type(_Layer)
        _LAYERS[spec] = metaclass(spec.cls.__name__, (_Layer,), namespace)
    return _LAYERS[spec]


def _rebind() -> None:
    for spec, layer in _LAYERS.items():
        layer._overload_fields = overloads(spec) | layer._overload_fields


registry.on_change(_rebind)
