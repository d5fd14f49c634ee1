"""Whatever the packets of a few QPs say, and in whatever order, `analyze` gives a report that adds up."""

import io
import json
import struct
from collections.abc import Iterator
from random import Random

import ibwire
from ibwire.cli.render.analysis import format_analysis, format_analysis_json
from ibwire.headers import AETH, BTH, RETH, UDP, Ethernet, IPv4, Opcode
from ibwire.headers.operations import list_extension_headers
from ibwire.style import Style

# Who sends it and to which QP, its opcode, its PSN's step, a syndrome or a length, and the wait before it.
_STEP = struct.Struct("BBbBB")
_OPCODES = [each for each in Opcode if each.name.startswith(("RC_", "UC_SEND", "UD_", "CNP"))]


def promise(data: bytes) -> None:
    packets, psn, time_ns = [], 0, 0
    for who, kind, step, number, wait in _STEP.iter_unpack(data[: len(data) - len(data) % _STEP.size]):
        opcode, hosts = _OPCODES[kind % len(_OPCODES)], ["192.0.2.1", "192.0.2.2"][:: 1 - 2 * (who & 1)]
        psn, time_ns = (psn + (step << (who >> 4) if who & 8 else step // 16)) % 2**24, time_ns + wait**4
        given = {AETH: AETH(number, wait), RETH: RETH(dma_length=number**2)}
        route = Ethernet() / IPv4(src=hosts[0], dst=hosts[1], id=wait & 3, ecn=wait >> 6) / UDP()
        headers = [
            BTH(opcode, dest_qp=2 + (who >> 1 & 3), psn=psn),
            *(given.get(cls) or cls() for cls in list_extension_headers(opcode)),
        ]
        packets.append((time_ns, route / ibwire.Packet(headers, bytes(256 * (number & 1)))))
    ibwire.write(file := io.BytesIO(), packets, format="pcap")
    report = ibwire.analyze(io.BytesIO(file.getvalue()), connection="192.0.2.1")

    assert sum(end.packets for each in report.connections for end in each.ends) <= len(packets)
    for each in report.connections:
        seen = sum(amount.messages for amount in each.operations.values())
        assert sum(each.sizes.values()) <= seen
        assert each.is_estimate or seen == each.messages
        assert 0 <= each.time_lost_ns + (each.time_stalled_ns or 0) <= 2 * report.duration_ns
        assert not each.latency_ns or 0 <= each.latency_ns.p50 <= each.latency_ns.max <= report.duration_ns
        assert all(1 <= frame <= len(packets) for finding in each.findings for frame in finding.frames)
    assert all(map(str.isprintable, format_analysis("name", report, Style(), everything=True, is_selection=True)))
    json.loads("".join(format_analysis_json(report)))


def seeds(draw: Random) -> Iterator[bytes]:
    for size in (2, 5, 12, 40):
        yield draw.randbytes(size * _STEP.size)
