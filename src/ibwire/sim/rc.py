"""Hosts that send RDMA WRITEs over reliable connections (RC), with go-back-N retransmission."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import NamedTuple, cast

from ibwire.craft.go_back_n import ReceiveWindow, SendWindow
from ibwire.sim.dcqcn import CNP_INTERVAL, DCQCN
from ibwire.sim.network import Node, Port, SimPacket
from ibwire.sim.packets import Ack, Cnp, ConnectionAddress, DataPacket, Nak, RCPacket, WireFormat
from ibwire.sim.simulation import NS, Simulation

_FIRST_QPN = 0x100

# Takes each message's latency in picoseconds, from its posting to the arrival of its last byte.
OnMessage = Callable[[int], object]


class FlowOptions(NamedTuple):
    """The options that all connections of a model share."""

    wire: WireFormat
    # The SL or priority that is served first. CNPs use it.
    urgent_level: int | None = None
    # The SL or priority of ACKs and NAKs. None means that of the data.
    reply_level: int | None = None
    # The ACK timeout in picoseconds, with unlimited retries. None where nothing can be lost.
    timeout: int | None = None


class Adapter(Node):
    """A host's RDMA adapter, which passes each arriving packet to the flow that has its destination QPN."""

    port: Port

    def __init__(self, simulation: Simulation, name: str, number: int) -> None:
        super().__init__(simulation, name)
        self.number = number
        self._flows_by_qpn: dict[int, Flow] = {}
        self._stalled_packets: list[SimPacket] | None = None

    def allocate_qpn(self, flow: Flow) -> int:
        qpn = _FIRST_QPN + len(self._flows_by_qpn)
        self._flows_by_qpn[qpn] = flow
        return qpn

    def stall(self, duration: int) -> None:
        """Leave arriving packets in the receive buffer for `duration` picoseconds, as a hung host does."""
        self._stalled_packets = []
        self.simulation.log("stalled", self.name)
        self.simulation.schedule(duration, self._end_stall, self._stalled_packets)

    def _end_stall(self, packets: list[SimPacket]) -> None:
        self._stalled_packets = None
        self.simulation.log("recovered", self.name)
        for packet in packets:
            self.receive(packet, self.port)

    def receive(self, packet: SimPacket, port: Port) -> None:
        if self._stalled_packets is None:
            packet.release()
            packet = cast(RCPacket, packet)
            self._flows_by_qpn[packet.dest_qpn].receive(packet)
        else:
            self._stalled_packets.append(packet)

    def on_departure(self, packet: SimPacket, port: Port) -> None:
        if isinstance(packet, DataPacket):
            self._flows_by_qpn[packet.address.qpns[0]].on_departure(packet)


class Scheduler:
    """Feeds an adapter's port a packet at a time, from flows that share a level and a rate, round-robin by message."""

    def __init__(self, adapter: Adapter, level: int, pacer: DCQCN | None = None) -> None:
        self.adapter, self.level, self.pacer = adapter, level, pacer
        self._ready = deque[Flow]()
        # Whether one of its packets is at the port, or the pacer is delaying the next.
        self._is_busy = False

    def activate(self, flow: Flow) -> None:
        """Add a flow that has data to send to the round-robin."""
        if flow not in self._ready:
            self._ready.append(flow)
        if not self._is_busy:
            self._send_next()

    def on_departure(self, packet: DataPacket) -> None:
        if self.pacer:
            self.pacer.on_sent(packet.size + self.adapter.port.cable.framing)
        self._send_next()

    def _send_next(self) -> None:
        if self.pacer and (delay := self.pacer.compute_delay()):
            self._is_busy = True
            self.adapter.simulation.schedule(delay, self._send_next)
            return
        ready = self._ready
        while ready and not (ready[0].scheduler is self and ready[0].has_data):
            ready.popleft()
        self._is_busy = bool(ready)
        if ready:
            packet = ready[0].pop_packet()
            if packet.is_last:
                ready.rotate(-1)
            self.adapter.port.send(packet)


