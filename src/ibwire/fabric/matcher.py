"""Matching of one capture's replies to their queries, and to the nodes that they describe."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from ibwire.fabric import attributes
from ibwire.fabric.attributes import AttributeApplier
from ibwire.fabric.mads import (
    MAX_REMEMBERED_REPLIES,
    Address,
    AttributeUpdate,
    Mad,
    MadParser,
    Target,
    Updates,
    extract_attribute,
    extract_notice,
)
from ibwire.fabric.model import FrameRef, Node, Port
from ibwire.fabric.routes import trace_route
from ibwire.fabric.state import FabricState, Observation
from ibwire.headers.management.nodes import NodeInfoPart, SMInfoPart

# OpenSM and infiniband-diags wait at least this long for a reply.
_RESPONSE_TIMEOUT_NS = 100 * 10**6


class _PendingLink(NamedTuple):
    """A link that ends at `port`, and starts at a node that is not known yet."""

    address: Address
    port: Port
    in_ports: bytes
    now: Observation


class AddressResolver:
    """Maps the LIDs and directed paths of one capture to ports.

    A reply names only a LID or a path, so its attribute may have to wait until the node is known. Each capture needs
    its own resolver, since a path means something only from where it starts.
    """

    def __init__(self, state: FabricState, applier: AttributeApplier) -> None:
        self._state, self._applier = state, applier
        self._ports: dict[Address, Port] = {}
        self._pending_updates: dict[Address, list[tuple[AttributeUpdate, Observation]]] = defaultdict(list)
        # By the address of the unknown node that they start from.
        self._pending_links: dict[Address, list[_PendingLink]] = defaultdict(list)

    def find(self, address: Address) -> Port | None:
        """Return the port by which a MAD with this address arrives, if it is known."""
        if not address.path:
            by_lid = isinstance(address.start, int) and self._state.by_lid.get(address.start)
            return by_lid or self._ports.get(address)
        if port := self._ports.get(address):
            return port
        parent = self.find(address.parent)
        out = parent and parent.node.ports.get(address.path[-1])
        return out and out.peer

    def apply(self, update: AttributeUpdate, now: Observation) -> None:
        """Apply an attribute to its node, or keep it until the node is known."""
        address, attribute = update.address, update.attribute
        if isinstance(attribute, NodeInfoPart):
            if port := self._applier.apply_node_info(update, now):
                if not address.path and (known := self._ports.get(address)) and known.node is not port.node:
                    # Another node sends now, and its paths lead elsewhere.
                    self._ports = {each: at for each, at in self._ports.items() if each.start != address.start}
                self._bind(address, port, update.in_ports, now)
        elif isinstance(attribute, SMInfoPart) and (port := self._state.by_port_guid.get(attribute.guid)):
            # SMInfo has its port's GUID. Its path may start at another manager, which polls the local one.
            self._applier.apply(port, update, now)
        elif port := self.find(address):
            if address in self._pending_links or address in self._pending_updates:
                self._apply_pending(address, port)
            self._applier.apply(port, update, now)
        else:
            self._pending_updates[address].append((update, now))

    def invalidate(self, update: AttributeUpdate, now: Observation) -> None:
        if port := self.find(update.address):
            self._applier.invalidate(port, update, now)

    def _bind(self, address: Address, port: Port, in_ports: bytes, now: Observation) -> None:
        """Record that an address leads to `port`, add the last link of its path, and apply what was pending."""
        self._ports[address] = port
        if address.path and port.number:
            link = _PendingLink(address, port, in_ports, now)
            if parent := self.find(address.parent):
                self._connect(parent.node, link)
            else:
                self._pending_links[address.parent].append(link)
        self._apply_pending(address, port)

    def _connect(self, node: Node, link: _PendingLink) -> None:
        if out := self._state.ensure_port(node, link.address.path[-1], link.now):
            self._state.connect(out, link.port, link.now)

    def _apply_pending(self, address: Address, port: Port) -> None:
        for link in self._pending_links.pop(address, ()):
            self._connect(port.node, link)
        for update, seen in self._pending_updates.pop(address, ()):
            self._applier.apply(port, update, seen)

    def resolve_pending(self, sender_lids: set[int], *, may_add: bool) -> None:
        """Find the nodes whose NodeInfo is missing among the known ones. With `may_add`, add those not found."""
        # Paths before LIDs, because what came along a path may say who has the LID.
        pending = self._pending_updates | self._pending_links
        for address in sorted(pending, key=lambda each: (isinstance(each.start, int), len(each.path))):
            self._resolve(address, sender_lids, may_add=may_add)

    def _resolve(self, address: Address, sender_lids: set[int], *, may_add: bool) -> None:
        if not self.find(address) and (pending := self._get_first_pending(address)):
            in_ports, now = pending
            lid = self._guess_lid(address, sender_lids)
            node = self._find_known_node(address, lid) or (self._add_node(address, lid, now) if may_add else None)
            if node is None:
                return
            number = in_ports[-1] if in_ports else self._guess_lid_port(address, node)
            self._bind(address, self._state.ensure_port(node, number, now) or node._ensure_port(0), in_ports, now)
            if address.path:
                self._resolve(address.parent, sender_lids, may_add=may_add)
            if lid and not node.lids:
                lid_port = node._ensure_port(0) if node.type == "switch" else self._ports[address]
                self._state.set_lid(lid_port, lid, None, now)
        elif port := self.find(address):
            self._apply_pending(address, port)

    def _get_first_pending(self, address: Address) -> tuple[bytes, Observation] | None:
        """Return the input ports along the path and the time of the first reply that waits for this address."""
        for update, now in self._pending_updates.get(address, ()):
            return update.in_ports, now
        for link in self._pending_links.get(address, ()):
            return link.in_ports[:-1], link.now
        return None

    def _list_pending_updates(self, address: Address) -> list[AttributeUpdate]:
        return [update for update, _ in self._pending_updates.get(address, ())]

    def _guess_lid_port(self, address: Address, node: Node) -> int:
        """Return the number of the port that has the LID, for a node that was reached without a hop."""
        if node.type == "switch":
            return 0
        numbers = [link.address.path[-1] for link in self._pending_links.get(address, ())]
        return next(filter(None, [*numbers, *map(attributes.get_local_port, self._list_pending_updates(address))]), 0)

    def _guess_lid(self, address: Address, sender_lids: set[int]) -> int | None:
        if isinstance(address.start, int) and not address.path:
            return address.start
        if lid := next(filter(None, map(attributes.get_port_lid, self._list_pending_updates(address))), None):
            return lid
        if address.path:
            return None
        # A link does not carry what a node asks itself. The sender's LID is one that its neighbour forwards to it.
        for link in self._pending_links.get(address, ()):
            neighbour = link.port.node
            forwarded = {lid for lid, out in neighbour.forwarding_table.items() if out == link.port.number}
            for candidates in (forwarded, forwarded & sender_lids, forwarded & set(self._state.master_lids.values())):
                if len(candidates) == 1:
                    return min(candidates)
            if not forwarded and neighbour.type == "switch" and len(sender_lids) == 1 and not address.start:
                return min(sender_lids - set(neighbour.lids), default=None)
        return None

    def _find_known_node(self, address: Address, lid: int | None) -> Node | None:
        for link in self._pending_links.get(address, ()):
            if (peer := link.port.peer) and peer.number == link.address.path[-1]:
                return peer.node
        guids = map(attributes.get_sm_guid, self._list_pending_updates(address))
        ports = [self._state.by_port_guid.get(guid or 0) for guid in guids]
        return next((port.node for port in [*ports, self._state.by_lid.get(lid or 0)] if port), None)

    def _add_node(self, address: Address, lid: int | None, now: Observation) -> Node:
        is_on_a_path = address.path and address in self._pending_links
        is_switch = is_on_a_path or any(map(attributes.is_switch_attribute, self._list_pending_updates(address)))
        label = f"(LID {lid})" if lid else f"({address})" if address.path else "(sender)"
        return self._state.add_unidentified("switch" if is_switch else "unknown", label, now)


@dataclass(slots=True)
class _Query:
    mad: Mad
    target: Target
    now: Observation
    # Every frame that carried it.
    frames: list[FrameRef | None]


class MadMatcher:
    """Matches one capture's replies to its queries, and applies the replies and traps to the fabric's state."""

    def __init__(self, state: FabricState, applier: AttributeApplier, name: str) -> None:
        self._state, self._log, self.name = state, state.log, name
        self._parser, self._resolver = MadParser(state.log), AddressResolver(state, applier)
        self._open_queries: dict[bytes, _Query] = {}
        self._answered: OrderedDict[bytes, tuple[Mad, Updates]] = OrderedDict()
        self._refused: dict[tuple[str, str, str], list[tuple[Address, FrameRef | None]]] = defaultdict(list)
        self._sweep, self._sweep_starts, self._time_ns, self._order = object(), set[Address](), 0, 0
        # The far end of the captured link, as each path has it; and the LIDs that are in every LID-routed MAD.
        self._far_ends: set[Address] = set()
        self._constant_lids: set[int] | None = None
        self._has_management = self.has_replies = False
        self._last_reply_order = -1
        # Whether a reply has fit a query; and how many later ones fit none, because the capture missed their queries.
        self._has_matched, self.missed_queries = False, 0

    @property
    def open_tries(self) -> list[int]:
        """How often each unanswered query was sent."""
        return [len(query.frames) for query in self._open_queries.values()]

    def feed(self, mad: Mad, order: int) -> None:
        """Take the next MAD. `order` is its position among the MADs of all inputs."""
        self._has_management = True
        if mad.skip or mad.is_unchecked:
            self._parser.log_defects(mad)
            if mad.skip:
                return
        kind, addressing = mad.type.kind, mad.addressing
        if mad.starts_sweep:
            self._sweep = object()
        self._time_ns, self._order = mad.time_ns, order
        if not addressing.is_directed:
            lids = {addressing.node_lid, addressing.sender_lid}
            self._constant_lids = lids if self._constant_lids is None else lids & self._constant_lids
        target, now = self._parser.find_target(addressing), Observation(order, self._sweep, mad.frame)
        if kind == "reply":
            self._handle_reply(mad, target, now)
        elif kind == "trap":
            for update in extract_notice(mad):
                self._resolver.apply(update, now)
        elif query := self._open_queries.get(mad.transaction):
            query.frames.append(mad.frame)
        else:
            self._answered.pop(mad.transaction, None)
            self._open_queries[mad.transaction] = _Query(mad, target, now, [mad.frame])

    def _handle_reply(self, reply: Mad, target: Target, now: Observation) -> None:
        self.has_replies, about = True, reply.type
        if about.is_sa and not about.error:
            updates, is_segment = self._parser.extract_sa_records(reply)
        else:
            updates, is_segment = extract_attribute(reply, target), False
        if reply.query_type:
            self._answered.pop(reply.transaction, None)
        elif reply.transaction in self._answered and not is_segment:
            first, first_updates = self._answered[reply.transaction]
            if (first_updates, first.type.error) == (updates, about.error):
                self._log.add("reply.repeated", [now.frame])
                return
            if not first.type.error:
                facts = {"attribute": about.attribute_name, "address": target.address}
                self._log.add("reply.contradictory", [first.frame, now.frame], "two_replies", **facts)
                return
        if reply.may_be_repeated:
            self._answered[reply.transaction] = reply, updates
            if len(self._answered) > MAX_REMEMBERED_REPLIES:
                self._answered.popitem(last=False)
        self._last_reply_order = now.order
        query_type = reply.query_type
        if query := self._open_queries.pop(reply.transaction, None):
            if query_type:
                query.frames.append(FrameRef(reply.query_file, reply.query_number))
            if len(query.frames) > 1:
                self._log.add("query.retried", query.frames[1:])
            query_type = query.mad.type
        if query_type:
            self._has_matched, now.is_set_reply = True, query_type.kind == "set"
        elif self._has_matched and not is_segment:
            self.missed_queries += 1
        if target.far_end:
            self._far_ends.add(target.far_end)
        if not about.error:
            if target.may_start_sweep and isinstance(reply.attribute, NodeInfoPart):
                self._count_sweep_start(target.address)
                now.sweep = self._sweep
            for update in updates:
                self._resolver.apply(update, now)
        elif not about.is_sa:  # That the SA has no such record says nothing about the fabric.
            code = "set.refused" if now.is_set_reply and about.is_smp else "query.refused"
            self._refused[code, about.attribute_name, about.error].append((target.address, now.frame))

    def _count_sweep_start(self, address: Address) -> None:
        """Begin another sweep if this node, with which one may start, was asked for its NodeInfo before."""
        if address in self._sweep_starts:
            self._sweep, self._sweep_starts = object(), set()
        self._sweep_starts.add(address)

    def resolve_known_nodes(self) -> None:
        """After the last frame, apply what is still pending to nodes that are already known.

        Call it for every capture before `add_unknown_nodes`, since one capture may identify another's node.
        """
        self._answered.clear()
        for update, frame in self._parser.flush_open_tables():
            self._resolver.apply(update, Observation(self._order, self._sweep, frame))
        if not self.has_replies:
            for query in self._open_queries.values():
                for update in filter(attributes.is_fully_settable, extract_attribute(query.mad, query.target)):
                    self._resolver.apply(update, query.now)
        self._resolver.resolve_pending(self._constant_lids or set(), may_add=False)

    def add_unknown_nodes(self) -> None:
        """Add a node without a GUID for each unresolved address, and forget what unanswered Sets may have changed."""
        self._resolver.resolve_pending(self._constant_lids or set(), may_add=True)
        if self.has_replies:
            for query in self._open_queries.values():
                for update in extract_attribute(query.mad, query.target):
                    self._resolver.invalidate(update, query.now)

    def find_local_nodes(self) -> set[Node]:
        """Return the host on the captured link, or both ends if the link joins two switches."""
        local = set()
        for far_end in self._far_ends:
            addresses = [far_end.parent, far_end] if far_end.path else [far_end]
            ends = [port.node for address in addresses if (port := self._resolver.find(address))]
            adapters = [node for node in ends if node.type == "adapter"]
            hosts = adapters or [node for node in ends if node.type != "switch"]
            local.update(hosts[:1] or ends)
        if not local and len(self._constant_lids or ()) == 1:
            local = {port.node for lid in self._constant_lids or () if (port := self._state.by_lid.get(lid))}
        return local

    def log_findings(self) -> None:
        """Log refused and unanswered queries, or that the capture has only one direction or no management MADs."""
        if not self._has_management:
            self._log.add("capture.no_management", [], file=self.name)
        for (code, attribute, status), refusals in self._refused.items():
            names = tuple(dict.fromkeys(self._format_node(address) for address, _ in refusals))
            self._log.add(code, (frame for _, frame in refusals), attribute=attribute, status=status, items=names)
        unanswered = defaultdict(list)
        for query in self._open_queries.values():
            unanswered[query.target.address].append(query)
        if len(unanswered) > 1 and not self.has_replies:
            frames = (query.now.frame for query in self._open_queries.values())
            self._log.add("capture.one_way", frames, file=self.name, queries=len(self._open_queries))
            return
        for address, queries in unanswered.items():
            asked = (
                f"{'Set' if each.mad.type.kind == 'set' else 'Get'} {each.mad.type.attribute_name}" for each in queries
            )
            variant, facts = self._locate_target(queries[0])
            facts |= {"items": tuple(dict.fromkeys(asked)), "ns_to_end": self._measure_time_to_end(queries[0])}
            frames = (frame for query in queries for frame in query.frames)
            self._log.add("query.unanswered", frames, variant, address=address, **facts)

    def _measure_time_to_end(self, query: _Query) -> int | None:
        """Return the nanoseconds from a query to the last MAD, if the capture may have ended before the reply."""
        is_last = self._last_reply_order < query.now.order
        left = self._time_ns - query.mad.time_ns
        return left if is_last and len(query.frames) == 1 and 0 <= left < _RESPONSE_TIMEOUT_NS else None

    def _format_node(self, address: Address) -> str:
        return str(port.node if (port := self._resolver.find(address)) else address)

    def _locate_target(self, query: _Query) -> tuple[str, dict[str, Hashable]]:
        """Return the variant and facts of `query.unanswered` for the known part of the query's route."""
        address, addressing = query.target.address, query.mad.addressing
        if port := self._resolver.find(address):
            return "known_node", {"node": port.node if port.node.name or port.node.guid is not None else None}
        if not address.path:
            source = not addressing.is_directed and self._state.by_lid.get(addressing.sender_lid)
            if not (source and isinstance(address.start, int)):
                return "unknown_node", {}
            hops, _, reason = trace_route(source, address.start, None)
            return "unknown_lid", {"node": str(hops[-1].in_port.node if hops else source.node), "reason": reason}
        while address.path:
            number, address = address.path[-1], address.parent
            if port := self._resolver.find(address):
                out = port.node.ports.get(number)
                return "partly_known_path", {"node": str(port.node), "port": number, "state": out and out.state}
        return "unknown_path", {}
