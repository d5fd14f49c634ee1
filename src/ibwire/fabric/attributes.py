"""How each management attribute (NodeInfo, PortInfo, SwitchInfo and so on) changes the fabric's state."""

from collections import defaultdict
from collections.abc import Hashable
from functools import cache, lru_cache
from typing import Literal

from ibwire.codec.packet import Header
from ibwire.fabric.mads import AttributeUpdate
from ibwire.fabric.model import Node, NodeType, Port, SubnetManager
from ibwire.fabric.state import FabricState, Observation
from ibwire.headers import (
    LinearForwarding,
    LinkRecord,
    MellanoxPortInfo,
    Notice,
    PortCounters,
    PortCountersExtended,
    PortState,
    SMState,
    SwitchInfo,
    TrapChange,
    TrapSystemImage,
)
from ibwire.headers import NodeType as NodeTypeCode
from ibwire.headers.management.counters import ALL_PORTS, HEALTH_COUNTERS
from ibwire.headers.management.nodes import NodeDescriptionPart, NodeInfoPart, SMInfoPart, SwitchInfoPart
from ibwire.headers.management.notices import TRAPS
from ibwire.headers.management.ports import IS_SM, MELLANOX_SPEEDS, PortInfoPart
from ibwire.headers.management.tables import LinearForwardingPart, PKeyTablePart
from ibwire.values import GUID, LID, Grade, LinkRate, PKey

_TYPES: dict[int, NodeType] = {
    NodeTypeCode.ADAPTER: "adapter",
    NodeTypeCode.SWITCH: "switch",
    NodeTypeCode.ROUTER: "router",
}
_UP_STATES: dict[int, Literal["initialize", "armed", "active"]] = {
    PortState.INITIALIZE: "initialize",
    PortState.ARMED: "armed",
    PortState.ACTIVE: "active",
}
_SM_STATES: dict[int, Literal["master", "standby", "discovering", "inactive"]] = {
    SMState.MASTER: "master",
    SMState.STANDBY: "standby",
    SMState.DISCOVERING: "discovering",
    SMState.INACTIVE: "inactive",
}
_COUNTERS = (*HEALTH_COUNTERS, "transmit_data", "receive_data", "transmit_packets", "receive_packets")
_LATENCY_UNIT_NS, _LATENCY_UNKNOWN = 4, 0xFFFFFF
_MAX_CACHED_RATES = 256

_Rates = tuple[LinkRate | None, frozenset[LinkRate]]


