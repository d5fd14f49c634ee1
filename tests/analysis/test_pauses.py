"""The worst window, mutual pauses, the inferred rate and the curves, on links of many rates."""

from functools import cache
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ibwire
from ibwire.analysis.extraction import TapAnalyzer, extract
from ibwire.analysis.jobs.nccl import CtsMatcher
from ibwire.analysis.limits import DEFAULT_LIMITS
from ibwire.analysis.links import pause_analyzer, traffic
from ibwire.analysis.links.pause_timers import CurveBuilder, WorstWindow
from ibwire.analysis.storage.log import StorageLog
from ibwire.capture.batch import Batch
from ibwire.capture.record import Record
from ibwire.flow_control import pause_frame, pause_ns, pfc_frame
from ibwire.headers import BTH, UDP, Ethernet, IPv4, Opcode
from ibwire.sim.scenarios import pfc
from ibwire.table.table import Table

from support.conversations import add_findings, finding, says, verdicts
from support.rings import as_file
from support.simulations import capture_scenario

EPOCH, US, MS, G = 1_700_000_000 * 10**9, 1000, 10**6, 10**9
LONGEST = 65535


def mac(host):
    return f"02:00:00:00:00:{host:02x}"


@cache
def pause(host, quanta=LONGEST, priority=3):
    return bytes(pause_frame(quanta, mac(host)) if priority is None else pfc_frame({priority: quanta}, mac(host)))


@cache
def template(src, dst, dscp):
    network = Ethernet(src=mac(src), dst=mac(dst)) / IPv4(src=f"192.0.2.{src}", dst=f"192.0.2.{dst}", dscp=dscp)
    return bytes(network / UDP() / BTH(Opcode.UC_SEND_ONLY, dest_qp=9) / bytes(4096))


def data(times, src=1, dst=2, port=0, dscp=26):
    frame = template(src, dst, dscp)
    return [(time, port, frame[:51] + psn.to_bytes(3) + frame[54:64], len(frame)) for psn, time in enumerate(times)]


def pauses(times, host=2, length=None, port=0, **options):
    """Pause frames at these times, each resumed after `length` if that is given."""
    events = [(time, port, pause(host, **options), 60) for time in times]
    return events + [(time + length, port, pause(host, **options | {"quanta": 0}), 60) for time in times if length]


def list_records(events):
    return [
        Record(number, EPOCH + int(time), octets, size, "ethernet", port)
        for number, (time, port, octets, size) in enumerate(sorted(events), 1)
    ]


def analyze(events, rate=None, batch=10**6):
    records, analyzer = (
        list_records(events),
        TapAnalyzer(lambda *_: None, CtsMatcher(), StorageLog(1, None, has_taps=False), rate, DEFAULT_LIMITS),
    )
    for at in range(0, len(records), batch):
        analyzer.feed([extract(Table(Batch.of(records[at : at + batch]), records[0].time_ns)).events])
    return add_findings(*analyzer.links.finish(records[0].time_ns, records[-1].time_ns))


def bounds(links):
    return links.pauses[0].least_rate, links.pauses[0].most_rate


@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize(
    ("rate", "period", "share", "count"),
    [(400 * G, 50 * US, 0.8, 60), (100 * G, 400 * US, 0.3, 300), (10 * G, 20 * MS, 0.1, 50), (G, 30 * MS, 0.9, 12)],
)
def test_a_burst_of_pauses_is_a_warning_however_long_the_capture(rate, period, share, count, is_given):
    start, length = 700 * G, round(share * period)
    events = data([0, start - 1, 3600 * G]) + pauses([5 * G, 900 * G], length=length)
    events += pauses(range(start, start + count * period, period), length=length)
    links = analyze(events, rate if is_given else None)
    (worst,) = links.pauses
    assert verdicts(links) == {"pause.time": "warning"}
    assert (worst.window_start_ns, worst.window_ns) == (start, (count - 1) * period + length)
    assert count * length / (1 if is_given else 2.5) <= worst.window_paused_ns <= count * length
    says(links.findings[0], "of its worst", "from 700 s into the capture")
    assert ("inferred" in links.findings[0].message, links.findings[0].frames[0]) == (not is_given, 5)


