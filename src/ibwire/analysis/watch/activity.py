"""Counts each interval's packets by flow, for the totals and for the lists of the busiest and worst connections."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from ibwire.analysis.analyze import Diagnosed
from ibwire.analysis.arrays import NONE, find_sorted, sum_by_group
from ibwire.analysis.watch.updates import Counts, LiveConnection, LiveEnd
from ibwire.table.columns import Ints, Records
from ibwire.transport import opcodes
from ibwire.transport.columns import Addresses, Host

LISTED = 10
# A tally is a matrix with a column for each flow. These are its first rows, and the rest are those of `Counts`.
_NAMES = ("key", "src", "dst", "qp")
_KEY, _SRC, _DST, _QP, _PACKETS, _BYTES, _NAKS, _RNR_NAKS, _CNPS, _MARKED, _RESENT = range(11)
_NO_FLOWS: Ints = np.zeros((_RESENT + 1, 0), np.int64)
_MAX_WAITING = 1 << 17


class Pairs(NamedTuple):
    """The flows of a diagnosis in order of key, with their partners' keys. It has a row for each of `_NAMES`."""

    names: Ints = _NO_FLOWS[:_PACKETS]
    partners: Ints = _NO_FLOWS[_KEY]
    # The QP that each is sent from, or NONE.
    senders: Ints = _NO_FLOWS[_KEY]


def list_pairs(diagnosed: Diagnosed) -> Pairs:
    rows = diagnosed.found.ends.rows
    # Of a QP that was used again, the last connection counts.
    own = len(rows) - 1 - np.unique(rows["key"][::-1], return_index=True)[1]
    other = own ^ 1
    names = np.stack([rows["key"][own], rows["address"][own], rows["address"][other], rows["qpn"][other]])
    return Pairs(names, np.where(rows["key"][other], rows["key"][other], rows["key"][own]), rows["qpn"][own])


def tally(records: Records) -> Ints:
    """Return the tally of a batch. Any thread may call it."""
    keys, which = np.unique(records["key"], return_inverse=True)
    some, result = np.zeros(len(keys), np.int64), np.zeros((len(_NO_FLOWS), len(keys)), np.int64)
    some[which] = np.arange(len(which))
    result[:_PACKETS] = [records[name][some] for name in _NAMES]
    result[_PACKETS], result[_BYTES] = (sum_by_group(which, len(keys), each) for each in (None, records["size"]))
    rare = np.flatnonzero((flags := records["flags"]) & (opcodes.IS_NAK | opcodes.IS_CNP | opcodes.MARKED))
    flags, kinds = flags[rare], opcodes.IS_NAK | opcodes.IS_RNR_NAK
    tests = flags & kinds == opcodes.IS_NAK, flags & opcodes.IS_RNR_NAK, flags & opcodes.IS_CNP, flags & opcodes.MARKED
    result[_NAKS:_RESENT] = [sum_by_group(which[rare], len(keys), each != 0) for each in tests]
    return result


def has_naks(flows: Ints) -> bool:
    return bool(flows[_NAKS].any())


def _add_up(flows: Ints, keys: Ints) -> Ints:
    """Return a tally with a column for each distinct key, which has the names of the first flow with that key."""
    _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
    return np.vstack([flows[:_PACKETS, firsts], *(sum_by_group(which, len(firsts), each) for each in flows[_PACKETS:])])


class Interval(NamedTuple):
    counts: Counts
    active: int
    busiest: tuple[LiveConnection, ...]
    worst: tuple[LiveConnection, ...]


class Activity:
    """Packets are counted as they come. Pairing and resends are the tracker's, and come with each diagnosis."""

    def __init__(self) -> None:
        self.totals, self._pairs = Counts(), Pairs()
        self._parts, self._waiting = [_NO_FLOWS], 0
        # By key: the resends of this period that have been counted.
        self._resent = Counter[int]()

    def add(self, flows: Ints) -> None:
        self._parts.append(flows)
        self._waiting += flows.shape[1] + 100
        if self._waiting > _MAX_WAITING + self._parts[0].shape[1]:
            self._parts, self._waiting = [self._join()], 0

    def _join(self) -> Ints:
        flows = np.hstack(self._parts)
        return _add_up(flows, flows[_KEY])

    def add_diagnosis(self, pairs: Pairs, resent: Counter[int]) -> None:
        new, self._pairs = resent - self._resent, pairs
        self._resent |= resent
        flows = np.zeros((len(_NO_FLOWS), len(new)), np.int64)
        flows[:_PACKETS] = pairs.names[:, pairs.names[_KEY].searchsorted(list(new))]
        flows[_RESENT] = list(new.values())
        self.add(flows)

    def start_period(self, before: Counter[int]) -> None:
        """Say that the next diagnoses lack these resends, which came before their period."""
        self._resent -= before

    def end_interval(self, duration_ns: int, addresses: Addresses) -> Interval:
        flows, self._parts, self._waiting = self._join(), [_NO_FLOWS], 0
        counts = Counts(*flows[_PACKETS:].sum(axis=1).tolist())
        self.totals = Counts(*map(sum, zip(self.totals, counts, strict=True)))
        flows = flows[:, np.argsort(-flows[_BYTES], kind="stable")]
        # A flow that the last diagnosis lacks is a connection by itself.
        at = find_sorted(self._pairs.names[_KEY], flows[_KEY])
        partners = np.where(at == NONE, flows[_KEY], np.append(self._pairs.partners, 0)[at])
        both = _add_up(flows, np.minimum(flows[_KEY], partners))
        senders = np.append(self._pairs.senders, NONE)[find_sorted(self._pairs.names[_KEY], both[_KEY])]

        def describe(at: int) -> LiveConnection:
            _, src, dst, qp, *values = both[:, at].tolist()
            one, other = (
                LiveEnd(Host(addresses.get_address(key), addresses.find_name(key)), None if qpn == NONE else qpn)
                for key, qpn in ((src, int(senders[at])), (dst, qp))
            )
            return LiveConnection((one, other), own := Counts(*values), compute_rate(own.bytes, duration_ns))

        losses, congestion = both[_RESENT] + both[_NAKS] + both[_RNR_NAKS], both[_CNPS] + both[_MARKED]
        busiest, worst = np.lexsort((-both[_PACKETS], -both[_BYTES])), np.lexsort((-congestion, -losses))
        return Interval(
            counts,
            int(np.count_nonzero(both[_PACKETS])),
            tuple(describe(at) for at in busiest[:LISTED] if both[_PACKETS, at]),
            tuple(describe(at) for at in worst[:LISTED] if losses[at] + congestion[at]),
        )


def compute_rate(size: int, duration_ns: int) -> int:
    return 8 * 10**9 * size // duration_ns if duration_ns > 0 else 0
