"""Mixed RoCE v2 traffic: `python benchmarks/traffic.py PACKETS FILE...` writes so many to each file, or to `-`.

2,000 RC connections among 300 hosts use every RC operation, with random sizes, VLANs, CE marks, CNPs and go-back-N.
The frames are packed by hand, which is quick, and leaves `ibwire check` something to prove.
"""

import struct
import sys
from collections.abc import Iterable, Iterator
from itertools import count, islice
from pathlib import Path
from random import Random
from typing import NamedTuple
from zlib import crc32

from ibwire.headers import Opcode

GAP_NS = 83  # 12 million packets a second
START_NS = 1_700_000_000 * 10**9
CONNECTIONS, HOSTS, MTU, LONGEST_MESSAGE = 2000, 300, 1024, 12_000
ON_VLANS = 0.3  # of the connections
LOST, MARKED = 0.01, 0.01  # of the requests
MISSING, REMARKED, CORRUPTED = 1e-4, 1e-4, 1e-5  # of the packets, at the second tap
OPERATIONS = [
    *["SEND"] * 5,
    *["RDMA_WRITE"] * 6,
    *["RDMA_READ"] * 4,
    *["SEND IMMEDIATE", "SEND INVALIDATE", "RDMA_WRITE IMMEDIATE"],
    *["COMPARE_SWAP", "FETCH_ADD", "FLUSH", "ATOMIC_WRITE"],
]

_RC = {opcode.name.removeprefix("RC_"): opcode.value for opcode in Opcode}
_ECT, _CE, _CNP_TOS = 26 << 2 | 2, 26 << 2 | 3, 48 << 2 | 2
_ACK, _SEQUENCE_NAK, _ACK_REQ, _BECN = 0x1F << 24, 0x60 << 24, 1 << 31, 0x40 << 24
_HEADERS = struct.Struct(">BBHHHBBH8s4HBBHII")  # IPv4, UDP and BTH
_RETH, _WORD, RECORD = struct.Struct(">QII"), struct.Struct(">I"), struct.Struct("<4I")
FILE_HEADER = struct.pack("<IHHiIII", 0xA1B23C4D, 2, 4, 0, 0, 262144, 1)
_ICRC_START, _DATA = crc32(b"\xff" * 8), Random(0).randbytes(1 << 16)

Frame = tuple[int, bytes]  # with its time in nanoseconds
Packet = tuple[int, int, bytes]  # the opcode, the BTH's last word, and all between the BTH and the pad


class Request(NamedTuple):
    packet: Packet
    msn: int  # of the messages before it
    responses: list[Packet]


class Sender:
    """One direction of a connection."""

    def __init__(self, source: int, destination: int, dest_qp: int, port: int, vlan: int) -> None:
        tag = struct.pack(">HH", 0x8100, 3 << 13 | vlan) if vlan else b""
        self.ethernet = struct.pack(">HIHI", 0x0200, destination, 0x0200, source) + tag + b"\x08\x00"
        self.addresses = struct.pack(">II", (10 << 24) + source, (10 << 24) + destination)
        self.ip_sum = 0x4500 + 0x4000 + 0x4011 + int.from_bytes(self.addresses)
        self.dest_qp, self.port, self.ip_ids = dest_qp, port, count()

    def frame(self, packet: Packet, tos: int = _ECT, becn: int = 0) -> bytes:
        opcode, psn, rest = packet
        pad = -len(rest) % 4
        rest += bytes(pad)
        length, ip_id = _HEADERS.size + len(rest) + 4, next(self.ip_ids) & 0xFFFF
        checksum = -(self.ip_sum + tos + length + ip_id) % 0xFFFF
        ip, port, qp, flags = self.addresses, self.port, self.dest_qp, 0x40 | pad << 4
        # fmt: off
        sent = _HEADERS.pack(0x45, tos, length, ip_id, 0x4000, 64, 17, checksum, ip,
                             port, 4791, length - 20, 0, opcode, flags, 0xFFFF, becn | qp, psn)
        masked = _HEADERS.pack(0x45, 0xFF, length, ip_id, 0x4000, 0xFF, 17, 0xFFFF, ip,
                               port, 4791, length - 20, 0xFFFF, opcode, flags, 0xFFFF, 0xFF << 24 | qp, psn)
        # fmt: on
        return b"".join((self.ethernet, sent, rest, crc32(rest, crc32(masked, _ICRC_START)).to_bytes(4, "little")))


