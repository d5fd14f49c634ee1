"""A LazyFrame over a generator. The one place that uses Polars' IO plugins, which it marks as unstable."""

import atexit
import threading
from collections.abc import Callable, Iterator

import polars as pl
from polars.io.plugins import register_io_source

# From the columns that a query needs, its filter, and the most rows that it reads, each None for all.
Produce = Callable[[list[str] | None, pl.Expr | None, int | None], Iterator[pl.DataFrame]]

_PATIENCE_SECONDS = 5

_running: set[threading.Event] = set()
_exiting = threading.Event()


def lazy(produce: Produce, schema: pl.Schema) -> pl.LazyFrame:
    def source(
        names: list[str] | None, predicate: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        _running.add(done := threading.Event())
        try:
            for frame in produce(names, predicate, limit):
                if _exiting.is_set():
                    return
                yield frame
        finally:
            _running.discard(done)
            done.set()

    return register_io_source(source, schema=schema)


@atexit.register
def _let_sources_end() -> None:
    """A query with `head` returns while Polars' thread still runs its source. If Python ends under it, it aborts."""
    _exiting.set()
    for done in _running.copy():
        done.wait(_PATIENCE_SECONDS)
