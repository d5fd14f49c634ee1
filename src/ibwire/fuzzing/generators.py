"""Headers and well-formed packets, derived from the registry."""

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
from ibwire.errors import EncodeError, UnknownNameError
from ibwire.fuzzing.choices import Choices
from ibwire.headers import BTH, DETH, GRH, LRH, RETH, UDP, VLAN, Ethernet, FlowControl, IPv4, IPv6, Pause, Service
from ibwire.headers.flow_control import PRIORITIES
from ibwire.headers.operations import MTUS, OPERATIONS, Payload, chain, service_of
from ibwire.headers.routing import MANAGEMENT_VL

H = TypeVar("H", bound=Header)
T = TypeVar("T")
OneOrMore: TypeAlias = T | Iterable[T] | None

# What carries a BTH, the simplest first.
CARRIERS: dict[str, Sequence[type[Header]]] = {
    "roce-v2": (Ethernet, IPv4, UDP),
    "roce-v2-vlan": (Ethernet, VLAN, IPv4, UDP),
    "roce-v2-ipv6": (Ethernet, IPv6, UDP),
    "roce-v1": (Ethernet, GRH),
    "native": (LRH,),
    "native-grh": (LRH, GRH),
}
LINK_FAMILIES = {
    "ethernet": [name for name, carriers in CARRIERS.items() if Ethernet in carriers],
    "infiniband": [name for name, carriers in CARRIERS.items() if LRH in carriers],
}

_LONGEST_TAIL = 40
_SMALL_PAYLOAD = 65
_LONGEST_MESSAGE = RETH._spec.fields["dma_length"].largest
_MOST_QUANTA = Pause._spec.fields["quanta"].largest


def several(given: Any) -> list[Any]:
    return [] if given is None else [given] if isinstance(given, str | int) else list(given)


def links_of(link: OneOrMore[str]) -> list[str]:
    names = [name for each in several(link) for name in LINK_FAMILIES.get(each, [each])]
    if unknown := [name for name in names if name not in CARRIERS]:
        raise UnknownNameError(f"no link is called {unknown[0]!r}: use {', '.join([*LINK_FAMILIES, *CARRIERS])}")
    return names or list(CARRIERS)


def services_of(service: OneOrMore[str | int]) -> list[Service]:
    try:
        return [Service[each.upper()] if isinstance(each, str) else Service(each) for each in several(service)]
    except (KeyError, ValueError) as error:
        cause = f"no service is called {error}" if isinstance(error, KeyError) else error
        raise UnknownNameError(f"{cause}: use {', '.join(Service.__members__)}") from None


def opcodes_of(opcode: OneOrMore[str | int], service: OneOrMore[str | int]) -> list[int]:
    """The simplest first: those with few headers, that need no payload."""
    services, field = services_of(service), BTH._spec.fields["opcode"]
    wanted = [field.raw(each) for each in several(opcode)] or list(OPERATIONS)
    if undefined := [each for each in wanted if each not in OPERATIONS]:
        raise EncodeError(f"{undefined[0]:#04x} is no defined opcode; the mutator unknown-opcode gives those")
    opcodes = [each for each in wanted if not services or service_of(each) in services]
    if not opcodes:
        raise EncodeError("no defined opcode fits the opcodes and services that were asked for")
    return sorted(opcodes, key=lambda each: (0 not in OPERATIONS[each].payload.sizes, len(chain(each)), each))


