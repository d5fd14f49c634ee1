"""Messages with their payloads, as the tracker delimits them."""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from ibwire.capture.frames import Frame
from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.packet import Packet
from ibwire.headers import Service
from ibwire.headers.operations import MTUS, find_service
from ibwire.transport import engine
from ibwire.transport.cm import RECORD_FIELDS, ConnectionManager, find_cm_header, read_cm_message
from ibwire.transport.engine import Flow, Limits, count_read_psns, get_mtu, search
from ibwire.transport.message import Message
from ibwire.transport.opcodes import (
    BAD_ICRC,
    ENDS,
    HAS_LENGTH,
    IS_ATOMIC,
    IS_READ,
    IS_RESPONSE,
    IS_VENDOR,
    NO_EXTENSION,
    OTHER,
    STARTS,
    get_operation,
)
from ibwire.transport.psn_and_opcodes import PSN_MODULUS
from ibwire.transport.records import read_packet
from ibwire.transport.tracker import Tracker

# A message's attributes, by the header and the field that they come from.
_DETAILS = {
    "reth": {"va": "va", "r_key": "r_key"},
    "atomiceth": {"va": "va", "r_key": "r_key", "swap_add": "swap_add", "compare": "compare"},
    "atomicacketh": {"original": "original_value"},
    "immdt": {"immediate": "value"},
    "ieth": {"invalidate": "r_key"},
    "deth": {"src_qp": "src_qp"},
}
# Roughly the bytes that Python needs to hold a packet, besides the frame.
_OVERHEAD = 1024
# Between packets that have no time, as in `ibwire.write`.
_DEFAULT_GAP_NS = 1000


def reassemble(
    packets: Iterable[Packet | Frame], *, check_icrc: bool = True, max_bytes: int = 1 << 28
) -> Iterator[Message]:
    """Yield the RC, UC, UD and XRC messages in some packets or frames, each once however often it was sent.

    A message comes as soon as all its packets have been seen and tied to their connection. One that lacks some waits
    for a resend, until the input ends or about `max_bytes` are held. A packet with a bad ICRC is dropped, unless
    none between those hosts is good or `check_icrc` is false.
    """
    reassembler = Reassembler(max_bytes, check_icrc=check_icrc)
    for item in packets:
        yield from reassembler.feed(item, item.number if isinstance(item, Frame) else None)
    yield from reassembler.finish()


def received(item: Packet | Frame) -> DecodedPacket:
    """Return the packet as a receiver has it. A built one has its lengths and CRCs only once it has been encoded."""
    packet = item.packet if isinstance(item, Frame) else item
    if not isinstance(packet, Packet):
        raise TypeError(f"expected ibwire's packets or frames, not {type(packet).__name__}; see from_scapy")
    return packet if isinstance(packet, DecodedPacket) else decode(bytes(packet), packet.link)


@dataclass(slots=True)
class _Payload:
    packet: DecodedPacket
    frame: int | None
    # What it counts for against `max_bytes`, once it is in a window.
    weight: int = 0


