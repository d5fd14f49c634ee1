"""Which packet of one capture is which of the other.

Packets with the same content pair first: in order, and then out of order. What lies between those pairs is
aligned by ever looser keys, until a stretch is small enough to try each packet against each.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ibwire.analysis.alignment import Keys, Pair, align, gaps
from ibwire.analysis.diff_fields import changes
from ibwire.analysis.diff_side import Side

# The most pairs that are tried in one stretch.
_TRIALS = 144
# Packets of different kinds are one packet, changed, only if they differ in no more than this.
_FEW_CHANGES = 2
_HANDFUL = 4

Both = tuple[Keys, Keys]


def _aligned(a: Keys, b: Keys) -> list[Pair]:
    """A handful of pairs in a long stretch, such as two runs' ARP requests, must not keep all the rest apart."""
    pairs = align(a, b)
    is_chance = len(pairs) <= _HANDFUL and 8 * len(pairs) < min(len(a), len(b))
    return [] if is_chance else pairs


class Pairing:
    """By position on each side. A pair is `moved` if it is out of order with the rest."""

    def __init__(self, a: Side, b: Side, ignored: frozenset[str]) -> None:
        self._a, self._b, self._ignored = a, b, ignored
        keys, same = self._same_content()
        self.partners: dict[int, int] = dict(same)
        self.moved: set[int] = set()
        self.taken = set(self.partners.values())
        if same:
            self._pair_out_of_order(keys)
        for in_a, in_b in gaps(same, (len(a), len(b))):
            left = [i for i in in_a if i not in self.partners], [j for j in in_b if j not in self.taken]
            for i, j in self._similar(*left, [(a.identity, b.identity), (a.cargo, b.cargo), (a.kind, b.kind)]):
                self._pair(i, j)
        self._pair_out_of_order((a.identity, b.identity))

    def _pair(self, i: int, j: int) -> None:
        self.partners[i] = j
        self.taken.add(j)

    def _same_content(self) -> tuple[Both, list[Pair]]:
        """Ignored PSNs still tell like packets apart, unless a flow's first is missing and they all shift."""
        a, b = self._a, self._b
        choices: list[Both] = [(a.content, b.content)]
        if any(a.progress) or any(b.progress):
            one, other = ([hash(each) for each in zip(side.content, side.progress, strict=True)] for side in (a, b))
            choices.insert(0, (one, other))
        return max(((keys, _aligned(*keys)) for keys in choices), key=lambda choice: len(choice[1]))

    def _pair_out_of_order(self, keys: Both) -> None:
        waiting = defaultdict[int, list[int]](list)
        for j in reversed(range(len(self._b))):
            if j not in self.taken:
                waiting[keys[1][j]].append(j)
        for i, key in enumerate(keys[0]):
            if i not in self.partners and waiting.get(key):
                self._pair(i, waiting[key].pop())
                self.moved.add(i)

    def _similar(self, in_a: Sequence[int], in_b: Sequence[int], looser: list[Both]) -> Iterator[Pair]:
        if [self._a.identity[i] for i in in_a] == [self._b.identity[j] for j in in_b]:
            yield from zip(in_a, in_b, strict=True)
        elif len(in_a) * len(in_b) <= _TRIALS:
            yield from self._most_alike(in_a, in_b)
        elif looser:
            (keys_a, keys_b), *rest = looser
            pairs = _aligned([keys_a[i] for i in in_a], [keys_b[j] for j in in_b])
            yield from ((in_a[i], in_b[j]) for i, j in pairs)
            for left_a, left_b in gaps(pairs, (len(in_a), len(in_b))):
                yield from self._similar([in_a[i] for i in left_a], [in_b[j] for j in left_b], rest)

    def _most_alike(self, in_a: Sequence[int], in_b: Sequence[int]) -> tuple[Pair, ...]:
        """The pairs, in order, whose likeness adds up to the most."""
        # For each prefix of `in_b`, the best that the packets of `in_a` so far can do.
        best: list[tuple[float, tuple[Pair, ...]]] = [(0, ())] * (len(in_b) + 1)
        for i in in_a:
            row = best[:1]
            for at, j in enumerate(in_b):
                score, pairs = best[at]
                paired = (score + self._likeness(i, j), (*pairs, (i, j)))
                row.append(max(best[at + 1], row[at], paired, key=lambda choice: choice[0]))
            best = row
        return best[-1][1]

    def _likeness(self, i: int, j: int) -> float:
        """0 for packets that are not to be paired. One close pair outweighs several loose ones."""
        a, b = self._a, self._b
        count = len(changes(a[i].packet, b[j].packet, self._ignored))
        if count > _FEW_CHANGES and a.kind[i] != b.kind[j]:
            return 0
        return (1 + (a.identity[i] == b.identity[j])) / (1 + count) ** 2
