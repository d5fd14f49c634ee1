"""Fields, views and generated fields: every value named `header.field`, with the options that declare one."""

import dataclasses
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum, IntEnum
from typing import Any, Self

from ibwire.codec.forms import (
    Address,
    AnyConstruct,
    Form,
    Octets,
    Unsigned,
    UnsignedArray,
    VariableSize,
    WireText,
    infer_form,
    list_referenced_fields,
)
from ibwire.errors import EncodeError


# A subclass with no field inherits all that it needs, and each `dataclass` slows the import.
@dataclass(frozen=True)
class Identity:
    """What a field reveals about someone. The anonymiser maps such a field, and zeroes all that is not safe."""


class Host(Identity):
    """A MAC address, an IP address, a GUID or a GID. Implied by the address constructs."""


class HardwareAddress(Host):
    """A MAC address, or an IPoIB link address, whose flags and QPN are kept."""


class ServiceId(Identity):
    """A service ID, which may be a GUID. Several such fields in one header are the parts of one ID."""


class TransactionId(Identity):
    """A MAD's transaction ID, in which the sender may put anything."""


class Subnet(Identity):
    """A subnet prefix: the upper half of a GID."""


class HostName(Identity):
    """A name that people gave to a machine. Implied by `text_of`."""


class Identifier(Identity):
    """Opaque bytes that stand for someone or something, such as a file handle. Equal ones stay equal."""


class Memory(Identity):
    """An address in memory. The distances between such addresses are kept."""


@dataclass(frozen=True)
class Key(Identity):
    """A secret number. Its top bit is kept if that is a flag; `common` values of the rest are no secret."""

    has_flag: bool = False
    common: tuple[int, ...] = (0,)


class NonIdentifying(Identity):
    """Bytes that identify nobody, which the anonymiser keeps."""


class Content(Identity):
    """The application's data, which is zeroed as a payload is."""


class Role:
    """How a field is computed. A field with a role may be None in a header, and the encoder fills it in."""


@dataclass(frozen=True)
class TailSize(Role):
    """A field that sets the size of later fields of its header. Their constructs imply this role."""


class Padding(Role):
    """Zeros that round an earlier field up to a whole word. `Bytes(-this.count % n)` implies this role."""


@dataclass(frozen=True)
class NextHeader(Role):
    """A field that selects the next header, by the bindings. Its value is `otherwise` if no header follows."""

    otherwise: int


class UsualValue(NextHeader):
    """A field whose default depends on the next header, as its binding `implies`. Decoding does not branch on it."""


@dataclass(frozen=True)
class Length(Role):
    """A field that counts, in `unit` bytes, from the start or the end of its header to the end of the packet."""

    counts_header: bool
    unit: int = 1


@dataclass(frozen=True)
class PadCount(Role):
    """A field that counts the bytes that round the payload up to a multiple of `multiple`."""

    multiple: int


@dataclass(frozen=True)
class MessageLength(Role):
    """A field with a message's size in bytes. That is the payload's, if the field `selector` is in `whole_values`."""

    selector: str
    whole_values: Container[int]

    def is_whole(self, specs: Sequence[Any], values: Sequence[Sequence[Any]]) -> bool:
        """Return whether headers with these specs and values hold a whole message."""
        fields = (spec.fields.get(self.selector) for spec in specs)
        return any(each and own[each.index] in self.whole_values for each, own in zip(fields, values, strict=True))


@dataclass(frozen=True)
class Checksum(Role):
    """The Internet checksum (RFC 1071) of the header, or of it and all that it carries.

    With a `protocol` number it also covers the pseudo-header: that number, the length, and the addresses
    of the IP header before it. If it is `optional`, zero means that the sender computed none.
    """

    covers_payload: bool
    protocol: int | None = None
    optional: bool = False


