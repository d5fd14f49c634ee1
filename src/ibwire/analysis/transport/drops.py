"""The packets that a capture file says its sniffer dropped, as an explanation for PSN gaps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ibwire.analysis.transport.cases import Cases
from ibwire.capture.file_sets import CaptureFile
from ibwire.capture.record import MAX_DROPS
from ibwire.table.columns import Array


class Drops(NamedTuple):
    # The frames that record drops just before them, in order; and 0, then the running total after each.
    frames: Array
    running: Array
    # The last frame of each file, and the drops that only its statistics count, which may be anywhere in it.
    last_frames: Array
    unplaced: Array

    @classmethod
    def collect(
        cls, parts: Sequence[Array], files: Sequence[CaptureFile], interfaces: Mapping[str, set[int]]
    ) -> "Drops":
        """Each part has a row of frame numbers and a row of counts. `interfaces` are those of each file's frames."""
        frames, counts = np.concatenate([np.zeros((2, 0), np.int64), *parts], axis=1)
        running, ends = np.cumsum([0, *counts.tolist()]), np.cumsum([0, *(each.frames for each in files)])
        placed = np.diff(running[np.searchsorted(frames, ends, "right")]).tolist()
        # The total of several interfaces may be of another than the gap's.
        unplaced = [
            min(max((file.dropped or 0) - count, 0), MAX_DROPS) * (len(interfaces.get(file.name, ())) == 1)
            for file, count in zip(files, placed, strict=True)
        ]
        return cls(frames, running, ends[1:], np.array([*unplaced, 0]))

    @property
    def total(self) -> int:
        return int(self.running[-1] + self.unplaced.sum())

    def count_between(self, after: Array, through: Array) -> Array:
        """Return the most packets that can have been dropped between each two frames."""
        first, last = (self.running[np.searchsorted(self.frames, each, "right")] for each in (after, through))
        result: Array = last - first + self.unplaced[np.searchsorted(self.last_frames, through)]
        return result

    def explain_gaps(self, cases: Sequence[Cases]) -> list[Cases]:
        """Return the cases with each `psn.gap` as `capture.gap`, where the drop counts cover all of its gaps."""
        result = [each for each in cases if each.code != "psn.gap"]
        for gaps in (each for each in cases if each.code == "psn.gap"):
            is_covered = gaps.totals["dropped"] == gaps.totals["packets"]
            # One dropped packet explains one missing PSN, however many connections lack one there.
            is_covered &= gaps.totals["packets"][is_covered].sum() <= self.total
            result += [gaps.select(is_covered)._replace(code="capture.gap"), gaps.select(~is_covered)]
        return result
