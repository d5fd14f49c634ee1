"""Findings: what a command reports, with the frames that show it.

Code that detects something makes a `Detection`, which holds only facts. `catalogue.Formatter` words it, from the
TOML files in this package.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

Severity = Literal["error", "warning", "info"]

# A finding names this many frames; its count says how many there are.
EVIDENCE = 10


class Frames(Protocol):
    """Some frame numbers: a list, an array or a set."""

    def __iter__(self) -> Iterator[int]: ...
    def __len__(self) -> int: ...


@dataclass(frozen=True)
class Finding:
    """`code` is stable, and `message` is not. `files` has the file of each of `frames`, which are the first few."""

    code: str
    severity: Severity
    message: str
    count: int
    frames: tuple[int, ...]
    files: tuple[str, ...] = field(default=(), kw_only=True, compare=False)
    # A display filter for all its frames.
    filter: str = field(default="", kw_only=True, compare=False)


@dataclass(frozen=True)
class Diagnosis(Finding):
    """A finding, with what to check next and the numbers of the connections that have it, worst first."""

    advice: str = ""
    connections: tuple[int, ...] = ()
    # The addresses at fault, if the packets show them. A LID is a number.
    hosts: tuple[str | int, ...] = field(default=(), kw_only=True)


@dataclass(frozen=True)
class Detection:
    """A finding before it is worded: its code in the catalogue, and the facts that its template needs."""

    code: str
    facts: Mapping[str, Any] = field(default_factory=dict)
    count: int = 1
    # The first few, numbered through all the files.
    frames: tuple[int, ...] = ()
    # Which of the code's `messages`, if it has several.
    variant: str = ""
    # One of the code's `severities`, if not the first.
    severity: Severity | None = None
    connections: tuple[int, ...] = ()
    hosts: tuple[str | int, ...] = ()
    # The names of the catalogue's phrases that go before and after the message, if any.
    prefix: str = ""
    suffix: str = ""
    # Its other frames.
    evidence: Frames = field(default=(), compare=False)
    # A display filter that selects it among the findings with its code; and one that needs no analysis, if any does.
    narrowing: str = ""
    filter: str = ""
