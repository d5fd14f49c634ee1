"""Vectorised parsers of pcap, pcapng and ERF, which handle the common records of a buffer all at once."""

import re
from fractions import Fraction
from functools import cache
from struct import calcsize
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibwire import bulk
from ibwire.bulk import Integers, LengthField
from ibwire.capture import erf, pcapng
from ibwire.capture.batch import LINK_CODES, Batch, Mask
from ibwire.capture.limits import MAX_BLOCK_SIZE, MAX_RECORD_SIZE, BatchLimits
from ibwire.capture.links import ERF, ERF_TYPES, FLOW_CONTROL, UNKNOWN
from ibwire.capture.pcap import RECORD_HEADER_SIZE, PcapParser
from ibwire.capture.pcapng_reader import Interface, PcapngParser, Section
from ibwire.capture.record import COMMENT, CRC_ERROR, FCS_LENGTH, MAX_TIME_NS, MIN_TIME_NS, NS_PER_SECOND

MAX_CHAIN = 16  # options or extension headers in one record; more are left to the record parser


class PartialBatch(NamedTuple):
    """The result of a vectorised parser: a row for each whole record in a buffer, even those that are no frame."""

    bounds: Integers
    """0, and then where each record ends."""
    rows: Batch
    is_rare: Mask
    """True for the rows that hold no valid values yet, and that the record parser must fill in."""


def unpack_each(layout: str, data: memoryview, offsets: Integers) -> list[Integers]:
    """Apply `struct.unpack_from` at each offset, and return an array for each field. 64-bit fields are signed.

    Where the layout does not fit in the data, the values are arbitrary.
    """
    fields = _parse_layout(layout)
    size = calcsize(layout)
    if len(data) < size:
        data = memoryview(bytes(size))
    # Copying each header out whole, and then its fields, visits the big buffer only once.
    at_every_byte = np.ndarray(len(data) - size + 1, f"V{size}", data, strides=1)
    headers = at_every_byte[offsets.clip(0, len(at_every_byte) - 1)]
    return [headers.getfield(np.dtype(code), at).astype(np.int64) for at, code in fields]


def make_length_field(layout: str, index: int, *, uncounted: int = 0, shortest: int, longest: int) -> LengthField:
    """Describe field number `index` of a record header's `struct` layout as the record's length field."""
    at, code = _parse_layout(layout)[index]
    return LengthField(at, calcsize(code), layout[0], uncounted, shortest, longest)


@cache
def _parse_layout(layout: str) -> list[tuple[int, str]]:
    """Return the offset and type of each field in a `struct` layout of a byte order, pad bytes and B, H, I or Q."""
    return [(calcsize(layout[: code.start()]), layout[0] + code[0]) for code in re.finditer("[BHIQ]", layout)]


_ERF_LENGTH = make_length_field(erf.FIELDS.format, 2, shortest=erf.HEADER_SIZE, longest=erf.MAX_LENGTH)
_ERF_LINK_CODES = np.array([LINK_CODES[ERF_TYPES.get(byte & erf.TYPE_MASK, UNKNOWN)] for byte in range(256)], np.uint8)
_HAS_LOSS_COUNTER = np.array([byte & erf.TYPE_MASK not in erf.COLOURED_TYPES for byte in range(256)])


class _ErfFields(NamedTuple):
    """The fields of many ERF records, as arrays."""

    timestamps: Integers
    starts: Integers
    sizes: Integers
    wire_lengths: Integers
    links: NDArray[np.uint8]
    ports: Integers
    drops: Integers
    flags: Integers
    is_rare: Mask


def parse_erf(file: erf.ErfParser, data: memoryview, limits: BatchLimits) -> PartialBatch | None:
    bounds = bulk.find_record_offsets(data, _ERF_LENGTH, limits.max_frames)
    if not (count := len(bounds) - 1):
        return None
    timestamps, starts, sizes, wire_lengths, links, ports, drops, flags, is_rare = _unwrap_erf(
        data, bounds[:-1], bounds[1:]
    )
    is_rare |= timestamps & 0xFFFFFFFF == pcapng.SECTION_HEADER  # the next file, perhaps
    times = erf.to_ns(timestamps), np.ones(count, bool)
    rows = Batch(data, file.number, starts, sizes, wire_lengths, *times, links, ports, drops, flags, {})
    return PartialBatch(bounds, rows, is_rare)


