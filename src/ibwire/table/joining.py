"""Reading the files of a capture as tables. Small files share a table, since each table has a cost of its own."""

from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, takewhile
from typing import NamedTuple

import numpy as np

from ibwire.capture import pcap
from ibwire.capture.analysis_fields import NO_ANALYSIS
from ibwire.capture.batch import COLUMNS, Batch
from ibwire.capture.batch.formats import parse_pcap
from ibwire.capture.file_sets import CaptureFile, FileSet, InputFile
from ibwire.capture.frames import Frame
from ibwire.capture.limits import BATCH_LIMITS
from ibwire.capture.reader import open_capture, read_start
from ibwire.capture.stream import Stream
from ibwire.codec import registry
from ibwire.errors import CaptureError
from ibwire.style import to_valid_text
from ibwire.table.checksums import find_good_roce
from ibwire.table.columns import Bools, Column, Ints
from ibwire.table.pipeline import read_tables
from ibwire.table.table import Table

# The most bytes of a file that may share a table, and the most files in one.
SMALL_FILE_SIZE, _MAX_FILES = 2 << 20, 500
# A generous guess, since a file that turns out to be large is decompressed again.
_COMPRESSION_RATIO = 8


class _Joined(NamedTuple):
    """The frames of several whole files."""

    batch: Batch
    # 0, and then the row after each file.
    bounds: Ints
    # See `CaptureFile`.
    dropped: list[int | None]


def read_files(
    files: FileSet, tap: str | None = None, *, numbered: bool = True, only: Sequence[int] | None = None
) -> Generator[Table, None, None]:
    """Yield the tables of a tap's files. The arguments are those of `FileSet.map_files`."""
    indices, at = only or files.list_indices(tap), 0
    while at < len(indices):
        sources, joined = [files.inputs[index] for index in indices[at : at + _MAX_FILES]], None
        # An analysis has its fields file by file.
        if sources[1:] and files.analysis is NO_ANALYSIS:
            joined = _join_pcaps(sources) or _join_captures(sources)
        own = indices[at : at + (len(joined.dropped) if joined else 1)]
        # A detected port holds for its own file alone.
        if joined and not len(find_good_roce(Table(joined.batch, udp_ports=files.udp_ports).groups)[0]):
            yield _make_table(files, own, joined, numbered=numbered)
        else:
            yield from files.map_files(read_tables, numbered=numbered, only=own)
        at += len(own)


def _make_table(files: FileSet, indices: Sequence[int], joined: _Joined, *, numbered: bool) -> Table:
    """Return the table of some files, and count them as read."""
    (batch, bounds, dropped), sources = joined, [files.inputs[index] for index in indices]
    with files.open(indices[0], numbered=numbered) as file:
        file.reader.set_batches(iter([batch]))
        (table,) = read_tables(file)
    extents = np.stack([np.diff(bounds), batch.times_ns[bounds[:-1]], batch.times_ns[bounds[1:] - 1]], axis=1).tolist()
    for source, (frames, first_ns, last_ns), drops in zip(sources, extents, dropped, strict=True):
        files.add_file(source, CaptureFile(source.name, source.tap, frames, first_ns, last_ns, None, drops))
        files.count_bytes(source)
    return JoinedTable(table, [to_valid_text(each.name) for each in sources], bounds, numbered)


def _join_pcaps(sources: Sequence[InputFile]) -> _Joined | None:
    """Join the first files, if they are small pcaps with the same header. Their records are parsed all at once."""
    header, bodies, total = b"", list[memoryview](), 0
    for each in sources:
        content = read_start(each.source, size + 1) if 0 < (size := each.size or 0) <= SMALL_FILE_SIZE else b""
        header = header or content[: pcap.FILE_HEADER_SIZE]
        if header[:4] not in pcap.MAGIC or not content.startswith(header) or not len(header) < len(content) == size:
            break
        bodies.append(memoryview(content)[len(header) :])
        if (total := total + size) >= BATCH_LIMITS.buffer_size:
            break
    with suppress(CaptureError):
        data = memoryview(b"".join(bodies))
        if bodies[1:] and (parsed := parse_pcap(pcap.PcapParser(Stream(iter([header]))), data, BATCH_LIMITS)):
            ends, is_odd = np.cumsum(list(map(len, bodies))), parsed.is_rare | (parsed.rows.drops > 0)
            rows = parsed.bounds.searchsorted(ends).clip(max=len(is_odd))
            # A file that ends inside a record would make nonsense of those after it.
            is_good = (parsed.bounds[rows] == ends) & (is_odd.cumsum()[rows - 1] == 0)
            if (count := int(np.logical_and.accumulate(is_good).sum())) > 1:
                return _Joined(parsed.rows.head(int(rows[count - 1])), np.r_[0, rows[:count]], [None] * count)
    return None


def _join_captures(sources: Sequence[InputFile]) -> _Joined | None:
    """Join the first files, of any format, if they are small and undamaged."""
    batches, bounds, dropped, size = list[Batch](), [0], list[int | None](), 0
    for own, drops in takewhile(lambda loaded: loaded[0], map(_load_small, sources)):
        batches += own
        bounds.append(bounds[-1] + sum(map(len, own)))
        dropped.append(drops)
        size += sum(len(each.data) for each in own)
        if size >= BATCH_LIMITS.buffer_size or bounds[-1] >= BATCH_LIMITS.max_frames:
            break
    return _Joined(_join(batches), np.array(bounds), dropped) if dropped[1:] else None


def _load_small(source: InputFile) -> tuple[list[Batch], int | None]:
    """Return a file's batches and its drops; or no batches, if it is to be read alone."""
    if (stored := source.size or 0) > SMALL_FILE_SIZE:
        return [], None
    batches, size = list[Batch](), 0
    with suppress(CaptureError), open_capture(source.source) as reader:
        if reader.is_compressed and stored * _COMPRESSION_RATIO > SMALL_FILE_SIZE:
            return [], None
        for batch in reader.batches(BATCH_LIMITS._replace(buffer_size=SMALL_FILE_SIZE)):
            batches.append(batch)
            size += len(batch.data)
            # What is said of frames without a time, and of unknown links, depends on their file.
            if size > SMALL_FILE_SIZE or reader.metadata.unknown_link_types or not batch.has_time.all():
                return [], None
        return batches, reader.metadata.drops
    return [], None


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
