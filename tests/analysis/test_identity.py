"""Which packets are one connection's, and which are the same packet."""

import pytest

import ibwire
from ibwire.craft import Connection, End, reassemble
from ibwire.headers import BTH, UDP, VLAN, VXLAN, Ethernet, IPv4

from support import SHARED, needs_shared
from support.conversations import (
    MEMORY,
    MS,
    SECOND,
    US,
    A,
    B,
    Tape,
    alarms,
    codes,
    ends,
    finding,
    handshake,
    only,
    pair,
    says,
    without_cm,
    write,
)

CASES = SHARED.parent / "cases"


def in_vxlan(vni):
    outer = Ethernet() / IPv4(src="198.51.100.1", dst="198.51.100.2") / UDP() / VXLAN(vni=vni)
    return lambda data: ("ethernet", bytes(outer / data))


@pytest.mark.parametrize("scope", ["vlan", "vni"])
def test_tenants_with_the_same_addresses_qps_and_psns_are_two_connections(scope):
    tape, tenants = Tape(), {each: pair(vlan=each if scope == "vlan" else None) for each in (100, 200)}
    for _ in range(5):
        for tenant, connection in tenants.items():
            request = write(connection, 2048)
            tape.add(*request, request.ack(), wrap=in_vxlan(tenant) if scope == "vni" else None)
    report = tape.analyze()
    assert codes(report) == set()
    assert [(getattr(each, scope), each.messages) for each in report.connections] == [(100, 5), (200, 5)]


def test_a_healthy_tenant_does_not_hide_a_dead_peer():
    tape = Tape()
    tape.add(*[write(pair(vlan=100))[0]] * 4, gap=67 * MS)
    report = tape.writes(pair(vlan=200), 20).analyze()
    assert set(alarms(report)) == {"peer.silent"}
    says(finding(report, "peer.silent"), "on VLAN 100")


@pytest.mark.parametrize("wait", [US, 3 * MS])
def test_a_packet_before_and_after_a_router_is_one_packet(wait):
    connection, frames = pair(vlan=10), []
    for number in range(10):
        request = write(connection, 2048)
        for at, packet in enumerate([*request, request.ack()]):
            time = number * 20 * MS + at * US + (at == 2) * wait
            frames += [(time, packet), (time + wait, packet.replace({"vlan.id": 20, "ipv4.ttl": 63}))]
    report = ibwire.analyze(sorted(frames, key=lambda each: each[0]))
    assert (codes(report), only(report).messages) == ({"capture.duplicate"}, 10)


def test_a_grh_in_one_direction_makes_no_second_connection():
    with_grh = Connection(End("fe80::1", 17, lid=1), End("fe80::2", 18, lid=2), link="infiniband")
    without, packets = Connection(End(1, 17), End(2, 18)), []
    for _ in range(10):
        packets += [*write(with_grh), write(without).ack()]
    report = ibwire.analyze(packets)
    assert (codes(report), only(report).messages, [end.lid for end in only(report).ends]) == (set(), 10, [1, 2])


def test_qps_that_all_start_from_psn_0_are_paired_by_their_reads():
    connections = [Connection(End(1, 17 + each), End(2, 117 + each)) for each in range(4)]
    packets = []
    for _ in range(10):
        reads = [each.read(100 + at, **MEMORY) for at, each in enumerate(connections)]
        packets += [*(each[0] for each in reads), *(each.response(bytes(100 + at))[0] for at, each in enumerate(reads))]
    report = ibwire.analyze(packets)
    assert [(ends(each), each.messages) for each in report.connections] == [
        ([(1, 17 + each), (2, 117 + each)], 10) for each in range(4)
    ]


@pytest.mark.parametrize("messages", [1, 5])
def test_a_job_that_runs_again_on_the_same_qps_and_psns_is_healthy(messages):
    tape = Tape()
    for run in range(3):
        tape.now += SECOND
        connection = pair()
        for _ in range(messages):
            tape.add(*(request := connection.send(b"run %d" % run)), request.ack())
    report = tape.analyze()
    assert (codes(report), [each.messages for each in report.connections]) == ({"qp.reused"}, [messages] * 3)
    assert [each.data for each in reassemble(tape.frames())] == [
        b"run %d" % run for run in range(3) for _ in range(messages)
    ]


def test_a_send_on_the_last_psn_of_a_read_is_a_wrong_psn_and_no_resend():
    tape, read = Tape(*handshake()), pair().read(3072, **MEMORY)
    tape.add(*read, *read.response(bytes(3072)))
    tape.add(*pair(psn=1002).send(bytes(16)), after=40 * MS)
    report = tape.analyze()
    assert (set(alarms(report)), only(report).messages, only(report).resent_packets) == ({"psn.wrong"}, 2, 0)
    says(finding(report, "psn.wrong"), "PSN 1002, where 1003 was next", "READ in frame 4")


