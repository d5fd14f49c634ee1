"""A header's declaration, as the tools read it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ibwire.codec.crcs import Crc
from ibwire.codec.fields import Field, View
from ibwire.codec.forms import Unsigned
from ibwire.codec.roles import Length, Role, Sizer

if TYPE_CHECKING:
    from ibwire.codec.fields import Field
    from ibwire.codec.packet import Header

# Takes the captured bytes, where the chain would start, and where the payload is declared to end.
Evidence = Callable[[bytes, int, int], bool]


class Clue(NamedTuple):
    """A question that says what it reads, so that it is asked once of all the packets that agree in that.

    `ask` takes the arguments of `Evidence`, and then the value of each of `fields`.
    """

    ask: Callable[..., int]
    # Names of fields in the headers so far.
    fields: Sequence[str] = ()
    # Offsets from where the chain would start; None if any byte may matter. A frame that lacks them has only payload.
    ahead: Sequence[int] | None = ()
    # It reads where the payload ends.
    measures: bool = False


@dataclass(frozen=True, eq=False)
class Edge:
    """`chain` follows a header whose fields equal `when`."""

    chain: tuple[Spec, ...]
    when: Mapping[str, int] = field(default_factory=dict)
    # What the first header of the chain must itself say.
    peek: Mapping[str, range] = field(default_factory=dict)
    # What headers before the parent must say.
    after: Mapping[Field, int] = field(default_factory=dict)
    # For what no field announces. They are asked in order, until one fails.
    clues: Sequence[Clue] = ()
    # How often the chain stands, if not once.
    times: Clue | None = None
    # What stacking the chain fills in, besides `when` and `after`.
    implies: Mapping[Field, int] = field(default_factory=dict)

    @property
    def is_fallback(self) -> bool:
        return not (self.when or self.peek or self.after)


def announcements(specs: Sequence[Spec]) -> list[dict[str, int]]:
    """For each of these stacked headers, the values by which it says what follows."""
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
    cls: type[Header]
    name: str
    title: str
    # Of the fixed part: up to the first field whose size another field sets.
    size: int
    fields: dict[str, Field]
    views: dict[str, View]
    wireshark: str
    ends: tuple[str, str] | None
    # Its integers identify nobody, except those that say so.
    safe: bool
    crc: Crc | None
    # Nothing that follows belongs to it, and its frame is padded to this size.
    closed: bool
    min_frame: int
    # Zeros fill it and what it carries up to this size.
    fills: int
    # A packet may hold a list of it.
    repeats: bool
    edges: list[Edge] = field(default_factory=list)
    # Each edge whose chain has this header, with the header that it leaves.
    incoming: list[tuple[Spec, Edge]] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<Spec {self.name}>"

    def __post_init__(self) -> None:
        """Place the fields, and refuse a declaration that does not tile its size."""
        offset, fixed = 0, True
        for index, (attribute, member) in enumerate(self.fields.items()):
            member.name, member.index = f"{self.name}.{attribute}", index
            member.offset = offset if fixed else None
            fixed = fixed and member.extent is None
            packed = fixed and isinstance(member.form, Unsigned)
            if not packed and (offset % 8 or (member.form.bits or 0) % 8):
                raise TypeError(f"{member.name} must start and end on a byte boundary")
            if member.extent:
                self._size_by(member.extent.sizer, member)
            elif fixed:
                offset += member.form.bits or 0
        if offset != 8 * self.size:
            raise TypeError(f"the fields of {self.name} take {offset} bits, not the {8 * self.size} declared")
        for member, _ in self.with_role(Length):
            bits = member.form.bits or 0
            if member not in self.fixed or bits > 16 or ((member.offset or 0) + bits) % 8:
                raise TypeError(f"{member.name} is a length, so it must have at most 16 bits and end a byte")
        for attribute, derived in self.views.items():
            derived.name = f"{self.name}.{attribute}"

    def _size_by(self, name: str, sized: Field) -> None:
        sizer = self.fields.get(name)
        if sizer not in self.fixed or sizer.index >= sized.index or not isinstance(sizer.form, Unsigned):
            raise TypeError(f"{sized.name} must be sized by an integer before it, which {name} is not")
        sizer.role = Sizer()

    @cached_property
    def fixed(self) -> tuple[Field, ...]:
        members = tuple(self.fields.values())
        return members[: next((i for i, member in enumerate(members) if member.extent), None)]

    @cached_property
    def tail(self) -> tuple[Field, ...]:
        """The fields after the fixed part."""
        return tuple(self.fields.values())[len(self.fixed) :]

    @cached_property
    def converted(self) -> list[tuple[str, Field]]:
        """The fields that are not seen as they are stored."""
        return [(name, each) for name, each in self.fields.items() if each.enum or not isinstance(each.form, Unsigned)]

    @cached_property
    def sizers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(member.extent.sizer for member in self.tail if member.extent))

    def tail_sizes(self, read: Callable[[Field], int]) -> list[int]:
        """The size of each field of the tail, given a way to read the fixed part. A lie may give one below 0."""
        return [
            member.extent.size(read(self.fields[member.extent.sizer]))
            if member.extent
            else (member.form.bits or 0) // 8
            for member in self.tail
        ]

    def with_role(self, kind: type[R]) -> list[tuple[Field, R]]:
        return [(member, member.role) for member in self.fields.values() if isinstance(member.role, kind)]

    @cached_property
    def computed(self) -> frozenset[int]:
        """The indices of the fields that have a role."""
        return frozenset(member.index for member, _ in self.with_role(Role))

    def raws(self, values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(member.raw(value) for member, value in zip(self.fields.values(), values, strict=True))

    def edges_to(self, following: Spec) -> list[Edge]:
        return [edge for edge in self.edges if edge.chain[:1] == (following,)]
