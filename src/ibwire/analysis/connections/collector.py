"""Runs the tracker over a capture's records, and keeps what the report needs of its output."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ibwire.analysis.annotations.log import FrameLog
from ibwire.analysis.arrays import NONE, sum_by_group
from ibwire.analysis.connections.cases import Cases
from ibwire.analysis.connections.charts import ChartSampler
from ibwire.analysis.connections.drops import Drops
from ibwire.analysis.connections.ends import Ends, EndTable
from ibwire.analysis.connections.excerpts import ExcerptLog
from ibwire.analysis.connections.figures import FigureCounter, Figures
from ibwire.analysis.connections.ladders import MAX_LADDERS, LadderLog
from ibwire.analysis.connections.selection import Term, match_terms
from ibwire.analysis.connections.symptoms import SymptomLog
from ibwire.analysis.jobs.nccl import CtsMatcher, Offers
from ibwire.analysis.limits import Limits
from ibwire.analysis.report import Step
from ibwire.analysis.senders.log import BurstLog, make_points
from ibwire.analysis.senders.traffic import Traffic
from ibwire.analysis.storage.log import StorageLog
from ibwire.capture.file_sets import CaptureFile
from ibwire.table.columns import Bools, Ints, Records
from ibwire.transport import events
from ibwire.transport.cm import Handshake
from ibwire.transport.columns import Addresses
from ibwire.transport.engine import Flow
from ibwire.transport.events import PairedBy
from ibwire.transport.gather import Key
from ibwire.transport.opcodes import OVER_UDP
from ibwire.transport.rows import Detail, Label
from ibwire.transport.tracker import Tracker

# The tracker's output is taken after so many packets, or closed connections, whatever the size of a batch.
_STEP = 1 << 16


class Connections(NamedTuple):
    """All that is known of a capture's connections, by direction or by connection."""

    ends: Ends
    figures: Figures
    cases: dict[str, Cases]
    is_selected: Bools
    ladders: dict[int, tuple[Step, ...]]
    traffic: Traffic
    offers: Offers
    # How many packets the sniffer says it dropped. The answer to a frame before `last_drop` may be among them.
    dropped: int
    last_drop: int

    def sum(self, code: str, *names: str, ends: int = 1) -> Ints:
        """Return the sum of some of a code's totals for each direction; or, of 2 `ends`, for each connection."""
        if not (cases := self.cases.get(code)):
            return np.broadcast_to(0, len(self.ends.rows) // ends)
        return sum_by_group(
            cases.direction // ends, len(self.ends.rows) // ends, np.sum([*map(cases.totals.__getitem__, names)], 0)
        )

    @property
    def is_sampled(self) -> bool:
        """Whether the tap is known to miss packets that the network delivered."""
        return bool(self.dropped or ((gaps := self.cases.get("capture.gap")) and len(gaps.times)))

    @property
    def is_whole_after_drops(self) -> bool:
        """Whether the drops before `last_drop` explain every gap, so that the tap has missed nothing since."""
        missing = sum(int(self.sum(code, "packets").sum()) for code in ("capture.gap", "psn.gap"))
        return bool(self.last_drop) and missing <= self.dropped


class Collector:
    """Feeds one tracker. With `keeps_messages`, `messages` has the rows of all messages at the end.

    Unless it `draws`, the charts and excerpts stay empty, which saves a row for each packet. `log` gets those rows too.
    Unless it `measures`, there are no messages, bursts or figures; unless it `reports`, no figures.
    """

    def __init__(
        self,
        addresses: Addresses,
        drops: Drops,
        terms: Sequence[Term],
        limits: Limits,
        *,
        keeps_messages: bool,
        draws: bool,
        log: FrameLog | None,
        measures: bool,
        reports: bool,
        storage: StorageLog,
        is_lossless: bool = False,
    ) -> None:
        self._addresses, self._drops, self._terms, self._draws = addresses, drops, terms, draws
        self._measures, self._reports, self.storage = measures, reports, storage
        # A frame's flags take neither the causes of resends nor the numbers of the connections.
        self._keeps_events = not (log and log.has_only_labels) or draws or measures
        detail = (Detail.ALL if draws or log else Detail.TIMED) if self._keeps_events else Detail.LABELLED
        self.tracker = Tracker(
            self._close, limits.tracker, detail=detail, is_lossless=is_lossless, writes_messages=measures
        )
        self.ends, self.charts, self.log = EndTable(), ChartSampler(), log
        self.symptoms = SymptomLog(drops, keeps_frames=bool(log and log.has_evidence))
        self.figures, self._ladders = FigureCounter(), LadderLog()
        self.cts, self._bursts, self._cnps = CtsMatcher(), BurstLog(limits.bursts), BurstLog(limits.bursts // 4)
        self.messages: list[Records] | None = [] if keeps_messages else None
        self._pending = self._next_pruning = self._pruned_ends = 0
        self.excerpts, self._left_in_period, self._is_finishing = ExcerptLog(), _STEP, False

    def feed(self, records: Records, handshakes: Iterable[tuple[int, Handshake]]) -> None:
        """Take the arguments of `Tracker.feed`."""
        # A period of the excerpts ends at an exact packet, so that they do not depend on the batches.
        while self._draws and len(records) >= (cut := self._left_in_period):
            handshakes = list(handshakes)
            self.tracker.feed(records[:cut], [(row, each) for row, each in handshakes if row < cut])
            self._take_and_prune()
            self.excerpts.end_period()
            records, handshakes = records[cut:], [(row - cut, each) for row, each in handshakes if row >= cut]
            self._left_in_period = _STEP
        self._left_in_period -= len(records)
        self.tracker.feed(records, handshakes)
        self._pending += len(records)
        if self._pending >= _STEP:
            self._take_and_prune()

    def _take_and_prune(self) -> None:
        self._take()
        if self._ladders.size > self._next_pruning + 2 * _STEP:
            self._prune_ladders()

    def _close(self, flow: Flow) -> None:
        self.ends.add(flow)
        self.storage.close(flow)
        self._pending += 1 + flow.packets
        if self._pending >= _STEP:
            self._take()
            if self._is_finishing and self.excerpts.period_size >= _STEP:
                self.excerpts.end_period()

    def _take(self) -> None:
        annotations, resends, messages, bursts, new = output = self.tracker.take()
        self._pending = 0
        if self.log:
            self.log.add(annotations, resends)
        if self._measures and self._reports:
            self.figures.add(annotations, messages)
            self.cts.add_messages(messages)
        if self._measures:
            self._bursts.add(bursts)
            cnps = annotations[np.flatnonzero(annotations["label"] & Label.CNP)]
            self._cnps.add(make_points(cnps["flow"], cnps["frame"], cnps["time"]))
            self.storage.add(messages, bursts, new)
        if self._draws:
            self.charts.add(annotations, messages)
            self.excerpts.add(output)
        if self._keeps_events:
            self.symptoms.add(new)
        self.ends.replaced += [each for each in new if type(each) is events.Replaced]
        if self._terms:
            self._ladders.add(messages, new)
        if self.messages is not None:
            self.messages.append(messages)

    def _prune_ladders(self) -> None:
        """Drop the ladders of the connections that cannot be among the first to be selected."""
        flows = self.tracker.engine.list_flows()
        paired = EndTable()
        for flow in flows:
            if flow.partner and flow.id < flow.partner.id and flow.paired_by in (PairedBy.CM, PairedBy.PSN):
                paired.add(flow)
        rows = np.concatenate([paired.get_rows(), self.ends.get_rows(self._pruned_ends)])
        self._pruned_ends = len(self.ends)
        first_frames, is_kept = rows["first_frame"][::2], match_terms(rows, self._terms, self._addresses)
        earliest = np.sort(first_frames[is_kept & (first_frames != NONE)])[: 8 * MAX_LADDERS]
        is_kept &= first_frames <= earliest.max(initial=0)
        self._ladders.drop(rows["id"][~is_kept.repeat(2)])
        self._next_pruning = 2 * self._ladders.size + len(flows)

    def finish(self, end_ns: int, files: Sequence[CaptureFile]) -> Connections:
        """Close every connection. `files` are those whose drop counts can explain gaps."""
        # From here on, when the output is taken no longer depends on the batches.
        self._take()
        self._is_finishing = True
        self.tracker.finish(end_ns)
        self._take()
        ends = self.ends.finish(self.symptoms.list_flows_to_keep())
        rows, cases = ends.rows, self.symptoms.finish(ends)
        hosts = rows["address"].reshape(-1, 2)[(rows["flags"] & OVER_UDP).reshape(-1, 2).any(axis=1)]
        self._addresses.ipv4_hosts = set(np.unique(hosts[hosts & Key.IPV4 != 0]).tolist())
        if files and (unknown := cases.get("psn.gap")):
            unknown, is_covered = self._drops.explain(unknown, rows, files)
            parts = [unknown.select(is_covered, "capture.gap"), *filter(None, [cases.get("capture.gap")])]
            cases |= {"psn.gap": unknown.select(~is_covered), "capture.gap": Cases.merge(parts)}
        if self.tracker.engine.is_lossless:
            # What acknowledges such a gap has broken a rule.
            cases.pop("capture.gap", None)
        has_gaps = np.zeros(len(rows), bool)
        for gaps in filter(None, map(cases.get, ("capture.gap", "psn.gap"))):
            has_gaps[gaps.direction] = True
        is_selected = match_terms(rows, self._terms, self._addresses)
        ladders = self._ladders.finish(ends, is_selected) if self._terms else {}
        # A CNP is in the flow that goes back to the sender.
        cnps = self._cnps.finish(np.where(ends.directions == NONE, NONE, ends.directions ^ 1))
        bursts = self._bursts.finish(ends.message_directions)
        traffic = Traffic(rows, bursts, cnps, self._bursts.resolution_ns, self._bursts.since_ns)
        figures, offers = self.figures.finish(ends, has_gaps, traffic), self.cts.finish(rows, ends.directions)
        drops = sum(each.dropped or 0 for each in files), self._drops.last_frame if files else 0
        return Connections(ends, figures, cases, is_selected, ladders, traffic, offers, *drops)
