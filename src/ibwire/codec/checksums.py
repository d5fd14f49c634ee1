"""Computes and verifies CRCs (ICRC, VCRC, LPCRC), Internet checksums and the frame check sequence.

`CrcPlan.compute` is where the ICRC is computed; `headers/crcs.py` defines what it covers. A plan holds the offsets
and masks for one sequence of headers, so that each packet costs only the arithmetic.
"""

import struct
import zlib
from collections.abc import Sequence
from typing import Literal, NamedTuple, final

from ibwire.codec.fields import Checksum, Field
from ibwire.codec.forms import IpAddress
from ibwire.codec.spec import Crc, Data, PlacedHeader

Status = Literal["good", "bad", "unchecked"]


class Verdict(NamedTuple):
    """A CRC or checksum as found, and as it should be. Either is None if the bytes for it are missing."""

    value: int | None
    expected: int | None

    @property
    def status(self) -> Status:
        if self.value is None or self.expected is None:
            return "unchecked"
        return "good" if self.value == self.expected else "bad"


FCS_SIZE = 4
FCS_POLYNOMIAL = 0x04C11DB7  # IEEE 802.3, 3.2.9; that of `zlib.crc32`

_from_bytes = int.from_bytes
# Twice as fast as calling a named tuple's class.
_new_tuple = tuple.__new__


@final
class CrcPlan:
    """How to compute the CRC of the last of `headers`. `start` is None if the headers that it must cover are absent."""

    def __init__(self, crc: Crc, headers: Sequence[PlacedHeader]) -> None:
        first = next((placed for placed in reversed(headers) if placed.spec.name in crc.starts), None)
        self.crc, self.name = crc, crc.name
        self._unpack = struct.Struct({2: "<H", 4: "<I"}[crc.size]).unpack_from
        # The CRC's offset from the declared end of the packet.
        self.offset = -crc.size if crc.invariant else 0
        self.start = first.start if first else None
        self.state = crc.function(crc.starts[first.spec.name], 0) if first else 0
        # The bytes from `start` to `stop` are read with `mask` ORed over them.
        self.stop = headers[-1].stop
        masked = headers[headers.index(first) :] if first and crc.invariant else []
        fields = ((member, placed) for placed in masked for member in placed.spec.fields.values())
        places = {member: placed.bits(member) for member, placed in fields if member.variant}
        self.variants = {m: bits.mask << bits.shift + 8 * (self.stop - bits.stop) for m, bits in places.items()}
        self.mask = sum(self.variants.values())

    def compute(self, data: Data, at: int) -> int:
        """Return the CRC that belongs at offset `at`, reading the variant fields as all ones."""
        start, stop, function = self.start or 0, self.stop, self.crc.function
        masked = (_from_bytes(data[start:stop]) | self.mask).to_bytes(stop - start)
        return function(masked + data[stop:at], self.state)

    def verdict(self, data: Data, at: int) -> Verdict:
        (found,) = self._unpack(data, at)
        return _new_tuple(Verdict, (found, None if self.start is None else self.compute(data, at)))


class ChecksumPlan:
    """How to compute the Internet checksum (RFC 1071) of the last of `headers`.

    A sum of 16-bit words in ones' complement is the whole as one number, modulo 0xFFFF. This residue is zero
    if the checksum is right, and an edit keeps it.
    """

    def __init__(self, member: Field, role: Checksum, headers: Sequence[PlacedHeader]) -> None:
        own = headers[-1]
        self.role, self.name, self.position, self.index = role, own.spec.name, len(headers) - 1, member.index
        self.at, self.start = own.bits(member).start, own.start
        # Where the covered bytes end, unless a length field decides that.
        self.stop = None if role.covers_payload else own.stop
        self.protocol = int(role.protocol or 0)
        # Ones' complement has two zeros; where 0 means "none", the other is sent.
        self.zero = 0xFFFF if role.optional else 0
        # Each enclosing length field, with the bytes of CRC that this length counts too.
        bounds = [
            (bound, sum(crc.size for inner in headers[at:] if (crc := inner.spec.crc) and crc.invariant))
            for at, placed in enumerate(headers)
            if role.covers_payload and (bound := placed.length_field)
        ]
        self.length_field, self.outer_bounds = bounds[-1][0] if bounds else None, bounds[:-1]
        self.addresses = _find_ip_addresses(headers) if role.protocol is not None else None
        self.lacks_addresses = role.protocol is not None and not self.addresses

    def end(self, data: Data) -> int:
        """Return the offset at which the covered bytes end."""
        return self.length_field.end(data) if self.length_field else self.stop or len(data)

    def _overruns(self, data: Data) -> bool:
        """Return whether its length exceeds an outer one. It may then cover a CRC that covers it."""
        end = self.end(data)
        return any(bound.end(data) - crc < end for bound, crc in self.outer_bounds)

    def is_maintained(self, data: Data) -> bool:
        """Return whether an edit updates this checksum. An unused or overrunning one keeps its bytes."""
        return bool(self.read_stored(data) or not self.role.optional) and not self._overruns(data)

    def residue(self, data: Data) -> int:
        """Return the sum modulo 0xFFFF of the captured bytes, so that a truncated packet has one too."""
        end = self.stop or (
            self.length_field.end(data) if self.length_field else len(data)
        )  # `self.end`, inlined for speed
        covered = data[self.start : end]
        residue = _from_bytes(covered) % 0xFFFF
        if len(covered) & 1:
            residue <<= 8
        if self.addresses:
            residue += _from_bytes(data[self.addresses]) + self.protocol + end - self.start
        return residue % 0xFFFF

    def fill(self, data: bytearray, trailer: bytes | None) -> None:
        """Write the right checksum over a zero. A length field that is too large may include the trailer."""
        value = -self.residue(data + trailer if trailer else data) % 0xFFFF or self.zero
        data[self.at], data[self.at + 1] = value >> 8, value & 0xFF

    def write_with_residue(self, data: bytearray, trailer: bytes, residue: int) -> None:
        """Write the checksum that leaves this residue. One that already does keeps its way of writing zero."""
        whole = data + trailer if trailer else data
        if self.residue(whole) != residue:
            data[self.at], data[self.at + 1] = divmod(self.compute_checksum(whole, residue), 256)

    def read_stored(self, data: Data) -> int:
        return data[self.at] << 8 | data[self.at + 1]

    def compute_checksum(self, data: Data, residue: int = 0) -> int:
        """Return the checksum that would leave this residue; by default, the right one."""
        return (self.read_stored(data) - self.residue(data) + residue) % 0xFFFF or self.zero

    def verdict(self, data: Data) -> Verdict:
        found = self.read_stored(data)
        if self.end(data) > len(data) or self.lacks_addresses or not self.is_maintained(data):
            return Verdict(found, None)
        return Verdict(found, self.compute_checksum(data) if self.residue(data) else found)


def _find_ip_addresses(headers: Sequence[PlacedHeader]) -> slice | None:
    """Return the position of the adjacent source and destination addresses of the nearest IP header."""
    for placed in reversed(headers):
        ends = [placed.spec.fields[name] for name in placed.spec.ends or ()]
        if ends and isinstance(ends[0].form, IpAddress):
            return slice(placed.bits(ends[0]).start, placed.bits(ends[1]).stop)
    return None


def update_fcs(frame: bytes) -> bytes:
    """Return the frame with a good FCS, a CRC-32, in its last four bytes."""
    return frame[:-FCS_SIZE] + zlib.crc32(frame[:-FCS_SIZE]).to_bytes(FCS_SIZE, "little")
