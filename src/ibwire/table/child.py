"""Reading large files in a child process. Two threads could not work at once, since the tracker holds the GIL."""

import mmap
import os
import pickle
import signal
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from itertools import pairwise
from threading import Lock
from typing import IO, Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from ibwire.capture.file_sets import CaptureFile, FileSet, summarize_file
from ibwire.capture.files import FrameReader
from ibwire.capture.stream import widen_pipe
from ibwire.errors import CaptureError
from ibwire.table.pipeline import count_cores, keep_freed_memory

T = TypeVar("T")

# Below this mean size of a file, a child saves less than it takes to start, or than `joining` does.
MIN_FILE_SIZE = 16 << 20
_SLOTS, _SLOT_SIZE, _WAIT_SECONDS = 8, 8 << 20, 0.2
_FREE, _SENT, _LOADED = range(3)
_MAX_DESCRIPTOR = 1 << 12


def can_fork() -> bool:
    """Return whether a fork is safe. It copies the locks that other threads hold."""
    with suppress(OSError):
        return sys.platform == "linux" and len(os.listdir("/proc/self/task")) == 1  # noqa: PTH208
    return False


def can_use_child(files: FileSet) -> bool:
    """Return whether a child would be faster, and is safe."""
    return count_cores() > 1 and can_fork() and (files.size or 0) >= MIN_FILE_SIZE * len(files.inputs)


def close_all_but(*descriptors: int) -> None:
    """Close a child's copies of all other files, since a pipe ends only when its last writer has closed it."""
    for before, after in pairwise([-1, *sorted(descriptors), _MAX_DESCRIPTOR]):
        if before + 1 < after:  # Python may take an empty range for one without an end
            os.closerange(before + 1, after)


class Stopper:
    """Lets another thread end `map_files_in_child`, even while that waits for the pipe with its `descriptor`."""

    def __init__(self) -> None:
        self.descriptor, self.is_stopped, self._child, self._lock = -1, False, 0, Lock()

    def stop(self) -> None:
        self.is_stopped = True
        with self._lock:
            if self._child:
                os.kill(self._child, signal.SIGKILL)

    def set_child(self, child: int) -> None:
        with self._lock:
            self._child = child
        if self.is_stopped:
            self.stop()


class _Step(NamedTuple):
    """An item from the child, or none at the end of a file; and how far it has read that file."""

    items: list[Any]
    summary: CaptureFile
    bytes_read: int
    damage: CaptureError | None = None


def map_files_in_child(
    files: FileSet, work: Callable[[FrameReader], Iterable[T]], tap: str | None, stopper: Stopper | None = None
) -> Generator[T, None, None]:
    """Yield from `work(reader)` for each file of a tap, as `FileSet.map_files` does, but from a child process.

    With a `stopper`, the items are not left in shared memory, so the caller may fork while it holds them.
    """
    keep_freed_memory()
    left = deque(files.list_indices(tap))
    # One child reads them all, since after each fork the parent copies every page that it writes.
    while left and not (stopper and stopper.is_stopped):
        with closing(_iterate_in_child(_read_steps(files, work, list(left)), stopper)) as steps:
            is_alive = True
            while left and is_alive:
                with files.count_file(source := files.inputs[left.popleft()]):
                    for step in steps:
                        files.set_progress(step.summary, step.bytes_read)
                        yield from step.items
                        if step.damage:
                            raise step.damage
                        if not step.items:
                            break
                    else:
                        is_alive = False
                        if not (stopper and stopper.is_stopped):
                            raise CaptureError(f"{source.name}: the process that was reading it was killed")


