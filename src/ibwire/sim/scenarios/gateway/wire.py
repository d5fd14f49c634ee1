"""Putting packets on links."""

from collections import Counter
from typing import NamedTuple

from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.packet import Packet
from ibwire.gateway import to_ipoib
from ibwire.headers import ARP, Ethernet
from ibwire.headers.host import INFINIBAND_HARDWARE, LINK_ADDRESS_SIZE
from ibwire.sim.engine.parcels import Built
from ibwire.sim.engine.ports import Port
from ibwire.sim.scenarios.gateway.addresses import Endpoint, Partition
from ibwire.transport.segments import PSNS
from ibwire.values import LinkAddress

ARP_REQUEST, ARP_REPLY = 1, 2


def send(port: Port, packet: Packet) -> None:
    """What travels is decoded from the bytes, so that a receiver sees no more than a tap does."""
    port.send(Built(packet if isinstance(packet, DecodedPacket) else decode(bytes(packet), packet.link)))


class Neighbour(NamedTuple):
    address: LinkAddress
    lid: int


def sender_of(arp: Packet) -> Neighbour:
    return Neighbour(LinkAddress.parse(arp.arp.sender_hardware), arp.lrh.slid)


class IPoIBSender:
    """The sending half of a port's IPoIB interfaces."""

    def __init__(self, port: Port) -> None:
        self._port, self._psns = port, Counter[tuple[int, int]]()

    def send(
        self, packet: Packet, partition: Partition, source: Endpoint, to: Neighbour | None, *, is_routed: bool = False
    ) -> None:
        """The IP or ARP of a packet of any link. `to=None` broadcasts it."""
        queue_pair = source.lid, partition.number
        native = to_ipoib(
            packet,
            src=partition.link_address(source),
            dst=to.address if to else None,
            slid=source.lid,
            dlid=to.lid if to else partition.group_lid,
            p_key=partition.p_key,
            psn=self._psns[queue_pair] % PSNS,
            decrement_ttl=is_routed,
        )
        self._psns[queue_pair] += 1
        send(self._port, native)

    def ask(self, partition: Partition, source: Endpoint, own_ip: str, wanted_ip: str) -> None:
        arp = _arp(ARP_REQUEST, partition.link_address(source), own_ip, bytes(LINK_ADDRESS_SIZE), wanted_ip)
        self.send(arp, partition, source, None)

    def answer(self, partition: Partition, source: Endpoint, request: Packet) -> None:
        asked = request.arp
        arp = _arp(ARP_REPLY, partition.link_address(source), asked.target_ip, asked.sender_hardware, asked.sender_ip)
        self.send(arp, partition, source, sender_of(request))


def _arp(operation: int, sender: LinkAddress, sender_ip: str, target: bytes, target_ip: str) -> Packet:
    """In a frame, since a gateway takes its datagrams from some link."""
    return Ethernet() / ARP(
        hardware_type=INFINIBAND_HARDWARE,
        operation=operation,
        sender_hardware=sender.packed,
        sender_ip=sender_ip,
        target_hardware=target,
        target_ip=target_ip,
    )
