"""Streaming compression and decompression: gzip, xz, bzip2 and zstd.

Each library is imported when first needed. Their file classes are not used, because they wait for a full buffer,
which stalls a pipe.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

from ibwire.capture.limits import MAX_DECOMPRESSION_WINDOW
from ibwire.errors import CaptureError, TruncatedCaptureError

# The most bytes that go into or come out of a decompressor in one call. A call that meets damage
# returns nothing, so this also bounds the good bytes that are lost with it.
_STEP_SIZE = 16 << 10

_GZIP_FRAMING = 31  # zlib's `wbits` for a gzip header and trailer


class Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int) -> bytes: ...


class Compressor(Protocol):
    def compress(self, data: bytes | memoryview, /) -> bytes: ...
    def flush(self) -> bytes: ...


class Library(NamedTuple):
    """The classes of one compression library."""

    compressor: Callable[[], Compressor]
    decompressor: Callable[[], Decompressor]
    error: type[Exception]


class Compression(NamedTuple):
    """A compression format: how to recognise it, and how to load its library."""

    name: str
    suffix: str
    magic: tuple[bytes, ...]
    load: Callable[[], Library]

    def compress(self, chunks: Iterable[bytes | memoryview]) -> Iterator[bytes]:
        compressor = self._load_library().compressor()
        yield from map(compressor.compress, chunks)
        yield compressor.flush()

    def decompress(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the decompressed content of every member, each byte as soon as the input determines it.

        An empty chunk, which warns that the next read may block, is passed on.
        """
        library = self._load_library()
        member: Decompressor | None = None
        for data in _split_chunks(chunks):
            if not data:
                yield data
                continue
            while True:
                if member is None:
                    data = data.lstrip(b"\0")  # padding may follow a member
                    if not data:
                        break
                    member = library.decompressor()
                try:
                    content, data = member.decompress(data, _STEP_SIZE), b""
                except library.error as error:
                    raise self._translate_error(error) from error
                if content:
                    yield content
                if member.eof:
                    data, member = member.unused_data, None
                elif not content:
                    break
        if member is not None:
            raise TruncatedCaptureError(f"the capture is cut short: the {self.name} stream ends early")

    def _load_library(self) -> Library:
        try:
            return self.load()
        except ImportError as error:
            raise CaptureError(f"this Python has no {self.name} support: {error}") from error

    def _translate_error(self, error: Exception) -> CaptureError:
        if "memory" in str(error).lower():  # neither lzma nor zstd has a type for this
            limit = MAX_DECOMPRESSION_WINDOW >> 20
            return CaptureError(f"the {self.name} stream needs a window past the limit of {limit} MiB")
        return CaptureError(f"corrupt {self.name} stream: {error}")


def _split_chunks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        for at in range(0, len(chunk) or 1, _STEP_SIZE):
            yield chunk[at : at + _STEP_SIZE]


def _load_gzip() -> Library:
    import zlib

    class GzipDecompressor:
        """Gives zlib the interface of the other decompressors, and delivers all the data before any damage."""

        def __init__(self) -> None:
            self._zlib = zlib.decompressobj(_GZIP_FRAMING)
            self._pending = b""
            self._near_damage = False
            self.eof = False
            self.unused_data = b""

        def decompress(self, data: bytes, max_length: int) -> bytes:
            self._pending += data
            if self._near_damage:
                return self._decompress_bytewise()
            before = self._zlib.copy()
            try:
                content = self._zlib.decompress(self._pending, max_length)
            except zlib.error:
                self._zlib, self._near_damage = before, True
                return self._decompress_bytewise()
            self._pending = self._zlib.unconsumed_tail
            self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
            return content

        def _decompress_bytewise(self) -> bytes:
            content = b""
            while self._pending and not content:
                content, self._pending = self._zlib.decompress(self._pending[:1]), self._pending[1:]
            return content

    return Library(lambda: zlib.compressobj(wbits=_GZIP_FRAMING), GzipDecompressor, zlib.error)


def _load_xz() -> Library:
    import lzma

    return Library(
        lzma.LZMACompressor,
        lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=MAX_DECOMPRESSION_WINDOW),
        lzma.LZMAError,
    )


def _load_bzip2() -> Library:
    import bz2

    return Library(bz2.BZ2Compressor, bz2.BZ2Decompressor, OSError)


def _load_zstd() -> Library:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    window_log = MAX_DECOMPRESSION_WINDOW.bit_length() - 1
    return Library(
        lambda: zstd.ZstdCompressor(options={zstd.CompressionParameter.checksum_flag: True}),
        lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: window_log}),
        zstd.ZstdError,
    )


_ZSTD_SKIPPABLE_MAGIC = tuple(bytes([first]) + b"\x2a\x4d\x18" for first in range(0x50, 0x60))  # from pzstd

COMPRESSIONS = (
    Compression("gzip", ".gz", (b"\x1f\x8b\x08",), _load_gzip),
    Compression("xz", ".xz", (b"\xfd7zX",), _load_xz),
    Compression("bzip2", ".bz2", tuple(b"BZh%d" % level for level in range(1, 10)), _load_bzip2),
    Compression("zstd", ".zst", (b"\x28\xb5\x2f\xfd", *_ZSTD_SKIPPABLE_MAGIC), _load_zstd),
)
