"""`ibwire stats`"""

from typing import get_args

import click

from ibwire.analysis.stats import By, list_fields
from ibwire.capture.files import list_filter_names, parse_filter
from ibwire.cli import multi_file, options
from ibwire.cli.console import make_style, print_lines, warn
from ibwire.cli.export import open_table_output
from ibwire.cli.tshark import DecodeAs
from ibwire.units import counted, parse_interval


@click.command()
@click.argument("names", nargs=-1, required=True, type=options.PATH, metavar="FILE...")
@click.option("--by", type=click.Choice(get_args(By)), default="pair", help="What a row is of; by default, a pair.")
@click.option(
    "--interval",
    "interval_ns",
    type=options.ParsedType(parse_interval),
    metavar="TIME",
    help="Make rows for each interval of this length, such as 100us, and not for the whole capture.",
)
@options.output("Write to this .parquet, .csv or .jsonl file, with every column")
@options.output_format(["parquet", "csv", "jsonl"], stdout_format="CSV")
@options.display_filter
@options.start
@options.end
@options.link_rate
@options.decode_as
@options.udp_ports
@multi_file.scratch
@options.color
def stats(
    names: tuple[str, ...],
    by: str,
    interval_ns: int | None,
    output: str | None,
    output_format: str | None,
    filter_text: str,
    start: str | None,
    end: str | None,
    link_rate: int | None,
    decode_as: DecodeAs,
    udp_ports: tuple[int, ...],
    scratch: str | None,
    color: str,
) -> int:
    """Sum up packets, rates, ECN marks, CNPs, resends, fan-in and pauses, for the whole capture or by interval.

    A host's row has what it sent, and a pair is one direction. The UDP port is the source's, by which switches choose
    a path. A FILE may be a directory or a glob, and several are one capture.

    \b
    Examples:
      ibwire stats trace.pcap --by host
      ibwire stats trace.pcap --by connection --interval 100us -o rates.parquet
    """
    window, cluster = multi_file.parse_window(filter_text, start, end), multi_file.make_cluster(None, None, scratch)
    files = multi_file.make_file_set(multi_file.resolve_inputs(names), udp_ports, decode_as)
    with open_table_output(output, output_format, files) as (file, output_format):
        first = multi_file.run_first_pass(
            files, [*list_fields(by), *list_filter_names(parse_filter(filter_text))], cluster, link_rate
        )
        assert first

        from ibwire.analysis.stats.table import StatsTable
        from ibwire.cli.render.export import write_rows
        from ibwire.cli.render.stats import format_stats

        table = StatsTable(files, first.run(), by, interval_ns, window, link_rate)
        with multi_file.show_progress(files, prints=output in (None, "-")):
            if output_format:
                write_rows(file, output_format, table.schema, table)
            else:
                print_lines(format_stats(table, first.run()[0], make_style(color), by_interval=bool(interval_ns)))
    if table.keyless:
        noun = {"host": "address", "pair": "address", "dscp": "DSCP", "udp-port": "UDP port"}.get(by, by)
        warn(f"left out {counted(table.keyless, 'frame')} with no {noun}")
    elif not table.has_rows:
        warn("no frame matches the filter and the window of time" if window.filter else "the capture has no frames")
    return multi_file.finish_reading(files)
