"""The packets of a connection between two queue pairs: requests, and the responses to them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import KW_ONLY, dataclass
from functools import cache
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any, Literal, NamedTuple, overload

from ibwire.codec.packet import Buffer, Header, Packet
from ibwire.errors import EncodeError
from ibwire.headers import (
    AETH,
    BTH,
    CNP,
    DETH,
    FETH,
    GRH,
    IETH,
    LRH,
    RETH,
    UDP,
    VLAN,
    XRCETH,
    AckKind,
    AtomicAckETH,
    AtomicETH,
    Ethernet,
    ImmDt,
    IPv4,
    IPv6,
    NakCode,
    Opcode,
    Service,
)
from ibwire.headers.extensions import NO_CREDIT_INFORMATION
from ibwire.headers.operations import MTUS, OPERATIONS, list_extension_headers
from ibwire.transport.psn_and_opcodes import (
    MSN_MODULUS,
    PSN_MODULUS,
    SUPPORTED_SERVICES,
    count_packets,
    find_opcode,
    segment_message,
)

Link = Literal["roce-v2", "roce-v1", "infiniband"]

MAX_MESSAGE_BYTES = 1 << 31
ATOMIC_BYTES = 8


@dataclass(frozen=True)
class End:
    """One end of a connection: a queue pair at an IP address, a GID or a LID.

    `psn` is the PSN of its first request. `mac` is for RoCE, and `lid` for an InfiniBand end whose address is a
    GID. Both have defaults.
    """

    address: str | int
    qpn: int
    _: KW_ONLY
    psn: int = 0
    mac: str | None = None
    lid: int | None = None

    def __post_init__(self) -> None:
        BTH(dest_qp=self.qpn, psn=self.psn)  # raises unless they fit


@dataclass(frozen=True)
class PacketTemplate:
    """What all packets in one direction share: the headers before the BTH, and the BTH's constant fields."""

    headers: tuple[Header, ...]
    bth: BTH

    def build_packet(self, opcode: int, available: list[Header], payload: bytes = b"", **bth: int) -> Packet:
        """Build a packet, taking from `available` the extension headers that the opcode requires."""
        by_class = {type(header): header for header in available}
        required = [by_class.get(cls) or cls() for cls in list_extension_headers(opcode)]
        return Packet([*self.headers, self.bth.replace(opcode=opcode, **bth), *required], payload)


class _Responder(NamedTuple):
    """What a request needs to know to build its responses."""

    template: PacketTemplate
    service: Service
    mtu: int


