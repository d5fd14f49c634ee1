"""One packet as a container holds it."""

from typing import NamedTuple

NS_PER_SECOND = 1_000_000_000
MIN_TIME_NS, MAX_TIME_NS = -(1 << 63), (1 << 63) - 1  # what a column can hold: the years 1677 to 2262
MAX_DROPS = (1 << 32) - 1  # for one frame; a larger count means "unknown" to the tools that write one

FCS_LENGTH_SHIFT = 5
FCS_LENGTH = 0xF << FCS_LENGTH_SHIFT  # in bytes; 0 if the file does not say that the frame ends in an FCS
HAS_FCS = 4 << FCS_LENGTH_SHIFT  # Ethernet's
CRC_ERROR = 1 << 24


class Record(NamedTuple):
    """A packet's bytes, and what the container says about them."""

    number: int
    """From 1, as Wireshark numbers frames."""
    time_ns: int | None
    """Since the Unix epoch; None if the container gives no time, or one that does not fit in 64 bits."""
    data: bytes
    """The packet alone, without ERF header or padding."""
    wire_length: int
    """More than `len(data)` if the packet was cut, and never less."""
    link: str
    """What `data` starts with: a name from `links`."""
    interface: int = 0
    """The pcapng interface, or else the ERF capture port."""
    comment: str | None = None
    drops: int = 0
    """How many packets the sniffer dropped between the frame before and this one."""
    flags: int = 0
    """In the layout of pcapng's `epb_flags`, which has `FCS_LENGTH` and `CRC_ERROR`."""


# The readers call `new_tuple(Record, fields)`: it takes half the time of `Record(*fields)`.
new_tuple = tuple.__new__
