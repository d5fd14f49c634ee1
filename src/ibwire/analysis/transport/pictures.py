"""What is drawn of the traffic: sums over time, the PSNs of a few directions, and a connection's ladder."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ibwire.analysis.report import Step
from ibwire.analysis.series import Series
from ibwire.analysis.transport import opcodes
from ibwire.analysis.transport.arrays import NONE, greatest, rows_where, total
from ibwire.analysis.transport.measures import latencies
from ibwire.analysis.transport.messages import Messages
from ibwire.analysis.transport.requests import Requests
from ibwire.analysis.transport.rounds import Cause, Rounds
from ibwire.analysis.transport.traffic import Traffic, on_the_wire
from ibwire.headers import AETH
from ibwire.headers.extensions import format_syndrome
from ibwire.table.columns import Array
from ibwire.transport.psn_and_opcodes import PSN_MODULUS

INTERVALS = 500
TRACES = 6
MOST_STEPS = 10_000
_POINTS, _CLOSE_UPS, _AROUND = 1000, 10, 25

_CAUSES = {
    Cause.SEQUENCE_NAK: "after a NAK",
    Cause.RNR_NAK: "after an RNR NAK",
    Cause.FATAL_NAK: "after a fatal NAK",
    Cause.TIMEOUT: "after a timeout",
    Cause.SILENCE: "with no answer",
    Cause.SPURIOUS: "though nothing was lost",
    Cause.MISSING_RESPONSE: "for a missing response",
    Cause.UNKNOWN: "for no cause that shows",
}


class Sums(NamedTuple):
    """For each interval of the capture's time."""

    new_bytes: Array
    resent_bytes: Array
    messages: Array
    latency: Array
    longest: Array

    def plus(self, other: "Sums") -> "Sums":
        *added, _ = map(np.add, self, other)
        return Sums._make([*added, np.maximum(self.longest, other.longest)])


