"""Captures that show only part of the truth: the report says no more than they do."""

import pytest

from ibwire.craft import Connection, End
from ibwire.headers import CMReject, NakCode, RejectReason

from support.conversations import (
    MEMORY,
    MS,
    SECOND,
    A,
    B,
    Tape,
    alarms,
    changed,
    cm,
    cm_request,
    codes,
    finding,
    only,
    pair,
    says,
    write,
)


class OnePortTape(Tape):
    """As from a mirror that overwrites the UDP source port, which would else tell the QPs apart."""

    def add(self, *packets, **options):
        return super().add(*changed(packets, "udp.src_port", 4791), **options)


def in_step(count, **options):
    """QPs that start from one PSN and keep in step, so that none can be paired."""
    tape, connections = OnePortTape(), [pair(number, psn=0, **options) for number in range(count)]
    for _ in range(5):
        requests = [write(each) for each in connections]
        tape.add(*(each[0] for each in requests), *(each.ack() for each in requests))
    return tape, connections


@pytest.mark.parametrize(("has_cnps", "expected"), [(True, "ecn.marked"), (False, "ecn.no_cnp")])
def test_unpaired_qps_share_their_hosts_cnps(has_cnps, expected):
    tape, connections = in_step(2)
    for _ in range(3):
        requests = [write(each) for each in connections]
        tape.add(*(each[0].replace({"ipv4.ecn": 3}) for each in requests), *(each.ack() for each in requests))
        tape.add(*(each.cnp() for each in connections if has_cnps))
    assert codes(tape.analyze()) == {expected, "connection.unpaired"}


def test_marked_acks_need_no_cnp():
    tape, connection = Tape(), pair()
    for _ in range(3):
        tape.add(*(request := write(connection)), request.ack().replace({"ipv4.ecn": 3}))
    assert codes(tape.analyze()) == {"ecn.marked"}


def test_an_unpaired_qp_that_may_have_been_answered_is_not_called_silent():
    tape, connections = in_step(2)
    requests = [write(each) for each in connections]
    for _ in range(4):
        tape.add(*(each[0] for each in requests), after=67 * MS)
    tape.add(*(each.ack() for each in requests))
    assert set(alarms(tape.analyze())) == {"resend.unexplained"}


def test_an_unpaired_qp_that_dies_is_not_said_never_to_have_been_answered():
    tape, connections = in_step(2)
    tape.add(*[write(connections[0])[0]] * 8, gap=67 * MS)
    says(finding(tape.analyze(), "peer.silent"), "does not answer this request")


def test_unpaired_reads_have_one_class_and_go_from_the_requester():
    tape, connections = OnePortTape(), [pair(number, psn=0) for number in range(2)]
    reads = [each.read(8, **MEMORY) for each in connections]
    tape.add(*(each[0] for each in reads), *(each.response(bytes(8))[0] for each in reads))
    report = tape.analyze(connection=A)
    assert codes(report) == {"connection.unpaired"}
    assert {each.ends[step.sender].address for each in report.connections for step in each.ladder} == {A}


def test_a_capture_that_ends_before_the_answer_is_due():
    tape, connection = Tape(), pair()
    for is_last in (False, False, False, True):
        request = write(connection)
        tape.add(*[request[0]] * 3, after=MS, gap=10 * MS)
        tape.add(*[request.ack()] * 3 * (not is_last), after=10 * MS, gap=10 * MS)
    assert set(alarms(tape.analyze())) == {"resend.spurious"}


def test_a_cut_reth_gives_no_address():
    tape, request = Tape(), write(pair())
    tape.add(*request, request.nak(NakCode.REMOTE_ACCESS_ERROR), snap=64)
    refusal = finding(tape.analyze(), "nak.remote_access")
    says(refusal, "snap length cut off")
    assert "0x0" not in refusal.message


def test_a_last_read_with_a_cut_reth_is_one_message():
    tape, request = Tape(), pair().read(4096, **MEMORY)
    tape.add(*request, *request.response(bytes(4096)), snap=64)
    connection = only(tape.analyze())
    assert (connection.messages, connection.payload_bytes) == (1, 4096)


@pytest.mark.parametrize("has_requests", [True, False])
def test_a_cut_aeth_is_still_an_answer(has_requests):
    tape, request = Tape(), pair().send(bytes(8))
    for _ in range(4):
        tape.add(*request[:has_requests], request.rnr_nak(12), after=80 * MS, snap=54)
    report = tape.analyze()
    assert finding(report, "capture.unread").count == 4
    assert set(alarms(report)) == ({"resend.unexplained"} if has_requests else set())


