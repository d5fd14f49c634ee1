"""Flows to connections: by the CM's handshake, by a datagram's own QP numbers, or by a response's echo of a PSN."""

from typing import NamedTuple

import numpy as np

from ibwire.analysis.transport import opcodes
from ibwire.analysis.transport.arrays import (
    NONE,
    changes,
    distance,
    find,
    greatest,
    latest,
    pick,
    previous,
    rank_in_run,
    rows_where,
    total,
)
from ibwire.analysis.transport.flows import Flows
from ibwire.headers import Service
from ibwire.table.columns import Array, Bools, factorize
from ibwire.transport.psn_and_opcodes import PSN_MODULUS

PAIRED_BY = (None, "cm", "psn", "datagram")
# How many responses of each flow are looked at: one settles most, and each later pass has fewer rivals left.
_PASSES = (1, *[4096] * 4)
_LOOKED_AT = 1 << 15

CONNECTION = np.dtype(
    [
        ("service", "u1"),
        ("paired_by", "u1"),
        ("is_reused", "?"),
        # The rest is NONE where it is not known. Of each end:
        ("address", "i8", 2),
        ("qpn", "i4", 2),
        # From the handshake.
        ("first_psn", "i4", 2),
        ("mtu", "i4"),
        ("request_frame", "i8"),
        ("reply_frame", "i8"),
        # If it is unpaired: the last response from the other host that belongs to no pair, and so may be its own.
        ("rumour_frame", "i8"),
    ]
)


class Pairing(NamedTuple):
    connections: Array
    # For each flow, who sends it: twice its connection, plus its end. NONE for CNPs to a QP that is not known.
    sender: Array


