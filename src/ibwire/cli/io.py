"""`ibwire io`"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from ibwire.cli import multi_file, options
from ibwire.cli.console import make_style, print_lines, warn
from ibwire.cli.table_commands import analyze_for_table, table_options, warn_of_skipped
from ibwire.style import Style

if TYPE_CHECKING:
    from ibwire.analysis.storage.rows import RowMaker

# Columns are aligned this many rows at a time.
_ROWS = 10_000


@click.command()
@table_options
@click.option("--summary", is_flag=True, help="Print only the sums by connection and operation, and the slowest.")
@options.link_rate
def io(summary: bool, link_rate: int | None, color: str, **args: Any) -> int:
    """List each NVMe-oF, NFS, iSER and SRP command, with its status and where its time went, and sum them up.

    A FILE may be a directory or a glob, and several are one capture. Connections are numbered as by `analyze`. In
    other commands, -Y 'io.number == 7' selects the packets of I/O 7.

    \b
    Examples:
      ibwire io trace.pcap
      ibwire io trace.pcap --summary
      ibwire io trace.pcap -o io.parquet
    """
    if summary and (args["output"] or args["output_format"]):
        raise click.UsageError('--summary is text; `analyze --json` has the same sums, under "storage"')
    with analyze_for_table(args, link_rate=link_rate, lists_ios=True) as (analyzer, files, output, output_format):
        maker = analyzer.list_ios()
        if output_format:
            from ibwire.analysis.storage.table import make_io_table
            from ibwire.cli.render.export import write_rows

            parts = (make_io_table(maker, files, each) for each in maker.ios)
            write_rows(output, output_format, make_io_table(maker, files).schema, parts)
        else:
            print_lines(_format(maker, make_style(color), lists=not summary, show_files=len(files.inputs) > 1))
    warn_of_skipped(analyzer)
    if not maker.ios.is_storage.any():
        warn("no NVMe-oF, NFS, iSER or SRP command over RDMA was found")
        if maker.ios.may_need_protocol and not files.storage:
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
