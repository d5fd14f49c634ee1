"""What the C extension and its fallback both provide. Each loop fills an array that the caller made."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Buffer = bytes | bytearray | memoryview | NDArray[np.uint8]
Integers = NDArray[np.int64]


class Loops(Protocol):
    def walk(
        self,
        data: memoryview,
        bounds: Integers,
        at: int,
        size: int,
        is_big_endian: bool,
        uncounted: int,
        shortest: int,
        longest: int,
        /,
    ) -> int:
        """Returns the number of records, which is one less than the number of bounds filled."""

    def crcs(
        self,
        data: memoryview,
        starts: Integers,
        stops: Integers,
        states: NDArray[np.uint32],
        polynomial: int,
        width: int,
        mask: bytes,
        /,
    ) -> None:
        """Continues each of `states` over its range."""

    def sums(self, data: memoryview, starts: Integers, stops: Integers, totals: Integers, /) -> None: ...
