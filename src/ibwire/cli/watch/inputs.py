"""The inputs of `watch`: a pipe, growing files or an interface. Each ends in its own way at a signal."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from ibwire.capture import following
from ibwire.capture.file_sets import FileSet, InputFile, make_input
from ibwire.capture.files import FrameReader
from ibwire.capture.sniffer import CaptureOptions, Sniffer, sniff
from ibwire.cli.reading import resolve_source
from ibwire.cli.tshark import DecodeAs
from ibwire.errors import CaptureError, TruncatedCaptureError

if TYPE_CHECKING:
    from ibwire.analysis.watch.watcher import Watcher

T = TypeVar("T")
Tell = Callable[[str], object]


class Input(FileSet):
    """A pipe; and the base of the other inputs. `tell` is given messages for the user, on any thread."""

    is_live = False
    # Whether no count of drops means that there were none.
    counts_drops = False
    # A signal came before the end of an input that has one.
    is_cut_off = False

    def __init__(self, first: InputFile, decode_as: DecodeAs, tell: Tell) -> None:
        def report(damage: CaptureError) -> None:
            tell("warning: " * isinstance(damage, TruncatedCaptureError) + str(damage))

        super().__init__([first], decode_as.udp_ports, report, decode_as.storage)
        self.name, self.tell = first.name, tell

    def has_writer(self) -> bool:
        """Return whether the capture is still being taken. A pipe or an interface would have ended if not."""
        return True

    def start(self, watcher: Watcher) -> None:
        """Say what is being watched, now that a signal would end it in order."""

    def stop(self, watcher: Watcher) -> None:
        """Make the watcher's updates end."""
        self.is_cut_off = True
        watcher.stop()


class _Interface(Input):
    is_live = True

    def __init__(self, sniffer: Sniffer, decode_as: DecodeAs, tell: Tell) -> None:
        super().__init__(make_input(sniffer.output), decode_as, tell)
        self._sniffer, self.counts_drops = sniffer, sniffer.counts_while_running

    def start(self, watcher: Watcher) -> None:
        sniffer = self._sniffer
        sniffer.report_drops(watcher.add_drops)
        limit = ", which counts its drops only at the end" if sniffer.counts_drops else ", which cannot count drops"
        self.tell(f"capturing on {self.name} with {sniffer.program}{limit * (not self.counts_drops)}")

    def stop(self, watcher: Watcher) -> None:
        self._sniffer.stop()

    def map_files(self, *arguments: Any, **options: Any) -> Generator[Any, None, None]:
        yield from super().map_files(*arguments, **options)
        # The report must wait for the last count of drops.
        self._sniffer.finish()


class _GrowingFiles(Input):
    def __init__(self, name: str, decode_as: DecodeAs, tell: Tell, ignores: Callable[[str], object] | None) -> None:
        super().__init__(make_input(name), decode_as, tell)
        self.follower = following.Follower(name, lambda message: tell(f"warning: {message}"), ignores)

    def has_writer(self) -> bool:
        return self.follower.has_writer()

    def start(self, watcher: Watcher) -> None:
        self.tell(f"following {self.name} until Ctrl-C" + "; it has no frames yet" * (not self.follower.has_frames))

    def stop(self, watcher: Watcher) -> None:
        if self.follower.is_behind:
            super().stop(watcher)
        else:
            self.follower.stop()

    def map_files(self, work: Callable[[FrameReader], Iterable[T]], *_: Any, **__: Any) -> Generator[T, None, None]:
        for index, file in enumerate(self.follower):
            self.inputs = [*self.inputs[:index], file]
            yield from super().map_files(work, only=[index])
            self.inputs[index] = make_input(file.name)

    def report_damage(self, damage: CaptureError) -> None:
        if self.follower.is_one_file:
            super().report_damage(damage)
        else:  # a later file may be sound
            self.is_damaged |= not isinstance(damage, TruncatedCaptureError)
            self._on_damage(damage)


@contextmanager
def open_input(
    source: str | CaptureOptions, decode_as: DecodeAs, tell: Tell, ignores: Callable[[str], object] | None
) -> Iterator[Input]:
    """Yield the input that the user named. `ignores` leaves files out of a directory or a glob."""
    if isinstance(source, CaptureOptions):
        with sniff(source) as sniffer:
            yield _Interface(sniffer, decode_as, tell)
    elif source == "-" or not (make_input(source).is_on_disk or os.path.isdir(source)):  # noqa: PTH112  # pathlib may raise
        yield Input(make_input(resolve_source(source)), decode_as, tell)
    else:
        files = _GrowingFiles(source, decode_as, tell, ignores)
        try:
            yield files
        finally:
            files.follower.stop()
