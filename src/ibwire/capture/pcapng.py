"""The layout of pcapng (draft-ietf-opsawg-pcapng): block types, fixed fields and option codes.

A file is blocks, in sections that each have a byte order and interfaces. A block is:
type:32  length:32  fixed fields  packet, if any, padded to 4 bytes  options  length:32
"""

import re
from typing import Any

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
# These blocks hold no packet, but Wireshark numbers them: journal entries, Sysdig events and custom blocks.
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
# Options that need no byte swapping: comments, names, addresses, the filter, hardware and software.
SECTION_TEXT_OPTIONS = range(1, 5)
INTERFACE_TEXT_OPTIONS = (*range(1, 8), 11, 12, 15)
UNKNOWN_COUNT = (1 << 64) - 1

# A pcapng interface has one link type. For records with several on one interface, the writer adds an
# interface with this description, and the reader maps it back to the original number.
EXTRA_INTERFACE = b"ibwire: more of interface %d"
EXTRA_INTERFACE_PATTERN = re.compile(EXTRA_INTERFACE.replace(b"%d", rb"(\d{1,5})"))


def split_time(time_ns: Any) -> tuple[Any, Any]:
    """Return the high and low words of a timestamp, or of an array of them."""
    return time_ns >> 32 & 0xFFFFFFFF, time_ns & 0xFFFFFFFF
