"""`ibwire messages`"""

from typing import Any

import click

from ibwire.cli import multi_file
from ibwire.cli.console import make_style, print_lines, warn
from ibwire.cli.table_commands import analyze_for_table, table_options, warn_of_skipped


@click.command()
@table_options
def messages(color: str, **args: Any) -> int:
    """List each SEND, WRITE, READ and atomic once, with its size, its latency and its frames.

    A FILE may be a directory or a glob, and several are one capture. Connections are numbered as by `analyze`.

    \b
    Examples:
      ibwire messages trace.pcap
      ibwire messages trace.pcap --connection 0x28 -o messages.parquet
    """
    from ibwire.analysis.messages import make_message_table
    from ibwire.cli.render.export import write_rows
    from ibwire.cli.render.messages import format_messages

    with analyze_for_table(args, keeps_messages=True) as (analyzer, files, output, output_format):
        table = make_message_table(analyzer, files)
        if output_format:
            write_rows(output, output_format, table.schema, [table])
        else:
            print_lines(format_messages(table, make_style(color), show_files=len(files.inputs) > 1))
    if not warn_of_skipped(analyzer) and table.is_empty():
        warn("no RDMA message was found")
    return multi_file.get_exit_status(files)
