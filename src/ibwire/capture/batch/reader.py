"""Reading a capture in batches: vectorised parsing first, then record by record for whatever is left."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ibwire.capture.batch import COLUMNS, Batch
from ibwire.capture.batch.formats import PartialBatch, parse_erf, parse_pcap, parse_pcapng
from ibwire.capture.erf import ErfParser
from ibwire.capture.errors import locate_errors
from ibwire.capture.filetype import CaptureParser
from ibwire.capture.limits import BatchLimits
from ibwire.capture.pcap import PcapParser
from ibwire.capture.pcapng_reader import PcapngParser
from ibwire.capture.record import Record
from ibwire.capture.stream import CHUNK_SIZE, FormatParser, Stream
from ibwire.errors import CaptureError, TruncatedCaptureError

_MAX_SPARE_BUFFERS = 4


class ByteSource(Protocol):
    def read_into(self, buffer: memoryview, *, wait: bool) -> int: ...


class ReadBuffer:
    """The bytes read but not yet parsed, in large reusable buffers. A view from `data` never changes."""

    def __init__(self, first: bytes | memoryview, feed: ByteSource, buffer_size: int) -> None:
        self._feed, self._buffer_size = feed, buffer_size
        self._failure: CaptureError | None = None
        self._spares: deque[NDArray[np.uint8]] = deque(maxlen=_MAX_SPARE_BUFFERS)
        self._buffer, self._start, self._stop = memoryview(first), 0, len(first)

    @property
    def data(self) -> memoryview:
        return self._buffer[self._start : self._stop].toreadonly()

    def drop(self, size: int) -> None:
        self._start += size

    def fill(self, size: int) -> bool:
        """Read until `data` has `size` bytes, plus whatever else is ready. Return False if the input ends first.

        A read error is raised only once the bytes before it have been used.
        """
        if len(self._buffer) - self._start < max(size, self._buffer_size // 4):
            self._move_to(self._take_free_buffer(max(size, self._buffer_size)))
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

    def _take_free_buffer(self, size: int) -> memoryview:
        """Return a free buffer. Buffers are reused once no view remains, as fresh memory costs page faults."""
        if size != self._buffer_size:
            return np.empty(size, np.uint8).data
        memory = self._spares.pop() if self._spares else np.empty(size, np.uint8)
        lease = memory.view()
        weakref.finalize(lease, self._spares.append, memory)
        return lease.data


_VECTORISED_PARSERS: dict[type[FormatParser], Callable[[Any, memoryview, BatchLimits], PartialBatch | None]] = {
    PcapParser: parse_pcap,
    PcapngParser: parse_pcapng,
    ErfParser: parse_erf,
}


class _ParsedRecords(NamedTuple):
    """The result of parsing some bytes record by record."""

    records: list[Record]
    ends: list[int]
    """The offset after each record."""
    size: int
    """The number of bytes consumed."""
    wanted: int
    """The number of bytes needed from there on, if the data ran out."""
    error: CaptureError | None


def read_batches(files: CaptureParser, buffer: ReadBuffer, limits: BatchLimits) -> Iterator[Batch]:
    while True:
        parser = files.parser
        partial = _VECTORISED_PARSERS[type(parser)](parser, buffer.data, limits)
        batch, size = _parse_unusual_records(partial, parser) if partial else (None, 0)
        if size:
            buffer.drop(size)
            if batch:
                parser.number += len(batch)
                yield batch
            continue

        # What comes next is incomplete, damaged, or the header of a new file, section or interface.
        result = _parse_records(files, buffer.data, min(limits.min_run, limits.max_frames))
        buffer.drop(result.size)
        if result.records:
            yield Batch.of(result.records)
        elif result.error and not isinstance(result.error, TruncatedCaptureError):
            raise result.error
        else:
            with locate_errors(f"frame {files.parser.number}"):
                if buffer.fill(result.wanted):
                    continue
            if error := _parse_records(files, buffer.data, 1).error:
                raise error
            return


def _parse_unusual_records(partial: PartialBatch, parser: FormatParser) -> tuple[Batch | None, int]:
    """Parse the rare records one by one, and return the frames before any damage and the bytes consumed."""
    bounds, rows, is_rare = partial
    if not is_rare.any():
        return replace(rows, data=rows.data[: bounds[-1]]), int(bounds[-1])

    rare = np.flatnonzero(is_rare)
    starts, stops = bounds[rare], bounds[rare + 1]
    joined = b"".join([rows.data[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)])
    joined_stops = (stops - starts).cumsum()
    result = _parse_records(copy(parser), memoryview(joined), len(rare) + 1)
    count = rare[joined_stops.searchsorted(result.size, "right")] if result.error else len(rows)

    is_frame, comments = ~is_rare, {}
    if result.records:
        found, which = Batch.of(result.records), joined_stops.searchsorted(result.ends)
        for name in COLUMNS:
            getattr(rows, name)[rare[which]] = getattr(found, name)
        # A record does not say where its packet lay, but any place in its block with the same bytes will do.
        shifts = (stops - joined_stops)[which]
        blocks = zip(result.records, (starts[which] - shifts).tolist(), strict=True)
        rows.starts[rare[which]] = shifts + [joined.index(record.data, start) for record, start in blocks]
        is_frame[rare[which]] = True
        final_rows = (is_frame.cumsum() - 1)[rare[which]].tolist()
        comments = {final_rows[row]: comment for row, comment in found.comments.items()}

    frames, size = np.flatnonzero(is_frame[:count]), int(bounds[count])
    columns = {name: getattr(rows, name)[frames] for name in COLUMNS}
    return replace(rows, data=rows.data[:size], comments=comments, **columns) if len(frames) else None, size


def _parse_records(parser: FormatParser | CaptureParser, data: memoryview, limit: int) -> _ParsedRecords:
    stream = Stream(bytes(data[at : at + CHUNK_SIZE]) for at in range(0, len(data), CHUNK_SIZE))
    records, ends = [], []
    try:
        for record in islice(parser.read(stream), limit):
            records.append(record)
            ends.append(stream.position)
    except CaptureError as error:
        # Its traceback would keep the buffer from being used again until the next garbage collection.
        return _ParsedRecords(records, ends, stream.position, stream.wanted, error.with_traceback(None))
    return _ParsedRecords(records, ends, stream.position, stream.wanted, None)
