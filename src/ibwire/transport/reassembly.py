"""Packets to messages: sorting them into flows, pairing responses with requests, and bounding what is held."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator

from ibwire.capture.frames import Frame
from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.packet import Packet
from ibwire.headers import Service
from ibwire.transport.draft import Draft
from ibwire.transport.flow import Flow, Key
from ibwire.transport.message import Message
from ibwire.transport.psn_and_opcodes import OPCODE_INFO

_FLOWS_REMEMBERED = 1 << 14


def reassemble(
    packets: Iterable[Packet | Frame], *, check_icrc: bool = True, max_bytes: int = 1 << 28
) -> Iterator[Message]:
    """The RC, UC, UD and XRC messages in some packets or frames, each once however often it was sent.

    A message comes as soon as all its packets have been seen. One that lacks some waits for a resend until the
    input ends, or until about `max_bytes` are held and it has waited longest. A packet with a bad ICRC is
    dropped, as a receiver would drop it, unless `check_icrc` is false.
    """
    reassembler = Reassembler()
    for item in packets:
        packet, frame = received(item), item.number if isinstance(item, Frame) else None
        if packet.bth and packet.bth.opcode in OPCODE_INFO and not (check_icrc and packet.icrc.status == "bad"):
            yield from reassembler.feed(packet, frame)
            yield from reassembler.shrink(max_bytes)
    yield from reassembler.shrink(0)


def received(item: Packet | Frame) -> DecodedPacket:
    """A built packet has its lengths and CRCs only once it has been encoded."""
    packet = item.packet if isinstance(item, Frame) else item
    if not isinstance(packet, Packet):
        raise TypeError(f"expected ibwire's packets or frames, not {type(packet).__name__}; see from_scapy")
    return packet if isinstance(packet, DecodedPacket) else decode(bytes(packet), packet.link)


def _addresses(packet: DecodedPacket) -> tuple[str | int, str | int]:
    for header in reversed(packet.headers[: len(packet.headers) - len(packet._stack.upper_headers)]):
        if ends := header._spec.ends:
            return getattr(header, ends[0]), getattr(header, ends[1])
    return "", ""


class Reassembler:
    """What `reassemble` holds, for callers that are handed one packet at a time."""

    def __init__(self, max_flows: int = _FLOWS_REMEMBERED) -> None:
        self._max_flows = max_flows
        # Both have the least recently used first.
        self._flows: OrderedDict[Key, Flow] = OrderedDict()
        self._open: OrderedDict[Draft, tuple[Flow, int]] = OrderedDict()
        self._held = 0
        # The flows whose requester's QP is not known yet, by their addresses.
        self._unpaired: dict[tuple[str | int, str | int], set[Flow]] = {}

    def feed(self, packet: DecodedPacket, frame: int | None) -> Iterator[Message]:
        bth = packet.bth
        part, key = OPCODE_INFO[bth.opcode], Key(*_addresses(packet), bth.dest_qp)
        if part.service is Service.UD:
            # Nobody checks a datagram's PSN, so one that repeats is no duplicate.
            yield Draft(part, bth.psn, packet, frame).message(**key._asdict())
            return
        flow = self._answered(key, bth.psn) if part.response else self._flow(key)
        if part.service is Service.UC:
            self._unlist(flow)  # no response is ever to it
        if part.operation == "ACKNOWLEDGE" or (psn := flow.place(bth.psn)) is None:
            return
        draft, swallowed = flow.add(Draft(part, psn, packet, frame))
        for each in (draft, *swallowed):
            self._release(each)
        if draft.operation == "ATOMIC_ACKNOWLEDGE":
            flow.drafts.remove(draft)  # without its request, it is of no known operation
        elif draft.whole:
            yield flow.close(draft)
        else:
            self._open[draft] = flow, draft.weight
            self._held += draft.weight

    def shrink(self, max_bytes: int) -> Iterator[Message]:
        """Give up on whatever has waited longest, until the rest fits."""
        while self._open and self._held > max_bytes:
            draft, (flow, _) = next(iter(self._open.items()))
            self._release(draft)
            yield flow.close(draft)
        while len(self._flows) > self._max_flows:
            _, flow = self._flows.popitem(last=False)
            self._unlist(flow)
            for draft in flow.drafts.copy():
                self._release(draft)
                yield flow.close(draft)

    def _release(self, draft: Draft) -> None:
        if entry := self._open.pop(draft, None):
            self._held -= entry[1]

    def _flow(self, key: Key) -> Flow:
        if key not in self._flows:
            flow = self._flows[key] = Flow(key)
            if flow.src_qp is None:
                self._unpaired.setdefault((key.src, key.dst), set()).add(flow)
        self._flows.move_to_end(key)
        return self._flows[key]

    def _answered(self, response: Key, psn: int) -> Flow:
        """The flow of the requests that a response is to. Its PSN tells, unless two flows have used that."""
        responder, requester, qp, _ = response
        back = self._flow(response)
        if back.src_qp is None:
            candidates = [flow for flow in self._unpaired.get((requester, responder), ()) if flow.has_used(psn)]
            if len(candidates) != 1:
                return self._flow(Key(requester, responder, None, qp))
            back.src_qp = candidates[0].key.dest_qp
            self._unlist(back)
        flow = self._flow(Key(requester, responder, back.src_qp))
        if flow.src_qp is None:
            flow.src_qp = qp
            self._unlist(flow)
        return flow

    def _unlist(self, flow: Flow) -> None:
        addresses = flow.key.src, flow.key.dst
        if flows := self._unpaired.get(addresses):
            flows.discard(flow)
            if not flows:
                del self._unpaired[addresses]
