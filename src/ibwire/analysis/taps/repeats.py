"""Pairs up packets that are sent more than once and alike each time, as they are without IP ids.

Packets to one QP keep their order, and that is surer than any clock. So between two packets that are matched beyond
doubt, as many as can be are paired in order. Time only chooses among pairings that are equally full.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import find_latest, find_run_starts, shift_left, shift_right, sum_by_group
from ibwire.table.columns import Array, Bools

# Of the other tap's packets of its kind, a packet is tried with this many on each side of its time.
_NEAREST = 4

Pairs = list[tuple[int, int]]


class Repeats(NamedTuple):
    """One tap's repeated packets, in order. A stretch lies between two certain matches, at both taps."""

    rows: Array
    stretch: Array
    keys: Array
    # By the second tap's clock.
    time: Array


def pair_in_order(
    ours: Repeats, theirs: Repeats, is_head: Bools, is_tail: Bools, noise: Array
) -> Iterator[tuple[Array, Array]]:
    """Yield matching rows. The last three are by stretch: no sure match comes before it; none after; and how
    much its times may be out."""
    sizes = [sum_by_group(each.stretch, len(noise)) for each in (ours, theirs)]
    is_even = sizes[0] == sizes[1]
    near, far = (np.flatnonzero(is_even[each.stretch]) for each in (ours, theirs))
    is_same = is_even & (sum_by_group(ours.stretch[near[ours.keys[near] != theirs.keys[far]]], len(noise)) == 0)
    yield ours.rows[is_same[ours.stretch]], theirs.rows[is_same[theirs.stretch]]

    stops = [np.cumsum(each) for each in sizes]
    for at in np.flatnonzero(~is_same & (sizes[0] > 0) & (sizes[1] > 0)).tolist():
        one, other = (slice(stop[at] - size[at], stop[at]) for stop, size in zip(stops, sizes, strict=True))
        keys, times = (
            (ours.keys[one].tolist(), theirs.keys[other].tolist()),
            (ours.time[one].tolist(), theirs.time[other].tolist()),
        )
        pairs = _find_common_subsequence(*keys, *times)
        # A tap that began or stopped among the repeats explains them with no loss, unless the times are far against it.
        count = min(map(len, keys))
        for applies, shifts in ((is_head[at], [len(each) - count for each in keys]), (is_tail[at], [0, 0])):
            flush = [(shifts[0] + place, shifts[1] + place) for place in range(count)]
            is_alike = applies and all(keys[0][a] == keys[1][b] for a, b in flush)
            if is_alike and _measure_error(flush, *times) <= _measure_error(pairs, *times) + noise[at]:
                pairs = flush
        places = np.array(pairs, np.int64).reshape(-1, 2)
        yield ours.rows[one][places[:, 0]], theirs.rows[other][places[:, 1]]


def _measure_error(pairs: Pairs, ours: Sequence[int], theirs: Sequence[int]) -> float:
    return sum(abs(ours[a] - theirs[b]) for a, b in pairs) / max(len(pairs), 1)


def _find_common_subsequence(
    keys: Sequence[int], other_keys: Sequence[int], times: Sequence[int], other_times: Sequence[int]
) -> Pairs:
    """Return the longest common subsequence, and of several the nearest in time."""
    places = defaultdict[int, list[int]](list)
    for place, key in enumerate(other_keys):
        places[key].append(place)
    # A Fenwick tree over the other's places, of the best chain that ends by each: its length, -error, and last link.
    nothing = (0, 0, -1)
    tree, links = [nothing] * (len(other_keys) + 1), list[tuple[int, int, int]]()

    def best_before(place: int) -> tuple[int, int, int]:
        best = nothing
        while place:
            best, place = max(best, tree[place]), place & (place - 1)
        return best

    for own, (key, time) in enumerate(zip(keys, times, strict=True)):
        middle = bisect_left(places[key], time, key=other_times.__getitem__)
        for place in reversed(places[key][max(middle - _NEAREST, 0) : middle + _NEAREST]):
            length, score, link = best_before(place)
            chain, at = (length + 1, score - abs(time - other_times[place]), len(links)), place + 1
            links.append((own, place, link))
            while at < len(tree):
                tree[at], at = max(tree[at], chain), at + (at & -at)
    pairs, link = [], best_before(len(other_keys))[2]
    while link >= 0:
        own, place, link = links[link]
        pairs.append((own, place))
    return pairs


def pair_closest(keys: Array, is_ours: Bools, time: Array, reach: Array) -> Array:
    """Return the places at which a row and the next are of one kind, of both taps, and nearer
    than any rival."""
    never, gaps = np.iinfo(np.int64).max, np.diff(time)
    may_pair = ~find_run_starts(keys)[1:] & find_run_starts(is_ours)[1:] & (gaps <= np.maximum(reach[1:], reach[:-1]))
    gaps = np.where(may_pair, gaps, never)
    is_least = may_pair & (gaps <= shift_right(gaps, never)) & (gaps <= shift_left(gaps, never))
    # Of a run of equal gaps, every second one.
    return np.flatnonzero(is_least & ((np.arange(len(gaps)) - find_latest(~is_least)) % 2 == 1))
