"""The Ethernet side: a switch with one LAG to the whole domain, and a server that answers pings."""

from hashlib import blake2s

from ibwire.codec.decoder import decode
from ibwire.codec.packet import Packet
from ibwire.craft.gateway.forwarding import BROADCAST_MAC
from ibwire.headers import ICMP, Ethernet, IPv4
from ibwire.headers.flow_control import SHORTEST_FRAME
from ibwire.sim.engine.parcels import Built, Parcel
from ibwire.sim.engine.ports import Cable, Node, Port, connect
from ibwire.sim.engine.simulation import Simulation
from ibwire.sim.scenarios.gateway.addresses import DOMAIN_MAC, SERVER_MAC, SWITCH_MAC
from ibwire.sim.scenarios.gateway.lacp import Lacp
from ibwire.sim.scenarios.gateway.wire import send

_ECHO_REPLY = 0


class EthernetSwitch(Node):
    def __init__(self, simulation: Simulation, cable: Cable) -> None:
        super().__init__(simulation, "Ethernet switch")
        self._cable = cable
        self._stations: dict[str, Port] = {}
        self.lag: dict[Port, Lacp] = {}

    def attach(self, node: Node, mac: str) -> Port:
        """Returns the node's end of the cable, as does `attach_to_lag`."""
        theirs, self._stations[mac] = connect(node, self, self._cable)
        return theirs

    def attach_to_lag(self, node: Node) -> Port:
        theirs, ours = connect(node, self, self._cable)
        self.lag[ours] = Lacp(ours, SWITCH_MAC, len(self.lag) + 1, is_willing=True)
        return theirs

    def receive(self, parcel: Parcel, port: Port) -> None:
        packet = parcel.packet()
        if packet.lacp:
            self.lag[port].hear(packet.lacp)
        elif (dst := packet.ethernet.dst) == BROADCAST_MAC:
            # Only keepalives are broadcast, and the LAG is not on their network.
            for station in self._stations.values():
                if station is not port:
                    station.send(Built(packet))
        elif dst != DOMAIN_MAC:
            self._stations[dst].send(parcel)
        elif members := [each for each, lacp in self.lag.items() if lacp.is_distributing]:
            members[_flow_hash(packet) % len(members)].send(parcel)


def _flow_hash(packet: Packet) -> int:
    """Not the CRC that the adapters use, or all that one of them got would choose the same virtual function."""
    return int.from_bytes(blake2s(f"{packet.ipv4.src} {packet.ipv4.dst}".encode()).digest())


class Server(Node):
    def __init__(self, switch: EthernetSwitch) -> None:
        super().__init__(switch.simulation, "server")
        switch.attach(self, SERVER_MAC)

    def receive(self, parcel: Parcel, port: Port) -> None:
        if (ping := parcel.packet()).icmp:
            ip = IPv4(id=ping.ipv4.id, src=ping.ipv4.dst, dst=ping.ipv4.src)
            reply = Ethernet(src=SERVER_MAC, dst=DOMAIN_MAC) / ip / ICMP(type=_ECHO_REPLY) / ping.payload
            send(port, decode(bytes(reply).ljust(SHORTEST_FRAME, b"\0")))
