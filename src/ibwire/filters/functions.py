"""The functions that a filter can call."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from lark import Token

from ibwire.codec import registry
from ibwire.codec.forms import AbsoluteTime, Address, Octets, Seconds, Text, Unsigned
from ibwire.dates import format_date
from ibwire.filters.errors import ParseError, shorten
from ibwire.filters.terms import Integer, Term, call
from ibwire.filters.tree import Arithmetic, Count, Expression, Extreme, HeaderBytes


def check_call(name: Token, count: int) -> None:
    """Refuse a call of an unknown function, or with the wrong number of arguments."""
    if name not in (known := [*_UNARY, *_EXTREMES]):
        cause = registry.format_unknown_name("function", shorten(name), known)
        raise ParseError(cause if cause.endswith("?") else f"{cause}; there are {', '.join(sorted(known))}", name)
    if name in _UNARY and count != 1:
        raise ParseError(f"{name} takes one argument", name)


def build_call(name: Token, arguments: Sequence[Term]) -> Term:
    label, first = f"{name}({', '.join(each.label for each in arguments)})", arguments[0]
    if name in _EXTREMES:
        return _build_extreme(label, name, arguments)
    build, form = _UNARY[name]
    if (value := build(first)) is None:
        raise ParseError(f"{name} does not take {first}", name)
    return Term(label, form, value) if isinstance(form, Text) else Term.of_number(label, form or first.form, value)


def _build_extreme(label: str, name: Token, arguments: Sequence[Term]) -> Term:
    first, numbers = arguments[0], []
    for each in arguments:
        if not each.number:
            raise ParseError(f"{name} takes numbers, times, addresses or slices of fixed size, not {each}", name)
        if each.form != first.form and not each.kind is first.kind is Integer:
            raise ParseError(f"{first} cannot be compared with {each}", name)
        numbers.append(each.number)
    form = Integer() if first.kind is Integer else first.form
    return Term.of_number(label, form, Extreme(_EXTREMES[name], tuple(numbers)))


def _build_length(term: Term) -> Expression | None:
    if term.kind is Text:
        return call(lambda text: len(text.encode(errors="replace")), term.value)
    if term.kind is Octets:
        return call(len, term.value)
    size = _count_bytes(term)
    return call(lambda _: size, term.value) if size else None


def _count_bytes(term: Term) -> int:
    return -(-term.form.bits // 8) if isinstance(term.form, Unsigned | Address) else 0


def _build_count(term: Term) -> Expression:
    if isinstance(term.value, HeaderBytes):
        # All its layers, so that a protocol of several headers counts once.
        header = term.value.header
        return Count(replace(header, layers=header.layers or ((1, -1),)))
    return Count(term.value)


def _build_absolute(term: Term) -> Expression | None:
    return call(abs, term.value, node=Arithmetic) if term.is_number else None


def _build_case(change: Callable[[str], str], term: Term) -> Expression | None:
    return call(change, term.value) if term.kind is Text else None


def _build_string(term: Term) -> Expression | None:
    if term.kind is Octets:
        return call(lambda data: data.hex(":"), term.value)
    if term.kind is AbsoluteTime:
        return call(_format_date_if_any, term.value)
    if term.kind is Seconds:
        return call(lambda ns: f"{'-' * (ns < 0)}{abs(ns) // 10**9}.{abs(ns) % 10**9:09}", term.value)
    return _build_decimal(term) or term.value


def _format_date_if_any(time_ns: int) -> str | None:
    # Arithmetic can give a time that no calendar reaches.
    return format_date(time_ns) if abs(time_ns) < 2**64 else None


def _build_decimal(term: Term) -> Expression | None:
    return call("{:d}".format, term.value) if term.kind is Integer else None


def _build_hex(term: Term) -> Expression | None:
    return call(f"{{:#0{2 + 2 * _count_bytes(term)}x}}".format, term.value) if term.kind is Integer else None


def _build_value_name(term: Term) -> Expression | None:
    names = {int(number): name for name, number in reversed(term.entry.names.items())} if term.entry else {}
    return call(names.get, term.value) if names else None


# How each function of one argument is built, which gives None for a wrong type, and the type of its result.
_UNARY: dict[str, tuple[Callable[[Term], Expression | None], Integer | Text | None]] = {
    "len": (_build_length, Integer()),
    "count": (_build_count, Integer()),
    "abs": (_build_absolute, None),  # the argument's
    "upper": (partial(_build_case, str.upper), Text()),
    "lower": (partial(_build_case, str.lower), Text()),
    "string": (_build_string, Text()),
    "dec": (_build_decimal, Text()),
    "hex": (_build_hex, Text()),
    "vals": (_build_value_name, Text()),
}
_EXTREMES: dict[str, Callable[..., int]] = {"min": min, "max": max}
