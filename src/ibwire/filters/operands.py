"""Resolving the words of a filter: field names, and literals, which are parsed by the type of their field."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeVar, get_args

from lark import Token

from ibwire.codec import registry
from ibwire.codec.checksums import Status
from ibwire.codec.fields import NamedValue
from ibwire.codec.forms import (
    Address,
    Form,
    IpAddress,
    MacAddress,
    Nanoseconds,
    Octets,
    Seconds,
    Text,
    Unsigned,
    UnsignedArray,
)
from ibwire.errors import UnknownNameError
from ibwire.filters.errors import ParseError, make_unsupported_error, quote, shorten
from ibwire.filters.tree import Range

# Dots also separate the digits of numbers, addresses and bytes.
_DOTTED_NAME = re.compile(r"(?![0-9A-Fa-f.]+$)[A-Za-z_]\w*\.[\w./-]+")


@dataclass(frozen=True)
class FilterField:
    """A field in a filter, with the name that the user typed for it."""

    name: str
    # The widest field, if the name stands for several.
    entry: NamedValue
    # Whether it is an array whose items are tested one by one, as in Wireshark.
    by_item: bool = False

    @property
    def form(self) -> Form:
        form = self.entry.form
        return Unsigned(form.width) if self.by_item and isinstance(form, UnsignedArray) else form

    def compared_with(self, word: Token) -> "FilterField":
        """Return this field as it is compared with `word`: an array whole with a quoted list, by item with a number."""
        is_number = word.type != "STRING" and not is_field_name(word)
        return FilterField(self.name, self.entry, by_item=is_number and isinstance(self.entry.form, UnsignedArray))

    @property
    def is_number(self) -> bool:
        return isinstance(self.form, Unsigned | Seconds)

    @property
    def bounds(self) -> Range | None:
        """The field's least and greatest values, or None if they cannot be compared as integers."""
        if isinstance(self.form, Seconds | Nanoseconds):
            return -(2**63), 2**63 - 1
        return (0, 2**self.form.bits - 1) if isinstance(self.form, Unsigned | Address) else None

    def __str__(self) -> str:
        return f"{self.name} ({self.form})"


def is_field_name(word: Token) -> bool:
    """Return whether a word looks like a field name, even a misspelt one: `ip.proto` does, and `udp` does not."""
    return word.type == "WORD" and _DOTTED_NAME.fullmatch(word) is not None


def resolve_field(word: Token) -> FilterField:
    entries = [entry for entry in _lookup(word) if isinstance(entry, NamedValue)]
    if not entries:
        raise make_unsupported_error(
            "comparison of a whole header or frame", word, "name a field, such as icrc.status or payload.data"
        )
    return FilterField(str(word), max(entries, key=lambda entry: entry.form.bits or 0))


def resolve_presence_name(word: Token) -> str:
    """Return the name that a presence test looks up: the word or, for a group like `icrc`, its first field."""
    if word not in registry.SPECS and (first := _find_first_fact(word)):
        return first
    _lookup(word)
    return str(word)


def _find_first_fact(group: str) -> str | None:
    return next((fact.name for fact in registry.GENERATED_FIELDS.values() if fact.group == group), None)


def _lookup(word: Token) -> tuple[object, ...]:
    if word.type == "STRING" or not word[0].isalpha():
        raise ParseError(f"a field is needed here, and {quote(word)} is a value", word)
    if sign := re.search("[-/]", word):
        _lookup(word.update(value=word[: sign.start()]))
        raise make_unsupported_error("arithmetic", (word.start_pos or 0) + sign.start())
    try:
        return registry.lookup(shorten(word))
    except UnknownNameError as error:
        if _find_first_fact(word):
            return ()
        raise ParseError(str(error), word) from None


T = TypeVar("T")

_INTEGER = re.compile(r"[-+]?(?:0x[0-9a-f]+|0b[01]+|0o[0-7]+|(?P<octal>0[0-7]*)|[1-9][0-9]*)", re.IGNORECASE)
_SECONDS = re.compile(r"[-+]?([0-9]+|[0-9]*\.[0-9]+)(e[-+]?[0-9]{1,2})?", re.IGNORECASE)
_BYTES = re.compile(r"(?:0x|:)?((?:[0-9a-f]{2}[-:.]?)*[0-9a-f]{2})", re.IGNORECASE)
_ESCAPE = re.compile(rb"\\(x[0-9A-Fa-f]{1,2}|[0-7]{1,3}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|.)", re.DOTALL)
_ESCAPED_BYTES = dict(zip(b"abfnrtv\\'\"?", b"\a\b\f\n\r\t\v\\'\"?", strict=True))
_BOOLEANS = {"true": 1, "false": 0}
_STATUSES = {status: status for status in get_args(Status)}
# An error message lists a field's named values if there are at most this many.
_MAX_LISTED_VALUES = 6


def parse_range(field: FilterField, word: Token) -> Range:
    """Parse a literal for a numeric or address field into an inclusive range: one value, or a whole subnet."""
    _refuse_field(word)
    try:
        match field.form:
            case IpAddress() as form:
                return _parse_subnet(form, _get_text(word))
            case MacAddress() as form:
                number = int.from_bytes(form.raw(_parse_hex(_get_text(word))))
            case Seconds():
                number = _parse_seconds_as_ns(word)
            case _:
                number = _parse_number(field, word)
    except ValueError:
        raise _bad_value_error(field, word) from None
    if field.bounds and not field.bounds[0] <= number <= field.bounds[1]:
        least, most = (int(bound / 1e9) if isinstance(field.form, Seconds) else bound for bound in field.bounds)
        raise ParseError(f"{quote(word)} does not fit {field}, which holds {least} to {most}", word)
    return number, number


