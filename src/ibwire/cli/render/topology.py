"""A fabric as text: the report of `topology`, JSON, and the formats of `ibnetdiscover` and `ibroute`."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import lru_cache
from itertools import groupby, zip_longest
from typing import Any

from ibwire.cli.render import SCHEMA_VERSION
from ibwire.cli.render.findings import format_finding_title, wrap_text
from ibwire.fabric import Edge, Fabric, Link, Node, Port, Route, Vertex
from ibwire.fabric.ibnetdiscover import PARTIAL_MARKER
from ibwire.findings import Finding
from ibwire.style import Style, escape_unprintable
from ibwire.units import counted, format_duration, format_rate
from ibwire.values import GUID

# Beyond these limits the rest is only counted, unless -V is given.
_MAX_NODES = 200
_MAX_FINDINGS_PER_CODE = 10

Json = dict[str, Any]

_NODE_NOUNS = {
    "switch": ("switch", "switches"),
    "adapter": ("adapter",),
    "router": ("router",),
    "unknown": ("node of unknown type", "nodes of unknown type"),
}
_SKIPPED_INPUT_CODES = ("capture.cut", "capture.unexamined")


def format_fabric(fabric: Fabric, style: Style, *, names_files: bool, everything: bool) -> Iterator[str]:
    """Yield the lines of the report: findings first, then subnet managers, nodes and links."""
    skipped = dict.fromkeys(each.message for each in fabric.findings if each.code in _SKIPPED_INPUT_CODES)
    yield ". ".join([_format_headline(fabric, style), *([escape_unprintable(" ".join(skipped))] if skipped else [])])
    for _, group in groupby(fabric.findings, lambda finding: finding.code):
        findings = list(group)
        shown = findings if everything else findings[:_MAX_FINDINGS_PER_CODE]
        yield ""
        yield format_finding_title(findings[0], style)
        for finding in shown:
            first, *rest = wrap_text(
                escape_unprintable(finding.message + _format_evidence(finding, names_files)), "    ", style.width
            )
            yield from (first[2:], *rest)
        if len(shown) < len(findings):
            yield f"  … and {len(findings) - len(shown):,} more, which -V lists"
    if not fabric.vertices:
        return
    yield ""
    yield from _format_subnet_managers(fabric)
    if everything or len(fabric.subvertices) <= _MAX_NODES:
        yield from _format_nodes(fabric, style)
    else:
        yield from ("", *_count_links_by_rate(fabric.links), "", "-V lists every node and link.")


def format_route(route: Route, style: Style) -> Iterator[str]:
    """Yield a route's outcome, then a line for each hop."""
    verdicts = {
        "arrives": style.paint("good", "arrives") + f" in {counted(len(route.hops), 'hop')}",
        "blocked": style.paint("error", "is blocked"),
        "loop": style.paint("error", "loops"),
        "dead_end": style.paint("error", "ends nowhere"),
        "unknown": style.paint("warning", "is not known"),
    }
    detail = f": {escape_unprintable(route.reason)}" if route.reason else ""
    detail += f", at up to {format_rate(round(route.bandwidth, -8))}" if route.bandwidth else ""
    yield f"The route from LID {route.source} to LID {route.destination} {verdicts[route.outcome]}{detail}"
    yield from _align_left(
        [f"  {hop.out_port}", ">", str(hop.in_port), _format_link_rate(hop.out_port.link)] for hop in route.hops
    )


def _format_headline(fabric: Fabric, style: Style) -> str:
    if not fabric.vertices:
        return "No fabric was found"
    types = Counter(node.type for node in fabric.subvertices)
    parts = [counted(count, *_NODE_NOUNS[kind]) for kind, count in types.items()] + [counted(len(fabric.links), "link")]
    severities = Counter(finding.severity for finding in fabric.findings)
    faults = [style.paint(each, counted(severities[each], each)) for each in ("error", "warning") if severities[each]]
    codes, size = {finding.code for finding in fabric.findings}, ", ".join(parts)
    if "graph.ambiguous" in codes:
        size += " (some may be counted twice" + ", and others missing" * ("graph.partial" in codes) + ")"
    elif "graph.partial" in codes:
        size = f"At least {size}"
    return f"{size}: {', '.join(faults) or style.paint('good', 'no warnings')}"


