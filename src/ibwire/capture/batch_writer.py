"""Vectorised encoders of pcap and pcapng, which write the common records of a batch all at once.

The rare ones are left to the record encoders: those that bring a header block, an option other than flags, a warning
or an error. So the output's state and its errors stay in one place.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from struct import calcsize
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibwire.bulk import Integers, copy_ranges
from ibwire.capture import erf, pcap, pcapng
from ibwire.capture.batch import COLUMNS, LINK_CODES, LINKS, Batch, Mask
from ibwire.capture.limits import MAX_WRITTEN_PACKET_SIZE
from ibwire.capture.links import FLOW_CONTROL, UNKNOWN, WRITTEN_AS_ERF, get_link_type
from ibwire.capture.pcapng_writer import PcapngEncoder
from ibwire.capture.record import CRC_ERROR, NS_PER_SECOND, Record

_Bytes = NDArray[np.uint8]

_ERF_TYPES = np.array([WRITTEN_AS_ERF.get(link, 0) for link in LINKS])
_LINK_TYPES = np.array([-1 if link == UNKNOWN else get_link_type(link) for link in LINKS])
_EPB_HEADER = "<" + pcapng.BLOCK_HEADER + pcapng.FIXED_FIELDS[pcapng.ENHANCED_PACKET]
_FLAGS_OPTION = "<" + pcapng.OPTION_HEADER + "I"


class RecordBatch(NamedTuple):
    """Records to write: some rows of a batch, in order."""

    batch: Batch
    rows: NDArray[np.integer[Any]]
    replaced: Mapping[int, Record | None]
    """By row, the record to write in place of the batch's own, or None to write nothing."""


class EncodedRecords(NamedTuple):
    """Consecutive records, as the file is to hold them."""

    data: memoryview
    number: int


def encode_batch(encoder: object, records: RecordBatch) -> Iterator[Record | EncodedRecords]:
    """Yield the records in order, the common ones encoded. Each other must pass `encoder` before the next is taken."""
    batch, rows, replaced = records
    if omitted := [row for row, record in replaced.items() if not record]:
        rows = np.setdiff1d(rows, omitted, assume_unique=True)

    def get_record(row: int) -> Record:
        return replaced.get(row) or batch.record(row)

    # From the first, the encoder learns the link and the interface; from the last, the latest time.
    yield from map(get_record, rows[:1].tolist())
    if len(middle := rows[1:-1]):
        selected = _take_rows(batch, middle)
        is_common = ~(_find_rare_rows(selected) | np.isin(middle, [*replaced, *batch.comments]))
        data, sizes = _VECTORISED_ENCODERS[type(encoder)](encoder, selected, is_common)
        rare, bounds, done = np.flatnonzero(sizes == 0), np.append(0, sizes.cumsum()), 0
        for at in [*rare.tolist(), len(middle)]:
            if at > done:
                yield EncodedRecords(data.data[bounds[done] : bounds[at]], at - done)
            yield from map(get_record, middle[at : at + 1].tolist())
            done = at + 1
    yield from map(get_record, rows[1:][-1:].tolist())


def _find_rare_rows(batch: Batch) -> Mask:
    """Return the rows that have a drop count, or whose length or time some format cannot hold."""
    longest = np.where(_ERF_TYPES[batch.links], erf.MAX_LENGTH - erf.HEADER_SIZE, MAX_WRITTEN_PACKET_SIZE)
    is_rare: Mask = (batch.drops != 0) | (batch.wire_lengths > longest)
    is_rare |= (batch.times_ns < 0) | (batch.times_ns >= NS_PER_SECOND << 32)
    return is_rare


def _take_rows(batch: Batch, rows: NDArray[np.integer[Any]]) -> Batch:
    return Batch(batch.data, 0, comments={}, **{name: getattr(batch, name)[rows] for name in COLUMNS})


