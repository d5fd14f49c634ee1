"""The rules of the transport, in `analyze` and in a `Monitor`: what breaks them, and what only seems to."""

import io
import json
import random
from collections import Counter

import pytest

import ibwire
from ibwire.analysis.analyze import Analyzer
from ibwire.analysis.bench import Bench
from ibwire.capture.batch import Batch
from ibwire.capture.file_sets import FileSet
from ibwire.capture.record import Record
from ibwire.capture.writer import write_records
from ibwire.craft import Connection, End
from ibwire.findings.catalogue import list_entries
from ibwire.headers import NakCode, Opcode
from ibwire.sim.scenarios import credits, ecn, pfc
from ibwire.table.table import Table

from support import PCAPS, SHARED, needs_shared
from support.broken_traces import (
    REQUESTER,
    RESPONDER,
    TRACES,
    ack,
    acked,
    add_times,
    atomic,
    connect,
    edited,
    good,
    list_rules,
    read,
    send,
    write,
)
from support.channel import Conditions, Conversation
from support.conversations import MEMORY, MS, A, B, changed, codes, handshake, pair
from support.in_process import ibwire_in_process
from support.labels import SCENES, mix_scenes, play_scenes
from support.simulations import capture_scenario

every_trace = pytest.mark.parametrize("trace", TRACES.values(), ids=TRACES)
RXE = sorted(PCAPS.glob("rxe-*.pcap*"))


def rule_codes(findings):
    return {each.code for each in findings if each.code.startswith("rule.")}


def monitor(timed, **options):
    watcher = ibwire.Monitor(**options)
    for time_ns, packet in timed:
        watcher.feed(packet, time_ns)
    watcher.finish()
    return watcher


def refused_atomic():
    connection = connect()
    before, request = good(connection), connection.fetch_add(1, va=0x1003, r_key=7)
    return [*before, *request, request.nak(NakCode.INVALID_REQUEST)]


@every_trace
def test_a_broken_trace_gives_its_rule_and_its_culprit_and_blames_no_sniffer(trace):
    report = ibwire.analyze(trace.list_timed(), lossless=True)
    found = {each.code: each.hosts for each in report.findings if each.code.startswith("rule.")}
    assert found == {code: (host,) for code, host in trace.culprits.items()}
    assert not codes(report) & {"capture.gap", "capture.duplicate", "psn.wrong"}
    assert report.ok == (trace.culprits.keys() <= {"rule.solicited", "rule.rnr_opcode"})


@every_trace
def test_by_default_only_what_no_tap_can_fake_is_reported(trace):
    assert list_rules(trace.list_packets()).keys() == trace.by_default
    assert rule_codes(monitor(trace.list_timed(), lossless=False).findings) == trace.by_default


@pytest.mark.parametrize(("operation", "argument"), [("flush", 64), ("atomic_write", bytes(8))])
def test_the_answer_to_a_flush_or_an_atomic_write_must_be_empty(operation, argument):
    before = good(connection := connect(), 2)
    request = getattr(connection, operation)(argument, **MEMORY)
    packets = [*before, *request, *request.response(b"")]
    assert packets[-1].bth.opcode == Opcode.RC_RDMA_READ_RESPONSE_ONLY
    assert not list_rules(packets)
    assert list_rules(edited(packets, -1, payload=b"more")).keys() == {"rule.read_response"}


@every_trace
def test_a_monitor_finds_what_analyze_does(trace):
    own = [each for each in monitor(trace.list_timed()).findings if each.code.startswith("rule.")]
    expected = list_rules(trace.list_packets(), lossless=True)
    assert Counter(each.code for each in own) == {code: each.count for code, each in expected.items()}
    for code, finding in expected.items():
        first = next(each for each in own if each.code == code)
        assert (first.message, first.hosts, first.severity) == (finding.message, finding.hosts, finding.severity)


def test_every_rule_has_a_trace():
    tested = {code for each in TRACES.values() for code in each.culprits}
    rules = {code for code in list_entries() if code.startswith("rule.")}
    at_the_end = {"rule.refused", "rule.nak_invalid", "rule.sent_after_fatal", "rule.unanswered"}
    assert rules - tested == {*at_the_end, "rule.unchecked"}


def test_a_monitor_reports_a_bad_request_at_once_and_its_acceptance_at_the_ack():
    watcher = ibwire.Monitor()
    found = [[each.code for each in watcher.feed(packet)] for packet in TRACES["first_first"].list_packets()]
    assert {at + 1: each for at, each in enumerate(found) if each} == {
        6: ["rule.opcode_sequence"],
        8: ["rule.accepted"],
    }
    assert (watcher.finish(), watcher.ok) == ([], False)


