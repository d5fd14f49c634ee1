"""The responder of an RC queue pair: it validates each request packet, executes it once, and answers it."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ibwire.codec.packet import Packet
from ibwire.craft.connection import ATOMIC_BYTES, MAX_MESSAGE_BYTES, PacketTemplate, encode_syndrome
from ibwire.craft.go_back_n import Arrival, ReceiveWindow, unwrap_psn
from ibwire.craft.verbs import Access, Completion, MemoryRegion, QueuePair, Status
from ibwire.headers import AETH, AckKind, AtomicAckETH, NakCode, Opcode, Service
from ibwire.headers.extensions import NO_CREDIT_INFORMATION
from ibwire.headers.operations import OPERATIONS, OpcodeInfo, format_opcode
from ibwire.transport.psn_and_opcodes import MSN_MODULUS, OPCODE_INFO, PSN_MODULUS, segment_message

# The most READs and atomics that a CM handshake can allow a requester to have outstanding.
MAX_RD_ATOMIC = 255
_WHOLE_REGION = 1  # a FLUSH's selectivity
REQUIRED_ACCESS = {
    "WRITE": Access.REMOTE_WRITE,
    "READ": Access.REMOTE_READ,
    "COMPARE_SWAP": Access.REMOTE_ATOMIC,
    "FETCH_ADD": Access.REMOTE_ATOMIC,
    "ATOMIC_WRITE": Access.REMOTE_WRITE,
    "FLUSH": Access.FLUSH,
}


class Fault(NamedTuple):
    """Why a request is refused, the code of its NAK, and the status of a receive that it has begun to fill."""

    reason: str
    code: NakCode = NakCode.INVALID_REQUEST
    status: Status = Status.REM_INV_REQ_ERR


class Outcome(NamedTuple):
    """What became of one request packet. `psn` is unwrapped. The NAK of a refused packet names its first fault."""

    kind: Arrival | Literal["not ready", "refused"]
    psn: int
    responses: Sequence[Packet] = ()
    faults: Sequence[Fault] = ()
    # The region and the addresses that it stored to.
    stored: tuple[MemoryRegion, range] | None = None


class Receive(NamedTuple):
    wr_id: int
    length: int


@dataclass
class _Message:
    """A request message, as far as it has arrived. Only a SEND keeps its `data`."""

    operation: str
    va: int = 0
    r_key: int = 0
    length: int = 0
    received: int = 0
    data: bytearray = field(default_factory=bytearray)

    @classmethod
    def start(cls, packet: Packet, operation: str) -> "_Message":
        if reth := packet.reth:
            return cls(operation, reth.va, reth.r_key, reth.dma_length)
        if atomic := packet.atomiceth:
            return cls(operation, atomic.va, atomic.r_key, ATOMIC_BYTES)
        return cls(operation)


class Responder:
    def __init__(self, qp: QueuePair, template: PacketTemplate, psn: int, mtu: int, min_rnr_timer: int) -> None:
        self._qp, self._template, self.mtu = qp, template, mtu
        self._rnr_syndrome = encode_syndrome(AckKind.RNR_NAK, min_rnr_timer)
        self.window, self.msn = ReceiveWindow(psn), 0
        self.regions: dict[int, MemoryRegion] = {}
        self.receives = deque[Receive]()
        self._message: _Message | None = None
        self._stored: tuple[MemoryRegion, range] | None = None
        # The PSN and response of recent requests that must not be executed again.
        self._saved = deque[tuple[int, Packet]](maxlen=MAX_RD_ATOMIC)

    def receive(self, packet: Packet) -> Outcome:
        psn = unwrap_psn(packet.bth.psn, self.window.expected)
        match arrival := self.window.classify(psn):
            case "expected":
                return self._receive_expected(packet, psn)
            case "duplicate":
                return self._receive_duplicate(packet, psn)
            case "gap":
                syndrome = encode_syndrome(AckKind.NAK, NakCode.PSN_SEQUENCE_ERROR)
                return Outcome(arrival, psn, [self._build_ack(self.window.expected, syndrome)])
        return Outcome(arrival, psn)

    def flush(self) -> None:
        self._qp.completions += [Completion("RECV", Status.WR_FLUSH_ERR, wr_id=each.wr_id) for each in self.receives]
        self.receives.clear()

    def _receive_expected(self, packet: Packet, psn: int) -> Outcome:
        info = OPCODE_INFO.get(packet.bth.opcode)
        if not info:
            return self._refuse(psn, [Fault(f"{format_opcode(packet.bth.opcode)} is reserved")])
        if fault := self._check_sequence(packet, info):
            return self._refuse(psn, [fault])
        if (info.operation == "SEND" or packet.immdt) and not self.receives:
            # The requester will come back to this PSN, so the packets behind it need no NAK of their own.
            self.window.has_sent_nak = True
            return Outcome("not ready", psn, [self._build_ack(psn, self._rnr_syndrome)])
        message = self._message or _Message.start(packet, info.operation)
        if faults := [*self._check_lengths(packet, info, message), *self._check_keys(packet, message)]:
            return self._refuse(psn, faults)
        self._message = None if info.ends else message
        self.msn += info.ends
        self._stored = None
        responses = self._execute(packet, psn, message)
        self.window.accept(len(responses) or 1)
        if info.ends and (info.operation == "SEND" or packet.immdt):
            self._complete_receive(packet, message)
        if packet.bth.ack_req and not responses:
            responses = [self._build_ack(psn)]
        return Outcome("expected", psn, responses, stored=self._stored)

    def _receive_duplicate(self, packet: Packet, psn: int) -> Outcome:
        """Acknowledge a SEND or a WRITE again, execute a READ again, and repeat the saved response to the rest."""
        info, responses = OPCODE_INFO.get(packet.bth.opcode), []
        if info and info.operation in ("SEND", "WRITE"):
            responses = [self._build_ack(self.window.expected - 1)] * packet.bth.ack_req
        elif info and info.operation == "READ":
            message = _Message.start(packet, info.operation)
            # A duplicate may not claim PSNs that are still to come.
            if message.length <= (self.window.expected - psn) * self.mtu:
                if faults := list(self._check_keys(packet, message)):
                    return self._refuse(psn, faults)
                responses = self._execute(packet, psn, message)
        elif info:
            responses = [response for saved_psn, response in self._saved if saved_psn == psn]
        return Outcome("duplicate", psn, responses)

    def _refuse(self, psn: int, faults: Sequence[Fault]) -> Outcome:
        reason, code, status = faults[0]
        self._qp.error = f"the request with PSN {psn % PSN_MODULUS} was refused: {reason}"
        if status is Status.LOC_LEN_ERR or (self._message and self._message.operation == "SEND"):
            self._qp.completions.append(Completion("RECV", status, wr_id=self.receives.popleft().wr_id))
        return Outcome("refused", psn, [self._build_ack(psn, encode_syndrome(AckKind.NAK, code))], faults)

    # Validation

    def _check_sequence(self, packet: Packet, info: OpcodeInfo) -> Fault | None:
        if self._message and (info.starts or info.operation != self._message.operation):
            return Fault(f"{format_opcode(packet.bth.opcode)} came before the end of a {self._message.operation}")
        if not self._message and not info.starts:
            return Fault(f"{format_opcode(packet.bth.opcode)} came without a First packet")
        return None

    def _check_lengths(self, packet: Packet, info: OpcodeInfo, message: _Message) -> Iterator[Fault]:
        size = len(packet.payload)
        total = message.received + size
        fits_mtu = size <= self.mtu if info.ends else size == self.mtu
        if not fits_mtu or size not in OPERATIONS[packet.bth.opcode].payload.sizes:
            yield Fault(f"{format_opcode(packet.bth.opcode)} cannot carry {size} bytes at an MTU of {self.mtu}")
        if not len(packet.pad) == packet.bth.pad_count == -size % 4:
            yield Fault(f"a pad count of {packet.bth.pad_count} does not round {size} bytes up to a multiple of 4")
        if info.operation == "SEND" and total > (room := self.receives[0].length):
            yield Fault(f"the SEND is longer than its receive of {room} bytes", status=Status.LOC_LEN_ERR)
        is_as_declared = total == message.length if info.ends else total < message.length
        if info.operation in ("WRITE", "ATOMIC_WRITE") and not is_as_declared:
            yield Fault(f"the RETH declares {message.length} bytes, and this packet brings the message to {total}")
        if info.operation != "FLUSH" and message.length > MAX_MESSAGE_BYTES:
            yield Fault(f"a message cannot have {message.length} bytes")
        if (packet.atomiceth or info.operation == "ATOMIC_WRITE") and message.va % ATOMIC_BYTES:
            yield Fault(f"the atomic's address {message.va:#x} is not a multiple of {ATOMIC_BYTES}")

    def _check_keys(self, packet: Packet, message: _Message) -> Iterator[Fault]:
        def deny(reason: str) -> Fault:
            return Fault(reason, NakCode.REMOTE_ACCESS_ERROR, Status.REM_ACCESS_ERR)

        if packet.ieth and not ((revoked := self.regions.get(packet.ieth.r_key)) and revoked.can_invalidate):
            yield deny(f"R_Key {packet.ieth.r_key:#x} cannot be invalidated")
        is_whole_region = packet.feth and packet.feth.selectivity == _WHOLE_REGION
        # A request for no bytes needs no valid key or address.
        if not (message.length or is_whole_region):
            return
        access = REQUIRED_ACCESS[message.operation]
        if not (region := self.regions.get(message.r_key)):
            yield deny(f"no memory region has R_Key {message.r_key:#x}")
        elif access not in region.access:
            yield deny(f"the memory region does not allow {access.name}")
        elif not (is_whole_region or region._contains(message.va, message.length)):
            yield deny(f"{message.length} bytes at {message.va:#x} are not inside the memory region")

    # Execution

    def _execute(self, packet: Packet, psn: int, message: _Message) -> list[Packet]:
        """Execute a valid packet, and return its responses other than an ACK."""
        payload, va = packet.payload, message.va + message.received
        message.received += len(payload)
        if message.operation == "SEND":
            message.data += payload
        elif payload:
            self._store(self.regions[message.r_key], va, payload)
        if message.operation in ("SEND", "WRITE"):
            return []
        if message.operation == "READ":
            data = self.regions[message.r_key].read(va, message.length) if message.length else b""
            return self._build_read_responses(psn, data)
        if packet.atomiceth:
            headers = [self._build_aeth(), AtomicAckETH(self._execute_atomic(packet, message))]
            response = self._template.build_packet(Opcode.RC_ATOMIC_ACKNOWLEDGE, headers, psn=psn % PSN_MODULUS)
        else:
            (response,) = self._build_read_responses(psn, b"")
        self._saved.append((psn, response))
        return [response]

    def _execute_atomic(self, packet: Packet, message: _Message) -> int:
        """Execute a fetch-and-add or a compare-and-swap, and return the original value."""
        atomic, region = packet.atomiceth, self.regions[message.r_key]
        original = int.from_bytes(region.read(message.va, ATOMIC_BYTES), region.byte_order)
        if message.operation == "FETCH_ADD":
            value = (original + atomic.swap_add) % (1 << 64)
        else:
            value = atomic.swap_add if original == atomic.compare else original
        self._store(region, message.va, value.to_bytes(ATOMIC_BYTES, region.byte_order))
        return original

    def _store(self, region: MemoryRegion, va: int, data: bytes) -> None:
        region.write(va, data)
        self._stored = region, range(va, va + len(data))

    def _complete_receive(self, packet: Packet, message: _Message) -> None:
        if packet.ieth:
            del self.regions[packet.ieth.r_key]
        completion = Completion(
            "RECV" if message.operation == "SEND" else "RECV_RDMA_WITH_IMM",
            wr_id=self.receives.popleft().wr_id,
            byte_len=message.received,
            data=bytes(message.data),
            immediate=packet["immdt.value"],
            invalidated_r_key=packet["ieth.r_key"],
        )
        self._qp.completions.append(completion)

    # Responses

    def _build_aeth(self, syndrome: int = NO_CREDIT_INFORMATION) -> AETH:
        return AETH(syndrome, self.msn % MSN_MODULUS)

    def _build_ack(self, psn: int, syndrome: int = NO_CREDIT_INFORMATION) -> Packet:
        return self._template.build_packet(Opcode.RC_ACKNOWLEDGE, [self._build_aeth(syndrome)], psn=psn % PSN_MODULUS)

    def _build_read_responses(self, first_psn: int, data: bytes) -> list[Packet]:
        segments = segment_message(Service.RC, "RDMA_READ_RESPONSE", data, self.mtu)
        return [
            self._template.build_packet(opcode, [self._build_aeth()], part, psn=psn % PSN_MODULUS)
            for psn, (opcode, part) in enumerate(segments, first_psn)
        ]
