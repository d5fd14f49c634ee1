"""The `analyze` function: finds what happened on each connection and link, and what went wrong."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from ibwire.analysis.extraction import PartialResult, TapAnalyzer, extract, extract_on_worker
from ibwire.analysis.gateways import Gateways
from ibwire.analysis.limits import DEFAULT_LIMITS, Limits
from ibwire.analysis.links import Links
from ibwire.analysis.locations import make_formatter, resolve_frames
from ibwire.analysis.report import AnalysisReport, Passage, Tap
from ibwire.analysis.shares import Shares
from ibwire.analysis.taps.clocks import Timeline, holes_in, lags_in, lined_up
from ibwire.analysis.taps.passages import detect_tap_problems, passages_of
from ibwire.analysis.taps.union import examined_at_taps
from ibwire.analysis.transport.drops import Drops
from ibwire.analysis.transport.examination import Brief, Examination, examined
from ibwire.analysis.transport.results import Results
from ibwire.analysis.transport.selection import Term, matching, terms_of
from ibwire.analysis.transport.store import Store
from ibwire.analysis.transport.survey import Survey
from ibwire.capture.file_sets import CaptureFile, FileSet, Sources, find_input_files, find_tap_files
from ibwire.findings import EVIDENCE, Detection
from ibwire.findings.catalogue import Formatter, rank_severity
from ibwire.table.cluster import Cluster
from ibwire.table.pipeline import map_tables, read_tables
from ibwire.table.table import Table
from ibwire.units import parse_rate

if TYPE_CHECKING:
    from ibwire.table.workers import Workers

T = TypeVar("T")

# A sniffer with several queues writes a little out of order, so two files may overlap by this share of their time.
_MAX_OVERLAP = 0.1
_MIN_FRAMES_FOR_OVERLAP = 10


class Analyzer(ExitStack):
    """Reads a capture and makes its report, once. Leaving its context removes temporary files and stops workers."""

    def __init__(
        self,
        files: FileSet,
        link_rate: int | None = None,
        selection: Iterable[Term] = (),
        cluster: Cluster | None = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        super().__init__()
        self._files, self._cluster, self._limits = files, cluster or Cluster(), limits
        self._result = PartialResult(self.enter_context(closing(Store(self._cluster.scratch, limits))))
        self._taps = {tap: TapAnalyzer(self._result.addresses, link_rate, limits) for tap in files.taps or [None]}
        self._select = partial(matching, terms=tuple(selection), addresses=self._result.addresses)
        self._workers: Workers | None = None

    @property
    def frames(self) -> int:
        """The number of frames read so far."""
        return self._result.checker.frames

    def read(self) -> None:
        """Read every file, in this process or on the cluster's workers."""
        if not self._cluster.uses_workers:
            for tap in self._files.taps:
                self.feed(self._files.through(read_tables, tap), tap)
            return
        self._workers = workers = self.enter_context(self._cluster.running())
        folder, counted = workers.scratch, workers.count(self._files)
        task = partial(extract_on_worker, folder=folder, has_link_packets="flow-control" in counted.links)
        for file, (result, events) in workers.through(counted, task):
            self._result.merge(result)
            self._taps[file.tap].feed(events)

    def feed(self, source: Iterable[Table], tap: str | None = None) -> None:
        """Add the tables of one tap, in frame order."""
        self._taps[tap].feed(self._result.add(map_tables(extract, source)))

    def report(self) -> AnalysisReport:
        """Return the report. Call it once, after the last frame."""
        files, checker, truncated = self._files, self._result.checker, self._result.truncated
        formatter = make_formatter(files)
        found, options, taps, passages = self._examine_connections()
        links, gateways, at_taps = self._finish_taps(formatter)
        cases = [
            *options.drops.explain_gaps(found.cases),
            *Survey(found.connections, found.measures).cases(links, len(found.stray_cnps)),
        ]
        is_selected, resolve = self._select(found.connections), partial(resolve_frames, files=files)
        results = Results(found, cases, self._result.addresses, is_selected, resolve, formatter)
        checker.skips.add("extension", truncated.frames, truncated.count)
        if len(found.connections) and not len(results):
            checker.skips.add("selection", [], len(found.connections))
            checker.examined = 0
        detections = [
            *_detect_overlap(files.files),
            *(detect_tap_problems(passages, taps) if taps[1:] else ()),
            *_drop_repeats(chain(*(each.handshakes.detect() for each in self._taps.values()))),
            *results.detect(),
            *at_taps,
        ]
        if truncated.count:
            detections.append(truncated.detect("capture.unread"))
        if len(cnps := found.stray_cnps):
            detections.append(Detection("ecn.stray_cnp", {}, len(cnps), tuple(cnps[:EVIDENCE].tolist())))
        detections += checker.detect(files)
        return AnalysisReport(
            self.frames,
            options.duration_ns,
            tuple(map(formatter.make_diagnosis, sorted(detections, key=rank_severity))),
            results,
            results.ranking,
            results.services,
            links,
            gateways,
            results.timelines(options.interval_ns),
            checker.skips.summarize(checker.examined),
            tuple(files.files),
            tuple(taps),
            tuple(self._resolve_frames(each, "lost_packets") for each in passages),
        )

    def _examine_connections(self) -> tuple[Examination, Brief, list[Tap], list[Passage]]:
        """Analyse every connection. With several taps, first align their clocks and match their packets."""
        analyzers, result = list(self._taps.values()), self._result
        files = [[each for each in self._files.files if each.tap == tap] for tap in self._taps]
        counts = [sum(each.frames for each in own) for own in files]
        # The number of the first frame of each tap but the first.
        starts = np.array(list(accumulate(counts))[:-1], np.int64) + 1
        timeline = Timeline(
            starts, [0] * len(counts), [each.duration_ns for each in analyzers], list(map(holes_in, files))
        )
        handshakes = np.concatenate([each.handshakes.completed() for each in analyzers])
        shares = Shares(result.store, handshakes, starts, self._workers, self)
        is_synchronized = [True]
        if len(starts):
            timeline, is_synchronized = lined_up(timeline, chain(*shares.each(partial(lags_in, timeline=timeline))))
        # With several taps, a gap is one that all of them have, and one sniffer's drops do not explain it.
        counts_by_frame, own = ([], []) if len(starts) else (result.drops, self._files.files)
        drops = Drops.collect(counts_by_frame, own, result.interfaces)
        brief = Brief(
            timeline.duration_ns, self._select if self._select.keywords["terms"] else None, drops, self._limits
        )
        origins = [each.first_ns - shift for each, shift in zip(analyzers, timeline.shifts, strict=True)]
        taps = [
            Tap(name, count, origin - origins[0] if is_known else None)
            for name, count, origin, is_known in zip(self._taps, counts, origins, is_synchronized, strict=True)
            if name is not None
        ]
        if not len(starts):
            return Examination.joined(shares.each(partial(examined, brief=brief))), brief, taps, []
        parts, crossings = zip(*shares.each(partial(examined_at_taps, brief=brief, timeline=timeline)), strict=True)
        passages = passages_of(chain(*crossings), [tap.name for tap in taps], result.addresses)
        return Examination.joined(parts), brief, taps, passages

    def _finish_taps(self, formatter: Formatter) -> tuple[Links, Gateways, list[Detection]]:
        """Return the tables of links and of gateways, each of the first tap that has any; and all taps' detections."""
        all_links, all_gateways, detections = [], [], list[Detection]()
        for tap, analyzer in self._taps.items():
            period = analyzer.first_ns, analyzer.first_ns + analyzer.duration_ns
            links, on_links = analyzer.links.finish(*period)
            gateways, on_gateways = analyzer.gateways.finish(*period)
            all_links.append(replace(links, findings=tuple(map(formatter.make_diagnosis, on_links))))
            all_gateways.append(replace(gateways, findings=tuple(map(formatter.make_diagnosis, on_gateways))))
            prefix = "at_tap" if len(self._taps) > 1 else ""
            own = (*on_links, *on_gateways, *analyzer.queries.detect())
            detections += [replace(each, facts={**each.facts, "tap": tap}, prefix=prefix) for each in own]
        links = max(all_links, key=lambda each: bool(each.credits or each.pauses or each.dcbx))
        gateways = max(all_gateways, key=lambda each: bool(each.gateways or each.unanswered))
        gateways = replace(gateways, gateways=tuple(self._resolve_frames(each, "hosts") for each in gateways.gateways))
        return self._resolve_frames(links, "dcbx"), self._resolve_frames(gateways, "unanswered", "moves"), detections

    def _resolve_frames(self, table: T, *fields: str) -> T:
        """Return a copy of a dataclass in which the records in these fields name their frames' files."""
        changes = {name: tuple(resolve_frames(each, self._files) for each in getattr(table, name)) for name in fields}
        return replace(table, **changes)  # type: ignore[type-var]


