"""Captures of several files: finding the files, ordering them by time, and reading them in one pass."""

import glob
import io
import os
import re
import stat
import warnings
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, chain, groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ibwire.capture.analysis_fields import NO_ANALYSIS
from ibwire.capture.errors import describe_error, get_file_name
from ibwire.capture.files import File, FileStart, FrameReader, Recognition, Writable, open_frame_reader, write
from ibwire.capture.reader import CAPTURE_NAME, is_capture, read_first_time, read_records
from ibwire.capture.recognition import Recognizer, Storage, parse_overrides
from ibwire.codec.packet import Packet
from ibwire.errors import CaptureError, CaptureWarning, TruncatedCaptureError
from ibwire.units import counted

Sources = File | Iterable[str | os.PathLike[str]]
PacketSources = Sources | Packet | Iterable[Writable]

_MAX_SEARCHED = 10_000  # files examined in subdirectories, to report the captures that were skipped
_NO_TIME = float("inf")


class InputFile(NamedTuple):
    """One capture file or stream that is to be read."""

    # As the user gave it, for messages.
    name: str
    # A path is absolute, since it may be opened later or elsewhere.
    source: File
    tap: str | None = None
    # Captures found in subdirectories of the named directories. They may be from other taps, so they are not read.
    skipped: tuple[str, ...] = ()

    @property
    def is_on_disk(self) -> bool:
        """Whether this is a regular file, which can be read twice and by another process."""
        return self.size is not None

    @property
    def size(self) -> int | None:
        """In bytes; None for a pipe, and 0 for a file that cannot be found."""
        if not isinstance(self.source, os.PathLike):
            return None
        try:
            status = os.stat(self.source)  # noqa: PTH116  # pathlib takes several times as long
        except (OSError, ValueError):
            return 0
        return status.st_size if stat.S_ISREG(status.st_mode) else None


def make_input(source: File, tap: str | None = None) -> InputFile:
    """Return the input for one path or stream."""
    name = get_file_name(source)
    if isinstance(source, str | os.PathLike):
        # `Path.absolute` takes three times as long.
        source = Path(source) if os.path.isabs(source) else Path(os.getcwd(), source)  # noqa: PTH109, PTH117
    return InputFile(name, source, tap)


def store_packets(source: PacketSources) -> Sources:
    """Return packets or frames as a capture in memory, and any other source as it is."""
    if hasattr(source, "read") or isinstance(source, str | bytes) or not isinstance(source, Iterable):
        return source  # type: ignore[return-value]
    items: Iterator[Any] = iter([source] if isinstance(source, Packet) else source)
    head = list(islice(items, 1))
    if not head or isinstance(head[0], str | os.PathLike):
        return [*head, *items]
    file = _PacketFile()
    write(file, chain(head, items), format="pcapng")
    file.seek(0)
    return file


class _PacketFile(io.BytesIO):
    name = "the packets"


def find_input_files(
    sources: Sources, tap: str | None = None, *, also: Callable[[str], bool] = lambda _: False
) -> list[InputFile]:
    """Expand paths, directories and globs to the capture files of one tap, in time order and without repeats.

    `also` chooses other files of a directory that are wanted. They have no time, so they come last.
    """
    if hasattr(sources, "read"):
        return [make_input(sources, tap)]  # type: ignore[arg-type]
    named = list(sources) if isinstance(sources, Iterable) and not isinstance(sources, str | bytes) else [sources]
    if wrong_types := [type(each).__name__ for each in named if not isinstance(each, str | os.PathLike)]:
        raise TypeError(
            f"a capture is a path, several paths, or one binary file such as io.BytesIO, not {wrong_types[0]}"
        )
    paths = [path for each in reversed(named) for path in _expand_path(os.fsdecode(each), also)]
    folders = dict.fromkeys(filter(os.path.isdir, paths))
    names = [name for name in paths if name not in folders]
    by_path = dict(zip(_resolve_paths(names), names, strict=True))
    found = [make_input(name, tap) for name in sorted(by_path.values(), key=natural_sort_key)]
    if not found:
        raise CaptureError("no capture was named")
    found[0] = found[0]._replace(skipped=tuple(_find_captures_below(folders)))
    if len(found) == 1:
        return found
    if pipes := [each.name for each in found if not each.is_on_disk]:
        raise CaptureError(f"{pipes[0]}: several files are put in order of time, and a pipe cannot be read for that")
    return _sort_by_time(found)


