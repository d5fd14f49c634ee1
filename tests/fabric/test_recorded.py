"""OpenSM's and infiniband-diags' traffic, against what those tools printed of the same fabrics."""

import re
from itertools import permutations
from pathlib import Path

import networkx as nx
import numpy as np
import pytest

import ibwire
from ibwire.values import LID

from support import SHARED, needs_shared
from support.fabrics import (
    IRREGULAR,
    SMALL,
    both_fabrics,
    describe_graph,
    describe_tables,
    list_fault_codes,
    list_messages,
    load_fabric,
    parse_ibnetdiscover,
    parse_ibroute,
)
from support.in_process import ibwire_in_process


def read_tool_output(recording, name):
    return Path(recording.text(name)).read_text()


@pytest.fixture(scope="module")
def irregular():
    return load_fabric(IRREGULAR.sweep)


@both_fabrics
def test_a_sweep_alone_gives_the_fabric_and_its_tables(recording):
    fabric = load_fabric(recording.sweep)
    assert describe_graph(fabric) == parse_ibnetdiscover(read_tool_output(recording, "ibnetdiscover"))
    assert describe_tables(fabric) == parse_ibroute(read_tool_output(recording, "ibroute"))
    assert list_fault_codes(fabric) <= {"link.slow", "link.below_supported"}


@both_fabrics
def test_a_later_capture_gives_the_fabric_as_it_became_in_whichever_order_they_are_named(recording):
    fabric = load_fabric(recording.capture("link-down"), recording.sweep)
    assert describe_graph(fabric) == parse_ibnetdiscover(read_tool_output(recording, "after-link-down.ibnetdiscover"))
    assert describe_tables(fabric) == parse_ibroute(read_tool_output(recording, "after-link-down.ibroute"))
    assert list_fault_codes(fabric) <= {"link.slow", "link.below_supported", "link.down", "trap.sent"}
    (down,) = [finding for finding in fabric.findings if finding.code == "link.down"]
    ends = {"leaf2[5]", "spine2[2]"} if recording is SMALL else {"east[7]", "west[3]"}
    assert set(re.findall(r"\w+\[\d+\]", down.message)) == ends
    assert set(down.files) == {recording.capture("link-down")}


@both_fabrics
def test_traps_name_their_switches(recording):
    nodes, _ = parse_ibnetdiscover(read_tool_output(recording, "ibnetdiscover"))
    names = ["leaf2", "spine2"] if recording is SMALL else ["east", "west"]
    guids = [f"{guid:#018x}" for name in names for guid, node in nodes.items() if node[1] == name]
    alone = load_fabric(recording.capture("link-down"))
    assert [message.split()[0] for message in list_messages(alone, "trap.sent")] == guids
    assert not list_messages(alone, "link.down")
    named = load_fabric(recording.capture("link-down"), recording.text("ibnetdiscover"))
    assert [message.split()[0] for message in list_messages(named, "trap.sent")] == names
    assert len(list_messages(named, "link.down")) == 1


@needs_shared
def test_error_counters_show_though_they_were_reset():
    fabric = load_fabric(SMALL.capture("diags"))
    (errors,) = list_messages(fabric, "port.errors")
    assert errors.startswith("leaf1[2]")
    assert re.findall(r" ([\d,]*\d)", errors) == ["1,234", "5", "77", "42"]
    assert "900,000" in list_messages(fabric, "port.wait")[0]
    assert describe_tables(fabric) == parse_ibroute(read_tool_output(SMALL, "ibroute"))
    assert list_fault_codes(fabric) == {"port.errors", "link.slow", "link.below_supported", "graph.partial"}


