"""The figures of each connection and of each of its ends."""

import numpy as np

from ibwire.analysis.transport import opcodes
from ibwire.analysis.transport.arrays import NONE, greatest, least, pick, rows_where, total
from ibwire.analysis.transport.messages import Messages
from ibwire.analysis.transport.packets import ECN_CAPABLE, MARKED, OVER_UDP
from ibwire.analysis.transport.requests import Requests
from ibwire.analysis.transport.rounds import Cause, Rounds
from ibwire.analysis.transport.traffic import Traffic
from ibwire.table.columns import Array

# A message has at most 2**31 bytes. The first class is for empty ones.
SIZES = np.array([0, *(1 << power for power in range(32))])
_QUANTILES = (50, 90, 99, 100)

_OF_AN_END = (
    "first_frame packets messages payload_bytes mtu outstanding_packets outstanding_messages dscp priority src_port "
    "ecn_capable ecn_marked marked_data marked_frame cnps_received cnp_frame"
)
_OF_BOTH = "last_frame start end resent_packets resent_bytes sequence_naks rnr_naks time_lost time_stalled"
# Whatever is not known is NONE.
MEASURES = np.dtype(
    [
        *((name, "i8", 2) for name in _OF_AN_END.split()),
        *((name, "i8") for name in _OF_BOTH.split()),
        ("latency", "i8", len(_QUANTILES)),
        ("operations", "i8", (len(opcodes.OPERATIONS), 2)),
        ("sizes", "u4", len(SIZES)),
    ]
)


def measured(requests: Requests, messages: Messages, rounds: Rounds) -> Array:
    """The CNPs are left for the caller, since they belong to no direction."""
    traffic = requests.traffic
    measures = np.zeros(len(traffic.connections), MEASURES)
    for name, values in (_of_senders(traffic) | _of_requesters(requests, messages)).items():
        measures[name] = values.reshape(-1, 2)
    for name, values in (_of_connections(traffic, rounds) | _of_messages(traffic, messages)).items():
        measures[name] = values
    return measures


def _of_senders(traffic: Traffic) -> dict[str, Array]:
    sender, ends, flags = traffic.sender, traffic.directions, traffic.column("flags")

    def first(rows: Array) -> Array:
        """By frame, since an end's requests and its responses lie apart."""
        own, answering = (
            least(sender[some], ends, some)
            for some in (rows[~traffic.is_response[rows]], rows[traffic.is_response[rows]])
        )
        return np.where(
            (own == NONE) | ((answering != NONE) & (traffic.frames(answering) < traffic.frames(own))), answering, own
        )

    def of(name: str, rows: Array) -> Array:
        return np.where(rows == NONE, NONE, traffic.column(name, rows).astype(np.int64))

    # ACKs may go in another class than data on purpose.
    is_data = ~traffic.is_response | (traffic.size > 0)
    opening, data = first(np.arange(len(traffic))), first(rows_where(is_data))
    data = np.where(data == NONE, opening, data)
    marked, ports = rows_where(flags & MARKED != 0), traffic.column("src_port")
    is_steady = (least(sender, ends, ports) == greatest(sender, ends, ports)) & (flags[opening] & OVER_UDP != 0)
    return {
        "first_frame": traffic.frames(opening),
        "packets": total(sender, ends),
        "mtu": traffic.segment_size,
        "dscp": of("dscp", data),
        "priority": of("priority", data),
        "src_port": np.where(is_steady, of("src_port", opening), NONE),
        "ecn_capable": total(sender[flags & ECN_CAPABLE != 0], ends),
        "ecn_marked": total(sender[marked], ends),
        "marked_data": total(sender[marked], ends, is_data[marked]),
        "marked_frame": traffic.frames(first(marked)),
    }


def _of_requesters(requests: Requests, messages: Messages) -> dict[str, Array]:
    traffic, ends = requests.traffic, requests.traffic.directions
    # Before the first response, all that was seen is outstanding.
    lowest = least(requests.direction, ends, requests.psn)[requests.direction]
    done = np.maximum(pick(traffic.acknowledged, np.cumsum(traffic.is_response)[requests.rows] - 1), lowest)
    is_heard = traffic.is_answered
    packets = greatest(requests.direction, ends, np.maximum(0, requests.end - done))

    answered = np.where(
        messages.answer == NONE,
        greatest(traffic.direction, ends, np.arange(len(traffic)))[messages.direction],
        messages.answer,
    )
    waiting = np.arange(1, len(answered) + 1) - np.searchsorted(np.sort(answered), np.sort(messages.first))
    opened = traffic.direction[np.sort(messages.first)]
    return {
        "messages": total(messages.direction, ends),
        "payload_bytes": total(messages.direction, ends, messages.bytes),
        "outstanding_packets": np.where(is_heard, packets, NONE),
        "outstanding_messages": np.where(is_heard, greatest(opened, ends, np.maximum(0, waiting)), NONE),
    }


def _of_connections(traffic: Traffic, rounds: Rounds) -> dict[str, Array]:
    count, time = len(traffic.connections), traffic.column("time")
    connection, naks, resender = traffic.direction // 2, traffic.naks, rounds.direction // 2
    is_stall = rounds.cause == Cause.RNR_NAK
    is_loss = ~is_stall & (rounds.cause != Cause.SPURIOUS) & (rounds.cause != Cause.FATAL_NAK)
    return {
        "last_frame": greatest(connection, count, traffic.column("frame")),
        "start": least(connection, count, time),
        "end": greatest(connection, count, time),
        "resent_packets": total(resender, count, rounds.packets),
        "resent_bytes": total(resender, count, rounds.bytes),
        "sequence_naks": total(connection[naks], count, opcodes.IS_SEQUENCE_NAK[traffic.syndrome[naks]]),
        "rnr_naks": total(connection[naks], count, opcodes.IS_RNR_NAK[traffic.syndrome[naks]]),
        "time_lost": total(resender, count, rounds.time * is_loss),
        "time_stalled": total(resender, count, rounds.time * is_stall),
    }


def _of_messages(traffic: Traffic, messages: Messages) -> dict[str, Array]:
    count, connection = len(traffic.connections), messages.direction // 2
    kinds = len(opcodes.OPERATIONS)
    cell = connection * kinds + opcodes.OPERATION[traffic.opcode[messages.first]]
    operations = np.stack([total(cell, count * kinds), total(cell, count * kinds, messages.bytes)], axis=1)
    size_class = np.minimum(np.searchsorted(SIZES, messages.bytes), len(SIZES) - 1)

    timed = rows_where(messages.is_timed)
    latency = latencies(traffic, messages)[timed]
    latency, counts = latency[np.lexsort((latency, connection[timed]))], total(connection[timed], count)[:, None]
    # The nearest rank, so that each is a latency that some message had.
    ranks = np.cumsum(counts)[:, None] - counts + -(-counts * np.array(_QUANTILES) // 100) - 1
    return {
        "operations": operations.reshape(count, kinds, 2),
        "sizes": total(connection * len(SIZES) + size_class, count * len(SIZES)).reshape(count, len(SIZES)),
        "latency": np.where(counts > 0, pick(latency, ranks), NONE),
    }


def latencies(traffic: Traffic, messages: Messages) -> Array:
    return np.where(messages.is_timed, traffic.clock[messages.answer] - traffic.clock[messages.first], NONE)
