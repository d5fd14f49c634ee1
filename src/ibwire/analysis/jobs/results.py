"""Turns a job's traffic into its part of the report, and into job.straggler and job.hang."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ibwire.analysis.arrays import NONE, sum_by_group, take_rows
from ibwire.analysis.jobs.finder import JobTraffic
from ibwire.analysis.jobs.hangs import Hang, find_hang
from ibwire.analysis.jobs.network import Bottleneck
from ibwire.analysis.jobs.report import Edge, Job, JobStep, Pattern, Rank
from ibwire.analysis.jobs.stragglers import Straggler, find_latest_ranks, find_straggler, may_be_server_or_pipeline
from ibwire.analysis.jobs.timeline import make_timeline
from ibwire.analysis.senders.stalls import match_timeouts
from ibwire.findings import EVIDENCE, Detection
from ibwire.findings.evidence import to_frame_set
from ibwire.table.columns import Bools, Ints
from ibwire.transport.columns import Addresses, Host
from ibwire.transport.rows import Burst

# A rank at the edge of the capture may wait for ranks beyond it, which takes about as long as the rest of a step.
_BOUNDARY_FACTOR = 2
_MAX_WAITS = 3
# If the capture lacks this share of the packets, a rank's delay may be a wait for one of them.
_MAX_MISSING = 0.15


class JobResults:
    """`numbers` are those of the connections, and `end_ns` is when the capture ends."""

    def __init__(self, job: JobTraffic, addresses: Addresses, numbers: Ints, end_ns: int) -> None:
        self._job, self._steps, self._numbers = job, job.steps, numbers
        self._count, ends = len(job.group.hosts), job.traffic.ends
        samples = job.directions[np.unique(job.ranks[0], return_index=True)[1]]
        self._hosts: list[Host] = [addresses.get_host(ends[at], ends[at ^ 1]) for at in samples.tolist()]
        self._tags, self._boundary = job.tags, set(np.flatnonzero(job.is_boundary).tolist())
        self._keys = ends["address"][samples]
        self._hang = find_hang(job, end_ns)

    @cached_property
    def _ranks(self) -> list[int | None]:
        if any(each is not None for each in self._tags):
            return self._tags
        ranks: list[int | None] = np.argsort(np.argsort(self._keys, kind="stable")).tolist()
        return ranks

    @cached_property
    def _starts(self) -> Ints:
        """When each step began, or would have if the rank that began it alone had not been late."""
        steps = self._steps
        result: Ints = steps.start - np.minimum(steps.lateness, steps.job.silences)[steps.firsts]
        return result

    def _label(self, rank: int) -> str:
        return f"rank {self._tags[rank]} at " * (self._tags[rank] is not None) + str(self._hosts[rank])

    def make_job(self, resolve: Callable[[JobStep], JobStep]) -> Job:
        """`resolve` gives the frame of a step its file."""
        job, steps, latest = self._job, self._steps, find_latest_ranks(self._steps)
        late = sum_by_group(latest.rank[latest.rank != NONE], self._count, latest.late_ns[latest.rank != NONE]).tolist()
        order = sorted(range(self._count), key=lambda at: (self._ranks[at] is None, self._ranks[at] or 0, at))
        timeline = make_timeline(steps, latest, self._hang)
        ranks = [
            Rank(self._ranks[at], self._hosts[at].address, self._hosts[at].name, at not in self._boundary, late[at])
            for at in order
        ]
        columns = self._starts, steps.end - self._starts, latest.rank, latest.late_ns, steps.job["frame"][steps.firsts]
        bandwidths = self._compute_bandwidths()
        if self._hang and len(steps) > 1:  # the last step did not finish
            bandwidths[-1], latest.rank[-1], latest.late_ns[-1] = None, NONE, 0
        rows = zip(bandwidths, *(each.tolist() for each in columns), strict=True)
        names: dict[int, tuple[int | None, str | int | None]] = {NONE: (None, None)}
        names |= {at: (self._ranks[at], self._hosts[at].address) for at in order}
        is_nccl = job.is_cts.any()
        return Job(
            "nccl" if is_nccl else None,
            job.offers.get_versions(job.directions[job.is_cts]) if is_nccl else None,
            self._count_channels() if is_nccl else None,
            self._pattern,
            tuple(ranks),
            tuple(self._list_edges(order)),
            tuple(
                resolve(JobStep(start, duration, bandwidth, names[rank][0], names[rank][1], late_ns, frame))
                for bandwidth, start, duration, rank, late_ns, frame in rows
            ),
            job.traffic.resolution_ns,
            tuple(timeline[at] for at in order),
            self._ranks is self._tags,
            job.since_ns,
        )

    @property
    def _pattern(self) -> Pattern | None:
        return self._job.group.pattern if self._job.group.is_pattern_known else None

    def _count_channels(self) -> int:
        """A rank has one connection to each of its peers for each channel. In a ring, it has one peer in each."""
        job = self._job
        senders, receivers = (each[job.is_cts] for each in job.ranks)
        groups = senders if job.group.pattern == "ring" else senders * self._count + receivers
        return int(np.unique(groups, return_counts=True)[1].max())

    def _compute_bandwidths(self) -> list[int | None]:
        """The bus bandwidth of all-reduce, all-gather and all-to-all alike is what a rank sends, on average."""
        steps = self._steps
        if self._job.group.pattern == "tree" and self._boundary:
            return [None] * len(steps)
        size = np.add.reduceat(steps.job["bytes"] * steps.job.is_data, steps.firsts)
        senders = len(np.unique(self._job.ranks[0][self._job.is_data]))
        times = (steps.end - self._starts).tolist()
        return [
            10**9 * each // (senders * time) if time and senders else None
            for each, time in zip(size.tolist(), times, strict=True)
        ]

    def _list_edges(self, order: list[int]) -> Iterator[Edge]:
        job, places, count = self._job, np.argsort(order), self._count
        at = np.flatnonzero(job.is_data | job.is_cts)
        senders, receivers = np.where(job.is_cts, job.ranks[::-1], job.ranks)[:, at]
        pairs, edge = np.unique(places[senders] * count + places[receivers], return_inverse=True)

        def total(name: str, is_counted: Bools) -> Ints:
            return sum_by_group(edge, len(pairs), (job.sum(name) * is_counted)[at])

        transfers = total("messages", job.is_data)
        if job.is_cts.any():
            # A transfer ends with immediate data, on each of the QPs over which it is split.
            immediates, offered = total("immediates", job.is_data), np.maximum(total("messages", job.is_cts), 1)
            transfers = np.rint(immediates / np.maximum(np.rint(immediates / offered), 1)).astype(np.int64)
        numbers: list[set[int]] = [set() for _ in pairs]
        for index, number in zip(edge.tolist(), self._numbers[job.directions[at] // 2].tolist(), strict=True):
            numbers[index].add(number)
        columns = pairs.tolist(), transfers.tolist(), total("bytes", job.is_data).tolist(), numbers
        for pair, transfer_count, size, own in zip(*columns, strict=True):
            src, dst = order[pair // count], order[pair % count]
            hosts = self._hosts[src].address, self._hosts[dst].address
            yield Edge(self._ranks[src], self._ranks[dst], *hosts, transfer_count, size, tuple(sorted(own)))

    def detect(self, bottleneck: Bottleneck | None, last_drop: int) -> Iterator[Detection]:
        """Yield job.hang, and job.straggler for what cost most. The sniffer dropped packets up to frame `last_drop`."""
        if self._hang:
            hang = self._detect_hang(self._hang)
            is_doubtful = self._steps.job["frame"][self._steps.firsts[-1]] < last_drop and not self._hang.is_unreachable
            yield replace(hang, severity="info", suffix="may_be_dropped") if is_doubtful else hang
        straggler = find_straggler(self._steps) if self._job.missing_share < _MAX_MISSING else None
        # A bad link makes the ranks at both its ends late.
        if straggler and straggler.others and bottleneck and bottleneck.rank in (straggler.rank, *straggler.others):
            straggler = None
        if straggler and (not bottleneck or straggler.cost_ns > bottleneck.cost_ns):
            yield self._detect_late(straggler)
        # The retries to an adapter that has died are the hang's.
        elif bottleneck and not (self._hang and self._hang.is_unreachable and bottleneck.cause == "loss"):
            yield self._detect_bottleneck(bottleneck)

    def _make_detection(self, code: str, rank: int, frames: Ints, directions: Ints, **facts: Any) -> Detection:
        steps = self._steps
        facts |= {
            "culprit": self._label(rank),
            "host": str(self._hosts[rank]),
            "ranks": self._count,
            "pattern": self._pattern,
            "is_partial": bool(self._boundary),
            "is_boundary": rank in self._boundary,
            "job_ns": max(1, int(steps.end.max() - steps.start[0])),
        }
        return Detection(
            code,
            facts,
            facts.get("times", 1),
            tuple(sorted(frames[:EVIDENCE].tolist())),
            facts.get("cause", ""),
            facts.pop("severity", None),
            tuple(dict.fromkeys(self._numbers[directions // 2].tolist())),
            (self._hosts[rank].address,),
            evidence=to_frame_set(frames),
        )

    def _detect_late(self, late: Straggler) -> Detection:
        steps = self._steps
        rows, activity = take_rows(steps.job.rows, late.rows), steps.job
        exponents = match_timeouts(activity.delays[late.rows])
        # What it was late with is a CTS, another message against the flow of data, or a READ.
        is_receiving = ~activity.is_data[late.rows] | (rows["flags"] & Burst.IS_READ != 0) & (
            not self._job.has_only_reads
        )
        cause = "receiver" if 2 * is_receiving.sum() > len(late.rows) else "sender"
        is_alone = 2 * steps.follows_compute[steps.of_row[late.rows]].sum() < len(late.rows)
        if is_alone and exponents[0] != NONE and (exponents == exponents[0]).all():
            cause = "timeout"
        # NCCL's first CTS of a step waits for no other rank.
        is_own = activity.is_cts[late.rows].all() and np.isin(late.rows, steps.entries).all()
        is_doubtful = late.rank in self._boundary and not is_own
        is_minor = is_doubtful and (
            late.late_ns < _BOUNDARY_FACTOR * late.rest_ns or (is_alone and not activity.is_cts.any())
        )
        may_be_server = may_be_server_or_pipeline(steps, late)
        found = self._make_detection(
            "job.straggler",
            late.rank,
            rows["frame"],
            rows["flow"],
            cause=cause,
            severity="info" if is_minor or may_be_server else None,
            times=len(late.rows),
            steps=late.steps,
            late_ns=late.late_ns,
            cost_ns=late.cost_ns,
            timeout=int(exponents[0]),
            is_doubtful=is_doubtful,
            is_nccl=bool(activity.is_cts.any()),
            may_be_server=may_be_server,
            has_only_reads=self._job.has_only_reads,
            others=list(map(self._label, late.others)),
        )
        return replace(found, hosts=tuple(self._hosts[each].address for each in (late.rank, *late.others)))

    def _detect_bottleneck(self, found: Bottleneck) -> Detection:
        other = None if found.other is None else str(self._hosts[found.other])
        facts = {"cause": found.cause, "cost_ns": found.cost_ns, "other": other, "is_doubtful": False}
        return self._make_detection("job.straggler", found.rank, found.frames, found.directions, **facts)

    def _detect_hang(self, hang: Hang) -> Detection:
        job, activity = self._job, self._steps.job
        (src, dst), waits = job.ranks, self._list_waits(hang.rank)
        inputs = np.flatnonzero(activity.peer == hang.rank)[-1:]
        rows = np.append(inputs, [hang.row] * (hang.row != NONE)).astype(np.int64)
        return self._make_detection(
            "job.hang",
            hang.rank,
            activity["frame"][rows],
            job.directions[(src == hang.rank) | (dst == hang.rank)],
            last_frame=None if hang.row == NONE else int(activity["frame"][hang.row]),
            stopped_ns=int(self._steps.end.max()),
            silence_ns=hang.silence_ns,
            is_absent=hang.is_absent,
            is_unreachable=hang.is_unreachable,
            is_doubtful=hang.rank in self._boundary and not hang.is_unreachable,
            waits=[tuple(str(self._hosts[each]) for each in pair) for pair in waits[:_MAX_WAITS]],
            has_more=len(waits) > _MAX_WAITS,
        )

    def _list_waits(self, culprit: int) -> list[tuple[int, int]]:
        """Return the first few pairs of a rank and the one whose data it waits for, the nearest first."""
        src, dst = (each[self._job.is_data] for each in self._job.ranks)
        waits, queue, seen = list[tuple[int, int]](), deque([culprit]), {culprit}
        while queue and len(waits) <= _MAX_WAITS:
            rank = queue.popleft()
            new = sorted(set(dst[src == rank].tolist()) - seen)
            waits += [(each, rank) for each in new]
            queue.extend(new)
            seen.update(new)
        return waits
