"""Why requests get no answer, as far as the packets show: the facts of the phrase `silence_cause`."""

from collections import defaultdict
from functools import cached_property
from typing import Any

import numpy as np

from ibwire.analysis.connections.cases import Cases
from ibwire.headers import Service
from ibwire.table.columns import Records
from ibwire.transport.columns import OtherTraffic
from ibwire.transport.opcodes import OVER_UDP, ZERO_MAC
from ibwire.transport.records import LID_KEY, is_other_tenant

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
    def _senders(self) -> dict[tuple[int, int], list[int]]:
        """Some of the directions that have packets, by source and destination."""
        senders: dict[tuple[int, int], list[int]] = defaultdict(list)
        rows, address = np.flatnonzero(self._ends["packets"]), self._ends["address"]
        for row, *way in zip(rows.tolist(), address[rows].tolist(), address[rows ^ 1].tolist(), strict=True):
            if len(own := senders[way[0], way[1]]) < _MAX_COMPARED:
                own.append(row)
        return senders

    def select_faults(self, cases: Cases) -> Cases:
        """Return the cases, without the unanswered requests of which the capture lacks the way back altogether."""
        if cases.code != "request.unanswered":
            return cases
        own, other = self._ends[cases.direction], self._ends[cases.direction ^ 1]
        ways = zip(other["address"].tolist(), own["address"].tolist(), strict=True)
        has_way_back = np.array([way in self._other.ways or way in self._senders for way in ways], bool)
        return cases.select(has_way_back | (own["flags"] & ZERO_MAC != 0))

    def explain_hosts(self, src: int, dst: int) -> dict[str, Any]:
        """Return the cause for management datagrams from one host to another."""
        own = (each for each in self._senders.get((src, dst), ()) if self._ends["service"][each] == Service.UD)
        direction = next(own, None)
        return {"cause": None} if direction is None else self.explain(direction)

    def explain(self, direction: int, size: int = 0, largest_acknowledged: int = -1) -> dict[str, Any]:
        """Return the cause for a direction whose unanswered packet has a payload of `size` bytes."""
        own, way = (
            self._ends[direction],
            (int(self._ends["address"][direction]), int(self._ends["address"][direction ^ 1])),
        )
        is_large = size >= _JUMBO_PAYLOAD and 0 <= largest_acknowledged <= size // 2 and not way[0] & LID_KEY
        sizes = {"lost_payload": size, "largest_acknowledged": largest_acknowledged if is_large else None}
        if own["flags"] & ZERO_MAC:
            return {"cause": "zero_mac"}
        if error := self._other.icmp_errors.get(way):
            return {"cause": "icmp", **error._asdict(), **sizes}
        if own["has_responses"]:
            return {"cause": "large" if is_large else None, **sizes}
        back = self._ends[self._senders.get(way[::-1], [])]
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
