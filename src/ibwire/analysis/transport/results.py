"""An examination as the report has it. A connection becomes an object only when it is asked for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, get_args, overload

import numpy as np

from ibwire.analysis.report import Amount, Connection, End, Percentiles, PsnTrace, Timelines
from ibwire.analysis.series import Series
from ibwire.analysis.transport.addresses import Addresses
from ibwire.analysis.transport.arrays import NONE, rows_where
from ibwire.analysis.transport.cases import Case, Cases
from ibwire.analysis.transport.examination import Examination
from ibwire.analysis.transport.facts import COSTS, WORST_BY, list_facts
from ibwire.analysis.transport.measures import MEASURES, SIZES
from ibwire.analysis.transport.opcodes import OPERATIONS
from ibwire.analysis.transport.pairing import CONNECTION, PAIRED_BY
from ibwire.analysis.transport.pictures import INTERVALS
from ibwire.analysis.transport.symptoms import LOST_PSNS
from ibwire.findings import Detection, Severity
from ibwire.findings.catalogue import Formatter, list_entries, rank_severity
from ibwire.headers import Service
from ibwire.table.columns import Array, Bools
from ibwire.units import counted

_AT_ONCE = 1024
_SERVICES = {each.value: each.name for each in Service}
_SIZES = SIZES.tolist()


def _known(value: int) -> int | None:
    return None if value == NONE else value


class Results(Sequence[Connection]):
    """The connections that were selected, in the order of their first frames."""

    def __init__(
        self,
        found: Examination,
        cases: Sequence[Cases],
        addresses: Addresses,
        is_selected: Bools,
        cite: Callable[[Any], Any],
        formatter: Formatter,
    ) -> None:
        """`cite` gives the frames of a connection or a step their files."""
        self._found, self._addresses, self._cite, self._formatter = found, addresses, cite, formatter
        self._cases = sorted(
            (each for each in cases if len(each.times)), key=lambda each: [*list_entries(), LOST_PSNS].index(each.code)
        )
        self._offsets = [each.offsets for each in self._cases]
        frames = np.column_stack([found.measures["first_frame"], found.connections["request_frame"]])
        self._first_frames = np.where(frames == NONE, np.iinfo(np.int64).max, frames).min(axis=1)
        order = np.argsort(self._first_frames)
        self._numbers = np.argsort(order) + 1
        self._is_selected, self._shown = is_selected, order[is_selected[order]]

    def __len__(self) -> int:
        return len(self._shown)

    @overload
    def __getitem__(self, at: int) -> Connection: ...
    @overload
    def __getitem__(self, at: slice) -> list[Connection]: ...
    def __getitem__(self, at: int | slice) -> Connection | list[Connection]:
        return list(self._made(self._shown[at])) if isinstance(at, slice) else next(self._made(self._shown[[at]]))

    def __iter__(self) -> Iterator[Connection]:
        for start in range(0, len(self), _AT_ONCE):
            yield from self._made(self._shown[start : start + _AT_ONCE])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<{counted(len(self), 'connection')}>"

    def _name(self, role: str, end: int) -> dict[str, str]:
        connection = self._found.connections[end // 2]
        address, qpn = self._addresses.text(int(connection["address"][end % 2])), connection["qpn"][end % 2]
        return {role: address if qpn == NONE else f"{address} QP {qpn:#x}", f"{role}_address": address}

    def _detect(self, code: str, case: Case) -> Detection:
        ends = self._name("requester", case.direction) | self._name("responder", case.direction ^ 1)
        number = int(self._numbers[case.direction // 2])
        return Detection(code, ends | list_facts(code, case), case.times, tuple(case.frames), connections=(number,))

    def detect(self) -> Iterator[Detection]:
        """Yield one detection for each code, with the facts of the connection that has it worst."""
        for cases, offsets in zip(self._cases, self._offsets, strict=True):
            at = rows_where(self._is_selected[cases.direction // 2])
            if not len(at) or cases.code == LOST_PSNS:
                continue
            weights = cases.totals[WORST_BY[cases.code]] if cases.code in WORST_BY else cases.times
            numbers = self._numbers[cases.direction[at] // 2]
            order = np.lexsort((cases.direction[at] & 1, numbers, -weights[at]))
            worst, connections = at[order[0]], tuple(dict.fromkeys(numbers[order].tolist()))
            first = self._detect(cases.code, cases.case(worst, offsets[worst]))
            facts = {**first.facts, "connections": len(connections)}
            if COSTS.keys() <= cases.totals.keys():
                facts |= {f"total_{name}": int(cases.totals[total][at].sum()) for total, name in COSTS.items()}
            count, suffix = int(cases.times[at].sum()), "other_connections" if len(at) > 1 else ""
            yield replace(first, facts=facts, count=count, connections=connections, suffix=suffix)

    @property
    def services(self) -> dict[str, int]:
        numbers, counts = np.unique(self._found.connections["service"][self._shown], return_counts=True)
        return {_SERVICES[number]: count for number, count in zip(numbers.tolist(), counts.tolist(), strict=True)}

    @cached_property
    def ranking(self) -> list[int]:
        measures, severities = self._found.measures[self._shown], get_args(Severity)
        gravity = np.zeros(len(self._numbers), np.int64)
        for cases in filter(lambda each: each.code != LOST_PSNS, self._cases):
            np.maximum.at(gravity, cases.direction // 2, len(severities) - 1 - rank_severity(Detection(cases.code)))
        is_connected = self._found.connections["service"][self._shown] != Service.UD
        keys = (
            measures["payload_bytes"].sum(axis=1),
            is_connected,
            measures["time_lost"] + measures["time_stalled"],
            gravity[self._shown],
        )
        result: list[int] = np.lexsort([-key.astype(np.int64) for key in keys]).tolist()
        return result

    def timelines(self, interval_ns: int) -> Timelines:
        sums, times = self._found.sums, interval_ns * np.arange(INTERVALS)
        rates = {"new": sums.new_bytes, "resent": sums.resent_bytes}
        timed = rows_where(sums.messages > 0)
        waits = {"mean": sums.latency[timed] / sums.messages[timed], "longest": sums.longest[timed]}
        return Timelines(
            tuple(
                Series(name, times.tolist(), (8e9 * each / interval_ns).tolist())
                for name, each in rates.items()
                if each.any()
            ),
            tuple(Series(name, times[timed].tolist(), each.tolist()) for name, each in waits.items() if len(timed)),
            tuple(
                PsnTrace(int(self._numbers[each.direction // 2]), each.direction % 2, *each.series)
                for each in self._found.traces
            ),
        )

    def _made(self, rows: Array) -> Iterator[Connection]:
        found: dict[int, list[tuple[str, Case]]] = {}
        for cases, offsets in zip(self._cases, self._offsets, strict=True):
            starts, stops = (np.searchsorted(cases.direction, 2 * rows + side) for side in (0, 2))
            for place in rows_where(stops > starts).tolist():
                found.setdefault(place, []).extend(
                    (cases.code, cases.case(at, offsets[at])) for at in range(starts[place], stops[place])
                )
        connections, measures = self._found.connections[rows], self._found.measures[rows]
        columns = {name: connections[name].tolist() for name in CONNECTION.names or ()} | {
            "agreed_mtu": connections["mtu"].tolist()
        }
        columns |= {name: measures[name].tolist() for name in MEASURES.names or ()}
        columns |= {
            "row": rows.tolist(),
            "number": self._numbers[rows].tolist(),
            "opening": self._first_frames[rows].tolist(),
        }
        for place, values in enumerate(zip(*columns.values(), strict=True)):
            yield self._cite(self._connection(dict(zip(columns, values, strict=True)), found.get(place, ())))

    def _connection(self, its: dict[str, Any], cases: Sequence[tuple[str, Case]]) -> Connection:
        size, span = sum(its["payload_bytes"]), its["end"] - its["start"]
        return Connection(
            its["number"],
            _SERVICES[its["service"]],
            (self._end(its, 0), self._end(its, 1)),
            PAIRED_BY[its["paired_by"]],  # type: ignore[arg-type]
            its["opening"],
            max(its["last_frame"], its["reply_frame"]),
            _known(its["start"]),
            _known(its["end"]),
            sum(its["messages"]),
            size,
            8 * 10**9 * size // span if span else None,
            _known(max(*its["mtu"], its["agreed_mtu"] or NONE)),
            {name: Amount(*amount) for name, amount in zip(OPERATIONS, its["operations"], strict=True) if amount[0]},
            {limit: count for limit, count in zip(_SIZES, its["sizes"], strict=True) if count},
            None if its["latency"][0] == NONE else Percentiles(*its["latency"]),
            its["resent_packets"],
            its["resent_bytes"],
            its["sequence_naks"],
            its["rnr_naks"],
            its["time_lost"],
            its["time_stalled"],
            tuple(psn for code, case in cases if code == LOST_PSNS for psn in case.each["psn"]),
            tuple(self._formatter.make_diagnosis(self._detect(*each)) for each in cases if each[0] != LOST_PSNS),
            tuple(map(self._cite, self._found.ladders.get(its["row"], ()))),
        )

    def _end(self, its: dict[str, Any], side: int) -> End:
        key, addresses = its["address"][side], self._addresses
        return End(
            addresses.address(key),
            _known(its["qpn"][side]),
            addresses.lid(key),
            addresses.gids.get(key),
            its["messages"][side],
            its["payload_bytes"][side],
            _known(its["mtu"][side]),
            _known(its["outstanding_packets"][side]),
            _known(its["outstanding_messages"][side]),
            _known(its["dscp"][side]),
            _known(its["priority"][side]),
            its["packets"][side],
            its["ecn_capable"][side],
            its["ecn_marked"][side],
            its["cnps_received"][side],
        )
