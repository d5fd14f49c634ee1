"""Ethernet's PAUSE and PFC: the paused time of each sender and priority, and pause storms.

A new frame replaces the running timer, and zero quanta end it (IEEE 802.3 annex 31B, and 802.1Qbb).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ibwire.analysis.links.events import WHOLE_LINK, PauseRequests
from ibwire.analysis.series import Series, TimeBins
from ibwire.findings import EVIDENCE, Detection, Severity
from ibwire.flow_control import pause_ns
from ibwire.table.columns import Ints, factorize

# Without the link's rate, in bits a second: the rates that bound the paused time, and the one assumed to find a storm.
_MAX_RATE, _MIN_RATE, _ASSUMED_RATE = 1600 * 10**9, 10**9, 25 * 10**9
# Pausing is a warning from this share of the capture, in at least this many frames.
_WARNING_SHARE, _WARNING_FRAMES = 0.05, 3
_STORM_FRAMES, _STORM_NS, _STORM_SHARE, _STORM_FRAMES_WITHOUT_RATE = 10, 10**6, 0.9, 100


@dataclass(frozen=True)
class Pauses:
    """The pause statistics of one sender and priority. Without the link's rate, the exact times are None."""

    sender: str
    port: int
    # None for PAUSE, which stops the whole link.
    priority: int | None
    # The frames that pause, and those that resume.
    frames: int
    resumes: int
    quanta: int
    paused_ns: int | None
    share: float | None
    longest_ns: int | None
    # Whatever the rate is, the paused time lies between these.
    least_paused_ns: int
    most_paused_ns: int


@dataclass(order=True)
class _PauseInterval:
    """An unbroken pause: its length, the number of frames that renewed it, and the first of them."""

    ns: int = 0
    frames: int = 0
    first_frame: int = 0


class _PauseTimer:
    """A model of the paused peer's timer, on a link of `rate` bits a second."""

    def __init__(self, rate: int) -> None:
        self.rate, self.paused_ns, self.longest, self._open = rate, 0, _PauseInterval(), _PauseInterval()

    def run(self, frames: Ints, quanta: Ints, gaps: Ints) -> Ints:
        """Return the ns for which each frame paused the peer, given the ns from each frame to the next."""
        asked = np.rint(quanta * pause_ns(1, self.rate)).astype(np.int64)
        paused: Ints = np.minimum(asked, gaps)
        self.paused_ns += int(paused.sum())
        is_renewed = (quanta > 0) & (asked >= gaps)
        starts = np.flatnonzero(np.append(True, ~is_renewed[:-1]))
        lengths, counts, firsts = np.add.reduceat(paused, starts), np.add.reduceat(quanta > 0, starts), frames[starts]
        if self._open.frames:
            lengths[0] += self._open.ns
            counts[0] += self._open.frames
            firsts[0] = self._open.first_frame
        longest, last = (
            _PauseInterval(int(lengths[at]), int(counts[at]), int(firsts[at])) for at in (lengths.argmax(), -1)
        )
        if longest.ns > self.longest.ns or longest.first_frame == self.longest.first_frame:
            self.longest = longest
        self._open = last if is_renewed[-1] else _PauseInterval()
        return paused


class _Queue:
    """The pause frames of one sender, capture port and priority."""

    def __init__(self, key: tuple[int, ...], link_rate: int | None, time: int) -> None:
        self.port, mac, priority = key
        self.mac, self.priority = mac.to_bytes(6).hex(":"), None if priority == WHOLE_LINK else priority
        self.timer = _PauseTimer(link_rate or _ASSUMED_RATE)
        self._bounding_timers = [] if link_rate else [_PauseTimer(_MAX_RATE), _PauseTimer(_MIN_RATE)]
        self.timeline = TimeBins(time, np.add, 0)
        self.frames = self.resumes = self.quanta = 0
        self.evidence: list[int] = []
        # The last frame, its time and its quanta: how long it held is not known until the next.
        self._last = np.array([[0], [time], [0]])

    def feed(self, frames: Ints, times: Ints, quanta: Ints) -> None:
        pausing = frames[quanta > 0]
        self.evidence += pausing[: EVIDENCE - len(self.evidence)].tolist()
        self.frames += len(pausing)
        self.resumes += len(frames) - len(pausing)
        self.quanta += int(quanta.sum())
        self._run(np.stack([frames, times, quanta]))

    def _run(self, rows: Ints) -> None:
        """Run the timers over more frames, given as a row each of frame numbers, times and quanta."""
        rows = np.hstack([self._last, rows])
        np.maximum.accumulate(rows[1], out=rows[1])
        (frames, times, quanta), gaps, self._last = rows[:, :-1], np.diff(rows[1]), rows[:, -1:].copy()
        self.timeline.add_spans(times, self.timer.run(frames, quanta, gaps))
        for timer in self._bounding_timers:
            timer.run(frames, quanta, gaps)

    def finish(self, first_ns: int, last_ns: int) -> Pauses:
        """Run the timers to the end of the capture, and return the statistics."""
        self._run(np.array([[0], [last_ns], [0]]))
        counts = self.mac, self.port, self.priority, self.frames, self.resumes, self.quanta
        paused = self.timer.paused_ns
        if self._bounding_timers:
            return Pauses(
                *counts, None, None, None, self._bounding_timers[0].paused_ns, self._bounding_timers[1].paused_ns
            )
        return Pauses(
            *counts, paused, _compute_share(paused, last_ns - first_ns), self.timer.longest.ns, paused, paused
        )

    def make_series(self, first_ns: int, last_ns: int) -> Series:
        """Return the share of each interval of the capture that was spent paused."""
        bins = self.timeline
        bins.extend_to(last_ns)
        lengths = np.diff(np.minimum(bins.edges, last_ns - bins.origin))
        used = np.flatnonzero(lengths > 0)
        name = f"{self.mac} {'the whole link' if self.priority is None else f'priority {self.priority}'}"
        return bins.make_series(name, used, np.minimum(bins.values[used] / lengths[used], 1), first_ns)


