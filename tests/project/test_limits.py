"""The command refuses input past each limit in docs/reference/limits.md, in little memory and CPU time."""

import gzip
import json
import lzma
import resource
import zlib
from struct import pack

import pytest
from capture.handmade import FRAME, LITTLE, pcap

import ibwire
from ibwire.capture.compression import COMPRESSIONS
from ibwire.headers import IPv4

from support import ibwire_command

KIB, MIB = 1 << 10, 1 << 20
MEMORY, CPU_SECONDS = 160 * MIB, 5
SECTION = LITTLE.section() + LITTLE.interface()
DISSECT, DECODE, REWRITE = ("dissect", "-"), ("decode",), ("rewrite", "-", "-", "--format", "pcapng")


def capped(*words, input):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))

    return ibwire_command(*words, input=input, preexec_fn=cap)


def gzipped(layers):
    return gzip.compress(gzipped(layers - 1)) if layers else pcap(FRAME)


def xz_with_window(bits):
    """Its block header claims a window that the compressor never needed."""
    data = lzma.compress(pcap(FRAME), preset=0)
    header = data[12:16] + bytes([2 * (bits - 12)]) + data[17:20]
    return data[:12] + header + pack("<I", zlib.crc32(header)) + data[24:]


def zstd_with_window(bits):
    content = pcap(FRAME)
    last_raw_block = (len(content) << 3 | 1).to_bytes(3, "little")
    return b"\x28\xb5\x2f\xfd\0" + bytes([bits - 10 << 3]) + last_raw_block + content


def reading(make):
    return lambda size: (DISSECT, make(size))


def writing(make):
    return lambda size: (REWRITE, make(size))


def filtering(make):
    return lambda size: ((*DISSECT, "-Y", make(size)), pcap(FRAME))


def pasting(make):
    return lambda size: (DECODE, make(size).encode())


def commented(size):
    """Two comments are read as one, with a newline between them."""
    return SECTION + LITTLE.enhanced(FRAME, (1, b"a" * 99), (1, b"b" * (size - 100)))


# From a size to a command and its input; the most that is taken, the least that is refused, and the message.
LIMITS = {
    "record": (reading(lambda size: pcap(bytes(size))), MIB, MIB + 1, "limit of 1048576"),
    "block": (reading(lambda size: SECTION + LITTLE.block(4, bytes(size - 12))), 16 * MIB, 16 * MIB + 4, "of 16777216"),
    "interfaces": (reading(lambda size: LITTLE.section() + LITTLE.interface() * size), 65536, 65537, "limit of 65536"),
    "layers": (reading(gzipped), 4, 5, "limit of 4 layers"),
    # The largest window that is taken is more than the cap on memory.
    "xz window": (reading(xz_with_window), 26, 29, "limit of 256 MiB"),
    "zstd window": (reading(zstd_with_window), 26, 29, "limit of 256 MiB"),
    "written packet": (writing(lambda size: pcap(bytes(size))), 256 * KIB, 256 * KIB + 1, "limit of 262144"),
    "written ERF": (writing(lambda size: pcap(bytes(size), link_type=247)), 65519, 65520, "limit of 65519"),
    "written comment": (writing(commented), 65535, 65536, "limit of 65535"),
    "filter length": (filtering(lambda size: "eth".ljust(size)), 65536, 65537, "limit is 65,536"),
    "nesting": (filtering(lambda size: "!(udp or " * size + "eth" + ")" * size), 100, 101, "limit is 100"),
    "operations": (filtering(lambda size: "frame.len" + " + 1" * size), 64, 65, "limit is 64"),
    "ranges of a slice": (filtering(lambda size: f"frame{list(range(size))}"), 16, 17, "limit is 16"),
    "xors": (filtering(lambda size: "eth" + " xor udp" * size), 8, 9, "limit is 8"),
    "hex text": (pasting(lambda size: "00".ljust(size)), 4 * MIB, 4 * MIB + 1, "more than 4,194,304 bytes"),
    "hex lines": (pasting(lambda size: "00\n" * size), 100_000, 100_001, "limit of 100,000 lines"),
    "hex repeats": (pasting(lambda size: f"0000: 00\n*\n{size:08x}"), 4 * MIB, 4 * MIB + 1, "limit of 4 MiB"),
    "hex row": (pasting(lambda size: "0000:" + " 00" * size), 64, 65, "limit of 64 groups"),
}


@pytest.mark.parametrize("name", LIMITS)
def test_input_at_a_limit_is_taken_and_input_past_it_is_refused(name):
    make, most, too_much, message = LIMITS[name]
    taken, refused = (capped(*words, input=data) for words, data in map(make, (most, too_much)))
    assert (taken.returncode, taken.stderr) == (0, b"")
    assert refused.returncode == 2
    assert message in refused.stderr.decode()


@pytest.mark.parametrize(
    ("words", "data"),
    [
        (DISSECT, pcap() + pack("<4I", 0, 0, 2**32 - 1, 2**32 - 1)),
        (DISSECT, SECTION + pack("<3I", 6, 2**32 - 4, 0)),
        (DISSECT, xz_with_window(31)),
        (DISSECT, zstd_with_window(31)),
        ((*DISSECT, "-Y", "(" * 60_000), b""),
        (DECODE, b"0000: 00\n*\nffffffffffffffff"),
        (DECODE, b"0\n" * 2_000_000),
    ],
    ids=["record", "block", "xz window", "zstd window", "nesting", "hex repeats", "hex lines"],
)
def test_input_far_past_a_limit_costs_no_more(words, data):
    done = capped(*words, input=data)
    assert (done.returncode, b"limit" in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(("depth", "is_too_deep"), [(48, False), (49, True), (3000, True)])
def test_tunnels_are_followed_for_so_many_headers(depth, is_too_deep):
    data = bytes(IPv4())
    for _ in range(depth - 1):
        data = ibwire.encode(IPv4(protocol=4) / data)
    file = pcap(data, link_type=101)
    frame = json.loads(capped(*DISSECT, "--json", input=file).stdout)
    assert (len(frame["headers"]), frame["stop"] and frame["stop"]["limit"]) == (48, "depth" if is_too_deep else None)
    assert (b"first 48 headers" in capped("check", "-", input=file).stdout) == is_too_deep


@pytest.mark.parametrize("compression", COMPRESSIONS, ids=lambda each: each.name)
def test_a_compression_bomb_is_streamed(compression):
    def member(data):
        return b"".join(compression.compress([data]))

    # Twice what memory can hold, from a small file.
    blocks = member(LITTLE.block(4, bytes(MIB)) * 4) * (2 * MEMORY // (4 * MIB))
    bomb = gzip.compress(member(SECTION) + blocks + member(LITTLE.enhanced(FRAME)))
    done = capped(*DISSECT, "-Tfields", "-eframe.len", input=bomb)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"%d\n" % len(FRAME), b"")