class _PacketData:
    """What pcap and pcapng store for each frame of a batch, as `erf.encode_packet_data` gives it for one."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self._erf_types = batch, _ERF_TYPES[batch.links]
        self._header_sizes = erf.HEADER_SIZE * (self._erf_types != 0)
        is_filled = (batch.links == LINK_CODES[FLOW_CONTROL]) & erf.is_whole_link_packet(
            batch.sizes, batch.wire_lengths
        )
        added = self._header_sizes + len(erf.LINK_PACKET_FILLER) * is_filled
        self.sizes, self.wire_lengths = batch.sizes + added, batch.wire_lengths + added

    def write(self, data: _Bytes, rows: Integers, offsets: Integers) -> None:
        """Write some rows at these offsets of `data`, which holds zeros."""
        batch, header_sizes = self._batch, self._header_sizes[rows]
        source = memoryview(batch.data)
        copy_ranges(source, batch.starts[rows], batch.sizes[rows], data, offsets + header_sizes)
        if len(wrapped := np.flatnonzero(header_sizes)):
            rows, offsets = rows[wrapped], offsets[wrapped]
            flags = erf.make_flags(batch.interfaces[rows], batch.flags[rows])
            fields = self._erf_types[rows], flags, self.sizes[rows], 0, self.wire_lengths[rows] - erf.HEADER_SIZE
            _pack_each(erf.FIELDS.format, data, offsets, *fields)
            _pack_each(erf.TIMESTAMP.format, data, offsets, erf.from_ns(batch.times_ns[rows]))


def _encode_pcap(encoder: pcap.PcapEncoder, batch: Batch, is_common: Mask) -> tuple[_Bytes, Integers]:
    """Return the records of the common rows, and the size of each row's record: 0 if the row is rare."""
    packets = _PacketData(batch)
    has_link_type = _LINK_TYPES[batch.links] == get_link_type(encoder.link or UNKNOWN)
    is_common = is_common & has_link_type & (batch.flags & CRC_ERROR == 0)
    sizes = (pcap.RECORD_HEADER_SIZE + packets.sizes) * is_common
    data, rows, starts = _allocate_records(sizes)
    seconds = batch.times_ns[rows] // NS_PER_SECOND
    fields = seconds, batch.times_ns[rows] - seconds * NS_PER_SECOND, packets.sizes[rows], packets.wire_lengths[rows]
    _pack_each("<" + pcap.RECORD_HEADER, data, starts, *fields)
    packets.write(data, rows, starts + pcap.RECORD_HEADER_SIZE)
    return data, sizes


def _encode_pcapng(encoder: PcapngEncoder, batch: Batch, is_common: Mask) -> tuple[_Bytes, Integers]:
    """Return the Enhanced Packet Blocks of the common rows, and the size of each row's block: 0 if the row is rare."""
    packets, indexes = _PacketData(batch), _look_up_indexes(encoder, batch)
    options_at = calcsize(_EPB_HEADER) + (packets.sizes + 3 & ~3)
    options_sizes = (calcsize(_FLAGS_OPTION) + pcapng.OPTION_HEADER_SIZE) * (batch.flags != 0)
    sizes = (options_at + options_sizes + pcapng.BLOCK_TRAILER_SIZE) * (is_common & (indexes >= 0))
    data, rows, starts = _allocate_records(sizes)
    own_sizes, lengths = sizes[rows], (packets.sizes[rows], packets.wire_lengths[rows])
    fields = pcapng.ENHANCED_PACKET, own_sizes, indexes[rows], *pcapng.split_time(batch.times_ns[rows]), *lengths
    _pack_each(_EPB_HEADER, data, starts, *fields)
    packets.write(data, rows, starts + calcsize(_EPB_HEADER))
    flagged = np.flatnonzero(flags := batch.flags[rows])
    _pack_each(_FLAGS_OPTION, data, (starts + options_at[rows])[flagged], pcapng.EPB_FLAGS, 4, flags[flagged])
    _pack_each("<" + pcapng.BLOCK_TRAILER, data, starts + own_sizes - pcapng.BLOCK_TRAILER_SIZE, own_sizes)
    return data, sizes


def _look_up_indexes(encoder: PcapngEncoder, batch: Batch) -> Integers:
    """Return the number of each row's interface in the output, or -1 if it has not been described yet."""
    keys = batch.interfaces * len(LINKS) + batch.links
    indexes = np.zeros(keys.max() + 1, np.int64)
    for key in np.flatnonzero(np.bincount(keys)).tolist():
        interface, link = divmod(key, len(LINKS))
        indexes[key] = encoder.indexes.get((interface, _LINK_TYPES.item(link)), -1)
    return indexes.take(keys)


_VECTORISED_ENCODERS: dict[type, Callable[[Any, Batch, Mask], tuple[_Bytes, Integers]]] = {
    pcap.PcapEncoder: _encode_pcap,
    PcapngEncoder: _encode_pcapng,
}


def _allocate_records(sizes: Integers) -> tuple[_Bytes, Integers, Integers]:
    """Return zeros for records of these sizes, the rows whose size is not 0, and where the records of those start."""
    rows, stops = np.flatnonzero(sizes), sizes.cumsum()
    return np.zeros(stops[-1], np.uint8), rows, (stops - sizes)[rows]


def _pack_each(layout: str, data: _Bytes, offsets: Integers, *fields: Integers | int) -> None:
    """Apply `struct.pack_into` at each offset, with an array or a number for each field."""
    if len(offsets):
        items = np.zeros(len(offsets), f"V{calcsize(layout)}")
        for code, values in zip(re.finditer("[BHIQ]", layout), fields, strict=True):
            items.getfield(np.dtype(layout[0] + code[0]), calcsize(layout[: code.start()]))[:] = values
        np.ndarray(len(data) - items.itemsize + 1, items.dtype, data, strides=1)[offsets] = items
