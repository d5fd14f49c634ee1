"""The same traffic at two taps, against the lab's truth files and the simulator's log."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ibwire
from ibwire.analysis.limits import Limits
from ibwire.capture.reader import read_records
from ibwire.headers import VLAN, CMReject, Ethernet
from ibwire.sim.network import Tap
from ibwire.sim.scenarios import pfc

from support import PCAPS, SHARED, needs_shared
from support.conversations import MS, SECOND, A, B, Tape, alarms, cm, codes, finding, only, pair, says, write
from support.in_process import ibwire_in_process
from support.rings import analyze_within, as_file, split

LAB = SHARED / "lab"
PAIRS = sorted(path.name.removesuffix("-at-a.pcap") for path in LAB.glob("*-at-a.pcap"))


def at_taps(**records):
    return ibwire.analyze(taps={name: as_file(each) for name, each in records.items()})


def lost(report):
    return sorted(
        (passage.from_tap, each.opcode, each.dest_qp, each.psn)
        for passage in report.passages
        for each in passage.lost_packets
    )


def counts(report):
    return [(each.messages, each.payload_bytes, each.resent_packets, each.sequence_naks) for each in report.connections]


def clocked(records, offset=0, rate=1):
    return [
        each._replace(time_ns=10**18 + offset + round((each.time_ns - records[0].time_ns) * rate)) for each in records
    ]


@needs_shared
@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize("name", PAIRS or ["none"])
def test_the_packets_lost_between_the_taps_are_those_that_the_lab_dropped(name, order):
    truth = json.loads((LAB / f"{name}.truth.json").read_text())
    done = ibwire_in_process("analyze", *(f"--tap={tap}={LAB / truth['captured_at'][tap]}" for tap in order), "--json")
    report, found = json.loads(done.stdout), []
    for passage in report["passages"]:
        sender = passage["from_tap"]
        assert (passage["missed_at_from"], passage["missed_at_to"]) == (0, 0)
        assert passage["source"] == truth["hosts"][sender] or not passage["is_direction_known"]
        own = [
            frame.number
            for frame in ibwire.read(
                LAB / truth["captured_at"][sender], filter=f"bth && ip.src == {truth['hosts'][sender]}"
            )
        ]
        for each in passage["lost_packets"]:
            assert each.pop("file").endswith(truth["captured_at"][sender])
            found.append({"sender": sender, "nth_roce_frame_of_sender": own.index(each.pop("frame")) + 1, **each})
    assert sorted(found, key=str) == sorted(truth["dropped"], key=str) != []

    # Each packet counts once, as at the requester, where all of its requests are seen.
    (alone,), (both,) = ibwire.analyze(LAB / truth["captured_at"]["a"]).connections, report["connections"]
    names = "messages", "payload_bytes", "resent_packets", "sequence_naks"
    assert [both[name] for name in names] == [getattr(alone, name) for name in names]


@pytest.fixture(scope="module")
def simulated():
    """The sender's and the receiver's view, and the PSNs that the switch dropped. Resends are exact repeats."""
    model = pfc.Model(pfc.Settings(senders=1, headroom_bytes=2048, mtu=1024, message_bytes=4096, xoff_bytes=8192))
    simulation, (flow,) = model.simulation, model.flows
    model.trunk.tap, flow.source.port.tap, flow.sink.port.tap = None, Tap(simulation, 0), Tap(simulation, 1)
    simulation.records = records = []
    simulation.run(150 * 10**6)
    near, far = ([each._replace(interface=0) for each in records if each.interface // 2 == tap] for tap in (0, 1))
    return near, far, [(event.time_ns, int(event.detail.split()[1])) for event in simulation.events]


@settings(max_examples=settings.default.max_examples // 3)
@given(st.integers(-(10**15), 10**15), st.sampled_from([1, 0.999, 1.001]), st.booleans())
def test_whatever_the_clocks_say_the_drops_of_the_simulator_are_found(simulated, offset, rate, is_reversed):
    near, far, dropped = simulated
    taps = {"near": clocked(near), "far": clocked(far, offset, rate)}
    report = at_taps(**dict(reversed(taps.items()) if is_reversed else taps))
    found, truth = Counter(psn for *_, psn in lost(report)), Counter(psn for _, psn in dropped)
    # Of the last drops, the far tap may have stopped before it could have seen them.
    assert Counter(psn for time, psn in dropped if time < 100_000) <= found <= truth
    assert found.total() > 10
    assert {
        (each.source, each.from_tap, each.is_direction_known, each.missed_at_from, each.missed_at_to)
        for each in report.passages
    } == {
        (A, "near", True, 0, 0),
        ("192.0.2.2", "far", True, 0, 0),
    }
    assert counts(report)[0][:3] == counts(ibwire.analyze(as_file(near)))[0][:3]
    lead = offset - (far[0].time_ns - near[0].time_ns)
    assert report.taps[1].clock_offset_ns == pytest.approx(-lead if is_reversed else lead, abs=5000)


def journey(messages=40, size=3000):
    """One message's middle packet is lost after the first tap. The second tap is 2 µs further on."""
    tape, connection, gone = Tape(), pair(), None
    for number in range(messages):
        request = write(connection, size)
        frames = tape.add(*request, after=20_000)
        if number == messages // 2:
            gone = frames[1]
            tape.add(request.nak(at=1), after=10_000)
            tape.add(*request.resend(at=1), after=10_000)
        tape.add(request.ack(), after=10_000)
    far = [
        each._replace(time_ns=each.time_ns + (2000 if ibwire.decode(each.data).ipv4.src == A else -2000))
        for each in tape.records
        if each.number != gone
    ]
    return tape.records, far, gone


