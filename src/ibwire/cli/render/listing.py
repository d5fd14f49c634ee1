"""The ways in which `dissect` turns frames into text. Each imports its renderers late, to keep start-up fast."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ibwire.capture.files import FrameReader
from ibwire.capture.frames import Frame
from ibwire.cli.render.field_lines import FieldLayout
from ibwire.cli.render.times import TimeColumn
from ibwire.style import Style

if TYPE_CHECKING:
    from ibwire.filters import Filter
    from ibwire.table.table import Table

# A string, or text that is in UTF-8 already.
Text = str | memoryview


class Formatter(NamedTuple):
    """How to turn frames into text: one at a time and, where there is a faster way, a whole table at once."""

    format_frame: Callable[[Frame], str]
    format_table: Callable[[Table], Text] | None = None
    heading: str = ""
    # What goes between two frames, and after the last.
    separator: str = ""
    ending: str = ""
    # Whether a table's text depends on those before it, so that tables cannot be formatted side by side.
    is_ordered: bool = False


def format_in_batches(reading: FrameReader, formatter: Formatter, display_filter: Filter | None) -> Iterator[Text]:
    """Yield the text of the matching frames: singly at first, then by tables if the capture is large."""
    format_table, first = formatter.format_table, reading.first_frames()
    assert format_table
    yield from map(formatter.format_frame, filter(display_filter.matches, first) if display_filter else first)
    if reading.has_more():
        from ibwire.table.pipeline import map_tables, read_tables
        from ibwire.table.selection import apply_filter

        tables, select = read_tables(reading), partial(apply_filter, display_filter=display_filter)
        if formatter.is_ordered:
            yield from map(format_table, map_tables(select, tables))
        else:
            yield from map_tables(lambda table: format_table(select(table)), tables)


def make_fields_formatter(names: Sequence[str], layout: FieldLayout) -> Formatter:
    def format_table(table: Table) -> str:
        from ibwire.cli.render.field_table import format_field_lines

        return format_field_lines(table, names, layout)

    return Formatter(lambda frame: layout.line(frame, names) + "\n", format_table, layout.format_heading(names))


def make_summary_formatter(style: Style, times: TimeColumn, *, with_analysis: bool) -> Formatter:
    from ibwire.cli.render.annotations import format_marks
    from ibwire.cli.render.summary import format_summary_line

    def format_frame(frame: Frame) -> str:
        line = format_summary_line(frame, style, times)
        return f"{line}{format_marks(frame.all, line, style) if with_analysis else ''}\n"

    def format_table(table: Table) -> Text:
        from ibwire.cli.render.summary_table import format_summary_lines

        return format_summary_lines(table, style, times, with_marks=with_analysis)

    return Formatter(format_frame, format_table, is_ordered=times.kind == "dd")


def make_json_formatter(layout: str | None, names: Sequence[str], *, with_analysis: bool) -> Formatter:
    """`layout` is tshark's "json" or "ek", or None for ibwire's own."""
    import json

    from ibwire.cli.render.annotations import analysis_to_json
    from ibwire.cli.render.packet_details import frame_to_json
    from ibwire.cli.render.tshark_json import format_ek_lines, format_json_packet

    if layout == "json":
        return Formatter(
            lambda frame: format_json_packet(frame, names, with_analysis=with_analysis), None, "[\n", ",\n", "\n]\n"
        )
    if layout == "ek":
        return Formatter(lambda frame: format_ek_lines(frame, names, with_analysis=with_analysis))
    return Formatter(
        lambda frame: json.dumps(frame_to_json(frame) | (analysis_to_json(frame) if with_analysis else {})) + "\n"
    )


def make_detail_formatter(
    style: Style, times: TimeColumn, only: Container[str] | None, *, tree: bool, hex_dump: bool, with_analysis: bool
) -> Formatter:
    from ibwire.capture.hexdump import format_hex
    from ibwire.cli.render.packet_details import format_frame_tree

    summarize = make_summary_formatter(style, times, with_analysis=with_analysis).format_frame

    def format_frame(frame: Frame) -> str:
        lines = (
            [*format_frame_tree(frame, style, only, with_analysis=with_analysis)] if tree else [summarize(frame)[:-1]]
        )
        return "\n".join([*lines, "", *format_hex(frame.data)] if hex_dump else lines) + "\n\n"

    return Formatter(format_frame)
