"""`ibwire analyze`"""

import sys

import click

from ibwire.analysis.analyze import Analyzer
from ibwire.analysis.bench import Bench
from ibwire.analysis.connections.selection import parse_terms
from ibwire.capture.writer import atomic_output
from ibwire.cli import multi_file, options
from ibwire.cli.console import make_style, print_lines
from ibwire.cli.render.analysis import format_analysis, format_analysis_json
from ibwire.cli.tshark import DecodeAs
from ibwire.errors import CaptureError, UnknownNameError


@click.command()
@click.argument("names", nargs=-1, type=options.PATH, metavar="FILE...")
@multi_file.taps
@options.connection("Show as a ladder the connections")
@options.display_filter
@options.start
@options.end
@options.as_json
@options.html
@options.everything
@options.link_rate
@options.hosts
@options.lossless
@options.dut
@options.decode_as
@options.udp_ports
@multi_file.jobs
@multi_file.scheduler
@multi_file.scratch
@options.color
def analyze(
    names: tuple[str, ...],
    taps: tuple[str, ...],
    endpoints: tuple[str, ...],
    filter_text: str,
    start: str | None,
    end: str | None,
    as_json: bool,
    page: str | None,
    everything: bool,
    link_rate: int | None,
    hosts: str | None,
    lossless: bool,
    dut: str | None,
    decode_as: DecodeAs,
    udp_ports: tuple[int, ...],
    jobs: int | None,
    scheduler: str | None,
    scratch: str | None,
    color: str,
) -> int:
    """Say why a job is slow or hung, what went wrong on each connection and link, and what to check next.

    A FILE may be a directory or a glob, and several are one capture, in order of time. The exit status is 1 if
    anything is an error. Loss that was recovered is a warning.

    \b
    Examples:
      ibwire analyze trace.pcap
      ibwire analyze trace.pcap --connection 0x28
      ibwire analyze trace.pcap -Y 'ip.addr == 10.0.0.1' --start 0 --end 500ms
      ibwire analyze trace.pcap --link-rate 400G --html report.html
      ibwire analyze trace.pcap --lossless
      ibwire analyze --tap sender=trace.pcap --tap receiver=later.pcap
    """
    options.check_dut(dut, lossless=lossless)
    cluster, terms = multi_file.make_cluster(jobs, scheduler, scratch), parse_terms(endpoints)
    window = multi_file.parse_window(filter_text, start, end)
    inputs = multi_file.resolve_inputs(names, taps)
    files, title = multi_file.make_file_set(inputs, udp_ports, decode_as), multi_file.describe_inputs(inputs)

    def print_report() -> bool:
        report = analyzer.report()
        if as_json:
            sys.stdout.writelines(format_analysis_json(report))
        else:
            print_lines(
                format_analysis(title, report, make_style(color), everything=everything, is_selection=bool(endpoints))
            )
        if endpoints and not report.connections:
            raise UnknownNameError(f"{title}: no connection has {' and '.join(endpoints)}")
        if page:
            from ibwire.cli.render.html.analysis import render_analysis_page

            with atomic_output(page, inputs=[*(each.source for each in inputs), *filter(None, [hosts])]) as output:
                output.write(render_analysis_page(report, title, window.filter, udp_ports).encode(errors="replace"))
        return report.ok

    bench = Bench(lossless, dut)
    with Analyzer(
        files, link_rate, terms, cluster, window=window, draws=bool(page), hosts=hosts, bench=bench
    ) as analyzer:
        try:
            with multi_file.show_progress(files):
                analyzer.read()
        except (CaptureError, KeyboardInterrupt) as error:
            # Report the frames read before the damage, or before Ctrl-C ended a live capture.
            # Ctrl-C also ends a cluster's workers, which leaves nothing to report.
            files.is_interrupted = isinstance(error, KeyboardInterrupt)
            if analyzer.frames and not (cluster.uses_workers and files.is_interrupted):
                print_report()
            raise
        return multi_file.get_exit_status(files, ok=print_report())
