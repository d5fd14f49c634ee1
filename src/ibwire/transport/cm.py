"""The connection manager's messages, joined into exchanges (IBTA 12.9).

The rules are those of Linux's `cm.c`. A REQ, a REP, a DREQ, a LAP and a SIDR_REQ are each sent again until they are
answered. An MRA answers a repeated REQ, REP or LAP that is still being worked on. A client that gives up on its REQ
sends a REJ with the reason "timeout", and a server that gives up on its REP one with "consumer reject".
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ibwire import headers
from ibwire.codec.spec import PlacedHeader
from ibwire.codec.stack import Stack, TruncatedHeader
from ibwire.headers import RejectReason, Service
from ibwire.headers.management.codes import MTU_BYTES
from ibwire.transport.gather import Key
from ibwire.transport.records import is_other_tenant
from ibwire.values import LID

RECORD_FIELDS = ["frame", "time", "src", "dst", "scope", "ttl"]
_IDS = "local_comm_id remote_comm_id"
_PATH = "path_mtu local_lid remote_lid local_gid remote_gid"
# Each message's name, and the fields that are read of it.
_MESSAGES: dict[type, tuple[str, str]] = {
    headers.CMRequest: ("REQ", f"local_comm_id service_id local_qpn transport starting_psn {_PATH}"),
    headers.CMReply: ("REP", f"{_IDS} local_qpn starting_psn"),
    headers.CMReadyToUse: ("RTU", _IDS),
    headers.CMMessageReceipt: ("MRA", f"{_IDS} service_timeout"),
    headers.CMReject: ("REJ", f"{_IDS} reason"),
    headers.CMDisconnectRequest: ("DREQ", _IDS),
    headers.CMDisconnectReply: ("DREP", _IDS),
    headers.CMLoadAlternatePath: ("LAP", _IDS),
    headers.CMAlternatePathResponse: ("APR", _IDS),
    headers.CMServiceRequest: ("SIDR_REQ", "request_id service_id"),
    headers.CMServiceReply: ("SIDR_REP", "request_id"),
}
# Each answer, and the message that it is to. Both ends may send a DREQ at once, and then each answers the other.
_ANSWERS = {"REP": "REQ", "RTU": "REP", "DREP": "DREQ", "APR": "LAP", "SIDR_REP": "SIDR_REQ"}
_SERVICES = (Service.RC, Service.UC, Service.RD, Service.XRC)
# A message that comes again sooner is the capture's copy.
_SHORTEST_TIMEOUT_NS = 1_000_000
_MAX_EXCHANGES, _MAX_FRAMES = 1 << 18, 10


class CmMessage(NamedTuple):
    frame: int
    time: int
    name: str
    src: int
    dst: int
    scope: int
    ttl: int
    fields: dict[str, Any]


class Handshake(NamedTuple):
    """A connection that the CM has set up. Each pair is of the end that asked, and of the end that was asked."""

    addresses: tuple[int, int]
    qpns: tuple[int, int]
    # Each end's first PSN is the one that the other said it expects.
    first_psns: tuple[int, int]
    scopes: tuple[int, int]
    # Of the REQ and of the REP; and the time of the REQ.
    frames: tuple[int, int]
    time: int
    mtu: int
    service: Service

    def find_sender(self, dst: int, qp: int) -> int:
        """Return which end sends to this address and QP."""
        return int((dst, qp) == (self.addresses[0], self.qpns[0]))


@dataclass(slots=True)
class Exchange:
    """A message that awaits an answer: each time that it was sent, and what became of it."""

    message: CmMessage
    frames: list[int]
    last_ns: int
    tries: int = 1
    answer: CmMessage | None = None
    # It was sent again after an answer had passed the tap.
    ignored_answers: int = 0
    receipt: CmMessage | None = None
    reject: CmMessage | None = None
    # Of a REP: its REQ came again too.
    is_prompted: bool = False
    # Of a REQ: the exchange of its REP.
    reply: "Exchange | None" = field(default=None, repr=False)

    @property
    def has_timed_out(self) -> bool:
        return self.reject is not None and self.reject.fields["reason"] == RejectReason.TIMEOUT


def find_cm_header(stack: Stack, truncated: TruncatedHeader | None) -> PlacedHeader | None:
    """Return the place of a frame's CM message, even if that is cut: a snap length of 128 leaves a REJ's reason."""
    placed = [*stack.upper_headers, *([PlacedHeader(truncated.spec, stack.size)] if truncated else [])]
    return next((each for each in placed if each.spec.cls in _MESSAGES), None)


def read_cm_message(header: PlacedHeader, data: bytes, *record: int) -> CmMessage | None:
    """Return a CM message, or None if a field that is needed was cut off. `record` has the `RECORD_FIELDS`."""
    name, wanted = _MESSAGES[header.spec.cls]
    fields = {}
    for member in map(header.spec.fields.__getitem__, wanted.split()):
        if (bits := header.bits(member)).stop > len(data):
            return None
        fields[member.attribute] = (
            member.value(data[bits.start : bits.stop]) if member.attribute.endswith("gid") else bits.read(data)
        )
    return CmMessage(name=name, fields=fields, **dict(zip(RECORD_FIELDS, record, strict=True)))


class ConnectionManager:
    """Follows the CM messages of one tap."""

    def __init__(self) -> None:
        # By the message's name, its two addresses, and its sender's ID. The oldest come first.
        self._exchanges: OrderedDict[tuple[str, int, int, int, int], Exchange] = OrderedDict()
        self._ended: list[Exchange] = []
        # REJs whose REQ the capture lacks.
        self.stray_rejects: list[CmMessage] = []
        # The GIDs that handshakes have given for LIDs.
        self.gids: dict[int, str] = {}

    def feed(self, message: CmMessage) -> Handshake | None:
        """Take the next message, and return the connection that it sets up, if it does."""
        name, fields = message.name, message.fields
        own = fields.get("local_comm_id", fields.get("request_id", 0))
        theirs = fields.get("remote_comm_id", own)
        if name in ("MRA", "REJ"):
            self._add_interim(message, own, theirs)
            return None
        asked = self._find(
            _ANSWERS.get(name, name if name == "DREQ" else ""), message.dst, message.src, theirs, message
        )
        exchange = self._add_sending(message, own) if name in _ANSWERS.values() else None
        if asked and exchange and asked.ignored_answers:
            exchange.is_prompted = True
        if not asked or asked.answer:
            return None
        asked.answer, asked.reply = message, exchange
        if name == "DREQ" and exchange:
            exchange.answer = asked.message
        return self._describe(asked.message, message) if name == "REP" and not asked.reject else None

    def _find(self, name: str, src: int, dst: int, comm_id: int, near: CmMessage) -> Exchange | None:
        # A mirror at a router has the two directions in different VLANs.
        return self._exchanges.get((name, src, dst, comm_id, near.scope)) or self._exchanges.get(
            (name, src, dst, comm_id, -1)
        )

    def _add_sending(self, message: CmMessage, comm_id: int) -> Exchange:
        key = message.name, message.src, message.dst, comm_id
        earlier = self._find(*key, message)
        # The same message in another VLAN has been routed there, or else it is another tenant's.
        if earlier and is_other_tenant(earlier.message.scope, message.scope) and earlier.message.ttl == message.ttl:
            earlier = None
        if earlier and earlier.message.fields == message.fields:
            if message.time - earlier.last_ns >= _SHORTEST_TIMEOUT_NS:
                earlier.tries += 1
                earlier.ignored_answers += earlier.answer is not None
                earlier.frames += [message.frame] * (len(earlier.frames) < _MAX_FRAMES)
                earlier.last_ns = message.time
            return earlier
        if replaced := self._exchanges.get((*key, message.scope)):
            self._end(replaced)
        exchange = Exchange(message, [message.frame], message.time)
        self._exchanges[*key, message.scope] = self._exchanges[*key, -1] = exchange
        while len(self._exchanges) > 2 * _MAX_EXCHANGES:
            (*_, scope), oldest = self._exchanges.popitem(last=False)
            if scope != -1:
                self._end(oldest)
        return exchange

    def _add_interim(self, message: CmMessage, own: int, theirs: int) -> None:
        """Add an MRA or a REJ to the exchange that it is about, which either end may have begun."""
        to_them = [self._find(name, message.dst, message.src, theirs, message) for name in ("LAP", "REP", "REQ")]
        if message.name == "MRA":
            if exchange := next(filter(None, to_them), None):
                exchange.receipt = exchange.receipt or message
        elif exchange := to_them[-1] or self._find("REQ", message.src, message.dst, own, message):
            exchange.reject = exchange.reject or message
        elif len(self.stray_rejects) < _MAX_EXCHANGES:
            self.stray_rejects.append(message)

    def _end(self, exchange: Exchange) -> None:
        if (exchange.tries > 1 or exchange.reject or exchange.receipt) and len(self._ended) < _MAX_EXCHANGES:
            self._ended.append(exchange)

    def list_unusual(self) -> Iterator[Exchange]:
        """Yield the exchanges that had a retry, an MRA or a REJ, in order."""
        open_ones = (each for (*_, scope), each in self._exchanges.items() if scope != -1)
        unusual = (each for each in (*self._ended, *open_ones) if each.tries > 1 or each.reject or each.receipt)
        return iter(sorted(unusual, key=lambda each: each.message.frame))

    def _describe(self, request: CmMessage, reply: CmMessage) -> Handshake:
        asked, answer, addresses = request.fields, reply.fields, (request.src, request.dst)
        if request.src & Key.LID:
            # With an LMC, the connection's path may have other LIDs than the handshake's.
            if all(LID(asked[name]).kind == "unicast" for name in ("local_lid", "remote_lid")):
                addresses = asked["local_lid"] | Key.LID, asked["remote_lid"] | Key.LID
            for address, gid in zip(addresses, (asked["local_gid"], asked["remote_gid"]), strict=True):
                if gid != "::":
                    self.gids.setdefault(address, gid)
        return Handshake(
            addresses,
            (asked["local_qpn"], answer["local_qpn"]),
            (answer["starting_psn"], asked["starting_psn"]),
            (request.scope, reply.scope),
            (request.frame, reply.frame),
            request.time,
            MTU_BYTES.get(asked["path_mtu"], 0),
            _SERVICES[asked["transport"]],
        )
