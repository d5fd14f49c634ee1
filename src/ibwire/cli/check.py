"""`ibwire check`"""

import click

from ibwire.analysis.check import Checker
from ibwire.cli import options
from ibwire.cli.console import say, say_json, style_for
from ibwire.cli.reading import captured
from ibwire.errors import CaptureError
from ibwire.render.as_json import check_json
from ibwire.render.reports import check_text


@click.command()
@click.argument("file", type=options.CAPTURE)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@options.udp_ports
@options.colour
def check(file: str, as_json: bool, udp_ports: tuple[int, ...], colour: str) -> int:
    """Say whether each packet is well formed, with good CRCs, and if not, why.

    The exit status is 1 if anything is an error. What the capture path did to the packets is none.

    \b
    Example:
      ibwire check trace.pcap
    """
    checker = Checker()

    def show() -> bool:
        report = checker.report()
        if as_json:
            say_json(check_json(report))
        else:
            say(check_text("standard input" if file == "-" else file, report, style_for(colour)))
        return report.ok

    try:
        with captured(file, udp_ports) as reading:
            checker.see_all(reading)
    except (CaptureError, KeyboardInterrupt):
        # The frames before the damage still count, and Ctrl-C is how a live capture ends.
        if checker.frames:
            show()
        raise
    return 0 if show() else 1
