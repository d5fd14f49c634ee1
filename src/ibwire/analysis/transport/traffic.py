"""Some connections' packets, in the order that the analysis goes through them.

A *direction* is one end's requests together with the responses to them: they share a run of PSNs. Its number is
twice its connection, plus the requesting end. The packets are sorted by direction, and then by frame.
"""

from functools import cached_property

import numpy as np

from ibwire.analysis.transport import opcodes
from ibwire.analysis.transport.arrays import NONE, changes, distance, greatest, previous, rows_where, total
from ibwire.table.columns import Array, Bools
from ibwire.transport.psn_and_opcodes import PSN_MODULUS

# Each direction has a range of numbers of its own, so that one running maximum or one search serves them all.
RANGE_BITS = 38


class Traffic:
    def __init__(self, connections: Array, packets: Array, rows: Array, direction: Array) -> None:
        """`rows` are those of `packets` that belong, and `direction` has the direction of each."""
        self.connections, self._packets, self._rows, self.direction = connections, packets, rows, direction
        self.directions = 2 * len(connections)
        self.opcode, self.syndrome = self.column("opcode"), self.column("syndrome")
        self.is_response: Bools = opcodes.IS_RESPONSE[self.opcode]

    def __len__(self) -> int:
        return len(self._rows)

    def without(self, rows: Array) -> "Traffic":
        if not len(rows):
            return self
        return Traffic(self.connections, self._packets, np.delete(self._rows, rows), np.delete(self.direction, rows))

    def column(self, name: str, rows: Array | None = None) -> Array:
        result: Array = self._packets[name][self._rows if rows is None else self._rows[rows]]
        return result

    def frames(self, rows: Array) -> Array:
        """The frame number of each row; NONE for NONE."""
        return np.where(rows == NONE, NONE, self.column("frame", rows))

    @cached_property
    def size(self) -> Array:
        result: Array = self.column("size") * opcodes.HAS_PAYLOAD[self.opcode]
        return result

    @cached_property
    def requests(self) -> Array:
        return rows_where(~self.is_response)

    @cached_property
    def responses(self) -> Array:
        return rows_where(self.is_response)

    @cached_property
    def naks(self) -> Array:
        """Of every kind."""
        return rows_where(opcodes.IS_NAK[self.syndrome])

    def naks_of(self, kind: Bools) -> Array:
        """`kind` has an item for each syndrome."""
        result: Array = self.naks[kind[self.syndrome[self.naks]]]
        return result

    @cached_property
    def is_reliable(self) -> Bools:
        """By direction."""
        return np.isin(self.connections["service"], opcodes.RELIABLE).repeat(2)

    @cached_property
    def is_answered(self) -> Bools:
        """By direction: the capture has some response of it."""
        return total(self.direction[self.responses], self.directions) > 0

    @cached_property
    def psn(self) -> Array:
        """Counted on past the wrap, in the direction's own range. Modulo 2**24 it is the PSN on the wire."""
        wire, is_first = self.column("psn"), changes(self.direction)
        count = np.cumsum(distance(wire, previous(wire)), dtype=np.int64)
        first = rows_where(is_first)
        shift = wire[first] - count[first] + self.floor(self.direction[first]) + (1 << RANGE_BITS - 1)
        count += shift.repeat(np.diff(first, append=len(count)))
        return count

    @cached_property
    def clock(self) -> Array:
        """Never runs backwards, even from one direction to the next. Only differences within a direction count."""
        time = self.column("time")
        return np.cumsum(np.maximum(time - previous(time), 0) * ~changes(self.direction))

    @cached_property
    def acknowledged(self) -> Array:
        """After each response, the first PSN that is not. A NAK acknowledges all before its own."""
        rows = self.responses
        return np.maximum.accumulate(self.psn[rows] + ~opcodes.IS_NAK[self.syndrome[rows]])

    def acknowledged_by(self, psns: Array) -> Array:
        """The row of the first response that acknowledges each PSN, or NONE."""
        return self.within(psns >> RANGE_BITS, self.responses, np.searchsorted(self.acknowledged, psns, "right"))

    def within(self, direction: Array, rows: Array, at: Array) -> Array:
        """`rows[at]`, where there is such a row and it is of that direction; else NONE."""
        if not len(rows):
            return np.full(len(at), NONE)
        found = rows.take(at, mode="clip")
        return np.where((at >= 0) & (at < len(rows)) & (self.direction[found] == direction), found, NONE)

    def last_before(self, rows: Array, among: Array) -> Array:
        return self.within(self.direction[rows], among, np.searchsorted(among, rows) - 1)

    def first_after(self, rows: Array, among: Array) -> Array:
        return self.within(self.direction[rows], among, np.searchsorted(among, rows, "right"))

    def stands_refused(self, rows: Array) -> Bools:
        """The last response before each row was a NAK."""
        last = self.last_before(rows, self.responses)
        result: Bools = (last != NONE) & opcodes.IS_NAK[self.syndrome[last]]
        return result

    @cached_property
    def sender(self) -> Array:
        """The end that sent each packet, numbered as directions are."""
        result: Array = self.direction ^ self.is_response
        return result

    @cached_property
    def segment_size(self) -> Array:
        """By end: the size of the packets that it cuts long messages into, or NONE."""
        rows = rows_where(~opcodes.ENDS[self.opcode])
        return greatest(self.sender[rows], self.directions, self.size[rows])

    @staticmethod
    def floor(direction: Array) -> Array:
        return direction.astype(np.int64) << RANGE_BITS


def on_the_wire(psns: Array) -> Array:
    return psns % PSN_MODULUS
