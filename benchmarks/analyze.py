"""`analyze`, `stats` and `rdma.*` on large captures, against tshark: `python benchmarks/analyze.py [FOLDER]`.

The captures take 16 GB and a few minutes to make, and are kept in FOLDER if one is given.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import conversations
from large_captures import FIELDS, LARGE, SMALL
from processes import IBWIRE, Job, compare, in_folder

ROUNDS = 2
# The arguments of `conversations.write`.
CAPTURES = {
    "few.pcap": (SMALL, 64, 64),
    "healthy.pcap": (LARGE, 64, 64),
    "lossy.pcap": (LARGE, 64, 64, 0.01),
    "many-qps.pcap": (300_000, 150_000, 1000, 0, 1),
    "crowded.pcap": (LARGE, 150_000, 1000),
    "one-qp.pcap": (LARGE, 1, 1, 0, 1),
    "one-long-qp.pcap": (10 * LARGE, 1, 1, 0, 1),
}


def make(name: str) -> None:
    if not Path(name).exists():
        print(f"making {name}", file=sys.stderr)
        conversations.write(part := Path(f"{name}.part"), *CAPTURES[name])
        part.rename(name)


def main() -> None:
    # In other processes, since a child's peak memory starts from its parent's.
    with ProcessPoolExecutor() as pool:
        list(pool.map(make, CAPTURES))
    jobs = {
        "64 connections": ["healthy.pcap"],
        "with 1% loss": ["lossy.pcap"],
        "300,000 QPs, with a packet each": ["many-qps.pcap"],
        "300,000 QPs, all in the middle of a message": ["crowded.pcap"],
        "the same, --json": ["crowded.pcap", "--json"],
        "the same, --html": ["crowded.pcap", "--html", "crowded.html"],
        "with 1% loss, --html": ["lossy.pcap", "--html", "lossy.html"],
        "one connection, of one-packet messages": ["one-qp.pcap"],
        "the same, ten times as long": ["one-long-qp.pcap"],
    }
    peer = Job("tshark -n -T fields", SMALL, ["tshark", "-n", "-r", "few.pcap", "-T", "fields", *FIELDS])
    ours = [Job(title, CAPTURES[words[0]][0], [IBWIRE, "analyze", *words]) for title, words in jobs.items()]
    fields = ["-e", "frame.number", "-e", "bth.psn", "-e", "rdma.connection", "-e", "rdma.message"]
    fields += ["-e", "rdma.retransmission", "-e", "rdma.ack_rtt"]
    second_passes = {
        "stats by host, with 1% loss": ["stats", "lossy.pcap", "--by", "host"],
        "stats by connection and 100 µs": [
            "stats",
            "lossy.pcap",
            "--by",
            "connection",
            "--interval",
            "100us",
            "-o",
            "out.parquet",
        ],
        "stats of the long connection": ["stats", "one-long-qp.pcap", "--interval", "100us", "-o", "out.parquet"],
        "export of four rdma fields and two others, with 1% loss": [
            "export",
            "lossy.pcap",
            *fields,
            "-o",
            "out.parquet",
        ],
        "the same export of the long connection": ["export", "one-long-qp.pcap", *fields, "-o", "out.parquet"],
    }
    ours += [Job(title, CAPTURES[words[1]][0], [IBWIRE, *words]) for title, words in second_passes.items()]
    compare([peer, *ours], "tshark", ROUNDS)
    for page in sorted(Path().glob("*.html")):
        print(f"{page}: {page.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    in_folder(main)
