"""What a picture of a fabric shows, whoever draws it: boxes in tiers, and lines between them."""

from collections import Counter
from dataclasses import dataclass, field

import networkx as nx

from ibwire.cli.render.style import printable
from ibwire.fabric import Edge, Fabric, Vertex
from ibwire.units import counted

# In a larger fabric, the adapters that hang on the same switches are drawn as one box.
MOST_BOXES = 200

INK, SLOW = "#52606d", "#c2410c"
_FILLS = {"switch": "#dbeafe", "adapter": "#f1f5f9", "router": "#dcfce7", "unknown": "#ffffff"}


@dataclass(eq=False)
class Box:
    lines: list[str]
    detail: str
    fill: str
    is_local: bool = False
    is_unknown: bool = False
    # Counted from the bottom.
    tier: int = 0


@dataclass(eq=False)
class Line:
    ends: tuple[Box, Box]
    edges: list[Edge] = field(default_factory=list)
    is_slow: bool = False

    @property
    def label(self) -> str:
        rates = Counter(str(link.rate or "?") for edge in self.edges for link in edge.links)
        return ", ".join(f"{rate} ({count})" if count > 1 else rate for rate, count in rates.items())

    @property
    def detail(self) -> str:
        return printable("; ".join(f"{link} {link.rate or ''}".strip() for edge in self.edges for link in edge.links))

    @property
    def weight(self) -> int:
        return min(4, sum(len(edge.links) for edge in self.edges))


def sketch(fabric: Fabric, *, everything: bool) -> tuple[list[Box], list[Line]]:
    graph = fabric.graph()
    roles = {manager.port.node.vertex: f"SM {manager.state or ''}".strip() for manager in fabric.subnet_managers}
    groups: dict[object, list[Vertex]] = {}
    is_large = not everything and len(graph) > MOST_BOXES
    for vertex in fabric.vertices:
        is_plain = vertex.type == "adapter" and not vertex.is_local and vertex not in roles
        groups.setdefault(frozenset(graph[vertex]) if is_large and is_plain else vertex, []).append(vertex)
    boxes: dict[Vertex, Box] = {}
    for group in groups.values():
        boxes |= dict.fromkeys(group, _box(group[0], roles.get(group[0])) if len(group) == 1 else _crowd(group))
    for component in nx.connected_components(graph):
        for vertex, tier in _tiers(graph, sorted(component, key=str)).items():
            boxes[vertex].tier = tier
    lines: dict[tuple[Box, Box], Line] = {}
    for edge in fabric.edges:
        one, other = (boxes[port.node.vertex] for port in edge.links[0].ports)
        ends = (one, other) if one.tier >= other.tier else (other, one)
        line = lines.setdefault(ends, Line(ends))
        line.edges.append(edge)
        line.is_slow |= any(link.is_slow for link in edge.links)
    return list(dict.fromkeys(boxes.values())), list(lines.values())


def _tiers(graph: "nx.Graph[Vertex]", members: list[Vertex]) -> dict[Vertex, int]:
    """A fat tree stands on its adapters. Any other shape hangs from its best-connected switch."""
    hosts = [vertex for vertex in members if vertex.type != "switch"]
    tiers = {vertex: tier for tier, layer in enumerate(nx.bfs_layers(graph, hosts)) for vertex in layer}
    if tiers and not any(one is not other and tiers[one] == tiers[other] > 0 for one, other in graph.edges(members)):
        return tiers
    layers = list(nx.bfs_layers(graph, [max(members, key=lambda vertex: len(graph[vertex]))]))
    return {vertex: tier for tier, layer in enumerate(reversed(layers)) for vertex in layer}


def _box(vertex: Vertex, role: str | None) -> Box:
    lids = [str(port.lid) for node in vertex.subvertices for port in node.ports.values() if port.lid]
    lines = [printable(vertex._label), f"LID {', '.join(lids[:3]) or 'unknown'}" + ", …" * (len(lids) > 3)]
    lines += [counted(len(vertex.subvertices), "node")] * (len(vertex.subvertices) > 1)
    lines += [", ".join(notes)] if (notes := [note for note in (role, vertex.is_local and "local") if note]) else []
    detail = f"{vertex.type} {vertex.guid or 'of unknown GUID'}"
    return Box(lines, detail, _FILLS[vertex.type], bool(vertex.is_local), vertex.guid is None)


def _crowd(vertices: list[Vertex]) -> Box:
    return Box(
        [counted(len(vertices), "adapter")], printable(", ".join(each._label for each in vertices)), _FILLS["adapter"]
    )