def _segment(name: str, data: bytes, mtu: int = MTU) -> list[tuple[str, bytes]]:
    """Cut a message's data at the MTU, and name each part's opcode."""
    parts = [data[at : at + mtu] for at in range(0, len(data), mtu)]
    places = ["FIRST", *["MIDDLE"] * (len(parts) - 2), "LAST"] if parts[1:] else ["ONLY"]
    return [(f"{name}_{place}", part) for place, part in zip(places, parts, strict=True)]


def _message(random: Random, psn: int, msn: int, r_key: int) -> tuple[list[Request], int]:
    """Return the requests of one random message, and the number of PSNs that it takes."""
    operation, _, extra = random.choice(OPERATIONS).partition(" ")
    size, start = int(LONGEST_MESSAGE ** random.random()), random.getrandbits(15)
    data, va = _DATA[start : start + size], 0x7F00_0000_0000 + 8 * random.getrandbits(27)
    aeth, eight = _WORD.pack(_ACK | (msn + 1) % 2**24), _DATA[start : start + 8]
    if operation in ("SEND", "RDMA_WRITE"):
        requests, responses = _segment(operation, data), [("ACKNOWLEDGE", aeth)]
        if extra:
            requests[-1] = f"{requests[-1][0]}_WITH_{extra}", eight[:4] + requests[-1][1]
        if operation == "RDMA_WRITE":
            requests[0] = requests[0][0], _RETH.pack(va, r_key, size) + requests[0][1]
    elif operation == "RDMA_READ":
        requests, parts = [("RDMA_READ_REQUEST", _RETH.pack(va, r_key, size))], _segment("RDMA_READ_RESPONSE", data)
        responses = [(name, part if name.endswith("MIDDLE") else aeth + part) for name, part in parts]
    elif operation == "FLUSH":
        requests = [(operation, _WORD.pack(1) + _RETH.pack(va, r_key, size))]
        responses = [("RDMA_READ_RESPONSE_ONLY", aeth)]
    elif operation == "ATOMIC_WRITE":
        requests, responses = [(operation, _RETH.pack(va, r_key, 8) + eight)], [("RDMA_READ_RESPONSE_ONLY", aeth)]
    else:
        requests = [(operation, struct.pack(">QIQQ", va, r_key, size, start if operation == "COMPARE_SWAP" else 0))]
        responses = [("ATOMIC_ACKNOWLEDGE", aeth + eight)]
    *early, (name, rest) = requests
    last = psn + len(early)
    answers = [(_RC[name], at % 2**24, rest) for at, (name, rest) in enumerate(responses, last)]
    message = [Request((_RC[name], at % 2**24, rest), msn, []) for at, (name, rest) in enumerate(early, psn)]
    message.append(Request((_RC[name], _ACK_REQ | last % 2**24, rest), msn, answers))
    return message, len(early) + len(answers)


