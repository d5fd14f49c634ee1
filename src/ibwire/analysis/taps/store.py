"""Holds several taps' records by pair of hosts: in memory while they are few, and then in a temporary file."""

import os
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

import numpy as np

from ibwire.analysis.arrays import argsort_groups, mix, sum_by_group
from ibwire.analysis.limits import Limits
from ibwire.capture.errors import describe_temporary_file
from ibwire.capture.writer import report_write_errors
from ibwire.errors import CaptureError
from ibwire.table.columns import Ints, Records
from ibwire.transport.gather import FIELDS

BUCKETS = 256
_NARROW = {
    "i4": "qp psn flags interface",
    "u4": "number r_key icrc header_crc immediate",
    "u2": "size ip_id src_port p_key",
    "u1": "opcode syndrome ttl",
    "i1": "dscp priority",
}
_TYPES = {name: kind for kind, names in _NARROW.items() for name in names.split()}
# One of the tracker's records, in half the bytes.
PACKET = np.dtype([(name, _TYPES.get(name, "i8")) for name in FIELDS])

Folder = str | os.PathLike[str] | None


def view_opaque(packets: Records) -> Records:
    """Return the packets as opaque items, which NumPy copies whole and not field by field."""
    return packets.view(f"V{PACKET.itemsize}")


def bucket_by_hosts(packets: Records) -> Ints:
    """Return a bucket for each packet, the same for both directions between two hosts."""
    result: Ints = mix(np.minimum(packets["src"], packets["dst"]), np.maximum(packets["src"], packets["dst"])) % BUCKETS
    return result


class Run(NamedTuple):
    """Records in the order of their buckets, from record `start` of their array or file on."""

    place: Records | IO[bytes]
    start: int
    counts: Ints


class Part:
    """The packets of some buckets, wherever they are. Those of one bucket are in the order of their frames."""

    def __init__(self, buckets: range, pieces: list[tuple[Records | IO[bytes], int, int]]) -> None:
        self.buckets, self._pieces = buckets, pieces

    def __len__(self) -> int:
        return sum(count for _, _, count in self._pieces)

    def load(self) -> Records:
        packets, at = np.empty(len(self), PACKET), 0
        for place, start, count in self._pieces:
            _read(place, start, packets[at : (at := at + count)])
        return packets

    def iter_chunks(self) -> Iterator[Records]:
        """Yield the packets a few at a time, for a part that is too large to load."""
        return (Part(self.buckets, [piece]).load() for piece in self._pieces)


def _read(place: Records | IO[bytes], start: int, packets: Records) -> None:
    if isinstance(place, np.ndarray):
        view_opaque(packets)[:] = view_opaque(place)[start : start + len(packets)]
        return
    place.seek(start * PACKET.itemsize)
    if place.readinto(packets.view(np.uint8).data) != packets.nbytes:  # type: ignore[attr-defined]
        raise CaptureError("a temporary file was cut short")


class Store:
    """Sorts packets into buckets as they are added."""

    def __init__(self, folder: Folder, limits: Limits, bucket: Callable[[Records], Ints] = bucket_by_hosts) -> None:
        self.folder, self.limits, self.bucket = folder, limits, bucket
        self._runs: list[Run] = []
        self._waiting: list[Records] = []
        self._room, self._written = limits.in_memory, 0
        self._file: IO[bytes] | None = None

    def add(self, packets: Records) -> None:
        self._waiting.append(packets)
        if sum(map(len, self._waiting)) >= self.limits.sorted_at_once:
            self._flush()

    def _flush(self) -> None:
        if not any(map(len, self._waiting)):
            return
        packets, self._waiting = np.concatenate(list(map(view_opaque, self._waiting))).view(PACKET), []
        buckets = self.bucket(packets)
        records, counts = packets.take(argsort_groups(buckets)), sum_by_group(buckets, BUCKETS).astype(np.int32)
        if len(records) <= self._room:
            self._room -= len(records)
            self._runs.append(Run(records, 0, counts))
            return
        with report_write_errors(describe_temporary_file(self.folder)):
            file = self._file = self._file or tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
            file.write(records.view(np.uint8).data)
            file.flush()
        self._runs.append(Run(file, self._written, counts))
        self._written += len(records)

    def iter_parts(self) -> Iterator[Part]:
        """Yield some buckets at a time. They depend on the packets alone, and not on where the runs end."""
        self._flush()
        counts = np.array([run.counts for run in self._runs], np.int32).reshape(-1, BUCKETS)
        bounds = np.pad(np.cumsum(counts, axis=1, dtype=np.int32), [(0, 0), (1, 0)])
        before, first, most = bounds.sum(axis=0), 0, self.limits.loaded_together
        for stop in range(1, BUCKETS + 1):
            if stop == BUCKETS or (before[stop] > before[first] and before[stop + 1] - before[first] > most):
                edges = zip(self._runs, bounds[:, first].tolist(), bounds[:, stop].tolist(), strict=True)
                yield Part(range(first, stop), [(run.place, run.start + a, b - a) for run, a, b in edges if b > a])
                first = stop

    def close(self) -> None:
        if self._file:
            self._file.close()
