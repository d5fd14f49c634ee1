"""Decoding and building one packet against scapy, and starting up against tshark: `python benchmarks/one_packet.py`.

The two sides take turns, and each is given its best round, so that a busy machine slows neither alone.
"""

import subprocess
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

from scapy.contrib import roce
from scapy.layers import inet, l2

import ibwire
from ibwire.headers import BTH, UDP, Ethernet, IPv4, Opcode
from ibwire.units import format_duration

ROUNDS = 25
ROUND_SECONDS = 0.03
PAYLOAD = bytes(range(256))
MACS = {"src": "02:00:00:00:00:01", "dst": "02:00:00:00:00:02"}
SMALL_CAPTURE = Path(__file__).parents[1] / "pcaps" / "rxe-rping-ipv4.pcap"

Job = Callable[[], object]


def build_ours() -> bytes:
    return bytes(
        Ethernet(**MACS)
        / IPv4(src="192.0.2.1", dst="192.0.2.2", id=1)
        / UDP(src_port=49152)
        / BTH(opcode=Opcode.RC_SEND_ONLY, dest_qp=17, psn=5)
        / PAYLOAD
    )


def build_scapy() -> bytes:
    return bytes(
        l2.Ether(**MACS)
        / inet.IP(src="192.0.2.1", dst="192.0.2.2", flags="DF")
        / inet.UDP(sport=49152, dport=4791)
        / roce.BTH(opcode=4, dqpn=17, psn=5)
        / PAYLOAD
    )


DATA = build_ours()


def every_field_ours() -> object:
    packet = ibwire.decode(DATA)
    return [header.as_dict() for header in packet.headers], packet.payload, packet.icrc


def every_field_scapy() -> object:
    layers = l2.Ether(DATA).iterpayloads()
    return [{field.name: layer.getfieldval(field.name) for field in layer.fields_desc} for layer in layers]


def command(*words: object) -> Job:
    return lambda: subprocess.run([str(word) for word in words], check=True, capture_output=True)


def compare(title: str, ours: Job, theirs: Job) -> None:
    timers = [timeit.Timer(ours), timeit.Timer(theirs)]
    counts = [max(1, int(ROUND_SECONDS / min(timer.repeat(3, 1)))) for timer in timers]
    rounds = [[timer.timeit(count) / count for timer, count in zip(timers, counts, strict=True)] for _ in range(ROUNDS)]
    our_best, their_best = map(min, zip(*rounds, strict=True))
    times = " | ".join(format_duration(best * 1e9) for best in (our_best, their_best))
    print(f"| {title} | {times} | {their_best / our_best:.1f} |")


def main() -> None:
    assert build_scapy() == DATA
    assert ibwire.decode(DATA).bth.psn == l2.Ether(DATA)[roce.BTH].psn
    print("| Job | ibwire | Peer | Times the peer's rate |\n|---|---|---|---|")
    compare(
        "Decode and read the PSN (scapy)", lambda: ibwire.decode(DATA).bth.psn, lambda: l2.Ether(DATA)[roce.BTH].psn
    )
    compare("Decode and read every field; ibwire also verifies the ICRC (scapy)", every_field_ours, every_field_scapy)
    compare("Build from fields, with checksums and ICRC (scapy)", build_ours, build_scapy)
    ours = command(Path(sys.executable).with_name("ibwire"), "dissect", SMALL_CAPTURE)
    compare("Dissect a small file, whole process (`tshark -r`)", ours, command("tshark", "-r", SMALL_CAPTURE))


if __name__ == "__main__":
    main()
