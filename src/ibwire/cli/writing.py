"""Writing the frames that a command selects as one capture: singly at first, then by tables if the input is large."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from ibwire.capture.files import FrameReader
from ibwire.capture.frames import Frame
from ibwire.capture.links import UNKNOWN
from ibwire.capture.overwriting import Origin, is_capture_like_inputs
from ibwire.capture.writer import write_records
from ibwire.cli.console import get_binary_stdout, warn
from ibwire.cli.reading import map_first_frames, read_matching_frames

if TYPE_CHECKING:
    from ibwire.capture.batch import Batch
    from ibwire.capture.batch_writer import RecordBatch
    from ibwire.capture.file_sets import FileSet
    from ibwire.capture.record import Metadata, Record
    from ibwire.filters import Filter
    from ibwire.table.columns import Bools
    from ibwire.table.table import Table

    # Returns a table's batch after an edit, and which rows of the batch it has left to be edited one by one.
    EditTable = Callable[[Table], tuple[Batch, Bools | bool]]


class Output(NamedTuple):
    """The capture that a command was told to write."""

    name: str
    format: str | None
    origin: Origin
    overwrites: bool


class _EditedTable(NamedTuple):
    table: Table
    batch: Batch
    rows_left: list[int]


def copy_table(table: Table) -> tuple[Batch, bool]:
    """Edit nothing, and leave no row."""
    return table.batch, False


def write_matching(
    files: FileSet,
    display_filter: Filter | None,
    count: int | None,
    output: Output,
    make_record: Callable[[Frame], Record | None],
    edit_table: EditTable | None,
) -> int:
    """Write the frames that match among the first `count` as one capture, and return how many records that has.

    `make_record` is called in order, and returns None to leave a frame out. `edit_table`, if there is one, does the
    same work on any thread. A frame of an unknown link always goes to `make_record`.
    """
    found: list[Metadata] = []

    def read(reading: FrameReader) -> Iterator[Frame | _EditedTable | None]:
        found.append(reading.reader.metadata)
        try:
            yield None
            if edit_table:
                yield from _edit_matching(reading, display_filter, edit_table)
            else:
                yield from read_matching_frames(reading, display_filter)
        finally:
            if found[1:]:
                found[0].merge(found.pop())

    destination = get_binary_stdout("a capture") if output.name == "-" else output.name
    items = map_first_frames(files, count, read)
    next(items, None)  # opens the first file
    return write_records(
        destination,
        _make_records(items, make_record),
        format=output.format,
        inputs=[each.source for each in files.inputs],
        metadata=found[0] if found and not output.origin.is_anonymized else None,
        warn=warn,
        origin=output.origin,
        overwrites=output.overwrites or not is_capture_like_inputs(output.name, output.origin.inputs),
    )


def _edit_matching(
    reading: FrameReader, display_filter: Filter | None, edit_table: EditTable
) -> Iterator[Frame | _EditedTable]:
    yield from filter(display_filter.matches, reading.first_frames()) if display_filter else reading.first_frames()
    if not reading.has_more():
        return
    from ibwire.capture.batch import LINK_CODES
    from ibwire.table.pipeline import map_tables, read_tables
    from ibwire.table.selection import apply_filter

    def edit(whole: Table) -> _EditedTable:
        table = apply_filter(whole, display_filter)
        batch, is_left = edit_table(table) if len(table) else copy_table(table)
        is_left = is_left | (batch.links == LINK_CODES[UNKNOWN])
        return _EditedTable(table, batch, table.rows[is_left[table.rows]].tolist())

    yield from map_tables(edit, read_tables(reading))


def _make_records(
    items: Iterable[Frame | _EditedTable | None], make_record: Callable[[Frame], Record | None]
) -> Iterator[Record | RecordBatch]:
    for item in items:
        if isinstance(item, Frame):
            if record := make_record(item):
                yield record
        elif item:
            from ibwire.capture.batch_writer import RecordBatch

            table, batch, rows_left = item
            yield RecordBatch(batch, table.rows, {row: make_record(table.frame(row)) for row in rows_left})
