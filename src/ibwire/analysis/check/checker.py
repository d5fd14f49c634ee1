"""Adds up what the batches of a capture show, and makes the report of `check`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ibwire.analysis.check.batch import Classified
from ibwire.analysis.check.fcs import FcsErrors
from ibwire.analysis.check.report import CRCS, CheckReport, Counts
from ibwire.analysis.check.rewrites import Rewrites
from ibwire.analysis.citations import all_cited
from ibwire.analysis.coverage import Skips
from ibwire.capture.file_sets import FileSet
from ibwire.codec.crcs import Crc
from ibwire.codec.decoder import DecodedPacket
from ibwire.findings import EVIDENCE, Finding, Severity, Tally, worst_first
from ibwire.headers.crcs import ICRC, LPCRC
from ibwire.headers.icrc_errors import find_mistake, swap
from ibwire.headers.rules import Problem
from ibwire.table.checksums import STATUSES
from ibwire.table.columns import Array
from ibwire.units import counted

# The search for a sender's mistake takes a fraction of a millisecond, so only this many packets get it.
MAX_DIAGNOSED = 2000

_WHERE_TO_CAPTURE = (
    "An RDMA adapter bypasses the kernel, so tcpdump on its network interface sees none of that traffic. "
    "Capture on the RDMA device itself (tcpdump -i mlx5_0, with a libpcap built with libibverbs; or ibdump), "
    "or from a switch's mirror port."
)


class Checker:
    """Counts frames, CRC verdicts and problems, batch by batch."""

    def __init__(self, max_diagnosed: int = MAX_DIAGNOSED) -> None:
        self.frames = self.examined = self._cut_after_bth = 0
        self.skips = Skips()
        self._statuses: dict[str, Counter[str]] = {crc.name: Counter() for crc in CRCS}
        self._rewrites, self._fcs = Rewrites(), FcsErrors()
        self._tallies: dict[tuple[str, Severity, str], Tally] = defaultdict(Tally)
        self._messages: dict[tuple[str, Severity, str], str] = {}
        self._after_drops = Tally()
        # Kept frame by frame, so that `merge` can apply the limit anew.
        self._diagnosed: list[tuple[int, Problem]] = []
        self._max_diagnosed = max_diagnosed

    def add(self, result: Classified) -> None:
        """Count a batch. Batches must come in order, since the limits apply to the earliest frames."""
        table, first = result.table, result.table.batch.first_number

        def packet(row: int) -> DecodedPacket:
            return table.frame(int(row)).packet

        def evidence(rows: Array) -> tuple[list[int], int]:
            return [first + row for row in rows[:EVIDENCE].tolist()], len(rows)

        self.frames += len(table)
        self.examined += result.examined
        self._cut_after_bth += result.cut_after_bth
        self._fcs.add(table, result.fcs)
        self._after_drops.add(*evidence(np.flatnonzero(table.batch.drops)))
        for cause, rows, details in result.skipped:
            self.skips.add(cause, *evidence(rows), details)
        for crc, counts in result.statuses:
            self._statuses[crc.name].update(dict(zip(STATUSES, counts.tolist(), strict=True)))
        for problem, rows in result.problems:
            self._add_problem(problem, *evidence(rows))
        for crc, rows in result.bad_crcs:
            self._add_problem(_describe_bad_crc(crc, packet(rows[0])), *evidence(rows))
        for rewrite, rows in sorted(result.rewritten, key=lambda pair: pair[1][0]):
            self._rewrites.add(rewrite, *evidence(rows))
        if result.bad_icrcs:
            room = self._max_diagnosed - len(self._diagnosed)
            early, rest = np.split(np.sort(np.concatenate(result.bad_icrcs)), [room])
            self._diagnosed += [(first + row, _describe_bad_crc(ICRC, packet(row))) for row in early.tolist()]
            self._add_undiagnosed(*evidence(rest))

    def merge(self, later: "Checker") -> None:
        """Add another checker's counts, as if this one had gone on to its batches."""
        self.frames += later.frames
        self.examined += later.examined
        self._cut_after_bth += later._cut_after_bth
        self.skips.merge(later.skips)
        self._fcs.merge(later._fcs)
        self._after_drops.merge(later._after_drops)
        self._rewrites.absorb(later._rewrites)
        for name, statuses in later._statuses.items():
            self._statuses[name].update(statuses)
        for (code, severity, kind), tally in later._tallies.items():
            problem = Problem(code, severity, later._messages[code, severity, kind], kind)
            self._add_problem(problem, tally.frames, tally.count)
        room = self._max_diagnosed - len(self._diagnosed)
        self._diagnosed += later._diagnosed[:room]
        self._add_undiagnosed(rest := [number for number, _ in later._diagnosed[room:]], len(rest))

    def _add_problem(self, problem: Problem, frames: Sequence[int], count: int = 1) -> None:
        tally = self._tallies[key := problem.topic]
        if not tally.frames or frames[0] < tally.frames[0]:
            self._messages[key] = problem.message
        tally.add(frames, count)

    def _add_undiagnosed(self, frames: Sequence[int], count: int) -> None:
        if count:
            message = f"The ICRC is wrong. A cause was sought only for the first {self._max_diagnosed:,} such packets."
            self._add_problem(Problem("icrc.bad", "error", message, "undiagnosed"), frames, count)

    def report(self, files: FileSet) -> CheckReport:
        """Return the report. Call it once, after the last batch."""
        icrc, vcrc, lpcrc = (Counts(**self._statuses[crc.name]) for crc in CRCS)
        findings = all_cited(self.list_findings(files), files)
        # The headers of a packet that is cut after its BTH were examined.
        self.skips.add("crc", [], self._cut_after_bth)
        coverage = self.skips.summarize(self.examined)
        return CheckReport(self.frames, icrc, vcrc, lpcrc, findings, coverage, tuple(files.files))

    def list_findings(self, files: FileSet) -> tuple[Finding, ...]:
        """Return the findings, worst first. Call it once, after the last batch."""
        for number, problem in self._diagnosed:
            self._add_problem(problem, (number,))
        findings = [*self._rewrites.findings(some_are_good=self._statuses[ICRC.name]["good"] > 0)]
        for key, tally in self._tallies.items():
            code, severity, _ = key
            findings.append(
                (tally.finding if severity == "info" else tally.example)(code, severity, self._messages[key])
            )
        findings += [*self._fcs.list_findings(), *self._report_drops(files), *self._report_no_rdma()]
        self.skips.add_unread_input(files)
        return worst_first([*findings, *self.skips.list_findings()])

    def _report_drops(self, files: FileSet) -> Iterator[Finding]:
        if dropped := sum(each.dropped or 0 for each in files.files):
            message = (
                f"The file records that the sniffer dropped {counted(dropped, 'packet')}"
                f"{', just before these frames' * bool(self._after_drops.count)}. That is not loss in the network. "
                "Capture with a larger buffer, a filter or a snap length."
            )
            yield self._after_drops.finding("capture.dropped", "info", message)

    def _report_no_rdma(self) -> Iterator[Finding]:
        may_hide_some = self.skips.tallies or any(code.startswith(("grh.", "limit.")) for code, *_ in self._tallies)
        if not may_hide_some and not any(self._statuses.values()):
            message = f"No RDMA was found in {counted(self.frames, 'frame')}. {_WHERE_TO_CAPTURE}"
            yield Finding("capture.no_rdma", "info", message, 0, ())


def _describe_bad_crc(crc: Crc, packet: DecodedPacket) -> Problem:
    """Return the problem of a CRC that no rewritten field explains."""
    verdict = packet._crc(crc)
    assert verdict
    digits = 2 + 2 * crc.size
    wrong = f"The {crc.name.upper()} is {verdict.value:#0{digits}x} and should be {verdict.expected:#0{digits}x}."
    if crc is not ICRC:
        swapped = " Its bytes are in the wrong order." * (swap(verdict, crc.size) == verdict.expected)
        # No real link packet has confirmed how the LPCRC is computed.
        return Problem(f"{crc.name}.bad", "warning" if crc is LPCRC else "error", wrong + swapped, swapped)
    if mistake := find_mistake(packet):
        return Problem("icrc.bad", "error", f"{wrong} {mistake}", mistake.kind)
    causes = "The packet was damaged, or an address in it was rewritten, after the ICRC was computed."
    return Problem("icrc.bad", "error", f"{wrong} {causes}")
