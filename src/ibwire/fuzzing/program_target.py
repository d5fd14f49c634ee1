"""A local program as a target."""

from __future__ import annotations

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ibwire.errors import TargetError
from ibwire.fuzzing.cases import Case
from ibwire.fuzzing.targets import Fault, Options, Outcome, as_file, kill_with_its_children, require_unix, signal_name

_MOST_OUTPUT = 1 << 20
_SANITIZER = re.compile(r"SUMMARY: \w+Sanitizer|\S+:\d+:\d+: runtime error: ")


class ProgramTarget:
    """Started for each case. `{}` in its words is a file with the case; without one, that is its standard input."""

    def __init__(self, words: Sequence[str], options: Options) -> None:
        require_unix()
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
            kill_with_its_children(process.pid)
            process.wait()
        with self._errors.open("rb") as file:
            file.seek(max(0, self._errors.stat().st_size - _MOST_OUTPUT))
            lines = [line.strip() for line in file.read().decode(errors="replace").splitlines() if line.strip()]
        # A sanitizer ends with a status that may be allowed, or lets the program go on.
        if reports := [line for line in lines if _SANITIZER.match(line)]:
            return Outcome(
                Fault("crash", re.sub(r"0x[0-9a-f]{6,}|(?<= )-?\d+", "#", reports[0])[:200], reports[0][:500])
            )
        if str(status) in self._options.allowed:
            return Outcome(is_rejected=True)
        return Outcome(_exit_fault(status, lines)) if status else Outcome(fields=self._fields())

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


def _exit_fault(status: int, lines: Sequence[str]) -> Fault:
    # A traceback's last frame says where; else the last line, without its figures.
    last, frames = "".join(lines[-1:]), [line for line in lines if line.startswith('File "')]
    place = frames[-1] if frames else re.sub(r"0x[0-9a-f]+|\d+", "#", last)[:200]
    how = signal_name(-status) if status < 0 else f"status {status}"
    return Fault("crash" if status < 0 else "exit", f"{how}: {place}".rstrip(": "), last[:500])
