"""The CM's messages, joined into handshakes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import compress, repeat
from typing import Any, NamedTuple

import numpy as np

from ibwire.analysis.transport.addresses import Addresses, lid_key
from ibwire.codec.spec import PlacedHeader
from ibwire.findings import Detection, Tally
from ibwire.headers import GRH, LRH, CMReject, CMReply, CMRequest, RejectReason, Service
from ibwire.headers.management.codes import MTU_BYTES
from ibwire.headers.management.connection import explain_reject_reason, explain_service_id
from ibwire.table.columns import Array, Bools
from ibwire.table.fields import decode_field
from ibwire.table.groups import FrameGroup
from ibwire.table.table import Table
from ibwire.values import LID

_REQ, _REP, _REJ = (cls._spec.name for cls in (CMRequest, CMReply, CMReject))
_DETAILS = {
    _REQ: (
        "local_comm_id local_qpn starting_psn path_mtu transport service_id local_lid remote_lid local_gid remote_gid"
    ),
    _REP: "remote_comm_id local_qpn starting_psn",
    _REJ: "remote_comm_id local_comm_id reason",
}
_SERVICES = (Service.RC, Service.UC, Service.RD, Service.XRC)
_REASON_NAMES = {each.value: each.name for each in RejectReason}


class CmMessage(NamedTuple):
    frame: int
    kind: str
    src: int
    dst: int
    # The values of `_DETAILS`.
    details: tuple[Any, ...]
    by_lid: bool


def cm_messages(table: Table, group: FrameGroup, src: Array, dst: Array) -> Iterator[CmMessage]:
    cargo = list(group.stack.upper_headers)
    if group.blocked and group.blocked.spec.cls is CMReject:
        # The usual snap length of 128 bytes leaves its reason.
        cut = PlacedHeader(group.blocked.spec, cargo[-1].stop)
        cargo += [cut] * bool(_has(group, cut, "reason").any())
    for placed in cargo:
        if names := _DETAILS.get(kind := placed.spec.name):
            columns = (decode_field(group.frames, placed, placed.spec.fields[name]) for name in names.split())
            details = [
                (np.array(each.dictionary, object)[each.values] if each.dictionary else each.values).tolist()
                for each in columns
                if each
            ]
            by_lid = LRH._spec in group.stack.innermost and GRH._spec not in group.stack.innermost
            numbers = (table.batch.first_number + group.frames.rows).tolist()
            messages = map(
                CmMessage, numbers, repeat(kind), src.tolist(), dst.tolist(), zip(*details, strict=True), repeat(by_lid)
            )
            yield from compress(messages, _has(group, placed, names.split()[-1]))


def _has(group: FrameGroup, placed: PlacedHeader, name: str) -> Bools:
    result: Bools = group.frames.sizes >= placed.bits(placed.spec.fields[name]).stop
    return result


@dataclass(slots=True)
class Handshake:
    """Each pair is of the end that asked, and of the end that was asked."""

    addresses: tuple[int, int]
    qpn: int
    # The first PSN that the asking end expects to receive.
    expects: int
    mtu: int
    service: Service
    service_id: int
    requests: list[int]
    reply: CmMessage | None = None
    reject: CmMessage | None = None


HANDSHAKE = np.dtype(
    [
        ("frame", "i8"),
        ("reply", "i8"),
        ("address", "i8", 2),
        ("qpn", "i4", 2),
        ("first_psn", "i4", 2),
        ("mtu", "i4"),
        ("service", "u1"),
    ]
)


class Handshakes:
    def __init__(self, addresses: Addresses) -> None:
        self._addresses = addresses
        self._all: list[Handshake] = []
        # By the two addresses, and the ID that the asking end chose.
        self._latest: dict[tuple[int, int, int], Handshake] = {}
        self._strays: list[CmMessage] = []

    def see(self, messages: Iterable[CmMessage]) -> None:
        for message in messages:
            _, kind, src, dst, details, _ = message
            if kind == _REQ:
                self._request(message)
            elif (asked := self._latest.get((dst, src, details[0]))) and kind == _REP:
                asked.reply = asked.reply or message
            elif kind == _REJ and (asked := asked or self._latest.get((src, dst, details[1]))):
                asked.reject = asked.reject or message
            elif kind == _REJ:
                self._strays.append(message)

    def _request(self, message: CmMessage) -> None:
        comm_id, qpn, psn, mtu, transport, service_id, *lids, own_gid, other_gid = message.details
        key, addresses = (message.src, message.dst, comm_id), (message.src, message.dst)
        if (earlier := self._latest.get(key)) and (earlier.qpn, earlier.expects) == (qpn, psn):
            earlier.requests.append(message.frame)
            return
        if message.by_lid:
            # With an LMC, the connection's path may have other LIDs than the handshake's.
            if all(LID(lid).kind == "unicast" for lid in lids):
                addresses = tuple(lid_key(np.array(lids)).tolist())
            for address, gid in zip(addresses, (own_gid, other_gid), strict=True):
                if gid != "::":
                    self._addresses.gids.setdefault(address, gid)
        asked = Handshake(addresses, qpn, psn, MTU_BYTES.get(mtu, 0), _SERVICES[transport], service_id, [message.frame])
        self._latest[key] = asked
        self._all.append(asked)

    def completed(self) -> Array:
        """In order. An end's first PSN is the one that the other end said it expects."""
        rows = [
            (
                each.requests[0],
                reply.frame,
                each.addresses,
                (each.qpn, reply.details[1]),
                (reply.details[2], each.expects),
                each.mtu,
                each.service,
            )
            for each in self._all
            if (reply := each.reply) and not each.reject
        ]
        return np.array(rows, HANDSHAKE)

    def detect(self) -> Iterator[Detection]:
        by_reason: dict[int, list[tuple[Handshake | None, CmMessage]]] = {}
        for asked, reject in [*((each, each.reject) for each in self._all), *((None, each) for each in self._strays)]:
            if reject:
                by_reason.setdefault(reject.details[2], []).append((asked, reject))
        for reason, rejects in by_reason.items():
            yield self._detect_rejected(reason, rejects)
        if ignored := [each for each in self._all if len(each.requests) > 1 and not (each.reply or each.reject)]:
            yield self._detect_unanswered(ignored)

    def _list_request_facts(self, asked: Handshake) -> dict[str, Any]:
        client, server = map(self._addresses.text, asked.addresses)
        service = {"service": explain_service_id(asked.service_id), "service_id": asked.service_id}
        return {"client": client, "server": server, "request_frame": asked.requests[0], **service}

    def _detect_rejected(self, reason: int, rejects: list[tuple[Handshake | None, CmMessage]]) -> Detection:
        tally = Tally()
        for asked, reject in rejects:
            tally.add([*(asked.requests[:1] if asked else ()), reject.frame])
        asked, reject = rejects[0]
        return tally.detect(
            "cm.reject",
            **(self._list_request_facts(asked) if asked else {}),
            rejecter=self._addresses.text(reject.src),
            reject_frame=reject.frame,
            reason=reason,
            reason_name=_REASON_NAMES.get(reason),
            reason_text=explain_reject_reason(reason),
            others=len(rejects) - 1,
        )

    def _detect_unanswered(self, ignored: list[Handshake]) -> Detection:
        tally, first = Tally(), ignored[0]
        for asked in ignored:
            tally.add(asked.requests)
        facts = self._list_request_facts(first)
        return tally.detect("cm.unanswered", **facts, tries=len(first.requests), others=len(ignored) - 1)
