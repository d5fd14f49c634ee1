"""`Header` and `Packet`: the immutable values that users build, stack with `/`, read and encode."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, wraps
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, TypeVar, overload

from ibwire.codec import registry
from ibwire.codec.checksums import Verdict
from ibwire.codec.compiler import compile_as_dict, compile_init
from ibwire.codec.editor import find_stale_fields
from ibwire.codec.encoder import compute_values, encode_header, encode_values, fill_payload
from ibwire.codec.fields import FrameField, GeneratedField, Padding
from ibwire.codec.forms import Octets, Text, Unsigned
from ibwire.codec.graph import find_link_type, find_protocol, make_extra_edges
from ibwire.codec.spec import Crc, Spec, Values
from ibwire.codec.stack import Dissection, Stop, has_transport_payload
from ibwire.codec.templates import template
from ibwire.codec.walk import get_first_step, walk
from ibwire.errors import EncodeError, UnknownNameError

H = TypeVar("H", bound="Header")
Buffer = bytes | bytearray | memoryview

_new = object.__new__
_EMPTY: Mapping[Any, Any] = {}


class _Slotted(type):
    """A metaclass that gives no header a `__dict__`, so that none can be changed and a misspelt field is an error."""

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> _Slotted:
        return super().__new__(cls, name, bases, {"__slots__": (), **namespace})


class _FilledIndices(frozenset[int]):
    """The `_derived` of a header taken from a built packet. `filled` are the fields that the encoder filled in."""

    filled: frozenset[int]

    @classmethod
    def create(cls, derived: Iterable[int], filled: Iterable[int]) -> _FilledIndices:
        indices = cls(derived)
        indices.filled = indices.intersection(filled)
        return indices


class Header(metaclass=_Slotted):
    """An immutable header. Its fields are attributes; a computed one is None until it is in a packet."""

    # Underscores keep these clear of field names, as in a named tuple.
    __slots__ = ("_derived", "_values")
    _spec: ClassVar[Spec]
    _values: Values
    # The indices of the computed fields whose values were decoded or filled in, not given by the user.
    _derived: frozenset[int]

    def __init__(self, *values: Any, **named: Any) -> None:
        # Only the first call comes here: it installs the generated constructor.
        cls = self._spec.cls
        cls.__init__ = compile_init(self._spec)
        cls.__init__(self, *values, **named)

    def as_dict(self) -> dict[str, Any]:
        """Return the fields by name, in wire order."""
        cls, as_dict = self._spec.cls, compile_as_dict(self._spec)
        if cls.as_dict is Header.as_dict:
            cls.as_dict = wraps(Header.as_dict)(as_dict)
        return as_dict(self)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with other values. None asks for a computed field to be computed again."""
        values, derived, fields = list(self._values), set(self._derived), self._spec.fields
        for name, value in changes.items():
            if name not in fields:
                known = [member.name for member in fields.values()]
                raise EncodeError(registry.format_unknown_name("field", f"{self._spec.name}.{name}", known))
            member = fields[name]
            values[member.index] = member.raw(value)
            derived.discard(member.index)
            if member.extent and not member.role and (sizer := fields[member.extent.sizer].index) in derived:
                values[sizer] = None
                derived.discard(sizer)
            for pad, _ in self._spec.with_role(Padding) if member.extent and not member.role else ():
                if pad.index in derived:
                    values[pad.index] = None
        if isinstance(self._derived, _FilledIndices):
            return self._with_values(values, _FilledIndices.create(derived, self._derived.filled))
        return self._with_values(values, frozenset(derived))

    def _with_values(self, values: Iterable[Any], derived: frozenset[int]) -> Self:
        header = _new(type(self))
        header._values, header._derived = tuple(values), derived
        return header

    def _clear_filled(self) -> Self:
        """Return the header without the values that were computed for the built packet that it came from."""
        if not isinstance(self._derived, _FilledIndices):
            return self
        filled = self._derived.filled
        values = (None if index in filled else value for index, value in enumerate(self._values))
        return self._with_values(values, self._derived - filled)

    def summary(self) -> str:
        """Return this header's part of the packet's one-line summary."""
        return self._spec.title

    def _summary_with(self, following: Sequence[Header]) -> str:
        """Return the summary of this header and all after it. A header overrides this to word them as one."""
        return " ".join(filter(None, (each.summary() for each in (self, *following))))

    @classmethod
    def _summarizes_following(cls) -> bool:
        return cls._summary_with is not Header._summary_with

    # Returns a short note, such as "vlan 5", for a summary line that is about the headers inside this one.
    _summary_tag = template("")

    def __truediv__(self, other: Header | Packet | Buffer) -> Packet:
        packet = _new(Packet)
        packet._payload, packet._given = b"", None
        if isinstance(other, Header) and not (self._derived or other._derived):
            packet._headers = (self, other)
            return packet
        packet._headers = (self,)
        return packet / other

    def __bytes__(self) -> bytes:
        """Return the bytes of this header alone. `encode` treats it as a whole packet instead, and adds its CRC."""
        return encode_header(self._spec, self._values)

    @property
    def wirelen(self) -> NoReturn:
        # scapy's writers take a packet for a list of its headers, and read this of each.
        raise EncodeError("scapy would write each header as a frame: call ibwire.scapy.install() first, or to_scapy")

    def __dir__(self) -> list[str]:
        # Debuggers read every attribute that is listed.
        return [name for name in super().__dir__() if name != "wirelen"]

    def __eq__(self, other: object) -> bool:
        """Headers of one class are equal if their bytes are."""
        if not isinstance(other, Header) or self._spec is not other._spec:
            return False
        return self._values == other._values or self._compute_values() == other._compute_values()

    def __hash__(self) -> int:
        return hash((self._spec, self._compute_values()))

    def _compute_values(self) -> Values:
        if None not in self._values:
            return self._values
        return (compute_values([self._spec], [self._values], b"", {"pad": b""}) or [self._values])[0]

    def __repr__(self) -> str:
        """Return the constructor call, without the fields that have their defaults."""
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


