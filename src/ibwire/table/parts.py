"""Dividing a capture into parts, and reading them in several processes with the results of one.

A part depends on those before it for the offset of its first record, its frame numbers and times, the detected ports
and the storage connections. None of that is guessed. A process loads its part's bytes and waits for its turn, which
brings all that the earlier parts have changed. It makes its tables, and passes the turn on before it works on them.
"""

import pickle
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from ibwire.capture.batch import Batch
from ibwire.capture.errors import locate_errors
from ibwire.capture.file_sets import CaptureFile, FileSet, InputFile, summarize_file
from ibwire.capture.files import FrameReader
from ibwire.capture.reader import Bookmark, is_compressed_or_archive, open_capture, read_content, read_range
from ibwire.capture.recognition import Flow, Layout, Recognizer, Storage, find_layout
from ibwire.codec.decoder import DecodedPacket
from ibwire.errors import CaptureError
from ibwire.table.joining import SMALL_FILE_SIZE, read_files
from ibwire.table.pipeline import read_tables
from ibwire.table.table import Table

PART_SIZE = 8 << 20
# Loaded from before a range, for the record that the range before it ends in.
_OVERLAP = 16 << 10
# Tables that a part may hold, so that it can pass the turn on first.
_MAX_HELD = 16
_MAX_DECOMPRESSED = 4 << 30


class Part(NamedTuple):
    """Some whole files of one tap, or a range of one uncompressed file."""

    # Indices into the inputs.
    files: range
    # A record belongs to the range in which it ends.
    span: range | None = None
    is_last: bool = True


