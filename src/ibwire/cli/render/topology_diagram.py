"""A fabric as a diagram of boxes in tiers and lines between them: in DOT, in SVG, or drawn by Graphviz."""

import shutil
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from itertools import groupby
from statistics import fmean

import networkx as nx

from ibwire.errors import Error
from ibwire.fabric import Edge, Fabric, Vertex
from ibwire.style import escape_unprintable
from ibwire.units import counted

# In a larger fabric, the adapters that are linked to the same switches are drawn as one box.
_MAX_BOXES = 200
# Graphviz takes minutes to lay out a fat tree with more.
_MAX_GRAPHVIZ_LINES = 1000

# Sizes in the SVG, in pixels.
_CHAR_WIDTH, _LINE_HEIGHT, _PADDING, _GAP, _MARGIN = 7.3, 15, 10, 24, 40
_MIN_TIER_DISTANCE = 150

_SORTING_PASSES = 3

_LINE_COLOR, _SLOW_COLOR = "#52606d", "#c2410c"
_FILLS = {"switch": "#dbeafe", "adapter": "#f1f5f9", "router": "#dcfce7", "unknown": "#ffffff"}


@dataclass(eq=False)
class Box:
    """A vertex, or a group of adapters, in a diagram. `lines` is its label and `detail` its tooltip."""

    lines: list[str]
    detail: str
    fill: str
    is_local: bool = False
    is_unknown: bool = False
    # The row in the diagram, from 0 at the bottom.
    tier: int = 0


@dataclass(eq=False)
class Line:
    """All the links between two boxes in a diagram."""

    ends: tuple[Box, Box]
    edges: list[Edge] = field(default_factory=list)
    is_slow: bool = False

    @property
    def label(self) -> str:
        rates = Counter(str(link.rate or "?") for edge in self.edges for link in edge.links)
        return ", ".join(f"{rate} ({count})" if count > 1 else rate for rate, count in rates.items())

    @property
    def detail(self) -> str:
        return escape_unprintable(
            "; ".join(f"{link} {link.rate or ''}".strip() for edge in self.edges for link in edge.links)
        )

    @property
    def weight(self) -> int:
        """The stroke width: the number of links, up to 4."""
        return min(4, sum(len(edge.links) for edge in self.edges))


def _build_diagram(fabric: Fabric, *, everything: bool) -> tuple[list[Box], list[Line]]:
    """Return the boxes and lines that show a fabric, in any format."""
    graph = fabric.graph()
    roles = {manager.port.node.vertex: f"SM {manager.state or ''}".strip() for manager in fabric.subnet_managers}
    groups: dict[object, list[Vertex]] = {}
    is_large = not everything and len(graph) > _MAX_BOXES
    for vertex in fabric.vertices:
        is_plain = vertex.type == "adapter" and not vertex.is_local and vertex not in roles
        groups.setdefault(frozenset(graph[vertex]) if is_large and is_plain else vertex, []).append(vertex)
    boxes: dict[Vertex, Box] = {}
    for group in groups.values():
        boxes |= dict.fromkeys(
            group, _make_box(group[0], roles.get(group[0])) if len(group) == 1 else _make_group_box(group)
        )
    for component in nx.connected_components(graph):
        for vertex, tier in _assign_tiers(graph, sorted(component, key=str)).items():
            boxes[vertex].tier = tier
    lines: dict[tuple[Box, Box], Line] = {}
    for edge in fabric.edges:
        one, other = (boxes[port.node.vertex] for port in edge.links[0].ports)
        ends = (one, other) if one.tier >= other.tier else (other, one)
        line = lines.setdefault(ends, Line(ends))
        line.edges.append(edge)
        line.is_slow |= any(link.is_slow for link in edge.links)
    return list(dict.fromkeys(boxes.values())), list(lines.values())


def _assign_tiers(graph: "nx.Graph[Vertex]", members: list[Vertex]) -> dict[Vertex, int]:
    """Return the tier of each vertex of one connected component, from 0 at the bottom.

    A fat tree has its adapters at the bottom. Any other shape has its best-connected switch at the top.
    """
    hosts = [vertex for vertex in members if vertex.type != "switch"]
    tiers = {vertex: tier for tier, layer in enumerate(nx.bfs_layers(graph, hosts)) for vertex in layer}
    if tiers and not any(one is not other and tiers[one] == tiers[other] > 0 for one, other in graph.edges(members)):
        return tiers
    layers = list(nx.bfs_layers(graph, [max(members, key=lambda vertex: len(graph[vertex]))]))
    return {vertex: tier for tier, layer in enumerate(reversed(layers)) for vertex in layer}


