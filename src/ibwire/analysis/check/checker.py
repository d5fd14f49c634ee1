"""The `check` function, and the `Checker` that adds up the batches of a capture into its report."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace

import numpy as np

from ibwire.analysis.check.batch import Classified, classify
from ibwire.analysis.check.fcs import FcsErrors
from ibwire.analysis.check.report import CRCS, CheckReport, Counts
from ibwire.analysis.check.rewrites import ChangedFieldCounter
from ibwire.analysis.coverage import SkipCounter
from ibwire.analysis.locations import make_formatter
from ibwire.capture.file_sets import FileSet, PacketSources, find_input_files, store_packets
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.spec import Crc
from ibwire.findings import Detection, Frames
from ibwire.findings.catalogue import Formatter, rank_severity
from ibwire.findings.evidence import Tally, tell_apart, to_frame_set
from ibwire.headers.crcs import ICRC, LPCRC
from ibwire.headers.icrc_errors import Cause, find_cause
from ibwire.headers.icrc_mistakes import swap_bytes
from ibwire.headers.rules import Problem
from ibwire.table.checksums import STATUSES
from ibwire.table.cluster import Cluster
from ibwire.table.joining import read_files
from ibwire.table.pipeline import map_tables
from ibwire.table.table import Table

# The search for a bad ICRC's cause takes up to a millisecond or two, so only this many packets get it.
MAX_DIAGNOSED = 2000


class Checker:
    """Counts frames, CRC verdicts and problems, batch by batch."""

    def __init__(self, max_diagnosed: int = MAX_DIAGNOSED) -> None:
        self.frames = self.examined = self._cut_after_bth = 0
        self.skips = SkipCounter()
        self._statuses: dict[str, Counter[str]] = {crc.name: Counter() for crc in CRCS}
        self._rewrites, self._fcs = ChangedFieldCounter(), FcsErrors()
        # By topic: the problem as the earliest frame has it, and all the frames that have it.
        self._problems: dict[Hashable, tuple[Problem, Tally]] = {}
        self._after_drops = Tally()
        # Kept frame by frame, so that `merge` can apply the limit anew.
        self._diagnosed: list[tuple[int, Problem]] = []
        self._max_diagnosed = self._room = max_diagnosed

    def make_next(self) -> "Checker":
        """Return an empty checker for the next batches. The limit on diagnosed ICRCs counts this one's too."""
        later = Checker(self._max_diagnosed)
        later._room = self._room
        return later

    def add(self, result: Classified) -> None:
        """Count a batch. Batches must come in order, since the limits apply to the earliest frames."""
        table, first = result.table, result.table.batch.first_number

        def decode(row: int) -> DecodedPacket:
            return table.frame(int(row)).packet

        self.frames += len(table)
        self.examined += result.examined
        self._cut_after_bth += result.cut_after_bth
        self._fcs.add(table, result.fcs)
        self._after_drops.add(first + table.rows[table.batch.drops[table.selection] > 0])
        for cause, rows, details in result.skipped:
            self.skips.add(cause, first + rows, len(rows), details)
        for crc, counts in result.statuses:
            self._statuses[crc.name].update(dict(zip(STATUSES, counts.tolist(), strict=True)))
        for problem, rows in result.problems:
            self._add_problem(problem, first + rows)
        for crc, rows in result.bad_crcs:
            self._add_problem(_diagnose_crc(crc, decode(rows[0])), first + rows)
        for rewrite, rows in sorted(result.rewritten, key=lambda pair: pair[1][0]):
            self._rewrites.add(rewrite, first + rows)
        if result.bad_icrcs:
            early, rest = np.split(np.sort(np.concatenate(result.bad_icrcs)), [self._room])
            self._room -= len(early)
            self._diagnosed += [(first + row, _diagnose_crc(ICRC, decode(row))) for row in early.tolist()]
            self._add_undiagnosed(first + rest)

    def merge(self, later: "Checker") -> None:
        """Add another checker's counts, as if this one had gone on to its batches."""
        self.frames += later.frames
        self.examined += later.examined
        self._cut_after_bth += later._cut_after_bth
        self.skips.merge(later.skips)
        self._fcs.merge(later._fcs)
        self._after_drops.merge(later._after_drops)
        self._rewrites.merge(later._rewrites)
        for name, statuses in later._statuses.items():
            self._statuses[name].update(statuses)
        for problem, tally in later._problems.values():
            self._add_problem(problem, tally.frames)
        room, self._room = self._room, max(self._room - len(later._diagnosed), 0)
        self._diagnosed += later._diagnosed[:room]
        self._add_undiagnosed([number for number, _ in later._diagnosed[room:]])

    def _add_problem(self, problem: Problem, frames: Frames) -> None:
        (first, tally), own = self._problems.get(problem.topic) or (problem, Tally()), to_frame_set(frames)
        is_earliest = not tally.frames or own.min() < tally.frames.min()
        self._problems[problem.topic] = problem if is_earliest else first, tally
        tally.add(own)

    def _add_undiagnosed(self, frames: Frames) -> None:
        if len(frames):
            self._add_problem(Problem("icrc.bad", "undiagnosed", limit=self._max_diagnosed), frames)

    def report(self, files: FileSet) -> CheckReport:
        """Return the report. Call it once, after the last batch."""
        icrc, vcrc, lpcrc = (Counts(**self._statuses[crc.name]) for crc in CRCS)
        findings = tuple(map(make_formatter(files).make_finding, tell_apart(self.detect(files))))
        # The headers of a packet that is cut after its BTH were examined.
        self.skips.add("crc", [], self._cut_after_bth)
        coverage = self.skips.summarize(self.examined)
        return CheckReport(self.frames, icrc, vcrc, lpcrc, findings, coverage, tuple(files.files))

    def detect(self, files: FileSet) -> list[Detection]:
        """Return all that was found, worst first. Call it once, after the last batch."""
        for number, problem in self._diagnosed:
            self._add_problem(problem, (number,))
        found = [*self._rewrites.detect(has_good_icrcs=self._statuses[ICRC.name]["good"] > 0), *self._fcs.detect()]
        for problem, tally in self._problems.values():
            detection = tally.detect_first(problem.detection)
            found.append(replace(detection, prefix="") if problem.severity == "info" else detection)
        if dropped := sum(each.dropped or 0 for each in files.files):
            found.append(self._after_drops.detect("capture.dropped", dropped=dropped))
        may_hide_rdma = self.skips.tallies or any(each.code.startswith(("grh.", "limit.")) for each in found)
        if not may_hide_rdma and not self.examined and not any(self._statuses.values()):
            found.append(Detection("capture.no_rdma", {"total_frames": self.frames}, count=0))
        self.skips.add_unread_input(files)
        return sorted(
            [*found, *self.skips.detect()],
            key=lambda each: (rank_severity(each), each.frames, each.code, Formatter().format_message(each)),
        )


