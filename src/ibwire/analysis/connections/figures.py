"""The counts, sizes and times of each connection, added up from its messages and packets."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import NONE, Runs, find_run_starts, shift_left, sort_pairs, sum_by_group
from ibwire.analysis.connections.ends import Ends
from ibwire.analysis.percentiles import Percentiles
from ibwire.analysis.report import Amount
from ibwire.analysis.senders.traffic import Traffic
from ibwire.table.columns import Bools, Ints, Records
from ibwire.transport import opcodes
from ibwire.transport.rows import Status

# A message has at most 2**31 bytes. The first class is for empty ones, and one after the last for unknown sizes.
_SIZES = [0, *(1 << power for power in range(32))]
_SIZE_BITS = 6
_OPERATIONS, _FLAGS = np.asarray(opcodes.OPERATION_INDEXES), np.asarray(opcodes.OPCODE_FLAGS)
# A key is a flow or a direction, and then a cell of this many bits.
_CELL_BITS = 20
# Times are told apart by this many leading bits, so a percentile is right to 0.1%.
_TIME_BITS = 11
# An owner with more times than this drops so many of those bits, or its bins would grow for millions of packets.
_MAX_FINE_TIMES, _DROPPED_BITS = 1000, 3
# So many rows wait to be added up. More times wait: about as many as the flows have bins, up to the second number.
_WAITING, _MAX_WAITING_TIMES = 1 << 17, 1 << 21


class Sums:
    """Columns that are reduced by key, for keys too sparse to index an array. Each column has its own ufunc."""

    def __init__(self, *reducers: np.ufunc) -> None:
        self._reducers = reducers
        # The first is reduced. Each has keys and columns.
        self._parts: list[Sequence[Ints | Bools]] = [[np.zeros(0, np.int64)] * (1 + len(reducers))]
        self._pending = 0

    def add(self, owners: Ints, cells: Ints, *columns: Ints | Bools) -> None:
        """Add some rows. The columns are kept for a while, so none should be a view of a larger array."""
        self._parts.append([owners << _CELL_BITS | cells, *columns])
        self._pending += len(owners) + 100
        if self._pending > len(self._parts[0][0]) // 2 + _WAITING:
            self._compact()

    def _compact(self) -> list[Ints]:
        columns: list[Ints] = [np.concatenate(each, dtype=np.int64) for each in zip(*self._parts, strict=True)]
        self._parts, self._pending = [columns], 0
        if (columns[0][1:] <= columns[0][:-1]).any():
            columns[0], order = sort_pairs(columns[0], np.arange(len(columns[0])))
            runs = Runs(order, is_first := find_run_starts(columns[0]))
            columns[0] = columns[0].compress(is_first)
            for at, reducer in enumerate(self._reducers, 1):
                columns[at] = runs.reduce(reducer, columns[at])
        return columns

    def rename(self, mapping: Ints) -> "Sums":
        """Return the sums with the numbers that `mapping` has for their owners. NONE drops an owner."""
        (keys, *columns), renamed = self._compact(), Sums(*self._reducers)
        owners = mapping[keys >> _CELL_BITS]
        keys = owners << _CELL_BITS | keys & (1 << _CELL_BITS) - 1
        renamed._parts = [[each[owners != NONE] for each in (keys, *columns)]]
        return renamed

    def finish(self) -> list[Ints]:
        """Return the owners, the cells and the columns, in order."""
        keys, *columns = self._compact()
        return [keys >> _CELL_BITS, keys & (1 << _CELL_BITS) - 1, *columns]


class Times:
    """A histogram of times for each flow. Each bin keeps its longest, so a percentile is a time that was measured."""

    def __init__(self, *, stays_fine: bool = False) -> None:
        self._sums, self._stays_fine = Sums(np.add, np.maximum), stays_fine
        # Flows and times. Few share a bin until there are many, and they sort faster than the bins would.
        self._waiting: list[tuple[Ints, Ints]] = []
        self._count = self._last_flow = 0

    def add(self, flows: Ints, times_ns: Ints) -> None:
        """Add the times that are not NONE."""
        rows = np.flatnonzero(times_ns != NONE)
        self._waiting.append((flows[rows], times_ns[rows]))
        self._count += len(rows) + 100
        self._last_flow = int(self._waiting[-1][0].max(initial=self._last_flow))
        if self._count >= min(_WAITING + (self._last_flow << _TIME_BITS - 1), _MAX_WAITING_TIMES):
            self._sums.add(*_put_in_bins(*self._join_waiting()))
            self._sums, self._waiting, self._count = self._widen_bins(self._sums), [], 0

    def _widen_bins(self, sums: Sums) -> Sums:
        """Return the histograms, with wider bins for the owners that have many times."""
        owners, cells, counts, longest = sums.finish()
        has_many = np.bincount(owners, counts) > _MAX_FINE_TIMES
        if self._stays_fine or not has_many.any():
            return sums
        # The first cells are single nanoseconds.
        is_widened, widened = has_many[owners] & (cells >> _TIME_BITS > 0), Sums(np.add, np.maximum)
        widened.add(owners, np.where(is_widened, cells >> _DROPPED_BITS << _DROPPED_BITS, cells), counts, longest)
        return widened

    def _join_waiting(self) -> list[Ints]:
        return [np.concatenate([np.zeros(0, np.int64), *(each[at] for each in self._waiting)]) for at in (0, 1)]

    def compute_percentiles(self, owners: Ints, count: int) -> Ints:
        """Return a row of `Percentiles` for each of `count` owners, by the nearest rank; or of NONE.

        `owners` is by flow.
        """
        sums, (flows, times_ns) = self._sums.rename(owners), self._join_waiting()
        is_kept = (own := owners[flows]) != NONE
        sums.add(*_put_in_bins(own[is_kept], times_ns[is_kept]))
        connections, _, counts, longest = self._widen_bins(sums).finish()
        if not len(counts):
            return np.broadcast_to(NONE, (count, len(Percentiles._fields)))
        totals = sum_by_group(connections, count, counts)[:, None]
        ranks = np.cumsum(totals)[:, None] - totals + -(-totals * np.array([50, 90, 99, 100]) // 100)
        return np.where(totals > 0, np.append(longest, NONE)[np.searchsorted(np.cumsum(counts), ranks)], NONE)


def _put_in_bins(owners: Ints, times_ns: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """Return the owner, the cell, the count and the longest time of each bin that is used."""
    owners, times_ns = sort_pairs(owners, times_ns)
    shift = np.maximum(np.frexp(times_ns)[1] - _TIME_BITS, 0).astype(np.int64)
    cells = shift << _TIME_BITS | times_ns >> shift
    lasts = np.flatnonzero(shift_left(find_run_starts(owners) | find_run_starts(cells), True))
    return owners[lasts], cells[lasts], np.diff(lasts, prepend=-1), times_ns[lasts]


class Figures(NamedTuple):
    """The figures of all connections."""

    # By direction. `messages` and `payload_bytes` are estimates where `is_estimate`.
    messages: Ints
    payload_bytes: Ints
    read_bytes: Ints
    is_estimate: Bools
    active_bytes: Ints
    active_ns: Ints
    # By connection.
    latency_ns: Ints
    ack_rtt_ns: Ints
    # An item for each direction, operation and class of size that occurs, in that order.
    direction: Ints
    cell: Ints
    cell_messages: Ints
    cell_bytes: Ints

    def list_amounts(self, connection: int) -> tuple[dict[str, Amount], dict[int, int]]:
        """Return a connection's messages by operation, and by the power of two that their size does not exceed."""
        rows = slice(*self.direction.searchsorted([2 * connection, 2 * connection + 2]).tolist())
        operations, sizes = dict[str, Amount](), dict[int, int]()
        columns = (each[rows].tolist() for each in (self.cell, self.cell_messages, self.cell_bytes))
        for cell, count, size in sorted(zip(*columns, strict=True)):
            operation, size_class = divmod(cell, 1 << _SIZE_BITS)
            before = operations.get(name := opcodes.OPERATION_NAMES[operation], (0, 0))
            operations[name] = Amount(before[0] + count, before[1] + size)
            if size_class < len(_SIZES):
                sizes[_SIZES[size_class]] = sizes.get(_SIZES[size_class], 0) + count
        return operations, dict(sorted(sizes.items()))


