"""Takes from each table what `analyze` needs, in two parts, so that files can be read in parallel.

A `PartialResult` can be built for each file or table apart, and merged. `OrderedEvents` must be fed in frame order, to
the `TapAnalyzer` of their tap.
"""

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from math import gcd
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ibwire.analysis.check.batch import Classified, classify
from ibwire.analysis.check.checker import Checker
from ibwire.analysis.connections.drops import Drops
from ibwire.analysis.gateways import GatewayAnalyzer
from ibwire.analysis.gateways.events import GatewayEvents, extract_gateway_events
from ibwire.analysis.jobs.nccl import CtsMatcher, extract_cts
from ibwire.analysis.limits import Limits
from ibwire.analysis.links import LinkAnalyzer
from ibwire.analysis.links.events import LinkEvents, extract_link_events
from ibwire.analysis.queries import QueryAnalyzer, extract_mads
from ibwire.analysis.storage.capsules import Capsules
from ibwire.analysis.storage.log import StorageLog
from ibwire.analysis.storage.protocols import extract_capsules
from ibwire.analysis.taps.detection import Sketches
from ibwire.capture.errors import describe_temporary_file
from ibwire.capture.files import FrameReader, parse_filter
from ibwire.capture.writer import report_write_errors
from ibwire.fabric.columns import MadColumns
from ibwire.findings.evidence import Tally
from ibwire.headers import Service
from ibwire.headers.operations import get_service
from ibwire.table.columns import Records
from ibwire.table.joining import list_files
from ibwire.table.pipeline import read_tables
from ibwire.table.selection import apply_filter
from ibwire.table.table import Table
from ibwire.transport.cm import CmMessage, ConnectionManager, Handshake
from ibwire.transport.columns import Addresses, Extract, OtherTraffic, extract_records

_TICK_SAMPLE = 64


class OrderedEvents(NamedTuple):
    """The tracker's records of one batch, and its CM, flow-control, gateway and MAD events."""

    first_ns: int
    last_ns: int
    records: Records
    cts: Records
    cm: list[CmMessage]
    links: LinkEvents | None
    gateways: GatewayEvents | None
    mads: MadColumns | None
    capsules: Capsules | None


class Extracted(NamedTuple):
    """All that `analyze` needs of one table."""

    table: Table
    checked: Classified | None
    transport: Extract
    events: OrderedEvents


def extract(table: Table, filter_text: str = "", *, checks: bool = True, finds_ios: bool = True) -> Extracted:
    """Take the events of the frames that match a display filter, and check them if asked to. Any thread may call it."""
    table = apply_filter(table, parse_filter(filter_text))
    batch, first_ns = table.batch, table.first_ns or 0
    transport = extract_records(table, first_ns)
    last_ns = int(batch.times_ns[table.selection].max(initial=first_ns, where=batch.has_time[table.selection]))
    others = extract_link_events(table), extract_gateway_events(table), extract_mads(table)
    records, cts = transport.records, extract_cts(table, transport.records)
    capsules = extract_capsules(table, records) if finds_ios else None
    events = OrderedEvents(first_ns, last_ns, records, cts, transport.cm, *others, capsules)
    return Extracted(table, classify(table) if checks else None, transport, events)


