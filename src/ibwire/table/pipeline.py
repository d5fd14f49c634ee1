"""A capture as a stream of tables, worked on by several threads while the next is read."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ibwire.capture.files import Reading
from ibwire.errors import CaptureError
from ibwire.table.table import Table
from ibwire.table.udp_ports import prove_roce_ports

S = TypeVar("S")
T = TypeVar("T")

# The work between NumPy's calls holds the GIL, so more threads only add memory.
_MOST_THREADS = 4


def tables(reading: Reading, last: int | None = None, *, decodes: bool = True) -> Iterator[Table]:
    """The rest of the capture, up to frame number `last`. Unless it `decodes`, RoCE is not sought on other ports."""
    # Once glibc has freed a block this large, it keeps smaller ones instead of giving their pages back to the
    # kernel. Faulting them in again for each table would take a third of the time.
    np.empty(30 << 20, np.uint8)
    for batch in reading.reader.batches():
        is_last = last is not None and batch.first_number + len(batch) > last
        if last is not None and is_last:
            batch = batch.head(last - batch.first_number + 1)
        reading.count = batch.first_number + len(batch) - 1
        batch = replace(batch, first_number=reading.start.frames + batch.first_number)
        table = Table(batch, reading.first_ns, reading.previous_ns, reading.udp_ports, file=reading.name)
        if decodes and (ports := prove_roce_ports(table)):
            reading.add_ports(ports)
            table = Table(batch, reading.first_ns, reading.previous_ns, reading.udp_ports, file=reading.name)
        table.is_live, table.found_ports = reading.reader.size is None, reading.found_ports
        table.unknown_link_types = frozenset(reading.reader.metadata.unknown_link_types)
        if len(timed := batch.times_ns[batch.has_time]):
            reading.own_last_ns = int(timed[-1])
            if reading.own_first_ns is None:
                reading.own_first_ns = int(timed[0])
        yield table
        if is_last:
            return


def first_rows(source: Iterable[Table], limit: int) -> Iterator[Table]:
    for table in source:
        yield table.where(np.arange(len(table)) < limit)
        limit -= len(table)
        if limit <= 0:
            return


def in_parallel(work: Callable[[Table], T], source: Iterable[Table]) -> Iterator[T]:
    """As `map`, reading a few tables ahead. Damage in the capture is raised after all that came before it."""
    # Waiting on a pipe must not hold back what has already arrived.
    return side_by_side(work, source, is_urgent=lambda table: table.is_live)


def side_by_side(
    work: Callable[[S], T], source: Iterable[S], is_urgent: Callable[[S], bool] = lambda _: False
) -> Iterator[T]:
    """As `map`, on a few threads. Nothing more is taken from the source while an urgent item is being worked on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(cores, _MOST_THREADS)
    pending: deque[Future[T]] = deque()
    damage = None
    with ThreadPoolExecutor(threads) as pool:
        try:
            for item in source:
                pending.append(pool.submit(work, item))
                while len(pending) > (0 if is_urgent(item) else threads):
                    yield pending.popleft().result()
        except CaptureError as error:
            damage = error
        while pending:
            yield pending.popleft().result()
    if damage:
        raise damage
