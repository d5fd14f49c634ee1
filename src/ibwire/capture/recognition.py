"""Recognises the storage protocol of each connection, from its CM handshake or from messages that agree.

The SENDs to one QP are divided into *runs*: stretches of messages with the same shape. A run is *confirmed* by a
handshake before it, by two distinctive messages in it, or by a message that answers one in the other direction. A frame
is storage if its run is confirmed. That may happen after the frame, so the reader of a file reads ahead until
`is_decided`. Every limit counts frames or messages, so the result does not depend on how far or in what steps it reads.

A run of NVMe commands also has a kind of queue, from its handshake or from the first command that shows one.
"""

from __future__ import annotations

import sys
from collections import Counter, OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from ibwire.capture.limits import MAX_RECOGNIZED, RECOGNITION_FRAMES, RECOGNITION_MESSAGES
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.graph import PROTOCOL_EDGES, check_protocol
from ibwire.codec.spec import BitRange, list_byte_offsets, make_key_getter
from ibwire.codec.stack import Stack
from ibwire.headers import BTH, VLAN, CMReject, CMReply, CMRequest
from ibwire.headers.storage.common import FIRST_SENDS
from ibwire.headers.storage.evidence import (
    NVME_COMMAND,
    NVME_COMPLETION,
    SHAPES,
    Evidence,
    find_nvme_queue,
    match_any_shape,
    recognize_request,
)

K = TypeVar("K")
V = TypeVar("V")

# A frame's protocol by number, as a table holds it.
PROTOCOLS = (None, *PROTOCOL_EDGES)
# What users give as `storage`: a protocol or "none", for all SENDs or for those to each QP.
Storage = str | Mapping[int, str] | Mapping[int | None, str] | None

# Any 16 bytes may look like an NVMe completion, so other traffic must not wait long for one to be confirmed.
_COMPLETION_FRAMES = 1 << 15
# Of one shape on one QP, after which that shape is taken for a part of other traffic.
_MAX_FAILED_RUNS = 16
_MAX_RUNS_BY_TAG = 256
_ANY_TAG = -1
_NEVER = sys.maxsize


class Flow(NamedTuple):
    """One direction of a connection."""

    src: bytes
    dst: bytes
    qp: int
    # Its VLANs and VNIs. Tenants may use the same addresses, and a mirror may have a packet in two VLANs.
    scope: Hashable


class Layout:
    """Where frames with one stack of headers have the fields of their flow."""

    def __init__(self, stack: Stack) -> None:
        carriers = stack.transport_headers
        # A handshake and its connection may differ in having a GRH, and both have LIDs.
        network = next(each for each in carriers if each.spec.ends)
        self.ends = [slice(*network.bits(network.spec.fields[name])[:2]) for name in network.spec.ends or ()]
        self.opcode, self.qp = stack.bits("bth.opcode"), stack.bits("bth.dest_qp")
        outer = stack.placed[: stack.placed.index(carriers[0])]
        scopes = ((each, each.spec.fields.get("id" if each.spec.cls is VLAN else "vni")) for each in outer)
        self.scopes = [each.bits(member) for each, member in scopes if member]
        self.offsets = list_byte_offsets(
            [*(BitRange(end.start, end.stop, 0, 0) for end in self.ends), self.qp, *self.scopes]
        )
        self.read_key = make_key_getter(self.offsets)
        self.start, self.length_field, self.crc_size = stack.size, stack.length_fields[-1], stack.inner_crc_size
        self.is_cm = any(cls._spec in stack.innermost for cls in (CMRequest, CMReply, CMReject))

    def read_flow(self, data: bytes) -> Flow:
        src, dst = self.ends
        return Flow(data[src], data[dst], self.qp.read(data), tuple([each.read(data) for each in self.scopes]))

    def find_shapes(self, data: bytes) -> int:
        """Return the set of shapes that a SEND fits, as their bits."""
        start, found = self.start, 0
        size = self.length_field.end(data) - self.crc_size - start
        if not match_any_shape(size)(data, start):
            return 0
        for bit, (_, sizes, pattern, _) in SHAPES.items():
            if size in sizes and pattern.match(data, start):
                found |= bit
        return found


