"""A fabric as a JSON value. Null means "not known"."""

from dataclasses import asdict
from typing import Any

from ibwire.cli.render.as_json import SCHEMA
from ibwire.fabric import Edge, Fabric, Link, Node, Port, Route, Vertex

Json = dict[str, Any]


def fabric_json(fabric: Fabric) -> Json:
    indexes = {vertex: index for index, vertex in enumerate(fabric.vertices)}
    return {
        "schema": SCHEMA,
        "vertices": [_vertex(vertex) for vertex in fabric.vertices],
        "edges": [_edge(edge, indexes) for edge in fabric.edges],
        "subnet_managers": [
            _end(each.port) | {"lid": each.port.lid, "state": each.state, "priority": each.priority}
            for each in fabric.subnet_managers
        ],
        "findings": [asdict(finding) for finding in fabric.findings],
    }


def route_json(route: Route) -> Json:
    return {
        "schema": SCHEMA,
        "source": route.source,
        "destination": route.destination,
        "outcome": route.outcome,
        "reason": route.reason,
        "bandwidth": route.bandwidth,
        "hops": [{"from": _end(hop.out_port), "to": _end(hop.in_port)} for hop in route.hops],
    }


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def _about(member: Vertex | Node) -> Json:
    guid, lids = _text(member.guid), list(member.lids)
    return {"guid": guid, "name": member.name, "type": member.type, "lids": lids, "local": member.is_local}


def _vertex(vertex: Vertex) -> Json:
    return _about(vertex) | {"subvertices": [_node(node) for node in vertex.subvertices]}


def _node(node: Node) -> Json:
    ports = [_port(port) for port in node.ports.values()]
    return _about(node) | {"system_guid": _text(node.system_guid), "port_count": node.port_count, "ports": ports}


def _port(port: Port) -> Json:
    p_keys = port.p_keys
    return {
        "number": port.number,
        "guid": _text(port.guid),
        "lid": port.lid,
        "lmc": port.lmc,
        "state": port.state,
        "p_keys": None if p_keys is None else [str(key) for key in sorted(p_keys)],
        "counters": port.counters,
    }


def _end(port: Port) -> Json:
    return {"guid": _text(port.node.guid), "name": port.node.name, "port": port.number}


def _carries(what: Edge | Link) -> Json:
    return {"bandwidth": what.bandwidth, "duplex": what.duplex, "latency_ns": what.latency_ns}


def _edge(edge: Edge, indexes: dict[Vertex, int]) -> Json:
    ends = [port.node.vertex for port in edge.links[0].ports]
    return {
        "vertices": [_text(end.guid) for end in ends],
        # A vertex may have no GUID to go by.
        "indexes": [indexes[end] for end in ends],
        "links": [_link(link) for link in edge.links],
    } | _carries(edge)


def _link(link: Link) -> Json:
    rate = link.rate
    return {
        "ports": [port.number for port in link.ports],
        "width": rate and rate.width,
        "speed": rate and str(rate.grade),
        "subvertices": [_text(port.node.guid) for port in link.ports],
    } | _carries(link)
