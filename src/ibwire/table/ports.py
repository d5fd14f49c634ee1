"""Detects RoCE on other UDP ports in tables, from the same frame on as `FrameReader.frames` does."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

import numpy as np

from ibwire.capture.batch import Batch
from ibwire.capture.files import FrameReader
from ibwire.capture.limits import MAX_FOUND_PORTS, PORT_LOOKAHEAD_FRAMES
from ibwire.errors import CaptureError
from ibwire.table.checksums import find_good_roce, find_possible_roce
from ibwire.table.table import Table


class PortDetector:
    """Yields the rest of a file's batches, and looks into the next ones for a good ICRC."""

    def __init__(self, file: FrameReader, beyond: Iterable[Batch]) -> None:
        """`beyond` are the batches after the reader's last, if it reads only a range of the file."""
        self._file, self._batches, self._beyond = file, file.reader.batches(), iter(beyond)
        self._ahead, self._past_end = deque[Batch](), list[Batch]()
        self._damage: CaptureError | None = None

    def __iter__(self) -> Iterator[Batch]:
        while batch := self._ahead.popleft() if self._ahead else next(self._batches, None):
            yield batch
        if self._damage:
            raise self._damage

    def put_back(self, batch: Batch) -> None:
        """Make the end of the latest batch the next one."""
        self._ahead.appendleft(batch)

    def detect(self, table: Table, first_number: int) -> tuple[int, set[int]]:
        """Return the first row from which more ports are RoCE, and those ports, if there are any."""
        file = self._file
        if len(file.found_ports) == MAX_FOUND_PORTS:
            return len(table), set()
        good, ports = find_good_roce(table.groups)
        first_good = int(good[0]) if len(good) else len(table)
        # Reading ahead in a pipe would hold frames back.
        groups = table.groups if file.reader.size is not None else []
        possible = np.sort(np.concatenate([good[:0], *map(find_possible_roce, groups)]))
        possible = possible[possible < first_good]
        while (at := possible.searchsorted(file.next_lookahead - first_number)) < len(possible):
            last = (row := int(possible[at])) + PORT_LOOKAHEAD_FRAMES
            file.next_lookahead = first_number + last
            if found := {*ports[good <= last].tolist(), *self._detect_ahead(last + 1 - len(table))}:
                return row, found
        return first_good, set(ports[:1].tolist())

    def _detect_ahead(self, count: int) -> Iterator[int]:
        """Yield the ports of the good ICRCs in so many frames after the latest batch."""
        batches = chain(self._ahead.copy(), self._read_ahead())
        while count > 0 and (batch := next(batches, None)):
            yield from find_good_roce(Table(batch.head(count), udp_ports=self._file.udp_ports).groups)[1].tolist()
            count -= len(batch)

    def _read_ahead(self) -> Iterator[Batch]:
        try:
            for batch in self._batches:
                self._ahead.append(batch)
                yield batch
        except CaptureError as error:  # it is raised after the frames before it
            self._damage = error
            return
        yield from self._past_end.copy()
        with suppress(CaptureError):  # the reader of the next range reports it
            for batch in self._beyond:
                self._past_end.append(batch)
                yield batch
