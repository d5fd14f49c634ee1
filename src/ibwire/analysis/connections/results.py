"""The connections as the report has them. Each becomes an object only when it is asked for."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, get_args, overload

import numpy as np

from ibwire.analysis.arrays import NONE
from ibwire.analysis.connections.cases import Case, Cases
from ibwire.analysis.connections.collector import Connections
from ibwire.analysis.connections.ends import END
from ibwire.analysis.connections.excerpts import ExcerptLog
from ibwire.analysis.connections.facts import COSTS, WORST_BY, FactFinder
from ibwire.analysis.connections.figures import make_percentiles
from ibwire.analysis.connections.symptoms import LOST_PSNS, NAKS, RESENDS
from ibwire.analysis.report import Connection, End, Excerpt, SenderTime
from ibwire.analysis.senders.time import SenderTimes
from ibwire.findings import Detection, Severity
from ibwire.findings.catalogue import Formatter, list_entries, rank_severity
from ibwire.findings.evidence import FrameSet, format_ranges, list_ranges, unite
from ibwire.headers import Service
from ibwire.table.columns import Ints, Records
from ibwire.transport.columns import Addresses
from ibwire.transport.records import describe_scope
from ibwire.units import counted

_AT_ONCE = 1024
_SERVICES = {each.value: each.name for each in Service}
_PAIRED_BY = (None, "cm", "psn", "datagram")
_TOTALS = {RESENDS: ("packets", "bytes", "lost", "stalled", "stalls"), NAKS: ("sequence", "rnr")}
# A connection is unusual if its rate while active is under this share of the median, or its round trip over.
_SLOW_SHARE, _LONG_TRIP = 0.5, 4


def _none_if_unknown(value: int) -> int | None:
    return None if value == NONE else value


def _compute_rate(size: int, time_ns: int) -> int | None:
    return 8 * 10**9 * size // time_ns if time_ns > 0 else None


def _name_connections(numbers: Iterable[int]) -> str:
    return format_ranges("finding.connection", list_ranges(FrameSet(numbers)))


def number_connections(ends: Records) -> tuple[Ints, Ints]:
    """Return each connection's number in the report, and its first frame, by which they are numbered."""
    frames = np.column_stack([ends[name].reshape(-1, 2) for name in ("first_frame", "handshake_frame")])
    first_frames = np.where(frames == NONE, np.iinfo(np.int64).max, frames).min(axis=1)
    return np.argsort(np.lexsort((ends["service"][::2] == Service.UD, first_frames))) + 1, first_frames


