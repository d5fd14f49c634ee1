"""`ibwire dissect`"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import click

from ibwire.capture.files import FRAMES_BEFORE_TABLES, Reading, parsed
from ibwire.capture.frames import Frame
from ibwire.cli import options
from ibwire.cli.console import complain, json_line, style_for
from ibwire.cli.reading import captured, describe_no_match, matching
from ibwire.cli.render.style import Style
from ibwire.codec import registry

if TYPE_CHECKING:
    from ibwire.filters import Filter
    from ibwire.table.table import Table


class Listing(NamedTuple):
    """The text for a frame; and for a whole table, where there is a faster way than frame by frame."""

    of_frame: Callable[[Frame], str]
    of_table: Callable[[Table], str] | None = None
    heading: str = ""


@click.command()
@click.argument("file", required=False, type=options.CAPTURE)
@click.option("-r", "read", type=options.CAPTURE, metavar="FILE", help="The capture, as tshark takes it.")
@click.option("-V", "tree", is_flag=True, help="Show every field, with its meaning.")
@options.hex_dump
@options.count
@options.display_filter
@click.option("-T", "form", type=click.Choice(["text", "fields"]), help="With `fields`, print those named by -e.")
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
@options.colour
def dissect(
    file: str | None,
    read: str | None,
    tree: bool,
    hex_dump: bool,
    count: int | None,
    filter_text: str,
    form: str | None,
    names: tuple[str, ...],
    layout: tuple[str, ...],
    as_json: bool,
    udp_ports: tuple[int, ...],
    link_rate: int | None,
    colour: str,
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
    if (form == "fields" or layout) and not names:
        raise click.UsageError("name the fields to print with -e, as in: -T fields -e bth.psn")
    if sum(map(bool, (names, as_json, tree or hex_dump))) > 1:
        raise click.UsageError("choose one of -T fields, --json, and -V or -x")
    wanted = parsed(filter_text)
    if names:
        listing = _fields(names, layout)
    else:
        style = style_for(colour, link_rate)
        listing = _json() if as_json else _details(style, tree, hex_dump) if tree or hex_dump else _summaries(style)
    is_empty, frames = True, 0
    with captured(file or read or "", udp_ports, prints=True) as reading:
        # A file that is no capture fails before the heading is printed.
        reading.reader.has_more()
        sys.stdout.write(listing.heading)
        for text in _list(reading, listing, wanted, count):
            sys.stdout.write(text)
            is_empty = is_empty and not text
        frames = reading.count
    if wanted and is_empty and frames:
        complain(f"warning: {describe_no_match(frames)}")


def _list(reading: Reading, listing: Listing, wanted: Filter | None, count: int | None) -> Iterator[str]:
    of_table = listing.of_table
    if not of_table or (count and count <= FRAMES_BEFORE_TABLES):
        yield from map(listing.of_frame, matching(reading, wanted, count))
        return
    yield from map(listing.of_frame, matching(reading, wanted, FRAMES_BEFORE_TABLES))
    if reading.reader.has_more():
        from ibwire.table.pipeline import in_parallel, tables
        from ibwire.table.selection import selected

        yield from in_parallel(lambda table: of_table(selected(table, wanted)), tables(reading, count))


# Each listing imports its own renderers when it needs them, to keep the start quick.


def _fields(names: tuple[str, ...], layout_options: tuple[str, ...]) -> Listing:
    from ibwire.cli.render.field_lines import FieldLayout

    for name in names:
        registry.lookup(name)
    try:
        layout = FieldLayout.parse(layout_options)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="-E") from None

    def of_table(table: Table) -> str:
        from ibwire.cli.render.field_table import field_lines

        return field_lines(table, names, layout)

    return Listing(lambda frame: layout.line(frame, names) + "\n", of_table, layout.heading(names))


def _summaries(style: Style) -> Listing:
    from ibwire.cli.render.summary import summary_line

    def of_table(table: Table) -> str:
        from ibwire.cli.render.summary_table import summary_lines

        return summary_lines(table, style)

    return Listing(lambda frame: summary_line(frame, style) + "\n", of_table)


def _json() -> Listing:
    from ibwire.cli.render.as_json import frame_json

    return Listing(lambda frame: json_line(frame_json(frame)))


def _details(style: Style, tree: bool, hex_dump: bool) -> Listing:
    from ibwire.capture.hexdump import format_hex
    from ibwire.cli.render.summary import summary_line
    from ibwire.cli.render.tree import frame_tree

    def of_frame(frame: Frame) -> str:
        lines = [*frame_tree(frame, style)] if tree else [summary_line(frame, style)]
        return "\n".join([*lines, "", *format_hex(frame.data)] if hex_dump else lines) + "\n\n"

    return Listing(of_frame)