@pytest.mark.parametrize("make", [lambda each: each.send(b"x"), lambda each: each.read(9, va=64, r_key=5)])
def test_a_request_that_is_lost_after_a_read_is_no_part_of_it_though_no_mtu_is_in_sight(make):
    connection = pair()
    read, lost, later = connection.read(656, **MEMORY), make(connection), connection.send(b"y")
    report = Tape(*read, *later, *read.response(bytes(656)), lost.nak(), *lost, *later).analyze()
    assert (set(alarms(report)), only(report).messages, only(report).resent_packets) == ({"loss.nak"}, 3, 2)


@needs_shared
def test_a_real_requester_that_miscounts_a_read():
    report = ibwire.analyze(CASES / "public/rocev2-soft-psn-after-read.pcapng")
    assert ("psn.wrong" in alarms(report), only(report).resent_packets, "qp.reused" in codes(report)) == (
        True,
        0,
        False,
    )


def test_a_vendors_opcode_that_takes_a_psn_leaves_no_gap():
    tape, route = Tape().writes(pair(), 2), Ethernet() / IPv4(src=A, dst=B) / UDP()
    tape.add(route / BTH(0xC0, dest_qp=0x200, psn=1002) / bytes(8))
    assert not codes(tape.writes(pair(psn=1003), 2).analyze()) & {"capture.gap", "psn.gap"}


@pytest.mark.parametrize("gap", [100, US])
def test_resends_with_no_ip_id_to_tell_them_by_are_no_copies(gap):
    request = write(pair(a="2001:db8::1", b="2001:db8::2"), 4096)
    packets = [*request, request.nak(at=1), *request.resend(at=1), request.ack()]
    report = ibwire.analyze([(at * gap, each) for at, each in enumerate(packets)])
    assert (codes(report), only(report).resent_packets) == ({"loss.nak"}, 3)


def test_go_back_n_in_one_direction_with_no_ip_id():
    connection, packets = pair(a="2001:db8::1", b="2001:db8::2"), []
    for number in range(20):
        request = write(connection, 16384)
        packets += [*request, *(request.resend(at=6) if number % 5 == 2 else ())]
    assert only(ibwire.analyze([(100 * at, each) for at, each in enumerate(packets)])).resent_packets == 40


def test_selective_repeat_by_a_timer_is_loss():
    tape, connection = Tape(), pair()
    for _ in range(3):
        request = write(connection, 8192)
        tape.add(*request[:3], *request[4:])
        tape.add(request[3], request.ack(), after=4 * MS)
    report = tape.writes(connection).analyze()
    assert (codes(report), only(report).lost_psns) == ({"loss.timeout"}, (1003, 1011, 1019))
    says(finding(report, "loss.timeout"), "3 times", "selective repeat")


@pytest.mark.parametrize("psn", [300_000, 6_000, 900, 2**24 - 3000])
def test_a_quick_restart_from_another_psn_shows_by_its_msn(psn):
    tape = Tape().writes(pair(psn=0), 2500 if psn == 900 else 50).writes(pair(psn=psn), 50)
    report = tape.analyze()
    assert ([(each.is_estimate, each.resent_packets) for each in report.connections], alarms(report)) == (
        [(False, 0)] * 2,
        {},
    )


def add_reads(tape, count):
    connection = pair()
    for _ in range(count):
        read = connection.read(64, **MEMORY)
        tape.add(*read, *read.response(bytes(64)))


@pytest.mark.parametrize(("count", "pause", "runs"), [(200, SECOND, 4), (1, 60 * SECOND, 3), (5, SECOND, 2)])
def test_reads_that_are_run_again_are_no_resends(count, pause, runs):
    tape = Tape()
    for _ in range(runs):
        add_reads(tape, count)
        tape.now += pause
    report = tape.analyze()
    assert ([each.messages for each in report.connections], alarms(report)) == ([count] * runs, {})


def test_reads_that_come_again_at_a_steady_interval_are_a_timers():
    tape = Tape()
    for _ in range(8):
        add_reads(tape, 5)
        tape.now += SECOND
    assert (only(report := tape.analyze()).resent_packets, list(alarms(report))) == (35, ["peer.silent"])


def test_uc_that_is_run_again_is_no_resend():
    tape = Tape()
    for connection in (pair(service="UC"), pair(service="UC")):
        tape.add(*(write(connection)[0] for _ in range(5)), after=SECOND)
    assert ([each.messages for each in tape.analyze().connections], codes(tape.analyze())) == ([5, 5], {"qp.reused"})


def test_the_handshakes_of_two_tenants_stay_apart():
    def tag(packet, vlan):
        return ibwire.Packet([Ethernet(), VLAN(id=vlan), *packet.headers[1:]], packet.payload)

    def record(*vlans):
        tape = Tape()
        for packet in handshake():
            for vlan in vlans:
                tape.raw(bytes(tag(packet, vlan)))
        return tape

    tape = record(100, 200).writes(pair(vlan=100)).writes(pair(vlan=200))
    assert [each.paired_by for each in without_cm(tape.analyze())] == ["cm", "cm"]
    tape = record(100)
    for _ in range(8):
        tape.raw(bytes(tag(handshake()[0], 200)), after=SECOND)
    says(finding(tape.analyze(), "cm.unanswered"), "8 times", "no answer")
