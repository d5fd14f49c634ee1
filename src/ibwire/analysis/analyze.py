"""The `analyze` function: finds what happened on each connection and link, and what went wrong."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, pairwise, permutations
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from ibwire.analysis.annotations.evidence import ConnectionEvidence
from ibwire.analysis.annotations.fields import Annotations, list_log_columns
from ibwire.analysis.annotations.log import EVIDENCE_COLUMNS, FrameLog
from ibwire.analysis.bench import Bench
from ibwire.analysis.check.checker import Checker
from ibwire.analysis.connections.collector import Collector, Connections
from ibwire.analysis.connections.facts import FactFinder
from ibwire.analysis.connections.handshakes import detect_cm_problems
from ibwire.analysis.connections.results import Results, number_connections
from ibwire.analysis.connections.selection import Term, parse_terms
from ibwire.analysis.connections.silence import SilenceExplainer
from ibwire.analysis.connections.survey import Survey
from ibwire.analysis.coverage import Coverage
from ibwire.analysis.extraction import (
    PartialResult,
    TapAnalyzer,
    extract,
    extract_in_child,
    extract_on_worker,
)
from ibwire.analysis.gateways import Gateways
from ibwire.analysis.hosts import HostNames, load_host_names
from ibwire.analysis.jobs.diagnosis import diagnose_jobs
from ibwire.analysis.limits import DEFAULT_LIMITS, Limits
from ibwire.analysis.links import Links, Pauses
from ibwire.analysis.locations import make_formatter, resolve_frames
from ibwire.analysis.report import AnalysisReport, Passage, Tap
from ibwire.analysis.storage.diagnosis import StorageResults, diagnose_storage
from ibwire.analysis.storage.findings import explain_rejects
from ibwire.analysis.storage.ios import Ios
from ibwire.analysis.storage.log import StorageLog
from ibwire.analysis.storage.rows import RowMaker
from ibwire.analysis.taps.clocks import Timeline, find_holes
from ibwire.analysis.taps.losses import Crossing
from ibwire.analysis.taps.passages import detect_tap_problems, make_passages
from ibwire.analysis.taps.union import TapMerger
from ibwire.analysis.window import Window, refuse_analysis_fields
from ibwire.capture.file_sets import (
    CaptureFile,
    FileSet,
    InputFile,
    PacketSources,
    Sources,
    find_input_files,
    find_tap_files,
    store_packets,
)
from ibwire.capture.recognition import Storage
from ibwire.findings import Detection, Diagnosis
from ibwire.findings.catalogue import Formatter, rank_severity
from ibwire.findings.evidence import tell_apart
from ibwire.table.child import can_use_child, map_files_in_child
from ibwire.table.cluster import Cluster
from ibwire.table.columns import Ints, Records
from ibwire.table.joining import read_files
from ibwire.table.pipeline import map_tables
from ibwire.table.table import Table
from ibwire.transport.columns import Addresses, Host
from ibwire.units import parse_rate

if TYPE_CHECKING:
    from ibwire.table.workers import Workers

T = TypeVar("T")

# A sniffer with several queues writes a little out of order, so two files may overlap by this share of their time.
_MAX_OVERLAP = 0.1
_MIN_FRAMES_FOR_OVERLAP = 10
# The findings that a given link rate can change. Those of pauses have filters that need no analysis.
_BY_LINK_RATE = ("ecn.throttled", "ecn.ignored", "flow.slow", "job.", "io.slow")


class Outcome(NamedTuple):
    """What the first of two passes leaves."""

    annotations: Annotations
    # Empty unless a field needed them.
    findings: tuple[Diagnosis, ...]
    duration_ns: int
    pauses: Sequence[Pauses]
    # Gives the two ends of a connection, by its number: each a host, and a QP number or NONE.
    find_ends: Callable[[int], list[tuple[Host, int]]]
    # See `PartialResult`.
    earliest: list[tuple[int, int]]
    tick_ns: int
    has_recognized: bool


class Diagnosed(NamedTuple):
    """A report, and what it was made of. `detections` are its findings before they were worded."""

    report: AnalysisReport
    detections: list[Detection]
    found: Connections
    evidence: ConnectionEvidence
    results: Results
    formatter: Formatter
    # None if there is no storage.
    ios: RowMaker | None


class Analyzer(ExitStack):
    """Reads a capture and makes its report, once. Leaving its context removes temporary files and stops workers."""

    def __init__(
        self,
        files: FileSet,
        link_rate: int | None = None,
        selection: Iterable[Term] = (),
        cluster: Cluster | None = None,
        limits: Limits = DEFAULT_LIMITS,
        *,
        window: Window | None = None,
        keeps_messages: bool = False,
        lists_ios: bool = False,
        draws: bool = False,
        hosts: HostNames | None = None,
        fields: Collection[str] = (),
        bench: Bench | None = None,
    ) -> None:
        """`fields` are the analysis fields for which `annotate` will be called. Set `lists_ios` for `list_ios`."""
        super().__init__()
        self._files, self._cluster, self._limits = files, cluster or Cluster(), limits
        self._link_rate, self._terms, self._window = link_rate, tuple(selection), window or Window()
        self._options, self._found_taps = {"keeps_messages": keeps_messages, "draws": draws}, False
        self._workers: Workers | None = None
        refuse_analysis_fields(self._window.filter)
        self._names, self._fields = load_host_names(hosts), fields
        self._bench = bench or Bench()
        self._options["is_lossless"] = self._bench.is_lossless
        # The `rdma.*` fields take only the tracker.
        self._diagnoses = not fields or not all(name.startswith("rdma.") for name in fields)
        self._is_listing, checks = keeps_messages or lists_ios, self._diagnoses and not lists_ios
        finds_ios = self._diagnoses and not keeps_messages
        self._extract = partial(extract, filter_text=self._window.filter, checks=checks, finds_ios=finds_ios)
        self._start()

    def _start(self) -> None:
        files, limits = self._files, self._limits
        self._result = result = PartialResult(Checker(), compares_files=len(files.inputs) > 1 and files.taps == [None])
        result.addresses.names = self._names
        columns = list_log_columns(self._fields) | (EVIDENCE_COLUMNS if self._lists_frames else set())
        log = FrameLog(columns, self._cluster.scratch) if columns else None
        storage = StorageLog(limits.storage_rows, self._cluster.scratch, has_taps=len(files.taps) > 1)
        self._collector = Collector(
            result.addresses,
            result.drops,
            self._terms,
            limits,
            **self._options,
            log=log,
            measures=self._diagnoses,
            reports=not self._is_listing,
            storage=storage,
        )
        self._merger = self.enter_context(TapMerger(self._cluster.scratch, limits)) if files.taps[1:] else None
        sink = (self._collector if self._merger is None else self._merger).feed
        self._taps = {
            tap: TapAnalyzer(self._bench.watch(sink), self._collector.cts, storage, self._link_rate, limits)
            for tap in files.taps or [None]
        }

    @property
    def _lists_frames(self) -> bool:
        """Whether each finding's filter must list its frames, since `finding.*` is of the whole capture as one tap."""
        is_partial = self._window.filter or self._files.taps[1:] or self._bench.is_lossless
        return bool(is_partial and not self._fields and not self._is_listing)

    @property
    def frames(self) -> int:
        """The number of frames read so far."""
        return self._result.checker.frames

    def read(self) -> None:
        """Read every file. If some turn out to hold the same packets, read them again as several taps."""
        if inputs := self.read_once():
            self._files.restart(inputs)
            self._found_taps = True
            self._start()
            self._read_files()

    def read_once(self) -> list[InputFile] | None:
        """Read every file. If some turn out to hold the same packets, return all with their taps."""
        self._read_files()
        return self._result.sketches.assign_taps(self._files.inputs) if self._result.sketches else None

    def _read_files(self) -> None:
        if self._cluster.uses_workers:
            self._read_on_workers()
            return
        read = self._read_in_child if can_use_child(self._files) else self._read_here
        for tap in self._taps:
            read(tap)

    def _read_here(self, tap: str | None) -> None:
        # Closing counts the open file, so that the report after Ctrl-C has it.
        with closing(read_files(self._files, tap)) as tables:
            self.feed(tables, tap)

    def _read_in_child(self, tap: str | None) -> None:
        work = partial(extract_in_child, work=self._extract, before=self._result)
        with closing(map_files_in_child(self._files, work, tap)) as parts:
            self._taps[tap].feed(self._result.merge_each(parts))

    def _read_on_workers(self) -> None:
        self._workers = workers = self._workers or self.enter_context(self._cluster.start())
        compares_files = bool(self._result.sketches)
        task = partial(extract_on_worker, folder=workers.scratch, work=self._extract, compares_files=compares_files)
        for tap, done in workers.map_files(self._files, task):
            self._result.merge(done.result)
            self._taps[tap].feed(done.load_events())

    def feed(self, source: Iterable[Table], tap: str | None = None) -> None:
        """Add the tables of one tap, in frame order."""
        self._taps[tap].feed(self._result.add(map_tables(self._extract, source)))

    def list_messages(self) -> tuple[Records, Connections, Ints, Addresses]:
        """Return the tracker's messages, the connections with their numbers, and the hosts. It replaces `report`."""
        found = self._finish_connections()[0]
        self._result.checker.skips.add_unread_input(self._files)
        return (
            np.concatenate(self._collector.messages or []),
            found,
            number_connections(found.ends.rows)[0],
            self._result.addresses,
        )

    def list_ios(self) -> RowMaker:
        """Return the storage I/Os. It replaces `report`."""
        found, duration_ns, *_ = self._finish_connections()
        self._result.checker.skips.add_unread_input(self._files)
        links = self._finish_taps(make_formatter(self._files), is_sampled=found.is_sampled)[0]
        return self._find_ios(found, links, duration_ns)

    def _find_ios(self, found: Connections, links: Links, duration_ns: int) -> RowMaker:
        ios = Ios(self._collector.storage, found, links.pause_curves, duration_ns, self._collector.log)
        return RowMaker(ios, self._result.addresses, partial(resolve_frames, files=self._files))

    def get_coverage(self) -> Coverage:
        return self._result.checker.skips.summarize(self._result.checker.examined)

    def report(self) -> AnalysisReport:
        """Return the report. Call it once, after the last frame."""
        return self.diagnose().report

    def annotate(self, diagnosed: Diagnosed | None = None) -> Outcome:
        """Return the fields of each frame, and what else a second pass needs. It replaces `report`.

        Pass the result of `diagnose`, if that has been called.
        """
        log, result, formatter = self._collector.log, self._result, make_formatter(self._files)
        assert log
        if self._diagnoses:
            report, detections, found, evidence, *_ = diagnosed or self.diagnose()
            findings, duration_ns, links = report.findings, report.duration_ns, report.links
        else:
            (found, duration_ns, *_), findings, detections = self._finish_connections(), (), []
            evidence = ConnectionEvidence((), self._collector.symptoms, log, found.ends)
            links = self._finish_taps(formatter, is_sampled=False)[0]
        ends = found.ends.rows.reshape(-1, 2)[np.argsort(number_connections(found.ends.rows)[0])]

        def find_ends(number: int) -> list[tuple[Host, int]]:
            return [
                (result.addresses.get_host(one, other), int(one["qpn"]))
                for one, other in permutations(ends[number - 1])
            ]

        annotations = Annotations(
            self._files.files, log, found.ends.message_directions, detections, evidence, duration_ns
        )
        seen = result.earliest, result.tick_ns, result.has_recognized
        return Outcome(annotations, findings, duration_ns, links.pauses, find_ends, *seen)

    def diagnose(self) -> Diagnosed:
        """Return the report with what it was made of. It replaces `report`."""
        files, result, stray_cnps = self._files, self._result, self._collector.ends.stray_cnps
        unrepeatable = ("",) if self._lists_frames else _BY_LINK_RATE if self._link_rate else ()
        formatter, checker = make_formatter(files, unrepeatable), result.checker
        found, duration_ns, taps, passages = self._finish_connections()
        links, gateways, at_taps = self._finish_taps(formatter, is_sampled=found.is_sampled)
        silence = SilenceExplainer(found.ends.rows, result.other)
        cases = [*map(silence.select_faults, found.cases.values()), *Survey(found).list_cases(links, stray_cnps.count)]
        resolve = partial(resolve_frames, files=files)
        storage = StorageResults(np.zeros(len(found.ends.rows), bool), {})
        ios = self._find_ios(found, links, duration_ns) if self._collector.storage.is_used else None
        if ios is not None:
            storage = diagnose_storage(ios, has_numbers=not (self._window.filter or files.taps[1:]))
        pace, jobs, in_jobs = diagnose_jobs(
            found, links, self._link_rate, result.addresses, duration_ns, resolve, storage.is_storage
        )
        cases += pace.cases.values()
        evidence = ConnectionEvidence(cases, self._collector.symptoms, self._collector.log, found.ends)
        listed = evidence.collect(unrepeatable)
        facts = FactFinder(
            found, result.addresses, silence, self._bench, storage.refused, is_filtered=self._window.is_selective
        )
        results = Results(found, cases, pace.times, result.addresses, facts, resolve, formatter, listed)
        if len(found.ends.rows) and not len(results):
            checker.skips.add("selection", [], len(found.is_selected))
            checker.examined = 0
        rejects = explain_rejects(self._collector.storage.refusals)
        detections = [
            *in_jobs,
            *_detect_overlap(files.files),
            *(detect_tap_problems(passages, taps) if taps[1:] else ()),
            *_drop_repeats(
                chain(
                    *(detect_cm_problems(each.cm, result.addresses, silence, rejects) for each in self._taps.values())
                )
            ),
            *results.detect(),
            *storage.detections,
            *at_taps,
        ]
        if self._found_taps:
            detections.append(Detection("capture.taps", {"taps": [each.name for each in taps]}, len(taps)))
        if any(evictions := self._collector.tracker.evictions):
            detections.append(
                Detection("capture.evicted", dict(zip(("connections", "packets"), evictions, strict=True)))
            )
        tallies = {"capture.unread": result.truncated, "ecn.stray_cnp": stray_cnps}
        detections += [tally.detect(code) for code, tally in tallies.items() if tally.count]
        detections = tell_apart(sorted([*detections, *self._bench.excuse(checker.detect(files))], key=rank_severity))
        findings = tuple(map(formatter.make_diagnosis, detections))
        timelines = self._collector.charts.finish(found.ends, duration_ns, results.numbers, found.is_selected)
        timelines = timelines._replace(io_latency=storage.latency, io_depth=storage.depth)
        if self._options["draws"]:
            excerpts = (results.find_excerpt(each, self._collector.excerpts) for each in detections)
            timelines = timelines._replace(excerpts={f: e for f, e in zip(findings, excerpts, strict=True) if e})
        report = AnalysisReport(
            self.frames,
            duration_ns,
            findings,
            results,
            results.ranking,
            results.services,
            links,
            gateways,
            timelines,
            self.get_coverage(),
            tuple(files.files),
            tuple(taps),
            tuple(self._resolve_frames(each, "lost_packets", "delays", "remarks") for each in passages),
            jobs,
            storage.queues,
        )
        return Diagnosed(report, detections, found, evidence, results, formatter, ios)

    def _finish_connections(self) -> tuple[Connections, int, list[Tap], list[Passage]]:
        """Return the connections, the capture's duration, and the taps with what passed between them."""
        analyzers, result = list(self._taps.values()), self._result
        files = [[each for each in self._files.files if each.tap == tap] for tap in self._taps]
        counts = [sum(each.frames for each in own) for own in files]
        # The number of the first frame of each tap but the first.
        starts = np.array(list(accumulate(counts))[:-1], np.int64) + 1
        timeline = Timeline(
            starts, [0] * len(counts), [each.duration_ns for each in analyzers], list(map(find_holes, files))
        )
        for each in analyzers:
            result.addresses.update(Addresses(gids=each.cm.gids))
        is_synchronized, crossings = [True], list[Crossing]()
        if self._merger is not None:
            timeline, is_synchronized, crossings = self._merger.merge(timeline, self._collector.feed)
        self._timeline = timeline
        origins = [each.first_ns - shift for each, shift in zip(analyzers, timeline.shifts, strict=True)]
        taps = [
            Tap(name, count, origin - origins[0] if is_known else None)
            for name, count, origin, is_known in zip(self._taps, counts, origins, is_synchronized, strict=True)
            if name is not None
        ]
        # With several taps, a gap is one that all of them have, and one sniffer's drops do not explain it.
        found = self._collector.finish(timeline.duration_ns, [] if len(starts) else self._files.files)
        if not all(is_synchronized):
            tap_of_end = starts.searchsorted(found.ends.rows["first_frame"].reshape(-1, 2).max(axis=1), "right")
            found.traffic.clocks = (tap_of_end * ~np.array(is_synchronized)[tap_of_end]).repeat(2)
        result.checker.skips.add("extension", result.truncated.frames, result.truncated.count)
        return found, timeline.duration_ns, taps, make_passages(crossings, list(map(str, self._taps)), result.addresses)

    def _finish_taps(self, formatter: Formatter, *, is_sampled: bool) -> tuple[Links, Gateways, list[Detection]]:
        """Return the tables of links and of gateways, each of the first tap that has any; and all taps' detections."""
        all_links, all_gateways, detections = [], [], list[Detection]()
        for at, (tap, analyzer) in enumerate(self._taps.items()):
            period = analyzer.first_ns, analyzer.first_ns + analyzer.duration_ns
            links, on_links = analyzer.links.finish(*period, is_sampled=is_sampled)
            gateways, on_gateways = analyzer.gateways.finish(*period)
            curves = tuple(c._replace(times_ns=self._timeline.convert(at, c.times_ns)) for c in links.pause_curves)
            links = replace(links, pause_curves=curves)
            all_links.append(replace(links, findings=tuple(map(formatter.make_diagnosis, on_links))))
            all_gateways.append(replace(gateways, findings=tuple(map(formatter.make_diagnosis, on_gateways))))
            prefix = "at_tap" if len(self._taps) > 1 else ""
            of_queries = analyzer.queries.detect(is_sampled=is_sampled) if self._diagnoses else ()
            own = (*on_links, *on_gateways, *of_queries)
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
        facts = tuple(item for item in each.facts.items() if not item[0].endswith(("_frame", "_ns")))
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


