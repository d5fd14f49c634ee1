"""Sorting and adding up by groups, against plain Python."""

from collections import defaultdict

import numpy as np
import pytest

from ibwire.analysis.arrays import NONE, Runs, sort_pairs, sort_rows
from ibwire.analysis.connections import figures


def draw(*limits, size=500):
    """Return columns of a few values each, the largest of which are about the limits."""
    random = np.random.default_rng(0)
    return [random.choice(random.integers(limit // 2, limit, 7), size) for limit in limits]


@pytest.mark.parametrize("limits", [(9, 9), (2**31, 2**32), (2**32, 2**32), (2**63, 2**63)])
def test_pairs_are_sorted_whether_or_not_they_fit_in_one_number(limits):
    majors, minors = draw(*limits)
    assert list(zip(*sort_pairs(majors, minors), strict=True)) == sorted(zip(majors, minors, strict=True))


@pytest.mark.parametrize("limits", [(9, 1, 9), (2**30, 2**30, 2**30), (9, 2**62, 9)])
@pytest.mark.parametrize("reducer", [np.add, np.maximum, np.bitwise_or])
def test_equal_rows_are_found_and_reduced(limits, reducer):
    columns, values, groups = [each - 3 for each in draw(*limits)], np.arange(500) * 37 % 101, defaultdict(list)
    for *key, value in zip(*columns, values, strict=True):
        groups[tuple(key)].append(value)
    reduced = Runs(*sort_rows(columns)).reduce(reducer, values)
    assert reduced.tolist() == [reducer.reduce(groups[key]) for key in sorted(groups)]


@pytest.mark.parametrize("waiting", [1, 1000, 10**6])
def test_percentiles_do_not_depend_on_when_the_times_are_put_in_bins(monkeypatch, waiting):
    monkeypatch.setattr(figures, "_MAX_WAITING_TIMES", waiting)
    times, (flows, values) = figures.Times(), np.random.default_rng(0).integers(0, [[4], [2000]], (2, 3000))
    for part in np.split(np.arange(3000), 30):
        times.add(flows[part], values[part])
    for owners in (np.array([1, 0, NONE, 1]), np.array([0, 1, 1, 0])):
        expected = [
            np.percentile(values[owners[flows] == each], [50, 90, 99, 100], method="inverted_cdf") for each in (0, 1)
        ]
        assert np.array_equal(times.compute_percentiles(owners, 2), expected)


def test_a_connection_with_many_times_has_few_bins_and_percentiles_within_one_percent(monkeypatch):
    random, owners, results = np.random.default_rng(0), np.array([0, 0, 1]), []
    flows = random.choice(3, 100_000, p=[0.99, 0.005, 0.005])
    values = random.integers(10**4, 16 * 10**4, len(flows))
    for waiting in (10**6, 5000):
        monkeypatch.setattr(figures, "_MAX_WAITING_TIMES", waiting)
        times = figures.Times()
        for part in np.split(np.arange(len(flows)), 100):
            times.add(flows[part], values[part])
        results.append(times.compute_percentiles(owners, 2))
    assert np.array_equal(*results)
    assert np.count_nonzero(times._sums.finish()[0] == 0) <= 4 * 128 + 1
    for owner, error in ((0, 0.01), (1, 0.001)):
        expected = np.percentile(values[owners[flows] == owner], [50, 90, 99, 100], method="inverted_cdf")
        assert results[0][owner] == pytest.approx(expected, rel=error)
