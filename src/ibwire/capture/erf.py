"""Endace's Extensible Record Format (ERF), as a file of its own or inside pcap or pcapng records.

timestamp:64 (little-endian)  more:1 type:7  flags:8  rlen:16  lctr:16  wlen:16
8-byte extension headers, while `more` is set; 2 filler bytes, for Ethernet; the packet; padding
"""

from collections.abc import Iterator
from struct import Struct
from typing import TYPE_CHECKING, Any, TypeVar

from ibwire.capture.limits import MAX_WRITTEN_PACKET_SIZE
from ibwire.capture.links import ERF_TYPES, FLOW_CONTROL, UNKNOWN, WRITTEN_AS_ERF
from ibwire.capture.record import CRC_ERROR, NS_PER_SECOND, Record, new_tuple
from ibwire.capture.stream import FILE_START, FormatParser, NextFileError, Stream
from ibwire.errors import CaptureError

if TYPE_CHECKING:
    from ibwire.bulk import Integers

# The functions of a `Number` also take int64 arrays, so no intermediate value may exceed 63 bits.
Number = TypeVar("Number", int, "Integers")

TIMESTAMP = Struct("<Q")  # seconds, in fixed point with 32 bits of fraction
FIELDS = Struct(">8xBBHHH")  # type, flags, rlen, lctr, wlen
HEADER_SIZE = FIELDS.size
EXTENSION_SIZE = 8
ETHERNET_FILLER_SIZE = 2

MORE_HEADERS = 0x80
TYPE_MASK = 0x7F
PORT_MASK = 0x03
VARYING_LENGTH = 0x04
RX_ERROR = 0x10
RESERVED_FLAGS = 0x80

METADATA = 27
PADDING = 48
COLOURED_TYPES = (10, 11, 15, 16, 17, 19, 20)  # these have a classifier's colour in place of the loss counter
ASSIGNED_TYPES = frozenset([*range(1, 30), PADDING])

# Wireshark reads a flow-control packet as if it began with an LRH, and may call it malformed unless wlen
# leaves room for a GRH too. So these packets are padded when written.
LINK_PACKET_SIZE = 6
LINK_PACKET_FILLER = bytes(42)

MAX_LENGTH = MAX_LOSS_COUNT = 0xFFFF

_LOW_HALF = 0xFFFFFFFF
_RECORDS_TO_RECOGNISE = 4
_PLAUSIBLE_WIRE_LENGTH = 16 << 10  # above any jumbo frame
_PLAUSIBLE_OVERHEAD = 160  # headers, extension headers and padding


def is_erf(stream: Stream) -> bool:
    """Return whether the stream starts with ERF records, which have no magic number.

    One plausible header with a loss counter of zero settles it, so that a pipe is not kept waiting:
    no text has those two zero bytes, and random bytes pass less than once in ten million.
    Otherwise it takes several plausible records in a row, or a file that ends where a record does.
    """
    at = 0
    for _ in range(_RECORDS_TO_RECOGNISE):
        data = stream.peek(at + HEADER_SIZE)
        if len(data) < at + HEADER_SIZE:
            return len(data) == at > 0
        erf_type, flags, size, lost, wire_length = FIELDS.unpack_from(data, at)
        if not _is_plausible(erf_type & TYPE_MASK, flags, size, wire_length):
            return False
        if lost == 0:
            break
        at += size
    return True


def _is_plausible(erf_type: int, flags: int, size: int, wire_length: int) -> bool:
    if erf_type not in ASSIGNED_TYPES or flags & RESERVED_FLAGS or size < HEADER_SIZE:
        return False
    if erf_type == PADDING:
        return size % 8 == 0
    if erf_type != METADATA and not 0 < wire_length <= _PLAUSIBLE_WIRE_LENGTH:
        return False
    in_fixed_slot = not flags & VARYING_LENGTH and size % 8 == 0 and size <= _PLAUSIBLE_WIRE_LENGTH
    return size <= wire_length + _PLAUSIBLE_OVERHEAD or in_fixed_slot


class ErfParser(FormatParser):
    """Parser of an ERF file, which is records with no file header."""

    def read(self, stream: Stream) -> Iterator[Record]:
        data, at = stream.data, stream.at
        while True:
            if at + HEADER_SIZE > len(data):
                data, at = stream.advance(HEADER_SIZE), 0
                if not data:
                    return
            if FILE_START.match(data, at):
                raise NextFileError
            erf_type, _, size, _, _ = FIELDS.unpack_from(data, at)
            if size < HEADER_SIZE:
                raise CaptureError(f"corrupt ERF record: its length of {size} is less than its header's")
            if at + size > len(data):
                data, at = stream.advance(size), 0
            if erf_type & TYPE_MASK == PADDING:  # Wireshark gives padding no number
                stream.at = at = at + size
                continue
            timestamp, packet, wire_length, link, port, drops, flags = unwrap(data, at, at + size)
            record = new_tuple(
                Record, (self.number, to_ns(timestamp), packet, wire_length, link, port, None, drops, flags)
            )
            stream.at = at = at + size
            self.number += 1
            yield record


