"""Checks of a fabric as it was last seen: link rates, error counters, LIDs, completeness and routes."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from functools import lru_cache

from ibwire.fabric.model import FrameRef, Link, Node, Port, SubnetManager, list_links
from ibwire.fabric.routes import trace_route
from ibwire.fabric.state import FabricState
from ibwire.headers.management.counters import ALL_PORTS, HEALTH_COUNTERS
from ibwire.headers.management.tables import LIDS_PER_BLOCK, NO_ROUTE
from ibwire.values import LinkRate

_WAIT_COUNTER = "transmit_wait"


def check_fabric(state: FabricState) -> None:
    """Run every check, and add what it finds to `state.log`."""
    links = [link for link in list_links(state.nodes) if link.rate]
    _check_ends_agree(state, links)
    _check_slow_links(state, links)
    _check_supported_rates(state, links)
    _check_counters(state)
    _check_duplicate_lids(state)
    _check_completeness(state)
    if any(node._lft_blocks for node in state.nodes):
        _check_routes(state)


def find_managers(state: FabricState) -> list[SubnetManager]:
    """Return the subnet managers, the master first, and log it if there are several masters.

    A master whose SMInfo was not captured is known from the ports that name its LID.
    """
    found = dict(state.managers)
    masters = [port for port, manager in found.items() if manager.state == "master"]
    if len(masters) > 1:
        state.log.add("sm.several_masters", map(state.manager_frames.get, masters), items=tuple(masters))
    for lid, _ in Counter(state.master_lids.values()).most_common(0 if masters else 1):
        if (port := state.by_lid.get(lid)) and not (port in found and found[port].state):
            found[port] = SubnetManager(port, "master")
    return sorted(found.values(), key=lambda manager: (manager.state != "master", -(manager.priority or 0)))


def _list_frames(links: Iterable[Link]) -> list[FrameRef | None]:
    return [link.ports[0]._frame or link.ports[1]._frame for link in links]


def _find_best_supported_rate(link: Link) -> LinkRate | None:
    """Return the fastest rate that both ends of a link support."""
    one, other = link.ports
    return _find_best_common_rate(one.supported_rates, other.supported_rates)


@lru_cache(maxsize=256)
def _find_best_common_rate(ours: frozenset[LinkRate], theirs: frozenset[LinkRate]) -> LinkRate | None:
    return max(ours & theirs, key=_rank_rate, default=None)


def _rank_rate(rate: LinkRate) -> tuple[int, int]:
    return rate.data_rate, rate.width


def _check_ends_agree(state: FabricState, links: list[Link]) -> None:
    for one, other in (link.ports for link in links):
        if one.rate and other.rate and one.rate != other.rate:
            state.log.add("reply.contradictory", [one._frame, other._frame], "two_rates", port=one, peer=other)


def _check_slow_links(state: FabricState, links: list[Link]) -> None:
    """Log links slower than a parallel one, or than a rate that half of those between the same node types share."""
    by_types, bundles = defaultdict(list), defaultdict(list)
    for link in links:
        one, other = link.ports[0].node, link.ports[1].node
        types = tuple(sorted((one.type, other.type)))
        if "unknown" not in types:
            by_types[types].append(link)
        bundles[frozenset((one, other))].append(link)
    for types, group in by_types.items():
        counts = Counter(link.rate for link in group if link.rate)
        usual = max(counts, key=lambda rate: (counts[rate], _rank_rate(rate)))
        if 2 * counts[usual] >= len(group):
            _mark_slow_links(state, group, usual, types=types, usual_count=counts[usual], total=len(group))
    for group in (bundle for bundle in bundles.values() if len(bundle) > 1):
        fastest = max((link.rate for link in group if link.rate), key=_rank_rate)
        _mark_slow_links(state, group, fastest, types=None)


def _mark_slow_links(state: FabricState, group: list[Link], usual: LinkRate, **facts: Hashable) -> None:
    slow = [link for link in group if not link.is_slow and (link.bandwidth or 0) < usual.data_rate]
    duplicates = _find_possible_duplicates(slow)
    repeats = set(duplicates.values())
    for link in sorted(slow, key=lambda link: link.bandwidth or 0):
        link.is_slow = True
        if link not in repeats:
            code = "link.slow_end" if _find_best_supported_rate(link) == link.rate else "link.slow"
            state.log.add(code, _list_frames([link]), link=link, usual=usual, duplicate=duplicates.get(link), **facts)


def _find_possible_duplicates(links: list[Link]) -> dict[Link, Link]:
    """Return pairs of links that may be one cable, seen along two paths with a NodeInfo missing on each."""
    duplicates: dict[Link, Link] = {}
    alike = defaultdict[object, list[Link]](list)
    for link in links:
        if any(port.node._is_unidentified for port in link.ports):
            earlier = alike[link.rate, frozenset(port.number for port in link.ports)]
            if first := next((each for each in earlier if _may_be_same_link(each, link)), None):
                earlier.remove(first)
                duplicates[first] = link
            else:
                earlier.append(link)
    return duplicates


def _may_be_same_link(link: Link, other: Link) -> bool:
    def agree(one: Port, two: Port) -> bool:
        are_both_known = (one.node.guid and two.node.guid) or (one.node.lids and two.node.lids)
        return one.number == two.number and not are_both_known

    return any(all(map(agree, link.ports, ports)) for ports in (other.ports, other.ports[::-1]))


def _check_supported_rates(state: FabricState, links: list[Link]) -> None:
    rated = [(link, link.rate, best) for link in links if link.rate and (best := _find_best_supported_rate(link))]
    groups = defaultdict(list)
    for link, rate, best in rated:
        if rate.data_rate < best.data_rate:
            groups[rate, best].append(link)
    if len(rated) > 1 and sum(map(len, groups.values())) == len(rated):
        # That is how the fabric was built or set up, and singles out no link.
        bests = tuple(sorted({best for _, best in groups}, key=_rank_rate))
        state.log.add("link.all_below_supported", [], links=len(rated), has_others=len(rated) < len(links), items=bests)
        return
    for (rate, best), group in groups.items():
        state.log.add("link.below_supported", _list_frames(group), rate=rate, supported=best, items=tuple(group))


def _check_counters(state: FabricState) -> None:
    for port in dict.fromkeys(port for port, _ in state.counter_frames):
        raised = [name for name, value in port.counters.items() if value and name in HEALTH_COUNTERS]
        errors, waits = [name for name in raised if name != _WAIT_COUNTER], {_WAIT_COUNTER}.intersection(raised)
        for code, names in (("port.errors", errors), ("port.wait", waits)):
            if names:
                state.log.add(
                    code,
                    [state.counter_frames[port, name] for name in names],
                    port=str(port),
                    node=str(port.node),
                    peer=port.peer and str(port.peer),
                    is_all_ports=port.number == ALL_PORTS,
                    values=tuple((name, port.counters[name]) for name in names),
                    was_reset=any((port, name) in state.reset_counters for name in names),
                )


def _check_duplicate_lids(state: FabricState) -> None:
    owners: dict[int, Port] = {}
    for port in (port for node in state.nodes for port in node.ports.values() if port.state != "down"):
        for lid in port.lids:
            other = owners.setdefault(lid, port)
            # Two nodes without a GUID may be one.
            if other is not port and port.node.guid and other.node.guid:
                state.log.add("lid.duplicate", [other._frame, port._frame], first=other, second=port, lid=lid)
                break


def _check_completeness(state: FabricState) -> None:
    """Log where the graph may lack links, and where it may list a node twice."""
    without_peer, unexplored = list[Port](), list[Node]()
    for node in state.nodes:
        numbers = node._list_unexplored_ports()
        up = [port for number in numbers if (port := node.ports.get(number)) and port.state]
        without_peer += up
        # A sweep asks a switch about every port, but an adapter only about those that it comes in by.
        if node.type == "switch":
            if (len(numbers) > len(up) or node.port_count is None) and node not in state.listed_by_sa:
                unexplored.append(node)
        elif not up and not any(port.link or port.state == "down" for port in node.ports.values()):
            unexplored.append(node)
    if without_peer:
        state.log.add("graph.partial", [port._frame for port in without_peer], "ports", items=tuple(without_peer))
    if unexplored:
        state.log.add("graph.partial", [], "nodes", items=tuple(unexplored))
    # A capture from hardware never identifies the local node.
    unidentified = [node for node in state.nodes if node._is_unidentified and not node.is_local]
    if unidentified and len(state.nodes) > 1:
        state.log.add("graph.ambiguous", [], items=tuple(unidentified))


def _check_routes(state: FabricState) -> None:
    """Log the forwarding loops and dead ends on the way from any switch to any LID."""
    import numpy as np

    from ibwire.fabric.matrices import DEAD_END, LOOP, RouteTracer

    tracer = RouteTracer(state.nodes, state.by_lid)
    switches, faults = tracer.switches, defaultdict(list)
    has_hosts = [
        any(port.peer and port.peer.node.type != "switch" for port in each.ports.values()) for each in switches
    ]
    for batch in tracer.trace([lid for lid, port in state.by_lid.items() if port.state != "down"]):
        failed = np.flatnonzero((batch.outcome == DEAD_END) | (batch.outcome == LOOP))
        # Each fault once, with whether another switch sends packets into it.
        cells = failed - failed % len(switches) + batch.last.take(failed)
        fed = set(cells[cells != failed].tolist())
        for cell in np.unique(cells).tolist():
            row, index = divmod(cell, len(switches))
            lid, switch = batch.lids[row], switches[index]
            owner = state.by_lid[lid]
            if batch.outcome[row, index] == LOOP:
                faults["route.loop", _format_loop(switch, lid, owner)].append((lid, switch))
            # Fat-tree and up/down routing leave out routes between spines, which nothing needs.
            elif (
                has_hosts[index] or cell in fed or owner.node.type != "switch" or switch._get_lft_entry(lid) != NO_ROUTE
            ):
                faults["route.dead_end", trace_route(Port(switch, 0), lid, owner)[2]].append((lid, switch))
    for (code, cause), found in faults.items():
        lids = dict.fromkeys(lid for lid, _ in found)
        frames = (_find_lft_frame(state, switch, lid) for lid, switch in found)
        owners = tuple(_format_lid(lid, state.by_lid[lid].node) for lid in lids)
        state.log.add(code, dict.fromkeys(frames), cause=cause, items=owners)


def _find_lft_frame(state: FabricState, switch: Node, lid: int) -> FrameRef | None:
    """Return the frame that set a switch's forwarding entry for a LID."""
    is_above_top = switch._top_lid is not None and lid > switch._top_lid
    return (state.lft_tops_seen[switch] if is_above_top else state.lft_blocks_seen[switch][lid // LIDS_PER_BLOCK]).frame


def _format_lid(lid: int, owner: Node) -> str:
    return f"{lid} ({owner})" if owner.name or owner.guid else str(lid)


def _format_loop(switch: Node, lid: int, owner: Port) -> str:
    """Return the output ports of a forwarding loop, in the same order from whichever switch it is entered."""
    ports = [str(hop.out_port) for hop in trace_route(Port(switch, 0), lid, owner)[0]]
    first = ports.index(min(ports))
    return " > ".join(ports[first:] + ports[:first])