def sums_of(traffic: Traffic, messages: Messages, counted: Array, interval_ns: int) -> Sums:
    """`counted` are the rows whose payload is new."""
    interval = np.minimum(traffic.column("time") // interval_ns, INTERVALS - 1)
    everything, new = (
        total(interval, INTERVALS, traffic.size),
        total(interval[counted], INTERVALS, traffic.size[counted]),
    )
    begun, latency = interval[messages.first[messages.is_timed]], latencies(traffic, messages)[messages.is_timed]
    return Sums(
        new,
        everything - new,
        total(begun, INTERVALS),
        total(begun, INTERVALS, latency),
        greatest(begun, INTERVALS, latency),
    )


class Trace(NamedTuple):
    # The greater is more worth drawing: by its trouble, then by its packets, then the earlier.
    interest: tuple[int, int, int]
    direction: int
    series: tuple[Series, ...]


def traces_of(requests: Requests, is_wanted: Array) -> Iterator[Trace]:
    traffic, ends = requests.traffic, requests.traffic.directions
    resends = requests.rows[requests.behind[requests.is_resent]]
    trouble = total(traffic.direction[resends], ends) + total(traffic.direction[traffic.naks], ends)
    packets, starts = total(requests.direction, ends), np.searchsorted(traffic.direction, np.arange(ends + 1))
    candidates = rows_where((packets > 0) & is_wanted.repeat(2) & (traffic.is_reliable | (packets > 1)))
    first = traffic.frames(starts[candidates])
    for direction in candidates[np.lexsort((first, -packets[candidates], -trouble[candidates]))[:TRACES]].tolist():
        start, stop = starts[direction : direction + 2]
        kinds = {
            "requests": np.setdiff1d(_between(requests.rows, start, stop), resends, assume_unique=True),
            "acknowledgements": np.setdiff1d(
                _between(traffic.responses, start, stop), traffic.naks, assume_unique=True
            ),
            "resends": _between(resends, start, stop),
            "NAKs": _between(traffic.naks, start, stop),
        }
        origin = traffic.psn[start:stop].min() // PSN_MODULUS * PSN_MODULUS
        trouble_starts = np.union1d(kinds["NAKs"][:_CLOSE_UPS], kinds["resends"][:1])
        thinned = {name: _thinned(rows, trouble_starts) for name, rows in kinds.items()}
        series = (
            Series(name, traffic.column("time", rows).tolist(), (traffic.psn[rows] - origin).tolist())
            for name, rows in thinned.items()
        )
        interest = (
            int(trouble[direction]),
            int(packets[direction]),
            -int(traffic.column("frame", np.array([start]))[0]),
        )
        yield Trace(interest, direction, tuple(series))


def _thinned(rows: Array, close_ups: Array) -> Array:
    """Evenly, but for every packet around the first trouble."""
    near = np.searchsorted(rows, close_ups)[:, None] + np.arange(-_AROUND, _AROUND)
    even = np.arange(0, len(rows), -(-len(rows) // _POINTS) or 1)
    return rows[np.union1d(even, near[(near >= 0) & (near < len(rows))])]


def _between(rows: Array, start: int, stop: int) -> Array:
    return rows[np.searchsorted(rows, start) : np.searchsorted(rows, stop)]


def ladder_of(connection: int, requests: Requests, messages: Messages, rounds: Rounds) -> tuple[Step, ...]:
    """Its first steps, and past that limit what went wrong."""
    traffic = requests.traffic

    def own(direction: Array) -> Array:
        return rows_where(direction // 2 == connection)[:MOST_STEPS]

    def steps(
        rows: Array,
        kinds: list[str],
        packets: Array,
        size: Array,
        notes: list[str],
        latency: Array | None = None,
        psn: Array | None = None,
    ) -> list[Step]:
        columns = (traffic.frames(rows), traffic.column("time", rows), traffic.sender[rows] & 1)
        psns = on_the_wire(traffic.psn[rows] if psn is None else psn).tolist()
        waits = [None] * len(rows) if latency is None else [None if each == NONE else each for each in latency.tolist()]
        return list(
            map(Step, *(each.tolist() for each in columns), kinds, psns, packets.tolist(), size.tolist(), waits, notes)
        )

    at = own(messages.direction)
    names = [opcodes.OPERATIONS[each] for each in opcodes.OPERATION[traffic.opcode[messages.first[at]]]]
    is_heard = traffic.is_answered[messages.direction[at]]
    notes = ["not acknowledged" * each for each in (is_heard & (messages.answer[at] == NONE)).tolist()]
    sent = steps(
        messages.first[at],
        names,
        (messages.stop - messages.start)[at],
        messages.bytes[at],
        notes,
        latencies(traffic, messages)[at],
    )
    # A READ that shows only by its response was still the other end's.
    sent = [replace(step, sender=end) for step, end in zip(sent, (messages.direction[at] & 1).tolist(), strict=True)]

    rows = traffic.naks[own(traffic.direction[traffic.naks])]
    words = [format_syndrome(each.kind, each.code).split(", ") for each in map(AETH, traffic.syndrome[rows].tolist())]
    trouble = steps(
        rows, [kind for kind, _ in words], np.ones_like(rows), np.zeros_like(rows), [note for _, note in words]
    )
    at = own(rounds.direction)
    trouble += steps(
        rounds.first[at],
        ["resend"] * len(at),
        rounds.packets[at],
        rounds.bytes[at],
        [_CAUSES[each] for each in rounds.cause[at]],
    )
    start, stop, places = (each[~requests.is_first[requests.holes.at]] for each in requests.holes)
    at = own(requests.direction[places])
    trouble += steps(
        requests.rows[places[at]],
        ["gap"] * len(at),
        (stop - start)[at],
        np.zeros_like(at),
        ["missing here"] * len(at),
        psn=start[at],
    )

    def in_order(some: list[Step]) -> list[Step]:
        return sorted(some, key=lambda step: (step.frame, step.kind != "gap"))

    return tuple(in_order(in_order(sent)[:MOST_STEPS] + in_order(trouble)[:MOST_STEPS]))
