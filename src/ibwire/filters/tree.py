"""The tree of a parsed filter, and its evaluation on one frame.

A name is as it was typed, so it may stand for several fields, as `ip.addr` does. A test of a field is false
where the field is absent. Elsewhere it must hold for some occurrence or, with `every`, for each.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from itertools import product
from operator import itemgetter
from typing import Any, Protocol, TypeAlias, TypeVar

from ibwire.codec.forms import Address, Form, Octets

Range: TypeAlias = tuple[int, int]
Ranges: TypeAlias = tuple[Range, ...]  # inclusive, sorted, and neither overlapping nor adjacent

_get_low = itemgetter(0)


def merge_ranges(ranges: Iterable[Range]) -> Ranges:
    """Merge inclusive ranges, which may overlap, be empty or come in any order."""
    merged: list[Range] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(merged[-1][1], high))
        elif low <= high:
            merged.append((low, high))
    return tuple(merged)


def relation_to_ranges(relation: str, to: Range, bounds: Range) -> Ranges:
    """Return the ranges within `bounds` for which `x <relation> to` holds. Any number inside `to` equals it."""
    (low, high), (least, most) = to, bounds
    below, above = (least, low - 1), (high + 1, most)
    parts = {"eq": [to], "ne": [below, above], "lt": [below], "le": [below, to], "gt": [above], "ge": [to, above]}
    return merge_ranges(parts[relation])


def is_in_ranges(ranges: Ranges, number: int) -> bool:
    after = bisect_right(ranges, number, key=_get_low)
    return after > 0 and number <= ranges[after - 1][1]


@dataclass(frozen=True)
class And:
    """True if all terms are. With no terms it is the empty filter, which matches everything."""

    terms: tuple[Node, ...]


@dataclass(frozen=True)
class Or:
    terms: tuple[Node, ...]


@dataclass(frozen=True)
class Not:
    term: Node


@dataclass(frozen=True)
class Present:
    """True if the frame has this header or field."""

    name: str


@dataclass(frozen=True)
class InRanges:
    """True if a numeric field, ANDed with any `mask`, lies in `ranges`. Times are compared in nanoseconds.

    The ranges lie inside the field's bounds, and there may be none.
    """

    name: str
    mask: int | None
    ranges: Ranges
    every: bool


@dataclass(frozen=True)
class ValueTest:
    """True if a non-numeric field's value passes `test`."""

    name: str
    test: Callable[[Any], bool]
    every: bool


@dataclass(frozen=True)
class FieldComparison:
    """True if `compare` holds between two fields. For numeric fields, `compare` also takes arrays."""

    left: str
    compare: Callable[[Any, Any], Any]
    right: str
    every: bool


Node: TypeAlias = And | Or | Not | Present | InRanges | ValueTest | FieldComparison


T = TypeVar("T")


class HasFields(Protocol):
    """Anything whose fields can be looked up by name: a frame or a packet."""

    def all(self, name: str, /) -> list[Any]: ...


def evaluate(node: Node, frame: HasFields) -> bool:
    """Return whether a frame matches a filter tree."""
    match node:
        case InRanges(name, mask, ranges, every):
            return _test_occurrences(
                every, lambda value: is_in_ranges(ranges, _to_integer(value, mask)), frame.all(name)
            )
        case And(terms):
            return all(evaluate(term, frame) for term in terms)
        case Or(terms):
            return any(evaluate(term, frame) for term in terms)
        case Not(term):
            return not evaluate(term, frame)
        case Present(name):
            return bool(frame.all(name))
        case ValueTest(name, test, every):
            return _test_occurrences(every, test, frame.all(name))
        case FieldComparison(left, compare, right, every):
            return _test_occurrences(every, lambda pair: compare(*pair), product(frame.all(left), frame.all(right)))


def list_names(node: Node) -> list[str]:
    """Return the names of the fields and headers that a tree reads."""
    match node:
        case And(terms) | Or(terms):
            return [name for term in terms for name in list_names(term)]
        case Not(term):
            return list_names(term)
        case FieldComparison(left, _, right):
            return [left, right]
    return [node.name]


def _test_occurrences(every: bool, test: Callable[[T], bool], occurrences: Iterable[T]) -> bool:
    """Return whether any, or `every`, occurrence passes the test. False if there is none."""
    results = list(map(test, occurrences))
    return any(results) and (not every or all(results))


def _to_integer(value: int | Decimal, mask: int | None) -> int:
    if isinstance(value, Decimal):
        # Decimal's own arithmetic would round to the precision that the caller has set.
        numerator, denominator = value.as_integer_ratio()
        return numerator * 10**9 // denominator
    return value if mask is None else value & mask


# The tests of non-numeric values below are classes, because closures cannot be pickled.


def get_sort_key(form: Form, value: Any) -> Any:
    """Return a value's sort key, as in Wireshark: an address as a number, and shorter bytes before longer."""
    if isinstance(form, Address):
        return int.from_bytes(form.raw(value))
    return (len(value), value) if isinstance(form, Octets) else value


@dataclass(frozen=True)
class AddressInRanges:
    form: Form
    mask: int | None
    ranges: Ranges

    def __call__(self, address: str) -> bool:
        number = get_sort_key(self.form, address)
        return is_in_ranges(self.ranges, number if self.mask is None else number & self.mask)


@dataclass(frozen=True)
class ItemsInRanges:
    """Tests whether any item of an array, or `every` item, lies in the ranges."""

    mask: int | None
    ranges: Ranges
    every: bool

    def __call__(self, items: tuple[int, ...]) -> bool:
        inside = (is_in_ranges(self.ranges, item if self.mask is None else item & self.mask) for item in items)
        return bool(items) and (all(inside) if self.every else any(inside))


@dataclass(frozen=True)
class KeyComparison:
    """Compares two values by their sort keys."""

    form: Form
    operator: Callable[[Any, Any], bool]

    def __call__(self, left: Any, right: Any) -> bool:
        return self.operator(get_sort_key(self.form, left), get_sort_key(self.form, right))


@dataclass(frozen=True)
class ConstantComparison:
    """Compares a value with the constant `right`."""

    compare: Callable[[Any, Any], bool]
    right: Any

    def __call__(self, left: Any) -> bool:
        return self.compare(left, self.right)


@dataclass(frozen=True)
class KeyInSpans:
    """Tests whether a value's sort key lies in one of the inclusive `spans`."""

    form: Form
    spans: tuple[tuple[Any, Any], ...]

    def __call__(self, value: Any) -> bool:
        key = get_sort_key(self.form, value)
        return any(low <= key <= high for low, high in self.spans)


@dataclass(frozen=True)
class Contains:
    form: Form
    part: bytes | str

    def __call__(self, value: Any) -> bool:
        return self.part in (self.form.raw(value) if isinstance(self.form, Address) else value)
