"""Splits lines of pasted bytes into packets. A line may be a packet, or one row of a packet that was wrapped."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby

from ibwire.capture import verilog
from ibwire.capture.hexdump import MIN_PACKET_SIZE, SIZE_LIMIT, LineGrouper, clean_text, require_packets
from ibwire.capture.verilog import ByteOrder, Value
from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.headers import BTH, Ethernet
from ibwire.headers.flow_control import SHORTEST_FRAME
from ibwire.headers.link_guessing import (
    DEFAULT_P_KEYS,
    LINKS_TO_TRY,
    Evidence,
    Guess,
    LinkFilter,
    guess_link,
    is_well_formed,
    list_declared_sizes,
    score_link,
)

# No length field counts further, with room for the link's headers.
_MAX_PACKET_SIZE = 0xFFFF + 256
_FCS_SIZE = 4
_MAX_ROW_SIZE = 64
# As written comes first, since it wins a tie.
_BYTE_ORDERS: tuple[ByteOrder, ...] = ("big", "little")
# More than the largest RDMA packet.
_SAMPLE_SIZE = 5000


def split_packets(
    lines: Sequence[bytes], links: Sequence[str] = LINKS_TO_TRY, udp_ports: Iterable[int] = ()
) -> list[bytes]:
    """Return the packets, each of one or more whole lines."""
    if len(lines) < 2:
        return list(lines)
    splitter, packets, first = _LineSplitter(lines, links, udp_ports), [], 0
    while first < len(lines):
        stop = splitter.find_packet_end(first)
        packets.append(splitter.join_lines(first, stop))
        first = stop
    return packets


def read_verilog(
    text: str, group: LineGrouper | None, byteorder: ByteOrder | None, links: Sequence[str], udp_ports: Iterable[int]
) -> tuple[list[bytes], ByteOrder]:
    """Return the packets in Verilog values, and their byte order: the one that decodes better, unless it is given.

    With no `group`, each line is a packet.
    """
    values = list(verilog.read_values(clean_text(text), 8 * SIZE_LIMIT))
    byteorder = byteorder or max(_BYTE_ORDERS, key=lambda order: _score_byte_order(values, order, links, udp_ports))
    packets: list[bytes] = []
    rows: list[bytes] = []
    for _, line in groupby(values, lambda value: value.line):
        for parts, is_end in _split_at_unused_bytes(line, byteorder):
            rows += parts if group and min(map(len, parts)) >= MIN_PACKET_SIZE else [b"".join(parts)]
            if is_end or not group:
                packets += (group or list)(list(filter(None, rows)))
                rows = []
    return require_packets(packets + (group(rows) if group else [])), byteorder


def _split_at_unused_bytes(values: Iterable[Value], byteorder: ByteOrder) -> Iterator[tuple[list[bytes], bool]]:
    """Yield the bytes of runs of values, and whether a run ends in unknown bytes, which no packet goes on after."""
    parts = []
    for value in values:
        parts.append(verilog.to_bytes(value, byteorder))
        if "x" in value.bits:
            yield parts, True
            parts = []
    if parts:
        yield parts, False


def _score_byte_order(values: Sequence[Value], order: ByteOrder, links: Sequence[str], udp_ports: Iterable[int]) -> int:
    """Return the evidence that the first packet has this byte order. An unknown byte counts as zero."""
    data = b""
    for line, bits in values:
        if len(data) > _SAMPLE_SIZE:
            break
        data += verilog.to_bytes(Value(line, bits.replace("x", "0")), order)
    return guess_link(data, udp_ports, links).evidence


def _is_certain(guess: Guess, previous: DecodedPacket) -> bool:
    """Return whether the evidence for a packet is stronger than payload bytes could give by chance."""
    if guess.evidence < Evidence.NEXT_HEADER:
        return False
    has_p_key = guess.packet.bth and guess.packet.bth.p_key in (*DEFAULT_P_KEYS, previous["bth.p_key"])
    return bool(has_p_key or guess.packet.ethernet) or guess.evidence >= Evidence.CHECKSUM


class _LineSplitter:
    """Finds packet boundaries in pasted lines. A packet runs from line index `first` up to, not including, `stop`."""

    def __init__(self, lines: Sequence[bytes], links: Sequence[str], udp_ports: Iterable[int]) -> None:
        self.lines, self.links, self.udp_ports = lines, links, udp_ports
        self.filter = LinkFilter(links, udp_ports)
        self.data = b"".join(lines)
        self.offsets = list(accumulate(map(len, lines), initial=0))

    def join_lines(self, first: int, stop: int) -> bytes:
        return self.data[self.offsets[first] : self.offsets[stop]]

    def find_packet_end(self, first: int) -> int:
        """Return the index of the line after the packet that starts at line `first`."""
        guess, end = self._guess_packet(first, self.links)
        if guess.evidence <= Evidence.NONE:
            end = None
        if guess.evidence < Evidence.CRC:
            # With no length, or a length that a cut packet does not reach, only the next packet shows the end.
            for line in range(first + 1, end or self._find_stop(first, _MAX_PACKET_SIZE)):
                if self._starts_next_packet(guess, first, line):
                    return line
        if end is None:
            return len(self.lines)
        while end < len(self.lines) and self._is_trailer(guess.packet, first, end):
            end += 1
        return end

    def _find_stop(self, first: int, size: int) -> int:
        """Return the index after the fewest lines from `first` that hold `size` bytes, or after the last line."""
        return min(bisect_left(self.offsets, self.offsets[first] + size, first + 1), len(self.lines))

    def _decode(self, first: int, stop: int, link: str) -> DecodedPacket:
        return decode(self.join_lines(first, stop), link, udp_ports=self.udp_ports)

    def _guess_packet(self, first: int, links: Sequence[str]) -> tuple[Guess, int | None]:
        """Return the likeliest decoding of a packet at line `first`, and its `stop` if it has a length."""
        candidates: list[tuple[Guess, int | None]] = []
        for link in links:
            packet = self._decode(first, self._find_stop(first, _MAX_PACKET_SIZE), link)
            sizes = list_declared_sizes(packet)
            # CRCs may have been left off, if a line ends just before them.
            stops = {
                stop: None for size in sizes if self._is_line_end(first, size, stop := self._find_stop(first, size))
            }
            for stop in stops or [self._find_stop(first, size) for size in sizes[:1]]:
                candidates.append((score_link(self._decode(first, stop, link)), stop))
            if not sizes:
                alone = self._decode(first, self._find_stop(first, packet._stack.size), link)
                candidates += [(score_link(alone), None), (score_link(packet), None)]
        return max(candidates, key=lambda candidate: candidate[0].evidence)

    def _list_likely_links(self, line: int) -> list[str]:
        """Return the links worth trying at this line. Decoding every line as every link is too slow."""
        start = self.offsets[line]
        return self.filter.find_possible_links(self.data[start : start + self.filter.size])

    def _starts_packet(self, line: int, min_evidence: Evidence) -> bool:
        return any(
            self._guess_packet(line, [link])[0].evidence >= min_evidence for link in self._list_likely_links(line)
        )

    def _is_line_end(self, first: int, size: int, stop: int) -> bool:
        return self.offsets[stop] - self.offsets[first] == size

    def _starts_next_packet(self, current: Guess, first: int, line: int) -> bool:
        """Return whether a packet starts at this line, inside what could be the rest of the current one."""
        packet, size = current.packet, len(self.lines[line])
        starts_at_bth = bool(packet.headers) and isinstance(packet.headers[0], BTH)
        if starts_at_bth and self._is_next_bth(packet, first, line):
            return True
        if current.evidence <= Evidence.NONE or (current.evidence is Evidence.WEAK and packet.ethernet):
            if self._are_separate_frames(first, line):
                return True
            return size >= Ethernet._spec.size and self._starts_packet(line, Evidence.LENGTH_AND_BTH)
        # A packet that is pasted a header to a line may have a whole packet inside it.
        offset = self.offsets[line] - self.offsets[first]
        inner = {placed.spec for placed in packet._stack.placed if placed.start == offset}
        # Payload may look like anything, so it takes strong signs of the same link, or a good CRC.
        found, links = [], self._list_likely_links(line)
        if not starts_at_bth and packet.link in links:
            same_link = self._guess_packet(line, [packet.link])[0]
            found = [same_link] if _is_certain(same_link, packet) else []
        if size > 2 * BTH._spec.size:
            candidates = (score_link(self._decode(line, line + 1, link)) for link in links)
            found += [guess for guess in candidates if guess.evidence is Evidence.CRC]
        return any(guess.packet.headers[0]._spec not in inner for guess in found)

    def _is_next_bth(self, packet: DecodedPacket, first: int, line: int) -> bool:
        """Return whether a BTH starts at this line. A BTH has no length, so two of P_Key, QP and size must fit."""
        previous, bth = packet[BTH], self._decode(line, self._find_stop(line, BTH._spec.size), "bth").bth
        if not bth or bth.version or bth.reserved or not (bth.p_key or bth.dest_qp):
            return False
        ends_well = is_well_formed(self._decode(first, line, "bth"))
        if self._is_wrapped_row(first, line) and not ends_well:
            return False
        is_whole = is_well_formed(self._decode(line, line + 1, "bth"))
        has_p_key = bth.p_key in DEFAULT_P_KEYS or (bth.p_key and (bth.p_key == previous.p_key or is_whole))
        has_qp = bth.dest_qp and bth.dest_qp == previous.dest_qp
        has_size = ends_well or is_whole or len(self.lines[line]) > _MAX_ROW_SIZE
        return bool(has_p_key) + bool(has_qp) + has_size >= 2

    def _is_wrapped_row(self, first: int, line: int) -> bool:
        """Return whether the lines above this one are full rows of a wrapped packet, and this could be the next."""
        return line > first + 1 and len(self.lines[line]) <= len(self.lines[line - 1]) == len(self.lines[first])

    def _are_separate_frames(self, first: int, line: int) -> bool:
        """Return whether this line and the one above are separate Ethernet frames of an unknown protocol."""
        above, below = self.lines[first], self.lines[line]
        if line > first + 1 or min(len(above), len(below)) < SHORTEST_FRAME:
            return False
        return len(above) != len(below) or decode(above).ethernet.ethertype == decode(below).ethernet.ethertype

    def _is_trailer(self, packet: DecodedPacket, first: int, line: int) -> bool:
        """Return whether this line, which starts past the packet's declared end, is still part of its frame."""
        max_size = packet.declared_length
        if packet.ethernet or packet.sll or packet.sll2:
            max_size = max(max_size, packet._stack.placed[0].stop - Ethernet._spec.size + SHORTEST_FRAME) + _FCS_SIZE
        if self.offsets[line + 1] - self.offsets[first] > max_size and not self._is_wrapped_row(first, line):
            return False
        return not self._starts_packet(line, Evidence.NEXT_HEADER)
