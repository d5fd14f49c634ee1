"""Findings: what a command reports, with the frames that show it.

Code that detects something makes a `Detection`, which holds only facts. `catalogue.Formatter` words it, from the
TOML files in this package.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Severity = Literal["error", "warning", "info"]

# A finding names this many frames; its count says how many there are.
EVIDENCE = 10


@dataclass(frozen=True)
class Finding:
    """`code` is stable, and `message` is not. `files` has the file of each of `frames`."""

    code: str
    severity: Severity
    message: str
    count: int
    frames: tuple[int, ...]
    files: tuple[str, ...] = field(default=(), kw_only=True, compare=False)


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


@dataclass
class Tally:
    """Counts frames and keeps the first few, in whatever order they are added."""

    count: int = 0
    frames: list[int] = field(default_factory=list)

    def add(self, frames: Sequence[int], count: int = 1) -> None:
        """`frames` are the first of `count` frames, in order."""
        self.count += count
        if len(self.frames) < EVIDENCE or (frames and frames[0] < self.frames[-1]):
            self.frames = sorted([*self.frames, *frames[:EVIDENCE]])[:EVIDENCE]

    def merge(self, other: "Tally") -> None:
        self.add(other.frames, other.count)

    def detect(self, code: str, variant: str = "", /, **facts: Any) -> Detection:
        """Return a detection in the frames that were counted."""
        return Detection(code, facts, self.count, tuple(self.frames), variant)

    def detect_first(self, detection: Detection) -> Detection:
        """Return a detection in the frames that were counted, whose facts are those of the first frame alone."""
        prefix = "in_first_frame" if self.count > 1 else ""
        return replace(detection, count=self.count, frames=tuple(self.frames), prefix=prefix)