class AttributeApplier:
    """Applies attributes to a `FabricState`, once it is known which node each describes."""

    def __init__(self, state: FabricState) -> None:
        self._state = state
        # When each attribute was last applied: an update that had to wait must not undo a later one.
        self._latest = defaultdict[tuple[Port, type], dict[int, int]](dict)
        self._port0_infos: dict[Node, PortInfoPart] = {}
        self._rates: dict[Hashable, _Rates] = {}
        self._is_fdr10: dict[Port, bool] = {}
        self._pending_links: list[tuple[Port, LinkRecord, Observation]] = []

    def apply_node_info(self, update: AttributeUpdate, now: Observation) -> Port | None:
        """Add or update the node that a NodeInfo describes. Return the port by which the query reached it."""
        info, state, address = update.attribute, self._state, update.address
        assert isinstance(info, NodeInfoPart)
        node_type = _TYPES.get(info.node_type)
        if not (info.node_guid and node_type):
            state.log_contradiction(now, "bad_node_info", address=address)
            return None
        node = state.ensure_node(info.node_guid, node_type, info.port_count, now)
        port = (
            state.ensure_port(node, info.local_port, now)
            if address.path or node.type != "switch"
            else node._ensure_port(0)
        )
        if port is None or node.type != node_type:
            return None
        if info.system_image_guid != node.system_guid:
            node.system_guid = GUID(info.system_image_guid) or None
        node.vendor_id, node.device_id, node._partition_cap = info.vendor_id, info.device_id, info.partition_cap
        state.set_port_guid(own := _get_lid_port(port), info.port_guid)
        # While its LMC is not known, a second LID may be another of the same port's.
        has_reliable_lid = not address.path and (own.lid is None or own.lmc is not None)
        if has_reliable_lid and isinstance(lid := address.start, int) and lid not in own.lids:
            state.set_lid(own, lid, own.lmc, now)
        self.apply(port, update, now)
        return port

    def apply(self, reached: Port, update: AttributeUpdate, now: Observation) -> None:
        """Apply an attribute to the node that the query entered by the port `reached`."""
        state, node, attribute = self._state, reached.node, update.attribute
        if now.order >= state.last_seen.get(node, 0):
            state.last_seen[node] = now.order
        if update.details is None:
            state.answered.add(node)
        if not (port := self._find_described_port(reached, update, now)):
            return
        # The most frequent come first.
        match attribute:
            case LinearForwardingPart():
                if not self._is_stale(port, update, now) and node.type == "switch":
                    state.set_lft_block(node, update.block, _get_lft_block(attribute), now)
            case PortInfoPart():
                if not self._is_stale(port, update, now):
                    self._apply_port_info(port, attribute, now)
            case Notice():
                self._log_trap(node, attribute, update.details, now)
            case PortCounters() | PortCountersExtended():
                is_basic = isinstance(attribute, PortCounters)
                for name in _COUNTERS:
                    state.set_counter(port, name, getattr(attribute, name), now, is_basic=is_basic)
            case LinkRecord() if not self._apply_link_record(port, attribute, now):
                self._pending_links.append((port, attribute, now))
            case _ if self._is_stale(port, update, now):
                pass
            case NodeDescriptionPart() if attribute.description:
                state.set_name(node, str(attribute.description), now)
            case MellanoxPortInfo():
                self._is_fdr10[port] = attribute.speed_active in MELLANOX_SPEEDS
            case SwitchInfoPart():
                node._top_lid, node._has_enhanced_port0 = attribute.linear_top, bool(attribute.enhanced_port0)
                state.lft_tops_seen[node] = now
            case PKeyTablePart():
                port._p_key_blocks[update.block] = _select_valid_p_keys(attribute)
            case SMInfoPart():
                if not port.guid:
                    state.set_port_guid(port, attribute.guid)
                state.set_manager(SubnetManager(port, _SM_STATES.get(attribute.state), attribute.priority), now)

    def invalidate(self, reached: Port, update: AttributeUpdate, now: Observation) -> None:
        """Forget the routing state that an unanswered Set would have changed, since the Set may have worked."""
        node, attribute = reached.node, update.attribute
        if not isinstance(attribute, SwitchInfo | LinearForwarding):
            return
        if self._is_stale(_get_lid_port(reached), update, now):
            return
        if isinstance(attribute, SwitchInfo):
            if attribute.linear_top != node._top_lid:
                node._top_lid = None
        elif node._lft_blocks.get(update.block) not in (None, _get_lft_block(attribute)):
            del node._lft_blocks[update.block], self._state.lft_blocks_seen[node][update.block]

    def drop_outdated_lft_tops(self) -> None:
        """Forget each LinearFDBTop that is below a port's LID, unless it was seen after the table's entries.

        A subnet manager raises the top and then fills the table, so an earlier low top is out of date.
        """
        highest = max(self._state.by_lid, default=0)
        for switch, seen in self._state.lft_tops_seen.items():
            filled = max(
                (each.order for each in self._state.lft_blocks_seen.get(switch, {}).values()), default=seen.order
            )
            if (switch._top_lid or 0) < max(highest, 1) and seen.order <= filled:
                switch._top_lid = None

    def _find_described_port(self, reached: Port, update: AttributeUpdate, now: Observation) -> Port | None:
        node, number, attribute = reached.node, update.port, update.attribute
        if number == ALL_PORTS and isinstance(attribute, PortCounters | PortCountersExtended):
            return self._state.ensure_all_ports(node)
        if node.type in ("adapter", "router") and isinstance(attribute, PKeyTablePart):
            return reached
        return self._state.ensure_port(node, number, now) if number else _get_lid_port(reached)

    def _is_stale(self, port: Port, update: AttributeUpdate, now: Observation) -> bool:
        """Return whether a later value of this attribute was applied already. If not, note this one's order."""
        latest = self._latest[port, type(update.attribute)]
        if latest.get(update.block, 0) > now.order:
            return True
        latest[update.block] = now.order
        return False

    def _apply_port_info(self, port: Port, info: PortInfoPart, now: Observation) -> None:
        state, node, port_state = self._state, port.node, info.state
        port._frame = now.frame
        if node.type != "switch" or not port.number:
            state.set_lid(port, info.lid, info.lmc, now)
            if port_state != PortState.DOWN:
                state.set_master_lid(port, info.master_sm_lid, now)
            if info.capability_mask & IS_SM:
                state.managers.setdefault(port, SubnetManager(port, None))
            elif port_state and info.capability_mask and (manager := state.managers.get(port)):
                state.set_manager(SubnetManager(port, "inactive", manager.priority), now)
        if not port.number:
            self._port0_infos[node] = info
        elif port_state == PortState.DOWN:
            state.set_down(port, now)
        elif port_state in _UP_STATES:
            rate, port.supported_rates = self._read_rates(info, self._port0_infos.get(node))
            if info.round_trip_latency not in (0, _LATENCY_UNKNOWN):
                port._round_trip_ns = info.round_trip_latency * _LATENCY_UNIT_NS
            # PortInfo cannot tell FDR10 from QDR.
            if rate and not (port.rate and port.rate == _as_fdr10(rate) and self._is_fdr10.get(port, True)):
                state.set_rate(port, rate, now)
            state.set_up(port, _UP_STATES[port_state])

    def _read_rates(self, info: PortInfoPart, port0: PortInfoPart | None) -> _Rates:
        """Return a port's active rate and its supported ones. Most ports of a switch have the same PortInfo."""
        if not (rates := self._rates.get(key := (info._values, port0 and port0._values))):
            if len(self._rates) >= _MAX_CACHED_RATES:
                self._rates.clear()
            widths, grades = info.supported(port0)
            rates = self._rates[key] = _share_rate(info.rate(port0)), _combine_rates(tuple(widths), tuple(grades))
        return rates

    def _log_trap(self, node: Node, notice: Notice, details: Header | None, now: Observation) -> None:
        code = "trap.routine" if isinstance(details, TrapChange | TrapSystemImage) else "trap.sent"
        facts = {"number": notice.trap_number, "name": TRAPS.get(notice.trap_number or 0)}
        vendor = None if notice.is_generic else notice.producer
        self._state.log.add(code, [now.frame], node=node, vendor=vendor, details=details and details.summary(), **facts)

    def _apply_link_record(self, port: Port, record: LinkRecord, now: Observation) -> bool:
        """Add the link of an SA LinkRecord. Return False if the node at the far end is not known yet."""
        self._state.listed_by_sa.add(port.node)
        other = self._state.by_lid.get(record.to_lid)
        if other and (far := self._state.ensure_port(other.node, record.to_port, now)):
            self._state.connect(port, far, now, is_two_way=False)
        return other is not None

    def finish(self) -> None:
        """Add the LinkRecords whose far end was not known, and correct QDR to FDR10 where an end reported it."""
        state = self._state
        for port, record, now in self._pending_links:
            if record.to_lid not in state.by_lid and LID(record.to_lid).kind == "unicast":
                node = state.add_unidentified("unknown", f"(LID {record.to_lid})", now)
                state.set_lid(node._ensure_port(0), record.to_lid, None, now)
            self._apply_link_record(port, record, now)
        for port, is_fdr10 in self._is_fdr10.items():
            port.rate = port.rate and (_as_fdr10(port.rate) if is_fdr10 else port.rate)
        for port in (port for node in state.nodes for port in node.ports.values()):
            if port.rate and (peer := port.peer) and peer.rate is not port.rate and peer.rate == _as_fdr10(port.rate):
                port.rate = peer.rate


