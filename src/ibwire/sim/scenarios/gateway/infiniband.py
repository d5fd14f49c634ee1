"""The InfiniBand side of the gateway: IPoIB, the switch, the subnet manager, and hosts that ping the server.

The SM's first sweep and the multicast joins are over before the run starts.
"""

import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from typing import NamedTuple

from ibwire.codec.packet import Packet
from ibwire.craft import management
from ibwire.gateway import to_ipoib
from ibwire.headers import ARP, ICMP, LRH, Ethernet, IPv4, LinearForwarding, Method, PathRecord
from ibwire.headers.host import INFINIBAND_HARDWARE, LINK_ADDRESS_SIZE
from ibwire.headers.management.codes import MTU_BYTES, RATES, Selector
from ibwire.headers.management.tables import LIDS_PER_BLOCK, NO_ROUTE
from ibwire.sim.network import Cable, Node, Port, PrebuiltPacket, SimPacket, connect
from ibwire.sim.scenarios.gateway.addresses import (
    FUNCTION_BY_GUID,
    GATEWAY_LFT_BLOCK,
    SERVER_IP,
    SM_LID,
    SWITCH_LID,
    VIRTUAL_FUNCTIONS,
    Endpoint,
    Partition,
    make_host_endpoint,
)
from ibwire.sim.scenarios.gateway.settings import Settings
from ibwire.sim.simulation import NS, SECOND, Simulation
from ibwire.transport.psn_and_opcodes import PSN_MODULUS
from ibwire.values import GID, LinkAddress

ARP_REQUEST, ARP_REPLY = 1, 2
_MTU_CODE = next(code for code, size in MTU_BYTES.items() if size == 2048)
# Hosts start this long after the domain, and stop this long before the end so that no ping is cut off.
_PING_MARGIN = SECOND // 5
_FIRST_ARP_TIMEOUT, _MAX_ARP_TIMEOUT = SECOND, 8 * SECOND
# The component mask of a PathRecord's DGID, SGID, NumbPath and P_Key.
_PATH_COMPONENTS = 1 << 2 | 1 << 3 | 1 << 12 | 1 << 13
# An echo's identifier and sequence number.
_ECHO_HEADER = struct.Struct(">HH")


class Neighbour(NamedTuple):
    """An ARP cache entry: an IPoIB link address, and the LID that reaches it."""

    address: LinkAddress
    lid: int


def get_arp_sender(arp: Packet) -> Neighbour:
    return Neighbour(LinkAddress.parse(arp.arp.sender_hardware), arp.lrh.slid)


class IPoIBSender:
    """The sending half of a port's IPoIB interfaces."""

    def __init__(self, port: Port) -> None:
        self._port, self._psns = port, Counter[tuple[int, int]]()

    def send(
        self, packet: Packet, partition: Partition, source: Endpoint, to: Neighbour | None, *, is_routed: bool = False
    ) -> None:
        """Send the IP or ARP datagram of a packet from any link as IPoIB. `to=None` broadcasts it."""
        queue_pair = source.lid, partition.number
        native = to_ipoib(
            packet,
            src=partition.make_link_address(source),
            dst=to.address if to else None,
            slid=source.lid,
            dlid=to.lid if to else partition.multicast_lid,
            p_key=partition.p_key,
            psn=self._psns[queue_pair] % PSN_MODULUS,
            decrement_ttl=is_routed,
        )
        self._psns[queue_pair] += 1
        self._port.send_decoded(native)

    def send_arp_request(self, partition: Partition, source: Endpoint, sender_ip: str, target_ip: str) -> None:
        address = partition.make_link_address(source)
        arp = _build_arp(ARP_REQUEST, address, sender_ip, bytes(LINK_ADDRESS_SIZE), target_ip)
        self.send(arp, partition, source, None)

    def send_arp_reply(self, partition: Partition, source: Endpoint, request: Packet) -> None:
        address, query = partition.make_link_address(source), request.arp
        arp = _build_arp(ARP_REPLY, address, query.target_ip, query.sender_hardware, query.sender_ip)
        self.send(arp, partition, source, get_arp_sender(request))


