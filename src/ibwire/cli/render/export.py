"""Tables as Parquet, CSV or JSON lines. Every number is written exactly."""

import io
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import Full, Queue
from typing import Any, BinaryIO, NamedTuple, cast

import polars as pl

from ibwire.capture.errors import describe_temporary_file
from ibwire.capture.files import parse_filter
from ibwire.capture.writer import report_write_errors
from ibwire.codec.forms import Octets, Text, UnsignedArray
from ibwire.codec.registry import CRCS
from ibwire.headers import BTH, GRH, LRH, PFC, RWH, UDP, VLAN, Ethernet, FlowControl, IPv4, IPv6, Pause
from ibwire.headers.transport import list_opcode_edges
from ibwire.style import escape_unprintable
from ibwire.table.dataframes import (
    build_schema,
    decode_series,
    get_polars_dtype,
    is_list_column,
    lookup_field,
    make_lazy_frame,
    to_data_frame,
)
from ibwire.table.pipeline import map_tables
from ibwire.table.selection import apply_filter
from ibwire.table.table import Table


def write_parquet(file: BinaryIO, schema: pl.Schema, frames: Iterable[pl.DataFrame]) -> None:
    """Write a stream of DataFrames as one Parquet file.

    Polars pulls its input on its own threads, where Ctrl-C cannot interrupt a read from a pipe. So the caller's thread
    produces the DataFrames, and passes them to Polars through a queue.
    """
    queue: Queue[pl.DataFrame | None] = Queue(maxsize=1)
    sink = _ErrorKeepingFile(file)

    def drain_queue(*_: object) -> Iterator[pl.DataFrame]:
        while (frame := queue.get()) is not None:
            yield frame

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: make_lazy_frame(drain_queue, schema).sink_parquet(cast(BinaryIO, sink)))
        try:
            for frame in frames:
                _put_while_writing(frame, queue, writing)
                if sink.failure or writing.done():
                    break
        finally:
            _put_while_writing(None, queue, writing)
    if sink.failure:
        raise sink.failure
    writing.result()


def _put_while_writing(item: pl.DataFrame | None, queue: Queue[pl.DataFrame | None], writing: Future[Any]) -> None:
    """Put an item on the queue, giving up if the writer has stopped."""
    while not writing.done():
        with suppress(Full):
            return queue.put(item, timeout=_POLL_SECONDS)
    return None


