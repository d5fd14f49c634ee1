"""The scoreboard accepts each legal response, and says what is wrong with the others."""

import pytest

from ibwire.craft import ConformanceError, Connection, End, Endpoint, MemoryRegion, Scoreboard
from ibwire.headers import ARP, Ethernet, NakCode, Opcode

A, B = End("192.0.2.1", 17, psn=100), End("192.0.2.2", 18)
WHERE = {"va": 0x1000, "r_key": 7}


@pytest.fixture
def build():
    return Connection(A, B, mtu=256)


def play(requests, responses):
    """Show a scoreboard all the requests, and only then the responses."""
    scoreboard = Scoreboard(Endpoint(B, A, mtu=256, max_rd_atomic=2))
    scoreboard.model.reg_mr(MemoryRegion(0x1000, 7, bytearray(1024)))
    for packet in requests:
        scoreboard.request(packet)
    for packet in responses:
        scoreboard.response(packet)
    scoreboard.finish()


def refuse(requests, responses, words):
    with pytest.raises(ConformanceError, match=words):
        play(requests, responses)


def test_acks_may_be_coalesced_unrequested_or_implied(build):
    first, second, read = build.write(bytes(600), **WHERE), build.write(b"", **WHERE), build.read(0, **WHERE)
    play([*first, *second], [second.ack()])
    play([*first, *second], [first.ack(at=0), first.ack(at=1), second.ack(credit_code=3)])
    play([*first, *second, *read], read.response(b""))
    play([*first, *read], [second.nak()])
    refuse([*first, *second], [first.ack()], "no ACK of PSN 103, for RC WRITE Only with PSN 103$")


def test_a_read_may_see_a_later_write_but_not_miss_an_earlier_one(build):
    before, read, after = build.write(b"aaaa", **WHERE), build.read(4, **WHERE), build.write(b"bbbb", **WHERE)
    for data in (b"aaaa", b"bbbb", b"aabb"):
        play([*before, *read, *after], [*read.response(data), after.ack()])
    refuse([*before, *read, *after], read.response(bytes(4)), "byte 0 of its payload is 0x00, but memory holds 0x61")


def test_a_read_may_be_counted_at_its_first_or_last_response(build):
    first, last = (read := build.read(300, **WHERE)).response(bytes(300))
    play(read, [first.replace({"aeth.msn": 0}), last])
    refuse(read, [first, last.replace({"aeth.msn": 0})], "its MSN must be 1,")


def test_a_duplicate_read_may_cut_the_first_response_short(build):
    whole = (read := build.read(700, **WHERE)).response(bytes(700))
    rest = (again := read.resend(at=1)).response(bytes(444))
    for responses in ([*whole, *rest], [*whole[:2], *rest], [whole[0], *rest], [*whole, *whole[1:]]):
        play([*read, *again], responses)
    refuse([*read, *again], [whole[0], rest[1]], "no RC READ Response First of PSN 101.*duplicate")
    refuse(read, [whole[0], whole[2]], "comes before the RC READ Response Middle of PSN 101")


def test_only_the_last_max_rd_atomic_results_must_be_saved(build):
    adds = [build.fetch_add(1, **WHERE) for _ in range(3)]
    requests, responses = [each[0] for each in adds], [each.response(at)[0] for at, each in enumerate(adds)]
    play([*requests, requests[0]], [*responses, responses[0]])
    play([*requests, requests[0]], responses)
    refuse([*requests, requests[1]], responses[:1], "no RC Atomic Acknowledge of PSN 101.*duplicate")


def test_a_nak_may_be_left_out_once_the_gap_has_filled(build):
    first, second = build.write(b"", **WHERE), build.write(b"", **WHERE)
    play([*second, *first], [first.ack()])
    play([*second, *first], [first.nak(), first.ack()])
    refuse([*second, *second], [first.nak()] * 2, "no such response is due")


def test_a_sequence_nak_may_follow_an_rnr_nak(build):
    send = build.send(bytes(600))
    play(send, [send.rnr_nak(1)])
    play(send, [send.rnr_nak(9), send.nak()])
    refuse(send, [send.nak()], "no RNR NAK of PSN 100.*found no receive")


def test_a_request_with_two_faults_may_get_the_nak_of_either_and_more_than_once(build):
    add = build.fetch_add(1, va=0x1001, r_key=8)
    play(add, [add.nak(NakCode.INVALID_REQUEST)])
    play([*add, *add], [add.nak(NakCode.REMOTE_ACCESS_ERROR)] * 2)
    refuse(add, [add.nak(NakCode.REMOTE_OPERATIONAL_ERROR)], "must be 'NAK, invalid request', since .* not a multiple")


def test_other_traffic_is_ignored(build):
    write = build.write(b"", **WHERE)
    play([Ethernet() / ARP(), *write], [Ethernet() / ARP(), build.cnp(), *build.reverse.send(), write.ack()])


def test_an_ack_may_not_pass_a_read(build):
    read, write = build.read(8, **WHERE), build.write(b"", **WHERE)
    refuse([*read, *write], [write.ack()], "it comes before the RC READ Response Only of PSN 100")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"icrc": 0}, "its ICRC is 0x0, not"),
        ({"ipv4.checksum": 1}, "its IPv4 checksum is 0x1, not"),
        ({"ipv4.dst": "192.0.2.2"}, "its ipv4.dst is 192.0.2.2, not 192.0.2.1"),
        ({"udp.dst_port": 49152}, "no ACK of PSN 100"),
        ({"bth.dest_qp": 18}, "it is for QP 0x12, not 0x11"),
        ({"bth.p_key": 0}, "P_Key 0x0 does not match"),
        ({"bth.opcode": 0x15}, "the opcode is reserved"),
        ({"bth.opcode": Opcode.RC_RDMA_READ_RESPONSE_ONLY}, "no such response is due. Due is the ACK of PSN 100"),
        ({"bth.psn": 101}, "acknowledges a PSN that was not executed"),
        ({"aeth.msn": 2}, "its MSN must be 1,"),
        ({"aeth.syndrome": 0x40}, "syndrome 0x40 is reserved"),
        ({"aeth.syndrome": 0x21}, "no such response is due"),
        ({"payload": bytes(4)}, "has no payload"),
    ],
)
def test_a_wrong_ack_is_explained(build, change, words):
    write = build.write(b"", **WHERE)
    refuse(write, [write.ack().replace(change)], words)


def test_a_cut_response_is_explained(build):
    write = build.write(b"", **WHERE)
    refuse(write, [bytes(write.ack())[:-6]], "it is cut short")
