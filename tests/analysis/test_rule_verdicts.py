"""Whole traces: a broken device fails, and neither a reset nor a tap on one path makes a good device fail."""

import random

import pytest

import ibwire
from ibwire.craft import Connection, End
from ibwire.headers import NakCode

from support.broken_traces import REQUESTER, RESPONDER, add_times, atomic, connect, edited, good, read, send, write
from support.conversations import MEMORY, A, B, changed


def watch(packets, *, is_connected=False, **options):
    monitor = ibwire.Monitor(**options)
    if is_connected:
        monitor.connect(REQUESTER, RESPONDER)
    for time_ns, packet in add_times(packets):
        monitor.feed(packet, time_ns)
    monitor.finish()
    return monitor.findings


def analyze(packets, **options):
    return ibwire.analyze(add_times(packets), **options).findings


def judge(packets):
    """Return the findings of `analyze`, of a monitor, and of a monitor that knows the connection."""
    return analyze(packets, lossless=True, dut=B), watch(packets, dut=B), watch(packets, dut=B, is_connected=True)


def select_rules(findings, severity="error"):
    return {each.code: each.hosts for each in findings if each.code.startswith("rule.") and each.severity == severity}


def change_acks(packets, field, change):
    return [each.replace({field: change(each[field])}) if each.aeth else each for each in packets]


BROKEN = {
    "silent": (lambda c: good(c, 4)[::2], {"unanswered"}),
    "goes_silent": (lambda c: [*good(c), *good(c, 4)[::2]], {"unanswered"}),
    "read_stops": (lambda c: [*write(c), *read(c, 3000)[:-1]], {"unanswered"}),
    "owes_a_nak": (lambda c: [*good(c), *c.fetch_add(1, va=3, r_key=7)], {"unanswered"}),
    "ack_minus_1": (lambda c: change_acks(good(c, 4), "bth.psn", lambda psn: psn - 1), {"unanswered"}),
    "ack_psn_0": (lambda c: change_acks(good(c, 4), "bth.psn", lambda psn: 0), {"ack_unsent", "unanswered"}),
    "only_ack_plus_1": (lambda c: change_acks(write(c), "bth.psn", lambda psn: psn + 1), {"ack_unsent", "unanswered"}),
    "first_icrc": (lambda c: edited(good(c, 3), 0, icrc=1), {"icrc_accepted"}),
    "first_icrc_of_long": (lambda c: edited([*write(c), *good(c)], 0, icrc=1), {"icrc_accepted"}),
    "only_icrc": (lambda c: edited(good(c), 0, icrc=1), {"icrc_accepted"}),
}


@pytest.mark.parametrize(("build", "expected"), BROKEN.values(), ids=BROKEN)
def test_a_broken_device_is_blamed(build, expected):
    for findings in judge(build(connect())):
        assert select_rules(findings) == {f"rule.{name}": (B,) for name in expected}


def test_a_wrong_ack_is_reported_though_nothing_pairs_it():
    packets = change_acks(write(Connection(End(1, 0x99), End(2, 0x11))), "bth.psn", lambda psn: psn + 1)
    assert select_rules(analyze(packets, lossless=True)) == {"rule.ack_unsent": (2,), "rule.unanswered": (2,)}


def test_responses_that_fit_several_qps_are_said_to_be_unchecked():
    (one, first_ack), (other, second_ack) = (good(make_pair(number, (1, 2))) for number in range(2))
    findings = analyze([one, other, first_ack, second_ack], lossless=True)
    assert (select_rules(findings), select_rules(findings, "warning").keys()) == ({}, {"rule.unchecked"})


def test_a_requester_that_goes_back_before_an_rnr_nak_need_not_wait():
    connection = connect()
    before, first, request = good(connection), atomic(connection), connection.send(b"abcd")
    packets = [*before, *first, *request, request.rnr_nak(31), *first, *request, request.ack()]
    assert [select_rules(each) for each in judge(packets)] == [{}] * 3
    assert select_rules(analyze(packets, lossless=True)) == {}


def test_an_ack_to_qp_0_is_the_responders_fault():
    for findings in judge(change_acks(good(connect(), 4), "bth.dest_qp", lambda qpn: 0)):
        assert select_rules(findings)["rule.response_header"] == (B,)


def refused_for_now(c):
    request = c.send(b"abcd")
    return [*request, request.rnr_nak(1)]


