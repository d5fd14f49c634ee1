# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""Copies many byte ranges from one buffer to another. It is typed for Cython, and may be compiled."""

from __future__ import annotations

from typing import Any

import cython
from cython import longlong as i64

Source: Any = cython.typedef(cython.const[cython.uchar][::1])
Target: Any = cython.typedef(cython.uchar[::1])  # type: ignore[misc]
Ranges: Any = cython.typedef(cython.const[cython.longlong][::1])


def copy_ranges(source: Source, starts: Ranges, sizes: Ranges, target: Target, offsets: Ranges) -> None:
    """Copy `sizes` bytes from `starts` in the source to `offsets` in the target. The arrays are int64."""
    count: i64 = len(starts)
    source_size: i64 = len(source)
    target_size: i64 = len(target)
    row: i64 = 0
    if len(sizes) != count or len(offsets) != count:
        raise ValueError("the arrays differ in length")
    with cython.nogil:
        while row < count:
            start: i64 = starts[row]
            size: i64 = sizes[row]
            offset: i64 = offsets[row]
            if size < 0 or not 0 <= start <= source_size - size or not 0 <= offset <= target_size - size:
                break
            target[offset : offset + size] = source[start : start + size]
            row += 1
    if row < count:
        raise ValueError(f"range {row} is outside its buffer")
