"""What each opcode means: its name, the headers after its BTH, and the payload that it may carry."""

from collections.abc import Container, Sequence
from enum import Enum
from typing import NamedTuple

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
from ibwire.headers.opcodes import Opcode, Service

MTUS = (256, 512, 1024, 2048, 4096)


class Payload(Enum):
    """The payload sizes that an operation allows, in bytes without pad, with their description."""

    NONE = (0,), "no payload"
    EIGHT = (8,), "exactly 8 bytes"
    MTU = MTUS, "exactly one MTU (256, 512, 1024, 2048 or 4096 bytes)"
    SOME = range(1, MTUS[-1] + 1), "1 to 4096 bytes"
    ANY = range(MTUS[-1] + 1), "at most 4096 bytes"

    def __init__(self, sizes: Container[int], words: str) -> None:
        self.sizes, self.words = sizes, words


class Operation(NamedTuple):
    """What an opcode calls for: its name, its extension headers and its payload size."""

    label: str
    headers: Sequence[type[Header]]
    payload: Payload
    response: bool = False


# By the name of the opcode after its service. The headers are those of RC.
_OPERATIONS = {
    "SEND_FIRST": Operation("SEND First", [], Payload.MTU),
    "SEND_MIDDLE": Operation("SEND Middle", [], Payload.MTU),
    "SEND_LAST": Operation("SEND Last", [], Payload.SOME),
    "SEND_LAST_WITH_IMMEDIATE": Operation("SEND Last with immediate", [ImmDt], Payload.SOME),
    "SEND_ONLY": Operation("SEND Only", [], Payload.ANY),
    "SEND_ONLY_WITH_IMMEDIATE": Operation("SEND Only with immediate", [ImmDt], Payload.ANY),
    "RDMA_WRITE_FIRST": Operation("WRITE First", [RETH], Payload.MTU),
    "RDMA_WRITE_MIDDLE": Operation("WRITE Middle", [], Payload.MTU),
    "RDMA_WRITE_LAST": Operation("WRITE Last", [], Payload.SOME),
    "RDMA_WRITE_LAST_WITH_IMMEDIATE": Operation("WRITE Last with immediate", [ImmDt], Payload.SOME),
    "RDMA_WRITE_ONLY": Operation("WRITE Only", [RETH], Payload.ANY),
    "RDMA_WRITE_ONLY_WITH_IMMEDIATE": Operation("WRITE Only with immediate", [RETH, ImmDt], Payload.ANY),
    "RDMA_READ_REQUEST": Operation("READ Request", [RETH], Payload.NONE),
    "RDMA_READ_RESPONSE_FIRST": Operation("READ Response First", [AETH], Payload.MTU, response=True),
    "RDMA_READ_RESPONSE_MIDDLE": Operation("READ Response Middle", [], Payload.MTU, response=True),
    "RDMA_READ_RESPONSE_LAST": Operation("READ Response Last", [AETH], Payload.SOME, response=True),
    "RDMA_READ_RESPONSE_ONLY": Operation("READ Response Only", [AETH], Payload.ANY, response=True),
    "ACKNOWLEDGE": Operation("Acknowledge", [AETH], Payload.NONE, response=True),
    "ATOMIC_ACKNOWLEDGE": Operation("Atomic Acknowledge", [AETH, AtomicAckETH], Payload.NONE, response=True),
    "COMPARE_SWAP": Operation("Compare and Swap", [AtomicETH], Payload.NONE),
    "FETCH_ADD": Operation("Fetch and Add", [AtomicETH], Payload.NONE),
    "RESYNC": Operation("RESYNC", [], Payload.NONE),
    "SEND_LAST_WITH_INVALIDATE": Operation("SEND Last with invalidate", [IETH], Payload.SOME),
    "SEND_ONLY_WITH_INVALIDATE": Operation("SEND Only with invalidate", [IETH], Payload.ANY),
    "FLUSH": Operation("FLUSH", [FETH, RETH], Payload.NONE),
    "ATOMIC_WRITE": Operation("ATOMIC WRITE", [RETH], Payload.EIGHT),
}

# What a service puts in front of those headers: on a request, and on a response.
_PREFIXES: dict[Service, tuple[list[type[Header]], list[type[Header]]]] = {
    Service.RD: ([RDETH, DETH], [RDETH]),
    Service.UD: ([DETH], []),
    Service.XRC: ([XRCETH], []),
}

_CNPS = {Opcode.NATIVE_CNP: Operation("CNP", [], Payload.NONE), Opcode.CNP: Operation("CNP", [CNP], Payload.NONE)}

# `define_opcode` adds to these.
OPERATIONS: dict[int, Operation] = {
    opcode: _CNPS.get(opcode) or _OPERATIONS[opcode.name.partition("_")[2]] for opcode in Opcode
}

# Real packets or two implementations confirm the layout of these. A fault in any other is only a warning.
VERIFIED_OPCODES = frozenset(
    opcode
    for opcode in Opcode
    if opcode.name.startswith(("RC_", "UC_", "UD_", "CNP")) and opcode not in (Opcode.RC_FLUSH, Opcode.RC_ATOMIC_WRITE)
)

_STANDARD = frozenset(Opcode)
_FIRST_VENDOR_OPCODE = 0xC0


def get_service(opcode: int) -> int:
    return opcode >> 5


def list_extension_headers(opcode: int) -> list[type[Header]]:
    """Return the extension headers of a defined opcode, in wire order."""
    operation = OPERATIONS[opcode]
    if opcode not in _STANDARD:
        return list(operation.headers)
    prefix = _PREFIXES.get(Service(get_service(opcode)), ([], []))[operation.response]
    return [*prefix, *operation.headers]


def format_opcode(opcode: int) -> str:
    """Return any opcode's name in words. RD's read as "RD or DC", since no bit tells them apart."""
    if opcode in OPERATIONS and opcode not in _STANDARD:
        return OPERATIONS[opcode].label
    if opcode >= _FIRST_VENDOR_OPCODE:
        return f"vendor opcode {opcode:#04x}"
    service = Service(get_service(opcode))
    name = "RD or DC" if service is Service.RD else service.name
    if opcode not in OPERATIONS:
        return f"{name} opcode {opcode:#04x}"
    return OPERATIONS[opcode].label if service is Service.CNP else f"{name} {OPERATIONS[opcode].label}"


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
