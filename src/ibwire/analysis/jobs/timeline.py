"""What each rank of a job was doing, as a few spans of time."""

import numpy as np

from ibwire.analysis.arrays import NONE
from ibwire.analysis.jobs.hangs import Hang
from ibwire.analysis.jobs.report import Span
from ibwire.analysis.jobs.steps import Steps
from ibwire.analysis.jobs.stragglers import Latest
from ibwire.analysis.senders.traffic import join_spans
from ibwire.table.columns import Ints

# Of one state: for one rank, and for all together.
_MAX_SPANS, _ALL_SPANS = 400, 16_000


def make_timeline(steps: Steps, latest: Latest, hang: Hang | None) -> list[tuple[Span, ...]]:
    job, most = steps.job, max(1, min(_MAX_SPANS, _ALL_SPANS // steps.job.count))
    sent, late = np.flatnonzero(job.is_data), np.flatnonzero(steps.lateness * (latest.rank[steps.of_row] == job.actor))
    spans: list[list[Span]] = [[] for _ in range(job.count)]
    for rank, starts, stops in _split(job.actor[sent], job["start"][sent], job["done"][sent], most):
        spans[rank] += (Span(*each, "sending") for each in zip(starts, stops, strict=True))
    for rank, starts, stops in _split(job.actor[late], (job["start"] - steps.lateness)[late], job["start"][late], most):
        spans[rank] += (Span(*each, "late") for each in zip(starts, stops, strict=True))
    if hang:
        since = steps.start[0] if hang.row == NONE else job["done"][hang.row]
        spans[hang.rank].append(Span(int(since), int(steps.end.max()) + hang.silence_ns, "hung"))
    return [tuple(sorted(each)) for each in spans]


def _split(ranks: Ints, starts: Ints, stops: Ints, most: int) -> list[tuple[int, list[int], list[int]]]:
    """Return each rank's spans. Where they are too many, the shortest gaps between them are closed."""
    rows, stops, _ = join_spans(ranks, starts, stops)
    found = []
    for rank in np.unique(ranks).tolist():
        own = slice(*ranks[rows].searchsorted([rank, rank + 1]).tolist())
        begins, ends = starts[rows[own]], stops[own]
        kept = np.sort(np.argsort(ends[:-1] - begins[1:], kind="stable")[: most - 1])
        found.append((rank, begins[np.append(0, kept + 1)].tolist(), ends[np.append(kept, -1)].tolist()))
    return found