@lru_cache(maxsize=4096)
def find_layout(stack: Stack) -> Layout | None:
    """Return the layout of a stack that a SEND with an opaque payload, or a CM REQ, REP or REJ, may have."""
    if not (stack.length_fields and any(each.spec.ends for each in stack.transport_headers)):
        return None
    layout = Layout(stack)
    return layout if layout.is_cm or stack.placed[-1].spec.cls in FIRST_SENDS.values() else None


def parse_overrides(storage: Storage) -> dict[int | None, str | None]:
    """Return the protocol or None for each QP that the user has named. The key None stands for the other QPs."""
    given: Mapping[Any, str] = {} if storage is None else storage if isinstance(storage, Mapping) else {None: storage}
    qp_field = BTH._spec.fields["dest_qp"]
    return {
        None if qp is None else qp_field.raw(qp): None if name == "none" else check_protocol(name)
        for qp, name in given.items()
    }


@dataclass(slots=True, eq=False)
class _Run:
    """Consecutive SENDs of one shape on one flow. Frames are by their numbers."""

    flow: Flow
    # A key of `SHAPES`.
    shape: int
    start: int
    stop: int = _NEVER
    # It is storage from this frame on.
    since: int = _NEVER
    # If it is confirmed by the frame `deadline`, it is storage from `first`, its first well-formed message.
    first: int = _NEVER
    deadline: int = 0
    has_handshake: bool = False
    count: int = 0
    # How many SENDs of no shape have come since its last message.
    misfits: int = 0
    last: Evidence | None = None
    # The protocol for its kind of NVMe queue, and the frame from which that holds.
    queue: str | None = None
    queue_since: int = _NEVER

    @property
    def is_confirmed(self) -> bool:
        return self.since != _NEVER

    @property
    def lacks_queue(self) -> bool:
        return SHAPES[self.shape] is NVME_COMMAND and not self.queue

    def list_spans(self) -> list[tuple[int, int, str]]:
        """Return from which frame, up to which and as what it is storage."""
        change = max(self.since, min(self.queue_since, self.stop))
        before = self.since, change, SHAPES[self.shape].protocol
        return [before, (change, self.stop, self.queue)] if self.queue else [before]


@dataclass(slots=True)
class _History:
    """The confirmed runs of a flow, and then its open run."""

    runs: list[_Run] = field(default_factory=list)
    # By shape: the runs that have ended unconfirmed since the last confirmed one.
    failures: Counter[int] = field(default_factory=Counter)


class _Handshake(NamedTuple):
    number: int
    comm_id: int
    protocol: str | None
    queue: str | None


