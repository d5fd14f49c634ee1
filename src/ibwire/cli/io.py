"""`ibwire io`"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from ibwire.cli import multi_file, options
from ibwire.cli.console import make_style, print_lines, warn
from ibwire.cli.export import open_table_output
from ibwire.cli.tshark import DecodeAs
from ibwire.style import Style

if TYPE_CHECKING:
    from ibwire.analysis.storage.rows import RowMaker

# Columns are aligned this many rows at a time.
_ROWS = 10_000


@click.command()
@click.argument("names", nargs=-1, type=options.PATH, metavar="FILE...")
@multi_file.taps
@options.output("Write to this .parquet, .csv or .jsonl file, with every column")
@options.output_format(["parquet", "csv", "jsonl"], stdout_format="CSV")
@click.option("--summary", is_flag=True, help="Print only the sums by connection and operation, and the slowest.")
@options.connection("Only the connections")
@options.display_filter
@options.start
@options.end
@options.link_rate
@options.udp_ports
@options.decode_as
@multi_file.jobs
@multi_file.scheduler
@multi_file.scratch
@options.color
def io(
    names: tuple[str, ...],
    taps: tuple[str, ...],
    output: str | None,
    output_format: str | None,
    summary: bool,
    endpoints: tuple[str, ...],
    filter_text: str,
    start: str | None,
    end: str | None,
    link_rate: int | None,
    udp_ports: tuple[int, ...],
    decode_as: DecodeAs,
    jobs: int | None,
    scheduler: str | None,
    scratch: str | None,
    color: str,
) -> int:
    """List each NVMe-oF, NFS, iSER and SRP command, with its status and where its time went, and sum them up.

    A FILE may be a directory or a glob, and several are one capture. Connections are numbered as by `analyze`. In
    other commands, -Y 'io.number == 7' selects the packets of I/O 7.

    \b
    Examples:
      ibwire io trace.pcap
      ibwire io trace.pcap --summary
      ibwire io trace.pcap -o io.parquet
    """
    from ibwire.analysis.analyze import Analyzer
    from ibwire.analysis.connections.selection import parse_terms
    from ibwire.analysis.coverage import describe_skipped

    if summary and (output or output_format):
        raise click.UsageError('--summary is text; `analyze --json` has the same sums, under "storage"')
    cluster, window = (
        multi_file.make_cluster(jobs, scheduler, scratch),
        multi_file.parse_window(filter_text, start, end),
    )
    inputs = multi_file.resolve_inputs(names, taps)
    files = multi_file.make_file_set(inputs, udp_ports, decode_as)
    with (
        open_table_output(output, output_format, files) as (file, output_format),
        Analyzer(files, link_rate, parse_terms(endpoints), cluster, window=window, lists_ios=True) as analyzer,
        multi_file.read_until_damage(analyzer, files, output),
    ):
        maker = analyzer.list_ios()
        if output_format:
            from ibwire.analysis.storage.table import make_io_table
            from ibwire.cli.render.export import write_rows

            parts = (make_io_table(maker, files, each) for each in maker.ios)
            write_rows(file, output_format, make_io_table(maker, files).schema, parts)
        else:
            print_lines(_format(maker, make_style(color), lists=not summary, show_files=len(inputs) > 1))
    if (coverage := analyzer.get_coverage()).skipped.keys() - {"filter"}:
        warn(f"not examined: {describe_skipped(coverage)}")
    if not maker.ios.is_storage.any():
        warn("no NVMe-oF, NFS, iSER or SRP command over RDMA was found")
        warn("a capture of one direction, or of under 256 bytes a packet, may need -d to name the protocol")
    elif not (maker.ios.is_storage & maker.ios.is_selected).any():
        warn("the capture has storage commands, but no connection that --connection selects has any")
    return multi_file.get_exit_status(files)


def _format(maker: RowMaker, style: Style, *, lists: bool, show_files: bool) -> Iterator[str]:
    from ibwire.analysis.storage.summary import Summary
    from ibwire.cli.render.storage import format_ios, format_summary

    summary = Summary(maker)
    for rows in maker.ios:
        summary.add(rows)
        for start in range(0, len(rows["io"]) * lists, _ROWS):
            part = {name: each[start : start + _ROWS] for name, each in rows.items()}
            yield from format_ios(maker.make_records(part), style, show_files=show_files)
    if queues := summary.list_queues():
        yield from [""] * lists
        yield from format_summary(queues, style, show_files=show_files)
