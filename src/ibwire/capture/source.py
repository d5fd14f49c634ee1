"""A file's bytes as they arrive, and whether asking for more would mean waiting."""

import io
import os
import select
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from ibwire.capture.messages import reason
from ibwire.errors import CaptureError, TruncatedCaptureError

CHUNK_SIZE = 256 << 10
_PIPE_SIZE = 1 << 20  # the most that Linux grants by default


class Source:
    def __init__(self, file: IO[bytes], before_wait: Callable[[], object] | None) -> None:
        if isinstance(file, io.TextIOBase):
            raise CaptureError("the file is open in text mode; a capture needs binary mode")
        self._file = file
        self._before_wait = before_wait or (lambda: None)
        self._has_ended = False
        # The descriptor of a file object that decompresses says little about the bytes that come out.
        self._is_direct = isinstance(file, io.FileIO | io.BufferedReader | io.BufferedRandom)
        self._is_stored = _is_stored(file)
        self.bytes_read = 0
        self.size = _size_left(file) if self._is_stored and (self._is_direct or isinstance(file, io.BytesIO)) else None

    def chunks(self) -> Iterator[bytes]:
        """Read after read, until the file ends. An empty chunk warns that the next may keep one waiting."""
        while True:
            if not self._is_ready():
                yield b""
            if not (chunk := self._read(CHUNK_SIZE)):
                return
            yield chunk

    def read_into(self, room: memoryview, *, wait: bool) -> int:
        """Read once, and return the size: 0 at the end, or in place of a wait that is not wanted."""
        is_ready = self._is_ready()
        if self._has_ended or not (is_ready or wait):
            return 0
        if is_ready and self._is_direct:  # `readinto1` can wait even though it has bytes to give
            self._before_wait()
            file: Any = self._file
            with _reporting_failure():
                size: int = getattr(file, "readinto1", file.readinto)(room) or 0
            self._count(size)
            return size
        chunk = self._read(min(len(room), CHUNK_SIZE))
        room[: len(chunk)] = chunk
        return len(chunk)

    def widen_pipe(self) -> None:
        """Let a pipe's writer get further ahead, where the system allows it."""
        with suppress(ImportError, AttributeError, OSError, ValueError):
            import fcntl

            if fcntl.fcntl(self._file, fcntl.F_GETPIPE_SZ) < _PIPE_SIZE:
                fcntl.fcntl(self._file, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)

    def _is_ready(self) -> bool:
        if self._is_stored:
            return True
        try:
            return self._is_direct and bool(select.select([self._file], [], [], 0)[0])
        except (OSError, ValueError):
            return False

    def _read(self, size: int) -> bytes:
        if self._has_ended:
            return b""
        self._before_wait()
        # A buffered file's `read` would wait for a whole chunk.
        read = getattr(self._file, "read1", self._file.read)
        with _reporting_failure():
            chunk: bytes = read(size)
            if not chunk and _is_nonblocking(self._file):  # "nothing yet" looks like the end
                select.select([self._file], [], [])
                chunk = read(size)
        self._count(len(chunk or b""))
        return chunk or b""

    def _count(self, size: int) -> None:
        self.bytes_read += size
        self._has_ended = not size


@contextmanager
def _reporting_failure() -> Iterator[None]:
    try:
        yield
    except EOFError as error:  # from a file object that decompresses
        raise TruncatedCaptureError(f"the capture is cut short: {error}") from error
    except (OSError, ValueError) as error:
        raise CaptureError(f"cannot read: {reason(error)}") from error


def _is_stored(file: IO[bytes]) -> bool:
    """Whether all of the file is there already, on disk or in memory."""
    with suppress(AttributeError, OSError, ValueError):
        return stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    with suppress(AttributeError, OSError, ValueError):
        return file.seekable()
    return False


def _size_left(file: IO[bytes]) -> int | None:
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