class Flow:
    """Both ends of an RC connection on which `source`, the requester, sends WRITEs to `sink`, the responder."""

    def __init__(self, options: FlowOptions, scheduler: Scheduler, sink: Adapter, on_message: OnMessage) -> None:
        self.options, self.wire, self.simulation = options, options.wire, sink.simulation
        self.scheduler, self.source, self.sink, self._on_message = scheduler, scheduler.adapter, sink, on_message
        self._reply_level = scheduler.level if options.reply_level is None else options.reply_level
        qpns = self.source.allocate_qpn(self), sink.allocate_qpn(self)
        self.address = ConnectionAddress(self.wire, self.source.name, (self.source.number, sink.number), qpns)
        self._post_times = deque[int]()
        self._requester, self._responder = SendWindow(), ReceiveWindow()
        # The PSNs below this have left the port at least once.
        self._departed_psn = 0
        self._ack_deadline: int | None = None
        self._has_timer, self._next_cnp_time = False, 0
        self.resent = self.timeouts = self.naks = self.marked = self.cnps = self.payload_bytes = 0

    def receive(self, packet: RCPacket) -> None:
        """Handle a packet that has reached either end."""
        if isinstance(packet, DataPacket):
            self._on_data(packet)
        elif isinstance(packet, Ack):
            self._on_ack(packet.psn + 1)
        elif isinstance(packet, Nak):
            self._requester.acknowledge(packet.psn)
            self._go_back_n()
        elif isinstance(packet, Cnp) and self.scheduler.pacer:
            self.scheduler.pacer.on_cnp()

    # The requester

    def post(self, post_time: int) -> None:
        """Queue one WRITE, whose latency counts from `post_time`."""
        self._post_times.append(post_time)
        self._requester.posted += len(self.wire.packet_sizes)
        self.scheduler.activate(self)

    @property
    def has_data(self) -> bool:
        return self._requester.next < self._requester.posted

    def pop_packet(self) -> DataPacket:
        return self._create_packet(self._requester.take())

    def _create_packet(self, psn: int) -> DataPacket:
        return DataPacket(self.address, psn, self.scheduler.level)

    def on_departure(self, packet: DataPacket) -> None:
        if packet.psn < self._departed_psn:
            self.resent += 1
        else:
            self._departed_psn = packet.psn + 1
        if packet.is_last and self._ack_deadline is None:
            self._restart_timer()
        self._get_scheduler(packet).on_departure(packet)

    def _get_scheduler(self, packet: DataPacket) -> Scheduler:
        """Return the scheduler that handed the packet to the port."""
        return self.scheduler

    def _on_ack(self, end_psn: int) -> None:
        """Handle the acknowledgement of all PSNs below `end_psn`."""
        if self._requester.acknowledge(end_psn):
            self._ack_deadline = None
            # Only a message's last packet asks for an ACK.
            if self._requester.next - end_psn >= len(self.wire.packet_sizes):
                self._restart_timer()

    def _go_back_n(self) -> None:
        self._requester.go_back()
        self._ack_deadline = None
        self.scheduler.activate(self)

    def _restart_timer(self) -> None:
        if timeout := self.options.timeout:
            self._ack_deadline = self.simulation.now + timeout
            if not self._has_timer:
                self._check_timeout()

    def _check_timeout(self) -> None:
        """Retransmit if the ACK is overdue, or check again when it is due. A moved deadline thus costs no event."""
        self._has_timer = False
        if self._ack_deadline is None or self._requester.acked == self._departed_psn:
            self._ack_deadline = None
        elif (remaining := self._ack_deadline - self.simulation.now) > 0:
            self._has_timer = True
            self.simulation.schedule(remaining, self._check_timeout)
        else:
            self.timeouts += 1
            self.simulation.log("timed out", self.source.name, f"PSN {self.address.to_wire_psn(self._requester.acked)}")
            self._go_back_n()

    # The responder

    @property
    def expected_psn(self) -> int:
        return self._responder.expected

    def _on_data(self, packet: DataPacket) -> None:
        if packet.is_marked:
            self._on_ecn_mark()
        arrival = self._responder.classify(packet.psn)
        if arrival == "expected":
            self._responder.accept()
            self.payload_bytes += self.wire.payload_sizes[packet.index]
            if packet.is_last:
                self._on_message(self.simulation.now - self._post_times.popleft())
                self._reply(Ack, packet.psn)
        elif arrival == "duplicate" and packet.is_last:
            self._reply(Ack, packet.psn)
        elif arrival == "gap":
            self.naks += 1
            self._reply(Nak, self.expected_psn)

    def _reply(self, reply_type: type[Ack | Nak], psn: int) -> None:
        reply = reply_type(self.address, psn, self._reply_level, self.wire.ack_size)
        reply.is_urgent = self._reply_level == self.options.urgent_level
        self.sink.port.send(reply)

    def _on_ecn_mark(self) -> None:
        self.marked += 1
        if self.options.urgent_level is not None and self.simulation.now >= self._next_cnp_time:
            self._next_cnp_time = self.simulation.now + CNP_INTERVAL
            self.cnps += 1
            self.sink.port.send(Cnp(self.address, 0, self.options.urgent_level, self.wire.cnp_size))


def post_messages(
    post: Callable[[], object], message_time: int, load: float, rng: Random, start: int = 0
) -> Iterator[int]:
    """Call `post` often enough to fill the fraction `load` of a link: as a Poisson process, or back to back at 1."""
    yield start
    while True:
        if load < 1:
            yield round(rng.expovariate(load / message_time))
        post()
        if load == 1:
            yield message_time


def compute_mean_ns(latencies: Sequence[int]) -> int | None:
    return sum(latencies) // len(latencies) // NS if latencies else None


def compute_p99_ns(latencies: Sequence[int]) -> int | None:
    return sorted(latencies)[len(latencies) * 99 // 100] // NS if latencies else None
