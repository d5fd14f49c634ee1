"""Where a header and its fields lie in a frame."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

from ibwire.codec.fields import Field
from ibwire.codec.roles import Length
from ibwire.codec.spec import Spec

Data = bytes | bytearray


class Bits(NamedTuple):
    """A field's place: the bytes from `start` to `stop`, shifted down and masked."""

    start: int
    stop: int
    shift: int
    mask: int

    def read(self, data: Data) -> int:
        return int.from_bytes(data[self.start : self.stop]) >> self.shift & self.mask

    def write(self, data: bytearray, value: int) -> None:
        start, stop, shift, mask = self
        around = int.from_bytes(data[start:stop]) & ~(mask << shift)
        data[start:stop] = (around | value << shift).to_bytes(stop - start)

    def items(self, width: int) -> list["Bits"]:
        """The place of each item, if these bits are an array."""
        shifts = range(self.shift, self.shift + self.mask.bit_length(), width)
        return [self._replace(shift=shift, mask=(1 << width) - 1) for shift in shifts]


def offsets_of(places: Iterable[Bits]) -> list[int]:
    return sorted({offset for bits in places for offset in range(bits.start, bits.stop)})


def bytes_at(offsets: Sequence[int]) -> Callable[[bytes], Hashable]:
    """A fast way to get a key that is equal for frames which agree in these bytes."""
    return itemgetter(*offsets) if offsets else type


class Bound(NamedTuple):
    """A length field, as the place where it says that the packet ends."""

    # The two bytes that hold it.
    high: int
    low: int
    mask: int
    unit: int
    base: int
    # The end of its own header, which it cannot put the end before.
    floor: int
    name: str

    def end(self, data: Data) -> int:
        high, low, mask, unit, base, floor, _ = self
        end = ((data[high] << 8 | data[low]) & mask) * unit + base
        return end if end > floor else floor


class Placed(NamedTuple):
    spec: Spec
    start: int
    # The size of each field after the fixed part.
    tail: tuple[int, ...] = ()

    @property
    def stop(self) -> int:
        return self.start + self.spec.size + sum(self.tail)

    def bits(self, member: Field) -> Bits:
        """An optional field that is absent has no bits."""
        position = member.index - len(self.spec.fixed)
        if position < 0:
            first, width = 8 * self.start + (member.offset or 0), member.form.bits or 0
        else:
            first, width = (8 * (self.start + self.spec.size + sum(self.tail[:position])), 8 * self.tail[position])
        stop = -(-(first + width) // 8)
        return Bits(first // 8, stop, 8 * stop - first - width, (1 << width) - 1)

    @property
    def bound(self) -> Bound | None:
        for member, role in self.spec.with_role(Length):
            bits, base = self.bits(member), self.start if role.counts_header else self.stop
            return Bound(bits.start, bits.stop - 1, bits.mask, role.unit, base, self.stop, member.name)
        return None
