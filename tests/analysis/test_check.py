"""Each fault, made on purpose, and what `check` says of it."""

import io
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ibwire
from ibwire import Packet
from ibwire.headers import (
    AETH,
    BTH,
    DCETH,
    GRH,
    LRH,
    PFC,
    RDETH,
    RETH,
    TCP,
    UDP,
    VLAN,
    XRCETH,
    Ethernet,
    FlowControl,
    IPv4,
    IPv6,
    IPv6Extension,
    Opcode,
)

from support.packets import flipped, received, roce, write_only


def check(*packets):
    file = io.BytesIO()
    ibwire.write(file, packets, format="pcapng")
    return ibwire.check(io.BytesIO(file.getvalue()))


def cut(packet, size, **options):
    return ibwire.decode(bytes(packet)[:size], packet.link, **options)


NATIVE = LRH() / BTH() / bytes(16)
FAULTS = [
    ("error length.mismatch", write_only().replace({"ipv4.total_length": 72}, trailer=bytes(4))),
    ("error length.mismatch", write_only().replace({"udp.length": 100})),
    ("error length.mismatch", LRH() / GRH(payload_length=20) / BTH()),
    ("error length.short", Ethernet() / IPv4() / UDP() / bytes(8)),
    ("error length.short", received(roce()).replace(icrc=b"")),
    ("warning length.short", Ethernet() / IPv4(ihl=4) / UDP() / BTH()),
    ("warning length.long", NATIVE.replace({"lrh.packet_length": 12})),
    ("error header.missing", roce(Opcode.RC_RDMA_READ_REQUEST) / bytes(8)),
    ("warning header.missing", roce(Opcode.XRC_SEND_ONLY)),
    ("error pad.bad", roce(pad_count=0) / b"hello"),
    ("error pad.bad", roce(pad_count=2).replace(pad=b"")),
    ("error payload.size", roce(Opcode.RC_ACKNOWLEDGE) / AETH() / bytes(4)),
    ("error payload.size", roce(Opcode.RC_SEND_MIDDLE) / bytes(1000)),
    ("error payload.size", roce(Opcode.UC_SEND_LAST)),
    ("error payload.size", roce() / bytes(4100)),
    ("warning payload.size", roce(Opcode.XRC_ATOMIC_WRITE) / XRCETH() / RETH() / bytes(4)),
    ("error reth.length", write_only().replace({"reth.dma_length": 8})),
    ("error reth.length", roce(Opcode.RC_RDMA_WRITE_FIRST) / RETH() / bytes(256)),
    ("error version.bad", roce(version=1)),
    ("error version.bad", LRH(version=1) / BTH()),
    ("error version.bad", Ethernet() / GRH(version=0) / BTH()),
    ("error grh.next_header", Ethernet() / GRH(next_header=0) / BTH()),
    ("error checksum.bad", write_only().replace({"ipv4.checksum": 1})),
    ("warning checksum.bad", write_only().replace({"udp.checksum": 1})),
    ("warning ip.options", Ethernet() / IPv4(options=bytes(4)) / UDP() / BTH()),
    ("warning ip.options", Ethernet() / IPv6() / IPv6Extension() / UDP() / BTH()),
    ("warning aeth.reserved", roce(Opcode.RC_ACKNOWLEDGE) / AETH(0x40)),
    ("warning lrh.vl", LRH(vl=15) / BTH()),
    ("warning flow_control.reserved", FlowControl(op=2) / b""),
    ("warning pfc.destination", Ethernet() / PFC()),
    ("warning limit.depth", Packet([Ethernet(), *[VLAN()] * 50])),
    ("error icrc.bad", write_only().replace(icrc=0x12345678)),
    ("error vcrc.bad", NATIVE.replace(vcrc=1)),
    ("warning lpcrc.bad", Packet([FlowControl()], lpcrc=1)),
    ("info opcode.unknown", roce(0xE0) / bytes(8)),
    ("info opcode.rd_or_dc", roce(Opcode.RD_ACKNOWLEDGE) / RDETH() / AETH()),
    ("info opcode.dc", roce(Opcode.RD_ACKNOWLEDGE) / DCETH() / AETH()),
    ("info capture.cut", cut(write_only(), 60, wire_length=82)),
    ("info capture.cut", cut(write_only(), 75)),
    ("info capture.cut", NATIVE.replace(vcrc=b"")),
    ("info capture.fragments", Ethernet() / IPv4(more_fragments=1) / UDP() / BTH()),
    ("info capture.other_port", Ethernet() / IPv4() / UDP(dst_port=4792) / BTH()),
]


@pytest.mark.parametrize(("expected", "packet"), FAULTS, ids=[expected for expected, _ in FAULTS])
def test_one_fault_gives_one_finding(expected, packet):
    report = check(write_only(), packet, NATIVE)
    assert [(f"{f.severity} {f.code}", f.count, f.frames) for f in report.findings] == [(expected, 1, (2,))]
    assert report.ok == (not expected.startswith("error"))


def test_short_in_the_file_is_told_from_short_on_the_wire():
    findings = check(cut(write_only(), 75, wire_length=82), cut(write_only(), 75)).findings
    assert ["snap length" in findings[0].message, "trims" in findings[1].message] == [True, True]


