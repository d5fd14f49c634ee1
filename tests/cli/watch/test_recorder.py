"""The flight recorder of `ibwire watch`."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

import ibwire
from ibwire.analysis.watch.saving import Folder
from ibwire.capture.reader import read_records

from support import IBWIRE, PCAPS, needs_program, run
from support.in_process import output_of
from support.watch_command import (
    LOSS,
    LOSS_FRAMES,
    RECORDS,
    encode,
    list_events,
    start_watch,
    wait_for_frames,
    watch_pipe,
)

SECOND = 10**9
START_NS = RECORDS[0].time_ns


def pad(count, time_ns, step_ns=0):
    """Return frames of 1,000 bytes that are no RDMA."""
    return [
        RECORDS[0]._replace(data=bytes(1000), wire_length=1000, time_ns=time_ns + at * step_ns) for at in range(count)
    ]


@pytest.fixture
def record(tmp_path):
    def watch(records, *words):
        (tmp_path / "in.pcap").write_bytes(encode(records))
        return watch_pipe(tmp_path / "in.pcap", "--save", tmp_path / "out", "--json", *words)

    return watch


def read_marked(saved, at=0):
    frames = list(ibwire.read(saved["path"]))
    assert (len(frames), Path(saved["path"]).stat().st_size) == (saved["frames"], saved["size"])
    return [frames[each - 1].data for each in saved["triggers"][at]["frames"]]


EVIDENCE = [RECORDS[each - 1].data for each in LOSS_FRAMES]


def test_a_file_has_the_time_before_and_after_and_its_own_frame_numbers(record):
    records = [*pad(100, START_NS - 100 * SECOND, SECOND), *RECORDS, *pad(100, START_NS + 2 * SECOND, SECOND)]
    (saved,) = list_events(record(records, "--before", "10s", "--after", "3s"), "saved")
    first, last = (RECORDS[LOSS_FRAMES[at] - 1].time_ns for at in (0, -1))
    expected = [each.time_ns for each in records if first - 10 * SECOND <= each.time_ns <= last + 3 * SECOND]
    assert [each.time_ns for each in ibwire.read(saved["path"])] == expected
    assert read_marked(saved) == EVIDENCE
    assert saved["triggers"][0]["input_frames"] == [100 + each for each in LOSS_FRAMES]


@needs_program("tshark")
def test_the_printed_filter_and_the_comments_lead_to_the_frames(tmp_path):
    text = watch_pipe(LOSS, "--save", tmp_path / "a b", "--before", 0, "--after", 0).stdout
    path, *words = shlex.split(" ".join(re.search(r"^saved (.*) \(.*\n  loss.nak: (.*)", text, re.MULTILINE).groups()))
    assert output_of("dissect", path, *words, "-e", "frame.number").split() == ["1", "22", "23", "99", "116", "117"]
    comments = run("tshark", "-r", path, "-Y", "frame.comment", "-T", "fields", "-e", "frame.comment")
    assert comments.splitlines() == [f"loss.nak, frame {each} of the input" for each in LOSS_FRAMES]


@pytest.mark.parametrize(
    ("words", "names"),
    [
        ([], ["loss.nak"]),
        (["--on", " Loss "], ["loss.nak"]),
        (["--on", "*.nak", "--on", "pause"], ["loss.nak"]),
        (["--on", "job.hang, loss"], ["loss.nak"]),
        (["--on", "error"], []),
        (["--on", "loss.timeout"], []),
        (["--on-filter", "aeth.kind == NAK"], ["filter"]),
        (["--on-filter", "bth.psn == 1", "--on", "info"], ["loss.nak"]),
    ],
)
def test_only_what_was_chosen_is_saved(record, words, names, tmp_path):
    saved = list_events(record(RECORDS, *words), "saved")
    assert [each["name"] for file in saved for each in file["triggers"]] == names
    assert len(list((tmp_path / "out").iterdir())) == len(saved)


def test_matches_that_are_close_share_a_file(record):
    done = record(
        pad(100, START_NS, SECOND), "--on-filter", "frame.number in {10, 11, 50}", "--before", 2, "--after", 2
    )
    found = [(each["frames"], each["triggers"][0]["frames"]) for each in list_events(done, "saved")]
    assert found == [(5, [3, 4]), (5, [3])]


def test_the_frames_around_a_nak_outlast_the_ring(record):
    records = [*pad(9000, START_NS), *RECORDS, *pad(20_000, RECORDS[-1].time_ns)]
    done = record(records, "--ring", "8MB", "--after", 5)
    (saved,) = list_events(done, "saved")
    assert (read_marked(saved), done.stderr) == (EVIDENCE, "")
    assert 4 << 20 < saved["size"] < 8 << 20
    # What was left out is not taken for loss.
    assert [each.code for each in ibwire.analyze(saved["path"]).findings] == ["loss.nak", "capture.dropped"]


def test_frames_that_have_left_the_ring_give_a_warning_and_no_file(record, tmp_path):
    timeouts = list(read_records(PCAPS / "rxe-timeout-at-a.pcap.gz"))
    done = record([*timeouts, *pad(3000, timeouts[-1].time_ns)], "--ring", "1MB")
    assert done.stderr == "ibwire: warning: loss.timeout was not saved: its frames had left the ring. Raise --ring\n"
    assert not list((tmp_path / "out").iterdir())


def test_a_file_that_is_too_large_keeps_what_is_nearest_to_the_finding(record):
    records = [*pad(2000, START_NS), *RECORDS, *pad(2000, RECORDS[-1].time_ns)]
    (saved,) = list_events(record(records, "--disk-limit", "1MB", "--after", 5), "saved")
    assert read_marked(saved) == EVIDENCE
    assert 200 << 10 < saved["size"] <= 256 << 10


def test_the_oldest_files_of_this_run_make_room_and_no_others(record, tmp_path):
    (earlier,) = list_events(record(RECORDS), "saved")
    (tmp_path / "out" / "notes").write_bytes(bytes(2 << 20))
    words = "--on-filter", "frame.number % 200 == 150", "--disk-limit", "1MB", "--before", 100, "--after", 40
    saved = list_events(record(pad(4000, START_NS, SECOND), *words), "saved")
    kept = {str(each) for each in (tmp_path / "out").iterdir()} - {earlier["path"], str(tmp_path / "out" / "notes")}
    assert (len({each["path"] for each in saved}), len(kept)) == (20, 7)
    assert kept == {each["path"] for each in saved[-7:]}
    assert sum(each["size"] for each in saved[-7:]) <= 1 << 20
    assert read_marked(earlier) == EVIDENCE
    assert (tmp_path / "out" / "notes").stat().st_size == 2 << 20


def test_a_name_that_is_taken_is_not_replaced_and_a_replaced_file_is_not_deleted(tmp_path):
    (tmp_path / "a-1.pcapng").symlink_to("nowhere")
    one, other = Folder(tmp_path, 10), Folder(tmp_path, 10)
    with one.create("a") as (first, file), other.create("a") as (second, _):
        file.write(b"mine")
        assert not first.exists()
    assert (first.name, second.name) == ("a-2.pcapng", "a-3.pcapng")
    first.write_bytes(b"the user's")
    one.make_room(10)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a-1.pcapng", "a-2.pcapng", "a-3.pcapng"]


def test_a_file_is_saved_and_announced_long_before_the_interval_ends(tmp_path):
    with start_watch("-", "--save", tmp_path, "--every", "60min") as running:
        running.write(encode(RECORDS))
        running.expect('"saved"')
    assert read_marked(list_events(running, "saved")[0]) == EVIDENCE


def test_the_file_of_a_hang_has_the_silence_that_shows_it(record):
    (saved,) = list_events(record(read_records(PCAPS / "rxe-allreduce-stopped.pcap.gz")), "saved")
    assert [each.code for each in ibwire.analyze(saved["path"]).findings if each.severity != "info"] == ["job.hang"]


def test_a_signal_saves_what_was_waiting_for_later_packets(tmp_path):
    with start_watch("-", "--save", tmp_path, "--after", "1h") as running:
        running.write(encode(RECORDS))
        wait_for_frames(running, len(RECORDS))
        running.expect('"loss.nak"')
        assert not list(tmp_path.iterdir())
        running.end()
    assert read_marked(list_events(running, "saved")[0]) == EVIDENCE


@needs_program("unshare")
@pytest.mark.parametrize(
    ("mount", "option", "cause", "has_report"),
    [
        ("ro", "--save .", ".: cannot write: Read-only file system", False),
        ("ro", "--metrics-file m.prom", "m.prom: cannot write: Read-only file system", False),
        ("size=64k", "--save .", ".: cannot write: No space left on device", True),
    ],
)
def test_a_folder_that_is_read_only_or_full_is_named_and_gets_no_part_of_a_file(
    mount, option, cause, has_report, tmp_path
):
    if subprocess.run(
        ["unshare", "--mount", "mount", "-t", "tmpfs", "tmpfs", tmp_path], capture_output=True
    ).returncode:
        pytest.skip("needs the privilege to mount a file system in a namespace")
    script = f'mount -t tmpfs -o {mount} tmpfs "$0" && cd "$0" && "$@" watch - {option}; echo "status $? $(ls -A)"'
    command = ["unshare", "--mount", "sh", "-c", script, tmp_path, *IBWIRE]
    done = subprocess.run(command, input=encode(RECORDS), capture_output=True)
    assert done.stderr.decode() == f"ibwire: {cause}\n"
    assert done.stdout.endswith(b"status 2 \n")
    assert (b"no errors, 1 warning" in done.stdout) == has_report
