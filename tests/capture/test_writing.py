"""What is written reads back the same, in ibwire and in other programs."""

from io import BytesIO

import pytest
from capture.handmade import ACK, FRAME, LINK_PACKET, TIME
from hypothesis import given
from hypothesis import strategies as st

from ibwire.capture.reader import read_records
from ibwire.capture.record import Record
from ibwire.capture.writer import write_records
from ibwire.errors import CaptureError

from support import needs_program, run

ETHERNET = Record(1, TIME + 1, FRAME, 1500, "ethernet")
NATIVE = [
    Record(1, TIME + 999_999_999, ACK, 30, "infiniband", 1),
    Record(2, TIME + 1, LINK_PACKET, 6, "flow-control", 0),
]
LINKS = [["ethernet"], ["ip"], ["linux-sll"], ["linux-sll2"], ["infiniband", "flow-control"]]


@st.composite
def captures(draw, links, interfaces, comments):
    records = []
    for number in range(1, draw(st.integers(0, 6)) + 1):
        link = draw(st.sampled_from(links))
        data = draw(st.binary(max_size=6 if link == "flow-control" else 40))
        time_ns, cut = draw(st.integers(0, 2**32 * 10**9 - 1)), draw(st.integers(0, 3))
        records.append(Record(number, time_ns, data, len(data) + cut, link, draw(interfaces), draw(comments)))
    return records


def round_trip(records, format):
    file = BytesIO()
    assert write_records(file, iter(records), format=format) == len(records)
    return list(read_records(BytesIO(file.getvalue())))


@pytest.mark.parametrize("links", LINKS, ids=lambda links: links[0])
@given(st.data())
def test_pcap_round_trip(links, data):
    records = data.draw(captures(links, st.integers(0, 3 if "infiniband" in links else 0), st.none()))
    assert round_trip(records, "pcap") == records


@given(captures([link for links in LINKS for link in links], st.integers(0, 5), st.none() | st.text()))
def test_pcapng_round_trip(records):
    assert round_trip(records, "pcapng") == records


@pytest.mark.parametrize("format", ["pcap", "pcapng"])
def test_number_is_ignored_and_what_is_missing_is_filled_in(format):
    assert round_trip([Record(7, None, ACK, 0, "infiniband")], format) == [Record(1, 0, ACK, 30, "infiniband")]


@needs_program("tshark")
@pytest.mark.parametrize("name", ["out.pcap", "out.pcapng"])
def test_wireshark_dissects_native_packets(tmp_path, tshark, name):
    write_records(tmp_path / name, NATIVE)
    names = "frame.time_epoch", "erf.flags.cap", "infiniband.bth.opcode", "infiniband_link.fctbs"
    assert tshark(tmp_path / name, *names, "_ws.malformed", "_ws.expert") == [
        (TIME + 999_999_999, 1, 0x11, "", "", ""),
        (TIME + 1, 0, "", 0x10D, "", ""),
    ]


@needs_program("tshark")
def test_wireshark_reads_interfaces_and_comments(tmp_path, tshark):
    records = [ETHERNET._replace(interface=2, comment="née"), ETHERNET, NATIVE[0]]
    write_records(path := tmp_path / "out.pcapng", records)
    assert tshark(path, "frame.interface_id", "frame.comment", "frame.len", "frame.protocols") == [
        (2, "née", 1500, "eth:ethertype:data"),
        (0, "", 1500, "eth:ethertype:data"),
        (3, "", 30, "erf:infiniband"),  # interface 1 had been described as Ethernet by then
    ]


@needs_program("tcpdump")
@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("name", ["out.pcap", "out.pcapng"])
def test_tcpdump_reads_what_is_written(tmp_path, name, count):
    assert write_records(tmp_path / name, [ETHERNET] * count) == count
    with (tmp_path / name).open("rb") as file:
        output = run("tcpdump", "-n", "-tt", "--nano", "-r", "-", stdin=file)
    assert output.count("1700000000.000000001 ") == count


@pytest.mark.parametrize(
    ("suffix", "program"),
    [
        pytest.param(suffix, program, marks=needs_program(program))
        for suffix, program in {"gz": "gzip", "xz": "xz", "bz2": "bzip2", "ZST": "zstd"}.items()
    ],
)
def test_a_suffix_compresses(tmp_path, filtered, suffix, program):
    write_records(plain := BytesIO(), NATIVE, format="pcapng")
    write_records(path := tmp_path / f"out.pcapng.{suffix}", NATIVE)
    assert filtered(path.read_bytes(), program, "-dc") == plain.getvalue()


@pytest.mark.parametrize(
    ("name", "format", "magic"),
    [("a.cap", None, "4d3cb2a1"), ("a.pcapng", "pcap", "4d3cb2a1"), ("a.pcap", "pcapng", "0a0d0d0a")],
)
def test_the_argument_or_the_suffix_chooses_the_format(tmp_path, name, format, magic):
    write_records(tmp_path / name, [], format=format)
    assert (tmp_path / name).read_bytes()[:4].hex() == magic


@pytest.mark.parametrize(
    ("format", "change", "cause"),
    [
        ("pcap", {"link": "infiniband"}, "frame 2: .* both ethernet and infiniband packets; use pcapng"),
        ("pcap", {"time_ns": 2**32 * 10**9}, "frame 2: .* 1970 to 2106"),
        ("pcap", {"time_ns": -1}, "frame 2: .* 1970 to 2106"),
        ("pcap", {"data": bytes(262145)}, "frame 2: .* limit of 262144"),
        ("pcap", {"wire_length": 2**32}, "frame 2: .* 32 bits"),
        ("pcapng", {"time_ns": -1}, "frame 2: .* 1970 to 2554"),
        ("pcapng", {"link": "unknown"}, "frame 2: link 'unknown' cannot be written"),
        ("pcapng", {"link": "infiniband", "wire_length": 65520}, "frame 2: .* limit of 65519"),
        ("pcapng", {"comment": "x" * 65536}, "frame 2: .* limit of 65535"),
        ("pcapng", {"interface": 65536}, "frame 2: .* limit of 65536"),
        ("pcapng", {"interface": -1}, "frame 2: .* negative"),
        ("erf", {}, "cannot write format 'erf'"),
    ],
)
def test_what_cannot_be_written_leaves_no_file(tmp_path, format, change, cause):
    with pytest.raises(CaptureError, match=f"out: {cause}"):
        write_records(tmp_path / "out", [ETHERNET, ETHERNET._replace(**change)], format=format)
    assert not list(tmp_path.iterdir())


def test_a_capture_is_not_written_over_its_input(tmp_path):
    write_records(path := tmp_path / "a.pcap", NATIVE)
    with pytest.raises(CaptureError, match="also the input"):
        write_records(path, [], inputs=[path])
    assert list(read_records(path)) == NATIVE
