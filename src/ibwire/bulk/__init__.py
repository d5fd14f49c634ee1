"""The few loops that NumPy cannot vectorise, over many ranges of one buffer. Knows no protocol or format.

They run in C and without the GIL, or in Python where the extension was not built or `IBWIRE_NO_C=1`.
A range that is not inside the buffer raises `ValueError`.
"""

import os
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibwire.bulk import fallback
from ibwire.bulk.loops import Buffer, Integers, Loops

__all__ = ["IS_COMPILED", "Buffer", "Integers", "LengthField", "crcs", "sums", "walk"]


def _best_loops() -> Loops:
    if os.environ.get("IBWIRE_NO_C", "") in ("", "0"):
        with suppress(ImportError):
            import ibwire.bulk._compiled as compiled

            return compiled
    return fallback


_loops = _best_loops()
IS_COMPILED = _loops is not fallback


class LengthField(NamedTuple):
    """Where each record says how long it is."""

    at: int
    size: int
    """1, 2 or 4 bytes."""
    byte_order: str
    """`<` or `>`."""
    uncounted: int
    """The bytes of a record that the field leaves out."""
    shortest: int
    longest: int
    """The bounds of a whole record's length. The shortest one holds the field."""


def walk(data: Buffer, field: LengthField, limit: int) -> Integers:
    """The bounds of the records that `data` starts with: 0, and then where each one ends.

    The walk ends after `limit` records, or before one that is too short, too long or not all there.
    """
    if field.byte_order not in ("<", ">"):
        raise ValueError(f"a byte order is '<' or '>', not {field.byte_order!r}")
    at, size, byte_order, uncounted, shortest, longest = field
    bounds = np.empty(limit + 1, np.int64)
    count = _loops.walk(_bytes(data), bounds, at, size, byte_order == ">", uncounted, shortest, longest)
    return bounds[: count + 1]


def crcs(
    data: Buffer,
    starts: Integers,
    stops: Integers,
    *,
    polynomial: int,
    width: int,
    state: int | NDArray[np.uint32],
    mask: bytes = b"",
) -> NDArray[np.uint32]:
    """Each range's reflected CRC, of 16 or 32 bits, with an initial value and a final XOR of all ones.

    `polynomial` is in the normal form without its top bit: 0x04C11DB7 gives `zlib.crc32`. As there, `state`
    is the CRC of what came before, and 0 starts one; it may be an array, with a value for each range.
    `mask` is ORed over the start of each range, and no range may be shorter than it.
    """
    if width not in (16, 32):
        raise ValueError(f"a CRC has 16 or 32 bits, not {width}")
    if polynomial >> width or np.any(state >> width):
        raise ValueError(f"the polynomial and the state must fit in {width} bits")
    states = np.full(len(starts), state, np.uint32)
    _loops.crcs(_bytes(data), _integers(starts), _integers(stops), states, polynomial, width, mask)
    return states


def sums(data: Buffer, starts: Integers, stops: Integers) -> Integers:
    """Each range as big-endian 16-bit words, summed modulo 0xFFFF. An odd last byte is a high half."""
    totals = np.empty(len(starts), np.int64)
    _loops.sums(_bytes(data), _integers(starts), _integers(stops), totals)
    return totals


def _bytes(data: Buffer) -> memoryview:
    return np.frombuffer(data, np.uint8).data


def _integers(values: Integers) -> Integers:
    return np.require(values, np.int64, ("C_CONTIGUOUS", "ALIGNED"))
