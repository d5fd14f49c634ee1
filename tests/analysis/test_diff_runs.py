"""`diff --ignore run`: another numbering is no difference, and each value that breaks it is one."""

import random
from functools import cache
from itertools import chain, islice

import pytest

import ibwire
from ibwire.codec.forms import Address
from ibwire.craft import Connection, End
from ibwire.headers import TCP, Ethernet, IPv4

from support import PCAPS, shared_captures
from support.diff import differences
from support.packets import received

LINKS = ["roce-v2", "roce-v1", "infiniband"]
every_link = pytest.mark.parametrize("link", LINKS)


def connect(run, link="roce-v2", *, qp=0, server=2, **options):
    """Run 1 starts just before the PSN wraps."""

    def end(host, qpn):
        address = 10 * run + host if link == "infiniband" else f"192.0.{2 + run}.{host}"
        return End(address, qpn + 0x100 * run + 2 * qp, psn=(1000 * qp + 77 * host, 2**24 - 3 - 5000 * qp)[run])

    return Connection(end(1, 0x11), end(server, 0x12), link=link, **options)


def writes(connection, run, count=10, *, skip_at=None, offset=0):
    """Identical WRITEs, each with its ACK."""
    packets = []
    for n in range(count):
        connection.psn += 7 * (n == skip_at)
        request = connection.write(b"data", va=0x7000 + 0x123000 * run + offset + 8 * n, r_key=0x40 + 0x300 * run)
        packets += [*request, request.ack()]
    return packets


def interleave(flows, seed):
    order = [n for n, flow in enumerate(flows) for _ in flow]
    random.Random(seed).shuffle(order)
    flows = [iter(flow) for flow in flows]
    return [next(flows[n]) for n in order]


def edit(packets, at, fields):
    return [*packets[:at], received(packets[at]).replace(fields), *packets[at + 1 :]]


def found(a, b, *ignore):
    """As (frame in B, names), having checked that swapping the captures gives as many."""
    forward, backward = differences(a, b, "run", *ignore), differences(b, a, "run", *ignore)
    assert [each[0] for each in forward] == [each[0] for each in backward] == ["changed"] * len(forward)
    return [(in_b, names) for _, _, in_b, names in forward]


def test_a_skip_a_wrong_qp_and_a_wrong_key_are_three_changes():
    a, b = writes(connect(0), 0)[::2], writes(connect(1), 1, skip_at=5)[::2]
    b = edit(b, 8, {"bth.dest_qp": 99, "reth.r_key": 5})
    assert found(a, b) == [(6, ["bth.psn"]), (9, ["bth.dest_qp", "reth.r_key"])]
    assert found(a, b, "bth.psn", "reth.r_key") == [(9, ["bth.dest_qp"])]


@every_link
@pytest.mark.parametrize("at", [1, 3, 9])
def test_a_skip_shows_once_though_the_acks_follow_it(link, at):
    assert found(writes(connect(0, link), 0), writes(connect(1, link), 1, skip_at=at)) == [(2 * at + 1, ["bth.psn"])]


def test_resends_from_before_a_skip_are_no_more_differences():
    a, b = writes(connect(0), 0), writes(connect(1), 1, skip_at=5)
    assert found(a + a[4:], b + b[4:]) == [(11, ["bth.psn"])]


@every_link
@pytest.mark.parametrize("at", [0, 4, 18])
@pytest.mark.parametrize("name", ["bth.dest_qp", "reth.r_key", "reth.va"])
def test_one_wrong_value_in_a_request_shows_there(link, at, name):
    a, b = writes(connect(0, link), 0), writes(connect(1, link), 1)
    assert found(a, edit(b, at, {name: b[at][name] + 64})) == [(at + 1, [name])]


@every_link
@pytest.mark.parametrize("at", [1, 5, 19])
@pytest.mark.parametrize("name", ["bth.dest_qp", "bth.psn", "aeth.msn"])
def test_one_wrong_value_in_an_ack_shows_there(link, at, name):
    a, b = writes(connect(0, link), 0), writes(connect(1, link), 1)
    assert found(a, edit(b, at, {name: b[at][name] ^ 64})) == [(at + 1, [name])]


@pytest.mark.parametrize("name", ["bth.psn", "aeth.msn"])
@pytest.mark.parametrize("count", [1, 10])
def test_acks_that_are_all_off_by_one_show_once(name, count):
    a, b = writes(connect(0), 0, count), writes(connect(1), 1, count)
    b = [packet.replace({name: (packet[name] + 1) % 2**24}) if packet.aeth else packet for packet in b]
    assert found(a, b) == [(2, [name])]


