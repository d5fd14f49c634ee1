"""What is being fuzzed: a Python callable or a local program. Either runs apart, so that it may crash or hang."""

from __future__ import annotations

import io
import json
import multiprocessing
import os
import re
import resource
import signal
import subprocess
import tempfile
import traceback
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Protocol

from ibwire.errors import TargetError
from ibwire.files import write
from ibwire.fuzzing.cases import Case

_GRACE_SECONDS = 1.0
_MOST_OUTPUT = 1 << 20
_FRAMES_THAT_TELL = 3


class Fault(NamedTuple):
    # "exception", "crash", "hang", "exit" or "difference".
    kind: str
    # Faults of one kind and place are taken for one bug.
    place: str
    detail: str


class Outcome(NamedTuple):
    fault: Fault | None = None
    # What the target made of the case, if fields were asked for and it accepted it.
    fields: Any = None
    is_rejected: bool = False


class Target(Protocol):
    def run(self, case: Case, timeout: float) -> Outcome: ...
    def restart(self) -> None: ...
    def close(self) -> None: ...


class Options(NamedTuple):
    # Names of exceptions, or exit statuses, by which the target says no.
    allowed: Collection[str] = ()
    wants_fields: bool = False
    takes_conversations: bool = False


def _signal_name(number: int) -> str:
    with suppress(ValueError):
        return signal.Signals(number).name
    return f"signal {number}"


class CallableTarget:
    """Called in a forked process with a case's bytes, or a list of them. The process lives until it fails."""

    def __init__(self, function: Callable[[Any], Any], options: Options) -> None:
        self._function, self._options = function, options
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
            how = _signal_name(-status) if status < 0 else f"status {status}"
            fault = Fault("crash", how, f"the process ended with {how}")
        self.close()
        return Outcome(fault)

    def _start(self) -> tuple[multiprocessing.process.BaseProcess, Connection]:
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=self._serve, args=(theirs, ours), daemon=True)
        process.start()
        theirs.close()
        self._worker = process, ours
        return self._worker

    def _serve(self, pipe: Connection, parents_end: Connection) -> None:
        parents_end.close()
        silence = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(silence, descriptor)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGINT, signal.SIG_IGN)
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
            if any(cls.__name__ in self._options.allowed for cls in type(error).__mro__[:-2]):
                return Outcome(is_rejected=True)
            return Outcome(_fault_of(error, timeout))

    def close(self) -> None:
        if self._worker:
            (process, pipe), self._worker = self._worker, None
            process.kill()
            process.join()
            pipe.close()

    restart = close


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
    return Fault("exception", f"{type(error).__name__} at {where}", str(error)[:500])


def _plain(value: Any) -> Any:
    """In types that are sure to cross a pipe."""
    if isinstance(value, dict):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    return value if value is None else int(value) if hasattr(value, "__index__") else str(value)


class ProgramTarget:
    """Started for each case. `{}` in its words is a file with the case; without one, that is its standard input."""

    def __init__(self, words: Sequence[str], options: Options) -> None:
        self._folder, self._options = tempfile.TemporaryDirectory(prefix="ibwire-fuzz-"), options
        self._case, self._output, self._errors = (Path(self._folder.name, name) for name in ("case", "out", "err"))
        self._words = [word.replace("{}", str(self._case)) for word in words]
        self._input = self._case if self._words == list(words) else Path(os.devnull)

    def run(self, case: Case, timeout: float) -> Outcome:
        self._case.write_bytes(as_file(case, self._options.takes_conversations))
        with self._input.open("rb") as given, self._output.open("wb") as output, self._errors.open("wb") as errors:
            try:
                process = subprocess.Popen(
                    self._words, stdin=given, stdout=output, stderr=errors, start_new_session=True
                )
            except OSError as error:
                raise TargetError(f"cannot run {self._words[0]}: {error.strerror}") from None
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            return Outcome(Fault("hang", "", f"no answer in {timeout:g} s"))
        finally:
            # With whatever it started.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if str(status) in self._options.allowed:
            return Outcome(is_rejected=True)
        return self._failure(status) if status else Outcome(fields=self._fields())

    def _failure(self, status: int) -> Outcome:
        with self._errors.open("rb") as file:
            file.seek(max(0, self._errors.stat().st_size - _MOST_OUTPUT))
            lines = [line.strip() for line in file.read().decode(errors="replace").splitlines() if line.strip()]
        # A sanitizer's summary or a traceback's last frame says where; else the last line, without its figures.
        located = [line for line in lines if line.startswith(("SUMMARY: ", 'File "'))]
        place = located[-1] if located else re.sub(r"0x[0-9a-f]+|\d+", "#", "".join(lines[-1:]))[:200]
        how = _signal_name(-status) if status < 0 else f"status {status}"
        return Outcome(
            Fault("crash" if status < 0 else "exit", f"{how}: {place}".rstrip(": "), "".join(lines[-1:])[:500])
        )

    def _fields(self) -> Any:
        if not self._options.wants_fields:
            return None
        with self._output.open("rb") as file:
            text = file.read(_MOST_OUTPUT)
        try:
            return json.loads(text) if text.strip() else None
        except (ValueError, RecursionError):
            raise TargetError(f"to be compared, {self._words[0]} must print a JSON object, not {text[:60]!r}") from None

    def restart(self) -> None:
        """Each case has a process of its own anyway."""

    def close(self) -> None:
        self._folder.cleanup()


def as_file(case: Case, is_conversation: bool) -> bytes:
    """A packet's bytes, or a conversation as a pcap."""
    if not is_conversation:
        return bytes(case.packet)
    write(file := io.BytesIO(), case.packets)
    return file.getvalue()