def test_diagnostics_on_the_irregular_fabric():
    fabric = load_fabric(IRREGULAR.capture("diags"))
    assert describe_graph(fabric) == parse_ibnetdiscover(read_tool_output(IRREGULAR, "ibnetdiscover"))
    assert {message.split(",")[0] for message in list_messages(fabric, "port.errors")} == {
        "tail[1]",
        "east[4]",
        "annex (rack 7)",
    }
    unanswered = list_messages(fabric, "query.unanswered")
    assert any(
        "0,1,3" in each and "annex (rack 7), and the path leaves by its port 3, which is down" in each
        for each in unanswered
    )
    assert any("LID 999" in each and "annex (rack 7)" in each for each in unanswered)
    assert [str(node) for node in fabric.subvertices if node.is_local] == ["login"]


@needs_shared
def test_ibnetdiscovers_own_traffic_gives_what_it_printed():
    assert describe_graph(load_fabric(SMALL.capture("ibnetdiscover"))) == parse_ibnetdiscover(
        read_tool_output(SMALL, "ibnetdiscover")
    )


@needs_shared
def test_slow_links_and_one_line_for_a_fabric_that_could_all_run_faster():
    fabric = load_fabric(SMALL.sweep)
    slow = {str(link) for link in fabric.links if link.is_slow}
    assert slow == {"leaf2[1] - host03[1]", "leaf2[3] - host05[1]", "leaf3[2] - host07[1]", "leaf3[4] - spine2[3]"}
    assert (len(list_messages(fabric, "link.slow")), len(list_messages(fabric, "link.all_below_supported"))) == (4, 1)
    assert not list_messages(fabric, "link.below_supported")


@needs_shared
def test_polls_of_a_real_subnet_manager():
    fabric = load_fabric(SHARED / "public/ib-wireshark-wiki-sample.pcap")
    (manager,) = fabric.subnet_managers
    assert (manager.state, manager.port.guid) == ("master", 0x0002C9020020B4DD)
    assert sorted([port.number for port in link.ports] for link in fabric.links) == [[3, 1], [6, 2]]
    assert list_fault_codes(fabric) == {"graph.partial", "graph.ambiguous"}


def test_subnet_managers_and_the_capture_point(irregular):
    later = load_fabric(IRREGULAR.capture("link-down"), IRREGULAR.sweep)
    managers = [(str(each.port.node), each.state) for each in later.subnet_managers]
    assert managers == [("sm1", "master"), ("sm2", "standby")]
    assert {str(vertex): vertex.is_local for vertex in irregular.vertices if vertex.is_local is not False} == {
        "sm1": True
    }


def test_vertices_group_the_nodes_of_one_system(irregular):
    core = irregular.vertex("core-b")
    assert [node.name for node in core.subvertices] == ["core-a", "core-b"]
    assert core is irregular.vertex(LID(4)) is irregular.vertex("0x0200000003000a00") is irregular.vertex("core")
    assert len(irregular.edge("gpu01", core).links) == 2
    assert irregular.edge("gpu01 mlx5_0", "core-b", subvertices=True) is None
    inside = irregular.edge("core-a", "core-b", subvertices=True)
    assert inside is irregular.edge("core-b", "core-a", subvertices=True)
    assert (inside.links, inside.bandwidth) == (irregular.edge(core, core).links, 1200 * 10**9)
    assert (len(irregular.graph()), len(irregular.graph(subvertices=True))) == (12, 14)
    assert irregular.graph()[core][irregular.vertex("west")] == {"bandwidth": 132e9}
    for key in ("core", "nobody", LID(999)):
        with pytest.raises(ibwire.UnknownNameError):
            irregular.subvertex(key)


@pytest.mark.parametrize("key", ["0200:0000:0300:0c00", "0200000003000C00", "200:0:300:c00", "0x200000003000c00"])
def test_a_guid_in_any_spelling(irregular, key):
    assert irregular.vertex(key).name == "west"


@pytest.mark.parametrize("lids", [(2, 0xC000), (0xFFFF, 2), (2, 0)])
def test_a_route_is_between_unicast_lids(irregular, lids):
    with pytest.raises(ValueError, match="a route is between unicast LIDs"):
        irregular.route(*lids)


