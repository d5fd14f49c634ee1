"""Applying a display filter to a table. `filters.evaluation` does the same for one frame."""

from collections.abc import Iterable
from functools import reduce

import numpy as np

from ibwire.filters import Filter
from ibwire.filters.evaluation import CombinationError
from ibwire.filters.ranges import Ranges, is_in_ranges
from ibwire.filters.tree import And, Holds, InRanges, Node, Not, Or, Present
from ibwire.table.columns import Bools, Column
from ibwire.table.expressions import list_columns
from ibwire.table.table import Table


def apply_filter(table: Table, display_filter: Filter | None) -> Table:
    """Return the rows of a table that match a display filter, or all of them if there is none."""
    if not display_filter or not len(table):
        return table
    try:
        return table.where(_evaluate(table, display_filter.tree))
    except CombinationError:
        # A few frames with many layers would cost every row a column for each combination.
        return table.where(np.array(list(map(display_filter.matches, table.frames()))))


def _evaluate(table: Table, node: Node) -> Bools:
    all_false = np.zeros(len(table), bool)
    match node:
        case And(terms):
            return reduce(np.logical_and, (_evaluate(table, term) for term in terms), ~all_false)
        case Or(terms):
            return reduce(np.logical_or, (_evaluate(table, term) for term in terms), all_false)
        case Not(term):
            return ~_evaluate(table, term)
        case Present(operand):
            return reduce(np.logical_or, (column.present for column in list_columns(table, operand)), all_false)
        case Holds(operand, every):
            tests = ((column.present, _is_true(column)) for column in list_columns(table, operand))
        case InRanges(operand, ranges, every):
            tests = ((column.present, _is_in_ranges(column, ranges)) for column in list_columns(table, operand))
    return _combine_occurrences(tests, every, all_false)


def _combine_occurrences(tests: Iterable[tuple[Bools, Bools]], every: bool, all_false: Bools) -> Bools:
    """Return the rows in which any, or `every`, occurrence passes, given (present, passes) for each occurrence."""
    passed, failed = all_false, all_false
    for present, passes in tests:
        passed, failed = passed | present & passes, failed | present & ~passes
    return passed & ~failed if every else passed


def _is_true(column: Column) -> Bools:
    if column.dictionary is None:
        return column.values.astype(bool, copy=False)
    return np.array(column.dictionary, bool)[column.values]


def _is_in_ranges(column: Column, ranges: Ranges) -> Bools:
    values = column.values
    if column.dictionary is not None:
        return np.array([each is not None and is_in_ranges(ranges, each) for each in column.dictionary], bool)[values]
    if values.dtype.kind != "O":
        values = values.astype(np.uint8) if values.dtype.kind == "b" else values
        least, most = np.iinfo(values.dtype).min, np.iinfo(values.dtype).max
        ranges = tuple((max(low, least), min(high, most)) for low, high in ranges if low <= most and high >= least)
    if not ranges:
        return np.zeros(len(values), bool)
    lows, highs = np.array(ranges, values.dtype).T
    nearest = np.searchsorted(lows, values, "right") - 1 if len(ranges) > 1 else 0
    passes: Bools = (values >= lows[nearest]) & (values <= highs[nearest])
    return passes
