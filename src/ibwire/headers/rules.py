"""The rules that a well-formed packet obeys. Each checks one packet alone. CRCs are checked elsewhere."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from ibwire.codec.checksums import ChecksumPlan
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.packet import Header
from ibwire.codec.registry import on_change
from ibwire.codec.spec import BitRange, list_byte_offsets, make_key_getter
from ibwire.codec.stack import Stack
from ibwire.codec.walk import MAX_HEADERS
from ibwire.findings import Detection, Severity
from ibwire.headers import (
    AETH,
    ARP,
    BTH,
    DCETH,
    DETH,
    ERSPAN3,
    GRH,
    ICMP,
    LRH,
    MAD,
    PFC,
    RETH,
    TCP,
    AckKind,
    DirectedSMP,
    Ethernet,
    FlowControl,
    ICMPv6,
    IPProtocol,
    IPv4,
    IPv6Extension,
    LinkOp,
    NakCode,
    Pause,
    Service,
)
from ibwire.headers.crcs import VCRC
from ibwire.headers.extensions import SINGLE_PACKET_WRITES
from ibwire.headers.flow_control import MAC_CONTROL_ADDRESS
from ibwire.headers.management.codes import SMP_CLASSES
from ibwire.headers.management.common import MAD_SIZE, MAX_HOPS
from ibwire.headers.operations import OPERATIONS, Payload, format_opcode
from ibwire.headers.routing import MANAGEMENT_VL, NEXT_IS_BTH


@dataclass(init=False, unsafe_hash=True)
class Problem:
    """Something that is wrong with one packet: a code and variant of the catalogue of findings, and its facts."""

    code: str
    # A report counts the problems of one topic as one finding.
    topic: Hashable
    _facts: tuple[tuple[str, Hashable], ...]

    def __init__(
        self,
        code: str,
        variant: str = "",
        *,
        severity: Severity | None = None,
        split_by: Hashable = None,
        **facts: Hashable,
    ) -> None:
        """Problems that differ in `split_by` are reported apart, even if their code and variant are the same."""
        self.code, self.topic, self._facts = code, (code, variant, severity, split_by), tuple(facts.items())
        self.detection = Detection(code, facts, variant=variant, severity=severity)

    # The catalogue is imported late, so that decoding a clean packet does not pay for it.

    @cached_property
    def severity(self) -> Severity:
        from ibwire.findings.catalogue import get_severity

        return get_severity(self.detection)

    @cached_property
    def message(self) -> str:
        from ibwire.findings.catalogue import Formatter

        return Formatter().format_message(self.detection)


RuleFunction = Callable[[DecodedPacket], Iterable[Problem]]


class Rule(NamedTuple):
    """A check of the packets that have all of `headers`, and the names of the fields that it reads."""

    judge: RuleFunction
    headers: tuple[type[Header], ...]
    reads: tuple[str, ...]


_RULES: list[Rule] = []
# The fields that the rules only compare with 0, 1 and the payload's size.
COMPARED_FIELDS = ("bth.dest_qp", "reth.dma_length")
PAYLOAD_SIZES = (*(each.sizes for each in Payload), (MAD_SIZE,))


def _rule(*headers: type[Header], reads: str = "") -> Callable[[RuleFunction], RuleFunction]:
    """Register a rule for packets that have all of these headers.

    `reads` must name every field but a length that the rule reads, because its results are cached by their values.
    Lengths take too many values for that, so `table.rules` goes by how they compare. A problem's topic may depend on
    the order of the packet's lengths and `COMPARED_FIELDS`, on its `stop`, and on which of `PAYLOAD_SIZES` fit.
    """

    def register(function: RuleFunction) -> RuleFunction:
        _RULES.append(Rule(function, headers, tuple(reads.split())))
        return function

    return register


_RDMA_HEADERS = {cls._spec for cls in (LRH, GRH, BTH, FlowControl, Pause, PFC)}
_NON_RDMA_HEADERS = {cls._spec for cls in (ARP, TCP, ICMP, ICMPv6)}
_ERSPAN_BAD_FCS = 3  # a value of the BSO field


def _may_be_rdma(packet: DecodedPacket) -> bool:
    """Return whether a packet is RDMA or flow control, or is truncated before that can be told."""
    specs = packet._stack.innermost.keys() | ({packet._truncated_header.spec} if packet._truncated_header else set())
    return bool(specs & _RDMA_HEADERS) or (packet._truncated_header is not None and not specs & _NON_RDMA_HEADERS)


def _choose_layout_severity(packet: DecodedPacket) -> Severity:
    """Return the severity of a layout that does not fit the opcode: an error only if real captures prove the layout."""
    info = OPERATIONS.get(packet.bth.opcode)
    return "error" if info and info.is_verified else "warning"


def _read_declared_ends(packet: DecodedPacket) -> dict[str, int]:
    """Return the byte offset at which the packet ends, according to each length field that encloses the BTH."""
    return {
        bound.name: bound.end(bytes(packet))
        for placed in packet._stack.transport_headers
        if (bound := placed.length_field)
    }


@_rule(BTH)
def _check_lengths_agree(packet: DecodedPacket) -> Iterator[Problem]:
    ends = _read_declared_ends(packet)
    if len(set(ends.values())) > 1:
        outer, *_, inner = ends.values()
        may_be_trimmed = bool(packet.udp) and outer <= packet.wire_length < inner
        lengths = tuple((name, packet[name], end) for name, end in ends.items())
        yield Problem("length.mismatch", split_by=may_be_trimmed, lengths=lengths, may_be_trimmed=may_be_trimmed)


@_rule(reads="bth.opcode")
def _check_complete(packet: DecodedPacket) -> Iterator[Problem]:
    stop = packet.stop
    if not stop or not _may_be_rdma(packet):
        return
    bounds = packet._stack.length_fields
    if stop.limit == "depth":
        yield Problem("limit.depth", limit=MAX_HEADERS)
    elif packet._truncated_header and packet._truncated_header.refusal:
        yield Problem("length.short", "own_header", severity="warning", split_by=stop.limit, field=stop.limit)
    elif bounds and stop.limit == bounds[-1].name:
        if packet.bth and packet._truncated_header and packet._transport_payload_length() is None:
            severity = _choose_layout_severity(packet)
            yield Problem("header.missing", severity=severity, opcode=format_opcode(packet.bth.opcode), stop=stop)
        else:
            is_rdma = packet.icrc or packet.lrh or packet.grh
            yield Problem("length.short", "next_header", severity="error" if is_rdma else "warning", stop=stop)
    elif len(ends := set(_read_declared_ends(packet).values())) < 2 or min(ends) > packet.captured_length:
        yield _classify_truncation(packet)


def _classify_truncation(packet: DecodedPacket) -> Problem:
    """Return the problem of a packet that has fewer bytes than its length fields declare."""
    stop, captured, declared = packet.stop, packet.captured_length, packet.declared_length
    assert stop
    if stop.limit == "snaplen":
        return Problem("capture.cut", "snaplen", captured_length=captured, wire_length=packet.wire_length)
    if stop.layer == VCRC.name and not stop.have:
        return Problem("capture.cut", "vcrc")
    code, variant = ("length.long", "") if packet.lrh else ("capture.cut", "wire")
    if declared > captured:
        return Problem(code, variant, captured_length=captured, declared_length=declared)
    return Problem(code, variant, stop=stop)


@_rule(BTH, reads="lrh.version grh.version ipv4.version ipv6.version bth.version")
def _check_versions(packet: DecodedPacket) -> Iterator[Problem]:
    for placed in packet._stack.transport_headers:
        version = placed.spec.fields.get("version")
        if version and (found := packet[version.name]) != version.default:
            yield Problem(
                "version.bad", split_by=version.name, field=version.name, found=found, expected=version.default
            )


@_rule(BTH)
def _check_ip_and_udp(packet: DecodedPacket) -> Iterator[Problem]:
    for placed in packet._stack.transport_headers:
        name = placed.spec.name
        if (verdict := packet.checksum(name)) and verdict.status == "bad":
            # Adapters drop a packet for its IP checksum, but most ignore the UDP one.
            severity: Severity = "error" if placed.spec.cls is IPv4 else "warning"
            yield Problem("checksum.bad", severity=severity, split_by=name, header=name)
        if sum(placed.tail) and placed.spec.cls in (IPv4, IPv6Extension):
            yield Problem("ip.options")


@_rule(IPv4, reads="ipv4.protocol ipv4.more_fragments ipv4.fragment_offset")
def _check_fragments(packet: DecodedPacket) -> Iterator[Problem]:
    ip = packet.ipv4
    if (ip.more_fragments or ip.fragment_offset) and ip.protocol in (IPProtocol.UDP, IPProtocol.GRE):
        yield Problem("capture.fragments")


@_rule(GRH, reads="grh.next_header")
def _check_grh_next_header(packet: DecodedPacket) -> Iterator[Problem]:
    if packet.grh.next_header != NEXT_IS_BTH:
        yield Problem("grh.next_header", found=packet.grh.next_header, expected=NEXT_IS_BTH)


@_rule(BTH, reads="bth.opcode")
def _check_opcode(packet: DecodedPacket) -> Iterator[Problem]:
    opcode = packet.bth.opcode
    if DCETH in packet:
        yield Problem("opcode.dc")
    elif opcode not in OPERATIONS and not any(edge.when.get("opcode") == opcode for edge in BTH._spec.edges):
        yield Problem("opcode.unknown", split_by=opcode, opcode=format_opcode(opcode))
    elif packet.bth.service == Service.RD and opcode in OPERATIONS and OPERATIONS[opcode].is_standard:
        yield Problem("opcode.rd_or_dc")


@_rule(BTH, reads="bth.opcode bth.pad_count reth.dma_length")
def _check_payload_size(packet: DecodedPacket) -> Iterator[Problem]:
    bth, size, stack = packet.bth, packet._transport_payload_length(), packet._stack
    if size is None or packet._truncated_header or len(set(_read_declared_ends(packet).values())) > 1:
        return
    padded = (
        packet.declared_length
        - stack.size
        + stack.upper_headers_size
        - sum(each.crc.size for each in stack.crcs.values())
    )
    if padded < 0:
        return
    if bth.pad_count > padded:
        yield Problem("pad.bad", "too_long", pad_count=bth.pad_count, size=padded)
    elif padded % 4:
        yield Problem("pad.bad", "unaligned", pad_count=bth.pad_count, size=padded)
    if bth.opcode not in OPERATIONS or DCETH in packet:
        return
    allowed, opcode, severity = (
        OPERATIONS[bth.opcode].payload,
        format_opcode(bth.opcode),
        _choose_layout_severity(packet),
    )
    if size not in allowed.sizes:
        yield Problem(
            "payload.size", severity=severity, split_by=allowed.name, opcode=opcode, size=size, allowed=allowed.words
        )
    elif RETH in packet:
        total = packet.reth.dma_length
        if total != size if bth.opcode in SINGLE_PACKET_WRITES else allowed is Payload.MTU and total <= size:
            yield Problem("reth.length", severity=severity, opcode=opcode, size=size, dma_length=total)


@_rule(AETH, reads="aeth.syndrome")
def _check_syndrome(packet: DecodedPacket) -> Iterator[Problem]:
    aeth = packet.aeth
    is_reserved = aeth.kind == AckKind.RESERVED or (aeth.kind == AckKind.NAK and aeth.code > max(NakCode))
    if is_reserved and DCETH not in packet:
        yield Problem("aeth.reserved", syndrome=aeth.syndrome)


@_rule(LRH, BTH, reads="lrh.vl bth.dest_qp")
def _check_management_vl(packet: DecodedPacket) -> Iterator[Problem]:
    vl, qpn = packet.lrh.vl, packet.bth.dest_qp
    if (vl == MANAGEMENT_VL) != (qpn == 0):
        yield Problem("lrh.vl", qpn=qpn, vl=vl)


@_rule(BTH, DETH, reads="bth.opcode bth.dest_qp")
def _check_mad_size(packet: DecodedPacket) -> Iterator[Problem]:
    size, qpn = packet._transport_payload_length(), packet.bth.dest_qp
    if packet.bth.service == Service.UD and qpn <= 1 and size not in (None, MAD_SIZE):
        yield Problem("mad.size", qpn=qpn, size=size)


@_rule(MAD, reads="mad.base_version mad.management_class bth.dest_qp")
def _check_mad_version_and_qp(packet: DecodedPacket) -> Iterator[Problem]:
    mad, qpn = packet.mad, packet["bth.dest_qp"]
    if mad.base_version != 1:
        yield Problem("mad.version", version=mad.base_version)
    if qpn is not None and (mad.management_class in SMP_CLASSES) != (qpn == 0):
        yield Problem("mad.qp", management_class=mad.management_class, qpn=qpn)


@_rule(MAD, DirectedSMP, reads="mad.hop_count mad.hop_pointer")
def _check_directed_route(packet: DecodedPacket) -> Iterator[Problem]:
    count, pointer = packet.mad.hop_count, packet.mad.hop_pointer
    if count > MAX_HOPS or pointer > count + 1:
        yield Problem("mad.path", hop_count=count, hop_pointer=pointer)


@_rule(FlowControl, reads="flow_control.op flow_control.vl")
def _check_link_packet(packet: DecodedPacket) -> Iterator[Problem]:
    if packet.flow_control.op > max(LinkOp):
        yield Problem("flow_control.reserved", "op", op=packet.flow_control.op)
    if packet.flow_control.vl == MANAGEMENT_VL:
        yield Problem("flow_control.reserved", "vl")


@_rule(ERSPAN3, reads="erspan3.bso")
def _check_mirrored_fcs(packet: DecodedPacket) -> Iterator[Problem]:
    if packet["erspan3.bso"] == _ERSPAN_BAD_FCS:
        yield Problem("fcs.bad", "erspan")


@_rule(Ethernet, PFC, reads="ethernet.dst")
def _check_pfc_destination(packet: DecodedPacket) -> Iterator[Problem]:
    if packet.ethernet.dst != MAC_CONTROL_ADDRESS:
        yield Problem("pfc.destination", found=packet.ethernet.dst, expected=MAC_CONTROL_ADDRESS)


_cache: dict[Hashable, tuple[Problem, ...]] = {}
on_change(_cache.clear)
_MAX_CACHED = 20_000


def validate(packet: DecodedPacket) -> tuple[Problem, ...]:
    """Return the problems that the rules find in a packet. Packets that look alike to the rules share one result."""
    data, stack = bytes(packet), packet._stack
    key = (stack, packet._truncated_header, len(data), packet.wire_length, _make_key_function(stack)(data))
    if (found := _cache.get(key)) is None:
        if len(_cache) >= _MAX_CACHED:
            _cache.clear()
        # Each once, though several headers may have it: a finding counts frames.
        found = _cache[key] = tuple(
            dict.fromkeys(problem for rule in list_rules(stack) for problem in rule.judge(packet))
        )
    return found


@lru_cache(maxsize=4096)
def list_rules(stack: Stack) -> list[Rule]:
    return [rule for rule in _RULES if all(cls._spec in stack.innermost for cls in rule.headers)]


@lru_cache(maxsize=4096)
def list_rule_fields(stack: Stack) -> list[tuple[str, BitRange]]:
    """Return the name and the place of each field that the rules read in a packet with these headers."""
    names = {name for rule in list_rules(stack) for name in rule.reads}
    fields = ((placed, member) for placed in stack.placed for member in placed.spec.fields.values())
    return [(member.name, placed.bits(member)) for placed, member in fields if member.name in names]


def list_rule_checksums(stack: Stack) -> list[ChecksumPlan]:
    """Return the checksums that the rules verify: those of the IP and UDP headers that carry the BTH."""
    return [
        stack.checksums[placed.spec.name] for placed in stack.transport_headers if placed.spec.name in stack.checksums
    ]


@lru_cache(maxsize=4096)
def _make_key_function(stack: Stack) -> Callable[[bytes], Hashable]:
    """Return a function that takes from a packet's bytes all that the rules depend on."""
    lengths = (bound.bits for placed in stack.transport_headers if (bound := placed.length_field))
    offsets = [*list_byte_offsets([*(bits for _, bits in list_rule_fields(stack)), *lengths]), *stack.length_offsets]
    read, checksums = make_key_getter(offsets), list_rule_checksums(stack)
    return lambda data: (read(data), *[each.verdict(data).status for each in checksums])
