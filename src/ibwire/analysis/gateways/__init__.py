"""Gateways of IP over InfiniBand: which GID served each host, how evenly, what went unanswered, and what moved.

`events` takes from a table what matters here, on any thread. A `GatewayAnalyzer` is fed those events in frame order.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from ipaddress import ip_address

from ibwire.analysis.gateways.events import (
    AddressClaim,
    FrameInfo,
    GatewayEvents,
    GuidBlock,
    PathReply,
    Reply,
    Request,
    Traffic,
    Trap,
)
from ibwire.analysis.gateways.model import Gateway, Gateways, Load, Move, ServedHost, UnansweredRequest
from ibwire.analysis.gateways.moves import MoveTracker
from ibwire.analysis.gateways.requests import RequestTracker
from ibwire.findings import Detection, Severity
from ibwire.findings.evidence import Tally

__all__ = ["Gateway", "GatewayAnalyzer", "Gateways", "Load", "Move", "ServedHost", "UnansweredRequest"]

# A host's own addresses are taken to share all but their last byte.
_HOST_BITS = 8
# Linux gives up after this many ARP requests.
_MAX_TRIES = 3
# Load is uneven if the busiest port has this many times the mean of the others' hosts, and this many hosts more.
_UNEVEN_FACTOR, _UNEVEN_HOSTS = 3, 8


class GatewayAnalyzer:
    """Works out from ARP, neighbour discovery and the SA which addresses are gateways, and the load on each."""

    def __init__(self) -> None:
        self._requests, self._moves = RequestTracker(), MoveTracker()
        # The last answer that each host got, by the address that it pending for; and the addresses of each GID.
        self._served: dict[str, dict[str, ServedHost]] = defaultdict(dict)
        self._addresses: dict[str, set[str]] = defaultdict(set)
        # By LID and interface.
        self._sent: dict[int, dict[int, Traffic]] = defaultdict(dict)
        self._received: dict[int, dict[int, Traffic]] = defaultdict(dict)
        self._routers: set[str] = set()
        self._last_time = 0

    def feed(self, events: GatewayEvents | None) -> None:
        if events is None:
            return
        for seen, event in events.events:
            match event:
                case Request():
                    self._requests.add_request(seen, event)
                case Reply():
                    self._requests.add_reply(seen, event)
                case AddressClaim():
                    self._add_claim(seen, event)
                case PathReply():
                    self._moves.add_path(seen, event)
                case GuidBlock():
                    self._moves.add_guids(seen, event)
                case Trap():
                    self._moves.add_trap(seen, event)
        for known, new in ((self._sent, events.sent), (self._received, events.received)):
            for (lid, interface), traffic in new.items():
                earlier = known[lid].get(interface)
                known[lid][interface] = earlier.merge(traffic) if earlier else traffic
        self._last_time = max(self._last_time, events.last_time)

    def _add_claim(self, seen: FrameInfo, claim: AddressClaim) -> None:
        self._addresses[claim.gid].add(claim.address)
        if claim.is_router:
            self._routers.add(claim.address)
        if claim.host:
            self._served[claim.address][claim.host] = ServedHost(claim.host, claim.gid, claim.lid, None, seen.frame)
            if claim.lid and claim.gid not in self._moves.lids:
                self._moves.lids[claim.gid] = claim.lid

    def finish(self, first_ns: int, last_ns: int | None = None) -> tuple[Gateways, list[Detection]]:
        """Return the tables, with no findings yet, and the detections to word. Call it once, after the last `feed`.

        Without `last_ns`, the capture ends with its last IPoIB packet or MAD.
        """
        lids, answering = self._moves.lids, {each.gid for hosts in self._served.values() for each in hosts.values()}
        for gid in sorted(answering & lids.keys()):
            self._moves.add_traffic(gid, self._sent.get(lids[gid], {}).values())
        moved = {move.gid for move in self._moves.list_moves((), first_ns)}
        gateways = [
            self._make_gateway(address, list(hosts.values()))
            for address, hosts in self._served.items()
            if len(gids := {each.gid for each in hosts.values()}) > 1
            or address in self._routers
            or any(gid in moved or self._is_forwarding(gid) for gid in gids)
        ]
        gateways.sort(key=lambda each: -len(each.hosts))
        addresses = {each.address for each in gateways}
        gids = {gid for gid, claimed in self._addresses.items() if claimed & addresses}
        moves = sorted(self._moves.list_moves(gids, first_ns), key=lambda each: (each.frames[1], each.gid, each.sign))
        unanswered = self._requests.list_unanswered(first_ns, max(last_ns or 0, self._last_time), self._received)
        found = [
            *_detect_failover(moves, gids),
            *_detect_unanswered(unanswered, addresses),
            *_detect_uneven_load(gateways),
        ]
        return Gateways((), tuple(gateways), tuple(unanswered), tuple(moves)), found

    def _is_forwarding(self, gid: str) -> bool:
        """Return whether a GID's LID carries IPv4 addresses of other networks than its own."""
        lid, own = self._moves.lids.get(gid, 0), map(ip_address, self._addresses[gid])
        networks = {int(address) >> _HOST_BITS for address in own if address.version == 4}
        traffic = [each for way in (self._sent, self._received) for each in way.get(lid, {}).values() if each.highest]
        ends = {address >> _HOST_BITS for each in traffic for address in (each.lowest, each.highest)}
        return bool(networks and ends - networks)

    def _make_gateway(self, address: str, hosts: list[ServedHost]) -> Gateway:
        lids, find_port = self._moves.lids, self._moves.find_port
        hosts = [replace(each, lid=lids.get(each.gid), port=find_port(each.gid)) for each in hosts]
        counts = Counter(each.gid for each in hosts)
        return Gateway(address, tuple(hosts), self._compute_loads(counts, str), self._compute_loads(counts, find_port))

    def _compute_loads(self, hosts: Counter[str], get_name: Callable[[str], str | None]) -> tuple[Load, ...]:
        """Return the load of each group of GIDs that `get_name` gives one name, the busiest first."""
        groups, sharing = defaultdict(list), Counter(map(self._moves.lids.get, hosts))
        for gid in hosts:
            if name := get_name(gid):
                groups[name].append(gid)
        loads = []
        for name, gids in groups.items():
            own = Counter(map(self._moves.lids.get, gids))
            has_own_lids = all(lid and sharing[lid] == count for lid, count in own.items())
            traffic = self._sum_traffic(filter(None, own)) if has_own_lids else (None, None)
            loads.append(Load(name, len(gids), sum(hosts[gid] for gid in gids), *traffic))
        return tuple(sorted(loads, key=lambda each: (-each.hosts, -(each.bytes or 0), each.name)))

    def _sum_traffic(self, lids: Iterable[int]) -> tuple[int, int]:
        """Return the packets and the bytes that these LIDs sent and received."""
        traffic = [each for lid in lids for way in (self._sent, self._received) for each in way.get(lid, {}).values()]
        return sum(each.packets for each in traffic), sum(each.bytes for each in traffic)


