"""Decoding the computed fields of many frames, such as the payload and the status of a CRC."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ibwire.capture.frames import Frame
from ibwire.codec.checksums import ChecksumPlan
from ibwire.codec.fields import GeneratedField
from ibwire.codec.forms import Unsigned
from ibwire.codec.registry import CRCS, SPECS
from ibwire.codec.stack import has_transport_payload
from ibwire.table.checksums import verify_checksums, verify_crcs
from ibwire.table.columns import Bools, Column, Ints, expand_to_column
from ibwire.table.groups import Dissections
from ibwire.table.kinds import Kind, get_transport_end
from ibwire.table.rules import map_by_topics
from ibwire.table.spans import BYTE_RANGES, locate_fact
from ibwire.table.summary import list_ends, list_protocols, list_summaries


def decode_fact(frames: Dissections, fact: GeneratedField, get_frame: Callable[[int], Frame]) -> Column | None:
    """Return the column of a computed field. `get_frame` gives the frame at a row of the batch."""
    if fact.name in BYTE_RANGES:
        return locate_fact(frames, fact.name).extract(frames.frames.batch)
    if fact.name.startswith("_ws.col."):
        return _decode_listed_fact(frames, fact.name, get_frame)
    if fact.group in CRCS:
        return _decode_crc_field(frames, fact)
    if fact.group in SPECS:
        statuses = verify_checksums(frames, _get_checksum, fact.group)
        return statuses if statuses.present.any() else None
    if fact.name in _LENGTHS:
        return _LENGTHS[fact.name](frames)

    def compute(row: int) -> Any:
        return get_frame(int(frames.frames.rows[row]))[fact.name]

    # The rest depend only on a packet's headers, on how it ends, and on its problems.
    values, which = (
        map_by_topics(frames, fact, compute)
        if fact.name == "_ws.malformed"
        else frames.map_distinct(fact, frames.extents.compare(), compute)
    )
    return expand_to_column(values, which, as_numbers=isinstance(fact.form, Unsigned))


def _get_checksum(kind: Kind, header: str) -> ChecksumPlan | None:
    return kind.stack.checksums.get(header)


def _measure_payload(frames: Dissections) -> Column:
    extents = frames.extents
    return _to_lengths(extents.payload_end - extents.start, ~extents.is_header_cut)


def _measure_transport_payload(frames: Dissections) -> Column:
    is_known = frames.kinds.look_up(_has_transport_payload)
    return _to_lengths(frames.extents.payload_end - frames.kinds.look_up(get_transport_end), is_known)


def _has_transport_payload(kind: Kind) -> bool:
    return has_transport_payload(*kind)


def _measure_data(frames: Dissections) -> Column:
    starts, stops = locate_fact(frames, "data.data")
    return _to_lengths(stops - starts, stops > starts)


def _to_lengths(lengths: Ints, is_known: Bools) -> Column:
    valid = None if is_known.all() else np.broadcast_to(is_known, len(lengths))
    return Column((lengths * is_known).astype(np.uint64), valid)


_LENGTHS = {
    "payload.length": _measure_payload,
    "payload.transport_length": _measure_transport_payload,
    "data.len": _measure_data,
}


def _decode_listed_fact(frames: Dissections, name: str, get_frame: Callable[[int], Frame]) -> Column:
    """Return the column of a `_ws.col.*` field: a part of the line that `dissect` lists."""
    match name:
        case "_ws.col.protocol":
            return list_protocols(frames)
        case "_ws.col.info":
            return list_summaries(frames, get_frame)
    return list_ends(frames, name == "_ws.col.destination")


def _decode_crc_field(frames: Dissections, fact: GeneratedField) -> Column | None:
    crc = CRCS[fact.group]
    if not (columns := verify_crcs(frames, crc)):
        return None
    if fact.attribute == "wire":
        return columns.value._replace(values=columns.value.values.byteswap() >> 8 * (4 - crc.size))
    column: Column = getattr(columns, fact.attribute)
    return column
