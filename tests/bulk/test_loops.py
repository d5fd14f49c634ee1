"""The loops over many ranges, compiled and in Python, against their definitions."""

import os
import random
import sys
import zlib
from itertools import accumulate

import numpy as np
import pytest
from bulk.switching import use_loops
from hypothesis import given
from hypothesis import strategies as st

from ibwire import bulk
from ibwire.bulk import LengthField

from support import run

ZLIB = {"polynomial": 0x04C11DB7, "width": 32}
NOISE = random.Random(1).randbytes(5000)


@pytest.fixture(scope="module", params=["c", "python"], autouse=True)
def loops(request):
    if request.param == "c":
        pytest.importorskip("ibwire.bulk._crcs")
    with use_loops(request.param):
        yield request.param


def columns(ranges):
    return np.array(ranges, np.int64).reshape(-1, 2).T


def ranges_of(shortest=0):
    pairs = st.tuples(st.integers(0, 100), st.integers(shortest, shortest + 300))
    return st.lists(pairs.map(lambda pair: (pair[0], sum(pair))), max_size=4)


def masked(data, mask):
    return bytes(a | b for a, b in zip(data, mask.ljust(len(data), b"\0"), strict=True))


def crc_bit_by_bit(data, polynomial, width, state):
    ones, reflected = (1 << width) - 1, int(f"{polynomial:0{width}b}"[::-1], 2)
    state ^= ones
    for byte in data:
        state ^= byte
        for _ in range(8):
            state = state >> 1 ^ (reflected if state & 1 else 0)
    return state ^ ones


@pytest.mark.parametrize(
    ("polynomial", "width", "check"), [(0x04C11DB7, 32, 0xCBF43926), (0x1EDC6F41, 32, 0xE3069283), (0x1021, 16, 0x906E)]
)
def test_the_check_values_of_well_known_crcs(polynomial, width, check):
    found = bulk.compute_crcs(b"123456789", *columns([(0, 9)]), polynomial=polynomial, width=width, state=0)
    assert (found.dtype, found.tolist()) == (np.uint32, [check])


@pytest.mark.parametrize("mask_size", [0, 1, 15, 48, 64, 77, 140])
def test_crcs_of_every_length_are_zlibs(mask_size):
    mask = NOISE[len(NOISE) - mask_size :]
    ranges = [(size % 7, size % 7 + size) for size in [*range(mask_size, 520), 4200]]
    expected = [zlib.crc32(masked(NOISE[start:stop], mask), 7) for start, stop in ranges]
    assert bulk.compute_crcs(NOISE, *columns(ranges), **ZLIB, state=7, mask=mask).tolist() == expected


@given(st.data(), st.sampled_from([16, 32]), st.binary(max_size=90))
def test_any_crc_is_its_definition(data, width, mask):
    polynomial, state = (data.draw(st.integers(0, 2**width - 1)) for _ in range(2))
    ranges = data.draw(ranges_of(len(mask)))
    expected = [crc_bit_by_bit(masked(NOISE[start:stop], mask), polynomial, width, state) for start, stop in ranges]
    found = bulk.compute_crcs(NOISE, *columns(ranges), polynomial=polynomial, width=width, state=state, mask=mask)
    assert found.tolist() == expected


def test_each_crc_can_go_on_from_its_own_state():
    starts, middles, stops = np.array([[0, 9], [70, 10], [200, 99]])
    vcrc = {"polynomial": 0x100B, "width": 16}
    halfway = bulk.compute_crcs(NOISE, starts, middles, **vcrc, state=0)
    expected = [crc_bit_by_bit(part, **vcrc, state=0) for part in (NOISE[:200], NOISE[9:99])]
    assert bulk.compute_crcs(NOISE, middles, stops, **vcrc, state=halfway).tolist() == expected


@given(st.sampled_from([NOISE, b"\xff" * 400, bytes(400)]), ranges_of())
def test_sums_are_of_big_endian_words(data, ranges):
    expected = [(256 * sum(data[start:stop:2]) + sum(data[start + 1 : stop : 2])) % 0xFFFF for start, stop in ranges]
    assert bulk.sum_words(data, *columns(ranges)).tolist() == expected


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview, lambda data: np.frombuffer(data, "<u2")])
def test_any_buffer_is_taken_as_bytes(kind):
    assert bulk.sum_words(kind(b"\1\2\3\4"), *columns([(1, 4), (4, 4)])).tolist() == [0x0603, 0]
    assert bulk.sum_words(kind(b""), *columns([(0, 0)])).tolist() == [0]


@pytest.mark.parametrize("bad", [(-1, 4), (5, 4), (0, 11), (11, 11), (1, -(2**63)), (-(2**63), 2**63 - 1)])
def test_a_range_outside_the_data_is_refused(bad):
    starts, stops = columns([(0, 10), bad])
    with pytest.raises(ValueError, match="range is outside"):
        bulk.sum_words(bytes(10), starts, stops)
    with pytest.raises(ValueError, match="range is outside"):
        bulk.compute_crcs(bytes(10), starts, stops, **ZLIB, state=0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mask": bytes(5)}, "too short"),
        ({"stops": np.array([4, 4])}, "differ in length"),
        ({"width": 8}, "16 or 32 bits"),
        ({"width": 16}, "fit in 16 bits"),
        ({"state": -1}, "fit in 32 bits"),
    ],
)
def test_an_impossible_crc_is_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        bulk.compute_crcs(bytes(10), **{"starts": np.array([0]), "stops": np.array([4]), "state": 0, **ZLIB, **change})


