"""Bytes as they arrive: a file as chunks, and a buffer over chunks. Knows no format."""

import io
import os
from collections.abc import Callable, Iterator
from typing import IO

from ibwire.capture.messages import reason
from ibwire.errors import CaptureError, TruncatedCaptureError

CHUNK_SIZE = 256 << 10


class Stream:
    """A buffer that waits only for bytes that were asked for, and holds only bytes that came.

    A reader walks `data` with an offset of its own, and calls `advance` when the next record
    is not all there. So a record inside a chunk costs no call, and a pipe is never read ahead.
    """

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self.data = b""

    def peek(self, size: int) -> bytes:
        """The buffer, grown to `size` bytes or more unless the input ends first."""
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

    def advance(self, offset: int, size: int) -> bytes:
        """The buffer from `offset` on, with `size` bytes or more; empty if the input ends at `offset`."""
        self.data = self.data[offset:]
        data = self.peek(size)
        if 0 < len(data) < size:
            raise TruncatedCaptureError(f"the capture is cut short: {len(data)} of {size} bytes are there")
        return data

    def drain(self) -> Iterator[bytes]:
        """All that is left, in chunks."""
        data, self.data = self.data, b""
        yield data
        yield from self._chunks


def read_chunks(file: IO[bytes], before_wait: Callable[[], object] | None) -> Iterator[bytes]:
    """Whatever the file has ready, read after read, until it ends."""
    if isinstance(file, io.TextIOBase):
        raise CaptureError("the file is open in text mode; a capture needs binary mode")
    while True:
        if before_wait:
            before_wait()
        try:
            chunk = _read_ready(file)
        except EOFError as error:  # from a file object that decompresses
            raise TruncatedCaptureError(f"the capture is cut short: {error}") from error
        except (OSError, ValueError) as error:
            raise CaptureError(f"cannot read: {reason(error)}") from error
        if not chunk:
            return
        yield chunk


def _read_ready(file: IO[bytes]) -> bytes:
    # A buffered file's `read` would wait for a whole chunk.
    read = getattr(file, "read1", file.read)
    chunk: bytes = read(CHUNK_SIZE)
    if not chunk and _is_nonblocking(file):  # "nothing yet" looks like the end
        import select

        select.select([file], [], [])
        chunk = read(CHUNK_SIZE)
    return chunk


def _is_nonblocking(file: IO[bytes]) -> bool:
    try:
        return not os.get_blocking(file.fileno())
    except (AttributeError, OSError):
        return False