def find_tap_files(taps: Mapping[str, Sources]) -> list[InputFile]:
    """Return the capture files of every tap, tap by tap. A file may belong to only one tap."""
    found = [each for tap, sources in taps.items() for each in find_input_files(sources, tap)]
    seen: dict[str, InputFile] = {}
    for each in filter(lambda each: isinstance(each.source, Path), found):
        if (other := seen.setdefault(_resolve_path(each.name), each)) is not each:
            raise CaptureError(f"{each.name}: it is named for both tap {other.tap} and tap {each.tap}")
    return found


def list_unread(inputs: Sequence[InputFile]) -> list[str]:
    """Return the captures that were found in subdirectories and are not among the inputs."""
    skipped = {_resolve_path(name): name for each in inputs for name in each.skipped}
    read = {_resolve_path(each.name) for each in inputs} if skipped else set()
    return sorted(name for path, name in skipped.items() if path not in read)


def describe_unread(names: Sequence[str]) -> str:
    return f"skipped {counted(len(names), 'capture')} in subdirectories, such as {names[0]}"


def _resolve_path(name: str) -> str:
    with suppress(ValueError):  # the name has a NUL, which opening it will report
        return os.path.realpath(name)
    return name


def _resolve_paths(names: Iterable[str]) -> Iterator[str]:
    """Yield each name without symbolic links. Each directory is resolved once."""
    resolve_folder = cache(_resolve_path)
    for name in names:
        folder, base = os.path.split(name)
        yield _resolve_path(name) if os.path.islink(name) else f"{resolve_folder(folder).rstrip(os.sep)}{os.sep}{base}"  # noqa: PTH114


def _expand_path(name: str, also: Callable[[str], bool]) -> Iterator[str]:
    """Yield the files and subdirectories that a path or glob names. An existing path is never taken as a glob."""
    if os.path.isdir(name):  # noqa: PTH112  # pathlib raises for a name that is too long
        yield from _list_directory(name, also)
    elif os.path.lexists(name) or not glob.has_magic(name):
        yield name
    elif matches := glob.glob(name, recursive=True):  # noqa: PTH207
        if any(map(os.path.isfile, matches)):
            yield from (each for each in matches if os.path.isfile(each) or os.path.isdir(each))  # noqa: PTH112, PTH113
        else:
            yield from (each for folder in matches for each in _expand_path(folder, also))
    else:
        raise CaptureError(f"{name}: no file matches this pattern")


def _list_directory(folder: str, also: Callable[[str], bool]) -> list[str]:
    """Return the captures and subdirectories in a directory, leaving out other files such as logs.

    A file with a capture's suffix is always included, so that its damage is reported.
    """
    try:
        with os.scandir(Path(folder)) as listing:
            entries = [each for each in listing if not each.name.startswith(".")]
        # As pathlib would name them, which takes it much longer.
        paths = [each.path.removeprefix(f".{os.sep}") for each in entries]
        files, folders = (list(filter(test, paths)) for test in (os.path.isfile, os.path.isdir))
    except OSError as error:
        raise CaptureError(f"{folder}: cannot read: {describe_error(error)}") from error
    if captures := [name for name in files if CAPTURE_NAME.search(name) or is_capture(name) or also(name)]:
        return captures + folders
    if below := next(_find_captures_below(folders), None):
        raise CaptureError(
            f"{folder}: its captures are in subdirectories, which are not read: name one, such as {Path(below).parent}"
        )
    raise CaptureError(f"{folder}: there is no capture in this directory")


def _find_captures_below(folders: Iterable[str]) -> Iterator[str]:
    names = (name for folder in folders for name in glob.iglob(f"{glob.escape(folder)}/**", recursive=True))  # noqa: PTH207
    return filter(is_capture, filter(os.path.isfile, islice(names, _MAX_SEARCHED)))


