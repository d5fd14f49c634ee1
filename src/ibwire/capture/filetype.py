"""Detecting a file's type from its content, choosing its parser, and explaining a file that is no capture."""

import re
from collections.abc import Iterable, Iterator

from ibwire.capture import erf, pcap, pcapng
from ibwire.capture.compression import COMPRESSIONS, Compression
from ibwire.capture.errors import add_location, locate_errors
from ibwire.capture.limits import MAX_COMPRESSION_LAYERS
from ibwire.capture.pcapng_reader import PcapngParser
from ibwire.capture.record import Metadata, Record
from ibwire.capture.stream import FormatParser, NextFileError, Stream
from ibwire.errors import CaptureError

_UNPACK_ADVICE = "unpack it first"
_CONVERT_ADVICE = "convert it with `editcap -F pcapng`"

_UNSUPPORTED_CAPTURES = {
    rb"\x34\xcd\xb2\xa1|\xa1\xb2\xcd\x34": f"a modified pcap; {_CONVERT_ADVICE}",
    rb"snoop\0": f"a snoop capture; {_CONVERT_ADVICE}",
    rb"GMBU": f"a Network Monitor capture; {_CONVERT_ADVICE}",
    rb"\n\r?\n\n[^\n]*\0|\r\n\r\r\r\n": "a pcapng whose line ends were converted; copy it again, as binary",
}
_ARCHIVES = {
    rb"PK\x03\x04": f"a zip archive; {_UNPACK_ADVICE}",
    rb"7z\xbc\xaf": f"a 7-Zip archive; {_UNPACK_ADVICE}",
    rb"Rar!": f"a RAR archive; {_UNPACK_ADVICE}",
    rb".{257}ustar": f"a tar archive; {_UNPACK_ADVICE}",
    rb"\x04\x22\x4d\x18": "lz4 data; pipe it through `lz4 -dc`",
}
_SIGNATURES = {
    **_UNSUPPORTED_CAPTURES,
    **_ARCHIVES,
    rb"\xff\xfe.\0": "UTF-16 text, as PowerShell's `>` makes of anything; capture with `-w FILE`",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
    rb"(?i)\s*<(!doctype html|html)": "a web page; download the raw file",
}

_CONTROL_CHARACTER = rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]"
_EIGHT_HEX_BYTES = rb"(?i)(?:(?:0x|\\x)?[0-9a-f]{2}[ :,-]{0,2}){8}"
_SAMPLE_SIZE = 512
_MAGIC_SIZE = 4


def _matches_any(signatures: Iterable[bytes], start: bytes) -> bool:
    return any(re.match(signature, start[:_SAMPLE_SIZE], re.DOTALL) for signature in signatures)


def starts_like_an_archive(start: bytes) -> bool:
    """Return whether these are the first bytes of an archive or of compressed data."""
    return _matches_any(_ARCHIVES, start) or _find_compression(start) is not None


def _find_compression(start: bytes) -> Compression | None:
    return next((each for each in COMPRESSIONS if start.startswith(each.magic)), None)


def identify_file_type(start: bytes) -> str:
    """Return an error message that says what a file with these first bytes seems to be, and what to do with it."""
    sample = start[:_SAMPLE_SIZE]
    if not sample:
        return "not a capture: it is empty"
    for signature, advice in _SIGNATURES.items():
        if re.match(signature, sample, re.DOTALL):
            return f"not a capture that ibwire reads: it looks like {advice}"
    if re.search(_CONTROL_CHARACTER, sample):
        return f"not a capture: it starts with {sample[:8].hex(' ')}, which is not pcap, pcapng or ERF"
    if re.search(_EIGHT_HEX_BYTES, sample):
        return "not a capture: it looks like hex text, which `ibwire decode` reads"
    return "not a capture: it looks like text (tcpdump and tshark write a capture only with `-w`)"


def decompress(stream: Stream) -> Stream:
    """Return the stream with every layer of compression removed."""
    for _ in range(MAX_COMPRESSION_LAYERS + 1):
        compression = _find_compression(stream.peek(_MAGIC_SIZE))
        if compression is None:
            return stream
        stream = Stream(compression.decompress(stream.drain()))
    raise CaptureError(f"compression is nested past the limit of {MAX_COMPRESSION_LAYERS} layers")


def starts_like_a_capture(stream: Stream) -> bool:
    """Return whether a stream is a capture, even a damaged one or one in an unsupported format."""
    start = stream.peek(_MAGIC_SIZE)
    return (
        start.startswith((*pcap.MAGIC, pcapng.MAGIC))
        or _matches_any(_UNSUPPORTED_CAPTURES, start)
        or erf.is_erf(stream)
    )


class CaptureParser:
    """Parser of one capture file, or of several joined with `cat`, whose frames are numbered as one."""

    def __init__(self, stream: Stream) -> None:
        self.metadata = Metadata()
        self.parser = self._open(stream)

    def read(self, stream: Stream) -> Iterator[Record]:
        """Yield the records from `stream.at` on."""
        while True:
            try:
                yield from self.parser.read(stream)
                return
            except NextFileError:
                number = self.parser.number
            except CaptureError as error:
                add_location(error, f"frame {self.parser.number}")
                raise
            with locate_errors(f"frame {number}"):
                is_pcapng = stream.data.startswith(pcapng.MAGIC, stream.at)
                stream.advance(pcapng.MIN_SECTION_HEADER_SIZE if is_pcapng else pcap.FILE_HEADER_SIZE)
                self.parser = self._open(stream)
            self.parser.number = number

    def _open(self, stream: Stream) -> FormatParser:
        magic = stream.peek(_MAGIC_SIZE)[:_MAGIC_SIZE]
        if magic in pcap.MAGIC:
            return pcap.PcapParser(stream)
        if magic == pcapng.MAGIC:
            return PcapngParser(stream, self.metadata)
        if erf.is_erf(stream):
            return erf.ErfParser()
        raise CaptureError(identify_file_type(stream.data))
