"""The reference requester, and two endpoints over a faulty wire. The conformance suite tests the responder."""

import heapq
import io
from collections import Counter
from itertools import count
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ibwire
from ibwire import EncodeError
from ibwire.craft import Connection, End, Endpoint, MemoryRegion, Scoreboard, Status
from ibwire.headers import NakCode

A, B = End("192.0.2.1", 17, psn=2**24 - 5), End("192.0.2.2", 18, psn=500)
MTU, TIMEOUT = 256, 20_000_000
WHERE = {"va": 0x1000, "r_key": 7}
PATTERN = bytes(index % 251 for index in range(2048))


def make(local=A, remote=B, **options):
    endpoint = Endpoint(local, remote, **{"mtu": MTU, "timeout_ns": TIMEOUT} | options)
    endpoint.region = endpoint.reg_mr(MemoryRegion(0x1000, 7, bytearray(PATTERN + bytes(2048))))
    return endpoint


def post(endpoint, *requests):
    for wr_id, request in enumerate(requests):
        endpoint.post_send(request, wr_id=wr_id)
    return requests


def statuses(endpoint):
    return [each.status for each in endpoint.poll()]


def test_a_timeout_resends_until_the_retries_run_out_and_then_flushes():
    endpoint = make(retry_count=2)
    first, second = post(endpoint, endpoint.connection.send(b"a"), endpoint.connection.send(b"b"))
    endpoint.post_recv(8)
    for turn in range(3):
        assert endpoint.transmit(turn * TIMEOUT) == [*first, *second]
        assert (endpoint.transmit((turn + 1) * TIMEOUT - 1), endpoint.deadline_ns) == ([], (turn + 1) * TIMEOUT)
    assert (endpoint.transmit(3 * TIMEOUT), endpoint.deadline_ns) == ([], None)
    post(endpoint, endpoint.connection.send(b"c"))
    assert statuses(endpoint) == [Status.RETRY_EXC_ERR, *[Status.WR_FLUSH_ERR] * 3]
    assert "no response came in time, after 2 retries" in endpoint.error


def test_a_nak_completes_what_is_before_it_and_resends_from_its_psn():
    endpoint = make()
    _, write = post(endpoint, endpoint.connection.send(b"a"), endpoint.connection.write(bytes(700), **WHERE))
    endpoint.transmit()
    assert endpoint.receive(write.nak(at=1)) == list(write[1:])
    assert [(each.opcode, each.wr_id, each.byte_len) for each in endpoint.poll()] == [("SEND", 0, 1)]


def test_a_later_response_resumes_a_read_once():
    endpoint = make()
    read, send = post(endpoint, endpoint.connection.read(1000, **WHERE), endpoint.connection.send())
    endpoint.transmit()
    responses = read.response(PATTERN[:1000])
    assert [endpoint.receive(each) for each in (responses[0], *responses[2:], send.ack())] == [
        [],
        [*read.resend(at=1), *send],
        [],
        [],
    ]
    assert endpoint.poll() == []
    for each in read.resend(at=1).response(PATTERN[MTU:1000]):
        endpoint.receive(each)
    assert [each.data for each in endpoint.poll()] == [PATTERN[:1000]]


@pytest.mark.parametrize(("rnr_retry", "sendings"), [(0, 1), (3, 4), (7, 20)])
def test_an_rnr_nak_is_waited_out_as_often_as_allowed(rnr_retry, sendings):
    endpoint = make(rnr_retry=rnr_retry, retry_count=0)
    (send,) = post(endpoint, endpoint.connection.send())
    for turn in range(sendings):
        assert endpoint.transmit(turn * 10_000) == list(send)
        assert endpoint.receive(send.rnr_nak(1)) == endpoint.receive(send.nak()) == []
        assert endpoint.transmit(turn * 10_000 + 9_999) == []
    assert statuses(endpoint) == [Status.RNR_RETRY_EXC_ERR] * (rnr_retry < 7)


def test_an_rnr_nak_that_passes_a_lost_response_is_still_waited_out():
    endpoint, wait = make(), 491_520_000
    add, send = post(endpoint, endpoint.connection.fetch_add(1, **WHERE), endpoint.connection.send(b"x"))
    endpoint.transmit(0)
    assert endpoint.receive(send.rnr_nak(31), 0) == list(add)
    assert endpoint.transmit(TIMEOUT) == list(add)
    assert endpoint.receive(add.response(0)[0]) == endpoint.transmit(wait - 1) == []
    assert (endpoint.deadline_ns, endpoint.transmit(wait)) == (wait, list(send))
    endpoint.receive(send.ack())
    assert statuses(endpoint) == [Status.SUCCESS] * 2