def any_value(choices: Choices, member: Field, size: int | None = None) -> Any:
    """Anything that fits a field. One of variable size needs its `size` in bytes."""
    form = member.form
    if size == 0 and member.may_be_none:
        return None
    bits, default = form.bits or 8 * (size or 0), member.raw(member.default) or 0
    simplest = (int.from_bytes(default) if isinstance(default, bytes) else default) % 2**bits
    number = choices.number(member.name, 0, 2**bits - 1, simplest)
    return number if isinstance(form, Unsigned) else form.value(number.to_bytes(bits // 8))


def _tail(choices: Choices, spec: Spec) -> dict[str, Any]:
    """The fields of variable size, and those that size them."""
    fields = {}
    for name in spec.sizers:
        extents = [each.extent for each in spec.tail if each.extent and each.extent.sizer == name]
        counts = range(min(256, 2 ** (spec.fields[name].form.bits or 0)))
        possible = [count for count in counts if all(extent.size(count) >= 0 for extent in extents)]
        short = [count for count in possible if all(extent.size(count) <= _LONGEST_TAIL for extent in extents)]
        fields[name] = choices.pick(spec.fields[name].name, short or possible[:2])
    sizes = spec.tail_sizes(lambda sizer: fields[sizer.attribute])
    return fields | {
        member.attribute: any_value(choices, member, size) for member, size in zip(spec.tail, sizes, strict=True)
    }


def any_header(choices: Choices, cls: type[H]) -> H:
    spec = cls._spec
    fixed = {
        member.attribute: any_value(choices, member) for member in spec.fixed if member.attribute not in spec.sizers
    }
    return cls(**fixed, **_tail(choices, spec))


def is_free(member: Field) -> bool:
    """It is not computed, and a well-formed packet may have any defined value in it."""
    return not member.role and not member.attribute.startswith(("version", "reserved"))


@cache
def defined_values(member: Field) -> list[int] | None:
    """Those of a small field that have a name or a meaning, the default first; None if all are defined."""
    if not isinstance(member.form, Unsigned) or member.form.bits > 8:
        return None
    every = range(2**member.form.bits)
    defined = list(member.names.values()) or [value for value in every if "reserved" not in member.explain(value)]
    return None if len(defined) == len(every) else sorted(defined, key=lambda value: (value != member.default, value))


@cache
def _families(member: Field) -> list[list[int]]:
    """The defined values, by the first word of their meaning, so that five NAKs are not lost among 64 ACKs."""
    families: dict[str, list[int]] = {}
    for value in defined_values(member) or ():
        families.setdefault(member.explain(value).partition(" ")[0], []).append(value)
    return list(families.values())


def _defined_value(choices: Choices, member: Field) -> Any:
    if families := _families(member):
        return choices.pick(member.name, choices.pick(f"{member.name}.family", families))
    return any_value(choices, member)


def valid_header(choices: Choices, cls: type[H], given: Mapping[str, Any], *, options: bool = True) -> H:
    fields = _tail(choices, cls._spec) if options else {}
    for member in cls._spec.fixed:
        if is_free(member) and member.attribute not in given:
            fields[member.attribute] = _defined_value(choices, member)
    return cls(**fields | dict(given))


def payload_of(choices: Choices, size: int, label: str = "payload") -> bytes:
    # A short pattern, repeated, keeps long payloads cheap to draw and to shrink.
    pattern = choices.number(f"{label}.data", 0, 2**56 - 1).to_bytes(7, "little") if size else b""
    return (pattern * (size // 7 + 1))[:size]


def headers_named(names: Iterable[str]) -> set[type[Header]]:
    """The headers that these fields are in; of several with one Wireshark name, the first."""
    groups = (registry.lookup(name)[0].name.partition(".")[0] for name in names if name != "payload")
    return {registry.SPECS[group].cls for group in groups if group in registry.SPECS}


def _payload_size(choices: Choices, allowed: Payload) -> int:
    if not isinstance(sizes := allowed.sizes, range):
        return choices.pick("payload.length", [size for size in (0, 8, *MTUS) if size in sizes])
    most = choices.pick("payload.most", (sizes[-1], _SMALL_PAYLOAD, _SMALL_PAYLOAD, *MTUS[:2]))
    return choices.number("payload.length", sizes[0], most)


def rdma_packet(choices: Choices, link: str, opcode: int) -> Packet:
    allowed = OPERATIONS[opcode].payload
    size, given = _payload_size(choices, allowed), {"opcode": opcode}
    if service_of(opcode) == Service.UD:
        given["dest_qp"] = _ordinary_qp(choices, "bth.dest_qp")
    transport: list[Header] = [bth := valid_header(choices, BTH, given)]
    for cls in chain(opcode):
        is_part = cls is RETH and allowed in (Payload.MTU, Payload.NONE)
        given = (
            {"dma_length": choices.number("reth.dma_length", size and size + 1, _LONGEST_MESSAGE)} if is_part else {}
        )
        if cls is DETH:
            given = {"src_qp": _ordinary_qp(choices, "deth.src_qp")}
        transport.append(valid_header(choices, cls, given))
    return Packet(route(choices, link, bth.dest_qp) + transport, payload_of(choices, size))


def _ordinary_qp(choices: Choices, label: str) -> int:
    """A datagram of QP 0 or 1 is a MAD."""
    return choices.number(label, 2, BTH._spec.fields["dest_qp"].largest)


def route(choices: Choices, link: str, dest_qp: int) -> list[Header]:
    """What comes before the BTH."""
    headers: list[Header] = []
    for cls, following in pairwise(list[type[Header]]([*CARRIERS[link], BTH])):
        edge = cls._spec.edges_to(following._spec)[0]
        given = {name: value for name, value in edge.when.items() if not cls._spec.fields[name].role}
        if cls is LRH:
            # Drawn even if it is not used, or hypothesis would shrink to QP 0 to save the draw.
            data_vl = choices.number("lrh.vl", 0, MANAGEMENT_VL - 1)
            given["vl"] = data_vl if dest_qp else MANAGEMENT_VL
        if cls is UDP and choices.pick("udp.checksum", (False, True)):
            given["checksum"] = 0
        headers.append(valid_header(choices, cls, given, options=False))
    return headers


FLOW_CONTROL_KINDS = ("link", "pfc", "pause")


def flow_control_packet(choices: Choices, kind: str) -> Packet:
    if kind == "link":
        return Packet(
            [valid_header(choices, FlowControl, {"vl": choices.number("flow_control.vl", 0, MANAGEMENT_VL - 1)})]
        )
    if kind == "pause":
        return flow_control.pause_frame(choices.number("pause.quanta", 0, _MOST_QUANTA))
    enabled = [priority for priority in PRIORITIES if choices.pick(f"pfc.enable{priority}", (False, True))]
    return flow_control.pfc_frame(
        {priority: choices.number(f"pfc.quanta{priority}", 0, _MOST_QUANTA) for priority in enabled}
    )
