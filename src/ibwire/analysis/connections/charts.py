"""The data of the charts against time: rates, latency, and the PSNs of a few directions."""

import numpy as np

from ibwire.analysis.arrays import NONE
from ibwire.analysis.connections.ends import Ends
from ibwire.analysis.connections.rates import RateCounter
from ibwire.analysis.report import PsnTrace, Timelines
from ibwire.analysis.series import Series, TimeBins
from ibwire.table.columns import Bools, Ints, Records
from ibwire.transport.psn_and_opcodes import PSN_MODULUS
from ibwire.transport.rows import Label

_TRACES = 6
_KINDS = ("requests", "acknowledgements", "resends", "NAKs")
_REQUESTS, _ACKS, _RESENDS, _NAKS = range(len(_KINDS))
# About how many points a series has at most, and all series together.
_MAX_POINTS, _ALL_POINTS = 1000, 1 << 18
# Every packet is kept within so many PSNs of a flow's first trouble, for the first so many flows that have any.
_AROUND, _CLOSE_UPS = 25, 256
# Multiples of the golden ratio spread evenly, whatever the stride of the frame numbers.
_GOLDEN = np.uint32(0x9E3779B9)


def _classify(label: int) -> int:
    if label & (Label.COPY | Label.CNP):
        return NONE
    return (
        _NAKS
        if label & Label.NAK
        else _ACKS
        if label & Label.ANSWER
        else _RESENDS
        if label & Label.RESENT
        else _REQUESTS
    )


_KIND_OF_LABEL = np.array(list(map(_classify, range(2 * Label.BROKEN))))


