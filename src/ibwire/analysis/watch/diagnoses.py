"""Decides when a live capture is diagnosed, and when one period hands over to the next."""

import gc
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import NamedTuple

from ibwire.analysis.analyze import Diagnosed
from ibwire.analysis.arrays import INT64_MAX
from ibwire.analysis.report import AnalysisReport
from ibwire.analysis.watch.activity import Activity, Pairs, has_naks, list_pairs
from ibwire.analysis.watch.child import Child
from ibwire.analysis.watch.clock import SECOND, Clock
from ibwire.analysis.watch.news import News
from ibwire.analysis.watch.period import Period, PeriodLimits, count_resends
from ibwire.analysis.watch.reading import Arrival
from ibwire.analysis.watch.totals import EarlierFindings, rank
from ibwire.analysis.watch.updates import LiveFinding
from ibwire.capture.file_sets import CaptureFile
from ibwire.errors import CaptureError
from ibwire.findings import Diagnosis

# Diagnoses may take one part in so many of all time, and also of the time spent waiting for frames. What they have not
# used is saved up, to a limit.
_PARTS, _IDLE_PARTS, _SAVED_NS = 16, 4, SECOND
# A NAK after so long without one is diagnosed at the next ticks, whatever that costs.
_CALM_NS, _URGENT_TICKS = 30 * SECOND, 2
_MAX_FAILURES = 3
# Drops are counted while the frames before them still wait in the kernel's buffer, which is taken to last so long.
_BUFFERED_NS = 5 * SECOND

Files = Sequence[CaptureFile]


class _Result(NamedTuple):
    """What a diagnosis gives back. `news` has been brought up to date."""

    news: News
    new: list[LiveFinding]
    frames: int
    findings: tuple[Diagnosis, ...]
    pairs: Pairs
    resent: Counter[int]


class _Handover(NamedTuple):
    """The next period while it overlaps with the current one, and when it began."""

    period: Period
    start_ns: int
    # The current period's diagnosis at that moment, once it is there. What follows is counted by the next.
    before: _Result | None = None


