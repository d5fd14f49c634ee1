"""A job as the report has it. Times are nanoseconds from the capture's first frame."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Pattern = Literal["ring", "tree", "all-to-all"]


@dataclass(frozen=True)
class Rank:
    """One address in a job."""

    # NCCL's own number, or None if the capture does not show it. Without NCCL, its place in the order of addresses.
    rank: int | None
    # An IP address or a GID; or a LID, as a number.
    address: str | int
    # From the file of host names.
    name: str | None
    # The capture has both what it receives and what it sends, so that its waits can be explained.
    is_observed: bool
    # The time by which it was late, in all the steps.
    late_ns: int


@dataclass(frozen=True)
class Edge:
    """The data that one rank sent to another."""

    from_rank: int | None
    to_rank: int | None
    src: str | int
    dst: str | int
    transfers: int
    bytes: int
    # The numbers of its connections. NCCL has one for each channel, unless it is told to use several QPs.
    connections: tuple[int, ...]


@dataclass(frozen=True)
class JobStep:
    """One collective, or several with no pause between them."""

    start_ns: int
    duration_ns: int
    # Bytes a second, as nccl-tests counts them. None if the capture has only a part of a tree.
    bus_bandwidth: int | None
    # The rank that the others waited for longest, its address, and how long. None and 0 if none stands out.
    late_rank: int | None
    late_address: str | int | None
    late_ns: int
    first_frame: int
    first_file: str | None = field(default=None, kw_only=True, compare=False)


class Span(NamedTuple):
    """What a rank did for some time. Between its spans it waits for others, or the whole job is idle."""

    start_ns: int
    end_ns: int
    # "late": it had its inputs and did not send. "hung": it has stopped for good, and the others wait.
    state: Literal["sending", "late", "hung"]


@dataclass(frozen=True)
class Job:
    """The hosts that work together on collectives."""

    library: Literal["nccl"] | None
    # With NCCL, the releases that have this clear-to-send, such as "2.20-2.23"; and the most channels of a rank.
    version: str | None
    channels: int | None
    pattern: Pattern | None
    ranks: tuple[Rank, ...]
    edges: Sequence[Edge]
    steps: tuple[JobStep, ...]
    # Waits that are shorter were not looked at, since the capture has too many messages to keep each.
    resolution_ns: int
    # For each of `ranks`, some hundred spans at most, for a chart.
    timeline: tuple[tuple[Span, ...], ...] = field(default=(), repr=False)
    # The ranks have NCCL's numbers, which releases before 2.12 do not send.
    has_own_ranks: bool = False
    # The steps before this time are not listed, since the capture has too many.
    since_ns: int = 0
