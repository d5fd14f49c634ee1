"""Reading each container, against Wireshark and scapy."""

import gzip
import random
import subprocess
import sys
from io import BytesIO
from struct import pack

import pytest
from capture.handmade import ACK, BIG, FRAME, LINK_PACKET, LITTLE, SAMPLES, SECONDS, TIME, erf, pcap
from scapy.utils import RawPcapReader, RawPcapWriter

from ibwire.capture.reader import read_records
from ibwire.capture.record import Record
from ibwire.errors import CaptureError

from support import SHARED, needs_program, needs_shared, run

FACTS = "frame.number", "frame.time_epoch", "frame.cap_len", "frame.len"
needs_wireshark = needs_program("tshark")


def read(data):
    return list(read_records(BytesIO(data)))


def facts(records):
    return [(each.number, each.time_ns, len(each.data), each.wire_length) for each in records]


def saved(path, data):
    path.write_bytes(data)
    return path


@needs_shared
@needs_wireshark
def test_reference_captures_read_as_in_tshark(tmp_path, tshark):
    paths = sorted(SHARED.glob("*/*.pcap"))
    merged = tmp_path / "all.pcapng"  # tshark starts too slowly to run once for each
    run("mergecap", "-a", "-I", "none", "-w", merged, *paths)
    records = [record for path in paths for record in read_records(path)]
    records = [record._replace(number=number) for number, record in enumerate(records, 1)]
    from_merged = list(read_records(merged))
    expected = tshark(merged, *FACTS, "frame.interface_id")
    assert facts(records) == facts(from_merged) == [row[:-1] for row in expected]
    assert [each.interface for each in from_merged] == [row[-1] for row in expected]
    assert [(each.link, each.data) for each in records] == [(each.link, each.data) for each in from_merged]


@needs_shared
def test_a_capture_of_many_chunks_has_the_bytes_that_scapy_reads():
    path = SHARED / "public" / "rocev1-hw-send-bulk.pcap"
    with RawPcapReader(str(path)) as theirs:
        assert [record.data for record in read_records(path)] == [data for data, _ in theirs]


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("nano", "tick"), [(False, 1000), (True, 1)])
def test_a_pcap_written_by_scapy_is_read(tmp_path, order, nano, tick):
    path = tmp_path / "misleading.pcapng.gz"
    with RawPcapWriter(path.open("wb"), linktype=1, endianness=order, nano=nano) as writer:
        writer.write_header(None)
        writer.write_packet(FRAME, sec=SECONDS, usec=999_999, wirelen=1500)
        writer.write_packet(FRAME, sec=2**32 - 1, usec=0, wirelen=3)
    assert list(read_records(path)) == [
        Record(1, TIME + 999_999 * tick, FRAME, 1500, "ethernet", 0, None),
        Record(2, (2**32 - 1) * 10**9, FRAME, len(FRAME), "ethernet", 0, None),
    ]


@pytest.mark.parametrize(
    ("link_type", "link"),
    [
        *((number, "ip") for number in (12, 14, 101, 228, 229)),
        (113, "linux-sll"),
        (276, "linux-sll2"),
        (247, "infiniband"),
        pytest.param(0x24000001, "ethernet", id="fcs-bits"),
    ],
)
def test_each_link_type_gives_its_link(link_type, link):
    assert [(each.link, each.data) for each in read(pcap(FRAME, link_type=link_type))] == [(link, FRAME)]


@needs_wireshark
def test_a_pcapng_written_by_editcap_is_read(tmp_path):
    source = saved(tmp_path / "in", pcap(FRAME, FRAME, magic=0xA1B23C4D, ticks=123_456_789))
    run("editcap", "-F", "pcapng", "-s", "21", "-a", "2:geändert", source, tmp_path / "out")
    assert list(read_records(tmp_path / "out")) == [
        Record(1, TIME + 123_456_789, FRAME[:21], 61, "ethernet", 0, None),
        Record(2, TIME + 123_456_789, FRAME[:21], 61, "ethernet", 0, "geändert"),
    ]


@needs_wireshark
def test_pcapng_sections_resolutions_and_blocks_read_as_in_tshark(tmp_path, tshark):
    def section(blocks):
        return [
            blocks.section(),
            blocks.interface(1, snap=18),
            blocks.interface(101, (2, b"tun"), (9, b"\x09")),
            blocks.interface(1, (9, b"\x94")),
            blocks.interface(189, (9, b"\x03")),
            blocks.simple(FRAME[:18], 61),
            blocks.enhanced(FRAME, (2, bytes(4)), (1, b"one"), (1, b"two"), interface=1, ticks=TIME + 1),
            blocks.block(0x777, b"skipped"),
            blocks.enhanced(FRAME, interface=2, ticks=SECONDS << 20 | 12345),
            blocks.block(0xBAD, bytes(8)),
            blocks.enhanced(bytes(64), interface=3, ticks=1234),
            blocks.obsolete(FRAME, 1),
        ]

    path = saved(tmp_path / "in", b"".join(section(LITTLE) + section(BIG)))
    records = list(read_records(path))
    packets = [row for row in tshark(path, *FACTS) if row[0] not in (4, 10)]
    assert [row for row in facts(records) if row[0] not in (4, 10)] == packets
    assert [each.link for each in records] == ["ethernet", "ip", "ethernet", "unknown", "unknown", "ip"] * 2
    assert [each.interface for each in records] == [0, 1, 2, 0, 3, 1, 4, 5, 6, 0, 7, 5]
    assert [each.comment for each in records] == [None, "one\ntwo", None, None, None, None] * 2


