"""Divides several taps' packets into shares of whole connections, each small enough to match in memory."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import find_sorted, take_or
from ibwire.analysis.taps.store import BUCKETS, PACKET, Part, Store
from ibwire.table.columns import Ints, Records
from ibwire.transport.cm import Handshake
from ibwire.transport.columns import RECORD
from ibwire.transport.engine import Flow
from ibwire.transport.gather import compute_key
from ibwire.transport.tracker import Tracker


class Share(NamedTuple):
    part: Part
    handshakes: list[Handshake]


def make_shares(store: Store, handshakes: Sequence[Handshake], tap_starts: Ints, stack: ExitStack) -> Iterator[Share]:
    """Yield the shares. `stack` holds the temporary files of those that are divided by connection."""
    for share in _list_shares(store, handshakes):
        if len(share.part) <= store.limits.undivided:
            yield share
            continue
        bucket = partial(_bucket_by_connection, *_pair_flows(share.part, tap_starts))
        divided = stack.enter_context(closing(Store(store.folder, store.limits._replace(in_memory=0), bucket)))
        for packets in share.part.iter_chunks():
            divided.add(packets)
        yield from _list_shares(divided, share.handshakes)


def _list_shares(store: Store, handshakes: Sequence[Handshake]) -> Iterator[Share]:
    requests = np.zeros(len(handshakes), PACKET)
    requests[["src", "dst", "key"]] = [
        (*each.addresses, compute_key(*each.addresses, each.qpns[1], -1)) for each in handshakes
    ] or 0
    buckets = store.bucket(requests)
    for part in store.iter_parts():
        own = np.flatnonzero((buckets >= part.buckets.start) & (buckets < part.buckets.stop))
        yield Share(part, [handshakes[at] for at in own.tolist()])


def _pair_flows(part: Part, tap_starts: Ints) -> tuple[Ints, Ints]:
    """Return the keys of the flows that some tap pairs, in order, and for each a key that its connections share."""
    groups: dict[int, list[int]] = {}

    def join(flow: Flow) -> None:
        if flow.partner and flow.qp >= 0 and flow.partner.qp >= 0:
            larger, smaller = sorted(
                (groups.setdefault(each.key, [each.key]) for each in (flow, flow.partner)), key=len
            )[::-1]
            if smaller is not larger:
                larger += smaller
                groups.update(dict.fromkeys(smaller, larger))

    trackers = [Tracker(join) for _ in range(len(tap_starts) + 1)]
    for packets in part.iter_chunks():
        taps = tap_starts.searchsorted(packets["frame"], "right")
        for tap in np.unique(taps).tolist():
            trackers[tap].feed(packets[taps == tap].astype(RECORD))
            trackers[tap].take()
    while trackers:
        trackers.pop(0).finish(0)
    keys = sorted(groups)
    return np.array(keys, np.int64), np.array([groups[key][0] for key in keys], np.int64)


def _bucket_by_connection(keys: Ints, groups: Ints, packets: Records) -> Ints:
    """The flows that are not paired stay together, since each is a rival for the others' responses."""
    return take_or(groups, find_sorted(keys, packets["key"]), 0) % BUCKETS
