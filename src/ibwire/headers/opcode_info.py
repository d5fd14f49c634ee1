"""The facts that an opcode has, and the table of them. `operations.py` states the standard's."""

from collections.abc import Collection, Sequence
from enum import Enum, IntEnum
from typing import NamedTuple

from ibwire.declare import Header

MTUS = (256, 512, 1024, 2048, 4096)


class Service(IntEnum):
    RC = 0
    UC = 1
    RD = 2
    UD = 3
    CNP = 4
    XRC = 5


class Payload(Enum):
    """The payload sizes that an operation allows, in bytes without pad, with their description."""

    NONE = (0,), "no payload"
    EIGHT = (8,), "exactly 8 bytes"
    MTU = MTUS, "exactly one MTU (256, 512, 1024, 2048 or 4096 bytes)"
    SOME = range(1, MTUS[-1] + 1), "1 to 4096 bytes"
    ANY = range(MTUS[-1] + 1), "at most 4096 bytes"

    def __init__(self, sizes: Collection[int], words: str) -> None:
        self.sizes, self.words = sizes, words

    def allows(self, size: int, mtu: int | None = None) -> bool:
        """Return whether a payload of this size is legal at this MTU, or at some MTU."""
        return size in self.sizes and (not mtu or (size == mtu if self is Payload.MTU else size <= mtu))


class OpcodeInfo(NamedTuple):
    """What an opcode means. The defaults are those of a vendor's opcode, of which only the headers are known."""

    label: str
    operation: str = ""
    headers: Sequence[type[Header]] = ()
    payload: Payload = Payload.ANY
    # Whether its packet starts a message, and ends one.
    starts: bool = True
    ends: bool = True
    response: bool = False
    service: Service | None = None
    # The service's own headers, which come before `headers`.
    prefix: Sequence[type[Header]] = ()
    # Real packets or two implementations confirm its layout. Otherwise a fault in it is only a warning.
    is_verified: bool = False
    is_standard: bool = False


# The meanings in force, which `define_opcode` changes.
OPERATIONS: dict[int, OpcodeInfo] = {}