NEAR, FAR, GONE = journey()
THE_LOSS = [("a", 7, 0x200, 1061)]


def test_what_a_hop_rewrites_is_ignored_but_its_marks_count():
    def hopped(record):
        packet = ibwire.decode(record.data).replace({"ipv4.ttl": 9, "ipv4.dscp": 8, "ipv4.ecn": 3})
        tagged = Ethernet(src="02:00:00:00:0a:0a", dst="02:00:00:00:0b:0b") / VLAN(id=7)
        data = bytes(ibwire.Packet([*tagged.headers, *packet.headers[1:]], packet.payload))
        return record._replace(data=data[:96], wire_length=len(data))

    report = at_taps(a=NEAR, b=list(map(hopped, FAR)))
    assert (lost(report), counts(report)) == (THE_LOSS, [(40, 120_000, 2, 1)])
    assert only(report).ends[0].ecn_marked == len([each for each in FAR if len(each.data) > 100])
    assert finding(report, "tap.loss").frames == (GONE,)
    says(
        finding(report, "tap.loss"),
        f"1 of 122 packets from {A} to {B} passed tap a and never reached tap b",
        "PSN 1061",
    )


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize(
    ("near", "far"), [(slice(21, None), slice(-30)), (slice(-30), slice(21, None)), (slice(None), slice(50, 110))]
)
def test_taps_may_start_and_stop_at_different_times(near, far, order):
    views = {"a": clocked(NEAR[near]), "b": clocked(FAR[far], 3600 * SECOND)}
    report = at_taps(**{tap: views[tap] for tap in order})
    assert (lost(report), counts(report)) == (THE_LOSS, [(40, 120_000, 2, 1)])
    assert codes(report) == {"tap.loss", "loss.nak"}
    assert report.duration_ns == pytest.approx(NEAR[-1].time_ns - NEAR[0].time_ns, abs=5000)


def test_what_a_sniffer_missed_is_not_called_lost():
    # A burst at the far tap, ACKs and all; and single requests at the near one.
    far, near = FAR[:20] + FAR[35:], [each for each in NEAR if each.number not in (101, 104, 120)]
    report = at_taps(a=near, b=far)
    assert (lost(report), counts(report)) == (THE_LOSS, [(40, 120_000, 2, 1)])
    missed = {each.message.split()[1]: each.count for each in report.findings if each.code == "tap.missed"}
    assert missed == {"a": len(NEAR) - len(near), "b": 15}
    assert "capture.gap" not in codes(report)


