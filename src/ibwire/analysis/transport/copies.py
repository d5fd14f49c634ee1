"""Packets that the capture holds twice, though they were sent once."""

from typing import NamedTuple

import numpy as np

from ibwire.analysis.transport import opcodes
from ibwire.analysis.transport.arrays import NONE, changes, find, greatest, least, rows_where, total
from ibwire.analysis.transport.traffic import Traffic
from ibwire.table.columns import Array, Bools

# No retry timer is set shorter in practice.
SHORTEST_TIMER_NS = 50_000
# A mirror's two copies may be a queue's wait apart.
_LONGEST_QUEUE_NS = 2_000_000
# No sender acts on a NAK sooner.
_QUICKEST_REPLY_NS = 500


class Copies(NamedTuple):
    rows: Array
    originals: Array


def copies_in(traffic: Traffic) -> Copies:
    """A copy has every byte of an earlier packet, and nothing between the two would have made the sender repeat it."""
    twins, key = _twins(traffic)
    if not len(twins):
        return Copies(twins, twins)
    prints = traffic.column("fingerprint", twins)
    order = np.lexsort((twins, prints, key))
    twins, key, prints = twins[order], key[order], prints[order]
    at = rows_where(~changes(key) & ~changes(prints))
    later, earlier = twins[at], twins[at - 1]

    # A sender that numbers its IP packets gives a resend a new number.
    streams, ip_id = 2 * traffic.direction + traffic.is_response, traffic.column("ip_id")
    count = 2 * traffic.directions
    numbers_them = (least(streams, count, ip_id) != greatest(streams, count, ip_id))[streams[later]]
    renumbered = twins[~changes(key) & changes(ip_id[twins])]
    is_proven = numbers_them & (total(streams[renumbered], count) > 0)[streams[later]]
    was_elsewhere = traffic.column("place", later) != traffic.column("place", earlier)
    limit = np.where(numbers_them | was_elsewhere, _LONGEST_QUEUE_NS, SHORTEST_TIMER_NS)
    wait = traffic.clock[later] - traffic.clock[earlier]
    # A wait of 0 may be a coarse clock's.
    is_soon, is_at_once = wait <= limit, (wait > 0) & (wait < _QUICKEST_REPLY_NS)

    def is_unprovoked(provocations: Array) -> Bools:
        result: Bools = is_proven | (np.searchsorted(provocations, later) == np.searchsorted(provocations, earlier))
        return result

    # A NAK makes a requester repeat itself, and a resend makes a responder do so.
    is_response = traffic.is_response[later]
    is_copy = is_soon & ~is_response & (is_at_once | is_unprovoked(traffic.naks))
    # Near the responder, a NAK passes before some of the packets that it will have repeated.
    nak = traffic.last_before(earlier, traffic.naks)
    is_recent = traffic.clock[later] - traffic.clock[nak] <= limit
    # A paused queue may hold those for any time. Then the sign is that the PSN goes back to the NAK's between the two.
    turns = traffic.requests[1:][np.diff(traffic.psn[traffic.requests]) < 0]
    turn = traffic.first_after(earlier, turns)
    has_turned = (turn != NONE) & (turn <= later) & (traffic.psn[turn] == traffic.psn[nak])
    is_going_back = (nak != NONE) & (is_recent | has_turned)
    is_copy &= is_proven | ~is_going_back | (traffic.last_before(later, traffic.requests) == earlier)
    resends = np.setdiff1d(_repeats(traffic, twins, key), later[is_copy])
    # But it sends one NAK for a gap, however many packets follow.
    is_copy |= is_soon & is_response & (is_unprovoked(resends) | opcodes.IS_SEQUENCE_NAK[traffic.syndrome[later]])
    order = np.argsort(later[is_copy])
    return Copies(later[is_copy][order], earlier[is_copy][order])


def _twins(traffic: Traffic) -> tuple[Array, Array]:
    """The rows whose PSN may be that of another packet of their kind, and a key that is equal where it is."""
    found, keys = [], []
    for kind, rows in enumerate((traffic.requests, traffic.responses)):
        psn = traffic.psn[rows]
        if len(again := np.unique(psn[1:][psn[1:] <= np.maximum.accumulate(psn)[:-1]])):
            at = rows_where(find(again, psn) != NONE)
            found.append(rows[at])
            keys.append(2 * psn[at] + kind)
    return (np.concatenate(found), np.concatenate(keys)) if found else (traffic.naks[:0], traffic.naks[:0])


def _repeats(traffic: Traffic, twins: Array, key: Array) -> Array:
    """The requests that are not the first with their PSN."""
    order = np.lexsort((twins, key))
    rows = twins[order][~changes(key[order])]
    return rows[~traffic.is_response[rows]]
