"""The C extension's functions in Python, for systems without a compiler. Each fills an array from the caller."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from struct import Struct

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Integers = NDArray[np.int64]


_UNSIGNED = {1: "B", 2: "H", 4: "I"}
_ZLIB_CRC = (0x04C11DB7, 32)


def walk(
    data: memoryview,
    bounds: Integers,
    at: int,
    size: int,
    is_big_endian: bool,
    uncounted: int,
    shortest: int,
    longest: int,
) -> int:
    """Fill `bounds` with record offsets, and return the number of records: one less than the offsets filled."""
    if size not in _UNSIGNED or not 0 <= at <= shortest - size or uncounted < 0 or not len(bounds):
        raise ValueError("no record can have this length field")
    read_length = Struct(f"{'>' if is_big_endian else '<'}{at}x{_UNSIGNED[size]}").unpack_from
    found, start, end = [0], 0, len(data)
    for _ in range(len(bounds) - 1):
        if end - start < shortest:
            break
        length = read_length(data, start)[0] + uncounted
        start += length
        if start > end or not shortest <= length <= longest:
            break
        found.append(start)
    bounds[: len(found)] = found
    return len(found) - 1


def crcs(
    data: memoryview,
    starts: Integers,
    stops: Integers,
    states: NDArray[np.uint32],
    polynomial: int,
    width: int,
    mask: bytes,
) -> None:
    """Update each CRC in `states` with the bytes of its range."""
    _check_ranges(data, starts, stops, len(mask))
    crc = _make_crc_function(polynomial, width)
    initial: Iterable[int] = states.tolist()
    if mask and len(starts):
        heads = sliding_window_view(np.frombuffer(data, np.uint8), len(mask))[starts] | np.frombuffer(mask, np.uint8)
        initial = map(crc, heads.view(f"V{len(mask)}").ravel().tolist(), initial)
    states[:] = np.fromiter(map(crc, _slice_ranges(data, starts + len(mask), stops), initial), np.uint32, len(states))


def sums(data: memoryview, starts: Integers, stops: Integers, totals: Integers) -> None:
    _check_ranges(data, starts, stops, 0)
    # 0x10000 is 1 modulo 0xFFFF, so a number leaves the same remainder as the sum of its words.
    totals[:] = [number % 0xFFFF for number in map(int.from_bytes, _slice_ranges(data, starts, stops))]
    totals[(stops - starts) % 2 == 1] <<= 8
    totals %= 0xFFFF


@cache
def _make_crc_function(polynomial: int, width: int) -> Callable[[memoryview, int], int]:
    if (polynomial, width) == _ZLIB_CRC:
        return zlib.crc32
    import crcmod

    function: Callable[[memoryview, int], int]
    function = crcmod.mkCrcFun(1 << width | polynomial, initCrc=0, rev=True, xorOut=(1 << width) - 1)
    return function


def _slice_ranges(data: memoryview, starts: Integers, stops: Integers) -> Iterator[memoryview]:
    return (data[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True))


def _check_ranges(data: memoryview, starts: Integers, stops: Integers, shortest: int) -> None:
    if len(starts) != len(stops):
        raise ValueError("the arrays differ in length")
    is_bad = (starts < 0) | (stops < starts) | (stops > len(data)) | (stops - starts < shortest)
    if is_bad.any():
        raise ValueError(f"range {is_bad.argmax()} is outside the data or too short")
