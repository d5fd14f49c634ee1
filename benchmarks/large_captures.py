"""Whole commands on large captures, against tshark: `python benchmarks/large_captures.py [FOLDER]`.

The captures take 9 GB and some minutes to make, and are kept in FOLDER if one is given.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import traffic

import ibwire

LARGE, SMALL = 5_000_000, 500_000
ROUNDS = 3
IBWIRE = Path(sys.executable).with_name("ibwire")
AFTER_ADDRESSES = [
    "infiniband.bth.opcode",
    "infiniband.bth.destqp",
    "infiniband.bth.psn",
    "infiniband.reth.va",
    "infiniband.aeth.syndrome",
]
FIELDS = [f"-e{name}" for name in ("frame.time_epoch", "ip.src", "ip.dst", *AFTER_ADDRESSES)]
NATIVE_FIELDS = [
    f"-e{name}" for name in ("frame.time_epoch", "infiniband.lrh.slid", "infiniband.lrh.dlid", *AFTER_ADDRESSES)
]

CAPTURES = {
    "large.pcap": (LARGE, lambda: traffic.writes(traffic.roce, 256)),
    "small.pcap": (SMALL, lambda: traffic.writes(traffic.roce, 256)),
    "native.pcap": (LARGE, lambda: traffic.writes(traffic.native, 256)),
    "4k.pcap": (SMALL, lambda: traffic.writes(traffic.roce, 4096)),
    "mixed.pcap": (LARGE, traffic.mixed),
}


class Job(NamedTuple):
    title: str
    packets: int
    command: Sequence[str | Path]
    peer: str = "tshark -n -T fields"
    without_c: bool = False


class Run(NamedTuple):
    seconds: float
    megabytes: float


def make_captures() -> None:
    for name, (number, packets) in CAPTURES.items():
        if not Path(name).exists():
            print(f"making {name}", file=sys.stderr)
            ibwire.write(name, traffic.timed(packets(), number))
    if not Path("large.pcapng").exists():
        subprocess.run(["editcap", "large.pcap", "large.pcapng"], check=True)


def jobs() -> list[Job]:
    def export(name: str, fields: Sequence[str] = FIELDS, output: str = "out.csv") -> list[str | Path]:
        return [IBWIRE, "export", name, "-o", output, *fields]

    return [
        Job("tshark -n -T fields", SMALL, ["tshark", "-n", "-r", "small.pcap", "-T", "fields", *FIELDS]),
        Job("tshark -n -r", SMALL, ["tshark", "-n", "-r", "small.pcap"], "tshark -n -r"),
        Job("export to CSV", LARGE, export("large.pcap")),
        Job("check", LARGE, [IBWIRE, "check", "large.pcap"]),
        Job("dissect, summary", SMALL, [IBWIRE, "dissect", "small.pcap"], "tshark -n -r"),
        Job("dissect -T fields", LARGE, [IBWIRE, "dissect", "large.pcap", "-T", "fields", *FIELDS]),
        Job("export to Parquet", LARGE, export("large.pcap", output="out.parquet")),
        Job("export to Parquet, default columns", LARGE, export("large.pcap", [], "out.parquet")),
        Job("export to CSV, one QP by -Y", LARGE, [*export("large.pcap"), "-Y", "bth.dest_qp == 0x100"]),
        *(
            Job(title, number, command)
            for title, number, command in (
                ("export to CSV, a tenth", SMALL, export("small.pcap")),
                ("check, a tenth", SMALL, [IBWIRE, "check", "small.pcap"]),
                ("export to CSV, pcapng", LARGE, export("large.pcapng")),
                ("check, pcapng", LARGE, [IBWIRE, "check", "large.pcapng"]),
                ("export to CSV, native in ERF", LARGE, export("native.pcap", NATIVE_FIELDS)),
                ("check, native in ERF, with VCRCs", LARGE, [IBWIRE, "check", "native.pcap"]),
                ("export to CSV, 4 KB payloads", SMALL, export("4k.pcap")),
                ("check, 4 KB payloads", SMALL, [IBWIRE, "check", "4k.pcap"]),
                ("export to CSV, mixed opcodes and sizes", LARGE, export("mixed.pcap")),
                ("check, mixed opcodes and sizes", LARGE, [IBWIRE, "check", "mixed.pcap"]),
            )
        ),
        Job("export to CSV, without C", LARGE, export("large.pcap"), without_c=True),
        Job("check, without C", LARGE, [IBWIRE, "check", "large.pcap"], without_c=True),
        Job("merely reading the file (dd)", LARGE, ["dd", "if=large.pcap", "of=/dev/null", "bs=4M"]),
    ]


def run(job: Job) -> Run:
    """Standard output goes to a file, as an export does."""
    environment = os.environ | ({"IBWIRE_NO_C": "1"} if job.without_c else {})
    for stale in Path().glob("out.*"):
        stale.unlink()
    with Path("out.txt").open("wb") as output:
        start = time.perf_counter()
        process = subprocess.Popen(job.command, stdout=output, stderr=subprocess.DEVNULL, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        raise SystemExit(f"{job.title} failed")
    return Run(seconds, usage.ru_maxrss / 1024)


def main() -> None:
    make_captures()
    each = jobs()
    rounds = [[run(job) for job in each] for _ in range(ROUNDS)]
    results = {job.title: runs for job, runs in zip(each, zip(*rounds, strict=True), strict=True)}
    rates = {job.title: job.packets / min(results[job.title]).seconds for job in each}
    print("| Job | Packets | Seconds | Times tshark's rate | Peak MB |\n|---|---|---|---|---|")
    for job in each:
        runs, ratio = results[job.title], rates[job.title] / rates[job.peer]
        peak = max(one.megabytes for one in runs)
        print(f"| {job.title} | {job.packets:,} | {min(runs).seconds:.2f} | {ratio:.1f} | {peak:.0f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch)
        folder.mkdir(exist_ok=True)
        os.chdir(folder)
        main()
