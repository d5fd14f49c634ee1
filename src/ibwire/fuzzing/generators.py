"""Generators of headers and well-formed packets, derived from the header registry."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, TypeAlias, TypeVar

from ibwire import flow_control
from ibwire.codec import registry
from ibwire.codec.fields import Field
from ibwire.codec.forms import Unsigned
from ibwire.codec.packet import Header, Packet
from ibwire.codec.spec import Spec
from ibwire.craft import management
from ibwire.errors import EncodeError, UnknownNameError
from ibwire.fuzzing.cases import Choices
from ibwire.headers import (
    BTH,
    DETH,
    GRH,
    LRH,
    RETH,
    UDP,
    VLAN,
    CMIPv4,
    CMIPv6,
    CMRequest,
    CMServiceRequest,
    Ethernet,
    FlowControl,
    IPv4,
    IPv6,
    ManagementClass,
    Method,
    Notice,
    Pause,
    Service,
)
from ibwire.headers.flow_control import PRIORITIES
from ibwire.headers.management.attributes import MAD_CLASSES, SA_DATA_SIZE
from ibwire.headers.management.codes import SMP_CLASSES
from ibwire.headers.management.common import MAX_HOPS
from ibwire.headers.management.notices import TRAP_DETAILS
from ibwire.headers.operations import MTUS, OPERATIONS, Payload, find_service, list_extension_headers
from ibwire.headers.routing import MANAGEMENT_VL

H = TypeVar("H", bound=Header)
T = TypeVar("T")
OneOrMore: TypeAlias = T | Iterable[T] | None

# The headers before the BTH, for each link name. The simplest comes first.
ENCAPSULATIONS: dict[str, Sequence[type[Header]]] = {
    "roce-v2": (Ethernet, IPv4, UDP),
    "roce-v2-vlan": (Ethernet, VLAN, IPv4, UDP),
    "roce-v2-ipv6": (Ethernet, IPv6, UDP),
    "roce-v1": (Ethernet, GRH),
    "native": (LRH,),
    "native-grh": (LRH, GRH),
}
LINK_FAMILIES = {
    "ethernet": [name for name, classes in ENCAPSULATIONS.items() if Ethernet in classes],
    "infiniband": [name for name, classes in ENCAPSULATIONS.items() if LRH in classes],
}

_MAX_FIELD_BYTES = 40
_SMALL_PAYLOAD_BYTES = 65
_MAX_DMA_LENGTH = RETH._spec.fields["dma_length"].largest
_MAX_PAUSE_QUANTA = Pause._spec.fields["quanta"].largest
FLOW_CONTROL_KINDS = ("link", "pfc", "pause")
# A management class, and one of its attributes.
MadType = tuple[int, type[Header]]
_RDMA_CM_TCP_SERVICE_ID = 0x0106_0000


def to_list(given: Any) -> list[Any]:
    return [] if given is None else [given] if isinstance(given, str | int) else list(given)


def parse_links(link: OneOrMore[str]) -> list[str]:
    names = [name for each in to_list(link) for name in LINK_FAMILIES.get(each, [each])]
    if unknown := [name for name in names if name not in ENCAPSULATIONS]:
        raise UnknownNameError(f"no link is called {unknown[0]!r}: use {', '.join([*LINK_FAMILIES, *ENCAPSULATIONS])}")
    return names or list(ENCAPSULATIONS)


def parse_services(service: OneOrMore[str | int]) -> list[Service]:
    try:
        return [Service[each.upper()] if isinstance(each, str) else Service(each) for each in to_list(service)]
    except (KeyError, ValueError) as error:
        cause = f"no service is called {error}" if isinstance(error, KeyError) else error
        raise UnknownNameError(f"{cause}: use {', '.join(Service.__members__)}") from None


def parse_opcodes(opcode: OneOrMore[str | int], service: OneOrMore[str | int]) -> list[int]:
    """Return the defined opcodes that match. The simplest come first: those with no payload and few headers."""
    services, field = parse_services(service), BTH._spec.fields["opcode"]
    wanted = [field.raw(each) for each in to_list(opcode)] or list(OPERATIONS)
    if undefined := [each for each in wanted if each not in OPERATIONS]:
        raise EncodeError(f"{undefined[0]:#04x} is no defined opcode; the mutator unknown-opcode gives those")
    opcodes = [each for each in wanted if not services or find_service(each) in services]
    if not opcodes:
        raise EncodeError("no defined opcode fits the opcodes and services that were asked for")
    return sorted(
        opcodes, key=lambda each: (0 not in OPERATIONS[each].payload.sizes, len(list_extension_headers(each)), each)
    )


def draw_value(choices: Choices, field: Field, size: int | None = None) -> Any:
    """Draw any value that fits a field. A variable-size field needs its `size` in bytes."""
    form = field.form
    if size == 0 and field.is_optional:
        return None
    bits, default = form.bits or 8 * (size or 0), field.raw(field.default) or 0
    simplest = (int.from_bytes(default) if isinstance(default, bytes) else default) % 2**bits
    number = choices.number(field.name, 0, 2**bits - 1, simplest)
    return number if isinstance(form, Unsigned) else form.value(number.to_bytes(bits // 8))


def _draw_variable_fields(choices: Choices, spec: Spec) -> dict[str, Any]:
    """Draw a header's variable-size fields, and the fields that give their sizes."""
    fields = {}
    for name in spec.size_fields:
        extents = [each.extent for each in spec.tail if each.extent and each.extent.sizer == name]
        counts = range(min(256, 2 ** (spec.fields[name].form.bits or 0)))
        possible = [count for count in counts if all(extent.size(count) >= 0 for extent in extents)]
        short = [count for count in possible if all(extent.size(count) <= _MAX_FIELD_BYTES for extent in extents)]
        fields[name] = choices.pick(spec.fields[name].name, short or possible[:2])
    sizes = spec.tail_sizes(lambda sizer: fields[sizer.attribute])
    return fields | {
        field.attribute: draw_value(choices, field, size) for field, size in zip(spec.tail, sizes, strict=True)
    }