@pytest.mark.parametrize(("snap", "is_read"), [(128, True), (98, True), (97, False)])
def test_a_cut_reject_counts_if_its_reason_is_there(snap, is_read):
    tape = Tape()
    tape.add(cm_request(), cm(CMReject(remote_comm_id=1, reason=RejectReason.INVALID_SERVICE_ID), B, A), snap=snap)
    report = tape.analyze()
    assert finding(report, "capture.unread").frames == (1, 2)
    assert ["with reason 8" in each for each in alarms(report).values()] == [True] * is_read


def test_another_request_under_the_first_psn_is_a_new_connection():
    tape = Tape()
    for key in range(3):
        request = pair().write(bytes(64), va=0x1000, r_key=key)
        tape.add(*request, request.ack(), after=5 * SECOND)
    report = tape.analyze()
    assert codes(report) == {"qp.reused"}
    assert [(each.messages, each.paired_by) for each in report.connections] == [(1, "psn")] * 3


def test_a_new_client_on_an_old_qp_is_a_new_connection():
    tape = Tape().writes(pair(), 4)
    tape.now += 5 * SECOND
    report = tape.writes(Connection(End(A, 0x177, psn=1000), End(B, 0x200)), 4, 200).analyze()
    assert codes(report) == {"qp.reused"}
    assert [(each.ends[0].qpn, each.messages) for each in report.connections] == [(0x100, 4), (0x177, 4)]


def test_a_lost_nak_is_not_called_a_lost_ack():
    tape, request = Tape(), write(pair(), 4096)
    tape.add(*request, request.nak(at=2))
    tape.add(*request, request.ack(), after=67 * MS)
    says(finding(tape.analyze(), "loss.timeout"), "A NAK had passed this point")


def ending(tape, after):
    """The report, once other hosts have kept the capture going."""
    tape.now += after
    return tape.writes(pair(1, b="192.0.2.3")).analyze()


@pytest.mark.parametrize(("after", "expected"), [(3 * SECOND, {"request.unanswered"}), (MS, set())])
def test_a_request_with_neither_answer_nor_resend(after, expected):
    tape = Tape().writes(connection := pair(), 3)
    tape.add(*write(connection))
    assert codes(ending(tape, after)) == expected


def test_a_timeout_that_nothing_follows():
    tape = Tape().writes(connection := pair(), 3)
    tape.add(*[write(connection)[0]] * 2, gap=4 * SECOND)
    report = ending(tape, 3 * SECOND)
    assert codes(report) == {"loss.timeout"}
    says(finding(report, "loss.timeout"), "No answer came")


@pytest.mark.parametrize(("after", "has_given_up"), [(5 * SECOND, True), (MS, False)])
def test_rnr_retries_that_run_out(after, has_given_up):
    tape, request = Tape(), pair().send(bytes(8))
    for _ in range(7):
        tape.add(*request, request.rnr_nak(12), after=MS)
    assert ("nak.rnr_exhausted" in alarms(ending(tape, after))) == has_given_up


def test_rnr_naks_alone_give_no_cost():
    request = pair().send(bytes(8))
    says(finding(Tape(request.rnr_nak(12), request.ack()).analyze(), "nak.rnr"), "has no resend")


def test_a_late_packet_in_a_sampled_capture_may_be_a_resend():
    request = write(pair(), 8192)
    report = Tape(request[0], request[4], request[2], request[7], request.ack()).analyze()
    says(finding(report, "reorder.seen"), "cannot be told")


def test_a_read_that_is_asked_again_in_a_capture_of_requests():
    tape, connection = Tape(), pair()
    first, second = connection.read(8192, **MEMORY), connection.read(8192, **MEMORY)
    tape.add(*first, *first.resend(at=3), *second, gap=500 * MS)
    report = tape.analyze()
    assert (only(report).messages, only(report).resent_packets, "psn.gap" in codes(report)) == (2, 1, False)


def test_a_reads_responses_out_of_order():
    request = pair().read(4096, **MEMORY)
    response = request.response(bytes(4096))
    late = finding(Tape(*request, *(response[at] for at in (0, 2, 1, 3))).analyze(), "reorder.seen")
    says(late, f"1 packet from {B}", "PSN 1001", "not loss")
    assert late.frames == (3, 4)
