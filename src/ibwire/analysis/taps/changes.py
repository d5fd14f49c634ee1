"""What the path did to the packets that passed both of two taps: held them in a queue, or rewrote their marks."""

from collections.abc import Iterator

import numpy as np

from ibwire.analysis.arrays import NONE, argsort_groups, find_latest, find_run_starts, max_by_group, min_by_group
from ibwire.analysis.report import Delay, Remark
from ibwire.analysis.taps.lags import QUICKEST
from ibwire.analysis.taps.matching import Side, find_neighbors
from ibwire.findings.evidence import list_first, to_frame_set
from ibwire.table.columns import Array, Bools, factorize
from ibwire.transport.opcodes import ECN_CAPABLE, MARKED

# A packet is late from this many ns above the path's least delay, and this many times the timestamps' noise.
# Noise that is itself so large comes of a scheduler, and has a far longer tail.
_LATE_NS, _NOISE_FACTOR, _SCHEDULER_FACTOR = 50_000, 20, 100
# A round trip this near the least met no queue.
_QUIET_NS = 2000
# A sniffer that stalls makes one burst late. A queue lasts, or comes back, for this many times its own delay.
_MIN_LATE, _MIN_SPELLS, _MIN_SHARE = 10, 5, 0.02
# The values of a remark of "ecn", besides 0.
_ECT, _CE = 1, 2


def find_delays(near: Side, far: Side, is_onward: Bools) -> dict[int, Delay]:
    """Return the queueing of each way that has any, of those that are known to pass the near tap first."""
    delays, rows = near.measure_delays(far), np.flatnonzero(near.is_matched)
    size, raised = near.way.max() + 1, delays[rows] - delays[rows].min(initial=0)
    spread = max_by_group(near.way[rows], size, raised) - min_by_group(near.way[rows], size, raised)
    suspects = np.unique(near.way[is_onward & near.is_matched & (spread[near.way] >= _LATE_NS)])
    if not len(suspects):
        return {}
    rows = rows[argsort_groups(near.hosts[rows])]
    tick = max(_measure_tick(each.packets["time"]) for each in (near, far))
    found, edges = {}, near.hosts[rows].searchsorted([suspects // 2, suspects // 2 + 1])
    for way, start, stop in zip(suspects.tolist(), *edges, strict=True):
        own = rows[start:stop]
        if delay := _judge_delays(near.packets[["frame", "time", "qp"]][own], delays[own], near.way[own] == way, tick):
            found[way] = delay
    return found


def _measure_tick(times: Array) -> int:
    """Return the step of a clock so coarse that packets share a timestamp, or else 0."""
    steps = np.diff(times)
    return int(steps[steps > 0].min()) if (steps == 0).any() and (steps > 0).any() else 0


def _judge_delays(packets: Array, delays: Array, is_onward: Bools, tick: int) -> Delay | None:
    """Return the queueing of the onward packets, given the delays of both directions between two hosts."""
    before, after = find_neighbors(np.zeros(len(delays), np.int64), ~is_onward)
    if not len(rows := np.flatnonzero(is_onward & (before != NONE) & (after != NONE))):
        return None
    # No error of a clock is in a round trip. Where a clock steps, one of the two neighbours is on the same side.
    onward, back = delays[rows], -delays[~is_onward]
    shorter, longer = np.sort([onward - delays[before[rows]], onward - delays[after[rows]]], axis=0)
    least_trip = np.quantile(longer, QUICKEST, method="lower")
    # Noise is in both directions, is not much more than a round trip, and differs from one packet to the next.
    spread = min(np.ptp(np.quantile(each, [QUICKEST, 0.75])) for each in (onward, back))
    steps = (np.diff(each, prepend=each[0]) for each in (onward, back))
    jitter = max(np.quantile(np.abs(each - np.median(each)), 0.75) for each in steps)
    noise = min(spread, 2 * abs(least_trip), 4 * jitter)
    # Which direction made a round trip long shows against the nearest ones that were not.
    quiet = find_neighbors(np.zeros(len(rows), np.int64), longer <= least_trip + _QUIET_NS)
    least = np.max([np.where(each == NONE, onward.min(), onward[each]) for each in quiet], axis=0)
    excess = np.minimum(onward - least, shorter - least_trip)
    is_late = excess >= max(_LATE_NS, noise * (_NOISE_FACTOR if noise < _LATE_NS else _SCHEDULER_FACTOR), 3 * tick)
    if np.count_nonzero(is_late) < _MIN_LATE:
        return None
    packets, typical = packets[rows], int(np.median(excess[is_late]))
    # One QP's path may be queued while another's is not.
    order = argsort_groups(packets["qp"])
    times, run_starts = packets["time"][order], find_run_starts(2 * packets["qp"][order] + is_late[order])
    lasted = (times - times[find_latest(run_starts)])[is_late[order]].max()
    recurs = is_late.mean() >= _MIN_SHARE and len(np.unique(packets["time"][is_late] // typical)) >= _MIN_SPELLS
    if lasted < _MIN_SPELLS * typical and not recurs:
        return None
    late = packets[is_late]
    frames, start, stop = to_frame_set(late["frame"]), int(late["time"].min()), int(late["time"].max())
    return Delay(len(late), typical, int(excess.max()), start, stop, list_first(frames), _evidence=frames)


def list_remarks(near: Side, far: Side) -> Iterator[tuple[int, Remark]]:
    """Yield each way's rewritten fields, taking the near tap to be the first."""
    rows = np.flatnonzero(near.is_matched)

    def read(name: str) -> list[Array]:
        return [near.packets[name][rows].astype(np.int64), far.packets[name][near.partner[rows]].astype(np.int64)]

    # FECN is a mark without ECN.
    ecn = [(flags & ECN_CAPABLE != 0) * np.where(flags & MARKED, _CE, _ECT) for flags in read("flags")]
    for name, (before, after) in (("dscp", read("dscp")), ("priority", read("priority")), ("ecn", ecn)):
        # A switch may mark a packet, and add or strip a VLAN tag.
        is_changed = after < before if name == "ecn" else (before != after) & (before != NONE) & (after != NONE)
        if len(at := np.flatnonzero(is_changed)):
            for same in factorize(len(at), [near.way[rows[at]], before[at], after[at]]).split():
                own, first = rows[at[same]], at[same][0]
                frames, change = to_frame_set(near.packets["frame"][own]), (int(before[first]), int(after[first]))
                yield int(near.way[own[0]]), Remark(name, *change, len(own), list_first(frames), _evidence=frames)
