"""Sets of integers, as inclusive ranges that are sorted and do not touch."""

from bisect import bisect_right
from collections.abc import Iterable
from operator import itemgetter
from typing import TypeAlias

Range: TypeAlias = tuple[int, int]
Ranges: TypeAlias = tuple[Range, ...]

_low = itemgetter(0)


def union(ranges: Iterable[Range]) -> Ranges:
    """These may overlap, come in any order, or be empty."""
    merged: list[Range] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(merged[-1][1], high))
        elif low <= high:
            merged.append((low, high))
    return tuple(merged)


def related(relation: str, to: Range, bounds: Range) -> Ranges:
    """The numbers within `bounds` that stand in a relation to a range. All of a subnet is equal to it."""
    (low, high), (least, most) = to, bounds
    below, above = (least, low - 1), (high + 1, most)
    parts = {"eq": [to], "ne": [below, above], "lt": [below], "le": [below, to], "gt": [above], "ge": [to, above]}
    return union(parts[relation])


def includes(ranges: Ranges, number: int) -> bool:
    after = bisect_right(ranges, number, key=_low)
    return after > 0 and number <= ranges[after - 1][1]
