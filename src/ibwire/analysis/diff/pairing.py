"""Deciding which packet of one capture is which of the other.

Packets with the same content pair first: in order, and then out of order. What lies between those pairs is
aligned by ever looser keys, until a gap is small enough to try each packet against each. If PSNs are ignored, this
is done for each flow, and then for what is left of all flows.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from ibwire.analysis.diff.alignment import (
    Keys,
    Pair,
    align,
    align_without_coincidences,
    find_gaps,
    find_longest_increasing,
)
from ibwire.analysis.diff.capture import ABSENT, COMM_ID, QPN, Flow, Identifier, IndexedCapture, psn_distance
from ibwire.analysis.diff.fields import Ignored, compare_packets
from ibwire.transport.psn_and_opcodes import PSN_MODULUS

# How many packets of a flow are looked at to judge similarity, and how many flows are tried from each index entry.
_SAMPLE_PACKETS, _MAX_CANDIDATES = 64, 16
# An equal flow is quick to recognise, so more are tried for that.
_MAX_EQUAL_CANDIDATES = 1024
_MIN_SIMILARITY = 0.5


class _FlowProfile(NamedTuple):
    """The hashes and identifiers by which a flow is matched to one of the other capture."""

    flow: Flow
    # Equal for flows with the same packets, relative PSNs and place in their memory region.
    signature: int
    # The hashes of its first packets, strict and loose, so that flows with a change in every packet are similar too.
    sample: Counter[int]
    identifiers: dict[Hashable, Identifier]


def match_flows(a: IndexedCapture, b: IndexedCapture) -> dict[Flow, Flow]:
    """Return B's counterpart of each flow of A that has one, though QPNs, addresses and order may differ.

    Flows with the same content match first, then similar ones. Each match maps identifiers, which later matches
    must agree with. Among flows that are still alike, the order of their first packets decides.
    """
    return _FlowMatcher(_profile_flows(a), _profile_flows(b)).matches


def _profile_flows(capture: IndexedCapture) -> list[_FlowProfile]:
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
        packets = sum(hash((capture.content[at], (table.psn[at] - first) % PSN_MODULUS)) for at in flow.positions)
        hashes = (capture.content, capture.kind_and_payload, capture.identity)
        sample = Counter(each[at] for at in flow.positions[:_SAMPLE_PACKETS] for each in hashes)
        profiles.append(_FlowProfile(flow, hash((flow.role, packets, offset)), sample, identifiers))
    return profiles


def _measure_similarity(a: _FlowProfile, b: _FlowProfile) -> float:
    """Return about what share of the packets two flows have in common."""
    fewer, more = sorted((len(a.flow.positions), len(b.flow.positions)))
    return (a.sample & b.sample).total() / min(a.sample.total(), b.sample.total()) * fewer / more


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
            (role, next(iter(profile.sample))),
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
        return min(similar, key=lambda other: other.flow.positions[0], default=None)

    def _choose_closest(self, profile: _FlowProfile) -> _FlowProfile | None:
        ranked = []
        for other in self._list_candidates(profile):
            similarity, conflicts = _measure_similarity(profile, other), self._count_conflicts(profile, other)
            if similarity > _MIN_SIMILARITY or not conflicts:
                ranked.append(((similarity <= _MIN_SIMILARITY, conflicts, -similarity, other.flow.positions[0]), other))
        return min(ranked, key=lambda item: item[0])[1] if ranked else None


class _FlowKeys(NamedTuple):
    """The content hash and the PSN of each packet of a flow."""

    contents: list[int]
    psns: list[int]


def align_flows(a: IndexedCapture, one: Flow, b: IndexedCapture, other: Flow) -> list[Pair]:
    """Return the pairs of indexes at which two matched flows have equal content, rising on both sides.

    Among packets that are alike, only PSNs show which was dropped, but after a skip they are all off. So several
    alignments are tried, and the one that leaves the fewest differences is taken.
    """
    # If most packets have changed, as behind a router, a looser hash stands in for the content.
    for hashes_a, hashes_b in (
        (a.content, b.content),
        (a.kind_and_payload, b.kind_and_payload),
        (a.identity, b.identity),
    ):
        keys_a, keys_b = [hashes_a[i] for i in one.positions], [hashes_b[j] for j in other.positions]
        if 2 * sum(map(set(keys_b).__contains__, keys_a)) >= min(len(keys_a), len(keys_b)):
            break
    in_a = _FlowKeys(keys_a, [a.flows.psn[i] for i in one.positions])
    in_b = _FlowKeys(keys_b, [b.flows.psn[j] for j in other.positions])

    def count_differences(pairs: list[Pair]) -> int:
        steps = sum(x != y for x, y in pairwise((in_b.psns[j] - in_a.psns[i]) % PSN_MODULUS for i, j in pairs))
        return len(in_a.psns) + len(in_b.psns) - 2 * len(pairs) + steps

    def count_unseen(pairs: list[Pair]) -> int:
        """Count the unpaired packets whose PSNs the other capture lacks, even in ACKs and in other flows."""
        unpaired_a = predict_psns(in_a.psns, in_b.psns, dict(pairs))
        unpaired_b = predict_psns(in_b.psns, in_a.psns, {j: i for i, j in pairs})
        return sum(psn not in b.flows.all_psns for _, psn in unpaired_a) + sum(
            psn not in a.flows.all_psns for _, psn in unpaired_b
        )

    if in_a.contents == in_b.contents:
        by_content = [(at, at) for at in range(len(in_a.contents))]
    else:
        by_content = align_without_coincidences(in_a.contents, in_b.contents)
    if in_a.psns[0] == ABSENT or not count_differences(by_content):
        return by_content
    offsets = [in_b.psns[0] - in_a.psns[0], in_b.psns[-1] - in_a.psns[-1]]
    if one.starting_psn is not None and other.starting_psn is not None:
        offsets.insert(0, other.starting_psn - one.starting_psn)
    choices = [
        align(_hash_with_psns(in_a, offset), _hash_with_psns(in_b, 0))
        for offset in dict.fromkeys(each % PSN_MODULUS for each in offsets)
    ]
    choices += [list(_pair_by_psn(in_a, in_b)), by_content]
    counts = [count_differences(pairs) for pairs in choices]
    best: list[list[Pair]] = []
    for pairs, count in zip(choices, counts, strict=True):
        if count == min(counts) and pairs not in best:
            best.append(pairs)
    return min(best, key=count_unseen) if best[1:] else best[0]


def predict_psns(psns: list[int], other_psns: list[int], pairs: dict[int, int]) -> Iterator[tuple[int, int]]:
    """Yield each unpaired index of a flow with its PSN in the other capture, going by the last pair before it."""
    i, j = min(pairs.items(), default=(0, 0))
    for at, psn in enumerate(psns):
        if at in pairs:
            i, j = at, pairs[at]
        else:
            yield at, ABSENT if psn == ABSENT else (psn + other_psns[j] - psns[i]) % PSN_MODULUS


def _hash_with_psns(packets: _FlowKeys, offset: int) -> list[int]:
    return [hash((content, (psn + offset) % PSN_MODULUS)) for content, psn in zip(*packets, strict=True)]


def _pair_by_psn(a: _FlowKeys, b: _FlowKeys) -> Iterator[Pair]:
    """Yield the indexes of equal packets in order of PSN.

    Where one flow's PSN jumps, it lacks packets if the other flow is longer by that many, and else it skipped PSNs.
    """
    i = j = 0
    offset = b.psns[0] - a.psns[0]
    while i < len(a.psns) and j < len(b.psns):
        spare = (len(a.psns) - i) - (len(b.psns) - j)
        if spare > 0 and _is_extra(a.psns, i, spare, b.psns[j] - offset):
            i += 1
        elif spare < 0 and _is_extra(b.psns, j, -spare, a.psns[i] + offset):
            j += 1
        else:
            if a.contents[i] == b.contents[j]:
                yield i, j
                offset = b.psns[j] - a.psns[i]
            i, j = i + 1, j + 1


def _is_extra(psns: list[int], at: int, spare: int, wanted: int) -> bool:
    """Return whether the wanted PSN comes after this packet, and within `spare` packets of it."""
    here, following, last = (psn_distance(wanted, psns[each]) for each in (at, at + 1, at + spare))
    return here != 0 and (following == 0 or here < 0 <= last)


# The most pairs that are tried in one gap.
_MAX_TRIALS = 144
# Packets of different kinds are one packet, changed, only if they differ in no more than this.
_MAX_CHANGES = 2

_GetKey = Callable[[int], Hashable]


class Pairing:
    """The pairs of packets of two captures, by position."""

    def __init__(self, a: IndexedCapture, b: IndexedCapture, ignored: Ignored) -> None:
        self._a, self._b, self._ignored = a, b, ignored
        self.partners: dict[int, int] = {}
        self.paired_in_b: set[int] = set()
        self.flows: dict[Flow, Flow] = {}
        # Positions in A whose partners are out of order with the rest. Between two runs, only within a flow.
        self.moved: set[int] = set()
        # Positions in A whose partners are out of order, within a flow or not.
        self.out_of_order = self.moved
        # Positions in A whose partners are in another flow, with the right PSN for their own.
        self.misdirected: set[int] = set()
        if "bth.psn" in ignored.names:
            self._pair_by_flow()
            return
        same = align_without_coincidences(a.content, b.content)
        self._add(same)
        if same:
            self._pair_moved(a.content.__getitem__, b.content.__getitem__)
        self._pair_in_gaps(same, range(len(a)), range(len(b)))
        self._pair_moved(a.identity.__getitem__, b.identity.__getitem__)

    def _add(self, pairs: Iterable[Pair]) -> None:
        for i, j in pairs:
            self.partners[i] = j
            self.paired_in_b.add(j)

    def _pair_by_flow(self) -> None:
        a, b = self._a, self._b
        self.flows = match_flows(a, b)
        flow_a, flow_b, psn_a, psn_b = a.flows.flow, b.flows.flow, a.flows.psn, b.flows.psn
        # The PSN that each unpaired packet would have in the other capture.
        in_b: dict[int, int] = {}
        in_a: dict[int, int] = {}
        incomplete = []
        for one, other in self.flows.items():
            same, at_a, at_b = align_flows(a, one, b, other), one.positions, other.positions
            self._add((at_a[i], at_b[j]) for i, j in same)
            if len(same) < max(len(at_a), len(at_b)):
                incomplete.append((same, at_a, at_b))
                psns_a, psns_b = [psn_a[i] for i in at_a], [psn_b[j] for j in at_b]
                in_b.update((at_a[i], psn) for i, psn in predict_psns(psns_a, psns_b, dict(same)))
                in_a.update((at_b[j], psn) for j, psn in predict_psns(psns_b, psns_a, {j: i for i, j in same}))

        def pair_moved_in_flow(hashes_a: Keys, hashes_b: Keys) -> None:
            self._pair_moved(
                lambda i: (self.flows.get(flow_a[i]), hashes_a[i], in_b.get(i)),
                lambda j: (flow_b[j], hashes_b[j], psn_b[j]),
            )

        def pair_misdirected(get_psn_a: _GetKey, get_psn_b: _GetKey) -> None:
            pairs = self._match_unpaired(
                lambda i: (a.kind_and_payload[i], get_psn_a(i)),
                lambda j: psn_b[j] != ABSENT and (b.kind_and_payload[j], get_psn_b(j)),
            )
            self._add(pairs)
            self.misdirected.update(i for i, _ in pairs)

        pair_moved_in_flow(a.content, b.content)
        pair_misdirected(in_b.get, psn_b.__getitem__)
        pair_misdirected(psn_a.__getitem__, in_a.get)
        for same, at_a, at_b in incomplete:
            self._pair_in_gaps(same, at_a, at_b)
        pair_moved_in_flow(a.identity, b.identity)
        if len(self.partners) < min(len(a), len(b)):
            self._pair_in_gaps(find_longest_increasing(sorted(self.partners.items())), range(len(a)), range(len(b)))
        in_order = find_longest_increasing(sorted(self.partners.items()))
        self.out_of_order = self.partners.keys() - (i for i, _ in in_order)
        if not self._ignored.per_run:
            self.moved = self.out_of_order

    def _match_unpaired(self, key_a: _GetKey, key_b: _GetKey) -> list[Pair]:
        """Return pairs of unpaired packets with equal keys, wherever they are."""
        waiting = defaultdict[Hashable, list[int]](list)
        for j in reversed(range(len(self._b))):
            if j not in self.paired_in_b:
                waiting[key_b(j)].append(j)
        unpaired = (i for i in range(len(self._a)) if i not in self.partners)
        return [(i, found.pop()) for i in unpaired if (found := waiting.get(key_a(i)))]

    def _pair_moved(self, key_a: _GetKey, key_b: _GetKey) -> None:
        pairs = self._match_unpaired(key_a, key_b)
        self._add(pairs)
        self.moved.update(i for i, _ in pairs)

    def _pair_in_gaps(self, pairs: list[Pair], in_a: Sequence[int], in_b: Sequence[int]) -> None:
        """Pair similar packets that lie between the same `pairs`, which are indexes into `in_a` and `in_b`."""
        a, b = self._a, self._b
        keys: list[tuple[Keys, Keys]]
        keys = [(a.identity, b.identity), (a.kind_and_payload, b.kind_and_payload), (a.kind, b.kind)]
        for gap_a, gap_b in find_gaps(pairs, (len(in_a), len(in_b))):
            left_a = [in_a[at] for at in gap_a if in_a[at] not in self.partners]
            left_b = [in_b[at] for at in gap_b if in_b[at] not in self.paired_in_b]
            self._add(self._match_similar(left_a, left_b, keys))

    def _match_similar(self, in_a: Sequence[int], in_b: Sequence[int], keys: list[tuple[Keys, Keys]]) -> Iterator[Pair]:
        if [self._a.identity[i] for i in in_a] == [self._b.identity[j] for j in in_b]:
            yield from zip(in_a, in_b, strict=True)
        elif len(in_a) * len(in_b) <= _MAX_TRIALS:
            yield from self._match_by_trial(in_a, in_b)
        elif keys:
            (keys_a, keys_b), *looser = keys
            pairs = align_without_coincidences([keys_a[i] for i in in_a], [keys_b[j] for j in in_b])
            yield from ((in_a[i], in_b[j]) for i, j in pairs)
            for left_a, left_b in find_gaps(pairs, (len(in_a), len(in_b))):
                yield from self._match_similar([in_a[i] for i in left_a], [in_b[j] for j in left_b], looser)

    def _match_by_trial(self, in_a: Sequence[int], in_b: Sequence[int]) -> tuple[Pair, ...]:
        """Return the pairs, in order, whose scores add up to the most."""
        # For each prefix of `in_b`, the best that the packets of `in_a` so far can do.
        best: list[tuple[float, tuple[Pair, ...]]] = [(0, ())] * (len(in_b) + 1)
        for i in in_a:
            row = best[:1]
            for at, j in enumerate(in_b):
                score, pairs = best[at]
                paired = (score + self._score(i, j), (*pairs, (i, j)))
                row.append(max(best[at + 1], row[at], paired, key=lambda choice: choice[0]))
            best = row
        return best[-1][1]

    def _score(self, i: int, j: int) -> float:
        """Return how alike two packets are: 0 if they are not to be paired. A close pair outweighs several loose."""
        a, b = self._a, self._b
        count = len(compare_packets(a[i].packet, b[j].packet, self._ignored))
        if count > _MAX_CHANGES and a.kind[i] != b.kind[j]:
            return 0
        return (1 + (a.identity[i] == b.identity[j])) / (1 + count) ** 2
