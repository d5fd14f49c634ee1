"""flow.stall: silences as long as a QP's retry timer, which is what a loss before the tap looks like."""

import numpy as np

from ibwire.analysis.arrays import NONE, argsort_groups, shift_right, sum_by_group
from ibwire.analysis.connections.cases import Cases
from ibwire.analysis.senders.traffic import Traffic
from ibwire.headers import Service
from ibwire.table.columns import Bools, Ints, factorize
from ibwire.transport.rows import Burst

# A QP's timeout is this times a power of two (IBTA 9.7.6.1.3). Those under 8 ms are rare, and too like other waits.
_TIMEOUT_UNIT_NS, _EXPONENTS = 4096, range(11, 27)
_USUAL_EXPONENT = 14
# A timer fires a little late, and the silence may be measured from a little after it was set.
_EARLY, _LATE = 0.995, 1.03
# Between messages the application may be idle, so it takes several silences, and a pace that they stand out from.
_MIN_SILENCES, _MIN_BURSTS_BETWEEN = 3, 8


def match_timeouts(silences: Ints) -> Ints:
    """Return the exponent of the QP timeout that each silence is as long as, or NONE."""
    exponents = np.rint(np.log2(np.maximum(silences, 1) / _TIMEOUT_UNIT_NS)).astype(np.int64)
    ratios = silences / (_TIMEOUT_UNIT_NS * 2.0**exponents)
    return np.where((ratios >= _EARLY) & (ratios <= _LATE) & np.isin(exponents, _EXPONENTS), exponents, NONE)


def find_signs_of_loss(traffic: Traffic) -> Bools:
    """Return the directions that have a resend, or a timeout's silence within a message.

    In the others, a stall looks the same as an application that sleeps for that long.
    """
    is_sign, within = traffic.has(Burst.IS_RESENT), np.flatnonzero(~traffic.has(Burst.STARTS))
    is_sign[within] |= match_timeouts(traffic.silences[within]) != NONE
    result: Bools = traffic.sum(is_sign) > 0
    return result


def _find_periodic(traffic: Traffic, at: Ints, groups: Ints) -> Bools:
    """Return which of the silences before these rows are in a group that recurs regularly, as losses do not.

    Either the same number of messages comes between them, or they end at a steady rate although their lengths vary.
    """
    order = argsort_groups(groups)
    at, own = at[order], groups[order]
    messages = traffic.rows["messages"]
    count_changes, period_changes = (
        np.abs(np.diff(each[at], 2)) for each in (np.cumsum(messages) - messages, traffic.rows["start"])
    )
    is_regular = (count_changes == 0) | (2 * period_changes < np.abs(np.diff(traffic.silences[at]))[1:])
    is_compared = own[2:] == own[:-2]
    regular, compared = (sum_by_group(own[2:], len(at), each) for each in (is_regular & is_compared, is_compared))
    result: Bools = (2 * regular > compared)[groups]
    return result


def find_stalls(traffic: Traffic, may_idle: Bools) -> Cases:
    """Return the cases. `may_idle` are the directions whose silences between messages a job or storage explains."""
    rows, silences = traffic.rows, traffic.silences
    is_long = silences >= _EARLY * (_TIMEOUT_UNIT_NS << _EXPONENTS[0])
    # A resend that the capture has is loss.timeout.
    is_resent = traffic.has(Burst.IS_RESENT | Burst.HAS_GAP)
    at = np.flatnonzero(is_long & ~is_resent & ~shift_right(is_resent, False))
    at = at[match_timeouts(silences[at]) != NONE]
    at = at[np.isin(traffic.ends["service"][traffic.direction[at]], (Service.RC, Service.XRC))]
    direction, exponents, is_within = (
        traffic.direction[at],
        match_timeouts(silences[at]),
        ~traffic.has(Burst.STARTS)[at],
    )
    if len(at):
        groups = factorize(len(at), [direction, exponents]).which
        counts = sum_by_group(groups, len(at))[groups]
        is_usual = (counts >= _MIN_SILENCES) & (2 * counts > traffic.sum(is_long)[direction])
        is_rare = traffic.sum(rows["bursts"])[direction] >= _MIN_BURSTS_BETWEEN * counts
        is_idle = may_idle[direction] | _find_periodic(traffic, at, groups)
        keep = is_usual & ((is_rare & ~is_idle) | is_within)
        # In the middle of a message one of a usual timeout is enough, unless that sender is often silent there.
        keep |= (
            is_within
            & (exponents >= _USUAL_EXPONENT)
            & (traffic.sum(is_long & ~traffic.has(Burst.STARTS))[direction] <= counts)
        )
        at, direction, exponents, is_within = at[keep], direction[keep], exponents[keep], is_within[keep]
    frames = rows["frame"][at]
    cases = Cases.collect(
        "flow.stall", direction, frame=frames, wait=silences[at], timeout=exponents, is_within=is_within
    )
    return cases._replace(evidence=(direction, frames))
