"""The summary, tables and plots of `simulate gateway`."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from ibwire.sim.headers import GID_COUNT
from ibwire.sim.outcome import Outcome, Plot, Table, column
from ibwire.sim.scenarios.gateway.addresses import VIRTUAL_FUNCTIONS
from ibwire.sim.scenarios.gateway.appliance import Appliance, Domain
from ibwire.sim.scenarios.gateway.infiniband import Host
from ibwire.sim.scenarios.gateway.settings import Fault
from ibwire.sim.simulation import NS, Sampler, Simulation
from ibwire.units import counted, format_duration

# A ping and its answer cross this many cables.
_CABLES_PER_PING = 8


@dataclass(frozen=True)
class FaultRow:
    time_ns: int = column("Time", "ns")
    action: str = column("Fault", "text")
    place: str = column("Where", "text")
    priority: int | None = column("Priority")
    gids_lost: int = column("GIDs lost")
    # The time until every GID was served again, or None if that never happened.
    outage_ns: int | None = column("Outage", "ns")
    # These two count up to the next fault.
    gids_moved: int = column("GIDs moved")
    pings_lost: int = column("Pings lost")


@dataclass(frozen=True)
class MasterRow:
    appliance: str = column("Appliance", "text")
    priority: int = column("Priority")
    from_ns: int = column("From", "ns")
    until_ns: int | None = column("Until", "ns")
    ending: str | None = column("Then", "text")


@dataclass(frozen=True)
class PortRow:
    port: str = column("Port", "text")
    state: str = column("State", "text")
    lid: int = column("LID")
    gids: int = column("GIDs")
    hosts: int = column("Hosts")
    packets_to_ethernet: int = column("To Ethernet")
    packets_to_infiniband: int = column("To InfiniBand")


@dataclass(frozen=True)
class VirtualFunctionRow:
    gid: str = column("GID", "text")
    lid: int = column("LID")
    port: str | None = column("Port", "text")
    moves: int = column("Moves")
    hosts: int = column("Hosts")
    packets_to_ethernet: int = column("To Ethernet")
    packets_to_infiniband: int = column("To InfiniBand")


@dataclass(frozen=True)
class PartitionRow:
    p_key: str = column("P_Key", "text")
    subnet: str = column("Subnet", "text")
    gateway: str = column("Gateway", "text")
    hosts: int = column("Hosts")
    pings: int = column("Pings")
    pings_lost: int = column("Lost")


class Reporter:
    """Samples the plots during a run, and builds the summary and tables from its history afterwards."""

    def __init__(self, domain: Domain, appliances: Sequence[Appliance], hosts: Sequence[Host]) -> None:
        self._settings, self._history = domain.settings, domain.history
        self._appliances, self._hosts = appliances, hosts
        # Each fault, with the number of GIDs served just before and just after it.
        self._faults: list[tuple[Fault, int, int]] = []
        self._plots = list(self._start_plots(domain.ib_switch.simulation))

    def record_fault(self, fault: Fault, served_before: int, served_after: int) -> None:
        self._faults.append((fault, served_before, served_after))

    def _start_plots(self, simulation: Simulation) -> Iterator[Plot]:
        settings, history = self._settings, self._history
        sampler = Sampler(simulation, settings.duration_ns)
        held = [sampler.sample_value(each.name, partial(_count_gids, each)) for each in self._appliances]
        unserved = sampler.sample_value("unserved", lambda: GID_COUNT - history.served_count)
        yield Plot("GIDs", "How many each appliance serves.", "count", [*held, unserved])
        master = sampler.sample_value("master", lambda: history.master or 0)
        yield Plot("Master", "The number of the appliance; 0 is none.", "count", [master])
        pings = [
            sampler.sample_value("sent", self._count_pings),
            sampler.sample_value("unanswered", self._count_lost_pings),
        ]
        yield Plot("Pings", "The running total of all hosts.", "count", pings)
        packets = [sampler.sample_value(each.name, partial(self._count_forwarded, each)) for each in self._appliances]
        yield Plot("Packets forwarded", "The running total of both directions.", "count", packets)

    def _count_pings(self) -> int:
        return sum(host.pings for host in self._hosts)

    def _count_lost_pings(self) -> int:
        return sum(len(host.unanswered) for host in self._hosts)

    def _count_forwarded(self, appliance: Appliance) -> int:
        both_ways = self._history.to_ethernet + self._history.to_infiniband
        return sum(packets for (adapter, _), packets in both_ways.items() if adapter.appliance == appliance.number)

    def build_outcome(self) -> Outcome:
        faults, ports = list(self._build_fault_rows()), list(self._build_port_rows())
        masters = [
            MasterRow(
                f"gw{each.appliance}", each.priority, each.start // NS, each.stop and each.stop // NS, each.ending
            )
            for each in self._history.terms
        ]
        tables = [
            Table("faults", "Faults, and what happened from each until the next, whatever its cause", faults),
            Table("masters", "Masters", masters),
            Table("partitions", "Partitions", list(self._build_partition_rows())),
            Table("ports", "Ports at the end, and the packets that they forwarded", ports),
            Table("virtual_functions", "Virtual functions that were used", list(self._build_function_rows())),
        ]
        return Outcome(list(self._summarize(faults, ports)), tables, self._plots)

    def _summarize(self, faults: Sequence[FaultRow], ports: Sequence[PortRow]) -> Iterator[str]:
        history, outages = self._history, [each.outage_ns for each in faults if each.outage_ns]
        yield (
            f"{counted(len(self._hosts), 'host')} sent {counted(self._count_pings(), 'ping')} through "
            f"{counted(len(self._appliances), 'appliance')}, and lost {self._count_lost_pings():,}."
        )
        if history.moves:
            longest = f"; the longest outage that ended took {format_duration(max(outages))}" if outages else ""
            yield f"There were {counted(len(history.moves), 'move')} of a GID to another port{longest}."
        master = f"gw{history.master} is master" if history.master else "there is no master"
        serving = counted(sum(bool(each.gids) for each in ports), "port")
        yield f"At the end {master}, and {history.served_count} of the {GID_COUNT} GIDs are served by {serving}."

    def _build_fault_rows(self) -> Iterator[FaultRow]:
        history, times = self._history, [fault.time_ns * NS for fault, *_ in self._faults]
        # A ping that was in flight at the fault is counted against it too.
        round_trip = _CABLES_PER_PING * self._settings.ethernet_cable.delay

        def find_fault_before(time: int) -> int:
            """Return the index of the latest fault up to `time`: the first of simultaneous ones, or -1 if none."""
            at = bisect_right(times, time)
            return bisect_left(times, times[at - 1]) if at else -1

        moved = Counter(find_fault_before(move.time) for move in history.moves)
        lost = Counter(
            find_fault_before(time + round_trip) for host in self._hosts for time in host.unanswered.values()
        )
        for at, (fault, before, after) in enumerate(self._faults):
            recovery = next((time for time in history.recoveries if time > times[at]), None)
            outage = (recovery and (recovery - times[at]) // NS) if after < GID_COUNT else 0
            yield FaultRow(
                fault.time_ns, fault.action, fault.place, fault.priority, before - after, outage, moved[at], lost[at]
            )

    def _build_partition_rows(self) -> Iterator[PartitionRow]:
        for partition in self._settings.partitions:
            hosts = [host for host in self._hosts if host.partition == partition]
            pings, lost = sum(host.pings for host in hosts), sum(len(host.unanswered) for host in hosts)
            p_key = f"{partition.p_key.partition:#06x}"
            yield PartitionRow(p_key, partition.subnet, partition.gateway_ip, len(hosts), pings, lost)

    def _count_hosts_by_lid(self) -> Counter[int]:
        return Counter(host.gateway.lid for host in self._hosts if host.gateway)

    def _build_port_rows(self) -> Iterator[PortRow]:
        directions, hosts_by_lid = (self._history.to_ethernet, self._history.to_infiniband), self._count_hosts_by_lid()
        for adapter in (each for appliance in self._appliances for each in appliance.adapters):
            state = "active" if adapter.is_active else "down"
            hosts = sum(hosts_by_lid[VIRTUAL_FUNCTIONS[gid].lid] for gid in adapter.gids)
            forwarded = (sum(direction[adapter.id, gid] for gid in range(GID_COUNT)) for direction in directions)
            yield PortRow(adapter.name, state, adapter.id.lid, len(adapter.gids), hosts, *forwarded)

    def _build_function_rows(self) -> Iterator[VirtualFunctionRow]:
        history, hosts_by_lid = self._history, self._count_hosts_by_lid()
        directions, moves = (history.to_ethernet, history.to_infiniband), Counter(move.gid for move in history.moves)
        for number, (gid, lid) in enumerate(VIRTUAL_FUNCTIONS):
            to_ethernet, to_infiniband = (
                sum(n for (_, each), n in direction.items() if each == number) for direction in directions
            )
            if hosts_by_lid[lid] or to_infiniband:
                port = str(history.owners_by_gid[number][-1]) if history.owners_by_gid[number] else None
                yield VirtualFunctionRow(
                    str(gid), lid, port, moves[number], hosts_by_lid[lid], to_ethernet, to_infiniband
                )


def _count_gids(appliance: Appliance) -> int:
    return sum(len(adapter.gids) for adapter in appliance.adapters)
