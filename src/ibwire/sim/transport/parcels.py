"""The packets of a connection. They count PSNs from 0 and without end; the wire's are made from those."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING

from ibwire.codec.packet import Packet
from ibwire.sim.engine.parcels import Parcel

if TYPE_CHECKING:
    from ibwire.sim.transport.flow import Flow


class FlowParcel(Parcel):
    def __init__(self, flow: Flow, level: int, size: int) -> None:
        self.flow, self.level, self.lane, self.size = flow, level, flow.wire.lanes[level], size
        self.src, self.dst = flow.source.number, flow.sink.number

    @abstractmethod
    def deliver(self) -> None:
        """It has reached its adapter."""

    @abstractmethod
    def _plain(self) -> Packet: ...

    def packet(self) -> Packet:
        marks = {"may_be_marked": self.may_be_marked, "is_marked": self.is_marked}
        return self.flow.wire.dress(self._plain(), self.level, **marks)


class Data(FlowParcel):
    may_be_marked = True

    def __init__(self, flow: Flow, psn: int) -> None:
        sizes = flow.wire.sizes
        self.psn, self.outbox, self.place = psn, flow.outbox, psn % len(sizes)
        self.is_last = self.place == len(sizes) - 1
        super().__init__(flow, flow.outbox.level, sizes[self.place])

    def deliver(self) -> None:
        self.flow.on_data(self)

    def _plain(self) -> Packet:
        return self.flow.request_with(self.psn)[self.place]

    def __str__(self) -> str:
        return f"PSN {self.flow.on_the_wire(self.psn)} from {self.flow.source.name}"


class Reply(FlowParcel):
    """Goes from the sink back to the source."""

    def __init__(self, flow: Flow, level: int, size: int) -> None:
        super().__init__(flow, level, size)
        self.src, self.dst, self.is_urgent = self.dst, self.src, level == flow.policy.urgent_level


class Ack(Reply):
    def __init__(self, flow: Flow, psn: int) -> None:
        super().__init__(flow, flow.reply_level, flow.wire.ack_size)
        self.psn = psn

    def deliver(self) -> None:
        self.flow.on_ack(self.psn + 1)

    def _plain(self) -> Packet:
        return self.flow.request_with(self.psn).ack()

    def __str__(self) -> str:
        return f"ACK of PSN {self.flow.on_the_wire(self.psn)} to {self.flow.source.name}"


class Nak(Ack):
    """Its PSN is the one that did not come."""

    def deliver(self) -> None:
        self.flow.on_nak(self.psn)

    def _plain(self) -> Packet:
        return self.flow.request_with(self.psn).nak(at=self.psn % len(self.flow.wire.sizes))

    def __str__(self) -> str:
        return f"NAK for PSN {self.flow.on_the_wire(self.psn)} to {self.flow.source.name}"


class Cnp(Reply):
    def __init__(self, flow: Flow, level: int) -> None:
        super().__init__(flow, level, flow.wire.cnp_size)

    def deliver(self) -> None:
        if pacer := self.flow.outbox.pacer:
            pacer.cut()

    def _plain(self) -> Packet:
        return self.flow.connection.cnp()

    def __str__(self) -> str:
        return f"CNP to {self.flow.source.name}"