def _build_arp(operation: int, sender: LinkAddress, sender_ip: str, target: bytes, target_ip: str) -> Packet:
    """Return an IPoIB ARP message, in an Ethernet frame because `to_ipoib` needs a link header to replace."""
    return Ethernet() / ARP(
        hardware_type=INFINIBAND_HARDWARE,
        operation=operation,
        sender_hardware=sender.packed,
        sender_ip=sender_ip,
        target_hardware=target,
        target_ip=target_ip,
    )


class InfiniBandSwitch(Node):
    def __init__(self, simulation: Simulation, cable: Cable) -> None:
        super().__init__(simulation, "InfiniBand switch")
        self._cable = cable
        self._ports: dict[int, Port] = {}
        # The number of the port that leads to each LID, and the members of each multicast group.
        self.routes: dict[int, int] = {}
        self._groups = defaultdict[int, list[Port]](list)

    def attach(self, node: Node, lid: int, partitions: Iterable[Partition] = ()) -> Port:
        """Cable a node to the switch, join it to its partitions' multicast groups, and return the node's port."""
        node_port, switch_port = connect(node, self, self._cable)
        self.routes[lid] = number = len(self._ports) + 1
        self._ports[number] = switch_port
        for partition in partitions:
            self._groups[partition.multicast_lid].append(switch_port)
        return node_port

    def receive(self, received: SimPacket, port: Port) -> None:
        packet = received.build()
        if (dlid := packet.lrh.dlid) == SWITCH_LID:
            first = packet.mad.attribute_modifier * LIDS_PER_BLOCK
            self.routes.update(enumerate(packet.linear_forwarding.ports, first))
            port.send_decoded(management.response(packet))
        elif dlid in self._groups:
            for member in self._groups[dlid]:
                if member is not port:
                    member.send(PrebuiltPacket(packet))
        elif egress := self._ports.get(self.routes.get(dlid, NO_ROUTE)):
            egress.send(received)


class SubnetManager(Node):
    """An SM that answers path queries, and routes each gateway LID to the port that last registered its GUID."""

    def __init__(self, switch: InfiniBandSwitch) -> None:
        super().__init__(switch.simulation, "SM")
        self.port = switch.attach(self, SM_LID)
        self._lids: dict[GID, int] = {}
        self._ports_by_lid: dict[int, int] = {}
        # The ports that should lead to the gateway's LIDs, and those last written to the switch.
        self._routes = [NO_ROUTE] * len(VIRTUAL_FUNCTIONS)
        self._written_routes, self._is_writing = tuple(self._routes), False
        self._transaction_ids = count(1)
        self._rate_code = min(RATES, key=lambda code: abs(RATES[code] * 10**9 - self.port.cable.rate))

    def sweep(self, switch: InfiniBandSwitch, hosts: Iterable[Endpoint]) -> None:
        self._ports_by_lid, self._lids = dict(switch.routes), dict([*hosts, *VIRTUAL_FUNCTIONS])

    def receive(self, received: SimPacket, port: Port) -> None:
        packet = received.build()
        if packet.path_record:
            port.send_decoded(management.response(packet, self._answer_path_query(packet.path_record)))
        elif record := packet.guid_info_record:
            for guid in filter(None, record.guids):
                self._routes[FUNCTION_BY_GUID[guid]] = self._ports_by_lid[record.lid]
            self._write_routes()
            port.send_decoded(management.response(packet))
        else:
            self._is_writing = False
            self._write_routes()

    def _answer_path_query(self, query: PathRecord) -> PathRecord:
        return query.replace(
            slid=self._lids[GID(query.sgid)],
            dlid=self._lids[GID(query.dgid)],
            reversible=1,
            path_count=0,
            mtu_selector=Selector.EXACTLY,
            mtu=_MTU_CODE,
            rate_selector=Selector.EXACTLY,
            rate=self._rate_code,
        )

    def _write_routes(self) -> None:
        """Write changed routes to the switch's forwarding table, with at most one Set outstanding."""
        if self._is_writing or self._written_routes == tuple(self._routes):
            return
        self._written_routes, self._is_writing = tuple(self._routes), True
        change = management.request(
            LinearForwarding(ports=self._written_routes),
            Method.SET,
            over=LRH(slid=SM_LID, dlid=SWITCH_LID),
            attribute_modifier=GATEWAY_LFT_BLOCK,
            transaction_id=next(self._transaction_ids),
        )
        self.port.send_decoded(change)


