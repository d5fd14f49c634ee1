"""Finds the ARP requests, neighbour solicitations and path queries that got no reply."""

from collections import OrderedDict
from collections.abc import Container, Hashable
from dataclasses import dataclass

from ibwire.analysis.gateways.events import FrameInfo, Reply, Request
from ibwire.analysis.gateways.model import UnansweredRequest
from ibwire.findings import EVIDENCE

# Linux asks again after a second. Much later it is a new request, and much sooner a copy.
_RETRY_NS = range(10**5, 3 * 10**9)
# How long an answer may take: ten times the slowest that was seen, within these bounds.
_MIN_TIMEOUT_NS, _MAX_TIMEOUT_NS = 10**6, 10**9
# A broadcast reaches every tap within this time.
_BROADCAST_DELAY_NS = 10**6


@dataclass
class _PendingRequest:
    """A request and its repeats."""

    request: Request
    first: FrameInfo
    last: FrameInfo
    frames: list[int]
    tries: int = 1
    is_retried: bool = False
    answered_after_ns: int | None = None

    def summarize(self, first_ns: int) -> UnansweredRequest:
        _, protocol, requester, target, _ = self.request
        frames, times = self.frames[: self.tries], (self.first.time - first_ns, self.answered_after_ns)
        first = tuple(frames[:EVIDENCE])
        return UnansweredRequest(protocol, requester, target, self.tries, first, *times, _evidence=frames)


class RequestTracker:
    """Matches requests with their replies, in frame order."""

    def __init__(self) -> None:
        self._open: dict[Hashable, _PendingRequest] = {}
        # Those that were answered only when repeated.
        self._answered_late: dict[Hashable, _PendingRequest] = {}
        # Those just answered: the interface that each was first seen on, and the time of its answer.
        self._just_answered = OrderedDict[Hashable, tuple[int, int]]()
        # The requesters and the LIDs that the capture shows an answer to.
        self._answered: set[str | int | None] = set()
        # The longest wait for a reply in ns, by protocol.
        self._slowest: dict[str, int] = {}

    def add_request(self, seen: FrameInfo, request: Request) -> None:
        if self._is_late_copy(seen, request):
            return
        if not (pending := self._open.get(request.key)):
            self._open[request.key] = _PendingRequest(request, seen, seen, [seen.frame])
        elif seen.interface == pending.first.interface and seen.time - pending.last.time >= _RETRY_NS.start:
            pending.is_retried |= seen.time - pending.last.time in _RETRY_NS
            pending.last, pending.tries = seen, pending.tries + 1
            pending.frames.append(seen.frame)

    def _is_late_copy(self, seen: FrameInfo, request: Request) -> bool:
        """Return whether a request was just answered on another interface, so that this frame is only a copy."""
        while self._just_answered and seen.time - next(iter(self._just_answered.values()))[1] > _BROADCAST_DELAY_NS:
            self._just_answered.popitem(last=False)
        return request.key in self._just_answered and self._just_answered[request.key][0] != seen.interface

    def add_reply(self, seen: FrameInfo, reply: Reply) -> None:
        self._answered |= {reply.requester, reply.lid} - {None}
        if pending := self._open.pop(reply.key, None):
            self._just_answered.pop(reply.key, None)
            self._just_answered[reply.key] = pending.first.interface, seen.time
            protocol = pending.request.protocol
            self._slowest[protocol] = max(self._slowest.get(protocol, 0), seen.time - pending.last.time)
            if pending.is_retried:
                pending.answered_after_ns, pending.tries = seen.time - pending.first.time, pending.tries - 1
                self._answered_late.setdefault(reply.key, pending)

    def list_unanswered(self, first_ns: int, last_ns: int, reached: Container[int]) -> list[UnansweredRequest]:
        """Return the requests that were never answered, then those that were answered only when repeated.

        `reached` holds the LIDs that the capture shows packets to.
        """

        def has_timed_out(pending: _PendingRequest) -> bool:
            request = pending.request
            # A broadcast is seen everywhere, and its answer only on the way to the requester.
            would_show = request.requester in self._answered or request.lid in self._answered or request.lid in reached
            if pending.is_retried:
                return would_show or bool(self._answered)
            timeout = max(10 * self._slowest.get(request.protocol, _MAX_TIMEOUT_NS), _MIN_TIMEOUT_NS)
            return would_show and last_ns - pending.first.time >= min(timeout, _MAX_TIMEOUT_NS)

        return [
            each.summarize(first_ns)
            for each in (*filter(has_timed_out, self._open.values()), *self._answered_late.values())
        ]
