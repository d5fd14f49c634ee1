"""Reading one capture file as decoded frames, and `ibwire.write`."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, NamedTuple

from ibwire.capture.analysis_fields import NO_ANALYSIS, Analysis
from ibwire.capture.frames import Frame
from ibwire.capture.limits import MAX_FOUND_PORTS, MAX_RECOGNIZED, PORT_LOOKAHEAD_FRAMES
from ibwire.capture.reader import Bookmark, Reader, open_capture
from ibwire.capture.recognition import Layout, Recognizer, Storage, find_layout
from ibwire.capture.record import Record
from ibwire.capture.stream import SecondReader
from ibwire.capture.writer import write_records
from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.packet import Header, Packet
from ibwire.errors import CaptureError, CaptureWarning, EncodeError, TruncatedCaptureError
from ibwire.headers.storage.common import FIRST_SENDS
from ibwire.headers.udp_ports import add_bth, detect_roce_port, may_be_roce
from ibwire.style import to_valid_text

if TYPE_CHECKING:
    from ibwire.filters import Filter

File = str | os.PathLike[str] | BinaryIO

# Importing NumPy and Polars takes as long as decoding about this many frames, so a job starts without them.
FRAMES_BEFORE_TABLES = 4000
# The number of frames in a file is estimated from so many, and from the bytes that pcap adds to each.
_SAMPLE_FRAMES, _RECORD_OVERHEAD = 100, 16

_DEFAULT_GAP_NS = 1000


def parse_filter(text: str) -> Filter | None:
    """Parse a display filter, or return None for empty text."""
    if not text:
        return None
    from ibwire.filters import Filter

    return Filter(text)


def list_filter_names(display_filter: Filter | None) -> Iterable[str]:
    return display_filter.names if display_filter else ()


class FileStart(NamedTuple):
    """The frame count and the first and last timestamps of the files that precede one file of a capture."""

    frames: int = 0
    first_ns: int | None = None
    previous_ns: int | None = None


class Recognition(NamedTuple):
    """How the storage protocols of a file's frames are recognised, with those of the files around it."""

    recognizer: Recognizer
    # The frames in the tap's earlier files.
    before: int = 0
    # The tap's later files, into which it may have to read ahead.
    later: Iterable[File] = ()
    # False if the recogniser is to answer from what it has seen.
    reads_ahead: bool = True