class Packet:
    """An immutable packet. Make one by stacking headers with `/`, by `decode`, or from its parts.

    A header is an attribute (`packet.bth`) and a field an item (`packet["bth.psn"]`); either is the
    innermost of that name, or None. `icrc`, `vcrc` and `lpcrc` are each a `Verdict`, or None.
    """

    __slots__ = ("_computed", "_given", "_headers", "_payload")
    _headers: tuple[Header, ...]
    # The headers with their computed fields filled in. Unset until it is first needed.
    _computed: tuple[Header, ...]
    _payload: bytes
    # The pad, trailer and CRCs that the user gave. None while `/` has made all of the packet.
    _given: Mapping[str, Any] | None

    def __init__(self, headers: Iterable[Header], payload: Buffer = b"", **parts: int | Buffer | None) -> None:
        """Make a packet that keeps every value given. `parts` are `pad`, `trailer` and the CRCs, computed if absent.

        A CRC is a number, or the bytes to put in its place: `icrc=b""` leaves it out.
        """
        headers = tuple(headers)
        if others := [item for item in headers if not isinstance(item, Header)]:
            raise EncodeError(f"a packet is made of headers, not {others[0]!r}")
        self._headers = tuple([header._clear_filled() if header._derived else header for header in headers])
        self._payload = _require_bytes("payload", payload)
        self._given = {name: _validate_part(name, value) for name, value in parts.items() if value is not None}

    @property
    def headers(self) -> tuple[Header, ...]:
        """The headers, outermost first, with their lengths, checksums and other computed fields filled in."""
        try:
            return self._computed
        except AttributeError:
            computed = compute_values(*split_headers(self._headers), self._payload, self._given or _EMPTY)
            self._computed = tuple(map(_fill_header, self._headers, computed)) if computed else self._headers
            return self._computed

    def _as_given(self) -> tuple[tuple[Header, ...], bytes]:
        """Return the headers and the payload that the packet was made from."""
        return self._headers, self._payload

    @property
    def payload(self) -> bytes:
        """The bytes after the last header, without pad or CRCs, as far as they were captured."""
        if any(header._spec.fills for header in self._headers):
            return fill_payload(*split_headers(self._headers), self._payload, self._given or _EMPTY)
        return self._payload

    @property
    def pad(self) -> bytes:
        return self._dissect().get_part("pad")

    @property
    def trailer(self) -> bytes:
        """The bytes after all that was decoded: Ethernet padding, an FCS, or the start of a truncated header."""
        dissection = self._dissect()
        return dissection.data[dissection.extents.rest :]

    @property
    def link(self) -> str:
        """The link name to give `decode` for this packet's bytes."""
        return find_link_type(self._headers[0]._spec) if self._headers else "unknown"

    @property
    def stop(self) -> Stop | None:
        """Where and why decoding ended early, or None if it did not."""
        return self._dissect().extents.stop

    @property
    def captured_length(self) -> int:
        return len(bytes(self))

    @property
    def wire_length(self) -> int:
        return self.captured_length

    @property
    def declared_length(self) -> int:
        """The packet's size in bytes, CRCs included, according to its innermost length field."""
        return self._dissect().extents.declared_end

    @property
    def payload_length(self) -> int | None:
        """The payload's declared size in bytes, however much was captured. None if a header is truncated."""
        dissection = self._dissect()
        return dissection.extents.payload_end - dissection.stack.size if dissection.extents.parts else None

    def checksum(self, header: str) -> Verdict | None:
        """Return the verdict on the Internet checksum of a header, such as "ipv4", or None if there is none."""
        dissection = self._dissect()
        return dissection.stack.verify_checksum(header, dissection.data)

    def _crc(self, crc: Crc) -> Verdict | None:
        return self._dissect().verify_crc(crc)

    def _transport_payload_length(self) -> int | None:
        """Return the declared size in bytes of the payload with the headers of a MAD, IPoIB or storage.

        None if there is no transport, or if one of the transport's own headers is truncated.
        """
        dissection = self._dissect()
        if not has_transport_payload(stack := dissection.stack, dissection.truncated):
            return None
        return dissection.extents.payload_end - stack.size + stack.upper_headers_size

    def _is_payload_truncated(self) -> bool:
        return False

    def _dissect(self) -> Dissection:
        """Return where the parts of the packet lie, as a receiver would find them in its bytes."""
        data = bytes(self)
        extras = make_extra_edges(protocol=find_protocol(header._spec for header in self._headers))
        stack, truncated = walk(get_first_step(self.link, extras), data, len(data))
        return Dissection(stack, data, len(data), truncated)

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
        """Return every occurrence of a header or a field, outermost first."""
        if not isinstance(key, str):
            return [header for header in self.headers if isinstance(header, key)]
        if isinstance(readers := _plan_reading(key), GeneratedField):
            return [] if (value := readers.read(self)) is None else [value]
        values = []
        for header in self.headers:
            for read in readers.get(header._spec.name, ()):
                if (value := read(header)) is not None:
                    values.append(value)
        return values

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
        """Return a copy with changes: `replace({"bth.psn": 5}, payload=b"new", icrc=0, reth=RETH(va=8))`.

        A decoded length, checksum or CRC that was right stays right, and one that was wrong stays wrong by
        as much. Set it to None to have it computed again.
        """
        headers = list(self._as_given()[0])
        rest: dict[str, Any] = {}
        for name, value in {**parts, **(fields or {})}.items():
            if name in ("payload", "pad", "trailer", *registry.CRCS):
                rest[name] = value
            else:
                _assign(headers, name, value)
        return self._rebuild(headers, rest)

    def _rebuild(self, headers: list[Header], parts: dict[str, Any]) -> Packet:
        return Packet(headers, **{"payload": self._payload, **(self._given or {}), **parts})

    def __truediv__(self, other: Header | Packet | Buffer) -> Packet:
        """Append a header, a packet or payload. Decoded lengths, checksums and CRCs are computed again."""
        if self._given is None and not self._payload and not self._headers[-1]._derived:
            packet = _new(Packet)
            packet._given = None
            if other.__class__ is bytes:
                packet._headers, packet._payload = self._headers, other
                return packet
            if isinstance(other, Header) and not other._derived:
                packet._headers, packet._payload = self._headers + (other,), b""  # noqa: RUF005  # faster
                return packet
        if isinstance(other, Header | Buffer):
            other = Packet([other]) if isinstance(other, Header) else Packet([], other)
        if isinstance(other, type) and issubclass(other, Header):
            raise EncodeError(f"{other.__name__} is a class: stack {other.__name__}()")
        if not isinstance(other, Packet):
            return NotImplemented
        if cut := next((packet for packet in (self, other) if packet._is_payload_truncated()), None):
            raise EncodeError(f"a cut packet cannot be computed afresh ({cut.stop}): stack its bytes, or its headers")
        (outer, payload), (inner, more) = self._as_given(), other._as_given()
        if payload and inner:
            raise EncodeError(f"{type(inner[0]).__name__} cannot follow a payload")
        parts = {**(self._given or {}), **(other._given or {})}
        return Packet(_clear_computed(outer + inner), payload + more, **parts)

    def __bytes__(self) -> bytes:
        specs, values = [], []
        for header in self._headers:  # `split_headers`, inlined for speed
            specs.append(header._spec)
            values.append(header._values)
        return encode_values(specs, values, self._payload, self._given or _EMPTY)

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


