"""All that it takes to declare a header. ibwire's own are declared in the same way.

To add a header:

1. Declare its class with `@header`, and each field with `field`. ibwire's are in `headers/`, in a file by protocol;
   `headers/tunnels.py` has short examples.
2. Say what it follows, and what follows it, with `bind`. ibwire's bindings are in `headers/graph.py`.
3. Load your file as a plugin; or, within ibwire, export the class from `headers/__init__.py`.

Decoding, encoding, filters, columns, scapy layers and fuzzers all follow from that declaration.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any, dataclass_transform

from ibwire.codec import graph, registry
from ibwire.codec.fields import (
    Checksum,
    Content,
    Field,
    Host,
    Identifier,
    Key,
    Length,
    Memory,
    NextHeader,
    View,
    field,
    like,
    list_view,
    view,
)
from ibwire.codec.forms import IPV4, IPV6, MAC, Unsigned, text_of
from ibwire.codec.packet import H, Header, Packet
from ibwire.codec.spec import Crc, Edge, Evidence, Heuristic, Spec

__all__ = [
    "IPV4",
    "IPV6",
    "MAC",
    "Checksum",
    "Content",
    "Header",
    "Host",
    "Identifier",
    "Key",
    "Length",
    "Memory",
    "NextHeader",
    "bind",
    "field",
    "header",
    "like",
    "list_view",
    "part",
    "text_of",
    "view",
]


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def header(
    name: str,
    title: str,
    *,
    size: int,
    wireshark: str = "",
    ends: tuple[str, str] | None = None,
    safe: bool = False,
    closed: bool = False,
    repeats: bool = False,
    _crc: Crc | None = None,
    _min_frame: int = 0,
    _fills: int = 0,
    _has_fcs: bool = False,
    _protocol: str = "",
) -> Callable[[type[H]], type[H]]:
    """Declare a header and add it to the registry.

    Its fields must add up to `size` bytes, not counting any from the first of variable size on. `ends` names its
    source and destination fields. A `closed` header has no payload: what follows is the frame's trailer. The
    anonymiser keeps the integers of a `safe` header, except those marked `identifies`; of any other header it keeps
    only what decoding needs. The columns of a header that `repeats` are lists.

    The rest are for ibwire's own headers. By default the trailer pads the frame to `_min_frame` bytes, and zeros fill
    the header and all after it to `_fills` bytes. With `_has_fcs`, an edit keeps a good frame check sequence good.
    For `_protocol`, see `Spec`.
    """

    def declare(cls: type[H]) -> type[H]:
        if parents := [base.__name__ for base in cls.__mro__[1:] if "_spec" in vars(base)]:
            raise TypeError(f"{name} cannot inherit from the header {parents[0]}: inherit from Header, or from a part")
        members = list(_iter_members(cls))
        fields = {key: member for key, member in members if isinstance(member, Field)}
        views = {key: member for key, member in members if isinstance(member, View)}
        if taken := [key for key in (*fields, *views) if key.startswith("_") or hasattr(Header, key)]:
            raise TypeError(f"{name}.{taken[0]} cannot be the name of a field")
        if hasattr(Packet, name) and name not in registry.SPECS:
            raise TypeError(f"{name} cannot be the name of a header")
        options = wireshark, ends, safe, _crc, closed, _min_frame, _fills, repeats, _has_fcs, _protocol
        spec = Spec(cls, name, title, size, fields, views, *options)
        registry.register_header(spec)
        cls._spec = spec
        for key, member in fields.items():
            setattr(cls, key, property(_make_field_getter(member), doc=member.doc))
        for key, each in views.items():
            setattr(cls, key, property(_make_view_getter(each), doc=each.doc))
        # The header and its CRC become attributes of every packet. Properties are faster than `__getattr__`.
        setattr(Packet, name, property(lambda packet: packet._innermost(spec), doc=title))
        if _crc:
            setattr(Packet, _crc.name, property(lambda packet: packet._crc(_crc), doc=_crc.title))
        return cls

    return declare


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
def part(cls: type[H]) -> type[H]:
    """Declare a run of fields that several headers share. A header's parts come first, in the order of its bases."""
    return cls


def _iter_members(cls: type) -> Iterator[tuple[str, Field | View]]:
    if cls is Header:
        return
    for base in cls.__bases__:
        yield from ((key, copy(member)) for key, member in _iter_members(base))
    yield from ((key, member) for key, member in vars(cls).items() if isinstance(member, Field | View))


