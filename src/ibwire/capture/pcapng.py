"""pcapng (draft-ietf-opsawg-pcapng): blocks, in sections that each have a byte order and interfaces.

type:32  length:32  fixed fields  packet, if any, padded to 4 bytes  options  length:32
"""

import re
from collections.abc import Iterator
from struct import Struct, calcsize, pack, unpack, unpack_from
from typing import NamedTuple

from ibwire.capture import erf
from ibwire.capture.container import FILE_HEADER, Container, NextFileError
from ibwire.capture.limits import MAX_BLOCK_SIZE, MAX_INTERFACES
from ibwire.capture.links import ERF, LINK_TYPES, UNKNOWN
from ibwire.capture.messages import locate
from ibwire.capture.metadata import COMMENT, Metadata, Options, Statistics
from ibwire.capture.record import (
    FCS_LENGTH,
    FCS_LENGTH_SHIFT,
    MAX_DROPS,
    MAX_TIME_NS,
    MIN_TIME_NS,
    NS_PER_SECOND,
    Record,
    new_tuple,
)
from ibwire.capture.stream import Stream
from ibwire.errors import CaptureError

MAGIC = b"\n\r\r\n"  # the type of a section header, the same in both byte orders
BYTE_ORDERS = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
BYTE_ORDER_MAGIC = 0x1A2B3C4D
VERSION = (1, 0)

SECTION_HEADER = 0x0A0D0D0A
INTERFACE_DESCRIPTION = 1
OBSOLETE_PACKET = 2
SIMPLE_PACKET = 3
INTERFACE_STATISTICS = 5
ENHANCED_PACKET = 6
# These hold no packet, but Wireshark numbers them: journal entries, Sysdig events and custom blocks.
OTHER_FRAMES = frozenset([9, 0x204, 0x216, 0x221, 0xBAD, 0x40000BAD])

BLOCK_HEADER = "II"  # type, length
BLOCK_HEADER_SIZE = 8
BLOCK_TRAILER = "I"  # the length again
BLOCK_TRAILER_SIZE = 4
MIN_BLOCK_SIZE = BLOCK_HEADER_SIZE + BLOCK_TRAILER_SIZE
MIN_SECTION_HEADER_SIZE = 28

FIXED_FIELDS = {
    SECTION_HEADER: "IHHq",  # byte-order magic, major and minor version, section length
    INTERFACE_DESCRIPTION: "H2xI",  # link type, snap length
    ENHANCED_PACKET: "IIIII",  # interface, ticks high and low, captured length, wire length
    OBSOLETE_PACKET: "H2xIIII",  # the same, with a count of drops in place of the two pad bytes
    INTERFACE_STATISTICS: "III",  # interface, ticks high and low
    SIMPLE_PACKET: "I",  # wire length
}
PACKET_FIELDS_SIZE = 20

OPTION_HEADER = "HH"  # code, length of the value
OPTION_HEADER_SIZE = 4
END_OF_OPTIONS = 0
EPB_FLAGS, EPB_DROPCOUNT = 2, 4
IF_DESCRIPTION, IF_SPEED, IF_TSRESOL, IF_FCSLEN, IF_TSOFFSET = 3, 8, 9, 13, 14
ISB_TIMES = (2, 3)  # start and end
ISB_IFDROP, ISB_OSDROP = 5, 7
ISB_COUNTERS = range(4, 9)
# The options that are the same in both byte orders: comments, names, addresses, the filter, hardware and software.
_SECTION_TEXT = range(1, 5)
_INTERFACE_TEXT = (*range(1, 8), 11, 12, 15)
_UNKNOWN_COUNT = (1 << 64) - 1

# An interface has one link type. Where records give one interface several, the encoder describes
# a further one in these words, and `Section` gives its records their own number back.
STAND_IN = b"ibwire: more of interface %d"
_STAND_IN_PATTERN = re.compile(STAND_IN.replace(b"%d", rb"(\d{1,5})"))


