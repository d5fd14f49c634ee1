# cython: auto_pickle=False, binding=False, initializedcheck=False
"""The tracker's loop over packets: flow lookup, the PSN window, acknowledgements and message boundaries.

This file is typed for Cython, and runs the same whether or not it was compiled. What happens once for each event
rather than for each packet, such as pairing, restarts and the causes of resends, is left to plain Python.

A *flow* is all that one address sends to one QP. A BTH has no source QP, so a flow holds its sender's requests, and
also its responses to the requests of its *partner*, the flow in the other direction. A flow's *window* has the first
sighting of each PSN. A packet leaves the window late, when it is *retired*, so that what follows it can explain it.

With many connections the windows do not fit in the CPU's cache, and waiting for memory would be most of the time. So
the compiled loop prefetches what the next few packets will need, with the functions of `engine.pxd`.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Protocol

import cython
from cython import bint
from cython import int as i32
from cython import longlong as i64
from cython import schar as Flag  # noqa: N812
from cython import schar as i8
from cython import short as i16
from cython import uchar as u8
from cython import uint as u32
from cython import ushort as u16

from ibwire.headers.operations import MTUS
from ibwire.transport import opcodes
from ibwire.transport.gather import FIELDS
from ibwire.transport.psn_and_opcodes import PSN_MODULUS
from ibwire.transport.rows import ANNOTATION, BURST, MESSAGE, RESEND, Burst, Detail, Label, Status

# Declared again, so that they are C variables when compiled.
IS_RESPONSE = cython.declare(i32, opcodes.IS_RESPONSE)
STARTS = cython.declare(i32, opcodes.STARTS)
ENDS = cython.declare(i32, opcodes.ENDS)
IS_READ = cython.declare(i32, opcodes.IS_READ)
IS_ATOMIC = cython.declare(i32, opcodes.IS_ATOMIC)
HAS_AETH = cython.declare(i32, opcodes.HAS_AETH)
HAS_LENGTH = cython.declare(i32, opcodes.HAS_LENGTH)
HAS_IMMEDIATE = cython.declare(i32, opcodes.HAS_IMMEDIATE)
IS_DATAGRAM = cython.declare(i32, opcodes.IS_DATAGRAM)
IS_CNP = cython.declare(i32, opcodes.IS_CNP)
IS_RELIABLE = cython.declare(i32, opcodes.IS_RELIABLE)
IS_NAK = cython.declare(i32, opcodes.IS_NAK)
IS_SEQUENCE_NAK = cython.declare(i32, opcodes.IS_SEQUENCE_NAK)
GOOD_ICRC = cython.declare(i32, opcodes.GOOD_ICRC)
ECN_CAPABLE = cython.declare(i32, opcodes.ECN_CAPABLE)
MARKED = cython.declare(i32, opcodes.MARKED)
ACK_REQ = cython.declare(i32, opcodes.ACK_REQ)
SOLICITED = cython.declare(i32, opcodes.SOLICITED)
IS_RNR_NAK = cython.declare(i32, opcodes.IS_RNR_NAK)
NO_EXTENSION = cython.declare(i32, opcodes.NO_EXTENSION)
OPERATION_MASK = cython.declare(i32, opcodes.OPERATION_MASK)
IS_UNUSUAL = cython.declare(i32, opcodes.BAD_ICRC | opcodes.IS_HANDSHAKE | opcodes.IS_VENDOR)
PSN_MASK = cython.declare(i64, PSN_MODULUS - 1)
NONE = cython.declare(i64, -1)
OPERATION_SHIFT = cython.declare(i32, opcodes.OPERATION_SHIFT)
EMPTY_READ_OPERATIONS = cython.declare(i32, opcodes.EMPTY_READ_OPERATIONS)
SMALLEST_MTU = cython.declare(i64, MTUS[0])
LARGEST_MTU = cython.declare(i64, MTUS[-1])
# The cache of flows has so many slots for each, up to a limit that is a power of two.
SLOTS_PER_FLOW = cython.declare(i64, 16)
MAX_SLOTS = cython.declare(i64, 1 << 18)
# The windows of so few flows stay in the CPU's cache.
FEW_FLOWS = cython.declare(i64, 256)
RETIRED_AT_ONCE = cython.declare(i64, 16)
PREFETCHED_ROWS = cython.declare(i64, 12)
ROW_BYTES = cython.declare(i64, 8 * len(FIELDS))
KEY = cython.declare(i64, FIELDS.index("key"))
SCOPE = cython.declare(i64, FIELDS.index("scope"))
FLAGS = cython.declare(i64, FIELDS.index("flags"))
Vector: Any = cython.typedef(cython.longlong[::1])  # type: ignore[misc]
Matrix: Any = cython.typedef(cython.longlong[:, ::1])  # type: ignore[misc]

if not cython.compiled:
    # Only the compiled code has these, and calls them.
    prefetch: Any = None
    prefetch_bytes = prefetch_slot = prefetch_items = prefetch

TIMED = cython.declare(i32, Detail.TIMED)
LABELLED = cython.declare(i32, Detail.LABELLED)
RESENT = cython.declare(i32, Label.RESENT)
OVERTAKEN = cython.declare(i32, Label.OVERTAKEN)
COPY = cython.declare(i32, Label.COPY)
AFTER_GAP = cython.declare(i32, Label.AFTER_GAP)
LATE = cython.declare(i32, Label.LATE)
ANSWER = cython.declare(i32, Label.ANSWER)
NAK = cython.declare(i32, Label.NAK)
CNP = cython.declare(i32, Label.CNP)
LABEL_MARKED = cython.declare(i32, Label.MARKED)
UNANSWERED = cython.declare(i32, Label.UNANSWERED)
BURST_STARTS = cython.declare(i32, Burst.STARTS)
BURST_IS_READ = cython.declare(i32, Burst.IS_READ)
BURST_HAS_IMMEDIATE = cython.declare(i32, Burst.HAS_IMMEDIATE)
BURST_HAS_GAP = cython.declare(i32, Burst.HAS_GAP)
IS_UNANSWERED = cython.declare(i32, Burst.IS_UNANSWERED)
IS_RESENT = cython.declare(i32, Burst.IS_RESENT)
HAS_START = cython.declare(i32, Status.HAS_START)
HAS_END = cython.declare(i32, Status.HAS_END)
HAS_GAP = cython.declare(i32, Status.HAS_GAP)
AWAITS_ANSWER = cython.declare(i32, Status.AWAITS_ANSWER)
IS_ANSWERED = cython.declare(i32, Status.IS_ANSWERED)
IS_REFUSED = cython.declare(i32, Status.IS_REFUSED)
IS_ONE_WAY = cython.declare(i32, Status.IS_ONE_WAY)
OVERRUNS = cython.declare(i32, Status.OVERRUNS)
LACKS_REQUEST = cython.declare(i32, Status.LACKS_REQUEST)
LACKS_EXTENSION = cython.declare(i32, Status.LACKS_EXTENSION)


class NeedsLookaheadError(Exception):
    """A packet cannot be placed until more have arrived. Nothing has changed that a retry would repeat."""


class Identity(Protocol):
    """Decides which flow a packet is of. Any of these may raise `NeedsLookaheadError`."""

    def find_flow(self, packet: Packet) -> Flow: ...
    def admit(self, packet: Packet) -> bool: ...
    def pair(self, flow: Flow, response: Packet) -> None: ...
    def divert(self, flow: Flow, request: Packet, psn: int, earlier: Packet | None) -> bool: ...
    def divert_response(self, flow: Flow, response: Packet) -> bool: ...
    def is_mirrored(self, flow: Flow, packet: Packet) -> bool: ...
    def add_unpaired(self, flow: Flow, psn: int) -> None: ...


class Observer(Protocol):
    """Is told of each NAK, gap and round of resends, and decides their causes."""

    def add_nak(self, flow: Flow, nak: Packet) -> None: ...
    def add_repeated_answer(self, flow: Flow, response: Packet) -> None: ...
    def start_round(self, flow: Flow, packet: Packet, before: Packet, original: Packet | None) -> None: ...
    def is_fill_resent(self, flow: Flow, packet: Packet, successor: Packet) -> bool: ...
    def add_example(self, flow: Flow, label: int, packet: Packet, other: Packet) -> None: ...
    def add_gap(self, flow: Flow, psn: int, count: int, before: Packet, after: Packet, ack: Packet | None) -> None: ...


class Rules(Protocol):
    """Judges packets before they are counted: all of a lossless tap, else those that are not routine."""

    def add_request(self, flow: Flow, request: Packet, previous: Packet | None) -> None: ...
    def add_resend(self, flow: Flow, request: Packet, original: Packet | None) -> None: ...
    def add_response(self, flow: Flow, response: Packet) -> None: ...


class Subscriber(Protocol):
    """Takes each packet that adds to a message, and each retired message with its packets, in place of a row."""

    def add_data(self, flow: Flow, packet: Packet) -> None: ...
    def add_message(self, flow: Flow, message: Message) -> None: ...


@cython.auto_pickle(True)
@cython.final
@cython.cclass
@dataclass
class Limits:
    """The bounds of the tracker's state, and the times by which it tells a copy from a resend."""

    # Packets in one flow's window: that have been acknowledged, and in all. Unless the flow has READs or copies, only
    # `recent_window` stay of those that an ACK before the last covered, which keeps the windows in the CPU's cache.
    recent_window: i64 = 1 << 5
    acknowledged_window: i64 = 1 << 12
    window: i64 = 1 << 16
    # Packets in all windows. Past it, fewer acknowledged ones are kept; past eight times it, fewer of any. With a
    # quarter as many flows, only those that an ACK will time or explain wait for it.
    packets: i64 = 1 << 18
    flows: i64 = 1 << 20
    # Packets that may wait behind one that cannot be placed yet.
    lookahead: i64 = 1 << 17
    # How many of a flow's copies and overtaken packets are reported one by one.
    examples: i32 = 10
    # Two sightings this close are one sending: the shortest ACK timeout is 8.192 µs (IBTA 9.7.6.1.3).
    same_sending_ns: i64 = 4_000
    # No retry timer is set shorter in practice.
    shortest_timer_ns: i64 = 50_000
    # A mirror's two copies may be a queue's wait apart, and more if the queue is paused.
    queue_ns: i64 = 2_000_000
    paused_queue_ns: i64 = 1_000_000_000
    # A burst ends after so many packets, or at a silence of the shortest retry timer that is in use.
    burst_packets: i32 = 256
    burst_gap_ns: i64 = 4_000_000
    # A PSN this far ahead of its flow may be a new connection's; a response this far ahead is no answer.
    suspect_jump: i64 = 1 << 10
    max_jump: i64 = 1 << 20


