"""Memory regions and work completions, named as in the verbs, and the state that the halves of an endpoint share."""

from dataclasses import KW_ONLY, dataclass, field
from enum import Flag, IntEnum
from typing import Literal

from ibwire.errors import EncodeError
from ibwire.headers import RETH


class Access(Flag):
    """What the remote end may do to a memory region."""

    REMOTE_WRITE = 1
    REMOTE_READ = 2
    REMOTE_ATOMIC = 4
    FLUSH = 8
    ALL = 15


class Status(IntEnum):
    """How a work request ended. The names and numbers are those of `ibv_wc_status`."""

    SUCCESS = 0
    LOC_LEN_ERR = 1
    WR_FLUSH_ERR = 5
    BAD_RESP_ERR = 7
    REM_INV_REQ_ERR = 9
    REM_ACCESS_ERR = 10
    REM_OP_ERR = 11
    RETRY_EXC_ERR = 12
    RNR_RETRY_EXC_ERR = 13


@dataclass
class MemoryRegion:
    """The bytes `data` at the virtual address `va`. Atomics read and write them in `byte_order`.

    `can_invalidate` lets a SEND with invalidate revoke the key, as for a memory window or a fast registration.
    """

    va: int
    r_key: int
    data: bytearray = field(repr=False)
    _: KW_ONLY
    access: Access = Access.ALL
    can_invalidate: bool = False
    byte_order: Literal["little", "big"] = "little"

    def __post_init__(self) -> None:
        RETH(self.va, self.r_key)  # raises unless they fit
        if not isinstance(self.data, bytearray):
            raise EncodeError(f"a memory region's data must be a bytearray, not {type(self.data).__name__}")

    def read(self, va: int, length: int) -> bytes:
        return bytes(self.data[self._locate(va, length)])

    def write(self, va: int, data: bytes) -> None:
        self.data[self._locate(va, len(data))] = data

    def _contains(self, va: int, length: int) -> bool:
        return self.va <= va and va + length <= self.va + len(self.data)

    def _locate(self, va: int, length: int) -> slice:
        if not self._contains(va, length):
            raise EncodeError(f"{length} bytes at {va:#x} are not inside the {len(self.data)} at {self.va:#x}")
        return slice(va - self.va, va - self.va + length)


@dataclass(frozen=True)
class Completion:
    """A work completion. `opcode` is "RECV", "RECV_RDMA_WITH_IMM", or a request's operation, such as "READ".

    `data` is what a receive or a READ got, and `original` what an atomic found.
    """

    opcode: str
    status: Status = Status.SUCCESS
    _: KW_ONLY
    wr_id: int = 0
    byte_len: int = 0
    data: bytes = field(default=b"", repr=False)
    immediate: int | None = None
    invalidated_r_key: int | None = None
    original: int | None = None


@dataclass
class QueuePair:
    """The completion queue of a requester and a responder, and why they are in the error state, if they are."""

    completions: list[Completion] = field(default_factory=list)
    error: str | None = None
