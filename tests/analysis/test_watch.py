"""A watch gives each finding once and soon, keeps its clock while the input is silent, and forgets what is over."""

import io
import os
import subprocess
import sys
import time
from itertools import islice
from threading import Lock

import pytest

import ibwire
from ibwire.analysis.watch import child
from ibwire.analysis.watch.clock import SECOND
from ibwire.analysis.watch.diagnoses import Diagnoses
from ibwire.analysis.watch.period import PeriodLimits
from ibwire.errors import CaptureError

from support import PCAPS, ROOT
from support.conversations import A, B, Tape, codes, pair, write
from support.watching import Replay, load, on_a_pipe, store

TICK = SECOND // 20


def lose(tape, connection, *, after=SECOND):
    """Add a WRITE whose second packet is lost after the tap. Return the number of the last frame."""
    request = write(connection, 3000)
    tape.add(*request, request.nak(at=1), after=after)
    return tape.add(*request[1:], request.ack(), after=10_000)[-1]


def wait_for(updates, condition):
    return next(each for each in islice(updates, 600) if condition(each))


# On a real pipe


def test_updates_come_while_nothing_else_does():
    with on_a_pipe() as (watcher, _):
        updates = list(islice(coming := watcher.updates(TICK), 3))
        assert [(each.frames, each.findings, each.is_last) for each in updates] == [(0, (), False)] * 3
        watcher.stop()
        assert [each.is_last for each in coming] == [True]
        assert watcher.report().frames == 0


def test_a_loss_is_given_while_the_pipe_is_open_and_after_its_packets():
    tables = []
    with on_a_pipe(on_table=tables.append) as (watcher, sink):
        tape = Tape().writes(connection := pair(), 3)
        last = lose(tape, connection)
        sink.write(bytes(tape))
        (loss,) = wait_for(updates := watcher.updates(TICK), lambda each: each.findings).findings
        assert (loss.code, loss.frame_numbers) == ("loss.nak", tape.analyze().findings[0].frames)
        assert sum(map(len, tables)) == last
        watcher.stop()
        assert "loss.nak" not in {each.code for each in next(updates).findings}
        assert codes(watcher.report()) == {"loss.nak", "capture.unexamined"}


def test_a_finding_does_not_wait_for_a_tick_that_is_far_off():
    with on_a_pipe() as (watcher, sink):
        lose(tape := Tape(), pair())
        sink.write(bytes(tape))
        assert [each.code for each in next(watcher.updates(3600 * SECOND)).findings] == ["loss.nak"]


def test_the_findings_of_a_slow_diagnosis_do_not_wait_for_the_next_tick(monkeypatch):
    ticks, diagnose, start = [], Diagnoses._diagnose_copy, Diagnoses.start_if_due
    monkeypatch.setattr(Diagnoses, "_diagnose_copy", lambda *each, **named: time.sleep(0.1) or diagnose(*each, **named))
    monkeypatch.setattr(Diagnoses, "start_if_due", lambda *each: ticks.append(each[0].has_findings) or start(*each))
    monkeypatch.setattr("ibwire.analysis.watch.watcher._PATIENCE_NS", 0)
    with on_a_pipe() as (watcher, sink):
        lose(tape := Tape(), pair())
        sink.write(bytes(tape))
        wait_for(watcher.updates(), lambda each: each.findings)
    assert ticks == [False] * max(len(ticks), 1)


def test_the_table_has_the_busiest_and_the_worst_connections():
    tape, connections = Tape(), [pair(number) for number in range(3)]
    tape.writes(connections[0], 2, 1000).writes(connections[1], 20, 1000).writes(connections[2], 2)
    lose(tape, connections[2])
    with on_a_pipe() as (watcher, sink):
        sink.write(bytes(tape))
        sink.close()
        (update,) = watcher.updates(60 * SECOND)
    assert (update.active, update.totals.packets, update.totals.naks) == (3, len(tape.records), 1)
    assert [each.ends[0].qpn for each in update.busiest] == [0x101, 0x102, 0x100]
    assert list(map(str, update.busiest[0].ends)) == [f"{A} QP 0x101", f"{B} QP 0x201"]
    assert update.busiest[0].rate == 8 * 20_000 * SECOND // (tape.records[-1].time_ns - tape.records[0].time_ns)
    assert [(each.ends[0].qpn, each.counts.naks, each.counts.resent) for each in update.worst] == [(0x102, 1, 2)]


