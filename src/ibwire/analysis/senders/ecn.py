"""How senders answer CNPs: ecn.throttled if their rate collapses, and ecn.ignored if it does not fall at all."""

from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import (
    NONE,
    find_preceding,
    find_run_starts,
    max_by_group,
    min_by_group,
    sum_by_group,
    take_rows,
)
from ibwire.analysis.connections.cases import Cases
from ibwire.analysis.senders.traffic import Traffic
from ibwire.table.columns import Ints

# A rate is measured over at least so many packets.
_WINDOW_PACKETS = 64
# DCQCN has regained most of its rate this long after a CNP.
_RECOVERY_NS = 10**6
# It halves its rate in ordinary operation, so only a quarter is a collapse.
_COLLAPSE, _MIN_WINDOWS = 0.25, 3
# A sender that ignores CNPs has had this many, with most packets marked, and keeps this share of its rate.
_MIN_IGNORED, _KEPT = 20, 0.9
# In bits a second. A steady sender under it may have been throttled before the capture began.
_LOWEST_LINE_RATE = 8 * 10**9


class Throttling(NamedTuple):
    cases: list[Cases]
    # By direction: the time that its packets took beyond what they would have without CNPs.
    lost_ns: Ints


class _Windows(NamedTuple):
    """Runs of a direction's bursts. A rate is in bits a second, while active."""

    direction: Ints
    frame: Ints
    start: Ints
    time: Ints
    rate: Ints
    is_marked: Ints
    has_cnp: Ints


def judge_cnps(traffic: Traffic, link_rate: int | None) -> Throttling:
    count, cnps = len(traffic.ends), traffic.cnps
    if not len(cnps["flow"]) or not (windows := _make_windows(traffic)):
        return Throttling([], np.broadcast_to(0, count))
    direction, rate, has_cnp = windows.direction, windows.rate, windows.has_cnp == 1

    def tally(keep: Ints, values: Ints | None = None) -> Ints:
        return sum_by_group(direction, count, keep if values is None else keep * values)

    # The rate without CNPs is its own before or between them; else its best; else, if that is no line rate, its peers'.
    free = tally(~has_cnp, rate) // np.maximum(tally(~has_cnp), 1)
    best = max_by_group(direction, count, rate)
    peers = link_rate or (int(np.median(free[free > 0])) if free.any() else 0)
    usual = np.where(free > 0, free, np.where(best < _LOWEST_LINE_RATE, np.maximum(best, peers), best))
    share = rate / np.maximum(usual[direction], 1)
    lost = tally(has_cnp, np.rint(windows.time * np.maximum(1 - share, 0)).astype(np.int64))
    is_throttled = tally(has_cnp & (share < _COLLAPSE)) >= np.minimum(_MIN_WINDOWS, np.maximum(tally(has_cnp), 2))

    received, slowest = sum_by_group(cnps["flow"], count, cnps["packets"]), min_by_group(direction, count, rate)
    is_pressed = has_cnp & (windows.is_marked == 1)
    is_ignoring = (received >= _MIN_IGNORED) & (tally(is_pressed) >= _MIN_WINDOWS)
    # A coarse clock may have made a window two ticks longer.
    tick_ns = np.gcd.reduce(traffic.rows["end"])
    has_slowed = has_cnp & (share * windows.time < _KEPT * (windows.time - 2 * tick_ns))
    is_ignoring &= (2 * tally(is_pressed) > tally(has_cnp)) & (10 * tally(has_slowed) <= tally(has_cnp))
    is_ignoring &= usual >= max(_LOWEST_LINE_RATE, peers // 2)

    worst = np.flatnonzero(rate == slowest[direction])
    worst = worst[find_run_starts(direction[worst])]
    columns = {"frame": windows.frame[worst], "at": windows.start[worst], "rate": rate[worst]}
    by_direction = {"usual_rate": usual, "cnps": received, "time": lost, "marked": traffic.ends["ecn_marked"]}
    columns |= {name: each[direction[worst]] for name, each in by_direction.items()}
    columns["cnp_frame"] = traffic.ends["cnp_frame"][direction[worst] ^ 1]
    cases = [
        Cases.collect(code, direction[worst][keep], **{name: each[keep] for name, each in columns.items()})
        for code, has_it in (("ecn.throttled", is_throttled), ("ecn.ignored", is_ignoring))
        for keep in [has_it[direction[worst]]]
    ]
    return Throttling(cases, lost)


def _make_windows(traffic: Traffic) -> _Windows | None:
    at = np.flatnonzero((traffic.rows["active_bytes"] > 0) & traffic.is_connected)
    if not len(at):
        return None
    rows, cnps, direction = take_rows(traffic.rows, at), traffic.cnps, traffic.direction[at]
    before = np.cumsum(rows["packets"]) - rows["packets"]
    before -= np.maximum.accumulate(before * find_run_starts(direction))
    starts = np.flatnonzero(find_run_starts(direction) | find_run_starts(before // _WINDOW_PACKETS))
    last = find_preceding(cnps["flow"], cnps["start"], traffic.source[at], rows["end"])
    has_cnp = (last != NONE) & (cnps["end"][last] >= rows["start"] - _RECOVERY_NS)
    size, time, packets, marked, has_cnp = (
        np.add.reduceat(each, starts, dtype=np.int64)
        for each in (rows["active_bytes"], rows["active_ns"], rows["packets"], rows["marked"], has_cnp)
    )
    rate = 8e9 * size / np.maximum(time, 1)
    columns = traffic.source[at][starts], rows["frame"][starts], rows["start"][starts], time, rate
    # A short last window, or one of small messages, says little of the rate.
    keep = np.flatnonzero((2 * packets >= _WINDOW_PACKETS) & (time > 0))
    keep = keep[np.argsort(columns[0][keep], kind="stable")]
    windows = _Windows(*(each[keep].astype(np.int64) for each in (*columns, 2 * marked >= packets, has_cnp > 0)))
    return windows if len(keep) else None
