"""The flight recorder: saves the packets around a finding, or around a frame that matches a filter."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from fnmatch import fnmatchcase
from typing import NamedTuple

from ibwire.analysis.watch.clock import SECOND
from ibwire.analysis.watch.ring import Piece, Ring, select_range
from ibwire.analysis.watch.saving import Clip, Folder, Saved, Trigger, save
from ibwire.analysis.watch.updates import LiveFinding, Update
from ibwire.analysis.watch.waits import OF_ONE_PACKET
from ibwire.errors import CaptureError
from ibwire.filters import Filter
from ibwire.findings import EVIDENCE
from ibwire.table.columns import Ints
from ibwire.table.selection import apply_filter
from ibwire.table.table import Table

# A file takes at most one part in so many of the folder's limit, so that it does not replace all the others.
_FILE_PARTS = 4
# libpcap holds packets for up to so long.
_HELD_NS = SECOND
_FILTER = "filter"


class RecorderOptions(NamedTuple):
    """When packets are saved, and how many."""

    # Codes, which may have wildcards, and severities.
    findings: Sequence[str]
    filter: Filter | None
    ring_size: int
    before_ns: int
    after_ns: int


class Recorder:
    """Give it a watcher's tables and updates. It writes on a thread of its own, so that the analysis goes on."""

    def __init__(self, folder: Folder, options: RecorderOptions, tell: Callable[[str], object]) -> None:
        """`tell` is given a message for each trigger whose frames could not all be saved."""
        self._folder, self._options, self._tell = folder, options, tell
        self._ring, self._file_limit = Ring(options.ring_size), folder.limit // _FILE_PARTS
        self._clip: Clip | None = None
        # The latest piece's last timestamp, and when it came by the wall clock.
        self._latest_ns = self._arrival_ns = 0
        self._thread, self._saves = ThreadPoolExecutor(1, "ibwire recorder"), deque[Future[Saved]]()
        self.saved = self.failures = 0

    def add_table(self, table: Table) -> None:
        options = self._options
        matches = table.batch.first_number + apply_filter(table, options.filter).rows
        for piece in self._ring.add(table):
            self._latest_ns, self._arrival_ns = piece.latest_ns, time.monotonic_ns()
            if self._clip:
                self._clip.pieces[piece.numbers] = piece
                self._clip.growth += piece.size
            if options.filter:
                self._add_matches(piece, options.filter.text, select_range(matches, piece.numbers))
            if (clip := self._clip) and (piece.latest_ns > clip.end_ns or clip.growth > options.ring_size // 2):
                self._save()

    def add_update(self, update: Update) -> list[Saved]:
        """Act on an update's findings, and return the files that have been written since the last call."""
        for finding in filter(self._is_chosen, update.findings):
            self._fire(Trigger(finding.code, finding.message, finding.frame_numbers))
        self._save_if_over()
        return self.finish() if update.is_last else self._collect()

    def poll(self) -> bool:
        """Save what is due, and return whether `add_update` has a file or a failure to tell of."""
        self._save_if_over()
        return bool(self._saves and self._saves[0].done())

    def finish(self) -> list[Saved]:
        """Save what is still waiting for later packets, and return the files that have not been returned."""
        self._save()
        self._thread.shutdown()
        return self._collect()

    def _save_if_over(self) -> None:
        silence_ns = time.monotonic_ns() - self._arrival_ns
        if self._clip and self._latest_ns + max(silence_ns - _HELD_NS, 0) > self._clip.end_ns:
            self._save()

    def _is_chosen(self, finding: LiveFinding) -> bool:
        return any(each == finding.severity or fnmatchcase(finding.code, each) for each in self._options.findings)

    def _add_matches(self, piece: Piece, text: str, frames: Ints) -> None:
        """Fire at the first of a piece's matching frames. Those that follow within its file's time join it."""
        while len(frames):
            if not self._clip or all(each.name != _FILTER for each in self._clip.triggers):
                self._fire(Trigger(_FILTER, text, (frames.item(0),)))
                frames = frames[1:]
            assert self._clip
            is_within = piece.batch.times_ns[frames - piece.numbers.start] <= self._clip.end_ns
            joining, frames = tuple(frames[is_within][:EVIDENCE].tolist()), frames[~is_within]
            self._clip.triggers[:] = (
                each._replace(frames=(each.frames + joining)[:EVIDENCE]) if each.name == _FILTER else each
                for each in self._clip.triggers
            )
            if len(frames):
                self._save()

    def _fire(self, trigger: Trigger) -> None:
        """Take from the ring what is near a trigger's frames, or near the present if it has none."""
        pieces, options = list(self._ring), self._options
        held = ((piece, frame) for piece in pieces for frame in trigger.frames if frame in piece.numbers)
        times = [piece.batch.times_ns.item(frame - piece.numbers.start) for piece, frame in held]
        if not pieces or (trigger.frames and not times):
            self._tell(f"warning: {trigger.name} was not saved: its frames had left the ring. Raise --ring")
            return
        start_ns = min(times, default=self._latest_ns) - options.before_ns
        # The frames that came during a silence show how long it was.
        is_silence = trigger.name in ("job.hang", *OF_ONE_PACKET)
        end_ns = (self._latest_ns if is_silence or not times else max(times)) + options.after_ns
        self._clip = clip = self._clip or Clip(start_ns, end_ns)
        clip.start_ns, clip.end_ns = min(clip.start_ns, start_ns), max(clip.end_ns, end_ns)
        clip.triggers.append(trigger)
        near = (each for each in pieces if each.latest_ns >= clip.start_ns)
        clip.pieces |= {each.numbers: each for each in near}

    def _save(self) -> None:
        clip, self._clip = self._clip, None
        if clip:
            if self._saves:  # a slow disk must not make clips pile up in memory
                self._saves[-1].exception()
            self._saves.append(self._thread.submit(save, clip, self._folder, self._file_limit))

    def _collect(self) -> list[Saved]:
        done = []
        while self._saves and self._saves[0].done():
            try:
                done.append(self._saves.popleft().result())
            except CaptureError as error:
                self.failures += 1
                self._tell(str(error))
        self.saved += len(done)
        for path, trigger in ((file.path, each) for file in done for each in file.triggers if each.missing):
            lacks = f"{path} lacks {trigger.missing} of the frames of {trigger.name}"
            self._tell(f"warning: {lacks}. Raise --ring or --disk-limit")
        return done
