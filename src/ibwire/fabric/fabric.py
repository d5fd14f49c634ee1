"""A finished fabric, and the questions that it answers."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any

from ibwire.errors import UnknownNameError
from ibwire.fabric import routes
from ibwire.fabric.evidence import some_of
from ibwire.fabric.model import Edge, Link, Node, Port, SubnetManager, Vertex, links_of
from ibwire.findings import Finding
from ibwire.values import GUID, LID

if TYPE_CHECKING:
    import networkx as nx

    from ibwire.fabric.matrices import Matrix

# A name, a GUID as a number or as text, or a `LID`.
Key = Vertex | Node | str | int


class Fabric:
    """What `ibwire.topology` returns: the fabric as it was last seen. Switches come first, then names in order."""

    def __init__(self, nodes: Iterable[Node], managers: Iterable[SubnetManager], findings: Iterable[Finding]) -> None:
        systems: dict[GUID | Node, list[Node]] = defaultdict(list)
        for node in sorted(nodes, key=_place_in_order):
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
        for link in links_of(self.subvertices):
            first, second = sorted(link.ports, key=lambda port: (rank[port.node], port.number))
            link.ports = first, second
        self.links = tuple(links_of(self.subvertices))
        self._edges = _edges(self.links, lambda port: port.node.vertex)
        self.edges = tuple(self._edges.values())
        self.subnet_managers, self.findings = tuple(managers), tuple(findings)

    def subvertex(self, key: Key) -> Node:
        """The node with this name, GUID, port GUID or `LID`."""
        if isinstance(key, Node):
            return key
        found = key.subvertices if isinstance(key, Vertex) else self._nodes_called(key)
        if len(found) > 1:
            raise UnknownNameError(f"{key!r} is several nodes; give a GUID: {some_of(node.guid for node in found)}")
        return found[0]

    def vertex(self, key: Key) -> Vertex:
        """The vertex with this name or GUID, or that of the node which has it."""
        if isinstance(key, Vertex | Node):
            return key if isinstance(key, Vertex) else key.vertex
        first, *others = {node.vertex for node in self._nodes_called(key)}
        if others:
            guids = some_of(sorted(str(vertex.guid) for vertex in (first, *others)))
            raise UnknownNameError(f"{key!r} is several vertices; give a GUID: {guids}")
        return first

    def edge(self, one: Key, other: Key, *, subvertices: bool = False) -> Edge | None:
        """The same object each time, in either order. None if no link between them is known."""
        find, edges = (self.subvertex, self._subedges) if subvertices else (self.vertex, self._edges)
        return edges.get(frozenset((find(one), find(other))))

    def graph(self, *, subvertices: bool = False) -> nx.Graph[Any]:
        """A new NetworkX graph of `Vertex` or `Node` objects. Its attributes are plain, so that files can hold them."""
        import networkx as nx

        graph: nx.Graph[Any] = nx.Graph()
        for member in self._members(None, subvertices):
            guid = member.guid and str(member.guid)
            facts = {"guid": guid, "name": member.name, "type": member.type, "is_local": member.is_local}
            graph.add_node(member, **{name: fact for name, fact in facts.items() if fact is not None})
        for edge in (self._subedges if subvertices else self._edges).values():
            graph.add_edge(*edge.ends, bandwidth=float(edge.bandwidth or math.nan))
        return graph

    def physical_matrix(self, among: Iterable[Key] | None = None, *, subvertices: bool = False) -> Matrix:
        """The bandwidth of each edge, in the order of `among` or of all vertices. NaN where there may be one."""
        from ibwire.fabric.matrices import physical

        return physical(self._members(among, subvertices), (self._subedges if subvertices else self._edges).values())

    def logical_matrix(self, among: Iterable[Key] | None = None, *, subvertices: bool = False) -> Matrix:
        """The bandwidth of the best route from a LID of the row's vertex to one of the column's."""
        from ibwire.fabric.matrices import logical

        return logical(self._members(among, subvertices), self.subvertices, self._by_lid)

    def route(self, source: int, destination: int) -> routes.Route:
        """From one unicast LID to another."""
        return routes.route(routes.unicast_lid(source), routes.unicast_lid(destination), self._by_lid)

    def _members(self, among: Iterable[Key] | None, subvertices: bool) -> Sequence[Vertex] | Sequence[Node]:
        if among is None:
            return self.subvertices if subvertices else self.vertices
        members = [self.subvertex(key) for key in among] if subvertices else [self.vertex(key) for key in among]
        if len(set(members)) < len(members):
            raise ValueError("a matrix has one row for each vertex, and one is named twice")
        return members

    def _nodes_called(self, key: str | int) -> Sequence[Node]:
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
        return _edges(self.links, lambda port: port.node)

    def __repr__(self) -> str:
        return f"<Fabric of {len(self.vertices):,} vertices and {len(self.edges):,} edges>"


def _make_suffixes(members: Sequence[Vertex] | Sequence[Node]) -> Iterator[str]:
    """Yield what makes each one's `str` unique, since NetworkX's writers merge nodes whose `str` is the same."""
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


def _edges(links: Iterable[Link], end_of: Any) -> dict[frozenset[Vertex | Node], Edge]:
    bundles = defaultdict(list)
    for link in links:
        bundles[end_of(link.ports[0]), end_of(link.ports[1])].append(link)
    return {frozenset(ends): Edge(ends, tuple(bundle)) for ends, bundle in bundles.items()}


def _place_in_order(node: Node) -> tuple[bool, str, int]:
    """leaf2 comes before leaf10."""
    return node.type != "switch", re.sub(r"[0-9]+", lambda digits: digits[0].zfill(8), str(node)), node.guid or 0
