"""A domain of InfiniBand-to-Ethernet gateways, modelled on NVIDIA's documentation of Skyway.

    hosts ──┐                ┌── ib1  appliance  eth1 ──┐
            ├── IB switch ───┤   ...             ...    ├── Ethernet switch ── server
    SM ─────┘                └── ib8             eth8 ──┤
                                           management ──┘

Nodes know the address plan in `addresses`, as configured devices would. They learn everything else from packets.
"""

from itertools import cycle

from ibwire.sim.network import Tap
from ibwire.sim.outcome import Outcome
from ibwire.sim.scenarios.gateway.appliance import Appliance, Domain
from ibwire.sim.scenarios.gateway.ethernet import EthernetSwitch, Server
from ibwire.sim.scenarios.gateway.history import History
from ibwire.sim.scenarios.gateway.infiniband import Host, InfiniBandSwitch, SubnetManager
from ibwire.sim.scenarios.gateway.report import Reporter
from ibwire.sim.scenarios.gateway.settings import Fault, Settings
from ibwire.sim.simulation import NS, Simulation

__all__ = ["Model", "Settings"]

_EVENT_BY_ACTION = {"fail": "failed", "restore": "restored", "priority": "priority"}


class Model:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.simulation = settings, Simulation(settings.seed)
        self.history = History(self.simulation)
        self.ib_switch = InfiniBandSwitch(self.simulation, settings.infiniband_cable)
        ethernet_switch = EthernetSwitch(self.simulation, settings.ethernet_cable)
        manager = SubnetManager(self.ib_switch)
        Server(ethernet_switch)
        domain = Domain(settings, self.ib_switch, ethernet_switch, self.history)
        self.appliances = [Appliance(at + 1, domain) for at in range(settings.appliances)]
        self.hosts = [
            Host(at + 1, partition, self.ib_switch, settings)
            for at, partition in zip(range(settings.hosts), cycle(settings.partitions))
        ]
        manager.sweep(self.ib_switch, (host.endpoint for host in self.hosts))

        adapters = [adapter for appliance in self.appliances for adapter in appliance.adapters]
        # Ethernet ports send first, so in this order pcapng can number its interfaces as the taps do.
        tapped = [
            *(each.management for each in self.appliances),
            *(each.ethernet for each in adapters),
            *(each.infiniband for each in adapters),
            manager.port,
        ]
        for number, port in enumerate(tapped):
            port.tap = Tap(self.simulation, number)

        self._reporter = Reporter(domain, self.appliances, self.hosts)
        for fault in settings.fault_schedule:
            self.simulation.schedule(fault.time_ns * NS, self._inject_fault, fault)

    def _inject_fault(self, fault: Fault) -> None:
        served = self.history.served_count
        self.simulation.log(
            _EVENT_BY_ACTION[fault.action], fault.place, "" if fault.priority is None else f"to {fault.priority}"
        )
        self.appliances[fault.appliance - 1].apply_fault(fault)
        self._reporter.record_fault(fault, served, self.history.served_count)

    def build_outcome(self) -> Outcome:
        return self._reporter.build_outcome()
