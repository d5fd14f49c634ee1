"""Finds the host whose link holds a job up: by being slow, by loss, by pauses or by CNPs."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import find_sorted, sum_by_group, take_or, take_rows
from ibwire.analysis.connections.cases import Cases
from ibwire.analysis.connections.collector import Connections
from ibwire.analysis.connections.symptoms import RESENDS
from ibwire.analysis.jobs.finder import JobTraffic
from ibwire.analysis.report import SenderTime
from ibwire.analysis.senders.pace import Pace
from ibwire.analysis.senders.traffic import measure_busy_time
from ibwire.table.columns import Ints
from ibwire.transport.rows import Burst

# One host's connections have at least this share of all the time that was lost in that way.
_CONCENTRATED = 0.9
# It is this share of the time of the job's steps, and strikes so many bursts.
_MIN_COST, _MIN_BURSTS = 0.01, 3


class Bottleneck(NamedTuple):
    rank: int
    # "slow", "loss", "rnr", "paused" or "throttled".
    cause: str
    cost_ns: int
    # The directions that lost time, the worst first; and the first frames of their bursts that did.
    directions: Ints
    frames: Ints
    # The one rank at the other end of them all, which may as well be at fault; or None.
    other: int | None


def find_bottleneck(job: JobTraffic, pace: Pace, found: Connections) -> Bottleneck | None:
    (src, dst), count = job.ranks, len(job.group.hosts)

    def get(code: str, name: str) -> Ints:
        return found.sum(code, name)[job.directions]

    def count_by_rank(at_sender: Ints | int, at_receiver: Ints | int) -> Ints:
        return sum_by_group(src, count, at_sender + 0 * src) + sum_by_group(dst, count, at_receiver + 0 * dst)

    slow, throttled = (_get_times(pace.cases.get(code), job) for code in ("flow.slow", "ecn.throttled"))
    paused, stalled = (
        pace.times.divide(job.directions)[:, SenderTime._fields.index("paused_ns")],
        get(RESENDS, "stalled"),
    )
    # For each cause: the time that each direction lost, and what points to one end of an edge rather than the other.
    # A packet that passed the tap was lost on the receiver's side of it.
    causes = {
        "slow": (slow, count_by_rank(slow, 0)),
        "loss": (get(RESENDS, "lost"), count_by_rank(get("loss.nak", "was_missing"), get("loss.nak", "was_seen"))),
        "rnr": (stalled, count_by_rank(0, stalled)),
        "paused": (paused, count_by_rank(paused, 0)),
        "throttled": (throttled, count_by_rank(0, throttled)),
    }
    blamed = (each for cause, (own, hints) in causes.items() if own.any() for each in _blame(job, cause, own, hints))
    return max(blamed, key=lambda each: each.cost_ns, default=None)


def _get_times(cases: Cases | None, job: JobTraffic) -> Ints:
    if not cases:
        return 0 * job.directions
    return take_or(cases.totals["time"], find_sorted(cases.direction, job.directions), 0)


def _blame(job: JobTraffic, cause: str, times: Ints, hints: Ints) -> Iterator[Bottleneck]:
    (src, dst), steps, count = job.ranks, job.steps, len(job.group.hosts)
    sent, received = (sum_by_group(each, count, times) for each in (src, dst))
    if not len(suspects := np.flatnonzero(sent + received >= _CONCENTRATED * times.sum())):
        return
    rank = int(suspects[np.lexsort((sent[suspects], hints[suspects]))[-1]])
    own = np.flatnonzero((times > 0) & ((src == rank) | (dst == rank)))
    activity, directions = steps.job, job.directions[own[np.argsort(-times[own], kind="stable")]]
    is_struck = np.isin(activity["flow"] ^ (activity["flags"] & Burst.IS_READ != 0) * (cause == "slow"), directions)
    if cause in ("loss", "rnr"):
        is_struck &= activity["flags"] & Burst.IS_RESENT != 0
    rows = take_rows(activity.rows, is_struck)
    spans = rows["start"], rows["done"]
    # The directions lose their time side by side, as much of it as their bursts overlap.
    overlap = measure_busy_time(0 * rows["flow"], *spans) / max(measure_busy_time(rows["flow"], *spans), 1)
    cost = int(times[own].sum() * overlap)
    others = np.unique(src[own] + dst[own] - rank).tolist()
    if rows["bursts"].sum() >= _MIN_BURSTS and (cause == "slow" or cost >= _MIN_COST * (steps.end - steps.start).sum()):
        yield Bottleneck(rank, cause, cost, directions, rows["frame"], None if others[1:] else others[0])
