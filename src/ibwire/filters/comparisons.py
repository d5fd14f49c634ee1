"""Building the tree nodes of a filter's tests: presence, comparison and set membership."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from lark import Token

from ibwire.codec import registry
from ibwire.codec.forms import Address, Level, Octets, Text, UnsignedArray
from ibwire.filters import literals
from ibwire.filters.errors import ParseError
from ibwire.filters.operands import Operand, build_term, get_token, has_field, is_literal
from ibwire.filters.patterns import compile_search
from ibwire.filters.ranges import Range, merge_ranges, relation_to_ranges
from ibwire.filters.slices import parse_layers
from ibwire.filters.terms import Term, call, resolve_presence
from ibwire.filters.tree import Call, Comparison, Constant, Expression, Holds, InRanges, Node, Or, Present

# The first and the last value of a range. A single value is both.
Member: TypeAlias = tuple[Operand, Operand]

_SYMBOLS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge", "~": "matches"}
_SYMBOLS |= {"===": "all_eq", "!==": "any_ne", "~=": "any_ne"}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_SEARCHES = ("contains", "matches")


def build_presence_test(operand: Operand) -> Node:
    """Return the node for an operand alone: a name or a slice must be there, and a computed value must not be zero."""
    if isinstance(operand, Token):
        return Present(resolve_presence(operand))
    if operand.token.type == "LAYER":
        return Present(resolve_presence(get_token(operand.operands[0]), parse_layers(operand.token)))
    term = build_term(operand)
    if operand.token.type == "SLICE" or term.kind is Text:
        return Present(term.number or term.value)
    return Holds(term.number or call(any, term.value))


def build_comparison(left: Operand, symbol: Token, right: Operand, *, every: bool | None) -> Node:
    """Return the node for `left <symbol> right`. `every` is None without `any` or `all`: the operator decides."""
    quantifier, _, relation = _SYMBOLS.get(symbol, symbol.lower()).rpartition("_")
    if every is None:
        every = quantifier == "all" if quantifier else relation == "ne"
    if relation in _SEARCHES:
        return Holds(_build_search(left, relation, symbol, right), every)
    if _rank_as_subject(right) > _rank_as_subject(left):
        left, relation, right = right, _MIRRORED.get(relation, relation), left
    term = _build_subject(left, right)
    if term.number and (to := _parse_constant_range(term, right)):
        return InRanges(term.number, relation_to_ranges(relation, to), every)
    keys, node = _build_keys(term, [right])
    return Holds(node(getattr(operator, relation), keys), every)


def build_membership_test(operand: Operand, members: Sequence[Member], *, every: bool) -> Node:
    term = _build_subject(operand, members[0][0])
    spans, tests = [], list[Node]()
    for first, last in members:
        if not (span := _parse_constant_span(term, first, last)):
            keys, node = _build_keys(term, [first] if first is last else [first, last])
            tests.append(Holds(node(operator.eq if first is last else _is_between, keys), every))
        elif span[0] > span[1]:
            raise ParseError("this range ends before it starts; write one that wraps around as two", get_token(last))
        else:
            spans.append(span)
    if term.number:
        tests.append(InRanges(term.number, merge_ranges(spans), every))
    else:
        (key,), _ = _build_keys(term, [])
        tests.append(Holds(call(lambda value: any(low <= value <= high for low, high in spans), key), every))
    return Or(tuple(tests)) if tests[1:] else tests[0]


def _rank_as_subject(operand: Operand) -> int:
    """Return how sure it is that an operand reads a frame. The surer side gives its type to the other."""
    return has_field(operand) * (1 + (not isinstance(operand, Token) or registry.is_registered(operand)))


def _build_subject(operand: Operand, other: Operand) -> Term:
    """Return the term that is tested. An array is compared whole with a quoted list or an array, and else by item."""
    term = build_term(operand)
    if not isinstance(term.form, UnsignedArray) or get_token(other).type == "STRING":
        return term
    return term if has_field(other) and isinstance(build_term(other).form, UnsignedArray) else term.by_item()


def _parse_constant_range(term: Term, operand: Operand) -> Range | None:
    """Return the numbers that a constant operand equals, which are many for a subnet. None if it is no constant."""
    if isinstance(operand, Token):
        return literals.parse_range(term, operand) if is_literal(operand, term) else None
    other = build_term(operand, term)
    if not isinstance(other.number, Constant):
        return None
    _check_comparable(term, other, operand)
    return other.number.value, other.number.value


def _parse_constant_span(term: Term, first: Operand, last: Operand) -> tuple[Any, Any] | None:
    """Return the least and the greatest sort key of a set's member, or None if it is no constant."""
    if term.number:
        low, high = (_parse_constant_range(term, each) for each in (first, last))
        return (low[0], high[1]) if low and high else None
    (_, least, most), _ = _build_keys(term, [first, last])
    return (least.value, most.value) if isinstance(least, Constant) and isinstance(most, Constant) else None


def _check_comparable(term: Term, other: Term, operand: Operand) -> None:
    is_address_and_bytes = any(
        isinstance(a.form, Address) and b.kind is Octets for a, b in [(term, other), (other, term)]
    )
    if term.kind != other.kind and not is_address_and_bytes:
        raise ParseError(f"{term} cannot be compared with {other}", get_token(operand))


def _build_keys(term: Term, others: Sequence[Operand]) -> tuple[tuple[Expression, ...], type[Call]]:
    """Return the sort keys of a term and of the operands that it is compared with, and the node that compares them."""
    terms = [term]
    for operand in others:
        other = build_term(operand, term)
        terms.append(other if isinstance(term.form, UnsignedArray) else other.by_item())
        _check_comparable(term, terms[-1], operand)
    is_bytes = isinstance(term.form, Address | Octets)
    numbers = tuple(each.number for each in terms if each.number and (not is_bytes or each.form.bits == term.form.bits))
    if len(numbers) == len(terms):
        return numbers, Comparison
    if isinstance(term.form, Level) and all(
        each.form == term.form or isinstance(each.value, Constant) for each in terms
    ):
        return tuple(call(term.form.order.index, each.value) for each in terms), Call
    return tuple(call(_make_bytes_key(each), each.value) if is_bytes else each.value for each in terms), Call


def _make_bytes_key(term: Term) -> Callable[[Any], tuple[int, bytes]]:
    """Return the function that gives a sort key for bytes or an address. As in Wireshark, the shorter is less."""
    if isinstance(form := term.form, Address):
        return lambda address: (form.bits // 8, form.raw(address))
    return lambda data: (len(data), data)


def _is_between(value: Any, low: Any, high: Any) -> Any:
    return (low <= value) & (value <= high)


def _build_search(left: Operand, relation: str, symbol: Token, right: Operand) -> Expression:
    if get_token(left).type == "STRING":
        raise ParseError(f"{relation} needs a field on its left", get_token(left))
    term = build_term(left).with_payload()
    whole = term.to_sequence(relation, symbol)
    if relation == "matches":
        return call(compile_search(get_token(right), on_text=term.kind is Text), whole)
    if isinstance(right, Token) and is_literal(right, term):
        return call(operator.contains, whole, Constant(literals.parse_text_or_bytes(term, right)))
    part = build_term(right, term)
    if (term.kind is Text) != (part.kind is Text):
        raise ParseError(f"{term} cannot be compared with {part}", get_token(right))
    return call(operator.contains, whole, part.to_sequence(relation, symbol))
