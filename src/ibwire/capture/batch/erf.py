"""ERF, many records at once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibwire import bulk
from ibwire.bulk import Integers
from ibwire.capture import erf, pcapng
from ibwire.capture.batch.draft import MAX_CHAIN, Draft, length_field, unpack_each
from ibwire.capture.batch.frames import LINK_CODES, Batch, Mask
from ibwire.capture.links import ERF_TYPES, FLOW_CONTROL, UNKNOWN
from ibwire.capture.record import CRC_ERROR

_LENGTH = length_field(erf.FIELDS.format, 2, shortest=erf.HEADER_SIZE, longest=erf.MAX_LENGTH)
_LINK_OF_TYPE = np.array([LINK_CODES[ERF_TYPES.get(byte & erf.TYPE_MASK, UNKNOWN)] for byte in range(256)], np.uint8)
_HAS_LOSS_COUNTER = np.array([byte & erf.TYPE_MASK not in erf.COLOURED_TYPES for byte in range(256)])


class Unwrapped(NamedTuple):
    stamps: Integers
    starts: Integers
    sizes: Integers
    wire_lengths: Integers
    links: NDArray[np.uint8]
    ports: Integers
    drops: Integers
    flags: Integers
    is_rare: Mask


def draft(file: erf.BareErf, data: memoryview, limit: int) -> Draft | None:
    bounds = bulk.walk(data, _LENGTH, limit)
    if not (count := len(bounds) - 1):
        return None
    stamps, starts, sizes, wire_lengths, links, ports, drops, flags, is_rare = unwrap(data, bounds[:-1], bounds[1:])
    is_rare |= stamps & 0xFFFFFFFF == pcapng.SECTION_HEADER  # the next file, perhaps
    times = erf.to_ns(stamps), np.ones(count, bool)
    rows = Batch(data, file.number, starts, sizes, wire_lengths, *times, links, ports, drops, flags, {})
    return Draft(bounds, rows, is_rare)


def unwrap(data: memoryview, starts: Integers, stops: Integers) -> Unwrapped:
    """`erf.unwrap` for each of these ranges, which are in order."""
    (stamps,) = unpack_each(erf.TIMESTAMP.format, data, starts)
    types, flags, _, drops, wire_lengths = unpack_each(erf.FIELDS.format, data, starts)
    at = starts + erf.HEADER_SIZE
    extended = np.flatnonzero(types & erf.MORE_HEADERS != 0)
    for _ in range(MAX_CHAIN):
        if not len(extended):
            break
        (extension_types,) = unpack_each("<B", data, at[extended])
        at[extended] += erf.EXTENSION_SIZE
        extended = extended[extension_types & erf.MORE_HEADERS != 0]
    is_rare = (at > stops) | (types & erf.TYPE_MASK == erf.PADDING)
    is_rare[extended] = True

    links = _LINK_OF_TYPE[types]
    at = np.minimum(at + (links == LINK_CODES["ethernet"]) * erf.ETHERNET_FILLER_SIZE, stops)
    sizes = np.minimum(wire_lengths, stops - at)
    long = np.flatnonzero(
        (links == LINK_CODES[FLOW_CONTROL]) & (sizes == wire_lengths) & (sizes > erf.LINK_PACKET_SIZE)
    )
    if len(long):
        filled = long[_is_all_zero(data, at[long] + erf.LINK_PACKET_SIZE, at[long] + sizes[long])]
        sizes[filled] = wire_lengths[filled] = erf.LINK_PACKET_SIZE
    drops, errors = drops * _HAS_LOSS_COUNTER[types], (flags & erf.RX_ERROR != 0) * CRC_ERROR
    return Unwrapped(stamps, at, sizes, wire_lengths, links, flags & erf.PORT_MASK, drops, errors, is_rare)


def _is_all_zero(data: memoryview, starts: Integers, stops: Integers) -> Mask:
    """For ranges that are in order and not empty. `reduceat` also takes the gaps between them."""
    edges = np.column_stack([starts, stops]).ravel()
    is_zero: Mask = np.maximum.reduceat(np.frombuffer(data, np.uint8, edges[-1]), edges[:-1])[::2] == 0
    return is_zero