@pytest.mark.parametrize(
    ("times", "length"),
    [(range(0, 2 * MS, 400 * US), 300 * US), (range(0, 400 * US, 10 * US), 8 * US), (range(0, G, 2 * MS), 40 * US)],
    ids=["few", "short", "sparse"],
)
def test_a_few_short_pauses_are_no_warning(times, length):
    assert verdicts(analyze(data([0, 2 * G]) + pauses(times, length=length), 100 * G)) == {"pause.time": "info"}


spans = st.lists(st.tuples(st.integers(0, 60), st.integers(1, 20)), min_size=1, max_size=40)


def make_rows(gaps_and_lengths):
    lengths, stops = np.array(gaps_and_lengths)[:, 1], np.cumsum(np.sum(gaps_and_lengths, axis=1))
    return np.column_stack([stops - lengths, stops, lengths, np.ones_like(stops), np.arange(len(stops))])


@given(spans, st.integers(1, 9), st.sampled_from([2, 5]))
def test_the_worst_window_is_the_best_of_all_for_any_batch_size(steps, batch, parts):
    rows, whole, parted = make_rows(steps), WorstWindow(parts), WorstWindow(parts)
    whole.add(rows)
    for at in range(0, len(rows), batch):
        parted.add(rows[at : at + batch])
    every = (rows[first:stop] for stop in range(len(rows) + 1) for first in range(stop))
    best = max(parts * each[:, 2].sum() - (each[-1, 1] - each[0, 0]) for each in every)
    assert parts * whole.worst.paused_ns - (whole.worst.stop - whole.worst.start) == best
    assert parted.worst == whole.worst


@given(spans, st.integers(1, 9), st.sampled_from([8, 100]))
def test_a_curve_is_exact_at_its_points_and_bounded_for_any_batch_size(steps, batch, most):
    rows, whole, parted = make_rows(steps), CurveBuilder(most), CurveBuilder(most)
    whole.add(rows)
    for at in range(0, len(rows), batch):
        parted.add(rows[at : at + batch])
    assert (parted.times.tolist(), parted.paused.tolist()) == (whole.times.tolist(), whole.paused.tolist())
    assert len(whole.times) <= most
    assert (np.diff(whole.times) > 0).all()
    times = np.arange(rows[-1, 1] + 9) if most > 2 * len(rows) else whole.times
    truth = np.clip(times[:, None] - rows[:, 0], 0, rows[:, 2]).sum(axis=1)
    assert np.interp(times, whole.times, whole.paused) == pytest.approx(truth)
    assert whole.paused[-1] == rows[:, 2].sum()


def test_a_curve_counts_from_the_first_frame_of_any_tap():
    packets = data(range(0, 10 * MS, 100 * US))
    late = list_records(packets[20:] + pauses([5 * MS + 1], length=50 * US))
    report = ibwire.analyze(taps={"a": as_file(list_records(packets)), "b": as_file(late)}, link_rate="100G")
    ((priority, times, paused),) = report.links.pause_curves
    assert (priority, times.tolist(), paused.tolist()) == (3, [5 * MS + 1, 5050 * US + 1], [0, 50 * US])


def hold(host, rate=100 * G, start=MS, frames=40, **options):
    """A pause that is renewed when half of it has passed."""
    step = round(pause_ns(LONGEST, rate) / 2)
    return pauses(range(start + host, start + frames * step, step), host, **options)


def talk(one=1, other=2, ports=(0, 0)):
    return data(range(0, MS, 50 * US), one, other, ports[0]) + data(range(9, MS, 50 * US), other, one, ports[1])


@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize("rate", [G, 25 * G, 400 * G])
@pytest.mark.parametrize(("ports", "other"), [((0, 0), 2), ((2, 3), 2), ((0, 0), 77)], ids=["port", "tap", "switch"])
def test_both_ends_hold_each_other(rate, is_given, ports, other):
    events = talk(ports=ports) + hold(1, rate, port=ports[0]) + hold(other, rate, port=ports[1])
    links = analyze(events, rate if is_given else None)
    assert verdicts(links) == {"pause.mutual": "warning", "pause.storm": "warning"}
    says(links.findings[0], f"{mac(1)} and {mac(other)} held each other paused on priority 3", "to the end of")
    assert ("inferred" in links.findings[0].message) != is_given


def test_without_traffic_a_long_deadlock_is_found_at_an_assumed_rate():
    says(finding(analyze(hold(1, frames=200) + hold(2, frames=200, priority=None)), "pause.mutual"), "assumes", "ity 3")


