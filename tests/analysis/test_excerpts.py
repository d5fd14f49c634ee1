"""The short ladders of findings."""

import pytest

import ibwire
from ibwire.analysis.analyze import Analyzer
from ibwire.analysis.connections import collector, excerpts
from ibwire.capture.batch import Batch
from ibwire.capture.file_sets import FileSet
from ibwire.headers import NakCode
from ibwire.table.table import Table

from support import PCAPS
from support.conversations import EPOCH, MS, US, Tape, finding, handshake, pair, write


@pytest.fixture
def short_periods(monkeypatch):
    monkeypatch.setattr(collector, "_STEP", 64)


def lose(tape, connection, behind=2):
    """Add a WRITE that is lost after the tap, some more, a NAK and the resends. Return the lost PSN."""
    requests = [write(connection) for _ in range(1 + behind)]
    packets = [packet for each in requests for packet in each]
    tape.add(*packets)
    tape.add(requests[0].nak(NakCode.PSN_SEQUENCE_ERROR), after=5 * US)
    tape.add(*packets, requests[-1].ack(), after=5 * US)
    return packets[0].bth.psn


def time_out(tape, connection):
    request = write(connection)
    tape.add(*request)
    tape.add(*request, request.ack(), after=70 * MS)
    return request[0].bth.psn


def list_steps(report, code):
    excerpt = report.timelines.excerpts.get(finding(report, code))
    return excerpt and [(step.kind, step.psn) for step in excerpt.steps]


def analyze_in_batches(tape, size, *, draws=True):
    analyzer, records = Analyzer(FileSet([]), draws=draws), tape.records
    analyzer.feed(Table(Batch.of(records[at : at + size]), EPOCH) for at in range(0, len(records), size))
    return analyzer.report(), analyzer._collector.excerpts


def test_an_excerpt_is_a_part_of_the_selected_connections_ladder():
    path = PCAPS / "rxe-loss.pcap.gz"
    report, (connection,) = ibwire.analyze(path), ibwire.analyze(path, connection="192.0.2.1").connections
    steps = report.timelines.excerpts[finding(report, "loss.nak")].steps
    at = connection.ladder.index(steps[0])
    assert steps == connection.ladder[at : at + len(steps)]
    assert [(step.frame, step.kind) for step in steps if step.kind != "WRITE"] == [(55, "NAK"), (56, "resend")]


def test_trouble_in_the_middle_of_a_long_connection_has_its_messages(short_periods):
    tape, connection = Tape(), pair()
    lost = lose(tape.writes(connection, 300), connection, behind=20)
    for _ in range(5):
        lose(tape.writes(connection, 50), connection)
    late = time_out(tape.writes(connection, 100), connection)
    report, log = analyze_in_batches(tape.writes(connection, 300), 1000)

    def writes(psn, *offsets):
        return [("WRITE", psn + each) for each in offsets]

    assert list_steps(report, "loss.nak") == [
        *writes(lost, -2, -1, 0, 1, 2, 19, 20),
        *[("NAK", lost), ("resend", lost)],
        *writes(lost, 21, 22),
    ]
    assert list_steps(report, "loss.timeout") == [*writes(late, -2, -1, 0), ("resend", late), *writes(late, 1, 2)]
    assert len(log._kept) < 30


def test_the_worst_connection_is_shown_and_has_none_if_too_many_came_before_it(short_periods, monkeypatch):
    tape, mild, worst = Tape(), pair(0), pair(1)
    lose(tape.writes(mild, 100), mild)
    lost = lose(tape.writes(worst, 100), worst)
    for _ in range(80):
        lose(tape, worst)
    tape.writes(worst, 200)
    assert ("NAK", lost) in list_steps(tape.analyze(), "loss.nak")
    monkeypatch.setattr(excerpts, "_MAX_FLOWS", 0)
    assert list_steps(tape.analyze(), "loss.nak") is None


def test_the_size_of_a_batch_changes_nothing(short_periods):
    tape = Tape()
    for number in range(12):
        connection = pair(number)
        tape.add(*handshake(number + 1, number=number, psn=1000 + 10_000 * number))
        lose(tape.writes(connection, 7 * number), connection, behind=number + 1)
        time_out(tape.writes(connection, 40), connection)
    (whole, kept), *others = (analyze_in_batches(tape, size) for size in (10_000, 7, 64, 101))
    assert len(whole.timelines.excerpts) >= 2
    for report, log in others:
        assert report == whole
        assert log._kept.list_keys().tolist() == kept._kept.list_keys().tolist()
    plain, log = analyze_in_batches(tape, 10_000, draws=False)
    assert (plain.findings, plain.connections) == (whole.findings, whole.connections)
    assert not plain.timelines.excerpts
    assert not log.period_size
