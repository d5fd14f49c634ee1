"""A scoreboard for an RC responder: it accepts each legal response, and explains an illegal one."""

import heapq
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from ibwire.codec.packet import Buffer, Packet
from ibwire.craft.endpoint import Endpoint, explain_drop, is_response
from ibwire.craft.go_back_n import unwrap_psn
from ibwire.craft.responder import Outcome
from ibwire.craft.verbs import MemoryRegion
from ibwire.errors import ConformanceError
from ibwire.headers import BTH, AckKind, NakCode, Opcode
from ibwire.headers.extensions import format_syndrome
from ibwire.headers.operations import format_opcode
from ibwire.transport.psn_and_opcodes import MSN_MODULUS, OPCODE_INFO, PSN_MODULUS

# Linux answers a READ that is resumed part-way as if the first response went on.
_RESUMED = {
    Opcode.RC_RDMA_READ_RESPONSE_FIRST: Opcode.RC_RDMA_READ_RESPONSE_MIDDLE,
    Opcode.RC_RDMA_READ_RESPONSE_ONLY: Opcode.RC_RDMA_READ_RESPONSE_LAST,
}
_Kind = Literal["ACK", "RNR NAK", "sequence NAK", "fatal NAK", "data"]
_REQUESTS_TO_RESEND: tuple[_Kind, ...] = ("sequence NAK", "RNR NAK")


@dataclass(eq=False)
class _Due:
    """A response that the device owes, or may send. PSNs are unwrapped."""

    kind: _Kind
    psn: int
    request: Packet
    outcome: Outcome
    # The model's expected PSN after the request. A response at or past it shows that the device has moved on.
    horizon: int
    is_required: bool = True
    # The model's own response, for data.
    packet: Packet | None = None
    # The packet before it in the same response.
    previous: "_Due | None" = None
    # What later requests stored where this READ response reads. Without a fence, the READ may see that.
    later_payloads: list[bytes] = field(default_factory=list)

    def __lt__(self, other: "_Due") -> bool:
        return self.psn < other.psn

    def __str__(self) -> str:
        name = format_opcode(self.packet.bth.opcode) if self.packet else self.kind
        cause = f"{format_opcode(self.request.bth.opcode)} with PSN {self.request.bth.psn}"
        why = {
            "duplicate": "is a duplicate",
            "gap": "is past a missing PSN",
            "not ready": "found no receive",
            "refused": f"is invalid: {'; '.join(fault.reason for fault in self.outcome.faults)}",
        }.get(self.outcome.kind)
        return f"{name} of PSN {self.psn % PSN_MODULUS}, for {cause}" + (f", which {why}" if why else "")


