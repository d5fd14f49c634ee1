"""What a filter means: a tree whose names are known to the registry and whose literals are converted.

A name is as it was typed, so it may stand for several fields, as `ip.addr` does. A test of a field is false
where the field is absent. Elsewhere it must hold for some occurrence or, with `every`, for each.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from ibwire.filters.ranges import Ranges


@dataclass(frozen=True)
class And:
    """True if there are no terms: that is the empty filter."""

    terms: tuple[Node, ...]


@dataclass(frozen=True)
class Or:
    terms: tuple[Node, ...]


@dataclass(frozen=True)
class Not:
    term: Node


@dataclass(frozen=True)
class Present:
    """A header or a field occurs."""

    name: str


@dataclass(frozen=True)
class Within:
    """A number, ANDed with `mask` if there is one, lies in `ranges`. Seconds count as nanoseconds.

    The ranges lie inside the field's bounds, and there may be none.
    """

    name: str
    mask: int | None
    ranges: Ranges
    every: bool


@dataclass(frozen=True)
class Satisfies:
    """A value that is no number passes `test`, which takes it as a frame gives it."""

    name: str
    test: Callable[[Any], bool]
    every: bool


@dataclass(frozen=True)
class Relates:
    """`compare` holds for a pair of occurrences of two fields. For numbers it works on arrays too."""

    left: str
    compare: Callable[[Any, Any], Any]
    right: str
    every: bool


Node: TypeAlias = And | Or | Not | Present | Within | Satisfies | Relates
