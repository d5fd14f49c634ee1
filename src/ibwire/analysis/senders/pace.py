"""Runs the analyses of this package."""

from typing import NamedTuple

import numpy as np

from ibwire.analysis.connections.cases import Cases
from ibwire.analysis.links import Links
from ibwire.analysis.senders.ecn import judge_cnps
from ibwire.analysis.senders.incast import find_incasts
from ibwire.analysis.senders.slow_flows import find_slow_flows
from ibwire.analysis.senders.stalls import find_stalls
from ibwire.analysis.senders.time import SenderTimes
from ibwire.analysis.senders.traffic import Traffic
from ibwire.table.columns import Bools, Ints


class Pace(NamedTuple):
    """The findings about the senders' pace, and where their time went."""

    cases: dict[str, Cases]
    times: SenderTimes


def judge_senders(
    traffic: Traffic,
    recovering: Ints,
    links: Links,
    link_rate: int | None,
    is_in_job: Bools,
    is_all_to_all: Bools,
    is_storage: Bools,
) -> Pace:
    """Each array is by direction."""
    by_cnps, throttled = judge_cnps(traffic, link_rate)
    is_throttled = np.zeros(len(traffic.ends), bool)
    for each in by_cnps:
        is_throttled[each.direction] |= each.code == "ecn.throttled"
    # Storage goes at the pace of its disks and its applications. `io.slow` judges it.
    cases = [
        find_slow_flows(traffic, is_throttled | is_storage),
        find_incasts(traffic, is_all_to_all),
        find_stalls(traffic, is_in_job | is_storage),
    ]
    times = SenderTimes(traffic, recovering, throttled, links.pause_curves)
    return Pace({each.code: each for each in (*cases, *by_cnps) if len(each.direction)}, times)
