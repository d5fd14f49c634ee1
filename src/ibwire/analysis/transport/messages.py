"""Requests to messages, each once however often it was sent."""

from typing import NamedTuple

import numpy as np

from ibwire.analysis.transport import opcodes
from ibwire.analysis.transport.arrays import NONE, changes, following, greatest, pick, previous, rows_where, total
from ibwire.analysis.transport.requests import Requests
from ibwire.analysis.transport.traffic import Traffic
from ibwire.table.columns import Array, Bools


class Messages(NamedTuple):
    """In order of direction and PSN."""

    direction: Array
    # The rows of its first packet and of its last, as first seen.
    first: Array
    last: Array
    # Its PSNs, as far as they are known.
    start: Array
    stop: Array
    bytes: Array
    # Of a READ, the packets of its response that the capture has.
    responses: Array
    # The row of the response that completed it, or NONE.
    answer: Array
    # The capture has its first packet, its last, and its answer.
    is_timed: Bools

    def holding(self, psns: Array) -> Array:
        """The message that each PSN belongs to, or NONE."""
        at = np.searchsorted(np.maximum.accumulate(self.stop), psns, "right")
        return np.where(pick(self.start, at, psns + 1) <= psns, at, NONE)


def messages_of(requests: Requests) -> tuple[Messages, Array]:
    """Also the rows of the packets whose payload counts: those of a READ are its response's."""
    traffic, at = requests.traffic, requests.distinct
    rows, stops = requests.rows[at], requests.end[at]
    data = _first_of_each_psn(traffic, rows_where(opcodes.IS_READ_RESPONSE[traffic.opcode]))
    messages = _joined(traffic, rows, stops)
    owner = messages.holding(traffic.psn[data])
    if len(orphans := data[owner == NONE]):
        # The READs that these answer came before the capture began, or went another way.
        rows, stops = np.concatenate([rows, orphans]), np.concatenate([stops, traffic.psn[orphans] + 1])
        order = np.argsort(
            np.maximum(
                traffic.psn[rows] * traffic.is_reliable[traffic.direction[rows]], traffic.floor(traffic.direction[rows])
            ),
            kind="stable",
        )
        messages, data = _joined(traffic, rows[order], stops[order]), data[owner != NONE]
        owner = messages.holding(traffic.psn[data])

    count = len(messages.first)
    answer = traffic.acknowledged_by(messages.stop - 1)
    # A later response acknowledges a READ, but only its own complete it.
    answer = np.maximum(answer, greatest(owner, count, _completing(requests, data)))
    ends_are_seen = opcodes.STARTS[traffic.opcode[messages.first]] & opcodes.ENDS[traffic.opcode[messages.last]]
    return messages._replace(
        bytes=messages.bytes + total(owner, count, traffic.size[data]),
        responses=total(owner, count),
        answer=answer,
        is_timed=ends_are_seen & (answer > messages.last) & ~traffic.is_response[messages.first],
    ), np.concatenate([rows, data])


def _first_of_each_psn(traffic: Traffic, rows: Array) -> Array:
    rows = rows[np.argsort(traffic.psn[rows], kind="stable")]
    return rows[changes(traffic.psn[rows])]


def _completing(requests: Requests, data: Array) -> Array:
    """For each packet of a READ's response, its row; or, if its PSN was asked for again, that of the next response."""
    traffic = requests.traffic
    again = requests.behind[requests.is_resent]
    again = again[opcodes.IS_READ_REQUEST[traffic.opcode[requests.rows[again]]]]
    if not len(again):
        return data
    rows = rows_where(opcodes.IS_READ_RESPONSE[traffic.opcode])
    rows = rows[np.argsort(traffic.psn[rows], kind="stable")]
    last = rows[following(changes(traffic.psn[rows]), True)]
    last = last[np.searchsorted(traffic.psn[last], traffic.psn[data])]
    return np.where(np.isin(traffic.psn[data], requests.end[again] - 1), last, data)


def _joined(traffic: Traffic, rows: Array, stops: Array) -> Messages:
    """Where the capture lacks a Last and the First after it, two messages pass for one."""
    opcode, direction = traffic.opcode[rows], traffic.direction[rows]
    starts = opcodes.STARTS[opcode] | previous(opcodes.ENDS[opcode], True) | changes(direction)
    first, last = rows_where(starts), rows_where(following(starts, True))
    size = np.add.reduceat(traffic.size[rows], first, dtype=np.int64) if len(first) else first
    return Messages(
        direction[first],
        rows[first],
        rows[last],
        traffic.psn[rows[first]],
        stops[last],
        size,
        first,
        first,
        starts[first],
    )
