"""Telling Mellanox's DC transport from RD, whose opcodes it reuses.

No header bit says which a packet is, and every capture that we know of is DC. So a packet is read as DC
when it makes no sense as RD: the RDETH's reserved byte is set, or its lengths add up only as DC.
"""

from collections.abc import Sequence

from ibwire.codec.compiler import unpacker
from ibwire.codec.spec import Evidence
from ibwire.declare import Header
from ibwire.headers.extensions import DCETH, RETH, WHOLE_WRITES
from ibwire.headers.opcodes import Opcode
from ibwire.headers.operations import OPERATIONS, Payload, chain


def dc_chain(opcode: int) -> list[type[Header]]:
    return [DCETH, *OPERATIONS[opcode].headers]


def adds_up_only_as_dc(opcode: int) -> Evidence:
    def is_dc(data: bytes, start: int, end: int) -> bool:
        if _adds_up(opcode, chain(opcode), data, start, end):
            return False
        return _adds_up(opcode, dc_chain(opcode), data, start, end, extras=opcode in _WITH_EXTRAS)

    return is_dc


# In DC, these were seen with bytes after their headers.
_WITH_EXTRAS = (Opcode.RD_ACKNOWLEDGE, Opcode.RD_RESYNC)


def _adds_up(
    opcode: int, headers: Sequence[type[Header]], data: bytes, start: int, end: int, *, extras: bool = False
) -> bool:
    payload = end - start - sum(cls._spec.size for cls in headers)
    if payload not in (Payload.ANY if extras else OPERATIONS[opcode].payload).sizes:
        return False
    if opcode not in WHOLE_WRITES:
        return True
    start += sum(cls._spec.size for cls in headers[: headers.index(RETH)])
    return start + RETH._spec.size > len(data) or bool(unpacker(RETH._spec)(data, start).dma_length == payload)
