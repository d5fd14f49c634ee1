"""A request's packets, and every answer that a responder may give to it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple, overload

from ibwire.codec.packet import Buffer, Packet
from ibwire.craft.route import Route
from ibwire.errors import EncodeError
from ibwire.headers import AETH, BTH, RETH, AckKind, AtomicAckETH, AtomicETH, NakCode, Service
from ibwire.headers.syndromes import NO_CREDIT_INFORMATION
from ibwire.transport.segments import MSNS, PARTS, PSNS, opcode_named, segment


class Responder(NamedTuple):
    route: Route
    service: Service
    mtu: int


class Request(Sequence[Packet]):
    """The packets of one message, as a `Connection` made them. Building an answer changes nothing.

    `at` picks one of the request's PSNs, as an index does: a packet, or for a READ a packet of its response.
    """

    def __init__(self, packets: Iterable[Packet], psns: range, msn: int, responder: Responder) -> None:
        self._packets, self._psns, self._msn, self._responder = tuple(packets), psns, msn, responder

    @overload
    def __getitem__(self, index: int) -> Packet: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Packet]: ...
    def __getitem__(self, index: int | slice) -> Packet | Sequence[Packet]:
        return self._packets[index]

    def __len__(self) -> int:
        return len(self._packets)

    def __repr__(self) -> str:
        return f"<Request: {self._operation}, PSN {self._psns[0] % PSNS} to {self._psns[-1] % PSNS}>"

    def ack(self, *, at: int = -1, credit_code: int = NO_CREDIT_INFORMATION) -> Packet:
        """The ACK of a SEND or a WRITE. One of an earlier packet than the last does not count the message yet."""
        if self._operation not in ("SEND", "WRITE"):
            raise EncodeError(f"a {self._operation} is answered by its response(), not by an ACK")
        psn = self._psn(at)
        return self._acknowledge(psn, _syndrome(AckKind.ACK, credit_code), done=psn == self._psns[-1])

    def nak(self, code: int = NakCode.PSN_SEQUENCE_ERROR, *, at: int = 0) -> Packet:
        """The NAK that refuses a packet. That of a sequence error names the packet that did not come."""
        return self._acknowledge(self._psn(at), _syndrome(AckKind.NAK, code), done=False)

    def rnr_nak(self, timer_code: int) -> Packet:
        """No receive is posted. A SEND needs one at its first packet, and a WRITE with immediate at its last."""
        if self._operation != "SEND" and self[-1].immdt is None:
            raise EncodeError(f"this {self._operation} needs no receive, so it gets no RNR NAK")
        psn = self._psns[0 if self._operation == "SEND" else -1]
        return self._acknowledge(psn, _syndrome(AckKind.RNR_NAK, timer_code), done=False)

    def response(self, found: Buffer | int, *, credit_code: int = NO_CREDIT_INFORMATION) -> list[Packet]:
        """The packets that return what was `found` at the address: a READ's bytes, or an atomic's number."""
        route, service, mtu = self._responder
        aeth = AETH(_syndrome(AckKind.ACK, credit_code), self._msn)
        if AtomicETH in self[0]:
            opcode, original = opcode_named(service, "ATOMIC_ACKNOWLEDGE"), AtomicAckETH().replace(original_value=found)
            return [route.packet(opcode, [aeth, original], psn=self._psns[0] % PSNS)]
        if self._operation != "READ":
            raise EncodeError(f"a {self._operation} is answered by its ack(), and has no response")
        length = self[0][RETH].dma_length
        if not isinstance(found, Buffer) or len(data := bytes(found)) != length:
            raise EncodeError(f"the response to this READ must be {length} bytes")
        segments = zip(self._psns, segment(service, "RDMA_READ_RESPONSE", data, mtu), strict=True)
        return [route.packet(opcode, [aeth], payload, psn=psn % PSNS) for psn, (opcode, payload) in segments]

    def resend(self, *, at: int = 0) -> Request:
        """What go-back-N sends again: the packets from `at` on, or a shorter READ for the bytes still wanted."""
        psn = self._psn(at)
        done = psn - self._psns.start
        packets = self._packets[done:]
        if self._operation == "READ":
            reth, skipped = self[0][RETH], done * self._responder.mtu
            rest = RETH(reth.va + skipped, reth.r_key, (reth.dma_length or 0) - skipped)
            packets = (self[0].replace({"bth.psn": psn % PSNS}, reth=rest),)
        return Request(packets, self._psns[done:], self._msn, self._responder)

    @property
    def _operation(self) -> str:
        # Reading the packet's `bth` would encode it.
        headers, _ = self[0]._as_given()
        return next(PARTS[header.opcode].operation for header in headers if isinstance(header, BTH))

    def _psn(self, at: int) -> int:
        if not -len(self._psns) <= at < len(self._psns):
            raise EncodeError(f"at must be an index of this request's {len(self._psns)} PSNs, not {at}")
        return self._psns[at]

    def _acknowledge(self, psn: int, syndrome: int, *, done: bool) -> Packet:
        route, service, _ = self._responder
        aeth = AETH(syndrome, self._msn if done else (self._msn - 1) % MSNS)
        return route.packet(opcode_named(service, "ACKNOWLEDGE"), [aeth], psn=psn % PSNS)


@cache
def _syndrome(kind: AckKind, code: int) -> int:
    """Found by asking the header, which alone knows how the byte is divided."""
    for aeth in map(AETH, range(1 << (AETH._spec.fields["syndrome"].form.bits or 0))):
        if (aeth.kind, aeth.code) == (kind, code):
            return aeth.syndrome
    raise EncodeError(f"{code!r} is not a code that an AETH can carry")
