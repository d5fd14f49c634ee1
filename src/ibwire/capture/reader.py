"""Opening a capture, and reading it as records or batches. The format is detected from the content."""

import copyreg
import io
import os
import pickle
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from itertools import chain, count
from struct import Struct
from typing import IO, TYPE_CHECKING, NamedTuple

from ibwire.capture import pcap, pcapng
from ibwire.capture.errors import describe_error, get_file_name, locate_errors
from ibwire.capture.filetype import CaptureParser, decompress, starts_like_a_capture, starts_like_an_archive
from ibwire.capture.limits import BATCH_LIMITS, BatchLimits
from ibwire.capture.record import Metadata, Record
from ibwire.capture.stream import ChunkReader, Stream
from ibwire.errors import CaptureError, TruncatedCaptureError

if TYPE_CHECKING:
    from ibwire.capture.batch import Batch
    from ibwire.capture.batch.reader import ReadBuffer

File = str | os.PathLike[str] | IO[bytes]

# tcpdump puts its counter after the suffix, as in trace.pcap7.
CAPTURE_NAME = re.compile(r"\.(p?cap|pcapng|erf)\d*(\.(gz|xz|bz2|zst|lz4))?$", re.IGNORECASE)
_START_SIZE = 16 << 10
# A caller may read a few batches before it asks where the first of them lay.
_MAX_POSITIONS = 8


class FilePosition(NamedTuple):
    """An offset in a regular file that is open."""

    descriptor: int
    offset: int


class Bookmark(NamedTuple):
    """A place between two records of an uncompressed file, from which another reader of that file can go on."""

    offset: int
    # The frames before it, and the pickled parser that has read them.
    frames: int
    parser: bytes


class _ParserPickler(pickle.Pickler):
    dispatch_table = copyreg.dispatch_table | {Struct: lambda each: (Struct, (each.format,))}


class Reader:
    """Reads a capture once: record by record and then, optionally, the rest in batches.

    Its methods raise `TruncatedCaptureError` if the capture stops inside a record and
    `CaptureError` for any other failure, in both cases after the frames that precede it.
    """

    def __init__(self, source: ChunkReader, name: str) -> None:
        self._source, self.name = source, name
        raw = Stream(source.chunks())
        self._stream = decompress(raw)
        self.is_compressed = self._stream is not raw
        self._files = CaptureParser(self._stream)
        self._records = self._files.read(self._stream)
        # What `peek` has read ahead, and the damage that stopped it.
        self._ahead: deque[Record] = deque()
        self._failure: CaptureError | None = None
        self._batches: Iterator[Batch] | None = None
        # Where the latest batches lie in the file, by the number of their first frame.
        self._positions: deque[tuple[int, FilePosition]] = deque(maxlen=_MAX_POSITIONS)
        # The number of the frame at which batches end, so that `metadata` tells of no later frame.
        self.last: int | None = None
        self._buffer: ReadBuffer | None = None

    @property
    def metadata(self) -> Metadata:
        return self._files.metadata

    @property
    def bytes_read(self) -> int:
        """The bytes read from the file so far, before decompression."""
        return self._source.bytes_read

    @property
    def size(self) -> int | None:
        """The file's size in bytes when it was opened, before decompression; None for a pipe."""
        return self._source.size

    @property
    def is_in_batches(self) -> bool:
        return self._buffer is not None

    @property
    def unparsed_size(self) -> int:
        """The bytes that have been read beyond the last batch."""
        return len(self._buffer.data) if self._buffer else 0

    def gather(self, seconds: float) -> None:
        """Make each batch of a pipe wait so long for more frames, unless it is full."""
        self._source.gather_seconds = seconds

    def records(self, limit: int | None = None) -> Iterator[Record]:
        """Yield the next `limit` records, or all the rest, each as soon as its bytes have arrived."""
        self._refuse_after_batches()
        with locate_errors(self.name):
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
        """Return whether another frame follows. On a pipe, this waits for it."""
        if self.peek(1):
            return True
        with locate_errors(self.name):
            return self._read_record() is not None

    def _read_record(self) -> Record | None:
        if self._failure:
            raise self._failure
        return next(self._records, None)

    def batches(self, limits: BatchLimits = BATCH_LIMITS) -> Iterator["Batch"]:
        """Yield the remaining frames in batches. On a pipe, a batch holds whatever has arrived."""
        if self._batches is None:
            self._records = iter(())
            self._batches = self._read_batches(limits)
        return self._batches

    def set_batches(self, batches: Iterator["Batch"]) -> None:
        """Make `batches` yield these, which have been read already."""
        self._batches = batches

    def mark(self) -> Bookmark | None:
        """Return the place after the last record that was parsed, or None if the file is compressed."""
        if self.is_compressed:
            return None
        offset = self.bytes_read - len(self._buffer.data) if self._buffer else self._stream.position
        _ParserPickler(parser := io.BytesIO()).dump(self._files)
        return Bookmark(offset, self._files.parser.number - 1, parser.getvalue())

    def resume(self, bookmark: Bookmark, loaded: bytes | memoryview = b"", *, reads_on: bool = True) -> None:
        """Make `batches` start at a bookmark. `loaded` are the file's next bytes.

        Unless it `reads_on`, they end with the last whole record in those bytes.
        """
        from ibwire.capture.batch.reader import ReadBuffer

        self._source.seek(bookmark.offset + len(loaded))
        self._files, feed = pickle.loads(bookmark.parser), self._source if reads_on else Stream(iter(()))
        batches = self._parse(ReadBuffer(loaded, feed, BATCH_LIMITS.buffer_size), BATCH_LIMITS)
        self._batches = batches if reads_on else _stop_at_cut_record(batches)

    def free_buffers(self) -> None:
        """End the batches. Their generator refers to this reader, and a cycle is freed only much later."""
        self._batches, self._buffer = iter(()), None

    def _read_batches(self, limits: BatchLimits) -> Iterator["Batch"]:
        from ibwire.capture.batch.reader import ReadBuffer

        self._source.widen_pipe()
        feed = self._stream if self.is_compressed else self._source
        yield from self._parse(ReadBuffer(self._stream.take_buffered(), feed, limits.buffer_size), limits)

    def _parse(self, buffer: "ReadBuffer", limits: BatchLimits) -> Iterator["Batch"]:
        from ibwire.capture.batch import Batch
        from ibwire.capture.batch.reader import read_batches

        self._buffer = buffer
        ahead = [Batch.of(self._ahead)] if self._ahead else []

        def read_next() -> Batch | None:
            left = (sys.maxsize if self.last is None else self.last) + 1 - self._files.parser.number
            own_limits = limits._replace(max_frames=min(limits.max_frames, left))
            return next(read_batches(self._files, buffer, own_limits), None) if left > 0 else None

        with locate_errors(self.name):
            for batch in chain(ahead, () if self._failure else iter(read_next, None)):
                self.metadata.frame_drops.update(batch.count_drops())
                self._record_position(batch, len(buffer.data))
                yield batch
            if self._failure:
                raise self._failure

    def _record_position(self, batch: "Batch", unparsed_size: int) -> None:
        # A batch whose data is `bytes` was joined from records. A view ends where the unparsed bytes start.
        if (file := self._source.regular_file) and not self.is_compressed and isinstance(batch.data, memoryview):
            offset = file.tell() - unparsed_size - len(batch.data)
            self._positions.append((batch.first_number, FilePosition(file.fileno(), offset)))

    def locate_batch(self, first_number: int) -> FilePosition | None:
        """Return where the data of a recent batch lies in the file, or None if it cannot be read from there."""
        return dict(self._positions).get(first_number)

    def _refuse_after_batches(self) -> None:
        if self._batches is not None:
            raise RuntimeError("a capture that is being read in batches cannot go back to records")


