"""A packet to bytes. Whatever was not given is computed; whatever was given is written, right or wrong."""

from collections.abc import Mapping, Sequence
from typing import Any

from ibwire.codec.checksums import CrcSeal
from ibwire.codec.compiler import unpacker
from ibwire.codec.layout import layout_for
from ibwire.codec.packet import Buffer, Header, Packet
from ibwire.codec.stacking import Computed
from ibwire.errors import EncodeError

_NONE: Mapping[Any, Any] = {}


def encode(packet: Packet | Header, **parts: int | Buffer | None) -> bytes:
    """The bytes of a packet. `parts` give a `pad`, a `trailer` or a CRC: `icrc=0` writes zero, `icrc=b""` none."""
    if not isinstance(packet, Packet):
        packet = Packet([packet])
    return bytes(packet.replace(**parts) if parts else packet)


def encode_built(packet: Packet) -> bytes:
    return assemble(packet._headers, packet._payload, packet._given or _NONE)


def encode_header(header: Header) -> bytes:
    omitted = {header._spec.crc.name: b""} if header._spec.crc else {}
    return assemble([header], b"", {"pad": b"", "trailer": b"", **omitted})


def computed_headers(headers: Sequence[Header], payload: bytes, given: Mapping[str, Any]) -> tuple[Header, ...]:
    """Return the headers with the values that encoding gives them, or unchanged if they cannot be encoded."""
    try:
        _, stack = layout_for(*map(type, headers))(headers, payload, given.get("pad"))
        uncomputable = {name: 0 for name, seal in stack.crcs.items() if seal.start is None}
        data = assemble(headers, payload, {**uncomputable, **given})
    except EncodeError:
        return tuple(headers)
    computed = tuple(unpack(data, start) for unpack, start in stack.makers)
    for header, made in zip(headers, computed, strict=True):
        missing = {index for index, value in enumerate(header._values) if value is None}
        values = (made._values[index] if index in missing else value for index, value in enumerate(header._values))
        made._values, made._seen = tuple(values), Computed.of(header._seen | missing, missing)
    return computed


def filled_payload(headers: Sequence[Header], payload: bytes, given: Mapping[str, Any]) -> bytes:
    """Return the payload with the zeros that fill a MAD to its size."""
    try:
        _, stack = layout_for(*map(type, headers))(headers, payload, given.get("pad"))
    except EncodeError:
        return payload
    ends = [placed.start + placed.spec.fills for placed in stack.placed if placed.spec.fills and "pad" not in given]
    return payload.ljust(max(ends, default=0) - stack.size, b"\0")


def filled_in(packet: Packet) -> Packet:
    """A built packet with every computed value given, whether or not its bytes would decode to the same headers."""
    headers, given = packet._headers, packet._given or _NONE
    unsealed, stack = layout_for(*map(type, headers))(headers, packet._payload, given.get("pad"))
    data, at = bytes(packet), len(unsealed)
    payload = packet.payload
    parts: dict[str, int | bytes] = {"pad": data[stack.size + len(payload) : at]}
    for name, seal in stack.crcs.items():
        parts[name] = given.get(name, int.from_bytes(data[at : at + seal.crc.size], "little"))
        at += len(part) if isinstance(part := parts[name], bytes) else seal.crc.size
    return Packet([unpack(data, start) for unpack, start in stack.makers], payload, **parts)


def filled_in_alone(header: Header) -> Header:
    made: Header = unpacker(header._spec)(encode_header(header), 0)
    return made


def assemble(
    headers: Sequence[Header], payload: bytes, given: Mapping[str, Any], errors: Mapping[int | str, int] = _NONE
) -> bytes:
    """`errors` says by how much to miss: a CRC, by its name; a checksum, by its header's position."""
    data, stack = layout_for(*map(type, headers))(headers, payload, given.get("pad"))
    if given:
        _require_carried(given, stack.crcs)
    trailer = given.get("trailer")
    for seal in stack.seals:
        if isinstance(seal, CrcSeal):
            data += _crc_bytes(seal, data, given.get(seal.name), errors.get(seal.name, 0))
        elif seal.position in errors:
            seal.miss(data, trailer or b"", errors[seal.position])
        elif headers[seal.position]._values[seal.index] is None:
            seal.fill(data, trailer)
    if trailer is None:
        return bytes(data).ljust(headers[-1]._spec.min_frame if headers else 0, b"\0")
    return bytes(data + trailer)


def _crc_bytes(seal: CrcSeal, data: bytearray, given: int | bytes | None, error: int) -> bytes:
    if given is None:
        if seal.start is None:
            *others, last = seal.crc.starts
            raise EncodeError(
                f"the {seal.name} covers the {', '.join(others)} or {last} header too, and this packet has none: "
                f'add one, or give {seal.name}=0, or {seal.name}=b"" to leave it out'
            )
        given = seal.compute(data, len(data)) ^ error
    return given if isinstance(given, bytes) else given.to_bytes(seal.crc.size, "little")


def _require_carried(given: Mapping[str, Any], crcs: Mapping[str, CrcSeal]) -> None:
    for name, value in given.items():
        if name not in ("pad", "trailer", *crcs) and value not in (None, b""):
            raise EncodeError(f"this packet has no header that brings an {name}")
