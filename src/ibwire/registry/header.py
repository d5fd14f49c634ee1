"""The base class of headers, and the decorator that declares one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from typing import Any, ClassVar, NoReturn, Self, TypeVar, dataclass_transform

from ibwire.errors import EncodeError
from ibwire.registry import catalogue
from ibwire.registry.compiler import initialiser
from ibwire.registry.crcs import Crc
from ibwire.registry.fields import Field, View, field
from ibwire.registry.forms import Unsigned
from ibwire.registry.packet import Layer, Packet, expose
from ibwire.registry.spec import Spec
from ibwire.registry.stacking import Computed

H = TypeVar("H", bound="Header")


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
                raise EncodeError(catalogue.no_such("field", f"{self._spec.name}.{name}", self._names()))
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
        if hasattr(Packet, name) and name not in catalogue.SPECS:
            raise TypeError(f"{name} cannot be the name of a header")
        spec = Spec(
            cls, name, title, size, fields, views, wireshark, ends, safe, _crc, closed, _min_frame, _fills, repeats
        )
        catalogue.enter(spec)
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
