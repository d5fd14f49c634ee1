"""Reading and writing captures: where `capture` meets `codec`."""

import os
import warnings
from collections.abc import Iterable, Iterator
from typing import BinaryIO, Literal

from ibwire.capture import Record, read_records, write_records
from ibwire.errors import CaptureWarning, EncodeError, TruncatedCaptureError
from ibwire.frames import Frame
from ibwire.registry.header import Header
from ibwire.registry.packet import Packet

File = str | os.PathLike[str] | BinaryIO

_DEFAULT_GAP_NS = 1000


def read(source: File, *, udp_ports: Iterable[int] = ()) -> Iterator[Frame]:
    """The frames of a capture, as they arrive. Its content says what format it has.

    A last record cut short gives a `CaptureWarning`, and any other damage a `CaptureError`, each after the
    frames before it. `udp_ports` are ports besides 4791 that carry RoCE v2.
    """
    try:
        yield from frames(read_records(source), udp_ports)
    except TruncatedCaptureError as error:
        warnings.warn(str(error), CaptureWarning, stacklevel=2)


def frames(records: Iterable[Record], udp_ports: Iterable[int] = ()) -> Iterator[Frame]:
    udp_ports, first, previous = tuple(udp_ports), None, None
    for record in records:
        if first is None:
            first = previous = record.time_ns
        yield Frame(record, first, previous, udp_ports)
        if record.time_ns is not None:
            previous = record.time_ns


Writable = Packet | Header | Frame | tuple[int, Packet]


def write(target: File, packets: Iterable[Writable], *, format: Literal["pcap", "pcapng"] | None = None) -> int:
    """Write packets, frames or `(time_ns, packet)` pairs, and return how many there were.

    A packet with no time comes a microsecond after the one before. The format follows the name's suffix
    unless given. The file appears whole or not at all.
    """
    return write_records(target, _records([packets] if isinstance(packets, Packet) else packets), format=format)


def _records(items: Iterable[Writable]) -> Iterator[Record]:
    time_ns = -_DEFAULT_GAP_NS
    for number, item in enumerate(items, 1):
        match item:
            case Frame():
                time_ns = item.time_ns or 0
                yield item._record
                continue
            case (int(time_ns), Packet() as packet):
                pass
            case Packet() | Header():
                time_ns, packet = (time_ns + _DEFAULT_GAP_NS, item if isinstance(item, Packet) else Packet([item]))
            case bytes():
                raise EncodeError(f"item {number} is bytes, whose link is unknown: write decode(data, link)")
            case _:
                raise EncodeError(f"item {number} is not a packet, a frame or a (time_ns, packet) pair: {item!r}")
        yield Record(number, time_ns, bytes(packet), packet.wire_length, packet.link)
