"""The few moves on sorted arrays that the analysis is made of."""

from typing import Any

import numpy as np

from ibwire.table.columns import Array, Bools
from ibwire.transport.psn_and_opcodes import PSN_MODULUS

NONE = -1
_INDEX_BITS = 32


def rows_where(mask: Bools) -> Array:
    return np.flatnonzero(mask)


def previous(values: Array, first: Any = NONE) -> Array:
    """Each value's predecessor."""
    shifted = np.empty_like(values)
    shifted[:1], shifted[1:] = first, values[:-1]
    return shifted


def following(values: Array, last: Any = NONE) -> Array:
    return previous(values[::-1], last)[::-1]


def changes(values: Array) -> Bools:
    """Where a run of equal values starts."""
    starts = np.ones(len(values), bool)
    starts[1:] = values[1:] != values[:-1]
    return starts


def latest(mask: Bools) -> Array:
    """For each row, the last row up to it where the mask holds."""
    return np.maximum.accumulate(np.where(mask, np.arange(len(mask)), NONE))


def rank_in_run(starts: Bools) -> Array:
    return np.arange(len(starts)) - latest(starts)


def grouping_order(groups: Array) -> Array:
    """A stable argsort of small numbers. Sorting values is several times faster than sorting indices."""
    keys = groups.astype(np.int64) << _INDEX_BITS | np.arange(len(groups))
    keys.sort()
    keys &= (1 << _INDEX_BITS) - 1
    return keys


def find(haystack: Array, needles: Array) -> Array:
    """Where each needle is in the sorted haystack, or NONE."""
    at = np.searchsorted(haystack, needles)
    return np.where(pick(haystack, at, needles + 1) == needles, at, NONE)


def pick(values: Array, at: Array, otherwise: Any = NONE) -> Array:
    """`values[at]`, for indices that may be NONE or past the end."""
    is_inside = (at >= 0) & (at < len(values))
    return np.where(is_inside, values.take(at, mode="clip") if len(values) else otherwise, otherwise)


def total(groups: Array, size: int, values: Array | None = None) -> Array:
    """The sum of the values in each group, or the number of its rows."""
    if values is None:
        return np.bincount(groups, minlength=size)
    sums = np.zeros(size, np.int64)
    np.add.at(sums, groups, values.astype(np.int64, copy=False))
    return sums


def greatest(groups: Array, size: int, values: Array) -> Array:
    """Of values that are not negative; NONE for an empty group."""
    result = np.full(size, NONE, np.int64)
    np.maximum.at(result, groups, values.astype(np.int64, copy=False))
    return result


def least(groups: Array, size: int, values: Array) -> Array:
    """As `greatest`."""
    top = np.iinfo(np.int64).max
    result = np.full(size, top)
    np.minimum.at(result, groups, values.astype(np.int64, copy=False))
    return np.where(result == top, NONE, result)


def distance(psns: Array, others: Array) -> Array:
    """How far each PSN is ahead of the other, the short way round."""
    result: Array = (psns - others + PSN_MODULUS // 2 & PSN_MODULUS - 1) - PSN_MODULUS // 2
    return result
