"""The typed loops of `diff`, both compiled and interpreted: alignment, and ranges of bytes."""

import importlib.util
import itertools
import random
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibwire.analysis.diff import alignment, byte_ranges


def interpret(module):
    name = module.__name__.rpartition(".")[2]
    spec = importlib.util.spec_from_file_location(name, Path(module.__file__).with_name(f"{name}.py"))
    spec.loader.exec_module(interpreted := importlib.util.module_from_spec(spec))
    return interpreted


ALIGNMENTS = alignment, interpret(alignment)
RANGES = byte_ranges.ByteRanges, interpret(byte_ranges).ByteRanges
both_ranges = pytest.mark.parametrize("cls", RANGES, ids=["installed", "interpreted"])
KEYS = st.lists(st.integers(-2, 6), max_size=25)


def array(numbers, dtype=np.int64):
    return np.array(numbers, dtype)


def find_pairs(function, *args):
    """The pairs that both forms of a function give."""
    one, other = (getattr(module, function)(*args).tolist() for module in ALIGNMENTS)
    assert one == other
    return [(i, j) for i, j in enumerate(one) if j != alignment.UNPAIRED]


def longest_common(a, b):
    row = [0] * (len(b) + 1)
    for key in a:
        above, row = row, [0]
        for j, other in enumerate(b):
            row.append(above[j] + 1 if key == other else max(above[j + 1], row[j]))
    return row[-1]


def align(a, b):
    pairs = find_pairs("align", array(a), array(b))
    assert all(a[i] == b[j] for i, j in pairs)
    assert all(j < later for (_, j), (_, later) in itertools.pairwise(pairs))
    return pairs


@given(st.lists(st.integers(0, 3), max_size=25), st.lists(st.integers(1, 4), max_size=25))
def test_repeated_keys_are_aligned_with_the_fewest_edits(a, b):
    assert len(align(a * 2, b * 2)) == longest_common(a * 2, b * 2)


@pytest.mark.parametrize("variety", [2, 20, 2000])
def test_unrelated_keys_are_aligned_in_order(variety):
    assert align(*(random.Random(seed).choices(range(variety), k=size) for seed, size in ((1, 1500), (2, 900))))


@pytest.mark.parametrize(
    "shape",
    [
        lambda n: ([0] * n, [0] * (n // 2)),
        lambda n: (range(n), range(n, 2 * n)),
        lambda n: (range(n), range(n)[::-1]),
        lambda n: ([0] * n + [1] * n, [1] * n + [0] * n),
    ],
    ids=["identical", "disjoint", "reversed", "swapped runs"],
)
def test_the_work_of_aligning_grows_linearly(shape):
    def count_lines(size):
        lines, before = itertools.count(), sys.gettrace()

        def trace(*_):
            next(lines)
            return trace

        sys.settrace(trace)
        try:
            ALIGNMENTS[1].align(*map(array, shape(size)))
        finally:
            sys.settrace(before)
        return next(lines)

    assert count_lines(1000) <= 6 * count_lines(250)


@given(KEYS, KEYS)
def test_keys_in_any_order_pair_first_come_first_served(a, b):
    expected = [
        pair
        for key in set(a)
        for pair in zip(*([at for at, each in enumerate(side) if each == key] for side in (a, b)), strict=False)
    ]
    assert find_pairs("match_in_any_order", array(a), array(b)) == sorted(expected)


@given(st.permutations([-1] * 3 + list(range(12))))
def test_the_longest_increasing_pairs_are_kept(partners):
    pairs = find_pairs("keep_longest_increasing", array(partners, np.int32))
    assert [partners[i] for i, _ in pairs] == sorted(j for _, j in pairs)
    assert len(pairs) == longest_common(partners, range(12))


def test_one_close_pair_outweighs_two_loose_ones():
    scores = array([0.2, 1, 0, 0.2, 0, 0.5, 0], float)
    assert find_pairs("match_by_scores", scores, array([2, 1]), array([2, 3])) == [(0, 1), (2, 3)]


@pytest.mark.parametrize(
    ("psns", "pairs"),
    [([2**24 - 1, 0, 2], [(0, 0), (1, 1), (3, 2)]), ([50, 51, 59, 60], [(0, 0), (1, 1), (2, 2), (3, 3)])],
    ids=["dropped", "skipped"],
)
def test_psns_tell_a_drop_from_a_skip(psns, pairs):
    sides = [array([0] * 4), array(range(4), np.int32), array([0] * len(psns)), array(psns, np.int32)]
    assert find_pairs("match_by_psns", *(each.data for each in sides)) == pairs


def to_bytes(ranges):
    return [bytes(ranges.data[start : start + size]) for start, size in zip(ranges.starts, ranges.sizes, strict=True)]


@both_ranges
@given(pairs=st.lists(st.tuples(*[st.lists(st.sampled_from([0, 1, 255]), max_size=20).map(bytes)] * 2)))
def test_ranges_behave_as_their_bytes(cls, pairs):
    a, b = (cls.join([pair[side] for pair in pairs]) for side in (0, 1))
    assert to_bytes(a.take(np.arange(len(pairs))[::-1]).copy()) == [one for one, _ in reversed(pairs)]
    assert a.differs(b).tolist() == [not (one.startswith(other) or other.startswith(one)) for one, other in pairs]
    assert (a.hash() == b.hash()).tolist() == [one == other for one, other in pairs]
    assert to_bytes(a.mask(b)) == [bytes(x & y for x, y in zip(*pair, strict=False)) for pair in pairs]


@both_ranges
def test_no_two_flipped_bits_keep_a_hash(cls):
    bits = [1 << bit for bit in range(8 * 21)]
    items = [number.to_bytes(21) for number in (0, *bits, *map(sum, itertools.combinations(bits, 2)))]
    assert len(set(cls.join(items).hash().tolist())) == len(items)


@both_ranges
@pytest.mark.parametrize(("start", "size"), [(-1, 1), (0, -1), (1, 4), (5, 1), (2**62, 2**62)])
def test_a_range_outside_its_buffer_is_refused(cls, start, size):
    with pytest.raises(ValueError, match="outside its buffer"):
        cls(b"data", array([start]), size)
