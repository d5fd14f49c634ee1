"""Sorts pause frames into queues, and times them once their link's rate is known as well as it will be."""

from collections.abc import Iterable
from typing import NamedTuple

from ibwire.analysis.links.events import LinkEvents, PauseRequests
from ibwire.analysis.links.pause_findings import detect_pause_problems
from ibwire.analysis.links.pause_timers import PauseCurve
from ibwire.analysis.links.pauses import PauseQueue, Pauses
from ibwire.analysis.links.rates import RateBounds
from ibwire.analysis.links.traffic import TrafficSurvey
from ibwire.analysis.links.wiring import Sender
from ibwire.analysis.series import Series
from ibwire.findings import Detection
from ibwire.table.columns import Records

# So many requests wait for the rate to be inferred. The later ones are timed by what was known then.
_MAX_WAITING = 1 << 18
# How many queues have a curve; and the points in that of each of the first so many, and of any later one.
_MAX_CURVES, _POINTS, _FEW_POINTS = 64, 1 << 13, 1 << 8


class PauseReport(NamedTuple):
    """The worst queue comes first."""

    pauses: list[Pauses]
    detections: list[Detection]
    timelines: list[Series]
    curves: list[PauseCurve]


class PauseAnalyzer:
    """Reports how long each sender paused its peer on each priority."""

    def __init__(self, link_rate: int | None, max_queues: int) -> None:
        self._default = RateBounds(link_rate, link_rate) if link_rate else RateBounds()
        self._is_given, self._max_queues = bool(link_rate), max_queues
        self._survey = TrafficSurvey(infers_rates=not link_rate)
        self._waiting: list[PauseRequests] = []
        self._room = _MAX_WAITING
        self._rates: dict[Sender, RateBounds] = {}
        self._queues: dict[tuple[int, int, int], PauseQueue] = {}
        self.is_full = False

    def feed(self, events: LinkEvents | None, records: Records | None, origin_ns: int) -> None:
        requests, sample = (events.pauses, events.addresses) if events else (None, None)
        self._take(self._survey.feed(requests, sample, records, origin_ns))

    def release_batches(self) -> None:
        self._survey.release_batches()

    def _take(self, steps: Iterable[PauseRequests]) -> None:
        for requests in steps:
            self._waiting.append(requests)
            self._room -= len(requests.frames)
            if not self._survey.infers_rates or self._room <= 0:
                self._time_waiting()

    def _time_waiting(self) -> None:
        if self._survey.infers_rates:
            self._rates, self._survey.infers_rates = self._survey.bound_rates(), False
        for requests in self._waiting:
            for key, rows in requests.split_by_queue():
                if key not in self._queues:
                    if len(self._queues) == self._max_queues:
                        self.is_full = True
                        continue
                    rates = self._rates.get(key[:2], self._default)
                    points = _POINTS if len(self._queues) < _MAX_CURVES else _FEW_POINTS
                    self._queues[key] = PauseQueue(key, rates, points, is_given=self._is_given)
                self._queues[key].feed(requests, rows)
        self._waiting = []

    def finish(self, first_ns: int, last_ns: int, charts: int) -> PauseReport:
        """Return the report, with at most `charts` timelines."""
        self._take(self._survey.end_step())
        self._time_waiting()
        every = [(queue.finish(first_ns, last_ns), queue) for queue in self._queues.values()]
        every.sort(key=lambda each: (-each[0].least_paused_ns, -each[0].quanta))
        pausing = [each for each in every if each[0].frames]
        peers = self._survey.wiring.find_peers(queue.sender for _, queue in every)
        timed = (queue for each, queue in pausing[:charts] if each.paused_ns is not None)
        return PauseReport(
            [pauses for pauses, _ in every],
            list(detect_pause_problems(pausing, peers, first_ns, last_ns)),
            [series for queue in timed for series in queue.make_series(first_ns, last_ns)],
            [queue.make_curve(first_ns) for each, queue in pausing[:_MAX_CURVES] if each.least_paused_ns],
        )