def divide(inputs: Sequence[InputFile]) -> list[Part]:
    """Return the parts of a capture, in order."""
    parts, room = list[Part](), 0
    for at, each in enumerate(inputs):
        size, alone = each.size or 0, range(at, at + 1)
        if size > min(SMALL_FILE_SIZE, PART_SIZE):
            count, room = -(-size // PART_SIZE), 0
            spans = (range(size * step // count, size * (step + 1) // count) for step in range(count))
            is_compressed = is_compressed_or_archive(Path(each.source))  # type: ignore[arg-type]
            parts += [Part(alone)] if is_compressed else [Part(alone, span, span.stop == size) for span in spans]
        elif room > size and each.tap == inputs[at - 1].tap:
            parts[-1], room = Part(range(parts[-1].files.start, at + 1)), room - size
        else:
            parts.append(Part(alone))
            room = PART_SIZE - size
    return parts


class Plan(NamedTuple):
    """A capture, and how it is to be read."""

    inputs: Sequence[InputFile]
    parts: list[Part]
    udp_ports: Sequence[int]
    storage: Storage
    # See `FileSet.map_files`.
    numbered: bool
    scratch: str


@dataclass
class Progress:
    """The summaries of the files in one part."""

    ended: list[CaptureFile] = field(default_factory=list)
    # By the place in that list.
    damage: dict[int, CaptureError] = field(default_factory=dict)
    unfinished: CaptureFile | None = None

    def add_to(self, files: FileSet, bytes_read: int) -> None:
        """Count the files, and report their damage. `bytes_read` are of the unfinished one."""
        for place, summary in enumerate(self.ended):
            files.set_progress(summary, 0)
            files.end_progress(self.damage.get(place))
        if self.unfinished:
            files.set_progress(self.unfinished, bytes_read)


@dataclass
class _Changes:
    """What reading one part has changed."""

    tap: str | None
    progress: Progress = field(default_factory=Progress)
    # Of an unfinished file.
    bookmark: Bookmark | None = None
    found_ports: tuple[int, ...] = ()
    next_lookahead: int = 0
    # What the recogniser was given: a frame's number and packet, and a SEND's flow and shapes.
    fed: list[tuple[int, DecodedPacket, tuple[Flow, int] | None]] = field(default_factory=list)
    position: int = 0


class _FileSetCopy(FileSet):
    """A process's copy of the files, which notes its changes and takes those of the other copies."""

    def __init__(self, inputs: Sequence[InputFile], udp_ports: Iterable[int], storage: Storage) -> None:
        super().__init__(inputs, udp_ports, storage=storage)
        self.changes = _Changes(None)
        self.recognizers = {tap: _RecognizerCopy(self) for tap in self.taps}

    def add_file(self, source: InputFile, file: CaptureFile) -> None:
        super().add_file(source, file)
        self.changes.progress.ended.append(file)

    def report_damage(self, damage: CaptureError) -> None:
        self.changes.progress.damage[len(self.changes.progress.ended) - 1] = damage

    def apply(self, changes: _Changes) -> None:
        for each in changes.progress.ended:
            super().add_file(self.inputs[len(self.files)], each)
        recognizer = self.recognizers[changes.tap]
        for number, packet, send in changes.fed:
            if send:
                Recognizer.feed_send(recognizer, number, packet, *send)
            elif layout := find_layout(packet._stack):
                Recognizer.feed_cm(recognizer, number, packet, layout)
        recognizer.position = changes.position


class _RecognizerCopy(Recognizer):
    """A recogniser that notes the frames that it is given. They are few, while its state may be large."""

    def __init__(self, files: _FileSetCopy) -> None:
        super().__init__(files.storage)
        self._files = files

    def feed_cm(self, number: int, packet: DecodedPacket, layout: Layout) -> None:
        super().feed_cm(number, packet, layout)
        self._files.changes.fed.append((number, packet, None))

    def feed_send(self, number: int, packet: DecodedPacket, flow: Flow, shapes: int) -> None:
        super().feed_send(number, packet, flow, shapes)
        self._files.changes.fed.append((number, packet, (flow, shapes)))


class Ring(NamedTuple):
    """A process's place among those that take turns, and its pipes from the one before and to the one after."""

    place: int
    size: int
    before: Connection
    after: Connection


class PartReader(ExitStack):
    """Reads the parts of a capture that fall to one process of a ring."""

    def __init__(self, ring: Ring, plan: Plan) -> None:
        super().__init__()
        self._ring, self._plan, self._inputs = ring, plan, list(plan.inputs)
        self._files = _FileSetCopy(self._inputs, plan.udp_ports, plan.storage)
        # A file stays open from range to range, and so does any reading ahead in it.
        self._open: dict[int, FrameReader] = {}

    @property
    def progress(self) -> Progress:
        """That of the part that was read last."""
        return self._files.changes.progress

    def read(self, at: int) -> Iterator[Table]:
        """Yield the tables of the part with this index."""
        part, held, loaded = self._plan.parts[at], deque[Table](), None
        source = self._inputs[index := part.files.start]
        with ExitStack() as stack:
            if part.span and not self._has_ended(index):
                with suppress(CaptureError):  # it comes again in the turn
                    loaded = read_range(source.source, max(part.span.start - _OVERLAP, 0), part.span.stop)
            elif not part.span and at and (source.size or 0) > SMALL_FILE_SIZE and not self._ring.before.poll():
                self._inputs[index] = _decompress(source, self._plan.scratch, stack)
            with self._take_turn(at) as before:
                whole = read_files(self._files, source.tap, numbered=self._plan.numbered, only=part.files)
                for table in self._read_range(part, loaded, before) if part.span else whole:
                    held.append(table)
                    if len(held) > _MAX_HELD:
                        yield held.popleft()
        while held:
            yield held.popleft()

    def _has_ended(self, index: int) -> bool:
        return index < len(self._files.files)

    @contextmanager
    def _take_turn(self, at: int) -> Iterator[_Changes]:
        """Wait for the changes of the other processes, yield the latest, and then pass them on with the block's."""
        files, parts = self._files, self._plan.parts
        others: list[bytes] = self._ring.before.recv() if at else []
        latest = files.changes
        for latest in map(pickle.loads, others):
            files.apply(latest)
        files.changes = own = _Changes(self._inputs[parts[at].files.start].tap)
        yield latest
        if at + 1 < len(parts):
            own.position = files.recognizers[own.tap].position
            self._ring.after.send([*others, pickle.dumps(own)][1 - self._ring.size :])

    def _read_range(self, part: Part, loaded: memoryview | None, before: _Changes) -> Iterator[Table]:
        if self._has_ended(index := part.files.start):  # at damage in an earlier range
            return
        assert part.span
        source, stop, file, damage = self._inputs[index], part.span.stop, None, None
        try:
            file = self._open_after(index, before)
            if not (bookmark := before.bookmark or file.reader.mark()):
                raise CaptureError(f"{source.name}: it changed while it was being read")
            if loaded is None or bookmark.offset < (start := max(part.span.start - _OVERLAP, 0)):
                with locate_errors(source.name):
                    loaded, start = read_range(source.source, bookmark.offset, stop), bookmark.offset
            # The file may have shrunk, or grown.
            is_last = part.is_last or start + len(loaded) < stop
            file.reader.resume(bookmark, loaded[bookmark.offset - start :], reads_on=is_last)
            yield from read_tables(file, beyond=() if is_last else _read_on(source, file))
            if not is_last:
                own, self.progress.unfinished = self._files.changes, summarize_file(source, file, None)
                own.bookmark, own.found_ports = file.reader.mark(), file.found_ports
                own.next_lookahead = file.next_lookahead
                return
        except CaptureError as error:
            damage = error
        self._files.set_progress((not file and before.progress.unfinished) or summarize_file(source, file, None), 0)
        self._files.end_progress(damage)

    def _open_after(self, index: int, before: _Changes) -> FrameReader:
        """Return a file's reader, with the counts and the ports of its earlier ranges."""
        if index not in self._open:
            self.close()
            self._open = {index: self.enter_context(self._files.open(index, numbered=self._plan.numbered))}
        file = self._open[index]
        if summary := before.progress.unfinished:
            file.count, file.own_first_ns, file.own_last_ns = summary.frames, summary.first_ns, summary.last_ns
            file.found_ports, file.udp_ports = before.found_ports, self._files.udp_ports + before.found_ports
            file.next_lookahead = before.next_lookahead
        return file


def _read_on(source: InputFile, file: FrameReader) -> Iterator[Batch]:
    """Yield the batches after the range that a reader has finished, and leave that reader where it is."""
    if bookmark := file.reader.mark():
        with open_capture(source.source) as reader:
            reader.resume(bookmark)
            yield from reader.batches()


def _decompress(source: InputFile, scratch: str, stack: ExitStack) -> InputFile:
    """Return a compressed file as a temporary one that is not; or as it is, if it is damaged or there is no room."""
    with suppress(CaptureError, OSError), ExitStack() as own:
        file = own.enter_context(tempfile.NamedTemporaryFile(dir=scratch))
        for chunk in read_content(source.source):
            file.write(chunk)
            if file.tell() > _MAX_DECOMPRESSED:
                return source
        file.flush()
        stack.push(own.pop_all())
        return source._replace(source=Path(file.name))
    return source
