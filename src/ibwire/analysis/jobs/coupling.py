"""Tells hosts that work together from hosts whose independent connections only happen to form a pattern.

Totals cannot: among many connections some are equal by chance, and in a long capture all that have the same rate are.
But a job does the same again and again, and its ranks pause together. Each is weighed by the log of its chance among
independent senders. A *pair* is two hosts with data between them, either way, since an answer depends on its request.
"""

from math import lgamma, log

import numpy as np

from ibwire.analysis.arrays import max_by_group, sum_by_group
from ibwire.analysis.jobs.steps import Activity
from ibwire.table.columns import Floats, Ints

# Independent senders may pass for a job in this share of captures; or in this, if their largest messages are equal too.
_CHANCE, _CHANCE_IF_ALIKE = 1e-6, 0.01
# So many pairs are enough to judge by.
_MAX_PAIRS = 32
# A job has phases, so its messages are also judged in so many parts.
_PARTS = (1, 2, 4)
# They are counted at so many points at most, and a period must fit in so many times.
_POINTS, _MIN_PERIODS = 256, 3
# A job's counts have at most this share of the variance that a random order gives.
_MAX_VARIANCE = 1 / 8
# So many of a pair's longest silences are looked at. So many of the job's may be breaks in the capture.
_SILENCES, _BREAKS = 16, 2
# A pause of the whole job takes at least this share of a pair's silence.
_PAUSE_SHARE = 0.25
# In a job, the geometric mean of those silences' chances is at most this. Among independent senders it is 1/e.
_MAX_USUAL_CHANCE = 0.2


def is_coupled(job: Activity, candidates: int) -> bool:
    """Return whether the ranks repeat themselves or pause together, beyond what chance gives one of the candidates."""
    at = np.flatnonzero(job.is_data & (job["messages"] > 0))
    ranks = np.sort([job.actor[at], job.peer[at]], axis=0)
    distinct, pairs = np.unique(ranks[0] * job.count + ranks[1], return_inverse=True)
    if len(distinct) < 2:
        return False
    messages, starts, ends = (job[name][at] for name in ("messages", "start", "end"))
    is_alike = not np.ptp(max_by_group(pairs, len(distinct), job["bytes"][at] // job["bursts"][at]))
    # Half of the chance is for each kind of evidence, and is shared among its tries.
    limit = log((_CHANCE_IF_ALIKE if is_alike else _CHANCE) / 2 / candidates)
    orders = pairs, pairs.max() - pairs
    if any(_weigh_pauses(order, starts, ends) + log(len(orders)) < limit for order in orders):
        return True
    parts = [part for count in _PARTS for part in np.array_split(np.arange(len(at)), count)]
    return any(_weigh_repetition(pairs[part], messages[part]) + log(len(parts)) < limit for part in parts)


def _weigh_repetition(pairs: Ints, messages: Ints) -> float:
    """Return the log of the chance that, in a random order, each pair has so constant a count in a sliding window.

    The window is some number of the job's messages, so that compute and waits do not matter. Each length is tried.
    """
    distinct, pairs = np.unique(pairs, return_inverse=True)
    total, count = int(messages.sum()), min(len(distinct), _MAX_PAIRS)
    width = total // _POINTS + 1
    points, point = total // width, (np.cumsum(messages) - 1) // width
    if count < 2 or points < _MIN_PERIODS:
        return 0
    is_kept = (pairs < count) & (point < points)
    cells = sum_by_group((point * count + pairs)[is_kept], points * count, messages[is_kept]).reshape(points, count)
    shares, lags = cells.mean(axis=0) / width, np.arange(1, points // _MIN_PERIODS + 1)
    # Rounding to whole messages hides a variance of a twelfth.
    seen = _measure_variances(np.cumsum(cells - shares * width, axis=0), lags) + count / 12
    # The binomial variance, less what overlapping windows share with their mean.
    overlap = lags / (points - lags)
    due = lags * width * (shares @ (1 - shares)) * (1 - overlap + overlap**2 / 3)
    is_steady = seen <= _MAX_VARIANCE * due
    ratios, freedom = seen[is_steady] / due[is_steady], (count - 1) / overlap[is_steady]
    # Chernoff's bound for the lower tail of chi-squared.
    return float((freedom / 2 * (1 - ratios + np.log(ratios))).min(initial=0)) + log(len(lags))


def _measure_variances(series: Floats, lags: Ints) -> Floats:
    """Return for each lag the variance of `series[lag:] - series[:-lag]`, summed over the columns."""
    size = len(series)
    products = np.fft.irfft((abs(np.fft.rfft(series, 2 * size, axis=0)) ** 2).sum(axis=1))[lags]
    sums, squares, rest = np.cumsum(series, axis=0), np.cumsum((series**2).sum(axis=1)), size - lags
    means = (sums[-1] - sums[lags - 1] - sums[rest - 1]) / rest[:, None]
    mean_squares = (squares[-1] - squares[lags - 1] + squares[rest - 1] - 2 * products) / rest
    result: Floats = mean_squares - (means**2).sum(axis=1)
    return result


def _weigh_pauses(pairs: Ints, starts: Ints, ends: Ints) -> float:
    """Return the log of the chance that the pairs' long silences end so near to messages of other pairs."""
    # Each is held against those before it, so that no coincidence counts twice.
    chosen = range(1, min(int(pairs.max()) + 1, _MAX_PAIRS))
    each = (_list_chances(starts[pairs == at], ends[pairs == at], np.unique(starts[pairs < at])) for at in chosen)
    chances = np.concatenate(list(each))
    if (total := float(-np.log(chances).sum())) <= -log(_MAX_USUAL_CHANCE) * len(chances):
        return 0
    # Fisher's method: the total has a gamma distribution.
    return float(np.logaddexp.reduce([k * log(total) - lgamma(k + 1) for k in range(len(chances))])) - total


def _list_chances(starts: Ints, ends: Ints, others: Ints) -> Floats:
    """Return for each long silence of a pair the chance that a random time is as near to one of `others` as its end."""
    if len(starts) < 2 or len(gaps := np.sort(np.diff(others))) <= _BREAKS:
        return np.ones(0)
    gaps = np.minimum(gaps, gaps[-_BREAKS - 1])
    times, silences = starts[1:], starts[1:] - np.maximum.accumulate(ends)[:-1]
    at = np.argsort(-silences, kind="stable")[:_SILENCES]
    at = at[(silences[at] >= max(1, silences.mean())) & (others[0] < times[at]) & (times[at] <= others[-1])]
    after = others.searchsorted(times[at])
    # The shortest gap stands for the tick of the clock.
    widths = 2 * np.minimum(abs(times[at] - others[after - 1]), abs(others[after] - times[at])) + gaps[0]
    shorter, totals = gaps.searchsorted(widths), np.cumsum(np.append(0, gaps))
    chances = (totals[shorter] + widths * (len(gaps) - shorter)) / totals[-1]
    # A tap that takes packets in batches brings all of them near each other, but its pauses are short.
    return np.where(gaps[-1] >= _PAUSE_SHARE * silences[at], chances, 1)
