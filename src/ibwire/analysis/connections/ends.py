"""The table of connections' ends: a row for each, made when the tracker closes its flow."""

import struct
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import NONE
from ibwire.findings.evidence import Tally
from ibwire.headers import Service
from ibwire.headers.operations import find_service
from ibwire.table.columns import Ints, Records
from ibwire.transport.cm import Handshake
from ibwire.transport.engine import Congestion, Flow
from ibwire.transport.events import PairedBy
from ibwire.transport.opcodes import OVER_UDP

# By `struct`'s format character. These are the attributes of the `Flow` that the end sends.
_COPIED = {
    "q": "key scope first_frame last_frame start end packets span missing copies overtaken ecn_capable msn",
    "i": "id flags mtu largest p_key outstanding_packets outstanding_messages",
    "b": "dscp priority",
}
_CONGESTION = {"q": "ecn_marked marked_data marked_frame cnps cnp_frame"}
_COMPUTED = {
    # `msn_psns` is how many PSNs lie between the first and last ACK, with `msn_messages`.
    "q": "address handshake_frame msn_psns msn_messages",
    "i": "qpn src_port agreed_mtu",
    # `has_responses`: its requests have some. `is_unattributed`: those that it stands for may be another end's.
    "B": "service paired_by is_reused has_requests has_responses is_unattributed",
}
_COPIED_NAMES = [name for names in _COPIED.values() for name in names.split()]
# What is not known is NONE.
END = np.dtype(
    [
        (name, f"={kind}")
        for part in (_COPIED, _CONGESTION, _COMPUTED)
        for kind, names in part.items()
        for name in names.split()
    ]
)
_PACK = struct.Struct(
    "="
    + "".join(kind * len(names.split()) for part in (_COPIED, _CONGESTION, _COMPUTED) for kind, names in part.items())
).pack
_GET_COPIED = attrgetter(*_COPIED_NAMES)
_GET_CONGESTION = attrgetter(*_CONGESTION["q"].split())
_NO_FLOW, _NO_CONGESTION = Flow(id=NONE, qp=NONE), _GET_CONGESTION(Congestion())


class Ends(NamedTuple):
    """The ends of all connections, by direction."""

    rows: Records
    # For each flow's id, its direction or NONE. A stand-in that was replaced has that of the real flow.
    directions: Ints
    # The same, but NONE also for a stand-in whose messages are counted with their requests.
    message_directions: Ints
    # The ends that only send responses which cannot be attributed, as pairs of their address and the other's.
    unattributed_ways: Ints


class EndTable:
    """Collects the ends of the connections as they close."""

    def __init__(self) -> None:
        self._rows = bytearray()
        # Of each stand-in that was replaced: its id, the real flow's, and whether that has its READs too.
        self.replaced: list[tuple[int, int, bool]] = []
        # The CNPs whose QP is of no known connection.
        self.stray_cnps = Tally()
        self._flow_count = 0

    def __len__(self) -> int:
        return len(self._rows) // END.itemsize

    def add(self, flow: Flow) -> None:
        """Add the connection of a flow and its partner."""
        other = flow.partner or _NO_FLOW
        self._flow_count = max(self._flow_count, flow.id + 1, other.id + 1)
        if not (flow.packets or other.packets or flow.handshake):
            if flow.congestion:
                self.stray_cnps.add([flow.congestion.cnp_frame], flow.congestion.cnps)
            return
        if _is_second(flow, other):
            flow, other = other, flow
        self._rows += _pack(flow, other, 0) + _pack(other, flow, 1)

    def get_rows(self, start: int = 0) -> Records:
        """Return a copy of the rows from one on."""
        return np.frombuffer(self._rows[start * END.itemsize :], END)

    def finish(self, with_findings: Ints) -> Ends:
        """Return the table. Responses that cannot be attributed are no connection, unless their flow's id is given."""
        rows = np.frombuffer(self._rows, END)
        has_requests = rows["has_requests"].reshape(-1, 2).any(axis=1)
        is_half = (
            (rows["is_unattributed"].astype(bool) & ~np.isin(rows["id"], with_findings)).reshape(-1, 2).any(axis=1)
        )
        is_congested = (rows["cnps"] + rows["ecn_marked"]).reshape(-1, 2).any(axis=1)
        ways = rows["address"].reshape(-1, 2)[is_hidden := is_half & ~has_requests & ~is_congested, ::-1]
        if is_hidden.any():
            rows = rows[~is_hidden.repeat(2)]
        # The last item takes the ends that have no flow.
        directions = np.full(max([self._flow_count, *(each[0] + 1 for each in self.replaced)]) + 1, NONE)
        directions[rows["id"]] = np.arange(len(rows))
        stand_ins, real, is_counted = np.array(self.replaced, np.int64).reshape(-1, 3).T
        directions[stand_ins] = directions[real]
        message_directions = directions.copy()
        message_directions[stand_ins[is_counted == 1]] = message_directions[
            rows["id"][rows["is_unattributed"] == 1]
        ] = NONE
        return Ends(rows, directions, message_directions, ways)


def _is_second(flow: Flow, other: Flow) -> bool:
    """Return whether the other flow's sender began the connection: with a REQ, else with a request."""
    if handshake := flow.handshake:
        return (flow.src, other.qp) != (handshake.addresses[0], handshake.qpns[0])
    if flow.first_request and other.first_request:
        return other.first_request.index < flow.first_request.index
    if flow.paired_by == PairedBy.DATAGRAM:
        return 0 <= other.id < flow.id
    return not flow.first_request and (bool(other.first_request) or other.qp < 0)


def _pack(flow: Flow, other: Flow, side: int) -> bytes:
    known = other if flow is _NO_FLOW else flow
    handshake: Handshake | None = known.handshake
    opcode = flow.opcode if flow.opcode != NONE else other.opcode
    service = find_service(opcode) if opcode != NONE else handshake.service if handshake else Service.RC
    is_paired = known.paired_by in (PairedBy.CM, PairedBy.PSN, PairedBy.DATAGRAM)
    return _PACK(
        *_GET_COPIED(flow),
        *(_GET_CONGESTION(flow.congestion) if flow.congestion else _NO_CONGESTION),
        other.dst if flow is _NO_FLOW else flow.src,
        handshake.frames[side] if handshake else NONE,
        flow.msn_psn - flow.first_msn_psn,
        flow.msn - flow.first_msn,
        flow.src_qp if other is _NO_FLOW else other.qp,
        flow.src_port if flow.flags & OVER_UDP else NONE,
        handshake.mtu if handshake else 0,
        service,
        known.paired_by * is_paired,
        flow.is_reused or other.is_reused,
        flow.first_request is not None,
        flow.response is not None,
        flow.paired_by == PairedBy.AMBIGUOUS,
    )