def encode(packet: Packet | Header, **parts: int | Buffer | None) -> bytes:
    """Return a packet's bytes. `parts` give a `pad`, a `trailer` or a CRC: `icrc=0` writes zero, `icrc=b""` none."""
    if not isinstance(packet, Packet):
        packet = Packet([packet])
    return bytes(packet.replace(**parts) if parts else packet)


def encode_headers(
    headers: Sequence[Header], payload: bytes, given: Mapping[str, Any], errors: Mapping[int | str, int] = _EMPTY
) -> bytes:
    """Return the bytes of these headers and this payload. `given` and `errors` are those of `encode_values`."""
    return encode_values(*split_headers(headers), payload, given, errors)


def split_headers(headers: Iterable[Header]) -> tuple[list[Spec], list[Values]]:
    """Return the headers' specs and their field values, as the encoder and the editor take them."""
    specs, values = [], []
    for header in headers:
        specs.append(header._spec)
        values.append(header._values)
    return specs, values


@registry.clear_on_change
@cache
def _plan_reading(name: str) -> GeneratedField | dict[str, list[Callable[[Header], Any]]]:
    """Return the generated field of this name; or by the name of each header that has it, what reads it there."""
    matches = registry.lookup(name)
    if isinstance(matches[0], FrameField):
        raise UnknownNameError(f"{name} belongs to a frame, not to its packet: use frame[{name!r}]")
    if isinstance(matches[0], GeneratedField):
        return matches[0]
    readers: dict[str, list[Callable[[Header], Any]]] = {}
    for match in matches:
        read = (lambda header: header) if isinstance(match, Spec) else attrgetter(match.attribute)
        readers.setdefault(match.name.partition(".")[0], []).append(read)
    return readers


