"""`view` in a pseudo-terminal, on 5M packets of mixed traffic: `python benchmarks/view.py [FOLDER]`.

The capture is that of `large_captures.py`, and is kept in FOLDER if one is given.
"""

import os
import re
import select
import subprocess
import termios
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from threading import Event

import psutil
from large_captures import LARGE, write_mixed
from processes import IBWIRE, OPTIONS, Job, in_folder, make, measure, print_table, watch_memory

CAPTURE, ROUNDS, LINES, COLUMNS = "large.pcap", 3, 40, 120
FIRST_LINES, ANALYZE, FILTER = f"tshark -n -c {LINES}", "ibwire analyze", "bth.opcode == 17"
KEY_GAP_SECONDS, PATIENCE_SECONDS = 0.05, 300
_ESCAPE = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]")
# The status line, once it has no word on work in progress.
_IDLE = r"frames{} · (\d+ (error|warning)s? · )*large"
# Title, keys, and what the screen then shows.
STEPS = [
    ("Findings", "2", r"Severity"),
    ("A finding's packets", "\r", _IDLE.format(" shown")),
    ("Connections", "3", r"Round trip"),
    ("Messages", "4", r"Row 1 of [\d,]+, in order of time"),
    ("Messages, the slowest first", "o", r"Row 1 of [\d,]+, the slowest first"),
    ("A message's packets", "\r", _IDLE.format(" shown")),
    ("I/Os", "5", r"command was found|Transfer"),
    ("Jobs", "6", r"job was found|Bus bandwidth"),
    (f"Filter `{FILTER}`", f"f\x15{FILTER}\r", _IDLE.format(" shown")),
    ("Search for text that is nowhere", "/nowhere\r", r"Not found"),
]


class Terminal:
    """`ibwire view`, and what it has drawn since the last key."""

    def __init__(self) -> None:
        self._own, theirs = os.openpty()
        termios.tcsetwinsize(theirs, (LINES, COLUMNS))
        environment = os.environ | {"TERM": "xterm-256color", "LINES": str(LINES), "COLUMNS": str(COLUMNS)}
        self._drawn, self.start = b"", time.perf_counter()
        self.process = subprocess.Popen(
            [IBWIRE, "view", CAPTURE], stdin=theirs, stdout=theirs, stderr=theirs, env=environment
        )
        os.close(theirs)

    def shows(self, pattern: str) -> bool:
        return bool(re.search(pattern, _ESCAPE.sub(b"", self._drawn).decode(errors="replace")))

    def press(self, keys: str, pattern: str) -> float:
        """Return the seconds until the pattern is drawn."""
        self._drawn, start = b"", time.perf_counter()
        os.write(self._own, keys.encode())
        while not self.shows(pattern):
            if not self.read(PATIENCE_SECONDS):
                raise SystemExit(f"view never showed {pattern}")
        return time.perf_counter() - start

    def read(self, seconds: float) -> bool:
        """Return whether something was drawn in that time."""
        if is_ready := bool(select.select([self._own], [], [], seconds)[0]):
            self._drawn += os.read(self._own, 1 << 16)
        return is_ready

    def wait_for_frame(self) -> float:
        self.press("", r"Frame 1:")
        return time.perf_counter() - self.start

    def quit(self) -> float:
        start = time.perf_counter()
        os.write(self._own, b"Q")
        while self.process.poll() is None:
            try:
                self.read(0.005)
            except OSError:  # the terminal has been closed
                self.process.wait()
        os.close(self._own)
        return time.perf_counter() - start


def main() -> None:
    make(CAPTURE, write_mixed, OPTIONS.packets)
    jobs = [
        Job(FIRST_LINES, LINES, ["tshark", "-n", "-r", CAPTURE, "-c", str(LINES)]),
        Job(ANALYZE, OPTIONS.packets, [IBWIRE, "analyze", CAPTURE]),
    ]
    peers = measure(jobs, 2)[0]
    starts = [((each := Terminal()).wait_for_frame(), each.quit()) for _ in range(OPTIONS.rounds or ROUNDS)]

    terminal, ended, latencies = Terminal(), Event(), list[float]()
    with ThreadPoolExecutor(1) as pool:
        megabytes = pool.submit(watch_memory, psutil.Process(terminal.process.pid), ended)
        try:
            terminal.wait_for_frame()
            while not terminal.shows(_IDLE.format("")):
                latencies.append(terminal.press("j", rf"Frame {len(latencies) + 2}:"))
                time.sleep(KEY_GAP_SECONDS)
                terminal.read(0)
            loaded = time.perf_counter() - terminal.start
            steps = [(title, terminal.press(keys, pattern), None) for title, keys, pattern in STEPS]
        finally:
            ended.set()
            terminal.quit()
    rows = [
        ("First screen", min(starts)[0], FIRST_LINES),
        ("A key while it reads: median", median(latencies), None),
        (f"A key while it reads: worst of {len(latencies)}", max(latencies), None),
        ("Quitting while it reads", max(each for _, each in starts), None),
        ("Indexed and analysed", loaded, ANALYZE),
        *steps,
    ]
    print_table(
        {"Step": title, "Seconds": f"{seconds:.3f}", "Peer": peer and f"`{peer}`: {peers[peer].seconds:.3f} s"}
        for title, seconds, peer in rows
    )
    print(f"\nPeak MB of all its processes: {megabytes.result():.0f}; of `{ANALYZE}`: {peers[ANALYZE].megabytes:.0f}")


if __name__ == "__main__":
    in_folder(main, packets=LARGE)
