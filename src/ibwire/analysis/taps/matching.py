"""Which packets of one tap are which of another."""

from typing import NamedTuple

import numpy as np

from ibwire.analysis.taps.repeats import Repeats, closest, in_order
from ibwire.analysis.transport import opcodes
from ibwire.analysis.transport.addresses import mixed
from ibwire.analysis.transport.arrays import (
    NONE,
    changes,
    greatest,
    grouping_order,
    latest,
    least,
    pick,
    rows_where,
    total,
)
from ibwire.analysis.transport.packets import NO_EXTENSION
from ibwire.table.columns import Array, Bools, factorize
from ibwire.transport.psn_and_opcodes import PSN_MODULUS

# A packet may be seen this far from when it is expected, besides what the others' delays vary by.
_SLACK_NS, _CNP_SLACK_NS = 10**6, 10**4
_ROUNDS = 8


class Side(NamedTuple):
    """One tap's packets, in order, set against the other's."""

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

    def delays(self, other: "Side") -> Array:
        """How much later the other tap saw each packet, by the two clocks. It means nothing where it did not."""
        result: Array = other.packets["time"][self.partner] - self.packets["time"]
        return result

    def expected(self, other: "Side") -> tuple[Array, Array]:
        """When the other tap should have seen each packet, to judge by its neighbours; and give or take how much."""
        time, delays, known = self.packets["time"], self.delays(other), self.is_matched
        delay, has_any = interpolated(self.way, known, time, delays)
        delay = np.where(has_any, delay, interpolated(self.hosts, known, time, delays)[0])
        groups, size, raised = self.hosts[known], self.hosts.max() + 1, delays[known] - delays[known].min(initial=0)
        return time + delay, (greatest(groups, size, raised) - least(groups, size, raised))[self.hosts]


def neighbours(groups: Array, is_known: Bools) -> tuple[Array, Array]:
    """For each row, the known rows of its group that are nearest before and after it, itself included; or NONE."""
    order, found = grouping_order(groups), []
    for rows in (order, order[::-1]):
        nearest, in_place = pick(rows, latest(is_known[rows])), np.empty_like(rows)
        in_place[rows] = np.where(groups[nearest] == groups[rows], nearest, NONE)
        found.append(in_place)
    return found[0], found[1]


def interpolated(groups: Array, is_known: Bools, time: Array, values: Array) -> tuple[Array, Bools]:
    """Each row's value, from the known rows of its group around it. It is 0, and False, where there are none."""
    before, after = neighbours(groups, is_known)
    before, after = np.where(before == NONE, after, before), np.where(after == NONE, before, after)
    share = np.clip((time - time[before]) / np.maximum(time[after] - time[before], 1), 0, 1)
    value = values[before] + np.rint(share * (values[after] - values[before])).astype(np.int64)
    return value * (before != NONE), before != NONE


def matched(ours: Array, theirs: Array, *, is_lined_up: bool = True) -> tuple[Side, Side]:
    """Neither may be empty. Until the clocks are lined up, it matches what is sure, or else the first of a kind."""
    count, both = len(ours), np.concatenate([ours, theirs])
    src, dst, opcode = both["src"], both["dst"], both["opcode"].copy()
    hosts = factorize(len(both), [np.minimum(src, dst), np.maximum(src, dst)]).which.astype(np.int64)
    way = 2 * hosts + (src > dst)
    flow = factorize(len(both), [way, both["qp"]]).which.astype(np.int64)
    # Not the ICRC, which one tap may have cut off; nor the syndrome, if one has.
    syndrome = both["syndrome"] * (not (opcodes.HAS_AETH[opcode] & (both["flags"] & NO_EXTENSION != 0)).any())
    keys = mixed(flow * PSN_MODULUS + both["psn"], both["ip_id"].astype(np.int64) << 8 | opcode, syndrome)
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
    first = rows_where(starts := changes(keys[order]))
    kind = np.cumsum(starts) - 1
    sizes, own = total(kind, len(first)), total(kind[order < count], len(first))
    is_shared = (own > 0) & (own < sizes)
    # Two CNPs are always alike, so being the only one at each tap proves nothing.
    is_sure = is_shared & (sizes == 2) & ~opcodes.IS_CNP[opcode[order[first]]]
    if not is_lined_up and not is_sure.any():
        is_sure = is_shared
    join(order[first[is_sure]], order[(first + own)[is_sure]])

    if is_lined_up and len(rows := np.sort(order[(is_shared & ~is_sure)[kind]])):
        near, far = sides()
        expected, spread = near.expected(far)
        time, noise = np.concatenate([expected, theirs["time"]]), greatest(near.hosts, hosts.max() + 1, spread)[hosts]
        is_cnp = opcodes.IS_CNP[opcode]
        stream = 2 * flow + opcodes.IS_RESPONSE[opcode]
        for pair in _in_order(rows[~is_cnp[rows]], count, stream, partner, keys, time, noise + _SLACK_NS):
            join(*pair)
        # What is left has overtaken or been overtaken, as a CNP may.
        reach = noise + np.where(is_cnp, _CNP_SLACK_NS, _SLACK_NS)
        rows = rows[np.lexsort((time[rows], keys[rows]))]
        for _ in range(_ROUNDS):
            rows = rows[partner[rows] == NONE]
            at = closest(keys[rows], rows < count, time[rows], reach[rows])
            join(rows[at], rows[at + 1])
    return sides()


def _in_order(
    rows: Array, count: int, stream: Array, partner: Array, keys: Array, time: Array, noise: Array
) -> list[tuple[Array, Array]]:
    """Our `count` packets come first in each array, and then theirs."""
    is_theirs = np.arange(len(stream)) >= count
    before, after = (each[rows] for each in neighbours(2 * stream + is_theirs, partner != NONE))
    opening = np.where(before == NONE, -1 - stream[rows], np.where(is_theirs[rows], partner[before], before))
    _, first, stretch = np.unique(opening, return_index=True, return_inverse=True)
    order = grouping_order(stretch)
    ours, theirs = (
        Repeats(rows[at], stretch[at], keys[rows[at]], time[rows[at]])
        for at in (order[~is_theirs[rows[order]]], order[is_theirs[rows[order]]])
    )
    return list(in_order(ours, theirs, before[first] == NONE, after[first] == NONE, noise[rows[first]]))
