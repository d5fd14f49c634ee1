"""Parsing pcapng, block by block."""

from collections.abc import Iterator
from struct import Struct, calcsize, pack, unpack, unpack_from
from typing import NamedTuple

from ibwire.capture import erf, pcapng
from ibwire.capture.limits import MAX_BLOCK_SIZE, MAX_INTERFACES
from ibwire.capture.links import ERF, LINK_TYPES, UNKNOWN
from ibwire.capture.record import (
    COMMENT,
    FCS_LENGTH,
    FCS_LENGTH_SHIFT,
    MAX_DROPS,
    MAX_TIME_NS,
    MIN_TIME_NS,
    NS_PER_SECOND,
    Metadata,
    Options,
    Record,
    Statistics,
    new_tuple,
)
from ibwire.capture.stream import FILE_START, FormatParser, NextFileError, Stream
from ibwire.errors import CaptureError


class Interface(NamedTuple):
    """What an Interface Description Block says: link type, snap length and timestamp format."""

    number: int
    link: str
    snap_length: int
    ticks_per_second: int
    tick_ns: int  # 0 where a tick is no whole number of nanoseconds
    offset_ns: int
    flags: int  # of its packets, unless they have their own

    def to_ns(self, high: int, low: int) -> int:
        return self.offset_ns + (high << 32 | low) * NS_PER_SECOND // self.ticks_per_second


