"""Following a capture that is still being written: one file, or the ring of `tcpdump -C` or `dumpcap -b`.

A ring reuses its names, and may compress its files, so a file is known by its first frame.
"""

import glob
import io
import os
import re
import signal
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from ibwire.capture.file_sets import InputFile, natural_sort_key
from ibwire.capture.reader import CAPTURE_NAME, File, open_capture
from ibwire.capture.stream import WaitingFile
from ibwire.errors import CaptureError, TruncatedCaptureError
from ibwire.units import counted

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_POLL_SECONDS = 0.05
# Listing a large directory may take no more than one part in so many of the time.
_SCAN_SHARE = 20
# So much of a file's start is compared after each read. It covers the headers and the time of the first frame.
_HEAD_SIZE = 16 << 10
# A shorter file may have only a part of its header.
_MIN_JUDGED_SIZE = 32
# The file that is being written is among so many of the latest, since one before it may have been compressed since.
_LATEST = 3
# dumpcap puts a number and a time in each name.
_DUMPCAP_NAME = re.compile(r"_(\d{5})_(\d{14})\b")


class _Identity(NamedTuple):
    """The time and a hash of a file's first frame."""

    time_ns: int
    digest: int


class _Listed(NamedTuple):
    """A file as it was last seen. It has no identity until it holds a whole frame."""

    inode: int
    size: int
    modified_ns: int
    identity: _Identity | None


class _GrowingFile(WaitingFile):
    """An open file that ends when a later one is begun, or when it is overwritten."""

    def __init__(self, descriptor: int, follower: "Follower") -> None:
        self._descriptor, self._follower = descriptor, follower
        self._head, self._offset = os.pread(descriptor, _HEAD_SIZE, 0), 0
        self.is_overwritten = False

    def is_ready(self) -> bool:
        return os.fstat(self._descriptor).st_size > self._offset

    def readinto(self, buffer: "WriteableBuffer") -> int:
        while not self._follower.is_stopped:
            # Asked before the read, since the writer adds its last bytes before it begins the next file.
            is_complete = self._follower.has_later_file()
            size = os.preadv(self._descriptor, [buffer], self._offset)
            # Checked after the read, so that no byte of the new content is taken for the old.
            self.is_overwritten |= os.pread(self._descriptor, len(self._head), 0) != self._head
            if self.is_overwritten:
                break
            if size or is_complete:
                self._offset += size
                return size
            time.sleep(_POLL_SECONDS)
        return 0


