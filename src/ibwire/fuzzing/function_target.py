"""A Python function as a target."""

from __future__ import annotations

import faulthandler
import inspect
import multiprocessing
import os
import re
import signal
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, cast

from ibwire.errors import TargetError
from ibwire.fuzzing.cases import Case
from ibwire.fuzzing.targets import Fault, Options, Outcome, kill_with_its_children, require_unix, signal_name

_GRACE_SECONDS = 1.0
_FRAMES_THAT_TELL = 3


class FunctionTarget:
    """Called in a forked process with a case's bytes, or a list of them. The process lives until it fails."""

    def __init__(self, function: Callable[[Any], Any], options: Options) -> None:
        require_unix()
        _require_callable_with_a_case(function)
        self._function, self._options = function, options
        self._last_words = tempfile.TemporaryFile()  # noqa: SIM115  # it lives as long as the target
        self._worker: tuple[multiprocessing.process.BaseProcess, Connection] | None = None

    def run(self, case: Case, timeout: float) -> Outcome:
        process, pipe = self._worker or self._start()
        data = [bytes(packet) for packet in case.packets]
        try:
            pipe.send((data if self._options.takes_conversations else data[0], timeout))
            if pipe.poll(timeout + _GRACE_SECONDS):
                outcome: Outcome = pipe.recv()
                return outcome
            fault = Fault("hang", "outside Python", f"no answer in {timeout:g} s")
        except (EOFError, OSError):
            process.join(_GRACE_SECONDS)
            status = process.exitcode or 0
            how = signal_name(-status) if status < 0 else f"status {status}"
            self._last_words.seek(0)
            frame = re.search(r'File "(.*)", line (\d+)', self._last_words.read().decode(errors="replace"))
            where = f" at {Path(frame[1]).name}:{frame[2]}" if frame else ""
            fault = Fault("crash", how + where, f"the process ended with {how}")
        self.restart()
        return Outcome(fault)

    def _start(self) -> tuple[multiprocessing.process.BaseProcess, Connection]:
        self._last_words.seek(0)
        self._last_words.truncate()
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=self._serve, args=(theirs, ours))
        process.start()
        theirs.close()
        self._worker = process, ours
        return self._worker

    def _serve(self, pipe: Connection, parents_end: Connection) -> None:
        import resource  # Unix only

        parents_end.close()
        silence = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(silence, descriptor)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable(self._last_words, all_threads=False)
        os.setsid()
        signal.signal(signal.SIGALRM, _give_up)
        with suppress(EOFError):
            while True:
                pipe.send(self._call(*pipe.recv()))

    def _call(self, data: Any, timeout: float) -> Outcome:
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, timeout)
                result = self._function(data)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
            return Outcome(fields=_plain(result) if self._options.wants_fields else None)
        except BaseException as error:  # the target may raise anything, SystemExit included
            if any({cls.__name__, _name(cls)} & {*self._options.allowed} for cls in type(error).__mro__[:-2]):
                return Outcome(is_rejected=True)
            return Outcome(_fault_of(error, timeout))

    def restart(self) -> None:
        if self._worker:
            (process, pipe), self._worker = self._worker, None
            kill_with_its_children(cast(int, process.pid))
            process.kill()
            process.join()
            pipe.close()

    def close(self) -> None:
        self.restart()
        self._last_words.close()


def _require_callable_with_a_case(function: Callable[[Any], Any]) -> None:
    if any(
        test(function)
        for test in (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    ):
        raise TargetError("calling a generator or an async function runs none of it; wrap it in a plain function")
    try:
        # A function written in C may have no signature.
        with suppress(ValueError):
            inspect.signature(function).bind(b"")
    except TypeError as error:
        raise TargetError(f"a target takes one argument, the case: {error}") from None


def _name(cls: type) -> str:
    return cls.__name__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__name__}"


class _Hang(BaseException):
    """Not an Exception, so that a target's own handlers let it through."""


def _give_up(*_: object) -> NoReturn:
    raise _Hang


def _fault_of(error: BaseException, timeout: float) -> Fault:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    if isinstance(error, _Hang):
        # The line differs from one time to the next, and so does whatever the loop calls in other files.
        own = [frame for frame in frames if frame.filename == frames[0].filename]
        place = f"{Path(own[-1].filename).name}, {own[-1].name}" if own else "outside Python"
        return Fault("hang", place, f"no answer in {timeout:g} s")
    places = dict.fromkeys(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
    where = " > ".join(list(places)[-1 if isinstance(error, RecursionError) else -_FRAMES_THAT_TELL :])
    return Fault("exception", f"{_name(type(error))} at {where}", str(error)[:500])


def _plain(value: Any) -> Any:
    """In types that are sure to cross a pipe."""
    if isinstance(value, dict):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    return value if value is None else int(value) if hasattr(value, "__index__") else str(value)
