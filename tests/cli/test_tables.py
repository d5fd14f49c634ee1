"""`export`, and the other commands on captures large enough for tables."""

import csv
import io
import json
import os
import pty
import re
import resource
import select
import signal
import subprocess
import sys
import time

import polars as pl
import pytest

import ibwire
from ibwire.capture.files import FRAMES_BEFORE_TABLES
from ibwire.capture.record import Record
from ibwire.capture.writer import write_records
from ibwire.cli.console import print_error, progress_bar
from ibwire.cli.render.field_lines import FieldLayout
from ibwire.cli.render.summary import format_summary_line
from ibwire.units import format_bytes

from support import IBWIRE, PCAPS, ibwire_command
from support.in_process import ibwire_in_process, output_of
from support.packets import write_only

CAPTURE = PCAPS / "rxe-rc-opcodes.pcap"
FORMATS = ["csv", "jsonl", "parquet"]
TIME, ADDRESS = 1_700_000_000_123_456_789, 2**64 - 1


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    packets = [
        frame.packet
        for name in ("rxe-injected-faults", "mirror", "native")
        for frame in ibwire.read(PCAPS / f"{name}.pcap")
    ]
    path = tmp_path_factory.mktemp("large") / "large.pcapng"
    ibwire.write(path, packets * (2 * FRAMES_BEFORE_TABLES // len(packets)))
    return path


def read_rows(path):
    if path.suffix == ".csv":
        with path.open(newline="") as file:
            return list(csv.DictReader(file))
    rows = (
        pl.read_parquet(path).to_dicts()
        if path.suffix == ".parquet"
        else map(json.loads, path.read_text().splitlines())
    )
    return [{name: "" if value is None else str(value) for name, value in row.items()} for row in rows]


@pytest.mark.parametrize("form", FORMATS)
def test_numbers_are_exact(tmp_path, form):
    ibwire.write(tmp_path / "one.pcap", [(TIME, write_only().replace({"reth.va": ADDRESS}))])
    expected = {
        "frame.time_ns": str(TIME),
        "frame.time_epoch": "1700000000.123456789",
        "reth.va": str(ADDRESS),
        "ip.src": "192.0.2.1",
        "aeth.msn": "",
        "icrc.status": "good",
    }
    output_of("export", tmp_path / "one.pcap", "-o", tmp_path / f"out.{form}", *(f"-e{name}" for name in expected))
    assert read_rows(tmp_path / f"out.{form}") == [expected]


@pytest.mark.parametrize("form", FORMATS)
def test_export_obeys_a_filter_and_a_count(tmp_path, large, form):
    output_of("export", large, "-o", tmp_path / f"out.{form}", "-Y", "icrc.status == bad", "-c", "500")
    frames = list(ibwire.read(large, filter="icrc.status == bad && frame.number <= 500"))
    rows = read_rows(tmp_path / f"out.{form}")
    assert [(row["frame.number"], row["bth.psn"]) for row in rows] == [
        (str(f.number), str(f["bth.psn"])) for f in frames
    ]


@pytest.mark.parametrize("form", FORMATS)
def test_a_filter_that_matches_nothing_exports_no_rows(tmp_path, form):
    output_of("export", CAPTURE, "-o", tmp_path / f"out.{form}", "-Y", "lrh")
    assert read_rows(tmp_path / f"out.{form}") == []


def test_csv_keeps_text_as_text(tmp_path):
    data = bytes(ibwire.flow_control.pfc_frame({1: 7}))
    write_records(tmp_path / "c.pcapng", [Record(1, 0, data, 60, "ethernet", 0, '=1+1,"\x1b\n')])
    output_of(
        "export",
        tmp_path / "c.pcapng",
        "-o",
        tmp_path / "c.csv",
        "-eframe.comment",
        "-epfc.quanta",
        "-etrailer.data",
    )
    assert read_rows(tmp_path / "c.csv") == [
        {"frame.comment": "'=1+1,\"\\x1b\\n", "pfc.quanta": "0 7 0 0 0 0 0 0", "trailer.data": "00" * 26}
    ]


@pytest.mark.parametrize("form", FORMATS)
class TestWholeOrNotAtAll:
    def test_a_cut_last_record_costs_only_itself(self, tmp_path, form):
        done = ibwire_command("export", "-", "-o", tmp_path / f"out.{form}", input=CAPTURE.read_bytes()[:-5])
        assert (done.returncode, b"warning" in done.stderr) == (0, True)
        assert len(read_rows(tmp_path / f"out.{form}")) == len(list(ibwire.read(CAPTURE))) - 1

    def test_a_damaged_record_leaves_no_file(self, tmp_path, form):
        done = ibwire_command("export", "-", "-o", tmp_path / f"out.{form}", input=CAPTURE.read_bytes() + b"\xff" * 16)
        assert (done.returncode, done.stderr.count(b"\n"), list(tmp_path.iterdir())) == (2, 1, [])

    def test_a_full_disk_leaves_no_file(self, tmp_path, large, form):
        limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))  # noqa: E731
        done = ibwire_command("export", large, "-o", tmp_path / f"out.{form}", preexec_fn=limit)
        assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
        assert done.stderr.startswith(f"ibwire: {tmp_path}/out.{form}: cannot write: File too large")

    @pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
    def test_a_signal_leaves_no_file(self, tmp_path, large, form, stop):
        command = [*IBWIRE, "export", "-", "-o", tmp_path / f"out.{form}"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            # This returns only once the command has read most of it, and the pipe stays open.
            process.stdin.write(large.read_bytes() * 3)
            assert list(tmp_path.iterdir())
            process.send_signal(stop)
            assert (process.wait(30), process.stderr.read(), list(tmp_path.iterdir())) == (130, b"", [])


def test_the_input_is_never_replaced(tmp_path):
    (tmp_path / "a.csv").write_bytes(CAPTURE.read_bytes())
    assert ibwire_command("export", tmp_path / "a.csv", "-o", tmp_path / "a.csv").returncode == 2
    assert (tmp_path / "a.csv").read_bytes() == CAPTURE.read_bytes()


@pytest.mark.parametrize("through_a_pipe", [False, True])
def test_dissect_prints_the_same_after_it_switches_to_tables(large, through_a_pipe):
    def listing(*words):
        given = {"input": large.read_bytes()} if through_a_pipe else {"input": b""}
        return ibwire_command("dissect", "-" if through_a_pipe else large, *words, **given).stdout.decode().splitlines()

    frames, names, count = (
        list(ibwire.read(large)),
        ["frame.time_delta", "ip.addr", "reth.va"],
        FRAMES_BEFORE_TABLES + 1,
    )
    assert listing() == [format_summary_line(frame) for frame in frames]
    assert listing("-c", count, *(f"-e{name}" for name in names)) == [
        FieldLayout().line(f, names) for f in frames[:count]
    ]
    shown = [json.loads(line)["frame"]["number"] for line in listing("--json", "-Y", "aeth.kind == NAK")]
    assert shown == [frame.number for frame in frames if frame["aeth.kind"] == 3]


@pytest.mark.parametrize("command", ["dissect", "dissect -e bth.psn -Y bth"])
def test_only_a_large_capture_loads_numpy(large, command):
    def imports(path):
        words = [sys.executable, "-X", "importtime", *IBWIRE[1:], *command.split(), path]
        return subprocess.run(words, capture_output=True, text=True).stderr

    assert ("numpy" in imports(CAPTURE), "numpy" in imports(large)) == (False, True)


def test_only_a_slow_job_shows_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    data, shown = CAPTURE.read_bytes(), b""
    options = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "stderr": theirs,
        "env": os.environ | {"TERM": "xterm"},
    }
    subprocess.run([*IBWIRE, "check", CAPTURE], **options)
    assert not select.select([ours], [], [], 0)[0], "a quick job showed a bar"
    with subprocess.Popen([*IBWIRE, "check", "-"], bufsize=0, **options) as process:
        process.stdin.write(data[:24])
        deadline = time.monotonic() + 30
        while b"kB" not in shown and time.monotonic() < deadline:
            process.stdin.write(data[24:])
            shown += os.read(ours, 4096) if select.select([ours], [], [], 0.2)[0] else b""
        assert b"no errors" in process.communicate()[0]
    assert b"kB" in shown


