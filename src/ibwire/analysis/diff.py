"""The differences between two captures."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ibwire.analysis.diff_fields import ORDER, Change, changes
from ibwire.analysis.diff_pairing import Pairing
from ibwire.analysis.diff_side import Numbered, Side
from ibwire.codec.decoder import DecodedPacket

Kind = Literal["changed", "moved", "only_a", "only_b"]


class Difference(NamedTuple):
    """A packet that is not the same in both. One that has moved may have changed too."""

    kind: Kind
    a: Numbered | None
    b: Numbered | None
    changes: list[Change]

    @property
    def packet(self) -> DecodedPacket:
        """As A has it, if it does."""
        return next(side.packet for side in (self.a, self.b) if side)


class Comparison:
    """It keeps only counts: iterating works the differences out again, in the order of the captures."""

    def __init__(self, a: Side, b: Side, ignored: frozenset[str]) -> None:
        self._a, self._b, self._ignored = a, b, ignored
        self._pairing = Pairing(a, b, ignored)
        self.frames = (len(a), len(b))
        self.counts = Counter[Kind]()
        # In how many packets each field differs.
        self.fields = Counter[str]()
        for difference in self:
            self.counts[difference.kind] += 1
            self.fields.update(dict.fromkeys((change.name for change in difference.changes), 1))
        self.same = len(a) - (self.counts.total() - self.counts["only_b"])

    def __iter__(self) -> Iterator[Difference]:
        a, b, pairing = self._a, self._b, self._pairing
        reached = 0
        for i in range(len(a)):
            if (j := pairing.partners.get(i)) is None:
                yield Difference("only_a", a[i], None, [])
                continue
            if i not in pairing.moved:
                yield from self._only_in_b(range(reached, j))
                reached = j
            has_moved = i in pairing.moved and ORDER not in self._ignored
            if has_moved or a.everything[i] != b.everything[j]:
                one, other = a[i], b[j]
                if (found := changes(one.packet, other.packet, self._ignored)) or has_moved:
                    yield Difference("moved" if has_moved else "changed", one, other, found)
        yield from self._only_in_b(range(reached, len(b)))

    def _only_in_b(self, positions: range) -> Iterator[Difference]:
        return (Difference("only_b", None, self._b[j], []) for j in positions if j not in self._pairing.taken)