def test_a_response_that_never_comes_shows_only_at_the_finish():
    watcher = ibwire.Monitor()
    assert not any(map(watcher.feed, TRACES["atomic_passed_over"].list_packets()))
    assert [(each.code, each.frames) for each in watcher.finish()] == [("rule.response_missing", (5, 7))]


@pytest.mark.parametrize("name", ["nak_after_ack", "nak_wrong_psn", "nak_in_sequence"])
def test_a_wrong_nak_is_not_taken_for_loss(name):
    report = ibwire.analyze(TRACES[name].list_timed(), lossless=True)
    assert "loss.nak" not in codes(report)


@pytest.mark.parametrize("lossless", [False, True])
def test_a_findings_filter_selects_all_its_frames(lossless, tmp_path):
    connection = connect()
    packets = [each for _ in range(30) for each in edited(write(connection), 0, {"reth.dma_length": 9000})]
    ibwire.write(path := tmp_path / "trace.pcap", add_times(packets))
    (finding,) = (each for each in ibwire.analyze(path, lossless=lossless).findings if each.code == "rule.dma_length")
    assert (finding.count, "finding.code" in finding.filter) == (30, not lossless)
    assert [each.number for each in ibwire.read(path, filter=finding.filter)] == list(range(1, 121, 2))


@pytest.mark.parametrize("lossless", [False, True])
def test_the_result_does_not_depend_on_the_size_of_a_batch(lossless):
    traces = (trace.list_packets() for trace in TRACES.values())
    packets = [each for at, own in enumerate(traces) for each in map(move_to_network(at), own)]
    records = [
        Record(at, time, data := bytes(each), len(data), each.link)
        for at, (time, each) in enumerate(add_times(packets), 1)
    ]

    def analyze(size):
        with Analyzer(FileSet([], ()), bench=Bench(lossless)) as analyzer:
            analyzer.feed(Table(Batch.of(records[at : at + size]), 0) for at in range(0, len(records), size))
            return analyzer.report().findings

    whole = analyze(len(records))
    assert len(rule_codes(whole)) > 10
    assert analyze(7) == whole


def move_to_network(number):
    def move(packet):
        ends = {name: str(packet[name]).replace(".0.2.", f".1.{number}.") for name in ("ipv4.src", "ipv4.dst")}
        return packet.replace(ends)

    return move


# Negative tests


def test_a_bad_request_that_is_refused_blames_only_the_requester():
    found = list_rules(refused_atomic(), lossless=True)
    assert {code: (each.severity, each.hosts) for code, each in found.items()} == {
        "rule.atomic_alignment": ("error", (A,)),
        "rule.refused": ("info", ()),
    }


@pytest.mark.parametrize(
    ("is_refused", "options", "status"),
    [(True, [], 1), (True, ["--dut", B], 0), (True, ["--dut", A], 1), (False, ["--dut", B], 1)],
)
def test_a_negative_test_passes_only_if_the_device_is_the_end_that_refuses(is_refused, options, status, tmp_path):
    timed = add_times(refused_atomic()) if is_refused else TRACES["misaligned_atomic"].list_timed()
    ibwire.write(path := tmp_path / "trace.pcap", timed)
    done = ibwire_in_process("analyze", path, "--lossless", "--json", *options)
    assert done.returncode == status
    assert "rule.atomic_alignment" in {each["code"] for each in json.loads(done.stdout)["findings"]}
    assert monitor(timed, dut=options[1] if options else None).ok == (status == 0)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"icrc": 1}, set()),
        ({"fields": {"bth.p_key": 0}}, {"rule.p_key", "rule.refused"}),
        ({"fields": {"bth.version": 1}}, {"rule.version", "rule.refused"}),
        ({"fields": {"bth.opcode": Opcode.UC_SEND_ONLY}}, {"rule.service", "rule.refused"}),
    ],
)
def test_a_request_that_is_rightly_dropped_may_be_followed_by_a_good_one(change, expected):
    connection = connect()
    before, packets = good(connection), send(connection, 4)
    timed = add_times([*before, edited(packets, 0, **change)[0], *packets, *good(connection)])
    for result in (ibwire.analyze(timed, lossless=True, dut=B), monitor(timed, dut=B)):
        assert (rule_codes(result.findings), result.ok) == (expected, True)
    assert not ibwire.analyze(timed, lossless=True, dut=A).ok


def test_a_nak_that_the_packets_do_not_justify_stays_an_error():
    request = connect().write(b"abcd", **MEMORY)
    assert not ibwire.analyze([*request, request.nak(NakCode.INVALID_REQUEST)], lossless=True, dut=B).ok


