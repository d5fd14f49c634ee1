"""What each opcode means: its operation, its place in a message, the headers after its BTH, and its payload."""

from collections.abc import Mapping, Sequence

from ibwire.codec.compiler import compile_unpacker
from ibwire.codec.spec import Evidence
from ibwire.declare import Header
from ibwire.headers.extensions import (
    AETH,
    CNP,
    DCETH,
    DETH,
    FETH,
    IETH,
    RDETH,
    RETH,
    SINGLE_PACKET_WRITES,
    XRCETH,
    AtomicAckETH,
    AtomicETH,
    ImmDt,
)
from ibwire.headers.opcode_info import MTUS as MTUS
from ibwire.headers.opcode_info import OPERATIONS as OPERATIONS
from ibwire.headers.opcode_info import OpcodeInfo as OpcodeInfo
from ibwire.headers.opcode_info import Payload as Payload
from ibwire.headers.opcodes import Opcode, Service


def _list_segments(
    name: str, label: str, operation: str, first: Sequence[type[Header]] = (), last: Sequence[type[Header]] = ()
) -> dict[str, OpcodeInfo]:
    """Return an operation's First, Middle, Last and Only, given the headers that start and end its messages."""
    only = list(dict.fromkeys([*first, *last]))
    return {
        f"{name}_FIRST": OpcodeInfo(f"{label} First", operation, first, Payload.MTU, ends=False),
        f"{name}_MIDDLE": OpcodeInfo(f"{label} Middle", operation, (), Payload.MTU, starts=False, ends=False),
        f"{name}_LAST": OpcodeInfo(f"{label} Last", operation, last, Payload.SOME, starts=False),
        f"{name}_ONLY": OpcodeInfo(f"{label} Only", operation, only, Payload.ANY),
    }


def _add_to_last(segments: dict[str, OpcodeInfo], what: str, cls: type[Header]) -> dict[str, OpcodeInfo]:
    """Return the variants of an operation's Last and Only that have one more header."""
    return {
        f"{name}_WITH_{what.upper()}": info._replace(label=f"{info.label} with {what}", headers=[*info.headers, cls])
        for name, info in segments.items()
        if info.ends
    }


_SENDS = _list_segments("SEND", "SEND", "SEND")
_WRITES = _list_segments("RDMA_WRITE", "WRITE", "WRITE", [RETH])
_RESPONSES = {
    **_list_segments("RDMA_READ_RESPONSE", "READ Response", "READ", [AETH], [AETH]),
    "ACKNOWLEDGE": OpcodeInfo("Acknowledge", "ACKNOWLEDGE", [AETH], Payload.NONE),
    "ATOMIC_ACKNOWLEDGE": OpcodeInfo("Atomic Acknowledge", "ATOMIC_ACKNOWLEDGE", [AETH, AtomicAckETH], Payload.NONE),
}
# By the name of the opcode after its service.
_OPERATIONS = {
    **_SENDS,
    **_add_to_last(_SENDS, "immediate", ImmDt),
    **_add_to_last(_SENDS, "invalidate", IETH),
    **_WRITES,
    **_add_to_last(_WRITES, "immediate", ImmDt),
    "RDMA_READ_REQUEST": OpcodeInfo("READ Request", "READ", [RETH], Payload.NONE),
    "COMPARE_SWAP": OpcodeInfo("Compare and Swap", "COMPARE_SWAP", [AtomicETH], Payload.NONE),
    "FETCH_ADD": OpcodeInfo("Fetch and Add", "FETCH_ADD", [AtomicETH], Payload.NONE),
    "RESYNC": OpcodeInfo("RESYNC", "RESYNC", [], Payload.NONE),
    "FLUSH": OpcodeInfo("FLUSH", "FLUSH", [FETH, RETH], Payload.NONE),
    "ATOMIC_WRITE": OpcodeInfo("ATOMIC WRITE", "ATOMIC_WRITE", [RETH], Payload.EIGHT),
    **{name: info._replace(response=True) for name, info in _RESPONSES.items()},
}

# What a service puts in front of those headers: on a request, and on a response.
_PREFIXES: dict[Service, tuple[list[type[Header]], list[type[Header]]]] = {
    Service.RD: ([RDETH, DETH], [RDETH]),
    Service.UD: ([DETH], []),
    Service.XRC: ([XRCETH], []),
}

