"""The packets that wait behind one that cannot be placed yet, as evidence for placing it."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import islice
from operator import attrgetter

from ibwire.transport.engine import Engine, NeedsLookaheadError, Packet


class Lookahead:
    def __init__(self, engine: Engine, limit: int) -> None:
        self._backlog: deque[Packet] = engine.backlog
        self._limit = limit
        self.has_ended = False
        # Made only when it is asked for, and then kept up with the backlog. It may still have placed packets.
        self._by_key: dict[int, list[Packet]] = defaultdict(list)
        self._indexed = self._first = 0

    def __len__(self) -> int:
        return len(self._backlog)

    @property
    def is_full(self) -> bool:
        """Whether no more packets can be waited for."""
        return self.has_ended or len(self._backlog) >= self._limit

    def wait(self, enough: int | None = None) -> None:
        """Raise `NeedsLookaheadError`, unless `enough` packets are waiting or no more can."""
        if not self.is_full and len(self._backlog) < (enough or self._limit):
            raise NeedsLookaheadError

    def list_next(self, count: int) -> Iterator[Packet]:
        """Yield the next packets of all flows."""
        return islice(self._backlog, 1, 1 + count)

    def list_later(self, key: int, current: Packet) -> Iterator[Packet]:
        """Yield the packets with this key that follow the one being placed."""
        self._index(current)
        packets = self._by_key.get(key, [])
        del packets[: bisect_right(packets, current.index, key=attrgetter("index"))]
        return iter(packets)

    def forget_placed(self) -> None:
        """Empty the index, if it has only packets that have been placed."""
        if not self._backlog:
            self._by_key.clear()

    def _index(self, current: Packet) -> None:
        if self._indexed < current.index or current.index - self._first > self._limit:
            self._by_key.clear()
            self._indexed = self._first = current.index
        if self._backlog and (count := self._backlog[-1].index - self._indexed) > 0:
            for packet in reversed(list(islice(reversed(self._backlog), count))):
                self._by_key[packet.key].append(packet)
            self._indexed += count
