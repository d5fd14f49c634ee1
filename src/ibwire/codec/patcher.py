"""Edits that move no byte. They are made in place, several times faster than `editor` makes any edit."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ibwire.codec.checksums import ChecksumSeal, CrcSeal
from ibwire.headers import Ethernet

if TYPE_CHECKING:
    from ibwire.codec.decoder import DecodedPacket

FCS_SIZE = 4

# From a seal that was wrong, and by how much, to how wrong it is to be.
Miss = Callable[[ChecksumSeal | CrcSeal, int], int]


def resealed(old: DecodedPacket, new: bytearray, miss: Miss | None = None) -> bytes:
    """`new` is `old` with some bytes changed. Its checksums and CRCs become as right or as wrong as they were."""
    data, parts = bytes(old), old._measured().parts
    for seal in old._stack.seals:
        if isinstance(seal, CrcSeal):
            if (place := parts.get(seal.name)) and seal.start is not None:
                error = int.from_bytes(data[place], "little") ^ seal.compute(data, place.start)
                error = miss(seal, error) if error and miss else error
                new[place] = (seal.compute(new, place.start) ^ error).to_bytes(seal.crc.size, "little")
        elif seal.is_kept(data):
            error = seal.residue(data)
            seal.miss(new, b"", miss(seal, error) if error and miss else error)
    return bytes(new)


def has_good_fcs(packet: DecodedPacket) -> bool:
    data = bytes(packet)
    return len(data) - packet._measured().rest >= FCS_SIZE and packet.link == "ethernet" and with_fcs(data) == data


def keep_fcs(old: DecodedPacket, new: bytes, start_of: Callable[[int], int], reseal: Callable[[bytes], bytes]) -> bytes:
    """Return `new`, an edit of `old`, with each FCS good that was good in `old`, tunnelled or not.

    `start_of` gives the offset of the header at a position. `reseal` updates the checksums that cover an inner FCS.
    """
    for position, bytes_after in _good_inner_frames(old):
        start, end = start_of(position), len(new) - bytes_after
        new = reseal(new[:start] + with_fcs(new[start:end]) + new[end:])
    return with_fcs(new) if has_good_fcs(old) else new


def _good_inner_frames(packet: DecodedPacket) -> Iterator[tuple[int, int]]:
    """Yield the tunnelled Ethernet frames that end in a good FCS, innermost first.

    Each is the position of its header in the packet, and the number of bytes after its FCS.
    """
    data, stack = bytes(packet), packet._stack
    for position in reversed(range(1, len(stack.placed))):
        placed = stack.placed[position]
        if placed.spec is Ethernet._spec:
            end = min((bound.end(data) for bound in stack.bounds if bound.floor <= placed.start), default=len(data))
            frame = data[placed.start : end]
            if packet._measured().rest + FCS_SIZE <= end <= len(data) and with_fcs(frame) == frame:
                yield position, len(data) - end


def with_fcs(frame: bytes) -> bytes:
    """With a good FCS in its last four bytes."""
    return frame[:-FCS_SIZE] + zlib.crc32(frame[:-FCS_SIZE]).to_bytes(FCS_SIZE, "little")
