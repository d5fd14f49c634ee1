"""Divides one code's detections by who has them, since the same fault on another connection is news."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ibwire.analysis.analyze import Diagnosed
from ibwire.analysis.arrays import max_by_group, min_by_group, sum_by_group
from ibwire.analysis.connections.cases import Cases
from ibwire.findings import Detection
from ibwire.findings.catalogue import get_severity
from ibwire.table.columns import Bools


class Subject(NamedTuple):
    """What has a finding: a connection, some hosts, or else the link."""

    # It is the same subject as one that had any of these. A connection has its flows' keys, so pairing changes nothing.
    names: tuple[Hashable, ...]
    detection: Detection
    times: int
    # Of the first few that show it.
    first_frame: int
    last_frame: int
    # It may still turn out to be another finding.
    is_open: bool
    # Its places among the code's cases, if it is a connection.
    places: Sequence[int] = ()


def list_subjects(detections: list[Detection], diagnosed: Diagnosed) -> Iterator[Subject]:
    """Yield the subjects of one code's detections."""
    first = detections[0]
    if get_severity(first) != "info" and (cases := diagnosed.results.find_cases(first.code)):
        yield from _list_connections(first, cases, diagnosed)
        return
    for at, each in enumerate(sorted(detections, key=lambda each: each.frames[:1])):
        names = each.hosts if each.hosts and each.code.startswith("job.") else (at,)
        # If the same field is changed in other frames, it is the capture's doing.
        is_open = each.variant == "changed_field"
        yield Subject(names, each, each.count, min(each.frames, default=0), max(each.frames, default=0), is_open)


def _list_connections(detection: Detection, cases: Cases, diagnosed: Diagnosed) -> Iterator[Subject]:
    at = diagnosed.results.list_certain(cases)
    rows, starts, which = np.unique(cases.direction[at] // 2, return_index=True, return_inverse=True)
    keys = diagnosed.found.ends.rows["key"].reshape(-1, 2)
    directions, frames = cases.list_evidence()
    columns = (
        keys[rows],
        sum_by_group(which, len(rows), cases.times[at]),
        *(reduce(directions // 2, len(keys), frames)[rows] for reduce in (min_by_group, max_by_group)),
        sum_by_group(which, len(rows), ~_find_open(cases)[at]) == 0,
        starts,
        np.append(starts, len(at))[1:],
    )
    places = at.tolist()
    for names, times, first, last, is_open, start, stop in zip(*(each.tolist() for each in columns), strict=True):
        yield Subject(tuple(filter(None, names)), detection, times, first, last, is_open, places[start:stop])


def _find_open(cases: Cases) -> Bools:
    """Return the cases that await the packet which decides them."""
    result: Bools = np.zeros(len(cases.times), bool)
    if cases.code == "loss.timeout":  # with no answer, the peer is gone
        result = cases.totals["is_open"] == cases.times
    elif cases.code == "loss.nak":  # what is missing and not yet resent may only have been overtaken
        result = (cases.totals["was_missing"] == cases.times) & (cases.totals["packets"] == 0)
    return result