def open_files(
    source: PacketSources | None, taps: Mapping[str, Sources] | None, udp_ports: Iterable[int], storage: Storage = None
) -> FileSet:
    """Return the files that the arguments of `analyze` name."""
    if (source is None) == (not taps):
        raise TypeError("give either a source or taps")
    inputs = find_tap_files(taps or {}) if source is None else find_input_files(store_packets(source))
    return FileSet(inputs, udp_ports, storage=storage)


def analyze(
    source: PacketSources | None = None,
    *,
    taps: Mapping[str, Sources] | None = None,
    connection: str | int | Iterable[str | int] = (),
    filter: str = "",
    start: float | str | None = None,
    end: float | str | None = None,
    link_rate: int | str | None = None,
    hosts: HostNames | None = None,
    lossless: bool = False,
    dut: str | int | None = None,
    udp_ports: Iterable[int] = (),
    storage: Storage = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    scratch: str | os.PathLike[str] | None = None,
) -> AnalysisReport:
    """Return what `ibwire analyze` prints of a capture, as objects.

    `source` may be several files, a directory or a glob; or packets, as `write` takes them. In its place, `taps` names
    files for each point at which the traffic was captured. `connection` selects by a QP number, an IP address, a GID
    or a LID of either end; several must all fit. Only the frames that match the display `filter` are read, from
    `start` to `end`, which are seconds from the first frame or text such as "20ms". `link_rate` is in bits a second,
    or text such as "400G". `hosts` gives addresses names: a mapping, or a file such as /etc/hosts. `jobs` processes
    share the work, or the workers of the Dask `scheduler` at that address do; `scratch` is where temporary files go.
    `lossless` says that the tap neither drops nor copies packets, which adds rules of the transport. With it, `dut` is
    the address of the device under test, and what the other end does wrong is then only `info`.
    """
    files, cluster = open_files(source, taps, udp_ports, storage), Cluster(jobs, scheduler, scratch)
    rate = parse_rate(link_rate) if isinstance(link_rate, str) else link_rate
    window = Window.parse(filter, start, end)
    terms, bench = parse_terms(connection), Bench(lossless, dut)
    with Analyzer(files, rate, terms, cluster, window=window, draws=True, hosts=hosts, bench=bench) as analyzer:
        analyzer.read()
        return analyzer.report()
