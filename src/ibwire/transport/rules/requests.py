"""The rules for a request, in the order in which a responder checks them."""

from ibwire.headers import Service
from ibwire.headers.operations import MTUS, OPERATIONS, Payload, get_service
from ibwire.transport.engine import Flow, Packet
from ibwire.transport.opcodes import (
    ENDS,
    HAS_IMMEDIATE,
    HAS_LENGTH,
    IS_ATOMIC,
    IS_READ,
    IS_VENDOR,
    NO_EXTENSION,
    OPERATION_MASK,
    SOLICITED,
    STARTS,
    TRIMMED,
    get_operation,
)
from ibwire.transport.psn_and_opcodes import OPCODE_INFO
from ibwire.transport.rows import Label
from ibwire.transport.rules.faults import Fault

# A responder drops a request that breaks one of the first without an answer, and sends a NAK for the others.
DROPPED = ("rule.version", "rule.special_qp", "rule.p_key", "rule.service")
REFUSED = ("rule.opcode", "rule.opcode_sequence", "rule.mtu", "rule.dma_length", "rule.atomic_alignment")

_MANAGEMENT_QPS, _PARTITION_MASK, _MAX_MESSAGE_BYTES, _ATOMIC_BYTES = (0, 1), 0x7FFF, 1 << 31, 8


def check_request(flow: Flow, request: Packet, previous: Packet | None, *, is_lossless: bool) -> Fault | None:
    """Return the first rule that a request breaks. `previous` is the one just before it by PSN, if that is known."""
    # `version.bad`, `opcode.unknown` and `payload.size` say as much. Here it matters for what the responder then does.
    if is_lossless and (version := request.syndrome):
        return Fault("rule.version", "unknown", found=version)
    if request.opcode not in OPCODE_INFO:
        is_reserved = request.opcode not in OPERATIONS and not request.flags & IS_VENDOR
        return Fault("rule.opcode", "reserved") if is_lossless and is_reserved else None
    if previous and previous.opcode not in OPCODE_INFO:
        previous = None
    # A test bench knows what its CM agreed on. Elsewhere an application may give its QP other attributes.
    agreed = flow.handshake if is_lossless else None
    service = agreed.service if agreed else get_service(flow.opcode) if previous else None
    return (
        _check_destination(request, service)
        or (_check_payload(request) if is_lossless else None)
        or (_check_sequence(request, previous) if previous else None)
        or _check_size(request, agreed.mtu if agreed and agreed.mtu else flow.mtu, is_lossless=is_lossless)
        or _check_dma_length(request, is_lossless=is_lossless)
        or _check_alignment(request)
        or _check_solicited(request)
    )


def _check_destination(request: Packet, service: int | None) -> Fault | None:
    if request.qp in _MANAGEMENT_QPS:
        return Fault("rule.special_qp", "connected", found=request.qp)
    if not request.p_key & _PARTITION_MASK:
        return Fault("rule.p_key", "invalid", found=request.p_key)
    if service in (Service.RC, Service.UC, Service.XRC) and get_service(request.opcode) != service:
        return Fault("rule.service", "other")
    return None


def check_response_destination(response: Packet) -> Fault | None:
    """A response goes to a QP and a partition as a request does."""
    if not (fault := _check_destination(response, None)):
        return None
    return Fault("rule.response_header", "p_key" if fault.code == "rule.p_key" else "special_qp", found=fault.found)


def _check_payload(request: Packet) -> Fault | None:
    is_extra = request.size and OPCODE_INFO[request.opcode].payload is Payload.NONE
    return Fault("rule.opcode", "payload", found=request.size) if is_extra else None


def _check_sequence(request: Packet, previous: Packet) -> Fault | None:
    if previous.flags & ENDS:
        return None if request.flags & STARTS else Fault("rule.opcode_sequence", "no_first", previous)
    if request.flags & STARTS or (request.flags ^ previous.flags) & OPERATION_MASK:
        return Fault("rule.opcode_sequence", "no_last", previous)
    return None


def _check_size(request: Packet, mtu: int, *, is_lossless: bool) -> Fault | None:
    size, is_last = request.size, request.flags & ENDS
    if request.flags & TRIMMED:
        return None
    if mtu in MTUS and (size > mtu if is_last else size != mtu):
        return Fault("rule.mtu", "too_long" if is_last else "not_full", None, size, mtu)
    # `payload.size` says this of any packet. Here it matters for what the responder then does.
    sizes = range(not request.flags & STARTS, MTUS[-1] + 1) if is_last else MTUS
    return Fault("rule.mtu", "impossible", found=size) if is_lossless and size not in sizes else None


def _check_dma_length(request: Packet, *, is_lossless: bool) -> Fault | None:
    first = request.opener or request
    if first.flags & (HAS_LENGTH | NO_EXTENSION) != HAS_LENGTH:
        return None
    if first is request and first.number > _MAX_MESSAGE_BYTES:
        return Fault("rule.dma_length", "over_2_gib", found=first.number)
    if first.flags & (IS_READ | TRIMMED) or request.flags & TRIMMED or (first is request and not is_lossless):
        return None
    if first is not request and (first.label & Label.BROKEN or first.size not in MTUS):
        return None
    sent, other = (request.psn - first.psn) * first.size + request.size, request.opener
    if request.flags & ENDS:
        return None if sent == first.number else Fault("rule.dma_length", "total", other, sent, first.number)
    return None if sent < first.number else Fault("rule.dma_length", "goes_on", other, sent, first.number)


def _check_alignment(request: Packet) -> Fault | None:
    is_atomic = request.flags & IS_ATOMIC or get_operation(request.opcode) == "ATOMIC_WRITE"
    if is_atomic and not request.flags & NO_EXTENSION and request.va % _ATOMIC_BYTES:
        return Fault("rule.atomic_alignment", "address", found=request.va)
    return None


def _check_solicited(request: Packet) -> Fault | None:
    if request.flags & SOLICITED and not (request.flags & ENDS and takes_receive(request)):
        return Fault("rule.solicited", "set")
    return None


def takes_receive(request: Packet) -> bool:
    """Return whether a request is of those that use up a receive at the responder."""
    return bool(request.flags & HAS_IMMEDIATE) or get_operation(request.opcode) == "SEND"
