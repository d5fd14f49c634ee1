"""An appliance: its adapters, its management port, and what can be done to them."""

from collections.abc import Sequence

from ibwire.craft.gateway.forwarding import BROADCAST_MAC
from ibwire.headers import UDP, Ethernet, IPv4
from ibwire.sim.engine.parcels import Parcel
from ibwire.sim.engine.ports import Node, Port
from ibwire.sim.headers.keepalive import KEEPALIVE_PORT, Keepalive
from ibwire.sim.scenarios.gateway.adapter import Adapter
from ibwire.sim.scenarios.gateway.addresses import ADAPTERS, Slot, management_ip, management_mac
from ibwire.sim.scenarios.gateway.ethernet import EthernetSwitch
from ibwire.sim.scenarios.gateway.faults import Fault
from ibwire.sim.scenarios.gateway.ledger import Ledger
from ibwire.sim.scenarios.gateway.member import Member
from ibwire.sim.scenarios.gateway.settings import Settings
from ibwire.sim.scenarios.gateway.subnet import InfiniBandSwitch
from ibwire.sim.scenarios.gateway.wire import send


class Appliance(Node):
    def __init__(
        self, number: int, subnet: InfiniBandSwitch, network: EthernetSwitch, settings: Settings, ledger: Ledger
    ) -> None:
        super().__init__(subnet.simulation, f"gw{number}")
        self._network, self._settings, self._ledger = network, settings, ledger
        self.number, self.priority = number, settings.priority_of(number)
        self.management = network.attach(self, management_mac(number))
        self.adapters = [Adapter(Slot(number, at + 1), subnet, network, settings, ledger) for at in range(ADAPTERS)]
        # The names of the ports that have failed. None is the whole appliance.
        self._failed: set[str | None] = set()
        self.member: Member | None = Member(self, settings, ledger)

    def receive(self, parcel: Parcel, port: Port) -> None:
        assert self.member
        self.member.hear(parcel.packet().keepalive)

    def say(self, keepalive: Keepalive, to: int | None) -> None:
        """None is everyone."""
        frame = Ethernet(src=management_mac(self.number), dst=management_mac(to) if to else BROADCAST_MAC)
        ip = IPv4(src=management_ip(self.number), dst=management_ip(to))
        send(self.management, frame / ip / UDP(src_port=KEEPALIVE_PORT) / keepalive)

    def take(self, owners: Sequence[int]) -> None:
        for adapter in self.adapters:
            adapter.take(gid for gid, owner in enumerate(owners) if owner == adapter.slot.code)

    def suffer(self, fault: Fault) -> None:
        if fault.priority is not None:
            self.priority = fault.priority
        elif fault.action == "fail":
            self._failed.add(fault.port)
        else:
            self._failed.discard(fault.port)
        self._set_links()
        if None not in self._failed:
            if self.member:
                self.member.changed()
            else:
                self.member = Member(self, self._settings, self._ledger)
        elif self.member:
            self.member.stop()
            self.member = None
            for adapter in self.adapters:
                adapter.forget()

    def _set_links(self) -> None:
        self._set_link(self.management, None)
        for adapter in self.adapters:
            self._set_link(adapter.infiniband, f"ib{adapter.slot.adapter}")
            if self._set_link(adapter.ethernet, f"eth{adapter.slot.adapter}"):
                adapter.lacp.link_changed()
                self._network.lag[adapter.ethernet.peer].link_changed()
            if not adapter.is_active:
                adapter.take(())

    def _set_link(self, port: Port, name: str | None) -> bool:
        """Returns whether it changed. Both ends see that at once."""
        was_up = port.is_up
        port.is_up = port.peer.is_up = not self._failed & {None, name}
        return port.is_up != was_up
