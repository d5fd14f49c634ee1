"""One capture of a comparison: read once into columns of hashes, and again wherever its packets are needed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import NamedTuple, TypeVar

import numpy as np

from ibwire.analysis.diff.changes import ChangeColumns
from ibwire.analysis.diff.flow_columns import read_flow_columns
from ibwire.analysis.diff.hashes import hash_packets
from ibwire.analysis.diff.ignored import Ignored
from ibwire.analysis.diff.packets import PacketColumns
from ibwire.analysis.diff.store import ColumnStore, FrameStore, look_up_in_parts
from ibwire.capture.batch import LINK_CODES
from ibwire.capture.files import FrameReader
from ibwire.capture.links import UNKNOWN
from ibwire.capture.reader import FilePosition
from ibwire.codec.decoder import DecodedPacket
from ibwire.errors import CaptureError
from ibwire.filters import Filter
from ibwire.table.columns import Array, Ints, Records
from ibwire.table.pipeline import read_tables, thread_map
from ibwire.table.selection import apply_filter
from ibwire.table.table import Table

T = TypeVar("T")

# Positions have 32 bits, and the alignment adds those of the two captures.
MAX_FRAMES = 1_000_000_000


class NumberedPacket(NamedTuple):
    number: int
    packet: DecodedPacket


class Hashes(NamedTuple):
    """The columns that say whether packets are alike, from the strictest on."""

    content: Array
    kind_and_payload: Array
    identity: Array


class _IndexedTable(NamedTuple):
    packets: PacketColumns
    columns: dict[str, Array]
    locations: Records
    position: FilePosition | None


class IndexedCapture:
    """The packets of a capture that match a filter, by position from 0. Nothing of them stays in memory."""

    def __init__(self, name: str, ignored: Ignored, files: ExitStack) -> None:
        """`files` closes the temporary files."""
        self._name, self._ignored, self._size = name, ignored, 0
        self._columns, self._frames = ColumnStore(files), FrameStore(name, files)
        self.cut_frames = self.unknown_link_frames = 0

    def __len__(self) -> int:
        return self._size

    def read(self, file: FrameReader, display_filter: Filter | None) -> None:
        """Index the frames of a file. If it is damaged, those before the damage are kept."""

        def read_positions() -> Iterator[tuple[Table, FilePosition | None]]:
            for table in read_tables(file):
                if position := file.reader.locate_batch(table.batch.first_number - file.start.frames):
                    self._frames.keep_open(position)
                yield table, position

        def index(item: tuple[Table, FilePosition | None]) -> _IndexedTable | None:
            if not len(table := apply_filter(item[0], display_filter)):
                return None
            packets = PacketColumns(table, self._ignored)
            columns = hash_packets(packets, self._ignored)
            # Unless they are ignored, PSNs tell similar packets apart by themselves.
            if "bth.psn" in self._ignored.names:
                columns |= read_flow_columns(packets)
            return _IndexedTable(packets, columns, FrameStore.locate(table, packets.frames, columns["faults"]), item[1])

        for packets, columns, locations, position in filter(None, thread_map(index, read_positions())):
            self._size += len(locations)
            if self._size > MAX_FRAMES:
                raise CaptureError(f"{self._name}: diff takes at most {MAX_FRAMES:,} frames; choose some with -Y")
            self._columns.append(columns)
            self._frames.append(packets.frames, locations, position, packets.table.udp_ports)
            self.cut_frames += int(np.count_nonzero(packets.is_cut))
            self.unknown_link_frames += int(np.count_nonzero(packets.link == LINK_CODES[UNKNOWN]))

    def load(self, name: str) -> Array:
        """Return a column of `hash_packets` or, if PSNs are ignored, of `read_flow_columns`."""
        return self._columns.load(name)

    def load_hashes(self) -> Hashes:
        return Hashes(*map(self.load, Hashes._fields))

    def decode(self, positions: Ints) -> Iterator[NumberedPacket]:
        """Yield the packets at some positions."""
        for (locations,) in look_up_in_parts((self._frames, positions)):
            packets = (frame.packet for frame in self._frames.read(locations).frames())
            yield from map(NumberedPacket, locations["number"].tolist(), packets)

    def compare(
        self, own: Ints, other: "IndexedCapture", others: Ints, work: Callable[[ChangeColumns, Ints, Ints], T]
    ) -> Iterator[T]:
        """Compare the packets at `own` with those of `other` at `others`, a part at a time on several threads.

        Yield for each part what `work` makes of its changes and of the frame numbers on both sides.
        """

        def compare_part(locations: list[Records]) -> T:
            a, b = (
                PacketColumns(capture._frames.read(each), self._ignored)
                for capture, each in zip((self, other), locations, strict=True)
            )
            in_a, in_b = locations
            changes = ChangeColumns(a, b, self._ignored, in_a["faults"] != in_b["faults"])
            return work(changes, in_a["number"], in_b["number"])

        return thread_map(compare_part, look_up_in_parts((self._frames, own), (other._frames, others)))