@pytest.mark.parametrize(
    "events",
    [
        hold(1) + hold(2, port=1),
        talk() + talk(3, 4, (1, 1)) + hold(1) + hold(3, port=1),
        talk() + talk(3, 4) + hold(2) + hold(4),
        talk() + hold(1) + hold(2) + hold(3),
        talk() + hold(1) + hold(2, priority=4),
        talk() + hold(1) + hold(2, start=7500 * US),
        talk() + pauses(range(MS, 90 * MS, 100 * US), 1, 60 * US) + pauses(range(MS, 90 * MS, 100 * US), 2, 60 * US),
    ],
    ids=["interfaces", "two links", "one mirror", "three senders", "priorities", "short overlap", "short pauses"],
)
def test_other_pairs_of_pauses_are_not_mutual(events):
    assert "pause.mutual" not in verdicts(analyze(events, 100 * G))


def run_out(rate, quanta, count=6):
    """Traffic at half of the rate, which stops for each pause until that runs out."""
    asked, step, events, times = round(pause_ns(quanta, rate)), 2 * 8 * 4096 * G // rate, [], []
    for at in range(count):
        start = at * (asked + 20 * step)
        times += range(start, start + 20 * step, step)
        events += pauses([start + 20 * step - 100], quanta=quanta)
    return events + data(times)


@pytest.mark.parametrize(("rate", "quanta"), [(G, 3000), (40 * G, 9000), (50 * G, LONGEST), (800 * G, 20_000)])
def test_traffic_that_restarts_as_pauses_run_out_gives_the_rate(rate, quanta):
    links, given = analyze(run_out(rate, quanta)), analyze(run_out(rate, quanta), rate)
    assert (bounds(links), bounds(given)) == ((rate, rate), (None, None))
    assert (links.pauses[0].paused_ns, links.pause_timelines) == (given.pauses[0].paused_ns, given.pause_timelines)


def test_the_senders_own_traffic_and_other_priorities_go_on_through_a_pause():
    others = data(range(0, 8 * MS, 30 * US), 2, 1) + data(range(0, 8 * MS, 30 * US), 3, 2, dscp=8)
    assert bounds(analyze(talk() + hold(2) + others)) == (None, 200 * G)


@pytest.mark.parametrize("length", [None, 90 * US])
@pytest.mark.parametrize("times", [range(50 * US, 9 * MS, MS), []], ids=["traffic in between", "no traffic"])
def test_pauses_that_may_have_run_out_bound_nothing(times, length):
    links = analyze(data(times) + pauses(range(0, 9 * MS, 100 * US), length=length, quanta=1000))
    assert (bounds(links), links.pauses[0].paused_ns, verdicts(links)) == ((None, None), None, {"pause.time": "info"})


@pytest.mark.parametrize(
    "spoil",
    [
        lambda events: events,
        lambda events: [(time // (2 * MS) * 2 * MS, *rest) for time, *rest in events],
        lambda events: [(time // (700 * US) * 700 * US + time % (700 * US) // 50, *rest) for time, *rest in events],
        lambda events: events * 2,
        lambda events: events + data([each[0] for each in events], 3, 4) + data([each[0] for each in events], 5, 6),
    ],
    ids=["exact", "coarse", "bursts", "copies", "several ports"],
)
def test_throughput_is_a_lower_bound_whatever_the_tap_does(spoil):
    events = spoil(data(range(0, 12 * MS, 3400))) + pauses([12 * MS])
    assert bounds(analyze(events)) in {(10 * G, None), (5 * G, None)}


def test_a_short_storm_needs_no_rate():
    run = capture_scenario(pfc, senders=1, stall_at_ns=0, stall_ns=10**7, timeout_ns=10**7, duration_ns=2 * 10**6)
    says(finding(run.analyze(), "pause.storm"), "inferred from the packets: at most 200 Gb/s")


@settings(max_examples=6)
@given(st.integers(0, 99), st.integers(20, 400), st.sampled_from([50, 10**6]))
def test_nothing_depends_on_the_size_of_a_batch(seed, batch, waiting):
    times = Random(seed).sample(range(9 * MS, 30 * MS, 100 * US), 150)
    events = talk() + hold(1) + hold(2) + pauses(times, length=70 * US) + run_out(40 * G, 9000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(traffic, "STEP", 128)
        patch.setattr(pause_analyzer, "_MAX_WAITING", waiting)
        assert analyze(events, batch=batch) == analyze(events)