class Follower:
    """Yields each file of a growing capture once, oldest first, until it is stopped. Read each before the next."""

    def __init__(
        self, name: str, warn: Callable[[str], object], ignores: Callable[[str], object] | None = None
    ) -> None:
        """`name` is a file, a directory or a glob. `warn` is told of what is missed. `ignores` leaves out paths."""
        self._name, self._warn, self._ignores = name, warn, ignores or (lambda path: False)
        self._is_folder = os.path.isdir(name)  # noqa: PTH112  # pathlib raises for a name that is too long
        self.is_one_file = not self._is_folder and (os.path.lexists(name) or not glob.has_magic(name))
        self.is_stopped, self._began_ns = False, time.time_ns()
        self._listed: dict[str, _Listed] = {}
        self._seen: set[_Identity] = set()
        self._waiting: dict[_Identity, str] = {}
        self._unreadable: set[str] = set()
        self._open: _GrowingFile | None = None
        # The first time in the latest file that was opened.
        self._start_ns: int | None = None
        # The file before the open one, with the size at which it was left.
        self._previous: tuple[str, _Identity, int] | None = None
        # The time and the number in the name of dumpcap's latest file.
        self._last_numbered: tuple[str, int] | None = None
        self._next_scan, self._has_new_files = 0.0, False
        self._scan()

    @property
    def has_frames(self) -> bool:
        """Whether any file has been seen to hold a frame."""
        return bool(self._seen)

    @property
    def is_behind(self) -> bool:
        """Whether some of what has been written is still to be read."""
        with suppress(OSError):  # it was closed by another thread
            return bool(self._waiting or ((file := self._open) and file.is_ready()))
        return False

    def has_writer(self) -> bool:
        """Return whether a file has been written since the start, and is not known to have been closed."""
        # dumpcap may begin a file in a silence, which then has no frame.
        captures = ((path, each) for path, each in self._listed.items() if each.identity or CAPTURE_NAME.search(path))
        written = sorted((each.modified_ns, path) for path, each in captures if each.modified_ns >= self._began_ns)
        return not all(_is_closed(path) for _, path in written[-_LATEST:])

    def stop(self) -> None:
        """End the open file where it has been read to, and yield no other."""
        self.is_stopped = True

    def has_later_file(self) -> bool:
        if time.monotonic() >= self._next_scan:
            self._scan()
        return bool(self._waiting)

    def __iter__(self) -> Iterator[InputFile]:
        while not self.is_stopped:
            if not self.has_later_file():
                time.sleep(_POLL_SECONDS)
                continue
            # A listing takes time, so it may show a new file and lack an earlier one.
            if self._has_new_files:
                self._scan()
            yield from self._follow(min(self._waiting, key=self._rank))

    def _rank(self, identity: _Identity) -> tuple[int, list[str | int]]:
        return identity.time_ns, natural_sort_key(self._waiting[identity])

    def _follow(self, identity: _Identity) -> Iterator[InputFile]:
        path = self._waiting[identity]
        with ExitStack() as stack:
            growing: Any = None
            with suppress(OSError, CaptureError):
                file = stack.enter_context(io.FileIO(path))
                candidate = _GrowingFile(file.fileno(), self)
                growing = candidate if _identify(file) == identity else None
            if not growing:
                self._scan()
                # Unless it has been renamed or compressed.
                if self._waiting[identity] == path:
                    del self._waiting[identity]
                    self._warn(f"{path} was overwritten or deleted before it was read")
                return
            del self._waiting[identity]
            self._open, self._start_ns = growing, identity.time_ns
            yield InputFile(path, growing)
            if not self.is_stopped:
                self._open, self._previous = None, (path, identity, os.fstat(file.fileno()).st_size)
        if growing.is_overwritten:
            self._warn(f"{path} was overwritten while it was read, so its end and later files may be missing")

    def _scan(self) -> None:
        """List the files, and note those that are new."""
        started = time.monotonic()
        self._listed = {path: found for path in self._list_paths() if (found := self._examine(path))}
        # While a file is being compressed, the one with the shorter name is whole.
        paths = {self._listed[path].identity: path for path in sorted(self._listed, key=len, reverse=True)}
        self._has_new_files = False
        for identity, path in paths.items():
            if identity in self._waiting:
                self._waiting[identity] = path
            elif identity and identity not in self._seen:
                self._add(identity, path)
        self._check_previous()
        self._count_unlisted()
        self._next_scan = started + max(_POLL_SECONDS, _SCAN_SHARE * (time.monotonic() - started))

    def _list_paths(self) -> Iterable[str]:
        if self.is_one_file:
            return [self._name]
        pattern = os.path.join(glob.escape(self._name), "*") if self._is_folder else self._name  # noqa: PTH118
        return (path for path in glob.glob(pattern, recursive=True) if not self._ignores(path))  # noqa: PTH207

    def _examine(self, path: str) -> _Listed | None:
        is_named = self.is_one_file and not self._next_scan
        try:
            status = os.stat(path)  # noqa: PTH116  # pathlib takes several times as long
        except (OSError, ValueError):
            if is_named:
                _identify(path)  # which says why
            return None
        version, known = (status.st_ino, status.st_size, status.st_mtime_ns), self._listed.get(path)
        if known and known[:3] == version:
            return known
        if stat.S_ISREG(status.st_mode) and status.st_size >= _MIN_JUDGED_SIZE:
            try:
                return _Listed(*version, _identify(path))
            except CaptureError as error:
                self._report_unreadable(path, error)
        return _Listed(*version, None)

    def _report_unreadable(self, path: str, error: CaptureError) -> None:
        """Say once that a file cannot be read, unless it is no capture, or has just been deleted or emptied."""
        with suppress(FileNotFoundError):
            if os.path.getsize(path) < _MIN_JUDGED_SIZE or path in self._unreadable:  # noqa: PTH202
                return
            if self.is_one_file and not self._seen:
                raise error
            if self.is_one_file or CAPTURE_NAME.search(path):
                self._unreadable.add(path)
                self._warn(str(error))

    def _add(self, identity: _Identity, path: str) -> None:
        self._seen.add(identity)
        if self._start_ns is not None and identity.time_ns < self._start_ns and not self.is_one_file:
            self._warn(f"{path} is not read, since it begins before frames that have been")
        else:
            self._waiting[identity], self._has_new_files = path, True

    def _check_previous(self) -> None:
        if self._previous:
            path, identity, size = self._previous
            if (now := self._listed.get(path)) and now.identity == identity and now.size > size:
                self._previous = None
                self._warn(f"{path} is no longer read, though it grows. Name the files of one ring only")

    def _count_unlisted(self) -> None:
        """Count the files that dumpcap made and deleted between two listings, by the numbers in their names."""
        found = ((_DUMPCAP_NAME.search(path), each.identity) for path, each in self._listed.items())
        files = sorted((name[2], int(name[1]), bool(identity)) for name, identity in found if name)
        if not files:
            return
        if (last := self._last_numbered) and files[0][:2] > last and (count := files[0][1] - last[1] - 1) > 0:
            self._warn(f"{counted(count, 'file')} of {self._name} came and went unread")
        # The latest file has not been dealt with while it is empty.
        stamp, number, has_frames = files[-1]
        self._last_numbered = stamp, number - (not has_frames)


def _is_closed(path: str) -> bool:
    """Return whether a file surely has no writer. Only Linux says, of a local file, to its owner or root."""
    import fcntl  # which Windows lacks

    with suppress(OSError, AttributeError), io.FileIO(path) as file:
        # A lease is refused while there is a writer. One that comes during the lease must not kill us with SIGIO.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        # Closing is not enough, since a forked process may have the descriptor.
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        return True
    return False


def _identify(source: File) -> _Identity | None:
    """Return a file's identity, or None if it holds no whole frame yet."""
    with suppress(TruncatedCaptureError), open_capture(source) as reader:
        for record in reader.records(1):
            return _Identity(record.time_ns or 0, hash(record.data))
    return None
