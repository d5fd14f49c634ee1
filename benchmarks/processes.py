"""Timing whole processes against a peer's, and the command line of the benchmarks that do so."""

import os
import re
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

import psutil

IBWIRE = Path(sys.executable).with_name("ibwire")
TSHARK = "tshark -n -T fields"
OPTIONS = Namespace()


class Job(NamedTuple):
    title: str
    packets: int
    command: Sequence[str | Path]
    # The title of the job with which it is compared.
    peer: str | None = TSHARK
    # Its input files, which `dd` reads just before it.
    reads: Sequence[str] = ()
    # The same command on a tenth of the packets, whose memory is measured.
    tenth: Sequence[str | Path] = ()
    without_c: bool = False
    # A command that writes its standard input, and is not measured.
    piped: Sequence[str | Path] = ()


class Run(NamedTuple):
    seconds: float
    megabytes: float
    cpu_seconds: float


def run(job: Job) -> Run:
    """Standard output goes to a file, as an export does. Status 1 is for findings and differences, and no failure."""
    environment = os.environ | ({"IBWIRE_NO_C": "1"} if job.without_c else {})
    for stale in Path().glob("out.*"):
        stale.unlink()
    with Path("out.txt").open("wb") as output, Path("out.err").open("wb") as errors, ThreadPoolExecutor(1) as pool:
        start, ended = time.perf_counter(), Event()
        writer = subprocess.Popen(job.piped, stdout=subprocess.PIPE) if job.piped else None
        pipe = writer.stdout if writer else None
        process = subprocess.Popen(job.command, stdin=pipe, stdout=output, stderr=errors, env=environment)
        together = pool.submit(watch_memory, psutil.Process(process.pid), ended)
        try:
            _, status, usage = os.wait4(process.pid, 0)
        finally:
            ended.set()
        seconds = time.perf_counter() - start
    if writer and pipe:
        pipe.close()
        writer.wait()
    if "Traceback" in (said := Path("out.err").read_text()) or os.waitstatus_to_exitcode(status) not in (0, 1):
        raise SystemExit(f"{job.title} failed\n{said}")
    return Run(seconds, max(usage.ru_maxrss / 1024, together.result()), usage.ru_utime + usage.ru_stime)


def watch_memory(process: psutil.Process, ended: Event) -> float:
    """Return the most megabytes that a process and its children held at once, with each page counted once."""
    peak = 0
    while not ended.wait(0.25):
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)]))
    return peak / 2**20


def _time_reading(name: str) -> float:
    """Return the seconds that `dd` takes. Of its two runs, the first fills the page cache."""
    return min(run(Job("dd", 0, ["dd", f"if={name}", "of=/dev/null", "bs=4M"])).seconds for _ in range(2))


def choose(jobs: Sequence[Job]) -> list[Job]:
    """Return the jobs that the command line asks for, and their peers."""
    chosen = [job for job in jobs if re.search(OPTIONS.only, job.title)]
    if not chosen:
        raise SystemExit("\n  ".join([f"no job matches {OPTIONS.only}:", *(job.title for job in jobs)]))
    return [job for job in jobs if job in chosen or any(each.peer == job.title for each in chosen)]


def measure(jobs: Sequence[Job], rounds: int) -> tuple[dict[str, Run], dict[str, float]]:
    """Return each job's best times and highest memory over the rounds, and the best time of `dd` for each input."""
    runs, reading, cached = defaultdict(list[Run]), defaultdict(list[float]), ()
    for job in list(jobs) * (OPTIONS.rounds or rounds):
        if job.reads != cached:
            for name in (cached := job.reads):
                reading[name].append(_time_reading(name))
        runs[job.title].append(run(job))
        print(f"{job.title}: {runs[job.title][-1].seconds:.2f} s", file=sys.stderr)
    best = {
        title: Run(min(own).seconds, max(one.megabytes for one in own), min(one.cpu_seconds for one in own))
        for title, own in runs.items()
    }
    return best, {name: min(seconds) for name, seconds in reading.items()}


def compare(jobs: Sequence[Job], rounds: int) -> None:
    """Measure the chosen jobs, and print each one's rate beside its peer's and beside that of reading its input."""
    results, reading = measure(jobs := choose(jobs), rounds)
    rates = {job.title: job.packets / results[job.title].seconds for job in jobs}

    def describe(job: Job) -> dict[str, str | None]:
        seconds, megabytes, cpu_seconds = results[job.title]
        return {
            "Job": job.title,
            "Packets": f"{job.packets:,}",
            "Seconds": f"{seconds:.2f}",
            "CPU seconds": f"{cpu_seconds:.2f}",
            "Times tshark's rate": job.peer and f"{rates[job.title] / rates[job.peer]:.1f}",
            "Share of the reading limit": f"{sum(map(reading.get, job.reads)) / seconds:.1%}" if job.reads else None,
            "Peak MB": f"{megabytes:.0f}",
            "Peak MB at a tenth": f"{run(job._replace(command=job.tenth)).megabytes:.0f}" if job.tenth else None,
        }

    print_table(map(describe, jobs))


def print_table(rows: Iterable[dict[str, str | None]]) -> None:
    """Print Markdown, without the empty columns."""
    rows = list(rows)
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for row in rows:
        print(f"| {' | '.join(row[title] or '' for title in titles)} |")


def make(name: str, write: Callable[..., object], *arguments: Any) -> None:
    """Make an input by `write(path, *arguments)`, unless it is there."""
    if not Path(name).exists():
        print(f"making {name}", file=sys.stderr)
        # In another process, since a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write, part := Path(f"part-{name}"), *arguments).result()
        part.rename(name)


def in_folder(main: Callable[[], None], *, packets: int | None = None) -> None:
    """Read the command line, and call `main` in the folder that it names. With `packets`, the size is an option."""
    parser = ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("folder", nargs="?", help="where captures are kept for next time; by default, they are not")
    parser.add_argument("--only", default="", metavar="REGEX", help="run only the jobs whose titles match")
    parser.add_argument("--rounds", type=int, help="how many runs to take the best of")
    if packets:
        parser.add_argument("--packets", type=int, default=packets, help="another size, with a subfolder of its own")
    parser.parse_args(namespace=OPTIONS)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(OPTIONS.folder or scratch, str(OPTIONS.packets) if packets and OPTIONS.packets != packets else "")
        folder.mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
        main()
        for output in Path().glob("out.*"):
            output.unlink()
