"""The requests of each direction in sequence: which are new, which leave a hole, which come late or again."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ibwire.analysis.transport import opcodes
from ibwire.analysis.transport.arrays import (
    NONE,
    changes,
    find,
    following,
    greatest,
    latest,
    pick,
    previous,
    rows_where,
    total,
)
from ibwire.analysis.transport.packets import NO_EXTENSION
from ibwire.analysis.transport.traffic import Traffic
from ibwire.headers import Service
from ibwire.headers.operations import MTUS
from ibwire.table.columns import Array, Bools


class Holes(NamedTuple):
    """PSNs that were passed over: from `start` up to the request that stands `at` that place among the requests."""

    start: Array
    stop: Array
    at: Array


class Requests:
    """Each array has an item for each request. `rows` are their rows in the traffic."""

    def __init__(self, traffic: Traffic) -> None:
        self.traffic, self.rows = traffic, traffic.requests
        self.direction, self.psn = traffic.direction[self.rows], traffic.psn[self.rows]
        self.is_first = changes(self.direction)
        # The PSN after those that it takes, and after the highest that any before it took.
        self.end = self.psn + 1
        self._add_reads()
        self.expected = previous(np.maximum.accumulate(self.end))
        is_unchecked = self.is_first | (traffic.connections["service"] == Service.UD)[self.direction // 2]
        self.expected[is_unchecked] = self.psn[is_unchecked]

    def _add_reads(self) -> None:
        """A READ takes a PSN for each packet of its response."""
        traffic = self.traffic
        at = rows_where(opcodes.IS_READ_REQUEST[traffic.opcode[self.rows]])
        direction, length = self.direction[at], traffic.column("number", self.rows[at]).astype(np.int64)
        mtu = traffic.segment_size[direction ^ 1]
        for fallback in (traffic.connections["mtu"][direction // 2], traffic.segment_size[direction]):
            mtu = np.where(mtu > 0, mtu, fallback)
        # Where no packet shows the MTU, any that explains the step to the next request is believed.
        step = pick(self.psn, at + 1) - self.psn[at]
        # A READ that is asked again from its middle ends at the same address.
        then = self.rows[np.minimum(at + 1, len(self.rows) - 1)]
        skipped = (traffic.column("va", then) - traffic.column("va", self.rows[at])).astype(np.int64)
        is_rest = opcodes.IS_READ_REQUEST[traffic.opcode[then]] & (traffic.column("number", then) == length - skipped)
        for guess in MTUS:
            mtu = np.where((mtu <= 0) & is_rest & (step > 0) & (skipped == step * guess), guess, mtu)
        for guess in MTUS:
            mtu = np.where((mtu <= 0) & ((-(-length // guess) == step) | (guess == MTUS[-1])), guess, mtu)
        count = -(-length // mtu)
        # Where the capture cut the length off, the step tells; and after the last request, the last response.
        if (is_cut := traffic.column("flags", self.rows[at]) & NO_EXTENSION != 0).any():
            data = rows_where(opcodes.IS_READ_RESPONSE[traffic.opcode])
            last = greatest(traffic.direction[data], traffic.directions, traffic.psn[data])[direction]
            count[is_cut] = np.where(following(self.is_first, True)[at], last + 1 - self.psn[at], step)[is_cut]
        self.end[at] = self.psn[at] + np.maximum(1, count)

    @cached_property
    def holes(self) -> Holes:
        """Each direction's first request leaves one too, for what was sent before the capture began."""
        at = rows_where((self.psn > self.expected) | self.is_first)
        start = np.where(self.is_first[at], self.traffic.floor(self.direction[at]), self.expected[at])
        return Holes(start, self.psn[at], at)

    def hole_of(self, psns: Array) -> Array:
        """The hole that each PSN is in, or NONE."""
        found = np.searchsorted(self.holes.stop, psns, "right")
        return np.where(pick(self.holes.start, found, psns + 1) <= psns, found, NONE)

    @cached_property
    def behind(self) -> Array:
        """The places of those whose PSN is below the highest so far. The arrays below have an item for each of them."""
        return rows_where(self.psn < self.expected)

    @cached_property
    def _earlier(self) -> Array:
        """The place of the last one that was behind with the same PSN, or NONE."""
        order = np.argsort(self.psn[self.behind], kind="stable")
        earlier = np.empty(len(order), np.int64)
        earlier[order] = np.where(changes(self.psn[self.behind][order]), NONE, previous(self.behind[order]))
        return earlier

    @cached_property
    def fills(self) -> Bools:
        """It is the first that the capture has with its PSN."""
        psn = self.psn[self.behind]
        order, fills = np.argsort(psn, kind="stable"), np.not_equal(self.hole_of(psn), NONE)
        # A READ that fills a hole fills all of its PSNs.
        fills[order] &= psn[order] >= previous(np.maximum.accumulate(self.end[self.behind][order]))
        return fills

    @cached_property
    def starts_a_run(self) -> Bools:
        """A run is requests that are all behind, one after another, with rising PSNs."""
        at = self.behind
        result: Bools = (previous(at, -2) != at - 1) | (self.psn[at] <= self.psn[at - 1])
        return result

    @cached_property
    def is_resent(self) -> Bools:
        """Or else it was overtaken.

        A run was sent again if it repeats anything. One that only fills holes was, if a NAK asked for its first
        packet and that never came again: else the NAK was a reply to reordering.
        """
        traffic, at, run = self.traffic, self.behind, np.cumsum(self.starts_a_run) - 1
        repeats = total(run, len(run), ~self.fills)[run] > 0
        first = at[latest(self.starts_a_run)]
        naks = traffic.naks_of(opcodes.IS_SEQUENCE_NAK)
        naks = naks[np.argsort(traffic.psn[naks], kind="stable")]
        nak = pick(naks, find(traffic.psn[naks], self.psn[first]))
        result: Bools = repeats | ((nak != NONE) & (nak < self.rows[first]) & ~np.isin(first, self._earlier))
        return result

    @cached_property
    def distinct(self) -> Array:
        """The places of the first request with each PSN, in order of PSN. Every datagram is one."""
        is_distinct = np.ones(len(self.rows), bool)
        is_distinct[self.behind[~self.fills]] = False
        at = rows_where(is_distinct)
        if self.fills.any():
            is_datagram = (self.traffic.connections["service"] == Service.UD)[self.direction[at] // 2]
            at = at[
                np.argsort(np.where(is_datagram, self.traffic.floor(self.direction[at]), self.psn[at]), kind="stable")
            ]
        return at

    @cached_property
    def sent_before(self) -> Array:
        """The place at which its PSN was last sent; or, if it fills a hole, at which that showed."""
        psn = self.psn[self.behind]
        # A READ that is asked again may start in the middle of the first one's PSNs.
        advancing = rows_where(self.end > self.expected)
        covering = pick(advancing, np.searchsorted(np.maximum.accumulate(self.end[advancing]), psn, "right"))
        return np.where(self._earlier == NONE, covering, self._earlier)

    @cached_property
    def is_last(self) -> Bools:
        """For each request: whether it ends its direction."""
        return following(self.is_first, True)
