"""Running tasks on Dask workers, with the results in order. Every task is safe to repeat, as Dask may retry it."""

import logging
import os
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from importlib.metadata import version
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from uuid import uuid4

import dask
import distributed
import numpy as np
from distributed.comm.addressing import get_address_host_port
from distributed.comm.core import CommClosedError

from ibwire.capture.batch import LINKS
from ibwire.capture.file_sets import CaptureFile, FileSet, InputFile, summarize_file
from ibwire.capture.files import FileStart, Recognition, open_frame_reader
from ibwire.capture.recognition import Recognizer, Storage
from ibwire.capture.writer import report_write_errors
from ibwire.codec import plugins, registry
from ibwire.errors import CaptureError, ClusterError
from ibwire.table.pipeline import read_tables
from ibwire.table.table import Table

S = TypeVar("S")
T = TypeVar("T")
_Directory = str | os.PathLike[str] | None

_WORKER_SECONDS = 60  # how long to wait for a cluster to have any worker
_POLL_SECONDS = 0.25


def _count_frames(
    udp_ports: Sequence[int], storage: Storage, file: InputFile
) -> tuple[CaptureFile, set[str], CaptureError | None, bool]:
    """Return a file's summary, its link types, its damage, and whether it may have storage."""
    reader, links, damage = None, set[str](), None
    recognition = Recognition(Recognizer(storage), reads_ahead=False)
    try:
        with open_frame_reader(file.source, udp_ports, name=file.name, recognition=recognition) as reader:
            for table in read_tables(reader):
                links.update(LINKS[code] for code in np.flatnonzero(np.bincount(table.batch.links)))
    except CaptureError as error:
        damage = error
    return summarize_file(file, reader, damage), links, damage, recognition.recognizer.has_candidates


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


class FileScan(NamedTuple):
    """What the first pass finds: the readable files with their starts, their link types, and any damage."""

    files: FileSet
    readable: list[tuple[InputFile, CaptureFile, FileStart]]
    # The link types of their frames.
    links: set[str]
    # The recogniser of each tap whose storage connections may span several files.
    recognizers: dict[str | None, Recognizer]
    # The damage of a single input file, to be raised after its good frames have been processed.
    damage: CaptureError | None = None


class Workers:
    """A connection to Dask workers, on which tasks are run for each file of a capture."""

    def __init__(self, client: Any, scratch_parent: _Directory, stack: ExitStack) -> None:
        self._client, self._scratch_parent, self._stack = client, scratch_parent, stack
        self._plugins = _list_plugins()
        self._files: FileSet | None = None

    @cached_property
    def scratch(self) -> str:
        """A temporary directory that all workers can write to. It is removed when they are released."""
        folder = self._stack.enter_context(_make_temporary_directory(self._scratch_parent))
        if unable := [
            worker for worker, is_writable in self._run_on_each(_is_writable, folder).items() if not is_writable
        ]:
            parent = Path(folder).parent
            raise ClusterError(
                f"worker {unable[0]} cannot write to {parent}: give --scratch a directory that is shared"
            )
        return folder

    def count(self, files: FileSet) -> FileScan:
        """Count the frames of each file, add its summary to `files`, and report any damage."""
        if pipes := [each.name for each in files.inputs if not each.is_on_disk]:
            raise CaptureError(f"{pipes[0]}: workers read files, and this is a pipe")
        self._files, counts = files, FileScan(files, [], set(), {})
        results, storage_taps = self.map(partial(_count_frames, files.udp_ports, files.storage), files.inputs), set()
        for each, (file, links, damage, may_be_storage) in zip(files.inputs, results, strict=True):
            if may_be_storage:
                storage_taps.add(each.tap)
            if file.frames:
                counts.readable.append((each, file, files.get_start(each)))
            counts.links.update(links)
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

    def map_files(
        self, counts: FileScan, work: Callable[[Iterator[Table]], T], *, numbered: bool = True
    ) -> Iterator[tuple[InputFile, T]]:
        """Yield each non-empty file with the result of `work` on its tables. See `FileSet.map_files` for `numbered`."""
        arguments, before, files = [], Counter[str | None](), counts.files
        for each, file, start in counts.readable:
            known = counts.recognizers.get(each.tap)
            place = Recognition(known or Recognizer(files.storage), before[each.tap], reads_ahead=not known)
            arguments.append(
                (work, each, file, start if numbered else start._replace(frames=0), files.udp_ports, place)
            )
            before[each.tap] += file.frames
        for (each, _, _), result in zip(counts.readable, self.starmap(_process_file, arguments), strict=True):
            counts.files.count_bytes(each)
            yield each, result
        if counts.damage:
            counts.files.report_damage(counts.damage)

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
                return future.result(timeout=_POLL_SECONDS)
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


