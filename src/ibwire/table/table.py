"""A batch of frames, seen as columns. Each is computed when it is first asked for."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ibwire.capture.batch import LINKS, Batch
from ibwire.capture.frames import Frame
from ibwire.codec import registry
from ibwire.codec.decoder import roce_on
from ibwire.codec.fields import Entry, Fact, Field, View
from ibwire.codec.spec import Spec
from ibwire.codec.walk import first_step
from ibwire.table.columns import Array, Bools, Column, Rows, kinds, merged
from ibwire.table.facts import fact_column
from ibwire.table.fields import field_column, view_column
from ibwire.table.groups import Frames, Group, walk


class Table:
    # It came from a pipe, so the next may be long in coming.
    is_live = False
    # Those of `udp_ports` that were not given, but proven by an ICRC.
    found_ports: tuple[int, ...] = ()
    # The pcapng link types of its file that are not read.
    unknown_link_types: frozenset[int] = frozenset()

    def __init__(
        self,
        batch: Batch,
        first_ns: int | None = None,
        previous_ns: int | None = None,
        udp_ports: tuple[int, ...] = (),
        rows: Array | None = None,
        file: str | None = None,
    ) -> None:
        """The times are those of the capture's first frame and of the one before this batch, if there are any."""
        self.batch: Batch = batch
        self.udp_ports = udp_ports
        self.file: str | None = file
        if first_ns is None and batch.has_time.any():
            first_ns = int(batch.times_ns[batch.has_time.argmax()])
        self.first_ns: int | None = first_ns
        self.previous_ns = self.first_ns if previous_ns is None else previous_ns
        # The batch's rows that are in the table.
        self.rows = np.arange(len(batch)) if rows is None else rows
        self._occurrences: dict[str, list[Column]] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, keep: Bools) -> Table:
        if keep.all():
            return self
        return Table(self.batch, self.first_ns, self.previous_ns, self.udp_ports, self.rows[keep], self.file)

    @cached_property
    def groups(self) -> list[Group]:
        if not len(self):
            return []
        links, extras, groups = self.batch.links[self.rows], roce_on(*self.udp_ports), list[Group]()
        sorting = kinds(len(self), [links])
        for first, rows in zip(sorting.firsts, sorting.split(), strict=True):
            groups += walk(first_step(LINKS[links[first]], extras), Frames(self.batch, self.rows[rows]), rows)
        return groups

    @cached_property
    def headers(self) -> set[str]:
        """The names of the headers that some frame has."""
        return {spec.name for group in self.groups for spec in group.stack.innermost}

    @cached_property
    def previous_times(self) -> Array:
        """For each row of the batch, the time of the last frame before it that had one."""
        times = np.concatenate([[self.previous_ns or 0], self.batch.times_ns[self.batch.has_time]])
        result: Array = times[np.cumsum(self.batch.has_time) - self.batch.has_time]
        return result

    def frame(self, row: int) -> Frame:
        """A row of the batch, for the packet decoder."""
        return Frame(self.batch.record(row), self.first_ns, int(self.previous_times[row]), self.udp_ports, self.file)

    def frames(self) -> Iterator[Frame]:
        return map(self.frame, self.rows.tolist())

    def column(self, name: str) -> Column | None:
        """The innermost occurrence in each frame. None if no frame has one."""
        occurrences = self.occurrences(name)
        return merged(len(self), [(slice(None), column) for column in occurrences]) if occurrences else None

    def occurrences(self, name: str) -> list[Column]:
        """The first occurrence in each frame, the second, and so on. A header's value is 1."""
        if name not in self._occurrences:
            self._occurrences[name] = self._decode(registry.lookup(name)) if len(self) else []
        return self._occurrences[name]

    def _decode(self, named: tuple[Entry | Spec, ...]) -> list[Column]:
        if isinstance(named[0], Fact):
            return [column] if (column := fact_column(self, named[0])) else []
        if not any(thing.name.partition(".")[0] in self.headers for thing in named):
            return []
        slots: list[list[tuple[Rows, Column]]] = []
        for group in self.groups:
            for slot, column in enumerate(_columns(group, named)):
                if slot == len(slots):
                    slots.append([])
                slots[slot].append((group.rows, column))
        return [merged(len(self), parts) for parts in slots]


def _columns(group: Group, named: tuple[Entry | Spec, ...]) -> Iterator[Column]:
    for placed in group.stack.placed:
        for thing in named:
            column = None
            if thing is placed.spec:
                column = Column(np.ones(len(group.frames), np.uint8))
            elif isinstance(thing, Field) and thing.group == placed.spec.name:
                column = field_column(group.frames, placed, thing)
            elif isinstance(thing, View) and thing.group == placed.spec.name:
                column = view_column(group.frames, placed, thing)
            if column:
                yield column
