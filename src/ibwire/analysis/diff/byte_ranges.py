# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""Hashes, copies and compares many ranges of a buffer at once. It is typed for Cython and may be compiled.

`ByteRanges` checks every range against its buffer when it is made, so the loops need not.
"""

from __future__ import annotations

import os
from typing import Any

import cython
import numpy as np
from cython import longlong as i64
from cython import ulonglong as u64

from ibwire import bulk
from ibwire.table.columns import Array, Bools, Ints, Rows

if cython.compiled:
    from cython.cimports.libc.string import memcmp, memcpy  # type: ignore[import-untyped]

Bytes: Any = cython.typedef(cython.const[cython.uchar][::1])
WritableBytes: Any = cython.typedef(cython.uchar[::1])  # type: ignore[misc]
Numbers: Any = cython.typedef(cython.longlong[::1])  # type: ignore[misc]

ALL_BITS = cython.declare(u64, 0xFFFFFFFFFFFFFFFF)
ODD = cython.declare(u64, 0x9E3779B97F4A7C15)
# Random, so that no capture can be made to hide a difference in equal hashes.
SEED = cython.declare(u64, int.from_bytes(os.urandom(8)))


class ByteRanges:
    """A range of `data` for each row. An empty range may start anywhere."""

    def __init__(self, data: Any, starts: Ints, sizes: Any) -> None:
        """`sizes` is an array, or one size for all."""
        self.data: Array = np.frombuffer(data, np.uint8)
        self.starts: Array = np.array(starts, np.int64)
        self.sizes: Array = np.full(len(starts), sizes, np.int64)
        is_outside = (self.starts < 0) | (self.sizes < 0) | (self.sizes > len(self.data) - self.starts)
        if (is_outside & (self.sizes != 0)).any():
            raise ValueError("a range lies outside its buffer")

    @classmethod
    def join(cls, items: list[bytes]) -> ByteRanges:
        """Return a range for each item."""
        sizes = np.array([len(item) for item in items], np.int64)
        return cls(b"".join(items), sizes.cumsum() - sizes, sizes)

    def take(self, rows: Rows) -> ByteRanges:
        return ByteRanges(self.data, self.starts[rows], self.sizes[rows])

    def head(self, sizes: Any) -> ByteRanges:
        """Return the first `sizes` bytes of each range, or all of a shorter one."""
        return ByteRanges(self.data, self.starts, np.minimum(self.sizes, sizes))

    def copy(self) -> ByteRanges:
        """Return the same bytes in a new, writable buffer that holds them back to back."""
        copied, starts = np.empty(self.sizes.sum(), np.uint8), self.sizes.cumsum() - self.sizes
        bulk.copy_ranges(self.data, self.starts * (self.sizes > 0), self.sizes, copied, starts)
        return ByteRanges(copied, starts, self.sizes)

    def mask(self, masks: ByteRanges) -> ByteRanges:
        """Return a copy of the start of each range, ANDed with its mask and as long as that."""
        copied = self.head(masks.sizes).copy()
        copied.data &= masks.head(self.sizes).copy().data
        return copied

    def hash(self) -> Array:
        """Return a 63-bit hash of each range. It may differ in another process."""
        hashes = np.empty(len(self.starts), np.int64)
        _hash(self.data.data, self.starts.data, self.sizes.data, hashes.data)
        return hashes

    def differs(self, other: ByteRanges) -> Bools:
        """Return whether each range differs from that of `other`, as far as the shorter one goes."""
        if len(self.starts) != len(other.starts):
            raise ValueError("the ranges do not pair up")
        sizes, found = np.minimum(self.sizes, other.sizes), np.zeros(len(self.starts), np.uint8)
        _compare(self.data.data, self.starts.data, other.data.data, other.starts.data, sizes.data, found.data)
        return found.view(bool)


def _compare(a: Bytes, starts_a: Numbers, b: Bytes, starts_b: Numbers, sizes: Numbers, found: WritableBytes) -> None:
    row: i64
    with cython.nogil:
        for row in range(len(sizes)):
            i: i64 = starts_a[row]
            j: i64 = starts_b[row]
            size: i64 = sizes[row]
            if not cython.compiled:
                found[row] = bytes(a[i : i + size]) != bytes(b[j : j + size])
            elif size:
                found[row] = memcmp(cython.address(a[i]), cython.address(b[j]), size) != 0


def _hash(data: Bytes, starts: Numbers, sizes: Numbers, hashes: Numbers) -> None:
    row: i64
    with cython.nogil:
        for row in range(len(starts)):
            hashes[row] = _hash_range(data, starts[row], starts[row] + sizes[row]) >> 1


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _hash_range(data: Bytes, at: i64, stop: i64) -> u64:
    if not cython.compiled:
        # Python's own hash is a hundred times quicker than interpreting the loop.
        return hash(bytes(data[at:stop])) & ALL_BITS
    state: u64 = _mix(SEED, stop - at)
    while at + 8 <= stop:
        state = _mix(state, _read_word(data, at, 8))
        at += 8
    return _mix(state, _read_word(data, at, stop - at) if at < stop else 0)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _read_word(data: Bytes, start: i64, size: i64) -> u64:
    word: u64 = 0
    memcpy(cython.address(word), cython.address(data[start]), size)
    return word


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _mix(state: u64, word: u64) -> u64:
    # The word is scrambled first, so that a few changed bits in it cannot undo those in the word before.
    word *= ODD
    state = (state ^ (word ^ word >> 32) * ODD) * ODD
    return state ^ state >> 29
