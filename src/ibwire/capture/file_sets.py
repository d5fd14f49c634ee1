"""One pass over the files of a capture, in which a damaged file costs only itself."""

import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

from ibwire.capture.files import Reading, Start, reading_of
from ibwire.capture.inputs import Input, list_unread
from ibwire.errors import CaptureError, CaptureWarning, TruncatedCaptureError

T = TypeVar("T")


@dataclass(frozen=True)
class CaptureFile:
    """What was read of one file."""

    name: str
    tap: str | None
    frames: int
    # The times of its first and last frames, in nanoseconds since 1970 by its own clock.
    first_ns: int | None
    last_ns: int | None
    # Why it could not be read to its end.
    error: str | None = None
    # How many packets its sniffer dropped, if the file records that.
    dropped: int | None = None


def _warn(error: CaptureError) -> None:
    warnings.warn(str(error), CaptureWarning, stacklevel=2)


class FileSet:
    """While they are worked on, frames are numbered through all the files. `place` turns such a number back."""

    def __init__(
        self,
        inputs: Sequence[Input],
        udp_ports: Iterable[int] = (),
        on_damage: Callable[[CaptureError], object] = _warn,
    ) -> None:
        self.inputs, self.udp_ports, self._on_damage = inputs, tuple(udp_ports), on_damage
        self.taps = list(dict.fromkeys(each.tap for each in inputs))
        self.files: list[CaptureFile] = []
        self.unread = list_unread(inputs)
        # Some file has worse damage than a last record cut short.
        self.is_damaged = False
        self.is_interrupted = False
        # Called whenever the reading may be about to wait.
        self.before_wait: Callable[[], object] | None = None
        self._start, self._bytes_before = Start(), 0
        self._reading: Reading | None = None
        self._lasts: list[int] = []

    def through(
        self, work: Callable[[Reading], Iterable[T]], tap: str | None = None, *, numbered: bool = True
    ) -> Iterator[T]:
        """What `work` makes of each file of a tap in turn. Unless `numbered`, frames keep their own files' numbers."""
        for each in (each for each in self.inputs if each.tap == tap):
            start, damage, self._reading = self.start_of(each), None, None
            start = start if numbered else start._replace(frames=0)
            try:
                with reading_of(
                    each.source, self.udp_ports, self.before_wait, name=each.name, start=start
                ) as self._reading:
                    yield from work(self._reading)
            except CaptureError as error:
                damage = error
            finally:
                self.enter(each, summary_of(each, self._reading, damage))
                self.advance(each)
                self._reading = None
            if damage:
                self.report(damage)

    def start_of(self, next_input: Input) -> Start:
        """Times go on from file to file, and begin anew with each tap."""
        is_new_tap = not self.files or self.files[-1].tap != next_input.tap
        return Start(self._start.frames) if is_new_tap else self._start

    def enter(self, read: Input, file: CaptureFile) -> None:
        frames, first_ns, previous_ns = self.start_of(read)
        first_ns, previous_ns = _first_known(first_ns, file.first_ns), _first_known(file.last_ns, previous_ns)
        self._start = Start(frames + file.frames, first_ns, previous_ns)
        self.files.append(file)

    def advance(self, finished: Input) -> None:
        self._bytes_before += _size_of(finished) or 0

    def report(self, damage: CaptureError) -> None:
        """Of the file that was entered last. It is raised if that is the only file, or if none gave a frame."""
        are_all_lost = len(self.files) == len(self.inputs) and all(
            each.error and not each.frames for each in self.files
        )
        if not isinstance(damage, TruncatedCaptureError):
            self.is_damaged = True
            if len(self.inputs) == 1 or are_all_lost:
                raise damage
        self._on_damage(damage)

    def place(self, number: int) -> tuple[str, int]:
        """A frame's file, and its number there."""
        if len(self._lasts) != len(self.files):
            self._lasts = list(accumulate(each.frames for each in self.files))
        at = min(bisect_left(self._lasts, number), len(self.files) - 1)
        return self.files[at].name, number - self._lasts[at] + self.files[at].frames

    @property
    def size(self) -> int | None:
        """None if there is a pipe."""
        sizes = list(map(_size_of, self.inputs))
        return None if None in sizes else sum(filter(None, sizes))

    @property
    def bytes_read(self) -> int:
        return self._bytes_before + (self._reading.reader.bytes_read if self._reading else 0)


def summary_of(read: Input, reading: Reading | None, damage: CaptureError | None) -> CaptureFile:
    extent = (reading.count, reading.own_first_ns, reading.own_last_ns) if reading else (0, None, None)
    dropped = reading.reader.metadata.drops if reading else None
    return CaptureFile(read.name, read.tap, *extent, str(damage) if damage else None, dropped)


def _first_known(one: int | None, other: int | None) -> int | None:
    return other if one is None else one


def _size_of(file: Input) -> int | None:
    try:
        return file.source.stat().st_size if isinstance(file.source, Path) and file.is_on_disk else None
    except (OSError, ValueError):
        return 0