def natural_sort_key(name: str) -> list[str | int]:
    """Return a sort key that puts trace9 before trace10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split("([0-9]{1,18})", name))]


def _sort_by_time(files: list[InputFile]) -> list[InputFile]:
    """Sort files by the time of their first frame. Names only break ties, as a ring buffer reuses them."""
    starts = [(read_first_time(each.source) or next(_read_times(each), _NO_TIME), each) for each in files]
    ordered = []
    for start, together in groupby(sorted(starts, key=itemgetter(0)), itemgetter(0)):
        # With a coarse clock, a short file may begin and end in the tick in which the next begins.
        tied = [each for _, each in together]
        ordered += sorted(tied, key=lambda each: any(time > start for time in _read_times(each))) if tied[1:] else tied
    return ordered


def _read_times(file: InputFile) -> Iterator[float]:
    """Yield a file's timestamps in nanoseconds. Damage is ignored here, and reported when the file is read."""
    with suppress(CaptureError):
        yield from (record.time_ns for record in read_records(file.source) if record.time_ns is not None)


T = TypeVar("T")


@dataclass(frozen=True)
class CaptureFile:
    """A summary of one file that was read: its frame count, time span and any damage."""

    name: str
    tap: str | None
    frames: int
    # The times of its first and last frames, in nanoseconds since 1970 by its own clock.
    first_ns: int | None
    last_ns: int | None
    # Why it could not be read to its end.
    error: str | None = None
    # How many packets its sniffer dropped, if the file records that.
    dropped: int | None = None


def _warn(error: CaptureError) -> None:
    warnings.warn(str(error), CaptureWarning, stacklevel=2)


@dataclass(frozen=True)
class _LaterFiles:
    """The files of a tap that follow one of the inputs. A list for each would take quadratic time."""

    inputs: Sequence[InputFile]
    index: int

    def __iter__(self) -> Iterator[File]:
        tap = self.inputs[self.index].tap
        return (each.source for each in islice(self.inputs, self.index + 1, None) if each.tap == tap)


