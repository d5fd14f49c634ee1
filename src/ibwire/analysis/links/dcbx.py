"""DCBX (IEEE 802.1Qaz): the lossless-Ethernet settings that each end of a link announces, and whether they agree."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ibwire.codec.decoder import DecodedPacket
from ibwire.findings import Detection
from ibwire.headers.flow_control import list_priorities
from ibwire.headers.lldp import DCBX_TLVS
from ibwire.table.table import Table, get_frame_metadata, has_field

_TLVS = {cls._spec.name for cls in DCBX_TLVS}
_ETHERTYPE, _UDP, _TCP_OR_UDP, _DSCP = 1, 3, 4, 5
_SELECTORS = {_ETHERTYPE: "ethertype", 2: "tcp", _UDP: "udp", _TCP_OR_UDP: "port", _DSCP: "dscp"}
# RoCE v2, then v1.
_ROCE = (("udp", 4791), ("port", 4791), ("ethertype", 0x8915))
# A willing port should have adopted its peer's settings after this many announcements, or this long.
_ADOPTION_ANNOUNCEMENTS, _ADOPTION_NS = 3, 5 * 10**9


@dataclass(frozen=True)
class ETS:
    """Enhanced Transmission Selection: the traffic class of each priority, and how the classes share the link."""

    traffic_classes: tuple[int, ...]
    # By traffic class.
    bandwidth: tuple[int, ...]
    algorithms: tuple[int, ...]


@dataclass(frozen=True)
class Application:
    """An entry of the application priority table: the priority that some traffic is to be sent with."""

    # What `protocol` is: "ethertype", "tcp", "udp", "port" (either) or "dscp".
    selector: str
    protocol: int
    priority: int


@dataclass(frozen=True)
class DCBX:
    """The last DCBX settings that one sender announced. What it left out is None."""

    sender: str
    port: int
    # The first frame with these settings.
    frame: int
    file: str | None = field(default=None, kw_only=True, compare=False)
    pfc: tuple[int, ...] | None
    willing: bool | None
    ets: ETS | None
    ets_willing: bool | None
    ets_recommended: ETS | None
    applications: tuple[Application, ...]

    @property
    def dscp_priorities(self) -> dict[int, int]:
        return {each.protocol: each.priority for each in self.applications if each.selector == "dscp"}

    @property
    def roce_priority(self) -> int | None:
        table = {(each.selector, each.protocol): each.priority for each in self.applications}
        return next((table[key] for key in _ROCE if key in table), None)


class _Settings(NamedTuple):
    pfc: tuple[int, ...] | None
    willing: bool | None
    ets: ETS | None
    ets_willing: bool | None
    ets_recommended: ETS | None
    applications: tuple[Application, ...]


class Announcement(NamedTuple):
    """One LLDP frame with DCBX settings. Its time is in ns."""

    frame: int
    time: int
    port: int
    sender: str
    settings: _Settings


def extract_announcements(table: Table) -> Iterator[Announcement]:
    if not (names := table.headers & _TLVS):
        return
    rows = np.flatnonzero(np.logical_or.reduce([has_field(table, name) for name in names]))
    known: dict[bytes, tuple[str, _Settings]] = {}
    columns = (column.tolist() for column in (table.rows[rows], *get_frame_metadata(table, rows)))
    for row, number, time, port in zip(*columns, strict=True):
        frame = table.frame(row)
        if frame.data not in known:
            known[frame.data] = frame["ethernet.src"] or "unknown", _read_settings(frame.packet)
        yield Announcement(number, time, port, *known[frame.data])


def _read_settings(packet: DecodedPacket) -> _Settings:
    pfc, ets, table = packet.dcbx_pfc, packet.dcbx_ets, packet.dcbx_app
    own, recommended = (
        ETS(tuple(tlv.traffic_classes), tuple(tlv.bandwidth), tuple(tlv.algorithms)) if tlv else None
        for tlv in (ets, packet.dcbx_ets_recommendation)
    )
    entries = zip(table.selector, table.protocol, table.priority, strict=False) if table else ()
    return _Settings(
        tuple(list_priorities(pfc.enable)) if pfc else None,
        bool(pfc.willing) if pfc else None,
        own,
        bool(ets.willing) if ets else None,
        recommended,
        tuple(Application(_SELECTORS[code], *rest) for code, *rest in entries if code in _SELECTORS),
    )


@dataclass
class _Sender:
    """The announcements of one MAC address on one capture port."""

    # The first announcement of its present settings, and the last few.
    first: Announcement
    latest: deque[Announcement] = field(default_factory=lambda: deque(maxlen=_ADOPTION_ANNOUNCEMENTS))

    @property
    def dcbx(self) -> DCBX:
        return DCBX(self.first.sender, self.first.port, self.first.frame, *self.first.settings)

    def may_yet_adopt(self, peer: "_Sender") -> bool:
        """Return whether this sender is willing, and has not yet had time to adopt its peer's settings."""
        has_repeated = len(self.latest) == _ADOPTION_ANNOUNCEMENTS and self.latest[0].frame > peer.first.frame
        has_waited = self.latest[-1].time - max(peer.first.time, self.first.time) >= _ADOPTION_NS
        return bool(self.first.settings.willing) and not (has_repeated or has_waited)


