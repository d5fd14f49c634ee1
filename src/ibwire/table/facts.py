"""The columns that are no field of a header: of the frame, its payload and its CRCs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ibwire.capture.batch import LINKS
from ibwire.codec.extents import Extents
from ibwire.codec.fields import Fact
from ibwire.codec.forms import Unsigned
from ibwire.codec.registry import CRCS, SPECS
from ibwire.table.checksums import checksum_status, crc_verdicts
from ibwire.table.columns import Array, Column, merged, spread
from ibwire.table.groups import Group

if TYPE_CHECKING:
    from ibwire.table.table import Table


def fact_column(table: Table, fact: Fact) -> Column | None:
    if fact.name in _OF_THE_BATCH:
        return _OF_THE_BATCH[fact.name](table).take(table.rows if len(table) < len(table.batch) else slice(None))
    parts = [(group.rows, column) for group in table.groups if (column := _of_group(table, group, fact))]
    return merged(len(table), parts) if parts else None


def _since(origin: Callable[[Table], Array | int]) -> Callable[[Table], Column]:
    return lambda table: Column(table.batch.times_ns - origin(table), table.batch.has_time)


def _comments(table: Table) -> Column:
    comments, which = table.batch.comments, np.zeros(len(table.batch), np.int64)
    which[list(comments)] = np.arange(1, len(comments) + 1)
    return spread([None, *comments.values()], which)


_OF_THE_BATCH: dict[str, Callable[[Table], Column]] = {
    "frame.number": lambda table: Column(table.batch.first_number + np.arange(len(table.batch))),
    "frame.file": lambda table: spread([table.file], np.zeros(len(table.batch), np.int64)),
    "frame.time_ns": _since(lambda table: 0),
    "frame.time_epoch": _since(lambda table: 0),
    "frame.time_relative": _since(lambda table: table.first_ns or 0),
    "frame.time_delta": _since(lambda table: table.previous_times),
    "frame.wire_length": lambda table: Column(table.batch.wire_lengths),
    "frame.captured_length": lambda table: Column(table.batch.sizes),
    "frame.link": lambda table: Column(table.batch.links, None, LINKS),
    "frame.interface": lambda table: Column(table.batch.interfaces),
    "frame.drop_count": lambda table: Column(table.batch.drops, table.batch.drops > 0),
    "frame.comment": _comments,
}

_PARTS: dict[str, Callable[[Extents], slice]] = {
    "payload.data": lambda extents: extents.parts.get("payload", slice(0, 0)),
    "pad.data": lambda extents: extents.parts.get("pad", slice(0, 0)),
    "trailer.data": lambda extents: slice(extents.rest, 1 << 32),
}


def _of_group(table: Table, group: Group, fact: Fact) -> Column | None:
    if fact.name in _PARTS:
        return _part(group, _PARTS[fact.name])
    if fact.group in CRCS:
        return _crc_part(group, fact)
    if fact.group in SPECS:
        seal = group.stack.checksums.get(fact.group)
        return checksum_status(group, seal) if seal else None
    # The rest depend only on a packet's headers and lengths.
    rows = group.frames.rows
    values, which = group.answers(
        fact, group.stack.length_offsets, (), lambda at: table.frame(int(rows[at]))[fact.name]
    )
    return spread(values, which, as_numbers=isinstance(fact.form, Unsigned))


def _part(group: Group, place: Callable[[Extents], slice]) -> Column:
    frames, extents = group.frames, group.extents
    starts = frames.starts + extents.each(lambda each: place(each).start)
    stops = frames.starts + np.minimum(extents.each(lambda each: place(each).stop), frames.sizes)
    is_there, data = stops > starts, memoryview(frames.batch.data)
    ranges = zip(starts[is_there].tolist(), stops[is_there].tolist(), strict=True)
    return Column(np.cumsum(is_there) * is_there, is_there, [None, *(bytes(data[a:b]) for a, b in ranges)])


def _crc_part(group: Group, fact: Fact) -> Column | None:
    crc = CRCS[fact.group]
    if not (verdicts := crc_verdicts(group, crc)):
        return None
    if fact.attribute == "wire":
        return verdicts.value._replace(values=verdicts.value.values.byteswap() >> 8 * (4 - crc.size))
    column: Column = getattr(verdicts, fact.attribute)
    return column
