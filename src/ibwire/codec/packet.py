"""A packet: headers, a payload, and what follows the payload."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, TypeVar, dataclass_transform, overload

from ibwire.codec import registry
from ibwire.codec.compiler import initialiser
from ibwire.codec.crcs import Crc, Verdict
from ibwire.codec.fields import Fact, Field, View, field
from ibwire.codec.forms import Octets, Text, Unsigned
from ibwire.codec.spec import Spec
from ibwire.codec.stacking import Computed, afresh, as_given
from ibwire.errors import EncodeError, UnknownNameError

if TYPE_CHECKING:
    pass

H = TypeVar("H", bound="Header")
Buffer = bytes | bytearray | memoryview

_new = object.__new__


@dataclass(frozen=True)
class Stop:
    """Why decoding ended early: `layer`, at `offset`, needs `need` bytes, and `limit` leaves it `have`.

    `limit` is "snaplen" if the capture kept too little of the frame, "frame" if the frame itself was too
    short, "depth" if it has too many headers, or else the name of the field that declares too little.
    """

    layer: str
    offset: int
    need: int
    have: int
    limit: str

    def __str__(self) -> str:
        if self.limit == "depth":
            return f"{self.layer} at byte {self.offset} is past the limit on headers in a packet"
        cause = {"snaplen": "the capture kept", "frame": "the frame has"}.get(self.limit, f"{self.limit} leaves")
        return f"{self.layer} at byte {self.offset} needs {self.need} bytes, but {cause} {self.have}"


class Layer:
    """What `/` stacks onto a packet. Only `Header` derives from it; it is here so that both can use it."""

    __slots__ = ()

    def __truediv__(self: Any, other: Header | Packet | Buffer) -> Packet:
        packet = _new(Packet)
        packet._payload, packet._given = b"", None
        if isinstance(other, Layer) and not (self._seen or other._seen):
            packet._headers = (self, other)
            return packet
        packet._headers = (self,)
        return packet / other


class Packet:
    """An immutable packet. Make one by stacking headers with `/`, by `decode`, or from its parts.

    A header is an attribute (`packet.bth`) and a field an item (`packet["bth.psn"]`); either is the
    innermost of its kind, or None. `icrc`, `vcrc` and `lpcrc` are each a `Verdict`, or None.
    """

    __slots__ = ("_computed", "_given", "_headers", "_payload")
    _headers: tuple[Header, ...]
    # The same with their computed fields filled in. Unset until it is first needed.
    _computed: tuple[Header, ...]
    _payload: bytes
    # The parts after the payload that are not to be computed. None while `/` has made all of the packet.
    _given: Mapping[str, Any] | None

    def __init__(self, headers: Iterable[Header], payload: Buffer = b"", **parts: int | Buffer | None) -> None:
        """Take every value as it is. `parts` are `pad`, `trailer` and the CRCs, each computed unless given.

        A CRC is a number, or the bytes to put in its place: `icrc=b""` leaves it out.
        """
        self._headers = tuple(headers)
        if strays := [item for item in self._headers if not isinstance(item, Layer)]:
            raise EncodeError(f"a packet is made of headers, not {strays[0]!r}")
        self._headers = tuple([as_given(header) if header._seen else header for header in self._headers])
        self._payload = _octets("payload", payload)
        self._given = {name: _part(name, value) for name, value in parts.items() if value is not None}

    @property
    def headers(self) -> tuple[Header, ...]:
        """Outermost first, with the lengths, checksums and other computed fields that the packet's bytes have."""
        try:
            return self._computed
        except AttributeError:
            from ibwire.codec.encoder import computed_headers

            self._computed = computed_headers(self._headers, self._payload, self._given or {})
            return self._computed

    def _as_given(self) -> tuple[tuple[Header, ...], bytes]:
        """Return the headers and the payload that the packet was made from."""
        return self._headers, self._payload

    @property
    def payload(self) -> bytes:
        """What the last header carries, without pad or CRCs, as far as it was captured."""
        if any(header._spec.fills for header in self._headers):
            from ibwire.codec.encoder import filled_payload

            return filled_payload(self._headers, self._payload, self._given or {})
        return self._payload

    @property
    def pad(self) -> bytes:
        return self._on_the_wire().pad

    @property
    def trailer(self) -> bytes:
        """All that follows what was decoded: Ethernet padding, an FCS, or the start of a cut header."""
        return self._on_the_wire().trailer

    @property
    def link(self) -> str:
        """What to tell `decode` about these bytes."""
        from ibwire.codec.graph import link_of

        return link_of(self._headers[0]._spec) if self._headers else "unknown"

    @property
    def stop(self) -> Stop | None:
        """Where and why decoding ended early, if it did."""
        return self._on_the_wire().stop

    @property
    def captured_length(self) -> int:
        return len(bytes(self))

    @property
    def wire_length(self) -> int:
        return self.captured_length

    @property
    def declared_length(self) -> int:
        """Where the packet ends, CRCs included, by its innermost length field."""
        return self._on_the_wire().declared_length

    @property
    def payload_length(self) -> int | None:
        """The payload's size as declared, however much was captured. None if a header before it was cut."""
        return self._on_the_wire().payload_length

    def checksum(self, header: str) -> Verdict | None:
        """The verdict on the Internet checksum of a header, such as "ipv4"; None if there is none."""
        return self._on_the_wire().checksum(header)

    def _crc(self, crc: Crc) -> Verdict | None:
        return self._on_the_wire()._crc(crc)

    def _cargo_length(self) -> int | None:
        return self._on_the_wire()._cargo_length()

    def _lacks_bytes(self) -> bool:
        return False

    def _on_the_wire(self) -> Packet:
        from ibwire.codec.decoder import decode

        return decode(bytes(self), self.link)

    def _innermost(self, spec: Spec) -> Header | None:
        for position in reversed(range(len(self._headers))):
            if (header := self._headers[position])._spec is spec:
                return self.headers[position] if None in header._values else header
        return None

    @overload
    def all(self, key: type[H], /) -> list[H]: ...
    @overload
    def all(self, key: str, /) -> list[Any]: ...
    def all(self, key: type[Header] | str, /) -> list[Any]:
        """Every occurrence of a header or a field, outermost first."""
        if not isinstance(key, str):
            return [header for header in self.headers if isinstance(header, key)]
        named = registry.lookup(key)
        if isinstance(named[0], Fact):
            if named[0].group == "frame":
                raise UnknownNameError(f"{key} belongs to a frame, not to its packet: use frame[{key!r}]")
            values = [named[0].read(self)]
        else:
            values = [
                header if isinstance(thing, Spec) else getattr(header, thing.attribute)
                for header in self.headers
                for thing in named
                if header._spec.name == (thing.name if isinstance(thing, Spec) else thing.group)
            ]
        return [value for value in values if value is not None]

    @overload
    def __getitem__(self, key: type[H]) -> H: ...
    @overload
    def __getitem__(self, key: str) -> Any: ...
    def __getitem__(self, key: type[Header] | str) -> Any:
        if isinstance(key, str):
            return (self.all(key) or [None])[-1]
        if not isinstance(key, type):
            raise TypeError(f"a packet's items are names and header classes, not {key!r}; see `headers`")
        if (header := self._innermost(key._spec)) is None:
            raise KeyError(f"this packet has no {key.__name__}")
        return header

    def __contains__(self, key: type[Header] | str) -> bool:
        return bool(self.all(key))

    def __iter__(self) -> Iterator[Header]:
        return iter(self.headers)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def replace(self, fields: Mapping[str, Any] | None = None, /, **parts: Any) -> Packet:
        """A copy with changes: `replace({"bth.psn": 5}, payload=b"new", icrc=0, reth=RETH(va=8))`.

        A decoded length, checksum or CRC that was right stays right, and one that was wrong stays wrong by
        as much. Set it to None to have it computed afresh.
        """
        headers = list(self._as_given()[0])
        rest: dict[str, Any] = {}
        for name, value in {**parts, **(fields or {})}.items():
            if name in ("payload", "pad", "trailer", *registry.CRCS):
                rest[name] = value
            else:
                _assign(headers, name, value)
        return self._edited(headers, rest)

    def _edited(self, headers: list[Header], parts: dict[str, Any]) -> Packet:
        return Packet(headers, **{"payload": self._payload, **(self._given or {}), **parts})

    def __truediv__(self, other: Header | Packet | Buffer) -> Packet:
        """Add a header, a packet or payload. Whatever was decoded, and can be computed, is computed afresh."""
        if self._given is None and not self._payload and not self._headers[-1]._seen:
            packet = _new(Packet)
            packet._given = None
            if other.__class__ is bytes:
                packet._headers, packet._payload = self._headers, other
                return packet
            if isinstance(other, Layer) and not other._seen:
                packet._headers, packet._payload = (*self._headers, other), b""
                return packet
        if isinstance(other, Layer | Buffer):
            other = Packet([other]) if isinstance(other, Layer) else Packet([], other)
        if isinstance(other, type) and issubclass(other, Layer):
            raise EncodeError(f"{other.__name__} is a class: stack {other.__name__}()")
        if not isinstance(other, Packet):
            return NotImplemented
        if cut := next((packet for packet in (self, other) if packet._lacks_bytes()), None):
            raise EncodeError(f"a cut packet cannot be computed afresh ({cut.stop}): stack its bytes, or its headers")
        (outer, payload), (inner, more) = self._as_given(), other._as_given()
        if payload and inner:
            raise EncodeError(f"{type(inner[0]).__name__} cannot follow a payload")
        parts = {**(self._given or {}), **(other._given or {})}
        return Packet(afresh(outer + inner), payload + more, **parts)

    def __bytes__(self) -> bytes:
        from ibwire.codec.encoder import encode_built

        # The registry cannot import the codec, so the first call puts the encoder in this method's place.
        Packet.__bytes__ = encode_built  # type: ignore[method-assign,assignment]
        return encode_built(self)

    def __eq__(self, other: object) -> bool:
        """Packets are equal if their bytes are."""
        return isinstance(other, Packet) and bytes(self) == bytes(other)

    def __hash__(self) -> int:
        return hash(bytes(self))

    def __repr__(self) -> str:
        headers, payload = self._as_given()
        parts = [repr(header) for header in headers]
        if payload:
            parts.append(repr(payload) if len(payload) <= 32 else f"<{len(payload)} bytes>")
        return " / ".join(parts) or "Packet([])"


