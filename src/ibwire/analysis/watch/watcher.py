"""`Watcher`: the analysis of a capture that is still being written."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from ibwire.analysis.bench import Bench
from ibwire.analysis.connections.selection import Term
from ibwire.analysis.hosts import HostNames, load_host_names
from ibwire.analysis.report import AnalysisReport
from ibwire.analysis.watch.activity import Activity, compute_rate
from ibwire.analysis.watch.clock import SECOND, Clock
from ibwire.analysis.watch.diagnoses import Diagnoses
from ibwire.analysis.watch.period import Period, PeriodLimits
from ibwire.analysis.watch.reading import GATHER_SECONDS, QUEUED, Arrival, Reading
from ibwire.analysis.watch.updates import Update
from ibwire.analysis.window import Window
from ibwire.capture.file_sets import CaptureFile, FileSet
from ibwire.table.table import Table

# The longest wait for input, after which a call to stop is noticed.
_POLL_NS = SECOND // 20
# An update waits so long for its tick's diagnosis. One that takes longer gets an update of its own, if it has findings.
_PATIENCE_NS = SECOND // 2


class Watcher(ExitStack):
    """Analyses the files of one tap as they are read. Leaving its context ends its threads and processes.

    The options are those of `Analyzer`. Nothing may have been read from a pipe. `is_live` says that the frames are
    being captured now, whatever their timestamps. A silence is the link's only while `has_writer` says so.
    `on_table` is given every table in order, before any filter and any finding that is about it. Both run on another
    thread, and only while `updates` or `report` is waiting.

    The work is done on that thread, so a KeyboardInterrupt at any moment leaves `report` sound.
    """

    def __init__(
        self,
        files: FileSet,
        link_rate: int | None = None,
        selection: Iterable[Term] = (),
        *,
        window: Window | None = None,
        hosts: HostNames | None = None,
        bench: Bench | None = None,
        is_live: bool = False,
        has_writer: Callable[[], bool] = lambda: True,
        on_table: Callable[[Table], object] | None = None,
        limits: PeriodLimits | None = None,
    ) -> None:
        super().__init__()
        if files.taps != [None]:
            raise ValueError("one tap is watched at a time")
        make = partial(Period, link_rate=link_rate, selection=tuple(selection), window=window, bench=bench)
        names = load_host_names(hosts)

        def make_period() -> Period:
            (period := make(FileSet(files.inputs))).addresses.names = names
            return period

        self._files, self._on_table, self._has_writer = files, on_table, has_writer
        self._clock, self._activity = Clock(is_live=is_live), Activity()
        self._diagnoses = Diagnoses(make_period, self._clock, self._activity, limits or PeriodLimits())
        self._reading = Reading(files, self._diagnoses.period.extract, keeps_tables=bool(on_table))
        self._read: tuple[CaptureFile, ...] = ()
        self._told_drops: list[int] = []
        self._dropped, self._is_stopping = 0, False
        # When the last interval ended, by the wall clock and by the capture's.
        self._interval_start = time.monotonic_ns(), 0
        self._report: AnalysisReport | None = None
        self.callback(self._reading.stop)
        self.callback(self._diagnoses.cancel)
        self._thread = self.enter_context(ThreadPoolExecutor(1, "ibwire watcher"))
        self.callback(self.stop)

    @property
    def frames(self) -> int:
        """The number of frames analysed so far."""
        return self._clock.frames

    @property
    def error(self) -> BaseException | None:
        """What ended the input, if not its end."""
        return self._reading.error

    def add_drops(self, count: int) -> None:
        """Say that the kernel or the sniffer has just dropped so many more packets. Any thread may call it.

        If the capture records drops too, the two are taken for the same, and the larger total counts.
        """
        self._told_drops.append(count)

    def stop(self) -> None:
        """Make `updates` end, as if the input had been interrupted. Any thread, or a signal handler, may call it."""
        self._is_stopping = True

    def updates(self, every_ns: int = SECOND, is_due: Callable[[], bool] = lambda: False) -> Iterator[Update]:
        """Read the input, and yield an update at each tick, even while no frame comes, and a last one at its end.

        An update comes before its tick if there are findings, or if `is_due` says so when asked, about once a second.
        What ended the input early, such as a `CaptureError`, is raised after the last update.
        """
        self._reading.start()
        tick_ns = time.monotonic_ns()
        while not self._report:
            if tick_ns <= (now_ns := time.monotonic_ns()):
                tick_ns = max(tick_ns + every_ns, now_ns + every_ns // 2)
            yield self._thread.submit(self._run_until, tick_ns, every_ns, is_due).result()
        if self.error:
            raise self.error

    def report(self) -> AnalysisReport:
        """Stop reading, and return the report of all that has been read."""
        self.stop()
        self._thread.submit(self._end).result()
        assert self._report
        return self._report

    def _run_until(self, tick_ns: int, every_ns: int, is_due: Callable[[], bool]) -> Update:
        while True:
            is_far = tick_ns - time.monotonic_ns() > 3 * SECOND // 2
            self._diagnose_at(time.monotonic_ns() + SECOND if is_far else tick_ns, min(_PATIENCE_NS, every_ns // 2))
            if self._has_ended:
                self._end()
            if self._report or not is_far or self._diagnoses.has_findings or is_due():
                return self._make_update()

    def _diagnose_at(self, time_ns: int, patience_ns: int) -> None:
        diagnoses = self._diagnoses
        self._read_while(lambda: time.monotonic_ns() < time_ns and not diagnoses.has_findings, time_ns)
        if not (self._has_ended or diagnoses.has_findings) and diagnoses.start_if_due(self._list_files()):
            self._read_while(lambda: diagnoses.is_running and time.monotonic_ns() < time_ns + patience_ns, 0)

    @property
    def _has_ended(self) -> bool:
        return self._is_stopping or self._reading.has_ended

    def _read_while(self, is_wanted: Callable[[], bool], until_ns: int) -> None:
        while is_wanted() and not self._has_ended:
            start_ns = time.monotonic_ns()
            wait_ns = min(max(until_ns - start_ns, _POLL_NS // 5), _POLL_NS)
            arrival = self._reading.take(wait_ns / SECOND)
            # Little more than was asked for, since the process may have been suspended.
            idle_ns = min(time.monotonic_ns() - start_ns, 2 * wait_ns)
            if arrival:
                self._add(arrival)
            else:
                self._clock.silence_ns += idle_ns
                self._clock.uncaptured_ns += 0 if self._has_writer() else idle_ns
            self._diagnoses.add_time(time.monotonic_ns() - start_ns, idle_ns)
            self._diagnoses.poll(self._list_files())

    def _add(self, arrival: Arrival) -> None:
        if self._on_table and arrival.table is not None:
            self._on_table(arrival.table)
        self._read = arrival.files
        self._clock.add(arrival)
        self._activity.add(arrival.flows)
        self._diagnoses.add(arrival)

    def _list_files(self) -> tuple[CaptureFile, ...]:
        """Return the files so far. The last has the drops that only `add_drops` has told of."""
        while self._told_drops:
            self._dropped += self._told_drops.pop()
        unrecorded = self._dropped - sum(each.dropped or 0 for each in self._read)
        if unrecorded <= 0 or not self._read:
            return self._read
        *before, last = self._read
        return *before, replace(last, dropped=(last.dropped or 0) + unrecorded)

    def _end(self) -> None:
        if self._report:
            return
        # What has been read already is not left out.
        for _ in range(2 * QUEUED):
            if self._reading.has_ended or not (arrival := self._reading.take(4 * GATHER_SECONDS)):
                break
            self._add(arrival)
        is_interrupted = self._files.is_interrupted = self._files.is_interrupted or not self._reading.has_ended
        if self._reading.has_ended:
            self._read = tuple(self._files.files)
        self._reading.stop()
        self._report = self._diagnoses.finish(self._list_files(), is_interrupted=is_interrupted)

    def _make_update(self) -> Update:
        clock, (wall_ns, capture_ns) = self._clock, self._interval_start
        self._interval_start = now_ns, _ = time.monotonic_ns(), clock.last_ns
        is_file = not clock.keeps_time and clock.last_ns > capture_ns
        duration_ns = clock.last_ns - capture_ns if is_file else now_ns - wall_ns
        interval = self._activity.end_interval(duration_ns, self._diagnoses.period.addresses)
        recorded = sum(each.dropped or 0 for each in self._list_files())
        return Update(
            self._diagnoses.take_findings(),
            clock.frames,
            max(recorded, self._dropped),
            self._activity.totals,
            None if clock.first_ns is None else clock.first_ns + clock.last_ns + clock.silence_ns * clock.keeps_time,
            clock.lag_ns,
            duration_ns,
            interval.counts,
            compute_rate(interval.counts.bytes, duration_ns),
            interval.active,
            interval.busiest,
            interval.worst,
            is_last=self._report is not None,
        )
