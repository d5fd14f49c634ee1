"""Traffic as a real link carries it, traffic that is damaged, and fabrics that are."""

from functools import cache
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ibwire
from ibwire.capture.files import FRAMES_BEFORE_TABLES
from ibwire.craft.management import request, response, table_response
from ibwire.headers import BTH, LRH, LinkRecord, Method, NodeDescription, NodeInfo, NodeRecord, Opcode, PortInfo

from support.fabrics import (
    IRREGULAR,
    as_on_a_link,
    describe_graph,
    describe_tables,
    fabric_of,
    list_fault_codes,
    list_messages,
    packets_in,
    parse_ibnetdiscover,
    parse_ibroute,
    rename_node,
)

NODES, LINKS = parse_ibnetdiscover(Path(IRREGULAR.text("ibnetdiscover")).read_text())
SLOW = {"link.slow", "link.below_supported"}
GUIDS = {name: guid for guid, (_, name, _) in NODES.items()}


@pytest.fixture(scope="module")
def sweep():
    """The first of the recorded sweeps, without the tables that say nothing of the fabric's shape."""
    packets = packets_in(IRREGULAR.sweep)
    first = packets[: next(at for at, packet in enumerate(packets) if packet.notice)]
    return [packet for packet in first if not (packet.sl_to_vl or packet.vl_arbitration)]


@cache
def load_link_capture():
    return list(as_on_a_link(packets_in(IRREGULAR.sweep)))


def test_on_a_link_the_local_node_is_known_by_its_lid():
    fabric = fabric_of(load_link_capture())
    (local,) = [node for node in fabric.subvertices if node.is_local]
    assert (local.guid, local.name, local.lids, str(local.ports[1].peer)) == (None, None, (2,), "core-a[2]")
    assert (len(fabric.subvertices), len(fabric.links)) == (len(NODES), len(LINKS))
    assert fabric.subnet_managers[0].port.node is local
    assert fabric.route(20, 2).outcome == "arrives"
    assert describe_tables(fabric) == parse_ibroute(Path(IRREGULAR.text("ibroute")).read_text())
    assert list_fault_codes(fabric) <= SLOW


def test_on_a_link_another_capture_names_the_local_node():
    fabric = fabric_of(load_link_capture(), as_on_a_link(packets_in(IRREGULAR.capture("diags"))))
    assert describe_graph(fabric) == (NODES, LINKS)
    assert {node.name for node in fabric.subvertices if node.is_local} == {"sm1", "login"}
    assert "reply.contradictory" not in list_fault_codes(fabric)


def test_a_retry_that_is_answered_is_no_warning(sweep):
    fabric = fabric_of([sweep[10], *sweep])
    assert (describe_graph(fabric), list_fault_codes(fabric) - SLOW, len(list_messages(fabric, "query.retried"))) == (
        (NODES, LINKS),
        set(),
        1,
    )


def test_a_path_may_start_at_a_lid(sweep):
    asked = request(NodeInfo(), path=[3], over=LRH(slid=2, dlid=8), transaction_id=1).replace({"directed_smp.slid": 2})
    reply = response(asked, NodeInfo(node_type=1, port_count=1, node_guid=0x77, local_port=1), return_path=[1])
    assert str(fabric_of([*sweep, asked, reply]).subvertex(0x77).ports[1].peer) == "annex (rack 7)[3]"


def test_a_switch_at_the_other_end_of_the_link_sends_too():
    def exchange(number, path, back, **info):
        asked = request(NodeInfo(), path=path, transaction_id=number)
        return asked, response(asked, NodeInfo(port_count=8, local_port=back[-1], **info), return_path=back)

    fabric = fabric_of(
        [*exchange(1, [1], [5], node_type=2, node_guid=0xA), *exchange(2, [5], [1], node_type=1, node_guid=0xB)]
    )
    assert ([node.guid for node in fabric.subvertices], len(fabric.links)) == ([0xA, 0xB], 1)
    assert [node.is_local for node in fabric.subvertices] == [False, True]