def _drop_repeats(detections: Iterable[Detection]) -> Iterable[Detection]:
    """Return only the first of the detections that differ only in their frames, as when several taps saw one event."""
    distinct: dict[Hashable, Detection] = {}
    for each in detections:
        facts = tuple(item for item in each.facts.items() if not item[0].endswith("_frame"))
        distinct.setdefault((each.code, facts), each)
    return distinct.values()


def _detect_overlap(files: Sequence[CaptureFile]) -> Iterator[Detection]:
    """Yield capture.overlap if consecutive files of one tap cover the same time."""
    spans = [
        (each, each.first_ns, each.last_ns)
        for each in files
        if each.frames >= _MIN_FRAMES_FOR_OVERLAP and each.first_ns is not None and each.last_ns is not None
    ]
    overlaps = [
        {"file": file.name, "next_file": next_file.name, "overlap_ns": overlap}
        for (file, start, stop), (next_file, next_start, next_stop) in pairwise(spans)
        if file.tap == next_file.tap
        and (overlap := min(stop, next_stop) - next_start) > _MAX_OVERLAP * min(stop - start, next_stop - next_start)
    ]
    if overlaps:
        yield Detection("capture.overlap", overlaps[0], len(overlaps))


def analyze(
    source: Sources | None = None,
    *,
    taps: Mapping[str, Sources] | None = None,
    connection: str | int | Iterable[str | int] = (),
    link_rate: int | str | None = None,
    udp_ports: Iterable[int] = (),
    jobs: int | None = None,
    scheduler: str | None = None,
    scratch: str | os.PathLike[str] | None = None,
) -> AnalysisReport:
    """Return what `ibwire analyze` prints of a capture, as objects.

    `source` may be several files, a directory or a glob. In its place, `taps` names such a source for each point at
    which the traffic was captured. `connection` selects by a QP number, an IP address, a GID or a LID of either end;
    several must all fit. `link_rate` is in bits a second, or text such as "400G". `jobs` processes share the work,
    or the workers of the Dask `scheduler` at that address do; `scratch` is where temporary files go.
    """
    if (source is None) == (not taps):
        raise TypeError("give either a source or taps")
    files = FileSet(find_tap_files(taps or {}) if source is None else find_input_files(source), udp_ports)
    rate = parse_rate(link_rate) if isinstance(link_rate, str) else link_rate
    with Analyzer(files, rate, terms_of(connection), Cluster(jobs, scheduler, scratch)) as analyzer:
        analyzer.read()
        return analyzer.report()