@cython.freelist(256)
@cython.no_gc
@cython.final
@cython.cclass
@dataclass(eq=False, repr=False)
class Packet:
    """One frame with a BTH. `gather` describes those of its fields that are in `FIELDS`.

    Those that later packets look at come first, so that they are in its first 64 bytes. None leaves padding.
    """

    # As on the wire until the packet is placed, and then counted on past the wrap.
    psn: i64 = 0
    time: i64 = 0
    flags: i32 = 0
    size: u16 = 0
    label: u16 = 0
    # The response that first acknowledged it.
    ack: Packet | None = None
    # The First of its message, if all packets since have come in order.
    opener: Packet | None = None
    number: u32 = 0
    opcode: u8 = 0
    syndrome: u8 = 0
    ttl: u8 = 0
    # How often the capture has repeated this sending.
    copies: u8 = 0
    # Its place in the order of arrival, which across taps is not that of `frame`.
    index: i64 = 0
    frame: i64 = 0
    # The latest resend of it.
    resend: Packet | None = None
    # The subscriber's.
    data: Any = None
    va: i64 = 0
    r_key: u32 = 0
    immediate: u32 = 0
    key: i64 = 0
    src: i64 = 0
    dst: i64 = 0
    scope: i64 = 0
    qp: i32 = 0
    icrc: u32 = 0
    header_crc: u32 = 0
    interface: i32 = 0
    ip_id: u16 = 0
    src_port: u16 = 0
    p_key: u16 = 0
    dscp: i8 = 0
    priority: i8 = 0


@cython.no_gc
@cython.final
@cython.cclass
@dataclass(eq=False, repr=False)
class Round:
    """The packets that a requester sent again from one PSN on."""

    first: Packet | None = None
    last: Packet | None = None
    # The previous sending of the first PSN, or else the packet that showed it missing; and its first sighting.
    before: Packet | None = None
    original: Packet | None = None
    # The NAK that asked for it, and the first response after it.
    nak: Any = None
    reply: Packet | None = None
    # When it began: the last acknowledgement, if that covered its PSN; and whether the last response was a NAK.
    answer: Packet | None = None
    is_refused: bint = False
    packets: i64 = 0
    bytes: i64 = 0
    # How many of its packets the capture already had, and the highest PSN that had been sent.
    repeats: i64 = 0
    highest: i64 = 0
    is_followed_by_new: bint = False


@cython.freelist(8)
@cython.no_gc
@cython.final
@cython.cclass
@dataclass(eq=False, repr=False)
class Message:
    """A message whose packets are being retired."""

    first: Packet | None = None
    last: Packet | None = None
    number: i64 = 0
    status: i32 = 0
    # The PSN after its last, once that is known; and the PSNs of it that were seen.
    stop: i64 = 0
    seen: i64 = 0
    bytes: i64 = 0
    # In bytes, or -1.
    length: i64 = 0
    first_frame: i64 = 0
    last_frame: i64 = 0
    # It began with a READ's request; and the packet of the response that completed that.
    is_read: bint = False
    completion: Packet | None = None
    # Of its open burst.
    burst_frame: i64 = 0
    burst_start: i64 = 0
    burst_end: i64 = 0
    active_ns: i64 = 0
    active_bytes: i64 = 0
    burst_bytes: i32 = 0
    burst_packets: i32 = 0
    marked: i32 = 0
    burst_flags: i32 = 0
    packets: list[Packet] | None = None


@cython.final
@cython.cclass
@dataclass(eq=False, repr=False)
class Congestion:
    """The marked packets and the CNPs of a flow that has any, with the first frame of each."""

    ecn_marked: i64 = 0
    marked_data: i64 = 0
    marked_frame: i64 = -1
    cnps: i64 = 0
    cnp_frame: i64 = -1


@cython.final
@cython.cclass
@dataclass(eq=False, repr=False)
class Flow:
    """All that one address sends to one QP, for as long as that is one connection. -1 is unknown.

    The fields are in the order of how often they are used, which `SENDER_BYTES` and `WINDOW_BYTES` divide. They leave
    little padding, since Python gives the memory of objects back only if they have at most 512 bytes.
    """

    key: i64 = 0
    scope: i64 = 0
    partner: Flow | None = None

    # What its sender sent, without copies. `flags` are those of any packet.
    packets: i64 = 0
    last_frame: i64 = -1
    last_index: i64 = -1
    start: i64 = -1
    end: i64 = -1
    ecn_capable: i64 = 0
    flags: i32 = 0
    # The payload of a First or Middle packet, and of the largest.
    mtu: i32 = -1
    largest: i32 = 0
    src_port: i32 = -1
    ip_id: u16 = 0
    has_data: Flag = False
    numbers_packets: Flag = False
    paired_by: u8 = 0
    has_gaps: Flag = False
    is_in_round: Flag = False
    # No response has followed its last round of resends.
    awaits_reply: Flag = False

    # Its requests, and the responses to its READs, in order of PSN.
    requests: list[Packet] = field(default_factory=list)
    responses: list[Packet] | None = None
    first_request: Packet | None = None
    last_request: Packet | None = None
    # The PSN of its first request; and that after the highest that was sent, and that was acknowledged.
    first_psn: i64 = 0
    expected: i64 = 0
    acknowledged: i64 = 0
    # The last response to its requests, and the last that acknowledged anything new.
    response: Packet | None = None
    ack: Packet | None = None
    # Requests with a bad ICRC, by their PSN on the wire.
    damaged: dict[int, Packet] | None = None
    # The late packets that came last, one after another.
    late: list[Packet] | None = None
    # Its last round of resends.
    round: Round | None = None
    distinct: i64 = 0
    copies: i64 = 0
    id: i32 = 0
    held: i32 = 0
    open_messages: i32 = 0
    outstanding_packets: i32 = 0
    outstanding_messages: i32 = 0
    # The largest payload that was acknowledged, and the shortest round trip.
    largest_acknowledged: i32 = -1
    quickest_ns: i64 = -1
    # The MSN of the last acknowledgement, counted on past the wrap, and its PSN.
    msn: i64 = -1
    msn_psn: i64 = 0
    # The oldest request that asked for an ACK and has had none.
    unanswered: Packet | None = None
    # The last packet that was retired, and the PSN after it.
    retired: Packet | None = None
    retired_psn: i64 = 0

    # Its NAKs and rounds of resends.
    recovery: Any = None
    message: Message | None = None
    # The PSNs that have been retired; and those that were never seen, outside any message whose length is known.
    span: i64 = 0
    missing: i64 = 0
    # The longest that a message took.
    slowest_ns: i64 = 0
    # Packets before this index may have had answers that were not tied to this flow.
    timed_from: i64 = 0
    # How it was set up.
    handshake: Any = None
    congestion: Congestion | None = None
    # The PSNs that NAKs have asked for and that have not come since.
    wanted: set[int] | None = None
    resent: i64 = 0
    overtaken: i64 = 0
    # The index of the last response that was cut before its AETH, and so may be an ACK or a NAK.
    unreadable_index: i64 = 0
    first_frame: i64 = -1
    src: i64 = 0
    dst: i64 = 0
    # `qp` is -1 in a stand-in for a partner that is not known. `src_qp` is a datagram's.
    qp: i32 = 0
    src_qp: i32 = -1
    p_key: i32 = -1
    # How many requests asked for an ACK and have had none.
    unanswered_count: i32 = 0
    # The MSN and the PSN of the first acknowledgement.
    first_msn: i32 = -1
    first_msn_psn: i32 = 0
    # Its responses while it has no partner, how many of those prompt the next try to find one, and where it is indexed.
    loose: i32 = 0
    next_try: i32 = 0
    bucket: i16 = -1
    opcode: i16 = -1
    dscp: i8 = -1
    priority: i8 = -1
    is_reused: Flag = False
    is_closed: Flag = False
    # 1 if the capture has most of its packets twice, 0 if not.
    mirrored: i8 = -1


# How much of a flow is used to count a packet that it sends; and also to place one among its requests.
SENDER_BYTES = cython.declare(i32, 120)
WINDOW_BYTES = cython.declare(i32, 304)


@cython.final
@cython.cclass
class Rows:
    """Rows of integers, each started and then appended one value at a time."""

    _buffer: bytearray
    _view: Vector
    # Of another type than the values, so that the C compiler can keep them in registers.
    _at: cython.Py_ssize_t
    _size: cython.Py_ssize_t

    def __init__(self, width: int) -> None:
        self._buffer, self._at = bytearray(8 * width), 0
        self._grow()

    @cython.cfunc
    def _grow(self) -> None:
        self._buffer = self._buffer * 2
        self._view = memoryview(self._buffer).cast("q")
        self._size = len(self._view)

    @cython.cfunc
    @cython.inline
    def start_row(self) -> None:
        if self._at == self._size:
            self._grow()
        if cython.compiled and self._at + 64 < self._size:
            prefetch_bytes(cython.address(self._view[self._at + 64]), 128)

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    @cython.boundscheck(False)
    @cython.wraparound(False)
    def put(self, value: i64) -> cython.void:
        self._view[self._at] = value
        self._at += 1

    def take(self) -> bytes:
        """Return the rows so far, and forget them."""
        rows, self._at = bytes(memoryview(self._buffer)[: 8 * self._at]), 0
        return rows


