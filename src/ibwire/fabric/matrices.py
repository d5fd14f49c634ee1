"""All of a fabric's routes at once, and its adjacency matrices of bandwidth, in NumPy arrays.

A matrix holds bits per second: 0 where nothing passes, and NaN where that is not known.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibwire.fabric.model import Edge, Node, Port, Vertex
from ibwire.fabric.routes import can_communicate, has_all_p_keys
from ibwire.headers.management.tables import LIDS_PER_BLOCK, NO_ROUTE
from ibwire.values import PERMISSIVE_LID

# The outcomes of a route. While it is being traced, LOOP means "goes on".
LOOP, ARRIVES, UNKNOWN, DEAD_END = range(4)
_NOT_CAPTURED = 256
_CELLS_PER_BATCH = 1 << 16


class RouteBatch(NamedTuple):
    """The routes to some LIDs. Each array has a row for each of `lids` and a column for each switch."""

    lids: list[int]
    outcome: NDArray[np.int8]
    # The index of the switch where the packet stops, or of one in its loop.
    last: NDArray[np.intp]
    # The bandwidth of the slowest link on the way, in bits per second.
    bandwidth: NDArray[np.float64] | None


class RouteTracer:
    """Does what `routes.trace_route` does, from every switch to many LIDs at once, by pointer doubling.

    Each cell holds the switch that a packet goes to next. Replacing it by that switch's cell doubles the hops that it
    stands for, until it names the switch where the packet stops. A packet that never stops is in a loop.
    """

    def __init__(self, nodes: Sequence[Node], by_lid: dict[int, Port], *, with_bandwidth: bool = False) -> None:
        self.switches = [node for node in nodes if node.type == "switch"]
        self.indexes = {switch: index for index, switch in enumerate(self.switches)}
        self._by_lid = by_lid
        self._owners = {port: index for index, port in enumerate(dict.fromkeys(by_lid.values()))}
        # For each switch and each entry that its table can hold: the next switch, the port with a LID that is
        # reached, the outcome unless that port is the destination, and the bandwidth.
        shape = len(self.switches), _NOT_CAPTURED + 1
        self._next = np.repeat(np.arange(shape[0]), shape[1]).reshape(shape)
        self._reached = np.full(shape, -1, np.int32)
        self._outcome = np.full(shape, UNKNOWN, np.int8)
        self._bandwidth = np.full(shape, np.inf) if with_bandwidth else None
        self._tops = np.array([PERMISSIVE_LID if each._top_lid is None else each._top_lid for each in self.switches])
        for row, switch in enumerate(self.switches):
            self._add_switch(row, switch)

    def _add_switch(self, row: int, switch: Node) -> None:
        first_invalid = NO_ROUTE if switch.port_count is None else min(switch.port_count + 1, NO_ROUTE)
        self._outcome[row, first_invalid:_NOT_CAPTURED] = DEAD_END
        self._outcome[row, 0] = DEAD_END if switch.lids else UNKNOWN
        for number, port in switch.ports.items():
            if number and port.state == "down":
                self._outcome[row, number] = DEAD_END
            elif port.link and (peer := port.peer):
                if self._bandwidth is not None:
                    self._bandwidth[row, number] = port.link.bandwidth or np.nan
                if peer.node.type == "switch":
                    self._next[row, number], self._outcome[row, number] = self.indexes[peer.node], LOOP
                else:
                    self._reached[row, number] = self._owners.get(peer, -1)
                    self._outcome[row, number] = UNKNOWN if peer.node.type == "unknown" else DEAD_END

    def trace(self, lids: Sequence[int]) -> Iterator[RouteBatch]:
        """Yield the routes to LIDs that a port has, in batches, so that memory does not grow quadratically."""
        span = LIDS_PER_BLOCK * max(1, _CELLS_PER_BATCH // LIDS_PER_BLOCK // max(1, len(self.switches)))
        for _, batch in groupby(sorted(lids), lambda lid: lid // span):
            yield self._trace_batch(list(batch))

    def _trace_batch(self, lids: list[int]) -> RouteBatch:
        # A LID's cells are adjacent, and are named by flat indices: both make `take` several times as fast.
        count = len(self.switches)
        cells = self._read_lft_entries(lids) + np.arange(count) * self._next.shape[1]
        last, outcome = self._next.take(cells), self._outcome.take(cells)
        bandwidth = None if self._bandwidth is None else self._bandwidth.take(cells)
        owners = [self._by_lid[lid] for lid in lids]
        wanted = np.array([self._owners[owner] for owner in owners], np.int32)
        outcome[self._reached.take(cells) == wanted[:, None]] = ARRIVES
        for at, owner in enumerate(owners):
            if (index := self.indexes.get(owner.node)) is not None:
                last[at, index], outcome[at, index] = index, ARRIVES
                if bandwidth is not None:
                    bandwidth[at, index] = np.inf
        firsts = np.arange(len(lids))[:, None] * count
        last += firsts
        for _ in range(count.bit_length() + 1):
            if bandwidth is not None:
                bandwidth = np.minimum(bandwidth, bandwidth.take(last))
            further = last.take(last)
            if np.array_equal(further, last):
                break
            last = further
        return RouteBatch(lids, outcome.take(last), last - firsts, bandwidth)

    def _read_lft_entries(self, lids: list[int]) -> NDArray[np.int16]:
        """Return each switch's entry for each LID, a row for each LID."""
        wanted, count = np.array(lids), len(self.switches)
        numbers, which = np.unique(wanted // LIDS_PER_BLOCK, return_inverse=True)
        blocks = [switch._lft_blocks.get(number, b"") for number in numbers.tolist() for switch in self.switches]
        tables = np.full((len(blocks), LIDS_PER_BLOCK), _NOT_CAPTURED, np.int16)
        captured = np.frombuffer(b"".join(blocks), np.uint8)
        tables[np.fromiter(map(bool, blocks), bool)] = captured.reshape(-1, LIDS_PER_BLOCK)
        entries = tables.reshape(len(numbers), count, LIDS_PER_BLOCK)[which, :, wanted % LIDS_PER_BLOCK]
        entries[wanted[:, None] > self._tops] = NO_ROUTE
        return entries


Matrix = NDArray[np.float64]

# Stands for NaN while the best route is chosen: above no route, and below any that is known.
_UNKNOWN_BANDWIDTH = 0.5


def build_physical_matrix(members: Sequence[Vertex | Node], edges: Iterable[Edge]) -> Matrix:
    rows: dict[Vertex | Node, int] = {member: row for row, member in enumerate(members)}
    matrix = np.zeros((len(members), len(members)))
    unknown = np.array([sum(map(_count_unknown_peers, _list_nodes(member))) for member in members], int)
    for row in np.flatnonzero(unknown):
        matrix[row, unknown > 0] = np.nan
        matrix[row, row] = np.nan if unknown[row] > 1 else 0
    for edge in edges:
        one, other = edge.ends
        if one in rows and other in rows:
            matrix[rows[one], rows[other]] = matrix[rows[other], rows[one]] = edge.bandwidth or np.nan
    return matrix


def _list_nodes(member: Vertex | Node) -> Sequence[Node]:
    return member.subvertices if isinstance(member, Vertex) else [member]


def _count_unknown_peers(node: Node) -> int:
    """Count the node's ports that may lead to any vertex. An unidentified node may be any, and have more ports."""
    unidentified = sum(port.peer.node._is_unidentified for port in node.ports.values() if port.peer)
    return len(node._list_unexplored_ports()) + unidentified + (node.port_count is None)


def build_logical_matrix(members: Sequence[Vertex | Node], nodes: Sequence[Node], by_lid: dict[int, Port]) -> Matrix:
    matrix = np.zeros((len(members), len(members)))
    rows, owners = dict[Port, int](), set(by_lid.values())
    for row, member in enumerate(members):
        for node in _list_nodes(member):
            ports = [port for port in node.ports.values() if port in owners]
            rows |= dict.fromkeys(ports, row)
            if not ports:
                matrix[row, :] = matrix[:, row] = _UNKNOWN_BANDWIDTH
    tracer = RouteTracer(nodes, by_lid, with_bandwidth=True)
    sources, source_rows = _SourcePorts(list(rows), tracer), np.array(list(rows.values()), int)
    for batch in tracer.trace([lid for lid, port in by_lid.items() if port in rows]):
        assert batch.bandwidth is not None
        known = np.nan_to_num(batch.bandwidth, nan=_UNKNOWN_BANDWIDTH, posinf=np.inf)
        from_switches = np.select([batch.outcome == ARRIVES, batch.outcome == UNKNOWN], [known, _UNKNOWN_BANDWIDTH], 0)
        for lid, row in zip(batch.lids, from_switches, strict=True):
            owner = by_lid[lid]
            np.maximum.at(matrix[:, rows[owner]], source_rows, sources.compute_bandwidths(owner, row))
    np.fill_diagonal(matrix, 0)
    for line in matrix:
        line[line == _UNKNOWN_BANDWIDTH] = np.nan
    return matrix


class _SourcePorts:
    """The ports that have a LID: each one's link to its first switch, and whom its partitions let it talk to."""

    def __init__(self, ports: list[Port], tracer: RouteTracer) -> None:
        self._index = {port: index for index, port in enumerate(ports)}
        self._first_switch = np.full(len(ports), -1)
        self._first_link = np.zeros(len(ports))
        for index, port in enumerate(ports):
            peer = port.peer
            if port.node.type == "switch":
                self._first_switch[index], self._first_link[index] = tracer.indexes[port.node], np.inf
            elif port.link and peer and peer.node.type == "switch":
                self._first_switch[index] = tracer.indexes[peer.node]
                self._first_link[index] = port.link.bandwidth or _UNKNOWN_BANDWIDTH
            elif port.state != "down" and (not peer or peer.node.type == "unknown"):
                self._first_link[index] = _UNKNOWN_BANDWIDTH
        # Ports with the same partition table get the same result, and a fabric has few different tables.
        tables = [(port.p_keys, has_all_p_keys(port)) for port in ports]
        examples = dict(zip(tables, ports, strict=True))
        table_ids = {table: table_id for table_id, table in enumerate(examples)}
        self._examples, self._table_ids = list(examples.values()), np.array([table_ids[table] for table in tables], int)
        self._limits: dict[int, Matrix] = {}

    def compute_bandwidths(self, owner: Port, from_switches: Matrix) -> Matrix:
        """Return the bandwidth from each port to `owner`, given that from each switch."""
        reach: Matrix = np.minimum(self._first_link, np.append(from_switches, np.inf)[self._first_switch])
        if owner.link and owner.peer in self._index:
            reach[self._index[owner.peer]] = owner.link.bandwidth or _UNKNOWN_BANDWIDTH
        table_id = int(self._table_ids[self._index[owner]])
        if table_id not in self._limits:
            limits = {True: np.inf, None: _UNKNOWN_BANDWIDTH, False: 0}
            self._limits[table_id] = np.array([limits[can_communicate(each, owner)] for each in self._examples])
        np.minimum(reach, self._limits[table_id][self._table_ids], out=reach)
        return reach
