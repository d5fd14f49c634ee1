"""What went wrong in each direction, with the frames that show it. `facts` makes detections of them."""

from collections.abc import Iterator

import numpy as np

from ibwire.analysis.transport import opcodes
from ibwire.analysis.transport.arrays import NONE, changes, find, greatest, pick, rows_where, total
from ibwire.analysis.transport.cases import Cases
from ibwire.analysis.transport.drops import Drops
from ibwire.analysis.transport.measures import latencies
from ibwire.analysis.transport.messages import Messages
from ibwire.analysis.transport.packets import ACK_REQ, BAD_ICRC, GOOD_ICRC, NO_EXTENSION, TRIMMED
from ibwire.analysis.transport.requests import Requests
from ibwire.analysis.transport.rounds import Cause, Rounds
from ibwire.analysis.transport.sequence import out_of_sequence
from ibwire.analysis.transport.traffic import RANGE_BITS, Traffic, on_the_wire
from ibwire.headers import NakCode
from ibwire.table.columns import Array

# Not a finding, but kept as one is.
LOST_PSNS = "lost"
_FATAL = {
    NakCode.INVALID_REQUEST: "nak.invalid_request",
    NakCode.REMOTE_ACCESS_ERROR: "nak.remote_access",
    NakCode.REMOTE_OPERATIONAL_ERROR: "nak.remote_operational",
}
_WITHOUT_A_NAK = {
    Cause.TIMEOUT: "loss.timeout",
    Cause.SILENCE: "peer.silent",
    Cause.SPURIOUS: "resend.spurious",
    Cause.MISSING_RESPONSE: "loss.read_response",
    Cause.UNKNOWN: "resend.unexplained",
}
# What has not come after this long, and after so many times its usual wait, is not on its way.
_PATIENCE_NS, _WAITS = 10**8, 10


def symptoms(requests: Requests, messages: Messages, rounds: Rounds, end_ns: int, drops: Drops) -> Iterator[Cases]:
    """`end_ns` is when the capture ends."""
    yield from _sequence_naks(requests, rounds)
    yield from _rnr_naks(requests.traffic, rounds, end_ns)
    yield _unanswered(requests.traffic, messages, rounds, end_ns)
    yield from _fatal_naks(requests.traffic, messages, rounds)
    yield from _unasked(requests.traffic, rounds)
    yield from out_of_sequence(requests, messages, rounds, drops)
    yield _lost_psns(requests, rounds)


def _lost_psns(requests: Requests, rounds: Rounds) -> Cases:
    """Those that a NAK named, that are missing before their resend, or from which a READ was asked again.

    A timeout alone names none, since a requester may go back further than the loss.
    """
    traffic, late = requests.traffic, requests.psn[requests.behind]
    reads = rounds.of(Cause.TIMEOUT, Cause.MISSING_RESPONSE).first
    naked = np.setdiff1d(traffic.psn[traffic.naks_of(opcodes.IS_SEQUENCE_NAK)], late[~requests.is_resent])
    missing = late[requests.fills & requests.is_resent & ~requests.is_first[requests.sent_before]]
    psns = np.unique(
        np.concatenate([naked, missing, traffic.psn[reads[opcodes.IS_READ_REQUEST[traffic.opcode[reads]]]]])
    )
    return Cases.of(LOST_PSNS, psns >> RANGE_BITS, psn=on_the_wire(psns))


def _cost(traffic: Traffic, naks: Array, rounds: Rounds) -> dict[str, Array]:
    """What the rounds cost, put down to the last of these NAKs before each."""
    owner = find(naks, traffic.last_before(rounds.first, naks))
    is_owned = owner != NONE
    cost = {
        name: total(owner[is_owned], len(naks), getattr(rounds, name)[is_owned])
        for name in ("packets", "bytes", "time")
    }
    resend = np.full(len(naks), NONE)
    resend[owner[is_owned][::-1]] = rounds.first[is_owned][::-1]
    return {**cost, "resend_frame": traffic.frames(resend)}