def _make_box(vertex: Vertex, role: str | None) -> Box:
    lids = [str(port.lid) for node in vertex.subvertices for port in node.ports.values() if port.lid]
    lines = [escape_unprintable(vertex._label), f"LID {', '.join(lids[:3]) or 'unknown'}" + ", …" * (len(lids) > 3)]
    lines += [counted(len(vertex.subvertices), "node")] * (len(vertex.subvertices) > 1)
    lines += [", ".join(notes)] if (notes := [note for note in (role, vertex.is_local and "local") if note]) else []
    detail = f"{vertex.type} {vertex.guid or 'of unknown GUID'}"
    return Box(lines, detail, _FILLS[vertex.type], bool(vertex.is_local), vertex.guid is None)


def _make_group_box(vertices: list[Vertex]) -> Box:
    return Box(
        [counted(len(vertices), "adapter")],
        escape_unprintable(", ".join(each._label for each in vertices)),
        _FILLS["adapter"],
    )


def format_dot(fabric: Fabric, *, everything: bool = True) -> Iterator[str]:
    """Yield the diagram as lines of Graphviz's DOT language."""
    boxes, lines = _build_diagram(fabric, everything=everything)
    names = {box: f"n{index}" for index, box in enumerate(boxes)}
    yield "graph fabric {"
    yield "  graph [ranksep=1];"
    yield f'  node [shape=box, fontname="sans-serif", fontsize=11, color="{_LINE_COLOR}"];'
    yield f'  edge [fontname="sans-serif", fontsize=9, color="{_LINE_COLOR}", fontcolor="{_LINE_COLOR}"];'
    for box, name in names.items():
        attributes = f'style="rounded,filled{",dashed" * box.is_unknown}", fillcolor="{box.fill}"'
        attributes += ", penwidth=2" * box.is_local
        yield f"  {name} [label={_quote_dot(*box.lines)}, tooltip={_quote_dot(box.detail)}, {attributes}];"
    for _, tier in groupby(sorted(boxes, key=lambda box: box.tier), lambda box: box.tier):
        yield f"  {{ rank=same; {' '.join(f'{names[box]};' for box in tier)} }}"
    for line in lines:
        attributes = f"penwidth={line.weight}" + f', color="{_SLOW_COLOR}", fontcolor="{_SLOW_COLOR}"' * line.is_slow
        ends = " -- ".join(names[box] for box in line.ends)
        yield f"  {ends} [label={_quote_dot(line.label)}, tooltip={_quote_dot(line.detail[:1000])}, {attributes}];"
    yield "}"


def draw_with_graphviz(fabric: Fabric, image_type: str, *, everything: bool) -> bytes:
    """Run Graphviz's `dot`, and return the diagram as "png" or "pdf"."""
    program = shutil.which("dot")
    if not program:
        raise Error(
            f"{image_type.upper()} needs Graphviz's `dot`, which is not on the PATH. SVG needs nothing: -o fabric.svg"
        )
    text = list(format_dot(fabric, everything=everything))
    if len(_build_diagram(fabric, everything=everything)[1]) > _MAX_GRAPHVIZ_LINES:
        raise Error(
            f"{image_type.upper()} is limited to {_MAX_GRAPHVIZ_LINES:,} edges. SVG has no limit: -o fabric.svg"
        )
    done = subprocess.run([program, f"-T{image_type}"], input="\n".join(text).encode(), capture_output=True)
    if done.returncode:
        raise Error(f"Graphviz failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def _quote_dot(*lines: str) -> str:
    """Return the lines as one DOT string, with backslashes and ampersands escaped since Graphviz expands both."""
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped) + '"'


_Centers = dict[Box, tuple[float, float]]


def format_svg(fabric: Fabric, *, everything: bool) -> Iterator[str]:
    """Yield the diagram as lines of SVG. Each box and line has its details as a tooltip."""
    boxes, lines = _build_diagram(fabric, everything=everything)
    tiers = _sort_tiers(boxes, lines)
    inner_width = max((sum(_measure_width(box) + _GAP for box in tier) for tier in tiers), default=0)
    tier_distance = max(_MIN_TIER_DISTANCE, inner_width / 12)
    width, height = inner_width + 2 * _MARGIN, tier_distance * max(0, len(tiers) - 1) + 4 * _MARGIN
    centers: _Centers = {}
    for level, tier in enumerate(tiers):
        left, gap = float(_MARGIN), (inner_width - sum(map(_measure_width, tier))) / len(tier)
        for box in tier:
            centers[box] = left + (gap + _measure_width(box)) / 2, height - 1.5 * _MARGIN - level * tier_distance
            left += gap + _measure_width(box)
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
        f'viewBox="0 0 {width:.0f} {height:.0f}" font-family="monospace" font-size="12" text-anchor="middle">'
    )
    yield '<rect width="100%" height="100%" fill="white"/>'
    labels, taken = [], list[tuple[float, float, float]]()
    for line in sorted(lines, key=lambda line: line.is_slow):
        path, spots = _trace_line(line, centers)
        color = _SLOW_COLOR if line.is_slow else _LINE_COLOR
        attributes = f'fill="none" stroke="{color}" stroke-width="{line.weight}"'
        yield f'<path d="{path}" {attributes}><title>{escape(line.detail)}</title></path>'
        if line.is_slow or len(lines) <= _MAX_BOXES // 4:
            size = len(line.label) * 6.2 + 4
            x, y = min(spots, key=lambda spot: _count_overlaps(spot, size, taken[-_MAX_BOXES:]))
            taken.append((x, y, size))
            labels.append(f'<rect x="{x - size / 2:.0f}" y="{y - 7:.0f}" width="{size:.0f}" height="13" fill="white"/>')
            labels.append(f'<text x="{x:.0f}" y="{y + 3:.0f}" font-size="10" fill="{color}">{line.label}</text>')
    yield from labels
    for box, (x, y) in centers.items():
        yield from _draw_box(box, x, y)
    yield "</svg>"


