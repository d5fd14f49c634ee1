"""Where a sender's time goes, and the findings about its pace."""

import tracemalloc

import pytest

import ibwire
from ibwire.craft import Connection, End
from ibwire.flow_control import pfc_frame

from support.channel import Conditions, Conversation
from support.conversations import MEMORY, MS, SECOND, US, A, B, Tape, alarms, codes, finding, only, pair, says, write


def stream(connection, gaps, *, packets=16, start=0, pause=0, read=False):
    """Return a message for each gap, in ns between its packets of 1,024 bytes, and its ACK 2 µs later."""
    frames, size = [], 1024 * packets
    for gap in gaps:
        request = connection.read(size, **MEMORY) if read else write(connection, size)
        data = request.response(bytes(size)) if read else request
        frames += [(start + gap * at, each) for at, each in enumerate(data)]
        frames.append((start - 2 * US, request[0]) if read else (frames[-1][0] + 2 * US, request.ack()))
        start += gap * packets + pause
    return frames


def analyze(*streams, **options):
    frames = sorted((each for frames in streams for each in frames), key=lambda each: each[0])
    return ibwire.analyze([(SECOND + time, packet) for time, packet in frames], **options)


def connect(src, dst, number=0, **options):
    return pair(number, a=f"10.0.0.{src}", b=f"10.0.1.{dst}", **options)


def test_a_senders_time_adds_up():
    tape, connection = Tape(), pair()
    first, second = write(connection, 4096), write(connection, 4096)
    tape.add(*first)
    tape.add(first.ack(), after=10 * US)
    tape.add(*second, after=MS)
    tape.add(*second, after=20 * MS)
    tape.add(second.ack(), after=10 * US)
    sender, receiver = only(tape.analyze()).ends
    assert (sum(sender.time), receiver.time) == (tape.analyze().duration_ns, None)
    assert (sender.time.sending_ns, sender.time.idle_ns, sender.time.recovering_ns) == (8 * US, MS, 20 * MS + 6 * US)


def test_the_time_for_which_a_sender_obeys_pauses():
    before, after = (
        stream(connection := pair(traffic_class=104), [100] * 20),
        stream(connection, [100] * 20, start=332 * US),
    )
    pauses = [(32 * US, pfc_frame({3: 65535})), (332 * US, pfc_frame({3: 0}))]
    other = stream(pair(1, traffic_class=104), [100] * 220)
    paused, free = (each.ends[0].time for each in analyze(before, after, pauses, other, link_rate="100G").connections)
    assert (paused.paused_ns, free.paused_ns) == (300 * US, 0)


@pytest.mark.parametrize("read", [False, True])
@pytest.mark.parametrize("slow_from", [0, 12])
def test_a_slow_link_is_named_and_listed_first(read, slow_from):
    connections = [connect(host, host, host) for host in range(1, 5)]
    gaps = [[100] * 20] * 3 + [[100] * slow_from + [400] * (20 - slow_from)]
    report = analyze(*(stream(*each, read=read) for each in zip(connections, gaps, strict=True)))
    assert (list(alarms(report)), finding(report, "flow.slow").hosts) == (["flow.slow"], (f"10.0.{int(read)}.4",))
    says(finding(report, "flow.slow"), "20.48 Gb/s", "25%")
    assert report.connections[report.ranking[0]].findings[0].code == "flow.slow"


def test_a_slow_receiver_is_named():
    flows = [(src, dst) for src in (1, 2, 3) for dst in (1, 2, 3)]
    streams = (
        stream(connect(src, dst, at), [400 if dst == 2 else 100] * 4, start=at * MS)
        for at, (src, dst) in enumerate(flows)
    )
    assert finding(analyze(*streams), "flow.slow").hosts == ("10.0.1.2",)


def test_idle_small_and_sharing_senders_are_not_slow():
    fast = [stream(connect(host, host, host), [100] * 20) for host in range(1, 6)]
    idle, small = stream(connect(6, 6, 6), [100] * 20, pause=3 * MS), stream(connect(7, 7, 7), [900] * 200, packets=1)
    from_one = [stream(connect(8, 8 + at, 8 + at), [300] * 20, start=100 * at) for at in range(3)]
    to_one = [stream(connect(20 + at, 20, 20 + at), [200] * 20, start=100 * at) for at in range(2)]
    assert alarms(analyze(*fast, idle, small, *from_one, *to_one)) == {}


@pytest.mark.parametrize("place", [0, 0.5, 1])
def test_a_sender_whose_window_runs_out_in_every_message_is_not_slow(place):
    """The window has 12 packets, and the first path has a round trip of 800 µs."""
    operations = "WRITE READ READ WRITE WRITE WRITE READ WRITE WRITE READ SEND WRITE"
    work = list(zip(operations.split(), (0, 1500, 700, 1500, 0, 1500, 256, 700, 1500, 256, 256, 1500), strict=True))
    paths = [Conditions(place=place, delay_ns=delay) for delay in (400 * US, US, US, US)]
    captures = [Conversation(work, each, 0, host=at).play().capture for at, each in enumerate(paths)]
    restarted = [(2 * SECOND + time, packet) for time, packet in captures[0]]
    assert codes(analyze(*captures, restarted)) == {"qp.reused"}


UNEVEN = (20, 47, 12, 31, 25, 60, 18)


def record_silences(lengths, bursts=UNEVEN, *, has_resend=False):
    tape, connection = Tape(), pair()
    for length, count in zip(lengths, bursts, strict=False):
        tape.writes(connection, count).now += length
    tape.writes(connection)
    if has_resend:
        request = write(connection, 3072)
        tape.add(*request[::2], request.nak(at=1), *request.resend(at=1), request.ack())
    return tape.analyze()


