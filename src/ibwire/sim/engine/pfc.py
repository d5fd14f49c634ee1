"""Priority flow control: a port sends until it is told to pause, so its peer must have room for what is on the way."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ibwire.codec.packet import Packet
from ibwire.flow_control import pause_ns, pfc_frame
from ibwire.headers import LLDP, Ethernet, LLDPChassis, LLDPEnd, LLDPPort, LLDPTimeToLive, PFCConfiguration
from ibwire.sim.engine.parcels import Built, Parcel
from ibwire.sim.engine.ports import Cable, FlowControl, Port
from ibwire.sim.engine.simulation import NS, Stopwatch

_NEAREST_BRIDGE = "01:80:c2:00:00:0e"


class PauseFrame(Parcel):
    is_notice = True
    size = len(bytes(pfc_frame({})))

    def __init__(self, quanta: dict[int, int], mac: str) -> None:
        self.quanta, self._mac = quanta, mac

    def packet(self) -> Packet:
        return pfc_frame(self.quanta, self._mac)

    def __str__(self) -> str:
        return ", ".join(
            f"{'pause' if quanta else 'resume'} of priority {lane}" for lane, quanta in self.quanta.items()
        )


class Announcement(Built):
    """DCBX. Both ends are set up alike, so only a tap learns from it."""

    is_notice = True


class Thresholds(NamedTuple):
    """For each priority, in bytes as the wire counts them."""

    xoff: int
    xon: int
    headroom: int


def safe_headroom(cable: Cable, largest: int) -> int:
    """Besides the bytes in flight and the PFC frame, three packets: the one that crosses the threshold, the one that
    the frame waits behind, and the one that the sender has begun."""
    return cable.bytes_in_flight + 3 * (largest + cable.framing) + PauseFrame.size + cable.framing


class Priority:
    def __init__(self) -> None:
        # As a sender.
        self.paused_until, self.paused = 0, Stopwatch()
        # As a receiver.
        self.used = self.most_used = self.pauses = self.resumes = self.drops = 0
        self.is_pausing = False


class PFC(FlowControl):
    def __init__(self, port: Port, *, thresholds: Thresholds, quanta: int, mac: str) -> None:
        super().__init__(port)
        self.thresholds, self._quanta, self._mac = thresholds, quanta, mac
        self.priorities = defaultdict[int, Priority](Priority)

    def announce(self, lossless: Iterable[int]) -> None:
        enable = sum(1 << priority for priority in set(lossless))
        mac = bytes.fromhex(self._mac.replace(":", ""))
        opening = Ethernet(dst=_NEAREST_BRIDGE, src=self._mac) / LLDP() / LLDPChassis(id=mac) / LLDPPort(id=mac)
        self.port.send(Announcement(opening / LLDPTimeToLive() / PFCConfiguration(enable=enable) / LLDPEnd()))

    def _time_of(self, quanta: int) -> int:
        return round(pause_ns(quanta, self.port.cable.rate) * NS)

    def waiting(self, lane: int) -> Stopwatch:
        return self.priorities[lane].paused

    def may_send(self, parcel: Parcel) -> bool:
        return self.simulation.now >= self.priorities[parcel.lane].paused_until

    def admit(self, parcel: Parcel) -> bool:
        priority, (xoff, _, headroom) = self.priorities[parcel.lane], self.thresholds
        used = priority.used + parcel.size + self.port.cable.framing
        if used > xoff and not priority.is_pausing:
            priority.is_pausing = True
            self.tell(parcel.lane)
        if used > xoff + headroom:
            priority.drops += 1
            self._review(parcel.lane)
            return False
        priority.used, priority.most_used = used, max(used, priority.most_used)
        return True

    def free(self, parcel: Parcel) -> None:
        self.priorities[parcel.lane].used -= parcel.size + self.port.cable.framing
        self._review(parcel.lane)

    def _review(self, lane: int) -> None:
        priority = self.priorities[lane]
        if priority.is_pausing and priority.used <= self.thresholds.xon:
            priority.is_pausing = False
            self.tell(lane)

    def notice(self) -> Parcel:
        """One frame has all the news, so that no pause waits behind another."""
        quanta = {lane: self._quanta * self.priorities[lane].is_pausing for lane in self.news}
        self.news.clear()
        for lane in quanta:
            priority = self.priorities[lane]
            if priority.is_pausing:
                priority.pauses += 1
                self.simulation.after(self._time_of(self._quanta) // 2, self._renew, lane, priority.pauses)
            else:
                priority.resumes += 1
        return PauseFrame(quanta, self._mac)

    def _renew(self, lane: int, pauses: int) -> None:
        if self.priorities[lane].is_pausing and self.priorities[lane].pauses == pauses:
            self.tell(lane)

    def hear(self, notice: PauseFrame | Announcement) -> None:
        """A frame replaces the timer."""
        if isinstance(notice, Announcement):
            return
        for lane, quanta in notice.quanta.items():
            priority = self.priorities[lane]
            priority.paused_until = self.simulation.now + self._time_of(quanta)
            if quanta:
                priority.paused.start(self.simulation.now)
            self.simulation.after(self._time_of(quanta), self._expire, priority)

    def _expire(self, priority: Priority) -> None:
        if self.simulation.now >= priority.paused_until:
            priority.paused.stop(self.simulation.now)
            self.port.wake()
