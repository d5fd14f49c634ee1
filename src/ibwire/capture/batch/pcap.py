"""pcap, many records at once."""

import numpy as np

from ibwire import bulk
from ibwire.capture.batch import erf
from ibwire.capture.batch.draft import Draft, length_field, unpack_each
from ibwire.capture.batch.frames import LINK_CODES, Batch
from ibwire.capture.erf import is_better_time, to_ns
from ibwire.capture.limits import MAX_RECORD_SIZE
from ibwire.capture.links import ERF
from ibwire.capture.pcap import RECORD_HEADER_SIZE, Pcap
from ibwire.capture.record import NS_PER_SECOND


def draft(pcap: Pcap, data: memoryview, limit: int) -> Draft | None:
    layout, header_size = pcap.record_header.format, RECORD_HEADER_SIZE
    length = length_field(layout, 2, uncounted=header_size, shortest=header_size, longest=header_size + MAX_RECORD_SIZE)
    bounds = bulk.walk(data, length, limit)
    if not (count := len(bounds) - 1):
        return None
    seconds, ticks, sizes, wire_lengths = unpack_each(layout, data, bounds[:-1])
    starts, times_ns = bounds[:-1] + header_size, seconds * NS_PER_SECOND + ticks * pcap.tick_ns
    if pcap.link == ERF:
        stamps, starts, sizes, wire_lengths, links, interfaces, drops, flags, is_rare = erf.unwrap(
            data, starts, bounds[1:]
        )
        times_ns = np.where(is_better_time(stamps, times_ns), to_ns(stamps), times_ns)
    else:
        is_rare = wire_lengths == 0  # the header of the next file, perhaps
        wire_lengths, links = np.maximum(wire_lengths, sizes), np.full(count, LINK_CODES[pcap.link], np.uint8)
        interfaces, drops, flags = np.zeros(count, np.int64), np.zeros(count, np.int64), np.full(count, pcap.flags)
    times = times_ns, np.ones(count, bool)
    rows = Batch(data, pcap.number, starts, sizes, wire_lengths, *times, links, interfaces, drops, flags, {})
    return Draft(bounds, rows, is_rare)
