"""The memory regions of the device that cases are aimed at, and the placing of requests inside them."""

from collections.abc import Sequence
from typing import NamedTuple

from ibwire.codec.packet import Packet
from ibwire.craft.connection import ATOMIC_BYTES
from ibwire.headers.operations import OPERATIONS
from ibwire.units import parse_size, parse_whole

_ADDRESSES, _KEYS = 1 << 64, 1 << 32
_WHOLE_REGION = 1  # a FLUSH's selectivity


class Region(NamedTuple):
    va: int
    size: int
    r_key: int

    @classmethod
    def parse(cls, text: str) -> "Region":
        if len(words := text.split(",")) != len(cls._fields):
            raise ValueError(f"{text!r} is not VA,SIZE,R_KEY, as in 0x1000,64KB,7")
        size = parse_whole(words[1]) if "x" in words[1].lower() else parse_size(words[1])
        region = cls(parse_whole(words[0]), size, parse_whole(words[2]))
        if not (0 <= region.va < region.va + size <= _ADDRESSES and 0 <= region.r_key < _KEYS):
            raise ValueError(f"{text!r} needs at least one byte, addresses of 64 bits and an R_Key of 32")
        return region

    def __str__(self) -> str:
        return f"{self.va:#x},{self.size},{self.r_key:#x}"


def is_atomic(packet: Packet) -> bool:
    return bool(packet.atomiceth) or OPERATIONS[packet.bth.opcode].operation == "ATOMIC_WRITE"


def is_allowed(packet: Packet, regions: Sequence[Region]) -> bool:
    """Return whether one of the regions has all the memory that a packet names. No bytes need no region."""
    if not (header := packet.reth or packet.atomiceth):
        return True
    keyed = [each for each in regions if each.r_key == header.r_key]
    if packet["feth.selectivity"] == _WHOLE_REGION:
        return bool(keyed)
    length = _get_length(packet)
    return not length or any(each.va <= header.va <= each.va + each.size - length for each in keyed)


def limit_length(packet: Packet, most: int) -> Packet:
    """Return a request whose DMA length is at most `most`, unless its payload fixes the length."""
    if not packet.reth or (packet.payload and OPERATIONS[packet.bth.opcode].ends):
        return packet
    least = len(packet.payload) + bool(packet.payload)
    length = least + _fold(max(0, packet.reth.dma_length - least), max(0, most - least), 1 << 32)
    return packet.replace({"reth.dma_length": length})


def place(packet: Packet, region: Region) -> Packet:
    """Return a request with the region's key, and with an address inside it if its length allows that."""
    header = packet.reth or packet.atomiceth
    step = ATOMIC_BYTES if is_atomic(packet) else 1
    first = region.va + -region.va % step
    room = max(0, region.va + region.size - _get_length(packet) - first)
    va = (first + _fold(header.va, room, _ADDRESSES) // step * step) % _ADDRESSES
    return packet.replace({f"{header._spec.name}.va": va, f"{header._spec.name}.r_key": region.r_key})


def _get_length(packet: Packet) -> int:
    return packet.reth.dma_length if packet.reth else ATOMIC_BYTES


def _fold(value: int, most: int, modulus: int) -> int:
    """Map a value below `modulus` to one up to `most`, so that values at either end stay at that end."""
    return value % (most + 1) if value < modulus // 2 else most - (modulus - 1 - value) % (most + 1)
