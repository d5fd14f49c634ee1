"""Deciding which packet of one capture is which of the other.

Packets with the same content pair first: in order, and then out of order. Then similar packets pair in the gaps between
those. If PSNs are ignored, this is done for each flow, and then for what is left of all flows.
"""

from collections.abc import Callable

import numpy as np

from ibwire.analysis.arrays import mix
from ibwire.analysis.diff.alignment import (
    UNPAIRED,
    align,
    drop_coincidences,
    invert,
    keep_longest_increasing,
    make_unpaired,
    match_in_any_order,
)
from ibwire.analysis.diff.capture import IndexedCapture
from ibwire.analysis.diff.flow_alignment import FlowSide, align_flows, predict_psns
from ibwire.analysis.diff.flow_matching import match_flows
from ibwire.analysis.diff.flows import FlowTable
from ibwire.analysis.diff.gaps import Gaps, Side, mark_paired, pair_in_gaps
from ibwire.analysis.diff.packets import ABSENT
from ibwire.table.columns import Array, Bools, Ints

# No packet has this PSN or flow.
_UNKNOWN = -2

# Returns the keys of the packets at some positions.
_ReadKeys = Callable[[Ints], Array]


class Pairing:
    """The pairs of packets of two captures. Each array has an item for each position in A."""

    def __init__(self, a: IndexedCapture, b: IndexedCapture) -> None:
        self._a, self._b = a, b
        # The position in B, or `UNPAIRED`.
        self.partners = make_unpaired(len(a))
        # Whether the partner is out of order with the rest.
        self.is_out_of_order: Bools = np.zeros(len(a), bool)
        self._pair()

    def _pair(self) -> None:
        a, b = self._a, self._b
        same = drop_coincidences(align(a.load("content"), b.load("content")), len(b))
        self.partners[:] = same
        if (same != UNPAIRED).any():
            self.is_out_of_order[self._pair_by_column("content")] = True
        self._pair_in_gaps(Gaps.span(len(a), len(b)), same)
        self.is_out_of_order[self._pair_by_column("identity")] = True

    def _pair_by_column(self, name: str) -> Ints:
        return self._pair_anywhere(lambda i: self._a.load(name)[i], lambda j: self._b.load(name)[j])

    def _pair_anywhere(self, keys_a: _ReadKeys, keys_b: _ReadKeys) -> Ints:
        """Pair the unpaired packets that have equal keys, wherever they are, and return their positions in A."""
        in_a, in_b = (np.flatnonzero(~is_paired) for is_paired in mark_paired(self.partners, len(self._b)))
        if not len(in_a) or not len(in_b):
            return in_a[:0]
        found = match_in_any_order(keys_a(in_a), keys_b(in_b))
        paired: Ints = in_a[found != UNPAIRED]
        self.partners[paired] = in_b[found[found != UNPAIRED]]
        return paired

    def _pair_in_gaps(self, gaps: Gaps, borders: Ints) -> None:
        pair_in_gaps(self._a, self._b, gaps.split(borders, self.partners, len(self._b)), self.partners)


class FlowPairing(Pairing):
    """The pairs of packets of two captures whose PSNs are ignored."""

    def __init__(self, a: IndexedCapture, b: IndexedCapture) -> None:
        self.table_a, self.table_b = FlowTable(a), FlowTable(b)
        # Whether the partner is out of order within its flow.
        self.has_moved_in_flow: Bools = np.zeros(len(a), bool)
        # Whether the partner is in another flow, with the right PSN for its own.
        self.is_misdirected: Bools = np.zeros(len(a), bool)
        super().__init__(a, b)

    def _pair(self) -> None:
        a, b, table_a, table_b = self._a, self._b, self.table_a, self.table_b
        gaps, psn_in_b, psn_in_a = self._align_flows()
        same = self.partners.copy()
        flow_in_b = np.full(len(table_a.flows), _UNKNOWN)
        flow_in_b[[one.number for one in self.flows]] = [other.number for other in self.flows.values()]

        def pair_moved_in_flow(name: str) -> None:
            moved = self._pair_anywhere(
                lambda i: mix(a.load(name)[i], flow_in_b[table_a.flow_number[i]], psn_in_b[i]),
                lambda j: mix(b.load(name)[j], table_b.flow_number[j], table_b.psn[j]),
            )
            self.has_moved_in_flow[moved] = True

        def pair_misdirected(psns_a: Array, psns_b: Array) -> None:
            misdirected = self._pair_anywhere(
                lambda i: mix(a.load("kind_and_payload")[i], psns_a[i]),
                # No hash is negative.
                lambda j: np.where(table_b.psn[j] == ABSENT, -1, mix(b.load("kind_and_payload")[j], psns_b[j])),
            )
            self.is_misdirected[misdirected] = True

        pair_moved_in_flow("content")
        pair_misdirected(psn_in_b, table_b.psn)
        pair_misdirected(table_a.psn, psn_in_a)
        if gaps:
            self._pair_in_gaps(gaps, same)
        pair_moved_in_flow("identity")
        if np.count_nonzero(self.partners != UNPAIRED) < min(len(a), len(b)):
            self._pair_in_gaps(Gaps.span(len(a), len(b)), keep_longest_increasing(self.partners))
        self.is_out_of_order = keep_longest_increasing(self.partners) != self.partners

    def _align_flows(self) -> tuple[Gaps | None, Array, Array]:
        """Match the flows, and pair the equal packets of each.

        Return a gap for each flow that has others, and for those of A and of B their PSNs in the other capture.
        """
        a, hashes_a, b, hashes_b = self.table_a, self._a.load_hashes(), self.table_b, self._b.load_hashes()
        self.flows = match_flows(a, hashes_a, b, hashes_b)
        psn_in_b, psn_in_a = (np.full(len(table.psn), _UNKNOWN, np.int32) for table in (a, b))
        incomplete_a, incomplete_b = [], []
        for one, other in self.flows.items():
            found = align_flows(FlowSide(one, a, hashes_a), FlowSide(other, b, hashes_b))
            in_a, in_b, is_paired = one.positions, other.positions, found != UNPAIRED
            self.partners[in_a[is_paired]] = in_b[found[is_paired]]
            if np.count_nonzero(is_paired) < max(len(in_a), len(in_b)):
                incomplete_a.append(in_a)
                incomplete_b.append(in_b)
                inverse = invert(found, len(in_b))
                psn_in_b[in_a[~is_paired]] = predict_psns(a.psn[in_a], b.psn[in_b], found)
                psn_in_a[in_b[inverse == UNPAIRED]] = predict_psns(b.psn[in_b], a.psn[in_a], inverse)
        gaps = Gaps(Side.join(incomplete_a), Side.join(incomplete_b)) if incomplete_a else None
        return gaps, psn_in_b, psn_in_a
