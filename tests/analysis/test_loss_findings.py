"""The findings about packets that are lost, resent or reordered, by code."""

import pytest

import ibwire

from support import PCAPS
from support.conversations import (
    MEMORY,
    MS,
    SECOND,
    US,
    B,
    Tape,
    alarms,
    codes,
    finding,
    only,
    pair,
    says,
    write,
)

# peer.silent


def test_a_peer_that_never_answered_is_an_error():
    tape = Tape()
    tries = tape.add(*[write(pair())[0]] * 8, gap=67 * MS)
    silent = finding(tape.analyze(), "peer.silent")
    says(silent, f"{B} QP 0x200 never answered", "PSN 1000", "8 times", "67 ms apart")
    assert (silent.severity, list(silent.frames)) == ("error", tries)
    assert "retry exceeded" in silent.advice


def test_a_peer_that_went_quiet_has_its_last_frame_named():
    connection = pair()
    tape = Tape().writes(connection, 3)
    tape.add(*[write(connection)[0]] * 8, after=2000 * MS, gap=67 * MS)
    report = tape.analyze()
    says(finding(report, "peer.silent"), "went quiet after frame 6", "35 µs", "PSN 1003", "8 times", "67 ms apart")
    assert set(alarms(report)) == {"peer.silent"}


def test_requests_in_flight_at_the_end_are_no_silent_peer():
    connection = pair()
    tape = Tape().writes(connection, 3)
    tape.add(*write(connection, 8192)[:5])
    assert codes(tape.analyze()) == set()


def test_a_resend_in_flight_at_the_end_is_no_silent_peer():
    connection = pair()
    tape, request = Tape().writes(connection, 3), write(connection)
    tape.add(*request, *request, gap=67 * MS)
    assert tape.analyze().ok, alarms(tape.analyze())


def test_a_black_hole_for_large_packets_is_not_a_peer_that_went_quiet():
    """A switch's MTU is too small. The peer goes on sending, so the advice to look for a crash would mislead."""
    connection = pair(mtu=4096)
    tape, large = Tape().writes(connection, 2), write(connection, 4096)
    for _ in range(8):
        tape.add(*large, after=67 * MS)
        tape.writes(connection.reverse)
    report = tape.analyze()
    assert not report.ok
    assert "went quiet" not in finding(report, "peer.silent").message


def test_retries_that_run_out_while_the_acks_are_lost_past_the_tap_are_an_error():
    """Eight tries are all that a QP has, so the job saw "retry exceeded", and the QP sends nothing more."""
    connection = pair()
    tape, request = Tape().writes(connection, 2), write(connection)
    for _ in range(8):
        tape.add(*request, request.ack(), after=67 * MS)
    tape.now += 10 * SECOND
    report = tape.writes(pair(1)).analyze()
    assert not report.ok, alarms(report)


# loss.nak


def test_each_qp_has_its_lost_psns_resent_bytes_and_lost_time():
    tape = Tape().writes(pair(0), 2)
    for number, lost in [(1, 2), (2, 5)]:
        request = write(pair(number), 8192)
        tape.add(*request)
        tape.add(request.nak(at=lost), after=10 * US)
        tape.add(*request.resend(at=lost), request.ack(), after=100 * US)
    report = tape.analyze()
    found = [(each.lost_psns, each.resent_packets, each.resent_bytes) for each in report.connections]
    assert found == [((), 0, 0), ((11_002,), 6, 6144), ((21_005,), 3, 3072)]
    healthy, *troubled = (each.time_lost_ns for each in report.connections)
    assert healthy == 0
    assert all(100 * US <= each <= 125 * US for each in troubled)
    assert set(finding(report, "loss.nak").connections) == {2, 3}
    assert 13 in finding(report.connections[1], "loss.nak").frames


def test_a_trimmed_packet_was_not_lost_after_the_tap():
    request = write(pair(), 4096)
    tape = Tape(request[0])
    tape.raw(bytes(request[1])[:128])
    tape.add(*request[2:], request.nak(at=1), *request.resend(at=1), request.ack())
    assert "trim" in finding(tape.analyze(), "loss.nak").message


def test_loss_after_the_tap_leaves_no_gap():
    report = ibwire.analyze(PCAPS / "rxe-loss.pcap.gz")
    assert (codes(report), only(report).resent_packets) == ({"loss.nak"}, 37)
    says(finding(report, "loss.nak"), "10697079", "10697146", "after it")


def test_loss_across_the_psn_wrap():
    request = write(pair(psn=2**24 - 2), 5120)
    tape = Tape(*request[:2], *request[3:], request.nak(at=2))
    tape.add(*request.resend(at=2), request.ack(), after=20 * US)
    report = tape.analyze()
    assert (codes(report), only(report).lost_psns, only(report).payload_bytes) == ({"loss.nak"}, (0,), 5120)


def test_a_selective_repeat_is_one_packet_resent():
    request = write(pair(), 8192)
    report = Tape(*request, request.nak(at=2), request[2], request.ack()).analyze()
    assert (codes(report), only(report).resent_packets, only(report).lost_psns) == ({"loss.nak"}, 1, (1002,))


