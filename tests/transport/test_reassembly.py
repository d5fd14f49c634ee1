import itertools
import random
import tracemalloc
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ibwire
from ibwire.craft import Connection, End, reassemble

from support import PCAPS, SHARED, needs_shared, shared_table

MTU = 256
WHERE = {"va": 0x1000, "r_key": 7}
DATA = random.Random(0).randbytes(5 * MTU + 9)

seeds = st.integers(0, 2**32).map(random.Random)
verbs = st.lists(
    st.tuples(st.sampled_from(["SEND", "WRITE", "READ"]), st.sampled_from([0, 1, MTU, MTU + 1, 3 * MTU, len(DATA)])),
    min_size=1,
    max_size=5,
)


def connect(qpn=17, psn=2**24 - 3, **options):
    return Connection(End("192.0.2.1", qpn, psn=psn), End("192.0.2.2", qpn + 100), mtu=MTU, **options)


def exchange(connection, operation, data):
    """A message's packets, in both directions."""
    if operation == "READ":
        read = connection.read(len(data), **WHERE)
        return [*read, *read.response(data)]
    request = connection.send(data) if operation == "SEND" else connection.write(data, **WHERE)
    return [*request, request.ack()]


def cut(packet, length):
    return ibwire.decode(bytes(packet)[:length], wire_length=packet.wire_length)