def parse_value(field: FilterField, word: Token) -> Any:
    """Parse a literal for a text, bytes or array field into the value that a frame would give."""
    _refuse_field(word)
    form = field.form
    try:
        if isinstance(form, UnsignedArray):
            numbers = tuple(map(_parse_integer, _get_text(word).replace(",", " ").split()))
            return form.value(form.raw(numbers)) if form.bits else numbers
        if isinstance(form, Text) and field.entry.attribute.endswith("status"):
            return _lookup_named_value(field, word, _STATUSES)
        return _get_text(word) if isinstance(form, Text) else form.raw(parse_text_or_bytes(field, word))
    except ValueError:
        raise _bad_value_error(field, word) from None


def parse_text_or_bytes(field: FilterField, word: Token) -> bytes | str:
    """Parse a literal of any length: as text for a text field, and otherwise as bytes."""
    if isinstance(field.form, Text):
        return _get_text(word)
    try:
        return _unquote(word) if word.type == "STRING" else _parse_hex(word)
    except ValueError:
        raise _bad_value_error(field, word) from None


def _refuse_field(word: Token) -> None:
    if is_field_name(word):
        raise make_unsupported_error(
            "fields in sets or masks", word, f"a value is needed in place of {resolve_field(word).name}"
        )


def _bad_value_error(field: FilterField, word: Token) -> ParseError:
    cause = f"{quote(word)} is not a value of {field}"
    if field.is_number and re.fullmatch(r"[\w.]+[-/][\w.]+", word):
        return make_unsupported_error("arithmetic", word, "a range is written in {1..5}")
    if field.is_number and re.fullmatch("0[0-9]+", word):
        cause += "; a leading 0 makes a number octal"
    elif isinstance(field.form, Octets):
        cause += '; write bytes as 01:02:03 or as "text"'
    elif isinstance(field.form, UnsignedArray):
        cause += '; write its numbers in quotes, as "1 2 3"'
    return ParseError(cause, word)


def _parse_number(field: FilterField, word: Token) -> int:
    text, bits = _get_text(word), field.form.bits or 0
    # Wireshark prints bare hex digits only for bytes, and reads them back as it prints them.
    if field.entry.aliases.get(field.name) == f"0{bits // 4}x" and not text.lower().startswith("0x"):
        if not _BYTES.fullmatch(text) or len(_parse_hex(text)) != bits // 8:
            cause = f"{field.name} is {bits // 8} bytes, as in Wireshark; write them all, or a number that starts 0x"
            raise ParseError(cause, word)
        return int.from_bytes(_parse_hex(text))
    if word[0] in "'\u2018\u2019" and len(character := _unquote(word)) == 1:
        return character[0]
    names = field.entry.names or (_BOOLEANS if bits == 1 else {})
    return int(_lookup_named_value(field, word, names)) if names and text[:1].isalpha() else _parse_integer(text)


def _parse_integer(text: str) -> int:
    if not (match := _INTEGER.fullmatch(text)):
        raise ValueError
    return int(text, 8 if match["octal"] else 0)


def _parse_seconds_as_ns(word: Token) -> int:
    if not _SECONDS.fullmatch(text := _get_text(word)):
        raise ValueError
    nanoseconds = Fraction(text) * 10**9
    if nanoseconds.denominator != 1:
        raise ParseError(f"{quote(word)} is finer than a nanosecond", word)
    return nanoseconds.numerator


def _parse_subnet(form: IpAddress, text: str) -> Range:
    address, slash, prefix = text.partition("/")
    if slash and not (prefix.isascii() and prefix.isdigit() and int(prefix) <= form.bits):
        raise ValueError
    hosts = (1 << form.bits - int(prefix)) - 1 if slash else 0
    number = int.from_bytes(form.raw(address))
    return number & ~hosts, number | hosts


def _parse_hex(text: str) -> bytes:
    if not (match := _BYTES.fullmatch(text)):
        raise ValueError
    return bytes.fromhex(re.sub("[-:.]", "", match[1]))


def _lookup_named_value(field: FilterField, word: Token, values: Mapping[str, T]) -> T:
    """Return the value that a word names, ignoring case."""
    names, typed = {name.lower(): name for name in values}, _get_text(word).lower()
    if typed in names:
        return values[names[typed]]
    near = [name for name in names if name.endswith(f"_{typed}")][:3]
    near = near or difflib.get_close_matches(typed[:100], names, n=1)
    cause = f"{field.name} has no value called {quote(_get_text(word))}"
    if near:
        cause += f"; did you mean {' or '.join(names[name] for name in near)}?"
    elif len(values) <= _MAX_LISTED_VALUES:
        cause += f"; it has {', '.join(values)}"
    raise ParseError(cause, word)


def _get_text(word: Token) -> str:
    return _unquote(word).decode(errors="replace") if word.type == "STRING" else str(word)


def _unquote(word: Token) -> bytes:
    """Return a quoted string's bytes: UTF-8, with C escapes unless it is a raw string."""

    def unescape(match: re.Match[bytes]) -> bytes:
        letter, digits = match[1][:1], match[1][1:]
        if letter.isdigit():
            return bytes([int(match[1], 8)])
        if digits:
            return bytes([int(digits, 16)]) if letter == b"x" else chr(int(digits, 16)).encode()
        return bytes([_ESCAPED_BYTES[letter[0]]])

    is_raw = word[0] == "r"
    try:
        # Python hands over a command line's bytes that are not UTF-8 as surrogates.
        data = word[1 + is_raw : -1].encode(errors="surrogateescape")
        return data if is_raw else _ESCAPE.sub(unescape, data)
    except (KeyError, ValueError, OverflowError):
        raise ParseError(r"this string has a bad escape or character; a backslash is written \\", word) from None
