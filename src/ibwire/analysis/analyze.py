"""What happened on each connection and link, and what went wrong?"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain
from typing import TYPE_CHECKING, get_args

import numpy as np

from ibwire.analysis import capture_findings
from ibwire.analysis.citations import all_cited, cited, each_once
from ibwire.analysis.gateways import Gateways
from ibwire.analysis.gathering import Harvest, Listener, harvested, notes_of
from ibwire.analysis.links import Links
from ibwire.analysis.report import AnalysisReport, Passage, Tap
from ibwire.analysis.shares import Shares
from ibwire.analysis.taps.clocks import Timeline, holes_in, lags_in, lined_up
from ibwire.analysis.taps.passages import findings_of, passages_of
from ibwire.analysis.taps.union import examined_at_taps
from ibwire.analysis.transport.drops import Drops
from ibwire.analysis.transport.examination import Brief, Examination, examined
from ibwire.analysis.transport.results import Results
from ibwire.analysis.transport.selection import Term, matching, terms_of
from ibwire.analysis.transport.store import Store
from ibwire.analysis.transport.survey import Survey
from ibwire.capture.file_sets import FileSet
from ibwire.capture.inputs import Sources, inputs_of, inputs_of_taps
from ibwire.findings import Diagnosis, Severity
from ibwire.table.cluster import Cluster
from ibwire.table.pipeline import in_parallel, tables
from ibwire.table.table import Table
from ibwire.units import parse_rate

if TYPE_CHECKING:
    from ibwire.table.workers import Workers


class Analyser(ExitStack):
    """Gathers what a capture shows, and reports it once. Leaving its context lets go of temporary files and workers."""

    def __init__(
        self,
        files: FileSet,
        link_rate: int | None = None,
        selection: Iterable[Term] = (),
        cluster: Cluster | None = None,
    ) -> None:
        super().__init__()
        self._files, self._cluster = files, cluster or Cluster()
        self._harvest = Harvest(self.enter_context(closing(Store(self._cluster.scratch))))
        self._listeners = {tap: Listener(self._harvest.addresses, link_rate) for tap in files.taps or [None]}
        self._select = partial(matching, terms=tuple(selection), addresses=self._harvest.addresses)
        self._workers: Workers | None = None

    @property
    def frames(self) -> int:
        return self._harvest.checker.frames

    def read(self) -> None:
        if not self._cluster.is_used:
            for tap in self._files.taps:
                self.see_all(self._files.through(tables, tap), tap)
            return
        self._workers = workers = self.enter_context(self._cluster.running())
        folder, counted = workers.scratch, workers.count(self._files)
        work = partial(harvested, folder=folder, has_link_packets="flow-control" in counted.links)
        for file, (harvest, stories) in workers.through(counted, work):
            self._harvest.absorb(harvest)
            self._listeners[file.tap].hear(stories)

    def see_all(self, source: Iterable[Table], tap: str | None = None) -> None:
        self._listeners[tap].hear(self._harvest.gather(in_parallel(notes_of, source)))

    def report(self) -> AnalysisReport:
        files, harvest = self._files, self._harvest
        found, brief, taps, passages = self._examine()
        links, gateways, at_taps = self._at_each_tap()
        cases = [
            *brief.drops.explain_gaps(found.cases),
            *Survey(found.connections, found.measures).cases(links, len(found.stray_cnps)),
        ]
        results = Results(found, cases, harvest.addresses, self._select(found.connections), partial(cited, files=files))
        handshakes = chain(*(each.handshakes.findings() for each in self._listeners.values()))
        checker = harvest.checker
        checker.skips.add("extension", harvest.unread.frames, harvest.unread.count)
        if len(found.connections) and not len(results):
            checker.skips.add("selection", [], len(found.connections))
            checker.examined = 0
        findings = [
            *capture_findings.overlaps(files.files),
            *(findings_of(passages, taps) if taps[1:] else ()),
            *each_once(handshakes),
            *results.findings(),
            *at_taps,
            *capture_findings.unread(harvest.unread),
            *capture_findings.stray_cnps(found.stray_cnps),
            *(Diagnosis(**vars(each)) for each in checker.list_findings(files)),
        ]
        findings.sort(key=lambda each: get_args(Severity).index(each.severity))
        return AnalysisReport(
            self.frames,
            brief.duration_ns,
            all_cited(findings, files),
            results,
            results.ranking,
            results.services,
            replace(links, findings=all_cited(links.findings, files), dcbx=all_cited(links.dcbx, files)),
            _cited_gateways(gateways, files),
            results.timelines(brief.interval_ns),
            checker.skips.summarize(checker.examined),
            tuple(files.files),
            tuple(taps),
            tuple(replace(each, lost_packets=all_cited(each.lost_packets, files)) for each in passages),
        )

    def _examine(self) -> tuple[Examination, Brief, list[Tap], list[Passage]]:
        listeners = list(self._listeners.values())
        files = [[each for each in self._files.files if each.tap == tap] for tap in self._listeners]
        counts = [sum(each.frames for each in own) for own in files]
        starts = np.array(list(accumulate(counts))[:-1], np.int64) + 1
        timeline = Timeline(
            starts, [0] * len(counts), [each.duration_ns for each in listeners], list(map(holes_in, files))
        )
        handshakes = np.concatenate([each.handshakes.completed() for each in listeners])
        shares = Shares(self._harvest.store, handshakes, starts, self._workers, self)
        is_tied = [True]
        if len(starts):
            timeline, is_tied = lined_up(timeline, chain(*shares.each(partial(lags_in, timeline=timeline))))
        # With several taps, a gap is one that all of them have, and one sniffer's drops do not explain it.
        counts_by_frame, own = ([], []) if len(starts) else (self._harvest.drops, self._files.files)
        drops = Drops.collect(counts_by_frame, own, self._harvest.interfaces)
        brief = Brief(timeline.duration_ns, self._select if self._select.keywords["terms"] else None, drops)
        origins = [each.first_ns - shift for each, shift in zip(listeners, timeline.shifts, strict=True)]
        taps = [
            Tap(name, count, origin - origins[0] if is_known else None)
            for name, count, origin, is_known in zip(self._listeners, counts, origins, is_tied, strict=True)
            if name is not None
        ]
        if not len(starts):
            return Examination.joined(shares.each(partial(examined, brief=brief))), brief, taps, []
        parts, crossings = zip(*shares.each(partial(examined_at_taps, brief=brief, timeline=timeline)), strict=True)
        passages = passages_of(chain(*crossings), [tap.name for tap in taps], self._harvest.addresses)
        return Examination.joined(parts), brief, taps, passages

    def _at_each_tap(self) -> tuple[Links, Gateways, list[Diagnosis]]:
        """Every tap's findings about its own link; and the tables of the first tap that has any."""
        reports, findings = [], list[Diagnosis]()
        for tap, each in self._listeners.items():
            period = each.first_ns, each.first_ns + each.duration_ns
            reports.append(report := (each.links.report(*period), each.gateways.report(*period)))
            opening = f"At tap {tap}: " * (len(self._listeners) > 1)
            own = (*report[0].findings, *report[1].findings, *each.queries.findings())
            findings += [replace(finding, message=opening + finding.message) for finding in own]
        links = max((links for links, _ in reports), key=lambda each: bool(each.credits or each.pauses or each.dcbx))
        gateways = max((gateways for _, gateways in reports), key=lambda each: bool(each.gateways or each.unanswered))
        return links, gateways, findings


def _cited_gateways(found: Gateways, files: FileSet) -> Gateways:
    gateways = tuple(replace(each, hosts=all_cited(each.hosts, files)) for each in found.gateways)
    return Gateways(
        all_cited(found.findings, files), gateways, all_cited(found.unanswered, files), all_cited(found.moves, files)
    )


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
    """What `ibwire analyze` prints of a capture, as objects.

    `source` may be several files, a directory or a glob. In its place, `taps` names such a source for each point at
    which the traffic was captured. `connection` selects by a QP number, an IP address, a GID or a LID of either end;
    several must all fit. `link_rate` is in bits a second, or text such as "400G". `jobs` processes share the work,
    or the workers of the Dask `scheduler` at that address do; `scratch` is where temporary files go.
    """
    if (source is None) == (not taps):
        raise TypeError("give either a source or taps")
    files = FileSet(inputs_of_taps(taps or {}) if source is None else inputs_of(source), udp_ports)
    rate = parse_rate(link_rate) if isinstance(link_rate, str) else link_rate
    with Analyser(files, rate, terms_of(connection), Cluster(jobs, scheduler, scratch)) as analyser:
        analyser.read()
        return analyser.report()
