"""How a value is written. The field that it is compared with decides how it reads."""

import difflib
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, TypeVar, get_args

from lark import Token

from ibwire.codec.crcs import Status
from ibwire.codec.forms import IpAddress, MacAddress, Numbers, Octets, Seconds, Text
from ibwire.filters.mistakes import MistakeError, lacking, quoted
from ibwire.filters.names import Subject, names_field, subject
from ibwire.filters.ranges import Range

T = TypeVar("T")

_INTEGER = re.compile(r"[-+]?(?:0x[0-9a-f]+|0b[01]+|0o[0-7]+|(?P<octal>0[0-7]*)|[1-9][0-9]*)", re.IGNORECASE)
_SECONDS = re.compile(r"[-+]?([0-9]+|[0-9]*\.[0-9]+)(e[-+]?[0-9]{1,2})?", re.IGNORECASE)
_BYTES = re.compile(r"(?:0x|:)?((?:[0-9a-f]{2}[-:.]?)*[0-9a-f]{2})", re.IGNORECASE)
_ESCAPE = re.compile(rb"\\(x[0-9A-Fa-f]{1,2}|[0-7]{1,3}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|.)", re.DOTALL)
_ESCAPED = dict(zip(b"abfnrtv\\'\"?", b"\a\b\f\n\r\t\v\\'\"?", strict=True))
_TRUTHS = {"true": 1, "false": 0}
_STATUSES = {status: status for status in get_args(Status)}
# With no more names than this, a message lists them all.
_FEW = 6


def span(field: Subject, word: Token) -> Range:
    """The integers that a value stands for, in a field that has bounds: one, or all of a subnet."""
    _refuse_field(word)
    try:
        match field.form:
            case IpAddress() as form:
                return _subnet(form, _text(word))
            case MacAddress() as form:
                number = int.from_bytes(form.raw(_hex(_text(word))))
            case Seconds():
                number = _nanoseconds(word)
            case _:
                number = _number(field, word)
    except ValueError:
        raise _not_a_value(field, word) from None
    if field.bounds and not field.bounds[0] <= number <= field.bounds[1]:
        least, most = (int(bound / 1e9) if isinstance(field.form, Seconds) else bound for bound in field.bounds)
        raise MistakeError(f"{quoted(word)} does not fit {field}, which holds {least} to {most}", word)
    return number, number


def value(field: Subject, word: Token) -> Any:
    """A whole value of a field that has no bounds, as a frame would give it."""
    _refuse_field(word)
    form = field.form
    try:
        if isinstance(form, Numbers):
            numbers = tuple(map(_integer, _text(word).replace(",", " ").split()))
            return form.value(form.raw(numbers)) if form.bits else numbers
        if isinstance(form, Text) and field.entry.attribute.endswith("status"):
            return _named(field, word, _STATUSES)
        return _text(word) if isinstance(form, Text) else form.raw(part(field, word))
    except ValueError:
        raise _not_a_value(field, word) from None


def part(field: Subject, word: Token) -> bytes | str:
    """Text for a field of text, or else bytes, of any length."""
    if isinstance(field.form, Text):
        return _text(word)
    try:
        return _unquoted(word) if word.type == "STRING" else _hex(word)
    except ValueError:
        raise _not_a_value(field, word) from None


def _refuse_field(word: Token) -> None:
    if names_field(word):
        raise lacking("fields in sets or masks", word, f"a value is needed in place of {subject(word).name}")


def _not_a_value(field: Subject, word: Token) -> MistakeError:
    cause = f"{quoted(word)} is not a value of {field}"
    if field.is_number and re.fullmatch(r"[\w.]+[-/][\w.]+", word):
        return lacking("arithmetic", word, "a range is written in {1..5}")
    if field.is_number and re.fullmatch("0[0-9]+", word):
        cause += "; a leading 0 makes a number octal"
    elif isinstance(field.form, Octets):
        cause += '; write bytes as 01:02:03 or as "text"'
    elif isinstance(field.form, Numbers):
        cause += '; write its numbers in quotes, as "1 2 3"'
    return MistakeError(cause, word)


