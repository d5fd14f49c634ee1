"""Finds the kind of many frames at once, by a copy of the packet decoder's steps that a compiled loop can follow.

Like the steps, the copy grows with the traffic. The loop stops a frame at an edge that the copy lacks, and the packet
decoder then tells where that edge leads.
"""

import sys
import threading
from functools import lru_cache

import numpy as np

from ibwire import bulk
from ibwire.capture.batch import LINKS
from ibwire.capture.recognition import PROTOCOLS
from ibwire.codec.graph import make_extra_edges
from ibwire.codec.registry import clear_on_change
from ibwire.codec.spec import BitRange
from ibwire.codec.walk import Step, get_first_step, walk
from ibwire.table.columns import Ints
from ibwire.table.frame_bytes import FrameBytes, join_into_words, to_place
from ibwire.table.kinds import Kind, Kinds

# An edge's key is the number of the node that it leaves, and then 4 bytes of the frame. Those of node 0 are the
# indices of the storage protocol and of the link.
_KEY_SIZE = 4
_NO_KIND = -1
_NODE_SIZE, _LIKELY_EDGE = 14, 12
# Past this, the copy is dropped and made again, so that hostile traffic cannot fill the memory.
_MAX_EDGES = 1 << 15


class ParseGraph:
    """The steps that frames have taken so far, as the nodes and edges of `bulk.walk_frames`."""

    def __init__(self, udp_ports: tuple[int, ...]) -> None:
        self._udp_ports, self._lock = udp_ports, threading.Lock()
        self._clear()

    def _clear(self) -> None:
        self._kinds: dict[Kind, int] = {}
        # For each node: its step, and the words of that step's key from the node's own on.
        self._steps: dict[int, tuple[Step, list[BitRange]]] = {}
        self._first_nodes: dict[Step, int] = {}
        self._nodes = np.zeros((_MAX_EDGES + 1, _NODE_SIZE), np.int64)
        self._edges, self._edge_count = np.zeros(4 * _MAX_EDGES, np.int64), 0

    def find_kinds(self, frames: FrameBytes, storage: Ints | None) -> Kinds:
        """Return the kind of each frame. `storage` has an index in `PROTOCOLS` for each row of the batch."""
        entries = frames.batch.links if storage is None else frames.batch.links | storage.astype(np.int64) << 8
        entries = entries if len(frames) == len(entries) else entries[frames.rows]
        (heads, head_starts), data = frames.locate(heads_suffice=True), frames.batch.data
        columns = np.stack([frames.starts, head_starts, frames.sizes, frames.wire_lengths, entries], dtype=np.int64)
        with self._lock:
            if max(self._edge_count, len(self._kinds)) >= _MAX_EDGES:
                self._clear()
            kinds = bulk.walk_frames(data, heads, columns, self._nodes, self._edges)
            rows = np.arange(len(frames))
            while len(stopped := np.flatnonzero(kinds[rows] < 0)):
                rows, columns = rows[stopped], columns[:, stopped]
                keys, firsts, which = np.unique(columns[-1], return_index=True, return_inverse=True)
                edges = zip(keys.tolist(), rows[firsts].tolist(), strict=True)
                can_go_on = np.array([self._add_edge(key, row, frames) for key, row in edges])[which]
                for row in rows[~can_go_on].tolist():
                    first = self._get_first_step(int(entries[row]))
                    kinds[row] = self._number(Kind(*walk(first, frames.data(row), int(frames.wire_lengths[row]))))
                rows, columns = rows[can_go_on], np.ascontiguousarray(columns[:, can_go_on])
                kinds[rows] = bulk.walk_frames(data, heads, columns, self._nodes, self._edges)
            return Kinds.select(list(self._kinds), kinds)

    def _get_first_step(self, entry: int) -> Step:
        protocol, link = divmod(entry, 1 << 8)
        return get_first_step(LINKS[link], make_extra_edges(*self._udp_ports, protocol=PROTOCOLS[protocol]))

    def _add_edge(self, key: int, row: int, frames: FrameBytes) -> bool:
        """Add the edge that a frame stopped at. Return False if there is no room, or if any byte may decide it."""
        if self._edge_count >= _MAX_EDGES:
            return False
        if not (source := key >> 8 * _KEY_SIZE):
            node = self._find_first_node(self._get_first_step(key))
        elif (step := self._steps[source][0]).key_offsets is None:
            return False
        elif words := self._steps[source][1][1:]:
            node = self._add_node(step, words, -sys.maxsize)
        else:
            node = self._find_first_node(step.find_successor(frames.data(row), int(frames.wire_lengths[row])))
        bulk.add_edge(self._edges, key, node)
        if not self._nodes[source, -1]:
            self._nodes[source, _LIKELY_EDGE:] = key, node
        self._edge_count += 1
        return True

    def _find_first_node(self, step: Step) -> int:
        if step not in self._first_nodes:
            key_bytes = (BitRange(offset, offset + 1, 0, 0xFF) for offset in step.key_offsets or ())
            self._first_nodes[step] = self._add_node(step, join_into_words(key_bytes, _KEY_SIZE), step.min_length)
        return self._first_nodes[step]

    def _add_node(self, step: Step, words: list[BitRange], min_length: int) -> int:
        """Add a node that reads the first of these words of a step's key."""
        node, (high, low, mask, unit, base) = len(self._steps) + 1, step.length_field or (0, 0, 0, 0, 0)
        self._steps[node] = step, words
        self._nodes[node, :_LIKELY_EDGE] = (
            min_length,
            self._number(Kind(step.before, step.truncated_header)),
            _NO_KIND if step.key else self._number(Kind(step.stack, None)),
            *to_place(words[0] if words else None),
            *to_place(BitRange(high, low + 1, 0, mask) if unit else step.pad_count),
            *(unit, base, step.inner_crc_size),
        )
        return node

    def _number(self, kind: Kind) -> int:
        return self._kinds.setdefault(kind, len(self._kinds))


@clear_on_change
@lru_cache(maxsize=4)
def get_parse_graph(udp_ports: tuple[int, ...]) -> ParseGraph:
    return ParseGraph(udp_ports)
