"""Reading a capture as a stream of tables, and processing them on several threads."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from ibwire.capture.batch import Batch
from ibwire.capture.files import FrameReader
from ibwire.errors import CaptureError
from ibwire.table.ports import PortDetector
from ibwire.table.recognition import find_storage
from ibwire.table.table import Table

S = TypeVar("S")
T = TypeVar("T")

# The work between NumPy's calls holds the GIL, so more threads only add memory.
_MAX_THREADS = 4


def read_tables(
    file: FrameReader, last: int | None = None, *, skip: int = 0, beyond: Iterable[Batch] = ()
) -> Iterator[Table]:
    """Yield the rest of a capture as tables, up to frame number `last`. Batches that end by `skip` are left out.

    A table ends before the frame from which another UDP port is RoCE. For `beyond`, see `PortDetector`.
    """
    keep_freed_memory()
    last = min((each for each in (last, file.last) if each is not None), default=None)
    if last is not None and file.count >= last:
        return
    recognizes = file.analysis.needs_recognition
    for batch in (detector := PortDetector(file, beyond)):
        if (end := batch.first_number + len(batch) - 1) <= skip:
            file.count = end
            continue
        table = _make_table(file, batch)
        count, ports = detector.detect(table, batch.first_number) if recognizes else (len(batch), set())
        if ports:
            detector.put_back(batch.skip(count))
        if count := count if last is None else min(count, last + 1 - batch.first_number):
            table = table if count == len(batch) else _make_table(file, batch.head(count))
            yield _complete_table(file, table, recognizes=recognizes)
            if file.count == last:
                return
        file.add_ports(ports)


def _make_table(file: FrameReader, batch: Batch) -> Table:
    batch = replace(batch, first_number=file.start.frames + batch.first_number)
    return Table(batch, file.first_ns, file.previous_ns, file.udp_ports, file=file.name)


def _complete_table(file: FrameReader, table: Table, *, recognizes: bool) -> Table:
    """Count a table's frames as read, and give it their storage protocols and what is known of their file."""
    batch, (recognizer, before, _, _) = table.batch, file.recognition
    first_number = batch.first_number - file.start.frames
    file.count = first_number + len(batch) - 1
    if recognizes:
        read_ahead = partial(file.read_ahead, _read_new_tables)
        table.set_storage(find_storage(table, recognizer, before + first_number, read_ahead))
    table.is_live, table.found_ports, table.analysis = file.reader.size is None, file.found_ports, file.analysis
    table.unknown_link_types = frozenset(file.reader.metadata.unknown_link_types)
    if len(timed := batch.times_ns[batch.has_time]):
        file.own_last_ns = int(timed[-1])
        if file.own_first_ns is None:
            file.own_first_ns = int(timed[0])
    return table


def _read_new_tables(file: FrameReader) -> Iterator[Table]:
    """Read the frames of a file that its recogniser has not seen."""
    return read_tables(file, skip=file.recognition.recognizer.position - file.recognition.before)


def keep_freed_memory() -> None:
    """Make glibc reuse the memory of freed arrays. Faulting it in again for each table takes a third of the time."""
    # Once it has freed a block this large, it no longer gives the pages of smaller ones back to the kernel.
    np.empty(30 << 20, np.uint8)


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def limit_rows(source: Iterable[Table], limit: int) -> Iterator[Table]:
    """Yield the tables, cut off after `limit` rows in all."""
    for table in source:
        yield table.where(np.arange(len(table)) < limit)
        limit -= len(table)
        if limit <= 0:
            return


def map_tables(work: Callable[[Table], T], source: Iterable[Table]) -> Iterator[T]:
    """Yield `work(table)` in order, using several threads. A `CaptureError` is raised after the earlier results."""
    # Waiting on a pipe must not hold back what has already arrived.
    return thread_map(work, source, is_urgent=lambda table: table.is_live)


def thread_map(
    work: Callable[[S], T], source: Iterable[S], is_urgent: Callable[[S], bool] = lambda _: False
) -> Iterator[T]:
    """Yield `work(item)` in order, using several threads. Nothing is read ahead of an urgent item."""
    threads = min(count_cores(), _MAX_THREADS)
    pending: deque[Future[T]] = deque()
    damage: list[CaptureError] = []

    def read_until_damage() -> Iterator[S]:
        try:
            yield from source
        except CaptureError as error:
            damage.append(error)

    with ThreadPoolExecutor(threads) as pool:
        for item in read_until_damage():
            pending.append(pool.submit(work, item))
            while len(pending) > (0 if is_urgent(item) else threads):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    if damage:
        raise damage[0]
