"""CRCs and Internet checksums, each fitted to the headers of one kind of packet."""

from collections.abc import Sequence

from ibwire.codec.crcs import Crc, Verdict
from ibwire.codec.fields import Field
from ibwire.codec.forms import IpAddress
from ibwire.codec.places import Data, Placed
from ibwire.codec.roles import Checksum

_from_bytes = int.from_bytes


class CrcSeal:
    """The CRC that the last of `headers` brings. It cannot be computed if no header starts it."""

    def __init__(self, crc: Crc, headers: Sequence[Placed]) -> None:
        first = next((placed for placed in reversed(headers) if placed.spec.name in crc.starts), None)
        self.crc, self.name = crc, crc.name
        # Where it lies, from the declared end.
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
        """The CRC that belongs at `at`."""
        start, stop, function = self.start or 0, self.stop, self.crc.function
        masked = (_from_bytes(data[start:stop]) | self.mask).to_bytes(stop - start)
        return function(masked + data[stop:at], self.state)

    def verdict(self, data: Data, at: int) -> Verdict:
        found = _from_bytes(data[at : at + self.crc.size], "little")
        return Verdict(found, None if self.start is None else self.compute(data, at))


class ChecksumSeal:
    """The Internet checksum of the last of `headers`.

    A sum of 16-bit words in ones' complement is the whole as one number, modulo 0xFFFF. We call that the
    residue: it is zero if the checksum is right, and it is what an edit keeps.
    """

    def __init__(self, member: Field, role: Checksum, headers: Sequence[Placed]) -> None:
        own = headers[-1]
        self.role, self.name, self.position, self.index = role, own.spec.name, len(headers) - 1, member.index
        self.at, self.start = own.bits(member).start, own.start
        # Where it ends, if that is known beforehand.
        self.stop = None if role.covers_payload else own.stop
        self.protocol = int(role.protocol or 0)
        # Ones' complement has two zeros; where 0 means "none", the other is sent.
        self.zero = 0xFFFF if role.optional else 0
        # Each length that carries it, with the bytes of CRC that this length counts too.
        bounds = [
            (bound, sum(crc.size for inner in headers[at:] if (crc := inner.spec.crc) and crc.invariant))
            for at, placed in enumerate(headers)
            if role.covers_payload and (bound := placed.bound)
        ]
        self.bound, self.outer_bounds = bounds[-1][0] if bounds else None, bounds[:-1]
        self.addresses = _ip_addresses(headers) if role.protocol is not None else None

    def end(self, data: Data) -> int:
        return self.bound.end(data) if self.bound else self.stop or len(data)

    def overruns(self, data: Data) -> bool:
        """Whether it claims more than what carries it holds. It may then cover a CRC that covers it."""
        end = self.end(data)
        return any(bound.end(data) - crc < end for bound, crc in self.outer_bounds)

    def is_kept(self, data: Data) -> bool:
        """Whether an edit keeps its residue. If not, it keeps its bytes."""
        return bool(self.found(data) or not self.role.optional) and not self.overruns(data)

    def residue(self, data: Data) -> int:
        """Over as much as there is, so that it is kept for a cut packet too."""
        end = self.stop or self.end(data)
        covered = data[self.start : end]
        residue = _from_bytes(covered) % 0xFFFF
        if len(covered) & 1:
            residue <<= 8
        if self.addresses:
            residue += _from_bytes(data[self.addresses]) + self.protocol + end - self.start
        return residue % 0xFFFF

    def fill(self, data: bytearray, trailer: bytes | None) -> None:
        """Write the right checksum where there is a zero. A length that lies may take in the trailer."""
        value = -self.residue(data + trailer if trailer else data) % 0xFFFF or self.zero
        data[self.at], data[self.at + 1] = value >> 8, value & 0xFF

    def miss(self, data: bytearray, trailer: bytes, residue: int) -> None:
        """Write the checksum that leaves this residue. One that already does keeps its way of writing zero."""
        whole = data + trailer if trailer else data
        if self.residue(whole) != residue:
            data[self.at], data[self.at + 1] = divmod(self.corrected(whole, residue), 256)

    def found(self, data: Data) -> int:
        return data[self.at] << 8 | data[self.at + 1]

    def corrected(self, data: Data, residue: int = 0) -> int:
        """The checksum that would leave this residue."""
        return (self.found(data) - self.residue(data) + residue) % 0xFFFF or self.zero

    def verdict(self, data: Data) -> Verdict:
        found = self.found(data)
        lacks_addresses = self.role.protocol is not None and not self.addresses
        if self.end(data) > len(data) or lacks_addresses or not self.is_kept(data):
            return Verdict(found, None)
        return Verdict(found, self.corrected(data) if self.residue(data) else found)


def _ip_addresses(headers: Sequence[Placed]) -> slice | None:
    """The source and destination of the nearest IP header, which lie side by side."""
    for placed in reversed(headers):
        ends = [placed.spec.fields[name] for name in placed.spec.ends or ()]
        if ends and isinstance(ends[0].form, IpAddress):
            return slice(placed.bits(ends[0]).start, placed.bits(ends[1]).stop)
    return None
