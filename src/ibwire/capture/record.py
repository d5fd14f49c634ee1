"""One packet as a container holds it."""

from typing import NamedTuple

NS_PER_SECOND = 1_000_000_000
MIN_TIME_NS, MAX_TIME_NS = -(1 << 63), (1 << 63) - 1  # what a column can hold: the years 1677 to 2262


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


# The readers call `new_tuple(Record, fields)`: it takes half the time of `Record(*fields)`.
new_tuple = tuple.__new__
