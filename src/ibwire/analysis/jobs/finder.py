"""Finds the jobs among the connections, and gathers each one's bursts."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, permutations

import numpy as np

from ibwire.analysis.arrays import NONE, argsort_groups, min_by_group, sum_by_group, take_rows
from ibwire.analysis.jobs.coupling import is_coupled
from ibwire.analysis.jobs.groups import Edges, Group, find_groups
from ibwire.analysis.jobs.nccl import Offers
from ibwire.analysis.jobs.steps import Activity, Steps, find_steps
from ibwire.analysis.senders.traffic import Traffic
from ibwire.headers import Service
from ibwire.table.columns import Bools, Ints, factorize
from ibwire.transport.rows import Burst

_STEPS_FOR_PATTERN = 16


@dataclass
class JobTraffic:
    """One job. An array has an item for each of its directions, and a rank is an index into `group.hosts`."""

    traffic: Traffic
    offers: Offers
    group: Group
    # Every direction between two of its hosts that carries data or answers that.
    directions: Ints
    # Indexes into the traffic's rows.
    rows: Ints
    is_data: Bools

    @cached_property
    def ranks(self) -> tuple[Ints, Ints]:
        """For each direction, the rank that sends it and the rank that receives it."""
        return self.get_ranks(self.directions), self.get_ranks(self.directions ^ 1)

    def get_ranks(self, directions: Ints) -> Ints:
        return np.searchsorted(self.group.hosts, self.traffic.hosts[directions])

    @cached_property
    def is_cts(self) -> Bools:
        result: Bools = self.offers.layout[self.directions] != NONE
        return result

    @cached_property
    def tags(self) -> list[int | None]:
        """NCCL's number for each rank. A CTS names only the rank that is to send."""
        count, tags = len(self.group.hosts), self.offers.tag[self.directions]
        # Of several GPUs behind one address, the lowest.
        lowest = min_by_group(self.ranks[1][tags != NONE], count, tags[tags != NONE])
        found = [None if each == NONE else each for each in lowest.tolist()]
        if found.count(None) == 1 and len(free := set(range(count)).difference(found)) == 1:
            found[found.index(None)] = free.pop()
        return found

    @cached_property
    def is_boundary(self) -> Bools:
        """The ranks that may have peers which the capture lacks."""
        count = len(self.group.hosts)
        # In a larger tree, the peers of one rank are not all those from 0 on.
        is_whole = self.group.pattern == "tree" and count > 3 and set(self.tags) == set(range(count))
        return np.isin(self.group.hosts, [] if is_whole else [*self.group.boundary])

    @cached_property
    def has_only_reads(self) -> bool:
        """Whether all its messages are READs. The signal that the data is ready is then outside the capture."""
        return bool((self.traffic.rows["flags"][self.rows] & Burst.IS_READ).all())

    @cached_property
    def missing_share(self) -> float:
        """The share of its packets that the capture lacks."""
        missing, span = (int(self.traffic.ends[name][self.directions].sum()) for name in ("missing", "span"))
        return missing / (span + 1)

    @cached_property
    def since_ns(self) -> int:
        """From when its bursts are known in detail. If none is, they are taken as they are."""
        since = self.traffic.since_ns
        return since if since and self.traffic.rows["start"][self.rows].max() >= since else 0

    def sum(self, name: str) -> Ints:
        """Return for each direction the sum of a column, over the bursts whose payload it sends."""
        own = self.directions.searchsorted(self.traffic.source[self.rows])
        return sum_by_group(own, len(self.directions), self.traffic.rows[name][self.rows])

    @cached_property
    def steps(self) -> Steps:
        traffic = self.traffic
        at = self.rows[np.argsort(traffic.rows["start"][self.rows], kind="stable")]
        at = at[traffic.rows["start"][at].searchsorted(self.since_ns) :]
        direction = traffic.direction[at]
        is_data = self.is_data[self.directions.searchsorted(traffic.source[at])]
        actors = traffic.source[at] if self.has_only_reads else direction
        ranks = self.get_ranks(actors), self.get_ranks(actors ^ 1)
        kinds = is_data, self.offers.layout[direction] != NONE
        rows = take_rows(traffic.rows, at)
        return find_steps(Activity(rows, *ranks, *kinds, self.is_boundary, self.group.pattern, traffic.resolution_ns))