class Scoreboard:
    """Checks a device's responses against `model`, an endpoint with the device's addresses, memory and receives.

    Show it each packet that reaches the device and each that leaves it, in order. Responses may lag behind requests.
    """

    model: Endpoint

    def __init__(self, model: Endpoint) -> None:
        self.model, self._responder = model, model._responder
        self._outgoing = model.connection._template.build_packet(BTH().opcode, [])
        self._due = defaultdict[tuple[_Kind, int], list[_Due]](list)
        # Of those: the ACKs as a heap, the data for new requests in order, and all data by the request.
        self._acks: list[_Due] = []
        self._new_data = deque[_Due]()
        self._data_by_request: list[list[_Due]] = []
        # The device has acknowledged the PSNs below this.
        self._acknowledged = self._responder.window.expected
        self._first_msn, self._may_nak_after_rnr = self._responder.msn, False
        # The last PSN of each message, and the first PSN of the READs and atomics that the device must remember.
        self._message_ends: list[int] = []
        self._remembered = deque[int](maxlen=model._options.max_rd_atomic)
        self._last_drop = ""

    def request(self, packet: Packet | Buffer) -> None:
        """Record a packet that reached the device, and let the model execute it. It may be invalid."""
        packet = self.model._decode(packet)
        if reason := self.model._explain_drop(packet):
            self._last_drop = f"The last request had to be dropped: {reason}"
            return
        if is_response(packet):
            return
        self._last_drop, msn = "", self._responder.msn
        outcome = self.model._respond(packet)
        if self._responder.msn != msn:
            self._message_ends.append(self._responder.window.expected - 1)
        self._relax(outcome)
        self._add_due(packet, outcome)

    def response(self, packet: Packet | Buffer) -> None:
        """Check a packet that the device sent, and raise ConformanceError if it is illegal.

        CNPs, the device's own requests and frames without a BTH are ignored.
        """
        packet = self.model._decode(packet)
        if packet.bth is None and not packet.stop:
            return
        if packet.bth and packet.bth.opcode in (Opcode.CNP, Opcode.NATIVE_CNP):
            return
        if reason := explain_drop(packet, self._outgoing) or self._explain_illegal(packet):
            name = " ".join(each.summary() for each in (packet.bth, packet.aeth) if each) or "a frame"
            raise ConformanceError(f"{name}: {reason}")

    def finish(self) -> None:
        """Raise ConformanceError if the device, now idle, still owes a response. More requests may follow."""
        if missing := list(self._list_required()):
            more = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
            raise ConformanceError(f"no {missing[0]}{more}")
        for key in [key for key in self._due if key[0] != "fatal NAK"]:
            del self._due[key]
        self._data_by_request.clear()

    def _list_required(self) -> Iterator[_Due]:
        return (due for dues in self._due.values() for due in dues if due.is_required)

    def _is_possible(self, due: _Due) -> bool:
        return due.is_required or self._acknowledged <= due.horizon

    # Requests

    def _relax(self, outcome: Outcome) -> None:
        """Allow for what a request changes about the responses that have not left the device yet."""
        self._data_by_request = [each for each in self._data_by_request if self._is_possible(each[-1])]
        if outcome.kind == "duplicate":
            # The requester has gone back, so the device may abandon these.
            for dues in self._data_by_request:
                for due in dues[max(0, outcome.psn - dues[0].psn) :]:
                    due.is_required = False
        elif outcome.kind == "expected":
            for kind in _REQUESTS_TO_RESEND:
                for due in self._due.get((kind, outcome.psn), ()):
                    due.is_required = False
            if outcome.stored:
                for dues in self._data_by_request:
                    self._note_later_payloads(dues, *outcome.stored)

    def _note_later_payloads(self, dues: list[_Due], region: MemoryRegion, stored: range) -> None:
        """Let those packets of a READ's response that overlap a store carry the new bytes."""
        reth, mtu = dues[0].request.reth, self._responder.mtu
        if not reth or not region._contains(reth.va, reth.dma_length):
            return
        first, stop = (stored.start - reth.va) // mtu, (stored.stop - 1 - reth.va) // mtu + 1
        for due in dues[max(0, first) : max(0, stop)]:
            if due.packet:
                due.later_payloads.append(region.read(reth.va + (due.psn - dues[0].psn) * mtu, len(due.packet.payload)))

    def _add_due(self, packet: Packet, outcome: Outcome) -> None:
        expected = self._responder.window.expected

        def add(kind: _Kind, psn: int, is_required: bool = True) -> _Due:
            self._due[kind, psn].append(due := _Due(kind, psn, packet, outcome, expected, is_required))
            return due

        if outcome.kind == "gap":
            add("sequence NAK", expected)
        elif outcome.kind == "not ready":
            add("RNR NAK", expected)
        elif outcome.kind == "discarded":
            # After an RNR NAK, Linux also sends a sequence NAK.
            if self._may_nak_after_rnr:
                add("sequence NAK", expected, is_required=False)
        elif outcome.kind == "refused":
            add("fatal NAK", outcome.psn)
        elif outcome.responses and outcome.responses[0].bth.opcode == Opcode.RC_ACKNOWLEDGE:
            heapq.heappush(self._acks, add("ACK", outcome.psn))
        elif outcome.responses:
            if outcome.kind == "expected":
                self._remembered.append(outcome.psn)
            is_remembered = bool(self._remembered) and outcome.psn >= self._remembered[0]
            dues = [add("data", outcome.psn + offset, is_remembered) for offset in range(len(outcome.responses))]
            for due, response, previous in zip(dues, outcome.responses, [None, *dues], strict=False):
                due.packet, due.previous = response, previous
            self._data_by_request.append(dues)
            if outcome.kind == "expected":
                self._new_data += dues
        if outcome.kind != "duplicate":
            self._may_nak_after_rnr = outcome.kind == "not ready"

    # Responses

    def _explain_illegal(self, packet: Packet) -> str | None:
        """Return why a response is illegal. If it is legal, strike off what it answers."""
        if packet.bth.opcode not in OPCODE_INFO:
            return "the opcode is reserved"
        if not is_response(packet):
            return None
        kind, psn = _classify(packet), unwrap_psn(packet.bth.psn, self._responder.window.expected)
        if reason := _explain_malformed(packet, kind):
            return reason
        # Each response acknowledges what comes before it.
        end = psn + (kind == "ACK")
        if kind == "ACK":
            if end > self._responder.window.expected:
                return f"it acknowledges a PSN that was not executed. {self._describe_due()}"
            reason = self._explain_order(end, None)
        else:
            reason = self._match(packet, kind, psn)
        if reason := reason or self._explain_msn(packet, kind, psn):
            return reason
        self._acknowledged = max(self._acknowledged, end)
        while self._acks and self._acks[0].psn < end:
            self._strike_off(heapq.heappop(self._acks))
        return None

    def _match(self, packet: Packet, kind: _Kind, psn: int) -> str | None:
        """Strike off the due response that this one is, or return why there is none."""
        candidates = list(filter(self._is_possible, self._due.get((kind, psn), ())))
        candidates.sort(key=lambda each: not each.is_required)
        reasons = [_explain_difference(packet, each) or self._explain_order(psn, each) for each in candidates]
        if None not in reasons:
            return reasons[0] if reasons else f"no such response is due. {self._describe_due()}"
        match = candidates[reasons.index(None)]
        # A response that fits a request and its duplicate may belong to either. Adapters repeat a fatal NAK.
        if (kind == "data" and len(candidates) > 1) or kind == "fatal NAK":
            match.is_required = False
        else:
            self._strike_off(match)
        return None

    def _strike_off(self, due: _Due) -> None:
        due.is_required, due.previous = False, None
        self._due[key := (due.kind, due.psn)].remove(due)
        if not self._due[key]:
            del self._due[key]

    def _explain_order(self, end: int, match: _Due | None) -> str | None:
        """Return which READ or atomic response is overtaken by one that acknowledges the PSNs below `end`."""
        while self._new_data and not self._new_data[0].is_required:
            self._new_data.popleft()
        for due in (self._new_data[0] if self._new_data else None, match and match.previous):
            if due and due.is_required and due.psn < end:
                return f"it comes before the {due}"
        return None

    def _explain_msn(self, packet: Packet, kind: _Kind, psn: int) -> str | None:
        """The MSN counts at least the messages up to the PSN, and at most those that have arrived.

        A READ may be counted at its first response or only at its last.
        """
        if not packet.aeth:
            return None
        last_executed = psn if kind in ("ACK", "data") else psn - 1
        lowest, highest = self._first_msn + bisect_right(self._message_ends, last_executed), self._responder.msn
        if (packet.aeth.msn - lowest) % MSN_MODULUS <= highest - lowest:
            return None
        allowed = " to ".join(str(each % MSN_MODULUS) for each in sorted({lowest, highest}))
        return f"its MSN must be {allowed}, the number of messages completed"

    def _describe_due(self) -> str:
        if due := next(self._list_required(), None):
            return f"Due is the {due}"
        return self._last_drop or f"The expected PSN is {self._responder.window.expected % PSN_MODULUS}"


