"""Writes the flight recorder's files: which frames fit, their comments, and a folder with a limit."""

import os
import re
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO, NamedTuple

import numpy as np

from ibwire.analysis.watch.ring import Piece, select_range
from ibwire.capture.batch_writer import RecordBatch
from ibwire.capture.record import COMMENT, MAX_DROPS, Metadata, Record
from ibwire.capture.writer import report_write_errors, write_records
from ibwire.table.columns import Ints

SAVED_NAME = re.compile(r"ibwire-\d{8}-\d{6}-[\w.-]+\.pcapng$")
# At most so many bytes of a file are not packet data or comment: for each frame, and once.
_FRAME_OVERHEAD, _FILE_OVERHEAD = 96, 4096
_MAX_COMMENT = 2000


class Trigger(NamedTuple):
    """Why packets are saved. `name` is a finding's code, or "filter"; `frames` are numbered as in the input."""

    name: str
    text: str
    frames: tuple[int, ...]


@dataclass
class Clip:
    """What is to go into one file: the frames of some pieces between two times, and those of the triggers."""

    start_ns: int
    end_ns: int
    triggers: list[Trigger] = field(default_factory=list)
    pieces: dict[range, Piece] = field(default_factory=dict)
    # The bytes that have come since its first trigger.
    growth: int = 0


@dataclass(frozen=True)
class SavedTrigger:
    """Where a trigger's frames are in a file, and which they were in the input. The file lacks `missing` others."""

    name: str
    frames: tuple[int, ...]
    input_frames: tuple[int, ...]
    missing: int


@dataclass(frozen=True)
class Saved:
    """A file that has been written. `size` is in bytes."""

    path: str
    frames: int
    size: int
    triggers: tuple[SavedTrigger, ...]


class Folder:
    """A directory in which the files written through this object take at most `limit` bytes."""

    def __init__(self, path: str, limit: int) -> None:
        self.path, self.limit = Path(path), limit
        self._own = deque[tuple[Path, tuple[int, int, int]]]()
        # No name is used twice, even after its file has been deleted.
        self._numbers = count(1)
        with report_write_errors(path):
            with suppress(FileExistsError):  # what is there may be no directory, which the next line says better
                self.path.mkdir(parents=True)
            TemporaryFile(dir=path).close()

    def make_room(self, size: int) -> None:
        """Delete its oldest files until so many bytes fit. One that was moved, changed or replaced is the user's."""
        self._own = deque((path, identity) for path, identity in self._own if _identify(path) == identity)
        used = sum(identity[0] for _, identity in self._own)
        while self._own and used + size > self.limit:
            self._own[0][0].unlink(missing_ok=True)
            used -= self._own.popleft()[1][0]

    @contextmanager
    def create(self, stem: str) -> Iterator[tuple[Path, BinaryIO]]:
        """Yield a name that is not in use, and a file that gets it once the block has ended without an exception."""
        path, part = self._reserve(stem)
        try:
            # The file object has the name of the directory, which is the one for messages.
            with open(self.path, "wb", opener=lambda _, flags: os.open(part, flags | os.O_NOFOLLOW)) as file:
                yield path, file
            part.rename(path)
        except BaseException:
            part.unlink(missing_ok=True)
            raise
        if identity := _identify(path):
            self._own.append((path, identity))

    def _reserve(self, stem: str) -> tuple[Path, Path]:
        """Return a free name, and a new temporary file whose own name keeps another recorder from choosing it."""
        while True:
            path = self.path / f"{stem}-{next(self._numbers)}.pcapng"
            part = path.with_name(f".{path.name}.part")
            with suppress(FileExistsError):
                part.touch(exist_ok=False)
                if not os.path.lexists(path):
                    return path, part
                part.unlink()


def _identify(path: Path) -> tuple[int, int, int] | None:
    """Return a file's size, inode and time of modification, or None if it is gone."""
    with suppress(OSError):
        status = path.lstat()
        return status.st_size, status.st_ino, status.st_mtime_ns
    return None


