"""Picks the rank that is late again and again, among ranks that all are now and then."""

from math import exp, lgamma, log, log1p
from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import NONE
from ibwire.analysis.jobs.steps import Steps
from ibwire.table.columns import Bools, Ints

# One late step is no straggler. A job whose steps cannot be told apart is judged in so many equal parts.
_MIN_LATE_STEPS, _PARTS = 3, 12
# A rank stands out if it is so many times as far behind the median as the next-latest usually is.
_STANDS_OUT = 2
# It must cost this share of the step's period; and be late so often that chance gives it in this share of jobs.
_MIN_COST, _CHANCE = 0.025, 0.002
# Without steps, the small delays that come with a rank's place in the job add up to some percent.
_MIN_COST_IN_PARTS = 0.08
# Ranks that are late together are within this factor of each other, and later than the rest by it in most steps.
_LATE_TOGETHER, _MOST_STEPS = 4, 0.7
# The other stages of a pipeline take at least this share of the slowest one's time, so often in a step.
_PIPELINE_SHARE, _PIPELINE_WAITS = 0.05, 0.75
# Hosts that send no more than this at a time may each follow a timer of their own.
_HEARTBEAT_BYTES = 256


class Latest(NamedTuple):
    """For each step: the rank that stands out, or NONE; how late it was; and how much later than any other."""

    rank: Ints
    late_ns: Ints
    cost_ns: Ints


class Straggler(NamedTuple):
    rank: int
    # Its late rows: the longest wait of each step in which it stood out.
    rows: Ints
    # How many steps there are, or None if the job was judged in parts; and its usual lateness and total cost in those.
    steps: int | None
    late_ns: int
    cost_ns: int
    # The usual time that those steps took without it.
    rest_ns: int
    # The ranks that are late along with it, the latest first.
    others: tuple[int, ...] = ()


def find_latest_ranks(steps: Steps, is_counted: Bools | bool = True) -> Latest:
    late = steps.sum(steps.lateness * is_counted)
    ordered = np.sort(late, axis=1)
    middle, second, top = ordered[:, (steps.job.count - 1) // 2], ordered[:, -2], ordered[:, -1]
    stands_out = top - middle > _STANDS_OUT * np.median(second - middle)
    stands_out &= top - second >= np.maximum(steps.job.least_delay_ns, _MIN_COST * (steps.end - steps.start))
    return Latest(np.where(stands_out, late.argmax(axis=1), NONE), top * stands_out, (top - second) * stands_out)


def find_straggler(steps: Steps) -> Straggler | None:
    is_within = np.ones(len(steps.of_row), bool)
    is_within[steps.entries] = False
    # The ranks enter a step at different times, which may hide the shorter delays within it.
    found = _find_repeated(steps, True, has_steps=True) or _find_repeated(steps, is_within, has_steps=True)
    if found or len(steps) > _MIN_LATE_STEPS:
        return found or _find_several(steps)
    return _find_repeated(_cut_into_parts(steps), is_within, has_steps=False)


def _find_several(steps: Steps) -> Straggler | None:
    """Return the latest of some ranks that are all late in most steps, as the adapters of one slow host are."""
    late = steps.sum(steps.lateness)
    usual = np.median(late, axis=0)
    order = np.argsort(-usual, kind="stable")
    count = int(np.argmax(usual[order] * _LATE_TOGETHER <= usual.max()))
    if not 2 <= count <= steps.job.count // 2:
        return None
    rest = np.maximum(late[:, order[count:]].max(axis=1), steps.job.least_delay_ns)
    if np.mean(late[:, order[:count]].min(axis=1) >= _LATE_TOGETHER * rest) < _MOST_STEPS:
        return None
    found = _find_repeated(steps, ~np.isin(steps.job.actor, order[1:count]), has_steps=True)
    return found._replace(others=tuple(order[1:count].tolist())) if found and found.rank == order[0] else None


def may_be_server_or_pipeline(steps: Steps, late: Straggler) -> bool:
    """Return whether a late rank could as well be a server, or a stage of a pipeline."""
    job = steps.job
    if job.is_cts.any():
        return False
    # In a collective, the other ranks pass on what they get without delay, though each enters when it is ready.
    is_slow = np.minimum(job.delays, job.silences) >= max(job.least_gap_ns, _PIPELINE_SHARE * late.late_ns)
    is_heartbeat = job["bytes"].sum() <= _HEARTBEAT_BYTES * job["bursts"].sum()
    is_slow[steps.firsts if is_heartbeat else steps.entries] = False
    is_slow &= ~np.isin(job.actor, [late.rank, *late.others])
    if (is_heartbeat or job.pattern == "tree") and np.count_nonzero(is_slow) >= _PIPELINE_WAITS * len(late.rows):
        return True
    # Clients and their server are a star, in which the one that answers is always later.
    inputs = np.flatnonzero(job.peer == late.rank)
    is_answer = inputs.searchsorted(late.rows) > inputs.searchsorted(steps.firsts[steps.of_row[late.rows]])
    return bool(job.pattern == "tree" and job.is_boundary.any() and 2 * np.count_nonzero(is_answer) > len(late.rows))


def _find_repeated(steps: Steps, is_counted: Bools | bool, *, has_steps: bool) -> Straggler | None:
    latest = find_latest_ranks(steps, is_counted)
    is_late = (latest.rank != NONE) & (latest.cost_ns >= _MIN_COST * np.diff(steps.end, prepend=steps.start[0]))
    if not is_late.any():
        return None
    rank = int(np.bincount(latest.rank[is_late], latest.cost_ns[is_late]).argmax())
    own = np.flatnonzero(is_late & (latest.rank == rank))
    # How often the others stand out is how often it might by chance.
    chance = (np.count_nonzero(is_late) - len(own) + 0.5) / ((steps.job.count - 1) * len(steps))
    if len(own) < _MIN_LATE_STEPS or steps.job.count * _compute_tail(len(own), len(steps), chance) > _CHANCE:
        return None
    if latest.cost_ns[own].sum() < (_MIN_COST if has_steps else _MIN_COST_IN_PARTS) * (
        steps.end[own[-1]] - steps.end[max(own[0] - 1, 0)]
    ):
        return None
    rows = np.flatnonzero((steps.job.actor == rank) & np.isin(steps.of_row, own) & is_counted)
    rows = rows[np.lexsort((-steps.lateness[rows], steps.of_row[rows]))]
    rows = rows[np.unique(steps.of_row[rows], return_index=True)[1]]
    late = steps.lateness[rows] if not has_steps else latest.late_ns[own]
    # The wait for a rank that begins a step alone lies before that step.
    rest = (steps.end - steps.start)[own] - latest.late_ns[own] * steps.follows_compute[own]
    return Straggler(
        rank,
        rows,
        len(steps) if has_steps else None,
        int(np.median(late)),
        int(latest.cost_ns[own].sum()),
        max(0, int(np.median(rest))),
    )


def _cut_into_parts(steps: Steps) -> Steps:
    starts = steps.job["start"]
    parts = Steps(steps.job, np.unique(starts.searchsorted(np.linspace(starts[0], starts[-1], _PARTS, endpoint=False))))
    parts.lateness = steps.lateness
    return parts


def _compute_tail(successes: int, trials: int, chance: float) -> float:
    """Return the binomial probability of at least so many successes."""
    return sum(
        exp(
            lgamma(trials + 1)
            - lgamma(k + 1)
            - lgamma(trials - k + 1)
            + k * log(chance)
            + (trials - k) * log1p(-chance)
        )
        for k in range(successes, trials + 1)
    )
