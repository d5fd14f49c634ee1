"""Records to pcapng: one little-endian section, with nanosecond times."""

from struct import Struct, pack

from ibwire.capture import pcapng
from ibwire.capture.limits import MAX_INTERFACES, MAX_WRITTEN_PACKET_SIZE
from ibwire.capture.links import link_type_for
from ibwire.capture.payload import stored
from ibwire.capture.record import Record
from ibwire.errors import CaptureError

_FIXED_FIELDS = {kind: Struct("<" + fields) for kind, fields in pcapng.FIXED_FIELDS.items()}
_MAX_OPTION_SIZE = 0xFFFF
_UNKNOWN_SECTION_LENGTH = -1
_NANOSECONDS = b"\x09"


class Encoder:
    """Describes each interface just before its first packet, so that nothing is held back."""

    def __init__(self) -> None:
        self._indexes: dict[tuple[int, int], int] = {}  # by the record's interface and link type

    def encode(self, record: Record) -> bytes:
        key = record.interface, link_type_for(record.link)
        prefix = b"" if key in self._indexes else self._describe(*key)
        time_ns = record.time_ns or 0
        if time_ns >> 64:
            raise CaptureError(f"a time of {time_ns} ns is outside pcapng's years, 1970 to 2554")
        data, wire_length = stored(record)
        fields = self._indexes[key], time_ns >> 32, time_ns & 0xFFFFFFFF, len(data), wire_length
        return prefix + _block(pcapng.ENHANCED_PACKET, fields, _padded(data) + _comment(record.comment))

    def finish(self) -> bytes:
        # libpcap refuses a file without an interface.
        return b"" if self._indexes else self._describe(0, link_type_for("ethernet"))

    def _describe(self, interface: int, link_type: int) -> bytes:
        """The blocks that must precede the first packet of this link type on this interface."""
        described = len(self._indexes)
        if interface < 0:
            raise CaptureError(f"interface {interface} is negative")
        if max(interface, described) >= MAX_INTERFACES:
            raise CaptureError(f"the number of interfaces is past the limit of {MAX_INTERFACES}")
        blocks = [] if described else [_section_header()]
        if interface < described:
            self._indexes[interface, link_type] = described
            blocks.append(_interface(link_type, {pcapng.IF_DESCRIPTION: pcapng.STAND_IN % interface}))
        # An interface's number is its place in the file, so those below it are described too.
        for index in range(described, interface + 1):
            self._indexes[index, link_type] = index
            blocks.append(_interface(link_type, {}))
        return b"".join(blocks)


def _section_header() -> bytes:
    return _block(pcapng.SECTION_HEADER, (pcapng.BYTE_ORDER_MAGIC, *pcapng.VERSION, _UNKNOWN_SECTION_LENGTH))


def _interface(link_type: int, options: dict[int, bytes]) -> bytes:
    fields = link_type, MAX_WRITTEN_PACKET_SIZE
    return _block(pcapng.INTERFACE_DESCRIPTION, fields, _options(options | {pcapng.IF_TSRESOL: _NANOSECONDS}))


def _comment(comment: str | None) -> bytes:
    if comment is None:
        return b""
    text = comment.encode(errors="backslashreplace")
    if len(text) > _MAX_OPTION_SIZE:
        raise CaptureError(f"a comment of {len(text)} bytes is past pcapng's limit of {_MAX_OPTION_SIZE}")
    return _options({pcapng.COMMENT: text})


def _options(options: dict[int, bytes]) -> bytes:
    ended = options | {pcapng.END_OF_OPTIONS: b""}
    return b"".join(pack("<HH", code, len(value)) + _padded(value) for code, value in ended.items())


def _block(kind: int, fields: tuple[int, ...], rest: bytes = b"") -> bytes:
    body = _FIXED_FIELDS[kind].pack(*fields) + rest
    size = pcapng.MIN_BLOCK_SIZE + len(body)
    return pack("<II", kind, size) + body + pack("<I", size)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)
