"""Writing records to a capture, and output files that appear whole or not at all."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path, PurePath
from typing import IO, TYPE_CHECKING, BinaryIO, Protocol

from ibwire.capture import pcap, pcapng_writer
from ibwire.capture.compression import COMPRESSIONS, Compression
from ibwire.capture.errors import add_location, describe_error, get_file_name
from ibwire.capture.overwriting import Origin, is_earlier_output, mark_output, require_same_start
from ibwire.capture.reader import CAPTURE_NAME, is_capture, is_compressed_or_archive
from ibwire.capture.record import Metadata, Record
from ibwire.errors import CaptureError

if TYPE_CHECKING:
    from ibwire.capture.batch_writer import EncodedRecords, RecordBatch

_LARGE_CHUNK = 256 << 10

# Input files, which an output must never overwrite.
ProtectedFiles = Iterable[str | os.PathLike[str] | IO[bytes]]


@contextmanager
def atomic_output(
    path: str | os.PathLike[str],
    *,
    inputs: ProtectedFiles = (),
    writes_capture: bool = False,
    mode: int = 0o666,
) -> Iterator[BinaryIO]:
    """Open a temporary binary file that replaces `path` if the block ends without an exception.

    A device, a FIFO or an open descriptor such as /dev/stdout is written directly. A new file gets `mode`, less the
    umask, and one that is replaced keeps its own.
    Raises `CaptureError` if `path` is one of `inputs` (paths or open files) by any name; if it is a capture
    and something else is being written; and in place of any `OSError`, which becomes its `__cause__`.
    """
    with report_write_errors(path), _open_output(Path(path), inputs, writes_capture, mode) as file:
        yield file


def refuse_to_replace_capture(path: str | os.PathLike[str]) -> None:
    """Raise `CaptureError` if `path` is an existing capture, as when a shell glob puts one after `--html`.

    A capture's suffix is enough, since the file may be damaged, unreadable or still empty.
    """
    name = os.fspath(path)
    if not os.path.isfile(name):  # noqa: PTH113  # pathlib raises for a name that is too long
        return
    if CAPTURE_NAME.search(os.path.realpath(name)) or is_capture(name):
        raise CaptureError(f"{name}: cannot write: this would replace a capture. Name another file for the output")
    if is_compressed_or_archive(name):
        raise CaptureError(f"{name}: cannot write: this would replace a capture or an archive. Name another file")


@contextmanager
def report_write_errors(target: object) -> Iterator[None]:
    """Convert an `OSError` in the block to a `CaptureError` that says "cannot write"."""
    try:
        yield
    except OSError as error:
        raise CaptureError(f"{get_file_name(target)}: cannot write: {describe_error(error)}") from error


def _open_output(
    path: Path, inputs: ProtectedFiles, writes_capture: bool, mode: int
) -> AbstractContextManager[BinaryIO]:
    try:
        existing = path.stat()
    except FileNotFoundError:
        return _open_replacement(path.resolve(), mode, is_new=True)
    is_regular = stat.S_ISREG(existing.st_mode)
    if is_regular:
        _refuse_to_replace_input(path, existing, inputs)
    if not writes_capture:
        refuse_to_replace_capture(path)
    if (descriptor := _find_descriptor(path)) is not None:
        # Opening it afresh would empty a file that the shell opened with `>>`.
        return os.fdopen(descriptor, "wb", closefd=False)
    return _open_replacement(path.resolve(), existing.st_mode & 0o777, is_new=False) if is_regular else path.open("wb")


def _refuse_to_replace_input(path: Path, existing: os.stat_result, inputs: ProtectedFiles) -> None:
    for source in inputs:
        with suppress(OSError):  # what is not on disk cannot be overwritten
            status = Path(source).stat() if isinstance(source, str | os.PathLike) else os.fstat(source.fileno())
            if os.path.samestat(existing, status):
                raise CaptureError(f"{path}: cannot write: it is also the input, {get_file_name(source)}")


def _find_descriptor(path: Path) -> int | None:
    """Return the file descriptor that a path names (1 for /dev/stdout, N for /dev/fd/N), or None.

    The path must exist, so that its symbolic links cannot loop.
    """
    descriptors = Path("/dev/fd").resolve()
    while not (path.name.isdigit() and path.parent.resolve() == descriptors):
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    return int(path.name)


@contextmanager
def _open_replacement(path: Path, mode: int, *, is_new: bool) -> Iterator[BinaryIO]:
    temporary = path.with_name(f".ibwire-{os.urandom(8).hex()}.part")
    try:
        with open(temporary, "xb", opener=partial(os.open, mode=mode)) as file:
            if not is_new:
                temporary.chmod(mode)  # whatever the umask
            yield file
        temporary.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise


class Encoder(Protocol):
    """Encodes records in one capture format."""

    omitted: set[str]
    """What the format could not store, such as "comments"."""

    def encode(self, record: Record) -> bytes:
        """Return the encoded record, after any headers that must precede it."""

    def finish(self) -> bytes:
        """Return the bytes that complete the file."""


_ENCODERS: dict[str, Callable[[Metadata], Encoder]] = {"pcap": pcap.PcapEncoder, "pcapng": pcapng_writer.PcapngEncoder}


def split_suffixes(target: object) -> tuple[str, Compression | None]:
    """Return the suffix of a path, without that of its compression, and that compression."""
    name = PurePath(os.fspath(target).lower() if isinstance(target, str | os.PathLike) else "")
    compression = next((each for each in COMPRESSIONS if each.suffix == name.suffix), None)
    return (name.with_suffix("") if compression else name).suffix, compression


def write_records(
    target: str | os.PathLike[str] | IO[bytes],
    records: Iterable["Record | RecordBatch"],
    *,
    format: str | None = None,
    inputs: ProtectedFiles = (),
    metadata: Metadata | None = None,
    warn: Callable[[str], object] = lambda message: None,
    origin: Origin | None = None,
    overwrites: bool = True,
) -> int:
    """Write records as "pcap" or "pcapng", and return how many there were.

    A path's suffixes choose the compression and the default format, as in `out.pcapng.zst`;
    it is written by `write_file`. A file object is flushed and left open.
    `metadata` may still be filled while the records are read. `warn` is told what the format could not store.
    Raises `CaptureError` for a record that the format cannot hold, or if writing fails.
    """
    suffix, compression = split_suffixes(target)
    format = format or ("pcapng" if suffix == ".pcapng" else "pcap")
    if format not in _ENCODERS:
        raise CaptureError(f"{get_file_name(target)}: cannot write format {format!r}, only {' or '.join(_ENCODERS)}")
    count = 0

    def encode_all(encoder: Encoder) -> Iterator[bytes | memoryview]:
        nonlocal count
        for record in _encode_batches(encoder, records):
            if not isinstance(record, Record):
                count += record.number
                yield record.data
                continue
            count += 1
            try:
                yield encoder.encode(record)
            except CaptureError as error:
                add_location(error, f"{get_file_name(target)}: frame {count}")
                raise
        yield encoder.finish()
        if encoder.omitted:
            advice = "; pcapng keeps them" * (format == "pcap")
            warn(f"{get_file_name(target)}: left out the input's {' and '.join(sorted(encoder.omitted))}{advice}")

    chunks = encode_all(_ENCODERS[format](metadata or Metadata()))
    if isinstance(target, str | os.PathLike):
        chunks = compression.compress(chunks) if compression else chunks
        write_file(target, chunks, inputs=inputs, writes_capture=True, origin=origin, overwrites=overwrites)
    else:
        with report_write_errors(target):
            target.writelines(chunks)
            target.flush()
    return count


def _encode_batches(encoder: Encoder, records: Iterable["Record | RecordBatch"]) -> Iterator["Record | EncodedRecords"]:
    for each in records:
        if isinstance(each, Record):
            yield each
        else:
            from ibwire.capture.batch_writer import encode_batch

            yield from encode_batch(encoder, each)


def write_file(
    name: str | os.PathLike[str],
    chunks: Iterable[bytes | memoryview],
    *,
    inputs: ProtectedFiles,
    writes_capture: bool,
    origin: Origin | None,
    overwrites: bool,
) -> None:
    """Write through `atomic_output`. Unless it `overwrites`, lose no file but an earlier output of this `origin`."""
    path = Path(name)
    with atomic_output(name, inputs=inputs, writes_capture=writes_capture) as file:
        if _is_written_directly(path):
            file.writelines(chunks)
            return
        may_lose_file = not overwrites and path.exists() and not (origin and is_earlier_output(path, origin))
        _write_chunks(file, require_same_start(path, chunks) if may_lose_file else chunks)
    if origin:
        mark_output(path, origin)


def _write_chunks(file: BinaryIO, chunks: Iterable[bytes | memoryview]) -> None:
    """Write the chunks. Once they are large, a thread writes them while the next are made."""
    chunks = iter(chunks)
    for chunk in chunks:
        file.write(chunk)
        if len(chunk) >= _LARGE_CHUNK:
            break
    else:
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        pending, gathered, size = pool.submit(file.flush), list[bytes | memoryview](), 0
        for chunk in chunks:
            gathered.append(chunk)
            if (size := size + len(chunk)) >= _LARGE_CHUNK:
                pending.result()
                pending, gathered, size = pool.submit(file.writelines, gathered), [], 0
        pending.result()
    file.writelines(gathered)


def _is_written_directly(path: Path) -> bool:
    """Return whether a path is a device, a FIFO or an open descriptor, which `atomic_output` does not replace."""
    return path.exists() and (not path.is_file() or _find_descriptor(path) is not None)
