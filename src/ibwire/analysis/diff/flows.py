"""Sorting a capture's packets into flows: series of packets whose order and PSNs do not depend on timing."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import argsort_groups, find_run_starts, subtract_psns
from ibwire.analysis.diff.addressing import COMM_ID, Addressing, Identifier, read_addressing
from ibwire.analysis.diff.alignment import find_first_equal
from ibwire.analysis.diff.capture import IndexedCapture
from ibwire.analysis.diff.flow_columns import ROLES, Role
from ibwire.codec.decoder import DecodedPacket
from ibwire.table.columns import Array, Bools, Ints
from ibwire.transport.psn_and_opcodes import PSN_MODULUS

# With more QPs than this in one range of PSNs, a response's PSN does not say which it answers.
_MAX_CANDIDATES = 64


@dataclass(eq=False)
class Flow:
    """The requests or the responses to one QP, the datagrams from one QP, or other packets between two hosts."""

    # Its index in `FlowTable.flows`, and the position of its first packet.
    number: int
    start: int
    role: Role
    # The addressing of the flow's first packet.
    addressing: Addressing
    # The first PSN, as the CM gave it.
    starting_psn: int | None
    positions: Array = field(init=False)


class _Handshakes(NamedTuple):
    """The CM messages that set up one QP: the position of each, its communication ID and its starting PSN."""

    positions: Array
    comm_ids: Array
    psns: Array


class _Series(NamedTuple):
    """Packets with one role and one addressing, between the same handshakes of their QPs."""

    positions: Array
    flow_key: Hashable
    role: Role
    addressing: Addressing
    starting_psn: int | None


class FlowTable:
    """The flows of a capture, in the order of their first packets. Only one packet of each addressing is decoded."""

    def __init__(self, capture: IndexedCapture) -> None:
        self.capture = capture
        flows: dict[Hashable, Flow] = {}
        self.addressings: list[Addressing] = []
        # For each packet, an index into `flows` and one into `addressings`.
        self.flow_number, self.addressing_number = np.empty((2, len(capture)), np.int32)
        for positions, key, role, addressing, psn in sorted(_list_series(capture), key=lambda each: each.positions[0]):
            if key not in flows:
                flows[key] = Flow(len(flows), int(positions[0]), role, addressing, psn)
            self.flow_number[positions], self.addressing_number[positions] = flows[key].number, len(self.addressings)
            self.addressings.append(addressing)
        self.flows = list(flows.values())
        for flow, positions in zip(self.flows, group_positions(self.flow_number), strict=True):
            flow.positions = positions
        self.psn = capture.load("psn")

    @cached_property
    def has_psn(self) -> Bools:
        """For each PSN, whether any packet has it."""
        # The extra item takes what is written for the absent.
        found = np.zeros(PSN_MODULUS + 1, bool)
        found[self.psn] = True
        return found

    @cached_property
    def answered(self) -> dict[Flow, list[Flow]]:
        """For each flow of responses, the flows of requests that it may answer, going by hosts and PSNs."""
        ranges = defaultdict[Hashable, list[tuple[int, int, Flow]]](list)
        for flow in self.flows:
            if flow.role == "request":
                first = int(self.psn[flow.start])
                distances = subtract_psns(self.psn[flow.positions], self.psn[flow.start])
                low, high = int(distances.min()), int(distances.max())
                # A NAK may name the PSN after the last that was sent.
                ranges[flow.addressing[:2]].append(((first + low) % PSN_MODULUS, high - low + 1, flow))
        for each in ranges.values():
            each.sort(key=lambda item: item[0])
        answered, repeats_psn = {}, self.capture.load("repeats_psn")
        for flow in self.flows:
            requests = ranges.get((flow.addressing.destination, flow.addressing.source))
            if requests and flow.role == "response" and len(echoes := flow.positions[repeats_psn[flow.positions]]):
                # The first responses may be to requests from before the capture.
                psn = int(self.psn[echoes[len(echoes) // 2]])
                after = bisect_right(requests, psn, key=lambda item: item[0])
                nearest = (requests[after - 1 - back] for back in range(min(len(requests), _MAX_CANDIDATES + 1)))
                found = [request for start, span, request in nearest if (psn - start) % PSN_MODULUS <= span]
                answered[flow] = found if len(found) <= _MAX_CANDIDATES else []
        return answered


def group_positions(keys: Ints) -> list[Array]:
    """Return the positions that have each key, in the order of the keys."""
    order = argsort_groups(keys).astype(np.int32)
    starts = np.flatnonzero(find_run_starts(keys[order])).tolist()
    return [order[start:stop] for start, stop in zip(starts, [*starts[1:], len(order)], strict=False)]


def _list_series(capture: IndexedCapture) -> Iterator[_Series]:
    handshakes = _read_handshakes(capture)
    groups = group_positions(find_first_equal(capture.load("addressing"), np.zeros(0, np.int64))[0])
    firsts = np.array([positions[0] for positions in groups], np.int64)
    roles = [ROLES[role] for role in capture.load("role")[firsts].tolist()]
    for positions, role, (_, packet) in zip(groups, roles, capture.decode(firsts), strict=True):
        for part, addressing, starting_psn in _split_at_handshakes(positions, read_addressing(packet), handshakes):
            key = role, _make_flow_key(role, addressing, packet)
            yield _Series(part, key, role, addressing, starting_psn if role == "request" else None)


def _read_handshakes(capture: IndexedCapture) -> dict[Identifier, _Handshakes]:
    found = defaultdict[Identifier, list[tuple[int, int, int]]](list)
    positions = np.flatnonzero(capture.load("is_handshake"))
    for position, (_, packet) in zip(positions.tolist(), capture.decode(positions), strict=True):
        if message := packet.cm_req or packet.cm_rep:
            qp = read_addressing(packet).identifiers[f"{message._spec.name}.local_qpn", 0]
            found[qp].append((position, message.local_comm_id, message.starting_psn))
    return {qp: _Handshakes(*np.array(messages).T.copy()) for qp, messages in found.items()}


def _split_at_handshakes(
    positions: Array, addressing: Addressing, handshakes: dict[Identifier, _Handshakes]
) -> Iterator[tuple[Array, Addressing, int | None]]:
    """Yield the packets of each connection that their QPs had, their addressing with it, and its starting PSN."""
    known = {place: handshakes[each] for place, each in addressing.identifiers.items() if each in handshakes}
    if not known:
        yield positions, addressing, None
        return
    counts = np.sum([each.positions.searchsorted(positions, "right") for each in known.values()], axis=0)
    for part in np.split(positions, np.flatnonzero(np.diff(counts)) + 1):
        identifiers, starting_psn = dict(addressing.identifiers), None
        for place, (starts, comm_ids, psns) in known.items():
            if count := starts.searchsorted(part[0], "right"):
                identifiers[place] = identifiers[place]._replace(connection=int(comm_ids[count - 1]))
                if place[0] == "bth.dest_qp":
                    starting_psn = int(psns[count - 1])
        yield part, addressing._replace(identifiers=identifiers), starting_psn


def _make_flow_key(role: Role, addressing: Addressing, packet: DecodedPacket) -> Hashable:
    source, destination, identifiers = addressing
    if role == "other":
        return source, destination, packet._stack.placed[-1].spec if packet._stack.placed else None
    if role == "management":
        return source, destination, next((each for each in identifiers.values() if each.kind == COMM_ID), None)
    if role == "datagram":
        # A UD QP has one series of PSNs, whoever it sends to.
        return source, identifiers.get(("deth.src_qp", 0))
    return source, identifiers["bth.dest_qp", 0]
