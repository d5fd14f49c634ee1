"""A run of bytes in each frame of a batch, such as its payload. Nothing is copied until it is read."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ibwire.capture.batch import Batch
from ibwire.capture.wireshark_fields import locate_data
from ibwire.codec.stack import Extents, Stack
from ibwire.table.columns import Column, Ints, Rows, factorize
from ibwire.table.groups import FrameGroup, gather_bytes

_NOTHING = slice(0, 0)
# The fields that are a run of the frame's bytes. Each is absent where it is empty.
BYTE_RANGES: dict[str, Callable[[Stack, Extents], slice]] = {
    "payload.data": lambda _, extents: extents.parts.get("payload", _NOTHING),
    "pad.data": lambda _, extents: extents.parts.get("pad", _NOTHING),
    "trailer.data": lambda _, extents: slice(extents.rest, 1 << 32),
    "data.data": locate_data,
}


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


def locate_fact(group: FrameGroup, name: str) -> Spans:
    """Return the spans of one of `BYTE_RANGES`."""
    frames, (extents, which) = group.frames, group.extents
    places = [BYTE_RANGES[name](group.stack, each) for each in extents]
    starts, stops = np.array([(place.start, place.stop) for place in places], np.int64).T
    return Spans(frames.starts + starts[which], frames.starts + np.minimum(stops[which], frames.sizes))