class Section:
    """Parser of the blocks in one pcapng section, which has its own byte order and interfaces."""

    def __init__(self, byte_order: str, first_interface: int, metadata: Metadata) -> None:
        self.byte_order = byte_order
        self.metadata = metadata
        self.first_interface = first_interface
        self.interfaces: list[Interface] = []
        self.block_header = Struct(byte_order + pcapng.BLOCK_HEADER).unpack_from
        self.block_trailer = Struct(byte_order + pcapng.BLOCK_TRAILER).unpack_from
        self._packet_fields = {
            block_type: Struct(byte_order + pcapng.FIXED_FIELDS[block_type]).unpack_from
            for block_type in (pcapng.ENHANCED_PACKET, pcapng.OBSOLETE_PACKET)
        }

    def start_next(self, magic: bytes) -> "Section":
        """Return the next section, given its byte-order magic."""
        if magic not in pcapng.BYTE_ORDERS:
            raise CaptureError(f"corrupt pcapng section header: {magic.hex()} is no byte-order magic")
        return Section(pcapng.BYTE_ORDERS[magic], self.first_interface + len(self.interfaces), self.metadata)

    def parse_packet(self, number: int, block_type: int, data: bytes, start: int, stop: int) -> Record:
        """Parse the Enhanced Packet Block or obsolete Packet Block whose body is `data[start:stop]`."""
        at = start + pcapng.PACKET_FIELDS_SIZE
        if at > stop:
            raise _short_block_error(block_type)
        index, high, low, size, wire_length = self._packet_fields[block_type](data, start)
        end = at + size
        if end > stop:
            raise CaptureError(f"corrupt pcapng block: its packet of {size} bytes runs past its end")
        if index >= len(self.interfaces):
            raise _unknown_interface_error(index)
        interface, link, _, ticks_per_second, tick_ns, offset_ns, flags = self.interfaces[index]
        ticks = high << 32 | low
        time_ns = offset_ns + (ticks * tick_ns if tick_ns else ticks * NS_PER_SECOND // ticks_per_second)
        if not MIN_TIME_NS <= time_ns <= MAX_TIME_NS:
            time_ns = None
        comment, drops = None, 0
        if stop - end >= 4:
            comment, drops, flags = self._read_packet_options(data[end + -size % 4 : stop], flags)
        if block_type == pcapng.OBSOLETE_PACKET:
            drops = unpack_from(self.byte_order + "2xH", data, start)[0] % 0xFFFF  # all ones is "unknown"
        if link == ERF:
            _, packet, wire_length, link, _, erf_drops, erf_flags = erf.unwrap(data, at, end)
            drops, flags = drops or erf_drops, flags | erf_flags
        else:
            packet = data[at:end]
            if wire_length < size:
                wire_length = size
        return new_tuple(Record, (number, time_ns, packet, wire_length, link, interface, comment, drops, flags))

    def parse_other_block(self, number: int, block_type: int, body: bytes) -> Record | None:
        """Parse any other block, and return its record if Wireshark counts it as a frame."""
        if block_type == pcapng.SIMPLE_PACKET:
            return self._parse_simple_packet(number, body)
        if block_type in pcapng.OTHER_FRAMES:
            return Record(number, None, body, len(body), UNKNOWN)
        if block_type == pcapng.INTERFACE_DESCRIPTION:
            self._add_interface(body)
        elif block_type == pcapng.INTERFACE_STATISTICS:
            self._add_statistics(body)
        elif block_type == pcapng.SECTION_HEADER:
            (_, major, minor, _), rest = self._split_fixed_fields(block_type, body)
            if major != pcapng.VERSION[0]:
                raise CaptureError(f"pcapng version {major}.{minor} is not supported, only {pcapng.VERSION[0]}.x")
            if options := self.metadata.limit_options(
                [each for each in self._parse_options(rest) if each[0] in pcapng.SECTION_TEXT_OPTIONS]
            ):
                self.metadata.sections.append(options)
        return None

    def _parse_simple_packet(self, number: int, body: bytes) -> Record:
        (wire_length,), rest = self._split_fixed_fields(pcapng.SIMPLE_PACKET, body)
        if not self.interfaces:
            raise _unknown_interface_error(0)
        interface = self.interfaces[0]
        packet = rest[: min(wire_length, interface.snap_length or wire_length)]
        link, time_ns, drops, flags = interface.link, None, 0, interface.flags
        if link == ERF:
            timestamp, packet, wire_length, link, _, drops, flags = erf.unwrap(packet, 0, len(packet))
            time_ns = erf.to_ns(timestamp)
        return Record(number, time_ns, packet, wire_length, link, interface.number, None, drops, flags)

    def _add_interface(self, body: bytes) -> None:
        number = self.first_interface + len(self.interfaces)
        if number >= MAX_INTERFACES:
            raise CaptureError(f"the number of interfaces is past the limit of {MAX_INTERFACES}")
        (link_type, snap_length), rest = self._split_fixed_fields(pcapng.INTERFACE_DESCRIPTION, body)
        ticks_per_second, offset, flags, kept = 10**6, 0, 0, Options()
        for code, value in self._parse_options(rest):
            if code == pcapng.IF_TSRESOL and len(value) == 1:
                ticks_per_second = (2 if value[0] & 0x80 else 10) ** (value[0] & 0x7F)
            elif code == pcapng.IF_TSOFFSET and len(value) == 8:
                (offset,) = unpack(self.byte_order + "q", value)
            elif code == pcapng.IF_DESCRIPTION and (extra := pcapng.EXTRA_INTERFACE_PATTERN.fullmatch(value)):
                number = self.first_interface + int(extra[1])
            elif code == pcapng.IF_FCSLEN and len(value) == 1:
                # In bits by the specification, and in bytes by its example.
                flags = (value[0] // 8 or value[0]) << FCS_LENGTH_SHIFT & FCS_LENGTH
            elif code == pcapng.IF_SPEED and len(value) == 8:
                kept.append((code, pack("<Q", *unpack(self.byte_order + "Q", value))))
            elif code in pcapng.INTERFACE_TEXT_OPTIONS:
                kept.append((code, value))
        self.metadata.interfaces.setdefault(number, self.metadata.limit_options(kept))
        tick_ns = 0 if NS_PER_SECOND % ticks_per_second else NS_PER_SECOND // ticks_per_second
        link = LINK_TYPES.get(link_type, UNKNOWN)
        if link == UNKNOWN:
            self.metadata.unknown_link_types.add(link_type)
        self.interfaces.append(
            Interface(number, link, snap_length, ticks_per_second, tick_ns, offset * NS_PER_SECOND, flags)
        )

    def _add_statistics(self, body: bytes) -> None:
        (index, *ticks), rest = self._split_fixed_fields(pcapng.INTERFACE_STATISTICS, body)
        if index >= len(self.interfaces):
            raise _unknown_interface_error(index)
        interface, comments, numbers = self.interfaces[index], Options(), dict[int, bytes]()
        drops: dict[int, int] = {}
        for code, value in self._parse_options(rest):
            if code == COMMENT:
                comments.append((code, value))
            elif code in pcapng.ISB_TIMES and len(value) == 8:
                numbers[code] = pack("<II", *pcapng.split_time(interface.to_ns(*unpack(self.byte_order + "II", value))))
            elif code in pcapng.ISB_COUNTERS and len(value) == 8:
                (count,) = unpack(self.byte_order + "Q", value)
                numbers[code] = pack("<Q", count)
                if code in (pcapng.ISB_IFDROP, pcapng.ISB_OSDROP) and count != pcapng.UNKNOWN_COUNT:
                    drops[code] = count
        options = [*self.metadata.limit_options(comments), *numbers.items()]
        total = sum(drops.values()) if drops else None
        self.metadata.statistics[interface.number] = Statistics(interface.to_ns(*ticks), total, options)

    def _split_fixed_fields(self, block_type: int, body: bytes) -> tuple[tuple[int, ...], bytes]:
        """Return a block's fixed fields, and the bytes after them."""
        fields = self.byte_order + pcapng.FIXED_FIELDS[block_type]
        if len(body) < calcsize(fields):
            raise _short_block_error(block_type)
        return unpack_from(fields, body), body[calcsize(fields) :]

    def _read_packet_options(self, options: bytes, interface_flags: int) -> tuple[str | None, int, int]:
        """Return a packet's comment, drops and flags."""
        comments, drops, flags = [], 0, 0
        for code, value in self._parse_options(options):
            if code == COMMENT:
                comments.append(value)
            elif code == pcapng.EPB_DROPCOUNT and len(value) == 8:
                (drops,) = unpack(self.byte_order + "Q", value)
            elif code == pcapng.EPB_FLAGS and len(value) == 4:
                (flags,) = unpack(self.byte_order + "I", value)
        comment = b"\n".join(comments).decode(errors="replace") if comments else None
        return comment, drops if drops <= MAX_DROPS else 0, flags if flags & FCS_LENGTH else flags | interface_flags

    def _parse_options(self, options: bytes) -> Iterator[tuple[int, bytes]]:
        at = 0
        while at < len(options):
            code, size = unpack_from(self.byte_order + pcapng.OPTION_HEADER, options, at)
            if code == pcapng.END_OF_OPTIONS:
                return
            at += pcapng.OPTION_HEADER_SIZE
            if at + size > len(options):
                raise CaptureError(f"corrupt pcapng block: its option {code} runs past its end")
            yield code, options[at : at + size]
            at += size + -size % 4


def _short_block_error(block_type: int) -> CaptureError:
    return CaptureError(f"corrupt pcapng block: too short for its type, {block_type:#x}")


def _unknown_interface_error(index: int) -> CaptureError:
    return CaptureError(f"corrupt pcapng block: its interface, {index}, has not been described")


def _block_size_error(size: int) -> CaptureError:
    if size > MAX_BLOCK_SIZE:
        return CaptureError(f"a block of {size} bytes is past the limit of {MAX_BLOCK_SIZE}")
    return CaptureError(f"corrupt pcapng block: no block can be {size} bytes long")


class PcapngParser(FormatParser):
    """Parser of a pcapng file."""

    def __init__(self, stream: Stream, metadata: Metadata) -> None:
        if len(stream.peek(pcapng.MIN_SECTION_HEADER_SIZE)) < pcapng.MIN_SECTION_HEADER_SIZE:
            raise CaptureError(f"the file ends inside its pcapng header, after {len(stream.data)} bytes")
        self.section = Section("<", len(metadata.interfaces), metadata)  # enough to recognise the first header

    def read(self, stream: Stream) -> Iterator[Record]:
        data, at, section = stream.data, stream.at, self.section
        record: Record | None
        while True:
            if at + pcapng.MIN_BLOCK_SIZE > len(data):
                data, at = stream.advance(pcapng.MIN_BLOCK_SIZE), 0
                if not data:
                    return
            block_type, size = section.block_header(data, at)
            if block_type == pcapng.SECTION_HEADER:
                section = section.start_next(data[at + pcapng.BLOCK_HEADER_SIZE : at + pcapng.MIN_BLOCK_SIZE])
                block_type, size = section.block_header(data, at)
            elif block_type != pcapng.ENHANCED_PACKET and FILE_START.match(data, at):
                raise NextFileError
            if size % 4 or not pcapng.MIN_BLOCK_SIZE <= size <= MAX_BLOCK_SIZE:
                raise _block_size_error(size)
            if at + size > len(data):
                data, at = stream.advance(size), 0
            start, stop = at + pcapng.BLOCK_HEADER_SIZE, at + size - pcapng.BLOCK_TRAILER_SIZE
            if section.block_trailer(data, stop)[0] != size:
                raise CaptureError("corrupt pcapng block: the lengths at its two ends differ")
            if block_type in (pcapng.ENHANCED_PACKET, pcapng.OBSOLETE_PACKET):
                record = section.parse_packet(self.number, block_type, data, start, stop)
            else:
                record = section.parse_other_block(self.number, block_type, data[start:stop])
                self.section = section
            stream.at = at = at + size
            if record:
                self.number += 1
                yield record
