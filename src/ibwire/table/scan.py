"""`ibwire.scan`. The one place that uses Polars' IO plugins, which it marks as unstable."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import polars as pl
from polars.io.plugins import register_io_source

from ibwire.files import File, cut_end_warns, parsed, reading_of
from ibwire.registry import catalogue
from ibwire.registry.spec import Spec
from ibwire.table.pipeline import in_parallel, tables
from ibwire.table.selection import selected
from ibwire.table.series import data_frame, schema_of
from ibwire.table.table import Table


def scan(
    source: File, *, fields: Iterable[str] | None = None, filter: str = "", udp_ports: Iterable[int] = ()
) -> pl.LazyFrame:
    """A capture as a LazyFrame: a row for each frame, and a column for each field, null where it is absent.

    Only the columns that a query uses are decoded, and only for the rows that its filters keep. `fields`
    chooses and names the columns, by our names or Wireshark's. `filter` is a display filter.
    """
    everything = sorted(catalogue.entries(), key=lambda entry: entry.group != "frame")
    schema = schema_of([entry.name for entry in everything] if fields is None else column_names(fields))
    wanted, udp_ports = parsed(filter), tuple(udp_ports)
    if isinstance(source, str | os.PathLike) and not Path(source).is_fifo():
        # A file that is no capture should fail here, not in the middle of a query.
        with reading_of(source) as reading:
            reading.reader.has_more()

    def produce(
        names: list[str] | None, predicate: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        columns = schema if names is None else pl.Schema({name: schema[name] for name in names})

        def decode(table: Table) -> pl.DataFrame:
            return data_frame(
                _passing(table if limit is not None else selected(table, wanted), predicate, schema), columns
            )

        with cut_end_warns(), reading_of(source, udp_ports) as reading:
            stream = tables(reading)
            if limit is not None:
                stream = _first_rows((selected(table, wanted) for table in stream), limit)
            yield from in_parallel(decode, stream)

    return register_io_source(produce, schema=schema)


def lazy(frames: Callable[[], Iterator[pl.DataFrame]], schema: pl.Schema) -> pl.LazyFrame:
    """Frames that are already filtered and chosen, for Polars to stream into a file."""
    return register_io_source(lambda *_: frames(), schema=schema)


def column_names(names: Iterable[str]) -> list[str]:
    """A header's name stands for all its fields."""
    columns = []
    for name in [names] if isinstance(names, str) else names:
        specs = [thing for thing in catalogue.lookup(name) if isinstance(thing, Spec)]
        columns += [member.name for spec in specs for member in spec.fields.values()] if specs else [name]
    return list(dict.fromkeys(columns))


def _passing(table: Table, predicate: pl.Expr | None, schema: pl.Schema) -> Table:
    if predicate is None:
        return table
    needed = pl.Schema({name: schema[name] for name in predicate.meta.root_names()})
    passes = data_frame(table, needed).select(predicate.fill_null(False)).to_series().to_numpy()
    return table.where(np.broadcast_to(passes, len(table)))


def _first_rows(stream: Iterable[Table], limit: int) -> Iterator[Table]:
    for table in stream:
        yield table.where(np.arange(len(table)) < limit)
        limit -= len(table)
        if limit <= 0:
            return
