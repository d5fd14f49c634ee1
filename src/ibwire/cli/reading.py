"""Opening the capture that a command was given, with a progress bar if reading it takes a while."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, BinaryIO, Protocol, TypeVar

import click

from ibwire.capture.files import FRAMES_BEFORE_TABLES, Reading, reading_of
from ibwire.capture.frames import Frame
from ibwire.cli.console import complain
from ibwire.cli.progress import progress_bar
from ibwire.errors import TruncatedCaptureError
from ibwire.units import counted, format_bytes

if TYPE_CHECKING:
    from ibwire.filters import Filter

T = TypeVar("T")

_QUIET_SECONDS = 1.0


def source_of(name: str) -> str | BinaryIO:
    """A capture's name as the library takes it; `-` is standard input."""
    if name != "-":
        return name
    if sys.stdin is None or sys.stdin.isatty():
        raise click.UsageError("- reads a capture from a pipe, as in: tcpdump -U -w - | ibwire dissect -")
    return sys.stdin.buffer


class _Progressing(Protocol):
    @property
    def size(self) -> int | None: ...

    @property
    def bytes_read(self) -> int: ...


@contextmanager
def captured(name: str, udp_ports: Iterable[int], *, prints: bool = False) -> Iterator[Reading]:
    readers: list[_Progressing] = []
    with (
        cut_end_is_a_warning(),
        before_waiting(name, readers, prints=prints) as before_wait,
        reading_of(source_of(name), udp_ports, before_wait) as reading,
    ):
        readers.append(reading.reader)
        yield reading


@contextmanager
def before_waiting(name: str, opened: Sequence[_Progressing], *, prints: bool) -> Iterator[Callable[[], None]]:
    """A command that `prints` as it reads is flushed before each wait, and gets no bar over its own lines.

    `opened` is empty until there is something whose progress can be shown.
    """
    with ExitStack() as stack:
        bar = _Bar(name, stack) if sys.stderr.isatty() and not (prints and not _goes_to_a_file()) else None

        def before_wait() -> None:
            if prints:
                sys.stdout.flush()
            if bar and opened:
                bar.update(opened[0])

        yield before_wait


def matching(reading: Reading, wanted: "Filter | None", count: int | None) -> Iterator[Frame]:
    """Those of the first `count` frames that the filter keeps. In a large capture, tables do the filtering."""
    if not wanted or (count and count <= FRAMES_BEFORE_TABLES):
        yield from (frame for frame in reading.frames(count) if not wanted or wanted.matches(frame))
        return
    yield from filter(wanted.matches, reading.frames(FRAMES_BEFORE_TABLES))
    if reading.reader.has_more():
        from ibwire.table.pipeline import tables
        from ibwire.table.selection import selected

        for table in tables(reading, count):
            yield from selected(table, wanted).frames()


def describe_no_match(frames: int) -> str:
    return f"no frame matches the filter, of the {counted(frames, 'frame')} read"


def up_to_a_cut_end(items: Iterable[T], warnings: list[str]) -> Iterator[T]:
    """For a command that writes a file, which a last record cut short must not cost."""
    try:
        yield from items
    except TruncatedCaptureError as error:
        warnings.append(str(error))


def _goes_to_a_file() -> bool:
    """A pipe may end at a pager on this terminal."""
    return not sys.stdout.isatty() and sys.stdout.seekable()


@contextmanager
def cut_end_is_a_warning() -> Iterator[None]:
    try:
        yield
    except TruncatedCaptureError as error:
        complain(f"warning: {error}")


class _Bar:
    def __init__(self, name: str, stack: ExitStack) -> None:
        self.name, self.stack, self.due = name, stack, time.monotonic() + _QUIET_SECONDS
        self.draw: Callable[[int], None] | None = None

    def update(self, reader: _Progressing) -> None:
        # Made before it is due, so that its estimate of the time left counts from the start.
        self.draw = self.draw or self.stack.enter_context(progress_bar(self.name, reader.size, format_bytes))
        if time.monotonic() >= self.due:
            self.draw(reader.bytes_read)
