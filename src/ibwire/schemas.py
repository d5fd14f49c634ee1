"""ibwire's headers and packets as `construct` schemas, for use in your own construct code.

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

from ibwire.codec.compiler import compile_unpacker
from ibwire.codec.decoder import decode
from ibwire.codec.encoder import compile_packer
from ibwire.codec.fields import Length, PadCount
from ibwire.codec.forms import AnyConstruct
from ibwire.codec.graph import find_link_type
from ibwire.codec.packet import Header, Packet, split_headers
from ibwire.codec.registry import CRCS, SPECS
from ibwire.codec.spec import Edge, PlacedHeader, Spec
from ibwire.headers import BTH, GRH, LRH, RWH, UDP, VLAN, Ethernet, FlowControl, IPv4, IPv6
from ibwire.headers.transport import list_opcode_edges

__all__ = ["header_schema", "link_packet_schema", "native_schema", "roce_v1_schema", "roce_v2_schema"]


def header_schema(cls: type[Header]) -> AnyConstruct:
    """Return the schema of one header: its fields, in wire order."""

    def complete(given: Mapping[str, Any] | None, _: Any) -> Mapping[str, Any]:
        fields = _drop_unset(given)
        return {**compile_unpacker(cls._spec)(bytes(cls(**fields)), 0).as_dict(), **fields}

    return ExprAdapter(_make_struct(cls._spec), lambda parsed, _: parsed, complete)


def native_schema() -> AnyConstruct:
    """Return the schema of a native InfiniBand packet, from its LRH through its VCRC."""
    return _make_packet_schema([LRH, RWH, IPv6, GRH, BTH], needs=LRH)


def roce_v1_schema() -> AnyConstruct:
    """Return the schema of a RoCE v1 frame, from Ethernet through its ICRC. `vlan` is a list of tags, or None."""
    return _make_packet_schema([Ethernet, VLAN, GRH, BTH], needs=BTH)


def roce_v2_schema() -> AnyConstruct:
    """Return the schema of a RoCE v2 frame (IPv4 or IPv6) through its ICRC. `vlan` is a list of tags, or None."""
    return _make_packet_schema([Ethernet, VLAN, IPv4, IPv6, UDP, BTH], needs=BTH)


def link_packet_schema() -> AnyConstruct:
    """Return the schema of a flow control packet with its LPCRC."""
    return _make_packet_schema([FlowControl], needs=FlowControl)


def _make_struct(spec: Spec) -> AnyConstruct:
    fields = spec.fields.items()
    if not any(_is_bitwise(member.construct) for _, member in fields):
        return Struct(*(name / member.construct * member.doc for name, member in fields))
    return BitStruct(*(name / _to_bitwise(member.construct) * member.doc for name, member in fields))


def _to_bitwise(con: AnyConstruct) -> AnyConstruct:
    if isinstance(con, IfThenElse):
        return If(con.condfunc, _to_bitwise(con.thensubcon))
    return con if _is_bitwise(con) else Bytewise(con)


def _is_bitwise(con: AnyConstruct) -> bool:
    return isinstance(con.subcon if isinstance(con, Array) else con, BitsInteger)


def _drop_unset(container: Mapping[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (container or {}).items() if not key.startswith("_") and value is not None}


def _sort_extension_headers() -> Iterator[Spec]:
    """Return the extension headers in an order that every opcode's sequence keeps."""
    order = TopologicalSorter[Spec]()
    for edge in list_opcode_edges():
        for before, after in pairwise((BTH._spec, *edge.chain)):
            order.add(after, before)
    return (spec for spec in order.static_order() if spec is not BTH._spec)


def _make_packet_schema(classes: Sequence[type[Header]], needs: type[Header]) -> AnyConstruct:
    """Return a schema with a slot for each header, None where it is absent; then payload, pad and CRCs."""
    specs = [cls._spec for cls in classes] + list(_sort_extension_headers() if BTH in classes else ())
    slots: list[AnyConstruct] = []
    for position, spec in enumerate(specs):
        con = _make_struct(spec)
        if spec is VLAN._spec:
            con = RepeatUntil(_is_last_tag, con)
        slots += [f"_at_{spec.name}" / Tell, spec.name / If(_make_next_test(spec, specs[:position]), con)]
    crcs = [(spec.name, spec.crc) for spec in reversed(specs) if spec.crc]
    layout = Struct(
        *slots,
        Check(lambda context: context[needs._spec.name] is not None),
        "_at_payload" / Tell,
        "payload"
        / Bytes(_make_size_getter("payload", lambda context: _find_payload_end(specs, context) - context._at_payload)),
        "pad" / Bytes(_make_size_getter("pad", lambda context: _read_pad_count(specs, context))),
        *(crc.name / If(_make_presence_test(name), BytesInteger(crc.size, swapped=True)) for name, crc in crcs),
    )

    def add_verdicts(raw: Any, _: Any) -> Any:
        packet = decode(raw.data, find_link_type(specs[0]))
        raw.value.update({f"{crc.name}_status": packet[f"{crc.name}.status"] for _, crc in crcs})
        return raw.value

    return ExprAdapter(
        RawCopy(layout), add_verdicts, lambda given, _: {"value": _complete_fields(specs, _drop_unset(given))}
    )