class Connection:
    """A builder of the requests that `requester` sends to `responder`. `reverse` builds those of the other direction.

    `psn` is the next request's PSN, and `msn` counts the requests so far. Assign to either to skip or go back.
    A call that raises changes neither.
    """

    reverse: Connection

    def __init__(
        self,
        requester: End,
        responder: End,
        *,
        service: str | Service = "RC",
        link: Link | None = None,
        mtu: int = 1024,
        vlan: int | VLAN | None = None,
        traffic_class: int = 0,
        p_key: int = BTH().p_key,
        q_key: int = 0,
        srq: int = 0,
    ) -> None:
        """`link` defaults to "infiniband" between LIDs, and otherwise to "roce-v2". UD uses `q_key`, and XRC `srq`."""
        if mtu not in MTUS:
            raise EncodeError(f"mtu must be one of {', '.join(map(str, MTUS))}, not {mtu!r}")
        self._service, self._mtu = _parse_service(service), mtu
        self._deth, self._xrceth = DETH(q_key=q_key), XRCETH(srq=srq)
        headers = _build_lower_headers(requester, responder, link, vlan, traffic_class)
        outgoing = PacketTemplate(headers, BTH(p_key=p_key, dest_qp=responder.qpn))
        incoming = PacketTemplate(tuple(map(swap_addresses, headers)), BTH(p_key=p_key, dest_qp=requester.qpn))
        self.reverse = copy(self)
        self.reverse.reverse = self
        self._init_direction(requester, outgoing, incoming)
        self.reverse._init_direction(responder, incoming, outgoing)

    def _init_direction(self, requester: End, outgoing: PacketTemplate, incoming: PacketTemplate) -> None:
        self.psn, self.msn = requester.psn, 0
        self._template, self._responder = outgoing, _Responder(incoming, self._service, self._mtu)
        self._deth = self._deth.replace(src_qp=requester.qpn)

    def send(
        self,
        data: Buffer = b"",
        *,
        immediate: int | None = None,
        invalidate: int | None = None,
        solicited: bool = False,
        ack_req: bool = True,
    ) -> Request:
        """Build a SEND. `invalidate` is an R_Key that the responder is to invalidate."""
        data = _check_message(data)
        if self._service is Service.UD and len(data) > self._mtu:
            raise EncodeError(f"a UD message is one packet, and {len(data)} bytes are past the MTU of {self._mtu}")
        suffix, headers = _choose_opcode_suffix(immediate, invalidate)
        segments = segment_message(self._service, "SEND", data, self._mtu, suffix)
        return self._build_request(segments, headers, solicited, ack_req)

    def write(
        self,
        data: Buffer,
        *,
        va: int,
        r_key: int,
        immediate: int | None = None,
        solicited: bool = False,
        ack_req: bool = True,
    ) -> Request:
        """Build an RDMA WRITE of `data` to the virtual address `va`."""
        data = _check_message(data)
        if solicited and immediate is None:
            raise EncodeError("a WRITE without immediate data completes no receive, so it cannot be solicited")
        suffix, headers = _choose_opcode_suffix(immediate, None)
        segments = segment_message(self._service, "RDMA_WRITE", data, self._mtu, suffix)
        return self._build_request(segments, [*headers, RETH(va, r_key, len(data))], solicited, ack_req)

    def read(self, length: int, *, va: int, r_key: int) -> Request:
        """Build an RDMA READ of `length` bytes: one packet, which uses a PSN for each packet of its response."""
        _check_length(length)
        psn_count = count_packets(length, self._mtu)
        return self._build_read_or_atomic("RDMA_READ_REQUEST", RETH(va, r_key, length), psn_count)

    def fetch_add(self, add: int, *, va: int, r_key: int) -> Request:
        return self._build_read_or_atomic("FETCH_ADD", AtomicETH(va, r_key, swap_add=add))

    def compare_swap(self, compare: int, swap: int, *, va: int, r_key: int) -> Request:
        return self._build_read_or_atomic("COMPARE_SWAP", AtomicETH(va, r_key, swap_add=swap, compare=compare))

    def atomic_write(self, data: Buffer, *, va: int, r_key: int) -> Request:
        """Build an ATOMIC WRITE, which stores 8 bytes at once."""
        if len(data := _check_message(data)) != ATOMIC_BYTES:
            raise EncodeError(f"an ATOMIC WRITE has {ATOMIC_BYTES} bytes, not {len(data)}")
        return self._build_request([(find_opcode(self._service, "ATOMIC_WRITE"), data)], [RETH(va, r_key, len(data))])

    def flush(self, length: int, *, va: int, r_key: int) -> Request:
        """Build a FLUSH, which makes earlier WRITEs to this range globally visible."""
        return self._build_request([(find_opcode(self._service, "FLUSH"), b"")], [FETH(), RETH(va, r_key, length)])

    def cnp(self) -> Packet:
        """Build the responder's congestion notification packet, which tells the requester to slow down."""
        template = self._responder.template
        opcode = Opcode.NATIVE_CNP if isinstance(template.headers[0], LRH) else Opcode.CNP
        return template.build_packet(opcode, [CNP()], becn=1)

    def _build_read_or_atomic(self, name: str, header: Header, psn_count: int = 1) -> Request:
        return self._build_request([(find_opcode(self._service, name), b"")], [header], psn_count=psn_count)

    def _build_request(
        self,
        segments: Iterable[tuple[Opcode, bytes]],
        headers: list[Header],
        solicited: bool = False,
        ack_req: bool = True,
        psn_count: int = 0,
    ) -> Request:
        available = [self._deth, self._xrceth, *headers]
        packets = [
            self._template.build_packet(opcode, available, payload, psn=psn % PSN_MODULUS)
            for psn, (opcode, payload) in enumerate(segments, self.psn)
        ]
        ack_req = ack_req and self._service in (Service.RC, Service.XRC)
        packets[-1] = packets[-1].replace({"bth.solicited": solicited, "bth.ack_req": ack_req})
        psns = range(self.psn, self.psn + (psn_count or len(packets)))
        self.psn, self.msn = psns.stop % PSN_MODULUS, (self.msn + 1) % MSN_MODULUS
        return Request(packets, psns, self.msn, self._responder)