class FrameReader:
    """Reads one capture file as decoded frames, and keeps the position from which `read_tables` can continue."""

    def __init__(
        self,
        reader: Reader,
        udp_ports: Iterable[int] = (),
        start: FileStart | None = None,
        recognition: Recognition | None = None,
        again: Callable[[], Any] | None = None,
    ) -> None:
        """`again` returns a source with the same bytes as the reader's, if they can be read twice."""
        self.reader, self.udp_ports, self.start = reader, tuple(udp_ports), start or FileStart()
        self.recognition = recognition or Recognition(Recognizer())
        self._again = again if self.recognition.reads_ahead else None
        # By the function that reads a file: a second reading of this file and the later ones, for the recogniser.
        self._readings: dict[object, Generator[bool, None, None]] = {}
        # The frames of the tap that a second reading has passed.
        self._read_twice = 0
        self.found_ports: tuple[int, ...] = ()
        self.analysis = NO_ANALYSIS
        # The number of the frame after which to stop, if not the file's last.
        self.last: int | None = None
        # The number of the first frame that may start another search for a good ICRC.
        self.next_lookahead = 0
        self.name = to_valid_text(reader.name)
        # The frames read from this file so far, and the first and the latest timestamp among them.
        self.count = 0
        self.own_first_ns: int | None = None
        self.own_last_ns: int | None = None

    @property
    def first_ns(self) -> int | None:
        """The first timestamp of the whole capture, earlier files included."""
        return self.own_first_ns if self.start.first_ns is None else self.start.first_ns

    @property
    def previous_ns(self) -> int | None:
        """The latest timestamp read so far, earlier files included."""
        return self.start.previous_ns if self.own_last_ns is None else self.own_last_ns

    def frames(self, limit: int | None = None) -> Iterator[Frame]:
        before, name = self.start.frames, self.name
        first_ns, previous_ns = self.first_ns, self.previous_ns
        if self.last is not None:
            limit = min(self.last - self.count, self.last if limit is None else limit)
        for record in self.reader.records(limit):
            self.count, time_ns = record.number, record.time_ns
            if time_ns is not None and self.own_first_ns is None:
                self.own_first_ns = time_ns
                first_ns, previous_ns = self.first_ns, time_ns if previous_ns is None else previous_ns
            if before:
                record = record._replace(number=before + record.number)
            frame = Frame(record, first_ns, previous_ns, self.udp_ports, name, self.analysis)
            if add_bth((packet := frame.packet)._stack) and self._find_ports(packet):
                frame = Frame(record, first_ns, previous_ns, self.udp_ports, name, self.analysis)
                packet = frame.packet
            layout = find_layout(packet._stack)
            may_be_storage = layout and (record.data[layout.opcode.start] in FIRST_SENDS or layout.is_cm)
            if layout and may_be_storage and (storage := self._find_storage(packet, layout)):
                frame = Frame(record, first_ns, previous_ns, self.udp_ports, name, self.analysis, storage)
            if time_ns is not None:
                self.own_last_ns = previous_ns = time_ns
            yield frame

    def first_frames(self) -> Iterator[Frame]:
        """Yield the frames to decode one at a time: all of a small capture, and few of one that will need tables."""
        size = 1
        for frame in self.frames(_SAMPLE_FRAMES):
            size += len(frame.data) + _RECORD_OVERHEAD
            yield frame
        expected, left = self.count * (self.reader.size or 0) // size, FRAMES_BEFORE_TABLES - self.recognition.before
        if self.count == _SAMPLE_FRAMES < left and min(expected, self.last or expected) <= left:
            yield from self.frames(left - self.count)

    def has_more(self) -> bool:
        """Return whether another frame is to be read. On a pipe, this waits for it."""
        return self.count != self.last and self.reader.has_more()

    def add_ports(self, ports: Iterable[int]) -> None:
        """Read these UDP ports as RoCE v2 from here on."""
        new = tuple(sorted(ports))[: MAX_FOUND_PORTS - len(self.found_ports)]
        self.found_ports, self.udp_ports = self.found_ports + new, self.udp_ports + new

    def _find_storage(self, packet: DecodedPacket, layout: Layout) -> str | None:
        """Give the recogniser the frame that was just read, and return the frame's storage protocol."""
        data, recognizer = packet._source[0], self.recognition.recognizer
        number = self.recognition.before + self.count
        if is_new := number > recognizer.position:
            recognizer.position = number
        if layout.is_cm:
            if is_new:
                recognizer.feed_cm(number, packet, layout)
            return recognizer.get_cm_protocol(number)
        if not (shapes := layout.find_shapes(data)) and recognizer.is_idle and not recognizer.overrides:
            return None
        key = layout, layout.read_key(data), shapes
        if is_new and key in recognizer.answers:
            return recognizer.answers[key]
        flow = layout.read_flow(data)
        if is_new:
            recognizer.feed_send(number, packet, flow, shapes)
        if shapes:
            self.read_ahead(_read_new_frames, partial(recognizer.is_decided, flow, number))
        found = next(
            (name for start, stop, name in recognizer.list_spans(flow, shapes) if start <= number < stop), None
        )
        if (
            number == recognizer.position
            and recognizer.ignores(flow, shapes)
            and len(recognizer.answers) < MAX_RECOGNIZED
        ):
            recognizer.answers[key] = found
        return found

    def read_ahead(self, read: Callable[[FrameReader], Iterable[object]], is_done: Callable[[], bool]) -> None:
        """Let the recogniser see later frames, by `read`, until `is_done`. A pipe cannot be read ahead."""
        if not self._again or is_done():
            return
        source, (recognizer, before, later, _) = self._again(), self.recognition
        # A second reading that is behind this one skips to it, unless the recogniser has yet to see frames on the way.
        bookmark = self.reader.mark() if isinstance(source, str | os.PathLike) and self.reader.is_in_batches else None
        if bookmark and self._read_twice < before + bookmark.frames <= recognizer.position:
            self.close()
            self._readings = {read: self._read_again(read, chain([source], later), bookmark)}
        elif read not in self._readings:
            self._readings[read] = self._read_again(read, chain([source], later), None)
        while next(self._readings[read], False) and not is_done():
            pass

    def _read_again(
        self, read: Callable[[FrameReader], Iterable[object]], sources: Iterable[File], bookmark: Bookmark | None
    ) -> Generator[bool, None, None]:
        place = self.recognition._replace(reads_ahead=False)
        for source in sources:
            # The first reading reports any damage when it gets there.
            with suppress(CaptureError), open_frame_reader(source, self.udp_ports, recognition=place) as file:
                try:
                    if bookmark:
                        file.count = bookmark.frames
                        file.reader.resume(bookmark)
                    for _ in read(file):
                        self._read_twice = place.before + file.count
                        yield True
                finally:
                    place = place._replace(before=place.before + file.count)
            bookmark = None
        self._read_twice = sys.maxsize

    def close(self) -> None:
        for reading in self._readings.values():
            reading.close()

    def _find_ports(self, datagram: DecodedPacket) -> bool:
        """Return whether a good ICRC on this UDP datagram, or one soon after it, adds a RoCE port."""
        ports = {detect_roce_port(datagram)}
        is_file = self.reader.size is not None
        if ports == {None} and is_file and self.count >= self.next_lookahead and may_be_roce(datagram):
            self.next_lookahead = self.count + PORT_LOOKAHEAD_FRAMES
            ahead = self.reader.peek(PORT_LOOKAHEAD_FRAMES)
            ports = {detect_roce_port(decode(each.data, each.link, udp_ports=self.udp_ports)) for each in ahead}
        self.add_ports(found := [port for port in ports if port is not None])
        return bool(found)


