"""The discrete-event loop, and the stopwatch and sampler that measure a run. Times are in picoseconds."""

from collections import Counter
from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from itertools import count
from random import Random
from typing import Any, TypeVarTuple

from ibwire.capture.record import Record
from ibwire.sim.outcome import Curve, Event

NS = 1000
US = 1000 * NS
SECOND = 10**9 * NS
_MAX_LOGGED_EVENTS = 10_000
_SAMPLES_PER_RUN = 200

Arguments = TypeVarTuple("Arguments")


class Simulation:
    """The state that all parts of a model share: the clock, the timers, the seed, the event log and the capture."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        # A heap, ordered by time and then by the order of scheduling.
        self._timers: list[tuple[int, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = count()
        self.now = 0
        self.events: list[Event] = []
        self.counts = Counter[str]()
        # Tapped frames that are not yet written. None if no capture is wanted.
        self.records: list[Record] | None = None

    def schedule(self, delay: int, action: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        """Call `action` in `delay` picoseconds."""
        if delay < 0:
            raise ValueError(f"a delay cannot be negative: {delay}")
        heappush(self._timers, (self.now + delay, next(self._order), action, arguments))

    def start_process(self, process: Iterator[int]) -> None:
        """Run a generator that yields the picoseconds to wait before each of its steps."""
        if (delay := next(process, None)) is not None:
            self.schedule(delay, self.start_process, process)

    def run(self, until: int) -> None:
        """Make the scheduled calls that are due before `until`, then set the clock to that time."""
        timers = self._timers
        while timers and timers[0][0] < until:
            self.now, _, action, arguments = heappop(timers)
            action(*arguments)
        self.now = max(self.now, until)

    def create_rng(self, purpose: str) -> Random:
        """Return a random generator for one purpose, so that a fault or another protocol does not alter the traffic."""
        return Random(f"{self._seed} {purpose}")

    def log(self, kind: str, place: str, detail: str = "") -> None:
        self.counts[kind] += 1
        if len(self.events) < _MAX_LOGGED_EVENTS:
            self.events.append(Event(self.now // NS, kind, place, detail))


class Stopwatch:
    """The number, total length and longest of the intervals in which a condition held, such as a paused lane."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self.intervals = self._total = self._longest = 0
        self.started_at: int | None = None

    def start(self) -> None:
        if self.started_at is None:
            self.started_at = self._simulation.now
            self.intervals += 1

    def stop(self) -> None:
        self._total, self._longest, self.started_at = self.total, self.longest, None

    @property
    def total(self) -> int:
        return self._total + self._current

    @property
    def longest(self) -> int:
        return max(self._longest, self._current)

    @property
    def _current(self) -> int:
        return 0 if self.started_at is None else self._simulation.now - self.started_at


class Sampler:
    """Reads values at regular intervals for a run's plots. Each curve that it returns fills as the simulation runs."""

    def __init__(self, simulation: Simulation, duration_ns: int) -> None:
        self._simulation, self._period = simulation, duration_ns * NS // _SAMPLES_PER_RUN

    def sample_value(self, name: str, read: Callable[[], float]) -> Curve:
        times_ns: list[float] = []
        values: list[float] = []

        def take_samples() -> Iterator[int]:
            while True:
                yield self._period
                times_ns.append(self._simulation.now // NS)
                values.append(read())

        self._simulation.start_process(take_samples())
        return Curve(name, times_ns, values)

    def sample_growth(self, name: str, read_total: Callable[[], float]) -> Curve:
        """Return the curve of a total's growth per picosecond. For a total of time, that is a fraction of the time."""
        total: float = 0

        def read_growth() -> float:
            nonlocal total
            previous, total = total, read_total()
            return (total - previous) / self._period

        return self.sample_value(name, read_growth)

    def sample_bit_rate(self, name: str, read_total_bytes: Callable[[], int]) -> Curve:
        return self.sample_growth(name, lambda: 8 * SECOND * read_total_bytes())
