"""Tells a job that hangs from one that has ended, and finds the rank that stopped first.

A job that has ended has finished its collective, in which each rank sends as many transfers as it receives. In one
that hangs, the message that would have come first of all that are missing cannot have waited for another. Its sender is
at fault.
"""

from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import NONE, argsort_groups, find_run_starts, max_by_group, sum_by_group
from ibwire.analysis.jobs.finder import JobTraffic
from ibwire.analysis.jobs.steps import Activity, Steps
from ibwire.table.columns import Bools, Ints, factorize
from ibwire.transport.engine import Burst

# The capture must go on for this long, and for so many times the job's longest silence.
_SHORTEST_HANG_NS, _SILENCES = 500_000_000, 5
# The balance between steps is known if all but one of the last so many begin with it.
_BALANCED = 4
# If steps cannot be told apart: the most messages after which a flow's timing may repeat itself.
_MAX_PERIOD = 64


class Hang(NamedTuple):
    rank: int
    # Its last row, or NONE if it has none; and how long the job has been silent.
    row: int
    silence_ns: int
    # It took no part in the last step. Its adapter has stopped acknowledging.
    is_absent: bool
    is_unreachable: bool


def find_hang(traffic: JobTraffic, end_ns: int) -> Hang | None:
    """`end_ns` is when the capture ends."""
    steps = traffic.steps
    job, silence = steps.job, end_ns - int(steps.end.max())
    if silence < max(_SHORTEST_HANG_NS, _SILENCES * int(job.silences.max())):
        return None
    is_unanswered = job["flags"] & Burst.IS_UNANSWERED != 0
    unreachable = job.peer[is_unanswered & (job["flags"] & Burst.IS_RESENT != 0)]
    if not (len(unreachable) or _has_unused_cts(job) or _is_unfinished(traffic)):
        return None
    rank = int(np.bincount(unreachable).argmax()) if len(unreachable) else _find_first_missing(steps)
    own = np.flatnonzero(job.actor == rank)
    row = int(own[-1]) if len(own) else NONE
    return Hang(rank, row, silence, bool(row < steps.firsts[-1]), rank in job.peer[is_unanswered])


def _is_unfinished(traffic: JobTraffic) -> bool:
    """Return whether some rank has sent more or fewer transfers than it has received."""
    steps, job, is_data = traffic.steps, traffic.steps.job, traffic.is_data
    # The MSN also counts the messages that the capture lacks, if all of them are known to be transfers.
    others = np.bincount(job["flow"], (job["messages"] - job.transfers) * job.is_data)
    msns = traffic.traffic.ends["msn"][traffic.directions]
    if others.max() <= 1 and (msns[is_data] > 0).all():
        totals = np.maximum(msns, traffic.sum("messages")) * is_data
        sent, received = (sum_by_group(each, job.count, totals) for each in traffic.ranks)
        return bool(((sent != received) & (sent > 0) & (received > 0)).any())
    # Else the balance between steps must be known, from the start of the capture or from several steps.
    balances, counts = np.unique(job.balances[steps.firsts[steps.follows_compute]][-_BALANCED:], return_counts=True)
    return bool(counts.max() >= _BALANCED - 1 and job.balances[-1] not in (0, balances[counts.argmax()]))


def _has_unused_cts(job: Activity) -> bool:
    """Return whether the last CTS on some edge has had no transfer since."""
    if not job.is_cts.any():
        return False
    firsts, edge = factorize(len(job.actor), np.where(job.is_cts, [job.peer, job.actor], [job.actor, job.peer]))
    offered, sent = (max_by_group(edge[each], len(firsts), job["end"][each]) for each in (job.is_cts, job.is_data))
    return bool((offered > sent).any())


def _find_first_missing(steps: Steps) -> int:
    """Return the rank of the missing message that came first in the step before."""
    job = steps.job
    last_rows = max_by_group(job.actor, job.count, np.arange(len(job.actor)))
    weights = job.transfers + job["messages"] * job.is_cts
    rows = np.flatnonzero(weights)
    rows = rows[argsort_groups(job["flow"][rows])]
    is_first = find_run_starts(job["flow"][rows])
    starts, totals = np.flatnonzero(is_first), np.cumsum(weights[rows])
    counts = np.add.reduceat(weights[rows], starts) if len(rows) else starts
    if len(steps) > 2:
        # The step before the last may be unfinished too, if some ranks needed nothing more of it.
        recent = [np.add.reduceat(weights[rows] * (steps.of_row[rows] == len(steps) - back), starts) for back in (2, 3)]
        periods = np.maximum(*recent)
    else:
        periods = np.full(len(starts), _find_period(job["start"][rows], is_first))
    has_period = (periods > 0) & (periods <= counts)
    # Each flow's next message is like the one a period before it.
    like = rows[totals.searchsorted((np.cumsum(counts) - periods)[has_period], "right")]
    if len(steps) > 2:
        entries = steps.entries[steps.of_row[steps.entries] == len(steps) - 2]
        like = np.append(like, entries[last_rows[job.actor[entries]] < steps.firsts[-1]])
    stops = max_by_group(job.actor, job.count, job["end"])
    # With NCCL every rank sends something. Else one at the edge of the capture may have nothing to send.
    stops[(stops == NONE) & (not job.is_cts.any())] = stops.max() + 1
    is_known = (
        len(like)
        and stops.min() != NONE
        and (job["bursts"][like.min()] == 1 or last_rows[job.actor[like.min()]] < steps.firsts[-1])
    )
    return int(job.actor[like.min()] if is_known else stops.argmin())


def _find_period(times: Ints, is_first: Bools) -> int:
    """Return after how many messages the flows' timing repeats itself best, or 0 if they have too few."""
    flow, spreads = np.cumsum(is_first), {}
    for period in range(1, min(_MAX_PERIOD, len(times) // max(1, int(is_first.sum())) // 2) + 1):
        spans = (times[period:] - times[:-period])[flow[period:] == flow[:-period]]
        spreads[period] = np.abs(spans - np.median(spans)).mean()
    # A multiple of the period is as good, but the further back, the more the flows may have drifted.
    return next((period for period, spread in spreads.items() if spread <= 2 * min(spreads.values())), 0)
