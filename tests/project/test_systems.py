"""The command on a system that lacks what only Unix has, as Windows does."""

import subprocess
import sys

import click
import pytest

from ibwire import cli

from support import PCAPS

CAPTURE = PCAPS / "rxe-rnr-nak.pcap"
# The standard modules come first, since they choose what they use by the name of the platform.
WITHOUT_UNIX = """
import os, select, signal, subprocess, sys, multiprocessing.connection
for name in "fcntl grp pty pwd resource termios tty".split():
    sys.modules[name] = None
for module, names in (
    (os, "fchmod fchown fork get_blocking geteuid getuid killpg mkfifo sched_getaffinity setsid O_NONBLOCK"),
    (os, "pread preadv pwrite writev O_NOFOLLOW"),
    (signal, "SIGALRM SIGHUP SIGKILL SIGPIPE ITIMER_REAL pthread_sigmask setitimer"),
):
    for name in names.split():
        vars(module).pop(name, None)
os.process_cpu_count = os.cpu_count  # as Python defines it without sched_getaffinity
from ibwire.cli import main
main()
"""


def without_unix(*words, **options):
    return subprocess.run([sys.executable, "-c", WITHOUT_UNIX, *words], capture_output=True, timeout=120, **options)


def commands(command=cli.command, words=()):
    yield words
    if isinstance(command, click.Group):
        for name in command.list_commands(click.Context(command)):
            # Loading a scenario here would declare its headers for every other test.
            yield from [(*words, name)] if words else commands(command.load(name), (name,))


@pytest.mark.parametrize("words", list(commands()), ids=" ".join)
def test_every_command_has_its_help(words):
    done = without_unix(*words, "--help")
    assert (done.returncode, done.stderr, done.stdout[:6]) == (0, b"", b"Usage:")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["dissect", CAPTURE], "RNR NAK"),
        (["dissect", "-"], "RNR NAK"),
        (["check", CAPTURE], "no errors"),
        (["analyze", CAPTURE, "--html", "page.html"], "nak.rnr"),
        (["export", "-", "-o", "-", "-e", "icrc.status"], "good"),
        (["stats", CAPTURE], "192.0.2.1"),
        (["topology", PCAPS / "ibsim-irregular-diags.pcap.gz"], "6 switches"),
        (["fuzz", "-o", "corpus.pcapng", "--cases", "3"], "3 cases"),
        (["simulate", "credits", "--duration", "10us", "-o", "out.pcapng"], "frames in out.pcapng"),
    ],
    ids=lambda each: each[0] if isinstance(each, list) else "",
)
def test_captures_are_read_and_written(words, expected, tmp_path):
    done = without_unix(*words, input=CAPTURE.read_bytes(), cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, b"")
    assert expected.encode() in done.stdout


def test_captures_are_rewritten_and_compared(tmp_path):
    without_unix("rewrite", CAPTURE, "other.pcap", "--set", "bth.dest_qp=0x77", cwd=tmp_path, check=True)
    done = without_unix("diff", CAPTURE, "other.pcap", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (1, b"")
    assert b"bth.dest_qp" in done.stdout


@pytest.mark.parametrize(
    ("words", "refused"),
    [
        (["fuzz", "--target", "builtins:len"], "running a target"),
        (["fuzz", "--run", "true"], "running a target"),
        (["watch", CAPTURE], "watch"),
        (["view", CAPTURE], "view"),
        (["dissect", "-i", "lo"], "-i"),
    ],
)
def test_what_needs_unix_is_refused_with_the_systems_that_can(words, refused, tmp_path):
    done = without_unix(*words, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, b"")
    assert done.stderr.decode().startswith(f"ibwire: {refused} needs Linux or macOS")


def test_importing_ibwire_leaves_the_capture_readers_until_they_are_used():
    code = "import sys, ibwire; assert 'ibwire.capture.reader' not in sys.modules; ibwire.read, ibwire.write"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
