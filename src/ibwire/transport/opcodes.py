"""What the tracker needs to know of each opcode and syndrome, as flags, and the flags of a packet."""

from array import array

from ibwire.codec.registry import on_change
from ibwire.headers import AETH, BTH, RETH, AckKind, AtomicETH, NakCode, Service
from ibwire.headers.operations import (
    FIRST_VENDOR_OPCODE,
    OPERATIONS,
    STANDARD_OPERATIONS,
    Payload,
    find_service,
    list_extension_headers,
)
from ibwire.transport.psn_and_opcodes import OPCODE_INFO, SUPPORTED_SERVICES

# From the opcode.
IS_RESPONSE, STARTS, ENDS, IS_READ, IS_ATOMIC, HAS_AETH, HAS_LENGTH, IS_DATAGRAM, IS_CNP, IS_RELIABLE = (
    1 << bit for bit in range(10)
)
# From the syndrome.
IS_NAK, IS_RNR_NAK, IS_SEQUENCE_NAK = (1 << bit for bit in range(10, 13))
# From the rest of the frame. TRIMMED is short on the wire; NO_EXTENSION is cut before the end of its RETH or AETH.
GOOD_ICRC, BAD_ICRC, ECN_CAPABLE, MARKED, ACK_REQ, TRIMMED, NO_EXTENSION, OVER_UDP, HAS_GRH, ZERO_MAC = (
    1 << bit for bit in range(13, 23)
)
# Not a packet, but a CM handshake that has completed.
IS_HANDSHAKE = 1 << 23
# A vendor's opcode outside the transport services, which may or may not use a PSN.
IS_VENDOR = 1 << 24
# So that no opcode which is followed has the flags 0.
IS_UNRELIABLE = 1 << 25
# The index of its operation in `OPERATION_NAMES`.
OPERATION_SHIFT = 26
OPERATION_MASK = 7 << OPERATION_SHIFT
SOLICITED, HAS_IMMEDIATE = 1 << 29, 1 << 30

# Adapters send opcodes of their own within a service. Each takes a PSN, and its bytes may not be payload.
OTHER = "other"
_REQUESTS = [info for info in STANDARD_OPERATIONS.values() if info.service in SUPPORTED_SERVICES and not info.response]
OPERATION_NAMES = (*dict.fromkeys(info.operation for info in _REQUESTS), OTHER)
assert len(OPERATION_NAMES) - 1 <= OPERATION_MASK >> OPERATION_SHIFT
# A bit, by that index, for each operation that is answered by an empty READ response.
EMPTY_READ_OPERATIONS = sum(1 << OPERATION_NAMES.index(name) for name in ("FLUSH", "ATOMIC_WRITE"))
_OPCODES = range(BTH._spec.fields["opcode"].largest + 1)


def get_operation(opcode: int) -> str:
    """Return the name of the operation that a request, or a READ's response, belongs to."""
    part = OPCODE_INFO.get(opcode)
    return part.operation if part and part.operation in OPERATION_NAMES else OTHER


def _classify(opcode: int) -> int:
    service, info = find_service(opcode), OPERATIONS.get(opcode)
    if info and info.service is Service.CNP:
        return IS_CNP
    if opcode >= FIRST_VENDOR_OPCODE and not (info and info.operation):
        return IS_VENDOR | STARTS | ENDS
    # Not RD, whose opcodes are DC's in practice: its PSNs run over many connections.
    if service not in SUPPORTED_SERVICES:
        return 0
    flags = (
        IS_RELIABLE if service in (Service.RC, Service.XRC) else IS_UNRELIABLE | IS_DATAGRAM * (service == Service.UD)
    )
    if not (part := OPCODE_INFO.get(opcode)):
        return flags | STARTS | ENDS
    headers = list_extension_headers(opcode)
    return (
        flags
        | OPERATION_NAMES.index(get_operation(opcode)) << OPERATION_SHIFT
        | IS_RESPONSE * part.response
        | STARTS * part.starts
        | ENDS * part.ends
        | IS_READ * (part.operation == "READ")
        | IS_ATOMIC * (AtomicETH in headers or part.operation == "ATOMIC_ACKNOWLEDGE")
        | HAS_AETH * (AETH in headers)
        # A FLUSH's RETH measures memory, not payload.
        | HAS_LENGTH * (RETH in headers and part.operation != "FLUSH")
    )


def _classify_syndrome(aeth: AETH) -> int:
    if aeth.kind == AckKind.RNR_NAK:
        return IS_NAK | IS_RNR_NAK
    if aeth.kind == AckKind.NAK:
        return IS_NAK | (IS_SEQUENCE_NAK if aeth.nak_code == NakCode.PSN_SEQUENCE_ERROR else 0)
    return 0


ICRC_FLAGS = {"good": GOOD_ICRC, "bad": BAD_ICRC}
SYNDROME_FLAGS = [_classify_syndrome(AETH(each)) for each in range(AETH._spec.fields["syndrome"].largest + 1)]

# By opcode. They change in place when a plugin defines one, so keep a view (`np.asarray`) and not a copy.
# The flags are 0 for an opcode that is not followed.
OPCODE_FLAGS, OPERATION_INDEXES, EXTENSION_SIZES, HAS_PAYLOAD, HAS_ADDRESS, IS_DATA = (
    array("i", [0]) * len(_OPCODES) for _ in range(6)
)


def _fill_tables() -> None:
    for opcode in _OPCODES:
        headers = list_extension_headers(opcode) if opcode in OPCODE_INFO else []
        OPCODE_FLAGS[opcode] = _classify(opcode)
        OPERATION_INDEXES[opcode] = OPERATION_NAMES.index(get_operation(opcode))
        EXTENSION_SIZES[opcode] = sum(cls._spec.size for cls in headers)
        HAS_PAYLOAD[opcode] = opcode in OPCODE_INFO
        HAS_ADDRESS[opcode] = RETH in headers or AtomicETH in headers
        IS_DATA[opcode] = opcode in OPERATIONS and OPERATIONS[opcode].payload is not Payload.NONE


_fill_tables()
on_change(_fill_tables)
