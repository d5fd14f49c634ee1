# cython: wraparound=False, initializedcheck=False, cdivision=True
"""Pairing the items of two sequences of keys, in near-linear time. It is typed for Cython and may be compiled.

The result is always *partners*: for each index of A, the index of its partner in B, or `UNPAIRED`.

In `align`, keys that occur once on each side are anchors, as in patience diff. Between anchors runs Myers's search for
the fewest insertions and deletions, which settles for its best path whenever it has made `MAX_EDITS` of them.
"""

from __future__ import annotations

import os
from typing import Any

import cython
import numpy as np
from cython import int as i32
from cython import longlong as i64
from cython import ulonglong as u64

from ibwire.table.columns import Array, Floats, Ints
from ibwire.transport.psn_and_opcodes import PSN_MODULUS

Keys: Any = cython.typedef(cython.longlong[::1])  # type: ignore[misc]
Indexes: Any = cython.typedef(cython.int[::1])  # type: ignore[misc]
Scores: Any = cython.typedef(cython.double[::1])  # type: ignore[misc]

UNPAIRED = -1
NONE = cython.declare(i32, UNPAIRED)
REPEATED = cython.declare(i32, -2)
MAX_EDITS = cython.declare(i32, 64)
MAX_CHANCE_PAIRS = 4
MODULUS = cython.declare(i32, PSN_MODULUS)
ODD = cython.declare(u64, 0x9E3779B97F4A7C15)
# Random, so that no capture can be made to collide in a hash table. It changes no result.
SEED = cython.declare(u64, int.from_bytes(os.urandom(8)))
ALL_BITS = cython.declare(u64, 0xFFFFFFFFFFFFFFFF)


def make_unpaired(size: int) -> Array:
    return np.full(size, UNPAIRED, np.int32)


def invert(partners: Ints, size: int) -> Array:
    """Return the partner of each of the `size` indexes of B."""
    # The extra item takes what is written for the unpaired.
    inverse = make_unpaired(size + 1)
    inverse[partners] = np.arange(len(partners), dtype=np.int32)
    return inverse[:size]


