"""What all parts of a model share: the clock, the seed, the log and the capture."""

from collections import Counter
from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from itertools import count
from random import Random
from typing import Any, TypeVarTuple

from ibwire.capture import Record
from ibwire.sim.outcome import Event

NS = 1000
US = 1000 * NS
SECOND = 10**9 * NS
MOST_EVENTS = 10_000

Arguments = TypeVarTuple("Arguments")


class Simulation:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        # A heap, by time and then by the order of scheduling.
        self._timers: list[tuple[int, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = count()
        self.now = 0
        self.events: list[Event] = []
        self.counts = Counter[str]()
        # What the taps have seen, until it is taken away to be written. None if nobody wants it.
        self.records: list[Record] | None = None

    def after(self, delay: int, action: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        """Call `action` in `delay` picoseconds."""
        if delay < 0:
            raise ValueError(f"a delay cannot be negative: {delay}")
        heappush(self._timers, (self.now + delay, next(self._order), action, arguments))

    def start(self, process: Iterator[int]) -> None:
        """Run a generator, which yields how long to wait before each of its steps."""
        if (delay := next(process, None)) is not None:
            self.after(delay, self.start, process)

    def run(self, until: int) -> None:
        """Make the calls that are due before `until`, and set the clock to it."""
        timers = self._timers
        while timers and timers[0][0] < until:
            self.now, _, action, arguments = heappop(timers)
            action(*arguments)
        self.now = max(self.now, until)

    def random(self, purpose: str) -> Random:
        """A stream for each purpose, so that a fault or another protocol leaves the traffic as it was."""
        return Random(f"{self._seed} {purpose}")

    def log(self, kind: str, place: str, detail: str = "") -> None:
        self.counts[kind] += 1
        if len(self.events) < MOST_EVENTS:
            self.events.append(Event(self.now // NS, kind, place, detail))


class Stopwatch:
    """Adds up the spells for which something held."""

    def __init__(self) -> None:
        self.spells = self._total = self._longest = 0
        self.since: int | None = None

    def start(self, now: int) -> None:
        if self.since is None:
            self.since = now
            self.spells += 1

    def stop(self, now: int) -> None:
        self._total, self._longest, self.since = self.total(now), self.longest(now), None

    def total(self, now: int) -> int:
        return self._total + self._running(now)

    def longest(self, now: int) -> int:
        return max(self._longest, self._running(now))

    def _running(self, now: int) -> int:
        return 0 if self.since is None else now - self.since
