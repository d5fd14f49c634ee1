"""Where a generator gets its decisions: from hypothesis, from a seed, or from a record of earlier ones.

Each decision has a label and a simplest answer. A case is thus a few labelled numbers, and it shrinks by
forgetting them one by one without disturbing the rest.
"""

from collections.abc import Mapping, Sequence
from random import Random
from typing import TypeVar

T = TypeVar("T")


class Choices:
    """Answers as `earlier` did, and otherwise with the simplest. `made` has each answer that was not the simplest."""

    def __init__(self, earlier: Mapping[str, int] | None = None) -> None:
        self._earlier = earlier or {}
        self.made: dict[str, int] = {}

    def number(self, label: str, low: int, high: int, simplest: int | None = None) -> int:
        """From `low` to `high`, both included."""
        simplest = low if simplest is None else simplest
        return self._note(label, self._number(label, low, high, simplest), simplest)

    def pick(self, label: str, options: Sequence[T]) -> T:
        """The first is the simplest."""
        return options[self._note(label, self._index(label, len(options)), 0)]

    def _note(self, label: str, answer: int, simplest: int) -> int:
        if answer != simplest:
            self.made[label] = answer
        return answer

    def _number(self, label: str, low: int, high: int, simplest: int) -> int:
        answer = self._earlier.get(label, simplest)
        return answer if low <= answer <= high else simplest

    def _index(self, label: str, count: int) -> int:
        return self._number(label, 0, count - 1, 0)


def boundaries(low: int, high: int) -> list[int]:
    """Where off-by-one, sign and overflow bugs live."""
    half = (high + 1) // 2
    return [each for each in dict.fromkeys([low, high, low + 1, high - 1, half, half - 1]) if low <= each <= high]


class RandomChoices(Choices):
    def __init__(self, random: Random) -> None:
        super().__init__()
        self._random = random

    def _number(self, label: str, low: int, high: int, simplest: int) -> int:
        random, roll = self._random, self._random.random()
        if roll < 0.2:
            return simplest
        if roll < 0.45:
            return random.choice(boundaries(low, high))
        # As often a small number as any number.
        span = high - low if roll < 0.75 else (high - low) >> random.randrange((high - low).bit_length() + 1)
        return low + random.randint(0, span)

    def _index(self, label: str, count: int) -> int:
        return self._random.randrange(count)
