"""What one tap has and the other lacks: lost between them, missed by a sniffer, or outside the time that both ran."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import NONE, subtract_psns, sum_by_group, take_or
from ibwire.analysis.report import Delay, Remark
from ibwire.analysis.taps.changes import find_delays, list_remarks
from ibwire.analysis.taps.clocks import Period
from ibwire.analysis.taps.matching import Side, find_neighbors, interpolate
from ibwire.findings.evidence import FrameSet, to_frame_set
from ibwire.table.columns import Array, Bools, factorize
from ibwire.transport import opcodes
from ibwire.transport.psn_and_opcodes import PSN_MODULUS

MAX_LISTED = 10_000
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
    # The first `MAX_LISTED`, and the frames of all.
    lost_packets: Array
    lost_frames: FrameSet
    delay: Delay | None
    remarks: list[Remark]


def list_crossings(
    near: Side, far: Side, taps: tuple[int, int], period: Period, is_excused: Bools
) -> Iterator[Crossing]:
    """Yield what became of the near tap's packets. The far tap ran in `period`. What `is_excused` may be a copy."""
    packets, order = near.packets, _find_tap_order(near, far)
    is_missing = _find_missing(near, far, period) & ~is_excused
    is_lost, is_resent = is_missing & (order >= 0), np.zeros(len(packets), bool)
    if is_lost.any():
        is_resent[is_missing], is_delivered = _find_outcomes(near, far, np.flatnonzero(is_missing))
        # A sniffer that missed one will have missed the others of that gap, among which are ACKs and resends.
        gap = find_neighbors(near.hosts, near.is_matched)[0]
        gap = np.where(gap == NONE, -1 - near.hosts, gap)
        is_lost &= ~np.isin(gap, gap[is_missing][is_delivered])
    fates = near.is_matched, is_lost, is_lost & is_resent, is_missing & ~is_lost, ~near.is_matched & ~is_missing
    counts = np.column_stack([sum_by_group(near.way[each], near.way.max() + 1) for each in fates])
    lost_rows, delays = np.flatnonzero(is_lost), find_delays(near, far, order > 0)
    remarks = defaultdict[int, list[Remark]](list)
    for way, remark in list_remarks(near, far):
        remarks[way].append(remark)
    for first in factorize(len(packets), [near.way]).first_rows.tolist():
        passed, lost, resent, missed, unjudged = counts[way := int(near.way[first])].tolist()
        own = lost_rows[near.way[lost_rows] == way]
        listed = packets.take(own[:MAX_LISTED]), to_frame_set(packets["frame"][own])
        src, dst = packets[["src", "dst"]][first].tolist()
        changes = delays.get(way), remarks[way]
        yield Crossing(src, dst, *taps, int(order[first]), passed, lost, resent, missed, unjudged, *listed, *changes)


def _find_tap_order(near: Side, far: Side) -> Array:
    """Return each packet's `Crossing.order`. A clock's offset adds to both directions' delays, and distance to one."""
    time, delays, is_back = near.packets["time"], near.measure_delays(far), near.way % 2 == 1
    votes = np.zeros(len(time), np.int64)
    is_witness = np.zeros(len(time), bool)
    for is_own in (is_back, ~is_back):
        is_reference = near.is_matched & ~is_own
        before, after = find_neighbors(near.hosts, is_reference)
        is_judged = near.is_matched & is_own & (before != NONE) & (after != NONE)
        slower = np.sign(delays - interpolate(near.hosts, is_reference, time, delays)[0])
        votes += is_judged * np.where(is_back, -slower, slower)
        is_witness |= is_judged
    size = near.hosts.max() + 1
    witnesses, balance = sum_by_group(near.hosts[is_witness], size), sum_by_group(near.hosts, size, votes)
    is_clear = (witnesses >= _WITNESSES) & (np.abs(balance) >= (2 * _AGREEMENT - 1) * witnesses)
    result: Array = (np.sign(balance) * is_clear)[near.hosts] * np.where(is_back, -1, 1)
    return result


def _find_missing(near: Side, far: Side, period: Period) -> Bools:
    """Return the packets that the far tap should have seen. A QP of which it saw nothing may take another path."""
    before, after = find_neighbors(near.flow, near.is_matched & (near.packets["flags"] & opcodes.IS_CNP == 0))
    expected, spread = near.predict_times(far)
    had_begun = (before != NONE) | (expected > period.start + spread)
    went_on = (after != NONE) | (expected < period.stop - spread)
    result: Bools = ~near.is_matched & ((before != NONE) | (after != NONE)) & had_begun & went_on
    for start, stop in period.holes:
        result &= (expected < start - spread) | (expected > stop + spread)
    return result


def _find_outcomes(near: Side, far: Side, rows: Array) -> tuple[Bools, Bools]:
    """Return which of these packets were resent, and which were sent once and are known to have arrived."""
    only_far = ~far.is_matched
    flow, way, psn, flags = (
        np.concatenate([ours, theirs[only_far]])
        for ours, theirs in (
            (near.flow, far.flow),
            (near.way, far.way),
            *((near.packets[name], far.packets[name]) for name in ("psn", "flags")),
        )
    )
    is_response, is_nak = flags & opcodes.IS_RESPONSE != 0, flags & opcodes.IS_NAK != 0
    kind = is_response + 2 * (flags & opcodes.IS_CNP != 0)
    stream = 3 * flow + kind

    def is_only_one(groups: Array) -> Bools:
        uses = factorize(len(groups), [groups * PSN_MODULUS + psn]).which
        result: Bools = sum_by_group(uses, len(groups))[uses[rows]] == 1
        return result

    def is_followed(groups: Array, wanted: Array, is_sign: Bools, reach: range) -> Bools:
        """Return whether the wanted group has such a packet, with a PSN that far ahead."""
        signs, found = np.unique(groups[is_sign] * PSN_MODULUS + psn[is_sign]), np.zeros(len(rows), bool)
        for start in ((psn[rows] + reach.start) % PSN_MODULUS, 0):
            sign = take_or(signs, np.searchsorted(signs, wanted * PSN_MODULUS + start))
            ahead = subtract_psns(sign % PSN_MODULUS, psn[rows])
            found |= (sign // PSN_MODULUS == wanted) & (ahead >= reach.start) & (ahead < reach.stop)
        return found

    back, everything = way[rows] ^ 1, np.ones(len(flow), bool)
    is_data = flags[rows] & opcodes.IS_RELIABLE != 0
    is_data &= ~is_response[rows] | (flags[rows] & opcodes.IS_READ != 0)
    is_once = is_only_one(stream)
    is_answered = is_followed(way, back, is_response & ~is_nak, _COVERED) & ~is_followed(way, back, is_nak, range(1))
    # If another QP has the same PSN, the ACK may be that one's. But later packets would have drawn a NAK.
    is_answered &= is_only_one(3 * way + kind) | is_followed(stream, stream[rows], everything, _COVERED[1:])
    has_moved_on = is_followed(stream, stream[rows], everything, _MOVED_ON)
    return is_data & ~is_once, is_data & is_once & ((is_answered & ~is_response[rows]) | has_moved_on)
