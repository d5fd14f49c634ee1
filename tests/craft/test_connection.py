import pytest
from hypothesis import given
from hypothesis import strategies as st

import ibwire
from ibwire import EncodeError
from ibwire.craft import Connection, End
from ibwire.headers import VLAN, AckKind, NakCode, Opcode
from ibwire.headers.operations import MTUS

from support import PCAPS
from support.packets import received

A, B = End("192.0.2.1", 17, psn=100), End("192.0.2.2", 18, psn=200)
WHERE = {"va": 0x1000, "r_key": 7}
PATHS = {
    "lrh": ((3, 4), {}),
    "lrh grh": (("fe80::3", "fe80::4"), {"link": "infiniband", "traffic_class": 106}),
    "ethernet grh": (("::ffff:192.0.2.3", "::ffff:192.0.2.4"), {"link": "roce-v1", "traffic_class": 106}),
    "ethernet ipv4 udp": (("192.0.2.3", "192.0.2.4"), {"traffic_class": 106}),
    "ethernet vlan ipv6 udp": (("2001:db8::3", "2001:db8::4"), {"vlan": 100, "traffic_class": 106}),
}


def names(packets):
    return [packet.bth.opcode.name for packet in packets]


def test_the_kernels_own_packets_are_rebuilt():
    theirs = [frame.packet for frame in ibwire.read(PCAPS / "rxe-rc-opcodes.pcap")]
    connection = Connection(End("192.0.2.1", 0x2D, psn=0x1000), End("192.0.2.2", 0x2C))
    where = {"va": theirs[0].reth.va, "r_key": theirs[0].reth.r_key}
    messages = [bytes(index & 0xFF for index in range(size)) for size in (0, 61, 2502)]
    ours = []
    for verb, target in (connection.write, where), (connection.send, {}):
        for immediate in None, 0x1BADCAFE:
            for data in messages:
                request = verb(data, immediate=immediate, **target)
                ours += [*request, request.ack()]
    for data in messages:
        request = connection.read(len(data), **where)
        ours += [*request, *request.response(data)]
    where["va"] += 8192
    add, swap = connection.fetch_add(5, **where), connection.compare_swap(5, 9, **where)
    ours += [*add, *add.response(0), *swap, *swap.response(5)]

    # These two are each sender's own choice.
    assert [
        bytes(packet.replace({name: model[name] for name in ("ipv4.id", "udp.src_port")}))
        for packet, model in zip(ours, theirs, strict=True)
    ] == list(map(bytes, theirs))


def test_the_kernels_naks_are_rebuilt():
    def transport(packet):
        return packet.bth.opcode, packet.bth.dest_qp, packet.bth.psn, packet.aeth

    def replay(name):
        request, answer, *rest = (frame.packet for frame in ibwire.read(PCAPS / name, filter="bth"))
        ends = End("192.0.2.1", answer.bth.dest_qp, psn=request.bth.psn), End("192.0.2.2", request.bth.dest_qp)
        return Connection(*ends), [answer, *rest]

    connection, theirs = replay("rxe-rnr-nak.pcap")
    send = connection.send(bytes(200))
    assert [transport(send.rnr_nak(26)), transport(send.ack())] == [transport(theirs[0]), transport(theirs[-1])]

    connection, theirs = replay("rxe-remote-access-error.pcap")
    _, refused = (connection.write(bytes(64), **WHERE) for _ in range(2))
    assert transport(refused.nak(NakCode.REMOTE_ACCESS_ERROR)) == transport(theirs[-1])


