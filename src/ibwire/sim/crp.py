"""The Channel Reservation Protocol (CRP) of Michelogiannakis, Jiang, Becker and Dally (2013).

A source first sends a message speculatively. A congested switch drops it and forwards a request instead, and the
destination grants a time at which the source sends it again.

A *flit* is one 64-byte credit block, a *cycle* is the time that a link takes to send one, and a *cell* is a time slot
of a fixed number of cycles.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from ibwire.codec.packet import Header, Packet
from ibwire.flow_control import CREDIT_BLOCK_SIZE
from ibwire.headers import BTH, LRH
from ibwire.sim.headers import CRP_GRANT, CRP_REQUEST, CRP_RETRY, CRPGrant, CRPRequest, CRPRetry, RetryReason
from ibwire.sim.network import Cable, Node, Port, SimPacket, Switch
from ibwire.sim.packets import ConnectionAddress, DataPacket, RCPacket
from ibwire.sim.rc import Adapter, Flow, FlowOptions, OnMessage, Scheduler
from ibwire.sim.simulation import SECOND, Simulation

# Each is both an SL and a VL.
DATA_LANE, CONTROL_LANE, SPECULATIVE_LANE = range(3)
# After a retry, a source waits a random time of up to this fraction of the time that a table covers.
_MAX_BACKOFF = 1 / 4


def compute_cycle_time(cable: Cable) -> int:
    """Return the picoseconds that it takes to send one flit."""
    return 8 * CREDIT_BLOCK_SIZE * SECOND // cable.rate


class CRPConfig(NamedTuple):
    """The protocol parameters that all hosts and switches share."""

    cycle_time: int
    # The cells in a table, and the cycles in a cell (the paper's Cmax).
    cells: int
    cell_cycles: int
    message_cycles: int
    # A port with more than this many bytes queued drops speculative messages.
    congested_bytes: int

    @property
    def cell_time(self) -> int:
        return self.cell_cycles * self.cycle_time


class ReservationTable:
    """The free cycles in each upcoming cell of one link. `first_cell` is the number of the current cell.

    A *vector* is a bit mask of cells, whose lowest bit is the earliest.
    """

    def __init__(self, cells: Iterable[int], cell_cycles: int) -> None:
        self.cells, self.cell_cycles, self.first_cell = deque(cells), cell_cycles, 0
        # Unreserved cycles that were used when no cell had any left. They are taken from future cells.
        self._deficit = 0

    def advance(self, cycle: int) -> None:
        """Move the table to the time `cycle`: replace past cells, and cap the current cell at its remaining cycles."""
        current_cell, elapsed = divmod(cycle, self.cell_cycles)
        while self.first_cell < current_cell:
            taken = min(self._deficit, self.cell_cycles)
            self.cells.popleft()
            self.cells.append(self.cell_cycles - taken)
            self.first_cell, self._deficit = self.first_cell + 1, self._deficit - taken
        self.cells[0] = min(self.cells[0], self.cell_cycles - elapsed)

    def has_room(self, cell: int, cycles: int) -> bool:
        """Return whether a message fits in `cell` and the next cell, into which it may run on."""
        at, cells = cell - self.first_cell, self.cells
        return 0 <= at < len(cells) and cells[at] + (cells[at + 1] if at + 1 < len(cells) else 0) >= cycles

    def filter_vector(self, first_cell: int, vector: int, cycles: int) -> int:
        """Return the vector, which starts at `first_cell`, without the cells that have no room for `cycles`."""
        return vector & sum(self.has_room(first_cell + bit, cycles) << bit for bit in range(vector.bit_length()))

    def reserve(self, cell: int, cycles: int) -> bool:
        """Take `cycles` from `cell` and then from the next, and return False if they have too few."""
        if fits := self.has_room(cell, cycles):
            self._take(cell - self.first_cell, cycles)
        return fits

    def reserve_earliest(self, first_cell: int, vector: int, cycles: int) -> int | None:
        """Reserve the vector's earliest cell that has room, and return its number, or None if there is none."""
        if not (usable := self.filter_vector(first_cell, vector, cycles)):
            return None
        cell = first_cell + (usable & -usable).bit_length() - 1
        self.reserve(cell, cycles)
        return cell

    def charge(self, cycles: int) -> None:
        """Deduct cycles that were used without a reservation, so that the table never promises more than there is."""
        self._deficit += self._take(0, cycles)

    def _take(self, start: int, cycles: int) -> int:
        """Take `cycles` from the cells at index `start` onwards, and return the shortfall."""
        for at in range(start, len(self.cells)):
            taken = min(self.cells[at], cycles)
            self.cells[at] -= taken
            if not (cycles := cycles - taken):
                break
        return cycles


