"""What gets no answer is a fault, with the cause that the packets show; what a tap only missed is not."""

from random import Random

import pytest

import ibwire
from ibwire.craft import Connection, End
from ibwire.flow_control import pfc_frame
from ibwire.headers import (
    ICMP,
    UDP,
    CMAlternatePathResponse,
    CMDisconnectReply,
    CMDisconnectRequest,
    CMLoadAlternatePath,
    CMMessageReceipt,
    CMReject,
    CMServiceReply,
    CMServiceRequest,
    Ethernet,
    ICMPv6,
    IPv4,
    IPv6,
    RejectReason,
)
from ibwire.sim.scenarios import credits

from support import PCAPS
from support.conversations import (
    MS,
    SECOND,
    US,
    A,
    B,
    Tape,
    alarms,
    cm,
    codes,
    finding,
    handshake,
    pair,
    says,
    verdicts,
    write,
)
from support.simulations import capture_scenario

REQ, REP, RTU = handshake()
IDS, BACK = {"local_comm_id": 1, "remote_comm_id": 101}, {"local_comm_id": 101, "remote_comm_id": 1}


def retry(*packets, times=8):
    tape = Tape()
    for _ in range(times):
        tape.add(*packets, after=67 * MS)
    return tape


def both_ways(one, other):
    """Return a SEND from each end of a connection, each with its own options."""
    return [
        *Connection(End(A, 17), End(B, 18), **one).send(b"a"),
        *Connection(End(B, 18, psn=9000), End(A, 17), **other).send(b"b"),
    ]


@pytest.mark.parametrize(
    ("one", "other", "cause"),
    [
        ({"p_key": 0xFFFF}, {"p_key": 0x8001}, "P_Key is 0xffff and its peer's 0x8001"),
        ({"p_key": 0x7FFF}, {"p_key": 0x7FFF}, "P_Key is 0x7fff and its peer's 0x7fff"),
        ({"link": "roce-v1"}, {}, "RoCE v1 and its peer RoCE v2"),
    ],
)
def test_ends_that_cannot_hear_each_other(one, other, cause):
    says(finding(retry(*both_ways(one, other)).analyze(), "peer.silent"), cause)


def test_a_limited_member_may_talk_to_a_full_one():
    assert "P_Key" not in finding(retry(*both_ways({"p_key": 0x7FFF}, {})).analyze(), "peer.silent").message


@pytest.mark.parametrize("icmp", [None, "ipv4", "ipv6"])
def test_a_path_that_drops_only_large_packets(icmp):
    a, b = ("2001:db8::1", "2001:db8::2") if icmp == "ipv6" else (A, B)
    tape = Tape().writes(connection := pair(a=a, b=b, mtu=4096), 3)
    large = write(connection, 4096)[0]
    routers = {
        "ipv4": IPv4(src="192.0.2.254", dst=A) / ICMP(3, 4),
        "ipv6": IPv6(src="2001:db8::fe", dst="2001:db8::1") / ICMPv6(2, 0),
    }
    errors = [Ethernet() / routers[icmp] / ((1500).to_bytes(4) + bytes(large)[14:100])] if icmp else []
    for _ in range(8):
        tape.add(large, *errors, after=67 * MS)
    found = finding(tape.analyze(), "peer.silent")
    says(found, "up to 64 bytes were acknowledged, and this one has 4,096")
    assert ("ICMP in frame 8: it is too big for the next hop's MTU of 1500" in found.message) == bool(icmp)


@pytest.mark.parametrize("service", ["RC", "UD"])
def test_a_destination_mac_of_zeros(service):
    connection = Connection(End(A, 17), End(B, 18, mac="00:00:00:00:00:00"), service=service)
    assert "mac.zero" in alarms(Tape(*connection.send(b"ping")).analyze())


def test_macs_that_a_mirror_has_blanked_are_no_fault():
    request = write(pair())
    packets = [each.replace({"ethernet.dst": "00:00:00:00:00:00"}) for each in (*request, request.ack())]
    assert codes(Tape(*packets).analyze()) == set()


@pytest.mark.parametrize("has_way_back", [True, False])
def test_requests_that_are_never_answered_nor_resent(has_way_back):
    tape, connection = Tape(), pair()
    tape.add(*(write(connection)[0] for _ in range(20)), gap=10 * MS)
    tape.add(Ethernet() / IPv4(src=B if has_way_back else "192.0.2.3", dst=A) / UDP(dst_port=53), after=5 * SECOND)
    report = tape.analyze()
    assert set(alarms(report)) == ({"request.unanswered"} if has_way_back else set())
    assert all("20 requests from PSN 1000" in each for each in alarms(report).values())


def test_requests_behind_an_rnr_nak_that_are_never_resent():
    tape, connection = Tape(), pair()
    burst = [connection.send(bytes(8)) for _ in range(6)]
    tape.add(*(each[0] for each in burst), burst[0].rnr_nak(7))
    tape.add(*burst[0], burst[0].ack(), after=2 * MS)
    tape.now += 5 * SECOND
    assert "5 requests from PSN 1001" in alarms(tape.writes(pair(1)).analyze())["request.unanswered"]


