"""`ibwire simulate pfc`: priority flow control on the dumbbell network."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import cast

from ibwire.sim.flow_control import PauseFrame, PFCThresholds, PriorityFlowControl, compute_safe_headroom
from ibwire.sim.network import ETHERNET_FRAMING, Port, SimPacket
from ibwire.sim.outcome import Curve, Outcome, Plot, Table, column
from ibwire.sim.packets import CNP_PRIORITY, RoCEFormat, make_mac
from ibwire.sim.rc import FlowOptions
from ibwire.sim.scenarios import dumbbell
from ibwire.sim.settings import PROBABILITY, int_range, list_of, require, setting, size_range
from ibwire.sim.simulation import NS
from ibwire.units import format_duration

BUFFER_SIZE, _PRIORITY_LIST = size_range("0", "1GB"), list_of(int_range("0", "7"), 8)
# The ports' MAC addresses come after the hosts'.
_FIRST_PORT_MAC = 0x100


@dataclass(frozen=True, kw_only=True)
class Settings(dumbbell.Settings):
    """Priority flow control, on a trunk to a slow receiver and a fast one.

    The traffic is that of `credits`, as RoCE v2. The tap is at the senders' end of the trunk.

    \b
    Examples:
      ibwire simulate pfc -o out.pcapng
      ibwire simulate pfc --headroom 8KB --stall 200us -o drops.pcapng
      ibwire simulate pfc --stall 2ms --duration 3ms --timeout 10ms -o storm.pcapng
    """

    priorities: tuple[int, ...] = setting(_PRIORITY_LIST, "3,4", "The priorities that the senders use, in turn.")
    xoff_bytes: int = setting(BUFFER_SIZE, "64KB", "A port pauses a priority that has more than this in its buffer.")
    xon_bytes: int | None = setting(
        BUFFER_SIZE, None, "A port resumes a priority at this buffer level. By default, half of --xoff."
    )
    headroom_bytes: int | None = setting(
        BUFFER_SIZE,
        None,
        "The trunk's buffer above --xoff. By default, the bytes in flight, three packets and a PFC frame.",
    )
    quanta: int = setting(
        int_range("256", "65535"), "65535", "The length of a pause. It is renewed halfway, which must outlast a packet."
    )
    lose_resumes: float = setting(PROBABILITY, "0", "Fault: the share of resume frames that the trunk loses.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require((self.xon_bytes or 0) <= self.xoff_bytes, f"--xon is above --xoff, which is {self.xoff_bytes:,} bytes")


@dataclass(frozen=True)
class TrunkRow:
    bytes_in_flight: int = column("In flight", "bytes")
    safe_headroom_bytes: int = column("Safe headroom", "bytes")
    headroom_bytes: int = column("Headroom", "bytes")


@dataclass(frozen=True)
class PriorityRow:
    priority: int = column("Priority")
    pauses: int = column("Pauses")
    resumes: int = column("Resumes")
    paused_ns: int = column("Paused", "ns")
    paused_share: float = column("Share", "share")
    longest_paused_ns: int = column("Longest", "ns")
    most_buffered_bytes: int = column("Most buffered", "bytes")
    drops: int = column("Drops")


class Model(dumbbell.Dumbbell):
    settings: Settings
    framing = ETHERNET_FRAMING

    def __init__(self, settings: Settings) -> None:
        self._macs = map(make_mac, count(_FIRST_PORT_MAC))
        wire = RoCEFormat(settings.mtu, settings.message_bytes)
        super().__init__(settings, FlowOptions(wire, CNP_PRIORITY if self.uses_dcqcn else None), settings.priorities)
        self.sender, self.receiver = (
            cast(PriorityFlowControl, port.flow_control) for port in (self.trunk, self.trunk.peer)
        )
        for end in (self.sender, self.receiver):
            self.simulation.schedule(0, end.send_dcbx, self.lanes)
        self._buffered_curves, self._paused_curves = zip(*map(self._sample_lane, self.lanes), strict=True)

    def create_flow_control(self, port: Port, *, is_trunk: bool = False) -> PriorityFlowControl:
        xoff, xon, headroom = self.settings.xoff_bytes, self.settings.xon_bytes, self.settings.headroom_bytes
        if headroom is None or not is_trunk:
            headroom = compute_safe_headroom(port.cable, self.wire.max_packet_size)
        thresholds = PFCThresholds(xoff, xoff // 2 if xon is None else xon, headroom)
        return PriorityFlowControl(port, thresholds=thresholds, quanta=self.settings.quanta, mac=next(self._macs))

    def get_loss_probability(self, update: SimPacket) -> float:
        is_resume = isinstance(update, PauseFrame) and not any(update.quanta.values())
        return self.settings.lose_resumes * is_resume

    def _sample_lane(self, number: int) -> tuple[Curve, Curve]:
        near, far, name = self.sender.priorities[number], self.receiver.priorities[number], f"priority {number}"
        paused = self.sampler.sample_growth(name, lambda: near.paused.total)
        return self.sampler.sample_value(name, lambda: far.used), paused

    def _build_row(self, number: int) -> PriorityRow:
        paused, far, now = self.sender.priorities[number].paused, self.receiver.priorities[number], self.simulation.now
        times = paused.total // NS, paused.total / now, paused.longest // NS
        return PriorityRow(number, far.pauses, far.resumes, *times, far.max_used, far.drops)

    def _describe_sender_pauses(self) -> Iterator[str]:
        if longest := max(map(self.measure_blocked_time, self.flows)):
            yield f"The near switch paused a sender for {longest / self.simulation.now:.0%} of the time."

    def build_outcome(self) -> Outcome:
        rows, cable = list(map(self._build_row, self.lanes)), self.trunk.cable
        worst = max(rows, key=lambda row: row.paused_ns)
        paused = (
            f"The trunk's priority {worst.priority} was paused for {format_duration(worst.paused_ns)}, "
            f"{worst.paused_share:.0%} of the time."
        )
        safe_headroom = compute_safe_headroom(cable, self.wire.max_packet_size)
        trunk = TrunkRow(cable.bytes_in_flight, safe_headroom, self.receiver.thresholds.headroom)
        return Outcome(
            [
                paused if worst.paused_ns else "The trunk was never paused.",
                *self._describe_sender_pauses(),
                self.describe_losses(),
            ],
            [
                self.build_sender_table(),
                Table("trunk", "The trunk", [trunk]),
                Table("priorities", "Its priorities, at the far switch", rows),
            ],
            [
                self.build_goodput_plot(),
                Plot("Buffered", "At the receivers' end of the trunk.", "bytes", self._buffered_curves),
                Plot("Paused", "The share of the time for which the trunk was paused.", "share", self._paused_curves),
            ],
        )
