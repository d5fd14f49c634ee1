"""The tracker's row for each frame, in temporary files, so that memory does not grow with the capture."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable

import numpy as np

from ibwire.analysis.arrays import NONE
from ibwire.capture.writer import report_write_errors
from ibwire.table.columns import Ints, Records

Scratch = str | os.PathLike[str] | None

_TYPES = {"flow": "i4", "label": "i2"} | dict.fromkeys(("message", "related", "acked_in", "ack_rtt", "round"), "i8")
# The columns that it takes to find all the frames of a finding.
EVIDENCE_COLUMNS = frozenset(("flow", "label", "round"))
_GROWTH = 1 << 20


class _DiskColumn:
    """A number for each frame, or NONE. The file is mapped only during a call, so its pages do not stay resident."""

    def __init__(self, dtype: str, scratch: Scratch) -> None:
        self._dtype, self._size = np.dtype(dtype), 0
        self._name = f"a temporary file in {scratch or tempfile.gettempdir()}"
        with report_write_errors(self._name):
            self._file = tempfile.TemporaryFile(buffering=0, dir=scratch)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def _map(self) -> Ints:
        return np.frombuffer(mmap.mmap(self._file.fileno(), self._size), self._dtype)

    def put(self, frames: Ints, values: Ints) -> None:
        """Set the numbers of some frames, of which there must be one."""
        # The file is not left sparse, since a full disk would then end the process with SIGBUS.
        with report_write_errors(self._name):
            while self._size <= frames.max() * self._dtype.itemsize:
                self._size += self._file.write(b"\xff" * _GROWTH)
        self._map()[frames] = values

    def take(self, frames: Ints) -> Ints:
        """Return the numbers of some frames. Frame NONE has NONE."""
        if not self._size:
            return np.full(len(frames), NONE)
        stored = self._map()
        # No frame has number 0.
        return stored[np.where(frames < len(stored), np.maximum(frames, 0), 0)].astype(np.int64, copy=False)


class FrameLog:
    """Keeps some columns of `engine.ANNOTATION` and `engine.RESEND` by frame number."""

    def __init__(self, columns: Iterable[str], scratch: Scratch) -> None:
        self._columns = {name: _DiskColumn(_TYPES[name], scratch) for name in columns}
        self.has_evidence = self._columns.keys() >= EVIDENCE_COLUMNS
        self.last_frame = 0

    def add(self, annotations: Records, resends: Records) -> None:
        for rows in (each for each in (annotations, resends) if len(each)):
            frames = rows["frame"].copy()
            self.last_frame = max(self.last_frame, int(frames.max()))
            for name in self._columns.keys() & set(rows.dtype.names or ()):
                self._columns[name].put(frames, rows[name])

    def take(self, name: str, frames: Ints) -> Ints:
        return self._columns[name].take(frames)

    def take_labels(self, frames: Ints) -> Ints:
        """Return the `Label` bits of some frames. One that the tracker did not follow has none."""
        return np.maximum(self.take("label", frames), 0)

    def split(self) -> Iterable[Ints]:
        """Yield the numbers of all frames up to the last, some at a time."""
        step = _GROWTH >> 4
        return (np.arange(start, start + step) for start in range(0, self.last_frame + 1, step))