@cython.cfunc
@cython.inline
@cython.boundscheck(False)
@cython.wraparound(False)
def _read_row(rows: Matrix, at: i64) -> Packet:
    new: Packet = Packet.__new__(Packet)
    new.frame, new.time, new.key, new.src = rows[at, 0], rows[at, 1], rows[at, 2], rows[at, 3]
    new.dst, new.scope, new.qp, new.psn = rows[at, 4], rows[at, 5], rows[at, 6], rows[at, 7]
    new.opcode, new.syndrome, new.flags, new.number = rows[at, 8], rows[at, 9], rows[at, 10], rows[at, 11]
    new.va, new.r_key, new.size, new.icrc = rows[at, 12], rows[at, 13], rows[at, 14], rows[at, 15]
    new.header_crc, new.ip_id, new.src_port, new.p_key = rows[at, 16], rows[at, 17], rows[at, 18], rows[at, 19]
    new.dscp, new.priority, new.ttl, new.interface = rows[at, 20], rows[at, 21], rows[at, 22], rows[at, 23]
    new.immediate = rows[at, 24]
    return new


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _get_slot(key: i64, scope: i64, slots: i64) -> i64:
    """Return a flow's place in the engine's cache."""
    return (key ^ key >> 32 ^ scope) & slots - 1


@cython.ccall
@cython.exceptval(check=False)
def unwrap(psn: i64, near: i64) -> i64:
    """Return the number closest to `near` that is `psn` on the wire."""
    return near + (psn - near + (PSN_MASK >> 1) + 1 & PSN_MASK) - (PSN_MASK >> 1) - 1


@cython.ccall
def search(window: list[Packet], psn: i64) -> i64:
    """Return the place of the first packet whose PSN is `psn` or higher."""
    low: i64 = 0
    high: i64 = len(window)
    if not high:
        return 0
    # With no gap after it, a packet is as far from the end as its PSN is from the last.
    probe: Packet = window[high - 1]
    if probe.psn < psn:
        return high
    low = max(0, high - 1 - (probe.psn - psn))
    middle: i64 = low
    while low < high:
        probe = window[middle]
        if probe.psn == psn:
            return middle
        if probe.psn < psn:
            low = middle + 1
        else:
            high = middle
        middle = (low + high) >> 1
    return low


@cython.ccall
@cython.exceptval(-2, check=False)
def get_mtu(flow: Flow) -> i64:
    """Return the MTU of the responses to a flow's READs, or -1."""
    if flow.partner is not None and flow.partner.mtu > 0:
        return flow.partner.mtu
    if flow.handshake is not None and flow.handshake.mtu:
        return flow.handshake.mtu  # type: ignore[no-any-return]
    return flow.mtu


