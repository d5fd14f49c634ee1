"""The differences between two captures: counted in columns, and decoded only when they are listed."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np

from ibwire.analysis.diff.alignment import UNPAIRED
from ibwire.analysis.diff.capture import IndexedCapture, NumberedPacket
from ibwire.analysis.diff.changes import Change, ChangeColumns
from ibwire.analysis.diff.gaps import mark_paired
from ibwire.analysis.diff.ignored import ORDER, Ignored
from ibwire.analysis.diff.mappings import check_identifiers, check_memory
from ibwire.analysis.diff.mismatches import MismatchIndex
from ibwire.analysis.diff.pairing import FlowPairing, Pairing
from ibwire.analysis.diff.sequences import check_sequences
from ibwire.codec.decoder import DecodedPacket
from ibwire.table.columns import Array, Bools, Ints

DifferenceKind = Literal["changed", "moved", "only_a", "only_b"]


class Difference(NamedTuple):
    """A packet that is not the same in both. One that has moved may have changed too."""

    kind: DifferenceKind
    a: NumberedPacket | None
    b: NumberedPacket | None
    changes: list[Change]

    @property
    def packet(self) -> DecodedPacket:
        """The packet as A has it, or else as B does."""
        return next(side.packet for side in (self.a, self.b) if side)


class Comparison:
    """Counts of the differences between two captures. Iterating decodes them, in the captures' order."""

    def __init__(self, a: IndexedCapture, b: IndexedCapture, ignored: Ignored) -> None:
        self._a, self._b = a, b
        self._pair(ignored)
        self.frames = (len(a), len(b))
        # In how many packets each field differs, in the order in which the fields are first listed.
        self.fields = Counter[str]()
        is_changed = self._count_fields()
        is_paired_a, is_paired_b = mark_paired(self._partners, len(b))
        self._is_listed, self._only_b = is_changed | self._has_moved | ~is_paired_a, np.flatnonzero(~is_paired_b)
        masks: dict[DifferenceKind, Bools] = {
            "changed": is_changed & ~self._has_moved,
            "moved": self._has_moved,
            "only_a": ~is_paired_a,
            "only_b": ~is_paired_b,
        }
        self.counts = +Counter({kind: int(np.count_nonzero(mask)) for kind, mask in masks.items()})
        self.same = len(a) - (self.counts.total() - self.counts["only_b"])

    def _pair(self, ignored: Ignored) -> None:
        pairing = (FlowPairing if "bth.psn" in ignored.names else Pairing)(self._a, self._b)
        self._partners, self._is_out_of_order = pairing.partners, pairing.is_out_of_order
        self._has_moved, self._mismatches = pairing.is_out_of_order, MismatchIndex([], ignored.per_run)
        if ignored.per_run and isinstance(pairing, FlowPairing):
            # How flows interleave depends on timing.
            self._has_moved = pairing.has_moved_in_flow
            checks = check_identifiers(pairing), check_sequences(pairing), check_memory(pairing)
            self._mismatches = MismatchIndex(chain(*checks), ignored.per_run)
        if ORDER in ignored.names:
            self._has_moved = np.zeros_like(self._has_moved)

    def _count_fields(self) -> Bools:
        """Fill `fields`, and return whether each packet of A has changed."""
        a, b, partners = self._a, self._b, self._partners
        is_changed: Bools = partners != UNPAIRED
        if is_changed.any():
            one, other = (a.load(name) != b.load(name)[partners] for name in ("content", "faults"))
            is_changed &= one | other
        candidates, end = np.flatnonzero(is_changed), 0
        counts, firsts = Counter[str](), dict[str, int]()
        for is_different, fields in a.compare(candidates, b, partners[candidates], _summarize):
            positions = candidates[end : (end := end + len(is_different))]
            is_changed[positions] = is_different
            for name, (count, first) in fields.items():
                counts[name] += count
                firsts.setdefault(name, positions[first])
        for name, positions in self._mismatches.group_by_name().items():
            is_changed[positions], counts[name], firsts[name] = True, len(positions), positions[0]
        for difference in self._describe_pairs(np.unique(np.array(list(firsts.values()), np.int64))):
            for change in difference.changes:
                self.fields[change.name] = counts[change.name]
        return is_changed

    def __iter__(self) -> Iterator[Difference]:
        listed = np.flatnonzero(self._is_listed)
        is_paired = self._partners[listed] != UNPAIRED
        sources = (
            (Difference("only_a", packet, None, []) for packet in self._a.decode(listed[~is_paired])),
            self._describe_pairs(listed[is_paired]),
            (Difference("only_b", None, packet, []) for packet in self._b.decode(self._only_b)),
        )
        # A packet that only B has comes just before the next pair that is in order.
        reached = np.maximum.accumulate(np.where(self._is_out_of_order, UNPAIRED, self._partners))
        places = listed.searchsorted(reached.searchsorted(self._only_b.astype(reached.dtype)))
        for source in np.insert(is_paired.view(np.uint8), places, 2).data:
            yield next(sources[source])

    def _describe_pairs(self, positions: Array) -> Iterator[Difference]:
        remaining = iter(positions.data)
        for changes, numbers_a, numbers_b in self._a.compare(
            positions, self._b, self._partners[positions], lambda *part: part
        ):
            for row, position in zip(range(len(changes)), remaining, strict=False):
                a, b, found = changes.describe(row)
                yield Difference(
                    "moved" if self._has_moved[position] else "changed",
                    NumberedPacket(numbers_a.item(row), a),
                    NumberedPacket(numbers_b.item(row), b),
                    [*self._mismatches.describe(position, a, b), *found],
                )


def _summarize(changes: ChangeColumns, *_: Ints) -> tuple[Bools, dict[str, tuple[int, int]]]:
    """Return whether each pair differs, and for each field in how many pairs it does and in which first."""
    is_different, fields = np.zeros(len(changes), bool), {}
    for name, differs in changes.group_by_name().items():
        if count := int(np.count_nonzero(differs)):
            is_different |= differs
            fields[name] = count, int(differs.argmax())
    return is_different, fields
