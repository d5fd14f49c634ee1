"""All that `analyze` takes from the tables, in the two kinds that let files be read side by side."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ibwire.analysis.check.batch import Classified, classify
from ibwire.analysis.check.checker import Checker
from ibwire.analysis.gateways import GatewayWatcher, gateway_notes
from ibwire.analysis.gateways.notes import GatewayNotes
from ibwire.analysis.links import LinkWatcher, link_notes
from ibwire.analysis.links.notes import LinkNotes
from ibwire.analysis.queries import QueryNotes, QueryWatcher, query_notes
from ibwire.analysis.transport.addresses import Addresses
from ibwire.analysis.transport.handshakes import CmMessage, Handshakes
from ibwire.analysis.transport.packets import TransportNotes, transport_notes
from ibwire.analysis.transport.store import Store
from ibwire.findings import EVIDENCE, Tally
from ibwire.table.columns import Array
from ibwire.table.table import Table


class Story(NamedTuple):
    """What must be heard in the order of the frames. It is little, unless there are link packets."""

    first_ns: int
    last_ns: int
    cm: list[CmMessage]
    links: LinkNotes | None
    gateways: GatewayNotes | None
    queries: QueryNotes | None


class Notes(NamedTuple):
    checked: Classified
    transport: TransportNotes
    story: Story


def notes_of(table: Table) -> Notes:
    """On any thread."""
    transport, batch, first_ns = transport_notes(table), table.batch, table.first_ns or 0
    # A frame may be older than the first, or come before any that has a time.
    transport.packets["time"] = np.maximum(transport.packets["time"], first_ns) - first_ns
    last_ns = int(batch.times_ns.max(initial=first_ns, where=batch.has_time))
    story = Story(first_ns, last_ns, transport.cm, link_notes(table), gateway_notes(table), query_notes(table))
    return Notes(classify(table), transport, story)


class Harvest:
    """What can be gathered from each file apart, and then added up."""

    def __init__(self, store: Store) -> None:
        self.store, self.checker, self.addresses, self.unread = store, Checker(), Addresses(), Tally()
        # The frames that record drops by the sniffer, and how many each.
        self.drops: list[Array] = []
        # By file: the lowest and the highest.
        self.interfaces: dict[str, set[int]] = {}

    def gather(self, source: Iterable[Notes]) -> Iterator[Story]:
        for checked, transport, story in source:
            self.checker.add(checked)
            self.store.add(transport.packets)
            self.addresses.update(transport.addresses)
            self.unread.add(transport.unread, len(transport.unread))
            for cause, frames in transport.unfollowed:
                self.checker.skips.add(cause, frames[:EVIDENCE].tolist(), len(frames))
                self.checker.examined -= len(frames)
            batch = checked.table.batch
            self.interfaces.setdefault(checked.table.file or "", set()).update(
                (batch.interfaces.min(), batch.interfaces.max())
            )
            if len(rows := np.flatnonzero(batch.drops)):
                self.drops.append(np.stack([batch.first_number + rows, batch.drops[rows]]))
            yield story

    def absorb(self, later: "Harvest") -> None:
        self.checker.merge(later.checker)
        self.store.runs += later.store.runs
        self.addresses.update(later.addresses)
        self.unread.merge(later.unread)
        self.drops += later.drops
        self.interfaces |= later.interfaces


def harvested(tables: Iterable[Table], folder: str, *, has_link_packets: bool) -> tuple[Harvest, list[Story]]:
    """A worker's task. Its packets stay in `folder`."""
    harvest, stories = Harvest(Store(folder, is_shared=True)), []
    for story in harvest.gather(map(notes_of, tables)):
        # Credit takes a note of every native packet, which is of no use without link packets.
        if story.links and not has_link_packets:
            story = story._replace(links=story.links._replace(lanes=None))
        stories.append(story)
    harvest.store.close()
    return harvest, stories


class Listener:
    """Hears the story of one tap."""

    def __init__(self, addresses: Addresses, link_rate: int | None) -> None:
        self.handshakes, self.links = Handshakes(addresses), LinkWatcher(link_rate)
        self.gateways, self.queries = GatewayWatcher(), QueryWatcher()
        self.first_ns = self.duration_ns = 0

    def hear(self, stories: Iterable[Story]) -> None:
        for story in stories:
            self.first_ns, self.duration_ns = story.first_ns, max(self.duration_ns, story.last_ns - story.first_ns)
            self.handshakes.see(story.cm)
            self.links.see(story.links)
            self.gateways.see(story.gateways)
            self.queries.see(story.queries)