def make_percentiles(row: list[int]) -> Percentiles | None:
    return None if row[0] == NONE else Percentiles(*row)


class FigureCounter:
    """Adds up the tracker's rows."""

    def __init__(self, make_times: Callable[[], Times] = Times) -> None:
        self._amounts, self._gaps = Sums(*[np.add] * 4), Sums(np.add)
        self._latencies, self._round_trips = make_times(), make_times()

    def add(self, annotations: Records, messages: Records) -> None:
        self._round_trips.add(annotations["flow"], annotations["ack_rtt"])
        flow, length, status, opcode = (messages[name].copy() for name in ("flow", "length", "status", "opcode"))
        self._latencies.add(flow, messages["latency"])
        size_class = np.where(length == NONE, len(_SIZES), _classify_sizes(length))
        is_read = _FLAGS[opcode] & (opcodes.IS_READ | opcodes.IS_RESPONSE) == opcodes.IS_READ
        # Without the way back, a READ's request stands for its response.
        is_blind = is_read & (status & Status.IS_ONE_WAY != 0)
        self._amounts.add(
            flow,
            _OPERATIONS[opcode] << _SIZE_BITS | size_class,
            np.ones(len(flow), bool),
            messages["bytes"].copy(),
            (status & Status.HAS_END != 0) | is_blind,
            np.where(is_blind, messages["packets"], messages["seen"]),
        )
        # The bytes that a message is known to have had in packets that the capture lacks.
        holed = messages[(status & Status.HAS_GAP != 0) & (length != NONE)]
        self._gaps.add(holed["flow"], np.zeros(len(holed), np.int64), np.maximum(holed["length"] - holed["bytes"], 0))

    def finish(self, ends: Ends, has_gaps: Bools, traffic: Traffic) -> Figures:
        """Return the figures. `has_gaps` are the directions in which the capture lacks packets that were sent."""
        rows, count = ends.rows, len(ends.rows)
        direction, cell, *columns = self._amounts.rename(ends.message_directions).finish()
        messages, size, finished, seen = (sum_by_group(direction, count, each) for each in columns)
        read = sum_by_group(
            direction, count, columns[1] * (cell >> _SIZE_BITS == opcodes.OPERATION_NAMES.index("READ"))
        )
        holed, _, unseen = self._gaps.rename(ends.message_directions).finish()
        at = np.flatnonzero(has_gaps)
        guessed, missing = _estimate(rows[at], size[at], finished[at], np.maximum(seen[at], 1))
        messages[at], read_share = (
            np.where(rows["missing"][at], guessed, messages[at]),
            read[at] / np.maximum(size[at], 1),
        )
        size[at] += sum_by_group(holed, count, unseen)[at] + missing
        read[at] = np.rint(size[at] * read_share)
        return Figures(
            messages,
            size,
            read,
            has_gaps & (rows["has_requests"] == 1),
            traffic.sum(traffic.rows["active_bytes"]),
            traffic.sum(traffic.rows["active_ns"]),
            self._latencies.compute_percentiles(ends.directions >> 1, count // 2),
            self._round_trips.compute_percentiles(ends.directions >> 1, count // 2),
            direction,
            cell,
            *columns[:2],
        )


def _classify_sizes(sizes: Ints) -> Ints:
    """Return the place of the first of `_SIZES` that each size does not exceed, or of the last."""
    result: Ints = np.minimum(np.frexp(2 * sizes - 1)[1], len(_SIZES) - 1) * (sizes > 0)
    return result


def _estimate(ends: Records, size: Ints, finished: Ints, seen: Ints) -> tuple[Ints, Ints]:
    """Return some directions' messages, and the bytes that none accounts for, from the packets that were `seen`."""
    span, by_psn = ends["span"], finished * (ends["span"] / seen)
    by_msn = ends["msn_messages"] * (span / np.maximum(ends["msn_psns"], 1))
    # Some adapters' MSNs stand still, and a few ACKs say little of the rest.
    has_msns = (2 * ends["msn_psns"] >= span) & (by_msn >= finished) & (by_msn <= span)
    messages = np.maximum(np.rint(np.where(has_msns, by_msn, by_psn)), 1)
    return messages.astype(np.int64), np.rint(ends["missing"] * (size / seen)).astype(np.int64)
