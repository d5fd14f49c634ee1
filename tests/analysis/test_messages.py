"""`messages`, and its agreement with `analyze` and `reassemble`; filters, windows of time and packets in memory."""

import csv
import io
import json
from collections import Counter

import polars as pl
import pytest

import ibwire
from ibwire.craft import reassemble
from ibwire.errors import FilterError
from ibwire.headers import NakCode

from support import PCAPS, SHARED, needs_shared, shared_captures
from support.conversations import MEMORY, MS, US, A, B, Tape, codes, only, pair, write
from support.in_process import ibwire_in_process, output_of

CAPTURES = [*shared_captures(), *PCAPS.glob("*.pcap*"), *SHARED.parent.glob("cases/public/*.pcap*")]


@pytest.mark.parametrize("path", CAPTURES, ids=lambda path: path and path.stem)
def test_analyze_messages_and_reassemble_agree(path):
    table, connections = ibwire.messages(path).collect(), ibwire.analyze(path).connections
    reassembled = Counter(
        (each.operation, each.dest_qp, each.first_psn, each.length) for each in reassemble(ibwire.read(path))
    )
    assert Counter(table.select("operation", "dest_qp", "first_psn", "length").rows()) == reassembled
    sums = table.group_by("connection", "operation").agg(pl.len(), pl.sum("payload_bytes"))
    assert set(sums.rows()) == {
        (each.number, name, *amount) for each in connections for name, amount in each.operations.items()
    }
    assert all(
        each.is_estimate or each.messages == sum(count for count, _ in each.operations.values()) for each in connections
    )


@needs_shared
def test_a_mirror_that_spoils_every_icrc_still_has_its_messages():
    messages = reassemble(ibwire.read(SHARED / "public/rocev2-hw-mirror-rc-write.pcap"))
    assert sum(each.service == "RC" for each in messages) == 16


def make_tape():
    tape, connection = Tape(), pair()
    request, read, refused = write(connection, 2500, immediate=9), connection.read(8, **MEMORY), connection.send(b"hi")
    tape.add(*request, request.ack(), *read, *read.response(bytes(8)), *refused, refused.nak(NakCode.INVALID_REQUEST))
    return tape


def test_a_row_has_what_the_packets_show_and_null_for_the_rest():
    table = ibwire.messages(make_tape().frames()).collect()
    assert table.select("src", "src_qp", "dst", "dest_qp").unique().rows() == [(A, 0x100, B, 0x200)]
    names = "operation first_psn packets length va r_key immediate latency_ns status first_frame last_frame"
    assert table.select(names.split()).rows() == [
        ("WRITE", 1000, 3, 2500, 0x1000, 7, 9, 3 * US, "completed", 1, 3),
        ("READ", 1003, 1, 8, 0x1000, 7, None, US, "completed", 5, 6),
        ("SEND", 1004, 1, 2, None, None, None, None, "refused", 7, 7),
    ]


def test_each_output_has_the_same_rows_and_a_files_name_stays_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = make_tape().save(tmp_path / "=1+1\x1b.pcap").name
    table = ibwire.messages(path).collect()
    output_of("messages", path, "-o", "out.parquet")
    assert pl.read_parquet("out.parquet").equals(table)
    assert list(map(json.loads, output_of("messages", path, "--format", "jsonl").splitlines())) == table.to_dicts()
    rows = list(csv.DictReader(io.StringIO(text := output_of("messages", path, "-o", "-"))))
    assert ([row["length"] for row in rows], rows[0]["first_file"][0], "\x1b" in text) == (
        ["2500", "8", "2"],
        "'",
        False,
    )
    assert output_of("messages", path).splitlines()[3].split()[-1] == "refused"


def test_messages_never_replaces_its_input_and_says_when_there_are_none(tmp_path):
    path = make_tape().save(tmp_path / "trace.csv")
    assert (ibwire_in_process("messages", path, "-o", path).returncode, len(list(ibwire.read(path)))) == (2, 8)
    done = ibwire_in_process("messages", PCAPS / "pauses.pcap", "-Y", "pfc")
    assert (done.returncode, done.stdout, "no RDMA message" in done.stderr) == (0, "", True)


def test_frames_are_numbered_in_their_own_files(tmp_path):
    frames = make_tape().frames()
    ibwire.write(tmp_path / "a.pcap", frames[:2])
    ibwire.write(tmp_path / "b.pcap", frames[2:])
    row = ibwire.messages(tmp_path).collect().row(0, named=True)
    assert (row["first_file"][-6:], row["first_frame"], row["last_file"][-6:], row["last_frame"]) == (
        "a.pcap",
        1,
        "b.pcap",
        1,
    )


def two_hosts():
    tape, connections = Tape(), (pair(), pair(1, b="192.0.2.3"))
    for _ in range(10):
        tape.writes(connections[0]).writes(connections[1]).now += 100 * MS
    return tape


def test_a_filter_selects_frames_and_they_keep_their_numbers():
    report = two_hosts().analyze(filter="ip.addr == 192.0.2.3")
    assert (only(report).first_frame, only(report).messages, codes(report)) == (3, 10, set())
    assert (report.frames, report.coverage.skipped) == (20, {"filter": 20})


@pytest.mark.parametrize(
    "window", [{"start": 0.25, "end": 0.55}, {"start": "250ms", "end": "0.55"}, {"end": " 250 ms"}]
)
def test_a_window_of_time(window):
    report = two_hosts().analyze(**window)
    assert ([each.messages for each in report.connections], codes(report)) == ([3, 3], set())


def test_a_filter_that_matches_nothing_is_no_all_clear(tmp_path):
    text = output_of("analyze", two_hosts().save(tmp_path / "trace.pcap"), "-Y", "lrh")
    assert ("nothing wrong" in text, "40 frames outside the filter" in " ".join(text.split())) == (False, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [("--start 2 --end 1", "window of time is empty"), ("--start noon", "is not a time"), ("-Y bth.psm", "bth.psn")],
)
@pytest.mark.parametrize("command", ["analyze", "messages"])
def test_a_wrong_window_or_filter_is_named(command, words, message):
    done = ibwire_in_process(command, PCAPS / "native.pcap", *words.split())
    assert (done.returncode, done.stdout, message in done.stderr) == (2, "", True)


def test_a_mistake_in_a_filter_is_placed_in_the_users_own_text():
    with pytest.raises(FilterError):
        ibwire.analyze(PCAPS / "native.pcap", filter="bth) || (udp", start=1)


@pytest.mark.parametrize("function", [ibwire.check, ibwire.analyze])
def test_packets_in_memory_give_the_report_of_their_file(function):
    frames = list(ibwire.read(path := PCAPS / "rxe-injected-faults.pcap"))
    expected = function(path).findings
    assert (
        function(iter(frames)).findings
        == function([(each.time_ns, each.packet) for each in frames]).findings
        == expected
        != ()
    )
    assert function(frames[0].packet).frames == 1
