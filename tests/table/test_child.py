"""Reading in a child process gives what reading in one process does."""

import io
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from ibwire.capture.reader import read_records
from ibwire.capture.writer import write_records
from ibwire.table.child import _SharedSlots

from support import PCAPS, run
from support.rings import mixture, split

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two cores"
)
# The command, with small batches and slots, and a child for files of the size in its first argument. It counts forks.
COMMAND = """
import atexit, os, sys
os.environ["OPENBLAS_NUM_THREADS"] = "1"
import ibwire.cli, ibwire.table.child
from ibwire.capture.limits import BatchLimits
from ibwire.capture.reader import Reader
Reader.batches.__defaults__ = (BatchLimits(max_frames=97),)
ibwire.table.child._SLOT_SIZE = 1 << 15
ibwire.table.child.MIN_FILE_SIZE, forks = int(sys.argv.pop(1)), []
os.register_at_fork(before=lambda: forks.append(1))
atexit.register(lambda: print(len(forks), file=sys.stderr))
ibwire.cli.main()
"""


def command(min_size, *words):
    return [sys.executable, "-c", COMMAND, str(min_size), *map(str, words)]


def compare(*words, children):
    """Return the output of a command, which must be the same with and without a child."""
    here, there = (subprocess.run(command(size, *words), capture_output=True, text=True) for size in (1 << 40, 0))
    assert (here.stderr.splitlines()[-1], there.stderr.splitlines()[-1]) == ("0", str(children))
    assert (there.returncode, there.stderr.splitlines()[:-1]) == (here.returncode, here.stderr.splitlines()[:-1])
    assert there.stdout == here.stdout
    return there


@pytest.mark.parametrize("words", [["analyze", "--json"], ["analyze", "--connection", "192.0.2.1"]])
def test_a_ring_of_files(tmp_path, words):
    split(mixture(), tmp_path, [40, 360])
    assert "192.0.2.1" in compare(*words, tmp_path, children=1).stdout


def test_files_that_turn_out_to_be_two_taps(tmp_path):
    for name in ("a.pcap", "b.pcap"):
        write_records(tmp_path / name, read_records(PCAPS / "rxe-loss.pcap.gz"))
    assert "capture.taps" in compare("analyze", "--json", tmp_path, children=3).stdout


def test_drop_counts_in_frames_and_after_the_last(tmp_path):
    records = [each._replace(drops=int(at % 100 == 99)) for at, each in enumerate(mixture())]
    write_records(path := tmp_path / "x.pcapng", records)
    # An interface statistics block, with isb_ifdrop.
    block = "05000000 28000000 00000000 00000000 00000000 05000800 e803000000000000 00000000 28000000"
    path.write_bytes(path.read_bytes() + bytes.fromhex(block))
    assert json.loads(compare("analyze", "--json", path, children=1).stdout)["files"][0]["dropped"] == 1000


def test_the_limit_on_diagnosed_icrcs_holds_across_batches(tmp_path):
    good = next(each for each in read_records(PCAPS / "rxe-loss.pcap.gz") if len(each.data) > 1000)
    write_records(path := tmp_path / "x.pcap", [good._replace(data=good.data[:-4] + b"bad!")] * 2300)
    findings = json.loads(compare("analyze", "--json", path, children=1).stdout)["findings"]
    assert sorted(each["count"] for each in findings if each["code"] == "icrc.bad") == [300, 2000]


@pytest.mark.parametrize(("ending", "status"), [(b"\1" * 7, 1), (b"\xff" * 100, 2)])
@pytest.mark.parametrize("count", [1, 2])
def test_the_frames_before_damage_are_reported(tmp_path, ending, status, count):
    path = split(mixture(), tmp_path, [400][: count - 1], [".pcap"])[0]
    path.write_bytes(path.read_bytes() + ending)
    done = compare("analyze", "--json", tmp_path, children=1)
    assert (done.returncode, json.loads(done.stdout)["frames"]) == (status, len(mixture()))
    assert str(path) in done.stderr


def wait_for_batch(process):
    """Return a command's child, once that has written more than the pipe holds."""
    while not (children := psutil.Process(process.pid).children()):
        time.sleep(0.01)
    while children[0].io_counters().write_chars < 2 << 20:
        time.sleep(0.01)
    return children[0]


@pytest.mark.parametrize(("victim", "status", "words"), [("parent", 130, "after an interrupt"), ("child", 2, "killed")])
def test_a_signal_leaves_a_report_and_no_process(tmp_path, victim, status, words):
    write_records(path := tmp_path / "x.pcap", [each._replace(data=each.data[:100]) for each in mixture()] * 300)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command(0, "analyze", path), **pipes) as process:
        child = wait_for_batch(process)
        os.kill(*((process.pid, signal.SIGTERM) if victim == "parent" else (child.pid, signal.SIGKILL)))
        output = process.stdout.read()
    assert (process.returncode, words in output, "connection" in output) == (status, True, True), output
    assert "Traceback" not in output
    assert not child.is_running()


def test_storage_that_is_recognised_across_files(tmp_path):
    split(list(read_records(PCAPS / "rxe-nvme-load.pcap.gz"))[200:], tmp_path, [3, 9, 500])
    assert compare("io", "--format=csv", tmp_path, children=1).stdout.count("\n") > 100


def test_a_file_that_is_no_capture_among_others(tmp_path):
    split(mixture(), tmp_path, [40, 360], [".pcap"])[1].write_bytes(b"text" * 100)
    assert compare("analyze", "--json", tmp_path, children=1).returncode == 2


def test_the_files_after_a_killed_child_are_read(tmp_path):
    records = [each._replace(data=each.data[:100]) for each in mixture()]
    write_records(tmp_path / "a.pcap", [each._replace(time_ns=0) for each in records] * 300)
    write_records(tmp_path / "b.pcap", read_records(PCAPS / "pauses.pcap"))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command(0, "analyze", "--json", tmp_path), **pipes) as process:
        wait_for_batch(process).kill()
        first, second = json.load(process.stdout)["files"]
    assert (process.returncode, "killed" in first["error"], second["error"]) == (2, True, None)
    assert second["frames"] == len(list(read_records(PCAPS / "pauses.pcap")))


def test_a_slot_is_not_used_again_while_a_view_of_it_lives():
    slots, kept = _SharedSlots(), []
    for number in range(40):
        slots.dump(np.full(1 << 17, number), pipe := io.BytesIO())
        array = slots.load(io.BytesIO(pipe.getvalue()))
        # The last slot is taken by number 21. From then on, the arrays go through the pipe.
        assert (pipe.tell() > array.nbytes) == (number > 21)
        kept += [array[5:7]] * (number % 3 == 0)
        del array
    assert [each[0] for each in kept] == [*range(0, 40, 3)]


def test_a_program_with_threads_gets_no_child():
    program = f"""
import os, threading
os.environ["OPENBLAS_NUM_THREADS"] = "1"
from ibwire.capture.file_sets import FileSet, find_input_files
from ibwire.table import child
child.MIN_FILE_SIZE, files = 0, FileSet(find_input_files({str(PCAPS / "pauses.pcap")!r}))
print(child.can_use_child(files))
threading.Thread(target=threading.Event().wait, daemon=True).start()
print(child.can_use_child(files))
"""
    assert run(sys.executable, "-c", program).split() == ["True", "False"]
