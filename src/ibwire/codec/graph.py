"""The parse graph: which header a link starts with, and which follows which."""

from collections.abc import Iterable, Mapping, Sequence

from ibwire.codec import registry
from ibwire.codec.fields import Field
from ibwire.codec.forms import Unsigned
from ibwire.codec.packet import Header
from ibwire.codec.reachability import shadowing, why_unreachable
from ibwire.codec.spec import Clue, Edge, Evidence, Spec
from ibwire.errors import UnknownNameError

LINKS: dict[str, list[Edge]] = {}


def bind(
    parents: type[Header] | Iterable[type[Header]],
    *chain: type[Header],
    peek: Mapping[str, int | range] | None = None,
    after: Mapping[str, int] | None = None,
    evidence: Evidence | Sequence[Clue] = (),
    _implies: Mapping[str, int] | None = None,
    _times: Clue | None = None,
    **when: int,
) -> None:
    """Say that the headers of `chain` follow a parent whose fields have the values in `when`.

    `after` asks the same of earlier headers, by full names, and `peek` of the first header of the chain. `evidence`
    is a function of the captured bytes, where the chain would start, and where the payload ends. The first binding
    that holds is taken, except that one which asks nothing of any field comes last. Stacking the same headers fills
    those fields in. A binding that could never be taken raises `TypeError`.

    `_implies` and `_times` are for ibwire's own headers: see `Edge`.
    """
    specs = tuple(cls._spec for cls in chain)
    asked = _ranges(specs, peek or {}), _fields(after), _clues(evidence), _times, _fields(_implies)
    added = []
    for parent in [cls._spec for cls in ([parents] if isinstance(parents, type) else parents)]:
        edge = Edge(specs, {name: _integer(parent, name, value) for name, value in when.items()}, *asked)
        position = _position(edge, parent.edges)
        earlier = shadowing(parent, edge, parent.edges[:position])
        if earlier and all(each.chain == specs for each in earlier):
            continue  # it is in force already
        if why := why_unreachable(parent, edge, earlier, LINKS.values()):
            raise TypeError(f"this binding to {parent.cls.__name__} can never be taken: {why}")
        added.append((parent, position, edge))
    for parent, position, edge in added:
        parent.edges.insert(position, edge)
        for spec in specs:
            spec.incoming.append((parent, edge))
    registry.changed()


def _position(edge: Edge, edges: Sequence[Edge]) -> int:
    """Return where a new edge goes: at the end, but before those that ask less."""
    position = len(edges)
    while position and edges[position - 1].is_fallback:
        if edge.is_fallback and (edges[position - 1].clues or not edge.clues):
            break
        position -= 1
    return position


def link(name: str, *chain: type[Header], evidence: Evidence | Sequence[Clue] = (), **peek: int) -> None:
    """Say that a frame of this link starts with `chain`, if the fields of its first header have these values."""
    edges = LINKS.setdefault(name, [])
    if chain:
        specs = tuple(cls._spec for cls in chain)
        edges.append(Edge(specs, peek=_ranges(specs, peek), clues=_clues(evidence)))
    registry.changed()


def _clues(evidence: Evidence | Sequence[Clue]) -> Sequence[Clue]:
    """A bare function is asked of each packet, so such packets decode more slowly."""
    return [Clue(evidence, ahead=None, measures=True)] if callable(evidence) else evidence


def _fields(values: Mapping[str, int] | None) -> dict[Field, int]:
    found = {}
    for name, value in (values or {}).items():
        group, _, attribute = name.partition(".")
        if group not in registry.SPECS:
            raise TypeError(registry.no_such("header", group, registry.SPECS))
        number = _integer(registry.SPECS[group], attribute, value)
        found[registry.SPECS[group].fields[attribute]] = number
    return found


def _ranges(chain: Sequence[Spec], peek: Mapping[str, int | range]) -> dict[str, range]:
    found = {}
    for name, allowed in peek.items():
        if not chain or allowed == range(0):
            raise TypeError(f"peek at {name} can never hold: it needs a header, and at least one value")
        last = _integer(chain[0], name, allowed[-1] if isinstance(allowed, range) else allowed)
        found[name] = allowed if isinstance(allowed, range) else range(last, last + 1)
    return found


def _integer(spec: Spec, name: str, value: int | str) -> int:
    """Return the number that a field is compared with. An enum's value may be given by name."""
    member = spec.fields.get(name)
    if member not in spec.fixed or not isinstance(member.form, Unsigned):
        raise TypeError(f"{spec.name}.{name} is not an integer in the fixed part of the header")
    number: int | None = member.raw(value)
    if number is None:
        raise TypeError(f"{member.name} is never None on the wire")
    return number


def entry_edges(name: str | type[Header]) -> list[Edge]:
    """How a link begins, or bytes that start at a header. Where a link and a header share a name, it is the link's."""
    if isinstance(name, type) and issubclass(name, Header):
        return [Edge((name._spec,))]
    if name in LINKS:
        return LINKS[name]
    if name in registry.SPECS:
        return [Edge((registry.SPECS[name],))]
    known = ", ".join(name for name, edges in LINKS.items() if edges)
    raise UnknownNameError(f"no link is called {name!r}: use one of {known}, or the name of a header")


def link_of(first: Spec) -> str:
    """The link whose frames start with this header."""
    named = (name for name, edges in LINKS.items() if any(edge.chain[0] is first for edge in edges))
    return next(named, first.name)
