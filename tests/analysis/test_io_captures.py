"""I/Os of real captures: against the guest kernel's trace, against tshark, and with parts of the capture taken away."""

import io
import json
import re
import sys
from collections import Counter
from functools import cache
from random import Random

import polars as pl
import pytest

import ibwire
from ibwire.capture.writer import write_records
from ibwire.headers import MAD

from support import PCAPS, SHARED, ibwire_command, needs_program, needs_shared, run, shared_captures
from support.conversations import Tape, alarms, finding, pair, says, write
from support.in_process import output_of
from support.storage import frames_of, path_of

# By recording: its alarms that are about storage, and how many commands failed and never completed.
RECORDINGS = {
    "nvme-load": ({}, 0, 0),
    "nvme-errors": ({"io.refused", "io.failed", "io.slow"}, 5, 0),
    "nvme-loss": ({"io.slow"}, 0, 0),
    "nvme-target-gone": ({"io.keep_alive", "io.incomplete"}, 0, 5),
    "nfs3": ({"io.failed"}, 4, 0),
    "nfs4": ({"io.failed"}, 4, 0),
    "iser": ({"io.failed"}, 3, 0),
    "srp": ({"io.failed"}, 6, 0),
}
each_recording = pytest.mark.parametrize("name", RECORDINGS)
# Linux's names that are not the operation's own.
LINUX_NAMES = {"async_event": "async_event_request", "OPEN_NOATTR": "OPEN"}
LINUX_V4_NAMES = dict.fromkeys(("FSINFO", "LOOKUP_ROOT", "PATHCONF", "SERVER_CAPS", "STATFS"), "GETATTR")
PLACES = ["connection", "start_ns", "first_frame", "first_file", "last_frame", "last_file", "held_frame", "held_file"]


@cache
def list_ios(name):
    return ibwire.io(path_of(name)).collect()


def list_alarms(report):
    return {code for code in alarms(report) if code.startswith(("io.", "flow.", "job."))}


def as_file(records):
    write_records(file := io.BytesIO(), records, format="pcap")
    return io.BytesIO(file.getvalue())


@each_recording
def test_counts_and_statuses_are_the_kernels(name):
    truth, rows = json.loads((PCAPS / f"rxe-{name}.truth.json").read_text()), list_ios(name)
    names, commands = LINUX_NAMES | (LINUX_V4_NAMES if name == "nfs4" else {}), Counter()
    for command, count in truth["commands"].items():
        commands[names.get(command, command).lower()] += count
    assert Counter(each.removeprefix("opcode ").lower().replace(" ", "_") for each in rows["operation"]) == commands
    done = rows.filter(pl.col("status_code").is_not_null())
    spell = {"nvm": "{0:#06x}", "nfs": "{0}"}.get(name[:3], "{1}").format
    statuses = (spell(code, status.partition(":")[0]) for code, status in done["status_code", "status"].rows())
    assert Counter(statuses) == truth["statuses"]
    moves = {way: rows.filter(pl.col("operation").str.contains(f"(?i)^{way}(_10)?$")) for way in truth["bytes"]}
    assert {way: each["length"].sum() for way, each in moves.items()} == truth["bytes"]
    for each in moves.values():
        assert each.filter(
            ~pl.col("failed"), pl.col("length") != pl.col("inline_bytes") + pl.col("rdma_bytes")
        ).is_empty()
    assert rows["note"].null_count() == len(rows)


@each_recording
def test_the_findings_are_what_the_guest_did(name):
    report, (codes, failed, incomplete) = ibwire.analyze(path_of(name)), RECORDINGS[name]
    assert list_alarms(report) == set(codes)
    totals = [sum(getattr(each, key) for each in report.storage) for key in ("commands", "failed", "incomplete")]
    assert (totals, report.jobs) == ([len(list_ios(name)), failed, incomplete], ())


@pytest.mark.parametrize(
    ("name", "code", "phrases"),
    [
        ("nvme-errors", "io.refused", ["Connect Invalid Parameters"]),
        ("nvme-errors", "io.slow", ["535.3 ms went to the target"]),
        ("nvme-loss", "io.slow", ["2.155 s to the ACK timeout of frame 1930"]),
        ("nvme-target-gone", "io.keep_alive", ["the transport had failed first"]),
        ("nvme-target-gone", "io.incomplete", ["4 commands", "acknowledged 3 of them"]),
        ("srp", "cm.reject", ["SRP", "channel limit reached"]),
    ],
)
def test_a_finding_says_what_happened(name, code, phrases):
    says(finding(ibwire.analyze(path_of(name)), code), *phrases)


