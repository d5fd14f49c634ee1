"""Conversations with a known truth: the analysis matches it, or says that it cannot tell."""

import io
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ibwire
from ibwire.analysis.analyze import Analyzer
from ibwire.analysis.connections.selection import parse_terms
from ibwire.analysis.limits import DEFAULT_LIMITS
from ibwire.capture.batch import Batch
from ibwire.capture.file_sets import FileSet
from ibwire.table.table import Table

from support import PCAPS
from support.channel import Conditions, Conversation
from support.damage import damaged_frames

LOSSES = {"loss.nak", "loss.timeout", "loss.read_response"}
CANNOT_TELL = {"resend.unexplained", "psn.gap"}

work = st.lists(
    st.tuples(st.sampled_from(["WRITE", "SEND", "READ"]), st.sampled_from([0, 8, 256, 700, 1500])),
    min_size=2,
    max_size=14,
)
seeds = st.integers(0, 2**32)
psns = st.sampled_from([0, 5000, 2**24 - 7])
links = st.sampled_from(["roce-v2", "infiniband"])
chances = st.sampled_from([0, 0.04, 0.15])
paths = st.builds(Conditions, place=st.sampled_from([0, 0.5, 1]), delay_ns=st.sampled_from([1_500, 10_000, 400_000]))


def under(**faults):
    return st.builds(
        replace,
        paths,
        **{name: each if isinstance(each, st.SearchStrategy) else st.just(each) for name, each in faults.items()},
    )


anything = under(drop=chances, duplicate=chances, reorder=chances, tap_drop=chances, tap_copy=chances)


def analysed(capture, **options):
    ibwire.write(file := io.BytesIO(), capture, format="pcapng")
    return ibwire.analyze(io.BytesIO(file.getvalue()), **options)


def codes(report, *, grave=False):
    return {each.code for each in report.findings if not grave or each.severity != "info"}


def totals(report, *names):
    return tuple(sum(getattr(each, name) for each in report.connections) for name in names)


@given(work, under(tap_drop=chances, tap_copy=chances, duplicate=chances), seeds, psns, links)
def test_a_bad_tap_on_a_good_network_raises_nothing(work, conditions, seed, psn, link):
    played = Conversation(work, conditions, seed, psn=psn, link=link).play()
    report = analysed(played.capture)
    assert (codes(report, grave=True), totals(report, "resent_packets", "sequence_naks")) == (set(), (0, 0))
    copies = sum(each.count for each in report.findings if each.code == "capture.duplicate")
    assert copies >= played.events["seen twice"]
    assert played.events["duplicate"] or copies == played.events["seen twice"]
    if not played.events["tap drop"]:
        assert not codes(report) & {"capture.gap", "psn.gap", "reorder.seen", "connection.unpaired"}
        assert totals(report, "messages", "payload_bytes") == (len(work), sum(size for _, size in work))


@given(work, under(reorder=0.2, is_tolerant=True, tap_copy=chances), seeds, psns, links)
def test_reordering_that_the_receiver_takes_is_no_loss(work, conditions, seed, psn, link):
    report = analysed(Conversation(work, conditions, seed, psn=psn, link=link).play().capture)
    assert codes(report) <= {"reorder.seen", "capture.duplicate"}
    assert totals(report, "messages", "payload_bytes", "resent_packets") == (
        len(work),
        sum(size for _, size in work),
        0,
    )


@settings(max_examples=2 * settings.default.max_examples)
@given(work, under(drop=st.sampled_from([0.04, 0.15]), tap_copy=chances), seeds, psns, links)
def test_loss_is_counted_exactly(work, conditions, seed, psn, link):
    played = Conversation(work, conditions, seed, psn=psn, link=link).play()
    report, events = analysed(played.capture), played.events
    (connection,) = report.connections
    assert (connection.messages, connection.payload_bytes) == (len(work), sum(size for _, size in work))
    assert [end.qpn for end in connection.ends] == [17, 33]
    assert connection.sequence_naks == events["seen NAK"]
    assert ("loss.nak" in codes(report)) == bool(events["seen NAK"])
    assert codes(report, grave=True) <= (LOSSES | CANNOT_TELL if events["resend"] else set())
    assert "loss.timeout" not in codes(report) or events["timeout"]
    # Past the place of a loss, the resend of a last packet looks like its first sending.
    assert connection.resent_packets <= events["seen resend"]
    if conditions.place == 0:
        assert connection.resent_packets == events["resend"]
        assert bool(codes(report, grave=True)) == bool(events["resend"])
        assert "capture.gap" not in codes(report)


