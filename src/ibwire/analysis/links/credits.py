"""Credit by port and VL, and what there is to say of it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ibwire.analysis.links.lane import NO_CREDIT, Lane
from ibwire.analysis.links.notes import DATA, LanePackets
from ibwire.analysis.links.wording import and_others, percent
from ibwire.analysis.report import Series
from ibwire.findings import EVIDENCE, Diagnosis
from ibwire.table.columns import Array, kinds
from ibwire.units import counted, format_duration

# Packets are judged this many at a time, with a view of those that follow, so batches have no bearing on it.
_STEP, _VIEW = 1 << 16, 1 << 14
MOST_LANES = 1024
# Some waiting is how credits work.
_MUCH, _LONG_NS = 0.1, 10**6


@dataclass(frozen=True)
class Credit:
    """Of a sending port, in 64-byte blocks. What takes both directions of the link is None without them."""

    port: int
    vl: int
    link_packets: int
    packets: int
    least: int | None
    typical: int | None
    starved_ns: int | None
    starved_share: float | None
    longest_starved_ns: int | None
    packets_over: int | None
    blocks_over: int | None
    # How often FCTBS showed that the capture lacks data packets, or has some twice.
    gaps: int


def _take(packets: LanePackets, rows: slice | Array) -> LanePackets:
    return LanePackets(*(column[rows] for column in packets))


class CreditWatcher:
    def __init__(self) -> None:
        self._lanes: dict[tuple[int, int], Lane] = {}
        self._waiting: list[LanePackets] = []
        self._count = 0
        self.is_full = False

    def see(self, packets: LanePackets) -> None:
        if not len(packets.frames):
            return
        # Data that comes before the first link packet tells nothing.
        if not self._waiting:
            if not (is_link := packets.ops != DATA).any():
                return
            packets = _take(packets, slice(is_link.argmax(), None))
        self._waiting.append(packets)
        self._count += len(packets.frames)
        while self._count >= _STEP + _VIEW:
            self._judge(_STEP)

    def _judge(self, count: int) -> None:
        waiting = LanePackets(*map(np.concatenate, zip(*self._waiting, strict=True)))
        self._waiting, self._count = [_take(waiting, slice(count, None))], self._count - count
        packets, last_frame = _take(waiting, slice(count + _VIEW)), waiting.frames[count - 1]
        # Ports 0 and 1 are the two directions of one link, 2 and 3 of the next, and so on.
        for rows in kinds(len(packets.frames), [packets.ports >> 1, packets.vls]).split():
            both = _take(packets, rows)
            for port in (int(both.ports[0]), int(both.ports[0]) ^ 1):
                own = _take(both, np.flatnonzero((both.ports == port) | (both.ops != DATA)))
                if (due := int(np.searchsorted(own.frames, last_frame, "right"))) and (lane := self._lane(port, own)):
                    lane.see(own, due)

    def _lane(self, port: int, packets: LanePackets) -> Lane | None:
        if (key := (port, int(packets.vls[0]))) not in self._lanes:
            if len(self._lanes) == MOST_LANES:
                self.is_full = True
                return None
            self._lanes[key] = Lane(*key, int(packets.times[0]))
        return self._lanes[key]

    def report(self, first_ns: int) -> tuple[list[Credit], list[Diagnosis], list[Series]]:
        """The worst first."""
        if self._count:
            self._judge(self._count)
        lanes = [lane for _, lane in sorted(self._lanes.items()) if lane.link_packets]
        known = [lane for lane in lanes if self._is_known(lane)]
        known.sort(key=lambda lane: (-lane.blocks_over, -lane.starved_ns, lane.least))
        unknown = [lane for lane in lanes if not self._is_known(lane)]
        credits = [*map(_credit, known), *map(_counts_alone, unknown)]
        findings = [*_exceeded(known), *_starved(known), *_unknown(unknown)]
        return credits, findings, [_timeline(lane, first_ns) for lane in known]

    def _is_known(self, lane: Lane) -> bool:
        # A limit never goes back. Where it often seems to, one port of the capture holds both directions.
        both = [lane, self._lanes.get((lane.port ^ 1, lane.vl), lane)]
        return lane.least != NO_CREDIT and all(10 * each.retreats <= each.limits for each in both)


def _share(lane: Lane) -> float:
    return lane.starved_ns / max(float(lane.durations.sum()), 1)


def _credit(lane: Lane) -> Credit:
    starved = lane.starved_ns, _share(lane), lane.longest_ns
    over = lane.packets_over, lane.blocks_over
    return Credit(
        lane.port, lane.vl, lane.link_packets, lane.packets, lane.least, lane.typical, *starved, *over, lane.gaps
    )


def _counts_alone(lane: Lane) -> Credit:
    return Credit(lane.port, lane.vl, lane.link_packets, lane.packets, *(None,) * 7, lane.gaps)


def _name(lane: Lane) -> str:
    return f"Port {lane.port} VL {lane.vl}"


def _timeline(lane: Lane, first_ns: int) -> Series:
    bins = lane.timeline
    used = np.flatnonzero(bins.values != NO_CREDIT)
    times = (edge + bins.origin - first_ns for edge in bins.edges[used].tolist())
    return Series(_name(lane), tuple(times), tuple(bins.values[used].tolist()))


def _exceeded(lanes: list[Lane]) -> Iterator[Diagnosis]:
    if guilty := [lane for lane in lanes if lane.over.count]:
        lane = guilty[0]
        packets = f", in {counted(lane.packets_over, 'packet')}" * bool(lane.packets_over)
        outcome = (
            "The peer may have had no room for them."
            if lane.is_proven
            else "The capture has no later limit, and no sign that the sniffer missed one."
        )
        message = (
            f"{_name(lane)} sent {counted(lane.blocks_over, 'block')} past the limit that its peer had given"
            f"{packets}. {outcome}{and_others(guilty, 'lane')}"
        )
        advice = (
            "Look at PortRcvErrors and ExcessiveBufferOverrunErrors on the receiving port, and at the sender's "
            "count of blocks. Make sure that the capture's two directions share a clock."
        )
        yield Diagnosis("credit.exceeded", "warning", message, lane.over.count, tuple(lane.over.frames), advice)
    elif doubted := [lane for lane in lanes if lane.doubtful.count and not lane.gaps]:
        lane = max(doubted, key=lambda each: each.doubtful.count)
        message = (
            f"{_name(lane)} sent {counted(lane.doubtful.count, 'packet')} that only its peer's next limit allows. "
            f"Either it sent too early, or the capture lacks a link packet.{and_others(doubted, 'lane')}"
        )
        advice = "Look at the sniffer's count of dropped frames, then at the receiving port's error counters."
        yield Diagnosis("credit.unconfirmed", "info", message, lane.doubtful.count, tuple(lane.doubtful.frames), advice)


def _is_grave(lane: Lane) -> bool:
    return _share(lane) >= _MUCH or lane.longest_ns >= _LONG_NS


def _starved(lanes: list[Lane]) -> Iterator[Diagnosis]:
    if not (starved := [lane for lane in lanes if lane.starved_ns]):
        return
    lane = max(starved, key=lambda each: (_is_grave(each), each.starved_ns))
    message = (
        f"{_name(lane)} had too little credit for a packet for {format_duration(lane.starved_ns)}, "
        f"{percent(_share(lane))} of the time. It ran out {counted(lane.starved.count, 'time')}; the longest wait was "
        f"{format_duration(lane.longest_ns)}, from frame {lane.longest_frame}.{and_others(starved, 'lane')}"
    )
    advice = (
        "The receiver is not freeing this VL's buffer. Follow PortXmitWait downstream to the port that is "
        "congested or stalled. On a long cable, check that the buffer covers the round trip."
    )
    frames = tuple(lane.starved.frames)
    yield Diagnosis(
        "credit.starved", "warning" if _is_grave(lane) else "info", message, lane.starved.count, frames, advice
    )


def _unknown(lanes: list[Lane]) -> Iterator[Diagnosis]:
    if lanes:
        message = (
            f"The credit of port {lanes[0].port} VL {lanes[0].vl} cannot be worked out: that takes the link packets "
            f"of both directions, each on a capture port of its own.{and_others(lanes, 'lane')}"
        )
        advice = "Capture one direction on port or interface 0 and the other on 1; or on 2 and 3, and so on."
        frames = tuple(sorted(lane.first_frame for lane in lanes)[:EVIDENCE])
        yield Diagnosis("credit.unknown", "info", message, len(lanes), frames, advice)
