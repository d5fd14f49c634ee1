"""`ibwire.scan`: a capture as a Polars LazyFrame."""

import warnings
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from ibwire.capture.file_sets import FileSet, Sources, describe_unread, find_input_files, list_unread
from ibwire.capture.files import open_frame_reader, parse_filter
from ibwire.codec import registry
from ibwire.codec.spec import Spec
from ibwire.errors import CaptureWarning
from ibwire.table.dataframes import build_schema, make_lazy_frame, to_data_frame
from ibwire.table.pipeline import limit_rows, read_tables
from ibwire.table.selection import apply_filter
from ibwire.table.table import Table


def scan(
    source: Sources, *, fields: Iterable[str] | None = None, filter: str = "", udp_ports: Iterable[int] = ()
) -> pl.LazyFrame:
    """Return a capture as a LazyFrame, with a row for each frame and a column for each field, null if absent.

    `source` may be several files, a directory or a glob; `frame.file` then says where each frame is.
    Only the columns that a query uses are decoded, and only for the rows that its filters keep. `fields`
    chooses and names the columns, by our names or Wireshark's. `filter` is a display filter.
    """
    entries = sorted(registry.iter_named_values(with_analysis=False), key=lambda entry: entry.group != "frame")
    schema = build_schema([entry.name for entry in entries] if fields is None else expand_column_names(fields))
    display_filter, udp_ports = parse_filter(filter), tuple(udp_ports)
    first, *others = inputs = find_input_files(source)
    if unread := list_unread(inputs):
        warnings.warn(describe_unread(unread), CaptureWarning, stacklevel=2)
    if not others and first.is_on_disk:
        # A file that is no capture should fail here, not in the middle of a query.
        with open_frame_reader(first.source, name=first.name) as file:
            file.reader.has_more()

    def produce(names: list[str] | None, predicate: pl.Expr | None, limit: int | None) -> Iterator[pl.DataFrame]:
        columns = schema if names is None else pl.Schema({name: schema[name] for name in names})

        def decode(table: Table) -> pl.DataFrame:
            return to_data_frame(
                _apply_predicate(
                    table if limit is not None else apply_filter(table, display_filter), predicate, schema
                ),
                columns,
            )

        stream: Iterator[Table] = FileSet(inputs, udp_ports).map_files(read_tables, numbered=False)
        if limit is not None:
            stream = limit_rows((apply_filter(table, display_filter) for table in stream), limit)
        # No threads of our own: Polars runs this beside the query, and may abandon it at any point.
        yield from map(decode, stream)

    return make_lazy_frame(produce, schema)


def expand_column_names(names: Iterable[str]) -> list[str]:
    """Expand header and field names to column names, without repeats."""
    return list(
        dict.fromkeys(
            column for name in ([names] if isinstance(names, str) else names) for column in _expand_name(name)
        )
    )


def _expand_name(name: str) -> list[str]:
    """Return the columns for one name: all fields of a header or of `icrc`, or both sides of `ip.addr`."""
    if facts := [
        fact.name for fact in registry.GENERATED_FIELDS.values() if fact.group == name and name not in registry.SPECS
    ]:
        return facts
    named = registry.lookup(name)
    if specs := [entry for entry in named if isinstance(entry, Spec)]:
        return [member.name for spec in specs for member in spec.fields.values()]
    headers = {entry.name.partition(".")[0] for entry in named}
    return [entry.name for entry in named] if len(headers) < len(named) else [name]


def _apply_predicate(table: Table, predicate: pl.Expr | None, schema: pl.Schema) -> Table:
    if predicate is None:
        return table
    needed = pl.Schema({name: schema[name] for name in predicate.meta.root_names()})
    passes = to_data_frame(table, needed).select(predicate.fill_null(False)).to_series().to_numpy()
    return table.where(np.broadcast_to(passes, len(table)))