class Request(Sequence[Packet]):
    """The packets of one request from a `Connection`, with methods that build the responses to it.

    Building a response changes no state. `at` is an index into the request's PSNs: it selects a packet, or for a
    READ a packet of its response.
    """

    def __init__(self, packets: Iterable[Packet], psns: range, msn: int, responder: _Responder) -> None:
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
        return f"<Request: {self._operation}, PSN {self._psns[0] % PSN_MODULUS} to {self._psns[-1] % PSN_MODULUS}>"

    def ack(self, *, at: int = -1, credit_code: int = NO_CREDIT_INFORMATION) -> Packet:
        """Build the ACK of a SEND or a WRITE. Its MSN counts this message only if it acknowledges the last packet."""
        if self._operation not in ("SEND", "WRITE"):
            raise EncodeError(f"a {self._operation} is answered by its response(), not by an ACK")
        psn = self._get_psn(at)
        return self._build_ack(psn, encode_syndrome(AckKind.ACK, credit_code), is_complete=psn == self._psns[-1])

    def nak(self, code: int = NakCode.PSN_SEQUENCE_ERROR, *, at: int = 0) -> Packet:
        """Build a NAK of the packet `at`. For a PSN sequence error, that is the packet that did not arrive."""
        return self._build_ack(self._get_psn(at), encode_syndrome(AckKind.NAK, code))

    def rnr_nak(self, timer_code: int) -> Packet:
        """Build an RNR NAK (no receive is posted), of a SEND's first packet or the last of a WRITE with immediate."""
        if self._operation != "SEND" and self[-1].immdt is None:
            raise EncodeError(f"this {self._operation} needs no receive, so it gets no RNR NAK")
        psn = self._psns[0 if self._operation == "SEND" else -1]
        return self._build_ack(psn, encode_syndrome(AckKind.RNR_NAK, timer_code))

    def response(self, found: Buffer | int, *, credit_code: int = NO_CREDIT_INFORMATION) -> list[Packet]:
        """Build the response to a READ or an atomic. `found` is the bytes read, or the atomic's original value.

        A FLUSH and an ATOMIC WRITE are answered like a READ of no bytes.
        """
        template, service, mtu = self._responder
        aeth = AETH(encode_syndrome(AckKind.ACK, credit_code), self._msn)
        if AtomicETH in self[0]:
            opcode, original = find_opcode(service, "ATOMIC_ACKNOWLEDGE"), AtomicAckETH().replace(original_value=found)
            return [template.build_packet(opcode, [aeth, original], psn=self._psns[0] % PSN_MODULUS)]
        if self._operation in ("SEND", "WRITE"):
            raise EncodeError(f"a {self._operation} is answered by its ack(), and has no response")
        length = self[0][RETH].dma_length if self._operation == "READ" else 0
        if not isinstance(found, Buffer) or len(data := bytes(found)) != length:
            raise EncodeError(f"the response to this {self._operation} must be {length} bytes")
        segments = zip(self._psns, segment_message(service, "RDMA_READ_RESPONSE", data, mtu), strict=True)
        return [template.build_packet(opcode, [aeth], part, psn=psn % PSN_MODULUS) for psn, (opcode, part) in segments]

    def resend(self, *, at: int = 0) -> Request:
        """Build a go-back-N retransmission: the packets from `at` on, or a shorter READ for the remaining bytes."""
        psn = self._get_psn(at)
        delivered = psn - self._psns.start
        packets = self._packets[delivered:]
        if self._operation == "READ":
            reth, skipped = self[0][RETH], delivered * self._responder.mtu
            rest = RETH(reth.va + skipped, reth.r_key, (reth.dma_length or 0) - skipped)
            packets = (self[0].replace({"bth.psn": psn % PSN_MODULUS}, reth=rest),)
        return Request(packets, self._psns[delivered:], self._msn, self._responder)

    @property
    def _operation(self) -> str:
        # Reading the packet's `bth` would encode the whole packet.
        headers, _ = self[0]._as_given()
        return next(OPERATIONS[header.opcode].operation for header in headers if isinstance(header, BTH))

    def _get_psn(self, at: int) -> int:
        if not -len(self._psns) <= at < len(self._psns):
            raise EncodeError(f"at must be an index of this request's {len(self._psns)} PSNs, not {at}")
        return self._psns[at]

    def _build_ack(self, psn: int, syndrome: int, *, is_complete: bool = False) -> Packet:
        """Build an ACK or a NAK, whose MSN counts this message only if `is_complete`."""
        template, service, _ = self._responder
        aeth = AETH(syndrome, self._msn if is_complete else (self._msn - 1) % MSN_MODULUS)
        return template.build_packet(find_opcode(service, "ACKNOWLEDGE"), [aeth], psn=psn % PSN_MODULUS)


