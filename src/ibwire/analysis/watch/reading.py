"""Reads a live capture on a thread of its own, so that a blocked pipe stops nothing else."""

import io
import signal
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from queue import Empty, Queue
from threading import Thread
from typing import NamedTuple

from ibwire.analysis.check.checker import Checker
from ibwire.analysis.extraction import Extracted, OrderedEvents, PartialResult
from ibwire.analysis.watch.activity import tally
from ibwire.capture.file_sets import CaptureFile, FileSet, InputFile, summarize_file
from ibwire.capture.files import FrameReader
from ibwire.table.child import Stopper, can_fork, map_files_in_child
from ibwire.table.columns import Ints
from ibwire.table.pipeline import count_cores, read_tables
from ibwire.table.table import Table

# A batch waits so long for more frames, since each has a cost of its own. So many batches wait to be analysed.
GATHER_SECONDS, QUEUED = 0.05, 3


class Arrival(NamedTuple):
    """One batch, as the analysis takes it."""

    table: Table | None
    result: PartialResult
    events: OrderedEvents
    # See `activity.tally`.
    flows: Ints
    # The files so far, with the open one; and how many frames they have.
    files: tuple[CaptureFile, ...]
    frames: int
    # When it had been read, by `time.monotonic_ns`; and whether the input then stood inside a record.
    read_ns: int
    is_cut: bool


class Reading:
    """Reads and decodes the files, a few batches ahead of `take`."""

    def __init__(self, files: FileSet, extract: Callable[[Table], Extracted], *, keeps_tables: bool) -> None:
        self._files, self._extract, self._keeps_tables = files, extract, keeps_tables
        self._queue, self._checker = Queue[Arrival | BaseException | None](QUEUED), Checker()
        self._stopper, self.has_ended = Stopper(), False
        # What ended the input, if not its end.
        self.error: BaseException | None = None
        files.inputs = list(map(_unbuffer, files.inputs))

    def start(self) -> None:
        """Begin to read. A plain pipe is decoded in a child process, since the tracker holds the GIL."""
        files, (first, *others) = self._files, self._files.inputs
        is_plain = type(files).map_files is FileSet.map_files and not others and not self._keeps_tables
        if is_plain and type(first.source) is io.FileIO and count_cores() > 1 and can_fork():
            self._stopper.descriptor, arrivals = first.source.fileno(), self._read_in_child()
        else:
            arrivals = files.map_files(self.read_file)
        Thread(target=self._run, args=[arrivals], name="ibwire reader", daemon=True).start()

    def take(self, seconds: float) -> Arrival | None:
        """Return the next batch, or None if there is none so soon or the input `has_ended`."""
        with suppress(Empty):
            if isinstance(item := self._queue.get(timeout=seconds), Arrival):
                return item
            self.has_ended, self.error = True, item
        return None

    def stop(self) -> None:
        """Read no more. A read that is blocked in this process cannot be ended, and is left to the thread."""
        self._stopper.stop()
        with suppress(Empty):
            while True:
                self._queue.get_nowait()

    def _run(self, arrivals: Generator[Arrival, None, None]) -> None:
        try:
            with closing(arrivals):
                for each in arrivals:
                    if self._stopper.is_stopped:
                        return
                    self._queue.put(each)
            self._queue.put(None)
        except BaseException as error:
            self._queue.put(error)

    def _read_in_child(self) -> Generator[Arrival, None, None]:
        # The child inherits this. Ctrl-C reaches it too, and is for the parent to act on.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        yield from map_files_in_child(self._files, self.read_file, None, self._stopper)

    def read_file(self, file: FrameReader) -> Iterator[Arrival]:
        """Yield the batches of the next file."""
        before = tuple(self._files.files)
        file.reader.gather(GATHER_SECONDS)
        for table in read_tables(file):
            read_ns, result = time.monotonic_ns(), PartialResult(self._checker.make_next(), compares_files=False)
            (events,), self._checker = result.add([self._extract(table)]), result.checker
            files = *before, summarize_file(self._files.inputs[len(before)], file, None)
            kept, frames = table if self._keeps_tables else None, file.start.frames + file.count
            is_cut = file.reader.unparsed_size > 0
            yield Arrival(kept, result, events, tally(events.records), files, frames, read_ns, is_cut)


def _unbuffer(file: InputFile) -> InputFile:
    """Return a pipe without its buffer, whose lock a blocked read would hold while Python closes it or exits."""
    if isinstance(source := file.source, io.BufferedReader) and type(source.raw) is io.FileIO and not source.seekable():
        return file._replace(source=source.raw)
    return file
