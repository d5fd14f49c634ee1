"""`ibwire simulate ecn`: ECN marking and DCQCN on the dumbbell network."""

from dataclasses import dataclass
from functools import partial

from ibwire.sim.network import ECNMarker
from ibwire.sim.outcome import Outcome, Plot, Table, column
from ibwire.sim.packets import CNP_PRIORITY
from ibwire.sim.scenarios import pfc
from ibwire.sim.scenarios.pfc import BUFFER_SIZE
from ibwire.sim.settings import PROBABILITY, override_default, require, setting
from ibwire.units import counted


@dataclass(frozen=True, kw_only=True)
class Settings(pfc.Settings):
    """ECN and DCQCN, with senders that together overfill the trunk.

    The queue for the trunk marks packets, the receivers answer with CNPs, and the senders slow down and recover.
    PFC stays enabled. The tap is just after that queue.

    \b
    Examples:
      ibwire simulate ecn -o out.pcapng
      ibwire simulate ecn --senders 8 --duration 20ms --html incast.html
    """

    duration_ns: int = override_default(pfc.Settings, "duration_ns", "5ms")
    link_rate: int = override_default(pfc.Settings, "link_rate", "40G")
    load: float = override_default(pfc.Settings, "load", "100%")
    drain: float = override_default(pfc.Settings, "drain", "100%")
    priorities: tuple[int, ...] = override_default(pfc.Settings, "priorities", "3")
    xoff_bytes: int = override_default(pfc.Settings, "xoff_bytes", "512KB")
    kmin_bytes: int = setting(BUFFER_SIZE, "5KB", "No packet is marked in a queue of up to this size.")
    kmax_bytes: int = setting(BUFFER_SIZE, "200KB", "Every packet is marked in a queue above this size.")
    pmax: float = setting(PROBABILITY, "1%", "The share of packets marked in a queue of --kmax.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.kmin_bytes <= self.kmax_bytes, f"--kmin is above --kmax, which is {self.kmax_bytes:,} bytes")
        require(CNP_PRIORITY not in self.priorities, f"--priorities has {CNP_PRIORITY}, which is reserved for CNPs")


@dataclass(frozen=True)
class RateRow:
    sender: str = column("Sender", "text")
    marked_packets: int = column("Marked")
    cnps: int = column("CNPs")
    least_rate: int = column("Least rate", "b/s")
    last_rate: int = column("Last rate", "b/s")


class Model(pfc.Model):
    settings: Settings
    uses_dcqcn = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.marker = ECNMarker(
            settings.kmin_bytes, settings.kmax_bytes, settings.pmax, self.simulation.create_rng("marks")
        )
        self.near.markers[self.trunk] = self.marker
        # A slow receiver has a queue of its own, past the tap.
        self.far.markers |= dict.fromkeys((flow.sink.port.peer for flow in self.flows), self.marker)
        self.pacers = {flow: flow.scheduler.pacer for flow in self.flows if flow.scheduler.pacer}
        self._rate_curves = [
            self.sampler.sample_value(flow.source.name, partial(getattr, pacer, "rate"))
            for flow, pacer in self.pacers.items()
        ]
        self._queue_curve = self.sampler.sample_value("trunk", lambda: sum(self.trunk.queued_bytes.values()))

    def build_outcome(self) -> Outcome:
        summary, (senders, *pfc_tables), (goodput, *_) = super().build_outcome()
        rows = [
            RateRow(flow.source.name, flow.marked, flow.cnps, round(pacer.lowest_rate), round(pacer.rate))
            for flow, pacer in self.pacers.items()
        ]
        marks = (
            f"The switches marked {self.marker.marks:,} of {counted(self.trunk.packets_sent, 'packet')}, "
            f"and the receivers sent {counted(sum(row.cnps for row in rows), 'CNP')}. "
            f"The longest queue had {self.marker.max_queued_bytes:,} bytes."
        )
        return Outcome(
            [marks, *summary],
            [senders, Table("rates", "DCQCN", rows), *pfc_tables],
            [
                Plot("Rate", "The rate that DCQCN allows each sender.", "b/s", self._rate_curves),
                Plot("Queue", "The bytes queued for the trunk.", "bytes", [self._queue_curve]),
                goodput,
            ],
        )