def _conversation(random: Random, out: Sender, back: Sender) -> Iterator[bytes]:
    """Bursts of a few messages, each followed by its responses. Half of the losses are before the tap."""
    psn, msn, r_key, chance = random.getrandbits(24), 0, random.getrandbits(32), random.random
    while True:
        burst: list[Request] = []
        for _ in range(1 + random.getrandbits(2)):
            requests, psns = _message(random, psn, msn, r_key)
            burst, psn, msn = burst + requests, psn + psns, msn + 1
        while burst:
            # The last request is never lost, since no NAK would follow.
            lost = next((at for at in range(len(burst) - 1) if chance() < LOST), len(burst))
            for at, request in enumerate(burst[: lost + 4]):
                is_marked = at != lost and chance() < MARKED
                frame = out.frame(request.packet, _CE if is_marked else _ECT)
                if at != lost or chance() < 0.5:
                    yield frame
                if is_marked:
                    yield back.frame((Opcode.CNP, 0, bytes(16)), _CNP_TOS, _BECN)
            for request in burst[:lost]:
                yield from map(back.frame, request.responses)
            if burst := burst[lost:]:
                (_, word, _), done, _ = burst[0]
                yield back.frame((_RC["ACKNOWLEDGE"], word & ~_ACK_REQ, _WORD.pack(_SEQUENCE_NAK | done % 2**24)))


def mixed() -> Iterator[Frame]:
    """Endless mixed traffic, always the same, with the connections interleaved at random."""
    random, conversations = Random(1), []
    qps = {host: count(random.randrange(0x100, 0x10000)) for host in range(1, HOSTS + 1)}
    for _ in range(CONNECTIONS):
        requester, responder = random.sample(list(qps), 2)
        port, vlan = 0xC000 | random.getrandbits(14), random.randrange(100, 108) if random.random() < ON_VLANS else 0
        out = Sender(requester, responder, next(qps[responder]), port, vlan)
        back = Sender(responder, requester, next(qps[requester]), port, vlan)
        conversations.append(_conversation(random, out, back))
    for time in count(START_NS, GAP_NS):
        yield time, next(conversations[int(random.random() * CONNECTIONS)])


def long_writes() -> Iterator[Frame]:
    """WRITEs of 64 KB at an MTU of 4096, and their ACKs, on one connection."""
    out, back = Sender(1, 2, 0x100, 0xC000, 0), Sender(2, 1, 0x200, 0xC000, 0)
    (name, data), *rest = _segment("RDMA_WRITE", _DATA, 4096)
    parts = [(name, _RETH.pack(0x7F00_0000_0000, 7, len(_DATA)) + data), *rest]
    times = count(START_NS, 4 * GAP_NS)
    for msn in count():
        for psn, (name, data) in enumerate(parts, msn * len(parts)):
            yield next(times), out.frame((_RC[name], psn % 2**24, data))
        yield next(times), back.frame((_RC["ACKNOWLEDGE"], psn % 2**24, _WORD.pack(_ACK | (msn + 1) % 2**24)))


def route(seen: Iterable[Frame]) -> Iterator[Frame]:
    """The frames as a second tap sees them, after a router that drops, marks and corrupts a few."""
    random = Random(2)
    for time, original in seen:
        if (chance := random.random()) < MISSING:
            continue
        frame, ip = bytearray(original), 18 if original[12] == 0x81 else 14
        frame[1] = frame[7] = 1
        frame[ip + 8] -= 1
        if chance < MISSING + REMARKED:
            frame[ip + 1] |= 3
        elif chance < MISSING + REMARKED + CORRUPTED:
            frame[-5] ^= 1
        frame[ip + 10 : ip + 12] = bytes(2)
        frame[ip + 10 : ip + 12] = (-int.from_bytes(frame[ip : ip + 20]) % 0xFFFF).to_bytes(2)
        yield time + 2000 + random.getrandbits(6), bytes(frame)


def write(paths: Iterable[Path | str], seen: Iterator[Frame], each: int) -> None:
    """Write one capture as pcap files of `each` frames."""
    for path in paths:
        with sys.stdout.buffer if path == "-" else Path(path).open("wb", 1 << 20) as file:
            file.write(FILE_HEADER)
            for time, frame in islice(seen, each):
                file.write(RECORD.pack(*divmod(time, 10**9), len(frame), len(frame)) + frame)


if __name__ == "__main__":
    write(sys.argv[2:], mixed(), int(sys.argv[1]))
