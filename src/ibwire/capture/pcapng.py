"""pcapng (draft-ietf-opsawg-pcapng): blocks, in sections that each have a byte order and interfaces.

type:32  length:32  fixed fields  packet, if any, padded to 4 bytes  options  length:32
"""

import re
from collections.abc import Iterator
from struct import Struct, calcsize, unpack, unpack_from
from typing import NamedTuple

from ibwire.capture import erf
from ibwire.capture.container import Container
from ibwire.capture.limits import MAX_BLOCK_SIZE, MAX_INTERFACES
from ibwire.capture.links import ERF, LINK_TYPES, UNKNOWN
from ibwire.capture.messages import locate
from ibwire.capture.record import MAX_TIME_NS, MIN_TIME_NS, NS_PER_SECOND, Record, new_tuple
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
    OBSOLETE_PACKET: "H2xIIII",  # the same
    SIMPLE_PACKET: "I",  # wire length
}
PACKET_FIELDS_SIZE = 20

OPTION_HEADER = "HH"  # code, length of the value
OPTION_HEADER_SIZE = 4
END_OF_OPTIONS = 0
COMMENT = 1
IF_DESCRIPTION = 3
IF_TSRESOL = 9
IF_TSOFFSET = 14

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


class Section:
    """The byte order and the interfaces that hold from one section header to the next."""

    def __init__(self, byte_order: str, first_interface: int) -> None:
        self.byte_order = byte_order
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
        return Section(BYTE_ORDERS[magic], self.first_interface + len(self.interfaces))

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
        interface, link, _, ticks_per_second, tick_ns, offset_ns = self.interfaces[index]
        ticks = high << 32 | low
        time_ns = offset_ns + (ticks * tick_ns if tick_ns else ticks * NS_PER_SECOND // ticks_per_second)
        if not MIN_TIME_NS <= time_ns <= MAX_TIME_NS:
            time_ns = None
        comment = self._comment(data[end + -size % 4 : stop]) if stop - end >= 4 else None
        if link == ERF:
            _, packet, wire_length, link, _ = erf.unwrap(data, at, end)
        else:
            packet = data[at:end]
            if wire_length < size:
                wire_length = size
        return new_tuple(Record, (number, time_ns, packet, wire_length, link, interface, comment))

    def other_block(self, number: int, kind: int, body: bytes) -> Record | None:
        """Take in any of the rarer blocks; the result is its record, if it is a frame."""
        if kind == SIMPLE_PACKET:
            return self._simple_packet(number, body)
        if kind in OTHER_FRAMES:
            return Record(number, None, body, len(body), UNKNOWN)
        if kind == INTERFACE_DESCRIPTION:
            self._add_interface(body)
        elif kind == SECTION_HEADER:
            (_, major, minor, _), _ = self._split(kind, body)
            if major != VERSION[0]:
                raise CaptureError(f"pcapng version {major}.{minor} is not supported, only {VERSION[0]}.x")
        return None

    def _simple_packet(self, number: int, body: bytes) -> Record:
        (wire_length,), rest = self._split(SIMPLE_PACKET, body)
        if not self.interfaces:
            raise _undescribed(0)
        interface = self.interfaces[0]
        packet = rest[: min(wire_length, interface.snap_length or wire_length)]
        link, time_ns = interface.link, None
        if link == ERF:
            stamp, packet, wire_length, link, _ = erf.unwrap(packet, 0, len(packet))
            time_ns = erf.to_ns(stamp)
        return Record(number, time_ns, packet, wire_length, link, interface.number)

    def _add_interface(self, body: bytes) -> None:
        number = self.first_interface + len(self.interfaces)
        if number >= MAX_INTERFACES:
            raise CaptureError(f"the number of interfaces is past the limit of {MAX_INTERFACES}")
        (link_type, snap_length), rest = self._split(INTERFACE_DESCRIPTION, body)
        ticks_per_second, offset = 10**6, 0
        for code, value in self._options(rest):
            if code == IF_TSRESOL and len(value) == 1:
                ticks_per_second = (2 if value[0] & 0x80 else 10) ** (value[0] & 0x7F)
            elif code == IF_TSOFFSET and len(value) == 8:
                (offset,) = unpack(self.byte_order + "q", value)
            elif code == IF_DESCRIPTION and (stand_in := _STAND_IN_PATTERN.fullmatch(value)):
                number = self.first_interface + int(stand_in[1])
        tick_ns = 0 if NS_PER_SECOND % ticks_per_second else NS_PER_SECOND // ticks_per_second
        link = LINK_TYPES.get(link_type, UNKNOWN)
        self.interfaces.append(Interface(number, link, snap_length, ticks_per_second, tick_ns, offset * NS_PER_SECOND))

    def _split(self, kind: int, body: bytes) -> tuple[tuple[int, ...], bytes]:
        """A block's fixed fields, and what follows them."""
        fields = self.byte_order + FIXED_FIELDS[kind]
        if len(body) < calcsize(fields):
            raise _too_short(kind)
        return unpack_from(fields, body), body[calcsize(fields) :]

    def _comment(self, options: bytes) -> str | None:
        comments = [value for code, value in self._options(options) if code == COMMENT]
        return b"\n".join(comments).decode(errors="replace") if comments else None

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


def _too_short(kind: int) -> CaptureError:
    return CaptureError(f"corrupt pcapng block: too short for its type, {kind:#x}")


def _undescribed(index: int) -> CaptureError:
    return CaptureError(f"corrupt pcapng block: its interface, {index}, has not been described")


def _bad_size(size: int) -> CaptureError:
    if size > MAX_BLOCK_SIZE:
        return CaptureError(f"a block of {size} bytes is past the limit of {MAX_BLOCK_SIZE}")
    return CaptureError(f"corrupt pcapng block: no block can be {size} bytes long")


class Pcapng(Container):
    def __init__(self, stream: Stream) -> None:
        super().__init__()
        if len(stream.peek(MIN_SECTION_HEADER_SIZE)) < MIN_SECTION_HEADER_SIZE:
            raise CaptureError(f"the file ends inside its pcapng header, after {len(stream.data)} bytes")
        self.section = Section("<", 0)  # enough to recognise the first section header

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