def test_each_packet_that_was_dropped_held_its_io():
    lost = json.loads((PCAPS / "rxe-nvme-loss.truth.json").read_text())["lost_frames"]
    frames, held = frames_of("nvme-loss"), set(list_ios("nvme-loss").filter(pl.col("recovery_ns") > 0)["io"])
    numbers = [frames[each - 1]["io.number"] for each in lost if frames[each - 1]["bth.opcode"] != 0x11]
    assert len(numbers) == 8
    assert held >= set(numbers)


@each_recording
def test_the_handshake_is_not_needed(name):
    records = (each._record for each in frames_of(name) if MAD not in each.packet)
    assert ibwire.io(as_file(records)).collect().drop(PLACES).equals(list_ios(name).drop(PLACES))


@pytest.mark.parametrize("name", ["nvme-load", "nfs4", "iser", "srp"])
@pytest.mark.parametrize("view", ["drops", "snap 96", "snap 128", "snap 200", "initiator", "target", "middle"])
def test_a_partial_view_has_no_false_figure_and_no_new_alarm(name, view):
    random, frames = Random(1), frames_of(name)
    keeps = {
        "drops": lambda frame: random.random() > 0.05,
        "initiator": lambda frame: frame["ipv4.src"] == "192.0.2.1",
        "target": lambda frame: frame["ipv4.src"] == "192.0.2.2",
        "middle": lambda frame: 300 < frame.number < 900,
    }.get(view, lambda frame: True)
    snap = int(view[5:]) if view.startswith("snap") else None
    records = [
        each._record._replace(data=each._record.data[:snap]) for each in frames if each.number == 1 or keeps(each)
    ]
    rows = ibwire.io(as_file(records)).collect()
    both = rows.join(list_ios(name), on="start_ns", suffix="_true")
    for column in ("latency_ns", "target_ns", "length", "rdma_bytes", "status_code", "failed"):
        assert both.filter(pl.col(column) != pl.col(f"{column}_true")).is_empty(), column
    assert len(rows) > 10 or view in ("snap 96", "target")
    report, (codes, failed, _) = ibwire.analyze(as_file(records)), RECORDINGS[name]
    assert list_alarms(report) <= {*codes, *["io.unknown"] * bool(failed)}
    if len(rows) == len(list_ios(name)):
        assert sum(each.failed + each.unknown for each in report.storage) >= failed


def test_a_status_that_may_be_routine_is_counted_as_unknown():
    records = [each._record._replace(data=each._record.data[:128]) for each in frames_of("iser")]
    report = ibwire.analyze(as_file(records))
    assert (report.storage[0].failed, report.storage[0].unknown) == (0, 4)
    assert "whether 4 commands failed" in finding(report, "io.unknown").message


def test_the_mean_length_is_of_the_lengths_that_are_known():
    whole = ibwire.analyze(path_of("nfs4")).storage[0]
    lengths = list_ios("nfs4").filter(pl.col("length") > 0)["length"]
    assert whole.mean_length == int(lengths.mean())
    records = [each._record._replace(data=each._record.data[:256]) for each in frames_of("nfs4")]
    assert ibwire.analyze(as_file(records)).storage[0].operations["READ"].mean_length is None


@pytest.mark.parametrize("name", ["nvme-load", "nfs3", "srp"])
@pytest.mark.parametrize("skew_ms", [3, 40, -40])
def test_two_clocks_give_no_false_alarm(name, skew_ms):
    def shift(frame):
        return frame._record._replace(time_ns=frame.time_ns + skew_ms * 10**6 * (frame["ipv4.src"] == "192.0.2.1"))

    report = ibwire.analyze(as_file(sorted(map(shift, frames_of(name)), key=lambda each: each.time_ns)))
    assert list_alarms(report) <= {*RECORDINGS[name][0], "io.skew", "io.unknown"}
    if skew_ms > 0:
        assert "io.skew" in list_alarms(report)
        assert max(report.storage, key=lambda each: each.commands).latency_ns is None


def test_a_finding_in_a_window_does_not_offer_a_number_of_the_whole_capture():
    whole, part = (finding(ibwire.analyze(path_of("nvme-errors"), start=each), "io.slow") for each in (None, 1.8))
    assert "io.number == 38" in whole.advice
    assert "io.number" not in part.advice


