"""Packets to flows. A flow is all that one address sends to one queue pair, for as long as that is one connection.

The BTH has no source QP, so a flow holds its sender's requests and also its responses to the other end's.
"""

from typing import NamedTuple

import numpy as np

from ibwire.analysis.transport import opcodes
from ibwire.analysis.transport.arrays import (
    NONE,
    changes,
    distance,
    following,
    grouping_order,
    latest,
    least,
    pick,
    previous,
    rows_where,
    total,
)
from ibwire.analysis.transport.packets import BAD_ICRC, GOOD_ICRC, NO_EXTENSION, TRIMMED
from ibwire.headers import Service
from ibwire.headers.operations import MTUS, get_service
from ibwire.table.columns import Array, Bools, factorize
from ibwire.transport.psn_and_opcodes import PSN_MODULUS

# No loss or resend moves the PSN this far, nor this far back to before where the flow began.
_LEAP, LEAP_BACK = 1 << 20, 1 << 16
# Connecting anew takes at least this long, and no ACK is overtaken for so long.
_RECONNECT_NS = 10**8


class Flows(NamedTuple):
    # The packets that count, by their rows, flow after flow and each in order; and the flow of each of those.
    rows: Array
    flow: Array
    # For each flow: the row of its first packet, its service, and whether an earlier flow had its QP.
    first: Array
    service: Array
    is_reused: Bools
    # For each handshake, the flow that each of its ends sends, or NONE.
    announced: Array


def flows_of(packets: Array, handshakes: Array) -> Flows:
    rows, which, firsts = _by_queue_pair(packets)
    places = _places_of(handshakes, packets, firsts, rows, which)
    starts = changes(which)
    starts[places[places != NONE]] = True
    strays = _cut_at_leaps(packets, rows, starts)
    _cut_at_restarts(packets, rows, starts)

    flow = np.cumsum(starts, dtype=np.int32) - 1
    first, is_reused, announced = rows[starts], ~changes(which)[starts], pick(flow, places)
    if len(strays):
        rows, flow = np.delete(rows, strays), np.delete(flow, strays)
    # A CNP's opcode says nothing of the service.
    opcode = packets["opcode"][rows]
    telling = rows_where(~opcodes.IS_CNP[opcode])
    service = pick(get_service(opcode), least(flow[telling], len(first), telling), Service.CNP)  # type: ignore[arg-type]
    return Flows(rows, flow, first, service, is_reused, announced)


def _by_queue_pair(packets: Array) -> tuple[Array, Array, Array]:
    """The rows that count, by where they go; a number for where each goes; and a row for each connected QP."""
    is_datagram = get_service(packets["opcode"]) == Service.UD  # type: ignore[arg-type]
    sources = np.where(is_datagram, packets["number"].astype(np.int32), NONE)
    hosts = factorize(len(packets), [packets["src"], packets["dst"]]).which.astype(np.int32)
    firsts, which = factorize(len(packets), [hosts, packets["qp"], sources])
    rows = grouping_order(which)
    rows = rows[_are_sound(packets, hosts, which)[rows]].astype(np.int32)
    return rows, which[rows].astype(np.int32), firsts[sources[firsts] == NONE]


def _are_sound(packets: Array, hosts: Array, flow: Array) -> Bools:
    """Any field of a packet with a bad ICRC may be wrong, so it counts only if a good one repeats it.

    But if none between two hosts is good, it was the capture path that spoilt them.
    """
    is_good = packets["flags"] & GOOD_ICRC != 0
    is_sound: Bools = packets["flags"] & BAD_ICRC == 0
    if not is_sound.all():
        is_sound |= (total(hosts[is_good], hosts.max() + 1) == 0)[hosts]
        key = (flow * PSN_MODULUS + packets["psn"]) << 8 | packets["opcode"]
        is_sound[~is_sound] = np.isin(key[~is_sound], key[is_good]) & ~opcodes.IS_RESPONSE[packets["opcode"][~is_sound]]
    # Without its AETH, a NAK would pass for an ACK.
    is_sound &= (packets["flags"] & NO_EXTENSION == 0) | ~opcodes.HAS_AETH[packets["opcode"]]
    return is_sound


def _places_of(handshakes: Array, packets: Array, firsts: Array, rows: Array, which: Array) -> Array:
    """Where in `rows` each end of each handshake sends its first packet, or NONE."""
    if not len(handshakes):
        return np.zeros((0, 2), np.int64)
    by_row = np.full(len(packets), NONE)
    by_row[rows] = which
    known = dict(zip(packets[["src", "dst", "qp"]][firsts].tolist(), by_row[firsts].tolist(), strict=True))
    src, dst, qp = handshakes["address"], handshakes["address"][:, ::-1], handshakes["qpn"][:, ::-1]
    keys = zip(src.ravel().tolist(), dst.ravel().tolist(), qp.ravel().tolist(), strict=True)
    wanted = np.array([known.get(key, NONE) for key in keys])
    span = max(packets["frame"].max(), handshakes["frame"].max()) + 1
    places = np.searchsorted(
        which.astype(np.int64) * span + packets["frame"][rows], wanted * span + handshakes["frame"].repeat(2)
    )
    places[(pick(which, places) != wanted) | (wanted == NONE)] = NONE
    # Of handshakes with no packet between them, the packets belong to the last.
    order = np.argsort(places, kind="stable")
    places[order[following(places[order]) == places[order]]] = NONE
    return np.reshape(places, (-1, 2))