def paired(packets: Array, flows: Flows, handshakes: Array) -> Pairing:
    sender, first = np.full(len(flows.first), NONE), packets[flows.first]
    is_announced = flows.announced != NONE
    sender[flows.announced[is_announced]] = rows_where(is_announced.ravel())

    partner = np.full(len(sender), NONE)
    _pair_datagrams(partner, first, rows_where(flows.service == Service.UD))
    is_open = np.isin(flows.service, opcodes.RELIABLE) & (sender == NONE)
    for responses in _PASSES:
        is_open &= partner == NONE
        if not _pair_by_echo(partner, packets, flows, is_open, responses) and responses > 1:
            break

    # A connection's first end is the one whose request was heard, or answered, first.
    leads = (sender == NONE) & (flows.service != Service.CNP)
    leads = rows_where(leads & ((partner == NONE) | (first["frame"] < first["frame"][partner])))
    other, is_datagram = partner[leads], flows.service[leads] == Service.UD
    answers = opcodes.IS_RESPONSE[first["opcode"][leads]]
    sender[leads] = 2 * (len(handshakes) + np.arange(len(leads))) + answers
    sender[other[other != NONE]] = sender[leads[other != NONE]] ^ 1

    connections = np.full(len(handshakes) + len(leads), NONE, np.int64).astype(CONNECTION)
    by_cm, rest = connections[: len(handshakes)], connections[len(handshakes) :]
    for name in ("service", "address", "qpn", "first_psn", "mtu"):
        by_cm[name] = handshakes[name]
    by_cm["request_frame"], by_cm["reply_frame"] = handshakes["frame"], handshakes["reply"]
    by_cm["paired_by"] = PAIRED_BY.index("cm")
    rest["service"] = flows.service[leads]
    rest["paired_by"] = np.where(is_datagram, PAIRED_BY.index("datagram"), PAIRED_BY.index("psn") * (other != NONE))
    rest["address"] = np.stack([first["src"][leads], first["dst"][leads]], axis=1)
    own_qp = np.where(is_datagram, first["number"][leads], pick(first["qp"], other))
    rest["qpn"] = np.stack([own_qp, first["qp"][leads]], axis=1)
    for name in ("address", "qpn"):
        rest[name][answers] = rest[name][answers, ::-1]
    connections["is_reused"] = total(sender[flows.is_reused & (sender != NONE)] // 2, len(connections)) > 0
    if len(alone := rows_where((other == NONE) & ~answers & np.isin(rest["service"], opcodes.RELIABLE))):
        rest["rumour_frame"][alone] = _rumours(packets, flows, is_open & (partner == NONE), rest["address"][alone])
    return Pairing(connections, sender)


def _rumours(packets: Array, flows: Flows, is_alone: Bools, addresses: Array) -> Array:
    is_loose = opcodes.IS_RESPONSE[packets["opcode"]]
    is_loose[flows.rows[~is_alone[flows.flow]]] = False
    rows, count = rows_where(is_loose), len(addresses)
    ends = [np.concatenate([own, packets[name][rows]]) for own, name in zip(addresses.T, ("dst", "src"), strict=True)]
    way = factorize(count + len(rows), ends).which
    result: Array = greatest(way[count:], len(way), packets["frame"][rows])[way[:count]]
    return result


def _pair_datagrams(partner: Array, first: Array, flows: Array) -> None:
    keys = first[["src", "number", "dst", "qp"]][flows].tolist()
    known = dict(zip(keys, flows.tolist(), strict=True))
    partner[flows] = [known.get((*key[2:], *key[:2]), NONE) if key[:2] != key[2:] else NONE for key in keys]


def _pair_by_echo(partner: Array, packets: Array, flows: Flows, is_open: Array, responses: int) -> bool:
    """Pair the flows on which every echo agrees. Returns whether there were any."""
    asker, answerer = _echoes(packets, flows, is_open, responses)
    size = len(partner)
    votes = np.unique(np.concatenate([asker * size + answerer, answerer * size + asker]))
    one, other = np.divmod(votes, size)
    suitors = total(one, size)
    agreed = (suitors[one] == 1) & (suitors[other] == 1) & (one != other)
    partner[one[agreed]] = other[agreed]
    return bool(agreed.any())


def _echoes(packets: Array, flows: Flows, is_open: Array, most: int) -> tuple[Array, Array]:
    """Flows of requests and of responses, wherever a response has a PSN that just one flow was waiting on."""
    # The early packets of a flow are enough, and the late ones would only cost.
    starts = np.searchsorted(flows.flow, np.arange(len(is_open) + 1, dtype=flows.flow.dtype))
    counts = np.minimum(np.diff(starts), _LOOKED_AT) * is_open
    places = np.arange(counts.sum()) + (starts[:-1] - np.cumsum(counts) + counts).repeat(counts)
    if not len(places):
        return places, places
    rows, flow = flows.rows[places], flows.flow[places].astype(np.int64)
    opcode, first = packets["opcode"][rows], packets[flows.first]
    is_response = opcodes.IS_RESPONSE[opcode]
    # A number for each direction between two hosts: as a flow goes, and as the requests that it answers go.
    ends = [np.concatenate([first["src"], first["dst"]]), np.concatenate([first["dst"], first["src"]])]
    ways = factorize(2 * len(first), ends).which.reshape(2, -1)
    key = ways[is_response.astype(np.intp), flow] * PSN_MODULUS + packets["psn"][rows]

    asks = rows_where(~is_response & ~opcodes.IS_CNP[opcode])
    # Only the first response to a READ has a PSN that a request had.
    answers = rows_where(is_response & opcodes.STARTS[opcode])
    votes = [_one_to_one(asks, answers[rank_in_run(changes(flow[answers])) < most], key, flow, rows, is_response)]
    if most > 1:
        # Flows that go in step part ways when one of them is refused, and goes back.
        psn = packets["psn"][rows[asks]]
        gone_back = asks[(distance(psn, previous(psn)) <= 0) & ~changes(flow[asks])]
        naks = answers[opcodes.IS_NAK[packets["syndrome"][rows[answers]]]]
        votes.append(_one_to_one(naks, gone_back, key, flow, rows, ~is_response))
    asker, answerer = np.concatenate(votes, axis=1)
    return asker, answerer


def _one_to_one(causes: Array, effects: Array, key: Array, flow: Array, rows: Array, is_effect: Array) -> Array:
    """Pairs of flows, wherever an effect follows the only cause with its key that has had none yet."""
    causes = causes[find(np.unique(key[effects]), key[causes]) != NONE]
    # Each flow's first use of each key, in order of key and then of time.
    events = np.concatenate([causes, effects])
    events = events[np.argsort(key[events], kind="stable")]
    events = events[changes(key[events]) | changes(flow[events]) | changes(is_effect[events])]
    events = events[np.lexsort((rows[events], key[events]))]
    if not len(events):
        return np.zeros((2, 0), np.int64)

    is_new, is_effect = changes(key[events]), is_effect[events]
    group, start, step = np.cumsum(is_new) - 1, latest(is_new), np.where(is_effect, -1, 1)
    waiting = np.cumsum(step)
    waiting -= waiting[start] - step[start]
    surplus, size = total(group, group[-1] + 1, step)[group], total(group, group[-1] + 1)[group]
    # More effects than causes mean that the capture lacks a cause, which may be the true one.
    is_clear = ~is_new & (waiting == 0) & (surplus >= 0) & (is_effect != previous(is_effect))
    # A mirror may put the effect first. That is believed where there is no rival.
    at = rows_where(is_clear & (is_effect | (size == 2)))
    return np.stack([flow[events[at - 1]], flow[events[at]]])
