"""The gateway part of a report. Times are nanoseconds from the capture's first frame."""

from dataclasses import dataclass, field
from typing import Literal

from ibwire.findings import Diagnosis, Frames

Protocol = Literal["arp", "neighbour", "path"]
MoveSign = Literal["guid_info", "lid", "interface", "trap"]


@dataclass(frozen=True)
class ServedHost:
    """A host that uses a gateway, with the gateway's GID, LID and port in the last answer that the host got."""

    host: str
    gid: str
    lid: int | None
    # By its LID or its directed path. Only GUIDInfo tells a port from the LIDs of its GIDs.
    port: str | None
    frame: int
    file: str | None = field(default=None, kw_only=True, compare=False)


@dataclass(frozen=True)
class Load:
    """The hosts and the traffic that one GID or one port of a gateway serves.

    Traffic is counted by LID, so it is None for a GID that shares its LID or has none.
    """

    name: str
    gids: int
    hosts: int
    packets: int | None
    bytes: int | None


@dataclass(frozen=True)
class Gateway:
    """An IP address that forwards for IPoIB hosts, and how they are spread over its GIDs and ports."""

    address: str
    hosts: tuple[ServedHost, ...]
    # The busiest first.
    gids: tuple[Load, ...]
    ports: tuple[Load, ...]


@dataclass(frozen=True)
class UnansweredRequest:
    """An ARP request, neighbour solicitation or path query that got no answer, or got one only when repeated."""

    protocol: Protocol
    # IP addresses; or for a path, the asker's LID and the GID that it wants.
    asker: str
    target: str
    requests: int
    frames: tuple[int, ...]
    files: tuple[str, ...] = field(default=(), kw_only=True, compare=False)
    time_ns: int
    # If a later try was answered, how long after the first.
    answered_after_ns: int | None
    # All its frames, numbered through all the files.
    _evidence: Frames = field(default=(), kw_only=True, compare=False, repr=False)


@dataclass(frozen=True)
class Move:
    """One sign that a GID moved to another port, as in a failover."""

    gid: str
    sign: MoveSign
    before: str
    after: str
    # The last frame that shows it in the old place, and the first in the new; and the time between them.
    frames: tuple[int, int]
    files: tuple[str, ...] = field(default=(), kw_only=True, compare=False)
    time_ns: int
    gap_ns: int


@dataclass(frozen=True)
class Gateways:
    """All that a report has about gateways."""

    findings: tuple[Diagnosis, ...]
    gateways: tuple[Gateway, ...]
    unanswered: tuple[UnansweredRequest, ...]
    moves: tuple[Move, ...]
