"""Checks for `--ignore run`: addresses, QPNs and keys must map one to one, and virtual addresses keep their offsets.

The mapping is the one that most pairs of packets agree with, so a wrong value shows even in a flow's first packet.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from ibwire.analysis.diff.addressing import Addressing, Identifier
from ibwire.analysis.diff.alignment import UNPAIRED, find_first_equal
from ibwire.analysis.diff.flow_columns import KEYED_HEADERS
from ibwire.analysis.diff.flows import group_positions
from ibwire.analysis.diff.mismatches import Mismatches
from ibwire.analysis.diff.packets import ABSENT, Place
from ibwire.analysis.diff.pairing import FlowPairing
from ibwire.table.columns import Array, Bools, Ints

T = TypeVar("T", bound=Hashable)

_IETH = KEYED_HEADERS.index("ieth")


def _choose_mapping(ranked: Iterable[tuple[T, T]]) -> dict[T, T]:
    """Return the one-to-one mapping that takes the earlier of these pairs first."""
    mapping: dict[T, T] = {}
    taken = set()
    for one, other in ranked:
        if one not in mapping and other not in taken:
            mapping[one] = other
            taken.add(other)
    return mapping


def _find_first_rows(high: Ints, low: Ints) -> Array:
    """Return for each row the first that has the same two numbers, of 32 bits each."""
    return find_first_equal(high.astype(np.int64) << 32 | low, high[:0])[0]


def _rank_by_count(first_rows: Ints) -> Array:
    """Return the distinct values of `first_rows`: the commonest first, and of equals the earliest."""
    counts = np.bincount(first_rows)
    distinct = np.flatnonzero(counts)
    return distinct[np.argsort(-counts[distinct], kind="stable")]


def _pair_identifiers(a: Addressing, b: Addressing) -> Iterator[tuple[Place, Identifier, Identifier]]:
    for place, one in a.identifiers.items():
        if other := b.identifiers.get(place):
            # Both under A's host, so that a wrong host is not also a wrong QP.
            yield place, one, Identifier(other.kind, one.host, other.value, other.connection)


def check_identifiers(pairing: FlowPairing) -> Iterator[Mismatches]:
    """Yield each address, QPN, Q_Key and communication ID that goes against the mapping."""
    a, b = pairing.table_a, pairing.table_b
    paired = np.flatnonzero(pairing.partners != UNPAIRED).astype(np.int32)
    in_a, in_b = a.addressing_number[paired], b.addressing_number[pairing.partners[paired]]
    # Most packets share their addressing with many others, so each combination is checked once.
    groups = group_positions(_find_first_rows(in_a, in_b))

    def list_identifiers() -> Iterator[tuple[Array, Place, Identifier, Identifier]]:
        for rows in groups:
            for found in _pair_identifiers(a.addressings[in_a[rows[0]]], b.addressings[in_b[rows[0]]]):
                yield rows, *found

    votes = Counter[tuple[Identifier, Identifier]]()
    for rows, _, one, other in list_identifiers():
        if not one.is_well_known and not other.is_well_known:
            votes[one, other] += len(rows)
    mapping = _choose_mapping(pair for pair, _ in votes.most_common())
    for rows, place, one, other in list_identifiers():
        expected = one if one.is_well_known else mapping.get(one)
        # B's connection differs where its handshake was not captured.
        if expected is None or expected.value != other.value:
            yield Mismatches(place, paired[rows], np.array([expected and expected.value], object).repeat(len(rows)))


def check_memory(pairing: FlowPairing) -> Iterator[Mismatches]:
    """Yield each virtual address at another offset in its region, and each R_Key that goes against the mapping."""
    a, b, partners = pairing.table_a.capture, pairing.table_b.capture, pairing.partners
    headers = a.load("keyed_header")
    i = np.flatnonzero((headers != ABSENT) & (partners != UNPAIRED))
    i = i[headers[i] == b.load("keyed_header")[partners[i]]]
    if not len(i):
        return
    headers, r_keys_a, r_keys_b = headers[i], a.load("r_key")[i], b.load("r_key")[partners[i]]
    numbers: dict[Hashable, int] = {}
    hosts = np.array([numbers.setdefault(each.destination, len(numbers)) for each in pairing.table_a.addressings])
    hosts = hosts[pairing.table_a.addressing_number[i]]
    # Both under A's host. A key or a region is known by its first row.
    keys_a, keys_b = _find_first_rows(hosts, r_keys_a), _find_first_rows(hosts, r_keys_b)
    counts_a, counts_b = _count_invalidations(keys_a, keys_b, headers == _IETH)
    regions_a, regions_b = _find_first_rows(keys_a, counts_a), _find_first_rows(keys_b, counts_b)

    def report(attribute: str, is_wrong: Bools, expected: Array) -> Iterator[Mismatches]:
        for number, header in enumerate(KEYED_HEADERS):
            if len(rows := np.flatnonzero(is_wrong & (headers == number))):
                yield Mismatches((f"{header}.{attribute}", 0), i[rows], expected[rows])

    addresses_a, addresses_b, has_address = a.load("va")[i], b.load("va")[partners[i]], headers != _IETH
    offsets = _find_base_offsets(regions_a[has_address], (addresses_b - addresses_a)[has_address], len(i))
    expected = addresses_a + offsets[regions_a]
    yield from report("va", has_address & (expected != addresses_b), expected)

    ranked = _rank_by_count(_find_first_rows(regions_a, regions_b))
    mapping = _choose_mapping(zip(regions_a[ranked].tolist(), regions_b[ranked].tolist(), strict=True))
    mapped = np.full(len(i), ABSENT)
    mapped[list(mapping)] = r_keys_b[list(mapping.values())]
    if (is_wrong := mapped[regions_a] != r_keys_b).any():
        yield from report("r_key", is_wrong, np.where(mapped == ABSENT, None, mapped)[regions_a])  # type: ignore[call-overload]


def _count_invalidations(keys_a: Ints, keys_b: Ints, is_invalidation: Bools) -> tuple[Array, Array]:
    """Return for each pair of R_Keys how often each has been invalidated before. A key is a row's number."""
    counts_a, counts_b, so_far_a, so_far_b = np.zeros((4, len(keys_a)), np.int32)
    rows = np.flatnonzero(np.isin(keys_a, keys_a[is_invalidation]) | np.isin(keys_b, keys_b[is_invalidation]))
    # Python reads and writes a memoryview several times faster than an array.
    in_a, in_b, invalidated_a, invalidated_b = counts_a.data, counts_b.data, so_far_a.data, so_far_b.data
    latest: dict[int, int] = {}
    columns = (rows, keys_a[rows], keys_b[rows], is_invalidation[rows])
    for row, one, other, invalidates in zip(*(column.data for column in columns), strict=True):
        in_a[row], in_b[row] = invalidated_a[one], invalidated_b[other]
        if not invalidates:
            latest[one] = other
        elif latest.get(one) == other:
            # From here on, either number may name a new region.
            del latest[one]
            invalidated_a[one] += 1
            invalidated_b[other] += 1
    return counts_a, counts_b


def _find_base_offsets(regions: Ints, distances: Array, size: int) -> Array:
    """Return for each region the commonest distance between its addresses in A and in B: that between its bases."""
    ranked = _rank_by_count(_find_first_rows(regions, find_first_equal(distances.view(np.int64), regions[:0])[0]))
    offsets = np.zeros(size, np.uint64)
    # Of several writes to one place, the last stays.
    offsets[regions[ranked[::-1]]] = distances[ranked[::-1]]
    return offsets
