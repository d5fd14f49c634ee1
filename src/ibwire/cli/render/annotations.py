"""What the analysis says of a frame: as marks in the listing, as lines of the tree, as JSON and as a comment."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import cache
from typing import Any

from ibwire.capture.analysis_fields import list_analysis_fields
from ibwire.capture.frames import Frame
from ibwire.codec import registry
from ibwire.findings import Finding
from ibwire.style import Style

_MARKS = {
    "rdma.retransmission": "retransmission",
    "rdma.repeated_response": "repeated response",
    "rdma.out_of_order": "out of order",
    "rdma.duplicate": "duplicate",
    "rdma.gap": "after a gap",
}
MARKED_FIELDS = (*_MARKS, "finding.code", "finding.severity")
_RDMA_FIELDS = [name for name in list_analysis_fields() if name.startswith("rdma.")]
# The fields whose value is the number of a related frame.
LINK_FIELDS = ("rdma.repeat_of", "rdma.response_to", "rdma.acked_in")
_COMMENT_START = "ibwire: "


def list_findings(frame: Frame) -> list[tuple[str, str]]:
    """Return the code and severity of each finding that a frame is evidence of."""
    return list(zip(frame.all("finding.code"), frame.all("finding.severity"), strict=True))


@cache
def _format_meaning(code: str) -> str:
    """Return the first sentence of what a code means."""
    from ibwire.findings.catalogue import list_entries  # late, to keep start-up fast

    return " ".join(list_entries()[code].meaning.replace("`", "").split()).partition(". ")[0].removesuffix(".")


def format_marks(read: Callable[[str], list[Any]], line: str, style: Style) -> str:
    """Return what to add to a frame's line: the tracker's flags, and the errors and warnings that the line lacks.

    `read` gives the frame's values of any of `MARKED_FIELDS`.
    """
    marks = {f"[{mark}]": "warning" for name, mark in _MARKS.items() if read(name)}
    findings = zip(read("finding.code"), read("finding.severity"), strict=True)
    marks |= {f"[{code}]": severity for code, severity in findings if severity != "info"}
    return "".join(f" {style.paint(role, mark)}" for mark, role in marks.items() if mark not in line)


def list_analysis_values(frame: Frame, style: Style) -> list[tuple[str, Any, str]]:
    """Return the name, the value and the text of each analysis field that a frame's tree shows."""
    fields = registry.GENERATED_FIELDS
    rows = [(name, each, fields[name].text(each)) for name in _RDMA_FIELDS for each in frame.all(name)]
    for code, severity in list_findings(frame):
        rows.append(("finding.code", code, f"{code} ({style.paint(severity, severity)}: {_format_meaning(code)})"))
    return rows


def analysis_to_json(frame: Frame) -> dict[str, Any]:
    values = ((name.partition(".")[2], each) for name in _RDMA_FIELDS for each in frame.all(name))
    return {
        "rdma": {name: float(each) if isinstance(each, Decimal) else each for name, each in values},
        "finding": [{"code": code, "severity": severity} for code, severity in list_findings(frame)],
    }


class Commenter:
    """Words pcapng comments. The first frame that is written of each of `findings` gets its whole message."""

    def __init__(self, findings: Iterable[Finding], *, names_files: bool) -> None:
        self._names_files = names_files
        self._unsaid: dict[str, list[str]] = {}
        for each in findings:
            self._unsaid.setdefault(each.code, []).append(each.message)

    def make_comment(self, frame: Frame, comment: str | None) -> str | None:
        """Return a frame's comment with a line for its flags and for each finding, in place of an earlier run's."""
        notes = [f"{severity} {code}: {_format_meaning(code)}" for code, severity in list_findings(frame)]
        notes += [f"{code}: {each}" for code in frame.all("finding.code") for each in self._unsaid.pop(code, ())]
        if marks := [mark for name, mark in _MARKS.items() if frame.all(name)]:
            notes.insert(0, ", ".join(marks) + "".join(f" of frame {each}" for each in frame.all("rdma.repeat_of")))
        if notes:
            connection = "".join(f", connection {each}" for each in frame.all("rdma.connection"))
            notes.append(f"frame {frame.number} of {frame._file if self._names_files else 'the input'}{connection}")
        kept = [] if comment is None else [each for each in comment.split("\n") if not each.startswith(_COMMENT_START)]
        return "\n".join([*kept, *(_COMMENT_START + each for each in notes)]) if kept or notes else None
