"""The fat-tree clusters, protocols and traffic patterns that the `reservation` and `compare` scenarios share."""

from abc import ABC, abstractmethod
from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, pairwise, product
from math import isqrt
from random import Random
from typing import Any, Generic, TypeVar, cast

from ibwire.sim import crp, settings
from ibwire.sim.dcqcn import DCQCN
from ibwire.sim.flow_control import CreditFlowControl
from ibwire.sim.network import (
    INFINIBAND_FRAMING,
    RACK_CABLE_METRES,
    Cable,
    ECNMarker,
    FlowControl,
    Port,
    SimPacket,
    Switch,
    connect,
)
from ibwire.sim.outcome import Curve
from ibwire.sim.packets import InfiniBandFormat
from ibwire.sim.rc import Adapter, Flow, FlowOptions, OnMessage, Scheduler, compute_mean_ns, post_messages
from ibwire.sim.settings import DISTANCE, PROBABILITY, RATE, int_range, one_of, require, setting, size_range
from ibwire.sim.simulation import NS, Simulation

TRAFFIC_PATTERNS = ("uniform", "combined", "transient")
_MESSAGE_BYTES, MTU = 2048, 256
_MAX_HOSTS = 2048
_QUEUE_SIZE = size_range("0", "64MB")
_PLOT_INTERVALS = 80
# Latency has settled once it stays within this multiple of its value before the transient.
_SETTLED_FACTOR = 2

AdapterT = TypeVar("AdapterT", bound=Adapter)
SwitchT = TypeVar("SwitchT", bound=Switch)


@dataclass(frozen=True, kw_only=True)
class Settings(settings.Settings):
    clusters: int = setting(int_range("2", "8"), "2", "How many clusters.")
    nodes: int = setting(int_range("4", "576"), "36", "Hosts in each cluster: a square number. The CRP paper has 144.")
    channels: int = setting(int_range("1", "64"), "4", "Channels between each pair of clusters.")
    link_rate: int = setting(RATE, "10G", "The rate of each link and channel.")
    distance_metres: float = setting(DISTANCE, "100m", "The length of a channel. Other cables are 2 m long.")
    buffer_bytes: int = setting(size_range("512", "64MB"), "16KB", "Each port's buffer for each VL.")
    congested_bytes: int = setting(_QUEUE_SIZE, "8KB", "Above this queue, ECN marks and speculative messages drop.")
    kmax_bytes: int = setting(_QUEUE_SIZE, "32KB", "ECN: every packet is marked in a queue above this size.")
    pmax: float = setting(PROBABILITY, "1%", "ECN: the share of packets marked in a queue of --kmax.")
    throttle: str = setting(one_of("cluster", "host"), "cluster", "ECN: one rate per destination cluster or host.")
    cells: int = setting(int_range("2", "64"), "32", "Reservation: the cells (time slots) of a table.")
    cell_cycles: int = setting(int_range("36", "65535"), "128", "Reservation: the cycles in a cell (Cmax).")
    window: int = setting(
        int_range("1", "1024"), "8", "Reservation: the most messages outstanding from a host to a cluster."
    )

    def __post_init__(self) -> None:
        radix = isqrt(self.nodes)
        require(radix**2 == self.nodes, f"--nodes must be a square, such as {radix**2} or {(radix + 1) ** 2}")
        hosts = self.clusters * self.nodes
        require(hosts <= _MAX_HOSTS, f"that is {hosts:,} hosts, past the limit of {_MAX_HOSTS:,}")
        require(
            self.congested_bytes <= self.kmax_bytes, f"--congested is above --kmax, which is {self.kmax_bytes:,} bytes"
        )

    @property
    def cable(self) -> Cable:
        return Cable(self.link_rate, RACK_CABLE_METRES, INFINIBAND_FRAMING)


