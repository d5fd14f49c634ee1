"""From the packets between some hosts to all that is said of their connections."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from ibwire.analysis.limits import DEFAULT_LIMITS, Limits
from ibwire.analysis.report import Step
from ibwire.analysis.transport import opcodes
from ibwire.analysis.transport.arrays import NONE, grouping_order, least, rows_where, total
from ibwire.analysis.transport.cases import Cases
from ibwire.analysis.transport.copies import copies_in
from ibwire.analysis.transport.drops import Drops
from ibwire.analysis.transport.flows import Flows, flows_of
from ibwire.analysis.transport.measures import MEASURES, measured
from ibwire.analysis.transport.messages import messages_of
from ibwire.analysis.transport.pairing import CONNECTION, paired
from ibwire.analysis.transport.pictures import INTERVALS, TRACES, Sums, Trace, ladder_of, sums_of, traces_of
from ibwire.analysis.transport.requests import Requests
from ibwire.analysis.transport.rounds import rounds_of
from ibwire.analysis.transport.symptoms import symptoms
from ibwire.analysis.transport.traffic import Traffic
from ibwire.table.columns import Array, Bools

LADDERS = 4


class Brief(NamedTuple):
    duration_ns: int
    # Says which connections were selected, if any were.
    select: Callable[[Array], Bools] | None
    drops: Drops
    limits: Limits

    @property
    def interval_ns(self) -> int:
        return self.duration_ns // INTERVALS + 1


class Examination(NamedTuple):
    connections: Array
    measures: Array
    cases: Sequence[Cases]
    sums: Sums
    traces: Sequence[Trace]
    # By connection, for the earliest of those selected.
    ladders: dict[int, tuple[Step, ...]]
    # The frames of the CNPs whose QP is of no known connection.
    stray_cnps: Array

    @classmethod
    def joined(cls, parts: Sequence["Examination"]) -> "Examination":
        by_code: dict[str, list[Cases]] = {}
        traces, ladders, before = [], dict[int, tuple[Step, ...]](), 0
        for part in parts:
            for cases in part.cases:
                by_code.setdefault(cases.code, []).append(cases._replace(direction=cases.direction + 2 * before))
            traces += [trace._replace(direction=trace.direction + 2 * before) for trace in part.traces]
            ladders |= {connection + before: steps for connection, steps in part.ladders.items()}
            before += len(part.connections)
        parts = [_NOTHING, *parts]
        return cls(
            np.concatenate([part.connections for part in parts]),
            np.concatenate([part.measures for part in parts]),
            [Cases.joined(several) for several in by_code.values()],
            reduce(Sums.plus, (part.sums for part in parts)),
            sorted(traces, reverse=True)[:TRACES],
            dict(sorted(ladders.items(), key=lambda item: item[1][0].frame)[:LADDERS]),
            np.sort(np.concatenate([part.stray_cnps for part in parts])),
        )


_EMPTY = np.zeros(0, np.int64)
_NOTHING = Examination(
    np.zeros(0, CONNECTION), np.zeros(0, MEASURES), [], Sums._make(np.zeros((5, INTERVALS), np.int64)), [], {}, _EMPTY
)


def examined(packets: Array, handshakes: Array, brief: Brief) -> Examination:
    """All the packets and handshakes between any two hosts must be here, or none of them."""
    connections, direction, cnps, receiver = _sorted_out(packets, handshakes)
    parts = _parts(connections, packets, direction, brief.limits.examined_together)
    result = Examination.joined([_examined(part, brief) for part in parts])
    is_known, ends = receiver >= 0, 2 * len(connections)
    result.measures["cnps_received"] = total(receiver[is_known], ends).reshape(-1, 2)
    result.measures["cnp_frame"] = least(receiver[is_known], ends, cnps[is_known]).reshape(-1, 2)
    return result._replace(stray_cnps=cnps[~is_known])


def copied_frames(packets: Array, handshakes: Array) -> Array:
    """Those that only repeat another frame of the same capture."""
    connections, direction, _, _ = _sorted_out(packets, handshakes)
    parts = filter(len, _parts(connections, packets, direction, DEFAULT_LIMITS.examined_together))
    return np.concatenate([_EMPTY, *(traffic.frames(copies_in(traffic).rows) for traffic in parts)])


def _sorted_out(packets: Array, handshakes: Array) -> tuple[Array, Array, Array, Array]:
    """The connections; each packet's direction among theirs; the CNPs' frames; and the end that each goes to."""
    if len(packets):
        flows = flows_of(packets, handshakes)
    else:
        flows = Flows(_EMPTY, _EMPTY, _EMPTY, _EMPTY, _EMPTY.astype(bool), np.full((len(handshakes), 2), NONE))
    connections, sender = paired(packets, flows, handshakes)
    rows, sender = flows.rows, sender.astype(np.int32)[flows.flow]
    del flows
    is_cnp = opcodes.IS_CNP[packets["opcode"][rows]]
    direction = np.full(len(packets), 2 * len(connections), np.int32)
    direction[rows[~is_cnp]] = sender[~is_cnp]
    direction ^= opcodes.IS_RESPONSE[packets["opcode"]]
    return connections, direction, packets["frame"][rows[is_cnp]], sender[is_cnp] ^ 1


def _parts(connections: Array, packets: Array, direction: Array, most: int) -> Iterator[Traffic]:
    rows = grouping_order(direction).astype(np.int32)
    direction = direction[rows]
    before = np.searchsorted(direction, 2 * np.arange(len(connections) + 1, dtype=direction.dtype))
    first = 0
    while first < len(connections):
        stop = max(first + 1, min(first + most, int(np.searchsorted(before, before[first] + most, "right")) - 1))
        part = slice(before[first], before[stop])
        yield Traffic(connections[first:stop], packets, rows[part], direction[part] - 2 * first)
        first = stop


def _examined(traffic: Traffic, brief: Brief) -> Examination:
    connections = traffic.connections
    if not len(traffic):
        return _NOTHING._replace(connections=connections, measures=_idle(len(connections)))
    rows, originals = copies_in(traffic)
    copies = Cases.of(
        "capture.duplicate", traffic.direction[rows], frame=traffic.frames(rows), first_frame=traffic.frames(originals)
    )
    traffic = traffic.without(rows)
    requests = Requests(traffic)
    messages, counted = messages_of(requests)
    rounds = rounds_of(requests, messages)
    measures = measured(requests, messages, rounds)

    is_wanted = brief.select(connections) if brief.select else np.ones(len(connections), bool)
    wanted = rows_where(is_wanted & (brief.select is not None))
    ladders = {each: ladder_of(each, requests, messages, rounds) for each in _earliest(wanted, traffic, messages.first)}
    return Examination(
        connections,
        measures,
        [
            cases
            for cases in (copies, *symptoms(requests, messages, rounds, brief.duration_ns, brief.drops))
            if len(cases.times)
        ],
        sums_of(traffic, messages, counted, brief.interval_ns),
        list(traces_of(requests, is_wanted)),
        ladders,
        _EMPTY,
    )


def _earliest(wanted: Array, traffic: Traffic, first_rows: Array) -> list[int]:
    """Of those that have any message."""
    frames = least(traffic.direction[first_rows] // 2, len(traffic.connections), traffic.frames(first_rows))[wanted]
    result: list[int] = wanted[frames != NONE][np.argsort(frames[frames != NONE])][:LADDERS].tolist()
    return result


def _idle(count: int) -> Array:
    """Of connections that were set up, and have no packet."""
    measures = np.zeros(count, MEASURES)
    unknown = "first_frame mtu outstanding_packets outstanding_messages dscp priority src_port marked_frame"
    for name in [*unknown.split(), "last_frame", "start", "end", "latency"]:
        measures[name] = NONE
    return measures
