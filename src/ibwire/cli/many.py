"""What the commands that take many files share: their arguments, and how damage and progress are shown."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import click

from ibwire.capture.file_sets import FileSet
from ibwire.capture.inputs import Input, Sources, inputs_of, inputs_of_taps
from ibwire.cli import kinds
from ibwire.cli.console import complain
from ibwire.cli.reading import before_waiting, source_of
from ibwire.errors import CaptureError, TruncatedCaptureError
from ibwire.table.cluster import Cluster
from ibwire.units import counted

jobs = click.option(
    "--jobs",
    type=kinds.whole(1, 256),
    metavar="N",
    help="Share the files out among N processes. It needs the cluster extra.",
)
scheduler = click.option(
    "--scheduler",
    metavar="ADDRESS",
    help="Share them out among the workers of this Dask scheduler, which see the same paths.",
)
scratch = click.option(
    "--scratch",
    type=kinds.PATH,
    metavar="DIR",
    help="Where temporary files go; with --scheduler, the workers must share it. By default, TMPDIR.",
)


def cluster_of(jobs: int | None, scheduler: str | None, scratch: str | None = None) -> Cluster:
    if jobs and scheduler:
        raise click.UsageError("choose one of --jobs and --scheduler")
    return Cluster(jobs, scheduler, scratch)


def inputs_named(names: Sequence[str], taps: Sequence[str] = ()) -> list[Input]:
    """Each of `taps` is NAME=FILE, or a FILE that is its own name."""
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
    if [*names, *(name for each in by_tap.values() for name in each)].count("-") > 1:
        raise click.UsageError("standard input can be read only once")
    return inputs_of_taps({tap: _sources(each) for tap, each in by_tap.items()}) if taps else inputs_of(_sources(names))


def _sources(names: Sequence[str]) -> Sources:
    if "-" in names and names[1:]:
        raise click.UsageError("several files are put in order of time, and - cannot be read for that")
    return source_of("-") if "-" in names else names


def title_of(inputs: Sequence[Input]) -> str:
    taps = list(dict.fromkeys(each.tap for each in inputs if each.tap is not None))
    if taps[1:]:
        return f"taps {', '.join(taps[:-1])} and {taps[-1]}" if len(taps) <= 4 else counted(len(taps), "tap")
    return f"{inputs[0].name} and {counted(len(inputs) - 1, 'later file')}" if inputs[1:] else inputs[0].name


def files_of(inputs: Sequence[Input], udp_ports: Iterable[int]) -> FileSet:
    return FileSet(inputs, udp_ports, _tell)


@contextmanager
def progress_of(files: FileSet, *, prints: bool = False) -> Iterator[None]:
    """One bar for all of them, if they take a while."""
    with before_waiting(title_of(files.inputs), [files], prints=prints) as files.before_wait:
        try:
            yield
        finally:
            files.before_wait = None


def _tell(damage: CaptureError) -> None:
    complain(f"warning: {damage}" if isinstance(damage, TruncatedCaptureError) else str(damage))


def status_of(files: FileSet, *, ok: bool = True) -> int:
    """A damaged file is unreadable input, though the work on the others was done."""
    return 2 if files.is_damaged else 0 if ok else 1
