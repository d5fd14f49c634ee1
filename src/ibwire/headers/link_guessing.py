"""Guesses which link pasted bytes come from, by decoding them as each and ranking the evidence."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import accumulate, takewhile
from typing import NamedTuple

from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.graph import ExtraEdges, get_entry_edges, make_extra_edges
from ibwire.codec.packet import Header
from ibwire.codec.spec import BitRange, PlacedHeader, Spec
from ibwire.headers import (
    BTH,
    LRH,
    VLAN,
    Ethernet,
    FlowControl,
    IPoIB,
    IPoIBCapture,
    IPv6Extension,
    LinuxSLL,
    LinuxSLL2,
)
from ibwire.headers.ethernet import LONGEST_802_3_FRAME, PacketType
from ibwire.headers.flow_control import SHORTEST_FRAME, LinkOp
from ibwire.headers.operations import OPERATIONS
from ibwire.headers.rules import validate

# The likeliest first, since it wins a tie.
LINKS_TO_TRY = ("ethernet", "infiniband", "ip", "grh", "linux-sll", "linux-sll2", "flow-control", "bth", "ipoib", "udp")
DEFAULT_P_KEYS = (0xFFFF, 0x7FFF)
# Linux's MAX_ADDR_LEN.
_LONGEST_ADDRESS = 32
_NO_MATCH = "no reading of it holds together"


class Evidence(IntEnum):
    """How strongly a decoded packet suggests that its link is right, from weakest to strongest."""

    AGAINST = 0
    NONE = 1
    WEAK = 2
    WELL_FORMED_BTH = 3
    NEXT_HEADER = 4
    LENGTH = 5
    LENGTH_AND_BTH = 6
    DEFAULT_P_KEY = 7
    CHECKSUM = 8
    CRC = 9


class Guess(NamedTuple):
    """Bytes decoded as one link, with the evidence that this link is right."""

    packet: DecodedPacket
    evidence: Evidence
    reason: str


def guess_link(data: bytes, udp_ports: Iterable[int] = (), links: Sequence[str] = LINKS_TO_TRY) -> Guess:
    """Decode the bytes as each link, and return the guess that has the best evidence."""
    return max(
        (score_link(decode(data, link, udp_ports=udp_ports)) for link in links), key=lambda guess: guess.evidence
    )


def score_link(packet: DecodedPacket) -> Guess:
    """Return the evidence that the packet was decoded as the right link."""
    return Guess(packet, *_find_evidence(packet))


def is_well_formed(packet: DecodedPacket) -> bool:
    """Return whether the packet has a known opcode, and breaks no rule."""
    is_known = packet["bth.opcode"] in OPERATIONS and not packet._truncated_header
    return is_known and all(problem.severity == "info" for problem in validate(packet))


def list_declared_sizes(packet: DecodedPacket) -> list[int]:
    """Return the sizes that the headers allow, longest first: the last CRC is often left off, or both."""
    stack = packet._stack
    if not stack.length_fields and not stack.closed:
        return []
    left_off = accumulate((plan.crc.size for plan in reversed(stack.crcs.values())), initial=0)
    return [packet.declared_length - size for size in left_off]


def _find_evidence(packet: DecodedPacket) -> tuple[Evidence, str]:
    for name in packet._stack.crcs:
        if packet[f"{name}.status"] == "good":
            return Evidence.CRC, f"its {name.upper()} is good"
    if packet["ipv4.checksum_status"] == "good":
        return Evidence.CHECKSUM, "its IPv4 checksum is good"
    headers = list(takewhile(_is_plausible, packet.headers))
    if len(headers) < min(2, len(packet.headers)):
        return Evidence.AGAINST, _NO_MATCH
    if headers and isinstance(headers[0], BTH):
        return _find_bth_evidence(packet, headers[0])
    return _find_link_evidence(packet, headers) if headers else (Evidence.NONE, _NO_MATCH)


def _find_bth_evidence(packet: DecodedPacket, bth: BTH) -> tuple[Evidence, str]:
    no_icrc = "the ICRC cannot be checked without the headers before it"
    if bth.p_key in DEFAULT_P_KEYS:
        return Evidence.DEFAULT_P_KEY, f"it starts as a BTH of the default partition; {no_icrc}"
    if is_well_formed(packet):
        return Evidence.WELL_FORMED_BTH, f"it reads as a well-formed BTH; {no_icrc}"
    if bth.opcode in OPERATIONS and bth.p_key and not bth.reserved:
        return Evidence.WEAK, f"it starts as a BTH; {no_icrc}"
    return Evidence.NONE, _NO_MATCH


def _find_link_evidence(packet: DecodedPacket, headers: Sequence[Header]) -> tuple[Evidence, str]:
    first, fits = headers[0], packet.captured_length in list_declared_sizes(packet)
    if isinstance(first, FlowControl):
        return (Evidence.WEAK, "it has the size of a link packet") if fits else (Evidence.NONE, _NO_MATCH)
    if isinstance(first, Ethernet) and _has_802_3_length(packet, first):
        return Evidence.WEAK, "it has an IEEE 802.3 length that fits"
    bth = next((header for header in headers if isinstance(header, BTH)), None)
    # Two bits choose what follows an LRH, and zeros or any other data may pass for these three.
    counted = [header for header in headers if not isinstance(header, VLAN | IPoIBCapture | IPv6Extension)]
    has_next = bool(bth) if isinstance(first, LRH) else len(counted) > 1
    if fits and packet._stack.length_fields:
        # A GRH and an IPv6 header differ only in what they announce.
        evidence = Evidence.LENGTH_AND_BTH if bth else Evidence.LENGTH if has_next else Evidence.WEAK
        return evidence, "its length field fits"
    if isinstance(first, LRH):
        if bth and bth.p_key in DEFAULT_P_KEYS:
            return Evidence.NEXT_HEADER, "a BTH of the default partition follows its LRH"
    elif has_next or (packet._truncated_header and packet.stop and packet.stop.limit == "frame" and counted):
        reason = f"its {type(first).__name__} header announces a header that ibwire knows"
        return Evidence.NEXT_HEADER if has_next else Evidence.WEAK, reason
    return Evidence.NONE, _NO_MATCH


def _has_802_3_length(packet: DecodedPacket, ethernet: Ethernet) -> bool:
    if not ethernet.ethertype or ethernet.ethertype > LONGEST_802_3_FRAME:
        return False
    return packet.captured_length == max(Ethernet._spec.size + ethernet.ethertype, SHORTEST_FRAME)


def _is_plausible(header: Header) -> bool:
    if isinstance(header, LinuxSLL | LinuxSLL2):
        return isinstance(header.packet_type, PacketType) and header.address_length <= _LONGEST_ADDRESS
    version = header._spec.fields.get("version")
    return not version or header._values[version.index] == version.default


# A field of no bits, which always reads as 0.
_ANY_BYTES = {BitRange(0, 0, 0, 0): {0}}


class LinkFilter:
    """Rules out links without decoding: the first header must have the right version, or announce a known header."""

    def __init__(self, links: Sequence[str], udp_ports: Iterable[int]) -> None:
        extras = make_extra_edges(*udp_ports)
        self._tests = [
            (link, bits, values)
            for link in links
            for edge in get_entry_edges(link)
            for bits, values in _list_expected_values(edge.chain[0], 0, extras).items()
        ]
        self.size = max((bits.stop for _, bits, _ in self._tests), default=0)

    def find_possible_links(self, start: bytes) -> list[str]:
        """Return the links whose packets may start with these `size` bytes."""
        return [link for link, bits, values in self._tests if bits.read(start) in values]


def _list_expected_values(spec: Spec, start: int, extras: ExtraEdges) -> dict[BitRange, set[int]]:
    """Return fields of which at least one has a listed value, in any packet that has this header at `start`."""
    placed = PlacedHeader(spec, start)
    if version := spec.fields.get("version"):
        return {placed.bits(version): {version.default}}
    if spec.cls is FlowControl:
        return {placed.bits(spec.fields["op"]): set(LinkOp)}
    if spec.cls is IPoIBCapture:
        return _list_expected_values(IPoIB._spec, placed.stop, extras)
    edges = [*spec.edges, *(edge for parent, edge in extras if parent is spec)]
    if not edges or not all(edge.when for edge in edges):
        return _ANY_BYTES
    values = defaultdict(set)
    for name, value in (next(iter(edge.when.items())) for edge in edges):
        values[placed.bits(spec.fields[name])].add(value)
    return values
