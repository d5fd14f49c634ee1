"""Captures with any mix of shapes, drawn from a `random.Random`."""

from struct import pack

from capture.handmade import BIG, LINK_PACKET, LITTLE, SECONDS, erf, pcap


def some(draw, make, most):
    return [make() for _ in range(draw.randint(0, most))]


def packet(draw):
    return draw.randbytes(draw.choice([0, 1, 6, 30, 61, 62, 63, 64]))


def number(draw, bits):
    return draw.choice([0, 2**bits - 1, draw.getrandbits(bits), draw.getrandbits(draw.randint(1, bits))])


def erf_record(draw, ibdump_microseconds=0):
    erf_type = draw.choice([21, 21, 21, 2, 16, 25, 25, 27, 48])
    body = LINK_PACKET + draw.choice([b"", b"\0", bytes(42), b"\1\0", b"\0\1"]) if erf_type == 25 else packet(draw)
    count = draw.choice([0] * 9 + [1, 2, 16, 17])
    extensions = b"".join(bytes([0x81 if more else 1]) + bytes(7) for more in reversed(range(count)))
    return erf(
        extensions + body + draw.randbytes(draw.choice([0, 0, 3])),
        erf_type | 0x80 * bool(count),
        wlen=len(body) + draw.choice([0, 0, 0, 2, 100]),
        flags=draw.randrange(8) | draw.choice([0, 0, 0x10]),
        lost=draw.choice([0, 0, 0, 3]),
        stamp=draw.choice([number(draw, 64), (SECONDS << 32) + ibdump_microseconds * 4295]),
    )


def pcap_file(draw, link_type=None):
    order, (magic, ticks_per_microsecond) = draw.choice("<>"), draw.choice([(0xA1B2C3D4, 1), (0xA1B23C4D, 1000)])

    def record():
        ticks = draw.choice([draw.randrange(10**6 * ticks_per_microsecond), number(draw, 32)])
        data = erf_record(draw, ticks // ticks_per_microsecond) if link_type == 197 else packet(draw)
        return pack(order + "4I", number(draw, 32), ticks, len(data), number(draw, 32)) + data

    header = pcap(link_type=link_type or draw.choice([1, 101, 247]), order=order, magic=magic)
    return header + b"".join(some(draw, record, 30))


def interface_options(draw, order):
    resolution = draw.choice([0, 3, 6, 9, 9, 12, 19, 127, 0x80, 0x8A, 0xA0, 0xB3, 0xB4, 0xFF])
    offset = draw.choice([1, -1, SECONDS, -SECONDS, 2**63 // 10**9, number(draw, 64) - 2**63])
    options = [(9, bytes([resolution])), (14, pack(order + "q", offset)), (3, b"ibwire: more of interface 0")]
    return draw.sample([*options, (13, b"\x20")], draw.randint(0, 4))


def packet_options(draw):
    choices = [(2, bytes(4)), (3, b"\1\0\1\0\1"), (4, b""), (0, b""), (1, b""), (1, b"caf\xc3\xa9 \xff")]
    choices += [(2, draw.randbytes(4)), (4, bytes(8)), (4, b"\0\0\0\0\0\0\0\7"), (4, b"\7" + bytes(7))]
    return [choices[0]] * draw.choice([0] * 9 + [15, 16]) + draw.choices(choices, k=draw.choice([0, 0, 0, 1, 2, 3]))


def pcapng_section(draw):
    blocks, link_types = draw.choice([LITTLE, BIG]), []

    def interface():
        link_types.append(draw.choice([1, 1, 197, 197, 113, 189]))
        return blocks.interface(link_types[-1], *interface_options(draw, blocks.order), snap=draw.choice([0, 200]))

    def block():
        kind = draw.choice(["enhanced"] * 15 + ["simple", "obsolete", "other", "interface"])
        index = 0 if kind == "simple" else draw.randrange(len(link_types))
        data = erf_record(draw) if link_types[index] == 197 else packet(draw)
        match kind:
            case "enhanced":
                whole = blocks.enhanced(data, *packet_options(draw), interface=index, ticks=number(draw, 64))
                return whole[:24] + pack(blocks.order + "I", number(draw, 32)) + whole[28:]  # any wire length
            case "simple":
                return blocks.simple(data, len(data))
            case "obsolete":
                return blocks.obsolete(data, index)
            case "other":
                return blocks.block(draw.choice([4, 5, 9, 0xBAD]), data)
        return interface()

    return b"".join([blocks.section(), interface(), *some(draw, interface, 2), *some(draw, block, 25)])


CONTAINERS = {
    "pcap": pcap_file,
    "erf-in-pcap": lambda draw: pcap_file(draw, 197),
    "erf": lambda draw: erf(bytes(30)) + b"".join(some(draw, lambda: erf_record(draw), 30)),
    "pcapng": pcapng_section,
    "pcapng-sections": lambda draw: b"".join(pcapng_section(draw) for _ in range(3)),
}
_SINGLE = list(CONTAINERS.values())
CONTAINERS["joined"] = lambda draw: (
    draw.choice(_SINGLE)(draw) + b"".join(draw.choice([pcap_file, pcapng_section])(draw) for _ in range(3))
)


def damaged(draw, data):
    """As often as not, with a few bytes changed or with its end cut off."""
    data = bytearray(data)
    for _ in range(draw.choice([0, 0, 0, 1, 3, 10]) if data else 0):
        data[draw.randrange(len(data))] = draw.choice([0, 1, 4, 6, 0x80, draw.randrange(256)])
    return bytes(data[: draw.randint(0, len(data))] if draw.random() < 0.25 else data)
