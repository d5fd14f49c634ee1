"""Tasks on a Dask cluster, with their results in order."""

import logging
import signal
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from uuid import uuid4

import dask
import distributed
from distributed.comm.addressing import get_address_host_port
from distributed.comm.core import CommClosedError

from ibwire.capture.file_sets import CaptureFile, FileSet
from ibwire.capture.files import Start
from ibwire.capture.inputs import Input
from ibwire.capture.output import reporting_failure
from ibwire.codec import plugins, registry
from ibwire.errors import CaptureError, ClusterError
from ibwire.table import tasks
from ibwire.table.cluster import Cluster
from ibwire.table.table import Table

S = TypeVar("S")
T = TypeVar("T")

# How long to wait for a scheduler to answer, and for a cluster to have any worker.
_CONNECT_SECONDS, _WORKER_SECONDS = 10, 60
_POLL_SECONDS = 0.25


class Counted(NamedTuple):
    files: FileSet
    readable: list[tuple[Input, CaptureFile, Start]]
    # What kinds of frame they hold.
    links: set[str]
    # That of a file which is alone is raised, and so must wait for the frames before it.
    damage: CaptureError | None = None


class Workers:
    def __init__(self, client: Any, cluster: Cluster, stack: ExitStack) -> None:
        self._client, self._cluster, self._stack = client, cluster, stack
        self._plugins = _plugins_in_use()
        self._files: FileSet | None = None

    @cached_property
    def scratch(self) -> str:
        """A directory that all of the workers can write to. It is removed with them."""
        folder = self._stack.enter_context(_folder_in(self._cluster))
        if blind := [worker for worker, can in self._on_each(tasks.can_write, folder).items() if not can]:
            parent = Path(folder).parent
            raise ClusterError(f"worker {blind[0]} cannot write to {parent}: give --scratch a directory that is shared")
        return folder

    def count(self, files: FileSet) -> Counted:
        """Enter each file in `files`, and report the damaged ones."""
        if pipes := [each.name for each in files.inputs if not each.is_on_disk]:
            raise CaptureError(f"{pipes[0]}: workers read files, and this is a pipe")
        self._files, counted = files, Counted(files, [], set())
        for each, (file, links, damage) in zip(files.inputs, self.map(tasks.census, files.inputs), strict=True):
            if file.frames:
                counted.readable.append((each, file, files.start_of(each)))
            counted.links.update(links)
            files.enter(each, file)
            if damage and len(files.inputs) == 1 and file.frames:
                counted = counted._replace(damage=damage)
            elif damage:
                files.report(damage)
        return counted

    def through(
        self, counted: Counted, work: Callable[[Iterator[Table]], T], *, numbered: bool = True
    ) -> Iterator[tuple[Input, T]]:
        """What `work` makes of the tables of each file that has any. `numbered` is as in `FileSet.through`."""
        arguments = [
            (work, each, file, start if numbered else start._replace(frames=0), counted.files.udp_ports)
            for each, file, start in counted.readable
        ]
        for (each, _, _), result in zip(counted.readable, self.starmap(tasks.on_tables, arguments), strict=True):
            counted.files.advance(each)
            yield each, result
        if counted.damage:
            counted.files.report(counted.damage)

    def map(self, task: Callable[[S], T], items: Iterable[S]) -> Iterator[T]:
        return self.starmap(task, ((item,) for item in items))

    def starmap(self, task: Callable[..., T], each_arguments: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        # Dask would search lists and dicts among the arguments for tasks of its own; it leaves a partial alone.
        calls = [partial(tasks.with_plugins, self._plugins, task, *arguments) for arguments in each_arguments]
        name = f"ibwire-{uuid4().hex}"
        futures = deque(
            self._client.submit(call, key=f"{name}-{at}", priority=-at, pure=False) for at, call in enumerate(calls)
        )
        # A result leaves the cluster's memory when its future is let go.
        while futures:
            yield self._result(futures.popleft())

    def _result(self, future: Any) -> Any:
        staffed_at = time.monotonic()
        while True:
            try:
                return future.result(timeout=_POLL_SECONDS)
            except TimeoutError:
                if self._client.nthreads():
                    staffed_at = time.monotonic()
            if time.monotonic() - staffed_at > _WORKER_SECONDS:
                raise ClusterError(f"the cluster has had no worker for {_WORKER_SECONDS} s")
            if self._files and self._files.before_wait:
                self._files.before_wait()

    def _on_each(self, function: Callable[..., T], *arguments: Any) -> dict[str, T]:
        """A worker that dies meanwhile gives no answer."""
        answers: dict[str, T] = self._client.run(function, *arguments, on_error="ignore")
        return answers

    def check_versions(self) -> None:
        try:
            (theirs,) = self.starmap(tasks.own_version, [()])
        except ImportError as error:
            raise ClusterError(f"the workers need ibwire too: {error}") from error
        if others := {theirs, *self._on_each(tasks.own_version).values()} - {tasks.own_version()}:
            raise ClusterError(f"a worker has ibwire {min(others)}, and this is {tasks.own_version()}")


def _plugins_in_use() -> list[str]:
    """Those that were named, and any other module that has declared a header and that can be imported."""
    named = [str(Path(name).absolute()) if Path(name).is_file() else name for name in plugins.loaded_names()]
    modules = dict.fromkeys(spec.cls.__module__ for spec in registry.SPECS.values())
    others = (name for name in modules if name != "__main__" and not name.startswith("ibwire.headers"))
    return [*named, *(name for name in others if getattr(sys.modules.get(name), "__spec__", None))]


@contextmanager
def workers_of(cluster: Cluster) -> Iterator[Workers]:
    with ExitStack() as scratch, ExitStack() as stack:
        try:
            if cluster.scheduler:
                # A client that is given a bad address never finishes closing.
                get_address_host_port(cluster.scheduler)
            address = cluster.scheduler or stack.enter_context(_on_this_machine(cluster))
            client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
        except (OSError, ValueError, RuntimeError) as error:
            what = f"reach the scheduler at {cluster.scheduler}" if cluster.scheduler else "start the workers"
            raise ClusterError(f"cannot {what}: {error}") from error
        stack.callback(client.close)
        workers = Workers(client, cluster, scratch)
        try:
            if cluster.scheduler:
                workers.check_versions()
            yield workers
        except distributed.KilledWorker as error:
            raise ClusterError("one task killed several workers in turn, perhaps for lack of memory") from error
        except (CancelledError, CommClosedError) as error:
            raise ClusterError("the connection to the scheduler was lost") from error


@contextmanager
def _on_this_machine(cluster: Cluster) -> Iterator[Any]:
    """On the loopback address, with keys made for this run and no web pages: whoever can reach Dask can run code."""
    no_pages = {f"distributed.{each}.http.routes": list[str]() for each in ("scheduler", "worker")}
    # Dask has glibc give memory back at once, and each table then faults its arrays in again.
    untrimmed = {"distributed.nanny.pre-spawn-environ": {"MALLOC_TRIM_THRESHOLD_": None}}
    with ExitStack() as stack:
        folder = stack.enter_context(_folder_in(cluster))
        stack.enter_context(dask.config.set({"temporary-directory": folder, **no_pages, **untrimmed}))
        with _interrupts_held():
            local = distributed.LocalCluster(  # type: ignore[no-untyped-call]
                n_workers=cluster.jobs,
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


def _folder_in(cluster: Cluster) -> tempfile.TemporaryDirectory[str]:
    parent = Path(cluster.scratch or tempfile.gettempdir()).absolute()
    with reporting_failure(f"a temporary directory in {parent}"):
        return tempfile.TemporaryDirectory(prefix="ibwire-", dir=parent, ignore_cleanup_errors=True)


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """Dask cannot be stopped cleanly while it starts. Its processes inherit the mask, and leave Ctrl-C to this one."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # which would lift the mask
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    # Threads that already run may still take the signal, for which Python would call the handler here.
    is_main, taken = threading.current_thread() is threading.main_thread(), list[int]()
    handler = signal.signal(signal.SIGINT, lambda number, _: taken.append(number)) if is_main else None
    try:
        yield
    finally:
        if is_main:
            signal.signal(signal.SIGINT, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    if taken:
        signal.raise_signal(signal.SIGINT)
