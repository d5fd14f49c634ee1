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
# for a module that was being imported, it ends once it has made no progress for so long.
_STUCK_SECONDS, _PROGRESS_NS = 10, 10**7


def _exit_if_stuck(before_ns: int) -> None:
    """Exit if the process has used next to no more CPU time than this, and else look again later."""
    if (now_ns := time.process_time_ns()) - before_ns < _PROGRESS_NS:
        os._exit(1)
    signal.signal(signal.SIGALRM, lambda *_: _exit_if_stuck(now_ns))
    signal.alarm(_STUCK_SECONDS)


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
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            _exit_if_stuck(-_PROGRESS_NS)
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
