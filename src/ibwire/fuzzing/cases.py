"""Test cases, and the recorded choices from which they are generated and shrunk.

A generator gets each decision from a `Choices`: from hypothesis, from a seed, or from the record of an earlier run.
Each decision has a label and a simplest value. So a case is a few labelled numbers, and it shrinks by resetting
them one at a time without changing the others.
"""

from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import NamedTuple, TypeVar

from ibwire.codec.packet import Packet

# The mutator name of a case that was left well formed.
UNMUTATED = "none"
# That of a packet from a capture that is not one of our corpora.
REPLAYED = "replay"

T = TypeVar("T")
# The value chosen for each label.
ChoiceRecord = dict[str, int]
# Runs the case of a record. Returns the choices that it used if it still fails, and otherwise None.
_Attempt = Callable[[ChoiceRecord], ChoiceRecord | None]

_LINEAR_SEARCH_LIMIT = 24


class Case(NamedTuple):
    """One input for a fuzz target, a packet or a conversation, with a description of how it was mutated."""

    packets: tuple[Packet, ...]
    mutator: str = UNMUTATED
    description: str = "well formed"
    # The finding code that `check` reports; None if the packet is legal, or if the finding is not certain.
    finding: str | None = None

    @property
    def packet(self) -> Packet:
        return self.packets[0]


class Choices:
    """A source of decisions that replays `recorded` values, and otherwise gives the simplest value."""

    # Set if the cases are for a device that has this MTU.
    mtu: int | None = None

    def __init__(self, recorded: Mapping[str, int] | None = None) -> None:
        self._recorded = recorded or {}
        # Each choice made so far that was not the simplest.
        self.record: ChoiceRecord = {}

    def number(self, label: str, low: int, high: int, simplest: int | None = None) -> int:
        """Choose an integer from `low` to `high` inclusive. By default, `low` is the simplest."""
        simplest = low if simplest is None else simplest
        return self._record_choice(label, self._choose_number(label, low, high, simplest), simplest)

    def pick(self, label: str, options: Sequence[T]) -> T:
        """Choose one of the options. The first is the simplest."""
        return options[self._record_choice(label, self._choose_index(label, len(options)), 0)]

    def _record_choice(self, label: str, value: int, simplest: int) -> int:
        if value != simplest:
            self.record[label] = value
        return value

    def _choose_number(self, label: str, low: int, high: int, simplest: int) -> int:
        value = self._recorded.get(label, simplest)
        return value if low <= value <= high else simplest

    def _choose_index(self, label: str, count: int) -> int:
        return self._choose_number(label, 0, count - 1, 0)


def list_boundary_values(low: int, high: int) -> list[int]:
    """Return the values at and next to the ends and the middle of a range, which expose off-by-one and sign bugs."""
    half = (high + 1) // 2
    return [each for each in dict.fromkeys([low, high, low + 1, high - 1, half, half - 1]) if low <= each <= high]


class RandomChoices(Choices):
    """A source of random decisions, biased towards simplest, boundary and small values."""

    def __init__(self, random: Random) -> None:
        super().__init__()
        self._random = random

    def _choose_number(self, label: str, low: int, high: int, simplest: int) -> int:
        random, roll = self._random, self._random.random()
        if roll < 0.2:
            return simplest
        if roll < 0.45:
            return random.choice(list_boundary_values(low, high))
        # Narrow the range about half of the time, so that small numbers are common.
        span = high - low if roll < 0.75 else (high - low) >> random.randrange((high - low).bit_length() + 1)
        return low + random.randint(0, span)

    def _choose_index(self, label: str, count: int) -> int:
        return self._random.randrange(count)


def shrink(record: ChoiceRecord, attempt: _Attempt) -> ChoiceRecord:
    """Return the simplest choices found that still reproduce a failure."""
    while True:
        before = record
        record = _lower_choices(_reset_choices(record, attempt), attempt)
        if record == before:
            return record


def _reset_choices(record: ChoiceRecord, attempt: _Attempt) -> ChoiceRecord:
    """Reset choices to their simplest while the failure remains: all at once, then by halves, quarters and so on."""
    size = len(record)
    while size:
        labels = list(record)
        for start in range(0, len(labels), size):
            kept = {label: value for label, value in record.items() if label not in labels[start : start + size]}
            if kept != record and (simpler := attempt(kept)) is not None:
                record = simpler
        size //= 2
    return record


def _lower_choices(record: ChoiceRecord, attempt: _Attempt) -> ChoiceRecord:
    for label in list(record):
        # Failure is seldom monotonic in an index, so try each small value before bisecting.
        low = 0
        while low < (high := record.get(label, 0)):
            value = low if low < _LINEAR_SEARCH_LIMIT else (low + high) // 2
            if (simpler := attempt(record | {label: value})) is not None and simpler.get(label, 0) < high:
                record = simpler
            else:
                low = value + 1
    return record
