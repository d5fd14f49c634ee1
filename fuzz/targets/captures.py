"""A file gives records and then perhaps a `CaptureError`: the same in batches, from a pipe, and compressed."""

import bz2
import gzip
import lzma
import re
from collections.abc import Iterator
from io import BytesIO
from itertools import islice
from random import Random
from struct import pack

from ibwire.capture.compression import COMPRESSIONS
from ibwire.capture.limits import BATCH_LIMITS, BatchLimits
from ibwire.capture.reader import open_capture
from ibwire.capture.record import Record
from ibwire.capture.writer import write_records
from ibwire.errors import CaptureError
from targets import samples

# A few compressed bytes can hold millions of records.
_MOST_RECORDS = 500


class _Pipe(BytesIO):
    def read1(self, size: int | None = -1) -> bytes:
        return self.read(min(size or 0, 61))

    def seekable(self) -> bool:
        return False


def promise(data: bytes) -> None:
    """The first byte chooses how the file, which is the rest, is read in batches."""
    how, file = int.from_bytes(data[:1]), data[1:]
    source = _Pipe if how & 1 else BytesIO
    records, error = _read(source(file), None)
    for number, record in enumerate(records, 1):
        assert record.number == number
        assert record.wire_length >= len(record.data)

    # Scaled down, so that a small file meets the edges that a large one does.
    limits = BatchLimits(700 if how & 2 else 1 << 16, 3 if how & 4 else 1000, 5 if how & 8 else 1)
    assert _read(source(file), how >> 4 & 3, limits) == (records, error)
    if how & 0x40 and not any(file.startswith(each.magic) for each in COMPRESSIONS):
        assert _read(source(gzip.compress(file, 1)), 0, limits) == (records, error)


def _read(source: BytesIO, singly: int | None, limits: BatchLimits = BATCH_LIMITS) -> tuple[list[Record], str]:
    """The records, and the error after them."""
    records: list[Record] = []
    try:
        records.extend(islice(_records(source, singly, limits), _MOST_RECORDS))
    except CaptureError as error:
        assert str(error).isprintable(), error
        # The hint at what else a file may be goes by the bytes that have arrived, so as not to wait on a pipe.
        return records, re.sub("(not a capture).*", r"\1", f"{type(error).__name__}: {error}")
    return records, ""


def _records(source: BytesIO, singly: int | None, limits: BatchLimits) -> Iterator[Record]:
    """The first `singly` one by one, and the rest from batches."""
    with open_capture(source) as capture:
        yield from capture.records(singly)
        for batch in () if singly is None else capture.batches(limits):
            yield from map(batch.record, range(len(batch)))


def seeds(draw: Random) -> Iterator[bytes]:
    frames = [frame for frame in samples.frames(draw) if len(frame) < 100]
    files = [path.read_bytes()[:1000] for path in samples.PCAPS]
    for order in "<><>":
        packets = [frame[2:] for frame in draw.sample(frames, 3)]
        erfs = [_erf(packet, draw) for packet in packets]
        files += [b"".join(erfs), _pcap(order, 1, packets), _pcap(order, 197, erfs)]
        files.append(_section(order, 1, packets, draw) + _section("<", 197, erfs, draw))
        written = BytesIO()
        write_records(written, map(samples.record_in, draw.sample(frames, 4)), format="pcapng")
        files.append(written.getvalue())
    files += [b"".join(each.compress([draw.choice(files)])) for each in COMPRESSIONS for _ in range(2)]
    files.append(gzip.compress(lzma.compress(files[0]), mtime=0))
    files.append(bz2.compress(files[0][:99]) + bz2.compress(files[0][99:]))
    return (draw.randbytes(1) + file for file in files)


def _erf(packet: bytes, draw: Random) -> bytes:
    kind, extensions = draw.choice([2, 21, 25]), draw.choice([b"", b"\x81" + bytes(7) + b"\x01" + bytes(7)])
    body = extensions + bytes(2 * (kind == 2)) + packet
    fields = pack(">BBHHH", kind | 0x80 * bool(extensions), 4, 16 + len(body), 0, len(packet))
    return pack("<II", draw.getrandbits(32), 1_700_000_000) + fields + body


def _pcap(order: str, link_type: int, packets: list[bytes]) -> bytes:
    header = pack(order + "IHH4I", 0xA1B23C4D, 2, 4, 0, 0, 65535, link_type)
    return header + b"".join(pack(order + "4I", 1, 2, len(packet), len(packet)) + packet for packet in packets)


def _section(order: str, link_type: int, packets: list[bytes], draw: Random) -> bytes:
    def padded(data: bytes) -> bytes:
        return data + bytes(-len(data) % 4)

    def block(kind: int, fields: str, *values: int, rest: bytes = b"") -> bytes:
        body = pack(order + fields, *values) + padded(rest)
        return pack(order + "II", kind, len(body) + 12) + body + pack(order + "I", len(body) + 12)

    def option(code: int, value: bytes) -> bytes:
        return pack(order + "HH", code, len(value)) + padded(value)

    clock = option(9, bytes([draw.choice([3, 9, 12, 0x8A])])) + option(14, pack(order + "q", -5))
    blocks = [block(0x0A0D0D0A, "IHHq", 0x1A2B3C4D, 1, 0, -1), block(1, "HHI", link_type, 0, 0, rest=clock)]
    for packet, options in zip(packets, [b"", option(1, b"note"), option(2, bytes(4))], strict=True):
        blocks.append(block(6, "5I", 0, 1, 2, len(packet), len(packet), rest=padded(packet) + options))
    size = len(packets[0])
    blocks += [block(3, "I", size, rest=packets[0]), block(2, "5I", 0, 1, 2, size, size, rest=packets[0])]
    return b"".join([*blocks, block(0xBAD, "I", 7)])
