"""The short ladders that findings show: one requester's steps around a finding's first frames."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from ibwire.analysis.arrays import NONE, mix
from ibwire.analysis.connections.ends import Ends
from ibwire.analysis.connections.ladders import Trouble, describe_event, describe_message, sort_steps
from ibwire.analysis.report import Excerpt
from ibwire.table.columns import Bools, Ints, Records
from ibwire.transport.events import Lost, Replaced
from ibwire.transport.rows import ANNOTATION, MESSAGE, Label
from ibwire.transport.tracker import Output

# An excerpt has so many steps on either side of so many of a finding's frames.
_AROUND, _FRAMES = 2, 3
# For each kind of trouble, so many flows keep the steps around their first case of it.
_MAX_FLOWS = 4096
_FRAME_BITS = 40
_NO_MESSAGES, _NO_PACKETS = (np.zeros(0, [(name, np.int64) for name in names]) for names in (MESSAGE, ANNOTATION))


class _Steps:
    """Some messages and events."""

    def __init__(self, *parts: "_Steps") -> None:
        self.messages: list[Records] = [_NO_MESSAGES, *(each for part in parts for each in part.messages)]
        self.trouble: list[Trouble] = [each for part in parts for each in part.trouble]

    def __len__(self) -> int:
        return sum(map(len, self.messages)) + len(self.trouble)

    def list_keys(self) -> Ints:
        """Return the flow and first frame of each message and then of each event, as one number."""
        of_events = np.array([each.flow << _FRAME_BITS | each.frame for each in self.trouble], np.int64)
        return np.concatenate(
            [*(each["flow"] << _FRAME_BITS | each["first_frame"] for each in self.messages), of_events]
        )

    def select(self, keep: Bools) -> "_Steps":
        """Return those for which a mask in the order of `list_keys` holds."""
        *of_messages, of_events = np.split(keep, np.cumsum(list(map(len, self.messages))))
        kept = _Steps()
        kept.messages = [np.concatenate([each[mask] for each, mask in zip(self.messages, of_messages, strict=True)])]
        kept.trouble = [self.trouble[at] for at in np.flatnonzero(of_events).tolist()]
        return kept


class ExcerptLog:
    """Keeps all steps of the first period and of the last two, and of the others those around a flow's first trouble.

    A period is the time between two calls of `end_period`. Its steps wait through the next, as trouble may follow them.
    """

    def __init__(self) -> None:
        self._first = self._current = _Steps()
        self._previous, self._kept = _Steps(), _Steps()
        # This period's NAKs and first packets of rounds of resends, whose events may not come until the flow closes.
        self._packets: list[Records] = [_NO_PACKETS]
        self._previous_naks: Ints = np.zeros(0, np.int64)
        self._flows_by_kind: dict[object, set[int]] = defaultdict(set)
        # The keys of the frames around which steps are kept.
        self._marks: list[int] = []

    @property
    def period_size(self) -> int:
        """The number of steps in this period."""
        return len(self._current)

    def add(self, output: Output) -> None:
        self._current.messages.append(output.messages)
        self._current.trouble += [each for each in output.events if isinstance(each, Trouble)]
        packets = output.annotations[np.flatnonzero(output.annotations["label"] & (Label.NAK | Label.RESENT))]
        self._packets.append(
            packets[(packets["label"] & Label.NAK != 0) | np.isin(packets["frame"], output.resends["round"])]
        )
        for event in output.events:
            if not isinstance(event, Lost | Replaced):
                kind = type(event), getattr(event, "cause", None), getattr(event, "syndrome", None)
                frames = (frame for name, frame in zip(event._fields, event, strict=True) if name.endswith("frame"))
                self._mark(kind, event.flow, frames)

    def _mark(self, kind: object, flow: int, frames: Iterable[int]) -> None:
        if len(flows := self._flows_by_kind[kind]) < _MAX_FLOWS and flow not in flows:
            flows.add(flow)
            self._marks += [flow << _FRAME_BITS | frame for frame in frames if frame != NONE]

    def _mark_packets(self) -> None:
        """Mark each flow's first NAK, its first resend that a NAK asked for, and its first that none did."""
        packets, self._packets = np.concatenate(self._packets), [_NO_PACKETS]
        psns, is_nak = mix(packets["flow"], packets["psn"]), packets["label"] & Label.NAK != 0
        is_asked = np.isin(psns, np.append(self._previous_naks, psns[is_nak]))
        self._previous_naks = psns[is_nak]
        kinds = zip(is_nak.tolist(), is_asked.tolist(), strict=True)
        for kind, (flow, *frames) in zip(kinds, packets[["flow", "frame", "related"]].tolist(), strict=True):
            self._mark(kind, flow, frames)

    def end_period(self) -> None:
        self._mark_packets()
        if self._marks:
            steps = _Steps(self._kept, self._previous)
            self._kept = steps.select(_find_near(steps.list_keys(), np.array(self._marks)))
        self._previous = _Steps() if self._current is self._first else self._current
        self._current = _Steps()

    def find(self, ends: Ends, connection: int, frames: Sequence[int]) -> Excerpt | None:
        """Return the excerpt of a connection, given by its row, or None if no step that was kept has these frames."""
        steps = _Steps(
            *dict.fromkeys((self._first, self._kept, self._previous, self._current))
        )  # the first may be current
        keys = steps.list_keys()
        flows, count = keys >> _FRAME_BITS, len(keys) - len(steps.trouble)
        directions = np.append(ends.message_directions[flows[:count]], ends.directions[flows[count:]])
        sides = (steps.select(directions == 2 * connection + side) for side in (0, 1))
        # The two ends' messages may overlap, so the end that has steps at these very frames comes first.
        requester, own = max(enumerate(sides), key=lambda each: _count_hits(each[1], frames))
        return _make_excerpt(own, requester, frames)


