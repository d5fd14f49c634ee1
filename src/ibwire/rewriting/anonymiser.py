"""`--anonymize`. A new packet is all zeros, and only what is declared safe, or mapped, is put into it."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.diagnosis import is_local_damage
from ibwire.codec.patcher import resealed
from ibwire.codec.places import Bits, Placed
from ibwire.codec.seals import ChecksumSeal, CrcSeal
from ibwire.codec.stack import Stack
from ibwire.headers.crcs import ICRC
from ibwire.registry.catalogue import SPECS
from ibwire.registry.fields import Field
from ibwire.registry.forms import Numbers, Unsigned
from ibwire.registry.privacy import Host, Key, Memory
from ibwire.registry.roles import Checksum
from ibwire.rewriting.pseudonyms import Pseudonyms

# How wrong a bad CRC or checksum becomes. The true difference may be a checksum of what was removed.
_BLURRED = 0x5A5A


class _Plan(NamedTuple):
    # The bits of the headers that are kept, as one number.
    kept: int
    mapped: list[tuple[Bits, Callable[[int], int]]]


class Anonymiser:
    def __init__(self, key: bytes) -> None:
        self._names = Pseudonyms(key)
        self._plan = lru_cache(maxsize=1024)(self._make_plan)

    def __call__(self, packet: DecodedPacket) -> DecodedPacket:
        data, size = bytes(packet), packet._stack.size
        kept, mapped = self._plan(packet._stack)
        new = bytearray((int.from_bytes(data[:size]) & kept).to_bytes(size).ljust(len(data), b"\0"))
        for bits, mapping in mapped:
            bits.write(new, mapping(bits.read(data)))
        for seal in packet._stack.sums:
            # Not the checksum itself, which sums what was removed: only that there is one.
            new[seal.at + 1] = bool(seal.found(data))

        def miss(seal: ChecksumSeal | CrcSeal, error: int) -> int:
            is_harmless = isinstance(seal, CrcSeal) and seal.crc is ICRC and is_local_damage(packet, error)
            return error if is_harmless else _BLURRED

        return packet._with_bytes(resealed(packet, new, miss))

    def _make_plan(self, stack: Stack) -> _Plan:
        kept, mapped = 0, []
        for placed in stack.placed:
            for member in placed.spec.fields.values():
                bits = placed.bits(member)
                if mapping := self._mapping(member, bits.mask.bit_length()):
                    mapped.append((bits, mapping))
                elif _is_safe(placed, member):
                    kept |= bits.mask << bits.shift + 8 * (stack.size - bits.stop)
        return _Plan(kept, mapped)

    def _mapping(self, member: Field, bits: int) -> Callable[[int], int] | None:
        match member.identifies if bits else None:
            case Host():
                return lambda address: self._names.host(address, bits)
            case Memory():
                return partial(self._names.memory, bits=bits)
            case Key() as kind:
                return lambda value: self._names.key(value, bits, kind)
        return None


def _is_safe(placed: Placed, member: Field) -> bool:
    if member.identifies or isinstance(member.role, Checksum):
        return False
    if member.role or member.attribute in _steering(placed):
        return True
    return (
        placed.spec.safe and isinstance(member.form, Unsigned | Numbers) and not member.attribute.startswith("reserved")
    )


def _steering(placed: Placed) -> Iterator[str]:
    """The fields by which the parse graph finds this header, or the next."""
    for edge in placed.spec.edges:
        yield from edge.when
    for spec in SPECS.values():
        for edge in spec.edges_to(placed.spec):
            yield from edge.peek