@pytest.mark.parametrize(("length", "timeout"), [(67 * MS, 14), (1075 * MS, 18)])
def test_silences_as_long_as_a_timeout_are_stalls_on_a_path_that_loses_packets(length, timeout):
    found = finding(record_silences([length] * 4, has_resend=True), "flow.stall")
    assert (found.severity, found.count, found.frames, found.hosts) == ("warning", 4, (41, 135, 159, 221), (A,))
    says(found, f"QP timeout {timeout}", "probably lost")


def test_with_no_other_sign_of_loss_they_may_be_the_applications():
    found = finding(record_silences([67 * MS] * 4), "flow.stall")
    assert found.severity == "info"
    says(found, "cannot tell")


@pytest.mark.parametrize("has_resend", [False, True])
@pytest.mark.parametrize("period", [34 * MS, 68 * MS, 1100 * MS])
def test_periodic_bursts_are_no_stall(period, has_resend):
    """The application sleeps after bursts of one size, or a timer starts bursts of any size. A WRITE takes 15 µs."""
    sleeps = record_silences([period + 37 * US * (at % 3) for at in range(6)], [20] * 6, has_resend=has_resend)
    ticks = record_silences([period + 400 * US - 15 * US * count for count in UNEVEN], has_resend=has_resend)
    assert codes(sleeps) == codes(ticks) == ({"loss.nak"} if has_resend else set())


@pytest.mark.parametrize("lengths", [[100] * 5, [67, 67], [67, 30, 67, 90, 67, 45, 120]])
def test_an_idle_application_is_no_stall(lengths):
    assert codes(record_silences([each * MS for each in lengths])) == set()


def test_one_such_silence_in_the_middle_of_a_message_is_a_stall():
    tape, request = Tape(), write(pair(), 4096)
    tape.add(*request[:3])
    tape.add(request[3], request.ack(), after=68 * MS)
    says(finding(tape.analyze(), "flow.stall"), "in the middle of a message")


def congest(gaps, marked_from):
    connection = pair(traffic_class=106)
    frames = stream(connection, gaps)
    marked = [
        (time, each.replace({"ipv4.ecn": 3}) if each.ipv4.src == A else each)
        for time, each in frames[17 * marked_from :]
    ]
    return frames[: 17 * marked_from], marked, [(time + 500, connection.cnp()) for time, _ in marked[::8]]


def test_a_collapse_is_judged_by_its_worst_window():
    connection, quiet = pair(1, a="192.0.2.9", traffic_class=106), 60 * SECOND
    report = analyze(*congest([100] * 40 + [2000] * 20, 40), stream(connection, [100], start=quiet))
    assert list(alarms(report)) == ["ecn.throttled"]
    says(finding(report, "ecn.throttled"), "from 81.92 Gb/s to 4.096 Gb/s")
    assert report.connections[0].ends[0].time.throttled_ns == 20 * 15 * 1900


def test_microsecond_timestamps_give_the_same_rate():
    parts = congest([100] * 60, 20)
    exact, coarse = (analyze(*([(at // tick * tick, each) for at, each in part] for part in parts)) for tick in (1, US))
    assert coarse.connections[0].active_rate == pytest.approx(exact.connections[0].active_rate, rel=0.05)
    assert codes(coarse) == codes(exact) == {"ecn.ignored", "ecn.marked"}


def test_a_sender_that_keeps_its_rate_ignores_cnps():
    assert finding(report := analyze(*congest([100] * 60, 0)), "ecn.ignored").hosts == (A,)
    assert list(alarms(report)) == ["ecn.ignored"]


@pytest.mark.parametrize("gaps", [[100] * 20 + [200] * 20 + [120] * 20, [4000] * 60], ids=["halved", "at its floor"])
def test_congestion_control_at_work_is_no_fault(gaps):
    assert alarms(analyze(*congest(gaps, 20))) == {}


@pytest.mark.parametrize(("senders", "stagger", "is_incast"), [(12, 90, True), (4, 90, False), (12, 50 * US, False)])
def test_incast(senders, stagger, is_incast):
    streams = (
        stream(connect(at + 1, 1, at), [90 * senders] * 3, start=at * stagger, pause=MS) for at in range(senders)
    )
    report = analyze(*streams)
    assert list(alarms(report)) == ["congestion.incast"] * is_incast
    if is_incast:
        assert report.findings[0].hosts == ("10.0.1.1",)
        says(report.findings[0], "12 to 1", "3 times", "91.02 Gb/s")


@pytest.mark.parametrize(("ports", "expected"), [((1, 1, 1, 2), {"ports.uneven"}), ((1, 2, 3, 4), set())])
def test_qps_that_crowd_on_one_source_port(ports, expected):
    streams = [
        [
            (time, each.replace({"udp.src_port": 50_000 + port}))
            for time, each in stream(pair(at), [100] * 4, start=at * MS)
        ]
        for at, port in enumerate(ports)
    ]
    assert codes(analyze(*streams)) == expected


def test_a_finding_names_the_host_at_fault():
    request = Connection(End(A, 17), End(B, 18)).send(b"hello")
    assert finding(Tape(*request, request.rnr_nak(1), *request, request.ack()).analyze(), "nak.rnr").hosts == (B,)


def test_a_small_capture_gets_a_small_report():
    tape = Tape().writes(pair(), 10)
    tape.analyze()
    tracemalloc.start()
    reports = [tape.analyze() for _ in range(5)]
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert size < len(reports) << 22
