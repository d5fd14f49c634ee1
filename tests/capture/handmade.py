"""Containers put together by hand, with none of ibwire's code, for shapes that no tool here writes."""

import io
from struct import pack

ACK = bytes.fromhex("00020004000700011140ffff0087040800d40a551f000001a80355503081")
LINK_PACKET = bytes.fromhex("010d521bf9c9")
FRAME = bytes.fromhex("020000000002 020000000001 88b5") + bytes(range(47))
SECONDS = 1_700_000_000
TIME = SECONDS * 10**9


def pcap(*records, link_type=1, order="<", magic=0xA1B2C3D4, ticks=250):
    header = pack(order + "IHHiIII", magic, 2, 4, 0, 0, 65535, link_type)
    return header + b"".join(pack(order + "4I", SECONDS, ticks, len(r), len(r)) + r for r in records)


def erf(body, erf_type=21, *, wlen=None, flags=4, lost=0, stamp=SECONDS << 32 | 1 << 31):
    wlen = len(body) if wlen is None else wlen
    return pack("<Q", stamp) + pack(">BBHHH", erf_type, flags, 16 + len(body), lost, wlen) + body


def padded(data):
    return data + bytes(-len(data) % 4)


class Blocks:
    def __init__(self, order):
        self.order = order

    def block(self, kind, body):
        size = pack(self.order + "I", len(padded(body)) + 12)
        return pack(self.order + "I", kind) + size + padded(body) + size

    def options(self, options):
        return b"".join(pack(self.order + "HH", code, len(value)) + padded(value) for code, value in options)

    def section(self, major=1):
        return self.block(0x0A0D0D0A, pack(self.order + "IHHq", 0x1A2B3C4D, major, 0, -1))

    def interface(self, link_type=1, *options, snap=0):
        return self.block(1, pack(self.order + "HHI", link_type, 0, snap) + self.options(options))

    def enhanced(self, data, *options, interface=0, ticks=SECONDS * 10**6):
        fields = pack(self.order + "5I", interface, *divmod(ticks, 2**32), len(data), len(data))
        return self.block(6, fields + padded(data) + self.options(options))

    def obsolete(self, data, interface):
        return self.block(2, pack(self.order + "HH4I", interface, 7, 0, 5, len(data), len(data)) + data)

    def simple(self, data, wire_length):
        return self.block(3, pack(self.order + "I", wire_length) + data)


LITTLE, BIG = Blocks("<"), Blocks(">")

# Each container as a file header and three records.
PIECES = {
    "pcap": [pcap(), *(pcap(FRAME[:size])[24:] for size in (61, 20, 33))],
    "erf-in-pcap": [pcap(link_type=197), *[pcap(erf(ACK))[24:]] * 3],
    "pcapng": [
        LITTLE.section() + LITTLE.interface(1, (9, b"\x09")),
        LITTLE.enhanced(FRAME, (1, b"first")),
        LITTLE.simple(FRAME, 61),
        BIG.section() + BIG.interface(197) + BIG.enhanced(erf(ACK)),
    ],
    "erf": [b"", erf(ACK + bytes(2), wlen=30), erf(bytes(10) + FRAME, 0x82, wlen=61), erf(LINK_PACKET, 25)],
}
SAMPLES = {name: b"".join(pieces) for name, pieces in PIECES.items()}


class Trickle(io.BytesIO):
    """A stream that gives one byte at a time."""

    def read1(self, size=-1):
        return self.read(1)
