"""Deciding which flow of one capture is which of the other, when their QPNs, addresses and order may differ.

Flows with the same content match first, then similar ones. Each match maps identifiers, which later matches
must agree with. Among flows that are still alike, the order of their first packets decides.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from itertools import islice
from typing import NamedTuple

from ibwire.analysis.diff.capture import IndexedCapture
from ibwire.analysis.diff.flows import ABSENT, Flow
from ibwire.analysis.diff.identifiers import COMM_ID, QPN, Identifier
from ibwire.transport.segments import PSNS

# How many packets of a flow are looked at to judge similarity, and how many flows are tried from each index entry.
_SAMPLE, _CANDIDATES = 64, 16
# An equal flow is quick to recognise, so more are tried for that.
_EQUAL_CANDIDATES = 1024
_SIMILAR = 0.5


class _Profile(NamedTuple):
    """What a flow is matched by."""

    flow: Flow
    # Equal for flows with the same packets, relative PSNs and place in their memory region.
    signature: int
    # The hashes of its first packets, strict and loose, so that flows with a change in every packet are similar too.
    sample: Counter[int]
    identifiers: dict[Hashable, Identifier]


def match_flows(a: IndexedCapture, b: IndexedCapture) -> dict[Flow, Flow]:
    """Return B's counterpart of each flow of A that has one."""
    return _Matcher(_profile_flows(a), _profile_flows(b)).matches


def _profile_flows(capture: IndexedCapture) -> list[_Profile]:
    table, profiles = capture.flows, []
    # QPs that do the same work may differ only in their part of a shared memory region.
    first_access: dict[Flow, tuple[Identifier, int]] = {}
    lowest: dict[Identifier, int] = {}
    for flow in table.flows:
        if (at := next((at for at in flow.positions if table.keyed_header[at] != ABSENT), None)) is not None:
            region = Identifier("r_key", flow.addressing.destination, table.r_key[at])
            first_access[flow] = region, table.va[at]
            lowest[region] = min(lowest.get(region, table.va[at]), table.va[at])
    for flow in table.flows:
        identifiers: dict[Hashable, Identifier] = {
            place: each for place, each in flow.addressing.identifiers.items() if not each.is_well_known
        }
        if len(requests := table.answered.get(flow, [])) == 1:
            identifiers["peer"] = requests[0].addressing.identifiers["bth.dest_qp", 0]
        offset = 0
        if flow in first_access:
            region, va = first_access[flow]
            identifiers["region"], offset = region, va - lowest[region]
        first = table.psn[flow.positions[0]]
        packets = sum(hash((capture.content[at], (table.psn[at] - first) % PSNS)) for at in flow.positions)
        hashes = (capture.content, capture.kind_and_payload, capture.identity)
        sample = Counter(each[at] for at in flow.positions[:_SAMPLE] for each in hashes)
        profiles.append(_Profile(flow, hash((flow.role, packets, offset)), sample, identifiers))
    return profiles


def _similarity(a: _Profile, b: _Profile) -> float:
    """Return about what share of the packets two flows have in common."""
    fewer, more = sorted((len(a.flow.positions), len(b.flow.positions)))
    return (a.sample & b.sample).total() / min(a.sample.total(), b.sample.total()) * fewer / more


