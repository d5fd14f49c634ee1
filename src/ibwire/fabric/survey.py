"""From files to a fabric."""

import heapq
import io
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from itertools import count
from pathlib import Path
from typing import BinaryIO

from ibwire.capture.files import FRAMES_BEFORE_TABLES, File, Reading, reading_of
from ibwire.capture.frames import Frame
from ibwire.capture.messages import name_of, reason
from ibwire.errors import CaptureError, CaptureWarning, TruncatedCaptureError
from ibwire.fabric import judge
from ibwire.fabric.attributes import Learner
from ibwire.fabric.chart import Chart, Moment
from ibwire.fabric.fabric import Fabric
from ibwire.fabric.ibnetdiscover import Listings, is_ibnetdiscover
from ibwire.fabric.listener import Listener
from ibwire.fabric.model import Node
from ibwire.filters import Filter

_SAMPLE_SIZE = 4096
# Every capture has a control character in its first header, and a pipe may not have given all of that yet.
_TEXT = re.compile(rb"[^\0-\x08\x0e-\x1a\x1c-\x1f]{24,}")
_WHERE_TO_CAPTURE = (
    "Run ibdump on any host while ibnetdiscover runs there, or give ibnetdiscover's output as a file. "
    "RoCE has no subnet manager."
)

Opener = Callable[[File], AbstractContextManager[Reading]]
_MAY_HAVE_MAD = (
    'mad or frame.link == "unknown" '
    'or (frame.link == "infiniband" and stop.limit == "snaplen" and stop.layer in {"lrh", "grh", "bth", "deth", "mad"})'
)


def topology(*sources: File) -> Fabric:
    """The fabric that these captures and outputs of `ibnetdiscover` show.

    The texts are the starting point, and the captures follow in order of time. A last record cut short gives a
    `CaptureWarning`, and any other damage to a file a `CaptureError`.
    """
    if not sources:
        raise TypeError("topology needs a capture, or what ibnetdiscover printed")
    survey, cuts = Survey(), list[CaptureError]()
    survey.read(sources, reading_of, cuts.append)
    for cut in cuts:
        warnings.warn(str(cut), CaptureWarning, stacklevel=2)
    return survey.finish()


class Survey:
    def __init__(self) -> None:
        self._chart = Chart()
        self._learner = Learner(self._chart)
        self._listeners: list[Listener] = []
        self._origins: set[Node] = set()
        self._order = count()
        self.mads = 0

    def read(self, sources: Iterable[File], opener: Opener, on_cut: Callable[[CaptureError], object]) -> None:
        def frames(source: File) -> Iterator[Frame]:
            with opener(source) as reading:
                try:
                    yield from _with_mads(reading)
                except TruncatedCaptureError as cut:
                    self.skip(f"the rest of {name_of(source)}, which is cut short")
                    on_cut(cut)

        def heard(source: File) -> Iterator[tuple[Frame, Listener]]:
            listener = Listener(self._chart, self._learner, name_of(source))
            self._listeners.append(listener)
            yield from ((frame, listener) for frame in listener.icrcs.read_ahead(frames(source)))

        with ExitStack() as stack:
            captures = []
            for given in sources:
                source, text = _told_apart(given, stack)
                if text:
                    self._read_text(text, name_of(given))
                else:
                    captures.append(heard(source))
            for frame, listener in heapq.merge(*captures, key=lambda each: each[0].time_ns or 0):
                self.mads += 1
                listener.see(frame, next(self._order))

    def skip(self, what: str) -> None:
        """Record that part of the input was not read."""
        self._chart.notes.add("capture.unexamined", [], "Skipped {}.", what)

    def _read_text(self, file: BinaryIO, name: str) -> None:
        listings = Listings(self._chart, name, Moment(next(self._order), object(), None))
        try:
            listings.read(file, _start_of(file))
        except OSError as error:
            raise CaptureError(f"{name}: cannot read: {reason(error)}") from error
        if listings.origin:
            self._origins.add(listings.origin)

    def finish(self) -> Fabric:
        chart = self._chart
        for step in (Listener.recognise, Listener.add_the_rest):
            for listener in self._listeners:
                step(listener)
        self._learner.finish()
        if local := set().union(*map(Listener.local_nodes, self._listeners)) or self._origins:
            for node in chart.nodes:
                node.is_local = node in local
        for listener in self._listeners:
            listener.report()
            if not listener.has_management:
                wording = "{} has no subnet management, administration or performance MADs. {}"
                chart.notes.add("capture.no_management", [], wording, listener.name, _WHERE_TO_CAPTURE)
        self._learner.drop_outdated_tops()
        chart.drop_the_lost()
        judge.judge(chart)
        return Fabric(chart.nodes, judge.managers(chart), chart.notes.findings())


def _with_mads(reading: Reading) -> Iterator[Frame]:
    """Yield the frames that have a MAD, or that cannot be read far enough to tell."""
    wanted = Filter(_MAY_HAVE_MAD)
    yield from filter(wanted.matches, reading.frames(FRAMES_BEFORE_TABLES))
    if reading.reader.has_more():
        from ibwire.table.pipeline import tables
        from ibwire.table.selection import selected

        for table in tables(reading):
            yield from selected(table, wanted).frames()


def _told_apart(source: File, stack: ExitStack) -> tuple[File, BinaryIO | None]:
    """What to read a capture from, and the open file if it is ibnetdiscover's text instead."""
    if isinstance(source, str | os.PathLike):
        try:
            file: BinaryIO = stack.enter_context(Path(source).open("rb"))  # noqa: SIM115
        except (OSError, ValueError):
            return source, None  # The capture reader says why.
    elif isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
        return source, None
    elif hasattr(source, "peek") or source.seekable():
        file = source
    else:
        file = io.BufferedReader(source)  # type: ignore[type-var]
        stack.callback(file.detach)
    try:
        start = _start_of(file)
    except (OSError, ValueError, EOFError) as error:
        raise CaptureError(f"{name_of(source)}: cannot read: {reason(error)}") from error
    if is_ibnetdiscover(start):
        return file, file
    if _TEXT.fullmatch(start):
        raise CaptureError(
            f"{name_of(source)}: neither a capture nor ibnetdiscover's default output (without -p or -l)"
        )
    if isinstance(source, str | os.PathLike) and file.seekable():
        file.close()
        return source, None
    return file, None


def _start_of(file: BinaryIO) -> bytes:
    if hasattr(file, "peek"):
        return bytes(file.peek(_SAMPLE_SIZE)[:_SAMPLE_SIZE])
    start = file.read(_SAMPLE_SIZE)
    file.seek(-len(start), os.SEEK_CUR)
    return start
