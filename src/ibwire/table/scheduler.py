"""The Dask workers of `--scheduler`, which take a file each. Every task is safe to repeat, as Dask may retry it.

So no task waits for another: a first pass counts each file's frames, and a second does the work.
"""

import os
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from uuid import uuid4

import distributed
from distributed.comm.addressing import get_address_host_port
from distributed.comm.core import CommClosedError

from ibwire.capture.file_sets import CaptureFile, FileSet, InputFile, summarize_file
from ibwire.capture.files import FileStart, Recognition, open_frame_reader
from ibwire.capture.recognition import Recognizer, Storage
from ibwire.codec import plugins
from ibwire.errors import CaptureError, ClusterError
from ibwire.table.pipeline import read_tables
from ibwire.table.table import Table
from ibwire.table.workers import POLL_SECONDS, Directory, Workers, list_plugins

S = TypeVar("S")
T = TypeVar("T")

_WORKER_SECONDS = 60  # how long to wait for a cluster to have any worker


def _count_frames(
    udp_ports: Sequence[int], storage: Storage, file: InputFile
) -> tuple[CaptureFile, CaptureError | None, bool]:
    """Return a file's summary, its damage, and whether it may have storage."""
    reader, damage = None, None
    recognition = Recognition(Recognizer(storage), reads_ahead=False)
    try:
        with open_frame_reader(file.source, udp_ports, name=file.name, recognition=recognition) as reader:
            deque(read_tables(reader), maxlen=0)
    except CaptureError as error:
        damage = error
    return summarize_file(file, reader, damage), damage, recognition.recognizer.has_candidates


def _recognize(files: Sequence[tuple[InputFile, int]], udp_ports: Sequence[int], storage: Storage) -> Recognizer:
    """Return a recogniser that has seen a tap's files, each up to a frame. A connection may span any of them."""
    place = Recognition(Recognizer(storage, keeps_runs=True), reads_ahead=False)
    for file, frames in files:
        with open_frame_reader(file.source, udp_ports, name=file.name, recognition=place) as reader:
            deque(read_tables(reader, frames), maxlen=0)
        place = place._replace(before=place.before + frames)
    return place.recognizer


def _process_file(
    work: Callable[[Iterator[Table]], T],
    file: InputFile,
    summary: CaptureFile,
    start: FileStart,
    udp_ports: Sequence[int],
    recognition: Recognition,
) -> T:
    """Run `work` on a file's tables. It stops at the counted frames, so damage or later growth does not matter."""
    with open_frame_reader(file.source, udp_ports, name=file.name, start=start, recognition=recognition) as reader:
        result = work(read_tables(reader, summary.frames))
    if (reader.count, reader.own_first_ns) != (summary.frames, summary.first_ns):
        raise CaptureError(f"{file.name}: it changed while it was being read")
    return result


def _run_with_plugins(names: Sequence[str], task: Callable[..., T], *arguments: Any) -> T:
    for name in names:
        plugins.load(name)
    return task(*arguments)


def _get_version() -> str:
    return version("ibwire")


def _is_writable(folder: str) -> bool:
    return os.access(folder, os.W_OK)


class _FileScan(NamedTuple):
    """What the first pass finds: the readable files with their starts, and any damage."""

    readable: list[tuple[InputFile, CaptureFile, FileStart]]
    # The recogniser of each tap whose storage connections may span several files.
    recognizers: dict[str | None, Recognizer]
    # The damage of a single input file, to be raised after its good frames have been processed.
    damage: CaptureError | None = None


