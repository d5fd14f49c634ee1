"""What the tests need from outside: shared captures, bundled captures and system programs."""

import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PCAPS = ROOT / "pcaps"
SHARED = ROOT.parent / "shared" / "captures"
IBWIRE = [sys.executable, "-m", "ibwire"]
# Options that keep tshark from guessing what a payload is.
_GUESSERS = "rpcordma smb_direct iser nvme-rdma smc lnet infiniband_sdp fcoib infiniband.eoib"
NO_GUESSING = [f"--disable-protocol={name}" for name in _GUESSERS.split()]

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the reference captures in ../shared")


def needs_program(name):
    return pytest.mark.skipif(shutil.which(name) is None, reason=f"needs {name} on the PATH")


def shared_captures():
    """Every reference capture, as parameters; one skipped parameter where there are none."""
    paths = sorted(SHARED.glob("*/*.pcap"))
    return [pytest.param(path, id=path.stem) for path in paths] or [pytest.param(None, marks=needs_shared)]


def run(*command, **options):
    """The standard output of a program that must succeed."""
    done = subprocess.run([os.fspath(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def ibwire_command(*words, **options):
    """Run the command as a user does; the result has `returncode`, `stdout` and `stderr`."""
    options.setdefault("text", not isinstance(options.get("input"), bytes))
    return subprocess.run([*IBWIRE, *map(str, words)], capture_output=True, **{"timeout": 120, **options})


def shared_table(name):
    with (SHARED / name).open() as file:
        return list(csv.DictReader(file, delimiter="\t"))
