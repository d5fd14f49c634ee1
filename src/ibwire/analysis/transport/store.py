"""Holds the packets' records by pair of hosts: in memory while they are few, and then in a temporary file."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ibwire.analysis.limits import DEFAULT_LIMITS, Limits
from ibwire.analysis.transport.addresses import mixed
from ibwire.analysis.transport.arrays import grouping_order, total
from ibwire.analysis.transport.packets import PACKET, opaque
from ibwire.capture.writer import report_write_errors
from ibwire.errors import CaptureError
from ibwire.table.columns import Array

BUCKETS = 256

# An array; a file that only this process has open; or the name of one that others can read.
Place = Array | IO[bytes] | str
Folder = str | os.PathLike[str] | None


def bucket_of(one: Array, other: Array) -> Array:
    """The same for both directions between two addresses."""
    return (mixed(np.minimum(one, other), np.maximum(one, other)) % np.uint64(BUCKETS)).astype(np.int64)


def _by_hosts(packets: Array) -> Array:
    return bucket_of(packets["src"], packets["dst"])


class Run(NamedTuple):
    """Records in the order of their buckets, from record `start` of their place on."""

    place: Place
    start: int
    counts: Array


class Part:
    """The packets of some buckets, wherever they are. Those of one bucket are in the order of their frames."""

    def __init__(self, buckets: range, pieces: list[tuple[Place, int, int]]) -> None:
        self.buckets, self._pieces = buckets, pieces

    def __len__(self) -> int:
        return sum(count for _, _, count in self._pieces)

    def load(self) -> Array:
        packets, at = np.empty(len(self), PACKET), 0
        for place, start, count in self._pieces:
            _read(place, start, packets[at : (at := at + count)])
        return packets

    def chunks(self) -> Iterator[Array]:
        """For a part that is too large to load."""
        return (Part(self.buckets, [piece]).load() for piece in self._pieces)


def _read(place: Place, start: int, packets: Array) -> None:
    if isinstance(place, np.ndarray):
        opaque(packets)[:] = opaque(place)[start : start + len(packets)]
        return
    with Path(place).open("rb", buffering=0) if isinstance(place, str) else nullcontext(place) as file:
        file.seek(start * PACKET.itemsize)
        if file.readinto(packets.view(np.uint8).data) != packets.nbytes:  # type: ignore[attr-defined]
            raise CaptureError(f"{file.name}: this temporary file was cut short")


class Store:
    def __init__(
        self,
        folder: Folder = None,
        limits: Limits = DEFAULT_LIMITS,
        *,
        is_shared: bool = False,
        bucket: Callable[[Array], Array] = _by_hosts,
    ) -> None:
        """A store that `is_shared` puts all in a file that outlasts it, and its `runs` can go to another process."""
        self.folder, self.limits, self._is_shared, self._bucket = folder, limits, is_shared, bucket
        self.runs: list[Run] = []
        self._waiting: list[Array] = []
        self._room = 0 if is_shared else limits.in_memory
        self._file: IO[bytes] | None = None
        self._written = 0

    def add(self, packets: Array) -> None:
        self._waiting.append(packets)
        if sum(map(len, self._waiting)) >= self.limits.sorted_at_once:
            self.flush()

    def flush(self) -> None:
        if not any(map(len, self._waiting)):
            return
        packets, self._waiting = np.concatenate(list(map(opaque, self._waiting))).view(PACKET), []
        buckets = self._bucket(packets)
        records, counts = packets.take(grouping_order(buckets)), total(buckets, BUCKETS).astype(np.int32)
        if len(records) <= self._room:
            self._room -= len(records)
            self.runs.append(Run(records, 0, counts))
            return
        folder = self.folder or tempfile.gettempdir()
        with report_write_errors(f"a temporary file in {folder} (--scratch or TMPDIR sets another place)"):
            file = self._file = self._file or self._new_file()
            file.write(records.view(np.uint8).data)
            file.flush()
        self.runs.append(Run(file.name if self._is_shared else file, self._written, counts))
        self._written += len(records)

    def _new_file(self) -> IO[bytes]:
        if self._is_shared:
            return tempfile.NamedTemporaryFile(dir=self.folder, delete=False)
        return tempfile.TemporaryFile(dir=self.folder)

    def parts(self) -> Iterator[Part]:
        """Some buckets at a time. They depend on the packets alone, and not on where the runs end."""
        self.flush()
        counts = np.array([run.counts for run in self.runs], np.int32).reshape(-1, BUCKETS)
        bounds = np.pad(np.cumsum(counts, axis=1, dtype=np.int32), [(0, 0), (1, 0)])
        before, first, most = bounds.sum(axis=0), 0, self.limits.loaded_together
        for stop in range(1, BUCKETS + 1):
            if stop == BUCKETS or (before[stop] > before[first] and before[stop + 1] - before[first] > most):
                edges = zip(self.runs, bounds[:, first].tolist(), bounds[:, stop].tolist(), strict=True)
                yield Part(range(first, stop), [(run.place, run.start + a, b - a) for run, a, b in edges if b > a])
                first = stop

    def close(self) -> None:
        """A shared store's runs stay good."""
        if self._is_shared:
            self.flush()
        if self._file:
            self._file.close()
        self._file = None
