"""`ibwire simulate reservation`: one congestion protocol under one traffic pattern, on fat-tree clusters."""

from collections import Counter
from dataclasses import dataclass, replace

from ibwire.sim.crp import compute_cycle_time
from ibwire.sim.flow_control import compute_refresh_interval
from ibwire.sim.headers import RetryReason
from ibwire.sim.network import Tap
from ibwire.sim.outcome import Outcome, Plot, Table, column
from ibwire.sim.rc import compute_mean_ns, compute_p99_ns
from ibwire.sim.scenarios import clusters
from ibwire.sim.scenarios.clusters import MTU, PROTOCOLS, CRPNetwork, ECNNetwork
from ibwire.sim.settings import fraction_range, one_of, override_default, require, setting
from ibwire.sim.simulation import NS, Simulation
from ibwire.units import counted, format_duration

LOAD = fraction_range("0.1%", "100%")
LATENCY_NOTE = "The mean time from posting a message to the arrival of its last byte."
THROUGHPUT_NOTE = "Each host's throughput, as a share of its link rate."
# The transient begins after an eighth of the run.
_ONSET_DIVISOR = 8


@dataclass(frozen=True, kw_only=True)
class Settings(clusters.Settings):
    """The Channel Reservation Protocol, between two clusters that have four channels.

    Its request, grant and retry are in a format of our own. To read them, give other commands
    `--plugin ibwire.sim.headers`.

    \b
    Examples:
      ibwire simulate reservation -o out.pcapng
      ibwire simulate reservation --protocol ecn --traffic transient --duration 2ms --html ecn.html
    """

    duration_ns: int = override_default(clusters.Settings, "duration_ns", "200us")
    protocol: str = setting(one_of(*PROTOCOLS), "reservation", "The protocol that handles congestion.")
    traffic: str = setting(
        one_of(*clusters.TRAFFIC_PATTERNS),
        "combined",
        "uniform: to any host. combined: half the hosts send within their cluster, and half across. "
        "transient: the same, but the second half start later, all at once.",
    )
    load: float = setting(LOAD, "40%", "Each host's load, as a share of its link rate.")
    tap_at: str = setting(one_of("channel", "source"), "channel", "Tap the first channel, or host 2's link.")

    def __post_init__(self) -> None:
        super().__post_init__()
        hosts = self.clusters * self.nodes
        # There are four ports for each host, with three VLs each.
        link_packets = 12 * hosts * self.duration_ns * NS / compute_refresh_interval(self.link_rate)
        self.check_packet_count(hosts * self.load * self.link_rate, MTU, link_packets)
        table_time = self.cells * self.cell_cycles * compute_cycle_time(self.cable)
        round_trip = 2 * replace(self.cable, metres=self.distance_metres).delay
        require(
            self.protocol != "reservation" or 2 * round_trip <= table_time,
            f"a table covers {format_duration(table_time / NS)}, and must cover two round trips of a channel, or its "
            "cells pass before their grants arrive: raise --cells or --cell-cycles",
        )


@dataclass(frozen=True)
class ClassRow:
    """One traffic class's throughput and latency in the second half of the run."""

    protocol: str = column("Protocol", "text")
    traffic: str = column("Class", "text")
    load: float = column("Load", "share")
    throughput: float = column("Throughput", "share")
    latency_mean_ns: int | None = column("Latency", "ns")
    latency_p99_ns: int | None = column("p99", "ns")


@dataclass(frozen=True)
class TransientRow:
    """The latency of benign messages before and after adversarial traffic starts."""

    protocol: str = column("Protocol", "text")
    latency_before_ns: int | None = column("Before", "ns")
    latency_peak_ns: int | None = column("Peak", "ns")
    latency_peak_cycles: int | None = column("In cycles")
    settled_after_ns: int | None = column("Settled after", "ns")
    settled_after_cycles: int | None = column("In cycles")


@dataclass(frozen=True)
class ReservationRow:
    messages: int = column("Speculative")
    dropped: int = column("Dropped")
    granted: int = column("Granted")
    retries_no_cell: int = column("Retries: no common cell")
    retries_room_gone: int = column("Retries: room gone")


class Model:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.simulation = settings, Simulation(settings.seed)
        self.network = PROTOCOLS[settings.protocol](self.simulation, settings)
        self.onset = settings.duration_ns * NS // _ONSET_DIVISOR
        self.classes = clusters.start_traffic(self.network, settings.traffic, settings.load, self.onset)
        topology = self.network.topology
        self.tapped_port = topology.channels[0, 1, 0][1] if settings.tap_at == "channel" else topology.hosts[1].port
        self.tapped_port.tap = Tap(self.simulation)

    def build_class_rows(self) -> list[ClassRow]:
        half, end, settings = self.simulation.now // 2, self.simulation.now, self.settings
        return [
            ClassRow(
                settings.protocol,
                each.name,
                settings.load,
                each.measure_throughput(half, end),
                compute_mean_ns(each.get_latencies(half, end)),
                compute_p99_ns(each.get_latencies(half, end)),
            )
            for each in self.classes
        ]

    def build_transient_rows(self) -> list[TransientRow]:
        if self.settings.traffic != "transient":
            return []
        before, peak, settled = self.classes[0].measure_transient(self.onset)
        cycle_time = compute_cycle_time(self.settings.cable)
        peak_cycles, settled_cycles = (ns and round(ns * NS / cycle_time) for ns in (peak, settled))
        return [TransientRow(self.settings.protocol, before, peak, peak_cycles, settled, settled_cycles)]

    def _build_reservation_rows(self) -> list[ReservationRow]:
        if not isinstance(self.network, CRPNetwork):
            return []
        counts = sum((sender.counts for sender in self.network.senders), Counter())
        retries = counts[RetryReason.NO_COMMON_CELL], counts[RetryReason.ROOM_GONE]
        return [ReservationRow(counts["speculative"], self.simulation.counts["dropped"], counts["granted"], *retries)]

    def build_outcome(self) -> Outcome:
        rows, reservations = self.build_class_rows(), self._build_reservation_rows()
        summary = [
            f"{row.traffic.capitalize()} hosts, set to a load of {row.load:.1%}, got {row.throughput:.1%}"
            + (f", with a mean latency of {format_duration(row.latency_mean_ns)}." if row.latency_mean_ns else ".")
            for row in rows
        ]
        for row in reservations:
            summary.append(f"{row.dropped:,} of {counted(row.messages, 'message')} met congestion, and asked for time.")
        if isinstance(self.network, ECNNetwork):
            cnps = sum(flow.cnps for flow in self.network.flows.values())
            summary.append(
                f"The switches marked {counted(self.network.marker.marks, 'packet')}, for {counted(cnps, 'CNP')}."
            )
        latencies = [each.build_latency_curve(each.name) for each in self.classes]
        throughputs = [each.build_throughput_curve(each.name) for each in self.classes]
        return Outcome(
            summary,
            [
                Table("classes", "In the second half of the run", rows),
                Table("transient", "Benign latency in the transient", self.build_transient_rows()),
                Table("reservations", "Reservations", reservations),
            ],
            [
                Plot("Latency", LATENCY_NOTE, "ns", latencies),
                Plot("Throughput", THROUGHPUT_NOTE, "share", throughputs),
            ],
        )
