"""Checks for `--ignore run`: PSNs and MSNs must advance alike.

In each flow, B's numbers are A's plus an offset. A packet is reported where the offset changes, so a skip shows once.
Responses take their offset from the requests that they answer.
"""

from collections.abc import Iterator

import numpy as np

from ibwire.analysis.arrays import NONE, find_latest, shift_right, subtract_psns
from ibwire.analysis.diff.alignment import UNPAIRED
from ibwire.analysis.diff.flows import Flow, FlowTable
from ibwire.analysis.diff.mismatches import Mismatches
from ibwire.analysis.diff.packets import ABSENT
from ibwire.analysis.diff.pairing import FlowPairing
from ibwire.table.columns import Array, Ints
from ibwire.transport.psn_and_opcodes import MSN_MODULUS, PSN_MODULUS

_PSN, _MSN = ("bth.psn", 0), ("aeth.msn", 0)


def check_sequences(pairing: FlowPairing) -> Iterator[Mismatches]:
    """Yield each PSN and MSN at which B stops advancing as A does."""
    a, b, partners = pairing.table_a, pairing.table_b, pairing.partners
    is_checked = (partners != UNPAIRED) & ~pairing.is_misdirected & (a.psn != ABSENT)
    is_checked[is_checked.copy()] = a.capture.load("role")[is_checked] == b.capture.load("role")[partners[is_checked]]
    msns_a, msns_b = _Msns(a), _Msns(b)
    requests: dict[Flow, _RequestOffsets] = {}
    flows_in_a = {other: one for one, other in pairing.flows.items()}
    for flow in sorted(a.flows, key=lambda flow: flow.role == "response"):
        if not len(i := flow.positions[is_checked[flow.positions]]):
            continue
        j, psns = partners[i], a.psn[i]
        other = pairing.flows.get(flow) or b.flows[b.flow_number[j[0]]]
        offsets = (b.psn[j] - psns) % PSN_MODULUS
        if flow.role != "response":
            requests[flow] = history = _RequestOffsets(psns, offsets, _find_starting_offset(a, b, flow, other))
            yield Mismatches(_PSN, i[history.steps], (psns[history.steps] + history.expected) % PSN_MODULUS)
            continue
        # Either capture may be the one whose responses are wrong.
        answered = [*a.answered.get(flow, []), *map(flows_in_a.get, b.answered.get(other, []))]
        candidates = [requests[each] for each in dict.fromkeys(answered) if each in requests]
        errors = _find_response_errors(psns, offsets, candidates)
        steps, expected = _find_steps(errors, 0)
        yield Mismatches(_PSN, i[steps], (b.psn[j[steps]] - errors[steps] + expected) % PSN_MODULUS)

        has_msns = (msns_a.values[i] != ABSENT) & (msns_b.values[j] != ABSENT)
        if len(i := i[has_msns]):
            offsets = (msns_b.values[j[has_msns]] - msns_a.values[i]) % MSN_MODULUS
            is_from_zero = msns_a.has_first_message(flow) or msns_b.has_first_message(other)
            steps, expected = _find_steps(offsets, 0 if is_from_zero else offsets[0])
            yield Mismatches(_MSN, i[steps], (msns_a.values[i[steps]] + expected) % MSN_MODULUS)


class _Msns:
    def __init__(self, table: FlowTable) -> None:
        self.values, self._is_low = table.capture.load("msn"), table.capture.load("has_low_msn")

    def has_first_message(self, flow: Flow) -> bool:
        """Return whether a flow's first MSN is so low that the capture may hold every message that it counts."""
        return bool(self._is_low[flow.positions[self.values[flow.positions] != ABSENT][:1]].any())


def _find_steps(offsets: Array, first: int) -> tuple[Array, Array]:
    """Return the index of each unexpected offset, and the expected one. An offset that repeats is expected next."""
    if (offsets == first).all():
        return offsets[:0], offsets[:0]
    repeated = shift_right(find_latest(np.append(offsets[:-1] == offsets[1:], False)))
    expected = np.where(repeated == NONE, first, offsets[repeated])
    steps = np.flatnonzero(offsets != expected)
    return steps, expected[steps]


class _RequestOffsets:
    """The offset that each PSN of a flow of requests had when it was first sent, and the steps in those offsets."""

    def __init__(self, psns: Array, offsets: Array, first: int | None) -> None:
        self._first_psn = psns[0]
        distances = subtract_psns(psns, psns[0])
        is_new = distances > shift_right(np.maximum.accumulate(distances))
        # Of each new request in turn: its distance from the first PSN, and its offset. Index 0 is for earlier PSNs.
        self._distances, self._offsets = distances[is_new], np.append(offsets[:1], offsets[is_new])
        requests = self._find_requests(psns)
        # A resend with the offset that it had before is no news.
        news = np.flatnonzero(is_new | (offsets != self._offsets[requests]))
        steps, self.expected = _find_steps(offsets[news], offsets[0] if first is None else first)
        self.steps = news[steps]
        # The responses to a reported request may have the offset that it should have had.
        self._corrected = np.full(len(self._offsets), NONE)
        self._corrected[requests[self.steps]] = self.expected

    def measure_errors(self, psns: Array, offsets: Array) -> Array:
        """Return how far each response is from the request that it answers."""
        at = self._find_requests(psns)
        return np.where(offsets == self._corrected[at], 0, (offsets - self._offsets[at]) % PSN_MODULUS)

    def _find_requests(self, psns: Array) -> Ints:
        return self._distances.searchsorted(subtract_psns(psns, self._first_psn), "right")


def _find_starting_offset(a: FlowTable, b: FlowTable, one: Flow, other: Flow) -> int | None:
    """Return the offset that two flows must start with, or None if it may be any."""
    if one.role == "cnp":
        return 0
    if one.starting_psn is None or other.starting_psn is None:
        return None
    # If neither starts where its handshake says, the first requests were not captured.
    if a.psn[one.start] != one.starting_psn and b.psn[other.start] != other.starting_psn:
        return None
    return (other.starting_psn - one.starting_psn) % PSN_MODULUS


def _find_response_errors(psns: Array, offsets: Array, candidates: list[_RequestOffsets]) -> Array:
    """Return how far each response is from the requests that fit best or, without any, from the first response."""
    best: Array = (offsets - offsets[0]) % PSN_MODULUS
    fewest = len(psns) + 1
    for requests in candidates:
        errors = requests.measure_errors(psns, offsets)
        if (count := int(np.count_nonzero(errors))) < fewest:
            best, fewest = errors, count
        if not fewest:
            break
    return best
