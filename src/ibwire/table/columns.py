"""Nullable columns of NumPy arrays, and grouping rows by their values."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]
Records = NDArray[np.void]  # of a structured type
Array = NDArray[Any]  # only where the type depends on a field
Bools = NDArray[np.bool_]
# `slice(None)` for all rows, or ascending row indices.
Rows = slice | Ints


def to_rows(is_wanted: Bools) -> Rows:
    return slice(None) if is_wanted.all() else np.flatnonzero(is_wanted)


def select_rows(rows: Rows, part: Rows | Bools) -> Rows | Bools:
    """Return the rows that `part` selects from `rows`."""
    return part if isinstance(rows, slice) else rows[part]


class Column(NamedTuple):
    """One value per row: numbers, or indices into `dictionary`. Rows that are not `valid` hold a safe filler."""

    values: Array
    valid: Bools | None = None
    dictionary: Sequence[Any] | None = None

    @property
    def present(self) -> Bools:
        return np.ones(len(self.values), bool) if self.valid is None else self.valid

    def take(self, rows: Rows) -> "Column":
        return Column(self.values[rows], None if self.valid is None else self.valid[rows], self.dictionary)


def expand_to_column(values: Sequence[Any], which: Ints, *, as_numbers: bool = False) -> Column:
    """Return the column whose row i is `values[which[i]]`, and null where that is None."""
    valid = np.array([value is not None for value in values])[which] if None in values else None
    if as_numbers:
        return Column(np.array([value or 0 for value in values], np.uint64)[which], valid)
    return Column(which, valid, values)


def merge_columns(size: int, parts: Sequence[tuple[Rows, Column]]) -> Column:
    """Combine columns that cover different rows into one. Where they overlap, the last valid value wins."""
    if len(parts) == 1 and isinstance(parts[0][0], slice):
        return parts[0][1]
    is_coded = parts[0][1].dictionary is not None
    dtype = np.int64 if is_coded else np.result_type(*(column.values for _, column in parts))
    values, valid, dictionary = np.zeros(size, dtype), np.zeros(size, bool), list[Any]()
    for rows, column in parts:
        own = column.values.astype(np.int64) + len(dictionary) if is_coded else column.values
        dictionary += column.dictionary or ()
        if column.valid is not None:
            rows, own = np.arange(size)[rows][column.valid], own[column.valid]
        values[rows], valid[rows] = own, True
    return Column(values, None if valid.all() else valid, dictionary if is_coded else None)


class Factorization(NamedTuple):
    """Rows grouped by equal values: the first row of each group, and the group number of each row."""

    first_rows: Ints
    which: Ints

    def split(self) -> Iterator[Rows]:
        """Yield the rows of each group."""
        if len(self.first_rows) == 1:
            yield slice(None)
        elif len(self.first_rows) <= 4:
            yield from (np.flatnonzero(self.which == group) for group in range(len(self.first_rows)))
        else:
            # NumPy sorts narrow numbers by radix.
            order = self.which.astype(np.min_scalar_type(len(self.first_rows))).argsort(kind="stable")
            yield from (order[start:stop] for start, stop in pairwise([0, *np.bincount(self.which).cumsum().tolist()]))


def factorize(size: int, columns: Iterable[Array]) -> Factorization:
    """Group `size` rows, at least one, by their values in all of these columns."""
    key: Ints = np.zeros(size, np.int64)
    span = 1
    for column in columns:
        column = np.ascontiguousarray(column)
        low, high = column.min(), column.max()
        if low == high:
            continue
        digits, base = column - low, int(high) - int(low) + 1
        if span * base >> 62:
            key, span = _rank_keys(key, span)
        if span * base >> 62:
            digits, base = _rank_keys(column, base)
        key, span = digits.astype(np.int64) + (key * base if span > 1 else 0), span * base
    which, count = _rank_keys(key, span)
    firsts = np.zeros(count, np.int64)
    if count > 1:
        # Of several writes to one place the last stays, so write the rows backwards.
        firsts[which[::-1]] = np.arange(size - 1, -1, -1)
    return Factorization(firsts, which)


def _rank_keys(key: Array, span: int) -> tuple[Ints, int]:
    """Return each key's rank among the distinct keys, and how many there are. A small `span` avoids sorting."""
    if span == 1:
        return key, 1
    if span > 32 * len(key):
        distinct, ranks = np.unique(key, return_inverse=True)
        return ranks, len(distinct)
    is_used, ranks = np.zeros(span, bool), np.empty(span, np.int64)
    is_used[key] = True
    used = np.flatnonzero(is_used)
    ranks[used] = np.arange(len(used))
    return ranks[key], len(used)