class DCBXAnalyzer:
    """Keeps the last DCBX settings of each sender, and compares the two ends of each link."""

    def __init__(self, max_senders: int) -> None:
        self._max_senders = max_senders
        self._senders: dict[tuple[int, str], _Sender] = {}
        self.is_full = False

    def feed(self, announcement: Announcement) -> None:
        known = self._senders.get(key := (announcement.port, announcement.sender))
        if not known and len(self._senders) == self._max_senders:
            self.is_full = True
            return
        if not known or known.first.settings != announcement.settings:
            known = self._senders[key] = _Sender(announcement)
        known.latest.append(announcement)

    def finish(self) -> tuple[list[DCBX], list[Detection]]:
        """Return each sender's settings, with those that disagree first; and dcbx.mismatch if any do."""
        mismatches = [(a, b, facts) for a, b in self._find_peers() if (facts := _compare(a.dcbx, b.dcbx))]
        mismatches.sort(key=lambda each: _is_pending(*each[:2]))
        ordered = [*(end for *ends, _ in mismatches for end in ends), *self._senders.values()]
        settings = list(dict.fromkeys(each.dcbx for each in ordered))
        if not mismatches:
            return settings, []
        a, b, facts = mismatches[0]
        facts |= {
            "sender": a.first.sender,
            "peer": b.first.sender,
            "is_pending": _is_pending(a, b),
            "willing": [each.first.sender for each in (a, b) if each.first.settings.willing],
            "others": len(mismatches) - 1,
        }
        frames = tuple(sorted((a.first.frame, b.first.frame)))
        return settings, [Detection("dcbx.mismatch", facts, 2, frames, severity="info" if _is_pending(a, b) else None)]

    def _find_peers(self) -> Iterator[tuple[_Sender, _Sender]]:
        """Yield the two ends of each link. LLDP goes one hop, so they are on one port, or on the two ports of a tap."""
        by_port = defaultdict(list)
        for (port, _), sender in self._senders.items():
            by_port[port].append(sender)
        for port, here in by_port.items():
            if len(here) == 2:
                yield here[0], here[1]
            elif port % 2 == 0 and len(here) == len(there := by_port.get(port + 1, [])) == 1:
                yield here[0], there[0]


def _is_pending(a: _Sender, b: _Sender) -> bool:
    return a.may_yet_adopt(b) or b.may_yet_adopt(a)


def format_priorities(priorities: tuple[int, ...]) -> str:
    """Return such as "3,4", or "none"."""
    return ",".join(map(str, priorities)) or "none"


def _compare(a: DCBX, b: DCBX) -> dict[str, Any]:
    """Return as facts how two peers differ: in PFC, and in the first application priority. Empty if they agree.

    ETS is left out: it shares out what each end sends, and need not be the same both ways.
    """
    facts: dict[str, Any] = {}
    if a.pfc is not None and b.pfc is not None and a.pfc != b.pfc:
        facts |= {"pfc": a.pfc, "peer_pfc": b.pfc}
    # RoCE's own priority is under None.
    ours, theirs = ({None: each.roce_priority} | each.dscp_priorities for each in (a, b))
    for dscp, priority in ours.items():
        if priority is not None and theirs.get(dscp) not in (None, priority):
            return facts | {"dscp": dscp, "priority": priority, "peer_priority": theirs[dscp]}
    return facts
