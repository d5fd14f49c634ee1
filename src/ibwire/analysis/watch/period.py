"""The analysis of one part of a long watch. All that it holds is dropped with it, which keeps memory flat."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ibwire.analysis.analyze import Analyzer, Diagnosed
from ibwire.analysis.connections.symptoms import RESENDS
from ibwire.analysis.extraction import Extracted
from ibwire.analysis.watch.reading import Arrival
from ibwire.capture.file_sets import CaptureFile, InputFile
from ibwire.table.table import Table
from ibwire.transport.columns import Addresses


class PeriodLimits(NamedTuple):
    """When a period is full. Tests pass small values."""

    frames: int = 1 << 28
    # Of the connections' ends that have closed or gone idle; it is looked at after each so many frames.
    idle_ends: int = 1 << 13
    checked_every: int = 1 << 20
    # Of the messages that are kept for storage.
    messages: int = 1 << 20
    # The next period starts early, and both take the frames of so long, or so many for each that the first had.
    overlap_ns: int = 60 * 10**9
    overlap_share: float = 0.25


class Period(Analyzer):
    """An `Analyzer` that is fed batches, and uses no temporary file. Its `FileSet` is its own, and is never read."""

    # The frames, and the drops of each file, that came before it.
    start = 0
    _dropped_before: Sequence[int] = ()
    _checked = 0

    def begin_after(self, files: Sequence[CaptureFile]) -> None:
        self._checked = self.start = sum(each.frames for each in files)
        self._dropped_before = [each.dropped or 0 for each in files]
        for each in self._collector.storage.spools:
            each.keep_in_memory()

    @property
    def _lists_frames(self) -> bool:
        return False

    @property
    def extract(self) -> Callable[[Table], Extracted]:
        return self._extract

    @property
    def addresses(self) -> Addresses:
        return self._result.addresses

    def add(self, arrival: Arrival) -> None:
        self._result.merge(arrival.result)
        # Only a second pass needs these.
        self._result.earliest.clear()
        self._taps[None].feed([arrival.events])

    def is_full(self, frames: int, limits: PeriodLimits) -> bool:
        """Return whether it holds enough that is over, now that the watch has had so many frames."""
        if frames - self.start >= limits.frames or self._collector.storage.messages.count >= limits.messages:
            return True
        if frames - self._checked < limits.checked_every:
            return False
        since, self._checked = self._checked, frames
        flows = self._collector.tracker.engine.list_flows()
        return len(self._collector.ends) + sum(each.last_frame <= since for each in flows) >= limits.idle_ends

    def diagnose_until(
        self, files: Sequence[CaptureFile], end_ns: int, last_drop: int, *, is_interrupted: bool = False
    ) -> Diagnosed:
        """Return what is found if the capture ends at this time. Call it once, as `report`."""
        self._files.inputs = [InputFile(each.name, each.name) for each in files] or self._files.inputs
        self._files.files, self._files.is_interrupted = list(files), is_interrupted
        self._result.drops.unplaced_until = last_drop if last_drop > self.start else 0
        for at, (file, before) in enumerate(zip(files, self._dropped_before, strict=False)):
            self._files.files[at] = replace(file, dropped=file.dropped and file.dropped - before)
        self._taps[None].duration_ns = max(self._taps[None].duration_ns, end_ns)
        return self.diagnose()


def count_resends(diagnosed: Diagnosed) -> Counter[int]:
    """Return the resent packets of the flows that have any, by key."""
    resent, counts = diagnosed.found.sum(RESENDS, "packets"), Counter[int]()
    for key, count in zip(
        diagnosed.found.ends.rows["key"][resent > 0].tolist(), resent[resent > 0].tolist(), strict=True
    ):
        counts[key] += count
    return counts
