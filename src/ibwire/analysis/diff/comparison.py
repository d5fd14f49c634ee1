"""The differences between two captures, and what in them could not be compared."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Literal, NamedTuple

from ibwire.analysis.diff.capture import IndexedCapture, NumberedPacket
from ibwire.analysis.diff.fields import ORDER, Change, Ignored, compare_packets
from ibwire.analysis.diff.pairing import Pairing
from ibwire.analysis.diff.per_run import Mismatch, check_identifiers, check_memory, check_sequences
from ibwire.codec import registry
from ibwire.codec.decoder import DecodedPacket
from ibwire.units import counted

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
    """Counts of the differences between two captures. Iterating works them out again, in the captures' order."""

    def __init__(self, a: IndexedCapture, b: IndexedCapture, ignored: Ignored) -> None:
        self._a, self._b, self._ignored = a, b, ignored
        self._pairing = Pairing(a, b, ignored)
        self._mismatches = self._check_per_run_fields() if ignored.per_run else {}
        self.frames = (len(a), len(b))
        self.counts = Counter[DifferenceKind]()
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
                yield from self._list_only_in_b(range(reached, j))
                reached = j
            has_moved = i in pairing.moved and ORDER not in self._ignored.names
            if has_moved or i in self._mismatches or a.content_and_verdicts[i] != b.content_and_verdicts[j]:
                one, other = a[i], b[j]
                changes = [_make_change(each, one.packet, other.packet) for each in self._mismatches.get(i, ())]
                changes += compare_packets(one.packet, other.packet, self._ignored)
                if changes or has_moved:
                    yield Difference("moved" if has_moved else "changed", one, other, changes)
        yield from self._list_only_in_b(range(reached, len(b)))

    def _list_only_in_b(self, positions: range) -> Iterator[Difference]:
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


def _make_change(mismatch: Mismatch, a: DecodedPacket, b: DecodedPacket) -> Change:
    _, name, depth, expected = mismatch
    group, _, attribute = name.partition(".")
    member = registry.SPECS[group].fields[attribute]
    if isinstance(expected, bytes) and member.form.bits:
        # An IPv4 address is mapped as its GID.
        expected = expected[-member.form.bits // 8 :]
    return Change(name, depth, a.all(name)[-1 - depth], b.all(name)[-1 - depth], True, member.value(expected))


Cause = Literal["empty", "filter", "unknown_link", "snaplen", "truncated_file", "interrupted"]


class Unexamined(NamedTuple):
    """Input that was not compared, or not field by field."""

    cause: Cause
    # "a", "b", or None for both.
    capture: str | None
    # None if it is not known how many.
    frames: int | None
    message: str


INTERRUPTED = Unexamined("interrupted", None, None, "the command was interrupted")


def find_unexamined(letter: str, capture: IndexedCapture, frames_read: int, *, truncated: bool) -> Iterator[Unexamined]:
    """Yield what limits the comparison of capture "a" or "b", of which `frames_read` reached the filter."""
    name = letter.upper()
    if truncated:
        yield Unexamined("truncated_file", letter, None, f"{name} ends in the middle of a record")
    elif not frames_read:
        yield Unexamined("empty", letter, 0, f"{name} is empty")
    if frames_read and not capture:
        message = f"the filter matched nothing in {name}'s {counted(frames_read, 'frame')}"
        yield Unexamined("filter", letter, frames_read, message)
    if count := capture.unknown_link_frames:
        message = f"an unknown link type left {counted(count, 'frame')} of {name} undecoded"
        yield Unexamined("unknown_link", letter, count, message)
    if count := capture.cut_frames:
        yield Unexamined("snaplen", letter, count, f"the snap length cut {counted(count, 'frame')} of {name}")
