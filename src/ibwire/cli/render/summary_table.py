"""The lines that `dissect` prints, for a whole table at once."""

from string import Formatter
from typing import Any

import numpy as np

from ibwire.cli.render.annotations import MARKED_FIELDS, format_marks
from ibwire.cli.render.summary import ARROW, make_line_start
from ibwire.cli.render.times import FRACTION_FORMAT, RELATIVE, TimeColumn
from ibwire.style import Style
from ibwire.table.columns import Bools, Column, Ints, factorize
from ibwire.table.groups import DistinctResults
from ibwire.table.lines import NEWLINE, Cell, Texts, format_lines
from ibwire.table.summary import lay_out_summaries, list_ends, list_protocols, list_statuses
from ibwire.table.table import Table, get_integers


def format_summary_lines(
    table: Table, style: Style, times: TimeColumn = RELATIVE, *, with_marks: bool = False
) -> memoryview:
    """Return the summary lines of all the table's frames in UTF-8: the same text as `format_summary_line` gives."""
    if not len(table):
        return memoryview(b"")
    frames = table.dissections
    statuses = list_statuses(frames, table.frame, style)
    start, end = _lay_out_start(table, style, times), [_make_mark_cell(table, statuses, style)] if with_marks else []
    summaries = lay_out_summaries(frames, statuses, style)
    return format_lines(frames, [[*start, *cells, *end, NEWLINE] for cells in summaries])


def _lay_out_start(table: Table, style: Style, times: TimeColumn) -> list[Cell]:
    sources, destinations = (list_ends(table.dissections, end) for end in range(2))
    columns = {
        "number": Column(get_integers(table, "frame.number")),
        "source": sources,
        "arrow": Column(np.zeros(len(table), np.int64), sources.valid, [ARROW]),
        "destination": destinations,
        "protocol": list_protocols(table.dissections),
        "length": Column(get_integers(table, "frame.wire_length")),
    }
    cells = []
    for before, name, spec, _ in Formatter().parse(make_line_start(style)):
        if name == "time":
            cells += _lay_out_times(table, times, before, spec or "")
        else:
            cells.append(_make_cell(before, columns[name or ""], spec or ""))
    return cells


def _make_cell(before: str, column: Column, spec: str) -> Cell:
    """Return the cell of a column in the format `spec`. A missing text is blank."""
    if column.dictionary is None:
        return Cell(before, column.values, spec)
    which = column.values if column.valid is None else np.where(column.valid, column.values, len(column.dictionary))
    return Cell(before, which, Texts([format(text, spec) for text in (*column.dictionary, "")]))


def _lay_out_times(table: Table, times: TimeColumn, before: str, spec: str) -> list[Cell]:
    """Return the cells of `TimeColumn.format`: the whole seconds, which few frames differ in, and their fraction."""
    own, has_time = table.batch.times_ns[table.selection], table.batch.has_time[table.selection]
    if times.is_time_of_day:
        is_negative, (seconds, fractions) = np.zeros(len(table), bool), np.divmod(own, 10**9)
    else:
        origins = _find_origins(table, times, own, has_time)
        # The difference of two times may need all 64 bits.
        sizes = (np.maximum(own, origins) - np.minimum(own, origins)).view(np.uint64)
        is_negative, (seconds, fractions) = own < origins, (each.view(np.int64) for each in np.divmod(sizes, 10**9))
    firsts, which = factorize(len(table), [seconds, is_negative.view(np.uint8)])
    zeros = format(0, FRACTION_FORMAT)
    texts = map(times.format_seconds, seconds[firsts].tolist(), is_negative[firsts].tolist())
    wholes = Texts([*(format(text + zeros, spec).removesuffix(zeros) for text in texts), format("", spec)])
    return [
        Cell(before, np.where(has_time, which, len(firsts)), wholes),
        Cell("", np.where(has_time, fractions, -1), FRACTION_FORMAT),
    ]


def _find_origins(table: Table, times: TimeColumn, own: Ints, has_time: Bools) -> Ints | int:
    """Return the time from which each frame's is counted."""
    if times.kind != "dd":
        return table.previous_times[table.rows] if times.kind == "d" else (table.first_ns or 0) * (times.kind == "r")
    origins = own.copy()
    if len(shown := own[has_time]):
        origins[has_time] = np.insert(shown[:-1], 0, shown[0] if times.shown_ns is None else times.shown_ns)
        times.shown_ns = int(shown[-1])
    return origins


def _make_mark_cell(table: Table, statuses: DistinctResults[str], style: Style) -> Cell:
    """Return the cell of `format_marks`, which is called once for each combination of marks."""
    fields = {name: table.occurrences(name) for name in MARKED_FIELDS}
    keys = (np.where(each.present, each.values.astype(np.int64), -1) for own in fields.values() for each in own)
    firsts, which = factorize(len(table), [statuses.which, *keys])

    def format_row(row: int) -> str:
        def read(name: str) -> list[Any]:
            return [_get_value(each, row) for each in fields[name] if each.valid is None or each.valid[row]]

        return format_marks(read, statuses.values[statuses.which[row]], style)

    return Cell("", which, Texts(map(format_row, firsts.tolist())))


def _get_value(column: Column, row: int) -> Any:
    return column.values[row] if column.dictionary is None else column.dictionary[column.values[row]]
