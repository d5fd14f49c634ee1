"""A buffer over chunks. Knows no format."""

import io
from collections.abc import Iterator

from ibwire.errors import TruncatedCaptureError


class Stream:
    """A buffer that waits only for bytes that were asked for, and holds only bytes that came.

    A reader walks `data`, keeps `at` after the last record that it has dealt with, and calls `advance` when
    the next is not all there. So a record inside a chunk costs no call, and a pipe is never read ahead.
    """

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._dropped = 0
        self.data = b""
        self.at = 0
        self.wanted = 0  # what `advance` was last asked for

    @property
    def position(self) -> int:
        """`at`, counted from the start of the input."""
        return self._dropped + self.at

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

    def advance(self, size: int) -> bytes:
        """The buffer from `at` on, with `size` bytes or more; empty if the input ends there."""
        self._dropped += self.at
        self.data, self.at, self.wanted = self.data[self.at :], 0, size
        data = self.peek(size)
        if 0 < len(data) < size:
            raise TruncatedCaptureError(f"the capture is cut short: {len(data)} of {size} bytes are there")
        return data

    def take_buffered(self) -> bytes:
        """What has come and has not been dealt with, for a reader that takes over."""
        rest, self.data, self.at = self.data[self.at :], b"", 0
        return rest

    def drain(self) -> Iterator[bytes]:
        """All that is left, in chunks."""
        yield self.take_buffered()
        yield from self._chunks

    def read_into(self, room: memoryview, *, wait: bool) -> int:
        """As `Source.read_into`, a chunk at a time. After it has declined to wait, the next call must allow it."""
        while self.at == len(self.data):
            chunk = next(self._chunks, None)
            if chunk is None or not (chunk or wait):
                return 0
            self.data, self.at = chunk, 0
        part = memoryview(self.data)[self.at : self.at + len(room)]
        room[: len(part)] = part
        self.at += len(part)
        return len(part)
