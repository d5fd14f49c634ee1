"""`ibwire dissect`"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import click

from ibwire.capture.files import FRAMES_BEFORE_TABLES, FrameReader, parse_filter
from ibwire.capture.frames import Frame
from ibwire.cli import options
from ibwire.cli.console import format_json_line, make_style, warn
from ibwire.cli.reading import describe_no_match, open_with_progress, read_matching_frames
from ibwire.cli.render.style import Style
from ibwire.codec import registry

if TYPE_CHECKING:
    from ibwire.filters import Filter
    from ibwire.table.table import Table


class Formatter(NamedTuple):
    """How to turn frames into text: one at a time and, where there is a faster way, a whole table at once."""

    format_frame: Callable[[Frame], str]
    format_table: Callable[[Table], str] | None = None
    heading: str = ""


@click.command()
@click.argument("file", required=False, type=options.PATH)
@click.option("-r", "read", type=options.PATH, metavar="FILE", help="The capture, as tshark takes it.")
@click.option("-V", "tree", is_flag=True, help="Show every field, with its meaning.")
@options.hex_dump
@options.count
@options.display_filter
@click.option(
    "-T", "output_format", type=click.Choice(["text", "fields"]), help="With `fields`, print those named by -e."
)
@options.field_names
@click.option(
    "-E",
    "layout",
    multiple=True,
    metavar="OPTION=VALUE",
    help="How to print fields: header=y, separator=, quote=d, aggregator=/s, occurrence=f|l|a. Repeat it for more.",
)
@options.json_lines("frame")
@click.option("-n", is_flag=True, hidden=True, expose_value=False, help="tshark's; ibwire never looks names up.")
@options.udp_ports
@options.link_rate
@options.color
def dissect(
    file: str | None,
    read: str | None,
    tree: bool,
    hex_dump: bool,
    count: int | None,
    filter_text: str,
    output_format: str | None,
    names: tuple[str, ...],
    layout: tuple[str, ...],
    as_json: bool,
    udp_ports: tuple[int, ...],
    link_rate: int | None,
    color: str,
) -> None:
    """Print a line for each packet of a capture.

    FILE is pcap, pcapng or ERF, compressed or not; - is standard input.

    \b
    Examples:
      ibwire dissect trace.pcap
      ibwire dissect -V -c 1 trace.pcap
      ibwire dissect -Y 'bth.dest_qp == 17 && aeth.kind == NAK' trace.pcap
      ibwire dissect -T fields -e frame.number -e bth.psn trace.pcap
      tcpdump -i mlx5_0 -U -w - | ibwire dissect -
    """
    if (file is None) == (read is None):
        raise click.UsageError("give one capture file, or - for standard input")
    if (output_format == "fields" or layout) and not names:
        raise click.UsageError("name the fields to print with -e, as in: -T fields -e bth.psn")
    if sum(map(bool, (names, as_json, tree or hex_dump))) > 1:
        raise click.UsageError("choose one of -T fields, --json, and -V or -x")
    display_filter = parse_filter(filter_text)
    if names:
        formatter = _make_fields_formatter(names, layout)
    else:
        style = make_style(color, link_rate)
        formatter = (
            _make_json_formatter()
            if as_json
            else _make_detail_formatter(style, tree, hex_dump)
            if tree or hex_dump
            else _make_summary_formatter(style)
        )
    is_empty, frames = True, 0
    with open_with_progress(file or read or "", udp_ports, prints=True) as reading:
        # Fail before the heading is printed if the file is not a capture.
        reading.reader.has_more()
        sys.stdout.write(formatter.heading)
        for text in _format_capture(reading, formatter, display_filter, count):
            sys.stdout.write(text)
            is_empty = is_empty and not text
        frames = reading.count
    if display_filter and is_empty and frames:
        warn(describe_no_match(frames))


def _format_capture(
    reading: FrameReader, formatter: Formatter, display_filter: Filter | None, count: int | None
) -> Iterator[str]:
    """Yield the text of the matching frames: singly at first, then by tables if the capture is large."""
    format_table = formatter.format_table
    if not format_table or (count and count <= FRAMES_BEFORE_TABLES):
        yield from map(formatter.format_frame, read_matching_frames(reading, display_filter, count))
        return
    yield from map(formatter.format_frame, read_matching_frames(reading, display_filter, FRAMES_BEFORE_TABLES))
    if reading.reader.has_more():
        from ibwire.table.pipeline import map_tables, read_tables
        from ibwire.table.selection import apply_filter

        yield from map_tables(
            lambda table: format_table(apply_filter(table, display_filter)), read_tables(reading, count)
        )


# Each formatter imports its renderers late, to keep start-up fast.


def _make_fields_formatter(names: tuple[str, ...], layout_options: tuple[str, ...]) -> Formatter:
    from ibwire.cli.render.field_lines import FieldLayout

    for name in names:
        registry.lookup(name)
    try:
        layout = FieldLayout.parse(layout_options)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="-E") from None

    def format_table(table: Table) -> str:
        from ibwire.cli.render.field_table import format_field_lines

        return format_field_lines(table, names, layout)

    return Formatter(lambda frame: layout.line(frame, names) + "\n", format_table, layout.format_heading(names))


def _make_summary_formatter(style: Style) -> Formatter:
    from ibwire.cli.render.summary import format_summary_line

    def format_table(table: Table) -> str:
        from ibwire.cli.render.summary_table import format_summary_lines

        return format_summary_lines(table, style)

    return Formatter(lambda frame: format_summary_line(frame, style) + "\n", format_table)


def _make_json_formatter() -> Formatter:
    from ibwire.cli.render.packet_details import frame_to_json

    return Formatter(lambda frame: format_json_line(frame_to_json(frame)))


def _make_detail_formatter(style: Style, tree: bool, hex_dump: bool) -> Formatter:
    from ibwire.capture.hexdump import format_hex
    from ibwire.cli.render.packet_details import format_frame_tree
    from ibwire.cli.render.summary import format_summary_line

    def format_frame(frame: Frame) -> str:
        lines = [*format_frame_tree(frame, style)] if tree else [format_summary_line(frame, style)]
        return "\n".join([*lines, "", *format_hex(frame.data)] if hex_dump else lines) + "\n\n"

    return Formatter(format_frame)
