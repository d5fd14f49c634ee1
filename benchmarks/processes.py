"""Timing whole processes against a peer's."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

IBWIRE = Path(sys.executable).with_name("ibwire")


class Job(NamedTuple):
    title: str
    packets: int
    command: Sequence[str | Path]
    peer: str = "tshark -n -T fields"
    without_c: bool = False


class Run(NamedTuple):
    seconds: float
    megabytes: float


def run(job: Job) -> Run:
    """Standard output goes to a file, as an export does."""
    environment = os.environ | ({"IBWIRE_NO_C": "1"} if job.without_c else {})
    for stale in Path().glob("out.*"):
        stale.unlink()
    with Path("out.txt").open("wb") as output:
        start = time.perf_counter()
        process = subprocess.Popen(job.command, stdout=output, stderr=subprocess.DEVNULL, env=environment)
        with ThreadPoolExecutor(1) as pool:
            together = pool.submit(watch_memory, psutil.Process(process.pid))
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
    if status:
        raise SystemExit(f"{job.title} failed")
    return Run(seconds, max(usage.ru_maxrss / 1024, together.result()))


def watch_memory(process: psutil.Process) -> float:
    """Return the most megabytes that a process and its children held at once, with each page counted once."""
    peak = 0
    while process.is_running():
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)]))
        time.sleep(0.5)
    return peak / 2**20


def compare(jobs: Sequence[Job], peer: str, rounds: int) -> None:
    """Print each job's best time over the rounds, and its highest memory."""
    results = {job.title: list[Run]() for job in jobs}
    for job in list(jobs) * rounds:
        results[job.title].append(run(job))
    rates = {job.title: job.packets / min(results[job.title]).seconds for job in jobs}
    print(f"| Job | Packets | Seconds | Times {peer}'s rate | Peak MB |\n|---|---|---|---|---|")
    for job in jobs:
        runs, ratio = results[job.title], rates[job.title] / rates[job.peer]
        peak = max(one.megabytes for one in runs)
        print(f"| {job.title} | {job.packets:,} | {min(runs).seconds:.2f} | {ratio:.1f} | {peak:.0f} |")


def in_folder(main: Callable[[], None]) -> None:
    """The one named on the command line, where captures are kept for next time; or a temporary one."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch)
        folder.mkdir(exist_ok=True)
        os.chdir(folder)
        main()
