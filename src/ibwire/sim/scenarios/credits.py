"""`ibwire simulate credits`: InfiniBand's credit-based flow control on the dumbbell network."""

from dataclasses import dataclass
from typing import cast

from ibwire.flow_control import CREDIT_BLOCK_SIZE, blocks
from ibwire.sim.flow_control import CreditFlowControl, compute_refresh_interval
from ibwire.sim.network import INFINIBAND_FRAMING, Port, SimPacket
from ibwire.sim.outcome import Curve, Outcome, Plot, Table, column
from ibwire.sim.packets import InfiniBandFormat
from ibwire.sim.rc import FlowOptions
from ibwire.sim.scenarios import dumbbell
from ibwire.sim.settings import PROBABILITY, int_range, list_of, require, setting, size_range
from ibwire.sim.simulation import NS
from ibwire.units import format_duration

_SL_COUNT = 16


@dataclass(frozen=True, kw_only=True)
class Settings(dumbbell.Settings):
    """InfiniBand's credits, on a trunk to a slow receiver and a fast one.

    Sender 1 uses SL 0, sender 2 SL 1, and so on. The tap is at the senders' end of the trunk.

    \b
    Examples:
      ibwire simulate credits -o out.pcapng
      ibwire simulate credits --vls 1 --stall 300us --html blocked.html
    """

    buffer_bytes: int = setting(
        size_range("128", "64MB"), "64KB", "Each port's buffer for each VL. At most 128KB of it can be offered at once."
    )
    vls: int = setting(int_range("1", "15"), "2", "The number of data VLs.")
    sl_to_vl: tuple[int, ...] | None = setting(
        list_of(int_range("0", "14"), _SL_COUNT),
        None,
        "The VL of SL 0, of SL 1 and so on, repeated if short. By default, each VL in turn.",
    )
    lose_link_packets: float = setting(PROBABILITY, "0", "Fault: the share of link packets that the trunk loses.")

    def __post_init__(self) -> None:
        super().__post_init__()
        refreshes = self.duration_ns * NS / compute_refresh_interval(self.link_rate)
        ports = 4 * self.senders + 2
        self.check_packet_count(0, 0, link_packets=ports * self.vls * refreshes)
        require(max(self.lanes) < self.vls, f"--sl-to-vl names VL {max(self.lanes)}, but --vls is {self.vls}")

    @property
    def lanes(self) -> list[int]:
        """The VL of each SL."""
        pattern = self.sl_to_vl or range(self.vls)
        return [pattern[sl % len(pattern)] for sl in range(_SL_COUNT)]


@dataclass(frozen=True)
class LaneRow:
    vl: int = column("VL")
    link_packets: int = column("Link packets back")
    most_buffered_bytes: int = column("Most buffered", "bytes")
    starved_ns: int = column("Starved", "ns")
    starved_share: float = column("Share", "share")
    starvations: int = column("Times")
    longest_starved_ns: int = column("Longest", "ns")


class Model(dumbbell.Dumbbell):
    settings: Settings
    framing = INFINIBAND_FRAMING

    def __init__(self, settings: Settings) -> None:
        wire = InfiniBandFormat(settings.mtu, settings.message_bytes, settings.lanes)
        needed = blocks(wire.max_packet_size) * CREDIT_BLOCK_SIZE
        require(settings.buffer_bytes >= needed, f"--buffer must hold a packet, which takes {needed:,} bytes")
        super().__init__(settings, FlowOptions(wire), range(_SL_COUNT))
        self.sender, self.receiver = (
            cast(CreditFlowControl, port.flow_control) for port in (self.trunk, self.trunk.peer)
        )
        self._credit, self._starved = zip(*map(self._sample_lane, self.lanes), strict=True)

    def create_flow_control(self, port: Port, *, is_trunk: bool = False) -> CreditFlowControl:
        settings = self.settings
        return CreditFlowControl(
            port, lanes=range(settings.vls), buffer=settings.buffer_bytes, max_packet_size=self.wire.max_packet_size
        )

    def get_loss_probability(self, update: SimPacket) -> float:
        return self.settings.lose_link_packets

    def _sample_lane(self, vl: int) -> tuple[Curve, Curve]:
        lane, name = self.sender.lanes[vl], f"VL {vl}"
        starved = self.sampler.sample_growth(name, lambda: lane.starved.total)
        return self.sampler.sample_value(name, lambda: lane.credit), starved

    def _build_row(self, vl: int) -> LaneRow:
        starved, far, now = self.sender.lanes[vl].starved, self.receiver.lanes[vl], self.simulation.now
        times = starved.total // NS, starved.total / now, starved.intervals, starved.longest // NS
        return LaneRow(vl, far.link_packets, far.max_used * CREDIT_BLOCK_SIZE, *times)

    def build_outcome(self) -> Outcome:
        rows = list(map(self._build_row, self.lanes))
        worst = max(rows, key=lambda row: row.starved_ns)
        starvation = (
            f"VL {worst.vl} had a packet for the trunk and no credit for {format_duration(worst.starved_ns)}, "
            f"{worst.starved_share:.0%} of the time."
        )
        return Outcome(
            [starvation if worst.starved_ns else "No VL waited for credit on the trunk.", self.describe_losses()],
            [self.build_sender_table(), Table("lanes", "The trunk, towards the receivers", rows)],
            [
                self.build_goodput_plot(),
                Plot(
                    "Credit on hand",
                    "At the senders' end of the trunk, in blocks of 64 bytes.",
                    "count",
                    self._credit,
                ),
                Plot(
                    "Starved",
                    "The share of the time with a packet waiting and no credit.",
                    "share",
                    self._starved,
                ),
            ],
        )
