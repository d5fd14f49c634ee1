"""Storage as the report has it. Times are nanoseconds from the capture's first frame."""

from dataclasses import dataclass, field
from typing import Literal

from ibwire.analysis.percentiles import Percentiles


@dataclass(frozen=True)
class Io:
    """One command, with its transfers and its completion: a row of `ibwire io`. What is not known is None."""

    io: int
    connection: int
    protocol: str
    initiator: str
    target: str
    tag: int
    operation: str | None
    # The namespace or the LUN; and the first block, or for NFS the first byte.
    unit: int | None
    offset: int | None
    length: int | None
    inline_bytes: int | None
    rdma_bytes: int | None
    transfers: int | None
    start_ns: int
    latency_ns: int | None
    # These four add up to the latency.
    target_ns: int | None
    transfer_ns: int | None
    recovery_ns: int | None
    paused_ns: int | None
    held_by: str | None
    depth: int | None
    status: str
    status_code: int | None
    failed: bool | None
    delivered: bool | None
    # Why a figure is not known.
    note: str | None
    first_frame: int
    first_file: str | None = field(default=None, kw_only=True, compare=False)
    last_frame: int
    last_file: str | None = field(default=None, kw_only=True, compare=False)
    # Of the NAK that held it, or else of the first packet that was resent.
    held_frame: int | None
    held_file: str | None = field(default=None, kw_only=True, compare=False)


@dataclass(frozen=True)
class IoTotals:
    """The sums of some I/Os of one connection."""

    commands: int
    failed: int
    incomplete: int
    # Those of which the capture does not show how they ended.
    unknown: int
    bytes: int
    # Of those that move data; None unless the capture shows the length of most.
    mean_length: int | None
    max_length: int
    # Commands a second, from the connection's first to its last completion.
    iops: float | None
    latency_ns: Percentiles | None
    # The commands that were outstanding when one was sent, with itself.
    mean_depth: float | None
    max_depth: int | None


@dataclass(frozen=True)
class StorageQueue(IoTotals):
    """A connection that carries storage."""

    protocol: Literal["nvme", "nfs", "iser", "srp"]
    connection: int
    # Each is an IP address or a GID; or a LID, as a number.
    initiator: str | int
    target: str | int
    # NVMe's number for it, which is 0 for the admin queue.
    queue: int | None
    # The most frequent come first. "?" has the completions whose command the capture lacks.
    operations: dict[str, IoTotals]
    slowest: tuple[Io, ...]
