"""The same packets give the same result however they reached the capture."""

import pytest

import ibwire
from ibwire.headers import BTH, GRH, UDP, Ethernet, IPv4, IPv6

from support import PCAPS, needs_program, run
from support.packets import rebuilt, write_only
from support.wrappers import IP_WRAPPERS, WRAPPERS

RECORDED = [
    frame.data
    for name in ("rc-opcodes", "rping-ipv6", "injected-faults")
    for frame in ibwire.read(PCAPS / f"rxe-{name}.pcap")
]
ROCE_V2 = [data for data in RECORDED if ibwire.decode(data).bth]
ROCE_V1 = [bytes(Ethernet() / GRH() / BTH(psn=3) / b"hello")]


def essence(packet):
    """From the innermost network header on."""
    start = max(at for at, header in enumerate(packet.headers) if isinstance(header, IPv4 | IPv6 | GRH))
    return packet.headers[start:], packet.payload, packet.pad, packet.icrc, packet.stop


@pytest.mark.parametrize("name", [*WRAPPERS, *IP_WRAPPERS])
def test_a_wrapped_packet_decodes_as_the_bare_one(name):
    for data in ROCE_V2 + ROCE_V1 * (name in WRAPPERS):
        link, wrapped = (WRAPPERS | IP_WRAPPERS)[name](data)
        packet = ibwire.decode(wrapped, link)
        assert essence(packet) == essence(ibwire.decode(data))
        assert bytes(rebuilt(packet)) == wrapped


@pytest.mark.parametrize("name", [name for name in WRAPPERS if "fcs" not in name and name != "trailer"])
def test_we_compute_what_scapy_computed(name):
    link, wrapped = WRAPPERS[name](ROCE_V2[2])
    assert bytes(ibwire.decode(wrapped, link) / b"") == wrapped


@pytest.mark.parametrize("name", WRAPPERS)
def test_an_edit_inside_equals_wrapping_the_edited_frame(name):
    link, wrapped = WRAPPERS[name](ROCE_V2[2])
    change = {"bth.psn": 1, "payload": b"a longer payload, of odd size" * 3}
    assert (
        bytes(ibwire.decode(wrapped, link).replace(change))
        == WRAPPERS[name](bytes(ibwire.decode(ROCE_V2[2]).replace(change)))[1]
    )


def test_attributes_mean_the_innermost_header():
    packet = ibwire.decode(WRAPPERS["vxlan"](bytes(write_only()))[1])
    assert packet.ipv4.src == packet["ip.src"] == packet[IPv4].src == "192.0.2.1"
    assert [header.dst_port for header in packet.all(UDP)] == packet.all("udp.dstport") == [4789, 4791]


def test_a_mirror_that_cuts_the_frame_leaves_the_icrc_unchecked():
    packet = ibwire.decode(WRAPPERS["erspan2"](bytes(write_only(bytes(256)))[:128])[1] + b"its FCS"[:4])
    assert (packet.bth.psn, packet.icrc.status, packet.payload_length) == (5, "unchecked", 256)
    assert (packet.stop.layer, packet.stop.limit, len(packet.trailer)) == ("payload", "ipv4.total_length", 4)


@needs_program("editcap")
@pytest.mark.parametrize("options", ["-F pcapng", "-F nsecpcap"])
@pytest.mark.parametrize("compressor", ["cat", "gzip", "xz", "bzip2", "zstd"])
def test_every_file_format_gives_the_same_packets(tmp_path, options, compressor):
    original, copy = PCAPS / "rxe-injected-faults.pcap", tmp_path / "copy"
    run("editcap", *options.split(), original, copy)
    run("sh", "-c", f"{compressor} < copy > packed", cwd=tmp_path)
    for ours, theirs in zip(ibwire.read(original), ibwire.read(tmp_path / "packed"), strict=True):
        assert (ours.time_ns, essence(ours.packet)) == (theirs.time_ns, essence(theirs.packet))


@needs_program("editcap")
@pytest.mark.parametrize("snap_length", [20, 42, 54, 64, 96, 128])
def test_a_snap_length_keeps_the_fields_that_it_keeps(tmp_path, snap_length):
    original = PCAPS / "rxe-rc-opcodes.pcap"
    run("editcap", "-s", str(snap_length), original, tmp_path / "cut")
    for whole, cut in zip(ibwire.read(original), ibwire.read(tmp_path / "cut"), strict=True):
        kept = [
            h for h, placed in zip(whole.packet, whole.packet._stack.placed, strict=True) if placed.stop <= snap_length
        ]
        assert list(cut.packet.headers) == kept
        assert whole.packet.payload.startswith(cut.packet.payload)
        assert cut["stop.limit"] == ("snaplen" if len(whole.data) > snap_length else None)
    report = ibwire.check(tmp_path / "cut")
    assert report.icrc.bad == 0
    assert [finding.severity for finding in report.findings if finding.code == "capture.cut"] == ["info"]
    assert report.ok


def test_another_udp_port_on_request():
    data = bytes(Ethernet() / IPv4() / UDP(dst_port=4792) / BTH(psn=9))
    assert ibwire.decode(data).bth is None
    assert ibwire.decode(data, udp_ports=[4792]).replace({"bth.psn": 10}).icrc.status == "good"


def test_the_source_port_alone_is_not_roce():
    assert ibwire.decode(bytes(Ethernet() / IPv4() / UDP(src_port=4791, dst_port=53) / bytes(40))).bth is None
