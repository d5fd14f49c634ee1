"""The tracker's row for each frame, in temporary files, so that memory does not grow with the capture."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable

import numpy as np

from ibwire.capture.errors import describe_temporary_file
from ibwire.capture.writer import report_write_errors
from ibwire.table.columns import Ints, Records

Scratch = str | os.PathLike[str] | None

_TYPES = {"flow": "i4", "label": "i2"} | dict.fromkeys(("message", "related", "acked_in", "ack_rtt", "round"), "i8")
# Of a message's first frame: the first frame of its I/O, and if it is the completion, the latency. Of that first frame:
# the I/O's number and protocol.
_TYPES |= {"io": "i8", "io_latency": "i8", "io_number": "i8", "io_protocol": "i1"}
# The columns that it takes to find all the frames of a finding.
EVIDENCE_COLUMNS = frozenset(("flow", "label", "round"))
# So many frames stay in memory, a power of two; an eighth of them is written at a time.
_RECENT, _STEP = 1 << 19, 1 << 16


class _DiskColumn:
    """A number for each frame, or NONE. The file is mapped only during a call, so its pages do not stay resident.

    Most numbers come for recent frames, which stay in a ring until they can be appended to the file. They are kept
    inverted, so that NONE is 0 and a small capture leaves most of the ring untouched.
    """

    def __init__(self, dtype: str, scratch: Scratch) -> None:
        self._name, self._stored = describe_temporary_file(scratch), 0
        self._recent = np.zeros(_RECENT, dtype)
        with report_write_errors(self._name):
            self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def _map(self) -> Ints:
        return np.frombuffer(mmap.mmap(self._file.fileno(), 0), self._recent.dtype)

    def put(self, frames: Ints, values: Ints, first: int, last: int) -> None:
        """Set the numbers of some frames, which are from `first` to `last`."""
        while last >= self._stored + _RECENT:
            oldest = self._recent[self._stored % _RECENT :][: _RECENT // 8]
            with report_write_errors(self._name):
                self._file.write(oldest.data)
                self._file.flush()
            oldest[:], self._stored = 0, self._stored + len(oldest)
        values = np.invert(values, dtype=self._recent.dtype, casting="unsafe")
        if first < self._stored:
            is_old = frames < self._stored
            self._map()[frames[is_old]] = values[is_old]
            frames, values = frames[~is_old], values[~is_old]
        self._recent[frames & _RECENT - 1] = values

    def take(self, frames: Ints) -> Ints:
        """Return the numbers of some frames. Frame NONE has NONE."""
        # No frame has number 0.
        frames, last = np.maximum(frames, 0), frames.max(initial=0)
        if last < self._stored:
            return np.invert(self._map().take(frames), dtype=np.int64)
        values: Ints = self._recent.take(frames & _RECENT - 1) * (frames < self._stored + _RECENT)
        if (is_old := frames < self._stored).any():
            values[is_old] = self._map()[frames[is_old]]
        return np.invert(values, dtype=np.int64)


class FrameLog:
    """Keeps some columns of `rows.ANNOTATION` and `rows.RESEND` by frame number."""

    def __init__(self, columns: Iterable[str], scratch: Scratch) -> None:
        self._columns = {name: _DiskColumn(_TYPES[name], scratch) for name in columns}
        self.has_evidence = self._columns.keys() >= EVIDENCE_COLUMNS
        self.has_only_labels = self._columns.keys() == {"label"}
        self.last_frame = 0

    def add(self, annotations: Records, resends: Records) -> None:
        for rows in (each for each in (annotations, resends) if len(each)):
            frames = rows["frame"].copy()
            first, last = int(frames.min()), int(frames.max())
            self.last_frame = max(self.last_frame, last)
            for name in self._columns.keys() & set(rows.dtype.names or ()):
                self._columns[name].put(frames, rows[name], first, last)

    def put(self, name: str, frames: Ints, values: Ints) -> None:
        """Set the numbers of some frames, if that column is kept."""
        if name in self._columns and len(frames):
            self._columns[name].put(frames, values, int(frames.min()), int(frames.max()))

    def take(self, name: str, frames: Ints) -> Ints:
        return self._columns[name].take(frames)

    def take_labels(self, frames: Ints) -> Ints:
        """Return the `Label` bits of some frames. One that the tracker did not follow has none."""
        return np.maximum(self.take("label", frames), 0)

    def split(self) -> Iterable[Ints]:
        """Yield the numbers of all frames up to the last, some at a time."""
        return (np.arange(start, start + _STEP) for start in range(0, self.last_frame + 1, _STEP))
