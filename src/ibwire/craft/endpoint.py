"""A reference RC endpoint: one queue pair's requester and responder, without I/O and without a clock of its own."""

from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.packet import Buffer, Packet
from ibwire.craft.connection import MAX_MESSAGE_BYTES, Connection, End, Link, Request
from ibwire.craft.requester import MAX_RETRIES, Requester, RequesterOptions
from ibwire.craft.responder import MAX_RD_ATOMIC, Outcome, Receive, Responder
from ibwire.craft.verbs import Completion, MemoryRegion, QueuePair
from ibwire.errors import EncodeError
from ibwire.headers import BTH, VLAN, Service
from ibwire.headers.operations import format_opcode, get_service
from ibwire.headers.rules import validate
from ibwire.transport.psn_and_opcodes import OPCODE_INFO

_FULL_MEMBER = 0x8000  # in a P_Key
# The findings for which the layers below the transport drop a packet.
_FRAMING_ERRORS = ("version.bad", "length.mismatch", "length.short", "length.long")


class Endpoint:
    """The queue pair `local`, connected to `remote`. Give it packets and the time, and it returns packets to send.

    `connection` builds the requests for `post_send`.
    """

    connection: Connection

    def __init__(
        self,
        local: End,
        remote: End,
        *,
        link: Link | None = None,
        mtu: int = 1024,
        vlan: int | VLAN | None = None,
        traffic_class: int = 0,
        p_key: int = BTH().p_key,
        timeout_ns: int | None = 4096 << 14,
        retry_count: int = MAX_RETRIES,
        rnr_retry: int = MAX_RETRIES,
        min_rnr_timer: int = 12,
        max_rd_atomic: int = 16,
    ) -> None:
        """A `timeout_ns` of None never expires, and an `rnr_retry` of 7 never runs out."""
        _check_range("retry_count", retry_count, 0, MAX_RETRIES)
        _check_range("rnr_retry", rnr_retry, 0, MAX_RETRIES)
        _check_range("min_rnr_timer", min_rnr_timer, 0, 31)
        _check_range("max_rd_atomic", max_rd_atomic, 1, MAX_RD_ATOMIC)
        if timeout_ns is not None and timeout_ns <= 0:
            raise EncodeError(f"timeout_ns must be above 0, or None for no timeout, not {timeout_ns!r}")
        self.connection = Connection(
            local, remote, link=link, mtu=mtu, vlan=vlan, traffic_class=traffic_class, p_key=p_key
        )
        self._options = RequesterOptions(mtu, timeout_ns, retry_count, rnr_retry, max_rd_atomic)
        self._qp, self._now_ns = QueuePair(), 0
        self._requester = Requester(self._qp, local.psn, self._options)
        self._responder = Responder(self._qp, self.connection._template, remote.psn, mtu, min_rnr_timer)
        self._incoming = self.connection.reverse._template.build_packet(BTH().opcode, [])

    @property
    def error(self) -> str | None:
        """Why the queue pair is in the error state, where it ignores all packets. None while it works."""
        return self._qp.error

    @property
    def deadline_ns(self) -> int | None:
        """When `transmit` must next be called, for a timer that is running."""
        return self._requester.deadline_ns

    def reg_mr(self, region: MemoryRegion) -> MemoryRegion:
        """Let the remote end use a memory region, and return it."""
        if region.r_key in self._responder.regions:
            raise EncodeError(f"a memory region has R_Key {region.r_key:#x} already")
        self._responder.regions[region.r_key] = region
        return region

    def dereg_mr(self, region: MemoryRegion) -> None:
        self._responder.regions.pop(region.r_key, None)

    def post_recv(self, length: int, *, wr_id: int = 0) -> None:
        """Post a receive for a SEND of up to `length` bytes, or for a WRITE with immediate."""
        _check_range("length", length, 0, MAX_MESSAGE_BYTES)
        self._responder.receives.append(Receive(wr_id, length))
        self._flush_after_error()

    def post_send(self, request: Request, *, wr_id: int = 0) -> None:
        """Queue the next request that `connection` has built. `transmit` and `receive` return its packets."""
        if not isinstance(request, Request) or request._responder is not self.connection._responder:
            raise EncodeError("post_send takes a request that this endpoint's `connection` has built")
        self._requester.post(request, wr_id)
        self._flush_after_error()

    def poll(self) -> list[Completion]:
        """Return the completions since the last call, of sends and receives alike."""
        completions, self._qp.completions = self._qp.completions, []
        return completions

    def receive(self, packet: Packet | Buffer, now_ns: int | None = None) -> list[Packet]:
        """Take a packet from the wire, and return the packets to send: its responses, then those of `transmit`."""
        self._set_time(now_ns)
        packet, responses = self._decode(packet), list[Packet]()
        if not self._explain_drop(packet):
            if is_response(packet):
                self._requester.receive(packet, self._now_ns)
            else:
                responses += self._respond(packet).responses
        return responses + self.transmit()

    def transmit(self, now_ns: int | None = None) -> list[Packet]:
        """Return the request packets that are due: new ones, and retransmissions. With no time, none has passed."""
        self._set_time(now_ns)
        packets = self._requester.transmit(self._now_ns)
        self._flush_after_error()
        return packets

    def _set_time(self, now_ns: int | None) -> None:
        if now_ns is not None:
            self._now_ns = now_ns

    def _decode(self, packet: Packet | Buffer) -> DecodedPacket:
        """Return a packet as a receiver finds it in its bytes."""
        if not isinstance(packet, Packet | Buffer):
            raise EncodeError(f"a packet must be a Packet or bytes, not {type(packet).__name__}")
        return decode(bytes(packet), self._incoming.link)

    def _explain_drop(self, packet: DecodedPacket) -> str | None:
        return self.error or explain_drop(packet, self._incoming)

    def _respond(self, packet: Packet) -> Outcome:
        outcome = self._responder.receive(packet)
        self._flush_after_error()
        return outcome

    def _flush_after_error(self) -> None:
        if self.error:
            self._requester.flush()
            self._responder.flush()


