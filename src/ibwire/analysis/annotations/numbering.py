"""Numbers messages from 1 in the order of their frames, with a bit for each frame of the capture."""

from collections.abc import Iterable

import numpy as np

from ibwire.analysis.arrays import NONE
from ibwire.table.columns import Ints


class MessageNumbers:
    """A message is given by the tracker's `number` for it, which is a frame up to `last_frame`."""

    def __init__(self, messages: Iterable[Ints], last_frame: int) -> None:
        self._words = np.zeros(last_frame // 64 + 1, np.uint64)
        for frames in messages:
            np.bitwise_or.at(self._words, frames >> 6, np.uint64(1) << (frames & 63).astype(np.uint64))
        self._before = np.cumsum(counts := np.bitwise_count(self._words), dtype=np.int64) - counts

    def find(self, messages: Ints) -> Ints:
        """Return the numbers of some messages, and NONE for any that is not counted."""
        at = np.maximum(messages, 0)
        # The message's own bit is then the highest.
        bits = self._words[at >> 6] << (63 - (at & 63)).astype(np.uint64)
        return np.where(bits >> 63 == 1, self._before[at >> 6] + np.bitwise_count(bits), NONE)
