"""The processes of --jobs."""

import os
import signal
import subprocess
import sys
import time

import polars as pl
import psutil
import pytest

from ibwire.capture.writer import write_records
from ibwire.table import parts

from support.in_process import ibwire_in_process
from support.rings import analysed, as_file, mixture, split

RECORDS = mixture()
# The command, with small parts and without Dask.
COMMAND = """
import os, sys
os.environ["OPENBLAS_NUM_THREADS"] = "1"
sys.modules["distributed"] = None
import ibwire.cli, ibwire.table.parts
ibwire.table.parts.PART_SIZE = 30_000
ibwire.cli.main()
"""


def command(*words):
    return [sys.executable, "-c", COMMAND, *map(str, words), "--jobs", "3"]


@pytest.fixture
def ring(tmp_path):
    split(RECORDS, tmp_path / "ring", [1, 33, 55, 133, 133, 200, 360, 400])
    return tmp_path / "ring"


@pytest.mark.parametrize(
    "words",
    [
        "check ring damaged.pcap --json",
        "check damaged.pcap --json",
        "analyze --tap a=ring --tap b=damaged.pcap --json",
        "analyze ring whole.pcap --json",  # they turn out to be two taps, and are read again
        "export ring -o - -Y aeth -e frame -e bth",
    ],
)
def test_a_command_gives_what_one_process_does(ring, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    write_records("whole.pcap", RECORDS)
    data = (tmp_path / "whole.pcap").read_bytes()
    (tmp_path / "damaged.pcap").write_bytes(data[:100_000] + b"\xff" * 2000 + data[102_000:])
    (scratch := tmp_path / "scratch").mkdir()
    alone = ibwire_in_process(*words.split())
    shared = subprocess.run(
        command(*words.split()), capture_output=True, text=True, env=os.environ | {"TMPDIR": str(scratch)}
    )
    assert (shared.returncode, shared.stdout, shared.stderr) == (alone.returncode, alone.stdout, alone.stderr)
    assert (len(alone.stdout) > 500, list(scratch.iterdir())) == (True, [])


def test_a_program_with_threads_gets_new_processes(ring, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "PART_SIZE", 30_000)
    assert analysed(ring, jobs=2) == analysed(as_file(RECORDS))
    for name, more in (("alone.parquet", []), ("shared.parquet", ["--jobs", 2])):
        assert ibwire_in_process("export", ring, "-o", tmp_path / name, *more).returncode == 0
    assert pl.read_parquet(tmp_path / "shared.parquet").equals(pl.read_parquet(tmp_path / "alone.parquet"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's counts of I/O")
@pytest.mark.parametrize(
    ("victim", "number", "status", "words"),
    [
        ("group", signal.SIGINT, 130, "after an interrupt"),
        ("worker", signal.SIGKILL, 2, "a worker was killed"),
        ("parent", signal.SIGKILL, -signal.SIGKILL, ""),
    ],
)
def test_a_signal_leaves_no_process(tmp_path, victim, number, status, words):
    write_records(path := tmp_path / "x.pcap", RECORDS * 40)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": os.environ | {"TMPDIR": str(tmp_path)}}
    with subprocess.Popen(command("check", path), **options, text=True, start_new_session=True) as process:
        while len(workers := psutil.Process(process.pid).children()) < 3 or workers[2].io_counters().write_count < 20:
            time.sleep(0.01)
        os.kill({"group": -process.pid, "worker": workers[1].pid, "parent": process.pid}[victim], number)
        output = process.communicate(timeout=60)[0]  # which ends when no process has the pipe
    assert (process.returncode, words in output, "Traceback" in output) == (status, True, False), output