def _unwrap_erf(data: memoryview, starts: Integers, stops: Integers) -> _ErfFields:
    """Parse the ERF record in each of these ascending byte ranges, as `erf.unwrap` does for one."""
    (timestamps,) = unpack_each(erf.TIMESTAMP.format, data, starts)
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

    links = _ERF_LINK_CODES[types]
    at = np.minimum(at + (links == LINK_CODES["ethernet"]) * erf.ETHERNET_FILLER_SIZE, stops)
    sizes = np.minimum(wire_lengths, stops - at)
    long = np.flatnonzero(
        (links == LINK_CODES[FLOW_CONTROL]) & (sizes == wire_lengths) & (sizes > erf.LINK_PACKET_SIZE)
    )
    if len(long):
        filled = long[_is_all_zero(data, at[long] + erf.LINK_PACKET_SIZE, at[long] + sizes[long])]
        sizes[filled] = wire_lengths[filled] = erf.LINK_PACKET_SIZE
    drops, errors = drops * _HAS_LOSS_COUNTER[types], (flags & erf.RX_ERROR != 0) * CRC_ERROR
    return _ErfFields(timestamps, at, sizes, wire_lengths, links, flags & erf.PORT_MASK, drops, errors, is_rare)


def _is_all_zero(data: memoryview, starts: Integers, stops: Integers) -> Mask:
    """Return whether each byte range holds only zeros. The ranges must be ascending and not empty."""
    # `reduceat` also reduces the gaps between the ranges, so every second result is dropped.
    edges = np.column_stack([starts, stops]).ravel()
    is_zero: Mask = np.maximum.reduceat(np.frombuffer(data, np.uint8, edges[-1]), edges[:-1])[::2] == 0
    return is_zero


def parse_pcap(file: PcapParser, data: memoryview, limits: BatchLimits) -> PartialBatch | None:
    layout, header_size = file.record_header.format, RECORD_HEADER_SIZE
    length = make_length_field(
        layout, 2, uncounted=header_size, shortest=header_size, longest=header_size + MAX_RECORD_SIZE
    )
    bounds = bulk.find_record_offsets(data, length, limits.max_frames)
    if not (count := len(bounds) - 1):
        return None
    seconds, ticks, sizes, wire_lengths = unpack_each(layout, data, bounds[:-1])
    starts, times_ns = bounds[:-1] + header_size, seconds * NS_PER_SECOND + ticks * file.tick_ns
    if file.link == ERF:
        inner = _unwrap_erf(data, starts, bounds[1:])
        timestamps, starts, sizes, wire_lengths, links, interfaces, drops, flags, is_rare = inner
        times_ns = np.where(erf.is_more_accurate(timestamps, times_ns), erf.to_ns(timestamps), times_ns)
    else:
        is_rare = wire_lengths == 0  # the header of the next file, perhaps
        wire_lengths, links = np.maximum(wire_lengths, sizes), np.full(count, LINK_CODES[file.link], np.uint8)
        interfaces, drops, flags = np.zeros(count, np.int64), np.zeros(count, np.int64), np.full(count, file.flags)
    times = times_ns, np.ones(count, bool)
    rows = Batch(data, file.number, starts, sizes, wire_lengths, *times, links, interfaces, drops, flags, {})
    return PartialBatch(bounds, rows, is_rare)


_EPB_HEADER = pcapng.BLOCK_HEADER + pcapng.FIXED_FIELDS[pcapng.ENHANCED_PACKET]
_ERF_LINK_CODE = len(LINK_CODES)
_UNUSABLE_INTERFACE = (0, 0, 0, 1, 0, -1, 0)  # interface parameters that mark every packet as rare


