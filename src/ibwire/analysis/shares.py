"""The stored packets as shares of whole connections, and a task done on each: on threads, or on a cluster's workers."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from ibwire.analysis.limits import Limits
from ibwire.analysis.transport.store import Folder, Part, Store, bucket_of
from ibwire.table.columns import Array
from ibwire.table.pipeline import thread_map

if TYPE_CHECKING:
    from ibwire.table.workers import Workers

T = TypeVar("T")

# In packets: two shares of more than this are not worked on at once.
_LARGE = 1 << 20


class Share(NamedTuple):
    part: Part
    handshakes: Array


def _shares_of(store: Store, handshakes: Array, buckets: Array) -> list[Share]:
    return [
        Share(part, handshakes[(buckets >= part.buckets.start) & (buckets < part.buckets.stop)])
        for part in store.parts()
    ]


def _divided(
    share: Share, tap_starts: Array, folder: Folder, limits: Limits, stack: ExitStack | None = None
) -> list[Share]:
    """Without a `stack` to hold its temporary file, it is a worker's task."""
    from ibwire.analysis.transport.division import divided

    store, buckets = divided(*share, tap_starts, folder, limits, is_shared=stack is None)
    with ExitStack() as own:
        (stack or own).enter_context(closing(store))
        return _shares_of(store, share.handshakes, buckets)


def _on_share(task: Callable[[Array, Array], T], share: Share) -> T:
    return task(share.part.load(), share.handshakes)


class Shares:
    def __init__(
        self, store: Store, handshakes: Array, tap_starts: Array, workers: Workers | None, stack: ExitStack
    ) -> None:
        self._workers = workers
        shares = _shares_of(store, handshakes, bucket_of(*handshakes["address"].T))
        # Several taps' views of a packet are held together.
        largest = store.limits.undivided // (2 if len(tap_starts) else 1)
        large = [each for each in shares if len(each.part) > largest]
        if workers:
            pieces = workers.map(
                partial(_divided, tap_starts=tap_starts, folder=workers.scratch, limits=store.limits), large
            )
        else:
            pieces = (_divided(each, tap_starts, store.folder, store.limits, stack) for each in large)
        self._shares = [each for each in shares if len(each.part) <= largest]
        self._shares += [each for several in pieces for each in several]

    def each(self, task: Callable[[Array, Array], T]) -> list[T]:
        """`task` is given packets and their handshakes."""
        if self._workers:
            return list(self._workers.map(partial(_on_share, task), self._shares))
        loaded = ((part.load(), handshakes) for part, handshakes in self._shares)
        return list(thread_map(lambda share: task(*share), loaded, lambda share: len(share[0]) > _LARGE))