def test_the_drops_of_the_source_are_counted_and_explain_a_gap():
    records = Tape().writes(pair(), 20).records
    with on_a_pipe(is_live=True) as (watcher, sink):
        sink.write(store(records[:10] + records[15:-1]))
        watcher.add_drops(4)
        watcher.add_drops(2)
        sink.close()
        *_, last = watcher.updates(TICK)
        assert (last.dropped, codes(watcher.report())) == (6, {"capture.dropped", "capture.gap"})


def test_a_reader_that_is_held_up_says_how_far_it_is_behind():
    tape = Tape().writes(pair(), 2)
    first, whole = store(tape.records[:2]), store(tape.records)
    with on_a_pipe(is_live=True, on_table=lambda table: table.batch.first_number == 1 and time.sleep(1)) as (
        watcher,
        sink,
    ):
        sink.write(first)
        updates = watcher.updates(TICK)
        wait_for(updates, lambda each: each.frames)
        sink.write(whole[len(first) :])
        assert wait_for(updates, lambda each: each.frames == 4).lag_ns >= SECOND // 2


def test_damage_is_raised_after_the_findings_before_it():
    lose(tape := Tape(), pair())
    given = []
    with on_a_pipe() as (watcher, sink):
        sink.write(bytes(tape) + b"\xff" * 64)
        sink.close()
        with pytest.raises(CaptureError, match="frame 8"):
            given.extend(each.code for update in watcher.updates() for each in update.findings)
        assert (given, watcher.report().frames) == (["loss.nak"], 7)


