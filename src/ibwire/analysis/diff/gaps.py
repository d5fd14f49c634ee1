"""Pairing similar packets that lie between the same two pairs, in all such gaps at once.

A gap is aligned by ever looser hashes, until it is small enough to try each packet against each.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ibwire.analysis.diff.alignment import UNPAIRED, align, drop_coincidences, make_unpaired, match_by_scores
from ibwire.analysis.diff.capture import IndexedCapture
from ibwire.table.columns import Array, Bools, Ints

# The most pairs that are tried in one gap.
_MAX_TRIALS = 144
_GAPS_AT_ONCE = 1 << 13
# Packets of different kinds are one packet, changed, only if they differ in no more than this.
_MAX_CHANGES = 2


class Side(NamedTuple):
    """The positions in one capture of the packets of some gaps, gap after gap, and how many each gap has."""

    positions: Array
    sizes: Array

    @classmethod
    def join(cls, gaps: list[Array]) -> "Side":
        return cls(np.concatenate(gaps), np.array(list(map(len, gaps))))

    def select(self, gaps: Bools) -> "Side":
        return self if gaps.all() else Side(self.positions[gaps.repeat(self.sizes)], self.sizes[gaps])

    def split(self, is_border: Bools, is_kept: Bools) -> "Side":
        """Start a new gap at each border, and keep only some packets. There is an item of each for each packet."""
        numbers = is_border.cumsum(dtype=np.int32)
        numbers += np.arange(len(self.sizes), dtype=np.int32).repeat(self.sizes)
        count = len(self.sizes) + np.count_nonzero(is_border)
        return Side(self.positions[is_kept], np.bincount(numbers[is_kept], minlength=count))

    def slice_gaps(self, count: int) -> Iterator[tuple[slice, Array]]:
        """Yield `count` gaps at a time: their part of `positions`, and their sizes."""
        end = 0
        for at in range(0, len(self.sizes), count):
            sizes = self.sizes[at : at + count]
            yield slice(end, end := end + int(sizes.sum())), sizes


class Gaps(NamedTuple):
    a: Side
    b: Side

    @classmethod
    def span(cls, size_a: int, size_b: int) -> "Gaps":
        """Return one gap that holds two whole captures."""
        return cls(*(Side(np.arange(size, dtype=np.int32), np.array([size])) for size in (size_a, size_b)))

    def select(self, gaps: Bools) -> "Gaps":
        return Gaps(self.a.select(gaps), self.b.select(gaps))

    def split(self, borders: Ints, partners: Ints, size_b: int) -> "Gaps":
        """Return the gaps between `borders` in which both sides have packets without `partners`.

        Both give a partner for each position in A. The borders rise on both sides of each gap.
        """
        a, b = (
            side.split(is_border[side.positions], ~is_paired[side.positions])
            for side, is_border, is_paired in zip(
                self, mark_paired(borders, size_b), mark_paired(partners, size_b), strict=True
            )
        )
        return Gaps(a, b).select((a.sizes > 0) & (b.sizes > 0))


def mark_paired(partners: Ints, size_b: int) -> tuple[Bools, Bools]:
    """Return whether each packet of A, and of B, is paired."""
    # The extra item takes what is written for the unpaired.
    in_b = np.zeros(size_b + 1, bool)
    in_b[partners] = True
    return partners != UNPAIRED, in_b[:size_b]


def pair_in_gaps(a: IndexedCapture, b: IndexedCapture, gaps: Gaps, partners: Array) -> None:
    """Add the pairs of similar packets in some gaps to `partners`."""
    for name in ("identity", "kind_and_payload", "kind", None):
        if not len(gaps.a.sizes):
            return
        is_equal = _have_equal_identities(a, b, gaps)
        is_small = gaps.a.sizes * gaps.b.sizes <= _MAX_TRIALS
        equal, small, gaps = (gaps.select(each) for each in (is_equal, ~is_equal & is_small, ~is_equal & ~is_small))
        partners[equal.a.positions] = equal.b.positions
        _pair_by_trial(a, b, small, partners)
        if name and len(gaps.a.sizes):
            _pair_by_hash(a.load(name)[gaps.a.positions], b.load(name)[gaps.b.positions], gaps, partners)
            gaps = gaps.split(partners, partners, len(b))


def _have_equal_identities(a: IndexedCapture, b: IndexedCapture, gaps: Gaps) -> Bools:
    is_equal: Bools = gaps.a.sizes == gaps.b.sizes
    if is_equal.any():
        in_a, in_b = gaps.select(is_equal)
        agrees = a.load("identity")[in_a.positions] == b.load("identity")[in_b.positions]
        is_equal[is_equal.copy()] = np.logical_and.reduceat(agrees, in_a.sizes.cumsum() - in_a.sizes)
    return is_equal


def _pair_by_hash(hashes_a: Array, hashes_b: Array, gaps: Gaps, partners: Array) -> None:
    """Align each gap by the hashes of its packets."""
    for (i, _), (j, _) in zip(gaps.a.slice_gaps(1), gaps.b.slice_gaps(1), strict=True):
        found = drop_coincidences(align(hashes_a[i], hashes_b[j]), j.stop - j.start)
        _record(partners, gaps.a.positions[i], gaps.b.positions[j], found)


def _pair_by_trial(a: IndexedCapture, b: IndexedCapture, gaps: Gaps, partners: Array) -> None:
    """Pair the packets of each gap, in order, so that the pairs are most alike. A close one outweighs several loose."""
    if not len(gaps.a.sizes):
        return
    kinds_a, identities_a = (a.load(name)[gaps.a.positions] for name in ("kind", "identity"))
    kinds_b, identities_b = (b.load(name)[gaps.b.positions] for name in ("kind", "identity"))
    for (in_a, sizes_a), (in_b, sizes_b) in zip(*(side.slice_gaps(_GAPS_AT_ONCE) for side in gaps), strict=True):
        i, j = _list_trials(sizes_a, sizes_b)
        i, j = in_a.start + i, in_b.start + j
        parts = a.compare(gaps.a.positions[i], b, gaps.b.positions[j], lambda changes, *_: changes.count_changes())
        counts = np.concatenate(list(parts))
        scores = (1 + (identities_a[i] == identities_b[j])) / (1 + counts) ** 2
        scores[(counts > _MAX_CHANGES) & (kinds_a[i] != kinds_b[j])] = 0
        _record(partners, gaps.a.positions[in_a], gaps.b.positions[in_b], match_by_scores(scores, sizes_a, sizes_b))


def _list_trials(sizes_a: Array, sizes_b: Array) -> tuple[Array, Array]:
    """Return the indexes of each packet of A with each packet of B in the same gap."""
    widths, starts_b = sizes_b.repeat(sizes_a), (sizes_b.cumsum() - sizes_b).repeat(sizes_a)
    i = np.arange(len(widths)).repeat(widths)
    return i, np.arange(len(i)) + (starts_b - (widths.cumsum() - widths))[i]


def _record(partners: Array, in_a: Array, in_b: Array, found: Array) -> None:
    """Write the partners of the unpaired positions `in_a`, given as indexes into `in_b`."""
    partners[in_a] = np.append(in_b, make_unpaired(1))[found]