def parse_pcapng(file: PcapngParser, data: memoryview, limits: BatchLimits) -> PartialBatch | None:
    """Parse the blocks up to the next section header or interface description; None if there are too few.

    Only Enhanced Packet Blocks with no comment and no drop count are parsed. The others are marked rare.
    """
    order = file.section.byte_order
    length = make_length_field(order + pcapng.BLOCK_HEADER, 1, shortest=pcapng.MIN_BLOCK_SIZE, longest=MAX_BLOCK_SIZE)
    bounds = bulk.find_record_offsets(data, length, limits.max_frames)
    headers = unpack_each(order + _EPB_HEADER, data, bounds[:-1])
    changes = np.flatnonzero((headers[0] == pcapng.SECTION_HEADER) | (headers[0] == pcapng.INTERFACE_DESCRIPTION))
    count = changes[0] if len(changes) else len(bounds) - 1
    if not count or (len(changes) and count < limits.min_run):
        return None
    bounds = bounds[: count + 1]
    block_types, lengths, indexes, high, low, sizes, wire_lengths = (field[:count] for field in headers)

    starts = bounds[:-1] + (pcapng.BLOCK_HEADER_SIZE + pcapng.PACKET_FIELDS_SIZE)
    ends, stops = starts + sizes, bounds[1:] - pcapng.BLOCK_TRAILER_SIZE
    (trailers,) = unpack_each(order + pcapng.BLOCK_TRAILER, data, stops)
    is_rare = (block_types != pcapng.ENHANCED_PACKET) | (lengths & 3 != 0) | (trailers != lengths) | (ends > stops)
    flags = _read_epb_flags(is_rare, order, data, _round_up_to_4(ends), stops)

    parameters = _look_up_interfaces(file.section, indexes)
    interfaces, link_codes, multipliers, divisors, offsets_ns, max_ticks, interface_flags = parameters
    flags |= interface_flags * (flags & FCS_LENGTH == 0)
    ticks = high << 32 | low
    is_rare |= (ticks < 0) | (ticks > max_ticks)
    times_ns = offsets_ns + _ticks_to_ns(ticks, multipliers, divisors)

    links, wire_lengths = link_codes.astype(np.uint8), np.maximum(wire_lengths, sizes)
    drops = np.zeros(count, np.int64)
    if len(wrapped := np.flatnonzero((links == _ERF_LINK_CODE) & ~is_rare)):
        at = slice(None) if len(wrapped) == count else wrapped
        inner = _unwrap_erf(data, starts[at], ends[at])
        _, starts[at], sizes[at], wire_lengths[at], links[at], _, drops[at], _, is_rare[at] = inner
        flags[at] |= inner.flags
    times = times_ns, np.ones(count, bool)
    rows = Batch(data, file.number, starts, sizes, wire_lengths, *times, links, interfaces, drops, flags, {})
    return PartialBatch(bounds, rows, is_rare)


def _read_epb_flags(is_rare: Mask, order: str, data: memoryview, at: Integers, stops: Integers) -> Integers:
    """Return each block's flags option, and mark as rare the blocks with a comment, drops or damaged options."""
    flags = np.zeros(len(at), np.int64)
    rows = np.flatnonzero((at < stops) & ~is_rare)
    at, stops = at[rows], stops[rows]
    for _ in range(MAX_CHAIN):
        if not len(rows):
            break
        codes, sizes = unpack_each(order + pcapng.OPTION_HEADER, data, at)
        for_flags = (codes == pcapng.EPB_FLAGS) & (sizes == 4)
        for_drops = (codes == pcapng.EPB_DROPCOUNT) & (sizes == 8)
        flags[rows[for_flags]] = unpack_each(order + "4xI", data, at[for_flags])[0]
        is_rare[rows[for_drops]] |= unpack_each(order + "4xQ", data, at[for_drops])[0] != 0
        at = at + pcapng.OPTION_HEADER_SIZE + _round_up_to_4(sizes)
        is_option = codes != pcapng.END_OF_OPTIONS
        is_rare[rows[(codes == COMMENT) | (is_option & (at > stops))]] = True
        has_more = is_option & (at < stops)
        rows, at, stops = rows[has_more], at[has_more], stops[has_more]
    is_rare[rows] = True
    return flags


def _look_up_interfaces(section: Section, indexes: Integers) -> list[Integers]:
    """Return the parameters of each block's interface, as an array for each parameter."""
    described = len(section.interfaces)
    indexes = np.minimum(indexes, described)
    used = np.flatnonzero(np.bincount(indexes))
    table = np.empty((len(_UNUSABLE_INTERFACE), used[-1] + 1), np.int64)
    for index in used:
        table[:, index] = (
            _get_interface_parameters(section.interfaces[index]) if index < described else _UNUSABLE_INTERFACE
        )
    return [parameter[indexes] for parameter in table]


def _get_interface_parameters(interface: Interface) -> tuple[int, ...]:
    """Return an interface's number, link code, tick in ns (as a fraction), offset in ns, most ticks and flags.

    More ticks than that would overflow 64 bits when converted.
    """
    multiplier, divisor = Fraction(NS_PER_SECOND, interface.ticks_per_second).as_integer_ratio()
    if multiplier * divisor > MAX_TIME_NS or not MIN_TIME_NS <= interface.offset_ns <= MAX_TIME_NS:
        return _UNUSABLE_INTERFACE
    max_ticks = min((MAX_TIME_NS - max(interface.offset_ns, 0)) * divisor // multiplier, MAX_TIME_NS)
    link = _ERF_LINK_CODE if interface.link == ERF else LINK_CODES[interface.link]
    return interface.number, link, multiplier, divisor, interface.offset_ns, max_ticks, interface.flags


def _ticks_to_ns(ticks: Integers, multipliers: Integers, divisors: Integers) -> Integers:
    if divisors.max() == 1:
        return ticks * multipliers
    wholes, parts = np.divmod(ticks, divisors)
    scaled: Integers = wholes * multipliers + parts * multipliers // divisors
    return scaled


def _round_up_to_4(sizes: Integers) -> Integers:
    return sizes + 3 & ~3