class Host(Node):
    """An InfiniBand host that resolves its gateway once, and then pings the server."""

    def __init__(self, number: int, partition: Partition, switch: InfiniBandSwitch, settings: Settings) -> None:
        super().__init__(switch.simulation, f"host {number}")
        self._number, self._settings = number, settings
        self.partition, self.endpoint, self.ip = partition, make_host_endpoint(number), partition.make_ip(number)
        self._port = switch.attach(self, self.endpoint.lid, [partition])
        self._sender = IPoIBSender(self._port)
        # ARP gives the gateway's link address, and the SM its LID.
        self._gateway_address: LinkAddress | None = None
        self.gateway: Neighbour | None = None
        self._waiting: list[Packet] = []
        # The time of each unanswered ping, by its echo header.
        self.unanswered: dict[bytes, int] = {}
        self.pings = 0
        start = _PING_MARGIN + self.simulation.create_rng(self.name).randrange(settings.ping_interval_ns) * NS
        times = range(start, settings.duration_ns * NS - _PING_MARGIN, settings.ping_interval_ns * NS)
        self.simulation.start_process(self._ping_at(times))

    def _ping_at(self, times: range) -> Iterator[int]:
        for time in times:
            yield time - self.simulation.now
            self.pings += 1
            echo = _ECHO_HEADER.pack(self._number, self.pings)
            self.unanswered[echo] = time
            data = echo + bytes(self._settings.ping_size_bytes)
            self._waiting.append(IPv4(id=self.pings, src=self.ip, dst=SERVER_IP) / ICMP() / data)
            self._send_waiting()
            if self.pings == 1:
                self.simulation.start_process(self._resolve_gateway())

    def _send_waiting(self) -> None:
        while self.gateway and self._waiting:
            self._sender.send(self._waiting.pop(0), self.partition, self.endpoint, self.gateway)

    def _resolve_gateway(self) -> Iterator[int]:
        wait = _FIRST_ARP_TIMEOUT
        while not self._gateway_address:
            self._sender.send_arp_request(self.partition, self.endpoint, self.ip, self.partition.gateway_ip)
            yield wait
            wait = min(2 * wait, _MAX_ARP_TIMEOUT)
            self._waiting.clear()

    def receive(self, received: SimPacket, port: Port) -> None:
        packet = received.build()
        if packet.icmp:
            del self.unanswered[packet.payload[: _ECHO_HEADER.size]]
        elif packet.path_record and self._gateway_address:
            self.gateway = Neighbour(self._gateway_address, packet.path_record.dlid)
            self._send_waiting()
        elif packet.arp.target_ip != self.ip:
            return
        elif packet.arp.operation == ARP_REQUEST:
            self._sender.send_arp_reply(self.partition, self.endpoint, packet)
        elif not self._gateway_address:
            self._gateway_address = get_arp_sender(packet).address
            self._query_path(self._gateway_address)

    def _query_path(self, to: LinkAddress) -> None:
        query = PathRecord(dgid=str(to.gid), sgid=str(self.endpoint.gid), path_count=1, p_key=self.partition.p_key)
        route = LRH(slid=self.endpoint.lid, dlid=SM_LID)
        transaction = self.endpoint.lid << 16
        request = management.request(query, over=route, component_mask=_PATH_COMPONENTS, transaction_id=transaction)
        self._port.send_decoded(request)
