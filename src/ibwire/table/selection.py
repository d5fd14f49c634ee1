"""A display filter over a table."""

from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np

from ibwire.filters import Filter
from ibwire.filters.nodes import And, Node, Not, Or, Present, Relates, Satisfies, Within
from ibwire.table.columns import Bools, Column, kinds
from ibwire.table.table import Table


def selected(table: Table, wanted: Filter | None) -> Table:
    return table.where(_holds(table, wanted.tree)) if wanted else table


def _holds(table: Table, node: Node) -> Bools:
    none = np.zeros(len(table), bool)
    match node:
        case And(terms):
            return reduce(np.logical_and, (_holds(table, term) for term in terms), ~none)
        case Or(terms):
            return reduce(np.logical_or, (_holds(table, term) for term in terms), none)
        case Not(term):
            return ~_holds(table, term)
        case Present(name):
            return reduce(np.logical_or, (column.present for column in table.occurrences(name)), none)
        case Within(name, mask, ranges, every):
            tests = ((column.present, _within(column, mask, ranges)) for column in table.occurrences(name))
        case Satisfies(name, test, every):
            tests = (
                (
                    column.present,
                    np.array([each is not None and test(each) for each in column.dictionary or ()], bool)[
                        column.values
                    ],
                )
                for column in table.occurrences(name)
            )
        case Relates(left, _, right, every):
            pairs = ((a, b) for a in table.occurrences(left) for b in table.occurrences(right))
            tests = ((a.present & b.present, _related(node, a, b)) for a, b in pairs)
    return _quantified(tests, every, none)


def _quantified(tests: Iterable[tuple[Bools, Bools]], every: bool, none: Bools) -> Bools:
    """From where each occurrence is there, and where it passes."""
    passed, failed = none, none
    for present, passes in tests:
        passed, failed = passed | present & passes, failed | present & ~passes
    return passed & ~failed if every else passed


def _within(column: Column, mask: int | None, ranges: Sequence[tuple[int, int]]) -> Bools:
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


def _related(node: Relates, a: Column, b: Column) -> Bools:
    if a.dictionary is None or b.dictionary is None:
        return np.asarray(node.compare(a.values, b.values))
    firsts, which = kinds(len(a.values), [a.values, b.values])
    pairs = ((a.dictionary[a.values[row]], b.dictionary[b.values[row]]) for row in firsts)
    return np.array([None not in pair and node.compare(*pair) for pair in pairs], bool)[which]