class ReservedLink:
    """A link that has a reservation table: one direction of an oversubscribed channel, or a destination's link."""

    def __init__(self, port: Port, config: CRPConfig) -> None:
        self._port, self._config = port, config
        self._table = ReservationTable([config.cell_cycles] * config.cells, config.cell_cycles)
        self._uncharged_time = 0

    @property
    def table(self) -> ReservationTable:
        """The reservation table, advanced to the current time."""
        self._table.advance(self._port.simulation.now // self._config.cycle_time)
        return self._table

    def charge_if_unreserved(self, packet: SimPacket) -> None:
        if packet.lane != DATA_LANE:
            time = self._uncharged_time + self._port.cable.compute_send_time(packet.size)
            cycles, self._uncharged_time = divmod(time, self._config.cycle_time)
            self.table.charge(cycles)


class SpeculativeAttempt:
    """State shared by the packets of one speculative message: the switch that drops the first drops the rest."""

    dropped_by: Node | None = None


class SpeculativePacket(DataPacket):
    def __init__(self, address: ConnectionAddress, psn: int, attempt: SpeculativeAttempt) -> None:
        super().__init__(address, psn, SPECULATIVE_LANE)
        self.attempt = attempt


def _measure_packet(header: Header) -> int:
    return len(bytes(LRH() / BTH(CRP_REQUEST) / header))


class ControlPacket(RCPacket):
    """A request, grant or retry for the message of `cycles` cycles that starts at `psn`."""

    is_urgent = True
    SIZE: ClassVar[int]

    def __init__(self, address: ConnectionAddress, psn: int, cycles: int) -> None:
        super().__init__(address, psn, CONTROL_LANE, self.SIZE)
        self.cycles = cycles

    def _build_with(self, opcode: int, header: Header) -> Packet:
        """Return the real packet, addressed like the message's data or, for a reply, like its ACK."""
        write = self.address.get_write(self.psn)
        template = write.ack() if self.is_reply else write[0]
        psn = self.address.to_wire_psn(self.psn)
        return template[LRH] / BTH(opcode, dest_qp=template[BTH].dest_qp, psn=psn) / header


class RequestPacket(ControlPacket):
    """A reservation request. Its vector starts with every cell, and each table on the path clears the full ones."""

    SIZE = _measure_packet(CRPRequest())

    def __init__(self, address: ConnectionAddress, psn: int, config: CRPConfig, now: int) -> None:
        super().__init__(address, psn, config.message_cycles)
        self.cells, self.first_cell, self.vector = config.cells, now // config.cell_time, (1 << config.cells) - 1

    def _build_without_qos(self) -> Packet:
        return self._build_with(CRP_REQUEST, CRPRequest(self.cycles, self.cells, self.first_cell, self.vector))


class GrantPacket(ControlPacket):
    is_reply = True
    SIZE = _measure_packet(CRPGrant())

    def __init__(self, request: RequestPacket, cell: int) -> None:
        super().__init__(request.address, request.psn, request.cycles)
        self.cell = cell

    def _build_without_qos(self) -> Packet:
        return self._build_with(CRP_GRANT, CRPGrant(self.cycles, cell=self.cell))


class RetryPacket(ControlPacket):
    is_reply = True
    SIZE = _measure_packet(CRPRetry())

    def __init__(self, refused: RequestPacket | GrantPacket, reason: RetryReason) -> None:
        super().__init__(refused.address, refused.psn, refused.cycles)
        self.reason = reason

    def _build_without_qos(self) -> Packet:
        return self._build_with(CRP_RETRY, CRPRetry(self.cycles, self.reason))


class CRPSwitch(Switch):
    """A switch that drops speculative messages at congested ports, and keeps a table for each of its channels."""

    config: CRPConfig

    def __init__(self, simulation: Simulation, name: str) -> None:
        super().__init__(simulation, name)
        # Keyed by the port that sends into the channel.
        self.channels: dict[Port, ReservedLink] = {}

    def receive(self, packet: SimPacket, port: Port) -> None:
        egress = self.route(packet)
        if type(packet) is SpeculativePacket and self._should_drop(packet, egress):
            packet.release()
            if packet.index:
                return
            packet = RequestPacket(packet.address, packet.psn, self.config, self.simulation.now)
        if type(packet) is RequestPacket and egress in self.channels:
            packet.vector = self.channels[egress].table.filter_vector(packet.first_cell, packet.vector, packet.cycles)
        # A grant comes in by the port that its message will leave by.
        elif type(packet) is GrantPacket and port in self.channels:
            is_reserved = self.channels[port].table.reserve(packet.cell, packet.cycles)
            if not is_reserved:
                packet.release()
                packet = RetryPacket(packet, RetryReason.ROOM_GONE)
        egress.send(packet)

    def _should_drop(self, packet: SpeculativePacket, egress: Port) -> bool:
        if packet.index == 0 and sum(egress.queued_bytes.values()) > self.config.congested_bytes:
            packet.attempt.dropped_by = self
            self.simulation.log("dropped", egress.name, f"speculative message at {packet}")
        return packet.attempt.dropped_by is self

    def on_departure(self, packet: SimPacket, port: Port) -> None:
        if port in self.channels:
            self.channels[port].charge_if_unreserved(packet)


class CRPAdapter(Adapter):
    """An adapter that keeps a reservation table for the link into it."""

    ingress: ReservedLink

    def receive(self, packet: SimPacket, port: Port) -> None:
        self.ingress.charge_if_unreserved(packet)
        super().receive(packet, port)


class CRPSender:
    """A host's queue of messages, of which at most `window` are outstanding.

    Each outstanding message has a connection to itself, since one may overtake another.
    """

    def __init__(
        self, adapter: Adapter, options: FlowOptions, config: CRPConfig, window: int, on_message: OnMessage
    ) -> None:
        self.options, self.config, self.on_message = options, config, on_message
        self.schedulers = {lane: Scheduler(adapter, lane) for lane in (SPECULATIVE_LANE, DATA_LANE)}
        self.rng = adapter.simulation.create_rng(f"retries of {adapter.name}")
        self.counts = Counter[str | RetryReason]()
        self.flows: list[CRPFlow] = []
        self._free_slots, self._waiting = window, deque[tuple[CRPAdapter, int]]()
        self._idle_flows = defaultdict[Adapter, list[CRPFlow]](list)

    def post(self, sink: CRPAdapter) -> None:
        self._waiting.append((sink, sink.simulation.now))
        self._start_next()

    def on_completion(self, flow: CRPFlow) -> None:
        self._idle_flows[flow.sink].append(flow)
        self._free_slots += 1
        self._start_next()

    def _start_next(self) -> None:
        if self._free_slots and self._waiting:
            self._free_slots -= 1
            sink, post_time = self._waiting.popleft()
            if not self._idle_flows[sink]:
                self.flows.append(CRPFlow(self, sink))
                self._idle_flows[sink].append(self.flows[-1])
            self._idle_flows[sink].pop().post(post_time)


class CRPFlow(Flow):
    """A connection that carries one message at a time: speculatively, and if that is dropped, in a granted cell."""

    sink: CRPAdapter

    def __init__(self, sender: CRPSender, sink: CRPAdapter) -> None:
        super().__init__(sender.options, sender.schedulers[SPECULATIVE_LANE], sink, sender.on_message)
        self._config, self._sender = sender.config, sender

    def post(self, post_time: int) -> None:
        self.scheduler, self._attempt = self._sender.schedulers[SPECULATIVE_LANE], SpeculativeAttempt()
        self._sender.counts["speculative"] += 1
        super().post(post_time)

    def _create_packet(self, psn: int) -> DataPacket:
        if self.scheduler.level == SPECULATIVE_LANE:
            return SpeculativePacket(self.address, psn, self._attempt)
        return DataPacket(self.address, psn, DATA_LANE)

    def _get_scheduler(self, packet: DataPacket) -> Scheduler:
        # A speculative packet may still be at the port when the granted cell begins.
        return self._sender.schedulers[packet.level]

    def receive(self, packet: RCPacket) -> None:
        if not isinstance(packet, ControlPacket):
            super().receive(packet)
        elif isinstance(packet, RequestPacket):
            cell = self.sink.ingress.table.reserve_earliest(packet.first_cell, packet.vector, packet.cycles)
            reply = RetryPacket(packet, RetryReason.NO_COMMON_CELL) if cell is None else GrantPacket(packet, cell)
            self.sink.port.send(reply)
        elif isinstance(packet, GrantPacket):
            self._sender.counts["granted"] += 1
            delay = packet.cell * self._config.cell_time - self.simulation.now
            self.simulation.schedule(max(delay, 0), self._send_reserved)
        elif isinstance(packet, RetryPacket):
            self._sender.counts[packet.reason] += 1
            backoff = self._sender.rng.random() * _MAX_BACKOFF * self._config.cells * self._config.cell_time
            self.simulation.schedule(round(backoff), self._send_request, packet.psn)

    def _send_reserved(self) -> None:
        self.scheduler = self._sender.schedulers[DATA_LANE]
        self._go_back_n()

    def _send_request(self, psn: int) -> None:
        self.source.port.send(RequestPacket(self.address, psn, self._config, self.simulation.now))

    def _on_ack(self, end_psn: int) -> None:
        super()._on_ack(end_psn)
        self._sender.on_completion(self)
