"""Several files as one capture."""

import json
import os
import tempfile
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ibwire
from ibwire.analysis.check.batch import classify
from ibwire.analysis.check.checker import Checker
from ibwire.analysis.limits import Limits
from ibwire.capture.batch import Batch
from ibwire.capture.file_sets import FileSet
from ibwire.capture.reader import read_records
from ibwire.capture.writer import write_records
from ibwire.table.table import Table

from support import PCAPS
from support.conversations import Tape, handshake, pair, write
from support.in_process import ibwire_in_process
from support.rings import analysed, analyze_within, as_file, as_if_whole, mixture, split

RECORDS = mixture()
COLUMNS = ["frame.time_relative", "frame.time_delta", "bth.psn", "icrc.status"]


@pytest.fixture(scope="module")
def whole():
    report = analysed(as_file(RECORDS), connection="192.0.2.1")
    assert {"loss.nak", "nak.rnr", "icrc.bad", "icrc.rewritten", "pause.time"} <= {
        each["code"] for each in report["findings"]
    }
    return report


@pytest.fixture
def ring(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [str(path) for path in split(RECORDS, Path("ring"), [40, 133, 360])]


@settings(max_examples=settings.default.max_examples // 4)
@given(st.lists(st.integers(0, len(RECORDS)), min_size=1, max_size=6))
def test_a_capture_split_anywhere_gives_the_report_of_the_whole(whole, cuts):
    with tempfile.TemporaryDirectory() as folder:
        split(RECORDS, Path(folder), cuts)
        assert analysed(folder, connection="192.0.2.1") == whole


def test_files_a_directory_and_a_glob_are_read_in_order_of_time(ring):
    Path("ring/notes.txt").write_text("no capture")
    Path("ring/.hidden.pcap").write_text("nor this")
    for words in (sorted(ring), ["ring"], ["ring/ring*"], ["r*g"], ["**/*.pcap", "ring"]):
        done = ibwire_in_process("check", *words, "--json")
        assert [each["name"] for each in json.loads(done.stdout)["files"]] == ring != sorted(ring)
    assert as_if_whole(json.loads(done.stdout)) == as_if_whole(
        json.loads(ibwire_in_process("check", "-", "--json", input=as_file(RECORDS).read()).stdout)
    )


def test_files_that_begin_in_one_tick_are_ordered_by_their_ends(tmp_path):
    records = [each._replace(time_ns=1000 * (at > 5)) for at, each in enumerate(RECORDS[:9])]
    for name, part in (("z.pcap", records[:3]), ("a.pcap", records[3:])):
        write_records(tmp_path / name, part)
    assert [Path(each.name).name for each in ibwire.check(tmp_path).files] == ["z.pcap", "a.pcap"]


def test_evidence_names_the_file_and_the_frame_there(ring):
    (loss,) = (each for each in ibwire.analyze("ring").findings if each.code == "loss.nak")
    assert list(zip(loss.files, loss.frames, strict=True))[:2] == [(ring[0], 34), (ring[1], 15)]
    assert [frame.packet.aeth.summary() for frame in ibwire.read(ring[1]) if frame.number == 15] == [
        "msn=1 (NAK, PSN sequence error)"
    ]
    text = ibwire_in_process("analyze", "ring", "-V", "--html", "page.html").stdout
    assert f"frames 34 of {ring[0]}; 15, 16, 92 of {ring[1]}; 16, 17 of {ring[2]}" in text
    assert f"34 of {ring[0]}; 15" in Path("page.html").read_text()
    assert f" of {ring[3]}" in ibwire_in_process("check", "ring").stdout


def test_scan_and_export_go_on_from_file_to_file(ring):
    expected = ibwire.scan(as_file(RECORDS), fields=COLUMNS).collect()
    scanned = ibwire.scan("ring/*", fields=["frame.file", "frame.number", *COLUMNS]).collect()
    assert scanned.select(COLUMNS).equals(expected)
    assert scanned.select("frame.file", "frame.number").rows()[39:41] == [(ring[0], 40), (ring[1], 1)]
    assert (
        ibwire.scan(ring, filter="frame.number == 2").select("frame.file").head(3).collect().to_series().to_list()
        == ring[:3]
    )

    assert ibwire_in_process("export", "ring", "-o", "all.parquet", "-c", 50).returncode == 0
    assert pl.read_parquet("all.parquet").select("frame.file", "frame.number").equals(scanned[:50, :2])
    assert "frame.file" not in ibwire_in_process("export", ring[0], "-o", "-").stdout
    refused = ibwire_in_process("export", "ring", "-o", ring[2], "--format", "csv")
    assert (refused.returncode, "it is also the input" in refused.stderr) == (2, True)


@pytest.mark.parametrize("command", ["check --json", "analyze --json", "export -o - -e frame.file"])
def test_a_damaged_file_is_reported_and_costs_only_itself(ring, command):
    data = Path(ring[0]).read_bytes()
    second = 24 + 16 + len(RECORDS[0].data)
    Path(ring[0]).write_bytes(data[: second + 8] + b"\xff" * 8 + data[second + 16 :])
    Path("ring/zero.pcap").write_bytes(bytes(100))
    done = ibwire_in_process(*command.split(), "ring")
    assert done.returncode == 2
    assert [line.split(": ")[1] for line in done.stderr.splitlines()] == [ring[0], "ring/zero.pcap"]
    assert f"{ring[0]}: frame 2: " in done.stderr
    if "--json" in command:
        files = json.loads(done.stdout)["files"]
        assert [(each["frames"], bool(each["error"])) for each in files] == [
            (1, True),
            (93, False),
            (227, False),
            (len(RECORDS) - 360, False),
            (0, True),
        ]
    else:
        assert done.stdout.count("\n") == 1 + len(RECORDS) - 39


def test_the_text_of_a_report_shows_that_a_file_was_damaged(ring):
    Path("ring/zero.pcap").write_bytes(bytes(100))
    for command in ("check", "analyze"):
        assert "1 of the 5 files could not be read whole: ring/zero.pcap" in ibwire_in_process(command, "ring").stdout


def test_a_name_that_is_not_utf_8_is_escaped_in_a_column(tmp_path):
    write_records(tmp_path / os.fsdecode(b"bad\xff.pcap"), RECORDS[:1])
    assert ibwire.scan(tmp_path).select("frame.file").collect().item().endswith("bad\\udcff.pcap")


def test_in_the_library_damage_among_several_files_is_a_warning(ring):
    Path(ring[1]).write_bytes(Path(ring[1]).read_bytes()[:-9])
    with pytest.warns(ibwire.CaptureWarning) as caught:
        report = ibwire.check([*ring, "absent.pcap"])
    assert [str(each.message).split(":")[0] for each in caught] == [ring[1], "absent.pcap"]
    assert report.frames == len(RECORDS) - 1
    with pytest.warns(ibwire.CaptureWarning), pytest.raises(ibwire.CaptureError, match="absent2"):
        ibwire.check(["absent1", "absent2"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("check ring/*.erf", "ring/*.erf: no file matches this pattern"),
        ("check empty", "empty: there is no capture in this directory"),
        ("check ring fifo", "fifo: several files are put in order of time"),
        ("check ring -", "- cannot be read for that"),
        ("analyze", "name a capture"),
        ("analyze ring --tap a=ring", "ring belongs to no tap"),
        ("analyze --tap a=ring --tap b=ring/*.gz", "named for both tap a and tap b"),
        ("analyze --tap a=", "write 'a=' as NAME=FILE"),
        ("analyze ring --jobs 2 --scheduler tcp://127.0.0.1:1", "choose one of --jobs and --scheduler"),
        ("export ring -o - -c 5 --jobs 2", "cannot be shared out"),
    ],
)
def test_wrong_usage(ring, words, message):
    Path("empty").mkdir()
    os.mkfifo("fifo")
    done = ibwire_in_process(*words.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_files_of_the_same_time_are_not_taken_for_a_ring_in_silence(tmp_path):
    for name, qp in (("a", "=="), ("b", "!=")):
        frames = list(ibwire.read(PCAPS / "rxe-loss.pcap.gz", filter=f"ip.src {qp} 192.0.2.1"))
        ibwire.write(tmp_path / f"{name}.pcap", frames)
    (overlap,) = (each for each in ibwire.analyze(tmp_path).findings if each.code == "capture.overlap")
    assert (overlap.severity, "--tap" in overlap.advice) == ("warning", True)


@pytest.mark.parametrize("offset_ns", [0, 50 * 10**6, -3600 * 10**9])
def test_files_with_the_same_packets_are_two_taps_whatever_their_clocks_say(tmp_path, offset_ns):
    records = list(read_records(PCAPS / "rxe-loss.pcap.gz"))
    later = [each._replace(time_ns=each.time_ns + offset_ns) for each in records[100:]]
    for name, own in (("client0", records[:150]), ("client1", records[150:]), ("server", later)):
        write_records(tmp_path / f"{name}.pcap", own)
    alone, both = (ibwire.analyze(source) for source in (PCAPS / "rxe-loss.pcap.gz", tmp_path))
    assert sorted(tap.frames for tap in both.taps) == [len(later), len(records)]
    assert {each.code for each in both.findings} == {"capture.taps", *(each.code for each in alone.findings)}
    assert [(each.messages, each.resent_packets) for each in both.connections] == [
        (each.messages, each.resent_packets) for each in alone.connections
    ]


def test_the_checkers_of_files_add_up_though_it_has_limits():
    good = write(pair())[0]
    packets = [good] * 5 + [ibwire.decode(ibwire.encode(good, icrc=n)) for n in range(6)]
    records = Tape(*packets[::2], *packets[1::2]).records
    one, first, second = (Checker(max_diagnosed=3) for _ in range(3))
    for checker, part in ((one, records), (first, records[:5]), (second, records[5:])):
        checker.add(classify(Table(Batch.of(part))))
    first.merge(second)
    report = one.report(FileSet([]))
    assert first.report(FileSet([])) == report
    assert [each.count for each in report.findings if "only for the first 3" in each.message] == [3]


def crowd():
    """Between two hosts: paired by the CM and by PSNs; in step; one way only; and a QP that changes partner."""
    tape = Tape(*handshake(number=9))
    connections = [pair(9, psn=1000), pair(1), pair(2), pair(3, psn=77), pair(4, psn=77)]
    for _ in range(30):
        requests = [write(each, 1500) for each in connections]
        tape.add(*(packet for each in requests for packet in each), *write(one_way := pair(5, service="UC")))
        tape.add(*(each.ack() for each in requests))
    ends = ibwire.craft.End("192.0.2.1", 0x333, psn=9_000_000), ibwire.craft.End("192.0.2.2", 0x201)
    tape.add(one_way.cnp())
    return tape.writes(ibwire.craft.Connection(*ends), 3)


def test_too_many_packets_between_two_hosts_at_two_taps_are_divided_by_connection(tmp_path):
    records = [*RECORDS, *(each._replace(time_ns=each.time_ns + 10**11) for each in crowd().records)]
    taps = {name: split(records, tmp_path / name, [70, 500], [".pcap"]) for name in "ab"}
    limits = Limits(undivided=100, loaded_together=10, sorted_at_once=50, in_memory=0)
    divided, whole = analyze_within(limits, taps=taps), ibwire.analyze(taps=taps)
    assert (divided.connections, divided.findings, divided.passages) == (
        whole.connections,
        whole.findings,
        whole.passages,
    )