def test_a_device_that_is_not_in_the_trace_is_refused():
    with pytest.raises(ibwire.UnknownNameError, match=r"device under test, 192\.0\.2\.9"):
        ibwire.analyze(refused_atomic(), lossless=True, dut="192.0.2.9")
    with pytest.raises(ibwire.UnknownNameError, match="device under test"):
        monitor(add_times(refused_atomic()), dut="192.0.2.9")
    assert ibwire_in_process("analyze", RXE[0], "--dut", B).returncode == 2


# What a monitor may be told


@pytest.mark.parametrize(
    ("packets", "code"),
    [
        (lambda: send(connect(mtu=2048), 2000), "rule.mtu"),
        (lambda: edited(good(connect()), 1, {"aeth.msn": 0}), "rule.msn"),
        (lambda: good(connect(psn=90)), "rule.psn_order"),
    ],
)
def test_a_monitor_that_knows_the_connection_checks_its_first_packets(packets, code):
    assert monitor(add_times(packets())).ok
    (watcher := ibwire.Monitor()).connect(REQUESTER, RESPONDER, mtu=1024)
    assert code in rule_codes([*(each for packet in packets() for each in watcher.feed(packet)), *watcher.finish()])


@pytest.mark.parametrize("addresses", [(A, B), ("2001:db8::1", "2001:db8::2"), (3, 4)])
def test_qps_from_one_psn_are_checked_only_once_they_are_paired(addresses):
    ends = [(End(addresses[0], 20 + at), End(addresses[1], 30 + at)) for at in range(2)]
    (one, first_ack), (other, second_ack) = (good(Connection(*each)) for each in ends)
    packets = [one, other, first_ack, second_ack.replace({"aeth.msn": 7})]
    # Over UDP, the source ports pair them.
    assert rule_codes(monitor(add_times(packets)).findings) == ({"rule.unchecked"} if one.lrh else set())
    watcher = ibwire.Monitor()
    for each in ends:
        watcher.connect(*each)
    found = [each for packet in packets for each in watcher.feed(packet)]
    assert [(each.code, each.hosts) for each in found] == [("rule.msn", addresses[1:])]


def test_a_monitor_takes_the_mtu_from_a_handshake_and_may_ignore_icrcs():
    packets = [*handshake(), *(each.replace(icrc=0) for each in send(pair(mtu=512)))]
    assert {each.code for each in monitor(add_times(packets)).findings} == {"icrc.bad"}
    assert rule_codes(monitor(add_times(packets), check_icrc=False).findings) == {"rule.mtu", "rule.accepted"}


# What is legal


def coalesced_acks(c):
    packets = good(c, 3)
    return [*packets[::2], packets[-1]]


def read_counted_at_its_end(c):
    return edited(read(c, 3000), 1, {"aeth.msn": 1})


def duplicate_acked_with_the_psn_of_an_atomic(c):
    request, _ = good(c)
    packets = atomic(c)
    return [request, packets[0], request, ack(c.psn - 1, 3), *packets]


def read_asked_again_from_its_middle(c):
    request = c.read(3000, **MEMORY)
    first, _, last = request.response(bytes(3000))
    rest = read(connect(psn=c.psn - 2), 3000 - 1024)[1:]
    return [*request, first, last, *request.resend(at=1), *changed(rest, "aeth.msn", 2)]


def rnr_nak_then_sequence_nak(c):
    one, other = c.send(b"abcd"), c.send(b"efgh")
    return [*one, *other, one.rnr_nak(1), one.nak(), *one, *acked(other)]


def connected_anew_after_a_fatal_nak(c):
    before, request = good(c), c.write(b"abcd", **MEMORY)
    c.msn = 0
    return [*before, *request, request.nak(NakCode.REMOTE_ACCESS_ERROR), *good(c, 4)]


def solicited_send(c):
    return edited(send(c), 2, {"bth.solicited": 1})


@pytest.mark.parametrize(
    "build",
    [
        coalesced_acks,
        read_counted_at_its_end,
        duplicate_acked_with_the_psn_of_an_atomic,
        read_asked_again_from_its_middle,
        rnr_nak_then_sequence_nak,
        connected_anew_after_a_fatal_nak,
        solicited_send,
    ],
)
def test_a_choice_that_the_specification_leaves_breaks_no_rule(build):
    connection = connect()
    packets = [*write(connection), *build(connection), *good(connection)]
    assert list_rules(packets) == list_rules(packets, lossless=True) == {}
    assert rule_codes(monitor(add_times(packets)).findings) == set()