class FileSet:
    """The files of one capture, read in turn. Damage in one file does not stop the others.

    Frames are numbered consecutively across the files. `locate_frame` gives the file and the number in it.
    """

    def __init__(
        self,
        inputs: Sequence[InputFile],
        udp_ports: Iterable[int] = (),
        on_damage: Callable[[CaptureError], object] = _warn,
        storage: Storage = None,
    ) -> None:
        parse_overrides(storage)  # which refuses a wrong one before any file is read
        self.storage = storage
        self.udp_ports, self._on_damage = tuple(udp_ports), on_damage
        self._reported: set[str] = set()
        self.unread = list_unread(inputs)
        # Some file has worse damage than a last record cut short.
        self.is_damaged = False
        self.is_interrupted = False
        # Called before each read that may block.
        self.before_wait: Callable[[], object] | None = None
        # It takes frames by their numbers in their own files, so `map_files` must not be `numbered`.
        self.analysis = NO_ANALYSIS
        self._open_file: FrameReader | None = None
        self._in_child: tuple[CaptureFile, int] | None = None
        self.restart(inputs)

    def restart(self, inputs: Sequence[InputFile]) -> None:
        """Forget what has been read, to read these files from their start. No damage is reported twice."""
        self.inputs, self.taps = inputs, list(dict.fromkeys(each.tap for each in inputs))
        self.files: list[CaptureFile] = []
        self._start, self._bytes_before = FileStart(), 0
        self._last_numbers: list[int] = []
        self._tap_frames = Counter[str | None]()
        self.recognizers = {tap: Recognizer(self.storage) for tap in self.taps}

    def map_files(
        self,
        work: Callable[[FrameReader], Iterable[T]],
        tap: str | None = None,
        *,
        numbered: bool = True,
        only: Sequence[int] | None = None,
    ) -> Generator[T, None, None]:
        """Yield from `work(reader)` for each file of a tap, or for the inputs with `only` these indices.

        Unless `numbered`, each file's frames start at 1.
        """
        for index in only or self.list_indices(tap):
            with self.count_file(self.inputs[index]), self.open(index, numbered=numbered) as self._open_file:
                self._open_file.analysis = self.analysis
                self._open_file.last = self.analysis.find_last_frame(self.inputs[index])
                yield from work(self._open_file)

    def list_indices(self, tap: str | None) -> list[int]:
        return [index for index, each in enumerate(self.inputs) if each.tap == tap]

    def open(self, index: int, *, numbered: bool = True) -> AbstractContextManager[FrameReader]:
        """Open the input with this index. Those before it must have been read."""
        source = self.inputs[index]
        start = self.get_start(source) if numbered else self.get_start(source)._replace(frames=0)
        later = _LaterFiles(self.inputs, index)
        recognition = Recognition(self.recognizers[source.tap], self._tap_frames[source.tap], later)
        return open_frame_reader(
            source.source, self.udp_ports, self.before_wait, name=source.name, start=start, recognition=recognition
        )

    @contextmanager
    def count_file(self, source: InputFile) -> Iterator[None]:
        """Add a file's summary once the block has read it, however that ends, and report its damage."""
        damage = None
        try:
            yield
        except CaptureError as error:
            damage = error
        finally:
            summary = self._in_child[0] if self._in_child else summarize_file(source, self._open_file, None)
            self.add_file(source, replace(summary, error=str(damage) if damage else None))
            self.count_bytes(source)
            self._open_file = self._in_child = None
        if damage:
            self.report_damage(damage)

    def get_start(self, next_input: InputFile) -> FileStart:
        """Return the frame count and times that precede a file. Times restart with each tap."""
        is_new_tap = not self.files or self.files[-1].tap != next_input.tap
        return FileStart(self._start.frames) if is_new_tap else self._start

    def add_file(self, source: InputFile, file: CaptureFile) -> None:
        """Add the summary of a file that has been read."""
        frames, first_ns, previous_ns = self.get_start(source)
        first_ns, previous_ns = _coalesce(first_ns, file.first_ns), _coalesce(file.last_ns, previous_ns)
        self._start = FileStart(frames + file.frames, first_ns, previous_ns)
        self._tap_frames[source.tap] += file.frames
        self.files.append(file)

    def count_bytes(self, finished: InputFile) -> None:
        """Count a finished file in `bytes_read`."""
        self._bytes_before += finished.size or 0

    def set_progress(self, summary: CaptureFile, bytes_read: int) -> None:
        """Note how far another process has read the open file, and call `before_wait`."""
        self._in_child = summary, bytes_read
        if self.before_wait:
            self.before_wait()

    def end_progress(self, damage: CaptureError | None = None) -> None:
        """Count the file of the last `set_progress` as read, unless that has been done."""
        if self._in_child:
            with self.count_file(self.inputs[len(self.files)]):
                if damage:
                    raise damage

    def report_damage(self, damage: CaptureError) -> None:
        """Pass the last added file's damage to `on_damage`.

        Damage other than truncation is raised instead if that is the only file, or if no file gave a frame.
        """
        are_all_lost = len(self.files) == len(self.inputs) and all(
            each.error and not each.frames for each in self.files
        )
        if not isinstance(damage, TruncatedCaptureError):
            self.is_damaged = True
            if len(self.inputs) == 1 or are_all_lost:
                raise damage
        if str(damage) not in self._reported:
            self._reported.add(str(damage))
            self._on_damage(damage)

    def locate_frame(self, number: int) -> tuple[str, int]:
        """Return the name of a frame's file, and the frame's number in that file."""
        if len(self._last_numbers) != len(self.files):
            self._last_numbers = list(accumulate(each.frames for each in self.files))
        at = min(bisect_left(self._last_numbers, number), len(self.files) - 1)
        return self.files[at].name, number - self._last_numbers[at] + self.files[at].frames

    @property
    def size(self) -> int | None:
        """The total size of the files in bytes, or None if one is a pipe."""
        sizes = [each.size for each in self.inputs]
        return None if None in sizes else sum(filter(None, sizes))

    @property
    def bytes_read(self) -> int:
        in_child = self._in_child[1] if self._in_child else 0
        return self._bytes_before + (self._open_file.reader.bytes_read if self._open_file else in_child)


def summarize_file(source: InputFile, file: FrameReader | None, damage: CaptureError | None) -> CaptureFile:
    extent = (file.count, file.own_first_ns, file.own_last_ns) if file else (0, None, None)
    dropped = file.reader.metadata.drops if file else None
    return CaptureFile(source.name, source.tap, *extent, str(damage) if damage else None, dropped)


def _coalesce(one: int | None, other: int | None) -> int | None:
    return other if one is None else one