@dataclass(eq=False, repr=False)
class NamedValue:
    """A value that filters and columns can name: its type, and how it is printed."""

    form: Form
    doc: str
    _: KW_ONLY
    name: str = ""
    hex: bool = False
    enum: type[IntEnum] | None = None
    meaning: Callable[[Any], str] | None = None
    # Wireshark's names, space-separated. A name may end in `:format` if tshark prints the value otherwise.
    wireshark: str = ""
    # Named values that users add to those of the enum.
    added_names: dict[str, int] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def __copy__(self) -> Self:
        # Several times faster than the default, and importing ibwire copies hundreds of fields.
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    @property
    def group(self) -> str:
        """The name before the dot: "bth" for `bth.psn`."""
        return self.name.partition(".")[0]

    @property
    def attribute(self) -> str:
        return self.name.partition(".")[2]

    @property
    def names(self) -> dict[str, int]:
        return {**(self.enum.__members__ if self.enum else {}), **self.added_names}

    @property
    def aliases(self) -> dict[str, str]:
        """Each Wireshark name, with the format of its numbers."""
        names = (alias.partition(":") for alias in self.wireshark.split())
        return {name: number_format or self.number_format for name, _, number_format in names}

    @property
    def number_format(self) -> str:
        """The `format` specification of the value's numbers, or "" if it has none."""
        if not isinstance(self.form, Unsigned | UnsignedArray):
            return ""
        bits = self.form.width if isinstance(self.form, UnsignedArray) else self.form.bits
        return f"#0{2 + -(-bits // 4)}x" if self.hex else "d"

    def text(self, value: Any, typed_as: str = "") -> str:
        """Return the value as text; in tshark's format, if the user typed a Wireshark name."""
        number_format = self.aliases.get(typed_as, self.number_format)
        if isinstance(self.form, UnsignedArray):
            return ("," if typed_as in self.aliases else " ").join([format(each, number_format) for each in value])
        return format(value, number_format) if number_format else self.form.text(value)

    def explain(self, value: Any) -> str:
        """Return what the value means, or "" if there is nothing to add."""
        if self.meaning:
            return self.meaning(value)
        return value.name if isinstance(value, Enum) else ""


@dataclass(eq=False, repr=False, kw_only=True)
class Field(NamedValue):
    """A field of a header: bits on the wire."""

    construct: AnyConstruct
    extent: VariableSize | None
    default: Any
    role: Role | None
    variant: bool
    identifies: Identity | None
    per_run: bool
    quiet: bool
    index: int = 0
    # In bits from the start of the header; None once a field of variable size has come before.
    offset: int | None = None

    @property
    def largest(self) -> int:
        """The largest number that the field can hold."""
        return (1 << (self.form.bits or 0)) - 1

    @property
    def may_be_none(self) -> bool:
        """Whether None is allowed: the field is computed unless given, or present only when a flag is set."""
        return self.role is not None or self.is_optional

    @property
    def is_optional(self) -> bool:
        """Whether the field is present only when a flag is set."""
        return self.extent is not None and self.form.bits is not None

    def raw(self, value: Any) -> Any:
        """Return `value` as a header stores it, an int or bytes. Raises `EncodeError` if it does not fit."""
        if value is None and self.may_be_none:
            return None
        try:
            return self.form.raw(self.names[value] if self.enum and isinstance(value, str) else value)
        except (KeyError, TypeError, ValueError):
            bounds = f" (0 to {2**self.form.bits - 1})" if isinstance(self.form, Unsigned) else ""
            raise EncodeError(f"{self.name} must be {self.form}{bounds}, not {value!r}") from None

    def value(self, raw: Any) -> Any:
        if raw is None:
            return None
        return self.enum._value2member_map_.get(raw, raw) if self.enum else self.form.value(raw)


@dataclass(eq=False, repr=False, kw_only=True)
class View(NamedValue):
    """A number computed from the fields of one header. Its expressions work on ints and arrays alike."""

    expression: Callable[[Any], Any]
    when: Callable[[Any], Any] | None

    @property
    def reads(self) -> tuple[str, ...]:
        """The names of the fields that the view is computed from."""
        return list_referenced_fields((self.expression, self.when))

    def of(self, fields: Mapping[str, Any]) -> Any:
        if any(fields[name] is None for name in self.reads) or (self.when and not self.when(fields)):
            return None
        number: int = self.expression(fields)
        return self.enum._value2member_map_.get(number, number) if self.enum else number


@dataclass(eq=False, repr=False, kw_only=True)
class ListView(View):
    """A view of one member of each record in a field: `width` bits, `offset` bits into every `stride` bytes."""

    width: int
    stride: int
    offset: int

    def of(self, fields: Mapping[str, Any]) -> Any:
        records, stride = self.expression(fields), self.stride
        if isinstance(records, bytes):
            records = [int.from_bytes(records[at : at + stride]) for at in range(0, len(records) - stride + 1, stride)]
        shift, mask = 8 * stride - self.offset - self.width, (1 << self.width) - 1
        return tuple(record >> shift & mask for record in records)


