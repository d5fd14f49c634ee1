"""The report that `analyze` returns. Times are nanoseconds from the capture's first frame."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from ibwire.analysis.coverage import Coverage
from ibwire.analysis.jobs.report import Job
from ibwire.analysis.series import Series
from ibwire.findings import Diagnosis, Frames

if TYPE_CHECKING:
    from ibwire.analysis.gateways import Gateways
    from ibwire.analysis.links import Links
    from ibwire.capture.file_sets import CaptureFile


def format_address(address: str | int) -> str:
    """Return an IP address or a GID as it is, and a LID as "LID 7"."""
    return f"LID {address}" if isinstance(address, int) else address


class Percentiles(NamedTuple):
    p50: int
    p90: int
    p99: int
    max: int


class Amount(NamedTuple):
    """The messages of one operation, and their payload bytes."""

    messages: int
    bytes: int


class SenderTime(NamedTuple):
    """Where a requester's time went, from its first request to the answer to its last."""

    sending_ns: int
    # For an ACK or a READ's response, with nothing being sent.
    waiting_ns: int
    # From loss, or from RNR NAKs.
    recovering_ns: int
    paused_ns: int
    # What its packets took beyond their usual time, while CNPs came.
    throttled_ns: int
    # With nothing outstanding.
    idle_ns: int


@dataclass(frozen=True, slots=True)
class End:
    """One end of a connection: a queue pair, and what it sent. What the capture does not show is None."""

    # An IP address or a GID; or a LID, as a number.
    address: str | int
    qpn: int | None
    lid: int | None
    gid: str | None
    # Its requests, each counted once.
    messages: int
    payload_bytes: int
    mtu: int | None
    # The most PSNs, and the most messages, that it had sent and not yet had acknowledged.
    outstanding_packets: int | None
    outstanding_messages: int | None
    # Of its data: the DSCP, and the VLAN's priority or InfiniBand's service level.
    dscp: int | None
    priority: int | None
    # Packets of every kind; those that were ECN-capable; and those marked, by ECN or FECN.
    packets: int
    ecn_capable: int
    ecn_marked: int
    cnps_received: int
    # The payload that it sent, each byte once: in its own SENDs and WRITEs, and in answer to the other's READs.
    sent_bytes: int = field(default=0, kw_only=True)
    # From the file of host names.
    name: str | None = field(default=None, kw_only=True)
    # None if it sent no request, or the capture lacks some.
    time: SenderTime | None = field(default=None, kw_only=True)


@dataclass(frozen=True, slots=True)
class Step:
    """One row of a connection's ladder diagram: a message, a NAK, a resend or a gap."""

    frame: int
    file: str | None = field(default=None, kw_only=True, compare=False)
    time_ns: int
    # Which of the two ends sent it.
    sender: int
    # An operation, such as WRITE; or NAK, RNR NAK, resend or gap.
    kind: str
    psn: int
    packets: int
    bytes: int
    # From a message's first packet to the answer that completed it.
    latency_ns: int | None
    note: str


@dataclass(frozen=True, slots=True)
class Connection:
    """The traffic between two queue pairs, with its statistics and findings."""

    # From 1, in the order of their first frames.
    number: int
    service: str
    ends: tuple[End, End]
    # None if the capture does not tie the two directions together.
    paired_by: Literal["cm", "psn", "datagram"] | None
    first_frame: int
    first_file: str | None = field(default=None, kw_only=True, compare=False)
    last_frame: int
    last_file: str | None = field(default=None, kw_only=True, compare=False)
    # None if the CM set it up and it carried no packet.
    start_ns: int | None
    end_ns: int | None
    messages: int
    payload_bytes: int
    # Payload bits a second, from its first frame to its last.
    goodput: int | None
    mtu: int | None
    operations: Mapping[str, Amount]
    # Messages by the power of two that their size does not exceed.
    sizes: Mapping[int, int]
    latency_ns: Percentiles | None
    resent_packets: int
    resent_bytes: int
    sequence_naks: int
    rnr_naks: int
    # Spent recovering from loss, and waiting for a receive to be posted.
    time_lost_ns: int
    # The latter is None if the capture has RNR NAKs and no resend.
    time_stalled_ns: int | None
    # The first ten of each direction.
    lost_psns: tuple[int, ...]
    findings: tuple[Diagnosis, ...]
    # Empty unless the connection was selected.
    ladder: tuple[Step, ...]
    _: KW_ONLY
    # The tap missed packets, so `messages`, `payload_bytes` and the rates are estimates from PSNs and MSNs.
    # `operations` and `sizes` count only what the capture has.
    is_estimate: bool = False
    # From a packet that asks for an answer to that answer.
    ack_rtt_ns: Percentiles | None = None
    # Payload bits a second, while a message was being sent or was outstanding.
    active_rate: int | None = None
    # Where it lives: the innermost VLAN, a tunnel's VNI, and for LIDs the capture's interface.
    vlan: int | None = None
    vni: int | None = None
    interface: int | None = None