def test_the_psn_and_the_msn_may_wrap():
    connection = connect(psn=2**24 - 4)
    connection.msn = 2**24 - 2
    packets = [*good(connection, 3), *read(connection, 3000), *write(connection)]
    assert list_rules(packets) == list_rules(packets, lossless=True) == {}
    assert list_rules(edited(packets, 5, {"aeth.msn": 2**24 - 1}), lossless=True).keys() == {"rule.msn"}


@pytest.mark.parametrize(("delay_ns", "expected"), [(1000, set()), (10 * MS, {"rule.sent_after_fatal"})])
def test_a_request_may_be_on_its_way_when_a_fatal_nak_comes(delay_ns, expected):
    connection = connect()
    request = connection.write(b"abcd", **MEMORY)
    timed = [(0, request[0]), (1000, request.nak(NakCode.REMOTE_ACCESS_ERROR)), (1000 + delay_ns, good(connection)[0])]
    assert rule_codes(ibwire.analyze(timed, lossless=True).findings) == expected


@pytest.mark.parametrize("path", RXE, ids=lambda path: path.name)
def test_linux_breaks_no_rule(path):
    injected = {"rule.atomic_alignment", "rule.refused"} if path.name == "rxe-injected-faults.pcap" else set()
    gone = {"rule.unanswered"} if path.name == "rxe-nvme-target-gone.pcap.gz" else set()
    assert rule_codes(ibwire.analyze(path, lossless=True).findings) == injected | gone
    assert rule_codes(ibwire.analyze(path).findings) == injected - {"rule.refused"}


@needs_shared
def test_no_reference_capture_breaks_a_rule_but_the_one_with_a_misaligned_atomic():
    found = {path.name: rule_codes(ibwire.analyze(path).findings) for path in SHARED.glob("*/r*.pcap")}
    assert {name: each for name, each in found.items() if each} == {"rxe-interop-scapy.pcap": {"rule.atomic_alignment"}}


@pytest.mark.parametrize("snap", [None, 54, 64, 80])
@pytest.mark.parametrize("name", ["rxe-rc-opcodes.pcap", "rxe-loss.pcap.gz", "rxe-nfs3.pcap.gz"])
def test_a_tap_that_drops_copies_reorders_and_cuts_fakes_no_rule(name, snap):
    dice, file = random.Random(f"{name} {snap}"), io.BytesIO()
    frames = [each for each in ibwire.read(PCAPS / name) for _ in range(dice.choice([0, 1, 1, 2]))]
    frames.sort(key=lambda each: each.number + 6 * dice.random())
    cut = (
        Record(at, each.time_ns, bytes(each.packet)[:snap], each.packet.wire_length, each.packet.link)
        for at, each in enumerate(frames, 1)
    )
    write_records(file, cut, format="pcap")
    report = ibwire.analyze(io.BytesIO(file.getvalue()))
    assert report.connections
    assert rule_codes(report.findings) == set()


def test_a_lossy_network_fakes_no_rule_for_a_lossless_tap():
    names = [name for name, faults in SCENES.items() if not faults.keys() & {"tap_drop", "tap_copy"}] * 10
    report = ibwire.analyze((each[:2] for each in mix_scenes(play_scenes(names, 0))), lossless=True)
    assert "loss.nak" in codes(report)
    assert rule_codes(report.findings) == set()


@pytest.mark.parametrize("scenario", [credits, ecn, pfc])
def test_the_simulator_breaks_no_rule(scenario):
    run = capture_scenario(scenario, duration_ns=200_000)
    # The run is cut off in mid-transfer.
    for report, expected in ((run.analyze(), set()), (run.analyze(lossless=True), {"rule.unanswered"})):
        assert sum(each.messages for each in report.connections) > 1
        assert rule_codes(report.findings) == expected


def test_qps_that_a_lossy_tap_makes_hard_to_pair_fake_no_rule():
    dice, capture, conditions = random.Random(1), [], Conditions(drop=0.08, tap_drop=0.3, reorder=0.1)
    for number in range(240):
        work = [(dice.choice(["WRITE", "SEND", "READ"]), dice.choice([8, 256, 700])) for _ in range(4)]
        options = {"qpns": (100 + number, 1000 - number), "host": number // 2, "link": "infiniband"}
        start = dice.randrange(100_000)
        capture += [
            (start + time, each) for time, each in Conversation(work, conditions, number, **options).play().capture
        ]
    assert rule_codes(ibwire.analyze(sorted(capture, key=lambda each: each[0])).findings) == set()
