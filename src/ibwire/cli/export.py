"""`ibwire export`"""

import sys
from contextlib import nullcontext
from functools import partial
from pathlib import PurePath

import click

from ibwire.capture import atomic_output
from ibwire.capture.files import parsed
from ibwire.capture.inputs import describe_unread
from ibwire.cli import many, options
from ibwire.cli.console import complain, standard_output
from ibwire.cli.reading import describe_no_match

_FORMATS = {".parquet": "parquet", ".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}


@click.command()
@click.argument("files", nargs=-1, required=True, type=options.CAPTURE, metavar="FILE...")
@options.output("Write to this .parquet, .csv or .jsonl file", required=True)
@options.field_names
@options.display_filter
@options.count
@options.output_format(["parquet", "csv", "jsonl"], for_a_dash="CSV")
@options.udp_ports
@many.jobs
@many.scheduler
@many.scratch
def export(
    files: tuple[str, ...],
    output: str,
    names: tuple[str, ...],
    filter_text: str,
    count: int | None,
    form: str | None,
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
    form = form or ("csv" if output == "-" else _FORMATS.get(PurePath(output).suffix.lower()))
    if not form:
        raise click.BadParameter("the name must end in .parquet, .csv or .jsonl, or give --format", param_hint="'-o'")
    if (cluster := many.cluster_of(jobs, scheduler, scratch)).is_used and count:
        raise click.UsageError(
            "-c reads from the start and stops, so it cannot be shared out: leave out --jobs or --scheduler"
        )
    stream = standard_output("Parquet") if (form, output) == ("parquet", "-") else sys.stdout.buffer
    parsed(filter_text)  # a mistake in it is told before anything is read

    from ibwire.cli.render.exports import Export, default_columns
    from ibwire.table.pipeline import first_rows, tables
    from ibwire.table.scan import column_names

    inputs = many.inputs_named(files)
    is_one_file = files == ("-",) or files == (inputs[0].name,)
    wanted = Export(form, column_names(names) or default_columns(names_files=not is_one_file), filter_text)
    capture = many.files_of(inputs, udp_ports)
    target = nullcontext(stream) if output == "-" else atomic_output(output, inputs=[each.source for each in inputs])
    with many.progress_of(capture, prints=output == "-"), target as file:
        if cluster.is_used:
            with cluster.running() as workers:
                work = partial(wanted.write_part, folder=workers.scratch)
                parts = workers.through(workers.count(capture), work, numbered=False)
                written = wanted.join(file, (part for _, part in parts))
        else:
            rows = capture.through(tables, numbered=False)
            written = wanted.write(file, first_rows(rows, count) if count else rows)
    if filter_text and not written:
        frames = sum(each.frames for each in capture.files)
        complain(f"warning: {describe_no_match(min(frames, count or frames))}")
    if capture.unread:
        complain(f"warning: {describe_unread(capture.unread)}")
    return many.status_of(capture)
