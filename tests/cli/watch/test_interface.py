"""`ibwire watch -i`, on a veth pair in a namespace of its own."""

import re
import signal
import subprocess
import time

import psutil
import pytest

import ibwire

from support import IBWIRE, PCAPS
from support.veth import PATIENCE, SNIFFERS, wait_until
from support.watch_command import LOSS_FRAMES, RECORDS, list_events, wait_for_frames

FRAMES = [each.data for each in RECORDS]


@SNIFFERS
def test_loss_is_reported_within_two_seconds(namespace, sniffer):
    def measure():
        with namespace.start("watch", "--sniffer", sniffer, "--json") as running:
            running.expect('"interval"')
            namespace.send(FRAMES)
            sent = time.monotonic()
            running.expect('"loss.nak"')
            delay = time.monotonic() - sent
            running.end()
        return delay

    # Other work on the machine can only make it later.
    assert any(measure() < 2 for _ in range(5))


@SNIFFERS
def test_the_frames_of_a_loss_are_saved(namespace, sniffer, tmp_path):
    with namespace.start("watch", "--json", "--save", tmp_path, "--sniffer", sniffer) as running:
        running.expect('"interval"')
        namespace.send(FRAMES)
        running.expect('"loss.nak"')
        running.expect('"saved"')
        assert running.end() == 0
    (saved,) = list_events(running, "saved")
    frames = list(ibwire.read(saved["path"]))
    assert [frames[each - 1].data for each in saved["triggers"][0]["frames"]] == [
        FRAMES[each - 1][:512] for each in LOSS_FRAMES
    ]
    assert [each.code for each in ibwire.analyze(saved["path"]).findings if each.severity != "info"] == ["loss.nak"]
    assert not namespace.list_processes()


@SNIFFERS
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda each: each.name)
def test_a_signal_is_the_normal_end_and_an_error_gives_status_1(namespace, sniffer, number):
    with namespace.start("watch", "--json", "--every", "100ms", "-s", 0, "--sniffer", sniffer) as running:
        namespace.replay(PCAPS / "rxe-remote-access-error.pcap")
        running.expect('"nak.')
        assert running.end(number) == 1
    (report,) = list_events(running, "report")
    expected = ibwire.analyze(PCAPS / "rxe-remote-access-error.pcap").findings
    assert [each["code"] for each in report["findings"]] == [each.code for each in expected]
    assert not namespace.list_processes()


@SNIFFERS
def test_drops_are_counted_and_are_no_loss(namespace, sniffer):
    healthy = [each.data for each in ibwire.read(PCAPS / "rxe-allreduce-healthy.pcap.gz")]
    third = len(healthy) // 3
    with namespace.start("watch", "--json", "--every", "100ms", "-B", 1, "-s", 8000, "--sniffer", sniffer) as running:
        (program,) = (each for each in psutil.Process(running.process.pid).children() if each.name() == sniffer)
        program.suspend()
        # Frames that are no RDMA fill the buffer, so that the middle of the job is dropped.
        namespace.send([*healthy[:50], *[bytes(8000)] * 300, *healthy[50:third]])
        program.resume()
        wait_for_frames(running, 50)
        namespace.send(healthy[third:])
        if sniffer == "tcpdump":
            running.expect("the kernel dropped")
        time.sleep(0.5)
        assert running.end() == 0
    (report,) = list_events(running, "report")
    dropped = report["files"][0]["dropped"]
    assert 0 < dropped == len(healthy) + 300 - report["frames"] == list_events(running, "interval")[-1]["dropped"]
    assert re.search(r"the kernel dropped [\d,]+ packets from the capture. That is not loss", running.stderr)
    assert not [each for each in list_events(running, "finding") + report["findings"] if each["severity"] != "info"]


@SNIFFERS
def test_an_interface_that_goes_away_is_an_error_after_the_report(namespace, sniffer):
    with namespace.start("watch", "--json", "--every", "100ms", "--sniffer", sniffer) as running:
        namespace.send(FRAMES)
        wait_for_frames(running, len(FRAMES))
        namespace.run("ip", "link", "delete", "rx0")
        assert running.end(None) == 2
    assert list_events(running, "report")[0]["frames"] == len(FRAMES)
    assert running.err[-1].startswith(f"ibwire: rx0: {sniffer} has ended: ")


def test_an_interface_without_rdma_gets_advice_while_it_is_watched(namespace):
    with namespace.start("watch", "-q", "--every", "100ms") as running:
        namespace.send([bytes(100)])
        running.expect("rx0 has had no RDMA packet yet")
        time.sleep(0.3)
        assert running.end() == 0
    assert running.stderr.count("bypasses the kernel") == 1


def test_a_closed_output_leaves_no_process(namespace):
    command = [*namespace.enter, *IBWIRE, "watch", "-i", "rx0", "--json", "--every", "50ms"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.readline()
        process.stdout.close()
        assert process.wait(PATIENCE) == 0
    wait_until(lambda: not namespace.list_processes())