def _find_near(keys: Ints, marks: Ints) -> Bools:
    """Return which keys are among the nearest of a mark's own flow, on either side of it."""
    order = np.argsort(keys, kind="stable")
    places = np.searchsorted(keys[order], marks, "right")[:, None] + np.arange(-_AROUND - 1, _AROUND)
    is_inside = (places >= 0) & (places < len(keys))
    rows, flows = order[places[is_inside]], np.broadcast_to(marks[:, None], places.shape)[is_inside] >> _FRAME_BITS
    is_near = np.zeros(len(keys), bool)
    is_near[rows[keys[rows] >> _FRAME_BITS == flows]] = True
    return is_near


def _count_hits(steps: _Steps, frames: Sequence[int]) -> tuple[int, int]:
    """Return how many steps begin at one of some frames, and how many of the frames are within a message."""
    (messages,) = steps.messages
    begins = np.isin(steps.list_keys() & (1 << _FRAME_BITS) - 1, frames)
    return int(begins.sum()), sum(bool(_has_frame(messages, frame).any()) for frame in frames)


def _has_frame(messages: Records, frame: int) -> Bools:
    result: Bools = (messages["first_frame"] <= frame) & (frame <= messages["last_frame"])
    return result


def _make_excerpt(own: _Steps, requester: int, frames: Sequence[int]) -> Excerpt | None:
    (messages,) = own.messages
    starts = own.list_keys() & (1 << _FRAME_BITS) - 1
    times = np.append(messages["start"], np.array([each.at for each in own.trouble], np.int64))
    order, is_shown = np.lexsort((starts, times)), np.zeros(len(starts), bool)
    for frame in frames[:_FRAMES]:
        is_hit = starts == frame
        if not is_hit.any():
            is_hit[: len(messages)] = _has_frame(messages, frame)
        for place in np.flatnonzero(is_hit[order])[-1:].tolist():
            is_shown[order[max(place - _AROUND, 0) : place + _AROUND + 1]] = True
    shown = own.select(is_shown)
    steps = [describe_message(each, requester) for each in shown.messages[0]]
    steps += [describe_event(each, requester) for each in shown.trouble]
    return Excerpt(requester, tuple(sort_steps(steps))) if steps else None
