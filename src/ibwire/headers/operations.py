"""What each opcode means: its name, the headers after its BTH, and the payload that it may carry."""

from collections.abc import Container, Sequence
from enum import Enum
from typing import NamedTuple

from ibwire.declare import Header
from ibwire.headers.extensions import AETH, CNP, DETH, FETH, IETH, RDETH, RETH, XRCETH, AtomicAckETH, AtomicETH, ImmDt
from ibwire.headers.opcodes import Opcode, Service

MTUS = (256, 512, 1024, 2048, 4096)


class Payload(Enum):
    """The sizes that a payload may have, pad not counted, and those sizes in words."""

    NONE = (0,), "no payload"
    EIGHT = (8,), "exactly 8 bytes"
    MTU = MTUS, "exactly one MTU (256, 512, 1024, 2048 or 4096 bytes)"
    SOME = range(1, MTUS[-1] + 1), "1 to 4096 bytes"
    ANY = range(MTUS[-1] + 1), "at most 4096 bytes"

    def __init__(self, sizes: Container[int], words: str) -> None:
        self.sizes, self.words = sizes, words


class Operation(NamedTuple):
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
PROVEN = frozenset(
    opcode
    for opcode in Opcode
    if opcode.name.startswith(("RC_", "UC_", "UD_", "CNP")) and opcode not in (Opcode.RC_FLUSH, Opcode.RC_ATOMIC_WRITE)
)

_STANDARD = frozenset(Opcode)
_FIRST_VENDOR_OPCODE = 0xC0


def service_of(opcode: int) -> int:
    return opcode >> 5


def chain(opcode: int) -> list[type[Header]]:
    """The extension headers of a defined opcode."""
    operation = OPERATIONS[opcode]
    if opcode not in _STANDARD:
        return list(operation.headers)
    prefix = _PREFIXES.get(Service(service_of(opcode)), ([], []))[operation.response]
    return [*prefix, *operation.headers]


def label(opcode: int) -> str:
    """Any opcode in words. No bit says whether one of RD's is RD or DC, so this does not either."""
    if opcode in OPERATIONS and opcode not in _STANDARD:
        return OPERATIONS[opcode].label
    if opcode >= _FIRST_VENDOR_OPCODE:
        return f"vendor opcode {opcode:#04x}"
    service = Service(service_of(opcode))
    name = "RD or DC" if service is Service.RD else service.name
    if opcode not in OPERATIONS:
        return f"{name} opcode {opcode:#04x}"
    return OPERATIONS[opcode].label if service is Service.CNP else f"{name} {OPERATIONS[opcode].label}"
