"""`ibwire watch` on a pipe: its findings, its outputs and its ends."""

import fcntl
import json
import os
import pty
import re
import select
import signal
import struct
import subprocess
import sys
import termios
import time

import psutil
import pytest

from ibwire import analyze, cli

from support import IBWIRE, PCAPS, ibwire_command, shared_captures
from support.in_process import ibwire_in_process
from support.veth import PATIENCE, Running, wait_until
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

BUNDLED = [pytest.param(each, id=each.name) for each in sorted(PCAPS.glob("*.pcap*"))]


@pytest.mark.parametrize("path", [*BUNDLED, *shared_captures()])
def test_each_capture_ends_with_the_findings_and_the_status_of_analyze(path):
    watched, analyzed = watch_pipe(path, "--json"), ibwire_in_process("analyze", path, "--json")
    (report,), expected = list_events(watched, "report"), json.loads(analyzed.stdout)
    renamed = json.dumps(report["findings"]).replace(report["files"][0]["name"], str(path))
    assert (json.loads(renamed), watched.returncode) == (expected["findings"], analyzed.returncode)
    assert {each["code"] for each in list_events(watched, "finding")} == {each["code"] for each in report["findings"]}


def test_the_text_ends_with_the_report_of_analyze():
    watched, analyzed = (ibwire_command(name, "-", input=encode(RECORDS)) for name in ("watch", "analyze"))
    assert watched.stdout.endswith(analyzed.stdout)
    assert (watched.returncode, watched.stderr) == (0, b"")


@pytest.mark.parametrize(
    "words", [["--connection", "0x20"], ["-Y", "frame.number < 100"], ["--lossless"], ["--hosts", "hosts"], ["-V"]]
)
def test_options_mean_what_they_do_in_analyze(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hosts").write_text("192.0.2.1 node7\n")
    watched, analyzed = watch_pipe(LOSS, *words), ibwire_in_process("analyze", LOSS, *words)

    def keep(text):
        return [line for line in text.splitlines() if "Packets: " not in line]

    expected = keep(analyzed.stdout)[1:]
    assert (keep(watched.stdout)[-len(expected) :], watched.returncode) == (expected, analyzed.returncode)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda each: each.name)
def test_a_finding_comes_once_while_the_pipe_is_open_and_a_signal_gives_the_report(number):
    with start_watch("-", start_new_session=True) as running:
        running.write(encode(RECORDS))
        running.expect('"loss.nak"')
        ticks = len(running.out)
        wait_until(lambda: len(running.out) > ticks + 5)
        # As a terminal or a service manager does, to every process.
        os.killpg(running.process.pid, number)
        assert running.end(None) == 130
    found = [(each["code"], each["frames"]) for each in list_events(running, "finding")]
    assert found == [("loss.nak", LOSS_FRAMES), ("capture.unexamined", [])]
    assert (json.loads(running.out[-1])["type"], json.loads(running.out[-1])["frames"]) == ("report", len(RECORDS))
    assert not running.err
    with pytest.raises(ProcessLookupError):
        os.killpg(running.process.pid, 0)


def test_a_signal_that_comes_twice_as_from_timeout_still_gives_the_report():
    with start_watch("-") as running:
        running.write(encode(RECORDS))
        wait_for_frames(running, len(RECORDS))
        running.process.terminate()
        time.sleep(0.02)
        assert running.end(signal.SIGTERM) == 130
    assert list_events(running, "report")[0]["frames"] == len(RECORDS)


def test_a_signal_before_the_first_byte_ends_it():
    with start_watch("-") as running:
        running.expect('"interval"')
        assert running.end() == 130
    assert list_events(running, "report")[0]["frames"] == 0


def test_an_interval_has_the_figures_of_its_connections():
    (interval,) = list_events(watch_pipe(LOSS, "--json"), "interval")
    assert (interval["frames"], interval["dropped"], interval["active"]) == (350, None, 1)
    (worst,) = interval["worst"]
    assert [(each["address"], each["qpn"]) for each in worst["ends"]] == [("192.0.2.1", 0x20), ("192.0.2.2", 0x1F)]
    assert (worst["counts"]["resent"], worst["counts"]["naks"]) == (37, 2)
    assert not list_events(watch_pipe(LOSS, "--json", "-q"), "interval")


def test_a_log_has_plain_lines_and_one_for_a_silence():
    with Running(*IBWIRE, "watch", "-", "--every", "50ms", stdin=subprocess.PIPE) as running:
        running.expect("no RDMA packets")
        time.sleep(0.3)
        running.write(encode(RECORDS))
        running.expect(" resent")
        running.process.stdin.close()
        assert running.end(None) == 0
    assert re.fullmatch(r"[\d-]{10} [\d:]{8} no RDMA packets\n", running.out[0])
    assert "no RDMA packets" not in running.out[1]
    assert re.search(r"^[\d-]{10} [\d:]{8}   worst 192.0.2.* → 192.0.2.*b/s, \d+ resent", running.stdout, re.MULTILINE)
    assert "\x1b" not in running.stdout


