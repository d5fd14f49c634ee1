"""The bursts of a whole capture, with the hosts that they go between."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import (
    Columns,
    accumulate_max,
    argsort_by_time,
    find_preceding,
    find_run_starts,
    rank_in_run,
    shift_left,
    shift_right,
    take_or,
    take_rows,
)
from ibwire.headers import Service
from ibwire.table.columns import Bools, Floats, Ints, Records, factorize
from ibwire.transport.gather import Key
from ibwire.transport.rows import Burst

_DENSE = 0.95


class Traffic:
    """The arguments but `ends` are from a `BurstLog`. A CNP's direction is that of the sender whom it slows."""

    def __init__(self, ends: Records, rows: Columns, cnps: Columns, resolution_ns: int, since_ns: int) -> None:
        self.ends, self.rows, self.cnps = ends, rows, cnps
        self.resolution_ns, self.since_ns = resolution_ns, since_ns
        self.direction: Ints = rows["flow"]
        # Each direction's first row.
        self.is_first = find_run_starts(self.direction)
        # For each direction, the clock that timed it. Taps with no packet in common cannot be compared.
        self.clocks: Ints = np.zeros(len(ends), np.int64)

    def select(self, directions: Ints) -> "Traffic":
        """Return the bursts of some directions, which are numbered from 0 in it. It has no CNPs."""
        starts, stops = (self.direction.searchsorted(directions, side) for side in ("left", "right"))
        own = np.repeat(np.arange(len(directions)), stops - starts)
        rows = take_rows(self.rows, starts[own] + rank_in_run(find_run_starts(own))) | {"flow": own}
        return Traffic(self.ends[directions], rows, {}, self.resolution_ns, self.since_ns)

    def sum(self, values: Ints | Bools) -> Ints:
        """Return the sum of some value of the rows, for each direction."""
        sums = np.zeros(len(self.ends), np.int64)
        if len(values):
            starts = np.flatnonzero(self.is_first)
            sums[self.direction[starts]] = np.add.reduceat(values, starts, dtype=np.int64)
        return sums

    def has(self, flags: int) -> Bools:
        """Return the rows with any of these bits of `Burst`."""
        result: Bools = self.rows["flags"] & flags != 0
        return result

    @cached_property
    def silences(self) -> Ints:
        """For each row, the time for which nothing of its direction had been outstanding before it."""
        before = shift_right(accumulate_max(self.rows["done"], self.is_first))
        result: Ints = np.maximum(self.rows["start"] - before, 0) * ~self.is_first
        return result

    @cached_property
    def hosts(self) -> Ints:
        """For each direction, a number for its host. Tenants that use the same addresses have hosts of their own."""
        address, scope = self.ends["address"].copy(), self.ends["scope"] * (self.ends["scope"] & Key.NATIVE == 0)
        scope = np.where(self.ends["packets"] > 0, scope, 0).reshape(-1, 2).max(axis=1).repeat(2)
        columns = [address, self.clocks]
        if scope.any():
            way = [address, address.reshape(-1, 2)[:, ::-1].ravel()]
            if len(factorize(len(scope), [*way, scope]).first_rows) > len(factorize(len(scope), way).first_rows):
                columns.append(scope)
        return factorize(len(address), columns).which

    @cached_property
    def source(self) -> Ints:
        """For each row, the end that sends its payload: for a READ, the responder."""
        result: Ints = self.direction ^ self.has(Burst.IS_READ)
        return result

    @cached_property
    def is_connected(self) -> Bools:
        result: Bools = (self.ends["service"] != Service.UD)[self.direction]
        return result

    @cached_property
    def begin(self) -> Ints:
        """For each row, when its payload begins to pass: for a READ, a round trip after its `start`."""
        rows = self.rows
        return np.where(
            self.has(Burst.IS_READ) & (rows["bursts"] == 1), rows["end"] - rows["sending_ns"], rows["start"]
        )

    @cached_property
    def stop(self) -> Ints:
        """For each row, when its last packet has been sent, if that takes as long as each of the others."""
        rows = self.rows
        result: Ints = rows["end"] + rows["sending_ns"] // np.maximum(rows["packets"] - rows["bursts"], 1)
        return result

    @cached_property
    def has_idle_time(self) -> Bools:
        """The rows of several bursts that did not follow each other directly."""
        rows = self.rows
        between = (self.stop - rows["end"]) * (rows["bursts"] - 1)
        result: Bools = (rows["bursts"] > 1) & (rows["sending_ns"] + between < _DENSE * (rows["end"] - rows["start"]))
        return result

    @cached_property
    def is_paced(self) -> Bools:
        """The rows that show a rate: several packets, all there and sent once, with little idle time between them."""
        rows = self.rows
        is_long = (rows["packets"] >= 2 * rows["bursts"]) & (rows["sending_ns"] > 0) & (rows["bytes"] > 0)
        result: Bools = is_long & ~self.has_idle_time & ~self.has(Burst.IS_RESENT | Burst.HAS_GAP) & self.is_connected
        return result


class Load:
    """The sum over time of some spans' rates, for each host."""

    def __init__(self, hosts: Ints, starts: Ints, stops: Ints, rates: Floats) -> None:
        # A span that stops comes before one that starts at the same time.
        order = argsort_by_time(np.tile(hosts, 2), np.concatenate([stops, starts]))
        self.hosts, self.times = np.tile(hosts, 2)[order], np.concatenate([stops, starts])[order]
        # From each of `times` until the next.
        self.levels: Floats = np.cumsum(np.concatenate([-rates, rates])[order])

    def get_rate(self, hosts: Ints, times: Ints) -> Floats:
        return take_or(self.levels, find_preceding(self.hosts, self.times, hosts, times), 0)


class Periods(NamedTuple):
    """Spans that overlap, joined. They are in order of group and time."""

    # For each period: the span with which it begins, and when it stops. For each span: its period.
    first: Ints
    stop: Ints
    of_span: Ints


def join_spans(groups: Ints, starts: Ints, stops: Ints) -> Periods:
    order = argsort_by_time(groups, starts)
    is_first = find_run_starts(groups[order])
    reached = accumulate_max(stops[order], is_first)
    is_first |= starts[order] > shift_right(reached)
    of_span = np.empty(len(order), np.int64)
    of_span[order] = np.cumsum(is_first) - 1
    return Periods(order[is_first], reached[shift_left(is_first, True)], of_span)


def measure_busy_time(groups: Ints, starts: Ints, stops: Ints) -> int:
    """Return the sum over the groups of the time that each one's spans cover."""
    periods = join_spans(groups, starts, stops)
    return int((periods.stop - starts[periods.first]).sum())
