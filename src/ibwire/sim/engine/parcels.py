"""A packet on its way. Most are never seen by a tap, so a parcel knows its size and makes its bytes only if asked."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from ibwire.codec.packet import Packet

if TYPE_CHECKING:
    from ibwire.sim.engine.ports import FlowControl


class Parcel(ABC):
    # As a capture holds it: with an InfiniBand packet's VCRC, and without an Ethernet frame's FCS.
    size: int
    # Its VL or priority.
    lane: int = 0
    # The numbers of the hosts, by which switches route.
    src: int = 0
    dst: int = 0
    # Its lane is served before the others.
    is_urgent = False
    # It is from one port's flow control to the other's, and goes no further.
    is_notice = False
    may_be_marked = is_marked = False
    is_corrupt = False
    # Whose buffer it is in.
    holder: FlowControl | None = None

    @abstractmethod
    def packet(self) -> Packet: ...

    def release(self) -> None:
        if holder := self.holder:
            self.holder = None
            holder.free(self)


class Built(Parcel):
    """For models whose nodes read and write real packets."""

    def __init__(self, packet: Packet, *, lane: int = 0, src: int = 0, dst: int = 0) -> None:
        self._packet, self.size = packet, len(bytes(packet))
        self.lane, self.src, self.dst = lane, src, dst

    def packet(self) -> Packet:
        return self._packet
