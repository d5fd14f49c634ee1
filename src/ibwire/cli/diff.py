"""`ibwire diff`"""

from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO

import click

from ibwire.analysis.diff.capture import IndexedCapture
from ibwire.analysis.diff.comparison import Comparison
from ibwire.analysis.diff.coverage import INTERRUPTED, Unexamined, find_unexamined
from ibwire.analysis.diff.ignoring import parse_ignored
from ibwire.capture.files import parsed
from ibwire.capture.messages import name_of
from ibwire.cli import kinds, options
from ibwire.cli.console import complain, say, style_for
from ibwire.cli.reading import captured, matching, source_of, up_to_a_cut_end
from ibwire.cli.render.differences import diff_json, diff_text


@click.command()
@click.argument("a", type=options.CAPTURE)
@click.argument("b", type=options.CAPTURE)
@click.option(
    "--ignore",
    multiple=True,
    metavar="NAME",
    shell_complete=kinds.offer_fields("run", "order", "payload"),
    help="Leave out a field, a header, payload, a CRC, the order of packets (order), or the numbering of a run "
    "(run): QPNs, keys and addresses must then map one to one, and PSNs advance alike. "
    "Repeat it, or use commas, for more.",
)
@options.as_json
@options.everything
@options.display_filter
@options.udp_ports
@options.colour
def diff(
    a: str,
    b: str,
    ignore: tuple[str, ...],
    as_json: bool,
    everything: bool,
    filter_text: str,
    udp_ports: tuple[int, ...],
    colour: str,
) -> int:
    """Compare two captures field by field, across missing, extra and reordered packets.

    Times and frame numbers are not compared. The exit status is 1 if anything differs.

    \b
    Examples:
      ibwire diff sender.pcap receiver.pcap
      ibwire diff --ignore run,payload good.pcap bad.pcap
    """
    if a == b == "-":
        raise click.UsageError("standard input can be read only once")
    ignored = parse_ignored(word for words in ignore for word in words.replace(",", " ").split())
    wanted = parsed(filter_text)

    names = (name_of(source_of(a)), name_of(source_of(b)))
    unexamined: list[Unexamined] = []

    def index(letter: str, name: str, spool: IO[bytes]) -> IndexedCapture:
        warnings: list[str] = []
        with captured(name, udp_ports) as reading:
            capture = IndexedCapture(up_to_a_cut_end(matching(reading, wanted, None), warnings), ignored, spool)
        for warning in warnings:
            complain(f"warning: {warning}")
        unexamined.extend(find_unexamined(letter, capture, reading.count, truncated=bool(warnings)))
        return capture

    def show(comparison: Comparison, unexamined: list[Unexamined]) -> None:
        # A reader that stops early, as `head` does, must not turn "they differ" into success.
        with suppress(BrokenPipeError):
            say(
                diff_json(comparison, unexamined)
                if as_json
                else diff_text(names, comparison, unexamined, style_for(colour), show_all=everything)
            )

    with TemporaryFile() as spool_a, TemporaryFile() as spool_b:
        try:
            comparison = Comparison(index("a", a, spool_a), index("b", b, spool_b), ignored)
        except KeyboardInterrupt:
            nothing = IndexedCapture([], ignored, spool_a)
            show(Comparison(nothing, nothing, ignored), [INTERRUPTED])
            raise
        show(comparison, unexamined)
    return 1 if comparison.counts else 0
