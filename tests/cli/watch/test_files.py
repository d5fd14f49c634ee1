"""`ibwire watch` on a file that grows, and on rings of files."""

import gzip
import os
import signal
import sys
import time

import pytest

from ibwire.capture.following import Follower
from ibwire.capture.reader import read_records

from support import PCAPS
from support.veth import Running, wait_until
from support.watch_command import LOSS_FRAMES, RECORDS, encode, list_events, start_watch, wait_for_frames


def end(running):
    assert running.end() == 0, running.stderr
    (report,) = list_events(running, "report")
    return report


@pytest.mark.parametrize("format", ["pcap", "pcapng"])
def test_a_file_is_followed_from_when_it_is_empty(format, tmp_path):
    data = encode(RECORDS, format)
    with (tmp_path / "a.pcap").open("wb", buffering=0) as file, start_watch(file.name) as running:
        running.expect("it has no frames yet")
        for start in range(0, len(data), 50_001):
            file.write(data[start : start + 50_001])
            time.sleep(0.06)
        wait_for_frames(running, len(RECORDS))
        assert [(each["code"], each["frames"]) for each in end(running)["findings"]] == [("loss.nak", LOSS_FRAMES)]
    assert len(running.err) == 1


@pytest.mark.parametrize("pattern", ["", "ring*"], ids=["directory", "glob"])
def test_a_ring_that_reuses_and_compresses_its_files_is_one_capture(pattern, tmp_path):
    (tmp_path / "ring.log").write_text("This file is no capture, and is left alone.")
    with start_watch(tmp_path / pattern, "--save", tmp_path, "--after", 0) as running:
        for at, start in enumerate(range(0, len(RECORDS), 50)):
            (tmp_path / f"ring{at % 3}").write_bytes(encode(RECORDS[start : start + 50]))
            if at:
                before = tmp_path / f"ring{(at - 1) % 3}"
                before.with_suffix(".gz").write_bytes(gzip.compress(before.read_bytes()))
                before.unlink()
            wait_for_frames(running, start + 50)
        running.expect('"saved"')
        time.sleep(0.3)
        report = end(running)
    assert [each["frames"] for each in report["files"]] == [50] * 7
    (finding,) = report["findings"]
    assert finding["frames"] == [(each - 1) % 50 + 1 for each in LOSS_FRAMES]
    assert finding["files"] == [str(tmp_path / f"ring{(each - 1) // 50}") for each in LOSS_FRAMES]
    assert len(running.err) == 1


def test_files_that_are_there_are_read_in_order_of_time_and_a_damaged_one_stops_nothing(tmp_path):
    (tmp_path / "c.pcap").write_bytes(encode(RECORDS[:100]) + b"\xff" * 64)
    (tmp_path / "a.pcap.gz").write_bytes(gzip.compress(encode(RECORDS[100:200])))
    (tmp_path / "b.pcap").write_bytes(encode(RECORDS[200:]))
    with start_watch(tmp_path) as running:
        wait_for_frames(running, len(RECORDS))
        assert running.end() == 2
    (report,) = list_events(running, "report")
    assert [os.path.relpath(each["name"], tmp_path) for each in report["files"]] == ["c.pcap", "a.pcap.gz", "b.pcap"]
    assert "c.pcap: frame 101: " in running.stderr


def test_a_file_that_is_overwritten_before_its_end_is_read_is_a_warning(tmp_path):
    (tmp_path / "a.pcap").write_bytes(encode(RECORDS[:100]))
    with start_watch(tmp_path) as running:
        wait_for_frames(running, 100)
        running.process.send_signal(signal.SIGSTOP)
        (tmp_path / "a.pcap").write_bytes(encode(RECORDS[200:]))
        running.process.send_signal(signal.SIGCONT)
        wait_for_frames(running, 250)
        assert end(running)["frames"] == 250
    assert "a.pcap was overwritten while it was read" in running.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_silence_is_a_fault_only_while_the_file_has_a_writer(tmp_path):
    data = encode(list(read_records(PCAPS / "rxe-allreduce-healthy.pcap.gz"))[:1500])
    with (
        (tmp_path / "closed.pcap").open("wb") as one,
        (tmp_path / "open.pcap").open("wb", buffering=0) as other,
        start_watch(one.name) as closed,
        start_watch(other.name) as running,
    ):
        closed.expect("following"), running.expect("following")
        one.write(data), one.close()
        wait_for_frames(closed, 1500)
        other.write(data)
        running.expect('"job.hang"')
        assert {each["severity"] for each in end(closed)["findings"]} == {"info"}


def test_a_file_has_no_writer_until_it_has_changed_even_if_it_is_empty(tmp_path):
    with (path := tmp_path / "a.pcap").open("wb"):
        for age, expected in (60, False), (-60, True):
            os.utime(path, (time.time() - age,) * 2)
            assert Follower(str(tmp_path), print).has_writer() == expected


def test_a_signal_before_the_first_file_ends_it(tmp_path):
    with start_watch(tmp_path) as running:
        running.expect("it has no frames yet")
        assert end(running)["frames"] == 0


@pytest.mark.parametrize(
    "writer",
    [
        "tcpdump -i rx0 --immediate-mode -s 2000 -U -Z root -C 1 -W 2 -w {}/ring.pcap",
        "tcpdump -i rx0 --immediate-mode -s 2000 -U -Z root -G 1 -w {}/ring-%H%M%S.pcap",
        "dumpcap -i rx0 -b filesize:1000 -b files:2 -w {}/ring.pcapng",
    ],
    ids=["tcpdump-size", "tcpdump-time", "dumpcap"],
)
def test_the_rings_of_real_programs_are_read_whole(namespace, writer, tmp_path):
    words = [each.format(tmp_path) for each in writer.split()]
    with Running(*namespace.enter, *words) as program, start_watch(tmp_path) as running:
        program.expect("listening on" if words[0] == "tcpdump" else "File: ")
        running.expect("following")
        # Padding between the parts of the capture makes the ring go round.
        for at in range(7):
            namespace.send([*(each.data for each in RECORDS[50 * at : 50 * at + 50]), *[bytes(1500)] * 350])
            wait_for_frames(running, 400 * (at + 1))
            time.sleep(0.15)
        wait_until(lambda: list_events(running, "finding"))
        report = end(running)
    assert (report["frames"], len(report["files"]) > 1) == (2800, True)
    assert [each["code"] for each in report["findings"] if each["severity"] != "info"] == ["loss.nak"]
    assert len(running.err) == 1
