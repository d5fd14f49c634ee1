"""Findings that come from comparing connections, or the two ends of one."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ibwire.analysis.arrays import NONE, mix, sum_by_group
from ibwire.analysis.connections.cases import Cases
from ibwire.analysis.connections.collector import Connections
from ibwire.analysis.connections.symptoms import RELIABLE
from ibwire.analysis.links import Links
from ibwire.headers import Service
from ibwire.headers.ip import ROCE_V2_PORT
from ibwire.table.columns import Bools, Ints, factorize
from ibwire.transport.opcodes import ZERO_MAC

# Of fewer marks, the CNP may come after the capture ends.
_MARKS_FOR_A_CNP = 2
# Fewer QPs, or fewer bytes, are not meant to be spread over paths.
_QPS_TO_SPREAD, _MUCH_DATA = 4, 1 << 16


class Survey:
    """Each array has an item for each direction."""

    def __init__(self, found: Connections) -> None:
        self._ends, self._bytes = found.ends.rows, found.figures.payload_bytes
        self._count, self._unattributed_ways = len(self._ends), found.ends.unattributed_ways
        self._other = np.arange(self._count) ^ 1
        # Management and other datagrams are not held against the data.
        self._is_connected = self["service"] != Service.UD
        self._has_data = self._is_connected & (found.figures.messages > 0) & (self["packets"] > 0)

    def __getitem__(self, name: str) -> Ints:
        return self._ends[name]

    def _collect(self, code: str, has_it: Bools, **columns: Ints | Bools) -> Cases:
        columns.setdefault("frame", self["first_frame"])
        return Cases.collect(code, np.flatnonzero(has_it), **{name: each[has_it] for name, each in columns.items()})

    def list_cases(self, links: Links, stray_cnps: int) -> Iterator[Cases]:
        if not self._count:
            return
        other, first_frame, mtu = self._other, self["first_frame"], self["mtu"]
        opening = np.where(self["handshake_frame"] == NONE, first_frame, self["handshake_frame"])
        yield self._collect("qp.reused", (other % 2 == 1) & (self["is_reused"] == 1), frame=opening)
        yield self._collect(
            "connection.unpaired",
            (self["paired_by"] == 0) & np.isin(self["service"], RELIABLE) & (self["qpn"] == NONE),
            frame=np.maximum(first_frame, first_frame[other]),
            has_both_directions=self._has_way_back & self._has_way_back[other],
        )
        is_larger = (mtu > mtu[other]) & (mtu[other] > 0)
        yield self._collect("mtu.differs", is_larger, mtu=mtu, other=mtu[other], other_frame=first_frame[other])
        # A mirror or an anonymiser may blank the MACs, and then the packets are answered all the same.
        is_unheard = (self["packets"][other] == 0) & ~self._has_way_back
        yield self._collect("mac.zero", (self["flags"] & ZERO_MAC != 0) & is_unheard, packets=self["packets"])
        yield from self._compare_classes(links)
        yield from self._judge_congestion(stray_cnps, is_paused=any(links.pauses))
        yield from self._compare_ports()

    @cached_property
    def _ways(self) -> Ints:
        """For each end, a number for its address together with the other's."""
        return factorize(self._count, [self["address"].copy(), self["address"][self._other]]).which

    @cached_property
    def _has_way_back(self) -> Bools:
        """Whether the capture has some packet from the other address to this one."""
        result: Bools = sum_by_group(self._ways, self._count, self["packets"])[self._ways[self._other]] > 0
        result |= np.isin(mix(self["address"][self._other], self["address"]), mix(*self._unattributed_ways.T))
        return result

    def _compare_classes(self, links: Links) -> Iterator[Cases]:
        dscp, priority, count, other = self["dscp"].copy(), self["priority"].copy(), self._count, self._other
        marks = {"dscp": dscp, "priority": priority}
        classes = factorize(count, [dscp, priority]).which
        # On InfiniBand, only one end may use a GRH, and so have a DSCP.
        is_same_link = (dscp == NONE) == (dscp[other] == NONE)
        differ = np.where(is_same_link, classes != classes[other], priority != priority[other])
        differ &= (self["packets"][other] > 0) & (self["packets"] > 0)
        theirs = {f"other_{name}": each[other] for name, each in marks.items()}
        is_asymmetric = differ & self._is_connected & (other % 2 == 1)
        yield self._collect(
            "class.asymmetric", is_asymmetric, **marks, **theirs, other_frame=self["first_frame"][other]
        )
        if not self._has_data.any():
            return
        # The usual class is that of most senders. On a tie, none is.
        senders = np.bincount(classes[self._has_data])
        usual = senders.argmax()
        if np.count_nonzero(senders == senders[usual]) == 1:
            example = np.flatnonzero(classes == usual)[0]
            usuals = {f"usual_{name}": np.broadcast_to(each[example], count) for name, each in marks.items()}
            is_odd, agreeing = self._has_data & (classes != usual), np.broadcast_to(senders[usual], count)
            yield self._collect("class.odd", is_odd, **marks, **usuals, bytes=self._bytes, usual=agreeing)
        if links.lossless:
            # A switch that trusts DSCP takes its top three bits, unless DCBX says otherwise.
            by_dscp = np.array([links.dscp_priorities.get(each, each >> 3) for each in range(64)])
            is_lossless = np.isin(priority, links.lossless) | ((dscp != NONE) & np.isin(by_dscp[dscp], links.lossless))
            is_lossy = self._has_data & ((self["src_port"] != NONE) | (dscp != NONE)) & ~is_lossless
            mask = np.broadcast_to(sum(1 << each for each in links.lossless), count)
            yield self._collect("class.lossy", is_lossy, **marks, lossless=mask, bytes=self._bytes)

    def _judge_congestion(self, stray_cnps: int, *, is_paused: bool) -> Iterator[Cases]:
        marked, cnps = self["ecn_marked"], self["cnps"][self._other]
        columns = {"marked": marked, "cnps": cnps, "packets": self["packets"]}
        columns |= {"frame": self["marked_frame"], "cnp_frame": self["cnp_frame"][self._other]}
        # A CNP to a QP that could not be paired may be the answer, and so may one in a direction that is not here.
        way, is_half = self._ways, self["paired_by"] == 0
        loose_marks, loose_cnps = (
            is_half * sum_by_group(way, self._count, each * is_half)[way] for each in (marked, cnps)
        )
        may_be_answered = (cnps + loose_cnps + is_half * stray_cnps > 0) | ~self._has_way_back
        # An adapter need not answer a marked ACK.
        may_be_answered |= self["marked_data"] < _MARKS_FOR_A_CNP
        yield self._collect("ecn.no_cnp", (marked > 0) & ~may_be_answered, **columns)
        yield self._collect("ecn.marked", (marked > 0) & may_be_answered, **columns)
        yield self._collect("ecn.no_marks", (marked + loose_marks == 0) & (cnps > 0), **columns)
        if is_paused and not (marked.any() or cnps.any() or stray_cnps):
            is_over_ip = self._has_data & (self["dscp"] != NONE)
            yield self._collect("ecn.unused", is_over_ip, capable=self["ecn_capable"], packets=self["packets"])

    def _compare_ports(self) -> Iterator[Cases]:
        """Switches choose among equal paths by a hash, to which a QP gives only its source port."""
        port, way = self["src_port"].copy(), factorize(self._count, [self._ways, self["scope"].copy()]).which
        counts = self._has_data & (self["is_reused"] == 0)
        senders = sum_by_group(way[counts], self._count)[way]
        flows = factorize(self._count, [way, port]).which
        sharing = sum_by_group(flows[counts], self._count)[flows]
        # Mirrors that overwrite the source port put RoCE's own there.
        counts &= (port != NONE) & (port != ROCE_V2_PORT)
        yield self._collect(
            "ports.no_entropy", counts & (sharing == senders) & (senders > 1), port=port, sharing=sharing
        )
        own, total = (sum_by_group(each[counts], self._count, self._bytes[counts])[each] for each in (flows, way))
        is_uneven = (
            counts & (senders >= _QPS_TO_SPREAD) & (sharing < senders) & (2 * own > total) & (total > _MUCH_DATA)
        )
        yield self._collect("ports.uneven", is_uneven, src_port=port, qps=senders, port_bytes=own, all_bytes=total)