def _get_lid_port(port: Port) -> Port:
    """Return the port that holds this one's LID and GUID: port 0 on a switch, and otherwise itself."""
    node = port.node
    return (node.ports.get(0) or node._ensure_port(0)) if node.type == "switch" else port


def _get_lft_block(attribute: LinearForwardingPart) -> bytes:
    """Return the attribute's `ports` as they are on the wire."""
    block: bytes = attribute._values[attribute._spec.fields["ports"].index]
    return block


def _as_fdr10(rate: LinkRate) -> LinkRate:
    return LinkRate(rate.width, Grade.FDR10) if rate.grade is Grade.QDR else rate


@cache
def _share_rate(rate: LinkRate | None) -> LinkRate | None:
    """Return one object for all equal rates, which makes them quick to compare."""
    return rate


@lru_cache(maxsize=256)
def _combine_rates(widths: tuple[int, ...], grades: tuple[Grade, ...]) -> frozenset[LinkRate]:
    return frozenset(LinkRate(width, grade) for width in widths for grade in grades)


@lru_cache(maxsize=256)
def _select_valid_p_keys(table: PKeyTablePart) -> tuple[PKey, ...]:
    return tuple(key for key in map(PKey, table.p_keys) if key.is_valid)


# What an update shows about a node whose NodeInfo is missing.


def is_switch_attribute(update: AttributeUpdate) -> bool:
    attribute = update.attribute
    if isinstance(attribute, Notice):
        return bool(attribute.is_generic) and attribute.producer == NodeTypeCode.SWITCH
    return isinstance(attribute, SwitchInfoPart | LinearForwardingPart)


def get_port_lid(update: AttributeUpdate) -> int | None:
    info = update.attribute
    return info.lid if isinstance(info, PortInfoPart) and LID(info.lid).kind == "unicast" else None


def get_local_port(update: AttributeUpdate) -> int | None:
    return update.attribute.local_port if isinstance(update.attribute, PortInfoPart) else None


def get_sm_guid(update: AttributeUpdate) -> int | None:
    return update.attribute.guid if isinstance(update.attribute, SMInfoPart) else None


def is_fully_settable(update: AttributeUpdate) -> bool:
    """Return whether a Set gives all of the attribute. In PortInfo, most fields are read-only."""
    return isinstance(update.attribute, LinearForwardingPart | PKeyTablePart | SwitchInfoPart)
