"""Operations on runs and groups in arrays."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ibwire.table.columns import Array, Bools, Ints, factorize
from ibwire.transport.psn_and_opcodes import PSN_MODULUS

T = TypeVar("T")
Columns = dict[str, Ints]

NONE = -1
INT64_MAX = np.iinfo(np.int64).max
_INDEX_BITS = 32


def shift_right(values: Array, first: Any = NONE) -> Array:
    """Return each value's predecessor."""
    shifted = np.empty_like(values)
    shifted[:1], shifted[1:] = first, values[:-1]
    return shifted


def shift_left(values: Array, last: Any = NONE) -> Array:
    return shift_right(values[::-1], last)[::-1]


def find_run_starts(values: Array) -> Bools:
    """Return where each run of equal values starts."""
    starts = np.ones(len(values), bool)
    starts[1:] = values[1:] != values[:-1]
    return starts


def find_latest(mask: Bools) -> Array:
    """Return for each row the last row up to it where the mask holds."""
    return np.maximum.accumulate(np.where(mask, np.arange(len(mask)), NONE))


def rank_in_run(starts: Bools) -> Array:
    return np.arange(len(starts)) - find_latest(starts)


def argsort_groups(groups: Array) -> Array:
    """Return a stable argsort of small numbers. Sorting values is several times faster than sorting indices."""
    keys = groups.astype(np.int64) << _INDEX_BITS | np.arange(len(groups))
    keys.sort()
    keys &= (1 << _INDEX_BITS) - 1
    return keys


def sort_pairs(majors: Ints, minors: Ints) -> tuple[Ints, Ints]:
    """Return two columns sorted by the first and then by the second. No value may be negative."""
    bits = int(minors.max(initial=0)).bit_length()
    if int(majors.max(initial=0)) << bits >> 63:
        order = np.lexsort((minors, majors))
        return majors[order], minors[order]
    keys = majors << bits
    keys |= minors
    keys.sort()
    return keys >> bits, keys & (1 << bits) - 1


def sort_rows(columns: Sequence[Ints]) -> tuple[Ints, Bools]:
    """Return the order of the rows by some columns, and where in it each run of equal rows starts."""
    count, span = len(columns[0]), 1
    keys: Ints = np.zeros(count, np.int64)
    for column in columns if count else ():
        low = int(column.min())
        base = int(column.max()) - low + 1
        if span * base << count.bit_length() >> 63:
            keys, span = factorize(count, [keys, column]).which, count
        elif base > 1:
            keys *= base
            keys += column
            keys -= low
            span *= base
    keys, order = sort_pairs(keys, np.arange(count))
    return order, find_run_starts(keys)


class Runs:
    """Runs of rows that are each to become one. `is_first` is where they start, when the rows are in that `order`."""

    def __init__(self, order: Ints, is_first: Bools) -> None:
        later = np.flatnonzero(~is_first)
        self.firsts, self._later_rows = order.compress(is_first), order[later]
        self._later_runs = later - np.arange(1, len(later) + 1)

    def reduce(self, reducer: np.ufunc, values: Ints) -> Ints:
        """Return each run's values combined. For short runs this is several times faster than `reduceat`."""
        result = values.take(self.firsts)
        reducer.at(result, self._later_runs, values.take(self._later_rows))
        return result


def find_sorted(haystack: Array, needles: Array) -> Array:
    """Return where each needle is in the sorted haystack, or NONE."""
    at = np.searchsorted(haystack, needles)
    return np.where(take_or(haystack, at, needles + 1) == needles, at, NONE)


def take_or(values: Array, at: Array, otherwise: Any = NONE) -> Array:
    """Return `values[at]`, for indices that may be NONE or past the end."""
    is_inside = (at >= 0) & (at < len(values))
    return np.where(is_inside, values.take(at, mode="clip") if len(values) else otherwise, otherwise)


def sum_by_group(groups: Array, size: int, values: Array | None = None) -> Array:
    """Return the sum of the values in each group, or the number of its rows."""
    if values is None:
        return np.bincount(groups, minlength=size)
    sums = np.zeros(size, np.int64)
    np.add.at(sums, groups, values.astype(np.int64, copy=False))
    return sums


def max_by_group(groups: Array, size: int, values: Array) -> Array:
    """Return each group's largest value, or NONE if it has none. No value may be negative."""
    result = np.full(size, NONE, np.int64)
    np.maximum.at(result, groups, values.astype(np.int64, copy=False))
    return result


def min_by_group(groups: Array, size: int, values: Array) -> Array:
    """Return each group's smallest value, or NONE if it has none."""
    top = np.iinfo(np.int64).max
    result = np.full(size, top)
    np.minimum.at(result, groups, values.astype(np.int64, copy=False))
    return np.where(result == top, NONE, result)


def subtract_psns(psns: Array, others: Array) -> Array:
    """Return how far each PSN is ahead of the other, the short way round."""
    result: Array = (psns - others + PSN_MODULUS // 2 & PSN_MODULUS - 1) - PSN_MODULUS // 2
    return result


def mix(*columns: Array) -> Array:
    """Return a 63-bit hash of each row of some int64 columns."""
    state = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        state = (state ^ column) * 0x1E3779B97F4A7C15 & np.iinfo(np.int64).max
        state ^= state >> 29
    return state


def argsort_by_time(groups: Array, times: Array) -> Array:
    """Return the order by group and then by time. Equal rows keep their order."""
    order = np.argsort(times, kind="stable")
    result: Array = order[argsort_groups(groups[order])]
    return result


def find_preceding(groups: Array, times: Array, asked_groups: Array, asked_times: Array) -> Array:
    """Return for each asked time the last row of its group that is no later, or NONE. The rows are in that order."""
    order = argsort_by_time(np.concatenate([groups, asked_groups]), np.concatenate([times, asked_times]))
    is_asked, found = order >= len(groups), np.empty(len(asked_groups), np.int64)
    found[order[is_asked] - len(groups)] = np.cumsum(~is_asked)[is_asked] - 1
    return np.where(take_or(groups, found) == asked_groups, found, NONE)


def accumulate_max(values: Array, starts: Bools) -> Array:
    """Return for each row the largest value so far in its run. No value may be negative."""
    if not len(values):
        return values
    runs, top = np.cumsum(starts), int(values.max()) + 1
    if top * int(runs[-1] + 1) >> 63:
        distinct, ranks = np.unique(values, return_inverse=True)
        widest: Array = distinct[accumulate_max(ranks, starts)]
        return widest
    result: Array = np.maximum.accumulate(values + runs * top) - runs * top
    return result


def take_rows(columns: Columns, rows: Array | slice) -> Columns:
    return {name: each[rows] for name, each in columns.items()}


def map_distinct(compute: Callable[..., T], *columns: Ints) -> tuple[list[T], Ints]:
    """Return the result for each distinct row of some columns, and for each row the place of its result."""
    firsts, which = factorize(len(columns[0]), columns)
    return list(map(compute, *(each[firsts].tolist() for each in columns))), which
