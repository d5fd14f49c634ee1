"""Applying the rules for one packet to many frames, by running them on one of each set that they cannot tell apart."""

from collections.abc import Callable, Hashable
from itertools import chain

import numpy as np

from ibwire.codec.checksums import ChecksumPlan
from ibwire.codec.spec import BitRange, LengthField
from ibwire.headers.rules import COMPARED_FIELDS, PAYLOAD_SIZES, list_rule_checksums, list_rule_fields
from ibwire.table.checksums import verify_checksums
from ibwire.table.columns import Array
from ibwire.table.extents import place_lengths, rank_columns
from ibwire.table.groups import Dissections, DistinctResults, T
from ibwire.table.kinds import Kind, get_transport_end, locate_field

# For each size up to one past the largest: a bit for each of `PAYLOAD_SIZES` that has it.
_SIZE_CLASSES = np.zeros(2 + max(map(max, PAYLOAD_SIZES)), np.uint8)
for _bit, _sizes in enumerate(PAYLOAD_SIZES):
    _SIZE_CLASSES[list(_sizes)] |= 1 << _bit


def map_by_topics(
    frames: Dissections, cache_key: Hashable, compute: Callable[[int], T], *more: Array
) -> DistinctResults[T]:
    """Call `compute(row)` once for each set of frames whose problems have the same topics and that end alike.

    It may depend on the codes and severities of a packet's problems, on the layer and the limit of its `stop`, and on
    the columns in `more`; but not on a problem's facts, which may be sizes.
    """
    extents, kinds = frames.extents, frames.kinds
    checksums = range(kinds.derive(max, _count_checksums))
    statuses = [verify_checksums(frames, _get_checksum, index).values for index in checksums]
    lengths = [each.read_ends(frames.frames, kinds.which) for each in kinds.derive(place_lengths, _list_inner_lengths)]
    ranks = (
        rank_columns([frames.frames.sizes, frames.frames.wire_lengths, extents.ends[0], *lengths]) if lengths else []
    )

    start = kinds.look_up(get_transport_end)
    size, padded = extents.payload_end - start, extents.end - extents.inner_crc_size - start
    sizes = [_SIZE_CLASSES.take(size, mode="clip"), _clip(padded, -1, 4), padded.astype(np.uint8) & 3]
    compared = [name for name in COMPARED_FIELDS if kinds.derive(any, _compares, name)]
    for name in compared:
        value = frames.read(_locate_compared, name)
        sizes += [_clip(value, 0, 2), value == size, value < size]
    parts = frames.read_words(_list_read_fields), statuses, extents.compare(), ranks, sizes, more
    # Tables with other kinds have other columns.
    return frames.map_distinct((cache_key, *compared, *map(len, parts)), list(chain(*parts)), compute)


def _clip(values: Array, least: int, most: int) -> Array:
    clipped: Array = np.minimum(np.maximum(values, least), most).astype(np.int8)
    return clipped


def _list_read_fields(kind: Kind) -> list[BitRange]:
    return [bits for name, bits in list_rule_fields(kind.stack) if name not in COMPARED_FIELDS]


def _compares(kind: Kind, name: str) -> bool:
    return name in dict(list_rule_fields(kind.stack))


def _locate_compared(kind: Kind, name: str) -> BitRange | None:
    return locate_field(kind, name) if _compares(kind, name) else None


def _count_checksums(kind: Kind) -> int:
    return len(list_rule_checksums(kind.stack))


def _get_checksum(kind: Kind, index: int) -> ChecksumPlan | None:
    return next(iter(list_rule_checksums(kind.stack)[index:]), None)


def _list_inner_lengths(kind: Kind) -> list[LengthField]:
    """Return the length fields of the transport's headers that do not frame the packet: a GRH's, behind an LRH."""
    lengths = (placed.length_field for placed in kind.stack.transport_headers)
    return [each for each in lengths if each and each not in kind.stack.length_fields]
