"""The route of one packet, by the captured forwarding tables and partitions."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ibwire.fabric.model import Node, Port
from ibwire.headers.management.tables import NO_ROUTE
from ibwire.values import LID

P_KEYS_IN_A_BLOCK = 32

Outcome = Literal["arrives", "blocked", "loop", "dead_end", "unknown"]


class Hop(NamedTuple):
    """One link of a route."""

    out_port: Port
    in_port: Port


@dataclass(frozen=True)
class Route:
    """The route from one LID to another.

    `hops` go as far as the packet is known to get. Unless it arrives, `reason` says why they stop there.
    """

    source: LID
    destination: LID
    hops: tuple[Hop, ...]
    outcome: Outcome
    reason: str = ""

    @property
    def bandwidth(self) -> int | None:
        """The bandwidth of the slowest link in bits per second, if the packet arrives and all are known."""
        rates = [hop.out_port.link.bandwidth for hop in self.hops if hop.out_port.link]
        return min(filter(None, rates)) if self.outcome == "arrives" and rates and all(rates) else None


def trace_route(start: Port, lid: int, owner: Port | None) -> tuple[list[Hop], Outcome, str]:
    """Return the hops, outcome and reason of a packet from `start` to `lid`, which the port `owner` has."""
    hops, visited, port = list[Hop](), set[Node](), start
    while True:
        node = port.node
        if port is owner or (owner and node is owner.node and node.type == "switch"):
            return hops, "arrives", ""
        if node in visited:
            return hops, "loop", f"it comes back to {node}"
        if node.type == "switch":
            visited.add(node)
            out = _find_out_port(node, lid)
            if not isinstance(out, Port):
                return hops, *out
        elif not hops:
            out = port
        elif node.type == "unknown" or not (owner or port.lid):
            return hops, "unknown", f"the LIDs behind {port} are not known"
        else:
            return hops, "dead_end", f"it is sent to {port}, which has another LID"
        if out.state == "down":
            return hops, "dead_end", f"{out} is down"
        if not out.peer:
            return hops, "unknown", f"where {out} leads is not known"
        hops.append(Hop(out, out.peer))
        port = out.peer


def _find_out_port(switch: Node, lid: int) -> Port | tuple[Outcome, str]:
    """Return the port by which a switch forwards `lid`, or the outcome and reason if it does not."""
    number = switch._get_lft_entry(lid)
    if number is None:
        return "unknown", f"the entry in the forwarding table of {switch} was not captured"
    if number == NO_ROUTE:
        return "dead_end", f"{switch} has no route"
    if number == 0:
        if switch.lids:
            return "dead_end", f"{switch} takes it for its own"
        return "unknown", f"{switch} takes it for its own, and that switch's LID is not known"
    if switch.port_count is not None and number > switch.port_count:
        return "dead_end", f"{switch} has no port {number}"
    return switch.ports.get(number) or Port(switch, number)


def can_communicate(one: Port, other: Port) -> bool | None:
    """Return whether two ports' P_Keys let them talk; None if that depends on blocks that were not captured.

    A port with no captured P_Key table is assumed to allow everything.
    """
    ours, theirs = one.p_keys, other.p_keys
    if ours is None or theirs is None or any(key.matches(their) for key in ours for their in theirs):
        return True
    return False if has_all_p_keys(one) and has_all_p_keys(other) else None


def has_all_p_keys(port: Port) -> bool:
    """Return whether the port's whole P_Key table was captured."""
    size = port.node._partition_cap
    return size is not None and all(
        at // P_KEYS_IN_A_BLOCK in port._p_key_blocks for at in range(0, size, P_KEYS_IN_A_BLOCK)
    )


def parse_unicast_lid(given: int | str) -> LID:
    if (lid := LID(given)).kind != "unicast":
        raise ValueError(f"LID {lid} is {lid.kind}, and a route is between unicast LIDs")
    return lid


def find_route(source: LID, destination: LID, by_lid: dict[int, Port]) -> Route:
    """Return the route between two LIDs, by forwarding tables and then by partitions."""
    start, owner = by_lid.get(source), by_lid.get(destination)
    if start is None:
        return Route(source, destination, (), "unknown", f"no port is known to have LID {source}")
    hops, outcome, reason = trace_route(start, destination, owner)
    if outcome == "arrives" and owner and hops:
        allowed = can_communicate(start, owner)
        if allowed is None:
            outcome, reason = "unknown", f"{start} and {owner} share no partition in what was captured of their tables"
        elif not allowed:
            outcome, reason = "blocked", f"{start} and {owner} share no partition in which one is a full member"
    return Route(source, destination, tuple(hops), outcome, reason)
