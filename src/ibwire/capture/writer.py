"""From records to a path or a file object."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import IO, Protocol

from ibwire.capture import pcap, pcapng_encoder
from ibwire.capture.compression import COMPRESSIONS
from ibwire.capture.messages import locate, name_of
from ibwire.capture.metadata import Metadata
from ibwire.capture.output import Inputs, atomic_output, reporting_failure
from ibwire.capture.record import Record
from ibwire.errors import CaptureError


class Encoder(Protocol):
    omitted: set[str]
    """The kinds of thing that it was given and that its format has no place for."""

    def encode(self, record: Record) -> bytes:
        """The record, after any headers that it is the first to need."""

    def finish(self) -> bytes:
        """What the file still lacks to be valid."""


_ENCODERS: dict[str, Callable[[Metadata], Encoder]] = {"pcap": pcap.Encoder, "pcapng": pcapng_encoder.Encoder}


def write_records(
    target: str | os.PathLike[str] | IO[bytes],
    records: Iterable[Record],
    *,
    format: str | None = None,
    inputs: Inputs = (),
    metadata: Metadata | None = None,
    warn: Callable[[str], object] = lambda message: None,
) -> int:
    """Write records as "pcap" or "pcapng", and return how many there were.

    A path's suffixes choose the compression and the default format, as in `out.pcapng.zst`;
    it is written through `atomic_output`. A file object is flushed and left open.
    `metadata` may still be filled while the records are read. `warn` is told what the format had no place for.
    Raises `CaptureError` for a record that the format cannot hold, or if writing fails.
    """
    name = PurePath(os.fspath(target).lower() if isinstance(target, str | os.PathLike) else "")
    compression = next((each for each in COMPRESSIONS if each.suffix == name.suffix), None)
    if format is None:
        suffix = (name.with_suffix("") if compression else name).suffix
        format = "pcapng" if suffix == ".pcapng" else "pcap"
    if format not in _ENCODERS:
        raise CaptureError(f"{name_of(target)}: cannot write format {format!r}, only {' or '.join(_ENCODERS)}")
    count = 0

    def encoded(encoder: Encoder) -> Iterator[bytes]:
        nonlocal count
        for record in records:
            count += 1
            try:
                yield encoder.encode(record)
            except CaptureError as error:
                locate(error, f"{name_of(target)}: frame {count}")
                raise
        yield encoder.finish()
        if encoder.omitted:
            advice = "; pcapng keeps them" * (format == "pcap")
            warn(f"{name_of(target)}: left out the input's {' and '.join(sorted(encoder.omitted))}{advice}")

    chunks = encoded(_ENCODERS[format](metadata or Metadata()))
    if isinstance(target, str | os.PathLike):
        with atomic_output(target, inputs=inputs, writes_capture=True) as file:
            file.writelines(compression.compress(chunks) if compression else chunks)
    else:
        with reporting_failure(target):
            target.writelines(chunks)
            target.flush()
    return count
