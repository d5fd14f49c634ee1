"""Keeps a capture's columns in temporary files, and reads any of its frames again."""

import io
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from tempfile import TemporaryFile
from threading import Lock

import numpy as np

from ibwire.analysis.diff.byte_ranges import ByteRanges
from ibwire.capture.batch import Batch
from ibwire.capture.errors import describe_error, describe_temporary_file
from ibwire.capture.reader import FilePosition
from ibwire.capture.writer import report_write_errors
from ibwire.errors import CaptureError
from ibwire.table.columns import Array, Ints, Records
from ibwire.table.table import Table

# Where a frame's bytes are, and what else it takes to decode them.
_LOCATION = np.dtype(
    [
        ("number", "i8"),
        # In the temporary file if `is_copied`, and else in the capture.
        ("offset", "i8"),
        # The hash of its faults, which is stored here to be read with the rest.
        ("faults", "i8"),
        ("size", "u4"),
        ("wire_length", "u4"),
        # A hash of its first bytes, which shows whether the capture has been overwritten since.
        ("hash", "u4"),
        ("link", "u1"),
        ("storage", "u1"),
        # Which of the store's sets of RoCE ports it was decoded with: a detected port holds only from some frame on.
        ("ports", "u1"),
        ("is_copied", "?"),
    ],
    align=True,
)
_HASHED_SIZE = 64
# Reading over a gap of so many bytes is quicker than another system call.
_MAX_GAP = 2048
_MAX_FRAMES_AT_ONCE, _MAX_BYTES_AT_ONCE = 1 << 15, 16 << 20
# Threads share the files, and Windows has no `pread`.
_SEEKING = Lock()


class _Spool:
    """A temporary file that arrays are appended to."""

    def __init__(self, files: ExitStack) -> None:
        self._name = describe_temporary_file(setting="TMPDIR")
        with report_write_errors(self._name):
            self.file = files.enter_context(TemporaryFile(buffering=0))  # noqa: SIM115

    def append(self, values: Array) -> int:
        """Write an array, and return its offset."""
        offset, rest = self.file.seek(0, os.SEEK_END), np.ascontiguousarray(values).view(np.uint8).data
        with report_write_errors(self._name):
            while rest:
                rest = rest[self.file.write(rest) :]
        return offset


class ColumnStore:
    """Named columns that are written a part at a time, and loaded whole."""

    def __init__(self, files: ExitStack) -> None:
        self._spool = _Spool(files)
        # The offset and size in bytes of each part.
        self._parts = defaultdict[str, list[tuple[int, int]]](list)
        self._types: dict[str, np.dtype[np.generic]] = {}

    def append(self, columns: dict[str, Array]) -> None:
        for name, values in columns.items():
            self._types[name] = values.dtype
            self._parts[name].append((self._spool.append(values), values.nbytes))

    def load(self, name: str) -> Array:
        offsets, sizes = np.array(self._parts[name], np.int64).reshape(-1, 2).T
        column = _read_joined(self._spool.file.fileno(), offsets, sizes)
        return column.view(self._types.get(name, np.int64))


