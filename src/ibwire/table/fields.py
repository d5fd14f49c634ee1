"""Decoding the columns of a group of frames: header fields, and computed fields such as payload and CRC status."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ibwire.capture.frames import Frame
from ibwire.capture.summary import plan_summary
from ibwire.codec.fields import Field, GeneratedField, ListView, View
from ibwire.codec.forms import Unsigned, UnsignedArray
from ibwire.codec.registry import CRCS, SPECS
from ibwire.codec.spec import PlacedHeader
from ibwire.style import Style
from ibwire.table.checksums import map_by_rule_inputs, verify_checksums, verify_crcs
from ibwire.table.columns import Column, expand_to_column, factorize
from ibwire.table.groups import FrameBytes, FrameGroup
from ibwire.table.spans import BYTE_RANGES, locate_fact
from ibwire.table.summary import list_ends


def decode_field(frames: FrameBytes, placed: PlacedHeader, member: Field) -> Column | None:
    """Return the column of one header field, or None if this layout of the header lacks it."""
    bits = placed.bits(member)
    if member.is_optional and not bits.mask:
        return None
    if isinstance(member.form, Unsigned):
        return Column(frames.read(bits))
    firsts, which = factorize(len(frames), frames.words(bits.start, bits.stop))
    size, data = bits.stop - bits.start, frames.octets(bits.start, bits.stop)[firsts].tobytes()
    return Column(which, None, [member.form.value(data[at * size : (at + 1) * size]) for at in range(len(firsts))])


def decode_view(frames: FrameBytes, placed: PlacedHeader, view: View) -> Column | None:
    """Return the column of a field that is derived from other fields of its header."""
    fields: dict[str, Any] = {}
    for name in view.reads:
        member = placed.spec.fields[name]
        if (column := decode_field(frames, placed, member)) is None:
            return None
        if isinstance(view, ListView):
            return expand_to_column([view.of({name: value}) for value in column.dictionary or ()], column.values)
        # With the rows last, `this.array[i]` is a column too.
        values = (
            np.array(column.dictionary)[column.values].T if isinstance(member.form, UnsignedArray) else column.values
        )
        fields[name] = values.astype(np.uint64)
    return Column(view.expression(fields), view.when(fields) if view.when else None)


def decode_fact(group: FrameGroup, fact: GeneratedField, get_frame: Callable[[int], Frame]) -> Column | None:
    """Return the column of a computed field. `get_frame` gives the frame at a row of the batch."""
    if fact.name in BYTE_RANGES:
        return locate_fact(group, fact.name).extract(group.frames.batch)
    if fact.group == "_ws":
        return _decode_listed_fact(group, fact.name, get_frame)
    if fact.group in CRCS:
        return _decode_crc_field(group, fact)
    if fact.group in SPECS:
        plan = group.stack.checksums.get(fact.group)
        return verify_checksums(group, plan) if plan else None
    # The rest depend only on a packet's headers and lengths.
    rows, offsets = group.frames.rows, group.stack.length_offsets
    values, which = group.map_distinct(fact, offsets, (), lambda at: get_frame(int(rows[at]))[fact.name])
    return expand_to_column(values, which, as_numbers=isinstance(fact.form, Unsigned))


def _decode_listed_fact(group: FrameGroup, name: str, get_frame: Callable[[int], Frame]) -> Column:
    """Return the column of a `_ws.*` field: a part of the line that `dissect` lists, or whether it is malformed."""
    rows = group.frames.rows
    match name:
        case "_ws.malformed":
            flags, which = map_by_rule_inputs(group, name, lambda at: get_frame(int(rows[at]))[name])
            return expand_to_column(flags, which, as_numbers=True)
        case "_ws.col.protocol":
            return Column(np.zeros(len(rows), np.int64), None, [plan_summary(group.stack).protocol])
        case "_ws.col.info":
            words = zip(*summarize_group(group, get_frame, Style()), strict=True)
            return Column(np.arange(len(rows)), None, ["".join(each)[1:] for each in words])
    ends, which = format_distinct_ends(group)
    return expand_to_column([each[name == "_ws.col.destination"] if each else None for each in ends], which)


def _decode_crc_field(group: FrameGroup, fact: GeneratedField) -> Column | None:
    crc = CRCS[fact.group]
    if not (columns := verify_crcs(group, crc)):
        return None
    if fact.attribute == "wire":
        return columns.value._replace(values=columns.value.values.byteswap() >> 8 * (4 - crc.size))
    column: Column = getattr(columns, fact.attribute)
    return column
