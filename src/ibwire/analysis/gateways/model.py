"""What is said of gateways. Times are nanoseconds from the capture's first frame."""

from dataclasses import dataclass, field
from typing import Literal

from ibwire.findings import Diagnosis

Protocol = Literal["arp", "neighbour", "path"]
Sign = Literal["guid_info", "lid", "interface", "trap"]


@dataclass(frozen=True)
class Served:
    """The last answer that a host got."""

    host: str
    gid: str
    lid: int | None
    # By its LID or its directed path. Only GUIDInfo tells a port from the LIDs of its GIDs.
    port: str | None
    frame: int
    file: str | None = field(default=None, kw_only=True, compare=False)


@dataclass(frozen=True)
class Load:
    """Of a GID, or of a port. Traffic is told by LID, so it is None for a GID that shares its LID or has none."""

    name: str
    gids: int
    hosts: int
    packets: int | None
    bytes: int | None


@dataclass(frozen=True)
class Gateway:
    address: str
    hosts: tuple[Served, ...]
    # The busiest first.
    gids: tuple[Load, ...]
    ports: tuple[Load, ...]


@dataclass(frozen=True)
class Unanswered:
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


@dataclass(frozen=True)
class Move:
    gid: str
    sign: Sign
    before: str
    after: str
    # The last frame that shows it in the old place, and the first in the new; and the time between them.
    frames: tuple[int, int]
    files: tuple[str, ...] = field(default=(), kw_only=True, compare=False)
    time_ns: int
    gap_ns: int


@dataclass(frozen=True)
class Gateways:
    findings: tuple[Diagnosis, ...]
    gateways: tuple[Gateway, ...]
    unanswered: tuple[Unanswered, ...]
    moves: tuple[Move, ...]
