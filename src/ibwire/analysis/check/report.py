"""The report that `check` returns."""

from dataclasses import dataclass, field

from ibwire.analysis.coverage import Coverage
from ibwire.capture.file_sets import CaptureFile
from ibwire.findings import Finding
from ibwire.headers.crcs import ICRC, LPCRC, VCRC

CRCS = (ICRC, VCRC, LPCRC)


@dataclass(frozen=True)
class Counts:
    """The number of packets with each verdict on one CRC."""

    good: int = 0
    bad: int = 0
    unchecked: int = 0


@dataclass(frozen=True)
class CheckReport:
    """The result of `check`: the counts of CRC verdicts, and the findings, worst first."""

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
        """Whether no finding is an error. `coverage` says how much of the input was examined."""
        return all(finding.severity != "error" for finding in self.findings)