def _format_evidence(finding: Finding, names_files: bool) -> str:
    """Return the frames that show a finding, in parentheses, or "" if there are none."""
    parts = []
    for file, places in groupby(zip(finding.files, finding.frames, strict=True), lambda place: place[0]):
        frames = [str(frame) for _, frame in places]
        parts.append(f"frame{'s' * (len(frames) > 1)} {', '.join(frames)}" + f" of {file}" * names_files)
    more = f", … {finding.count:,} in all" if finding.count > len(finding.frames) else ""
    return f" ({'; '.join(parts)}{more})" if parts else ""


def _format_subnet_managers(fabric: Fabric) -> Iterator[str]:
    for manager in fabric.subnet_managers:
        facts = [manager.state or "state unknown", f"LID {manager.port.lid or 'unknown'}"]
        facts += [] if manager.priority is None else [f"priority {manager.priority}"]
        yield escape_unprintable(f"Subnet manager on {manager.port.node}: {', '.join(facts)}")
    if not fabric.subnet_managers:
        yield "Subnet manager: unknown"
    local = [node._label for node in fabric.subvertices if node.is_local]
    yield escape_unprintable(f"Seen from: {', '.join(local) or 'unknown'}")


def _format_nodes(fabric: Fabric, style: Style) -> Iterator[str]:
    """Yield each node with its ports. An adapter linked only to switches appears just under their ports."""
    unlinked = []
    for node in fabric.subvertices:
        linked = [port for port in node.ports.values() if port.peer]
        if not linked:
            unlinked.append([node.type, node._label, *_format_addresses(node, None)])
        elif node.type == "switch" or any(port.peer and port.peer.node.type != "switch" for port in linked):
            system = f"  part of {node.vertex._label}" if len(node.vertex.subvertices) > 1 else ""
            title = style.paint("title", escape_unprintable(f"{node.type} {node._label}"))
            yield from ("", f"{title}  {'  '.join(_format_addresses(node, None))}{escape_unprintable(system)}")
            yield from _align_left(
                _format_port_row(port) for port in node.ports.values() if port.number and _is_up(port)
            )
    if unlinked:
        yield from ("", style.paint("title", "With no known link"), *_align_left([f"  {a}", *b] for a, *b in unlinked))


def _is_up(port: Port) -> bool:
    return bool(port.link) or port.state not in (None, "down")


def _format_port_row(port: Port) -> list[str]:
    if not (port.link and port.peer):
        return [f"  {port.number:>3}", str(port.rate or "rate unknown"), "far end unknown"]
    latency = [format_duration(port.link.latency_ns)] if port.link.latency_ns else []
    peer = port.peer
    return [
        f"  {port.number:>3}",
        _format_link_rate(port.link),
        str(peer),
        peer.node.type,
        *_format_addresses(peer.node, peer),
        *latency,
    ]


def _format_addresses(node: Node, port: Port | None) -> list[str]:
    """Return the GUID and the LIDs of a node, or of one port of an adapter."""
    ports = [port] if port and node.type != "switch" else node.ports.values()
    spans = [f"{lids[0]}-{lids[-1]}" if len(lids) > 1 else str(lids[0]) for each in ports if (lids := each.lids)]
    return [str(node.guid or "GUID unknown"), f"LID {', '.join(spans) or 'unknown'}"]


def _format_link_rate(link: Link | None) -> str:
    return str((link and link.rate) or "rate unknown")


def _count_links_by_rate(links: Iterable[Link]) -> Iterator[str]:
    counts = Counter((" to ".join(port.node.type for port in link.ports), _format_link_rate(link)) for link in links)
    return _align_left([kind, rate, counted(count, "link")] for (kind, rate), count in counts.most_common())


