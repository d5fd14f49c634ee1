"""`ibwire check`"""

import click

from ibwire.analysis.check.checker import Checker
from ibwire.analysis.check.run import check_files
from ibwire.cli import many, options
from ibwire.cli.console import say, say_json, style_for
from ibwire.cli.render.as_json import check_json
from ibwire.cli.render.reports import check_text
from ibwire.errors import CaptureError


@click.command()
@click.argument("names", nargs=-1, required=True, type=options.CAPTURE, metavar="FILE...")
@options.as_json
@options.udp_ports
@many.jobs
@many.scheduler
@options.colour
def check(
    names: tuple[str, ...],
    as_json: bool,
    udp_ports: tuple[int, ...],
    jobs: int | None,
    scheduler: str | None,
    colour: str,
) -> int:
    """Say whether each packet is well formed, with good CRCs, and if not, why.

    A FILE may be a directory or a glob. The exit status is 1 if anything is an error. What the capture path did
    to the packets is none.

    \b
    Examples:
      ibwire check trace.pcap
      ibwire check trace.pcap later.pcap --json
    """
    cluster, files = many.cluster_of(jobs, scheduler), many.files_of(many.inputs_named(names), udp_ports)
    checker = Checker()

    def show() -> bool:
        report = checker.report(files)
        if as_json:
            say_json(check_json(report))
        else:
            say(check_text(many.title_of(files.inputs), report, style_for(colour)))
        return report.ok

    try:
        with many.progress_of(files):
            check_files(checker, files, cluster)
    except (CaptureError, KeyboardInterrupt) as error:
        # The frames before the damage still count, and Ctrl-C is how a live capture ends.
        files.is_interrupted = isinstance(error, KeyboardInterrupt)
        if checker.frames:
            show()
        raise
    return many.status_of(files, ok=show())
