"""The time of a live capture, which must go on while no frame comes."""

import time
from bisect import bisect_left
from collections import deque

from ibwire.analysis.watch.reading import Arrival

SECOND = 10**9
# Silence on the input is silence on the link after so long: libpcap holds packets for up to a second. An input that is
# not known to keep time gets longer, since its writer may only be slow.
_GRACE_NS, _LONG_GRACE_NS = 3 * SECOND // 2, 4 * SECOND
# Timestamps are of the present if they are this close to the time of day.
_PRESENT_NS = 5 * SECOND
# A replay keeps time if it has for so long, to within this.
_PACED_NS, _JITTER_NS = SECOND, SECOND // 3
_BATCHES_KEPT = 1024


class Clock:
    """Relates the capture's timestamps to the wall clock. `is_live` says that frames are captured as they come."""

    def __init__(self, *, is_live: bool) -> None:
        self.is_live, self._is_present = is_live, False
        self.frames = 0
        self.first_ns: int | None = None
        # The latest timestamp, from the first; and how long the input has been silent since, by the wall clock.
        self._last_ns = self.silence_ns = 0
        # For so much of that silence, nothing was capturing.
        self.uncaptured_ns = 0
        self._steady_ns = self._link_ns = self._read_ns = 0
        self._is_cut = False
        # When the last batch was read, less its timestamp; and the same at the start of a run that has kept time.
        self._offset_ns = self._run_offset_ns = self._run_start_ns = 0
        self._has_kept_time = False
        self._least_offset_ns: int | None = None
        # The last frame of each recent batch, and `steady_ns` then.
        self._batches = deque[tuple[int, int]](maxlen=_BATCHES_KEPT)

    def add(self, arrival: Arrival) -> None:
        events, before = arrival.events, self._last_ns
        self.frames, self.first_ns = arrival.frames, events.first_ns
        self._last_ns = max(before, events.last_ns - events.first_ns)
        self._steady_ns += max(
            self._last_ns - before, self.silence_ns, arrival.read_ns - (self._read_ns or arrival.read_ns)
        )
        self._read_ns = arrival.read_ns
        self._link_ns += max(self._last_ns - before, self.quiet_ns)
        self._batches.append((self.frames, self._steady_ns))
        self._is_present |= abs(time.time_ns() - events.last_ns) < _PRESENT_NS
        self._offset_ns, self._is_cut = arrival.read_ns - self._last_ns, arrival.is_cut
        if abs(self._offset_ns - self._run_offset_ns) > _JITTER_NS:
            self._run_offset_ns, self._run_start_ns = self._offset_ns, self._last_ns
        self._has_kept_time |= self._last_ns - self._run_start_ns >= _PACED_NS
        # After a silence there is no backlog, whatever the two clocks have drifted.
        if self._least_offset_ns is None or self.silence_ns > _JITTER_NS or self._offset_ns < self._least_offset_ns:
            self._least_offset_ns = self._offset_ns
        self.silence_ns = self.uncaptured_ns = 0

    @property
    def is_real(self) -> bool:
        """Whether the frames are of the present, and no replay."""
        return self.is_live or self._is_present

    @property
    def keeps_time(self) -> bool:
        """Whether frames come at the pace of their timestamps."""
        return self.is_real or self._has_kept_time

    @property
    def steady_ns(self) -> int:
        """A time that advances with the timestamps or with the wall clock, whichever is faster."""
        return self._steady_ns + self.silence_ns

    @property
    def link_ns(self) -> int:
        """A time that advances with the timestamps, and while the input's silence is surely the link's."""
        return self._link_ns + self.quiet_ns

    @property
    def last_ns(self) -> int:
        """The latest timestamp, from the first."""
        return self._last_ns

    @property
    def quiet_ns(self) -> int:
        """How long the link has surely been silent. A writer that stops inside a record is holding frames back."""
        grace = _GRACE_NS if self.keeps_time else _LONG_GRACE_NS
        return 0 if self._is_cut else max(self.silence_ns - self.uncaptured_ns - grace, 0)

    @property
    def lag_ns(self) -> int:
        """How much later than usual the last batch was read."""
        is_behind = self.keeps_time and self.silence_ns <= _JITTER_NS
        return self._offset_ns - (self._least_offset_ns or 0) if is_behind else 0

    def find_time(self, frame: int) -> int:
        """Return a `steady_ns` by which a frame had come. What has no frame, and so 0, is dated by the last batch."""
        return self._batches[bisect_left(self._batches, (frame,)) if 0 < frame <= self.frames else -1][1]
