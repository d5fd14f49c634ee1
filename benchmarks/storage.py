"""`io` and `analyze` on a million NVMe-oF I/Os, against tshark: `python benchmarks/storage.py [FOLDER]`.

The capture takes 1 GB, and is kept in FOLDER if one is given.
"""

import io
import struct
from itertools import permutations
from pathlib import Path

import numpy as np
from conversations import stamp
from processes import IBWIRE, Job, compare, in_folder, make
from traffic import START_NS

import ibwire
from ibwire.craft import Connection, End, management
from ibwire.headers import UDP, CMIPv4, CMReadyToUse, CMReply, CMRequest, Ethernet, IPv4

ROUNDS, QUEUES, DEPTH = 3, 16, 32
CAPTURES = {"few-ios.pcap": 100_352, "ios.pcap": 1_000_448}
PACKETS_PER_IO = 5
# What tshark is asked for, from which the same table could be made.
FIELDS = (
    "frame.time_relative nvme.cmd.opc nvme.cmd.cid nvme.cmd.nsid nvme.cmd.slba nvme.cmd.nlb nvme.cmd.sgl1.key "
    "nvme.cqe.cid nvme.cqe.status nvme.cmd_latency"
)
_BLOCK, _GAP_NS, _AT_ONCE = 512, 200, 100 * QUEUES * DEPTH
_HOST, _TARGET = "10.0.0.1", "10.0.0.2"


def _shake_hands(queue: int) -> list[ibwire.Packet]:
    gids, ids = {"local_gid": f"::ffff:{_HOST}", "remote_gid": f"::ffff:{_TARGET}"}, (1 + queue, 101 + queue)
    asked = CMRequest(local_comm_id=ids[0], service_id=0x1060000 + 4420, local_qpn=0x100 + queue, path_mtu=3, **gids)
    messages = [
        asked / CMIPv4(src=_HOST, dst=_TARGET) / struct.pack("<4H", 0, queue + 1, 128, 127),
        CMReply(local_comm_id=ids[1], remote_comm_id=ids[0], local_qpn=0x200 + queue),
        CMReadyToUse(local_comm_id=ids[0], remote_comm_id=ids[1]),
    ]
    out, back = (Ethernet() / IPv4(src=src, dst=dst) / UDP(checksum=0) for src, dst in permutations((_HOST, _TARGET)))
    return [management.request(each, over=way) for each, way in zip(messages, (out, back, out), strict=True)]


def _list_models() -> list[ibwire.Packet]:
    """A Read of one block and its ACK; then its WRITE, its completion and their ACK."""
    link = Connection(End(_HOST, 0x100), End(_TARGET, 0x200))
    sgl = struct.pack("<Q", 0x1000) + _BLOCK.to_bytes(3, "little") + struct.pack("<IB", 1, 0x4F)
    command = link.send(struct.pack("<BBHI16x", 2, 0x40, 0, 1) + sgl + bytes(24))
    data, completion = link.reverse.write(bytes(_BLOCK), va=0x1000, r_key=1), link.reverse.send(bytes(16), invalidate=1)
    return [ibwire.decode(bytes(each)) for each in (*command, command.ack(), *data, *completion, completion.ack())]


def _make_records(models: list[ibwire.Packet], numbers: np.ndarray) -> bytes:
    """All queues send `DEPTH` commands, and then have them served. Tags and R_Keys recur."""
    turn, place = np.divmod(numbers, QUEUES * DEPTH)
    serial, queue = np.divmod(numbers, QUEUES)
    tag, key = serial % DEPTH, (serial % DEPTH + 1) << 8 | turn % 256
    # Both ends' QPs and PSNs; and the little-endian fields of the payload, by their offsets and sizes.
    out, back = {"bth.dest_qp": 0x200 + queue}, {"bth.dest_qp": 0x100 + queue}
    parts = [
        (out | {"bth.psn": serial}, {(2, 2): tag, (35, 4): key, (40, 8): numbers * 7919 % 2**30}),
        (back | {"bth.psn": serial, "aeth.msn": serial + 1}, {}),
        (back | {"bth.psn": 2 * serial, "reth.r_key": key}, {}),
        (back | {"bth.psn": 2 * serial + 1, "ieth.r_key": key}, {(8, 2): tag, (10, 2): queue + 1, (12, 2): tag}),
        (out | {"bth.psn": 2 * serial + 1, "aeth.msn": 2 * serial + 2}, {}),
    ]
    slots = [2 * place, 2 * place + 1, *(2 * QUEUES * DEPTH + 3 * place + at for at in range(3))]
    times = [START_NS + 10**6 + _GAP_NS * (turn * QUEUES * DEPTH * PACKETS_PER_IO + each) for each in slots]
    rows = [
        stamp(model, fields, own, payload) for model, (fields, payload), own in zip(models, parts, times, strict=True)
    ]
    turns = len(numbers) // (QUEUES * DEPTH)
    return np.hstack([np.hstack(each).reshape(turns, -1) for each in (rows[:2], rows[2:])]).tobytes()


def write(path: Path, count: int) -> None:
    """`count` I/Os, after the handshakes without which tshark decodes none."""
    handshakes = [each for queue in range(QUEUES) for each in _shake_hands(queue)]
    ibwire.write(
        head := io.BytesIO(), [(START_NS + 1001 * at, each) for at, each in enumerate(handshakes)], format="pcap"
    )
    with path.open("wb") as file:
        file.write(head.getvalue())
        for done in range(0, count, _AT_ONCE):
            file.write(_make_records(_list_models(), np.arange(done, min(count, done + _AT_ONCE))))


def main() -> None:
    for name, number in CAPTURES.items():
        make(name, write, number)
    few, all_ = (PACKETS_PER_IO * each for each in CAPTURES.values())
    fields = [word for each in FIELDS.split() for word in ("-e", each)]
    jobs = [
        Job("tshark -n -T fields", few, ["tshark", "-n", "-r", "few-ios.pcap", "-T", "fields", *fields]),
        Job("io, to Parquet", all_, [IBWIRE, "io", "ios.pcap", "-o", "out.parquet"]),
        Job("io --summary", all_, [IBWIRE, "io", "ios.pcap", "--summary"]),
        Job("analyze", all_, [IBWIRE, "analyze", "ios.pcap"]),
    ]
    compare(jobs, ROUNDS)


if __name__ == "__main__":
    in_folder(main)