@pytest.mark.parametrize("blocks", [LITTLE, BIG], ids=["little", "big"])
def test_pcapng_picoseconds_with_an_offset_become_nanoseconds(blocks):
    interface = blocks.interface(1, (9, b"\x0c"), (14, pack(blocks.order + "q", SECONDS)))
    [record] = read(blocks.section() + interface + blocks.enhanced(FRAME, ticks=1_000_000_005_999))
    assert record.time_ns == TIME + 1_000_000_005


@needs_wireshark
def test_bare_erf_reads_as_in_tshark(tmp_path, tshark):
    extensions = b"\x81" + bytes(7) + b"\x01" + bytes(7)
    pieces = [
        erf(ACK + bytes(2), wlen=30, flags=5, stamp=SECONDS << 32 | 0x7FEBEA60),
        erf(bytes(16), 48, wlen=0),
        erf(extensions + ACK, 0x80 | 21, wlen=30, flags=7),
        erf(bytes(16), 27),
        erf(bytes(2) + FRAME + bytes(1), 2, wlen=61),
        erf(bytes(2) + FRAME[:22], 16, wlen=61, lost=0x1234),
    ]
    path = saved(tmp_path / "in", b"".join(pieces))
    records = list(read_records(path))
    assert facts(records) == tshark(path, *FACTS)
    assert [(each.link, each.data, each.interface) for each in records] == [
        ("infiniband", ACK, 1),
        ("infiniband", ACK, 3),
        ("unknown", bytes(16), 0),
        ("ethernet", FRAME, 0),
        ("ethernet", FRAME[:22], 0),
    ]


@needs_wireshark
def test_an_erf_file_written_by_mergecap_is_read(tmp_path):
    run("mergecap", "-F", "erf", "-w", tmp_path / "out", saved(tmp_path / "in", pcap(FRAME, FRAME)))
    frames = [each for each in read_records(tmp_path / "out") if each.link == "ethernet"]
    without_fcs = [(each.time_ns, each.data[:-4]) for each in frames]
    assert without_fcs == [(TIME + 250_000, FRAME)] * 2


@pytest.mark.parametrize("count", [1, 3, 6])
def test_erf_is_recognised_with_a_loss_count_in_every_record(count):
    assert [each.data for each in read(erf(ACK, lost=9) * count)] == [ACK] * count


def test_one_doubtful_header_does_not_make_erf():
    with pytest.raises(CaptureError, match="not a capture"):
        read(erf(ACK, lost=9) + bytes(100))


def test_random_bytes_are_not_erf():
    generator = random.Random(1)
    for _ in range(5000):
        noise = bytearray(generator.randbytes(200))
        noise[8] = 21
        with pytest.raises(CaptureError, match="not a capture"):
            read(noise)


@pytest.mark.parametrize(
    ("stored", "packet"),
    [(LINK_PACKET, LINK_PACKET), (LINK_PACKET + b"\0\0", LINK_PACKET), (LINK_PACKET + b"\0!",) * 2],
)
def test_only_a_zero_filler_is_dropped_from_a_link_packet(stored, packet):
    [record] = read(erf(stored, 25))
    assert (record.link, record.data, record.wire_length) == ("flow-control", packet, len(packet))


@pytest.mark.parametrize(
    ("microseconds", "stamp", "nanoseconds"),
    [
        pytest.param(499_693, SECONDS << 32 | 0x7FEBEA60, 499_693_535, id="capture-card"),
        pytest.param(900_000, (SECONDS << 32) + 900_000 * 4295, 900_000_000, id="ibdump"),
        pytest.param(999_999, (SECONDS << 32) + 999_999 * 4295, 999_999_000, id="ibdump-carry"),
        pytest.param(5, 0, 5000, id="unstamped"),
    ],
)
def test_erf_inside_pcap_has_the_more_accurate_time(microseconds, stamp, nanoseconds):
    [record] = read(pcap(erf(ACK, stamp=stamp), link_type=197, ticks=microseconds))
    assert record.time_ns == TIME + nanoseconds


def test_time_of_erf_inside_pcapng_is_the_blocks_where_it_has_one():
    head, wrapped = LITTLE.section() + LITTLE.interface(197), erf(ACK)
    records = read(head + LITTLE.enhanced(wrapped, ticks=5) + LITTLE.simple(wrapped, len(wrapped)))
    assert [(each.time_ns, each.data) for each in records] == [(5000, ACK), (TIME + 500_000_000, ACK)]


@pytest.mark.parametrize(
    "program", [pytest.param(name, marks=needs_program(name)) for name in ("gzip", "xz", "bzip2", "zstd", "pzstd")]
)
def test_every_member_of_a_compressed_file_is_read(filtered, program):
    generator = random.Random(2)
    plain = pcap(*(generator.randbytes(100) + bytes(900) for _ in range(400)))
    members = [filtered(part, program, "-c") for part in (plain[:2], b"", plain[2:5000], plain[5000:])]
    assert read(b"".join(members) + bytes(8)) == read(plain)


def test_a_file_compressed_twice_is_read():
    assert read(gzip.compress(gzip.compress(SAMPLES["erf"]))) == read(SAMPLES["erf"])


def test_no_decompressor_is_imported_for_a_plain_file():
    # On Python 3.14, construct imports them all, by way of pdb.
    script = (
        "import sys, construct; before = set(sys.modules); import ibwire.capture.reader;"
        "assert len(list(ibwire.capture.reader.read_records(sys.stdin.buffer))) == 3;"
        "print(*set(sys.modules) - before)"
    )
    done = subprocess.run([sys.executable, "-c", script], input=SAMPLES["pcap"], capture_output=True, check=True)
    assert not {b"lzma", b"bz2", b"backports.zstd", b"compression.zstd", b"numpy"} & set(done.stdout.split())