def _octets(name: str, value: Any) -> bytes:
    if not isinstance(value, Buffer):
        raise EncodeError(f"{name} must be bytes, not {value!r}")
    return bytes(value)


def _part(name: str, value: Any) -> int | bytes:
    crc = registry.CRCS.get(name)
    if not crc and name not in ("pad", "trailer"):
        raise EncodeError(registry.no_such("part of a packet", name, ["pad", "trailer", *registry.CRCS]))
    if not crc or isinstance(value, Buffer):
        return _octets(name, value)
    try:
        return Unsigned(8 * crc.size).raw(value)
    except (TypeError, ValueError):
        raise EncodeError(f"{name} must be bytes or a {8 * crc.size}-bit number, not {value!r}") from None


def _assign(headers: list[Header], name: str, value: Any) -> None:
    """Set the innermost header or field of this name."""
    named = registry.lookup(name)
    for position, header in reversed(list(enumerate(headers))):
        if header._spec in named:
            if not isinstance(value, header._spec.cls):
                raise EncodeError(f"{name} must be a {header._spec.cls.__name__}, not {value!r}")
            headers[position] = as_given(value)
            return
        if changes := {key: value for key, member in header._spec.fields.items() if member in named}:
            headers[position] = header.replace(**changes)
            return
    raise EncodeError(f"this packet has no {name} that can be set")