def save(clip: Clip, folder: Folder, limit: int) -> Saved:
    """Write a clip as a file of at most `limit` bytes. Raises `CaptureError` if that fails."""
    pieces = _drop_overlaps(list(clip.pieces.values()))
    notes = [(COMMENT, f"{each.name}: {each.text}"[:_MAX_COMMENT].encode(errors="replace")) for each in clip.triggers]
    comments: dict[int, str] = {}
    for trigger in clip.triggers:
        for frame in trigger.frames:
            comments[frame] = f"{trigger.name}, {comments.get(frame, f'frame {frame} of the input')}"
    reserved = _FILE_OVERHEAD + sum(map(len, comments.values())) + sum(len(text) + 8 for _, text in notes)
    numbers, size = _choose_frames(clip, pieces, sorted(comments), limit - reserved)
    with report_write_errors(folder.path):
        folder.make_room(reserved + size)
        with folder.create(time.strftime(f"ibwire-%Y%m%d-%H%M%S-{clip.triggers[0].name}")) as (path, file):
            write_records(file, _list_records(pieces, numbers, comments), format="pcapng", metadata=Metadata([notes]))
            size = file.tell()
    return Saved(str(path), len(numbers), size, tuple(_locate(each, numbers) for each in clip.triggers))


def _drop_overlaps(pieces: list[Piece]) -> list[Piece]:
    """Return the pieces in order, without those that are excerpts of another."""
    kept: list[Piece] = []
    for each in sorted(pieces, key=lambda each: (each.numbers.start, -len(each.numbers))):
        if not kept or each.numbers.start >= kept[-1].numbers.stop:
            kept.append(each)
    return kept


def _choose_frames(clip: Clip, pieces: Sequence[Piece], marked: list[int], limit: int) -> tuple[Ints, int]:
    """Return the numbers of a clip's frames that fit, the nearest to the marked first; and their most bytes."""
    numbers = np.concatenate([np.arange(each.numbers.start, each.numbers.stop) for each in pieces])
    times = np.concatenate([each.batch.times_ns for each in pieces])
    sizes = np.concatenate([each.batch.sizes for each in pieces]) + _FRAME_OVERHEAD
    for each in pieces:
        for row, comment in each.batch.comments.items():
            sizes[numbers.searchsorted(each.numbers[row])] += len(comment.encode(errors="backslashreplace"))
    is_wanted = (times >= clip.start_ns) & (times <= clip.end_ns) | np.isin(numbers, marked)
    numbers, sizes = numbers[is_wanted], sizes[is_wanted]
    if sizes.sum() > limit:
        marks = np.array(marked or numbers[-1:])
        after = np.minimum(marks.searchsorted(numbers), len(marks) - 1)
        distances = np.minimum(abs(marks[after] - numbers), abs(marks[np.maximum(after - 1, 0)] - numbers))
        order = np.argsort(distances, kind="stable")
        fitting = np.sort(order[sizes[order].cumsum() <= limit])
        numbers, sizes = numbers[fitting], sizes[fitting]
    return numbers, int(sizes.sum())


def _list_records(pieces: Sequence[Piece], numbers: Ints, comments: dict[int, str]) -> Iterator[RecordBatch]:
    """Yield the frames with their comments. Those left out count as the sniffer's drops, so as not to look lost."""
    gaps = np.flatnonzero(np.diff(numbers) > 1)
    left_out = dict(zip(numbers[gaps + 1].tolist(), (numbers[gaps + 1] - numbers[gaps] - 1).tolist(), strict=True))
    special = np.array(sorted({*comments, *left_out}), np.int64)

    def amend(record: Record) -> Record:
        comment = "\n".join(filter(None, [comments.get(record.number), record.comment])) or None
        return record._replace(comment=comment, drops=min(record.drops + left_out.get(record.number, 0), MAX_DROPS))

    for each in pieces:
        rows, amended = (select_range(some, each.numbers) - each.numbers.start for some in (numbers, special))
        if len(rows):
            yield RecordBatch(each.batch, rows, {row: amend(each.batch.record(row)) for row in amended.tolist()})


def _locate(trigger: Trigger, numbers: Ints) -> SavedTrigger:
    found, at, _ = np.intersect1d(numbers, np.array(trigger.frames, np.int64), return_indices=True)
    missing = len(set(trigger.frames)) - len(found)
    return SavedTrigger(trigger.name, tuple((at + 1).tolist()), tuple(found.tolist()), missing)
