"""`ibwire dissect`"""

import sys
from collections.abc import Callable
from itertools import islice

import click

from ibwire.capture import read_records
from ibwire.cli import options
from ibwire.cli.console import say, say_json, style_for
from ibwire.files import frames
from ibwire.frames import Frame
from ibwire.registry import catalogue
from ibwire.render.style import Style

Printer = Callable[[Frame], None]


@click.command()
@click.argument("file", required=False, type=click.Path(allow_dash=True, readable=False))
@click.option("-r", "read", type=click.Path(allow_dash=True, readable=False), help="The capture, as tshark takes it.")
@click.option("-V", "tree", is_flag=True, help="Show every field, with its meaning.")
@options.hex_dump
@click.option("-c", "count", type=click.IntRange(1), metavar="N", help="Stop after reading N frames.")
@click.option("-T", "form", type=click.Choice(["text", "fields"]), help="With `fields`, print those named by -e.")
@click.option("-e", "names", multiple=True, metavar="NAME", help="A field to print; see `ibwire fields`.")
@click.option(
    "-E",
    "layout",
    multiple=True,
    metavar="OPTION=VALUE",
    help="How to print fields: header=y, separator=, quote=d, aggregator=/s, occurrence=f|l|a.",
)
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each frame.")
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
      ibwire dissect -T fields -e frame.number -e bth.psn trace.pcap
      tcpdump -i mlx5_0 -U -w - | ibwire dissect -
    """
    if (file is None) == (read is None):
        raise click.UsageError("give one capture file, or - for standard input")
    if (form == "fields" or layout) and not names:
        raise click.UsageError("name the fields to print with -e, as in: -T fields -e bth.psn")
    if sum(map(bool, (names, as_json, tree or hex_dump))) > 1:
        raise click.UsageError("choose one of -T fields, --json, and -V or -x")
    source = options.source_of(file or read or "")
    if names:
        show = _fields_printer(names, layout)
    else:
        show = _json_printer() if as_json else _text_printer(style_for(colour, link_rate), tree, hex_dump)
    with options.cut_end_is_a_warning():
        for frame in islice(frames(read_records(source, before_wait=sys.stdout.flush), udp_ports), count):
            show(frame)


# Each printer imports its own renderer, to keep the start quick.


def _fields_printer(names: tuple[str, ...], layout_options: tuple[str, ...]) -> Printer:
    from ibwire.render.field_lines import FieldLayout

    for name in names:
        catalogue.lookup(name)
    try:
        layout = FieldLayout.parse(layout_options)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="-E") from None
    sys.stdout.write(layout.heading(names))
    return lambda frame: say([layout.line(frame, names)])


def _json_printer() -> Printer:
    from ibwire.render.as_json import frame_json

    return lambda frame: say_json(frame_json(frame))


def _text_printer(style: Style, tree: bool, hex_dump: bool) -> Printer:
    from ibwire.render.summary import summary_line

    if not (tree or hex_dump):
        return lambda frame: say([summary_line(frame, style)])

    from ibwire.hexdump import format_hex
    from ibwire.render.tree import frame_tree

    def show(frame: Frame) -> None:
        say(frame_tree(frame, style) if tree else [summary_line(frame, style)])
        say(["", *format_hex(frame.data), ""] if hex_dump else [""])

    return show