@pytest.mark.parametrize("service", ["RC", "UC", "UD", "XRC"])
@pytest.mark.parametrize("path", PATHS)
def test_every_service_on_every_path_is_well_formed(path, service, tmp_path):
    (a, b), options = PATHS[path]
    connection = Connection(End(a, 17), End(b, 18), service=service, mtu=256, **options)
    there, back = [*connection.send(b"odd", immediate=1)], [connection.cnp(), *connection.reverse.send()]
    if service != "UD":
        there += connection.write(bytes(601), **WHERE)
    if service.endswith("RC"):
        send, read = connection.send(bytes(257), invalidate=9), connection.read(700, **WHERE)
        add = connection.fetch_add(1, **WHERE)
        there += [*send, *read, *add]
        back += [send.ack(), send.nak(), send.rnr_nak(1), *read.response(bytes(700)), *add.response(0)]

    ibwire.write(tmp_path / "out.pcap", there + back)
    assert ibwire.check(tmp_path / "out.pcap").findings == ()
    for packets, ends, qpn in (there, (a, b), 18), (back, (b, a), 17):
        for packet in map(received, packets):
            assert " ".join(header._spec.name for header in packet.headers).startswith(f"{path} bth")
            network = packet.ipv4 or packet.ipv6 or packet.grh or packet.lrh
            assert tuple(getattr(network, name) for name in network._spec.ends) == ends
            assert getattr(network, "traffic_class", None) == options.get("traffic_class")
            assert (packet.bth.dest_qp, packet.icrc.status) == (qpn, "good")


@given(st.sampled_from(MTUS), st.integers(0, 4), st.integers(-3, 3), st.integers(2**24 - 5, 2**24 - 1))
def test_a_message_is_segmented_at_the_mtu(mtu, whole_packets, extra, psn):
    data = bytes(index % 251 for index in range(whole_packets * mtu + extra))
    connection = Connection(End(1, 17, psn=psn), End(2, 18), mtu=mtu)
    chunks = [data[start : start + mtu] for start in range(0, len(data), mtu)] or [b""]
    send, read = connection.send(data, solicited=True), connection.read(len(data), **WHERE)
    packets = [received(packet) for packet in (*send, *read.response(data), *connection.send())]
    assert [packet.payload for packet in packets] == [*chunks, *chunks, b""]
    assert [packet.bth.psn for packet in packets] == [(psn + index) % 2**24 for index in range(len(packets))]
    assert [(each.bth.ack_req, each.bth.solicited) for each in send] == [(0, 0)] * (len(send) - 1) + [(1, 1)]


def test_each_direction_counts_for_itself():
    connection = Connection(A, B)
    connection.send(bytes(2000))
    there, back = connection.send().ack(), connection.reverse.send().ack()
    assert [(ack.bth.psn, ack.aeth.msn, ack.bth.dest_qp) for ack in (there, back)] == [(102, 2, 17), (200, 1, 18)]
    assert connection.reverse.reverse is connection


def test_the_counters_can_be_set_and_wrap():
    connection = Connection(A, B)
    connection.psn, connection.msn = 2**24 - 1, 2**24 - 1
    send = connection.send()
    assert (connection.psn, send.ack().aeth.msn, send.nak().aeth.msn) == (0, 0, 2**24 - 1)


def test_part_of_a_message_can_be_acknowledged_or_refused():
    write = Connection(A, B).write(bytes(3000), immediate=1, **WHERE)
    answers = write.ack(at=1, credit_code=4), write.nak(at=1), write.rnr_nak(14)
    assert [(each.bth.psn, each.aeth.kind, each.aeth.code, each.aeth.msn) for each in answers] == [
        (101, AckKind.ACK, 4, 0),
        (101, AckKind.NAK, 0, 0),
        (102, AckKind.RNR_NAK, 14, 0),
    ]
    assert list(write.resend(at=1)) == list(write)[1:]


def test_a_resent_read_asks_for_the_rest():
    rest = Connection(A, B).read(3000, **WHERE).resend(at=1)
    assert [(each.bth.psn, each.reth.va, each.reth.dma_length) for each in rest] == [(101, 0x1400, 1976)]
    assert names(rest.response(bytes(1976))) == ["RC_RDMA_READ_RESPONSE_FIRST", "RC_RDMA_READ_RESPONSE_LAST"]


def test_each_service_adds_its_own_headers():
    (datagram,) = Connection(A, B, service="UD", q_key=5).reverse.send(b"x")
    assert (datagram.deth.q_key, datagram.deth.src_qp, datagram.bth.ack_req) == (5, 18, 0)
    send = Connection(A, B, service="XRC", srq=66).send(bytes(3000), invalidate=9, ack_req=False)
    assert [(each.xrceth.srq, each["ieth.r_key"]) for each in send] == [(66, None), (66, None), (66, 9)]
    assert (send[-1].bth.ack_req, send.ack().xrceth) == (0, None)