@cache
def encode_syndrome(ack_kind: AckKind, code: int) -> int:
    """Return the AETH syndrome for a kind and a code. It tries each value, so that only AETH defines the layout."""
    for aeth in map(AETH, range(1 << (AETH._spec.fields["syndrome"].form.bits or 0))):
        if (aeth.kind, aeth.code) == (ack_kind, code):
            return aeth.syndrome
    raise EncodeError(f"{code!r} is not a code that an AETH can carry")


def _parse_service(wanted: str | Service) -> Service:
    for service in SUPPORTED_SERVICES:
        if wanted in (service, service.name):
            return service
    raise EncodeError(f"service must be one of {', '.join(each.name for each in SUPPORTED_SERVICES)}, not {wanted!r}")


def _check_length(length: int) -> None:
    if not isinstance(length, int) or not 0 <= length <= MAX_MESSAGE_BYTES:
        raise EncodeError(f"a message has 0 to {MAX_MESSAGE_BYTES} bytes, not {length!r}")


def _check_message(data: Buffer) -> bytes:
    if not isinstance(data, Buffer):
        raise EncodeError(f"a message must be bytes, not {type(data).__name__}")
    _check_length(memoryview(data).nbytes)
    return bytes(data)


def _choose_opcode_suffix(immediate: int | None, invalidate: int | None) -> tuple[str, list[Header]]:
    """Return the suffix of the last packet's opcode name, and the ImmDt or IETH that goes with it."""
    if immediate is not None and invalidate is not None:
        raise EncodeError("no opcode carries both immediate data and a key to invalidate")
    if immediate is not None:
        return "_WITH_IMMEDIATE", [ImmDt(immediate)]
    if invalidate is not None:
        return "_WITH_INVALIDATE", [IETH(invalidate)]
    return "", []


def swap_addresses(header: Header) -> Header:
    """Return a copy of a header with its source and destination exchanged."""
    names = header._spec.ends or ()
    return header.replace(**{name: getattr(header, other) for name, other in zip(names, names[::-1], strict=True)})


def _build_lower_headers(
    src: End, dst: End, link: Link | None, vlan: int | VLAN | None, traffic_class: int
) -> tuple[Header, ...]:
    """Build the headers that come before the BTH."""
    uses_lids = isinstance(src.address, int) or isinstance(dst.address, int)
    if link == "infiniband" or (link is None and uses_lids):
        if vlan is not None:
            raise EncodeError("an InfiniBand link has no VLANs")
        if not uses_lids:
            return LRH(**_omit_none(slid=src.lid, dlid=dst.lid)), _build_grh(src, dst, traffic_class)
        if traffic_class:
            raise EncodeError("a traffic class needs a GRH: give each end a GID as its address, and a lid")
        return (LRH().replace(slid=src.address, dlid=dst.address),)
    tags = [] if vlan is None else [vlan if isinstance(vlan, VLAN) else VLAN(id=vlan)]
    frame = (Ethernet(**_omit_none(src=src.mac, dst=dst.mac)), *tags)
    if link == "roce-v1":
        return *frame, _build_grh(src, dst, traffic_class)
    if link in ("roce-v2", None):
        return *frame, _build_ip(src, dst, traffic_class), UDP(src_port=_hash_udp_port(src.qpn, dst.qpn), checksum=0)
    raise EncodeError(f"link must be 'roce-v2', 'roce-v1' or 'infiniband', not {link!r}")


def _omit_none(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _parse_address(end: End) -> IPv4Address | IPv6Address:
    try:
        return ip_address(str(end.address))
    except ValueError:
        raise EncodeError(f"{end.address!r} is not an IP address or a GID") from None


def _build_grh(src: End, dst: End, traffic_class: int) -> GRH:
    sgid, dgid = (f"::ffff:{ip}" if ip.version == 4 else str(ip) for ip in map(_parse_address, (src, dst)))
    return GRH(traffic_class=traffic_class, sgid=sgid, dgid=dgid)


def _build_ip(src: End, dst: End, traffic_class: int) -> Header:
    source, destination = (getattr(ip, "ipv4_mapped", None) or ip for ip in map(_parse_address, (src, dst)))
    if source.version != destination.version:
        raise EncodeError(f"{source} and {destination} are not of one IP version")
    grh = GRH(traffic_class=traffic_class)  # splits it into DSCP and ECN
    cls = IPv4 if source.version == 4 else IPv6
    return cls().replace(dscp=grh.dscp, ecn=grh.ecn, src=str(source), dst=str(destination))


def _hash_udp_port(qpn: int, other_qpn: int) -> int:
    """Return a UDP source port that is the same in both directions and differs between connections, for ECMP."""
    product = qpn * other_qpn
    return 0xC000 | (product ^ product >> 14 ^ product >> 28) & 0x3FFF
