"""A record of a gateway run, kept only for its report. No node acts on it."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ibwire.sim.headers import GID_COUNT
from ibwire.sim.scenarios.gateway.addresses import VIRTUAL_FUNCTIONS, AdapterID
from ibwire.sim.simulation import Simulation


class GIDMove(NamedTuple):
    time: int
    gid: int
    before: AdapterID
    after: AdapterID


@dataclass
class MasterTerm:
    """One appliance's time as master, and why it ended."""

    appliance: int
    priority: int
    start: int
    stop: int | None = None
    ending: str | None = None


class History:
    """Which adapter served each GID, which appliance was master, and how many packets were forwarded."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        # The adapters that serve each GID. There may be two while the master's keepalive is in flight.
        self.owners_by_gid: list[list[AdapterID]] = [[] for _ in range(GID_COUNT)]
        self._last_owner: dict[int, AdapterID] = {}
        # The times at which the last unserved GID got an owner.
        self.recoveries: list[int] = []
        self.moves: list[GIDMove] = []
        self.terms: list[MasterTerm] = []
        # Forwarded packets, by adapter and GID.
        self.to_ethernet, self.to_infiniband = Counter[tuple[AdapterID, int]](), Counter[tuple[AdapterID, int]]()

    @property
    def served_count(self) -> int:
        """The number of GIDs that some adapter serves."""
        return sum(map(bool, self.owners_by_gid))

    @property
    def master(self) -> int | None:
        return next((term.appliance for term in self.terms if term.stop is None), None)

    def record_gain(self, adapter_id: AdapterID, gid: int) -> None:
        now, was_served = self._simulation.now, bool(self.owners_by_gid[gid])
        self.owners_by_gid[gid].append(adapter_id)
        if not was_served and self.served_count == GID_COUNT:
            self.recoveries.append(now)
        if (before := self._last_owner.get(gid, adapter_id)) != adapter_id:
            self.moves.append(GIDMove(now, gid, before, adapter_id))
            self._simulation.log("moved", str(VIRTUAL_FUNCTIONS[gid].gid), f"from {before} to {adapter_id}")
        self._last_owner[gid] = adapter_id

    def record_loss(self, adapter_id: AdapterID, gid: int) -> None:
        self.owners_by_gid[gid].remove(adapter_id)

    def record_election(self, appliance: int, priority: int) -> MasterTerm:
        self.terms.append(MasterTerm(appliance, priority, self._simulation.now))
        self._simulation.log("elected", f"gw{appliance}", f"with priority {priority}")
        return self.terms[-1]
