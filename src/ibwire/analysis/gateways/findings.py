"""What there is to say of gateways, each time about the worst case."""

from collections.abc import Container, Iterator, Sequence

from ibwire.analysis.gateways.model import Gateway, Load, Move, Unanswered
from ibwire.analysis.links.wording import and_others
from ibwire.findings import EVIDENCE, Diagnosis, Severity
from ibwire.units import counted, format_duration

_REQUESTS = {"arp": "ARP request", "neighbour": "neighbour solicitation", "path": "path query"}
_SIGNS = {
    "guid_info": "its GUID went from the port at {0.before} to the port at {0.after}",
    "lid": "path answers gave {0.before} and then {0.after}",
    "interface": "its packets stopped on {0.before} and began on {0.after}, {1} later",
    "trap": "traps 65 and 64 had it out of service for {1}",
}
# Linux gives up after this many requests.
_GIVEN_UP = 3
# The busiest has this many times the mean of the others, and this many hosts more.
_TIMES, _MORE = 3, 8


def findings(
    gateways: Sequence[Gateway], gids: Container[str], unanswered: Sequence[Unanswered], moves: Sequence[Move]
) -> Iterator[Diagnosis]:
    if moves:
        yield _failover(moves, gids)
    if unanswered:
        yield _unanswered(unanswered, {each.address for each in gateways})
    yield from _uneven(gateways)


def _failover(moves: Sequence[Move], gateways: Container[str]) -> Diagnosis:
    # Any port's LID may change, when a subnet manager starts afresh.
    grave = [each for each in moves if each.gid in gateways or each.sign == "guid_info"]
    first = (grave or moves)[0]
    signs = {each.sign: each for each in reversed(moves) if each.gid == first.gid}
    how = "; ".join(_SIGNS[sign].format(each, format_duration(each.gap_ns)) for sign, each in sorted(signs.items()))
    what = "left the fabric and came back, as in a failover" if set(signs) == {"trap"} else "moved to another port"
    message = (
        f"{'Gateway GID' if first.gid in gateways else 'GID'} {first.gid} {what}: {how}."
        f"{and_others({each.gid for each in moves}, 'GID')}"
    )
    advice = (
        "Find out why the old port or its appliance went down: see the gateway's log, and the subnet manager's for "
        "that time. Then check that the remaining ports can carry the load."
    )
    frames = sorted({frame for each in signs.values() for frame in each.frames})
    return Diagnosis("gateway.failover", "warning" if grave else "info", message, len(frames), tuple(frames), advice)


def _unanswered(unanswered: Sequence[Unanswered], gateways: Container[str]) -> Diagnosis:
    def is_grave(each: Unanswered) -> bool:
        # Asking for a host that is not there is an everyday thing.
        matters = each.protocol == "path" or each.target in gateways or each.requests >= _GIVEN_UP
        return matters and each.answered_after_ns is None

    worst = max(unanswered, key=lambda each: (is_grave(each), each.target in gateways, each.requests))
    requests = counted(worst.requests, _REQUESTS[worst.protocol], "path queries" * (worst.protocol == "path"))
    message = f"{worst.asker} got no answer to {requests} for {'gateway ' * (worst.target in gateways)}{worst.target}."
    if worst.answered_after_ns is not None:
        message += f" A later one was answered, {format_duration(worst.answered_after_ns)} after the first."
    if worst.protocol == "path":
        advice = "Check that the subnet manager is up and not overloaded, and that the host has its present LID."
    else:
        advice = (
            "Check that the address is up, on the host's P_Key, and in the broadcast group. In a gateway with "
            "several adapters, only the one that owns this host's address answers: see whether its port is down."
        )
    message += and_others(unanswered, "question")
    severity: Severity = "warning" if is_grave(worst) else "info"
    return Diagnosis("gateway.unanswered", severity, message, worst.requests, worst.frames, advice)


def _is_uneven(loads: Sequence[Load]) -> bool:
    if len(loads) < 2:
        return False
    others = sum(each.hosts for each in loads[1:]) / (len(loads) - 1)
    return loads[0].hosts >= max(_TIMES * others, others + _MORE)


def _uneven(gateways: Sequence[Gateway]) -> Iterator[Diagnosis]:
    # What counts is the ports. GIDs stand in for them where the capture has no LIDs.
    if not (uneven := [each for each in gateways if _is_uneven(each.ports or each.gids)]):
        return
    gateway = uneven[0]
    busiest, *others = gateway.ports or gateway.gids
    who, kind = (f"The port at {busiest.name}", "port") if gateway.ports else (busiest.name, "GID")
    message = (
        f"{who} serves {busiest.hosts:,} of the {len(gateway.hosts):,} hosts of gateway {gateway.address}; the busiest "
        f"of its {counted(len(others), f'other {kind}')} serves {others[0].hosts:,}.{and_others(uneven, 'gateway')}"
    )
    advice = (
        "Hosts are shared out by their IP addresses. Look for addresses that fall in one range, and for ports "
        "that are down or whose GIDs did not move back after a failover."
    )
    frames = sorted(each.frame for each in gateway.hosts if each.port == busiest.name or each.gid == busiest.name)
    yield Diagnosis("gateway.uneven", "warning", message, len(frames), tuple(frames[:EVIDENCE]), advice)