def _sequence_naks(requests: Requests, rounds: Rounds) -> Iterator[Cases]:
    traffic = requests.traffic
    naks = traffic.naks_of(opcodes.IS_SEQUENCE_NAK)
    psn, distinct = traffic.psn[naks], requests.distinct
    original = pick(requests.rows[distinct], find(np.maximum.accumulate(requests.psn[distinct]), psn))
    was_seen = (original != NONE) & (original < naks)
    has_good = total(traffic.direction[traffic.column("flags") & GOOD_ICRC != 0], traffic.directions) > 0
    columns = {
        "psn": on_the_wire(psn),
        "frame": traffic.frames(naks),
        # The packet passed here before the NAK, or it was missing here too.
        "sent_frame": traffic.frames(np.where(original < naks, original, NONE)),
        "was_seen": was_seen,
        "was_trimmed": was_seen & (traffic.column("flags", original) & TRIMMED != 0),
        # If every ICRC is bad, it was the capture path that spoilt them.
        "was_damaged": was_seen
        & (traffic.column("flags", original) & BAD_ICRC != 0)
        & has_good[traffic.direction[naks]],
        "was_missing": requests.hole_of(psn) != NONE,
        **_cost(traffic, naks, rounds.of(Cause.SEQUENCE_NAK)),
    }
    was_late = np.isin(psn, requests.psn[requests.behind[~requests.is_resent]])
    for code, keep in (("loss.nak", ~was_late), ("reorder.nak", was_late)):
        yield Cases.of(code, traffic.direction[naks[keep]], **{name: each[keep] for name, each in columns.items()})


def _rnr_naks(traffic: Traffic, rounds: Rounds, end_ns: int) -> Iterator[Cases]:
    naks = traffic.naks_of(opcodes.IS_RNR_NAK)
    cost = _cost(traffic, naks, rounds.of(Cause.RNR_NAK))
    del cost["resend_frame"]
    columns = {
        "psn": on_the_wire(traffic.psn[naks]),
        "frame": traffic.frames(naks),
        "code": opcodes.CODE[traffic.syndrome[naks]],
        "is_open": traffic.acknowledged_by(traffic.psn[naks]) == NONE,
    }
    yield Cases.of("nak.rnr", traffic.direction[naks], **columns, **cost)

    # The sender has given up if it never goes back after the last.
    columns["wait"] = end_ns - traffic.column("time", naks)
    is_final = (traffic.first_after(naks, traffic.responses) == NONE) & (
        traffic.first_after(naks, rounds.first) == NONE
    )
    is_final &= columns["is_open"] & (columns["wait"] > _PATIENCE_NS + _WAITS * opcodes.RNR_WAIT_NS[columns["code"]])
    is_final &= traffic.last_before(naks, traffic.requests) != NONE
    yield Cases.of(
        "nak.rnr_exhausted",
        traffic.direction[naks[is_final]],
        **{name: each[is_final] for name, each in columns.items()},
    )


def _unanswered(traffic: Traffic, messages: Messages, rounds: Rounds, end_ns: int) -> Cases:
    """Messages that asked for an answer, got none, and were not sent again."""
    at = rows_where((messages.answer == NONE) & traffic.is_answered[messages.direction])
    rows, timed = messages.last[at], rows_where(messages.is_timed if len(at) else at)
    slowest = greatest(messages.direction[timed], traffic.directions, latencies(traffic, messages)[timed])
    wait = end_ns - traffic.column("time", rows)
    keep = (traffic.column("flags", rows) & ACK_REQ != 0) & (
        wait > _PATIENCE_NS + _WAITS * slowest[messages.direction[at]]
    )
    keep &= (traffic.first_after(rows, rounds.first) == NONE) & (traffic.first_after(rows, traffic.responses) == NONE)
    # After a NAK that stands, the rest is dropped by design.
    keep &= ~traffic.stands_refused(rows)
    rows = rows[keep]
    return Cases.of(
        "request.unanswered",
        traffic.direction[rows],
        psn=on_the_wire(traffic.psn[rows]),
        frame=traffic.frames(rows),
        wait=wait[keep],
    )


