"""Pairing the packets of two matched flows, whose PSNs may start anywhere."""

from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import find_latest, mix
from ibwire.analysis.diff.alignment import UNPAIRED, align, drop_coincidences, find_first_equal, invert, match_by_psns
from ibwire.analysis.diff.capture import Hashes
from ibwire.analysis.diff.flows import Flow, FlowTable
from ibwire.analysis.diff.packets import ABSENT
from ibwire.table.columns import Array, Ints
from ibwire.transport.psn_and_opcodes import PSN_MODULUS


class FlowSide(NamedTuple):
    """One of two matched flows, with the flows and hashes of its capture."""

    flow: Flow
    table: FlowTable
    hashes: Hashes


def align_flows(a: FlowSide, b: FlowSide) -> Array:
    """Return for each packet of A's flow the index in B's of one with equal content, rising on both sides.

    Among packets that are alike, only PSNs show which was dropped, but after a skip they are all off. So several
    alignments are tried, and the one that leaves the fewest differences is taken.
    """
    keys_a, keys_b = _choose_keys(a, b)
    psns_a, psns_b = a.table.psn[a.flow.positions], b.table.psn[b.flow.positions]

    def count_differences(partners: Array) -> int:
        is_paired = partners != UNPAIRED
        offsets = (psns_b[partners[is_paired]] - psns_a[is_paired]) % PSN_MODULUS
        return len(psns_a) + len(psns_b) - 2 * len(offsets) + int(np.count_nonzero(offsets[1:] != offsets[:-1]))

    def count_unseen(partners: Array) -> int:
        """Count the unpaired packets whose PSNs the other capture lacks, even in ACKs and in other flows."""
        in_b = predict_psns(psns_a, psns_b, partners)
        in_a = predict_psns(psns_b, psns_a, invert(partners, len(psns_b)))
        return int(np.count_nonzero(~b.table.has_psn[in_b]) + np.count_nonzero(~a.table.has_psn[in_a]))

    if np.array_equal(keys_a, keys_b):
        by_content = np.arange(len(keys_a), dtype=np.int32)
    else:
        by_content = drop_coincidences(align(keys_a, keys_b), len(keys_b))
    if psns_a[0] == ABSENT or not count_differences(by_content):
        return by_content
    offsets = [int(psns_b[0] - psns_a[0]), int(psns_b[-1] - psns_a[-1])]
    if a.flow.starting_psn is not None and b.flow.starting_psn is not None:
        offsets.insert(0, b.flow.starting_psn - a.flow.starting_psn)
    with_psns = mix(keys_b, psns_b)
    choices = [
        align(mix(keys_a, (psns_a + offset) % PSN_MODULUS), with_psns)
        for offset in dict.fromkeys(each % PSN_MODULUS for each in offsets)
    ]
    choices += [match_by_psns(keys_a.data, psns_a.data, keys_b.data, psns_b.data), by_content]
    distinct = list({partners.tobytes(): partners for partners in choices}.values())
    counts = list(map(count_differences, distinct))
    best = [partners for partners, count in zip(distinct, counts, strict=True) if count == min(counts)]
    return min(best, key=count_unseen) if best[1:] else best[0]


def _choose_keys(a: FlowSide, b: FlowSide) -> tuple[Array, Array]:
    """Return the hashes of both flows' content or, if most packets have changed, as behind a router, looser ones."""
    for hashes_a, hashes_b in zip(a.hashes, b.hashes, strict=True):
        keys_a, keys_b = hashes_a[a.flow.positions], hashes_b[b.flow.positions]
        if 2 * np.count_nonzero(find_first_equal(keys_b, keys_a)[1] != UNPAIRED) >= min(len(keys_a), len(keys_b)):
            break
    return keys_a, keys_b


def predict_psns(psns: Ints, other_psns: Ints, partners: Ints) -> Array:
    """Return the PSN in the other flow of each unpaired packet, going by the last pair before it or else the first."""
    is_paired = partners != UNPAIRED
    nearest = np.maximum(find_latest(is_paired)[~is_paired], is_paired.argmax())
    # Without any pair, the first packets of the two flows stand for one.
    offsets = other_psns[np.maximum(partners[nearest], 0)] - psns[nearest]
    return np.where(psns[~is_paired] == ABSENT, ABSENT, (psns[~is_paired] + offsets) % PSN_MODULUS)
