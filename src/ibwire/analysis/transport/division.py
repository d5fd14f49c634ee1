"""Divides what is too large to load into whole connections.

Which QPs belong together is found by pairing a sample: the first packets to each QP, and those after a leap of the PSN.
QPs that might belong together stay together, so dividing changes what is said of them only if that sample misleads.
"""

from collections.abc import Iterator

import numpy as np
from networkx.utils import UnionFind

from ibwire.analysis.limits import Limits
from ibwire.analysis.transport import opcodes
from ibwire.analysis.transport.addresses import mixed
from ibwire.analysis.transport.arrays import (
    NONE,
    changes,
    distance,
    find,
    grouping_order,
    latest,
    previous,
    rank_in_run,
    rows_where,
    total,
)
from ibwire.analysis.transport.flows import LEAP_BACK, flows_of
from ibwire.analysis.transport.packets import GOOD_ICRC, PACKET, opaque
from ibwire.analysis.transport.pairing import paired
from ibwire.analysis.transport.store import BUCKETS, Folder, Part, Store
from ibwire.table.columns import Array

_FEWEST, _MOST, _LEAPS = 16, 1 << 15, 8


def _queue_pairs(src: Array, dst: Array, qp: Array) -> Array:
    return mixed(src, dst, qp).view(np.int64)


def _queue_pairs_of(packets: Array) -> Array:
    return _queue_pairs(packets["src"], packets["dst"], packets["qp"])


def divided(
    part: Part, handshakes: Array, tap_starts: Array, folder: Folder, limits: Limits, *, is_shared: bool
) -> tuple[Store, Array]:
    """A store whose buckets have whole connections, and the bucket of each handshake."""
    announced = _queue_pairs(
        handshakes["address"].ravel(), handshakes["address"][:, ::-1].ravel(), handshakes["qpn"][:, ::-1].ravel()
    )
    keys = np.unique(np.concatenate([announced, *(np.unique(_queue_pairs_of(each)) for each in part.chunks())]))
    together = UnionFind(range(len(keys)))
    for ends in find(keys, announced).reshape(-1, 2).tolist():
        together.union(*ends)
    sample = _sample(part, keys, tap_starts, limits.division_sample)
    taps = np.searchsorted(tap_starts, sample["frame"], "right")
    for tap in np.unique(taps):
        own = np.searchsorted(tap_starts, handshakes["frame"], "right") == tap
        for members in _belonging(sample.compress(taps == tap), handshakes[own], keys):
            together.union(*members)

    buckets = np.zeros(len(keys), np.int64)
    for number, whole in enumerate(sorted(together.to_sets(), key=min)):
        buckets[list(whole)] = number % BUCKETS
    store = Store(
        folder, limits, is_shared=is_shared, bucket=lambda packets: buckets[find(keys, _queue_pairs_of(packets))]
    )
    for chunk in part.chunks():
        store.add(chunk)
    return store, buckets[find(keys, announced[::2])]


def _sample(part: Part, keys: Array, tap_starts: Array, target: int) -> Array:
    """A *stream* is the requests or the responses that go to one QP, at one tap."""
    size = 2 * len(keys) * (len(tap_starts) + 1)
    last_psn, since_leap, leaps = np.full(size, NONE), np.zeros(size, np.int64), np.zeros(size, np.int64)
    most, taken = int(np.clip(target // (2 * len(keys)), _FEWEST, _MOST)), [np.zeros(0, PACKET)]
    for packets in part.chunks():
        tap = np.searchsorted(tap_starts, packets["frame"], "right")
        stream = 2 * (tap * len(keys) + find(keys, _queue_pairs_of(packets))) + opcodes.IS_RESPONSE[packets["opcode"]]
        order = grouping_order(stream)
        stream, psn = stream[order], packets["psn"][order].astype(np.int64)
        is_first = changes(stream)
        before = np.where(is_first, last_psn[stream], previous(psn))
        is_leap = (before != NONE) & (np.abs(distance(psn, before)) > LEAP_BACK)
        count = np.cumsum(is_leap)
        leap = leaps[stream] + count - (count - is_leap)[latest(is_first)]
        rank = rank_in_run(is_first | is_leap) + since_leap[stream] * (leap == leaps[stream])
        is_wanted = rank < np.where(leap == 0, most, max(most // _LEAPS, _FEWEST) * (leap <= _LEAPS))
        taken.append(packets.take(np.sort(order[is_wanted])))
        is_last = np.append(is_first[1:], True)
        ends = stream[is_last]
        last_psn[ends], since_leap[ends], leaps[ends] = psn[is_last], rank[is_last] + 1, leap[is_last]
    return np.concatenate(list(map(opaque, taken))).view(PACKET)


def _belonging(sample: Array, handshakes: Array, keys: Array) -> Iterator[list[int]]:
    """Sets of QPs, by their places in `keys`."""
    flows = flows_of(sample, handshakes)
    connections, sender = paired(sample, flows, handshakes)
    first = sample[flows.first]
    key, is_known = find(keys, _queue_pairs_of(first)), sender != NONE
    connection = sender[is_known] // 2
    yield from _grouped(connection, key[is_known])

    # A QP that only packets with bad ICRCs name is known for damage by the good packets beside it.
    own = find(keys, _queue_pairs_of(sample))
    ways = np.unique(mixed(sample["src"], sample["dst"]), return_inverse=True)[1]
    good = rows_where(sample["flags"] & GOOD_ICRC != 0)
    rows = np.append(rows_where(~np.isin(own, key)), good[np.unique(ways[good], return_index=True)[1]])
    yield from _grouped(ways[rows], own[rows])

    # A half may yet find its other in packets that the sample lacks, if its hosts have a half that goes the other way.
    is_half = (connections["paired_by"] == 0) & np.isin(connections["service"], opcodes.RELIABLE)
    first, key = first[is_known][is_half[connection]], key[is_known][is_half[connection]]
    src, dst = first["src"], first["dst"]
    hosts = np.unique(mixed(np.minimum(src, dst), np.maximum(src, dst)), return_inverse=True)[1]
    is_two_way = (total(hosts[src <= dst], len(hosts)) > 0) & (total(hosts[src >= dst], len(hosts)) > 0)
    yield from _grouped(hosts[is_two_way[hosts]], key[is_two_way[hosts]])


def _grouped(groups: Array, members: Array) -> Iterator[list[int]]:
    order = grouping_order(groups)
    return (each.tolist() for each in np.split(members[order], np.flatnonzero(changes(groups[order]))[1:]))
