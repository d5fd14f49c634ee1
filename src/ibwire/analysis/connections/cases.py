"""The occurrences of one finding, by direction: how many there are, what they add up to, and the first few."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import NONE, argsort_groups, find_run_starts, rank_in_run
from ibwire.findings import EVIDENCE
from ibwire.table.columns import Bools, Floats, Ints


class Case(NamedTuple):
    """One direction's occurrences, as plain numbers."""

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


class Cases(NamedTuple):
    """The occurrences of one finding in every direction that has it."""

    code: str
    # An item for each direction, in order.
    direction: Ints
    times: Ints
    totals: Mapping[str, Ints]
    # An item for each of the first occurrences in a direction. A column whose name ends in "frame" is evidence.
    example_direction: Ints
    examples: Mapping[str, Ints]
    # The directions and frames of all occurrences, where they are neither the examples nor events of the tracker.
    evidence: tuple[Ints, Ints] | None = None

    @classmethod
    def collect(cls, code: str, direction: Ints, /, **columns: Ints | Bools | Floats) -> "Cases":
        """Return the cases of some occurrences, given as an item for each. Fractions are dropped."""
        values = {name: column.astype(np.int64) for name, column in columns.items()}
        return cls.merge([cls(code, direction, np.ones(len(direction), np.int64), values, direction, values)])

    @classmethod
    def merge(cls, parts: Sequence["Cases"]) -> "Cases":
        """Return the cases of one code as one, with each direction once. Earlier parts give the first examples."""
        direction = np.concatenate([each.direction for each in parts])
        order = argsort_groups(direction)
        starts = np.flatnonzero(find_run_starts(direction[order]))
        owners = np.concatenate([each.example_direction for each in parts])
        kept = argsort_groups(owners)
        kept = kept[rank_in_run(find_run_starts(owners[kept])) < EVIDENCE]

        def add(columns: list[Ints]) -> Ints:
            return np.add.reduceat(np.concatenate(columns)[order], starts) if len(starts) else starts

        times, names = add([each.times for each in parts]), parts[0].examples
        examples = {name: np.concatenate([each.examples[name] for each in parts])[kept] for name in names}
        # With many connections each has mostly one occurrence, and then one array serves for both.
        if len(kept) == len(times) == times.sum() and all(each.totals is each.examples for each in parts):
            return cls(parts[0].code, owners := owners[kept], times, examples, owners, examples)
        totals = {name: add([each.totals[name] for each in parts]) for name in parts[0].totals}
        return cls(parts[0].code, direction[order[starts]], times, totals, owners[kept], examples)

    def map_directions(self, mapping: Ints) -> "Cases":
        """Return the cases under other numbers, without those that map to NONE."""
        known = self.select(mapping[self.direction] != NONE)
        renamed = known._replace(direction=mapping[known.direction], example_direction=mapping[known.example_direction])
        return Cases.merge([renamed])

    def select(self, keep: Bools, code: str | None = None) -> "Cases":
        """Return the cases of some of the directions, under another code if one is given."""
        rows = keep[np.searchsorted(self.direction, self.example_direction)]
        examples = {name: each[rows] for name, each in self.examples.items()}
        return Cases(
            code or self.code,
            self.direction[keep],
            self.times[keep],
            examples if self.totals is self.examples else {name: each[keep] for name, each in self.totals.items()},
            self.example_direction[rows],
            examples,
        )

    def list_evidence(self) -> tuple[Ints, Ints]:
        """Return the directions and frames of the examples, and of any other evidence."""
        parts = [(self.example_direction, each) for name, each in self.examples.items() if name.endswith("frame")]
        directions, frames = np.hstack([np.zeros((2, 0), np.int64), *parts, *filter(None, [self.evidence])])
        return directions[frames != NONE], frames[frames != NONE]

    def get_first(self, name: str) -> Ints:
        """Return a column's value at each direction's first occurrence."""
        return self.examples[name][np.searchsorted(self.example_direction, self.direction)]

    def get_case(self, at: int) -> Case:
        direction = int(self.direction[at])
        start, stop = np.searchsorted(self.example_direction, [direction, direction + 1]).tolist()
        examples = {name: each[start:stop].tolist() for name, each in self.examples.items()}
        return Case(
            direction, int(self.times[at]), {name: int(each[at]) for name, each in self.totals.items()}, examples
        )
