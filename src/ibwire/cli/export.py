"""`ibwire export`"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import PurePath
from typing import BinaryIO

import click

from ibwire.capture.file_sets import FileSet
from ibwire.capture.files import list_filter_names, parse_filter
from ibwire.capture.writer import atomic_output
from ibwire.cli import multi_file, options
from ibwire.cli.console import get_binary_stdout, warn
from ibwire.cli.reading import describe_no_match
from ibwire.cli.tshark import DecodeAs
from ibwire.codec.names import expand_column_names

_FORMAT_BY_SUFFIX = {".parquet": "parquet", ".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}


def _choose_format(output: str, given: str | None) -> str:
    """Return the format that --format gives, or else the output's name."""
    if chosen := given or ("csv" if output == "-" else _FORMAT_BY_SUFFIX.get(PurePath(output).suffix.lower())):
        return chosen
    raise click.BadParameter("the name must end in .parquet, .csv or .jsonl, or give --format", param_hint="'-o'")


@contextmanager
def open_table_output(output: str | None, given: str | None, files: FileSet) -> Iterator[tuple[BinaryIO, str | None]]:
    """Open what -o names, and yield it with its format. With neither -o nor --format, that is None, for text."""
    output_format = _choose_format(output or "-", given) if output or given else None
    if output not in (None, "-"):
        with atomic_output(output or "", inputs=[each.source for each in files.inputs]) as file:
            yield file, output_format
    else:
        yield get_binary_stdout("Parquet") if output_format == "parquet" else sys.stdout.buffer, output_format


@click.command()
@click.argument("files", nargs=-1, required=True, type=options.PATH, metavar="FILE...")
@options.output("Write to this .parquet, .csv or .jsonl file", required=True)
@options.field_names
@options.display_filter
@options.count
@options.output_format(["parquet", "csv", "jsonl"], stdout_format="CSV")
@options.decode_as
@options.udp_ports
@multi_file.jobs
@multi_file.scheduler
@multi_file.scratch
def export(
    files: tuple[str, ...],
    output: str,
    fields: tuple[str, ...],
    filter_text: str,
    count: int | None,
    output_format: str | None,
    decode_as: DecodeAs,
    udp_ports: tuple[int, ...],
    jobs: int | None,
    scheduler: str | None,
    scratch: str | None,
) -> int:
    """Write a row for each frame and a column for each field.

    Without -e, the columns are the fields of RDMA and of what carries it, and the verdicts on the CRCs; -e also takes
    a header, or `rdma`, for all its fields. A FILE may be a directory or a glob, and several are read in order of time.

    \b
    Examples:
      ibwire export trace.pcap -o trace.parquet
      ibwire export trace.pcap -o naks.csv -Y 'aeth.kind == NAK' -e frame.time_ns -e bth.dest_qp -e bth.psn
    """
    if (cluster := multi_file.make_cluster(jobs, scheduler, scratch)).uses_workers and count:
        raise click.UsageError(
            "-c reads from the start and stops, so it cannot be shared out: leave out --jobs or --scheduler"
        )
    display_filter, columns = parse_filter(filter_text), expand_column_names(fields)
    inputs = multi_file.resolve_inputs(files)
    is_one_file = files == ("-",) or files == (inputs[0].name,)
    capture = multi_file.make_file_set(inputs, udp_ports, decode_as)
    with open_table_output(output, output_format, capture) as (file, chosen_format):
        # Before Polars starts its threads, after which no process may be forked.
        first_pass = multi_file.run_first_pass(capture, [*columns, *list_filter_names(display_filter)], cluster)
        with cluster.start() if cluster.uses_workers and not first_pass else nullcontext() as workers:
            from ibwire.cli.render.export import Exporter, list_default_columns
            from ibwire.table.joining import read_files
            from ibwire.table.pipeline import limit_rows, read_tables

            exporter = Exporter(
                chosen_format or "", columns or list_default_columns(show_files=not is_one_file), filter_text
            )
            with multi_file.show_progress(capture, prints=output == "-"):
                if workers:
                    work = partial(exporter.write_part, folder=workers.scratch)
                    parts = workers.map_files(capture, work, numbered=False)
                    written = exporter.join(file, (part for _, part in parts))
                elif count:
                    written = exporter.write(file, limit_rows(capture.map_files(read_tables, numbered=False), count))
                else:
                    written = exporter.write(file, read_files(capture, numbered=False))
    if display_filter and not written:
        warn(describe_no_match(capture, display_filter, count))
    return multi_file.finish_reading(capture)
