"""`ibwire diff`"""

from contextlib import ExitStack, suppress

import click

from ibwire.analysis.diff.capture import IndexedCapture
from ibwire.analysis.diff.comparison import Comparison
from ibwire.analysis.diff.ignored import parse_ignored
from ibwire.analysis.diff.unexamined import INTERRUPTED, Unexamined, find_unexamined
from ibwire.capture.errors import get_file_name
from ibwire.capture.files import list_filter_names, parse_filter
from ibwire.cli import options
from ibwire.cli.console import make_style, print_lines, warn
from ibwire.cli.reading import check_stdin_named_once, open_with_progress, resolve_source
from ibwire.cli.render.diff import format_diff, format_diff_json
from ibwire.cli.tshark import DecodeAs
from ibwire.errors import TruncatedCaptureError


@click.command()
@click.argument("a", type=options.PATH)
@click.argument("b", type=options.PATH)
@click.option(
    "--ignore",
    multiple=True,
    metavar="NAME",
    shell_complete=options.complete_fields("run", "order", "payload"),
    help="Leave out a field, a header, payload, a CRC, the order of packets (order), or the numbering of a run "
    "(run): QPNs, keys and addresses must then map one to one, and PSNs advance alike. "
    "Repeat it, or use commas, for more.",
)
@options.as_json
@options.everything
@options.display_filter
@options.decode_as
@options.udp_ports
@options.color
def diff(
    a: str,
    b: str,
    ignore: tuple[str, ...],
    as_json: bool,
    everything: bool,
    filter_text: str,
    decode_as: DecodeAs,
    udp_ports: tuple[int, ...],
    color: str,
) -> int:
    """Compare two captures field by field, across missing, extra and reordered packets.

    Times and frame numbers are not compared. The exit status is 1 if anything differs.

    \b
    Examples:
      ibwire diff sender.pcap receiver.pcap
      ibwire diff --ignore run,payload good.pcap bad.pcap
    """
    check_stdin_named_once([a, b])
    ignored = parse_ignored(word for words in ignore for word in words.replace(",", " ").split())
    display_filter = parse_filter(filter_text)

    ports = (*udp_ports, *decode_as.udp_ports)
    names = (get_file_name(resolve_source(a)), get_file_name(resolve_source(b)))
    unexamined: list[Unexamined] = []

    def index_capture(letter: str, name: str, files: ExitStack) -> IndexedCapture:
        truncation = None
        with open_with_progress(name, ports, list_filter_names(display_filter), decode_as.storage) as reading:
            capture = IndexedCapture(reading.name, ignored, files)
            try:
                capture.read(reading, display_filter)
            except TruncatedCaptureError as error:
                truncation = str(error)
        if truncation:
            warn(truncation)
        unexamined.extend(find_unexamined(letter, capture, reading.count, truncated=bool(truncation)))
        return capture

    def print_report(comparison: Comparison, unexamined: list[Unexamined]) -> None:
        # A reader that stops early, as `head` does, must not turn "they differ" into success.
        with suppress(BrokenPipeError):
            print_lines(
                format_diff_json(comparison, unexamined)
                if as_json
                else format_diff(names, comparison, unexamined, make_style(color), show_all=everything)
            )

    with ExitStack() as files:
        try:
            comparison = Comparison(index_capture("a", a, files), index_capture("b", b, files), ignored)
        except KeyboardInterrupt:
            empty = IndexedCapture("", ignored, files)
            print_report(Comparison(empty, empty, ignored), [INTERRUPTED])
            raise
        print_report(comparison, unexamined)
    return 1 if comparison.counts else 0
