"""An InfiniBand host, which finds its gateway once and then pings the server."""

import struct
from collections.abc import Iterator

from ibwire.codec.packet import Packet
from ibwire.craft import management
from ibwire.headers import ICMP, LRH, IPv4, PathRecord
from ibwire.sim.engine.parcels import Parcel
from ibwire.sim.engine.ports import Node, Port
from ibwire.sim.engine.simulation import NS, SECOND
from ibwire.sim.scenarios.gateway.addresses import SERVER_IP, SM_LID, Partition, host_endpoint
from ibwire.sim.scenarios.gateway.settings import Settings
from ibwire.sim.scenarios.gateway.subnet import InfiniBandSwitch
from ibwire.sim.scenarios.gateway.wire import ARP_REQUEST, IPoIBSender, Neighbour, send, sender_of
from ibwire.values import LinkAddress

# Hosts start this long after the domain, and stop this long before the end so that no ping is cut off.
_MARGIN = SECOND // 5
_FIRST_RETRY, _LONGEST_RETRY = SECOND, 8 * SECOND
# A PathRecord's DGID, SGID, NumbPath and P_Key.
_PATH_COMPONENTS = 1 << 2 | 1 << 3 | 1 << 12 | 1 << 13
# An echo's identifier and sequence number.
_ECHO = struct.Struct(">HH")


class Host(Node):
    def __init__(self, number: int, partition: Partition, switch: InfiniBandSwitch, settings: Settings) -> None:
        super().__init__(switch.simulation, f"host {number}")
        self._number, self._settings = number, settings
        self.partition, self.endpoint, self.ip = partition, host_endpoint(number), partition.address(number)
        self._port = switch.attach(self, self.endpoint.lid, [partition])
        self._sender = IPoIBSender(self._port)
        # ARP gives the gateway's link address, and the SM its LID.
        self._address: LinkAddress | None = None
        self.gateway: Neighbour | None = None
        self._waiting: list[Packet] = []
        # When each ping that has had no answer was made, by its echo header.
        self.unanswered: dict[bytes, int] = {}
        self.pings = 0
        start = _MARGIN + self.simulation.random(self.name).randrange(settings.ping_interval_ns) * NS
        times = range(start, settings.duration_ns * NS - _MARGIN, settings.ping_interval_ns * NS)
        self.simulation.start(self._ping_at(times))

    def _ping_at(self, times: range) -> Iterator[int]:
        for time in times:
            yield time - self.simulation.now
            self.pings += 1
            echo = _ECHO.pack(self._number, self.pings)
            self.unanswered[echo] = time
            data = echo + bytes(self._settings.ping_size_bytes)
            self._waiting.append(IPv4(id=self.pings, src=self.ip, dst=SERVER_IP) / ICMP() / data)
            self._flush()
            if self.pings == 1:
                self.simulation.start(self._resolve())

    def _flush(self) -> None:
        while self.gateway and self._waiting:
            self._sender.send(self._waiting.pop(0), self.partition, self.endpoint, self.gateway)

    def _resolve(self) -> Iterator[int]:
        wait = _FIRST_RETRY
        while not self._address:
            self._sender.ask(self.partition, self.endpoint, self.ip, self.partition.gateway_ip)
            yield wait
            wait = min(2 * wait, _LONGEST_RETRY)
            self._waiting.clear()

    def receive(self, parcel: Parcel, port: Port) -> None:
        packet = parcel.packet()
        if packet.icmp:
            del self.unanswered[packet.payload[: _ECHO.size]]
        elif packet.path_record and self._address:
            self.gateway = Neighbour(self._address, packet.path_record.dlid)
            self._flush()
        elif packet.arp.target_ip != self.ip:
            return
        elif packet.arp.operation == ARP_REQUEST:
            self._sender.answer(self.partition, self.endpoint, packet)
        elif not self._address:
            self._address = sender_of(packet).address
            self._ask_for_path(self._address)

    def _ask_for_path(self, to: LinkAddress) -> None:
        wanted = PathRecord(dgid=str(to.gid), sgid=str(self.endpoint.gid), path_count=1, p_key=self.partition.p_key)
        route = LRH(slid=self.endpoint.lid, dlid=SM_LID)
        transaction = self.endpoint.lid << 16
        send(
            self._port,
            management.request(wanted, over=route, component_mask=_PATH_COMPONENTS, transaction_id=transaction),
        )