@settings(max_examples=2 * settings.default.max_examples)
@given(work, anything, seeds, psns, links)
def test_nothing_false_is_said_whatever_happens(work, conditions, seed, psn, link):
    played = Conversation(work, conditions, seed, psn=psn, link=link).play()
    report, events = analysed(played.capture), played.events
    found = codes(report)
    assert codes(report, grave=True) <= LOSSES | CANNOT_TELL | {"reorder.nak", "resend.spurious"}
    # It takes the capture's loss of the very NAK that reordering caused.
    assert "resend.spurious" not in found or (events["reorder"] and events["NAK"] > events["seen NAK"])
    # Past the tap, a packet that is overtaken cannot be told from one that is lost, and the finding says so.
    assert not found & LOSSES or events["drop"] or events["reorder"]
    assert "reorder.nak" not in found or events["reorder"] or events["tap drop"]
    assert "capture.gap" not in found or events["tap drop"]
    assert totals(report, "resent_packets")[0] <= events["resend"] + events["duplicate"] + events["reorder"]
    assert totals(report, "payload_bytes")[0] <= sum(size for _, size in work) * len(report.connections)


@given(st.lists(st.tuples(work, psns, st.integers(0, 60_000)), min_size=2, max_size=4), paths, seeds)
def test_connections_between_two_hosts_are_paired_rightly_or_not_at_all(several, conditions, seed):
    capture = []
    for number, (some, psn, start) in enumerate(several):
        played = Conversation(some, conditions, seed, psn=psn, qpns=(100 + number, 203 - number)).play()
        capture += [(start + time, packet) for time, packet in played.capture]
    report = analysed(sorted(capture, key=lambda each: each[0]))
    pairs = [[end.qpn for end in each.ends] for each in report.connections]
    assert all(None in pair or sum(pair) == 303 for pair in pairs)
    assert ("connection.unpaired" in codes(report)) == any(None in pair for pair in pairs)
    assert codes(report, grave=True) == set()
    if len({psn for _, psn, _ in several} - {2**24 - 7}) == len(several):
        assert len(pairs) == len(several)


def in_batches(records, size, selection=(), limits=DEFAULT_LIMITS):
    analyzer = Analyzer(FileSet([]), 100 * 10**9, parse_terms(selection), limits=limits)
    analyzer.feed(Table(Batch.of(records[at : at + size]), records[0].time_ns) for at in range(0, len(records), size))
    return analyzer.report()


def records_of(capture):
    ibwire.write(file := io.BytesIO(), capture, format="pcapng")
    return [frame._record for frame in ibwire.read(io.BytesIO(file.getvalue()))]


@settings(max_examples=settings.default.max_examples // 4)
@given(work, anything, seeds, st.integers(1, 9))
def test_the_size_of_a_batch_changes_nothing(work, conditions, seed, size):
    if records := records_of(Conversation(work, conditions, seed).play().capture):
        assert in_batches(records, size, 33) == in_batches(records, len(records), 33)


def test_the_size_of_a_batch_changes_nothing_on_real_captures():
    names = ["rxe-loss.pcap.gz", "rxe-rping-ipv6.pcap", "rxe-rping-vlan.pcap", "rxe-rnr-nak.pcap", "native.pcap"]
    frames = [frame for name in names for frame in ibwire.read(PCAPS / name)]
    records = records_of([(1000 * number, frame.packet) for number, frame in enumerate(frames)])
    whole = in_batches(records, len(records))
    assert in_batches(records, 37) == whole
    assert len(whole.connections) > 5


@pytest.mark.filterwarnings("error")
@given(st.lists(st.tuples(st.integers(0, 2**62), damaged_frames()), min_size=1, max_size=12))
def test_any_frames_give_a_report(frames):
    packets = [(time, ibwire.decode(data, link)) for time, (link, data) in frames if link != "unknown"]
    report = analysed(packets * 2, connection=2)
    assert report.frames == 2 * len(packets)
    assert all(np.isfinite(series.values).all() for series in report.timelines.throughput)
    assert all(each.message.isprintable() for connection in report.connections for each in connection.findings)
