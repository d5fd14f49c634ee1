"""The Ethernet side: a switch with one LAG to the whole domain, and a server that answers pings."""

from collections.abc import Iterator
from hashlib import blake2s

from ibwire.codec.decoder import decode
from ibwire.codec.packet import Packet
from ibwire.craft.gateway.forwarding import BROADCAST_MAC
from ibwire.headers import ICMP, LACP, Ethernet, IPv4
from ibwire.headers.flow_control import SHORTEST_FRAME
from ibwire.sim.network import Cable, Node, Port, PrebuiltPacket, SimPacket, connect
from ibwire.sim.scenarios.gateway.addresses import DOMAIN_MAC, SERVER_MAC, SWITCH_MAC
from ibwire.sim.simulation import SECOND, Simulation

# The bits of an LACP port state.
ACTIVE, SHORT_TIMEOUT, AGGREGATION, IN_SYNC, COLLECTING, DISTRIBUTING, DEFAULTED = (1 << bit for bit in range(7))
_SLOW_PROTOCOLS_MAC = "01:80:c2:00:00:02"
_LACP_KEY = 1
_ECHO_REPLY = 0
_NO_PARTNER = LACP(actor_system_priority=0, actor_system="00:00:00:00:00:00", actor_port_priority=0)


class LACPPort:
    """LACP at one end of a LAG member link, in active mode at the fast rate.

    It has no timeout, since every simulated fault takes the link down.
    """

    def __init__(self, port: Port, system: str, number: int, *, is_enabled: bool) -> None:
        self.port, self._system, self._number, self._is_enabled = port, system, number, is_enabled
        self._partner = _NO_PARTNER
        self._last_sent: LACP | None = None
        port.simulation.start_process(self._send_periodically())

    @property
    def is_distributing(self) -> bool:
        return self._is_enabled and bool(self._partner.actor_state & IN_SYNC)

    def set_enabled(self, is_enabled: bool) -> None:
        """Offer to join the LAG, or leave it."""
        self._is_enabled = is_enabled
        self._send_if_changed()

    def receive(self, partner: LACP) -> None:
        self._partner = partner
        self._send_if_changed()

    def on_link_change(self) -> None:
        self._partner, self._last_sent = _NO_PARTNER, None
        self._send_if_changed()

    def _send_periodically(self) -> Iterator[int]:
        yield 0
        while True:
            self._last_sent = None
            self._send_if_changed()
            yield SECOND

    def _send_if_changed(self) -> None:
        if self.port.is_up and (pdu := self._build_pdu()) != self._last_sent:
            self._last_sent = pdu
            self.port.send_decoded(Ethernet(src=self._system, dst=_SLOW_PROTOCOLS_MAC) / pdu)

    def _build_pdu(self) -> LACP:
        partner = self._partner
        state = DEFAULTED if partner is _NO_PARTNER else IN_SYNC * self._is_enabled
        return LACP(
            actor_system=self._system,
            actor_key=_LACP_KEY,
            actor_port=self._number,
            actor_state=ACTIVE
            | SHORT_TIMEOUT
            | AGGREGATION
            | state
            | (COLLECTING | DISTRIBUTING) * self.is_distributing,
            partner_system_priority=partner.actor_system_priority,
            partner_system=partner.actor_system,
            partner_key=partner.actor_key,
            partner_port_priority=partner.actor_port_priority,
            partner_port=partner.actor_port,
            partner_state=partner.actor_state,
        )


class EthernetSwitch(Node):
    def __init__(self, simulation: Simulation, cable: Cable) -> None:
        super().__init__(simulation, "Ethernet switch")
        self._cable = cable
        self._ports_by_mac: dict[str, Port] = {}
        self.lag: dict[Port, LACPPort] = {}

    def attach(self, node: Node, mac: str) -> Port:
        """Cable a node to the switch, and return the node's port."""
        node_port, self._ports_by_mac[mac] = connect(node, self, self._cable)
        return node_port

    def attach_to_lag(self, node: Node) -> Port:
        """Cable a node to the switch as a member of the LAG, and return the node's port."""
        node_port, switch_port = connect(node, self, self._cable)
        self.lag[switch_port] = LACPPort(switch_port, SWITCH_MAC, len(self.lag) + 1, is_enabled=True)
        return node_port

    def receive(self, received: SimPacket, port: Port) -> None:
        packet = received.build()
        if packet.lacp:
            self.lag[port].receive(packet.lacp)
        elif (dst := packet.ethernet.dst) == BROADCAST_MAC:
            # Only keepalives are broadcast, and the LAG is not on their network.
            for egress in self._ports_by_mac.values():
                if egress is not port:
                    egress.send(PrebuiltPacket(packet))
        elif dst != DOMAIN_MAC:
            self._ports_by_mac[dst].send(received)
        elif members := [each for each, lacp in self.lag.items() if lacp.is_distributing]:
            members[_hash_flow(packet) % len(members)].send(received)


def _hash_flow(packet: Packet) -> int:
    """Hash a packet's IP addresses to choose a LAG member.

    With the CRC that the adapters use, all the hosts of one adapter would get the same virtual function.
    """
    return int.from_bytes(blake2s(f"{packet.ipv4.src} {packet.ipv4.dst}".encode()).digest())


class Server(Node):
    def __init__(self, switch: EthernetSwitch) -> None:
        super().__init__(switch.simulation, "server")
        switch.attach(self, SERVER_MAC)

    def receive(self, received: SimPacket, port: Port) -> None:
        if (ping := received.build()).icmp:
            ip = IPv4(id=ping.ipv4.id, src=ping.ipv4.dst, dst=ping.ipv4.src)
            reply = Ethernet(src=SERVER_MAC, dst=DOMAIN_MAC) / ip / ICMP(type=_ECHO_REPLY) / ping.payload
            port.send_decoded(decode(bytes(reply).ljust(SHORTEST_FRAME, b"\0")))