def test_the_sas_tables_alone_give_the_graph():
    def table(records, number):
        asked = request(type(records[0])(), Method.GET_TABLE, over=LRH(slid=12, dlid=2), transaction_id=number)
        return [asked, *table_response(asked, records)]

    nodes, links = [], []
    for node in ibwire.topology(IRREGULAR.text("ibnetdiscover")).subvertices:
        kind = ["adapter", "switch", "router"].index(node.type) + 1
        about = {"node_type": kind, "port_count": node.port_count, "node_guid": node.guid, "description": node.name}
        nodes += [NodeRecord(lid=port.lid, local_port=port.number, **about) for port in node.ports.values() if port.lid]
        for near, far in ((port, port.peer) for port in node.ports.values() if port.peer):
            links.append(LinkRecord(near.lid or node.lids[0], near.number, far.number, far.lid or far.node.lids[0]))
    packets = table(links, 1) + table(nodes, 2)
    fabric = fabric_of(packets)
    assert (describe_graph(fabric)[1].keys(), fabric.findings) == (LINKS.keys(), ())
    assert {node.name for node in fabric.subvertices} == GUIDS.keys()
    assert np.isnan(fabric.physical_matrix(["east", "west"])[0, 1])
    assert list_fault_codes(fabric_of(packets[:-3] + packets[-2:])) == {"reply.incomplete", "graph.ambiguous"}


def test_mads_are_found_among_many_data_packets(sweep):
    data = ibwire.decode(bytes(LRH(slid=2, dlid=9) / BTH(Opcode.RC_SEND_ONLY, dest_qp=7) / bytes(256)), "infiniband")
    assert describe_graph(fabric_of([*sweep[:50], *[data] * FRAMES_BEFORE_TABLES, *sweep[50:]])) == (NODES, LINKS)


def reroute(sweep, path, lid, out):
    """With another entry in the table of the switch at the end of this path."""
    for packet in sweep:
        if packet.linear_forwarding and packet.directed_path.initial_path[1 : packet.mad.hop_count + 1] == path:
            ports = packet.linear_forwarding.ports
            packet = packet.replace({"linear_forwarding.ports": (*ports[:lid], out, *ports[lid + 1 :])})
        yield packet


ANNEX = (1, 5, 3, 4)


@pytest.mark.parametrize(
    ("out", "outcome", "words"),
    [
        (4, "loop", "annex (rack 7)[4] > east[4]"),
        (255, "dead_end", "annex (rack 7) has no route"),
        (3, "dead_end", "annex (rack 7)[3] is down"),
        (2, "dead_end", "login[1], which has another LID"),
        (9, "dead_end", "has no port 9"),
        (0, "dead_end", "takes it for its own"),
    ],
)
def test_a_bad_forwarding_entry_is_reported_with_its_cause(sweep, out, outcome, words):
    fabric = fabric_of(reroute(sweep, ANNEX, 9, out))
    (message,) = list_messages(fabric, f"route.{outcome}")
    assert words in message
    assert "9 (tail)" in message
    assert fabric.route(2, 9).outcome == outcome
    assert fabric.logical_matrix(["sm1", "tail"]).tolist() == [[0, 0], [32e9, 0]]


def test_entries_above_the_top_do_not_count(sweep):
    fabric = fabric_of(reroute(sweep, ANNEX, 40, 4))
    assert (max(fabric.subvertex("annex (rack 7)").forwarding_table), list_fault_codes(fabric) - SLOW) == (25, set())


def test_a_table_that_was_not_captured_is_unknown(sweep):
    fabric = fabric_of(packet for packet in sweep if not (packet.linear_forwarding and packet.mad.hop_count == 4))
    assert (fabric.route(2, 9).outcome, list_fault_codes(fabric) - SLOW) == ("unknown", set())
    assert np.isnan(fabric.logical_matrix(["sm1", "tail"])[0, 1])


def test_a_set_counts_only_if_it_is_confirmed_or_no_reply_can_be_seen(sweep):
    refused = (p.replace({"mad.status": 0x1C}) if p.linear_forwarding and p.mad.returning else p for p in sweep)
    fabric = fabric_of(refused)
    assert (describe_tables(fabric), list_fault_codes(fabric) - SLOW) == ({}, {"set.refused"})
    one_way = fabric_of(packet for packet in sweep if not packet.mad.returning)
    assert list_fault_codes(one_way) == {"capture.one_way", "graph.partial", "graph.ambiguous"}
    assert [node.forwarding_table[20] for node in one_way.subvertices if str(node) == "(path 0,1,5,3,4,1)"] == [1]


def test_latency_is_what_a_port_reports(sweep):
    asked = request(PortInfo(), over=LRH(slid=2, dlid=8), attribute_modifier=2, transaction_id=1)
    reply = response(asked, PortInfo(state=4, width_active=2, speed_active=4, round_trip_latency=50))
    latencies = {
        str(edge.ends[1]): edge.latency_ns for edge in fabric_of([*sweep, asked, reply]).edges if edge.latency_ns
    }
    assert latencies == {"login": 100}


