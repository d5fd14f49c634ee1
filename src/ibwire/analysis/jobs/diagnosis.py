"""Runs the analyses of jobs and of senders, each of which needs something of the other."""

from collections.abc import Callable

import numpy as np

from ibwire.analysis.connections.collector import Connections
from ibwire.analysis.connections.results import number_connections
from ibwire.analysis.connections.symptoms import RESENDS
from ibwire.analysis.jobs.finder import find_jobs
from ibwire.analysis.jobs.network import find_bottleneck
from ibwire.analysis.jobs.report import Job, JobStep
from ibwire.analysis.jobs.results import JobResults
from ibwire.analysis.links import Links
from ibwire.analysis.senders.pace import Pace, judge_senders
from ibwire.findings import Detection
from ibwire.table.columns import Bools
from ibwire.transport.columns import Addresses


def diagnose_jobs(
    found: Connections,
    links: Links,
    link_rate: int | None,
    addresses: Addresses,
    end_ns: int,
    resolve: Callable[[JobStep], JobStep],
    is_storage: Bools,
) -> tuple[Pace, tuple[Job, ...], list[Detection]]:
    """Return the senders' pace, and the jobs that have a selected connection, with their findings."""
    members, numbers = find_jobs(found.traffic, found.offers, is_storage), number_connections(found.ends.rows)[0]
    is_in_job, is_all_to_all = np.zeros((2, len(found.ends.rows)), bool)
    for each in members:
        is_in_job[each.directions], is_all_to_all[each.directions] = True, each.group.pattern == "all-to-all"
    recovering = found.sum(RESENDS, "lost", "stalled")
    pace = judge_senders(found.traffic, recovering, links, link_rate, is_in_job, is_all_to_all, is_storage)
    jobs, detections = [], list[Detection]()
    for each in (each for each in members if found.is_selected[each.directions // 2].any()):
        results = JobResults(each, addresses, numbers, end_ns)
        jobs.append(results.make_job(resolve))
        detections += results.detect(find_bottleneck(each, pace, found), found.last_drop)
    return pace, tuple(jobs), detections
