"""Tells a job that hangs from one that has ended, and finds the rank that stopped first.

A job that has ended has finished its collective, in which each rank sends as many transfers as it receives. In one
that hangs, the message that would have come first of all that are missing cannot have waited for another. Its sender is
at fault.
"""

from math import log
from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import NONE, argsort_groups, find_run_starts, max_by_group, sum_by_group
from ibwire.analysis.jobs.finder import JobTraffic
from ibwire.analysis.jobs.steps import Activity, Steps
from ibwire.table.columns import Bools, Ints, factorize
from ibwire.transport.rows import Burst

# The capture must go on for this long, and for so many times the job's longest silence.
_SHORTEST_HANG_NS, _SILENCES = 500_000_000, 5
# The balance between steps is known if all but one of the last so many begin with it.
_BALANCED = 4
# If steps cannot be told apart: the most messages after which a flow's timing may repeat itself.
_MAX_PERIOD = 64
# A tap that drops packets may make an ended job look unfinished in this share of captures.
_CHANCE = 0.001
_RESENT_IN_VAIN = Burst.IS_UNANSWERED | Burst.IS_RESENT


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
    unreachable = job.peer[job["flags"] & _RESENT_IN_VAIN == _RESENT_IN_VAIN]
    unseen = _count_unseen(traffic)
    if not (len(unreachable) or _count_unused_cts(job) > unseen or _is_unfinished(traffic, unseen)):
        return None
    rank = int(np.bincount(unreachable).argmax()) if len(unreachable) else _find_first_missing(steps)
    own = np.flatnonzero(job.actor == rank)
    row = int(own[-1]) if len(own) else NONE
    return Hang(rank, row, silence, bool(row < steps.firsts[-1]), bool(len(unreachable)))


def _count_unseen(traffic: JobTraffic) -> int:
    """Return how many messages the tap may have dropped at the end of a flow, at its rate of drops."""
    share = traffic.missing_share
    return int(log(_CHANCE / len(traffic.directions)) / log(share)) if 0 < share < 1 else 0


def _is_unfinished(traffic: JobTraffic, unseen: int) -> bool:
    """Return whether some rank has sent more or fewer transfers than it has received, by more than `unseen`."""
    steps, job, is_data = traffic.steps, traffic.steps.job, traffic.is_data
    if not _ends_in_collective(steps):
        return False
    # The MSN also counts the messages that the capture lacks, if nearly all messages are transfers.
    own = traffic.directions.searchsorted(job["flow"] ^ (job["flags"] & Burst.IS_READ != 0))
    others = sum_by_group(own, len(is_data), (job["messages"] - job.transfers) * job.is_data)
    msns = traffic.traffic.ends["msn"][traffic.directions ^ traffic.has_only_reads]
    # Before the capture began there may have been any number of other messages, as a job has when it starts.
    is_late = (msns > traffic.sum("messages"))[is_data].all()
    if is_late and _seems_finished(steps, has_others=bool(others.any())):
        return False
    if others.max() <= 1 and (msns[is_data] > 0).all():
        totals = (np.maximum(msns, traffic.sum("messages")) - others) * is_data
        sent, received = (sum_by_group(each, job.count, totals) for each in traffic.ranks)
        return bool(((abs(sent - received) > unseen) & (sent > 0) & (received > 0)).any())
    is_recent = steps.of_row >= len(steps) - 2
    has_gap = is_recent & (job["flags"] & Burst.HAS_GAP != 0)
    gaps = sum_by_group(np.concatenate([job.actor[has_gap], job.peer[has_gap]]), job.count)
    sent, received = (sum_by_group(each, job.count, job.transfers * is_recent) for each in (job.actor, job.peer))
    if unseen and (abs(sent - received) <= unseen + gaps)[~job.is_boundary].all():
        return False
    # Else the balance between steps must be known, from the start of the capture or from several steps.
    balances, counts = np.unique(job.balances[steps.firsts[steps.follows_compute]][-_BALANCED:], return_counts=True)
    return bool(counts.max() >= _BALANCED - 1 and job.balances[-1] not in (0, balances[counts.argmax()]))


def _seems_finished(steps: Steps, *, has_others: bool) -> bool:
    """Return whether the job ends at the balance between its steps; or has too few to tell, and not only transfers."""
    balances = steps.job.balances[steps.firsts[1:]][-_BALANCED:]
    return bool(2 * (balances == steps.job.balances[-1]).sum() > len(balances)) if len(balances) else has_others


def _ends_in_collective(steps: Steps) -> bool:
    """Return whether the last transfers are more of the same collectives, and not a gather or random traffic."""
    job, at = steps.job, np.flatnonzero(steps.job.transfers)
    edges, ages = (job.actor * job.count + job.peer)[at], len(steps) - 1 - steps.of_row[at]
    if len(steps) > _BALANCED and not np.isin(edges[ages < 2], edges[ages >= 2]).all():
        return False
    # A job that is mostly silent is so between its collectives, where the balance is the same.
    at = np.flatnonzero(job.silences >= job.least_gap_ns)
    if len(at) <= _BALANCED or 2 * job.silences[at].sum() < steps.end[-1] - steps.start[0]:
        return True
    lengths = np.bincount(np.unique(job.balances[at], return_inverse=True)[1], job.silences[at])
    return bool(2 * np.sort(lengths)[-_BALANCED:].sum() > lengths.sum())


def _count_unused_cts(job: Activity) -> int:
    """Return how many CTSs have had no transfer on their edge since."""
    if not job.is_cts.any():
        return 0
    firsts, edge = factorize(len(job.actor), np.where(job.is_cts, [job.peer, job.actor], [job.actor, job.peer]))
    sent = max_by_group(edge[job.is_data], len(firsts), job["end"][job.is_data])
    return int(job["bursts"][job.is_cts & (job["end"] > sent[edge])].sum())


def _find_first_missing(steps: Steps) -> int:
    """Return the rank of the missing message that came first in the step before."""
    job = steps.job
    last_rows = max_by_group(job.actor, job.count, np.arange(len(job.actor)))
    weights = job.transfers + job["messages"] * job.is_cts
    rows = np.flatnonzero(weights)
    # NCCL may send the transfers of an edge on its QPs in turn.
    flows = (job.actor * job.count + job.peer) * 2 + job.is_cts if job.is_cts.any() else job["flow"]
    rows = rows[argsort_groups(flows[rows])]
    is_first = find_run_starts(flows[rows])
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