def test_a_second_rnr_nak_starts_the_wait_again():
    endpoint = make(rnr_retry=1)
    (send,) = post(endpoint, endpoint.connection.send())
    endpoint.transmit(0)
    assert endpoint.receive(send.rnr_nak(1), 0) == endpoint.receive(send.rnr_nak(1), 4000) == []
    assert (endpoint.transmit(13_999), endpoint.transmit(14_000)) == ([], list(send))


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (lambda read: read.nak(NakCode.INVALID_REQUEST), Status.REM_INV_REQ_ERR),
        (lambda read: read.nak(NakCode.REMOTE_ACCESS_ERROR), Status.REM_ACCESS_ERR),
        (lambda read: read.nak(NakCode.REMOTE_OPERATIONAL_ERROR), Status.REM_OP_ERR),
        (lambda read: read.response(bytes(8))[0].replace(payload=bytes(4)), Status.BAD_RESP_ERR),
    ],
)
def test_a_fatal_response_fails_its_request_only(answer, status):
    endpoint = make()
    build = endpoint.connection
    _, read, _ = post(endpoint, build.send(), build.read(8, **WHERE), build.send())
    endpoint.transmit()
    endpoint.receive(answer(read))
    assert statuses(endpoint) == [Status.SUCCESS, status, Status.WR_FLUSH_ERR]


def test_only_max_rd_atomic_reads_are_outstanding():
    endpoint = make(max_rd_atomic=2)
    reads = post(endpoint, *(endpoint.connection.read(1, **WHERE) for _ in range(3)))
    assert endpoint.transmit() == [*reads[0], *reads[1]]
    assert endpoint.receive(reads[0].response(b"x")[0]) == list(reads[2])


def test_a_request_without_ack_req_completes_after_a_timeout():
    endpoint, peer = make(), make(B, A)
    post(endpoint, endpoint.connection.write(b"x", ack_req=False, **WHERE))
    assert peer.receive(*endpoint.transmit()) == []
    endpoint.receive(*peer.receive(*endpoint.transmit(TIMEOUT)))
    assert statuses(endpoint) == [Status.SUCCESS]


def test_a_region_that_is_deregistered_during_a_write_refuses_the_rest():
    responder = make(B, A)
    first, last = Connection(A, B, mtu=MTU).write(bytes(300), **WHERE)
    responder.receive(first)
    responder.dereg_mr(responder.region)
    assert responder.receive(last)[0].aeth.nak_code == NakCode.REMOTE_ACCESS_ERROR


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda qp: qp.post_send(Connection(A, B).send()), "this endpoint's `connection`"),
        (lambda qp: qp.post_send([qp.connection.send(), qp.connection.send()][1]), "in the order built"),
        (lambda qp: qp.post_recv(-1), "length must be 0 to"),
        (lambda qp: qp.reg_mr(qp.region), "R_Key 0x7 already"),
        (lambda qp: qp.region.write(0xFFF, b"xx"), "not inside"),
        (lambda qp: MemoryRegion(0, 1, bytes(8)), "must be a bytearray"),
        (lambda qp: qp.connection.atomic_write(b"x", **WHERE), "has 8 bytes"),
        (lambda qp: make(retry_count=8), "retry_count must be 0 to 7"),
        (lambda qp: make(timeout_ns=0), "or None for no timeout"),
    ],
)
def test_a_callers_mistake_is_named(mistake, words):
    with pytest.raises(EncodeError, match=words):
        mistake(make())


@given(st.randoms(use_true_random=True))
def test_no_packet_makes_the_endpoint_raise_and_the_scoreboard_accepts_its_answer(random):
    endpoint, scoreboard = make(B, A), Scoreboard(make(B, A))
    for each in (endpoint, scoreboard.model):
        each.post_recv(300)
    own = post(endpoint, endpoint.connection.read(300, **WHERE))[0].response(bytes(300))
    endpoint.transmit()
    build = Connection(A, B, mtu=MTU)
    requests = (
        build.write(bytes(300), **WHERE),
        build.read(300, **WHERE),
        build.send(bytes(300)),
        build.fetch_add(1, **WHERE),
    )
    for packet in [*(each for request in requests for each in request), *build.flush(8, **WHERE), *own]:
        data = bytearray(bytes(packet))
        if random.random() < 0.3:
            data[random.choice([42, 42, random.randrange(42, min(len(data), 82))])] = random.randrange(32)
        changed = ibwire.decode(bytes(data))
        data = bytes(changed.replace(icrc=changed.icrc.expected)) if changed.icrc and not changed.stop else data
        scoreboard.request(data)
        for response in endpoint.receive(data):
            scoreboard.response(response)
        if endpoint.error:
            break
    scoreboard.finish()


