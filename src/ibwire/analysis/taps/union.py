"""Several taps' packets as one capture, in which each packet counts once."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import NONE, sum_by_group, take_or
from ibwire.analysis.limits import Limits
from ibwire.analysis.taps.clocks import Timeline, align_clocks, list_lags
from ibwire.analysis.taps.losses import Crossing, list_crossings
from ibwire.analysis.taps.matching import Side, find_neighbors, list_host_pairs, match_packets
from ibwire.analysis.taps.shares import Share, make_shares
from ibwire.analysis.taps.store import PACKET, Folder, Store, view_opaque
from ibwire.table.columns import Bools, Ints, Records, factorize
from ibwire.table.pipeline import thread_map
from ibwire.transport.cm import Handshake
from ibwire.transport.columns import RECORD
from ibwire.transport.opcodes import IS_CNP, MARKED, NO_EXTENSION
from ibwire.transport.rows import Detail, Label
from ibwire.transport.tracker import Tracker

# Half of the frames are copies where each packet is seen twice, and fewer if the sniffer drops some.
_DOUBLED = 0.3
# In packets: how many a tracker is fed at once; and the size of a share that is not worked on beside another.
_STEP, _LARGE = 1 << 15, 1 << 19

Sink = Callable[[Records, list[tuple[int, Handshake]]], object]


class Union(NamedTuple):
    """What is learned of the taps while their packets are merged."""

    timeline: Timeline
    # Whether each tap's clock could be tied to the first's.
    is_synchronized: list[bool]
    crossings: list[Crossing]


class TapMerger(ExitStack):
    """Stores every tap's records, since the clocks must be aligned before the first packet can be placed."""

    def __init__(self, folder: Folder, limits: Limits) -> None:
        super().__init__()
        self._store = self.enter_context(closing(Store(folder, limits)))
        # As the first tap that has each saw it.
        self._handshakes: dict[object, Handshake] = {}

    def feed(self, records: Records, handshakes: list[tuple[int, Handshake]]) -> None:
        self._store.add(records.astype(PACKET))
        for _, each in handshakes:
            self._handshakes.setdefault((each.addresses, each.qpns, each.first_psns), each)

    def merge(self, timeline: Timeline, sink: Sink) -> Union:
        """Give each packet to `sink` once, with the frame and the time of the first tap that has it."""
        shares = list(make_shares(self._store, list(self._handshakes.values()), timeline.starts, self))

        def load() -> Iterator[tuple[Records, Share]]:
            return ((share.part.load(), share) for share in shares)

        def is_large(loaded: tuple[Records, Share]) -> bool:
            return len(loaded[0]) > _LARGE

        lags = thread_map(lambda loaded: list_lags(loaded[0], timeline), load(), is_large)
        aligned, is_synchronized = align_clocks(timeline, chain(*lags))
        crossings = []
        for share, (packets, found) in zip(
            shares, thread_map(partial(_merge_share, aligned), load(), is_large), strict=True
        ):
            crossings += found
            _replay(packets, share.handshakes, aligned, sink)
        return Union(aligned, is_synchronized, crossings)


def _replay(packets: Records, handshakes: list[Handshake], timeline: Timeline, sink: Sink) -> None:
    """Feed the packets, and each handshake at the time of its REQ, which no error of a clock puts after its data."""
    timed = [
        each._replace(time=timeline.convert(int(timeline.starts.searchsorted(each.frames[0], "right")), each.time))
        for each in handshakes
    ]
    timed.sort(key=lambda each: each.time)
    places = np.maximum.accumulate(packets["time"]).searchsorted([each.time for each in timed])
    for start in range(0, len(packets) + 1, _STEP):
        due = range(*places.searchsorted([start, start + _STEP]))
        sink(packets[start : start + _STEP].astype(RECORD), [(int(places[at]) - start, timed[at]) for at in due])


def _merge_share(timeline: Timeline, loaded: tuple[Records, Share]) -> tuple[Records, list[Crossing]]:
    views, excused, found = dict[int, Records](), dict[int, Bools](), list[Crossing]()
    merged, hosts = np.zeros(0, PACKET), dict[int, set[int]]()
    for tap, view in timeline.split_by_tap(loaded[0]):
        view, excused[tap] = _drop_copies(view)
        hosts[tap] = list_host_pairs(view)
        related = [earlier for earlier in views if not hosts[earlier].isdisjoint(hosts[tap])]
        for earlier in related:
            sides = near, far = match_packets(views[earlier], view)
            found += list_crossings(near, far, (earlier, tap), timeline.get_period(tap), excused[earlier])
            found += list_crossings(far, near, (tap, earlier), timeline.get_period(earlier), excused[tap])
        is_matched = len(views) == len(related) == 1
        merged = _merge_sides(*(sides if is_matched else match_packets(merged, view))) if views else view
        views[tap] = view
    merged["time"] = np.clip(merged["time"], 0, timeline.duration_ns)
    return merged, found


def _find_copies(view: Records) -> Iterator[Ints]:
    """Yield the frames that only repeat another frame of the same tap."""
    tracker = Tracker(detail=Detail.ALL)
    for start in range(0, len(view), _STEP):
        tracker.feed(view[start : start + _STEP].astype(RECORD))
        if start + _STEP >= len(view):
            tracker.stop_waiting()
        annotations = tracker.take().annotations
        yield annotations["frame"][annotations["label"] & Label.COPY != 0]


def _drop_copies(view: Records) -> tuple[Records, Bools]:
    """Return a tap's packets without the copies of a direction that it sees twice; and those that may still be copies.

    A few apparent copies stay, since a coarse clock makes them of real repeats, which the other tap will have too.
    """
    is_copy = np.isin(view["frame"], np.concatenate(list(_find_copies(view))))
    way = factorize(len(view), [view["src"], view["dst"]]).which
    is_doubled = (sum_by_group(way[is_copy], len(view)) > _DOUBLED * sum_by_group(way, len(view)))[way]
    kept = ~(is_copy & is_doubled)
    # Copies of a CNP cannot be told from CNPs.
    return view.compress(kept), (is_copy | (is_doubled & (view["flags"] & IS_CNP != 0)))[kept]


def _merge_sides(near: Side, far: Side) -> Records:
    """What only the far tap has goes where its time says, but never past its neighbours to the same QP."""
    extra = np.flatnonzero(~far.is_matched)
    added = far.packets.take(extra)
    added["time"] = far.predict_times(near)[0][extra]
    flows = factorize(len(far.flow), [far.flow, far.packets["scope"]]).which
    before, after = (take_or(far.partner, rows[extra]) for rows in find_neighbors(flows, far.is_matched))
    places = np.searchsorted(np.maximum.accumulate(near.packets["time"]), added["time"], "right")
    places = np.clip(places, before + 1, np.where(after == NONE, len(near.packets), after))
    # As it would have looked at the near tap, or it would pass for another tenant's packet or for a copy.
    neighbor = np.where(before == NONE, after, before)
    for name in ("scope", "ttl", "interface"):
        added[name] = take_or(near.packets[name], neighbor, added[name])
    # A switch between the taps may have marked it.
    kept = near.packets.copy()
    kept["flags"] |= take_or(far.packets["flags"], near.partner, 0) & MARKED
    # The far tap may have a longer snap length.
    cut = np.flatnonzero(near.is_matched & (kept["flags"] & NO_EXTENSION != 0))
    for name in ("va", "r_key", "number", "syndrome", "immediate", "flags"):
        kept[name][cut] = far.packets[name][near.partner[cut]]
    return np.insert(view_opaque(kept), places, view_opaque(added)).view(PACKET)