_IN_A_CHILD = """
import os, sys
import ibwire.analysis.watch.reading
from support.watching import on_a_pipe

ibwire.analysis.watch.reading.count_cores = lambda: 2
with on_a_pipe() as (watcher, sink):
    sink.write(sys.stdin.buffer.read())
    updates = watcher.updates(50_000_000)
    next(each for each in updates if each.findings)
    tasks = os.listdir("/proc/self/task")
    print(any(open(f"/proc/self/task/{each}/children").read() for each in tasks))
    sink.close() if sys.argv[1] == "end" else watcher.stop()
    list(updates)
    print(*(each.code for each in watcher.report().findings))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize(("end", "found"), [("end", "loss.nak"), ("stop", "loss.nak capture.unexamined")])
def test_the_child_that_decodes_a_pipe_ends_with_the_pipe_or_the_watch(end, found):
    lose(tape := Tape(), pair())
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", _IN_A_CHILD, end]
    done = subprocess.run(
        command, input=bytes(tape), capture_output=True, cwd=ROOT / "tests", env=environment, timeout=100
    )
    assert (done.stderr, done.stdout.decode().splitlines()) == (b"", ["True", found])


def test_a_diagnosis_that_waits_for_a_lock_of_its_parent_ends(monkeypatch):
    monkeypatch.setattr(child, "_STUCK_SECONDS", 1)
    with (lock := Lock()), pytest.raises(EOFError):
        child.Child(lock.acquire).finish()


# By a clock that the test advances


def test_the_loss_of_the_lab_is_given_within_a_tick_and_a_tenth():
    records = load(PCAPS / "rxe-loss.pcap.gz")
    nak = next(
        each
        for each in ibwire.read(PCAPS / "rxe-loss.pcap.gz")
        if (each.packet.aeth or 0) and each.packet.aeth.syndrome == 0x60
    )
    ((seconds, loss),) = Replay(records, tail=3).given
    assert loss.code == "loss.nak"
    assert seconds - (nak.time_ns - records[0].time_ns) / SECOND < 2


def test_a_fault_is_news_on_another_connection_and_after_a_quiet_time():
    tape, one, other = Tape(), pair(0), pair(1)
    cuts = [lose(tape, each, after=after * SECOND) for each, after in [(one, 1), (one, 9), (other, 9), (one, 3600)]]
    replay = Replay(tape.records, cuts, tail=2)
    assert [(each.connections, each.is_repeat) for each in replay.early] == [((1,), False), ((2,), False), ((1,), True)]
    assert min(replay.early[2].frame_numbers) > cuts[2]
    assert (replay.late, [each.count for each in replay.report.findings]) == ((), [4])


def test_the_mildest_of_many_lossy_connections_is_news_again():
    tape, connections = Tape(), [pair(number) for number in range(300)]
    cut = [lose(tape, each, after=1000) for each in connections[1:] * 3 + connections[:1]][-1]
    lose(tape, connections[0], after=3600 * SECOND)
    given = [each for each in Replay(tape.records, [cut], tail=2).early if each.code == "loss.nak"]
    assert [len(each.connections) for each in given] == [300, 1]


def test_a_stream_of_news_is_held_back_but_none_is_lost():
    tape = Tape()
    cuts = [lose(tape, pair(number)) for number in range(16)]
    replay = Replay(tape.records, cuts)
    given = [each.connections for each in (*replay.early, *replay.late) if each.code == "loss.nak"]
    assert 3 < len(given) < 8
    assert sorted(sum(given, ())) == list(range(1, 17))


def test_what_later_packets_end_stays_in_the_report():
    tape = Tape().writes(connection := pair(), 3)
    (cut,) = tape.add(*(request := write(connection)))
    tape.add(request.ack(), after=20 * SECOND)
    replay = Replay(tape.records, [cut])
    assert [each.code for each in replay.early] == ["request.unanswered"]
    assert [each.code for each in replay.report.findings] == ["request.unanswered", "capture.outdated"]


def test_a_silence_that_lasts_until_a_pipe_ends_is_not_called_over():
    tape = Tape().writes(connection := pair(), 3)
    tape.add(*write(connection))
    replay = Replay(tape.records, is_live=False, tail=20)
    assert [each.code for each in (*replay.early, *replay.late)] == ["request.unanswered"]
    assert [each.code for each in replay.report.findings] == ["request.unanswered"]


def test_a_writer_that_pauses_is_no_silent_peer():
    tape = Tape().writes(pair(), 3)
    assert Replay(tape.records, [5], is_live=False, pause=5).alarms == set()


def test_a_packet_that_was_overtaken_is_no_loss_wherever_the_input_pauses():
    tape = Tape().writes(connection := pair(), 2)
    request = write(connection, 3000)
    cut = tape.add(request[0], request[2], request.nak(at=1))[-1]
    tape.add(request[1])
    tape.add(*request[1:], request.ack(), after=10_000)
    assert Replay(tape.records, [cut], is_live=False, pause=3).alarms == {"reorder.nak"}


def test_idle_connections_are_forgotten_and_their_findings_are_not():
    tape, lasting, cuts = Tape(), pair(100), []
    for number in range(24):
        tape.writes(lasting).writes(connection := pair(number), 3)
        if number in (1, 9, 10, 22):
            lose(tape, connection)
        cuts.append(len(tape.records))
        tape.now += 3 * SECOND
    replay = Replay(tape.records, cuts, limits=PeriodLimits(idle_ends=6, checked_every=10))
    assert len(replay.periods) > 3
    assert len(replay.report.connections) < 10
    assert replay.report.frames == len(tape.records)
    assert [(each.code, each.count) for each in replay.report.findings] == [("loss.nak", 4), ("capture.forgotten", 0)]
    assert sum(each.count for each in (*replay.early, *replay.late) if each.code == "loss.nak") == 4
    interval = replay.activity.end_interval(SECOND, replay.diagnoses.period.addresses)
    assert interval.counts.resent == 8


@pytest.mark.parametrize("name", ["allreduce-healthy", "nvme-load"])
def test_a_new_period_raises_no_alarm(name):
    records = load(PCAPS / f"rxe-{name}.pcap.gz")
    replay = Replay(records, range(197, len(records), 197), tail=8, limits=PeriodLimits(frames=600))
    assert (len(replay.periods) > 2, replay.alarms) == (True, set())
    assert ibwire.analyze(io.BytesIO(store(records))).frames == replay.report.frames
