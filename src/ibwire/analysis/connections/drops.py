"""The packets that a capture file says its sniffer dropped, as an explanation for PSN gaps."""

from collections.abc import Sequence

import numpy as np

from ibwire.analysis.connections.cases import Cases
from ibwire.capture.batch import Batch
from ibwire.capture.file_sets import CaptureFile
from ibwire.capture.record import MAX_DROPS
from ibwire.table.columns import Bools, Ints, Records


class Drops:
    """The drop counts of the frames read so far."""

    def __init__(self) -> None:
        # Each has a row of the frames that record drops just before them, and a row of how many.
        self._parts: list[Ints] = []
        # By file: its lowest and its highest interface.
        self._interfaces: dict[str, set[int]] = {}
        # A watch sets this, since it learns roughly when the drops were that no frame records.
        self.unplaced_until = 0

    @property
    def last_frame(self) -> int:
        """The last frame before which packets are known to have been dropped, or 0. A file's total does not say."""
        return max([self.unplaced_until, *(int(each[0].max(initial=0)) for each in self._parts)])

    def add(self, batch: Batch, files: Sequence[str], bounds: Ints) -> None:
        """Count a batch, in which the files begin at these rows."""
        extremes = (each.reduceat(batch.interfaces, bounds[:-1]).tolist() for each in (np.minimum, np.maximum))
        for file, *interfaces in zip(files, *extremes, strict=True):
            self._interfaces.setdefault(file, set()).update(interfaces)
        if len(rows := np.flatnonzero(batch.drops)):
            self._parts.append(np.stack([batch.first_number + rows, batch.drops[rows]]))

    def merge(self, later: "Drops") -> None:
        self._parts += later._parts
        for file, interfaces in later._interfaces.items():
            self._interfaces.setdefault(file, set()).update(interfaces)

    def count_between(self, after: Ints, through: Ints) -> Ints:
        """Return how many drops the frames record between each two frames."""
        self._parts = [np.concatenate([np.zeros((2, 0), np.int64), *self._parts], axis=1)]
        frames, counts = self._parts[0]
        running = np.concatenate([[0], np.cumsum(counts)])
        result: Ints = running[frames.searchsorted(through, "right")] - running[frames.searchsorted(after, "right")]
        return np.maximum(result, 0)

    def explain(self, gaps: Cases, ends: Records, files: Sequence[CaptureFile]) -> tuple[Cases, Bools]:
        """Return the gaps with the drops that only a file's statistics count, and the directions that drops cover."""
        last_frames = np.cumsum([0, *(each.frames for each in files)])
        placed = self.count_between(last_frames[:-1], last_frames[1:]).tolist()
        # The total of several interfaces may be of another than the gap's.
        unplaced = [
            min(max((file.dropped or 0) - count, 0), MAX_DROPS) * (len(self._interfaces.get(file.name, ())) == 1)
            for file, count in zip(files, placed, strict=True)
        ]
        running = np.cumsum([0, *unplaced])
        first, last = (
            np.clip(last_frames.searchsorted(each), 1, len(files))
            for each in (gaps.get_first("frame"), ends["last_frame"][gaps.direction])
        )
        missing = gaps.totals["packets"]
        dropped = np.minimum(missing, gaps.totals["dropped"] + running[last] - running[first - 1])
        # One dropped packet explains one missing PSN, however many connections lack one there.
        is_covered = (dropped == missing) & (missing[dropped == missing].sum() <= sum(placed) + running[-1])
        return gaps._replace(totals={**gaps.totals, "dropped": dropped}), is_covered