def expose(spec: Spec) -> None:
    """Make a header, and its CRC, attributes of every packet. Properties are faster than `__getattr__`."""
    setattr(Packet, spec.name, property(lambda packet: packet._innermost(spec), doc=spec.title))
    if crc := spec.crc:
        setattr(Packet, crc.name, property(lambda packet: packet._crc(crc), doc=crc.title))


registry.fact("payload.data", Octets(), "The payload, as far as captured", lambda p: p.payload or None)
registry.fact("payload.length", Unsigned(32), "Its declared size, without pad", lambda p: p.payload_length)
registry.fact(
    "payload.transport_length", Unsigned(32), "With the headers of a MAD or of IPoIB", lambda p: p._cargo_length()
)
registry.fact("pad.data", Octets(), "What rounds the payload up to a whole word", lambda p: p.pad or None)
registry.fact("trailer.data", Octets(), "All that follows what was decoded", lambda p: p.trailer or None)
registry.fact("stop.layer", Text(), "What could not be decoded whole", lambda p: p.stop and p.stop.layer)
registry.fact("stop.limit", Text(), "Why: snaplen, frame, depth or a field", lambda p: p.stop and p.stop.limit)


class _Slotted(type):
    """Gives no header a `__dict__`, so that none can be changed and a misspelt field is an error."""

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> _Slotted:
        return super().__new__(cls, name, bases, {"__slots__": (), **namespace})


