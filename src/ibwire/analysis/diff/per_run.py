"""Checks for `--ignore run`: addresses, QPNs and keys must map one to one, and PSNs and MSNs advance alike.

The mapping is the one that most pairs of packets agree with, so a wrong value shows even in a flow's first packet.
"""

from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from ibwire.analysis.diff.capture import ABSENT, KEYED_HEADERS, Addressing, Flow, FlowTable, Identifier, psn_distance
from ibwire.analysis.diff.pairing import Pairing
from ibwire.transport.psn_and_opcodes import MSN_MODULUS, PSN_MODULUS

T = TypeVar("T", bound=Hashable)

_ADDRESS_MODULUS = 1 << 64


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
_RKey = tuple[Hashable, int, int]


def _pair_keys(a: FlowTable, b: FlowTable, partners: dict[int, int]) -> Iterator[tuple[int, str, _RKey, _RKey]]:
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
    votes, distances = Counter[tuple[_RKey, _RKey]](), Counter[tuple[_RKey, int]]()
    for i, header, one, other in _pair_keys(a, b, partners):
        votes[one, other] += 1
        if header != "ieth":
            distances[one, (b.va[partners[i]] - a.va[i]) % _ADDRESS_MODULUS] += 1
    mapping = _choose_mapping(votes)
    # The commonest distance between a region's addresses in A and in B is that between its bases.
    bases = dict(region_and_distance for region_and_distance, _ in reversed(distances.most_common()))
    if len(mapping) == len(votes) and len(bases) == len(distances):
        return
    for i, header, one, other in _pair_keys(a, b, partners):
        if header != "ieth" and (va := (a.va[i] + bases[one]) % _ADDRESS_MODULUS) != b.va[partners[i]]:
            yield Mismatch(i, f"{header}.va", 0, va)
        if (expected := mapping.get(one)) is None or expected[1] != other[1]:
            yield Mismatch(i, f"{header}.r_key", 0, expected and expected[1])


def _find_steps(offsets: Sequence[int], expected: int) -> Iterator[tuple[int, int]]:
    """Yield the index of each unexpected offset, and the expected one. An offset that repeats is expected next."""
    for at, offset in enumerate(offsets):
        if offset != expected:
            yield at, expected
            if at + 1 < len(offsets) and offsets[at + 1] == offset:
                expected = offset


class _RequestOffsets:
    """The offset that each PSN of a flow of requests had when it was first sent."""

    def __init__(self, first_psn: int, offset: int) -> None:
        self._first_psn = first_psn
        # Of each request in turn: its distance from the first PSN, and its offset.
        self._distances, self._offsets = array("i", [-PSN_MODULUS]), array("i", [offset])
        # The offset that each reported request should have had, by index.
        self._corrected: dict[int, int] = {}

    def add(self, psn: int, offset: int) -> bool:
        """Record a request. Return False if it is a resend with the offset that it had before."""
        distance = psn_distance(self._first_psn, psn)
        if distance <= self._distances[-1]:
            return offset != self._offsets[self._find_request(psn)]
        self._distances.append(distance)
        self._offsets.append(offset)
        return True

    def correct(self, psn: int, offset: int) -> None:
        """Let the responses to a reported request have the offset that it should have had."""
        self._corrected[self._find_request(psn)] = offset

    def measure_error(self, psn: int, offset: int) -> int:
        """Return how far a response is from the request that it answers."""
        at = self._find_request(psn)
        return 0 if offset == self._corrected.get(at) else (offset - self._offsets[at]) % PSN_MODULUS

    def _find_request(self, psn: int) -> int:
        return bisect_right(self._distances, psn_distance(self._first_psn, psn)) - 1


def check_sequences(a: FlowTable, b: FlowTable, pairing: Pairing) -> Iterator[Mismatch]:
    """Yield each PSN and MSN at which B stops advancing as A does.

    In each flow, B's numbers are A's plus an offset. A packet is reported where the offset changes, so a skip shows
    once. Responses take their offset from the requests that they answer.
    """
    partners, flows = pairing.partners, pairing.flows
    requests: dict[Flow, _RequestOffsets] = {}
    flows_in_a = {other: one for one, other in flows.items()}
    for flow in sorted(a.flows, key=lambda flow: flow.role == "response"):
        positions = [
            i
            for i in flow.positions
            if i in partners
            and i not in pairing.misdirected
            and a.psn[i] != ABSENT
            and b.flow[partners[i]].role == flow.role
        ]
        if not positions:
            continue
        other = flows.get(flow) or b.flow[partners[positions[0]]]
        offsets = [(b.psn[partners[i]] - a.psn[i]) % PSN_MODULUS for i in positions]
        if flow.role == "response":
            # Either capture may be the one whose responses are wrong.
            answered = [*a.answered.get(flow, []), *map(flows_in_a.get, b.answered.get(other, []))]
            candidates = [requests[each] for each in dict.fromkeys(answered) if each in requests]
            errors = _find_response_errors([a.psn[i] for i in positions], offsets, candidates)
            for at, expected in _find_steps(errors, 0):
                i = positions[at]
                yield Mismatch(i, "bth.psn", 0, (b.psn[partners[i]] - errors[at] + expected) % PSN_MODULUS)
            from_zero = bool(flow.has_first_message or other.has_first_message)
            yield from _check_msns(a, b, [(i, partners[i]) for i in positions], from_zero=from_zero)
            continue
        history = requests[flow] = _RequestOffsets(a.psn[positions[0]], offsets[0])
        new = [at for at, i in enumerate(positions) if history.add(a.psn[i], offsets[at])]
        start = _find_starting_offset(a, b, flow, other)
        for at, expected in _find_steps([offsets[at] for at in new], offsets[0] if start is None else start):
            i = positions[new[at]]
            history.correct(a.psn[i], expected)
            yield Mismatch(i, "bth.psn", 0, (a.psn[i] + expected) % PSN_MODULUS)


def _find_starting_offset(a: FlowTable, b: FlowTable, one: Flow, other: Flow) -> int | None:
    """Return the offset that two flows must start with, or None if it may be any."""
    if one.role == "cnp":
        return 0
    if one.starting_psn is None or other.starting_psn is None:
        return None
    # If neither starts where its handshake says, the first requests were not captured.
    if a.psn[one.positions[0]] != one.starting_psn and b.psn[other.positions[0]] != other.starting_psn:
        return None
    return (other.starting_psn - one.starting_psn) % PSN_MODULUS


def _find_response_errors(psns: list[int], offsets: list[int], candidates: list[_RequestOffsets]) -> list[int]:
    """Return how far each response is from the requests that fit best or, without any, from the first response."""
    if not candidates:
        return [(offset - offsets[0]) % PSN_MODULUS for offset in offsets]
    for requests in candidates:
        if not any(map(requests.measure_error, psns, offsets)):
            return [0] * len(psns)
    return max(
        (list(map(each.measure_error, psns, offsets)) for each in candidates), key=lambda errors: errors.count(0)
    )


def _check_msns(a: FlowTable, b: FlowTable, pairs: list[tuple[int, int]], *, from_zero: bool) -> Iterator[Mismatch]:
    pairs = [(i, j) for i, j in pairs if ABSENT not in (a.msn[i], b.msn[j])]
    offsets = [(b.msn[j] - a.msn[i]) % MSN_MODULUS for i, j in pairs]
    for at, expected in _find_steps(offsets, 0 if from_zero or not offsets else offsets[0]):
        i = pairs[at][0]
        yield Mismatch(i, "aeth.msn", 0, (a.msn[i] + expected) % MSN_MODULUS)