def _stop_at_cut_record(batches: Iterator["Batch"]) -> Iterator["Batch"]:
    try:
        yield from batches
    except TruncatedCaptureError as error:
        # Its traceback would keep the buffer until the next garbage collection.
        error.with_traceback(None)


@contextmanager
def open_capture(
    source: File, *, before_wait: Callable[[], object] | None = None, name: str | None = None
) -> Iterator[Reader]:
    """Open a pcap, pcapng or ERF capture, compressed or not, and read its header. A file object is left open.

    `before_wait` is called before each read of the source; what it raises passes through. `name` is for errors.
    """
    name = name or get_file_name(source)
    with ExitStack() as stack:
        with locate_errors(name):
            reader = Reader(ChunkReader(stack.enter_context(_open_binary(source)), before_wait), name)
        stack.callback(reader.free_buffers)
        yield reader


def read_records(source: File, *, before_wait: Callable[[], object] | None = None) -> Iterator[Record]:
    """Yield each record of a capture. A path is not opened until the first record is requested."""
    with open_capture(source, before_wait=before_wait) as capture:
        yield from capture.records()


def read_start(source: File, size: int) -> bytes:
    """Return up to `size` bytes of a regular file as they are stored, or none if it cannot be read."""
    with suppress(CaptureError, OSError), _open_binary(source) as file:
        return file.read(size)
    return b""


def read_first_time(source: File) -> int | None:
    """Return the time of the first frame of a plain pcap or pcapng; or None, if its first bytes do not tell."""
    start = read_start(source, _START_SIZE)
    if start.startswith((*pcap.MAGIC, pcapng.MAGIC)):
        with suppress(CaptureError, StopIteration):
            return next(CaptureParser(stream := Stream(iter([start]))).read(stream)).time_ns
    return None


def read_content(source: File) -> Iterator[bytes]:
    """Yield a file's bytes in chunks, after decompression."""
    with _open_binary(source) as file:
        yield from decompress(Stream(ChunkReader(file, None).chunks())).drain()


def read_range(source: File, start: int, stop: int) -> memoryview:
    """Return the bytes of a regular file between two offsets, or those that it has."""
    import numpy as np

    data, size = np.empty(max(stop - start, 0), np.uint8).data, 0
    with _open_binary(source) as file:
        (reader := ChunkReader(file, None)).seek(start)
        while size < len(data) and (count := reader.read_into(data[size:], wait=True)):
            size += count
    return data[:size]


def is_capture(path: str | os.PathLike[str]) -> bool:
    """Return whether a regular file's content is a capture, readable or not."""
    with suppress(CaptureError), _open_binary(path) as file:
        return starts_like_a_capture(decompress(Stream(ChunkReader(file, None).chunks())))
    return False


def is_compressed_or_archive(path: str | os.PathLike[str]) -> bool:
    """Return whether a regular file is compressed or an archive, and so may hold captures."""
    with suppress(CaptureError), _open_binary(path) as file:
        return starts_like_an_archive(next(ChunkReader(file, None).chunks(), b""))
    return False


def _open_binary(source: File) -> AbstractContextManager[IO[bytes]]:
    if not isinstance(source, str | os.PathLike):
        return nullcontext(source)
    try:
        return io.FileIO(source)
    except (OSError, ValueError) as error:
        raise CaptureError(f"cannot read: {describe_error(error)}") from error
