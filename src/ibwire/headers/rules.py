"""What a well-formed packet looks like. Each rule judges one packet alone; CRCs have verdicts of their own."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from ibwire.codec.checksums import ChecksumSeal
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.packet import Header
from ibwire.codec.places import bytes_at, offsets_of
from ibwire.codec.registry import on_change
from ibwire.codec.stack import Stack
from ibwire.codec.walk import MAX_HEADERS
from ibwire.findings import Severity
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
    Opcode,
    Pause,
    Service,
)
from ibwire.headers.crcs import VCRC
from ibwire.headers.extensions import WHOLE_WRITES
from ibwire.headers.flow_control import MAC_CONTROL_ADDRESS
from ibwire.headers.management.codes import SMP_CLASSES
from ibwire.headers.management.common import MAD_SIZE, MAX_HOPS
from ibwire.headers.operations import OPERATIONS, PROVEN, Payload, label
from ibwire.headers.routing import MANAGEMENT_VL, NEXT_IS_BTH
from ibwire.units import counted


class Problem(NamedTuple):
    code: str
    severity: Severity
    message: str
    kind: str = ""

    @property
    def topic(self) -> tuple[str, Severity, str]:
        """Problems with one topic are reported together."""
        return self.code, self.severity, self.kind


Judge = Callable[[DecodedPacket], Iterable[Problem]]


class Rule(NamedTuple):
    judge: Judge
    on: tuple[type[Header], ...]
    reads: tuple[str, ...]

    def applies(self, stack: Stack) -> bool:
        return all(cls._spec in stack.innermost for cls in self.on)


RULES: list[Rule] = []


def _rule(*on: type[Header], reads: str = "") -> Callable[[Judge], Judge]:
    """A rule for packets that have all of these headers. It must name every field that it reads."""

    def enter(judge: Judge) -> Judge:
        RULES.append(Rule(judge, on, tuple(reads.split())))
        return judge

    return enter


_FABRIC = {cls._spec for cls in (LRH, GRH, BTH, FlowControl, Pause, PFC)}
_BAD_FCS = 3
_HOST = {cls._spec for cls in (ARP, TCP, ICMP, ICMPv6)}


def _concerns_us(packet: DecodedPacket) -> bool:
    """It is RDMA or flow control, or it stops before anyone can tell."""
    specs = packet._stack.innermost.keys() | ({packet._blocked.spec} if packet._blocked else set())
    return bool(specs & _FABRIC) or (packet._blocked is not None and not specs & _HOST)


def _severity(packet: DecodedPacket) -> Severity:
    """Of a departure from what the opcode calls for."""
    return "error" if packet.bth.opcode in PROVEN else "warning"


def _declared_ends(packet: DecodedPacket) -> dict[str, int]:
    """Where each of the lengths around the BTH says that the packet ends."""
    return {bound.name: bound.end(bytes(packet)) for placed in packet._stack.carriers if (bound := placed.bound)}


_LENGTHS = "lrh.packet_length grh.payload_length ipv4.total_length ipv6.payload_length udp.length"


@_rule(BTH, reads=_LENGTHS)
def _lengths_agree(packet: DecodedPacket) -> Iterator[Problem]:
    ends = _declared_ends(packet)
    if len(set(ends.values())) > 1:
        each = " but ".join(f"at byte {end} by {name} ({packet[name]})" for name, end in ends.items())
        outer, *_, inner = ends.values()
        is_trimmed = packet.udp and outer <= packet.wire_length < inner
        hint = (
            " A switch that trims packets instead of dropping them may leave the UDP length so." if is_trimmed else ""
        )
        yield Problem("length.mismatch", "error", f"The packet ends {each}.{hint}", hint)


@_rule(reads=f"bth.opcode {_LENGTHS}")
def _nothing_is_missing(packet: DecodedPacket) -> Iterator[Problem]:
    stop = packet.stop
    if not stop or not _concerns_us(packet):
        return
    bounds = packet._stack.bounds
    if stop.limit == "depth":
        yield Problem("limit.depth", "warning", f"Only the first {MAX_HEADERS} headers of a packet are decoded.")
    elif packet._blocked and packet._blocked.refusal:
        yield Problem("length.short", "warning", f"{stop.limit} is less than the header's fixed part.", stop.limit)
    elif bounds and stop.limit == bounds[-1].name:
        if packet.bth and packet._blocked and packet._cargo_length() is None:
            message = f"{label(packet.bth.opcode)} lacks a header that its opcode calls for: {stop}."
            yield Problem("header.missing", _severity(packet), message)
        else:
            is_rdma = packet.icrc or packet.lrh or packet.grh
            yield Problem("length.short", "error" if is_rdma else "warning", f"A length is too small: {stop}.")
    elif len(ends := set(_declared_ends(packet).values())) < 2 or min(ends) > packet.captured_length:
        yield _cut(packet)


def _cut(packet: DecodedPacket) -> Problem:
    stop = packet.stop
    assert stop
    if stop.limit == "snaplen":
        message = (
            f"Cut by the capture's snap length (the first to {packet.captured_length} of {packet.wire_length} bytes), "
            "so CRCs are unchecked. Capture with -s 0 to check them."
        )
        return Problem("capture.cut", "info", message, "snaplen")
    if stop.layer == VCRC.name and not stop.have:
        return Problem("capture.cut", "info", "The capture does not store the VCRC, so it is unchecked.", "vcrc")
    sizes = f"{packet.captured_length} bytes where {packet.declared_length} are declared"
    sizes = sizes if packet.declared_length > packet.captured_length else str(stop)
    if packet.lrh:
        message = f"Shorter on the wire than its LRH says ({sizes}): it was cut, or lrh.packet_length is wrong."
        return Problem("length.long", "warning", message)
    message = (
        f"Already short when captured (the first: {sizes}), so the ICRC is unchecked. A mirror that truncates does "
        "this, and so do a switch that trims packets instead of dropping them and a sender whose lengths are too large."
    )
    return Problem("capture.cut", "info", message, "wire")


@_rule(BTH, reads="lrh.version grh.version ipv4.version ipv6.version bth.version")
def _versions(packet: DecodedPacket) -> Iterator[Problem]:
    for placed in packet._stack.carriers:
        version = placed.spec.fields.get("version")
        if version and packet[version.name] != version.default:
            message = f"{version.name} is {packet[version.name]}, not {version.default}."
            yield Problem("version.bad", "error", message, version.name)


@_rule(BTH)
def _network_headers(packet: DecodedPacket) -> Iterator[Problem]:
    for placed in packet._stack.carriers:
        name = placed.spec.name
        if (verdict := packet.checksum(name)) and verdict.status == "bad":
            # Adapters drop a packet for its IP checksum, but most ignore the UDP one.
            severity: Severity = "error" if placed.spec.cls is IPv4 else "warning"
            yield Problem("checksum.bad", severity, f"{name}.checksum is wrong.", name)
        if sum(placed.tail) and placed.spec.cls in (IPv4, IPv6Extension):
            message = (
                "RoCE with IP options or extension headers, which adapters may refuse. "
                "ibwire counts them in the ICRC, unmasked."
            )
            yield Problem("ip.options", "warning", message)


@_rule(IPv4, reads="ipv4.protocol ipv4.more_fragments ipv4.fragment_offset")
def _fragments_hide_nothing(packet: DecodedPacket) -> Iterator[Problem]:
    ip = packet.ipv4
    if (ip.more_fragments or ip.fragment_offset) and ip.protocol in (IPProtocol.UDP, IPProtocol.GRE):
        message = "IP fragments are not reassembled, so any RDMA in them is unchecked. Raise a mirror tunnel's MTU."
        yield Problem("capture.fragments", "info", message)


@_rule(GRH, reads="grh.next_header")
def _grh_announces_a_bth(packet: DecodedPacket) -> Iterator[Problem]:
    if packet.grh.next_header != NEXT_IS_BTH:
        message = f"grh.next_header is {packet.grh.next_header:#04x}, not {NEXT_IS_BTH:#04x}, so no BTH was read."
        yield Problem("grh.next_header", "error", message)


@_rule(BTH, reads="bth.opcode")
def _opcode_is_known(packet: DecodedPacket) -> Iterator[Problem]:
    opcode = packet.bth.opcode
    if DCETH in packet:
        message = "Mellanox's DC transport, by all signs: RD's opcodes, without RD's layout. Its own header is opaque."
        yield Problem("opcode.dc", "info", message)
    elif opcode not in OPERATIONS and not any(edge.when.get("opcode") == opcode for edge in BTH._spec.edges):
        message = f"ibwire does not know {label(opcode)}, so what follows the BTH is left opaque."
        yield Problem("opcode.unknown", "info", message, str(opcode))
    elif packet.bth.service == Service.RD and isinstance(opcode, Opcode):
        message = "Read as RD. Mellanox's DC uses the same opcodes; if this is DC, the fields after the BTH are wrong."
        yield Problem("opcode.rd_or_dc", "info", message)


@_rule(BTH, reads="bth.opcode bth.pad_count reth.dma_length")
def _payload_fits_the_opcode(packet: DecodedPacket) -> Iterator[Problem]:
    bth, size, stack = packet.bth, packet._cargo_length(), packet._stack
    if size is None or packet._blocked or len(set(_declared_ends(packet).values())) > 1:
        return
    room = packet.declared_length - stack.size + stack.cargo_size - sum(seal.crc.size for seal in stack.crcs.values())
    if room < 0:
        return
    if bth.pad_count > room:
        yield Problem("pad.bad", "error", f"bth.pad_count is {bth.pad_count}, but only {room} bytes follow.", "room")
    elif room % 4:
        message = (
            f"Payload and pad are {counted(room, 'byte')}, not a multiple of 4 (bth.pad_count is {bth.pad_count})."
        )
        yield Problem("pad.bad", "error", message)
    if bth.opcode not in OPERATIONS or DCETH in packet:
        return
    allowed, has = (OPERATIONS[bth.opcode].payload, f"{label(bth.opcode)} has {counted(size, 'byte')} of payload")
    if size not in allowed.sizes:
        yield Problem("payload.size", _severity(packet), f"{has}; it takes {allowed.words}.", allowed.name)
    elif RETH in packet:
        total = packet.reth.dma_length
        if total != size if bth.opcode in WHOLE_WRITES else allowed is Payload.MTU and total <= size:
            yield Problem("reth.length", _severity(packet), f"{has}, but reth.dma_length is {total}.")


@_rule(AETH, reads="aeth.syndrome")
def _syndrome_is_defined(packet: DecodedPacket) -> Iterator[Problem]:
    aeth = packet.aeth
    is_reserved = aeth.kind == AckKind.RESERVED or (aeth.kind == AckKind.NAK and aeth.code > max(NakCode))
    if is_reserved and DCETH not in packet:
        yield Problem("aeth.reserved", "warning", f"aeth.syndrome is {aeth.syndrome:#04x}, which is reserved.")


@_rule(LRH, BTH, reads="lrh.vl bth.dest_qp")
def _management_keeps_to_its_lane(packet: DecodedPacket) -> Iterator[Problem]:
    vl, qp = packet.lrh.vl, packet.bth.dest_qp
    if (vl == MANAGEMENT_VL) != (qp == 0):
        message = f"A packet for QP {qp:#x} is on VL {vl}; VL {MANAGEMENT_VL} is for QP 0, and QP 0 uses no other."
        yield Problem("lrh.vl", "warning", message)


@_rule(BTH, DETH, reads="bth.opcode bth.dest_qp")
def _management_has_its_size(packet: DecodedPacket) -> Iterator[Problem]:
    size, qp = packet._cargo_length(), packet.bth.dest_qp
    if packet.bth.service == Service.UD and qp <= 1 and size not in (None, MAD_SIZE):
        message = (
            f"A datagram for QP {qp} has {counted(size, 'byte')}, so it was not read as a MAD, which has {MAD_SIZE}."
        )
        yield Problem("mad.size", "warning", message)


@_rule(MAD, reads="mad.base_version mad.management_class bth.dest_qp")
def _management_keeps_to_its_queue(packet: DecodedPacket) -> Iterator[Problem]:
    mad, qp = packet.mad, packet["bth.dest_qp"]
    if mad.base_version != 1:
        yield Problem("mad.version", "warning", f"mad.base_version is {mad.base_version}, not 1.")
    if qp is not None and (mad.management_class in SMP_CLASSES) != (qp == 0):
        message = (
            f"A MAD of class {mad.management_class:#04x} goes to QP {qp:#x}; QP 0 takes all SMPs, and nothing else."
        )
        yield Problem("mad.qp", "warning", message)


@_rule(MAD, DirectedSMP, reads="mad.hop_count mad.hop_pointer")
def _directed_route_is_in_bounds(packet: DecodedPacket) -> Iterator[Problem]:
    count, pointer = packet.mad.hop_count, packet.mad.hop_pointer
    if count > MAX_HOPS or pointer > count + 1:
        yield Problem("mad.path", "warning", f"A directed route of {counted(count, 'hop')} is at hop {pointer}.")


@_rule(FlowControl, reads="flow_control.op flow_control.vl")
def _link_packet_is_defined(packet: DecodedPacket) -> Iterator[Problem]:
    if packet.flow_control.op > max(LinkOp):
        yield Problem(
            "flow_control.reserved", "warning", f"flow_control.op {packet.flow_control.op} is reserved.", "op"
        )
    if packet.flow_control.vl == MANAGEMENT_VL:
        yield Problem("flow_control.reserved", "warning", f"VL {MANAGEMENT_VL} has no flow control.", "vl")


@_rule(ERSPAN3, reads="erspan3.bso")
def _mirrored_frame_was_good(packet: DecodedPacket) -> Iterator[Problem]:
    if packet["erspan3.bso"] == _BAD_FCS:
        yield Problem("fcs.bad", "error", "The mirroring switch flagged a wrong FCS in the frame that it received.")


@_rule(Ethernet, PFC, reads="ethernet.dst")
def _pfc_goes_to_its_address(packet: DecodedPacket) -> Iterator[Problem]:
    if packet.ethernet.dst != MAC_CONTROL_ADDRESS:
        message = f"A PFC frame goes to {packet.ethernet.dst}, not to {MAC_CONTROL_ADDRESS}."
        yield Problem("pfc.destination", "warning", message)


_known: dict[Hashable, tuple[Problem, ...]] = {}
on_change(_known.clear)
_MAX_KNOWN = 20_000


def problems(packet: DecodedPacket) -> tuple[Problem, ...]:
    data, stack = bytes(packet), packet._stack
    key = (stack, packet._blocked, len(data), packet.wire_length, _signer(stack)(data))
    if (found := _known.get(key)) is None:
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        rules = (rule for rule in RULES if rule.applies(stack))
        # Each once, though several headers may have it: a finding counts frames.
        found = _known[key] = tuple(dict.fromkeys(problem for rule in rules for problem in rule.judge(packet)))
    return found


def judged_offsets(stack: Stack) -> list[int]:
    names = {name for rule in RULES if rule.applies(stack) for name in rule.reads}
    fields = ((placed, member) for placed in stack.placed for member in placed.spec.fields.values())
    places = offsets_of(placed.bits(member) for placed, member in fields if member.name in names)
    return sorted({*places, *stack.length_offsets})


def judged_checksums(stack: Stack) -> list[ChecksumSeal]:
    return [stack.checksums[placed.spec.name] for placed in stack.carriers if placed.spec.name in stack.checksums]


@lru_cache(maxsize=4096)
def _signer(stack: Stack) -> Callable[[bytes], Hashable]:
    key, seals = bytes_at(judged_offsets(stack)), judged_checksums(stack)
    return lambda data: (key(data), *[seal.verdict(data).status for seal in seals])
