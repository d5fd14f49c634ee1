"""Simulated packets, and the cables, ports, taps and switches that they pass through.

Switches store and forward. A packet waits in the queue of its egress port, but occupies the buffer of its ingress
port. So a full queue stops the links that feed it, and congestion spreads upstream.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from random import Random
from typing import Any, Literal

from ibwire.capture.record import Record
from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.packet import Packet
from ibwire.sim.simulation import NS, SECOND, Simulation, Stopwatch

# The speed of light in fibre.
_DELAY_PER_METRE = 5 * NS
RACK_CABLE_METRES = 2
# Bytes on the wire that a capture omits: the start and end symbols; or the FCS, preamble and inter-frame gap.
INFINIBAND_FRAMING, ETHERNET_FRAMING = 2, 24


class SimPacket:
    """A packet in a simulation. Most never pass a tap, so it holds its size and builds its headers only on request."""

    # Bytes as captured: with InfiniBand's VCRC, and without Ethernet's FCS.
    size: int
    # The VL or priority.
    lane: int = 0
    # Host numbers, by which switches route.
    src: int = 0
    dst: int = 0
    # Whether its lane is served before the others.
    is_urgent = False
    # Whether it is for the peer port's flow control, which does not forward it.
    is_link_control = False
    is_ecn_capable = is_marked = False
    is_corrupt = False
    # The flow control of the port whose receive buffer it occupies.
    buffer_owner: FlowControl | None = None

    def build(self) -> Packet:
        """Return the real packet, with its headers and payload."""
        raise NotImplementedError

    def release(self) -> None:
        """Free the receive buffer that the packet occupies, if any."""
        if owner := self.buffer_owner:
            self.buffer_owner = None
            owner.free(self)


class PrebuiltPacket(SimPacket):
    """A simulated packet that wraps a real one, for models whose nodes read and write headers."""

    def __init__(self, packet: Packet) -> None:
        self._packet, self.size = packet, len(bytes(packet))

    def build(self) -> Packet:
        return self._packet


@dataclass(frozen=True)
class Cable:
    """A link's rate in bits per second, its length, and the bytes of framing that it adds to each packet."""

    rate: int
    metres: float
    framing: int

    @property
    def delay(self) -> int:
        """The one-way propagation delay, in picoseconds."""
        return round(self.metres * _DELAY_PER_METRE)

    @property
    def bytes_in_flight(self) -> int:
        """The bytes sent in one round trip: the bandwidth-delay product."""
        return -(-2 * self.delay * self.rate // (8 * SECOND))

    def compute_send_time(self, size: int) -> int:
        """Return the picoseconds that it takes to put a packet of `size` bytes on the wire."""
        return -(-(size + self.framing) * 8 * SECOND // self.rate)


@cache
def _cache_send_times(cable: Cable) -> Callable[[int], int]:
    """Return `cable.compute_send_time`, with one cache for all equal cables."""
    return cache(cable.compute_send_time)


class Tap:
    """Captures both directions at one port.

    Tap n records departures on interface 2n, at their first bit, and arrivals on interface 2n + 1, at their last.
    """

    def __init__(self, simulation: Simulation, number: int = 0) -> None:
        self._simulation, self._number, self._frames = simulation, number, 0

    def record(self, packet: SimPacket, *, is_leaving: bool) -> None:
        if (records := self._simulation.records) is None:
            return
        built = packet.build()
        data = bytes(built)
        if packet.is_corrupt:
            # Flip a bit in the payload, or in a CRC if there is no payload, so that the headers still decode.
            at = len(data) - 1 - len(built.payload) // 2
            data = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        self._frames += 1
        interface = 2 * self._number + (not is_leaving)
        records.append(Record(self._frames, self._simulation.now // NS, data, len(data), built.link, interface))


class Node:
    """A device with ports: a host or a switch."""

    def __init__(self, simulation: Simulation, name: str) -> None:
        self.simulation, self.name = simulation, name

    def receive(self, packet: SimPacket, port: Port) -> None:
        """Handle an arriving packet. It occupies the port's buffer until it is released or leaves by another port."""
        packet.release()

    def on_departure(self, packet: SimPacket, port: Port) -> None:
        """Handle the moment at which a packet's first bit leaves one of the node's ports."""


class FlowControl:
    """One port's link-level flow control, as sender and as receiver. This base never blocks and never drops."""

    def __init__(self, port: Port) -> None:
        self.port, self.simulation = port, port.simulation
        # An ordered set of the lanes for which the peer is due an update.
        self.pending_lanes: dict[int, None] = {}

    def can_send(self, packet: SimPacket) -> bool:
        return True

    def on_sent(self, packet: SimPacket) -> None:
        """Account for a data packet that the port has started to send."""

    def admit(self, packet: SimPacket) -> bool:
        """Allocate receive buffer to an arriving packet, and return False if there is no room."""
        return True

    def free(self, packet: SimPacket) -> None:
        """Free the receive buffer that `admit` allocated."""

    def request_update(self, lane: int) -> None:
        """Have the port send the lane's state to the peer, ahead of any queued data."""
        self.pending_lanes[lane] = None
        self.port.try_send()

    def pop_update(self) -> SimPacket:
        """Return the next control packet for `pending_lanes`. It is made as it leaves, so it is never stale."""
        raise NotImplementedError

    def on_update(self, update: Any) -> None:
        """Apply a control packet from the peer."""

    def get_stopwatch(self, lane: int) -> Stopwatch:
        """Return the stopwatch that runs while the peer blocks this lane."""
        return Stopwatch(self.simulation)


class Port:
    """One end of a cable, with a send queue for each lane. Lanes are served round-robin, urgent ones first."""

    peer: Port

    def __init__(self, node: Node, cable: Cable) -> None:
        self.node, self.cable, self.simulation = node, cable, node.simulation
        self.flow_control = FlowControl(self)
        self.queues = defaultdict[int, deque[SimPacket]](deque)
        self.queued_bytes = defaultdict[int, int](int)
        self.packets_sent = self.drops = 0
        self.is_up = True
        # Decides whether a packet that this port sends is lost or corrupted, before either end's tap sees it.
        self.fault: Callable[[SimPacket], Literal["lost", "corrupted"] | None] | None = None
        self.tap: Tap | None = None
        self._delay, self._compute_send_time = cable.delay, _cache_send_times(cable)
        # The lanes that have packets, in the order in which they will be served.
        self._active_lanes: list[int] = []
        self._busy_until, self._is_send_scheduled = 0, False

    @property
    def name(self) -> str:
        return f"{self.node.name} to {self.peer.node.name}"

    def send(self, packet: SimPacket) -> None:
        # Most packets find the port idle, and need not be queued.
        has_work = self._active_lanes or self.flow_control.pending_lanes
        if not has_work and self.simulation.now >= self._busy_until and self.flow_control.can_send(packet):
            self._transmit(packet)
            return
        queue = self.queues[packet.lane]
        queue.append(packet)
        self.queued_bytes[packet.lane] += packet.size
        if len(queue) == 1:
            self._activate_lane(packet)
            self.try_send()

    def send_decoded(self, packet: Packet) -> None:
        """Send a real packet as decoded from its bytes, so that the receiver sees no more than a tap does."""
        self.send(PrebuiltPacket(packet if isinstance(packet, DecodedPacket) else decode(bytes(packet), packet.link)))

    def try_send(self) -> None:
        """Send the next control or data packet that may go, as soon as the link is free."""
        if self._is_send_scheduled or not (self._active_lanes or self.flow_control.pending_lanes):
            return
        if (wait := self._busy_until - self.simulation.now) > 0:
            self._is_send_scheduled = True
            self.simulation.schedule(wait, self._on_link_free)
        elif packet := self.flow_control.pop_update() if self.flow_control.pending_lanes else self._dequeue():
            self._transmit(packet)
            self.try_send()

    def _on_link_free(self) -> None:
        self._is_send_scheduled = False
        self.try_send()

    def _activate_lane(self, head: SimPacket) -> None:
        self._active_lanes.insert(0 if head.is_urgent else len(self._active_lanes), head.lane)

    def _dequeue(self) -> SimPacket | None:
        for lane in self._active_lanes:
            queue = self.queues[lane]
            if self.flow_control.can_send(queue[0]):
                packet = queue.popleft()
                self.queued_bytes[lane] -= packet.size
                self._active_lanes.remove(lane)
                if queue:
                    self._activate_lane(queue[0])
                return packet
        return None

    def _transmit(self, packet: SimPacket) -> None:
        simulation, send_time = self.simulation, self._compute_send_time(packet.size)
        self._busy_until = simulation.now + send_time
        if not packet.is_link_control:
            self.packets_sent += 1
            self.node.on_departure(packet, self)
            self.flow_control.on_sent(packet)
            packet.release()
        if self.fault and (damage := self.fault(packet)):
            simulation.log(damage, self.name, str(packet))
            if damage == "lost":
                return
            packet.is_corrupt = True
        if self.is_up:
            if self.tap:
                self.tap.record(packet, is_leaving=True)
            simulation.schedule(send_time + self._delay, self.peer._on_arrival, packet)

    def _on_arrival(self, packet: SimPacket) -> None:
        if not self.is_up:
            return
        if self.tap:
            self.tap.record(packet, is_leaving=False)
        if packet.is_corrupt:
            return
        if packet.is_link_control:
            self.flow_control.on_update(packet)
        elif self.flow_control.admit(packet):
            packet.buffer_owner = self.flow_control
            self.node.receive(packet, self)
        else:
            self.drops += 1
            self.simulation.log("dropped", self.peer.name, str(packet))


def connect(
    near: Node, far: Node, cable: Cable, create_flow_control: Callable[[Port], FlowControl] = FlowControl
) -> tuple[Port, Port]:
    """Join two nodes with a cable, and return their new ports."""
    near_port, far_port = Port(near, cable), Port(far, cable)
    near_port.peer, far_port.peer = far_port, near_port
    near_port.flow_control, far_port.flow_control = create_flow_control(near_port), create_flow_control(far_port)
    return near_port, far_port


class ECNMarker:
    """RED marking: no packet is marked up to `kmin` queued bytes, a fraction `pmax` at `kmax`, and all above that."""

    def __init__(self, kmin: int, kmax: int, pmax: float, rng: Random) -> None:
        self._kmin, self._kmax, self._pmax, self._rng = kmin, kmax, pmax, rng
        self.marks = self.max_queued_bytes = 0

    def maybe_mark(self, packet: SimPacket, queued_bytes: int) -> None:
        self.max_queued_bytes = max(self.max_queued_bytes, queued_bytes)
        if packet.is_marked or queued_bytes <= self._kmin:
            return
        excess = queued_bytes - self._kmin
        probability = 1 if queued_bytes > self._kmax else self._pmax * excess / (self._kmax - self._kmin)
        if probability and self._rng.random() < probability:
            packet.is_marked = True
            self.marks += 1


class Switch(Node):
    """A node that forwards each packet to the port that `route` returns, and marks ECN at the ports in `markers`."""

    route: Callable[[SimPacket], Port]

    def __init__(self, simulation: Simulation, name: str) -> None:
        super().__init__(simulation, name)
        self.markers: dict[Port, ECNMarker] = {}

    def receive(self, packet: SimPacket, port: Port) -> None:
        self.route(packet).send(packet)

    def on_departure(self, packet: SimPacket, port: Port) -> None:
        if port in self.markers and packet.is_ecn_capable:
            self.markers[port].maybe_mark(packet, port.queued_bytes[packet.lane])
