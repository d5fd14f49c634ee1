"""The parse graph: which header a link starts with, and which follows which."""

from collections.abc import Iterable, Mapping

from ibwire.errors import UnknownNameError
from ibwire.registry import catalogue
from ibwire.registry.forms import Unsigned
from ibwire.registry.header import Header
from ibwire.registry.spec import Edge, Evidence, Spec

LINKS: dict[str, list[Edge]] = {}


def bind(
    parents: type[Header] | Iterable[type[Header]],
    *chain: type[Header],
    peek: Mapping[str, int | range] | None = None,
    evidence: Evidence | None = None,
    **when: int,
) -> None:
    """Say that the headers of `chain` follow a parent whose fields have the values in `when`.

    The first binding that holds is taken. Stacking the same headers fills those fields in.
    """
    edge = Edge(tuple(cls._spec for cls in chain), when, _ranges(peek or {}), evidence)
    if peek:
        _require_integers(edge.chain[0], {name: allowed[-1] for name, allowed in _ranges(peek).items()})
    for parent in [parents] if isinstance(parents, type) else parents:
        _require_integers(parent._spec, when)
        parent._spec.edges.append(edge)
    catalogue.changed()


def link(name: str, first: type[Header] | None, **peek: int) -> None:
    """Say that a frame of this link starts with `first`, if that header's fields have these values."""
    edges = LINKS.setdefault(name, [])
    if first:
        edges.append(Edge((first._spec,), peek=_ranges(peek)))
    catalogue.changed()


def _ranges(peek: Mapping[str, int | range]) -> dict[str, range]:
    return {name: value if isinstance(value, range) else range(value, value + 1) for name, value in peek.items()}


def _require_integers(spec: Spec, values: Mapping[str, int]) -> None:
    for name, value in values.items():
        member = spec.fields.get(name)
        if member not in spec.fixed or not isinstance(member.form, Unsigned):
            raise TypeError(f"{spec.name}.{name} is not an integer in the fixed part of the header")
        member.raw(value)


def entry_edges(name: str) -> list[Edge]:
    """How a link begins. A header's name is a link too, for bytes that start at that header."""
    if name in LINKS:
        return LINKS[name]
    if name in catalogue.SPECS:
        return [Edge((catalogue.SPECS[name],))]
    known = ", ".join(name for name, edges in LINKS.items() if edges)
    raise UnknownNameError(f"no link is called {name!r}: use one of {known}, or the name of a header")


def link_of(first: Spec) -> str:
    """The link whose frames start with this header."""
    named = (name for name, edges in LINKS.items() if any(edge.chain[0] is first for edge in edges))
    return next(named, first.name)
