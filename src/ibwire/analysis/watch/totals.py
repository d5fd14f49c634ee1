"""What the final report has beside its own diagnosis: the findings of earlier periods, and all that was given."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from typing import get_args

from ibwire.analysis.watch.waits import OF_ONE_PACKET
from ibwire.findings import Detection, Diagnosis, Severity
from ibwire.findings.catalogue import Formatter


def rank(finding: Diagnosis) -> int:
    """Return a key that sorts the worst first."""
    return get_args(Severity).index(finding.severity)


class EarlierFindings:
    """Keeps, for each code, its count and the latest of its worst findings."""

    def __init__(self) -> None:
        self.frames, self._counts = 0, Counter[str]()
        self._found, self._given = dict[str, Diagnosis](), dict[str, Diagnosis]()

    def add_given(self, given: Iterable[Diagnosis]) -> None:
        _keep_worst(self._given, given)

    def add_period(self, frames: int, counted: Sequence[Diagnosis], found: Sequence[Diagnosis]) -> None:
        """Add a period. It had `frames` and `counted` when the next began, and `found` at its own end."""

        def identify(each: Diagnosis) -> tuple[str, str, tuple[int, ...]]:
            return each.code, each.severity, each.frames[:1] if each.code in OF_ONE_PACKET else ()

        # What only one of the two has was in flight at that moment, or is the next period's.
        lasting = {*map(identify, counted)} & {*map(identify, found)}
        self.frames += frames
        _keep_worst(self._found, (each for each in reversed(found) if identify(each) in lasting))
        for each in counted:
            self._counts[each.code] += each.count * (identify(each) in lasting)

    def merge_into(self, last: Sequence[Diagnosis], start: int) -> tuple[list[Diagnosis], list[Diagnosis]]:
        """Return the findings of the whole watch, and notes on them. The last period began after frame `start`."""
        findings = list(last)
        for code, example in self._found.items():
            _merge(findings, example, self._counts[code])
        outdated = [code for code, each in self._given.items() if _merge(findings, each, 0)]
        notes = [Detection("capture.outdated", {"codes": outdated}, count=0)] if outdated else []
        notes += [Detection("capture.forgotten", {"first_frame": start + 1}, count=0)] if start else []
        return sorted(findings, key=rank), list(map(Formatter().make_diagnosis, notes))


def _keep_worst(examples: dict[str, Diagnosis], findings: Iterable[Diagnosis]) -> None:
    for each in findings:
        if rank(each) <= rank(examples.get(each.code, each)):
            # The numbers of its connections, and its filter, mean nothing in a later report.
            values = {field.name: getattr(each, field.name) for field in fields(Diagnosis)}
            examples[each.code] = replace(Diagnosis(**values), connections=(), filter="")


def _merge(findings: list[Diagnosis], example: Diagnosis, count: int) -> bool:
    """Add to the count of the example's code. Return whether the example was needed, since none was as bad."""
    at = next((at for at, each in enumerate(findings) if each.code == example.code), None)
    if at is None or rank(example) < rank(findings[at]):
        findings.insert(0, replace(example, count=max(count, example.count)))
        return True
    findings[at] = replace(findings[at], count=findings[at].count + count)
    return False
