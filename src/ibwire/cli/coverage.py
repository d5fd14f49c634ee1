"""`ibwire coverage`"""

import click

from ibwire.cli import multi_file, options
from ibwire.cli.console import make_style, print_json, print_lines
from ibwire.cli.tshark import DecodeAs
from ibwire.errors import CaptureError
from ibwire.headers.operations import MTUS


@click.command()
@click.argument("names", nargs=-1, required=True, type=options.PATH, metavar="FILE...")
@options.as_json
@options.display_filter
@click.option(
    "--mtu", type=click.Choice(list(map(str, MTUS))), help="The MTU of the connections whose packets do not show it."
)
@options.decode_as
@options.udp_ports
@options.color
def coverage(
    names: tuple[str, ...],
    as_json: bool,
    filter_text: str,
    mtu: str | None,
    decode_as: DecodeAs,
    udp_ports: tuple[int, ...],
    color: str,
) -> int:
    """Show which opcodes, message lengths, pads and syndromes a test's traces have, and which they lack.

    A FILE may be a directory or a glob. Each is a test of its own, and their counts are added. A hole is no error.

    \b
    Examples:
      ibwire coverage trace.pcap
      ibwire coverage trace.pcap later.pcap --mtu 1024 --json
    """
    from ibwire.analysis.functional_coverage import BinCounter
    from ibwire.cli.render.functional_coverage import format_functional_coverage, functional_coverage_to_json

    window, counter = multi_file.parse_window(filter_text, None, None), BinCounter(int(mtu) if mtu else None)
    files = multi_file.make_file_set(multi_file.resolve_inputs(names), udp_ports, decode_as)

    def print_report() -> None:
        report, title = counter.finish(), multi_file.describe_inputs(files.inputs)
        if as_json:
            print_json(functional_coverage_to_json(report))
        else:
            print_lines(format_functional_coverage(title, report, make_style(color)))

    try:
        with multi_file.show_progress(files):
            counter.read(files, window.filter)
    except CaptureError:
        # Report the frames read before the damage.
        if counter.frames:
            print_report()
        raise
    print_report()
    return multi_file.finish_reading(files)
