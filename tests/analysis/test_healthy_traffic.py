"""Traffic that could fool an analyser raises no finding, and everyday tasks on it work."""

import io
from ipaddress import ip_address
from struct import pack

import pytest

import ibwire
from ibwire.craft import Connection, End
from ibwire.headers import BTH, UDP, Ethernet, IPv4, Opcode
from ibwire.headers.operations import list_extension_headers

from support.conversations import (
    MEMORY,
    US,
    A,
    B,
    Tape,
    alarms,
    cm_request,
    codes,
    ends,
    handshake,
    only,
    pair,
    write,
)
from support.in_process import ibwire_in_process
from support.wrappers import WRAPPERS

# No false finding


def test_coalesced_acks_long_reads_and_two_psn_spaces_are_no_gaps():
    connection, tape = Connection(End(A, 0x29, psn=100), End(B, 0x29, psn=9000)), Tape()
    for _ in range(3):
        writes = [write(connection) for _ in range(4)]
        read, back = connection.read(5000, **MEMORY), connection.reverse.send(bytes(16))
        tape.add(*(each[0] for each in writes), writes[2].ack(), *back, *read, back.ack(), *read.response(bytes(5000)))
    report = tape.analyze()
    assert (codes(report), only(report).messages, only(report).payload_bytes) == (set(), 18, 3 * (256 + 5016))


def test_two_psn_spaces_that_overlap_do_not_mix():
    connection, tape = Connection(End(A, 17), End(B, 17)), Tape()
    for _ in range(4):
        out, back = connection.read(2048, **MEMORY), write(connection.reverse, 2048)
        tape.add(*out, back[0], *out.response(bytes(2048)), back[1], back.ack())
    assert (codes(tape.analyze()), only(tape.analyze()).messages) == (set(), 8)


def test_acks_that_the_sniffer_wrote_first_raise_no_alarm():
    """Two capture ports, whose clocks differ by more than the round trip."""
    connection, tape = pair(), Tape()
    for _ in range(5):
        request = write(connection)
        tape.add(request.ack(), *request, after=100 * US)
    report = tape.analyze()
    assert alarms(report) == {}
    assert sum(each.messages for each in report.connections) == 5
    assert not any(each.lost_psns or each.resent_packets for each in report.connections)


@pytest.mark.parametrize("wrapper", ["erspan1", "erspan2", "erspan2-fcs", "erspan3", "nvidia", "nested"])
def test_mirrors_are_unwrapped(wrapper):
    request, tape = write(pair(), 2048), Tape()
    tape.add(*request, request.ack(), wrap=WRAPPERS[wrapper])
    report = tape.analyze()
    assert (ends(only(report)), only(report).payload_bytes, codes(report)) == ([(A, 0x100), (B, 0x200)], 2048, set())
    assert [end.dscp for end in only(report).ends] == [0, 0]


# Everyday tasks


@pytest.mark.parametrize("wanted", [0x101, "257", "0x201", "513", "fe80::c", "7"])
def test_a_connection_is_found_by_either_end(wanted):
    tape = Tape()
    for number, (gid, lid) in enumerate([("fe80::b", 5), ("fe80::c", 7)]):
        near, far = End("fe80::a", 0x100 + number, psn=99 * number, lid=3), End(gid, 0x200 + number, lid=lid)
        tape.writes(Connection(near, far, link="infiniband"))
    assert ends(only(tape.analyze(connection=wanted))) == [("fe80::a", 0x101), ("fe80::c", 0x201)]


@pytest.mark.parametrize("link_type", [197, 247])
def test_both_infiniband_link_types_are_read(link_type):
    request = write(pair(a=1, b=2))
    data = pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, link_type)
    for second, body in enumerate(map(bytes, [*request, request.ack()])):
        erf = pack("<Q", second << 32) + pack(">BBHHH", 21, 4, 16 + len(body), 0, len(body))
        record = erf + body if link_type == 197 else body
        data += pack("<4I", second, 0, len(record), len(record)) + record
    assert ends(only(ibwire.analyze(io.BytesIO(data)))) == [(1, 0x100), (2, 0x200)]
    assert "RC WRITE Only" in ibwire_in_process("dissect", "-", input=data).stdout


def test_every_opcode_builds_and_parses_with_its_chain():
    for opcode in Opcode:
        built = ibwire.Packet(
            [Ethernet(), IPv4(), UDP(), BTH(opcode, dest_qp=17), *(cls() for cls in list_extension_headers(opcode))]
        )
        packet = ibwire.decode(bytes(built), link="ethernet")
        assert list(map(type, packet.headers)) == list(map(type, built.headers)), opcode.name
    assert [cls.__name__ for cls in list_extension_headers(Opcode.XRC_RDMA_WRITE_ONLY_WITH_IMMEDIATE)] == [
        "XRCETH",
        "RETH",
        "ImmDt",
    ]


def test_a_diff_ignores_psns_qpns_and_addresses(tmp_path):
    def run(name, connection, immediate):
        request = write(connection, immediate=immediate)
        return Tape(*request, request.ack()).save(tmp_path / name)

    first, other = run("a.pcap", pair(), 1), {"a": "198.51.100.1", "b": "198.51.100.2"}
    same, different = run("b.pcap", pair(3, **other), 1), run("c.pcap", pair(3, **other), 2)
    assert ibwire_in_process("diff", first, same).returncode == 1
    assert ibwire_in_process("diff", "--ignore", "run", first, same).returncode == 0
    done = ibwire_in_process("diff", "--ignore", "run", first, different)
    assert (done.returncode, "imm" in done.stdout, "bth.psn" in done.stdout) == (1, True, False)


def test_no_copy_of_an_address_stays_in_a_cm_request(tmp_path):
    data, addresses = bytes(Tape(*handshake()).writes(pair())), [ip_address(each).packed for each in (A, B)]
    assert [bytes(cm_request()).count(each) for each in addresses] == [3, 3]
    hidden = tmp_path / "hidden.pcap"
    assert ibwire_in_process("rewrite", "-", hidden, "--anonymize", "--key", "k", input=data).returncode == 0
    assert [hidden.read_bytes().count(each) for each in addresses] == [0, 0]
    assert only(ibwire.analyze(hidden)).paired_by == "cm"


def test_a_gap_of_100_ns_survives_epoch_time():
    request, tape = write(pair()), Tape()
    tape.add(*request, request.ack(), gap=100)
    assert only(tape.analyze()).latency_ns.max == 100
    done = ibwire_in_process("dissect", "-", "-T", "fields", "-e", "frame.time_delta", input=bytes(tape))
    assert done.stdout.split() == ["0.000000000", "0.000000100"]
