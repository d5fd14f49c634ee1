"""Writing pcapng: one little-endian section, with nanosecond timestamps."""

from collections import Counter
from collections.abc import Iterator
from struct import Struct, pack

from ibwire.capture import pcapng
from ibwire.capture.erf import encode_packet_data
from ibwire.capture.limits import MAX_INTERFACES, MAX_METADATA_SIZE, MAX_WRITTEN_PACKET_SIZE
from ibwire.capture.links import get_link_type
from ibwire.capture.record import COMMENT, Metadata, Options, Record, Statistics
from ibwire.errors import CaptureError

_FIXED_FIELDS = {block_type: Struct("<" + fields) for block_type, fields in pcapng.FIXED_FIELDS.items()}
_MAX_OPTION_SIZE = 0xFFFF
_UNKNOWN_SECTION_LENGTH = -1
_NANOSECOND_TSRESOL = b"\x09"


class PcapngEncoder:
    """Encodes records as pcapng. Each interface is described just before its first packet, so nothing is buffered."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._written_sections = 0  # how many of `metadata.sections` the section header covers
        self._written_drops = Counter[int]()
        self._last_ns = 0
        self.omitted: set[str] = set()
        self.indexes: dict[tuple[int, int], int] = {}  # by the record's interface and link type

    def encode(self, record: Record) -> bytes:
        key = record.interface, get_link_type(record.link)
        prefix = b"" if key in self.indexes else self._describe_interface(*key)
        time_ns = self._last_ns = record.time_ns or 0
        if time_ns >> 64:
            raise CaptureError(f"a time of {time_ns} ns is outside pcapng's years, 1970 to 2554")
        data, wire_length = encode_packet_data(record)
        fields = self.indexes[key], *pcapng.split_time(time_ns), len(data), wire_length
        options = [] if record.comment is None else [(COMMENT, _encode_comment(record.comment))]
        if record.flags:
            options.append((pcapng.EPB_FLAGS, pack("<I", record.flags)))
        if record.drops:
            options.append((pcapng.EPB_DROPCOUNT, pack("<Q", record.drops)))
            self._written_drops[record.interface] += record.drops
        return prefix + _encode_block(pcapng.ENHANCED_PACKET, fields, _pad(data) + _encode_options(options))

    def finish(self) -> bytes:
        metadata, blocks = self._metadata, list[bytes]()
        if metadata.size > MAX_METADATA_SIZE:
            self.omitted.add(f"comments and names past the first {MAX_METADATA_SIZE >> 20} MiB")
        # libpcap refuses a file without an interface, or with several link types.
        link_type = next(iter(self.indexes))[1] if self.indexes else get_link_type("ethernet")
        indexes = {interface: index for (interface, _), index in reversed(self.indexes.items())}
        statistics = dict(self._list_statistics())
        for interface in sorted({0, *statistics, *metadata.interfaces} - indexes.keys()):
            if (interface, link_type) not in self.indexes:
                blocks.append(self._describe_interface(interface, link_type))
            indexes[interface] = self.indexes[interface, link_type]
        for interface, (time_ns, _, options) in statistics.items():
            fields = indexes[interface], *pcapng.split_time(time_ns)
            blocks.append(_encode_block(pcapng.INTERFACE_STATISTICS, fields, _encode_options(options)))
        # The header has been written, so the comments of the input's later sections get a section of their own.
        if comments := _list_comments(metadata.sections[self._written_sections :]):
            blocks.append(_encode_section_header(comments))
        return b"".join(blocks)

    def _list_statistics(self) -> Iterator[tuple[int, Statistics]]:
        """Yield the input's statistics, and a total wherever frames with drop counts were filtered out."""
        for interface in self._metadata.frame_drops - self._written_drops:
            total = self._metadata.frame_drops[interface]
            yield interface, Statistics(self._last_ns, total, [(pcapng.ISB_IFDROP, pack("<Q", total))])
        yield from self._metadata.statistics.items()

    def _describe_interface(self, interface: int, link_type: int) -> bytes:
        """Return the header blocks that must precede the first packet of this link type on this interface."""
        described = len(self.indexes)
        if interface < 0:
            raise CaptureError(f"interface {interface} is negative")
        if max(interface, described) >= MAX_INTERFACES:
            raise CaptureError(f"the number of interfaces is past the limit of {MAX_INTERFACES}")
        blocks = []
        if not described:
            sections = self._metadata.sections
            blocks.append(_encode_section_header([*sections[0], *_list_comments(sections[1:])] if sections else []))
            self._written_sections = len(sections)
        if interface < described:
            self.indexes[interface, link_type] = described
            blocks.append(_encode_interface(link_type, [(pcapng.IF_DESCRIPTION, pcapng.EXTRA_INTERFACE % interface)]))
        # An interface's number is its place in the file, so those below it are described too.
        for index in range(described, interface + 1):
            self.indexes[index, link_type] = index
            blocks.append(_encode_interface(link_type, self._metadata.interfaces.get(index, [])))
        return b"".join(blocks)


def _list_comments(sections: list[Options]) -> Options:
    return [option for options in sections for option in options if option[0] == COMMENT]


def _encode_section_header(options: Options) -> bytes:
    fields = pcapng.BYTE_ORDER_MAGIC, *pcapng.VERSION, _UNKNOWN_SECTION_LENGTH
    return _encode_block(pcapng.SECTION_HEADER, fields, _encode_options(options))


def _encode_interface(link_type: int, options: Options) -> bytes:
    fields = link_type, MAX_WRITTEN_PACKET_SIZE
    return _encode_block(
        pcapng.INTERFACE_DESCRIPTION, fields, _encode_options([*options, (pcapng.IF_TSRESOL, _NANOSECOND_TSRESOL)])
    )


def _encode_comment(comment: str) -> bytes:
    text = comment.encode(errors="backslashreplace")
    if len(text) > _MAX_OPTION_SIZE:
        raise CaptureError(f"a comment of {len(text)} bytes is past pcapng's limit of {_MAX_OPTION_SIZE}")
    return text


def _encode_options(options: Options) -> bytes:
    if not options:
        return b""
    ended = [*options, (pcapng.END_OF_OPTIONS, b"")]
    return b"".join(pack("<HH", code, len(value)) + _pad(value) for code, value in ended)


def _encode_block(block_type: int, fields: tuple[int, ...], rest: bytes = b"") -> bytes:
    body = _FIXED_FIELDS[block_type].pack(*fields) + rest
    size = pcapng.MIN_BLOCK_SIZE + len(body)
    return pack("<II", block_type, size) + body + pack("<I", size)


def _pad(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)
