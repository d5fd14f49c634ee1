"""Per-run values that do not correspond between two captures as they do in the other packets."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ibwire.analysis.diff.changes import Change
from ibwire.analysis.diff.packets import Place
from ibwire.codec import registry
from ibwire.codec.decoder import DecodedPacket
from ibwire.table.columns import Array


class Mismatches(NamedTuple):
    """The packets of A in which one field's value in B is not the corresponding one."""

    place: Place
    positions: Array
    # For each, the corresponding value as a header stores it. None if A's has none, and B's stands for another.
    expected: Array


class MismatchIndex:
    """Mismatches by position in A. Those of one packet stay in the order in which they were found."""

    def __init__(self, found: Iterable[Mismatches], names: frozenset[str]) -> None:
        """Keep those of the fields with these names."""
        self._found = [each for each in found if len(each.positions) and each.place[0] in names]
        positions = np.concatenate([np.zeros(0, np.int32), *(each.positions for each in self._found)])
        self._order = np.argsort(positions, kind="stable")
        self.positions = positions[self._order]
        self._starts = np.cumsum([0, *(len(each.positions) for each in self._found)])

    def group_by_name(self) -> dict[str, Array]:
        """Return the positions, sorted, at which each name has a mismatch."""
        parts: dict[str, list[Array]] = {}
        for (name, _), positions, _ in self._found:
            parts.setdefault(name, []).append(positions)
        return {name: np.unique(np.concatenate(each)) for name, each in parts.items()}

    def describe(self, position: int, a: DecodedPacket, b: DecodedPacket) -> Iterator[Change]:
        """Yield the mismatches of one pair, with their values."""
        if not self._found:
            return
        start, stop = self.positions.searchsorted(np.array([position, position + 1], self.positions.dtype))
        for index in self._order[start:stop]:
            number = self._starts.searchsorted(index, "right") - 1
            (name, depth), _, values = self._found[number]
            expected = values.item(index - self._starts[number])
            group, _, attribute = name.partition(".")
            member = registry.SPECS[group].fields[attribute]
            if isinstance(expected, bytes) and member.form.bits:
                # An IPv4 address is mapped as its GID.
                expected = expected[-member.form.bits // 8 :]
            yield Change(name, depth, a.all(name)[-1 - depth], b.all(name)[-1 - depth], True, member.value(expected))
