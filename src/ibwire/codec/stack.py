"""Headers in their places. All packets with the same headers of the same sizes share one `Stack`."""

from collections.abc import Callable, Hashable, Iterator
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

from ibwire.codec.checksums import ChecksumSeal, CrcSeal
from ibwire.codec.compiler import unpacker
from ibwire.codec.places import Bits, Bound, Placed, bytes_at, offsets_of
from ibwire.codec.roles import Checksum, PadCount
from ibwire.codec.spec import Spec


class Stack:
    def __init__(self, placed: tuple[Placed, ...]) -> None:
        self.placed = placed
        self.size = placed[-1].stop if placed else 0
        # How to make each header, and the innermost of each kind.
        self.makers: list[tuple[Callable[[bytes, int], Any], int]] = [
            (unpacker(each.spec), each.start) for each in placed
        ]
        self.innermost = {each.spec: maker for each, maker in zip(placed, self.makers, strict=True)}

    def then(self, spec: Spec, tail: tuple[int, ...] = ()) -> "Stack":
        return stack_of((*self.placed, Placed(spec, self.size, tail)))

    def bits(self, name: str) -> Bits:
        """The place of the innermost field of this name."""
        group, _, attribute = name.partition(".")
        placed = next(placed for placed in reversed(self.placed) if placed.spec.name == group)
        return placed.bits(placed.spec.fields[attribute])

    def _framing(self) -> Iterator[Placed]:
        """The headers that say where the packet ends. Once one has brought a CRC, the end is fixed."""
        for placed in self.placed:
            yield placed
            if placed.spec.crc:
                return

    @cached_property
    def bounds(self) -> list[Bound]:
        """The length fields that frame the packet, outermost first."""
        return [bound for placed in self._framing() if (bound := placed.bound)]

    @cached_property
    def closed(self) -> bool:
        return any(placed.spec.closed for placed in self._framing())

    @cached_property
    def pad_count(self) -> Bits | None:
        places = (placed.bits(member) for placed in self.placed for member, _ in placed.spec.with_role(PadCount))
        return next(places, None)

    @cached_property
    def length_offsets(self) -> list[int]:
        """The bytes that say where the payload, the pad and the CRCs lie."""
        offsets = [offset for bound in self.bounds for offset in (bound.high, bound.low)]
        return offsets + (offsets_of([self.pad_count]) if self.pad_count else [])

    @cached_property
    def length_bytes(self) -> Callable[[bytes], Hashable]:
        return bytes_at(self.length_offsets)

    @cached_property
    def seals(self) -> list[ChecksumSeal | CrcSeal]:
        """Innermost first, since each may cover those inside it."""
        seals: list[ChecksumSeal | CrcSeal] = []
        for count, placed in enumerate(self.placed, 1):
            if placed.spec.crc:
                seals.append(CrcSeal(placed.spec.crc, self.placed[:count]))
            for member, role in placed.spec.with_role(Checksum):
                if placed.bits(member).mask:
                    seals.append(ChecksumSeal(member, role, self.placed[:count]))
        return seals[::-1]

    @cached_property
    def crcs(self) -> dict[str, CrcSeal]:
        """In wire order."""
        return {seal.name: seal for seal in self.seals if isinstance(seal, CrcSeal)}

    @cached_property
    def sums(self) -> list[ChecksumSeal]:
        """Outermost first."""
        return [seal for seal in reversed(self.seals) if isinstance(seal, ChecksumSeal)]

    @cached_property
    def checksums(self) -> dict[str, ChecksumSeal]:
        """The innermost of each kind of header."""
        return {seal.name: seal for seal in self.sums}

    @cached_property
    def carriers(self) -> list[Placed]:
        """The headers up to the one that brings the invariant CRC, from the first that any CRC covers."""
        ends = [seal.stop for seal in self.crcs.values() if seal.crc.invariant]
        start = min((seal.stop - 1 if seal.start is None else seal.start for seal in self.crcs.values()), default=0)
        return [placed for placed in self.placed if ends and start < placed.stop <= ends[0]]

    @cached_property
    def cargo(self) -> tuple[Placed, ...]:
        """The headers that are payload to the transport, as a MAD's are: no opcode announces the first of them."""
        for at, (before, placed) in enumerate(pairwise(self.placed), 1):
            edges = before.spec.edges_to(placed.spec)
            if self.carriers and placed.start >= self.carriers[-1].stop and edges and all(each.after for each in edges):
                return self.placed[at:]
        return ()

    @cached_property
    def cargo_size(self) -> int:
        return self.size - self.cargo[0].start if self.cargo else 0

    @cached_property
    def reserve(self) -> int:
        """The bytes of CRC inside the declared length."""
        return -sum(seal.offset for seal in self.crcs.values())


stack_of = lru_cache(maxsize=4096)(Stack)
