"""Opening and filtering the capture that a command was given, with a progress bar."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, BinaryIO, Protocol, TypeVar

import click

from ibwire.analysis.annotations.passes import FirstPass, copy_to_disk
from ibwire.capture.analysis_fields import NO_ANALYSIS, select_analysis_fields
from ibwire.capture.file_sets import FileSet, make_input
from ibwire.capture.files import FrameReader, Recognition, open_frame_reader
from ibwire.capture.frames import Frame
from ibwire.capture.recognition import Recognizer, Storage
from ibwire.cli.console import progress_bar, warn
from ibwire.errors import TruncatedCaptureError
from ibwire.units import counted, format_bytes

if TYPE_CHECKING:
    from ibwire.filters import Filter

T = TypeVar("T")

_BAR_DELAY_SECONDS = 1.0


def resolve_source(name: str) -> str | BinaryIO:
    """Return the path that the user gave, or standard input for `-`."""
    if name != "-":
        return name
    if sys.stdin is None or sys.stdin.isatty():
        raise click.UsageError("- reads a capture from a pipe, as in: tcpdump -U -w - | ibwire dissect -")
    return sys.stdin.buffer


def check_stdin_named_once(names: Sequence[str]) -> None:
    if names.count("-") > 1:
        raise click.UsageError("standard input can be read only once")


class _ReadProgress(Protocol):
    @property
    def size(self) -> int | None: ...

    @property
    def bytes_read(self) -> int: ...


@contextmanager
def open_with_progress(
    name: str, udp_ports: Sequence[int], fields: Iterable[str] = (), storage: Storage = None
) -> Iterator[FrameReader]:
    """Open a capture whose `fields` will be read, with a progress bar. A truncated last record is only a warning."""
    readers: list[_ReadProgress] = []
    source, analysis = make_input(resolve_source(name)), NO_ANALYSIS
    if wanted := select_analysis_fields(fields):
        analysis = FirstPass([source := copy_to_disk(source)], udp_ports, wanted, storage=storage)
    try:
        with (
            make_wait_hook(name, readers, prints=False) as before_wait,
            open_frame_reader(
                source.source, udp_ports, before_wait, name=source.name, recognition=Recognition(Recognizer(storage))
            ) as reading,
        ):
            readers.append(reading.reader)
            reading.analysis = analysis
            yield reading
    except TruncatedCaptureError as error:
        warn(str(error))


@contextmanager
def make_wait_hook(name: str, readers: Sequence[_ReadProgress], *, prints: bool) -> Iterator[Callable[[], None]]:
    """Yield the function that a reader calls before it waits for input, which updates the progress bar.

    If the command `prints` as it reads, the function also flushes its output, and no bar is drawn over its lines. The
    bar follows `readers[0]`; the list is empty until the capture is open.
    """
    with ExitStack() as stack:
        bar = _DelayedBar(name, stack) if sys.stderr.isatty() and (not prints or _is_stdout_a_file()) else None

        def before_wait() -> None:
            if prints:
                sys.stdout.flush()
            if bar and readers:
                bar.update(readers[0])

        yield before_wait


def read_matching_frames(reading: FrameReader, display_filter: "Filter | None") -> Iterator[Frame]:
    """Yield the frames that match the filter. Large captures are filtered in batches."""
    if not display_filter:
        yield from reading.frames()
        return
    yield from filter(display_filter.matches, reading.first_frames())
    if reading.has_more():
        from ibwire.table.pipeline import read_tables
        from ibwire.table.selection import apply_filter

        for table in read_tables(reading):
            yield from apply_filter(table, display_filter).frames()


def map_first_frames(files: FileSet, count: int | None, work: Callable[[FrameReader], Iterable[T]]) -> Iterator[T]:
    """Yield from `work(reader)` for each file, whose reader stops after `count` frames of them all."""
    left = count

    def limit(reader: FrameReader) -> Iterator[T]:
        nonlocal left
        reader.last = min((each for each in (left, reader.last) if each is not None), default=None)
        reader.reader.last = reader.last
        try:
            yield from work(reader) if left != 0 else ()
        finally:
            left = None if left is None else left - reader.count

    return files.map_files(limit, numbered=False)


def describe_no_match(files: FileSet, display_filter: "Filter", count: int | None = None) -> str:
    frames = sum(each.frames for each in files.files)
    hint = f"; frame.file is as it was typed, such as {files.inputs[0].name}" * ("frame.file" in display_filter.names)
    return f"no frame matches the filter, of the {counted(min(frames, count or frames), 'frame')} read{hint}"


def stop_at_truncation(items: Iterable[T], warnings: list[str]) -> Iterator[T]:
    """Yield the items, and turn a truncated last record into a warning so that the output is still written."""
    try:
        yield from items
    except TruncatedCaptureError as error:
        warnings.append(str(error))


def _is_stdout_a_file() -> bool:
    """Return whether standard output is a file. A pipe is not: it may lead to a pager on this terminal."""
    return not sys.stdout.isatty() and sys.stdout.seekable()


class _DelayedBar:
    """A progress bar that appears only once reading has taken a second."""

    def __init__(self, name: str, stack: ExitStack) -> None:
        self.name, self.stack, self.due = name, stack, time.monotonic() + _BAR_DELAY_SECONDS
        self.draw: Callable[[int], None] | None = None

    def update(self, reader: _ReadProgress) -> None:
        # Create the bar before it is shown, so that its time estimate counts from the start.
        self.draw = self.draw or self.stack.enter_context(progress_bar(self.name, reader.size, format_bytes))
        if time.monotonic() >= self.due:
            self.draw(reader.bytes_read)
