"""The fabric as known so far, and the log of its findings."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import groupby, islice
from operator import itemgetter
from typing import Literal

from ibwire.fabric.model import FrameRef, Link, Node, NodeType, Port, SubnetManager
from ibwire.findings import EVIDENCE, Detection, Finding
from ibwire.findings.catalogue import Formatter, list_entries
from ibwire.findings.evidence import FrameSet, format_frame_filter, list_ranges
from ibwire.headers.management.counters import ALL_PORTS
from ibwire.headers.management.tables import LIDS_PER_BLOCK, NO_ROUTE
from ibwire.values import GUID, LID, LinkRate


class FindingLog:
    """Collects the fabric's findings. They are worded last, because a node's name may come long after the event."""

    def __init__(self) -> None:
        # The frames are the keys of a dict, which keeps their order.
        self._entries = defaultdict[tuple[str, str, tuple[tuple[str, Hashable], ...]], dict[FrameRef, None]](dict)

    def add(self, code: str, frames: Iterable[FrameRef | None], variant: str = "", /, **facts: Hashable) -> None:
        """Record a finding of findings/fabric.toml. Adding the same facts again only adds the frames."""
        self._entries[code, variant, tuple(facts.items())].update(dict.fromkeys(filter(None, frames)))

    def list_frames(self, code: str) -> list[FrameRef]:
        return [frame for key, frames in self._entries.items() if key[0] == code for frame in frames]

    def make_findings(self) -> tuple[Finding, ...]:
        """Return the worded findings, in the catalogue's order."""
        findings, ranks = [], {code: rank for rank, code in enumerate(list_entries())}
        names_files = len({file for frames in self._entries.values() for file, _ in frames}) > 1
        for (code, variant, facts), frames in self._entries.items():
            # Each capture numbers its own frames, so the detection's are indexes into this list.
            first = sorted(islice(frames, EVIDENCE))
            by_file = (
                (file, FrameSet(map(itemgetter(1), own))) for file, own in groupby(sorted(frames), itemgetter(0))
            )
            ranges = [(file, *each) for file, numbers in by_file for each in list_ranges(numbers)]
            text = format_frame_filter(ranges, names_files=names_files) if ranges else "frame.number == 0"
            detection = Detection(code, dict(facts), len(frames), tuple(range(len(first))), variant, filter=text)
            findings.append(Formatter(locate=first.__getitem__).make_finding(detection))
        return tuple(sorted(findings, key=lambda finding: ranks[finding.code]))


@dataclass(slots=True)
class Observation:
    """When a fact was seen: its order among all inputs, its sweep, and its frame.

    An `ibnetdiscover` file counts as one sweep, and has no frames.
    """

    order: int
    sweep: Hashable
    frame: FrameRef | None
    is_set_reply: bool = False


