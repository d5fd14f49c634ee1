"""Tables as Parquet, CSV or JSON lines. Every number is written exactly."""

import io
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

import polars as pl

from ibwire.capture.files import parsed
from ibwire.capture.output import reporting_failure
from ibwire.cli.render.parquet import write_parquet
from ibwire.cli.render.style import printable
from ibwire.codec.forms import Numbers, Octets, Text
from ibwire.codec.registry import CRCS
from ibwire.headers import BTH, GRH, LRH, PFC, RWH, UDP, VLAN, Ethernet, FlowControl, IPv4, IPv6, Pause
from ibwire.headers.transport import announced_edges
from ibwire.table.pipeline import in_parallel
from ibwire.table.selection import selected
from ibwire.table.series import data_frame, dtype_of, entry_of, is_listed, named_series, schema_of
from ibwire.table.table import Table

# A spreadsheet runs a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@")


def default_columns(*, names_files: bool = False) -> list[str]:
    """What RDMA and its carriers say, without reserved bits or bytes."""
    carriers = [cls._spec for cls in (Ethernet, VLAN, IPv4, IPv6, UDP, LRH, RWH, GRH, BTH)]
    extensions = [spec for edge in announced_edges() for spec in edge.chain]
    specs = dict.fromkeys([*carriers, *extensions, FlowControl._spec, Pause._spec, PFC._spec])
    fields = (member for spec in specs for member in spec.fields.values())
    return [
        *["frame.file"] * names_files,
        *(f"frame.{name}" for name in ("number", "time_ns", "wire_length", "captured_length", "interface")),
        *(
            each.name
            for each in fields
            if not each.attribute.startswith("reserved") and not isinstance(each.form, Octets)
        ),
        "payload.length",
        *(f"{name}.status" for name in CRCS),
    ]


class Export(NamedTuple):
    form: str
    names: Sequence[str]
    # Only the rows that this display filter keeps.
    filter: str = ""

    def write(self, file: BinaryIO, tables: Iterable[Table]) -> int:
        """Returns the number of rows, as `join` does."""
        self._open(file)
        return self._write_rows(file, tables, in_parallel)

    def write_part(self, tables: Iterable[Table], folder: str) -> tuple[str, int]:
        """A worker's task. Returns the name of a file in `folder` and its number of rows, for `join`."""
        with reporting_failure(folder), tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            return file.name, self._write_rows(cast(BinaryIO, file), tables, map)

    def join(self, file: BinaryIO, parts: Iterable[tuple[str, int]]) -> int:
        counts = []

        def paths() -> Iterator[Path]:
            for name, count in parts:
                counts.append(count)
                yield Path(name)
                Path(name).unlink()

        self._open(file)
        if self.form == "parquet":
            frames = (frame for path in paths() for frame in pl.scan_parquet(path, glob=False).collect_batches())
            write_parquet(file, schema_of(self.names), frames)
        else:
            for path in paths():
                with path.open("rb") as rows:
                    shutil.copyfileobj(rows, file)
        return sum(counts)

    def _open(self, file: BinaryIO) -> None:
        if self.form == "csv":
            file.write(",".join(self.names).encode() + b"\n")

    def _write_rows(self, file: BinaryIO, tables: Iterable[Table], mapped: Callable[..., Iterator[Any]]) -> int:
        schema, wanted, counts = schema_of(self.names), parsed(self.filter), []

        def convert(table: Table) -> pl.DataFrame | memoryview:
            counts.append(len(table := selected(table, wanted)))
            return data_frame(table, schema) if self.form == "parquet" else self._as_text(table)

        if self.form == "parquet":
            write_parquet(file, schema, mapped(convert, tables))
        else:
            file.writelines(mapped(convert, tables))
        return sum(counts)

    def _as_text(self, table: Table) -> memoryview:
        frame, text = pl.DataFrame({name: _text_safe(table, name, self.form) for name in self.names}), io.BytesIO()
        if self.form == "csv":
            # A row that is one empty cell must not be a blank line, which readers skip.
            frame.write_csv(text, include_header=False, null_value='""' if len(self.names) == 1 else "")
        else:
            frame.write_ndjson(text)
        return text.getbuffer()


def _text_safe(table: Table, name: str, form: str) -> pl.Series:
    entry, is_csv = entry_of(name), form == "csv"
    if isinstance(entry.form, Octets):
        cells = named_series(table, name, pl.String(), entry.form.text)
    elif is_csv and isinstance(entry.form, Numbers):
        cells = named_series(table, name, pl.String(), lambda numbers: " ".join(map(str, numbers)))
    else:
        cells = named_series(
            table, name, dtype_of(entry.form), _cell if is_csv and isinstance(entry.form, Text) else None
        )
    return cells.cast(pl.List(pl.String)).list.join(";") if is_csv and is_listed(name) else cells


def _cell(text: str) -> str:
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