def test_msns_may_start_anywhere_in_captures_of_old_connections():
    a, b = connect(0), connect(1)
    a.msn, b.msn = 5000, 2**24 - 4
    assert found(writes(a, 0), writes(b, 1)) == []


@pytest.mark.parametrize("at", range(1, 6))
def test_read_responses_and_naks_go_by_their_requests(at):
    def run(number):
        connection = connect(number)
        read, send = connection.read(4000, va=64 << number, r_key=3 + number), connection.send(b"data")
        return [*read, *read.response(bytes(4000)), send.nak(), *send]

    a, b = run(0), run(1)
    assert found(a, b) == []
    assert found(a, edit(b, at, {"bth.psn": b[at].bth.psn ^ 64})) == [(at + 1, ["bth.psn"])]


def fan_out(run, link, qps=6):
    return [writes(connect(run, link, qp=qp, server=2 + qp % 2), run, offset=4096 * qp) for qp in range(qps)]


@every_link
@pytest.mark.parametrize("seed", range(4))
def test_qps_may_interleave_otherwise(link, seed):
    assert found(interleave(fan_out(0, link), 99), interleave(fan_out(1, link), seed)) == []


@pytest.mark.parametrize("seed", range(4))
def test_identical_two_way_connections_from_one_psn_may_interleave_otherwise(seed):
    def run(number, first_psns):
        flows = []
        for qp in range(5):
            connection = connect(number, qp=qp)
            connection.psn, connection.reverse.psn = first_psns(qp), first_psns(qp + 9)
            sends = [end.send(b"data") for _ in range(4) for end in (connection, connection.reverse)]
            flows.append([packet for send in sends for packet in (*send, send.ack())])
        return interleave(flows, seed + 10 * number)

    assert found(run(0, lambda _: 0), run(1, lambda _: 0)) == []
    assert found(run(0, lambda qp: 900 * qp), run(1, lambda qp: 700 * qp)) == []
    assert found(run(0, lambda _: 0), run(1, lambda qp: 700 * qp)) == []
    assert found(run(0, lambda qp: 900 * qp), run(1, lambda _: 0)) == []


@pytest.mark.parametrize("at", [0, 1, 8, 9, 18])
@pytest.mark.parametrize("change", [{}, {"ipv4.ttl": 9}])
def test_a_drop_among_identical_packets_is_no_skip(at, change):
    a, b = writes(connect(0), 0), [packet.replace(change) for packet in writes(connect(1), 1)]
    del b[at]
    result = differences(a, b, "run")
    assert [(kind, number) for kind, number, _, names in result if names != ["ipv4.ttl"]] == [("only_a", at + 1)]


def test_many_qps_to_many_hosts_may_start_in_any_order():
    def run(number):
        ends = (connect(number, qp=qp, server=2 + qp % 24) for qp in range(24 * 24))
        return interleave([writes(end, number, 1, offset=4096 * qp) for qp, end in enumerate(ends)], number)

    assert differences(run(0), run(1), "run") == []


def test_order_within_a_flow_still_counts():
    a, b = writes(connect(0), 0)[::2], writes(connect(1), 1)[::2]
    assert differences(a, b[:2] + b[3:] + b[2:3], "run") == [("moved", 3, 10, [])]


@every_link
@pytest.mark.parametrize("at", [0, 8, 18])
@pytest.mark.parametrize("seed", [0, 1])
def test_a_packet_to_the_other_qp_shows(link, at, seed):
    flows = fan_out(1, link)
    flows[2] = edit(flows[2], at, {"bth.dest_qp": flows[4][0].bth.dest_qp})
    b = interleave(flows, seed)
    assert found(interleave(fan_out(0, link), 0), b) == [(b.index(flows[2][at]) + 1, ["bth.dest_qp"])]


@pytest.mark.parametrize(("link", "name"), list(zip(LINKS, ["ipv4.dst", "grh.dgid", "lrh.dlid"], strict=True)))
@pytest.mark.parametrize("at", [0, 8])
def test_a_packet_to_the_other_host_shows(link, name, at):
    flows = fan_out(1, link, 2)
    flows[0] = edit(flows[0], at, {name: flows[1][0][name]})
    assert found(list(chain(*fan_out(0, link, 2))), list(chain(*flows))) == [(at + 1, [name])]


def test_two_keys_may_not_become_one():
    def run(number, keys):
        connection = connect(number)
        return [connection.write(b"data", va=0, r_key=key)[0] for key in keys]

    assert found(run(0, [1, 1, 2]), run(1, [7, 7, 7])) == [(3, ["reth.r_key"])]


