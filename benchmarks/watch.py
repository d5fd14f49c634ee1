"""`watch` on a pipe: its rate beside that of `analyze`, and its memory over ten times as many packets.

The mixed capture takes 2.2 GB and a minute to make. The long streams go straight into the pipe.
"""

import sys
from pathlib import Path

from large_captures import write_mixed
from processes import IBWIRE, OPTIONS, Job, choose, in_folder, make, measure, print_table

ROUNDS, PACKETS = 2, 5_000_000
ANALYZE, WATCH = "analyze FILE", [IBWIRE, "watch", "-"]
CHURN = [sys.executable, Path(__file__).with_name("churn.py").absolute()]


def main() -> None:
    packets, cat = OPTIONS.packets, ["cat", "large.pcap"]
    rates = [
        Job(ANALYZE, packets, [IBWIRE, "analyze", "large.pcap"], None),
        Job("analyze -", packets, [IBWIRE, "analyze", "-"], ANALYZE, piped=cat),
        Job("watch -", packets, WATCH, ANALYZE, piped=cat),
    ]
    streams = [
        Job(
            f"watch -, as connections come and go, {times} times as long",
            count,
            WATCH,
            None,
            piped=[*CHURN, str(count)],
        )
        for times, count in ((each, each * packets) for each in (2, 10))
    ]
    jobs, results = choose(rates + streams), {}
    if any(job in rates for job in jobs):
        make("large.pcap", write_mixed, packets)
    for some, rounds in ((rates, ROUNDS), (streams, 1)):
        results |= measure([job for job in some if job in jobs], rounds)[0]
    print_table(
        {
            "Job": job.title,
            "Packets": f"{job.packets:,}",
            "Seconds": f"{results[job.title].seconds:.2f}",
            "CPU seconds": f"{results[job.title].cpu_seconds:.2f}",
            "Share of analyze's rate": job.peer and f"{results[job.peer].seconds / results[job.title].seconds:.0%}",
            "Peak MB": f"{results[job.title].megabytes:.0f}",
        }
        for job in jobs
    )


if __name__ == "__main__":
    in_folder(main, packets=PACKETS)
