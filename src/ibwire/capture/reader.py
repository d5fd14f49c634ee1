"""From a path or a file object to records. The content decides the format, never the name."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO

from ibwire.capture import erf, lookalikes, pcap, pcapng
from ibwire.capture.compression import COMPRESSIONS
from ibwire.capture.limits import MAX_COMPRESSION_LAYERS
from ibwire.capture.messages import locate, name_of, reason
from ibwire.capture.record import Record
from ibwire.capture.stream import Stream, read_chunks
from ibwire.errors import CaptureError

_MAGIC_SIZE = 4


def read_records(
    source: str | os.PathLike[str] | IO[bytes], *, before_wait: Callable[[], object] | None = None
) -> Iterator[Record]:
    """Each record of a pcap, pcapng or ERF capture, compressed or not, as soon as its bytes are in.

    A path is opened when the first record is asked for. A file object is left open.
    `before_wait` is called before each read of the source; what it raises passes through.

    Raises `TruncatedCaptureError` if the capture stops inside a record and `CaptureError`
    for any other failure, in both cases after the records that precede it.
    """
    try:
        with _opened(source) as file:
            stream = decompressed(Stream(read_chunks(file, before_wait)))
            yield from _reader_for(stream)(stream)
    except CaptureError as error:
        locate(error, name_of(source))
        raise


def _opened(source: str | os.PathLike[str] | IO[bytes]) -> AbstractContextManager[IO[bytes]]:
    if not isinstance(source, str | os.PathLike):
        return nullcontext(source)
    try:
        return Path(source).open("rb", buffering=0)
    except (OSError, ValueError) as error:
        raise CaptureError(f"cannot read: {reason(error)}") from error


def decompressed(stream: Stream) -> Stream:
    """What is inside every layer of compression."""
    for _ in range(MAX_COMPRESSION_LAYERS + 1):
        start = stream.peek(_MAGIC_SIZE)
        compression = next((each for each in COMPRESSIONS if start.startswith(each.magic)), None)
        if compression is None:
            return stream
        stream = Stream(compression.decompress(stream.drain()))
    raise CaptureError(f"compression is nested past the limit of {MAX_COMPRESSION_LAYERS} layers")


def _reader_for(stream: Stream) -> Callable[[Stream], Iterator[Record]]:
    magic = stream.peek(_MAGIC_SIZE)[:_MAGIC_SIZE]
    if magic in pcap.MAGIC:
        return pcap.read
    if magic == pcapng.MAGIC:
        return pcapng.read
    if erf.is_erf(stream):
        return erf.read
    raise CaptureError(lookalikes.describe(stream.data))
