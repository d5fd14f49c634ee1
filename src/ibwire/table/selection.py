"""Applying a display filter to a table."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ibwire.filters import Filter
from ibwire.filters.tree import And, FieldComparison, InRanges, Node, Not, Or, Present, ValueTest
from ibwire.table.columns import Bools, Column, factorize
from ibwire.table.table import Table


def apply_filter(table: Table, display_filter: Filter | None) -> Table:
    """Return the rows of a table that match a display filter, or all of them if there is none."""
    return table.where(_evaluate(table, display_filter.tree)) if display_filter else table


def _evaluate(table: Table, node: Node) -> Bools:
    all_false = np.zeros(len(table), bool)
    match node:
        case And(terms):
            return reduce(np.logical_and, (_evaluate(table, term) for term in terms), ~all_false)
        case Or(terms):
            return reduce(np.logical_or, (_evaluate(table, term) for term in terms), all_false)
        case Not(term):
            return ~_evaluate(table, term)
        case Present(name):
            return reduce(np.logical_or, (column.present for column in table.occurrences(name)), all_false)
        case InRanges(name, mask, ranges, every):
            tests = ((column.present, _is_in_ranges(column, mask, ranges)) for column in table.occurrences(name))
        case ValueTest(name, test, every):
            tests = ((column.present, _test_values(column, test)) for column in table.occurrences(name))
        case FieldComparison(left, _, right, every):
            pairs = ((a, b) for a in table.occurrences(left) for b in table.occurrences(right))
            tests = ((a.present & b.present, _compare_columns(node, a, b)) for a, b in pairs)
    return _combine_occurrences(tests, every, all_false)


def _combine_occurrences(tests: Iterable[tuple[Bools, Bools]], every: bool, all_false: Bools) -> Bools:
    """Return the rows in which any, or `every`, occurrence passes, given (present, passes) for each occurrence."""
    passed, failed = all_false, all_false
    for present, passes in tests:
        passed, failed = passed | present & passes, failed | present & ~passes
    return passed & ~failed if every else passed


def _test_values(column: Column, test: Callable[[Any], bool]) -> Bools:
    return np.array([each is not None and test(each) for each in column.dictionary or ()], bool)[column.values]


def _is_in_ranges(column: Column, mask: int | None, ranges: Sequence[tuple[int, int]]) -> Bools:
    # Only times are signed, and only fields can pass 2**63.
    values = column.values if column.values.dtype == np.int64 else column.values.astype(np.uint64)
    limits = np.iinfo(values.dtype)
    if mask is not None:
        values = values & np.array(mask % 2**64, np.uint64).astype(values.dtype)
    kept = [
        (max(low, limits.min), min(high, limits.max))
        for low, high in ranges
        if low <= limits.max and high >= limits.min
    ]
    if not kept:
        return np.zeros(len(values), bool)
    lows, highs = np.array(kept, values.dtype).T
    nearest = np.searchsorted(lows, values, "right") - 1 if len(kept) > 1 else 0
    passes: Bools = (values >= lows[nearest]) & (values <= highs[nearest])
    return passes


def _compare_columns(node: FieldComparison, a: Column, b: Column) -> Bools:
    if a.dictionary is None or b.dictionary is None:
        return np.asarray(node.compare(a.values, b.values))
    firsts, which = factorize(len(a.values), [a.values, b.values])
    pairs = ((a.dictionary[a.values[row]], b.dictionary[b.values[row]]) for row in firsts)
    return np.array([None not in pair and node.compare(*pair) for pair in pairs], bool)[which]
