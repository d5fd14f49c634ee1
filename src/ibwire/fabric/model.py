"""The nodes, ports and links of a fabric. Each exists once and equals only itself. None always means "not known"."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Literal, NamedTuple

from ibwire.headers.management.tables import LIDS_PER_BLOCK, NO_ROUTE
from ibwire.values import GUID, LID, LinkRate, PKey

NodeType = Literal["switch", "router", "adapter", "unknown"]


class FrameRef(NamedTuple):
    """A frame of a capture: the file's name and the frame's number in it."""

    file: str
    frame: int


@dataclass(eq=False, repr=False, slots=True)
class Port:
    """One port of a node. A switch has its LID, GUID and partitions on port 0; other nodes have them on each port."""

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
    # The frame of its last PortInfo.
    _frame: FrameRef | None = None

    @property
    def lids(self) -> range:
        if not self.lid:
            return range(0)
        return self.lid.lids(self.lmc) if self.lmc else range(self.lid, self.lid + 1)

    @property
    def peer(self) -> Port | None:
        """The port at the other end of its link."""
        return self.link.ports[self.link.ports[0] is self] if self.link else None

    @property
    def p_keys(self) -> frozenset[PKey] | None:
        """The P_Keys in the captured part of the port's partition table."""
        return frozenset().union(*self._p_key_blocks.values()) if self._p_key_blocks else None

    def __str__(self) -> str:
        return f"{self.node._label}[{self.number}]" if self.number else self.node._label

    def __repr__(self) -> str:
        return f"<Port {str(self)!r}>"


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """A switch, adapter or router with a node GUID of its own. It is a subvertex of its `vertex`."""

    guid: GUID | None = None
    type: NodeType = "unknown"
    name: str | None = None
    system_guid: GUID | None = None
    port_count: int | None = None
    vendor_id: int | None = None
    device_id: int | None = None
    is_local: bool | None = None
    # By number. Only the ports of which something is known.
    ports: dict[int, Port] = field(default_factory=dict)
    vertex: Vertex = field(init=False)
    # What to call a node whose GUID is not known.
    _fallback_label: str = "unknown node"
    # What `str` adds to a label that other nodes have too.
    _suffix: str = ""
    # The linear forwarding table (LFT) by block number, and SwitchInfo's LinearFDBTop.
    _lft_blocks: dict[int, bytes] = field(default_factory=dict)
    _top_lid: int | None = None
    _has_enhanced_port0: bool = False
    _partition_cap: int | None = None

    @property
    def lids(self) -> tuple[LID, ...]:
        return tuple(map(LID, sorted({lid for port in self.ports.values() if port.lid for lid in port.lids})))

    @property
    def forwarding_table(self) -> dict[int, int | None]:
        """The output port for each LID in the captured part of the switch's table; None where there is no route."""
        blocks = sorted(self._lft_blocks.items())
        entries = (each for number, ports in blocks for each in enumerate(ports, number * LIDS_PER_BLOCK))
        top = math.inf if self._top_lid is None else self._top_lid
        return {lid: None if port == NO_ROUTE else port for lid, port in entries if 0 < lid <= top}

    def _get_lft_entry(self, lid: int) -> int | None:
        """Return the output port for a LID: `NO_ROUTE` if there is none, None if the entry was not captured."""
        if self._top_lid is not None and lid > self._top_lid:
            return NO_ROUTE
        block = self._lft_blocks.get(lid // LIDS_PER_BLOCK)
        return block[lid % LIDS_PER_BLOCK] if block else None

    @property
    def _is_unidentified(self) -> bool:
        """True if the node is known only by a LID or a directed path."""
        return self.guid is None and self.port_count is None

    def _list_unexplored_ports(self) -> list[int]:
        """Return the numbers of the ports that have no known link and are not known to be down."""
        ports = ((number, self.ports.get(number)) for number in range(1, max([self.port_count or 0, *self.ports]) + 1))
        return [number for number, port in ports if not (port and (port.link or port.state == "down"))]

    def _ensure_port(self, number: int) -> Port:
        if number not in self.ports:
            self.ports[number] = Port(self, number)
        return self.ports[number]

    @property
    def _label(self) -> str:
        return self.name or (self._fallback_label if self.guid is None else str(self.guid))

    def __str__(self) -> str:
        return self._label + self._suffix

    def __repr__(self) -> str:
        return f"<Node {self.type} {str(self)!r}>"


@dataclass(eq=False, repr=False, slots=True)
class Link:
    """One cable between two ports."""

    ports: tuple[Port, Port]
    _is_two_way: bool = False
    # Slower than most links between the same types of node, or than another between the same nodes.
    is_slow: bool = False

    @property
    def rate(self) -> LinkRate | None:
        """The width and speed that the link's ends report; the slower, if they disagree."""
        one, other = self.ports[0].rate, self.ports[1].rate
        if one is other or not (one and other):
            return one or other
        return other if other.data_rate < one.data_rate else one

    @property
    def bandwidth(self) -> int | None:
        """The link's data rate in bits per second, in each direction."""
        return rate.data_rate if (rate := self.rate) else None

    @property
    def duplex(self) -> Literal["full"] | None:
        """The value "full" if the link is known to be up: an end says so, or a reply crossed it."""
        return "full" if self._is_two_way or any(port.state not in (None, "down") for port in self.ports) else None

    @property
    def latency_ns(self) -> float | None:
        """Half of the LinkRoundTripLatency that an end reports, in nanoseconds."""
        one, other = self.ports[0]._round_trip_ns, self.ports[1]._round_trip_ns
        round_trip = min(one, other) if one and other else one or other
        return round_trip / 2 if round_trip else None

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
        first = self.subvertices[0]
        return first.system_guid if len(self.subvertices) > 1 else first.guid

    @property
    def name(self) -> str | None:
        """The name of the only node; or the words that the nodes' names start with; or all their names."""
        names = list(dict.fromkeys(node.name for node in self.subvertices if node.name))
        if len(names) < 2:
            return names[0] if names else None
        shared = commonprefix(names)  # noqa: RUF071  # these are no paths
        return shared[: max(0, *map(shared.rfind, " /:;-"))].strip() or " + ".join(names)

    @property
    def type(self) -> NodeType:
        """The type of the vertex's nodes. A chassis with an adapter among its switches is a switch."""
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
        """The sum of the links' bandwidths in bits per second, if all are known."""
        rates = [link.bandwidth for link in self.links]
        return sum(filter(None, rates)) if all(rates) else None

    @property
    def duplex(self) -> Literal["full"] | None:
        return "full" if any(link.duplex for link in self.links) else None

    @property
    def latency_ns(self) -> float | None:
        """The lowest latency that any of the links reports, in nanoseconds."""
        return min(filter(None, (link.latency_ns for link in self.links)), default=None)

    def __repr__(self) -> str:
        return f"<Edge {str(self.ends[0])!r} - {str(self.ends[1])!r}>"


@dataclass(frozen=True)
class SubnetManager:
    """A subnet manager: the port that it runs on, and its state and priority from SMInfo."""

    port: Port
    state: Literal["master", "standby", "discovering", "inactive"] | None
    priority: int | None = None


def list_links(nodes: Iterable[Node]) -> list[Link]:
    """Return each link of these nodes once."""
    return [port.link for node in nodes for port in node.ports.values() if port.link and port.link.ports[0] is port]
