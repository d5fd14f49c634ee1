"""PSN arithmetic, what each opcode means, and the opcodes of a message's packets."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ibwire.errors import EncodeError
from ibwire.headers import AETH, BTH, Opcode, Service
from ibwire.headers.operations import OPERATIONS, get_service

PSN_MODULUS = 1 << (BTH._spec.fields["psn"].form.bits or 0)
MSN_MODULUS = 1 << (AETH._spec.fields["msn"].form.bits or 0)
# The transport services whose messages can be built and reassembled.
SUPPORTED_SERVICES = (Service.RC, Service.UC, Service.UD, Service.XRC)

_OPCODE_NAME = re.compile(r"[A-Z]+_(?:RDMA_)?(\w+?)(?:_REQUEST|_RESPONSE)?(?:_(FIRST|MIDDLE|LAST|ONLY)\w*)?")


def count_packets(length: int, mtu: int) -> int:
    """Return how many packets a message of `length` bytes takes. An empty message takes one."""
    return max(1, -(-length // mtu))


def find_opcode(service: Service, name: str) -> Opcode:
    """Return a service's opcode for an operation such as "SEND_ONLY", or raise EncodeError if it has none."""
    try:
        return Opcode[f"{service.name}_{name}"]
    except KeyError:
        raise EncodeError(f"{service.name} has no {OPERATIONS[Opcode[f'RC_{name}']].label}") from None


def segment_message(
    service: Service, operation: str, data: bytes, mtu: int, suffix: str = ""
) -> Iterator[tuple[Opcode, bytes]]:
    """Yield each packet's opcode and payload. `suffix`, such as "_WITH_IMMEDIATE", ends the last opcode's name."""
    count = count_packets(len(data), mtu)
    positions = [f"ONLY{suffix}"] if count == 1 else ["FIRST", *["MIDDLE"] * (count - 2), f"LAST{suffix}"]
    for index, position in enumerate(positions):
        yield find_opcode(service, f"{operation}_{position}"), data[index * mtu : (index + 1) * mtu]


class OpcodeInfo(NamedTuple):
    """An opcode's service and operation, and whether its packet starts a message, ends one, or is a response."""

    service: Service
    operation: str
    starts: bool
    ends: bool
    response: bool


def _parse_opcode_name(opcode: Opcode) -> OpcodeInfo:
    name = _OPCODE_NAME.fullmatch(opcode.name)
    assert name
    operation, position = name.groups("ONLY")
    starts, ends = position in ("FIRST", "ONLY"), position in ("LAST", "ONLY")
    return OpcodeInfo(Service(get_service(opcode)), operation, starts, ends, OPERATIONS[opcode].response)


OPCODE_INFO: dict[int, OpcodeInfo] = {
    opcode: _parse_opcode_name(opcode) for opcode in Opcode if get_service(opcode) in SUPPORTED_SERVICES
}
