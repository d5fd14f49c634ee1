"""Whole commands on large captures, against tshark: `python benchmarks/large_captures.py [FOLDER]`.

The captures take 9 GB and some minutes to make, and are kept in FOLDER if one is given.
"""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import traffic
from processes import IBWIRE, Job, compare, in_folder

import ibwire

LARGE, SMALL = 5_000_000, 500_000
ROUNDS = 3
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
        Job("export to CSV, a tenth", SMALL, export("small.pcap")),
        Job("check, a tenth", SMALL, [IBWIRE, "check", "small.pcap"]),
        Job("export to CSV, pcapng", LARGE, export("large.pcapng")),
        Job("check, pcapng", LARGE, [IBWIRE, "check", "large.pcapng"]),
        Job("export to CSV, native in ERF", LARGE, export("native.pcap", NATIVE_FIELDS)),
        Job("check, native in ERF, with VCRCs", LARGE, [IBWIRE, "check", "native.pcap"]),
        Job("export to CSV, 4 KB payloads", SMALL, export("4k.pcap")),
        Job("check, 4 KB payloads", SMALL, [IBWIRE, "check", "4k.pcap"]),
        Job("export to CSV, mixed opcodes and sizes", LARGE, export("mixed.pcap")),
        Job("check, mixed opcodes and sizes", LARGE, [IBWIRE, "check", "mixed.pcap"]),
        Job("export to CSV, without C", LARGE, export("large.pcap"), without_c=True),
        Job("check, without C", LARGE, [IBWIRE, "check", "large.pcap"], without_c=True),
        Job("merely reading the file (dd)", LARGE, ["dd", "if=large.pcap", "of=/dev/null", "bs=4M"]),
    ]


def main() -> None:
    make_captures()
    compare(jobs(), "tshark", ROUNDS)


if __name__ == "__main__":
    in_folder(main)
