"""An edge of the parse graph, and what it may ask of a packet."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ibwire.registry.fields import Field
    from ibwire.registry.spec import Spec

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