def test_no_rdma_says_where_to_capture():
    (finding,) = check(Ethernet() / IPv4(total_length=0) / TCP(checksum=1) / b"offloaded").findings
    assert finding.code == "capture.no_rdma"
    assert "bypasses the kernel" in finding.message


def test_a_finding_counts_all_its_frames_and_names_the_first():
    (finding,) = check(*[roce(version=1)] * 25).findings
    assert (finding.count, finding.frames) == (25, tuple(range(1, 11)))


def homemade_icrc(data, masks=(15, 22, 24, 25, 40, 41, 46), fill=0xFF, prefix=b"\xff" * 8, end=-4):
    """As someone's own implementation might do it, for RoCE v2 over IPv4."""
    masked = bytearray(data)
    for offset in masks:
        masked[offset] = fill
    return zlib.crc32(prefix + masked[14:end])


DATA = bytes(write_only())
RIGHT = homemade_icrc(DATA)


@pytest.mark.parametrize(
    ("icrc", "cause"),
    [
        (0, "It is zero"),
        (RIGHT.to_bytes(4, "big"), "wrong order"),
        (RIGHT ^ 0xFFFFFFFF, "final inversion"),
        (homemade_icrc(DATA, masks=()), "no field was masked"),
        (homemade_icrc(DATA, masks=(15, 24, 25, 40, 41, 46)), "wrongly: ipv4.ttl not masked."),
        (homemade_icrc(DATA, masks=(15, 22, 24, 25, 40, 41)), "bth.fecn, bth.becn, bth.reserved not masked"),
        (
            homemade_icrc(DATA, masks=(15, 22, 46)).to_bytes(4, "big"),
            "udp.checksum not masked; its bytes are in the wrong",
        ),
        (homemade_icrc(DATA, fill=0), "masked with zeros"),
        (homemade_icrc(DATA, prefix=b""), "eight 0xFF bytes"),
        (homemade_icrc(DATA, end=-7), "pad was left out"),
        (zlib.crc32(DATA[:-4]), "Ethernet FCS"),
        (0x12345678, "damaged"),
    ],
)
def test_a_homemade_icrc_is_explained(icrc, cause):
    packet = write_only().replace({"udp.checksum": received(write_only()).udp.checksum}, icrc=icrc)
    (finding,) = [finding for finding in check(packet).findings if finding.code == "icrc.bad"]
    assert cause in finding.message


def test_masking_the_whole_lrh_of_a_local_packet_is_explained():
    data = bytearray(bytes(NATIVE)[:-6])
    data[:8], data[12] = b"\xff" * 8, 0xFF
    assert "whole LRH" in check(NATIVE.replace(icrc=zlib.crc32(data))).findings[0].message


@given(st.integers(8 * 70, 8 * 326 - 1))
def test_a_flipped_bit_is_located(bit):
    data = bytes(write_only(bytes(256)).replace({"udp.checksum": 0}))
    assert f"One flipped bit, in byte {bit // 8}," in check(ibwire.decode(flipped(data, bit))).findings[0].message


def rewritten(packet, name, value):
    return packet.replace({name: value}, icrc=packet.icrc.value)


@given(st.sampled_from(["udp.src_port", "ipv4.id"]), st.integers(1, 65535), st.integers(0, 4096))
def test_one_rewritten_packet_is_an_error_with_its_cause(name, original, size):
    (finding,) = check(rewritten(write_only(bytes(size)).replace({name: original}), name, 0)).findings
    assert finding.code == "icrc.bad"
    assert f"{name} were {original}, not 0" in finding.message


def test_a_path_that_rewrites_is_no_error_but_damage_beside_it_is():
    packets = [rewritten(write_only(bytes(size)).replace({"ipv4.id": 100 + size}), "ipv4.id", 0) for size in range(5)]
    report = check(*packets, write_only().replace(icrc=0))
    assert [(finding.code, finding.count) for finding in report.findings] == [("icrc.bad", 1), ("icrc.rewritten", 5)]
    assert "rewrote the IP id" in report.findings[1].message
    assert "it reads 0 but was 100 (1 packet), " in report.findings[1].message
    assert (report.icrc.bad, check(*packets).ok) == (6, True)


def test_flipped_bits_among_good_packets_are_no_rewrite():
    damaged = [rewritten(write_only(), "udp.src_port", 0xC000 ^ bit) for bit in (1, 1, 4)]
    (finding,) = check(write_only(), *damaged).findings
    assert (finding.code, finding.count, finding.message[:11]) == ("icrc.bad", 3, "In frame 2:")


def test_an_icrc_computed_before_the_ip_id_was_set_is_the_senders_fault():
    (finding,) = check(*(rewritten(write_only(), "ipv4.id", number) for number in range(1, 6))).findings
    assert (finding.code, finding.count, "sender" in finding.message) == ("icrc.bad", 5, True)


def test_a_trimmed_packet_is_named():
    trimmed = cut(write_only(bytes(256)).replace({"ipv4.total_length": 114}), 128)
    assert "trims" in check(trimmed).findings[0].message


def test_what_may_hide_rdma_is_not_called_none():
    codes = [f.code for f in check(cut(write_only(), 40, wire_length=82)).findings]
    assert codes == ["capture.cut", "capture.unexamined"]
