"""`ibwire export`"""

import sys
from contextlib import nullcontext
from pathlib import PurePath

import click

from ibwire.capture import atomic_output
from ibwire.cli import options
from ibwire.cli.console import complain
from ibwire.cli.reading import captured, source_of, up_to_a_cut_end
from ibwire.files import parsed

_FORMATS = {".parquet": "parquet", ".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}


@click.command()
@click.argument("file", type=options.CAPTURE)
@click.option(
    "-o", "output", required=True, type=options.CAPTURE, help="A .parquet, .csv or .jsonl file; - for standard output."
)
@click.option("-e", "names", multiple=True, metavar="NAME", help="A field, or a header for all its fields.")
@options.display_filter
@options.count
@click.option(
    "--format", "form", type=click.Choice(["parquet", "csv", "jsonl"]), help="By default, by the name; CSV for -."
)
@options.udp_ports
def export(
    file: str,
    output: str,
    names: tuple[str, ...],
    filter_text: str,
    count: int | None,
    form: str | None,
    udp_ports: tuple[int, ...],
) -> None:
    """Write a row for each frame and a column for each field.

    Without -e, the columns are the fields of RDMA and of what carries it, and the verdicts on the CRCs.

    \b
    Examples:
      ibwire export trace.pcap -o trace.parquet
      ibwire export trace.pcap -o naks.csv -Y 'aeth.kind == NAK' -e frame.time_ns -e bth.dest_qp -e bth.psn
    """
    form = form or ("csv" if output == "-" else _FORMATS.get(PurePath(output).suffix.lower()))
    if not form:
        raise click.BadParameter("the name must end in .parquet, .csv or .jsonl, or give --format", param_hint="-o")
    if form == "parquet" and output == "-" and sys.stdout.isatty():
        raise click.UsageError("Parquet is not text: redirect it, or give -o a file")
    wanted = parsed(filter_text)

    from ibwire.render import exports
    from ibwire.table.pipeline import tables
    from ibwire.table.scan import column_names
    from ibwire.table.selection import selected

    columns = column_names(names) or exports.default_columns()
    target = nullcontext(sys.stdout.buffer) if output == "-" else atomic_output(output, inputs=[source_of(file)])
    warnings: list[str] = []
    with captured(file, udp_ports, prints=output == "-") as reading, target as stream:
        exports.export(
            stream,
            form,
            columns,
            up_to_a_cut_end(tables(reading, count), warnings),
            lambda table: selected(table, wanted),
        )
    for warning in warnings:
        complain(f"warning: {warning}")