class FabricState:
    """The nodes and links known so far, updated by each reply.

    A value that differs from the last is logged as a change or, within one sweep, as a contradiction.
    """

    def __init__(self) -> None:
        self.log = FindingLog()
        self.nodes: list[Node] = []
        self.by_guid: dict[int, Node] = {}
        self.by_port_guid: dict[int, Port] = {}
        self.by_lid: dict[int, Port] = {}
        self.managers: dict[Port, SubnetManager] = {}
        self.manager_frames: dict[Port, FrameRef | None] = {}
        # Each port's MasterSMLID.
        self.master_lids: dict[Port, int] = {}
        self.counter_frames: dict[tuple[Port, str], FrameRef | None] = {}
        # When each block of a switch's forwarding table was last seen, and when its top was.
        self.lft_blocks_seen = defaultdict[Node, dict[int, Observation]](dict)
        self.lft_tops_seen: dict[Node, Observation] = {}
        self.reset_counters: set[tuple[Port, str]] = set()
        # The `Observation.order` of each node's last reply or trap.
        self.last_seen: dict[Node, int] = {}
        # The nodes of which more than a trap was seen, and those whose links the SA listed.
        self.answered: set[Node] = set()
        self.listed_by_sa: set[Node] = set()
        self.links_seen: dict[Link, Observation] = {}
        self._all_ports: dict[Node, Port] = {}
        self._down_since: dict[Port, Observation] = {}
        self._cut_off: list[tuple[Node, Observation]] = []

    def add_node(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def add_unidentified(self, node_type: NodeType, label: str, now: Observation) -> Node:
        """Add and return a node whose NodeInfo was not captured, to be shown as `label`."""
        node = self.add_node(Node(type=node_type, _fallback_label=label))
        self.last_seen[node] = now.order
        self.log.add("node.unidentified", [now.frame], node=node)
        return node

    def ensure_all_ports(self, node: Node) -> Port:
        """Return the pseudo-port 255 that holds a node's summed counters. It is not in `node.ports`."""
        return self._all_ports.setdefault(node, Port(node, ALL_PORTS))

    def ensure_node(self, guid: int, node_type: NodeType, port_count: int | None, now: Observation) -> Node:
        """Return the node with this GUID, adding it if it is new."""
        node = self.by_guid.get(guid)
        if node is None:
            node = self.by_guid[guid] = self.add_node(Node(GUID(guid)))
        if node.type == "unknown" or (node.type == node_type and node.port_count is None):
            node.type, node.port_count = node_type, port_count
        elif node.type != node_type or port_count not in (None, node.port_count):
            old = {"old_type": node.type, "old_ports": node.port_count}
            self.log_contradiction(now, "shared_guid", guid=node.guid, new_type=node_type, new_ports=port_count, **old)
        return node

    def ensure_port(self, node: Node, number: int, now: Observation) -> Port | None:
        """Return a node's port, adding it if it is new; None if the node can have no such port."""
        if number >= ALL_PORTS or (node.port_count is not None and number > node.port_count):
            self.log_contradiction(now, "no_such_port", node=node, number=number)
            return None
        return node._ensure_port(number)

    def log_contradiction(self, now: Observation, variant: str, **facts: Hashable) -> None:
        self.log.add("reply.contradictory", [now.frame], variant, **facts)

    def set_name(self, node: Node, name: str, now: Observation) -> None:
        if node.name and name != node.name:
            self.log.add("node.renamed", [now.frame], node=node.guid or node, old=node.name, new=name)
        node.name = name

    def set_port_guid(self, port: Port, guid: int) -> None:
        if guid and guid != port.guid:
            port.guid = GUID(guid)
            self.by_port_guid[guid] = port

    def set_lid(self, port: Port, lid: int, lmc: int | None, now: Observation) -> None:
        """Record a port's LID and LMC. LID 0 is ignored: a port reports it until it is given one."""
        if (lid, lmc) == (port.lid, port.lmc) or LID(lid).kind != "unicast" or not LID(lid).base(lmc or 0):
            return
        if lmc is None and lid in port.lids:
            return
        # Without an LMC, the LID that was known may be any of the port's.
        if port.lid and port.lid not in LID(lid).lids(lmc or 0):
            self.log.add("lid.changed", [now.frame], port=port, old=port.lid, new=lid)
        for old in port.lids:
            if self.by_lid.get(old) is port:
                del self.by_lid[old]
        port.lid, port.lmc = LID(lid), lmc
        self.by_lid |= dict.fromkeys(port.lids, port)

    def set_up(self, port: Port, state: Literal["initialize", "armed", "active"] | None) -> None:
        if state or port.state == "down":
            port.state = state

    def set_rate(self, port: Port, rate: LinkRate, now: Observation) -> None:
        """Record a port's rate, and log a change unless the link is still being set up.

        The reply to a Set is ignored for an active port, whose rate cannot change without retraining.
        """
        if now.is_set_reply and port.rate and port.state == "active":
            return
        if port.rate and rate != port.rate and port.state in (None, "active"):
            self.log.add("link.rate_changed", [now.frame], link=port.link or port, old=port.rate, new=rate)
            if port.peer and port.peer.rate == port.rate:
                port.peer.rate = None
        port.rate = rate

    def set_down(self, port: Port, now: Observation) -> None:
        if port.link and port.peer:
            peer = port.peer
            self.log.add("link.down", [now.frame], "link", link=port.link)
            self._disconnect(port.link, now)
            peer.state = "down"
            self._down_since[peer] = now
        elif port.state not in (None, "down"):
            self.log.add("link.down", [now.frame], "port", port=port)
        if port.state != "down":
            self._down_since[port] = now
        port.state, port.rate = "down", None

    def connect(self, near: Port, far: Port, now: Observation, *, is_two_way: bool = True) -> None:
        """Record a link between two ports, replacing their links from earlier sweeps."""
        if near.link and near.peer is far:
            near.link._is_two_way |= is_two_way
            if now.order > self.links_seen[near.link].order:
                self.links_seen[near.link] = now
            return
        if near is far or not (near.number and far.number):
            self.log_contradiction(now, "impossible_link", node=near.node, number=near.number, peer=far)
            return
        if self._down_since and any(self._down_since.get(port, now).order > now.order for port in (near, far)):
            # The reply had to wait until its node was known, and since then the link has gone down.
            self.log.add("link.down", [now.frame], "link", link=Link((near, far)))
            return
        for port, other in ((near, far), (far, near)):
            if port.link and (before := self.links_seen[port.link]).sweep == now.sweep:
                frames = before.frame, now.frame
                self.log.add("reply.contradictory", frames, "two_peers", port=port, old=port.peer, new=other)
                return
        for port, other in ((near, far), (far, near)):
            if port.link:
                self.log.add("link.moved", [now.frame], port=port, old=port.peer, new=other)
                rate = port.rate
                self._disconnect(port.link, now)
                port.rate = rate
        near.link = far.link = link = Link((near, far), is_two_way)
        self.links_seen[link] = now
        if [port for port in link.ports if self._down_since.pop(port, None)]:
            self.log.add("link.up", [now.frame], link=link)
        for port in link.ports:
            self.set_up(port, None)

    def _disconnect(self, link: Link, now: Observation) -> None:
        del self.links_seen[link]
        for port in link.ports:
            port.link = port.rate = None
            self._cut_off.append((port.node, now))

    def set_lft_block(self, switch: Node, block: int, ports: bytes, now: Observation) -> None:
        before = switch._lft_blocks.get(block, ports)
        # A subnet manager fills an empty table on its first sweep, which changes no route.
        if before != ports and any(old not in (new, NO_ROUTE) for old, new in zip(before, ports, strict=True)):
            self.log.add("route.changed", [now.frame], switch=switch)
        switch._lft_blocks[block] = ports
        self.lft_blocks_seen[switch][block] = now

    def set_manager(self, manager: SubnetManager, now: Observation) -> None:
        before = self.managers.get(manager.port)
        if before and before.state != manager.state and before.state in ("master", "standby"):
            self.log.add("sm.changed", [now.frame], "state", port=manager.port, old=before.state, new=manager.state)
        self.managers[manager.port], self.manager_frames[manager.port] = manager, now.frame

    def set_master_lid(self, port: Port, lid: int, now: Observation) -> None:
        if LID(lid).kind != "unicast":
            return
        if (before := self.master_lids.get(port, lid)) != lid:
            self.log.add("sm.changed", [now.frame], "master", old=before, new=lid)
        self.master_lids[port] = lid

    def set_counter(self, port: Port, name: str, value: int, now: Observation, *, is_basic: bool) -> None:
        """Keep a counter's highest reading, and note a later reading of 0 as a reset.

        Only a basic counter shows a reset: an extended one may read 0 because the port lacks it.
        """
        if value >= port.counters.get(name, 0):
            port.counters[name], self.counter_frames[port, name] = value, now.frame
            self.reset_counters.discard((port, name))
        elif is_basic and not value:
            self.reset_counters.add((port, name))

    def remove_lost_nodes(self) -> None:
        if not (lost := self._find_disconnected() | self._find_unrouted()):
            return
        self.nodes = [node for node in self.nodes if node not in lost]
        self.by_lid = {lid: port for node in self.nodes for port in node.ports.values() for lid in port.lids}
        self.managers = {port: manager for port, manager in self.managers.items() if port.node not in lost}

    def _find_disconnected(self) -> set[Node]:
        """Log and return the nodes that lost their last link to the rest, and have not been seen since."""
        if not self._cut_off:
            return set()
        import networkx as nx

        graph: nx.Graph[Node] = nx.Graph()
        graph.add_nodes_from(self.nodes)
        graph.add_edges_from((link.ports[0].node, link.ports[1].node) for link in self.links_seen)
        last_cut, lost = dict(self._cut_off), set[Node]()
        for group in nx.connected_components(graph):
            cut = max((last_cut[node] for node in group if node in last_cut), key=lambda m: m.order, default=None)
            if cut and all(self.last_seen.get(node, -1) < cut.order for node in group):
                self.log.add("node.lost", [cut.frame], "disconnected", items=tuple(sorted(map(str, group))))
                lost |= group
        return lost

    def _find_unrouted(self) -> set[Node]:
        """Log and return the nodes known only from their traps, whose routes have since been removed."""
        lost = set()
        for lid, port in self.by_lid.items():
            node = port.node
            if not node._is_unidentified or node in self.answered or any(each.link for each in node.ports.values()):
                continue
            later = {
                switch: seen
                for switch, blocks in self.lft_blocks_seen.items()
                if (seen := blocks.get(lid // LIDS_PER_BLOCK)) and seen.order > self.last_seen[node]
            }
            if later and all(switch._get_lft_entry(lid) == NO_ROUTE for switch in later):
                self.log.add("node.lost", [seen.frame for seen in later.values()], "unrouted", node=node)
                lost.add(node)
        return lost