def _diagnose_crc(crc: Crc, packet: DecodedPacket) -> Problem:
    """Return the problem of a bad CRC that no rewritten field explains."""
    if crc is ICRC:
        return (find_cause(packet) or Cause("unexplained")).make_problem(packet)
    found, expected = packet.lpcrc if crc is LPCRC else packet.vcrc
    is_swapped = swap_bytes(found, crc.size) == expected
    code = "lpcrc.bad" if crc is LPCRC else "vcrc.bad"
    return Problem(code, split_by=is_swapped, found=found, expected=expected, is_swapped=is_swapped)


def check(
    source: PacketSources, *, udp_ports: Iterable[int] = (), jobs: int | None = None, scheduler: str | None = None
) -> CheckReport:
    """Return what `ibwire check` prints, as objects.

    `source` may be several files, a directory or a glob; or packets, as `write` takes them.
    `jobs` processes share the files out, or the workers of the Dask `scheduler` at that address do.
    """
    checker, files = Checker(), FileSet(find_input_files(store_packets(source)), udp_ports)
    check_files(checker, files, Cluster(jobs, scheduler))
    return checker.report(files)


def check_files(checker: Checker, files: FileSet, cluster: Cluster) -> None:
    """Feed every frame of these files to a checker. After an exception, it has the frames that came before."""
    if not cluster.uses_workers:
        for classified in map_tables(classify, read_files(files)):
            checker.add(classified)
        return
    with cluster.start() as workers:
        for _, part in workers.map_files(files, check_tables):
            checker.merge(part)


def check_tables(source: Iterable[Table]) -> Checker:
    """Return a new checker that has counted these tables, on one thread."""
    checker = Checker()
    for table in source:
        checker.add(classify(table))
    return checker