def test_a_nak_and_its_resend_pair_qps_that_started_at_psn_0():
    """Only one of the two goes back to the PSN that the NAK names."""
    tape, connections = Tape(), [pair(number, psn=0) for number in range(2)]
    lossy, well = (write(each, 4096) for each in connections)
    tape.add(*lossy, *well, lossy.nak(at=1), well.ack())
    tape.add(*lossy.resend(at=1), lossy.ack(), after=10 * US)
    found = alarms(tape.analyze())
    assert (set(found), "no resend" in found["loss.nak"]) == ({"loss.nak"}, False), found


# loss.timeout


def test_a_read_is_retried_as_a_shorter_read():
    read = pair().read(8192, **MEMORY)
    response, retry = read.response(bytes(8192)), read.resend(at=3)
    tape = Tape(*read, *response[:3], *response[4:])
    again, *_ = tape.add(*retry, *retry.response(bytes(5120)), after=560 * MS)
    report = tape.analyze()
    found = only(report)
    assert (codes(report), found.messages, found.payload_bytes, found.resent_packets) == ({"loss.timeout"}, 1, 8192, 1)
    assert (found.lost_psns, found.time_lost_ns) == ((1003,), pytest.approx(560 * MS, rel=0.01))
    assert again in finding(report, "loss.timeout").frames


@pytest.mark.parametrize(
    "addresses", [{"a": 1, "b": 2}, {"a": "2001:db8::1", "b": "2001:db8::2"}], ids=["native", "ipv6"]
)
def test_a_resend_with_no_ip_id_to_tell_it_by_is_no_copy(addresses):
    connection = pair(**addresses)
    tape, request = Tape().writes(connection, 3), write(connection)
    tape.add(*request, *request, gap=1049 * US)
    tape.add(request.ack(), after=5 * US)
    assert (codes(tape.analyze()), only(tape.analyze()).resent_packets) == ({"loss.timeout"}, 1)


def test_a_lost_nak_costs_a_timeout():
    request = write(pair(), 4096)
    tape = Tape(request[0], request[2], request[3], request.nak(at=1))
    tape.add(*request, request.ack(), after=67 * MS)
    report = tape.analyze()
    assert "loss.timeout" in alarms(report), alarms(report)
    assert (only(report).lost_psns, only(report).time_lost_ns) == ((1001,), pytest.approx(67 * MS, rel=0.01))


def test_a_packet_with_a_bad_icrc_costs_a_resend_and_a_timeout():
    connection = pair()
    tape, request = Tape().writes(connection, 2), write(connection)
    tape.raw(bytes(request[0])[:-4] + b"\1\2\3\4")
    tape.add(*request, request.ack(), after=67 * MS)
    report = tape.analyze()
    assert ("icrc.bad" in alarms(report), only(report).messages) == (True, 3)
    assert (only(report).resent_packets, only(report).time_lost_ns) == (1, pytest.approx(67 * MS, rel=0.01))


def test_a_damaged_psn_makes_no_gap():
    connection = pair()
    tape, request = Tape().writes(connection, 2), write(connection)
    tape.raw(bytes(request[0].replace({"bth.psn": 1002 + 2**20}))[:-4] + bytes(request[0])[-4:])
    tape.add(*request, request.ack(), after=67 * MS)
    report = tape.writes(connection, 2).analyze()
    assert codes(report) <= {"icrc.bad", "loss.timeout"}, [each.message for each in report.findings]
    assert only(report).messages == 5


# loss.read_response


def test_an_ack_that_passes_an_unanswered_read_means_its_response_was_lost():
    connection = pair()
    read, after = connection.read(64, **MEMORY), write(connection)
    tape = Tape(*read, *after, after.ack())
    tape.add(*read, *after, *read.response(bytes(64)), after.ack(), after=10 * US)
    report = tape.analyze()
    assert (set(alarms(report)), only(report).lost_psns) == ({"loss.read_response"}, (1000,))


# resend.spurious


def test_a_timer_shorter_than_the_round_trip_is_spurious():
    tape, connection = Tape(), pair()
    for _ in range(3):
        request = write(connection, 1024)
        tape.add(*[request[0]] * 3, gap=10 * MS)
        tape.add(*[request.ack()] * 3, after=10 * MS, gap=10 * MS)
    report = tape.analyze()
    says(finding(report, "resend.spurious"), "6 packets", "timer of about 10 ms", "round trip of 30 ms")
    assert set(alarms(report)) == {"resend.spurious"}
    assert (only(report).lost_psns, only(report).messages) == ((), 3)


def test_ten_milliseconds_are_not_too_soon_for_a_timer():
    tape, connection = Tape(), pair()
    for _ in range(3):
        request = write(connection, 1024)
        tape.add(*[request[0]] * 3, request.ack(), gap=10 * MS)
    assert set(alarms(tape.analyze())) in ({"resend.spurious"}, {"loss.timeout"}), alarms(tape.analyze())


# reorder.seen


def test_adaptive_routing_is_reordering_and_an_empty_write_counts():
    connection = pair()
    bulk, flag = write(connection, 4096), write(connection, 0, immediate=1)
    report = Tape(bulk[0], bulk[2], bulk[3], flag[0], bulk[1], flag.ack()).analyze()
    assert (codes(report), alarms(report)) == ({"reorder.seen"}, {})
    assert 5 in finding(report, "reorder.seen").frames
    found = only(report)
    assert (found.messages, found.payload_bytes, found.resent_packets, found.lost_psns) == (2, 4096, 0, ())
