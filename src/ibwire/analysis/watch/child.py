"""Runs a function on a copy of this process. A diagnosis uses up its state, and a fork copies that in no time."""

import gc
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import Generic, TypeVar

from ibwire.table.child import close_all_but

T = TypeVar("T")

# The child has only the thread that forked, and needs no lock of the others. If it waits for one all the same, as
# for a module that was being imported, it is ended after so long.
_MAX_SECONDS = 60


class Child(Generic[T]):
    """Works while its parent goes on. It must not write to any file."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._results, results = Pipe(duplex=False)
        self._pid = os.fork()
        if self._pid:
            results.close()
            return
        try:
            # A collection would copy every page, and could run the parent's finalizers.
            gc.disable()
            close_all_but(results.fileno())
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.alarm(_MAX_SECONDS)
            try:
                outcome: T | Exception = work()
            except Exception as error:
                outcome = error
            signal.alarm(0)
            results.send((outcome, time.process_time_ns()))
        finally:
            os._exit(0)

    def is_done(self, seconds: float = 0) -> bool:
        return self._results.poll(seconds)

    def finish(self) -> tuple[T, int]:
        """Return the result and the nanoseconds of CPU that it took. Raise `EOFError` if the child was killed."""
        try:
            outcome, cost_ns = self._results.recv()
        except OSError as error:  # in the middle of its result
            raise EOFError from error
        finally:
            self.kill()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome, cost_ns

    def kill(self) -> None:
        self._results.close()
        with suppress(ProcessLookupError, ChildProcessError):  # SIGCHLD is ignored
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