def converse(work, seed, *, loss=0.0, disorder=0.0, is_ready=True):
    """Let A do the work on B, and check the results. Return a capture at A, and counts of what happened.

    A scoreboard stands at B's port. B's responses leave late, so requests pass them.
    """
    random, order, queue, capture, events = Random(seed), count(), [], [], Counter()
    a, b, scoreboard = make(max_rd_atomic=2), make(B, A), Scoreboard(make(B, A, max_rd_atomic=2))
    free_at, ids = {a: 0, b: 0}, count(1)

    def schedule(time, action, *arguments):
        heapq.heappush(queue, (time, next(order), action, arguments))

    def send(now, sender, packets):
        for packet in packets:
            free_at[sender] = max(now, free_at[sender]) + 2000
            schedule(free_at[sender], depart, sender, packet.replace({"ipv4.id": next(ids) % 2**16}))

    def depart(now, sender, packet):
        if sender is a:
            capture.append((now, packet))
        else:
            scoreboard.response(packet)
        if random.random() < loss:
            events["lost"] += 1
            return
        for _ in range(1 + (random.random() < disorder)):
            schedule(now + 10_000 + 5_000 * (random.random() < disorder), arrive, b if sender is a else a, packet)

    def arrive(now, receiver, packet):
        if receiver is a:
            capture.append((now, packet))
        else:
            scoreboard.request(packet)
        send(now, receiver, replies := receiver.receive(packet, now))
        if any(each["aeth.rnr_code"] for each in replies):
            events["RNR"] += 1
            post_recv()

    def post_recv():
        b.post_recv(2048)
        scoreboard.model.post_recv(2048)

    builders = {
        "SEND": lambda size: a.connection.send(PATTERN[:size], immediate=size),
        "WRITE": lambda size: a.connection.write(PATTERN[:size], va=0x1800, r_key=7),
        "READ": lambda size: a.connection.read(size, **WHERE),
        "FETCH_ADD": lambda size: a.connection.fetch_add(1, va=0x1FF8, r_key=7),
    }
    post(a, *(builders[operation](size) for operation, size in work))
    sends = [size for operation, size in work if operation == "SEND"]
    for _ in sends * is_ready:
        post_recv()
    send(0, a, a.transmit(0))
    while queue or a.deadline_ns is not None:
        if queue and (a.deadline_ns is None or queue[0][0] < a.deadline_ns):
            now, _, action, arguments = heapq.heappop(queue)
            action(now, *arguments)
        else:
            send(now := a.deadline_ns, a, a.transmit(now))
    scoreboard.finish()

    done = a.poll()
    if a.error:  # by a run of losses
        assert next(each.status for each in done if each.status) == Status.RETRY_EXC_ERR
        events["gave up"] += 1
        return capture, events
    assert [(each.wr_id, each.opcode, each.status) for each in done] == [
        (at, name, 0) for at, (name, _) in enumerate(work)
    ]
    assert [each.data for each in done] == [PATTERN[:size] * (name == "READ") for name, size in work]
    originals = [each.original for each in done if each.opcode == "FETCH_ADD"]
    assert originals == list(range(int.from_bytes(b.region.data[-8:], "little")))
    assert [(each.data, each.immediate) for each in b.poll()] == [(PATTERN[:size], size) for size in sends]
    longest = max([size for name, size in work if name == "WRITE"], default=0)
    assert b.region.read(0x1800, 2040) == PATTERN[:longest].ljust(2040, b"\0")
    return capture, events


WORK = st.lists(
    st.tuples(st.sampled_from(["WRITE", "SEND", "READ", "FETCH_ADD"]), st.sampled_from([0, 7, 256, 700, 1500])),
    min_size=2,
    max_size=10,
)
SEEDS = st.integers(0, 2**32)
FEWER = settings(max_examples=settings.default.max_examples // 2)


@FEWER
@given(WORK, SEEDS, st.booleans())
def test_each_request_is_executed_once_whatever_the_wire_does(work, seed, is_ready):
    _, events = converse(work, seed, loss=0.05, disorder=0.05, is_ready=is_ready)
    assert not events["gave up"] or events["lost"]


@FEWER
@given(WORK, SEEDS, st.sampled_from([0, 0.04, 0.15]), st.booleans())
def test_analyze_finds_nothing_but_what_happened(work, seed, loss, is_ready):
    capture, events = converse(work, seed, loss=loss, is_ready=is_ready)
    ibwire.write(file := io.BytesIO(), capture, format="pcapng")
    report = ibwire.analyze(io.BytesIO(file.getvalue()))
    allowed = ("loss.", "resend.unexplained") * bool(events["lost"]) + ("nak.rnr",) * bool(events["RNR"])
    if not events["gave up"]:
        assert {each.code: each.message for each in report.findings if not each.code.startswith(allowed)} == {}
        assert sum(each.messages for each in report.connections) == len(work)
