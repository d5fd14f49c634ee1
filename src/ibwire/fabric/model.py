"""The parts of a fabric. Each exists once and is equal only to itself. None always means "not known"."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Literal, NamedTuple

from ibwire.headers.management.tables import LIDS_IN_A_BLOCK, NO_ROUTE
from ibwire.values import GUID, LID, LinkRate, PKey

NodeType = Literal["switch", "router", "adapter", "unknown"]


class Place(NamedTuple):
    """Where something was seen."""

    file: str
    frame: int


@dataclass(eq=False, repr=False, slots=True)
class Port:
    """A switch has its LID, GUID and partitions on port 0; other nodes have them on each port."""

    node: Node
    number: int
    guid: GUID | None = None
    lid: LID | None = None
    lmc: int | None = None
    state: Literal["down", "initialize", "armed", "active"] | None = None
    rate: LinkRate | None = None
    supported_rates: frozenset[LinkRate] = frozenset()
    link: Link | None = None
    # The highest reading of each performance counter, so that a reset hides nothing.
    counters: dict[str, int] = field(default_factory=dict)
    _round_trip_ns: int | None = None
    _p_key_blocks: dict[int, tuple[PKey, ...]] = field(default_factory=dict)
    _place: Place | None = None

    @property
    def lids(self) -> range:
        return self.lid.lids(self.lmc or 0) if self.lid else range(0)

    @property
    def peer(self) -> Port | None:
        """The port at the other end of its link."""
        return self.link.ports[self.link.ports[0] is self] if self.link else None

    @property
    def p_keys(self) -> frozenset[PKey] | None:
        """Those in the captured part of its partition table."""
        return frozenset().union(*self._p_key_blocks.values()) if self._p_key_blocks else None

    def __str__(self) -> str:
        return f"{self.node._label}[{self.number}]" if self.number else self.node._label

    def __repr__(self) -> str:
        return f"<Port {str(self)!r}>"


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """A switch, adapter or router with a GUID of its own: a subvertex."""

    guid: GUID | None = None
    type: NodeType = "unknown"
    name: str | None = None
    system_guid: GUID | None = None
    port_count: int | None = None
    vendor_id: int | None = None
    device_id: int | None = None
    is_local: bool | None = None
    # Only those of which something is known.
    ports: dict[int, Port] = field(default_factory=dict)
    vertex: Vertex = field(init=False)
    # What to call a node whose GUID is not known.
    _alias: str = "unknown node"
    # What `str` adds to a label that other nodes have too.
    _suffix: str = ""
    _blocks: dict[int, bytes] = field(default_factory=dict)
    _top_lid: int | None = None
    _has_enhanced_port0: bool = False
    _partition_cap: int | None = None

    @property
    def lids(self) -> tuple[LID, ...]:
        return tuple(sorted({LID(lid) for port in self.ports.values() for lid in port.lids}))

    @property
    def forwarding_table(self) -> dict[int, int | None]:
        """The output port for each LID in the captured part of the table; None where there is no route."""
        lids = (block * LIDS_IN_A_BLOCK + entry for block in sorted(self._blocks) for entry in range(LIDS_IN_A_BLOCK))
        entries = ((lid, self._entry(lid)) for lid in lids if lid and (self._top_lid is None or lid <= self._top_lid))
        return {lid: None if port == NO_ROUTE else port for lid, port in entries}

    def _entry(self, lid: int) -> int | None:
        if self._top_lid is not None and lid > self._top_lid:
            return NO_ROUTE
        block = self._blocks.get(lid // LIDS_IN_A_BLOCK)
        return block[lid % LIDS_IN_A_BLOCK] if block else None

    @property
    def _is_unidentified(self) -> bool:
        """It is known only by a LID or a path."""
        return self.guid is None and self.port_count is None

    def _unexplored(self) -> list[int]:
        """The numbers of the ports that are not known to be down, and have no known link."""
        ports = ((number, self.ports.get(number)) for number in range(1, max([self.port_count or 0, *self.ports]) + 1))
        return [number for number, port in ports if not (port and (port.link or port.state == "down"))]

    def _port(self, number: int) -> Port:
        if number not in self.ports:
            self.ports[number] = Port(self, number)
        return self.ports[number]

    @property
    def _label(self) -> str:
        return self.name or (self._alias if self.guid is None else str(self.guid))

    def __str__(self) -> str:
        return self._label + self._suffix

    def __repr__(self) -> str:
        return f"<Node {self.type} {str(self)!r}>"


@dataclass(eq=False, repr=False, slots=True)
class Link:
    """One cable."""

    ports: tuple[Port, Port]
    _is_two_way: bool = False
    # It runs below most links between the same types of node, or below one between the same nodes.
    is_slow: bool = False

    @property
    def rate(self) -> LinkRate | None:
        """As the ends report it; the slower, should they disagree."""
        return min((port.rate for port in self.ports if port.rate), key=lambda rate: rate.data_rate, default=None)

    @property
    def bandwidth(self) -> int | None:
        """Bits of data a second, each way."""
        return rate.data_rate if (rate := self.rate) else None

    @property
    def duplex(self) -> Literal["full"] | None:
        """A link that is up carries both ways at once. It is known to be if an end says so or a reply crossed it."""
        return "full" if self._is_two_way or any(port.state not in (None, "down") for port in self.ports) else None

    @property
    def latency_ns(self) -> float | None:
        """Half the round trip that a port measured, if one reports it."""
        return min((port._round_trip_ns / 2 for port in self.ports if port._round_trip_ns), default=None)

    def __str__(self) -> str:
        return " - ".join(map(str, sorted(self.ports, key=lambda port: (port.node.type != "switch", str(port)))))

    def __repr__(self) -> str:
        return f"<Link {str(self)!r}>"


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Vertex:
    """The nodes that share a system image GUID, such as the chips of one chassis. Most vertices have one."""

    subvertices: tuple[Node, ...]
    # What `str` adds to a label that other vertices have too.
    _suffix: str = ""

    @property
    def guid(self) -> GUID | None:
        """The system image GUID of several nodes, or the GUID of the only one."""
        first, *others = self.subvertices
        return first.system_guid if others else first.guid

    @property
    def name(self) -> str | None:
        """Several nodes give it the words that their names start with, or else all their names."""
        names = list(dict.fromkeys(node.name for node in self.subvertices if node.name))
        if len(names) < 2:
            return names[0] if names else None
        shared = commonprefix(names)  # noqa: RUF071  # these are no paths
        return shared[: max(0, *map(shared.rfind, " /:;-"))].strip() or " + ".join(names)

    @property
    def type(self) -> NodeType:
        """A chassis with an adapter among its switches is a switch."""
        types = {node.type for node in self.subvertices}
        order: tuple[NodeType, ...] = ("switch", "router", "adapter", "unknown")
        return next(each for each in order if each in types)

    @property
    def lids(self) -> tuple[LID, ...]:
        return tuple(sorted(lid for node in self.subvertices for lid in node.lids))

    @property
    def is_local(self) -> bool | None:
        return any(node.is_local for node in self.subvertices) or self.subvertices[0].is_local

    @property
    def _label(self) -> str:
        return self.name or str(self.guid or self.subvertices[0]._label)

    def __str__(self) -> str:
        return self._label + self._suffix

    def __repr__(self) -> str:
        return f"<Vertex {self.type} {str(self)!r}>"


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Edge:
    """All the links between two vertices, or two subvertices. A link's ports are in the order of `ends`."""

    ends: tuple[Vertex, Vertex] | tuple[Node, Node]
    links: tuple[Link, ...]

    @property
    def bandwidth(self) -> int | None:
        """The sum over its links, if each one's is known."""
        rates = [link.bandwidth for link in self.links]
        return sum(filter(None, rates)) if all(rates) else None

    @property
    def duplex(self) -> Literal["full"] | None:
        return "full" if any(link.duplex for link in self.links) else None

    @property
    def latency_ns(self) -> float | None:
        """The lowest that any of its links reports."""
        return min(filter(None, (link.latency_ns for link in self.links)), default=None)

    def __repr__(self) -> str:
        return f"<Edge {str(self.ends[0])!r} - {str(self.ends[1])!r}>"


@dataclass(frozen=True)
class SubnetManager:
    port: Port
    state: Literal["master", "standby", "discovering", "inactive"] | None
    priority: int | None = None


def links_of(nodes: Iterable[Node]) -> list[Link]:
    return [port.link for node in nodes for port in node.ports.values() if port.link and port.link.ports[0] is port]