@pytest.mark.parametrize(
    ("name", "question", "answer"),
    [
        ("TCP port 7471", REQ, REP),
        ("a REP", REP, RTU),
        ("a DREQ", cm(CMDisconnectRequest(**IDS)), cm(CMDisconnectReply(**BACK), B, A)),
        ("a LAP", cm(CMLoadAlternatePath(**IDS)), cm(CMAlternatePathResponse(**BACK), B, A)),
        ("service", cm(CMServiceRequest(request_id=5)), cm(CMServiceReply(request_id=5), B, A)),
    ],
    ids=["REQ", "REP", "DREQ", "LAP", "SIDR_REQ"],
)
def test_each_cm_message_that_awaits_an_answer(name, question, answer):
    says(finding(retry(question).analyze(), "cm.unanswered"), name, "8 times", "no answer")
    says(finding(retry(question, answer).analyze(), "cm.unanswered"), name, "answers are lost")
    (tape := retry(question, times=2)).add(answer)
    assert alarms(tape.analyze()) == {}


def test_a_server_that_asks_for_more_time_is_slow_and_not_unreachable():
    (tape := retry(REQ, times=2)).add(cm(CMMessageReceipt(**BACK), B, A))
    tape.add(REP, RTU, after=3 * SECOND)
    assert list(alarms(tape.analyze())) == ["cm.slow"]
    says(finding(tape.analyze(), "cm.slow"), "MRA in frame 3", "REP after 3.067 s")


def test_a_client_that_gives_up_was_not_refused():
    (tape := retry(REQ, times=4)).add(cm(CMReject(local_comm_id=1, reason=RejectReason.TIMEOUT)))
    assert list(alarms(tape.analyze())) == ["cm.timeout"]


def test_a_server_that_gives_up_on_its_rep_did_not_refuse():
    tape = Tape(REQ)
    tape.add(*[REP] * 4, cm(CMReject(**BACK, reason=RejectReason.CONSUMER_REJECT), B, A), gap=SECOND)
    assert list(alarms(tape.analyze())) == ["cm.unanswered"]


@pytest.mark.parametrize("share", [0.1, 0.5, 0.99])
def test_replies_that_a_sampled_tap_missed_are_no_alarm(share):
    random = Random(1)
    frames = [each for each in ibwire.read(PCAPS / "ibsim-irregular-sweep.pcap.gz") if random.random() < share]
    assert verdicts(ibwire.analyze(frames)) == {"mad.unanswered": "info"}


def test_a_sniffer_that_drops_bursts_or_link_packets_raises_no_credit_alarm():
    frames = capture_scenario(credits, drain=1, load=0.49, vls=1, buffer_bytes=16384, distance_metres=2).read_frames()
    for seed, share in enumerate([0.8, 0.6, 0.3, 0.1] * 3):
        random = Random(seed)
        bursts = [random.random() < share for _ in frames[::40]]
        assert alarms(ibwire.analyze(each for at, each in enumerate(frames) if bursts[at // 40])) == {}
        assert alarms(ibwire.analyze(each for each in frames if each.packet.bth or random.random() < share)) == {}


def test_no_class_is_odd_on_a_tie():
    tape = Tape().writes(pair(0, traffic_class=104), size=2048).writes(pair(1))
    assert "class.odd" not in codes(tape.analyze())
    assert finding(tape.writes(pair(2)).analyze(), "class.odd").connections == (1,)


def test_pauses_alone_are_not_called_no_rdma():
    pauses = [pfc_frame({3: 100})] * 3
    assert codes(ibwire.analyze(pauses)) | codes(ibwire.check(pauses)) <= {"pause.time"}


def test_a_handshake_that_takes_many_tries_is_a_fault():
    (tape := retry(REQ, times=5)).add(REP, RTU)
    says(finding(tape.analyze(), "cm.retried"), "5 tries", "REP came after", "frame 6")


def test_a_read_that_is_answered_at_its_last_try_is_no_silence():
    connection = pair()
    tape = Tape().writes(connection)
    read, later = connection.read(64, va=0x1000, r_key=7), write(connection)
    for _ in range(8):
        tape.add(*read, *later, later.ack(), after=20 * MS)
    assert "peer.silent" in codes(tape.analyze())
    del tape.records[-1]
    tape.add(*read.response(bytes(64)), later.ack())
    assert codes(tape.analyze()) <= {"loss.read_response", "loss.timeout"}


def test_an_atomic_is_asked_again_when_a_later_answer_shows_that_its_own_is_missing():
    connection = pair()
    tape = Tape().writes(connection)
    atomic, later = connection.fetch_add(1, va=0x1000, r_key=7), write(connection)
    tape.add(*atomic, *later, later.ack(), *atomic, *later, gap=10 * US)
    tape.add(*atomic.response(5), later.ack(), after=20 * US)
    assert codes(tape.analyze()) == {"loss.read_response"}
