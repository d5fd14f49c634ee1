"""A connection: verbs in, packets out."""

from __future__ import annotations

from collections.abc import Iterable
from copy import copy

from ibwire.codec.packet import Buffer, Header, Packet
from ibwire.craft.request import Request, Responder
from ibwire.craft.route import End, Link, Route, carriers
from ibwire.errors import EncodeError
from ibwire.headers import BTH, CNP, DETH, IETH, LRH, RETH, VLAN, XRCETH, AtomicETH, ImmDt, Opcode, Service
from ibwire.headers.operations import MTUS
from ibwire.transport.segments import MSNS, PSNS, SERVICES, opcode_named, packet_count, segment

_LONGEST_MESSAGE = 1 << 31


class Connection:
    """Builds the requests that `requester` sends to `responder`. `reverse` builds those that go the other way.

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
        """`link` is "infiniband" between LIDs and otherwise "roce-v2", unless given. UD uses `q_key`, and XRC `srq`."""
        if mtu not in MTUS:
            raise EncodeError(f"mtu must be one of {', '.join(map(str, MTUS))}, not {mtu!r}")
        self._service, self._mtu = _service(service), mtu
        self._deth, self._xrceth = DETH(q_key=q_key), XRCETH(srq=srq)
        headers = carriers(requester, responder, link, vlan, traffic_class)
        out = Route(headers, BTH(p_key=p_key, dest_qp=responder.qpn))
        back = out.back(requester.qpn)
        self.reverse = copy(self)
        self.reverse.reverse = self
        self._start(requester, out, back)
        self.reverse._start(responder, back, out)

    def _start(self, requester: End, out: Route, back: Route) -> None:
        self.psn, self.msn = requester.psn, 0
        self._route, self._responder = out, Responder(back, self._service, self._mtu)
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
        """A SEND. `invalidate` is an R_Key that the responder is to give up."""
        data = _message(data)
        if self._service is Service.UD and len(data) > self._mtu:
            raise EncodeError(f"a UD message is one packet, and {len(data)} bytes are past the MTU of {self._mtu}")
        ending, headers = _ending(immediate, invalidate)
        return self._post(segment(self._service, "SEND", data, self._mtu, ending), headers, solicited, ack_req)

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
        """An RDMA WRITE."""
        data = _message(data)
        if solicited and immediate is None:
            raise EncodeError("a WRITE without immediate data completes no receive, so it cannot be solicited")
        ending, headers = _ending(immediate, None)
        headers.append(RETH(va, r_key, len(data)))
        return self._post(segment(self._service, "RDMA_WRITE", data, self._mtu, ending), headers, solicited, ack_req)

    def read(self, length: int, *, va: int, r_key: int) -> Request:
        """An RDMA READ: one packet, which uses a PSN for each packet of its response."""
        _check_length(length)
        return self._ask("RDMA_READ_REQUEST", RETH(va, r_key, length), packet_count(length, self._mtu))

    def fetch_add(self, add: int, *, va: int, r_key: int) -> Request:
        return self._ask("FETCH_ADD", AtomicETH(va, r_key, swap_add=add))

    def compare_swap(self, compare: int, swap: int, *, va: int, r_key: int) -> Request:
        return self._ask("COMPARE_SWAP", AtomicETH(va, r_key, swap_add=swap, compare=compare))

    def cnp(self) -> Packet:
        """The responder's congestion notification, which tells the requester to slow down."""
        back = self._responder.route
        return back.packet(Opcode.NATIVE_CNP if isinstance(back.headers[0], LRH) else Opcode.CNP, [CNP()], becn=1)

    def _ask(self, name: str, header: Header, psns: int = 1) -> Request:
        return self._post([(opcode_named(self._service, name), b"")], [header], psns=psns)

    def _post(
        self,
        segments: Iterable[tuple[Opcode, bytes]],
        headers: list[Header],
        solicited: bool = False,
        ack_req: bool = True,
        psns: int = 0,
    ) -> Request:
        offered = [self._deth, self._xrceth, *headers]
        packets = [
            self._route.packet(opcode, offered, payload, psn=psn % PSNS)
            for psn, (opcode, payload) in enumerate(segments, self.psn)
        ]
        ack_req = ack_req and self._service in (Service.RC, Service.XRC)
        packets[-1] = packets[-1].replace({"bth.solicited": solicited, "bth.ack_req": ack_req})
        used = range(self.psn, self.psn + (psns or len(packets)))
        self.psn, self.msn = used.stop % PSNS, (self.msn + 1) % MSNS
        return Request(packets, used, self.msn, self._responder)


def _service(wanted: str | Service) -> Service:
    for service in SERVICES:
        if wanted in (service, service.name):
            return service
    raise EncodeError(f"service must be one of {', '.join(each.name for each in SERVICES)}, not {wanted!r}")


def _check_length(length: int) -> None:
    if not isinstance(length, int) or not 0 <= length <= _LONGEST_MESSAGE:
        raise EncodeError(f"a message has 0 to {_LONGEST_MESSAGE} bytes, not {length!r}")


def _message(data: Buffer) -> bytes:
    if not isinstance(data, Buffer):
        raise EncodeError(f"a message must be bytes, not {type(data).__name__}")
    _check_length(memoryview(data).nbytes)
    return bytes(data)


def _ending(immediate: int | None, invalidate: int | None) -> tuple[str, list[Header]]:
    """How the last opcode's name ends, and the header that it announces."""
    if immediate is not None and invalidate is not None:
        raise EncodeError("no opcode carries both immediate data and a key to invalidate")
    if immediate is not None:
        return "_WITH_IMMEDIATE", [ImmDt(immediate)]
    if invalidate is not None:
        return "_WITH_INVALIDATE", [IETH(invalidate)]
    return "", []
