"""Reads a live capture on a thread of its own, so that a blocked pipe stops nothing else."""

import io
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from queue import Empty, Queue
from threading import Thread
from typing import NamedTuple

from ibwire.analysis.check.checker import Checker
from ibwire.analysis.extraction import Extracted, OrderedEvents, PartialResult
from ibwire.analysis.watch.activity import tally
from ibwire.capture.file_sets import CaptureFile, FileSet, InputFile, summarize_file
from ibwire.capture.files import FrameReader
from ibwire.table.columns import Ints
from ibwire.table.pipeline import read_tables
from ibwire.table.table import Table

# A batch waits so long for more frames, since each has a cost of its own. So many batches wait to be analysed.
_GATHER_SECONDS, _QUEUED = 0.05, 3


class Arrival(NamedTuple):
    """One batch, as the analysis takes it."""

    table: Table | None
    result: PartialResult
    events: OrderedEvents
    # See `activity.tally`.
    flows: Ints
    # The files so far, with the open one.
    files: tuple[CaptureFile, ...]
    # When it had been read, by `time.monotonic_ns`; and whether the input then stood inside a record.
    read_ns: int
    is_cut: bool


class Reading:
    """Reads and decodes the files, a few batches ahead of `take`."""

    def __init__(self, files: FileSet, extract: Callable[[Table], Extracted], *, keeps_tables: bool) -> None:
        self._files, self._extract, self._keeps_tables = files, extract, keeps_tables
        self._queue, self._checker = Queue[Arrival | BaseException | None](_QUEUED), Checker()
        self._is_stopped = self.has_ended = False
        # What ended the input, if not its end.
        self.error: BaseException | None = None
        files.inputs = list(map(_unbuffer, files.inputs))
        self._thread = Thread(target=self._run, name="ibwire reader", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def take(self, seconds: float) -> Arrival | None:
        """Return the next batch, or None if there is none so soon or the input `has_ended`."""
        with suppress(Empty):
            if isinstance(item := self._queue.get(timeout=seconds), Arrival):
                return item
            self.has_ended, self.error = True, item
        return None

    def stop(self) -> None:
        """Read no more. A read that is blocked cannot be ended, and is left to the thread."""
        self._is_stopped = True
        with suppress(Empty):
            while True:
                self._queue.get_nowait()

    def _run(self) -> None:
        try:
            with closing(self._files.map_files(self._read)) as arrivals:
                for each in arrivals:
                    if self._is_stopped:
                        return
                    self._queue.put(each)
            self._queue.put(None)
        except BaseException as error:
            self._queue.put(error)

    def _read(self, file: FrameReader) -> Iterator[Arrival]:
        before = tuple(self._files.files)
        file.reader.gather(_GATHER_SECONDS)
        for table in read_tables(file):
            read_ns, result = time.monotonic_ns(), PartialResult(self._checker.make_next(), compares_files=False)
            (events,), self._checker = result.add([self._extract(table)]), result.checker
            files = *before, summarize_file(self._files.inputs[len(before)], file, None)
            kept = table if self._keeps_tables else None
            yield Arrival(kept, result, events, tally(events.records), files, read_ns, file.reader.unparsed_size > 0)


def _unbuffer(file: InputFile) -> InputFile:
    """Return a pipe without its buffer, whose lock a blocked read would hold while Python closes it or exits."""
    if isinstance(source := file.source, io.BufferedReader) and type(source.raw) is io.FileIO and not source.seekable():
        return file._replace(source=source.raw)
    return file