class ChartSampler:
    """Keeps sums over time, and a bounded sample of each flow's packets that does not depend on the batches."""

    def __init__(self) -> None:
        self._rates = RateCounter()
        self._timed, self._latency = (TimeBins(0, np.add, 0) for _ in range(2))
        self._longest = TimeBins(0, np.maximum, 0)
        # By series, which is a flow's id and a kind: how many packets it has.
        self._counts = np.zeros(0, np.int64)
        # Each has a row of series, frames, times and PSNs, and one that is 1 for a packet near trouble.
        self._points: list[Ints] = [np.zeros((5, 0), np.int64)]
        self._flows = self._packets = self._held = self._next_thinning = 0
        # By flow: the PSN of its first trouble.
        self._trouble: dict[int, int] = {}

    def add(self, annotations: Records, messages: Records) -> None:
        timed = np.flatnonzero(messages["latency"] != NONE)
        start, latency = messages["start"][timed], messages["latency"][timed]
        for bins, values in ((self._timed, np.ones_like(latency)), (self._latency, latency), (self._longest, latency)):
            bins.add_values(start, values)
        self._rates.add(annotations)
        kind = _KIND_OF_LABEL[annotations["label"]]
        if (kind == NONE).any():
            annotations, kind = annotations[kind != NONE], kind[kind != NONE]
        if len(annotations):
            self._sample(annotations, kind)

    def _sample(self, annotations: Records, kind: Ints) -> None:
        series = annotations["flow"] * len(_KINDS) + kind
        self._flows = max(self._flows, int(series.max()) // len(_KINDS) + 1)
        if len(self._counts) < self._flows * len(_KINDS):
            self._counts = np.pad(
                self._counts, (0, self._flows * len(_KINDS) * 5 // 4 // 4 * 4 + 4 - len(self._counts))
            )
        np.add.at(self._counts, series, 1)
        self._packets += len(series)
        is_near = self._find_close_ups(annotations, kind)
        rows = np.flatnonzero(is_near | self._is_sampled(series, annotations["frame"]))
        columns = series, annotations["frame"], annotations["time"], annotations["psn"], is_near
        self._points.append(np.stack([each[rows] for each in columns]))
        self._held += len(rows) + 20
        if self._held > self._next_thinning:
            self._thin()

    def _find_close_ups(self, annotations: Records, kind: Ints) -> Bools:
        """Return the rows near the PSN of their flow's first trouble. Requests are retired later, so they follow it."""
        flow, psn = annotations["flow"], annotations["psn"]
        troubled = np.flatnonzero(kind >= _RESENDS)
        starts = {}
        if len(self._trouble) < _CLOSE_UPS:
            for row in np.sort(troubled[np.unique(flow[troubled], return_index=True)[1]]).tolist():
                if len(self._trouble) < _CLOSE_UPS and flow[row] not in self._trouble:
                    self._trouble[int(flow[row])], starts[int(flow[row])] = int(psn[row]), row
        if not self._trouble:
            return np.zeros(len(flow), bool)
        centers = np.full(self._flows, np.iinfo(np.int64).max // 2)
        centers[list(self._trouble)] = list(self._trouble.values())
        rows = np.flatnonzero(np.abs(psn - centers[flow]) <= _AROUND)
        is_near = np.zeros(len(flow), bool)
        # A PSN that is resent without end has only a sample of its resends.
        is_near[rows] = (rows >= np.array([starts.get(each, 0) for each in flow[rows].tolist()], np.int64)) & (
            kind[rows] == _REQUESTS
        )
        return is_near

    def _is_sampled(self, series: Ints, frames: Ints) -> Bools:
        """The share that is kept only falls as more is read, so thinning early drops nothing that is wanted later."""
        # Resends and NAKs are few, and are what a chart is looked at for.
        share = np.where(series % len(_KINDS) >= _RESENDS, 16, 1) * _ALL_POINTS / self._packets
        share = np.minimum(share, _MAX_POINTS / self._counts[series])
        result: Bools = frames.astype(np.uint32) * _GOLDEN < share * (1 << 32)
        return result

    def _thin(self) -> None:
        points = np.concatenate(self._points, axis=1)
        self._points = [points[:, (points[4] == 1) | self._is_sampled(points[0], points[1])] if self._flows else points]
        self._held = self._points[0].shape[1]
        self._next_thinning = self._held * 5 // 4 + (1 << 15)

    def finish(self, ends: Ends, duration_ns: int, numbers: Ints, is_selected: Bools) -> Timelines:
        """Return the charts. `numbers` and `is_selected` are by connection."""
        for bins in (self._timed, self._latency, self._longest):
            bins.extend_to(duration_ns)
        timed = np.flatnonzero(self._timed.values)
        throughput, marks, cnps = self._rates.finish(duration_ns)
        waits = {
            "mean": self._latency.values[timed] / self._timed.values[timed],
            "longest": self._longest.values[timed],
        }
        return Timelines(
            throughput,
            tuple(self._timed.make_series(name, timed, each, 0) for name, each in waits.items() if len(timed)),
            tuple(
                PsnTrace(int(numbers[each // 2]), each % 2, *self._list_series(int(ends.rows["id"][each])))
                for each in self._choose(ends, is_selected)
            ),
            marks,
            cnps,
        )

    def _choose(self, ends: Ends, is_selected: Bools) -> list[int]:
        """Return the directions most worth drawing: by their trouble, then their packets, then the earliest."""
        self._thin()
        rows = ends.rows
        directions = np.flatnonzero(is_selected.repeat(2) & (rows["id"] != NONE) & (rows["id"] < self._flows))
        counts = self._counts.reshape(-1, len(_KINDS))[rows["id"][directions]]
        packets, trouble = counts[:, _REQUESTS] + counts[:, _RESENDS], counts[:, _RESENDS] + counts[:, _NAKS]
        order = np.lexsort((rows["first_frame"][directions], -packets, -trouble))
        result: list[int] = directions[
            order[(packets > 1 - rows["has_requests"][directions])[order]][:_TRACES]
        ].tolist()
        return result

    def _list_series(self, flow: int) -> list[Series]:
        series, frames, times, psns, _ = self._points[0][:, self._points[0][0] // len(_KINDS) == flow]
        psns -= psns.min(initial=np.iinfo(np.int64).max) // PSN_MODULUS * PSN_MODULUS
        order = np.lexsort((frames, times))
        rows = (order[series[order] % len(_KINDS) == kind] for kind in range(len(_KINDS)))
        return [Series(name, times[own].tolist(), psns[own].tolist()) for name, own in zip(_KINDS, rows, strict=True)]
