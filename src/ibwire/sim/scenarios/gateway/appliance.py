"""A gateway appliance: its adapters, which forward packets, and its part in electing the domain's master."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import count
from typing import NamedTuple

from ibwire.codec.packet import Packet
from ibwire.craft import management
from ibwire.craft.gateway.forwarding import BROADCAST_MAC
from ibwire.gateway import to_ethernet
from ibwire.headers import LRH, UDP, Ethernet, GUIDInfoRecord, IPv4, Method
from ibwire.sim.headers import GID_COUNT, KEEPALIVE_PORT, NO_OWNER, Keepalive, KeepaliveType
from ibwire.sim.network import Node, Port, SimPacket
from ibwire.sim.scenarios.gateway.addresses import (
    ADAPTER_COUNT,
    DOMAIN_MAC,
    FUNCTION_BY_GUID,
    FUNCTION_BY_LID,
    SERVER_MAC,
    SM_LID,
    VIRTUAL_FUNCTIONS,
    AdapterID,
    Partition,
    choose_function,
    make_management_ip,
    make_management_mac,
    make_system_guid,
    rebalance_gids,
)
from ibwire.sim.scenarios.gateway.ethernet import EthernetSwitch, LACPPort
from ibwire.sim.scenarios.gateway.history import History, MasterTerm
from ibwire.sim.scenarios.gateway.infiniband import (
    ARP_REQUEST,
    InfiniBandSwitch,
    IPoIBSender,
    Neighbour,
    get_arp_sender,
)
from ibwire.sim.scenarios.gateway.settings import Fault, Settings
from ibwire.sim.simulation import NS, SECOND, US

_GUIDS_PER_BLOCK = 8
# In a GUIDInfoRecord's component mask: the bits of its LID and block, and the position of its first GUID.
_LID_AND_BLOCK, _FIRST_GUID = 0b11, 4
_HOLD_DOWN = 10_000 * US


class Domain(NamedTuple):
    """What all the appliances of a gateway share."""

    settings: Settings
    ib_switch: InfiniBandSwitch
    ethernet_switch: EthernetSwitch
    history: History


class GatewayAdapter(Node):
    """An adapter that routes between its InfiniBand and Ethernet ports, for the GIDs that it serves."""

    def __init__(self, adapter_id: AdapterID, domain: Domain) -> None:
        settings, ib_switch, ethernet_switch, history = domain
        super().__init__(ib_switch.simulation, str(adapter_id))
        self.id, self._spread, self._history = adapter_id, settings.spread, history
        self._partitions = {each.p_key: each for each in settings.partitions}
        self.infiniband = ib_switch.attach(self, adapter_id.lid, settings.partitions)
        self.ethernet = ethernet_switch.attach_to_lag(self)
        self.lacp = LACPPort(self.ethernet, DOMAIN_MAC, adapter_id.lid, is_enabled=False)
        self._sender, self._transaction_ids = IPoIBSender(self.infiniband), count(adapter_id.lid << 16)
        # The GIDs that the master gave it, and those of them that the SM has confirmed.
        self._assigned_gids: list[int] = []
        self.gids: list[int] = []
        self._arp_cache: dict[str, Neighbour] = {}
        # By the IP address of each unresolved host: its queued packets, and the time of the last ARP request.
        self._waiting = defaultdict[str, list[Packet]](list)
        self._arp_times: dict[str, int] = {}

    @property
    def is_active(self) -> bool:
        return self.infiniband.is_up and self.ethernet.is_up

    def assign_gids(self, gids: Iterable[int]) -> None:
        """Give up all GIDs but these, and register any new ones with the SM."""
        before, self._assigned_gids = self._assigned_gids, list(gids) if self.is_active else []
        self._set_served_gids([gid for gid in self.gids if gid in self._assigned_gids])
        if set(self._assigned_gids) - set(before):
            self._register_guids()

    def clear_arp_state(self) -> None:
        for table in (self._arp_cache, self._waiting, self._arp_times):
            table.clear()

    def _set_served_gids(self, gids: list[int]) -> None:
        for gid in sorted(set(self.gids) ^ set(gids)):
            (self._history.record_gain if gid in gids else self._history.record_loss)(self.id, gid)
        self.gids = gids
        # With no virtual function it has nothing to send from, so it stays out of the LAG.
        self.lacp.set_enabled(bool(gids))

    def _register_guids(self) -> None:
        """Register the assigned GIDs with the SM as the port's alias GUIDs, from the second block on."""
        for block, at in enumerate(range(0, len(self._assigned_gids), _GUIDS_PER_BLOCK), 1):
            guids = [VIRTUAL_FUNCTIONS[gid].gid.guid for gid in self._assigned_gids[at : at + _GUIDS_PER_BLOCK]]
            unused = [0] * (_GUIDS_PER_BLOCK - len(guids))
            request = management.request(
                GUIDInfoRecord(lid=self.id.lid, block=block, guids=(*guids, *unused)),
                Method.SET,
                over=LRH(slid=self.id.lid, dlid=SM_LID),
                component_mask=_LID_AND_BLOCK | ((1 << len(guids)) - 1) << _FIRST_GUID,
                transaction_id=next(self._transaction_ids),
            )
            self.infiniband.send_decoded(request)

    def receive(self, received: SimPacket, port: Port) -> None:
        packet = received.build()
        if packet.lacp:
            self.lacp.receive(packet.lacp)
        elif port is self.ethernet:
            self._forward_to_infiniband(packet)
        elif record := packet.guid_info_record:
            confirmed = {FUNCTION_BY_GUID[guid] for guid in record.guids if guid}
            self._set_served_gids([gid for gid in self._assigned_gids if gid in self.gids or gid in confirmed])
        elif packet.arp:
            self._on_arp(packet, self._partitions[packet.bth.p_key])
        elif (gid := FUNCTION_BY_LID[packet.lrh.dlid]) in self.gids and self.lacp.is_distributing:
            self._history.to_ethernet[self.id, gid] += 1
            self.ethernet.send_decoded(to_ethernet(packet, src=DOMAIN_MAC, dst=SERVER_MAC, decrement_ttl=True))

    def _on_arp(self, packet: Packet, partition: Partition) -> None:
        arp = packet.arp
        self._arp_cache[arp.sender_ip] = get_arp_sender(packet)
        is_for_gateway = arp.operation == ARP_REQUEST and arp.target_ip == partition.gateway_ip
        if is_for_gateway and (gid := choose_function(self._spread, arp.sender_ip, GID_COUNT)) in self.gids:
            self._sender.send_arp_reply(partition, VIRTUAL_FUNCTIONS[gid], packet)
        for held in self._waiting.pop(arp.sender_ip, ()):
            self._forward_to_infiniband(held)

    def _forward_to_infiniband(self, packet: Packet) -> None:
        if not self.gids:
            return
        ip, now = packet.ipv4.dst, self.simulation.now
        partition = next(each for each in self._partitions.values() if each.contains(ip))
        gid = self.gids[choose_function(self._spread, ip, len(self.gids))]
        if ip in self._arp_cache:
            self._history.to_infiniband[self.id, gid] += 1
            self._sender.send(packet, partition, VIRTUAL_FUNCTIONS[gid], self._arp_cache[ip], is_routed=True)
            return
        if ip not in self._arp_times or now - self._arp_times[ip] >= SECOND:
            # Ask from the appliance's own IP address. From the gateway's, the host would learn another GID for it.
            own_ip = partition.make_appliance_ip(self.id.appliance)
            self._sender.send_arp_request(partition, VIRTUAL_FUNCTIONS[gid], own_ip, ip)
            self._arp_times[ip], self._waiting[ip] = now, []
        self._waiting[ip].append(packet)