def _list_plugins() -> list[str]:
    """Return the plugins that workers must load: the named ones, and importable modules that declare headers."""
    named = [str(Path(name).absolute()) if Path(name).is_file() else name for name in plugins.list_loaded()]
    modules = dict.fromkeys(spec.cls.__module__ for spec in registry.SPECS.values())
    others = (name for name in modules if name != "__main__" and not name.startswith("ibwire.headers"))
    return [*named, *(name for name in others if getattr(sys.modules.get(name), "__spec__", None))]


@contextmanager
def start_workers(
    jobs: int | None, scheduler: str | None, scratch_parent: _Directory, timeout: float
) -> Iterator[Workers]:
    """Connect to a scheduler within `timeout` seconds, or start `jobs` local workers."""
    with ExitStack() as scratch, ExitStack() as stack:
        try:
            if scheduler:
                # A client that is given a bad address never finishes closing.
                get_address_host_port(scheduler)
            address = scheduler or stack.enter_context(_start_local_cluster(jobs, scratch_parent))
            client = distributed.Client(address, timeout=timeout, set_as_default=False)  # type: ignore[no-untyped-call]
        except (OSError, ValueError, RuntimeError) as error:
            what = f"reach the scheduler at {scheduler}" if scheduler else "start the workers"
            raise ClusterError(f"cannot {what}: {error}") from error
        stack.callback(client.close)
        workers = Workers(client, scratch_parent, scratch)
        try:
            if scheduler:
                workers.check_versions()
            yield workers
        except distributed.KilledWorker as error:
            raise ClusterError("one task killed several workers in turn, perhaps for lack of memory") from error
        except (CancelledError, CommClosedError) as error:
            raise ClusterError("the connection to the scheduler was lost") from error


@contextmanager
def _start_local_cluster(jobs: int | None, scratch_parent: _Directory) -> Iterator[Any]:
    """Start a local Dask cluster.

    Whoever can reach Dask can run code, so it listens on loopback only, with one-off TLS keys and no web pages.
    """
    no_pages = {f"distributed.{each}.http.routes": list[str]() for each in ("scheduler", "worker")}
    # Dask has glibc give memory back at once, and each table then faults its arrays in again.
    untrimmed = {"distributed.nanny.pre-spawn-environ": {"MALLOC_TRIM_THRESHOLD_": None}}
    with ExitStack() as stack:
        folder = stack.enter_context(_make_temporary_directory(scratch_parent))
        stack.enter_context(dask.config.set({"temporary-directory": folder, **no_pages, **untrimmed}))
        with _defer_interrupts():
            local = distributed.LocalCluster(  # type: ignore[no-untyped-call]
                n_workers=jobs,
                threads_per_worker=1,
                host="127.0.0.1",
                protocol="tls",
                security=True,
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
                memory_limit=None,
                silence_logs=logging.CRITICAL,
            )
            stack.enter_context(local)
        yield local


def _make_temporary_directory(scratch_parent: _Directory) -> tempfile.TemporaryDirectory[str]:
    parent = Path(scratch_parent or tempfile.gettempdir()).absolute()
    with report_write_errors(f"a temporary directory in {parent}"):
        return tempfile.TemporaryDirectory(prefix="ibwire-", dir=parent, ignore_cleanup_errors=True)


@contextmanager
def _defer_interrupts() -> Iterator[None]:
    """Defer Ctrl-C until the block ends, because Dask cannot be stopped cleanly while it starts.

    Its processes inherit the signal mask, and so leave Ctrl-C to this process.
    """
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # which would lift the mask
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    # Threads that already run may still take the signal, for which Python would call the handler here.
    is_main, received = threading.current_thread() is threading.main_thread(), list[int]()
    handler = signal.signal(signal.SIGINT, lambda number, _: received.append(number)) if is_main else None
    try:
        yield
    finally:
        if is_main:
            signal.signal(signal.SIGINT, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    if received:
        signal.raise_signal(signal.SIGINT)
