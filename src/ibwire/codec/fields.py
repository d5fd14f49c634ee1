"""Everything that has a name of the form `header.field`."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from enum import Enum, IntEnum
from typing import Any, Self

from ibwire.codec.forms import Address, AnyConstruct, Characters, Extent, Form, Numbers, Unsigned, mentioned, recognise
from ibwire.codec.privacy import Host, Identity, Key, Label, Memory
from ibwire.codec.roles import Role
from ibwire.errors import EncodeError


@dataclass(eq=False, repr=False)
class Entry:
    """A named value: what it is, and how it reads."""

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
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    @property
    def group(self) -> str:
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
        """A `format` specification, or "" if this is no number."""
        if not isinstance(self.form, Unsigned | Numbers):
            return ""
        bits = self.form.width if isinstance(self.form, Numbers) else self.form.bits
        return f"#0{2 + -(-bits // 4)}x" if self.hex else "d"

    def text(self, value: Any, typed_as: str = "") -> str:
        """The value alone, as tshark prints it if the name typed was Wireshark's."""
        number_format = self.aliases.get(typed_as, self.number_format)
        if isinstance(self.form, Numbers):
            return ("," if typed_as in self.aliases else " ").join([format(each, number_format) for each in value])
        return format(value, number_format) if number_format else self.form.text(value)

    def explain(self, value: Any) -> str:
        """What the value means, or "" if there is nothing to add."""
        if self.meaning:
            return self.meaning(value)
        return value.name if isinstance(value, Enum) else ""


@dataclass(eq=False, repr=False, kw_only=True)
class Field(Entry):
    """Bits on the wire."""

    construct: AnyConstruct
    extent: Extent | None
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
        """The greatest number that its bits hold."""
        return (1 << (self.form.bits or 0)) - 1

    @property
    def may_be_none(self) -> bool:
        """It is computed unless given, or it is there only when a flag says so."""
        return self.role is not None or (self.extent is not None and self.form.bits is not None)

    def raw(self, value: Any) -> Any:
        """`value` as a header stores it."""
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
class View(Entry):
    """A number worked out from the fields of one header. Its expressions work on ints and arrays alike."""

    expression: Callable[[Any], Any]
    when: Callable[[Any], Any] | None

    @property
    def reads(self) -> tuple[str, ...]:
        return mentioned((self.expression, self.when))

    def of(self, fields: Mapping[str, Any]) -> Any:
        if any(fields[name] is None for name in self.reads) or (self.when and not self.when(fields)):
            return None
        number: int = self.expression(fields)
        return self.enum._value2member_map_.get(number, number) if self.enum else number


@dataclass(eq=False, repr=False, kw_only=True)
class ListView(View):
    """One member of each record in a field: `width` bits, `offset` bits into every `stride` bytes."""

    width: int
    stride: int
    offset: int

    def of(self, fields: Mapping[str, Any]) -> tuple[int, ...]:
        records, stride = self.expression(fields), self.stride
        if isinstance(records, bytes):
            records = [int.from_bytes(records[at : at + stride]) for at in range(0, len(records) - stride + 1, stride)]
        shift, mask = 8 * stride - self.offset - self.width, (1 << self.width) - 1
        return tuple(record >> shift & mask for record in records)


@dataclass(eq=False, repr=False, kw_only=True)
class Fact(Entry):
    """Something about a whole packet or frame."""

    read: Callable[[Any], Any]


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
    form, extent = recognise(con)
    identifies = identifies or (
        Host() if isinstance(form, Address) else Label() if isinstance(form, Characters) else None
    )
    return Field(
        form,
        doc,
        construct=con,
        extent=extent,
        default=default,
        role=role,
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
    """Declare a field like an earlier one, but for these options. Wireshark's name is not taken over."""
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
    """Declare another reading of a header's fields, as a `this` expression. It is None unless `when` holds."""
    return View(Unsigned(bits), doc, expression=expression, when=when, hex=hex, enum=enum, wireshark=wireshark)


def list_view(
    records: Any, doc: str, *, stride: int, offset: int, bits: int, hex: bool = False, wireshark: str = ""
) -> Any:
    """Declare a member of the records that a field holds, as `this.field`. It reads as a tuple, an item a record."""
    return ListView(
        Numbers(None, bits),
        doc,
        expression=records,
        when=None,
        width=bits,
        stride=stride,
        offset=offset,
        hex=hex,
        wireshark=wireshark,
    )
