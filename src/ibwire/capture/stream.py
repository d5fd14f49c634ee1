"""Buffered input from files and pipes, and the base class of the parsers that consume it."""

import io
import os
import re
import select
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from ibwire.capture.errors import describe_error
from ibwire.capture.record import Record
from ibwire.errors import CaptureError, TruncatedCaptureError


class Stream:
    """A read buffer over chunks, which blocks only for requested bytes and allocates only for received ones.

    A parser reads `data`, keeps the offset `at` after the last record parsed, and calls `advance` when
    the next is incomplete. So a record inside a chunk costs no call, and a pipe is never read ahead.
    """

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._dropped = 0
        self.data = b""
        self.at = 0
        self.wanted = 0  # the size last passed to `advance`

    @property
    def position(self) -> int:
        """The offset `at`, counted from the start of the input."""
        return self._dropped + self.at

    def peek(self, size: int) -> bytes:
        """Return the buffer, grown to at least `size` bytes unless the input ends first."""
        missing = size - len(self.data)
        if missing > 0:
            grown = io.BytesIO()
            grown.write(self.data)
            for chunk in self._chunks:
                missing -= grown.write(chunk)
                if missing <= 0:
                    break
            self.data = grown.getvalue()
        return self.data

    def advance(self, size: int) -> bytes:
        """Discard the bytes before `at`, and return at least `size` bytes, or none at the end of the input."""
        self._dropped += self.at
        self.data, self.at, self.wanted = self.data[self.at :], 0, size
        data = self.peek(size)
        if 0 < len(data) < size:
            raise TruncatedCaptureError(f"the capture is cut short: {len(data)} of {size} bytes are there")
        return data

    def take_buffered(self) -> bytes:
        """Remove and return the buffered bytes that have not been parsed."""
        rest, self.data, self.at = self.data[self.at :], b"", 0
        return rest

    def drain(self) -> Iterator[bytes]:
        """Yield the rest of the input in chunks."""
        yield self.take_buffered()
        yield from self._chunks

    def read_into(self, buffer: memoryview, *, wait: bool) -> int:
        """Copy up to one chunk into `buffer`, and return the size, as `ChunkReader.read_into` does.

        After a call has returned 0 to avoid blocking, the next must pass `wait=True`.
        """
        while self.at == len(self.data):
            chunk = next(self._chunks, None)
            if chunk is None or not (chunk or wait):
                return 0
            self.data, self.at = chunk, 0
        part = memoryview(self.data)[self.at : self.at + len(buffer)]
        buffer[: len(part)] = part
        self.at += len(part)
        return len(part)


CHUNK_SIZE = 256 << 10
_PIPE_SIZE = 1 << 20  # the most that Linux grants by default


def widen_pipe(file: IO[bytes]) -> None:
    """Enlarge a pipe's buffer so that its writer can get further ahead, where the system allows it."""
    with suppress(ImportError, AttributeError, OSError, ValueError):
        import fcntl

        if fcntl.fcntl(file, fcntl.F_GETPIPE_SZ) < _PIPE_SIZE:
            fcntl.fcntl(file, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)


class WaitingFile(io.RawIOBase):
    """A binary file with no descriptor of its own, whose reads may wait as a pipe's do."""

    @abstractmethod
    def is_ready(self) -> bool:
        """Return whether a read would not wait."""


