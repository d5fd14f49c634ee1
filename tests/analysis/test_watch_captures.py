"""However a reference capture comes in, a watch says what `analyze` does, and nothing else."""

import io
from random import Random
from threading import Thread

import pytest

import ibwire

from support import PCAPS, SHARED
from support.conversations import alarms
from support.watching import Replay, describe, load, on_a_pipe, store

CAPTURES = [*sorted(PCAPS.glob("*.pcap*")), *sorted(SHARED.glob("*/*.pcap"))]
HEALTHY = ["allreduce-healthy.pcap.gz", "nvme-load.pcap.gz", "rping-ipv4.pcap", "rc-opcodes.pcap"]
every_capture = pytest.mark.parametrize("path", CAPTURES, ids=lambda path: path.name)


def choose_cuts(records, count, seed=0):
    """Return some frames at random, and each that a second's silence follows, as a live link would cut them."""
    silences = [
        at for at in range(1, len(records)) if (records[at].time_ns or 0) - (records[at - 1].time_ns or 0) > 1e9
    ]
    random, places = Random(seed + len(records)), range(1, len(records))
    return random.sample(places, min(count, len(places))) + random.sample(silences, min(count, len(silences)))


@every_capture
def test_a_pipe_ends_with_the_findings_of_analyze(path):
    def write():
        with sink, open(sink.fileno(), "wb", closefd=False) as file:
            file.write(path.read_bytes())

    with on_a_pipe() as (watcher, sink):
        Thread(target=write).start()
        updates, report = list(watcher.updates()), watcher.report()
    expected = ibwire.analyze(io.BytesIO(path.read_bytes()))
    assert (describe(report.findings), report.frames) == (describe(expected.findings), expected.frames)
    assert {each.code for update in updates for each in update.findings} == {each.code for each in expected.findings}
    assert updates[-1].totals.resent == sum(each.resent_packets for each in expected.connections)


@every_capture
@pytest.mark.parametrize("pace", [{"is_live": True}, {"is_live": False, "pause": 3}], ids=["live", "in fits"])
def test_what_is_given_early_is_in_the_report_of_analyze(path, pace):
    if not (records := load(path)):
        return
    replay, expected = Replay(records, choose_cuts(records, 4), **pace), ibwire.analyze(io.BytesIO(store(records)))
    assert describe(replay.report.findings) == describe(expected.findings)
    for each in replay.early:
        alike = [other for other in expected.findings if other.code == each.code]
        assert alike, each
        assert set(each.connections) <= {number for other in alike for number in other.connections}
    given = [(each.code, each.severity, each.message) for each in (*replay.early, *replay.late)]
    assert len(given) == len(set(given))


@pytest.mark.parametrize("name", ["mirror.pcap", "rxe-crafted.pcap", "rxe-timeout-at-a.pcap.gz"])
@pytest.mark.parametrize("pace", [{"is_live": True}, {"is_live": False, "pause": 1}], ids=["live", "in fits"])
def test_frames_that_come_one_by_one_raise_no_other_alarm(name, pace):
    """Each of these has a beginning that, as a whole capture, has another finding."""
    records = load(PCAPS / name)
    assert Replay(records, range(1, len(records)), **pace).alarms == set(alarms(ibwire.analyze(PCAPS / name)))


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_traffic_raises_no_alarm_wherever_the_watch_begins(name):
    records = load(PCAPS / f"rxe-{name}")
    for start in range(len(records) // 9, len(records), len(records) // 9):
        assert Replay(records[start:], choose_cuts(records[start:], 1), tail=8).alarms == set(), start


@pytest.mark.parametrize("name", HEALTHY)
def test_dropped_frames_are_counted_and_raise_no_alarm(name):
    records, random = load(PCAPS / f"rxe-{name}"), Random(1)
    count = len(records)
    bursts = [range(start := random.randrange(1, count), start + random.randrange(1, count // 3)) for _ in range(3)]
    ends = [range(random.randrange(count // 4, count), count) for _ in range(3)]
    for lost in [*map(set, bursts + ends), *(set(random.sample(range(1, count), count // each)) for each in (20, 3))]:
        kept = [each for at, each in enumerate(records) if at not in lost]
        replay = Replay(kept, choose_cuts(kept, 1), tail=8, drops={min(lost): count - len(kept)})
        assert replay.alarms == set(), sorted(lost)
        (note,) = (each for each in replay.report.findings if each.code == "capture.dropped")
        assert f"dropped {count - len(kept):,} packet" in note.message


@pytest.mark.parametrize(
    ("name", "last", "code"),
    [("allreduce-healthy.pcap.gz", 1500, "job.hang"), ("nvme-load.pcap.gz", 2000, "io.incomplete")],
)
def test_the_same_silence_is_a_fault_without_drops(name, last, code):
    records = load(PCAPS / f"rxe-{name}")[:last]
    assert code in Replay(records, tail=8).alarms
    assert Replay(records, tail=8, drops={last: 100}).alarms == set()
    # Drops long before it excuse nothing.
    early = records[0]._replace(time_ns=records[0].time_ns - 60 * 10**9)
    assert code in Replay([early, *records], [1], tail=8, drops={1: 100}).alarms


def test_a_hang_comes_by_the_clock_when_no_frame_follows():
    frames = list(ibwire.read(PCAPS / "rxe-allreduce-stopped.pcap.gz"))
    last = max(each.number for each in frames if each.packet.bth)
    records = [each._record for each in frames[:last]]
    assert alarms(ibwire.analyze(io.BytesIO(store(records)))) == {}
    replay = Replay(records, tail=16)
    ((_, hang),) = (each for each in replay.given if each[1].severity != "info")
    assert (hang.code, hang.hosts) == ("job.hang", ("192.0.2.3",))
    assert replay.alarms == {"job.hang"}
