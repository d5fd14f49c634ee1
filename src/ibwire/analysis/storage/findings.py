"""The findings about I/Os, under the names that findings/storage.toml uses."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ibwire.analysis.arrays import NONE, Columns, map_distinct, take_rows
from ibwire.analysis.storage.assembly import Flag
from ibwire.analysis.storage.capsules import Refusal, Role
from ibwire.analysis.storage.ios import Outcome, has_flag
from ibwire.analysis.storage.protocols import TITLES
from ibwire.analysis.storage.rows import RowMaker
from ibwire.findings import Detection
from ibwire.findings.evidence import FrameSet, Tally, format_ranges, list_ranges
from ibwire.table.columns import Bools, Ints
from ibwire.transport.columns import Addresses

# An I/O is slow if it takes so long; or so many times the median of its kind, and over a floor.
_ALWAYS_SLOW_NS, _TIMES_MEDIAN, _FLOOR_NS = 10**9, 20, 10**7
# The same, if the network held it for most of that time.
_HELD_TIMES_MEDIAN, _HELD_FLOOR_NS = 10, 10**6
# A healthy disk has a tail, so a target that takes less is only worth a note.
_ALARMING_NS = 10**8
_BLAMELESS = ("io.credits", "io.unknown", "io.skew")
_FRAMES = ("command_frame", "completion_frame", "cause_frame")


class _Cases:
    """The I/Os that have one finding, and the worst of them."""

    def __init__(self) -> None:
        self.tally, self.weight = Tally(), NONE
        self.worst: Columns = {}
        # How many there are by direction; by operation and status; and of each sort that the wording tells apart.
        self.queues, self.kinds, self.sorts = Counter[int](), Counter[tuple[int, int]](), Counter[str]()

    def add(self, rows: Columns, at: Ints, weights: Ints, **sorts: Bools) -> None:
        frames = np.concatenate([rows[name][at] for name in _FRAMES])
        self.tally.add(frames[frames != NONE], len(at))
        if weights[worst := at[weights[at].argmax()]] > self.weight:
            self.weight, self.worst = weights[worst], take_rows(rows, np.array([worst]))
        self.queues.update(_count(rows["queue"][at]))
        self.kinds.update(_count(rows["operation"][at], rows["status"][at]))
        self.sorts.update({name: int(each[at].sum()) for name, each in sorts.items()})


def _count(*columns: Ints) -> dict[Any, int]:
    keys, which = map_distinct(lambda *key: key if key[1:] else key[0], *columns)
    return dict(zip(keys, np.bincount(which).tolist(), strict=True))


class Detector:
    """Takes the rows of `Ios`. It `has_numbers` if theirs are those of the field `io.number`."""

    def __init__(self, maker: RowMaker, *, has_numbers: bool) -> None:
        self._has_numbers = has_numbers
        self._maker, self._ios, self._cases = maker, maker.ios, dict[str, _Cases]()
        # For nak.*: the facts of the first I/O that a fatal NAK hit, by the direction of the refused request.
        self.refused: dict[int, dict[str, Any]] = {}

    def add(self, rows: Columns) -> None:
        outcome, role, latency = rows["outcome"], rows["role"], rows["latency"]
        is_failed, is_incomplete = outcome == Outcome.FAILED, outcome == Outcome.INCOMPLETE
        is_held = (2 * (rows["recovery"] + rows["paused"]) > latency) & (latency != NONE)
        median = self._ios.latencies_by_group[rows["group"], 0]
        is_slow = (latency >= _ALWAYS_SLOW_NS) | (latency >= np.maximum(_TIMES_MEDIAN * median, _FLOOR_NS))
        is_slow |= is_held & (latency >= np.maximum(_HELD_TIMES_MEDIAN * median, _HELD_FLOOR_NS))
        is_full = (rows["credits"] != NONE) & (rows["depth"] >= np.maximum(rows["credits"], 2))
        # Each code's I/Os, and what makes one the worst. Of equals it is the first.
        equal = np.zeros_like(latency)
        for code, is_case, weights in (
            ("io.refused", is_failed & (role == Role.CONNECTS), equal),
            ("io.keep_alive", (is_failed | is_incomplete) & (role == Role.KEEPS_ALIVE), equal),
            ("io.incomplete", is_incomplete & (role != Role.KEEPS_ALIVE), equal),
            ("io.failed", is_failed & (role != Role.CONNECTS) & (role != Role.KEEPS_ALIVE), equal),
            # Success is 0 in each protocol.
            ("io.unknown", (outcome == Outcome.UNCLEAR) & (rows["result"] != 0), rows["is_error"].astype(np.int64)),
            ("io.skew", has_flag(rows, Flag.IS_SKEWED), equal),
            ("io.slow", is_slow & (role != Role.WAITS), latency),
            ("io.credits", is_full, rows["depth"]),
        ):
            if len(at := np.flatnonzero(is_case)):
                sorts = {"held": is_held, "delivered": has_flag(rows, Flag.IS_DELIVERED)}
                self._cases.setdefault(code, _Cases()).add(rows, at, weights, **sorts)
        for each in np.flatnonzero(outcome == Outcome.REFUSED)[:, None]:
            self._add_refused(take_rows(rows, each))

    def _add_refused(self, one: Columns) -> None:
        row = {name: int(each[0]) for name, each in one.items()}
        is_command = row["refused_frame"] == row["command_frame"]
        # The target sends all of an I/O but its command.
        if (direction := row["queue"] ^ (not is_command)) not in self.refused:
            self.refused[direction] = self._describe(one) | {
                "is_command_refused": is_command,
                "is_transfer": not is_command and row["refused_frame"] != row["completion_frame"],
                "is_outside": bool(row["flags"] & Flag.IS_OUTSIDE),
                "is_stale": bool(row["flags"] & Flag.IS_STALE),
            }

    def _describe(self, one: Columns) -> dict[str, Any]:
        """Return the facts that name one I/O."""
        queue = int(one["queue"][0])
        return {
            "io": self._maker.make_records(one, resolves=False)[0],
            "initiator": str(self._maker.get_host(queue)),
            "target": str(self._maker.get_host(queue ^ 1)),
            "has_numbers": self._has_numbers,
        }

    def detect(self) -> Iterator[Detection]:
        """Yield one detection for each code, with the facts of its worst I/O."""
        ios = self._ios
        for code, cases in self._cases.items():
            facts, worst = self._list_facts(cases), int(cases.worst["queue"][0])
            queues = list(dict.fromkeys([worst, *(each for each, _ in cases.queues.most_common())]))
            connections = tuple(dict.fromkeys(ios.numbers[np.array(queues) >> 1].tolist()))
            # Packets do not show whose fault a loss is.
            is_networks = code == "io.slow" and cases.sorts["held"] == cases.tally.count
            blamed = () if is_networks or code in _BLAMELESS else queues
            hosts = tuple(dict.fromkeys(self._maker.get_host(each ^ 1).address for each in blamed))
            is_mild = code == "io.slow" and cases.weight < _ALARMING_NS and not cases.sorts["held"]
            is_mild |= code == "io.unknown" and not cases.weight
            own = format_ranges("rdma.connection", list_ranges(FrameSet(connections)))
            yield replace(
                cases.tally.detect(code, **facts, connections=len(connections)),
                severity="info" if is_mild else None,
                connections=connections,
                hosts=hosts,
                narrowing="" if ios.is_selected.all() else own,
            )

    def _list_facts(self, cases: _Cases) -> dict[str, Any]:
        ios, row = self._ios, {name: int(each[0]) for name, each in cases.worst.items()}
        statuses = list(ios.statuses)
        return {
            **self._describe(cases.worst),
            "kinds": [(count, ios.operations[op].name, statuses[at]) for (op, at), count in cases.kinds.most_common()],
            "median_ns": int(ios.latencies_by_group[row["group"], 0]),
            "age_ns": ios.end_ns - row["start"],
            "credits": row["credits"],
            "is_doubtful": bool(row["flags"] & Flag.IS_DOUBTFUL),
            **cases.sorts,
        }


def explain_rejects(refusals: Sequence[Refusal]) -> dict[int, tuple[str, str]]:
    """Return the storage protocol of each REJ and the reason in its private data, by frame, for cm.reject."""
    return {each.frame: (TITLES[each.protocol], each.reason) for each in refusals if each.is_reject}


def detect_refused_logins(refusals: Sequence[Refusal], addresses: Addresses) -> Iterator[Detection]:
    """Yield io.refused for each reason that an iSCSI login response gives."""
    by_reason: dict[str, list[Refusal]] = {}
    for each in (each for each in refusals if not each.is_reject):
        by_reason.setdefault(each.reason, []).append(each)
    for reason, (first, *others) in by_reason.items():
        names = {"initiator": addresses.format(first.initiator), "target": addresses.format(first.target)}
        tally = Tally.of([each.frame for each in (first, *others)])
        hosts = tuple(dict.fromkeys(addresses.get_address(each.target) for each in (first, *others)))
        yield replace(tally.detect("io.refused", "login", **names, reason=reason), hosts=hosts)
