"""Pairing the packets of equal content in two matched flows.

Among packets that are alike, only PSNs show which was dropped, but after a skip they are all off. So several
alignments are tried, and the one that leaves the fewest differences is taken.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from ibwire.analysis.diff.alignment import Pair, align, align_unless_chance
from ibwire.analysis.diff.capture import IndexedCapture
from ibwire.analysis.diff.flows import ABSENT, Flow, psn_distance
from ibwire.transport.segments import PSNS


class _Packets(NamedTuple):
    contents: list[int]
    psns: list[int]


def align_flows(a: IndexedCapture, one: Flow, b: IndexedCapture, other: Flow) -> list[Pair]:
    """Return pairs of indexes into the two flows, rising on both sides."""
    # If most packets have changed, as behind a router, a looser hash stands in for the content.
    for hashes_a, hashes_b in (
        (a.content, b.content),
        (a.kind_and_payload, b.kind_and_payload),
        (a.identity, b.identity),
    ):
        keys_a, keys_b = [hashes_a[i] for i in one.positions], [hashes_b[j] for j in other.positions]
        if 2 * sum(map(set(keys_b).__contains__, keys_a)) >= min(len(keys_a), len(keys_b)):
            break
    in_a = _Packets(keys_a, [a.flows.psn[i] for i in one.positions])
    in_b = _Packets(keys_b, [b.flows.psn[j] for j in other.positions])

    def count_differences(pairs: list[Pair]) -> int:
        steps = sum(x != y for x, y in pairwise((in_b.psns[j] - in_a.psns[i]) % PSNS for i, j in pairs))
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
        by_content = align_unless_chance(in_a.contents, in_b.contents)
    if in_a.psns[0] == ABSENT or not count_differences(by_content):
        return by_content
    offsets = [in_b.psns[0] - in_a.psns[0], in_b.psns[-1] - in_a.psns[-1]]
    if one.starting_psn is not None and other.starting_psn is not None:
        offsets.insert(0, other.starting_psn - one.starting_psn)
    choices = [align(_keys(in_a, offset), _keys(in_b, 0)) for offset in dict.fromkeys(each % PSNS for each in offsets)]
    choices += [list(_follow_psns(in_a, in_b)), by_content]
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
            yield at, ABSENT if psn == ABSENT else (psn + other_psns[j] - psns[i]) % PSNS


def _keys(packets: _Packets, offset: int) -> list[int]:
    return [hash((content, (psn + offset) % PSNS)) for content, psn in zip(*packets, strict=True)]


def _follow_psns(a: _Packets, b: _Packets) -> Iterator[Pair]:
    """Pair packets in turn. A jump in PSNs is a drop if the longer flow has that many to spare, and else a skip."""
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