def _align_left(rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """Yield the rows as left-aligned columns. Rows may differ in length."""
    table = [list(map(escape_unprintable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip_longest(*table, fillvalue="")]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def format_fabric_json(fabric: Fabric) -> str:
    """Return the fabric as one line of JSON in ASCII, in which null means "not known"."""
    indexes = {vertex: index for index, vertex in enumerate(fabric.vertices)}

    def convert(member: Vertex | Edge) -> Json:
        return _vertex_to_json(member) if isinstance(member, Vertex) else _edge_to_json(member, indexes)

    report = {
        "schema": SCHEMA_VERSION,
        "vertices": fabric.vertices,
        "edges": fabric.edges,
        "subnet_managers": [
            _port_id_to_json(each.port) | {"lid": each.port.lid, "state": each.state, "priority": each.priority}
            for each in fabric.subnet_managers
        ],
        "findings": [asdict(finding) for finding in fabric.findings],
    }
    # Each vertex and edge is converted when it is reached, so that they are never all in memory as dictionaries.
    return json.dumps(report, default=convert, check_circular=False)


def route_to_json(route: Route) -> Json:
    return {
        "schema": SCHEMA_VERSION,
        "source": route.source,
        "destination": route.destination,
        "outcome": route.outcome,
        "reason": route.reason,
        "bandwidth": route.bandwidth,
        "hops": [{"from": _port_id_to_json(hop.out_port), "to": _port_id_to_json(hop.in_port)} for hop in route.hops],
    }


@lru_cache(maxsize=1 << 16)
def _format_guid(guid: GUID | None) -> str | None:
    return None if guid is None else str(guid)


def _identity_to_json(member: Vertex | Node) -> Json:
    guid, lids = _format_guid(member.guid), list(member.lids)
    return {"guid": guid, "name": member.name, "type": member.type, "lids": lids, "local": member.is_local}


def _vertex_to_json(vertex: Vertex) -> Json:
    return _identity_to_json(vertex) | {"subvertices": [_node_to_json(node) for node in vertex.subvertices]}


def _node_to_json(node: Node) -> Json:
    ports = [_port_to_json(port) for port in node.ports.values()]
    return _identity_to_json(node) | {
        "system_guid": _format_guid(node.system_guid),
        "port_count": node.port_count,
        "ports": ports,
    }


def _port_to_json(port: Port) -> Json:
    p_keys = port.p_keys
    return {
        "number": port.number,
        "guid": _format_guid(port.guid),
        "lid": port.lid,
        "lmc": port.lmc,
        "state": port.state,
        "p_keys": None if p_keys is None else [str(key) for key in sorted(p_keys)],
        "counters": port.counters,
    }


def _port_id_to_json(port: Port) -> Json:
    return {"guid": _format_guid(port.node.guid), "name": port.node.name, "port": port.number}


def _capacity_to_json(link: Edge | Link) -> Json:
    return {"bandwidth": link.bandwidth, "duplex": link.duplex, "latency_ns": link.latency_ns}


def _edge_to_json(edge: Edge, indexes: dict[Vertex, int]) -> Json:
    (one, other), capacities = edge.links[0].ports, list(map(_capacity_to_json, edge.links))
    ends = one.node.vertex, other.node.vertex
    return {
        "vertices": [_format_guid(end.guid) for end in ends],
        # Indexes too, since a vertex's GUID may be unknown.
        "indexes": [indexes[end] for end in ends],
        "links": list(map(_link_to_json, edge.links, capacities)),
        **(_capacity_to_json(edge) if len(capacities) > 1 else capacities[0]),
    }


def _link_to_json(link: Link, capacity: Json) -> Json:
    (one, other), rate = link.ports, link.rate
    return {
        "ports": [one.number, other.number],
        "width": rate and rate.width,
        "speed": rate and str(rate.grade),
        "subvertices": [_format_guid(one.node.guid), _format_guid(other.node.guid)],
        **capacity,
    }


# The keyword of a node's line, the letter of its identifier, the name of its GUID, and what ibroute calls it.
_NODE_TYPE_NAMES = {
    "switch": ("Switch", "S", "switchguid", "Switch"),
    "adapter": ("Ca", "H", "caguid", "Channel Adapter"),
    "router": ("Rt", "R", "rtguid", "Router"),
}


def format_ibnetdiscover(fabric: Fabric) -> Iterator[str]:
    """Yield the fabric as `ibnetdiscover` prints it, with 0 for an unknown LID or ID.

    A node whose GUID or type is unknown is left out, since the format cannot express it.
    """
    nodes = [node for node in fabric.subvertices if _is_listable(node)]
    yield from ("#", "# Topology file: generated by ibwire", "#")
    if origin := next((node for node in nodes if node.is_local), None):
        guid = next((port.guid for port in origin.ports.values() if port.guid), 0)
        yield f"# Initiated from node {origin.guid:016x} port {guid:016x}"
    if len(nodes) < len(fabric.subvertices) or any(
        node.type == "switch" and node._list_unexplored_ports() for node in nodes
    ):
        yield PARTIAL_MARKER
    for node in nodes:
        yield from _format_node_record(node)


def format_ibroute(fabric: Fabric) -> Iterator[str]:
    """Yield each switch's unicast forwarding table as `ibroute` prints it, with 0 for an unknown LID or GUID."""
    owners = {lid: _describe_destination(port, lid) for lid, port in fabric._by_lid.items()}
    for switch in fabric.subvertices:
        if table := switch.forwarding_table:
            about = f"Lid {_get_lid(switch.ports.get(0))} guid {switch.guid or 0:#018x} ({_format_node_name(switch)})"
            yield f"Unicast lids [0x0-{max(table):#x}] of switch {about}:"
            yield from ("  Lid  Out   Destination", "       Port     Info ")
            routed = {lid: port for lid, port in table.items() if port is not None}
            for lid, port in routed.items():
                yield f"{lid:#06x} {port:03} : ({owners.get(lid, 'unknown node and type')})"
            yield f"{len(routed)} valid lids dumped "
            if missing := (switch._top_lid or max(table)) - len(table):
                yield f"# The entries for {missing} lids were not captured."


def _is_listable(node: Node) -> bool:
    return bool(node.guid) and node.type in _NODE_TYPE_NAMES


def _format_node_record(node: Node) -> Iterator[str]:
    """Yield the lines of `ibnetdiscover` for one node and its links."""
    keyword, _, guid_name, _ = _NODE_TYPE_NAMES[node.type]
    yield from ("", f"vendid={node.vendor_id or 0:#x}", f"devid={node.device_id or 0:#x}")
    if node.system_guid:
        yield f"sysimgguid={node.system_guid:#x}"
    port_count = max([node.port_count or 0, *node.ports])
    line = f'{keyword}\t{port_count} {_format_node_id(node)}\t\t# "{_format_node_name(node)}"'
    if node.type == "switch":
        port0 = node.ports.get(0) or Port(node, 0)
        yield f"{guid_name}={node.guid:#x}({port0.guid or node.guid:x})"
        yield f"{line} {'enhanced' if node._has_enhanced_port0 else 'base'} port 0 {_format_lid_and_lmc(port0)}"
    else:
        yield from (f"{guid_name}={node.guid:#x}", line)
    for port in node.ports.values():
        if port.link and (peer := port.peer) and _is_listable(peer.node):
            own_lid = "" if node.type == "switch" else f"{_format_lid_and_lmc(port)} "
            far_lid = _get_lid(peer.node.ports.get(0) if peer.node.type == "switch" else peer)
            comment = f'{own_lid}"{_format_node_name(peer.node)}" lid {far_lid} {port.link.rate or "?x???"}'
            yield f"{_format_port_id(port)}\t{_format_node_id(peer.node)}{_format_port_id(peer)}\t\t# {comment}"


def _format_node_id(node: Node) -> str:
    return f'"{_NODE_TYPE_NAMES[node.type][1]}-{node.guid:016x}"'


def _format_port_id(port: Port) -> str:
    return f"[{port.number}]" + (f"({port.guid:x}) " if port.guid else "")


def _get_lid(port: Port | None) -> int:
    return (port and port.lid) or 0


def _format_lid_and_lmc(port: Port) -> str:
    return f"lid {_get_lid(port)}" + f" lmc {port.lmc}" * (port.lmc is not None)


def _format_node_name(node: Node) -> str:
    return escape_unprintable(node.name or "")


def _describe_destination(port: Port, lid: int) -> str:
    """Return what `ibroute` says of the port that owns a LID."""
    if position := port.lids.index(lid):
        return f"path #{position + 1} out of {len(port.lids)}: portguid {port.guid or 0:#018x}"
    if port.node.type not in _NODE_TYPE_NAMES:
        return "unknown node and type"
    return f"{_NODE_TYPE_NAMES[port.node.type][3]} portguid {port.guid or 0:#018x}: '{_format_node_name(port.node)}'"
