"""What the formats share: `struct` for many records at once, and the form of their result."""

import re
from functools import cache
from struct import calcsize
from typing import NamedTuple

import numpy as np

from ibwire.bulk import Integers, LengthField
from ibwire.capture.batch.frames import Batch, Mask

MAX_CHAIN = 16  # a record with more options or extension headers than this is rare


class Draft(NamedTuple):
    """A row for each whole record that a buffer starts with, frame or not."""

    bounds: Integers
    """0, and then where each record ends."""
    rows: Batch
    is_rare: Mask
    """These rows mean nothing yet: their records are for the record reader to judge."""


def unpack_each(layout: str, data: memoryview, offsets: Integers) -> list[Integers]:
    """`struct.unpack_from` at each offset, as an array for each field. 64-bit fields come out signed.

    Where the layout does not fit in the data, the values are arbitrary.
    """
    fields = _fields(layout)
    size = calcsize(layout)
    if len(data) < size:
        data = memoryview(bytes(size))
    # Copying each header out whole, and then its fields, visits the big buffer only once.
    at_every_byte = np.ndarray(len(data) - size + 1, f"V{size}", data, strides=1)
    headers = at_every_byte[offsets.clip(0, len(at_every_byte) - 1)]
    return [headers.getfield(np.dtype(code), at).astype(np.int64) for at, code in fields]


def length_field(layout: str, index: int, *, uncounted: int = 0, shortest: int, longest: int) -> LengthField:
    """The field of this index, in the layout with which each record starts."""
    at, code = _fields(layout)[index]
    return LengthField(at, calcsize(code), layout[0], uncounted, shortest, longest)


@cache
def _fields(layout: str) -> list[tuple[int, str]]:
    """The offset and the type of each field, in a `struct` format of a byte order, pad bytes and B, H, I or Q."""
    return [(calcsize(layout[: code.start()]), layout[0] + code[0]) for code in re.finditer("[BHIQ]", layout)]
