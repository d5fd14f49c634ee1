"""Several taps' packets as one capture, in which each packet counts once."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ibwire.analysis.taps.clocks import Timeline
from ibwire.analysis.taps.losses import Crossing, crossings
from ibwire.analysis.taps.matching import Side, matched, neighbours
from ibwire.analysis.transport import opcodes
from ibwire.analysis.transport.arrays import NONE, pick, rows_where, total
from ibwire.analysis.transport.examination import Brief, Examination, copied_frames, examined
from ibwire.analysis.transport.packets import MARKED, NO_EXTENSION, PACKET, opaque
from ibwire.table.columns import Array, Bools, factorize

# Half of the frames are copies where each packet is seen twice, and fewer if the sniffer drops some.
_DOUBLED = 0.3


def examined_at_taps(
    packets: Array, handshakes: Array, brief: Brief, timeline: Timeline
) -> tuple[Examination, list[Crossing]]:
    """The first tap that has a packet gives its frame and its time."""
    views, excused, found = dict[int, Array](), dict[int, Bools](), list[Crossing]()
    merged = np.zeros(0, PACKET)
    for tap, view in timeline.views(packets):
        view, excused[tap] = _without_copies(view, handshakes[timeline.tap_of(handshakes["frame"]) == tap])
        for earlier in views:
            sides = near, far = matched(views[earlier], view)
            found += crossings(near, far, (earlier, tap), timeline.period(tap), excused[earlier])
            found += crossings(far, near, (tap, earlier), timeline.period(earlier), excused[tap])
        merged = _merged(*(sides if len(views) == 1 else matched(merged, view))) if views else view
        views[tap] = view
    del views
    merged["time"] = np.clip(merged["time"], 0, brief.duration_ns)
    handshakes = _once_each(handshakes)
    frames = _renumber(merged, handshakes, timeline)
    return _with_frames(examined(merged, handshakes, brief), lambda numbers: pick(frames, numbers)), found


def _without_copies(view: Array, handshakes: Array) -> tuple[Array, Bools]:
    """Drops the copies of a direction that the tap sees twice. Also says which of the rest the other tap need not have.

    A few apparent copies stay, since a coarse clock makes them of real repeats, which the other tap will have too.
    """
    is_copy = np.isin(view["frame"], copied_frames(view, handshakes))
    way = factorize(len(view), [view["src"], view["dst"]]).which
    is_doubled = (total(way[is_copy], len(view)) > _DOUBLED * total(way, len(view)))[way]
    kept = ~(is_copy & is_doubled)
    # Copies of a CNP cannot be told from CNPs.
    return view.compress(kept), (is_copy | (is_doubled & opcodes.IS_CNP[view["opcode"]]))[kept]


def _merged(near: Side, far: Side) -> Array:
    """What only the far tap has goes where its time says, but never past its neighbours to the same QP."""
    extra = rows_where(~far.is_matched)
    added = far.packets.take(extra)
    added["time"] = far.expected(near)[0][extra]
    before, after = (pick(far.partner, rows[extra]) for rows in neighbours(far.flow, far.is_matched))
    places = np.searchsorted(np.maximum.accumulate(near.packets["time"]), added["time"], "right")
    places = np.clip(places, before + 1, np.where(after == NONE, len(near.packets), after))
    # A switch between the taps may have marked it.
    kept = near.packets.copy()
    kept["flags"] |= pick(far.packets["flags"], near.partner, 0).astype(np.uint8) & MARKED
    # The far tap may have a longer snap length.
    cut = rows_where(near.is_matched & (kept["flags"] & NO_EXTENSION != 0))
    for name in ("va", "r_key", "number", "syndrome", "flags"):
        kept[name][cut] = far.packets[name][near.partner[cut]]
    return np.insert(opaque(kept), places, opaque(added)).view(PACKET)


def _once_each(handshakes: Array) -> Array:
    facts = np.column_stack([handshakes[name] for name in ("address", "qpn", "first_psn")])
    return handshakes[np.sort(np.unique(facts, axis=0, return_index=True)[1])]


def _renumber(packets: Array, handshakes: Array, timeline: Timeline) -> Array:
    """The analysis takes frame numbers for the order of events. Give it such numbers, and return the frame of each."""
    order = np.argsort(packets["frame"])
    announcing = np.concatenate([handshakes["frame"], handshakes["reply"]])
    # A handshake goes just before the next packet that its tap gave, or else just after the last.
    at, tap = np.searchsorted(packets["frame"][order], announcing), timeline.tap_of(announcing)
    after, before = pick(order, at), pick(order, at - 1)
    is_after, is_before = (
        (rows != NONE) & (timeline.tap_of(pick(packets["frame"], rows)) == tap) for rows in (after, before)
    )
    places = np.where(is_after, 2 * after, np.where(is_before, 2 * before + 2, 0))
    frames = np.concatenate([packets["frame"], announcing])
    order = np.lexsort((frames, np.concatenate([2 * np.arange(len(packets)) + 1, places])))
    numbers = np.argsort(order)
    packets["frame"], handshakes["frame"], handshakes["reply"] = np.split(
        numbers, [len(packets), len(packets) + len(handshakes)]
    )
    return frames[order]


def _with_frames(found: Examination, frame_of: Callable[[Array], Array]) -> Examination:
    """Whatever holds a frame's number has a name that ends in "frame"."""
    for array in (found.connections, found.measures):
        for name in (name for name in array.dtype.names or () if name.endswith("frame")):
            array[name] = frame_of(array[name])
    cases = [
        each._replace(
            examples={
                name: frame_of(column) if name.endswith("frame") else column for name, column in each.examples.items()
            }
        )
        for each in found.cases
    ]
    ladders = {}
    for connection, steps in found.ladders.items():
        frames = frame_of(np.array([step.frame for step in steps], np.int64)).tolist()
        ladders[connection] = tuple(replace(step, frame=frame) for step, frame in zip(steps, frames, strict=True))
    return found._replace(cases=cases, ladders=ladders, stray_cnps=frame_of(found.stray_cnps))
