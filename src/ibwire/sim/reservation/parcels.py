"""The protocol's packets."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from ibwire.codec.packet import Header, Packet
from ibwire.headers import BTH, LRH
from ibwire.sim.engine.ports import Node
from ibwire.sim.headers.reservation import CRP_GRANT, CRP_REQUEST, CRP_RETRY, CRPGrant, CRPRequest, CRPRetry, Refusal
from ibwire.sim.reservation.rules import CONTROL
from ibwire.sim.transport.parcels import Data, FlowParcel, Reply

if TYPE_CHECKING:
    from ibwire.sim.reservation.hosts import ReservingFlow


def _size_with(header: Header) -> int:
    return len(bytes(LRH() / BTH(CRP_REQUEST) / header))


class Attempt:
    """One speculative sending of a message. The switch that drops its first packet drops the rest."""

    dropped_by: Node | None = None


class Speculative(Data):
    flow: ReservingFlow

    def __init__(self, flow: ReservingFlow, psn: int, attempt: Attempt) -> None:
        super().__init__(flow, psn)
        self.attempt = attempt


class Request(FlowParcel):
    flow: ReservingFlow
    is_urgent = True
    SIZE: ClassVar = _size_with(CRPRequest())

    def __init__(self, flow: ReservingFlow, psn: int) -> None:
        super().__init__(flow, CONTROL, self.SIZE)
        self.psn, rules = psn, flow.rules
        self.first, self.vector = flow.simulation.now // rules.cell_time, (1 << rules.cells) - 1

    def deliver(self) -> None:
        self.flow.on_request(self)

    def _plain(self) -> Packet:
        flow = self.flow
        header = CRPRequest(flow.rules.size, flow.rules.cells, self.first, self.vector)
        return _in_place_of(flow.request_with(self.psn)[0], CRP_REQUEST, flow.on_the_wire(self.psn), header)


class Answer(Reply):
    flow: ReservingFlow

    def __init__(self, flow: ReservingFlow, psn: int, size: int) -> None:
        super().__init__(flow, CONTROL, size)
        self.psn = psn

    def _with(self, opcode: int, header: Header) -> Packet:
        return _in_place_of(self.flow.request_with(self.psn).ack(), opcode, self.flow.on_the_wire(self.psn), header)


class Grant(Answer):
    SIZE: ClassVar = _size_with(CRPGrant())

    def __init__(self, flow: ReservingFlow, psn: int, cell: int) -> None:
        super().__init__(flow, psn, self.SIZE)
        self.cell = cell

    def deliver(self) -> None:
        self.flow.on_grant(self.cell)

    def _plain(self) -> Packet:
        return self._with(CRP_GRANT, CRPGrant(self.flow.rules.size, cell=self.cell))


class Retry(Answer):
    SIZE: ClassVar = _size_with(CRPRetry())

    def __init__(self, flow: ReservingFlow, psn: int, reason: Refusal) -> None:
        super().__init__(flow, psn, self.SIZE)
        self.reason = reason

    def deliver(self) -> None:
        self.flow.on_retry(self)

    def _plain(self) -> Packet:
        return self._with(CRP_RETRY, CRPRetry(self.flow.rules.size, self.reason))


def _in_place_of(packet: Packet, opcode: int, psn: int, header: Header) -> Packet:
    """With that packet's addresses."""
    return packet[LRH] / BTH(opcode, dest_qp=packet[BTH].dest_qp, psn=psn) / header
