"""Bytes to a packet. Decoding only finds where the headers lie; each is made when it is asked for."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from types import MappingProxyType
from typing import Any

from ibwire.codec.crcs import Crc, Verdict
from ibwire.codec.extents import Blocked, Extents, measure
from ibwire.codec.graph import link_of
from ibwire.codec.packet import Buffer, Header, Packet, Stop
from ibwire.codec.spec import Edge, Spec
from ibwire.codec.stack import Stack
from ibwire.codec.walk import Extras, first_step, walk
from ibwire.headers import BTH, UDP
from ibwire.headers.ip import ROCE_V2_PORT

_new = object.__new__
_NOTHING = slice(0)


def decode(
    data: Buffer, link: str | type[Header] = "ethernet", *, wire_length: int = 0, udp_ports: Iterable[int] = ()
) -> DecodedPacket:
    """Decode one frame. Damage raises nothing: the headers that fit are there, and `stop` says why no more.

    `link` is "ethernet", "infiniband", "flow-control", "ipoib", "ip", "linux-sll" or "linux-sll2"; or the header
    that the bytes start with, as its class or its name. "ipoib" is the link, whose frames may start with a capture
    header, and `IPoIB` is the header. Give `wire_length` if the capture kept only part of the frame, and
    `udp_ports` for RoCE v2 on ports besides 4791.
    """
    if data.__class__ is not bytes:
        data = bytes(memoryview(data))
    if wire_length < len(data):
        wire_length = len(data)
    if udp_ports:
        udp_ports = tuple(udp_ports)
    first = first_step(link, roce_on(*udp_ports)) if udp_ports else first_step(link)
    packet = _new(DecodedPacket)
    packet._stack, packet._blocked = walk(first, data, wire_length)
    packet._source = (data, link, wire_length, udp_ports)
    return packet


@lru_cache(maxsize=16)
def roce_on(*udp_ports: int) -> Extras:
    dst_port = UDP._spec.fields["dst_port"]
    return tuple((UDP._spec, Edge((BTH._spec,), {"dst_port": dst_port.raw(port)})) for port in udp_ports)


class DecodedPacket(Packet):
    """A packet as a view of the bytes that it came from."""

    __slots__ = ("_blocked", "_extents", "_source", "_stack")
    _stack: Stack
    _blocked: Blocked | None
    _source: tuple[bytes, str | type[Header], int, Iterable[int]]
    # Like `_headers`, unset until it is first needed.
    _extents: Extents
    # Nothing was asked for, so `/` computes every part afresh.
    _given = MappingProxyType({})

    @property
    def headers(self) -> tuple[Header, ...]:
        try:
            return self._headers
        except AttributeError:
            data = self._source[0]
            self._headers = tuple([unpack(data, start) for unpack, start in self._stack.makers])
            return self._headers

    def _as_given(self) -> tuple[tuple[Header, ...], bytes]:
        return self.headers, self.payload

    def _innermost(self, spec: Spec) -> Header | None:
        if maker := self._stack.innermost.get(spec):
            return maker[0](self._source[0], maker[1])  # type: ignore[no-any-return]
        return None

    def _measured(self) -> Extents:
        try:
            return self._extents
        except AttributeError:
            self._extents = measure(self._stack, self._source[0], self._source[2], self._blocked)
            return self._extents

    def _part(self, name: str) -> bytes:
        return self._source[0][self._measured().parts.get(name, _NOTHING)]

    @property
    def payload(self) -> bytes:
        return self._part("payload")

    @property
    def pad(self) -> bytes:
        return self._part("pad")

    @property
    def trailer(self) -> bytes:
        return self._source[0][self._measured().rest :]

    @property
    def link(self) -> str:
        link = self._source[1]
        return link if isinstance(link, str) else link_of(link._spec)

    @property
    def stop(self) -> Stop | None:
        return self._measured().stop

    @property
    def wire_length(self) -> int:
        return self._source[2]

    @property
    def declared_length(self) -> int:
        return self._measured().declared_end

    @property
    def payload_length(self) -> int | None:
        extents = self._measured()
        return extents.payload_end - self._stack.size if extents.parts else None

    def _cargo(self) -> bytes:
        """What the transport carries, as far as it was captured: the payload, and the headers of a MAD or IPoIB."""
        start = self._stack.size - self._stack.cargo_size
        if self._blocked:
            return self._source[0][start : start + (self._cargo_length() or 0)]
        return self._source[0][start : self._stack.size] + self.payload

    def _cargo_length(self) -> int | None:
        """Its declared size. None if there is no transport, or one of the transport's own headers was cut."""
        stack, blocked = self._stack, self._blocked
        if not stack.carriers or (blocked and not stack.then(blocked.spec).cargo):
            return None
        return self._measured().payload_end - stack.size + stack.cargo_size

    def checksum(self, header: str) -> Verdict | None:
        seal = self._stack.checksums.get(header)
        return seal.verdict(self._source[0]) if seal else None

    def _crc(self, crc: Crc) -> Verdict | None:
        if seal := self._stack.crcs.get(crc.name):
            place = self._measured().parts.get(crc.name)
            return seal.verdict(self._source[0], place.start) if place else Verdict(None, None)
        return Verdict(None, None) if self._blocked and self._blocked.spec.crc is crc else None

    def _lacks_bytes(self) -> bool:
        return len(self.payload) != self.payload_length

    def _edited(self, headers: list[Header], parts: dict[str, Any]) -> Packet:
        from ibwire.codec.editor import edit

        data, link, wire_length, udp_ports = self._source
        for udp, following in pairwise(headers):
            # RoCE that is moved to another port stays RoCE.
            if (
                isinstance(udp, UDP)
                and isinstance(following, BTH)
                and udp.dst_port not in (None, ROCE_V2_PORT, *udp_ports)
            ):
                udp_ports = (*udp_ports, udp.dst_port or 0)
        edited = edit(self, headers, parts)
        return decode(edited, link, wire_length=wire_length + len(edited) - len(data), udp_ports=udp_ports)

    def _with_bytes(self, data: bytes, link: str = "", wire_length: int = 0) -> DecodedPacket:
        """Other bytes, decoded as these were."""
        _, own_link, own_length, udp_ports = self._source
        return decode(data, link or own_link, wire_length=wire_length or own_length, udp_ports=udp_ports)

    def __bytes__(self) -> bytes:
        return self._source[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return _decode_again, self._source


def _decode_again(data: bytes, link: str | type[Header], wire_length: int, udp_ports: Iterable[int]) -> Packet:
    return decode(data, link, wire_length=wire_length, udp_ports=udp_ports)
