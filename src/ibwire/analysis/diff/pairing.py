"""Deciding which packet of one capture is which of the other.

Packets with the same content pair first: in order, and then out of order. What lies between those pairs is
aligned by ever looser keys, until a gap is small enough to try each packet against each. If PSNs are ignored, this
is done for each flow, and then for what is left of all flows.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from ibwire.analysis.diff.alignment import Keys, Pair, align_unless_chance, find_gaps, longest_increasing
from ibwire.analysis.diff.capture import IndexedCapture
from ibwire.analysis.diff.fields import compare_packets
from ibwire.analysis.diff.flow_alignment import align_flows, predict_psns
from ibwire.analysis.diff.flow_matching import match_flows
from ibwire.analysis.diff.flows import ABSENT, Flow
from ibwire.analysis.diff.ignoring import Ignored

# The most pairs that are tried in one gap.
_MAX_TRIALS = 144
# Packets of different kinds are one packet, changed, only if they differ in no more than this.
_MAX_CHANGES = 2

_Key = Callable[[int], Hashable]


class Pairing:
    """The pairs of packets of two captures, by position."""

    def __init__(self, a: IndexedCapture, b: IndexedCapture, ignored: Ignored) -> None:
        self._a, self._b, self._ignored = a, b, ignored
        self.partners: dict[int, int] = {}
        self.paired_in_b: set[int] = set()
        self.flows: dict[Flow, Flow] = {}
        # Positions in A whose partners are out of order with the rest. Between two runs, only within a flow.
        self.moved: set[int] = set()
        # The same, whatever their flows.
        self.out_of_order = self.moved
        # Positions in A whose partners are in another flow, with the right PSN for their own.
        self.misdirected: set[int] = set()
        if "bth.psn" in ignored.names:
            self._pair_by_flow()
            return
        same = align_unless_chance(a.content, b.content)
        self._add(same)
        if same:
            self._pair_moved(a.content.__getitem__, b.content.__getitem__)
        self._pair_in_gaps(same, range(len(a)), range(len(b)))
        self._pair_moved(a.identity.__getitem__, b.identity.__getitem__)

    def _add(self, pairs: Iterable[Pair]) -> None:
        for i, j in pairs:
            self.partners[i] = j
            self.paired_in_b.add(j)

    def _pair_by_flow(self) -> None:
        a, b = self._a, self._b
        self.flows = match_flows(a, b)
        flow_a, flow_b, psn_a, psn_b = a.flows.flow, b.flows.flow, a.flows.psn, b.flows.psn
        # The PSN that each unpaired packet would have in the other capture.
        in_b: dict[int, int] = {}
        in_a: dict[int, int] = {}
        incomplete = []
        for one, other in self.flows.items():
            same, at_a, at_b = align_flows(a, one, b, other), one.positions, other.positions
            self._add((at_a[i], at_b[j]) for i, j in same)
            if len(same) < max(len(at_a), len(at_b)):
                incomplete.append((same, at_a, at_b))
                psns_a, psns_b = [psn_a[i] for i in at_a], [psn_b[j] for j in at_b]
                in_b.update((at_a[i], psn) for i, psn in predict_psns(psns_a, psns_b, dict(same)))
                in_a.update((at_b[j], psn) for j, psn in predict_psns(psns_b, psns_a, {j: i for i, j in same}))

        def pair_moved_in_flow(hashes_a: Keys, hashes_b: Keys) -> None:
            self._pair_moved(
                lambda i: (self.flows.get(flow_a[i]), hashes_a[i], in_b.get(i)),
                lambda j: (flow_b[j], hashes_b[j], psn_b[j]),
            )

        def pair_misdirected(get_psn_a: _Key, get_psn_b: _Key) -> None:
            pairs = self._match_unpaired(
                lambda i: (a.kind_and_payload[i], get_psn_a(i)),
                lambda j: psn_b[j] != ABSENT and (b.kind_and_payload[j], get_psn_b(j)),
            )
            self._add(pairs)
            self.misdirected.update(i for i, _ in pairs)

        pair_moved_in_flow(a.content, b.content)
        pair_misdirected(in_b.get, psn_b.__getitem__)
        pair_misdirected(psn_a.__getitem__, in_a.get)
        for same, at_a, at_b in incomplete:
            self._pair_in_gaps(same, at_a, at_b)
        pair_moved_in_flow(a.identity, b.identity)
        if len(self.partners) < min(len(a), len(b)):
            self._pair_in_gaps(longest_increasing(sorted(self.partners.items())), range(len(a)), range(len(b)))
        in_order = longest_increasing(sorted(self.partners.items()))
        self.out_of_order = self.partners.keys() - (i for i, _ in in_order)
        if not self._ignored.per_run:
            self.moved = self.out_of_order

    def _match_unpaired(self, key_a: _Key, key_b: _Key) -> list[Pair]:
        """Return pairs of unpaired packets with equal keys, wherever they are."""
        waiting = defaultdict[Hashable, list[int]](list)
        for j in reversed(range(len(self._b))):
            if j not in self.paired_in_b:
                waiting[key_b(j)].append(j)
        unpaired = (i for i in range(len(self._a)) if i not in self.partners)
        return [(i, found.pop()) for i in unpaired if (found := waiting.get(key_a(i)))]

    def _pair_moved(self, key_a: _Key, key_b: _Key) -> None:
        pairs = self._match_unpaired(key_a, key_b)
        self._add(pairs)
        self.moved.update(i for i, _ in pairs)

    def _pair_in_gaps(self, pairs: list[Pair], in_a: Sequence[int], in_b: Sequence[int]) -> None:
        """Pair similar packets that lie between the same `pairs`, which are indexes into `in_a` and `in_b`."""
        a, b = self._a, self._b
        keys: list[tuple[Keys, Keys]]
        keys = [(a.identity, b.identity), (a.kind_and_payload, b.kind_and_payload), (a.kind, b.kind)]
        for gap_a, gap_b in find_gaps(pairs, (len(in_a), len(in_b))):
            left_a = [in_a[at] for at in gap_a if in_a[at] not in self.partners]
            left_b = [in_b[at] for at in gap_b if in_b[at] not in self.paired_in_b]
            self._add(self._match_similar(left_a, left_b, keys))

    def _match_similar(self, in_a: Sequence[int], in_b: Sequence[int], keys: list[tuple[Keys, Keys]]) -> Iterator[Pair]:
        if [self._a.identity[i] for i in in_a] == [self._b.identity[j] for j in in_b]:
            yield from zip(in_a, in_b, strict=True)
        elif len(in_a) * len(in_b) <= _MAX_TRIALS:
            yield from self._match_by_trial(in_a, in_b)
        elif keys:
            (keys_a, keys_b), *looser = keys
            pairs = align_unless_chance([keys_a[i] for i in in_a], [keys_b[j] for j in in_b])
            yield from ((in_a[i], in_b[j]) for i, j in pairs)
            for left_a, left_b in find_gaps(pairs, (len(in_a), len(in_b))):
                yield from self._match_similar([in_a[i] for i in left_a], [in_b[j] for j in left_b], looser)

    def _match_by_trial(self, in_a: Sequence[int], in_b: Sequence[int]) -> tuple[Pair, ...]:
        """Return the pairs, in order, whose scores add up to the most."""
        # For each prefix of `in_b`, the best that the packets of `in_a` so far can do.
        best: list[tuple[float, tuple[Pair, ...]]] = [(0, ())] * (len(in_b) + 1)
        for i in in_a:
            row = best[:1]
            for at, j in enumerate(in_b):
                score, pairs = best[at]
                paired = (score + self._score(i, j), (*pairs, (i, j)))
                row.append(max(best[at + 1], row[at], paired, key=lambda choice: choice[0]))
            best = row
        return best[-1][1]

    def _score(self, i: int, j: int) -> float:
        """Return how alike two packets are: 0 if they are not to be paired. A close pair outweighs several loose."""
        a, b = self._a, self._b
        count = len(compare_packets(a[i].packet, b[j].packet, self._ignored))
        if count > _MAX_CHANGES and a.kind[i] != b.kind[j]:
            return 0
        return (1 + (a.identity[i] == b.identity[j])) / (1 + count) ** 2