def _classify(response: Packet) -> _Kind:
    if response.bth.opcode != Opcode.RC_ACKNOWLEDGE:
        return "data"
    if response.aeth.kind == AckKind.NAK:
        return "sequence NAK" if response.aeth.code == NakCode.PSN_SEQUENCE_ERROR else "fatal NAK"
    return "RNR NAK" if response.aeth.kind == AckKind.RNR_NAK else "ACK"


def _explain_malformed(response: Packet, kind: _Kind) -> str | None:
    aeth = response.aeth
    if aeth and (aeth.reserved_bit or aeth.kind == AckKind.RESERVED):
        return f"syndrome {aeth.syndrome:#04x} is reserved"
    if kind == "data" and aeth and aeth.kind != AckKind.ACK:
        return "only an Acknowledge packet can carry a NAK"
    if kind != "data" and (response.payload or response.pad):
        return "an Acknowledge packet has no payload"
    if (len(response.payload) + len(response.pad)) % 4:
        return "its payload is not padded to a multiple of 4 bytes"
    return None


def _explain_difference(response: Packet, due: _Due) -> str | None:
    """Return how a response of the right kind and PSN differs from the one that is due, if it does."""
    if due.kind == "fatal NAK" and response.aeth.code not in [fault.code for fault in due.outcome.faults]:
        reason, code, _ = due.outcome.faults[0]
        return f"it must be '{format_syndrome(AckKind.NAK, code)}', since {reason}"
    if not (model := due.packet):
        return None
    is_resumed = due.outcome.kind == "duplicate" and response.bth.opcode == _RESUMED.get(model.bth.opcode)
    if response.bth.opcode != model.bth.opcode and not (is_resumed and model.payload):
        return f"due is the {due}"
    if (found := response["atomicacketh.original_value"]) != (original := model["atomicacketh.original_value"]):
        return f"its original value is {found:#x}, not {original:#x}. It is the {due}"
    if len(response.payload) != len(model.payload):
        return f"it has {len(response.payload)} bytes, not {len(model.payload)}"
    if response.payload != model.payload:
        for offset, (byte, *allowed) in enumerate(
            zip(response.payload, model.payload, *due.later_payloads, strict=True)
        ):
            if byte not in allowed:
                return f"byte {offset} of its payload is {byte:#04x}, but memory holds {allowed[0]:#04x}"
    return None
