"""`ibwire rewrite` against the same edit in scapy: `python benchmarks/rewrite.py [FOLDER]`.

Both set the destination QP of each packet and make its ICRC right again.
"""

import sys
from pathlib import Path

import traffic
from processes import IBWIRE, Job, compare, in_folder

import ibwire

LARGE, SMALL, SCAPYS = 1_000_000, 100_000, 10_000
QP = 0x77


def rewrite_with_scapy(source: str, target: str) -> None:
    from scapy.contrib.roce import BTH
    from scapy.utils import PcapReader, PcapWriter

    with PcapReader(source) as reader, PcapWriter(target, nano=True) as writer:
        for packet in reader:
            packet[BTH].dqpn = QP
            del packet[BTH].icrc
            writer.write(packet)


def main() -> None:
    for number in (LARGE, SMALL, SCAPYS):
        if not Path(f"{number}.pcap").exists():
            ibwire.write(f"{number}.pcap", traffic.timed(traffic.writes(traffic.roce, 256), number))
    edit = f"--set=bth.dest_qp={QP}"
    theirs = [sys.executable, __file__, "--scapy", f"{SCAPYS}.pcap", "scapy.pcap"]
    jobs = [
        Job("scapy", SCAPYS, theirs, "scapy"),
        Job("rewrite --set", LARGE, [IBWIRE, "rewrite", f"{LARGE}.pcap", "out.pcap", edit], "scapy"),
        Job("rewrite --set, a tenth", SMALL, [IBWIRE, "rewrite", f"{SMALL}.pcap", "out.pcap", edit], "scapy"),
        Job("rewrite --anonymize", LARGE, [IBWIRE, "rewrite", f"{LARGE}.pcap", "out.pcap", "--anonymize"], "scapy"),
    ]
    compare(jobs, "scapy", rounds=2)
    ours = (frame.packet.replace({"bth.dest_qp": QP}) for frame in ibwire.read(f"{SCAPYS}.pcap"))
    assert all(frame.packet == packet for frame, packet in zip(ibwire.read("scapy.pcap"), ours, strict=True))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--scapy"]:
        rewrite_with_scapy(*sys.argv[2:])
    else:
        in_folder(main)
