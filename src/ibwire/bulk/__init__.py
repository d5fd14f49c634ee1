"""Loops over many byte ranges of one buffer that NumPy cannot vectorise: CRCs, checksums and record lengths.

They run in C without the GIL, or in Python where the extension was not built or `IBWIRE_NO_C=1` is set. A range
outside the buffer raises `ValueError`.
"""

import os
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibwire.bulk import fallback
from ibwire.bulk.fallback import Integers

__all__ = ["IS_COMPILED", "Buffer", "Integers", "LengthField", "compute_crcs", "find_record_offsets", "sum_words"]


Buffer = bytes | bytearray | memoryview | NDArray[np.uint8]
_AnyIntegers = NDArray[np.integer[Any]]

_loops = fallback
if os.environ.get("IBWIRE_NO_C", "") in ("", "0"):
    with suppress(ImportError):
        _loops = import_module("ibwire.bulk._compiled")
IS_COMPILED = _loops is not fallback


class LengthField(NamedTuple):
    """The position and meaning of the length field in each record's header."""

    at: int
    size: int
    """1, 2 or 4 bytes."""
    byte_order: str
    """`<` or `>`."""
    uncounted: int
    """The bytes of a record that the field leaves out."""
    shortest: int
    longest: int
    """The least and greatest valid record lengths in bytes. The least must include the field."""


def find_record_offsets(data: Buffer, field: LengthField, limit: int) -> Integers:
    """Return the offsets of the consecutive records in `data`: 0, and then the end of each.

    It stops after `limit` records, or before one that is too short, too long or incomplete.
    """
    if field.byte_order not in ("<", ">"):
        raise ValueError(f"a byte order is '<' or '>', not {field.byte_order!r}")
    at, size, byte_order, uncounted, shortest, longest = field
    bounds = np.empty(limit + 1, np.int64)
    count = _loops.walk(_as_bytes(data), bounds, at, size, byte_order == ">", uncounted, shortest, longest)
    return bounds[: count + 1]


def compute_crcs(
    data: Buffer,
    starts: _AnyIntegers,
    stops: _AnyIntegers,
    *,
    polynomial: int,
    width: int,
    state: int | NDArray[np.uint32],
    mask: bytes = b"",
) -> NDArray[np.uint32]:
    """Return each range's reflected CRC, of 16 or 32 bits, with an initial value and a final XOR of all ones.

    `polynomial` is in the normal form without its top bit: 0x04C11DB7 gives `zlib.crc32`. As there, `state`
    is the CRC of what came before, and 0 starts one; it may be an array, with a value for each range.
    `mask` is ORed over the start of each range, and no range may be shorter than it.
    """
    if width not in (16, 32):
        raise ValueError(f"a CRC has 16 or 32 bits, not {width}")
    if polynomial >> width or np.any(state >> width):
        raise ValueError(f"the polynomial and the state must fit in {width} bits")
    states = np.full(len(starts), state, np.uint32)
    _loops.crcs(_as_bytes(data), _as_int64(starts), _as_int64(stops), states, polynomial, width, mask)
    return states


def sum_words(data: Buffer, starts: _AnyIntegers, stops: _AnyIntegers) -> Integers:
    """Return the sum of each range's big-endian 16-bit words, modulo 0xFFFF. An odd last byte is a high byte."""
    totals = np.empty(len(starts), np.int64)
    _loops.sums(_as_bytes(data), _as_int64(starts), _as_int64(stops), totals)
    return totals


def _as_bytes(data: Buffer) -> memoryview:
    return np.frombuffer(data, np.uint8).data


def _as_int64(values: _AnyIntegers) -> Integers:
    return np.require(values, np.int64, ("C_CONTIGUOUS", "ALIGNED"))
