"""`ibwire check`"""

import click

from ibwire.analysis.check.checker import Checker, check_files
from ibwire.cli import multi_file, options
from ibwire.cli.console import make_style, print_json, print_lines
from ibwire.cli.render.findings import check_report_to_json, format_check_report
from ibwire.cli.tshark import DecodeAs
from ibwire.errors import CaptureError


@click.command()
@click.argument("names", nargs=-1, required=True, type=options.PATH, metavar="FILE...")
@options.as_json
@options.decode_as
@options.udp_ports
@multi_file.jobs
@multi_file.scheduler
@options.color
def check(
    names: tuple[str, ...],
    as_json: bool,
    decode_as: DecodeAs,
    udp_ports: tuple[int, ...],
    jobs: int | None,
    scheduler: str | None,
    color: str,
) -> int:
    """Say whether each packet is well formed, with good CRCs, and if not, why.

    A FILE may be a directory or a glob. The exit status is 1 if anything is an error. Damage done by the capture
    path is not an error.

    \b
    Examples:
      ibwire check trace.pcap
      ibwire check trace.pcap later.pcap --json
    """
    cluster = multi_file.make_cluster(jobs, scheduler)
    files = multi_file.make_file_set(multi_file.resolve_inputs(names), udp_ports, decode_as)
    checker = Checker()

    def print_report() -> bool:
        report = checker.report(files)
        if as_json:
            print_json(check_report_to_json(report))
        else:
            print_lines(format_check_report(multi_file.describe_inputs(files.inputs), report, make_style(color)))
        return report.ok

    try:
        with multi_file.show_progress(files):
            check_files(checker, files, cluster)
    except (CaptureError, KeyboardInterrupt) as error:
        # Report the frames read before the damage, or before Ctrl-C ended a live capture.
        files.is_interrupted = isinstance(error, KeyboardInterrupt)
        if checker.frames:
            print_report()
        raise
    return multi_file.get_exit_status(files, ok=print_report())