class Header(Layer, metaclass=_Slotted):
    """An immutable header. Its fields are attributes; a computed one is None until it is in a packet."""

    # Underscores keep these clear of field names, as in a named tuple.
    __slots__ = ("_seen", "_values")
    _spec: ClassVar[Spec]
    _values: tuple[Any, ...]
    # The computed fields whose values were read off the wire, or filled in by the encoder, rather than asked for.
    _seen: frozenset[int]

    def __init__(self, *values: Any, **named: Any) -> None:
        # Only the first call comes here: it installs the generated constructor.
        cls = self._spec.cls
        cls.__init__ = initialiser(self._spec)  # type: ignore[method-assign]
        cls.__init__(self, *values, **named)

    def as_dict(self) -> dict[str, Any]:
        """The fields in wire order."""
        fields = dict(zip(self._spec.fields, self._values, strict=True))
        for name, member in self._spec.converted:
            fields[name] = member.value(fields[name])
        return fields

    def replace(self, **changes: Any) -> Self:
        """A copy with other values. None asks for a computed field to be computed again."""
        values, seen = list(self._values), set(self._seen)
        fields = self._spec.fields
        for name, value in changes.items():
            if name not in fields:
                raise EncodeError(registry.no_such("field", f"{self._spec.name}.{name}", self._names()))
            member = fields[name]
            values[member.index] = member.raw(value)
            seen.discard(member.index)
            if member.extent and not member.role and (sizer := fields[member.extent.sizer].index) in seen:
                values[sizer] = None
                seen.discard(sizer)
        changed = object.__new__(type(self))
        changed._values, changed._seen = tuple(values), frozenset(seen)
        if isinstance(self._seen, Computed):
            changed._seen = Computed.of(seen, self._seen.filled)
        return changed

    def _names(self) -> list[str]:
        return [member.name for member in self._spec.fields.values()]

    def summary(self) -> str:
        """This header's share of the packet's line, when the line is about it."""
        return self._spec.title

    def _summary_with(self, following: Sequence[Header]) -> str:
        """A header that overrides this speaks for itself and for all that follow it."""
        return " ".join(filter(None, (each.summary() for each in (self, *following))))

    @classmethod
    def _speaks_for_others(cls) -> bool:
        return cls._summary_with is not Header._summary_with

    def _remark(self) -> str:
        """What is worth a word when this header only carries the ones that the line is about."""
        return ""

    def __bytes__(self) -> bytes:
        """This header alone. `encode` takes it for a whole packet instead, and adds its CRC."""
        from ibwire.codec.encoder import encode_header

        return encode_header(self)

    @property
    def wirelen(self) -> NoReturn:
        # scapy's writers take a packet for a list of its headers, and read this of each.
        raise EncodeError("scapy would write each header as a frame: call ibwire.scapy.install() first, or to_scapy")

    def __dir__(self) -> list[str]:
        # Debuggers read every attribute that is listed.
        return [name for name in super().__dir__() if name != "wirelen"]

    def __eq__(self, other: object) -> bool:
        """Headers of one kind are equal if their bytes are."""
        if not isinstance(other, Header) or self._spec is not other._spec:
            return False
        return self._values == other._values or self._encoded_values() == other._encoded_values()

    def __hash__(self) -> int:
        return hash((self._spec, self._encoded_values()))

    def _encoded_values(self) -> tuple[Any, ...]:
        if None not in self._values:
            return self._values
        from ibwire.codec.encoder import computed_headers

        return computed_headers([self], b"", {"pad": b""})[0]._values

    def __repr__(self) -> str:
        """As it would be typed, leaving out defaults."""
        shown = []
        for member, raw in zip(self._spec.fields.values(), self._values, strict=True):
            if raw != member.raw(member.default):
                value = member.value(raw)
                if member.enum and isinstance(value, member.enum):
                    text = f"{member.enum.__name__}.{value.name}"
                else:
                    text = member.text(value) if isinstance(value, int) else repr(value)
                shown.append(f"{member.attribute}={text}")
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
def part(cls: type[H]) -> type[H]:
    """Declare a run of fields that several headers have. A header's parts come first, in the order of its bases."""
    return cls