class PsnTrace(NamedTuple):
    """The PSNs of one end's requests against time, for a chart. The values keep rising where the PSN wraps."""

    connection: int
    sender: int
    requests: Series
    acknowledgements: Series
    resends: Series
    naks: Series


class Excerpt(NamedTuple):
    """A few steps of a finding's worst connection: one end's requests around its first frames, and their trouble."""

    # Which of the two ends that is.
    requester: int
    steps: tuple[Step, ...]


class Timelines(NamedTuple):
    """The data of the report's charts and diagrams against time."""

    # Bits a second of payload: what was sent for the first time, and what was sent again. A mean that hides
    # bursts is followed by a series of each interval's busiest 20 µs, whose name ends in ", peak".
    throughput: tuple[Series, ...]
    # Nanoseconds, of the messages begun in each interval: the mean and the longest.
    latency: tuple[Series, ...]
    # Of the few connections that fared worst, or else carried most.
    psns: tuple[PsnTrace, ...]
    # Packets in 20 µs, with their peaks: those that have a congestion mark, and CNPs.
    marks: tuple[Series, ...] = ()
    cnps: tuple[Series, ...] = ()
    # By finding, for those that have one.
    excerpts: Mapping[Diagnosis, Excerpt] = {}


@dataclass(frozen=True)
class Tap:
    """A named point at which the traffic was captured."""

    name: str
    frames: int
    # How far its clock is ahead of the first tap's. None if they have no traffic in common, even by way of a third.
    clock_offset_ns: int | None


@dataclass(frozen=True)
class LostPacket:
    """A packet that was lost between two taps. Its frame is at the tap that saw it."""

    frame: int
    file: str | None = field(default=None, kw_only=True, compare=False)
    opcode: int
    dest_qp: int
    psn: int


@dataclass(frozen=True)
class Delay:
    """The packets that queued between two taps. Times and frames are at the first tap."""

    packets: int
    # Above the path's least delay.
    median_ns: int
    max_ns: int
    start_ns: int
    end_ns: int
    frames: tuple[int, ...]
    files: tuple[str, ...] = field(default=(), kw_only=True, compare=False)
    # All its frames, numbered through all the files.
    _evidence: Frames = field(default=(), kw_only=True, compare=False, repr=False)


@dataclass(frozen=True)
class Remark:
    """The packets in which one field was rewritten between two taps. Frames are at the first tap."""

    # "dscp", "priority", or "ecn", whose values are 0 for Not-ECT, 1 for either ECT and 2 for CE.
    name: str
    before: int
    after: int
    packets: int
    frames: tuple[int, ...]
    files: tuple[str, ...] = field(default=(), kw_only=True, compare=False)
    # All its frames, numbered through all the files.
    _evidence: Frames = field(default=(), kw_only=True, compare=False, repr=False)


@dataclass(frozen=True)
class Passage:
    """The counts of packets from one address to another that passed, or were lost, between two taps."""

    source: str | int
    destination: str | int
    from_tap: str
    to_tap: str
    # False if neither the times nor a resend show which tap comes first. A sniffer may then have missed the "lost".
    is_direction_known: bool
    passed: int
    lost: int
    # Packets that one tap lacks though the network delivered them: its sniffer dropped those.
    missed_at_from: int
    missed_at_to: int
    # Packets that one tap saw while the other was not running, or that went to a QP which the other never saw.
    unjudged: int
    # The first 10,000.
    lost_packets: tuple[LostPacket, ...]
    # The worst first. There are several delays only if so much traffic passed that it was judged in parts.
    delays: tuple[Delay, ...] = ()
    remarks: tuple[Remark, ...] = ()
    _lost_frames: Frames = field(default=(), kw_only=True, compare=False, repr=False)


@dataclass(frozen=True)
class AnalysisReport:
    """The result of `analyze`: findings, connections, flow control, gateways and timelines."""

    frames: int
    duration_ns: int
    # Worst first.
    findings: tuple[Diagnosis, ...]
    # Each is made when it is asked for. With a selection, only those that it names.
    connections: Sequence[Connection]
    # Indexes into `connections`: those with the worst findings first, then the slow, then those that carried most.
    ranking: Sequence[int]
    # The number of connections of each service, such as RC.
    services: Mapping[str, int]
    links: Links
    gateways: Gateways
    timelines: Timelines
    coverage: Coverage
    # In the order in which they were read.
    files: tuple[CaptureFile, ...] = field(default=(), compare=False)
    # Empty unless taps were named. The passages that lost most come first.
    taps: tuple[Tap, ...] = ()
    passages: tuple[Passage, ...] = ()
    # Those that moved most data come first.
    jobs: tuple[Job, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether no finding is an error. `coverage` says how much of the input was examined."""
        return all(finding.severity != "error" for finding in self.findings)


def find_connection(report: AnalysisReport, number: int) -> Connection:
    """Return the connection with this number, which the report must have."""
    return report.connections[bisect_left(report.connections, number, key=lambda each: each.number)]
