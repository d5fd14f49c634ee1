"""`ibwire view` as a process: on a real pseudo-terminal, and without one."""

import os
import re
import select
import signal
import subprocess
import sys
import termios
from contextlib import contextmanager, suppress

import psutil
import pytest

from ibwire.capture.reader import read_records
from ibwire.capture.writer import write_records

from support import IBWIRE, PCAPS
from support.in_process import ibwire_in_process

LOSS = PCAPS / "rxe-loss.pcap.gz"
LEAVE_SCREEN = b"\x1b[?1049l"


class Terminal:
    def __init__(self, descriptor, process):
        self.descriptor, self.process, self.drawn = descriptor, process, b""

    def press(self, keys, expected):
        start = len(self.drawn)
        os.write(self.descriptor, keys)
        while not re.search(expected, self.drawn[start:]):
            assert select.select([self.descriptor], [], [], 60)[0], self.drawn[start:]
            self.drawn += os.read(self.descriptor, 1 << 16)

    def wait(self):
        with suppress(OSError):
            self.press(b"", b"never")
        return self.process.wait(60)


@contextmanager
def start(path, folder):
    own, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    environment = os.environ | {"TERM": "xterm", "TMPDIR": str(folder), "LINES": "24", "COLUMNS": "80"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([*IBWIRE, "view", path], cwd=folder, env=environment, **streams) as process:
        os.close(theirs)
        try:
            yield Terminal(own, process)
        finally:
            process.kill()
            with suppress(OSError):
                os.close(own)


def has_ended(process):
    with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
        process.wait(5)
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(("ending", "status"), [(b"q", 0), (b"\x03", 0), (signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_it_leaves_no_process_and_no_file(ending, status, tmp_path):
    with start(LOSS, tmp_path) as terminal:
        terminal.press(b"", b"1 warning")
        terminal.press(b"faeth.syndrome == 0x60\rj", b"2 of 350 frames shown")
        (worker,) = psutil.Process(terminal.process.pid).children()
        if isinstance(ending, bytes):
            os.write(terminal.descriptor, ending)
        else:
            terminal.process.send_signal(ending)
        assert terminal.wait() == status
        assert has_ended(worker)
        assert ending == signal.SIGKILL or LEAVE_SCREEN in terminal.drawn
        assert b"Traceback" not in terminal.drawn
    assert not list(tmp_path.iterdir())


def test_a_worker_that_is_killed_is_reported(tmp_path):
    with start(LOSS, tmp_path) as terminal:
        terminal.press(b"", b"1 warning")
        psutil.Process(terminal.process.pid).children()[0].kill()
        terminal.press(b"2", b"process that reads the capture has ended")
        terminal.press(b"q", re.escape(LEAVE_SCREEN))


def test_the_whole_screen_is_drawn_again_after_ctrl_z(tmp_path):
    with start(LOSS, tmp_path) as terminal:
        terminal.press(b"", b"1 warning")
        terminal.press(b"\x1a", re.escape(LEAVE_SCREEN))
        os.waitpid(terminal.process.pid, os.WUNTRACED)
        terminal.process.send_signal(signal.SIGCONT)
        terminal.press(b"", b"(?s)2 Findings.*Filter:.*quit")


def test_a_terminal_without_unicode_keeps_its_columns(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")
    with start(LOSS, tmp_path) as terminal:
        terminal.press(b"", b"1 warning")
    assert b"39300 ? 18515" in terminal.drawn
    assert rb"\u25" not in terminal.drawn


def test_damage_is_named_at_the_end_and_no_escape_of_the_capture_is_sent(tmp_path):
    records = [each._replace(comment="\x1b]0;title\x07") for each in read_records(LOSS)]
    write_records(path := tmp_path / "\x1b]0;name\x07.pcapng", records)
    path.write_bytes(path.read_bytes() + b"\xff" * 100)
    with start(path.name, tmp_path) as terminal:
        terminal.press(b"", b"frame 351")
        terminal.press(b"e", re.escape(rb"Comment: \x1b]0;title\x07"))
        os.write(terminal.descriptor, b"q")
        assert terminal.wait() == 2
    assert rb"ibwire: \x1b]0;name\x07.pcapng: frame 351" in terminal.drawn.rpartition(LEAVE_SCREEN)[2]
    assert b"\x1b]0;" not in terminal.drawn


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([LOSS], "view needs a terminal"),
        (["-"], "standard input: view cannot go back in a pipe"),
        (["fifo"], "fifo: view cannot go back in a pipe"),
        (["gone.pcap"], "gone.pcap: cannot read: No such file or directory"),
        (["empty.pcap"], "empty.pcap: not a capture: it is empty"),
        (["."], ".: cannot read: Is a directory"),
        ([LOSS, "-Y", "bth.pns"], "no field is called 'bth.pns'"),
    ],
)
def test_what_cannot_be_viewed_gets_a_message(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("fifo")
    (tmp_path / "empty.pcap").touch()
    done = ibwire_in_process("view", *words)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith(f"ibwire: {message}")


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "textual", None)
    done = ibwire_in_process("view", LOSS)
    assert done.returncode == 2
    assert re.fullmatch(r"ibwire: view needs the view extra: .* -m pip install 'ibwire\[view\]'\n", done.stderr)


def test_the_screen_starts_without_numpy():
    script = "import sys, ibwire.cli.view.app; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert "textual" in loaded
    assert not {"numpy", "polars", "lark"} & set(loaded)
