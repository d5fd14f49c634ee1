"""The findings of the periods that have been dropped, for the final report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from ibwire.findings import Detection, Diagnosis, Severity
from ibwire.findings.catalogue import Formatter


def rank(finding: Diagnosis) -> int:
    """Return a key that sorts the worst first."""
    return get_args(Severity).index(finding.severity)


class EarlierFindings:
    """Keeps, for each code, its count and the latest of its worst findings."""

    def __init__(self) -> None:
        self.frames, self._counts = 0, Counter[str]()
        self._examples: dict[str, Diagnosis] = {}

    def add(self, frames: int, counted: Sequence[Diagnosis], found: Sequence[Diagnosis]) -> None:
        """Add a period. It had `frames` and `counted` when the next began, and `found` at its own end."""
        self.frames += frames
        for each in reversed(found):
            if rank(each) <= rank(self._examples.get(each.code, each)):
                # The numbers of its connections, and its filter, mean nothing in another period's report.
                self._examples[each.code] = replace(each, connections=(), filter="")
        codes = {each.code for each in found}
        for each in counted:
            self._counts[each.code] += each.count * (each.code in codes)

    def merge_into(self, last: Sequence[Diagnosis], first_frame: int) -> tuple[Diagnosis, tuple[Diagnosis, ...]]:
        """Return the note that earlier connections are forgotten; and that with the findings of all periods."""
        note = Formatter().make_diagnosis(Detection("capture.forgotten", {"first_frame": first_frame}, count=0))
        findings = list(last)
        for code, example in self._examples.items():
            at = next((at for at, each in enumerate(last) if each.code == code), None)
            if at is None:
                findings.append(replace(example, count=max(self._counts[code], example.count)))
            else:
                worse = min(last[at], example, key=rank)
                findings[at] = replace(worse, count=last[at].count + self._counts[code])
        return note, (*sorted(findings, key=rank), note)
