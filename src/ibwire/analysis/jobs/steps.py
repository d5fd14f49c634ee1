"""Divides a job into steps, and measures how long each rank kept the others waiting.

A rank's *delay* before a message is the time since anything that it could have been waiting for: a message to it, or
the end or the ACK of one of its own. A wait that it inherits ends with such an event, and so is no delay of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ibwire.analysis.arrays import (
    NONE,
    Columns,
    accumulate_max,
    argsort_by_time,
    find_preceding,
    find_run_starts,
    max_by_group,
    mix,
    shift_right,
    sum_by_group,
    take_or,
    take_rows,
)
from ibwire.analysis.jobs.report import Pattern
from ibwire.table.columns import Bools, Ints, factorize
from ibwire.transport.rows import Burst

# In the job's usual delays, which take at least this long: a rank's own delay, and a silence between steps.
_OWN_DELAY, _GAP, _SHORTEST_DELAY_NS = 3, 8, 300
# If fewer messages than this share follow a delay, those delays are no reactions.
_REACTING = 0.2
# A transfer of data has at least this share of the usual one's bytes.
_TRANSFER_SHARE = 0.25
# So many balances are tried as that between steps, if the job is silent at them for this share of the time.
_TRIED, _WEIGHT_SHARE = 4, 0.005
# A silence between steps is at least this share of the usual one.
_GAP_SHARE = 0.1
# One that nothing else shows to be between steps differs from the usual one by at most this share.
_ALIKE = 0.2
# If this share of the steps is seen to follow compute, so do the others that follow as long a silence.
_COMPUTED_SHARE = 0.15
# A wait for a late rank is seldom so many times the silence before its step.
_FAR_LONGER = 8


@dataclass
class Activity:
    """The bursts of one job, in order of time. Ranks are counted from 0 here, whatever NCCL calls them."""

    rows: Columns
    # For each row: the rank whose turn it was, and the other.
    actor: Ints
    peer: Ints
    # It carries the job's data. It is NCCL's CTS.
    is_data: Bools
    is_cts: Bools
    # For each rank: it may have peers that the capture lacks.
    is_boundary: Bools
    pattern: Pattern | None
    resolution_ns: int

    @property
    def count(self) -> int:
        return len(self.is_boundary)

    def __getitem__(self, name: str) -> Ints:
        return self.rows[name]

    @cached_property
    def has_gaps(self) -> bool:
        """Whether the capture lacks some packets, so that its counts of transfers may be off."""
        return bool((self["flags"] & Burst.HAS_GAP).any())

    @cached_property
    def delays(self) -> Ints:
        """For each row, its rank's delay before it."""
        start, end, done = self["start"], self["end"], self["done"]
        # Each event has a rank, a time, and the time until which it lasts. A row is no event for itself.
        is_merged = self["bursts"] > 1
        events = [
            (self.actor, start + 1, end),
            (self.actor, np.maximum(done, start + 1), done),
            # A message arrives at some time between passing the tap and being acknowledged.
            (self.peer, np.where(is_merged, start, end), done),
        ]
        ranks, times, until = map(np.concatenate, zip(*events, strict=True))
        order = argsort_by_time(ranks, times)
        reached = accumulate_max(until[order], find_run_starts(ranks[order]))
        ready = take_or(reached, find_preceding(ranks[order], times[order], self.actor, start), start)
        is_new = np.zeros(len(start), bool)
        is_new[factorize(len(start), [self.actor, start]).first_rows] = True
        delays = np.maximum(start - ready, 0) * (is_new & (self["flags"] & Burst.STARTS != 0))
        # By way of ranks that the capture lacks, it may have waited for any message.
        result: Ints = np.where(self.is_boundary[self.actor], np.minimum(delays, self.silences), delays)
        return result

    @cached_property
    def usual_delay_ns(self) -> int:
        """The time that a rank and the network take to react."""
        # If each rank sends one message in a step, the median delay is the time between steps.
        delays = self.delays[self.delays > 0] if np.count_nonzero(self.delays) > _REACTING * len(self.actor) else [0]
        usual = min(np.median(delays), 4 * np.median((self["done"] - self["start"]) / self["bursts"]))
        return int(max(usual, np.percentile(self["done"] - self["end"], 10), _SHORTEST_DELAY_NS))

    @property
    def least_delay_ns(self) -> int:
        """The shortest delay that is taken for a rank's own."""
        return max(_OWN_DELAY * self.usual_delay_ns, self.resolution_ns)

    @property
    def least_gap_ns(self) -> int:
        """The shortest silence that may lie between two steps."""
        return max(_GAP * self.usual_delay_ns, self.resolution_ns)

    @cached_property
    def has_several_starters(self) -> bool:
        """Whether a step that one rank begins alone shows it late. A tree in which all wait for one leaf does not."""
        if self.pattern != "tree":
            return True
        peers = np.bincount(np.unique(self.actor * self.count + self.peer) // self.count)
        return not self.is_boundary.any() and np.count_nonzero(peers == 1) != 2

    @cached_property
    def transfers(self) -> Ints:
        """For each row, its messages that carry a collective's data, unlike a barrier's or a handshake's."""
        if self.is_cts.any():
            return self["immediates"] * self.is_data
        sizes = self["bytes"] // self["bursts"] * self.is_data
        # The median by bytes, since control messages may be most of the messages.
        order = np.argsort(sizes)
        totals = np.cumsum((sizes * self["bursts"])[order])
        is_large = sizes >= _TRANSFER_SHARE * sizes[order[totals.searchsorted(totals[-1] / 2)]]
        result: Ints = self["messages"] * (self.is_data & (is_large | (self["flags"] & Burst.STARTS == 0)))
        return result

    @cached_property
    def balances(self) -> Ints:
        """A hash of each rank's transfers received less those sent: before each row, and after the last.

        A collective has each rank send as many as it receives, so the hash is the same whenever one has finished.
        """
        sent, received = (sum_by_group(each, self.count, self.transfers) for each in (self.actor, self.peer))
        weights = mix(np.arange(self.count) + 1) * ((sent > 0) & (received > 0))
        return np.cumsum(np.append(0, self.transfers * (weights[self.peer] - weights[self.actor])))

    @cached_property
    def silences(self) -> Ints:
        """For each row, the time for which the whole job had been silent before it."""
        reached = np.maximum.accumulate(self["done"])
        silences = np.maximum(self["start"] - shift_right(reached, self["start"][0]), 0)
        return np.where(self["flags"] & (Burst.STARTS | Burst.HAS_GAP), silences, 0)


class Steps:
    """The steps that begin at some rows. A matrix has a row for each step and a column for each rank."""

    def __init__(self, job: Activity, firsts: Ints) -> None:
        self.job, self.firsts = job, firsts
        self.of_row = np.repeat(np.arange(len(firsts)), np.diff(firsts, append=len(job.actor)))
        self.start, self.end = job["start"][firsts], np.maximum.reduceat(job["done"], firsts)
        self._cell = self.of_row * job.count + job.actor
        # Each rank's first row in each step.
        self.entries = np.sort(np.unique(self._cell, return_index=True)[1])

    def __len__(self) -> int:
        return len(self.firsts)

    def sum(self, values: Ints | Bools) -> Ints:
        """Return the matrix of a value's sums over the rows."""
        return sum_by_group(self._cell, len(self) * self.job.count, values).reshape(len(self), -1)

    @cached_property
    def _entry_delays(self) -> Ints:
        """For each of `entries`, the time since the step before, or since a flow first delivered anything in this one.

        The later messages do not count, since a rank's peers go on sending while it is late.
        """
        job, entries = self.job, self.entries
        ended = np.flatnonzero(job["messages"])
        firsts = ended[factorize(len(ended), [self.of_row[ended], job["flow"][ended]]).first_rows]
        cells = np.tile(self.of_row[firsts] * job.count + job.peer[firsts], 2)
        # Of bursts that were kept as one, the first ended about so soon.
        rows = take_rows(job.rows, firsts)
        arrivals = np.where(rows["bursts"] > 1, rows["start"] + rows["sending_ns"] // rows["bursts"], rows["end"])
        times = np.concatenate([arrivals, arrivals + rows["done"] - rows["end"]])
        order = argsort_by_time(cells, times)
        at = find_preceding(cells[order], times[order], self._cell[entries], job["start"][entries])
        since = np.where(at == NONE, shift_right(self.end, self.start[0])[self.of_row[entries]], times[order][at])
        result: Ints = np.maximum(job["start"][entries] - since, 0)
        return result

    @cached_property
    def follows_compute(self) -> Bools:
        """Whether many ranks begin each step by themselves, as after computing, and not only on another's message."""
        starters = sum_by_group(self.of_row[self.entries], len(self), self._entry_delays >= self.job.least_gap_ns)
        result: Bools = starters >= max(2, self.job.count // 4)
        # By chance, the others may each have begun just after a message.
        gaps = self.job.silences[self.firsts]
        if np.count_nonzero(result[1:]) >= min(max(2, _COMPUTED_SHARE * len(self)), len(self) / 2):
            result |= np.isclose(gaps, np.median(gaps[1:][result[1:]]), _ALIKE, 0)
        result[0] = True
        return result

    def count_starters(self) -> float:
        """Return how many ranks usually begin a step by themselves before its next long silence."""
        silences = self.job.silences
        pauses = np.cumsum(silences >= _GAP_SHARE * silences[self.firsts][self.of_row])
        is_prompt = pauses[self.entries] == pauses[self.firsts][self.of_row[self.entries]]
        # When a rank at the edge of the capture received anything is not known.
        is_known = ~self.job.is_boundary[self.job.actor[self.entries]] | np.isin(self.entries, self.firsts)
        starters = is_prompt & is_known & (self._entry_delays >= self.job.least_gap_ns)
        return float(np.median(sum_by_group(self.of_row[self.entries], len(self), starters)[-(len(self) - 1) :]))

    @cached_property
    def lateness(self) -> Ints:
        """For each row, how late it was by its rank's own doing."""
        job, entries, own = self.job, self.entries, self._entry_delays
        late = job.delays.copy()
        behind = job["start"][entries] - self.start[self.of_row[entries]]
        is_ring = job.pattern == "ring" or (job.pattern is None and job.is_boundary.any())
        # In a ring and in all-to-all each rank can begin without the others, though the capture may lack that.
        is_free = (is_ring or job.pattern == "all-to-all") & ~job.is_boundary[job.actor[entries]]
        behind = np.where(is_free, behind, np.minimum(behind, own))
        if not is_ring:
            behind = np.minimum(behind, self._measure_extra_compute())
        late[entries] = np.where(self.follows_compute[self.of_row[entries]], behind, own * job.has_several_starters)
        result: Ints = late * (late >= job.least_delay_ns)
        return result

    def _measure_extra_compute(self) -> Ints:
        """Return how much longer than the median each rank took since its own part of the step before."""
        job, size = self.job, len(self) * self.job.count
        cells = np.concatenate([self._cell, self.of_row * job.count + job.peer])
        finished = take_or(max_by_group(cells, size, np.tile(job["done"], 2)), self._cell[self.entries] - job.count)
        steps = self.of_row[self.entries]
        taken = job["start"][self.entries] - np.maximum(finished, 0)
        order, starts = argsort_by_time(steps, taken), np.flatnonzero(find_run_starts(steps))
        result: Ints = taken - taken[order[starts + (np.diff(starts, append=len(steps)) - 1) // 2]][steps]
        return result


def find_steps(job: Activity) -> Steps:
    """Split a job at the silences in which no collective is under way."""
    is_split = job.silences >= job.least_gap_ns
    if job.is_cts.any() and not job.has_gaps:
        offered = np.cumsum(job["messages"] * job.is_cts - job.transfers)
        # The capture may begin with some outstanding, and with several QPs a transfer has several immediates.
        is_split &= shift_right(offered <= np.maximum(np.minimum.accumulate(offered), offered.min()), True)
    choices = (Steps(job, _join_until_complete(job, each)) for each in _list_splits(job, np.flatnonzero(is_split)))
    steps = next(choices)
    # The longest silences may be the waits for a late rank, which it ends alone, or for a few.
    if steps.count_starters() < max(2, job.count // 2):
        steps = max([steps, *choices], key=Steps.count_starters)
    computed = steps.firsts[steps.follows_compute]
    if len(computed) < min(3, len(steps)):
        return steps
    # The other silences are waits within a step. One long pause, such as a checkpoint, does not set the scale.
    gaps = np.sort(job.silences[computed])
    gaps = np.minimum(gaps, gaps[-min(3, len(gaps))])
    usual = gaps[np.cumsum(gaps).searchsorted(gaps.sum() / 2)]
    return Steps(job, computed[(job.silences[computed] >= _GAP_SHARE * usual) | (computed == 0)])


def _list_splits(job: Activity, splits: Ints) -> Iterator[Ints]:
    """Yield sets of silences that may lie between steps. In each set, the ranks' transfers have the same balance."""
    balances, which, counts = np.unique(job.balances[splits], return_inverse=True, return_counts=True)
    lengths = np.minimum(job.silences[splits], np.sort(job.silences[splits])[-3:][:1])
    weights = np.bincount(which, lengths, len(balances)) * (counts > 1)
    if not weights.any():
        yield splits
    for chosen in np.argsort(-weights, kind="stable")[:_TRIED].tolist():
        if weights[chosen] <= _WEIGHT_SHARE * weights.max():
            break
        own = splits[which == chosen]
        # A transfer that the capture lacks changes the balance for good.
        is_outside = (splits < own[0]) | (splits > own[-1]) | job.has_gaps
        is_alike = is_outside & np.isclose(job.silences[splits], np.median(job.silences[own]), _ALIKE, 0)
        yield splits[(which == chosen) | is_alike]


def _join_until_complete(job: Activity, splits: Ints) -> Ints:
    is_needed = sum_by_group(job.actor, job.count, job.transfers + job.is_cts) > 0
    acting, rows = np.count_nonzero(is_needed), np.flatnonzero(is_needed[job.actor])
    cells = np.unique(splits.searchsorted(rows, "right") * job.count + job.actor[rows])
    parts, ranks = np.divmod(cells, job.count)
    firsts, seen = [0], set[int]()
    # The capture may begin near the end of a step.
    usual = np.percentile(job.silences[splits], 75) if len(splits) > 2 else np.inf
    for split, own in zip(
        splits.tolist(), np.split(ranks, parts.searchsorted(np.arange(len(splits)) + 1)), strict=False
    ):
        seen.update(own.tolist())
        if len(seen) == acting or (firsts == [0] and job.silences[split] >= (1 - _ALIKE) * usual):
            firsts.append(split)
            seen = set()
        elif firsts[-1] and job.silences[split] > _FAR_LONGER * job.silences[firsts[-1]]:
            # What came since the last split was the end of the step before.
            firsts[-1], seen = split, set()
    return np.array(firsts)
