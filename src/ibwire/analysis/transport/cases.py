"""The occurrences of one finding, by direction: how many there are, what they add up to, and the first few."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ibwire.analysis.transport.arrays import NONE, changes, rank_in_run, rows_where
from ibwire.findings import EVIDENCE
from ibwire.table.columns import Array, Bools


class Cases(NamedTuple):
    code: str
    # An item for each direction that has it, in order.
    direction: Array
    times: Array
    totals: Mapping[str, Array]
    # The first occurrences of each of those, one direction after another. A name that ends in "frame" is evidence.
    examples: Mapping[str, Array]

    @classmethod
    def of(cls, code: str, direction: Array, /, **columns: Array) -> "Cases":
        """From an item for each occurrence, in order of direction."""
        starts = changes(direction)
        first, kept = rows_where(starts), rank_in_run(starts) < EVIDENCE
        columns = {name: column.astype(np.int64) for name, column in columns.items()}
        totals = {name: np.add.reduceat(column, first) if len(first) else first for name, column in columns.items()}
        examples = {name: column[kept] for name, column in columns.items()}
        return cls(code, direction[first], np.diff(first, append=len(direction)), totals, examples)

    @classmethod
    def joined(cls, several: Sequence["Cases"]) -> "Cases":
        def together(parts: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
            return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

        codes, directions, counts, totals, examples = zip(*several, strict=True)
        return cls(codes[0], np.concatenate(directions), np.concatenate(counts), together(totals), together(examples))

    def select(self, keep: Bools) -> "Cases":
        """Return the cases of some of the directions."""
        examples = keep.repeat(np.minimum(self.times, EVIDENCE))
        totals = {name: each[keep] for name, each in self.totals.items()}
        kept = {name: each[examples] for name, each in self.examples.items()}
        return Cases(self.code, self.direction[keep], self.times[keep], totals, kept)

    @property
    def offsets(self) -> Array:
        """Where each direction's examples start."""
        kept = np.minimum(self.times, EVIDENCE)
        result: Array = np.cumsum(kept) - kept
        return result

    def case(self, at: int, offset: int) -> "Case":
        count = int(self.times[at])
        examples = {name: each[offset : offset + min(count, EVIDENCE)].tolist() for name, each in self.examples.items()}
        return Case(
            int(self.direction[at]), count, {name: int(each[at]) for name, each in self.totals.items()}, examples
        )


class Case(NamedTuple):
    """One direction's share, as plain numbers."""

    direction: int
    times: int
    total: Mapping[str, int]
    each: Mapping[str, list[int]]

    def first(self, name: str) -> int:
        return self.each[name][0]

    @property
    def frames(self) -> list[int]:
        evidence = {frame for name, frames in self.each.items() if name.endswith("frame") for frame in frames}
        return sorted(evidence - {NONE})[:EVIDENCE]
