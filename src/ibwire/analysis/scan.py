"""`ibwire.scan`: a capture as a Polars LazyFrame."""

import warnings
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from ibwire.analysis.annotations.passes import FirstPass, copy_to_disk
from ibwire.capture.analysis_fields import select_analysis_fields
from ibwire.capture.file_sets import FileSet, Sources, describe_unread, find_input_files, list_unread
from ibwire.capture.files import list_filter_names, open_frame_reader, parse_filter
from ibwire.capture.recognition import Storage
from ibwire.codec import registry
from ibwire.codec.fields import GeneratedField
from ibwire.codec.names import expand_column_names
from ibwire.errors import CaptureWarning
from ibwire.table.dataframes import build_schema, make_lazy_frame, to_data_frame
from ibwire.table.pipeline import limit_rows, read_tables
from ibwire.table.selection import apply_filter
from ibwire.table.table import Table


def scan(
    source: Sources,
    *,
    fields: Iterable[str] | None = None,
    filter: str = "",
    udp_ports: Iterable[int] = (),
    storage: Storage = None,
) -> pl.LazyFrame:
    """Return a capture as a LazyFrame, with a row for each frame and a column for each field, null if absent.

    `source` may be several files, a directory or a glob; `frame.file` then says where each frame is.
    Only the columns that a query uses are decoded, and only for the rows that its filters keep. `fields`
    chooses and names the columns, by our names or Wireshark's. `filter` is a display filter. A query that uses an
    `rdma.*` or `finding.*` field first analyses the whole capture. `storage` is as in `read`.
    """
    chosen = None if fields is None else expand_column_names(fields)
    display_filter, udp_ports, inputs = parse_filter(filter), tuple(udp_ports), find_input_files(source)
    if select_analysis_fields([*(chosen or ()), *list_filter_names(display_filter)]):
        inputs = list(map(copy_to_disk, inputs))
    (first, *others), analysis = inputs, FirstPass(inputs, udp_ports, storage=storage)
    schema = build_schema(_list_default_columns(with_analysis=first.is_on_disk) if chosen is None else chosen)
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

        files = FileSet(inputs, udp_ports, storage=storage)
        files.analysis = analysis
        stream: Iterator[Table] = files.map_files(read_tables, numbered=False)
        if limit is not None:
            stream = limit_rows((apply_filter(table, display_filter) for table in stream), limit)
        # No threads of our own: Polars runs this beside the query, and may abandon it at any point.
        yield from map(decode, stream)

    return make_lazy_frame(produce, schema)


def _list_default_columns(*, with_analysis: bool) -> list[str]:
    entries = sorted(registry.iter_named_values(with_analysis=with_analysis), key=lambda each: each.group != "frame")
    return [each.name for each in entries if not (isinstance(each, GeneratedField) and each.on_request)]


def _apply_predicate(table: Table, predicate: pl.Expr | None, schema: pl.Schema) -> Table:
    if predicate is None:
        return table
    needed = pl.Schema({name: schema[name] for name in predicate.meta.root_names()})
    passes = to_data_frame(table, needed).select(predicate.fill_null(False)).to_series().to_numpy()
    return table.where(np.broadcast_to(passes, len(table)))
