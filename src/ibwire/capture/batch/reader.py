"""From a window on a capture to batches: a format's draft, completed by its record reader."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ibwire.capture.batch import erf, pcap, pcapng
from ibwire.capture.batch.draft import Draft
from ibwire.capture.batch.frames import COLUMNS, Batch
from ibwire.capture.batch.window import Window
from ibwire.capture.container import Container
from ibwire.capture.erf import BareErf
from ibwire.capture.formats import Concatenation
from ibwire.capture.messages import located
from ibwire.capture.pcap import Pcap
from ibwire.capture.pcapng import Pcapng
from ibwire.capture.record import Record
from ibwire.capture.source import CHUNK_SIZE
from ibwire.capture.stream import Stream
from ibwire.errors import CaptureError, TruncatedCaptureError

MAX_FRAMES = 32 << 10

_DRAFTERS: dict[type[Container], Callable[[Any, memoryview, int], Draft | None]] = {
    Pcap: pcap.draft,
    Pcapng: pcapng.draft,
    BareErf: erf.draft,
}


class _Reading(NamedTuple):
    """What a record reader made of some bytes."""

    records: list[Record]
    ends: list[int]
    """Of each record's block."""
    size: int
    """How many of the bytes it dealt with."""
    wanted: int
    """How many it needs from there on, if it ran out."""
    error: CaptureError | None


def read_batches(files: Concatenation, window: Window) -> Iterator[Batch]:
    while True:
        container = files.container
        draft = _DRAFTERS[type(container)](container, window.data, MAX_FRAMES)
        batch, size = _completed(draft, container) if draft else (None, 0)
        if size:
            window.drop(size)
            if batch:
                container.number += len(batch)
                yield batch
            continue

        # What comes next is cut short, damaged, or a change in how the rest is to be read.
        reading = _read_singly(files, window.data, min(pcapng.SHORT_RUN, MAX_FRAMES))
        window.drop(reading.size)
        if reading.records:
            yield Batch.of(reading.records)
        elif reading.error and not isinstance(reading.error, TruncatedCaptureError):
            raise reading.error
        else:
            with located(f"frame {files.container.number}"):
                if window.fill(reading.wanted):
                    continue
            if error := _read_singly(files, window.data, 1).error:
                raise error
            return


def _completed(draft: Draft, container: Container) -> tuple[Batch | None, int]:
    """The draft's frames up to any damage, and the size of the records that they came from."""
    bounds, rows, is_rare = draft
    if not is_rare.any():
        return replace(rows, data=rows.data[: bounds[-1]]), int(bounds[-1])

    rare = np.flatnonzero(is_rare)
    starts, stops = bounds[rare], bounds[rare + 1]
    joined = b"".join([rows.data[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)])
    joined_stops = (stops - starts).cumsum()
    reading = _read_singly(copy(container), memoryview(joined), len(rare) + 1)
    count = rare[joined_stops.searchsorted(reading.size, "right")] if reading.error else len(rows)

    is_frame, comments = ~is_rare, {}
    if reading.records:
        found, which = Batch.of(reading.records), joined_stops.searchsorted(reading.ends)
        for name in COLUMNS:
            getattr(rows, name)[rare[which]] = getattr(found, name)
        # A record does not say where its packet lay, but any place in its block with the same bytes will do.
        shifts = (stops - joined_stops)[which]
        blocks = zip(reading.records, (starts[which] - shifts).tolist(), strict=True)
        rows.starts[rare[which]] = shifts + [joined.index(record.data, start) for record, start in blocks]
        is_frame[rare[which]] = True
        final_rows = (is_frame.cumsum() - 1)[rare[which]].tolist()
        comments = {final_rows[row]: comment for row, comment in found.comments.items()}

    frames, size = np.flatnonzero(is_frame[:count]), int(bounds[count])
    columns = {name: getattr(rows, name)[frames] for name in COLUMNS}
    return replace(rows, data=rows.data[:size], comments=comments, **columns) if len(frames) else None, size


def _read_singly(container: Container | Concatenation, data: memoryview, limit: int) -> _Reading:
    stream = Stream(bytes(data[at : at + CHUNK_SIZE]) for at in range(0, len(data), CHUNK_SIZE))
    records, ends = [], []
    try:
        for record in islice(container.read(stream), limit):
            records.append(record)
            ends.append(stream.position)
    except CaptureError as error:
        # Its traceback would keep the buffer from being used again until the next garbage collection.
        return _Reading(records, ends, stream.position, stream.wanted, error.with_traceback(None))
    return _Reading(records, ends, stream.position, stream.wanted, None)
