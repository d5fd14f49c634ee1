"""The two kinds of link-level flow control: InfiniBand's credits, and Ethernet's PFC (IEEE 802.1Qbb)."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from ibwire import headers
from ibwire.codec.packet import Packet
from ibwire.flow_control import (
    CREDIT_BLOCK_SIZE,
    blocks,
    blocks_sent,
    credit_limit,
    credit_on_hand,
    pause_ns,
    pfc_frame,
)
from ibwire.headers import LLDP, Ethernet, LLDPChassis, LLDPEnd, LLDPPort, LLDPTimeToLive, PFCConfiguration
from ibwire.sim.network import Cable, FlowControl, Port, PrebuiltPacket, SimPacket
from ibwire.sim.simulation import NS, SECOND, Simulation, Stopwatch

# A symbol time carries a byte on each physical lane, and the simulated links are 4X.
_REFRESH_SYMBOLS, _BITS_PER_SYMBOL = 65_536, 4 * 8
# A receiver sends an update before the periodic one once it can return an eighth of its buffer.
_EARLY_UPDATE_DIVISOR = 8
_MAX_CREDIT_BLOCKS = credit_limit(0, sys.maxsize)
_LLDP_NEAREST_BRIDGE_MAC = "01:80:c2:00:00:0e"
_size_to_blocks = cache(blocks)


def compute_refresh_interval(rate: int) -> int:
    """Return the longest time that InfiniBand allows between a VL's flow control packets, in picoseconds."""
    return _REFRESH_SYMBOLS * _BITS_PER_SYMBOL * SECOND // rate


class CreditUpdate(SimPacket):
    """An InfiniBand flow control link packet."""

    is_link_control = True
    size = len(bytes(Packet([headers.FlowControl()])))

    def __init__(self, lane: int, fctbs: int, fccl: int) -> None:
        self.lane, self.fctbs, self.fccl = lane, fctbs, fccl

    def build(self) -> Packet:
        return Packet([headers.FlowControl(vl=self.lane, fctbs=self.fctbs, fccl=self.fccl)])

    def __str__(self) -> str:
        return f"link packet of VL {self.lane}"


class VLState:
    """One VL's credit counters at one port, in 64-byte blocks. They wrap only when put in a link packet."""

    def __init__(self, simulation: Simulation, number: int, capacity: int) -> None:
        self.number = number
        # As a sender: FCTBS, and how far the peer's last FCCL is ahead of it. The link starts up, with full credit.
        self.sent, self.credit = 0, credit_limit(0, capacity)
        self.starved, self.link_packets = Stopwatch(simulation), 0
        # As a receiver: ABR, the buffer in use and its peak, and the last FCCL sent.
        self.received, self.used, self.max_used, self.advertised = 0, 0, 0, self.credit


