"""The C extension's one function by library calls, for systems without a compiler."""

import zlib
from collections.abc import Callable, Iterable
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_ZLIB_CRC = (0x04C11DB7, 32)


def crcs(
    data: memoryview,
    starts: NDArray[np.int64],
    stops: NDArray[np.int64],
    states: NDArray[np.uint32],
    polynomial: int,
    width: int,
    mask: bytes,
) -> None:
    """Update each CRC in `states` with the bytes of its range."""
    if len(starts) != len(stops):
        raise ValueError("the arrays differ in length")
    if ((starts < 0) | (stops < starts) | (stops > len(data)) | (stops - starts < len(mask))).any():
        raise ValueError("a range is outside the data or too short")
    crc = _make_crc_function(polynomial, width)
    initial: Iterable[int] = states.tolist()
    if mask and len(starts):
        heads = sliding_window_view(np.frombuffer(data, np.uint8), len(mask))[starts] | np.frombuffer(mask, np.uint8)
        initial = map(crc, heads.view(f"V{len(mask)}").ravel().tolist(), initial)
    ranges = (data[start:stop] for start, stop in zip((starts + len(mask)).tolist(), stops.tolist(), strict=True))
    states[:] = np.fromiter(map(crc, ranges, initial), np.uint32, len(states))


@cache
def _make_crc_function(polynomial: int, width: int) -> Callable[[memoryview, int], int]:
    if (polynomial, width) == _ZLIB_CRC:
        return zlib.crc32
    import crcmod

    function: Callable[[memoryview, int], int]
    function = crcmod.mkCrcFun(1 << width | polynomial, initCrc=0, rev=True, xorOut=(1 << width) - 1)
    return function
