"""A capture that one thread indexes and analyses, while others filter, search and save what has been read."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import chain, count, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from ibwire.analysis.browsing.memory import release_freed_memory
from ibwire.capture.analysis_fields import list_analysis_fields, select_analysis_fields
from ibwire.capture.batch import LINK_CODES
from ibwire.capture.batch_writer import RecordBatch
from ibwire.capture.file_sets import FileSet
from ibwire.capture.files import FrameReader, list_filter_names
from ibwire.capture.index import FrameIndex, Part
from ibwire.capture.links import UNKNOWN
from ibwire.capture.record import Metadata
from ibwire.capture.writer import write_records
from ibwire.codec import registry
from ibwire.codec.forms import Seconds
from ibwire.errors import CaptureError, Error
from ibwire.filters import Filter
from ibwire.table.indexing import add_table, load_table
from ibwire.table.pipeline import read_tables
from ibwire.table.selection import apply_filter
from ibwire.table.table import Table
from ibwire.units import counted

if TYPE_CHECKING:
    from ibwire.analysis.browsing.results import Results
    from ibwire.analysis.hosts import HostNames

# It is called often during a long task, with the number of the frame that has been reached, or 0 while the task waits.
# What it raises ends the task.
Progress = Callable[[int], object]

_POLL_SECONDS = 0.1


class BrowsedCapture:
    """One capture file. A method that needs frames or results that `load` has yet to give waits for them."""

    def __init__(
        self, files: FileSet, index: FrameIndex, hosts: HostNames | None = None, link_rate: int | None = None
    ) -> None:
        self.files, self.index, self._hosts, self._link_rate = files, index, hosts, link_rate
        self._changed, self._metadata = threading.Condition(), Metadata()
        self._is_read = self._is_analysed = False
        self._results: Results | None = None

    def load(self, on_part: Callable[[Part | None], object]) -> Results:
        """Read the file once, for both the index and the analysis. `on_part` is given each part, and then None.

        Damage ends the reading and raises nothing: `files.files` has it. If the analysis fails, the index is finished.
        """
        tables = self._read(on_part)
        try:
            # The first frames need not wait for the analysis to be imported.
            first = list(islice(tables, 1))
            from ibwire.analysis.browsing.results import analyze_tables

            # Closing a chain leaves `tables` open.
            source = chain((first.pop() for _ in first), tables)
            self._results = analyze_tables(self.files, source, self._hosts, self._link_rate)
            return self._results
        finally:
            for _ in tables:
                pass
            release_freed_memory()
            with self._changed:
                self._is_analysed = True
                self._changed.notify_all()

    def _read(self, on_part: Callable[[Part | None], object]) -> Iterator[Table]:
        def index_file(file: FrameReader) -> Iterator[Table]:
            self._metadata = file.reader.metadata
            for table in read_tables(file):
                with self._changed:
                    on_part(add_table(self.index, table, file.reader.locate_batch(table.batch.first_number)))
                    self._changed.notify_all()
                yield table

        try:
            with suppress(CaptureError):
                yield from self.files.map_files(index_file)
        finally:
            with self._changed:
                self._is_read = True
                self._changed.notify_all()
        on_part(None)

    def _wait(self, is_ready: Callable[[], object], progress: Progress) -> None:
        while not is_ready():
            progress(0)
            with self._changed:
                self._changed.wait_for(is_ready, _POLL_SECONDS)

    def wait_for_results(self, progress: Progress) -> Results:
        self._wait(lambda: self._is_analysed, progress)
        if not self._results:
            raise Error("this needs the analysis, which has failed")
        return self._results

    def look_up(self, numbers: Sequence[int]) -> dict[int, dict[str, list[Any]]]:
        """Return the values of the analysis fields that each of some frames has."""
        annotations = self.wait_for_results(lambda number: None).annotations
        found: dict[int, dict[str, list[Any]]] = {number: {} for number in numbers}
        # The evidence of a finding is looked for in the whole span of the frames.
        frames = np.array(sorted(found))
        for near in np.split(frames, np.flatnonzero(np.diff(frames >> 20)) + 1) if found else ():
            for name in list_analysis_fields():
                is_time = isinstance(registry.GENERATED_FIELDS[name].form, Seconds)
                for column in annotations.list_columns(name, self.index.name, near):
                    for number, value in zip(
                        near[column.present].tolist(), column.values[column.present].tolist(), strict=True
                    ):
                        value = column.dictionary[value] if column.dictionary else value
                        found[number].setdefault(name, []).append(Decimal(f"{value}e-9") if is_time else value)
        return found

    def find_answer(self, number: int, progress: Progress) -> int | None:
        """Return the frame that acknowledged a request or its first sending, or the request that a response answers."""
        self.wait_for_results(progress)
        for values in self._trace_repeats(number).values():
            if found := values.get("rdma.response_to") or values.get("rdma.acked_in"):
                return int(found[0])
        return None

    def find_repeat(self, number: int, progress: Progress) -> int | None:
        """Return the next frame that repeats this one or what it repeats; after the last, the first sending."""
        self.wait_for_results(progress)
        earlier = list(self._trace_repeats(number))
        repeats = Filter(f"rdma.repeat_of in {{{', '.join(map(str, earlier))}}} && frame.number > {number}")
        for table in self.select([repeats], progress, number):
            if len(table):
                return table.batch.first_number + int(table.rows[0])
        return earlier[-1] if earlier[1:] else None

    def _trace_repeats(self, number: int) -> dict[int, dict[str, list[Any]]]:
        """Return the analysis fields of a frame, of the one that it repeats, and so on."""
        found: dict[int, dict[str, list[Any]]] = {}
        while number not in found:
            found |= self.look_up([number])
            number = found[number].get("rdma.repeat_of", [number])[0]
        return found

    def select(
        self, filters: Sequence[Filter | None], progress: Progress, start: int = 1, *, is_backward: bool = False
    ) -> Iterator[Table]:
        """Yield the frames that match all the filters, as tables, from the one that has frame `start` to an end."""
        names = {name for each in filters for name in list_filter_names(each)}
        fields = select_analysis_fields(names)
        results = self.wait_for_results(progress) if fields else self._results
        for part in self._list_parts(start, progress, is_backward=is_backward):
            table = load_table(self.index, part, with_data=not fields or bool(names - fields - {"frame.number"}))
            table.analysis = results.annotations if results else table.analysis
            for each in filters:
                table = apply_filter(table, each)
            yield table
            progress(part.first_number + (0 if is_backward else part.frames - 1))

    def _list_parts(self, start: int, progress: Progress, *, is_backward: bool) -> Iterator[Part]:
        parts, first = self.index.parts, self.index.find_part(start)
        if is_backward:
            yield from reversed(parts[: first + 1])
            return
        for at in count(max(first, 0)):
            self._wait(lambda: self._is_read or at < len(parts), progress)  # noqa: B023
            if at == len(parts):
                return
            yield parts[at]

    def with_data(self, table: Table) -> Table:
        """Return one of the tables of `select` with its bytes, which a filter on analysis fields does not read."""
        if table.batch.data or not len(table):
            return table
        whole = load_table(self.index, self.index.parts[self.index.find_part(table.batch.first_number)])
        whole.analysis = table.analysis
        return whole.where(np.isin(whole.rows, table.rows))

    def save(
        self, path: str, display_filter: Filter | None, progress: Progress, *, overwrites: bool
    ) -> tuple[int, list[str]]:
        """Write the frames that match as a capture. Return how many they are, and what had to be left out."""
        self._wait(lambda: self._is_read, progress)
        omitted, unwritable = list[str](), 0

        def make_records() -> Iterator[RecordBatch]:
            nonlocal unwritable
            for table in map(self.with_data, self.select([display_filter], progress)):
                rows = table.rows[table.batch.links[table.rows] != LINK_CODES[UNKNOWN]]
                unwritable += len(table) - len(rows)
                yield RecordBatch(table.batch, rows, {})

        # The file that is open may have another name by now, and another file may have its name.
        with open(self.index.capture_descriptor, "rb", closefd=False) as opened:
            inputs = [self.files.inputs[0].source, opened]
            written = write_records(
                path, make_records(), inputs=inputs, metadata=self._metadata, warn=omitted.append, overwrites=overwrites
            )
        if unwritable:
            omitted.append(f"left out {counted(unwritable, 'frame')} of a link that ibwire cannot write")
        return written, omitted