class CreditFlowControl(FlowControl):
    """InfiniBand's flow control: a port sends only what its peer has advertised room for. `buffer` is bytes per VL."""

    def __init__(self, port: Port, *, lanes: Iterable[int], buffer: int, max_packet_size: int) -> None:
        super().__init__(port)
        self.capacity = buffer // CREDIT_BLOCK_SIZE
        self.lanes = {lane: VLState(self.simulation, lane, self.capacity) for lane in lanes}
        self._early_update_blocks = credit_limit(0, self.capacity) // _EARLY_UPDATE_DIVISOR
        self._max_packet_blocks = blocks(max_packet_size)
        # Refresh early enough to wait behind one data packet and every VL's link packet.
        cable = port.cable
        margin = cable.compute_send_time(max_packet_size) + len(self.lanes) * cable.compute_send_time(CreditUpdate.size)
        self.simulation.start_process(self._refresh_periodically(compute_refresh_interval(cable.rate) - margin))

    def _refresh_periodically(self, period: int) -> Iterator[int]:
        yield 0
        while True:
            for lane in self.lanes:
                self.request_update(lane)
            yield period

    def get_stopwatch(self, lane: int) -> Stopwatch:
        return self.lanes[lane].starved

    def can_send(self, packet: SimPacket) -> bool:
        lane = self.lanes[packet.lane]
        if lane.credit >= _size_to_blocks(packet.size):
            return True
        lane.starved.start()
        return False

    def on_sent(self, packet: SimPacket) -> None:
        lane, cost = self.lanes[packet.lane], _size_to_blocks(packet.size)
        lane.sent += cost
        lane.credit -= cost
        if lane.credit < self._max_packet_blocks and (queue := self.port.queues[packet.lane]):
            self.can_send(queue[0])  # starts the stopwatch if the next packet is starved

    def admit(self, packet: SimPacket) -> bool:
        lane, cost = self.lanes[packet.lane], _size_to_blocks(packet.size)
        if lane.used + cost > self.capacity:
            return False
        lane.used += cost
        lane.received += cost
        if lane.used > lane.max_used:
            lane.max_used = lane.used
        # A buffer too large to advertise at once has more credit to offer as it fills.
        if self.capacity > _MAX_CREDIT_BLOCKS:
            self._advertise_if_needed(lane)
        return True

    def free(self, packet: SimPacket) -> None:
        lane = self.lanes[packet.lane]
        lane.used -= _size_to_blocks(packet.size)
        self._advertise_if_needed(lane)

    def _advertise_if_needed(self, lane: VLState) -> None:
        """Send the peer a higher credit limit, if it is much higher or the peer is short of credit."""
        free, granted = self.capacity - lane.used, lane.advertised - lane.received
        gain = (free if free < _MAX_CREDIT_BLOCKS else _MAX_CREDIT_BLOCKS) - granted
        if gain > self._early_update_blocks or (gain and granted < self._max_packet_blocks):
            self.request_update(lane.number)

    def pop_update(self) -> SimPacket:
        lane = self.lanes[next(iter(self.pending_lanes))]
        del self.pending_lanes[lane.number]
        fccl = credit_limit(lane.received, self.capacity - lane.used)
        lane.advertised = lane.received + credit_on_hand(fccl, lane.received)
        lane.link_packets += 1
        return CreditUpdate(lane.number, blocks_sent(lane.sent, 0), fccl)

    def on_update(self, update: CreditUpdate) -> None:
        lane = self.lanes[update.lane]
        # FCCL is absolute, so it makes up for any lost link packets.
        lane.credit = credit_on_hand(update.fccl, lane.sent)
        is_starved = lane.starved.started_at is not None
        if is_starved and lane.credit >= _size_to_blocks(self.port.queues[update.lane][0].size):
            lane.starved.stop()
        # A corrupted packet used the sender's credit but no buffer. FCTBS reveals that, and the credit is returned.
        if missed := credit_on_hand(update.fctbs, lane.received):
            lane.received += missed
            self._advertise_if_needed(lane)
        self.port.try_send()


class PauseFrame(SimPacket):
    """A PFC frame. `quanta` has the pause time of each priority that it names, where 0 resumes."""

    is_link_control = True
    size = len(bytes(pfc_frame({})))

    def __init__(self, quanta: dict[int, int], mac: str) -> None:
        self.quanta, self._mac = quanta, mac

    def build(self) -> Packet:
        return pfc_frame(self.quanta, self._mac)

    def __str__(self) -> str:
        return ", ".join(f"{'pause' if time else 'resume'} of priority {lane}" for lane, time in self.quanta.items())


class DCBXFrame(PrebuiltPacket):
    """An LLDP frame that lists the lossless priorities. Both ends are configured alike, so it is only for the tap."""

    is_link_control = True


class PFCThresholds(NamedTuple):
    """The buffer levels that pause and resume a priority, and the room above XOFF, in bytes including framing."""

    xoff: int
    xon: int
    headroom: int


def compute_safe_headroom(cable: Cable, max_packet_size: int) -> int:
    """Return the bytes of buffer above XOFF with which PFC never drops a packet.

    That is the bytes in flight, the PFC frame and three packets: the one that crosses XOFF, the one that the PFC frame
    waits behind, and the one that the sender has begun.
    """
    return cable.bytes_in_flight + 3 * (max_packet_size + cable.framing) + PauseFrame.size + cable.framing


