"""PSNs that are missing, late or not the announced one."""

from collections.abc import Iterator

import numpy as np

from ibwire.analysis.transport import opcodes
from ibwire.analysis.transport.arrays import NONE, changes, distance, rows_where, total
from ibwire.analysis.transport.cases import Cases
from ibwire.analysis.transport.drops import Drops
from ibwire.analysis.transport.messages import Messages
from ibwire.analysis.transport.requests import Requests
from ibwire.analysis.transport.rounds import Rounds
from ibwire.analysis.transport.traffic import Traffic, on_the_wire
from ibwire.table.columns import Array

# A capture may well miss the first packets of a connection, but not this many.
_MOST_MISSED = 1 << 16


def out_of_sequence(requests: Requests, messages: Messages, rounds: Rounds, drops: Drops) -> Iterator[Cases]:
    yield from (gaps := list(_gaps(requests, messages, drops)))
    yield _reordering(requests, rounds, np.concatenate([each.direction for each in gaps]))
    yield _first_psns(requests)


def _gaps(requests: Requests, messages: Messages, drops: Drops) -> Iterator[Cases]:
    """PSNs that the capture never has. If they were acknowledged, the responder had them."""
    traffic, holes = requests.traffic, requests.holes
    fills = requests.behind[requests.fills]
    filled = total(requests.hole_of(requests.psn[fills]), len(holes.at), requests.end[fills] - requests.psn[fills])
    is_open = (holes.stop - holes.start > filled) & ~requests.is_first[holes.at]
    naked = requests.hole_of(traffic.psn[traffic.naks_of(opcodes.IS_SEQUENCE_NAK)])
    was_naked = np.isin(np.arange(len(holes.at)), naked)[is_open]
    rows, start, stop = requests.rows[holes.at[is_open]], holes.start[is_open], holes.stop[is_open]
    missing = stop - start - filled[is_open]
    dropped = drops.count_between(traffic.frames(requests.rows[holes.at[is_open] - 1]), traffic.frames(rows))

    # So too with a READ's response, unless it was asked for again.
    reads = rows_where(
        opcodes.IS_READ_REQUEST[traffic.opcode[messages.first]] & (messages.responses < messages.stop - messages.start)
    )
    reads = np.setdiff1d(reads, messages.holding(requests.psn[requests.behind]))
    reads = reads[traffic.acknowledged_by(messages.stop[reads] - 1) != NONE]
    rows, start = np.concatenate([rows, messages.first[reads]]), np.concatenate([start, messages.start[reads]])
    missing = np.concatenate([missing, (messages.stop - messages.start - messages.responses)[reads]])
    dropped = np.minimum(missing, np.pad(dropped, (0, len(reads))))
    answer = traffic.acknowledged_by(np.concatenate([stop, messages.stop[reads]]) - 1)

    direction, order = traffic.direction[rows], np.argsort(rows, kind="stable")
    drops_some = total(direction[answer != NONE] // 2, traffic.directions)[direction // 2] > 0
    is_unknown = ~drops_some & ~np.concatenate([was_naked, np.zeros(len(reads), bool)])
    seen = total(requests.direction[requests.distinct], traffic.directions) + total(
        messages.direction, traffic.directions, messages.responses
    )
    for code, keep in (("capture.gap", answer != NONE), ("psn.gap", is_unknown)):
        at = order[keep[order]]
        yield Cases.of(
            code,
            direction[at],
            psn=on_the_wire(start[at]),
            frame=traffic.frames(rows[at]),
            answer_frame=traffic.frames(answer[at]),
            packets=missing[at],
            dropped=dropped[at],
            seen=seen[direction[at]],
            is_reliable=traffic.is_reliable[direction[at]],
        )


def _reordering(requests: Requests, rounds: Rounds, with_gaps: Array) -> Cases:
    """By the end that sent the late packets."""
    traffic, is_late = requests.traffic, ~requests.is_resent
    at = requests.behind[is_late]
    own = requests.rows[at], requests.rows[requests.sent_before[is_late]], requests.expected[at] - requests.end[at]
    rows, passed_by, depth = map(np.concatenate, zip(own, _late_responses(traffic, rounds), strict=True))
    order = np.argsort(traffic.sender[rows], kind="stable")
    rows, passed_by = rows[order], passed_by[order]
    return Cases.of(
        "reorder.seen",
        traffic.sender[rows],
        psn=on_the_wire(traffic.psn[rows]),
        frame=traffic.frames(rows),
        ahead_frame=traffic.frames(passed_by),
        wait=traffic.clock[rows] - traffic.clock[passed_by],
        depth=depth[order],
        has_gaps=np.isin(traffic.direction[rows], with_gaps),
    )


def _late_responses(traffic: Traffic, rounds: Rounds) -> tuple[Array, Array, Array]:
    """Of READs: their rows, the first that overtook each, and by how many PSNs. Where anything is resent, none."""
    rows = rows_where(opcodes.IS_READ_RESPONSE[traffic.opcode])
    is_calm = (total(rounds.direction, traffic.directions) == 0) & (
        total(traffic.direction[traffic.requests], traffic.directions) > 0
    )
    rows = rows[is_calm[traffic.direction[rows]]]
    psn = traffic.psn[rows]
    highest = np.maximum.accumulate(psn)
    at = rows_where(psn < highest)
    if len(at):
        at = np.intersect1d(at, np.unique(psn, return_index=True)[1])
    return rows[at], rows[np.searchsorted(highest, psn[at])], highest[at] - psn[at]


def _first_psns(requests: Requests) -> Cases:
    traffic, at = requests.traffic, requests.distinct
    at = at[changes(requests.direction[at])]
    direction, psn = requests.direction[at], requests.psn[at]
    announced = traffic.connections["first_psn"].reshape(-1)[direction]
    ahead = distance(on_the_wire(psn), announced)
    # The announced PSN may have been sent and lost, or missed by the capture, if the responder went on from there.
    went_on = (ahead > 0) & (ahead < _MOST_MISSED) & (traffic.acknowledged_by(psn) != NONE)
    cannot_tell = (ahead > 0) & (ahead < _MOST_MISSED) & ~traffic.is_answered[direction]
    keep = (announced != NONE) & (ahead != 0) & ~went_on & ~cannot_tell
    connections = traffic.connections[direction[keep] // 2]
    return Cases.of(
        "psn.unexpected",
        direction[keep],
        psn=on_the_wire(psn[keep]),
        announced=announced[keep],
        frame=traffic.frames(requests.rows[at[keep]]),
        cm_frame=np.where(direction[keep] & 1, connections["request_frame"], connections["reply_frame"]),
    )
