"""`ibwire.scan`."""

import warnings
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from ibwire.capture.file_sets import FileSet
from ibwire.capture.files import parsed, reading_of
from ibwire.capture.inputs import Sources, describe_unread, inputs_of, list_unread
from ibwire.codec import registry
from ibwire.codec.spec import Spec
from ibwire.errors import CaptureWarning
from ibwire.table.lazy import lazy
from ibwire.table.pipeline import first_rows, tables
from ibwire.table.selection import selected
from ibwire.table.series import data_frame, schema_of
from ibwire.table.table import Table


def scan(
    source: Sources, *, fields: Iterable[str] | None = None, filter: str = "", udp_ports: Iterable[int] = ()
) -> pl.LazyFrame:
    """A capture as a LazyFrame: a row for each frame, and a column for each field, null where it is absent.

    `source` may be several files, a directory or a glob; `frame.file` then says where each frame is.
    Only the columns that a query uses are decoded, and only for the rows that its filters keep. `fields`
    chooses and names the columns, by our names or Wireshark's. `filter` is a display filter.
    """
    everything = sorted(registry.entries(), key=lambda entry: entry.group != "frame")
    schema = schema_of([entry.name for entry in everything] if fields is None else column_names(fields))
    wanted, udp_ports = parsed(filter), tuple(udp_ports)
    first, *others = inputs = inputs_of(source)
    if unread := list_unread(inputs):
        warnings.warn(describe_unread(unread), CaptureWarning, stacklevel=2)
    if not others and first.is_on_disk:
        # A file that is no capture should fail here, not in the middle of a query.
        with reading_of(first.source, name=first.name) as reading:
            reading.reader.has_more()

    def produce(names: list[str] | None, predicate: pl.Expr | None, limit: int | None) -> Iterator[pl.DataFrame]:
        columns = schema if names is None else pl.Schema({name: schema[name] for name in names})

        def decode(table: Table) -> pl.DataFrame:
            return data_frame(
                _passing(table if limit is not None else selected(table, wanted), predicate, schema), columns
            )

        stream = FileSet(inputs, udp_ports).through(tables, numbered=False)
        if limit is not None:
            stream = first_rows((selected(table, wanted) for table in stream), limit)
        # No threads of our own: Polars runs this beside the query, and may abandon it at any point.
        yield from map(decode, stream)

    return lazy(produce, schema)


def column_names(names: Iterable[str]) -> list[str]:
    return list(
        dict.fromkeys(column for name in ([names] if isinstance(names, str) else names) for column in _columns(name))
    )


def _columns(name: str) -> list[str]:
    """A header or a part such as `icrc` stands for all its fields, and a name such as `ip.addr` for both."""
    if facts := [fact.name for fact in registry.FACTS.values() if fact.group == name and name not in registry.SPECS]:
        return facts
    named = registry.lookup(name)
    if specs := [thing for thing in named if isinstance(thing, Spec)]:
        return [member.name for spec in specs for member in spec.fields.values()]
    headers = {thing.name.partition(".")[0] for thing in named}
    return [thing.name for thing in named] if len(headers) < len(named) else [name]


def _passing(table: Table, predicate: pl.Expr | None, schema: pl.Schema) -> Table:
    if predicate is None:
        return table
    needed = pl.Schema({name: schema[name] for name in predicate.meta.root_names()})
    passes = data_frame(table, needed).select(predicate.fill_null(False)).to_series().to_numpy()
    return table.where(np.broadcast_to(passes, len(table)))
