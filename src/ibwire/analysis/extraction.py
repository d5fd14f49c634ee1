"""Takes from each table what `analyze` needs, in two parts, so that files can be read in parallel.

A `PartialResult` can be built for each file apart, and merged. `ControlEvents` must be fed in frame order, to the
`TapAnalyzer` of their tap.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ibwire.analysis.check.batch import Classified, classify
from ibwire.analysis.check.checker import Checker
from ibwire.analysis.gateways import GatewayAnalyzer
from ibwire.analysis.gateways.events import GatewayEvents, extract_gateway_events
from ibwire.analysis.limits import Limits
from ibwire.analysis.links import LinkAnalyzer
from ibwire.analysis.links.events import LinkEvents, extract_link_events
from ibwire.analysis.queries import QueryAnalyzer, extract_mads
from ibwire.analysis.transport.addresses import Addresses
from ibwire.analysis.transport.handshakes import CmMessage, Handshakes
from ibwire.analysis.transport.packets import TransportNotes, transport_notes
from ibwire.analysis.transport.store import Store
from ibwire.capture import Record
from ibwire.findings import EVIDENCE, Tally
from ibwire.table.columns import Ints
from ibwire.table.table import Table


class ControlEvents(NamedTuple):
    """The CM, flow-control, gateway and MAD events of one batch, in frame order.

    They are few, unless the capture has link packets.
    """

    first_ns: int
    last_ns: int
    cm: list[CmMessage]
    links: LinkEvents | None
    gateways: GatewayEvents | None
    mads: list[Record]


class Extracted(NamedTuple):
    """All that `analyze` needs of one table."""

    checked: Classified
    transport: TransportNotes
    events: ControlEvents


def extract(table: Table) -> Extracted:
    """Check a table's frames, and take its transport records and control events. Any thread may call it."""
    transport, batch, first_ns = transport_notes(table), table.batch, table.first_ns or 0
    # A frame may be older than the first, or come before any that has a time.
    transport.packets["time"] = np.maximum(transport.packets["time"], first_ns) - first_ns
    last_ns = int(batch.times_ns.max(initial=first_ns, where=batch.has_time))
    events = ControlEvents(
        first_ns, last_ns, transport.cm, extract_link_events(table), extract_gateway_events(table), extract_mads(table)
    )
    return Extracted(classify(table), transport, events)


class PartialResult:
    """The stored packets and the counts of some files, which can be merged with those of later files."""

    def __init__(self, store: Store) -> None:
        self.store, self.checker, self.addresses = store, Checker(), Addresses()
        # The frames that the snap length cut in an AETH, a DETH or a CM message.
        self.truncated = Tally()
        # Each has a row of the frames that record drops by the sniffer, and a row of how many.
        self.drops: list[Ints] = []
        # By file: its lowest and its highest interface.
        self.interfaces: dict[str, set[int]] = {}

    def add(self, extracted: Iterable[Extracted]) -> Iterator[ControlEvents]:
        """Store and count each table's packets, and yield its control events."""
        for checked, transport, events in extracted:
            self.checker.add(checked)
            self.store.add(transport.packets)
            self.addresses.update(transport.addresses)
            self.truncated.add(transport.unread, len(transport.unread))
            for cause, frames in transport.unfollowed:
                self.checker.skips.add(cause, frames[:EVIDENCE].tolist(), len(frames))
                self.checker.examined -= len(frames)
            batch = checked.table.batch
            self.interfaces.setdefault(checked.table.file or "", set()).update(
                (batch.interfaces.min(), batch.interfaces.max())
            )
            if len(rows := np.flatnonzero(batch.drops)):
                self.drops.append(np.stack([batch.first_number + rows, batch.drops[rows]]))
            yield events

    def merge(self, later: "PartialResult") -> None:
        self.checker.merge(later.checker)
        self.store.runs += later.store.runs
        self.addresses.update(later.addresses)
        self.truncated.merge(later.truncated)
        self.drops += later.drops
        self.interfaces |= later.interfaces


def extract_on_worker(
    tables: Iterable[Table], folder: str, *, has_link_packets: bool
) -> tuple[PartialResult, list[ControlEvents]]:
    """Return the partial result and the control events of one file. Its packets stay in a file in `folder`."""
    result, batches = PartialResult(Store(folder, is_shared=True)), []
    for events in result.add(map(extract, tables)):
        # Credit needs a record of every native packet, which is not worth sending back without link packets.
        if events.links and not has_link_packets:
            events = events._replace(links=events.links._replace(lanes=None))
        batches.append(events)
    result.store.close()
    return result, batches


class TapAnalyzer:
    """Follows the CM handshakes, flow control, gateways and management queries that one tap saw."""

    def __init__(self, addresses: Addresses, link_rate: int | None, limits: Limits) -> None:
        self.handshakes, self.links = Handshakes(addresses), LinkAnalyzer(link_rate, limits)
        self.gateways, self.queries = GatewayAnalyzer(), QueryAnalyzer()
        self.first_ns = self.duration_ns = 0

    def feed(self, batches: Iterable[ControlEvents]) -> None:
        for events in batches:
            self.first_ns, self.duration_ns = events.first_ns, max(self.duration_ns, events.last_ns - events.first_ns)
            self.handshakes.see(events.cm)
            self.links.feed(events.links)
            self.gateways.feed(events.gateways)
            self.queries.feed(events.mads)