def _make_presence_test(name: str) -> Callable[[Any], bool]:
    return lambda context: context.get(name) is not None


def _make_size_getter(name: str, parsed: Callable[[Any], int]) -> Callable[[Any], int]:
    """Return a function for a part's size. Building ignores the length fields, which may be wrong on purpose."""
    return lambda context: len(context[name]) if context._building else parsed(context)


def _list_present(specs: Sequence[Spec], context: Any) -> list[tuple[Spec, Any]]:
    found = ((spec, context.get(spec.name)) for spec in specs)
    return [(spec, fields[-1] if isinstance(fields, list) else fields) for spec, fields in found if fields is not None]


def _list_edges(spec: Spec) -> list[Edge]:
    """Return the edges to follow. A MAD or IPoIB stays payload, since slots for them would slow every packet."""
    return [edge for edge in spec.edges if not edge.after]


def _make_next_test(spec: Spec, before: Sequence[Spec]) -> Callable[[Any], bool]:
    def is_next(context: Any) -> bool:
        if context._building or not before:
            return not before or context.get(spec.name) is not None
        parent, fields = [(each, fields) for each, fields in _list_present(before, context) if _list_edges(each)][-1]
        for edge in _list_edges(parent):
            if edge.when.items() <= fields.items() and _matches_bytes(edge, parent, before, context):
                return spec in edge.chain
        return False

    return is_next


def _is_last_tag(tag: Any, tags: Any, context: Any) -> bool:
    if context._building:
        return len(tags) == len(context[VLAN._spec.name])
    return not any(edge.when.items() <= tag.items() for edge in VLAN._spec.edges_to(VLAN._spec))


def _matches_bytes(edge: Edge, parent: Spec, specs: Sequence[Spec], context: Any) -> bool:
    """Return whether the bytes after the parent pass the edge's peeks and heuristics."""
    if not edge.peek and not edge.heuristics:
        return True
    stream, start = context._io, context[f"_at_{parent.name}"] + parent.size
    here, size = stream.tell(), max(0, _find_payload_end(specs, context) - start)
    stream.seek(start)
    data = stream.read(size)
    stream.seek(here)
    ahead = PlacedHeader(edge.chain[0], 0)
    peeks = (ahead.bits(ahead.spec.fields[name]).read(data) in allowed for name, allowed in edge.peek.items())
    return all(peeks) and all(heuristic.test(data, 0, size) for heuristic in edge.heuristics)


def _read_pad_count(specs: Sequence[Spec], context: Any) -> int:
    present = _list_present(specs, context)
    return sum(fields[member.attribute] for spec, fields in present for member, _ in spec.with_role(PadCount))


def _find_payload_end(specs: Sequence[Spec], context: Any) -> int:
    present, end, has_crc = _list_present(specs, context), 0, False
    for spec, fields in present:
        start = context[f"_at_{spec.name}"]
        for member, length in () if has_crc else spec.with_role(Length):
            end = start + spec.size * (not length.counts_header) + length.unit * fields[member.attribute]
        end = start + spec.size if spec.closed else end
        has_crc = has_crc or spec.crc is not None
    inside = sum(spec.crc.size for spec, _ in present if spec.crc and spec.crc.invariant)
    return end - inside - _read_pad_count(specs, context)


def _complete_fields(specs: Sequence[Spec], given: dict[str, Any]) -> dict[str, Any]:
    """Return the caller's fields, with those left out filled in by the encoder."""
    given.setdefault(specs[0].name, {})
    each = {spec.name: fields if isinstance(fields := given.get(spec.name, []), list) else [fields] for spec in specs}
    headers = [SPECS[name].cls(**_drop_unset(fields)) for name, several in each.items() for fields in several]
    parts = {name: given[name] for name in ("pad", *CRCS) if name in given}
    filled = _fill_packet(Packet(headers, given.get("payload", b""), **parts))
    complete: dict[str, Any] = {"payload": filled.payload, **(filled._given or {})}
    for name, several in each.items():
        made = filled.all(SPECS[name].cls)
        merged = [{**header.as_dict(), **_drop_unset(fields)} for header, fields in zip(made, several, strict=True)]
        complete[name] = (merged if name == VLAN._spec.name else merged[0]) if merged else None
    return complete


def _fill_packet(packet: Packet) -> Packet:
    """Return a built packet with every computed value given, whether or not its bytes decode to the same headers."""
    (specs, values), given = split_headers(packet._headers), packet._given or {}
    before_crcs, stack = compile_packer(*specs)(values, packet._payload, given.get("pad"))
    data, at, payload = bytes(packet), len(before_crcs), packet.payload
    parts: dict[str, int | bytes] = {"pad": data[stack.size + len(payload) : at]}
    for name, plan in stack.crcs.items():
        parts[name] = given.get(name, int.from_bytes(data[at : at + plan.crc.size], "little"))
        at += len(part) if isinstance(part := parts[name], bytes) else plan.crc.size
    return Packet([unpack(data, start) for unpack, start in stack.unpackers], payload, **parts)