def test_an_invalidated_key_may_name_a_new_region():
    def run(number, regions):
        connection = connect(number)
        return [
            request[0]
            for key, va in regions
            for request in (
                *[connection.write(b"data", va=va, r_key=key) for _ in "ab"],
                connection.send(invalidate=key),
            )
        ]

    a, b = run(0, [(1, 0), (2, 64), (1, 4096)]), run(1, [(7, 512), (7, 0), (8, 64)])
    assert found(a, b) == []
    assert found(a, edit(b, 8, {"ieth.r_key": 7})) == [(9, ["ieth.r_key"])]


def test_immediate_data_must_be_equal():
    a, b = ([*connect(run).send(immediate=run)] for run in (0, 1))
    assert found(a, b) == [(1, ["immdt.value"])]


@every_link
@pytest.mark.parametrize("name", ["deth.src_qp", "deth.q_key", "bth.dest_qp", "bth.psn"])
def test_one_wrong_value_in_a_datagram_shows_there(link, name):
    connections = (connect(run, link, service="UD", q_key=0x1111 << run) for run in (0, 1))
    a, b = ([connection.send(b"data")[0] for _ in range(8)] for connection in connections)
    assert found(a, b) == []
    assert found(a, edit(b, 4, {name: b[4][name] + 64})) == [(5, [name])]


def test_a_management_qp_is_no_other_qp():
    a, b = ([*connect(run, service="UD").send(b"data")] for run in (0, 1))
    assert found(edit(a, 0, {"bth.dest_qp": 1}), b) == [(1, ["bth.dest_qp"])]


@cache
def rping(name):
    return [frame.packet for frame in ibwire.read(PCAPS / f"rxe-rping-{name}.pcap", filter="bth")]


@pytest.mark.parametrize(
    ("at", "name", "shown"),
    [
        (0, "cm_req.local_qpn", (1, ["cm_req.local_qpn"])),
        (1, "cm_rep.local_qpn", (2, ["cm_rep.local_qpn"])),
        (1, "cm_rep.remote_comm_id", (2, ["cm_rep.remote_comm_id"])),
        (2, "cm_rtu.local_comm_id", (3, ["cm_rtu.local_comm_id"])),
        (2, "deth.q_key", (3, ["deth.q_key"])),
        # The first request is not where the handshake said.
        (1, "cm_rep.starting_psn", (4, ["bth.psn"])),
    ],
)
def test_a_handshake_must_agree_with_its_connection(at, name, shown):
    a, b = rping("ipv4"), rping("vlan")
    assert found(a, edit(b, at, {name: b[at][name] + 64}), "vlan", "cm_req.sl", "payload") == [shown]


def test_a_new_handshake_may_use_a_qpn_again():
    first = rping("ipv4")
    again = [renumber(packet, qpns=0, hosts=0) for packet in first]
    other = [renumber(packet, hosts=0) for packet in first]
    assert found(first + again, first + other) == []


def renumber(packet, qpns=0x500, hosts=0x40):
    """The packet as another run might have it."""

    def qpn(value):
        return value if value in (0, 1, 0xFFFFFF) else value + qpns

    def address(value):
        return value if value in (b"\xff" * len(value), bytes(len(value))) else value[:-1] + bytes([value[-1] ^ hosts])

    rules = dict.fromkeys(["dest_qp", "src_qp", "local_qpn", "remote_qpn", "qpn"], qpn)
    rules |= dict.fromkeys(["psn", "starting_psn"], lambda psn: (psn - 4100) % 2**24)
    rules |= dict.fromkeys(["r_key", "local_comm_id", "remote_comm_id"], lambda key: key ^ 0x5A5A)
    rules["va"] = lambda va: (va + 0x7654000) % 2**64
    changes = {}
    for header in packet.headers:
        for member, raw in zip(header._spec.fields.values(), header._values, strict=True):
            if member.per_run and member.attribute in rules and packet.cnp is None:
                changes[member.name] = rules[member.attribute](raw)
            elif member.name == "bth.dest_qp":
                changes[member.name] = qpn(raw)
            elif isinstance(member.form, Address) and len(packet.all(member.name)) == 1:
                changes[member.name] = address(raw)
    return packet.replace(changes)


@pytest.mark.parametrize(
    "path", [*sorted(PCAPS.glob("*.pcap")), *shared_captures()], ids=lambda path: path and path.name
)
def test_a_recording_renumbered_has_no_differences(path):
    a = [frame.packet for frame in islice(ibwire.read(path), 600)]
    assert differences(a, [renumber(packet) for packet in a], "run") == []


def test_tcp_timestamps_are_left_out():
    a, b = ([Ethernet() / IPv4() / TCP(options=b"\x01\x01\x08\x0a" + bytes([run] * 8))] for run in (0, 1))
    assert found(a, b) == []
