"""Finding a common subsequence of two sequences of keys, in near-linear time.

Keys that occur once on each side are anchors, as in patience diff. Between anchors runs Myers's search for
the fewest insertions and deletions, which settles for its best path whenever it has made `_MAX_EDITS` of them.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby

Keys = Sequence[int]
Pair = tuple[int, int]

_MAX_EDITS = 64
_REPEATED = -1
_MAX_CHANCE_PAIRS = 4


def align(a: Keys, b: Keys) -> list[Pair]:
    """Return the pairs of positions that hold equal keys, rising on both sides."""
    pairs = _shift_within_runs(a, _match_shared_keys(a, b, anchored=True))
    return [(i, j) for j, i in _shift_within_runs(b, ((j, i) for i, j in pairs))]


def align_without_coincidences(a: Keys, b: Keys) -> list[Pair]:
    """Return what `align` does, or nothing if only a few of many keys pair.

    Such pairs, like two runs' ARP requests, are coincidences that would keep the rest apart.
    """
    pairs = align(a, b)
    is_chance = len(pairs) <= _MAX_CHANCE_PAIRS and 8 * len(pairs) < min(len(a), len(b))
    return [] if is_chance else pairs


def find_gaps(pairs: Iterable[Pair], end: Pair) -> Iterator[tuple[range, range]]:
    """Yield the ranges between the pairs in which both sides have unpaired positions."""
    start_a = start_b = 0
    for i, j in chain(pairs, [end]):
        if i > start_a and j > start_b:
            yield range(start_a, i), range(start_b, j)
        start_a, start_b = i + 1, j + 1


def _match_shared_keys(a: Keys, b: Keys, *, anchored: bool) -> Iterator[Pair]:
    # A key that one side lacks cannot pair, so it need not cost the search an edit.
    shared = set(a).intersection(b)
    at_a, at_b = ([at for at, key in enumerate(keys) if key in shared] for keys in (a, b))
    del shared
    search = _match_around_anchors if anchored else _match_with_fewest_edits
    for i, j in search([a[at] for at in at_a], [b[at] for at in at_b]):
        yield at_a[i], at_b[j]


def _match_around_anchors(a: Keys, b: Keys) -> Iterator[Pair]:
    start_a = start_b = 0
    for end_a, end_b in chain(_find_anchors(a, b), [(len(a), len(b))]):
        if end_a > start_a and end_b > start_b:
            for i, j in _match_shared_keys(a[start_a:end_a], b[start_b:end_b], anchored=False):
                yield start_a + i, start_b + j
        if end_a < len(a):
            yield end_a, end_b
        start_a, start_b = end_a + 1, end_b + 1


def _find_anchors(a: Keys, b: Keys) -> list[Pair]:
    """Return the index pairs of the longest in-order run of keys that occur once on each side.

    Each must have an equal neighbour, since a lone one may have moved.
    """
    in_a, in_b = _index_keys(a), _index_keys(b)
    once = ((i, in_b[key]) for key, i in in_a.items() if _REPEATED not in (i, in_b[key]))
    return find_longest_increasing(
        [(i, j) for i, j in once if a[i + 1 : i + 2] == b[j + 1 : j + 2] or a[i - 1] == b[j - 1]]
    )


def _index_keys(keys: Keys) -> dict[int, int]:
    places: dict[int, int] = {}
    for at, key in enumerate(keys):
        places[key] = _REPEATED if key in places else at
    return places


def find_longest_increasing(pairs: list[Pair]) -> list[Pair]:
    """Return the longest subsequence of sorted pairs whose second items rise too, by patience sorting."""
    tops: list[int] = []
    piles = []
    for _, j in pairs:
        piles.append(pile := bisect_left(tops, j))
        tops[pile : pile + 1] = [j]
    rising: list[Pair] = []
    for pair, pile in zip(reversed(pairs), reversed(piles), strict=True):
        if pile == len(tops) - len(rising) - 1:
            rising.append(pair)
    return rising[::-1]


# Where a path through the two sequences ends, how many equal keys it ends with, and the path before those.
_Path = tuple[int, int, int, "_Path | None"]


def _match_with_fewest_edits(a: Keys, b: Keys) -> Iterator[Pair]:
    i = j = 0
    while i < len(a) and j < len(b):
        path: _Path | None = _find_best_path(a, b, i, j)
        runs = []
        while path:
            runs.append(path[:3])
            path = path[3]
        for i, j, length in reversed(runs):
            yield from zip(range(i - length, i), range(j - length, j), strict=True)


def _find_best_path(a: Keys, b: Keys, i: int, j: int) -> _Path:
    """Return the path that reaches both ends in the fewest edits, or else the one that gets furthest."""

    def extend(i: int, j: int, before: _Path | None) -> _Path:
        length = _count_equal(a, b, i, j)
        return i + length, j + length, length, before

    # The furthest path on each diagonal, from that with the most insertions to that with the most deletions.
    front = [extend(i, j, None)]
    for _ in range(_MAX_EDITS):
        if done := next((path for path in front if path[0] >= len(a) and path[1] >= len(b)), None):
            return done
        deleting = [(path[0] + 1, path[1], path) for path in front]
        inserting = [(path[0], path[1] + 1, path) for path in front]
        between = (one if one[0] > other[0] else other for one, other in zip(deleting, inserting[1:], strict=False))
        front = [extend(*step) for step in (inserting[0], *between, deleting[-1])]
    return max(front, key=lambda path: min(path[0], len(a)) + min(path[1], len(b)))


def _count_equal(a: Keys, b: Keys, i: int, j: int) -> int:
    """Count the equal keys from here on, in doubling steps, as every diagonal may cross the same long run."""
    limit = min(len(a) - i, len(b) - j)
    if limit <= 0 or a[i] != b[j]:
        return 0
    length = step = 1
    while step and length < limit:
        end = min(length + step, limit)
        if a[i + length : i + end] == b[j + length : j + end]:
            length, step = end, 2 * step
        else:
            step //= 2
    return length


def _shift_within_runs(keys: Keys, pairs: Iterable[Pair]) -> Iterator[Pair]:
    """Move the unpaired keys of each run of equal ones opposite what the other side has unpaired.

    The search takes a run's keys first come, first served, and so makes one changed key in the run look like an
    insertion there and a deletion at its end.
    """
    ends = list(range(1, len(keys) + 1))
    for at in reversed(range(len(keys) - 1)):
        if keys[at] == keys[at + 1]:
            ends[at] = ends[at + 1]
    last_i = last_j = -1
    for end, grouped in groupby(pairs, lambda pair: ends[pair[0]]):
        run = list(grouped)
        for latest, (i, j) in enumerate(run, end - len(run)):
            last_i, last_j = max(i, min(last_i + j - last_j, latest)), j
            yield last_i, last_j
