"""The tests of a filter: from a field, an operator and values to a node."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from lark import Token

from ibwire.codec.forms import Address, Form, Octets, Seconds, Text, Unsigned
from ibwire.filters import literals, names
from ibwire.filters.mistakes import MistakeError, lacking
from ibwire.filters.names import Subject, names_field
from ibwire.filters.nodes import Node, Present, Relates, Satisfies, Within
from ibwire.filters.predicates import AddressWithin, Against, Among, Contains, ItemsWithin, Ranked, rank
from ibwire.filters.ranges import Ranges, related, union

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
        return names_field(self.word)


def masked(left: Token, right: Token) -> Operand:
    if names_field(left):
        return Operand(left, right)
    if names_field(right):
        return Operand(right, left)
    raise lacking("arithmetic", left, "& joins a field and its mask, and && joins tests")


def presence(operand: Operand) -> Node:
    if operand.mask is None:
        return Present(names.present(operand.word))
    field = names.subject(operand.word).against(operand.mask)
    mask = _mask(field, operand)
    return _within(field, mask, related("ne", (0, 0), field.bounds or (0, 0)), every=False)


def comparison(left: Operand, symbol: Token, right: Operand, *, every: bool | None) -> Node:
    """`every` is None where no quantifier stands before the comparison, and so the operator decides."""
    quantifier, _, relation = _SYMBOLS.get(symbol, symbol.lower()).rpartition("_")
    if every is None:
        every = quantifier == "all" if quantifier else relation == "ne"
    if right.is_field and not left.is_field:
        if relation == "contains":
            raise MistakeError("contains needs a field on its left", left.word)
        left, relation, right = right, _MIRRORED.get(relation, relation), left
    field = names.subject(left.word).against(right.word)
    if right.is_field:
        if mask_word := left.mask or right.mask:
            raise lacking("masks where two fields are compared", mask_word)
        return _between_fields(field, relation, right.word, every)
    mask = _mask(field, left)
    if relation == "contains":
        if mask is not None or not isinstance(field.form, Octets | Text | Address):
            raise MistakeError(f"contains looks in bytes or text, not in {field}", symbol)
        return Satisfies(field.name, Contains(field.form, literals.part(field, right.word)), every)
    if field.bounds:
        return _within(field, mask, related(relation, literals.span(field, right.word), field.bounds), every)
    compare = Ranked(field.form, getattr(operator, relation))
    return Satisfies(field.name, Against(compare, literals.value(field, right.word)), every)


def membership(operand: Operand, members: Sequence[Member], *, every: bool) -> Node:
    field = names.subject(operand.word).against(members[0][0])
    mask = _mask(field, operand)
    spans = tuple(_span(field, *member) for member in members)
    if field.bounds:
        return _within(field, mask, union(spans), every)
    return Satisfies(field.name, Among(field.form, spans), every)


def _span(field: Subject, first: Token, last: Token) -> tuple[Any, Any]:
    if field.bounds:
        low, high = literals.span(field, first)[0], literals.span(field, last)[1]
    else:
        low, high = (rank(field.form, literals.value(field, word)) for word in (first, last))
    if low > high:
        raise MistakeError("this range ends before it starts; write one that wraps around as two", last)
    return low, high


def _mask(field: Subject, operand: Operand) -> int | None:
    if operand.mask is None:
        return None
    if not isinstance(field.form, Unsigned | Address):
        raise lacking(f"mask for {field}", operand.mask, "& works on integers and addresses")
    return literals.span(field, operand.mask)[0]


def _within(field: Subject, mask: int | None, ranges: Ranges, every: bool) -> Node:
    if field.by_item:
        return Satisfies(field.name, ItemsWithin(mask, ranges, every), every)
    if field.is_number:
        return Within(field.name, mask, ranges, every)
    return Satisfies(field.name, AddressWithin(field.form, mask, ranges), every)


def _between_fields(left: Subject, relation: str, word: Token, every: bool) -> Node:
    right = names.subject(word)
    if _kind(left.form) != _kind(right.form):
        raise MistakeError(f"{left} cannot be compared with {right}", word)
    compare = getattr(operator, relation)
    if relation == "contains":
        if not isinstance(left.form, Octets | Text):
            raise MistakeError(f"contains looks in bytes or text, not in {left}", word)
    elif not left.is_number:
        compare = Ranked(left.form, compare)
    return Relates(left.name, compare, right.name, every)


def _kind(form: Form) -> object:
    """Fields of one kind can be compared, whatever their sizes."""
    return next((kind for kind in (Unsigned, Seconds, Octets, Text) if isinstance(form, kind)), form)