class _Matcher:
    def __init__(self, in_a: list[_Profile], in_b: list[_Profile]) -> None:
        self.matches: dict[Flow, Flow] = {}
        self._to_b: dict[Identifier, Identifier] = {}
        self._to_a: dict[Identifier, Identifier] = {}
        # B's unmatched flows under each of their index keys. Unlike a dict, this stays quick as its front is removed.
        self._unmatched = defaultdict[Hashable, OrderedDict[Flow, _Profile]](OrderedDict)
        for profile in in_b:
            for key in self._index_keys(profile, profile.identifiers):
                self._unmatched[key][profile.flow] = profile
        # A's flows by the QPNs and communication IDs that tie them into connections.
        self._related = defaultdict[Identifier, list[_Profile]](list)
        for profile in in_a:
            for identifier in profile.identifiers.values():
                if identifier.kind in (QPN, COMM_ID):
                    self._related[identifier].append(profile)
        count_a, count_b = (Counter(profile.signature for profile in side) for side in (in_a, in_b))
        # If B has fewer of a kind, one of them has changed, and it may not be the last.
        self._unchanged = {signature for signature, count in count_a.items() if count == count_b[signature]}
        in_a = sorted(in_a, key=lambda profile: count_a[profile.signature])
        # The least ambiguous go first. Other traffic goes last, as any host may send the same neighbour discovery.
        for is_other in (False, True):
            for choose in (self._choose_equal, self._choose_similar, self._choose_closest):
                for profile in in_a:
                    if (profile.flow.role == "other") == is_other:
                        self._match_connection(profile, choose)

    def _match_connection(self, first: _Profile, choose: Callable[[_Profile], _Profile | None]) -> None:
        """Match a flow, then the rest of its connection, before an arbitrary choice elsewhere can contradict it."""
        waiting = [first]
        while waiting:
            profile = waiting.pop()
            if profile.flow in self.matches or (other := choose(profile)) is None:
                continue
            self.matches[profile.flow] = other.flow
            for key in self._index_keys(other, other.identifiers):
                del self._unmatched[key][other.flow]
            for place, one in profile.identifiers.items():
                if (counterpart := other.identifiers.get(place)) and one not in self._to_b:
                    if self._to_a.setdefault(counterpart, one) == one:
                        self._to_b[one] = counterpart
                    waiting += reversed(self._related.pop(one, []))

    @staticmethod
    def _index_keys(profile: _Profile, identifiers: dict[Hashable, Identifier]) -> list[Hashable]:
        role = profile.flow.role
        return [
            profile.signature,
            (role, next(iter(profile.sample))),
            role,
            *((role, *item) for item in identifiers.items()),
        ]

    def _candidates(self, profile: _Profile, limit: int = _CANDIDATES) -> Iterator[_Profile]:
        """Yield up to `limit` unmatched flows of B from the smallest index entry that fits, and a few from the rest."""
        mapped = {place: self._to_b[each] for place, each in profile.identifiers.items() if each in self._to_b}
        entries = (self._unmatched.get(key) for key in self._index_keys(profile, mapped))
        seen: set[Flow] = set()
        for entry in sorted(filter(None, entries), key=len):
            for other in islice(entry.values(), _CANDIDATES if seen else limit):
                if other.flow not in seen:
                    seen.add(other.flow)
                    yield other

    def _count_conflicts(self, a: _Profile, b: _Profile) -> int:
        return sum(
            self._to_b.get(one, other) != other or self._to_a.get(other, one) != one
            for place, one in a.identifiers.items()
            if (other := b.identifiers.get(place))
        )

    def _choose_equal(self, profile: _Profile) -> _Profile | None:
        if profile.signature not in self._unchanged:
            return None
        equal = (
            other for other in self._candidates(profile, _EQUAL_CANDIDATES) if other.signature == profile.signature
        )
        return next((other for other in equal if not self._count_conflicts(profile, other)), None)

    def _choose_similar(self, profile: _Profile) -> _Profile | None:
        agreeing = (other for other in self._candidates(profile) if not self._count_conflicts(profile, other))
        similar = (other for other in agreeing if _similarity(profile, other) > _SIMILAR)
        return min(similar, key=lambda other: other.flow.positions[0], default=None)

    def _choose_closest(self, profile: _Profile) -> _Profile | None:
        ranked = []
        for other in self._candidates(profile):
            similarity, conflicts = _similarity(profile, other), self._count_conflicts(profile, other)
            if similarity > _SIMILAR or not conflicts:
                ranked.append(((similarity <= _SIMILAR, conflicts, -similarity, other.flow.positions[0]), other))
        return min(ranked, key=lambda item: item[0])[1] if ranked else None
