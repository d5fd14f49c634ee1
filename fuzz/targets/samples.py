"""Frames to start from, and how a frame is spelt in a fuzzer's input."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from random import Random

import ibwire
from ibwire.capture.record import Record
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.graph import LINKS
from ibwire.codec.packet import Header
from ibwire.codec.spec import Edge

PCAPS = sorted((Path(__file__).parents[2] / "pcaps").glob("*.pcap*"))
OTHER_PORT = 4792

_LINKS = ("ethernet", "infiniband", "flow-control", "ip", "linux-sll", "linux-sll2", "ipoib", "unknown")
_BYTES_NOT_CAPTURED = (0, 1, 4, 900)


def frozen(value: object) -> object:
    return tuple(map(frozen, value)) if isinstance(value, list) else value


def spelt(link: str, frame: bytes) -> bytes:
    return bytes([_LINKS.index(link), 0]) + frame


def record_in(data: bytes, number: int = 1) -> Record:
    """A byte that chooses the link, a byte that chooses the rest of the record, and the frame."""
    link, about = data[:2].ljust(2, b"\0")
    frame = data[2:]
    return Record(
        number=number,
        time_ns=None if about & 0x80 else about**9,
        data=frame,
        wire_length=len(frame) + _BYTES_NOT_CAPTURED[about & 3],
        link=_LINKS[link % len(_LINKS)],
        interface=about >> 2 & 3,
        comment=frame[-6:].decode(errors="replace") if about & 0x10 else None,
    )


def packet_in(data: bytes) -> DecodedPacket:
    record = record_in(data)
    return ibwire.decode(record.data, record.link, wire_length=record.wire_length, udp_ports=[OTHER_PORT])


def frames(draw: Random) -> list[bytes]:
    """One of each kind in the bundled captures, and of each that random walks through the parse graph meet."""
    captured = [spelt(frame.link, frame.data) for path in PCAPS for frame in ibwire.read(path)]
    kinds = {repr([type(each) for each in packet_in(data)]): data for data in [*_walks(draw, 400), *captured]}
    return list(kinds.values())


def _walks(draw: Random, how_many: int) -> Iterator[bytes]:
    for link in draw.choices(_LINKS[:2] * 4 + _LINKS[2:-1], k=how_many):
        with suppress(ibwire.EncodeError):  # the graph has paths that no length field can count
            headers = _headers_after([], LINKS[link], draw)
            yield spelt(link, bytes(ibwire.Packet(headers, draw.randbytes(draw.choice([0, 5, 16, 256])))))


def _headers_after(headers: list[Header], edges: Sequence[Edge], draw: Random) -> list[Header]:
    if not edges or len(headers) > 12:
        return headers
    edge = draw.choice(edges)
    announcing = [header.replace(**edge.when) for header in headers[-1:]]
    peeked = {name: next(value for value in count() if value in wanted) for name, wanted in edge.peek.items()}
    chain = [spec.cls().replace(**({} if at else peeked)) for at, spec in enumerate(edge.chain)]
    return _headers_after([*headers[:-1], *announcing, *chain], edge.chain[-1].edges if chain else (), draw)
