"""The differences between two captures."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Literal, NamedTuple

from ibwire.analysis.diff.capture import IndexedCapture, NumberedPacket
from ibwire.analysis.diff.fields import Change, compare_packets
from ibwire.analysis.diff.ignoring import ORDER, Ignored
from ibwire.analysis.diff.mapping import Mismatch, check_identifiers, check_memory
from ibwire.analysis.diff.pairing import Pairing
from ibwire.analysis.diff.sequences import check_sequences
from ibwire.codec import registry
from ibwire.codec.decoder import DecodedPacket

Kind = Literal["changed", "moved", "only_a", "only_b"]


class Difference(NamedTuple):
    """A packet that is not the same in both. One that has moved may have changed too."""

    kind: Kind
    a: NumberedPacket | None
    b: NumberedPacket | None
    changes: list[Change]

    @property
    def packet(self) -> DecodedPacket:
        """The packet as A has it, or else as B does."""
        return next(side.packet for side in (self.a, self.b) if side)


class Comparison:
    """Counts of the differences between two captures. Iterating works them out again, in the captures' order."""

    def __init__(self, a: IndexedCapture, b: IndexedCapture, ignored: Ignored) -> None:
        self._a, self._b, self._ignored = a, b, ignored
        self._pairing = Pairing(a, b, ignored)
        self._mismatches = self._check_per_run_fields() if ignored.per_run else {}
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
            if i not in pairing.out_of_order:
                yield from self._only_in_b(range(reached, j))
                reached = j
            has_moved = i in pairing.moved and ORDER not in self._ignored.names
            if has_moved or i in self._mismatches or a.content_and_verdicts[i] != b.content_and_verdicts[j]:
                one, other = a[i], b[j]
                changes = [_describe(each, one.packet, other.packet) for each in self._mismatches.get(i, ())]
                changes += compare_packets(one.packet, other.packet, self._ignored)
                if changes or has_moved:
                    yield Difference("moved" if has_moved else "changed", one, other, changes)
        yield from self._only_in_b(range(reached, len(b)))

    def _only_in_b(self, positions: range) -> Iterator[Difference]:
        return (Difference("only_b", None, self._b[j], []) for j in positions if j not in self._pairing.paired_in_b)

    def _check_per_run_fields(self) -> dict[int, list[Mismatch]]:
        a, b, pairing = self._a.flows, self._b.flows, self._pairing
        partners = {i: pairing.partners[i] for i in sorted(pairing.partners)}
        found = defaultdict[int, list[Mismatch]](list)
        for mismatch in chain(
            check_identifiers(a, b, partners),
            check_sequences(a, b, pairing),
            check_memory(a, b, partners),
        ):
            if mismatch.name in self._ignored.per_run:
                found[mismatch.position].append(mismatch)
        return found


def _describe(mismatch: Mismatch, a: DecodedPacket, b: DecodedPacket) -> Change:
    _, name, depth, expected = mismatch
    group, _, attribute = name.partition(".")
    member = registry.SPECS[group].fields[attribute]
    if isinstance(expected, bytes) and member.form.bits:
        # An IPv4 address is mapped as its GID.
        expected = expected[-member.form.bits // 8 :]
    return Change(name, depth, a.all(name)[-1 - depth], b.all(name)[-1 - depth], True, member.value(expected))
