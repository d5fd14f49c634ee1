"""`ibwire messages`"""

import click

from ibwire.cli import multi_file, options
from ibwire.cli.console import make_style, print_lines, warn
from ibwire.cli.export import open_table_output
from ibwire.cli.tshark import DecodeAs


@click.command()
@click.argument("names", nargs=-1, type=options.PATH, metavar="FILE...")
@multi_file.taps
@options.output("Write to this .parquet, .csv or .jsonl file, with every column")
@options.output_format(["parquet", "csv", "jsonl"], stdout_format="CSV")
@options.connection("Only the connections")
@options.display_filter
@options.start
@options.end
@options.decode_as
@options.udp_ports
@multi_file.jobs
@multi_file.scheduler
@multi_file.scratch
@options.color
def messages(
    names: tuple[str, ...],
    taps: tuple[str, ...],
    output: str | None,
    output_format: str | None,
    endpoints: tuple[str, ...],
    filter_text: str,
    start: str | None,
    end: str | None,
    decode_as: DecodeAs,
    udp_ports: tuple[int, ...],
    jobs: int | None,
    scheduler: str | None,
    scratch: str | None,
    color: str,
) -> int:
    """List each SEND, WRITE, READ and atomic once, with its size, its latency and its frames.

    A FILE may be a directory or a glob, and several are one capture. Connections are numbered as by `analyze`.

    \b
    Examples:
      ibwire messages trace.pcap
      ibwire messages trace.pcap --connection 0x28 -o messages.parquet
    """
    from ibwire.analysis.analyze import Analyzer
    from ibwire.analysis.connections.selection import parse_terms
    from ibwire.analysis.coverage import describe_skipped
    from ibwire.analysis.messages import make_message_table
    from ibwire.cli.render.export import write_rows
    from ibwire.cli.render.messages import format_messages

    cluster, window = (
        multi_file.make_cluster(jobs, scheduler, scratch),
        multi_file.parse_window(filter_text, start, end),
    )
    inputs = multi_file.resolve_inputs(names, taps)
    files = multi_file.make_file_set(inputs, udp_ports, decode_as)
    with (
        open_table_output(output, output_format, files) as (file, output_format),
        Analyzer(files, None, parse_terms(endpoints), cluster, window=window, keeps_messages=True) as analyzer,
        multi_file.read_until_damage(analyzer, files, output),
    ):
        table = make_message_table(analyzer, files)
        if output_format:
            write_rows(file, output_format, table.schema, [table])
        else:
            print_lines(format_messages(table, make_style(color), show_files=len(inputs) > 1))
    if (coverage := analyzer.get_coverage()).skipped.keys() - {"filter"}:
        warn(f"not examined: {describe_skipped(coverage)}")
    elif table.is_empty():
        warn("no RDMA message was found")
    return multi_file.get_exit_status(files)