class Scheduler(Workers):
    """A connection to a Dask scheduler."""

    def __init__(self, client: Any, scratch_parent: Directory, stack: ExitStack) -> None:
        super().__init__(scratch_parent, stack)
        self._client, self._plugins = client, list_plugins()
        self._files: FileSet | None = None

    @cached_property
    def scratch(self) -> str:
        folder = super().scratch
        if unable := [
            worker for worker, is_writable in self._run_on_each(_is_writable, folder).items() if not is_writable
        ]:
            parent = Path(folder).parent
            raise ClusterError(
                f"worker {unable[0]} cannot write to {parent}: give --scratch a directory that is shared"
            )
        return folder

    def _count(self, files: FileSet) -> _FileScan:
        """Count the frames of each file, add its summary to `files`, and report any damage."""
        self._files, counts = files, _FileScan([], {})
        results, storage_taps = self.map(partial(_count_frames, files.udp_ports, files.storage), files.inputs), set()
        for each, (file, damage, may_be_storage) in zip(files.inputs, results, strict=True):
            if may_be_storage:
                storage_taps.add(each.tap)
            if file.frames:
                counts.readable.append((each, file, files.get_start(each)))
            files.add_file(each, file)
            if damage and len(files.inputs) == 1 and file.frames:
                counts = counts._replace(damage=damage)
            elif damage:
                files.report_damage(damage)
        by_tap = {
            tap: [(one, file.frames) for one, file, _ in counts.readable if one.tap == tap] for tap in storage_taps
        }
        tasks = {tap: (own, files.udp_ports, files.storage) for tap, own in by_tap.items() if own[1:]}
        counts.recognizers.update(zip(tasks, self.starmap(_recognize, tasks.values()), strict=True))
        return counts

    def _map_files(
        self, files: FileSet, work: Callable[[Iterator[Table]], T], *, numbered: bool
    ) -> Iterator[tuple[str | None, T]]:
        arguments, before, counts = [], Counter[str | None](), self._count(files)
        for each, file, start in counts.readable:
            known = counts.recognizers.get(each.tap)
            place = Recognition(known or Recognizer(files.storage), before[each.tap], reads_ahead=not known)
            arguments.append(
                (work, each, file, start if numbered else start._replace(frames=0), files.udp_ports, place)
            )
            before[each.tap] += file.frames
        for (each, _, _), result in zip(counts.readable, self.starmap(_process_file, arguments), strict=True):
            files.count_bytes(each)
            yield each.tap, result
        if counts.damage:
            files.report_damage(counts.damage)

    def map(self, task: Callable[[S], T], items: Iterable[S]) -> Iterator[T]:
        return self.starmap(task, ((item,) for item in items))

    def starmap(self, task: Callable[..., T], each_arguments: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        # Dask would search lists and dicts among the arguments for tasks of its own; it leaves a partial alone.
        calls = [partial(_run_with_plugins, self._plugins, task, *arguments) for arguments in each_arguments]
        name = f"ibwire-{uuid4().hex}"
        futures = deque(
            self._client.submit(call, key=f"{name}-{at}", priority=-at, pure=False) for at, call in enumerate(calls)
        )
        # A result leaves the cluster's memory when its future is let go.
        while futures:
            yield self._wait_for_result(futures.popleft())

    def _wait_for_result(self, future: Any) -> Any:
        had_worker_at = time.monotonic()
        while True:
            try:
                return future.result(timeout=POLL_SECONDS)
            except TimeoutError:
                if self._client.nthreads():
                    had_worker_at = time.monotonic()
            if time.monotonic() - had_worker_at > _WORKER_SECONDS:
                raise ClusterError(f"the cluster has had no worker for {_WORKER_SECONDS} s")
            if self._files and self._files.before_wait:
                self._files.before_wait()

    def _run_on_each(self, function: Callable[..., T], *arguments: Any) -> dict[str, T]:
        """Call a function on every worker, and return the results by address. A worker that dies is left out."""
        results: dict[str, T] = self._client.run(function, *arguments, on_error="ignore")
        return results

    def check_versions(self) -> None:
        try:
            (remote_version,) = self.starmap(_get_version, [()])
        except ImportError as error:
            raise ClusterError(f"the workers need ibwire too: {error}") from error
        if others := {remote_version, *self._run_on_each(_get_version).values()} - {_get_version()}:
            raise ClusterError(f"a worker has ibwire {min(others)}, and this is {_get_version()}")


@contextmanager
def connect(address: str, scratch_parent: Directory, timeout: float) -> Iterator[Scheduler]:
    """Connect to a scheduler within `timeout` seconds."""
    with ExitStack() as scratch, ExitStack() as stack:
        try:
            # A client that is given a bad address never finishes closing.
            get_address_host_port(address)
            client = distributed.Client(address, timeout=timeout, set_as_default=False)  # type: ignore[no-untyped-call]
        except (OSError, ValueError, RuntimeError) as error:
            raise ClusterError(f"cannot reach the scheduler at {address}: {error}") from error
        stack.callback(client.close)
        workers = Scheduler(client, scratch_parent, scratch)
        try:
            workers.check_versions()
            yield workers
        except distributed.KilledWorker as error:
            raise ClusterError("one task killed several workers in turn, perhaps for lack of memory") from error
        except (CancelledError, CommClosedError) as error:
            raise ClusterError("the connection to the scheduler was lost") from error
