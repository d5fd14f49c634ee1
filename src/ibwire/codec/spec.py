"""`Spec`, the declaration of one header, with its edges in the parse graph and the positions of its fields."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from ibwire.codec.fields import Field, Length, NextHeader, Role, TailSize, View
from ibwire.codec.forms import LittleEndian, Unsigned

Data = bytes | bytearray
# A header's fields in wire order, each as an int, as bytes, or as None if it is to be computed.
Values = tuple[Any, ...]
# Takes the captured bytes, where the chain would start, and where the payload is declared to end.
Evidence = Callable[[bytes, int, int], bool]


@dataclass(frozen=True, eq=False)
class Crc:
    """The definition of a CRC that follows the payload, least significant byte first. `checksums` computes it."""

    name: str
    title: str
    size: int
    # Without its top bit. The CRC is reflected, and starts from and is XORed with all ones.
    polynomial: int
    # Continues a CRC over more data, as zlib.crc32 does; 0 starts one.
    function: Callable[[Data, int], int]
    # By header name: the CRC covers these bytes, then the packet from the nearest such header on.
    starts: Mapping[str, bytes]
    # True: it lies inside the declared length, and reads variant fields as ones. False: it follows, and covers all.
    invariant: bool
    wireshark: str


class Heuristic(NamedTuple):
    """A test for a header that no field announces. It declares what it reads, so that its result can be cached.

    `test` takes the arguments of `Evidence`, and then the value of each of `fields`.
    """

    test: Callable[..., int]
    # Names of fields in the headers so far.
    fields: Sequence[str] = ()
    # Offsets from where the chain would start; None if any byte may matter. A frame that lacks them has only payload.
    ahead: Sequence[int] | None = ()
    reads_payload_end: bool = False


@dataclass(frozen=True, eq=False)
class Edge:
    """An edge of the parse graph: `chain` follows a header whose fields equal `when`."""

    chain: tuple[Spec, ...]
    when: Mapping[str, int] = field(default_factory=dict)
    # The values that the first header of the chain must have.
    peek: Mapping[str, range] = field(default_factory=dict)
    # The values that headers before the parent must have.
    after: Mapping[Field, int] = field(default_factory=dict)
    # These are tested in order, until one fails.
    heuristics: Sequence[Heuristic] = ()
    # Returns how many times the chain repeats, if not once.
    times: Heuristic | None = None
    # The values that stacking the chain fills in, besides `when` and `after`.
    implies: Mapping[Field, int] = field(default_factory=dict)

    @property
    def is_fallback(self) -> bool:
        return not (self.when or self.peek or self.after)


def infer_next_header_values(specs: Sequence[Spec]) -> list[dict[str, int]]:
    """Return, for each of these stacked headers, the field values that select the headers after it."""
    values: list[dict[str, int]] = [{} for _ in specs]
    innermost: dict[str, dict[str, int]] = {}
    for position, spec in enumerate(specs[:-1]):
        innermost[spec.name], rest = values[position], tuple(specs[position + 1 :])
        edges = spec.edges_to(rest[0])
        if edge := min(edges, key=lambda edge: edge.chain != rest[: len(edge.chain)], default=None):
            values[position] |= edge.when
            for member, value in {**edge.after, **edge.implies}.items():
                innermost.get(member.group, {}).setdefault(member.attribute, value)
    return values


R = TypeVar("R", bound=Role)


@dataclass(eq=False, repr=False)
class Spec:
    """All that `@header` declares about one header. The codec, columns, scapy layers and fuzzers derive from it."""

    cls: type[Any]
    name: str
    title: str
    # The bytes in the fixed part: up to the first field whose size another field sets.
    size: int
    fields: dict[str, Field]
    views: dict[str, View]
    wireshark: str
    ends: tuple[str, str] | None
    # The anonymiser may keep its integers, except those marked `identifies`.
    safe: bool
    crc: Crc | None
    # It has no payload: what follows is the frame's trailer.
    closed: bool
    # Its frame is padded to this many bytes.
    min_frame: int
    # Zeros fill it and its payload up to this many bytes.
    fills: int
    # A packet may hold a list of it.
    repeats: bool
    # Its frame may end in a frame check sequence.
    has_fcs: bool
    # The upper-layer protocol that it belongs to. To the transport it is payload, and it stays so unless it is whole.
    protocol: str
    edges: list[Edge] = field(default_factory=list)
    # Each edge whose chain has this header, with the header that it leaves.
    incoming: list[tuple[Spec, Edge]] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<Spec {self.name}>"

    def __post_init__(self) -> None:
        """Give each field its offset, and refuse a declaration whose fields do not add up to its size."""
        offset, fixed = 0, True
        for index, (attribute, member) in enumerate(self.fields.items()):
            member.name, member.index = f"{self.name}.{attribute}", index
            member.offset = offset if fixed else None
            fixed = fixed and member.extent is None
            packed = fixed and type(member.form) is Unsigned
            if isinstance(member.form, LittleEndian) and not isinstance(member.role, NextHeader | TailSize | None):
                raise TypeError(f"{member.name} is a length or a checksum, so it must be big-endian")
            if not packed and (offset % 8 or (member.form.bits or 0) % 8):
                raise TypeError(f"{member.name} must start and end on a byte boundary")
            if member.extent:
                self._mark_size_field(member.extent.sizer, member)
            elif fixed:
                offset += member.form.bits or 0
        if offset != 8 * self.size:
            raise TypeError(f"the fields of {self.name} take {offset} bits, not the {8 * self.size} declared")
        for member, _ in self.lengths:
            bits = member.form.bits or 0
            if member not in self.fixed or bits > 16 or ((member.offset or 0) + bits) % 8:
                raise TypeError(f"{member.name} is a length, so it must have at most 16 bits and end a byte")
        for attribute, view in self.views.items():
            view.name = f"{self.name}.{attribute}"

    def _mark_size_field(self, name: str, sized: Field) -> None:
        sizer = self.fields.get(name)
        if sizer not in self.fixed or sizer.index >= sized.index or not isinstance(sizer.form, Unsigned):
            raise TypeError(f"{sized.name} must be sized by an integer before it, which {name} is not")
        sizer.role = TailSize()

    @cached_property
    def fixed(self) -> tuple[Field, ...]:
        """The fields before the first of variable size."""
        members = tuple(self.fields.values())
        return members[: next((i for i, member in enumerate(members) if member.extent), None)]

    @cached_property
    def tail(self) -> tuple[Field, ...]:
        """The fields after the fixed part."""
        return tuple(self.fields.values())[len(self.fixed) :]

    @cached_property
    def size_fields(self) -> tuple[str, ...]:
        """The names of the fields that set the sizes of the variable ones."""
        return tuple(dict.fromkeys(member.extent.sizer for member in self.tail if member.extent))

    def tail_sizes(self, read: Callable[[Field], int]) -> list[int]:
        """Return the bytes in each field after the fixed part. A bad size field may give a negative number."""
        return [
            member.extent.size(read(self.fields[member.extent.sizer]))
            if member.extent
            else (member.form.bits or 0) // 8
            for member in self.tail
        ]

    def with_role(self, role: type[R]) -> list[tuple[Field, R]]:
        return [(member, member.role) for member in self.fields.values() if isinstance(member.role, role)]

    @cached_property
    def lengths(self) -> list[tuple[Field, Length]]:
        return self.with_role(Length)

    @cached_property
    def computed(self) -> frozenset[int]:
        """The indices of the fields that have a role."""
        return frozenset(member.index for member, _ in self.with_role(Role))

    def to_raw(self, values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(member.raw(value) for member, value in zip(self.fields.values(), values, strict=True))

    def edges_to(self, following: Spec) -> list[Edge]:
        return [edge for edge in self.edges if edge.chain[:1] == (following,)]


class BitRange(NamedTuple):
    """A field's position in a frame: the bytes from `start` to `stop`, shifted down and masked."""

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

    def items(self, width: int) -> list[BitRange]:
        """Return the position of each `width`-bit item, if these bits are an array."""
        shifts = range(self.shift, self.shift + self.mask.bit_length(), width)
        return [self._replace(shift=shift, mask=(1 << width) - 1) for shift in shifts]


