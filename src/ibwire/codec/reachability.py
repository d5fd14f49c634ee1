"""Finds the bindings that no packet could take."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from ibwire.codec.crcs import Crc
from ibwire.codec.spec import Edge, Spec

# For each place that an edge tests: the values that pass, and all the values that fit there.
Tests = Mapping[Hashable, tuple[range, range]]


def shadowing(parent: Spec, edge: Edge, earlier: Sequence[Edge]) -> list[Edge]:
    """Return the earlier edges that together take every packet that `edge` would, or none if some are left."""
    # One pass for each value, with no call for each edge: importing ibwire compares thousands of pairs.
    for name, value in edge.when.items():
        earlier = [other for other in earlier if other.when.get(name, value) == value]
    for member, value in edge.after.items():
        earlier = [other for other in earlier if other.after.get(member, value) == value]
    if not (earlier := [other for other in earlier if not other.clues]):
        return []
    present = {parent.name, *(member.group for member in edge.after)}
    rivals = [
        other
        for other in earlier
        if all(member.group in present for member in other.after)
        and all(allowed.step == 1 for allowed in other.peek.values())
    ]
    left = [_tests(parent, edge)] if rivals else []
    for count, rival in enumerate(rivals, 1):
        left = [part for tests in left for part in _without(tests, _tests(parent, rival))]
        if not left:
            return rivals[:count]
    return []


def why_unreachable(parent: Spec, edge: Edge, shadows: Sequence[Edge], links: Iterable[Sequence[Edge]]) -> str:
    """Return why the edge can never be taken, or "" if it can. A header that is bound nowhere may yet be."""
    if shadows:
        taken = dict.fromkeys(" / ".join(spec.cls.__name__ for spec in each.chain) or "payload" for each in shadows)
        return f"earlier bindings already read those packets as {' or '.join(taken)}"
    if not parent.incoming:
        return ""
    chains = (
        other.chain
        for source, other in parent.incoming
        if all(other.when.get(m.attribute, value) == value for m, value in edge.after.items() if m.group == source.name)
    )
    if (first := next(chains, None)) and first[-1] is not parent and all(chain[-1] is not parent for chain in chains):
        return f"{first[first.index(parent) + 1].cls.__name__} always follows it there"
    for member in edge.after:
        if any(spec.name == member.group for spec in _ancestors(parent)):
            continue
        # The named header may still be bound above one that has no parent yet.
        if all(_is_bound(spec, links) for spec in _ancestors(parent)):
            return f"no binding so far puts {member.group} before it"
    for crc in (spec.crc for spec in edge.chain if spec.crc):
        if not any(not spec.incoming or _starts_link(spec, links) for spec in _ancestors(parent, avoiding=crc)):
            return f"a packet has only one {crc.name.upper()}"
    return ""


def _tests(parent: Spec, edge: Edge) -> Tests:
    values = {parent.fields[name]: value for name, value in edge.when.items()} | dict(edge.after)
    tests: dict[Hashable, tuple[range, range]] = {
        member: (range(value, value + 1), range(member.largest + 1)) for member, value in values.items()
    }
    for name, allowed in edge.peek.items():
        member, (low, high) = edge.chain[0].fields[name], sorted((allowed[0], allowed[-1]))
        # Fields of different headers are the same test if they lie in the same place.
        tests[member.offset, member.form.bits] = range(low, high + 1), range(member.largest + 1)
    return tests


def _without(tests: Tests, taken: Tests) -> list[Tests]:
    """Return the packets that pass `tests` but not `taken`, as several sets of tests."""
    parts, inside = list[Tests](), dict(tests)
    for place, (theirs, whole) in taken.items():
        ours = inside[place][0] if place in inside else whole
        both = range(max(ours.start, theirs.start), min(ours.stop, theirs.stop))
        if not both:
            return [tests]
        rest = range(ours.start, both.start), range(both.stop, ours.stop)
        parts += [inside | {place: (values, whole)} for values in rest if values]
        inside[place] = both, whole
    return parts


def _ancestors(spec: Spec, avoiding: Crc | None = None) -> Iterator[Spec]:
    """Yield the header and all that can come before it, along paths with no header that brings this CRC."""
    found, pending = set[Spec](), [spec]
    for each in pending:  # nearest first, since callers stop at the first that they look for
        if each not in found and not (avoiding and each.crc is avoiding):
            found.add(each)
            yield each
            for source, edge in each.incoming:
                pending += [source, *edge.chain[: edge.chain.index(each)]]


def _starts_link(spec: Spec, links: Iterable[Sequence[Edge]]) -> bool:
    return any(spec in edge.chain for edges in links for edge in edges)


def _is_bound(spec: Spec, links: Iterable[Sequence[Edge]]) -> bool:
    return bool(spec.incoming) or _starts_link(spec, links)
