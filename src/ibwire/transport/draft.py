"""A message in the making: which packets belong together, and where their bytes lie.

PSNs are unwrapped here. Each packet begins as a draft of its own, and drafts that must be one message are joined.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ibwire.codec.decoder import DecodedPacket
from ibwire.headers.operations import MTUS
from ibwire.transport.message import Message
from ibwire.transport.psn_and_opcodes import PSN_MODULUS, OpcodeInfo, count_packets

ATOMICS = ("FETCH_ADD", "COMPARE_SWAP")

# A message's attributes, by the header and the field that they come from.
_DETAILS = {
    "reth": {"va": "va", "r_key": "r_key"},
    "atomiceth": {"va": "va", "r_key": "r_key", "swap_add": "swap_add", "compare": "compare"},
    "atomicacketh": {"original": "original_value"},
    "immdt": {"immediate": "value"},
    "ieth": {"invalidate": "r_key"},
    "deth": {"src_qp": "src_qp"},
}
# Roughly what Python needs to hold a packet, besides its payload.
_OVERHEAD = 1024


class Segment(NamedTuple):
    data: bytes
    size: int | None  # on the wire; unknown if the capture cut a header
    frame: int | None


class Draft:
    def __init__(self, part: OpcodeInfo, psn: int, packet: DecodedPacket, frame: int | None) -> None:
        self.service, self.operation = part.service, part.operation
        self.first = self.highest = psn
        self.has_start = part.starts
        self.details = {
            name: getattr(header, attribute)
            for header in packet.headers
            for name, attribute in _DETAILS.get(header._spec.name, {}).items()
        }
        # A FLUSH's RETH measures memory, not payload.
        self.declared: int | None = packet.reth.dma_length if packet.reth and part.operation != "FLUSH" else None
        # A request that waits for a response leaves its PSNs for that to fill.
        asks = not part.response and part.operation in ("READ", *ATOMICS)
        data, size = packet._transport_payload(), packet._transport_payload_length()
        self.asked_in = frame if asks else None
        self.segments = {} if asks else {psn: Segment(data, size, frame)}
        self.end = psn if part.ends and not (asks and part.operation == "READ") else None
        self.mtu = None if part.ends else size or None
        self.weight = _OVERHEAD + len(data)

    @property
    def last(self) -> int | None:
        """The message's last PSN, if that is known."""
        # The Last of a retried READ need not be the last of the READ.
        if self.declared is not None and self.mtu and (self.end is None or self.operation == "READ"):
            return self.first + count_packets(self.declared, self.mtu) - 1
        return self.end

    @property
    def whole(self) -> bool:
        """Every packet was seen, though perhaps cut."""
        last = self.last
        return self.has_start and last is not None and len(self.segments) > max(last, self.highest) - self.first

    def join(self, later: Draft) -> bool:
        """Take in a draft that starts no earlier, if it must be of the same message."""
        if not self._continues_in(later):
            return False
        self.mtu = self.mtu or later.mtu or self._mtu_implied_by(later)
        if later.first == self.first:
            self.has_start |= later.has_start
            self.declared = later.declared if self.declared is None else self.declared
            self.asked_in = self.asked_in or later.asked_in
        # The address in a retried READ is not the message's.
        if later.first == self.first or self.operation != "READ":
            self.details = later.details | self.details
        if later.end is not None:
            self.end = later.end if self.end is None else max(self.end, later.end)
        self.highest = max(self.highest, later.highest)
        self._take(later.segments, later.weight if later.segments else 0)
        return True

    def _take(self, segments: dict[int, Segment], weight: int) -> None:
        # Copying the fewer keeps packets that arrive backwards from taking quadratic time.
        if len(segments) > len(self.segments):
            self.segments, segments = segments, self.segments
        self.weight += weight
        for psn, segment in segments.items():
            if (held := self.segments.setdefault(psn, segment)) is not segment:
                spare, self.segments[psn] = sorted((segment, held), key=lambda each: len(each.data))
                self.weight -= _OVERHEAD + len(spare.data)

    def _continues_in(self, later: Draft) -> bool:
        distance = later.first - self.first
        if later.operation == "ATOMIC_ACKNOWLEDGE":
            return self.operation in ATOMICS and not distance
        if later.operation != self.operation or later.service != self.service:
            return False
        if not distance:
            return True
        if self.operation == "READ" and self.declared is not None:
            if later.declared is not None:
                return self._is_retried_by(later)
            mtu = self.mtu or later.mtu or self._mtu_implied_by(later)
            return mtu is not None and distance < count_packets(self.declared, mtu)
        if later.has_start:
            return self.operation == "READ" and later.first <= self.highest
        if (last := self.last) is not None:
            return later.first <= last
        # One lost packet can only be a Middle. Two could be a Last and a First.
        return later.first <= self.highest + 2

    def _is_retried_by(self, later: Draft) -> bool:
        skipped, distance = later.details["va"] - self.details["va"], later.first - self.first
        return (
            later.details["r_key"] == self.details["r_key"]
            and any(skipped == distance * mtu for mtu in ([self.mtu] if self.mtu else MTUS))
            and skipped + (later.declared or 0) <= (self.declared or 0)
            and skipped < (self.declared or 0)
        )

    def _mtu_implied_by(self, later: Draft) -> int | None:
        """With no full packet seen, the size of the last one still tells the MTU."""
        tail, distance = later.segments.get(later.first), later.first - self.first
        if not distance or self.declared is None or tail is None or tail.size is None:
            return None
        return next((mtu for mtu in MTUS if distance * mtu + tail.size == self.declared), None)

    def _placed(self) -> Iterator[tuple[int, int | None, bytes]]:
        """Each segment's start, stop and bytes, for as long as their places are certain."""
        offset, expected = 0, self.first
        for psn, (data, size, _) in sorted(self.segments.items()):
            if psn > expected and not self.mtu:
                return
            offset += (psn - expected) * (self.mtu or 0)
            if size is None and psn != self.end:
                size = self.mtu
            yield offset, None if size is None else offset + size, data
            if size is None:
                return
            offset, expected = offset + size, psn + 1

    def message(self, **ends: Any) -> Message:
        placed = list(self._placed())
        runs: list[tuple[int, list[bytes]]] = []
        reached = -1
        for offset, _, data in placed:
            if data:
                if offset != reached:
                    runs.append((offset, []))
                runs[-1][1].append(data)
                reached = offset + len(data)
        frames = {self.asked_in, *(segment.frame for segment in self.segments.values())}
        return Message(
            operation=self.operation,
            service=self.service.name,
            first_psn=self.first % PSN_MODULUS,
            last_psn=(self.highest if self.last is None else max(self.last, self.highest)) % PSN_MODULUS,
            has_start=self.has_start,
            length=self._length([stop for _, stop, _ in placed]),
            pieces=tuple((offset, b"".join(run)) for offset, run in runs),
            frames=tuple(sorted(frame for frame in frames if frame is not None)),
            **ends | self.details,
        )

    def _length(self, stops: list[int | None]) -> int | None:
        if self.operation in ATOMICS:
            return 0
        if self.declared is not None:
            return max([self.declared, *filter(None, stops)])
        measured = self.has_start and self.end is not None and len(stops) == len(self.segments)
        return stops[-1] if measured else None
