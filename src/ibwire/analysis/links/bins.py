"""A timeline of bounded size, for a capture whose end is not known yet."""

import numpy as np

from ibwire.table.columns import Array

_SIZE = 1024


class Bins:
    """Equal intervals from `origin`. When time runs past the last, neighbours are merged."""

    def __init__(self, origin: int, merge: np.ufunc, empty: int) -> None:
        self.origin, self.width, self._merge, self._empty = origin, 1, merge, empty
        self.values = np.full(_SIZE, empty, np.int64)

    def reach(self, time: int) -> None:
        while time - self.origin >= _SIZE * self.width:
            merged = self._merge(self.values[::2], self.values[1::2])
            self.values, self.width = np.concatenate([merged, np.full_like(merged, self._empty)]), 2 * self.width

    @property
    def edges(self) -> Array:
        """From the origin."""
        return np.arange(_SIZE + 1) * self.width

    def add(self, times: Array, values: Array) -> None:
        """The times are in order."""
        if len(times):
            self.reach(int(times[-1]))
            self._merge.at(self.values, (times - self.origin) // self.width, values)

    def cover(self, starts: Array, lengths: Array) -> None:
        """Add to each interval the time that these spans take of it. They are in order and do not overlap."""
        self.reach(int(starts[-1] + lengths[-1]))
        starts, edges = starts - self.origin, self.edges
        last = np.maximum(np.searchsorted(starts, edges, "right") - 1, 0)
        before = np.cumsum(lengths) - lengths
        self.values += np.diff(before[last] + np.clip(edges - starts[last], 0, lengths[last]))
