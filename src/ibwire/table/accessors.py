"""A table's columns as plain arrays, for watchers that want a few of its frames."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ibwire.table.columns import Array, Bools
from ibwire.table.table import Table


def has(table: Table, name: str) -> Bools:
    column = table.column(name)
    return np.zeros(len(table), bool) if column is None else column.present


def numbers(table: Table, name: str) -> Array:
    """0 where a frame has no such field."""
    if (column := table.column(name)) is None:
        return np.zeros(len(table), np.int64)
    values = column.values.astype(np.int64)
    return values if column.valid is None else values * column.valid


def mapped(table: Table, name: str, number: Callable[[Any], int]) -> Array:
    """A number for each address, or other value that a column keeps in a dictionary."""
    if (column := table.column(name)) is None:
        return np.zeros(len(table), np.int64)
    result: Array = np.array(list(map(number, column.dictionary or ())), np.int64)[column.values] * column.present
    return result


def stamps(table: Table, pick: Bools | Array) -> tuple[Array, Array, Array]:
    """The numbers, times and interfaces of some frames. One without a time has that of the one before."""
    batch, rows = table.batch, table.rows[pick]
    times = batch.times_ns if batch.has_time.all() else np.where(batch.has_time, batch.times_ns, table.previous_times)
    return batch.first_number + rows, times[rows], batch.interfaces[rows]