@pytest.mark.parametrize(
    "build",
    [
        lambda c: changed(good(c)[:1], "bth.ack_req", 0),
        lambda c: changed(good(c)[:1], "bth.p_key", 0),
        lambda c: [good(c)[0].replace(icrc=1)],
        refused_for_now,
    ],
)
def test_a_trace_may_end_with_a_request_that_is_due_no_ack(build):
    connection = connect()
    for findings in judge([*good(connection), *build(connection)]):
        assert select_rules(findings) == {}


def test_refusing_a_valid_request_is_a_warning():
    request = connect().write(b"abcd", **MEMORY)
    for findings in judge([*request, request.nak(NakCode.INVALID_REQUEST)]):
        assert select_rules(findings, "warning") == {"rule.nak_invalid": (B,)}


def test_a_monitor_takes_the_bytes_of_an_ethernet_frame():
    packets = edited(good(connect(), 2), 3, {"aeth.msn": 7})
    assert watch(list(map(bytes, packets))) == watch(packets) != ()


def test_a_test_of_far_psns_is_one_connection():
    connection = connect()
    request, ack = good(connection)
    behind, ahead = (request.replace({"bth.psn": 101 + 2**23 + step}) for step in (1, -1))
    nak = ack.replace({"bth.psn": 101, "aeth.syndrome": 0x60})
    packets = [request, ack, behind, ack, ahead, nak, *read(connection, 4000), *read(connection, 16)]
    assert [select_rules(each) for each in judge(packets)] == [{}] * 3
    assert len(ibwire.analyze(add_times(packets), lossless=True).connections) == 1


def test_a_monitor_follows_a_qp_that_is_connected_anew_at_a_far_psn():
    packets = [*good(connect(), 3), *write(later := connect(psn=2**22)), *good(later, 2)]
    assert [each.code for each in watch(packets)] == ["rule.unchecked"]
    assert select_rules(watch(edited(packets, -1, {"aeth.msn": 9}))) == {"rule.msn": (B,)}


def test_a_qp_may_be_reset_after_a_fatal_nak():
    connection = connect()
    before, request = good(connection), connection.write(b"abcd", **MEMORY)
    packets = [*before, *request, request.nak(NakCode.REMOTE_ACCESS_ERROR), *good(connect(), 3)]
    assert not any(each.code.startswith("rule.") for each in analyze(packets, lossless=True))
    assert [each.code for each in watch(packets)] == ["rule.unchecked"]


def test_a_reset_and_an_atomic_that_is_executed_twice_are_told_apart_only_by_a_handshake():
    packets = [*atomic(connect(), 5), *atomic(connect(), 6)]
    *unsure, sure = judge(packets)
    assert [select_rules(each) for each in (analyze(packets), *unsure)] == [{}] * 3
    assert [select_rules(each, "warning").keys() for each in unsure] == [{"rule.unchecked"}] * 2
    assert select_rules(sure) == {"rule.atomic_replay": (B,)}


def work(connection, dice):
    operation = dice.choice([read, write, send, atomic])
    return operation(connection, dice.choice([8, 100, 300, 700]))


def make_pair(number, hosts=(A, B)):
    return Connection(End(hosts[0], 0x100 + number), End(hosts[1], 0x200 + number), mtu=256)


def make_hosts(seed):
    return f"10.0.{seed}.1", f"10.0.{seed}.2"


@pytest.mark.parametrize("list_hosts", [make_hosts, lambda seed: (2 * seed + 1, 2 * seed + 2)], ids=["roce", "ib"])
def test_a_tap_with_one_qps_requests_and_anothers_responses_fakes_no_rule(list_hosts):
    packets = []
    for seed in range(20):
        dice, pairs = random.Random(seed), [make_pair(number, list_hosts(seed)) for number in range(2)]
        both = [each for _ in range(24) for each in work(dice.choice(pairs), dice)]
        packets += [each for each in both if each.bth.dest_qp in (0x200, 0x101)]
    assert select_rules(analyze(packets)) == {}


def test_a_qp_that_is_connected_anew_at_one_psn_fakes_no_rule():
    dice = random.Random(0)
    runs = (make_pair(0, make_hosts(seed)) for seed in range(60) for _ in range(3))
    packets = [each for connection in runs for _ in range(6) for each in work(connection, dice)]
    lossy = [each for each in packets if dice.random() < 0.8]
    assert [select_rules(each) for each in (analyze(packets), analyze(lossy), analyze(packets, lossless=True))] == [
        {}
    ] * 3
