"""pcapng, many blocks at once. The ordinary block is an enhanced packet block with no comment and no drops."""

from fractions import Fraction

import numpy as np

from ibwire import bulk
from ibwire.bulk import Integers
from ibwire.capture import pcapng
from ibwire.capture.batch import erf
from ibwire.capture.batch.draft import MAX_CHAIN, Draft, length_field, unpack_each
from ibwire.capture.batch.frames import LINK_CODES, Batch, Mask
from ibwire.capture.limits import MAX_BLOCK_SIZE
from ibwire.capture.links import ERF
from ibwire.capture.metadata import COMMENT
from ibwire.capture.record import FCS_LENGTH, MAX_TIME_NS, MIN_TIME_NS, NS_PER_SECOND

SHORT_RUN = 1024  # blocks; the record reader takes so many in the time that a walk and a batch cost anyway

_PACKET_HEADER = pcapng.BLOCK_HEADER + pcapng.FIXED_FIELDS[pcapng.ENHANCED_PACKET]
_HOLDS_ERF = len(LINK_CODES)
_NO_ORDINARY_PACKET = (0, 0, 0, 1, 0, -1, 0)


def draft(file: pcapng.Pcapng, data: memoryview, limit: int) -> Draft | None:
    """The blocks before the next change of section or interfaces; None if that comes soon."""
    order = file.section.byte_order
    length = length_field(order + pcapng.BLOCK_HEADER, 1, shortest=pcapng.MIN_BLOCK_SIZE, longest=MAX_BLOCK_SIZE)
    bounds = bulk.walk(data, length, limit)
    headers = unpack_each(order + _PACKET_HEADER, data, bounds[:-1])
    changes = np.flatnonzero((headers[0] == pcapng.SECTION_HEADER) | (headers[0] == pcapng.INTERFACE_DESCRIPTION))
    count = changes[0] if len(changes) else len(bounds) - 1
    if not count or (len(changes) and count < SHORT_RUN):
        return None
    bounds = bounds[: count + 1]
    kinds, lengths, indexes, high, low, sizes, wire_lengths = (field[:count] for field in headers)

    starts = bounds[:-1] + (pcapng.BLOCK_HEADER_SIZE + pcapng.PACKET_FIELDS_SIZE)
    ends, stops = starts + sizes, bounds[1:] - pcapng.BLOCK_TRAILER_SIZE
    (trailers,) = unpack_each(order + pcapng.BLOCK_TRAILER, data, stops)
    is_rare = (kinds != pcapng.ENHANCED_PACKET) | (lengths & 3 != 0) | (trailers != lengths) | (ends > stops)
    flags = _read_flags(is_rare, order, data, _padded(ends), stops)

    interfaces, link_codes, multipliers, divisors, offsets_ns, max_ticks, interface_flags = _look_up(
        file.section, indexes
    )
    flags |= interface_flags * (flags & FCS_LENGTH == 0)
    ticks = high << 32 | low
    is_rare |= (ticks < 0) | (ticks > max_ticks)
    times_ns = offsets_ns + _scaled(ticks, multipliers, divisors)

    links, wire_lengths = link_codes.astype(np.uint8), np.maximum(wire_lengths, sizes)
    drops = np.zeros(count, np.int64)
    if len(wrapped := np.flatnonzero((links == _HOLDS_ERF) & ~is_rare)):
        at = slice(None) if len(wrapped) == count else wrapped
        inner = erf.unwrap(data, starts[at], ends[at])
        _, starts[at], sizes[at], wire_lengths[at], links[at], _, drops[at], _, is_rare[at] = inner
        flags[at] |= inner.flags
    times = times_ns, np.ones(count, bool)
    rows = Batch(data, file.number, starts, sizes, wire_lengths, *times, links, interfaces, drops, flags, {})
    return Draft(bounds, rows, is_rare)


def _read_flags(is_rare: Mask, order: str, data: memoryview, at: Integers, stops: Integers) -> Integers:
    """Return each block's flags option, and mark as rare the blocks with a comment, drops or damaged options."""
    flags = np.zeros(len(at), np.int64)
    rows = np.flatnonzero((at < stops) & ~is_rare)
    at, stops = at[rows], stops[rows]
    for _ in range(MAX_CHAIN):
        if not len(rows):
            break
        codes, sizes = unpack_each(order + pcapng.OPTION_HEADER, data, at)
        for_flags, for_drops = (
            (codes == pcapng.EPB_FLAGS) & (sizes == 4),
            (codes == pcapng.EPB_DROPCOUNT) & (sizes == 8),
        )
        flags[rows[for_flags]] = unpack_each(order + "4xI", data, at[for_flags])[0]
        is_rare[rows[for_drops]] |= unpack_each(order + "4xQ", data, at[for_drops])[0] != 0
        at = at + pcapng.OPTION_HEADER_SIZE + _padded(sizes)
        is_option = codes != pcapng.END_OF_OPTIONS
        is_rare[rows[(codes == COMMENT) | (is_option & (at > stops))]] = True
        has_more = is_option & (at < stops)
        rows, at, stops = rows[has_more], at[has_more], stops[has_more]
    is_rare[rows] = True
    return flags


def _look_up(section: pcapng.Section, indexes: Integers) -> list[Integers]:
    """`_facts` of each block's interface, as an array for each fact."""
    described = len(section.interfaces)
    indexes = np.minimum(indexes, described)
    used = np.flatnonzero(np.bincount(indexes))
    table = np.empty((len(_NO_ORDINARY_PACKET), used[-1] + 1), np.int64)
    for index in used:
        table[:, index] = _facts(section.interfaces[index]) if index < described else _NO_ORDINARY_PACKET
    return [fact[indexes] for fact in table]


def _facts(interface: pcapng.Interface) -> tuple[int, ...]:
    """Number, link, a tick in nanoseconds as a fraction, offset, the most ticks that 64 bits can convert, and flags."""
    multiplier, divisor = Fraction(NS_PER_SECOND, interface.ticks_per_second).as_integer_ratio()
    if multiplier * divisor > MAX_TIME_NS or not MIN_TIME_NS <= interface.offset_ns <= MAX_TIME_NS:
        return _NO_ORDINARY_PACKET
    max_ticks = min((MAX_TIME_NS - max(interface.offset_ns, 0)) * divisor // multiplier, MAX_TIME_NS)
    link = _HOLDS_ERF if interface.link == ERF else LINK_CODES[interface.link]
    return interface.number, link, multiplier, divisor, interface.offset_ns, max_ticks, interface.flags


def _scaled(ticks: Integers, multipliers: Integers, divisors: Integers) -> Integers:
    if divisors.max() == 1:
        return ticks * multipliers
    wholes, parts = np.divmod(ticks, divisors)
    scaled: Integers = wholes * multipliers + parts * multipliers // divisors
    return scaled


def _padded(sizes: Integers) -> Integers:
    return sizes + 3 & ~3
