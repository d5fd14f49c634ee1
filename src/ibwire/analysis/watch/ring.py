"""The recent packets of a watch, in bounded memory."""

import time
from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from ibwire.capture.batch import COLUMNS, Batch
from ibwire.filters import Filter
from ibwire.table.columns import Ints
from ibwire.table.selection import apply_filter
from ibwire.table.table import Table

# The bytes that a batch's objects take, and about those that its columns take for each frame.
_BATCH_OVERHEAD, _ROW_SIZE = 2048, 64
# A piece takes about one part in so many of the ring, or less, so that the ring stays nearly full.
_PIECE_PARTS = 16
# A busy link fills the ring before a finding is certain. So one part in so many is for the frames around NAKs, which
# are the evidence for the commonest findings. They stay for at least so long, and reach so many frames each way.
_EXCERPT_PARTS, _EXCERPT_SECONDS, _REACH = 4, 15, 500


class Piece(NamedTuple):
    """Consecutive frames with memory of their own."""

    batch: Batch
    size: int
    latest_ns: int

    @classmethod
    def copy(cls, batch: Batch, start: int, stop: int) -> "Piece":
        own = batch.copy(start, stop)
        size = _BATCH_OVERHEAD + len(own.data) + sum(getattr(own, name).nbytes for name in COLUMNS)
        return cls(own, size, int(own.times_ns.max()))

    @property
    def numbers(self) -> range:
        return range(self.batch.first_number, self.batch.first_number + len(self.batch))


def select_range(numbers: Ints, wanted: range) -> Ints:
    """Return those of some sorted numbers that are in a range."""
    return numbers[numbers.searchsorted(wanted.start) : numbers.searchsorted(wanted.stop)]


class Ring:
    """Holds the latest frames, and some older ones that were near a NAK, in `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._limit, self._is_nak = limit, Filter("aeth.kind != ACK")
        # Each excerpt comes with the time from which it may go.
        self._recent, self._excerpts = deque[Piece](), deque[tuple[Piece, float]]()
        self._recent_size = self._excerpts_size = 0
        # The numbers of the NAKs that are in the recent pieces, or just before them.
        self._naks: Ints = np.zeros(0, np.int64)

    def __iter__(self) -> Iterator[Piece]:
        """Yield the pieces, oldest first."""
        return chain((piece for piece, _ in self._excerpts), self._recent)

    def add(self, table: Table) -> Iterator[Piece]:
        """Take in a table, and yield each of its pieces once that is in the ring."""
        batch = table.batch
        self._naks = np.append(self._naks, batch.first_number + apply_filter(table, self._is_nak).rows)
        step = max(len(batch) * (self._limit // _PIECE_PARTS) // (int(batch.sizes.sum()) + _ROW_SIZE * len(batch)), 1)
        for start in range(0, len(batch), step):
            self._recent.append(piece := Piece.copy(batch, start, start + step))
            self._recent_size += piece.size
            while self._recent_size + self._excerpts_size > self._limit and len(self._recent) > 1:
                self._evict()
            yield piece

    def _evict(self) -> None:
        piece = self._recent.popleft()
        self._recent_size -= piece.size
        first, stop = piece.numbers.start, piece.numbers.stop
        rows = select_range(self._naks, range(first - _REACH + 1, stop + _REACH)) - first
        self._naks = self._naks[self._naks.searchsorted(stop - _REACH) :]
        for run in np.split(rows, np.flatnonzero(np.diff(rows) > 2 * _REACH) + 1) if len(rows) else ():
            if not self._keep(Piece.copy(piece.batch, max(run.item(0) - _REACH, 0), run.item(-1) + _REACH)):
                break

    def _keep(self, excerpt: Piece) -> bool:
        """Add an excerpt, unless those that are still waiting for their findings leave no room."""
        now = time.monotonic()
        while self._excerpts_size + excerpt.size > self._limit // _EXCERPT_PARTS:
            if not self._excerpts or now < self._excerpts[0][1]:
                return False
            self._excerpts_size -= self._excerpts.popleft()[0].size
        self._excerpts.append((excerpt, now + _EXCERPT_SECONDS))
        self._excerpts_size += excerpt.size
        return True
