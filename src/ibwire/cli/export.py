"""`ibwire export`"""

import sys
from contextlib import nullcontext
from functools import partial
from pathlib import PurePath

import click

from ibwire.capture import atomic_output
from ibwire.capture.file_sets import describe_unread
from ibwire.capture.files import parse_filter
from ibwire.cli import multi_file, options
from ibwire.cli.console import get_binary_stdout, warn
from ibwire.cli.reading import describe_no_match

_FORMAT_BY_SUFFIX = {".parquet": "parquet", ".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}


def choose_format(output: str, given: str | None) -> str:
    """Return the format that --format gives, or else the output's name."""
    if chosen := given or ("csv" if output == "-" else _FORMAT_BY_SUFFIX.get(PurePath(output).suffix.lower())):
        return chosen
    raise click.BadParameter("the name must end in .parquet, .csv or .jsonl, or give --format", param_hint="'-o'")


@click.command()
@click.argument("files", nargs=-1, required=True, type=options.PATH, metavar="FILE...")
@options.output("Write to this .parquet, .csv or .jsonl file", required=True)
@options.field_names
@options.display_filter
@options.count
@options.output_format(["parquet", "csv", "jsonl"], stdout_format="CSV")
@options.udp_ports
@multi_file.jobs
@multi_file.scheduler
@multi_file.scratch
def export(
    files: tuple[str, ...],
    output: str,
    names: tuple[str, ...],
    filter_text: str,
    count: int | None,
    output_format: str | None,
    udp_ports: tuple[int, ...],
    jobs: int | None,
    scheduler: str | None,
    scratch: str | None,
) -> int:
    """Write a row for each frame and a column for each field.

    Without -e, the columns are the fields of RDMA and of what carries it, and the verdicts on the CRCs; -e also takes
    a header, for all its fields. A FILE may be a directory or a glob, and several are read in order of time.

    \b
    Examples:
      ibwire export trace.pcap -o trace.parquet
      ibwire export trace.pcap -o naks.csv -Y 'aeth.kind == NAK' -e frame.time_ns -e bth.dest_qp -e bth.psn
    """
    output_format = choose_format(output, output_format)
    if (cluster := multi_file.make_cluster(jobs, scheduler, scratch)).uses_workers and count:
        raise click.UsageError(
            "-c reads from the start and stops, so it cannot be shared out: leave out --jobs or --scheduler"
        )
    stream = get_binary_stdout("Parquet") if (output_format, output) == ("parquet", "-") else sys.stdout.buffer
    parse_filter(filter_text)  # report a bad filter before reading anything

    from ibwire.cli.render.export import Exporter, list_default_columns
    from ibwire.table.pipeline import limit_rows, read_tables
    from ibwire.table.scan import expand_column_names

    inputs = multi_file.resolve_inputs(files)
    is_one_file = files == ("-",) or files == (inputs[0].name,)
    exporter = Exporter(
        output_format, expand_column_names(names) or list_default_columns(show_files=not is_one_file), filter_text
    )
    capture = multi_file.make_file_set(inputs, udp_ports)
    target = nullcontext(stream) if output == "-" else atomic_output(output, inputs=[each.source for each in inputs])
    with multi_file.show_progress(capture, prints=output == "-"), target as file:
        if cluster.uses_workers:
            with cluster.start() as workers:
                work = partial(exporter.write_part, folder=workers.scratch)
                parts = workers.map_files(workers.count(capture), work, numbered=False)
                written = exporter.join(file, (part for _, part in parts))
        else:
            rows = capture.map_files(read_tables, numbered=False)
            written = exporter.write(file, limit_rows(rows, count) if count else rows)
    if filter_text and not written:
        frames = sum(each.frames for each in capture.files)
        warn(describe_no_match(min(frames, count or frames)))
    if capture.unread:
        warn(describe_unread(capture.unread))
    return multi_file.get_exit_status(capture)
