"""How much of its input a report covers, so that "nothing is wrong" is never said of what was not examined."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ibwire.capture.file_sets import FileSet
from ibwire.findings import Detection, Frames
from ibwire.findings.evidence import Tally
from ibwire.units import counted


class Cause(NamedTuple):
    """A reason why part of the input was not examined."""

    # What is counted, and how a report's first line names it; {} is a count of the noun.
    noun: str
    phrase: str
    # Whether it is a variant of capture.unexamined. Any other has a finding of its own, or an error.
    has_finding: bool = False


CAUSES = {
    "cut": Cause("frame", "{} cut before the end of the BTH", has_finding=True),
    "dc": Cause("frame", "{} of DC or RD, whose connections are not followed", has_finding=True),
    "opcode": Cause("frame", "{} of an unknown transport service"),
    "iwarp": Cause("frame", "{} of iWARP, which ibwire does not read", has_finding=True),
    "link": Cause("frame", "{} of an unknown link type", has_finding=True),
    "udp_port": Cause("frame", "{} that may be RoCE v2 on another UDP port", has_finding=True),
    "fragment": Cause("IP fragment", "{}"),
    "extension": Cause("frame", "the AETH, DETH or CM message of {} cut short"),
    "crc": Cause("frame", "the ICRC of {} cut short"),
    "filter": Cause("frame", "{} outside the filter or the window of time"),
    "selection": Cause("connection", "{}, since none fits the selection"),
    "subdirectory": Cause("capture", "{} in subdirectories", has_finding=True),
    "damage": Cause("damaged file", "the rest of {}"),
    "interrupt": Cause("", "the rest of the input, after an interrupt", has_finding=True),
}


@dataclass(frozen=True)
class Coverage:
    """How much of the input was examined, and how much was skipped."""

    # The frames of RDMA and flow control that were examined.
    examined: int
    # A count for each of `CAUSES` that occurred. Other traffic is neither examined nor skipped.
    skipped: Mapping[str, int]


def describe_skipped(coverage: Coverage) -> str:
    """Return what was not examined, as a list in words."""
    return ", and ".join(_describe(cause, count) for cause, count in coverage.skipped.items())


class SkipCounter:
    """Counts what is not examined, by cause."""

    def __init__(self) -> None:
        self.tallies: dict[str, Tally] = {}
        # By cause: link type numbers, UDP ports or file names.
        self._details: dict[str, set[str]] = {}

    def add(self, cause: str, frames: Frames, count: int, details: frozenset[str] = frozenset()) -> None:
        if count:
            self.tallies.setdefault(cause, Tally()).add(frames, count)
            known = self._details.setdefault(cause, set())
            self._details[cause] = set(sorted(known | details)[:3])

    def merge(self, later: "SkipCounter") -> None:
        for cause, tally in later.tallies.items():
            self.add(cause, tally.frames, tally.count, frozenset(later._details[cause]))

    def add_unread_input(self, files: FileSet) -> None:
        """Count what was never read: captures in subdirectories, and what follows damage or an interrupt."""
        self.add("subdirectory", [], len(files.unread), frozenset(files.unread))
        self.add("damage", [], sum(bool(each.error) for each in files.files))
        self.add("interrupt", [], files.is_interrupted)

    def summarize(self, examined: int) -> Coverage:
        return Coverage(examined, {cause: self.tallies[cause].count for cause in CAUSES if cause in self.tallies})

    def detect(self) -> Iterator[Detection]:
        """Yield capture.unexamined for each cause that has no other finding."""
        for cause, tally in self.tallies.items():
            if CAUSES[cause].has_finding:
                facts = {"skipped": _describe(cause, tally.count), "details": sorted(self._details[cause])}
                yield replace(tally.detect("capture.unexamined", cause, **facts), count=len(tally.frames))


def _describe(cause: str, count: int) -> str:
    return CAUSES[cause].phrase.format(counted(count, CAUSES[cause].noun))
