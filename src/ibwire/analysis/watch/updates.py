"""What a `Watcher` gives at each tick."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ibwire.findings import Diagnosis
from ibwire.transport.columns import Host


@dataclass(frozen=True)
class LiveFinding(Diagnosis):
    """A finding that has just become certain. If it is about connections, it names only those for which it is new."""

    # The frames that show what is new, as the batches number them. It may be empty.
    frame_numbers: tuple[int, ...] = field(default=(), kw_only=True)
    # It was given before, and has come back after a quiet time. Its message and count cover both times.
    is_repeat: bool = field(default=False, kw_only=True)


class Counts(NamedTuple):
    """What some RDMA packets add up to. `bytes` are of payload, and `naks` are all but the RNR NAKs."""

    packets: int = 0
    bytes: int = 0
    naks: int = 0
    rnr_naks: int = 0
    cnps: int = 0
    marked: int = 0
    # Resends are counted by the diagnosis, and so may come a few ticks after their packets.
    resent: int = 0


class LiveEnd(NamedTuple):
    """One end of a connection. The QP number is None until the two directions have been paired."""

    host: Host
    qpn: int | None

    def __str__(self) -> str:
        return str(self.host) if self.qpn is None else f"{self.host} QP {self.qpn:#x}"


@dataclass(frozen=True)
class LiveConnection:
    """One connection's traffic in an interval, both ways. The end that sent more comes first."""

    ends: tuple[LiveEnd, LiveEnd]
    counts: Counts
    # Payload bits a second.
    rate: int


@dataclass(frozen=True)
class Update:
    """The state of a watch at one tick, and what happened since the tick before."""

    # New since the last update, worst first.
    findings: tuple[LiveFinding, ...]
    # Since the watch began. None of these ever falls. `dropped` is what the kernel or the sniffer dropped.
    frames: int
    dropped: int
    totals: Counts
    # The capture's clock, in nanoseconds since 1970; None before the first frame.
    time_ns: int | None
    # How far the analysis is behind a live input.
    lag_ns: int
    # The interval is as long as it was by the wall clock, or by the capture's if a file is read.
    interval_ns: int
    counts: Counts
    # Payload bits a second.
    rate: int
    # How many connections had a packet in the interval; those with most payload; and those with most trouble.
    active: int
    busiest: tuple[LiveConnection, ...]
    worst: tuple[LiveConnection, ...]
    is_last: bool
