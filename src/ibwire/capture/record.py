"""What a capture file holds: records, which are packets not yet decoded, and metadata."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ibwire.capture.limits import MAX_METADATA_SIZE

NS_PER_SECOND = 1_000_000_000
MIN_TIME_NS, MAX_TIME_NS = -(1 << 63), (1 << 63) - 1  # what a column can hold: the years 1677 to 2262
MAX_DROPS = (1 << 32) - 1  # for one frame; a larger count means "unknown" to the tools that write one

FCS_LENGTH_SHIFT = 5
FCS_LENGTH = 0xF << FCS_LENGTH_SHIFT  # in bytes; 0 if the file does not say that the frame ends in an FCS
HAS_FCS = 4 << FCS_LENGTH_SHIFT  # the flags of a frame that ends in Ethernet's 4-byte FCS
CRC_ERROR = 1 << 24


class Record(NamedTuple):
    """One captured packet's bytes, with its timestamp and the other facts that the file gives."""

    number: int
    """The frame number, from 1 as in Wireshark."""
    time_ns: int | None
    """Nanoseconds since 1970; None if the file gives no time, or one that does not fit in 64 bits."""
    data: bytes
    """The packet alone, without ERF header or padding."""
    wire_length: int
    """Bytes on the wire: more than `len(data)` if the packet was truncated, and never less."""
    link: str
    """The link type of `data`: a name from `links`."""
    interface: int = 0
    """The pcapng interface, or the ERF capture port."""
    comment: str | None = None
    drops: int = 0
    """How many packets the sniffer dropped between the frame before and this one."""
    flags: int = 0
    """Bits as in pcapng's `epb_flags`, such as `FCS_LENGTH` and `CRC_ERROR`."""


# The readers call `new_tuple(Record, fields)`: it takes half the time of `Record(*fields)`.
new_tuple = tuple.__new__


# pcapng options as (code, value), little-endian and with times in nanoseconds.
Options = list[tuple[int, bytes]]
COMMENT = 1  # the code of that option in every block


class Statistics(NamedTuple):
    """An interface's last pcapng statistics block."""

    time_ns: int
    drops: int | None
    """Packets dropped by the interface and the operating system since the capture began."""
    options: Options


@dataclass
class Metadata:
    """What a capture file records besides its frames: comments, interface names and drop counts.

    It is filled in as the file is read. Each mapping is keyed by interface number.
    """

    sections: list[Options] = field(default_factory=list)
    interfaces: dict[int, Options] = field(default_factory=dict)
    statistics: dict[int, Statistics] = field(default_factory=dict)
    frame_drops: Counter[int] = field(default_factory=Counter)
    """The sum of `Record.drops`."""
    unknown_link_types: set[int] = field(default_factory=set)
    size: int = 0
    """The bytes of all options read so far. Options past `MAX_METADATA_SIZE` are not kept."""

    def limit_options(self, options: Options) -> Options:
        """Count the options against the size limit, and return them, or an empty list once past it."""
        self.size += sum(4 + len(value) for _, value in options)
        return options if self.size <= MAX_METADATA_SIZE else []

    def merge(self, later: "Metadata") -> None:
        """Add what a later file records. Of the two files' statistics, only the totals of drops are kept."""
        self.frame_drops, self.statistics = self._count_drops() + later._count_drops(), {}
        self.sections += [each for each in later.sections if each not in self.sections and self.limit_options(each)]
        self.interfaces = later.interfaces | self.interfaces

    def _count_drops(self) -> Counter[int]:
        totals = {number: each.drops for number, each in self.statistics.items() if each.drops is not None}
        # Statistics blocks and per-frame counts cover the same packets, and either may be missing.
        return Counter(totals) | self.frame_drops

    @property
    def has_comments(self) -> bool:
        blocks = [*self.sections, *self.interfaces.values(), *(each.options for each in self.statistics.values())]
        return any(code == COMMENT for options in blocks for code, _ in options)

    @property
    def drops(self) -> int | None:
        """How many packets the sniffer dropped in all, or None if the file does not say."""
        is_known = self.frame_drops or any(each.drops is not None for each in self.statistics.values())
        return self._count_drops().total() if is_known else None
