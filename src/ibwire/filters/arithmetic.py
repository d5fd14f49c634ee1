"""The arithmetic operators and the bit mask. Integers are exact, whatever their size, and never wrap."""

import operator
from collections.abc import Callable
from typing import Any

from lark import Token

from ibwire.codec.forms import AbsoluteTime, Address, Form, Octets, Seconds
from ibwire.filters.errors import ParseError
from ibwire.filters.terms import Integer, Term, call
from ibwire.filters.tree import Arithmetic, Constant, Division


def _divide(left: Any, right: Any) -> Any:
    """Return the quotient rounded towards zero, as in Wireshark. The operands are integers or arrays of them."""
    return abs(left) // abs(right) * (1 - 2 * ((left < 0) != (right < 0)))


def _take_remainder(left: Any, right: Any) -> Any:
    return abs(left) % abs(right) * (1 - 2 * (left < 0))


_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%": _take_remainder,
}
# For two kinds of operand, the type of the result of each operator that takes them.
_RESULTS: dict[tuple[object, object], dict[str, Form]] = {
    (Integer, Integer): dict.fromkeys("+-*/%", Integer()),
    (Seconds, Seconds): dict.fromkeys("+-%", Seconds()),
    (Seconds, Integer): dict.fromkeys("*/", Seconds()),
    (Integer, Seconds): {"*": Seconds()},
    (AbsoluteTime, Seconds): dict.fromkeys("+-", AbsoluteTime()),
    (Seconds, AbsoluteTime): {"+": AbsoluteTime()},
    (AbsoluteTime, AbsoluteTime): {"-": Seconds()},
}


def choose_literal_type(symbol: Token, other: Term, *, is_quoted: bool) -> Term:
    """Return a term of the type that a literal has if an operator joins it with `other`."""
    if symbol not in _FUNCTIONS or (other.kind is AbsoluteTime and is_quoted):
        return other
    form = Seconds() if other.kind in (Seconds, AbsoluteTime) and symbol in "+-%" else Integer()
    return Term.of_number(f"an operand of {symbol}", form, Constant(0))


def build_arithmetic(left: Term, symbol: Token, right: Term) -> Term:
    label = f"{left.label} {symbol} {right.label}"
    if symbol not in _FUNCTIONS:
        return _build_mask(label, left, symbol, right)
    form = _RESULTS.get((left.kind, right.kind), {}).get(symbol)
    if not (form and left.number and right.number):
        raise ParseError(f"{symbol} cannot join {left} and {right}", symbol)
    node = Division if symbol in "/%" else Arithmetic
    if node is Division and right.number == Constant(0):
        raise ParseError("this divides by zero", symbol)
    return Term.of_number(label, form, call(_FUNCTIONS[symbol], left.number, right.number, node=node))


def _build_mask(label: str, left: Term, symbol: Token, right: Term) -> Term:
    are_integers = left.kind is right.kind is Integer
    are_same_bytes = left.form == right.form and isinstance(left.form, Address | Octets)
    if (are_integers or are_same_bytes) and left.number and right.number:
        number = call(operator.and_, left.number, right.number, node=Arithmetic)
        if left.form != right.form:
            return Term.of_number(label, Integer(), number)
        # A masked field is compared with the same values as the field, and is called by its name.
        return Term.of_number(left.label if left.entry else label, left.form, number, left.entry)
    if not all(isinstance(each.form, Address | Octets) for each in (left, right)):
        raise ParseError(f"& joins two integers, addresses or runs of bytes, not {left} and {right}", symbol)
    return Term(label, Octets(), call(_mask_bytes, left.to_sequence("&", symbol), right.to_sequence("&", symbol)))


def _mask_bytes(left: bytes, right: bytes) -> bytes:
    """Return the AND of two runs of bytes, as far as the shorter goes."""
    return bytes(map(operator.and_, left, right))
