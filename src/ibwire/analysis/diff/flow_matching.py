"""Deciding which flow of one run is which of the other."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from ibwire.analysis.arrays import mix
from ibwire.analysis.diff.addressing import COMM_ID, QPN, Identifier
from ibwire.analysis.diff.capture import Hashes
from ibwire.analysis.diff.flows import Flow, FlowTable
from ibwire.analysis.diff.packets import ABSENT
from ibwire.transport.psn_and_opcodes import PSN_MODULUS

# How many packets of a flow are looked at to judge similarity, and how many flows are tried from each index entry.
_SAMPLE_PACKETS, _MAX_CANDIDATES = 64, 16
# An equal flow is quick to recognise, so more are tried for that.
_MAX_EQUAL_CANDIDATES = 1024
_MIN_SIMILARITY = 0.5


@dataclass
class _FlowProfile:
    """The hashes and identifiers by which a flow is matched to one of the other capture."""

    flow: Flow
    # Equal for flows with the same packets, relative PSNs and place in their memory region.
    signature: int
    identifiers: dict[Hashable, Identifier]
    # Of the whole capture.
    hashes: Hashes

    @cached_property
    def first_content(self) -> int:
        return int(self.hashes.content[self.flow.start])

    @cached_property
    def sample(self) -> frozenset[tuple[int, int]]:
        """The hashes of its first packets, each with each count up to its own, so that sets intersect as multisets.

        They are strict and loose, so that flows with a change in every packet are similar too.
        """
        counts = Counter(np.concatenate([each[self.flow.positions[:_SAMPLE_PACKETS]] for each in self.hashes]).tolist())
        return frozenset((key, nth) for key, count in counts.items() for nth in range(count))


def match_flows(a: FlowTable, hashes_a: Hashes, b: FlowTable, hashes_b: Hashes) -> dict[Flow, Flow]:
    """Return B's counterpart of each flow of A that has one, though QPNs, addresses and order may differ.

    Flows with the same content match first, then similar ones. Each match maps identifiers, which later matches
    must agree with. Among flows that are still alike, the order of their first packets decides.
    """
    return _FlowMatcher(_profile_flows(a, hashes_a), _profile_flows(b, hashes_b)).matches


def _profile_flows(table: FlowTable, hashes: Hashes) -> list[_FlowProfile]:
    regions, profiles = _locate_first_accesses(table), []
    for flow in table.flows:
        identifiers: dict[Hashable, Identifier] = {
            place: each for place, each in flow.addressing.identifiers.items() if not each.is_well_known
        }
        if len(requests := table.answered.get(flow, [])) == 1:
            identifiers["peer"] = requests[0].addressing.identifiers["bth.dest_qp", 0]
        offset = 0
        if flow in regions:
            identifiers["region"], offset = regions[flow]
        psns = table.psn[flow.positions]
        packets = int(mix(hashes.content[flow.positions], (psns - psns[0]) % PSN_MODULUS).sum())
        profiles.append(_FlowProfile(flow, hash((flow.role, packets, offset)), identifiers, hashes))
    return profiles


def _locate_first_accesses(table: FlowTable) -> dict[Flow, tuple[Identifier, int]]:
    """Return the memory region that each flow names first, and how far above the lowest such access to it that is.

    QPs that do the same work may differ only in their part of a shared region.
    """
    keyed = np.flatnonzero(table.capture.load("keyed_header") != ABSENT)
    numbers, first = np.unique(table.flow_number[keyed], return_index=True)
    r_keys, addresses = (table.capture.load(name)[keyed[first]].tolist() for name in ("r_key", "va"))
    flows = [table.flows[number] for number in numbers.tolist()]
    regions = [Identifier("r_key", flow.addressing.destination, key) for flow, key in zip(flows, r_keys, strict=True)]
    lowest: dict[Identifier, int] = {}
    for region, va in zip(regions, addresses, strict=True):
        lowest[region] = min(lowest.get(region, va), va)
    return {flow: (region, va - lowest[region]) for flow, region, va in zip(flows, regions, addresses, strict=True)}


def _measure_similarity(a: _FlowProfile, b: _FlowProfile) -> float:
    """Return about what share of the packets two flows have in common."""
    fewer, more = sorted((len(a.flow.positions), len(b.flow.positions)))
    return len(a.sample & b.sample) / min(len(a.sample), len(b.sample)) * fewer / more


class _FlowMatcher:
    def __init__(self, in_a: list[_FlowProfile], in_b: list[_FlowProfile]) -> None:
        self.matches: dict[Flow, Flow] = {}
        self._to_b: dict[Identifier, Identifier] = {}
        self._to_a: dict[Identifier, Identifier] = {}
        # B's unmatched flows under each of their index keys. Unlike a dict, this stays quick as its front is removed.
        self._unmatched = defaultdict[Hashable, OrderedDict[Flow, _FlowProfile]](OrderedDict)
        for profile in in_b:
            for key in self._list_index_keys(profile, profile.identifiers):
                self._unmatched[key][profile.flow] = profile
        # A's flows by the QPNs and communication IDs that tie them into connections.
        self._related = defaultdict[Identifier, list[_FlowProfile]](list)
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

    def _match_connection(self, first: _FlowProfile, choose: Callable[[_FlowProfile], _FlowProfile | None]) -> None:
        """Match a flow, then the rest of its connection, before an arbitrary choice elsewhere can contradict it."""
        waiting = [first]
        while waiting:
            profile = waiting.pop()
            if profile.flow in self.matches or (other := choose(profile)) is None:
                continue
            self.matches[profile.flow] = other.flow
            for key in self._list_index_keys(other, other.identifiers):
                del self._unmatched[key][other.flow]
            for place, one in profile.identifiers.items():
                if (counterpart := other.identifiers.get(place)) and one not in self._to_b:
                    if self._to_a.setdefault(counterpart, one) == one:
                        self._to_b[one] = counterpart
                    waiting += reversed(self._related.pop(one, []))

    @staticmethod
    def _list_index_keys(profile: _FlowProfile, identifiers: dict[Hashable, Identifier]) -> list[Hashable]:
        role = profile.flow.role
        return [
            profile.signature,
            (role, profile.first_content),
            role,
            *((role, *item) for item in identifiers.items()),
        ]

    def _list_candidates(self, profile: _FlowProfile, limit: int = _MAX_CANDIDATES) -> Iterator[_FlowProfile]:
        """Yield up to `limit` unmatched flows of B from the smallest index entry that fits, and a few from the rest."""
        mapped = {place: self._to_b[each] for place, each in profile.identifiers.items() if each in self._to_b}
        entries = (self._unmatched.get(key) for key in self._list_index_keys(profile, mapped))
        seen: set[Flow] = set()
        for entry in sorted(filter(None, entries), key=len):
            for other in islice(entry.values(), _MAX_CANDIDATES if seen else limit):
                if other.flow not in seen:
                    seen.add(other.flow)
                    yield other

    def _count_conflicts(self, a: _FlowProfile, b: _FlowProfile) -> int:
        return sum(
            self._to_b.get(one, other) != other or self._to_a.get(other, one) != one
            for place, one in a.identifiers.items()
            if (other := b.identifiers.get(place))
        )

    def _choose_equal(self, profile: _FlowProfile) -> _FlowProfile | None:
        if profile.signature not in self._unchanged:
            return None
        equal = (
            other
            for other in self._list_candidates(profile, _MAX_EQUAL_CANDIDATES)
            if other.signature == profile.signature
        )
        return next((other for other in equal if not self._count_conflicts(profile, other)), None)

    def _choose_similar(self, profile: _FlowProfile) -> _FlowProfile | None:
        agreeing = (other for other in self._list_candidates(profile) if not self._count_conflicts(profile, other))
        similar = (other for other in agreeing if _measure_similarity(profile, other) > _MIN_SIMILARITY)
        return min(similar, key=lambda other: other.flow.start, default=None)

    def _choose_closest(self, profile: _FlowProfile) -> _FlowProfile | None:
        ranked = []
        for other in self._list_candidates(profile):
            similarity, conflicts = _measure_similarity(profile, other), self._count_conflicts(profile, other)
            if similarity > _MIN_SIMILARITY or not conflicts:
                ranked.append(((similarity <= _MIN_SIMILARITY, conflicts, -similarity, other.flow.start), other))
        return min(ranked, key=lambda item: item[0])[1] if ranked else None