class Diagnoses:
    """Feeds the periods, and diagnoses the current one in a child process, one diagnosis at a time."""

    def __init__(
        self, make_period: Callable[[], Period], clock: Clock, activity: Activity, limits: PeriodLimits
    ) -> None:
        self._make_period, self._clock, self._activity, self._limits = make_period, clock, activity, limits
        # Each child would import them again.
        for name in ("jinja2", "networkx"):
            import_module(name)
        self.period = make_period()
        self.period.begin_after(())
        self._news, self._earlier, self._new = News(), EarlierFindings(), list[LiveFinding]()
        self._handover: _Handover | None = None
        self._child: Child[_Result] | None = None
        self._is_last, self._failures = False, 0
        # What the last diagnosis was of: the files, and the silence after them.
        self._files: Files = ()
        self._quiet_ns = 0
        # The frame before the last silence during which an alarm was given.
        self._alarmed_after: int | None = None
        # The CPU time that diagnoses may still take.
        self._budget_ns = 0
        self._last_nak_ns, self._urgent_ticks = -_CALM_NS, 0
        # How many packets were dropped, when that last grew, and the last frame that may have come before them.
        self._dropped = self._dropped_ns = self._last_drop = 0

    @property
    def is_running(self) -> bool:
        return self._child is not None

    @property
    def has_findings(self) -> bool:
        return bool(self._new)

    def add(self, arrival: Arrival) -> None:
        self.period.add(arrival)
        if self._handover:
            self._handover.period.add(arrival)
        if has_naks(arrival.flows):
            if self._clock.steady_ns - self._last_nak_ns >= _CALM_NS:
                self._urgent_ticks = _URGENT_TICKS
            self._last_nak_ns = self._clock.steady_ns

    def add_time(self, total_ns: int, idle_ns: int) -> None:
        """Say that so much time has passed, and for how much of it there was nothing to do."""
        self._budget_ns = min(self._budget_ns + total_ns // _PARTS + idle_ns // _IDLE_PARTS, _SAVED_NS)

    def _note_drops(self, files: Files) -> None:
        clock, dropped = self._clock, sum(each.dropped or 0 for each in files)
        if dropped > self._dropped:
            self._dropped, self._dropped_ns, self._last_drop = dropped, clock.link_ns, INT64_MAX
        elif clock.link_ns - self._dropped_ns >= _BUFFERED_NS:
            self._last_drop = min(self._last_drop, clock.frames + 1)

    def take_findings(self) -> tuple[LiveFinding, ...]:
        new, self._new = self._new, []
        return tuple(sorted(new, key=rank))

    def start_if_due(self, files: Files) -> bool:
        """Start a tick's diagnosis, if it may find more than the last and there is time for it."""
        clock, due_ns = self._clock, self._news.due_ns
        has_changed = files != self._files or 4 * clock.quiet_ns > 5 * self._quiet_ns
        has_changed |= due_ns is not None and due_ns <= clock.steady_ns
        has_time = self._urgent_ticks or self._budget_ns >= 0
        if self._child or not (clock.frames and has_changed and has_time):
            return False
        self._urgent_ticks = max(self._urgent_ticks - 1, 0)
        self._start(files, is_last=False)
        return True

    def poll(self, files: Files) -> None:
        """Take the result of the running diagnosis if it is there, and start any that a handover needs."""
        self._note_drops(files)
        if self._child and self._child.is_done():
            self._collect(self._child)
        if self._child:
            return
        clock, limits = self._clock, self._limits
        if handover := self._handover:
            is_over = clock.frames - handover.period.start >= limits.overlap_share * (
                handover.period.start - self.period.start
            )
            if is_over or clock.steady_ns - handover.start_ns >= limits.overlap_ns:
                self._start(files, is_last=True)
        elif self.period.is_full(clock.frames, limits):
            self._start(files, is_last=False)
            self._handover = _Handover(self._make_period(), clock.steady_ns)
            self._handover.period.begin_after(files)

    def _start(self, files: Files, *, is_last: bool) -> None:
        self._files, self._quiet_ns, self._is_last = files, self._clock.quiet_ns, is_last
        self._note_drops(files)
        self._child = Child(partial(self._diagnose_copy, files, is_last=is_last))

    def _diagnose_copy(self, files: Files, *, is_last: bool) -> _Result:
        diagnosed = self.period.diagnose_until(files, self._clock.last_ns + self._quiet_ns, self._last_drop)
        return self._summarize(diagnosed, holds=not is_last, is_last=False)

    def _summarize(self, diagnosed: Diagnosed, *, holds: bool, is_last: bool) -> _Result:
        new = self._news.select(diagnosed, self._clock, holds=holds, is_last=is_last)
        report = diagnosed.report
        return _Result(self._news, new, report.frames, report.findings, list_pairs(diagnosed), count_resends(diagnosed))

    def _collect(self, child: Child[_Result]) -> None:
        self._child, handover = None, self._handover
        try:
            result, cost_ns = child.finish()
        except EOFError:
            self._files, self._failures = (), self._failures + 1
            self._handover = handover if handover and handover.before else None
            if self._failures == _MAX_FAILURES:
                raise CaptureError("the process that diagnoses the capture was killed again and again") from None
            return
        self._budget_ns -= cost_ns
        self._failures = 0
        self._apply(result)
        if handover and not handover.before:
            self._handover = handover._replace(before=result)
        elif handover and handover.before and self._is_last:
            self._earlier.add_period(handover.before.frames, handover.before.findings, result.findings)
            self._activity.start_period(handover.before.resent)
            self._news.start_period()
            self.period, self._handover, self._files = handover.period, None, ()
            # The tracker's flows refer to each other.
            del handover
            gc.collect()

    def _apply(self, result: _Result) -> None:
        self._news = result.news
        self._new += result.new
        if self._quiet_ns and any(each.severity != "info" for each in result.new):
            self._alarmed_after = self.period.start + result.frames
        self._earlier.add_given(result.new)
        self._activity.add_diagnosis(result.pairs, result.resent)

    def cancel(self) -> None:
        if self._child:
            self._child.kill()
        self._child = self._handover = None

    def finish(self, files: Files, *, is_interrupted: bool) -> AnalysisReport:
        """Return the final report. The last silence counts in it on a real link, or if it has raised an alarm."""
        self.cancel()
        self._note_drops(files)
        clock = self._clock
        counts_silence = clock.is_live or (clock.is_real and is_interrupted) or self._alarmed_after == clock.frames
        end_ns = clock.last_ns + clock.quiet_ns * counts_silence
        diagnosed = self.period.diagnose_until(files, end_ns, self._last_drop, is_interrupted=is_interrupted)
        self._apply(self._summarize(diagnosed, holds=False, is_last=True))
        report = diagnosed.report
        findings, notes = self._earlier.merge_into(report.findings, self.period.start)
        self._new += [LiveFinding(**vars(each)) for each in notes]
        return replace(report, frames=self._earlier.frames + report.frames, findings=(*findings, *notes))
