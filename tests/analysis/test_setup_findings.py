"""The findings about how queue pairs were set up, and about congestion, by code."""

import pytest

from support.conversations import (
    MS,
    SECOND,
    US,
    A,
    B,
    Tape,
    alarms,
    changed,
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
from support.in_process import ibwire_in_process

# class.odd and class.asymmetric


def classes(*dscps):
    tape = Tape()
    for number, dscp in enumerate(dscps):
        tape.writes(pair(number, traffic_class=dscp << 2), 2, 2048)
    return tape


def one_way_class():
    request, reply = write(pair(traffic_class=26 << 2)), write(pair().reverse)
    return Tape(*request, *changed([request.ack()], "ipv4.dscp", 0), *reply, *changed([reply.ack()], "ipv4.dscp", 26))


def test_the_qps_on_dscp_0_are_named():
    odd = finding(classes(26, 26, 0, 26, 26, 0, 26).analyze(), "class.odd")
    assert set(odd.connections) == {3, 6}
    says(odd, "DSCP 0", "DSCP 26")


def test_both_directions_show_their_class():
    tape = one_way_class()
    assert [end.dscp for end in only(tape.analyze()).ends] == [26, 0]
    says(finding(tape.analyze(), "class.asymmetric"), "DSCP 26", "DSCP 0")
    assert "26/0" in ibwire_in_process("analyze", "-", input=bytes(tape)).stdout


def test_another_class_may_be_meant():
    assert finding(classes(26, 26, 26, 48).analyze(), "class.odd").severity == "info"
    assert finding(one_way_class().analyze(), "class.asymmetric").severity == "info"
    connection = pair(traffic_class=26 << 2 | 2)
    request = write(connection, 2048)
    report = Tape(*request, *changed([connection.cnp(), request.ack()], "ipv4.dscp", 48)).analyze()
    assert (alarms(report), only(report).ends[0].dscp) == ({}, 26)


# ports.no_entropy


def test_qps_on_one_source_port_stay_apart():
    requests = [write(pair(number), 2048) for number in range(8)]
    packets = [*(each[at] for at in (0, 1) for each in requests), *(each.ack() for each in requests)]
    report = Tape(*changed(packets, "udp.src_port", 49152)).analyze()
    assert list(map(ends, report.connections)) == [[(A, 0x100 + n), (B, 0x200 + n)] for n in range(8)]
    says(finding(report, "ports.no_entropy"), "8 QPs", "49152")
    assert codes(Tape(*packets).analyze()) == set()


def test_one_qp_used_twice_does_not_lack_entropy():
    tape = Tape().writes(pair(), 10)
    tape.now += 30 * SECOND
    assert codes(tape.writes(pair(psn=0), 10).analyze()) == {"qp.reused"}


# qp.reused and psn.unexpected


def test_a_reconnected_qp_that_keeps_its_old_psn():
    connection = pair()
    tape = Tape(*handshake(1)).writes(connection, 3)
    _, reply, _ = tape.add(*handshake(2, psn=7000), after=1000 * MS)
    (stale,) = tape.add(*write(connection))
    report = tape.analyze()
    assert [(each.messages, each.paired_by) for each in without_cm(report)] == [(3, "cm"), (1, "cm")]
    assert finding(report, "qp.reused").connections == (without_cm(report)[1].number,)
    says(finding(report, "psn.unexpected"), "PSN 1003", "7000", f"frame {reply}")
    assert stale in finding(report, "psn.unexpected").frames


@pytest.mark.parametrize("psn", [1000, 0, 5_000_000, 12_000_000])
def test_a_job_that_restarts_on_the_same_qps_without_cm_lost_nothing(psn):
    tape = Tape().writes(pair(), 10)
    tape.now += 30 * SECOND
    report = tape.writes(pair(psn=psn), 10).analyze()
    assert ("qp.reused" in codes(report), alarms(report)) == (True, {})
    assert [(each.messages, each.resent_packets) for each in report.connections] == [(10, 0), (10, 0)]


# ecn.marked, ecn.no_cnp and ecn.no_marks


@pytest.mark.parametrize(
    ("marks", "cnps", "expected"),
    [(6, 2, {"ecn.marked"}), (6, 0, {"ecn.no_cnp"}), (0, 2, {"ecn.no_marks"}), (0, 0, set())],
)
def test_marks_are_set_against_cnps(marks, cnps, expected):
    connection = pair(traffic_class=26 << 2 | 2)
    request, tape = write(connection, 10 * 1024), Tape()
    tape.add(*changed(request[:marks], "ipv4.ecn", 3), *request[marks:], gap=50 * US)
    tape.add(*[connection.cnp()] * cnps, request.ack(), gap=50 * US)
    report = tape.analyze()
    sender = only(report).ends[0]
    assert (sender.ecn_capable, sender.ecn_marked, sender.cnps_received) == (10, marks, cnps)
    assert codes(report) == expected


def test_one_mark_at_the_very_end_does_not_show_that_cnps_are_off():
    request = write(pair(traffic_class=2), 4096)
    assert alarms(Tape(*request[:3], request[3].replace({"ipv4.ecn": 3}), request.ack()).analyze()) == {}
