"""Reads any frame of a capture by its number, without NumPy. `table.indexing` writes the index."""

import os
from bisect import bisect_right
from operator import attrgetter
from typing import NamedTuple

from ibwire.capture.analysis_fields import NO_ANALYSIS, Analysis
from ibwire.capture.errors import describe_error, locate_errors
from ibwire.capture.frames import Frame
from ibwire.capture.recognition import PROTOCOLS
from ibwire.capture.record import Record
from ibwire.errors import CaptureError

# So many of a part's first bytes are kept, to tell that the file is still the same. They have a timestamp.
SAMPLE_SIZE = 64


class StoredColumn(NamedTuple):
    """A number for each frame, stored as its difference from the least, in `width` bytes. That may be 0."""

    offset: int
    width: int
    least: int


class Extent(NamedTuple):
    """Some bytes of an open file."""

    descriptor: int
    offset: int
    size: int


class Part(NamedTuple):
    """The index of one table of frames."""

    first_number: int
    frames: int
    # In the capture or, if that does not have them as they are, in the index's file.
    data: Extent
    sample: bytes
    comments: Extent
    # Those of a `Batch`, and `previous_times`, `storage`, `comment_starts` and `comment_sizes`, which is -1 for none.
    columns: dict[str, StoredColumn]
    links: tuple[str, ...]
    first_ns: int | None
    udp_ports: tuple[int, ...]


class FrameIndex:
    """The frames of one capture that have been indexed so far.

    It holds only descriptors and offsets, so a forked process that is sent the parts can read the frames too.
    """

    def __init__(self, name: str, capture_descriptor: int, descriptor: int) -> None:
        """`descriptor` is that of the index's own file."""
        self.name, self.capture_descriptor, self.descriptor = name, capture_descriptor, descriptor
        self.parts: list[Part] = []

    def __len__(self) -> int:
        return self.parts[-1].first_number + self.parts[-1].frames - 1 if self.parts else 0

    def find_part(self, number: int) -> int:
        """Return the place in `parts` of the one that has a frame."""
        return bisect_right(self.parts, number, key=attrgetter("first_number")) - 1

    def read_frame(self, number: int, analysis: Analysis = NO_ANALYSIS) -> Frame:
        """Return a frame as `ibwire.read` gives it. Raises `CaptureError` if the file no longer has it."""
        if not 1 <= number <= len(self):
            raise IndexError(number)
        part = self.parts[self.find_part(number)]
        row = number - part.first_number
        own = {
            name: least + (int.from_bytes(os.pread(self.descriptor, width, at + row * width), "little") if width else 0)
            for name, (at, width, least) in part.columns.items()
        }
        comment = None
        if own["comment_sizes"] >= 0:
            comment = _read(part.comments, own["comment_starts"], own["comment_sizes"]).decode()
        record = Record(
            number,
            own["times_ns"] if own["has_time"] else None,
            self.read_data(part, own["starts"], own["sizes"]),
            own["wire_lengths"],
            part.links[own["links"]],
            own["interfaces"],
            comment,
            own["drops"],
            own["flags"],
        )
        storage = PROTOCOLS[own["storage"]]
        return Frame(record, part.first_ns, own["previous_times"], part.udp_ports, self.name, analysis, storage)

    def read_data(self, part: Part, start: int, size: int) -> bytes:
        """Return some of a part's bytes. Raises `CaptureError` if the file has been cut or written over."""
        with locate_errors(self.name):
            try:
                data, sample = _read(part.data, start, size), _read(part.data, 0, len(part.sample))
            except OSError as error:
                raise CaptureError(f"cannot read: {describe_error(error)}") from error
            if len(data) < size or sample != part.sample:
                raise CaptureError("the file has changed since it was read; open it again")
        return data


def _read(extent: Extent, start: int, size: int) -> bytes:
    return os.pread(extent.descriptor, size, extent.offset + start)