class ChunkReader:
    """Reads a binary file or pipe in chunks, and knows whether a read would block."""

    def __init__(self, file: IO[bytes], before_wait: Callable[[], object] | None) -> None:
        if isinstance(file, io.TextIOBase):
            raise CaptureError("the file is open in text mode; a capture needs binary mode")
        self._file = file
        self._before_wait = before_wait or (lambda: None)
        self._has_ended = False
        # How long `read_into` waits for more after a read that had to wait, so that a pipe gives large batches.
        self.gather_seconds = 0.0
        self._deadline: float | None = None
        # The descriptor of a file object that decompresses says little about the bytes that come out.
        self._is_direct = isinstance(file, io.FileIO | io.BufferedReader | io.BufferedRandom | WaitingFile)
        self._is_stored = _is_stored(file)
        self.regular_file = file if self._is_stored and self._is_direct else None
        self.bytes_read = 0
        self.size = (
            _get_remaining_size(file) if self._is_stored and (self._is_direct or isinstance(file, io.BytesIO)) else None
        )

    def chunks(self) -> Iterator[bytes]:
        """Yield chunks until the file ends. An empty chunk warns that the next read may block."""
        while True:
            if not self._is_ready():
                yield b""
            if not (chunk := self._read(CHUNK_SIZE)):
                return
            yield chunk

    def read_into(self, buffer: memoryview, *, wait: bool) -> int:
        """Read once into `buffer`, and return the size: 0 at the end, or if it would block and `wait` is false."""
        if wait:
            self._deadline = None
        elif self._deadline is None:
            self._deadline = time.monotonic() + self.gather_seconds
        is_ready = self._is_ready(max(self._deadline - time.monotonic(), 0) if self._deadline else 0)
        if self._has_ended or not (is_ready or wait):
            return 0
        if is_ready and self._is_direct:  # `readinto1` can wait even though it has bytes to give
            self._before_wait()
            file: Any = self._file
            with _report_read_errors():
                size: int = getattr(file, "readinto1", file.readinto)(buffer) or 0
            self._count_read(size)
            return size
        chunk = self._read(min(len(buffer), CHUNK_SIZE))
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def seek(self, offset: int) -> None:
        with _report_read_errors():
            self._file.seek(offset)
        self.bytes_read, self._has_ended = offset, False

    def widen_pipe(self) -> None:
        widen_pipe(self._file)

    def _is_ready(self, seconds: float = 0) -> bool:
        if self._is_stored:
            return True
        if isinstance(self._file, WaitingFile):
            return self._file.is_ready()
        try:
            return self._is_direct and bool(select.select([self._file], [], [], seconds)[0])
        except (OSError, ValueError):
            return False

    def _read(self, size: int) -> bytes:
        if self._has_ended:
            return b""
        self._before_wait()
        # A buffered file's `read` would wait for a whole chunk.
        read = getattr(self._file, "read1", self._file.read)
        with _report_read_errors():
            chunk: bytes = read(size)
            if not chunk and _is_nonblocking(self._file):  # "nothing yet" looks like the end
                select.select([self._file], [], [])
                chunk = read(size)
        self._count_read(len(chunk or b""))
        return chunk or b""

    def _count_read(self, size: int) -> None:
        self.bytes_read += size
        self._has_ended = not size


class SecondReader(io.RawIOBase):
    """Reads a seekable file from `position` on, and leaves the file's own position as it is."""

    def __init__(self, file: IO[bytes], position: int) -> None:
        self._file, self._position = file, position

    def read(self, size: int = -1) -> bytes:
        own = self._file.tell()
        self._file.seek(self._position)
        data = self._file.read(size)
        self._position += len(data)
        self._file.seek(own)
        return data


@contextmanager
def _report_read_errors() -> Iterator[None]:
    try:
        yield
    except EOFError as error:  # from a file object that decompresses
        raise TruncatedCaptureError(f"the capture is cut short: {error}") from error
    except (OSError, ValueError) as error:
        raise CaptureError(f"cannot read: {describe_error(error)}") from error


def _is_stored(file: IO[bytes]) -> bool:
    """Return whether the whole file is already on disk or in memory, so that reads never block."""
    with suppress(AttributeError, OSError, ValueError):
        return stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    with suppress(AttributeError, OSError, ValueError):
        return file.seekable()
    return False


def _get_remaining_size(file: IO[bytes]) -> int | None:
    try:
        end = len(file.getvalue()) if isinstance(file, io.BytesIO) else os.fstat(file.fileno()).st_size
        return end - file.tell()
    except (AttributeError, OSError):
        return None


def _is_nonblocking(file: IO[bytes]) -> bool:
    try:
        return not os.get_blocking(file.fileno())
    except (AttributeError, OSError):
        return False


# The start of a pcap or pcapng file. The magic number alone is also a valid timestamp, so this includes
# pcap's version or pcapng's byte-order magic.
FILE_START = re.compile(
    rb"(?:\xd4\xc3|\x4d\x3c)\xb2\xa1\x02\0|\xa1\xb2(?:\xc3\xd4|\x3c\x4d)\0\x02"
    rb"|\n\r\r\n....(?:\x4d\x3c\x2b\x1a|\x1a\x2b\x3c\x4d)",
    re.DOTALL,
)


class NextFileError(CaptureError):
    """Another file's header was found in place of a record, as in captures joined with `cat`."""


class FormatParser(ABC):
    """Base class of the pcap, pcapng and ERF parsers.

    It holds all the state between two records, so that the batch reader can take over at any record.
    """

    number = 1  # of the next frame

    @abstractmethod
    def read(self, stream: Stream) -> Iterator[Record]:
        """Yield the records from `stream.at` on, advancing `stream.at` and `number` before each yield."""
