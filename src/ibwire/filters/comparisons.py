"""Building the tree nodes of a filter's tests: presence, comparison and set membership."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from lark import Token

from ibwire.codec.forms import Address, Form, Octets, Seconds, Text, Unsigned
from ibwire.filters import operands
from ibwire.filters.errors import ParseError, make_unsupported_error
from ibwire.filters.operands import FilterField, is_field_name
from ibwire.filters.tree import (
    AddressInRanges,
    ConstantComparison,
    Contains,
    FieldComparison,
    InRanges,
    ItemsInRanges,
    KeyComparison,
    KeyInSpans,
    Node,
    Present,
    Ranges,
    ValueTest,
    get_sort_key,
    merge_ranges,
    relation_to_ranges,
)

# The first and the last value of a range. A single value is both.
Member: TypeAlias = tuple[Token, Token]

_SYMBOLS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_SYMBOLS |= {"===": "all_eq", "!==": "any_ne", "~=": "any_ne"}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


@dataclass(frozen=True)
class Operand:
    """A value, a field, or a field and its mask."""

    word: Token
    mask: Token | None = None

    @property
    def is_field(self) -> bool:
        return is_field_name(self.word)


def build_masked_operand(left: Token, right: Token) -> Operand:
    if is_field_name(left):
        return Operand(left, right)
    if is_field_name(right):
        return Operand(right, left)
    raise make_unsupported_error("arithmetic", left, "& joins a field and its mask, and && joins tests")


def build_presence_test(operand: Operand) -> Node:
    if operand.mask is None:
        return Present(operands.resolve_presence_name(operand.word))
    field = operands.resolve_field(operand.word).compared_with(operand.mask)
    mask = _parse_mask(field, operand)
    return _build_range_test(field, mask, relation_to_ranges("ne", (0, 0), field.bounds or (0, 0)), every=False)


def build_comparison(left: Operand, symbol: Token, right: Operand, *, every: bool | None) -> Node:
    """Return the node for `left <symbol> right`. `every` is None without `any` or `all`: the operator decides."""
    quantifier, _, relation = _SYMBOLS.get(symbol, symbol.lower()).rpartition("_")
    if every is None:
        every = quantifier == "all" if quantifier else relation == "ne"
    if right.is_field and not left.is_field:
        if relation == "contains":
            raise ParseError("contains needs a field on its left", left.word)
        left, relation, right = right, _MIRRORED.get(relation, relation), left
    field = operands.resolve_field(left.word).compared_with(right.word)
    if right.is_field:
        if mask_word := left.mask or right.mask:
            raise make_unsupported_error("masks where two fields are compared", mask_word)
        return _build_field_comparison(field, relation, right.word, every)
    mask = _parse_mask(field, left)
    if relation == "contains":
        if mask is not None or not isinstance(field.form, Octets | Text | Address):
            raise ParseError(f"contains looks in bytes or text, not in {field}", symbol)
        return ValueTest(field.name, Contains(field.form, operands.parse_text_or_bytes(field, right.word)), every)
    if field.bounds:
        return _build_range_test(
            field, mask, relation_to_ranges(relation, operands.parse_range(field, right.word), field.bounds), every
        )
    compare = KeyComparison(field.form, getattr(operator, relation))
    return ValueTest(field.name, ConstantComparison(compare, operands.parse_value(field, right.word)), every)


def build_membership_test(operand: Operand, members: Sequence[Member], *, every: bool) -> Node:
    field = operands.resolve_field(operand.word).compared_with(members[0][0])
    mask = _parse_mask(field, operand)
    spans = tuple(_parse_member(field, *member) for member in members)
    if field.bounds:
        return _build_range_test(field, mask, merge_ranges(spans), every)
    return ValueTest(field.name, KeyInSpans(field.form, spans), every)


def _parse_member(field: FilterField, first: Token, last: Token) -> tuple[Any, Any]:
    if field.bounds:
        low, high = operands.parse_range(field, first)[0], operands.parse_range(field, last)[1]
    else:
        low, high = (get_sort_key(field.form, operands.parse_value(field, word)) for word in (first, last))
    if low > high:
        raise ParseError("this range ends before it starts; write one that wraps around as two", last)
    return low, high


def _parse_mask(field: FilterField, operand: Operand) -> int | None:
    if operand.mask is None:
        return None
    if not isinstance(field.form, Unsigned | Address):
        raise make_unsupported_error(f"mask for {field}", operand.mask, "& works on integers and addresses")
    return operands.parse_range(field, operand.mask)[0]


def _build_range_test(field: FilterField, mask: int | None, ranges: Ranges, every: bool) -> Node:
    if field.by_item:
        return ValueTest(field.name, ItemsInRanges(mask, ranges, every), every)
    if field.is_number:
        return InRanges(field.name, mask, ranges, every)
    return ValueTest(field.name, AddressInRanges(field.form, mask, ranges), every)


def _build_field_comparison(left: FilterField, relation: str, word: Token, every: bool) -> Node:
    right = operands.resolve_field(word)
    if _classify_form(left.form) != _classify_form(right.form):
        raise ParseError(f"{left} cannot be compared with {right}", word)
    compare = getattr(operator, relation)
    if relation == "contains":
        if not isinstance(left.form, Octets | Text):
            raise ParseError(f"contains looks in bytes or text, not in {left}", word)
    elif not left.is_number:
        compare = KeyComparison(left.form, compare)
    return FieldComparison(left.name, compare, right.name, every)


def _classify_form(form: Form) -> object:
    """Return the class of a field's type. Fields of one class can be compared, whatever their sizes."""
    return next((form_class for form_class in (Unsigned, Seconds, Octets, Text) if isinstance(form, form_class)), form)