@cython.ccall
def count_read_psns(flow: Flow, read: Packet, step: i64) -> i64:
    """Return how many PSNs a READ takes. With no MTU in sight, any that explains the `step` to the next is believed."""
    if read.flags & NO_EXTENSION:
        return max(step, 1)
    length: i64 = read.number
    mtu: i64 = get_mtu(flow)
    if mtu <= 0:
        mtu = SMALLEST_MTU
        while mtu < LARGEST_MTU and (length + mtu - 1) // mtu > step:
            mtu *= 2
    return max(1, (length + mtu - 1) // mtu)


@cython.final
@cython.cclass
class Engine:
    """Places each packet in its flow, in order of arrival."""

    # By key; and by key and scope, for those in another scope than the first with their key.
    flows: dict[int, Flow] = cython.declare(dict, visibility="readonly")
    scoped_flows: dict[tuple[int, int], Flow] = cython.declare(dict, visibility="readonly")
    # The packets from the first that could not be placed yet.
    backlog: Any = cython.declare(object, visibility="readonly")
    annotations = cython.declare(Rows, visibility="readonly")
    resends = cython.declare(Rows, visibility="readonly")
    messages = cython.declare(Rows, visibility="readonly")
    bursts = cython.declare(Rows, visibility="readonly")
    # Packets in all windows, and those that were retired before their time for lack of room.
    held = cython.declare(i64, visibility="readonly")
    evicted = cython.declare(i64, visibility="readonly")
    # The tap neither drops nor copies packets.
    is_lossless = cython.declare(bint, visibility="readonly")
    # Some of the open flows, by `_get_slot`. It saves a dictionary's boxed key, and can be prefetched.
    _cached_flows: list[Flow | None]
    _slots: i64
    _identity: Identity
    _rules: Rules
    _observer: Observer
    _subscriber: Any
    _limits: Limits
    _detail: i32
    _keeps_packets: bint
    _writes_messages: bint
    _writes_bursts: bint
    _prefetches: bint
    _arrivals: i64
    _waiting: i64
    _next_retry: i64
    _kept: i64
    _is_crowded: bint
    _next_sweep: i64

    def __init__(
        self, limits: Limits, detail: int, subscriber: Subscriber | None, is_lossless: bool, writes_messages: bool
    ) -> None:
        self._limits, self._detail, self.is_lossless = limits, detail, is_lossless
        self._subscriber, self._keeps_packets = subscriber, subscriber is not None
        self._writes_messages, self._writes_bursts = writes_messages, writes_messages and detail >= TIMED
        self.flows, self.scoped_flows, self.backlog = {}, {}, deque()
        self._cached_flows, self._slots = [None], 1
        self.annotations, self.messages, self.bursts = Rows(len(ANNOTATION)), Rows(len(MESSAGE)), Rows(len(BURST))
        self.resends = Rows(len(RESEND))
        self.held = self.evicted = self._arrivals = self._waiting = self._next_retry = 0
        self._kept, self._next_sweep = limits.acknowledged_window, limits.packets
        self._is_crowded = self._prefetches = False

    def attach(self, identity: Identity, observer: Observer, rules: Rules) -> None:
        self._identity, self._observer, self._rules = identity, observer, rules

    def feed(self, rows: Matrix) -> None:
        """Take a matrix with a row for each packet, and a column for each of `gather.FIELDS`."""
        if len(rows) and rows.shape[1] != len(FIELDS):
            raise ValueError("the rows are no records")
        at: i64 = 0
        self._prefetches = len(self.flows) > FEW_FLOWS
        while at < len(rows):
            # Outside the loop over packets, since entering it takes a tenth of the time.
            try:
                while at < len(rows):
                    if cython.compiled and self._prefetches and at + PREFETCHED_ROWS < len(rows):
                        _prefetch_ahead(self._cached_flows, self._slots, rows, at)
                    new: Packet = _read_row(rows, at)
                    at += 1
                    self._arrive(new)
            except NeedsLookaheadError:
                self._hold(new)

    @cython.ccall
    def add(self, packet: Packet) -> None:
        """Place the next packet, or let it wait."""
        try:
            self._arrive(packet)
        except NeedsLookaheadError:
            self._hold(packet)

    @cython.cfunc
    @cython.inline
    def _arrive(self, packet: Packet) -> None:
        self._arrivals += 1
        packet.index = self._arrivals
        if self._waiting:
            self._hold(packet)
        else:
            self.place(packet)

    @cython.cfunc
    def _hold(self, packet: Packet) -> None:
        if not self._waiting:
            self._next_retry = 2
        self.backlog.append(packet)
        self._waiting += 1
        if self._waiting >= self._next_retry:
            self.drain()

    @cython.ccall
    def drain(self) -> None:
        """Place the packets of the backlog, up to one that must wait for more."""
        try:
            while self._waiting:
                self.place(self.backlog[0])
                self.backlog.popleft()
                self._waiting -= 1
        except NeedsLookaheadError:
            self._next_retry = min(2 * self._waiting, self._limits.lookahead)

    @cython.ccall
    def place(self, packet: Packet) -> None:
        if packet.flags & IS_UNUSUAL and not self._identity.admit(packet):
            return
        flow: Flow | None = self._cached_flows[_get_slot(packet.key, packet.scope, self._slots)]
        if flow is None or flow.key != packet.key or flow.scope != packet.scope:
            flow = self._find_flow(packet)
        if packet.flags & IS_CNP:
            congestion: Congestion = _get_congestion(flow)
            congestion.cnps += 1
            if congestion.cnp_frame == NONE:
                congestion.cnp_frame = packet.frame
            packet.label = CNP
            self.annotate(flow, packet, NONE, NONE)
        elif packet.flags & IS_DATAGRAM:
            _count(flow, packet)
            self.retire_alone(flow, packet)
        elif packet.flags & IS_RESPONSE:
            if flow.paired_by == 0 and flow.loose >= flow.next_try:
                self._identity.pair(flow, packet)
            self._place_response(flow, packet)
        else:
            self._place_request(flow, packet)
        if self.held > self._next_sweep:
            self._sweep()

    @cython.cfunc
    def _find_flow(self, packet: Packet) -> Flow:
        flow: Flow | None = self.flows.get(packet.key)
        if flow is not None and flow.scope != packet.scope:
            flow = self.scoped_flows.get((packet.key, packet.scope))
        if flow is None:
            flow = self._identity.find_flow(packet)
        if self._slots < min(SLOTS_PER_FLOW * (len(self.flows) + len(self.scoped_flows)), MAX_SLOTS):
            self._slots *= 2
            self._cached_flows = [None] * self._slots
        self._cached_flows[_get_slot(flow.key, flow.scope, self._slots)] = flow
        return flow

    def forget(self, flow: Flow) -> None:
        """Drop a flow that has been closed from the cache."""
        self._cached_flows[_get_slot(flow.key, flow.scope, self._slots)] = None

    # Requests

    @cython.cfunc
    def _place_request(self, flow: Flow, packet: Packet) -> None:
        if flow.first_request is None:
            psn: i64 = unwrap(packet.psn, flow.response.psn) if flow.response is not None else packet.psn
            if self._identity.divert(flow, packet, psn, None):
                return
            flow.first_request, flow.first_psn, flow.expected = packet, psn, psn
        psn = unwrap(packet.psn, flow.expected)
        if psn < flow.expected:
            self._place_late_request(flow, packet, psn)
            return
        step: i64 = psn - flow.expected
        is_suspect: bint = step > self._limits.suspect_jump or flow.damaged is not None
        if is_suspect and self._identity.divert(flow, packet, psn, None):
            return
        if flow.flags & IS_READ and flow.requests and flow.requests[-1].flags & IS_READ:
            previous: Packet = flow.requests[-1]
            step = psn - previous.psn - count_read_psns(flow, previous, psn - previous.psn)
            if packet.flags & IS_READ and _is_rest_of_read(flow, packet, psn, previous):
                self._place_late_request(flow, packet, psn)
                return
            if step < 0 and self._identity.divert(flow, packet, psn, previous):
                return
        if step > 0:
            packet.label |= AFTER_GAP
        self.append(flow, packet, psn)

    @cython.ccall
    def append(self, flow: Flow, packet: Packet, psn: i64) -> None:
        """Add a request whose PSN is the highest so far."""
        if flow.late is not None:
            self._end_late_run(flow)
        if flow.is_in_round and flow.round is not None:
            flow.round.is_followed_by_new = True
        flow.expected, flow.is_in_round = psn + 1, False
        previous: Packet | None = flow.requests[-1] if flow.requests else None
        flow.requests.append(packet)
        self._add_request(flow, packet, psn, previous)
        stop: i64 = psn + (count_read_psns(flow, packet, 0) if packet.flags & IS_READ else 1)
        done: i64 = flow.first_psn if flow.ack is None else max(flow.acknowledged, flow.first_psn)
        flow.outstanding_packets = max(flow.outstanding_packets, min(stop - done, PSN_MASK))
        if flow.paired_by == 0 and packet.flags & IS_RELIABLE and (psn & PSN_MASK) >> 14 != flow.bucket:
            self._identity.add_unpaired(flow, psn & PSN_MASK)
        self._trim(flow)

    @cython.cfunc
    def _add_request(self, flow: Flow, packet: Packet, psn: i64, previous: Packet | None) -> None:
        """Count a request that has been put in the window, after `previous`."""
        packet.psn = psn
        if previous is not None and previous.psn + 1 == psn:
            set_opener(packet, previous)
        else:
            previous = None
        if self.is_lossless or not _is_routine_request(flow, packet, previous):
            self._rules.add_request(flow, packet, previous)
        _count(flow, packet)
        flow.last_request = packet
        flow.distinct += 1
        flow.held += 1
        self.held += 1
        if flow.ack is not None and psn < flow.acknowledged:
            packet.ack = flow.ack
        elif packet.flags & STARTS:
            flow.open_messages += 1
            flow.outstanding_messages = max(flow.outstanding_messages, flow.open_messages)
        if self._keeps_packets:
            self._subscriber.add_data(flow, packet)

    @cython.cfunc
    def _place_late_request(self, flow: Flow, packet: Packet, psn: i64) -> None:
        """Place a request whose PSN is below the highest: a copy, a resend, an overtaken packet or a new beginning."""
        at: i64 = search(flow.requests, psn)
        successor: Packet | None = flow.requests[at] if at < len(flow.requests) else None
        original: Packet | None = successor if successor is not None and successor.psn == psn else None
        before: Packet | None = None
        if original is not None:
            before = original if original.resend is None else original.resend
        elif flow.last_request is not None and flow.last_request.psn == psn:
            before = flow.last_request
        if before is not None and self._is_copy(flow, packet, before):
            packet.psn = psn
            self._add_copy(flow, packet, before)
            return
        # A READ may be asked again from the middle of its PSNs.
        previous: Packet | None = flow.requests[at - 1] if at and original is None else None
        if previous is not None and previous.flags & IS_READ:
            # With no MTU in sight, any other request shows where that READ ends.
            step: i64 = psn - previous.psn
            is_cut: bint = (packet.flags | previous.flags) & NO_EXTENSION != 0
            if packet.flags & IS_READ and (is_cut or 0 < packet.va - previous.va < previous.number):
                step = flow.expected - previous.psn if successor is None else successor.psn - previous.psn
            is_within: bint = psn < previous.psn + count_read_psns(flow, previous, step)
            if is_within or (packet.flags & IS_READ and _is_rest_of_read(flow, packet, psn, previous)):
                original, before = previous, previous if previous.resend is None else previous.resend
        is_going_back: bint = flow.is_in_round or (flow.wanted is not None and psn in flow.wanted)
        is_same: bint = (
            original is not None
            and has_same_headers(original, packet)
            and (is_going_back or original.icrc == packet.icrc)
        )
        is_suspect: bint = psn <= flow.first_psn or (original is not None and not is_same)
        is_suspect |= original is None and psn < flow.retired_psn and not is_going_back
        is_suspect |= flow.expected - psn > self._limits.max_jump or flow.damaged is not None
        if is_suspect and self._identity.divert(flow, packet, psn, original):
            return
        if before is None and flow.retired is not None and psn < flow.retired_psn:
            before = flow.retired
        if before is not None:
            self.resend(flow, packet, psn, before, original)
        else:
            assert successor is not None
            self._fill_gap(flow, packet, psn, at, successor)

    @cython.cfunc
    def _fill_gap(self, flow: Flow, packet: Packet, psn: i64, at: i64, successor: Packet) -> None:
        packet.psn = psn
        packet.label |= LATE
        is_asked: bint = flow.wanted is not None and psn in flow.wanted
        goes_on: bint = not is_asked and self._may_extend_round(flow, packet)
        if goes_on:
            assert flow.round is not None
            assert flow.round.last is not None
            goes_on = flow.round.repeats > 0 or psn > flow.round.last.psn
        is_slow: bint = packet.time - successor.time >= self._limits.shortest_timer_ns
        if not goes_on and (is_asked or (is_slow and self._observer.is_fill_resent(flow, packet, successor))):
            self._end_late_run(flow)
            self._observer.start_round(flow, packet, successor, packet)
            goes_on = True
        if goes_on:
            self._extend_round(flow, packet)
        else:
            if flow.last_request is not None and psn < flow.last_request.psn:
                self._end_late_run(flow)
            if flow.late is None:
                flow.late = []
            flow.late.append(packet)
            flow.is_in_round = False
        flow.requests.insert(at, packet)
        self._add_request(flow, packet, psn, flow.requests[at - 1] if at else None)

    @cython.ccall
    def resend(self, flow: Flow, packet: Packet, psn: i64, before: Packet, original: Packet | None) -> None:
        """Add a request whose PSN was last sent in `before`."""
        packet.psn = psn
        is_asked: bint = flow.wanted is not None and psn in flow.wanted
        if flow.late and not is_asked and flow.late[len(flow.late) - 1].psn < psn:
            # The packets that seemed overtaken were the start of this round.
            run, flow.late = flow.late, None
            self._observer.start_round(flow, run[0], _find_successor(flow, run[0]), run[0])
            for each in run:
                self._extend_round(flow, each)
        self._end_late_run(flow)
        current: Round | None = flow.round
        # Reordering may break a round, which goes on while it repeats nothing of itself.
        goes_on: bint = not is_asked and self._may_extend_round(flow, packet)
        if goes_on:
            assert current is not None
            assert current.first is not None
            assert current.last is not None
            goes_on = before.index < current.first.index if original is not None else psn > current.last.psn
        if not goes_on:
            self._observer.start_round(flow, packet, before, original)
        self._extend_round(flow, packet)
        assert flow.round is not None
        flow.round.repeats += 1
        if self.is_lossless:
            self._rules.add_resend(flow, packet, original)
        _count(flow, packet)
        flow.last_request = packet
        if original is not None:
            original.resend = packet
        self.annotate(flow, packet, NONE, NONE if original is None else original.frame)

    @cython.cfunc
    def _extend_round(self, flow: Flow, packet: Packet) -> None:
        current: Round | None = flow.round
        assert current is not None
        packet.label |= RESENT
        current.last = packet
        current.packets += 1
        current.bytes += packet.number if packet.flags & IS_READ else packet.size
        flow.resent += 1
        flow.is_in_round = True
        if packet.label & LATE:
            flow.recovery.add_lost(packet.psn)
        self._write_resend(flow, packet)

    @cython.cfunc
    def _write_resend(self, flow: Flow, packet: Packet) -> None:
        if self._detail > TIMED and flow.round is not None and flow.round.first is not None:
            self.resends.start_row()
            self.resends.put(packet.frame)
            self.resends.put(flow.round.first.frame)

    @cython.cfunc
    def _may_extend_round(self, flow: Flow, packet: Packet) -> bint:
        """Return whether a round is still going on. A pause ends it, if that is about as long as a timer's."""
        current: Round | None = flow.round
        if not flow.is_in_round or current is None or current.first is None or current.last is None:
            return False
        if packet.psn == current.last.psn + 1 and (current.packets > 1 or current.nak is not None):
            return True
        assert current.before is not None
        pause: i64 = packet.time - current.last.time
        return pause <= self._limits.queue_ns or 2 * pause < current.first.time - current.before.time

    @cython.cfunc
    def _end_late_run(self, flow: Flow) -> None:
        """Conclude that the latest late packets were overtaken, since no repeat has followed them."""
        if flow.late is not None:
            run, flow.late = flow.late, None
            for packet in run:
                self.overtake(flow, packet, _find_successor(flow, packet))

    @cython.ccall
    def overtake(self, flow: Flow, packet: Packet, successor: Packet) -> None:
        """Count a packet that came after `successor`, though it was sent before it."""
        packet.label |= OVERTAKEN
        flow.overtaken += 1
        if flow.overtaken <= self._limits.examples:
            self._observer.add_example(flow, OVERTAKEN, packet, successor)

    @cython.cfunc
    def _is_copy(self, flow: Flow, packet: Packet, earlier: Packet) -> bint:
        """Return whether a request is only another sighting of the `earlier` sending of its PSN."""
        limits: Limits = self._limits
        if self.is_lossless or not _is_identical(packet, earlier):
            return False
        wait: i64 = packet.time - earlier.time
        if packet.ttl != earlier.ttl and not earlier.copies:
            return wait <= limits.paused_queue_ns
        is_asked: bint = flow.wanted is not None and earlier.psn in flow.wanted
        if flow.numbers_packets:
            # Such a sender gives a resend a new IP id, unless it keeps each packet's id.
            return wait <= limits.queue_ns and (flow.resent > 0 or not is_asked)
        if is_asked or wait > limits.queue_ns:
            return False
        if packet.interface != earlier.interface or packet.scope != earlier.scope:
            return True
        if earlier is flow.last_request and wait < limits.same_sending_ns:
            return True
        # A mirror's copies show before the first NAK does, and go-back-N may repeat as many packets.
        if earlier.copies or (flow.recovery is not None and not flow.copies):
            return False
        if flow.is_in_round and not earlier.label & RESENT and flow.mirrored != 1:
            return False
        return self._identity.is_mirrored(flow, packet)

    @cython.cfunc
    def _add_copy(self, flow: Flow, packet: Packet, earlier: Packet) -> None:
        packet.label |= COPY
        earlier.copies = min(earlier.copies + 1, 100)
        flow.copies += 1
        if flow.copies <= self._limits.examples:
            self._observer.add_example(flow, COPY, packet, earlier)
        self.annotate(flow, packet, NONE, earlier.frame)

    # Responses

    @cython.cfunc
    def _place_response(self, sender: Flow, packet: Packet) -> None:
        flow: Flow | None = sender.partner
        assert flow is not None
        psn: i64 = packet.psn
        if flow.first_request is not None:
            psn = unwrap(psn, flow.expected)
            is_stale: bint = flow.ack is not None and psn < flow.acknowledged - 1 and flow.round is None
            is_suspect: bint = is_stale or psn < flow.first_psn or psn - flow.expected > self._limits.suspect_jump
            if is_suspect and packet.flags & STARTS and self._identity.divert_response(sender, packet):
                return
        elif flow.response is not None:
            psn = unwrap(psn, flow.response.psn)
        packet.label |= NAK if packet.flags & IS_NAK else ANSWER
        is_data: bint = packet.flags & IS_READ != 0
        at: i64 = search(flow.responses, psn) if is_data and flow.responses is not None else 0
        earlier: Packet | None = _find_same_response(flow, psn, is_data, at)
        packet.psn = psn
        if earlier is not None and self._is_response_copy(sender, flow, packet, earlier):
            self._add_copy(flow, packet, earlier)
            return
        if self.is_lossless or not _is_routine_response(flow, sender, packet):
            self._rules.add_response(flow, packet)
        _count(sender, packet)
        if sender.paired_by == 0:
            sender.loose += 1
        # Without its AETH, a NAK would pass for an ACK.
        is_readable: bint = not (packet.flags & HAS_AETH and packet.flags & NO_EXTENSION) or is_data
        if not is_readable:
            flow.unreadable_index = packet.index
        if not is_readable or (flow.first_request is not None and psn - flow.expected > self._limits.max_jump):
            self._annotate_response(flow, packet)
            return
        flow.response = packet
        if flow.awaits_reply and flow.round is not None:
            flow.round.reply, flow.awaits_reply = packet, False
        if packet.flags & IS_NAK:
            self._acknowledge(flow, packet, psn)
            self._observer.add_nak(flow, packet)
        elif not self._acknowledge(flow, packet, psn + 1) and packet.flags & STARTS and flow.round is not None:
            self._observer.add_repeated_answer(flow, packet)
        if is_data and (flow.retired is None or psn >= flow.retired_psn - (flow.retired.flags & IS_RESPONSE == 0)):
            self._place_data(flow, packet, at)
        else:
            self._annotate_response(flow, packet)
        if self._keeps_packets and packet.flags & IS_ATOMIC:
            self._subscriber.add_data(flow, packet)

    @cython.cfunc
    def _place_data(self, flow: Flow, packet: Packet, at: i64) -> None:
        """Place a packet of a READ's response."""
        if flow.responses is None:
            flow.responses = []
        original: Packet | None = flow.responses[at] if at < len(flow.responses) else None
        last_resend: i64 = 0
        if original is not None and flow.round is not None and flow.round.last is not None:
            last_resend = flow.round.last.index
        if original is not None and original.psn == packet.psn:
            # If the READ was asked again after the first had passed, that one never arrived.
            if original.index < last_resend:
                original.ack = packet
            original.resend = packet
            if last_resend:
                packet.label |= RESENT
                self._write_resend(flow, packet)
            self.annotate(flow, packet, NONE, original.frame)
            return
        if original is not None:
            packet.label |= LATE
            if original.index < last_resend:
                packet.label |= RESENT
                self._write_resend(flow, packet)
            elif flow.first_request is not None and not last_resend:
                self.overtake(flow, packet, original)
        elif at and not packet.flags & STARTS and flow.responses[at - 1].psn + 1 < packet.psn:
            packet.label |= AFTER_GAP
        packet.ack = None
        if original is None:
            flow.responses.append(packet)
        else:
            flow.responses.insert(at, packet)
        flow.held += 1
        self.held += 1
        if self._keeps_packets:
            self._subscriber.add_data(flow, packet)
        self._trim(flow)

    @cython.cfunc
    def _is_response_copy(self, sender: Flow, flow: Flow, packet: Packet, earlier: Packet) -> bint:
        if self.is_lossless or not _is_identical(packet, earlier):
            return False
        wait: i64 = packet.time - earlier.time
        if packet.ttl != earlier.ttl and not earlier.copies:
            return wait <= self._limits.paused_queue_ns
        is_mirrored: bint = packet.interface != earlier.interface or flow.mirrored == 1
        is_mirrored |= 2 * flow.copies > flow.distinct + flow.resent and wait < self._limits.same_sending_ns
        if sender.numbers_packets or (is_mirrored and not earlier.copies):
            return wait <= self._limits.queue_ns
        # A resend makes a responder repeat itself, but it sends one NAK for a gap.
        is_prompted: bint = (
            flow.round is not None and flow.round.last is not None and flow.round.last.index > earlier.index
        )
        if is_prompted and not packet.flags & IS_SEQUENCE_NAK:
            return False
        return wait <= (self._limits.same_sending_ns if flow.round is not None else self._limits.shortest_timer_ns)

    @cython.cfunc
    def _acknowledge(self, flow: Flow, response: Packet, stop: i64) -> bint:
        """Acknowledge every PSN before `stop`. Return whether any was not yet."""
        if flow.ack is not None and stop <= flow.acknowledged:
            return False
        at: i64 = 0 if flow.ack is None else search(flow.requests, flow.acknowledged)
        count: i64 = len(flow.requests)
        while at < count:
            request: Packet = flow.requests[at]
            if request.psn >= stop:
                break
            request.ack = response
            flow.largest_acknowledged = max(flow.largest_acknowledged, request.size)
            trip: i64 = response.time - request.time
            if request.flags & ENDS and trip >= 0 and (flow.quickest_ns == NONE or trip < flow.quickest_ns):
                flow.quickest_ns = trip
            if request.flags & ENDS and flow.open_messages:
                flow.open_messages -= 1
            at += 1
        flow.ack, flow.acknowledged = response, stop
        if flow.unanswered is not None and flow.unanswered.psn < stop:
            flow.unanswered, flow.unanswered_count = None, 0
        if response.flags & HAS_AETH and response.flags & ENDS and not response.flags & (IS_NAK | NO_EXTENSION):
            if flow.msn == NONE:
                flow.first_msn, flow.msn, flow.first_msn_psn = response.number, response.number, response.psn
            flow.msn, flow.msn_psn = max(unwrap(response.number, flow.msn), 0), response.psn
        return True

    # Retiring packets into messages

    @cython.cfunc
    def _trim(self, flow: Flow) -> None:
        kept: i64 = (
            self._kept if flow.copies or flow.responses is not None else min(self._kept, self._limits.recent_window)
        )
        if flow.held > kept + (kept >> 2) and (flow.held & 15 == 0 or flow.held < 16):
            self.retire(flow, kept, self._limits.window)

    @cython.cfunc
    def _sweep(self) -> None:
        """Make room in all windows."""
        flows: list[Flow] = [*self.flows.values(), *self.scoped_flows.values()]
        self._kept = min(self._limits.acknowledged_window, self._limits.packets // (2 * len(flows)))
        self._is_crowded = self._kept < 2
        most: i64 = self._limits.window
        if self.held > 8 * self._limits.packets:
            most = min(most, 4 * self._limits.packets // len(flows) + 1)
        for flow in flows:
            if flow.requests or flow.responses:
                self.retire(flow, self._kept, most)
            if flow.partner is not None and flow.partner.qp == NONE:
                self.retire(flow.partner, self._kept, most)
        self._next_sweep = max(self._limits.packets, self.held + max(self._limits.packets, len(flows)) // 2)

    def list_flows(self) -> list[Flow]:
        """Return every open flow, stand-ins included, in the order in which they began."""
        flows = [*self.flows.values(), *(each for (_, scope), each in self.scoped_flows.items() if scope == each.scope)]
        flows += [each.partner for each in flows if each.partner is not None and each.partner.qp == NONE]
        flows.sort(key=attrgetter("id"))
        return flows

    @cython.ccall
    def retire(self, flow: Flow, kept: i64, most: i64) -> None:
        """Retire a flow's oldest packets: until `kept` are left, or `most` if the oldest still await something."""
        requests: list[Packet] = flow.requests
        responses: list[Packet] = [] if flow.responses is None else flow.responses
        asked: i64 = 0
        answered: i64 = 0
        all_asked: i64 = len(requests)
        all_answered: i64 = len(responses)
        left: i64 = flow.held
        if left > kept and (flow.late is not None and left > most):
            self._end_late_run(flow)
        while left > kept:
            if cython.compiled and self._prefetches and (asked + answered) % RETIRED_AT_ONCE == 0:
                _prefetch_oldest(flow, asked, answered, min(left - kept, RETIRED_AT_ONCE))
            packet: Packet | None = requests[asked] if asked < all_asked else None
            if answered < all_answered:
                data: Packet = responses[answered]
                # A READ whose length is wrong does not take the next READ's responses.
                is_next_read: bint = packet is not None and packet.flags & IS_READ != 0
                if packet is None or data.psn < packet.psn or (not is_next_read and _is_within_read(flow, data.psn)):
                    packet = data
            assert packet is not None
            # The last ACK may yet be lost, and what it covers be sent again.
            if kept and left <= self._kept and packet.ack is not None and packet.ack is flow.ack:
                break
            if not _is_done(flow, packet) and not (self._is_crowded and _is_ordinary(flow, packet)):
                if left <= most:
                    break
                if most and flow.ack is not None and packet.ack is None and not packet.flags & IS_RESPONSE:
                    self.evicted += 1
            self._retire_packet(flow, packet)
            if packet.flags & IS_RESPONSE:
                answered += 1
            else:
                asked += 1
            left -= 1
        del requests[:asked]
        if answered:
            del responses[:answered]
        flow.held = left
        self.held -= asked + answered

    @cython.ccall
    def flush(self, flow: Flow) -> None:
        """Retire all of a flow's packets, and end its last message."""
        self._end_late_run(flow)
        self.retire(flow, 0, 0)
        self._end_message(flow, None)

    @cython.ccall
    def retire_alone(self, flow: Flow, packet: Packet) -> None:
        """Make a message of a packet that has no place among the flow's PSNs."""
        message: Message | None = flow.message
        self._start_message(flow, packet)
        self._add_to_message(flow, packet)
        self._end_message(flow, None)
        flow.message = message

    @cython.cfunc
    def _retire_packet(self, flow: Flow, packet: Packet) -> None:
        is_data: bint = packet.flags & IS_RESPONSE != 0
        joins: bint = (is_data and _is_within_read(flow, packet.psn)) or _continues_message(flow, packet)
        if not joins and flow.message is not None:
            self._end_message(flow, packet)
        active_bytes: i64 = 0
        active_ns: i64 = 0
        if flow.retired is None:
            flow.retired_psn = packet.psn
        else:
            gap: i64 = packet.psn - flow.retired_psn
            if gap > 0:
                self._add_gap(flow, flow.retired, packet, joins)
            if packet.size and flow.retired.size and packet.time >= flow.retired.time:
                is_outstanding: bint = flow.retired.ack is not None and flow.retired.ack.index > packet.index
                if joins or (is_outstanding and not is_data) or (gap > 0 and not packet.flags & STARTS):
                    active_bytes, active_ns = packet.size * (max(gap, 0) + 1), packet.time - flow.retired.time
        asks: bint = packet.flags & (ACK_REQ | IS_READ | IS_ATOMIC) != 0 and packet.flags & IS_RELIABLE != 0
        if asks and packet.ack is None and not is_data:
            packet.label |= UNANSWERED
            flow.unanswered_count += 1
            flow.unanswered = packet if flow.unanswered is None else flow.unanswered
        if not joins:
            self._start_message(flow, packet)
        self._add_to_message(flow, packet)
        assert flow.message is not None
        flow.message.active_bytes += active_bytes
        flow.message.active_ns += active_ns
        flow.retired = packet
        _retire_psns(flow, packet.psn + 1)
        if packet.flags & ENDS and not (flow.message.is_read and flow.message.status & HAS_START):
            self._end_message(flow, None)

    @cython.cfunc
    def _add_gap(self, flow: Flow, previous: Packet, packet: Packet, joins: bint) -> None:
        """Count the PSNs that are missing before a packet, which `joins` the open message or not."""
        is_data: bint = packet.flags & IS_RESPONSE != 0
        gap: i64 = packet.psn - flow.retired_psn
        if joins:
            assert flow.message is not None
            flow.message.status |= HAS_GAP
        else:
            flow.missing += gap
        # A READ's own gaps are reported with it. A stand-in has no requests to lack.
        if flow.first_request is not None and not (joins and is_data):
            flow.has_gaps = True
            ack: Packet | None = packet if is_data else packet.ack
            if ack is None and flow.ack is not None and flow.acknowledged >= packet.psn:
                ack = flow.ack
            self._observer.add_gap(flow, flow.retired_psn, gap, previous, packet, ack)

    @cython.cfunc
    def _start_message(self, flow: Flow, packet: Packet) -> None:
        message: Message = Message.__new__(Message)
        message.first, message.number, message.first_frame = packet, packet.frame, packet.frame
        message.status = (HAS_START if packet.flags & STARTS else 0) | (
            LACKS_REQUEST if packet.flags & IS_RESPONSE else 0
        )
        if packet.flags & NO_EXTENSION:
            message.status |= LACKS_EXTENSION
        message.length = packet.number if packet.flags & HAS_LENGTH and not packet.flags & NO_EXTENSION else NONE
        message.stop, message.is_read = packet.psn + 1, packet.flags & (IS_READ | IS_RESPONSE) == IS_READ
        message.burst_flags = BURST_STARTS if packet.flags & STARTS and not packet.flags & IS_RESPONSE else 0
        if self._keeps_packets:
            message.packets = []
        flow.message = message

    @cython.cfunc
    def _add_to_message(self, flow: Flow, packet: Packet) -> None:
        assert flow.message is not None
        is_data: bint = packet.flags & IS_RESPONSE != 0
        if self._writes_bursts:
            self._add_to_burst(flow, packet)
        flow.message.last = packet
        flow.message.stop = packet.psn + 1
        flow.message.first_frame = min(flow.message.first_frame, packet.frame)
        flow.message.last_frame = max(flow.message.last_frame, packet.frame)
        if is_data or not packet.flags & IS_READ:
            flow.message.seen += 1
            flow.message.bytes += packet.size
        if is_data:
            # Of a READ's response, the packet that came last completes it. Each may have had to come again.
            answer: Packet = packet if packet.ack is None else packet.ack
            if flow.message.completion is None or answer.index > flow.message.completion.index:
                flow.message.completion = answer
        if flow.message.packets is not None:
            flow.message.packets.append(packet)
        self.annotate(
            flow, packet, flow.message.number, flow.message.number if is_data and flow.message.is_read else NONE
        )

    @cython.cfunc
    def _add_to_burst(self, flow: Flow, packet: Packet) -> None:
        assert flow.message is not None
        is_apart: bint = packet.time - flow.message.burst_end >= self._limits.burst_gap_ns
        if flow.message.burst_packets >= self._limits.burst_packets or (is_apart and flow.message.burst_packets):
            self._write_burst(flow, flow.message, flow.message.burst_end, 0)
        if not flow.message.burst_packets:
            flow.message.burst_frame, flow.message.burst_start = packet.frame, packet.time
            flow.message.burst_end = packet.time
        flow.message.burst_end = max(flow.message.burst_end, packet.time)
        flow.message.burst_packets += 1
        flow.message.burst_bytes += packet.size
        flow.message.marked += packet.flags & MARKED != 0
        if packet.label & RESENT or packet.resend is not None:
            flow.message.burst_flags |= IS_RESENT

    @cython.cfunc
    def _write_burst(self, flow: Flow, message: Message, done: i64, messages: i32) -> None:
        assert message.first is not None
        rows: Rows = self.bursts
        rows.start_row()
        rows.put(flow.id)
        rows.put(message.burst_frame)
        rows.put(message.burst_start)
        rows.put(message.burst_end)
        rows.put(max(done, message.burst_end))
        rows.put(message.burst_flags | BURST_IS_READ * (message.first.flags & IS_READ != 0))
        rows.put(message.burst_bytes)
        rows.put(message.burst_packets)
        rows.put(message.marked)
        rows.put(messages)
        rows.put(message.active_bytes)
        rows.put(message.active_ns)
        message.burst_flags = message.burst_bytes = message.burst_packets = message.marked = 0
        message.active_bytes = message.active_ns = 0

    @cython.cfunc
    def _end_burst(self, flow: Flow, message: Message, last: Packet, answer: Packet | None) -> None:
        done: i64 = 0
        # An ACK that also covers later messages has waited for those.
        if answer is not None and (answer.psn == last.psn or message.burst_flags & IS_RESENT):
            done = answer.time
        if message.status & (AWAITS_ANSWER | IS_ANSWERED) == AWAITS_ANSWER:
            message.burst_flags |= IS_UNANSWERED
        if message.status & (HAS_START | HAS_END | HAS_GAP) != HAS_START | HAS_END:
            message.burst_flags |= BURST_HAS_GAP
        message.burst_flags |= BURST_HAS_IMMEDIATE * (last.flags & HAS_IMMEDIATE != 0)
        self._write_burst(flow, message, done, 1)

    @cython.cfunc
    def _end_message(self, flow: Flow, successor: Packet | None) -> None:
        message: Message | None = flow.message
        if message is None:
            return
        flow.message = None
        first: Packet | None = message.first
        last: Packet | None = message.last
        assert first is not None
        assert last is not None
        is_read: bint = message.is_read
        has_end: bint = last.flags & ENDS != 0 and not (is_read and last is first)
        mtu: i64 = get_mtu(flow) if first.flags & IS_READ else flow.mtu
        if is_read:
            step: i64 = message.stop - first.psn if successor is None else successor.psn - first.psn
            if not has_end or (mtu > 0 and message.length != NONE):
                message.stop = max(message.stop, first.psn + count_read_psns(flow, first, step))
            if successor is not None:
                message.stop = max(min(message.stop, successor.psn), last.psn + 1)
            self._add_read_gap(flow, message, first, last)
        elif not has_end and message.length != NONE and mtu > 0 and successor is not None:
            # The RETH says how much of the gap after it is this message's.
            stop: i64 = min(first.psn + (message.length + mtu - 1) // mtu, successor.psn)
            if stop > message.stop:
                flow.missing -= stop - message.stop
                message.stop = stop
        span: i64 = message.stop - first.psn
        if message.seen < span and not (is_read and flow.ack is None):
            message.status |= HAS_GAP
        if has_end:
            message.status |= HAS_END
        if message.length == NONE:
            if has_end and message.status & HAS_START and (message.seen == span or mtu > 0):
                message.length = message.bytes + (span - message.seen) * mtu
            elif not is_read:
                flow.missing += span - message.seen
        elif message.bytes + (span - message.seen) * max(mtu, 0) * has_end > message.length:
            message.status |= OVERRUNS
        if is_read:
            _retire_psns(flow, message.stop)
        self._write_message(flow, message, first, last)

    @cython.cfunc
    def _add_read_gap(self, flow: Flow, message: Message, request: Packet, last: Packet) -> None:
        """Report the responses that the capture lacks, of a READ that was acknowledged and not asked again."""
        count: i64 = message.stop - request.psn - message.seen
        is_acknowledged: bint = flow.ack is not None and flow.acknowledged >= message.stop
        if count > 0 and is_acknowledged and request.resend is None and request.index >= flow.timed_from:
            flow.has_gaps = True
            self._observer.add_gap(
                flow, request.psn, count, request, request, last if last is not request else flow.ack
            )

    @cython.cfunc
    def _write_message(self, flow: Flow, message: Message, first: Packet, last: Packet) -> None:
        answer: Packet | None = message.completion if last.flags & IS_RESPONSE else last.ack
        latency: i64 = NONE
        is_passed: bint = flow.ack is not None and flow.acknowledged >= message.stop
        if flow.response is None:
            message.status |= IS_ONE_WAY
        elif first.flags & IS_RELIABLE and not is_passed:
            message.status |= AWAITS_ANSWER
        if answer is not None and message.status & HAS_END:
            message.status |= IS_ANSWERED
            is_whole: bint = message.status & (HAS_START | HAS_GAP | LACKS_REQUEST) == HAS_START
            # Where the capture has gaps, a later PSN's ACK may only be the first that it has.
            is_own: bint = answer.psn == last.psn or not flow.has_gaps or first.flags & IS_READ != 0
            # The capture's clock may have been set back.
            is_later: bint = answer.index >= last.index and answer.time >= first.time
            if is_whole and is_own and is_later and first.index >= flow.timed_from:
                latency = answer.time - first.time
                flow.slowest_ns = max(flow.slowest_ns, latency)
        elif flow.recovery is not None and first.psn <= flow.recovery.refused_psn < message.stop:
            message.status |= IS_REFUSED
        if self._writes_bursts:
            self._end_burst(flow, message, last, answer)
        if self._keeps_packets:
            self._subscriber.add_message(flow, message)
        if self._keeps_packets or not self._writes_messages:
            return
        rows: Rows = self.messages
        rows.start_row()
        rows.put(flow.id)
        rows.put(message.number)
        rows.put(first.opcode)
        rows.put(first.psn)
        rows.put(message.stop - first.psn)
        rows.put(message.seen)
        rows.put(message.length)
        rows.put(message.bytes)
        rows.put(message.first_frame)
        rows.put(message.last_frame)
        rows.put(first.time)
        rows.put(latency)
        rows.put(message.status)
        rows.put(first.va)
        rows.put(first.r_key)
        rows.put(last.immediate if last.flags & HAS_IMMEDIATE else NONE)

    @cython.cfunc
    def _annotate_response(self, flow: Flow, packet: Packet) -> None:
        if self._detail > LABELLED or (self._detail == LABELLED and packet.label != ANSWER):
            at: i64 = search(flow.requests, packet.psn)
            request: Packet | None = flow.requests[at] if at < len(flow.requests) else None
            self.annotate(flow, packet, NONE, NONE if request is None or request.psn != packet.psn else request.frame)

    @cython.ccall
    def annotate(self, flow: Flow, packet: Packet, message: i64, related: i64) -> None:
        """Write a packet's row. `flow` is that of the requests, even for a response."""
        if self._detail < TIMED or (self._detail == LABELLED and not packet.label & ~ANSWER):
            return
        trip: i64 = _measure_round_trip(packet)
        if self._detail == TIMED and trip == NONE and not packet.flags & IS_CNP:
            return
        ack: Packet | None = None if packet.flags & IS_RESPONSE else packet.ack
        rows: Rows = self.annotations
        rows.start_row()
        rows.put(packet.frame)
        rows.put(packet.time)
        rows.put(flow.id)
        rows.put(packet.psn)
        rows.put(packet.label | (LABEL_MARKED if packet.flags & MARKED else 0))
        rows.put(packet.size)
        rows.put(message)
        rows.put(related)
        rows.put(NONE if ack is None else ack.frame)
        rows.put(trip)


@cython.ccall
def set_opener(request: Packet, previous: Packet) -> None:
    if not request.flags & STARTS and not previous.flags & ENDS:
        request.opener = previous if previous.flags & STARTS else previous.opener


@cython.cfunc
@cython.exceptval(check=False)
def _is_routine_request(flow: Flow, request: Packet, previous: Packet | None) -> bint:
    """Return whether a request is too plain to be worth a call of the rules, which take far longer."""
    flags: i32 = request.flags
    if request.qp < 2 or not request.p_key & 0x7FFF or request.number >> 31 or (flags & IS_ATOMIC and request.va & 7):
        return False
    if request.size > flow.mtu > 0 or (not flags & ENDS and (request.size < flow.mtu or flags & SOLICITED)):
        return False
    if previous is None:
        return True
    if request.opener is not None and request.opener.flags & HAS_LENGTH:
        left: i64 = request.opener.number - (request.psn - request.opener.psn) * request.opener.size - request.size
        if left < 0 or (left == 0) != (flags & ENDS != 0):
            return False
    if (request.opcode ^ previous.opcode) >> 5:
        return False
    return (
        flags & STARTS != 0
        if previous.flags & ENDS
        else not (flags & STARTS or (flags ^ previous.flags) & OPERATION_MASK)
    )


@cython.cfunc
def _is_routine_response(flow: Flow, sender: Flow, response: Packet) -> bint:
    """Return the same of a response."""
    flags: i32 = response.flags
    if flags & IS_NAK or flow.first_request is None:
        return True
    if flow.response is not None and flow.response.flags & (IS_NAK | IS_RNR_NAK | IS_SEQUENCE_NAK) == IS_NAK:
        return False
    if not flags & (IS_READ | IS_ATOMIC):
        return response.number >= flow.msn & PSN_MASK or flow.msn == NONE
    if flags & IS_READ and not flags & ENDS:
        return response.size == sender.mtu
    at: i64 = search(flow.requests, response.psn + 1)
    if not at:
        return False
    request: Packet = flow.requests[at - 1]
    if flags & IS_ATOMIC:
        return request.flags & IS_ATOMIC != 0 and request.ack is None
    if EMPTY_READ_OPERATIONS >> ((request.flags & OPERATION_MASK) >> OPERATION_SHIFT) & 1:
        return response.size == 0
    return request.flags & IS_READ != 0 and (response.psn - request.psn) * sender.mtu + response.size == request.number


@cython.cfunc
@cython.exceptval(check=False)
def _measure_round_trip(packet: Packet) -> i64:
    """Return the time from a request that asks for an answer to that very answer, or -1."""
    if not packet.flags & (ACK_REQ | IS_READ | IS_ATOMIC) or packet.flags & IS_RESPONSE or packet.ack is None:
        return NONE
    # The answer to a packet that was sent twice could be to either.
    is_repeated: bint = packet.label & LATE != 0 or (
        packet.resend is not None and packet.resend.index < packet.ack.index
    )
    if is_repeated or packet.ack.psn != packet.psn or packet.ack.index < packet.index:
        return NONE
    return max(NONE, packet.ack.time - packet.time)


@cython.cfunc
@cython.exceptval(check=False)
def _retire_psns(flow: Flow, stop: i64) -> cython.void:
    if stop > flow.retired_psn:
        flow.span += stop - flow.retired_psn
        flow.retired_psn = stop


@cython.cfunc
def _count(flow: Flow, packet: Packet) -> None:
    """Add a packet to the figures of the flow that sent it."""
    if not flow.packets:
        flow.first_frame, flow.start, flow.end = packet.frame, packet.time, packet.time
        flow.opcode, flow.src_port, flow.p_key, flow.ip_id = packet.opcode, packet.src_port, packet.p_key, packet.ip_id
    # ACKs may go in another class than data on purpose.
    is_data: bint = packet.size > 0 or not packet.flags & IS_RESPONSE
    if not flow.packets or (is_data and not flow.has_data):
        flow.dscp, flow.priority, flow.has_data = packet.dscp, packet.priority, is_data
    flow.packets += 1
    flow.flags |= packet.flags
    flow.last_frame, flow.last_index = packet.frame, packet.index
    flow.start, flow.end = min(flow.start, packet.time), max(flow.end, packet.time)
    flow.largest = max(flow.largest, packet.size)
    if not packet.flags & ENDS:
        flow.mtu = max(flow.mtu, packet.size)
    if packet.src_port != flow.src_port:
        flow.src_port = NONE
    if packet.ip_id != flow.ip_id:
        flow.numbers_packets = True
    if packet.flags & ECN_CAPABLE:
        flow.ecn_capable += 1
    if packet.flags & MARKED:
        congestion: Congestion = _get_congestion(flow)
        congestion.ecn_marked += 1
        congestion.marked_data += is_data
        if congestion.marked_frame == NONE:
            congestion.marked_frame = packet.frame


@cython.cfunc
def _get_congestion(flow: Flow) -> Congestion:
    if flow.congestion is None:
        flow.congestion = Congestion()
    return flow.congestion


@cython.cfunc
def _is_rest_of_read(flow: Flow, request: Packet, psn: i64, read: Packet) -> bint:
    """Return whether a READ asks again for the end of another: a whole number of MTUs further on, by its PSN."""
    skipped: i64 = request.va - read.va
    if (request.flags | read.flags) & NO_EXTENSION or request.r_key != read.r_key or not 0 < skipped < read.number:
        return False
    if skipped + request.number > read.number or skipped % (psn - read.psn):
        return False
    mtu: i64 = skipped // (psn - read.psn)
    return mtu == get_mtu(flow) or (get_mtu(flow) <= 0 and mtu in MTUS and skipped + request.number == read.number)


@cython.cfunc
def _is_identical(one: Packet, other: Packet) -> bint:
    is_alike: bint = one.opcode == other.opcode and one.syndrome == other.syndrome and one.size == other.size
    # One sighting may be cut, and have no ICRC.
    return is_alike and one.ip_id == other.ip_id and (one.icrc == other.icrc or not one.icrc or not other.icrc)


@cython.ccall
def has_same_headers(one: Packet, other: Packet) -> bint:
    """Return whether two requests have the same opcode, RETH and size."""
    is_alike: bint = one.opcode == other.opcode and one.size == other.size
    return is_alike and one.va == other.va and one.r_key == other.r_key and one.number == other.number


@cython.cfunc
def _find_successor(flow: Flow, packet: Packet) -> Packet:
    """Return the request that showed this one to be missing."""
    at: i64 = search(flow.requests, packet.psn + 1)
    stop: i64 = min(len(flow.requests), at + 16)
    while at < stop:
        successor: Packet = flow.requests[at]
        if successor.index < packet.index:
            return successor
        at += 1
    return flow.requests[len(flow.requests) - 1] if flow.requests else packet


@cython.cfunc
def _find_same_response(flow: Flow, psn: i64, is_data: bint, at: i64) -> Packet | None:
    """Return the latest response that is known to have had this PSN."""
    if flow.response is None or (psn > flow.acknowledged and psn != flow.response.psn):
        return None
    if is_data and flow.responses is not None and at < len(flow.responses):
        data: Packet = flow.responses[at]
        if data.psn == psn:
            return data if data.resend is None else data.resend
    if flow.response.psn == psn:
        return flow.response
    if is_data:
        return None
    at = search(flow.requests, psn)
    request: Packet | None = flow.requests[at] if at < len(flow.requests) else None
    if request is not None and request.ack is not None and request.ack.psn == psn:
        return request.ack
    return None


@cython.cfunc
def _is_done(flow: Flow, packet: Packet) -> bint:
    """Return whether nothing more is to be learned of the oldest packet in a window."""
    if flow.late is not None and packet.label & LATE:
        return False
    if packet.flags & IS_RESPONSE:
        # A response that is missing before it may yet be asked for again.
        return flow.retired is None or packet.psn <= flow.retired_psn or flow.has_gaps
    return packet.ack is not None or not packet.flags & IS_RELIABLE


@cython.cfunc
def _is_ordinary(flow: Flow, packet: Packet) -> bint:
    """Return whether a request came in order and ends no message, so that its ACK adds nothing to any figure."""
    is_next: bint = flow.retired is None or packet.psn == flow.retired_psn
    return is_next and not packet.label and not packet.flags & (ENDS | ACK_REQ | IS_RESPONSE)


@cython.cfunc
def _is_within_read(flow: Flow, psn: i64) -> bint:
    """Return whether a response with this PSN belongs to the READ that is being retired."""
    message: Message | None = flow.message
    if message is None or message.first is None or message.last is None or not message.is_read:
        return False
    first: Packet = message.first
    if message.length == NONE or get_mtu(flow) <= 0:
        # Nothing shows its length in packets, but its Last does end it.
        is_open: bint = message.last is first or not message.last.flags & ENDS
        return is_open and psn - first.psn < (
            PSN_MASK if message.length == NONE else max(1, (message.length - 1) // SMALLEST_MTU + 1)
        )
    return psn < first.psn + count_read_psns(flow, first, 0)


@cython.cfunc
def _continues_message(flow: Flow, packet: Packet) -> bint:
    """Return whether the packets prove this one to be of the message that is being retired."""
    if flow.message is None or flow.message.first is None or flow.message.is_read or packet.flags & STARTS:
        return False
    if (flow.message.first.flags ^ packet.flags) & OPERATION_MASK:
        return False
    gap: i64 = packet.psn - flow.message.stop
    if gap > 0 and flow.message.length != NONE and flow.mtu > 0:
        return packet.psn < flow.message.first.psn + (flow.message.length + flow.mtu - 1) // flow.mtu
    # One missing packet can only be a Middle. Two could be a Last and a First.
    return gap <= 1


# Prefetching. A function is `nogil` only so that Cython counts no references, which would wait for that very memory.
# The sizes reach to the last field that is read.


@cython.cfunc
@cython.inline
@cython.boundscheck(False)
@cython.wraparound(False)
def _prefetch_ahead(cached_flows: list[Flow | None], slots: i64, rows: Matrix, at: i64) -> None:
    """Follow one more pointer for each of the next `PREFETCHED_ROWS`, so that the nearest has all that it needs."""
    prefetch_bytes(cython.address(rows[at + PREFETCHED_ROWS, 0]), ROW_BYTES)
    prefetch_slot(cached_flows, _get_slot(rows[at + 8, KEY], rows[at + 8, SCOPE], slots))
    prefetch_items(cached_flows, _get_slot(rows[at + 6, KEY], rows[at + 6, SCOPE], slots), 1, SENDER_BYTES)
    step: i32
    for step in range(4):
        row: i64 = at + 4 - step
        slot: i64 = _get_slot(rows[row, KEY], rows[row, SCOPE], slots)
        if rows[row, FLAGS] & IS_RESPONSE:
            _prefetch_for_response(cached_flows[slot], step)
        elif step < 3:
            _prefetch_for_request(cached_flows[slot], step, rows[row, FLAGS])


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _prefetch_for_request(flow: Flow | None, step: i32, flags: i64) -> cython.void:
    if flow is None:
        return
    if step == 0:
        prefetch(flow, WINDOW_BYTES)
    elif step == 1:
        prefetch(flow.requests, 32)
        prefetch(flow.last_request, 64)
    else:
        prefetch_slot(flow.requests, -1)
        _prefetch_for_trim(flow)
        if flow.last_request is not None:
            prefetch(flow.last_request.opener, 64)
            if flow.partner is not None and (flags | flow.last_request.flags) & IS_READ:
                prefetch_bytes(cython.address(flow.partner.mtu), 1)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _prefetch_for_response(sender: Flow | None, step: i32) -> cython.void:
    if sender is None or sender.partner is None:
        return
    if step == 0:
        prefetch(sender.partner, WINDOW_BYTES)
    elif step == 1:
        prefetch(sender.partner.requests, 32)
        prefetch(sender.partner.responses, 32)
        prefetch(sender.partner.response, 40)
    elif step == 2:
        prefetch_slot(sender.partner.requests, -1)
        prefetch_slot(sender.partner.requests, -8)
        prefetch_slot(sender.partner.responses, -1)
        _prefetch_for_trim(sender.partner)
    else:
        awaited: i64 = min(max(sender.partner.expected - sender.partner.acknowledged, 0) + 1, 12)
        prefetch_items(sender.partner.requests, -awaited, awaited, 48)
        prefetch_items(sender.partner.responses, -1, 1, 24)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _prefetch_for_trim(flow: Flow) -> cython.void:
    if flow.held & 15 == 15:
        prefetch(flow, cython.sizeof(Flow))
        prefetch_slot(flow.requests, 0)
        prefetch_slot(flow.requests, 8)
        prefetch_slot(flow.responses, 0)


@cython.cfunc
def _prefetch_oldest(flow: Flow, asked: i64, answered: i64, count: i64) -> None:
    """Prefetch the packets that may be retired next, from these places in the window, and then their ACKs."""
    _prefetch_packets(flow, asked, answered, count)
    at: i64
    for at in range(asked, min(asked + count, len(flow.requests))):
        _prefetch_ack(flow.requests[at])


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _prefetch_packets(flow: Flow, asked: i64, answered: i64, count: i64) -> cython.void:
    prefetch(flow.retired, cython.sizeof(Packet))
    prefetch(flow.message, cython.sizeof(Message))
    prefetch_items(flow.requests, asked, count, cython.sizeof(Packet))
    prefetch_items(flow.responses, answered, count >> 1, cython.sizeof(Packet))


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _prefetch_ack(packet: Packet) -> cython.void:
    prefetch(packet.ack, cython.sizeof(Packet))
