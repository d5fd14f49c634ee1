"""InfiniBand's flow control: a port sends only what its peer has said that it has room for."""

import sys
from collections.abc import Iterable, Iterator
from functools import cache

from ibwire import headers
from ibwire.codec.packet import Packet
from ibwire.flow_control import BLOCK, blocks, blocks_sent, credit_limit, credit_on_hand
from ibwire.sim.engine.parcels import Parcel
from ibwire.sim.engine.ports import FlowControl, Port
from ibwire.sim.engine.simulation import SECOND, Stopwatch

REFRESH_SYMBOLS = 65_536
# A symbol is a byte on each physical lane, and our links are 4X.
SYMBOL_BITS = 4 * 8
# A receiver does not wait for the refresh once it has this part of its buffer to give back.
_WORTH_TELLING = 8
_MOST_OFFERED = credit_limit(0, sys.maxsize)
_cost = cache(blocks)


def refresh_time(rate: int) -> int:
    return REFRESH_SYMBOLS * SYMBOL_BITS * SECOND // rate


class LinkPacket(Parcel):
    is_notice = True
    size = len(bytes(Packet([headers.FlowControl()])))

    def __init__(self, lane: int, fctbs: int, fccl: int) -> None:
        self.lane, self.fctbs, self.fccl = lane, fctbs, fccl

    def packet(self) -> Packet:
        return Packet([headers.FlowControl(vl=self.lane, fctbs=self.fctbs, fccl=self.fccl)])

    def __str__(self) -> str:
        return f"link packet of VL {self.lane}"


class Lane:
    """In blocks, which wrap only in link packets. The link is already up, so each end begins with full credit."""

    def __init__(self, number: int, capacity: int) -> None:
        self.number = number
        # As a sender: FCTBS, and how far the peer's last FCCL is ahead of it.
        self.sent, self.credit = 0, credit_limit(0, capacity)
        self.starved, self.link_packets = Stopwatch(), 0
        # As a receiver: ABR, the buffer, and the last FCCL that it sent.
        self.received, self.used, self.most_used, self.announced = 0, 0, 0, self.credit


class Credits(FlowControl):
    def __init__(self, port: Port, *, lanes: Iterable[int], buffer: int, largest: int) -> None:
        """`buffer` is for each lane, and `largest` is the largest packet that will be sent."""
        super().__init__(port)
        self.capacity = buffer // BLOCK
        self.lanes = {lane: Lane(lane, self.capacity) for lane in lanes}
        self._enough = credit_limit(0, self.capacity) // _WORTH_TELLING
        self._largest = blocks(largest)
        # Early enough to wait behind a packet and every lane's link packet.
        cable = port.cable
        wait = cable.time_of(largest) + len(self.lanes) * cable.time_of(LinkPacket.size)
        self.simulation.start(self._refreshing(refresh_time(cable.rate) - wait))

    def _refreshing(self, period: int) -> Iterator[int]:
        yield 0
        while True:
            for lane in self.lanes:
                self.tell(lane)
            yield period

    def waiting(self, lane: int) -> Stopwatch:
        return self.lanes[lane].starved

    def may_send(self, parcel: Parcel) -> bool:
        lane = self.lanes[parcel.lane]
        if lane.credit >= _cost(parcel.size):
            return True
        lane.starved.start(self.simulation.now)
        return False

    def sent(self, parcel: Parcel) -> None:
        lane, cost = self.lanes[parcel.lane], _cost(parcel.size)
        lane.sent += cost
        lane.credit -= cost
        if lane.credit < self._largest and (queue := self.port.queues[parcel.lane]):
            self.may_send(queue[0])  # its wait begins now

    def admit(self, parcel: Parcel) -> bool:
        lane, cost = self.lanes[parcel.lane], _cost(parcel.size)
        if lane.used + cost > self.capacity:
            return False
        lane.used += cost
        lane.received += cost
        if lane.used > lane.most_used:
            lane.most_used = lane.used
        # A buffer that is larger than a limit can say has more to offer as it fills.
        if self.capacity > _MOST_OFFERED:
            self._review(lane)
        return True

    def free(self, parcel: Parcel) -> None:
        lane = self.lanes[parcel.lane]
        lane.used -= _cost(parcel.size)
        self._review(lane)

    def _review(self, lane: Lane) -> None:
        """Tell the peer of a higher limit, if it is much higher or the peer is short of credit."""
        free, granted = self.capacity - lane.used, lane.announced - lane.received
        gain = (free if free < _MOST_OFFERED else _MOST_OFFERED) - granted
        if gain > self._enough or (gain and granted < self._largest):
            self.tell(lane.number)

    def notice(self) -> Parcel:
        lane = self.lanes[next(iter(self.news))]
        del self.news[lane.number]
        fccl = credit_limit(lane.received, self.capacity - lane.used)
        lane.announced = lane.received + credit_on_hand(fccl, lane.received)
        lane.link_packets += 1
        return LinkPacket(lane.number, blocks_sent(lane.sent, 0), fccl)

    def hear(self, notice: LinkPacket) -> None:
        lane = self.lanes[notice.lane]
        # The limit is absolute, so it makes up for any that were lost.
        lane.credit = credit_on_hand(notice.fccl, lane.sent)
        if lane.starved.since is not None and lane.credit >= _cost(self.port.queues[notice.lane][0].size):
            lane.starved.stop(self.simulation.now)
        # A corrupted packet took the sender's credit, and none of the buffer. This gives it back.
        if missed := credit_on_hand(notice.fctbs, lane.received):
            lane.received += missed
            self._review(lane)
        self.port.wake()
