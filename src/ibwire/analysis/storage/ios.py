"""All the I/Os of a capture in order, each with its number, its queue's depth and how it ended."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import starmap
from typing import Any

import numpy as np

from ibwire.analysis.annotations.log import FrameLog
from ibwire.analysis.arrays import INT64_MAX, NONE, Columns, argsort_groups, map_distinct, take_rows
from ibwire.analysis.connections.collector import Connections
from ibwire.analysis.connections.figures import Times
from ibwire.analysis.connections.results import number_connections
from ibwire.analysis.links import PauseCurve
from ibwire.analysis.storage.assembly import IO_COLUMNS, Assembler, Flag
from ibwire.analysis.storage.capsules import Operation, Role
from ibwire.analysis.storage.log import StorageLog
from ibwire.analysis.storage.protocols import describe_operation, describe_result
from ibwire.analysis.storage.spool import Spool
from ibwire.analysis.storage.timing import TimeDivider
from ibwire.table.columns import Bools, Ints
from ibwire.transport.recovery import RESPONSE_TIMEOUT_NS, RESPONSE_WAITS

COLUMNS = (*IO_COLUMNS, "group", "io", "role", "outcome", "status", "depth")
# A command is overdue after so long, besides its queue's usual wait; or sooner, if later commands have completed.
_PATIENCE_NS = 10**9


class Outcome(IntEnum):
    """How an I/O ended. Where there is no status, the name in lower case stands for one.

    One that is `UNCLEAR` has completed, and the capture does not show whether it failed.
    """

    COMPLETED, UNCLEAR, FAILED, REFUSED, INCOMPLETE, OPEN, UNKNOWN = range(7)


def has_flag(rows: Columns, flag: Flag) -> Bools:
    result: Bools = rows["flags"] & flag.value != 0
    return result


class Ios:
    """It may be read several times. A *group* is the I/Os of one operation in one direction of a connection."""

    def __init__(
        self, log: StorageLog, found: Connections, pauses: Sequence[PauseCurve], end_ns: int, frames: FrameLog | None
    ) -> None:
        """`frames` is given the I/O of each message."""
        self.ends, self.is_selected, self.end_ns, self._frames = found.ends.rows, found.is_selected, end_ns, frames
        self.numbers, self.refusals = number_connections(self.ends)[0], log.refusals
        is_one_way = (self.ends["has_requests"] > self.ends["has_responses"]).any()
        # Whether it has SENDs, and lacks some of what a storage protocol is recognised by.
        self.may_need_protocol = bool(log.has_cut_sends or (log.has_sends and is_one_way))
        assembler = Assembler(log, found.ends, TimeDivider(log, found.ends.directions, found.traffic, pauses), frames)
        self._rows = Spool((*IO_COLUMNS, "group"), log.size, log.scratch)
        groups, times = dict[Any, int](), Times(stays_fine=True)
        # By connection: when its last command that completed was sent.
        self._last_served = np.full(len(self.numbers), NONE)
        for rows in assembler:
            # A capture that takes no time has no clock.
            rows["latency"] = rows["latency"] if end_ns else np.full_like(rows["latency"], NONE)
            keys = rows["queue"], rows["protocol"], rows["operation"]
            own, which = map_distinct(lambda *key: groups.setdefault(key, len(groups)), *keys)
            self._rows.add(rows | {"group": (group := np.array(own)[which])})
            times.add(group, rows["latency"])
            is_served = (rows["command_frame"] != NONE) & (rows["completion_frame"] != NONE)
            np.maximum.at(self._last_served, rows["queue"] >> 1, np.where(is_served, rows["start"], NONE))
        self.is_storage, self.queue_ids, self._sizes = assembler.is_storage, assembler.queue_ids, assembler.queue_sizes
        self._may_lack_end = (assembler.has_gaps | found.is_sampled) & (not found.is_whole_after_drops)
        self._last_drop = found.last_drop
        # By group: the direction of its commands, its protocol and its operation.
        self.queues, self.protocols, codes = np.array(list(groups), np.int64).reshape(-1, 3).T
        keys = self.protocols.tolist(), codes.tolist(), self.queue_ids[self.queues >> 1].tolist()
        operations = list(map(describe_operation, *keys))
        self.operations: list[Operation] = list(dict.fromkeys(operations))
        self.operation_of_group = np.array(list(map(self.operations.index, operations)), np.int64)
        self._roles = np.array([each.role for each in operations], np.int64)
        self._flags = assembler.list_skew_flags()
        is_timed = self._flags[:, None] == 0
        by_group = times.compute_percentiles(np.arange(len(groups)), len(groups))
        self.latencies_by_group = np.where(is_timed[self.queues >> 1], by_group, NONE)
        self.latencies = np.where(is_timed, times.compute_percentiles(self.queues >> 1, len(self.numbers)), NONE)
        # The places of `status`, which grow as rows are read.
        self.statuses = {each.name.lower(): each.value for each in Outcome}

    def __iter__(self) -> Iterator[Columns]:
        """Yield the rows of the selected connections, some at a time."""
        count = 0
        outstanding: Ints = np.zeros((2, 0), np.int64)
        for rows in starmap(self._rows.read, self._rows.list_ranges()):
            rows["io"] = np.arange(count + 1, (count := count + len(rows["order"])) + 1)
            rows["role"], rows["operation"] = self._roles[rows["group"]], self.operation_of_group[rows["group"]]
            rows["flags"] |= self._flags[rows["queue"] >> 1]
            self._judge(rows)
            rows["depth"], outstanding = self._measure_depth(rows, outstanding)
            is_skewed = has_flag(rows, Flag.IS_SKEWED)
            rows["latency"][is_skewed] = rows["depth"][is_skewed] = NONE
            rows["credits"] = np.where(rows["credits"] == NONE, self._sizes[rows["queue"] >> 1], rows["credits"])
            if self._frames:
                self._frames.put("io_number", rows["first_frame"], rows["io"])
                self._frames.put("io_protocol", rows["first_frame"], rows["protocol"])
                is_timed = rows["latency"] != NONE
                self._frames.put("io_latency", rows["completion_frame"][is_timed], rows["latency"][is_timed])
            if (is_selected := self.is_selected[rows["queue"] >> 1]).any():
                yield rows if is_selected.all() else take_rows(rows, np.flatnonzero(is_selected))

    def _judge(self, rows: Columns) -> None:
        """Add each row's `outcome` and `status`, and whether that status `is_error` for its operation."""
        results, which = map_distinct(
            lambda at, result: describe_result(self.operations[at], result), rows["operation"], rows["result"]
        )
        connection, start = rows["queue"] >> 1, rows["start"]
        usual = RESPONSE_WAITS * np.maximum(self.latencies[connection, 1], 0)
        is_overtaken = self._last_served[connection] - start > RESPONSE_TIMEOUT_NS + usual
        is_overdue = (is_overtaken | (self.end_ns - start > _PATIENCE_NS + usual)) & (rows["role"] != Role.WAITS)
        is_open = rows["completion_frame"] == NONE
        # A tap that drops packets may have dropped the target's last, which leaves no gap.
        may_be_lost = self._may_lack_end[connection] & ~is_overtaken & has_flag(rows, Flag.IS_DELIVERED) & is_overdue
        may_be_lost |= is_overdue & (rows["command_frame"] < self._last_drop) & bool(self._last_drop)
        rows["is_error"] = np.array([bool(each.is_failure) for each in results])[which]
        is_unclear = np.array([each.is_failure is None for each in results])[which] | has_flag(rows, Flag.IS_DOUBTFUL)
        outcomes = {
            Outcome.REFUSED: rows["refused_frame"] != NONE,
            Outcome.UNCLEAR: is_unclear & ~is_open,
            Outcome.FAILED: rows["is_error"],
            Outcome.COMPLETED: ~is_open,
            Outcome.UNKNOWN: ~has_flag(rows, Flag.SHOWS_COMPLETION) | may_be_lost | has_flag(rows, Flag.IS_DOUBTFUL),
            Outcome.INCOMPLETE: is_overdue,
        }
        rows["outcome"] = np.select(list(outcomes.values()), list(outcomes), Outcome.OPEN)
        statuses = np.array([self.statuses.setdefault(each.name, len(self.statuses)) for each in results])
        rows["status"] = np.where(is_open, rows["outcome"], statuses[which])

    def _measure_depth(self, rows: Columns, outstanding: Ints) -> tuple[Ints, Ints]:
        """Return each row's depth. `outstanding` has the queues and the ends of those still open, before and after."""
        queue, count = rows["queue"], len(rows["queue"])
        is_pending = np.isin(rows["outcome"], (Outcome.OPEN, Outcome.INCOMPLETE))
        closed = np.where(rows["role"] == Role.WAITS, NONE, np.where(is_pending, INT64_MAX, rows["closed"]))
        spans = np.hstack([outstanding, [queue, closed]])
        starts = np.append(np.zeros(outstanding.shape[1], np.int64), np.arange(1, count + 1))
        stops = np.maximum(rows["order"].searchsorted(spans[1]), starts) + 1
        order = argsort_groups(spans[0])
        keys, depth = (spans[0] << 32 | starts)[order], np.empty(len(order), np.int64)
        depth[order] = keys.searchsorted(keys, "right") - np.sort(spans[0] << 32 | stops).searchsorted(keys, "right")
        is_known = (rows["command_frame"] != NONE) & (self._last_served[queue >> 1] != NONE) | is_pending
        return np.where(is_known, depth[-count:], NONE), spans[:, spans[1] > rows["order"][-1]]
