"""Which packets of one tap are which of another."""

from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import (
    NONE,
    argsort_groups,
    find_latest,
    find_run_starts,
    max_by_group,
    min_by_group,
    mix,
    sum_by_group,
    take_or,
)
from ibwire.analysis.taps.repeats import Repeats, pair_closest, pair_in_order
from ibwire.table.columns import Array, Bools, factorize
from ibwire.transport import opcodes
from ibwire.transport.psn_and_opcodes import PSN_MODULUS

# A packet may be seen this far from when it is expected, besides what the others' delays vary by.
_SLACK_NS, _CNP_SLACK_NS = 10**6, 10**4
_ROUNDS = 8


class Side(NamedTuple):
    """One tap's packets in order, each with its match at the other tap."""

    packets: Array
    # The row of each at the other tap, or NONE.
    partner: Array
    # Numbers, alike on both sides, for its two hosts; for them and its direction; and for that and its QP.
    hosts: Array
    way: Array
    flow: Array

    @property
    def is_matched(self) -> Bools:
        result: Bools = self.partner != NONE
        return result

    def measure_delays(self, other: "Side") -> Array:
        """Return how much later the other tap saw each matched packet, in ns by the two clocks."""
        result: Array = other.packets["time"][self.partner] - self.packets["time"]
        return result

    def predict_times(self, other: "Side") -> tuple[Array, Array]:
        """Return when the other tap should have seen each packet, by its neighbours, and the margin of error."""
        time, delays, known = self.packets["time"], self.measure_delays(other), self.is_matched
        delay, has_any = interpolate(self.way, known, time, delays)
        delay = np.where(has_any, delay, interpolate(self.hosts, known, time, delays)[0])
        groups, size, raised = self.hosts[known], self.hosts.max() + 1, delays[known] - delays[known].min(initial=0)
        return time + delay, (max_by_group(groups, size, raised) - min_by_group(groups, size, raised))[self.hosts]


def find_neighbors(groups: Array, is_known: Bools) -> tuple[Array, Array]:
    """Return each row's nearest known rows in its group, before and after it and itself included; or NONE."""
    order, found = argsort_groups(groups), []
    for rows in (order, order[::-1]):
        nearest, in_place = take_or(rows, find_latest(is_known[rows])), np.empty_like(rows)
        in_place[rows] = np.where(groups[nearest] == groups[rows], nearest, NONE)
        found.append(in_place)
    return found[0], found[1]


def interpolate(groups: Array, is_known: Bools, time: Array, values: Array) -> tuple[Array, Bools]:
    """Return each row's value between the known rows of its group, and whether there are any."""
    before, after = find_neighbors(groups, is_known)
    before, after = np.where(before == NONE, after, before), np.where(after == NONE, before, after)
    share = np.clip((time - time[before]) / np.maximum(time[after] - time[before], 1), 0, 1)
    value = values[before] + np.rint(share * (values[after] - values[before])).astype(np.int64)
    return value * (before != NONE), before != NONE


def list_host_pairs(packets: Array) -> set[int]:
    """Return a hash of each source and destination. Two taps that share none have nothing to match."""
    return set(np.unique(mix(packets["src"], packets["dst"])).tolist())


def match_packets(ours: Array, theirs: Array, *, is_aligned: bool = True) -> tuple[Side, Side]:
    """Return two taps' packets with their matches. Neither may be empty.

    Until the clocks are aligned, it matches only what is unique, or else the first of each kind.
    """
    count, both = len(ours), np.concatenate([ours, theirs])
    src, dst, flags = both["src"], both["dst"], both["flags"].copy()
    hosts = factorize(len(both), [np.minimum(src, dst), np.maximum(src, dst)]).which.astype(np.int64)
    way = 2 * hosts + (src > dst)
    flow = factorize(len(both), [way, both["qp"]]).which.astype(np.int64)
    # Not the ICRC, which one tap may have cut off; nor the syndrome, if one has.
    syndrome = both["syndrome"] * (not ((flags & opcodes.HAS_AETH != 0) & (flags & opcodes.NO_EXTENSION != 0)).any())
    keys = mix(flow * PSN_MODULUS + both["psn"], both["ip_id"].astype(np.int64) << 8 | both["opcode"], syndrome)
    del both, src, dst
    partner = np.full(len(keys), NONE)

    def sides() -> tuple[Side, Side]:
        theirs_rows = np.where(partner[:count] == NONE, NONE, partner[:count] - count)
        return (
            Side(ours, theirs_rows, hosts[:count], way[:count], flow[:count]),
            Side(theirs, partner[count:], hosts[count:], way[count:], flow[count:]),
        )

    def join(one: Array, other: Array) -> None:
        partner[one], partner[other] = other, one

    order = np.argsort(keys, kind="stable")
    first = np.flatnonzero(starts := find_run_starts(keys[order]))
    kind = np.cumsum(starts) - 1
    sizes, own = sum_by_group(kind, len(first)), sum_by_group(kind[order < count], len(first))
    is_shared = (own > 0) & (own < sizes)
    # Two CNPs are always alike, so being the only one at each tap proves nothing.
    is_sure = is_shared & (sizes == 2) & (flags[order[first]] & opcodes.IS_CNP == 0)
    if not is_aligned and not is_sure.any():
        is_sure = is_shared
    join(order[first[is_sure]], order[(first + own)[is_sure]])

    if is_aligned and len(rows := np.sort(order[(is_shared & ~is_sure)[kind]])):
        near, far = sides()
        expected, spread = near.predict_times(far)
        time, noise = (
            np.concatenate([expected, theirs["time"]]),
            max_by_group(near.hosts, hosts.max() + 1, spread)[hosts],
        )
        is_cnp = flags & opcodes.IS_CNP != 0
        stream = 2 * flow + (flags & opcodes.IS_RESPONSE != 0)
        for pair in _match_repeats(rows[~is_cnp[rows]], count, stream, partner, keys, time, noise + _SLACK_NS):
            join(*pair)
        # What is left has overtaken or been overtaken, as a CNP may.
        reach = noise + np.where(is_cnp, _CNP_SLACK_NS, _SLACK_NS)
        rows = rows[np.lexsort((time[rows], keys[rows]))]
        for _ in range(_ROUNDS):
            rows = rows[partner[rows] == NONE]
            at = pair_closest(keys[rows], rows < count, time[rows], reach[rows])
            join(rows[at], rows[at + 1])
    return sides()


def _match_repeats(
    rows: Array, count: int, stream: Array, partner: Array, keys: Array, time: Array, noise: Array
) -> list[tuple[Array, Array]]:
    """Return the matches of repeated packets. Each array has our `count` packets, and then the other tap's."""
    is_theirs = np.arange(len(stream)) >= count
    before, after = (each[rows] for each in find_neighbors(2 * stream + is_theirs, partner != NONE))
    opening = np.where(before == NONE, -1 - stream[rows], np.where(is_theirs[rows], partner[before], before))
    _, first, stretch = np.unique(opening, return_index=True, return_inverse=True)
    order = argsort_groups(stretch)
    ours, theirs = (
        Repeats(rows[at], stretch[at], keys[rows[at]], time[rows[at]])
        for at in (order[~is_theirs[rows[order]]], order[is_theirs[rows[order]]])
    )
    return list(pair_in_order(ours, theirs, before[first] == NONE, after[first] == NONE, noise[rows[first]]))
