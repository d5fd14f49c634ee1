"""Why requests get no answer, as far as the packets show: the facts of the phrase `silence_cause`."""

from functools import cached_property
from typing import Any

import numpy as np

from ibwire.analysis.arrays import mix
from ibwire.analysis.connections.cases import Cases
from ibwire.headers import Service
from ibwire.table.columns import Ints, Records
from ibwire.transport.columns import OtherTraffic
from ibwire.transport.gather import Key
from ibwire.transport.opcodes import OVER_UDP, ZERO_MAC
from ibwire.transport.records import is_other_tenant

# A full member has this bit in its P_Key. Two limited members cannot talk (IBTA 10.9.3).
_FULL_MEMBER = 0x8000
# The smallest RoCE MTU that Ethernet's usual 1,500 bytes cannot carry.
_JUMBO_PAYLOAD = 2048
_MAX_COMPARED = 64


class SilenceExplainer:
    """Compares a sender with all that its peer's host sends back."""

    def __init__(self, ends: Records, other: OtherTraffic) -> None:
        self._ends, self._other = ends, other

    @cached_property
    def _index(self) -> tuple[Ints, Ints]:
        """The hashes of source and destination, in order, of the directions that have packets; and those."""
        rows, address = np.flatnonzero(self._ends["packets"]), self._ends["address"]
        ways = mix(address[rows], address[rows ^ 1])
        order = np.argsort(ways, kind="stable")
        return ways[order], rows[order]

    def _list_senders(self, src: int, dst: int) -> Ints:
        """Return some of the directions that have packets from one address to another."""
        (ways, rows), (way,) = self._index, mix(np.array([src]), np.array([dst]))
        return rows[ways.searchsorted(way) : ways.searchsorted(way, "right")][:_MAX_COMPARED]

    def select_faults(self, cases: Cases) -> Cases:
        """Return the cases, without the unanswered requests of which the capture lacks the way back altogether."""
        if cases.code != "request.unanswered":
            return cases
        address, others = self._ends["address"], np.array([*self._other.ways], np.int64).reshape(-1, 2)
        ways = np.concatenate([self._index[0], mix(*others.T)])
        has_way_back = np.isin(mix(address[cases.direction ^ 1], address[cases.direction]), ways)
        return cases.select(has_way_back | (self._ends["flags"][cases.direction] & ZERO_MAC != 0))

    def explain_hosts(self, src: int, dst: int) -> dict[str, Any]:
        """Return the cause for management datagrams from one host to another."""
        own = (each for each in self._list_senders(src, dst).tolist() if self._ends["service"][each] == Service.UD)
        direction = next(own, None)
        return {"cause": None} if direction is None else self.explain(direction)

    def explain(self, direction: int, size: int = 0, largest_acknowledged: int = -1) -> dict[str, Any]:
        """Return the cause for a direction whose unanswered packet has a payload of `size` bytes."""
        own, way = (
            self._ends[direction],
            (int(self._ends["address"][direction]), int(self._ends["address"][direction ^ 1])),
        )
        is_large = size >= _JUMBO_PAYLOAD and 0 <= largest_acknowledged <= size // 2 and not way[0] & Key.LID
        sizes = {"lost_payload": size, "largest_acknowledged": largest_acknowledged if is_large else None}
        if own["flags"] & ZERO_MAC:
            return {"cause": "zero_mac"}
        if error := self._other.icmp_errors.get(way):
            return {"cause": "icmp", **error._asdict(), **sizes}
        if own["has_responses"]:
            return {"cause": "large" if is_large else None, **sizes}
        back = self._ends[self._list_senders(*way[::-1])]
        back = (
            back[[not is_other_tenant(each, int(own["scope"])) for each in back["scope"].tolist()]]
            if len(back)
            else back
        )
        if len(back) and ((back["flags"] ^ own["flags"]) & OVER_UDP).all():
            return {"cause": "version", "is_roce_v2": bool(own["flags"] & OVER_UDP)}
        # Management datagrams are in the default partition, whichever the connection is in.
        keys = back["p_key"][(back["service"] == Service.UD) == (own["service"] == Service.UD)]
        matches = ((keys ^ own["p_key"]) & ~_FULL_MEMBER == 0) & ((keys | own["p_key"]) & _FULL_MEMBER != 0)
        if len(keys) and not matches.any():
            return {"cause": "p_key", "p_key": int(own["p_key"]), "other_p_key": int(keys[0])}
        return {"cause": None}
