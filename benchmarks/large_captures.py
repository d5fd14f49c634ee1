"""Whole commands on mixed traffic and on real captures, against tshark: `python benchmarks/large_captures.py [FOLDER]`.

The captures take about 21 GB and some minutes to make. A small one is the first tenth of a large one.
"""

import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from ipaddress import IPv4Address
from itertools import count, cycle, islice
from pathlib import Path

import traffic
from processes import IBWIRE, OPTIONS, TSHARK, Job, choose, compare, in_folder, make

import ibwire
from ibwire.capture.reader import CAPTURE_NAME, read_records
from ibwire.capture.record import Record
from ibwire.capture.writer import write_records
from ibwire.headers import BTH, LRH

LARGE, SMALL, ROUNDS = 5_000_000, 500_000, 2
LISTING = "tshark -n -r"
ROOT = Path(__file__).resolve().parents[1]
REAL = {"pcaps": ROOT / "pcaps", "shared": ROOT.parent / "shared/captures"}


def list_fields(*addresses: str) -> list[str]:
    rest = (f"infiniband.{name}" for name in ("bth.opcode", "bth.destqp", "bth.psn", "reth.va", "aeth.syndrome"))
    return [f"-e{name}" for name in ("frame.time_epoch", *addresses, *rest)]


FIELDS, NATIVE_FIELDS = list_fields("ip.src", "ip.dst"), list_fields("infiniband.lrh.slid", "infiniband.lrh.dlid")
RDMA_FIELDS = ["-eframe.number", "-ebth.psn"]
RDMA_FIELDS += [f"-erdma.{name}" for name in ("connection", "message", "retransmission", "ack_rtt")]


def write_mixed(path: Path, packets: int) -> None:
    traffic.write([path], traffic.mixed(), packets)


def write_second_tap(path: Path, packets: int) -> None:
    traffic.write([path], traffic.route(islice(traffic.mixed(), packets)), packets)


def write_4k(path: Path, packets: int) -> None:
    traffic.write([path], traffic.long_writes(), packets)


def write_pcapng(path: Path, packets: int) -> None:
    make("large.pcap", write_mixed, packets)
    subprocess.run(["editcap", "large.pcap", path], check=True)


def write_native(path: Path, packets: int) -> None:
    """The start of the mixed traffic, with an LRH in place of the headers before the BTH."""

    def convert(frame: bytes) -> Record:
        packet = ibwire.decode(frame)
        slid, dlid = (int(IPv4Address(each)) & 0xFFFF for each in (packet.ipv4.src, packet.ipv4.dst))
        start = list(map(type, packet.headers)).index(BTH)
        data = bytes(native := ibwire.Packet([LRH(slid=slid, dlid=dlid), *packet.headers[start:]], packet.payload))
        return Record(0, 0, data, len(data), native.link)

    _repeat(path, (convert(frame) for _, frame in islice(traffic.mixed(), 100_000)), packets)


def write_real(path: Path, packets: int) -> None:
    """Every capture in the folder that the file is named for, one after the other."""
    files = sorted(REAL[path.stem.rpartition("-")[2]].rglob("*"))
    _repeat(path, (record for file in files if CAPTURE_NAME.search(file.name) for record in _read(file)), packets)


def _read(file: Path) -> Iterator[Record]:
    """Yield the frames before any damage, on one interface, without those of an unknown link."""
    try:
        yield from (each._replace(interface=0) for each in read_records(file) if each.link != "unknown")
    except ibwire.CaptureError:
        return


def _repeat(path: Path, records: Iterable[Record], packets: int) -> None:
    timed = zip(islice(cycle(records), packets), count(traffic.START_NS, traffic.GAP_NS))
    write_records(path, (record._replace(time_ns=time) for record, time in timed))


def list_captures(large: int) -> dict[str, tuple[Callable[[Path, int], None], int]]:
    """Return each capture's maker and its number of packets."""
    captures = {"4k.pcap": (write_4k, large * 2 // 5), "large.pcapng": (write_pcapng, large)}
    for size, packets in (("large", large), ("small", large // 10)):
        makers = {".pcap": write_mixed, "-b.pcap": write_second_tap, "-native.pcap": write_native}
        makers |= {f"-{name}.pcapng": write_real for name, folder in REAL.items() if folder.is_dir()}
        captures |= {size + ending: (write, packets) for ending, write in makers.items()}
    return captures


def list_jobs(captures: dict[str, tuple[object, int]]) -> Iterator[Job]:
    def job(title: str, *command: str | Path, peer: str | None) -> Job:
        reads = [word for word in command if word in captures]
        return Job(title, captures[reads[0]][1], command, peer, reads)

    def tshark(title: str, name: str, fields: Sequence[str] = ()) -> Job:
        return job(title, "tshark", "-n", "-r", name, *(["-Tfields", *fields] if fields else []), peer=title)

    def ours(title: str, *words: str, peer: str | None = TSHARK) -> Job:
        return job(title, IBWIRE, *words, peer=peer)

    yield tshark(TSHARK, "small.pcap", FIELDS)
    yield tshark(LISTING, "small.pcap")
    for each in (
        ours("check", "check", "large.pcap"),
        ours("export to Parquet", "export", "large.pcap", "-o", "out.parquet", *FIELDS),
        ours("export to CSV", "export", "large.pcap", "-o", "out.csv", *FIELDS),
        ours("analyze", "analyze", "large.pcap"),
        ours("rewrite -Y", "rewrite", "large.pcap", "out.pcap", "-Y", "vlan"),
        ours("rewrite --set", "rewrite", "large.pcap", "out.pcap", "--set", "bth.dest_qp=0x77"),
        ours("rewrite --anonymize", "rewrite", "large.pcap", "out.pcap", "--anonymize"),
        ours("dissect, against the listing", "dissect", "large.pcap", peer=LISTING),
        ours("stats --by host", "stats", "large.pcap", "--by", "host"),
        ours("export of rdma fields", "export", "large.pcap", "-o", "out.parquet", *RDMA_FIELDS),
        ours(
            "diff, by the packets of one capture", "diff", "large.pcap", "large-b.pcap", "--ignore", "ethernet,ipv4.ttl"
        ),
    ):
        yield each._replace(tenth=[IBWIRE, *(word.replace("large", "small") for word in each.command[1:])])
    yield ours("check, without compiled code", "check", "small.pcap")._replace(without_c=True)
    yield ours("check, 4 KB payloads", "check", "4k.pcap", peer=None)

    others = [("pcapng", ".pcapng", FIELDS), ("native in ERF", "-native.pcap", NATIVE_FIELDS)]
    others += [(f"real captures of {name}", f"-{name}.pcapng", FIELDS) for name in REAL]
    for title, ending, fields in others:
        if (name := f"large{ending}") in captures:
            peer = TSHARK
            if f"small{ending}" in captures:
                yield tshark(peer := f"{TSHARK}, {title}", f"small{ending}", fields)
            yield ours(f"check, {title}", "check", name, peer=peer)
            yield ours(f"export to CSV, {title}", "export", name, "-o", "out.csv", *fields, peer=peer)


def main() -> None:
    jobs = list(list_jobs(captures := list_captures(OPTIONS.packets)))
    for word in (word for job in choose(jobs) for word in (*job.command, *job.tenth) if word in captures):
        make(word, *captures[word])
    compare(jobs, ROUNDS)


if __name__ == "__main__":
    in_folder(main, packets=LARGE)
