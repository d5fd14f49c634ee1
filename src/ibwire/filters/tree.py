"""The tree of a parsed filter: tests, and the expressions that they test.

In a frame an expression has any number of occurrences, as a field has. A test is false where there is none. Elsewhere
it must hold for some occurrence or, with `every`, for each. Times are integers, in nanoseconds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from ibwire.filters.ranges import Range, Ranges


@dataclass(frozen=True)
class Constant:
    value: Any


@dataclass(frozen=True)
class Field:
    """A field or a header, by the name that was typed. That may stand for several fields, as `ip.addr` does."""

    name: str
    # The first and last of each run of layers that `#` chose. 1 is the outermost, and -1 the innermost.
    layers: tuple[Range, ...] = ()


@dataclass(frozen=True)
class HeaderBytes:
    """The bytes of a header or, `with_payload`, all from its start to the end of the frame."""

    header: Field
    with_payload: bool = False


@dataclass(frozen=True)
class FrameData:
    """The captured bytes of the frame."""


@dataclass(frozen=True)
class Items:
    """Each item of an array, as an occurrence."""

    array: Expression


@dataclass(frozen=True)
class Count:
    """The number of occurrences, if there are any."""

    operand: Expression


@dataclass(frozen=True)
class Extreme:
    """The `min` or the `max` of all the occurrences of all the operands."""

    choose: Callable[..., Any]
    operands: tuple[Expression, ...]


@dataclass(frozen=True)
class Call:
    """A function's result for each combination of its operands' occurrences. None is no result."""

    function: Callable[..., Any]
    operands: tuple[Expression, ...]


class Arithmetic(Call):
    """A call that computes an integer from integers. Its function also takes arrays, unless they would overflow."""


class Division(Arithmetic):
    """Arithmetic that has no result where its second operand is zero."""


class Comparison(Call):
    """A call that compares integers. Its function also takes arrays."""


@dataclass(frozen=True)
class FixedSlice(Call):
    """A call that reads some bytes of its operand as a big-endian number. Each part is an offset and a size."""

    parts: tuple[tuple[int, int], ...]


Expression: TypeAlias = Constant | Field | HeaderBytes | FrameData | Items | Count | Extreme | Call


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
    operand: Expression


@dataclass(frozen=True)
class Holds:
    """True if the operand is true, or is a number other than zero."""

    operand: Expression
    every: bool = False


@dataclass(frozen=True)
class InRanges:
    operand: Expression
    ranges: Ranges
    every: bool


Node: TypeAlias = And | Or | Not | Present | Holds | InRanges


def iter_names(node: Node | Expression) -> Iterator[str]:
    """Yield the names of the fields and headers that a tree reads."""
    match node:
        case Field(name):
            yield name
        case And(children) | Or(children) | Call(_, children) | Extreme(_, children):
            for child in children:
                yield from iter_names(child)
        case Not(one) | Present(one) | Holds(one) | InRanges(one) | HeaderBytes(one) | Items(one) | Count(one):
            yield from iter_names(one)
