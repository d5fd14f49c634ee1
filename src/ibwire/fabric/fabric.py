"""`Fabric`, the result of `ibwire.topology`: lookups, graphs, matrices and routes."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any

from ibwire.errors import UnknownNameError
from ibwire.fabric import routes
from ibwire.fabric.model import Edge, Link, Node, Port, SubnetManager, Vertex, list_links
from ibwire.findings import Finding
from ibwire.values import GUID, LID

if TYPE_CHECKING:
    import networkx as nx

    from ibwire.fabric.matrices import Matrix

# A name, a GUID as a number or as text, or a `LID`.
Key = Vertex | Node | str | int
_MAX_GUIDS_SHOWN = 8


class Fabric:
    """A fabric as it was last seen, with its findings. Switches come first, then the other nodes, each by name."""

    def __init__(self, nodes: Iterable[Node], managers: Iterable[SubnetManager], findings: Iterable[Finding]) -> None:
        systems: dict[GUID | Node, list[Node]] = defaultdict(list)
        for node in sorted(nodes, key=_make_sort_key):
            node.ports = dict(sorted(node.ports.items()))
            systems[node.system_guid or node].append(node)
        plain = [Vertex(tuple(members)) for members in systems.values()]
        self.vertices = tuple(map(Vertex, (vertex.subvertices for vertex in plain), _make_suffixes(plain)))
        self.subvertices = tuple(node for vertex in self.vertices for node in vertex.subvertices)
        for node, suffix in zip(self.subvertices, _make_suffixes(self.subvertices), strict=True):
            node._suffix = suffix
        for vertex in self.vertices:
            for node in vertex.subvertices:
                node.vertex = vertex
        rank = {node: index for index, node in enumerate(self.subvertices)}
        for link in list_links(self.subvertices):
            one, other = link.ports
            if (rank[other.node], other.number) < (rank[one.node], one.number):
                link.ports = other, one
        self.links = tuple(list_links(self.subvertices))
        self._edges = _group_links(self.links, lambda port: port.node.vertex)
        self.edges = tuple(self._edges.values())
        self.subnet_managers, self.findings = tuple(managers), tuple(findings)

    def subvertex(self, key: Key) -> Node:
        """Return the node with this name, GUID, port GUID or `LID`."""
        if isinstance(key, Node):
            return key
        found = key.subvertices if isinstance(key, Vertex) else self._find_nodes(key)
        if len(found) > 1:
            guids = _join_guids([str(node.guid) for node in found])
            raise UnknownNameError(f"{key!r} is several nodes; give a GUID: {guids}")
        return found[0]

    def vertex(self, key: Key) -> Vertex:
        """Return the vertex with this name or GUID, or the vertex of the node that `key` names."""
        if isinstance(key, Vertex | Node):
            return key if isinstance(key, Vertex) else key.vertex
        first, *others = {node.vertex for node in self._find_nodes(key)}
        if others:
            guids = _join_guids(sorted(str(vertex.guid) for vertex in (first, *others)))
            raise UnknownNameError(f"{key!r} is several vertices; give a GUID: {guids}")
        return first

    def edge(self, one: Key, other: Key, *, subvertices: bool = False) -> Edge | None:
        """Return the edge between two vertices, or None if no link is known. Either order gives the same object."""
        find, edges = (self.subvertex, self._subedges) if subvertices else (self.vertex, self._edges)
        return edges.get(frozenset((find(one), find(other))))

    def graph(self, *, subvertices: bool = False) -> nx.Graph[Any]:
        """Return a new NetworkX graph of `Vertex` or `Node` objects, with attributes that GraphML can hold."""
        import networkx as nx

        graph: nx.Graph[Any] = nx.Graph()
        for member in self._select_members(None, subvertices):
            guid = member.guid and str(member.guid)
            facts = {"guid": guid, "name": member.name, "type": member.type, "is_local": member.is_local}
            graph.add_node(member, **{name: fact for name, fact in facts.items() if fact is not None})
        for edge in (self._subedges if subvertices else self._edges).values():
            graph.add_edge(*edge.ends, bandwidth=float(edge.bandwidth or math.nan))
        return graph

    def physical_matrix(self, among: Iterable[Key] | None = None, *, subvertices: bool = False) -> Matrix:
        """Return each edge's bandwidth in bits per second: 0 for no edge, NaN where that is not known.

        Rows and columns are in the order of `among`, or of all vertices.
        """
        from ibwire.fabric.matrices import build_physical_matrix

        return build_physical_matrix(
            self._select_members(among, subvertices), (self._subedges if subvertices else self._edges).values()
        )

    def logical_matrix(self, among: Iterable[Key] | None = None, *, subvertices: bool = False) -> Matrix:
        """Return the bandwidth of the best route from each row's vertex to each column's, in bits per second."""
        from ibwire.fabric.matrices import build_logical_matrix

        return build_logical_matrix(self._select_members(among, subvertices), self.subvertices, self._by_lid)

    def route(self, source: int, destination: int) -> routes.Route:
        """Return the route from one unicast LID to another."""
        return routes.find_route(routes.parse_unicast_lid(source), routes.parse_unicast_lid(destination), self._by_lid)

    def _select_members(self, among: Iterable[Key] | None, subvertices: bool) -> Sequence[Vertex] | Sequence[Node]:
        if among is None:
            return self.subvertices if subvertices else self.vertices
        members = [self.subvertex(key) for key in among] if subvertices else [self.vertex(key) for key in among]
        if len(set(members)) < len(members):
            raise ValueError("a matrix has one row for each vertex, and one is named twice")
        return members

    def _find_nodes(self, key: str | int) -> Sequence[Node]:
        if isinstance(key, LID):
            found = [self._by_lid[key].node] if key in self._by_lid else None
        elif not (found := self._index.get(key)) and isinstance(key, str):
            with suppress(ValueError):
                found = self._index.get(GUID(key))
        if not found:
            raise UnknownNameError(f"no node is known by {key!r}; give a name, a GUID or an ibwire.values.LID")
        return found

    @cached_property
    def _index(self) -> dict[str | int | None, list[Node]]:
        index: dict[str | int | None, list[Node]] = {}
        for node in self.subvertices:
            for key in {node.name, node.guid, *(port.guid for port in node.ports.values())}:
                index.setdefault(key, []).append(node)
        for vertex in self.vertices:
            for key in (vertex.name, vertex.guid):
                index.setdefault(key, list(vertex.subvertices))
        return index

    @cached_property
    def _by_lid(self) -> dict[int, Port]:
        return {lid: port for node in self.subvertices for port in node.ports.values() for lid in port.lids}

    @cached_property
    def _subedges(self) -> dict[frozenset[Vertex | Node], Edge]:
        return _group_links(self.links, lambda port: port.node)

    def __repr__(self) -> str:
        return f"<Fabric of {len(self.vertices):,} vertices and {len(self.edges):,} edges>"


def _make_suffixes(members: Sequence[Vertex] | Sequence[Node]) -> Iterator[str]:
    """Yield a suffix that makes each member's `str` unique, since NetworkX's writers merge those that are equal."""
    labels = Counter(member._label for member in members)
    taken, numbers = set(labels), count(1)
    for member in members:
        suffix = ""
        if labels[member._label] > 1:
            suffix = f" ({member.guid})" if member.guid else ""
            while member._label + suffix in taken:
                suffix = f" #{next(numbers)}"
            taken.add(member._label + suffix)
        yield suffix


def _group_links(links: Iterable[Link], get_end: Callable[[Port], Any]) -> dict[frozenset[Vertex | Node], Edge]:
    bundles = defaultdict(list)
    for link in links:
        bundles[get_end(link.ports[0]), get_end(link.ports[1])].append(link)
    return {frozenset(ends): Edge(ends, tuple(bundle)) for ends, bundle in bundles.items()}


def _make_sort_key(node: Node) -> tuple[bool, str, int]:
    """Return a key that puts switches first, and leaf2 before leaf10."""
    return node.type != "switch", re.sub(r"[0-9]+", lambda digits: digits[0].zfill(8), str(node)), node.guid or 0


def _join_guids(guids: list[str]) -> str:
    more = len(guids) - _MAX_GUIDS_SHOWN
    return ", ".join(guids[:_MAX_GUIDS_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
