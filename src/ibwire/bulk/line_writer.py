# cython: boundscheck=False, wraparound=False, initializedcheck=False, cdivision=True
"""The loop that writes a line of text for each frame, for `table.lines`. It is typed for Cython and may be compiled."""

from __future__ import annotations

from typing import Any

import cython
from cython import bint
from cython import longlong as i64
from cython import uchar as u8
from cython import ulonglong as u64

if cython.compiled:
    from cython.cimports.libc.string import memcpy  # type: ignore[import-untyped]

Bytes: Any = cython.typedef(cython.const[cython.uchar][::1])
Rows: Any = cython.typedef(cython.const[cython.uchar][:, ::1])
Numbers: Any = cython.typedef(cython.const[cython.longlong][::1])
Output: Any = cython.typedef(cython.uchar[::1])  # type: ignore[misc]
Matrix: Any = cython.typedef(cython.longlong[:, ::1])  # type: ignore[misc]

# The columns of `cells`. A cell writes the text numbered BEFORE, and then a value.
BEFORE = cython.declare(i64, 0)
# The value is at NEXT in `values`, and NEXT moves on. A negative value leaves out the whole cell.
NEXT = cython.declare(i64, 1)
# If NEXT is negative, the value is in the frame: its bytes from START to STOP, shifted down and cut to so many BITS.
START = cython.declare(i64, 2)
STOP = cython.declare(i64, 3)
SHIFT = cython.declare(i64, 4)
BITS = cython.declare(i64, 5)
# It is written in BASE 10 or 16, with FILL up to WIDTH; or if BASE is 0, as the text numbered FIRST + value.
BASE = cython.declare(i64, 6)
FILL = cython.declare(i64, 7)
WIDTH = cython.declare(i64, 8)
FIRST = cython.declare(i64, 9)

ZERO = cython.declare(u8, ord("0"))
TEN = cython.declare(u8, ord("a"))


def write_lines(
    out: Output,
    heads: Rows,
    layouts: Numbers,
    order: Numbers,
    cells: Matrix,
    values: Numbers,
    texts: Bytes,
    bounds: Numbers,
) -> int:
    """Write a line for each row of `heads`, which has the first bytes of a frame, and return their size in bytes.

    A frame's cells are those numbered in `order`, from its offset in `layouts` up to the next -1. Text number i is
    `texts[bounds[i] : bounds[i + 1]]`. Raises ValueError if anything lies outside its buffer.
    """
    at: i64 = 0 if len(layouts) == len(heads) and cells.shape[1] > FIRST else -1
    row: i64 = 0
    step: i64
    cell: i64
    value: u64
    with cython.nogil:
        while row < len(heads) and at >= 0:
            step = layouts[row]
            while 0 <= step < len(order) and order[step] >= 0 and at >= 0:
                cell = order[step]
                step += 1
                if cell >= cells.shape[0] or cells[cell, NEXT] >= len(values):
                    at = -1
                    break
                if cells[cell, NEXT] >= 0:
                    cells[cell, NEXT] += 1
                    if values[cells[cell, NEXT] - 1] < 0:
                        continue
                    value = values[cells[cell, NEXT] - 1]
                elif cells[cell, START] >= 0 and cells[cell, STOP] <= heads.shape[1]:
                    value = _read_bytes(heads, row, cells[cell, START], cells[cell, STOP])
                    value = _cut_bits(value, cells[cell, SHIFT], cells[cell, BITS])
                else:
                    at = -1
                    break
                at = _write_text(out, at, texts, bounds, cells[cell, BEFORE])
                if cells[cell, BASE]:
                    at = _write_number(out, at, value, cells[cell, BASE] == 16, cells[cell, FILL], cells[cell, WIDTH])
                else:
                    at = _write_text(out, at, texts, bounds, cells[cell, FIRST] + value)
            row += 1
    if at < 0:
        raise ValueError("a cell of a line lies outside its buffer")
    return at


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _read_bytes(heads: Rows, row: i64, start: i64, stop: i64) -> u64:
    value: u64 = 0
    at: i64
    for at in range(start, stop):
        value = value << 8 | heads[row, at]
    return value


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _cut_bits(value: u64, shift: u64, bits: u64) -> u64:
    value >>= shift & 63
    return value ^ value >> bits << bits if bits < 64 else value


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _write_text(out: Output, at: i64, texts: Bytes, bounds: Numbers, text: i64) -> i64:
    """Write a text at `at`, and return where it ends: -1 if `at` is, or if anything is out of range."""
    if at < 0 or not 0 <= text < len(bounds) - 1:
        return -1
    start: i64 = bounds[text]
    stop: i64 = bounds[text + 1]
    if not 0 <= start <= stop <= len(texts) or stop - start > len(out) - at:
        return -1
    if not cython.compiled:
        out[at : at + stop - start] = texts[start:stop]
    elif stop > start:
        memcpy(cython.address(out[at]), cython.address(texts[start]), stop - start)
    return at + stop - start


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _write_number(out: Output, at: i64, value: u64, is_hex: bint, fill: u8, width: i64) -> i64:
    """Write a number as `_write_text` writes a text."""
    digits: i64 = 1
    base: u64 = 16 if is_hex else 10
    least: u64 = 1
    rest: u64 = value >> 4 if is_hex else value // 10
    while least <= rest:
        least *= base
        digits += 1
    width = max(width, digits)
    if at < 0 or width > len(out) - at:
        return -1
    index: i64
    digit: u8
    for index in range(width - digits):
        out[at + index] = fill
    for index in range(digits):
        digit = value & 15 if is_hex else value % 10
        value = value >> 4 if is_hex else value // 10
        out[at + width - 1 - index] = ZERO + digit if digit < 10 else TEN + digit - 10
    return at + width
