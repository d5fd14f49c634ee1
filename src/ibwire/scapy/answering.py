"""Which request a response belongs to. Neither packet names the other's queue pair, so the PSN decides."""

from scapy.packet import Packet

from ibwire.headers import AckKind, NakCode, Opcode, Service
from ibwire.headers.operations import MTUS, OPERATIONS, service_of

_PSNS = 1 << 24
_RELIABLE = (Service.RC, Service.RD, Service.XRC)
_NAMES: dict[int, str] = {opcode: opcode.name.partition("_")[2] for opcode in Opcode}

_ATOMICS = ("COMPARE_SWAP", "FETCH_ADD")
_ANSWERED_AS_READS = ("RDMA_READ_REQUEST", "FLUSH", "ATOMIC_WRITE")


def answers(response: Packet, request: Packet) -> bool:
    """Both are BTH layers."""
    service = service_of(response.opcode)
    if service not in _RELIABLE or service != service_of(request.opcode):
        return False
    if request.opcode in OPERATIONS and OPERATIONS[request.opcode].response:
        return False
    asked, ahead = _NAMES.get(request.opcode), (response.psn - request.psn) % _PSNS
    match _NAMES.get(response.opcode):
        case "ACKNOWLEDGE" if getattr(response, "nak_code", None) == NakCode.PSN_SEQUENCE_ERROR:
            # It names the PSN that was expected, which the request is past.
            return bool(-ahead % _PSNS < _PSNS // 2)
        case "ACKNOWLEDGE" if getattr(response, "kind", AckKind.ACK) != AckKind.ACK:
            return not ahead
        case "ACKNOWLEDGE":
            return not ahead and asked not in (*_ATOMICS, *_ANSWERED_AS_READS)
        case "ATOMIC_ACKNOWLEDGE":
            return not ahead and asked in _ATOMICS
        case "RDMA_READ_RESPONSE_FIRST" | "RDMA_READ_RESPONSE_ONLY":
            return not ahead and asked in _ANSWERED_AS_READS
        case "RDMA_READ_RESPONSE_MIDDLE" | "RDMA_READ_RESPONSE_LAST" as part if asked == "RDMA_READ_REQUEST":
            return _lies_within(ahead, getattr(request, "dma_length", 0) or 0, is_last=part.endswith("LAST"))
    return False


def _lies_within(ahead: int, length: int, *, is_last: bool) -> bool:
    """Whether, at some MTU, a READ of this length has such a response so far past its own PSN."""
    lasts = [(length - 1) // mtu for mtu in MTUS]
    return ahead > 0 and (ahead in lasts if is_last else ahead < max(lasts))