class PartialResult:
    """The counts and addresses of some files, which can be merged with those of later files."""

    def __init__(self, checker: Checker, *, compares_files: bool) -> None:
        self.checker, self.addresses, self.other, self.drops = checker, Addresses(), OtherTraffic(), Drops()
        self.sketches = Sketches() if compares_files else None
        # The frames that the snap length cut in an AETH, a DETH or a CM message.
        self.truncated = Tally()
        # For each batch: the number of its last frame, and its earliest time since the first frame.
        self.earliest: list[tuple[int, int]] = []
        # The greatest common divisor of some timestamps.
        self.tick_ns = 0
        # Whether any frame is storage, or RoCE on a port that was detected.
        self.has_recognized = False

    def add(self, extracted: Iterable[Extracted]) -> Iterator[OrderedEvents]:
        """Count each table's packets, and yield its events."""
        for table, checked, transport, events in extracted:
            if checked:
                self.checker.add(checked)
            self.checker.skips.add("filter", [], len(table.batch) - len(table))
            self.addresses.update(transport.addresses)
            self.other.update(transport.other)
            files, bounds = list_files(table)
            self.drops.add(table.batch, files, bounds)
            self.truncated.add(transport.cut)
            batch = table.batch
            earliest = int(batch.times_ns.min(initial=events.last_ns, where=batch.has_time)) - events.first_ns
            self.earliest.append((batch.first_number + len(batch) - 1, earliest))
            self.tick_ns = int(np.gcd.reduce(batch.times_ns[:_TICK_SAMPLE], initial=self.tick_ns))
            self.has_recognized |= table.storage is not None or bool(table.found_ports)
            if self.sketches is not None:
                self.sketches.add(files, batch.first_number + bounds, transport.records)
            for frames, opcodes in transport.unfollowed:
                is_dc = np.equal(get_service(opcodes), Service.RD)  # type: ignore[arg-type]
                for cause, own in (("dc", frames[is_dc]), ("opcode", frames[~is_dc])):
                    self.checker.skips.add(cause, own, len(own))
                self.checker.examined -= len(frames)
            yield events

    def merge(self, later: "PartialResult") -> None:
        self.checker.merge(later.checker)
        self.addresses.update(later.addresses)
        self.other.update(later.other)
        self.drops.merge(later.drops)
        self.truncated.merge(later.truncated)
        self.earliest += later.earliest
        self.tick_ns = gcd(self.tick_ns, later.tick_ns)
        self.has_recognized |= later.has_recognized
        if self.sketches is not None and later.sketches is not None:
            self.sketches.merge(later.sketches)

    def merge_each(self, parts: Iterable[tuple["PartialResult", OrderedEvents]]) -> Iterator[OrderedEvents]:
        """Merge each part's counts, and yield its events."""
        for later, events in parts:
            self.merge(later)
            yield events


def extract_in_child(
    file: FrameReader, work: Callable[[Table], Extracted], before: PartialResult
) -> Iterator[tuple[PartialResult, OrderedEvents]]:
    """Yield the counts and the events of each table of a file. `before` is the child's copy of the result so far."""
    for table in read_tables(file):
        result = PartialResult(before.checker.make_next(), compares_files=bool(before.sketches))
        (events,), before.checker = result.add([work(table)]), result.checker
        yield result, events


class WorkerResult(NamedTuple):
    """What a worker made of one part of a capture. The events of its batches are in a temporary file."""

    result: PartialResult
    path: str

    def load_events(self) -> Iterator[OrderedEvents]:
        """Yield the events, and then delete the file."""
        with Path(self.path).open("rb") as file:
            while file.peek(1):
                yield pickle.load(file)
        Path(self.path).unlink()


def extract_on_worker(
    tables: Iterable[Table], folder: str, work: Callable[[Table], Extracted], *, compares_files: bool
) -> WorkerResult:
    """Read one part of a capture, and write its events to a file in `folder`."""
    result = PartialResult(Checker(), compares_files=compares_files)
    with (
        report_write_errors(describe_temporary_file(folder)),
        tempfile.NamedTemporaryFile(dir=folder, delete=False) as file,
    ):
        for events in result.add(map(work, tables)):
            pickle.dump(events, file, pickle.HIGHEST_PROTOCOL)
    return WorkerResult(result, file.name)


class TapAnalyzer:
    """Follows the CM, flow control, gateways and management queries that one tap saw, and passes its records on."""

    def __init__(
        self,
        sink: Callable[[Records, list[tuple[int, Handshake]]], object],
        cts: CtsMatcher,
        storage: StorageLog,
        link_rate: int | None,
        limits: Limits,
    ) -> None:
        self._sink, self._cts, self.cm, self.links = sink, cts, ConnectionManager(), LinkAnalyzer(link_rate, limits)
        self.gateways, self.queries = GatewayAnalyzer(), QueryAnalyzer()
        self._storage = storage
        self.first_ns = self.duration_ns = 0

    def feed(self, batches: Iterable[OrderedEvents]) -> None:
        for events in batches:
            self.first_ns, self.duration_ns = events.first_ns, max(self.duration_ns, events.last_ns - events.first_ns)
            handshakes = list(filter(None, map(self.cm.feed, events.cm)))
            columns = events.records["frame"].searchsorted([each.frames[1] for each in handshakes])
            self._cts.add_cts(events.cts)
            self._storage.add_capsules(events.capsules, events.records)
            self._sink(events.records, list(zip(columns.tolist(), handshakes, strict=True)))
            self.links.feed(events.links, events.records, events.first_ns)
            self.gateways.feed(events.gateways)
            self.queries.feed(events.mads)
        self.links.release_batches()
