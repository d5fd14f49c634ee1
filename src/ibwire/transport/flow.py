"""One requester's PSNs: the messages that are still open, and the PSNs that are done with."""

from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import NamedTuple

from ibwire.headers.operations import MTUS
from ibwire.transport.draft import Draft
from ibwire.transport.message import Message
from ibwire.transport.psn_and_opcodes import count_packets, unwrap_psn

_RANGES_REMEMBERED = 64
_first, _start, _stop = attrgetter("first"), attrgetter("start"), attrgetter("stop")


class Key(NamedTuple):
    """A BTH names only the QP that it goes to. So `src_qp` is for responses whose requests were not found."""

    src: str | int
    dst: str | int
    dest_qp: int | None
    src_qp: int | None = None


class Flow:
    def __init__(self, key: Key) -> None:
        self.key, self.src_qp = key, key.src_qp
        self.drafts: list[Draft] = []
        self._seen = range(0)
        self._done: list[range] = []

    def place(self, psn: int) -> int | None:
        """A packet's PSN unwrapped, or None if its message has been delivered."""
        seen = self._seen or range(psn, psn + 1)
        psn = unwrap_psn(psn, seen[-1])
        self._seen = range(min(seen.start, psn), max(seen.stop, psn + 1))
        index = bisect_right(self._done, psn, key=_start)
        return None if index and psn in self._done[index - 1] else psn

    def has_used(self, psn: int) -> bool:
        """Could a response with this PSN be to one of these requests?"""
        if not self._seen:
            return False
        stop = self._seen.stop
        if self.drafts and (newest := self.drafts[-1]).operation == "READ":
            stop = max(stop, newest.first + count_packets(newest.declared or 0, MTUS[0]))
        return self._seen.start <= unwrap_psn(psn, self._seen[-1]) < stop

    def add(self, draft: Draft) -> tuple[Draft, list[Draft]]:
        """Returns the draft that now holds the packet, and those that it has swallowed."""
        index = bisect_right(self.drafts, draft.first, key=_first)
        if index and self.drafts[index - 1].join(draft):
            draft = self.drafts[index - 1]
        else:
            self.drafts.insert(index, draft)
            index += 1
        swallowed = []
        while index < len(self.drafts) and draft.join(self.drafts[index]):
            swallowed.append(self.drafts.pop(index))
        return draft, swallowed

    def close(self, draft: Draft) -> Message:
        del self.drafts[self.drafts.index(draft, bisect_left(self.drafts, draft.first, key=_first))]
        # Only as far as packets were seen: a lying length must not hide the messages after it.
        self._mark_done(draft.first, draft.highest + 1)
        return draft.message(**self.key._replace(src_qp=self.src_qp)._asdict())

    def _mark_done(self, start: int, stop: int) -> None:
        touched = slice(bisect_left(self._done, start, key=_stop), bisect_right(self._done, stop, key=_start))
        if ranges := self._done[touched]:
            start, stop = min(start, ranges[0].start), max(stop, ranges[-1].stop)
        self._done[touched] = [range(start, stop)]
        del self._done[:-_RANGES_REMEMBERED]
