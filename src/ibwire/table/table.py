"""`Table`, a batch of frames as columns, and helpers that return its columns as plain arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from ibwire.capture.analysis_fields import NO_ANALYSIS
from ibwire.capture.batch import LINKS, Batch
from ibwire.capture.frames import Frame
from ibwire.capture.recognition import PROTOCOLS
from ibwire.codec import registry
from ibwire.codec.fields import AnalysisField, GeneratedField, NamedValue
from ibwire.codec.spec import Spec
from ibwire.dates import format_date
from ibwire.table.columns import Bools, Column, Ints, Rows, expand_to_column, merge_columns, select_rows, to_rows
from ibwire.table.facts import decode_fact
from ibwire.table.fields import decode_occurrences
from ibwire.table.frame_bytes import FrameBytes
from ibwire.table.groups import Dissections, FrameGroup
from ibwire.table.walk import get_parse_graph


class Table:
    """A batch of frames, or some of its rows, as columns. Each column is decoded when first requested."""

    # Whether it came from a pipe, so that reading the next table may block.
    is_live = False
    # The `udp_ports` that were detected by a good ICRC, and not given by the user.
    found_ports: tuple[int, ...] = ()
    # The unsupported pcapng link types in its file.
    unknown_link_types: frozenset[int] = frozenset()
    analysis = NO_ANALYSIS
    # For each row of the batch, its storage protocol's index in `PROTOCOLS`. None if no frame is storage.
    storage: Ints | None = None

    def __init__(
        self,
        batch: Batch,
        first_ns: int | None = None,
        previous_ns: int | None = None,
        udp_ports: tuple[int, ...] = (),
        rows: Ints | None = None,
        file: str | None = None,
    ) -> None:
        """`first_ns` is the time of the capture's first frame, and `previous_ns` of the frame before this batch."""
        self.batch: Batch = batch
        self.udp_ports = udp_ports
        self.file: str | None = file
        if first_ns is None and batch.has_time.any():
            first_ns = int(batch.times_ns[batch.has_time.argmax()])
        self.first_ns: int | None = first_ns
        self.previous_ns = self.first_ns if previous_ns is None else previous_ns
        # The batch's rows that are in the table.
        self.rows = np.arange(len(batch)) if rows is None else rows
        # The same, to index a column of the batch with: a slice copies nothing.
        self.selection: Rows = slice(None) if len(self.rows) == len(batch) else self.rows
        self._dissections: Dissections | None = None
        self._occurrences: dict[str, list[Column]] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, keep: Bools) -> Table:
        """Return a table of the rows for which `keep` is true."""
        if keep.all():
            return self
        table = Table(self.batch, self.first_ns, self.previous_ns, self.udp_ports, self.rows[keep], self.file)
        table.found_ports, table.unknown_link_types = self.found_ports, self.unknown_link_types
        table.analysis, table.storage = self.analysis, self.storage
        if self._dissections is not None and len(table):
            table._dissections = self._dissections.take(to_rows(keep))
        return table

    @property
    def dissections(self) -> Dissections:
        """The frames with their kinds. The table must not be empty."""
        if self._dissections is None:
            frames = FrameBytes(self.batch, self.rows)
            self._dissections = Dissections(frames, get_parse_graph(self.udp_ports).find_kinds(frames, self.storage))
        return self._dissections

    @property
    def groups(self) -> list[FrameGroup]:
        """The frames, by their kind."""
        return self.dissections.groups if len(self) else []

    def set_storage(self, storage: Ints | None) -> None:
        """Set the frames' storage protocols, before any column is decoded."""
        if storage is not None:
            self._dissections, self.storage = None, storage

    @cached_property
    def headers(self) -> set[str]:
        """The names of the headers that some frame has."""
        return {spec.name for group in self.groups for spec in group.stack.innermost}

    @cached_property
    def previous_times(self) -> Ints:
        """For each row of the batch, the latest timestamp before it, in nanoseconds."""
        times = np.concatenate([[self.previous_ns or 0], self.batch.times_ns[self.batch.has_time]])
        result: Ints = times[np.cumsum(self.batch.has_time) - self.batch.has_time]
        return result

    def frame(self, row: int) -> Frame:
        """Return a row of the batch as a `Frame`."""
        times = self.first_ns, int(self.previous_times[row])
        storage = None if self.storage is None else PROTOCOLS[self.storage[row]]
        return Frame(self.batch.record(row), *times, self.udp_ports, self.file, self.analysis, storage)

    def frames(self) -> Iterator[Frame]:
        return map(self.frame, self.rows.tolist())

    def column(self, name: str) -> Column | None:
        """Return the innermost occurrence of a field in each frame, or None if no frame has it."""
        occurrences = self.occurrences(name)
        return merge_columns(len(self), [(slice(None), column) for column in occurrences]) if occurrences else None

    def occurrences(self, name: str) -> list[Column]:
        """Return a column for a field's first occurrence in each frame, one for its second, and so on.

        A header's name gives the value 1 where the header is present.
        """
        if name not in self._occurrences:
            self._occurrences[name] = self._decode(registry.lookup(name)) if len(self) else []
        return self._occurrences[name]

    def _decode(self, entries: tuple[NamedValue | Spec, ...]) -> list[Column]:
        if isinstance(entries[0], AnalysisField):
            return self.analysis.list_columns(entries[0].name, self.file, self.batch.first_number + self.rows)
        if isinstance(entries[0], GeneratedField):
            return [column] if (column := self._decode_fact(entries[0])) else []
        if not any(entry.name.partition(".")[0] in self.headers for entry in entries):
            return []
        return decode_occurrences(self.dissections, entries)

    def _decode_fact(self, fact: GeneratedField) -> Column | None:
        if fact.name == "frame.time":
            dates = list(map(format_date, self.batch.times_ns[self.rows].tolist()))
            return Column(np.arange(len(self)), self.batch.has_time[self.rows], dates)
        if fact.name in _FRAME_COLUMNS:
            return _FRAME_COLUMNS[fact.name](self).take(self.selection)
        return decode_fact(self.dissections, fact, self.frame)


