"""A filter's verdict on one frame."""

from collections.abc import Callable, Iterable
from decimal import Decimal
from itertools import product
from typing import Any, Protocol, TypeVar

from ibwire.filters.nodes import And, Node, Not, Or, Present, Relates, Satisfies, Within
from ibwire.filters.ranges import includes

T = TypeVar("T")


class Fields(Protocol):
    """A frame or a packet."""

    def all(self, name: str, /) -> list[Any]: ...


def holds(node: Node, frame: Fields) -> bool:
    match node:
        case Within(name, mask, ranges, every):
            return _quantified(every, lambda value: includes(ranges, _number(value, mask)), frame.all(name))
        case And(terms):
            return all(holds(term, frame) for term in terms)
        case Or(terms):
            return any(holds(term, frame) for term in terms)
        case Not(term):
            return not holds(term, frame)
        case Present(name):
            return bool(frame.all(name))
        case Satisfies(name, test, every):
            return _quantified(every, test, frame.all(name))
        case Relates(left, compare, right, every):
            return _quantified(every, lambda pair: compare(*pair), product(frame.all(left), frame.all(right)))


def _quantified(every: bool, test: Callable[[T], bool], occurrences: Iterable[T]) -> bool:
    verdicts = list(map(test, occurrences))
    return any(verdicts) and (not every or all(verdicts))


def _number(value: int | Decimal, mask: int | None) -> int:
    if isinstance(value, Decimal):
        # Decimal's own arithmetic would round to the precision that the caller has set.
        numerator, denominator = value.as_integer_ratio()
        return numerator * 10**9 // denominator
    return value if mask is None else value & mask