def unwrap(data: bytes, start: int, stop: int) -> tuple[int, bytes, int, str, int, int, int]:
    """Parse the ERF record `data[start:stop]` into timestamp, packet, wire length, link, port, drops and flags.

    rlen is ignored: inside pcap, some writers count padding that they do not store.
    """
    at = start + HEADER_SIZE
    if at > stop:
        raise CaptureError(f"corrupt ERF record: {stop - start} bytes cannot hold its header")
    erf_type, flags, _, drops, wire_length = FIELDS.unpack_from(data, start)
    more = erf_type & MORE_HEADERS
    while more:
        if at + EXTENSION_SIZE > stop:
            raise CaptureError("corrupt ERF record: its extension headers run past its end")
        more = data[at] & MORE_HEADERS
        at += EXTENSION_SIZE
    link = ERF_TYPES.get(erf_type & TYPE_MASK, UNKNOWN)
    if link == "ethernet":
        at += ETHERNET_FILLER_SIZE
    packet = data[at : at + wire_length if at + wire_length < stop else stop]
    if link == FLOW_CONTROL and len(packet) == wire_length > LINK_PACKET_SIZE and not any(packet[LINK_PACKET_SIZE:]):
        packet, wire_length = packet[:LINK_PACKET_SIZE], LINK_PACKET_SIZE
    if erf_type & TYPE_MASK in COLOURED_TYPES:
        drops = 0
    (timestamp,) = TIMESTAMP.unpack_from(data, start)
    return timestamp, packet, wire_length, link, flags & PORT_MASK, drops, CRC_ERROR if flags & RX_ERROR else 0


def wrap(record: Record, wire_length: int) -> tuple[bytes, int]:
    """Return a native InfiniBand packet as an ERF record, and that record's length before any truncation."""
    packet = record.data
    if record.link == FLOW_CONTROL and is_whole_link_packet(len(packet), wire_length):
        packet += LINK_PACKET_FILLER
        wire_length = len(packet)
    if HEADER_SIZE + wire_length > MAX_LENGTH:
        limit = MAX_LENGTH - HEADER_SIZE
        raise CaptureError(f"a packet of {wire_length} bytes is past ERF's limit of {limit}")
    flags, drops = make_flags(record.interface, record.flags), min(record.drops, MAX_LOSS_COUNT)
    header = bytearray(HEADER_SIZE)
    FIELDS.pack_into(header, 0, WRITTEN_AS_ERF[record.link], flags, HEADER_SIZE + len(packet), drops, wire_length)
    TIMESTAMP.pack_into(header, 0, from_ns(record.time_ns or 0))
    return bytes(header) + packet, HEADER_SIZE + wire_length


def is_whole_link_packet(size: Number, wire_length: Number) -> Any:
    """Return whether a flow-control packet of this size gets the filler when it is written."""
    return (size == LINK_PACKET_SIZE) & (wire_length == LINK_PACKET_SIZE)


def make_flags(interface: Number, record_flags: Number) -> Number:
    """Return the flags of the ERF header that is written for a record."""
    flags: Number = VARYING_LENGTH | interface & PORT_MASK | RX_ERROR * (record_flags & CRC_ERROR != 0)
    return flags


def to_ns(timestamp: Number) -> Number:
    """Convert an ERF timestamp to the nearest nanosecond.

    ERF's resolution is under a quarter of a nanosecond, so a round trip with `from_ns` loses nothing.
    """
    seconds, fraction = timestamp >> 32 & _LOW_HALF, timestamp & _LOW_HALF
    time_ns: Number = seconds * NS_PER_SECOND + ((fraction * NS_PER_SECOND + (1 << 31)) >> 32)
    return time_ns


def from_ns(time_ns: Number) -> Number:
    """Convert nanoseconds to the nearest ERF timestamp. It wraps in 2106, unlike pcapng's own timestamp."""
    fraction = ((time_ns % NS_PER_SECOND << 32) + NS_PER_SECOND // 2) // NS_PER_SECOND
    timestamp: Number = (time_ns // NS_PER_SECOND & _LOW_HALF) << 32 | fraction
    return timestamp


def is_more_accurate(timestamp: Number, pcap_time_ns: Number) -> Any:
    """Return whether an ERF timestamp is more accurate than that of the pcap record around it.

    A capture card's stamp is the original, and finer than pcap's copy. But ibdump makes its stamp
    from the pcap time, with 4295 for 2**32 / 10**6, which puts it up to 8 µs late.
    """
    microseconds = pcap_time_ns % NS_PER_SECOND // 1000
    return (timestamp != 0) & (timestamp & _LOW_HALF != microseconds * 4295 & _LOW_HALF)


def encode_packet_data(record: Record) -> tuple[bytes, int]:
    """Return the bytes that pcap or pcapng stores for a record, wrapped in ERF if need be, and their wire length."""
    size = len(record.data)
    wire_length = max(record.wire_length, size)
    if record.link in WRITTEN_AS_ERF:
        return wrap(record, wire_length)
    if size > MAX_WRITTEN_PACKET_SIZE:
        raise CaptureError(f"a packet of {size} bytes is past the limit of {MAX_WRITTEN_PACKET_SIZE}")
    if wire_length >> 32:
        raise CaptureError(f"a wire length of {wire_length} does not fit in 32 bits")
    return record.data, wire_length