def _compute_share(ns: int, duration_ns: int) -> float:
    return min(ns / max(duration_ns, 1), 1)


class PauseAnalyzer:
    """Sorts pause frames by sender and priority, and reports how long each paused its peer."""

    def __init__(self, link_rate: int | None, max_queues: int) -> None:
        self._link_rate, self._max_queues = link_rate, max_queues
        self._queues: dict[tuple[int, ...], _Queue] = {}
        self.is_full = False

    def feed(self, requests: PauseRequests) -> None:
        if not len(requests.frames):
            return
        columns = requests.ports, requests.senders, requests.priorities
        distinct = factorize(len(requests.frames), columns)
        for first, rows in sorted(
            zip(distinct.first_rows.tolist(), distinct.split(), strict=True), key=lambda each: each[0]
        ):
            if (key := tuple(int(column[first]) for column in columns)) not in self._queues:
                if len(self._queues) == self._max_queues:
                    self.is_full = True
                    continue
                self._queues[key] = _Queue(key, self._link_rate, int(requests.times[first]))
            self._queues[key].feed(requests.frames[rows], requests.times[rows], requests.quanta[rows])

    def finish(self, first_ns: int, last_ns: int, charts: int) -> tuple[list[Pauses], list[Detection], list[Series]]:
        """Return the queues' statistics, detections and at most `charts` timelines, with the worst queue first."""
        every = [(queue.finish(first_ns, last_ns), queue) for queue in self._queues.values()]
        every.sort(key=lambda each: (-each[0].least_paused_ns, -each[0].quanta))
        pausing = [each for each in every if each[0].frames]
        detections = [
            *_detect_storm([each for each in pausing if _is_storm(*each)]),
            *_detect_paused_time([each for each in pausing if not _is_storm(*each)], last_ns - first_ns),
        ]
        series = [queue.make_series(first_ns, last_ns) for _, queue in pausing[:charts] if self._link_rate]
        return [pauses for pauses, _ in every], detections, series


def _is_storm(pauses: Pauses, queue: _Queue) -> bool:
    longest = queue.timer.longest
    if pauses.share is None:
        return longest.frames >= _STORM_FRAMES_WITHOUT_RATE and longest.ns >= _STORM_NS
    is_constant = pauses.frames >= _STORM_FRAMES and pauses.share >= _STORM_SHARE
    return is_constant or (longest.frames >= _STORM_FRAMES and longest.ns >= _STORM_NS)


def _detect_storm(storms: list[tuple[Pauses, _Queue]]) -> Iterator[Detection]:
    if storms:
        pauses, queue = max(storms, key=lambda each: each[1].timer.longest.ns)
        longest = queue.timer.longest
        facts: dict[str, Any] = {"sender": queue.mac, "priority": queue.priority, "others": len(storms) - 1}
        facts |= {
            "longest_ns": longest.ns,
            "longest_frames": longest.frames,
            "longest_first_frame": longest.first_frame,
        }
        facts |= {"paused_share": pauses.share, "assumed_rate": _ASSUMED_RATE}
        yield Detection("pause.storm", facts, pauses.frames, tuple(queue.evidence))


def _detect_paused_time(pausing: list[tuple[Pauses, _Queue]], duration_ns: int) -> Iterator[Detection]:
    def is_serious(pauses: Pauses) -> bool:
        return (
            pauses.frames >= _WARNING_FRAMES and _compute_share(pauses.least_paused_ns, duration_ns) >= _WARNING_SHARE
        )

    if pausing:
        pauses, queue = max(pausing, key=lambda each: is_serious(each[0]))
        facts: dict[str, Any] = {"sender": queue.mac, "priority": queue.priority, "others": len(pausing) - 1}
        facts |= {"min_paused_ns": pauses.least_paused_ns, "max_paused_ns": pauses.most_paused_ns}
        facts |= {"paused_share": _compute_share(pauses.least_paused_ns, duration_ns), "quanta": pauses.quanta}
        severity: Severity = "warning" if is_serious(pauses) else "info"
        yield Detection("pause.time", facts, pauses.frames, tuple(queue.evidence), severity=severity)