class FrameStore:
    """The frames of a capture by position. They are read again from its file, or copied where that cannot be done."""

    def __init__(self, name: str, files: ExitStack) -> None:
        self._name, self._files = name, files
        self._locations, self._copies = _Spool(files), _Spool(files)
        self._capture: int | None = None
        self._port_sets: list[tuple[int, ...]] = []

    @staticmethod
    def locate(table: Table, frames: ByteRanges, faults: Array) -> Records:
        """Return what `append` needs of a table's `frames`. This may run on any thread."""
        batch, rows, locations = table.batch, table.rows, np.zeros(len(table), _LOCATION)
        locations["number"], locations["link"] = batch.first_number + rows, batch.links[rows]
        locations["size"], locations["wire_length"] = frames.sizes, batch.wire_lengths[rows]
        locations["storage"] = 0 if table.storage is None else table.storage[rows]
        locations["hash"], locations["faults"] = _hash_heads(frames), faults
        return locations

    def keep_open(self, position: FilePosition) -> None:
        """Keep the capture's file open after its reader is closed."""
        if self._capture is None:
            self._capture = os.dup(position.descriptor)
            self._files.callback(os.close, self._capture)

    def append(
        self, frames: ByteRanges, locations: Records, position: FilePosition | None, udp_ports: tuple[int, ...]
    ) -> None:
        """Add the frames of a batch whose data is at `position` in the file, if it is known where."""
        if position:
            locations["offset"] = position.offset + frames.starts
        else:
            copied = frames.copy()
            locations["offset"], locations["is_copied"] = self._copies.append(copied.data) + copied.starts, True
        if udp_ports not in self._port_sets:
            self._port_sets.append(udp_ports)
        locations["ports"] = self._port_sets.index(udp_ports)
        self._locations.append(locations)

    def look_up(self, positions: Ints) -> Records:
        """Return the locations of some frames."""
        offsets, sizes = positions.astype(np.int64) * _LOCATION.itemsize, np.full(len(positions), _LOCATION.itemsize)
        return _read_ranges(self._locations.file.fileno(), offsets, sizes).copy().data.view(_LOCATION)

    def read(self, locations: Records) -> Table:
        """Return a table of the frames at some locations, which are one part of `look_up_in_parts`."""
        sizes, is_copied = locations["size"].astype(np.int64), locations["is_copied"]
        parts, starts, end = [], np.empty_like(sizes), 0
        for descriptor, rows in ((self._capture, ~is_copied), (self._copies.file.fileno(), is_copied)):
            if descriptor is not None and rows.any():
                try:
                    part = _read_ranges(descriptor, locations["offset"][rows], sizes[rows])
                except OSError as error:
                    raise CaptureError(f"{self._name}: cannot read: {describe_error(error)}") from error
                starts[rows], end = part.starts + end, end + len(part.data)
                parts.append(part.data)
        data = np.concatenate(parts) if parts[1:] else parts[0]
        if (is_changed := _hash_heads(ByteRanges(data, starts, sizes)) != locations["hash"]).any():
            number = locations["number"][is_changed.argmax()]
            raise CaptureError(f"{self._name}: frame {number}: the file changed while it was being compared")
        zeros = np.zeros_like(sizes)
        wire_lengths, links = locations["wire_length"].astype(np.int64), locations["link"].copy()
        batch = Batch(data.data, 1, starts, sizes, wire_lengths, zeros, zeros > 0, links, zeros, zeros, zeros, {})
        table = Table(batch, udp_ports=self._port_sets[locations["ports"][0]])
        table.set_storage(locations["storage"].copy() if locations["storage"].any() else None)
        return table


def look_up_in_parts(*sides: tuple[FrameStore, Ints]) -> Iterator[list[Records]]:
    """Yield the locations of as many frames of each store, as many at a time as are to be read together."""
    for start in range(0, len(sides[0][1]), _MAX_FRAMES_AT_ONCE):
        found = [store.look_up(positions[start : start + _MAX_FRAMES_AT_ONCE]) for store, positions in sides]
        ends = np.max([each["size"] for each in found], axis=0).cumsum(dtype=np.int64)
        keys = [ends // _MAX_BYTES_AT_ONCE, *(each["ports"] for each in found)]
        cuts = np.flatnonzero(np.diff(keys).any(axis=0)) + 1
        yield from map(list, zip(*(np.split(each, cuts) for each in found), strict=True))


def _hash_heads(frames: ByteRanges) -> Array:
    return frames.head(_HASHED_SIZE).hash().astype(np.uint32)


def _read_ranges(descriptor: int, offsets: Ints, sizes: Ints) -> ByteRanges:
    """Read some ranges of a file, neighbours together."""
    order = np.argsort(offsets, kind="stable")
    starts, stops = offsets[order], np.maximum.accumulate((offsets + sizes)[order])
    is_first = np.append(True, starts[1:] - stops[:-1] > _MAX_GAP)
    run_starts = starts[is_first]
    run_sizes = stops[np.append(is_first[1:], True)] - run_starts
    places, data = run_sizes.cumsum() - run_sizes, _read_joined(descriptor, run_starts, run_sizes)
    moved = np.empty_like(starts)
    moved[order] = starts + (places - run_starts)[is_first.cumsum() - 1]
    return ByteRanges(data, moved, sizes)


def _read_joined(descriptor: int, offsets: Ints, sizes: Ints) -> Array:
    """Return the bytes of some ranges of a file, one after the other. What lies past its end reads as zeros."""
    data = np.zeros(sizes.sum(), np.uint8)
    rest = data.data
    with _SEEKING, io.FileIO(descriptor, closefd=False) as file:
        for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True):
            file.seek(offset)
            file.readinto(rest[:size])
            rest = rest[size:]
    return data