def test_two_nodes_with_one_guid_or_one_lid(sweep):
    def changed(field, old, new):
        return fabric_of(packet.replace({field: new}) if packet[field] == old else packet for packet in sweep)

    assert "reply.contradictory" in list_fault_codes(changed("node_info.node_guid", GUIDS["relic"], GUIDS["sm2"]))
    assert list_messages(changed("port_info.lid", 20, 10), "lid.duplicate") == ["sm2[1] and relic[1] have LID 10."]


def test_an_unknown_name_is_not_made_up():
    asked = request(NodeDescription(), over=LRH(slid=1, dlid=7))
    (node,) = fabric_of([asked, response(asked, NodeDescription("lone"))]).subvertices
    assert (node.name, node.lids, node.guid, node.type, node.is_local) == ("lone", (7,), None, "unknown", None)


@settings(max_examples=12)
@given(data=st.data(), damage=st.sampled_from(["query.unanswered", "reply.repeated", "reply.contradictory"]))
def test_missing_repeated_or_contradictory_replies_give_a_part_and_a_warning(sweep, data, damage):
    replies = [at for at, packet in enumerate(sweep) if packet.mad.returning and packet.node_info]
    chosen, packets = data.draw(st.sets(st.sampled_from(replies), min_size=1, max_size=5)), []
    for at, packet in enumerate(sweep):
        if at not in chosen:
            packets.append(packet)
        elif damage != "query.unanswered":
            packets += [packet, packet if damage == "reply.repeated" else packet.replace({"node_info.node_guid": at})]
    fabric = fabric_of(packets)
    assert damage in list_fault_codes(fabric)
    links = {ends for ends in describe_graph(fabric)[1] if all(guid for guid, _ in ends)}
    assert set() < links <= LINKS.keys()
    assert list_fault_codes(fabric) <= SLOW | {damage, "graph.partial", "graph.ambiguous"}


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 399), st.integers(28, 160), st.integers(0, 255)), min_size=1, max_size=60))
def test_corrupt_replies_give_a_graph_and_a_warning(sweep, changes):
    frames = [bytearray(bytes(packet)) for packet in sweep[:400]]
    for number, place, value in changes:
        frames[number][place] = value
    frames[1][100] ^= 1
    fabric = fabric_of(ibwire.decode(frame, "infiniband") for frame in frames)
    assert fabric.links
    assert list_fault_codes(fabric) - SLOW


@pytest.mark.parametrize("subvertices", [False, True])
def test_graphml_keeps_vertices_that_share_a_name_apart(sweep, subvertices, tmp_path):
    fabric = fabric_of(rename_node(packet, dict.fromkeys(GUIDS, "same")) for packet in sweep)
    graph = fabric.graph(subvertices=subvertices)
    nx.write_graphml(graph, tmp_path / "fabric.graphml")
    again = nx.read_graphml(tmp_path / "fabric.graphml")
    assert dict(again.nodes(data="name")) == {f"same ({each.guid})": "same" for each in graph}
    assert again.size() == graph.size()


def with_icrc(packet, change):
    return packet.replace(icrc=change(packet.icrc.value))


@pytest.mark.parametrize("position", [0, None], ids=["first", "last"])
def test_a_damaged_reply_puts_nothing_in_the_fabric(sweep, position):
    asked = request(NodeInfo(), over=LRH(slid=2, dlid=99), transaction_id=1)
    reply = ibwire.decode(bytes(response(asked, NodeInfo(node_type=1, port_count=1, node_guid=0x77))), "infiniband")
    for others in (sweep, []):
        at = len(others) if position is None else position
        good, bad = (
            fabric_of([*others[:at], asked, each, *others[at:]])
            for each in (reply, with_icrc(reply, lambda crc: crc ^ 1))
        )
        assert (0x77 in describe_graph(good)[0], 0x77 in describe_graph(bad)[0]) == (True, False)
        assert list_messages(bad, "mad.damaged") == ["MADs with a bad ICRC were left out."]


@pytest.mark.parametrize("change", [lambda _: 0, lambda crc: crc ^ 0xFFFF_FFFF], ids=["zero", "inverted"])
@pytest.mark.parametrize(
    "methods", [{Method.GET, Method.SET}, {Method.GET_RESP}, set(Method)], ids=["out", "in", "all"]
)
def test_mads_are_used_if_the_capture_spoilt_their_icrcs(sweep, change, methods):
    fabric = fabric_of(with_icrc(packet, change) if packet.mad.method in methods else packet for packet in sweep)
    assert describe_graph(fabric) == (NODES, LINKS)
    assert not any("left out" in message for message in list_messages(fabric, "mad.damaged"))
