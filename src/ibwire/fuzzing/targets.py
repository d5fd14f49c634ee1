"""Fuzz targets: a Python function or a program, run in a separate process so that it may crash or hang."""

from __future__ import annotations

import faulthandler
import inspect
import io
import json
import multiprocessing
import os
import re
import signal
import subprocess
import tempfile
import traceback
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Protocol, cast

from ibwire.capture.files import write
from ibwire.errors import TargetError, require_unix
from ibwire.fuzzing.cases import Case

_GRACE_SECONDS = 1.0
_TRACEBACK_DEPTH = 3
_MAX_OUTPUT_BYTES = 1 << 20
_SANITIZER_REPORT = re.compile(r"SUMMARY: \w+Sanitizer|\S+:\d+:\d+: runtime error: ")


class Fault(NamedTuple):
    """How a target failed on one case."""

    # "exception", "crash", "hang", "exit", "difference", "accepted" or "refused".
    kind: str
    # Faults with the same kind and place count as one bug.
    place: str
    detail: str


class Outcome(NamedTuple):
    """The result of giving one case to a target."""

    fault: Fault | None = None
    # The fields that the target decoded, if they were asked for and it accepted the case.
    fields: Any = None
    is_rejected: bool = False
    # What the target said in rejecting it.
    reason: str = ""


class Target(Protocol):
    # Whether `restart` takes it back to its first state.
    can_reset: bool

    def run(self, case: Case, timeout: float) -> Outcome: ...
    def restart(self) -> None: ...
    def close(self) -> None: ...


class TargetOptions(NamedTuple):
    # Names of exceptions, or exit statuses, by which the target rejects a case without failing.
    allowed: Collection[str] = ()
    wants_fields: bool = False
    takes_conversations: bool = False


def _require_unix() -> None:
    require_unix("running a target", "write the cases with -o")


def _format_status(status: int) -> str:
    """Return an exit status as text. A negative one is the signal that killed the process."""
    if status >= 0:
        return f"status {status}"
    with suppress(ValueError):
        return signal.Signals(-status).name
    return f"signal {-status}"


def _describe_hang(place: str, timeout: float) -> Fault:
    return Fault("hang", place, f"no answer in {timeout:g} s")


def _kill_process_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def serialize_case(case: Case, is_conversation: bool) -> bytes:
    """Return a case as the contents of a file: a packet's bytes, or a conversation as a pcap."""
    if not is_conversation:
        return bytes(case.packet)
    write(file := io.BytesIO(), case.packets)
    return file.getvalue()


class FunctionTarget:
    """A Python function, called with a case's bytes (or a list of them) in a forked process that is reused."""

    can_reset = True

    def __init__(self, function: Callable[[Any], Any], options: TargetOptions) -> None:
        _require_unix()
        _check_target_function(function)
        self._function, self._options = function, options
        self._crash_log = tempfile.TemporaryFile()  # noqa: SIM115  # it lives as long as the target
        self._worker: tuple[multiprocessing.process.BaseProcess, Connection] | None = None

    def run(self, case: Case, timeout: float) -> Outcome:
        process, pipe = self._worker or self._start()
        data = [bytes(packet) for packet in case.packets]
        try:
            pipe.send((data if self._options.takes_conversations else data[0], timeout))
            if pipe.poll(timeout + _GRACE_SECONDS):
                outcome: Outcome = pipe.recv()
                return outcome
            fault = _describe_hang("outside Python", timeout)
        except (EOFError, OSError):
            process.join(_GRACE_SECONDS)
            cause = _format_status(process.exitcode or 0)
            self._crash_log.seek(0)
            frame = re.search(r'File "(.*)", line (\d+)', self._crash_log.read().decode(errors="replace"))
            where = f" at {Path(frame[1]).name}:{frame[2]}" if frame else ""
            fault = Fault("crash", cause + where, f"the process ended with {cause}")
        self.restart()
        return Outcome(fault)

    def _start(self) -> tuple[multiprocessing.process.BaseProcess, Connection]:
        self._crash_log.seek(0)
        self._crash_log.truncate()
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=self._serve, args=(theirs, ours))
        process.start()
        theirs.close()
        self._worker = process, ours
        return self._worker

    def _serve(self, pipe: Connection, parents_end: Connection) -> None:
        import resource  # Unix only

        parents_end.close()
        devnull = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(devnull, descriptor)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable(self._crash_log, all_threads=False)
        os.setsid()
        signal.signal(signal.SIGALRM, _raise_timeout)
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
            return Outcome(fields=_to_builtin_types(result) if self._options.wants_fields else None)
        except BaseException as error:  # the target may raise anything, SystemExit included
            if any({cls.__name__, _qualify_name(cls)} & {*self._options.allowed} for cls in type(error).__mro__[:-2]):
                return Outcome(is_rejected=True, reason=f"{type(error).__name__}: {error}"[:500])
            return Outcome(_describe_exception(error, timeout))

    def restart(self) -> None:
        if self._worker:
            (process, pipe), self._worker = self._worker, None
            _kill_process_group(cast(int, process.pid))
            process.kill()
            process.join()
            pipe.close()

    def close(self) -> None:
        self.restart()
        self._crash_log.close()


