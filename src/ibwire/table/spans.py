"""A run of bytes in each frame of a batch, such as its payload. Nothing is copied until it is read."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ibwire.capture.batch import Batch
from ibwire.capture.wireshark_fields import has_data
from ibwire.table.columns import Column, Ints, Rows, factorize
from ibwire.table.frame_bytes import gather_bytes
from ibwire.table.groups import Dissections
from ibwire.table.kinds import Kind

# The fields that are a run of the frame's bytes. Each is absent where it is empty.
BYTE_RANGES = ("payload.data", "pad.data", "trailer.data", "data.data")


class Spans(NamedTuple):
    """For each row, where its bytes start and stop in a batch's data. A row with no bytes has no value."""

    starts: Ints
    stops: Ints

    @classmethod
    def merge(cls, size: int, parts: Iterable[tuple[Rows, "Spans"]]) -> "Spans":
        """Combine the spans of different rows."""
        merged = cls(np.zeros(size, np.int64), np.zeros(size, np.int64))
        for rows, part in parts:
            merged.starts[rows], merged.stops[rows] = part
        return merged

    def extract(self, batch: Batch) -> Column:
        """Return the bytes of each row."""
        is_present, data = self.stops > self.starts, memoryview(batch.data)
        ranges = zip(self.starts[is_present].tolist(), self.stops[is_present].tolist(), strict=True)
        return Column(np.cumsum(is_present) * is_present, is_present, [None, *(bytes(data[a:b]) for a, b in ranges)])

    def read_number(self, batch: Batch, parts: Sequence[tuple[int, int]]) -> Column:
        """Return the big-endian number that some parts of each row make, or null where the row lacks one.

        A part is an offset, which counts from the end if it is negative, and a size.
        """
        width = sum(size for _, size in parts)
        octets, valid = np.zeros((len(self.starts), width + -width % 8), np.uint8), np.ones(len(self.starts), bool)
        at = -width % 8
        for offset, size in parts:
            starts = (self.stops if offset < 0 else self.starts).astype(np.int64) + offset
            valid &= (self.starts <= starts) & (starts + size <= self.stops)
            octets[:, at : at + size] = gather_bytes(batch, starts * valid, size)
            at += size
        words = octets.view(">u8").astype(np.uint64)
        if width <= 8:
            return Column(words[:, 0], valid)
        firsts, which = factorize(len(words), words.T)
        return Column(which, valid, list(map(int.from_bytes, octets[firsts].view(f"V{at}")[:, 0].tolist())))


def locate_fact(frames: Dissections, name: str) -> Spans:
    """Return the spans of one of `BYTE_RANGES`."""
    extents, starts = frames.extents, frames.frames.starts
    match name:
        case "trailer.data":
            return Spans(starts + extents.rest, starts + frames.frames.sizes)
        case "payload.data":
            start, stop = extents.start, extents.payload_end
        case "pad.data":
            start, stop = extents.payload_end, extents.pad_end
        case _:
            start, stop = extents.start, np.where(frames.kinds.look_up(_has_data), extents.pad_end, extents.start)
    return Spans(starts + np.minimum(start, extents.rest), starts + np.minimum(stop, extents.rest))


def _has_data(kind: Kind) -> bool:
    return has_data(kind.stack)
