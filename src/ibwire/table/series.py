"""Columns as Polars has them."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import polars as pl

from ibwire.codec import registry
from ibwire.codec.fields import Entry
from ibwire.codec.forms import Form, Nanoseconds, Numbers, Octets, Seconds, Unsigned
from ibwire.errors import UnknownNameError
from ibwire.table.columns import Column
from ibwire.table.table import Table

_SECONDS = pl.Decimal(38, 9)
_UNSIGNED = {8: pl.UInt8(), 16: pl.UInt16(), 32: pl.UInt32(), 64: pl.UInt64()}


@registry.derived
@cache
def entry_of(name: str) -> Entry:
    """Of several fields with one Wireshark name, the widest."""
    entries = [thing for thing in registry.lookup(name) if isinstance(thing, Entry)]
    if not entries:
        raise UnknownNameError(f"{name} is a header, and a column must be a field")
    return max(entries, key=lambda entry: entry.form.bits or 0)


@cache
def dtype_of(form: Form) -> pl.DataType:
    match form:
        case Nanoseconds():
            return pl.Int64()
        case Unsigned(bits):
            return next(dtype for width, dtype in _UNSIGNED.items() if width >= bits)
        case Numbers(width=width):
            return pl.List(dtype_of(Unsigned(width)))
        case Seconds():
            return _SECONDS
    return pl.Binary() if isinstance(form, Octets) else pl.String()


def schema_of(names: Sequence[str]) -> pl.Schema:
    dtypes = {name: dtype_of(entry_of(name).form) for name in names}
    return pl.Schema({name: pl.List(dtype) if is_listed(name) else dtype for name, dtype in dtypes.items()})


def is_listed(name: str) -> bool:
    """It is a field of a record that a packet may hold several of, so its column has them all."""
    spec = registry.SPECS.get(entry_of(name).group)
    return spec is not None and spec.repeats


def series(
    column: Column | None, size: int, dtype: pl.DataType, convert: Callable[[Any], Any] | None = None
) -> pl.Series:
    """`convert` is applied to each value of a dictionary."""
    if column is None:
        return _nulls(dtype, size)
    result = pl.Series(column.values)
    if column.valid is not None:
        result = result.zip_with(pl.Series(column.valid), pl.Series([None], dtype=result.dtype))
    if column.dictionary is not None:
        values = [value if value is None or not convert else convert(value) for value in column.dictionary]
        return pl.Series(values, dtype=dtype).gather(result)
    return result.cast(dtype) / 10**9 if dtype == _SECONDS else result.cast(dtype)


@lru_cache(maxsize=32)
def _nulls(dtype: pl.DataType, size: int) -> pl.Series:
    """Most columns are empty in any one capture, and so they share their memory."""
    return pl.Series(dtype=dtype).clear(size)


def named_series(table: Table, name: str, dtype: pl.DataType, convert: Callable[[Any], Any] | None = None) -> pl.Series:
    """The innermost occurrence in each frame, or of a record the list of all. `dtype` is that of one."""
    if not is_listed(name):
        return series(table.column(name), len(table), dtype, convert)
    if not (columns := table.occurrences(name)):
        return _nulls(pl.List(dtype), len(table))
    rows = pl.int_range(len(table), eager=True)
    items = pl.concat(pl.DataFrame({"row": rows, "item": series(each, len(table), dtype, convert)}) for each in columns)
    lists = items.drop_nulls().group_by("row").agg("item")
    return rows.to_frame("row").join(lists, "row", "left", maintain_order="left")["item"]


def data_frame(table: Table, schema: pl.Schema) -> pl.DataFrame:
    columns = {name: named_series(table, name, dtype_of(entry_of(name).form)) for name in schema}
    return pl.DataFrame(columns or None, height=len(table))