def _fill_header(header: Header, computed: Values) -> Header:
    missing = {index for index, value in enumerate(header._values) if value is None}
    return header._with_values(computed, _FilledIndices.create(header._derived | missing, missing))


def _clear_computed(headers: Sequence[Header]) -> Iterator[Header]:
    """Yield the headers with None for each derived value that their new place may make wrong."""
    headers = [header._clear_filled() for header in headers]
    specs, values = split_headers(headers)
    for position, header in enumerate(headers):
        stale = header._derived and find_stale_fields(specs, values, position, header._derived)
        yield header.replace(**dict.fromkeys(stale)) if stale else header


def _require_bytes(name: str, value: Any) -> bytes:
    if not isinstance(value, Buffer):
        raise EncodeError(f"{name} must be bytes, not {value!r}")
    return bytes(value)


def _validate_part(name: str, value: Any) -> int | bytes:
    crc = registry.CRCS.get(name)
    if not crc and name not in ("pad", "trailer"):
        raise EncodeError(registry.format_unknown_name("part of a packet", name, ["pad", "trailer", *registry.CRCS]))
    if not crc or isinstance(value, Buffer):
        return _require_bytes(name, value)
    try:
        return Unsigned(8 * crc.size).raw(value)
    except (TypeError, ValueError):
        raise EncodeError(f"{name} must be bytes or a {8 * crc.size}-bit number, not {value!r}") from None


def _assign(headers: list[Header], name: str, value: Any) -> None:
    """Set the innermost header or field of this name."""
    matches = registry.lookup(name)
    for position, header in reversed(list(enumerate(headers))):
        if header._spec in matches:
            if not isinstance(value, header._spec.cls):
                raise EncodeError(f"{name} must be a {header._spec.cls.__name__}, not {value!r}")
            headers[position] = value._clear_filled()
            return
        if changes := {key: value for key, member in header._spec.fields.items() if member in matches}:
            headers[position] = header.replace(**changes)
            return
    raise EncodeError(f"this packet has no {name} that can be set")


_add = registry.add_generated_field
_add("payload.data", Octets(), "The payload, as far as captured", lambda p: p.payload or None)
_add("payload.length", Unsigned(32), "Its declared size, without pad", lambda p: p.payload_length)
_add(
    "payload.transport_length",
    Unsigned(32),
    "With the headers of a MAD, of IPoIB or of a storage protocol",
    lambda p: p._transport_payload_length(),
)
_add("pad.data", Octets(), "What rounds the payload up to a whole word", lambda p: p.pad or None)
_add("trailer.data", Octets(), "All that follows what was decoded", lambda p: p.trailer or None)
_add("stop.layer", Text(), "What could not be decoded whole", lambda p: p.stop and p.stop.layer)
_add("stop.limit", Text(), "Why: snaplen, frame, depth or a field", lambda p: p.stop and p.stop.limit)
