"""What `messages` and `io` share: their options, and the analysis from which each makes a table."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import click

from ibwire.capture.file_sets import FileSet
from ibwire.cli import multi_file, options
from ibwire.cli.console import warn
from ibwire.cli.export import open_table_output
from ibwire.errors import CaptureError

if TYPE_CHECKING:
    from ibwire.analysis.analyze import Analyzer

_OPTIONS = (
    click.argument("names", nargs=-1, type=options.PATH, metavar="FILE..."),
    multi_file.taps,
    options.output("Write to this .parquet, .csv or .jsonl file, with every column"),
    options.output_format(["parquet", "csv", "jsonl"], stdout_format="CSV"),
    options.connection("Only the connections"),
    options.display_filter,
    options.start,
    options.end,
    options.decode_as,
    options.udp_ports,
    multi_file.jobs,
    multi_file.scheduler,
    multi_file.scratch,
    options.color,
)


def table_options(command: Callable[..., int]) -> Callable[..., int]:
    """Give a command the arguments that `analyze_for_table` takes, and --color."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


class TableRun(NamedTuple):
    """A capture that has been read, and where its table goes. `output_format` is None for text."""

    analyzer: Analyzer
    files: FileSet
    output: BinaryIO
    output_format: str | None


@contextmanager
def analyze_for_table(args: dict[str, Any], **analyzer_options: Any) -> Iterator[TableRun]:
    """Read the capture that the arguments name. Damage is raised after the block has printed the rows before it.

    An output file appears whole or not at all, so for one it is raised at once.
    """
    from ibwire.analysis.analyze import Analyzer
    from ibwire.analysis.connections.selection import parse_terms

    cluster = multi_file.make_cluster(args["jobs"], args["scheduler"], args["scratch"])
    window = multi_file.parse_window(args["filter_text"], args["start"], args["end"])
    inputs = multi_file.resolve_inputs(args["names"], args["taps"])
    files, terms = (
        multi_file.make_file_set(inputs, args["udp_ports"], args["decode_as"]),
        parse_terms(args["endpoints"]),
    )
    with (
        open_table_output(args["output"], args["output_format"], files) as output,
        Analyzer(files, selection=terms, cluster=cluster, window=window, **analyzer_options) as analyzer,
    ):
        run = TableRun(analyzer, files, *output)
        try:
            with multi_file.show_progress(files):
                analyzer.read()
        except CaptureError:
            if any(each.frames for each in files.files) and args["output"] in (None, "-"):
                yield run
            raise
        yield run


def warn_of_skipped(analyzer: Analyzer) -> bool:
    """Say what was not examined, unless the user left it out, and return whether there is any such thing."""
    from ibwire.analysis.coverage import describe_skipped

    if causes := (coverage := analyzer.get_coverage()).skipped.keys() - {"filter"}:
        warn(f"not examined: {describe_skipped(coverage)}")
    return bool(causes)
