"""Classic pcap (draft-ietf-opsawg-pcap): a file header, then a small header before each packet."""

from collections.abc import Iterator
from struct import Struct

from ibwire.capture import erf
from ibwire.capture.erf import encode_packet_data
from ibwire.capture.limits import MAX_RECORD_SIZE, MAX_WRITTEN_PACKET_SIZE
from ibwire.capture.links import ERF, LINK_TYPES, WRITTEN_AS_ERF, describe_link_types, get_link_type
from ibwire.capture.record import CRC_ERROR, FCS_LENGTH, FCS_LENGTH_SHIFT, NS_PER_SECOND, Metadata, Record, new_tuple
from ibwire.capture.stream import FILE_START, FormatParser, NextFileError, Stream
from ibwire.errors import CaptureError

FILE_HEADER = "4sHH8xII"  # magic, major and minor version, snap length, link type
FILE_HEADER_SIZE = 24
RECORD_HEADER = "IIII"  # seconds, ticks, captured length, wire length
RECORD_HEADER_SIZE = 16
VERSION = (2, 4)
LINK_TYPE_MASK = 0xFFFF
# Above the link type: a bit that says that the packets end in an FCS, and its length in 16-bit words.
HAS_FCS, FCS_WORDS_SHIFT = 1 << 26, 28

_WRITTEN_MAGIC = b"\x4d\x3c\xb2\xa1"

# Magic number -> byte order, and nanoseconds per timestamp tick.
MAGIC = {
    b"\xd4\xc3\xb2\xa1": ("<", 1000),
    b"\xa1\xb2\xc3\xd4": (">", 1000),
    _WRITTEN_MAGIC: ("<", 1),
    b"\xa1\xb2\x3c\x4d": (">", 1),
}


class PcapParser(FormatParser):
    """Parser of a pcap file."""

    def __init__(self, stream: Stream) -> None:
        """Read the file header from the stream."""
        data = stream.peek(FILE_HEADER_SIZE)
        if len(data) < FILE_HEADER_SIZE:
            raise CaptureError(f"the file ends inside its pcap header, after {len(data)} bytes")
        byte_order, self.tick_ns = MAGIC[data[:4]]
        _, major, minor, _, link_word = Struct(byte_order + FILE_HEADER).unpack_from(data)
        if major != VERSION[0]:
            raise CaptureError(f"pcap version {major}.{minor} is not supported, only {VERSION[0]}.x")
        link_type = link_word & LINK_TYPE_MASK
        if link_type not in LINK_TYPES:
            raise CaptureError(f"link type {link_type} is not supported; ibwire reads {describe_link_types()}")
        self.link = LINK_TYPES[link_type]
        fcs_length = 2 * (link_word >> FCS_WORDS_SHIFT) if link_word & HAS_FCS else 0
        self.flags = fcs_length << FCS_LENGTH_SHIFT & FCS_LENGTH
        self.record_header = Struct(byte_order + RECORD_HEADER)
        stream.at = FILE_HEADER_SIZE

    def read(self, stream: Stream) -> Iterator[Record]:
        unpack_header, tick_ns, link, port = self.record_header.unpack_from, self.tick_ns, self.link, 0
        holds_erf, drops, flags = link == ERF, 0, self.flags
        data, at = stream.data, stream.at
        while True:
            if at + RECORD_HEADER_SIZE > len(data):
                data, at = stream.advance(RECORD_HEADER_SIZE), 0
                if not data:
                    return
            seconds, ticks, size, wire_length = unpack_header(data, at)
            # A pcap header reads as a packet of no length, and a pcapng header as a huge one.
            if (size > MAX_RECORD_SIZE or not wire_length) and FILE_START.match(data, at):
                raise NextFileError
            if size > MAX_RECORD_SIZE:
                raise CaptureError(f"a record of {size} bytes is past the limit of {MAX_RECORD_SIZE}")
            start = at + RECORD_HEADER_SIZE
            if start + size > len(data):
                data, start = stream.advance(RECORD_HEADER_SIZE + size), RECORD_HEADER_SIZE
            at = start + size
            time_ns = seconds * NS_PER_SECOND + ticks * tick_ns
            if holds_erf:
                timestamp, packet, wire_length, link, port, drops, flags = erf.unwrap(data, start, at)
                if erf.is_more_accurate(timestamp, time_ns):
                    time_ns = erf.to_ns(timestamp)
            else:
                packet = data[start:at]
                if wire_length < size:
                    wire_length = size
            record = new_tuple(Record, (self.number, time_ns, packet, wire_length, link, port, None, drops, flags))
            stream.at = at
            self.number += 1
            yield record


class PcapEncoder:
    """Encodes records as a little-endian pcap with nanosecond timestamps. The first record sets the link type."""

    _file_header = Struct("<" + FILE_HEADER)
    _record_header = Struct("<" + RECORD_HEADER)

    def __init__(self, metadata: Metadata) -> None:
        self._metadata, self._written_drops = metadata, 0
        self.link: str | None = None
        self.omitted: set[str] = set()

    def encode(self, record: Record) -> bytes:
        prefix = b""
        if self.link is None:
            prefix = self._encode_file_header(record.link)
        elif record.link != self.link and get_link_type(record.link) != get_link_type(self.link):
            raise CaptureError(f"one pcap cannot hold both {self.link} and {record.link} packets; use pcapng")
        seconds, ticks = divmod(record.time_ns or 0, NS_PER_SECOND)
        if seconds >> 32:
            raise CaptureError(f"a time of {record.time_ns} ns is outside pcap's years, 1970 to 2106")
        if record.comment:
            self.omitted.add("comments")
        if record.link in WRITTEN_AS_ERF:
            self._written_drops += min(record.drops, erf.MAX_LOSS_COUNT)
        elif record.flags & CRC_ERROR:
            self.omitted.add("CRC error flags")
        data, wire_length = encode_packet_data(record)
        return prefix + self._record_header.pack(seconds, ticks, len(data), wire_length) + data

    def finish(self) -> bytes:
        if self._metadata.has_comments:
            self.omitted.add("comments")
        if (self._metadata.drops or 0) > self._written_drops:
            self.omitted.add("drop counts")
        return b"" if self.link else self._encode_file_header("ethernet")

    def _encode_file_header(self, link: str) -> bytes:
        self.link = link
        return self._file_header.pack(_WRITTEN_MAGIC, *VERSION, MAX_WRITTEN_PACKET_SIZE, get_link_type(link))