def peak_memory(job):
    tracemalloc.start()
    try:
        return job(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_kernels_messages_are_reassembled():
    *messages, add, swap = reassemble(ibwire.read(PCAPS / "rxe-rc-opcodes.pcap"))
    kinds = [("WRITE", None), ("WRITE", 0x1BADCAFE), ("SEND", None), ("SEND", 0x1BADCAFE), ("READ", None)]
    assert [(each.operation, each.immediate, each.data) for each in messages] == [
        (*kind, bytes(index & 0xFF for index in range(size))) for kind in kinds for size in (0, 61, 2502)
    ]
    read = messages[-1]
    assert (read.src, read.src_qp, read.dst, read.dest_qp) == ("192.0.2.1", 0x2D, "192.0.2.2", 0x2C)
    assert (read.first_psn, read.last_psn, read.r_key, read.frames) == (4118, 4120, 0x1E3D, (37, 38, 39, 40))
    assert (add.operation, add.swap_add, add.original) == ("FETCH_ADD", 5, 0)
    assert (swap.operation, swap.compare, swap.swap_add, swap.original) == ("COMPARE_SWAP", 5, 9, 5)


@needs_shared
def test_the_reference_captures_have_the_messages_that_were_sent():
    expected, found = {}, {}
    for row in shared_table("expected.tsv"):
        if row["messages"] not in ("", "0"):
            messages = reassemble(ibwire.read(SHARED / row["file"]), check_icrc="mirror" not in row["file"])
            sizes = [len(message.data) for message in messages if message.service != "UD"]
            found[row["file"]] = len(sizes), sum(sizes)
            expected[row["file"]] = int(row["messages"]), int(row["payload_bytes"])
    assert len(found) > 30
    assert found == expected


@given(st.lists(verbs, min_size=1, max_size=3), seeds)
def test_interleaved_connections_with_loss_and_resends(plans, dice):
    sent, queues = [], []
    for number, plan in enumerate(plans):
        connection, packets = connect(qpn=number, psn=2**24 - 3 - 1000 * number), []
        for operation, size in plan:
            sent.append((number + 100, connection.psn, operation, data := dice.randbytes(size)))
            packets += exchange(connection, operation, data)
        # A READ that is lost gets no response.
        first_try = [packet for packet in packets if dice.random() < 0.7 or (packet.reth and not packet.payload)]
        queues.append(first_try + packets)
    turns = [turn for queue in queues for turn in [iter(queue)] * len(queue)]
    dice.shuffle(turns)
    messages = reassemble(map(next, turns))
    assert sorted((each.dest_qp, each.first_psn, each.operation, each.data) for each in messages) == sorted(sent)


@given(verbs, seeds)
def test_whatever_is_lost_or_cut_no_claim_is_false(plan, dice):
    connection, sent, packets = connect(), {}, []
    for operation, size in plan:
        first, data = connection.psn, dice.randbytes(size)
        packets += exchange(connection, operation, data)
        for index in range((connection.psn - first) % 2**24):
            sent[(first + index) % 2**24] = operation, index * MTU, data
    kept = [cut(each, dice.choice([60, 100, 999, 999])) for each in packets if dice.random() < 0.7]
    for message in reassemble(kept):
        operation, start, data = sent[message.first_psn]
        assert (message.operation, message.has_start) == (operation, start == 0)
        assert all(data[start + offset :].startswith(piece) for offset, piece in message.pieces)
        if message.missing is not None:
            held = [range(offset, offset + len(piece)) for offset, piece in message.pieces]
            assert sorted(itertools.chain(*held, *message.missing)) == list(range(len(data)))


@pytest.mark.parametrize(
    ("operation", "lost", "expected"),
    [
        ("WRITE", {1, 2, 5}, [(True, [range(256, 768), range(1280, 1289)])]),
        ("WRITE", {0}, [(False, None)]),
        ("SEND", {2}, [(True, [range(512, 768)])]),
        ("SEND", {5}, [(True, None)]),
        # The two might have been a Last and a First.
        ("SEND", {2, 3}, [(True, None), (False, None)]),
        ("READ", {1, 2, 3, 4, 5}, [(True, [range(1280)])]),
        ("READ", {1, 2, 3, 4, 5, 6}, [(True, [range(1289)])]),
        ("READ", {0}, [(True, [])]),
        ("READ", {0, 1}, [(False, None)]),
    ],
)
def test_lost_packets_give_the_missing_ranges(operation, lost, expected):
    packets = [each for index, each in enumerate(exchange(connect(), operation, DATA)) if index not in lost]
    messages = list(reassemble(packets))
    assert [(each.has_start, each.missing) for each in messages] == expected
    assert [each.data for each in messages] == [DATA if missing == [] else None for _, missing in expected]


def test_truncated_frames_give_the_missing_ranges():
    (message,) = reassemble(cut(packet, 154) for packet in connect().send(DATA[:600]))
    assert (message.length, message.missing) == (600, [range(100, 256), range(356, 512)])


@pytest.mark.parametrize("arrived", [0, 1, 5])
def test_a_read_retried_from_the_middle_is_one_message(arrived):
    read = connect().read(len(DATA), **WHERE)
    at = max(arrived, 1)
    retry = read.resend(at=at)
    first, *rest = read.response(DATA)
    packets = [*read, *[first, *rest][:arrived], *retry, *retry.response(DATA[at * MTU :]), first]
    assert [(each.va, each.data) for each in reassemble(packets)] == [(0x1000, DATA)]


def test_packets_in_reverse_order_are_reassembled():
    assert [each.data for each in reassemble(connect().write(DATA, **WHERE)[::-1])] == [DATA]


@pytest.mark.parametrize(
    ("port", "expected"),
    [
        ({}, [(2, 102, b"hi"), (None, 101, None)]),
        ({"udp.src_port": 4791}, [(2, None, b"hi"), (None, 101, None), (None, 102, None)]),
    ],
)
def test_a_response_that_fits_two_connections_is_given_to_neither_unless_its_port_tells(port, expected):
    reads = [connect(qpn, psn=0).read(2, **WHERE) for qpn in (1, 2)]
    messages = reassemble(each.replace(port) for each in (*reads[0], *reads[1], *reads[1].response(b"hi")))
    assert Counter((each.src_qp, each.dest_qp, each.data) for each in messages) == Counter(expected)


def test_uc_does_not_compete_for_a_response():
    packets = [*connect(1, service="UC").send(b"uc"), *exchange(connect(2), "READ", b"rc")]
    assert [(each.dest_qp, each.data) for each in reassemble(packets)] == [(101, b"uc"), (102, b"rc")]


def test_a_repeated_datagram_is_another_message():
    datagram = connect(service="UD").send(b"hi", immediate=3)
    assert [(each.src_qp, each.immediate, each.data) for each in reassemble([*datagram] * 2)] == [(17, 3, b"hi")] * 2


def test_a_bad_icrc_is_dropped_unless_told_otherwise():
    (good,) = connect().send(b"good", invalidate=9)
    packets = [good.replace(payload=b"evil", icrc=good.icrc.value), good]
    assert [(each.data, each.invalidate) for each in reassemble(packets)] == [(b"good", 9)]
    assert [each.data for each in reassemble(packets, check_icrc=False)] == [b"evil", b"good"]


@pytest.mark.parametrize("operation", ["WRITE", "READ"])
def test_a_lying_length_allocates_nothing_and_hides_nothing(operation):
    connection = connect()
    liar, *rest = exchange(connection, operation, DATA)
    packets = [liar.replace({"reth.dma_length": 2**32 - 1}), *rest, *exchange(connection, operation, b"next")]
    found, peak = peak_memory(lambda: {each.data: each.missing for each in reassemble(packets)})
    assert found == {None: [range(len(DATA), 2**32 - 1)], b"next": []}
    assert peak < 5_000_000


def test_an_endless_input_streams():
    connection = connect()
    endless = (packet for _ in itertools.count() for packet in connection.send(DATA))
    assert [each.data for each in itertools.islice(reassemble(endless), 3)] == [DATA] * 3


@pytest.mark.parametrize("qpns", [1, 1500])
def test_messages_that_never_end_do_not_pile_up(qpns):
    first = connect().send(DATA)[0]
    wire = [bytes(first.replace({"bth.psn": 6 * index, "bth.dest_qp": index % qpns})) for index in range(1500)]
    count, peak = peak_memory(lambda: sum(1 for _ in reassemble(map(ibwire.decode, wire), max_bytes=20_000)))
    assert count == len(wire)
    assert peak < 400_000
