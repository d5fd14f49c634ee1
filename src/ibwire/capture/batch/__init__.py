"""`Batch`: many frames of a capture as NumPy arrays.

`formats` parses the common records of a buffer all at once. `reader` passes rare or damaged records to the
record-by-record parsers, so that errors are worded in one place.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ibwire.bulk import Integers
from ibwire.capture.links import ERF, ERF_TYPES, LINK_TYPES, UNKNOWN
from ibwire.capture.record import MAX_TIME_NS, MIN_TIME_NS, Record

Mask = NDArray[np.bool_]

LINKS = tuple(sorted({*LINK_TYPES.values(), *ERF_TYPES.values(), UNKNOWN} - {ERF}))
LINK_CODES = {link: code for code, link in enumerate(LINKS)}
COLUMNS = ("starts", "sizes", "wire_lengths", "times_ns", "has_time", "links", "interfaces", "drops", "flags")


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Batch:
    """One or more consecutive frames in one buffer, with an array for each field of `Record`."""

    data: bytes | memoryview
    """The buffer. It does not change while any thread refers to it."""
    first_number: int
    starts: Integers
    """The offset of each packet in `data`, after any ERF header."""
    sizes: Integers
    """The captured lengths in bytes."""
    wire_lengths: Integers
    times_ns: Integers
    """0 where `has_time` is false."""
    has_time: Mask
    links: NDArray[np.uint8]
    """Indices into `LINKS`."""
    interfaces: Integers
    drops: Integers
    flags: Integers
    comments: dict[int, str]
    """The pcapng comments, keyed by row."""

    @classmethod
    def of(cls, records: Iterable[Record]) -> "Batch":
        """Copy records into a new batch, numbered from the first record's number."""
        fields = list(zip(*records, strict=True))
        if not fields:
            raise ValueError("a batch is never empty")
        numbers, times, packets, wire_lengths, links, interfaces, comments, drops, flags = fields
        if unknown := set(links) - set(LINKS):
            raise ValueError(f"no capture has the link {min(unknown)!r}, only {', '.join(LINKS)}")
        sizes = np.fromiter(map(len, packets), np.int64)
        has_time = [time is not None and MIN_TIME_NS <= time <= MAX_TIME_NS for time in times]
        return cls(
            data=b"".join(packets),
            first_number=numbers[0],
            starts=sizes.cumsum() - sizes,
            sizes=sizes,
            wire_lengths=np.array(wire_lengths, np.int64),
            times_ns=np.array([time if fits else 0 for time, fits in zip(times, has_time, strict=True)], np.int64),
            has_time=np.array(has_time),
            links=np.array([LINK_CODES[link] for link in links], np.uint8),
            interfaces=np.array(interfaces, np.int64),
            drops=np.array(drops, np.int64),
            flags=np.array(flags, np.int64),
            comments={row: comment for row, comment in enumerate(comments) if comment is not None},
        )

    def __len__(self) -> int:
        return len(self.starts)

    def __repr__(self) -> str:
        return f"<Batch of frames {self.first_number} to {self.first_number + len(self) - 1}>"

    def record(self, row: int) -> Record:
        row = range(len(self))[row]
        start = self.starts.item(row)
        return Record(
            number=self.first_number + row,
            time_ns=self.times_ns.item(row) if self.has_time[row] else None,
            data=bytes(self.data[start : start + self.sizes.item(row)]),
            wire_length=self.wire_lengths.item(row),
            link=LINKS[self.links.item(row)],
            interface=self.interfaces.item(row),
            comment=self.comments.get(row),
            drops=self.drops.item(row),
            flags=self.flags.item(row),
        )

    def count_drops(self) -> Counter[int]:
        """Return the sum of `drops` for each interface that has any."""
        counts, rows = Counter[int](), np.flatnonzero(self.drops)
        for interface, drops in zip(self.interfaces[rows].tolist(), self.drops[rows].tolist(), strict=True):
            counts[interface] += drops
        return counts

    def copy(self, start: int, stop: int) -> "Batch":
        """Return some rows as a batch with memory of its own, which keeps no read buffer in use."""
        columns = {name: getattr(self, name)[start:stop].copy() for name in COLUMNS}
        low, high = int(columns["starts"].min()), int((columns["starts"] + columns["sizes"]).max())
        columns["starts"] -= low
        comments = {row - start: comment for row, comment in self.comments.items() if start <= row < stop}
        return Batch(bytes(self.data[low:high]), self.first_number + start, comments=comments, **columns)

    def head(self, count: int) -> "Batch":
        """Return a batch of the first `count` frames, or of all if there are fewer."""
        if count < 1:
            raise ValueError("a batch is never empty")
        comments = {row: comment for row, comment in self.comments.items() if row < count}
        return replace(self, comments=comments, **{name: getattr(self, name)[:count] for name in COLUMNS})

    def skip(self, count: int) -> "Batch":
        """Return a batch of the frames after the first `count`, which must not be all."""
        comments = {row - count: comment for row, comment in self.comments.items() if row >= count}
        columns = {name: getattr(self, name)[count:] for name in COLUMNS}
        return replace(self, first_number=self.first_number + count, comments=comments, **columns)