def _read_steps(files: FileSet, work: Callable[[FrameReader], Iterable[T]], indices: list[int]) -> Iterator[_Step]:
    """Read some files, in the child. It leaves the reports of progress and of damage to the parent."""
    files.before_wait = None
    for index in indices:
        source, file, damage = files.inputs[index], None, None
        try:
            with files.open(index) as file:
                for item in work(file):
                    yield _Step([item], summarize_file(source, file, None), file.reader.bytes_read)
        except CaptureError as error:
            damage = error
        # Drop counts may follow the last frame.
        files.add_file(source, summary := summarize_file(source, file, None))
        yield _Step([], summary, file.reader.bytes_read if file else 0, damage)


class _SharedSlots:
    """Memory that a child shares with its parent, through which large arrays pass faster than through the pipe."""

    def __init__(self) -> None:
        self._slots, self._states = memoryview(mmap.mmap(-1, _SLOTS * _SLOT_SIZE)), mmap.mmap(-1, _SLOTS)

    def dump(self, item: object, pipe: IO[bytes]) -> None:
        """Pickle an item, with its large arrays in slots as long as some are free."""
        places = []

        def put(buffer: pickle.PickleBuffer) -> bool:
            size = buffer.raw().nbytes
            if not _SLOT_SIZE // 16 <= size <= _SLOT_SIZE or (slot := self._wait_for_slot()) < 0:
                return True
            self._states[slot], self._slots[slot * _SLOT_SIZE :][:size] = _SENT, buffer.raw()
            places.append((slot, size))
            return False

        pickle.dump((pickle.dumps(item, pickle.HIGHEST_PROTOCOL, buffer_callback=put), places), pipe)
        pipe.flush()

    def _wait_for_slot(self) -> int:
        """Return a free slot, or -1 if the parent keeps them all or is long in coming."""
        deadline = time.monotonic() + _WAIT_SECONDS
        while _FREE not in (states := self._states[:]) and states.count(_SENT) > 1 and time.monotonic() < deadline:
            time.sleep(0.002)
        return states.find(_FREE)

    def load(self, pipe: IO[bytes], *, copies: bool = False) -> Any:
        """Return the next item. A slot is free again once no array uses it, which is at once if it `copies`."""
        data, places = pickle.load(pipe)
        buffers = [np.frombuffer(self._slots, np.uint8, size, slot * _SLOT_SIZE) for slot, size in places]
        for buffer, (slot, _) in zip(buffers, places, strict=True):
            self._states[slot] = _LOADED
            weakref.finalize(buffer, self._states.__setitem__, slot, _FREE)
        return pickle.loads(data, buffers=[(each.copy() if copies else each).data for each in buffers])


def _iterate_in_child(items: Iterable[T], stopper: Stopper | None) -> Generator[T, None, None]:
    """Yield the items, and raise what they raise, as a child produces them. They end early if it is killed."""
    copies, stopper = stopper is not None, stopper or Stopper()
    (read_end, write_end), slots = os.pipe(), _SharedSlots()
    if not (child := os.fork()):
        os.close(read_end)
        if stopper.descriptor >= 0:
            close_all_but(stopper.descriptor, write_end)
        _send(items, write_end, slots)
    try:
        stopper.set_child(child)
        os.close(write_end)
        with open(read_end, "rb") as pipe:  # noqa: PTH123
            widen_pipe(pipe)
            while not isinstance(item := slots.load(pipe, copies=copies), BaseException):
                yield item
    except (EOFError, pickle.UnpicklingError):
        return
    finally:
        stopper.set_child(0)
        os.kill(child, signal.SIGKILL)
        with suppress(ChildProcessError):  # SIGCHLD is ignored
            os.waitpid(child, 0)
    if not isinstance(item, StopIteration):
        raise item


def _send(items: Iterable[object], descriptor: int, slots: _SharedSlots) -> NoReturn:
    """Write each item and then the exception that ends them, and exit without the parent's clean-up."""
    try:
        with open(descriptor, "wb") as pipe:
            end: Exception = StopIteration()
            try:
                for item in items:
                    slots.dump(item, pipe)
            except Exception as error:
                end = error
            slots.dump(end, pipe)
    finally:
        os._exit(0)