@pytest.mark.parametrize("name", ["sweep", "link-down"])
def test_networkx_can_save_the_graph(name, tmp_path):
    fabric = load_fabric(IRREGULAR.capture(name))
    nx.write_graphml(fabric.graph(), tmp_path / "fabric.graphml")
    again = nx.read_graphml(tmp_path / "fabric.graphml")
    assert {fabric.vertex(guid) for _, guid in again.nodes(data="guid")} == set(fabric.vertices)
    assert again.size("bandwidth") == sum(edge.bandwidth for edge in fabric.edges)


@needs_shared
def test_a_link_that_was_not_looked_for_is_unknown():
    matrix = load_fabric(SMALL.capture("diags")).physical_matrix(["spine1", "leaf1", "host02"])
    assert np.isnan(matrix[~np.eye(3, dtype=bool)]).all()


def test_the_physical_matrix_is_the_graphs(irregular):
    assert (
        np.nan_to_num(irregular.physical_matrix()) == nx.to_numpy_array(irregular.graph(), weight="bandwidth")
    ).all()
    assert irregular.physical_matrix(["core", "west", "tail"])[1].tolist() == [132e9, 0, 0]


@pytest.mark.parametrize("later", [False, True])
def test_routes_agree_with_ibtracert(later):
    fabric = load_fabric(*[IRREGULAR.capture("link-down")] * later, IRREGULAR.sweep)
    traces = read_tool_output(IRREGULAR, "after-link-down." * later + "ibtracert").split("$ ibtracert ")[1:]
    assert traces
    for trace in traces:
        hops = fabric.route(*map(int, trace.split()[:2])).hops
        ours = [(str(hop.out_port.number), str(hop.in_port.number), hop.in_port.node.name) for hop in hops]
        assert ours == re.findall(r'^\[(\d+)\] -> .*\}\[(\d+)\] .*"(.*)"', trace, re.MULTILINE)


def test_partitions_block_limited_members(irregular):
    gpu, other_gpu, store, relic, login = 16, 18, 14, 20, 12
    outcomes = [irregular.route(gpu, lid).outcome for lid in (other_gpu, store, relic, login)]
    assert outcomes == ["blocked", "arrives", "blocked", "arrives"]


@pytest.mark.parametrize("name", ["sweep", "link-down", "diags"])
def test_the_logical_matrix_is_the_best_of_the_routes(name):
    fabric = load_fabric(IRREGULAR.capture(name))
    matrix = fabric.logical_matrix(subvertices=True)
    for (row, one), (column, other) in permutations(enumerate(fabric.subvertices), 2):
        routes = [fabric.route(source, destination) for source in one.lids for destination in other.lids]
        otherwise = np.nan if any(route.outcome == "unknown" for route in routes) else 0
        np.testing.assert_equal(matrix[row, column], max(route.bandwidth or 0 for route in routes) or otherwise)


@both_fabrics
def test_an_anonymised_sweep_gives_the_same_graph_under_new_names(recording, tmp_path):
    done = ibwire_in_process("rewrite", recording.sweep, tmp_path / "out.pcap", "--anonymize")
    assert done.returncode == 0, done.stderr
    before, after = load_fabric(recording.sweep), ibwire.topology(tmp_path / "out.pcap")
    assert nx.is_isomorphic(*map(by_port, (before, after)), node_match=dict.__eq__, edge_match=dict.__eq__)
    for attribute in ("guid", "name"):
        old, new = ({getattr(node, attribute) for node in each.subvertices} for each in (before, after))
        assert len(old) == len(new)
        assert not old & new
    assert [finding.code for finding in before.findings] == [finding.code for finding in after.findings]


def by_port(fabric):
    graph = nx.Graph()
    for node in fabric.subvertices:
        graph.add_node(node, type=node.type, is_local=node.is_local)
        graph.add_edge(node, node.vertex)
    for link in fabric.links:
        graph.add_edge(*link.ports, rate=link.rate)
        for port in link.ports:
            graph.add_edge(port, port.node, number=port.number)
    return graph
