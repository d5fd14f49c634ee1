"""What is being fuzzed. A target runs apart from us, so that it may crash or hang."""

from __future__ import annotations

import io
import os
import signal
from collections.abc import Collection
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NamedTuple, Protocol

from ibwire.capture.files import write
from ibwire.errors import TargetError
from ibwire.fuzzing.cases import Case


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


def require_unix() -> None:
    """Refuse a system without `fork`, process groups and resource limits, which running a target takes."""
    if not hasattr(os, "fork") or not find_spec("resource"):
        raise TargetError("running a target needs Linux or macOS; on this system, write the cases with -o")


def signal_name(number: int) -> str:
    with suppress(ValueError):
        return signal.Signals(number).name
    return f"signal {number}"


def kill_with_its_children(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def as_file(case: Case, is_conversation: bool) -> bytes:
    """A packet's bytes, or a conversation as a pcap."""
    if not is_conversation:
        return bytes(case.packet)
    write(file := io.BytesIO(), case.packets)
    return file.getvalue()
