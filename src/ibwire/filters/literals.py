"""Parsing the values that a filter spells out, each by the type of what it is compared with."""

import difflib
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, TypeVar

from lark import Token

from ibwire.codec.forms import (
    AbsoluteTime,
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
from ibwire.dates import parse_date
from ibwire.filters.errors import ParseError, quote
from ibwire.filters.ranges import Range
from ibwire.filters.terms import Term

T = TypeVar("T")

_INTEGER = re.compile(r"[-+]?(?:0x[0-9a-f]+|0b[01]+|0o[0-7]+|(?P<octal>0[0-7]*)|[1-9][0-9]*)", re.IGNORECASE)
_SECONDS = re.compile(r"[-+]?([0-9]+|[0-9]*\.[0-9]+)(e[-+]?[0-9]{1,2})?", re.IGNORECASE)
_BYTES = re.compile(r"(?:0x|:)?((?:[0-9a-f]{2}[-:.]?)*[0-9a-f]{2}|[0-9a-f])", re.IGNORECASE)
_ESCAPE = re.compile(rb"\\(x[0-9A-Fa-f]{1,2}|[0-7]{1,3}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|.)", re.DOTALL)
_ESCAPED_BYTES = dict(zip(b"abfnrtv\\'\"?", b"\a\b\f\n\r\t\v\\'\"?", strict=True))
_BOOLEANS = {"true": 1, "false": 0}
# An error message lists a field's named values if there are at most this many.
_MAX_LISTED_VALUES = 6


def parse_range(term: Term, word: Token) -> Range:
    """Parse a literal for a term that has a `number` into an inclusive range: one value, or a whole subnet."""
    try:
        match term.form:
            case IpAddress() as form:
                return _parse_subnet(form, _get_text(word))
            case MacAddress() as form:
                return (int.from_bytes(form.raw(_parse_hex(_get_text(word)))),) * 2
            case Octets():
                return (_parse_slice_value(term, word),) * 2
            case AbsoluteTime():
                return (parse_date(_get_text(word)),) * 2
            case Seconds():
                number = _parse_seconds_as_ns(word)
            case _:
                number = _parse_number(term, word)
    except (ValueError, OverflowError):
        raise _bad_value_error(term, word) from None
    least, most = _get_bounds(term.form)
    if not least <= number <= most:
        least, most = (int(bound / 1e9) if isinstance(term.form, Seconds) else bound for bound in (least, most))
        raise ParseError(f"{quote(word)} does not fit {term}, which holds {least} to {most}", word)
    return number, number


def parse_value(term: Term, word: Token) -> Any:
    """Parse a literal for text, bytes or an array into the value that a frame would give."""
    form = term.form
    try:
        if isinstance(form, UnsignedArray):
            numbers = tuple(map(parse_integer, _get_text(word).replace(",", " ").split()))
            return form.value(form.raw(numbers)) if form.bits else numbers
        if term.choices:
            return _lookup_named_value(term, word, {choice: choice for choice in term.choices()})
        return _get_text(word) if isinstance(form, Text) else form.raw(parse_text_or_bytes(term, word))
    except ValueError:
        raise _bad_value_error(term, word) from None


def parse_text_or_bytes(term: Term, word: Token) -> bytes | str:
    """Parse a literal of any length: as text if the term is text, and otherwise as bytes."""
    if isinstance(term.form, Text):
        return _get_text(word)
    try:
        return unquote(word) if word.type == "STRING" else _parse_hex(word)
    except ValueError:
        raise _bad_value_error(term, word) from None


def _get_bounds(form: Form) -> Range:
    if isinstance(form, Seconds | Nanoseconds):
        return -(2**63), 2**63 - 1
    return (0, 2**form.bits - 1) if isinstance(form, Unsigned) else (-(2**64), 2**64)


def _bad_value_error(term: Term, word: Token) -> ParseError:
    cause = f"{quote(word)} is not a value of {term}"
    if isinstance(term.form, Octets):
        cause += '; write bytes as 01:02:03 or as "text"'
    elif isinstance(term.form, UnsignedArray):
        cause += '; write its numbers in quotes, as "1 2 3"'
    elif isinstance(term.form, AbsoluteTime):
        cause += '; write "2026-12-25 06:15:39", and after it UTC or an offset such as +01:00 unless it is local time'
    elif term.is_number and re.fullmatch(r"\w+-\w+", word):
        cause += "; a subtraction is written 5 - 1, and a range in {1..5}"
    elif term.is_number and re.fullmatch("0[0-9]+", word):
        cause += "; a leading 0 makes a number octal"
    return ParseError(cause, word)


def _parse_slice_value(term: Term, word: Token) -> int:
    """Parse the bytes of a slice of fixed size. A number that starts with 0x may leave out its leading zeros."""
    if re.fullmatch("0x[0-9a-f]+", word, re.IGNORECASE):
        return Unsigned(term.form.bits or 0).raw(int(word, 16))
    return int.from_bytes(parse_value(term, word))


def _parse_number(term: Term, word: Token) -> int:
    text, bits = _get_text(word), term.form.bits or 0
    if term.is_bytes_in_wireshark and not text.lower().startswith("0x"):
        if not _BYTES.fullmatch(text) or len(_parse_hex(text)) != bits // 8:
            cause = f"{term.label} is {bits // 8} bytes, as in Wireshark; write them all, or a number that starts 0x"
            raise ParseError(cause, word)
        return int.from_bytes(_parse_hex(text))
    if word[0] in "'\u2018\u2019" and len(character := unquote(word)) == 1:
        return character[0]
    names = (term.entry and term.entry.names) or (_BOOLEANS if bits == 1 else {})
    return int(_lookup_named_value(term, word, names)) if names and text[:1].isalpha() else parse_integer(text)


def parse_integer(text: str) -> int:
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
    return bytes.fromhex(re.sub("[-:.]", "", match[1]).zfill(2))


def _lookup_named_value(term: Term, word: Token, values: Mapping[str, T]) -> T:
    """Return the value that a word names, ignoring case."""
    names, typed = {name.lower(): name for name in values}, _get_text(word).lower()
    if typed in names:
        return values[names[typed]]
    near = [name for name in names if name.endswith(f"_{typed}")][:3]
    near = near or difflib.get_close_matches(typed[:100], names, n=1)
    cause = f"{term.label} has no value called {quote(_get_text(word))}"
    if near:
        cause += f"; did you mean {' or '.join(names[name] for name in near)}?"
    elif len(values) <= _MAX_LISTED_VALUES:
        cause += f"; it has {', '.join(values)}"
    raise ParseError(cause, word)


def _get_text(word: Token) -> str:
    return unquote(word).decode(errors="replace") if word.type == "STRING" else str(word)


def unquote(word: Token) -> bytes:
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
        cause = r'this string has a bad escape or character; a backslash is written \\, or the string as r"..."'
        raise ParseError(cause, word) from None