def test_a_missed_ack_looks_lost_and_the_message_says_that_it_may_not_be():
    report = at_taps(a=[each for each in NEAR if each.number not in (101, 111)], b=FAR)
    assert lost(report) == [*THE_LOSS, ("b", 17, 0x100, 1080)]
    says(report.findings[1], "Tap a also misses packets that did arrive")
    # With the same times at both, and no resend, either tap could be the first.
    says(finding(at_taps(a=NEAR[:110] + NEAR[111:], b=NEAR), "tap.loss"), "nothing shows which tap comes first")


def without_ids(records):
    """As on InfiniBand and IPv6, a resend is then its first sending over again."""
    packets = [(each, ibwire.decode(each.data)) for each in records]
    return [each._replace(data=bytes(packet.replace({"ipv4.id": 0}))) for each, packet in packets if packet.bth]


@pytest.mark.parametrize(("tick", "step"), [(1, 0), (10 * MS, 0), (1, -50 * MS)])
def test_order_pairs_up_exact_repeats_where_the_times_are_too_rough(tick, step):
    a, b = (list(read_records(PCAPS / f"rxe-timeout-at-{tap}.pcap.gz")) for tap in "ab")
    b = [each._replace(time_ns=each.time_ns // tick * tick + step * (each.number > 9)) for each in b]
    report = at_taps(a=without_ids(a), b=without_ids(b))
    assert (lost(report), counts(report)) == ([("a", 8, 36, 4098), ("b", 17, 37, 4101)], [(3, 9000, 6, 0)])


@pytest.mark.parametrize("frame", [151, 155, 160, 164])
def test_a_tap_that_begins_or_stops_within_a_resend_has_lost_nothing(frame):
    whole = without_ids(read_records(PCAPS / "rxe-loss.pcap.gz"))
    for part in ([each for each in whole if each.number >= frame], [each for each in whole if each.number < frame]):
        report = at_taps(a=whole, b=clocked(part))
        assert (lost(report), counts(report)) == ([], [(30, 245_760, 37, 2)])


def test_cnps_are_all_alike_and_so_do_not_show_that_a_tap_was_running():
    tape, connection = Tape(), pair()
    for number in range(30):
        tape.writes(connection).add(*[connection.cnp()] * (number in (2, 27)))
    records = without_ids(tape.records)
    report = at_taps(a=records[:40], b=clocked(records[20:]))
    assert (lost(report), only(report).ends[0].cnps_received) == ([], 2)


def test_the_ack_of_another_qp_with_the_same_psns_proves_nothing():
    tape, one, other = Tape(), pair(1, psn=0), pair(2, psn=0)
    (gone,) = tape.writes(one, 5).add(*write(one))
    tape.writes(other, 10)
    assert lost(at_taps(a=tape.records, b=[each for each in tape.records if each.number != gone])) == [
        ("a", 10, 0x201, 5)
    ]


def test_with_one_direction_a_resend_shows_which_tap_is_first():
    near, far = ([each for each in records if len(each.data) > 100] for records in (NEAR, FAR))
    (passage,) = at_taps(b=far, a=near[:10] + near[12:]).passages
    assert (passage.from_tap, passage.is_direction_known, passage.lost, passage.missed_at_from) == ("a", True, 1, 2)


def test_a_damaged_file_is_time_in_which_its_tap_was_not_running(tmp_path):
    tape, connection = Tape(), pair(service="UC")
    tape.add(*(packet for _ in range(30) for packet in write(connection)))
    split(tape.records, tmp_path / "b", [10, 20], [".pcap"])[1].write_bytes(bytes(100))
    with pytest.warns(ibwire.CaptureWarning):
        (passage,) = ibwire.analyze(taps={"a": as_file(tape.records), "b": tmp_path / "b"}).passages
    assert (passage.passed, passage.lost, passage.unjudged) == (20, 0, 10)


def test_the_tap_with_the_longer_snap_length_gives_the_headers():
    cut = [each._replace(data=each.data[:54]) for each in FAR]
    report = at_taps(b=cut, a=NEAR)
    assert (lost(report), counts(report)) == (THE_LOSS, [(40, 120_000, 2, 1)])


def test_refusals_at_different_taps_are_all_told_and_one_at_both_is_told_once():
    def refused(src):
        return Tape(cm(CMReject(reason=8), src)).records

    for other, expected in (("192.0.2.9", 2), (A, 1)):
        assert [each.code for each in at_taps(a=refused(A), b=refused(other)).findings].count("cm.reject") == expected


def test_a_mirror_that_shows_each_packet_twice_loses_nothing():
    twice = [copy for each in NEAR for copy in (each, each._replace(time_ns=each.time_ns + 300))]
    assert lost(at_taps(a=twice, b=FAR)) == THE_LOSS


def test_a_path_that_goes_dead_is_loss_for_as_long_as_the_far_tap_runs():
    tape, connection = Tape(), pair()
    before = list(tape.writes(connection, 3).records)
    request = write(connection)
    tape.add(*[request[0]] * 4, after=MS, gap=100 * MS)
    chatter = Tape().records
    chatter.append(before[0]._replace(data=bytes(Ethernet() / bytes(46)), wire_length=60, time_ns=tape.now - 50 * MS))
    assert [(each.lost, each.unjudged) for each in at_taps(a=tape.records, b=before).passages] == [(0, 4), (0, 0)]
    assert lost(at_taps(a=tape.records, b=before + chatter)) == [("a", 10, 0x200, 1003)] * 3


def test_traffic_that_takes_another_path_is_not_lost_and_still_counts():
    tape = Tape()
    tape.now = NEAR[10].time_ns
    elsewhere = tape.writes(pair(1), 5).writes(pair(2, a="192.0.2.9"), 5).records
    report = at_taps(b=FAR, a=sorted(NEAR + elsewhere, key=lambda each: each.time_ns))
    assert (lost(report), sorted(each.messages for each in report.connections)) == (THE_LOSS, [5, 5, 40])


def test_three_taps_place_the_loss_and_may_each_have_rotated_files(tmp_path):
    midway = [each._replace(time_ns=each.time_ns + (1000 if len(each.data) > 100 else -1000)) for each in NEAR]
    for name, records in (("a", clocked(NEAR)), ("b", clocked(midway, -SECOND)), ("c", clocked(FAR, SECOND))):
        split(records, tmp_path / name, [30, 81])
    report = analyze_within(Limits(undivided=100), taps={name: tmp_path / name for name in "abc"})
    assert [(each.from_tap, each.to_tap) for each in report.passages if each.lost] == [("a", "c"), ("b", "c")]
    says(finding(report, "tap.loss"), "passed tap b and never reached tap c")
    assert (counts(report), report.frames) == ([(40, 120_000, 2, 1)], 2 * len(NEAR) + len(FAR))
    assert [each.clock_offset_ns for each in report.taps] == pytest.approx([0, -SECOND, SECOND], abs=5000)


@pytest.mark.parametrize("name", ["rxe-rping-ipv6.pcap", "native.pcap", "rxe-rc-opcodes.pcap", "rxe-rnr-nak.pcap"])
def test_the_same_capture_at_two_taps_is_the_capture_itself(name):
    records = list(read_records(PCAPS / name))
    alone, both = ibwire.analyze(PCAPS / name), at_taps(a=records, b=clocked(records))
    assert [(each.ends, each.paired_by, each.first_frame, each.latency_ns) for each in both.connections] == [
        (each.ends, each.paired_by, each.first_frame, each.latency_ns) for each in alone.connections
    ]
    assert (lost(both), alarms(both).keys()) == ([], alarms(alone).keys())


def test_a_handshake_that_only_the_second_tap_saw_still_pairs():
    records = list(read_records(PCAPS / "rxe-rping-ipv4.pcap"))
    report = at_taps(a=records[12:], b=clocked(records))
    assert (only(report).paired_by, only(report).messages) == ("cm", only(ibwire.analyze(as_file(records))).messages)


def test_taps_with_nothing_in_common_say_so():
    report = at_taps(a=NEAR, b=list(read_records(PCAPS / "rxe-rnr-nak.pcap")), c=[])
    says(finding(report, "tap.unrelated"), "tap a or tap b or tap c")
    assert (len(report.connections), [each.clock_offset_ns for each in report.taps]) == (2, [0, None, None])