@needs_program("tshark")
@pytest.mark.parametrize(("name", "field", "least"), [("nvme-load", "nvme.cmd_latency", 150), ("nfs3", "rpc.time", 30)])
def test_wiresharks_latencies_are_tsharks(name, field, least):
    # tshark dates an NFS WRITE by the end of its data, and has the time of a long reply in another frame.
    lines = run("tshark", "-2", "-r", path_of(name), "-Y", field, "-T", "fields", "-e", "frame.number", "-e", field)
    theirs = {int(frame): float(value.split(",")[0]) for frame, value in map(str.split, lines.splitlines())}
    ours = {each.number: float(each[field]) for each in ibwire.read(path_of(name), filter=field)}
    skipped = set(list_ios(name).filter(pl.col("operation") == "WRITE")["last_frame"])
    frames = theirs.keys() & ours.keys() - skipped
    assert len(frames) > least
    assert {each: ours[each] for each in frames} == pytest.approx({each: theirs[each] for each in frames}, rel=1e-6)


@needs_shared
def test_a_hardware_capture_with_no_handshake():
    capture = SHARED / "public" / "rocev2-hw-nvmeof-io.pcap"
    rows, report = ibwire.io(capture).collect(), ibwire.analyze(capture)
    assert Counter(rows["operation"]) == {"Keep Alive": 7, "Write": 2, "Flush": 1}
    assert rows.filter(pl.col("first_frame") == 29)["latency_ns", "inline_bytes", "unit"].rows() == [
        (253_000, 4096, 800)
    ]
    assert ([each.queue for each in report.storage], alarms(report), rows["failed"].any()) == ([0, 50, 55], {}, False)


@pytest.mark.parametrize("capture", shared_captures())
def test_only_storage_is_taken_for_storage(capture):
    report = ibwire.analyze(capture)
    assert bool(report.storage) == bool(re.search("nvme|nfs", capture.name))
    assert not (report.storage and list_alarms(report))


def test_the_command_lists_sums_and_exports(tmp_path):
    text = output_of("io", path_of("nvme-errors"))
    assert re.search(r"\n +246 +1\.557024 +33 +4 +Read +4,096 .* Capacity Exceeded\n", text)
    assert text.endswith(output_of("io", path_of("nvme-errors"), "--summary"))
    output_of("io", path_of("nvme-errors"), "-o", output := tmp_path / "io.parquet")
    assert pl.read_parquet(output).equals(list_ios("nvme-errors"))
    assert len(ibwire.io(path_of("nvme-errors"), connection="0x13").collect()) == 15


def test_a_capture_without_storage_has_an_empty_table_and_a_warning():
    done = ibwire_command("io", PCAPS / "rxe-loss.pcap.gz", "-o", "-")
    assert (done.returncode, done.stdout) == (0, ",".join(list_ios("iser").columns) + "\n")
    assert "no NVMe-oF, NFS, iSER or SRP command" in done.stderr


@pytest.mark.parametrize(
    ("operation", "directions", "snap", "options", "has_hint"),
    [
        ("write", 1, 70, (), False),
        ("send", 2, None, (), False),
        ("send", 1, None, (), True),
        ("send", 2, 70, (), True),
        ("send", 1, None, ("-d", "infiniband,none"), False),
    ],
)
def test_it_suggests_naming_the_protocol_only_where_that_may_help(
    operation, directions, snap, options, has_hint, tmp_path
):
    tape, link = Tape(), pair()
    for _ in range(3):
        request = link.send(bytes(200)) if operation == "send" else write(link, 200)
        tape.add(*[*request, request.ack()][:directions], snap=snap)
    warnings = ibwire_command("io", tape.save(tmp_path / "a.pcap"), *options).stderr
    assert ("no NVMe-oF" in warnings, "-d" in warnings) == (True, has_hint)


def test_analyze_has_storage_in_its_json_and_on_its_page_and_needs_no_polars(tmp_path):
    page = tmp_path / "page.html"
    code = "import sys, ibwire.cli; sys.modules['polars'] = None; ibwire.cli.main()"
    (admin, _) = json.loads(run(sys.executable, "-c", code, "analyze", path_of("nvme-load"), "--json", "--html", page))[
        "storage"
    ]
    assert admin.items() >= {"protocol": "nvme", "connection": 1, "commands": 25, "failed": 0, "incomplete": 0}.items()
    assert all(each in page.read_text() for each in ("I/O latency", "Queue depth", "io.number == "))


def test_the_ios_before_damage_are_listed_and_no_file_is_left(tmp_path):
    whole = as_file(each._record for each in frames_of("nvme-load") if each.number <= 200).getvalue()
    (damaged := tmp_path / "damaged.pcap").write_bytes(whole + b"\xff" * 32)
    done = ibwire_command("io", damaged, "-o", "-")
    assert (done.returncode, "frame 201" in done.stderr) == (2, True)
    assert len(done.stdout.splitlines()) == 1 + len(ibwire.io(io.BytesIO(whole)).collect()) > 10
    assert ibwire_command("io", damaged, "-o", tmp_path / "out.csv").returncode == 2
    assert not (tmp_path / "out.csv").exists()
