"""Finds the hosts that work together, and their pattern, from who sends how much to whom."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ibwire.analysis.arrays import max_by_group, sum_by_group
from ibwire.analysis.jobs.report import Pattern
from ibwire.table.columns import Bools, Ints

if TYPE_CHECKING:
    import networkx as nx

_MIN_HOSTS, _MIN_MESSAGES = 3, 4
# An edge with under this share of the bytes of its hosts' largest carries control messages.
_CONTROL_SHARE = 1 / 16
# Amounts that a collective makes equal are within this factor, though the capture cuts it off.
_EQUAL = 1.5
# In all-to-all, at least this share of the pairs of hosts exchange data.
_COMPLETE = 0.9


class Edges(NamedTuple):
    """An item for each pair of a sending and a receiving host."""

    src: Ints
    dst: Ints
    bytes: Ints
    messages: Ints
    is_nccl: Bools


class Group(NamedTuple):
    """The hosts of one job."""

    hosts: list[int]
    # Indexes into `Edges`.
    edges: list[int]
    pattern: Pattern | None
    # The hosts that may have peers which the capture lacks.
    boundary: set[int]
    # False if the capture does not prove the pattern. It is then not reported, but the delays are judged by it.
    is_pattern_known: bool = True


def find_groups(edges: Edges) -> Iterator[Group]:
    if not len(at := _select_edges(edges)):
        return
    import networkx as nx

    graph: nx.DiGraph[int] = nx.DiGraph()
    columns = (each[at].tolist() for each in (edges.src, edges.dst, edges.bytes, edges.is_nccl))
    for index, src, dst, size, is_nccl in zip(at.tolist(), *columns, strict=True):
        graph.add_edge(src, dst, index=index, bytes=size, is_nccl=is_nccl)
    for hosts in nx.weakly_connected_components(graph):
        whole = nx.DiGraph(graph.subgraph(hosts)) if len(hosts) < len(graph) else graph
        if nccl := [edge for edge, is_nccl in _get_values(whole, "is_nccl").items() if is_nccl]:
            own = nx.DiGraph(whole.edge_subgraph(nccl))
            for part in map(own.subgraph, nx.weakly_connected_components(own)):
                is_path = not nx.is_strongly_connected(part)
                yield _make_group(part, "ring" if is_path else _classify(part))
        elif cycles := [each for each in nx.strongly_connected_components(whole) if len(each) >= _MIN_HOSTS]:
            yield from filter(
                None, (_find_pattern(whole if each == hosts else whole.subgraph(each)) for each in cycles)
            )
        elif len(hosts) >= _MIN_HOSTS and _is_balanced(whole) and nx.is_directed_acyclic_graph(whole):
            yield _make_group(whole, None)


def _select_edges(edges: Edges) -> Ints:
    """Return the edges of data, at a host that both sends and receives data and has several peers."""
    hosts = np.concatenate([edges.src, edges.dst])
    size = int(hosts.max(initial=0)) + 1
    largest = max_by_group(hosts, size, np.tile(edges.bytes, 2))
    is_data = edges.bytes > _CONTROL_SHARE * np.minimum(largest[edges.src], largest[edges.dst])
    at = np.flatnonzero(is_data & (edges.messages >= _MIN_MESSAGES) & (edges.src != edges.dst))
    src, dst = edges.src[at], edges.dst[at]
    peers = sum_by_group(np.unique(np.concatenate([src * size + dst, dst * size + src])) // size, size)
    relays = (sum_by_group(src, size) > 0) & (sum_by_group(dst, size) > 0) & (peers > 1)
    return np.union1d(at[relays[src] | relays[dst]], np.flatnonzero(edges.is_nccl))


def _find_pattern(graph: nx.DiGraph[int]) -> Group | None:
    """Return the job in a graph in which each host reaches every other. Storage may hide it among unequal edges."""
    import networkx as nx

    graph = _remove_servers(graph)
    if pattern := _classify(graph):
        return _make_group(graph, pattern)
    usual = median((sizes := _get_values(graph, "bytes")).values())
    alike = graph.edge_subgraph(edge for edge, size in sizes.items() if _is_equal(size, usual))
    part = graph.subgraph(max(nx.strongly_connected_components(alike), key=len, default=set()))
    if len(part) >= _MIN_HOSTS and (pattern := _classify(part)):
        return _make_group(part, pattern)
    return _make_group(graph, None) if _is_balanced(graph) else None


def _remove_servers(graph: nx.DiGraph[int]) -> nx.DiGraph[int]:
    """Return a ring without the hosts that exchange data both ways with every one of its ranks."""
    import networkx as nx

    one_way = graph.edge_subgraph(edge for edge in graph.edges if not graph.has_edge(*edge[::-1]))
    ring: set[int] = max(nx.strongly_connected_components(one_way), key=len, default=set())
    servers = {host for host in graph if ring <= set(graph.successors(host))}
    return graph.subgraph(ring) if len(ring) >= _MIN_HOSTS and len(ring | servers) == len(graph) > len(ring) else graph


def _classify(graph: nx.DiGraph[int]) -> Pattern | None:
    """Return the pattern of a graph in which each host reaches every other."""
    count, sizes = len(graph), _get_values(graph, "bytes")
    if count > 2 and len(sizes) >= _COMPLETE * count * (count - 1):
        return "all-to-all"
    # In a single ring, a rank that stops early has received much more than it sent.
    is_single_ring = len(sizes) == count > 2
    if not _is_balanced(graph, exceptions=is_single_ring):
        return None
    if is_single_ring:
        return "ring"
    if not all(_is_equal(size, sizes.get((dst, src), 0)) for (src, dst), size in sizes.items()):
        return "ring"
    # Every edge carries as much both ways: one tree or two, or rings in both directions.
    degrees = {degree for _, degree in graph.out_degree}
    if degrees == {2}:
        return "ring"
    is_even = max(sizes.values()) <= 2 * _EQUAL * min(sizes.values())
    return "tree" if is_even and min(degrees) <= 2 and len(sizes) <= 4 * (count - 1) else None


def _get_values(graph: nx.DiGraph[int], name: str) -> dict[tuple[int, int], int]:
    return {edge: values[name] for edge, values in graph.edges.items()}


def _is_equal(one: float, other: float) -> bool:
    return max(one, other) <= _EQUAL * min(one, other)


def _is_balanced(graph: nx.DiGraph[int], exceptions: int = 0) -> bool:
    """Return whether some hosts both send and receive, and each of those sends as much as it receives."""
    sent, received = dict(graph.out_degree(weight="bytes")), dict(graph.in_degree(weight="bytes"))
    relays = [host for host in graph if sent[host] and received[host]]
    return bool(relays) and sum(not _is_equal(sent[host], received[host]) for host in relays) <= exceptions


def _make_group(graph: nx.DiGraph[int], pattern: Pattern | None) -> Group:
    boundary = {host for host in graph if not (graph.in_degree[host] and graph.out_degree[host])}
    # A tap at one host shows a star.
    if centers := [host for host, degree in graph.degree if degree == graph.number_of_edges()]:
        boundary = set(graph) - set(centers[: len(graph) > 2])
    return Group(sorted(graph), sorted(_get_values(graph, "index").values()), pattern, boundary)