def _read_new_frames(file: FrameReader) -> Iterator[None]:
    """Read the frames of a file that its recogniser has not seen."""
    recognizer, before, _, _ = file.recognition
    for record in file.reader.records(max(0, recognizer.position - before)):
        file.count = record.number
    for _ in file.frames():
        recognizer.position = max(recognizer.position, before + file.count)
        yield None


@contextmanager
def open_frame_reader(
    source: File,
    udp_ports: Iterable[int] = (),
    before_wait: Callable[[], object] | None = None,
    *,
    name: str | None = None,
    start: FileStart | None = None,
    recognition: Recognition | None = None,
) -> Iterator[FrameReader]:
    """Open a capture as a `FrameReader`."""
    if not isinstance(source, str | os.PathLike) and not hasattr(source, "read"):
        raise TypeError(f"a capture is one path or a binary file such as io.BytesIO, not {type(source).__name__}")
    with open_capture(source, before_wait=before_wait, name=name) as reader:
        again = None if reader.size is None else partial(_open_again, source, reader)
        with closing(FrameReader(reader, udp_ports, start, recognition, again)) as file:
            yield file


def _open_again(source: File, reader: Reader) -> Any:
    return source if isinstance(source, str | os.PathLike) else SecondReader(source, source.tell() - reader.bytes_read)


def read_frames(
    source: File,
    udp_ports: Iterable[int] = (),
    *,
    name: str | None = None,
    analysis: Analysis = NO_ANALYSIS,
    storage: Storage = None,
) -> Iterator[Frame]:
    """Yield the frames of a capture, with a warning if its last record is cut short."""
    try:
        with open_frame_reader(source, udp_ports, name=name, recognition=Recognition(Recognizer(storage))) as reader:
            reader.analysis = analysis
            yield from reader.frames()
    except TruncatedCaptureError as error:
        warnings.warn(str(error), CaptureWarning, stacklevel=3)


Writable = Packet | Header | Frame | tuple[int, Packet]


def write(target: File, packets: Iterable[Writable], *, format: Literal["pcap", "pcapng"] | None = None) -> int:
    """Write packets, frames or `(time_ns, packet)` pairs, and return how many there were.

    A packet with no time comes a microsecond after the one before. The format follows the name's suffix
    unless given. The file appears whole or not at all.
    """
    return write_records(target, _to_records([packets] if isinstance(packets, Packet) else packets), format=format)


def _to_records(items: Iterable[Writable]) -> Iterator[Record]:
    time_ns = -_DEFAULT_GAP_NS
    for number, item in enumerate(items, 1):
        match item:
            case Frame():
                time_ns = item.time_ns or 0
                yield item._record
                continue
            case (int(time_ns), Packet() as packet):
                pass
            case Packet() | Header():
                time_ns, packet = (time_ns + _DEFAULT_GAP_NS, item if isinstance(item, Packet) else Packet([item]))
            case bytes():
                raise EncodeError(f"item {number} is bytes, whose link is unknown: write decode(data, link)")
            case _:
                raise EncodeError(f"item {number} is not a packet, a frame or a (time_ns, packet) pair: {item!r}")
        # A built packet would be encoded again to be measured.
        data = bytes(packet)
        yield Record(
            number, time_ns, data, packet.wire_length if isinstance(packet, DecodedPacket) else len(data), packet.link
        )
