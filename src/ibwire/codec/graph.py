"""The parse graph: which header a link starts with, and which follows which. `ibwire.declare` adds to it."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise

from ibwire.codec import registry
from ibwire.codec.fields import Field
from ibwire.codec.spec import Crc, Edge, Spec, Values
from ibwire.errors import UnknownNameError

# Edges that hold for one call of `decode` only, each with the header that it leaves.
ExtraEdges = tuple[tuple[Spec, Edge], ...]
# For each field that an edge tests: the values that pass, and all the values that the field can hold.
_Conditions = Mapping[Hashable, tuple[range, range]]

LINKS: dict[str, list[Edge]] = {}
# The bindings that `udp_ports` repeats on other ports: the parent, its port field, the child and the usual port.
PORT_BINDINGS: list[tuple[Spec, Field, Spec, int]] = []
# By upper-layer protocol: the edges into it. Only a connection tells its protocol, so the caller of `decode` names it.
PROTOCOL_EDGES: dict[str, list[tuple[Spec, Edge]]] = {}
# False while ibwire's own bindings are added. A test checks those, which saves a tenth of the time of the import.
checks_edges = False


def get_entry_edges(name: str | type) -> list[Edge]:
    """Return the edges that start a link, or bytes that begin at a header. A name that is both means the link."""
    if isinstance(spec := getattr(name, "_spec", None), Spec) and isinstance(name, type):
        return [Edge((spec,))]
    if name in LINKS:
        return LINKS[name]
    if name in registry.SPECS:
        return [Edge((registry.SPECS[name],))]
    known = ", ".join(name for name, edges in LINKS.items() if edges)
    raise UnknownNameError(f"no link is called {name!r}: use one of {known}, or the name of a header")


def find_link_type(first: Spec) -> str:
    """Return the name of the link whose frames start with this header, or else the header's own name."""
    named = (name for name, edges in LINKS.items() if any(edge.chain[0] is first for edge in edges))
    return next(named, first.name)


@lru_cache(maxsize=64)
def make_extra_edges(*ports: int, protocol: str | None = None) -> ExtraEdges:
    """Return the edges that repeat each port binding on these ports, and those into an upper-layer protocol."""
    on_ports = (
        (parent, Edge((child,), {field.attribute: field.raw(port)}))
        for parent, field, child, _ in PORT_BINDINGS
        for port in ports
    )
    return *on_ports, *(PROTOCOL_EDGES[check_protocol(protocol)] if protocol else ())


def check_protocol(name: str) -> str:
    if name not in PROTOCOL_EDGES:
        raise UnknownNameError(f"no storage protocol is called {name!r}: use one of {', '.join(PROTOCOL_EDGES)}")
    return name


def find_protocol(specs: Iterable[Spec]) -> str | None:
    """Return the upper-layer protocol of the last of these headers that has one, which is the most specific."""
    return next((spec.protocol for spec in reversed([*specs]) if spec.protocol in PROTOCOL_EDGES), None)


def find_new_ports(specs: Sequence[Spec], values: Sequence[Values], known: Iterable[int]) -> list[int]:
    """Return the ports, besides the `known` and the usual ones, on which these headers use a port binding."""
    ports: list[int] = []
    for parent, field, child, usual in PORT_BINDINGS:
        for pair, own in zip(pairwise(specs), values, strict=False):
            if pair == (parent, child) and own[field.index] not in (None, usual, *known, *ports):
                ports.append(int(own[field.index]))
    return ports


def add_edges(edges: Iterable[tuple[Spec, Edge]]) -> None:
    """Add each edge to its parent. If one could never be taken, add none and raise `TypeError`."""
    added = []
    for parent, edge in edges:
        position = _find_position(edge, parent.edges)
        if not checks_edges or check_edge(parent, edge, position):
            added.append((parent, position, edge))
    for parent, position, edge in added:
        parent.edges.insert(position, edge)
        for spec in edge.chain:
            spec.incoming.append((parent, edge))
    registry.notify_change()


def check_edge(parent: Spec, edge: Edge, position: int) -> bool:
    """Return whether an edge at this index is not in force already. Raises `TypeError` if it could never be taken."""
    earlier = _find_shadowing_edges(parent, edge, parent.edges[:position])
    if earlier and all(each.chain == edge.chain for each in earlier):
        return False
    if why := _explain_unreachable(parent, edge, earlier):
        raise TypeError(f"this binding to {parent.cls.__name__} can never be taken: {why}")
    return True


