"""What the first packet of a SEND says of an I/O, in the same terms for each protocol. NVMe calls that a capsule."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import NONE, Columns
from ibwire.codec.fields import View
from ibwire.codec.spec import PlacedHeader
from ibwire.table.columns import Bools, Ints
from ibwire.table.fields import HeaderPlaces
from ibwire.table.frame_bytes import FrameBytes

# What a capsule does not say is NONE.
# - `operation` and `result` are the protocol's codes. The low `STATUS_BITS` of `result` are its usual status.
# - `size` is the bytes that a command asks to move, and `inline` those of them that go in a SEND.
# - `lacks_buffers` is 1 if the command offers buffers that the packet does not show.
# - `credits` is how many commands may be outstanding, or 0 if no more may be.
# - `queue_id` is what it shows of its NVMe queue. The greatest of a connection's holds.
CAPSULE_COLUMNS = (
    "frame", "protocol", "kind", "tag", "operation", "unit", "offset", "size", "inline", "lacks_buffers", "result",
    "credits", "queue_id",
)  # fmt: skip
BUFFER_COLUMNS = ("frame", "r_key", "va", "length")
STATUS_BITS = 32
# The name of an operation that the capture lacks.
UNNAMED = "?"


class Protocol(IntEnum):
    NVME, NFS, ISER, SRP = range(4)


class Kind(IntEnum):
    """A `BODY` is an RPC reply in an RDMA WRITE. `OTHER` is any other message, such as a login."""

    COMMAND, COMPLETION, BODY, OTHER = range(4)


class Role(IntEnum):
    """What an operation is for. One that `PROBES` may ask for what is not there; one that `WAITS` awaits an event."""

    ORDINARY, UNKNOWN, PROBES, CONNECTS, KEEPS_ALIVE, WAITS = range(6)


class Operation(NamedTuple):
    name: str
    protocol: Protocol
    role: Role = Role.ORDINARY


class Result(NamedTuple):
    name: str
    # None if that depends on something that the capture lacks.
    is_failure: bool | None


class Refusal(NamedTuple):
    """A REJ or a login response, with its reason. The hosts are by their keys."""

    frame: int
    protocol: Protocol
    reason: str
    initiator: int
    target: int

    @property
    def is_reject(self) -> bool:
        """Whether it is a REJ. Only iSER logs in after the CM has connected it."""
        return self.protocol != Protocol.ISER


class Capsules(NamedTuple):
    """Those of one table."""

    capsules: Columns
    buffers: Columns
    refusals: list[Refusal]


class Reading(NamedTuple):
    """What some frames with the same headers say: some `CAPSULE_COLUMNS`, their buffers, and refusals."""

    columns: dict[str, Ints | int]
    # Each is keys, addresses and lengths.
    buffers: Sequence[tuple[Ints, Ints, Ints]] = ()
    # The reason for each frame, or "".
    refusals: Sequence[str] = ()


class Fields:
    """Reads the fields of some frames that have the same headers. `ends` gives where their payloads end."""

    def __init__(self, frames: FrameBytes, headers: Sequence[PlacedHeader], ends: Callable[[], Ints]) -> None:
        self._frames, self._headers, self._ends = frames, headers, ends

    def __contains__(self, header: str) -> bool:
        return any(each.spec.name == header for each in self._headers)

    def ends_with(self, header: str) -> Bools | bool:
        """Return the frames in which nothing followed a header on the wire."""
        return next((self._ends() == each.stop for each in self._headers if each.spec.name == header), False)

    def get(self, *names: str, default: Ints | int = NONE) -> Ints:
        """Return the first of some fields that the frames have."""
        found = (each for name in names for each in self.list_all(name))
        return next(found, np.broadcast_to(default, len(self._frames)))

    def list_all(self, name: str) -> list[Ints]:
        """Return each occurrence of a field."""
        header, _, attribute = name.partition(".")
        return [self._read(each, attribute) for each in self._headers if each.spec.name == header]

    def explain(self, name: str) -> list[str]:
        """Return what a field's value means in each frame, or nothing if the frames lack the field."""
        header, _, attribute = name.partition(".")
        members = (each.spec.fields[attribute] for each in self._headers if each.spec.name == header)
        return [member.explain(value) for member in members for value in self.get(name).tolist()]

    def _read(self, header: PlacedHeader, attribute: str) -> Ints:
        member = header.spec.fields.get(attribute) or header.spec.views[attribute]
        if not isinstance(member, View):
            return self._frames.read(header.bits(member)).astype(np.int64)
        column = HeaderPlaces([header]).decode(self._frames, np.zeros(len(self._frames), np.int64), member)
        return np.where(column.present, column.values.astype(np.int64), NONE)

    def list_buffers(self, *headers: str) -> Sequence[tuple[Ints, Ints, Ints]]:
        """Return the buffers that some headers describe by a `key`, an `address` and a `length`."""
        columns = ([self.list_all(f"{each}.{name}") for name in ("key", "address", "length")] for each in headers)
        return [buffer for each in columns for buffer in zip(*each, strict=True)]
