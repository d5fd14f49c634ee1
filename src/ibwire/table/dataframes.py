"""Converting tables to Polars series, DataFrames and LazyFrames."""

import atexit
import threading
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any

import polars as pl
from polars.io.plugins import register_io_source

from ibwire.codec import registry
from ibwire.codec.fields import NamedValue
from ibwire.codec.forms import Form, Nanoseconds, Octets, Seconds, Unsigned, UnsignedArray
from ibwire.errors import UnknownNameError
from ibwire.table.columns import Column
from ibwire.table.table import Table

_SECONDS, _NANOSECONDS = pl.Decimal(38, 9), pl.Decimal(38, 0)
_NANOSECOND = pl.Series([Decimal("1e-9")], dtype=_SECONDS)
_UNSIGNED = {8: pl.UInt8(), 16: pl.UInt16(), 32: pl.UInt32(), 64: pl.UInt64()}


@registry.clear_on_change
@cache
def lookup_field(name: str) -> NamedValue:
    """Return the registry's entry for a field name. If several fields share a Wireshark name, return the widest."""
    entries = [entry for entry in registry.lookup(name) if isinstance(entry, NamedValue)]
    if not entries:
        raise UnknownNameError(f"{name} is a header, and a column must be a field")
    return max(entries, key=lambda entry: entry.form.bits or 0)


@cache
def get_polars_dtype(form: Form) -> pl.DataType:
    match form:
        case Nanoseconds():
            return pl.Int64()
        case Unsigned(bits):
            return next(dtype for width, dtype in _UNSIGNED.items() if width >= bits)
        case UnsignedArray(width=width):
            return pl.List(get_polars_dtype(Unsigned(width)))
        case Seconds():
            return _SECONDS
    return pl.Binary() if isinstance(form, Octets) else pl.String()


def build_schema(names: Sequence[str]) -> pl.Schema:
    dtypes = {name: get_polars_dtype(lookup_field(name).form) for name in names}
    return pl.Schema({name: pl.List(dtype) if is_list_column(name) else dtype for name, dtype in dtypes.items()})


def is_list_column(name: str) -> bool:
    """Return whether a field's header can repeat in a packet, as findings can, so that its column holds lists."""
    spec = registry.SPECS.get(group := lookup_field(name).group)
    return group == "finding" or (spec is not None and spec.repeats)


def to_series(
    column: Column | None, size: int, dtype: pl.DataType, convert: Callable[[Any], Any] | None = None
) -> pl.Series:
    """Convert a column to a Polars series of `size` rows. `convert` is applied to each value of its dictionary."""
    if column is None:
        return _make_null_series(dtype, size)
    result = pl.Series(column.values)
    if column.valid is not None and not column.valid.all():
        result = result.zip_with(pl.Series(column.valid), _make_null_series(result.dtype, 1))
    if column.dictionary is not None:
        values = [value if value is None or not convert else convert(value) for value in column.dictionary]
        return pl.Series(values, dtype=dtype).gather(result)
    return result.cast(_NANOSECONDS) * _NANOSECOND if dtype == _SECONDS else result.cast(dtype)


@lru_cache(maxsize=32)
def _make_null_series(dtype: pl.DataType, size: int) -> pl.Series:
    """Return an all-null series. It is cached because most columns are empty in any one capture."""
    return pl.Series(dtype=dtype).clear(size)


def decode_series(
    table: Table, name: str, dtype: pl.DataType, convert: Callable[[Any], Any] | None = None
) -> pl.Series:
    """Return a field as a series: its innermost occurrence in each frame, or a list of all if its header repeats.

    `dtype` is the type of one occurrence.
    """
    if not is_list_column(name):
        return to_series(table.column(name), len(table), dtype, convert)
    if not (columns := table.occurrences(name)):
        return _make_null_series(pl.List(dtype), len(table))
    rows = pl.int_range(len(table), eager=True)
    items = pl.concat(
        pl.DataFrame({"row": rows, "item": to_series(each, len(table), dtype, convert)}) for each in columns
    )
    lists = items.drop_nulls().group_by("row").agg("item")
    return rows.to_frame("row").join(lists, "row", "left", maintain_order="left")["item"]


def to_data_frame(table: Table, schema: pl.Schema) -> pl.DataFrame:
    columns = {name: decode_series(table, name, get_polars_dtype(lookup_field(name).form)) for name in schema}
    return pl.DataFrame(columns or None, height=len(table))


# Yields DataFrames, given a query's columns, predicate and row limit. None means no restriction.
DataFrameSource = Callable[[list[str] | None, pl.Expr | None, int | None], Iterator[pl.DataFrame]]

_EXIT_TIMEOUT_SECONDS = 5

_running: set[threading.Event] = set()
_exiting = threading.Event()


def make_lazy_frame(produce: DataFrameSource, schema: pl.Schema) -> pl.LazyFrame:
    """Return a LazyFrame over a generator. This is the only use of Polars' IO plugins, which are marked unstable."""

    def source(
        names: list[str] | None, predicate: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        _running.add(done := threading.Event())
        try:
            for frame in produce(names, predicate, limit):
                if _exiting.is_set():
                    return
                yield frame
        finally:
            _running.discard(done)
            done.set()

    return register_io_source(source, schema=schema)


@atexit.register
def _stop_sources() -> None:
    """Wait at exit for the running sources to stop.

    A query with `head` returns while a Polars thread still runs its source, and Python aborts if it exits then.
    """
    _exiting.set()
    for done in _running.copy():
        done.wait(_EXIT_TIMEOUT_SECONDS)