def _number(field: Subject, word: Token) -> int:
    text, bits = _text(word), field.form.bits or 0
    # Wireshark prints bare hex digits only for bytes, and reads them back as it prints them.
    if field.entry.aliases.get(field.name) == f"0{bits // 4}x" and not text.lower().startswith("0x"):
        if not _BYTES.fullmatch(text) or len(_hex(text)) != bits // 8:
            cause = f"{field.name} is {bits // 8} bytes, as in Wireshark; write them all, or a number that starts 0x"
            raise MistakeError(cause, word)
        return int.from_bytes(_hex(text))
    if word[0] in "'\u2018\u2019" and len(character := _unquoted(word)) == 1:
        return character[0]
    names = field.entry.names or (_TRUTHS if bits == 1 else {})
    return int(_named(field, word, names)) if names and text[:1].isalpha() else _integer(text)


def _integer(text: str) -> int:
    if not (match := _INTEGER.fullmatch(text)):
        raise ValueError
    return int(text, 8 if match["octal"] else 0)


def _nanoseconds(word: Token) -> int:
    if not _SECONDS.fullmatch(text := _text(word)):
        raise ValueError
    nanoseconds = Fraction(text) * 10**9
    if nanoseconds.denominator != 1:
        raise MistakeError(f"{quoted(word)} is finer than a nanosecond", word)
    return nanoseconds.numerator


def _subnet(form: IpAddress, text: str) -> Range:
    address, slash, prefix = text.partition("/")
    if slash and not (prefix.isascii() and prefix.isdigit() and int(prefix) <= form.bits):
        raise ValueError
    hosts = (1 << form.bits - int(prefix)) - 1 if slash else 0
    number = int.from_bytes(form.raw(address))
    return number & ~hosts, number | hosts


def _hex(text: str) -> bytes:
    if not (match := _BYTES.fullmatch(text)):
        raise ValueError
    return bytes.fromhex(re.sub("[-:.]", "", match[1]))


def _named(field: Subject, word: Token, values: Mapping[str, T]) -> T:
    """The value of this name, in any case."""
    names, typed = {name.lower(): name for name in values}, _text(word).lower()
    if typed in names:
        return values[names[typed]]
    near = [name for name in names if name.endswith(f"_{typed}")][:3]
    near = near or difflib.get_close_matches(typed[:100], names, n=1)
    cause = f"{field.name} has no value called {quoted(_text(word))}"
    if near:
        cause += f"; did you mean {' or '.join(names[name] for name in near)}?"
    elif len(values) <= _FEW:
        cause += f"; it has {', '.join(values)}"
    raise MistakeError(cause, word)


def _text(word: Token) -> str:
    return _unquoted(word).decode(errors="replace") if word.type == "STRING" else str(word)


def _unquoted(word: Token) -> bytes:
    """A string's bytes: UTF-8, with C's escapes unless it is raw."""

    def unescaped(match: re.Match[bytes]) -> bytes:
        kind, digits = match[1][:1], match[1][1:]
        if kind.isdigit():
            return bytes([int(match[1], 8)])
        if digits:
            return bytes([int(digits, 16)]) if kind == b"x" else chr(int(digits, 16)).encode()
        return bytes([_ESCAPED[kind[0]]])

    is_raw = word[0] == "r"
    try:
        # Python hands over a command line's bytes that are not UTF-8 as surrogates.
        data = word[1 + is_raw : -1].encode(errors="surrogateescape")
        return data if is_raw else _ESCAPE.sub(unescaped, data)
    except (KeyError, ValueError, OverflowError):
        raise MistakeError(r"this string has a bad escape or character; a backslash is written \\", word) from None
