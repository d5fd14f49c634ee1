"""Feeds a `Watcher` through a real pipe, or its parts by a clock that the test advances."""

import io
import os
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import ibwire
from ibwire.analysis.watch.activity import Activity
from ibwire.analysis.watch.clock import SECOND, Clock
from ibwire.analysis.watch.diagnoses import Diagnoses
from ibwire.analysis.watch.period import Period, PeriodLimits
from ibwire.analysis.watch.reading import Reading
from ibwire.analysis.watch.watcher import Watcher
from ibwire.capture.file_sets import FileSet, make_input
from ibwire.capture.writer import write_records


def load(path):
    return [each._record for each in ibwire.read(path)]


def store(records):
    write_records(file := io.BytesIO(), records, format="pcapng")
    return file.getvalue()


def describe(findings):
    return [(each.code, each.severity, each.message, each.count, each.frames) for each in findings]


@contextmanager
def on_a_pipe(**options):
    """Yield a watcher, and the end of its pipe to write to."""
    read_end, write_end = os.pipe()
    with (
        open(read_end, "rb") as source,  # noqa: PTH123
        open(write_end, "wb", buffering=0) as sink,  # noqa: PTH123
        Watcher(FileSet([make_input(source)]), **options) as watcher,
    ):
        yield watcher, sink


class _Pieces(io.RawIOBase):
    """A pipe that has one piece at a time."""

    def __init__(self, pieces):
        self._pieces = [each for each in pieces if each]

    def readable(self):
        return True

    def read(self, size=-1):
        if not self._pieces:
            return b""
        data, rest = self._pieces[0][:size], self._pieces[0][size:]
        self._pieces[:1] = [rest] if rest else []
        return data

    read1 = read


def _split(records, cuts):
    """Return a pcapng file in pieces, each of which ends after the frame with such a number."""
    data, ends, at = store(records), [], 0
    while at < len(data):
        is_packet = data[at] == 6
        at += int.from_bytes(data[at + 4 : at + 8], "little")
        ends += [at] * is_packet
    return [data[start:stop] for start, stop in pairwise([0, *(ends[each - 1] for each in cuts), len(data)])]


class Replay:
    """A watch that takes no time. `given` has each finding with the seconds from the first frame to its update.

    A live one waits for each piece's timestamps, and then for `tail`. Any other pauses for `pause` after each piece.
    `drops` has by a frame's number how many drops are counted after its piece.
    """

    def __init__(self, records, cuts=(), *, is_live=True, pause=0, tail=0, drops=None, limits=None):
        files = FileSet([make_input(_Pieces(_split(records, sorted(set(cuts)))))])
        self.clock, self.activity, self.given = Clock(is_live=is_live), Activity(), []
        self.diagnoses = Diagnoses(
            lambda: Period(FileSet(files.inputs)), self.clock, self.activity, limits or PeriodLimits()
        )
        self.files, self.periods = (), {0}
        for arrival in files.map_files(Reading(files, self.diagnoses.period.extract, keeps_tables=False).read_file):
            if self.files:
                silence = (records[self.clock.frames].time_ns or 0) - self.clock.first_ns - self.clock.last_ns
                self._wait(silence / SECOND if is_live else pause)
            self.files = arrival.files
            if dropped := sum(count for frame, count in (drops or {}).items() if frame <= arrival.frames):
                self.files = (replace(arrival.files[0], dropped=dropped),)
            self.clock.add(arrival._replace(read_ns=0))
            self.diagnoses.add(arrival)
        self._wait(tail)
        self.early = [each for _, each in self.given]
        self.report = self.diagnoses.finish(self.files, is_interrupted=False)
        self.late = self.diagnoses.take_findings()

    def _wait(self, seconds):
        """Tick at once and then each second; in a long silence, less and less often."""
        waited = 0
        while waited <= max(seconds, 0):
            self.clock.silence_ns = waited * SECOND
            self.diagnoses.add_time(60 * SECOND, 0)
            self.diagnoses.poll(self.files)
            self.diagnoses.start_if_due(self.files)
            while self.diagnoses.is_running:
                self.diagnoses._child.is_done(60)
                self.diagnoses.poll(self.files)
            self.periods.add(self.diagnoses.period.start)
            now = (self.clock.last_ns + self.clock.silence_ns) / SECOND
            self.given += [(now, each) for each in self.diagnoses.take_findings()]
            waited += 1 if waited < 8 else waited
        self.clock.silence_ns = int(max(seconds, 0) * SECOND)

    @property
    def alarms(self):
        """The codes above `info` that were given at any moment, or are in the report."""
        return {each.code for each in (*self.early, *self.late, *self.report.findings) if each.severity != "info"}
