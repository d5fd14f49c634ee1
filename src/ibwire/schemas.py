"""The registry as construct schemas, for use in your own construct code.

The compiled codec is tested against these. They are strict, as construct is: bytes that are cut, or that
are not that kind of packet, raise a `ConstructError`. When building, whatever is left out is filled in.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from itertools import pairwise
from typing import Any

from construct import (
    Array,
    BitsInteger,
    BitStruct,
    Bytes,
    BytesInteger,
    Bytewise,
    Check,
    ExprAdapter,
    If,
    IfThenElse,
    RawCopy,
    RepeatUntil,
    Struct,
    Tell,
)

from ibwire.codec.decoder import decode
from ibwire.codec.encoder import filled_in, filled_in_alone
from ibwire.codec.forms import AnyConstruct
from ibwire.codec.graph import link_of
from ibwire.codec.packet import Header, Packet
from ibwire.codec.places import Placed
from ibwire.codec.registry import CRCS, SPECS
from ibwire.codec.roles import Length, PadCount
from ibwire.codec.spec import Edge, Spec
from ibwire.headers import BTH, GRH, LRH, RWH, UDP, VLAN, Ethernet, FlowControl, IPv4, IPv6
from ibwire.headers.transport import announced_edges

__all__ = ["header_schema", "link_packet_schema", "native_schema", "roce_v1_schema", "roce_v2_schema"]


def header_schema(cls: type[Header]) -> AnyConstruct:
    """One header: its fields, in wire order."""

    def complete(given: Mapping[str, Any] | None, _: Any) -> Mapping[str, Any]:
        fields = _public(given)
        return {**filled_in_alone(cls(**fields)).as_dict(), **fields}

    return ExprAdapter(_struct(cls._spec), lambda parsed, _: parsed, complete)


def native_schema() -> AnyConstruct:
    """A native InfiniBand packet, from its LRH through its VCRC."""
    return _packet([LRH, RWH, IPv6, GRH, BTH], needs=LRH)


def roce_v1_schema() -> AnyConstruct:
    """A RoCE v1 frame, from Ethernet through its ICRC. `vlan` is a list of tags, or None."""
    return _packet([Ethernet, VLAN, GRH, BTH], needs=BTH)


def roce_v2_schema() -> AnyConstruct:
    """A RoCE v2 frame over IPv4 or IPv6, from Ethernet through its ICRC. `vlan` is a list of tags, or None."""
    return _packet([Ethernet, VLAN, IPv4, IPv6, UDP, BTH], needs=BTH)


def link_packet_schema() -> AnyConstruct:
    """A flow control packet with its LPCRC."""
    return _packet([FlowControl], needs=FlowControl)


def _struct(spec: Spec) -> AnyConstruct:
    fields = spec.fields.items()
    if not any(_is_in_bits(member.construct) for _, member in fields):
        return Struct(*(name / member.construct * member.doc for name, member in fields))
    return BitStruct(*(name / _in_bits(member.construct) * member.doc for name, member in fields))


def _in_bits(con: AnyConstruct) -> AnyConstruct:
    if isinstance(con, IfThenElse):
        return If(con.condfunc, _in_bits(con.thensubcon))
    return con if _is_in_bits(con) else Bytewise(con)


def _is_in_bits(con: AnyConstruct) -> bool:
    return isinstance(con.subcon if isinstance(con, Array) else con, BitsInteger)


def _public(container: Mapping[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (container or {}).items() if not key.startswith("_") and value is not None}


def _extension_headers() -> Iterator[Spec]:
    """In an order that every opcode's chain keeps."""
    order = TopologicalSorter[Spec]()
    for edge in announced_edges():
        for before, after in pairwise((BTH._spec, *edge.chain)):
            order.add(after, before)
    return (spec for spec in order.static_order() if spec is not BTH._spec)


def _packet(classes: Sequence[type[Header]], needs: type[Header]) -> AnyConstruct:
    """A slot for each header, None where the parse graph does not lead to it; then payload, pad and CRCs."""
    specs = [cls._spec for cls in classes] + list(_extension_headers() if BTH in classes else ())
    slots: list[AnyConstruct] = []
    for position, spec in enumerate(specs):
        con = _struct(spec)
        if spec is VLAN._spec:
            con = RepeatUntil(_is_last_tag, con)
        slots += [f"_at_{spec.name}" / Tell, spec.name / If(_is_next(spec, specs[:position]), con)]
    crcs = [(spec.name, spec.crc) for spec in reversed(specs) if spec.crc]
    layout = Struct(
        *slots,
        Check(lambda context: context[needs._spec.name] is not None),
        "_at_payload" / Tell,
        "payload" / Bytes(_size("payload", lambda context: _payload_end(specs, context) - context._at_payload)),
        "pad" / Bytes(_size("pad", lambda context: _pad_count(specs, context))),
        *(crc.name / If(_has(name), BytesInteger(crc.size, swapped=True)) for name, crc in crcs),
    )

    def with_verdicts(raw: Any, _: Any) -> Any:
        packet = decode(raw.data, link_of(specs[0]))
        raw.value.update({f"{crc.name}_status": packet[f"{crc.name}.status"] for _, crc in crcs})
        return raw.value

    return ExprAdapter(RawCopy(layout), with_verdicts, lambda given, _: {"value": _completed(specs, _public(given))})