def draw_any_header(choices: Choices, cls: type[H]) -> H:
    spec = cls._spec
    fixed = {
        field.attribute: draw_value(choices, field) for field in spec.fixed if field.attribute not in spec.size_fields
    }
    return cls(**fixed, **_draw_variable_fields(choices, spec))


def is_unconstrained(field: Field) -> bool:
    """Return whether any defined value is legal in a field: it is not computed, reserved or a version."""
    return not field.role and not field.attribute.startswith(("version", "reserved"))


@cache
def list_defined_values(field: Field) -> list[int] | None:
    """Return a field's non-reserved values, the default first; or None if all are defined or it is over 8 bits."""
    if not isinstance(field.form, Unsigned) or field.form.bits > 8:
        return None
    every = range(2**field.form.bits)
    defined = list(field.names.values()) or [value for value in every if "reserved" not in field.explain(value)]
    return None if len(defined) == len(every) else sorted(defined, key=lambda value: (value != field.default, value))


@cache
def _group_defined_values(field: Field) -> list[list[int]]:
    """Group defined values by the first word of their meaning, so that a few NAKs are drawn as often as all ACKs."""
    groups: dict[str, list[int]] = {}
    for value in list_defined_values(field) or ():
        groups.setdefault(field.explain(value).partition(" ")[0], []).append(value)
    return list(groups.values())


def _draw_defined_value(choices: Choices, field: Field) -> Any:
    if groups := _group_defined_values(field):
        return choices.pick(field.name, choices.pick(f"{field.name}.family", groups))
    return draw_value(choices, field)


def draw_valid_header(choices: Choices, cls: type[H], given: Mapping[str, Any], *, options: bool = True) -> H:
    fields = _draw_variable_fields(choices, cls._spec) if options else {}
    for field in cls._spec.fixed:
        if is_unconstrained(field) and field.attribute not in given:
            fields[field.attribute] = _draw_defined_value(choices, field)
    return cls(**fields | dict(given))