def _get_election_rank(member: Keepalive) -> tuple[int, int]:
    return member.priority, member.system_guid


class DomainMember:
    """An appliance's keepalives, elections and assignment of GIDs, from when it starts until it fails.

    A member without a master broadcasts a bid, which all others answer. If no master answers and no member outranks
    it, it becomes master. A master stays in place until it fails or resigns.
    """

    def __init__(self, appliance: Appliance) -> None:
        settings, history = appliance.domain.settings, appliance.domain.history
        self._appliance, self._simulation, self._history = appliance, appliance.simulation, history
        self._interval, self._timeout = settings.keepalive_interval_ns * NS, settings.keepalive_timeout_ns * NS
        # A master waits this long before it advertises. That batches changes, and lets the GUID registrations which
        # follow one advertisement reach the SM before those of the next.
        self._hold_down = _HOLD_DOWN + 4 * settings.ethernet_cable.delay
        self.master: int | None = None
        self._term: MasterTerm | None = None
        self._owners = (NO_OWNER,) * GID_COUNT
        self._peers: dict[int, Keepalive] = {}
        self._timers: dict[Hashable, object] = {}
        phase = self._simulation.create_rng(appliance.name).randrange(settings.keepalive_interval_ns) * NS
        self._set_timer("bid", 0, self._start_election)
        self._set_timer("tick", 3 * self._hold_down + phase, self._on_keepalive_timer)

    def stop(self) -> None:
        self._step_down("failed")
        self._timers.clear()

    def on_local_change(self) -> None:
        """Tell the domain at once that this appliance's ports or priority changed."""
        if self._term and not self._appliance.priority:
            self._simulation.log("resigned", self._appliance.name)
            self._step_down("resigned")
        self._announce()

    def on_keepalive(self, peer: Keepalive) -> None:
        number = peer.appliance
        previous, self._peers[number] = self._peers.get(number), peer
        self._set_timer(number, self._timeout, lambda: self._on_timeout(number))
        if peer.kind == KeepaliveType.MASTER:
            self._follow(peer)
        elif self._term:
            if peer.kind == KeepaliveType.BID or not previous or previous.port_mask != peer.port_mask:
                self._announce()
        else:
            if not any(self._owners):
                # This member has just started. If it wins the election, the GIDs should stay where they are.
                self._owners = peer.owners
            if number == self.master:
                self._start_election()
            elif peer.kind == KeepaliveType.BID:
                self._send_keepalive(KeepaliveType.MEMBER, number)

    def _on_keepalive_timer(self) -> None:
        self._set_timer("tick", self._interval, self._on_keepalive_timer)
        self._announce()

    def _announce(self) -> None:
        """Send the keepalive for this member's role: a bid, a report to the master, or the master's advertisement."""
        if self.master is None:
            self._start_election()
        elif not self._term:
            self._send_keepalive(KeepaliveType.MEMBER, self.master)
        elif "advertise" not in self._timers:
            self._set_timer("advertise", self._hold_down, self._advertise)

    def _on_timeout(self, number: int) -> None:
        if self._peers.pop(number, None) and (self._term or number == self.master):
            self._simulation.log("timeout", self._appliance.name, f"gw{number} is silent")
            (self._announce if self._term else self._start_election)()

    def _start_election(self) -> None:
        self.master = None
        self._peers.clear()
        self._send_keepalive(KeepaliveType.BID)
        # Long enough for a master to answer.
        self._set_timer("bid", 2 * self._hold_down, self._finish_election)

    def _finish_election(self) -> None:
        own = self._build_keepalive(KeepaliveType.BID)
        if own.priority and all(_get_election_rank(peer) < _get_election_rank(own) for peer in self._peers.values()):
            self.master, self._term = own.appliance, self._history.record_election(own.appliance, own.priority)
            self._announce()

    def _follow(self, master: Keepalive) -> None:
        self._step_down("yielded")
        self._timers.pop("bid", None)
        self._owners = master.owners
        self._appliance.assign_gids(self._owners)
        if self.master != master.appliance:
            self.master = master.appliance
            self._announce()

    def _step_down(self, reason: str) -> None:
        if self._term:
            self._term.stop, self._term.ending = self._simulation.now, reason
            self._term = self.master = None
            self._timers.pop("advertise", None)

    def _advertise(self) -> None:
        """As master, spread the GIDs over all active ports and broadcast the result."""
        members = [self._build_keepalive(KeepaliveType.MASTER), *self._peers.values()]
        ports = [
            AdapterID(member.appliance, bit + 1).lid
            for member in members
            for bit in range(ADAPTER_COUNT)
            if member.port_mask >> bit & 1
        ]
        self._owners = rebalance_gids(self._owners, sorted(ports))
        self._send_keepalive(KeepaliveType.MASTER)
        self._appliance.assign_gids(self._owners)

    def _build_keepalive(self, kind: KeepaliveType) -> Keepalive:
        appliance = self._appliance
        mask = sum(adapter.is_active << bit for bit, adapter in enumerate(appliance.adapters))
        return Keepalive(
            kind=kind,
            appliance=appliance.number,
            priority=appliance.priority,
            active_ports=mask.bit_count(),
            port_mask=mask,
            system_guid=make_system_guid(appliance.number),
            owners=self._owners,
        )

    def _send_keepalive(self, kind: KeepaliveType, to: int | None = None) -> None:
        self._appliance.send_keepalive(self._build_keepalive(kind), to)

    def _set_timer(self, name: Hashable, delay: int, action: Callable[[], None]) -> None:
        """Start a timer, replacing any other of that name."""
        self._timers[name] = token = object()

        def fire() -> None:
            if self._timers.get(name) is token:
                del self._timers[name]
                action()

        self._simulation.schedule(delay, fire)