def _detect_failover(moves: Sequence[Move], gateway_gids: Container[str]) -> Iterator[Detection]:
    if not moves:
        return
    # Any port's LID may change, when a subnet manager starts afresh.
    serious = [each for each in moves if each.gid in gateway_gids or each.sign == "guid_info"]
    gid = (serious or moves)[0].gid
    first_by_sign = {each.sign: each for each in reversed(moves) if each.gid == gid}
    shown = [each for _, each in sorted(first_by_sign.items())]
    others = len({each.gid for each in moves}) - 1
    facts = {"gid": gid, "is_gateway": gid in gateway_gids, "moves": shown, "others": others}
    frames = tuple(sorted({frame for each in shown for frame in each.frames}))
    yield Detection("gateway.failover", facts, len(frames), frames, severity="warning" if serious else "info")


def _detect_unanswered(unanswered: Sequence[UnansweredRequest], gateways: Container[str]) -> Iterator[Detection]:
    def is_serious(each: UnansweredRequest) -> bool:
        # Asking for a host that is not there is an everyday thing.
        matters = each.protocol == "path" or each.target in gateways or each.requests >= _MAX_TRIES
        return matters and each.answered_after_ns is None

    if unanswered:
        worst = max(unanswered, key=lambda each: (is_serious(each), each.target in gateways, each.requests))
        facts = {
            "protocol": worst.protocol,
            "requester": worst.asker,
            "target": worst.target,
            "is_gateway": worst.target in gateways,
            "answered_after_ns": worst.answered_after_ns,
            "others": len(unanswered) - 1,
        }
        severity: Severity = "warning" if is_serious(worst) else "info"
        evidence = [frame for each in unanswered for frame in each._evidence]
        yield Detection("gateway.unanswered", facts, worst.requests, worst.frames, severity=severity, evidence=evidence)


def _is_uneven(loads: Sequence[Load]) -> bool:
    if len(loads) < 2:
        return False
    mean = sum(each.hosts for each in loads[1:]) / (len(loads) - 1)
    return loads[0].hosts >= max(_UNEVEN_FACTOR * mean, mean + _UNEVEN_HOSTS)


def _detect_uneven_load(gateways: Sequence[Gateway]) -> Iterator[Detection]:
    # What counts is the ports. GIDs stand in for them where the capture has no LIDs.
    if uneven := [each for each in gateways if _is_uneven(each.ports or each.gids)]:
        gateway = uneven[0]
        busiest, *rest = gateway.ports or gateway.gids
        facts = {
            "gateway": gateway.address,
            "hosts": len(gateway.hosts),
            "is_port": bool(gateway.ports),
            "busiest": busiest.name,
            "busiest_hosts": busiest.hosts,
            "less_busy": len(rest),
            "second_busiest_hosts": rest[0].hosts,
            "others": len(uneven) - 1,
        }
        frames = [each.frame for each in gateway.hosts if busiest.name in (each.port, each.gid)]
        yield Tally.of(frames).detect("gateway.uneven", **facts)
