"""Checking that the addresses, QPNs and keys of two runs map one to one.

The mapping is the one that most pairs of packets agree with, so a wrong value shows even in a flow's first packet.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple, TypeVar

from ibwire.analysis.diff.flows import ABSENT, KEYED_HEADERS, FlowTable
from ibwire.analysis.diff.identifiers import Addressing, Identifier

T = TypeVar("T", bound=Hashable)

_ADDRESSES = 1 << 64


class Mismatch(NamedTuple):
    """A field of the packet at `position` in A whose value in B is not the corresponding one."""

    position: int
    name: str
    depth: int
    # As a header stores it. None if A's value has no counterpart, and B's stands for another.
    expected: int | bytes | None


def _choose_mapping(votes: Counter[tuple[T, T]]) -> dict[T, T]:
    """Return the one-to-one mapping that takes the commonest pairs first, and of equals the earliest."""
    mapping: dict[T, T] = {}
    taken = set()
    for (one, other), _ in votes.most_common():
        if one not in mapping and other not in taken:
            mapping[one] = other
            taken.add(other)
    return mapping


def _pair_identifiers(a: Addressing, b: Addressing) -> Iterator[tuple[tuple[str, int], Identifier, Identifier]]:
    for place, one in a.identifiers.items():
        if other := b.identifiers.get(place):
            # Both under A's host, so that a wrong host is not also a wrong QP.
            yield place, one, other._replace(host=one.host)


def check_identifiers(a: FlowTable, b: FlowTable, partners: dict[int, int]) -> Iterator[Mismatch]:
    """Yield each address, QPN, Q_Key and communication ID that goes against the mapping."""
    # Most packets share their `Addressing` objects, so each combination is checked once.
    groups: dict[tuple[int, int], list[int]] = {}
    for i, j in partners.items():
        groups.setdefault((id(a.addressing[i]), id(b.addressing[j])), []).append(i)

    def pair_groups() -> Iterator[tuple[list[int], tuple[str, int], Identifier, Identifier]]:
        for group in groups.values():
            for paired in _pair_identifiers(a.addressing[group[0]], b.addressing[partners[group[0]]]):
                yield group, *paired

    votes = Counter[tuple[Identifier, Identifier]]()
    for group, _, one, other in pair_groups():
        if not one.is_well_known and not other.is_well_known:
            votes[one, other] += len(group)
    mapping = _choose_mapping(votes)
    for group, place, one, other in pair_groups():
        expected = one if one.is_well_known else mapping.get(one)
        # B's connection differs where its handshake was not captured.
        if expected is None or expected.value != other.value:
            yield from (Mismatch(i, *place, expected and expected.value) for i in group)


# An R_Key: its host in A, its value, and how often it has been invalidated before.
_Key = tuple[Hashable, int, int]


def _pair_keys(a: FlowTable, b: FlowTable, partners: dict[int, int]) -> Iterator[tuple[int, str, _Key, _Key]]:
    """Yield the position in A, the header and both R_Keys of each pair that has them."""
    invalidated_a, invalidated_b = Counter[Hashable](), Counter[Hashable]()
    latest: dict[Hashable, Hashable] = {}
    for i, j in partners.items():
        if ABSENT != a.keyed_header[i] == b.keyed_header[j]:
            host, header = a.addressing[i].destination, KEYED_HEADERS[a.keyed_header[i]]
            one, other = (host, a.r_key[i]), (host, b.r_key[j])
            yield i, header, (*one, invalidated_a.get(one, 0)), (*other, invalidated_b.get(other, 0))
            if header != "ieth":
                latest[one] = other
            elif latest.get(one) == other:
                # From here on, either number may name a new region.
                del latest[one]
                invalidated_a[one] += 1
                invalidated_b[other] += 1


def check_memory(a: FlowTable, b: FlowTable, partners: dict[int, int]) -> Iterator[Mismatch]:
    """Yield each R_Key that goes against the mapping, and each virtual address at another offset in its region."""
    votes, distances = Counter[tuple[_Key, _Key]](), Counter[tuple[_Key, int]]()
    for i, header, one, other in _pair_keys(a, b, partners):
        votes[one, other] += 1
        if header != "ieth":
            distances[one, (b.va[partners[i]] - a.va[i]) % _ADDRESSES] += 1
    mapping = _choose_mapping(votes)
    # The commonest distance between a region's addresses in A and in B is that between its bases.
    bases = dict(region_and_distance for region_and_distance, _ in reversed(distances.most_common()))
    if len(mapping) == len(votes) and len(bases) == len(distances):
        return
    for i, header, one, other in _pair_keys(a, b, partners):
        if header != "ieth" and (va := (a.va[i] + bases[one]) % _ADDRESSES) != b.va[partners[i]]:
            yield Mismatch(i, f"{header}.va", 0, va)
        if (expected := mapping.get(one)) is None or expected[1] != other[1]:
            yield Mismatch(i, f"{header}.r_key", 0, expected and expected[1])
