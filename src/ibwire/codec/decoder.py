"""`decode` and `DecodedPacket`. Decoding only finds where the headers lie; each is unpacked when it is asked for."""

from __future__ import annotations

from collections.abc import Iterable
from types import MappingProxyType
from typing import Any

from ibwire.codec.checksums import Verdict
from ibwire.codec.editor import Editor
from ibwire.codec.graph import find_link_type, find_new_ports, make_extra_edges
from ibwire.codec.packet import Buffer, Header, Packet, split_headers
from ibwire.codec.spec import Crc, Spec
from ibwire.codec.stack import Dissection, Extents, Stack, TruncatedHeader
from ibwire.codec.walk import get_first_step, walk

_new = object.__new__


def decode(
    data: Buffer,
    link: str | type[Header] = "ethernet",
    *,
    wire_length: int = 0,
    udp_ports: Iterable[int] = (),
    storage: str | None = None,
) -> DecodedPacket:
    """Decode one frame. Damage raises no error: the packet has the headers that fit, and `stop` says why it ends.

    `link` is "ethernet", "infiniband", "flow-control", "ipoib", "ip", "linux-sll" or "linux-sll2"; or the header
    that the bytes start with, as its class or its name. "ipoib" is the link, whose frames may start with a capture
    header, and `IPoIB` is the header. Give `wire_length` if the capture kept only part of the frame, and
    `udp_ports` for RoCE v2 on ports besides 4791. One packet does not tell what its connection carries, so a SEND's
    payload stays opaque unless `storage` is "nvme", "nfs", "iser" or "srp".
    """
    if data.__class__ is not bytes:
        data = bytes(memoryview(data))
    if wire_length < len(data):
        wire_length = len(data)
    if udp_ports or storage:
        udp_ports = tuple(udp_ports)
        first = get_first_step(link, make_extra_edges(*udp_ports, protocol=storage))
    else:
        first = get_first_step(link)
    packet = _new(DecodedPacket)
    packet._stack, packet._truncated_header = walk(first, data, wire_length)
    packet._source = (data, link, wire_length, udp_ports, storage)
    packet._dissection = packet._unpacked = None
    return packet


class DecodedPacket(Packet):
    """A packet that reads its headers and payload from the bytes that it was decoded from."""

    __slots__ = ("_dissection", "_source", "_stack", "_truncated_header", "_unpacked")
    _stack: Stack
    _truncated_header: TruncatedHeader | None
    # The arguments of `decode`: data, link, wire length, UDP ports and storage protocol.
    _source: tuple[bytes, str | type[Header], int, Iterable[int], str | None]
    # Each is None until it is first needed.
    _dissection: Dissection | None
    _unpacked: tuple[Header, ...] | None
    # The user gave no part, so `/` computes each again.
    _given = MappingProxyType({})

    @property
    def headers(self) -> tuple[Header, ...]:
        if self._unpacked is None:
            data, headers = self._source[0], []
            for unpack, start in self._stack.unpackers:  # faster than a comprehension
                headers.append(unpack(data, start))
            self._unpacked = tuple(headers)
        return self._unpacked

    def _as_given(self) -> tuple[tuple[Header, ...], bytes]:
        return self.headers, self.payload

    def _innermost(self, spec: Spec) -> Header | None:
        if not (unpacker := self._stack.innermost.get(spec)):
            return None
        if self._unpacked:
            for header in reversed(self._unpacked):
                if header._spec is spec:
                    return header
        return unpacker[0](self._source[0], unpacker[1])  # type: ignore[no-any-return]

    def _dissect(self) -> Dissection:
        if self._dissection is None:
            self._dissection = Dissection(self._stack, self._source[0], self._source[2], self._truncated_header)
        return self._dissection

    def _measure_extents(self) -> Extents:
        return self._dissect().extents

    def _part(self, name: str) -> bytes:
        return self._dissect().get_part(name)

    @property
    def payload(self) -> bytes:
        return (self._dissection or self._dissect()).get_part("payload")

    def _crc(self, crc: Crc) -> Verdict | None:
        return (self._dissection or self._dissect()).verify_crc(crc)

    @property
    def link(self) -> str:
        link = self._source[1]
        return link if isinstance(link, str) else find_link_type(link._spec)

    @property
    def wire_length(self) -> int:
        return self._source[2]

    def checksum(self, header: str) -> Verdict | None:
        return self._stack.verify_checksum(header, self._source[0])

    def _transport_payload(self) -> bytes:
        """Return the payload with the headers of a MAD, IPoIB or storage, as far as it was captured."""
        start = self._stack.size - self._stack.upper_headers_size
        if self._truncated_header:
            return self._source[0][start : start + (self._transport_payload_length() or 0)]
        return self._source[0][start : self._stack.size] + self.payload

    def _is_payload_truncated(self) -> bool:
        return len(self.payload) != self.payload_length

    def _rebuild(self, headers: list[Header], parts: dict[str, Any]) -> Packet:
        data, link, wire_length, udp_ports, storage = self._source
        specs, values = split_headers(headers)
        # RoCE that is moved to another port stays RoCE.
        if new_ports := find_new_ports(specs, values, udp_ports):
            udp_ports = (*udp_ports, *new_ports)
        wanted = Packet([], **{"payload": self.payload, "trailer": self.trailer, **parts})
        old_values, derived = [header._values for header in self.headers], [header._derived for header in headers]
        editor = Editor(self._dissect(), old_values, values, derived)
        edited = editor.encode(self.link, wanted._payload, wanted._given or {}, parts.keys())
        return _unpickle(edited, link, wire_length + len(edited) - len(data), udp_ports, storage)

    def _with_bytes(self, data: bytes, link: str = "", wire_length: int = 0) -> DecodedPacket:
        """Return other bytes, decoded with this packet's link, wire length, UDP ports and storage protocol."""
        _, own_link, own_length, udp_ports, storage = self._source
        return _unpickle(data, link or own_link, wire_length or own_length, udp_ports, storage)

    def _with_storage(self, protocol: str | None) -> DecodedPacket:
        """Return the same bytes, decoded as this storage protocol or as none."""
        data, link, wire_length, udp_ports, _ = self._source
        return _unpickle(data, link, wire_length, udp_ports, protocol)

    def __bytes__(self) -> bytes:
        return self._source[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, self._source


def _unpickle(
    data: bytes, link: str | type[Header], wire_length: int, udp_ports: Iterable[int], storage: str | None = None
) -> DecodedPacket:
    return decode(data, link, wire_length=wire_length, udp_ports=udp_ports, storage=storage)
