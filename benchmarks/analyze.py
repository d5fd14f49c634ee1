"""`analyze` at its extremes, against tshark: `python benchmarks/analyze.py [FOLDER]`.

The captures, of WRITEs and their ACKs, take 15 GB and a few minutes to make.
"""

import conversations
from large_captures import FIELDS, LARGE, RDMA_FIELDS, SMALL
from processes import IBWIRE, TSHARK, Job, choose, compare, in_folder, make

ROUNDS = 2
# The arguments of `conversations.write`.
CAPTURES = {
    "few.pcap": (SMALL, 64, 64),
    "lossy.pcap": (LARGE, 64, 64, 0.01),
    "many-qps.pcap": (300_000, 150_000, 1000, 0, 1),
    "crowded.pcap": (LARGE, 150_000, 1000),
    "one-qp.pcap": (LARGE, 1, 1, 0, 1),
    "one-long-qp.pcap": (10 * LARGE, 1, 1, 0, 1),
}
COMMANDS = {
    "64 connections, with 1% loss": ["analyze", "lossy.pcap"],
    "stats of them, by host": ["stats", "lossy.pcap", "--by", "host"],
    "export of their rdma fields": ["export", "lossy.pcap", *RDMA_FIELDS, "-o", "out.parquet"],
    "300,000 QPs, with a packet each": ["analyze", "many-qps.pcap"],
    "300,000 QPs, all in the middle of a message": ["analyze", "crowded.pcap"],
    "the same, --json": ["analyze", "crowded.pcap", "--json"],
    "the same, --html": ["analyze", "crowded.pcap", "--html", "out.html"],
    "one connection, of one-packet messages": ["analyze", "one-qp.pcap"],
    "the same, ten times as long": ["analyze", "one-long-qp.pcap"],
    "stats of the long connection": ["stats", "one-long-qp.pcap", "--interval", "100us", "-o", "out.parquet"],
    "export of its rdma fields": ["export", "one-long-qp.pcap", *RDMA_FIELDS, "-o", "out.parquet"],
}


def main() -> None:
    jobs = [Job(TSHARK, SMALL, ["tshark", "-n", "-r", "few.pcap", "-T", "fields", *FIELDS])]
    jobs += [Job(title, CAPTURES[words[1]][0], [IBWIRE, *words]) for title, words in COMMANDS.items()]
    for name in (word for job in choose(jobs) for word in job.command if word in CAPTURES):
        make(name, conversations.write, *CAPTURES[name])
    compare(jobs, ROUNDS)


if __name__ == "__main__":
    in_folder(main)