def find_first_equal(a: Ints, b: Ints) -> tuple[Array, Array]:
    """Return for each key of A, and then of B, the first index at which A has it, or `UNPAIRED`."""
    keys: Keys = np.ascontiguousarray(a, np.int64).data
    # A hash table of indexes into A.
    slots: Indexes = make_unpaired(len(a) * 7 // 4 + 1).data
    in_a, in_b = make_unpaired(len(a)), make_unpaired(len(b))
    _look_up(keys, slots, keys, in_a.data, True)
    _look_up(keys, slots, np.ascontiguousarray(b, np.int64).data, in_b.data, False)
    return in_a, in_b


@cython.cfunc
def _look_up(known: Keys, slots: Indexes, keys: Keys, found: Indexes, adds: cython.bint) -> None:
    size: u64 = len(slots)
    at: i32
    for at in range(len(keys)):
        key: u64 = keys[at]
        key = (key ^ SEED) * ODD & ALL_BITS
        slot: u64 = (((key ^ key >> 32) * ODD & ALL_BITS) >> 32) * size >> 32
        while slots[slot] != NONE and known[slots[slot]] != keys[at]:
            slot = slot + 1 if slot + 1 < size else 0
        if adds and slots[slot] == NONE:
            slots[slot] = at
        found[at] = slots[slot]


def match_in_any_order(a: Ints, b: Ints) -> Array:
    """Pair the first occurrence of each key in A with its first in B, the second with the second, and so on."""
    in_a, in_b = find_first_equal(a, b)
    keys: Indexes = in_b.data
    # A linked list of B's indexes for each key.
    first: Indexes = make_unpaired(len(a)).data
    following: Indexes = make_unpaired(len(b)).data
    at: i32
    for at in reversed(range(len(keys))):
        if keys[at] != NONE:
            following[at], first[keys[at]] = first[keys[at]], at
    keys = in_a.data
    for at in range(len(keys)):
        key: i32 = keys[at]
        keys[at] = first[key]
        if first[key] != NONE:
            first[key] = following[first[key]]
    return in_a


def align(a: Ints, b: Ints) -> Array:
    """Pair equal keys, rising on both sides."""
    keys_a, keys_b = find_first_equal(a, b)
    # A key that one side lacks cannot pair, so it need not cost the search an edit.
    is_shared = np.zeros(len(keys_a) + 1, bool)
    is_shared[keys_b] = True
    in_a, in_b = is_shared[keys_a], keys_b != UNPAIRED
    shared = _match_around_anchors(keys_a[in_a].data, keys_b[in_b].data, len(keys_a))
    partners = make_unpaired(len(keys_a))
    partners[in_a] = np.append(np.arange(len(keys_b), dtype=np.int32)[in_b], make_unpaired(1))[shared]
    del shared
    partners = invert(_shift_within_runs(keys_a.data, partners.data), len(keys_b))
    return invert(_shift_within_runs(keys_b.data, partners.data), len(keys_a))


def drop_coincidences(partners: Ints, size: int) -> Array:
    """Return the partners among `size` keys of B, or none if only a few of many keys pair.

    Such pairs, like two runs' ARP requests, are coincidences that would keep the rest apart.
    """
    count = np.count_nonzero(partners != UNPAIRED)
    is_chance = count <= MAX_CHANCE_PAIRS and 8 * count < min(len(partners), size)
    return make_unpaired(len(partners)) if is_chance else partners


def _match_around_anchors(a: Indexes, b: Indexes, key_count: i32) -> Array:
    found = keep_longest_increasing(_match_unique_keys(a, b, key_count))
    partners: Indexes = found.data
    search: _Search = _Search(a, b, partners, key_count)
    start_a: i32 = 0
    start_b: i32 = 0
    end_a: i32
    for end_a in range(len(a) + 1):
        end_b: i32 = partners[end_a] if end_a < len(a) else len(b)
        if end_b != NONE:
            if end_a > start_a and end_b > start_b:
                search.match(start_a, end_a, start_b, end_b)
            start_a, start_b = end_a + 1, end_b + 1
    return found


def _match_unique_keys(a: Indexes, b: Indexes, key_count: i32) -> Array:
    """Pair the keys that occur once on each side and have an equal neighbour: a lone one may have moved."""
    in_a: Indexes = _locate_keys(a, key_count).data
    in_b: Indexes = _locate_keys(b, key_count).data
    found = make_unpaired(len(a))
    partners: Indexes = found.data
    last_a: i32 = len(a) - 1
    last_b: i32 = len(b) - 1
    i: i32
    for i in range(len(a)):
        j: i32 = in_b[a[i]]
        if in_a[a[i]] != REPEATED and j != REPEATED:
            after_a: i32 = a[i + 1] if i < last_a else NONE
            after_b: i32 = b[j + 1] if j < last_b else NONE
            if after_a == after_b or a[i - 1 if i else last_a] == b[j - 1 if j else last_b]:
                partners[i] = j
    return found


def _locate_keys(keys: Indexes, key_count: i32) -> Array:
    found = make_unpaired(key_count)
    places: Indexes = found.data
    at: i32
    for at in range(len(keys)):
        places[keys[at]] = at if places[keys[at]] == NONE else REPEATED
    return found


def keep_longest_increasing(partners: Ints) -> Array:
    """Return the most pairs that rise on both sides, found by patience sorting."""
    given: Indexes = partners.data
    tops: Indexes = np.empty(len(partners), np.int32).data
    found = make_unpaired(len(partners))
    piles: Indexes = found.data
    count: i32 = 0
    i: i32
    for i in range(len(given)):
        if given[i] == NONE:
            continue
        low: i32 = count if count and tops[count - 1] < given[i] else 0
        high: i32 = count
        while low < high:
            middle: i32 = low + (high - low) // 2
            if tops[middle] < given[i]:
                low = middle + 1
            else:
                high = middle
        tops[low], piles[i], count = given[i], low, max(count, low + 1)
    for i in reversed(range(len(given))):
        if count and piles[i] == count - 1:
            piles[i], count = given[i], count - 1
        else:
            piles[i] = NONE
    return found


@cython.final
@cython.cclass
class _Search:
    """Myers's search between two anchors, over the keys that both sides have there."""

    a: Indexes
    b: Indexes
    partners: Indexes
    # For each key, a mark of the latest range that had it.
    marks: Indexes
    # The indexes of the keys that are searched, and how many there are.
    at_a: Indexes
    at_b: Indexes
    size_a: i32
    size_b: i32
    # For each number of edits, and each number of them that are deletions: how far the furthest path gets in `at_a`.
    reached: Indexes

    def __init__(self, a: Indexes, b: Indexes, partners: Indexes, key_count: i32) -> None:
        self.a, self.b, self.partners = a, b, partners
        self.marks = np.zeros(key_count, np.int32).data
        self.at_a, self.at_b = np.empty(len(a), np.int32).data, np.empty(len(b), np.int32).data
        self.reached = np.empty((MAX_EDITS + 1) * (MAX_EDITS + 1), np.int32).data

    @cython.cfunc
    def match(self, start_a: i32, end_a: i32, start_b: i32, end_b: i32) -> None:
        """Write the partners of a range of A, in a range of B."""
        at: i32
        in_a: i32 = -end_a
        in_both: i32 = end_a
        self.size_a = self.size_b = 0
        for at in range(start_a, end_a):
            self.marks[self.a[at]] = in_a
        for at in range(start_b, end_b):
            if self.marks[self.b[at]] == in_a or self.marks[self.b[at]] == in_both:
                self.marks[self.b[at]], self.at_b[self.size_b] = in_both, at
                self.size_b += 1
        for at in range(start_a, end_a):
            if self.marks[self.a[at]] == in_both:
                self.at_a[self.size_a] = at
                self.size_a += 1
        i: i32 = 0
        j: i32 = 0
        while i < self.size_a and j < self.size_b:
            edits: i32 = self._extend_paths(i, j)
            deletions: i32 = self._choose_path(j - i, edits)
            self._pair_along_path(i, j, edits, deletions)
            end: i32 = self.reached[_cell(edits, deletions)]
            i, j = end, end + j - i + edits - 2 * deletions

    @cython.cfunc
    def _extend_paths(self, start_a: i32, start_b: i32) -> i32:
        """Fill `reached` until a path reaches both ends or the edits run out, and return the number of edits."""
        edits: i32
        deletions: i32
        for edits in range(MAX_EDITS + 1):
            is_done: cython.bint = False
            for deletions in range(edits + 1):
                i: i32 = self._find_start(start_a, edits, deletions)
                j: i32 = i + start_b - start_a + edits - 2 * deletions
                while i < self.size_a and j < self.size_b and self.a[self.at_a[i]] == self.b[self.at_b[j]]:
                    i, j = i + 1, j + 1
                self.reached[_cell(edits, deletions)] = i
                is_done = is_done or (i >= self.size_a and j >= self.size_b)
            if is_done:
                return edits
        return MAX_EDITS

    @cython.cfunc
    def _ends_in_deletion(self, edits: i32, deletions: i32) -> cython.bint:
        if deletions in (0, edits):
            return deletions > 0
        return self.reached[_cell(edits - 1, deletions - 1)] >= self.reached[_cell(edits - 1, deletions)]  # type: ignore[no-any-return]

    @cython.cfunc
    def _find_start(self, start_a: i32, edits: i32, deletions: i32) -> i32:
        """Return where a path is in `at_a` just after its last edit."""
        if not edits:
            return start_a
        is_deletion: i32 = self._ends_in_deletion(edits, deletions)
        start: i32 = self.reached[_cell(edits - 1, deletions - is_deletion)] + is_deletion
        return start

    @cython.cfunc
    def _choose_path(self, offset: i32, edits: i32) -> i32:
        """Return the number of deletions in the path that gets furthest."""
        best: i32 = 0
        furthest: i64 = -1
        deletions: i32
        for deletions in range(edits + 1):
            i: i64 = self.reached[_cell(edits, deletions)]
            distance: i64 = min(i, self.size_a) + min(i + offset + edits - 2 * deletions, self.size_b)
            if distance > furthest:
                best, furthest = deletions, distance
        return best

    @cython.cfunc
    def _pair_along_path(self, start_a: i32, start_b: i32, edits: i32, deletions: i32) -> None:
        i: i32
        while edits >= 0:
            for i in range(self._find_start(start_a, edits, deletions), self.reached[_cell(edits, deletions)]):
                self.partners[self.at_a[i]] = self.at_b[i + start_b - start_a + edits - 2 * deletions]
            edits, deletions = edits - 1, deletions - self._ends_in_deletion(edits, deletions)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _cell(edits: i32, deletions: i32) -> i32:
    return edits * (MAX_EDITS + 1) + deletions


def _shift_within_runs(keys: Indexes, partners: Indexes) -> Array:
    """Move the unpaired keys of each run of equal ones opposite what the other side has unpaired.

    The search takes a run's keys first come, first served, and so makes one changed key in the run look like an
    insertion there and a deletion at its end.
    """
    found = make_unpaired(len(keys))
    shifted: Indexes = found.data
    last_i: i64 = -1
    last_j: i64 = -1
    end: i32 = 0
    i: i32
    while end < len(keys):
        start: i32 = end
        left: i32 = 0
        while end < len(keys) and keys[end] == keys[start]:
            left, end = left + (partners[end] != NONE), end + 1
        for i in range(start, end):
            if partners[i] != NONE:
                last_i, last_j = max(i, min(last_i + partners[i] - last_j, end - left)), partners[i]
                shifted[last_i], left = partners[i], left - 1
    return found


def match_by_scores(scores: Floats, sizes_a: Ints, sizes_b: Ints) -> Array:
    """Pair the items of each of some short ranges, in order, so that their scores add up to the most.

    The ranges follow each other on both sides, and have these sizes. `scores` has a matrix for each, row by row.
    """
    score: Scores = scores.data
    found = make_unpaired(sizes_a.sum())
    partners: Indexes = found.data
    # For each prefix of a range of A and each of B, the best that they can do.
    best: Scores = np.zeros(((sizes_a + 1) * (sizes_b + 1)).max(initial=0)).data
    start_a: i64 = 0
    start_b: i64 = 0
    start: i64 = 0
    size_a: i32
    size_b: i32
    i: i32
    j: i32
    for size_a, size_b in zip(sizes_a.tolist(), sizes_b.tolist(), strict=True):
        width: i32 = size_b + 1
        for i in range(size_a + 1):
            for j in range(width):
                at: i32 = i * width + j
                best[at] = 0
                if i and j:
                    paired: cython.double = best[at - width - 1] + score[start + (i - 1) * size_b + j - 1]
                    best[at] = max(best[at - width], best[at - 1], paired)
        i, j = size_a, size_b
        while i and j:
            at = i * width + j
            if best[at] == best[at - width]:
                i -= 1
            elif best[at] == best[at - 1]:
                j -= 1
            else:
                i, j = i - 1, j - 1
                partners[start_a + i] = start_b + j
        start_a, start_b, start = start_a + size_a, start_b + size_b, start + size_a * size_b
    return found


def match_by_psns(a: Keys, psns_a: Indexes, b: Keys, psns_b: Indexes) -> Array:
    """Pair the equal keys of two flows in order of PSN.

    Where one flow's PSN jumps, it lacks packets if the other flow is longer by that many, and else it skipped PSNs.
    """
    found = make_unpaired(len(a))
    partners: Indexes = found.data
    i: i32 = 0
    j: i32 = 0
    offset: i32 = psns_b[0] - psns_a[0]
    while i < len(a) and j < len(b):
        spare: i32 = (len(a) - i) - (len(b) - j)
        if spare > 0 and _is_extra(psns_a, i, spare, psns_b[j] - offset):
            i += 1
        elif spare < 0 and _is_extra(psns_b, j, -spare, psns_a[i] + offset):
            j += 1
        else:
            if a[i] == b[j]:
                partners[i], offset = j, psns_b[j] - psns_a[i]
            i, j = i + 1, j + 1
    return found


@cython.cfunc
def _is_extra(psns: Indexes, at: i32, spare: i32, wanted: i32) -> cython.bint:
    """Return whether the wanted PSN comes after this packet, and within `spare` packets of it."""
    here: i32 = (psns[at] - wanted) & MODULUS - 1
    following: i32 = (psns[at + 1] - wanted) & MODULUS - 1
    last: i32 = (psns[at + spare] - wanted) & MODULUS - 1
    return here != 0 and (following == 0 or last < MODULUS // 2 <= here)
