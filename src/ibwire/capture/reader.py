"""From a path or a file object to records or batches. The content decides the format, never the name."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from itertools import chain, count
from pathlib import Path
from typing import IO, TYPE_CHECKING

from ibwire.capture.compression import COMPRESSIONS
from ibwire.capture.formats import Concatenation, decompress, starts_like_a_capture
from ibwire.capture.lookalikes import is_archive
from ibwire.capture.messages import located, name_of, reason
from ibwire.capture.record import Record
from ibwire.capture.source import Source
from ibwire.capture.stream import Stream
from ibwire.errors import CaptureError

if TYPE_CHECKING:
    from ibwire.capture.batch import Batch

File = str | os.PathLike[str] | IO[bytes]

# tcpdump puts its counter after the suffix, as in trace.pcap7.
CAPTURE_NAME = re.compile(r"\.(p?cap|pcapng|erf)\d*(\.(gz|xz|bz2|zst|lz4))?$", re.IGNORECASE)


class Reader:
    """One pass over a capture: records for as long as the caller likes, and then batches.

    Whichever method gets there raises `TruncatedCaptureError` if the capture stops inside a record and
    `CaptureError` for any other failure, in both cases after the frames that precede it.
    """

    def __init__(self, source: Source, name: str) -> None:
        self._source, self.name = source, name
        raw = Stream(source.chunks())
        self._stream = decompress(raw)
        self._is_compressed = self._stream is not raw
        self._files = Concatenation(self._stream)
        self.metadata = self._files.metadata
        self._records = self._files.read(self._stream)
        # What `peek` has read ahead, and the damage that stopped it.
        self._ahead: deque[Record] = deque()
        self._failure: CaptureError | None = None
        self._batches: Iterator[Batch] | None = None

    @property
    def bytes_read(self) -> int:
        """How much of `size` has been read."""
        return self._source.bytes_read

    @property
    def size(self) -> int | None:
        """Of the file as it was opened, before any decompression; None for a pipe."""
        return self._source.size

    def records(self, limit: int | None = None) -> Iterator[Record]:
        """The next `limit` records or all the rest, each as soon as its bytes are in."""
        self._refuse_after_batches()
        with located(self.name):
            for _ in count() if limit is None else range(limit):
                record = self._ahead.popleft() if self._ahead else self._read_record()
                if record is None:
                    return
                if record.drops:
                    self.metadata.frame_drops[record.interface] += record.drops
                yield record

    def peek(self, limit: int) -> list[Record]:
        """Return up to `limit` of the records that come next, and leave them to be read. On a pipe, this waits."""
        self._refuse_after_batches()
        try:
            while len(self._ahead) < limit and (record := self._read_record()):
                self._ahead.append(record)
        except CaptureError as error:
            self._failure = error
        return list(self._ahead)[:limit]

    def has_more(self) -> bool:
        """Whether another frame follows. On a pipe, this waits for it."""
        if self.peek(1):
            return True
        with located(self.name):
            return self._read_record() is not None

    def _read_record(self) -> Record | None:
        if self._failure:
            raise self._failure
        return next(self._records, None)

    def batches(self) -> Iterator["Batch"]:
        """All the frames that are left. On a pipe, a batch is what has arrived."""
        if self._batches is None:
            self._records = iter(())
            self._batches = self._read_batches()
        return self._batches

    def _read_batches(self) -> Iterator["Batch"]:
        from ibwire.capture.batch import Batch
        from ibwire.capture.batch.reader import read_batches
        from ibwire.capture.batch.window import Window

        self._source.widen_pipe()
        feed = self._stream if self._is_compressed else self._source
        ahead = [Batch.of(self._ahead)] if self._ahead else []
        rest = () if self._failure else read_batches(self._files, Window(self._stream.take_buffered(), feed))
        with located(self.name):
            for batch in chain(ahead, rest):
                self.metadata.frame_drops.update(batch.count_drops())
                yield batch
            if self._failure:
                raise self._failure

    def _refuse_after_batches(self) -> None:
        if self._batches is not None:
            raise RuntimeError("a capture that is being read in batches cannot go back to records")


@contextmanager
def open_capture(
    source: File, *, before_wait: Callable[[], object] | None = None, name: str | None = None
) -> Iterator[Reader]:
    """A pcap, pcapng or ERF capture, compressed or not, with its file header read. A file object is left open.

    `before_wait` is called before each read of the source; what it raises passes through. Errors call it `name`.
    """
    name = name or name_of(source)
    with ExitStack() as stack:
        with located(name):
            reader = Reader(Source(stack.enter_context(_opened(source)), before_wait), name)
        yield reader


def read_records(source: File, *, before_wait: Callable[[], object] | None = None) -> Iterator[Record]:
    """Each record of a capture, as from `open_capture`. A path is opened when the first is asked for."""
    with open_capture(source, before_wait=before_wait) as capture:
        yield from capture.records()


def is_capture(path: str | os.PathLike[str]) -> bool:
    """Return whether a regular file's content is a capture, readable or not."""
    with suppress(CaptureError), _opened(path) as file:
        return starts_like_a_capture(decompress(Stream(Source(file, None).chunks())))
    return False


def is_packed(path: str | os.PathLike[str]) -> bool:
    """Return whether a regular file is compressed or an archive, and so may hold captures."""
    with suppress(CaptureError), _opened(path) as file:
        start = next(Source(file, None).chunks(), b"")
        return is_archive(start) or any(start.startswith(each.magic) for each in COMPRESSIONS)
    return False


def _opened(source: File) -> AbstractContextManager[IO[bytes]]:
    if not isinstance(source, str | os.PathLike):
        return nullcontext(source)
    try:
        return Path(source).open("rb", buffering=0)
    except (OSError, ValueError) as error:
        raise CaptureError(f"cannot read: {reason(error)}") from error
