"""Captures of whole conversations, made quickly: a few packets that ibwire built are copied, and their fields set."""

import io
import struct
from collections.abc import Iterator
from itertools import count, cycle, islice
from pathlib import Path
from random import Random

import numpy as np
from traffic import GAP_NS, START_NS

import ibwire
from ibwire import bulk
from ibwire.headers import AETH, BTH, RETH, UDP, Ethernet, IPv4, Opcode
from ibwire.headers.crcs import ICRC

FIRST, MIDDLE, LAST, ONLY, ACK, NAK = range(6)
_PAYLOAD = bytes(range(256))
_RECORD = struct.Struct("<4I")
_AT_ONCE = 100_000


def schedule(connections: int, loss: float, packets: int) -> Iterator[tuple[int, ...]]:
    """WRITEs and their ACKs, a packet from each connection in turn, as (kind, connection, PSN, MSN, IP id).

    A request is lost after the tap with the chance `loss`. Its NAK comes three packets later, and the sender goes back.
    """
    random, kinds = Random(1), [FIRST, *[MIDDLE] * (packets - 2), LAST] if packets > 1 else [ONLY]

    def conversation(number: int, first: int) -> Iterator[tuple[int, ...]]:
        at, lost = 0, None
        for sent in count():
            yield kinds[at % packets], number, first + at, 0, sent
            if loss and lost is None and random.random() < loss:
                lost = at
            at += 1
            if lost is None and at % packets == 0:
                yield ACK, number, first + at - 1, at // packets, sent
            elif lost is not None and at > lost + 3:
                yield NAK, number, first + lost, lost // packets, sent
                at, lost = lost, None

    return map(next, cycle([conversation(number, random.randrange(2**24)) for number in range(connections)]))


def _models(packets: int) -> list[ibwire.Packet]:
    route, reth = Ethernet() / IPv4(dscp=26, ecn=2) / UDP(checksum=0), RETH(0x7F0000000000, 7, packets * len(_PAYLOAD))
    built = [
        route / BTH(Opcode.RC_RDMA_WRITE_FIRST) / reth / _PAYLOAD,
        route / BTH(Opcode.RC_RDMA_WRITE_MIDDLE) / _PAYLOAD,
        route / BTH(Opcode.RC_RDMA_WRITE_LAST, ack_req=1) / _PAYLOAD,
        route / BTH(Opcode.RC_RDMA_WRITE_ONLY, ack_req=1) / reth / _PAYLOAD,
        route / BTH(Opcode.RC_ACKNOWLEDGE) / AETH(),
        route / BTH(Opcode.RC_ACKNOWLEDGE) / AETH(0x60),
    ]
    return [ibwire.decode(bytes(each)) for each in built]


def stamp(
    model: ibwire.Packet,
    fields: dict[str, np.ndarray],
    times: np.ndarray,
    payload: dict[tuple[int, int], np.ndarray] | None = None,
) -> np.ndarray:
    """A pcap record a row. The fields must be of whole bytes. `payload` is little-endian, by offset and size."""
    stack, size = model._stack, model.captured_length
    rows = np.tile(np.frombuffer(_RECORD.pack(0, 0, size, size) + bytes(model), np.uint8), (len(times), 1))
    rows[:, :8] = np.stack(np.divmod(times, 10**9), axis=1).astype("<u4").view(np.uint8)
    starts = _RECORD.size + rows.shape[1] * np.arange(len(rows))

    def put(name: str, values: np.ndarray) -> None:
        start, stop, *_ = stack.bits(name)
        rows[:, _RECORD.size + start : _RECORD.size + stop] = values.astype(">u8")[:, None].view(np.uint8)[
            :, start - stop :
        ]

    for name, values in {**fields, "ipv4.checksum": 0 * times}.items():
        if name.partition(".")[0] in model:
            put(name, values)
    for (offset, width), values in (payload or {}).items():
        start = _RECORD.size + stack.size - stack.upper_headers_size + offset
        rows[:, start : start + width] = values.astype("<u8")[:, None].view(np.uint8)[:, :width]
    ip, seal = stack.checksums["ipv4"], stack.crcs["icrc"]
    put("ipv4.checksum", 0xFFFF - bulk.sum_words(rows.reshape(-1).data, starts + ip.start, starts + ip.stop))
    options = {
        "polynomial": ICRC.polynomial,
        "width": 32,
        "state": seal.state,
        "mask": seal.mask.to_bytes(seal.stop - seal.start),
    }
    crcs = bulk.compute_crcs(rows.reshape(-1).data, starts + seal.start, starts + size - ICRC.size, **options)
    rows[:, -ICRC.size :] = crcs.astype("<u4")[:, None].view(np.uint8)
    return rows


def write(path: Path, number: int, connections: int, host_pairs: int, loss: float = 0, packets: int = 8) -> None:
    """`number` packets, of messages that take `packets` each."""
    models, plan = _models(packets), schedule(connections, loss, packets)
    ibwire.write(empty := io.BytesIO(), [(1, models[0])], format="pcap")
    with path.open("wb") as file:
        file.write(empty.getvalue()[: -_RECORD.size - models[0].captured_length])
        for done in range(0, number, _AT_ONCE):
            steps = np.array(list(islice(plan, min(_AT_ONCE, number - done))))
            file.write(_records(models, steps, done, host_pairs))


def _records(models: list[ibwire.Packet], steps: np.ndarray, done: int, host_pairs: int) -> bytes:
    kind, connection, psn, msn, ip_id = steps.T
    is_answer, host = kind >= ACK, (10 << 24) + 1 + connection % host_pairs
    fields = {
        "ipv4.src": host + (is_answer << 16),
        "ipv4.dst": host + (~is_answer << 16),
        "ipv4.id": ip_id,
        "udp.src_port": 0xC000 + connection % 0x4000,
        "bth.dest_qp": 0x100 + connection + (is_answer << 21),
        "bth.psn": psn,
        "aeth.msn": msn,
    }
    times, records = START_NS + GAP_NS * (done + np.arange(len(kind))), np.empty(len(kind), object)
    for each in np.unique(kind):
        at = np.flatnonzero(kind == each)
        records[at] = list(
            map(bytes, stamp(models[each], {name: values[at] for name, values in fields.items()}, times[at]))
        )
    return b"".join(records)