class Recognizer:
    """Takes the frames of one tap in order, and tells the storage protocol of each."""

    def __init__(self, storage: Storage = None, *, keeps_runs: bool = False) -> None:
        """Set `keeps_runs` if it is to see all the frames before it is asked about any."""
        self.overrides = parse_overrides(storage)
        # No reader is further behind than this many frames.
        self._memory = _NEVER if keeps_runs else 2 * RECOGNITION_FRAMES
        # The number of the last frame that it has been given, counted through all the tap's files.
        self.position = 0
        # The protocols of new SENDs that it `ignores`, by any key of their flow and shapes. Any change empties it.
        self.answers: dict[Hashable, str | None] = {}
        self._flows = OrderedDict[Flow, _History]()
        # The QP of each flow whose last run has not been closed. On any other flow, a SEND of no shape means nothing.
        self.open_qps = OrderedDict[Flow, int]()
        # The latest for each direction, by `Flow` without its scope; and what each REQ asks for, by its ends and ID.
        self._handshakes = OrderedDict[tuple[bytes, bytes, int], _Handshake]()
        self._requests = OrderedDict[tuple[bytes, bytes, int], tuple[str | None, str | None]]()
        self._cm_frames = OrderedDict[int, str]()
        # The runs that have had a tag: by source, destination, protocol, tag, and whether it was in a reply.
        self._tags = OrderedDict[tuple[bytes, bytes, str, int, bool], list[_Run]]()

    @property
    def is_idle(self) -> bool:
        """Whether SENDs of no shape mean nothing to it."""
        return not self.open_qps

    @property
    def has_candidates(self) -> bool:
        """Whether any frame so far has looked like storage."""
        return bool(self._flows or self._cm_frames)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"answers": {}}

    def feed_cm(self, number: int, packet: DecodedPacket, layout: Layout) -> None:
        """Take a REQ, a REP or a REJ."""
        self.answers.clear()
        src, dst, *_ = layout.read_flow(bytes(packet))
        if message := packet.cm_req:
            protocol = self.overrides.get(message.local_qpn, self.overrides.get(None, recognize_request(packet)))
            queue: str | None = find_nvme_queue(packet) if protocol == "nvme" else None
            _remember(self._requests, (src, dst, message.local_comm_id), (protocol, queue))
        else:
            message = packet.cm_rep or packet.cm_rej
            protocol, queue = self._requests.get((dst, src, message.remote_comm_id), (None, None))
        if protocol:
            _remember(self._cm_frames, number, protocol)
        if not isinstance(message, CMReject):
            key, handshake = (dst, src, message.local_qpn), _Handshake(number, message.local_comm_id, protocol, queue)
            # A message that is sent again, or that the capture has twice, begins nothing.
            if self._handshakes.get(key, ())[1:] != handshake[1:]:
                _remember(self._handshakes, key, handshake)

    def ignores(self, flow: Flow, shapes: int) -> bool:
        """Return whether `feed_send` would now do nothing with a SEND that fits these shapes."""
        if run := self._get_open_run(flow):
            return bool(run.shape & shapes) and run.count >= RECOGNITION_MESSAGES and not run.misfits
        return not self._list_possible(flow, shapes) or self._is_overridden(flow)

    def feed_send(self, number: int, packet: DecodedPacket, flow: Flow, shapes: int) -> None:
        """Take the first packet of a SEND.

        Of consecutive SENDs with the same shapes on one flow, with no CM message between them, only the first
        `RECOGNITION_MESSAGES` matter.
        """
        if self.ignores(flow, shapes):
            return
        self.answers.clear()
        run = self._get_open_run(flow)
        if not (run and run.shape & shapes):
            possible = self._list_possible(flow, shapes)
            # One damaged or unknown message does not end a connection.
            if run and not possible:
                run.misfits += 1
                if run.misfits > run.is_confirmed:
                    self._close(run, number)
                return
            best = max(possible, key=lambda shape: (self._is_announced(flow, shape), bool(_examine(shape, packet))))
            run = self._open(flow, best, number)
        run.misfits = 0
        if run.count < RECOGNITION_MESSAGES:
            run.count += 1
            if not run.has_handshake and (found := _examine(run.shape, packet)):
                self._weigh(run, found, number)
            if run.count == RECOGNITION_MESSAGES:
                run.deadline = min(run.deadline, number)

    def is_decided(self, flow: Flow, number: int) -> bool:
        """Return whether no later frame can change the protocol of a flow's frames up to this one."""
        run = self._get_open_run(flow)
        if not run or (run.is_confirmed and not run.lacks_queue):
            return True
        return number < run.first or self.position >= run.deadline

    def get_cm_protocol(self, number: int) -> str | None:
        return self._cm_frames.get(number)

    def list_spans(self, flow: Flow, shapes: int) -> list[tuple[int, int, str]]:
        """Return where a flow's SENDs with these shapes are storage: from which frame, up to which, and as what."""
        if self._is_overridden(flow):
            protocol = self.overrides.get(flow.qp, self.overrides.get(None))
            return [(0, _NEVER, protocol)] if protocol else []
        runs = history.runs if (history := self._flows.get(flow)) else ()
        return [span for run in runs if run.shape & shapes for span in run.list_spans()]

    def _is_overridden(self, flow: Flow) -> bool:
        return flow.qp in self.overrides or None in self.overrides

    def _get_handshake(self, flow: Flow) -> _Handshake | None:
        return self._handshakes.get(flow[:3])

    def _is_open(self, run: _Run) -> bool:
        handshake = self._get_handshake(run.flow)
        return run.stop == _NEVER and not (handshake and handshake.number > run.start)

    def _get_open_run(self, flow: Flow) -> _Run | None:
        history = self._flows.get(flow)
        return history.runs[-1] if history and history.runs and self._is_open(history.runs[-1]) else None

    def _is_announced(self, flow: Flow, shape: int) -> bool:
        handshake = self._get_handshake(flow)
        return bool(handshake and handshake.protocol == SHAPES[shape].protocol)

    def _list_possible(self, flow: Flow, shapes: int) -> list[int]:
        """Return those of a SEND's shapes with which a run may start."""
        if not shapes:
            return []
        failures = (self._flows.get(flow) or _History()).failures
        fitting = (shape for shape in SHAPES if shape & shapes)
        return [shape for shape in fitting if failures[shape] < _MAX_FAILED_RUNS or self._is_announced(flow, shape)]

    def _open(self, flow: Flow, shape: int, number: int) -> _Run:
        history = self._flows.get(flow) or _History()
        _remember(self._flows, flow, history)
        if history.runs and history.runs[-1].stop == _NEVER:
            self._close(history.runs[-1], number)
        while history.runs and history.runs[0].stop < number - self._memory:
            del history.runs[0]
        history.runs.append(run := _Run(flow, shape, number))
        _remember(self.open_qps, flow, flow.qp)
        if self._is_announced(flow, shape):
            run.has_handshake = True
            if run.lacks_queue:
                run.queue, run.queue_since = self._handshakes[flow[:3]].queue, number
            self._confirm(run, number)
        return run

    def _close(self, run: _Run, number: int) -> None:
        # The QP has gone on to other traffic, so its handshake says no more.
        if run.has_handshake and run.misfits > 1 and self._is_open(run):
            del self._handshakes[run.flow[:3]]
        run.stop = number
        self.open_qps.pop(run.flow, None)
        if not run.is_confirmed:
            history = self._flows[run.flow]
            history.failures[history.runs.pop().shape] += 1

    def _weigh(self, run: _Run, found: Evidence, number: int) -> None:
        """Confirm the runs that a message proves."""
        shape, last, run.last = SHAPES[run.shape], run.last, found
        if not last:
            run.first = number
            run.deadline = number + (_COMPLETION_FRAMES if shape is NVME_COMPLETION else RECOGNITION_FRAMES)
        # A resend and a mirror's copy have the same tag.
        elif last.tag != found.tag and last.sqid == found.sqid:
            if last.is_distinctive and found.is_distinctive:
                self._confirm(run, number)
            elif shape is NVME_COMPLETION:
                # With deep queues, the commands of the first completions came before the capture began.
                self._match(run, _ANY_TAG, True, number)
        if found.queue and run.lacks_queue:
            run.queue, run.queue_since = found.queue, run.first if number <= run.deadline else number
        if found.is_reply is not None:
            self._match(run, found.tag, found.is_reply, number)

    def _match(self, run: _Run, tag: int, is_reply: bool, number: int) -> None:
        """Note a run's tag, and confirm it and the runs in the other direction that have had that tag too."""
        src, dst, protocol = run.flow.src, run.flow.dst, SHAPES[run.shape].protocol
        key = src, dst, protocol, tag, is_reply
        waiting = [each for each in self._tags.get(key, ()) if not (each.is_confirmed or each is run)]
        _remember(self._tags, key, [*waiting[-_MAX_RUNS_BY_TAG:], run])
        if others := list(filter(self._is_open, self._tags.get((dst, src, protocol, tag, not is_reply), ()))):
            for each in (run, *others):
                self._confirm(each, number)

    def _confirm(self, run: _Run, number: int) -> None:
        if run.is_confirmed:
            return
        run.since = run.first if number <= run.deadline else number
        if history := self._flows.get(run.flow):
            history.failures.clear()
        if SHAPES[run.shape] is NVME_COMMAND and not run.has_handshake:
            self._match(run, _ANY_TAG, False, number)


def _examine(shape: int, packet: DecodedPacket) -> Evidence | None:
    return SHAPES[shape].examine(packet._with_storage(SHAPES[shape].protocol))


def _remember(table: OrderedDict[K, V], key: K, value: V) -> None:
    """Add an entry as the newest, and forget the oldest if there are too many."""
    table[key] = value
    table.move_to_end(key)
    if len(table) > MAX_RECOGNIZED:
        table.popitem(last=False)
