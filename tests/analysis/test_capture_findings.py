"""The findings about what the capture path did, and about wrong ICRCs, by code."""

import json
from struct import pack
from zlib import crc32

import pytest

from ibwire.headers import TCP, Ethernet, IPv4

from support.conversations import (
    ALL_WELL,
    MEMORY,
    US,
    A,
    B,
    Tape,
    alarms,
    codes,
    ends,
    finding,
    only,
    pair,
    says,
    write,
)
from support.in_process import ibwire_in_process

# capture.cut


@pytest.mark.parametrize("every", [2, 3, 7, 10])
def test_a_mirror_that_samples_and_truncates_shows_no_loss(every):
    connection, tape = pair(), Tape()
    requests = [write(connection, 4096) for _ in range(20)]
    tape.add(*[packet for each in requests for packet in (*each, each.ack())][::every], snap=58)
    report = tape.analyze()
    assert alarms(report) == {}
    assert {"capture.cut"} < codes(report) <= {"capture.cut", "capture.gap", "psn.gap", "connection.unpaired"}
    assert {(each.lost_psns, each.resent_packets) for each in report.connections} == {((), 0)}
    checked = json.loads(ibwire_in_process("check", "-", "--json", input=bytes(tape)).stdout)
    assert checked["icrc"] == {"good": 0, "bad": 0, "unchecked": len(tape.records)}


def test_a_snap_length_that_cuts_the_reth_still_shows_each_psn():
    connection, tape = pair(), Tape()
    for _ in range(5):
        request = write(connection, 2048)
        tape.add(*request, request.ack(), snap=64)
    report = tape.analyze()
    assert {each.code: each.message for each in report.findings if each.code != "capture.cut"} == {}
    assert only(report).messages == 5


def test_short_on_the_wire_is_told_from_short_in_the_file():
    packet, trimmed, snapped = write(pair(), 1024)[0], Tape(), Tape()
    trimmed.raw(bytes(packet)[:128])
    snapped.add(packet, snap=128)
    on_wire, in_file = (finding(tape.check(), "capture.cut").message for tape in (trimmed, snapped))
    assert ("trims" in on_wire, "snap length" in on_wire) == (True, False)
    assert ("trims" in in_file, "snap length" in in_file) == (False, True)


# capture.gap and psn.gap


def test_a_hole_that_is_acknowledged_is_the_sniffers():
    request = write(pair(), 10 * 1024)
    report = Tape(*request[:3], *request[7:], request.ack()).analyze()
    assert (codes(report), alarms(report), only(report).lost_psns) == ({"capture.gap"}, {}, ())
    says(finding(report, "capture.gap"), "4 packets", "PSN 1003", "sniffer")
    assert 4 in finding(report, "capture.gap").frames


def test_a_gap_on_uc_is_not_blamed_on_the_sniffer():
    request = write(pair(service="UC"), 4096)
    report = Tape(request[0], request[2], request[3]).analyze()
    says(finding(report, "psn.gap"), "PSN 1001", "cannot be told")
    assert "capture.gap" not in codes(report)


# capture.duplicate


def test_a_mirror_of_both_ports_copies_and_does_not_resend():
    tape = Tape()
    for record in Tape().writes(pair(), 3, 2048).records:
        tape.raw(record.data, after=5 * US)
        tape.raw(record.data, after=300)
    report = tape.analyze()
    assert (codes(report), only(report).resent_packets, only(report).messages) == ({"capture.duplicate"}, 0, 3)


def test_a_mirror_before_and_after_a_router_copies_and_does_not_resend():
    tape = Tape()
    for frame in Tape().writes(pair(), 3, 2048).frames():
        routed = frame.packet.replace({"ipv4.ttl": 63, "ipv4.checksum": None, "ethernet.src": "02:00:00:00:09:09"})
        tape.raw(frame.data, after=5 * US)
        tape.raw(bytes(routed), after=800)
    assert (codes(tape.analyze()), only(tape.analyze()).resent_packets) == ({"capture.duplicate"}, 0)


# capture.no_rdma


def test_a_capture_without_rdma_says_why_and_where_to_capture():
    tape = Tape(*[Ethernet() / IPv4(src=A, dst=B) / TCP(dst_port=18515)] * 3)
    says(finding(tape.analyze(), "capture.no_rdma"), "kernel", "bypass", "mirror")
    verdict = ibwire_in_process("analyze", "-", input=bytes(tape)).stdout.splitlines()[0]
    assert "no RDMA" in verdict
    assert ALL_WELL not in verdict


# capture.other_port


def test_a_qp_sprayed_over_source_ports_is_one_connection():
    connection = pair()
    first, unknown, last = write(connection, 8192), write(connection), write(connection)
    packets = [*first, unknown[0].replace({"bth.opcode": 0x1A}), *last, last.ack()]
    sprayed = [each.replace({"udp.src_port": 50_000 + at, "udp.dst_port": 4971}) for at, each in enumerate(packets)]
    report = Tape(*sprayed).analyze(udp_ports=[4971])
    assert (ends(only(report)), codes(report)) == ([(A, 0x100), (B, 0x200)], {"opcode.unknown"})
    says(finding(Tape(*sprayed).analyze(), "capture.other_port"), "4971")


# connection.unpaired


def test_reads_with_no_mtu_in_sight_make_no_gap():
    connection = pair(mtu=4096)
    report = Tape(*(connection.read(65536, **MEMORY)[0] for _ in range(6))).analyze()
    assert (codes(report), only(report).messages) == ({"connection.unpaired"}, 6)


# icrc.bad


def _with_icrc_of(name, value):
    return lambda packet: bytes(packet.replace({name: value}))[:-4] + bytes(packet)[-4:]


def _icrc_with_ttl(frame):
    """By hand, as its author would: all that varies is masked, but for the TTL."""
    covered = bytearray(frame[14:-4])
    for offset in (1, 10, 11, 26, 27, 32):
        covered[offset] = 0xFF
    return pack("<I", crc32(b"\xff" * 8 + covered))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda packet: bytes(packet)[:-4] + bytes(packet)[-4:][::-1], "wrong order"),
        (lambda packet: bytes(packet)[:-4] + bytes(4), "zero"),
        (_with_icrc_of("udp.src_port", 1234), "udp.src_port were 49160, not 1234"),
        (_with_icrc_of("ipv4.id", 0x1234), "ipv4.id were 0, not 4660"),
        (lambda packet: bytes(packet)[:-4] + _icrc_with_ttl(bytes(packet)), "mask"),
    ],
    ids=["byte order", "zero", "port", "id", "mask"],
)
def test_a_wrong_icrc_has_its_likely_mistake(mistake, words):
    tape = Tape()
    tape.raw(mistake(write(pair())[0]))
    for report in (tape.check(), tape.analyze()):
        assert words in finding(report, "icrc.bad").message.lower()
