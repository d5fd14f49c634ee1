"""The dumbbell network and the traffic that the `credits`, `pfc` and `ecn` scenarios share.

sender 1 ─┐                          ┌─ receiver 1
          ├─ near ─┬─ trunk ─── far ─┤
sender 2 ─┘       tap                └─ receiver 2
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Literal

from ibwire.headers.operations import MTUS
from ibwire.sim import settings
from ibwire.sim.dcqcn import DCQCN
from ibwire.sim.network import RACK_CABLE_METRES, Cable, FlowControl, Port, SimPacket, Switch, Tap, connect
from ibwire.sim.outcome import Plot, Table, column
from ibwire.sim.rc import Adapter, Flow, FlowOptions, Scheduler, compute_mean_ns, compute_p99_ns, post_messages
from ibwire.sim.settings import (
    DISTANCE,
    PROBABILITY,
    RATE,
    duration_range,
    fraction_range,
    int_range,
    one_of,
    setting,
    size_range,
)
from ibwire.sim.simulation import NS, SECOND, Sampler, Simulation
from ibwire.units import counted

_TIME = duration_range("0", "1s")


@dataclass(frozen=True, kw_only=True)
class Settings(settings.Settings):
    link_rate: int = setting(RATE, "100G", "The rate of each link.")
    distance_metres: float = setting(DISTANCE, "100m", "The length of the trunk. Other cables are 2 m long.")
    senders: int = setting(int_range("1", "64"), "2", "How many senders. Each has its own receiver across the trunk.")
    load: float = setting(fraction_range("0.1%", "100%"), "45%", "Each sender's load, as a share of its link rate.")
    drain: float = setting(fraction_range("1%", "100%"), "25%", "Receiver 1's link rate, as a share of the others'.")
    message_bytes: int = setting(size_range("1", "1MB"), "16KB", "The size of each RDMA WRITE.")
    mtu: int = setting(one_of(*MTUS), "4096", "The largest payload of a packet.")
    timeout_ns: int = setting(duration_range("1us", "1s"), "1ms", "How long a sender waits for an ACK.")
    stall_ns: int = setting(_TIME, "0", "Fault: receiver 1 stops reading for this long.")
    stall_at_ns: int = setting(_TIME, "100us", "When that stall begins.")
    corrupt: float = setting(PROBABILITY, "0", "Fault: the share of data packets that get a bit error on the trunk.")

    def __post_init__(self) -> None:
        self.check_packet_count(self.senders * self.load * self.link_rate, min(self.mtu, self.message_bytes))
        settings.require(
            not self.stall_ns or self.stall_at_ns < self.duration_ns, "--stall-at is past the end of --duration"
        )


@dataclass(frozen=True)
class SenderRow:
    sender: str = column("Sender", "text")
    address: str = column("Address", "text")
    lane: int = column("Lane")
    messages: int = column("Messages")
    goodput: int = column("Goodput", "b/s")
    latency_mean_ns: int | None = column("Latency", "ns")
    latency_p99_ns: int | None = column("p99", "ns")
    # The time for which flow control blocked the sender's own link.
    held_back_ns: int = column("Held back", "ns")
    resent_packets: int = column("Resent")
    naks: int = column("NAKs")
    timeouts: int = column("Timeouts")


class Dumbbell(ABC):
    """Two switches joined by a tapped trunk, with senders on the near one and receivers on the far one."""

    framing: ClassVar[int]
    uses_dcqcn: ClassVar[bool] = False

    def __init__(self, settings: Settings, flow_options: FlowOptions, levels: Sequence[int]) -> None:
        self.settings, self.wire = settings, flow_options.wire
        self.simulation = simulation = Simulation(settings.seed)
        self.sampler = Sampler(simulation, settings.duration_ns)
        self.near, self.far = Switch(simulation, "near"), Switch(simulation, "far")
        cable = Cable(settings.link_rate, RACK_CABLE_METRES, self.framing)
        trunk = replace(cable, metres=settings.distance_metres)
        self.trunk, back = connect(self.near, self.far, trunk, partial(self.create_flow_control, is_trunk=True))
        self.trunk.tap = Tap(simulation)
        self._fault_rng = simulation.create_rng("faults")
        self.trunk.fault = back.fault = self._choose_fault

        count, slow_cable = settings.senders, replace(cable, rate=round(settings.link_rate * settings.drain))
        self._host_ports: list[Port] = []
        senders = [self._add_host(f"sender {n + 1}", self.near, cable) for n in range(count)]
        receivers = [self._add_host(f"receiver {n + 1}", self.far, cable if n else slow_cable) for n in range(count)]
        self.near.route = lambda packet: self._host_ports[packet.dst] if packet.dst < count else self.trunk
        self.far.route = lambda packet: back if packet.dst < count else self._host_ports[packet.dst]

        flow_options = flow_options._replace(timeout=settings.timeout_ns * NS)
        self._latencies: dict[Flow, list[int]] = {}
        for n, (sender, receiver) in enumerate(zip(senders, receivers, strict=True)):
            pacer = DCQCN(simulation, settings.link_rate) if self.uses_dcqcn else None
            self._start_flow(flow_options, Scheduler(sender, levels[n % len(levels)], pacer), receiver)
        self.flows = list(self._latencies)
        self._goodput_curves = [
            self.sampler.sample_bit_rate(flow.source.name, partial(getattr, flow, "payload_bytes"))
            for flow in self.flows
        ]
        if settings.stall_ns:
            simulation.schedule(settings.stall_at_ns * NS, receivers[0].stall, settings.stall_ns * NS)

    @abstractmethod
    def create_flow_control(self, port: Port, *, is_trunk: bool = False) -> FlowControl: ...

    @abstractmethod
    def get_loss_probability(self, update: SimPacket) -> float:
        """Return the probability that the trunk loses this flow control packet."""

    def measure_blocked_time(self, flow: Flow) -> int:
        """Return the picoseconds for which flow control has blocked the flow on its sender's link."""
        return flow.source.port.flow_control.get_stopwatch(self.wire.lanes[flow.scheduler.level]).total

    def _add_host(self, name: str, switch: Switch, cable: Cable) -> Adapter:
        adapter = Adapter(self.simulation, name, len(self._host_ports))
        adapter.port, port = connect(adapter, switch, cable, self.create_flow_control)
        self._host_ports.append(port)
        return adapter

    def _start_flow(self, flow_options: FlowOptions, scheduler: Scheduler, receiver: Adapter) -> None:
        simulation, latencies = self.simulation, list[int]()
        flow = Flow(flow_options, scheduler, receiver, latencies.append)
        self._latencies[flow] = latencies
        message_time = self.wire.compute_message_time(flow.source.port.cable)
        load, rng = self.settings.load, simulation.create_rng(flow.source.name)
        simulation.start_process(post_messages(lambda: flow.post(simulation.now), message_time, load, rng))

    def _choose_fault(self, packet: SimPacket) -> Literal["lost", "corrupted"] | None:
        if packet.is_link_control:
            return "lost" if self._fault_rng.random() < self.get_loss_probability(packet) else None
        return "corrupted" if packet.is_ecn_capable and self._fault_rng.random() < self.settings.corrupt else None

    @property
    def lanes(self) -> list[int]:
        """The VLs or priorities that carry data."""
        return sorted({self.wire.lanes[flow.scheduler.level] for flow in self.flows})

    def describe_losses(self) -> str:
        counts, resent = self.simulation.counts, sum(flow.resent for flow in self.flows)
        dropped = (
            f"{counted(counts['dropped'], 'packet')} found no room" if counts["dropped"] else "No buffer overflowed"
        )
        corrupted = f", and {counted(counts['corrupted'], 'packet')} arrived corrupted" * bool(counts["corrupted"])
        return f"{dropped}{corrupted}." + f" Go-back-N resent {counted(resent, 'packet')}." * bool(resent)

    def build_sender_table(self) -> Table:
        rows = [
            SenderRow(
                flow.source.name,
                str(self.wire.get_address(flow.source.number)),
                self.wire.lanes[flow.scheduler.level],
                len(latencies),
                8 * flow.payload_bytes * SECOND // self.simulation.now,
                compute_mean_ns(latencies),
                compute_p99_ns(latencies),
                self.measure_blocked_time(flow) // NS,
                flow.resent,
                flow.naks,
                flow.timeouts,
            )
            for flow, latencies in self._latencies.items()
        ]
        return Table("senders", "Senders", rows)

    def build_goodput_plot(self) -> Plot:
        return Plot("Goodput", "Payload that each receiver accepted.", "b/s", self._goodput_curves)
