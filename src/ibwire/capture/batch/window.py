"""The bytes that batches are cut from: read straight into big buffers, which are used again."""

import weakref
from collections import deque
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ibwire.errors import CaptureError

BUFFER_SIZE = 8 << 20
_MAX_SPARE_BUFFERS = 4


class Feed(Protocol):
    def read_into(self, room: memoryview, *, wait: bool) -> int: ...


class Window:
    """What has been read and not yet dealt with. Bytes that `data` has shown never change under their holder."""

    def __init__(self, first: bytes, feed: Feed) -> None:
        self._feed = feed
        self._failure: CaptureError | None = None
        self._spares: deque[NDArray[np.uint8]] = deque(maxlen=_MAX_SPARE_BUFFERS)
        self._buffer, self._start, self._stop = memoryview(first), 0, len(first)

    @property
    def data(self) -> memoryview:
        return self._buffer[self._start : self._stop].toreadonly()

    def drop(self, size: int) -> None:
        self._start += size

    def fill(self, size: int) -> bool:
        """Wait until `data` has `size` bytes, and add whatever else is ready. False if the input ends first.

        A failure to read is kept back until the bytes before it no longer suffice.
        """
        if len(self._buffer) - self._start < max(size, BUFFER_SIZE // 4):
            self._move_to(self._vacant_buffer(max(size, BUFFER_SIZE)))
        needed = self._start + size
        try:
            while self._stop < len(self._buffer) and not self._failure:
                count = self._feed.read_into(self._buffer[self._stop :], wait=self._stop < needed)
                if not count:
                    break
                self._stop += count
        except CaptureError as error:
            self._failure = error
        if self._stop < needed and self._failure:
            raise self._failure
        return self._stop >= needed

    def _move_to(self, buffer: memoryview) -> None:
        rest = self.data
        buffer[: len(rest)] = rest
        self._buffer, self._start, self._stop = buffer, 0, len(rest)

    def _vacant_buffer(self, size: int) -> memoryview:
        """Fresh memory costs a page fault for each page, so a buffer comes back once every view of it has gone."""
        if size != BUFFER_SIZE:
            return np.empty(size, np.uint8).data
        memory = self._spares.pop() if self._spares else np.empty(size, np.uint8)
        lease = memory.view()
        weakref.finalize(lease, self._spares.append, memory)
        return lease.data
