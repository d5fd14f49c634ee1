"""A figure is measured, or is marked as an estimate, or is null."""

from random import Random

import pytest

import ibwire
from ibwire.craft import Connection, End, reassemble

from support import SHARED, needs_shared
from support.conversations import MEMORY, MS, SECOND, US, A, B, Tape, alarms, finding, only, pair, says, write
from support.in_process import output_of


def list_rows(tape, tmp_path):
    """Return the cells of each row of the text report's table of connections."""
    lines = output_of("analyze", tape.save(tmp_path / "trace.pcap")).splitlines()
    return [line.split() for line in lines if line.split()[1:2] == ["RC"]]


@pytest.mark.parametrize("operation", ["WRITE", "SEND"])
@pytest.mark.parametrize("share", [0.1, 0.5, 0.95])
def test_a_sampled_tap_gives_estimates_that_are_marked(share, operation):
    connection, frames, random = pair(), [], Random(1)
    for number in range(200):
        request = write(connection, 16384) if operation == "WRITE" else connection.send(bytes(16384))
        frames += [(1600 * number + 100 * at, each) for at, each in enumerate(request)]
        frames.append((1600 * number + 5500, request.ack()))
    report = ibwire.analyze(sorted((each for each in frames if random.random() < share), key=lambda each: each[0]))
    found = only(report)
    assert (found.is_estimate, alarms(report)) == (True, {})
    assert (found.messages, found.payload_bytes) == pytest.approx((200, 200 * 16384), rel=0.03)
    assert found.active_rate == pytest.approx(81.92e9, rel=0.03)
    assert found.latency_ns is None or set(found.latency_ns) == {5500}
    assert set(found.sizes) <= {16384}


@needs_shared
def test_no_message_of_a_real_capture_is_joined_across_a_gap():
    path = SHARED.parent / "cases/public/rocev2-hw-send-sniffer-gaps.pcap"
    table = ibwire.messages(path).collect()
    assert (table["length"].drop_nulls().unique().to_list(), table["packets"].max()) == ([4096], 4)
    assert table.filter(~table["is_whole"])["latency_ns"].drop_nulls().is_empty()


def test_the_round_trip_is_of_the_packets_that_ask_for_an_ack():
    tape, connection = Tape(), pair()
    for _ in range(4):
        requests = [write(connection) for _ in range(16)]
        tape.add(*(each[0].replace({"bth.ack_req": int(each is requests[-1])}) for each in requests), gap=100 * US)
        tape.add(requests[-1].ack(), after=4 * US)
    found = only(tape.analyze())
    assert (set(found.ack_rtt_ns), found.latency_ns.max, found.is_estimate) == ({4 * US}, 1504 * US, False)


def test_a_read_is_complete_at_its_first_response_however_often_it_is_asked():
    connection, frames = pair(), []
    for start in (0, 100 * MS, 200 * MS):
        read = connection.read(2048, **MEMORY)
        for asked in (0, 2 * MS, 6 * MS, 14 * MS):
            frames += [(start + asked, read[0])]
            frames += [(start + asked + 40 * MS, each) for each in read.response(bytes(2048))]
    report = ibwire.analyze(sorted(frames, key=lambda each: each[0]))
    assert set(only(report).latency_ns) == {40 * MS}
    says(finding(report, "resend.spurious"), "backs off from 2 ms to 8 ms")


def test_a_row_goes_the_way_of_its_bytes_and_has_the_rate_while_active(tmp_path):
    tape, signals = Tape(), pair()
    data = Connection(End(B, 0x200, psn=500_000), End(A, 0x100))
    for _ in range(3):
        tape.now += SECOND
        tape.writes(signals).add(*(request := write(data, 32768)), request.ack(), gap=100)
    (row,) = list_rows(tape, tmp_path)
    assert (row[2], row[5], row[12:14]) == (B, A, ["81.9", "Gb/s"])


def test_a_slow_connection_comes_first_though_it_carries_least(tmp_path):
    tape = Tape()
    for number in range(7):
        request = write(pair(number), 4096 if number == 5 else 8192)
        tape.add(*request, gap=1000 if number == 5 else 100)
        tape.add(request.ack())
    assert list_rows(tape, tmp_path)[0][0] == "6"


def test_a_stall_of_unknown_length_is_null():
    request = pair().send(bytes(8))
    assert only(Tape(request.rnr_nak(12), request.ack()).analyze()).time_stalled_ns is None
    assert only(Tape(*request, request.ack()).analyze()).time_stalled_ns == 0


@pytest.mark.parametrize("operation", ["WRITE", "READ"])
def test_a_message_longer_than_its_reth_says_is_marked(operation):
    request = write(pair(), 2500) if operation == "WRITE" else pair().read(2500, **MEMORY)
    rest = request[1:] if operation == "WRITE" else request.response(bytes(2500))
    packets = [request[0].replace({"reth.dma_length": 2100}), *rest]
    assert [(each.length, each.overrun, each.data) for each in reassemble(packets)] == [(2100, 400, None)]
    assert ibwire.messages(packets).select("length", "payload_bytes", "is_overrun").collect().rows() == [
        (2100, 2500, True)
    ]


@pytest.mark.parametrize("share", [0.02, 0.1, 0.5])
def test_sampled_reads_give_estimates_and_no_fragment_is_called_unanswered(share):
    connection, frames, random = pair(), [], Random(1)
    for number in range(600):
        read = connection.read(8192, **MEMORY)
        frames += [(10 * US * number + 100 * at, each) for at, each in enumerate([*read, *read.response(bytes(8192))])]
    frames = [each for each in frames if random.random() < share]
    found = only(report := ibwire.analyze(frames))
    assert (found.is_estimate, alarms(report)) == (True, {})
    assert (found.messages, found.payload_bytes) == pytest.approx((600, 600 * 8192), rel=0.05)
    assert "unanswered" not in ibwire.messages(frames).collect()["status"].to_list()[:-1]


def test_sampled_uc_gives_estimates_too():
    connection, random = pair(service="UC"), Random(1)
    packets = [each for _ in range(500) for each in write(connection, 4096)]
    found = only(ibwire.analyze(each for each in packets if random.random() < 0.3))
    assert (found.is_estimate, found.payload_bytes) == (True, pytest.approx(500 * 4096, rel=0.03))


def test_a_clock_that_is_set_back_makes_no_time_of_zero():
    tape = Tape().writes(connection := pair(), 3)
    tape.add(*(request := write(connection)))
    tape.add(request.ack(), after=-20 * US)
    table = ibwire.messages(tape.frames()).collect().sort("first_frame")
    assert table["latency_ns"].to_list() == [5 * US] * 3 + [None]
    assert set(only(tape.analyze()).ack_rtt_ns) == {5 * US}


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
@pytest.mark.parametrize("sender", [A, B])
def test_one_direction_has_the_same_messages_in_every_command(sender, operation):
    tape, connections = Tape(), [pair(number, psn=0) for number in range(4)]
    for connection in connections * 5:
        request = connection.read(2500, **MEMORY) if operation == "READ" else write(connection, 2500)
        tape.add(*request, *(request.response(bytes(2500)) if operation == "READ" else [request.ack()]))
    frames = [each for each in tape.frames() if each.packet.ipv4.src == sender]
    counts = len(ibwire.messages(frames).collect()), len(list(reassemble(frames)))
    assert {*counts, sum(each.messages for each in ibwire.analyze(frames).connections)} == {
        0 if (sender, operation) == (B, "WRITE") else 20
    }
