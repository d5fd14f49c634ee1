"""Reading the files of a capture as tables. Small files share a table, since each table has a cost of its own."""

from collections.abc import Generator, Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import accumulate, chain

import numpy as np

from ibwire.capture.analysis_fields import NO_ANALYSIS
from ibwire.capture.batch import COLUMNS, Batch
from ibwire.capture.file_sets import FileSet
from ibwire.capture.files import FrameReader
from ibwire.capture.frames import Frame
from ibwire.capture.limits import BATCH_LIMITS
from ibwire.codec import registry
from ibwire.table.checksums import detect_roce_ports
from ibwire.table.columns import Bools, Column, Ints
from ibwire.table.pipeline import read_tables
from ibwire.table.table import Table

# The most bytes, after decompression, of a file that may share a table.
SMALL_FILE_SIZE = 2 << 20


def read_files(
    files: FileSet, tap: str | None = None, *, numbered: bool = True, only: range | None = None
) -> Generator[Table, None, None]:
    """Yield the tables of a tap's files. The arguments are those of `FileSet.map_files`."""
    # An analysis has its fields file by file.
    if len(files.inputs) == 1 or files.analysis is not NO_ANALYSIS:
        yield from files.map_files(read_tables, tap, numbered=numbered, only=only)
    else:
        joiner = _Joiner(numbered=numbered)
        yield from files.map_files(joiner.read, tap, numbered=numbered, only=only)
        yield from joiner.flush()


class _Joiner:
    """Holds the batches of small files back until they fill a table."""

    def __init__(self, *, numbered: bool) -> None:
        self._numbered = numbered
        # Each file's reader, as it was before its first frame, and its batches.
        self._held: list[tuple[FrameReader, list[Batch]]] = []
        self._size = self._frames = 0

    def read(self, file: FrameReader) -> Iterator[Table]:
        if self._size >= BATCH_LIMITS.buffer_size or self._frames >= BATCH_LIMITS.max_frames:
            yield from self.flush()
        rest, batches, size, is_small = file.reader.batches(), [], 0, True
        try:
            while is_small and (batch := next(rest, None)):
                batches.append(batch)
                size += len(batch.data)
                # Frames without a time, and unknown links, are described by what their own file says.
                is_usual = bool(batch.has_time.all()) and not file.reader.metadata.unknown_link_types
                is_small = is_usual and size <= SMALL_FILE_SIZE
        finally:  # the frames before any damage are delivered
            if is_small and batches:
                self._hold(file, batches, size)
        if not is_small:
            yield from self.flush()
            file.reader.set_batches(chain(batches, rest))
            yield from read_tables(file)

    def _hold(self, file: FrameReader, batches: list[Batch], size: int) -> None:
        self._held.append((copy(file), batches))
        file.count = sum(map(len, batches))
        file.own_first_ns, file.own_last_ns = int(batches[0].times_ns[0]), int(batches[-1].times_ns[-1])
        self._size, self._frames = self._size + size, self._frames + file.count

    def flush(self) -> Iterator[Table]:
        """Yield the tables of the files that were held back."""
        held, self._held, self._size, self._frames = self._held, [], 0, 0
        if not held:
            return
        first, joined = held[0][0], _join([batch for _, batches in held for batch in batches])
        # A detected port holds for its own file alone.
        if detect_roce_ports(Table(joined, udp_ports=first.udp_ports).groups):
            for file, batches in held:
                yield from _read_held(file, batches)
        else:
            names, counts = [file.name for file, _ in held], [sum(map(len, batches)) for _, batches in held]
            bounds = np.cumsum([0, *counts])
            yield from (JoinedTable(each, names, bounds, self._numbered) for each in _read_held(first, [joined]))


def _read_held(file: FrameReader, batches: list[Batch]) -> Iterator[Table]:
    file.reader.set_batches(iter(batches))
    try:
        yield from read_tables(file)
    finally:
        file.close()


def _join(batches: Sequence[Batch]) -> Batch:
    """Return the frames of some batches as one, numbered from 1."""
    counts, sizes = list(map(len, batches)), [len(each.data) for each in batches]
    columns = {name: np.concatenate([getattr(each, name) for each in batches]) for name in COLUMNS}
    columns["starts"] += np.repeat(np.cumsum(sizes) - sizes, counts)
    firsts = zip(batches, accumulate(counts, initial=0), strict=False)
    comments = {first + row: text for each, first in firsts for row, text in each.comments.items()}
    data = b"".join([each.data for each in batches])
    return replace(batches[0], data=data, first_number=1, comments=comments, **columns)


class JoinedTable(Table):
    """A table of several whole files. Its `file` is the first."""

    def __init__(self, table: Table, files: list[str], bounds: Ints, numbered: bool) -> None:
        """`bounds` are 0 and the row after each file. Unless `numbered`, each file's frames start at 1."""
        vars(self).update(vars(table))
        self.files, self.bounds, self._numbered = files, bounds, numbered

    def where(self, keep: Bools) -> Table:
        return JoinedTable(super().where(keep), self.files, self.bounds, self._numbered)

    def occurrences(self, name: str) -> list[Column]:
        match len(self) and registry.lookup(name)[0].name:
            case "frame.file":
                return [Column(self._locate(self.rows)[0], None, self.files)]
            case "frame.number":
                return [Column(self._locate(self.rows)[1])]
        return super().occurrences(name)

    def frame(self, row: int) -> Frame:
        frame, (at, number) = super().frame(row), self._locate(np.array(row))
        frame._file, frame._record = self.files[at], frame._record._replace(number=int(number))
        return frame

    def _locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """Return the index of each row's file, and its frame number."""
        at = self.bounds.searchsorted(rows, "right") - 1
        return at, self.batch.first_number + rows - (0 if self._numbered else self.bounds[at])


def list_files(table: Table) -> tuple[list[str], Ints]:
    """Return the files that have frames in a table's batch, and their bounds: 0, and the row after each."""
    if isinstance(table, JoinedTable):
        return table.files, table.bounds
    return [table.file or ""], np.array([0, len(table.batch)])