def _has(name: str) -> Callable[[Any], bool]:
    return lambda context: context.get(name) is not None


def _size(name: str, parsed: Callable[[Any], int]) -> Callable[[Any], int]:
    """A length field may lie on request, so building does not ask it."""
    return lambda context: len(context[name]) if context._building else parsed(context)


def _present(specs: Sequence[Spec], context: Any) -> list[tuple[Spec, Any]]:
    found = ((spec, context.get(spec.name)) for spec in specs)
    return [(spec, fields[-1] if isinstance(fields, list) else fields) for spec, fields in found if fields is not None]


def _edges(spec: Spec) -> list[Edge]:
    """A MAD or IPoIB is left as the payload, since a slot for each of their headers would slow every packet."""
    return [edge for edge in spec.edges if not edge.after]


def _is_next(spec: Spec, before: Sequence[Spec]) -> Callable[[Any], bool]:
    def is_next(context: Any) -> bool:
        if context._building or not before:
            return not before or context.get(spec.name) is not None
        parent, fields = [(each, fields) for each, fields in _present(before, context) if _edges(each)][-1]
        for edge in _edges(parent):
            if edge.when.items() <= fields.items() and _shows(edge, parent, before, context):
                return spec in edge.chain
        return False

    return is_next


def _is_last_tag(tag: Any, tags: Any, context: Any) -> bool:
    if context._building:
        return len(tags) == len(context[VLAN._spec.name])
    return not any(edge.when.items() <= tag.items() for edge in VLAN._spec.edges_to(VLAN._spec))


def _shows(edge: Edge, parent: Spec, specs: Sequence[Spec], context: Any) -> bool:
    """Whether the bytes from the parent's end to the payload's bear an edge out."""
    if not edge.peek and not edge.clues:
        return True
    stream, start = context._io, context[f"_at_{parent.name}"] + parent.size
    here, size = stream.tell(), max(0, _payload_end(specs, context) - start)
    stream.seek(start)
    data = stream.read(size)
    stream.seek(here)
    ahead = Placed(edge.chain[0], 0)
    peeks = (ahead.bits(ahead.spec.fields[name]).read(data) in allowed for name, allowed in edge.peek.items())
    return all(peeks) and all(clue.ask(data, 0, size) for clue in edge.clues)


def _pad_count(specs: Sequence[Spec], context: Any) -> int:
    present = _present(specs, context)
    return sum(fields[member.attribute] for spec, fields in present for member, _ in spec.with_role(PadCount))


def _payload_end(specs: Sequence[Spec], context: Any) -> int:
    present, end, is_settled = _present(specs, context), 0, False
    for spec, fields in present:
        start = context[f"_at_{spec.name}"]
        for member, length in () if is_settled else spec.with_role(Length):
            end = start + spec.size * (not length.counts_header) + length.unit * fields[member.attribute]
        end = start + spec.size if spec.closed else end
        is_settled = is_settled or spec.crc is not None
    inside = sum(spec.crc.size for spec, _ in present if spec.crc and spec.crc.invariant)
    return end - inside - _pad_count(specs, context)


def _completed(specs: Sequence[Spec], given: dict[str, Any]) -> dict[str, Any]:
    """What the caller gave, over what the encoder makes of it."""
    given.setdefault(specs[0].name, {})
    each = {spec.name: fields if isinstance(fields := given.get(spec.name, []), list) else [fields] for spec in specs}
    headers = [SPECS[name].cls(**_public(fields)) for name, several in each.items() for fields in several]
    parts = {name: given[name] for name in ("pad", *CRCS) if name in given}
    filled = filled_in(Packet(headers, given.get("payload", b""), **parts))
    complete: dict[str, Any] = {"payload": filled.payload, **(filled._given or {})}
    for name, several in each.items():
        made = filled.all(SPECS[name].cls)
        merged = [{**header.as_dict(), **_public(fields)} for header, fields in zip(made, several, strict=True)]
        complete[name] = (merged if name == VLAN._spec.name else merged[0]) if merged else None
    return complete
