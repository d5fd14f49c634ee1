"""How a message is cut into packets: PSN arithmetic, and the opcode for each place in a message."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ibwire.errors import EncodeError
from ibwire.headers import AETH, BTH, Opcode, Service
from ibwire.headers.operations import OPERATIONS, service_of

PSNS = 1 << (BTH._spec.fields["psn"].form.bits or 0)
MSNS = 1 << (AETH._spec.fields["msn"].form.bits or 0)
SERVICES = (Service.RC, Service.UC, Service.UD, Service.XRC)


def packet_count(length: int, mtu: int) -> int:
    """An empty message takes a packet too."""
    return max(1, -(-length // mtu))


def unwrap(psn: int, near: int) -> int:
    """The number closest to `near` that is `psn` on the wire."""
    return near + (psn - near + PSNS // 2) % PSNS - PSNS // 2


def opcode_named(service: Service, name: str) -> Opcode:
    """A service can do what it has an opcode for."""
    try:
        return Opcode[f"{service.name}_{name}"]
    except KeyError:
        raise EncodeError(f"{service.name} has no {OPERATIONS[Opcode[f'RC_{name}']].label}") from None


def segment(service: Service, stem: str, data: bytes, mtu: int, ending: str = "") -> Iterator[tuple[Opcode, bytes]]:
    """Each packet's opcode and payload. `ending`, such as "_WITH_IMMEDIATE", goes on the last opcode's name."""
    count = packet_count(len(data), mtu)
    places = [f"ONLY{ending}"] if count == 1 else ["FIRST", *["MIDDLE"] * (count - 2), f"LAST{ending}"]
    for index, place in enumerate(places):
        yield opcode_named(service, f"{stem}_{place}"), data[index * mtu : (index + 1) * mtu]


class Part(NamedTuple):
    """What an opcode says of its packet's place in a message."""

    service: Service
    operation: str
    starts: bool
    ends: bool
    response: bool


_NAME = re.compile(r"[A-Z]+_(?:RDMA_)?(\w+?)(?:_REQUEST|_RESPONSE)?(?:_(FIRST|MIDDLE|LAST|ONLY)\w*)?")


def _part(opcode: Opcode) -> Part:
    name = _NAME.fullmatch(opcode.name)
    assert name
    operation, place = name.groups("ONLY")
    starts, ends = place in ("FIRST", "ONLY"), place in ("LAST", "ONLY")
    return Part(Service(service_of(opcode)), operation, starts, ends, OPERATIONS[opcode].response)


PARTS: dict[int, Part] = {opcode: _part(opcode) for opcode in Opcode if service_of(opcode) in SERVICES}
