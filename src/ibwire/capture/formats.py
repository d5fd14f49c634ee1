"""Recognises a capture's format by its content, and reads on into any files that `cat` has joined to it."""

from collections.abc import Iterator

from ibwire.capture import erf, lookalikes, pcap, pcapng
from ibwire.capture.compression import COMPRESSIONS
from ibwire.capture.container import Container, NextFileError
from ibwire.capture.limits import MAX_COMPRESSION_LAYERS
from ibwire.capture.messages import located
from ibwire.capture.metadata import Metadata
from ibwire.capture.record import Record
from ibwire.capture.stream import Stream
from ibwire.errors import CaptureError

_MAGIC_SIZE = 4


def decompress(stream: Stream) -> Stream:
    """Return what is inside every layer of compression."""
    for _ in range(MAX_COMPRESSION_LAYERS + 1):
        start = stream.peek(_MAGIC_SIZE)
        compression = next((each for each in COMPRESSIONS if start.startswith(each.magic)), None)
        if compression is None:
            return stream
        stream = Stream(compression.decompress(stream.drain()))
    raise CaptureError(f"compression is nested past the limit of {MAX_COMPRESSION_LAYERS} layers")


def starts_like_a_capture(stream: Stream) -> bool:
    """Return whether these bytes are a capture, even one that is damaged or in a format that is not read."""
    start = stream.peek(_MAGIC_SIZE)
    return start.startswith((*pcap.MAGIC, pcapng.MAGIC)) or lookalikes.is_foreign_capture(start) or erf.is_erf(stream)


class Concatenation:
    """One or more files end to end, with their frames numbered as one capture."""

    def __init__(self, stream: Stream) -> None:
        self.metadata = Metadata()
        self.container = self._open(stream)

    def read(self, stream: Stream) -> Iterator[Record]:
        """Yield the records from `stream.at` on."""
        while True:
            try:
                yield from self.container.read(stream)
                return
            except NextFileError:
                number = self.container.number
            with located(f"frame {number}"):
                is_pcapng = stream.data.startswith(pcapng.MAGIC, stream.at)
                stream.advance(pcapng.MIN_SECTION_HEADER_SIZE if is_pcapng else pcap.FILE_HEADER_SIZE)
                self.container = self._open(stream)
            self.container.number = number

    def _open(self, stream: Stream) -> Container:
        magic = stream.peek(_MAGIC_SIZE)[:_MAGIC_SIZE]
        if magic in pcap.MAGIC:
            return pcap.Pcap(stream)
        if magic == pcapng.MAGIC:
            return pcapng.Pcapng(stream, self.metadata)
        if erf.is_erf(stream):
            return erf.BareErf()
        raise CaptureError(lookalikes.describe(stream.data))
