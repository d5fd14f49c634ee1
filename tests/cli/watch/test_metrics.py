"""The metrics of `ibwire watch`."""

import http.client
import re
import shutil
import socket
import sys

import psutil
from prometheus_client.parser import text_string_to_metric_families

from support import PCAPS, run
from support.veth import wait_until
from support.watch_command import LOSS, RECORDS, encode, start_watch, watch_pipe


def parse(text):
    """Return each sample's value by its name and its labels other than the input."""
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return {
        " ".join([each.name, *(v for k, v in sorted(each.labels.items()) if k != "input")]): each.value
        for each in samples
    }


def test_they_are_served_on_loopback_and_follow_the_input():
    with start_watch("-", "--metrics", 0) as running:
        running.expect("/metrics")
        port = int(re.search(r"http://127.0.0.1:(\d+)/metrics", running.stderr)[1])
        assert [each.laddr for each in psutil.Process(running.process.pid).net_connections()] == [("127.0.0.1", port)]

        def scrape():
            connection = http.client.HTTPConnection("127.0.0.1", port)
            connection.request("GET", "/metrics")
            with connection.getresponse() as response:
                return parse(response.read().decode())

        before = scrape()
        running.write(encode(RECORDS))
        wait_until(lambda: scrape()["ibwire_resent_packets_total"] == 37)
        running.expect('"loss.nak"')
        after = scrape()
        running.process.stdin.close()
        assert running.end(None) == 0
    names = "ibwire_findings_total loss.nak warning", "ibwire_naks_total", "ibwire_frames_total"
    assert [(before[each], after[each]) for each in names] == [(0, 1), (0, 2), (0, 350)]
    assert "ibwire_capture_dropped_packets_total" not in after


def test_the_file_has_the_same_series_whatever_the_traffic(tmp_path):
    found = []
    for path in LOSS, PCAPS / "rxe-allreduce-stopped.pcap.gz":
        watch_pipe(path, "--metrics-file", tmp_path / "ibwire.prom", "--save", tmp_path / "out")
        found.append(parse((tmp_path / "ibwire.prom").read_text()))
    assert found[0].keys() == found[1].keys()
    assert (found[0]["ibwire_saved_files_total"], found[0]["ibwire_frames_total"]) == (1, 350)
    assert found[1]["ibwire_findings_total job.hang error"] == 1


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = watch_pipe(LOSS, "--metrics", port)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == f"ibwire: cannot serve metrics on 127.0.0.1:{port}: Address already in use\n"


def test_the_file_never_replaces_a_capture_or_the_hosts(tmp_path):
    shutil.copy(LOSS, tmp_path / "a")
    (tmp_path / "hosts").write_text("192.0.2.1 node7\n")
    assert "would replace a capture" in watch_pipe(LOSS, "--metrics-file", tmp_path / "a").stderr
    assert (
        "also the input" in watch_pipe(LOSS, "--metrics-file", tmp_path / "hosts", "--hosts", tmp_path / "hosts").stderr
    )
    assert ((tmp_path / "a").read_bytes(), (tmp_path / "hosts").read_text()) == (LOSS.read_bytes(), "192.0.2.1 node7\n")


def test_a_file_that_can_no_longer_be_written_is_said_once_and_stops_nothing(tmp_path):
    (folder := tmp_path / "metrics").mkdir()
    with start_watch("-", "--metrics-file", folder / "ibwire.prom") as running:
        running.expect('"interval"')
        folder.rename(tmp_path / "moved")
        running.write(encode(RECORDS))
        running.expect('"loss.nak"')
        running.process.stdin.close()
        assert running.end(None) == 2
    assert running.err == [f"ibwire: {folder / 'ibwire.prom'}: cannot write: No such file or directory\n"]


def test_the_library_is_imported_only_for_metrics():
    assert (
        run(sys.executable, "-c", "import sys, ibwire.cli.watch; print('prometheus_client' in sys.modules)")
        == "False\n"
    )
