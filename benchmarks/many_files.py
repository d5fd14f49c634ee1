"""The cost of `--jobs` and of many files, against one process on one file: `python benchmarks/many_files.py [FOLDER]`.

The files hold the mixed traffic of `large_captures.py`, whose FOLDER they may share, and take 5 GB.
"""

from collections.abc import Iterator
from pathlib import Path

import traffic
from large_captures import FIELDS, LARGE, write_mixed
from processes import IBWIRE, OPTIONS, Job, choose, in_folder, make, measure, print_table

ROUNDS, RING, SMALL_FILES = 2, 20, 3000
COMMANDS = {
    "check": ["check"],
    "analyze": ["analyze"],
    "export": ["export", "-o", "out.parquet", *FIELDS],
}


def write_ring(folder: Path, packets: int, files: int) -> None:
    folder.mkdir(exist_ok=True)
    traffic.write((folder / f"trace.pcap{number}" for number in range(files)), traffic.mixed(), packets // files)


def list_jobs(large: int, small: int) -> Iterator[Job]:
    for name, words in COMMANDS.items():
        command, one = [IBWIRE, *words], f"{name}, one file"
        yield Job(one, large, [*command, "large.pcap"], one)
        yield Job(f"{one}, --jobs 2", large, [*command, "large.pcap", "--jobs=2"], one)
        yield Job(f"{name}, {RING} files", large, [*command, "ring"], one)
        yield Job(f"{name}, {RING} files, --jobs 2", large, [*command, "ring", "--jobs=2"], one)
        yield Job(one := f"{name}, one small file", small, [*command, "small.pcap"], one)
        yield Job(f"{name}, {SMALL_FILES:,} small files", small - small % SMALL_FILES, [*command, "crowd"], one)


def main() -> None:
    large, small = OPTIONS.packets, OPTIONS.packets // 10
    make("large.pcap", write_mixed, large)
    make("small.pcap", write_mixed, small)
    make("ring", write_ring, large, RING)
    make("crowd", write_ring, small, SMALL_FILES)
    results, _ = measure(jobs := choose(list(list_jobs(large, small))), ROUNDS)
    print_table(
        {
            "Job": job.title,
            "Packets": f"{job.packets:,}",
            "Seconds": f"{results[job.title].seconds:.2f}",
            "CPU seconds": f"{results[job.title].cpu_seconds:.2f}",
            "Times the CPU for one file": f"{results[job.title].cpu_seconds / results[job.peer].cpu_seconds:.2f}",
            "Peak MB": f"{results[job.title].megabytes:.0f}",
        }
        for job in jobs
    )


if __name__ == "__main__":
    in_folder(main, packets=LARGE)