@given(st.data(), st.integers(0, 3), st.sampled_from([1, 2, 4]), st.sampled_from("<>"), st.integers(0, 4))
def test_a_walk_ends_at_the_limit_or_before_the_first_unfit_record(data, at, size, order, uncounted):
    lengths = data.draw(st.lists(st.integers(7, 41), max_size=12))
    fields = [(length - uncounted).to_bytes(size, "big" if order == ">" else "little") for length in lengths]
    whole = b"".join((NOISE[:at] + field + NOISE)[:length] for field, length in zip(fields, lengths, strict=True))
    end, limit = len(whole) - data.draw(st.integers(0, min(len(whole), 50))), data.draw(st.integers(0, 13))
    fit = next((row for row, length in enumerate(lengths) if not 8 <= length <= 40), len(lengths))
    expected = [bound for bound in accumulate(lengths[: min(fit, limit)], initial=0) if bound <= end]
    assert (
        bulk.find_record_offsets(whole[:end], LengthField(at, size, order, uncounted, 8, 40), limit).tolist()
        == expected
    )


@pytest.mark.parametrize(
    "change", [{"at": -1}, {"at": 5}, {"size": 3}, {"shortest": 0}, {"uncounted": -1}, {"byte_order": "!"}]
)
def test_an_impossible_length_field_is_refused(change):
    with pytest.raises(ValueError, match=r"length field|byte order"):
        bulk.find_record_offsets(NOISE, LengthField(4, 4, "<", 0, 8, 100)._replace(**change), 10)


OFFSETS = st.integers(0, 12) | st.sampled_from([-1, 2**63 - 1, -(2**63)])


@given(st.binary(max_size=20), st.integers(0, 20), st.lists(st.tuples(OFFSETS, OFFSETS, OFFSETS), max_size=3))
def test_ranges_are_copied_or_refused(data, target_size, ranges):
    starts, sizes, offsets = np.array(ranges, np.int64).reshape(-1, 3).T
    target, expected = bytearray(target_size), bytearray(target_size)
    for start, size, offset in ranges:
        if min(start, size, offset) < 0 or start + size > len(data) or offset + size > target_size:
            with pytest.raises(ValueError, match="outside"):
                bulk.copy_ranges(data, starts, sizes, target, offsets)
            break
        expected[offset : offset + size] = data[start : start + size]
    else:
        bulk.copy_ranges(data, starts, sizes, target, offsets)
    assert target == expected


PLACES = st.tuples(st.integers(0, 40), st.integers(0, 63), st.integers(0, 2**64 - 1))


@given(st.data(), st.integers(0, 30), st.lists(PLACES, min_size=1, max_size=4))
def test_a_field_is_read_by_its_kind_and_is_zero_outside_the_data(data, size, places):
    frames = data.draw(st.lists(st.tuples(st.integers(0, 35), st.integers(0, len(places) - 1)), max_size=6))
    padded, expected = NOISE[:size] + bytes(100), []
    for start, kind in frames:
        offset, shift, mask = places[kind]
        expected.append(int.from_bytes(padded[start + offset :][:8]) >> shift & mask)
    assert bulk.read_fields(NOISE[:size], *columns(frames), np.array(places, np.uint64)).tolist() == expected


@pytest.mark.parametrize("kind", [-1, 1])
def test_a_kind_without_a_place_is_refused(kind):
    with pytest.raises(ValueError, match="no place"):
        bulk.read_fields(NOISE, *columns([(0, kind)]), np.zeros((1, 3), np.uint64))


@given(st.lists(st.tuples(*[st.sampled_from([0, 1, 2**32, 2**63, 2**64 - 1])] * 3), min_size=1, max_size=70))
def test_distinct_rows_are_numbered_as_they_are_met(rows):
    firsts, numbers = bulk.number_rows(np.array(rows, np.uint64))
    distinct = list(dict.fromkeys(rows))
    assert (firsts.tolist(), numbers.tolist()) == (list(map(rows.index, distinct)), list(map(distinct.index, rows)))


def test_the_loops_keep_the_count_of_references_to_none():
    """Python 3.11 aborts when it reaches 0, and the headers of some later versions would let it."""
    before = sys.getrefcount(None)
    for _ in range(1000):
        bulk.sum_words(NOISE, np.array([0]), np.array([2]))
        bulk.compute_crcs(NOISE, np.array([0]), np.array([2]), **ZLIB, state=0)
    assert sys.getrefcount(None) > before - 500


def test_the_environment_chooses_the_loops(loops):
    environment = os.environ | {"IBWIRE_NO_C": "1" if loops == "python" else ""}
    said = run(sys.executable, "-c", "from ibwire import bulk; print(bulk.IS_COMPILED)", env=environment)
    assert said.strip() == str(loops == "c")
