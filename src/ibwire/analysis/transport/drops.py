"""The packets that a capture file says its sniffer dropped, as an explanation for PSN gaps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ibwire.analysis.transport.cases import Cases
from ibwire.table.columns import Ints


class Drops(NamedTuple):
    # The frames that record drops just before them, in order; and 0, then the running total after each.
    frames: Ints
    running: Ints
    # Those too that only a statistics block counts, which may have been dropped anywhere.
    total: int

    @classmethod
    def collect(cls, parts: Sequence[Ints], total: int) -> "Drops":
        """Each part has a row of frame numbers and a row of counts."""
        frames, counts = np.concatenate([np.zeros((2, 0), np.int64), *parts], axis=1)
        running = np.cumsum([0, *counts.tolist()])
        return cls(frames, running, max(total, int(running[-1])))

    def count_between(self, after: Ints, through: Ints) -> Ints:
        """Return the most packets that can have been dropped between each two frames."""
        first, last = (self.running[np.searchsorted(self.frames, each, "right")] for each in (after, through))
        result: Ints = last - first + (self.total - self.running[-1])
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