def _find_position(edge: Edge, edges: Sequence[Edge]) -> int:
    """Return the index for a new edge: last, but before the edges that have fewer kinds of condition."""
    position = len(edges)
    while position and edges[position - 1].is_fallback:
        if edge.is_fallback and (edges[position - 1].heuristics or not edge.heuristics):
            break
        position -= 1
    return position


def _find_shadowing_edges(parent: Spec, edge: Edge, earlier: Sequence[Edge]) -> list[Edge]:
    """Return the earlier edges that together take every packet that `edge` would, or none if some are left."""
    # One pass for each value, with no call for each edge: importing ibwire compares thousands of pairs.
    for name, value in edge.when.items():
        earlier = [other for other in earlier if other.when.get(name, value) == value]
    for member, value in edge.after.items():
        earlier = [other for other in earlier if other.after.get(member, value) == value]
    if not (earlier := [other for other in earlier if not other.heuristics]):
        return []
    present = {parent.name, *(member.group for member in edge.after)}
    candidates = [
        other
        for other in earlier
        if all(member.group in present for member in other.after)
        and all(allowed.step == 1 for allowed in other.peek.values())
    ]
    left = [_list_conditions(parent, edge)] if candidates else []
    for count, candidate in enumerate(candidates, 1):
        left = [part for tests in left for part in _subtract_conditions(tests, _list_conditions(parent, candidate))]
        if not left:
            return candidates[:count]
    return []


def _explain_unreachable(parent: Spec, edge: Edge, shadows: Sequence[Edge]) -> str:
    """Return why the edge can never be taken, or "". A parent that is not bound yet may be bound later."""
    if shadows:
        taken = dict.fromkeys(" / ".join(spec.cls.__name__ for spec in each.chain) or "payload" for each in shadows)
        return f"earlier bindings already read those packets as {' or '.join(taken)}"
    if not parent.incoming:
        return ""
    chains = (
        other.chain
        for source, other in parent.incoming
        if all(other.when.get(m.attribute, value) == value for m, value in edge.after.items() if m.group == source.name)
    )
    if (first := next(chains, None)) and first[-1] is not parent and all(chain[-1] is not parent for chain in chains):
        return f"{first[first.index(parent) + 1].cls.__name__} always follows it there"
    for member in edge.after:
        if any(spec.name == member.group for spec in _iter_ancestors(parent)):
            continue
        # The named header may still be bound above one that has no parent yet.
        if all(_is_bound(spec) for spec in _iter_ancestors(parent)):
            return f"no binding so far puts {member.group} before it"
    for crc in (spec.crc for spec in edge.chain if spec.crc):
        if not any(not spec.incoming or _starts_link(spec) for spec in _iter_ancestors(parent, avoiding=crc)):
            return f"a packet has only one {crc.name.upper()}"
    return ""


def _list_conditions(parent: Spec, edge: Edge) -> _Conditions:
    values = {parent.fields[name]: value for name, value in edge.when.items()} | dict(edge.after)
    tests: dict[Hashable, tuple[range, range]] = {
        member: (range(value, value + 1), range(member.largest + 1)) for member, value in values.items()
    }
    for name, allowed in edge.peek.items():
        member, (low, high) = edge.chain[0].fields[name], sorted((allowed[0], allowed[-1]))
        # Fields of different headers are the same test if they lie in the same place.
        tests[member.offset, member.form] = range(low, high + 1), range(member.largest + 1)
    return tests


def _subtract_conditions(tests: _Conditions, taken: _Conditions) -> list[_Conditions]:
    """Return the packets that pass `tests` but not `taken`, as several sets of tests."""
    parts, inside = list[_Conditions](), dict(tests)
    for place, (theirs, whole) in taken.items():
        ours = inside[place][0] if place in inside else whole
        both = range(max(ours.start, theirs.start), min(ours.stop, theirs.stop))
        if not both:
            return [tests]
        rest = range(ours.start, both.start), range(both.stop, ours.stop)
        parts += [inside | {place: (values, whole)} for values in rest if values]
        inside[place] = both, whole
    return parts


def _iter_ancestors(spec: Spec, avoiding: Crc | None = None) -> Iterator[Spec]:
    """Yield the header and all that can come before it, along paths with no header that brings this CRC."""
    found, pending = set[Spec](), [spec]
    for each in pending:  # nearest first, since callers stop at the first that they look for
        if each not in found and not (avoiding and each.crc is avoiding):
            found.add(each)
            yield each
            for source, edge in each.incoming:
                pending += [source, *edge.chain[: edge.chain.index(each)]]


def _starts_link(spec: Spec) -> bool:
    return any(spec in edge.chain for edges in LINKS.values() for edge in edges)


def _is_bound(spec: Spec) -> bool:
    return bool(spec.incoming) or _starts_link(spec)