def draw_payload(choices: Choices, size: int, label: str = "payload") -> bytes:
    # A short pattern, repeated, keeps long payloads cheap to draw and to shrink.
    pattern = choices.number(f"{label}.data", 0, 2**56 - 1).to_bytes(7, "little") if size else b""
    return (pattern * (size // 7 + 1))[:size]


def find_header_classes(names: Iterable[str]) -> set[type[Header]]:
    """Return the classes of the headers with these fields. An ambiguous Wireshark name gives its first header."""
    groups = (registry.lookup(name)[0].name.partition(".")[0] for name in names if name != "payload")
    return {registry.SPECS[group].cls for group in groups if group in registry.SPECS}


def _draw_payload_size(choices: Choices, allowed: Payload) -> int:
    mtus = (choices.mtu,) if choices.mtu else MTUS
    if not isinstance(sizes := allowed.sizes, range):
        return choices.pick("payload.length", [size for size in (0, 8, *mtus) if size in sizes])
    most = choices.pick("payload.most", (mtus[-1], _SMALL_PAYLOAD_BYTES, _SMALL_PAYLOAD_BYTES, None))
    if most:
        return choices.number("payload.length", sizes[0], most)
    # A full packet, or nearly: each pad count, and a word less.
    return choices.pick("payload.mtu", mtus) - choices.pick("payload.short", (0, 1, 0, 1, 2, 3, 4))


def draw_rdma_packet(choices: Choices, link: str, opcode: int) -> Packet:
    allowed = OPERATIONS[opcode].payload
    size, given = _draw_payload_size(choices, allowed), {"opcode": opcode}
    if find_service(opcode) == Service.UD:
        given["dest_qp"] = _draw_data_qpn(choices, "bth.dest_qp")
    transport: list[Header] = [bth := draw_valid_header(choices, BTH, given)]
    for cls in list_extension_headers(opcode):
        given = {}
        if cls is RETH and allowed in (Payload.MTU, Payload.NONE):
            given = {"dma_length": choices.number("reth.dma_length", size and size + 1, _MAX_DMA_LENGTH)}
        elif cls is DETH:
            given = {"src_qp": _draw_data_qpn(choices, "deth.src_qp")}
        transport.append(draw_valid_header(choices, cls, given))
    return Packet(_draw_lower_headers(choices, link, bth.dest_qp) + transport, draw_payload(choices, size))


def _draw_data_qpn(choices: Choices, label: str) -> int:
    """Draw a QP number other than 0 and 1, whose datagrams would be MADs."""
    return choices.number(label, 2, BTH._spec.fields["dest_qp"].largest)


def _draw_lower_headers(choices: Choices, link: str, dest_qp: int) -> list[Header]:
    """Draw the headers that come before the BTH."""
    headers: list[Header] = []
    for cls, following in pairwise(list[type[Header]]([*ENCAPSULATIONS[link], BTH])):
        edge = cls._spec.edges_to(following._spec)[0]
        given = {name: value for name, value in edge.when.items() if not cls._spec.fields[name].role}
        if cls is LRH:
            # Drawn even if it is not used, or hypothesis would shrink to QP 0 to save the draw.
            data_vl = choices.number("lrh.vl", 0, MANAGEMENT_VL - 1)
            given["vl"] = data_vl if dest_qp else MANAGEMENT_VL
        if cls is UDP and choices.pick("udp.checksum", (False, True)):
            given["checksum"] = 0
        headers.append(draw_valid_header(choices, cls, given, options=False))
    return headers


def draw_flow_control_packet(choices: Choices, kind: str) -> Packet:
    if kind == "link":
        vl = choices.number("flow_control.vl", 0, MANAGEMENT_VL - 1)
        return Packet([draw_valid_header(choices, FlowControl, {"vl": vl})])
    if kind == "pause":
        return flow_control.pause_frame(choices.number("pause.quanta", 0, _MAX_PAUSE_QUANTA))
    enabled = [priority for priority in PRIORITIES if choices.pick(f"pfc.enable{priority}", (False, True))]
    quanta = {priority: choices.number(f"pfc.quanta{priority}", 0, _MAX_PAUSE_QUANTA) for priority in enabled}
    return flow_control.pfc_frame(quanta)


def list_mad_types(link: str, attributes: Sequence[type[Header]] = ()) -> list[MadType]:
    """Return the MAD types that a link carries, limited to `attributes` if any are given. RoCE carries only the CM."""
    classes = MAD_CLASSES if LRH in ENCAPSULATIONS[link] else [ManagementClass.CM]
    every = [(number, cls) for number in classes for cls in MAD_CLASSES[number].attributes.values()]
    return [mad_type for mad_type in every if mad_type[1] in attributes or not attributes]


def draw_management_packet(choices: Choices, link: str, mad_types: Sequence[MadType]) -> Packet:
    number, cls = choices.pick("attribute", mad_types)
    is_directed = number == ManagementClass.SUBNET_DIRECTED
    path = [choices.number(f"path{hop}", 1, 254) for hop in range(choices.number("hops", 0, MAX_HOPS) * is_directed)]
    request = management.request(
        _draw_mad_body(choices, cls),
        None if number == ManagementClass.CM else choices.pick("mad.method", (Method.GET, Method.SET)),
        over=Packet(_draw_lower_headers(choices, link, number not in SMP_CLASSES)),
        path=path if is_directed else None,
        management_class=number,
        transaction_id=choices.number("mad.transaction_id", 0, 2**64 - 1),
        attribute_modifier=choices.number("mad.attribute_modifier", 0, 2**32 - 1),
    )
    if number == ManagementClass.CM or choices.pick("is_request", (True, False)):
        return request
    if not cls._spec.repeats or choices.pick("is_one_record", (True, False)):
        return management.response(request, return_path=path)
    records = [draw_valid_header(choices, cls, {})] * choices.number("records", 0, 2 * SA_DATA_SIZE // cls._spec.size)
    query = request.replace({"mad.method": Method.GET_TABLE})
    return choices.pick("segment", management.table_response(query, records))


def _draw_mad_body(choices: Choices, cls: type[Header]) -> Packet:
    if cls is Notice:
        details = choices.pick("details", list(TRAP_DETAILS))
        given = {"is_generic": 1, "trap_number": choices.pick("notice.trap_number", TRAP_DETAILS[details])}
        return draw_valid_header(choices, cls, given) / draw_valid_header(choices, details, {})
    if cls in (CMRequest, CMServiceRequest):
        addresses = choices.pick("addresses", list[type[Header]]([CMIPv4, CMIPv6]))
        version = {"ip_version": addresses._spec.fields["ip_version"].default}
        service = {"service_id": _RDMA_CM_TCP_SERVICE_ID | choices.number("port", 0, 0xFFFF)}
        return draw_valid_header(choices, cls, service) / draw_valid_header(choices, addresses, version)
    return Packet([draw_valid_header(choices, cls, {})])