class Appliance(Node):
    """One gateway chassis: eight adapters and a management port."""

    def __init__(self, number: int, domain: Domain) -> None:
        super().__init__(domain.ib_switch.simulation, f"gw{number}")
        self.number, self.priority, self.domain = number, domain.settings.get_priority(number), domain
        self.management = domain.ethernet_switch.attach(self, make_management_mac(number))
        self.adapters = [GatewayAdapter(AdapterID(number, at + 1), domain) for at in range(ADAPTER_COUNT)]
        # The names of the ports that have failed. None stands for the whole appliance.
        self._failed: set[str | None] = set()
        self.member: DomainMember | None = DomainMember(self)

    def receive(self, received: SimPacket, port: Port) -> None:
        assert self.member
        self.member.on_keepalive(received.build().keepalive)

    def send_keepalive(self, keepalive: Keepalive, to: int | None) -> None:
        """Send a keepalive to appliance number `to`, or broadcast it for None."""
        frame = Ethernet(src=make_management_mac(self.number), dst=make_management_mac(to) if to else BROADCAST_MAC)
        ip = IPv4(src=make_management_ip(self.number), dst=make_management_ip(to))
        self.management.send_decoded(frame / ip / UDP(src_port=KEEPALIVE_PORT) / keepalive)

    def assign_gids(self, owners: Sequence[int]) -> None:
        for adapter in self.adapters:
            adapter.assign_gids(gid for gid, owner in enumerate(owners) if owner == adapter.id.lid)

    def apply_fault(self, fault: Fault) -> None:
        if fault.priority is not None:
            self.priority = fault.priority
        elif fault.action == "fail":
            self._failed.add(fault.port)
        else:
            self._failed.discard(fault.port)
        self._update_links()
        if None not in self._failed:
            if self.member:
                self.member.on_local_change()
            else:
                self.member = DomainMember(self)
        elif self.member:
            self.member.stop()
            self.member = None
            for adapter in self.adapters:
                adapter.clear_arp_state()

    def _update_links(self) -> None:
        self._update_link(self.management, None)
        for adapter in self.adapters:
            self._update_link(adapter.infiniband, f"ib{adapter.id.adapter}")
            if self._update_link(adapter.ethernet, f"eth{adapter.id.adapter}"):
                adapter.lacp.on_link_change()
                self.domain.ethernet_switch.lag[adapter.ethernet.peer].on_link_change()
            if not adapter.is_active:
                adapter.assign_gids(())

    def _update_link(self, port: Port, name: str | None) -> bool:
        """Set both ends of a link up or down at once, and return whether it changed."""
        was_up = port.is_up
        port.is_up = port.peer.is_up = not self._failed & {None, name}
        return port.is_up != was_up
