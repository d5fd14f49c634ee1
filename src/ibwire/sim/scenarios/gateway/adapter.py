"""An adapter, which routes between its two ports for the virtual functions that it holds."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import count

from ibwire.codec.packet import Packet
from ibwire.craft import management
from ibwire.gateway import to_ethernet
from ibwire.headers import LRH, GUIDInfoRecord, Method
from ibwire.sim.engine.parcels import Parcel
from ibwire.sim.engine.ports import Node, Port
from ibwire.sim.engine.simulation import SECOND
from ibwire.sim.headers.keepalive import GIDS
from ibwire.sim.scenarios.gateway.addresses import DOMAIN_MAC, FUNCTIONS, SERVER_MAC, SM_LID, Partition, Slot
from ibwire.sim.scenarios.gateway.ethernet import EthernetSwitch
from ibwire.sim.scenarios.gateway.lacp import Lacp
from ibwire.sim.scenarios.gateway.ledger import Ledger
from ibwire.sim.scenarios.gateway.settings import Settings
from ibwire.sim.scenarios.gateway.spreading import choose
from ibwire.sim.scenarios.gateway.subnet import InfiniBandSwitch
from ibwire.sim.scenarios.gateway.wire import ARP_REQUEST, IPoIBSender, Neighbour, send, sender_of

_GUIDS_IN_A_BLOCK = 8
# A GUIDInfoRecord's LID and block, and the first of its GUIDs.
_LID_AND_BLOCK, _FIRST_GUID = 0b11, 4
_AT_LID = {each.lid: number for number, each in enumerate(FUNCTIONS)}


class Adapter(Node):
    def __init__(
        self, slot: Slot, subnet: InfiniBandSwitch, network: EthernetSwitch, settings: Settings, ledger: Ledger
    ) -> None:
        super().__init__(subnet.simulation, str(slot))
        self.slot, self._spread, self._ledger = slot, settings.spread, ledger
        self._partitions = {each.p_key: each for each in settings.partitions}
        self.infiniband = subnet.attach(self, slot.code, settings.partitions)
        self.ethernet = network.attach_to_lag(self)
        self.lacp = Lacp(self.ethernet, DOMAIN_MAC, slot.code, is_willing=False)
        self._sender, self._transactions = IPoIBSender(self.infiniband), count(slot.code << 16)
        # The GIDs that the master gave it, and those of them that the SM has confirmed.
        self._given: list[int] = []
        self.gids: list[int] = []
        self._hosts: dict[str, Neighbour] = {}
        # For hosts that it has no address of: their packets, and when it last asked.
        self._waiting = defaultdict[str, list[Packet]](list)
        self._asked: dict[str, int] = {}

    @property
    def is_active(self) -> bool:
        return self.infiniband.is_up and self.ethernet.is_up

    def take(self, gids: Iterable[int]) -> None:
        """Serve these and no others."""
        before, self._given = self._given, list(gids) if self.is_active else []
        self._hold([gid for gid in self.gids if gid in self._given])
        if set(self._given) - set(before):
            self._claim()

    def forget(self) -> None:
        """What a loss of power takes."""
        for table in (self._hosts, self._waiting, self._asked):
            table.clear()

    def _hold(self, gids: list[int]) -> None:
        for gid in sorted(set(self.gids) ^ set(gids)):
            (self._ledger.gained if gid in gids else self._ledger.lost)(self.slot, gid)
        self.gids = gids
        # With no virtual function it has nothing to send from, so it stays out of the LAG.
        self.lacp.be_willing(bool(gids))

    def _claim(self) -> None:
        """As alias GUIDs of its port, from the second block on."""
        for block, at in enumerate(range(0, len(self._given), _GUIDS_IN_A_BLOCK), 1):
            guids = [FUNCTIONS[gid].gid.guid for gid in self._given[at : at + _GUIDS_IN_A_BLOCK]]
            unused = [0] * (_GUIDS_IN_A_BLOCK - len(guids))
            claim = management.request(
                GUIDInfoRecord(lid=self.slot.code, block=block, guids=(*guids, *unused)),
                Method.SET,
                over=LRH(slid=self.slot.code, dlid=SM_LID),
                component_mask=_LID_AND_BLOCK | ((1 << len(guids)) - 1) << _FIRST_GUID,
                transaction_id=next(self._transactions),
            )
            send(self.infiniband, claim)

    def receive(self, parcel: Parcel, port: Port) -> None:
        packet = parcel.packet()
        if packet.lacp:
            self.lacp.hear(packet.lacp)
        elif port is self.ethernet:
            self._to_infiniband(packet)
        elif record := packet.guid_info_record:
            self._hold([gid for gid in self._given if gid in self.gids or FUNCTIONS[gid].gid.guid in record.guids])
        elif packet.arp:
            self._hear_arp(packet, self._partitions[packet.bth.p_key])
        elif (gid := _AT_LID[packet.lrh.dlid]) in self.gids and self.lacp.is_distributing:
            self._ledger.to_ethernet[self.slot, gid] += 1
            send(self.ethernet, to_ethernet(packet, src=DOMAIN_MAC, dst=SERVER_MAC, decrement_ttl=True))

    def _hear_arp(self, packet: Packet, partition: Partition) -> None:
        arp = packet.arp
        self._hosts[arp.sender_ip] = sender_of(packet)
        is_for_gateway = arp.operation == ARP_REQUEST and arp.target_ip == partition.gateway_ip
        if is_for_gateway and (gid := choose(self._spread, arp.sender_ip, GIDS)) in self.gids:
            self._sender.answer(partition, FUNCTIONS[gid], packet)
        for waiting in self._waiting.pop(arp.sender_ip, ()):
            self._to_infiniband(waiting)

    def _to_infiniband(self, packet: Packet) -> None:
        if not self.gids:
            return
        ip, now = packet.ipv4.dst, self.simulation.now
        partition = next(each for each in self._partitions.values() if each.has(ip))
        gid = self.gids[choose(self._spread, ip, len(self.gids))]
        if ip in self._hosts:
            self._ledger.to_infiniband[self.slot, gid] += 1
            self._sender.send(packet, partition, FUNCTIONS[gid], self._hosts[ip], is_routed=True)
            return
        if ip not in self._asked or now - self._asked[ip] >= SECOND:
            # In the appliance's own name: in the gateway's, it would give the host another GID.
            self._sender.ask(partition, FUNCTIONS[gid], partition.appliance_ip(self.slot.appliance), ip)
            self._asked[ip], self._waiting[ip] = now, []
        self._waiting[ip].append(packet)