class _ErrorKeepingFile(io.RawIOBase):
    """A file wrapper that keeps a write's OSError, which Polars would replace with an error of its own."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            if not self.failure:
                self.file.write(data)
        except OSError as error:
            self.failure = error
        return len(data)


# A spreadsheet runs a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@")
_POLL_SECONDS = 0.05


def list_default_columns(*, show_files: bool = False) -> list[str]:
    """Return the columns exported without -e: the fields of RDMA and the headers that carry it.

    Reserved fields and raw bytes are left out.
    """
    carriers = [cls._spec for cls in (Ethernet, VLAN, IPv4, IPv6, UDP, LRH, RWH, GRH, BTH)]
    extensions = [spec for edge in list_opcode_edges() for spec in edge.chain]
    specs = dict.fromkeys([*carriers, *extensions, FlowControl._spec, Pause._spec, PFC._spec])
    fields = (member for spec in specs for member in spec.fields.values())
    return [
        *["frame.file"] * show_files,
        *(f"frame.{name}" for name in ("number", "time_ns", "wire_length", "captured_length", "interface")),
        *(
            each.name
            for each in fields
            if not each.attribute.startswith("reserved") and not isinstance(each.form, Octets)
        ),
        "payload.length",
        *(f"{name}.status" for name in CRCS),
    ]


class Exporter(NamedTuple):
    """A writer of the fields `names` as "parquet", "csv" or "jsonl"."""

    output_format: str
    names: Sequence[str]
    # A display filter that rows must match.
    filter: str = ""

    def write(self, file: BinaryIO, tables: Iterable[Table]) -> int:
        """Write the tables to the file, and return the number of rows written."""
        self._write_header(file)
        counts: list[int] = []
        converted = map_tables(self._make_converter(counts), tables)
        if self.output_format == "parquet":
            write_parquet(file, build_schema(self.names), converted)
        else:
            file.writelines(converted)
        return sum(counts)

    def write_part(self, tables: Iterable[Table], folder: str) -> tuple[str, int]:
        """Write a worker's tables to a new file in `folder`. Return its name and row count, for `join`."""
        counts: list[int] = []
        with (
            report_write_errors(describe_temporary_file(folder)),
            tempfile.NamedTemporaryFile(dir=folder, delete=False) as file,
        ):
            for rows in map(self._make_converter(counts), tables):
                file.write(pickle.dumps(rows) if self.output_format == "parquet" else rows)
        return file.name, sum(counts)

    def join(self, file: BinaryIO, parts: Iterable[tuple[str, int]]) -> int:
        """Concatenate the workers' files into one, delete them, and return the number of rows."""
        counts = []

        def open_parts() -> Iterator[io.BufferedReader]:
            for name, count in parts:
                counts.append(count)
                with Path(name).open("rb") as part:
                    yield part
                Path(name).unlink()

        def load_frames() -> Iterator[pl.DataFrame]:
            for part in open_parts():
                while part.peek(1):
                    yield pickle.load(part)

        self._write_header(file)
        if self.output_format == "parquet":
            write_parquet(file, build_schema(self.names), load_frames())
        else:
            for part in open_parts():
                shutil.copyfileobj(part, file)
        return sum(counts)

    def _write_header(self, file: BinaryIO) -> None:
        if self.output_format == "csv":
            file.write(",".join(self.names).encode() + b"\n")

    def _make_converter(self, counts: list[int]) -> Callable[[Table], Any]:
        """Return a function that gives a table's matching rows as a DataFrame or as text, and adds to `counts`."""
        schema, display_filter = build_schema(self.names), parse_filter(self.filter)

        def convert(table: Table) -> pl.DataFrame | memoryview:
            counts.append(len(table := apply_filter(table, display_filter)))
            return to_data_frame(table, schema) if self.output_format == "parquet" else self._format_rows(table)

        return convert

    def _format_rows(self, table: Table) -> memoryview:
        frame, text = (
            pl.DataFrame({name: _make_text_series(table, name, self.output_format) for name in self.names}),
            io.BytesIO(),
        )
        if self.output_format == "csv":
            # A row that is one empty cell must not be a blank line, which readers skip.
            frame.write_csv(text, include_header=False, null_value='""' if len(self.names) == 1 else "")
        else:
            frame.write_ndjson(text)
        return text.getbuffer()


def _make_text_series(table: Table, name: str, output_format: str) -> pl.Series:
    """Return a column in a type that CSV or JSON lines can hold, such as bytes as hex."""
    entry, is_csv = lookup_field(name), output_format == "csv"
    if isinstance(entry.form, Octets):
        cells = decode_series(table, name, pl.String(), entry.form.text)
    elif is_csv and isinstance(entry.form, UnsignedArray):
        cells = decode_series(table, name, pl.String(), lambda numbers: " ".join(map(str, numbers)))
    else:
        cells = decode_series(
            table,
            name,
            get_polars_dtype(entry.form),
            escape_csv_cell if is_csv and isinstance(entry.form, Text) else None,
        )
    return cells.cast(pl.List(pl.String)).list.join(";") if is_csv and is_list_column(name) else cells


def write_rows(file: BinaryIO, output_format: str, schema: pl.Schema, parts: Iterable[pl.DataFrame]) -> None:
    """Write a table that comes in parts as "parquet", "csv" or "jsonl"."""
    slices = (each for part in parts for each in part.iter_slices(100_000))
    if output_format == "parquet":
        write_parquet(file, schema, slices)
    elif output_format == "jsonl":
        file.writelines(each.write_ndjson().encode() for each in slices)
    else:
        file.write(pl.DataFrame(schema=schema).write_csv().encode())
        file.writelines(_escape_texts(each).write_csv(include_header=False).encode() for each in slices)


def _escape_texts(rows: pl.DataFrame) -> pl.DataFrame:
    texts = (each for each in rows if each.dtype == pl.String)
    return rows.with_columns(
        each.replace({text: escape_csv_cell(text) for text in each.unique().drop_nulls()}) for each in texts
    )


def escape_csv_cell(text: str) -> str:
    """Return the text escaped so that neither a terminal nor a spreadsheet interprets it."""
    text = escape_unprintable(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