class Reassembler:
    """What `reassemble` holds, for callers that are handed one packet at a time. It is the tracker's `Subscriber`."""

    def __init__(self, max_bytes: int, *, check_icrc: bool = True, looks_ahead: bool = True) -> None:
        """Unless it `looks_ahead`, it never holds a packet back to see what follows, as a receiver would not."""
        self._max_bytes, self._ignored_flags = max_bytes, 0 if check_icrc else BAD_ICRC
        room = max(16, max_bytes // (8 * _OVERHEAD))
        lookahead = min(room, Limits().lookahead) * looks_ahead
        limits = Limits(window=1 << 62, packets=room, flows=min(room, Limits().flows), lookahead=lookahead)
        self._tracker, self._cm = Tracker(limits=limits, subscriber=self), ConnectionManager()
        self._ready: deque[Message] = deque()
        # The flows that hold payloads, the one that has waited longest first.
        self._holders: OrderedDict[Flow, int] = OrderedDict()
        self._held = self._count = self._time_ns = 0

    def feed(self, item: Packet | Frame, number: int | None) -> Iterator[Message]:
        """Take a packet, and yield the messages that are then whole or given up."""
        packet, frame = received(item), item if isinstance(item, Frame) else None
        self._count += 1
        self._time_ns = self._time_ns + _DEFAULT_GAP_NS if not frame or frame.time_ns is None else frame.time_ns
        if record := read_packet(packet, self._count, self._time_ns, frame.interface if frame else 0):
            record.flags &= ~self._ignored_flags
            record.data = _Payload(packet, number)
            if header := find_cm_header(packet._stack, packet._truncated_header):
                message = read_cm_message(header, bytes(packet), *attrgetter(*RECORD_FIELDS)(record))
                if handshake := message and self._cm.feed(message):
                    self._tracker.connect(handshake)
            self._tracker.engine.add(record)
            self._tracker.take_events()
        while self._held > self._max_bytes and self._holders:
            self._tracker.engine.flush(next(iter(self._holders)))
        return self._take()

    def finish(self) -> Iterator[Message]:
        """Yield the messages that were never completed."""
        self._tracker.finish(self._time_ns)
        return self._take()

    def _take(self) -> Iterator[Message]:
        while self._ready:
            yield self._ready.popleft()

    def add_data(self, flow: Flow, packet: engine.Packet) -> None:
        if packet.flags & (IS_ATOMIC | IS_RESPONSE) != IS_ATOMIC | IS_RESPONSE:
            packet.data.weight = _OVERHEAD + packet.data.packet.captured_length
            self._held += packet.data.weight
            self._holders[flow] = self._holders.get(flow, 0) + 1
            self._holders.move_to_end(flow)
        if (whole := _find_whole_message(flow, packet)) and all(each.data for each in whole):
            self._deliver(flow, whole, whole[-1].psn + 1)

    def add_message(self, flow: Flow, message: engine.Message) -> None:
        assert message.packets
        # The rest have been delivered, as soon as they were whole.
        if packets := [each for each in message.packets if each.data]:
            self._deliver(flow, packets, message.stop)

    def _deliver(self, flow: Flow, packets: list[engine.Packet], stop: int) -> None:
        self._ready.append(_make_message(flow, packets, stop))
        self._release(flow, packets)

    def _release(self, flow: Flow, packets: list[engine.Packet]) -> None:
        for packet in packets:
            if packet.data and packet.data.weight:
                self._held -= packet.data.weight
                self._holders[flow] -= 1
                if not self._holders[flow]:
                    del self._holders[flow]
            packet.data = None


def _find_whole_message(flow: Flow, packet: engine.Packet) -> list[engine.Packet] | None:
    """Return the packets of the message that this one is of, if the window has them all."""
    requests, responses = flow.requests, flow.responses or []
    at = search(requests, packet.psn + 1) - 1
    if at < 0:
        return None
    first = requests[at]
    if first.flags & IS_READ:
        if packet.flags & (IS_RESPONSE | IS_READ) != IS_RESPONSE | IS_READ and packet is not first:
            return None
        start = search(responses, first.psn)
        is_only = start < len(responses) and responses[start].psn == first.psn and responses[start].flags & ENDS
        if not is_only and (get_mtu(flow) <= 0 or first.flags & NO_EXTENSION):
            return None
        count = count_read_psns(flow, first, 1) if get_mtu(flow) > 0 and not first.flags & NO_EXTENSION else 1
        is_whole = search(responses, first.psn + count) - start == count and responses[start + count - 1].flags & ENDS
        return [first, *responses[start : start + count]] if is_whole else None
    if first.flags & IS_ATOMIC or packet.flags & IS_RESPONSE:
        return (
            [first]
            if first.flags & IS_ATOMIC and first.ack and first.ack.psn == first.psn and first.ack.flags & IS_ATOMIC
            else None
        )
    start = stop = at
    while not requests[stop].flags & ENDS:
        if stop + 1 == len(requests) or not _follows(requests[stop], requests[stop + 1]):
            return None
        stop += 1
    while not requests[start].flags & STARTS:
        if not start or not _follows(requests[start - 1], requests[start]):
            return None
        start -= 1
    return requests[start : stop + 1]


def _follows(one: engine.Packet, other: engine.Packet) -> bool:
    is_next = other.psn == one.psn + 1 and not one.flags & ENDS and not other.flags & STARTS
    return is_next and get_operation(one.opcode) == get_operation(other.opcode)


def _make_message(flow: Flow, packets: Sequence[engine.Packet], stop: int) -> Message:
    first, last = packets[0], packets[-1]
    is_read = first.flags & (IS_READ | IS_RESPONSE) == IS_READ
    answers = (
        [first.ack] if first.flags & IS_ATOMIC and first.ack and first.ack.psn == first.psn and first.ack.data else []
    )
    declared = first.number if first.flags & (HAS_LENGTH | NO_EXTENSION) == HAS_LENGTH else None
    segments = [] if get_operation(first.opcode) == OTHER else packets[is_read:]
    placed = list(_place_segments(segments, first.psn, _find_mtu(segments, first.psn, declared)))
    is_measured = (
        first.flags & STARTS and last.flags & ENDS and not (is_read and last is first) and len(placed) == len(segments)
    )
    end = placed[-1][0] + placed[-1][1].size if placed else 0
    decoded = first.data.packet
    network = next(each for each in reversed(decoded._stack.transport_headers) if each.spec.ends)
    ends = [getattr(decoded.headers[decoded._stack.placed.index(network)], name) for name in network.spec.ends or ()]
    details: dict[str, Any] = {"src_qp": flow.partner.qp if flow.partner and flow.partner.qp >= 0 else None}
    for each in (*answers, last, first):
        for header in each.data.packet.headers:
            details |= {name: getattr(header, own) for name, own in _DETAILS.get(header._spec.name, {}).items()}
    return Message(
        operation=get_operation(first.opcode),
        service=Service(find_service(flow.opcode if first.flags & IS_VENDOR else first.opcode)).name,
        src=ends[bool(first.flags & IS_RESPONSE)],
        dst=ends[not first.flags & IS_RESPONSE],
        dest_qp=flow.qp if flow.qp >= 0 else None,
        first_psn=first.psn % PSN_MODULUS,
        last_psn=(stop - 1) % PSN_MODULUS,
        has_start=bool(first.flags & STARTS),
        length=declared if declared is not None else end if is_measured else None,
        overrun=max(0, end - declared) if declared is not None else 0,
        pieces=_join_pieces(placed),
        frames=tuple(sorted({each.data.frame for each in (*packets, *answers)} - {None})),
        **details,
    )


def _find_mtu(segments: Sequence[engine.Packet], first_psn: int, declared: int | None) -> int | None:
    """Return the size of a message's full packets. With none seen, the size of the last one still tells."""
    if full := next((each.size for each in segments if not each.flags & ENDS), None):
        return full
    fitting = (mtu for mtu in MTUS for last in segments[-1:] if (last.psn - first_psn) * mtu + last.size == declared)
    return next(fitting, None)


def _place_segments(
    segments: Sequence[engine.Packet], psn: int, mtu: int | None
) -> Iterator[tuple[int, engine.Packet]]:
    """Yield each packet with its offset in the message, for as long as that is certain."""
    offset = 0
    for segment in segments:
        if segment.psn > psn and not mtu:
            return
        offset += (segment.psn - psn) * (mtu or 0)
        yield offset, segment
        offset, psn = offset + segment.size, segment.psn + 1


def _join_pieces(placed: list[tuple[int, engine.Packet]]) -> tuple[tuple[int, bytes], ...]:
    runs: list[tuple[int, list[bytes]]] = []
    reached = -1
    for offset, segment in placed:
        if not segment.flags & NO_EXTENSION and (data := segment.data.packet._transport_payload()):
            if offset != reached:
                runs.append((offset, []))
            runs[-1][1].append(data)
            reached = offset + len(data)
    return tuple((offset, b"".join(run)) for offset, run in runs)
