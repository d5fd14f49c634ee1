"""The processes of `--jobs`, which read the parts of a capture in turn and send their results back in order."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from ibwire.capture.file_sets import FileSet
from ibwire.codec import plugins
from ibwire.errors import CaptureError, ClusterError
from ibwire.table.child import can_fork
from ibwire.table.parts import PartReader, Plan, Progress, Ring, divide
from ibwire.table.table import Table
from ibwire.table.workers import POLL_SECONDS, Directory, Workers, list_plugins

T = TypeVar("T")

_KILLED = "a worker was killed, perhaps for lack of memory"


class Pool(Workers):
    """Processes on this machine. Part k of a capture goes to process k modulo their number."""

    def __init__(self, scratch_parent: Directory, stack: ExitStack) -> None:
        super().__init__(scratch_parent, stack)
        self._processes: list[BaseProcess] = []
        self._pipes: list[Connection] = []

    def start(self, jobs: int) -> None:
        # A fork has the imports already, which take as long as a million packets.
        context: Any = multiprocessing.get_context("fork" if can_fork() else "spawn")
        before, last = context.Pipe(duplex=False)
        with _block_interrupts(is_spawning=context.get_start_method() == "spawn"):
            for place in range(jobs):
                following, after = context.Pipe(duplex=False) if place + 1 < jobs else (None, last)
                (ours, theirs), ring = context.Pipe(), Ring(place, jobs, before, after)
                process = context.Process(target=_serve, args=(ring, theirs, gc.get_threshold()), daemon=True)
                process.start()
                self._processes.append(process)
                self._pipes.append(ours)
                for end in (theirs, before, after):
                    end.close()
                before = following

    def stop(self) -> None:
        for each in self._processes:
            each.kill()
        for each in self._processes:
            each.join()

    def _map_files(
        self, files: FileSet, work: Callable[[Iterator[Table]], T], *, numbered: bool
    ) -> Iterator[tuple[str | None, T]]:
        parts = divide(files.inputs)
        plan = Plan(files.inputs, parts, files.udp_ports, files.storage, numbered, self.scratch)
        self._stack.callback(files.end_progress)
        with _report_lost_worker():
            for pipe in self._pipes:
                pipe.send(list_plugins())
                pipe.send((plan, work))
        for at, part in enumerate(parts):
            (result, progress), failure = self._receive(self._pipes[at % len(self._pipes)], files), None
            try:
                progress.add_to(files, part.span.stop if part.span else 0)
            except CaptureError as error:  # it is raised after the frames before it
                failure = error
            yield files.inputs[part.files.start].tap, result
            if failure:
                raise failure

    def _receive(self, pipe: Connection, files: FileSet) -> tuple[Any, Progress]:
        while not (ready := wait([pipe, *(each.sentinel for each in self._processes)], POLL_SECONDS)):
            if files.before_wait:
                files.before_wait()
        if pipe not in ready:
            raise ClusterError(_KILLED)
        with _report_lost_worker():
            done: tuple[Any, Progress] | Exception = pipe.recv()
        if isinstance(done, Exception):
            raise done
        return done


@contextmanager
def _report_lost_worker() -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError):
        raise ClusterError(_KILLED) from None


@contextmanager
def start_pool(jobs: int, scratch_parent: Directory) -> Iterator[Pool]:
    with ExitStack() as scratch, ExitStack() as stack:
        stack.callback((pool := Pool(scratch_parent, scratch)).stop)
        try:
            pool.start(jobs)
        except OSError as error:
            raise ClusterError(f"cannot start the workers: {error}") from error
        yield pool


@contextmanager
def _block_interrupts(*, is_spawning: bool) -> Iterator[None]:
    """Processes that start in the block inherit its signal mask, and so leave Ctrl-C to this one."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    if is_spawning:
        resource_tracker.ensure_running()  # which would lift the mask
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _serve(ring: Ring, pipe: Connection, gc_threshold: tuple[int, int, int]) -> None:
    """Read the captures whose plans come through the pipe, until this process is killed or its parent ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.set_threshold(*gc_threshold)
    os.environ["POLARS_MAX_THREADS"] = "1"
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    while True:
        try:
            for name in pipe.recv():
                plugins.load(name)
            plan, work = pipe.recv()
            with PartReader(ring, plan) as reader:
                for at in range(ring.place, len(plan.parts), ring.size):
                    result = work(reader.read(at))
                    pipe.send((result, reader.progress))
        except (EOFError, ConnectionError):
            return
        except Exception as error:
            pipe.send(error)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
