"""What the commands share to read many files: options, inputs, progress and exit status."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import click

from ibwire.analysis.annotations.passes import FirstPass, copy_to_disk
from ibwire.analysis.window import Window
from ibwire.capture.analysis_fields import select_analysis_fields
from ibwire.capture.file_sets import FileSet, InputFile, Sources, describe_unread, find_input_files, find_tap_files
from ibwire.cli import options
from ibwire.cli.console import print_error, warn
from ibwire.cli.reading import check_stdin_named_once, make_wait_hook, resolve_source
from ibwire.cli.tshark import DecodeAs
from ibwire.errors import CaptureError, FilterError, TruncatedCaptureError
from ibwire.table.cluster import Cluster
from ibwire.units import counted

jobs = click.option(
    "--jobs",
    type=options.make_int_type(1, 256),
    metavar="N",
    help="Share the reading out among N processes.",
)
scheduler = click.option(
    "--scheduler",
    metavar="ADDRESS",
    help="Share the files out among the workers of this Dask scheduler, which see the same paths. It needs the "
    "cluster extra.",
)
scratch = click.option(
    "--scratch",
    type=options.PATH,
    metavar="DIR",
    help="Where temporary files go; with --scheduler, the workers must share it. By default, TMPDIR.",
)
taps = click.option(
    "--tap",
    "taps",
    type=options.PATH,
    multiple=True,
    metavar="NAME=FILE",
    help="In place of FILE: what was captured at one point. With two, say what was lost between them. "
    "Repeat it for more.",
)


def parse_window(filter_text: str, start: str | None, end: str | None) -> Window:
    try:
        return Window.parse(filter_text, start, end)
    except FilterError:
        raise
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--start and --end") from None


def make_cluster(jobs: int | None, scheduler: str | None, scratch: str | None = None) -> Cluster:
    if jobs and scheduler:
        raise click.UsageError("choose one of --jobs and --scheduler")
    return Cluster(jobs, scheduler, scratch)


def resolve_inputs(names: Sequence[str], taps: Sequence[str] = ()) -> list[InputFile]:
    """Return the captures that FILE arguments or --tap options name. A tap is NAME=FILE, or FILE alone."""
    if names and taps:
        raise click.UsageError(f"{names[0]} belongs to no tap: give each FILE after a --tap, and put a glob in quotes")
    if not names and not taps:
        raise click.UsageError("name a capture: a file, a directory or a glob")
    by_tap: dict[str, list[str]] = {}
    for text in taps:
        tap, _, name = text.partition("=") if "=" in text and not os.path.lexists(text) else (text, "", text)
        if not tap or not name:
            raise click.BadParameter(f"write {text!r} as NAME=FILE", param_hint="'--tap'")
        by_tap.setdefault(tap, []).append(name)
    check_stdin_named_once([*names, *(name for each in by_tap.values() for name in each)])
    return (
        find_tap_files({tap: _resolve_sources(each) for tap, each in by_tap.items()})
        if taps
        else find_input_files(_resolve_sources(names))
    )


def _resolve_sources(names: Sequence[str]) -> Sources:
    if "-" in names and names[1:]:
        raise click.UsageError("several files are put in order of time, and - cannot be read for that")
    return resolve_source("-") if "-" in names else names


def describe_inputs(inputs: Sequence[InputFile]) -> str:
    """Return a title for the inputs, such as "a.pcap and 3 later files"."""
    taps = list(dict.fromkeys(each.tap for each in inputs if each.tap is not None))
    if taps[1:]:
        return f"taps {', '.join(taps[:-1])} and {taps[-1]}" if len(taps) <= 4 else counted(len(taps), "tap")
    return f"{inputs[0].name} and {counted(len(inputs) - 1, 'later file')}" if inputs[1:] else inputs[0].name


def make_file_set(inputs: Sequence[InputFile], udp_ports: Iterable[int], decode_as: DecodeAs) -> FileSet:
    """Return the inputs as a FileSet that reports damaged files on standard error."""
    return FileSet(inputs, (*udp_ports, *decode_as.udp_ports), _report_damage, decode_as.storage)


@contextmanager
def show_progress(files: FileSet, *, prints: bool = False) -> Iterator[None]:
    """Show one progress bar for all the files, if reading them is slow."""
    with make_wait_hook(describe_inputs(files.inputs), [files], prints=prints) as files.before_wait:
        try:
            yield
        finally:
            files.before_wait = None


def run_first_pass(
    files: FileSet, names: Iterable[str], cluster: Cluster | None = None, link_rate: int | None = None
) -> FirstPass | None:
    """Analyse the files if some of these names are analysis fields, so that their frames then have those."""
    if not (fields := select_analysis_fields(names)):
        return None
    allow_second_pass(files, cluster.scratch if cluster else None)
    files.analysis = first = FirstPass(files.inputs, files.udp_ports, fields, cluster, link_rate, files.storage)
    with show_progress(first.files):
        first.run()
    return first


def allow_second_pass(files: FileSet, scratch: str | os.PathLike[str] | None = None) -> None:
    """Read a pipe to its end, into a temporary file that takes its place."""
    if sys.stderr.isatty() and not files.inputs[0].is_on_disk:
        print_error("this takes two passes, so the output starts when the input ends, or at Ctrl-C")
    files.restart([copy_to_disk(each, scratch) for each in files.inputs])


def _report_damage(damage: CaptureError) -> None:
    report = warn if isinstance(damage, TruncatedCaptureError) else print_error
    report(str(damage))


def finish_reading(files: FileSet) -> int:
    """Warn of the captures that were not read, and return the exit status of a command that makes no report."""
    if files.unread:
        warn(describe_unread(files.unread))
    return get_exit_status(files)


def get_exit_status(files: FileSet, *, ok: bool = True) -> int:
    """Return 2 if any file was damaged, even though the others were read; else 0 if `ok`, and 1 if not."""
    return 2 if files.is_damaged else 0 if ok else 1