def test_a_terminal_has_a_table_that_fits_and_is_erased_at_the_end(tmp_path):
    (tmp_path / "hosts").write_text(f"192.0.2.1 {'a' * 60}.node7\n")
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    words = "watch", "-", "--every", "50ms", "--color", "never", "--hosts", tmp_path / "hosts"
    env = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")} | {"TERM": "xterm"}
    shown = b""

    def shows(text):
        nonlocal shown
        shown += os.read(screen, 1 << 16) if select.select([screen], [], [], 0)[0] else b""
        return re.search(text, shown)

    with Running(*IBWIRE, *words, stdin=subprocess.PIPE, stdout=terminal, env=env) as running:
        running.write(encode(RECORDS))
        wait_until(lambda: shows(rb"(?s)37 resent.*Worst at"))
        running.process.stdin.close()
        wait_until(lambda: shows(rb"Round trip"))
        assert running.end(None) == 0
    os.close(screen), os.close(terminal)
    lines = re.findall(r"\x1b\[\?7l(.*)\x1b\[\?7h", shown.decode())
    assert any(re.fullmatch(r"…a+\.node7 QP 0x20 → 192\.0\.2\.2 QP 0x1f +[\d.]+ \w?b/s[ \d]+", each) for each in lines)
    assert max(map(len, lines)) == 80
    report = shown.decode().rpartition("\x1b[?7h")[2].partition("\r\x1b[J")[2]
    assert "no errors, 1 warning" in report
    assert max(len(line) for line in report.splitlines() if line.startswith("  ")) <= 80


def test_a_terminal_does_not_get_a_last_finding_just_before_the_report_that_has_it(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    with subprocess.Popen(["cat", PCAPS / "rxe-injected-faults.pcap"], stdout=subprocess.PIPE) as cat:
        monkeypatch.setattr(sys, "argv", ["ibwire", "watch", f"/dev/fd/{cat.stdout.fileno()}", "--color", "never"])
        cli._run()
    titles = re.findall(r"\b(?:error|warning|info) (\w+\.\w+)", capsys.readouterr().out)
    assert sorted(titles) == sorted(each.code for each in analyze(PCAPS / "rxe-injected-faults.pcap").findings)


def test_a_stream_that_is_cut_short_is_a_warning_as_in_analyze():
    watched, analyzed = (ibwire_command(name, "-", input=encode(RECORDS)[:200_001]) for name in ("watch", "analyze"))
    assert watched.stdout.endswith(analyzed.stdout)
    assert (watched.returncode, watched.stderr) == (analyzed.returncode, analyzed.stderr)
    assert b"warning: standard input: frame " in watched.stderr


def test_damage_is_an_error_after_the_report_of_the_frames_before_it():
    done = ibwire_command("watch", "-", input=encode(RECORDS) + b"\xff" * 64)
    assert (done.returncode, b"(350 frames in" in done.stdout) == (2, True)
    assert re.fullmatch(rb"ibwire: standard input: frame 351: .*\n", done.stderr)


def test_a_writer_that_failed_gets_no_advice_on_where_to_capture():
    done = ibwire_command("watch", "-", input=b"")
    assert (done.returncode, done.stdout) == (2, b"")
    assert done.stderr == b"ibwire: standard input: not a capture: it is empty\n"


def test_rnr_naks_are_not_shown_as_the_naks_of_a_loss():
    with Running(*IBWIRE, "watch", "-", stdin=subprocess.PIPE) as running:
        running.write((PCAPS / "rxe-rnr-nak.pcap").read_bytes())
        running.expect("  worst ")
    assert re.search(r"  worst .*b/s, 5 resent, 5 RNR NAKs\n", running.stdout)


def test_a_reader_that_closes_the_output_ends_it_quietly():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*IBWIRE, "watch", "-", "--json", "--every", "50ms"], **pipes) as process:
        assert process.stdout.readline()
        process.stdout.close()
        assert (process.wait(PATIENCE), process.stderr.read()) == (0, b"")


def test_falling_behind_is_a_warning_with_the_amount():
    def stamp(records, age):
        return [each._replace(time_ns=time.time_ns() - age) for each in records]

    with start_watch("-") as running:
        running.write(encode(stamp(RECORDS[:10], 0)))
        wait_for_frames(running, 10)
        late = stamp(RECORDS[10:], 0)
        psutil.Process(running.process.pid).suspend()
        time.sleep(2.5)
        psutil.Process(running.process.pid).resume()
        for each in late:
            running.write(encode([each])[24:])
            time.sleep(0.005)
        running.expect("behind")
    assert re.match(r"ibwire: warning: the analysis is [\d.]+ s behind", running.stderr)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "give -i and an interface"),
        ("a.pcap b.pcap", "put its glob in quotes"),
        ("-i rx0 udp", "a filter goes after -f: 'udp' is too much"),
        ("- --every 0", "--every: '0' is not between 50ms and 3600s"),
        ("- --dut 10.0.0.1", "--dut needs --lossless"),
        ("- --on loss", "--on needs --save"),
        ("- --ring 1GB", "--ring needs --save"),
        ("- --save out --on loss.nack", "did you mean loss.nak"),
        ("- --save out --on-filter rdma.retransmission", "cannot use rdma.retransmission; --on takes a finding"),
        ("- --save -", "--save: name a directory"),
        ("- --metrics 65536", "is not a port"),
        ("- -Y rdma.retransmission", "cannot use rdma.retransmission"),
        ("gone.pcap", "gone.pcap: cannot read: No such file or directory"),
    ],
)
def test_wrong_usage_makes_nothing(line, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = ibwire_in_process("watch", *line.split())
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert message in done.stderr