def _make_field_getter(member: Field) -> Callable[[Header], Any]:
    index, value = member.index, member.value
    if isinstance(member.form, Unsigned) and not member.enum:
        return lambda self: self._values[index]
    if member.enum:
        to_enum = member.enum._value2member_map_.get
        return lambda self: to_enum(raw := self._values[index], raw)
    return lambda self: value(self._values[index])


def _make_view_getter(member: View) -> Callable[[Header], Any]:
    reads = member.reads
    return lambda self: member.of({name: getattr(self, name) for name in reads})


def bind(
    parents: type[Header] | Iterable[type[Header]],
    *chain: type[Header],
    peek: Mapping[str, int | range] | None = None,
    after: Mapping[str, int] | None = None,
    evidence: Evidence | Sequence[Heuristic] = (),
    _implies: Mapping[str, int] | None = None,
    _times: Heuristic | None = None,
    _protocol: str = "",
    **when: int,
) -> None:
    """Declare that the headers of `chain` follow a parent whose fields have the values in `when`.

    `after` tests fields of earlier headers, by full names, and `peek` those of the first header of the chain.
    `evidence` is a function of the captured bytes, where the chain would start, and where the payload ends. The first
    binding that holds is taken, except that one which tests no field comes last. Stacking the same headers fills
    those fields in. A binding that could never be taken raises `TypeError`.

    `_implies` and `_times` are for ibwire's own headers: see `Edge`. So is `_protocol`: see `PROTOCOL_EDGES`.
    """
    specs = tuple(cls._spec for cls in chain)
    ranges, earlier = _resolve_peek(specs, peek or {}), _resolve_fields(after)
    options = ranges, earlier, _to_heuristics(evidence), _times, _resolve_fields(_implies)
    add = graph.PROTOCOL_EDGES.setdefault(_protocol, []).extend if _protocol else graph.add_edges
    add(
        (parent, Edge(specs, {name: _resolve_value(parent, name, value) for name, value in when.items()}, *options))
        for parent in [cls._spec for cls in ([parents] if isinstance(parents, type) else parents)]
    )


def bind_port(parent: type[Header], child: type[Header], port_field: str, port: int) -> None:
    """Declare that `child` follows `parent` on this port, and on any other that the user gives as `udp_ports`."""
    when: dict[str, Any] = {port_field: port}
    bind(parent, child, **when)
    graph.PORT_BINDINGS.append((parent._spec, parent._spec.fields[port_field], child._spec, port))


def add_link(name: str, *chain: type[Header], evidence: Evidence | Sequence[Heuristic] = (), **peek: int) -> None:
    """Declare that a frame of this link starts with `chain`, if the fields of its first header have these values."""
    edges = graph.LINKS.setdefault(name, [])
    if chain:
        specs = tuple(cls._spec for cls in chain)
        edges.append(Edge(specs, peek=_resolve_peek(specs, peek), heuristics=_to_heuristics(evidence)))
    registry.notify_change()


def _to_heuristics(evidence: Evidence | Sequence[Heuristic]) -> Sequence[Heuristic]:
    """Wrap a bare function as a heuristic. Its result cannot be cached, so such packets decode more slowly."""
    return [Heuristic(evidence, ahead=None, reads_payload_end=True)] if callable(evidence) else evidence


def _resolve_fields(values: Mapping[str, int] | None) -> dict[Field, int]:
    found = {}
    for name, value in (values or {}).items():
        group, _, attribute = name.partition(".")
        if group not in registry.SPECS:
            raise TypeError(registry.format_unknown_name("header", group, registry.SPECS))
        number = _resolve_value(registry.SPECS[group], attribute, value)
        found[registry.SPECS[group].fields[attribute]] = number
    return found


def _resolve_peek(chain: Sequence[Spec], peek: Mapping[str, int | range]) -> dict[str, range]:
    found = {}
    for name, allowed in peek.items():
        if not chain or allowed == range(0):
            raise TypeError(f"peek at {name} can never hold: it needs a header, and at least one value")
        last = _resolve_value(chain[0], name, allowed[-1] if isinstance(allowed, range) else allowed)
        found[name] = allowed if isinstance(allowed, range) else range(last, last + 1)
    return found


def _resolve_value(spec: Spec, name: str, value: int | str) -> int:
    """Return the number that a field is compared with. An enum's value may be given by name."""
    member = spec.fields.get(name)
    if member not in spec.fixed or not isinstance(member.form, Unsigned):
        raise TypeError(f"{spec.name}.{name} is not an integer in the fixed part of the header")
    number: int | None = member.raw(value)
    if number is None:
        raise TypeError(f"{member.name} is never None on the wire")
    return number