def test_link_addresses_and_vlan_tags_are_written():
    ends = End("fe80::1", 17, lid=7, mac="02:00:00:00:00:07"), End("fe80::2", 18, lid=8)
    native = Connection(*ends, link="infiniband", p_key=0x8001).cnp()
    assert (native.lrh.slid, native.lrh.dlid, native.bth.p_key) == (8, 7, 0x8001)
    roce = Connection(*ends, vlan=VLAN(id=5, pcp=3)).cnp()
    assert (roce.ethernet.dst, roce.vlan.pcp) == ("02:00:00:00:00:07", 3)
    assert [(each.bth.opcode, each.bth.becn, each.bth.psn, bool(each.cnp)) for each in (native, roce)] == [
        (Opcode.NATIVE_CNP, 1, 0, False),
        (Opcode.CNP, 1, 0, True),
    ]
    assert Connection(A, B, link="roce-v1").cnp().grh.sgid == "::ffff:192.0.2.2"


@pytest.mark.parametrize(
    ("service", "call", "words"),
    [
        ("UC", lambda c: c.read(1, **WHERE), "UC has no READ Request"),
        ("UC", lambda c: c.fetch_add(1, **WHERE), "UC has no Fetch and Add"),
        ("UC", lambda c: c.send(bytes(2000), invalidate=1), "UC has no SEND Last with invalidate"),
        ("UD", lambda c: c.write(b"", **WHERE), "UD has no WRITE Only"),
        ("UD", lambda c: c.send(bytes(1025)), "past the MTU"),
        ("RC", lambda c: c.send(immediate=1, invalidate=1), "both"),
        ("RC", lambda c: c.send(immediate=2**32), "immdt.value"),
        ("RC", lambda c: c.send(5), "must be bytes"),
        ("RC", lambda c: c.write(b"", solicited=True, **WHERE), "cannot be solicited"),
        ("RC", lambda c: c.read(2**31 + 1, **WHERE), "a message has"),
        ("RC", lambda c: c.read(-1, **WHERE), "a message has"),
    ],
)
def test_a_refused_request_uses_no_psn(service, call, words):
    connection = Connection(A, B, service=service)
    with pytest.raises(EncodeError, match=words):
        call(connection)
    assert (connection.psn, connection.msn) == (A.psn, 0)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: End(1, 2**24), "dest_qp"),
        (lambda: Connection(A, B, mtu=1500), "mtu"),
        (lambda: Connection(A, B, service="RD"), "service"),
        (lambda: Connection(A, B, link="iwarp"), "link"),
        (lambda: Connection(A, End("2001:db8::1", 1)), "one IP version"),
        (lambda: Connection(A, End("host", 1)), "not an IP address"),
        (lambda: Connection(A, End(1, 1)), "lrh.slid"),
        (lambda: Connection(End(1, 1), End(2, 1), link="roce-v2"), "not an IP address"),
        (lambda: Connection(End(1, 1), End(2, 1), vlan=1), "no VLANs"),
        (lambda: Connection(End(1, 1), End(2, 1), traffic_class=1), "needs a GRH"),
        (lambda: Connection(A, B, service="UC").send().ack(), "UC has no Acknowledge"),
        (lambda: Connection(A, B).send().ack(at=1), "index"),
        (lambda: Connection(A, B).send().nak(32), "not a code"),
        (lambda: Connection(A, B).send().response(b""), "no response"),
        (lambda: Connection(A, B).write(b"", **WHERE).rnr_nak(1), "needs no receive"),
        (lambda: Connection(A, B).read(4, **WHERE).ack(), "not by an ACK"),
        (lambda: Connection(A, B).read(4, **WHERE).response(b"abc"), "must be 4 bytes"),
        (lambda: Connection(A, B).fetch_add(4, **WHERE).response(b"abc"), "original"),
    ],
)
def test_a_bad_argument_raises_with_its_cause(call, words):
    with pytest.raises(EncodeError, match=words):
        call()
