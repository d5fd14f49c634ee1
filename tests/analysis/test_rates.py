"""The rates of the charts: each interval's mean, and its peak."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ibwire
from ibwire.analysis.connections import rates
from ibwire.analysis.connections.rates import WINDOW_NS, RateCounter
from ibwire.analysis.series import SpanBins
from ibwire.craft import Connection, End
from ibwire.transport.rows import Label


def count(times, size=1024, label=0, batch=10**9, duration_ns=None):
    """Return the series of packets at these times, by name."""
    rows = np.zeros(len(times), [(name, np.int64) for name in ("time", "size", "label")])
    rows["time"], rows["size"], rows["label"] = times, size, label
    counter = RateCounter()
    for at in range(0, len(rows), batch):
        counter.add(rows[at : at + batch])
    return {each.name: each for kind in counter.finish(duration_ns or max(times)) for each in kind}


@pytest.mark.parametrize("period_ns", [50_000_000, 3600 * 10**9 + 7_000])
def test_an_incast_peaks_at_its_rate_however_long_the_capture(tmp_path, period_ns):
    senders = [Connection(End(f"192.0.2.{n + 1}", 0x11), End("192.0.2.200", 0x100 + n), mtu=1024) for n in range(32)]
    packets = []
    for start in (0, period_ns):
        for place, sender in enumerate(senders):
            write = sender.write(bytes(32768), va=0, r_key=1)
            packets += [(start + 88 * (32 * at + place), each) for at, each in enumerate([*write, write.ack()])]
    ibwire.write(tmp_path / "incast.pcap", sorted(packets, key=lambda each: each[0]))
    mean, peak = ibwire.analyze(tmp_path / "incast.pcap").timelines.throughput
    assert round(max(peak.values) / 1e9) == 93
    assert mean.values[0] < peak.values[0]


def test_a_packet_or_two_make_no_peak():
    series = count([0, 0, 10**9 + 1, 10**9 + 1], size=4096)
    assert list(series) == ["new"]
    assert max(series["new"].values) < 4e9
    assert max(count([0, 0, 1], size=4096)["new"].values) < 5e9


def test_a_coarse_clock_makes_no_peak():
    assert list(count(np.arange(2000).repeat(100) * 10**6)) == ["new"]


def test_each_kind_of_packet_has_its_series():
    labels = [Label.MARKED] * 3 + [Label.MARKED | Label.COPY, Label.CNP, Label.RESENT, Label.RESENT | Label.LATE]
    first = {name: each.values[0] for name, each in count(range(7), 1000, labels).items()}
    assert first == {"new": 1.6e9, "resent": 0.4e9, "marked": 3, "CNPs": 1}


def test_the_silence_after_the_traffic_does_not_widen_the_intervals():
    series = count([0, 30_000], size=1000, duration_ns=30 * 10**9)["new"]
    assert (series.times_ns, series.values) == ((0, 20_000, 40_000, 30 * 10**9), (0.4e9, 0.4e9, 0, 0))


@given(st.lists(st.integers(0, 40), min_size=1, max_size=200), st.integers(1, 50))
def test_batches_change_nothing_and_closed_windows_never_raise_a_peak(windows, batch):
    times = [1 + WINDOW_NS * window for window in (*windows, 10**6)] + [0]
    exact = count(times, label=Label.MARKED)["marked, peak"].values
    assert exact[0] == np.bincount([0, *windows]).max()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rates, "_ROWS", 16)
        patch.setattr(rates, "_OPEN_WINDOWS", 4)
        whole = count(times, label=Label.MARKED)
        assert count(times, label=Label.MARKED, batch=batch) == whole
    assert 1 <= whole["marked, peak"].values[0] <= exact[0]


def test_the_end_of_a_burst_may_come_long_after_its_start():
    burst, trickle = np.arange(200) * 100, np.arange(1, 500_000) * WINDOW_NS
    assert count(np.concatenate([burst[:100], trickle, burst[100:]]))["new, peak"].values[0] == 81.92e9


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 200)), min_size=1, max_size=20), st.integers(1, 20))
def test_spans_keep_the_peak_of_each_interval_for_any_batch_size(steps, batch):
    """In units of an eighth of a window. An interval has eight windows."""
    unit, (gaps, lengths) = 1 << 17, np.array(steps).T
    starts = np.cumsum(gaps + lengths) - lengths
    is_taken = np.zeros(1024 * 64)
    for start, length in zip(starts, lengths, strict=True):
        is_taken[start : start + length] = 1
    bins = SpanBins(5)
    for at in range(0, len(steps), batch):
        bins.add_spans(5 + unit * starts[at : at + batch], unit * lengths[at : at + batch])
    bins.extend_to(unit * len(is_taken))
    shares = bins.make_series("paused", np.arange(1024), bins.values / bins.width, 0)
    peaks = (shares, *bins.list_peaks(shares))[-1]
    assert list(peaks.values) == is_taken.reshape(1024, 8, 8).mean(axis=2).max(axis=1).tolist()
