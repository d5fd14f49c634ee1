"""Findings that come from setting connections, or the ends of one, side by side."""

from collections.abc import Iterator

import numpy as np

from ibwire.analysis.links import Links
from ibwire.analysis.transport.arrays import NONE, rows_where, total
from ibwire.analysis.transport.cases import Cases
from ibwire.analysis.transport.opcodes import RELIABLE
from ibwire.headers import Service
from ibwire.headers.ip import ROCE_V2_PORT
from ibwire.table.columns import Array, Bools, factorize

# Of fewer marks, the CNP may come after the capture ends.
_MARKS_FOR_A_CNP = 2


class Survey:
    """Each array has an item for each end, numbered as directions are."""

    def __init__(self, connections: Array, measures: Array) -> None:
        self._connections, self._measures = connections, measures
        self._count = 2 * len(connections)
        self._other = np.arange(self._count) ^ 1
        self._address = connections["address"].reshape(-1)
        # Management and other datagrams are not held against the data.
        self._is_connected = (connections["service"] != Service.UD).repeat(2)
        self._has_data = self._is_connected & (self["messages"] > 0) & (self["packets"] > 0)

    def __getitem__(self, name: str) -> Array:
        return self._measures[name].reshape(-1)

    def _cases(self, code: str, has_it: Bools, **columns: Array) -> Cases:
        columns.setdefault("frame", self["first_frame"])
        return Cases.of(code, rows_where(has_it), **{name: column[has_it] for name, column in columns.items()})

    def cases(self, links: Links, stray_cnps: int) -> Iterator[Cases]:
        if not self._count:
            return
        connections, is_first = self._connections, self._other % 2 == 1
        yield self._cases("qp.reused", is_first & connections["is_reused"].repeat(2), frame=self._opening())
        is_unpaired = (connections["paired_by"] == 0) & np.isin(connections["service"], RELIABLE)
        yield self._cases(
            "connection.unpaired",
            is_unpaired.repeat(2) & (connections["qpn"].reshape(-1) == NONE),
            frame=self["first_frame"].reshape(-1, 2).max(axis=1).repeat(2),
            is_heard=(self._is_heard() & self._is_heard()[self._other])
            | (connections["rumour_frame"] != NONE).repeat(2),
        )
        mtu = self["mtu"]
        yield self._cases(
            "mtu.differs",
            (mtu > mtu[self._other]) & (mtu[self._other] > 0),
            mtu=mtu,
            other=mtu[self._other],
            other_frame=self["first_frame"][self._other],
        )
        yield from self._classes(links)
        yield from self._congestion(stray_cnps, is_paused=any(links.pauses))
        yield self._entropy()

    def _opening(self) -> Array:
        """The first frame of each end's connection."""
        request = self._connections["request_frame"].repeat(2)
        return np.where(request == NONE, self["first_frame"], request)

    def _ways(self) -> Array:
        """For each end, a number for the way from its address to the other's, and one for the way back."""
        which = factorize(self._count, [self._address, self._address[self._other]]).which
        return np.stack([which, which[self._other]])

    def _is_heard(self) -> Bools:
        """The capture has some packet from the other address to this one."""
        out, back = self._ways()
        result: Bools = total(out, self._count, self["packets"])[back] > 0
        return result

    def _classes(self, links: Links) -> Iterator[Cases]:
        dscp, priority = self["dscp"], self["priority"]
        marks = {"dscp": dscp, "priority": priority}
        classes = factorize(self._count, [dscp, priority]).which
        differ = (classes != classes[self._other]) & (self["packets"][self._other] > 0) & (self["packets"] > 0)
        theirs = {f"other_{name}": each[self._other] for name, each in marks.items()}
        yield self._cases(
            "class.asymmetric",
            differ & self._is_connected & (self._other % 2 == 1),
            **marks,
            **theirs,
            other_frame=self["first_frame"][self._other],
        )
        if not self._has_data.any():
            return
        # The usual class is that of most senders, or if they tie that of most bytes.
        own, count = classes[self._has_data], self._count
        usual = np.lexsort((total(own, count, self["payload_bytes"][self._has_data]), total(own, count)))[-1]
        example = rows_where(classes == usual)[0]
        usuals = {f"usual_{name}": np.full(count, each[example]) for name, each in marks.items()}
        # One connection's two ends are compared above.
        is_odd = self._has_data & (classes != usual) & (np.count_nonzero(self._has_data.reshape(-1, 2).any(axis=1)) > 1)
        if np.count_nonzero(is_odd) >= np.count_nonzero(own == usual):
            is_odd &= ~differ
        yield self._cases(
            "class.odd",
            is_odd,
            **marks,
            **usuals,
            bytes=self["payload_bytes"],
            usual=np.full(count, np.count_nonzero(own == usual)),
        )

        if links.lossless:
            # A switch that trusts DSCP takes its top three bits, unless DCBX says otherwise.
            by_dscp = np.array([links.dscp_priorities.get(each, each >> 3) for each in range(64)])
            is_lossless = np.isin(priority, links.lossless) | ((dscp != NONE) & np.isin(by_dscp[dscp], links.lossless))
            is_roce = (self["src_port"] != NONE) | (dscp != NONE)
            mask = np.full(count, sum(1 << each for each in links.lossless))
            yield self._cases(
                "class.lossy",
                self._has_data & is_roce & ~is_lossless,
                **marks,
                lossless=mask,
                bytes=self["payload_bytes"],
            )

    def _congestion(self, stray_cnps: int, *, is_paused: bool) -> Iterator[Cases]:
        marked, cnps, capable = self["ecn_marked"], self["cnps_received"], self["ecn_capable"]
        counts = {"marked": marked, "cnps": cnps, "packets": self["packets"]}
        frames = {"frame": self["marked_frame"], "cnp_frame": self["cnp_frame"]}
        # A CNP to a QP that could not be paired may be the answer, and so may one in a direction that is not here.
        way, is_half = self._ways()[0], (self._connections["paired_by"] == 0).repeat(2)
        loose_marks, loose_cnps = (is_half * total(way, self._count, each * is_half)[way] for each in (marked, cnps))
        may_be_answered = (cnps + loose_cnps + is_half * stray_cnps > 0) | ~self._is_heard()
        # An adapter need not answer a marked ACK.
        may_be_answered |= self["marked_data"] < _MARKS_FOR_A_CNP
        yield self._cases("ecn.no_cnp", (marked > 0) & ~may_be_answered, **counts, **frames)
        yield self._cases("ecn.marked", (marked > 0) & may_be_answered, **counts, **frames)
        yield self._cases("ecn.no_marks", (marked + loose_marks == 0) & (cnps > 0), **counts, **frames)
        if is_paused and not (marked.any() or cnps.any() or stray_cnps):
            yield self._cases(
                "ecn.unused", self._has_data & (self["dscp"] != NONE), capable=capable, packets=self["packets"]
            )

    def _entropy(self) -> Cases:
        """Switches choose among equal paths by a hash, to which a QP gives only its source port."""
        port, way = self["src_port"], self._ways()[0]
        counts = self._has_data & ~self._connections["is_reused"].repeat(2)
        senders = total(way[counts], self._count)[way]
        flows = factorize(self._count, [way, port]).which
        sharing = total(flows[counts], self._count)[flows]
        # Mirrors that overwrite the source port put RoCE's own there.
        has_it = counts & (port != NONE) & (port != ROCE_V2_PORT) & (sharing == senders) & (senders > 1)
        return self._cases("ports.no_entropy", has_it, port=port, sharing=sharing)
