"""The requester of an RC queue pair: it sends work requests, retransmits them, and completes them in order."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from ibwire.codec.packet import Packet
from ibwire.craft.connection import ATOMIC_BYTES, Request
from ibwire.craft.go_back_n import SendWindow, unwrap_psn
from ibwire.craft.verbs import Completion, QueuePair, Status
from ibwire.errors import EncodeError
from ibwire.headers import AckKind, NakCode, Opcode
from ibwire.headers.extensions import rnr_wait_ns
from ibwire.headers.operations import format_opcode
from ibwire.transport.psn_and_opcodes import OPCODE_INFO, PSN_MODULUS

# As `rnr_retry`, this means for ever.
MAX_RETRIES = 7
_NAK_STATUSES = {
    NakCode.INVALID_REQUEST: Status.REM_INV_REQ_ERR,
    NakCode.REMOTE_ACCESS_ERROR: Status.REM_ACCESS_ERR,
    NakCode.REMOTE_OPERATIONAL_ERROR: Status.REM_OP_ERR,
}


class RequesterOptions(NamedTuple):
    mtu: int
    timeout_ns: int | None
    retry_count: int
    rnr_retry: int
    max_rd_atomic: int


class _RnrWait(NamedTuple):
    """The unwrapped PSN that an RNR NAK refused, and when it may be sent again."""

    psn: int
    until_ns: int


class _WorkRequest:
    """A posted request, which has the unwrapped PSNs from `start` up to `stop`."""

    def __init__(self, request: Request, wr_id: int, start: int) -> None:
        self.request, self.wr_id, self.operation = request, wr_id, request._operation
        self.start, self.stop = start, start + len(request._psns)
        # An ACK cannot complete it: only its own response can.
        self.needs_response = self.operation not in ("SEND", "WRITE")
        self.read_length: int = request[0].reth.dma_length if self.operation == "READ" else 0
        self.data = bytearray()
        self.original: int | None = None

    def complete(self) -> Completion:
        length = ATOMIC_BYTES if self.original is not None else sum(len(each.payload) for each in self.request)
        data = bytes(self.data)
        return Completion(
            self.operation, wr_id=self.wr_id, byte_len=length + len(data), data=data, original=self.original
        )


class Requester:
    def __init__(self, qp: QueuePair, psn: int, options: RequesterOptions) -> None:
        self._qp, self._options, self._window = qp, options, SendWindow(psn)
        self._queue = deque[_WorkRequest]()
        self._ack_deadline_ns: int | None = None
        self._rnr_wait: _RnrWait | None = None
        # Since the last PSN was acknowledged.
        self._retries = self._rnr_retries = 0

    @property
    def deadline_ns(self) -> int | None:
        """When the ACK timer expires or the wait for an RNR NAK ends, whichever comes first."""
        deadlines = self._ack_deadline_ns, self._rnr_wait.until_ns if self._rnr_wait else None
        return min((each for each in deadlines if each is not None), default=None)

    def post(self, request: Request, wr_id: int) -> None:
        psn, due = request._psns.start % PSN_MODULUS, self._window.posted % PSN_MODULUS
        if psn != due:
            raise EncodeError(f"this request has PSN {psn}, not {due}: post each request once, in the order built")
        self._queue.append(_WorkRequest(request, wr_id, self._window.posted))
        self._window.posted = self._queue[-1].stop

    def flush(self) -> None:
        self._qp.completions += [
            Completion(each.operation, Status.WR_FLUSH_ERR, wr_id=each.wr_id) for each in self._queue
        ]
        self._queue.clear()
        self._ack_deadline_ns = self._rnr_wait = None

    def transmit(self, now_ns: int) -> list[Packet]:
        if self._rnr_wait and now_ns >= self._rnr_wait.until_ns:
            self._rnr_wait = None
        if self._ack_deadline_ns is not None and now_ns >= self._ack_deadline_ns:
            self._retry("no response came in time")
        if self._qp.error:
            return []
        packets = list(self._take_packets())
        timeout_ns = self._options.timeout_ns
        if self._ack_deadline_ns is None and timeout_ns is not None and self._window.acked < self._window.next:
            self._ack_deadline_ns = now_ns + timeout_ns
        return packets

    def _take_packets(self) -> Iterator[Packet]:
        window, awaiting_response = self._window, 0
        for work in self._queue:
            awaiting_response += work.needs_response
            if window.next == window.posted or awaiting_response > self._options.max_rd_atomic:
                return
            if self._rnr_wait and work.stop > self._rnr_wait.psn:
                return
            if window.next < work.stop:
                if work.stop - window.acked > PSN_MODULUS // 2:
                    return  # the responder would take these PSNs for duplicates
                *packets, last = work.request.resend(at=window.next - work.start)
                # A retransmission always asks for an ACK, or a last request that did not would never complete.
                is_resend = window.next < window.sent
                window.take(work.stop - window.next)
                yield from (*packets, last.replace({"bth.ack_req": 1}) if is_resend else last)

    def receive(self, packet: Packet, now_ns: int) -> None:
        window, aeth = self._window, packet.aeth
        psn = unwrap_psn(packet.bth.psn, window.acked)
        kind = aeth.kind if aeth else AckKind.ACK
        if not window.acked <= psn < window.sent or kind == AckKind.RESERVED:
            return
        is_ack = packet.bth.opcode == Opcode.RC_ACKNOWLEDGE and kind == AckKind.ACK
        # Any response acknowledges all that comes before it.
        end = psn + is_ack
        while window.acked < end and not self._queue[0].needs_response:
            self._acknowledge(min(end, self._queue[0].stop))
        if kind == AckKind.RNR_NAK:
            self._wait_for_receive(_RnrWait(psn, now_ns + rnr_wait_ns(aeth.code)))
        if window.acked < end:
            # An implied NAK. The responses that are still on their way would each imply it again.
            if not self._retries:
                self._retry("a response is missing")
        elif kind == AckKind.NAK and aeth.code == NakCode.PSN_SEQUENCE_ERROR:
            self._retry("the responder reported a PSN sequence error")
        elif kind == AckKind.NAK:
            self._fail(_NAK_STATUSES.get(aeth.code, Status.BAD_RESP_ERR), f"the responder answered {aeth.summary()}")
        elif kind == AckKind.ACK and not is_ack:
            self._receive_data(packet, psn)

    def _receive_data(self, packet: Packet, psn: int) -> None:
        work, info = self._queue[0], OPCODE_INFO[packet.bth.opcode]
        size = min(self._options.mtu, work.read_length - len(work.data))
        operation = "ATOMIC_ACKNOWLEDGE" if work.request[0].atomiceth else "READ"
        # Past a READ's first PSN, either First or Middle is right: the READ may have been resumed there.
        is_in_place = info.ends == (psn == work.stop - 1) and (info.starts or psn > work.start)
        if work.needs_response and info.operation == operation and is_in_place and len(packet.payload) == size:
            work.data += packet.payload
            work.original = packet["atomicacketh.original_value"]
            self._acknowledge(psn + 1)
        else:
            found = f"{format_opcode(packet.bth.opcode)} with {len(packet.payload)} bytes"
            self._fail(Status.BAD_RESP_ERR, f"{found} does not answer it")

    def _acknowledge(self, end: int) -> None:
        self._window.acknowledge(end)
        self._retries = self._rnr_retries = 0
        self._ack_deadline_ns = None
        if self._rnr_wait and end > self._rnr_wait.psn:
            self._rnr_wait = None
        if end == self._queue[0].stop:
            self._qp.completions.append(self._queue.popleft().complete())

    def _retry(self, cause: str) -> None:
        if self._rnr_wait and self._rnr_wait.psn == self._window.acked:
            return
        if self._retries == self._options.retry_count:
            self._fail(Status.RETRY_EXC_ERR, f"{cause}, after {self._retries} retries")
        else:
            self._retries += 1
            self._window.go_back()
            self._ack_deadline_ns = None

    def _wait_for_receive(self, wait: _RnrWait) -> None:
        """Hold back the refused request and those after it. Earlier ones that lack a response are still resent."""
        is_repeated = self._rnr_wait and self._rnr_wait.psn == wait.psn
        self._rnr_wait = wait
        self._window.next = min(self._window.next, wait.psn)
        if is_repeated or self._window.acked < wait.psn:
            return
        if self._rnr_retries == self._options.rnr_retry != MAX_RETRIES:
            self._fail(Status.RNR_RETRY_EXC_ERR, f"the responder was not ready, after {self._rnr_retries} retries")
        else:
            self._retries, self._rnr_retries = 0, self._rnr_retries + 1
            self._ack_deadline_ns = None

    def _fail(self, status: Status, reason: str) -> None:
        work = self._queue.popleft()
        self._qp.error = f"the {work.operation} with PSN {work.start % PSN_MODULUS} failed: {reason}"
        self._qp.completions.append(Completion(work.operation, status, wr_id=work.wr_id))