def _check_target_function(function: Callable[[Any], Any]) -> None:
    tests = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if any(test(function) for test in tests):
        raise TargetError("calling a generator or an async function runs none of it; wrap it in a plain function")
    try:
        # A function written in C may have no signature.
        with suppress(ValueError):
            inspect.signature(function).bind(b"")
    except TypeError as error:
        raise TargetError(f"a target takes one argument, the case: {error}") from None


def _qualify_name(cls: type) -> str:
    return cls.__name__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__name__}"


class _Timeout(BaseException):
    """Raised inside a target that runs too long. It is not an Exception, so the target's handlers let it through."""


def _raise_timeout(*_: object) -> NoReturn:
    raise _Timeout


def _describe_exception(error: BaseException, timeout: float) -> Fault:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    if isinstance(error, _Timeout):
        # Name only the function: the interrupted line, and any call into another file, vary between runs.
        own = [frame for frame in frames if frame.filename == frames[0].filename]
        place = f"{Path(own[-1].filename).name}, {own[-1].name}" if own else "outside Python"
        return _describe_hang(place, timeout)
    places = dict.fromkeys(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
    where = " > ".join(list(places)[-1 if isinstance(error, RecursionError) else -_TRACEBACK_DEPTH :])
    return Fault("exception", f"{_qualify_name(type(error))} at {where}", str(error)[:500])


def _to_builtin_types(value: Any) -> Any:
    """Convert a target's result to built-in types, which can always be pickled."""
    if isinstance(value, dict):
        return {str(name): _to_builtin_types(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_to_builtin_types, value))
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    return value if value is None else int(value) if hasattr(value, "__index__") else str(value)


class ProgramTarget:
    """A program, started for each case. It gets the case as the file `{}` in its arguments, or on standard input."""

    can_reset = False

    def __init__(self, argv: Sequence[str], options: TargetOptions) -> None:
        _require_unix()
        self._folder, self._options = tempfile.TemporaryDirectory(prefix="ibwire-fuzz-"), options
        self._case, self._output, self._errors = (Path(self._folder.name, name) for name in ("case", "out", "err"))
        self._argv = [word.replace("{}", str(self._case)) for word in argv]
        self._input = self._case if self._argv == list(argv) else Path(os.devnull)

    def run(self, case: Case, timeout: float) -> Outcome:
        self._case.write_bytes(serialize_case(case, self._options.takes_conversations))
        with self._input.open("rb") as given, self._output.open("wb") as output, self._errors.open("wb") as errors:
            try:
                process = subprocess.Popen(
                    self._argv, stdin=given, stdout=output, stderr=errors, start_new_session=True
                )
            except OSError as error:
                raise TargetError(f"cannot run {self._argv[0]}: {error.strerror}") from None
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            return Outcome(_describe_hang("", timeout))
        finally:
            _kill_process_group(process.pid)
            process.wait()
        with self._errors.open("rb") as file:
            file.seek(max(0, self._errors.stat().st_size - _MAX_OUTPUT_BYTES))
            lines = [line.strip() for line in file.read().decode(errors="replace").splitlines() if line.strip()]
        # A sanitizer ends with a status that may be allowed, or lets the program go on.
        if reports := [line for line in lines if _SANITIZER_REPORT.match(line)]:
            place = re.sub(r"0x[0-9a-f]{6,}|(?<= )-?\d+", "#", reports[0])
            return Outcome(Fault("crash", place[:200], reports[0][:500]))
        if str(status) in self._options.allowed:
            return Outcome(is_rejected=True, reason=": ".join([_format_status(status), *lines[-1:]])[:500])
        return Outcome(_describe_exit(status, lines)) if status else Outcome(fields=self._read_fields())

    def _read_fields(self) -> Any:
        if not self._options.wants_fields:
            return None
        with self._output.open("rb") as file:
            text = file.read(_MAX_OUTPUT_BYTES)
        try:
            return json.loads(text) if text.strip() else None
        except (ValueError, RecursionError):
            raise TargetError(f"to be compared, {self._argv[0]} must print a JSON object, not {text[:60]!r}") from None

    def restart(self) -> None:
        """Do nothing, since each case already gets a new process."""

    def close(self) -> None:
        self._folder.cleanup()


def mask_numbers(message: str) -> str:
    """Return a message without what varies from case to case."""
    return re.sub(r"0x[0-9a-f]+|\d+", "#", message)[:200]


def _describe_exit(status: int, lines: Sequence[str]) -> Fault:
    # The place is a traceback's last frame, or else the last line of output with its numbers masked.
    last, frames = "".join(lines[-1:]), [line for line in lines if line.startswith('File "')]
    place = frames[-1] if frames else mask_numbers(last)
    return Fault("crash" if status < 0 else "exit", f"{_format_status(status)}: {place}".rstrip(": "), last[:500])
