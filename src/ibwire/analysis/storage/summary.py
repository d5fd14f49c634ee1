"""Adds up I/Os by connection and operation, and against time."""

from collections import defaultdict
from typing import Any

import numpy as np

from ibwire.analysis.arrays import INT64_MAX, NONE, Columns, find_run_starts, rank_in_run, take_rows
from ibwire.analysis.connections.figures import make_percentiles
from ibwire.analysis.series import Series, TimeBins
from ibwire.analysis.storage.capsules import Protocol, Role
from ibwire.analysis.storage.ios import Outcome
from ibwire.analysis.storage.nvme import get_queue_number
from ibwire.analysis.storage.report import Io, IoTotals, StorageQueue
from ibwire.analysis.storage.rows import RowMaker
from ibwire.analysis.storage.spool import concatenate
from ibwire.table.columns import Ints

_SLOWEST = 5
_SUMS = ("commands", "failed", "incomplete", "unknown", "bytes", "depths", "depth_sum", "lengths", "no_length")
_MAXIMA = ("max_length", "max_depth", "end")


class _Chart:
    """The mean and the greatest of some values in each interval."""

    def __init__(self, end_ns: int) -> None:
        self._bins = [TimeBins(0, each, 0) for each in (np.add, np.add, np.maximum)]
        for each in self._bins:
            each.extend_to(end_ns)

    def add(self, times: Ints, values: Ints) -> None:
        times, values = times[values != NONE], values[values != NONE]
        for bins, own in zip(self._bins, (np.ones_like(values), values, values), strict=True):
            bins.add_values(times, own)

    def list_series(self, greatest: str) -> tuple[Series, ...]:
        counts, sums, maxima = (each.values for each in self._bins)
        at = np.flatnonzero(counts)
        lines = {"mean": sums[at] / counts[at], greatest: maxima[at]}
        return tuple(self._bins[0].make_series(name, at, each, 0) for name, each in lines.items() if len(at))


class Summary:
    """Takes the rows of `Ios`."""

    def __init__(self, maker: RowMaker) -> None:
        self._maker, self._ios, count = maker, maker.ios, len(maker.ios.queues)
        self._totals = {name: np.zeros(count, np.int64) for name in (*_SUMS, *_MAXIMA)}
        self._first = np.full(count, INT64_MAX)
        self.latency, self.depth = _Chart(self._ios.end_ns), _Chart(self._ios.end_ns)
        # The slowest so far, by connection; and what it takes to be among them.
        self._slowest, self._to_beat = list[Columns](), np.full(len(self._ios.numbers), NONE)

    def add(self, rows: Columns) -> None:
        group, outcome, depth, length = rows["group"], rows["outcome"], rows["depth"], np.maximum(rows["length"], 0)
        is_failed = (outcome == Outcome.FAILED) | (outcome == Outcome.REFUSED)
        is_unknown = (outcome == Outcome.UNKNOWN) | (outcome == Outcome.UNCLEAR)
        counts = 1, is_failed, outcome == Outcome.INCOMPLETE, is_unknown
        # Most NFS calls have no length.
        lacks_length = (rows["length"] == NONE) & (rows["role"] != Role.PROBES)
        sums = length, depth != NONE, np.maximum(depth, 0), length > 0, lacks_length
        for name, values in zip(_SUMS, (*counts, *sums), strict=True):
            np.add.at(self._totals[name], group, np.asarray(values, np.int64))
        latency = np.where(rows["role"] == Role.WAITS, NONE, rows["latency"])
        for name, values in zip(_MAXIMA, (length, depth, rows["start"] + np.maximum(latency, 0)), strict=True):
            np.maximum.at(self._totals[name], group, values)
        np.minimum.at(self._first, group, rows["start"])
        self.latency.add(rows["start"], latency)
        self.depth.add(rows["start"], depth)
        self._keep_slowest(take_rows(rows, np.flatnonzero(latency > self._to_beat[rows["queue"] >> 1])))

    def _keep_slowest(self, new: Columns) -> None:
        rows = concatenate([*self._slowest, new])
        connection = (rows["queue"] >> 1)[order := np.lexsort((-rows["latency"], rows["queue"] >> 1))]
        ranks = rank_in_run(find_run_starts(connection))
        self._slowest = [take_rows(rows, order[ranks < _SLOWEST])]
        self._to_beat[connection[ranks == _SLOWEST - 1]] = rows["latency"][order[ranks == _SLOWEST - 1]]

    def list_queues(self) -> tuple[StorageQueue, ...]:
        """Return the connections in the order of their numbers."""
        ios, groups, slowest = self._ios, defaultdict[int, list[int]](list), defaultdict[int, list[Io]](list)
        for group in np.argsort(-self._totals["commands"], kind="stable").tolist():
            if self._totals["commands"][group]:
                groups[int(ios.queues[group]) >> 1].append(group)
        for each in self._maker.make_records(self._slowest[0]) if self._slowest else ():
            slowest[each.connection].append(each)
        queues = []
        for connection, own in groups.items():
            span, number = int(self._totals["end"][own].max() - self._first[own].min()), int(ios.numbers[connection])
            direction, queue = int(ios.queues[own[0]]), int(ios.queue_ids[connection])
            facts: dict[str, Any] = self._add_up(own, span, ios.latencies[connection])
            facts |= {"protocol": Protocol(ios.protocols[own[0]]).name.lower(), "connection": number}
            facts |= {"initiator": self._maker.get_host(direction).address, "queue": get_queue_number(queue)}
            facts |= {"target": self._maker.get_host(direction ^ 1).address, "slowest": tuple(slowest[number])}
            operations = {
                ios.operations[ios.operation_of_group[each]].name: IoTotals(
                    **self._add_up([each], span, ios.latencies_by_group[each])
                )
                for each in own
            }
            queues.append(StorageQueue(**facts, operations=operations))
        return tuple(sorted(queues, key=lambda each: each.connection))

    def _add_up(self, groups: list[int], span_ns: int, percentiles: Ints) -> dict[str, Any]:
        """Return the fields of `IoTotals`."""
        totals: dict[str, Any] = {name: sum(self._totals[name][groups].tolist()) for name in _SUMS}
        depths, depth_sum, lengths, no_length = map(totals.pop, ("depths", "depth_sum", "lengths", "no_length"))
        return totals | {
            "mean_length": totals["bytes"] // lengths if lengths > no_length else None,
            "max_length": max(self._totals["max_length"][groups].tolist()),
            "iops": round(totals["commands"] * 1e9 / span_ns, 3) if span_ns > 0 else None,
            "latency_ns": make_percentiles(percentiles.tolist()),
            "mean_depth": round(depth_sum / depths, 3) if depths else None,
            "max_depth": max(self._totals["max_depth"][groups].tolist()) if depths else None,
        }