class FatTrees(Generic[AdapterT, SwitchT]):
    """Clusters that are each a two-level fat tree, with a few long links, *channels*, between the spines of each pair.

    A cluster has `radix` leaves of `radix` hosts each, and as many spines. The sum of a packet's two host numbers
    chooses its spine or channel, so a reply retraces the path of its request.
    """

    def __init__(
        self,
        simulation: Simulation,
        host_type: type[AdapterT],
        switch_type: type[SwitchT],
        settings: Settings,
        create_flow_control: Callable[[Port], FlowControl],
    ) -> None:
        clusters, radix, channels = settings.clusters, isqrt(settings.nodes), settings.channels
        join = partial(connect, cable=settings.cable, create_flow_control=create_flow_control)
        self.radix, self._cluster_size, self._channel_count = radix, radix * radix, channels
        names = [f"{cluster + 1}.{place + 1}" for cluster, place in product(range(clusters), range(radix))]
        leaves, spines = ([switch_type(simulation, f"{kind} {name}") for name in names] for kind in ("leaf", "spine"))
        self.switches = leaves + spines
        self.hosts = [host_type(simulation, f"host {number + 1}", number) for number in range(clusters * radix**2)]

        # By host; by leaf and the spine's place in its cluster; and by source cluster, destination cluster and channel.
        self.host_downlinks: list[Port] = []
        self._uplinks: dict[tuple[int, int], Port] = {}
        self.channels: dict[tuple[int, int, int], tuple[SwitchT, Port]] = {}
        for adapter in self.hosts:
            adapter.port, down = join(adapter, leaves[adapter.number // radix])
            self.host_downlinks.append(down)
        for leaf, place in product(range(len(leaves)), range(radix)):
            self._uplinks[leaf, place], _ = join(leaves[leaf], spines[leaf - leaf % radix + place])
        for (one, other), channel in product(combinations(range(clusters), 2), range(channels)):
            near, far = (spines[cluster * radix + channel % radix] for cluster in (one, other))
            there, back = join(near, far, cable=replace(settings.cable, metres=settings.distance_metres))
            self.channels |= {(one, other, channel): (near, there), (other, one, channel): (far, back)}

        for number, (leaf_switch, spine) in enumerate(zip(leaves, spines, strict=True)):
            leaf_switch.route = partial(self._route_at_leaf, number)
            spine.route = partial(self._route_at_spine, *divmod(number, radix))

    def _route_at_leaf(self, leaf: int, packet: SimPacket) -> Port:
        src, dst = packet.src, packet.dst
        if dst // self.radix == leaf:
            return self.host_downlinks[dst]
        is_local = src // self._cluster_size == dst // self._cluster_size
        path = src + dst if is_local else (src + dst) % self._channel_count
        return self._uplinks[leaf, path % self.radix]

    def _route_at_spine(self, cluster: int, place: int, packet: SimPacket) -> Port:
        if (there := packet.dst // self._cluster_size) == cluster:
            return self._uplinks[packet.dst // self.radix, place].peer
        return self.channels[cluster, there, (packet.src + packet.dst) % self._channel_count][1]


class Network(ABC, Generic[AdapterT, SwitchT]):
    """InfiniBand clusters with credit flow control. Each subclass handles congestion with a different protocol.

    ACKs and the protocol's own packets have a separate VL, which is served first. A source has a queue for each
    cluster, so traffic that is held back for one does not block the rest.
    """

    host_type: type[AdapterT]
    switch_type: type[SwitchT]
    lanes: Sequence[int] = (crp.DATA_LANE, crp.CONTROL_LANE)

    def __init__(self, simulation: Simulation, settings: Settings) -> None:
        self.simulation, self.settings = simulation, settings
        self.wire = InfiniBandFormat(MTU, _MESSAGE_BYTES, self.lanes)
        self.flow_options = FlowOptions(self.wire, urgent_level=crp.CONTROL_LANE, reply_level=crp.CONTROL_LANE)
        self.message_time = self.wire.compute_message_time(settings.cable)
        buffer, max_size = settings.buffer_bytes, self.wire.max_packet_size
        create_flow_control = partial(CreditFlowControl, lanes=self.lanes, buffer=buffer, max_packet_size=max_size)
        self.topology = FatTrees(simulation, self.host_type, self.switch_type, settings, create_flow_control)

    @abstractmethod
    def create_sender(self, source: int, on_message: OnMessage) -> Callable[[int], None]:
        """Return a function that posts one message from host `source` to the host number that it is given."""


class LosslessNetwork(Network[Adapter, Switch]):
    """A network with credit flow control and no congestion control."""

    host_type, switch_type = Adapter, Switch

    def __init__(self, simulation: Simulation, settings: Settings) -> None:
        super().__init__(simulation, settings)
        self.flows: dict[tuple[int, int], Flow] = {}
        self._schedulers: dict[tuple[int, int], Scheduler] = {}

    def create_sender(self, source: int, on_message: OnMessage) -> Callable[[int], None]:
        def post(sink: int) -> None:
            if (source, sink) not in self.flows:
                if (key := (source, self._get_rate_group(sink))) not in self._schedulers:
                    self._schedulers[key] = Scheduler(self.topology.hosts[source], crp.DATA_LANE, self._create_pacer())
                self.flows[source, sink] = Flow(
                    self.flow_options, self._schedulers[key], self.topology.hosts[sink], on_message
                )
            self.flows[source, sink].post(self.simulation.now)

        return post

    def _get_rate_group(self, sink: int) -> int:
        """Return a key that is equal for the destinations that share a queue and a rate."""
        return sink // self.settings.nodes

    def _create_pacer(self) -> DCQCN | None:
        return None


class ECNNetwork(LosslessNetwork):
    """A network with ECN and DCQCN. Only channels and host downlinks mark, as they cause every other long queue."""

    def __init__(self, simulation: Simulation, settings: Settings) -> None:
        super().__init__(simulation, settings)
        self.marker = ECNMarker(
            settings.congested_bytes, settings.kmax_bytes, settings.pmax, simulation.create_rng("marks")
        )
        for port in (*self.topology.host_downlinks, *(port for _, port in self.topology.channels.values())):
            cast(Switch, port.node).markers[port] = self.marker

    def _get_rate_group(self, sink: int) -> int:
        return sink if self.settings.throttle == "host" else super()._get_rate_group(sink)

    def _create_pacer(self) -> DCQCN:
        return DCQCN(self.simulation, self.settings.link_rate)


class CRPNetwork(Network[crp.CRPAdapter, crp.CRPSwitch]):
    """A network that runs the Channel Reservation Protocol."""

    host_type, switch_type, lanes = (
        crp.CRPAdapter,
        crp.CRPSwitch,
        (crp.DATA_LANE, crp.CONTROL_LANE, crp.SPECULATIVE_LANE),
    )

    def __init__(self, simulation: Simulation, settings: Settings) -> None:
        super().__init__(simulation, settings)
        cycle_time = crp.compute_cycle_time(settings.cable)
        message_cycles = -(-self.message_time // cycle_time)
        self.config = crp.CRPConfig(
            cycle_time, settings.cells, settings.cell_cycles, message_cycles, settings.congested_bytes
        )
        self.senders: list[crp.CRPSender] = []
        for host in self.topology.hosts:
            host.ingress = crp.ReservedLink(host.port, self.config)
        for switch in self.topology.switches:
            switch.config = self.config
        for switch, port in self.topology.channels.values():
            switch.channels[port] = crp.ReservedLink(port, self.config)

    def create_sender(self, source: int, on_message: OnMessage) -> Callable[[int], None]:
        hosts, settings = self.topology.hosts, self.settings
        queues = [
            crp.CRPSender(hosts[source], self.flow_options, self.config, settings.window, on_message)
            for _ in range(settings.clusters)
        ]
        self.senders += queues
        return lambda sink: queues[sink // settings.nodes].post(hosts[sink])


PROTOCOLS: dict[str, type[LosslessNetwork | CRPNetwork]] = {
    "lossless": LosslessNetwork,
    "ecn": ECNNetwork,
    "reservation": CRPNetwork,
}


class TrafficClass:
    """The arrival times and latencies of the messages from one class of hosts: uniform, benign or adversarial."""

    def __init__(self, name: str, network: Network[Any, Any]) -> None:
        self.name, self.hosts, self._network = name, 0, network
        self._arrivals, self._latencies = array("q"), array("q")

    def record_arrival(self, latency: int) -> None:
        self._arrivals.append(self._network.simulation.now)
        self._latencies.append(latency)

    def get_latencies(self, start: int, stop: int) -> Sequence[int]:
        """Return the latencies, in picoseconds, of the messages that arrived from `start` until `stop`."""
        return self._latencies[bisect_left(self._arrivals, start) : bisect_left(self._arrivals, stop)]

    def measure_throughput(self, start: int, stop: int) -> float:
        """Return the mean throughput per host, as a fraction of the link rate."""
        return len(self.get_latencies(start, stop)) * self._network.message_time / ((stop - start) * self.hosts)

    def _split_run(self) -> list[tuple[int, int]]:
        end = self._network.simulation.now
        return list(pairwise(end * step // _PLOT_INTERVALS for step in range(_PLOT_INTERVALS + 1)))

    def _compute_mean_latencies(self) -> dict[int, int]:
        """Return the mean latency in ns of each interval that had messages, by the time at which it ends."""
        means = {stop: compute_mean_ns(self.get_latencies(start, stop)) for start, stop in self._split_run()}
        return {stop: mean for stop, mean in means.items() if mean is not None}

    def build_latency_curve(self, name: str) -> Curve:
        means = self._compute_mean_latencies()
        return Curve(name, [stop // NS for stop in means], list(means.values()))

    def build_throughput_curve(self, name: str) -> Curve:
        intervals = self._split_run()
        return Curve(
            name, [stop // NS for _, stop in intervals], [self.measure_throughput(*each) for each in intervals]
        )

    def measure_transient(self, onset: int) -> tuple[int | None, int | None, int | None]:
        """Return the mean latency before `onset`, its later peak, and its settling time: in ns, or None if unknown."""
        before = compute_mean_ns(self.get_latencies(0, onset))
        after = {stop: mean for stop, mean in self._compute_mean_latencies().items() if stop > onset}
        peak = max(after.values(), default=None)
        if before is None or peak is None:
            return before, peak, None
        high = [stop for stop, mean in after.items() if mean > _SETTLED_FACTOR * before]
        # It must have stayed down for a tenth of the run.
        is_settled = max(high, default=0) <= self._network.simulation.now * 9 // 10
        return before, peak, (max(high, default=onset) - onset) // NS if is_settled else None


def start_traffic(network: Network[Any, Any], traffic: str, load: float, onset: int) -> list[TrafficClass]:
    """Start every host's traffic, and return the classes that measure it.

    Uniform traffic goes to any host. Otherwise every second host is *benign* and sends within its cluster, and the
    others are *adversarial* and send out of it. In the transient, those start at `onset`.
    """
    simulation, nodes, count = network.simulation, network.settings.nodes, len(network.topology.hosts)
    names = ["uniform"] if traffic == "uniform" else ["benign", "adversarial"]
    classes = [TrafficClass(name, network) for name in names]
    for source in range(count):
        cluster_start = source - source % nodes
        traffic_class = classes[source % nodes % len(classes)]
        traffic_class.hosts += 1
        candidates, excluded = {
            "uniform": (range(count), range(source, source + 1)),
            "benign": (range(cluster_start, cluster_start + nodes), range(source, source + 1)),
            "adversarial": (range(count), range(cluster_start, cluster_start + nodes)),
        }[traffic_class.name]
        rng = simulation.create_rng(f"traffic of host {source}")
        send = network.create_sender(source, traffic_class.record_arrival)
        post = partial(_post_to_random_host, send, candidates, excluded, rng)
        is_late = traffic == "transient" and traffic_class.name == "adversarial"
        simulation.start_process(post_messages(post, network.message_time, load, rng, onset * is_late))
    return classes


def _post_to_random_host(post: Callable[[int], None], candidates: range, excluded: range, rng: Random) -> None:
    sink = candidates[rng.randrange(len(candidates) - len(excluded))]
    post(sink + len(excluded) * (sink >= excluded.start))