class Interface(NamedTuple):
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
    """The byte order and the interfaces that hold from one section header to the next."""

    def __init__(self, byte_order: str, first_interface: int, metadata: Metadata) -> None:
        self.byte_order = byte_order
        self.metadata = metadata
        self.first_interface = first_interface
        self.interfaces: list[Interface] = []
        self.block_header = Struct(byte_order + BLOCK_HEADER).unpack_from
        self.block_trailer = Struct(byte_order + BLOCK_TRAILER).unpack_from
        self._packet_fields = {
            kind: Struct(byte_order + FIXED_FIELDS[kind]).unpack_from for kind in (ENHANCED_PACKET, OBSOLETE_PACKET)
        }

    def following(self, magic: bytes) -> "Section":
        """The section that comes next, given its byte-order magic."""
        if magic not in BYTE_ORDERS:
            raise CaptureError(f"corrupt pcapng section header: {magic.hex()} is no byte-order magic")
        return Section(BYTE_ORDERS[magic], self.first_interface + len(self.interfaces), self.metadata)

    def packet(self, number: int, kind: int, data: bytes, start: int, stop: int) -> Record:
        """The enhanced or obsolete packet block whose body is `data[start:stop]`."""
        at = start + PACKET_FIELDS_SIZE
        if at > stop:
            raise _too_short(kind)
        index, high, low, size, wire_length = self._packet_fields[kind](data, start)
        end = at + size
        if end > stop:
            raise CaptureError(f"corrupt pcapng block: its packet of {size} bytes runs past its end")
        if index >= len(self.interfaces):
            raise _undescribed(index)
        interface, link, _, ticks_per_second, tick_ns, offset_ns, flags = self.interfaces[index]
        ticks = high << 32 | low
        time_ns = offset_ns + (ticks * tick_ns if tick_ns else ticks * NS_PER_SECOND // ticks_per_second)
        if not MIN_TIME_NS <= time_ns <= MAX_TIME_NS:
            time_ns = None
        comment, drops = None, 0
        if stop - end >= 4:
            comment, drops, flags = self._read_packet_options(data[end + -size % 4 : stop], flags)
        if kind == OBSOLETE_PACKET:
            drops = unpack_from(self.byte_order + "2xH", data, start)[0] % 0xFFFF  # all ones is "unknown"
        if link == ERF:
            _, packet, wire_length, link, _, erf_drops, erf_flags = erf.unwrap(data, at, end)
            drops, flags = drops or erf_drops, flags | erf_flags
        else:
            packet = data[at:end]
            if wire_length < size:
                wire_length = size
        return new_tuple(Record, (number, time_ns, packet, wire_length, link, interface, comment, drops, flags))

    def other_block(self, number: int, kind: int, body: bytes) -> Record | None:
        """Take in any of the rarer blocks; the result is its record, if it is a frame."""
        if kind == SIMPLE_PACKET:
            return self._simple_packet(number, body)
        if kind in OTHER_FRAMES:
            return Record(number, None, body, len(body), UNKNOWN)
        if kind == INTERFACE_DESCRIPTION:
            self._add_interface(body)
        elif kind == INTERFACE_STATISTICS:
            self._add_statistics(body)
        elif kind == SECTION_HEADER:
            (_, major, minor, _), rest = self._split(kind, body)
            if major != VERSION[0]:
                raise CaptureError(f"pcapng version {major}.{minor} is not supported, only {VERSION[0]}.x")
            if options := self.metadata.admit([each for each in self._options(rest) if each[0] in _SECTION_TEXT]):
                self.metadata.sections.append(options)
        return None

    def _simple_packet(self, number: int, body: bytes) -> Record:
        (wire_length,), rest = self._split(SIMPLE_PACKET, body)
        if not self.interfaces:
            raise _undescribed(0)
        interface = self.interfaces[0]
        packet = rest[: min(wire_length, interface.snap_length or wire_length)]
        link, time_ns, drops, flags = interface.link, None, 0, interface.flags
        if link == ERF:
            stamp, packet, wire_length, link, _, drops, flags = erf.unwrap(packet, 0, len(packet))
            time_ns = erf.to_ns(stamp)
        return Record(number, time_ns, packet, wire_length, link, interface.number, None, drops, flags)

    def _add_interface(self, body: bytes) -> None:
        number = self.first_interface + len(self.interfaces)
        if number >= MAX_INTERFACES:
            raise CaptureError(f"the number of interfaces is past the limit of {MAX_INTERFACES}")
        (link_type, snap_length), rest = self._split(INTERFACE_DESCRIPTION, body)
        ticks_per_second, offset, flags, kept = 10**6, 0, 0, Options()
        for code, value in self._options(rest):
            if code == IF_TSRESOL and len(value) == 1:
                ticks_per_second = (2 if value[0] & 0x80 else 10) ** (value[0] & 0x7F)
            elif code == IF_TSOFFSET and len(value) == 8:
                (offset,) = unpack(self.byte_order + "q", value)
            elif code == IF_DESCRIPTION and (stand_in := _STAND_IN_PATTERN.fullmatch(value)):
                number = self.first_interface + int(stand_in[1])
            elif code == IF_FCSLEN and len(value) == 1:
                # In bits by the specification, and in bytes by its example.
                flags = (value[0] // 8 or value[0]) << FCS_LENGTH_SHIFT & FCS_LENGTH
            elif code == IF_SPEED and len(value) == 8:
                kept.append((code, pack("<Q", *unpack(self.byte_order + "Q", value))))
            elif code in _INTERFACE_TEXT:
                kept.append((code, value))
        self.metadata.interfaces.setdefault(number, self.metadata.admit(kept))
        tick_ns = 0 if NS_PER_SECOND % ticks_per_second else NS_PER_SECOND // ticks_per_second
        link = LINK_TYPES.get(link_type, UNKNOWN)
        if link == UNKNOWN:
            self.metadata.unknown_link_types.add(link_type)
        self.interfaces.append(
            Interface(number, link, snap_length, ticks_per_second, tick_ns, offset * NS_PER_SECOND, flags)
        )

    def _add_statistics(self, body: bytes) -> None:
        (index, *ticks), rest = self._split(INTERFACE_STATISTICS, body)
        if index >= len(self.interfaces):
            raise _undescribed(index)
        interface, comments, numbers = self.interfaces[index], Options(), dict[int, bytes]()
        drops: dict[int, int] = {}
        for code, value in self._options(rest):
            if code == COMMENT:
                comments.append((code, value))
            elif code in ISB_TIMES and len(value) == 8:
                numbers[code] = pack("<II", *split_time(interface.to_ns(*unpack(self.byte_order + "II", value))))
            elif code in ISB_COUNTERS and len(value) == 8:
                (count,) = unpack(self.byte_order + "Q", value)
                numbers[code] = pack("<Q", count)
                if code in (ISB_IFDROP, ISB_OSDROP) and count != _UNKNOWN_COUNT:
                    drops[code] = count
        options = [*self.metadata.admit(comments), *numbers.items()]
        total = sum(drops.values()) if drops else None
        self.metadata.statistics[interface.number] = Statistics(interface.to_ns(*ticks), total, options)

    def _split(self, kind: int, body: bytes) -> tuple[tuple[int, ...], bytes]:
        """A block's fixed fields, and what follows them."""
        fields = self.byte_order + FIXED_FIELDS[kind]
        if len(body) < calcsize(fields):
            raise _too_short(kind)
        return unpack_from(fields, body), body[calcsize(fields) :]

    def _read_packet_options(self, options: bytes, interface_flags: int) -> tuple[str | None, int, int]:
        """Return a packet's comment, drops and flags."""
        comments, drops, flags = [], 0, 0
        for code, value in self._options(options):
            if code == COMMENT:
                comments.append(value)
            elif code == EPB_DROPCOUNT and len(value) == 8:
                (drops,) = unpack(self.byte_order + "Q", value)
            elif code == EPB_FLAGS and len(value) == 4:
                (flags,) = unpack(self.byte_order + "I", value)
        comment = b"\n".join(comments).decode(errors="replace") if comments else None
        return comment, drops if drops <= MAX_DROPS else 0, flags if flags & FCS_LENGTH else flags | interface_flags

    def _options(self, options: bytes) -> Iterator[tuple[int, bytes]]:
        at = 0
        while at < len(options):
            code, size = unpack_from(self.byte_order + OPTION_HEADER, options, at)
            if code == END_OF_OPTIONS:
                return
            at += OPTION_HEADER_SIZE
            if at + size > len(options):
                raise CaptureError(f"corrupt pcapng block: its option {code} runs past its end")
            yield code, options[at : at + size]
            at += size + -size % 4


def split_time(time_ns: int) -> tuple[int, int]:
    """Return the high and low words of a timestamp."""
    return time_ns >> 32 & 0xFFFFFFFF, time_ns & 0xFFFFFFFF


def _too_short(kind: int) -> CaptureError:
    return CaptureError(f"corrupt pcapng block: too short for its type, {kind:#x}")


def _undescribed(index: int) -> CaptureError:
    return CaptureError(f"corrupt pcapng block: its interface, {index}, has not been described")


def _bad_size(size: int) -> CaptureError:
    if size > MAX_BLOCK_SIZE:
        return CaptureError(f"a block of {size} bytes is past the limit of {MAX_BLOCK_SIZE}")
    return CaptureError(f"corrupt pcapng block: no block can be {size} bytes long")


class Pcapng(Container):
    def __init__(self, stream: Stream, metadata: Metadata) -> None:
        if len(stream.peek(MIN_SECTION_HEADER_SIZE)) < MIN_SECTION_HEADER_SIZE:
            raise CaptureError(f"the file ends inside its pcapng header, after {len(stream.data)} bytes")
        self.section = Section("<", len(metadata.interfaces), metadata)  # enough to recognise the first header

    def read(self, stream: Stream) -> Iterator[Record]:
        data, at, section = stream.data, stream.at, self.section
        record: Record | None
        try:
            while True:
                if at + MIN_BLOCK_SIZE > len(data):
                    data, at = stream.advance(MIN_BLOCK_SIZE), 0
                    if not data:
                        return
                kind, size = section.block_header(data, at)
                if kind == SECTION_HEADER:
                    section = section.following(data[at + BLOCK_HEADER_SIZE : at + MIN_BLOCK_SIZE])
                    kind, size = section.block_header(data, at)
                elif kind != ENHANCED_PACKET and FILE_HEADER.match(data, at):
                    raise NextFileError
                if size % 4 or not MIN_BLOCK_SIZE <= size <= MAX_BLOCK_SIZE:
                    raise _bad_size(size)
                if at + size > len(data):
                    data, at = stream.advance(size), 0
                start, stop = at + BLOCK_HEADER_SIZE, at + size - BLOCK_TRAILER_SIZE
                if section.block_trailer(data, stop)[0] != size:
                    raise CaptureError("corrupt pcapng block: the lengths at its two ends differ")
                if kind in (ENHANCED_PACKET, OBSOLETE_PACKET):
                    record = section.packet(self.number, kind, data, start, stop)
                else:
                    record = section.other_block(self.number, kind, data[start:stop])
                    self.section = section
                stream.at = at = at + size
                if record:
                    self.number += 1
                    yield record
        except CaptureError as error:
            locate(error, f"frame {self.number}")
            raise
