"""How much of its input a report covers, so that "nothing is wrong" is never said of what was not examined."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ibwire.capture.file_sets import FileSet
from ibwire.findings import Finding, Tally
from ibwire.units import counted


class Cause(NamedTuple):
    noun: str
    # What was not examined; {} is a count of the noun.
    phrase: str
    # For `capture.unexamined`. A cause with none has a finding of its own, or an error.
    explanation: str = ""


CAUSES = {
    "cut": Cause("frame", "{} cut before the end of the BTH", "Capture 400 bytes or more of each frame."),
    "dc": Cause(
        "frame", "{} of DC or RD, whose connections are not followed", "A NAK or a resend there would not show."
    ),
    "opcode": Cause("frame", "{} of an unknown transport service"),
    "iwarp": Cause("frame", "{} of iWARP, which ibwire does not read", "iWARP is RDMA over TCP; Wireshark reads it."),
    "link": Cause("frame", "{} of an unknown link type", "Capture on an Ethernet or InfiniBand interface."),
    "udp_port": Cause(
        "frame",
        "{} that may be RoCE v2 on another UDP port",
        "No good ICRC proves it. If it is, name the port with --udp-port.",
    ),
    "fragment": Cause("IP fragment", "{}"),
    "extension": Cause("frame", "the AETH, DETH or CM message of {} cut short"),
    "crc": Cause("frame", "the ICRC of {} cut short"),
    "selection": Cause("connection", "{}, since none fits the selection"),
    "subdirectory": Cause(
        "capture", "{} in subdirectories", "They may be from other taps. Name their directories, or give each a --tap."
    ),
    "damage": Cause("damaged file", "the rest of {}"),
    "interrupt": Cause("", "the rest of the input, after an interrupt", "The report is of the frames read by then."),
}


@dataclass(frozen=True)
class Coverage:
    # The frames of RDMA and flow control that were examined.
    examined: int
    # How much was not, by cause. Other traffic is in neither.
    skipped: Mapping[str, int]


def describe_skipped(coverage: Coverage) -> str:
    """Return what was not examined, as a list in words."""
    return ", and ".join(_describe(cause, count) for cause, count in coverage.skipped.items())


class Skips:
    """Counts what is not examined, by cause."""

    def __init__(self) -> None:
        self.tallies: dict[str, Tally] = {}
        # By cause: link type numbers, UDP ports or file names.
        self._details: dict[str, set[str]] = {}

    def add(self, cause: str, frames: list[int], count: int, details: frozenset[str] = frozenset()) -> None:
        if count:
            self.tallies.setdefault(cause, Tally()).add(frames, count)
            known = self._details.setdefault(cause, set())
            self._details[cause] = set(sorted(known | details)[:3])

    def merge(self, later: "Skips") -> None:
        for cause, tally in later.tallies.items():
            self.add(cause, tally.frames, tally.count, frozenset(later._details[cause]))

    def add_unread_input(self, files: FileSet) -> None:
        self.add("subdirectory", [], len(files.unread), frozenset(files.unread))
        self.add("damage", [], sum(bool(each.error) for each in files.files))
        self.add("interrupt", [], files.is_interrupted)

    def summarize(self, examined: int) -> Coverage:
        return Coverage(examined, {cause: self.tallies[cause].count for cause in CAUSES if cause in self.tallies})

    def list_findings(self) -> Iterator[Finding]:
        for cause, tally in self.tallies.items():
            if explanation := CAUSES[cause].explanation:
                details = f" ({', '.join(sorted(self._details[cause]))})" * bool(self._details[cause])
                message = f"Not examined: {_describe(cause, tally.count)}{details}. {explanation}"
                yield Finding(
                    "capture.unexamined", "info", message, tally.count if tally.frames else 0, tuple(tally.frames)
                )


def _describe(cause: str, count: int) -> str:
    return CAUSES[cause].phrase.format(counted(count, CAUSES[cause].noun))