class Results(Sequence[Connection]):
    """The connections that were selected, in the order of their first frames."""

    def __init__(
        self,
        found: Connections,
        cases: Iterable[Cases],
        times: SenderTimes,
        addresses: Addresses,
        facts: FactFinder,
        resolve: Callable[[Any], Any],
        formatter: Formatter,
        evidence: Mapping[str, Mapping[int, FrameSet]],
    ) -> None:
        """`resolve` gives a record's frames their files. `evidence` is by code and connection, if filters list it."""
        self._evidence = evidence
        self._found, self._addresses, self._facts = found, addresses, facts
        self._times, self._resolve, self._formatter = times, resolve, formatter
        self._ends, codes = found.ends.rows, [*list_entries(), LOST_PSNS]
        own = (each for each in cases if len(each.times) and each.code not in _TOTALS)
        self._cases = sorted(own, key=lambda each: codes.index(each.code))
        self.numbers, self._first_frames = number_connections(self._ends)
        order = np.argsort(self.numbers)
        self._shown = order[found.is_selected[order]]
        self._totals = {name: found.sum(code, name, ends=2) for code, names in _TOTALS.items() for name in names}

    def __len__(self) -> int:
        return len(self._shown)

    @overload
    def __getitem__(self, at: int) -> Connection: ...
    @overload
    def __getitem__(self, at: slice) -> list[Connection]: ...
    def __getitem__(self, at: int | slice) -> Connection | list[Connection]:
        return list(self._make(self._shown[at])) if isinstance(at, slice) else next(self._make(self._shown[[at]]))

    def __iter__(self) -> Iterator[Connection]:
        for start in range(0, len(self), _AT_ONCE):
            yield from self._make(self._shown[start : start + _AT_ONCE])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<{counted(len(self), 'connection')}>"

    def _detect(self, code: str, case: Case) -> Detection:
        facts, severity = self._facts.list_facts(code, case), self._facts.get_severity(code, case.direction)
        number = int(self.numbers[case.direction // 2])
        culprits = np.array(case.each["culprit"]) if "culprit" in case.each else None
        hosts = self._facts.list_hosts(code, np.array([case.direction]), culprits)
        variant = facts.get("variant", "")
        detection = Detection(code, facts, case.times, tuple(case.frames), variant, severity, (number,), hosts)
        frames = self._evidence.get(code, {}).get(number, ())
        return replace(detection, evidence=frames, narrowing=f"finding.connection == {number}")

    def detect(self) -> Iterator[Detection]:
        """Yield one detection for each code, with the facts of the connection that has it worst."""
        for cases in self._cases:
            at = np.flatnonzero(self._found.is_selected[cases.direction // 2])
            if len(at) and cases.code != LOST_PSNS:
                yield self.detect_among(cases, at)

    def find_cases(self, code: str) -> Cases | None:
        return next((each for each in self._cases if each.code == code), None)

    def list_certain(self, cases: Cases) -> Ints:
        """Return the places of the cases that are selected, and are more than `info`."""
        is_doubtful = self._facts.is_doubtful(cases.code, cases.direction)
        return np.flatnonzero(self._found.is_selected[cases.direction // 2] & ~is_doubtful)

    def detect_among(self, cases: Cases, at: Ints) -> Detection:
        """Return the detection of the cases at these places."""
        weights = cases.totals[WORST_BY[cases.code]] if cases.code in WORST_BY else cases.times
        directions = cases.direction[at]
        numbers = self.numbers[directions // 2]
        order = np.lexsort((directions & 1, numbers, -weights[at], self._facts.is_doubtful(cases.code, directions)))
        connections = tuple(dict.fromkeys(numbers[order].tolist()))
        first = self._detect(cases.code, cases.get_case(at[order[0]]))
        facts = {**first.facts, "connections": len(connections)}
        if COSTS.keys() <= cases.totals.keys():
            facts |= {f"total_{name}": int(cases.totals[column][at].sum()) for column, name in COSTS.items()}
        count, suffix = int(cases.times[at].sum()), "other_connections" if len(at) > 1 else ""
        culprits = cases.get_first("culprit")[at[order]] if "culprit" in cases.examples else None
        hosts = self._facts.list_hosts(cases.code, directions[order], culprits)
        first = replace(first, facts=facts, count=count, connections=connections, hosts=hosts, suffix=suffix)
        narrowing = "" if len(at) == len(cases.direction) else _name_connections(connections)
        frames = self._evidence.get(cases.code, {})
        return replace(
            first, evidence=unite(frames[each] for each in connections if each in frames), narrowing=narrowing
        )

    def find_excerpt(self, detection: Detection, log: ExcerptLog) -> Excerpt | None:
        """Return the excerpt of a detection's worst connection, if it has one that was selected and kept."""
        rows = self._shown[np.isin(self.numbers[self._shown], detection.connections[:1])]
        excerpt = log.find(self._found.ends, int(rows[0]), detection.frames) if len(rows) else None
        return excerpt and excerpt._replace(steps=tuple(map(self._resolve, excerpt.steps)))

    @property
    def services(self) -> dict[str, int]:
        numbers, counts = np.unique(self._ends["service"][2 * self._shown], return_counts=True)
        return {_SERVICES[number]: count for number, count in zip(numbers.tolist(), counts.tolist(), strict=True)}

    @cached_property
    def ranking(self) -> list[int]:
        """Indexes of the connections: by their worst finding, the time that they lost, being slow, and their bytes."""
        gravity, figures = np.zeros(len(self.numbers), np.int64), self._found.figures
        for cases in filter(lambda each: each.code != LOST_PSNS, self._cases):
            weight = len(get_args(Severity)) - 1 - rank_severity(Detection(cases.code))
            np.maximum.at(gravity, cases.direction // 2, weight * ~self._facts.is_doubtful(cases.code, cases.direction))
        size, time = (each.reshape(-1, 2).sum(axis=1) for each in (figures.active_bytes, figures.active_ns))
        rates, trips, is_slow = size / np.maximum(time, 1), figures.ack_rtt_ns[:, 0], np.zeros(len(size), bool)
        if time.any():
            is_slow |= (time > 0) & (rates < _SLOW_SHARE * np.median(rates[time > 0]))
        if (trips > 0).any():
            is_slow |= trips > _LONG_TRIP * np.median(trips[trips > 0])
        keys = (
            figures.payload_bytes.reshape(-1, 2).sum(axis=1),
            is_slow,
            self._ends["service"][::2] != Service.UD,
            self._totals["lost"] + self._totals["stalled"],
            gravity,
        )
        result: list[int] = np.lexsort([-key[self._shown].astype(np.int64) for key in keys]).tolist()
        return result

    def _make(self, rows: Ints) -> Iterator[Connection]:
        found: dict[int, list[tuple[str, Case]]] = {}
        for cases in self._cases:
            starts, stops = (np.searchsorted(cases.direction, 2 * rows + side) for side in (0, 2))
            for place in np.flatnonzero(stops > starts).tolist():
                found.setdefault(place, []).extend(
                    (cases.code, cases.get_case(at)) for at in range(starts[place], stops[place])
                )
        figures, ends = self._found.figures, self._ends.reshape(-1, 2)[rows]
        # Each value of an end is a pair.
        columns = {name: ends[name] for name in END.names or ()}
        columns |= {
            name: getattr(figures, name).reshape(-1, 2)[rows]
            for name in ("messages", "payload_bytes", "read_bytes", "is_estimate", "active_bytes", "active_ns")
        }
        columns["time"] = self._times.divide(np.column_stack([2 * rows, 2 * rows + 1]).ravel()).reshape(len(rows), 2, 6)
        columns |= {f"total_{name}": each[rows] for name, each in self._totals.items()}
        columns |= {"latency": figures.latency_ns[rows], "ack_rtt": figures.ack_rtt_ns[rows]}
        columns |= {"row": rows, "number": self.numbers[rows], "opening": self._first_frames[rows]}
        for place, values in enumerate(zip(*(each.tolist() for each in columns.values()), strict=True)):
            yield self._resolve(self._make_connection(dict(zip(columns, values, strict=True)), found.get(place, ())))

    def _make_connection(self, row: dict[str, Any], cases: Sequence[tuple[str, Case]]) -> Connection:
        size, start, end = sum(row["payload_bytes"]), min(row["start"]), max(row["end"])
        start = max(row["start"]) if start == NONE else start
        operations, sizes = self._found.figures.list_amounts(row["row"])
        return Connection(
            row["number"],
            _SERVICES[row["service"][0]],
            (self._make_end(row, 0), self._make_end(row, 1)),
            _PAIRED_BY[row["paired_by"][0]],  # type: ignore[arg-type]
            row["opening"],
            max(*row["last_frame"], *row["handshake_frame"]),
            _none_if_unknown(start),
            _none_if_unknown(end),
            sum(row["messages"]),
            size,
            _compute_rate(size, end - start),
            _none_if_unknown(max(*row["mtu"], row["agreed_mtu"][0] or NONE)),
            operations,
            sizes,
            make_percentiles(row["latency"]),
            row["total_packets"],
            row["total_bytes"],
            row["total_sequence"],
            row["total_rnr"],
            row["total_lost"],
            None if row["total_rnr"] and not row["total_stalls"] else row["total_stalled"],
            tuple(psn for code, case in cases if code == LOST_PSNS for psn in case.each["psn"]),
            tuple(self._formatter.make_diagnosis(self._detect(*each)) for each in cases if each[0] != LOST_PSNS),
            tuple(map(self._resolve, self._found.ladders.get(row["row"], ()))),
            is_estimate=any(row["is_estimate"]),
            ack_rtt_ns=make_percentiles(row["ack_rtt"]),
            active_rate=_compute_rate(sum(row["active_bytes"]), sum(row["active_ns"])),
            **describe_scope(row["scope"][row["id"][0] == NONE]),
        )

    def _make_end(self, row: dict[str, Any], side: int) -> End:
        key, addresses = row["address"][side], self._addresses
        gid = addresses.find_flow_gid(row["key"][side], row["key"][1 - side])
        is_answered = row["has_responses"][side] and row["has_requests"][side]
        return End(
            gid or addresses.get_address(key),
            _none_if_unknown(row["qpn"][side]),
            addresses.get_lid(key),
            gid or addresses.gids.get(key),
            row["messages"][side],
            row["payload_bytes"][side],
            _none_if_unknown(row["mtu"][side]),
            row["outstanding_packets"][side] if is_answered else None,
            row["outstanding_messages"][side] if is_answered else None,
            _none_if_unknown(row["dscp"][side]),
            _none_if_unknown(row["priority"][side]),
            row["packets"][side],
            row["ecn_capable"][side],
            row["ecn_marked"][side],
            row["cnps"][1 - side],
            sent_bytes=row["payload_bytes"][side] - row["read_bytes"][side] + row["read_bytes"][1 - side],
            name=addresses.find_name(key, gid),
            time=SenderTime(*row["time"][side]) if row["messages"][side] and not row["is_estimate"][side] else None,
        )
