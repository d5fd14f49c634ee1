"""Evaluating a filter's tree on one frame. `table.selection` does the same for many frames at once."""

from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import product
from math import prod
from typing import Any, Protocol, TypeVar

from ibwire.codec import registry
from ibwire.codec.compiler import compile_unpacker
from ibwire.codec.fields import NamedValue
from ibwire.codec.stack import Dissection
from ibwire.errors import FilterError
from ibwire.filters.layers import find_layers
from ibwire.filters.ranges import is_in_ranges
from ibwire.filters.tree import (
    And,
    Call,
    Constant,
    Count,
    Division,
    Expression,
    Extreme,
    Field,
    FrameData,
    HeaderBytes,
    Holds,
    InRanges,
    Items,
    Node,
    Not,
    Or,
    Present,
)

# Each operator multiplies the occurrences of its operands, so a short filter could otherwise run for years.
_MAX_COMBINATIONS = 10_000

T = TypeVar("T")


class HasFields(Protocol):
    """Anything whose fields can be looked up by name: a frame or a packet."""

    def all(self, name: str, /) -> list[Any]: ...


class CombinationError(FilterError):
    """The operands of one operator have too many combinations of occurrences."""


def combine(operands: Sequence[Sequence[T]], limit: int) -> Iterator[tuple[T, ...]]:
    """Return every combination of the operands' occurrences, unless they multiply to more than `limit`."""
    counts = list(map(len, operands))
    if limit < prod(counts) > max(counts):
        raise CombinationError(
            f"the filter combines a frame's repeated fields in {prod(counts):,} ways, and the limit is {limit:,}; "
            "choose one layer of each, as in ip.src#1"
        )
    return product(*operands)


def evaluate(node: Node, frame: HasFields) -> bool:
    """Return whether a frame matches a filter tree."""
    match node:
        case InRanges(operand, ranges, every):
            return _quantify(every, [is_in_ranges(ranges, number) for number in _list_values(operand, frame)])
        case And(terms):
            return all(evaluate(term, frame) for term in terms)
        case Or(terms):
            return any(evaluate(term, frame) for term in terms)
        case Not(term):
            return not evaluate(term, frame)
        case Present(operand):
            return bool(_list_values(operand, frame))
        case Holds(operand, every):
            return _quantify(every, _list_values(operand, frame))


def _quantify(every: bool, results: list[Any]) -> bool:
    """Return whether any, or `every`, result is true. False if there is none."""
    return any(results) and (not every or all(results))


def _list_values(expression: Expression, frame: HasFields) -> list[Any]:
    """Return the occurrences of an expression in a frame."""
    match expression:
        case Field(name, layers):
            values = _read_layers(expression, _dissect(frame)) if layers else frame.all(name)
            return list(map(_to_nanoseconds, values)) if values and isinstance(values[0], Decimal) else values
        case Constant(value):
            return [value]
        case Call(function, operands):
            arguments: Iterable[tuple[Any, ...]] = combine(
                [_list_values(each, frame) for each in operands], _MAX_COMBINATIONS
            )
            if isinstance(expression, Division):
                arguments = (each for each in arguments if each[1])
            return [result for each in arguments if (result := function(*each)) is not None]
        case FrameData():
            return [data] if (data := _dissect(frame).data) else []
        case HeaderBytes(header, with_payload):
            dissection = _dissect(frame)
            layers_found = find_layers(header, dissection.stack)
            runs = (dissection.data[each.start : None if with_payload else each.stop] for each in layers_found)
            return list(filter(None, runs))
        case Items(array):
            return [item for items in _list_values(array, frame) for item in items]
        case Count(operand):
            return [count] if (count := len(_list_values(operand, frame))) else []
        case Extreme(choose, operands):
            values = [value for operand in operands for value in _list_values(operand, frame)]
            return [choose(values)] if values else []


def _dissect(frame: Any) -> Dissection:
    dissection: Dissection = getattr(frame, "packet", frame)._dissect()
    return dissection


def _read_layers(field: Field, dissection: Dissection) -> list[Any]:
    values = []
    for placed in find_layers(field, dissection.stack):
        header = compile_unpacker(placed.spec)(dissection.data, placed.start)
        for entry in registry.lookup(field.name):
            if entry is placed.spec:
                values.append(header)
            elif isinstance(entry, NamedValue) and entry.group == placed.spec.name:
                values.append(getattr(header, entry.attribute))
    return [value for value in values if value is not None]


def _to_nanoseconds(seconds: Decimal) -> int:
    # Decimal's own arithmetic would round to the precision that the caller has set.
    numerator, denominator = seconds.as_integer_ratio()
    return numerator * 10**9 // denominator
