"""The page's ladder diagrams: of the selected connections, and of the findings."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ibwire.analysis.report import AnalysisReport, Connection, Step, find_connection
from ibwire.findings import Diagnosis
from ibwire.transport.psn_and_opcodes import PSN_MODULUS

_MAX_STEPS = 250


class Ladder(NamedTuple):
    connection: Connection
    # Which of its ends is drawn on the left.
    left: int
    # None stands for messages that are left out.
    steps: Sequence[Step | None]


def classify_step(step: Step) -> str:
    """Return a step's CSS class: "error" for a NAK, "warning" for a resend or gap, "" for a message."""
    return "error" if "NAK" in step.kind else "warning" if step.kind in ("resend", "gap") else ""


def make_connection_ladder(connection: Connection) -> Ladder:
    """Return the first steps of a selected connection, and then only the first faults among the rest."""
    first, rest = connection.ladder[:_MAX_STEPS], connection.ladder[_MAX_STEPS:]
    return Ladder(connection, 0, [*first, *islice(filter(classify_step, rest), _MAX_STEPS)])


def make_finding_ladder(finding: Diagnosis, report: AnalysisReport) -> Ladder | None:
    if not (excerpt := report.timelines.excerpts.get(finding)):
        return None
    connection = find_connection(report, finding.connections[0])
    return Ladder(connection, excerpt.requester, list(_mark_omissions(excerpt.steps)))


def _mark_omissions(steps: Sequence[Step]) -> Iterator[Step | None]:
    """Yield the steps, with None where the PSN skips messages that the ladder does not have."""
    sent = [step for step in steps if not classify_step(step) or step.kind == "gap"]
    expected = None
    for step in steps:
        is_ahead = expected is not None and 0 < (step.psn - expected) % PSN_MODULUS < PSN_MODULUS // 2
        if is_ahead and all(each.psn != expected for each in sent):
            yield None
        if is_ahead or (expected in (None, step.psn) and step in sent):
            expected = (step.psn + step.packets * (step in sent)) % PSN_MODULUS
        yield step
