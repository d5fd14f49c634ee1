"""A stream of DataFrames as one Parquet file.

Polars pulls its input on threads of its own, where Ctrl-C cannot end a wait on a pipe. So the caller's thread
makes the frames, and hands them to Polars through a queue.
"""

import io
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Full, Queue
from typing import Any, BinaryIO, cast

import polars as pl

from ibwire.table.lazy import lazy

_POLL_SECONDS = 0.05


def write_parquet(file: BinaryIO, schema: pl.Schema, frames: Iterable[pl.DataFrame]) -> None:
    queue: Queue[pl.DataFrame | None] = Queue(maxsize=1)
    sink = _Sink(file)

    def received(*_: object) -> Iterator[pl.DataFrame]:
        while (frame := queue.get()) is not None:
            yield frame

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: lazy(received, schema).sink_parquet(cast(BinaryIO, sink)))
        try:
            for frame in frames:
                _hand_over(frame, queue, writing)
                if sink.failure or writing.done():
                    break
        finally:
            _hand_over(None, queue, writing)
    if sink.failure:
        raise sink.failure
    writing.result()


def _hand_over(item: pl.DataFrame | None, queue: Queue[pl.DataFrame | None], writing: Future[Any]) -> None:
    while not writing.done():
        with suppress(Full):
            return queue.put(item, timeout=_POLL_SECONDS)
    return None


class _Sink(io.RawIOBase):
    """Keeps a failure to write as the OSError that it is; Polars would turn it into its own."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            if not self.failure:
                self.file.write(data)
        except OSError as error:
            self.failure = error
        return len(data)