def _sort_tiers(boxes: list[Box], lines: list[Line]) -> list[list[Box]]:
    """Return the boxes by tier, each placed near the middle of its neighbours so that few lines cross."""
    tiers: list[list[Box]] = [[] for _ in range(1 + max((box.tier for box in boxes), default=-1))]
    neighbours = defaultdict(list)
    for box in boxes:
        tiers[box.tier].append(box)
    for upper, lower in (line.ends for line in lines):
        if upper.tier != lower.tier:
            neighbours[upper].append(lower)
            neighbours[lower].append(upper)
    places = {box: (index + 0.5) / len(tier) for tier in tiers for index, box in enumerate(tier)}
    for tier in tiers * _SORTING_PASSES + tiers[:1]:
        tier.sort(key=lambda box: fmean(places[each] for each in neighbours[box] or [box]))
        places |= {box: (index + 0.5) / len(tier) for index, box in enumerate(tier)}
    return [tier for tier in tiers if tier]


def _measure_width(box: Box) -> float:
    return max(map(len, box.lines)) * _CHAR_WIDTH + 2 * _PADDING


def _measure_height(box: Box) -> float:
    return len(box.lines) * _LINE_HEIGHT + _PADDING


def _trace_line(line: Line, centers: _Centers) -> tuple[str, list[tuple[float, float]]]:
    """Return a line's SVG path, and the candidate positions of its label."""
    upper, lower = line.ends
    (x1, y1), (x2, y2) = centers[upper], centers[lower]
    y2 -= _measure_height(lower) / 2
    if upper.tier == lower.tier:
        # An arc over the tier, or a loop for the links inside one vertex.
        y1, spread = y1 - _measure_height(upper) / 2, 40 * (upper is lower)
        top = min(y1, y2) - 45
        path = f"M{x1:.0f} {y1:.0f}C{x1 - spread:.0f} {top:.0f} {x2 + spread:.0f} {top:.0f} {x2:.0f} {y2:.0f}"
        return path, [(x1 + (x2 - x1) * along, top + 11) for along in (0.5, 0.35, 0.65)]
    y1 += _measure_height(upper) / 2
    # Lines cross half-way, so the labels go to either side of that.
    spots = [(x1 + (x2 - x1) * along, y1 + (y2 - y1) * along) for along in (0.75, 0.3, 0.88, 0.45, 0.6)]
    return f"M{x1:.0f} {y1:.0f}L{x2:.0f} {y2:.0f}", spots


def _count_overlaps(spot: tuple[float, float], size: float, taken: list[tuple[float, float, float]]) -> int:
    """Return how many placed labels a label `size` pixels wide would overlap at `spot`."""
    return sum(abs(spot[0] - x) < (size + other) / 2 and abs(spot[1] - y) < _LINE_HEIGHT for x, y, other in taken)


def _draw_box(box: Box, x: float, y: float) -> Iterator[str]:
    width, height = _measure_width(box), _measure_height(box)
    attributes = f'fill="{box.fill}" stroke="{_LINE_COLOR}" stroke-width="{1 + box.is_local}"'
    attributes += ' stroke-dasharray="4"' * box.is_unknown
    yield f"<g><title>{escape(box.detail)}</title>"
    corner = f'x="{x - width / 2:.0f}" y="{y - height / 2:.0f}"'
    yield f'<rect {corner} width="{width:.0f}" height="{height}" rx="5" {attributes}/>'
    for row, text in enumerate(box.lines, 1):
        weight = f' fill="{_LINE_COLOR}"' if row > 1 else ' font-weight="bold"'
        yield f'<text x="{x:.0f}" y="{y - height / 2 + row * _LINE_HEIGHT + 1:.0f}"{weight}>{escape(text)}</text>'
    yield "</g>"
