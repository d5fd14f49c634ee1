"""What one tap has and the other lacks: lost between them, missed by a sniffer, or outside the time that both ran."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ibwire.analysis.taps.clocks import Period
from ibwire.analysis.taps.matching import Side, interpolated, neighbours
from ibwire.analysis.transport import opcodes
from ibwire.analysis.transport.arrays import NONE, distance, pick, rows_where, total
from ibwire.headers.operations import get_service
from ibwire.table.columns import Array, Bools, factorize
from ibwire.transport.psn_and_opcodes import PSN_MODULUS

MOST_LISTED = 10_000
# The times say which tap is first if, of at least this many packets, this share agrees.
_WITNESSES, _AGREEMENT = 8, 0.9
# In PSNs: how far ahead an ACK is taken to cover a request, and further than a sender goes past a loss.
_COVERED, _MOVED_ON = range(1 << 12), range(1 << 12, 1 << 16)


class Crossing(NamedTuple):
    """The packets from one address to another that one tap saw, and what became of them at another."""

    src: int
    dst: int
    tap: int
    other: int
    # 1 if the times show that they reach this tap first, -1 if they reach the other first, and else 0.
    order: int
    passed: int
    # Those that may have been lost, and how many of them were sent again, as only a real loss makes a sender do.
    lost: int
    resent: int
    missed_by_other: int
    unjudged: int
    lost_packets: Array


def crossings(near: Side, far: Side, taps: tuple[int, int], period: Period, is_excused: Bools) -> Iterator[Crossing]:
    """`period` is when the far tap ran. What `is_excused` may be only a copy."""
    packets, order = near.packets, _order(near, far)
    is_missing = _are_missing(near, far, period) & ~is_excused
    is_lost, is_resent = is_missing & (order >= 0), np.zeros(len(packets), bool)
    if is_lost.any():
        is_resent[is_missing], is_delivered = _fates(near, far, rows_where(is_missing))
        # A sniffer that missed one will have missed the others of that gap, among which are ACKs and resends.
        gap = neighbours(near.hosts, near.is_matched)[0]
        gap = np.where(gap == NONE, -1 - near.hosts, gap)
        is_lost &= ~np.isin(gap, gap[is_missing][is_delivered])
    fates = near.is_matched, is_lost, is_lost & is_resent, is_missing & ~is_lost, ~near.is_matched & ~is_missing
    counts = np.column_stack([total(near.way[each], near.way.max() + 1) for each in fates])
    lost_rows = rows_where(is_lost)
    for first in factorize(len(packets), [near.way]).first_rows.tolist():
        passed, lost, resent, missed, unjudged = counts[way := near.way[first]].tolist()
        listed = packets.take(lost_rows[near.way[lost_rows] == way][:MOST_LISTED])
        src, dst = packets[["src", "dst"]][first].tolist()
        yield Crossing(src, dst, *taps, int(order[first]), passed, lost, resent, missed, unjudged, listed)


def _order(near: Side, far: Side) -> Array:
    """The clocks' offset adds to the delays of both directions. The way between the taps adds only to one."""
    time, delays, is_back = near.packets["time"], near.delays(far), near.way % 2 == 1
    votes = np.zeros(len(time), np.int64)
    is_witness = np.zeros(len(time), bool)
    for is_own in (is_back, ~is_back):
        is_reference = near.is_matched & ~is_own
        before, after = neighbours(near.hosts, is_reference)
        is_judged = near.is_matched & is_own & (before != NONE) & (after != NONE)
        slower = np.sign(delays - interpolated(near.hosts, is_reference, time, delays)[0])
        votes += is_judged * np.where(is_back, -slower, slower)
        is_witness |= is_judged
    size = near.hosts.max() + 1
    witnesses, balance = total(near.hosts[is_witness], size), total(near.hosts, size, votes)
    is_clear = (witnesses >= _WITNESSES) & (np.abs(balance) >= (2 * _AGREEMENT - 1) * witnesses)
    result: Array = (np.sign(balance) * is_clear)[near.hosts] * np.where(is_back, -1, 1)
    return result


def _are_missing(near: Side, far: Side, period: Period) -> Bools:
    """A QP of which the far tap saw nothing may take another path. Of the others, those that it should have seen."""
    before, after = neighbours(near.flow, near.is_matched & ~opcodes.IS_CNP[near.packets["opcode"]])
    expected, spread = near.expected(far)
    had_begun = (before != NONE) | (expected > period.start + spread)
    went_on = (after != NONE) | (expected < period.stop - spread)
    result: Bools = ~near.is_matched & ((before != NONE) | (after != NONE)) & had_begun & went_on
    for start, stop in period.holes:
        result &= (expected < start - spread) | (expected > stop + spread)
    return result


def _fates(near: Side, far: Side, rows: Array) -> tuple[Bools, Bools]:
    """Which of these reliable packets were sent again; and which were sent only once, and are known to have arrived."""
    only_far = ~far.is_matched
    flow, way, psn, opcode, syndrome = (
        np.concatenate([ours, theirs[only_far]])
        for ours, theirs in (
            (near.flow, far.flow),
            (near.way, far.way),
            *((near.packets[name], far.packets[name]) for name in ("psn", "opcode", "syndrome")),
        )
    )
    is_response, is_nak = opcodes.IS_RESPONSE[opcode], opcodes.IS_NAK[syndrome]
    kind = is_response + 2 * opcodes.IS_CNP[opcode]
    stream = 3 * flow + kind

    def is_only_one(groups: Array) -> Bools:
        uses = factorize(len(groups), [groups * PSN_MODULUS + psn]).which
        result: Bools = total(uses, len(groups))[uses[rows]] == 1
        return result

    def is_followed(groups: Array, wanted: Array, is_sign: Bools, reach: range) -> Bools:
        """The wanted group has such a packet, with a PSN that far ahead."""
        signs, found = np.unique(groups[is_sign] * PSN_MODULUS + psn[is_sign]), np.zeros(len(rows), bool)
        for start in ((psn[rows] + reach.start) % PSN_MODULUS, 0):
            sign = pick(signs, np.searchsorted(signs, wanted * PSN_MODULUS + start))
            ahead = distance(sign % PSN_MODULUS, psn[rows])
            found |= (sign // PSN_MODULUS == wanted) & (ahead >= reach.start) & (ahead < reach.stop)
        return found

    back, everything = way[rows] ^ 1, np.ones(len(flow), bool)
    is_data = np.isin(get_service(opcode[rows]), opcodes.RELIABLE)  # type: ignore[arg-type]
    is_data &= ~is_response[rows] | opcodes.IS_READ_RESPONSE[opcode[rows]]
    is_once = is_only_one(stream)
    is_answered = is_followed(way, back, is_response & ~is_nak, _COVERED) & ~is_followed(way, back, is_nak, range(1))
    # If another QP has the same PSN, the ACK may be that one's. But later packets would have drawn a NAK.
    is_answered &= is_only_one(3 * way + kind) | is_followed(stream, stream[rows], everything, _COVERED[1:])
    has_moved_on = is_followed(stream, stream[rows], everything, _MOVED_ON)
    return is_data & ~is_once, is_data & is_once & ((is_answered & ~is_response[rows]) | has_moved_on)
