"""Paused time by sender and priority. A new frame replaces the running timer, and zero quanta end it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ibwire.analysis.links.bins import Bins
from ibwire.analysis.links.notes import WHOLE_LINK, PauseOrders
from ibwire.analysis.links.wording import and_others, percent
from ibwire.analysis.report import Series
from ibwire.findings import EVIDENCE, Diagnosis, Severity
from ibwire.flow_control import pause_ns
from ibwire.table.columns import Array, kinds
from ibwire.units import counted, format_duration, format_rate

MOST_SENDERS = 4096
# Without the link's rate: the rates that bound the paused time, and the one at which a storm is looked for.
_FASTEST, _SLOWEST, _MODEST = 1600 * 10**9, 10**9, 25 * 10**9
_MUCH, _SEVERAL = 0.05, 3
_STORM_FRAMES, _STORM_NS, _STORM_SHARE, _STORM_FRAMES_WITHOUT_RATE = 10, 10**6, 0.9, 100


@dataclass(frozen=True)
class Pauses:
    """What one sender asked of its peer. The times that are None need the link's rate."""

    sender: str
    port: int
    # None for PAUSE, which stops the whole link.
    priority: int | None
    # Those that pause, and those that resume.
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
class _Spell:
    """A pause that was renewed without a break."""

    ns: int = 0
    frames: int = 0
    first_frame: int = 0


class _Timer:
    """The peer's timer, on a link of some rate."""

    def __init__(self, rate: int) -> None:
        self.rate, self.paused_ns, self.longest, self._open = rate, 0, _Spell(), _Spell()

    def run(self, frames: Array, quanta: Array, gaps: Array) -> Array:
        """How long each frame paused it, given the time to the next."""
        asked = np.rint(quanta * pause_ns(1, self.rate)).astype(np.int64)
        paused: Array = np.minimum(asked, gaps)
        self.paused_ns += int(paused.sum())
        goes_on = (quanta > 0) & (asked >= gaps)
        starts = np.flatnonzero(np.append(True, ~goes_on[:-1]))
        lengths, counts, firsts = np.add.reduceat(paused, starts), np.add.reduceat(quanta > 0, starts), frames[starts]
        if self._open.frames:
            lengths[0] += self._open.ns
            counts[0] += self._open.frames
            firsts[0] = self._open.first_frame
        longest, last = (_Spell(int(lengths[at]), int(counts[at]), int(firsts[at])) for at in (lengths.argmax(), -1))
        if longest.ns > self.longest.ns or longest.first_frame == self.longest.first_frame:
            self.longest = longest
        self._open = last if goes_on[-1] else _Spell()
        return paused


class _Sender:
    def __init__(self, key: tuple[int, ...], link_rate: int | None, time: int) -> None:
        self.port, mac, priority = key
        self.mac, self.priority = mac.to_bytes(6).hex(":"), None if priority == WHOLE_LINK else priority
        self.timer = _Timer(link_rate or _MODEST)
        self._bounds = [] if link_rate else [_Timer(_FASTEST), _Timer(_SLOWEST)]
        self.timeline = Bins(time, np.add, 0)
        self.frames = self.resumes = self.quanta = 0
        self.evidence: list[int] = []
        # The last frame, its time and its quanta: how long it held is not known until the next.
        self._last = np.array([[0], [time], [0]])

    @property
    def subject(self) -> str:
        return "the whole link" if self.priority is None else f"priority {self.priority}"

    def see(self, frames: Array, times: Array, quanta: Array) -> None:
        pausing = frames[quanta > 0]
        self.evidence += pausing[: EVIDENCE - len(self.evidence)].tolist()
        self.frames += len(pausing)
        self.resumes += len(frames) - len(pausing)
        self.quanta += int(quanta.sum())
        self._run(np.stack([frames, times, quanta]))

    def _run(self, rows: Array) -> None:
        rows = np.hstack([self._last, rows])
        np.maximum.accumulate(rows[1], out=rows[1])
        (frames, times, quanta), gaps, self._last = rows[:, :-1], np.diff(rows[1]), rows[:, -1:].copy()
        self.timeline.cover(times, self.timer.run(frames, quanta, gaps))
        for timer in self._bounds:
            timer.run(frames, quanta, gaps)

    def finish(self, first_ns: int, last_ns: int) -> Pauses:
        self._run(np.array([[0], [last_ns], [0]]))
        counts, paused = (
            (self.mac, self.port, self.priority, self.frames, self.resumes, self.quanta),
            self.timer.paused_ns,
        )
        if self._bounds:
            return Pauses(*counts, None, None, None, self._bounds[0].paused_ns, self._bounds[1].paused_ns)
        return Pauses(*counts, paused, _share(paused, last_ns - first_ns), self.timer.longest.ns, paused, paused)

    def series(self, first_ns: int, last_ns: int) -> Series:
        bins = self.timeline
        bins.reach(last_ns)
        lengths = np.diff(np.minimum(bins.edges, last_ns - bins.origin))
        used = np.flatnonzero(lengths > 0)
        times = (edge + bins.origin - first_ns for edge in bins.edges[used].tolist())
        shares = np.minimum(bins.values[used] / lengths[used], 1)
        return Series(f"{self.mac} {self.subject}", tuple(times), tuple(shares.tolist()))


