"""ERF, many records at once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibwire import bulk
from ibwire.bulk import Integers
from ibwire.capture import erf
from ibwire.capture.batch.draft import MAX_CHAIN, Draft, length_field, unpack_each
from ibwire.capture.batch.frames import LINK_CODES, Batch, Mask
from ibwire.capture.links import ERF_TYPES, FLOW_CONTROL, UNKNOWN

_LENGTH = length_field(erf.FIELDS.format, 2, shortest=erf.HEADER_SIZE, longest=erf.MAX_LENGTH)
_LINK_OF_TYPE = np.array([LINK_CODES[ERF_TYPES.get(byte & erf.TYPE_MASK, UNKNOWN)] for byte in range(256)], np.uint8)


class Unwrapped(NamedTuple):
    stamps: Integers
    starts: Integers
    sizes: Integers
    wire_lengths: Integers
    links: NDArray[np.uint8]
    ports: Integers
    is_rare: Mask


def draft(file: erf.BareErf, data: memoryview, limit: int) -> Draft | None:
    bounds = bulk.walk(data, _LENGTH, limit)
    if not (count := len(bounds) - 1):
        return None
    stamps, starts, sizes, wire_lengths, links, ports, is_rare = unwrap(data, bounds[:-1], bounds[1:])
    times_ns = erf.to_ns(stamps)
    rows = Batch(data, file.number, starts, sizes, wire_lengths, times_ns, np.ones(count, bool), links, ports, {})
    return Draft(bounds, rows, is_rare)


def unwrap(data: memoryview, starts: Integers, stops: Integers) -> Unwrapped:
    """`erf.unwrap` for each of these ranges, which are in order."""
    (stamps,) = unpack_each(erf.TIMESTAMP.format, data, starts)
    types, flags, _, _, wire_lengths = unpack_each(erf.FIELDS.format, data, starts)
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
    return Unwrapped(stamps, at, sizes, wire_lengths, links, flags & erf.PORT_MASK, is_rare)


def _is_all_zero(data: memoryview, starts: Integers, stops: Integers) -> Mask:
    """For ranges that are in order and not empty. `reduceat` also takes the gaps between them."""
    edges = np.column_stack([starts, stops]).ravel()
    is_zero: Mask = np.maximum.reduceat(np.frombuffer(data, np.uint8, edges[-1]), edges[:-1])[::2] == 0
    return is_zero