_CNP_HEADERS: dict[Opcode, list[type[Header]]] = {Opcode.NATIVE_CNP: [], Opcode.CNP: [CNP]}
FIRST_VENDOR_OPCODE = 0xC0


def get_service(opcode: int) -> int:
    """Return the three bits of an opcode that name its service."""
    return opcode >> 5


def _describe_standard(opcode: Opcode) -> OpcodeInfo:
    service = Service(get_service(opcode))
    if service is Service.CNP:
        info = OpcodeInfo("CNP", "CNP", _CNP_HEADERS[opcode], Payload.NONE)
    else:
        info = _OPERATIONS[opcode.name.partition("_")[2]]
    is_common = service in (Service.RC, Service.UC, Service.UD) and info.operation not in ("FLUSH", "ATOMIC_WRITE")
    prefix = _PREFIXES.get(service, ([], []))[info.response]
    return info._replace(
        service=service, prefix=prefix, is_verified=is_common or opcode is Opcode.CNP, is_standard=True
    )


STANDARD_OPERATIONS: Mapping[int, OpcodeInfo] = {opcode: _describe_standard(opcode) for opcode in Opcode}


def set_meaning(opcode: int, info: OpcodeInfo) -> None:
    OPERATIONS[opcode] = info
    SINGLE_PACKET_WRITES.discard(opcode)
    if info.operation in ("WRITE", "ATOMIC_WRITE") and info.starts and info.ends:
        SINGLE_PACKET_WRITES.add(opcode)


for _opcode, _info in STANDARD_OPERATIONS.items():
    set_meaning(_opcode, _info)


def find_service(opcode: int) -> int:
    """Return the service that an opcode is defined to have, or else the one that its bits name."""
    info = OPERATIONS.get(opcode)
    return info.service if info and info.service is not None else get_service(opcode)


def list_extension_headers(opcode: int) -> list[type[Header]]:
    """Return the extension headers of a defined opcode, in wire order."""
    return [*OPERATIONS[opcode].prefix, *OPERATIONS[opcode].headers]


def format_opcode(opcode: int) -> str:
    """Return any opcode's name in words. RD's read as "RD or DC", since no bit tells them apart."""
    info = OPERATIONS.get(opcode)
    if info and (not info.is_standard or info.service is Service.CNP):
        return info.label
    if opcode >= FIRST_VENDOR_OPCODE:
        return f"vendor opcode {opcode:#04x}"
    service = Service(get_service(opcode))
    name = "RD or DC" if service is Service.RD else service.name
    return f"{name} {info.label}" if info else f"{name} opcode {opcode:#04x}"


def list_dc_headers(opcode: int) -> list[type[Header]]:
    """Return the extension headers of an RD opcode when Mellanox's DC transport uses it.

    No header bit tells DC from RD, and every capture that we know of is DC. So a packet is read as DC when it makes
    no sense as RD: the RDETH's reserved byte is set, or its lengths add up only as DC.
    """
    return [DCETH, *OPERATIONS[opcode].headers]


def make_dc_length_test(opcode: int) -> Evidence:
    """Return a test for a packet whose length is valid as DC but not as RD."""

    def is_dc(data: bytes, start: int, end: int) -> bool:
        if _has_valid_length(opcode, list_extension_headers(opcode), data, start, end):
            return False
        extras = opcode in _DC_OPCODES_WITH_EXTRA_BYTES
        return _has_valid_length(opcode, list_dc_headers(opcode), data, start, end, extras=extras)

    return is_dc


# In DC, these were seen with bytes after their headers.
_DC_OPCODES_WITH_EXTRA_BYTES = (Opcode.RD_ACKNOWLEDGE, Opcode.RD_RESYNC)


def _has_valid_length(
    opcode: int, headers: Sequence[type[Header]], data: bytes, start: int, end: int, *, extras: bool = False
) -> bool:
    payload = end - start - sum(cls._spec.size for cls in headers)
    if payload not in (Payload.ANY if extras else OPERATIONS[opcode].payload).sizes:
        return False
    if opcode not in SINGLE_PACKET_WRITES:
        return True
    start += sum(cls._spec.size for cls in headers[: headers.index(RETH)])
    return start + RETH._spec.size > len(data) or bool(compile_unpacker(RETH._spec)(data, start).dma_length == payload)
