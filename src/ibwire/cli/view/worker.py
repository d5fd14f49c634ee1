"""Runs tasks in another process, so that they never keep the screen waiting for the GIL."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection, Pipe
from typing import Any

from ibwire.errors import Error

# A task calls it often, with something to show. It raises once the task has been cancelled.
Report = Callable[[Any], None]

_UPDATE, _RESULT, _ERROR = range(3)
# A task with this attribute is given time to clean up before its process exits.
CLEANS_UP = "cleans_up"
_CLEAN_UP_SECONDS = 5
_ENDED = "the process that reads the capture has ended; it may have run out of memory"


class Worker:
    """Calls the methods of what `make_tasks` returns, each on a thread and with a `Report` as its first argument.

    A fork would copy the locks that other threads hold, so if there are any, a thread takes the child's place.
    """

    def __init__(self, make_tasks: Callable[[], object]) -> None:
        self._connection, theirs = Pipe()
        self._numbers, self._replies = count(), dict[int, asyncio.Queue[tuple[int, Any]]]()
        self._thread, self._child = None, 0
        self._loop: asyncio.AbstractEventLoop | None = None
        if threading.active_count() > 1 or "polars" in sys.modules:  # whose threads Python does not count
            self._thread = threading.Thread(target=_serve, args=(theirs, make_tasks, True))
            self._thread.start()
            return
        self._child = os.fork()
        if not self._child:
            try:
                self._connection.close()
                for descriptor in range(3):
                    os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
                _serve(theirs, make_tasks, False)
            finally:
                os._exit(0)
        theirs.close()

    def start(self, name: str, *arguments: Any) -> int:
        """Start a task, and return the number to `wait` for. This needs no event loop."""
        self._replies[number := next(self._numbers)] = asyncio.Queue()
        try:
            self._connection.send((number, name, arguments))
        except OSError:
            self._replies[number].put_nowait((_ERROR, _ENDED))
        return number

    async def wait(self, number: int, on_update: Report = lambda update: None) -> Any:
        """Return a task's result, or raise its failure as an `Error`. Cancelling this cancels the task."""
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._connection.fileno(), self._receive)
        try:
            while (reply := await self._replies[number].get())[0] == _UPDATE:
                on_update(reply[1])
        finally:
            del self._replies[number]
            with suppress(OSError):
                self._connection.send((number, None, ()))
        if reply[0] == _ERROR:
            raise Error(reply[1])
        return reply[1]

    def _receive(self) -> None:
        try:
            number, kind, value = self._connection.recv()
        except (EOFError, OSError):
            self._stop_reading()
            for queue in self._replies.values():
                queue.put_nowait((_ERROR, _ENDED))
        else:
            if number in self._replies:
                self._replies[number].put_nowait((kind, value))

    def _stop_reading(self) -> None:
        if self._loop:
            self._loop.remove_reader(self._connection.fileno())

    def close(self) -> None:
        """Cancel every task, and wait for the worker to end."""
        # Else the loop would take the next file with this descriptor's number for one that it already watches.
        self._stop_reading()
        self._connection.close()
        if self._thread:
            self._thread.join()
            return
        deadline = time.monotonic() + _CLEAN_UP_SECONDS
        with suppress(ChildProcessError):  # SIGCHLD is ignored
            while not os.waitpid(self._child, os.WNOHANG)[0]:
                if time.monotonic() > deadline:
                    os.kill(self._child, signal.SIGKILL)
                time.sleep(0.005)


class _Cancelled(BaseException):
    pass


def _serve(connection: Connection, make_tasks: Callable[[], object], waits_for_all: bool) -> None:
    """Run tasks until the other end is closed, as it also is when its process is killed."""
    tasks, sending, wanted = make_tasks(), threading.Lock(), set[int]()
    to_wait_for: list[threading.Thread] = []

    def send(number: int, kind: int, value: Any) -> None:
        with sending, suppress(OSError):
            if number in wanted:
                connection.send((number, kind, value))
                return
        raise _Cancelled

    def run(number: int, task: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        with suppress(_Cancelled):
            try:
                send(number, _RESULT, task(lambda update: send(number, _UPDATE, update), *arguments))
            except Exception as error:
                send(number, _ERROR, str(error) if isinstance(error, Error) else f"ibwire has a bug: {error!r}")

    with connection, suppress(EOFError, OSError):
        try:
            while True:
                number, name, arguments = connection.recv()
                if name is None:
                    wanted.discard(number)
                    continue
                wanted.add(number)
                thread = threading.Thread(target=run, args=(number, task := getattr(tasks, name), arguments))
                thread.start()
                to_wait_for += [thread] * (waits_for_all or hasattr(task, CLEANS_UP))
        finally:
            wanted.clear()
            for thread in to_wait_for:
                thread.join()