def test_a_progress_bar_is_erased_before_a_message_and_at_the_end(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    with progress_bar("long/" * 40 + "\x1b[2J.pcap", 4000, format_bytes) as draw:
        draw(1000)
        print_error("warning")
        draw(2000)
    _, first, message, second, end = re.sub(r"\x1b\[\?25[hl]", "", terminal.getvalue()).split("\r")
    assert (message, end) == ("\x1b[Kibwire: warning\n", "\x1b[K")
    assert (first.split()[-3:], second.split()[-3:]) == (["25%", "1", "kB"], ["50%", "2", "kB"])
    assert len(first) < 80
    assert "\x1b" not in first


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-o out.xlsx", ".parquet"),
        ("-o - -e bth.pns", "did you mean"),
        ("-o - -Y bth.pns==1", "^"),
        ("-o /no/such/folder.csv", "cannot write"),
    ],
)
def test_wrong_usage_of_export_exits_2(words, message):
    done = ibwire_in_process("export", CAPTURE, *words.split())
    assert (done.returncode, done.stdout, message in done.stderr) == (2, "", True)


def test_rows_leave_as_they_arrive():
    command = [*IBWIRE, "export", "-", "-o", "-", "-e", "reth.va"]
    with subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(CAPTURE.read_bytes())
        shown = b""
        while shown.count(b"\n") <= len(list(ibwire.read(CAPTURE))):
            assert select.select([process.stdout], [], [], 30)[0], "rows were held back while the pipe stayed open"
            shown += process.stdout.read(4096)
    assert b"\n\n" not in shown