def find_jobs(traffic: Traffic, offers: Offers, is_storage: Bools) -> list[JobTraffic]:
    """Return the jobs, those that moved most data first."""
    ends, source, count = traffic.ends, traffic.source, len(traffic.ends)
    size, messages = (sum_by_group(source, count, traffic.rows[name]) for name in ("bytes", "messages"))
    is_other = is_storage | (ends["service"] == Service.UD)
    is_cts = (offers.layout != NONE) & ~is_storage
    is_sender = (messages > 0) & ~is_cts & ~is_other
    senders, receivers = ends["address"][is_sender], ends["address"][np.flatnonzero(is_sender) ^ 1]
    if not is_cts.any() and not np.isin(senders, receivers).any():
        return []
    hosts, other = traffic.hosts, np.arange(count) ^ 1
    firsts, way = factorize(count, [hosts, hosts[other]])
    is_nccl = sum_by_group(way[other], len(firsts), is_cts) > 0
    way_size, way_messages = (sum_by_group(way, len(firsts), each * is_sender) for each in (size, messages))
    groups = list(find_groups(Edges(hosts[firsts], hosts[firsts ^ 1], way_size, way_messages, is_nccl)))

    job_of_way = np.full(len(firsts), NONE)
    for number, group in enumerate(groups):
        job_of_way[group.edges] = number
    job = np.where(is_other, NONE, np.maximum(job_of_way[way], job_of_way[way[other]]))
    is_data = is_sender & (job_of_way[way] != NONE)
    found = [
        JobTraffic(traffic, offers, group, directions, rows, is_data[directions])
        for group, directions, rows in zip(
            groups, _split(job, len(groups)), _split(job[traffic.direction], len(groups)), strict=True
        )
    ]
    found = [each for each in found if each.is_cts.any() or is_coupled(each.steps.job, len(groups))]
    return sorted(map(_tell_ring_from_tree, found), key=lambda each: -size[each.directions[each.is_data]].sum())


def _tell_ring_from_tree(job: JobTraffic) -> JobTraffic:
    """Return the job with its pattern corrected if it has two ranks, whose ring has the same edges as their tree."""
    if len(job.group.hosts) != 2 or job.group.pattern != "tree":
        return job
    if _both_lead(job):
        return replace(job, group=job.group._replace(pattern="ring", boundary=set()))
    # A rank of a ring that is always late only answers too. Other numbers show that the job has more ranks.
    return replace(job, group=job.group._replace(is_pattern_known=False)) if set(job.tags) == {0, 1} else job


def _both_lead(job: JobTraffic) -> bool:
    """Return whether each of two ranks sends ahead of the other in most of the last steps. A parent only answers."""
    rows, votes = job.steps.job, []
    for first, stop in list(pairwise([*job.steps.firsts.tolist(), len(rows.actor)]))[-_STEPS_FOR_PATTERN:]:
        at = first + np.flatnonzero(rows.is_data[first:stop] & (rows["messages"][first:stop] > 0))
        sent = [at[rows.actor[at] == rank] for rank in (0, 1)]
        count = min(map(len, sent))
        leads = ((rows["start"][own[:count]] < rows["done"][other[:count]]).any() for own, other in permutations(sent))
        votes.append(all(leads))
    return 2 * sum(votes) > len(votes)


def _split(numbers: Ints, count: int) -> list[Ints]:
    """Return for each number from 0 the places that have it."""
    order = argsort_groups(numbers + 1)
    return np.split(order, numbers[order].searchsorted(np.arange(count)))[1:]
