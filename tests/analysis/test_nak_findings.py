"""The findings about a responder that refuses a request or a connection, by code."""

from ibwire.headers import CMReject, NakCode, RejectReason

from support.conversations import (
    SECOND,
    US,
    A,
    B,
    Tape,
    alarms,
    cm,
    cm_request,
    codes,
    finding,
    handshake,
    only,
    pair,
    says,
    write,
)

# nak.rnr


def test_rnr_naks_are_a_stall_and_no_loss():
    request, tape = pair().send(bytes(200)), Tape()
    for _ in range(3):
        tape.add(request[0], request.rnr_nak(14), after=1290 * US, gap=10 * US)
    tape.add(request[0], request.ack(), after=1290 * US)
    report = tape.analyze()
    says(finding(report, "nak.rnr"), "3 RNR NAKs", "1.28 ms", "3.9 ms")
    found = only(report)
    assert (codes(report), finding(report, "nak.rnr").frames) == ({"nak.rnr"}, (2, 4, 6))
    assert (found.rnr_naks, found.time_stalled_ns, found.time_lost_ns, found.lost_psns) == (3, 3900 * US, 0, ())


def test_rnr_retries_that_run_out_do_not_blame_the_network():
    request, tape = pair().send(bytes(64)), Tape()
    for _ in range(7):
        tape.add(request[0], request.rnr_nak(14), after=1300 * US)
    assert set(alarms(tape.analyze())) == {"nak.rnr"}


def test_packets_dropped_behind_an_rnr_nak_are_no_loss():
    connection = pair()
    first, second = connection.send(bytes(2048)), write(connection, 2048)
    tape = Tape(*first, *second, first.rnr_nak(14))
    tape.add(*first, *second, second.ack(), after=1300 * US)
    assert (codes(tape.analyze()), only(tape.analyze()).resent_packets) == ({"nak.rnr"}, 4)


def test_a_message_that_was_never_taken_is_not_blamed_on_the_end_of_the_capture():
    request, tape = pair().send(bytes(64)), Tape()
    for _ in range(7):
        tape.add(request[0], request.rnr_nak(14), after=1300 * US)
    tape.now += 10 * SECOND
    assert "capture ends before" not in finding(tape.writes(pair(1)).analyze(), "nak.rnr").message


# nak.remote_access


def test_a_fatal_nak_that_fits_two_qps_does_not_deny_the_request():
    refused, well = (write(pair(number, psn=0)) for number in range(2))
    report = Tape(*refused, *well, refused.nak(NakCode.REMOTE_ACCESS_ERROR), well.ack()).analyze()
    assert "does not have the request" not in finding(report, "nak.remote_access").message


# nak.invalid_request


def test_a_refused_write_is_no_mtu_mismatch_if_the_handshake_agrees():
    """A QP without remote write access refuses a First packet too; here the handshake shows that the MTU is right."""
    request = write(pair(), 4096)
    report = Tape(*handshake(), *request, request.nak(NakCode.INVALID_REQUEST)).analyze()
    assert set(alarms(report)) == {"nak.invalid_request"}


# mtu.mismatch


def test_segment_sizes_and_a_nak_suggest_an_mtu_mismatch():
    request = write(pair(mtu=4096), 8192)
    tape = Tape().writes(pair(mtu=1024).reverse, 1, 3000)
    first, _, nak = tape.add(*request, request.nak(NakCode.INVALID_REQUEST))
    report = tape.analyze()
    says(finding(report, "mtu.mismatch"), "1024", "4096")
    assert {first, nak} <= set(finding(report, "mtu.mismatch").frames)
    assert "nak.invalid_request" in codes(report)


def test_an_mtu_mismatch_that_is_only_a_guess_does_not_outrank_the_nak():
    request = write(pair(), 4096)
    report = Tape(*request, request.nak(NakCode.INVALID_REQUEST)).analyze()
    assert [each.code for each in report.findings if each.severity == "error"] == ["nak.invalid_request"]


def test_a_whole_message_in_one_large_packet_shows_that_end_s_mtu():
    request = write(pair(mtu=1024), 4096)
    tape = Tape().writes(pair(mtu=4096).reverse, 1, 4096)
    tape.add(*request, request.nak(NakCode.INVALID_REQUEST))
    says(finding(tape.analyze(), "mtu.mismatch"), "1024", "4096")


# cm.reject


def test_a_reject_has_its_reason_and_its_request():
    reject = CMReject(remote_comm_id=1, reason=RejectReason.INVALID_SERVICE_ID)
    found = finding(Tape(cm_request(1, port=7999), cm_request(2, qpn=0x101), cm(reject, B, A)).analyze(), "cm.reject")
    assert (found.severity, found.frames) == ("error", (1, 3))
    says(found, "7999", "reason 8")
    assert "invalid service" in found.message.lower()
