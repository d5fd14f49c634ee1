"""Sets of integers, as ranges."""

from bisect import bisect_right
from collections.abc import Iterable
from operator import itemgetter
from typing import TypeAlias

Range: TypeAlias = tuple[int, int]
Ranges: TypeAlias = tuple[Range, ...]  # inclusive, sorted, and neither overlapping nor adjacent

# Greater than any number that a filter can compute.
BEYOND = 1 << 10_000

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


def relation_to_ranges(relation: str, to: Range) -> Ranges:
    """Return the ranges for which `x <relation> to` holds. Any number inside `to` equals it."""
    below, above = (-BEYOND, to[0] - 1), (to[1] + 1, BEYOND)
    parts = {"eq": [to], "ne": [below, above], "lt": [below], "le": [below, to], "gt": [above], "ge": [to, above]}
    return merge_ranges(parts[relation])


def is_in_ranges(ranges: Ranges, number: int) -> bool:
    after = bisect_right(ranges, number, key=_get_low)
    return after > 0 and number <= ranges[after - 1][1]