class SwappedRange(BitRange):
    """The position of a little-endian field."""

    __slots__ = ()

    def read(self, data: Data) -> int:
        return int.from_bytes(data[self.start : self.stop], "little")

    def write(self, data: bytearray, value: int) -> None:
        data[self.start : self.stop] = value.to_bytes(self.stop - self.start, "little")


def list_byte_offsets(places: Iterable[BitRange]) -> list[int]:
    return sorted({offset for bits in places for offset in range(bits.start, bits.stop)})


def make_key_getter(offsets: Sequence[int]) -> Callable[[bytes], Hashable]:
    """Return a function that reads these bytes of a frame, as a dictionary key."""
    return itemgetter(*offsets) if offsets else type


class LengthField(NamedTuple):
    """The position and unit of a field that gives the packet's length."""

    # The offsets of the two bytes that hold it.
    high: int
    low: int
    mask: int
    unit: int
    base: int
    # The end of its own header: the packet cannot end before that.
    floor: int
    name: str

    @property
    def bits(self) -> BitRange:
        return BitRange(self.high, self.low + 1, 0, self.mask)

    def end(self, data: Data) -> int:
        """Return the byte offset at which this field says that the packet ends."""
        high, low, mask, unit, base, floor, _ = self
        end = ((data[high] << 8 | data[low]) & mask) * unit + base
        return end if end > floor else floor


class PlacedHeader(NamedTuple):
    """A header at its byte offset in a frame."""

    spec: Spec
    start: int
    # The size of each field after the fixed part.
    tail: tuple[int, ...] = ()

    @property
    def stop(self) -> int:
        return self.start + self.spec.size + sum(self.tail)

    def bits(self, member: Field) -> BitRange:
        """Return a field's position in the frame. An optional field that is absent has no bits."""
        position = member.index - len(self.spec.fixed)
        if position < 0:
            first, width = 8 * self.start + (member.offset or 0), member.form.bits or 0
        else:
            first, width = (8 * (self.start + self.spec.size + sum(self.tail[:position])), 8 * self.tail[position])
        stop = -(-(first + width) // 8)
        cls = SwappedRange if isinstance(member.form, LittleEndian) else BitRange
        return cls(first // 8, stop, 8 * stop - first - width, (1 << width) - 1)

    @property
    def length_field(self) -> LengthField | None:
        """The header's length field, if it has one."""
        for member, role in self.spec.lengths:
            bits, base = self.bits(member), self.start if role.counts_header else self.stop
            return LengthField(bits.start, bits.stop - 1, bits.mask, role.unit, base, self.stop, member.name)
        return None
