"""Edits a decoded packet so that each length, checksum and CRC is exactly as right or as wrong as it was."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ibwire.codec.checksums import ChecksumSeal, CrcSeal
from ibwire.codec.encoder import assemble
from ibwire.codec.fields import Field
from ibwire.codec.packet import Header, Packet
from ibwire.codec.patcher import keep_fcs
from ibwire.codec.roles import Length, MessageLength, PadCount
from ibwire.errors import EncodeError

if TYPE_CHECKING:
    from ibwire.codec.decoder import DecodedPacket


def edit(old: DecodedPacket, headers: list[Header], parts: dict[str, Any]) -> bytes:
    """The bytes of `old` with these headers in place of its own, and these parts. None asks for one afresh."""
    return _Edit(old, headers, parts).result()


class _Edit:
    def __init__(self, old: DecodedPacket, headers: list[Header], parts: dict[str, Any]) -> None:
        wanted = Packet([], **{"payload": old.payload, "trailer": old.trailer, **parts})
        self.old, self.headers, self.named = old, headers, parts.keys()
        self.payload, self.given = wanted.payload, dict(wanted._given or {})
        self.errors: dict[int | str, int] = {}
        # A packet that ends before its CRCs has no place for a new pad or a new CRC.
        self.is_cut = old.stop is not None and old.stop.layer not in old._stack.crcs
        # How many more bytes there are inside the header at hand.
        self.growth = len(self.payload) - len(old.payload)

    def result(self) -> bytes:
        for seal in self.old._stack.seals:
            if isinstance(seal, CrcSeal):
                self._keep_crc(seal)
            else:
                self._keep_checksum(seal)
        for position in reversed(range(len(self.headers))):
            self.headers[position] = self._resized(self.old.headers[position], self.headers[position])
        if not self.named & {"payload", "pad"}:
            self.given.setdefault("pad", b"")  # or a short MAD would be filled
        data = assemble(self.headers, self.payload, self.given, self.errors)
        return data if "trailer" in self.named else keep_fcs(self.old, data, self._start_of, self._reassemble)

    def _start_of(self, position: int) -> int:
        return sum(len(bytes(header)) for header in self.headers[:position])

    def _reassemble(self, data: bytes) -> bytes:
        """Assemble the packet again, with the trailer that these bytes end in."""
        self.given["trailer"] = data[-len(self.old.trailer) :]
        return assemble(self.headers, self.payload, self.given, self.errors)

    def _keep_checksum(self, seal: ChecksumSeal) -> None:
        data = bytes(self.old)
        if seal.index in self.headers[seal.position]._seen and seal.is_kept(data):
            self.errors[seal.position] = seal.residue(data)

    def _keep_crc(self, seal: CrcSeal) -> None:
        found, expected = self.old._crc(seal.crc) or (None, None)
        if seal.name in self.given or (seal.name in self.named and (found is not None or not self.is_cut)):
            return
        if found is None or expected is None:
            self.given[seal.name] = b"" if found is None else found
        else:
            self.errors[seal.name] = found ^ expected

    def _resized(self, before: Header, after: Header) -> Header:
        """`after`, with the lengths that it was decoded with grown by as much as what they count."""
        spec, changes = after._spec, {}
        if spec.crc and spec.crc.invariant and spec.crc.name in self.old._measured().parts:
            crc = self.given.get(spec.crc.name)
            self.growth += len(crc) - spec.crc.size if isinstance(crc, bytes) else 0
        own = len(bytes(after)) - len(bytes(before)) if spec.tail and after is not before else 0
        for member in spec.fields.values():
            was, is_seen = before._values[member.index], member.index in after._seen
            match member.role:
                case PadCount(multiple):
                    changes[member.attribute] = self._repad(was, after._values[member.index], is_seen, multiple)
                case MessageLength(is_whole) if is_seen and self.growth and is_whole(self.headers):
                    changes[member.attribute] = max(0, after._values[member.index] + self.growth)
                case Length(counts_header, unit) if is_seen:
                    changes[member.attribute] = was + _units(member, self.growth + own * counts_header, unit)
        self.growth += own
        return after.replace(**changes) if changes else after

    def _repad(self, was: int, count: int | None, is_seen: bool, multiple: int) -> int | None:
        """Settle the pad, and return its count. A count that the caller set changes nothing but itself."""
        pad = self.given.get("pad")
        if not isinstance(pad, bytes):
            pad = self.old.pad
            if (count is None or "pad" in self.named) and not self.is_cut:
                pad = bytes(-len(self.payload) % multiple)
            elif self.growth % multiple and not self.is_cut:
                pad = bytes((len(pad) - self.growth) % multiple)
        self.given["pad"] = pad
        more = len(pad) - len(self.old.pad)
        self.growth += more
        return (was + more) % multiple if is_seen else count


def _units(member: Field, size: int, unit: int) -> int:
    if size % unit:
        raise EncodeError(f"{member.name} counts in words of {unit} bytes, so it cannot change by {size} bytes")
    return size // unit