def _members(cls: type) -> Iterator[tuple[str, Field | View]]:
    if cls is Header:
        return
    for base in cls.__bases__:
        yield from ((key, copy(member)) for key, member in _members(base))
    yield from ((key, member) for key, member in vars(cls).items() if isinstance(member, Field | View))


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
) -> Callable[[type[H]], type[H]]:
    """Declare a header and enter it in the registry.

    Its fields must add up to `size` bytes, not counting any from the first of variable size on. `ends`
    names its source and destination. A `closed` header carries no payload: what follows is the frame's
    trailer. The anonymiser keeps the integers of a `safe` header, other than those that say whom they identify; of
    any other header it keeps only what decoding needs. The columns of a header that `repeats` are lists.

    The rest are for ibwire's own headers. By default the trailer pads the frame to `_min_frame` bytes, and a pad of
    zeros makes the header and all that it carries up to `_fills` bytes.
    """

    def declare(cls: type[H]) -> type[H]:
        members = list(_members(cls))
        fields = {key: member for key, member in members if isinstance(member, Field)}
        views = {key: member for key, member in members if isinstance(member, View)}
        if taken := [key for key in (*fields, *views) if key.startswith("_") or hasattr(Header, key)]:
            raise TypeError(f"{name}.{taken[0]} cannot be the name of a field")
        if hasattr(Packet, name) and name not in registry.SPECS:
            raise TypeError(f"{name} cannot be the name of a header")
        spec = Spec(
            cls, name, title, size, fields, views, wireshark, ends, safe, _crc, closed, _min_frame, _fills, repeats
        )
        registry.enter(spec)
        cls._spec = spec
        for key, member in fields.items():
            setattr(cls, key, property(_getter(member), doc=member.doc))
        for key, derived in views.items():
            setattr(cls, key, property(_view_getter(derived), doc=derived.doc))
        expose(spec)
        return cls

    return declare


def _getter(member: Field) -> Callable[[Header], Any]:
    index, value = member.index, member.value
    if isinstance(member.form, Unsigned) and not member.enum:
        return lambda self: self._values[index]
    if member.enum:
        named = member.enum._value2member_map_.get
        return lambda self: named(raw := self._values[index], raw)
    return lambda self: value(self._values[index])


def _view_getter(derived: View) -> Callable[[Header], Any]:
    reads = derived.reads
    return lambda self: derived.of({name: getattr(self, name) for name in reads})
