"""A finding: one thing that is the matter, with the frames that show it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import get_args

from ibwire.codec.rules import Severity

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

    def finding(self, code: str, severity: Severity, message: str) -> Finding:
        return Finding(code, severity, message, self.count, tuple(self.frames))

    def example(self, code: str, severity: Severity, message: str) -> Finding:
        """For a message whose figures are those of the first frame alone."""
        return self.finding(code, severity, f"In frame {self.frames[0]}: {message}" if self.count > 1 else message)


def worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    order = get_args(Severity)
    return tuple(sorted(findings, key=lambda each: (order.index(each.severity), each.frames, each.code, each.message)))