def is_response(packet: Packet) -> bool:
    info = OPCODE_INFO.get(packet.bth.opcode)
    return bool(info and info.response)


def explain_drop(packet: DecodedPacket, example: Packet) -> str | None:
    """Return why a queue pair that takes packets like `example` drops this one without an answer, if it does."""
    bth, own = packet.bth, example.bth
    if packet.stop:
        return f"it is cut short: {packet.stop}"
    if not bth:
        return "it has no BTH"
    verdicts = {"ICRC": packet.icrc, "VCRC": packet.vcrc, "IPv4 checksum": packet.checksum("ipv4")}
    for name, verdict in verdicts.items():
        if verdict and verdict.status == "bad":
            return f"its {name} is {verdict.value:#x}, not {verdict.expected:#x}"
    for name in ("lrh.slid", "lrh.dlid", "grh.sgid", "grh.dgid", "ipv4.src", "ipv4.dst", "ipv6.src", "ipv6.dst"):
        if (address := example[name]) is not None and packet[name] != address:
            return f"its {name} is {packet[name]}, not {address}"
    if bth.version != own.version:
        return f"its transport version is {bth.version}"
    for problem in validate(packet):
        if problem.code in _FRAMING_ERRORS:
            return f"it is malformed: {problem.code}"
    if bth.dest_qp != own.dest_qp:
        return f"it is for QP {bth.dest_qp:#x}, not {own.dest_qp:#x}"
    if (bth.p_key ^ own.p_key) & ~_FULL_MEMBER or not (bth.p_key | own.p_key) & _FULL_MEMBER:
        return f"its P_Key {bth.p_key:#x} does not match {own.p_key:#x}"
    if get_service(bth.opcode) != Service.RC:
        return f"{format_opcode(bth.opcode)} is not for an RC queue pair"
    return None


def _check_range(name: str, value: int, lowest: int, highest: int) -> None:
    if not isinstance(value, int) or not lowest <= value <= highest:
        raise EncodeError(f"{name} must be {lowest} to {highest}, not {value!r}")
