"""`ibwire analyze`"""

import sys

import click

from ibwire.analysis.analyze import Analyser
from ibwire.analysis.transport.selection import terms_of
from ibwire.capture import atomic_output
from ibwire.cli import kinds, many, options
from ibwire.cli.console import say, style_for
from ibwire.cli.render.analysis import analysis_text
from ibwire.cli.render.analysis_json import analysis_json
from ibwire.errors import CaptureError, UnknownNameError


@click.command()
@click.argument("names", nargs=-1, type=options.CAPTURE, metavar="FILE...")
@click.option(
    "--tap",
    "taps",
    type=kinds.PATH,
    multiple=True,
    metavar="NAME=FILE",
    help=(
        "In place of FILE: what was captured at one point. With two, say what was lost between them. "
        "Repeat it for more."
    ),
)
@click.option(
    "--connection",
    "wanted",
    multiple=True,
    metavar="END",
    help=(
        "Show as a ladder the connections with this QP number, IP address, GID or LID at either end. "
        "Repeat it to narrow them."
    ),
)
@options.as_json
@options.page
@options.everything
@options.link_rate
@options.udp_ports
@many.jobs
@many.scheduler
@many.scratch
@options.colour
def analyze(
    names: tuple[str, ...],
    taps: tuple[str, ...],
    wanted: tuple[str, ...],
    as_json: bool,
    page: str | None,
    everything: bool,
    link_rate: int | None,
    udp_ports: tuple[int, ...],
    jobs: int | None,
    scheduler: str | None,
    scratch: str | None,
    colour: str,
) -> int:
    """Say what happened on each connection and link, what went wrong, and what to check next.

    A FILE may be a directory or a glob, and several are one capture, in order of time. The exit status is 1 if
    anything is an error. Loss that was recovered is a warning.

    \b
    Examples:
      ibwire analyze trace.pcap
      ibwire analyze trace.pcap --connection 0x28
      ibwire analyze trace.pcap --link-rate 400G --html report.html
      ibwire analyze --tap sender=trace.pcap --tap receiver=later.pcap
    """
    cluster, terms, inputs = many.cluster_of(jobs, scheduler, scratch), terms_of(wanted), many.inputs_named(names, taps)
    files, title = many.files_of(inputs, udp_ports), many.title_of(inputs)

    def show() -> bool:
        report = analyser.report()
        if as_json:
            sys.stdout.writelines(analysis_json(report))
        else:
            say(analysis_text(title, report, style_for(colour), everything=everything, is_selection=bool(wanted)))
        if wanted and not report.connections:
            raise UnknownNameError(f"{title}: no connection has {' and '.join(wanted)}")
        if page:
            from ibwire.cli.render.html import analysis_page

            with atomic_output(page, inputs=[each.source for each in inputs]) as output:
                output.write(analysis_page(report, title).encode(errors="replace"))
        return report.ok

    with Analyser(files, link_rate, terms, cluster) as analyser:
        try:
            with many.progress_of(files):
                analyser.read()
        except (CaptureError, KeyboardInterrupt) as error:
            # The frames before the damage still count, and Ctrl-C is how a live capture ends. It also ends workers.
            files.is_interrupted = isinstance(error, KeyboardInterrupt)
            if analyser.frames and not (cluster.is_used and files.is_interrupted):
                show()
            raise
        return many.status_of(files, ok=show())
