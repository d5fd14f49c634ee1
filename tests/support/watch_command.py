"""Runs `ibwire watch`, and reads its lines of JSON."""

import io
import json
import subprocess

from ibwire.capture.reader import read_records
from ibwire.capture.stream import widen_pipe
from ibwire.capture.writer import write_records

from support import IBWIRE, PCAPS
from support.in_process import ibwire_in_process
from support.veth import Running, wait_until

LOSS = PCAPS / "rxe-loss.pcap.gz"
RECORDS = list(read_records(LOSS))
# Each gap, its NAK and its first resend.
LOSS_FRAMES = [34, 55, 56, 132, 149, 150]


def encode(records, format="pcap"):
    write_records(file := io.BytesIO(), records, format=format)
    return file.getvalue()


def list_events(output, kind):
    """Return the objects of one type that a finished or a running command has printed."""
    return [each for each in map(json.loads, output.stdout.splitlines()) if each["type"] == kind]


def wait_for_frames(running, count):
    wait_until(lambda: any(each["frames"] >= count for each in list_events(running, "interval")))


def start_watch(*words, **options):
    running = Running(*IBWIRE, "watch", "--json", "--every", "100ms", *words, stdin=subprocess.PIPE, **options)
    # A small capture then arrives at once, and not over several ticks.
    widen_pipe(running.process.stdin)
    return running


def watch_pipe(path, *words):
    """Run the command in this process on a real pipe, as one interval."""
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as cat:
        return ibwire_in_process("watch", f"/dev/fd/{cat.stdout.fileno()}", "--every", 3600, *words)
