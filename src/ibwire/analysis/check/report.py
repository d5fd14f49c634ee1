"""What `check` says of a capture."""

from dataclasses import dataclass, field

from ibwire.analysis.coverage import Coverage
from ibwire.capture.file_sets import CaptureFile
from ibwire.findings import Finding
from ibwire.headers.crcs import ICRC, LPCRC, VCRC

CRCS = (ICRC, VCRC, LPCRC)


@dataclass(frozen=True)
class Counts:
    good: int = 0
    bad: int = 0
    unchecked: int = 0


@dataclass(frozen=True)
class CheckReport:
    frames: int
    icrc: Counts
    vcrc: Counts
    lpcrc: Counts
    findings: tuple[Finding, ...]
    coverage: Coverage
    # In the order in which they were read.
    files: tuple[CaptureFile, ...] = field(default=(), compare=False)

    @property
    def ok(self) -> bool:
        """No finding is an error. `coverage` says of how much that holds."""
        return all(finding.severity != "error" for finding in self.findings)
