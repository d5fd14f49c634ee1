"""Checking that the PSNs and MSNs of two runs advance alike.

In each flow, B's numbers are A's plus an offset. A packet is reported where the offset changes, so a skip shows
once. Responses take their offset from the requests that they answer.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence

from ibwire.analysis.diff.flows import ABSENT, Flow, FlowTable, psn_distance
from ibwire.analysis.diff.mapping import Mismatch
from ibwire.analysis.diff.pairing import Pairing
from ibwire.transport.segments import MSNS, PSNS


def _find_steps(offsets: Sequence[int], expected: int) -> Iterator[tuple[int, int]]:
    """Yield the index of each offset that is not the expected one, with that. One that repeats is expected next."""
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
        self._distances, self._offsets = array("i", [-PSNS]), array("i", [offset])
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

    def error(self, psn: int, offset: int) -> int:
        """Return how far a response is from the request that it answers."""
        at = self._find_request(psn)
        return 0 if offset == self._corrected.get(at) else (offset - self._offsets[at]) % PSNS

    def _find_request(self, psn: int) -> int:
        return bisect_right(self._distances, psn_distance(self._first_psn, psn)) - 1


def check_sequences(a: FlowTable, b: FlowTable, pairing: Pairing) -> Iterator[Mismatch]:
    """Yield each PSN and MSN at which B stops advancing as A does."""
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
        offsets = [(b.psn[partners[i]] - a.psn[i]) % PSNS for i in positions]
        if flow.role == "response":
            # Either capture may be the one whose responses are wrong.
            answered = [*a.answered.get(flow, []), *map(flows_in_a.get, b.answered.get(other, []))]
            candidates = [requests[each] for each in dict.fromkeys(answered) if each in requests]
            errors = _find_response_errors([a.psn[i] for i in positions], offsets, candidates)
            for at, expected in _find_steps(errors, 0):
                i = positions[at]
                yield Mismatch(i, "bth.psn", 0, (b.psn[partners[i]] - errors[at] + expected) % PSNS)
            from_zero = bool(flow.has_first_message or other.has_first_message)
            yield from _check_msns(a, b, [(i, partners[i]) for i in positions], from_zero=from_zero)
            continue
        history = requests[flow] = _RequestOffsets(a.psn[positions[0]], offsets[0])
        new = [at for at, i in enumerate(positions) if history.add(a.psn[i], offsets[at])]
        start = _find_starting_offset(a, b, flow, other)
        for at, expected in _find_steps([offsets[at] for at in new], offsets[0] if start is None else start):
            i = positions[new[at]]
            history.correct(a.psn[i], expected)
            yield Mismatch(i, "bth.psn", 0, (a.psn[i] + expected) % PSNS)


def _find_starting_offset(a: FlowTable, b: FlowTable, one: Flow, other: Flow) -> int | None:
    """Return the offset that two flows must start with, or None if it may be any."""
    if one.role == "cnp":
        return 0
    if one.starting_psn is None or other.starting_psn is None:
        return None
    # If neither starts where its handshake says, the first requests were not captured.
    if a.psn[one.positions[0]] != one.starting_psn and b.psn[other.positions[0]] != other.starting_psn:
        return None
    return (other.starting_psn - one.starting_psn) % PSNS


def _find_response_errors(psns: list[int], offsets: list[int], candidates: list[_RequestOffsets]) -> list[int]:
    """Return how far each response is from the requests that fit best or, without any, from the first response."""
    if not candidates:
        return [(offset - offsets[0]) % PSNS for offset in offsets]
    for requests in candidates:
        if not any(map(requests.error, psns, offsets)):
            return [0] * len(psns)
    return max((list(map(each.error, psns, offsets)) for each in candidates), key=lambda errors: errors.count(0))


def _check_msns(a: FlowTable, b: FlowTable, pairs: list[tuple[int, int]], *, from_zero: bool) -> Iterator[Mismatch]:
    pairs = [(i, j) for i, j in pairs if ABSENT not in (a.msn[i], b.msn[j])]
    offsets = [(b.msn[j] - a.msn[i]) % MSNS for i, j in pairs]
    for at, expected in _find_steps(offsets, 0 if from_zero or not offsets else offsets[0]):
        i = pairs[at][0]
        yield Mismatch(i, "aeth.msn", 0, (a.msn[i] + expected) % MSNS)