def _share(ns: int, duration_ns: int) -> float:
    return min(ns / max(duration_ns, 1), 1)


class PauseWatcher:
    def __init__(self, link_rate: int | None) -> None:
        self._link_rate = link_rate
        self._senders: dict[tuple[int, ...], _Sender] = {}
        self.is_full = False

    def see(self, orders: PauseOrders) -> None:
        if not len(orders.frames):
            return
        columns = orders.ports, orders.senders, orders.priorities
        sorting = kinds(len(orders.frames), columns)
        for first, rows in sorted(zip(sorting.firsts.tolist(), sorting.split(), strict=True), key=lambda each: each[0]):
            if (key := tuple(int(column[first]) for column in columns)) not in self._senders:
                if len(self._senders) == MOST_SENDERS:
                    self.is_full = True
                    continue
                self._senders[key] = _Sender(key, self._link_rate, int(orders.times[first]))
            self._senders[key].see(orders.frames[rows], orders.times[rows], orders.quanta[rows])

    def report(self, first_ns: int, last_ns: int, charts: int) -> tuple[list[Pauses], list[Diagnosis], list[Series]]:
        """The worst first."""
        every = [(sender.finish(first_ns, last_ns), sender) for sender in self._senders.values()]
        every.sort(key=lambda each: (-each[0].least_paused_ns, -each[0].quanta))
        pausing = [each for each in every if each[0].frames]
        findings = [*_storm(pausing), *_time(pausing, last_ns - first_ns)]
        series = [sender.series(first_ns, last_ns) for _, sender in pausing[:charts] if self._link_rate]
        return [pauses for pauses, _ in every], findings, series


def _is_storm(pauses: Pauses, spell: _Spell) -> bool:
    if pauses.share is None:
        return spell.frames >= _STORM_FRAMES_WITHOUT_RATE and spell.ns >= _STORM_NS
    is_constant = pauses.frames >= _STORM_FRAMES and pauses.share >= _STORM_SHARE
    return is_constant or (spell.frames >= _STORM_FRAMES and spell.ns >= _STORM_NS)


def _storm(pausing: list[tuple[Pauses, _Sender]]) -> Iterator[Diagnosis]:
    if not (storms := [each for each in pausing if _is_storm(each[0], each[1].timer.longest)]):
        return
    pauses, sender = max(storms, key=lambda each: each[1].timer.longest.ns)
    spell = sender.timer.longest
    length = f"{format_duration(spell.ns)}, by {counted(spell.frames, 'frame')} from frame {spell.first_frame}"
    if pauses.share is None:
        message = (
            f"{sender.mac} kept renewing its pause of {sender.subject} with no resume. At {format_rate(_MODEST)} that "
            f"is an unbroken pause of {length}; --link-rate gives the figure for this link."
        )
    else:
        message = (
            f"{sender.mac} kept {sender.subject} paused for {percent(pauses.share)} of the capture. "
            f"The longest unbroken pause was {length}."
        )
    advice = (
        "The port that pauses has all but stopped taking traffic, and the pause spreads upstream. If it is "
        "a NIC, look for a "
        "hung host or driver; if a switch, for a blocked egress port or a deadlock. Turn on the PFC watchdog."
    )
    message += and_others(storms, "queue")
    yield Diagnosis("pause.storm", "warning", message, pauses.frames, tuple(sender.evidence), advice)


def _time(pausing: list[tuple[Pauses, _Sender]], duration_ns: int) -> Iterator[Diagnosis]:
    def is_grave(pauses: Pauses) -> bool:
        return pauses.frames >= _SEVERAL and _share(pauses.least_paused_ns, duration_ns) >= _MUCH

    # A storm has been spoken of.
    if not (rest := [each for each in pausing if not _is_storm(each[0], each[1].timer.longest)]):
        return
    pauses, sender = max(rest, key=lambda each: is_grave(each[0]))
    least, most = (format_duration(ns) for ns in (pauses.least_paused_ns, pauses.most_paused_ns))
    message = f"{sender.mac} paused {sender.subject} with {counted(pauses.frames, 'frame')}"
    if not pauses.most_paused_ns:
        message += f" of {counted(pauses.quanta, 'quantum', 'quanta')}, of which the capture covers no time."
    elif least == most:
        message += f", for {least}: {percent(_share(pauses.least_paused_ns, duration_ns))} of the capture."
    else:
        message += f", for between {least} and {most}. --link-rate gives the exact time."
    advice = (
        "The port that pauses takes traffic more slowly than it arrives. If it is a NIC, look at its PCIe "
        "link and receive "
        "buffers; if a switch, at the congested egress port, and whether ECN marks before PFC pauses."
    )
    message += and_others(rest, "queue")
    severity: Severity = "warning" if is_grave(pauses) else "info"
    yield Diagnosis("pause.time", severity, message, pauses.frames, tuple(sender.evidence), advice)