class PriorityState:
    """One priority's pause timer, buffer use in bytes, and counters at one PFC port."""

    def __init__(self, simulation: Simulation) -> None:
        # As a sender.
        self.paused_until, self.paused = 0, Stopwatch(simulation)
        # As a receiver.
        self.used = self.max_used = self.pauses = self.resumes = self.drops = 0
        self.is_pausing = False


class PriorityFlowControl(FlowControl):
    """PFC: a port sends until it is paused, so its peer needs headroom for what is already on the way."""

    def __init__(self, port: Port, *, thresholds: PFCThresholds, quanta: int, mac: str) -> None:
        super().__init__(port)
        self.thresholds, self._quanta, self._mac = thresholds, quanta, mac
        self.priorities = defaultdict[int, PriorityState](lambda: PriorityState(self.simulation))

    def send_dcbx(self, lossless_priorities: Iterable[int]) -> None:
        enable = sum(1 << priority for priority in set(lossless_priorities))
        mac = bytes.fromhex(self._mac.replace(":", ""))
        lldp = Ethernet(dst=_LLDP_NEAREST_BRIDGE_MAC, src=self._mac) / LLDP() / LLDPChassis(id=mac) / LLDPPort(id=mac)
        self.port.send(DCBXFrame(lldp / LLDPTimeToLive() / PFCConfiguration(enable=enable) / LLDPEnd()))

    def _quanta_to_time(self, quanta: int) -> int:
        return round(pause_ns(quanta, self.port.cable.rate) * NS)

    def get_stopwatch(self, lane: int) -> Stopwatch:
        return self.priorities[lane].paused

    def can_send(self, packet: SimPacket) -> bool:
        return self.simulation.now >= self.priorities[packet.lane].paused_until

    def admit(self, packet: SimPacket) -> bool:
        priority, (xoff, _, headroom) = self.priorities[packet.lane], self.thresholds
        used = priority.used + packet.size + self.port.cable.framing
        if used > xoff and not priority.is_pausing:
            priority.is_pausing = True
            self.request_update(packet.lane)
        if used > xoff + headroom:
            priority.drops += 1
            self._resume_if_drained(packet.lane)
            return False
        priority.used, priority.max_used = used, max(used, priority.max_used)
        return True

    def free(self, packet: SimPacket) -> None:
        self.priorities[packet.lane].used -= packet.size + self.port.cable.framing
        self._resume_if_drained(packet.lane)

    def _resume_if_drained(self, lane: int) -> None:
        priority = self.priorities[lane]
        if priority.is_pausing and priority.used <= self.thresholds.xon:
            priority.is_pausing = False
            self.request_update(lane)

    def pop_update(self) -> SimPacket:
        """Return one PFC frame for all pending priorities, so that no pause waits behind another."""
        quanta = {lane: self._quanta * self.priorities[lane].is_pausing for lane in self.pending_lanes}
        self.pending_lanes.clear()
        for lane in quanta:
            priority = self.priorities[lane]
            if priority.is_pausing:
                priority.pauses += 1
                self.simulation.schedule(self._quanta_to_time(self._quanta) // 2, self._renew, lane, priority.pauses)
            else:
                priority.resumes += 1
        return PauseFrame(quanta, self._mac)

    def _renew(self, lane: int, pause_number: int) -> None:
        """Repeat a pause that is still needed, unless a later one has replaced it."""
        if self.priorities[lane].is_pausing and self.priorities[lane].pauses == pause_number:
            self.request_update(lane)

    def on_update(self, update: PauseFrame | DCBXFrame) -> None:
        """Set the pause timers from a PFC frame, replacing any time that they had left."""
        if isinstance(update, DCBXFrame):
            return
        for lane, quanta in update.quanta.items():
            priority, pause_time = self.priorities[lane], self._quanta_to_time(quanta)
            priority.paused_until = self.simulation.now + pause_time
            if quanta:
                priority.paused.start()
            self.simulation.schedule(pause_time, self._on_pause_timer, priority)

    def _on_pause_timer(self, priority: PriorityState) -> None:
        if self.simulation.now >= priority.paused_until:
            priority.paused.stop()
            self.port.try_send()