def _streams(packets: Array, rows: Array) -> tuple[Array, Array]:
    """The places of requests and of responses, whose PSNs are apart. A datagram's PSN means nothing."""
    opcode = packets["opcode"][rows]
    is_response = opcodes.IS_RESPONSE[opcode]
    is_request = ~is_response & ~opcodes.IS_CNP[opcode] & (get_service(opcode) != Service.UD)  # type: ignore[arg-type]
    return rows_where(is_request), rows_where(is_response)


def _cut_at_leaps(packets: Array, rows: Array, starts: Bools) -> Array:
    """Start a flow where the PSN leaps. Returns the places of single packets that leap away from their flow."""
    flow, cuts, strays = np.cumsum(starts, dtype=np.int32), list[tuple[int, int]](), []
    for places in _streams(packets, rows):
        psn, is_first = packets["psn"][rows[places]], changes(flow[places])
        step = distance(psn, previous(psn)) * ~is_first
        at = rows_where(np.abs(step) > LEAP_BACK)
        if not len(at):
            continue
        travelled = np.cumsum(step, dtype=np.int64)
        before = packets[rows[places[at - 1]]]
        read_ahead = opcodes.IS_READ_REQUEST[before["opcode"]] * (before["number"] // MTUS[0])
        at = at[
            (step[at] > _LEAP + read_ahead) | (step[at] < -_LEAP) | (travelled[at] < travelled[latest(is_first)[at]])
        ]
        comes_back = np.abs(step[at] + pick(step, at + 1, 0)) < LEAP_BACK
        strays.append(places[at[comes_back]])
        at = np.setdiff1d(at[~comes_back], at[comes_back] + 1)
        cuts += zip(places[at].tolist(), places[at - 1].tolist(), strict=True)
    # The second stream to leap has nothing to cut, if the first has just done so.
    last = NONE
    for place, place_before in sorted(cuts):
        if place_before >= last:
            starts[last := place] = True
    return np.concatenate([np.zeros(0, np.int64), *strays])


def _cut_at_restarts(packets: Array, rows: Array, starts: Bools) -> None:
    """A QP that is connected anew may start from the same PSN again.

    Unlike a resend, that sets the MSN back, or has another request under the first PSN.
    """
    requests, responses = _streams(packets, rows)
    flow = np.cumsum(starts, dtype=np.int32)

    def gone_back(places: Array) -> tuple[Array, Array]:
        """The places that return to their flow's first PSN after a pause, and the place before each."""
        psn = packets["psn"][rows[places]]
        is_first = changes(flow[places])
        at = rows_where((distance(psn, previous(psn)) <= 0) & ~is_first)
        at = at[distance(psn[at], psn[latest(is_first)[at]]) <= 0] if len(at) else at
        at = at[packets["time"][rows[places[at]]] - packets["time"][rows[places[at - 1]]] >= _RECONNECT_NS]
        return places[at], places[at - 1]

    if not len(returns := gone_back(requests)[0]):
        return
    is_other = _is_another_request(packets, rows, flow, requests, returns)
    starts[returns[is_other]] = True
    # A READ that is answered again has its old MSN.
    opcode = packets["opcode"][rows[responses]]
    answers, before = gone_back(responses[opcodes.HAS_AETH[opcode] & ~opcodes.IS_READ_RESPONSE[opcode]])
    is_set_back = packets["number"][rows[answers]] < packets["number"][rows[before]]
    asked = packets[rows[returns]]
    for at in rows_where(is_set_back | is_other.any()):
        answer = packets[rows[answers[at]]]
        fits = (asked["src"] == answer["dst"]) & (asked["dst"] == answer["src"]) & (asked["frame"] < answer["frame"])
        fits &= is_set_back[at] | (is_other & (asked["frame"] > packets["frame"][rows[before[at]]]))
        ahead = distance(np.full(len(asked), answer["psn"]), asked["psn"])
        if len(found := rows_where(fits & (ahead >= 0) & (ahead < LEAP_BACK))):
            starts[[answers[at], returns[found[asked["frame"][found].argmax()]]]] = True


def _is_another_request(packets: Array, rows: Array, flow: Array, requests: Array, returns: Array) -> Bools:
    """For each of `returns`: the last request of its flow with that PSN had another address, key or size."""
    keys = flow[requests].astype(np.int64) * PSN_MODULUS + packets["psn"][rows[requests]]
    is_wanted = np.isin(keys, keys[np.searchsorted(requests, returns)])
    order = np.argsort(keys[is_wanted], kind="stable")
    places, keys = requests[is_wanted][order], keys[is_wanted][order]
    now, before = packets[rows[places]], packets[rows[previous(places)]]
    differs = (now["va"] != before["va"]) | (now["r_key"] != before["r_key"]) | (now["size"] != before["size"])
    is_whole = (now["flags"] | before["flags"]) & (BAD_ICRC | TRIMMED | NO_EXTENSION) == 0
    return np.isin(returns, places[differs & is_whole & ~changes(keys)])