@dataclass(eq=False, repr=False, kw_only=True)
class OctetsView(ListView):
    """A view of the bytes of a field that has the form `source`: an address, an array or text.

    It has as many of the last bytes as its own form takes. `when` is given all of them.
    """

    source: Form
    width: int = 8
    stride: int = 1
    offset: int = 0

    def of(self, fields: Mapping[str, Any]) -> Any:
        data = self.source.raw(self.expression(fields))
        return None if self.when and not self.when(data) else self.form.value(data[-(self.form.bits or 0) // 8 :])


@dataclass(eq=False, repr=False, kw_only=True)
class GeneratedField(NamedValue):
    """A value that describes a whole packet or frame and is in no header, such as `icrc.status`."""

    read: Callable[[Any], Any]
    # Lists the values of a text field that has only a few, so that a filter can refuse a misspelt one.
    choices: Callable[[], Iterable[str]] | None = None
    # It is slow to compute or repeats another field, so it is a column only if it is asked for by name.
    on_request: bool = False


class FrameField(GeneratedField):
    """A generated field that is read from a frame, since a packet alone does not have it."""


class AnalysisField(FrameField):
    """A field that takes an analysis of the whole capture. `read` gives a list of its occurrences in a frame."""


def field(
    con: AnyConstruct,
    doc: str,
    *,
    default: Any,
    role: Role | None = None,
    variant: bool = False,
    identifies: Identity | None = None,
    per_run: bool | None = None,
    quiet: bool = False,
    hex: bool = False,
    enum: type[IntEnum] | None = None,
    meaning: Callable[[Any], str] | None = None,
    wireshark: str = "",
) -> Any:
    """Declare a field of a header.

    A field with a `role` is computed when it is None. A `variant` field may change on the way, so the
    ICRC reads it as all ones. The anonymiser maps a field that `identifies` someone. A `per_run` field differs
    between two runs of one program, as addresses and keys do. `hex`, `enum` and `meaning` say how a value reads,
    and the tree leaves out a `quiet` field while it is zero.
    """
    form, extent = infer_form(con)
    identifies = identifies or (
        Host() if isinstance(form, Address) else HostName() if isinstance(form, WireText) else None
    )
    return Field(
        form,
        doc,
        construct=con,
        extent=extent,
        default=default,
        role=Padding() if extent and extent.modulus else role,
        variant=variant,
        identifies=identifies,
        per_run=isinstance(identifies, Host | Memory | Key) if per_run is None else per_run,
        quiet=quiet,
        hex=hex,
        enum=enum,
        meaning=meaning,
        wireshark=wireshark,
    )


def like(member: Any, **changes: Any) -> Any:
    """Declare a field as a copy of an earlier one, with these changes. Its Wireshark name is not copied."""
    return dataclasses.replace(member, **{"wireshark": "", **changes})


def view(
    expression: Any,
    bits: int,
    doc: str,
    *,
    when: Any = None,
    hex: bool = False,
    enum: type[IntEnum] | None = None,
    wireshark: str = "",
) -> Any:
    """Declare a value computed from a header's fields, as a `this` expression. It is None unless `when` holds."""
    return View(Unsigned(bits), doc, expression=expression, when=when, hex=hex, enum=enum, wireshark=wireshark)


def list_view(
    records: Any, doc: str, *, stride: int, offset: int, bits: int, hex: bool = False, wireshark: str = ""
) -> Any:
    """Declare one member of the records in a field, given as `this.field`. It reads as a tuple, an item per record."""
    return ListView(
        UnsignedArray(None, bits),
        doc,
        expression=records,
        when=None,
        width=bits,
        stride=stride,
        offset=offset,
        hex=hex,
        wireshark=wireshark,
    )


def octets_view(
    member: Any, con: AnyConstruct, doc: str, *, form: Form | None = None, when: Any = None, wireshark: str = ""
) -> Any:
    """Declare the bytes of a field, given as `this.field`, that is declared with the construct `con`."""
    source, _ = infer_form(con)
    return OctetsView(
        form or Octets(source.bits), doc, expression=member, when=when, source=source, wireshark=wireshark
    )