def _subtract_times(table: Table, origin_ns: Ints | int) -> Column:
    return Column(table.batch.times_ns - origin_ns, table.batch.has_time)


def _decode_comments(table: Table) -> Column:
    comments, which = table.batch.comments, np.zeros(len(table.batch), np.int64)
    which[list(comments)] = np.arange(1, len(comments) + 1)
    return expand_to_column([None, *comments.values()], which)


# The `frame.*` fields that need no decoding. Each column covers the whole batch.
_FRAME_COLUMNS: dict[str, Callable[[Table], Column]] = {
    "frame.number": lambda table: Column(table.batch.first_number + np.arange(len(table.batch))),
    "frame.file": lambda table: expand_to_column([table.file], np.zeros(len(table.batch), np.int64)),
    "frame.time_ns": lambda table: _subtract_times(table, 0),
    "frame.time_epoch": lambda table: _subtract_times(table, 0),
    "frame.time_relative": lambda table: _subtract_times(table, table.first_ns or 0),
    "frame.time_delta": lambda table: _subtract_times(table, table.previous_times),
    "frame.wire_length": lambda table: Column(table.batch.wire_lengths),
    "frame.captured_length": lambda table: Column(table.batch.sizes),
    "frame.link": lambda table: Column(table.batch.links, None, LINKS),
    "frame.interface": lambda table: Column(table.batch.interfaces),
    "frame.drop_count": lambda table: Column(table.batch.drops, table.batch.drops > 0),
    "frame.comment": _decode_comments,
}


def has_field(table: Table, name: str) -> Bools:
    """Return whether each frame has a field or header."""
    column = table.column(name)
    return np.zeros(len(table), bool) if column is None else column.present


def get_integers(table: Table, name: str) -> Ints:
    """Return a numeric field as int64, with 0 where a frame lacks it."""
    if (column := table.column(name)) is None:
        return np.zeros(len(table), np.int64)
    values = column.values.astype(np.int64)
    return values if column.valid is None else values * column.valid


def map_to_integers(table: Table, name: str, number: Callable[[Any], int]) -> Ints:
    """Return `number(value)` for each frame's address or other dictionary-coded field, or 0 where it is absent."""
    if (column := table.column(name)) is None:
        return np.zeros(len(table), np.int64)
    result: Ints = np.array(list(map(number, column.dictionary or ())), np.int64)[column.values] * column.present
    return result


def get_frame_metadata(table: Table, selection: Bools | Rows) -> tuple[Ints, Ints, Ints]:
    """Return the numbers, times in ns and interfaces of some frames. A frame with no time takes the previous one's."""
    batch, rows = table.batch, select_rows(table.selection, selection)
    times = batch.times_ns if batch.has_time.all() else np.where(batch.has_time, batch.times_ns, table.previous_times)
    return batch.first_number + table.rows[selection], times[rows], batch.interfaces[rows]
