"""`Term`, an expression with its type, and the terms that the names in a filter stand for."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from lark import Token

from ibwire.codec import registry
from ibwire.codec.fields import GeneratedField, NamedValue
from ibwire.codec.forms import AbsoluteTime, Address, Form, Octets, Seconds, Text, Unsigned, UnsignedArray
from ibwire.errors import UnknownNameError
from ibwire.filters.errors import ParseError, quote, shorten
from ibwire.filters.ranges import Range
from ibwire.filters.tree import Call, Constant, Expression, Field, FrameData, HeaderBytes, Items

# Dots also separate the digits of numbers, addresses and bytes.
_DOTTED_NAME = re.compile(r"(?![0-9A-Fa-f.]+$)[A-Za-z_]\w*\.[\w./-]+")


@dataclass(frozen=True)
class Integer(Form):
    """The type of a computed number, which has a sign and no fixed size."""

    bits: None = None

    def __str__(self) -> str:
        return "integer"


@dataclass(frozen=True)
class Term:
    """One side of a test, or a part of one."""

    # What an error message calls it.
    label: str
    form: Form
    value: Expression
    # The value as an integer, if it is a number, a time, an address or a slice of fixed size.
    number: Expression | None = None
    # The field whose named values apply: the widest, if a name stands for several.
    entry: NamedValue | None = None

    @classmethod
    def of_number(cls, label: str, form: Form, number: Expression, entry: NamedValue | None = None) -> "Term":
        """Return the term whose `number` is given."""
        if not isinstance(form, Address | Octets):
            return cls(label, form, number, number, entry)
        size = (form.bits or 0) // 8
        return cls(label, form, call(lambda each: form.value(each.to_bytes(size)), number), number, entry)

    @property
    def kind(self) -> object:
        """The class of its type. Terms of one kind can be compared, whatever their sizes."""
        if isinstance(self.form, Unsigned):
            return Integer
        return next(
            (cls for cls in (Integer, Seconds, AbsoluteTime, Octets, Text) if isinstance(self.form, cls)), self.form
        )

    @property
    def is_number(self) -> bool:
        return self.kind in (Integer, Seconds)

    @property
    def is_bytes_in_wireshark(self) -> bool:
        # Wireshark prints bare hex digits only for bytes, and reads them back as it prints them.
        return bool(self.entry and self.entry.aliases.get(self.label) == f"0{(self.form.bits or 0) // 4}x")

    @property
    def choices(self) -> Callable[[], Iterable[str]] | None:
        return self.entry.choices if isinstance(self.entry, GeneratedField) else None

    def by_item(self) -> "Term":
        """Return an array as its items, each an occurrence as in Wireshark. Any other term stays as it is."""
        if not isinstance(self.form, UnsignedArray):
            return self
        return Term.of_number(self.label, Unsigned(self.form.width), Items(self.value), self.entry)

    def with_payload(self) -> "Term":
        """Return a header with all the bytes that follow it. Any other term stays as it is."""
        return (
            replace(self, value=HeaderBytes(self.value.header, True)) if isinstance(self.value, HeaderBytes) else self
        )

    def to_sequence(self, action: str, position: Token) -> Expression:
        """Return the term as text or bytes, for an `action` that needs one of them."""
        form = self.form
        if isinstance(form, Address):
            return call(form.raw, self.value)
        if self.is_bytes_in_wireshark and isinstance(form, Unsigned):
            return call(lambda number: number.to_bytes(form.bits // 8), self.value)
        if not isinstance(form, Octets | Text):
            raise ParseError(f"{action} needs bytes or text, not {self}", position)
        return self.value

    def __str__(self) -> str:
        return f"{shorten(self.label)} ({self.form})"


def call(function: Callable[..., Any], *operands: Expression, node: type[Call] = Call) -> Expression:
    """Return the node that calls a function, or the result if the operands are constants."""
    values = [operand.value for operand in operands if isinstance(operand, Constant)]
    return Constant(function(*values)) if len(values) == len(operands) else node(function, operands)


def is_field_name(word: Token) -> bool:
    """Return whether a word looks like a field name, even a misspelt one: `ip.proto` does, and `udp` does not."""
    return word.type == "WORD" and _DOTTED_NAME.fullmatch(word) is not None


def resolve_name(word: Token, layers: tuple[Range, ...] = ()) -> Term:
    """Return the term for a field, or for the bytes of a header, the frame or a part of it such as `data`."""
    if word == "frame" and not layers:
        return Term("frame", Octets(), FrameData())
    name = f"{word}.data" if _find_first_generated_field(word) and registry.is_registered(f"{word}.data") else str(word)
    field = resolve_presence(word.update(value=name), layers)
    if field.name != name:
        raise ParseError(f"{name} is a group of fields; name one, such as {field.name}", word)
    entries = [entry for entry in registry.lookup(name) if isinstance(entry, NamedValue)]
    if not entries:
        # Wireshark's `infiniband` is the whole packet, where its other protocols are only their headers.
        return Term(name, Octets(), HeaderBytes(field, with_payload=name == "infiniband"))
    entry = max(entries, key=lambda entry: entry.form.bits or 0)
    form = entry.form
    if isinstance(form, AbsoluteTime):
        return Term.of_number(name, form, Field("frame.time_ns"))
    if isinstance(form, Address):
        return Term(name, form, field, call(lambda address: int.from_bytes(form.raw(address)), field), entry)
    return Term(name, form, field, field if isinstance(form, Unsigned | Seconds) else None, entry)


def resolve_presence(word: Token, layers: tuple[Range, ...] = ()) -> Field:
    """Return what a presence test looks up: the word or, for a group like `icrc`, its first field."""
    if word.type == "STRING" or not (word[0].isalpha() or word[0] == "_"):
        raise ParseError(f"a field is needed here, and {quote(word)} is a value", word)
    name = _find_first_generated_field(word) or word[:100]
    try:
        entry = registry.lookup(name)[0]
    except UnknownNameError as error:
        raise ParseError(str(error), word) from None
    if layers and isinstance(entry, GeneratedField):
        raise ParseError(f"{word} is in no header, so it has no layers", word)
    return Field(name, layers)


def _find_first_generated_field(group: str) -> str | None:
    if group in registry.SPECS:
        return None
    return next((each.name for each in registry.GENERATED_FIELDS.values() if each.group == group), None)
