"""The rules for a response that the packets which a tap does have can prove it to break."""

from ibwire.headers import Service
from ibwire.headers.operations import MTUS, get_service
from ibwire.transport.engine import Flow, Packet, search, unwrap
from ibwire.transport.opcodes import (
    EMPTY_READ_OPERATIONS,
    ENDS,
    HAS_AETH,
    IS_ATOMIC,
    IS_NAK,
    IS_READ,
    IS_RNR_NAK,
    IS_SEQUENCE_NAK,
    NO_EXTENSION,
    OPERATION_INDEXES,
    STARTS,
    TRIMMED,
)
from ibwire.transport.psn_and_opcodes import OPCODE_INFO, count_packets
from ibwire.transport.rows import Label
from ibwire.transport.rules.faults import Fault


def find_request(flow: Flow, psn: int) -> Packet | None:
    """Return the last request whose PSN is not above this one. A long READ may have left the window."""
    if at := search(flow.requests, psn + 1):
        return flow.requests[at - 1]
    first = flow.message.first if flow.message and flow.message.is_read else None
    return first if first and first.psn <= psn else None


def get_answer_kind(request: Packet) -> int:
    """Return the flag of the response that a request calls for: `IS_READ`, `IS_ATOMIC`, or 0 for an ACK."""
    is_empty_read = EMPTY_READ_OPERATIONS >> OPERATION_INDEXES[request.opcode] & 1
    return IS_READ if is_empty_read else request.flags & (IS_READ | IS_ATOMIC)


def is_fatal(response: Packet) -> bool:
    return response.flags & (IS_NAK | IS_RNR_NAK | IS_SEQUENCE_NAK) == IS_NAK


def is_sound(request: Packet) -> bool:
    """Return whether a request says what its answer must be."""
    return request.opcode in OPCODE_INFO and not request.label & Label.BROKEN and not request.flags & NO_EXTENSION


def check_answer(response: Packet, request: Packet, mtu: int) -> Fault | None:
    """Return the rule that a READ's response or an atomic's breaks, as an answer to a request."""
    kind, place = response.flags & (IS_READ | IS_ATOMIC), response.psn - request.psn
    if not kind or (place and not request.flags & IS_READ):
        return None
    if kind != get_answer_kind(request):
        # A Middle or a Last may be of an earlier READ, whose PSNs the requester has used again.
        return None if place or not response.flags & STARTS else Fault("rule.response_opcode", "other_kind", request)
    if kind == IS_ATOMIC or response.flags & TRIMMED:
        return None
    length, size = request.number if request.flags & IS_READ else 0, response.size
    if mtu not in MTUS:
        # A READ may be asked again for only a part, so a full packet may end its response.
        if place or size == length or (size < length and size in MTUS):
            return None
        return Fault("rule.read_response", "size", request, size, length) if response.flags & ENDS else None
    due = min(mtu, length - place * mtu)
    if place < count_packets(length, mtu) and size != due:
        return Fault("rule.read_response", "size", request, size, due)
    return None


def check_replay(response: Packet, request: Packet) -> Fault | None:
    """A duplicate atomic gets the saved result, and is not executed again."""
    first = request.ack
    if not first or first.psn != response.psn or (first.flags | response.flags) & NO_EXTENSION:
        return None
    if first.flags & response.flags & IS_ATOMIC and first.va != response.va:
        return Fault("rule.atomic_replay", "other_value", first, response.va, first.va)
    return None


def check_msn_order(response: Packet, earlier: Packet) -> Fault | None:
    """Of two ACKs, the one with the higher PSN has completed no fewer messages."""
    if any(each.flags & (IS_NAK | IS_READ | NO_EXTENSION) for each in (response, earlier)):
        return None
    if response.psn > earlier.psn and unwrap(response.number, earlier.number) < earlier.number:
        return Fault("rule.msn", "backwards", earlier, response.number, earlier.number)
    return None


def is_reconnected(response: Packet, nak: Packet) -> bool:
    """Return whether a response to a request after a fatal NAK has an MSN that has started again."""
    is_readable = response.flags & (HAS_AETH | NO_EXTENSION) == HAS_AETH
    return is_readable and response.psn >= nak.psn and unwrap(response.number, nak.number) <= nak.number


def check_after_fatal(response: Packet, nak: Packet) -> Fault | None:
    """A fatal NAK puts an RC responder's QP in the error state. An XRC one may go on."""
    if get_service(response.opcode) != Service.RC or response.psn < nak.psn or response.flags & NO_EXTENSION:
        return None
    return None if is_reconnected(response, nak) else Fault("rule.after_fatal", "answered", nak)