def _fatal_naks(traffic: Traffic, messages: Messages, rounds: Rounds) -> Iterator[Cases]:
    naks = traffic.naks_of(opcodes.IS_FATAL_NAK)
    direction, code = traffic.direction[naks], opcodes.CODE[traffic.syndrome[naks]]
    message = messages.holding(traffic.psn[naks])
    request = pick(messages.first, message)
    columns = {
        "psn": on_the_wire(traffic.psn[naks]),
        "frame": traffic.frames(naks),
        "request_frame": traffic.frames(request),
        "code": code,
        "size": pick(messages.bytes, message),
        "packets": _cost(traffic, naks, rounds.of(Cause.FATAL_NAK))["packets"],
        "their_largest": greatest(traffic.sender, traffic.directions, traffic.size)[direction ^ 1]
        if len(naks)
        else naks,
        "their_segment": traffic.segment_size[direction ^ 1],
        "agreed": traffic.connections["mtu"][direction // 2],
        "first_size": traffic.size[request],
        "is_cut": traffic.column("flags", request) & NO_EXTENSION != 0,
        **{name: traffic.column(name, request) for name in ("opcode", "number", "va", "r_key")},
    }
    # A receiver refuses the first packet of a message at once if it is no MTU by its own count.
    others = np.maximum(columns["their_segment"], columns["agreed"])
    is_first = (request != NONE) & (traffic.psn[request] == traffic.psn[naks]) & (code == NakCode.INVALID_REQUEST)
    is_cut = ~opcodes.ENDS[columns["opcode"]]
    misfits = np.where(
        is_cut, columns["their_segment"] != columns["first_size"], (others > 0) & (columns["first_size"] > others)
    )
    chosen = {name: code == number for number, name in _FATAL.items()}
    chosen |= {
        "nak.other": ~np.isin(code, list(_FATAL)),
        "mtu.mismatch": is_first & misfits & (columns["agreed"] != columns["first_size"]),
    }
    for name, keep in chosen.items():
        yield Cases.of(name, direction[keep], **{column: each[keep] for column, each in columns.items()})


def _unasked(traffic: Traffic, every: Rounds) -> Iterator[Cases]:
    for cause, code in _WITHOUT_A_NAK.items():
        rounds = every.of(cause)
        psn, clock = traffic.psn[rounds.first], traffic.clock
        answer = traffic.acknowledged_by(psn)
        was_answered = (answer != NONE) & (answer < rounds.first)
        was_naked = was_answered & opcodes.IS_NAK[traffic.syndrome[answer]] & (cause == Cause.TIMEOUT)
        columns = {
            "psn": on_the_wire(psn),
            "frame": traffic.frames(rounds.first),
            "sent_frame": traffic.frames(rounds.before),
            "wait": clock[rounds.first] - clock[rounds.before],
            "packets": rounds.packets,
            "bytes": rounds.bytes,
            "time": rounds.time,
            "opcode": traffic.opcode[rounds.first],
            "was_answered": was_answered & ~was_naked,
            "was_naked": was_naked,
            "is_open": (answer == NONE) & traffic.is_answered[rounds.direction],
            "has_rumour": traffic.connections["rumour_frame"][rounds.direction // 2] != NONE,
            "round_trip": np.where(changes(psn) & (answer > rounds.first), clock[answer] - clock[rounds.before], NONE),
            "hears": traffic.is_answered[rounds.direction],
        }
        if cause == Cause.SILENCE and len(psn):
            heard = traffic.last_before(rounds.first, traffic.responses)
            latest = greatest(traffic.sender, traffic.directions, traffic.column("frame"))[rounds.direction ^ 1]
            columns |= {
                "heard_frame": traffic.frames(heard),
                "heard_at": traffic.column("time", heard),
                "talks": latest > columns["frame"],
            }
        yield Cases.of(code, rounds.direction, **columns)
